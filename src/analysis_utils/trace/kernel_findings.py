"""The fixes that make kernels faster: their type, attention, their shapes, and fusing them."""

import re
from typing import Any

import numpy as np

from analysis_utils.gemm import kernel_names, settings
from analysis_utils.gemm.shapes import round_up, shape_text, vector_length
from analysis_utils.gemm.sizing import words as sizes
from analysis_utils.markup import WithCode
from analysis_utils.runs import Finding
from analysis_utils.trace import fixes
from analysis_utils.trace.fixes import Fix
from analysis_utils.trace.results import TraceResults
from analysis_utils.trace.words import (
    Told,
    fused_optimizer,
    place_text,
    places_text,
    whole_of,
)
from analysis_utils.wording import (
    capital,
    count,
    duration,
    listing,
    modules_text,
    sentences,
    shorten,
)

_MOST_SIZES = 3
_BEFORE_AMPERE = re.compile(r"V100|\bT4|RTX 20\d\d\b(?! Ada)|TITAN (?:V|RTX)|Quadro RTX", re.I)


def _modules(rows: Any) -> list[str]:
    """Those of these calls, the most costly first."""
    seconds = rows[rows.module != ""].groupby("module").seconds.sum()
    return seconds.sort_values(ascending=False, kind="stable").index[:3].tolist()


def precision(job: TraceResults, fix: Fix) -> Told:
    whole, device, plain = whole_of(job), job.trace["device"], fixes.plain_float32(job)
    convolutions = job.clock.totals["float32_convolution"] if job.clock else 0
    matmuls = fix.seconds - convolutions
    kinds = {"matmuls": matmuls, "convolutions": convolutions}
    what = listing(name for name, seconds in kinds.items() if seconds >= fix.seconds / 10)
    title = f"{capital(what)} in float32, without tensor cores, take {whole.share(fix.seconds)}"
    saves = "We have no timings to say what another type saves here."
    if not np.isnan(fix.saving):
        tf32, bfloat16 = (fixes.gain_in(job, dtype) for dtype in ("tf32", "bfloat16"))
        saves = (
            f"By {job.prices.name}, tf32 saves {sizes.saving(tf32)} of the matmuls' time, and "
            f"bfloat16 saves {sizes.saving(bfloat16)}, with 90% intervals."
        )
    change = "Use bfloat16 under torch.autocast, or tf32. Both change the rounding. For tf32"
    code = 'torch.set_float32_matmul_precision("high")'
    if _BEFORE_AMPERE.search(device):
        change = "This GPU has only float16, which changes the rounding. Use it with a GradScaler"
        code = 'with torch.autocast("cuda", dtype=torch.float16):'
    elif "AMD" in device or convolutions > matmuls:
        change = "Use bfloat16, which changes the rounding"
        code = 'with torch.autocast("cuda", dtype=torch.bfloat16):'
    modules = _modules(plain)
    where = f"The matmuls are in {listing(map(shorten, modules))}." if modules else ""
    change = WithCode.of(change, code)
    numbers = {"seconds": fix.seconds, "saving": fix.saving, "low": fix.low, "high": fix.high}
    finding = Finding("precision", title, sentences(where, saves), numbers, change=change)
    return Told([finding], change, modules)


