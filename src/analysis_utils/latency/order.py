"""When each request ran: its clock, its trial, and whether the rows are in that order."""

import warnings
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import special

from analysis_utils.files.tables import SECONDS_PER, key, labels, words
from analysis_utils.latency import records

SINCE_1970 = 1e9
"""A later start, in seconds, is on the calendar, so it can be set beside those of other files."""
_STARTS = {"start", "started", "begin", "sent", "send", "created", "submitted", "arrival", "offset"}
_ENDS = {"end", "ended", "finish", "finished", "completed", "received"}
_MOMENTS = {"timestamp", "stamp", "ts", "date", "datetime", "unix", "when"}
_FILLER = {"time", "t", "at", "request", "req", "utc", "iso", "epoch", "wall", *SECONDS_PER}
_COUNTERS = {"id", "requestid", "reqid", "request", "idx", "index", "i", "seq", "sequence"}
_TRIALS = {"trial", "round", "repeat", "rep", "repetition", "replicate", "iteration", "iter"}
_TRIALS |= {"run", "pass", "session", "block", "seed", "day"}
_FEWEST_TICKS = 10
_BY_CHANCE = 1e-4


@dataclass(frozen=True)
class Clock:
    name: str
    readings: pd.Series
    is_in_seconds: bool
    """Otherwise its unit is unknown, and it gives only the order."""
    is_of_the_end: bool


def clock(raw: pd.DataFrame) -> Clock | None:
    """The column that says when each request ran. A start is preferred to an end."""
    found = []
    for name in raw:
        parts = set(words(name))
        if parts and parts <= _STARTS | _ENDS | _MOMENTS | _FILLER:
            readings, is_in_seconds = _readings(raw[name], bool(parts - _FILLER))
            # One date for each run says nothing about the order within it.
            ticks = readings.nunique() >= max(2, min(_FEWEST_TICKS, len(raw) / 2))
            if ticks and readings.notna().mean() > 0.5:
                is_of_the_end = bool(parts & _ENDS)
                found.append(Clock(name, readings.ffill().bfill(), is_in_seconds, is_of_the_end))
    return min(found, key=lambda own: (not own.is_in_seconds, own.is_of_the_end), default=None)


def _readings(column: pd.Series, is_named_a_clock: bool) -> tuple[pd.Series, bool]:
    name = str(column.name)
    if column.dtype.kind in "Mm" or pd.to_numeric(column.head(100), errors="coerce").isna().all():
        return _of_dates(column.astype(str)), True
    values = pd.to_numeric(column, errors="coerce").astype(float)
    values = values.where(np.isfinite(values))
    if records.durations(column.to_frame()):
        return values * np.nan, False
    if unit := records.CLOCKS.get(len(f"{values.median():.0f}")):
        return values * SECONDS_PER[unit], True
    unit = "s" if name == "offset" else records.stated_unit(name)  # hey's
    return (values * SECONDS_PER[unit or "s"]).where([is_named_a_clock] * len(values)), bool(unit)


def _of_dates(texts: pd.Series) -> pd.Series:
    if texts.head(100).str.fullmatch(r"\d+:\d\d:\d\d(?:\.\d+)?").any():
        return pd.to_timedelta(texts, errors="coerce").dt.total_seconds()
    dates = pd.to_datetime(texts, errors="coerce", utc=True, format="ISO8601")
    if dates.isna().all() and texts.head(100).str.contains(r"\d:\d\d").any():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that the format had to be guessed
            dates = pd.to_datetime(texts, errors="coerce", utc=True)
    return (dates - pd.Timestamp(0, tz="UTC")).dt.total_seconds()


def counter(raw: pd.DataFrame) -> str | None:
    """A column that numbers the requests."""
    named = (name for name in raw if key(name) in _COUNTERS and raw[name].dtype.kind in "iuf")
    return next((name for name in named if raw[name].nunique() > len(raw) / 2), None)


def copies(raw: pd.DataFrame, seconds: pd.Series, when: Clock | None) -> pd.Series:
    """The rows that repeat an earlier one, where an id or a clock shows that it is one request."""
    names = [name for name in raw if key(name) in _COUNTERS or (when and name == when.name)]
    # With few distinct times, two requests of one second may well look the same.
    for name in names if seconds.nunique() >= _FEWEST_TICKS else []:
        marks = labels(raw[name]) if raw[name].dtype.kind == "O" else raw[name]
        if marks.nunique() >= _FEWEST_TICKS and marks.duplicated().any():
            is_a_copy = raw.astype(str).duplicated()
            if marks[~is_a_copy].is_unique:
                return is_a_copy
    return pd.Series(False, raw.index)


def trial_column(raw: pd.DataFrame) -> str | None:
    def is_a_trial(name: str) -> bool:
        rest = [word for word in words(name) if word not in ("id", "index", "idx", "no", "number")]
        return "".join(rest) in _TRIALS and 1 < labels(raw[name]).nunique() <= len(raw) / 2

    return next(filter(is_a_trial, raw), None)


def is_sorted(table: pd.DataFrame) -> bool:
    """Whether the rows are sorted by one of their times: all, or within each group or trial."""
    times = ["seconds", *(name for name in table if name.startswith(records.PHASE))]
    keys = [name for name in ("group", "trial", "file") if name in table]
    for by in ([], *([name] for name in keys), keys):
        cells = table.groupby(by, dropna=False, observed=True).ngroup() if by else table.seconds * 0
        is_inside = np.diff(cells) == 0
        if (~is_inside).sum() >= cells.nunique():
            continue  # a sort would have brought each one's rows together
        for name in times:
            steps = np.diff(table[name])[is_inside]
            if (steps >= 0).all() or (steps <= 0).all():
                orders = special.gammaln(table[name].groupby(cells).nunique() + 1).sum()
                if orders > -np.log(_BY_CHANCE):
                    return True
    return False
