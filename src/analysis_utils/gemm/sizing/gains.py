"""What a change gains, with its 90% interval: first for each call, then for several together."""

from typing import Any

import numpy as np
import pandas as pd

from analysis_utils.gemm import settings
from analysis_utils.gemm.shapes import flops

TIMES = ["old", "new", "old_worst", "new_worst", "old_best", "new_best", "floor"]
"""The seconds before and after a change: as expected, and at either end of the interval. The
`floor` is the least that the GPU allows afterwards.
"""
GAINS = ["saving", "low", "high", "speedup", "speedup_low", "speedup_high"]
"""`low` and `high` bound the saving, which is in seconds."""


def compare(before: pd.DataFrame, after: pd.DataFrame) -> pd.DataFrame:
    """For two tables of priced calls on one index: `TIMES`, and the `level`.

    The level is the error in log time that both times share, which scales a saving but leaves
    a speed-up alone.

    A measured call may be slower than predicted because this machine is, which the changed call
    will share, or because the prediction for a bad shape is poor, which it will not. The gap is
    split between the two by their variances.
    """
    is_measured = before.measured.notna()
    gap = np.log(before.seconds / before.predicted)
    shared = before.machine**2 / (before.machine**2 + before.margin**2)
    doubt = np.hypot(before.machine * np.sqrt(1 - shared), np.minimum(shared, 1 - shared) * gap)
    floor = np.fmin(after.floor.fillna(0), before.seconds / settings.NEAR_THE_LIMIT)
    old, new = (
        before.seconds,
        np.maximum(after.predicted * np.exp(shared * gap), settings.NEAR_THE_LIMIT * floor),
    )
    old_margin = before.margin.mask(is_measured, 0)
    new_margin = np.hypot(after.margin, doubt.where(is_measured, 0))
    # At an end of the interval, each of the two errors bears its share of the variance.
    margin = np.hypot(old_margin, new_margin)
    old_factor, new_factor = np.exp(old_margin**2 / margin), np.exp(new_margin**2 / margin)
    level = np.hypot(before.machine, old_margin * new_margin / margin).mask(is_measured, 0)
    # Another library may lose less to the misalignment that is removed, or more.
    removed = (before.misalignment - after.misalignment).clip(lower=0).mask(is_measured, 0)
    less, more = (
        np.exp(np.hypot(margin, share * removed) - margin) for share in settings.OTHER_LIBRARY
    )
    worst = old / old_factor / less, new * new_factor
    best = old * old_factor * more, np.maximum(new / new_factor, floor)
    return _times(old, new, *worst, *best, floor).assign(level=level)


def growth(before: pd.DataFrame, after: pd.DataFrame) -> pd.DataFrame:
    """`compare` for calls that lose nothing to the size: they pay for their added work at most."""
    factor = np.fmin(
        (after.predicted / before.predicted).clip(lower=1), flops(after) / flops(before)
    )
    old, new = before.seconds, before.seconds * factor
    return _times(old, new, old, new, old, new, new).assign(level=0.0)


def add_up(compared: pd.DataFrame, groups: Any, total: Any = None) -> pd.DataFrame:
    """`GAINS` for each group of compared calls. Calls with no time are left out.

    The speed-up is that of `total` seconds, of which the calls are a part; by default, their own.
    Errors are added, not averaged out, since the calls of one size share their cause.
    """
    known = compared[TIMES].where(compared.new.notna(), axis=0).assign(level=compared.level)
    times = known.groupby(groups, sort=False).agg(dict.fromkeys(TIMES, "sum") | {"level": "max"})
    times = times.where(times.new > 0, axis=0)
    rest = 0 if total is None else total - times.old
    saving = times.old - times.new
    highest = _widened(saving, times.old_best - times.new_best, times.level, 1)
    return pd.DataFrame(
        {
            "saving": saving,
            "low": _widened(saving, times.old_worst - times.new_worst, times.level, -1),
            "high": np.minimum(highest, times.old - times.floor),
            "speedup": (rest + times.old) / (rest + times.new),
            "speedup_low": (rest + times.old_worst) / (rest + times.new_worst),
            "speedup_high": (rest + times.old_best) / (rest + times.new_best),
        }
    )


def as_speedup(gain: Any) -> dict[str, float]:
    """A row of `GAINS` under the keys that a candidate has."""
    return {"speedup": gain.speedup, "low": gain.speedup_low, "high": gain.speedup_high}


def _times(*columns: pd.Series) -> pd.DataFrame:
    return pd.DataFrame(dict(zip(TIMES, columns, strict=True)))


def _widened(saving: pd.Series, end: pd.Series, level: pd.Series, side: int) -> pd.Series:
    """One end of a saving's interval, with the level's error added. That never changes a sign."""
    is_a_gain = (saving > 0) & (end > 0)
    distance = np.log((end / saving).where(is_a_gain))
    return (saving * np.exp(side * np.hypot(distance, level))).where(is_a_gain, end)
