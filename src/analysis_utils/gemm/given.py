"""The user's own columns, and which of them could be a condition of the run.

A *condition* is something about a measurement that is not its shape: the clock, the temperature,
the node or the date. A speed-up or a spread is none, since it is computed from the time.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from analysis_utils import wording
from analysis_utils.errors import InputError
from analysis_utils.files.tables import key, words
from analysis_utils.gemm import settings
from analysis_utils.gemm.no_conditions import (
    COMPUTED,
    CONSTANT,
    FEW_NUMBERS,
    OF_THE_SHAPE,
    UNIQUE,
    most_levels,
    reason,
)
from analysis_utils.gemm.read.condition_names import Sort, has_word, sort_of
from analysis_utils.gemm.shapes import (
    FITTED_COLUMNS,
    HELD,
    MEASURE_COLUMNS,
    own_columns,
)

BEYOND_THE_SHAPE = ("place", "date")
"""No shape can change these, as it can the clock."""


# A formula would take a column called np or C for the function of that name.
_TAKEN = {*FITTED_COLUMNS, "log_tflops", "log_work", "block", "weight", "residual"}
_TAKEN |= {"np", "C", "I", "Q", HELD}
_TAKEN_STEMS = re.compile(rf"{HELD}_|align_|pad_[mnk]_\d")

_DEGREES = re.compile("temp|temperature|celsius")
_A_LIMIT = re.compile("limit|cap")


@dataclass(frozen=True, eq=False)
class Column:
    name: str
    values: pd.Series
    """By row: numbers, with NaN for an empty cell, or text."""
    sort: Sort
    """What its name says that it is."""
    has_levels: bool
    """Whether each value is a group of its own, and no point on a scale."""
    why_not: str
    """Why it is not tried as a condition; empty if it is."""
    parts: tuple[str, ...] = ()
    """In a wide table, the columns of the implementations that it was joined from."""

    @property
    def is_numeric(self) -> bool:
        return pd.api.types.is_float_dtype(self.values)

    @property
    def slower_when(self) -> int:
        """1 if only higher values can slow a call, -1 if only lower ones can, and else 0."""
        if not self.is_numeric or self.sort not in ("clock", "heat"):
            return 0
        if "throttl" in key(self.name):  # flags and bit masks
            return 0
        return -1 if self.sort == "clock" or has_word(_A_LIMIT, self.name) else 1

    @property
    def is_a_clock(self) -> bool:
        return self.sort == "clock" and bool(self.slower_when)

    def most_lost(self, values: pd.Series) -> float:
        """The most log time by which rows with these values can differ for this column's sake."""
        if self.is_a_clock:
            return settings.MOST_PER_CLOCK * float(np.log(values.max() / values.min()))
        is_cool = self.is_numeric and values.max() < settings.HOT
        return settings.MOST_WHEN_COOL if is_cool and has_word(_DEGREES, self.name) else np.inf


def for_formulas(table: pd.DataFrame) -> pd.DataFrame:
    """The user's columns on a fresh index. A name that the regression needs gets a prefix."""
    given = _own(table)
    is_taken = [name in _TAKEN or bool(_TAKEN_STEMS.match(name)) for name in given]
    given.columns = given.columns.where(~np.array(is_taken, bool), "given_" + given.columns)
    return given.loc[:, ~given.columns.duplicated()]


def _own(table: pd.DataFrame) -> pd.DataFrame:
    names = dict.fromkeys([*filter(table.__contains__, MEASURE_COLUMNS), *own_columns(table)])
    own = table[list(names)].reset_index(drop=True).rename(columns=str)
    return own.loc[:, ~own.columns.duplicated()]


def _of_each_implementation(own: pd.DataFrame, rows: pd.DataFrame) -> dict[str, dict[str, str]]:
    """Such as sm_clock, for cublas_sm_clock and ours_sm_clock: by implementation, its column."""
    found: dict[str, dict[str, str]] = {}
    for maker in filter(None, rows.implementation.unique()):
        for name in own:
            rest = [word for word in words(name) if word not in words(maker)]
            if rest and set(words(maker)) <= set(words(name)) and sort_of(name):
                found.setdefault("_".join(rest), {})[maker] = name
    return {name: parts for name, parts in found.items() if len(parts) > 1 and name not in own}


