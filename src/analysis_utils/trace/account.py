"""One trace's wall clock, accounted for. It is plain data, and so is saved with the table."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from analysis_utils.gemm import kernel_names
from analysis_utils.profiler.events import Event
from analysis_utils.profiler.intervals import Intervals, exclusive
from analysis_utils.profiler.timeline import Launched, Spans, Timeline
from analysis_utils.trace import idle, kernels, strip
from analysis_utils.trace.host import FETCH, Host, Place
from analysis_utils.trace.kernels import Purposes
from analysis_utils.trace.window import Window, window_of

PARTS = ["matmul", "attention", "convolution", "other", "communication"]
"""A moment goes to the first that runs in it, so communication counts only if nothing hides it."""
MATMUL_KERNELS = {kernel_names.LIBRARY_GEMM, "custom matmul"}
TOTALS = {
    "steps": "The number of recorded steps.",
    "steady_steps": "Those after the warm-up.",
    "steady": "The seconds of the wall clock without the warm-up and compiling.",
    "warm_up": "The seconds of the warm-up's steps.",
    "start_up": "The seconds before the first launch that are not in the wall clock.",
    "waiting": "The seconds in which the host waits for the GPU.",
    "loading": "The seconds in which the host loads data, whether or not the GPU is idle.",
    "fetches": "The number of times that it does.",
    "pageable": "The seconds in which only a copy from pageable memory runs.",
    "copies": "The seconds in which only another copy to or from the GPU runs.",
    "syncs": "The number of calls that synchronize and cost idle time.",
    "sync_calls": "The number of all calls that synchronize.",
    "backward_nodes": "The number of operations in backward passes.",
    "short_gaps": "The number of gaps that count as launching.",
    "long_gaps": "The number of gaps that count as other work of the host.",
    "kernels": "The number of kernels.",
    "kernel_seconds": "Their seconds.",
    "replayed": "The number of kernels that a graph launched.",
    "communication": "The seconds in which only communication runs.",
    "runs": "The number of runs of elementwise kernels.",
    "in_runs": "The number of kernels in those.",
    "run_seconds": "Their seconds.",
    "fusable": "Those seconds, less the longest kernel of each run.",
    "conversions": "The seconds of kernels that change the layout around convolutions.",
    "float32_matmul": "The seconds of matmul kernels without shapes, in plain float32.",
    "float32_convolution": "The same for convolutions.",
    **{f"events_{cause}": "The host's events in that idle time." for cause in idle.CAUSES},
}
"""What adds up over GPUs and ranks. All from `waiting` on is of the steady steps."""
_STRAY = 0.01
"""A GPU with less than this share of the work is only touched, and does not count as idle."""
_MOST_PLACES, _MOST_OPERATIONS = 5, 500


@dataclass
class Account:
    breakdown: Counter[str] = field(default_factory=Counter)
    """The seconds of the `PARTS` and of `idle`, which add up to the wall clock."""
    reasons: Counter[str] = field(default_factory=Counter)
    """The idle seconds, by `idle.REASONS`."""
    totals: Counter[str] = field(default_factory=Counter)
    """See `TOTALS`."""
    places: Counter[tuple[str, str, str]] = field(default_factory=Counter)
    """The seconds by cause and `Place`."""
    by_step: Counter[tuple[int, str]] = field(default_factory=Counter)
    """The idle seconds, by steady step and cause."""
    step_lengths: dict[int, float] = field(default_factory=dict)
    warm_up: list[int] = field(default_factory=list)
    compiling: list[int] = field(default_factory=list)
    strip: dict[str, Any] = field(default_factory=dict)

    def place(self, cause: str, places: list[Place], seconds: Any) -> None:
        for (what, where), own in zip(places, seconds, strict=True):
            self.places.update({(cause, what, where): float(own)})


def of_the_gpus(timeline: Timeline, host: Host, purposes: Purposes) -> Account:
    every = timeline.kernels + timeline.copies
    window = window_of(timeline, host, Intervals.of(each.kernel for each in every))
    account = _begun(window, host)
    gpus = _by_gpu(every)
    for work in gpus:
        groups = defaultdict(list)
        for kernel, _ in work:
            groups[_part(purposes.get(id(kernel), "other"))].append(kernel)
        times = {name: Intervals.of(groups[name]) for name in PARTS}
        times["communication"] |= host.communicating & window.counted
        parts, busy = exclusive(times), Intervals.of(each.kernel for each in work)
        gaps = window.counted - busy - parts["communication"]
        others = Intervals.of(each.kernel for own in gpus if own is not work for each in own)
        behind_others = gaps[others.within(gaps.starts, gaps.ends) >= idle.LONG_GAP] & others
        known = {"warm_up": ~window.steady, "other_gpu": behind_others}
        found = idle.of_a_gpu(gaps, work, busy, host, known)
        waiting = idle.waiting_for_the_gpu(work, busy, host)
        _add(account, window, host, parts, found, waiting)
        _add_copies(account, host, work, window.steady)
    is_steady = window.steady.holds([each.kernel.ts for each in timeline.kernels])
    steady = [each for each, is_in in zip(timeline.kernels, is_steady, strict=True) if is_in]
    _add_kernels(account, timeline, host, steady, purposes)
    return account


def of_the_cpu(timeline: Timeline, host: Host, spans: dict[str, list[Event]]) -> Account:
    """`spans` are the host's events of each of the `PARTS` that is known."""
    held_up = host.loading | host.compiling
    ordinary = [event for event in host.operations if not event.name.startswith("ProfilerStep#")]
    running = Intervals.of(ordinary) - held_up
    window = window_of(timeline, host, running)
    account = _begun(window, host)
    times = {name: Intervals.of(spans.get(name, [])) - held_up for name in PARTS}
    times["other"] = running - Intervals.of(e for e in ordinary if e.name.startswith("c10d::"))
    times["communication"] = host.communicating | running
    parts = exclusive({name: own & window.counted for name, own in times.items()})
    gaps = window.counted - running - parts["communication"]
    found = idle.of_the_cpu(gaps, host, {"warm_up": ~window.steady})
    _add(account, window, host, parts, found, Intervals())
    outermost = Spans(ordinary).outermost()
    own = parts["other"].within([e.ts for e in outermost], [e.end for e in outermost])
    longest = [outermost[place] for place in np.argsort(-own, kind="stable")[:_MOST_OPERATIONS]]
    account.place("operations", host.places_of(longest), -np.sort(-own)[:_MOST_OPERATIONS] / 1e6)
    return account


