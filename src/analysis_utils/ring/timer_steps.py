"""The length and the work of each rank's steps, from whichever timers and clocks a table has."""

import numpy as np
import pandas as pd

_UNITS = [1, 1e-3, 1e-6, 1e-9]
_NEARLY = 0.9


def steps_of(
    table: pd.DataFrame, is_call: pd.Series, is_whole: pd.Series, stages: dict[int, int]
) -> pd.DataFrame:
    """The `length` and the `work` of each `rank` and `step`."""
    keys = [table["rank"], table.step]
    blocked = table.duration.where(is_call, 0).groupby(keys).sum()
    work = table.duration.mask(is_call | is_whole, 0).groupby(keys).sum()
    length = work + blocked
    if "start" in table:
        ends = table.start + table.duration
        length = np.fmax(ends.groupby(keys).max() - table.start.groupby(keys).min(), work)
        blocked = np.minimum(blocked, length - work)  # a send and a receive may overlap
    if is_whole.any():
        length = table.duration.where(is_whole).groupby(keys).max().fillna(length)
    clocks = (table[name].groupby(keys).min() for name in ("start", "clock") if name in table)
    paced = next((p for clock in clocks if (p := _by_the_clock(clock, length)) is not None), None)
    if paced is not None or is_whole.any():
        length = length if paced is None else paced
        work = np.maximum(work, length - blocked)
    else:
        untimed = _untimed(work, blocked, stages)
        work = work + untimed
        length = np.maximum(length, (work + blocked).where(untimed > 0, 0))
    return pd.DataFrame({"length": length, "work": work}).reset_index()


def _by_the_clock(clock: pd.Series, timed: pd.Series) -> pd.Series | None:
    """The steps' lengths with what lies between their timers; None if this clock cannot tell.

    The clock may have any unit, and may have been read at the start or at the end of a step.
    """
    numbers = pd.Series(clock.index.get_level_values(1), clock.index).groupby(level=0).diff()
    since = clock.groupby(level=0).diff() / numbers
    unit = next(
        (u for u in _UNITS if _NEARLY <= (since * u / timed).median() < 1000 * _NEARLY), None
    )
    if unit is None:
        return None
    readings = since * unit, (since * unit).groupby(level=0).shift(-1)
    paced = min(readings, key=lambda own: (own - timed).diff().abs().mean())
    if (paced.dropna() >= _NEARLY * timed[paced.notna()]).mean() < _NEARLY:
        return None  # it ticks too seldom, or starts again with each step
    between = (paced - timed).clip(lower=0)
    return timed + between.fillna(between.groupby(level=0).transform("median")).fillna(0)


def _untimed(work: pd.Series, blocked: pd.Series, stages: dict[int, int]) -> pd.Series:
    """For each rank's step, the time that it spent on something which no timer covers.

    Ranks keep step with each other. So that time shows as timers that add up to less than its
    peers', while they wait longer than it does.
    """
    rank, step = (work.index.get_level_values(level) for level in (0, 1))
    peers = [rank.map(lambda rank: stages.get(rank, 0)), step]

    def below_peers(seconds: pd.Series) -> pd.Series:
        return seconds.groupby(peers).transform("quantile", 0.5, interpolation="higher") - seconds

    total = work + blocked
    # What a rank does after a step's last call, such as logging, the others wait for in the next.
    surplus = total - total.groupby(peers).transform("quantile", 0.5, interpolation="lower")
    untimed = below_peers(total) - surplus.clip(lower=0).groupby(level=0).shift(fill_value=0)
    is_shown = np.minimum(untimed, below_peers(blocked)) > np.maximum(0.02 * total, untimed / 4)
    return untimed.where(is_shown & (work > 0), 0)
