"""The units of times and clocks, and one guess for all the times that are set side by side."""

import re
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from analysis_utils.files.tables import SECONDS_PER, words

CLOCKS = {10: "s", 13: "ms", 16: "us", 19: "ns"}
"""The unit of a time since 1970, by its digits."""
TAKEN_FOR_SECONDS = "No unit is stated, so the times were taken for seconds, and not for ms."
_UNITS = ("s", "ms", "us", "ns")
_IMPLAUSIBLE = 100
"""Where a guess leaves two medians this factor apart, it is likelier that their units differ."""


def taken_for(unit: str) -> str:
    """The guess, for a report's first line."""
    if unit == "s":
        return TAKEN_FOR_SECONDS
    return f"No unit is stated, so the times were taken for {unit}, by their size."


def stated(name: str) -> str | None:
    *rest, last = words(name) or [""]
    is_rate = bool(re.search(r"/ ?\w+\W*$", name))
    return last if last in SECONDS_PER and (rest or len(last) > 1) and not is_rate else None


def guess(values: pd.Series) -> str:
    """From the size of a typical request, taken to last between 0.1 and 100 seconds."""
    typical = values.median()
    if typical < 100:
        return "ms" if (values.dropna() % 1 == 0).all() and typical >= 5 else "s"
    return "ms" if typical < 1e5 else "us" if typical < 1e7 else "ns"


class Typical(NamedTuple):
    """The median request of a file or a run, as it was read on its own."""

    seconds: float
    guessed: str | None
    """Its unit, unless that was stated."""


class Agreement(NamedTuple):
    unit: str | None
    """For all that state none."""
    is_doubtful: bool


def agree(each: Sequence[Typical]) -> Agreement:
    """On their own, 80.5 is guessed to be seconds and 130.5 to be ms. Together, both are ms."""
    guessed = [own for own in each if own.guessed]
    if not guessed:
        return Agreement(None, False)
    unit = min((str(own.guessed) for own in guessed), key=SECONDS_PER.__getitem__)
    numbers = np.array([own.seconds / SECONDS_PER[str(own.guessed)] for own in guessed])
    known = [own.seconds for own in each if not own.guessed]
    if known:
        ratio = stats.gmean(numbers) / stats.gmean(known)
        distance = {own: abs(np.log(ratio * SECONDS_PER[own])) for own in (*_UNITS, unit)}
        if distance[unit] > np.log(_IMPLAUSIBLE):
            return Agreement(min(_UNITS, key=distance.__getitem__), True)
    return Agreement(unit, bool(numbers.max() > _IMPLAUSIBLE * numbers.min()))


def of_dates(texts: pd.Series) -> pd.Series:
    """Dates or times of day, as seconds."""
    if texts.head(100).str.fullmatch(r"\d+:\d\d:\d\d(?:\.\d+)?").any():
        return pd.to_timedelta(texts, errors="coerce").dt.total_seconds()
    dates = pd.to_datetime(texts, errors="coerce", utc=True, format="ISO8601")
    if dates.isna().all() and texts.head(100).str.contains(r"\d:\d\d").any():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that the format had to be guessed
            dates = pd.to_datetime(texts, errors="coerce", utc=True)
    return (dates - pd.Timestamp(0, tz="UTC")).dt.total_seconds()


def readings(column: pd.Series) -> tuple[pd.Series, str | None]:
    """A clock's readings as numbers, and their unit if their form, size or name tells it."""
    if column.dtype.kind in "Mm" or pd.to_numeric(column.head(100), errors="coerce").isna().all():
        return of_dates(column.astype(str)), "s"
    values = pd.to_numeric(column, errors="coerce").astype(float)
    values = values.where(np.isfinite(values))
    return values, CLOCKS.get(len(f"{values.median():.0f}")) or stated(str(column.name))
