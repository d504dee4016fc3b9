"""The GEMM report's figures: which rows each shows, how, and the point that its title makes."""

from collections.abc import Callable
from typing import Any

import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas

from analysis_utils.gemm import plots
from analysis_utils.gemm.model.fitting import Device, Fit
from analysis_utils.gemm.report import alignment, findings, hardware, slowdowns, tiles
from analysis_utils.gemm.report.phrases import rival_names, rivals_among, within
from analysis_utils.report import style
from analysis_utils.report.blocks import Figure
from analysis_utils.wording import count, listing, percent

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
) -> Figure:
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

    return Figure(name, title, draw, 3.4 if len(frames) == 1 else 1.1 + 2.35 * height)


def by_alignment(title: str, frames: list[pd.DataFrame]) -> Figure:
    present = pd.concat(map(plots.alignment_of, frames[:MOST_PANELS]))
    handles = plots.legend_handles(plots.ALIGNMENT_LOOKS, present)
    return _grid(
        "alignment", title, frames, plots.throughput, {"handles": handles, "title": "alignment"}
    )


def by_alignment_with_model(title: str, frame: pd.DataFrame) -> Figure:
    def plot(rows: pd.DataFrame, ax: Axes, legend: bool) -> Axes:
        return plots.model_lines(rows, plots.throughput(rows, ax, legend=legend))

    handles = plots.legend_handles(plots.ALIGNMENT_LOOKS, plots.alignment_of(frame))
    legend = {"handles": handles + plots.model_handles(frame), "title": "alignment"}
    return _grid("alignment", title, [frame], plot, legend)


def by_cause(title: str, frames: list[pd.DataFrame]) -> Figure:
    handles = plots.cause_handles(pd.concat(frames[:MOST_PANELS]))
    return _grid("causes", title, frames, plots.causes, {"handles": handles})


def headline(fit: Fit, rows: pd.DataFrame) -> Figure:
    """The figure for the first finding."""
    rows = rows.drop(columns="modelled")
    frames, costly = panels(rows), alignment.costly(fit)
    order = [*findings.by_cost(fit, rows), *findings.UNKNOWN]
    cause = next((cause for cause in order if (rows.cause == cause).any()), None)
    if costly and cause in ("alignment", None):
        worst = alignment.worst_of(costly[0])
        of_series = [frame for frame in frames if (frame.series == worst.series).any()]
        frame = max(of_series, key=lambda f: (f.along.iloc[0] in [*worst.dimensions], len(f)))
        return by_alignment(alignment.headline_title(fit, worst), [frame])
    if cause in ("tile", "unexplained", None) and (steps := tile_steps(fit)):
        return steps
    if cause is None:
        return by_cause(f"No dip stands out{within(fit, frames[0].series)}", frames[:1])
    worst = rows[cause][rows.cause == cause].groupby(rows.sweep).sum().idxmax()
    frame = frames[0] if len(frames[0]) == len(rows) else rows[rows.sweep == worst]
    lost = percent(frame.loss[frame.cause == cause].max())
    title = findings.ALL[cause].dips_title.format(lost=lost)
    if plots.is_of_a_regime(frame)[frame.cause == cause].mean() > 0.5:
        title = f"A slow regime holds dips of up to {percent(frame.loss[frame.in_regime].max())}"
    return by_cause(title + within(fit, frame.series), [frame])


def all_alignments(fit: Fit, rows: pd.DataFrame) -> Figure:
    title = alignment.curves_title(fit, has_tile_steps=bool(tiles.costly_steps(fit)))
    return by_alignment(title, panels(rows))


def all_causes(fit: Fit, rows: pd.DataFrame) -> Figure:
    tally = plots.cause_of(rows[rows.cause.notna()]).value_counts()
    each = listing((f"{n:,} {cause}" for cause, n in tally.items()), limit=7)
    title = f"{count(tally.sum(), 'dip')}: {each}" if len(tally) else "The model leaves no dip"
    if len(tally) == 1:
        title = f"Every dip is of one kind: {tally.index[0]}"
        if tally.index[0] == plots.CAUSE_NAMES["kernel_switch"]:
            title = listing([title, *rival_names(rivals_among(rows))], "or")
    return by_cause(title, panels(rows))


