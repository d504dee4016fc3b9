"""The figure and the tables that compare a sweep's implementations. None where there are none."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas
from matplotlib.ticker import LogLocator, MaxNLocator

from analysis_utils.gemm.implementations.contest import Contest
from analysis_utils.gemm.report import implementations
from analysis_utils.gemm.results import GemmResults, of_a_sweep
from analysis_utils.report import style
from analysis_utils.report.style import ReportFigure
from analysis_utils.report.tables import Table, table
from analysis_utils.wording import number

_MOST_POINTS = 3000
_MOST_LINES = 12
_MOST_KERNELS = 10
_MARKERS = "os^Dv<"


@of_a_sweep
def ratios(analysis: GemmResults) -> ReportFigure | None:
    """The ratio of times against the size, for the first contest and those beside it."""
    if not (contests := implementations.by_weight(analysis)):
        return None
    first = contests[0]
    field = next(field for field in analysis.fields if first in field.contests)
    shown = [each for each in contests if each in field.contests and each.against == first.against]
    return style.figure(
        "implementations",
        implementations.title(first),
        lambda canvas: _draw(canvas, shown[: len(style.COLOURS)]),
    )


def _draw(canvas: Canvas, contests: list[Contest]) -> None:
    ax, first = canvas.subplots(), contests[0]
    along = first.boundary.dimension if first.boundary else first.pairs.along.mode()[0]
    for contest, colour, marker in zip(contests, style.COLOURS, _MARKERS, strict=False):
        _draw_one(ax, contest, along, colour, marker)
    ax.axhline(1, color=style.INK, linewidth=1)
    brackets = [each for each in first.crossovers if each["dimension"] == along]
    if edge := first.boundary if first.pairs.sweep.nunique() > 1 else None:
        brackets = [{"before": edge.before, "after": edge.after}]
    elif first.pairs.sweep.nunique() > 1:
        brackets = []
    for place, each in enumerate(brackets):
        name = None if place else "the lead changes"
        ax.axvspan(each["before"], each["after"], color=style.GREY, alpha=0.4, lw=0, label=name)
    if first.pairs[along].max() > 16 * first.pairs[along].min():
        ax.set_xscale("log", base=2)
    ax.set_yscale("log")
    low, high = ax.get_ylim()
    is_wide = high > 4 * low
    ax.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)) if is_wide else MaxNLocator(6))
    style.format_axis(ax.xaxis, style.thousands)
    style.format_axis(ax.yaxis, lambda ratio: f"{ratio:.3g}×")
    ax.set(xlabel=along, ylabel=f"time over that of {style.label(first.against, 24)}")
    style.legend(ax)


def _draw_one(ax: Axes, contest: Contest, along: str, colour: str, marker: str) -> None:
    pairs = contest.pairs.assign(ratio=np.exp(contest.pairs.log_ratio))
    pairs = pairs.assign(apart=contest.is_set_apart)[:: 1 + len(pairs) // _MOST_POINTS]
    name = style.label(contest.name, 60)
    plain, apart = pairs[~pairs.apart], pairs[pairs.apart]
    ax.scatter(plain[along], plain.ratio, s=16, color=colour, marker=marker, label=name)
    if len(apart):
        looks: dict[str, Any] = {
            "s": 16,
            "facecolors": "none",
            "edgecolors": colour,
            "marker": marker,
        }
        ax.scatter(apart[along], apart.ratio, label=f"{name}, misaligned", **looks)
    swept = plain[(plain.along == along) & (plain.moving != "")]
    if swept.sweep.nunique() <= _MOST_LINES:
        for _, line in swept.groupby("sweep"):
            ax.plot(line[along], line.ratio, color=colour, linewidth=0.8, alpha=0.6)


@of_a_sweep
def contests(analysis: GemmResults) -> Table | None:
    """Each implementation against its reference."""
    return table(implementations.contests_table(analysis))


@of_a_sweep
def kernels(analysis: GemmResults) -> Table | None:
    """Where a profiler tried many kernels, each against the fastest of each shape."""
    ranking = analysis.kernel_ranking
    names = {"wins": "fastest at", "ratio": "time over the fastest"}
    shown = ranking.assign(ratio=ranking.ratio.map(number)).rename(columns=names)
    return table(shown, _MOST_KERNELS)
