"""What each shape should have reached, judged by the well-aligned shapes around it.

This goes by the timings with the known causes taken out, and not by the model's misfit. So a loss
that has no cause is always one that can be seen in the data, and a rising curve has none.
"""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import ndimage
from scipy.spatial import KDTree

from analysis_utils.gemm import settings
from analysis_utils.gemm.model import proofs
from analysis_utils.gemm.model.cost import CostModel
from analysis_utils.gemm.model.proofs import Noise
from analysis_utils.gemm.shapes import DIMENSIONS, SIZES, Columns, Floats, flops, take
from analysis_utils.stats import running_median


@dataclass(frozen=True)
class Switch:
    position: int
    """The step lies between this shape of the reference curve and the next."""
    jump: float
    """The change in log time; positive if the larger sizes are slower."""
    is_named: bool


def find_switches(reference: Columns, threshold: float) -> list[Switch]:
    """The switches along one sweep's well-aligned shapes."""
    residual, names = reference["clean"] - reference["ideal"], reference["kernel"]
    slowness = np.log(reference["seconds"]) - reference["work"]
    measured, padding = np.diff(slowness), np.diff(reference["padding"])
    is_named = (names[:-1] != "") & (names[1:] != "")
    # Where a tile or a wave begins, the step is theirs, even if it is higher than predicted.
    is_step = np.abs(np.diff(running_median(residual))) > threshold / 2
    is_step &= (measured < 0) | (padding < settings.SHOWN_SHARE * measured)

    steps, side = [], settings.PLATEAU
    for i in np.flatnonzero(np.where(is_named, names[:-1] != names[1:], is_step)).tolist():
        left, right = np.arange(max(i + 1 - side, 0), i + 1), np.arange(i + 1, len(names))[:side]
        if is_named[i]:
            left, right = left[names[left] == names[i]], right[names[right] == names[i + 1]]
        jump = float(np.median(residual[right]) - np.median(residual[left]))
        # A step in the residual alone is one that the model predicted and the GPU did not take.
        if abs(jump) < max(threshold, 2 * reference["rounding"][i]) or measured[i] / jump < 0.5:
            continue
        if is_named[i]:
            # With names one slow shape is enough, unless the alignment changes along with them.
            fast, penalty = left if jump > 0 else right, reference["penalty"]
            is_real = len(fast) >= side - 1 and bool({*penalty[left]} & {*penalty[right]})
        else:
            is_real = _is_clean(residual, i, jump)
        if is_real:
            steps.append(Switch(i, jump, bool(is_named[i])))
    return [
        step
        for step, following in zip(steps, [*steps[1:], None], strict=False)
        if step.is_named or step.jump < 0 or _lasts(step, following, slowness, reference["work"])
    ]


def _is_clean(residual: Floats, i: int, jump: float) -> bool:
    """Two tight plateaus, and no erratic stretch that happens to change sides here."""
    length, flat = settings.PLATEAU, settings.FLATNESS * abs(jump)
    left, right = residual[: i + 1][::-1][: 3 * length], residual[i + 1 :][: 3 * length]
    for side in (left, right):
        if len(side) < length - 1 or np.ptp(running_median(side)[:length]) > flat:
            return False
        if (np.abs(np.diff(side)) > flat).sum() > 2:  # one outlier makes two
            return False
    return bool(min(len(left), len(right)) >= length or max(np.ptp(left), np.ptp(right)) < flat / 2)


def _lasts(step: Switch, following: Switch | None, slowness: Floats, work: Floats) -> bool:
    """A tile or wave step fades as the work grows into it. Only a slower kernel stays slow."""
    start = step.position + 1
    end = following.position if following else len(work) - 1
    faded = np.searchsorted(work, work[start] + step.jump)
    if faded > end and following and following.jump < -step.jump / 2:
        return True  # the time falls again, which no padding can do
    end = min(int(faded), end)
    grown = work[end] - work[start]
    recovered = slowness[start] - slowness[end]
    return bool(grown >= step.jump / 2 and recovered < settings.FLATNESS * grown)