def columns(table: pd.DataFrame, rows: pd.DataFrame) -> list[Column]:
    """Each of the user's columns. `rows` are the table's `measurements`."""
    own, joined = _own(table), []
    for name, parts in _of_each_implementation(own, rows).items():
        cells = pd.concat(own[part][rows.implementation == maker] for maker, part in parts.items())
        column = _column(name, cells.reindex(own.index), rows)
        joined.append(replace(column, parts=tuple(parts.values())))
    taken = {part for column in joined for part in column.parts}
    return [_column(name, own[name], rows) for name in own if name not in taken] + joined


def named(controls: object, found: Sequence[Column]) -> list[Column]:
    """The columns that the user asked to hold fixed: a list of names, or text with commas."""
    by_name = {key(c.name.removeprefix("given_")): c for c in found} | {c.name: c for c in found}
    by_name |= {part: column for column in found for part in column.parts}
    if isinstance(controls, str) and controls not in by_name:
        asked = [name.strip() for name in controls.split(",") if name.strip()]
    elif isinstance(controls, Iterable) and not isinstance(controls, str):
        asked = list(map(str, controls))
    else:
        asked = [] if controls is None else [str(controls)]
    chosen = []
    for name in asked:
        if not (column := by_name.get(name) or by_name.get(key(name))):
            others = wording.listing((column.name for column in found), limit=20) or "none"
            raise InputError(
                f"controls names {wording.shorten(name)}, which is none of the table's further "
                f"columns: it has {others}. The sizes, the operation, the data type, the layout "
                "and the device are always held fixed."
            )
        if column.why_not in (COMPUTED, OF_THE_SHAPE, UNIQUE):
            raise InputError(
                f"The column {column.name} {column.why_not}, so holding it fixed would hide every "
                "effect. Leave it out of controls."
            )
        chosen.append(column)
    return list(dict.fromkeys(chosen))


def _column(name: str, cells: pd.Series, rows: pd.DataFrame) -> Column:
    sort = sort_of(name)
    if (dates := _dates(cells)) is not None:
        days = dates.dt.strftime("%Y-%m-%d").fillna("")
        if 1 < days.nunique() <= most_levels(len(cells)):
            return Column(name, days.astype(str), "date", True, "")
        hours = (dates - dates.min()).dt.total_seconds() / 3600
        return Column(name, hours, "date", False, "" if hours.nunique() > 1 else CONSTANT)
    if pd.api.types.is_numeric_dtype(cells) and not pd.api.types.is_bool_dtype(cells):
        values = cells.astype(float).where(np.isfinite)
        if sort == "clock" and "throttl" not in key(name):  # 0 stands for no reading
            values = values.where(values > 0)
        most = (
            most_levels(len(values))
            if sort in BEYOND_THE_SHAPE
            else min(FEW_NUMBERS, len(values) // 6)
        )
        has_levels = values.nunique() <= max(most, 2) and sort != "clock"
    else:
        values, has_levels = cells.astype(str).where(cells.notna(), "").str.strip(), True
    return Column(name, values, sort, has_levels, reason(name, values, sort, rows))


def _dates(cells: pd.Series) -> pd.Series | None:
    if pd.api.types.is_datetime64_any_dtype(cells):
        return cells
    texts = cells.astype(str).where(cells.notna(), "")
    is_a_date = texts.str.match(r"\d{4}[-/]\d\d[-/]\d\d") | (texts == "")
    if pd.api.types.is_numeric_dtype(cells) or not is_a_date.all():
        return None
    dates = pd.to_datetime(texts.str.replace("/", "-"), format="ISO8601", errors="coerce", utc=True)
    return dates if dates.notna().any() else None
