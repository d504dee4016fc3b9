"""The shape to use instead of a dip in a sweep. The summary, the report and the advice share it."""

import numpy as np
import pandas as pd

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
from analysis_utils.gemm.sizing import sizes

_AT_ONCE = 200_000  # to bound the memory


def instead(fit: Fit, positions: np.ndarray) -> pd.DataFrame:
    """For those of these fitted shapes that have a faster one: its sizes and its `speedup`.

    The options are the fastest larger shape of the run, and the shape with its misaligned sizes
    padded. `is_measured` says whether the run holds the chosen one, or the model predicted it.
    """
    parts = np.split(positions, range(_AT_ONCE, len(positions), _AT_ONCE))
    return pd.concat(_instead(fit, fit.shapes.iloc[part]) for part in parts)


def _instead(fit: Fit, shapes: pd.DataFrame) -> pd.DataFrame:
    options = [_if_proved(fit, shapes, shapes.larger.to_numpy())]
    slow = shapes[shapes.penalty > 0]
    for multiple in ALIGNMENTS[3:] if len(slow) else ():
        padded = _padded(fit, slow, multiple)
        measured = fit.shapes[SHAPE].reset_index(names="position")
        position = padded[SHAPE].merge(measured, "left").position.fillna(-1).to_numpy(int)
        options.append(_if_proved(fit, slow.loc[padded.index], position))
        padded = padded[(position < 0) & follows_the_run(fit, slow.loc[padded.index], padded)]
        if len(padded):
            speedup = _speedup(fit, slow.loc[padded.index], padded)
            predicted = padded[SIZES].assign(speedup=speedup, is_measured=False)
            options.append(predicted[np.log(speedup) >= fit.noise.threshold(1)])
    found = pd.concat(options)
    # So that a prediction must beat a measurement by twice the noise.
    times = {"question": found.index, "seconds": 1 / found.speedup, "margin": 4 * fit.noise.judged}
    old, new = shapes[SIZES].loc[found.index].to_numpy(), found[SIZES].to_numpy()
    best = sizes.best_first(old, new, found.assign(**times)).drop_duplicates("question")
    return best[[*SIZES, "speedup", "is_measured"]]


def _if_proved(fit: Fit, shapes: pd.DataFrame, larger: np.ndarray) -> pd.DataFrame:
    """The larger shapes at these positions, where they were measured as clearly faster."""
    is_faster = proofs.excess(fit.shapes, larger, shapes.seconds.to_numpy(), fit.noise) > 0
    speedup = shapes.seconds / fit.shapes.seconds.to_numpy()[larger]
    found = fit.shapes[SIZES].iloc[larger].set_axis(shapes.index)
    return found.assign(speedup=speedup, is_measured=True)[is_faster]


def _padded(fit: Fit, slow: pd.DataFrame, multiple: int) -> pd.DataFrame:
    """Those shapes that change if their costly sizes are rounded up to this multiple."""
    penalties = fit.cost.penalties
    found = penalties.of(slow)
    padded = slow[[*SHAPE, "setup", "along"]].copy()
    for name in DIMENSIONS:
        is_about = [name in names for names in penalties.lookup]
        is_costly = (found[:, is_about] >= 0).any(axis=1)
        padded[name] = round_up(slow[name], np.where(is_costly, multiple, 1)).astype(int)
        padded[f"align_{name}"] = alignment(padded[name])
    return padded[(padded[DIMENSIONS] != slow[DIMENSIONS]).any(axis=1)]


def by_the_rule(fit: Fit, positions: np.ndarray, multiple: int) -> pd.DataFrame:
    """As `instead`, but padded to just the next multiple, where the run shows what that gains."""
    slow = fit.shapes.iloc[positions]
    padded = _padded(fit, slow, multiple)
    padded = padded[follows_the_run(fit, slow.loc[padded.index], padded)]
    speedup = _speedup(fit, slow.loc[padded.index], padded) if len(padded) else np.nan
    return padded[SIZES].assign(speedup=speedup)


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
    measured, old, new = (shapes[DIMENSIONS].to_numpy() for shapes in (fit.shapes, before, after))
    for series, rows in before.groupby("series").indices.items():
        follows[rows] = follows_directions(measured[positions[series]], old[rows], new[rows])
    return follows
