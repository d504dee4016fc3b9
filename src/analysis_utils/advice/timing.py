"""Predicted times for advice, with a strict account of what the run covers."""

import numpy as np
import pandas as pd

from analysis_utils.gemm.model import Model
from analysis_utils.gemm.shapes import SIZES

MOST_SCALING = 4
_BESIDE = 0.05  # in log size
_SCALING_DOUBT = 0.1  # in log time, per unit of log scaling


def estimate(model: Model, shapes: pd.DataFrame) -> pd.DataFrame:
    """The shapes with `seconds`, `margin` (90%, in log time), `covered` and `scale`.

    Shapes are matched by size and never by an operation's name, which may mislead. If only the
    batch or m lies outside the run, by up to `MOST_SCALING`, the time is scaled in proportion.
    """
    shapes = shapes.reset_index(drop=True)
    query = shapes.drop(columns="op", errors="ignore")
    twin = query.copy()
    for name, (lowest, highest) in model._range_nearby(query, ["batch", "m"]).items():
        twin[name] = query[name].clip(lowest, highest)
    scale = query.batch * query.m / (twin.batch * twin.m)
    stretch = np.abs(np.log(query[["batch", "m"]] / twin[["batch", "m"]])).sum(axis=1)
    predicted = model._assess(twin)
    # Padding the last size of a sweep goes a little past it, which is no leap.
    is_beside = (predicted.distance <= _BESIDE) & (predicted.high < 2 * predicted.low)
    return shapes.assign(
        seconds=predicted.seconds * scale,
        margin=np.hypot(np.log(predicted.high / predicted.low) / 2, _SCALING_DOUBT * stretch),
        loss=predicted.loss,
        covered=(~predicted.outside | is_beside) & (stretch <= np.log(MOST_SCALING) + 1e-9),
        scale=scale,
    )


def speedup(before: float, after: float, margin: float) -> dict[str, float]:
    ratio = before / after
    return {"speedup": ratio, "low": ratio * np.exp(-margin), "high": ratio * np.exp(margin)}


def size_records(shapes: pd.DataFrame) -> list[dict[str, int]]:
    return shapes[SIZES].drop_duplicates().to_dict("records")
