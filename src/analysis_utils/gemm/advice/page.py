"""A piece of advice as a page: the sections and figures that notebooks/advise.ipynb shows."""

from importlib.metadata import version
from typing import Any

import numpy as np
from matplotlib.figure import Figure as Canvas

from analysis_utils.gemm.advice.result import Advice
from analysis_utils.gemm.plots import ALIGNMENT_LOOKS, legend_handles
from analysis_utils.gemm.shapes import alignment
from analysis_utils.report import style
from analysis_utils.report.blocks import Figure, Findings, Heading, Paragraph, Part, Table, show
from analysis_utils.wording import percent

_MOST_LAYERS = 14


def display(advice: Advice) -> None:
    by_gemm, by_size = time_by_gemm(advice), around_each_size(advice)
    parts: list[Part | None] = [
        Heading(advice.subject, 1),
        Findings(advice.conclusions),
        by_gemm or by_size,
    ]
    for title, table in advice.tables.items():
        parts += [Heading(title), Table(table, most_rows=60)] if len(table) else []
    if by_gemm:
        parts.append(
            Paragraph(
                "A time is of one call. A loss is what alignment, tiles and waves cost, so it is 0 "
                "for a shape that is slow only because it is small."
            )
        )
    if by_gemm and by_size:
        lead = (
            "The time of all timed calls as one size changes and the others stay. A size's "
            "alignment is the largest power of two, up to 64, that divides it."
        )
        parts += [Heading("Around each size"), Paragraph(lead), by_size]
    made = f"Made by analysis-utils {version('analysis-utils')}. {advice.provenance}"
    show(*parts, Heading("Provenance"), Paragraph(made))


def time_by_gemm(advice: Advice) -> Figure | None:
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
    return Figure("gemms", title, draw, 1.3 + 0.28 * len(shown))


def around_each_size(advice: Advice) -> Figure | None:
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
    return Figure("sizes", title, draw, 1.3 + 2.2 * height)