def _part(purpose: str) -> str:
    part = "matmul" if purpose in MATMUL_KERNELS else purpose.removeprefix("unfused ")
    return part if part in PARTS else "other"


def _by_gpu(every: list[Launched]) -> list[list[Launched]]:
    """The busiest first, each in the order of time."""
    by_process = defaultdict(list)
    for each in every:
        by_process[each.kernel.pid].append(each)
    seconds = {pid: sum(each.kernel.dur for each in work) for pid, work in by_process.items()}
    main, *others = sorted(by_process, key=lambda pid: -seconds[pid])
    for pid in others:
        if seconds[pid] <= _STRAY * seconds[main]:
            by_process[main] += by_process.pop(pid)
    used = (by_process[pid] for pid in [main, *others] if pid in by_process)
    return [sorted(work, key=lambda each: each.kernel.ts) for work in used]


def _begun(window: Window, host: Host) -> Account:
    account = Account(warm_up=window.warm_up, compiling=window.compiling)
    account.step_lengths = {n: float(end - start) / 1e6 for n, (start, end) in window.steps.items()}
    account.totals.update({"sync_calls": len(host.syncs), "backward_nodes": len(host.backward)})
    loading = host.loading & window.steady
    account.totals.update(
        {"start_up": window.start_up, "loading": loading.seconds, "fetches": len(loading)}
    )
    return account


