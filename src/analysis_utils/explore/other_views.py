"""A small view for each of the other kinds."""

from typing import Any

import ipywidgets as widgets

from analysis_utils.collectives.report import call_figure, rank_figure
from analysis_utils.explore.view import Drawn, View
from analysis_utils.latency import plots as latency_plots
from analysis_utils.report.blocks import Figure, Paragraph, Table
from analysis_utils.ring import plots as ring_plots
from analysis_utils.wording import count, duration


def collectives(analysis: Any) -> View:
    job = analysis.job

    def draw(rank: int) -> Drawn:
        calls = job.entries[job.entries["rank"] == rank].tail(10)
        table = Table(calls[["group", "seq", "op", "sizes", "pending"]])
        return Drawn("", call_figure(analysis) or rank_figure(analysis), table.html())

    start, label = [*analysis.suspect_ranks, 0][0], "Rank" if job.has_ranks else "Row"
    return View(draw, rank=widgets.BoundedIntText(start, max=job.world_size - 1, description=label))


def ring(analysis: Any) -> View:
    table, spikes = analysis.run.table, analysis.spikes
    ranks = sorted(table["rank"].unique().tolist())
    origins = [own.receiver for own in analysis.origins if own.receiver in ranks]

    def draw(rank: int) -> Drawn:
        own, sharp = table[table["rank"] == rank], spikes[spikes["rank"] == rank]
        text = (
            f"Rank {rank} waits {duration(own.seconds.sum())} in all, with "
            f"{count(len(sharp), 'spike')}."
        )
        figure = Figure(
            "steps",
            f"Rank {rank}",
            lambda canvas: ring_plots.by_step(own, sharp, canvas.subplots()),
        )
        return Drawn(Paragraph(text).html(), figure)

    return View(
        draw,
        rank=widgets.Dropdown(options=ranks, value=[*origins, *ranks][0], description="Rank"),
    )


def latency(analysis: Any) -> View:
    def draw(column: str) -> Drawn:
        timed = analysis.timed.assign(seconds=analysis.timed[column].fillna(0))
        medians = timed.groupby("group", observed=True).seconds.median().map(duration)
        title = "The whole request" if column == "seconds" else column
        figure = Figure(
            "drift", title, lambda canvas: latency_plots.over_time(timed, canvas.subplots())
        )
        return Drawn("", figure, Table(medians.reset_index(name="median")).html())

    options = [("whole request", "seconds"), *((name, f"phase {name}") for name in analysis.phases)]
    return View(draw, column=widgets.Dropdown(options=options, description="Phase"))
