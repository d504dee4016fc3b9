"""The analysis of a request trace, as `analyse` returns it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from analysis_utils.all_clear import Unjudged
from analysis_utils.latency import findings, gaps
from analysis_utils.latency.results import LatencyResults
from analysis_utils.report.analysis import Analysis
from analysis_utils.report.blocks import Change
from analysis_utils.runs import Finding
from analysis_utils.wording import count, listing

if TYPE_CHECKING:
    from analysis_utils.report.style import ReportFigure


class LatencyAnalysis(LatencyResults, Analysis):
    def _describe(self) -> str:
        cold, failed = self.outcomes.sum()
        cut_off = len(self.cut_off)
        warm = len(self.run.table) - cold - failed - cut_off - len(self.suspects)
        kinds = [f"{warm:,} warm", f"{cold:,} cold", f"{failed:,} failed"]
        if cut_off:
            kinds.append(f"{cut_off:,} cut off by the end of the run")
        if len(self.suspects):
            kinds.append(f"{len(self.suspects):,} that may have failed")
        return (
            f"{count(len(self.run.table), 'request')} in {count(len(self.outcomes), 'group')}: "
            f"{listing(kinds)}."
        )

    @property
    def cautions(self) -> list[Finding]:
        return list(filter(None, [findings.correlated(self)]))

    def _conclude(self) -> list[Finding]:
        return findings.write(self)

    def _unjudged(self) -> list[Unjudged]:
        return gaps.unjudged(self)

    def _next_steps(self) -> list[str]:
        return findings.next_steps(self)

    def _change(self) -> Change | None:
        return super()._change() if len(self.outcomes) > 1 else None

    def _figures(self) -> Iterator[ReportFigure | None]:
        from analysis_utils.latency import figures

        yield figures.medians(self)
        yield figures.phases(self)
        yield figures.over_time(self)
