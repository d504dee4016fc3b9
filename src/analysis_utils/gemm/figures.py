"""The figures of a sweep's report: which rows each shows, and the point that its title makes.

Each takes an analysis, and gives a matplotlib Figure, or None if there is nothing to show.
"""

from collections.abc import Callable
from typing import Any

import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas

from analysis_utils.gemm import plots
from analysis_utils.gemm.model.fitting import Device, Fit
from analysis_utils.gemm.report import (
    alignment,
    findings,
    gaps,
    hardware,
    slowdowns,
    tiles,
    two_estimates,
)
from analysis_utils.gemm.report.phrases import rival_names, rivals_among, within
from analysis_utils.gemm.results import GemmResults, of_a_sweep
from analysis_utils.report import style
from analysis_utils.report.style import ReportFigure
from analysis_utils.wording import count, listing, percent, shorten

MOST_PANELS = 8
_MOST_STEP_PANELS = 3
_STEP_LOOKS = {"past a multiple of 64": (style.BLUE, "s"), "elsewhere": (style.ORANGE, "o")}


def panels(rows: pd.DataFrame) -> list[pd.DataFrame]:
    """A sweep for each panel, costliest first; all rows in one panel if nothing is swept.

    Two sweeps on one axis would draw a cliff where one ends and the other begins.
    """
    if (rows.along == "").all() and rows.groupby("series")["size"].nunique().max() < 12:
        return [rows]
    shown = [plots.main_sweeps(part) for _, part in rows.groupby(["series", "along"])]
    groups = [part for _, part in pd.concat(shown).groupby("sweep")]
    return sorted(groups, key=lambda part: (part.along.iloc[0] == "", -round(part.loss.mean(), 9)))


def _grid(
    name: str,
    title: str,
    frames: list[pd.DataFrame],
    plot: Callable[..., Axes],
    legend: dict[str, Any] | None = None,
) -> ReportFigure:
    frames = frames[:MOST_PANELS]
    height = (len(frames) + 1) // 2

    def draw(canvas: Canvas) -> None:
        for frame, ax in zip(frames, style.panels(canvas, len(frames), 2), strict=True):
            plot(frame, ax, legend=False)
            if len(frames) > 1:
                ax.set_title(style.label(frame.series.iloc[0]))
        if legend and len(frames) == 1:
            style.legend(ax, **legend)
        elif legend:
            columns = len(legend["handles"])
            style.legend_below(
                canvas, ncols=columns if columns < 8 and "title" in legend else 4, **legend
            )

    return style.figure(name, title, draw, 3.4 if len(frames) == 1 else 1.1 + 2.35 * height)


def by_alignment(title: str, frames: list[pd.DataFrame]) -> ReportFigure:
    present = pd.concat(map(plots.alignment_of, frames[:MOST_PANELS]))
    handles = plots.legend_handles(plots.ALIGNMENT_LOOKS, present)
    return _grid(
        "alignment", title, frames, plots.throughput, {"handles": handles, "title": "alignment"}
    )


def by_alignment_with_model(title: str, frame: pd.DataFrame) -> ReportFigure:
    def plot(rows: pd.DataFrame, ax: Axes, legend: bool) -> Axes:
        return plots.model_lines(rows, plots.throughput(rows, ax, legend=legend))

    handles = plots.legend_handles(plots.ALIGNMENT_LOOKS, plots.alignment_of(frame))
    legend = {"handles": handles + plots.model_handles(frame), "title": "alignment"}
    return _grid("alignment", title, [frame], plot, legend)


def by_cause(title: str, frames: list[pd.DataFrame]) -> ReportFigure:
    handles = plots.cause_handles(pd.concat(frames[:MOST_PANELS]))
    return _grid("causes", title, frames, plots.causes, {"handles": handles})


