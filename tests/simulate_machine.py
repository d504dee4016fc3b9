"""A simulated host and GPU, each with its own clock, and the events that a profiler would write.

The host runs operations and queues work. The GPU starts a piece of work once it is queued and its
stream is free. The host waits only in a synchronizing call, or when the queue is full. Times are in
microseconds. Names, arguments and latencies follow public traces; no time here was measured.
"""

import random
from contextlib import contextmanager
from itertools import count
from typing import NamedTuple

PID = MAIN_THREAD = 4100
BACKWARD_THREAD = 4188
COMPUTE_STREAM, COPY_STREAM, NCCL_STREAM = 7, 13, 20
START = 1.4e9
LAUNCH_LATENCY = 7.0  # from the start of a launch to the start of its kernel on an idle GPU
BETWEEN_KERNELS = 1.0
SHORTEST_KERNEL = 2.0
PAGEABLE_GB_PER_S, PINNED_GB_PER_S = 9, 24


class Gpu(NamedTuple):
    name: str
    major: int
    sms: int
    gb_per_s: float
    tflops: dict[str, float]
    """What large kernels reach, which is well below the data sheet's peak."""

    def microseconds(self, moved_bytes, flops=0, kind="bfloat16"):
        """A roofline: the slower of the arithmetic and the memory, after a fixed start."""
        arithmetic = flops / self.tflops[kind] / 1e6
        return SHORTEST_KERNEL + max(arithmetic, moved_bytes / self.gb_per_s / 1e3)


GPUS = {
    "h100": Gpu(
        "NVIDIA H100 80GB HBM3",
        major=9,
        sms=132,
        gb_per_s=2700,
        tflops={"bfloat16": 680, "float32": 48, "misaligned": 95, "attention": 320},
    ),
    "a100": Gpu(
        "NVIDIA A100-SXM4-80GB",
        major=8,
        sms=108,
        gb_per_s=1650,
        tflops={"bfloat16": 245, "float32": 18, "misaligned": 80, "attention": 170},
    ),
}


class Machine:
    def __init__(self, gpu, seed, queue_depth, slowness, shapes, stack):
        self.gpu, self.queue_depth, self.slowness = gpu, queue_depth, slowness
        self.shapes, self.stack = shapes, stack
        self.random, self.ids = random.Random(seed), count(1)
        self.events, self.kernel_ends = [], []
        self.sequence = 0  # autograd's number, which ties an operation to its backward pass
        self.now, self.thread, self.operation_id = START, MAIN_THREAD, 0
        self.free_at = dict.fromkeys([COMPUTE_STREAM, COPY_STREAM, NCCL_STREAM], START)
        self.graph_launch = None  # the correlation of the CUDA graph that is being replayed

    def work(self, us):
        """Host time that leaves no event of its own."""
        self.now += us * self.random.uniform(0.85, 1.15)

    @contextmanager
    def span(self, name, category="cpu_op", inputs=(), own_us=1.5):
        """An event on the host. Each input is (sizes, strides, type)."""
        is_frame = category == "python_function"
        if self.graph_launch or (is_frame and not self.stack):
            yield
            return
        start, outer, number = self.now, self.operation_id, next(self.ids)
        args = {"Python id" if is_frame else "External id": number}
        if inputs and self.shapes:
            columns = map(list, zip(*inputs, strict=True))
            args.update(zip(["Input Dims", "Input Strides", "Input type"], columns, strict=True))
        if category == "cpu_op":
            args["Sequence number"] = self.sequence
        if not is_frame:
            self.operation_id = number
        self.work(own_us * self.slowness)
        yield
        self.work(0.5)
        self.operation_id = outer
        self._write(category, name, PID, self.thread, start, self.now, args)
        self.work(0.5)

    def annotation(self, name):
        return self.span(name, "user_annotation")

    def frame(self, name):
        return self.span(name, "python_function")

    @contextmanager
    def graph(self):
        """Replays a CUDA graph: one launch for all the kernels, and no operation on the host."""
        self.graph_launch = self.call("cudaGraphLaunch", 20)
        yield
        self.graph_launch = None

    def call(self, name, us, until=0.0, correlation=None):
        """A call of CUDA's runtime, which does not return before `until`."""
        start, correlation = self.now, correlation or next(self.ids)
        self.now = max(self.now, until)
        self.work(us)
        args = {"External id": self.operation_id, "correlation": correlation}
        self._write("cuda_runtime", name, PID, self.thread, start, self.now, args)
        self.work(0.3)
        return correlation

    def launch(self, name, us, stream=COMPUTE_STREAM, grid=(1024, 1, 1)):
        is_full = len(self.kernel_ends) >= self.queue_depth
        has_room_at = self.kernel_ends[-self.queue_depth] if is_full else 0.0
        queued_at = max(self.now, has_room_at)
        correlation = self.graph_launch or self.call("cudaLaunchKernel", 4.5, has_room_at)
        args = {"correlation": correlation, "grid": list(grid), "block": [256, 1, 1]}
        self.kernel_ends.append(self._run("kernel", name, us, stream, queued_at, args))

    def copy(self, route, size, stream=COMPUTE_STREAM):
        """A copy to or from pageable memory holds the host until it is done."""
        is_pageable = "Pageable" in route
        us = 1.5 + size / (PAGEABLE_GB_PER_S if is_pageable else PINNED_GB_PER_S) / 1e3
        args = {"correlation": next(self.ids), "bytes": size}
        end = self._run("gpu_memcpy", f"Memcpy {route}", us, stream, self.now, args)
        self.call("cudaMemcpyAsync", 8, end if is_pageable else 0.0, args["correlation"])
        if is_pageable:
            self.call("cudaStreamSynchronize", 2, end)

    def stream_waits(self, stream, other):
        self.call("cudaStreamWaitEvent", 1)
        self.free_at[stream] = max(self.free_at[stream], self.free_at[other])

    def synchronize(self):
        self.call("cudaDeviceSynchronize", 5, max(self.free_at.values()))

    def _run(self, category, name, us, stream, queued_at, args):
        start = max(queued_at + LAUNCH_LATENCY, self.free_at[stream] + BETWEEN_KERNELS)
        end = self.free_at[stream] = start + us * self.random.uniform(0.97, 1.03)
        place = {"External id": self.operation_id, "device": 0, "context": 1, "stream": stream}
        self._write(category, name, 0, stream, start, end, place | args)
        return end

    def _write(self, category, name, pid, tid, start, end, args):
        event = {"ph": "X", "cat": category, "name": name, "pid": pid, "tid": tid}
        self.events.append(event | {"ts": start, "dur": end - start, "args": args})

    def seconds(self):
        return (self.now - START) / 1e6

    def trace(self):
        gpu = self.gpu
        device = {"id": 0, "name": gpu.name, "computeMajor": gpu.major, "computeMinor": 0}
        device |= {"numSms": gpu.sms, "totalGlobalMem": 85 * 10**9}
        whole = {"ph": "X", "cat": "Trace", "name": "PyTorch Profiler (0)", "pid": "Spans"}
        whole |= {"tid": "PyTorch Profiler", "ts": START, "dur": self.now - START, "args": {}}
        events = [
            event | {"ts": round(event["ts"], 3), "dur": round(event["dur"], 3)}
            for event in [*sorted(self.events, key=lambda event: event["ts"]), whole]
        ]
        top = {"schemaVersion": 1, "deviceProperties": [device]}
        top |= {"record_shapes": 1} if self.shapes else {}
        top |= {"with_stack": 1} if self.stack else {}
        return top | {"traceEvents": events}
