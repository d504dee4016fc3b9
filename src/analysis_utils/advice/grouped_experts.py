"""A module's grouped matmuls as one layer of experts, which is how a config's are priced."""

from collections import defaultdict
from typing import Any


def as_layers(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Grouped matmuls that make no MLP stay as they are."""
    grouped = defaultdict(list)
    for row in rows:
        if "grouped" in row["op"]:
            grouped[row["module"]].append(row)
    layers = {module: found for module, own in grouped.items() if (found := _layer(own))}
    result = []
    for row in rows:
        if "grouped" not in row["op"] or row["module"] not in layers:
            result.append(row)
        elif row is grouped[row["module"]][0]:
            result += layers[row["module"]]
    return result


def _layer(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The calls of both passes. An MLP goes up from d to h, or to 2h with a gate, and down."""
    forward = [row for row in rows if not row["is_backward"]]
    if not forward or any("shift" in row for row in rows):
        return []
    first = forward[0]
    hidden, experts = first["k"], first["batch"]
    # A gate may have a matmul of its own, so the way down is the second or the third.
    has_own_gate = len(forward) % 3 == 0 and forward[1]["n"] == first["n"] != hidden
    ups, rest = forward[: 1 + has_own_gate], forward[1 + has_own_gate :]
    if not rest or rest[0]["n"] != hidden:
        return []
    size, width = rest[0]["k"], sum(row["n"] for row in ups)
    if width not in (size, 2 * size):
        return []
    routed = experts * first["m"]
    tokens = min(first["module_tokens"] or routed, routed)
    top_k = min(routed // tokens, experts)
    layer = {"kind": "experts", "op": "experts", "batch": 1, "m": tokens, "n": size, "k": hidden}
    layer |= {"experts": experts, "top_k": top_k, "gated": width == 2 * size, "contiguous": "kkn"}
    layer |= {"module": first["module"], "dtype": first["dtype"]}

    found = []
    for is_backward in (False, True):
        own = [row for row in rows if row["is_backward"] == is_backward]
        work = sum(row["batch"] * row["m"] * row["n"] * row["k"] for row in own)
        passes = round(work / (routed * hidden * (width + size)))
        found += [layer | {"is_backward": is_backward}] * passes
    return found
