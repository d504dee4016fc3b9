"""Figures of ring waits. Each takes `run.table` or an analysis, draws on `ax`, and returns it."""

from typing import TypeAlias

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from analysis_utils.errors import InputError
from analysis_utils.report import style
from analysis_utils.ring import delays
from analysis_utils.ring.results import RingResults, kind_name
from analysis_utils.runs import Run, table_of
from analysis_utils.wording import listing

Data: TypeAlias = pd.DataFrame | Run | RingResults


def by_step(waits: Data, spikes: pd.DataFrame | None = None, ax: Axes | None = None) -> Axes:
    """The longest wait at each step, for each phase and buffer, with the worst spikes named."""
    if spikes is None:
        spikes = _results(waits).spikes
    waits, ax = table_of(waits, "ring"), style.axes(ax)
    longest = waits.groupby(["phase", "buffer", "step"], observed=True).seconds.max().reset_index()
    kinds = longest.groupby(["phase", "buffer"], observed=True)
    for (_, of_kind), colour, marker in zip(kinds, style.COLOURS, "osD^vP", strict=False):
        name = style.label(kind_name(of_kind.iloc[0]))
        sns.scatterplot(
            x=of_kind.step,
            y=of_kind.seconds * 1e6,
            color=colour,
            marker=marker,
            s=18,
            linewidth=0,
            label=name,
            ax=ax,
        )
    for spike in spikes.head(4).itertuples() if len(spikes) <= 8 else ():
        ax.annotate(
            f"step {spike.step}",
            (spike.step, spike.seconds * 1e6),
            (-6, 0),
            textcoords="offset points",
            ha="right",
            va="center",
        )
    several = waits["rank"].nunique() > 1
    ax.set(
        xlabel="step",
        ylabel="longest wait of any rank (µs)" if several else "wait (µs)",
        ylim=(0, None),
    )
    style.legend(ax)
    return ax


def heat_map(grid: Data, ax: Axes | None = None, *, phase: str | None = None) -> Axes:
    """Ranks by steps, in the first phase or the one named. Missing cells stay white.

    This also takes one of `analysis.grids`. Its colour bar is its legend.
    """
    ax = style.axes(ax)
    if not isinstance(grid, pd.DataFrame) or "seconds" in grid:
        grid = _grid(grid, phase)
    first, last = grid.columns.min(), grid.columns.max()
    whole = grid.reindex(index=range(grid.index.max() + 1), columns=range(first, last + 1)) * 1e6
    image = ax.imshow(
        whole,
        cmap=sns.color_palette("rocket_r", as_cmap=True),
        aspect="auto",
        vmin=0,
        vmax=np.nanquantile(whole, 0.999) or 1,
        extent=(first - 0.5, last + 0.5, len(whole) - 0.5, -0.5),
    )
    ax.figure.colorbar(image, ax=ax, label="wait (µs)", pad=0.02)
    ax.set(xlabel="step", ylabel="rank")
    ax.grid(False)
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True))
    return ax


def by_rank(
    seconds: pd.Series | Data,
    label: str = "mean wait",
    ax: Axes | None = None,
    *,
    phase: str | None = None,
    legend: bool = True,
) -> Axes:
    """Each rank's mean wait in one phase, or any Series of seconds by rank under its `label`."""
    ax = style.axes(ax)
    if not isinstance(seconds, pd.Series):
        seconds = _grid(seconds, phase).mean(axis=1)
    ax.vlines(
        seconds.index,
        0,
        seconds * 1e6,
        color=style.BLUE,
        linewidth=np.clip(200 / len(seconds), 0.6, 8),
        label=style.label(label),
    )
    ax.set(xlabel="rank", ylabel=f"{label} (µs)")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    if legend:
        style.legend(ax)
    return ax


def _results(data: Data) -> RingResults:
    if isinstance(data, RingResults):
        return data
    return RingResults(Run("ring", table_of(data, "ring")), {})


def _grid(data: Data, phase: str | None) -> pd.DataFrame:
    table = table_of(data, "ring")
    phases = sorted(table.phase.unique())
    if phase not in (None, *phases):
        raise InputError(f"There is no phase {phase}. Choose {listing(phases, 'or')}.")
    return delays.grid(table[table.phase == (phase or phases[0])])
