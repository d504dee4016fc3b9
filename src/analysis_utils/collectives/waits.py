"""Who waits for whom: each send paired with its receive, and each wait followed to its end."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from analysis_utils.collectives.job import Call, Job, element_counts

_TRANSFER_NAME = re.compile(r"(send|recv) (\d{1,7}) ?(?:->|<-) ?(\d{1,7})")
_ROOTED = re.compile(r"(?:\w+:)?_?(?:broadcast|gather|reduce|scatter)(?:_oop)?")

_BLOCKING = ("queued", "never called", "no dump")


@dataclass(frozen=True)
class Transfer:
    """A pending send or receive, and what its peer has for it."""

    entry: Any
    peer: int
    partner: Any
    """The peer's entry; None if it has posted none."""
    is_sure: bool
    """False if the histories cannot be lined up, and the first pending ones were paired."""

    @property
    def differs(self) -> bool:
        if self.partner is None or "" in (sizes := [self.entry.sizes, self.partner.sizes]):
            return False
        counts = set(map(element_counts, sizes))
        return len(counts) > 1 and "" not in counts


def is_send(entry: Any) -> bool:
    return "send" in entry.op


def may_be_rooted(entry: Any) -> bool:
    """Some ranks can finish a call with a root though another never makes it."""
    return not entry.op or bool(_ROOTED.fullmatch(entry.op))


class _Transfers:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._rows = job.entries[job.entries.is_p2p]
        self._batches = self._rows.groupby("batch").indices
        self._by_name = self._rows.groupby(["rank", "group", "op"], observed=True).indices
        self._queues: dict[tuple[int, str, bool, int], np.ndarray] = {}
        # A name counts ranks within the group, and so tells which of them its own rank is.
        self._ranks: dict[str, dict[int, int]] = defaultdict(dict)
        for (rank, group, op), rows in self._by_name.items():
            if name := _TRANSFER_NAME.search(op):
                self._ranks[group][int(name[2])] = rank
                self._queues[rank, group, name[1] == "send", int(name[3])] = rows
        self._pending = self._rows.pending.to_numpy()
        pending = self._rows[self._pending].itertuples()
        self._pending_at = dict(zip(np.flatnonzero(self._pending), pending, strict=True))
        self._finished_of: dict[int, dict[tuple[str, int], int]] = {}
        counts = self._rows.groupby(["rank", "group"], observed=True).p2p_seq
        counts = counts.agg(["min", "max", "nunique"])
        self._gapless = set(
            counts.index[(counts["min"] == 1) & (counts["max"] == counts["nunique"])]
        )

    def of(self, call: Any) -> list[Transfer]:
        """One for a single call, and one for each member of a batch. Empty if no peer is known."""
        members = self._entries(self._batches[call.batch]) if call.batch >= 0 else [call]
        return [found for entry in members if (found := self._transfer(entry))]

    def _entries(self, rows: Any) -> list[Any]:
        return [self._pending_at.get(i) or next(self._rows.iloc[[i]].itertuples()) for i in rows]

    def _transfer(self, entry: Any) -> Transfer | None:
        if not (name := _TRANSFER_NAME.search(entry.op)) or not self._job.has_ranks:
            return None
        own_place, peer_place = int(name[2]), int(name[3])
        peer = self._ranks[entry.group].get(peer_place)
        if peer is None and self._job.knows_members(entry.group):
            peer = dict(enumerate(self._job.members(entry.group))).get(peer_place)
        if peer is None:
            return None
        posted = self._queues[entry.rank, entry.group, is_send(entry), peer_place]
        other = self._queues.get((peer, entry.group, not is_send(entry), own_place), posted[:0])
        starts = self._common_start(entry, peer)
        if starts:
            posted, other = (
                q[self._rows.index[q] >= s] for q, s in zip((posted, other), starts, strict=True)
            )
        else:
            posted, other = posted[self._pending[posted]], other[self._pending[other]]
        place = int(np.searchsorted(self._rows.index[posted], entry.Index))
        partner = self._entries(other[place : place + 1])
        return Transfer(entry, peer, partner[0] if partner else None, starts is not None)

    def _common_start(self, entry: Any, peer: int) -> tuple[int, int] | None:
        """A row of each rank from which both have made all their sends and receives."""
        job, ranks = self._job, (entry.rank, peer)
        if all(rank in job.whole or (rank, entry.group) in self._gapless for rank in ranks):
            return 0, 0
        if entry.batch < 0 or peer not in job.rows_of:
            return None
        # A batch is waited for, so none is under way across a collective of both ranks.
        first, other = (self._finished_collectives(rank) for rank in ranks)
        shared = next((call for call in reversed(first) if call in other), None)
        return (first[shared], other[shared]) if shared else None

    def _finished_collectives(self, rank: int) -> dict[tuple[str, int], int]:
        if rank not in self._finished_of:
            rows = self._job.entries.iloc[self._job.rows_of[rank]]
            rows = rows[~(rows.pending | rows.is_p2p).to_numpy()]
            calls = zip(rows.group.tolist(), rows.seq.tolist(), strict=True)
            self._finished_of[rank] = dict(zip(calls, rows.index.tolist(), strict=True))
        return self._finished_of[rank]


