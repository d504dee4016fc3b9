"""Throughputs in rows or tokens a second, which only the sizes can turn into FLOP/s."""

from dataclasses import replace

import pandas as pd

from analysis_utils import wording
from analysis_utils.files.sources import Source
from analysis_utils.files.tables import Table, key, labels, numbers, split_units
from analysis_utils.gemm.read import timings
from analysis_utils.gemm.read.timings import ROWS_PER_SECOND, Timing
from analysis_utils.gemm.shapes import DIMENSIONS, flops

_BEYOND_ANY_GPU = 5e4  # TFLOP/s


def find(table: Table, names: list[str], unit: str | None, source: Source) -> list[Timing]:
    """A column for each subject. Beside a time or FLOP/s, tokens may be those of a whole model."""
    if unit not in (None, ROWS_PER_SECOND):
        return []
    if any(timing.unit for timing in timings.named(table, names)):
        return []
    found = [timing for name in names if (timing := _stated(table, name))]
    if unit and not found:
        found = timings.named(table, names)
        found = found or [Timing(n, None, n) for n in timings.may_be_timings(table, names, source)]
    best: dict[str, Timing] = {}
    for timing in sorted([t for t in found if not t.subject] or found, key=lambda t: t.rank):
        rival = best.setdefault(key(timing.subject), timing)
        if rival != timing and rival.rank == timing.rank:
            hint = timings.picking(replace(rival, unit=ROWS_PER_SECOND), "Pick one, as in")
            cause = f"{rival.column} and {timing.column} could each be the timing."
            raise source.error(cause, table.header_line, [hint])
    return [replace(timing, unit="tflops") for timing in best.values()]


def _stated(table: Table, name: str) -> Timing | None:
    """By its name, or by the units in its cells."""
    if timings.rows_per_unit(name):
        return timings.parse_row_rate(name)
    units = split_units(table.cells[name])[1]
    if units is not None and all(map(timings.rows_per_unit, units.dropna().unique())):
        return timings.parse(name) or Timing(name, None, name)
    return None


def work_per_row(shapes: pd.DataFrame, size_names: dict[str, str]) -> tuple[pd.Series, str]:
    """The FLOPs of a row, and the size that counts rows: m, unless another is called tokens."""
    counted = next((size for size in DIMENSIONS if "tok" in key(size_names[size])), "m")
    return flops(shapes) / (shapes.batch * shapes[counted]), counted


def as_tflops(
    table: Table,
    rates: list[Timing],
    shapes: pd.DataFrame,
    size_names: dict[str, str],
    source: Source,
) -> tuple[Table, list[str]]:
    """The table with those columns in TFLOP/s, and a note."""
    work, counted = work_per_row(shapes, size_names)
    converted = {rate.column: _rows(table, rate.column, source) * work / 1e12 for rate in rates}
    for name, tflops in converted.items():
        if tflops.median() > _BEYOND_ANY_GPU:
            cause = f"no GPU reaches the values of {name}, read as rows a second."
            raise source.error(cause, table.header_line)
    rows = counted if (shapes.batch == 1).all() else f"batch × {counted}"
    note = f"Read {wording.listing(converted)} as rows a second, where a call has {rows} rows."
    cells = table.cells.assign(**{name: own.to_numpy() for name, own in converted.items()})
    return replace(table, cells=cells), [note]


def _rows(table: Table, name: str, source: Source) -> pd.Series:
    cells, units = split_units(table.cells[name])
    usual = timings.rows_per_unit(name) or 1.0
    if units is None:
        return numbers(cells, source) * usual
    scale = labels(units).map(lambda unit: timings.rows_per_unit(unit) if unit else usual)
    return numbers(cells, source) * scale.astype(float)
