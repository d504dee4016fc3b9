"""Timing one matmul with PyTorch."""

import re
import statistics
import tempfile
import timeit
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch

from analysis_utils import wording
from analysis_utils.advice.pytorch.plan import Shape
from analysis_utils.errors import InputError
from analysis_utils.files.sources import Source
from analysis_utils.gemm.shapes import MEASURABLE
from analysis_utils.profiler.timeline import Timeline
from analysis_utils.trace.read import read_rank

_WARM_UP, _CALLS = 3, 15
_FLUSHED_BYTES = 2**28
"""More than any GPU's cache. Triton's benchmarker clears as much before each call."""
_HEAD_START = 20


class Unmeasurable(Exception):
    """This shape cannot run here, though others may."""


class Device:
    """A CUDA or ROCm GPU, which PyTorch both calls cuda, or the CPU."""

    def __init__(self, name: str) -> None:
        self._device = _checked_device(name)
        self.is_gpu = self._device.type == "cuda"
        self.about = {"device": "cpu", "sms": "", "torch": str(torch.__version__), "toolkit": ""}
        """What every row records."""
        if self.is_gpu:
            try:
                torch.cuda.set_device(self._device)
                found = torch.cuda.get_device_properties(self._device)
                self._flush = torch.empty(_FLUSHED_BYTES // 4, dtype=torch.int, device=self._device)
            except (RuntimeError, AssertionError) as error:  # as for a driver that is too old
                cause = wording.shorten(str(error).partition("\n")[0], 300)
                raise InputError(
                    f"PyTorch {torch.__version__} cannot use {name}: {cause}"
                ) from None
            hip = torch.version.hip
            self.about |= {"device": found.name, "sms": str(found.multi_processor_count)}
            self.about["toolkit"] = f"ROCm {hip}" if hip else f"CUDA {torch.version.cuda}"

    def time(self, shape: Shape) -> tuple[float, int | None]:
        """The median seconds of a call, and the clock in MHz if it can be read."""
        try:
            call = self._call(shape)
            for _ in range(_WARM_UP):
                call()
            return self._between_events(call) if self.is_gpu else (_by_the_clock(call), None)
        except torch.cuda.OutOfMemoryError:
            raise Unmeasurable("does not fit in memory") from None
        except RuntimeError as error:  # as for fp8 sizes that are no multiples of 16
            raise Unmeasurable(wording.shorten(str(error).partition("\n")[0], 200)) from None

    def kernel(self, shape: Shape) -> dict[str, str]:
        """The `kernel` and `grid` of a call. The profiler slows calls down, so time none after."""
        call = self._call(shape)
        call()
        with warnings.catch_warnings(action="ignore"), tempfile.TemporaryDirectory() as folder:
            with torch.profiler.profile(record_shapes=True) as profiler:
                call()
                if self.is_gpu:
                    torch.cuda.synchronize()
            profiler.export_chrome_trace(str(path := Path(folder) / "trace.json"))
            rows = read_rank(Timeline(Source(path))).rows
        return {name: rows[0][name] if rows else "" for name in ("kernel", "grid")}

    def _between_events(self, call: Callable[[], object]) -> tuple[float, int | None]:
        """Clearing a buffer evicts the operands from the cache, as the rest of a model would.

        It also keeps the GPU busy while Python queues the call, so that the time between the two
        events is the kernel's alone. PyTorch's and Triton's benchmarkers do the same.
        """
        marks = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(_CALLS)]
        for _ in range(_HEAD_START):
            self._flush.zero_()
        for start, end in marks:
            self._flush.zero_()
            start.record()
            call()
            end.record()
        clock = None
        with suppress(Exception):  # it needs a driver library; read while the GPU is still busy
            clock = torch.cuda.clock_rate(self._device)
        torch.cuda.synchronize()
        return statistics.median(start.elapsed_time(end) for start, end in marks) / 1e3, clock

    def _call(self, shape: Shape) -> Callable[[], object]:
        if shape.dtype not in MEASURABLE:
            raise Unmeasurable(f"{shape.dtype} cannot be timed")
        dtype = torch.float32 if shape.dtype == "tf32" else getattr(torch, shape.dtype)
        numbers = shape.batch * (shape.m * shape.k + shape.k * shape.n + shape.m * shape.n)
        # The CPU promises memory that it lacks, and then kills the process.
        if not self.is_gpu and numbers * dtype.itemsize > psutil.virtual_memory().available:
            raise Unmeasurable("does not fit in memory")
        torch.set_float32_matmul_precision("high" if shape.dtype == "tf32" else "highest")
        a, b = (self._matrix(shape, i, dtype) for i in (0, 1))
        bias_type = dtype if dtype.itemsize > 1 else torch.bfloat16
        bias = torch.randn(shape.n, dtype=bias_type, device=self._device) if shape.bias else None
        if dtype.itemsize == 1:
            one = torch.ones((), device=self._device)
            scaled_mm = torch._scaled_mm  # noqa: SLF001 (PyTorch 2.4 has no other name for it)
            return lambda: scaled_mm(a, b, scale_a=one, scale_b=one, bias=bias, out_dtype=bias_type)
        c, multiply = self._matrix(shape, 2, dtype), torch.mm if shape.batch == 1 else torch.bmm
        if bias is not None:
            multiply = partial(torch.addmm if shape.batch == 1 else torch.baddbmm, bias)
        return lambda: multiply(a, b, out=c)

    def _matrix(self, shape: Shape, which: int, dtype: Any) -> Any:
        """A, B or C, laid out as the shape says. Random, since zeros draw less power."""
        rows, columns = (("m", "k"), ("k", "n"), ("m", "n"))[which]
        is_transposed = shape.contiguous[which] == rows
        stored = (columns, rows) if is_transposed else (rows, columns)
        height, width = (getattr(shape, name) for name in stored)
        leading = max(int((shape.strides or "0x0x0").split("x")[which]), width)
        sizes = [shape.batch, height, leading] if shape.batch > 1 else [height, leading]
        drawn_as = dtype if dtype.itemsize > 1 else torch.bfloat16
        matrix = torch.randn(sizes, dtype=drawn_as, device=self._device).to(dtype)[..., :width]
        return matrix.mT if is_transposed else matrix


def _by_the_clock(call: Callable[[], object]) -> float:
    return statistics.median(timeit.repeat(call, number=1, repeat=_CALLS))


def _checked_device(name: str) -> Any:
    if not (found := re.fullmatch(r"cpu|(?:cuda|rocm)(?::(\d{1,2}))?", name.lower())):
        raise InputError(
            f"--device takes cuda, cuda:1 and so on (for ROCm too) or cpu, not {name}."
        )
    if found[0] == "cpu":
        return torch.device("cpu")
    index, count = int(found[1] or 0), torch.cuda.device_count()
    if not count:
        raise InputError(
            f"PyTorch {torch.__version__} finds no GPU here. Install a build for your CUDA or ROCm "
            "on a machine that has one, or pass --device cpu."
        )
    if index >= count:
        raise InputError(f"There is no {name}. Pass --device cuda:0 to cuda:{count - 1}.")
    return torch.device("cuda", index)
