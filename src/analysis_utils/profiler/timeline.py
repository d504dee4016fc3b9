"""One process's trace: its operations, their kernels, and the steps and modules around them."""

import math
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache, cached_property
from statistics import median
from typing import NamedTuple

from analysis_utils.all_clear import Unjudged
from analysis_utils.errors import InputError
from analysis_utils.files.sources import Source
from analysis_utils.profiler.events import Autograd, Device, Event, Launch, Trace, args_of, decode
from analysis_utils.profiler.numbering import ranks_in_names
from analysis_utils.wording import folded, numbered

_OPERATIONS = ("cpu_op", "operator")
_LAUNCHES = ("cuda_runtime", "cuda_driver", "runtime")
_COPIES = ("gpu_memcpy", "gpu_memset", "memcpy", "memset")
_STEP = re.compile(r"ProfilerStep#\d{1,12}")
_MODULE = "nn.Module: "
_BACKWARD = "autograd::engine::evaluate_function: "
_NO_WORK = re.compile(
    r"view|reshape|transpose|permute|empty|expand|slice|select|squeeze|flatten|split|detach|alias"
    r"|::(t|to|numpy_T|contiguous|as_strided|size|item)$|\bTBackward|AccumulateGrad",
    re.IGNORECASE,
)


class Launched(NamedTuple):
    kernel: Event
    """What ran on the GPU."""
    launch: Event | None
    """The call on the host that started it, if that was recorded."""