def _add(
    account: Account,
    window: Window,
    host: Host,
    parts: dict[str, Intervals],
    found: idle.Idle,
    waiting: Intervals,
) -> None:
    """What one GPU, or the CPU, adds to the account."""
    reasons, steady = defaultdict(Intervals, found.reasons), window.steady
    by_cause: dict[str, Intervals] = defaultdict(Intervals)
    for reason, times in found.reasons.items():
        by_cause[idle.REASONS[reason]] |= times
    idle_seconds = {reason: times.seconds for reason, times in reasons.items()}
    account.reasons.update(idle_seconds)
    account.breakdown.update({name: times.seconds for name, times in parts.items()})
    account.breakdown.update({"idle": sum(idle_seconds.values())})
    account.totals.update(
        {
            "steps": len(window.steps),
            "steady_steps": len(window.steady_steps),
            "steady": (steady - reasons["compiling"]).seconds,
            "warm_up": (window.counted - steady).seconds,
            "waiting": (waiting & steady).seconds - _last_drain(window, waiting),
            "syncs": len(found.by_sync),
            "short_gaps": len(by_cause["launching"]),
            "long_gaps": len(reasons["host"]),
            "communication": (parts["communication"] & steady).seconds,
            **{f"events_{cause}": host.events_in(times) for cause, times in by_cause.items()},
        }
    )
    starts, ends = np.reshape(list(window.steady_steps.values()), (-1, 2)).T
    for cause, times in by_cause.items():
        own = zip(window.steady_steps, (times.within(starts, ends) / 1e6).tolist(), strict=True)
        account.by_step.update({(step, cause): seconds for step, seconds in own if seconds})
    _add_places(account, host, reasons, found)
    account.strip = account.strip or strip.of(window, host, parts, by_cause, waiting)


def _last_drain(window: Window, waiting: Intervals) -> float:
    """The seconds for which the host waits at the end of a recording, and in no earlier step."""
    if len(window.steady_steps) < 2:
        return 0.0
    *earlier, last = waiting.within(*np.transpose(list(window.steady_steps.values())))
    return max(float(last - max(earlier)), 0) / 1e6


def _add_places(
    account: Account, host: Host, reasons: dict[str, Intervals], found: idle.Idle
) -> None:
    fetches = host.fetches
    waits = reasons["loading"].within([e.ts for e in fetches], [e.end for e in fetches])
    marks = Spans(e for e in host.marks + host.operations if e.name.startswith(FETCH))
    middles = (Event(pid=e.pid, tid=e.tid, ts=e.ts + e.dur / 2) for e in fetches)
    names = [
        (marks.around(middle) or [e])[0].name for middle, e in zip(middles, fetches, strict=True)
    ]
    callers = [where for _, where in host.places_of(fetches)]
    account.place("data_loading", list(zip(names, callers, strict=True)), waits / 1e6)

    syncs, seconds = zip(*found.by_sync, strict=True) if found.by_sync else ((), ())
    account.place("synchronizing", host.places_of(list(syncs)), seconds)
    # Many calls may follow a sync, and fill the gap that it opened.
    after = reasons["synchronizing"][reasons["synchronizing"].lengths >= idle.LONG_GAP / 5]
    account.place("after_syncs", host.doing(after, anew=True), after.lengths / 1e6)
    account.place("other", host.doing(reasons["host"]), reasons["host"].lengths / 1e6)
    calls = host.allocations
    allocating = reasons["allocating"].within([e.ts for e in calls], [e.end for e in calls])
    account.place("other", host.places_of(calls), allocating / 1e6)
    saving = reasons["saving"].within([e.ts for e in host.saves], [e.end for e in host.saves])
    account.place("other", [(event.name, "") for event in host.saves], saving / 1e6)
    warming = reasons["warm_up"][reasons["warm_up"].lengths >= idle.LONG_GAP]
    account.place("warm_up", host.doing(warming), warming.lengths / 1e6)
    for phase, times in host.phases.items():
        account.place("launching", [(phase, "")], [(reasons["launching"] & times).seconds])


