"""The wall-clock time of a job's step, and how it changed between two runs.

A median would miss a chore, such as logging in every tenth step. A plain mean would be swayed by
one checkpoint. So each step first gets a role:

1. Long steps at the start are `WARM_UP`, and a short one at the end was `CUT_OFF`.
2. Long steps at a fixed period are a `CHORE`, and count at that period.
3. Long steps that go on to the end are `LASTING`, and count.
4. Of the other long steps, one or two are a `PAUSE` each. More are `IRREGULAR`, and count.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import stats

from analysis_utils.comparing.base import Speed
from analysis_utils.gemm import settings

USUAL, CHORE, LASTING, IRREGULAR = "usual", "chore", "lasting", "irregular"
WARM_UP, PAUSE, CUT_OFF = "warm-up", "pause", "cut off"
LEFT_OUT = [WARM_UP, PAUSE, CUT_OFF]
FEWEST_STEPS = 3
"""With fewer, their scatter is assumed."""
ASSUMED_SCATTER = 0.1
_RECURS = 3
_STRETCHES = 10


@dataclass(frozen=True)
class Estimate:
    seconds: float
    doubts: list[tuple[float, float]]
    """Each source of error: its variance in square seconds, and its degrees of freedom."""


def of_the_jobs(tables: list[pd.DataFrame], waits_are_timed: bool) -> list[pd.Series]:
    """Each job's seconds by step, from a `length` for each `rank` and `step`.

    Ranks that wait for each other keep one pace, which their median shows best: a checkpoint on
    one rank lengthens its own step and the others' next one, and must count once. If the ranks'
    times do not agree, some waiting was not timed, and the slowest rank sets the pace.
    """
    timed = [table[table.length > 0] for table in tables]
    how = "median" if waits_are_timed and all(map(_keep_one_pace, timed)) else "max"
    return [table.groupby("step").length.agg(how).astype(float) for table in timed]


def _keep_one_pace(table: pd.DataFrame) -> bool:
    typical = table.groupby("step").length.transform("median")
    totals = table.assign(typical=typical).groupby("rank")[["length", "typical"]].sum()
    return bool((totals.length <= 1.01 * totals.typical).all())


def with_roles(jobs: list[pd.Series]) -> list[pd.DataFrame]:
    """For both jobs: the `seconds` and the `role` of each step."""
    old, new = (_with_pauses(seconds) for seconds in jobs)
    shared = old.index[old.role == PAUSE].intersection(new.index[new.role == PAUSE])
    for steps in (old, new):
        _mark_what_recurs(steps, shared)
    return [old, new]


def _with_pauses(seconds: pd.Series) -> pd.DataFrame:
    """So far, every long step after the warm-up is a pause."""
    values = seconds.to_numpy()
    role = np.full(len(values), USUAL, object)
    # A profiler begins one more step as it stops, and a log may end in the middle of a step.
    short = 0.85 if len(values) > FEWEST_STEPS else 0.05
    if len(values) > 1 and values[-1] < short * values[:-1].min():
        role[-1], values = CUT_OFF, values[:-1]
    if len(values) > 1:
        is_long = values > _longest_usual(values)
        role[: len(values)][is_long] = PAUSE
        leading = int(np.argmin(is_long))
        if leading <= min(len(values) // 2, max(5, len(values) // 10)):
            role[:leading] = WARM_UP
    return pd.DataFrame({"seconds": seconds, "role": role})


def _longest_usual(values: np.ndarray) -> float:
    """Judged from the shorter steps, since half of all steps may hold a chore."""
    if len(values) < 2 * FEWEST_STEPS:
        return 1.5 * np.quantile(values, 0.5, method="lower")
    low, level = np.quantile(values, [0.05, 0.35])
    scatter = (level - low) / (stats.norm.ppf(0.35) - stats.norm.ppf(0.05))
    return level + max(0.1 * level, 6 * scatter)


def _mark_what_recurs(steps: pd.DataFrame, shared: pd.Index) -> None:
    """`shared` are the steps that are long in both runs. Two of them already show a period."""
    whole = steps.index[~steps.role.isin([WARM_UP, CUT_OFF])]
    is_pause = (steps.role[whole] == PAUSE).to_numpy()
    lasting = int(np.argmin(is_pause[::-1])) if len(whole) else 0
    if lasting >= _RECURS:
        steps.loc[whole[-lasting:], "role"] = LASTING
    pauses = steps.index[steps.role == PAUSE]
    if len(pauses) >= (2 if len(shared) >= 2 else _RECURS):
        period = _period(pauses)
        due = whole[whole % period == pd.Series(pauses % period).mode()[0]]
        if len(chores := due.intersection(pauses)) >= max(0.8 * len(due), 2):
            steps.loc[chores, "role"] = CHORE
            added = excess(steps, CHORE).sort_values()
            if len(added) > _RECURS and added.iloc[-1] > 3 * added.iloc[-2]:
                steps.loc[added.index[-1], "role"] = PAUSE  # which fell on a chore's step
    if (steps.role == PAUSE).sum() >= _RECURS:
        steps.loc[steps.role == PAUSE, "role"] = IRREGULAR


def _period(numbers: pd.Index) -> int:
    return int(pd.Series(np.diff(numbers)).mode().max())


def chore_of(steps: pd.DataFrame) -> tuple[int, float] | None:
    """Its period in steps, and the seconds that it adds each time."""
    added = excess(steps, CHORE)
    return (_period(added.index), added.mean()) if len(added) else None


def excess(steps: pd.DataFrame, role: str) -> pd.Series:
    """By step, for those of this role: the seconds beyond a usual step."""
    return steps.seconds[steps.role == role] - steps.seconds[steps.role == USUAL].mean()


def counted(steps: pd.DataFrame) -> pd.Index:
    return steps.index[~steps.role.isin(LEFT_OUT)]


def estimate(steps: pd.DataFrame, unsteady_share: float, *, irregular: bool = True) -> Estimate:
    """The mean step. `unsteady_share` is the part of it whose scatter may have to be assumed."""
    usual, total = steps.seconds[steps.role == USUAL].to_numpy(), len(counted(steps))
    seconds = usual.mean()
    if len(usual) < FEWEST_STEPS:
        scatter = max(ASSUMED_SCATTER * unsteady_share * seconds, np.ptp(usual))
        doubts = [(scatter**2 / len(usual), np.inf)]
    else:
        # Steps in a row are alike when clocks drift. The means of stretches allow for that.
        stretches = np.array_split(usual, min(len(usual), _STRETCHES))
        doubts = [_doubt_of_mean(np.array([stretch.mean() for stretch in stretches]))]
    for role in [CHORE, LASTING, IRREGULAR] if irregular else [CHORE, LASTING]:
        if (added := excess(steps, role)).empty:
            continue
        rate = len(added) / total
        if role == CHORE:  # by its period, wherever the log happens to end
            rate = np.gcd.reduce(np.diff(steps.index)) / _period(added.index)
        seconds += rate * added.mean()
        doubts.append(_doubt_of_mean(rate * added.to_numpy()))
        if role == IRREGULAR:  # their number is a matter of chance too
            doubts.append((added.mean() ** 2 * rate * (1 - rate) / total, np.inf))
    return Estimate(seconds, doubts)


def _doubt_of_mean(values: np.ndarray) -> tuple[float, float]:
    if len(values) < 2:
        return 0.0, np.inf
    return values.var(ddof=1) / len(values), len(values) - 1


def speed_change(old: Estimate, new: Estimate) -> Speed:
    """With Welch's 95% interval of the log ratio, and the seconds `before` and `after`."""
    doubts = [(2 * settings.BETWEEN_RUNS**2, np.inf)]  # a run's steps share its clocks and heat
    for side in (old, new):
        doubts += [(variance / side.seconds**2, freedom) for variance, freedom in side.doubts]
    variances, freedoms = np.array(doubts).T
    freedom = variances.sum() ** 2 / max((variances**2 / freedoms).sum(), 1e-30)
    margin = stats.t.isf(0.025, min(freedom, 1e6)) * np.sqrt(variances.sum())
    gains = np.log(old.seconds / new.seconds) + np.array([0, -margin, margin])
    changes = dict(zip(["change", "low", "high"], np.expm1(gains), strict=True))
    return changes | {"before": old.seconds, "after": new.seconds}