class Timeline:
    def __init__(self, source: Source) -> None:
        self.source = source
        try:
            trace, self.notes = decode(source)
        finally:
            source.release()
        by_category: dict[str, list[Event]] = defaultdict(list)
        steps, modules = [], []
        for number, event in enumerate(trace.trace_events, start=1):
            category = (event.cat or "").lower()
            if (
                event.ph != "X"
                or category == "gpu_user_annotation"
                or not 0 <= event.dur < math.inf
            ):
                continue
            event.number = number
            by_category[category].append(event)
            if event.name.startswith(_MODULE):
                modules.append(event)
            elif _STEP.fullmatch(event.name):
                steps.append(event)
        self.operations = [event for name in _OPERATIONS for event in by_category[name]]
        """PyTorch's calls on the host, such as aten::mm."""
        self.annotations = by_category["user_annotation"]
        copies = [event for name in _COPIES for event in by_category[name]]
        self.frames = by_category["python_function"]
        """The calls of Python functions, which `with_stack=True` records."""
        self.overheads = by_category["overhead"]
        """What the driver and the profiler say of their own work."""
        self.runtime_calls = [event for name in _LAUNCHES for event in by_category[name]]
        """The host's calls to CUDA or HIP, such as launches."""
        launched, self.restarts = _with_launches(by_category["kernel"] + copies, self.runtime_calls)
        """`restarts` holds the time at which each further recording of a merged file begins."""
        self.kernels = launched[: len(by_category["kernel"])]
        self.copies = launched[len(self.kernels) :]
        """The GPU's transfers of memory, which are no kernels."""
        self.device = _device(trace, self.kernels)
        process = trace.distributed_info
        rank = process.rank if process else None
        self.rank = rank if rank is not None and 0 <= rank < 2**31 else None
        self.world_size = process.world_size if process else None
        self.groups = process.pg_config if process else None
        self.steps = steps
        self.has_paths = any(module.cat == "user_annotation" for module in modules)
        self.step_count = len({step.name for step in steps})
        self._steps, self._modules = Spans(steps, any_thread=True), Spans(modules)
        if not self.kernels and not self.operations:
            cause = "is a trace with no PyTorch operation and no GPU kernel."
            raise source.error(f"{cause} Record it with torch.profiler.")
        if self.restarts:
            self.notes.append(f"The file holds {len(self.restarts) + 1} recordings, merged.")

    @property
    def identity(self) -> tuple[object, ...]:
        """What copies of one trace share, however they were packed or formatted."""
        events = [*self.operations, *self.annotations, *(each.kernel for each in self.kernels)]
        return self.rank, len(events), hash(frozenset((e.name, e.pid, e.ts, e.dur) for e in events))

    def step_of(self, event: Event) -> int | None:
        """The profiler's step in which this event ran, if the profiler counted steps."""
        return next((int(step.name.partition("#")[2]) for step in self._steps.around(event)), None)

    @property
    def step_lengths(self) -> dict[int, float]:
        """The wall-clock seconds of each step that the profiler counted."""
        return {step: (end - start) / 1e6 for step, (start, end) in self.step_bounds.items()}

    @cached_property
    def step_bounds(self) -> dict[int, tuple[float, float]]:
        """When each of those steps begins and ends, in the order of time.

        The host runs ahead of the GPU. So a step ends when both have finished it, and it begins
        when both have finished what came before.
        """
        spans: dict[int, tuple[float, float]] = {}
        for step in self.steps:
            spans.setdefault(int(step.name.partition("#")[2]), (step.ts, step.end))
        first_kernel, last_kernel, unowned = dict[int, float](), dict[int, float](), []
        for kernel, launch in self.kernels:
            if (number := self.step_of(launch) if launch else None) is None:
                unowned.append(kernel.end)
                continue
            first_kernel[number] = min(first_kernel.get(number, math.inf), kernel.ts)
            last_kernel[number] = max(last_kernel.get(number, -math.inf), kernel.end)
        bounds, reached = dict[int, tuple[float, float]](), -math.inf
        for number, (start, end) in sorted(spans.items(), key=lambda item: item[1]):
            if not bounds:  # the GPU may still be busy with a step from before the recording
                earlier = (at for at in unowned if at <= first_kernel.get(number, -math.inf))
                reached = max(earlier, default=reached)
            # What lies between two steps belongs to the second.
            start = reached if number - 1 in bounds else max(start, reached)
            reached = max(start, end, last_kernel.get(number, end))
            bounds[number] = start, reached
        return bounds

    @cached_property
    def lost_steps(self) -> list[int]:
        """The steps with no kernel on a GPU, as when the profiler's buffer ran full."""
        if not self.kernels or not (lengths := self.step_lengths):
            return []
        held = {self.step_of(launch) for _, launch in self.kernels if launch} - {None}
        usual = median(lengths.values())  # a last, short step was begun as the profiler stopped
        return [step for step in lengths if held and step not in held and lengths[step] > usual / 2]

    def module_of(self, event: Event) -> str:
        """The innermost module's path, with * for an index, if the trace was annotated with paths.

        `with_stack` records only classes, and then these are the two innermost: "Block/Linear".
        """
        around = self._modules.around(event)
        if paths := [module for module in around if module.cat == "user_annotation"]:
            return folded(paths[0].name.removeprefix(_MODULE))
        names = [module.name.removeprefix(_MODULE) for module in around[:2]]
        return "/".join(re.sub(r"_\d+$", "", name) for name in reversed(names))

    @cached_property
    def backward_nodes(self) -> list[Event]:
        return [event for event in self.operations if event.name.startswith(_BACKWARD)]

    @cached_property
    def _backward(self) -> "Spans":
        return Spans(self.backward_nodes)

    def differentiates(self, event: Event) -> int | None:
        """For an event of the backward pass: the sequence number of its forward operation."""
        return next((sequence_of(node) for node in self._backward.around(event)), None)

    def neighbours_of(self, event: Event) -> str:
        """The outermost operation around this one, and the next that does any work."""
        outermost = self._outermost[event.pid, event.tid]
        place = bisect_right(outermost, event.ts, key=lambda other: other.ts)
        names = [e.name.removeprefix(_BACKWARD) for e in outermost[max(place - 1, 0) : place + 1]]
        return ", before ".join(names)

    @cached_property
    def _outermost(self) -> dict[tuple[object, object], list[Event]]:
        found: dict[tuple[object, object], list[Event]] = defaultdict(list)
        ends: dict[tuple[object, object], float] = {}
        is_idle = cache(_NO_WORK.search)
        for event in sorted(self.operations, key=lambda event: (event.ts, -event.dur)):
            thread = event.pid, event.tid
            if event.ts + event.dur / 2 > ends.get(thread, -math.inf):
                ends[thread] = event.end
                found[thread] += [] if is_idle(event.name) else [event]
        return found

    def kernels_of(self, operations: list[Event]) -> tuple[list[list[Launched]], list[Launched]]:
        """The kernels that each of these operations launched, and all the other kernels."""
        spans, others = Spans(operations), []
        launched: dict[int, list[Launched]] = {id(operation): [] for operation in operations}
        for kernel in self.kernels:
            if around := spans.around(kernel.launch) if kernel.launch else []:
                launched[id(around[0])].append(kernel)
            else:
                others.append(kernel)
        return list(launched.values()), others


