"""The figures of a report on waiting ranks. Each takes an analysis, and may give None.

`step_of_each` and `work_map` also take that of a trace from several ranks.
"""

from typing import Any

import numpy as np
import pandas as pd

from analysis_utils.profiler.pace import SLOWER
from analysis_utils.profiler.stragglers import NOTABLE
from analysis_utils.report import style
from analysis_utils.report.style import ReportFigure
from analysis_utils.ring import delays, plots
from analysis_utils.ring.results import RingResults
from analysis_utils.wording import count, duration, percent, ranges

_MOST_RANKS = 64


def step_of_each(analysis: Any) -> ReportFigure | None:
    """The ranks side by side: the measured work, waiting and transfer of each."""
    if not (job := analysis.ranks) or job.by_rank.empty:
        return None
    # One long pause would hide the slow rank that the first finding names.
    is_calm = bool(job.named) and len(job.calm_steps) < job.work.shape[1]
    steps = job.calm_steps if is_calm else job.lengths.index
    every, length = job.means_in(steps), job.lengths[steps].mean()
    unit, factor = ("s", 1.0) if length > 2 else ("ms", 1e3)
    each = every.reindex(_shown(job), fill_value=0) * factor
    places, is_slow = np.arange(len(each)), each.index.isin(job.named)
    title = "No waiting was recorded apart from the ranks' work"
    if every.wait.any():
        title = f"{'Between pauses, the' if is_calm else 'The'} ranks wait "
        title += _for_whom(job, steps, every.wait.mean() / length)
    parts = (
        (each.work.mask(is_slow, 0), style.BLUE, "work"),
        (each.work.where(is_slow, 0), style.RED, "longer work"),
        (each.wait, style.ORANGE, "waiting"),
        (
            each.transfer,
            style.GREY,
            "transfer, or a missing rank" if job.context["missing"] else "transfer",
        ),
    )

    def draw(canvas: Any) -> None:
        ax, bottom = canvas.subplots(), np.zeros(len(each))
        for heights, colour, name in parts:
            if heights.any():
                ax.bar(places, heights, bottom=bottom, color=colour, label=name, linewidth=0)
                bottom = bottom + heights.to_numpy()
        apart = -(-len(places) // 16)
        ticks = places[is_slow.argmax() % apart :: apart]  # the first slow rank gets a label
        ax.set_xticks(ticks, each.index[ticks])
        of_all = f" ({len(each)} of {len(job.by_rank):,})" if len(each) < len(job.by_rank) else ""
        span = "mean step" if job.has_steps else "whole recording"
        ax.set(
            xlabel=f"rank{of_all}", ylabel=f"{span} ({unit})", ylim=(0, 1.05 * bottom.max() or 1)
        )
        ax.grid(False, axis="x")
        style.legend(ax)

    return style.figure("ranks", title, draw, 3.2)


def _for_whom(job: Any, steps: pd.Index, share: float) -> str:
    waited = pd.DataFrame(job.context["waited"])
    seconds = waited[waited.step.isin(steps)].groupby("waited_for").seconds.sum()
    text = f"for {'each other for ' * bool(job.context['missing'])}{percent(share)} of the time"
    is_one = share >= NOTABLE and seconds.max() > seconds.sum() / 2
    return f"{text}, mostly for rank {seconds.idxmax()}" if is_one else text


def _shown(job: Any) -> list[int]:
    """Of many ranks: those that matter, and evenly spaced others."""
    every = job.by_rank.index
    if len(every) <= _MOST_RANKS:
        return every.tolist()
    first = every.intersection([*job.named[:16], *job.waited_for["rank"][:4]])
    places = np.linspace(0, len(every) - 1, _MOST_RANKS - len(first)).astype(int)
    return first.union(every[places]).tolist()


def work_map(analysis: Any) -> ReportFigure | None:
    """Each rank's work in each step, against the usual."""
    if not (job := analysis.ranks) or not job.can_judge:
        return None
    work = job.work.reindex(_shown(job))
    extra = work / job.work.drop(job.stragglers).median() - 1

    def draw(canvas: Any) -> None:
        ax = canvas.subplots()
        # One long pause must not wash out a slow rank.
        most = np.clip(extra.max(axis=None), SLOWER - 1, max(1, 2 * extra.median(axis=1).max()))
        image = ax.imshow(extra, cmap="rocket_r", aspect="auto", vmin=0, vmax=most)
        style.format_axis(
            canvas.colorbar(image, label="more work than usual").ax.yaxis, style.percents
        )
        for axis, names in ((ax.xaxis, extra.columns), (ax.yaxis, extra.index)):
            every = -(-len(names) // 16)
            axis.set_ticks(range(0, len(names), every), names[::every])
        ax.set(xlabel="step", ylabel="rank")
        ax.grid(False)

    return style.figure(
        "work", "A slow rank is a dark row, and uneven batches are dark spots", draw, 3.4
    )


def waits_by_step(analysis: RingResults) -> ReportFigure | None:
    """Every wait along the ring, with the spikes marked."""
    if analysis.ranks:
        return None
    waits, spikes = analysis.run.table, analysis.spikes
    above = f"{count(len(spikes), 'spike')} above" if len(spikes) else "No spike above"
    title = f"{above} a typical wait of {duration(waits.seconds.median())}"
    return style.figure(
        "steps", title, lambda canvas: plots.by_step(waits, spikes, canvas.subplots())
    )


def heat_map(analysis: RingResults, phase: str) -> ReportFigure:
    """The waits of one phase, by rank and step."""
    entries = sorted({origin.receiver for origin in analysis.origins if origin.phase == phase})
    title = "No delay stands out in the ring"
    if entries:
        title = f"Delay enters the ring at rank {ranges(entries, 5)}"
    title += f" ({phase})" if phase else ""
    grid = analysis.grids[phase]
    return style.figure(
        "heat map", title, lambda canvas: plots.heat_map(grid, canvas.subplots()), 4
    )


def fresh_delay(analysis: RingResults, phase: str) -> ReportFigure:
    """Each rank's mean wait, beside the part that it did not inherit from its predecessor."""
    grid = analysis.grids[phase]
    fresh = delays.fresh_delay(grid, delays.ring_direction(grid))

    def draw(canvas: Any) -> None:
        left, right = style.panels(canvas, 2)
        plots.by_rank(grid.mean(axis=1), "mean wait", left, legend=False)
        plots.by_rank(fresh.mean(axis=1), "mean fresh delay", right, legend=False)

    title = "Fresh delay tells where waiting starts from where it is passed on"
    return style.figure("fresh delay", title + (f" ({phase})" if phase else ""), draw, 3)
