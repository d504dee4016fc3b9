"""One process's trace: its operations, their kernels, and the steps and modules around them."""

import math
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from analysis_utils.traces.events import Device, Event, Trace, launch_of

_OPERATIONS = ("cpu_op", "operator")
_LAUNCHES = ("cuda_runtime", "cuda_driver", "runtime")
_STEP = re.compile(r"ProfilerStep#\d{1,12}")
_MODULE = "nn.Module: "


class Launched(NamedTuple):
    kernel: Event
    """What ran on the GPU."""
    launch: Event | None
    """The call on the host that started it, if that was recorded."""


class Timeline:
    def __init__(self, trace: Trace) -> None:
        by_category: dict[str, list[Event]] = defaultdict(list)
        steps, modules = [], []
        for number, event in enumerate(trace.trace_events, start=1):
            category = (event.cat or "").lower()
            if event.ph != "X" or category.startswith("gpu_") or not 0 <= event.dur < math.inf:
                continue
            event.number = number
            by_category[category].append(event)
            if event.name.startswith(_MODULE):
                modules.append(event)
            elif _STEP.fullmatch(event.name):
                steps.append(event)
        self.operations = [event for name in _OPERATIONS for event in by_category[name]]
        """PyTorch's calls on the host, such as aten::mm."""
        self.kernels = _with_launches(by_category)
        self.device = _device(trace, self.kernels)
        rank = trace.distributed_info.rank if trace.distributed_info else None
        self.rank = rank if rank is not None and 0 <= rank < 2**31 else None
        self.step_count = len({step.name for step in steps})
        self._steps, self._modules = Spans(steps, any_thread=True), Spans(modules)

    def step_of(self, event: Event) -> int | None:
        """The profiler's step in which this event ran, if the profiler counted steps."""
        return next((int(step.name.partition("#")[2]) for step in self._steps.around(event)), None)

    def module_of(self, event: Event) -> str:
        """The classes of the two innermost nn.Modules around this event, as in "Block/Linear"."""
        names = [module.name.removeprefix(_MODULE) for module in self._modules.around(event)[:2]]
        return "/".join(re.sub(r"_\d+$", "", name) for name in reversed(names))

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


def _with_launches(by_category: dict[str, list[Event]]) -> list[Launched]:
    """Joined by `correlation`, since `External id` does not match in older traces."""
    launches = {launch_of(e).correlation: e for name in _LAUNCHES for e in by_category[name]}
    launches.pop(None, None)
    return [Launched(e, launches.get(launch_of(e).correlation)) for e in by_category["kernel"]]


def _device(trace: Trace, kernels: list[Launched]) -> Device:
    if not kernels or not trace.device_properties:
        return Device()
    used = launch_of(kernels[0].kernel).device or 0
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

    def _outwards(self, event: Event | None) -> Iterator[Event]:
        while event is not None:
            yield event
            event = self.parent(event)

    def _thread(self, event: Event) -> object:
        return str(event.pid), None if self._any_thread else str(event.tid)


def _holds(outer: Event, inner: Event) -> bool:
    """By the middle, since old traces round both ends to a microsecond."""
    return inner.ts + inner.dur / 2 <= outer.ts + outer.dur
