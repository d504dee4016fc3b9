"""A job's ranks: how long each one worked, and how long it stood in each call to the others.

Only durations are compared between ranks, never timestamps, since their clocks differ.
"""

import math
import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import pandas as pd

from analysis_utils.profiler.events import Event, Inputs, args_of
from analysis_utils.profiler.timeline import Spans, Timeline

CALL_COLUMNS = ["rank", "step", "op", "group", "peer", "blocked", "line"]
"""`blocked` is the time in which the rank did nothing else. `peer` is -1 unless it is known."""
UNRECORDED = "time outside any recorded operation"
_CALL = re.compile(r"(?:nccl|rccl|gloo|xccl):(\S+)")
_KERNEL = re.compile(r"[nr]ccl(?:Dev)?Kernel_?([A-Za-z]*)")
_MOST_NAMES = 40
_MOST_PARTS = 10


class _Group(msgspec.Struct):
    name: str = msgspec.field(default="", name="Process Group Name")
    ranks: str = msgspec.field(default="", name="Process Group Ranks")


@dataclass
class Timings:
    """What one rank did, without its events. Times are in seconds."""

    calls: pd.DataFrame
    """The `CALL_COLUMNS` but the rank, with the `end` of each call on the rank's own clock."""
    steps: dict[int, float]
    """The length of each step; empty if the profiler counted none."""
    span: tuple[float, float]
    work: dict[str, float]
    """The time of its longest operations."""


def timings_of(timeline: Timeline) -> Timings:
    on_gpu = [each for each in timeline.kernels if _KERNEL.search(each.kernel.name)]
    marks = [event for event in timeline.annotations if _CALL.match(event.name)]
    if on_gpu:
        calls = [(kernel, launch or kernel) for kernel, launch in on_gpu]
        working = [kernel for kernel, _ in timeline.kernels if not _KERNEL.search(kernel.name)]
        activity = working
    else:
        calls = [(mark, mark) for mark in marks if mark.name.startswith("gloo")]
        named = {*map(id, marks), *map(id, timeline.steps)}
        activity = [e for e in timeline.annotations + timeline.operations if id(e) not in named]
        around = Spans(activity)
        holding = {id(outer) for mark, _ in calls for outer in around.around(mark)}
        working = Spans(e for e in activity if id(e) not in holding).outermost()
    calls.sort(key=lambda call: call[0].ts)
    blocked = _blocked([call for call, _ in calls], activity, may_enclose=bool(on_gpu))
    hosts = Spans(
        e for e in timeline.operations if e.name.startswith(("c10d::", "record_param_comms"))
    )
    marked = Spans(marks)
    rows = [
        _described(call, asked, hosts, marked) | {"step": timeline.step_of(_start(asked))}
        for call, asked in calls
    ]
    table = pd.DataFrame(rows, columns=["step", "op", "group", "peer", "line", "end"])
    work: dict[str, float] = defaultdict(float)
    for event in working:
        work[re.split("[<(]", event.name.removeprefix("void "))[0][:80]] += event.dur / 1e6
    events = [*working, *(call for call, _ in calls)]
    span = min((e.ts for e in events), default=0), max((e.end for e in events), default=0)
    longest = dict(sorted(work.items(), key=lambda item: -item[1])[:_MOST_NAMES])
    return Timings(
        table.assign(blocked=blocked / 1e6),
        timeline.step_lengths,
        (span[0] / 1e6, span[1] / 1e6),
        longest,
    )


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
        since = np.maximum(since, reached[np.searchsorted([e.ts for e in in_order], ends)])
    return np.maximum(ends - since, 0)


def _described(call: Event, asked: Event, hosts: Spans, marked: Spans) -> dict[str, Any]:
    """`asked` is the event on the host: a kernel's launch, or gloo's own annotation."""
    around = hosts.around(_start(asked))
    mark = asked if _CALL.match(asked.name) else next(iter(marked.around(asked)), call)
    named = _CALL.match(mark.name) or _KERNEL.search(call.name)
    groups = (args_of(event, _Group) for event in [call, *around])
    group = next((found.ranks or found.name for found in groups if found.name), "")
    transfers = (
        args_of(e, Inputs).values for e in around if e.name in ("c10d::send", "c10d::recv_")
    )
    peer = "".join(map(str, next(transfers, [])[2:3]))
    return {
        "op": (named[1] if named else "") or "communication",
        "group": group,
        "peer": int(peer) if peer.isdecimal() and len(peer) < 9 else -1,
        "line": call.number,
        "end": call.end / 1e6,
    }


