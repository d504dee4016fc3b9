"""The units that some tables leave unsaid, as Triton's perf_report and aiconfigurator do."""

import re
from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd

from analysis_utils import wording
from analysis_utils.files.sources import Source
from analysis_utils.files.tables import Table, key, numbers, words
from analysis_utils.gemm.read import timings
from analysis_utils.gemm.shapes import element_bytes, elements, flops
from analysis_utils.runs import premise

_PROVIDER = re.compile("triton|blas", re.IGNORECASE)
_OTHER_MEASURE = re.compile("bandwidth|speed.?up|latency|time|gb|ratio", re.IGNORECASE)
_WIDE_RANGE = 8
_STEEPEST = 0.6
"""The most that a log throughput gains with the log work, among a sweep's larger shapes."""
_STEEPEST_FALL = -0.15
# What no GPU exceeds in 16 bits, in TFLOP/s and in bytes a second, and what any machine does.
_PEAK, _BANDWIDTH, _LONGEST_SECONDS = 2500, 2e13, 600
_CALLED = {"tflops": "TFLOP/s", "gflops": "GFLOP/s", "flops": "FLOP/s"}


def of_triton(
    table: Table, names: list[str], work: pd.Series, source: Source
) -> tuple[str | None, list[str]]:
    """Older releases name no unit. A throughput levels off as the work grows; a time does not."""
    if (
        not any(map(_PROVIDER.search, names))
        or any(map(timings.is_any, names))
        or any(_OTHER_MEASURE.search("".join(lines[-1:])) for lines in table.titles.values())
    ):
        return None, []
    values = table.cells[names].apply(numbers, source=source).median(axis=1)
    if not (_slope(work, values) < _STEEPEST and 1 < values[work > 0].max() < 5000):
        return None, []
    return "tflops", [
        "The columns state no unit. Took them for TFLOP/s, as in Triton's tutorial, since they "
        "level off as the work grows. To override that, set unit (--unit)."
    ]


def of_rival_times(
    table: Table, names: list[str], work: pd.Series, source: Source
) -> tuple[str | None, list[str]]:
    """Where one implementation has a time and a throughput, they fix the unit of the others."""
    found = timings.named(table, names)
    rates = {key(timing.subject): timing for timing in found if timing.is_rate}
    bare = [timing for timing in found if not timing.unit]
    rivals = [t.column for t in bare if key(t.subject) not in rates]
    if not rivals or any(timings.possible_units(t) != timings.TIME_UNITS for t in bare):
        return None, []
    for time, unit in product(bare, timings.TIME_UNITS):
        if not (rate := rates.get(key(time.subject))):
            continue
        worded = set(words(time.column)) - set(words(time.subject))
        if not all(worded <= set(words(name)) for name in rivals):  # then another unit is likely
            continue
        implied = timings.tflops(table, replace(time, unit=unit), work, source)
        if abs((implied / timings.tflops(table, rate, work, source)).median() - 1) < 0.25:
            return unit, [
                f"{time.column} agrees with {rate.column} in {unit}, so took that unit for "
                f"{wording.listing(rivals)} too. To override that, set unit (--unit)."
            ]
    return None, []


def _slope(work: pd.Series, values: pd.Series) -> float:
    """Of the larger shapes, on log scales. NaN if their work is too alike to show one."""
    known = pd.DataFrame({"work": work, "value": values}).where(lambda pairs: pairs > 0).dropna()
    large = np.log(known[known.work >= known.work.max() / _WIDE_RANGE**2])
    if large.empty or not np.log(_WIDE_RANGE) <= np.ptp(large.work) < np.inf:
        return np.nan
    return large.work.cov(large.value) / large.work.var()


def of_a_throughput(
    table: Table, names: list[str], shapes: pd.DataFrame, work_per_row: pd.Series, source: Source
) -> tuple[str | None, list[str]]:
    """For a column such as `tput`: the usual unit that gives possible speeds, if only one does."""
    found = timings.named(table, names)
    is_bare = (not t.unit and timings.THROUGHPUT & set(words(t.column)) for t in found)
    if not found or not all(is_bare):
        return None, []
    values = table.cells[[timing.column for timing in found]].apply(numbers, source=source)
    fastest = values.where(values > 0).max(axis=1)
    readings = {unit: fastest * timings.TFLOPS_PER[unit] for unit in _CALLED}
    readings[timings.ROWS_PER_SECOND] = fastest * work_per_row / 1e12
    possible = [unit for unit, tflops in readings.items() if _is_possible(tflops, shapes)]
    if len(possible) != 1:
        return None, []
    (unit,) = possible
    if not _STEEPEST_FALL < _slope(flops(shapes), readings[unit]) < _STEEPEST:
        return None, []
    note = (
        f"{found[0].column} states no unit. Took it for {_CALLED.get(unit, 'rows a second')}, the "
        "only usual unit that gives possible speeds. To override that, set unit (--unit)."
    )
    return unit, [premise(note)]


def _is_possible(tflops: pd.Series, shapes: pd.DataFrame) -> bool:
    """A type that is not stated counts as 16 bits wide."""
    types = shapes["dtype"].unique() if "dtype" in shapes else [""]
    width = min(2, *(element_bytes(name) or 2 for name in types))
    seconds = flops(shapes) / tflops / 1e12
    return bool(
        tflops.max() <= _PEAK * 2 / width
        and (elements(shapes) * width / seconds).max() <= _BANDWIDTH
        and seconds.median() <= _LONGEST_SECONDS
    )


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
