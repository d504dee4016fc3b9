"""The figures of a comparison. Each takes one, and may give None."""

from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas

from analysis_utils.gemm import plots
from analysis_utils.gemm.results import GemmResults
from analysis_utils.gemm.shapes import SIZES
from analysis_utils.report import style
from analysis_utils.report.style import ReportFigure
from analysis_utils.trace.tables import label

_LOOKS = {
    "within noise": (style.GREY, "o"),
    "slower": (style.RED, "v"),
    "faster": (style.BLUE, "^"),
}
_MOST_GROUPS, _MOST_POINTS = 12, 4000
_MOST_PANELS = 4
_MOST_SHAPES = 8


def changes(comparison: Any) -> ReportFigure | None:
    """Each matched row's change in speed, by group. Two traces or two hangs have no such rows."""
    if comparison.run.kind in ("trace", "collectives"):
        return None
    rows, groups = comparison.rows, comparison.groups
    title = "Each shape's change in speed, and the typical one"
    if comparison.run.kind != "gemm":  # then this is the headline
        title = comparison.conclusions[0].title
    height = 1.8 + 0.4 * min(len(groups), _MOST_GROUPS)
    return style.figure(
        "changes", title, lambda canvas: _plot_changes(rows, groups, canvas.subplots()), height
    )


def _plot_changes(rows: pd.DataFrame, groups: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Each matched row's change, by group, with the group's typical change."""
    ax, groups = style.axes(ax), groups.head(_MOST_GROUPS)
    rows = rows.sample(min(len(rows), _MOST_POINTS), random_state=0)
    y = rows.group.map({name: i for i, name in enumerate(groups.name)}) + np.random.default_rng(
        0
    ).uniform(-0.3, 0.3, len(rows))
    for verdict, (colour, marker) in _LOOKS.items():
        if (has_verdict := rows.verdict == verdict).any():
            sns.scatterplot(
                x=rows.change[has_verdict],
                y=y[has_verdict],
                color=colour,
                marker=marker,
                s=18,
                linewidth=0,
                label=verdict,
                ax=ax,
            )
    ax.plot(
        groups.change,
        range(len(groups)),
        "|",
        color=style.INK,
        markersize=22,
        markeredgewidth=2,
        label="typical",
    )
    ax.set_yticks(range(len(groups)), map(style.label, groups.name))
    ax.set(xlabel="change in speed against the baseline", ylabel="", ylim=(len(groups) - 0.5, -0.5))
    ax.axvline(0, color=style.INK, linewidth=0.5)
    style.format_axis(ax.xaxis, style.percents)
    style.legend(ax, labelspacing=1)
    return ax


def curves(comparison: Any) -> ReportFigure | None:
    """For two sweeps: both runs along a sweep of each operation that changed most."""
    if not isinstance(run := comparison.sides[1], GemmResults):
        return None
    old, new = comparison.gpus or [side.run.name for side in comparison.sides]
    names, title = [f"baseline: {old}", f"run: {new}"], comparison.conclusions[0].title
    matched = comparison.rows[["group", *SIZES, "change"]].rename(columns={"group": "series"})
    shapes = run.model.internals.shapes.merge(matched)
    most_changed = comparison.groups.sort_values(
        "change", key=lambda c: -c.abs().round(6), kind="stable"
    )
    frames = [shapes[shapes.series == name] for name in most_changed.name.head(_MOST_PANELS)]
    frames = [
        curve[curve.sweep == curve.sweep.mode()[0]].head(plots.MOST_POINTS) for curve in frames
    ]

    def draw(canvas: Canvas) -> None:
        for frame, ax in zip(frames, style.panels(canvas, len(frames), 2), strict=True):
            _overlay(frame, names, ax)
            ax.set_title(style.label(frame.series.iloc[0]) if len(comparison.groups) > 1 else "")
        style.legend_below(
            canvas, handles=ax.get_lines(), ncols=1 if style.is_narrow(canvas) else 2
        )

    return style.figure("curves", title, draw, 3.5 if len(frames) < 3 else 5.2)


def _overlay(shapes: pd.DataFrame, names: list[str], ax: Axes) -> None:
    speeds = [shapes.tflops / (1 + shapes.change), shapes.tflops]
    looks = [(style.ORANGE, "s"), (style.BLUE, "o")]
    for speed, name, (colour, marker) in zip(speeds, names, looks, strict=True):
        size = 2.5 if len(shapes) > 60 else 5
        ax.plot(
            shapes["size"],
            speed,
            marker,
            color=colour,
            markersize=size,
            markeredgewidth=0,
            label=style.label(name),
        )
    plots.size_axis(shapes, ax)
    ax.set(ylabel="throughput (TFLOP/s)", ylim=(0, None))


def before_and_after(comparison: Any) -> ReportFigure:
    """For two traces: the shapes whose time changed most."""
    rows, title = comparison.rows.head(_MOST_SHAPES), comparison.conclusions[0].title
    unit, factor = ("ms", 1e3) if rows.seconds_before.max() > 2e-3 else ("µs", 1e6)

    def draw(canvas: Canvas) -> None:
        ax, places = canvas.subplots(), np.arange(len(rows))
        ax.barh(places - 0.19, rows.seconds_before * factor, 0.38, color=style.GREY, label="before")
        ax.barh(places + 0.19, rows.seconds * factor, 0.38, color=style.BLUE, label="after")
        ax.set_yticks(places, list(map(label, rows.itertuples())))
        ax.set(xlabel=f"GPU time ({unit})", ylim=(len(rows) - 0.4, -0.6))
        ax.grid(False, axis="y")
        style.legend(ax)

    return style.figure("changes", title, draw, 1.2 + 0.36 * len(rows))