def _leading(analysis: GemmResults) -> tuple[str, str | None]:
    """The name of the figure for the first finding, and the costliest cause of a dip."""
    fit, rows = analysis.model.internals, analysis.rows
    order = [*findings.by_cost(fit, rows), *findings.UNKNOWN]
    cause = next((cause for cause in order if (rows.cause == cause).any()), None)
    if alignment.costly(fit) and cause in ("alignment", None):
        return "alignment", cause
    if tiles.costly_steps(fit) and cause in ("tile", "unexplained", None):
        return "tile steps", cause
    return "causes", cause


def headline(analysis: GemmResults) -> ReportFigure:
    """The figure for the first finding."""
    fit, rows = analysis.model.internals, analysis.modelled_rows.drop(columns="modelled")
    frames, (name, cause) = panels(rows), _leading(analysis)
    if name == "alignment":
        worst = alignment.worst_of(alignment.costly(fit)[0])
        of_series = [frame for frame in frames if (frame.series == worst.series).any()]
        frame = max(of_series, key=lambda f: (f.along.iloc[0] in [*worst.dimensions], len(f)))
        title = alignment.headline_title(fit, worst)
        return by_alignment(
            title + two_estimates.qualifier(analysis.model.conditions, worst), [frame]
        )
    if name == "tile steps":
        return _tile_steps(fit)
    if cause is None:
        return by_cause(_without_a_dip(analysis) + within(fit, frames[0].series), frames[:1])
    worst = rows[cause][rows.cause == cause].groupby(rows.sweep).sum().idxmax()
    frame = frames[0] if len(frames[0]) == len(rows) else rows[rows.sweep == worst]
    lost = percent(frame.loss[frame.cause == cause].max())
    title = findings.ALL[cause].dips_title.format(lost=lost)
    if plots.is_of_a_regime(frame)[frame.cause == cause].mean() > 0.5:
        title = f"A slow regime holds dips of up to {percent(frame.loss[frame.in_regime].max())}"
    if len(told := frame[frame.goes_with != ""]) > (frame.cause == cause).sum() / 2:
        name = shorten(told.goes_with.mode()[0])
        title = f"Dips of up to {percent(told.loss.max())} go with {name}"
    return by_cause(title + within(fit, frame.series), [frame])


def _without_a_dip(analysis: GemmResults) -> str:
    """A title that claims no more than the findings do."""
    is_swept = (analysis.rows.along != "").any()
    if is_swept and gaps.are_small(analysis):
        return "No dip stands out"
    return "These timings cannot rule out a dip"


@of_a_sweep
def curves(analysis: GemmResults) -> ReportFigure | None:
    """Each sweep, coloured by alignment; unless the headline has shown the only one."""
    fit, rows = analysis.model.internals, analysis.modelled_rows
    is_shown = len(panels(rows)) == 1 and _leading(analysis)[0] == "alignment"
    if is_shown or fit.alignment.effects.empty:
        return None
    title = alignment.curves_title(fit, has_tile_steps=bool(tiles.costly_steps(fit)))
    return by_alignment(title, panels(rows))


def can_show_dips(analysis: GemmResults) -> bool:
    return analysis.model.internals.noise.sigma is not None or len(analysis.dips) > 0


@of_a_sweep
def causes(analysis: GemmResults) -> ReportFigure | None:
    """Each sweep under what is attainable, with each dip marked by its cause."""
    if not can_show_dips(analysis):
        return None
    rows = analysis.modelled_rows
    tally = plots.cause_of(rows[rows.cause.notna()]).value_counts()
    each = listing((f"{n:,} {cause}" for cause, n in tally.items()), limit=7)
    title = f"{count(tally.sum(), 'dip')}: {each}" if len(tally) else _without_a_dip(analysis)
    if len(tally) == 1:
        title = f"Every dip is of one kind: {tally.index[0]}"
        if tally.index[0] == plots.CAUSE_NAMES["kernel_switch"]:
            title = listing([title, *rival_names(rivals_among(rows))], "or")
    return by_cause(title, panels(rows))


