"""One profiler trace, or one for each rank, as a table with a row for each matmul call."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from itertools import compress
from typing import Any

import pandas as pd

from analysis_utils import wording
from analysis_utils.files.sources import Source
from analysis_utils.files.tables import join_files
from analysis_utils.gemm import kernel_names
from analysis_utils.gemm.shapes import SIZES, TIDY_COLUMNS, TRACE_COLUMNS, flops
from analysis_utils.profiler import ranks
from analysis_utils.profiler.events import Device, Event, Inputs, Launch, args_of, is_trace
from analysis_utils.profiler.timeline import Launched, Spans, Timeline, each_timeline, sequence_of
from analysis_utils.runs import Reading
from analysis_utils.trace import account, operations
from analysis_utils.trace.account import MATMUL_KERNELS, Account
from analysis_utils.trace.host import Host
from analysis_utils.trace.kernels import Purposes, of_convolutions

_LABELS = ["dtype", "contiguous", "device", "sms", "kernel", "grid"]
_COLUMN_TYPES = {
    **dict.fromkeys(["op", *_LABELS, "module", "neighbours", "strides"], "str"),
    **dict.fromkeys([*SIZES, "line", "rank", "leading", "result_leading"], "int64"),
    **{"seconds": "float64", "step": "Int64", "in_attention": "bool"},
}
_REASONS = {
    "no shapes": "no shapes were recorded, or a matrix is empty",
    "compiling": "the compiler only traced it",
    "no kernel": "no kernel ran for it while the profiler was on",
}
_COMPILED = re.compile("Torch-Compiled Region|## Call CompiledFxGraph|triton_(?:poi|red|per)_fused")
_MULTIPLIES = re.compile("gem[mv]|Cijk|nvjet")
_LIKE_A_MATMUL = re.compile(
    r"(?!triton_(?:poi|red|per)_)"
    r"(?:.*(?:(?:^|_)(?:add)?b?m[mv](?:_|$)|matmul|(?<!fb)gemm)|_\w*(?:Linear|MLP))"
)
_purpose = cache(kernel_names.purpose)


@dataclass
class Rank:
    """What is kept of one trace, so that its events need not stay in memory."""

    number: int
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
    attention: list[dict[str, Any]] = field(default_factory=list)
    """Each call's sizes and `seconds`, and whether it is `fused`."""
    shapeless_attention: list[float] = field(default_factory=list)
    """The seconds of each product, softmax and product whose sizes were not recorded."""
    unread: list[tuple[str, float]] = field(default_factory=list)
    """The name and the seconds of each call that multiplies matrices, but gave no row."""
    channels: list[dict[str, Any]] = field(default_factory=list)
    """The misaligned ones of its convolutions."""
    convolution_flops: float = 0.0
    """NaN if their shapes or strides were not recorded."""
    fell_back: float = 0.0
    """The seconds of attention that was asked to run fused, and did not."""
    account: Account = field(default_factory=Account)
    step_lengths: dict[int, float] = field(default_factory=dict)
    lost_steps: list[int] = field(default_factory=list)
    world_size: int = 0
    has_shapes: bool = False
    has_paths: bool = False
    has_stack: bool = False
    is_compiled: bool = False
    timings: ranks.Timings | None = None


def recognises(source: Source, options: Mapping[str, Any]) -> bool:
    return is_trace(source)


def read(sources: list[Source]) -> Reading:
    """The context's `trace` says what the rows do not: the GPU, and its other kernels."""
    notes: list[str] = []
    found: dict[Source, Rank] = {}
    for number, timeline in each_timeline(sources, notes):
        rank = found[timeline.source] = read_rank(timeline, number)
        rank.timings = ranks.timings_of(timeline) if sources[1:] else None
        first, reference = next(iter(found.items()))
        if _ran_on(rank) != _ran_on(reference):
            raise timeline.source.error(
                f"ran on {_ran_on(rank)}, but {first.name} on {_ran_on(reference)}, so they "
                "are not one job. Name one of them, or use compare."
            )
    table, about_rows = join_files(
        list(found), lambda file: (_table(found[file]), _notes(found[file]))
    )
    return table, notes + about_rows, {"trace": _context(list(found.values()))}