def attention(job: TraceResults, fix: Fix) -> Told:
    whole, inside = whole_of(job), fixes.padded_in_attention(job)
    title = "Fuse attention with scaled_dot_product_attention"
    has_fallen_back = job.trace.get("fell_back", 0) > fix.seconds / 2
    if has_fallen_back:
        title = "Let scaled_dot_product_attention use a fused kernel"
    if fix.low > 0:
        title += f" to save {'' if job.is_measured else 'a predicted '}{whole.share(fix.saving)}"
    takes = "" if np.isnan(fix.seconds) else f", and take {whole.share(fix.seconds)}"
    shapeless = job.trace.get("shapeless_attention", {}).get("calls", 0)
    calls = count(job.attention.calls[~job.attention.fused].sum() or shapeless, "call")
    modules = _modules(job.shapes[job.shapes.in_attention])
    where = f" in {listing(map(shorten, modules))}" if modules else ""
    code = "torch.nn.functional.scaled_dot_product_attention(query, key, value, attn_mask=mask)"
    change = WithCode.of(
        'For fused attention, give transformers attn_implementation="sdpa", or call', code
    )
    if has_fallen_back:
        change = WithCode.of(
            "It falls back to its math back end, as for float64 or an odd head size. This makes it "
            "say why",
            "with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):",
        )
    detail = sentences(
        f"{calls}{where} run as a product, a softmax and a product{takes}.",
        "" if np.isnan(fix.saving) else f"The saving's 90% interval is {sizes.interval(fix)}.",
        "A fused kernel needs no padded sequence. So do this or pad those products: the two "
        "savings do not add up."
        if len(inside)
        else "",
    )
    numbers = {"seconds": fix.seconds, "saving": fix.saving, "low": fix.low, "high": fix.high}
    numbers |= {"overlaps_padding": not inside.empty}
    finding = Finding("fuse_attention", title, detail, numbers, change=change)
    return Told([finding], change, modules)


def fusion(job: TraceResults, fix: Fix) -> Told:
    assert job.clock
    totals, places = job.clock.totals, job.clock.places("fusion")
    in_runs, converting = totals["run_seconds"], totals["conversions"]
    where = places_text(places, in_runs)
    title = f"Kernels that could be fused take {whole_of(job).share(fix.seconds)}"
    change, code = "Let the compiler fuse them", "model = torch.compile(model)"
    if job.is_compiled:
        change = (
            "These run outside what is compiled. Compile the rest too, and log where it breaks off"
        )
        code = "torch._logging.set_logs(graph_breaks=True)"
    if converting > totals["fusable"]:
        title = f"Changes of layout and unfused kernels take {whole_of(job).share(fix.seconds)}"
        change = "Keep the model and its inputs in the layout that the convolutions use"
        code = "model = model.to(memory_format=torch.channels_last)"
    elif places and places[0].what.startswith("Optimizer") and places[0].seconds > in_runs / 2:
        change, code = "Use a fused optimizer", fused_optimizer(places[0])
    detail = sentences(
        f"{count(totals['in_runs'], 'elementwise kernel')} stand in {count(totals['runs'], 'run')}"
        f", and take {duration(in_runs)}. Each reads back from memory what the one before it wrote."
        + (f" Runs lie in {where}." if where else "")
        if in_runs >= fix.seconds / 10
        else "",
        f"Converting the layout around convolutions takes {duration(converting)}."
        if converting >= fix.seconds / 10
        else "",
        "We have no timings to say how much of that can be saved.",
    )
    change = WithCode.of(change, code)
    numbers = {"seconds": fix.seconds, "high": fix.high, "conversions": converting}
    named = [text for place in places if (text := place_text(place))]
    return Told([Finding("fusion", title, detail, numbers, change=change)], change, named)


def shape(job: TraceResults, fix: Fix) -> Told:
    named = named_sizes(job)
    if named.empty and (found := views(job)):
        return Told(found, "Align the tensors that the misaligned views are sliced from.")
    if named.empty:
        kernel = shorten(fixes.fallbacks_without_shapes(job).kernel.iloc[0], 80)
        title = f"Misaligned matmuls take {whole_of(job).share(fix.seconds)}"
        detail = f"They run in fallback kernels such as {kernel}. Their shapes were not recorded."
        change = WithCode.of(
            "See which size to pad", "torch.profiler.profile(..., record_shapes=True)"
        )
        return Told([Finding("fallback_kernels", title, detail, change=change)], change)
    has_paths, rows = job.trace.get("has_paths", False), list(named.itertuples(index=False))
    findings = [sizes.finding(size, whole_of(job), _harm(job, size), has_paths) for size in rows]
    places = [modules_text(size.modules) or size.module for size in rows]
    changes = listing(
        f"{size.size:,} to {size.instead:,}" + (f" in {shorten(place)}" if place else "")
        for size, place in zip(rows, places, strict=True)
    )
    code = "au.pad(model, inputs)"
    change = WithCode.of(
        f"Pad {changes}. Change the model, or pad its linear layers in each call", code
    )
    further = [
        "Padded tokens need a mask. "
        + sizes.cut_the_logits("old_size", "If you pad a vocabulary, cut"),
        "To time each shape beside its fix first: analysis-utils measure TRACE -o fixes.csv",
    ]
    return Told(findings, change, list(filter(None, places)), further)


