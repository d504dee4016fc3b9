"""All that the report says about rivals: the explanations of a dip that cannot be ruled out."""

from typing import Any

import pandas as pd

from analysis_utils.gemm.model.causes import has_a_low_clock
from analysis_utils.gemm.shapes import RIVALS
from analysis_utils.runs import Finding
from analysis_utils.wording import count, listing, number, percent, ranges, sentences

_NAMES = {"throttling": "throttling", "cache": "a full cache", "stride": "a power-of-two stride"}
_MEASUREMENTS = {
    "throttling": "time the sweep again in shuffled order",
    "cache": "compare the L2 hit rates of a slow and a fast shape in a profiler",
    "stride": "time the same shapes with 64 spare elements in each row",
}


def among(dips: pd.DataFrame) -> list[str]:
    return [rival for rival in RIVALS if dips[rival].any()]


def names(rivals: list[str]) -> list[str]:
    return [_NAMES[rival] for rival in rivals]


def to_tell(rivals: list[str]) -> str:
    """The end of a finding's first sentence: the measurements that would settle it."""
    if not rivals:
        return ""
    return f"; to tell, {', and '.join(_MEASUREMENTS[rival] for rival in rivals)}"


def of_a_dip(row: Any) -> str:
    rivals = [rival for rival in RIVALS if getattr(row, rival)]
    return f"Not ruled out: {listing(names(rivals))}." if rivals else ""


def findings(rows: pd.DataFrame) -> list[Finding]:
    """What the order of measurement and the clocks show, for rows with their `spell`."""
    slow, is_low = rows[rows.spell > 0], has_a_low_clock(rows)
    lock = "Lock the clocks or let the GPU cool, see that nothing else runs, and measure again."
    if len(slow):
        loss = slow.spell.median()
        title = f"The GPU ran {percent(loss)} slower for part of the run, whatever the shape"
        detail = sentences(
            f"That holds for measurements {ranges(slow.order + 1, 3)} of a shuffled order, so it "
            "is throttling or another process, and no kernel switch.",
            _clocks(slow, rows.drop(slow.index)) if is_low[rows.spell > 0].any() else "",
            lock,
        )
        return [Finding(title, detail, {"loss": loss, "rows": len(slow)})]
    if len(slow := rows[is_low & rows.cause.notna()]):
        title = f"{count(len(slow), 'dip')} ran at a lower clock"
        return [Finding(title, f"{_clocks(slow, rows[~is_low])} {lock}", {"dips": len(slow)})]
    return []


def _clocks(slow: pd.DataFrame, others: pd.DataFrame) -> str:
    low, usual = (number(own.clock_mhz.median()) for own in (slow, others))
    return f"The clock was {low} MHz there, and {usual} MHz otherwise."
