"""What each shape should have reached, judged by the well-aligned shapes around it.

All values are log times, relative to the physical model.
"""

import numpy as np
import pandas as pd
from scipy import ndimage

from analysis_utils.gemm import switches
from analysis_utils.gemm.noise import Noise
from analysis_utils.gemm.shapes import Floats
from analysis_utils.gemm.sweeps import SHORTEST_SWEEP

_ENOUGH_REFERENCE = 12
_GRID = 512


def trace(shapes: pd.DataFrame, noise: Noise) -> tuple[pd.DataFrame, list[tuple[int, int]]]:
    """Per shape, `baseline`, `switch` and `local_alignment`; and the shapes around each switch."""
    columns = {name: np.zeros(len(shapes)) for name in ("baseline", "switch", "local_alignment")}
    found = []
    for rows in shapes.groupby("sweep").indices.values():
        sweep = shapes.iloc[rows]
        if sweep.along.iloc[0] == "":
            # With no sweep to follow there is one level; with few shapes, nothing to compare.
            is_few = len(sweep) < 2 * SHORTEST_SWEEP
            columns["baseline"][rows] = sweep.residual if is_few else sweep.residual.median()
            continue
        is_reference = _reference(sweep)
        lane = sweep[is_reference]
        size, lane_size = sweep["size"].to_numpy(), lane["size"].to_numpy()
        level = _running_median(lane.residual.to_numpy())
        steps = switches.find(lane, level, noise.threshold(sigmas=5))
        lost = switches.losses(steps, level, lane_size)
        baseline = _baseline(lane, level, lost, noise)
        found += [(lane.index[step.position], lane.index[step.position + 1]) for step in steps]

        # A shape between two of the lane lost to a switch only if both did.
        above = np.minimum(np.searchsorted(lane_size, size), len(lane) - 1)
        below = np.maximum(np.searchsorted(lane_size, size, side="right") - 1, 0)
        columns["switch"][rows] = np.minimum(lost[above], lost[below])
        columns["baseline"][rows] = np.interp(size, lane_size, baseline)
        expected = np.interp(size, lane_size, level - lost) + columns["switch"][rows]
        beyond = sweep.residual.to_numpy() - expected
        for code in np.unique(sweep.penalty[~is_reference]):
            own = (sweep.penalty == code).to_numpy()
            if own.sum() >= 3:
                extra = _running_median(beyond[own])
                if not sweep.tier[own].any():  # a mild class is blamed only for a clear gap
                    extra[extra < noise.threshold(sigmas=5)] = 0
                columns["local_alignment"][rows[own]] = extra
    return pd.DataFrame(columns), found


def _reference(sweep: pd.DataFrame) -> np.ndarray:
    """The best-aligned classes, as few as make a curve. The typical shape is no baseline."""
    counts = sweep.groupby(["tier", "penalty"]).size()
    before = counts.cumsum() - counts
    is_best_tier = counts.index.get_level_values("tier") == counts.index[0][0]
    chosen = counts[(before < _ENOUGH_REFERENCE) & is_best_tier | (before < 2)]
    return sweep.penalty.isin(chosen.index.get_level_values("penalty")).to_numpy()


def _running_median(values: Floats) -> Floats:
    """Removes outliers, alone or in twos, and leaves steps as sharp as they are."""
    return ndimage.median_filter(values, size=5 if len(values) >= 5 else 3, mode="mirror")


def _baseline(lane: pd.DataFrame, level: Floats, lost: Floats, noise: Noise) -> Floats:
    size = np.log(lane["size"].to_numpy())
    steady = level - lost
    followed = np.minimum(steady, _without_bumps(size, steady) + 1.5 * (noise.sigma or 0))
    # Where the model expects padding to cost more than it did, no shape was really that fast.
    reached = np.maximum(lane.residual.to_numpy(), level) - lost + lane.padding.to_numpy()
    if (lane.penalty == 0).any():
        reached += lane.misalignment.to_numpy()
    return np.maximum(followed, _without_bumps(size, reached))


def _without_bumps(log_size: Floats, values: Floats) -> Floats:
    """Follows trends and lasting steps, and bridges any slow stretch narrower than the reach."""
    span = np.ptp(log_size)
    if span <= np.log(switches.REACH) / 2:
        return np.full(len(values), values.min())
    cell = np.round((log_size - log_size[0]) / span * (_GRID - 1)).astype(int)
    gridded = np.interp(np.arange(_GRID), (log_size - log_size[0]) / span * (_GRID - 1), values)
    np.minimum.at(gridded, cell, values)
    width = int(np.log(switches.REACH) / span * _GRID) | 1
    return ndimage.grey_opening(gridded, size=width, mode="reflect")[cell]
