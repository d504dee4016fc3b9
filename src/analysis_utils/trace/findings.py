"""A trace's findings: what to change, where the time went, and what the numbers rest on."""

from typing import Any

import numpy as np

from analysis_utils.all_clear import AllClear
from analysis_utils.gemm import kernel_names, settings
from analysis_utils.gemm.shapes import shape_text, vector_length
from analysis_utils.gemm.sizing import words as sizes
from analysis_utils.runs import Finding
from analysis_utils.trace.results import TraceResults
from analysis_utils.wording import count, duration, listing, percent, sentences, shorten

RECORDING = (
    "torch.profiler.profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA], "
    "schedule=torch.profiler.schedule(wait=1, warmup=2, active=5), record_shapes=True, "
    "with_stack=True), and call its step() after each step"
)
PURPOSES = {
    kernel_names.LIBRARY_GEMM: "GEMM kernels without shapes",
    "custom matmul": "custom matmul kernels",
    "attention": "fused attention",
    "unfused attention": "the rest of unfused attention",
    "convolution": "convolutions",
    "communication": "communication",
    "other": "other kernels",
}
PARTS = {
    "matmul": "matmuls",
    "attention": "attention",
    "communication": "communication",
    "other": "other kernels",
    "idle": "idle time",
}
_LEVERS = {
    "communication": "Communication includes waiting for other ranks.",
    "idle": "An idle GPU waits for the host: for Python, data loading or the profiler itself.",
    "other": "torch.compile can often fuse such other kernels.",
}
_MOST_SIZES = 3

AtStake = tuple[float, Finding]
"""A finding with the seconds that it could gain, which decide its place."""


def write(job: TraceResults) -> list[Finding]:
    useful = job.useful_sizes
    is_minor = useful.seconds < settings.NOTABLE_TIME * job.matmul_seconds
    named = useful[~is_minor | useful.index.isin(useful.index[:1])].head(_MOST_SIZES)
    changes = [_size(job, row) for row in named.itertuples(index=False)]
    further = sizes.more_sizes(useful.drop(named.index), whole_of(job)) + _views(job)
    if not changes and len(job.shapes):
        stake = np.nan_to_num(settings.USUALLY_GAINED * job.matmul_seconds)
        changes, further = [(stake, finding) for finding in further or [_fine(job)]], []
    at_stake = [*changes, *_fusing(job), *_where_the_time_went(job), *_waiting(job)]
    ordered = [finding for _, finding in sorted(at_stake, key=lambda pair: -pair[0])]
    if job.lacks_shapes:
        after_waits = len(_waiting(job)) if job.ranks and job.ranks.named else 0
        ordered.insert(after_waits, _no_shapes(job))
    return ordered + _basis(job) + further + _no_modules(job, named)


def whole_of(job: TraceResults) -> sizes.Whole:
    if job.is_measured:
        return sizes.Whole(job.gpu_seconds, "all GPU time", is_measured=True)
    if job.breakdown:
        return sizes.Whole(sum(job.breakdown.values()), "the step")
    return sizes.Whole(job.matmul_seconds, "the matmul time")


def _size(job: TraceResults, size: Any) -> AtStake:
    """Sizes come best first, so none may rank above the one before it."""
    best = job.sizes.saving.fillna(job.sizes.seconds / 2).fillna(np.inf).cummin()
    stake = best[(job.sizes["size"] == size.size) & (job.sizes.instead == size.instead)].iloc[0]
    return stake, sizes.finding(
        size, whole_of(job), _harm(job, size), job.trace.get("has_paths", False)
    )


def _harm(job: TraceResults, size: Any) -> str:
    """What the trace's kernels show of this size."""
    shapes, whole = job.shapes_with(size.size), whole_of(job)
    if size.evidence == "kernel":
        shapes = shapes[shapes.evidence == "kernel"]
        stated = sorted(set(shapes.kernel.map(kernel_names.named_alignment)))
        names = listing(f"align{elements}" for elements in stated)
        return f"puts {whole.share(shapes.seconds.sum())} into fallback kernels ({names})"
    if not job.is_measured:
        return ""
    time = f"They take {whole.share(size.seconds)}"
    return f"{sizes.usual_harm(size)}, though no kernel's name shows a loss. {time}"


