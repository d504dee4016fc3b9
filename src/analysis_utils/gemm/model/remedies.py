"""The shape to use instead of a measured one. The summary, the report and the advice share it."""

import numpy as np
import pandas as pd

from analysis_utils.gemm import settings
from analysis_utils.gemm.model import proofs
from analysis_utils.gemm.model.fitting import Fit
from analysis_utils.gemm.model.prediction import placed, predict
from analysis_utils.gemm.shapes import (
    ALIGNMENTS,
    DIMENSIONS,
    SHAPE,
    SIZES,
    Floats,
    alignment,
    follows_directions,
    round_up,
)

_AT_ONCE = 200_000  # to bound the memory


def instead(fit: Fit, positions: np.ndarray) -> pd.DataFrame:
    """For those of these fitted shapes that have a faster one: its sizes and its `speedup`.

    That is a larger shape which was measured (`is_measured`), unless the model says that padding
    to an aligned size which was not would be clearly better.
    """
    parts = np.split(positions, range(_AT_ONCE, len(positions), _AT_ONCE))
    return pd.concat(_instead(fit, fit.shapes.iloc[part]) for part in parts)


def _instead(fit: Fit, shapes: pd.DataFrame) -> pd.DataFrame:
    larger = shapes.larger.to_numpy()
    gap = proofs.excess(fit.shapes, larger, shapes.seconds.to_numpy(), fit.noise)
    speedup = shapes.seconds / fit.shapes.seconds.to_numpy()[larger]
    best = fit.shapes[SIZES].iloc[larger].set_axis(shapes.index)
    best = best.assign(speedup=np.where(gap > 0, speedup, 1), is_measured=True)

    slow = shapes[shapes.penalty > 0]
    found = fit.cost.penalties.of(slow)
    for multiple in ALIGNMENTS[3:] if len(slow) else ():
        padded = slow[[*SHAPE, "setup", "along"]].copy()
        for name in DIMENSIONS:
            is_about = [name in sizes for sizes in fit.cost.penalties.lookup]
            is_costly = (found[:, is_about] >= 0).any(axis=1)
            padded[name] = round_up(slow[name], np.where(is_costly, multiple, 1)).astype(int)
            padded[f"align_{name}"] = alignment(padded[name])
        is_new = padded[SHAPE].merge(fit.shapes[SHAPE], "left", indicator="seen").seen != "both"
        padded = padded[is_new.to_numpy() & follows_the_run(fit, slow, padded)]
        if padded.empty:
            continue
        speedup, so_far = _speedup(fit, slow.loc[padded.index], padded), best.loc[padded.index]
        needed = np.where(so_far.is_measured, 2 * fit.noise.judged, 0) + settings.FINEST_SCALE
        is_better = np.log(speedup / so_far.speedup) > needed
        is_better &= np.log(speedup) >= fit.noise.threshold(1)
        option = padded[SIZES].assign(speedup=speedup, is_measured=False)[is_better]
        best.loc[option.index] = option
    return best[best.speedup > 1]


def _speedup(fit: Fit, slow: pd.DataFrame, padded: pd.DataFrame) -> Floats:
    """On a sweep, the neighbours refine the cost model. A scattered shape has none close by."""
    query = placed(fit, padded).assign(is_other_layout=False)
    speedup = np.exp(fit.cost.log_seconds(slow) - fit.cost.log_seconds(query))
    if (is_swept := slow.along.to_numpy() != "").any():
        seconds = predict(fit, query[is_swept].reset_index(drop=True)).seconds.to_numpy()
        speedup[is_swept] = slow.seconds[is_swept] / seconds
    return speedup


def rounded_down(shapes: pd.DataFrame) -> pd.DataFrame:
    """For dips just past a tile or a wave that no padding helps: the last size that is no dip."""
    in_order = shapes[shapes.along != ""].sort_values("size", kind="stable")
    last = (
        in_order[["size", "seconds"]].where(in_order.cause.isna()).groupby(in_order.sweep).ffill()
    )
    gain = in_order.seconds / last.seconds
    helps = in_order.cause.isin(["tile", "wave"]) & in_order.speedup.isna() & (gain > 1)
    return pd.DataFrame({"smaller": last["size"], "smaller_speedup": gain})[helps]


def follows_the_run(fit: Fit, before: pd.DataFrame, after: pd.DataFrame) -> np.ndarray:
    """Whether each change goes in a direction along which `before`'s series was measured."""
    follows, positions = np.zeros(len(before), bool), fit.shapes.groupby("series").indices
    for series, rows in before.groupby("series").indices.items():
        measured = fit.shapes[DIMENSIONS].iloc[positions[series]]
        follows[rows] = follows_directions(measured, before.iloc[rows], after.iloc[rows])
    return follows
