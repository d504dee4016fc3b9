"""The tidy table of collectives, and the job that it shows: its groups, and where ranks stand."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd

from analysis_utils.runs import Run

DEFAULTS = {
    "rank": None,  # in the whole job; missing where the file does not say
    "group": "0",  # the process group's name, which all its members share
    "description": "",
    "seq": 0,  # the number of the collective in its group
    "op": "",
    "sizes": "",
    "dtypes": "",
    "pending": True,
    "is_p2p": False,  # a send, a receive, or the entry that closes a batch of them
    "state": "scheduled",
    "created_ns": 0,
    "stack": "",
    "p2p_seq": 0,  # the number of a send, a receive or a batch on this rank
    "batch": -1,  # shared by the calls that were coalesced into one
    "received": -1,  # how many elements an all_to_all awaits, where that is known
}
COLUMNS = list(DEFAULTS)

Standing = Literal["waiting", "queued", "finished", "moved on", "never called", "no dump"]


def from_rows(rows: list[dict[str, Any]], *further: str) -> pd.DataFrame:
    table = pd.DataFrame([DEFAULTS | row for row in rows], columns=[*COLUMNS, *further])
    types = {name: type(value) for name, value in DEFAULTS.items()}
    return table.astype(types | dict.fromkeys(["rank", *further], "Int64"))


def usual_op(name: str) -> str:
    """ALLREDUCE, as logs write it, is all_reduce in dumps."""
    return (
        name.lower()
        .replace("alltoall", "all_to_all")
        .replace("allr", "all_r")
        .replace("allg", "all_g")
        .replace("reducescatter", "reduce_scatter")
    )


def element_counts(sizes: str) -> str:
    """A collective moves flat buffers, so [[2, 4]] and [[8]] agree."""
    tensors = re.findall(r"\[([-\d, ]*)\]", sizes[1:-1])
    return ",".join(f"{math.prod(map(float, re.findall(r'[0-9]+', shape)))}" for shape in tensors)


@dataclass(frozen=True, order=True)
class Call:
    """A collective is known by its group's name and its sequence number, never by position."""

    group: str
    seq: int