def _fusing(job: TraceResults) -> list[AtStake]:
    """Attention that ran as a product, a softmax and a product."""
    unfused, whole = job.attention[~job.attention.fused], whole_of(job)
    seconds = unfused.seconds.sum(min_count=1)
    if unfused.empty or seconds < settings.NOTABLE_TIME * whole.seconds:
        return []
    saving, low, high = unfused[["saving", "low", "high"]].sum(skipna=False)
    inside = job.shapes[job.shapes.in_attention & job.shapes.evidence.notna()]
    if saving <= inside.saving.sum():  # padding is the smaller change
        return []
    title = "Fuse attention with scaled_dot_product_attention"
    if low > 0:
        title += f" to save {'' if job.is_measured else 'a predicted '}{whole.share(saving)}"
    takes = "" if np.isnan(seconds) else f", and take {whole.share(seconds)}"
    detail = sentences(
        f"{count(unfused.calls.sum(), 'call')} run as a product, a softmax and a product{takes}.",
        ""
        if np.isnan(saving)
        else f"The saving's 90% interval is {duration(low)} to {duration(high)}.",
        "A fused kernel needs no padded sequence. So do this or pad those products: the two "
        "savings do not add up."
        if len(inside)
        else "",
    )
    numbers = {
        "seconds": seconds,
        "saving": saving,
        "low": low,
        "high": high,
        "overlaps_padding": not inside.empty,
    }
    stake = np.nan_to_num(seconds / 2 if np.isnan(saving) else saving)
    return [(stake, Finding("fuse_attention", title, detail, numbers))]


def _views(job: TraceResults) -> list[Finding]:
    if (views := job.shapes[job.shapes.evidence == "address"]).empty:
        return []
    worst, seconds = next(views.itertuples()), views.seconds.sum(min_count=1)
    title = "Misaligned views may need slower kernels"
    if views.cause.notna().all():
        title = f"Misaligned views put {whole_of(job).share(seconds)} into fallback kernels"
    detail = (
        f"That is in {count(len(views), 'shape')} with aligned sizes, such as {shape_text(worst)}. "
        f"{view(worst)} Align the tensor that it is sliced from, or the slice's start."
    )
    numbers = {"shapes": len(views), "seconds": seconds, "row_stride": worst.leading}
    return [Finding("misaligned_views", title, detail, numbers)]


def _fine(job: TraceResults) -> AllClear:
    return AllClear(
        "matmuls_fine",
        "Your matmuls are fine",
        "No shape was found that padding would speed up.",
        {"shapes": len(job.shapes)},
        question="whether the step could be faster",
        in_part="The shapes that were judged are fine: none would gain from padding.",
    )


def _no_shapes(job: TraceResults) -> Finding:
    trace, seconds = job.trace, job.shapeless_seconds
    how = f"Record it with {RECORDING}."
    if trace["replayed"]:
        how = (
            f"{count(trace['replayed'], 'GEMM kernel')} ran in graph replays, which record none. "
            f"Profile a step without CUDA graphs (in vLLM, --enforce-eager), with {RECORDING}."
        )
    elif trace.get("has_shapes") and not trace["without_shapes"]:
        how = "Shapes were recorded, but these kernels belong to operations that are not read."
    if len(job.shapes):
        title = f"Most GEMM time has no shapes: {whole_of(job).share(seconds)}"
    elif seconds or trace["without_shapes"] or not trace["operations"] or len(job.unread):
        title = "This trace has no shapes of matmuls, so they cannot be judged"
    else:
        return Finding(
            "no_matmul", "This trace has no matmul", "No mm, addmm, bmm or the like was called."
        )
    return Finding(
        "no_shapes", title, how, {"shapeless_seconds": seconds, "replayed": trace["replayed"]}
    )


def _where_the_time_went(job: TraceResults) -> list[AtStake]:
    if not job.is_measured or not job.gpu_seconds > 0:
        return []
    others = job.other_kernels.groupby("purpose").seconds.sum().sort_values(ascending=False)
    share = job.matmul_seconds / job.gpu_seconds
    with_shapes = " with shapes" if len(job.unread) else ""
    title = f"Matmuls{with_shapes} are {percent(share)} of this job's GPU time"
    if larger := [name for name in others.index[:2] if others[name] > job.matmul_seconds]:
        shares = (
            f"{percent(others[name] / job.gpu_seconds)} to {PURPOSES[name]}" for name in larger
        )
        title += f", while {listing(shares).replace(' to ', ' goes to ', 1)}"
    if job.shapes.empty:
        title = f"Its kernels take {duration(job.gpu_seconds)}"
    longest = job.other_kernels.head(3).itertuples()
    names = listing(f"{shorten(k.kernel, 50)} ({duration(k.seconds)})" for k in longest)
    detail = sentences(
        f"Besides matmuls, the longest kernels are {names}." if names else "",
        _timeline(job.breakdown),
    )
    numbers = {"share": share, "others": others.to_dict()}
    return [
        (
            settings.USUALLY_GAINED * max(others, default=0),
            Finding("breakdown", title, detail, numbers),
        )
    ]


