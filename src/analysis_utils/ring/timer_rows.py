"""The rows of a table of timers as one job: its ranks and steps, each told apart and held once."""

import re
from pathlib import Path

import pandas as pd

from analysis_utils import wording
from analysis_utils.errors import InputError
from analysis_utils.profiler.job import Roster
from analysis_utils.profiler.matching import MOST_RANKS
from analysis_utils.runs import premise

_CELL = ["rank", "step"]
_USUALLY = 0.75


def numbered(table: pd.DataFrame, notes: list[str]) -> tuple[pd.DataFrame, Roster]:
    """With ranks that are unique in the job, and steps that are unique in the run."""
    names = {}
    if "host" in table and (table.groupby("rank").host.nunique() > 1).any():
        hosts = sorted(table.host.fillna("").unique(), key=_in_natural_order)
        per_host = int(table["rank"].max()) + 1
        own = table.host.fillna("").map({host: i * per_host for i, host in enumerate(hosts)})
        local, table = table["rank"], table.assign(rank=table["rank"] + own)
        places = table.assign(local=local).drop_duplicates("rank").itertuples()
        names = {p.rank: f"rank {p.local} of host {wording.shorten(str(p.host))}" for p in places}
        notes.append(
            "Each host numbers its own ranks. They are numbered through here, in the order "
            f"{wording.listing(map(wording.shorten, hosts), limit=4)}."
        )
    if "epoch" in table and (table.groupby(_CELL).epoch.nunique() > 1).any():
        table = table.assign(step=table.groupby(["epoch", "step"], dropna=False).ngroup())
        notes.append("Each epoch numbers its own steps. They are numbered through here, from 0.")
    present = sorted(table["rank"].unique().tolist())
    stated = table.get("world_size", pd.Series([0])).fillna(0).clip(0, MOST_RANKS).max()
    # 1 to 8 is a whole job that counts from one, while 1 to 7 lacks its rank 0.
    is_from_one = present == list(range(1, len(present) + 1)) and (
        len(present) == stated if stated else len(present) % 2 == 0
    )
    if is_from_one:
        notes.append(f"Took the ranks to count from 1, since there are 1 to {len(present):,}.")
    by_rank = table.groupby("rank")
    stages = pd.Series(dtype=int)
    if "stage" in table:
        stages = by_rank.stage.first().fillna("").astype("category").cat.codes.astype(int)
    return table, Roster(
        present,
        size=int(stated),
        is_stated=bool(stated),
        first=int(is_from_one),
        stages=stages.to_dict() if stages.nunique() > 1 else {},
        hosts=by_rank.host.first().dropna().to_dict() if "host" in table else {},
        names=names,
    )


def _in_natural_order(name: str) -> list[object]:
    """So that node2 comes before node10."""
    parts = re.split(r"([0-9]{1,18})", name)
    return [int(part) if i % 2 else part for i, part in enumerate(parts)]


def without_copies(table: pd.DataFrame, notes: list[str]) -> pd.DataFrame:
    """Equal rows may be two calls that took equally long, so only a surplus of them is a copy."""
    same = table.groupby([name for name in table if name not in ("line", "file")], dropna=False)
    number, times = same.cumcount(), same.op.transform("size")
    if not number.any():
        return table
    cells = [table["rank"], table.step]
    # A whole step was written k times if each of its rows is there k times or more, unless other
    # steps are as long without that, or the times never vary.
    k, rows = times.groupby(cells).transform("min"), times.groupby(cells).transform("size")
    varies = table.groupby(["rank", "op"]).duration.nunique().max() > 1 or (k == 1).any()
    is_copy = (number >= times / k) & ~rows.isin(rows[k == 1].unique()) & varies
    # A single timer was written again if it is there more often than in any ordinary step.
    kept = table[~is_copy]
    own = kept.groupby([*_CELL, "op"]).op.transform("size")
    usual = own.groupby([kept.op, kept.get("stage", kept.op)]).transform("median")
    is_surplus = (number[kept.index] > 0) & (own == 2) & (usual == 1)
    is_copy |= (is_surplus & ~kept.op.str.contains("send|rec[ve]", case=False)).reindex(
        table.index, fill_value=False
    )
    if is_copy.any():
        notes.append(
            f"Counted once what is there again: {wording.count(int(is_copy.sum()), 'timer')} of "
            f"rank {wording.ranges(table['rank'][is_copy], 4)}."
        )
    return table[~is_copy]


def in_one_series(table: pd.DataFrame, notes: list[str]) -> pd.DataFrame:
    """Where a rank's steps begin again, as after a restart, the later ones are numbered on."""
    series = [table["rank"], table.op, table.get("file", table.op)]
    goes_back = table.step.groupby(series).diff() < 0
    attempt = goes_back.groupby(series).cumsum()
    per_op = attempt.groupby(series).max().groupby(level=0).quantile(0.25, interpolation="lower")
    # Rows in any other order, such as by their time, go back far more often.
    is_restarted = per_op.between(1, max(1, table.step.nunique() / 5))
    attempt = attempt.where(table["rank"].map(is_restarted), 0).clip(
        upper=table["rank"].map(per_op)
    )
    if not (attempt.groupby([table["rank"], table.step]).nunique() > 1).any():
        return table
    steps = table.step.groupby(attempt).agg(["min", "max"])
    lengths = steps["max"] - steps["min"] + 1
    shift = steps["min"].iloc[0] + lengths.cumsum() - lengths - steps["min"]
    notes.append(
        premise(
            f"The steps begin again at {steps['min'].iloc[1]}, as after a restart, so the later "
            f"ones are numbered on from {steps['max'].iloc[0] + 1}. If they are another "
            "host's, add a column host."
        )
    )
    return table.assign(step=table.step + attempt.map(shift))


def check_one_run(table: pd.DataFrame, folder: Path) -> None:
    if "file" not in table:
        return
    timers = table.drop_duplicates([*_CELL, "op", "file"])
    if (again := timers[timers.duplicated([*_CELL, "op"], keep=False)]).empty:
        return
    first = next(again.itertuples())
    files = again.file[(again["rank"] == first.rank) & (again.step == first.step)].unique()
    raise InputError(
        f"{folder}: {wording.listing(files, limit=3)} each time step {first.step} of rank "
        f"{first.rank}. If they are from several hosts, add a column host. If they are several "
        "runs, name one of them, or use compare."
    )


def cut_short(table: pd.DataFrame) -> pd.MultiIndex:
    """The steps that lack a timer which their rank usually has, and which others have there."""
    common = table.op.value_counts().index[:100]
    has = table[table.op.isin(common)].groupby([*_CELL, "op"]).size().unstack().notna()
    is_usual = has.groupby(level=0).transform("mean") >= _USUALLY
    is_due = has.groupby(level=1).transform("any")
    return has.index[(is_usual & is_due & ~has).any(axis=1)]
