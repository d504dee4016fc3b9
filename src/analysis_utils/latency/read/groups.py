"""Which column of a request trace names the groups."""

import shlex

import pandas as pd

from analysis_utils.files.tables import key, words
from analysis_utils.latency.read import columns
from analysis_utils.runs import premise

MOST = 200
_NAMED = ["gpu", "group", "device", "hardware", "instance", "backend", "model", "variant"]
_NO_GROUP = {"body", "text", "answer", "content", "response", "output", "completion", "prompt"}
_NO_GROUP |= {"http", "cold", "message", "reason", "date", "timestamp"}


def is_named(name: str) -> bool:
    """Whether a column of numbers names groups, as gpu_id does and gpu_memory does not."""
    return "".join(word for word in words(name) if word not in ("id", "index")) in _NAMED


def choose(records: pd.DataFrame, is_curl: bool) -> tuple[str | None, list[str]]:
    """From the requests that succeeded: the column, and a note on any other that gets pooled."""
    distinct = {
        name: records[name].astype(str).nunique()
        for name in records
        if _may_name_groups(records[name]) and (not is_curl or _rank(name) <= len(_NAMED))
    }
    repeating = [name for name, count in distinct.items() if 1 < count <= len(records) / 2]
    named = [name for name in records.select_dtypes(exclude="number") if _rank(name) < len(_NAMED)]
    candidates = [name for name in distinct if name in repeating + named and distinct[name] <= MOST]
    chosen = min(
        candidates, key=lambda n: (distinct[n] == 1, _rank(n), distinct[n], n), default=None
    )
    for name in repeating:
        both = list(dict.fromkeys(filter(None, [chosen, name])))
        if (count := len(records[both].astype(str).drop_duplicates())) > distinct.get(
            chosen or "", 1
        ):
            note = f"The {distinct[name]:,} values of {name} are pooled"
            option = shlex.quote(",".join(both))
            note += f"; --group {option} keeps them apart." if count <= MOST else ", as too many."
            return chosen, [premise(note)]
    return chosen, []


def _rank(name: str) -> int:
    return next(
        (i for i, word in enumerate([*_NAMED, "url"]) if word in key(name)), len(_NAMED) + 1
    )


def _may_name_groups(values: pd.Series) -> bool:
    name = str(values.name)
    is_something_else = key(name) in columns.OUTCOMES | columns.ERRORS or columns.is_duration(name)
    if is_something_else or {*words(name)[-2:]} & _NO_GROUP:
        return False
    sample = values.dropna().head(100)
    if values.dtype.kind in "iuf":
        return is_named(name) and bool((sample % 1 == 0).all())
    return len(sample) > 0 and all(isinstance(value, str) for value in sample)
