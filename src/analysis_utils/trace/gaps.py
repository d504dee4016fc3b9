"""What a trace's findings leave unjudged: calls, kernels, time and ranks."""

from typing import Any

from analysis_utils.all_clear import Unjudged
from analysis_utils.gemm import kernel_names
from analysis_utils.profiler.ranks import NAME_THEM
from analysis_utils.profiler.timeline import without_kernels
from analysis_utils.trace.findings import RECORDING
from analysis_utils.trace.results import TraceResults
from analysis_utils.wording import count, duration, listing, shorten

_MOST_OF_IT = 0.5


def unjudged(job: TraceResults) -> list[Unjudged]:
    return (
        _ranks(job)
        + lost_steps(job.trace) * (not job.ranks)
        + _unread(job)
        + _plain_float32(job)
        + _rest_of_the_step(job)
    )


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
    others = f"the {count(size - 1, 'other rank')}" if size > 1 else "the other ranks"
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
        share = seconds / job.gpu_seconds
    what = f"{count(calls, 'call')} with a matrix product"
    names = listing(map(shorten, unread.op), limit=3)
    why = f"No shapes could be read from {names}." if names else "No shapes were recorded."
    is_told = job.lacks_shapes or job.trace.get("has_shapes")
    return [Unjudged(what, why, "" if is_told else f"Record with {RECORDING}.", share)]


def _plain_float32(job: TraceResults) -> list[Unjudged]:
    """Only their shapes are judged, though their type costs far more."""
    shapes = job.shapes
    is_plain = (shapes.dtype == "float32") & ~shapes.kernel.map(
        kernel_names.uses_tensor_cores
    ).astype(bool)
    if not job.is_measured or not (seconds := shapes.seconds[is_plain].sum()) > 0:
        return []
    why = "They use no tensor cores, and this report does not price another type."
    how = "Try tf32 or bfloat16, which change the rounding."
    return [Unjudged("the precision of the float32 matmuls", why, how, seconds / job.gpu_seconds)]


def _rest_of_the_step(job: TraceResults) -> list[Unjudged]:
    """Shapes say nothing of a step that goes mostly to idle time or to other kernels."""
    parts = job.breakdown if job.is_measured and job.breakdown else {}
    idle, other, whole = parts.get("idle", 0), parts.get("other", 0), sum(parts.values())
    if not idle + other > _MOST_OF_IT * whole:
        return []
    if idle > other:
        why = "This report does not say what the host did meanwhile."
        return [Unjudged("the time in which the GPU is idle", why, share=idle / whole)]
    why = "They are listed, but not held against what they could take."
    return [Unjudged("the kernels that are no matmuls", why, share=other / whole)]
