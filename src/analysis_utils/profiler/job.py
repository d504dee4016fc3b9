"""A job's calls, steps and work, from traces or timers, as the plain data that is saved with a run.

The context that `assembled` returns holds these tables, each as a dictionary of columns:

- `steps`: the `length`, `work`, `wait` and `transfer` of each `rank` and `step` that can be
  compared; how much of that work is `chores`; and the `op` that took most beyond its usual time;
- `work`: for each `rank` and `op`, the mean `seconds` in a step, and the median as `usual`;
- `waits`: the `wait` and `transfer` of each `rank`, by the rank that it `waited_for`, or -1;
- `waited`: the `seconds` for which each rank was `waited_for` in each `step`;
- `links`: the typical `transfer` of each group or pair. Those of one `role` can be compared.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from analysis_utils.profiler import lockstep, matching

UNRECORDED = "time outside any recorded operation"
OTHER = "other operations"
_MOST_OPERATIONS = 60
_CELL = ["rank", "step"]


@dataclass
class Roster:
    """What the files say of the job's ranks."""

    present: list[int]
    size: int = 0
    """The least number of ranks that they prove."""
    is_stated: bool = False
    """Whether `size` is the job's own world size."""
    first: int = 0
    stages: dict[int, int] = field(default_factory=dict)
    members: dict[str, list[int]] = field(default_factory=dict)
    """By a call's `group`."""
    hosts: dict[int, str] = field(default_factory=dict)
    names: dict[int, str] = field(default_factory=dict)
    """For a rank that the files number differently: "rank 1 of host n2"."""

    @property
    def missing(self) -> list[int]:
        size = min(max(self.size + self.first, max(self.present) + 1), 100_000)
        return sorted(set(range(self.first, size)) - set(self.present))


def assembled(
    calls: pd.DataFrame,
    steps: pd.DataFrame,
    work: pd.DataFrame,
    roster: Roster,
    cut_short: Collection[tuple[int, int]] = (),
) -> tuple[pd.DataFrame, dict[str, Any]]:
    """The matched calls, and the context.

    `calls` has `matching.CALL_COLUMNS`, in each rank's order of time. `steps` has the `length` and
    the `work` of each `rank` and `step`, and `work` their `seconds` by `op`. `cut_short`
    lists the ranks' steps that are known to be incomplete.
    """
    calls = calls[matching.CALL_COLUMNS].reset_index(drop=True)
    stages = roster.stages or matching.stages(calls, roster.members)
    is_complete = matching.is_complete(calls, steps, stages)
    is_complete = is_complete & ~pd.MultiIndex.from_frame(steps[_CELL]).isin(list(cut_short))
    whole = steps[is_complete].set_index(_CELL).sort_index()
    is_whole = pd.MultiIndex.from_frame(calls[_CELL]).isin(whole.index)
    calls = matching.matched(calls, pd.Series(is_whole, calls.index))
    by_op = _by_operation(work, whole)
    stage = whole.index.get_level_values("rank").map(lambda rank: stages.get(rank, 0))
    beyond = by_op - by_op.groupby(stage).transform("median")
    peers = [stage.to_numpy(), whole.index.get_level_values("step").to_numpy()]
    per_rank = by_op.groupby(level=0)
    means = pd.DataFrame({"seconds": per_rank.mean().stack(), "usual": per_rank.median().stack()})
    counted = calls[is_whole | calls.is_matched]
    in_calls = counted.groupby(_CELL)[["wait", "transfer"]].sum().reindex(whole.index, fill_value=0)
    attributed = counted[counted.waited_for >= 0]
    tables = {
        "steps": whole[["length", "work"]]
        .join(in_calls)
        .assign(chores=_chores(by_op), op=beyond.idxmax(axis=1))
        .reset_index(),
        "work": means[means.seconds > 0].rename_axis(["rank", "op"]).reset_index(),
        "waits": counted.groupby(["rank", "waited_for"], as_index=False)[
            ["wait", "transfer"]
        ].sum(),
        "waited": attributed.groupby(["waited_for", "step"]).wait.sum().reset_index(name="seconds"),
        "links": _links(calls[calls.is_matched]),
        "incomplete": steps.loc[~is_complete, _CELL].drop_duplicates(),
    }
    return calls, {name: table.to_dict("list") for name, table in tables.items()} | {
        "stages": [list(pair) for pair in stages.items()],
        "hosts": [list(pair) for pair in roster.hosts.items()],
        "names": [list(pair) for pair in roster.names.items()],
        "present": roster.present,
        "missing": roster.missing,
        "is_size_stated": roster.is_stated,
        "bubble": _bubble(calls, stages),
        "hidden_wait": lockstep.hidden_wait(by_op, peers, UNRECORDED),
        "is_in_lockstep": lockstep.is_in_lockstep(by_op, peers),
        "calls": calls.op.unique().tolist()[:_MOST_OPERATIONS],
    }


