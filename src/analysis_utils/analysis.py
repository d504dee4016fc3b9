"""`analyse`, and what the analyses of all kinds have in common."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

from analysis_utils import kinds
from analysis_utils.errors import InputError
from analysis_utils.runs import Run

if TYPE_CHECKING:
    import pandas as pd

    from analysis_utils.report.blocks import Story

SUMMARY_VERSION = 1


class Analysis(ABC):
    """What a run shows. Each kind adds its own tables and models as attributes."""

    def __init__(self, run: Run, options: dict[str, Any]) -> None:
        self.run = run
        self.options = {name: value for name, value in options.items() if value is not None}

    @property
    @abstractmethod
    def description(self) -> str:
        """What this run is, in a sentence."""

    @property
    @abstractmethod
    def findings(self) -> list[str]:
        """Plain sentences, most important first."""

    @property
    def has_fault(self) -> bool:
        """Whether `summary --check` fails. A slow shape or request is no fault."""
        return False

    @property
    def summary(self) -> dict[str, Any]:
        """The findings and their numbers, as plain data that is valid JSON."""
        common = {
            "format_version": SUMMARY_VERSION,
            "kind": self.run.kind,
            "rows": len(self.run.table),
            "notes": self.run.notes,
            "findings": self.findings,
        }
        return plain(common | self._details())

    @abstractmethod
    def _details(self) -> dict[str, Any]:
        """The summary's keys for this kind."""

    def _measures(self) -> pd.DataFrame:
        """What `compare` matches: key columns, `group` and `seconds`.

        Optional are `error` (the standard error of log seconds), `tick` (the least change that
        the timer shows, in log seconds) and `problem` (the name of a dip or fault).
        """
        raise NotImplementedError

    @abstractmethod
    def _story(self) -> Story:
        """The report's sections for this kind."""

    def __repr__(self) -> str:
        return "\n".join([self.description, *(f"- {finding}" for finding in self.findings)])

    def _repr_html_(self) -> str:
        from analysis_utils.report.blocks import Bullets, Paragraph

        return Paragraph(self.description).html() + Bullets(self.findings, lead=True).html()


def analyse(run: Run, **options: Any) -> Analysis:
    """Analyse a loaded run. For a GEMM run, `tile=(256, 128)` and `sms=108` pin the hardware."""
    if not isinstance(run, Run):
        raise InputError("analyse() takes a Run: call load() on the name or path first.")
    module = kinds.analyser(run.kind)
    return module.analyse(run, **kinds.given(options, module, run.kind))


def plain(value: Any) -> Any:
    if hasattr(value, "to_dict"):
        return plain(value.to_dict("records"))
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
