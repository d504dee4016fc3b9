"""The units that some tables leave unsaid, as Triton's perf_report and aiconfigurator do."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd

from analysis_utils.files.sources import Source
from analysis_utils.files.tables import Table, key, numbers
from analysis_utils.gemm.read import timings

_PROVIDER = re.compile("triton|blas", re.IGNORECASE)
_OTHER_MEASURE = re.compile("bandwidth|speed.?up|latency|time|gb|ratio", re.IGNORECASE)
_WIDE_RANGE = 8


def of_triton(
    table: Table, names: list[str], work: pd.Series, source: Source
) -> tuple[str | None, list[str]]:
    """Older releases name no unit. A throughput levels off as the work grows; a time does not."""
    if (
        not any(map(_PROVIDER.search, names))
        or any(map(timings.parse, names))
        or any(_OTHER_MEASURE.search("".join(lines[-1:])) for lines in table.titles.values())
    ):
        return None, []
    values = table.cells[names].apply(numbers, source=source).median(axis=1)
    known = pd.DataFrame({"work": work, "value": values}).where(lambda pairs: pairs > 0).dropna()
    large = np.log(known[known.work >= known.work.max() / _WIDE_RANGE**2])
    if large.empty or not np.log(_WIDE_RANGE) <= np.ptp(large.work) < np.inf:
        return None, []
    slope = large.work.cov(large.value) / large.work.var()
    if not (slope < 0.6 and 1 < known.value.max() < 5000):
        return None, []
    return "tflops", [
        "The columns state no unit. Took them for TFLOP/s, as in Triton's tutorial, since they "
        "level off as the work grows. To override that, set unit (--unit)."
    ]


def plain_flops(
    table: Table, names: list[str], work: pd.Series, source: Source
) -> list[timings.Timing]:
    """A column called FLOPS is a rate if nothing else is timed, and it does not follow the work."""
    name = next((name for name in names if key(name) == "flops"), None)
    if not name or timings.named(table, [other for other in names if other != name]):
        return []
    ratio = numbers(table.cells[name], source) / work
    return [timings.Timing(name, "flops", "")] if ratio.max() > 1.1 * ratio.min() else []


def of_aiconfigurator(table: Table) -> Table:
    """Its `latency` is in milliseconds."""
    names = {key(name): name for name in table.cells}
    if not {"gemmdtype", "latency"} <= names.keys() or "latencyms" in names:
        return table
    note = "These are aiconfigurator's columns, so read latency as milliseconds."
    return replace(
        table,
        cells=table.cells.rename(columns={names["latency"]: "latency (ms)"}),
        notes=[*table.notes, note],
        open_end="latency (ms)" if table.open_end == names["latency"] else table.open_end,
    )