def effects(fit: Fit) -> Figure:
    table = fit.alignment.effects
    frames = sorted(
        (classes for _, classes in table.groupby(["series", "dimension"])),
        key=lambda classes: classes.effect.min(),
    )
    return _grid("effects", alignment.effects_title(fit), frames, plots.effects)


def tile_steps(fit: Fit) -> Figure | None:
    if not (costly := tiles.costly_steps(fit)[:_MOST_STEP_PANELS]):
        return None

    def draw(canvas: Canvas) -> None:
        axes = style.panels(canvas, len(costly))
        for steps, ax in zip(costly, axes, strict=True):
            _plot_boundary_steps(steps, ax)
            ax.set_title(style.label(steps.series.iloc[0], 36) if len(costly) > 1 else "")
        axes[0].set_ylabel("extra time for the next size")
        handles = plots.legend_handles(_STEP_LOOKS, _STEP_LOOKS)
        style.legend_below(canvas, handles=handles, ncols=2)

    return Figure("tile steps", tiles.steps_title(costly[0]), draw, 3.2)


def slow_regimes(rows: pd.DataFrame, found: pd.DataFrame) -> Figure:
    shown = found.head(slowdowns.MOST_REGIMES)

    def draw(canvas: Canvas) -> None:
        axes = style.panels(canvas, len(shown), sharey=True)
        for regime, ax in zip(shown.itertuples(), axes, strict=True):
            _plot_regime(rows[rows.series == regime.series], regime, ax)
            ax.set_title(style.label(regime.series, 36) if rows.series.nunique() > 1 else "")
        axes[0].set_ylabel("throughput (TFLOP/s)")
        handles = axes[0].get_legend_handles_labels()[0]
        style.legend_below(canvas, handles=handles, ncols=3)

    return Figure("regimes", slowdowns.regime_title(shown), draw, 3.6)


def losses(fit: Fit, rows: pd.DataFrame) -> Figure:
    means = plots.mean_losses(rows)
    series = means.sum(axis=1).idxmax()
    title = (
        f"The {'largest ' if len(means) > 1 else ''}mean loss is {percent(means.loc[series].sum())}"
        f"{within(fit, series)}. Its main part: {means.loc[series].idxmax()}"
    )
    height = 1.7 + 0.32 * min(rows.series.nunique(), 12)
    return Figure("losses", title, lambda canvas: plots.losses(rows, canvas.subplots()), height)


def hardware_scores(device: Device, place: str) -> Figure | None:
    evidence, found = device.evidence, device.hardware
    used = {kernel.sms for kernel in device.kernels.values()} - {None}
    if not used or not evidence.families or len(evidence.sm_counts) == 1:
        return None
    (sms,) = used
    by_sms = evidence.table().set_index("sms").score
    at_sms = evidence.with_waves[:, :, evidence.sm_counts == sms].sum(axis=0).ravel()
    by_tile = pd.Series(at_sms, [hardware.tile_text(tile) for tile in evidence.tiles])

    def draw(canvas: Canvas) -> None:
        left, right = style.panels(canvas, 2, width_ratios=[3, 2])
        _plot_sm_scores(by_sms, found.sms, left).set_title("Each SM count, with its best tile")
        _plot_tile_scores(by_tile, hardware.tile_text(found.tile), right).set_title(
            f"One tile for all rows, at {sms} SMs"
        )

    return Figure("hardware", hardware.scores_title(found) + place, draw, 3.2)


def held_out(rows: pd.DataFrame, noise: float | None) -> Figure:
    def draw(canvas: Canvas) -> None:
        left, right = style.panels(canvas, 2)
        _plot_predictions(rows, left)
        handles = _plot_residuals(rows, noise, right).get_legend_handles_labels()[0]
        style.legend_below(canvas, handles=handles, ncols=3)

    error = percent(rows.error.abs().median())
    return Figure(
        "held out", f"On shapes that it never saw, the model's median error is {error}", draw, 3.8
    )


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
