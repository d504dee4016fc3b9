"""What the host was doing at each moment of a trace, told by the names of its events.

The names are those that PyTorch (up to 2.13) and Kineto write.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from functools import cache, cached_property

import numpy as np

from analysis_utils.profiler.events import Event
from analysis_utils.profiler.intervals import Intervals
from analysis_utils.profiler.timeline import Spans, Timeline

FETCH = "enumerate(DataLoader)"
"""How torch/utils/data/dataloader.py marks the fetching of one batch."""
COPYING, TO_THE_HOST = ("aten::to", "aten::_to_copy", "aten::copy_"), " (to the host)"
# Making an iterator starts the workers, and has no mark. Only its Python frame shows it.
_LOADER_FRAME = re.compile(
    r"(?:torch/utils/data/dataloader|accelerate/data_loader|stateful_dataloader|dali/plugin/\w+)"
    r"\.py\(\d+\): (?:__next__|__iter__|_shutdown_workers)$"
)
# What Lightning, TorchRec and many scripts call their own marks and functions.
_NAMED_LIKE_LOADING = re.compile(
    r"data[ _-]?(?:load|fetch|wait)|(?<![a-z])(?:get|next|load|fetch|read|wait_for)[ _-]"
    r"(?:next[ _-])?(?:batch|data)(?:_samples)?(?![a-z_])|batch[ _-]generator|^data$"
    r"|^enumerate\(DataPipe\)|^\[pl\]\[profile\].*_next$",
    re.IGNORECASE,
)
_ITERATES_DATA = re.compile(r"(?i:data|dali|loader).*\.py\(\d+\): __(?:next|iter|getitems?)__$")
_MODEL_WORK = re.compile(r"aten::(?:addmm|linear|convolution)$|autograd::|Optimizer\.step")
_MOST_KERNELS = 30
"""Preparing a batch on the GPU takes a few kernels. A model takes more."""
# guard_collective is timed in each call of code that is compiled already.
_COMPILING = re.compile(
    r"(?!guard_collective).* \(dynamo_timed\)$|(?:dynamo|entire_(?:frame|backward)_compile)$"
    r"|(?:cu|hip)(?:Module|Library)Load|Runtime Triggered Module Loading|Lazy Function Loading"
    r"|Driver Compiler"
)
_COMPILING_FRAME = re.compile(
    r"torch/_dynamo/convert_frame\.py\(\d+\): _compile$"
    r"|triton/compiler/compiler\.py\(\d+\): compile$"
    r"|triton/runtime/autotuner\.py\(\d+\): _bench$"
)
_SAVING = re.compile(
    r"(?:torch/serialization|safetensors/torch|checkpoint/state_dict_saver)"
    r"\.py\(\d+\): save(?:_file)?$|save[ _]checkpoint$"
)
_PROFILER = re.compile(r"Activity Buffer Request|Buffer Flush|Instrumentation")
_PROFILER_FRAME = re.compile(r"torch/profiler/profiler\.py\(\d+\): (?:step|stop|__exit__)$")
_BLOCKING = re.compile(
    r"(?:cuda|cu|hip)(?:(?:Stream|Device|Event|Ctx)Synchronize|Free$"
    r"|Memcpy(?:WithStream|DtoH|HtoD)?(?:_v2|_ptds)?$)"
)
_ALLOCATING = re.compile(r"(?:cuda|hip)(?:Malloc|Free|HostAlloc|HostMalloc|MallocHost|FreeHost)$")
_READS_A_NUMBER = "aten::_local_scalar_dense"
_SLOW_READ = 100.0
"""In microseconds. Optimizers read numbers from the CPU's tensors too, which takes 1 or 2."""
_DRIVING_SHARE = 0.05
_NOT_THE_USERS = re.compile(
    r"<|nn\.Module: |Python GC|(?:.*/)?torch/|\w+\.py\(\d+\): (?:wait|get|put)$"
)
_NO_PLACE = re.compile(r"ProfilerStep#|nn\.Module: ")

Place = tuple[str, str]
"""An operation or a mark, and the Python function or line around it. Either may be empty."""