@of_a_sweep
def effects(analysis: GemmResults) -> ReportFigure | None:
    """What each alignment class costs, with its 95% interval."""
    fit = analysis.model.internals
    if fit.alignment.effects.empty:
        return None
    frames = sorted(
        (classes for _, classes in fit.alignment.effects.groupby(["series", "dimension"])),
        key=lambda classes: classes.effect.min(),
    )
    return _grid("effects", alignment.effects_title(fit), frames, plots.effects)


def residuals(fit: Any) -> ReportFigure | None:
    """What a statsmodels result of the alignment regression leaves over, by size and class."""
    if fit is None or fit.df_resid <= 0:
        return None
    rows = fit.model.data.frame.loc[fit.model.data.row_labels].assign(residual=fit.resid)
    typical = fit.resid.abs().median()
    title = f"The median shape lies {typical:.2g} from the fit, in {fit.model.endog_names}"
    if fit.model.endog_names == "log_tflops":
        title = f"The regression misses the median shape by {percent(typical)}"
    return style.figure(
        "residuals", title, lambda canvas: _plot_left_over(rows, canvas.subplots()), 3
    )


@of_a_sweep
def tile_steps(analysis: GemmResults) -> ReportFigure | None:
    """In a grid, the cost of the size just past each aligned one; unless that is the headline."""
    fit = analysis.model.internals
    is_shown = _leading(analysis)[0] == "tile steps"
    return _tile_steps(fit) if tiles.costly_steps(fit) and not is_shown else None


def _tile_steps(fit: Fit) -> ReportFigure:
    costly = tiles.costly_steps(fit)[:_MOST_STEP_PANELS]

    def draw(canvas: Canvas) -> None:
        axes = style.panels(canvas, len(costly))
        for steps, ax in zip(costly, axes, strict=True):
            _plot_boundary_steps(steps, ax)
            ax.set_title(style.label(steps.series.iloc[0], 36) if len(costly) > 1 else "")
        axes[0].set_ylabel("extra time for the next size")
        handles = plots.legend_handles(_STEP_LOOKS, _STEP_LOOKS)
        style.legend_below(canvas, handles=handles, ncols=2)

    return style.figure("tile steps", tiles.steps_title(costly[0]), draw, 3.2)


@of_a_sweep
def regimes(analysis: GemmResults) -> ReportFigure | None:
    """The fast and the slow shapes, along the size that brings on a slow regime."""
    rows, shown = analysis.rows, analysis.regimes.head(slowdowns.MOST_REGIMES)
    if shown.empty:
        return None

    def draw(canvas: Canvas) -> None:
        axes = style.panels(canvas, len(shown), sharey=True)
        for regime, ax in zip(shown.itertuples(), axes, strict=True):
            _plot_regime(rows[rows.series == regime.series], regime, ax)
            ax.set_title(style.label(regime.series, 36) if rows.series.nunique() > 1 else "")
        axes[0].set_ylabel("throughput (TFLOP/s)")
        handles = axes[0].get_legend_handles_labels()[0]
        style.legend_below(canvas, handles=handles, ncols=3)

    return style.figure("regimes", slowdowns.regime_title(shown), draw, 3.6)


@of_a_sweep
def losses(analysis: GemmResults) -> ReportFigure | None:
    """The mean loss of each operation, split by cause."""
    if analysis.dips.empty:
        return None
    fit, rows = analysis.model.internals, analysis.modelled_rows
    means = plots.mean_losses(rows)
    series = means.sum(axis=1).idxmax()
    title = (
        f"The {'largest ' if len(means) > 1 else ''}mean loss is {percent(means.loc[series].sum())}"
        f"{within(fit, series)}. Its main part: {means.loc[series].idxmax()}"
    )
    height = 1.7 + 0.32 * min(rows.series.nunique(), 12)
    return style.figure(
        "losses", title, lambda canvas: plots.losses(rows, canvas.subplots()), height
    )


