"""How each row of a table ended: failed, cold, or in a way that we do not understand."""

import re
import zlib
from collections.abc import Iterator

import numpy as np
import pandas as pd

from analysis_utils.files.tables import is_blank, key, labels, words
from analysis_utils.latency import records

_SUCCESS = {"ok", "success", "succeeded", "successful", "true", "done", "completed", "yes", ""}
_NO = {"0", "0.0", "false", "no"}
_A_FAILURE = (
    r"err|fail(?:ed|ure)?|abort(?:ed)?|cancell?ed|timed?[ _-]?out|refused|rejected|dropped|crashed"
    r"|unavailable|deadline[ _]?exceeded|resource[ _]?exhausted|oom"
    r"|(?:\w+\.)*\w*(?:error|exception|timeout)(?:[:(][\s\S]*)?"
)
_COLD = {"cold", "iscold", "coldstart", "numconnects"}
_SETS_THE_WORK = {"batch", "size", "len", "length", "tokens", "concurrency", "steps", "rate"}
FAR_SHORTER = 10
"""A request that fails at once is quicker than real work by this factor or more."""
_MOST_VALUES = 20
_MOST_SUSPECT = 0.8
"""Of the rows. If more are quick, then the slow ones are the exception."""
_LONGEST_BLANK = len("<nil>")
_LONGEST_FAILURE = 80
_OTHER = "another value"


def _per_text(column: pd.Series, accepted: set[str]) -> pd.Series:
    return labels(column).astype(str).str.lower().isin(accepted)


def _is_set(column: pd.Series) -> pd.Series:
    return ~_per_text(column, _NO) & ~is_blank(column)


def failures(raw: pd.DataFrame) -> pd.Series:
    """By the names of columns, as in exit_code, or by their words, as in result = error."""
    failed = pd.Series(False, raw.index)
    for name in raw:
        if key(name) in records.ERRORS:
            failed |= _is_set(raw[name]) & ~_per_text(raw[name], {"ok", "success"})
        elif key(name) in records.SUCCESSES:
            failed |= ~_per_text(raw[name], _SUCCESS | {"1", "1.0"})
        elif key(name) in records.OUTCOMES:
            code = pd.to_numeric(raw[name], errors="coerce")
            is_http = code.between(100, 599).any()  # otherwise 0 is success, as in an exit status
            failed |= (~code.between(100, 399) if is_http else code != 0).where(
                code.notna(), ~_per_text(raw[name], _SUCCESS)
            )
        elif raw[name].dtype.kind == "O" and _may_tell_the_outcome(name):
            texts = raw[name].astype(str).str.strip().str.slice(0, _LONGEST_FAILURE)
            failed |= texts.str.fullmatch(_A_FAILURE, case=False, na=False)
    return failed


def _may_tell_the_outcome(name: str) -> bool:
    """An endpoint or a prompt may well be called "error"."""
    return not records.is_a_known_group(name) and not {*words(name)[-1:]} & records.BODIES


def unknown_columns(raw: pd.DataFrame, known: list[str]) -> pd.DataFrame:
    """The columns that we make no use of, as marks: their few values, or else set, 0 or blank."""
    marks = {}
    for name in raw.columns.drop(known, errors="ignore"):
        if is_understood(name):
            continue
        column, has_many = raw[name], False
        if column.dtype.kind in "iuf":
            column = column.astype(float)
            if column.nunique() > _MOST_VALUES:  # a text for each would take long
                column = column.where(column.isna() | (column == 0), np.inf)
            texts = labels(column).astype(str).str.removesuffix(".0").replace("inf", _OTHER)
        else:
            if has_many := column.astype(str).nunique() > _MOST_VALUES:
                is_long = column.astype(str).str.strip().str.len() > _LONGEST_BLANK
                column = column.astype(object).mask(is_long, _OTHER)
            texts = labels(column).astype(str)
        is_free = has_many or texts.nunique() > _MOST_VALUES or {*words(name)[-1:]} & records.BODIES
        short = texts.where(texts.str.len() <= _LONGEST_BLANK, _OTHER)
        texts = texts.mask(is_blank(short), "")
        marks[name] = texts.where(texts.isin(["", "0"]), _OTHER) if is_free else texts
    return pd.DataFrame(marks, raw.index)


def is_understood(name: str) -> bool:
    return (
        key(name) in records.OUTCOMES | records.ERRORS | _COLD
        or records.is_duration(name)
        or records.is_a_known_group(name)
        or records.sets_a_run(name)
        or bool({*words(name)} & _SETS_THE_WORK)
        or name.startswith(records.PHASE)
    )


def suspects(table: pd.DataFrame, marks: pd.DataFrame, groups: pd.Series) -> pd.Series:
    """For each row that may have failed, though no column that we know says so: the reason.

    `table` holds the requests that did not fail. If those with verdict = E7 take 5 ms and the
    others of their group 500 ms, then E7 may be an error, and must not pass for a quick answer.
    """
    reasons = pd.Series(None, table.index, object)
    if "output_tokens" in table and (table.output_tokens > 0).any():
        reasons[table.output_tokens == 0] = "no output tokens"
    for name in marks:
        rest = table.index[reasons.isna()]
        own = marks[name][rest]
        for value in _far_quicker(table.seconds[rest], own, groups[rest]):
            reason = f"{name} set" if value == _OTHER else f"{name} = {value}"
            reasons[rest[own == value]] = reason
    return reasons


def _far_quicker(seconds: pd.Series, marks: pd.Series, groups: pd.Series) -> Iterator[str]:
    if marks.nunique() < 2:
        return
    ordinary = (_SUCCESS | _NO) - {"true", "yes"}
    for value, share in marks.value_counts(normalize=True).items():
        # No bytes may be a failure, where most rows have some. No retries is none.
        is_ordinary = value.lower() in ordinary and not (value == "0" and share < 0.5)
        if is_ordinary or share > _MOST_SUSPECT:
            continue
        has_it = marks == value
        others = groups[has_it].map(seconds[~has_it].groupby(groups).quantile(0.75))
        # A whole group may fail, while the others have a mark that says all is well.
        is_plain = ~has_it & marks.str.lower().isin(ordinary)
        others = others.astype(float).fillna(seconds[is_plain].quantile(0.75))
        if (others / seconds[has_it]).dropna().median() >= FAR_SHORTER:
            yield value


def usual(marks: pd.DataFrame) -> dict[str, str]:
    """The `checksum` of each column's commonest mark, by which two runs are set side by side."""
    return {name: checksum(marks[name].mode()[0]) for name in marks}


def checksum(mark: object) -> str:
    """It is saved with the table, where the text of a column that we do not know has no place."""
    return f"{zlib.crc32(str(mark).encode(errors='replace')):08x}"


def cold(
    raw: pd.DataFrame, parts: pd.DataFrame, seconds: pd.Series, names: pd.Series
) -> tuple[pd.Series, str]:
    """Which requests are cold, and a note on how that was told."""
    for name in raw:
        if key(name) in _COLD:
            return _is_set(raw[name]), f"A request is cold where {name} says so."
    for name in parts:
        if re.search("connect|dial", name, re.IGNORECASE) and (parts[name] == 0).any():
            return parts[name] > 0, f"A request is cold if it opened a connection ({name} > 0)."
    by_group = seconds.groupby(names)
    is_far_slower = seconds > 2 * by_group.transform("quantile", 0.75)
    return (
        ~names.duplicated() & is_far_slower & (seconds == by_group.transform("max")),
        "No column marks cold requests, so a group's first counts as one if it is its slowest by "
        "far.",
    )
