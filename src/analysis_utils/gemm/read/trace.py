"""One profiler trace, or one for each rank, as a table with a row for each matmul call."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import msgspec
import pandas as pd

from analysis_utils import wording
from analysis_utils.files.sources import Source
from analysis_utils.files.tables import join_files
from analysis_utils.gemm import kernel_names
from analysis_utils.gemm.shapes import (
    LARGEST_SIZE,
    SIZES,
    TIDY_COLUMNS,
    TRACE_COLUMNS,
    alignment,
    flops,
)
from analysis_utils.runs import Reading
from analysis_utils.traces.events import Device, Event, Inputs, decode, inputs_of, launch_of
from analysis_utils.traces.timeline import Launched, Spans, Timeline

_FIRST_MATRIX = {
    **dict.fromkeys(["aten::mm", "aten::bmm", "aten::_scaled_mm", "aten::_scaled_mm_v2"], 0),
    **dict.fromkeys(["aten::addmm", "aten::addmm_", "aten::_addmm_activation"], 1),
    **dict.fromkeys(["aten::baddbmm", "aten::baddbmm_"], 1),
}
"""The matmuls, each with the place of A among its inputs: a bias comes first."""
_TYPE_NAMES = {"half": "float16", "float": "float32", "double": "float64"}
_UNFUSED_ATTENTION = "aten::_scaled_dot_product_attention_math"
_LABELS = ["dtype", "contiguous", "device", "sms", "kernel", "grid"]
_COLUMN_TYPES = {
    **dict.fromkeys(["op", *_LABELS, "module"], "str"),
    **dict.fromkeys([*SIZES, "line", "rank", "leading"], "int64"),
    **{"seconds": "float64", "step": "Int64"},
}
_REASONS = {
    "no shapes": "no shapes were recorded, or a matrix is empty",
    "no kernel": "no kernel ran for it while the profiler was on",
}
_purpose = cache(kernel_names.purpose)


@dataclass
class Rank:
    """What is kept of one trace, so that its events need not stay in memory."""

    number: int | None
    device: Device
    ran_on_gpu: bool
    operations: int
    steps: int
    rows: list[dict[str, Any]] = field(default_factory=list)
    left_out: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))
    """By the reason, the numbers of the matmul events that gave no row."""
    other_kernels: dict[tuple[str, str], list[float]] = field(
        default_factory=lambda: defaultdict(list)
    )
    """By purpose and name, the seconds of each kernel that belongs to no row."""
    replayed: int = 0
    """How many GEMM kernels a graph launched."""
    in_attention: int = 0
    """How many rows are the products of attention that was not fused."""


def read(sources: list[Source]) -> Reading:
    """The context's `trace` says what the rows do not: the GPU, and its other kernels."""
    ranks: dict[Source, Rank] = {}

    def read_one(source: Source) -> tuple[pd.DataFrame, list[str]]:
        rank = ranks[source] = read_rank(source)
        first = next(iter(ranks))
        if _ran_on(rank) != _ran_on(ranks[first]):
            raise source.error(
                f"ran on {_ran_on(rank)}, but {first.name} on {_ran_on(ranks[first])}, so they "
                "are not one job. Name one of them, or use compare."
            )
        number = sources.index(source) if rank.number is None else rank.number
        return _table(rank, number), _notes(rank)

    table, notes = join_files(sources, read_one)
    return table, notes, {"trace": _context(list(ranks.values()))}


def read_rank(source: Source) -> Rank:
    try:
        rank = _rank(Timeline(decode(source)))
    except msgspec.ValidationError as error:
        raise source.error(f"has an event unlike those that PyTorch writes ({error}).") from None
    source.release()
    if not rank.ran_on_gpu and not rank.operations:
        raise source.error(
            "is a trace with no PyTorch operation and no GPU kernel. Record it with torch.profiler."
        )
    return rank


