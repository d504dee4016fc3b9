"""The shapes at which a loss would not have shown, so that finding none there says nothing."""

import numpy as np
import pandas as pd
from scipy.spatial import KDTree

from analysis_utils.gemm import settings
from analysis_utils.gemm.model.fitting import Fit
from analysis_utils.gemm.shapes import DIMENSIONS, LINEAR, SIZES, vector_length

ALONE, MISALIGNED, ROUNDED = "alone", "misaligned", "rounded"
_ROUND_OFF = 1.01  # 8,191 is twice 4,095


def find(fit: Fit, has_dip: np.ndarray) -> pd.Series:
    """For each shape, why it could not be judged; empty if it could. A dip was judged."""
    reasons = {
        MISALIGNED: lacks_an_aligned_match(fit),
        ALONE: _lacks_neighbours(fit),
        ROUNDED: 1.5 * fit.shapes.rounding.to_numpy() > settings.HIDDEN_LOSS,
    }
    found = np.select(list(reasons.values()), list(reasons), "")
    return pd.Series(found, fit.shapes.index).mask(has_dip, "")


def _lacks_neighbours(fit: Fit) -> np.ndarray:
    shapes, reach = fit.shapes, np.log(_ROUND_OFF * settings.REACH)
    along = np.log(shapes["size"]).groupby(shapes.sweep)
    is_swept = shapes.along != ""
    is_compared = is_swept & (np.fmin(along.diff(), -along.diff(-1)) <= reach)
    # Scattered shapes are compared through the cost model, if a family has enough of them.
    for _, family in shapes[~is_swept].groupby(["sweep", "family"]):
        if len(family) >= settings.MANY_SHAPES:
            is_compared[family.index] = _distance(family, family, nth=2) <= reach
    # Beside those, a lone shape is accounted for if it is as fast, or too small to be.
    usual = shapes.tflops.where(is_compared).groupby(shapes.series).transform("median")
    is_as_fast = np.log(usual / shapes.tflops) < fit.noise.threshold(0)
    is_small = usual.notna() & (shapes.bound != "compute")
    return ~(is_compared | is_as_fast | is_small).to_numpy()


def lacks_an_aligned_match(fit: Fit) -> np.ndarray:
    """Whether a shape is misaligned, with no regression and no aligned shape to show the cost.

    A sweep of m at k = 4,095 is perfectly smooth, and may be several times too slow throughout.
    """
    shapes, effects = fit.shapes, fit.alignment.effects
    enough = shapes.dtype.map({name: vector_length(name) for name in shapes.dtype.unique()})
    layout = shapes.contiguous.replace("", LINEAR)
    is_misaligned, is_open = np.zeros((2, len(shapes)), bool)
    for name in DIMENSIONS:
        is_below = layout.str.contains(name) & (shapes[name] > 1) & (shapes[name] % enough > 0)
        of_size = effects.loc[[name in names for names in effects.dimensions]]
        lowest = shapes.series.map(of_size.groupby("series").alignment.min()).astype(float)
        is_misaligned |= is_below.to_numpy()
        is_open |= (is_below & ~(lowest < enough)).to_numpy()
    aligned = shapes[~is_misaligned]
    for series, open_ones in shapes[is_open].groupby("series"):
        if len(matches := aligned[aligned.series == series]):
            is_open[open_ones.index] = _distance(open_ones, matches) > np.log1p(settings.COMPARABLE)
    return is_open


def steps_show_n(fit: Fit) -> bool:
    """Whether the size that was read as n has the steps of n: waves, or tiles of 128.

    Were it really k, it would step just as much at the multiples of 32 between those.
    """
    steps = fit.steps[fit.steps.cause.isin(["tile", "wave"])]
    moving = steps.sweep.map(fit.shapes.groupby("sweep").moving.first())
    is_wide = (steps.cause == "wave") | (steps.before % 128 == 0)
    like_n = (moving == "n") & is_wide
    like_k = ((moving == "n") & ~is_wide & (steps.before % 32 == 0)) | ((moving == "k") & is_wide)
    return bool(like_n.sum() > like_k.sum())


def _distance(shapes: pd.DataFrame, others: pd.DataFrame, nth: int = 1) -> np.ndarray:
    """To the nth nearest of the others: the log of the largest factor by which a size differs."""
    mine, theirs = (np.log(table[SIZES].to_numpy(float)) for table in (shapes, others))
    return KDTree(theirs).query(mine, [nth], p=np.inf)[0][:, 0]
