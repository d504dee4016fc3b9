"""Advice, as data and as a display."""

from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from analysis_utils.analysis import SUMMARY_VERSION, plain
from analysis_utils.report.blocks import Block, Bullets, Heading, Table


@dataclass(repr=False)
class Advice:
    findings: list[str]
    candidates: list[dict[str, Any]]
    """Best first: the sizes, and `speedup` (old time over new) with a 90% interval."""
    to_measure: list[dict[str, int]]
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)

    @property
    def summary(self) -> dict[str, Any]:
        common = {"format_version": SUMMARY_VERSION, "kind": "advice", "findings": self.findings}
        found = {"candidates": self.candidates, "to_measure": self.to_measure}
        return plain(common | found | self.details)

    def _blocks(self) -> list[Block]:
        blocks: list[Block] = [Bullets(self.findings, lead=True)]
        for title, table in self.tables.items():
            blocks += [Heading(title, 3), Table(table)] if len(table) else []
        return blocks

    def __repr__(self) -> str:
        tables = (
            f"{title}\n{table.to_string(index=False)}"
            for title, table in self.tables.items()
            if len(table)
        )
        return "\n\n".join([repr(self._blocks()[0]), *tables])

    def _repr_html_(self) -> str:
        return "".join(block.html() for block in self._blocks())


def gain_text(candidate: dict[str, Any]) -> str:
    return f"{candidate['speedup']:.2f}× ({candidate['low']:.2f} to {candidate['high']:.2f})"
