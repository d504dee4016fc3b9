"""Which time of a trace counts: the recorded steps, and the warm-up among them.

1. Steps that the profiler skipped, steps whose kernels were lost and the time between two merged
   recordings are left out. What remains is one stretch or several.
2. A stretch runs from its first step to its last, and over all of the GPU's work in it.
3. The profiler's own start delays the first kernel. So the time before that kernel counts only as
   far as it recurs, or holds compiling.
4. First steps that compile are the warm-up. So are the job's first steps, if they take far longer
   than any later one.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from analysis_utils.profiler.intervals import Intervals
from analysis_utils.profiler.timeline import Timeline
from analysis_utils.trace.host import Host

_WARM_UP_FACTOR = 1.5
_COMPILES_FOR = 0.2
"""The share of a step from which compiling makes it a step that compiles."""
_ONLY_A_LAUNCH = 500.0
"""In microseconds. A matmul that takes longer on the host has run on the CPU."""
_CUT_OFF = 0.05
"""The profiler begins one more step as it stops. It holds less than this of a step's work."""

Bounds = tuple[float, float]


@dataclass
class Window:
    counted: Intervals
    steps: dict[int, Bounds]
    """The steps in it, by their numbers; none if the profiler counted none."""
    warm_up: list[int]
    compiling: list[int]
    """The steps that compile."""
    start_up: float
    """The seconds that the host spent before the first launch, and that do not count."""

    @property
    def steady_steps(self) -> dict[int, Bounds]:
        return {number: step for number, step in self.steps.items() if number not in self.warm_up}

    @property
    def steady(self) -> Intervals:
        return self.counted - _together([self.steps[number] for number in self.warm_up])


def window_of(timeline: Timeline, host: Host, work: Intervals) -> Window:
    """`work` is when the GPU is busy; or, if none ran, when PyTorch's operations run."""
    steps = _whole_steps(timeline, work)
    stretches, start_up = [], 0.0
    for first, last in pairwise([-np.inf, *_cuts(timeline), np.inf]):
        own = [(start, end) for start, end in steps.values() if first <= start < last]
        inside = work[(work.starts >= first) & (work.starts < last)]
        if not len(inside):
            continue
        earliest = own[0][0] if own else _first_moment(host, first, inside.starts[0])
        start = min(inside.starts[0], _start(timeline, host, inside, own, earliest))
        stretches.append((start, max(inside.ends[-1], _end(timeline, inside, own))))
        start_up += max(min(start, _first_launch(timeline, first)) - earliest, 0) / 1e6
    counted = _together(stretches)
    clipped = {number: counted & _together([step]) for number, step in steps.items()}
    steps = {n: (left.starts[0], left.ends[-1]) for n, left in clipped.items() if len(left)}
    compiling = [
        number
        for number, (start, end) in steps.items()
        if host.compiling.within(start, end) >= _COMPILES_FOR * (end - start)
    ]
    return Window(counted, steps, _warm_up(steps, compiling), compiling, start_up)


def _together(stretches: list[Bounds]) -> Intervals:
    return Intervals([start for start, _ in stretches], [end for _, end in stretches])


def _whole_steps(timeline: Timeline, work: Intervals) -> dict[int, Bounds]:
    bounds = timeline.step_bounds
    steps = {number: step for number, step in bounds.items() if number not in timeline.lost_steps}
    worked = [float(work.within(*step)) for step in steps.values()]
    if len(worked) > 1 and worked[-1] < _CUT_OFF * min(worked[:-1]):
        steps.popitem()
    return steps


def _cuts(timeline: Timeline) -> list[float]:
    """The moments at which a further stretch begins."""
    bounds, lost = timeline.step_bounds, timeline.lost_steps
    resumed = [
        bounds[number][0]
        for before, number in pairwise(bounds)
        if number != before + 1 or before in lost
    ]
    # A restart is a launch, so its step has begun a little earlier.
    restarts = [
        next((start for start, end in bounds.values() if start <= restart < end), restart)
        for restart in timeline.restarts
    ]
    return sorted({*resumed, *restarts})


def _first_moment(host: Host, since: float, default: float) -> float:
    """Of the first event that PyTorch recorded in a stretch."""
    starts = (event.ts for event in host.operations + host.marks + host.fetches)
    return min((start for start in starts if since <= start < default), default=default)


def _first_launch(timeline: Timeline, since: float) -> float:
    launches = (launch or kernel for kernel, launch in timeline.kernels + timeline.copies)
    return min((launch.ts for launch in launches if launch.ts >= since), default=np.inf)


def _start(
    timeline: Timeline, host: Host, work: Intervals, steps: list[Bounds], earliest: float
) -> float:
    """Where a stretch begins, at `earliest` or later."""
    first = work.starts[0]
    before = Intervals([earliest], [first])
    if len(compiling := host.compiling & before):
        return earliest if steps else compiling.starts[0]
    loading, later = host.loading & before, host.loading & Intervals([first], [work.ends[-1]])
    if len(steps) > 1:
        starts = np.array([start for start, _ in steps[1:]])
        following = np.searchsorted(work.ends, starts, side="right").clip(max=len(work) - 1)
        recurs = (work.starts[following] - starts).clip(0).max()
        # The GPU's work may hide the later batches. A longer wait for the first it would not hide.
        longer = max(loading.lengths.sum() - later.lengths.max(initial=0), 0)
        return max(earliest, first - recurs - longer)
    if not steps:  # a first batch of several also waits for the workers to start
        return loading.starts[0] if len(loading) and not len(later) else first
    if len(loading) and (later.lengths >= loading.lengths.max() / 2).any():
        return first  # the one step is a loop, whose batches are well seen without the first
    # Work that is still queued as the host ends a step would hide the start of the next.
    begun = (step.end for step in timeline.steps if step.ts <= work.ends[-1])
    queued = work.ends[-1] - max(begun, default=np.inf)
    return earliest + max(queued, 0)


def _end(timeline: Timeline, work: Intervals, steps: list[Bounds]) -> float:
    """With the last step, unless the profiler lost kernels from some moment of that step on."""
    if not steps:
        return work.ends[-1]
    after = Intervals([work.ends[-1]], [steps[-1][1]])
    lost = [timeline.step_bounds[number][0] for number in timeline.lost_steps]
    products = (event for event in timeline.operations if event.name in ("aten::mm", "aten::addmm"))
    unanswered = [event.ts for event in products if event.dur < _ONLY_A_LAUNCH]
    if steps[-1][1] in lost or after.holds(unanswered).any():
        return work.ends[-1]
    return steps[-1][1]


def _warm_up(steps: dict[int, Bounds], compiling: list[int]) -> list[int]:
    """At most half of the steps. If the later half compiles too, compiling is no warm-up."""
    numbers, lengths = list(steps), [end - start for start, end in steps.values()]
    for count in range(len(steps) // 2, 0, -1):
        first, later = numbers[:count], numbers[count:]
        if set(compiling) & set(later) and set(compiling) & set(first):
            continue
        is_long = min(lengths[:count]) > _WARM_UP_FACTOR * max(lengths[count:])
        # A schedule that has let two steps pass has its warm-up behind it.
        if {first[0], first[-1]} <= set(compiling) or (is_long and numbers[0] < 2):
            return first
    return []