def _rank(timeline: Timeline) -> Rank:
    operations = timeline.operations
    rank = Rank(
        timeline.rank, timeline.device, bool(timeline.kernels), len(operations), timeline.step_count
    )
    matmuls = _once_each([event for event in operations if event.name in _FIRST_MATRIX])
    launched, others = timeline.kernels_of(matmuls)
    attention = Spans(event for event in operations if event.name == _UNFUSED_ATTENTION)
    for matmul, kernels in zip(matmuls, launched, strict=True):
        timing = _timing(kernels)
        row = _operands(matmul.name, inputs_of(matmul), timing["kernel"])
        if row is None or (rank.ran_on_gpu and not timing["seconds"] > 0):
            rank.left_out["no shapes" if row is None else "no kernel"].append(matmul.number)
            others += kernels
            continue
        place = {"step": timeline.step_of(matmul), "module": timeline.module_of(matmul)}
        rank.rows.append(row | timing | place | {"line": matmul.number})
        rank.in_attention += bool(attention.around(matmul))

    convolutions = Spans(event for event in operations if "convolution" in event.name)
    for kernel, launch in others:
        # cuDNN runs some convolutions as plain GEMM kernels.
        purpose = "convolution" if launch and convolutions.around(launch) else _purpose(kernel.name)
        rank.other_kernels[purpose, kernel.name].append(kernel.dur / 1e6)
        if purpose == kernel_names.LIBRARY_GEMM and launch and "Graph" in launch.name:
            rank.replayed += 1
    return rank


def _once_each(matmuls: list[Event]) -> list[Event]:
    """A product may be recorded at several depths.

    Autocast, DTensor and fp8 tensors call the operation again with what really runs, so the inner
    one counts. Any other inner matmul is how the CPU or the meta device implements the outer one.
    """
    spans, wrappers, parts = Spans(matmuls), set(), set()
    for inner in sorted(matmuls, key=lambda event: (event.ts, -event.dur)):
        if outer := spans.parent(inner):
            is_called_again = inner.name == outer.name or "scaled" in inner.name
            if is_called_again and id(outer) not in parts:
                wrappers.add(id(outer))
            else:
                parts.add(id(inner))
    return [event for event in matmuls if id(event) not in wrappers and id(event) not in parts]


