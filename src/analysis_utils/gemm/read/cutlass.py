"""The CUTLASS profiler's CSV, as --output writes it or as it ends the printed report."""

import re
from dataclasses import replace
from itertools import takewhile

import pandas as pd

from analysis_utils import wording
from analysis_utils.files import scanner
from analysis_utils.files.sources import Source
from analysis_utils.files.tables import Table, check_names, key, labels
from analysis_utils.gemm.shapes import COLUMN_MAJOR

_MARK = re.compile("Operation ?Kind", re.IGNORECASE)
_ALWAYS = {"Provider", "OperationKind", "Operation", "Disposition", "Status", "Runtime"}
_NAMES = {key(name): name for name in [*_ALWAYS, "Problem", "batch_count", *"mnkABC"]}
_RAN = ["passed", "not_verified", "not verified"]
# With these a kernel of one name is another candidate.
_SETTINGS = ["split_k_mode", "split_k_slices", "raster_order", "swizzle_size"]
_SETTINGS += [f"cluster_{name}" for name in "mnk"]


def _is_header(names: list[str]) -> bool:
    return {_NAMES.get(key(name)) for name in names} >= _ALWAYS


def recognises(source: Source) -> bool:
    # The report that the profiler prints first can be long, but nobody retypes that.
    is_marked = b"OperationKind" in source.utf8 or bool(_MARK.search(source.top))
    return is_marked and bool(scanner.find_marked_header(source, _MARK, _is_header))


def read(source: Source) -> Table:
    sections = scanner.marked_sections(source, _MARK, _is_header)
    records = {line: row for section in sections for line, row in section.records().items()}
    return scanner.joined(source, sections, records)


def translated(table: Table, source: Source) -> Table:
    if not _is_header(list(table.cells)):
        return table
    named = table.cells.rename(columns=lambda name: _NAMES.get(key(name), name))
    check_names(source, list(named), table.header_line)
    text = named.apply(labels)
    is_gemm = text.OperationKind.str.contains("^(?:block.*)?gemm$", case=False)
    has_run = (text.Status.str.lower() == "success") & text.Disposition.str.lower().isin(_RAN)
    notes = [
        "Read the CUTLASS profiler's Runtime as milliseconds. Its GFLOPs also counts the epilogue, "
        "so it is a little higher than the throughput here."
    ]
    if not is_gemm.all():
        kinds = wording.listing(text.OperationKind[~is_gemm].unique())
        notes.append(f"Left out {wording.lines(text.index[~is_gemm])}: {kinds} is no plain GEMM.")
    if (failed := is_gemm & ~has_run).any():
        notes.append(f"Dropped {wording.lines(text.index[failed])}: not run, or a wrong result.")
    if not (is_gemm & has_run).any():
        raise source.error(" ".join(["holds no GEMM measurement.", *notes[1:]]))

    text = text[is_gemm & has_run]
    before = list(takewhile("Problem".__ne__, text))  # what --tags adds
    tags = before if {*before}.isdisjoint(_NAMES.values()) else []
    cells = named.loc[text.index].filter([*tags, "m", "n", "k", "batch_count", "Runtime"])
    cells = cells.rename(columns={"Runtime": "Runtime (ms)"})
    kernel = text.Operation
    for name in (name for name in _SETTINGS if name in text):
        if text[name].groupby(text.Operation).nunique().max() > 1:
            kernel = kernel + f" {name}=" + text[name]
    cells = cells.assign(provider=text.Provider, kernel=kernel, **_operands(text))
    used = [*cells, *_ALWAYS, "A", "B"]
    carried = named.loc[text.index].drop(columns=used, errors="ignore")
    return replace(table, cells=cells, notes=table.notes + notes, open_end=None, carried=carried)


def _operands(text: pd.DataFrame) -> dict[str, pd.Series]:
    """From cells such as "f16:row". In BLAS's letters, a column-major matrix is N."""
    if not {"A", "B", "C"} <= set(text):
        return {}
    a, b, c = (text[name].str.partition(":") for name in "ABC")
    first, second = (operand[2].replace({"column": "N", "row": "T"}) for operand in (a, b))
    types = {"a_type": a[0], "b_type": b[0], "c_type": c[0]}
    result = text.D.str.partition(":") if "D" in text else c
    contiguous = (first + second).map(COLUMN_MAJOR).str[:2] + result[2].map(
        {"column": "m", "row": "n"}
    )
    layouts = {"layout": first + second, "contiguous": contiguous.fillna("")}
    return types | layouts | {"compute_type": text.get("accum", "")}
