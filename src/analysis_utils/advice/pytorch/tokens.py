"""The tokens of a micro-batch, from what the model does with its inputs."""

from collections import Counter
from collections.abc import Collection
from typing import Any

_ONE_LENGTH = 0.9


def tokens_of(rows: list[dict[str, Any]], layers: Collection[str], lookups: set[int]) -> int | None:
    """The rows of the main linear layers. `lookups` are the numbers of ids that embeddings took.

    None for a model with no embedding and no attention, or one that pools its patches by stages.
    """
    forward = [row for row in rows if not row.get("is_backward")]
    if not lookups and not any(row["kind"] in ("attention", "softmax") for row in forward):
        return None
    work: Counter[int] = Counter()
    for row in forward:
        is_linear = row["kind"] == "matmul" and (row["batch"] == 1 or row["module"] in layers)
        if is_linear and "grouped" not in row["op"] and "expert" not in row["module"]:
            work[row["batch"] * row["m"]] += row["batch"] * row["m"] * row["n"] * row["k"]
    # An expert sees only some tokens, and a head may see only the last.
    whole = lookups | {row["batch"] * row["m"] for row in forward if row["kind"] == "attention"}
    work = Counter({tokens: work[tokens] for tokens in sorted(whole & work.keys())}) or work
    if not work:
        return None
    ((tokens, most),) = work.most_common(1)
    return tokens if lookups or most >= _ONE_LENGTH * work.total() else None
