"""Why a column of the user's is no condition of the run, by its name or by its values."""

import re

import numpy as np
import pandas as pd
from scipy import linalg, optimize
from statsmodels.regression.linear_model import OLS

from analysis_utils.files.tables import key, words
from analysis_utils.gemm import settings
from analysis_utils.gemm.read import timings
from analysis_utils.gemm.read.condition_names import Sort, has_word
from analysis_utils.gemm.shapes import (
    DIMENSIONS,
    SIZES,
    Floats,
    elements,
    flops,
)

COMPUTED = "seems to be computed from the time"
OF_THE_SIZE = "only follows the sizes"
RESULT = "may be a result of the call"
REMARK = "may be a remark on the time"
CONSTANT = "never changes"
OF_THE_SHAPE = "says no more than the alignment does"
UNIQUE = "has too many different values"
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
_MOST_LEVELS = 64
FEW_NUMBERS = 8
_MOST_CHECKED = 2000


def most_levels(rows: int) -> int:
    return max(2, min(_MOST_LEVELS, rows // 3))


def reason(name: str, values: pd.Series, sort: Sort, rows: pd.DataFrame) -> str:
    is_numeric = pd.api.types.is_float_dtype(values)
    if values.nunique() < 2:
        return CONSTANT
    if not is_numeric and values.nunique() > most_levels(len(values)):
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
    if len(counts) <= FEW_NUMBERS and counts.min() < settings.PLATEAU:  # a few slow rows
        return False
    if is_numeric and len(counts) <= FEW_NUMBERS and set(counts.index) != {0, 1}:
        return False  # perhaps a reading that changed once or twice during the run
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
    if len(np.unique(values)) > max(FEW_NUMBERS, len(values) / 2):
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
    steps = [step for step in 10.0 ** np.arange(0, -10, -1) if step <= values.min()]
    on_it = (s for s in steps if np.allclose(values / s, np.round(values / s), rtol=0, atol=1e-3))
    return float(np.sqrt(np.mean((next(on_it, 0) / 2 / values) ** 2)))