def read_rank(timeline: Timeline, number: int = 0) -> Rank:
    counts = len(timeline.operations), timeline.step_count
    rank = Rank(number, timeline.device, bool(timeline.kernels), *counts)
    rank.has_paths, rank.step_lengths = timeline.has_paths, timeline.step_lengths
    rank.has_shapes = any(args_of(event, Inputs).dims for event in timeline.operations[:200])
    rank.world_size, rank.lost_steps = timeline.world_size or 0, timeline.lost_steps
    rank.has_stack = bool(timeline.frames)
    names = {event.name for event in timeline.operations + timeline.annotations}
    names |= {kernel.name for kernel, _ in timeline.kernels}
    rank.is_compiled = any(map(_COMPILED.match, names))
    host, products = Host(timeline), operations.matmuls(timeline)
    traced: list[Event] = []
    if not rank.ran_on_gpu:  # where no kernel tells which calls were real
        is_traced = host.compiling.holds([product.ts for product in products])
        traced = list(compress(products, is_traced))
        products = list(compress(products, ~is_traced))
    if traced:
        rank.left_out["compiling"] = [product.number for product in traced]
    calls = operations.attention(timeline, products)
    calls = [
        call for call in calls if rank.ran_on_gpu or not host.compiling.holds(call.spans[0].ts)
    ]
    purposes, in_attention = _add_attention(rank, timeline, calls)
    judged = _add_rows(rank, timeline, products, in_attention, purposes)
    convolutions = [event for event in timeline.operations if _is_a_convolution(event.name)]
    _add_other_kernels(rank, timeline, Spans(convolutions), purposes)
    _add_unread(rank, timeline, judged + traced, purposes)
    rank.channels, rank.convolution_flops = of_convolutions(timeline)
    if rank.ran_on_gpu:
        rank.account = account.of_the_gpus(timeline, host, purposes)
    elif timeline.steps or host.fetches or len(host.compiling):
        spans = {
            "matmul": products,
            "attention": [span for call in calls for span in call.spans],
            "convolution": convolutions,
        }
        rank.account = account.of_the_cpu(timeline, host, spans)
    if len(rank.account.step_lengths) > 1:  # without the profiler's own start
        rank.step_lengths |= rank.account.step_lengths
    return rank


@cache
def _is_a_convolution(operation: str) -> bool:
    return "convolution" in operation and not operation.startswith("triton_")


def _add_attention(
    rank: Rank, timeline: Timeline, calls: list[operations.Attention]
) -> tuple[Purposes, dict[int, bool]]:
    """Also returns, by the `id` of each product of attention, whether a GPU would fuse it."""
    launched = iter(timeline.kernels_of([span for call in calls for span in call.spans])[0])
    purposes, is_fused = dict[int, str](), dict[int, bool]()
    for call in calls:
        kernels = [each.kernel for _ in call.spans for each in next(launched)]
        # On the CPU and the meta device, PyTorch splits what it would fuse on a GPU.
        fused = not call.products or (call.was_asked_fused and not rank.ran_on_gpu)
        seconds = sum(kernel.dur for kernel in kernels) / 1e6 if rank.ran_on_gpu else math.nan
        if call.was_asked_fused and not fused:
            rank.fell_back += seconds
        if not call.sizes:  # so its products stay GEMM kernels without shapes
            rank.shapeless_attention += [seconds] if seconds > 0 else []
            kernels = [kernel for kernel in kernels if _purpose(kernel.name) not in MATMUL_KERNELS]
        elif seconds != 0:
            rank.attention.append(call.sizes | {"fused": fused, "seconds": seconds})
        purposes |= dict.fromkeys(map(id, kernels), "attention" if fused else "unfused attention")
        is_fused |= dict.fromkeys(map(id, call.products), fused)
    return purposes, is_fused


