"""The sections and figures of a trace's report."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure as Canvas
from matplotlib.ticker import LogLocator

from analysis_utils.gemm import kernel_names
from analysis_utils.gemm.report import sizes
from analysis_utils.gemm.report.job_findings import PARTS, PURPOSES, view, waves
from analysis_utils.gemm.shapes import DIMENSIONS, VECTOR_BYTES, flops, misaligned_sizes
from analysis_utils.gemm.sizing.job import JobResults
from analysis_utils.report import style
from analysis_utils.report.blocks import (
    Bullets,
    Figure,
    Heading,
    Lookup,
    Paragraph,
    Part,
    Story,
    Table,
)
from analysis_utils.wording import (
    count,
    duration,
    folded,
    listing,
    number,
    percent,
    sentences,
    shorten,
)

_MOST_LISTED = 12
_MOST_SHAPES = 7
_COLOURS = {
    "matmuls": style.BLUE,
    "saved by a fix": style.RED,
    "matmuls to look into": style.ORANGE,
    "not judged": style.GREY,
}


def tell(job: JobResults) -> Story:
    headline = where_the_time_goes(job)  # the first finding says what to change
    return Story(headline, _evidence(job), _model(job), _advice(job), lookup=_every_shape(job))


def _every_shape(job: JobResults) -> list[Part]:
    if (shapes := job.shapes).empty:
        return []
    table = shapes[["batch", "m", "n", "k", "calls"]].assign(
        **{
            "time (ms)": 1e3 * shapes.seconds,
            "cause": shapes.cause.fillna("").astype(str),
            "use instead": [_instead(shape) for shape in shapes.itertuples()],
            "saving (ms)": 1e3 * shapes.saving,
        }
    )
    if (modules := shapes.modules.map(_distinct_paths)).any():
        table["modules"] = modules
    kinds = dict.fromkeys(table, "size") | dict.fromkeys(
        ["cause", "use instead", "modules"], "text"
    )
    kinds |= {"time (ms)": "number", "saving (ms)": "number"}
    return [Heading("Look up any shape", 3), Lookup(table, kinds, f"n={shapes.n.iloc[0]}")]


def _distinct_paths(modules: tuple[str, ...]) -> str:
    return ", ".join(dict.fromkeys(map(folded, modules)))


def _evidence(job: JobResults) -> list[Part]:
    parts: list[Part] = []
    if len(slow := job.shapes[job.shapes.evidence.notna()]):
        parts += [Heading("Shapes to change", 3), Table(slow_shapes(job, slow), _MOST_LISTED)]
    if len(job.shapes):
        lead = (
            "The layout names the size that is contiguous in memory in A, B and C. Only those can "
            "be misaligned."
        )
        longest = job.shapes.sort_values("seconds", ascending=False, kind="stable")
        parts += [
            Heading("All matmuls", 3),
            Paragraph(lead),
            Table(all_shapes(longest), _MOST_LISTED),
        ]
    if len(job.attention):
        parts += [Heading("Attention", 3), Table(_attention(job.attention), _MOST_LISTED)]
    if len(others := job.other_kernels):
        lead = "Kernels that overlap count in full, and communication includes waiting for peers."
        listed = {
            "kernel": others.kernel.map(shorten),
            "counted as": others.purpose.map(PURPOSES),
            "launches": others.launches.map("{:,}".format),
            "time": others.seconds.map(_time),
            "share": (others.seconds / (job.gpu_seconds or np.nan)).fillna(0).map(percent),
        }
        parts += [Heading("Everything else", 3), Paragraph(lead), Table(pd.DataFrame(listed), 8)]
    return parts


def _attention(calls: pd.DataFrame) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "heads": f"{call.batch * call.heads:,} of {call.head_size}",
            "queries × keys": f"{call.queries:,} × {call.keys:,}",
            "pass": "backward" if call.backward else "forward",
            "calls": f"{call.calls:,}",
            "time": _time(call.seconds),
            "fusing saves (90% interval)": "it is fused" if call.fused else sizes.saving(call),
        }
        for call in calls.itertuples()
    )


def slow_shapes(job: JobResults, shapes: pd.DataFrame) -> pd.DataFrame:
    rows = (
        {
            "shape": label(shape),
            "time": _time(shape.seconds),
            "cause": shape.cause if isinstance(shape.cause, str) else "not shown",
            "evidence": _why(shape, job),
            "use instead": _instead(shape) or "–",
            "saving (90% interval)": sizes.saving(shape),
        }
        for shape in shapes.itertuples()
    )
    return pd.DataFrame(rows)


def all_shapes(shapes: pd.DataFrame) -> pd.DataFrame:
    speed = shapes.calls * flops(shapes) / shapes.seconds / 1e12
    listed = {
        "shape": [label(shape) for shape in shapes.itertuples()],
        "type": shapes.dtype,
        "layout": shapes.contiguous,
        "calls": shapes.calls.map("{:,}".format),
        "time": shapes.seconds.map(_time),
        "TFLOP/s": ["–" if np.isnan(tflops) else number(tflops) for tflops in speed],
        "kernel": shapes.kernel.map(lambda name: _breakable(kernel_names.short(name))),
    }
    table = pd.DataFrame(listed)
    return table.loc[:, ~table.isin(["", "–"]).all()]


def _model(job: JobResults) -> list[Part]:
    profile, timed = job.profile, job.shapes.dropna(subset="predicted")
    if profile is None or timed.empty:
        return []
    source = (
        f"The {profile.name} profile is fitted to {profile.measured}. Source: {profile.source}."
    )
    if not job.is_measured:
        return [Paragraph(source)]
    error = (timed.predicted / timed.seconds - 1).abs().median()
    fit = (
        f"It never saw this trace, and its median error on these shapes is {percent(error)}. A "
        "saving is the measured time less the predicted time of the new shape, which is adjusted "
        "for how this machine ran the old one."
    )
    return [Paragraph(sentences(source, fit)), against_the_profile(timed)]


def _advice(job: JobResults) -> list[Part]:
    if (useful := job.sizes[~(job.sizes.saving <= 0)]).empty:
        return []
    steps = [
        "Change the size where the model defines it, or let au.pad(model, inputs) pad the linear "
        "layers inside each call. Padded tokens need a mask.",
        sizes.cut_the_logits("old_size", "If you pad a vocabulary, cut"),
        "To time each shape beside its fix first: analysis-utils measure TRACE -o fixes.csv",
        "To see what it really saved: analysis-utils compare TRACE NEW_TRACE",
    ]
    return [Table(sizes.table(useful), _MOST_LISTED), Bullets(steps)]


def _time(seconds: float) -> str:
    return "–" if np.isnan(seconds) else duration(seconds).replace(" ", "\N{NO-BREAK SPACE}")


def _breakable(kernel: str) -> str:
    return shorten(kernel, 80).replace("_", "_\N{ZERO WIDTH SPACE}")


def _instead(shape: Any) -> str:
    new = {name: getattr(shape, f"new_{name}") for name in DIMENSIONS}
    return ", ".join(
        f"{name}={size:,}" for name, size in new.items() if size != getattr(shape, name)
    )


def _why(shape: Any, job: JobResults) -> str:
    """The evidence on one shape, in sentences."""
    names = misaligned_sizes(shape, shape.runs_as)
    bad = listing(f"{name} = {getattr(shape, name):,}" for name in names)
    bad += f" {'are' if names[1:] else 'is'} contiguous, and no multiple of {VECTOR_BYTES} bytes."
    elements = kernel_names.named_alignment(shape.kernel)
    stated = f"The kernel is align{elements}." if elements else ""
    launch = waves(shape, job.sms)
    return {
        "kernel": sentences(bad, stated),
        "address": sentences(stated, view(shape)),
        "sizes": bad,
    }.get(shape.evidence, f"{launch}." if launch else "")


# Figures


def where_the_time_goes(job: JobResults) -> Figure | None:
    bars = _bars(job)
    if not (total := bars.sum(axis=None)) > 0:
        return None
    unit, factor = ("ms", 1e3) if bars.sum(axis=1).max() > 2e-3 else ("µs", 1e6)

    def draw(canvas: Canvas) -> None:
        ax, left, places = canvas.subplots(), np.zeros(len(bars)), np.arange(len(bars))
        for name, colour in _COLOURS.items():
            if (width := bars[name].to_numpy() * factor).any():
                ax.barh(places, width, 0.62, left, color=colour, label=name, linewidth=0)
                left = left + width
        for place, end in enumerate(left):
            offset: dict[str, Any] = {"xytext": (4, 0), "textcoords": "offset points"}
            ax.annotate(percent(end / factor / total), (end, place), va="center", **offset)
        ax.set_yticks(places, [style.label(name, 60) for name in bars.index])
        kind = "GPU time" if job.is_measured else "predicted time"
        ax.set(xlabel=f"{kind} ({unit})", xlim=(0, 1.14 * left.max()), ylim=(len(bars) - 0.4, -0.6))
        ax.grid(False, axis="y")
        style.legend_below(canvas, ncols=4)

    saved = bars["saved by a fix"].sum()
    whole = f"{duration(total)} of {'GPU' if job.is_measured else 'predicted'} time"
    title = f"Other sizes would save {duration(saved)} of {whole}" if saved else f"Where {whole} go"
    if saved and (unsure := job.sizes.saving[~(job.sizes.low > 0)].clip(lower=0).sum()):
        title += f", and may save {duration(unsure)} more"
    return Figure("time", title, draw, 1.4 + 0.25 * len(bars))


def _bars(job: JobResults) -> pd.DataFrame:
    shapes = job.shapes.dropna(subset="seconds")
    is_open, saved = (
        ~(shapes.low > 0) & (shapes.saving != 0),
        shapes.saving.where(shapes.low > 0, 0),
    )
    if saved.any():  # less what the padding adds to other shapes, so that it is the findings' sum
        saved *= min(job.sizes.saving[job.sizes.low > 0].sum() / saved.sum(), 1)
    parts = [(shapes.seconds - saved) * ~is_open, saved, shapes.seconds * is_open, 0 * saved]
    bars = pd.DataFrame(dict(zip(_COLOURS, parts, strict=True)))
    bars = bars.groupby([label(shape) for shape in shapes.itertuples()], sort=False).sum()
    bars = bars.loc[bars.sum(axis=1).sort_values(ascending=False, kind="stable").index]
    if len(bars) > _MOST_SHAPES + 1:
        rest = bars[_MOST_SHAPES:]
        bars = bars[:_MOST_SHAPES].copy()
        bars.loc[count(len(rest), "more shape")] = rest.sum()
    others = job.other_kernels.groupby("purpose").seconds.sum().sort_values(ascending=False)
    if not job.is_measured and job.breakdown:
        others = pd.Series({PARTS[name]: job.breakdown[name] for name in ("attention", "other")})
    return pd.concat([bars, others[others > 0].rename(PURPOSES).to_frame("not judged")]).fillna(0)


def label(shape: Any) -> str:
    batch = f"{shape.batch:,} × " if shape.batch > 1 else ""
    return f"{batch}({shape.m:,}×{shape.k:,}) @ ({shape.k:,}×{shape.n:,})"


def against_the_profile(shapes: pd.DataFrame) -> Figure:
    """For shapes with a measured and a predicted time."""
    measured, predicted = (1e6 * shapes[name] / shapes.calls for name in ("seconds", "predicted"))
    is_fine = shapes.evidence.isna()

    def draw(canvas: Canvas) -> None:
        ax = canvas.subplots()
        ends = [
            min(measured.min(), predicted.min()) / 1.5,
            max(measured.max(), predicted.max()) * 1.5,
        ]
        ax.plot(ends, ends, color=style.GREY, linewidth=1, label="as predicted", zorder=0)
        looks = [(is_fine, style.BLUE, "o", "fine"), (~is_fine, style.RED, "^", "to change")]
        for is_shown, colour, marker, name in looks:
            if is_shown.any():
                ax.scatter(
                    predicted[is_shown], measured[is_shown], 26, colour, marker=marker, label=name
                )
        ax.set(xscale="log", xlabel="predicted time of a call (µs)")
        ax.set(yscale="log", ylabel="measured time (µs)")
        for axis in (ax.xaxis, ax.yaxis):
            axis.set_major_locator(LogLocator(subs=(1, 2, 5) if ends[1] < 300 * ends[0] else (1,)))
            style.format_axis(axis, style.thousands)
        style.legend(ax)

    ratio = (measured / predicted).median()
    return Figure(
        "profile", f"The median shape takes {ratio:.2f} times its predicted time", draw, 3.2
    )