class Host:
    """The threads that drive the GPU. What a thread in the background does holds nothing up."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        launches = [launch for _, launch in timeline.kernels if launch] or timeline.operations
        counts = Counter((event.pid, event.tid) for event in launches)
        main = [*timeline.steps, *(e for e in timeline.annotations if e.name.startswith(FETCH))]
        self._threads = {key for key, n in counts.items() if n >= _DRIVING_SHARE * len(launches)}
        self._threads |= {(event.pid, event.tid) for event in timeline.steps or main}
        # With no steps, the thread that calls backward() may launch next to nothing itself.
        self._threads |= {(pid, tid) for pid, tid in counts if str(pid) == str(tid)}
        self.operations = self._own(timeline.operations)
        self.marks = self._own(timeline.annotations)
        self.calls = self._own(timeline.runtime_calls)
        self.frames = self._own(timeline.frames)
        self.backward = timeline.backward_nodes

    def _own(self, events: list[Event]) -> list[Event]:
        return [event for event in events if (event.pid, event.tid) in self._threads]

    @cached_property
    def fetches(self) -> list[Event]:
        """The outermost events in which it loads data."""
        sure = _named(self.marks + self.operations, lambda name: name.startswith(FETCH))
        sure += _named(self.frames, lambda name: _LOADER_FRAME.search(_with_slashes(name)))
        likely = _named(self.marks, _is_a_users_mark)
        likely += _named(self.frames, _is_a_users_loader)
        if likely:  # a mark such as "dataloader_loop" holds the model's work too
            work = _starts(_named(self.operations + self.marks, _MODEL_WORK.match))
            launches = _starts([launch for _, launch in self._timeline.kernels if launch])
            likely = [
                event
                for event in likely
                if not _count_in(work, event.ts, event.end)
                and _count_in(launches, event.ts, event.end) <= _MOST_KERNELS
            ]
        return Spans({id(event): event for event in sure + likely}.values()).outermost()

    @cached_property
    def loading(self) -> Intervals:
        return Intervals.of(self.fetches)

    @cached_property
    def compiling(self) -> Intervals:
        events = [*self.operations, *self.marks, *self.calls, *self._timeline.overheads]
        frames = _named(self.frames, lambda name: _COMPILING_FRAME.search(_with_slashes(name)))
        return Intervals.of(_named(events, _COMPILING.match) + frames)

    @cached_property
    def profiling(self) -> Intervals:
        """When the profiler itself holds the host up."""
        frames = _named(self.frames, lambda name: _PROFILER_FRAME.search(_with_slashes(name)))
        return Intervals.of(_named(self._timeline.overheads, _PROFILER.match) + frames)

    @cached_property
    def saves(self) -> list[Event]:
        """The outermost events in which it writes a checkpoint."""
        found = _named(self.marks + self.frames, lambda name: _SAVING.search(_with_slashes(name)))
        return Spans(found).outermost()

    @cached_property
    def communicating(self) -> Intervals:
        """When gloo exchanges data, on threads of its own."""
        calls = (event for event in self._timeline.annotations if event.name.startswith("gloo:"))
        return Intervals.of(calls) - self.loading - self.compiling

    @cached_property
    def allocations(self) -> list[Event]:
        return _named(self.calls, _ALLOCATING.match)

    @cached_property
    def syncs(self) -> list[Event]:
        """The calls that return only once the GPU has caught up, in the order of their ends."""
        found = _named(self.calls, _BLOCKING.match)
        found += self._own(
            [
                launch
                for copy, launch in self._timeline.copies
                if launch and "Async" in launch.name and "Pageable" in copy.name
            ]
        )
        # Some traces have been stripped of all calls to CUDA but the launches.
        if not any("Synchronize" in call.name for call in found):
            reads = (event for event in self.operations if event.name == _READS_A_NUMBER)
            found += [event for event in reads if event.dur >= _SLOW_READ]
        return sorted(found, key=lambda event: event.end)

    def events_in(self, times: Intervals) -> int:
        """How many events the profiler wrote down in these times."""
        return int(_count_in(self._all_starts, times.starts, times.ends).sum())

    @cached_property
    def _all_starts(self) -> np.ndarray:
        return _starts([*self.operations, *self.calls, *self.frames])

    def places_of(self, events: list[Event]) -> list[Place]:
        """The PyTorch operation around each event, and the user's function that called it."""
        moments = np.sort([event.ts + event.dur / 2 for event in events])
        operations = Spans(_enclosing(self.operations, moments))
        frames = Spans(_enclosing(self._users_frames, moments))
        copies = self._timeline.copies
        downloads = _starts([launch for copy, launch in copies if launch and "DtoH" in copy.name])
        places = []
        for event in events:
            around = operations.around(event)
            outermost = next((e for e in reversed(around) if e.name.startswith("aten::")), event)
            frame = next((e for e in frames.around(event) if e is not event), None)
            name = outermost.name
            if name in COPYING and _count_in(downloads, outermost.ts, outermost.end):
                name += TO_THE_HOST
            if _ALLOCATING.match(event.name):
                name = event.name
            places.append((name, frame.name if frame else ""))
        return places

    def doing(self, times: Intervals, anew: bool = False) -> list[Place]:
        """For each of these long times: the innermost events that fill half of it or more.

        With `anew`, only those count that begin in it, and so not the loop around everything.
        """
        if not len(times):
            return []
        middles = (times.starts + times.ends) / 2
        named = [*self.marks, *self.operations, *self.calls]
        named += [frame for frame in self.frames if frame.name.startswith(("<built", "Python GC"))]
        named = [e for e in _enclosing(named, middles) if not _NO_PLACE.match(e.name)]
        whats = _innermost(named, times, anew)
        wheres = _innermost(_enclosing(self._users_frames, middles), times, anew)
        return [
            (re.sub(r" of \S+ object at 0x[0-9a-fA-F]+", "", what), where)
            for what, where in zip(whats, wheres, strict=True)
        ]

    @cached_property
    def _users_frames(self) -> list[Event]:
        return _named(self.frames, lambda name: not _NOT_THE_USERS.match(_with_slashes(name)))

    @cached_property
    def phases(self) -> dict[str, Intervals]:
        """The parts of a training step that a trace marks, by what to call them."""
        optimizer = _named(self.marks + self.operations, lambda n: n.startswith("Optimizer.step#"))
        phases = {
            name: Intervals.of(event for event in optimizer if event.name == name)
            for name in sorted({event.name for event in optimizer})
        }
        # Time passes between the nodes of a backward pass too.
        nodes = Intervals.of(self.backward)
        between = ~nodes
        return phases | {"the backward pass": nodes | between[between.lengths < 200]}


