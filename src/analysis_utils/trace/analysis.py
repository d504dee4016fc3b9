"""The analysis of a trace, as `analyse` returns it."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING

from analysis_utils.all_clear import Unjudged
from analysis_utils.gemm.sizing.words import cut_the_logits
from analysis_utils.report.analysis import Analysis
from analysis_utils.report.blocks import Change
from analysis_utils.runs import Finding
from analysis_utils.trace import findings, gaps
from analysis_utils.trace.results import TraceResults
from analysis_utils.wording import count, duration, sentences

if TYPE_CHECKING:
    from analysis_utils.profiler.findings import Cause
    from analysis_utils.report.style import ReportFigure


class TraceAnalysis(TraceResults, Analysis):
    def _describe(self) -> str:
        calls, ranks = count(len(self.run.table), "matmul call"), self.trace["files"]
        what = f"Traces of {ranks:,} ranks" if ranks > 1 else "A trace"
        if not self.is_measured:
            ran = f"{what} from the CPU or the meta device, with {calls}."
        else:
            device = self.trace["device"] or "an unnamed GPU"
            ran = f"{what} on {device}, with {calls} and {duration(self.gpu_seconds)} of kernels."
        steps = self.trace["steps"] // ranks
        over = ([count(steps, "step")] if steps > 1 else []) + (["all ranks"] if ranks > 1 else [])
        return sentences(
            ran,
            f"Times are totals over {' and '.join(over)}." if over else "",
            "A shape is (m × k) @ (k × n)." if len(self.shapes) else "",
        )

    def _conclude(self) -> list[Finding]:
        return findings.write(self)

    def _next_steps(self) -> list[str]:
        steps = [cause.advice for cause in self._rank_causes]
        if self.useful_sizes.empty:
            return steps
        return [
            *steps,
            "Change the size where the model defines it, or let au.pad(model, inputs) pad the "
            "linear layers inside each call. Padded tokens need a mask.",
            cut_the_logits("old_size", "If you pad a vocabulary, cut"),
            "To time each shape beside its fix first: analysis-utils measure TRACE -o fixes.csv",
            "To see what it really saved: analysis-utils compare TRACE NEW_TRACE",
        ]

    def _change(self) -> Change | None:
        """For a size, the first finding says what to change."""
        return super()._change() if self._is_about_ranks else None

    def _unjudged(self) -> list[Unjudged]:
        return gaps.unjudged(self)

    @cached_property
    def _rank_causes(self) -> list[Cause]:
        if not self.ranks:
            return []
        from analysis_utils.profiler.findings import causes  # which needs scipy

        return causes(self.ranks)

    @property
    def _is_about_ranks(self) -> bool:
        return self.conclusions[0].key in {cause.finding.key for cause in self._rank_causes}

    def _figures(self) -> Iterator[ReportFigure | None]:
        from analysis_utils.ring import figures as of_ranks
        from analysis_utils.trace import figures

        first_two = [figures.where_the_time_goes, of_ranks.step_of_each]
        yield from (draw(self) for draw in (first_two[::-1] if self._is_about_ranks else first_two))
        yield of_ranks.work_map(self)
        yield figures.against_the_profile(self)
