"""What each timer of a table is: a call, work, the whole step, a sum of others or a running total.

Names say only part of that, so the times must bear it out.
"""

import re
from itertools import combinations

import numpy as np
import pandas as pd

from analysis_utils.profiler import communication

CALL, WORK, WHOLE, SUM = "calls to other ranks", "work", "the whole step", "a sum of other timers"
_WHOLE_STEP = re.compile(
    r"(?:(?:train(?:ing)?|total|full|whole|time|avg|mean)[-_ /]?)?"
    r"(?:step|iter|iteration|total|wall(?:[-_ ]?clock)?|batch|loop|e2e"
    r"|time|duration|elapsed|runtime)"
    r"(?:[-_ ]?(?:time|total|duration))?",
    re.IGNORECASE,
)
_CELL = ["rank", "step"]
_MOST_PARTS = 10
_MOST_CELLS = 2000


def by_step(table: pd.DataFrame) -> pd.DataFrame:
    """Seconds, as each rank's steps by the timers that run in half of them or more."""
    cells = table.drop_duplicates([*_CELL, "op"]).op.value_counts()
    common = table[table.op.isin(cells.index[cells >= cells.max() / 2][:100])]
    return common.groupby([*_CELL, "op"]).duration.sum().unstack()


def running_totals(grid: pd.DataFrame) -> list[str]:
    """The timers that are never reset: they only rise, by about their first value or more."""
    steps = pd.Series(grid.index.get_level_values(1), grid.index).groupby(level=0).diff()
    rises = grid.groupby(level=0).diff()
    usual, first = rises.median(), grid.groupby(level=0).first().median()
    only_rises = (rises.dropna(how="all") >= 0).all() & (usual > 0)
    has_steps = steps.groupby(level=0).count().median() >= 3
    # A log may begin late in the run. Then the total dwarfs the timers that are reset.
    others = grid.loc[:, ~only_rises].median().max()
    is_total = (first < 4 * usual) | (usual > others / 2) | (grid.max() > 3 * first)
    return grid.columns[only_rises & is_total & has_steps].tolist()


def each_steps_own(table: pd.DataFrame, totals: list[str]) -> pd.DataFrame:
    """With each running total as its rise over one step. A rank's first step is left out."""
    rows = table[table.op.isin(totals)].sort_values("step", kind="stable")
    series = rows.groupby(["rank", "op"])
    rise = series.duration.diff() / series.step.diff().clip(lower=1)
    table = table.assign(
        duration=rise.reindex(table.index).where(table.op.isin(totals), table.duration)
    )
    first = table.loc[table.duration.isna(), _CELL]
    return table[~pd.MultiIndex.from_frame(table[_CELL]).isin(pd.MultiIndex.from_frame(first))]


def are_running_means(grid: pd.DataFrame) -> bool:
    """A mean over all steps so far moves less and less: a fifth as much in the last third."""
    if (steps := grid.index.get_level_values(1)).nunique() < 15:
        return False
    logs = np.log(grid.where(grid > 0))
    moves = logs.groupby(level=0).diff().abs()
    early, late = np.quantile(steps, [1 / 3, 2 / 3])
    first, last = moves[steps <= early].median(), moves[steps >= late].median()
    # A late change keeps the waits and the whole step moving, so not all timers need show it.
    is_smooth = moves.mean() < (logs - logs.groupby(level=0).transform("mean")).abs().mean()
    return bool(((first > 3 * last) & is_smooth)[first > 0].mean() >= 0.4)


def roles(table: pd.DataFrame, grid: pd.DataFrame) -> dict[str, str]:
    """For each timer: `CALL`, `WORK`, `WHOLE` or `SUM`."""
    found = {op: CALL if communication.is_a_call(op) else WORK for op in table.op.unique()}
    usual = grid.median().sort_values(kind="stable")
    named = [op for op in usual.index if _WHOLE_STEP.fullmatch(op)]
    sample = grid.iloc[:: 1 + len(grid) // _MOST_CELLS].fillna(0)
    parts: list[str] = []
    for op in usual.index:
        if _is_a_sum(sample, op, parts[-_MOST_PARTS:]):
            found[op] = SUM
        else:
            parts.append(op)
    # A short timer called "step" is the optimizer's.
    least = max(
        [*usual[[op for op in parts if op not in named]], usual[named].max() / 2], default=0
    )
    return found | {op: WHOLE for op in named if not usual[op] < least}


def _is_a_sum(grid: pd.DataFrame, op: str, shorter: list[str]) -> bool:
    """Whether two or more shorter timers add up to it, in their level and in how they vary."""
    usual = grid.median()
    for size in range(len(shorter), 1, -1):
        for chosen in map(list, combinations(shorter, size)):
            if not 0.95 <= usual[chosen].sum() / max(usual[op], 1e-12) <= 1.05:
                continue
            rest = grid[op] - grid[chosen].sum(axis=1)
            if (
                rest.median() >= -0.005 * usual[op]
                and rest.std() < grid[[op, *chosen]].std().max() / 10
            ):
                return True
    return False
