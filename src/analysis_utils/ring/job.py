"""The analysis of a whole job's waits, from traces or timers: its results, findings and figures."""

from typing import Any

import numpy as np
import pandas as pd

from analysis_utils.report.analysis import Analysis
from analysis_utils.report.blocks import (
    Bullets,
    Change,
    Figure,
    Heading,
    Paragraph,
    Part,
    Story,
    Table,
)
from analysis_utils.ring.results import RingResults
from analysis_utils.runs import Finding, Run
from analysis_utils.traces.stragglers import SLOWER, Stragglers
from analysis_utils.wording import count, duration, listing, ranges, shorten

FORMULA = "np.log(work) ~ C(rank) + C(step)"
_MOST_TERMS = 20_000_000


class JobAnalysis(RingResults, Analysis):
    def __init__(self, run: Run, options: dict[str, Any]) -> None:
        super().__init__(run, options)
        self._job = Stragglers(run.context["job"])
        self.work = self._job.work.stack().reset_index(name="work") if len(self._job.work) else None
        """A row for each `rank` and `step`: the seconds of `work`, without calls to other ranks."""

    @property
    def stragglers(self) -> list[int]:
        return self._job.stragglers

    @property
    def regressions(self) -> dict[str, Any]:
        """The verdicts use the same fit without its design matrix, which may be too large here."""
        import statsmodels.formula.api as smf

        grid = self._job.work
        is_possible = self._job.can_judge and grid.size * sum(grid.shape) <= _MOST_TERMS
        return {"work": smf.ols(FORMULA, self.work).fit()} if is_possible else {}

    def details(self) -> dict[str, Any]:
        job = self._job
        return super().details() | {
            "slowdown": job.slowdown and job.slowdown[0],
            "ranks": job.ranks.rename_axis("rank").reset_index(),
            "heavy_stages": [{"ranks": ranks, "factor": f} for ranks, f in job.heavy_stages],
            "moving_delay": job.moving_delay,
            "slow_links": job.slow_links[["op", "link", "transfer", "usual"]],
        }

    def _describe(self) -> str:
        steps = self.run.context["job"]["steps"]
        ranks, length = set(steps["rank"]), np.median(steps["length"] or [np.nan])
        return (
            f"{count(len(self.run.table), 'call')} between {count(len(ranks), 'rank')}, over "
            f"{count(len(set(steps['step'])), 'step')} of typically {duration(length)}."
        )

    def _conclude(self) -> list[Finding]:
        absent = self.missing["ranks"]
        gap = Finding(
            f"Rank {ranges(absent)} could not be judged", "Its trace is absent or unreadable."
        )
        return self._job.findings() + ([gap] if absent else [])

    def story(self) -> Story:
        job, advice = self._job, _advice(self._job)
        evidence: list[Part] = [_work_map(job)] if job.can_judge else []
        for rank in job.stragglers[:3]:
            extra = job.extra_work(rank).head(6).map(duration).rename(index=shorten)
            extra.columns = [f"rank {rank}", "its peers", "extra"]
            evidence += [
                Heading(f"A step of rank {rank}", 3),
                Table(extra.rename_axis("operation").reset_index()),
            ]
        if len(table := self.run.table):
            totals = table.groupby("phase", observed=True)[["seconds", "transfer"]].sum()
            totals = totals.nlargest(12, "seconds").map(duration).rename_axis("operation")
            lead = Paragraph("These are totals over all ranks and steps.")
            evidence += [
                Heading("Waiting and transfer", 3),
                lead,
                Table(totals.rename(columns={"seconds": "waiting"}).reset_index()),
            ]
        model: list[Part] = [Paragraph(_METHOD), Table(_factors(job), 16)] if job.can_judge else []
        headline = _step_of_each(job, self.conclusions[0].title) if job.work.size else None
        return Story(headline, evidence, model, [Bullets(advice)], Change(advice[0], "What to do:"))


_METHOD = (
    "A rank's work is the part of a step in which it does not stand in a call to other ranks. We "
    "regress its logarithm on the rank and the step, so no two clocks are compared. A rank is slow "
    f"if it works at least {SLOWER} times as long as its peers in most steps, and its interval "
    "lies above 1."
)


def _factors(job: Stragglers) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "rank": row.Index,
            "work in a step": duration(job.work.loc[row.Index].median()),
            "over its peers (99% interval)": f"{row.factor:.2f} ({row.low:.2f} to {row.high:.2f})",
        }
        for row in job.ranks.sort_values("factor", ascending=False).itertuples()
    )


def _advice(job: Stragglers) -> list[str]:
    advice = []
    if job.stragglers:
        advice.append(
            f"Look at rank {ranges(job.stragglers)}: its clocks, its temperature, its data loader "
            "and whatever else runs on its machine."
        )
    for ranks, _ in job.heavy_stages:
        advice.append(f"Move layers from the stage of rank {ranges(ranks)} to the other stages.")
    if job.moving_delay >= SLOWER - 1:
        advice.append(
            "Balance the batches, as by their numbers of tokens. Check garbage collection too."
        )
    if len(links := job.slow_links):
        advice.append(
            f"Measure the bandwidth of {listing(links.link.unique(), limit=4)} with nccl-tests."
        )
    if not job.can_judge:
        advice.append("Record five steps or more on every rank.")
    return advice or ["Nothing in these waits needs attention."]


def _step_of_each(job: Stragglers, title: str) -> Figure:
    from analysis_utils.report import style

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

    return Figure("ranks", title, draw, 3.2)


def _work_map(job: Stragglers) -> Figure:
    from analysis_utils.report import style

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

    return Figure("work", "A slow rank is a dark row, and uneven batches are dark spots", draw, 3.4)
