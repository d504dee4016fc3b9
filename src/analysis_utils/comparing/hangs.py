"""Two jobs' dumps or logs: whether a fault came, went or changed."""

import re
from collections.abc import Iterator
from typing import Any

import pandas as pd

from analysis_utils.all_clear import AllClear, Unjudged
from analysis_utils.comparing.base import BaseComparison, within
from analysis_utils.report.analysis import Analysis
from analysis_utils.report.style import ReportFigure
from analysis_utils.runs import Finding
from analysis_utils.wording import listing, ranges, sentences, shorten


class HangComparison(BaseComparison):
    def __init__(self, baseline: Analysis, other: Analysis, threshold: float) -> None:
        self.sides = (baseline, other)
        self.faults = [side.details()["fault"] for side in self.sides]
        old, new = (_traits(side.details()) for side in self.sides)
        self.differences = {name: (old[name], new[name]) for name in old if old[name] != new[name]}
        """What differs between the two hangs, with the baseline's and the run's in words."""
        rows = pd.DataFrame({"problem_before": self.faults[:1], "problem": self.faults[1:]})
        super().__init__(baseline.run, other.run, rows, threshold)

    @property
    def has_fault(self) -> bool:
        return bool(self.faults[1] and self.differences)

    def details(self) -> dict[str, Any]:
        went, came = (
            [{"job": "job", "problem": fault}] if fault and self.differences else []
            for fault in self.faults
        )
        return super().details() | {"came": came, "went": went}

    def _describe(self) -> str:
        return "Dumps hold no timings to compare, so these are the verdicts on the two jobs."

    def _conclude(self) -> list[Finding]:
        return [self._verdict(), *(side.conclusions[0].about(side.run.name) for side in self.sides)]

    def _verdict(self) -> Finding:
        had, has = self.faults
        if has and not had:
            return Finding("faults_changed", "A fault appeared")
        if self.has_fault:
            details = (
                f"The {name} was {old}, and is now {new}."
                for name, (old, new) in self.differences.items()
            )
            title = f"The two hangs differ in their {listing(self.differences)}"
            numbers = {"differences": list(self.differences)}
            return Finding("faults_changed", title, sentences(*details), numbers)
        title, question = "No fault came or went", "whether a fault appeared"
        if has:
            title, question = "Both jobs hang in the same way", "whether the two hangs are the same"
        elif had:
            title, question = "The fault is gone", "whether the fault is gone"
        return AllClear("faults_changed", title, question=question)

    def _unjudged(self) -> list[Unjudged]:
        """A gap in the baseline matters only where its fault is to excuse the run's."""
        is_excused = self.faults[1] and not self.differences
        sides = self.sides if is_excused else self.sides[1:]
        parts = [within(part, side.run) for side in sides for part in side.unjudged]
        has_a_cause = self.sides[1].details()["suspect_ranks"] or "mismatch" in str(self.faults[1])
        if is_excused and not has_a_cause:
            why = "Neither shows a suspect or a mismatch, so two causes could look alike."
            parts.append(Unjudged("the cause of either hang", why))
        return list(dict.fromkeys(parts))

    def _figures(self) -> Iterator[ReportFigure | None]:
        yield None


def _traits(hang: dict[str, Any]) -> dict[str, str]:
    """What tells one hang from another, in words.

    The call's number does not, as one bug strikes at different steps. Nor does it matter whether
    an absent rank was silent, said where it stood, or came late and went on.
    """
    sides = [side for side in hang["sides"] if side["op"] and side["standing"] != "moved on"]
    calls = sorted({side["op"] for side in sides})
    fault = "missing_call" if hang["fault"] == "no_dump" else hang["fault"] or ""
    inputs = sorted({sentences(str(side["sizes"]), *side["dtypes"] or []) for side in sides})
    # The numbers in an error, such as a process id, differ between two runs that fail alike.
    errors = [re.sub(r"\d+", "#", error["text"]) for error in hang["errors"][:1]]
    traits = {
        "fault": fault.replace("_", " "),
        "suspect": f"rank {ranges(hang['suspect_ranks'])}" if hang["suspect_ranks"] else "",
        "call": listing(map(shorten, calls)),
        "group": shorten(str(hang["group"] or "")),
        "input": listing(map(shorten, inputs)) if any(side["sizes"] for side in sides) else "",
        "error": listing(shorten(error, 200) for error in errors),
    }
    return {name: text or "unknown" for name, text in traits.items()}