def _named(events: Iterable[Event], fits: Callable[[str], object]) -> list[Event]:
    fits = cache(fits)
    return [event for event in events if fits(event.name)]


def _with_slashes(name: str) -> str:
    return name.replace("\\", "/")


def _is_a_users_mark(name: str) -> bool:
    return not name.startswith((FETCH, "nn.Module: ")) and bool(_NAMED_LIKE_LOADING.search(name))


def _is_a_users_loader(frame: str) -> bool:
    function = frame.rpartition(": ")[2]
    is_own = not _NOT_THE_USERS.match(_with_slashes(frame))
    is_named_so = function != "data" and _NAMED_LIKE_LOADING.search(function)
    return is_own and bool(is_named_so or _ITERATES_DATA.search(frame))


def _starts(events: list[Event]) -> np.ndarray:
    return np.sort([event.ts for event in events])


def _count_in(
    moments: np.ndarray, starts: np.ndarray | float, ends: np.ndarray | float
) -> np.ndarray:
    """How many of the sorted moments lie between each start and its end."""
    return np.searchsorted(moments, ends, side="right") - np.searchsorted(moments, starts)


def _enclosing(events: list[Event], moments: np.ndarray) -> list[Event]:
    """The few events that hold one of these sorted moments."""
    starts = np.array([event.ts for event in events])
    ends = starts + np.array([event.dur for event in events])
    return [events[place] for place in np.flatnonzero(_count_in(moments, starts, ends))]


def _innermost(events: list[Event], times: Intervals, anew: bool) -> list[str]:
    """For each time, the name of the shortest event that fills half of it. Empty if none does."""
    names = np.full(len(times), "", object)
    for event in sorted(events, key=lambda event: -event.dur):
        first, last = (
            np.searchsorted(times.ends, event.ts),
            np.searchsorted(times.starts, event.end),
        )
        starts, ends = times.starts[first:last], times.ends[first:last]
        filled = np.minimum(ends, event.end) - np.maximum(starts, event.ts)
        is_new = event.ts >= starts - (ends - starts) / 4 if anew else True
        names[first:last][(filled >= (ends - starts) / 2) & is_new] = event.name
    return names.tolist()
