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
    a speed-up alone. A margin is half of a 90% interval, in log time.

    1. Predict the new time, corrected by what a measurement of the old call says of this machine.
    2. Combine the margins of the old and the new time into the margin of the speed-up.
    3. Widen that margin, since another library may lose less to misalignment, or more.

    The errors are assumed to be independent in log time, so their variances add.
    """
    is_measured = before.measured.notna()
    machine_factor, machine_margin = _machine_correction(before)

    # A call that was measured faster than the data sheet allows overrules the data sheet.
    floor_seconds = np.fmin(after.floor.fillna(0), before.seconds / settings.NEAR_THE_LIMIT)
    least_expected_seconds = settings.NEAR_THE_LIMIT * floor_seconds
    old_seconds = before.seconds
    new_seconds = np.maximum(after.predicted * machine_factor, least_expected_seconds)

    old_margin = before.margin.mask(is_measured, 0)
    new_margin = np.hypot(after.margin, machine_margin.where(is_measured, 0))
    speedup_margin = np.hypot(old_margin, new_margin)
    # At an end of the interval, each time bears its share of the variance. Margins of 0.3 and 0.4
    # give the speed-up a margin of 0.5, of which the old time bears 0.18 and the new time 0.32.
    old_factor = np.exp(old_margin**2 / speedup_margin)
    new_factor = np.exp(new_margin**2 / speedup_margin)
    # The rest of the two errors moves both times alike (0.24 here), as another machine does.
    common_margin = old_margin * new_margin / speedup_margin
    level_margin = np.hypot(before.machine, common_margin).mask(is_measured, 0)

    # A measured call already shows what the user's own library loses.
    removed_misalignment = before.misalignment - after.misalignment
    removed_misalignment = removed_misalignment.clip(lower=0).mask(is_measured, 0)
    share_less, share_more = settings.OTHER_LIBRARY
    if_library_loses_less = _widening(speedup_margin, share_less * removed_misalignment)
    if_library_loses_more = _widening(speedup_margin, share_more * removed_misalignment)

    found = pd.DataFrame(
        {
            "old": old_seconds,
            "new": new_seconds,
            "old_worst": old_seconds / old_factor / if_library_loses_less,
            "new_worst": new_seconds * new_factor,
            "old_best": old_seconds * old_factor * if_library_loses_more,
            "new_best": np.maximum(new_seconds / new_factor, floor_seconds),
            "floor": floor_seconds,
            "level": level_margin,
        }
    )
    return _where_the_compiler_pads(found, before) if "copies" in before else found


def _where_the_compiler_pads(compared: pd.DataFrame, before: pd.DataFrame) -> pd.DataFrame:
    """Such a call runs nearly the same kernel after the change, so the two errors cancel.

    At the least, the change saves the copies that the compiler cannot fuse into other kernels. At
    the most, the compiler had left the call alone.
    """
    ends = compared.assign(
        old_worst=np.minimum(compared.old, compared.new + settings.UNFUSED_COPIES * before.copies),
        new_worst=compared.new,
        old_best=before.unpadded * np.exp(before.margin),
    )
    return compared.mask(before.copies.notna(), ends, axis=0)


def _machine_correction(before: pd.DataFrame) -> tuple[pd.Series, pd.Series]:
    """The factor by which this machine is slower than predicted, and the margin of that factor.

    A measured call may be slower than predicted because this machine is, which the changed call
    will share, or because the prediction for a bad shape is poor, which it will not. The gap is
    split between the two by their variances.

    Say a call takes 1.5 times its predicted time, machines differ by 0.1 and the prediction's
    margin is 0.2. The machine's share is 0.01 / (0.01 + 0.04) = 0.2, so the factor is
    1.5 ** 0.2 = 1.08. A call that was not measured has no gap, and its factor is 1.
    """
    log_gap = np.log(before.seconds / before.predicted)
    machine_share = before.machine**2 / (before.machine**2 + before.margin**2)
    prediction_share = 1 - machine_share
    margin_once_measured = before.machine * np.sqrt(prediction_share)
    # The split itself may be wrong, by as much as its smaller part.
    margin_of_split = np.minimum(machine_share, prediction_share) * log_gap
    return np.exp(machine_share * log_gap), np.hypot(margin_once_measured, margin_of_split)


def _widening(margin: pd.Series, further_margin: pd.Series) -> pd.Series:
    """The factor by which a further error moves one end of an interval.

    A further 0.4 widens a margin of 0.3 to 0.5, so the end moves by exp(0.2) = 1.22.
    """
    return np.exp(np.hypot(margin, further_margin) - margin)


def growth(before: pd.DataFrame, after: pd.DataFrame) -> pd.DataFrame:
    """`compare` for calls that lose nothing to the size: they pay for their added work at most."""
    predicted_ratio = (after.predicted / before.predicted).clip(lower=1)
    work_ratio = flops(after) / flops(before)
    old_seconds = before.seconds
    new_seconds = old_seconds * np.fmin(predicted_ratio, work_ratio)
    return pd.DataFrame(
        {
            "old": old_seconds,
            "new": new_seconds,
            "old_worst": old_seconds,
            "new_worst": new_seconds,
            "old_best": old_seconds,
            "new_best": new_seconds,
            "floor": new_seconds,
            "level": 0.0,
        }
    )


def add_up(compared: pd.DataFrame, groups: Any, total: Any = None) -> pd.DataFrame:
    """`GAINS` for each group of compared calls. Calls with no time are left out.

    The speed-up is that of `total` seconds, of which the calls are a part; by default, their own.
    Calls that go from 4 to 2 seconds speed up 2 times, and a total of 10 seconds 1.25 times.
    Errors are added, not averaged out, since the calls of one size share their cause.
    """
    known = compared[TIMES].where(compared.new.notna(), axis=0).assign(level=compared.level)
    times = known.groupby(groups, sort=False).agg(dict.fromkeys(TIMES, "sum") | {"level": "max"})
    times = times.where(times.new > 0, axis=0)  # a group with no known time sums to 0
    other_seconds = 0 if total is None else total - times.old
    saving = times.old - times.new
    lowest_saving = _widened(saving, times.old_worst - times.new_worst, times.level, side=-1)
    highest_saving = _widened(saving, times.old_best - times.new_best, times.level, side=1)
    possible_saving = times.old_best - times.floor
    return pd.DataFrame(
        {
            "saving": saving,
            "low": lowest_saving,
            "high": np.minimum(highest_saving, possible_saving),
            "speedup": (other_seconds + times.old) / (other_seconds + times.new),
            "speedup_low": (other_seconds + times.old_worst) / (other_seconds + times.new_worst),
            "speedup_high": (other_seconds + times.old_best) / (other_seconds + times.new_best),
        }
    )


def as_speedup(gain: Any) -> dict[str, float]:
    """A row of `GAINS` under the keys that a candidate has."""
    return {"speedup": gain.speedup, "low": gain.speedup_low, "high": gain.speedup_high}


def _widened(saving: pd.Series, end: pd.Series, level_margin: pd.Series, side: int) -> pd.Series:
    """One end of a saving's interval, with the level's error added. That never changes a sign.

    `side` is -1 for the lower end and 1 for the upper. A saving of 10 with a lower end of 8 has
    a margin of log(10 / 8) = 0.22. A level's margin of 0.2 makes that 0.30, and the end 7.4.
    """
    is_a_gain = (saving > 0) & (end > 0)
    own_margin = np.log((end / saving).where(is_a_gain))
    whole_margin = np.hypot(own_margin, level_margin)
    widened_end = saving * np.exp(side * whole_margin)
    return widened_end.where(is_a_gain, end)
