"""The figures and tables of a comparison of two runs."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas

from analysis_utils.comparing.runs import Differences
from analysis_utils.gemm import plots
from analysis_utils.gemm.results import GemmResults
from analysis_utils.gemm.shapes import SIZES
from analysis_utils.report import style
from analysis_utils.report.blocks import Figure, Heading, Paragraph, Part, Story, Table
from analysis_utils.runs import Results
from analysis_utils.wording import duration, percent, percent_interval

_LOOKS = {
    "within noise": (style.GREY, "o"),
    "slower": (style.RED, "v"),
    "faster": (style.BLUE, "^"),
}
_MOST_GROUPS, _MOST_POINTS = 12, 4000
_MOST_PANELS = 4


def changes(rows: pd.DataFrame, groups: pd.DataFrame, ax: Axes | None = None) -> Axes:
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


def tell(comparison: Differences, sides: Sequence[Results], title: str) -> Story:
    groups = comparison.groups
    first = Figure(
        "changes",
        title,
        lambda canvas: changes(comparison.rows, groups, canvas.subplots()),
        1.8 + 0.4 * min(len(groups), _MOST_GROUPS),
    )
    with_intervals = [
        percent(g.change, signed=True)
        if np.isnan(g.low)
        else percent_interval(g.change, g.low, g.high, signed=True)
        for g in groups.itertuples()
    ]
    parts: list[Part] = [
        Paragraph(
            "The intervals hold together with 95% confidence. --check fails for a group if its "
            "typical change passes the threshold, or if far more of its rows got slower than "
            "faster."
        ),
        Table(
            _readable(groups.drop(columns=["low", "high", "regressed"])).assign(
                change=with_intervals, check=np.where(groups.regressed, "fails", "passes")
            )
        ),
    ]
    if comparison.gpus:
        parts = [Table(_readable(groups[["name", "rows", "change"]]).assign(change=with_intervals))]
    if isinstance(run := sides[1], GemmResults):
        parts.insert(0, replace(first, title="Each shape's change in speed, and the typical one"))
        old, new = comparison.gpus or [side.run.name for side in sides]
        first = _curves(comparison, run, [f"baseline: {old}", f"run: {new}"], title)
    keys = comparison.keys
    tables = {
        "Slower beyond noise": _readable(comparison.changed("slower")),
        "Faster beyond noise": _readable(comparison.changed("faster")),
        "Dips that came": comparison.came[keys].assign(cause=comparison.came.problem),
        "Dips that went": comparison.went[keys].assign(cause=comparison.went.problem_before),
        "Rows without a partner": comparison.unmatched.rename(columns={"only_in": "only in"}),
    }
    for name, table in tables.items():
        parts += [Heading(name, 3), Table(table, most_rows=8)] if len(table) else []
    return Story(first, parts)


def _readable(table: pd.DataFrame) -> pd.DataFrame:
    times = {
        name: table[name].map(duration) for name in ("seconds_before", "seconds") if name in table
    }
    sizes = {name: table[name].map("{:,}".format) for name in SIZES if name in table}
    readable = table.assign(
        **times, **sizes, change=table.change.map(lambda change: percent(change, signed=True))
    )
    return readable.rename(columns={"seconds_before": "before", "seconds": "after"})


def _curves(comparison: Differences, run: GemmResults, names: list[str], title: str) -> Figure:
    """For the operations that changed most, the sweep with most shapes in both runs."""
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

    return Figure("curves", title, draw, 3.5 if len(frames) < 3 else 5.2)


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
