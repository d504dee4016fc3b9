"""GEMM figures. Each takes `run.table` or an analysis, draws on `ax`, and returns the axes.

Of several operations, a figure shows the one named `op`, or else the one that loses most to
alignment. A table is analysed first, so pass the analysis to draw several figures.
"""

from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator

from analysis_utils import wording
from analysis_utils.errors import InputError
from analysis_utils.gemm.alignment.contrasts import sizes_of
from analysis_utils.gemm.results import GemmResults
from analysis_utils.gemm.shapes import ALIGNMENTS, CAUSES, DIMENSIONS, SIZES
from analysis_utils.report import style
from analysis_utils.runs import Run, table_of

NO_DIP = "no dip"
CAUSE_NAMES = {cause: cause.replace("_", " ") for cause in CAUSES}
_CAUSE_COLOURS = [style.ORANGE, style.BLUE, style.GREEN, style.PINK, style.RED, style.INK]
REGIME = "slow regime"
CONDITION = "run condition"
ERRATIC = ["not_reproducible", "unexplained"]
"""Inside a slow regime, these two causes go by its name."""
# Colour and marker both carry the class, so that neither has to be told apart alone.
CAUSE_LOOKS = {NO_DIP: (style.GREY, "o")} | dict(
    zip(CAUSE_NAMES.values(), zip(_CAUSE_COLOURS, "osD^XP", strict=True), strict=True)
)
CAUSE_LOOKS[REGIME] = ("#7F2704", "v")
CAUSE_LOOKS[CONDITION] = (style.SKY, "<")
_RAMP = ["#7F2704", style.RED, style.ORANGE, style.SKY, "#2B8CBE", "#08589E", "#081D58"]
ALIGNMENT_LOOKS = dict(zip(ALIGNMENTS, zip(_RAMP, "Xv^oDPs", strict=True), strict=True))
_REFERENCE_LOOK: dict[str, Any] = {"color": style.INK, "markerfacecolor": "white"}
MOST_POINTS = 5000
MOST_SWEEPS = 8
_FEW_SWEEPS = 3

Data: TypeAlias = pd.DataFrame | Run | GemmResults


def alignment_of(rows: pd.DataFrame) -> pd.Series:
    """The alignment of the sizes that vary in these rows: the worst, if several do."""
    varying = [name for name in DIMENSIONS if rows[name].nunique() > 1] or DIMENSIONS
    return rows[[f"align_{name}" for name in varying]].min(axis=1)


def cause_of(rows: pd.DataFrame) -> pd.Series:
    """What every figure, table and sentence calls each row's cause."""
    names = rows.cause.map(CAUSE_NAMES).fillna(NO_DIP)
    return names.mask(is_of_a_regime(rows), REGIME).mask(_is_of_a_condition(rows), CONDITION)


def _is_of_a_condition(rows: pd.DataFrame) -> pd.Series:
    return rows.cause.notna() & (rows.get("goes_with", "") != "")


def is_of_a_regime(rows: pd.DataFrame) -> pd.Series:
    return rows.cause.isin(ERRATIC) & rows.get("in_regime", False)


def mean_losses(rows: pd.DataFrame) -> pd.DataFrame:
    """By series, with a column for each name that `cause_of` gives."""
    lost = rows[CAUSES].copy()
    for name, is_its in ((REGIME, is_of_a_regime(rows)), (CONDITION, _is_of_a_condition(rows))):
        lost[name] = lost[ERRATIC].sum(axis=1) * is_its
        lost.loc[is_its, ERRATIC] = 0
    return lost.groupby(rows.series).mean().rename(columns=CAUSE_NAMES)


def legend_handles(looks: dict[Any, tuple[str, str]], present: Any) -> list[Line2D]:
    return [
        Line2D([], [], color=colour, marker=marker, linestyle="", label=str(name))
        for name, (colour, marker) in looks.items()
        if name in set(present)
    ]


def throughput(
    rows: Data, ax: Axes | None = None, *, op: str | None = None, legend: bool = True
) -> Axes:
    """Throughput along a sweep, coloured by alignment."""
    ax = style.axes(ax)
    shown = _one_curve(rows, ["along", "align_m"], op, ax)
    _scatter(shown, alignment_of(shown), ALIGNMENT_LOOKS, ax)
    if legend:
        handles = legend_handles(ALIGNMENT_LOOKS, alignment_of(shown))
        style.legend(ax, handles=handles, title="alignment")
    return ax


def causes(
    rows: Data, ax: Axes | None = None, *, op: str | None = None, legend: bool = True
) -> Axes:
    """The measured curve with each dip marked by cause, under what the model finds attainable."""
    ax = style.axes(ax)
    shown = _one_curve(rows, ["along", "cause"], op, ax)
    _scatter(shown, cause_of(shown), CAUSE_LOOKS, ax)
    model_lines(shown, ax)
    if legend:
        style.legend(ax, handles=cause_handles(shown))
    return ax


