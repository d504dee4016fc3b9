"""The sections of a report, in the order in which notebooks/report.ipynb shows them."""

import platform
from functools import cached_property
from importlib.metadata import version
from itertools import accumulate

from analysis_utils import wording
from analysis_utils.files.paths import RAW
from analysis_utils.report.analysis import Analysis
from analysis_utils.report.blocks import (
    Bullets,
    Findings,
    Heading,
    Paragraph,
    Part,
    Story,
    Table,
    show,
)

ANSWER = "analysis_utils"
"""The key under which the title's metadata hold the kind and the top finding."""
_FEWEST_FINDINGS, _MOST_FINDINGS, _CHARACTERS = 3, 5, 1100
"""What leaves room for the figure on the first screen."""
_PACKAGES = ["analysis-utils", "pandas", "numpy", "scipy", "statsmodels", "seaborn"]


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
        facts = [
            ("Parameters", ", ".join(f"{k} = {v}" for k, v in options.items()) or "the defaults"),
            ("Versions", ", ".join(f"{name} {version(name)}" for name in _PACKAGES)),
            ("Python", platform.python_version()),
        ]
        # Names only: a report gets passed around, and its author's folders are their own affair.
        files = [
            (f"{path.name} (bundled)" if path.is_relative_to(RAW) else path.name, checksum)
            for path, checksum in self._run.files.items()
        ]
        parts: list[Part] = [Bullets([f"{name}: {value}" for name, value in facts])]
        if files:
            parts.insert(0, Table(pd.DataFrame(files, columns=["file", "SHA-256"]), most_rows=16))
        _section("Provenance", parts)


def _section(title: str, parts: list[Part]) -> None:
    if parts:
        show(Heading(title), *parts)
