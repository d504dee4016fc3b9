"""A table with a column for each group, such as a100_ms and h100_ms, as a row for each request."""

import re
from collections.abc import Sequence

import pandas as pd

from analysis_utils.files.tables import SECONDS_PER, is_blank, words
from analysis_utils.latency import records, units

GROUP = "group of the column"
_A_VARIANT = re.compile(
    r"base|baseline|new|old|before|after|control|treatment|candidate|original|optimi[sz]ed|[abc]"
    r"|eager|compiled|cached|uncached|vllm|sglang|tgi|trt|trtllm|tensorrt|onnx|pytorch|torch|hf"
    r"|(?:[abhlv]|g[bh]|mi|rtx)\d{2,4}[a-z]?|t4|l4|v\d|(?:fp|bf|int|tp|bs|run|gpu)\d+|\d+g?b"
)
Columns = dict[str, dict[str, str]]
"""By group: its columns, and what each is called once the group is taken out of its name."""


def named(times: Sequence[str]) -> Columns:
    """Columns that the user says are groups."""
    shared = set.intersection(*(set(words(name)) for name in times)) | SECONDS_PER.keys()
    short = [" ".join(word for word in words(name) if word not in shared) for name in times]
    are_distinct = len(set(short) - {""}) == len(times)
    return {
        group: {name: f"latency {units.stated(name) or ''}".strip()}
        for group, name in zip(short if are_distinct else times, times, strict=True)
    }


def detected(raw: pd.DataFrame) -> Columns:
    """The columns of times whose names differ only in a device or a version, if any."""
    found: Columns = {}
    times = records.durations(raw)
    for name in raw:
        variant = [word for word in words(name) if _A_VARIANT.fullmatch(word)]
        rest = [word for word in words(name) if word not in variant]
        if name in times and set(rest) <= SECONDS_PER.keys():
            rest.insert(0, "latency")
        if name in times or (variant and rest):
            found.setdefault(" ".join(variant), {})[name] = " ".join(rest)
    found = {group: own for group, own in found.items() if own.keys() & times}
    measured = {
        frozenset(_without_unit(new) for name, new in own.items() if name in times)
        for own in found.values()
    }
    if len(found) < 2 or len(measured) > 1:
        return {}
    return {group or next(iter(own)): own for group, own in found.items()}


def _without_unit(name: str) -> str:
    return name.rpartition(" ")[0] if units.stated(name) else name


def stacked(raw: pd.DataFrame, columns: Columns) -> pd.DataFrame:
    """Each row becomes a request of each group, whose name is in the column `GROUP`."""
    shared = raw.drop(columns=[name for own in columns.values() for name in own])
    common: dict[str, str] = {}
    tables = []
    for group, names in columns.items():
        own = pd.DataFrame(index=raw.index)
        for name, new in names.items():
            first = common.setdefault(_without_unit(new), new)
            own[first] = raw[name]
            was, becomes = units.stated(new), units.stated(first)
            if was and becomes and was != becomes:
                factor = SECONDS_PER[was] / SECONDS_PER[becomes]
                own[first] = pd.to_numeric(raw[name], errors="coerce") * factor
        # A group with fewer requests ends in blanks. A blank above those is a missing time.
        is_inside = (~own.apply(is_blank).all(axis=1))[::-1].cummax()[::-1]
        rows = pd.concat([shared.drop(columns=own.columns, errors="ignore"), own], axis=1)
        tables.append(rows.assign(**{GROUP: group})[is_inside.to_numpy()])
    return pd.concat(tables).sort_index(kind="stable")