def _by_operation(work: pd.DataFrame, steps: pd.DataFrame) -> pd.DataFrame:
    """Seconds, as each rank's steps by operations. They add up to at least the step's work."""
    longest = work.groupby("op").seconds.sum().nlargest(_MOST_OPERATIONS).index
    op = work.op.where(work.op.isin(longest), OTHER).rename("op")
    by_op = work.groupby([work["rank"], work.step, op]).seconds.sum().unstack(fill_value=0.0)
    by_op = by_op.reindex(steps.index, fill_value=0.0)
    rest = steps.work - by_op.sum(axis=1)
    by_op[UNRECORDED] = rest.where(rest > 1e-9 * steps.work, 0.0)
    return by_op


def _chores(by_op: pd.DataFrame) -> pd.Series:
    """The seconds of what a rank runs in some steps only, while most ranks do not run it."""
    runs = by_op.drop(columns=[UNRECORDED, OTHER], errors="ignore") > 0
    is_occasional = runs.groupby(level=0).transform("mean") < 0.75
    is_its_own = runs.groupby(level=1).transform("mean") <= 0.5
    return by_op[runs.columns].where(is_occasional & is_its_own).sum(axis=1)


def _links(calls: pd.DataFrame) -> pd.DataFrame:
    """Groups have one role if their ranks use them at the same place in a step, and as often.

    So a tensor-parallel all-reduce is never held against a data-parallel one, with its own load.
    """
    calls = calls[calls.link != ""]
    is_pair = ~calls.is_collective
    kind = calls.op.mask(is_pair, "send")
    place = calls[~is_pair].groupby(_CELL).cumcount().reindex(calls.index, fill_value=0)
    links = calls.assign(op=kind, place=place).groupby(["op", "link"], as_index=False)
    links = links.agg(
        transfer=("transfer", "median"),
        calls=("rank", "size"),
        ranks=("rank", "nunique"),
        steps=("step", "nunique"),
        place=("place", "min"),
        size=("size", "median"),
    )
    often = (links.calls / links.ranks / links.steps).round().mask(links.op == "send", 0)
    role = links.groupby([links.op, links.place, links["size"], often]).ngroup()
    return links[["op", "link", "transfer", "calls", "ranks"]].assign(role=role)


def _bubble(calls: pd.DataFrame, stages: dict[int, int]) -> float:
    """The time to fill and drain a pipeline, as a share of a stage's work; 0 for other jobs."""
    transfers = calls[~calls.is_collective].groupby(_CELL).size().groupby("rank").median()
    if not stages or transfers.empty:
        return 0.0
    micro_batches = max(transfers.min() / 2, 1)  # the first stage sends and receives each one
    return float((len(np.unique(list(stages.values()))) - 1) / micro_batches)


def completed(context: dict[str, Any]) -> dict[str, Any]:
    """A context with every key. Tables that were saved with format 1 may lack some."""
    steps, work, links = context["steps"], context["work"], context["links"]
    # Such a table holds only each rank's totals, so its steps get equal parts.
    ranks = pd.Series(steps["rank"], dtype=int)
    totals = pd.DataFrame(context["waits"]).groupby("rank")[["wait", "transfer"]].sum()
    cells = totals.div(ranks.value_counts(), axis=0).reindex(ranks).fillna(0)
    absent = {
        "waited": {"waited_for": [], "step": [], "seconds": []},
        "incomplete": {"rank": [], "step": []},
        "present": sorted(set(steps["rank"])),
        "from_traces": "has_steps" in context,
        "has_steps": True,
        "is_size_stated": "has_steps" in context,
        "bubble": 0.0,
        "are_running_means": False,
        "hidden_wait": None,
        "is_in_lockstep": False,
        "calls": [],
        "loads": {},
        "rates": {},
        "device": "",
        "lost_steps": [],
    } | {key: [] for key in ("hosts", "names", "missing")}
    return (absent | context) | {
        "steps": cells.assign(op=UNRECORDED, chores=0.0).to_dict("list") | steps,
        "work": {"usual": work["seconds"]} | work,
        "links": {"role": links["op"]} | links,
    }
