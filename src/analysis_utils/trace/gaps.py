"""What a trace's findings leave unjudged: calls, kernels, time and ranks."""

from math import isnan
from typing import Any

import pandas as pd

from analysis_utils.all_clear import Unjudged
from analysis_utils.gemm.shapes import flops
from analysis_utils.profiler.ranks import NAME_THEM
from analysis_utils.profiler.timeline import without_kernels
from analysis_utils.trace.clock import Clock, by_cause
from analysis_utils.trace.results import TraceResults
from analysis_utils.trace.words import RECORDING, places_text, whole_of
from analysis_utils.wording import count, duration, listing, number, shorten

_MUCH = 0.1
"""The share of the steady time from which a part that no fix speaks of bars the all-clear."""
_MANY_OTHER_KERNELS = 0.35
"""A model with fused norms and activations still spends up to a third of its time in them."""
_ONE_KERNEL, _FAR_SLOWER = 0.15, 1.6
_FLOAT64 = "the precision of the float64 matmuls"


def unjudged(job: TraceResults, fixed: set[str]) -> list[Unjudged]:
    """`fixed` are the causes that have a fix."""
    found = _ranks(job) + lost_steps(job.trace) * (not job.ranks) + _unread(job)
    if job.is_measured and (clock := job.clock) and clock.seconds:
        found += _of_the_kernels(job, clock, fixed) + _of_the_idle_time(job, clock, fixed)
        found += _of_their_speed(job, clock, fixed)
    return found + _single_rows(job) * (not fixed) + _without_a_gpu(job) * (not job.is_measured)


def _a_part(what: str, why: str, share: float, remedy: str = "") -> Unjudged:
    """Its share stays under 1, which would say that not even the shapes were judged."""
    return Unjudged(what, why, remedy, None if isnan(share) else min(share, 0.9999))


def _single_rows(job: TraceResults) -> list[Unjudged]:
    """Such shapes need no padding, and are still the slowest way to do the work."""
    shapes = job.shapes
    weights = shapes.seconds if job.is_measured else shapes.calls
    is_single = (shapes.m == 1) & (shapes.batch == 1)
    calls = shapes.calls[is_single].sum()
    if calls < 100 or weights[is_single].sum() < weights.sum() / 2:
        return []
    why, how = "Each reads a whole weight for one sample.", "Run several samples in one batch."
    return [Unjudged(f"what {calls:,} matmuls of a single row lose", why, how)]


def _without_a_gpu(job: TraceResults) -> list[Unjudged]:
    found, shapes, clock = [], job.shapes, job.clock
    if not job.convolution_share < _MUCH / 2:
        why = "We have no timings of convolutions."
        found.append(_a_part("the convolutions", why, job.convolution_share))
    if doubles := shapes.calls[shapes.dtype == "float64"].sum():
        why = "They are judged as bfloat16, which is far faster."
        found.append(_a_part(_FLOAT64, why, doubles / shapes.calls.sum()))
    if clock and not job.is_predicted and (others := clock.breakdown["other"]) > clock.seconds / 2:
        longest = places_text(clock.places("operations"), others)
        why = f"They take most of the host's time{f', above all {longest}' if longest else ''}."
        found.append(_a_part("the operations that are no matmuls", why, others / clock.seconds))
    return found


def lost_steps(trace: dict[str, Any]) -> list[Unjudged]:
    steps = trace.get("step_lengths", [])
    lost = sorted({step["step"] for step in steps if step["is_lost"]})
    return [without_kernels(lost, len({step["step"] for step in steps}))] if lost else []


def _ranks(job: TraceResults) -> list[Unjudged]:
    if job.ranks:
        from analysis_utils.profiler import gaps  # which needs scipy

        return gaps.unjudged(job.ranks)
    trace, what = job.trace, "who waits for whom"
    if not trace.get("are_numbered", True):
        return [Unjudged(what, "Neither the traces nor their names state their ranks.", NAME_THEM)]
    size, files = trace.get("world_size", 0), trace["files"]
    if files > 1 and size > 1:
        why = "No trace holds a call to other ranks that we know."
        return [Unjudged(what, why, "Record both the CPU's and the GPU's activity.")]
    parts = job.breakdown if job.is_measured and job.breakdown else {}
    if files > 1 or not (seconds := parts.get("communication")):
        return []
    others = f"the {size - 1:,} other ranks" if size > 2 else "the other ranks"
    why = f"This rank stands in calls for {duration(seconds)}, and may be waiting for one of them."
    how = "Put a trace from each rank into one folder."
    return [Unjudged(others, why, how, seconds / sum(parts.values()))]


def _unread(job: TraceResults) -> list[Unjudged]:
    """The work that multiplies matrices, but gave no shape."""
    unread, judged = job.unread, job.shapes.calls.sum()
    calls = unread.calls.sum() or job.trace["without_shapes"]
    if not calls:
        return []
    share = calls / (calls + judged)
    if job.is_measured and (seconds := unread.seconds.sum()) > 0:
        share = min(seconds / whole_of(job).seconds, 1)
    what = f"{count(calls, 'call')} with a matrix product"
    names = listing(map(shorten, unread.op), limit=3)
    why = f"No shapes could be read from {names}." if names else "No shapes were recorded."
    is_told = job.lacks_shapes or job.trace.get("has_shapes")
    return [Unjudged(what, why, "" if is_told else f"Record with {RECORDING}.", share)]


