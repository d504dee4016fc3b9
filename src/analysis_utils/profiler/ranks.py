"""From each rank's trace: how long it worked, and how long it stood in each call to the others.

Only durations are compared between ranks, never timestamps, since their clocks differ.
"""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import pandas as pd

from analysis_utils.profiler import communication, job, matching
from analysis_utils.profiler.events import Event, Inputs, args_of
from analysis_utils.profiler.timeline import Spans, Timeline

_CALL = re.compile(r"(?:nccl|rccl|gloo|xccl):(\S+)")
NAME_THEM = "Put each trace's rank into its name, as in rank3.json."
_MOST_NAMES = 40
_ROUNDING = 1.0
"""In microseconds. A kernel that begins so shortly before a call ends really follows it."""
_SENT_AND_RECEIVED = re.compile("to_?all|gather|scatter")
"""NCCL runs these collectives with its kernel for sends and receives."""


class _Call(msgspec.Struct):
    """The `args` of `record_param_comms`, which Kineto copies to the call's kernel."""

    group: str = msgspec.field(default="", name="Process Group Name")
    members: str = msgspec.field(default="", name="Process Group Ranks")
    op: str = msgspec.field(default="", name="Collective name")
    seq: int = msgspec.field(default=-1, name="Seq")
    size: int = msgspec.field(default=0, name="In msg nelems")
    source: int = msgspec.field(default=-1, name="Src Rank")
    target: int = msgspec.field(default=-1, name="Dst Rank")


@dataclass
class Timings:
    """What one trace holds, without its events. Times are in seconds."""

    rank: int | None
    world_size: int
    groups: list[list[int]]
    """The members of each process group that it belongs to."""
    calls: pd.DataFrame
    """`matching.CALL_COLUMNS` but the rank, and the `local_peer`: a place in the call's group."""
    steps: dict[int, float]
    """The length of each step; empty if the profiler counted none."""
    lost_steps: list[int]
    span: float
    work: pd.DataFrame
    """The `seconds` of its longest operations, by `step` and `op`."""


def timings_of(timeline: Timeline) -> Timings:
    calls, working, activity = _calls_and_work(timeline)
    calls.sort(key=lambda call: call[0].ts)
    on_gpu = not any(call.name.startswith("gloo") for call, _ in calls[:1])
    blocked = _blocked([call for call, _ in calls], activity, may_enclose=on_gpu)
    hosts = Spans(
        e for e in timeline.operations if e.name.startswith(("c10d::", "record_param_comms"))
    )
    marked = Spans(event for event in timeline.annotations if _CALL.match(event.name))
    rows = [
        _described(call, asked, hosts, marked) | {"step": timeline.step_of(_start(asked))}
        for call, asked in calls
    ]
    columns = ["step", "op", "group", "stream", "seq", "size", "peer", "local_peer", "line"]
    events = [event for event, _ in working + calls]
    span = max((e.end for e in events), default=0) - min((e.ts for e in events), default=0)
    listed = timeline.groups if isinstance(timeline.groups, list) else []
    groups = [_members(group.get("ranks")) for group in listed if isinstance(group, dict)]
    return Timings(
        timeline.rank,
        timeline.world_size or 0,
        [members for members in groups if timeline.rank in members],
        pd.DataFrame(rows, columns=columns).assign(blocked=blocked / 1e6),
        timeline.step_lengths,
        timeline.lost_steps,
        span / 1e6,
        _work(working, timeline),
    )


Asked = list[tuple[Event, Event]]
"""Events, each with the one on the host that started it."""


def _calls_and_work(timeline: Timeline) -> tuple[Asked, Asked, list[Event]]:
    """Also returns every event which shows that the rank was not blocked."""
    calls: Asked = []
    working: Asked = []
    for kernel, launch in timeline.kernels:
        is_call = communication.is_a_kernel(kernel.name)
        (calls if is_call else working).append((kernel, launch or kernel))
    marks = [event for event in timeline.annotations if _CALL.match(event.name)]
    on_host = [(mark, mark) for mark in marks if mark.name.startswith("gloo")]
    if calls or (working and not on_host):
        copies = [(copy, launch or copy) for copy, launch in timeline.copies]
        loading = [(event, event) for event in timeline.annotations if "DataLoader" in event.name]
        return calls, working + copies + loading, [kernel for kernel, _ in working]
    named = {*map(id, marks), *map(id, timeline.steps)}
    activity = [e for e in timeline.annotations + timeline.operations if id(e) not in named]
    around = Spans(activity)
    holding = {id(outer) for mark, _ in on_host for outer in around.around(mark)}
    outermost = Spans(e for e in activity if id(e) not in holding).outermost()
    return on_host, [(event, event) for event in outermost], activity


def _work(working: Asked, timeline: Timeline) -> pd.DataFrame:
    seconds: dict[tuple[int | None, str], float] = defaultdict(float)
    for event, asked in working:
        name = event.name.replace("(anonymous namespace)::", "").removeprefix("void ")
        name = name if event is asked else re.split("[<(]", name)[0].strip()  # without its C++
        seconds[timeline.step_of(_start(asked)), name[:80]] += event.dur / 1e6
    rows = [(step, op, total) for (step, op), total in seconds.items()]
    work = pd.DataFrame(rows, columns=["step", "op", "seconds"]).astype({"seconds": float})
    longest = work.groupby("op").seconds.sum().nlargest(_MOST_NAMES).index
    return work.assign(op=work.op.where(work.op.isin(longest), job.OTHER))


def _start(event: Event) -> Event:
    return Event(pid=event.pid, tid=event.tid, ts=event.ts)


