"""When each request ran: its clock, its trial, and whether the rows are in that order."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import special

from analysis_utils.files.tables import SECONDS_PER, key, labels, words
from analysis_utils.latency import records, units

SINCE_1970 = 1e9
"""A later start, in seconds, is on the calendar, so it can be set beside those of other files."""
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
        if parts and parts <= records.STARTS | records.ENDS | records.MOMENTS | records.OF_A_CLOCK:
            readings, is_in_seconds = _readings(raw[name], bool(parts - records.OF_A_CLOCK))
            # One date for each run says nothing about the order within it.
            ticks = readings.nunique() >= max(2, min(_FEWEST_TICKS, len(raw) / 2))
            if ticks and readings.notna().mean() > 0.5:
                is_of_the_end = bool(parts & records.ENDS)
                found.append(Clock(name, readings.ffill().bfill(), is_in_seconds, is_of_the_end))
    return min(found, key=lambda own: (not own.is_in_seconds, own.is_of_the_end), default=None)


def _readings(column: pd.Series, is_named_a_clock: bool) -> tuple[pd.Series, bool]:
    values, unit = units.readings(column)
    is_of_dates = pd.to_numeric(column.head(100), errors="coerce").isna().all()
    if is_of_dates or column.dtype.kind in "Mm":
        return values, True
    is_on_the_calendar = len(f"{values.median():.0f}") in units.CLOCKS
    if records.durations(column.to_frame()) or not (is_named_a_clock or is_on_the_calendar):
        return values * np.nan, False
    unit = unit or ("s" if column.name == "offset" else None)  # hey's
    return values * SECONDS_PER[unit or "s"], bool(unit)


def counter(raw: pd.DataFrame) -> str | None:
    """A column that numbers the requests."""
    named = (name for name in raw if key(name) in _COUNTERS and raw[name].dtype.kind in "iuf")
    return next((name for name in named if raw[name].nunique() > len(raw) / 2), None)


def copies(raw: pd.DataFrame, seconds: pd.Series, when: Clock | None) -> pd.Series:
    """The rows that repeat an earlier one, where an id or a clock shows that it is one request."""
    names = [name for name in raw if key(name) in _COUNTERS or (when and name == when.name)]
    # With few distinct times, two requests of one second may well look the same.
    is_possible = _FEWEST_TICKS <= seconds.nunique() < len(seconds)
    for name in names if is_possible else []:
        marks = raw[name].astype(str) if raw[name].dtype.kind == "O" else raw[name]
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