def named_sizes(job: TraceResults) -> Any:
    """The sizes that get a finding of their own."""
    useful = job.useful_sizes
    is_minor = useful.seconds < settings.NOTABLE_TIME * job.matmul_seconds
    return useful[~is_minor | useful.index.isin(useful.index[:1])].head(_MOST_SIZES)


def _harm(job: TraceResults, size: Any) -> str:
    """What the trace's kernels show of this size."""
    shapes, whole = job.shapes_with(size.size), whole_of(job)
    if size.evidence == "kernel":
        shapes = shapes[shapes.evidence == "kernel"]
        stated = sorted(set(shapes.kernel.map(kernel_names.named_alignment)))
        names = listing(f"align{elements}" for elements in stated)
        left = ", which torch.compile did not pad" if job.is_compiled else ""
        return f"puts {whole.share(shapes.seconds.sum())} into fallback kernels ({names}){left}"
    if not job.is_measured:
        return ""
    time = f"Those calls take {whole.share(size.seconds)}"
    return f"{sizes.usual_harm(size)}. No kernel's name shows a loss here. {time}"


def views(job: TraceResults) -> list[Finding]:
    if (found := job.shapes[job.shapes.evidence == "address"]).empty:
        return []
    worst, seconds = next(found.itertuples()), found.seconds.sum(min_count=1)
    title = "Misaligned views may need slower kernels"
    if found.cause.notna().all():
        title = f"Misaligned views put {whole_of(job).share(seconds)} into fallback kernels"
    detail = (
        f"That is in {count(len(found), 'shape')} with aligned sizes, such as {shape_text(worst)}. "
        f"{view(worst)} Align the tensor that it is sliced from, or the slice's start."
    )
    numbers = {"shapes": len(found), "seconds": seconds, "row_stride": worst.leading}
    return [Finding("misaligned_views", title, detail, numbers)]


def view(shape: Any) -> str:
    if shape.leading % vector_length(shape.runs_as):
        return f"An operand's rows lie {shape.leading:,} elements apart."
    return "An operand's start or row stride must be misaligned."


def channels(job: TraceResults) -> list[Finding]:
    """No fix, since we have no timings of convolutions. An image's own channels cannot change."""
    found, whole = job.channels, whole_of(job)
    is_notable = found.seconds >= settings.NOTABLE_TIME * whole.seconds
    found = found[is_notable if job.is_measured else found.channels > 4]
    if found.empty:
        return []
    rows = list(found.head(_MOST_SIZES).itertuples())
    counts = listing(f"{row.channels:,}" for row in rows)
    tries = (
        f"{row.channels:,} to {round_up(row.channels, row.multiple):,}"
        + (f" in {shorten(row.module)}" if row.module else "")
        + (f", which takes {whole.share(row.seconds)}" if job.is_measured else "")
        for row in rows
    )
    detail = (
        f"Tensor cores need a multiple of 16 bytes. Try padding {'; and '.join(tries)}. We have no "
        "timings of convolutions, so we promise no saving."
    )
    title = f"Convolutions with {counts} channels are misaligned"
    return [Finding("misaligned_channels", title, detail, {"channels": found.channels.tolist()})]
