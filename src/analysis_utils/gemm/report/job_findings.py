"""A trace's findings: what to change, where the time went, and what the numbers rest on."""

from typing import Any

from analysis_utils.gemm import kernel_names, settings
from analysis_utils.gemm.report import sizes
from analysis_utils.gemm.shapes import shape_text, vector_length
from analysis_utils.gemm.sizing.job import JobResults
from analysis_utils.gemm.sizing.trimming import launch_of
from analysis_utils.runs import Finding
from analysis_utils.wording import capital, count, duration, listing, percent, sentences

RECORDING = (
    "torch.profiler.profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA], "
    "record_shapes=True)"
)
_MOST_SIZES = 3
PURPOSES = {
    kernel_names.LIBRARY_GEMM: "GEMM kernels without shapes",
    "custom matmul": "custom matmul kernels",
    "attention": "fused attention",
    "convolution": "convolutions",
    "communication": "communication",
    "other": "other kernels",
}


def write(job: JobResults) -> list[Finding]:
    if job.shapes.empty:
        return [_no_shapes(job), *_where_the_time_went(job)]
    useful = job.sizes[~(job.sizes.saving <= 0)]
    is_minor = useful.seconds < settings.NOTABLE_TIME * job.matmul_seconds
    named = useful[~is_minor | useful.index.isin(useful.index[:1])].head(_MOST_SIZES)
    whole = _whole(job)
    verdicts = [sizes.finding(row, whole, _harm(job, row)) for row in named.itertuples(index=False)]
    further = sizes.more_sizes(useful.drop(named.index), whole) + _views(job)
    if not verdicts:
        verdicts, further = further or [_fine(job)], []
    time = _where_the_time_went(job)
    is_small = job.matmul_seconds < settings.SMALL_SHARE * job.gpu_seconds
    ordered = time + verdicts if is_small else verdicts + time
    has_more_without = job.shapeless_seconds > job.matmul_seconds
    return ([_no_shapes(job)] if has_more_without else []) + ordered + _basis(job) + further


def _whole(job: JobResults) -> sizes.Whole:
    if job.is_measured:
        return sizes.Whole(job.gpu_seconds, "all GPU time", is_measured=True)
    return sizes.Whole(job.matmul_seconds, "the matmul time")


def _harm(job: JobResults, size: Any) -> str:
    """What the trace's kernels show of this size."""
    shapes, whole = job.shapes_with(size.size), _whole(job)
    if size.evidence == "kernel":
        shapes = shapes[shapes.evidence == "kernel"]
        stated = sorted(set(shapes.kernel.map(kernel_names.named_alignment)))
        names = listing(f"align{elements}" for elements in stated)
        return f"puts {whole.share(shapes.seconds.sum())} into fallback kernels ({names})"
    if not job.is_measured:
        return ""
    time = f"They take {whole.share(size.seconds)}"
    if size.evidence == "grid":
        return f"needs one more wave: {waves(next(shapes.itertuples()), job.sms)}. {time}"
    return f"{sizes.usual_harm(size)}, though no kernel's name shows a loss. {time}"


def _views(job: JobResults) -> list[Finding]:
    if (views := job.shapes[job.shapes.evidence == "address"]).empty:
        return []
    worst = next(views.itertuples())
    title = f"Misaligned views put {_whole(job).share(views.seconds.sum())} into fallback kernels"
    detail = (
        f"That is in {count(len(views), 'shape')} with aligned sizes, such as {shape_text(worst)}. "
        f"{view(worst)} Align the tensor that it is sliced from, or the slice's start."
    )
    return [Finding(title, detail, {"shapes": len(views), "seconds": views.seconds.sum()})]


def _fine(job: JobResults) -> Finding:
    others = job.other_kernels
    unjudged = job.shapeless_seconds + others.seconds[others.purpose == "custom matmul"].sum()
    has_more_without = unjudged > job.matmul_seconds
    title = "The matmuls that have shapes are fine" if has_more_without else "Your matmuls are fine"
    detail = "No shape was found that padding would speed up"
    if job.sms and (job.shapes.grid != "").any():
        detail += ", and none just spills into another wave"
    return Finding(title, f"{detail}.", {"shapes": len(job.shapes)})