def model_lines(shown: pd.DataFrame, ax: Axes) -> Axes:
    on_sweeps = shown[shown.along != ""].sort_values("size", kind="stable")
    for sweep in on_sweeps.sweep.unique()[:MOST_SWEEPS] if "attainable" in shown else ():
        curve = on_sweeps[on_sweeps.sweep == sweep]
        ax.plot(curve["size"], curve.attainable, color=style.INK, linewidth=0.9, linestyle="--")
        if "modelled" in curve:
            for _, family in curve.groupby("variant"):
                ax.plot(family["size"], family.modelled, color=style.INK, linewidth=0.5, alpha=0.6)
    return ax


def cause_handles(rows: pd.DataFrame) -> list[Line2D]:
    return legend_handles(CAUSE_LOOKS, cause_of(rows)) + model_handles(rows)


def model_handles(rows: pd.DataFrame) -> list[Line2D]:
    handles = []
    if "attainable" in rows and (rows.along != "").any():
        if "modelled" in rows:
            handles.append(Line2D([], [], color=style.INK, linewidth=0.5, label="model"))
        handles.append(
            Line2D([], [], color=style.INK, linestyle="--", linewidth=0.9, label="attainable")
        )
    return handles


def _results(data: Data) -> GemmResults:
    if isinstance(data, GemmResults):
        return data
    return GemmResults(Run("gemm", table_of(data, "gemm")), {})


def _one_curve(data: Data, needs: list[str], op: str | None, ax: Axes) -> pd.DataFrame:
    """Rows with the columns that a plot needs are drawn as they are. Otherwise it picks a sweep."""
    if isinstance(data, pd.DataFrame) and set(needs) <= set(data) and op is None:
        return data
    results = _results(data)
    rows, series = results.modelled_rows, results.shapes_of(op).series.iloc[0]
    if rows.series.nunique() > 1:
        ax.set_title(style.label(series))
    of_series = rows[rows.series == series]
    of_series = main_sweeps(of_series[of_series.along == of_series.along.mode()[0]])
    return of_series[of_series.sweep == of_series.sweep.mode()[0]]


