"""The columns that name no group and hold no time. Their values may still sort the requests."""

import re
from collections.abc import Iterator

import pandas as pd
from scipy import stats

from analysis_utils.all_clear import IMPORTANT_SHARE, Unjudged
from analysis_utils.files.tables import key, labels, words
from analysis_utils.latency import outcomes, records
from analysis_utils.wording import percent

LEVEL = "level "
"""In the tidy table, the start of each such column's name."""
_HIDDEN, _NUMBER = "text #", "number #"
_BLANK = "blank"
_A_NUMBER = re.compile(rf"{_NUMBER}\w+|[-\d.]+|{_BLANK}")
_FIRST_WORD = r"(?s)^[^A-Za-z]*([A-Za-z]*).*"
_MOST_LEVELS = 50
_MOST_CODES = 5
"""A column with more numbers than this measures something, and its mix may well change."""
_BY_CHANCE = 0.001
_OF_A_RUN = {"id", "uuid", "version", "commit", "sha", "build", "branch", "tag", "attack", "file"}
_OF_A_RUN |= {"host", "hostname", "node", "pod", "worker", "thread", "threads", "ip", "port", "vu"}
_OF_A_RUN |= {"run", "seed", "day", "time", *records.MOMENTS, *records.STARTS}
"""Words for where and when a request ran, which no two runs need share."""


def read(raw: pd.DataFrame, used: list[str]) -> pd.DataFrame:
    """Each row's value in each such column. Of free text, the first word stands for the whole."""
    found = {}
    for name in raw.columns.drop(used, errors="ignore"):
        is_a_length = any(pattern.fullmatch(key(name)) for pattern in records.TOKENS.values())
        if is_a_length or records.is_duration(name) or name.startswith((records.PHASE, LEVEL)):
            continue
        column, is_numeric = raw[name], raw[name].dtype.kind in "iuf"
        most = records.MOST_GROUPS if records.is_a_known_group(name) else _MOST_LEVELS
        is_free = (column if is_numeric else column.astype(str)).nunique() > most
        if is_free and (is_numeric or _OF_A_RUN.intersection(words(name))):
            continue
        if is_free:
            column = column.astype(str).str.replace(_FIRST_WORD, r"\1", regex=True)
        texts = labels(column.astype(float) if is_numeric else column).astype(str)
        common = texts.value_counts().index[:most]
        found[LEVEL + name] = texts.map({text: _shown(name, text, is_numeric) for text in common})
    return pd.DataFrame(found, raw.index)


def _shown(name: str, text: str, is_numeric: bool) -> str:
    """The table is passed around, so it holds the values only of columns that we know."""
    text = text.removesuffix(".0") if is_numeric else text
    if not text or text.lower() in records.BOOLEANS:
        return text.lower() or _BLANK
    if records.is_a_known_group(name) or (is_numeric and outcomes.is_understood(name)):
        return text
    return (_NUMBER if is_numeric else _HIDDEN) + outcomes.checksum(text)


def phrase(column: str, value: str) -> str:
    """It follows "requests with"."""
    name = column.removeprefix(LEVEL)
    return f"one value of {name}" if value.startswith((_HIDDEN, _NUMBER)) else f"{name} = {value}"


def of(requests: pd.DataFrame) -> list[str]:
    return [name for name in requests if name.startswith(LEVEL)]


def unlike_mixes(sides: dict[str, pd.DataFrame], are_runs: bool) -> Iterator[Unjudged]:
    """Each column in which two sets of requests clearly differ. `sides` is keyed by a phrase."""
    (here, first), (there, second) = sides.items()
    for column in dict.fromkeys([*of(first), *of(second)]):
        name = column.removeprefix(LEVEL)
        old, new = (
            own.get(column, pd.Series(_BLANK, own.index)).value_counts() for own in (first, second)
        )
        if old.empty or new.empty or _OF_A_RUN.intersection(words(name)):
            continue
        is_numeric = all(map(_A_NUMBER.fullmatch, map(str, old.index.union(new.index))))
        is_in_both = column in first and column in second
        is_a_setting = is_numeric or records.is_a_known_group(name) or not (are_runs and is_in_both)
        if is_a_setting and old.index.intersection(new.index).empty:
            continue
        old, new = old.align(new, fill_value=0)
        if is_numeric and len(old) > _MOST_CODES:
            continue
        rise = new / len(second) - old / len(first)
        cases = stats.hypergeom(len(first) + len(second), old + new, len(second))
        is_clear = (cases.sf(new - 1) < _BY_CHANCE / len(old)) | (
            cases.cdf(new) < _BY_CHANCE / len(old)
        )
        if len(clear := rise[is_clear & (rise.abs() >= IMPORTANT_SHARE)]):
            value = clear.idxmax()
            yield Unjudged(
                f"why the values of {name} differ",
                f"Requests with {phrase(column, str(value))} make up "
                f"{percent(old[value] / len(first))} {here} and "
                f"{percent(new[value] / len(second))} {there}. That may mark failures, or other "
                "work.",
                f"Mark failures in a column called error. If the difference is meant, leave out "
                f"{name}.",
            )