def each_timeline(sources: list[Source], notes: list[str]) -> Iterator[tuple[int, Timeline]]:
    """One at a time, each with its rank. A copy or an unreadable trace adds to `notes`.

    A trace that states no rank takes it from its name. Failing that, `timeline.rank` is None, and
    the number only tells the file from the others.
    """
    in_names = dict(zip(sources, ranks_in_names([s.path for s in sources]) or [], strict=False))
    seen: dict[tuple[object, ...], Source] = {}
    refusals = []
    for source in sources:
        try:
            timeline = Timeline(source)
        except InputError as error:
            refusals.append(error)
            continue
        if (first := seen.setdefault(timeline.identity, source)) is not source:
            notes.append(f"{source.name} is a copy of {first.name}, and counts once.")
            continue
        if timeline.rank is None and sources[1:]:
            timeline.rank = in_names.get(source)
        number = len(seen) - 1 if timeline.rank is None else timeline.rank
        notes += [f"{source.name}: {note}" if sources[1:] else note for note in timeline.notes]
        yield number, timeline
        del timeline  # before the next one is decoded
    if not seen:
        raise refusals[0]
    notes += [f"Skipped {error}" for error in refusals]


def without_kernels(lost: list[int], steps: int) -> Unjudged:
    """For `Timeline.lost_steps`, of so many steps in all."""
    return Unjudged(
        f"the GPU's work in {numbered('step', lost, 4)}",
        "No kernel was recorded there, as when the profiler's buffer runs full.",
        "Record fewer steps.",
        min(len(lost) / steps, 0.99),
    )


def sequence_of(event: Event) -> int | None:
    return args_of(event, Autograd).sequence


def _with_launches(
    kernels: list[Event], launches: list[Event]
) -> tuple[list[Launched], list[float]]:
    """Joined by `correlation`, since `External id` does not match in older traces.

    Merged recordings use the same numbers again, so a kernel takes the last launch before it.
    """
    by_number: dict[int | None, list[Event]] = defaultdict(list)
    restarts: list[float] = []
    for launch in sorted(launches, key=lambda event: event.ts):
        earlier = by_number[number := args_of(launch, Launch).correlation]
        is_again = number and earlier and earlier[-1].end < launch.ts
        if is_again and (not restarts or earlier[-1].ts >= restarts[-1]):
            restarts.append(launch.ts)
        earlier.append(launch)
    by_number.pop(None, None)

    def launch_of(kernel: Event) -> Event | None:
        known = by_number.get(args_of(kernel, Launch).correlation)
        before = bisect_right(known or [], kernel.ts, key=lambda event: event.ts)
        return known[max(before - 1, 0)] if known else None

    return [Launched(kernel, launch_of(kernel)) for kernel in kernels], restarts


def _device(trace: Trace, kernels: list[Launched]) -> Device:
    if not kernels or not trace.device_properties:
        return Device()
    used = args_of(kernels[0].kernel, Launch).device or 0
    described = (device for device in trace.device_properties if device.id == used)
    return next(described, trace.device_properties[0])


class Spans:
    """Events that nest, on each thread or, with `any_thread`, in each process."""

    def __init__(self, events: Iterable[Event], any_thread: bool = False) -> None:
        self._any_thread = any_thread
        self._events: dict[object, list[Event]] = defaultdict(list)
        self._parents: dict[int, Event | None] = {}
        for event in sorted(events, key=lambda event: (event.ts, -event.dur)):
            earlier = self._events[self._thread(event)]
            candidates = self._outwards(earlier[-1] if earlier else None)
            self._parents[id(event)] = next((c for c in candidates if _holds(c, event)), None)
            earlier.append(event)

    def parent(self, event: Event) -> Event | None:
        """For one of these events."""
        return self._parents[id(event)]

    def around(self, event: Event) -> list[Event]:
        """For any other event, those that enclose it, from the innermost on."""
        spans = self._events.get(self._thread(event), [])
        place = bisect_right(spans, event.ts, key=lambda span: span.ts)
        candidates = self._outwards(spans[place - 1] if place else None)
        return [span for span in candidates if _holds(span, event)]

    def outermost(self) -> list[Event]:
        every = (event for events in self._events.values() for event in events)
        return [event for event in every if self.parent(event) is None]

    def _outwards(self, event: Event | None) -> Iterator[Event]:
        while event is not None:
            yield event
            event = self.parent(event)

    def _thread(self, event: Event) -> object:
        return str(event.pid), None if self._any_thread else str(event.tid)


def _holds(outer: Event, inner: Event) -> bool:
    """By the middle, since old traces round both ends to a microsecond."""
    return inner.ts + inner.dur / 2 <= outer.ts + outer.dur