def main_sweeps(rows: pd.DataFrame) -> pd.DataFrame:
    """A few sweeps whole. Of many, one that is typical: the median by loss of the faster half."""
    sweeps = rows.groupby("sweep").agg(loss=("loss", "mean"), speed=("tflops", "median"))
    if len(sweeps) <= _FEW_SWEEPS:
        return rows
    large = sweeps.nlargest(len(sweeps) // 2, "speed").sort_values("loss", kind="stable")
    return rows[rows.sweep == large.index[len(large) // 2]]


def _scatter(
    rows: pd.DataFrame, group: pd.Series, looks: dict[Any, tuple[str, str]], ax: Axes
) -> None:
    shown = rows.assign(group=group)
    if len(shown) > MOST_POINTS:
        shown = shown.sample(MOST_POINTS, random_state=0)
    area = float(np.clip(9000 / len(shown), 7, 30))
    for name, (colour, marker) in looks.items():
        if len(points := shown[shown.group == name]):
            ax.scatter(
                points["size"], points.tflops, area, color=colour, marker=marker, linewidth=0
            )
    size_axis(rows, ax)
    ax.set_ylabel("throughput (TFLOP/s)")
    # Differences of a percent or two must not fill the panel and look like dips.
    low, high = ax.get_ylim()
    ax.set_ylim(max(min(low, 0.8 * rows.tflops.max()), 0), max(high, 1.04 * rows.tflops.max()))


def size_axis(rows: pd.DataFrame, ax: Axes) -> None:
    along = rows.along.iloc[0]
    ax.set_xlabel(size_label(rows))
    if along and _is_geometric(rows["size"]):
        log_sizes(ax)
    elif along:
        ax.xaxis.set_major_locator(
            MaxNLocator(4 if style.is_narrow(ax.figure) else 6, integer=True, steps=[1, 2, 5, 10])
        )
        style.format_axis(ax.xaxis, style.thousands)
    else:
        ax.set_xscale("log")


def _is_geometric(sizes: pd.Series) -> bool:
    """Whether a linear axis would crowd half of the sizes into its first tenth."""
    return bool(sizes.drop_duplicates().median() < 0.1 * sizes.max())


def log_sizes(ax: Axes) -> None:
    ax.set_xscale("log", base=2)
    low, high = ax.dataLim.intervalx
    ax.xaxis.set_major_locator(LogLocator(base=4 if high < 2000 * low else 8, numticks=20))
    style.format_axis(ax.xaxis, style.thousands)


def size_label(rows: pd.DataFrame) -> str:
    along = rows.along.iloc[0]
    if not along:
        return "work per call (FLOP)"
    others = []
    for name in SIZES:
        values, ratio = rows[name].unique(), (rows[name] / rows[along]).unique()
        if name == along or list(values) == [1]:
            continue
        if len(values) <= 2:
            others.append(f"{name} = {wording.listing((f'{v:,}' for v in sorted(values)), 'or')}")
        elif len(ratio) == 1:
            others.append(f"{name} = {'' if ratio[0] == 1 else f'{ratio[0]:.3g}'}{along}")
    return f"{along}  ({'; '.join(others)})" if others else along


def effects(
    table: Data, ax: Axes | None = None, *, op: str | None = None, legend: bool = True
) -> Axes:
    """What each alignment class of one size costs, with its 95% interval.

    This also takes `model.effects`, and the result of `alignment.effects`.
    """
    ax = style.axes(ax)
    table = _one_dimension(table, op, ax)
    reference, name = table.reference.iloc[0], sizes_of(table.iloc[0])
    ax.axhline(0, color=style.INK, linewidth=0.8)
    for row in table.itertuples():
        colour, marker = ALIGNMENT_LOOKS[row.alignment]
        x = ALIGNMENTS.index(row.alignment)
        error = [[row.effect - row.low], [row.high - row.effect]]
        ax.errorbar(x, row.effect, error, color=colour, marker=marker, capsize=4, markersize=5)
        text = wording.percent(row.effect, signed=True)
        below = row.effect <= 0  # away from the zero line
        anchor, offset = (row.low, -11) if below else (row.high, 4)
        ax.annotate(
            text, (x, anchor), (0, offset), textcoords="offset points", ha="center", size=8.5
        )
    ax.plot(ALIGNMENTS.index(reference), 0, marker="s", **_REFERENCE_LOOK)
    ax.set_xticks(range(len(ALIGNMENTS)), map(str, ALIGNMENTS))
    lowest, highest = min(table.low.min(), -0.1), max(table.high.max(), 0)
    margin = 0.12 * (highest - lowest)
    ax.set(xlim=(-0.5, 6.5), ylim=(lowest - margin, highest + margin))
    ax.set(xlabel=f"alignment of {name}", ylabel=f"throughput against {reference}")
    style.format_axis(ax.yaxis, style.percents)
    if legend:
        handles = [
            Line2D([], [], color=style.INK, marker="o", label="effect, 95% interval"),
            Line2D([], [], marker="s", linestyle="", label="reference", **_REFERENCE_LOOK),
        ]
        style.legend(ax, handles=handles)
    return ax


def _one_dimension(data: Data, op: str | None, ax: Axes) -> pd.DataFrame:
    """The effects of the series and dimension that lose most."""
    is_effects = isinstance(data, pd.DataFrame) and "effect" in data
    every: Any = data if is_effects else _results(data).model.effects
    table = every[every.effect.notna() & ((every.series == op) | (op is None))]
    if table.empty:
        known = wording.listing(every.series[every.effect.notna()].unique(), "or", limit=20)
        choice = f" under the name {op}. Choose {known}" if known else ""
        raise InputError(f"No alignment effect was estimated{choice}.")
    worst = table.iloc[table.effect.argmin()]
    if every.series.nunique() > 1:
        ax.set_title(style.label(worst.series))
    return table[(table.series == worst.series) & (table.dimension == worst.dimension)]


def losses(rows: Data, ax: Axes | None = None) -> Axes:
    """The mean loss of each series, split by cause."""
    ax = style.axes(ax)
    is_explained = isinstance(rows, pd.DataFrame) and {"series", "cause", *CAUSES} <= set(rows)
    explained: Any = rows if is_explained else _results(rows).rows
    means = mean_losses(explained)
    means = means.loc[means.sum(axis=1).sort_values(kind="stable").index[-12:]]
    y, starts = np.arange(len(means)), means.cumsum(axis=1) - means
    for cause in means:
        colour, name = (
            CAUSE_LOOKS[cause][0],
            cause + (" or noise" if cause == "unexplained" else ""),
        )
        if means[cause].max() > 5e-4:
            ax.barh(y, means[cause], 0.6, starts[cause], color=colour, label=name, linewidth=0.5)
    for position, total in enumerate(means.sum(axis=1)):
        ax.annotate(
            wording.percent(total),
            (total, position),
            (4, 0),
            textcoords="offset points",
            va="center",
        )
    ax.set_yticks(y, [style.label(name, 40) for name in means.index])
    ax.set(xlabel="mean share of the attainable throughput that is lost", ylim=(-0.6, len(y) - 0.4))
    ax.set_xlim(0, max(1.12 * means.sum(axis=1).max(), 0.05))
    ax.grid(False, axis="y")
    style.format_axis(ax.xaxis, style.percents)
    if ax.get_legend_handles_labels()[0]:
        style.legend(ax)
    return ax
