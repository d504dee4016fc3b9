"""`Analysis`: a kind's results, with their findings and figures."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterator
from functools import cached_property
from itertools import count
from typing import TYPE_CHECKING, Any

from analysis_utils import wording
from analysis_utils.report.blocks import Change, Findings, Paragraph
from analysis_utils.runs import Finding, Results
from analysis_utils.wording import sentences

if TYPE_CHECKING:
    from analysis_utils.report.style import ReportFigure
_GRAVE_LOSS = 0.1
"""From this share of dropped rows on, the findings begin with that."""
FORMAT_VERSION = 1


class Analysis(Results):
    """What a run shows. Each kind adds its own tables and models as attributes."""

    @property
    def description(self) -> str:
        """What this run is, and any guess that reading it took."""
        return sentences(*self.run.context.get("premises", []), self._describe())

    @cached_property
    def conclusions(self) -> list[Finding]:
        """The findings as data, each with its `title`, `detail` and `numbers`."""
        found, loss = self._conclude(), self._dropped_rows()
        is_grave = loss and loss[0].numbers["share"] >= _GRAVE_LOSS
        return loss + found if is_grave else found + loss

    @property
    def cautions(self) -> list[Finding]:
        """The findings on how far the run can be trusted, which a comparison repeats."""
        return self._dropped_rows()

    def _dropped_rows(self) -> list[Finding]:
        if not (lost := self.run.context.get("dropped")):
            return []
        rows, share = lost["rows"], lost["rows"] / (lost["rows"] + len(self.run.table))
        title = f"{wording.count(rows, 'line')} that looked like data could not be used"
        detail = sentences(*lost["notes"][:3], "These findings say nothing of what stood there.")
        return [Finding("dropped_rows", title, detail, {"rows": rows, "share": share})]

    @property
    def findings(self) -> list[str]:
        """Plain sentences, most important first."""
        return list(map(str, self.conclusions))

    @property
    def summary(self) -> dict[str, Any]:
        """The findings and their numbers, as plain data that is valid JSON."""
        common = {"rows": len(self.run.table), "notes": self.run.notes, "findings": self.findings}
        return summary_of(self.run.kind, common | self.details())

    @property
    def next_steps(self) -> list[str]:
        """What to do, as sentences, most important first."""
        return []

    @property
    def change(self) -> Change | None:
        """The one thing to do, for the top of the page."""
        return Change(self.next_steps[0], "What to do:") if self.next_steps else None

    @property
    def main_regression(self) -> Any:
        """The one of `regressions` that matters most; None if there is none."""
        return next(iter(self.regressions.values()), None)

    def headline(self) -> ReportFigure | None:
        """The figure that shows the first finding."""
        return next(filter(None, self._figures()), None)

    def figures(self) -> dict[str, ReportFigure]:
        """Every figure of the report, in its order, by name. The top one is "headline".

        Examples
        --------
        >>> analysis.figures()["headline"].savefig("headline.pdf")
        """
        drawn: dict[str, ReportFigure] = {}
        for figure in filter(None, self._figures()):
            names = (f"{figure.name} {i}" if i > 1 else figure.name for i in count(1))
            drawn[next(n for n in names if n not in drawn) if drawn else "headline"] = figure
        return drawn

    @abstractmethod
    def _describe(self) -> str: ...

    @abstractmethod
    def _conclude(self) -> list[Finding]: ...

    @abstractmethod
    def _figures(self) -> Iterator[ReportFigure | None]:
        """Each is drawn, and matplotlib imported, only once it is asked for."""

    def __repr__(self) -> str:
        return f"{self.description}\n{Findings(self.conclusions)!r}"

    def _repr_html_(self) -> str:
        return self.html()

    def html(self) -> str:
        return Paragraph(self.description).html() + Findings(self.conclusions).html()


def summary_of(kind: str, content: dict[str, Any]) -> dict[str, Any]:
    return _plain({"format_version": FORMAT_VERSION, "kind": kind} | content)


def _plain(value: Any) -> Any:
    if hasattr(value, "to_dict"):
        return _plain(value.to_dict("records"))
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | Iterator):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