def slow_side(switch: Switch, reference: Columns) -> tuple[np.ndarray, Floats]:
    """The reference shapes that lose to a switch, and the log time that each loses.

    After a fall, that is the throughput that was reached before it. Before a rise, it is only the
    time by which a shape is slower than the larger one: a better kernel may not suit smaller sizes.
    """
    i, count = switch.position, len(reference["clean"])
    if switch.jump > 0:
        slowness = running_median(reference["clean"] - reference["work"])
        slow, lost = np.arange(i + 1, count), slowness[i + 1 :] - slowness[i]
    else:
        time = running_median(reference["clean"])
        slow, lost = np.arange(i, -1, -1), time[i::-1] - time[i + 1]
    if switch.is_named:  # which also holds for one or two shapes, that a median would remove
        is_same = (reference["kernel"][slow] == reference["kernel"][slow[0]]).cumprod() > 0
        lost[: settings.PLATEAU // 2] = abs(switch.jump)
        lost = np.where(is_same, lost, 0)
    length = (lost > settings.SHOWN_SHARE * abs(switch.jump)).cumprod().sum()
    most = (1 + settings.FLATNESS) * abs(switch.jump)
    return slow[:length], np.minimum(lost[:length], most)


_GRID = 512
_NEIGHBOURS = 7
_WINDOW = 9
_USED = ["along", "size", "seconds", "ideal", "padding", "misalignment", "variant", "penalty"]
_USED += ["kernel", "starts_tile", "rounding", "family", "series", *SIZES]


def trace(
    shapes: pd.DataFrame, usual: Noise, own: dict[str, Noise]
) -> tuple[pd.DataFrame, list[tuple[int, int]]]:
    """Per shape, `baseline`, `switch` and `stretch`; and the shapes around each switch.

    `own` has the noise of each series that differs from the `usual`.
    """
    # As arrays, since a grid has thousands of sweeps.
    every = {name: column.to_numpy() for name, column in shapes[_USED].items()}
    every["work"] = np.log(flops(shapes).to_numpy())
    every["clean"] = np.log(every["seconds"]) - every["padding"] - every["misalignment"]
    baseline, switch = np.zeros((2, len(shapes)))
    stretch, found = np.full(len(shapes), -1), []
    for rows in shapes.groupby("sweep").indices.values():
        sweep = take(every, rows)
        noise = own.get(sweep["series"][0], usual)
        if sweep["along"][0] == "":
            baseline[rows] = _among_neighbours(sweep, noise)
            continue
        chosen = np.flatnonzero(_reference(sweep))
        reference, lost = take(sweep, chosen), np.zeros(len(chosen))
        for step in find_switches(reference, noise.threshold(settings.SWITCH_SIGMAS)):
            slow, losses = slow_side(step, reference)
            if not len(slow):
                continue
            found.append((rows[chosen[step.position]], rows[chosen[step.position + 1]]))
            if not lost[slow[0]]:  # a trough has two edges, and is one stretch
                lost[slow] = losses
                inside = np.arange(chosen[slow.min()], chosen[slow.max()] + 1)
                stretch[rows[inside]] = len(found)
        losses = np.interp(sweep["size"], reference["size"], lost)
        switch[rows] = np.where(stretch[rows] >= 0, losses, 0)
        level = _along_a_sweep(reference, lost, noise)
        baseline[rows] = np.interp(sweep["size"], reference["size"], level)
    baseline = _at_any_batch(shapes, baseline, usual)
    return pd.DataFrame({"baseline": baseline, "switch": switch, "stretch": stretch}), found


def class_gaps(shapes: pd.DataFrame, noise: Noise) -> Floats:
    """Where a slower class loses far more than on average, as under a kernel for small sizes.

    That is what most of its nearby shapes lose, and the aligned shapes on either side do not.
    """
    seconds, gaps = shapes.seconds.to_numpy(), np.zeros(len(shapes))
    unpadded = np.log(seconds) - shapes.ideal - shapes.baseline - shapes.padding
    proven = proofs.excess(shapes, shapes.larger.to_numpy(), seconds, noise)
    lost = np.maximum(unpadded, proven - shapes.padding * (shapes.variant > 0)).clip(0)
    aligned = lost.where(shapes.penalty == 0).groupby(shapes.sweep)
    shared = np.fmax(aligned.ffill(), aligned.bfill()).to_numpy()
    slower = shapes[(shapes.penalty > 0) & (shapes.along != "")]
    for rows in slower.groupby(["sweep", "penalty"]).groups.values():
        if len(rows) >= _WINDOW:
            typical = ndimage.median_filter(lost[rows].to_numpy(), _WINDOW, mode="mirror")
            gaps[rows] = typical - shared[rows]
    beyond = np.maximum(shapes.misalignment + noise.threshold(0) / 2, noise.clear_gap)
    return np.where(gaps >= beyond, gaps, 0)


def _reference(sweep: Columns) -> np.ndarray:
    """The best-aligned classes, as few as make a curve. The typical shape is no baseline."""
    counts = sorted(Counter(zip(sweep["variant"], sweep["penalty"], strict=True)).items())
    chosen, before = [], 0
    for (variant, penalty), count in counts:
        if before < (2 * settings.SHORTEST_SWEEP if variant == counts[0][0][0] else 2):
            chosen.append(penalty)
        before += count
    is_chosen = np.isin(sweep["penalty"], chosen)
    whole_tiles = is_chosen & ~sweep["starts_tile"]
    return whole_tiles if whole_tiles.sum() >= 2 else is_chosen


def _along_a_sweep(reference: Columns, lost: Floats, noise: Noise) -> Floats:
    size, work, ideal = np.log(reference["size"]), reference["work"], reference["ideal"]
    slowness = reference["clean"] - lost - work
    # Throughput rises with size, so a slow first shape is no dip, and a slow last one is.
    ends = np.r_[slowness[:1], slowness[:1], slowness, slowness[::-1][1:3]]
    narrow = np.minimum(ndimage.median_filter(ends, 5), ndimage.grey_opening(ends, 3))
    # A shape that is faster than all around it may be a fluke, so it takes two.
    confirmed = np.maximum(slowness, ndimage.rank_filter(slowness, 1, 9, mode="nearest"))
    wide = _without_dips(size, confirmed, "nearest") + settings.CAUSE_SIGMAS * noise.judged
    attainable = np.minimum(narrow[2 : 2 + len(size)], wide) + work

    # Where the model expects a cause to cost more than it did, no shape was really that fast.
    reached = np.log(reference["seconds"]) - lost
    if not (reference["penalty"] == 0).any():
        reached -= reference["misalignment"]
    envelope = np.minimum(_without_dips(size, reached - ideal, "reflect") + ideal, reached)
    ceiling = (reached - work).min() + work
    is_credited = reference["padding"] + reference["misalignment"] > 0
    return np.max([attainable, np.where(is_credited, envelope, attainable), ceiling], 0) - ideal


def _without_dips(log_size: Floats, values: Floats, start: str) -> Floats:
    """Follows trends and lasting steps, and bridges any slow stretch narrower than the reach.

    `start` says what lies before the first size: more of the "nearest" value, or a "reflect"ion.
    """
    place = (log_size - log_size[0]) / max(np.ptp(log_size), 1e-9) * (_GRID - 1)
    cell, gridded = np.round(place).astype(int), np.interp(np.arange(_GRID), place, values)
    np.minimum.at(gridded, cell, values)
    half = int(min(np.log(settings.REACH) / 2 / max(np.ptp(log_size), 1e-9), 1) * _GRID)
    before = np.pad(gridded, (2 * half, 0), "edge" if start == "nearest" else "symmetric")
    return ndimage.grey_opening(before, size=2 * half + 1, mode="reflect")[2 * half + cell]


def _among_neighbours(shapes: Columns, noise: Noise) -> Floats:
    """With no sweep to follow: the level of the nearest like shapes, or of an all but equal one."""
    excess = shapes["clean"] - shapes["ideal"]
    place = np.log(np.column_stack([shapes[name] for name in SIZES]).astype(float))
    level = excess.copy()
    for rows in pd.Series(excess).groupby(shapes["family"]).indices.values():
        if len(rows) >= settings.MANY_SHAPES:
            _, nearest = KDTree(place[rows]).query(place[rows], _NEIGHBOURS)
            level[rows] = np.median(excess[rows][nearest], axis=1)
    distance, nearest = KDTree(place).query(place, [2], distance_upper_bound=settings.ALL_BUT_EQUAL)
    twin = np.where(np.isfinite(distance[:, 0]), np.append(excess, 0)[nearest[:, 0]], np.inf)
    return np.where(excess - twin >= noise.clear_gap, np.minimum(level, twin), level)


def _at_any_batch(shapes: pd.DataFrame, baseline: Floats, noise: Noise) -> Floats:
    """A batch can run in parts, so it can reach the throughput of a smaller one."""
    if shapes.batch.nunique() == 1:
        return baseline
    ordered = shapes.sort_values("batch", kind="stable")
    keys = [ordered[name] for name in ["series", *DIMENSIONS]]
    best = ordered.tflops.groupby(keys).cummax().sort_index()
    in_parts = np.log(flops(shapes) / best / 1e12) - shapes.ideal
    is_clear = np.log(best / shapes.tflops) >= noise.clear_gap
    return np.where(is_clear, np.minimum(baseline, in_parts), baseline)


COLUMNS = ["series", "op", "dimension", "before", "after", "tflops_before", "tflops_after"]
COLUMNS += ["change", "cause", "variant", "waves", "kernels", "sweep"]


def locate_steps(
    shapes: pd.DataFrame, cost: CostModel, noise: Noise, switches: list[tuple[int, int]]
) -> pd.DataFrame:
    """`switches` holds the positions in `shapes` on either side of each kernel switch."""
    strata = [shapes.sweep, shapes.variant]
    measured = (-np.log(shapes.tflops) - shapes.misalignment).groupby(strata).diff()
    predicted = shapes[["tile", "wave"]].groupby(strata).diff()
    ratio = predicted.sum(axis=1) / measured
    is_step = (shapes.along != "") & (shapes.bound == "compute")
    is_step &= measured >= noise.threshold(settings.DIP_SIGMAS)
    is_step &= ratio.between(settings.SHOWN_SHARE, 1 / settings.SHOWN_SHARE)
    # Padding cannot make a shape slower than a larger one.
    time = np.log(shapes.seconds) - shapes.misalignment
    fastest_onwards = time[::-1].groupby(strata).cummin().sort_index()
    is_step &= time - fastest_onwards < noise.clear_gap
    previous = shapes.index.to_series().groupby(strata).shift()

    causes = predicted[is_step].idxmax(axis=1)
    found = {i: (int(previous[i]), cause) for i, cause in causes.items()}
    found |= {after: (before, "kernel_switch") for before, after in switches}
    second = np.array(sorted(found), int)
    first = np.array([found[i][0] for i in second], int)
    before, after = (shapes.iloc[pair].reset_index(drop=True) for pair in (first, second))
    cause = pd.Series([found[i][1] for i in second], dtype=str)
    waves = np.column_stack([cost.waves(before), cost.waves(after)]).astype(int).tolist()
    kernels = np.column_stack([before.kernel, after.kernel]).tolist()
    return before.assign(
        dimension=before.along,
        before=before["size"].astype(int),
        after=after["size"].astype(int),
        tflops_before=before.tflops,
        tflops_after=after.tflops,
        change=after.tflops / before.tflops - 1,
        cause=cause,
        waves=[pair if name == "wave" else None for pair, name in zip(waves, cause, strict=True)],
        kernels=[pair if all(pair) else None for pair in kernels],
    )[COLUMNS]
