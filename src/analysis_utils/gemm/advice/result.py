"""Advice, as data and as a display."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from analysis_utils.gemm.shapes import SIZES
from analysis_utils.gemm.sizing.prices import Prices, ProfilePrices
from analysis_utils.report.analysis import summary_of
from analysis_utils.report.blocks import Block, Findings, Heading, Table
from analysis_utils.runs import Finding
from analysis_utils.wording import printable, sentences

_UNSEEN = (
    "A profile is smooth between the sizes that it was fitted to, so it cannot see a wave or a "
    "slow kernel at one particular size. Only a measurement on your GPU shows those."
)


@dataclass(repr=False)
class Advice:
    conclusions: list[Finding]
    candidates: list[dict[str, Any]]
    """Best first: the sizes, and `speedup` (old time over new) with a 90% interval."""
    to_measure: list[dict[str, int]]
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)
    curves: Callable[[], list[pd.DataFrame]] = list
    """For each size that could change: its `name`, and by `size` the `seconds` and `is_yours`."""
    shares: pd.DataFrame | None = None
    """By layer, the share of the time that is `needed`, and that is `lost` to its shape."""
    subject: str = "Sizes for one GEMM"
    provenance: str = ""

    @property
    def findings(self) -> list[str]:
        return list(map(str, self.conclusions))

    @property
    def summary(self) -> dict[str, Any]:
        found = {"candidates": self.candidates, "to_measure": self.to_measure}
        return summary_of("advice", {"findings": self.findings} | found | self.details)

    def __repr__(self) -> str:
        tables = (
            f"{title}\n{table.to_string(index=False)}"
            for title, table in self.tables.items()
            if len(table)
        )
        return "\n\n".join([printable(self.subject), repr(Findings(self.conclusions)), *tables])

    def html(self) -> str:
        return Heading(self.subject, 3).html() + self.body(self.conclusions)

    def body(self, findings: list[Finding]) -> str:
        """As HTML: these findings, and the tables."""
        blocks: list[Block] = [Findings(findings)]
        for title, table in self.tables.items():
            blocks += [Heading(title, 3), Table(table)] if len(table) else []
        return "".join(block.html() for block in blocks)

    def _repr_html_(self) -> str:
        return self.html()


def gain_text(candidate: dict[str, Any]) -> str:
    return f"{candidate['speedup']:.2f}× ({candidate['low']:.2f} to {candidate['high']:.2f})"


def gain_sentence(candidate: dict[str, Any]) -> str:
    """The same for running text, which has no column to say what the range is."""
    interval = f"{candidate['low']:.2f} to {candidate['high']:.2f}"
    return f"{candidate['speedup']:.2f}× (90% interval {interval})"


def source_of_times(prices: Prices, priced: pd.DataFrame) -> list[Finding]:
    """What a reader must know about these times."""
    if not isinstance(prices, ProfilePrices):
        return [Finding("This run is noisy", text) for text in prices.caveats(priced)]
    in_type = f" in {prices.dtype}" if prices.dtype else ""
    detail = sentences(*prices.caveats(priced), _UNSEEN)
    numbers = {"profile": prices.profile.name, "dtype": prices.dtype}
    return [Finding(f"Times are predicted by {prices.name}{in_type}", detail, numbers)]


def size_records(shapes: pd.DataFrame) -> list[dict[str, int]]:
    return shapes[SIZES].drop_duplicates().to_dict("records")


def around(size: int) -> np.ndarray:
    """The sizes that a curve shows: to past the multiple of 64 on either side."""
    return np.arange(max((size - 1) // 64 * 64 - 8, 1), size // 64 * 64 + 73)