def _add_rows(
    rank: Rank,
    timeline: Timeline,
    products: list[Event],
    is_fused: dict[int, bool],
    purposes: Purposes,
) -> list[Event]:
    """Returns the products that are accounted for."""
    modules: dict[int | None, str] = {}  # the backward pass runs outside any module
    judged = []
    for product, kernels in zip(products, timeline.kernels_of(products)[0], strict=True):
        if is_fused.get(id(product)):
            judged.append(product)
            continue
        if product.name in operations.TRANSFORMER_ENGINE:  # which also casts and normalises
            kernels = [each for each in kernels if _MULTIPLIES.search(each.kernel.name)]
        timing = _timing(kernels)
        row = operations.operands(product, timing["kernel"])
        if row is None or (rank.ran_on_gpu and not timing["seconds"] > 0):
            rank.left_out["no shapes" if row is None else "no kernel"].append(product.number)
            judged += [product] if row else []
            continue
        forward = timeline.differentiates(product)
        module = timeline.module_of(product) or (modules.get(forward, "") if forward else "")
        if module and not forward:
            modules[sequence_of(product)] = module
        place = {"step": timeline.step_of(product), "module": module, "line": product.number}
        place["neighbours"] = timeline.neighbours_of(product)
        rank.rows.append(row | timing | place | {"in_attention": id(product) in is_fused})
        purposes |= {id(each.kernel): "matmul" for each in kernels}
        judged.append(product)
    return judged


def _add_other_kernels(
    rank: Rank, timeline: Timeline, convolutions: Spans, purposes: Purposes
) -> None:
    """This completes `purposes`."""
    for kernel, launch in timeline.kernels:
        # cuDNN runs some convolutions as plain GEMM kernels.
        named = "convolution" if launch and convolutions.around(launch) else _purpose(kernel.name)
        purpose = purposes.setdefault(id(kernel), named)
        if purpose != "matmul":
            rank.other_kernels[purpose, kernel.name].append(kernel.dur / 1e6)
        if purpose == kernel_names.LIBRARY_GEMM and launch and "Graph" in launch.name:
            rank.replayed += 1


def _add_unread(rank: Rank, timeline: Timeline, judged: list[Event], purposes: Purposes) -> None:
    """The operations that are named like a matmul, and the matmul kernels outside any."""
    is_alike = cache(lambda name: _LIKE_A_MATMUL.match(name.rpartition("::")[2]))
    alike = [event for event in timeline.operations if is_alike(event.name)]
    spans, inside = Spans(alike), Spans(judged)
    wrappers = {id(outer) for event in judged for outer in spans.around(event)}
    unread = [e for e in alike if id(e) not in wrappers and not inside.around(e)]
    unread = Spans(unread).outermost()
    launched, others = timeline.kernels_of(unread)
    for event, kernels in zip(unread, launched, strict=True):
        if kernels or not rank.ran_on_gpu:
            seconds = sum(each.kernel.dur for each in kernels) / 1e6 if kernels else math.nan
            rank.unread.append((event.name, seconds))
    for kernel, _ in others:
        if purposes[id(kernel)] in MATMUL_KERNELS:
            rank.unread.append((kernel_names.short(kernel.name), kernel.dur / 1e6))


