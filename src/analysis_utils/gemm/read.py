"""GEMM measurements, from any format, as one tidy table."""

import numpy as np
import pandas as pd

from analysis_utils import wording
from analysis_utils.errors import InputError
from analysis_utils.gemm import read_log, read_table
from analysis_utils.gemm.shapes import LARGEST_SIZE, SIZES, flops
from analysis_utils.runs import Reading
from analysis_utils.sources import Source

OPTIONS = ("order",)
COLUMNS = ["op", *SIZES, "tflops", "seconds", "line"]


def recognises(source: Source) -> bool:
    return read_log.recognises(source) or read_table.recognises(source)


def read(sources: list[Source], order: str | None = None) -> Reading:
    if len(sources) == 1:
        return *_read_one(sources[0], order), {}
    tables, notes = [], []
    for source in sources:
        try:
            table, own_notes = _read_one(source, order)
        except InputError as error:
            notes.append(f"Skipped {error}")
            continue
        tables.append(table.assign(file=source.name))
        notes += [f"{source.name}: {note}" for note in own_notes]
    if not tables:
        raise InputError(notes[0].removeprefix("Skipped "))
    notes.insert(0, f"Took the {len(tables)} files for one run, on one GPU with one library.")
    return pd.concat(tables, ignore_index=True), notes, {}


def _read_one(source: Source, order: str | None) -> tuple[pd.DataFrame, list[str]]:
    if read_log.recognises(source):
        table, notes = read_log.read(source, order)
    elif order:
        raise source.error("a table names its m, n and k, so `order` does not apply.")
    else:
        table, notes = read_table.read(source)

    sizes = table[SIZES]
    valid = ((sizes >= 1) & (sizes <= LARGEST_SIZE) & (sizes % 1 == 0)).all(axis=1)
    valid &= table.tflops.between(1e-15, 1e15)
    if not valid.all():
        cause = "a size or a timing is missing, or is no positive, finite number"
        notes.append(f"Dropped {wording.lines(table.line[~valid])}: {cause}.")
    if not valid.any():
        raise source.error(" ".join(["holds no GEMM measurement.", *notes]))

    table = table[valid].astype(dict.fromkeys([*SIZES, "line"], "int64")).reset_index(drop=True)
    table["seconds"] = flops(table) / table.tflops / 1e12
    table = table[COLUMNS + [name for name in table if name not in COLUMNS]]
    return table, notes + _beyond_the_peak(table)


def _beyond_the_peak(table: pd.DataFrame) -> list[str]:
    """No log names its GPU's peak, so the fastest rows as a group stand in for it."""
    if len(table) < 20:
        return []
    by_type = table.tflops.groupby(table.get("dtype", np.zeros(len(table))))
    suspect = table[table.tflops > 1.5 * by_type.transform("quantile", 0.95)]
    if suspect.empty:
        return []
    return [
        f"Kept {wording.lines(suspect.line)}, though at up to "
        f"{wording.number(suspect.tflops.max())} TFLOP/s that is far above the rest of the run "
        "and may exceed the hardware's peak."
    ]
