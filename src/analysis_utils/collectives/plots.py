"""Figures of a hung job. Each takes `run.table` or an analysis, draws on `ax`, and returns it.

A bare table lacks the groups' members and the list of dumps, so its figures name no suspect.
"""

import math
from collections import defaultdict
from typing import TypeAlias

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.patches import Patch

from analysis_utils.collectives.diagnosis import Cause
from analysis_utils.collectives.job import Job
from analysis_utils.collectives.results import HangResults, op_name, who
from analysis_utils.errors import InputError
from analysis_utils.report import style
from analysis_utils.runs import Run, table_of

Data: TypeAlias = pd.DataFrame | Run | HangResults

_CHARACTERS_ACROSS = 100
_UNLISTED = "not in the table"
STATES = {
    "finished": "#C9DCEA",
    "pending": style.SKY,
    "differs": style.ORANGE,
    "never called": style.RED,
    "no dump": "#9AA1AA",
    _UNLISTED: "#9AA1AA",
    "not in the log": "#9AA1AA",
    "not in the dump": "#F2F3F5",
    "unknown": "#F2F3F5",
}
ROLES = {
    "suspect": style.RED,
    "waiting": style.SKY,
    "nothing pending": "#DADDE1",
    "in no call": "#DADDE1",
    "not in the log": "#9AA1AA",
    "no dump": "#9AA1AA",
    _UNLISTED: "#9AA1AA",
}

CALLS_BEFORE, _CALLS_AFTER = 4, 1
_MOST_BANDS = 10


def call_map(data: Data, ax: Axes | None = None) -> Axes:
    """Bands of like ranks against the calls around the fault."""
    results = _results(data)
    if not results.causes or results.causes[0].entry.is_p2p:
        raise InputError("No collective is at fault here, so there are no calls to show.")
    cells = call_cells(results.job, results.causes[0])
    if isinstance(data, pd.DataFrame):
        cells["state"] = cells.state.replace("no dump", _UNLISTED)
    ax = style.axes(ax)
    across = _CHARACTERS_ACROSS
    if style.is_narrow(ax.figure):
        fault = results.causes[0].call.seq
        cells, across = cells[cells.seq.between(fault - 1, fault)], across // 3
    room = across // cells.seq.nunique()
    grid = cells.pivot(index="band", columns="seq").loc[cells.band.unique()]
    _heatmap(
        grid.state,
        STATES,
        grid.text.map(lambda text: "\n".join(style.label(line, room) for line in text.split("\n"))),
        ax,
    )
    ax.set_yticklabels([style.label(band, 40) for band in grid.index], rotation=0)
    ax.set(xlabel="call (sequence number in the group)", ylabel="")
    return ax


def rank_map(data: Data, ax: Axes | None = None) -> Axes:
    """A cell for every rank, in rows of a power of two, so that a bad host shows as a block."""
    results = _results(data)
    if not results.job.has_ranks:
        raise InputError("This table names no ranks. call_map shows its rows.")
    if isinstance(data, pd.DataFrame):
        roles = rank_roles(results.job, suspects=[]).replace("no dump", _UNLISTED)
    else:
        roles = rank_roles(results.job, results.suspect_ranks)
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


def _results(data: Data) -> HangResults:
    table = table_of(data, "collectives")
    if isinstance(data, pd.DataFrame):
        ranks = table["rank"].dropna().unique().tolist()
        data = Run("collectives", table, context={"dumps": ranks} if ranks else {"pasted": True})
    return data if isinstance(data, HangResults) else HangResults(data, {})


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
    if style.is_narrow(ax.figure):
        style.legend(ax, handles=handles)
    else:
        ax.legend(handles=handles, loc="lower left", bbox_to_anchor=(0, 1), ncols=6, frameon=False)


def _as_read(job: Job, state: str) -> str:
    in_a_log = {
        "no dump": "not in the log",
        "not in the dump": "unknown",
        "nothing pending": "in no call",
    }
    return in_a_log.get(state, state) if job.log else state


def rank_roles(job: Job, suspects: list[int]) -> pd.Series:
    """For each rank: suspect, waiting, nothing pending or no dump."""
    found = pd.Series(_as_read(job, "nothing pending"), range(job.world_size))
    found.loc[list(job.heads)] = "waiting"
    found.loc[job.without_dump] = _as_read(job, "no dump")
    found.loc[suspects] = "suspect"
    return found


def call_cells(job: Job, cause: Cause) -> pd.DataFrame:
    """The calls around a fault: `band`, `seq`, `state` and `text`.

    Ranks with the same history share a band, which keeps a thousand of them readable.
    """
    call, rows = cause.call, job.in_group(cause.call.group)
    rows = rows[rows.seq.between(call.seq - CALLS_BEFORE, call.seq + _CALLS_AFTER)]
    entries = {(entry.rank, entry.seq): entry for entry in rows.itertuples()}
    standings = job.standings(call)
    # In an even split no side is the odd one, but the sides must still look different.
    odd = (
        {rank for side in cause.sides[1:] for rank in side.ranks}
        if "mismatch" in cause.fault
        else set()
    )
    seqs = range(rows.seq.min(), rows.seq.max() + 1)

    def cell(rank: int, seq: int) -> tuple[str, str]:
        standing, later = standings[rank]
        if (entry := entries.get((rank, seq))) is None:
            if standing == "moved on" and seq < (later.seq if later else call.seq + 1):
                return "finished", "got past it" if seq == call.seq else ""
            is_known = standing == "no dump" or (standing == "never called" and seq == call.seq)
            return _as_read(job, standing if is_known else "not in the dump"), ""
        detail = entry.dtypes if cause.fault == "dtype_mismatch" else entry.sizes
        state = "pending" if entry.pending else "finished"
        if rank in odd and seq == call.seq:
            state = "differs"
        return state, op_name(entry) + ("" if "all_to_all" in entry.op else f"\n{detail}")

    bands = defaultdict(list)
    for rank in standings:
        bands[tuple(cell(rank, seq) for seq in seqs)].append(rank)
    suspects = set(cause.suspects)
    by_interest = sorted(
        bands.items(), key=lambda band: (suspects.isdisjoint(band[1]), -len(band[1]))
    )
    cells = [
        # Zero-width spaces keep two bands of equally many rows apart.
        (who(job, ranks, limit=2) + "\N{ZERO WIDTH SPACE}" * i, seq, *content)
        for i, (history, ranks) in enumerate(
            sorted(by_interest[:_MOST_BANDS], key=lambda band: -len(band[1]))
        )
        for seq, content in zip(seqs, history, strict=True)
    ]
    return pd.DataFrame(cells, columns=["band", "seq", "state", "text"])
