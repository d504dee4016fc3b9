"""Simulated traces with round times, so that each right answer is a simple sum."""

import json
from contextlib import contextmanager
from itertools import count

from simulate_trace import ALIGNED

FETCH = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"
ELEMENTWISE = "void at::native::vectorized_elementwise_kernel<4, float>(int)"


class Loop:
    """A host and a GPU, each with its own clock in milliseconds. A launch takes no time."""

    def __init__(self, device="NVIDIA H100 80GB HBM3"):
        self.events, self.ids, self.device = [], count(1), device
        self.host = self.gpu = 10.0

    def _write(self, name, cat, start, end, pid=100, tid=100, **args):
        place = {"pid": pid, "tid": tid, "ts": 1e3 * start, "dur": 1e3 * (end - start)}
        self.events.append({"ph": "X", "cat": cat, "name": name, "args": args} | place)

    @contextmanager
    def inside(self, name, cat="user_annotation", **args):
        start = self.host
        yield
        self._write(name, cat, start, self.host, **args)

    def step(self, number):
        return self.inside(f"ProfilerStep#{number}")

    def spend(self, ms, name=None, cat="user_annotation"):
        self.host += ms
        if name:
            self._write(name, cat, self.host - ms, self.host)

    def kernel(self, ms, name=ELEMENTWISE, op="aten::add", cat="kernel", gpu=0, **args):
        link = {"correlation": next(self.ids)}
        launch = "cudaLaunchKernel" if cat == "kernel" else "cudaMemcpyAsync"
        self._write(op, "cpu_op", self.host, self.host + 0.002, **args)
        self._write(launch, "cuda_runtime", self.host, self.host + 0.001, **link)
        start = max(self.gpu, self.host + 0.001)
        self.host, self.gpu = self.host + 0.002, start + ms
        self._write(name, cat, start, self.gpu, pid=gpu, tid=7, **link)

    def matmul(self, ms, n=8192, name=ALIGNED, dtype="c10::BFloat16"):
        """Its k grows with its time, at 600 TFLOP/s; in float32, at 43."""
        k = max(round(ms * (5 if dtype == "float" else 70)), 1) * 64
        inputs = {"Input Dims": [[8192, k], [k, n]], "Input Strides": [[k, 1], [1, k]]}
        self.kernel(ms, name, "aten::mm", **inputs, **{"Input type": [dtype] * 2})

    def item(self):
        with (
            self.inside("aten::item", "cpu_op"),
            self.inside("cudaStreamSynchronize", "cuda_runtime"),
        ):
            self.host = max(self.host, self.gpu) + 0.001

    def text(self):
        described = [{"id": 0, "name": self.device, "numSms": 132}]
        return json.dumps({"deviceProperties": described, "traceEvents": self.events})


def training(loading=0.0, working=10.0, steps=range(4), waits=True, loop=None):
    """`loading` may be a list, with a time for each step."""
    loop = loop or Loop()
    for place, number in enumerate(steps):
        with loop.step(number):
            loop.spend(loading[place] if isinstance(loading, list) else loading, FETCH)
            for _ in range(10):
                loop.matmul(working / 10)
            if waits:
                loop.item()
    return loop
