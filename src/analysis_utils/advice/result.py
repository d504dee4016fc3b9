"""Advice: an `Analysis` of a question, where the other kinds have a run."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from analysis_utils.all_clear import AllClear, Unjudged, important
from analysis_utils.gemm.shapes import SIZES
from analysis_utils.gemm.sizing.prices import Prices, ProfilePrices
from analysis_utils.report.analysis import Analysis
from analysis_utils.report.blocks import Change, Findings, Heading, show
from analysis_utils.report.tables import Table, table
from analysis_utils.runs import Finding, Run
from analysis_utils.wording import listing, printable, sentences

if TYPE_CHECKING:
    from analysis_utils.report.style import ReportFigure


_CHANGES = (
    "does_not_fit",
    "change_size",
    "try_size",
    "redesign",
    "not_divisible",
    "measured_dip",
    "misaligned_address",
    "unfused_attention",
)
_UNSEEN = (
    "A profile is smooth between the sizes that it was fitted to, so it cannot see a wave or a "
    "slow kernel at one particular size. Only a measurement on your GPU shows those."
)


class Advice(Analysis):
    def __init__(
        self,
        findings: list[Finding],
        candidates: list[dict[str, Any]],
        to_measure: list[dict[str, int]],
        tables: dict[str, pd.DataFrame],
        facts: dict[str, Any] | None = None,
        curves: Callable[[], list[pd.DataFrame]] = list,
        shares: pd.DataFrame | None = None,
        subject: str = "Sizes for one GEMM",
        gaps: Sequence[Unjudged] = (),
    ) -> None:
        self.facts = facts or {}
        """The further keys of its summary."""
        notes = self.facts.pop("notes", [])
        super().__init__(Run("advice", pd.DataFrame(candidates), notes, subject), {})
        self._findings, self.tables, self.to_measure = findings, tables, to_measure
        self._gaps = list(gaps)
        self.candidates = candidates
        """Best first: the sizes, and `speedup` (old time over new) with a 90% interval."""
        self.curves = curves
        """For each size that could change: its `name`, and by `size`, `seconds` and `is_yours`."""
        self.shares = shares
        """By layer, the share of the time that is `needed`, and that is `lost` to its shape."""
        self.provenance = ""
        """Where its times come from."""

    @property
    def subject(self) -> str:
        return self.run.name

    def add(self, findings: Sequence[Finding] = (), gaps: Sequence[Unjudged] = ()) -> None:
        """What only the caller knows. This must come before anyone reads the findings."""
        self._findings = [*self._findings, *findings]
        self._gaps += gaps

    def table(self, title: str) -> Table | None:
        """One of `tables`, to display. None if this advice has no row for it."""
        return table(self.tables.get(title), most_rows=60)

    def details(self) -> dict[str, Any]:
        return {"candidates": self.candidates, "to_measure": self.to_measure} | self.facts

    def _describe(self) -> str:
        return ""

    def _conclude(self) -> list[Finding]:
        return self._findings

    def _unjudged(self) -> list[Unjudged]:
        return self._gaps

    def _change(self) -> Change | None:
        """The first finding is the change, so a box needs it only beside what was not judged."""
        first = self.conclusions[0]
        is_needed = first.key in _CHANGES and important(self.unjudged)
        return Change(f"{first.title}.") if is_needed else None

    def _figures(self) -> Iterator[ReportFigure | None]:
        from analysis_utils.advice import figures

        yield figures.time_by_gemm(self)
        yield figures.around_each_size(self)

    def __repr__(self) -> str:
        tables = (
            f"{title}\n{rows.to_string(index=False)}"
            for title, rows in self.tables.items()
            if len(rows)
        )
        return "\n\n".join([printable(self.subject), repr(Findings(self.conclusions)), *tables])

    def _ipython_display_(self) -> None:
        show(Heading(self.subject, 3), Findings(self.conclusions), self.headline())
        show(*self.titled_tables())

    def titled_tables(self) -> list[Heading | Table]:
        found = ((title, self.table(title)) for title in self.tables)
        return [
            part for title, rows in found if rows is not None for part in (Heading(title, 3), rows)
        ]


def keep(title: str, detail: str, **numbers: Any) -> AllClear:
    return AllClear("keep", title, detail, numbers, question="whether every size can stay")


def gain_text(candidate: dict[str, Any]) -> str:
    return f"{candidate['speedup']:.2f}× ({candidate['low']:.2f} to {candidate['high']:.2f})"


def gain_sentence(candidate: dict[str, Any]) -> str:
    """The same for running text, which has no column to say what the range is."""
    interval = f"{candidate['low']:.2f} to {candidate['high']:.2f}"
    return f"{candidate['speedup']:.2f}× (90% interval {interval})"


def source_of_times(prices: Prices, priced: pd.DataFrame) -> list[Finding]:
    """What a reader must know about these times."""
    if not isinstance(prices, ProfilePrices):
        found = [Finding("noisy_run", "This run is noisy", text) for text in prices.caveats(priced)]
        if names := prices.operations(priced):
            title = f"The times are those of {listing(names, limit=4)}"
            detail = "The run has several operations, and another may gain more or less."
            found.append(Finding("operations", title, detail, {"operations": names}))
        return found
    in_type = f" in {prices.dtype}" if prices.dtype else ""
    detail = sentences(*prices.caveats(priced), _UNSEEN)
    numbers = {"profile": prices.profile.name, "dtype": prices.dtype}
    return [Finding("predicted", f"Times are predicted by {prices.name}{in_type}", detail, numbers)]


def size_records(shapes: pd.DataFrame) -> list[dict[str, int]]:
    return shapes[SIZES].drop_duplicates().to_dict("records")


def around(size: int) -> np.ndarray:
    """The sizes that a curve shows: to past the multiple of 64 on either side."""
    return np.arange(max((size - 1) // 64 * 64 - 8, 1), size // 64 * 64 + 73)
