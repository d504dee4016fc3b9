"""The figures of a trace's report. Each takes an analysis, and may give None."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure as Canvas
from matplotlib.ticker import LogLocator

from analysis_utils.report import style
from analysis_utils.report.style import ReportFigure
from analysis_utils.trace.results import TraceResults
from analysis_utils.trace.tables import label
from analysis_utils.trace.words import PARTS, PURPOSES
from analysis_utils.wording import (
    count,
    duration,
    percent,
)

_MOST_SHAPES = 7
_COLOURS = {
    "matmuls": style.BLUE,
    "saved by a fix": style.RED,
    "matmuls to look into": style.ORANGE,
    "the rest": style.GREY,
}


def where_the_time_goes(job: TraceResults) -> ReportFigure | None:
    """The longest shapes and the other kernels, with what a change of size would save."""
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
        kind = "time" if job.is_measured else "predicted time"
        ax.set(xlabel=f"{kind} ({unit})", xlim=(0, 1.14 * left.max()), ylim=(len(bars) - 0.4, -0.6))
        ax.grid(False, axis="y")
        style.legend_below(canvas, ncols=4)

    saved = bars["saved by a fix"].sum()
    whole = f"{duration(total)} of {'wall clock' if job.is_measured else 'predicted time'}"
    title = f"Other sizes would save {duration(saved)} of {whole}" if saved else f"Where {whole} go"
    if 0 < saved < 20 * (unsure := job.sizes.saving[~(job.sizes.low > 0)].clip(lower=0).sum()):
        title += f", and may save {duration(unsure)} more"
    return style.figure("time", title, draw, 1.4 + 0.25 * len(bars))


def _bars(job: TraceResults) -> pd.DataFrame:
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
    if (job.is_measured or job.is_predicted) and (times := job.breakdown):
        # Where streams overlap, the shapes share out the time in which any matmul runs.
        with_shapes = bars.sum(axis=None)
        bars *= min(times["matmul"] / (with_shapes or 1), 1)
        others = pd.Series(times).rename(PARTS | {"matmul": "matmuls without shapes"})
        others["matmuls without shapes"] -= with_shapes
        others = others[others > 1e-6 * sum(times.values())]
    else:
        others = job.other_kernels.groupby("purpose").seconds.sum().rename(PURPOSES)
    others = others[others > 0].sort_values(ascending=False)
    return pd.concat([bars, others.to_frame("the rest")]).fillna(0)


def against_the_profile(job: TraceResults) -> ReportFigure | None:
    """Each shape's measured time against its predicted one."""
    shapes = job.shapes.dropna(subset="predicted")
    if shapes.empty or not job.is_measured:
        return None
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
    error = percent((predicted / measured - 1).abs().median())
    title = (
        f"The median shape takes {ratio:.2f} times its predicted time; the median error is {error}"
    )
    return style.figure("profile", title, draw, 3.2)