def job_of(ranks: dict[int, Timings]) -> tuple[pd.DataFrame, dict[str, Any]]:
    """The matched calls of all ranks, and `as_context` of them."""
    has_steps = all(timings.steps for timings in ranks.values())
    shared = math.gcd(*(len(timings.calls) for timings in ranks.values()))
    parts = max(n for n in range(1, _MOST_PARTS + 1) if shared % n == 0)
    calls, steps, work = [], [], []
    for rank, timings in sorted(ranks.items()):
        made, lengths = (timings.calls, timings.steps) if has_steps else _in_parts(timings, parts)
        made = made[made.step.isin(list(lengths))].astype({"step": int})
        blocked = made.groupby("step").blocked.sum()
        # A step with no call does not count: it was begun as the profiler stopped.
        worked = {step: lengths[step] - seconds for step, seconds in blocked.items()}
        steps += [(rank, step, lengths[step], seconds) for step, seconds in worked.items()]
        recorded = timings.work | {
            UNRECORDED: max(sum(worked.values()) - sum(timings.work.values()), 0)
        }
        work += [(rank, op, seconds / max(len(worked), 1)) for op, seconds in recorded.items()]
        calls.append(made.assign(rank=rank)[CALL_COLUMNS])
    every = matched(pd.concat(calls, ignore_index=True))
    by_step = pd.DataFrame(steps, columns=["rank", "step", "length", "work"])
    by_op = pd.DataFrame(work, columns=["rank", "op", "seconds"])
    return every, as_context(every, by_step, by_op, _stages(every)) | {"has_steps": has_steps}


def _in_parts(timings: Timings, parts: int) -> tuple[pd.DataFrame, dict[int, float]]:
    """With no steps in the trace, equal numbers of calls stand for them."""
    calls = timings.calls.assign(
        step=np.arange(len(timings.calls)) * parts // max(len(timings.calls), 1)
    )
    ends = calls.groupby("step").end.max()
    return calls, dict(enumerate(np.diff([timings.span[0], *ends]).tolist()))


def _stages(calls: pd.DataFrame) -> dict[int, int]:
    """Where sends and receives link the ranks into several equal pipelines: each one's place."""
    linked = {rank: {rank} for rank in calls["rank"].unique().tolist()}
    for rank, peer in calls[["rank", "peer"]].drop_duplicates().to_numpy().tolist():
        if peer in linked:
            linked |= dict.fromkeys(both := linked[rank] | linked[peer], both)
    pipelines = {tuple(sorted(members)) for members in linked.values()}
    if len(pipelines) < 2 or len(lengths := set(map(len, pipelines))) > 1 or lengths == {1}:
        return {}
    return {rank: place for members in pipelines for place, rank in enumerate(members)}


def matched(calls: pd.DataFrame) -> pd.DataFrame:
    """The calls with their `transfer` and `wait`, and the rank that each `waited_for`, or -1.

    The n-th call of an operation in a step is the same call on every rank of its group. Whoever
    came last did not wait, so the shortest time is the transfer, and the rest is waiting.
    """
    is_send, is_receive = (calls.op.str.contains(word, case=False) for word in ("send", "rec[ve]"))
    is_paired = (is_send ^ is_receive) & (calls.peer >= 0)
    sender, receiver = (
        calls["rank"].where(is_send, calls.peer),
        calls.peer.where(is_send, calls["rank"]),
    )
    link = (sender.astype(str) + " → " + receiver.astype(str)).where(is_paired, calls.group)
    keys = [calls.op.mask(is_paired, "send"), link, calls.step]
    same = calls.groupby([*keys, calls.groupby([*keys, calls["rank"]]).cumcount()]).blocked
    is_matched = (same.transform("size") > 1) & (is_paired | ~(is_send | is_receive))
    # With no partner, the quickest calls of that operation show what a transfer takes.
    usual = calls.groupby("op").blocked.transform("quantile", 0.1).clip(upper=calls.blocked)
    transfer = same.transform("min").where(is_matched, usual)
    last = calls["rank"].to_numpy()[same.transform("idxmin").to_numpy(int)]
    return calls.assign(
        link=link.where(is_matched, ""),
        transfer=transfer,
        wait=calls.blocked - transfer,
        waited_for=np.where(is_matched & (last != calls["rank"]), last, -1),
    )


def as_context(
    calls: pd.DataFrame, steps: pd.DataFrame, work: pd.DataFrame, stages: dict[int, int]
) -> dict[str, Any]:
    """All that `stragglers` needs, as plain data that is saved with a run.

    `steps` has the `length` and the `work` of each rank and step, and `work` the `seconds` that a
    rank spends on each `op` in a step.
    """
    waits = calls.groupby(["rank", "waited_for"], as_index=False)[["wait", "transfer"]].sum()
    linked = calls[calls.link != ""]
    kind = linked.op.mask(linked.link.str.contains("→"), "send")
    links = linked.groupby([kind, "link"]).agg(
        transfer=("transfer", "median"), calls=("rank", "size"), ranks=("rank", "nunique")
    )
    tables = {"steps": steps, "work": work, "waits": waits, "links": links.reset_index()}
    return {name: table.to_dict("list") for name, table in tables.items()} | {
        "stages": [list(pair) for pair in stages.items()]
    }


def missing_ranks(ranks: list[int], world_size: int | None) -> list[int]:
    size = min(max(world_size or 0, max(ranks) + 1), 100_000)
    return sorted(set(range(size)) - set(ranks))