def _waiting(job: TraceResults) -> list[AtStake]:
    """A cause of waiting ranks by what it costs, and other waiting by the communication."""
    if not (ranks := job.ranks):
        return []
    from analysis_utils.profiler import findings as rank_findings  # which needs scipy

    if rank_findings.causes(ranks):
        share = 1 - 1 / ranks.slowdown[0] if ranks.named and ranks.slowdown else ranks.waiting_share
        stake = share * ranks.seconds * len(ranks.work) if job.is_measured else np.inf
    else:
        kernels = job.other_kernels
        stake = settings.USUALLY_GAINED * kernels.seconds[kernels.purpose == "communication"].sum()
    return [(stake, finding) for finding in rank_findings.write(ranks)]


def _timeline(breakdown: dict[str, float] | None) -> str:
    """A table of format 1 may have no breakdown."""
    if not breakdown:
        return ""
    parts = sorted(breakdown.items(), key=lambda part: -part[1])
    names = PARTS | {"other": "other kernels with copies"}
    times = listing(f"{names[name]} ({duration(seconds)})" for name, seconds in parts if seconds)
    return sentences(
        f"With overlapping streams counted once, the GPU's {duration(sum(breakdown.values()))} go "
        f"to {times}.",
        _LEVERS.get(parts[0][0], ""),
    )


def _no_modules(job: TraceResults, named: Any) -> list[Finding]:
    if named.empty or (job.shapes.module != "").any():
        return []
    size = named["size"].iloc[0]
    places = job.shapes_with(size).neighbours.loc[lambda texts: texts.str.contains(",")].unique()
    how = "add with_stack=True to the profiler"
    if not job.is_measured:
        how = 'wrap each one in record_function("nn.Module: " + its path)'
    detail = sentences(
        f"{size:,} occurs in {'; and in '.join(shorten(text, 90) for text in places[:2])}."
        if len(places)
        else "",
        f"To see the modules, {how}.",
    )
    return [Finding("no_modules", "The trace names no modules", detail)]


def _basis(job: TraceResults) -> list[Finding]:
    """What the times and savings rest on."""
    profile, has_savings = job.profile, job.sizes.saving.notna().any()
    assumed = sizes.ASSUMED if has_savings else ""
    if not job.is_measured and len(job.calls):
        return [_predicted(job, assumed)]
    if job.sizes.empty:
        return []
    to_prove = "To time the changes on that GPU, run analysis-utils measure on this trace."
    if profile is None and not job.gpu:
        title = "The trace does not name its GPU, so no saving is given"
        return [Finding("unnamed_gpu", title, f"Name it, as in --gpu a100. {to_prove}")]
    if profile is None:
        return [
            Finding(
                "no_profile",
                f"There is no profile of the {job.gpu}, so no saving is given",
                to_prove,
            )
        ]
    if not has_savings:
        return [
            Finding(
                "savings_unknown",
                f"The {profile.name} profile cannot tell what these changes save",
                to_prove,
            )
        ]
    title = f"Savings are estimated with the {profile.name} profile"
    title += ", which is of another GPU" if job.is_other_gpu else ""
    detail = sentences(assumed, *job.prices.caveats(job.calls), to_prove)
    numbers = {"profile": profile.name, "is_other_gpu": job.is_other_gpu}
    return [Finding("savings_estimated", title, detail, numbers)]


def _predicted(job: TraceResults, assumed: str) -> Finding:
    if (profile := job.profile) is None:
        detail = "Name the GPU that you will use, as in --gpu h100, to get predicted times."
        return Finding("no_times", "No GPU ran, so there are no times", detail)
    widened = sorted(set(job.shapes.dtype[job.shapes.dtype != job.shapes.runs_as]))
    untimed = int(job.shapes.seconds.isna().sum())
    parts = job.breakdown or {"matmul": job.matmul_seconds}
    times = listing(f"{PARTS[name]} {duration(time)}" for name, time in parts.items() if time > 0)
    detail = sentences(
        f"They are: {times}." if times else "",
        f"The profile cannot time {count(untimed, 'shape')}." if untimed else "",
        f"Matmuls in {listing(widened)} are judged as bfloat16." if widened else "",
        "Attention counts as the fused kernel that a GPU runs."
        if job.attention.fused.any()
        else "",
        assumed,
        *job.prices.caveats(job.calls),
    )
    return Finding(
        "predicted", f"No GPU ran: all times are predicted by the {profile.name} profile", detail
    )


def view(shape: Any) -> str:
    if shape.leading % vector_length(shape.runs_as):
        return f"An operand's rows lie {shape.leading:,} elements apart."
    return "An operand's start or row stride must be misaligned."
