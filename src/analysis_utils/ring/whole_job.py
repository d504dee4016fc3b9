"""The analysis of a whole job's waits, from traces or timers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from analysis_utils.all_clear import Unjudged
from analysis_utils.profiler import findings, gaps
from analysis_utils.profiler.stragglers import Stragglers
from analysis_utils.report.analysis import Analysis
from analysis_utils.ring.results import RingResults
from analysis_utils.runs import Finding, Run
from analysis_utils.wording import count, duration

if TYPE_CHECKING:
    from analysis_utils.report.style import ReportFigure


class WholeJobAnalysis(RingResults, Analysis):
    def __init__(self, run: Run, options: dict[str, Any]) -> None:
        super().__init__(run, options)
        self.ranks: Stragglers = Stragglers(run.context["job"])
        self.work = self.ranks.table if len(self.ranks.work) else None

    @property
    def stragglers(self) -> list[int]:
        return self.ranks.stragglers

    @property
    def regressions(self) -> dict[str, Any]:
        return self.ranks.regressions

    def _next_steps(self) -> list[str]:
        return [cause.advice for cause in findings.causes(self.ranks)]

    def _unjudged(self) -> list[Unjudged]:
        return gaps.unjudged(self.ranks)

    def details(self) -> dict[str, Any]:
        return super().details() | self.ranks.details()

    def _describe(self) -> str:
        job = self.ranks
        ranks = count(len(job.context["present"]), "rank")
        what = f"{count(len(self.run.table), 'call')} between {ranks}"
        if job.cells.empty:
            return f"{what}."
        length = duration(job.lengths.median())
        if not job.has_steps:
            return f"{what}, in a recording of {length} with no steps."
        return f"{what}, over {count(job.step_count, 'step')} of typically {length}."

    def _conclude(self) -> list[Finding]:
        return findings.write(self.ranks)

    def _figures(self) -> Iterator[ReportFigure | None]:
        from analysis_utils.ring import figures

        yield figures.step_of_each(self)
        yield figures.work_map(self)
