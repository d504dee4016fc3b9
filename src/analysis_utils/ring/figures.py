"""The figures of a report on waiting ranks. Each takes an analysis, and may give None.

`step_of_each` and `work_map` also take that of a trace from several ranks.
"""

from typing import Any

import numpy as np

from analysis_utils.profiler.stragglers import SLOWER
from analysis_utils.report import style
from analysis_utils.report.style import ReportFigure
from analysis_utils.ring import delays, plots
from analysis_utils.ring.results import RingResults
from analysis_utils.wording import count, duration, ranges


def step_of_each(analysis: Any) -> ReportFigure | None:
    """The ranks side by side: the work of each, and the rest of its step."""
    if not (job := analysis.ranks) or not job.work.size:
        return None
    title = job.findings()[0].title
    unit, factor = ("s", 1.0) if job.lengths.mean() > 2 else ("ms", 1e3)
    work, places = job.work.mean(axis=1) * factor, np.arange(len(job.work))
    rest = (job.lengths.mean() * factor - work).clip(lower=0)
    is_slow = work.index.isin(
        [*job.stragglers, *(r for ranks, _ in job.heavy_stages for r in ranks)]
    )

    def draw(canvas: Any) -> None:
        ax = canvas.subplots()
        for shown, colour, name in (
            (~is_slow, style.BLUE, "work"),
            (is_slow, style.RED, "longer work"),
        ):
            if shown.any():
                ax.bar(places[shown], work[shown], color=colour, label=name, linewidth=0)
        ax.bar(
            places, rest, bottom=work, color=style.GREY, label="waiting and transfer", linewidth=0
        )
        every = -(-len(places) // 16)
        ax.set_xticks(places[::every], work.index[::every])
        ax.set(xlabel="rank", ylabel=f"mean step ({unit})")
        ax.grid(False, axis="x")
        style.legend(ax)

    return style.figure("ranks", title, draw, 3.2)


def work_map(analysis: Any) -> ReportFigure | None:
    """Each rank's work in each step, against the usual."""
    if not (job := analysis.ranks) or not job.can_judge:
        return None
    extra = job.work / job.work.median() - 1

    def draw(canvas: Any) -> None:
        ax = canvas.subplots()
        most = max(extra.max(axis=None), SLOWER - 1)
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
