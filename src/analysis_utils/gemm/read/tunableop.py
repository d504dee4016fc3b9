"""PyTorch TunableOp's results: operator, parameters, the winning solution, and milliseconds."""

import re

import pandas as pd

from analysis_utils import wording
from analysis_utils.files import prefixes, scanner
from analysis_utils.files.sources import Source
from analysis_utils.files.tables import Table
from analysis_utils.gemm.shapes import ROW_MAJOR
from analysis_utils.runs import dropped

_START = re.compile(r'TunableOp_[\w:<>]{1,120}"? ?([,;\t|]) ?"?[ntc]{2}_\d')
_OPERATOR = re.compile(r"(\w{1,40}?)TunableOp_(\w{1,100})_([NTC]{2})")
_PARAMETERS = re.compile(r"[ntc]{2}_(\d+)_(\d+)_(\d+)(?:_B_(\d+))?(?:_ld(?:_\d+){3})?(\w*)")
_TYPE = re.compile(r"Float\d_\w+?(?=_|$)|[^_]+")
_HOW_READ = (
    "TunableOp prints column-major sizes. Exchanged its m and n, so that m is the rows of "
    "PyTorch's result, as in x @ w.T. Each time is that of the solution that won the tuning."
)


def recognises(source: Source) -> bool:
    return "TunableOp_" in source.top and bool(_START.search(source.top))


def read(source: Source) -> Table:
    separator = _START.findall(source.top)[0]
    rows: dict[int, dict[str, str]] = {}
    untimed, complex_rows, broken, device = [], [], [], ""
    lines = prefixes.strip(source.text).split("\n")
    for line, text in enumerate(lines, start=1):
        name, parameters, solution, time = [*scanner.split(text, separator), *[""] * 4][:4]
        operator, sizes = _OPERATOR.fullmatch(name), _PARAMETERS.fullmatch(parameters)
        if name == "Validator" and parameters == "GCN_ARCH_NAME":
            device = solution.partition(":")[0]
        elif name == "Validator" and parameters == "CUDA_DEVICE":  # as in 9.0:NVIDIA H200
            device = solution.rpartition(":")[2]
        elif "TunableOp_c10::complex" in name:
            complex_rows.append(line)
        elif operator and sizes and time not in ("", "0"):
            rows[line] = _row(operator, sizes) | {"kernel": solution, "time (ms)": time}
            rows[line] |= {"device": device} if device else {}
        elif operator and sizes:
            untimed.append(line)
        elif "TunableOp" in name or (name and line == len(lines)):
            broken.append(line)

    notes = [_HOW_READ] if rows else []
    if untimed:
        notes.append(f"Dropped {wording.lines(untimed)}: no time, as for a shape not yet tuned.")
    if complex_rows:
        notes.append(f"Left out {wording.lines(complex_rows)}: a product of complex numbers.")
    notes += dropped(broken, "truncated or garbled")
    cells = pd.DataFrame(list(rows.values()), list(rows)).fillna("")
    return Table(cells, notes, open_end="time (ms)" if len(lines) in rows else None)


def _row(operator: re.Match[str], sizes: re.Match[str]) -> dict[str, str]:
    op, types, layout = operator.groups()
    n, m, k, batch, flags = sizes.groups("")
    op += (" rowwise" if "_rw_1" in flags else "") + (
        " with bias" if re.search("_bias_(?!None)", flags) else ""
    )
    row = {"op": op, "batch": batch or "1", "m": m, "n": n, "k": k}
    row |= {"layout": layout, "contiguous": ROW_MAJOR[layout.replace("C", "T")]}
    return row | dict(zip(["a_type", "b_type", "c_type"], _TYPE.findall(types), strict=False))
