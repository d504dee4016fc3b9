"""The analysis of a sweep, as `analyse` returns it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from analysis_utils.all_clear import AllClear, Unjudged, important
from analysis_utils.gemm.read.plausibility import exchanged_operations
from analysis_utils.gemm.report import (
    alignment,
    conditions,
    findings,
    gaps,
    implementations,
    which_to_use,
)
from analysis_utils.gemm.results import GemmResults
from analysis_utils.gemm.shapes import copies
from analysis_utils.report.analysis import Analysis
from analysis_utils.report.blocks import Change, show
from analysis_utils.runs import Finding
from analysis_utils.wording import count, listing, number, sentences

if TYPE_CHECKING:
    from analysis_utils.report.style import ReportFigure


class GemmAnalysis(GemmResults, Analysis):
    def _describe(self) -> str:
        rows, series = self.rows, self.rows.series.unique()
        what = f"{count(len(rows), 'GEMM timing')} of {count(len(self._fit.shapes), 'shape')}"
        if rows.op.nunique() > 1:
            what += f" in {count(rows.op.nunique(), 'operation')}"
        if len(series) == 1 and series[0] != "gemm":
            what += f" of {series[0]}"
        if types := [name for name in rows.dtype.unique() if name]:
            what += f" ({listing(types)})"
        speeds = dict.fromkeys(number(rows.tflops.agg(end)) for end in ("min", "max"))
        parts = [f"{what}, at {' to '.join(speeds)} TFLOP/s. A shape is (m × k) @ (k × n)."]
        for name in ("layout", "device"):
            if rows[name].nunique() > 1:
                parts.append(f"Its {count(rows[name].nunique(), name)} are analysed apart.")
        if pasted := copies(self.run.table).sum():
            parts.append(f"Exact copies count once: that leaves out {count(pasted, 'timing')}.")
        if outrun := len(self.run.table) - pasted - len(rows):
            parts.append(
                f"Those are of each shape's fastest kernel. With {count(outrun, 'more timing')}, "
                "they also rank the kernels."
            )
        parts.append(conditions.description(self.model.conditions))
        if exchanged_operations(rows):
            parts.append("Some operations ran each other's shapes: see the notes.")
        return sentences(*parts)

    def show_causes(self) -> None:
        """In a notebook: each dip and its cause, the hardware, and the error on held-out shapes."""
        from analysis_utils.gemm import figures, remarks, tables

        show(figures.causes(self), remarks.least_dip(self), figures.losses(self))
        show(tables.worst_dips(self), tables.hardware_terms(self), remarks.hardware_evidence(self))
        show(figures.hardware_scores(self), remarks.held_out_error(self), figures.held_out(self))

    @property
    def main_regression(self) -> Any:
        """That of the operation which loses most to alignment."""
        return self.regressions.get(self.shapes_of().series.iloc[0])

    def details(self) -> dict[str, Any]:
        found = self.model.conditions
        return super().details() | {
            "columns": conditions.uses(found, self.rows),
            "held_alignment": found.compared,
        }

    @property
    def paired_regression(self) -> tuple[str, Any] | None:
        """What the first comparison of implementations is of, and its statsmodels result."""
        contests = implementations.by_weight(self)
        if not contests or not contests[0].estimate.regression:
            return None
        first = contests[0]
        return f"{first.name} against {first.against}", first.estimate.regression

    def _next_steps(self) -> list[str]:
        from analysis_utils.gemm.report import changes

        return which_to_use.advice(self) + changes.next_steps(self)

    def _change(self) -> Change | None:
        from analysis_utils.gemm.report import changes

        choices = which_to_use.advice(self)
        if not choices or self.conclusions[0].key == "impossible_speed":
            return changes.first_change(self, self.conclusions)
        more = f"What to do, below, has {count(len(choices) - 2, 'more choice')}."
        can_gain = len(self._fit.matches) or alignment.costly(self._fit)
        sizes = changes.first_change(self, self.conclusions) if can_gain else None
        return Change(
            sentences(*choices[:2], more * bool(choices[2:]), sizes.text if sizes else "")
        )

    def _conclude(self) -> list[Finding]:
        rows = self.rows.assign(period_loss=self.period_loss)
        first, *rest = findings.in_order(self._fit, rows, self.regimes, self.model.conditions)
        if gaps.order_matters(self):
            first = replace(first, title=f"{first.title}, if n and k are not exchanged")
        compared = implementations.findings(self)
        rest = implementations.misalignment_findings(self) + rest
        # A tie that the gaps withhold says nothing, so it must not stand before a loss.
        is_withheld = compared and isinstance(compared[0], AllClear) and important(self.unjudged)
        if first.key == "impossible_speed" or (is_withheld and gaps.has_a_loss(self)):
            return [first, *compared, *rest]
        return [*compared[:2], first, *compared[2:], *rest]

    def _unjudged(self) -> list[Unjudged]:
        return gaps.of(self)

    def _figures(self) -> Iterator[ReportFigure | None]:
        from analysis_utils.gemm import figures, implementation_views

        yield implementation_views.ratios(self)
        yield figures.headline(self)
        yield figures.curves(self)
        yield figures.residuals(self.main_regression)
        yield figures.effects(self)
        yield figures.tile_steps(self)
        yield figures.regimes(self)
        yield figures.causes(self)
        yield figures.losses(self)
        yield figures.hardware_scores(self)
        yield figures.held_out(self)
