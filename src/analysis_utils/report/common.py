"""`Report`: what every kind's notebook displays alike, such as the first screen."""

import platform
from collections import Counter
from dataclasses import replace
from importlib.metadata import version
from itertools import accumulate
from pathlib import Path
from typing import Any

from analysis_utils import wording
from analysis_utils.files.paths import RAW
from analysis_utils.privacy import redact
from analysis_utils.report.analysis import Analysis
from analysis_utils.report.blocks import (
    Bullets,
    Findings,
    Heading,
    Paragraph,
    bullets,
    paragraph,
    show,
)

ANSWER = "analysis_utils"
"""The key under which the title's metadata hold the top finding, for a batch's index."""
_FEWEST_FINDINGS, _MOST_FINDINGS, _CHARACTERS = 3, 5, 1100
"""What leaves room for the figure on the first screen."""
_PACKAGES = ["analysis-utils", "pandas", "numpy", "scipy", "statsmodels", "seaborn"]


class Report:
    """Each method displays one thing about an analysis of any kind. The notebook orders them."""

    def __init__(self, analysis: Analysis) -> None:
        self._analysis = analysis
        self._run = analysis.run
        self._headline_name = ""

    def answer(self) -> None:
        """The title, what to change, the findings, and the figure that shows the first."""
        from IPython.display import display

        analysis, findings = self._analysis, self._analysis.conclusions
        top = {"finding": wording.shorten(str(findings[0]), 2000)}
        if (change := analysis.change) and change.text == findings[0].change:  # so say it once
            findings = [replace(findings[0], change=""), *findings[1:]]
        display(Heading(self._run.name, level=1), metadata={ANSWER: top})
        lengths = accumulate(len(str(finding)) for finding in findings[:_MOST_FINDINGS])
        count = max(sum(length <= _CHARACTERS for length in lengths), _FEWEST_FINDINGS)
        show(paragraph(analysis.description), change, Findings(findings[:count]))
        if headline := analysis.headline():
            self._headline_name = headline.name
            show(headline)
        if further := findings[count:]:
            show(Heading("Further findings", 3), Findings(further))

    def unless_shown(self, figure: Any) -> None:
        """A figure that may have been the headline, and then stands at the top already."""
        if figure and figure.name != self._headline_name:
            show(figure)

    def evidence(self) -> None:
        """Every figure but the headline."""
        show(*list(self._analysis.figures().values())[1:])

    def model(self, fit: Any = None, of: str = "") -> None:
        """The formula and the coefficients of a statsmodels result: by default, the main one.

        `of` names the operation or the group that it was fitted to.
        """
        from analysis_utils.report.tables import coefficients

        if fit := fit or self._analysis.main_regression:
            lead = f"For {of}, the formula" if of else "The formula"
            show(Paragraph(f"{lead} is {fit.model.formula}."), coefficients(fit))

    def advice(self) -> None:
        """What to do next."""
        show(bullets(self._analysis.next_steps))

    def notes(self) -> None:
        """What cleaning dropped, repaired or assumed."""
        show(bullets(self._run.notes) or Paragraph("Nothing was dropped, repaired or assumed."))

    def provenance(self) -> None:
        """The input files with their checksums, the options and the versions."""
        from analysis_utils.report.tables import table

        # Names only: a report gets passed around, and its author's folders are their own affair.
        namesakes = Counter(path.name for path in self._run.files)
        files = []
        for path, checksum in self._run.files.items():
            parts_shown = 2 if namesakes[path.name] > 1 else 1
            name = "/".join(Path(redact(str(path))).parts[-parts_shown:])
            origin = " (bundled)" if path.is_relative_to(RAW) else ""
            files.append({"file": name + origin, "SHA-256": checksum})
        options = self._run.options | self._analysis.options
        given = [f"{name} = {redact(str(value))}" for name, value in options.items()]
        facts = [
            f"Parameters: {', '.join(given) or 'the defaults'}",
            f"Versions: {', '.join(f'{name} {version(name)}' for name in _PACKAGES)}",
            f"Python: {platform.python_version()}",
        ]
        show(table(files, most_rows=16), Bullets(facts))
