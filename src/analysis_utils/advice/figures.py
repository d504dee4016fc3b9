"""The figures of a piece of advice. Each takes one, and may give None."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure as Canvas

from analysis_utils.gemm.plots import ALIGNMENT_LOOKS, legend_handles
from analysis_utils.gemm.shapes import alignment
from analysis_utils.report import style
from analysis_utils.report.style import ReportFigure
from analysis_utils.wording import percent

_MOST_LAYERS = 14


def time_by_gemm(advice: Any) -> ReportFigure | None:
    """The time of each layer, and the part that it loses to its shape."""
    if advice.shares is None or advice.shares.empty:
        return None
    whole, shares = advice.shares.index.name, advice.shares
    longest = shares.sum(axis=1).nlargest(_MOST_LAYERS).index
    shown = shares[shares.index.isin(longest)][::-1]
    names = [style.label(name, 60) for name in shown.index]

    def draw(canvas: Canvas) -> None:
        ax, places = canvas.subplots(), np.arange(len(shown))
        ax.barh(places, shown.needed, 0.6, color=style.GREY, label="needed")
        ax.barh(places, shown.lost, 0.6, shown.needed, color=style.RED, label="lost to shape")
        ax.set_yticks(places, names)
        ax.set_xlabel(f"share of {whole}")
        ax.grid(False, axis="y")
        style.format_axis(ax.xaxis, style.percents)
        style.legend(ax)

    title = f"Shapes cost {percent(shares.lost.sum())} of {whole}"
    if shares.lost.sum() >= 0.01:
        title += f", most of all in {shares.lost.idxmax()}"
    return style.figure("gemms", title, draw, 1.3 + 0.28 * len(shown))


def around_each_size(advice: Any) -> ReportFigure | None:
    """The time of all timed calls, as one size changes and the others stay."""
    if not (curves := advice.curves()):
        return None
    height = (len(curves) + 1) // 2
    unit, factor = (
        ("ms", 1e3) if max(curve.seconds.max() for curve in curves) > 2e-3 else ("µs", 1e6)
    )

    def draw(canvas: Canvas) -> None:
        for curve, ax in zip(curves, style.panels(canvas, len(curves), 2), strict=True):
            time = curve.seconds * factor
            for level, alike in curve.groupby(alignment(curve["size"])):
                colour, marker = ALIGNMENT_LOOKS[level]
                ax.scatter(alike["size"], time[alike.index], 16, colour, marker=marker, linewidth=0)
            ring: dict[str, Any] = {"facecolors": "none", "edgecolors": style.INK}
            yours = ax.scatter(
                curve["size"][curve.is_yours], time[curve.is_yours], 130, label="yours", **ring
            )
            ax.set(
                xlabel=style.label(curve.name.iloc[0]),
                ylabel=f"time ({unit})",
                ylim=(0, 1.12 * time.max()),
            )
            ax.locator_params("x", nbins=5, integer=True)
            style.format_axis(ax.xaxis, style.thousands)
        handles = legend_handles(ALIGNMENT_LOOKS, ALIGNMENT_LOOKS)
        style.legend_below(canvas, handles=[*handles, yours], title="alignment", ncols=8)

    swing = max(np.ptp(np.log(curve.seconds)) for curve in curves)
    title = f"Nearby sizes differ in time by a factor of up to {np.exp(swing):.1f}"
    return style.figure("sizes", title, draw, 1.3 + 2.2 * height)


def speed_by_depth(designs: Any) -> ReportFigure:
    """Each design's tokens a second against its layers, with the given model marked."""
    tried, yours = designs.tried, designs.yours
    is_too_large = tried.fits.map(lambda fits: fits is False).astype(bool)
    fitting = tried[~is_too_large]

    def draw(canvas: Canvas) -> None:
        ax = canvas.subplots()
        looks = [
            (fitting, style.BLUE, "o", "designs"),
            (tried[is_too_large], style.GREY, "x", "does not fit"),
        ]
        for rows, colour, marker, name in looks:
            if len(rows):
                ax.scatter(
                    rows.depth, rows.tokens_per_second, 22, colour, marker=marker, label=name
                )
        if len(fitting):
            best = fitting.iloc[0]
            ax.scatter(
                best.depth, best.tokens_per_second, 150, style.ORANGE, marker="*", label="fastest"
            )
        if yours is not None:
            ax.scatter(
                yours.depth, yours.tokens_per_second, 70, style.RED, marker="D", label="yours"
            )
        ax.set(
            xlabel="layers", ylabel="predicted tokens a second", ylim=(0, 1.1 * ax.get_ylim()[1])
        )
        ax.locator_params("x", integer=True)
        style.format_axis(ax.yaxis, style.thousands)
        style.legend(ax)

    spread = tried.seconds.max() / tried.seconds.min()
    title = (
        f"With as many parameters, the fastest design is {spread:.2f} times as fast as the slowest"
    )
    return style.figure("depth", title, draw, 3.4)
