"""Figures of ring waits. Each takes a tidy frame and an optional `ax`, and returns the axes."""

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from analysis_utils.report import style
from analysis_utils.ring.findings import kind_name


def by_step(waits: pd.DataFrame, spikes: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """The longest wait at each step, for each phase and buffer, with the worst spikes named."""
    ax = style.axes(ax)
    longest = waits.groupby(["phase", "buffer", "step"], observed=True).seconds.max().reset_index()
    kinds = longest.groupby(["phase", "buffer"], observed=True)
    for (_, own), colour, marker in zip(kinds, style.COLOURS, "osD^vP", strict=False):
        name = style.label(kind_name(own.iloc[0]))
        sns.scatterplot(
            x=own.step,
            y=own.seconds * 1e6,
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
    style.legend_beside(ax)
    return ax


def heat_map(grid: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Ranks by steps. Missing cells stay white."""
    ax = style.axes(ax)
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


def by_rank(seconds: pd.Series, label: str, ax: Axes | None = None) -> Axes:
    ax = style.axes(ax)
    ax.vlines(
        seconds.index,
        0,
        seconds * 1e6,
        color=style.BLUE,
        linewidth=np.clip(200 / len(seconds), 0.6, 8),
    )
    ax.set(xlabel="rank", ylabel=f"{label} (µs)")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    return ax