def _of_the_kernels(job: TraceResults, clock: Clock, fixed: set[str]) -> list[Unjudged]:
    parts, totals, found = clock.breakdown, clock.totals, []

    def add(what: str, why: str, seconds: float, remedy: str = "") -> None:
        found.append(_a_part(what, why, seconds / clock.seconds, remedy))

    convolutions = parts["convolution"] - totals["conversions"] * ("fusion" in fixed)
    if convolutions - totals["float32_convolution"] * ("precision" in fixed) >= 0.05 * clock.steady:
        how = "Try bfloat16, channels_last and cudnn.benchmark, and compare the traces."
        add("the convolutions' speed", "We have no timings of convolutions.", convolutions, how)
    others = parts["other"] - totals["pageable"] - totals["copies"]
    others -= totals["run_seconds"] * ("fusion" in fixed)
    unknown = _unknown_kernels(job)
    if others >= _MANY_OTHER_KERNELS * clock.seconds:
        why = "They are listed, but not held against what they could take."
        add("the kernels that are no matmuls", why, others)
    elif unknown.seconds.max() >= _ONE_KERNEL * clock.seconds:
        why = "It is no matmul, and is not held against what it could take."
        add(f"the kernel {shorten(unknown.kernel.iloc[0])}", why, unknown.seconds.iloc[0])
    if totals["copies"] >= _MUCH / 2 * clock.steady:
        where = places_text(clock.places("copies"), totals["copies"])
        why = f"No kernel runs beside them{f', in {where}' if where else ''}."
        how = "Copy less, or on a stream of its own while the GPU computes."
        add("the copies to and from the GPU", why, totals["copies"], how)
    by_type = job.shapes.groupby("dtype").seconds.sum()
    if by_type.get("float64", 0) >= _MUCH / 2 * clock.steady:
        why = "No other type is priced for them, though any other is far faster."
        add(_FLOAT64, why, by_type["float64"])
    return found


def _unknown_kernels(job: TraceResults) -> pd.DataFrame:
    """The longest first. One name stands for all of PyTorch's elementwise kernels."""
    others = job.other_kernels[job.other_kernels.purpose == "other"]
    return others[~others.kernel.astype(str).str.contains("elementwise_kernel|multi_tensor_apply")]


def _of_their_speed(job: TraceResults, clock: Clock, fixed: set[str]) -> list[Unjudged]:
    """Sound shapes and fused attention, against what the GPU's profile predicts for them."""
    shapes, attention = job.shapes[job.shapes.evidence.isna()], job.attention[job.attention.fused]
    if "precision" in fixed:
        shapes = shapes[shapes.dtype != "float32"]
    if not job.profile or job.is_other_gpu:
        # A fix is no claim that all else is fine, so beside one this need not be said.
        if fixed or not (seconds := shapes.seconds.sum()) > 0:
            return []
        tflops = (shapes.calls * flops(shapes)).sum() / seconds / 1e12
        why = f"They reach {number(tflops)} TFLOP/s, and there is no profile of this GPU."
        how = "Hold that against its data sheet."
        return [_a_part("the matmuls' speed", why, seconds / clock.seconds, how)]
    found = []
    for name, calls in (("matmuls", shapes), ("fused attention", attention)):
        slow = calls[calls.seconds > _FAR_SLOWER * calls.predicted]
        if (lost := (slow.seconds - slow.predicted).sum()) >= _MUCH * clock.steady:
            factor = slow.seconds.sum() / slow.predicted.sum()
            why = f"That takes {factor:.1f} times as long as {job.prices.name} predicts."
            how = "Check the GPU's clock and power limit, and whether other work shares it."
            found.append(_a_part(f"why the {name} ran slowly", why, lost / clock.seconds, how))
    unknown = job.other_kernels.query("purpose == 'attention'").seconds.sum()
    if (unknown := unknown - attention.seconds.sum()) >= _MANY_OTHER_KERNELS * clock.seconds:
        why = "No shapes could be read from its kernels."
        found.append(_a_part("attention's speed", why, unknown / clock.seconds))
    return found


def _of_the_idle_time(job: TraceResults, clock: Clock, fixed: set[str]) -> list[Unjudged]:
    totals, found = clock.totals, []
    if not clock.account:
        why = "This table was saved without the host's events."
        share = clock.breakdown["idle"] / clock.seconds
        found.append(Unjudged("why the GPU is idle", why, "Load the trace itself.", share))
        return found if share >= _MUCH / 2 else []
    steady = {reason: time for reason, time in clock.reasons.items() if reason != "warm_up"}
    small = sum(time for cause, time in by_cause(steady).items() if cause not in fixed)
    if small >= _MUCH * clock.steady:
        why = "It has several small causes, or lies inside CUDA graphs or the profiler."
        found.append(Unjudged("the rest of the idle time", why, share=small / clock.seconds))
    # Later steps show whether the time before the first kernel recurs.
    is_open = totals["steps"] < 2 * job.trace["files"] and not totals["fetches"]
    if is_open and totals["start_up"] >= _MUCH * clock.seconds:
        what = f"the {duration(totals['start_up'])} before the first kernel"
        why = "That may be a start-up, or a part of every step."
        found.append(Unjudged(what, why, f"Record with {RECORDING}."))
    return found
