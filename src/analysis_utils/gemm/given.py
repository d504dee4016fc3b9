"""The user's own columns, and which of them could be a condition of the run.

A *condition* is something about a measurement that is not its shape: the clock, the temperature,
the node or the date. A speed-up or a spread is none, since it is computed from the time.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy import linalg, optimize
from statsmodels.regression.linear_model import OLS

from analysis_utils import wording
from analysis_utils.errors import InputError
from analysis_utils.files.tables import key, words
from analysis_utils.gemm import settings
from analysis_utils.gemm.read import timings
from analysis_utils.gemm.read.condition_names import Sort, has_word, sort_of
from analysis_utils.gemm.shapes import (
    DIMENSIONS,
    FITTED_COLUMNS,
    HELD,
    MEASURE_COLUMNS,
    SIZES,
    Floats,
    elements,
    flops,
    own_columns,
)

BEYOND_THE_SHAPE = ("place", "date")
"""No shape can change these, as it can the clock."""

COMPUTED = "seems to be computed from the time"
OF_THE_SIZE = "only follows the sizes"
RESULT = "may be a result of the call"
REMARK = "may be a remark on the time"
CONSTANT = "never changes"
OF_THE_SHAPE = "says no more than the alignment does"
UNIQUE = "has too many different values"

# A formula would take a column called np or C for the function of that name.
_TAKEN = {*FITTED_COLUMNS, "log_tflops", "log_work", "block", "weight", "residual"}
_TAKEN |= {"np", "C", "I", "Q", HELD}
_TAKEN_STEMS = re.compile(rf"{HELD}_|align_|pad_[mnk]_\d")

# Each is matched against the single words of a name.
_OF_THE_TIME = re.compile(
    r"speedups?|slowdown|efficiency|eff|mfu|hfu|[ptgm]?flops?|tops|bandwidth|bw|[tgm]i?bp?s"
    r"|energy|joules?|cycles|throughput|tput|perf"
)
_OF_A_TIMING = re.compile(
    r"[mun]?s|sec|seconds|time|latency|std\w*|sd|var|variance|cv|iqr|ci|spread|[pq]\d+|min|max"
    r"|mean|avg|median|n?iters|iterations|reps|ratio|rel|relative|pct|percent|peak|sol|score"
    r"|slow(er)?|fast(er)?|dip|outlier|best|winner|loss|residual|gain|delta|gb|tb|verdict"
)
_OF_THE_CALL = re.compile(
    r"util\w*|occupancy|active|hits?|miss|misses|regs|registers|smem|stalls?|ipc|bytes|[gm]i?b"
    r"|err|error|diff|mse|[ar]?tol|passed|correct|intensity"
)
_A_REMARK = re.compile(r"notes?|comments?|remarks?|slow(er)?|dip|outlier|weird|odd|check|rerun")
_OF_THE_TILES = re.compile("waves?|tiles?|pad|padding")
_DEGREES = re.compile("temp|temperature|celsius")
_A_LIMIT = re.compile("limit|cap")
_MOST_LEVELS = 64
_FEW_NUMBERS = 8
_MOST_CHECKED = 2000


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
        if 1 < days.nunique() <= _most_levels(len(cells)):
            return Column(name, days.astype(str), "date", True, "")
        hours = (dates - dates.min()).dt.total_seconds() / 3600
        return Column(name, hours, "date", False, "" if hours.nunique() > 1 else CONSTANT)
    if pd.api.types.is_numeric_dtype(cells) and not pd.api.types.is_bool_dtype(cells):
        values = cells.astype(float).where(np.isfinite)
        if sort == "clock" and "throttl" not in key(name):  # 0 stands for no reading
            values = values.where(values > 0)
        most = (
            _most_levels(len(values))
            if sort in BEYOND_THE_SHAPE
            else min(_FEW_NUMBERS, len(values) // 6)
        )
        has_levels = values.nunique() <= max(most, 2) and sort != "clock"
    else:
        values, has_levels = cells.astype(str).where(cells.notna(), "").str.strip(), True
    return Column(name, values, sort, has_levels, _why_not(name, values, sort, rows))


def _most_levels(rows: int) -> int:
    return max(2, min(_MOST_LEVELS, rows // 3))


def _dates(cells: pd.Series) -> pd.Series | None:
    if pd.api.types.is_datetime64_any_dtype(cells):
        return cells
    texts = cells.astype(str).where(cells.notna(), "")
    is_a_date = texts.str.match(r"\d{4}[-/]\d\d[-/]\d\d") | (texts == "")
    if pd.api.types.is_numeric_dtype(cells) or not is_a_date.all():
        return None
    dates = pd.to_datetime(texts.str.replace("/", "-"), format="ISO8601", errors="coerce", utc=True)
    return dates if dates.notna().any() else None


def _why_not(name: str, values: pd.Series, sort: Sort, rows: pd.DataFrame) -> str:
    is_numeric = pd.api.types.is_float_dtype(values)
    if values.nunique() < 2:
        return CONSTANT
    if not is_numeric and values.nunique() > _most_levels(len(values)):
        return UNIQUE
    if has_word(_OF_THE_TIME, name) and not has_word(_OF_THE_TILES, name):
        return COMPUTED
    series = rows.series[values.notna()].mode()[0]
    own = rows[(rows.series == series) & values.notna()].head(_MOST_CHECKED)
    scale = values[own.index] if is_numeric else _by_speed(values[own.index], own)
    if not sort and (has_word(_OF_THE_TILES, name) or _follows_a_size(values[own.index], own)):
        return OF_THE_SIZE
    if not sort and _is_a_formula(scale, own):
        return COMPUTED
    if not sort and _follows_the_classes(values, rows):
        return OF_THE_SHAPE
    if not sort and not is_numeric and has_word(_A_REMARK, " ".join([name, *values.unique()])):
        return REMARK
    is_a_timing = timings.parse(name) or "wall" in key(name) or "per" in words(name)
    if is_a_timing or (not sort and has_word(_OF_A_TIMING, name)):
        return COMPUTED if _closeness(scale, own) >= settings.LIKE_THE_TIME else RESULT
    return RESULT if has_word(_OF_THE_CALL, name) and "throttl" not in key(name) else ""


def _follows_a_size(values: pd.Series, rows: pd.DataFrame) -> bool:
    """As "small" and "large" do, or the weights' bytes: each value holds one range of a size."""
    if len(values) < settings.FEWEST_FOR_A_FORMULA:
        return False
    is_numeric, counts = pd.api.types.is_float_dtype(values), values.value_counts()
    if len(counts) <= _FEW_NUMBERS and counts.min() < settings.PLATEAU:  # a few slow rows
        return False
    for size in (*(rows[name] for name in SIZES), rows.n * rows.k):
        if values.groupby(size).nunique().max() > 1:
            continue
        along = values.groupby(size).first()
        if is_numeric and (along.is_monotonic_increasing or along.is_monotonic_decreasing):
            return True
        if not is_numeric and (along != along.shift()).sum() == len(counts):
            return True
    return False


