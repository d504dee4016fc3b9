"""What all comparisons share: when a change fails the check, and when it is too vague to pass."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import pandas as pd

from analysis_utils.all_clear import AllClear, Unjudged
from analysis_utils.files.tables import words
from analysis_utils.report.analysis import Analysis, dropped_rows
from analysis_utils.runs import Finding, Run
from analysis_utils.wording import percent, percent_interval

Speed = Mapping[str, float]
"""A `change` in speed with the `low` and `high` ends of its interval. -0.05 is 5% slower."""
NO_SPEED = dict.fromkeys(["change", "low", "high"], float("nan"))
_CLEAR_LOSS = 0.15


class BaseComparison(Analysis):
    _can_fail = True
    gpus: tuple[str, str] | None = None
    """The baseline's and the run's, if they are different ones."""

    def __init__(self, baseline: Run, other: Run, rows: pd.DataFrame, threshold: float) -> None:
        self.runs, self.threshold = (baseline, other), threshold
        super().__init__(_joined(baseline, other, rows), {"threshold": threshold})

    def details(self) -> dict[str, Any]:
        """The keys that every comparison has."""
        lists = ["regressions", "improvements", "groups", "came", "went", "unmatched"]
        verdict = {"regressed": self.has_fault, "gpus": self.gpus}
        return NO_SPEED | verdict | {name: [] for name in lists}

    def _unjudged(self) -> list[Unjudged]:
        parts = [within(part, run) for run in self.runs for part in dropped_rows(run)]
        if not self.gpus:
            return parts
        two_gpus = Unjudged(
            "any change but that of the device",
            "The runs are from different devices, so --check can neither pass nor fail.",
            "Time both on the same kind of GPU.",
            share=1,
        )
        return [two_gpus, *parts]

    def _change(self) -> None:
        """A comparison advises no change, so the box at the top holds only what was not judged."""

    def _no_regression(self, detail: str) -> Finding:
        return AllClear(
            "no_regression",
            f"No regression of {percent(self.threshold)} or more was found",
            detail,
            {"threshold": self.threshold},
            question="whether the run regressed",
        )


def is_a_loss(speed: Speed, threshold: float) -> bool:
    return bool(speed["change"] <= -threshold and speed["high"] < 0)


def is_a_gain(speed: Speed, threshold: float) -> bool:
    return bool(speed["change"] >= threshold and speed["low"] > 0)


def clear_loss(threshold: float) -> float:
    """The loss that an interval must rule out before the check passes.

    The threshold itself would ask too much: honest repeats are often noisier than 3%.
    """
    return max(_CLEAR_LOSS, 2 * threshold)


def signed(speed: Speed) -> str:
    """As in "−33% (−35 to −31%)", with the interval if there is one."""
    if pd.isna(speed["low"]):
        return percent(speed["change"], signed=True)
    return percent_interval(speed["change"], speed["low"], speed["high"], signed=True)


def within(part: Unjudged, run: Run) -> Unjudged:
    return replace(part, what=f"{part.what} in {run.name}")


def names_differ(old: str, new: str) -> bool:
    """False for H100 and NVIDIA H100 80GB HBM3, and where either is unnamed."""
    first, second = set(words(old)), set(words(new))
    return not (first <= second or second <= first)


def _joined(before: Run, after: Run, rows: pd.DataFrame) -> Run:
    """The run that a comparison reports on."""
    notes = [
        f"{role}: {note}"
        for role, run in (("Baseline", before), ("Run", after))
        for note in run.notes
    ]
    name = f"{after.name} against {before.name}"
    return Run(after.kind, rows, notes, name, before.files | after.files, after.options)
