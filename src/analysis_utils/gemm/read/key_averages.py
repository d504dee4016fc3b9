"""The table that PyTorch's profiler prints for `key_averages(group_by_input_shape=True)`."""

import re

import pandas as pd

from analysis_utils.files import prefixes
from analysis_utils.files.sources import Source
from analysis_utils.files.tables import Table
from analysis_utils.gemm.read import products
from analysis_utils.gemm.shapes import SIZES
from analysis_utils.profiler.events import Inputs
from analysis_utils.runs import dropped, premise

_CALLS, _SHAPES = "# of Calls", "Input Shapes"
_ON_THE_GPU = re.compile(r"(?!CPU)[A-Z]+ time avg")
_TENSOR = re.compile(r"\[((?:\d{1,12}(?:, )?)*+)\]")


def recognises(source: Source) -> bool:
    return _CALLS in source.top and "Self CPU" in source.top


def read(source: Source) -> Table:
    names: list[str] = []
    rows, broken = {}, []
    for line, text in enumerate(source.text.split("\n"), start=1):
        cells = re.split(r"\s{2,}", prefixes.strip(text, hosts=False).strip())
        if _CALLS in cells:
            names = cells
        elif cells[0] in products.FIRST_MATRIX and _SHAPES in names:
            if row := _row(dict(zip(names, cells, strict=False))):
                rows[line] = row
            else:
                broken.append(line)
    if not rows:
        raise source.error(
            "is a table of PyTorch's profiler that shows no matmul with its shapes. Profile with "
            "record_shapes=True, and save the trace with prof.export_chrome_trace(path)."
        )
    table = pd.DataFrame(list(rows.values()), list(rows)).fillna("")
    notes = [
        "This is a table of PyTorch's profiler, with the mean time of each matmul. The trace "
        "itself would add types, layouts and kernels: save it with prof.export_chrome_trace(path)."
    ]
    if "device" in table:
        notes.append(premise("The table has no GPU times, so these are the CPU's."))
    return Table(table, notes + dropped(broken, "its shapes or its time are cut short"))


def _row(cells: dict[str, str]) -> dict[str, str] | None:
    op, written = cells.get("Name", ""), cells.get(_SHAPES, "")
    dims = [[int(size) for size in re.findall(r"\d+", own)] for own in _TENSOR.findall(written)]
    on_the_gpu = next(filter(_ON_THE_GPU.fullmatch, cells), None)
    time = cells.get(on_the_gpu or "CPU time avg")
    if not (time and op and (found := products.product(op, Inputs(dims)))):
        return None
    row = {"op": found["op"], "time": time} | {size: str(found[size]) for size in SIZES}
    return row if on_the_gpu else row | {"device": "CPU"}
