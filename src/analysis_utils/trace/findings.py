"""A trace's findings: the fixes in their order, where the time went, and what that rests on."""

from dataclasses import replace
from typing import Any

from analysis_utils.all_clear import AllClear
from analysis_utils.gemm import kernel_names
from analysis_utils.gemm.sizing import words as sizes
from analysis_utils.runs import Finding
from analysis_utils.trace import fixes, host_findings, kernel_findings
from analysis_utils.trace.account import MATMUL_KERNELS
from analysis_utils.trace.fixes import Fix
from analysis_utils.trace.results import TraceResults
from analysis_utils.trace.words import CAUSES, PARTS, RECORDING, Told, places_text, whole_of
from analysis_utils.wording import (
    count,
    duration,
    listing,
    numbered,
    percent,
    sentences,
    shorten,
)

_OF_THE_HOST = {
    "data_loading": host_findings.data_loading,
    "launching": host_findings.launching,
    "synchronizing": host_findings.synchronizing,
    "compiling": host_findings.compiling,
    "other": host_findings.other,
    "communication": host_findings.communication,
}
_OF_THE_KERNELS = {
    "precision": kernel_findings.precision,
    "attention": kernel_findings.attention,
    "fusion": kernel_findings.fusion,
    "shape": kernel_findings.shape,
}


def told(job: TraceResults, fix: Fix) -> Told:
    if job.clock and fix.cause in _OF_THE_HOST:
        words, late = _OF_THE_HOST[fix.cause](job, job.clock, fix), fixes.late_rank(job)
        if late and late.cause == fix.cause != "launching":
            waits = f"The other ranks wait {duration(late.waiting)} for rank {late.rank}"
            return _with_a_sentence(words, f"{waits} because of it, which is counted in.")
        return words
    words = _OF_THE_KERNELS[fix.cause](job, fix.unlimited or fix)
    if not fix.unlimited:
        return words
    until = f"can save about {duration(fix.saving)} at most" if fix.saving else "saves nothing"
    ending = ", but the host comes first" if _is_held_back(fix) else ""
    return _with_a_sentence(words, f"Until the host keeps up, this {until}.", ending)


def _is_held_back(fix: Fix) -> bool:
    return bool(fix.unlimited and fix.saving < fix.unlimited.at_stake / 2)


def _with_a_sentence(words: Told, sentence: str, end_of_title: str = "") -> Told:
    first, *others = words.findings
    first = replace(
        first, title=first.title + end_of_title, detail=sentences(first.detail, sentence)
    )
    return replace(words, findings=[first, *others])


def write(
    job: TraceResults, ranked: list[tuple[Fix, Told]], of_the_ranks: list[Finding]
) -> list[Finding]:
    """`of_the_ranks` are the findings on who waits for whom, unless a fix holds them."""
    causes = [fix.cause for fix, _ in ranked]
    found = [finding for _, words in ranked for finding in words.findings]
    breakdown, shapeless = _where_the_time_went(job, ranked), _shapeless(job)
    if found:
        limit = _what_limits(job, ranked)
        found = [*limit, *found] if _is_held_back(ranked[0][0]) else [*found, *limit]
        found += [*breakdown, *of_the_ranks, *shapeless]
    elif breakdown and (
        _is_mostly("convolution", job) or (job.calls.empty and not job.is_measured)
    ):
        found = [*breakdown, *of_the_ranks, *shapeless]
    else:
        found = [*(shapeless or [_fine(job)]), *of_the_ranks, *breakdown]
    named = kernel_findings.named_sizes(job)[: None if "shape" in causes else 0]
    further = sizes.more_sizes(job.useful_sizes.drop(named.index), whole_of(job))
    further += [view for view in kernel_findings.views(job) if len(named) or "shape" not in causes]
    found += kernel_findings.channels(job) + _warm_up(job, causes) + _start_up(job) + _basis(job)
    return found + further + _no_modules(job, named)


def _is_mostly(part: str, job: TraceResults) -> bool:
    parts = job.breakdown if job.is_measured else None
    return bool(parts and parts[part] == max(parts.values()))


def _shapeless(job: TraceResults) -> list[Finding]:
    return [_no_shapes(job)] if job.lacks_shapes else []


