"""Which column of a GEMM table is which: by the usual names, or as the user maps them."""

import re
from collections.abc import Iterable, Mapping

import pandas as pd

from analysis_utils import wording
from analysis_utils.errors import InputError
from analysis_utils.files.sources import Source
from analysis_utils.files.tables import Table, key
from analysis_utils.gemm.read import timings
from analysis_utils.gemm.shapes import DIMENSIONS, MEASURE_COLUMNS, SIZES, element_bytes

# Each in order of preference.
_USUAL = {
    **{
        d: f"{d} dim{d} {d}dim size{d} {d}size gemm{d} problem{d} {in_a_layer}"
        for d, in_a_layer in zip(
            DIMENSIONS, ["tokens numtokens", "outfeatures", "infeatures"], strict=True
        )
    },
    "size": "size matrixsize matsize dim dimension matrixdim matrixdims matrixdimension "
    "matrixdimensions matrixsizen matrixsizenxn matrixsizenn sizenxn sizenn nxn matrix",
    "shape": "shape gemmshape problemsize problemshape",
    "batch": "batch b batchsize batchcount batches bs bsz l numgroups groups",
    "op": "op opname operation operator function layer name",
    "library": "provider backend library lib impl implementation framework version section",
    "dtype": "quantdtype dtype datatype gemmdtype precision inputdtype inputtype indtype atype "
    "dtypea adtype typea type btype typeb dtypeb bdtype ctype dtype_out outdtype outputdtype "
    "outputtype computetype quant quantization",
    "layout": "layout trans transpose transa transposea atranspose opa layouta alayout "
    "transb transposeb btranspose opb layoutb blayout",
    "contiguous": "contiguous",
    "sms": "sms numsms smcount multiprocessorcount computeunits numcus",
    "device": "device gpu devicename gpuname gpumodel gputype hardware accelerator arch",
    "kernel": "kernel kernelname kernelsource",
    "grid": "grid",
    "run_order": "runorder",
    "clock_mhz": "clockmhz",
}
_ALIASES = {role: list(map(key, names.split())) for role, names in _USUAL.items()}
LISTED = "listed"
"""The role of a column that lists the sizes in the order of its name, such as BxMxNxK."""
_AROUND_A_LIST = "shapes?|sizes?|dims?|dimensions?|problem|gemm|matmul|matrix|config|case|input"
_A_SIZE = "batch|[mnkbgle]"
_A_LIST = re.compile(
    f"(?:{_AROUND_A_LIST})*((?:{_A_SIZE})(?:x?(?:{_A_SIZE})){{2,3}})(?:{_AROUND_A_LIST})*"
)
ALL_EQUAL = re.compile(r"\b[mnk] ?= ?[mnk] ?= ?[mnk]\b(?! ?=)", re.IGNORECASE)
"""As in "Size (M=N=K)", which holds the side of squares."""
_A_SENSOR = re.compile(r"\s*(temperature|utilization|clocks|power|memory)\.", re.IGNORECASE)
"""nvidia-smi's temperature.gpu names no GPU, as env.gpu does."""
_AROUND_A_PAIR = f"(?:{_AROUND_A_LIST}|weights?|layer|output)*"
_A_PAIR = re.compile(rf"{_AROUND_A_PAIR}([mnk])x?(?!\1)([mnk]){_AROUND_A_PAIR}")
_POSITION = re.compile(r"^(?:#|\$|column)(\d{1,4})$")
_MAPPABLE = [
    role for role in _ALIASES if role not in ("library", "size", "shape", *MEASURE_COLUMNS)
]


def by_role(names: Iterable[str]) -> dict[str, list[str]]:
    """For each role, the columns that have one of its usual names."""
    by_key: dict[str, list[str]] = {}
    for name in names:
        last = "" if _A_SENSOR.match(name) else name.rpartition(".")[2]
        short = "size" if ALL_EQUAL.search(name) else key(last) or key(name)
        by_key.setdefault(short, []).append(name)
    found = {
        role: [name for alias in aliases for name in by_key.get(alias, [])]
        for role, aliases in _ALIASES.items()
    }
    found[LISTED] = [name for short in by_key if _listed(short) for name in by_key[short]]
    return {role: columns for role, columns in found.items() if columns}


def listed_sizes(name: str) -> list[str]:
    """For "Shape (B, M, K, N)", these four letters in lower case. Empty for any other name."""
    return _listed(key(name.rpartition(".")[2]) or key(name))


def _listed(short: str) -> list[str]:
    found = _A_LIST.fullmatch(short)
    letters = re.findall(_A_SIZE, found[1]) if found else []
    return letters if all(letters.count(size) == 1 for size in DIMENSIONS) else []


def paired_sizes(name: str) -> list[str]:
    """For "N x K", these two letters. Only its cells can show that it is no km or the like."""
    found = _A_PAIR.fullmatch(key(name))
    return list(found.groups()) if found else []


def states_a_size(name: str) -> bool:
    return bool(by_role([name]).keys() & {*SIZES, LISTED, "size", "shape"})


def parse_mapping(columns: object) -> dict[str, str]:
    """From "m=rows,time_ms=t" or a dict: for each usual name, the file's own."""
    pairs: list[tuple[object, object]]
    if isinstance(columns, Mapping):
        pairs = list(columns.items())
    else:
        pairs = [pair.partition("=")[::2] for pair in str(columns or "").split(",") if pair.strip()]
    mapping = {}
    for usual, in_file in ((str(left).strip(), str(right).strip()) for left, right in pairs):
        if not _is_usual(usual) and _is_usual(in_file):  # the direction of pandas' rename
            usual, in_file = in_file, usual
        if not _is_usual(usual) or not in_file:
            raise InputError(
                f"columns takes pairs such as m=rows,time_ms=t, not {usual}={in_file}. On the left "
                f"goes {wording.listing([*_MAPPABLE, 'mnk', 'a timing'], 'or', limit=20)} such as "
                "time_us or tflops."
            )
        mapping[usual.lower() if usual.lower() in _MAPPABLE else usual] = in_file
    return {usual: _POSITION.sub(r"column\1", in_file) for usual, in_file in mapping.items()}


def is_by_position(mapping: dict[str, str]) -> bool:
    """A timing cannot be given outright, so a number there is a position too."""
    return any(
        _POSITION.fullmatch(in_file) or (in_file.isdecimal() and timings.is_plain(usual))
        for usual, in_file in mapping.items()
    )


def _is_usual(name: str) -> bool:
    is_a_list = bool(listed_sizes(name) or paired_sizes(name))
    return name.lower() in _MAPPABLE or timings.is_plain(name) or is_a_list


def mapped(table: Table, mapping: dict[str, str], source: Source) -> tuple[pd.DataFrame, list[str]]:
    """The mapped columns under their usual names, and the names that they had."""
    by_key = {key(name): name for name in table.cells}
    if is_by_position(mapping) and not any(map(_POSITION.fullmatch, mapping.values())):
        by_key = {str(position): name for position, name in enumerate(table.cells, 1)} | by_key
    columns, taken = {}, []
    for usual, in_file in mapping.items():
        if name := in_file if in_file in table.cells else by_key.get(key(in_file)):
            columns[usual] = table.cells[name]
            taken.append(name)
        elif in_file == "file" and usual not in SIZES:
            columns[usual] = source.name
        elif in_file.isdecimal() if usual in SIZES else usual == "dtype" and element_bytes(in_file):
            columns[usual] = in_file
        else:
            known = wording.listing(table.cells.columns, limit=30)
            raise source.error(f"has no column {in_file}. It has {known}.", table.header_line)
    return pd.DataFrame(columns, table.cells.index), taken