def _no_shapes(job: JobResults) -> Finding:
    trace, seconds = job.trace, job.shapeless_seconds
    how = f"Record it with {RECORDING}."
    if trace["replayed"]:
        how = (
            f"{count(trace['replayed'], 'GEMM kernel')} ran in graph replays, which record none. "
            f"Profile a step without CUDA graphs (in vLLM, --enforce-eager), with {RECORDING}."
        )
    if len(job.shapes):
        title = f"Most GEMM time has no shapes: {_whole(job).share(seconds)}"
    elif seconds or trace["without_shapes"] or not trace["operations"]:
        title = "This trace has no shapes, so its matmuls cannot be judged"
    else:
        return Finding("This trace has no matmul", "No mm, addmm, bmm or baddbmm was called.")
    return Finding(title, how, {"shapeless_seconds": seconds})


def _where_the_time_went(job: JobResults) -> list[Finding]:
    if not job.gpu_seconds > 0:
        return []
    others = job.other_kernels.groupby("purpose").seconds.sum().sort_values(ascending=False)
    rest = (f"{PURPOSES[name]} {duration(seconds)}" for name, seconds in others.items())
    share = job.matmul_seconds / job.gpu_seconds
    if job.shapes.empty:
        return [
            Finding(f"Its kernels take {duration(job.gpu_seconds)}", f"{capital(listing(rest))}.")
        ]
    with_shapes = " with shapes" if job.shapeless_seconds or "custom matmul" in others else ""
    title = f"Matmuls{with_shapes} are {percent(share)} of this job's GPU time"
    detail = f"They take {duration(job.matmul_seconds)} of {duration(job.gpu_seconds)}."
    detail += f" The rest: {listing(rest)}." if len(others) else ""
    return [Finding(title, detail, {"share": share, "others": others.to_dict()})]


def _basis(job: JobResults) -> list[Finding]:
    """What the times and savings rest on."""
    profile, has_savings = job.profile, job.sizes.saving.notna().any()
    assumed = sizes.ASSUMED if has_savings else ""
    if not job.is_measured:
        return [_predicted(job, assumed)]
    if job.sizes.empty:
        return []
    to_prove = "To time the changes on that GPU, run analysis-utils measure on this trace."
    if profile is None and not job.gpu:
        title = "The trace does not name its GPU, so no saving is given"
        return [Finding(title, f"Name it, as in --gpu a100. {to_prove}")]
    if profile is None:
        return [Finding(f"There is no profile of the {job.gpu}, so no saving is given", to_prove)]
    if not has_savings:
        return [
            Finding(f"The {profile.name} profile cannot tell what these changes save", to_prove)
        ]
    title = f"Savings are estimated with the {profile.name} profile"
    title += ", which is of another GPU" if job.is_other_gpu else ""
    detail = sentences(assumed, *job.prices.caveats(job.calls), to_prove)
    return [Finding(title, detail, {"profile": profile.name})]


def _predicted(job: JobResults, assumed: str) -> Finding:
    if (profile := job.profile) is None:
        detail = "Name the GPU that you will use, as in --gpu h100, to get predicted times."
        return Finding("No GPU ran, so there are no times", detail)
    widened = sorted(set(job.shapes.dtype[job.shapes.dtype != job.shapes.runs_as]))
    untimed = int(job.shapes.seconds.isna().sum())
    detail = sentences(
        f"The matmuls would take {duration(job.matmul_seconds)}; other kernels are not predicted."
        if untimed < len(job.shapes)
        else "",
        f"The profile cannot time {count(untimed, 'shape')}." if untimed else "",
        f"Matmuls in {listing(widened)} are judged as bfloat16." if widened else "",
        "Attention ran as plain matmuls, which a GPU would fuse."
        if job.trace["in_attention"]
        else "",
        assumed,
        *job.prices.caveats(job.calls),
    )
    return Finding(f"No GPU ran: all times are predicted by the {profile.name} profile", detail)


def waves(shape: Any, sms: int | None) -> str:
    if not (launch := launch_of(shape, sms)):
        return ""
    tiles = f"{count(launch.tiles, 'tile')} of {launch.tile[0]}×{launch.tile[1]}"
    return f"{tiles} on {sms} SMs make {count(launch.waves, 'wave')}"


def view(shape: Any) -> str:
    if shape.leading % vector_length(shape.runs_as):
        return f"An operand's rows lie {shape.leading:,} elements apart."
    return "An operand's start or row stride must be misaligned."
