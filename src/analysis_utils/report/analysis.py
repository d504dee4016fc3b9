"""`Analysis`: a kind's results, with their findings and figures."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import count
from typing import TYPE_CHECKING, Any

from analysis_utils import all_clear, wording
from analysis_utils.all_clear import AllClear, Unjudged
from analysis_utils.report.blocks import Change, Findings, Paragraph
from analysis_utils.runs import Finding, Results, Run
from analysis_utils.wording import sentences

if TYPE_CHECKING:
    from analysis_utils.report.style import ReportFigure

FORMAT_VERSION = 1


class Analysis(Results):
    """What a run shows. Each kind adds its own tables and models as attributes."""

    _can_fail = False
    """Whether `has_fault` can be true for this kind."""

    @property
    def description(self) -> str:
        """What this run is, and any guess that reading it took."""
        return sentences(*self.run.context.get("premises", []), self._describe())

    @cached_property
    def conclusions(self) -> list[Finding]:
        """The findings as data, each with its `title`, `detail` and `numbers`."""
        return all_clear.settled(self._proposed, self.unjudged)

    @cached_property
    def _proposed(self) -> list[Finding]:
        return self._conclude()

    @cached_property
    def unjudged(self) -> list[Unjudged]:
        """The parts about which the findings say nothing. An important one bars any all-clear."""
        return [*self._unjudged(), *dropped_rows(self.run)]

    @property
    def is_inconclusive(self) -> bool:
        """Whether `--check` can neither pass nor fail, because something important is unjudged."""
        return self._can_fail and not self.has_fault and bool(all_clear.important(self.unjudged))

    @property
    def cautions(self) -> list[Finding]:
        """The findings on how far the run can be trusted, which a comparison repeats."""
        return []

    @property
    def findings(self) -> list[str]:
        """Plain sentences, most important first."""
        return list(map(str, self.conclusions))

    @property
    def summary(self) -> dict[str, Any]:
        """The findings and their numbers, as plain data that is valid JSON."""
        common = {"rows": len(self.run.table), "notes": self.run.notes, "findings": self.findings}
        common["unjudged"] = [part.record() for part in self.unjudged]
        return summary_of(self.run.kind, common | self.details())

    @property
    def next_steps(self) -> list[str]:
        """What to do, as sentences, most important first."""
        own = self._next_steps()
        remedies = all_clear.remedies(all_clear.important(self.unjudged))
        steps = [*remedies, *own] if self._is_withheld else [*own, *remedies]
        if not steps and isinstance(self.conclusions[0], AllClear):
            return ["Nothing needs to change, as far as this run shows."]
        return list(dict.fromkeys(steps))

    @property
    def change(self) -> Change | None:
        """For the top of the page: the one thing to do, and what was not judged."""
        if not (gaps := all_clear.important(self.unjudged)):
            return self._change()
        if self._is_withheld or not (own := self._change()):
            return Change(all_clear.in_brief(gaps), all_clear.LEAD)
        return replace(own, unjudged=all_clear.in_brief(gaps))

    @property
    def _is_withheld(self) -> bool:
        """Whether nothing was found, and yet no all-clear could be given."""
        return isinstance(self._proposed[0], AllClear) and bool(all_clear.important(self.unjudged))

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
    def _conclude(self) -> list[Finding]:
        """At least one finding. Each claim that nothing is wrong must be an `AllClear`."""

    def _unjudged(self) -> list[Unjudged]:
        return []

    def _next_steps(self) -> list[str]:
        """Without the remedies for what was not judged, and without "nothing to do"."""
        return []

    def _change(self) -> Change | None:
        steps = self._next_steps() or self.next_steps
        return Change(steps[0], "What to do:") if steps else None

    @abstractmethod
    def _figures(self) -> Iterator[ReportFigure | None]:
        """Each is drawn, and matplotlib imported, only once it is asked for."""

    def __repr__(self) -> str:
        return f"{self.description}\n{Findings(self.conclusions)!r}"

    def _repr_html_(self) -> str:
        return self.html()

    def html(self) -> str:
        return Paragraph(self.description).html() + Findings(self.conclusions).html()


def dropped_rows(run: Run) -> list[Unjudged]:
    if not (lost := run.context.get("dropped")):
        return []
    rows = lost["rows"]
    return [
        Unjudged(
            f"{wording.count(rows, 'line')} that looked like data",
            sentences(*lost["notes"][:3]),
            "Mend or delete those lines." if rows > 1 else "Mend or delete that line.",
            rows / (rows + len(run.table)),
        )
    ]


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