def _fine(job: TraceResults) -> AllClear:
    title, clock = "Your matmuls are fine", job.clock
    detail = "No shape was found that padding would speed up."
    if len(job.useful_sizes):
        detail = "Padding would save too little to be worth it."
    if job.is_measured and clock:
        title += f", and the GPU is busy for {percent(clock.busy / clock.seconds)} of the time"
        detail += f" No cause that we know takes {fixes.WORTH_A_LOOK:.0%} of it."
        if (loading := clock.totals["loading"]) > clock.steady / 2:
            detail += f" The GPU's work hides {duration(loading)} of data loading."
    if job.shapes.seconds[job.shapes.dtype == "tf32"].sum() > job.matmul_seconds / 2:
        detail += " Most matmuls run in tf32. In bfloat16 they can be twice as fast."
    return AllClear(
        "matmuls_fine",
        title,
        detail,
        {"shapes": len(job.shapes)},
        question="whether the step could be faster",
        in_part="The shapes that were judged are fine, and no other fix was found.",
    )


def _what_limits(job: TraceResults, ranked: list[tuple[Fix, Told]]) -> list[Finding]:
    """The host, if faster kernels would gain little."""
    clock, is_limited = job.clock, any(fix.unlimited for fix, _ in ranked)
    if not (job.is_measured and clock and clock.is_host_bound):
        return []
    if not is_limited and clock.totals["waiting"] > min(clock.busy / 2, clock.steady / 10):
        return []
    seconds = clock.totals["waiting"]
    waits = (
        f"waits for the GPU for only {duration(seconds)}" if seconds else "never waits for the GPU"
    )
    gain = "can gain no more than that" if seconds else "gain nothing"
    detail = f"It {waits} in this trace, so faster kernels {gain} until the host keeps up."
    change = ""
    if clock.hidden_loading >= clock.steady / 4:
        detail += f" The GPU's work hides {duration(clock.hidden_loading)} of data loading."
        change = "Give the loader more workers along with any faster kernels."
    return [
        Finding("host_bound", "The host is the limit", detail, {"waiting": seconds}, change=change)
    ]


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
        unread = max(seconds, job.unread.seconds.sum())
        title = f"Most GEMM time has no shapes: {whole_of(job).share(unread)}"
    elif seconds or trace["without_shapes"] or not trace["operations"] or len(job.unread):
        title = "This trace has no shapes of matmuls, so they cannot be judged"
        if seconds:
            kernels = job.other_kernels[job.other_kernels.purpose == kernel_names.LIBRARY_GEMM]
            share = whole_of(job).share(seconds)
            how = f"They ran in {count(kernels.launches.sum(), 'kernel')}, for {share}. {how}"
    else:
        return Finding(
            "no_matmul", "This trace has no matmul", "No mm, addmm, bmm or the like was called."
        )
    return Finding(
        "no_shapes", title, how, {"shapeless_seconds": seconds, "replayed": trace["replayed"]}
    )


def _where_the_time_went(job: TraceResults, ranked: list[tuple[Fix, Told]]) -> list[Finding]:
    clock = job.clock
    if not clock or not clock.seconds or job.is_predicted:
        return []
    names = PARTS | {"other": "other kernels and copies"}
    times = dict(clock.breakdown)
    if not job.is_measured:
        named = {cause: clock.idle[cause] for cause in ("data_loading", "compiling")}
        times |= named | {"idle": clock.idle["other"]}
        names = CAUSES | PARTS | {"other": "other operations", "idle": "code between operations"}
    parts = _largest_first(times, clock.seconds)
    shares = listing(f"{percent(time / clock.seconds)} to {names[part]}" for part, time in parts)
    title = f"Of {duration(clock.seconds)} of wall clock, {shares.replace(' to ', ' goes to ', 1)}"
    waits = _largest_first(clock.idle, clock.seconds)
    causes = listing(f"{CAUSES[cause]} ({duration(time)})" for cause, time in waits)
    others = job.other_kernels
    longest = others[~others.purpose.isin(MATMUL_KERNELS)].head(3).itertuples()
    kernels = listing(
        f"{shorten(k.kernel.removeprefix('at::native::'), 50)} ({duration(k.seconds)})"
        for k in longest
    )
    detail = sentences(
        f"The idle time goes to {causes}." if causes and job.is_measured and clock.account else "",
        f"Of the kernels that are no matmuls, most time goes to {kernels}." if kernels else "",
        f"The MFU is {percent(job.mfu)}, against the GPU's peak in 16 bits"
        + (", which narrower types can pass." if job.mfu > 1 else ".")
        if job.mfu
        else "",
        "The fixes' savings overlap, so do not add them up." if ranked[1:] else "",
    )
    numbers = {"shares": {part: time / clock.seconds for part, time in clock.breakdown.items()}}
    return [Finding("breakdown", title, detail, numbers)]