def _timing(kernels: list[Launched]) -> dict[str, Any]:
    """The time of them all, and the name of the one that multiplies: others copy or reduce."""
    if not kernels:
        return {"seconds": math.nan, "kernel": "", "grid": ""}
    multiplying = [each for each in kernels if _MULTIPLIES.search(each.kernel.name)]
    kernel, launch = max(multiplying or kernels, key=lambda each: each.kernel.dur)
    found = args_of(kernel, Launch)
    grid = found.grid
    if launch and launch.name.startswith("hipExtModuleLaunch"):  # its grid counts threads
        grid = [size // max(block, 1) for size, block in zip(grid, found.block, strict=False)]
    seconds = sum(each.kernel.dur for each in kernels) / 1e6
    return {"seconds": seconds, "kernel": kernel.name, "grid": "x".join(map(str, grid))}


def _ran_on(rank: Rank) -> str:
    return rank.device.name or "an unnamed GPU" if rank.ran_on_gpu else "no GPU"


def _table(rank: Rank) -> pd.DataFrame:
    table = pd.DataFrame(rank.rows, columns=list(_COLUMN_TYPES))
    about = {"device": rank.device.name, "sms": str(rank.device.num_sms or ""), "rank": rank.number}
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
        notes.append("No GPU ran, so the matmuls' durations say nothing of one, and are left out.")
    if any(not row["leading"] for row in rank.rows):
        notes.append("The trace has no strides, so layouts come from the kernels' names.")
    if any(row["dtype"] == "tf32" for row in rank.rows):
        notes.append("Took float32 for tf32 where its kernel uses tensor cores.")
    if any("grouped" in row["op"] for row in rank.rows):
        notes.append("A grouped matmul counts as a batch, with its tokens split evenly.")
    return notes


def _context(found: list[Rank]) -> dict[str, Any]:
    listed = [
        (purpose, kernel_names.short(name), len(seconds), sum(seconds))
        for rank in found
        for (purpose, name), seconds in rank.other_kernels.items()
    ]
    others = pd.DataFrame(listed, columns=["purpose", "kernel", "launches", "seconds"])
    timings = [rank.timings for rank in found if rank.timings]
    communicate = len(timings) > 1 and any(len(each.calls) for each in timings)
    are_numbered = all(each.rank is not None for each in timings)
    shapeless = [seconds for rank in found for seconds in rank.shapeless_attention]
    convolution_flops = sum(rank.convolution_flops for rank in found)
    accounts = {rank.number: rank.account for rank in found if rank.account.strip}
    breakdown = dict(pd.DataFrame(dict(each.breakdown) for each in accounts.values()).sum().items())
    return {
        "ranks": ranks.job_of(timings)[1] if communicate and are_numbered else None,
        "are_numbered": are_numbered,
        "world_size": max(rank.world_size for rank in found),
        "device": found[0].device.name,
        "sms": found[0].device.num_sms or None,
        "ran_on_gpu": found[0].ran_on_gpu,
        "files": len(found),
        "steps": sum(rank.steps for rank in found),
        "step_lengths": [
            {
                "rank": rank.number,
                "step": step,
                "seconds": seconds,
                "is_lost": step in rank.lost_steps,
            }
            for rank in found
            for step, seconds in rank.step_lengths.items()
        ],
        "replayed": sum(rank.replayed for rank in found),
        "attention": _totals([call for rank in found for call in rank.attention]),
        "shapeless_attention": {"calls": len(shapeless), "seconds": sum(shapeless)},
        "unread": _totals([{"op": op, "seconds": t} for rank in found for op, t in rank.unread]),
        "breakdown": breakdown if found[0].ran_on_gpu else {},
        "account": account.together(accounts) | {"breakdown": breakdown} if accounts else None,
        "channels": [channels for rank in found for channels in rank.channels],
        "convolution_flops": None if math.isnan(convolution_flops) else convolution_flops,
        "fell_back": sum(rank.fell_back for rank in found),
        "is_compiled": any(rank.is_compiled for rank in found),
        "has_stack": any(rank.has_stack for rank in found),
        "without_shapes": sum(len(rank.left_out.get("no shapes", [])) for rank in found),
        "has_paths": any(rank.has_paths for rank in found),
        "has_shapes": any(rank.has_shapes for rank in found),
        "operations": sum(rank.operations for rank in found),
        "others": others.groupby(["purpose", "kernel"], as_index=False).sum().to_dict("records"),
    }


def _totals(calls: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Equal calls as one, with their number and their time, which is None if no GPU ran."""
    times = defaultdict(list)
    for call in calls:
        times[tuple(item for item in call.items() if item[0] != "seconds")].append(call["seconds"])
    totals = (dict(key) | {"calls": len(each), "seconds": sum(each)} for key, each in times.items())
    ordered = sorted(totals, key=lambda total: -total["seconds"])
    return [t | {"seconds": None} if math.isnan(t["seconds"]) else t for t in ordered]
