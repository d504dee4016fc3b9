"""The analysis of a trace, as `analyse` returns it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pandas as pd

from analysis_utils.all_clear import Unjudged
from analysis_utils.report.analysis import Analysis
from analysis_utils.report.blocks import Change
from analysis_utils.runs import Finding
from analysis_utils.trace import findings, fixes, gaps
from analysis_utils.trace.fixes import Fix
from analysis_utils.trace.results import TraceResults
from analysis_utils.trace.words import Told, whole_of
from analysis_utils.wording import count, duration, sentences

if TYPE_CHECKING:
    from analysis_utils.profiler.findings import Cause
    from analysis_utils.report.style import ReportFigure


class TraceAnalysis(TraceResults, Analysis):
    def _describe(self) -> str:
        calls, ranks = count(len(self.run.table), "matmul call"), self.trace["files"]
        what = f"Traces of {ranks:,} ranks" if ranks > 1 else "A trace"
        if not self.is_measured:
            calls = calls if len(self.run.table) else "no matmul"
            ran = f"{what} from the CPU or the meta device, with {calls}."
        else:
            device, whole = self.trace["device"] or "an unnamed GPU", whole_of(self)
            time = f"{duration(whole.seconds)} of {'wall clock' if self.clock else 'kernels'}"
            ran = f"{what} on {device}, with {calls} in {time}."
        steps = self.trace["steps"] // ranks
        over = ([count(steps, "step")] if steps > 1 else []) + (["all ranks"] if ranks > 1 else [])
        return sentences(
            ran,
            f"Times are totals over {' and '.join(over)}." if over else "",
            "A shape is (m × k) @ (k × n)." if len(self.shapes) else "",
        )

    @cached_property
    def fixes(self) -> pd.DataFrame:
        """What to change, the largest saving first. Savings overlap, and must not be added.

        The columns are `cause`, `seconds`, `saving`, `low`, `high`, `where`, `change` and `code`.
        """
        rows = [
            vars(fix) | {"where": told.places, "change": str(told.change), "code": told.code}
            for fix, told in self._ranked
        ]
        columns = ["cause", "seconds", "saving", "low", "high", "where", "change", "code"]
        return pd.DataFrame(rows, columns=columns)

    def details(self) -> dict[str, Any]:
        return {"job": super().details()["job"] | {"fixes": self.fixes}}

    @cached_property
    def _ranked(self) -> list[tuple[Fix, Told]]:
        return [(fix, self._told(fix)) for fix in fixes.ranked(self)]

    def _told(self, fix: Fix) -> Told:
        """Why the ranks wait says more than that they do, so it comes first."""
        told = findings.told(self, fix)
        if fix.cause != "communication" or not self._rank_causes:
            return told
        first, *others = (cause.advice for cause in self._rank_causes)
        causes = [cause.finding for cause in self._rank_causes]
        if self._waits_more_than_it_transfers:
            return Told([*causes, replace(told.findings[0], change="")], first, told.places, others)
        return replace(told, findings=[*told.findings, *causes], further=[first, *others])

    @property
    def _waits_more_than_it_transfers(self) -> bool:
        return bool(
            self.ranks and self.ranks.by_rank.wait.sum() > self.ranks.by_rank.transfer.sum()
        )

    def _conclude(self) -> list[Finding]:
        of_the_ranks = []
        if self.ranks:
            from analysis_utils.profiler.findings import beside_the_causes  # which needs scipy

            of_the_ranks = beside_the_causes(self.ranks, self._rank_causes)
        own = [cause.finding for cause in self._unranked_causes]
        if own and not (self.clock and self._ranked):
            return own + findings.write(self, self._ranked, of_the_ranks)
        return findings.write(self, self._ranked, own + of_the_ranks)

    def _next_steps(self) -> list[str]:
        steps = [told.change for _, told in self._ranked]
        steps += [cause.advice for cause in self._unranked_causes]
        steps += [
            found.change for found in self.conclusions if found.key == "host_bound" and found.change
        ]
        steps += [step for _, told in self._ranked for step in told.further]
        if self._ranked and self.is_measured:
            steps.append("To see what a fix really saved: analysis-utils compare TRACE NEW_TRACE")
        return steps

    def _change(self) -> Change | None:
        """For a size, the first finding says what to change."""
        if self._is_about_ranks:
            return Change(self._rank_causes[0].advice, "What to do:")
        if (first := self.conclusions[0]).change:
            return Change(first.change, "What to do:")
        is_a_size = self._ranked and self._ranked[0][0].cause == "shape"
        return super()._change() if self._ranked and not is_a_size else None

    def _unjudged(self) -> list[Unjudged]:
        return gaps.unjudged(self, {fix.cause for fix, _ in self._ranked})

    @cached_property
    def _rank_causes(self) -> list[Cause]:
        if not self.ranks:
            return []
        from analysis_utils.profiler.findings import causes  # which needs scipy

        return causes(self.ranks)

    @property
    def _unranked_causes(self) -> list[Cause]:
        """Those of the ranks, where too little communication is known for a fix."""
        is_a_fix = any(fix.cause == "communication" for fix, _ in self._ranked)
        return [] if is_a_fix else self._rank_causes

    @property
    def _is_about_ranks(self) -> bool:
        return self.conclusions[0].key in {cause.finding.key for cause in self._rank_causes}

    def _figures(self) -> Iterator[ReportFigure | None]:
        from analysis_utils.ring import figures as of_ranks
        from analysis_utils.trace import figures, step_figure

        if self._is_about_ranks:
            yield of_ranks.step_of_each(self)
        yield step_figure.typical_step(self)
        yield figures.where_the_time_goes(self)
        if not self._is_about_ranks:
            yield of_ranks.step_of_each(self)
        yield of_ranks.work_map(self)
        yield figures.against_the_profile(self)
