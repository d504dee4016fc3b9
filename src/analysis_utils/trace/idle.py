"""Why the GPU is idle: each moment of each gap gets one reason.

1. A gap in which the next kernel was queued already is not the host's doing.
2. In the rest of a gap, the GPU waits for the host. What the host is doing gives the reason, if it
   compiles, loads data, copies a batch or synchronizes.
3. A host that waited 5 ms in `.item()` has lost a lead of 5 ms. So the next 5 ms of gaps are due to
   that call, since the queued work would have hidden them. That does not hold for long work that
   the trace names, which may well need the call's result.
4. What remains is launching if it is short, and else other work of the host.
"""

from dataclasses import dataclass, field

import numpy as np

from analysis_utils.profiler.events import Event
from analysis_utils.profiler.intervals import Intervals
from analysis_utils.profiler.timeline import Launched
from analysis_utils.trace.host import Host

CAUSES = ["data_loading", "launching", "synchronizing", "compiling", "other"]
REASONS = {
    "compiling": "compiling",
    "loading": "data_loading",
    "copying": "data_loading",  # the host stages a batch in pageable memory
    "synchronizing": "synchronizing",  # inside the call, or hidden by the lead that it cost
    "resuming": "synchronizing",  # the rest of a short gap after the call
    "launching": "launching",  # the host is a little late
    "starting": "launching",  # the GPU takes a moment to start a queued kernel
    "host": "other",
    "saving": "other",
    "allocating": "other",
    "queued": "other",  # a queued kernel does not start
    "other_gpu": "other",
    "short": "other",  # moments inside a graph, or between operations on the CPU
    "profiler": "other",
    "warm_up": "other",
}
"""Each reason, with its key among the `CAUSES`."""

# All in microseconds.
LONG_GAP = 1000.0
_MOMENT = 200.0
_RESUMING = 5000.0
"""Host work that lasts longer after a sync is a cost of its own."""
_SLOW_LAUNCH = 50.0
"""A launch takes 5 to 20. It takes longer when the queue is full, and the host must wait."""
_QUEUE_DEPTH = 1024
"""About as many launches can wait, which limits the host's lead."""


@dataclass
class Idle:
    reasons: dict[str, Intervals]
    by_sync: list[tuple[Event, float]] = field(default_factory=list)
    """Each call that synchronized, with the seconds of idle time that are due to it."""


def of_a_gpu(
    gaps: Intervals,
    work: list[Launched],
    busy: Intervals,
    host: Host,
    known: dict[str, Intervals],
) -> Idle:
    """`known` are the reasons that hold whatever the host does, such as the warm-up."""
    reasons: dict[str, Intervals] = {}
    rest = _take(reasons, gaps, {"compiling": host.compiling} | known)
    queued, in_graphs = _queued(rest, work)
    is_brief = queued.lengths < _MOMENT
    not_the_hosts = {"short": queued[is_brief] & in_graphs, "starting": queued[is_brief]}
    late = _take(reasons, rest, not_the_hosts | {"queued": queued})
    rest = _take(
        reasons,
        late,
        {
            "loading": host.loading,
            "saving": Intervals.of(host.saves),
            "copying": Intervals.of(launch for _, launch in from_pageable(work) if launch),
            "profiler": host.profiling,
            "allocating": Intervals.of(host.allocations),
        },
    )
    long = rest[rest.lengths >= _RESUMING]
    own_work = long[np.array([any(place) for place in host.doing(long, anew=True)], bool)]
    rest -= own_work
    idle = _after_syncs(late, rest, work, busy, host)
    rest = _take(reasons, rest, idle.reasons)
    is_long = rest.lengths >= LONG_GAP
    return Idle(
        reasons | {"host": rest[is_long] | own_work, "launching": rest[~is_long]}, idle.by_sync
    )


def of_the_cpu(gaps: Intervals, host: Host, known: dict[str, Intervals]) -> Idle:
    """With no GPU, the gaps are those between PyTorch's operations."""
    reasons: dict[str, Intervals] = {}
    doing = {
        "loading": host.loading,
        "saving": Intervals.of(host.saves),
        "profiler": host.profiling,
    }
    rest = _take(reasons, gaps, {"compiling": host.compiling} | known | doing)
    is_long = rest.lengths >= LONG_GAP
    return Idle(reasons | {"host": rest[is_long], "short": rest[~is_long]})


def _take(reasons: dict[str, Intervals], gaps: Intervals, times: dict[str, Intervals]) -> Intervals:
    """Each of these reasons in turn takes its part of the gaps. Returns what is left."""
    for reason, own in times.items():
        reasons[reason] = gaps & own
        gaps -= own
    return gaps


