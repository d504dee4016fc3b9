"""The analysis of a whole job's waits, from traces or timers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from analysis_utils.profiler.stragglers import Stragglers
from analysis_utils.report.analysis import Analysis
from analysis_utils.ring.results import RingResults
from analysis_utils.runs import Finding, Run
from analysis_utils.wording import count, duration, ranges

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
        return self.ranks.next_steps() or ["Nothing in these waits needs attention."]

    def details(self) -> dict[str, Any]:
        return super().details() | self.ranks.details()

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
            "missing_ranks",
            f"Rank {ranges(absent)} could not be judged",
            "Its trace is absent or unreadable.",
        )
        return self.ranks.findings() + ([gap] if absent else [])

    def _figures(self) -> Iterator[ReportFigure | None]:
        from analysis_utils.ring import figures

        yield figures.step_of_each(self)
        yield figures.work_map(self)