def _blocked(calls: list[Event], activity: list[Event], may_enclose: bool) -> np.ndarray:
    """For each call, the microseconds from the rank's last other activity to the call's end.

    So a call that runs beside the work costs nothing. An annotation may enclose a call that
    blocks, but a kernel that encloses one is work.
    """
    starts, ends = (np.array([getattr(call, name) for call in calls]) for name in ("ts", "end"))
    finished = np.sort([-np.inf, *ends, *(event.end for event in activity)])
    since = np.maximum(starts, finished[np.searchsorted(finished, ends) - 1])
    if may_enclose:
        in_order = sorted(activity, key=lambda event: event.ts)
        reached = np.maximum.accumulate([-np.inf, *(event.end for event in in_order)])
        since = np.maximum(
            since, reached[np.searchsorted([e.ts for e in in_order], ends - _ROUNDING)]
        )
    return np.maximum(ends - since, 0)


def _described(call: Event, asked: Event, hosts: Spans, marked: Spans) -> dict[str, Any]:
    """`asked` is the event on the host: a kernel's launch, or gloo's own annotation."""
    around = hosts.around(_start(asked))
    described = (args_of(event, _Call) for event in [call, *around])
    stated = next((each for each in described if each.group or each.op), _Call())
    mark = asked if _CALL.match(asked.name) else next(iter(marked.around(asked)), call)
    named = _CALL.match(mark.name)
    op = named[1] if named else stated.op or communication.operation_of(call.name)
    if "SendRecv" in call.name and not (
        communication.direction(op) or _SENT_AND_RECEIVED.search(op)
    ):
        op = "send_recv"  # a batch of them, which PyTorch calls "coalesced"
    transfers = (
        args_of(e, Inputs).values for e in around if e.name in ("c10d::send", "c10d::recv_")
    )
    local = "".join(map(str, next(transfers, [])[2:3]))
    return {
        "op": op,
        "group": stated.members if stated.members.strip("[] ") else stated.group,
        "stream": stated.group,
        "seq": stated.seq if abs(stated.seq) < 2**62 else -1,
        "size": float(stated.size),
        "peer": min(max(stated.source, stated.target, -1), matching.MOST_RANKS),
        "local_peer": int(local) if local.isdecimal() and len(local) < 9 else -1,
        "line": call.number,
    }


def _members(ranks: object) -> list[int]:
    """From a list, or from its text. PyTorch cuts a long one short with "...": that gives none."""
    text = str(ranks)
    is_whole = re.fullmatch(r"\[[\d, ]+\]", text)
    return [int(rank) for rank in re.findall(r"\d{1,6}", text)] if is_whole else []


def job_of(traces: list[Timings]) -> tuple[pd.DataFrame, dict[str, Any]]:
    """The matched calls of all ranks, and the job's context. Every trace must know its rank."""
    has_steps = 2 * sum(bool(timings.steps) for timings in traces) >= len(traces)
    calls, steps, work = [], [], []
    for timings in sorted(traces, key=lambda timings: timings.rank or 0):
        made, done, lengths = timings.calls, timings.work, timings.steps
        if not has_steps:  # the whole recording is all that there is to compare
            made, done, lengths = made.assign(step=0), done.assign(step=0), {0: timings.span}
        made = made[made.step.isin(list(lengths))]
        # A step with no call does not count: it was begun as the profiler stopped.
        blocked = made.groupby("step").blocked.sum()
        own = pd.DataFrame({"length": pd.Series(lengths, blocked.index, float)})
        steps.append(own.assign(rank=timings.rank, work=own.length - blocked).reset_index())
        calls.append(made.assign(rank=timings.rank))
        work.append(done[done.step.isin(blocked.index)].assign(rank=timings.rank))
    every, by_step, by_op = (
        pd.concat(part, ignore_index=True).astype({"step": int, "rank": int})
        for part in (calls, steps, work)
    )
    members = {group: _members(group) for group in every.group.unique()}
    groups = {timings.rank: timings.groups for timings in traces}
    every["peer"] = matching.best_peers(every, _readings_of_peers(every, members, groups))
    listed = [*members.values(), *(group for own in groups.values() for group in own)]
    stated = max(timings.world_size for timings in traces)
    roster = job.Roster(
        present=sorted(rank for rank in groups if rank is not None),
        size=max(stated, *(max(group, default=-1) + 1 for group in listed), 0),
        is_stated=bool(stated),
        members=members,
    )
    matched, context = job.assembled(every, by_step, by_op, roster)
    # A step that only some ranks lost shows as a gap of those ranks.
    lost = {step for timings in traces for step in timings.lost_steps} - set(by_step.step)
    return matched, context | {
        "has_steps": has_steps,
        "from_traces": True,
        "lost_steps": sorted(lost),
    }


def _readings_of_peers(
    calls: pd.DataFrame, members: dict[str, list[int]], groups: dict[Any, list[list[int]]]
) -> list[pd.Series]:
    """A peer is a place in the call's group, and gloo's trace does not say which group that is.

    So each reading takes another one: the whole job, each rank's first group, its second, ...
    """
    open_calls = calls[(calls.peer < 0) & (calls.local_peer >= 0)]
    distinct = open_calls[["rank", "group", "local_peer"]].drop_duplicates()
    readings = []
    for choice in range(-1, max(map(len, groups.values())) if len(distinct) else 0):
        peers = []
        for rank, group, place in distinct.itertuples(index=False):
            own = members[group] or (groups[rank][choice:] or [[]])[0]
            if choice < 0 and not members[group]:
                peers.append(place)
            else:
                peers.append(own[place] if place < len(own) else -1)
        mapped = open_calls[distinct.columns].merge(distinct.assign(peer=peers), "left").peer
        readings.append(mapped.set_axis(open_calls.index).reindex(calls.index).fillna(calls.peer))
    return readings