def from_pageable(work: list[Launched]) -> list[Launched]:
    """The copies of batches that hold up the host. ROCm does not name the kind of memory."""
    return [
        each
        for each in work
        if each.kernel.name.startswith("Memcpy HtoD")
        and each.kernel.dur >= 20  # a number or two takes 1 or 2 microseconds
        and (
            "Pageable" in each.kernel.name
            or (each.launch and each.launch.name == "hipMemcpyWithStream")
        )
    ]


def _queued(gaps: Intervals, work: list[Launched]) -> tuple[Intervals, Intervals]:
    """The parts of the gaps in which the next kernel was launched already, and those in graphs.

    `work` is in the order of its starts.
    """
    starts = np.array([kernel.ts for kernel, _ in work] + [np.inf])
    launched = np.array([launch.end if launch else np.inf for _, launch in work] + [np.inf])
    in_graph = np.array([bool(launch and "Graph" in launch.name) for _, launch in work] + [False])
    # No kernel starts sooner after its launch than the two clocks differ.
    lag = min((kernel.ts - launch.end for kernel, launch in work if launch), default=0)
    following = np.searchsorted(starts, gaps.ends)
    ready = (launched[following] + np.clip(lag, 0, LONG_GAP)).clip(gaps.starts, gaps.ends)
    # A launch takes a moment to arrive, which belongs to the reason why it was late.
    is_on_its_way = (ready > gaps.starts) & (gaps.ends - ready < _MOMENT)
    queued = Intervals(np.where(is_on_its_way, gaps.ends, ready), gaps.ends)
    return queued, gaps[in_graph[following]]


def _after_syncs(
    late: Intervals, unexplained: Intervals, work: list[Launched], busy: Intervals, host: Host
) -> Idle:
    """Step 3. `late` is all the time in which the GPU waits for the host."""
    # An old event may be waited for while the queue stays full.
    ends = np.array([sync.end for sync in host.syncs])
    has_drained = late.within(ends - _MOMENT, ends + _MOMENT) > 0
    syncs = [sync for sync, drained in zip(host.syncs, has_drained, strict=True) if drained]
    if not host.operations:  # a long gap may as well be the data loader, which is not recorded
        unexplained = unexplained[unexplained.lengths < _RESUMING]
    launches = np.sort([*(launch.ts for _, launch in work if launch), np.inf])
    hidden, resuming, by_sync = [], [], []
    lead, leader = 0.0, None
    for sync, following in zip(syncs, [*(sync.ts for sync in syncs[1:]), np.inf], strict=False):
        # Of several calls in a row, only the first finds any work to wait for.
        if (waited := float(busy.within(sync.ts, sync.end))) >= lead or leader is None:
            lead, leader = waited, sync
        furthest = min(int(np.searchsorted(launches, sync.end)) + _QUEUE_DEPTH, len(launches) - 1)
        limit = max(min(following, launches[furthest]), sync.end)
        reach = min(late.after(sync.end, lead), limit)
        lead = max(lead - float(late.within(sync.end, reach)), 0) if following <= limit else 0
        hidden.append((sync.ts, reach))
        gap_end = min(late.end_of_next(sync.end, _MOMENT), limit)
        # The rest of this gap goes with the call, unless the call is only a small part of it.
        is_its_gap = gap_end - reach < min(_RESUMING, 10 * (reach - sync.ts))
        resuming.append((sync.ts, gap_end if is_its_gap else reach))
        by_sync.append((leader, float(unexplained.within(sync.ts, max(reach, resuming[-1][1])))))
    reasons = {
        "synchronizing": unexplained & Intervals(*zip(*hidden, strict=True)),
        "resuming": unexplained & Intervals(*zip(*resuming, strict=True)),
    }
    return Idle(reasons, [(sync, time / 1e6) for sync, time in by_sync if time > 0])


def waiting_for_the_gpu(work: list[Launched], busy: Intervals, host: Host) -> Intervals:
    """When the host waits for the GPU. Faster kernels can shorten no other time.

    That is in a sync, in a launch that finds the queue full, and after the last launch. A long
    silence between two launches that costs the GPU nothing may be waiting too, so it counts.
    """
    launches = [launch for _, launch in work if launch]
    if not launches or not len(busy):
        return busy
    silences = ~Intervals.of(launches)
    silences = silences[silences.lengths >= LONG_GAP]
    ends = np.minimum(silences.ends, busy.ends[-1])
    starts = np.maximum(silences.starts, busy.starts[0])
    is_paced = busy.within(starts, ends) >= 0.9 * (ends - starts)
    slow = Intervals.of(launch for launch in launches if launch.dur > _SLOW_LAUNCH)
    unrecorded = silences[is_paced] - host.loading - host.compiling
    return busy & (Intervals.of(host.syncs) | slow | unrecorded)