class Job:
    def __init__(self, run: Run) -> None:
        table = run.table.reset_index(drop=True)
        table = table.assign(**{name: DEFAULTS[name] for name in DEFAULTS if name not in table})
        self.log: dict[str, Any] = run.context.get("log", {})
        """What kind of log the entries come from; empty for dumps."""
        self.whole = set(run.context.get("whole", []))
        """The ranks whose every call is known."""
        self.is_pasted = bool(run.context.get("pasted"))
        self.has_ranks = bool(table["rank"].notna().all())
        # Where the file names no ranks, row numbers stand in; they are never reported.
        self.entries = table.assign(
            rank=table["rank"].astype(int) if self.has_ranks else table.index
        )
        self.world_size: int = run.context.get("world_size") or int(self.entries["rank"].max()) + 1
        self.dumps = set(run.context.get("dumps", range(self.world_size)))
        self.without_dump = sorted(set(range(self.world_size)) - self.dumps)
        self._listed: dict[str, list[int]] = run.context.get("members", {})
        self._finished: dict[str, dict[str, int]] = run.context.get("finished", {})
        self.collectives = _one_row_a_call(self.entries)
        self._rows = self.collectives.groupby("group", observed=True).indices
        self._members: dict[str, list[int]] = {}

    def in_group(self, group: str) -> pd.DataFrame:
        return self.collectives.iloc[self._rows.get(group, [])]

    def knows_members(self, group: str) -> bool:
        return group in self._listed or self._is_default(group)

    def knows_every_member(self, group: str) -> bool:
        """Whether the data state who is in it, so that no rank can be overlooked."""
        if self.log:
            return group == "0" and bool(self.log.get("states_size"))
        return group in self._listed

    def members(self, group: str) -> list[int]:
        if group in self._listed:
            return self._listed[group]
        if group not in self._members:
            users = self.entries["rank"][self.entries.group == group].unique()
            self._members[group] = sorted(
                range(self.world_size) if self._is_default(group) else users.tolist()
            )
        return self._members[group]

    def is_mostly_silent(self, group: str = "0") -> bool:
        """Whether most of a group's ranks, by default the job's, have no dump or no line."""
        return self.silent_share(group) > 0.5

    def silent_share(self, group: str) -> float:
        ranks = range(self.world_size) if group == "0" else self.members(group)
        unseen: int = self.log.get("unseen", 0)
        return (len(set(ranks) - self.dumps) + unseen) / max(len(ranks) + unseen, 1)

    def _is_default(self, group: str) -> bool:
        return group == "0" or self._descriptions.get(group) == "default_pg"

    @cached_property
    def _descriptions(self) -> dict[str, str]:
        first = self.entries.drop_duplicates("group")
        return dict(zip(first.group, first.description, strict=True))

    def group_name(self, group: str) -> str:
        description = self._descriptions.get(group)
        if group.startswith("?"):
            return "an unnamed group"
        if self._is_default(group):
            return "the default group"
        return f"group {group}" + (
            "" if description in (None, "", "undefined") else f" ({description})"
        )

    @cached_property
    def open_calls(self) -> dict[int, list[Any]]:
        """The calls that each rank may be stuck in, oldest first.

        That is its oldest pending collective or batch, since later ones queue behind it, and any
        single send or receive before that: the rank may or may not be waiting for those. A log
        does not show the order of a rank's calls, so there all are open.
        """
        pending = self.entries[self.entries.pending]
        if pending.empty:
            pending = self._given_up()
        holds_up = ~(pending.is_p2p & (pending.batch < 0)) & (not self.log)
        is_queued = holds_up.groupby(pending["rank"]).cumsum() > holds_up
        found = defaultdict(list)
        for entry in pending[~is_queued].drop_duplicates(["rank", "group", "op"]).itertuples():
            found[entry.rank].append(entry)
        return dict(found)

    @cached_property
    def heads(self) -> dict[int, Any]:
        """The furthest that each stuck rank can have got."""
        return {rank: calls[-1] for rank, calls in self.open_calls.items()}

    def is_open(self, entry: Any) -> bool:
        return any(
            open_call.Index == entry.Index or open_call.batch == entry.batch >= 0
            for open_call in self.open_calls.get(entry.rank, [])
        )

    @cached_property
    def rows_of(self) -> dict[int, np.ndarray]:
        return self.entries.groupby("rank").indices

    def totals(self, group: str) -> pd.DataFrame:
        """By `seq`, the elements `sent` and `received` in each all_to_all that all members show."""
        rows = self.entries[(self.entries.group == group) & (self.entries.received >= 0)]
        rows = rows.drop_duplicates(["rank", "seq"])
        counts = (element_counts(sizes).split(",") for sizes in rows.sizes)
        rows = rows.assign(sent=[sum(int(float(n or 0)) for n in own) for own in counts])
        calls = rows.groupby("seq")
        totals = calls[["sent", "received"]].sum().assign(pending=calls.pending.all())
        return totals[calls.size() == len(self.members(group))]

    def _given_up(self) -> pd.DataFrame:
        """Gloo and its like retire a call that timed out. One that a member lacks is not done."""
        names = pd.Series(self.collectives.op.unique(), dtype=str)
        gloo = self.collectives[self.collectives.op.isin(names[names.str.match(r"(?!nccl:)\w+:")])]
        last = gloo.groupby(["group", "rank"], observed=True).seq.max()
        reached_by_all = last.groupby("group", observed=True).min().to_dict()
        return gloo[gloo.seq.to_numpy() == np.array([reached_by_all[g] + 1 for g in gloo.group])]

    @cached_property
    def _window_starts(self) -> dict[int, int]:
        """When each buffer's history begins. A call made before that may have scrolled out."""
        first = self.entries.drop_duplicates("rank").loc[lambda rows: ~rows.pending]
        return dict(zip(first["rank"], first.created_ns, strict=True))

    def standings(self, call: Call) -> dict[int, tuple[Standing, Any]]:
        """Where each member stands towards a call, with the entry that shows it, if any."""
        rows = self.in_group(call.group)
        nearest = rows[rows.seq >= call.seq].drop_duplicates("rank")
        entries = {entry.rank: entry for entry in nearest.itertuples()}
        counters = self._finished.get(call.group, {})
        present, made_at = set(rows["rank"].unique()), nearest.created_ns.min()
        standings: dict[int, tuple[Standing, Any]] = {}
        for rank in self.members(call.group):
            entry = entries.get(rank)
            standing: Standing
            if rank not in self.dumps:
                standing = "no dump"
            elif entry is None:
                has_passed = counters.get(str(rank), -1) >= call.seq
                has_passed |= rank not in present and self._window_starts.get(rank, 0) > made_at
                standing = "moved on" if has_passed else "never called"
            elif entry.seq > call.seq:  # this one has scrolled out of the buffer, or is done
                standing = "moved on"
            elif self.is_open(entry):
                standing = "waiting"
            else:
                standing = "queued" if entry.pending else "finished"
            standings[rank] = (standing, entry)
        return standings


def _one_row_a_call(entries: pd.DataFrame) -> pd.DataFrame:
    """The collectives. A batch keeps its first row, with the sizes of all its members."""
    calls = entries[~entries.is_p2p]
    batched = calls[calls.batch >= 0]
    if batched.empty:
        return calls
    tensors = batched.sizes.astype(str).str[1:-1]
    sizes = (
        "[" + (tensors + ", ").mask(tensors == "", "").groupby(batched.batch).sum().str[:-2] + "]"
    )
    # A batch at the start of a buffer may have lost members.
    is_cut = batched.index.isin(entries.drop_duplicates("rank").index) & ~batched.pending
    firsts = batched.assign(sizes=batched.batch.map(sizes).mask(is_cut, ""))
    firsts = firsts.assign(
        op=firsts.op.astype(str).mask(is_cut, ""),
        dtypes=firsts["dtypes"].astype(str).mask(is_cut, ""),
    )
    return pd.concat([calls[calls.batch < 0], firsts.drop_duplicates("batch")]).sort_index()
