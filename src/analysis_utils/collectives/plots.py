"""Figures of a hung job. Each takes a tidy frame and an optional `ax`, and returns the axes."""

import math

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.patches import Patch

from analysis_utils.report import style

STATES = {
    "finished": "#C9DCEA",
    "pending": style.SKY,
    "differs": style.ORANGE,
    "never called": style.RED,
    "no dump": "#9AA1AA",
    "not in the dump": "#F2F3F5",
}
ROLES = {
    "suspect": style.RED,
    "waiting": style.SKY,
    "nothing pending": "#DADDE1",
    "no dump": "#9AA1AA",
}


def call_map(cells: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Bands of like ranks against calls. Columns: band, seq, state and text."""
    ax = style.axes(ax)
    grid = cells.pivot(index="band", columns="seq").loc[cells.band.unique()]
    _heatmap(
        grid.state,
        STATES,
        grid.text.map(lambda text: "\n".join(style.label(line, 16) for line in text.split("\n"))),
        ax,
    )
    ax.set_yticklabels([style.label(band, 40) for band in grid.index], rotation=0)
    ax.set(xlabel="call (sequence number in the group)", ylabel="")
    return ax


def rank_map(roles: pd.Series, ax: Axes | None = None) -> Axes:
    """A cell for every rank, in rows of a power of two, so that a bad host shows as a block."""
    ax = style.axes(ax)
    width = min(
        len(roles), 16 if len(roles) <= 128 else 2 ** math.ceil(math.log2(len(roles)) / 2 + 0.5)
    )
    ranks = np.arange(math.ceil(len(roles) / width) * width).reshape(-1, width)
    grid = pd.DataFrame(roles.reindex(ranks.ravel()).to_numpy().reshape(ranks.shape), ranks[:, 0])
    _heatmap(grid, ROLES, pd.DataFrame(ranks.astype(str)) if len(roles) <= 128 else None, ax)
    if len(roles) <= 128:
        ax.set(xticks=[], yticks=[])
    else:
        ax.set(xlabel="rank within the row", ylabel="first rank of the row")
    return ax


def _heatmap(
    grid: pd.DataFrame, colours: dict[str, str], text: pd.DataFrame | None, ax: Axes
) -> None:
    codes = grid.map({name: i for i, name in enumerate(colours)}.get).astype(float)
    sns.heatmap(
        codes,
        cmap=ListedColormap(list(colours.values())),
        vmin=-0.5,
        vmax=len(colours) - 0.5,
        annot=None if text is None else text.to_numpy(),
        fmt="",
        annot_kws={"size": 8.5, "color": style.INK},
        cbar=False,
        linewidths=0.5 if text is None else 1.5,
        ax=ax,
    )
    ax.grid(False)
    present = set(grid.to_numpy().ravel())
    handles = [
        Patch(color=colour, label=name) for name, colour in colours.items() if name in present
    ]
    ax.legend(handles=handles, loc="lower left", bbox_to_anchor=(0, 1), ncols=6, frameon=False)
