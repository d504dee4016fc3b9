"""Figures of request times. Each takes a tidy frame and an optional `ax`, and returns the axes."""

from itertools import cycle

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes

from analysis_utils.latency.statistics import block_medians
from analysis_utils.report import style

MOST_GROUPS = 12
_MOST_POINTS = 300


def medians(timed: pd.DataFrame, groups: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """A sample of each group's requests, with its median and 95% interval."""
    ax, shown = style.axes(ax), groups.head(MOST_GROUPS)
    rng = np.random.default_rng(0)
    for y, group in enumerate(shown.itertuples()):
        seconds = rng.permutation(timed.seconds[timed.group == group.name].to_numpy())[
            :_MOST_POINTS
        ]
        scatter = y + rng.uniform(-0.2, 0.2, len(seconds))
        sns.scatterplot(
            x=seconds, y=scatter, color=style.SKY, s=16, linewidth=0, label="a request", ax=ax
        )
        margins = [[group.median_seconds - group.low], [group.high - group.median_seconds]]
        ax.errorbar(
            group.median_seconds,
            y,
            xerr=margins,
            fmt="D",
            color=style.INK,
            markersize=5,
            capsize=4,
            label="median, 95% interval",
        )
    ax.set_yticks(range(len(shown)), map(style.label, shown.name))
    ax.set(xlabel="time per request (s)", ylim=(len(shown) - 0.5, -0.5))
    if ax.dataLim.x1 > 10 * ax.dataLim.x0:
        ax.set_xscale("log")
        style.format_axis(ax.xaxis, style.thousands)
    handles = {name: handle for handle, name in zip(*ax.get_legend_handles_labels(), strict=True)}
    style.legend_beside(ax, handles.values(), handles)
    return ax


def phases(table: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """The median of each phase, stacked, from a frame of groups by phases."""
    ax, shown = style.axes(ax), table.head(MOST_GROUPS)
    starts = shown.cumsum(axis=1) - shown
    for name, colour in zip(shown, cycle(style.COLOURS)):
        ax.barh(
            range(len(shown)),
            shown[name],
            0.6,
            starts[name],
            color=colour,
            linewidth=0,
            label=style.label(name),
        )
    ax.set_yticks(range(len(shown)), map(style.label, shown.index))
    ax.set(xlabel="median time (s)", ylim=(len(shown) - 0.5, -0.5))
    ax.grid(False, axis="y")
    style.legend_beside(ax)
    return ax


def over_time(timed: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Each group's time along the run: single requests, or medians of stretches of many."""
    ax = style.axes(ax)
    groups = timed.groupby("group", observed=True).seconds
    for (name, seconds), colour, marker in zip(groups, style.COLOURS, "osD^vP", strict=False):
        blocks = block_medians(seconds.to_numpy())
        sns.lineplot(
            blocks,
            x="position",
            y="seconds",
            color=colour,
            marker=marker,
            label=style.label(name),
            ax=ax,
        )
    ax.set(xlabel="position in the run", ylabel="time per request (s)", xlim=(0, 1))
    style.format_axis(ax.xaxis, style.percents)
    style.legend_beside(ax)
    return ax
