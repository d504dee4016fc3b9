"""The tables of a comparison. Each takes one, and gives None if it has no row."""

from typing import Any

import numpy as np
import pandas as pd

from analysis_utils.comparing.base import signed
from analysis_utils.comparing.findings import Comparison
from analysis_utils.comparing.shapes import changed_sizes
from analysis_utils.comparing.steps import StepComparison
from analysis_utils.gemm.shapes import SIZES
from analysis_utils.report.tables import Table, table
from analysis_utils.trace.tables import label
from analysis_utils.wording import duration, listing, percent, shorten

_MOST_ROWS = 8


def groups(comparison: Any) -> Table | None:
    """Each group's typical change, and the verdict on it."""
    if not _has_groups(comparison):
        return None
    found = comparison.groups
    change = list(map(signed, found.to_dict("records")))
    if comparison.gpus:
        return table(found[["name", "rows"]].assign(change=change))
    is_unjudged = found.name.isin(comparison.unjudged_groups.name)
    # A group's speed is not all that the check looks at, so no group is said to pass it.
    verdict = np.select(
        [found.regressed, is_unjudged, found.improved],
        ["regressed", "not judged", "faster"],
        "no clear change",
    )
    shown = found[["name", "rows", "change", "slower", "faster"]]
    if comparison.run.kind == "latency":  # where a group is one row
        shown = found[["name", "change"]]
    return table(shown.assign(change=change, verdict=verdict))


def parts(comparison: Any) -> Table | None:
    """For timers and traces: what a step is made of, before and after."""
    if not isinstance(comparison, StepComparison):
        return None
    return table(_before_and_after(comparison.parts, "part"))


def operations(comparison: Any) -> Table | None:
    """For timers, the work by operation; for traces, the kernels. The largest change is first."""
    if not isinstance(comparison, StepComparison):
        return None
    name = "kernel" if comparison.run.kind == "trace" else "operation"
    return table(_before_and_after(comparison.operations, name), _MOST_ROWS)


def _before_and_after(rows: pd.DataFrame, name: str) -> dict[str, Any]:
    times = {"before": rows.seconds_before, "after": rows.seconds, "added": rows.added}
    return {name: rows.name.map(shorten)} | {key: t.map(duration) for key, t in times.items()}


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
    if comparison.run.kind != "trace" or comparison.rows.empty:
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
    if comparison.run.kind == "trace":
        alone = comparison.unmatched
        shapes = list(map(label, alone.itertuples()))
        listed = {
            "shape": shapes,
            "only in": alone.only_in.tolist(),
            "time": list(map(duration, alone.seconds)),
        }
        return table(listed, _MOST_ROWS)
    if not _has_groups(comparison):
        return None
    return table(comparison.unmatched.rename(columns={"only_in": "only in"}), _MOST_ROWS)


def _has_groups(comparison: Any) -> bool:
    return isinstance(comparison, Comparison)


def _readable(rows: pd.DataFrame) -> pd.DataFrame:
    times = {
        name: rows[name].map(duration) for name in ("seconds_before", "seconds") if name in rows
    }
    sizes = {name: rows[name].map("{:,}".format) for name in SIZES if name in rows}
    readable = rows.assign(
        **times, **sizes, change=rows.change.map(lambda change: percent(change, signed=True))
    )
    return readable.rename(columns={"seconds_before": "before", "seconds": "after"})