def _add_copies(account: Account, host: Host, work: list[Launched], steady: Intervals) -> None:
    directions = ("Memcpy HtoD", "Memcpy DtoH", "Memcpy PtoP")
    copies = [each for each in work if each.kernel.name.startswith(directions)]
    others = Intervals.of(kernel for kernel, _ in work if not kernel.name.startswith(directions))
    alone = (Intervals.of(each.kernel for each in copies) & steady) - others
    pageable = alone & Intervals.of(each.kernel for each in idle.from_pageable(work))
    account.totals.update({"pageable": pageable.seconds, "copies": (alone - pageable).seconds})
    for cause, own in {"copying": idle.from_pageable(work), "copies": copies}.items():
        launched = [(copy, launch) for copy, launch in own if launch]
        places = host.places_of([launch for _, launch in launched])
        account.place(cause, places, [copy.dur / 1e6 for copy, _ in launched])


def _add_kernels(
    account: Account, timeline: Timeline, host: Host, steady: list[Launched], purposes: Purposes
) -> None:
    runs = kernels.elementwise_runs(steady, purposes)
    lengths = [np.array([each.kernel.dur for each in run]) / 1e6 for run in runs]
    events = {
        "kernel_seconds": [each.kernel for each in steady],
        "conversions": kernels.conversions(steady),
        "float32_matmul": kernels.plain_float32(steady, purposes, MATMUL_KERNELS),
        "float32_convolution": kernels.plain_float32(steady, purposes, {"convolution"}),
    }
    account.totals.update({name: sum(e.dur for e in own) / 1e6 for name, own in events.items()})
    account.totals.update(
        {
            "kernels": len(steady),
            "replayed": sum(bool(launch and "Graph" in launch.name) for _, launch in steady),
            "runs": len(runs),
            "in_runs": sum(map(len, runs)),
            "run_seconds": float(sum(own.sum() for own in lengths)),
            "fusable": float(sum(own.sum() - own.max() for own in lengths)),
        }
    )
    for run, own in zip(runs, lengths, strict=True):
        if launch := run[len(run) // 2].launch:
            phases = (phase for phase, times in host.phases.items() if times.holds(launch.ts))
            place = next(phases, "") or timeline.module_of(launch)
            account.place("fusion", [(place, "")], [own.sum()])


def together(accounts: dict[int, Account]) -> dict[str, Any]:
    """For a run's context, from each rank's account."""
    reasons, totals, places = Counter[str](), Counter[str](), Counter[tuple[str, str, str]]()
    by_step: dict[str, Counter[int]] = defaultdict(Counter)
    for account in accounts.values():
        for (step, cause), seconds in account.by_step.items():
            by_step[cause].update({step: seconds})
        reasons.update(account.reasons)
        totals.update(account.totals)
        places.update(account.places)
    listed, seen = [], Counter[str]()
    for (cause, what, where), seconds in places.most_common():
        seen[cause] += 1
        if seconds > 0 and seen[cause] <= _MOST_PLACES:
            listed.append({"cause": cause, "what": what, "where": where, "seconds": seconds})
    # The rank that is idle longest shows best what holds the job up.
    shown = max(accounts, key=lambda rank: accounts[rank].breakdown["idle"])
    return {
        "reasons": dict(reasons),
        "totals": dict(totals),
        "places": listed,
        "by_step": {cause: [list(pair) for pair in own.items()] for cause, own in by_step.items()},
        "warm_up": sorted({step for each in accounts.values() for step in each.warm_up}),
        "compiling": sorted({step for each in accounts.values() for step in each.compiling}),
        "ranks": [{"rank": rank, **each.reasons} for rank, each in accounts.items()],
        "strip": accounts[shown].strip | {"rank": shown},
    }
