"""GEMM measurements, from any format, as one tidy table."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from analysis_utils import joining, wording
from analysis_utils.gemm.formats import log
from analysis_utils.gemm.formats import table as tables
from analysis_utils.gemm.formats.columns import parse_mapping
from analysis_utils.gemm.formats.timings import checked_unit
from analysis_utils.gemm.shapes import LARGEST_SIZE, SETUP, SIZES, flops
from analysis_utils.runs import Reading
from analysis_utils.sources import Source

OPTIONS = ("order", "columns", "unit")
COLUMNS = ["op", *SIZES, "tflops", "seconds", "line"]
_LABELS = ["op", *SETUP, "kernel", "grid"]


def recognises(source: Source, options: Mapping[str, Any]) -> bool:
    mapping = parse_mapping(options.get("columns"))
    return log.recognises(source) or tables.recognises(source, mapping)


def read(
    sources: list[Source], order: str | None = None, columns: object = None, unit: object = None
) -> Reading:
    mapping, unit = parse_mapping(columns), None if unit is None else checked_unit(unit)
    table, notes = joining.join(
        sources, lambda source: _read_one(source, order, mapping, unit), skip_bad=True
    )
    if "file" in table:
        table = table.fillna({name: "" for name in _LABELS if name in table})
        notes.insert(0, _pooling(table))
    return table, notes, {}


def _read_one(
    source: Source, order: str | None, mapping: dict[str, str], unit: str | None
) -> tuple[pd.DataFrame, list[str]]:
    if not log.recognises(source):
        if order:
            raise source.error("a table names its m, n and k, so `order` does not apply.")
        table, notes = tables.read(source, mapping, unit)
    elif mapping or unit:
        raise source.error("a log has no columns, so `columns` and `unit` do not apply.")
    else:
        table, notes = log.read(source, order)

    valid = table.tflops.between(1e-15, 1e15)
    for size in (table[name] for name in SIZES):
        valid &= size.between(1, LARGEST_SIZE) & (size == np.floor(size))
    if not valid.all():
        cause = "a size or a timing is missing, or is no positive, finite number"
        notes.append(f"Dropped {wording.lines(table.line[~valid])}: {cause}.")
        table = table[valid.to_numpy()]
    if table.empty:
        raise source.error(" ".join(["holds no GEMM measurement.", *notes]))

    table = table.reset_index(drop=True)
    for name in [*SIZES, "line"]:
        table[name] = table[name].astype("int64")
    for name in filter(table.__contains__, _LABELS):
        codes, texts = pd.factorize(table[name])  # each distinct text is converted only once
        table[name] = texts.astype(str).array.take(codes)
    table["seconds"] = flops(table) / table.tflops / 1e12
    table = table[COLUMNS + [name for name in table if name not in COLUMNS]]
    return table, notes + _beyond_the_peak(table)


def _pooling(table: pd.DataFrame) -> str:
    """What joining the files assumes, and a warning where their shared shapes belie it."""
    note = f"Took the {table.file.nunique()} files for one run"
    note += "." if "device" in table else ", on one GPU with one library."
    keys = [table[name] for name in ["op", *SETUP, *SIZES] if name in table]
    speed = np.log(table.tflops)
    is_shared = table.file.groupby(keys).transform("nunique") > 1
    offset = (speed - speed.groupby(keys).transform("mean"))[is_shared].groupby(table.file).median()
    if not (gap := np.expm1(offset.max() - offset.min())) > 0.1:
        return note
    return (
        f"{note} But on shared shapes {offset.idxmax()} is {wording.percent(gap)} faster than "
        f"{offset.idxmin()}. If their setups differ, use compare or batch instead."
    )


def _beyond_the_peak(table: pd.DataFrame) -> list[str]:
    """No log names its GPU's peak, so the fastest rows as a group stand in for it."""
    if len(table) < 20:
        return []
    setup = [table[name] for name in ("dtype", "device") if name in table]
    # In a wide grid, 19 shapes in 20 can be too small to come near the peak.
    share = 0.95 if len(table) < 10_000 else 0.995
    speed = table.tflops
    top = speed.groupby(setup).transform("quantile", share) if setup else speed.quantile(share)
    suspect = table[speed > 1.5 * top]
    if suspect.empty:
        return []
    return [
        f"Kept {wording.lines(suspect.line)}, though at up to "
        f"{wording.number(suspect.tflops.max())} TFLOP/s that is far above the rest of the run "
        "and may exceed the hardware's peak."
    ]