def _follows_the_classes(values: pd.Series, rows: pd.DataFrame) -> bool:
    """As a flag for multiples of 8 does."""
    classes = values.groupby([rows[f"align_{name}"] for name in DIMENSIONS])
    return bool(classes.nunique().max() == 1 and len(values) >= 3 * classes.ngroups)


def _by_speed(texts: pd.Series, rows: pd.DataFrame) -> pd.Series:
    """Labels as numbers, in the order of their typical throughput."""
    speed = (flops(rows) / rows.seconds).groupby(texts).median()
    return texts.map(speed.rank(method="first")).astype(float)


def _closeness(values: pd.Series, rows: pd.DataFrame) -> float:
    """The rank correlation with the time or with the throughput, whichever is stronger."""
    ranks = pd.DataFrame({"own": values, "time": rows.seconds, "rate": flops(rows) / rows.seconds})
    return float(ranks.corr("spearman").own.drop("own").abs().max())


def _is_a_formula(values: pd.Series, rows: pd.DataFrame) -> bool:
    """Whether the values follow the time too closely to have been measured apart from it.

    A clock also follows the time, but only to within the timer's noise.
    """
    if values.nunique() < 2 or len(values) < settings.FEWEST_FOR_A_FORMULA:
        return False
    seconds, tflops = rows.seconds.to_numpy(), (flops(rows) / rows.seconds / 1e12).to_numpy()
    if any(_is_ordered_by(values.to_numpy(), timing) for timing in (seconds, tflops)):
        return True
    return bool((values > 0).all()) and _is_a_product(values.to_numpy(), rows)


def _is_ordered_by(values: Floats, timing: Floats) -> bool:
    """As a share of the peak is by the throughput, or a flag for "slower than 100 TFLOP/s"."""
    order = np.argsort(timing, kind="stable")
    ranks = pd.Series(values[order]).rank().to_numpy()
    fits = (optimize.isotonic_regression(ranks, increasing=up).x for up in (True, False))
    if min(np.var(ranks - fitted) for fitted in fits) > settings.OUT_OF_ORDER * np.var(ranks):
        return False
    if len(np.unique(values)) > max(_FEW_NUMBERS, len(values) / 2):
        return True
    # A slow node also sorts the rows into slow and fast, but it leaves a gap between the two.
    gaps = np.diff(np.log(timing[order]))[np.diff(ranks) != 0]
    return bool(gaps.max() < settings.MATERIAL)


def _is_a_product(values: Floats, rows: pd.DataFrame) -> bool:
    """Whether the sizes and the time give the values up to rounding, as they do a bandwidth."""
    sizes = np.log(rows[SIZES].assign(elements=elements(rows)).to_numpy(float))
    of_sizes = np.column_stack([np.ones(len(rows)), sizes[:, np.ptp(sizes, axis=0) > 0]])
    basis = linalg.orth(of_sizes, 1e-8)
    if len(rows) - basis.shape[1] < settings.SPARE_ROWS - 1:
        return False
    left = pd.DataFrame({"own": np.log(values), "time": np.log(rows.seconds.to_numpy())})
    left -= basis @ (basis.T @ left.to_numpy())
    fit = OLS(left.own, left.time).fit()
    power = abs(fit.params.iloc[0])
    rounding = max(map(_rounding, (values, rows.seconds, flops(rows) / rows.seconds / 1e12)))
    is_exact = fit.resid.std() < max(rounding, settings.EXACT) and fit.rsquared > 0.9
    return bool(is_exact and abs(power - 1) < 0.05)


def _rounding(values: Floats) -> float:
    """The typical relative error from printing these values with few digits."""
    values = np.asarray(values, float)
    steps = 10.0 ** np.arange(0, -10, -1)
    on_it = (s for s in steps if np.allclose(values / s, np.round(values / s), rtol=0, atol=1e-3))
    return float(np.sqrt(np.mean((next(on_it, 0) / 2 / values) ** 2)))
