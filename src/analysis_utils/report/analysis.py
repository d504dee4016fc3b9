"""`Analysis`, a kind's results with their words, and its two forms: a summary and a `Report`."""

from __future__ import annotations

import math
import platform
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from importlib.metadata import version
from itertools import accumulate, count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from analysis_utils import wording
from analysis_utils.files.paths import RAW
from analysis_utils.privacy import redact
from analysis_utils.report.blocks import (
    Bullets,
    Figure,
    Findings,
    Heading,
    Paragraph,
    Part,
    Story,
    Table,
    show,
)
from analysis_utils.runs import Finding, Results
from analysis_utils.wording import sentences

if TYPE_CHECKING:
    import matplotlib.figure
_GRAVE_LOSS = 0.1
"""From this share of dropped rows on, the findings begin with that."""
FORMAT_VERSION = 1
ANSWER = "analysis_utils"
"""The key under which the title's metadata hold the kind and the top finding."""
_FEWEST_FINDINGS, _MOST_FINDINGS, _CHARACTERS = 3, 5, 1100
"""What leaves room for the figure on the first screen."""
_PACKAGES = ["analysis-utils", "pandas", "numpy", "scipy", "statsmodels", "seaborn"]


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
        return [Finding(title, detail, {"rows": rows, "share": share})]

    @property
    def findings(self) -> list[str]:
        """Plain sentences, most important first."""
        return list(map(str, self.conclusions))

    @property
    def summary(self) -> dict[str, Any]:
        """The findings and their numbers, as plain data that is valid JSON."""
        common = {"rows": len(self.run.table), "notes": self.run.notes, "findings": self.findings}
        return summary_of(self.run.kind, common | self.details())

    def figures(self) -> dict[str, matplotlib.figure.Figure]:
        """Every figure of the report, in its order, by name. The top one is "headline".

        Examples
        --------
        >>> analysis.figures()["headline"].savefig("headline.pdf")
        """
        story, drawn = self.story(), {}
        for part in [story.headline, *story.evidence, *story.model, *story.advice]:
            if isinstance(part, Figure):
                name = "headline" if part is story.headline else part.name
                names = (f"{name} {i}" if i > 1 else name for i in count(1))
                drawn[next(free for free in names if free not in drawn)] = part.drawn()
        return drawn

    @abstractmethod
    def _describe(self) -> str: ...

    @abstractmethod
    def _conclude(self) -> list[Finding]: ...

    @abstractmethod
    def story(self) -> Story:
        """The report's sections. It imports the figures, so that findings never wait for that."""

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


class Report:
    """Each method displays one section in the notebook."""

    def __init__(self, analysis: Analysis) -> None:
        self._analysis = analysis
        self._run = analysis.run

    @cached_property
    def _story(self) -> Story:
        return self._analysis.story()

    def answer(self) -> None:
        findings = self._analysis.conclusions
        answer = {"kind": self._run.kind, "finding": wording.shorten(str(findings[0]), 2000)}
        show(Heading(self._run.name, level=1), metadata={ANSWER: answer})
        lengths = accumulate(len(str(finding)) for finding in findings[:_MOST_FINDINGS])
        count = max(sum(length <= _CHARACTERS for length in lengths), _FEWEST_FINDINGS)
        show(
            Paragraph(self._analysis.description),
            self._story.change,
            Findings(findings[:count]),
            self._story.headline,
        )
        if further := findings[count:]:
            show(Heading("Further findings", 3), Findings(further))
        show(*self._story.lookup)

    def evidence(self) -> None:
        _section("The evidence", self._story.evidence)

    def model(self) -> None:
        _section("The model, and how well it fits", self._story.model)

    def advice(self) -> None:
        _section("What to do", self._story.advice)

    def notes(self) -> None:
        notes = self._run.notes
        nothing = Paragraph("Nothing was dropped, repaired or assumed.")
        _section("What was cleaned or assumed", [Bullets(notes) if notes else nothing])

    def provenance(self) -> None:
        import pandas as pd

        options = self._run.options | self._analysis.options
        given = [f"{name} = {redact(str(value))}" for name, value in options.items()]
        facts = [
            ("Parameters", ", ".join(given) or "the defaults"),
            ("Versions", ", ".join(f"{name} {version(name)}" for name in _PACKAGES)),
            ("Python", platform.python_version()),
        ]
        # Names only: a report gets passed around, and its author's folders are their own affair.
        namesakes = Counter(path.name for path in self._run.files)
        files = []
        for path, checksum in self._run.files.items():
            parts_shown = 2 if namesakes[path.name] > 1 else 1
            name = "/".join(Path(redact(str(path))).parts[-parts_shown:])
            files.append((f"{name} (bundled)" if path.is_relative_to(RAW) else name, checksum))
        parts: list[Part] = [Bullets([f"{name}: {value}" for name, value in facts])]
        if files:
            parts.insert(0, Table(pd.DataFrame(files, columns=["file", "SHA-256"]), most_rows=16))
        _section("Provenance", parts)


def _section(title: str, parts: list[Part]) -> None:
    if parts:
        show(Heading(title), *parts)
