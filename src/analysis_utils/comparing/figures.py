"""The figures of a comparison. Each takes one, and may give None."""

from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from analysis_utils.comparing import step_times
from analysis_utils.comparing.steps import StepComparison
from analysis_utils.gemm import plots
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
    """Each matched row's change in speed, by group. Steps and hangs have no such rows."""
    if isinstance(comparison, StepComparison) or comparison.run.kind == "collectives":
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
    if comparison.run.kind != "gemm":
        return None
    run = comparison.sides[1]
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


def step_and_parts(comparison: Any) -> ReportFigure | None:
    """For timers and traces: the step's time before and after, and that of its parts."""
    if not isinstance(comparison, StepComparison) or not comparison.is_timed:
        return None
    speed, parts = comparison.speed, comparison.parts
    names = ["the whole step" if comparison.has_steps else "in all", *parts.name]
    before, after = [speed["before"], *parts.seconds_before], [speed["after"], *parts.seconds]
    return _bars("step", comparison.conclusions[0].title, names, before, after, "time")


def before_and_after(comparison: Any) -> ReportFigure | None:
    """For two traces: the shapes whose time changed most."""
    if comparison.run.kind != "trace" or comparison.rows.empty:
        return None
    rows, title = comparison.rows.head(_MOST_SHAPES), "The matmuls whose time changed most"
    names = list(map(label, rows.itertuples()))
    return _bars("changes", title, names, rows.seconds_before, rows.seconds, "GPU time")


def _bars(
    name: str, title: str, labels: list[str], before: ArrayLike, after: ArrayLike, axis: str
) -> ReportFigure:
    seconds = np.array([before, after])
    unit, factor = _unit(seconds.max())

    def draw(canvas: Canvas) -> None:
        ax, places = canvas.subplots(), np.arange(len(labels))
        ax.barh(places - 0.19, seconds[0] * factor, 0.38, color=style.GREY, label="before")
        ax.barh(places + 0.19, seconds[1] * factor, 0.38, color=style.BLUE, label="after")
        ax.set_yticks(places, labels)
        ax.set(xlabel=f"{axis} ({unit})", ylim=(len(labels) - 0.4, -0.6))
        ax.grid(False, axis="y")
        style.legend(ax)

    return style.figure(name, title, draw, 1.2 + 0.36 * len(labels))


def each_step(comparison: Any) -> ReportFigure | None:
    """For timers and traces: the time of every step that counts."""
    if not (isinstance(comparison, StepComparison) and comparison.is_timed):
        return None
    sides = [steps.seconds[step_times.counted(steps)] for steps in comparison.steps]
    if max(map(len, sides)) < 2:
        return None
    unit, factor = _unit(max(seconds.max() for seconds in sides))
    looks = [("before", style.ORANGE, "s"), ("after", style.BLUE, "o")]

    def draw(canvas: Canvas) -> None:
        ax = canvas.subplots()
        for seconds, (name, colour, marker) in zip(sides, looks, strict=True):
            places = 1 + np.arange(len(seconds))
            ax.plot(places, seconds * factor, marker, color=colour, markersize=4, label=name)
        ax.set(xlabel="steps, in their order", ylabel=f"wall-clock time ({unit})")
        ax.set_ylim(0, 1.1 * factor * max(seconds.max() for seconds in sides))
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
        style.legend(ax)

    return style.figure("each step", "The time of each step that was compared", draw, 2.8)


def _unit(longest: float) -> tuple[str, float]:
    if longest > 2:
        return "s", 1.0
    return ("ms", 1e3) if longest > 2e-3 else ("µs", 1e6)