@of_a_sweep
def hardware_scores(analysis: GemmResults) -> ReportFigure | None:
    """The evidence for each SM count and tile, with a row of panels for each device."""
    every = analysis.model.internals.devices
    devices = [(name, device) for name, device in every.items() if _searched_sms(device)]
    devices = devices[: MOST_PANELS // 2]
    if not devices or analysis.held_out is None:
        return None

    def draw(canvas: Canvas) -> None:
        axes = style.panels(canvas, 2 * len(devices), 2, width_ratios=[3, 2])
        for (name, device), left, right in zip(devices, axes[::2], axes[1::2], strict=True):
            place = f"{style.label(name, 20)}: " if len(every) > 1 else ""
            _plot_scores(device, place, left, right)

    name, first = devices[0]
    title = hardware.scores_title(first.hardware) + (f" ({name})" if len(every) > 1 else "")
    return style.figure("hardware", title, draw, 0.6 + 2.6 * len(devices))


def _searched_sms(device: Device) -> int | None:
    """The SM count that its model uses, if there was a choice."""
    if not device.evidence.families or len(device.evidence.sm_counts) == 1:
        return None
    return next((kernel.sms for kernel in device.kernels.values() if kernel.sms), None)


def _plot_scores(device: Device, place: str, left: Axes, right: Axes) -> None:
    evidence, found, sms = device.evidence, device.hardware, _searched_sms(device)
    by_sms = evidence.table().set_index("sms").score
    at_sms = evidence.with_waves[:, :, evidence.sm_counts == sms].sum(axis=0).ravel()
    by_tile = pd.Series(at_sms, [hardware.tile_text(tile) for tile in evidence.tiles])
    _plot_sm_scores(by_sms, found.sms, left)
    left.set_title(f"{place}Each SM count, with its best tile")
    _plot_tile_scores(by_tile, hardware.tile_text(found.tile), right)
    right.set_title(f"One tile for all rows, at {sms} SMs")


@of_a_sweep
def held_out(analysis: GemmResults) -> ReportFigure | None:
    """Predictions for shapes that the model never saw, against their timings."""
    rows, noise = analysis.held_out, analysis.model.internals.noise.sigma
    if rows is None:
        return None

    def draw(canvas: Canvas) -> None:
        left, right = style.panels(canvas, 2)
        _plot_predictions(rows, left)
        handles = _plot_residuals(rows, noise, right).get_legend_handles_labels()[0]
        style.legend_below(canvas, handles=handles, ncols=3)

    error = percent(rows.error.abs().median())
    return style.figure(
        "held out", f"On shapes that it never saw, the model's median error is {error}", draw, 3.8
    )


def _plot_left_over(rows: pd.DataFrame, ax: Axes) -> None:
    shown = rows.sample(min(len(rows), plots.MOST_POINTS), random_state=0)
    for level, points in shown.groupby(plots.alignment_of(rows)):
        colour, marker = plots.ALIGNMENT_LOOKS[level]
        ax.scatter(
            points["size"], points.residual, 14, colour, marker=marker, linewidth=0, label=level
        )
    ax.axhline(0, color=style.INK, linewidth=0.8)
    plots.size_axis(rows, ax)
    ax.set_ylabel("measured less fitted")
    style.legend(ax, title="alignment")


def _plot_boundary_steps(steps: pd.DataFrame, ax: Axes) -> Axes:
    """The extra time of the size just past each aligned one, in one series of a grid."""
    ax.axhline(0, color=style.INK, linewidth=0.8)
    for is_boundary, (colour, marker) in zip((True, False), _STEP_LOOKS.values(), strict=True):
        alike = steps[steps.is_boundary == is_boundary]
        ax.vlines(alike.before, alike.low, alike.high, color=colour, linewidth=1)
        ax.plot(alike.before, alike.slowdown, marker, color=colour, markersize=4)
    if steps.before.max() > 16 * steps.before.min():
        plots.log_sizes(ax)
    ax.set_xlabel(f"{steps.dimension.iloc[0]} before the step")
    style.format_axis(ax.yaxis, style.percents)
    return ax


def _plot_regime(rows: pd.DataFrame, found: Any, ax: Axes) -> Axes:
    """One series' throughput along the size that brings on its slow regime."""
    rows = rows.sample(min(len(rows), plots.MOST_POINTS), random_state=0)
    for name, points, colour, marker in (
        ("fast", rows[~rows.in_regime], style.GREY, "o"),
        ("slow", rows[rows.in_regime], style.RED, "X"),
    ):
        ax.scatter(
            points[found.dimension],
            points.tflops,
            14,
            colour,
            marker=marker,
            linewidth=0,
            label=name,
        )
    label = "half are slow (95% interval)"
    ax.axvspan(found.low, found.high, color=style.BLUE, alpha=0.2, linewidth=0, label=label)
    ax.axvline(found.onset, color=style.BLUE, linewidth=1)
    ax.set_xlabel(found.dimension)
    ax.locator_params("x", nbins=5)
    style.format_axis(ax.xaxis, style.thousands)
    return ax


def _plot_sm_scores(scores: pd.Series, chosen: int | None, ax: Axes) -> Axes:
    """How much each SM count, with its best tile, improves on a model without waves."""
    ax.vlines(scores.index, 0, scores.clip(lower=0), color=style.GREY, linewidth=1.2)
    marked: list[int] = [chosen] if chosen in scores.index and chosen else []
    for sms in scores.nlargest(12).index:
        if len(marked) < 4 and all(abs(sms - other) > 18 for other in marked):
            marked.append(sms)
    for sms in marked:
        colour = style.BLUE if sms == chosen else style.INK
        ax.plot(sms, scores[sms], "o", color=colour, markersize=6 if sms == chosen else 3)
        ax.annotate(
            str(sms),
            (sms, scores[sms]),
            (0, 5),
            textcoords="offset points",
            ha="center",
            color=colour,
        )
    ax.set(xlabel="number of SMs", ylabel="evidence (log-likelihood ratio)")
    ax.set_ylim(0, 1.18 * max(scores.max(), 1))
    return ax


def _plot_tile_scores(scores: pd.Series, chosen: str, ax: Axes) -> Axes:
    best = scores.nlargest(7).clip(lower=0)[::-1]
    ax.barh(
        best.index, best, 0.6, color=[style.BLUE if t == chosen else style.GREY for t in best.index]
    )
    ax.set(xlabel="evidence (log-likelihood ratio)", ylabel="tile (m × n)")
    ax.grid(False, axis="y")
    return ax


def _plot_predictions(held_out: pd.DataFrame, ax: Axes) -> Axes:
    _by_coverage(held_out, "predicted", "tflops", ax)
    middle = held_out.tflops.median()
    ax.axline((middle, middle), slope=1, color=style.INK, linewidth=0.7)
    ax.set(xlabel="predicted (TFLOP/s)", ylabel="measured (TFLOP/s)")
    return ax


def _plot_residuals(held_out: pd.DataFrame, noise: float | None, ax: Axes) -> Axes:
    residual = held_out.tflops / held_out.predicted - 1
    if noise:
        ax.axhspan(
            -2 * noise, 2 * noise, color=style.GREY, alpha=0.4, linewidth=0, label="twice the noise"
        )
    _by_coverage(held_out.assign(residual=residual), "predicted", "residual", ax)
    ax.axhline(0, color=style.INK, linewidth=0.7)
    ax.set(xlabel="predicted (TFLOP/s)", ylabel="measured against predicted")
    style.format_axis(ax.yaxis, style.percents)
    return ax


def _by_coverage(rows: pd.DataFrame, x: str, y: str, ax: Axes) -> None:
    rows = rows.sample(min(len(rows), plots.MOST_POINTS), random_state=0)
    looks = {
        True: ("inside the 90% interval", style.BLUE, "o"),
        False: ("outside the interval", style.RED, "X"),
    }
    for covered, points in rows.groupby("covered"):
        name, colour, marker = looks[covered]
        sns.scatterplot(
            points,
            x=x,
            y=y,
            color=colour,
            marker=marker,
            s=14,
            linewidth=0,
            label=name,
            legend=False,
            ax=ax,
        )
