"""The shapes at which a loss would not have shown, so that finding none there says nothing."""

import numpy as np
import pandas as pd
from scipy.spatial import KDTree

from analysis_utils.gemm import settings
from analysis_utils.gemm.model.fitting import Fit
from analysis_utils.gemm.shapes import DIMENSIONS, LINEAR, SIZES, elements, flops, vector_length

ALONE, MISALIGNED, ROUNDED, SLOW = "alone", "misaligned", "rounded", "slow"
STEEP = "steep"
_ROUND_OFF = 1.01  # 8,191 is twice 4,095


def find(fit: Fit, has_dip: np.ndarray, has_a_cause: np.ndarray) -> pd.Series:
    """For each shape, why it could not be judged; empty if it could.

    A dip was judged, unless misalignment may be the cause that it lacks.
    """
    reasons = {
        MISALIGNED: lacks_an_aligned_match(fit),
        ALONE: _lacks_neighbours(fit),
        ROUNDED: 1.5 * fit.shapes.rounding.to_numpy() > settings.HIDDEN_LOSS,
        SLOW: _slow_for_their_size(fit, has_dip),
        STEEP: _lag_on_a_rise(fit),
    }
    found = np.select(list(reasons.values()), list(reasons), "")
    return pd.Series(found, fit.shapes.index).mask(
        has_a_cause | (has_dip & (found != MISALIGNED)), ""
    )


def are_large(shapes: pd.DataFrame) -> pd.Series:
    """Whether a shape should come near the full speed of any GPU."""
    is_dense = flops(shapes) / elements(shapes) > 2 * settings.USUAL_BALANCE
    return is_dense & (shapes.seconds > 2 * settings.LONG_LAUNCH)


def _slow_for_their_size(fit: Fit, has_dip: np.ndarray) -> np.ndarray:
    """Large shapes that are far slower than others, though not than their own neighbours.

    A sweep's first shape has no smaller one to fall short of, and a whole sweep can be slow.
    """
    shapes = fit.shapes
    seconds = shapes.seconds / np.exp(shapes.padding + shapes.misalignment)
    is_fit = (shapes.along != "") & ~has_dip
    # A long launch makes throughput rise slowly. The line through a sweep's other shapes shows it.
    points = pd.DataFrame({"work": flops(shapes), "seconds": seconds})
    later = points.where(is_fit & shapes.sweep.duplicated()).groupby(shapes.sweep)
    first, last = later.transform("first"), later.transform("last")
    slope = (last.seconds - first.seconds) / (last.work - first.work)
    is_wide = last.work > settings.REACH * first.work
    launch = (first.seconds - slope * first.work).where(is_wide, 0).clip(lower=0)
    speed = (points.work / (seconds - launch)).where(
        is_fit & are_large(shapes) & (seconds > launch)
    )
    # Only measured speeds set the standard, since a launch that is too long would inflate it.
    measured = shapes.tflops.where(is_fit & are_large(shapes)).groupby(shapes.series)
    usual = 1e12 * measured.transform("quantile", 0.75)
    is_slow = speed < (1 - settings.HIDDEN_LOSS) * usual
    # Among dips the usual speed is unsure, so there it takes a whole sweep to stand out.
    is_among_dips = pd.Series(has_dip).groupby(shapes.series).transform("any")
    is_throughout = (is_slow | ~are_large(shapes)).groupby(shapes.sweep).transform("all")
    return (is_slow & (is_throughout | ~is_among_dips)).to_numpy()


def possible_loss(shapes: pd.DataFrame) -> pd.Series:
    """The most that a shape can have lost, by its neighbours. On a steep rise, that is much.

    At best it takes the time of the smaller one, or has the throughput of the larger one. The last
    of a sweep at best continues the line through the two before it.
    """
    work = flops(shapes)
    at_next_speed = work * (shapes.seconds / work).groupby(shapes.sweep).shift(-1)
    best = at_next_speed.fillna(_on_the_line(shapes.sweep, work, shapes.seconds, (2, 1)))
    best = np.maximum(best, shapes.seconds.groupby(shapes.sweep).shift())
    return (1 - best / shapes.seconds).where(shapes.along != "")


def _on_the_line(
    sweep: pd.Series, work: pd.Series, time: pd.Series, back: tuple[int, int]
) -> pd.Series:
    """Each shape's time, were it linear in the work through the two shapes so many places back."""
    points = pd.DataFrame({"work": work, "time": time})
    a, b = (points.groupby(sweep).shift(places) for places in back)
    return a.time + (b.time - a.time) * (work - a.work) / (b.work - a.work)


def _lag_on_a_rise(fit: Fit) -> np.ndarray:
    """Shapes that may have lost much, and yet have more throughput than the smaller neighbour.

    On log scales, a healthy time lies on or below the line between its neighbours.
    """
    work, time = np.log(flops(fit.shapes)), np.log(fit.shapes.seconds)
    lag = time - _on_the_line(fit.shapes.sweep, work, time, (1, -1))
    lags = lag > fit.noise.threshold(settings.DIP_SIGMAS)
    return (lags & (possible_loss(fit.shapes) > settings.HIDDEN_LOSS)).to_numpy()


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
    """Whether a shape is misaligned, and neither a regression nor an aligned shape shows the cost.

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
        is_open |= (is_below & ~(lowest <= shapes[f"align_{name}"])).to_numpy()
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