def _timing(kernels: list[Launched]) -> dict[str, Any]:
    """The time of them all, and the name of the one that multiplies: others copy or reduce."""
    if not kernels:
        return {"seconds": math.nan, "kernel": "", "grid": ""}
    multiplying = [each for each in kernels if re.search("gem[mv]|Cijk|nvjet", each.kernel.name)]
    kernel, launch = max(multiplying or kernels, key=lambda each: each.kernel.dur)
    found = launch_of(kernel)
    grid = found.grid
    if launch and launch.name.startswith("hipExtModuleLaunch"):  # its grid counts threads
        grid = [size // max(block, 1) for size, block in zip(grid, found.block, strict=False)]
    seconds = sum(each.kernel.dur for each in kernels) / 1e6
    return {"seconds": seconds, "kernel": kernel.name, "grid": "x".join(map(str, grid))}


def _operands(op: str, inputs: Inputs, kernel: str) -> dict[str, Any] | None:
    """The sizes, type and layout. None if no shapes were recorded, or they make no product."""
    first = _FIRST_MATRIX[op]
    matrices = (inputs.dims or inputs.early_dims)[first : first + 2]
    if [len(dims) for dims in matrices] not in ([2, 2], [3, 3]):
        return None
    (*batch, m, k), (*_, depth, n) = matrices
    sizes = {"batch": batch[0] if batch else 1, "m": m, "n": n, "k": k}
    if depth != k or not all(1 <= size <= LARGEST_SIZE for size in sizes.values()):
        return None
    dtype = _dtype("".join(inputs.types[first : first + 1]), kernel)
    if dtype.startswith("float4"):  # two numbers in each element
        sizes["k"] *= 2
    strides = inputs.strides[first : first + 3]
    if [len(matrix) >= 2 for matrix in strides[:2]] != [True, True]:
        layout = {"contiguous": kernel_names.named_contiguous(kernel), "leading": 0}
    else:
        layout = _layout(sizes, strides, has_result=op in ("aten::mm", "aten::bmm"))
    return {"op": op.removeprefix("aten::"), **sizes, "dtype": dtype, **layout}


def _dtype(written: str, kernel: str) -> str:
    name = written.removeprefix("c10::").lower()
    is_tf32 = name == "float" and kernel_names.uses_tensor_cores(kernel)
    return "tf32" if is_tf32 else _TYPE_NAMES.get(name, name)


def _layout(sizes: dict[str, int], strides: list[list[int]], has_result: bool) -> dict[str, Any]:
    a, a_leading = _matrix("mk", sizes, strides[0])
    b, b_leading = _matrix("kn", sizes, strides[1])
    is_given = has_result and len(strides) == 3 and len(strides[2]) >= 2  # as `out`
    c = _matrix("mn", sizes, strides[2])[0] if is_given else "n"
    leading = min(a_leading, b_leading, key=lambda length: alignment(min(length, LARGEST_SIZE)))
    return {"contiguous": a + b + c, "leading": min(leading, LARGEST_SIZE)}


def _matrix(names: str, sizes: dict[str, int], strides: list[int]) -> tuple[str, int]:
    """Its contiguous size and its leading dimension. PyTorch copies what BLAS could not read."""
    rows, columns = names[0], names[1]
    row_stride, column_stride = strides[-2:]
    if row_stride == 1 and column_stride >= sizes[rows] and (column_stride, sizes[rows]) != (1, 1):
        return rows, column_stride
    is_read_in_place = column_stride == 1 and row_stride >= sizes[columns]
    return columns, row_stride if is_read_in_place else sizes[columns]


def _ran_on(rank: Rank) -> str:
    return rank.device.name or "an unnamed GPU" if rank.ran_on_gpu else "no GPU"


def _table(rank: Rank, number: int) -> pd.DataFrame:
    table = pd.DataFrame(rank.rows, columns=list(_COLUMN_TYPES))
    about = {"device": rank.device.name, "sms": str(rank.device.num_sms or ""), "rank": number}
    table = table.assign(**about).astype(_COLUMN_TYPES)
    table["tflops"] = flops(table) / table.seconds / 1e12
    return table[[*TIDY_COLUMNS, *_LABELS, *TRACE_COLUMNS]]


def _notes(rank: Rank) -> list[str]:
    notes = [
        f"Left out {wording.count(len(places), 'matmul')} (event {wording.ranges(places, 3)}): "
        f"{_REASONS[reason]}."
        for reason, places in rank.left_out.items()
    ]
    if rank.rows and not rank.ran_on_gpu:
        notes.append("No GPU ran, so the trace's durations are not used.")
    if any(not row["leading"] for row in rank.rows):
        notes.append("The trace has no strides, so layouts come from the kernels' names.")
    if any(row["dtype"] == "tf32" for row in rank.rows):
        notes.append("Took float32 for tf32 where its kernel uses tensor cores.")
    return notes


def _context(ranks: list[Rank]) -> dict[str, Any]:
    listed = [
        (purpose, kernel_names.short(name), len(seconds), sum(seconds))
        for rank in ranks
        for (purpose, name), seconds in rank.other_kernels.items()
    ]
    others = pd.DataFrame(listed, columns=["purpose", "kernel", "launches", "seconds"])
    return {
        "device": ranks[0].device.name,
        "sms": ranks[0].device.num_sms or None,
        "ran_on_gpu": ranks[0].ran_on_gpu,
        "files": len(ranks),
        "steps": sum(rank.steps for rank in ranks),
        "replayed": sum(rank.replayed for rank in ranks),
        "in_attention": sum(rank.in_attention for rank in ranks),
        "without_shapes": sum(len(rank.left_out.get("no shapes", [])) for rank in ranks),
        "operations": sum(rank.operations for rank in ranks),
        "others": others.groupby(["purpose", "kernel"], as_index=False).sum().to_dict("records"),
    }
