"""What the kernels show beyond the matmuls' shapes: elementwise runs, plain float32, channels."""

import math
import re
from collections import defaultdict
from functools import cache
from itertools import groupby
from typing import Any

from analysis_utils.gemm import kernel_names
from analysis_utils.gemm.shapes import VECTOR_BYTES
from analysis_utils.profiler.events import Event, Inputs, args_of
from analysis_utils.profiler.timeline import Launched, Spans, Timeline

SHORTEST_RUN = 3
_ELEMENTWISE = re.compile(
    r"elementwise_kernel|(?<!\w)reduce_kernel<|CatArrayBatchedCopy|fused_dropout_kernel"
    r"|multi_tensor_apply_kernel(?!.*(?:Fused|AdamFunctor|LAMBStage|SGDFunctor))"
)
_CONVERSION = re.compile(r"nchwToNhwc|nhwcToNchw|^batched_transpose_")
_PLACES_OF_WEIGHTS = {
    "aten::convolution": 1,
    "aten::_convolution": 1,
    "aten::cudnn_convolution": 1,
    "aten::miopen_convolution": 1,
    "aten::convolution_backward": 2,
    "aten::cudnn_convolution_backward": 2,
}
_BYTES = {"c10::Half": 2, "c10::BFloat16": 2, "double": 8}

Purposes = dict[int, str]
"""By the `id` of a kernel: what it is for, where its operation says more than its name."""


def elementwise_runs(kernels: list[Launched], purposes: Purposes) -> list[list[Launched]]:
    """Those that follow each other on a stream. Each reads back what the one before it wrote."""
    is_named_so = cache(_ELEMENTWISE.search)

    def key(each: Launched) -> tuple[bool, object, object]:
        kernel = each.kernel
        is_elementwise = purposes[id(kernel)] == "other" and bool(is_named_so(kernel.name))
        return is_elementwise, kernel.pid, kernel.tid

    in_order = sorted(kernels, key=lambda e: (str(e.kernel.pid), str(e.kernel.tid), e.kernel.ts))
    runs = (list(run) for (is_elementwise, *_), run in groupby(in_order, key) if is_elementwise)
    return [run for run in runs if len(run) >= SHORTEST_RUN]


def conversions(kernels: list[Launched]) -> list[Event]:
    """The kernels that change a tensor's layout before or after a convolution."""
    converts = cache(_CONVERSION.search)
    return [kernel for kernel, _ in kernels if converts(kernel.name)]


def plain_float32(kernels: list[Launched], purposes: Purposes, wanted: set[str]) -> list[Event]:
    """Of the kernels with these purposes, those whose names show float32 without tensor cores."""
    is_plain = cache(kernel_names.is_plain_float32)
    return [k for k, _ in kernels if purposes[id(k)] in wanted and is_plain(k.name)]


def of_convolutions(timeline: Timeline) -> tuple[list[dict[str, Any]], float]:
    """Their misaligned channels, and their FLOPs, which are NaN if they cannot be told."""
    named = Spans(event for event in timeline.operations if event.name in _PLACES_OF_WEIGHTS)
    if not (convolutions := named.outermost()):
        return [], 0.0
    return _misaligned_channels(timeline, convolutions), sum(map(_flops, convolutions))


def _flops(call: Event) -> float:
    """Each weight is multiplied and added once at each place of the result.

    A transposed convolution does that at each place of its input. A backward pass does it once
    for the input's gradient and once for the weights', where it is asked for them.
    """
    inputs, first = args_of(call, Inputs), _PLACES_OF_WEIGHTS[call.name] - 1
    given, weight = inputs.sizes(first), inputs.sizes(first + 1)
    # After the weight come: the bias, the stride, the padding, the dilation, and `transposed`.
    values = [str(value) for value in inputs.values[first + 3 :]]
    if "cudnn" in call.name or "miopen" in call.name or len(values) < 4 or len(weight) < 3:
        return math.nan
    strides = [int(stride) for stride in re.findall(r"\d{1,6}", values[0])]
    if len(given) != len(weight) or not strides or 0 in strides:
        return math.nan
    places: float = given[0] * math.prod(given[2:])
    if values[3] != "True":  # padding changes this little
        places /= math.prod((strides * len(given))[: len(given) - 2])
    passes = re.findall("True|False", values[-1])[:2].count("True") if first else 1
    return 2.0 * places * math.prod(weight) * passes


def _misaligned_channels(timeline: Timeline, convolutions: list[Event]) -> list[dict[str, Any]]:
    """Each number of `channels` that is no `multiple` of 16 bytes, with its convolutions."""
    found: dict[tuple[int, int], list[tuple[float, str]]] = defaultdict(list)
    for call, launched in zip(convolutions, timeline.kernels_of(convolutions)[0], strict=True):
        inputs, place = args_of(call, Inputs), _PLACES_OF_WEIGHTS[call.name]
        width = _BYTES.get("".join(inputs.types[place : place + 1]), 4)
        # A weight begins with the channels on either side. A depthwise one has a 1 there.
        counts = {count for count in inputs.sizes(place)[:2] if count > 1}
        seconds = sum(each.kernel.dur for each in launched) / 1e6
        for count in counts:
            if count * width % VECTOR_BYTES:
                found[count, VECTOR_BYTES // width].append((seconds, timeline.module_of(call)))
    return [
        {
            "channels": count,
            "multiple": multiple,
            "calls": len(calls),
            "seconds": sum(seconds for seconds, _ in calls),
            "module": max(calls, key=lambda call: (bool(call[1]), call[0]))[1],
        }
        for (count, multiple), calls in found.items()
    ]
