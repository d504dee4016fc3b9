"""The tables of a comparison. Each takes one, and gives None if it has no row."""

from typing import Any

import numpy as np
import pandas as pd

from analysis_utils.comparing.traces import changed_sizes
from analysis_utils.gemm.shapes import SIZES
from analysis_utils.report.tables import Table, table
from analysis_utils.trace.tables import label
from analysis_utils.wording import duration, listing, percent, percent_interval

_MOST_ROWS = 8


def groups(comparison: Any) -> Table | None:
    """Each group's typical change, and whether --check fails for it."""
    if not _has_groups(comparison):
        return None
    found = comparison.groups
    change = [
        percent(group.change, signed=True)
        if np.isnan(group.low)
        else percent_interval(group.change, group.low, group.high, signed=True)
        for group in found.itertuples()
    ]
    if comparison.gpus:
        return table(found[["name", "rows"]].assign(change=change))
    check = np.where(found.regressed, "fails", "passes")
    return table(
        found.drop(columns=["low", "high", "regressed"]).assign(change=change, check=check)
    )


def changed(comparison: Any, verdict: str) -> Table | None:
    """The rows that got "slower" or "faster" beyond noise."""
    if not _has_groups(comparison):
        return None
    return table(_readable(comparison.changed(verdict)), _MOST_ROWS)


def dips(comparison: Any) -> Table | None:
    """The dips that came, and then those that went."""
    if not _has_groups(comparison):
        return None
    came, went, keys = comparison.came, comparison.went, comparison.keys
    parts = [
        came[keys].assign(cause=came.problem, dip="came"),
        went[keys].assign(cause=went.problem_before, dip="went"),
    ]
    return table(pd.concat(parts), 2 * _MOST_ROWS)


def paired_shapes(comparison: Any) -> Table | None:
    """For two traces: each shape's time before and after."""
    if comparison.run.kind != "trace":
        return None
    paired = pd.DataFrame(
        {
            "shape": label(shape),
            "changed": listing(changed_sizes(shape)),
            "calls": f"{shape.calls:,}",
            "before": duration(shape.seconds_before),
            "after": duration(shape.seconds),
            "verdict": shape.verdict,
        }
        for shape in comparison.rows.itertuples()
    )
    return table(paired.loc[:, (paired != "").any()], 12)


def unmatched(comparison: Any) -> Table | None:
    """The rows that only one of the runs has."""
    alone = comparison.unmatched
    if comparison.run.kind == "trace":
        shapes = list(map(label, alone.itertuples()))
        listed = {
            "shape": shapes,
            "only in": alone.only_in.tolist(),
            "time": list(map(duration, alone.seconds)),
        }
        return table(listed, _MOST_ROWS)
    is_timed = _has_groups(comparison)
    return table(alone.rename(columns={"only_in": "only in"}), _MOST_ROWS) if is_timed else None


def _has_groups(comparison: Any) -> bool:
    return comparison.run.kind not in ("trace", "collectives")


def _readable(rows: pd.DataFrame) -> pd.DataFrame:
    times = {
        name: rows[name].map(duration) for name in ("seconds_before", "seconds") if name in rows
    }
    sizes = {name: rows[name].map("{:,}".format) for name in SIZES if name in rows}
    readable = rows.assign(
        **times, **sizes, change=rows.change.map(lambda change: percent(change, signed=True))
    )
    return readable.rename(columns={"seconds_before": "before", "seconds": "after"})