def _largest_first(times: dict[str, float], whole: float) -> list[tuple[str, float]]:
    """Without those that would be shown as 0.0%."""
    shown = (item for item in times.items() if item[1] >= 0.0005 * whole)
    return sorted(shown, key=lambda item: -item[1])


def _start_up(job: TraceResults) -> list[Finding]:
    clock = job.clock
    if not clock or (seconds := clock.totals["start_up"]) < fixes.WORTH_A_LOOK * clock.seconds:
        return []
    first = "kernel" if job.is_measured else "operation"
    title = f"The wall clock leaves out {duration(seconds)} before the first {first}"
    detail = "That time may hold the start of the profiler, or of the loader's workers."
    return [Finding("start_up", title, detail, {"seconds": seconds})]


def _warm_up(job: TraceResults, causes: list[str]) -> list[Finding]:
    """Compiling has a finding of its own, which says the same."""
    clock = job.clock
    if not (clock and clock.warm_up and clock.steady_step and clock.totals["warm_up"]):
        return []
    if "compiling" in causes and set(clock.warm_up) <= set(clock.account["compiling"]):
        return []
    seconds, steps = clock.totals["warm_up"], clock.warm_up
    where = places_text(clock.places("warm_up"), clock.reasons["warm_up"])
    title = f"The warm-up in {numbered('step', steps)} takes {whole_of(job).share(seconds)}"
    detail = (
        f"A steady step takes {duration(clock.steady_step)}. The idle time of the warm-up is held "
        f"against no cause{f'; it lies in {where}' if where else ''}. To leave it out, or to see "
        "whether it recurs, give the profiler's schedule a longer warmup."
    )
    return [Finding("warm_up", title, detail, {"steps": steps, "seconds": seconds})]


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
        if job.clock:
            detail += (
                " On the meta device, operations take no real time. If this job did use a GPU, "
                "record ProfilerActivity.CUDA too."
            )
        title = "No GPU ran, so there are no times"
        if job.clock:
            title = "No GPU was recorded, so all times are the host's"
        return Finding("no_times", title, detail)
    widened = sorted(set(job.shapes.dtype[job.shapes.dtype != job.shapes.runs_as]))
    untimed = int(job.shapes.seconds.isna().sum())
    parts = (job.is_predicted and job.breakdown) or {"matmul": job.matmul_seconds}
    kernels = {name: time for name, time in parts.items() if name != "idle" and time > 0}
    times = listing(f"{PARTS[name]} {duration(time)}" for name, time in kernels.items())
    detail = sentences(
        f"They are: {times}." if times else "",
        "The host's own work counts for as long as it took here, with no GPU's work beside it."
        if parts.get("idle")
        else "",
        "The model is compiled, so on a GPU it pads many matmuls by itself."
        if job.is_compiled
        else "They are for eager mode. Under torch.compile, padding gains far less."
        if len(job.useful_sizes)
        else "",
        f"The profile cannot time {count(untimed, 'shape')}." if untimed else "",
        f"Matmuls in {listing(widened)} are judged as bfloat16." if widened else "",
        "Attention counts as the fused kernel that a GPU runs."
        if job.attention.fused.any()
        else "",
        assumed,
        *job.prices.caveats(job.calls),
    )
    what = "all kernels'" if job.is_predicted else "only the matmuls'"
    return Finding(
        "predicted",
        f"No GPU ran: {what} times are predicted by the {profile.name} profile",
        detail,
    )