@dataclass(frozen=True)
class Wait:
    """Ranks that are stuck in one call, and the ranks that they need to arrive."""

    call: Call
    entry: Any
    waiting: list[int]
    blockers: list[int]
    passed: list[int]
    """Members that got through this call, which the waiting ranks then should have too."""
    perhaps: list[int] = field(default_factory=list)
    """Ranks that may be holding it up, as when one has posted it behind an open receive."""
    transfers: list[Transfer] = field(default_factory=list)

    @property
    def needs(self) -> list[int]:
        return [*self.blockers, *self.perhaps]


def find_waits(job: Job) -> list[Wait]:
    stuck_in = defaultdict(list)
    waits, transfers = [], _Transfers(job) if job.entries.is_p2p.any() else None
    for calls in job.open_calls.values():
        for entry in calls:
            if transfers and entry.is_p2p:
                waits.append(_for_peers(job, entry, transfers.of(entry)))
            else:
                stuck_in[Call(entry.group, entry.seq)].append(entry)
    return waits + [_for_members(job, call, entries) for call, entries in stuck_in.items()]


def _is_first(job: Job, entry: Any) -> bool:
    calls = job.open_calls[entry.rank]
    return len(calls) == 1 or (calls[0].Index == entry.Index and not job.log)


def _for_members(job: Job, call: Call, entries: list[Any]) -> Wait:
    standings = job.standings(call)
    blockers = [rank for rank, (standing, _) in standings.items() if standing in _BLOCKING]
    passed = [rank for rank, (s, _) in standings.items() if s in ("finished", "moved on")]
    perhaps = [entry.rank for entry in entries if not _is_first(job, entry)]
    typical = max(entries, key=lambda entry: bool(entry.op))
    have_all_entered = passed and not _ROOTED.fullmatch(typical.op)
    if job.log and have_all_entered:
        blockers = []
    elif job.log and passed and not job.log.get("states_size"):  # an excerpt may lack a rank
        blockers = [rank for rank in blockers if rank in job.dumps]
    elif have_all_entered and typical.op.startswith("nccl:"):  # gloo also retires a failed call
        blockers = [rank for rank in blockers if rank in job.dumps]  # a lost dump's rank had too
    elif job.log and not blockers and call.group != "0":
        perhaps += quiet_ranks(job)
    elif not blockers and not have_all_entered and not job.knows_members(call.group):
        blockers = _unseen_members(job, call)
    return Wait(call, typical, [entry.rank for entry in entries], blockers, passed, perhaps)


def quiet_ranks(job: Job) -> list[int]:
    """Those that a log shows in no call."""
    return sorted(set(range(job.world_size)) - job.open_calls.keys())


def _unseen_members(job: Job, call: Call) -> list[int]:
    """Ranks that may belong to a group whose members are known only from their own entries."""
    if job.without_dump or len(job.members(call.group)) > 1:
        return job.without_dump
    return sorted(job.dumps - job.heads.keys())  # no group has one member, so an idle rank is due


def _for_peers(job: Job, entry: Any, transfers: list[Transfer]) -> Wait:
    absent, perhaps, passed = set(), set(), set()
    for transfer in transfers:
        if transfer.partner is not None and not transfer.partner.pending:
            passed.add(transfer.peer)
        elif transfer.partner is not None and job.is_open(transfer.partner):
            perhaps.add(transfer.peer)
        else:
            absent.add(transfer.peer)
    # A batch stays pending until its last member is done, so some of its peers may be served.
    if len(absent | perhaps) > 1 and not all(transfer.is_sure for transfer in transfers):
        absent, perhaps = set(), absent | perhaps
    if not transfers:  # the peer is unknown
        perhaps = set(quiet_ranks(job) if job.log else job.without_dump)
    if not _is_first(job, entry):
        perhaps.add(entry.rank)
    served = [] if absent or perhaps else sorted(passed)
    call = Call(entry.group, entry.seq)
    return Wait(call, entry, [entry.rank], sorted(absent), served, sorted(perhaps), transfers)


def dead_ends(job: Job, waits: list[Wait]) -> list[tuple[list[int], list[Wait]]]:
    """The sets of ranks and waits that lead to nothing outside themselves.

    A lone rank is one that others need but that is in no call. A lone wait is a call that lacks
    nobody. In anything larger, the ranks wait for each other.
    """
    size = job.world_size
    # Ranks point at waits and waits at ranks, so a group of n costs n edges, not n².
    edges = [(rank, size + i) for i, wait in enumerate(waits) for rank in wait.waiting]
    edges += [(size + i, rank) for i, wait in enumerate(waits) for rank in wait.needs]
    start, end = np.array(edges).T
    graph = coo_array((np.ones(len(start)), (start, end)), shape=(size + len(waits),) * 2)
    component = connected_components(graph, connection="strong")[1]
    leads_on = set(component[start][component[start] != component[end]])
    nodes = defaultdict(list)
    for node in np.unique(end).tolist():
        if component[node] not in leads_on:
            nodes[component[node]].append(node)
    return [
        (
            [node for node in node_ranks if node < size],
            [waits[node - size] for node in node_ranks if node >= size],
        )
        for node_ranks in nodes.values()
    ]
