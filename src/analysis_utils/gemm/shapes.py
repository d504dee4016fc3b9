"""GEMM shapes, (m × k) @ (k × n) `batch` times: the tables that hold them, and their arithmetic."""

import re
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from analysis_utils.errors import InputError
from analysis_utils.gemm import settings

Floats = NDArray[np.float64]

DIMENSIONS = ["m", "n", "k"]
SIZES = ["batch", *DIMENSIONS]
SETUP = ["dtype", "layout", "device"]
ALIGNMENTS = [1, 2, 4, 8, 16, 32, 64]
VECTOR_BYTES = 16
LARGEST_SIZE = 2**40
TFLOPS_RANGE = (1e-15, 1e15)
CAUSES = ["alignment", "tile", "wave", "kernel_switch", "not_reproducible", "unexplained"]
RIVALS = ["throttling", "cache", "stride"]
CONTIGUOUS = "[mk][kn][mn]"
"""The pattern of a `contiguous` label. A linear layer, x @ w.T, is `LINEAR`."""
LINEAR = "kkn"
COLUMN_MAJOR = {"NN": "mkm", "NT": "mnm", "TN": "kkm", "TT": "knm"}
"""`contiguous` for BLAS's letters, which say whether A and B are transposed."""
ROW_MAJOR = {"NN": "knn", "NT": "mnn", "TN": "kkn", "TT": "mkn"}
"""The same in PyTorch's terms. It has BLAS compute the transposed product, with B before A."""
SHAPE = ["series", *SIZES]
"""The columns that tell one distinct shape from another."""
HELD = "held"
"""The log time that holding the user's columns fixed took out of a shape's. The names of their
terms in the regression start with this word too."""

TIDY_COLUMNS = {
    "op": "The operation's name.",
    "batch": "The number of matrix products in a call.",
    "m": "The rows of the result.",
    "n": "The columns of the result.",
    "k": "The reduction dimension.",
    "tflops": "The throughput, in TFLOP/s.",
    "seconds": "The time of one call.",
    "line": "Where the file has it.",
}
"""`run.table`: a row per measurement. It may also have `LABEL_COLUMNS`, and `file`."""

LABEL_COLUMNS = {
    "dtype": "The data type.",
    "layout": "Which operands are transposed, as the file writes it.",
    "contiguous": "The size that is contiguous in memory in A, in B and in C, such as kkn.",
    "device": "The GPU.",
    "sms": "Its number of SMs.",
    "implementation": "The part of `op` that names a library, a version or a column of timings.",
    "kernel": "The kernel's name.",
    "grid": "The launch grid, such as 2x66x1.",
}

TRACE_COLUMNS = {
    "rank": "The process that made the call.",
    "step": "The profiler's step, if it counted any.",
    "module": "The module's path, or the two innermost classes, if the trace records them.",
    "neighbours": "The outermost operation around the call, and the one after it.",
    "in_attention": "Whether it is a product of attention that was not fused.",
    "leading": "The worse aligned of A's and B's leading dimensions; 0 if it is not recorded.",
    "result_leading": "The result's leading dimension, likewise.",
    "strides": "Those of A, B and C, as in 4100x0x0, where 0 is dense; empty if all are.",
}
"""A trace's table also has these. Its `line` counts events, and its times are NaN with no GPU."""

MEASURE_COLUMNS = {
    "run_order": "The row's place in the order of measurement.",
    "clock_mhz": "The GPU's clock while it was timed.",
}
"""A table may have these, as that of `analysis-utils measure` does."""

OUR_COLUMNS = {*TIDY_COLUMNS, *LABEL_COLUMNS, *MEASURE_COLUMNS}
OUR_COLUMNS |= {"file", "setting", "implementation", "heads", "hidden_size"}
"""Every name that a sweep's tidy table may use. A user's column of such a name is `given_NAME`."""

SHAPE_COLUMNS = {
    **{name: text for name, text in TIDY_COLUMNS.items() if name != "line"},
    **LABEL_COLUMNS,
    "align_m": "The largest power of two, up to 64, that divides m.",
    "align_n": "The same for n.",
    "align_k": "The same for k.",
    "setup": "Those of data type, layout, device and `contiguous` that vary in the run.",
    "series": "The operation in that setup. Each series is analysed apart.",
    "alignable": "The sizes whose alignment can cost time: the contiguous ones, or all three.",
    "repeats": "How often the shape was measured. Its time is their median.",
    "at_most": "Their upper median, which one fast fluke cannot lower.",
    "rounding": "The timer's step, as a share of that time; 0 if none shows.",
    "sweep": "The number of the line through the sizes that the shape lies on.",
    "moving": "The sizes that vary along that sweep; empty for a scattered shape.",
    "along": "The smallest of them, which is the sweep's axis.",
    "size": "The value on that axis; for a scattered shape, its FLOPs.",
}
"""`sweeps.distinct_shapes`: a row per shape, in order along each sweep."""

FITTED_COLUMNS = SHAPE_COLUMNS | {
    "variant": "A code shared by a series' shapes that lose alike to alignment; 0 if little.",
    "penalty": "A code for the shape's alignment classes that were shown to be slower; 0 if none.",
    "family": "A code shared by a variant's shapes whose kernels name the same tile, or none.",
    "bound": "What the call waits for longest: launch, memory or compute.",
    "ideal": "The cost model's log time with every cause switched off.",
    "misalignment": "The log time that its alignment term adds.",
    "tile": "The log time that whole tiles add.",
    "wave": "The log time that a part-filled last wave adds.",
    "padding": "The sum of those two.",
    "switch": "The log time lost on the slow side of a kernel switch.",
    "stretch": "The number of that slow stretch; -1 outside any.",
    "residual": "The log of the measured time over the cost model's, `switch` included.",
    "starts_tile": "Whether a grid shows that this size has just begun a new tile.",
    "baseline": "The attainable log time, less `ideal`.",
    "class_gap": "The log time that its class loses nearby, where that is clearly above average.",
    "larger": "The index of the fastest shape that is at least as large in every size; or -1.",
}
"""What `gemm.fit` makes of that table, and `analysis.shapes_of` returns."""

MEASURABLE = [
    "bfloat16",
    "float16",
    "tf32",
    "float32",
    "float64",
    "float8_e4m3fn",
    "float8_e4m3fnuz",
]
"""The types that `analysis-utils measure` can time."""
_OTHER_NAMES = {"half": "float16", "float": "float32", "double": "float64"}
_NAMED_WIDTHS = {"half": 2, "float": 4, "double": 8}


def own_columns(table: pd.DataFrame) -> list[str]:
    """The columns of a tidy table that are the user's own, such as a clock or a node."""
    is_a_trace = TRACE_COLUMNS.keys() <= set(table)
    ours = OUR_COLUMNS | (TRACE_COLUMNS.keys() if is_a_trace else set())
    return [name for name in table if name not in ours]


def flops(shapes: pd.DataFrame) -> pd.Series:
    return 2.0 * shapes.batch * shapes.m * shapes.n * shapes.k


def alignment(size: Any) -> Any:
    """The largest power of two, up to 64, that divides the size."""
    return np.minimum(size & -size, ALIGNMENTS[-1])


def has_neighbour(sizes: pd.Series, level: int) -> bool:
    """Whether a better-aligned size lies near one of this class. 32 is not 64 misaligned."""
    distinct = np.unique(sizes)
    members, better = distinct[alignment(distinct) == level], distinct[alignment(distinct) > level]
    near = 1 + settings.COMPARABLE
    return bool(
        (np.searchsorted(better, members * near) > np.searchsorted(better, members / near)).any()
    )


def elements(shapes: pd.DataFrame) -> pd.Series:
    """How many numbers a call reads and writes, at the least."""
    m, n, k = (shapes[name].astype(float) for name in DIMENSIONS)
    return shapes.batch * (m * k + k * n + m * n)


def copies(table: pd.DataFrame) -> np.ndarray:
    """Which rows are mere copies, if every row of the table occurs twice or more, digit for digit.

    True repeats are now and then equal too, but not all of them, unless the timer is so coarse
    that every shape gets the same reading.
    """
    names = [name for name in ["op", *LABEL_COLUMNS, *SIZES, "tflops", "seconds"] if name in table]
    timing = table["tflops" if "tflops" in table else "seconds"]
    if not 1 < (timing == timing.iloc[0]).sum() < len(table):
        return np.zeros(len(table), bool)
    equal = table.groupby(names, sort=False, dropna=False)
    counts = equal[timing.name].transform("size")
    return (equal.cumcount() >= counts // np.gcd.reduce(counts.to_numpy())).to_numpy()


def balanced_sample(classes: pd.Series, most: int) -> np.ndarray:
    """The positions of up to `most` rows, picked at random but keeping the rare classes whole."""
    order = np.random.default_rng(0).permutation(len(classes))
    rank = classes.iloc[order].groupby(classes.to_numpy()[order]).cumcount().to_numpy()
    return np.sort(order[np.argsort(rank, kind="stable")[:most]])


def round_up(size: Any, multiple: Any) -> Any:
    return np.ceil(size / multiple) * multiple


def padding(size: Any, tile: int) -> Any:
    """The log of the factor by which whole tiles exceed the size: 0 for a perfect fit."""
    return np.log(round_up(size, tile) / size)


def element_bytes(dtype: str) -> float | None:
    """The width of a type such as bfloat16, fp8_e4m3 or tf32; None if its name does not say."""
    name = dtype.lower().removeprefix("torch.").partition("/")[0]  # the first is the input's
    if name in _NAMED_WIDTHS:
        return _NAMED_WIDTHS[name]
    if parts := re.search(r"e(\d)m(\d)", name):  # a sign, an exponent and a mantissa
        return (1 + int(parts[1]) + int(parts[2])) / 8
    bits = set(re.findall(r"[a-z](4|8|16|32|64)(?!\d)", name))
    return int(bits.pop()) / 8 if len(bits) == 1 else None  # w4a16 has two widths


def vector_length(dtype: str) -> int:
    """The alignment from which tensor cores need no slower kernel: 8 if the type is not known."""
    return int(max(VECTOR_BYTES / (element_bytes(dtype) or 2), 2))


def follows_directions(measured: Any, before: Any, after: Any) -> np.ndarray:
    """Whether each change of m, n and k goes in a direction along which measured shapes differ.

    Each argument has those three columns. A sweep of squares says nothing about padding m alone.
    """
    known, old, new = (np.log(np.asarray(sizes, float)) for sizes in (measured, before, after))
    spread, change = known - known[0], new - old
    explored = np.linalg.pinv(spread, 1e-4) @ spread
    astray = np.linalg.norm(change - change @ explored, axis=1)
    return astray <= settings.OFF_COURSE * np.linalg.norm(change, axis=1)


def as_measured(asked: str, measured: list[str]) -> str:
    """The run's own name for bf16 or MI300X, if just one fits."""

    def short(name: str) -> str:
        bare = name.lower().removeprefix("torch.").removesuffix("_r")
        return re.sub("float|fp", "f", bare)

    same = [name for name in measured if short(name) == short(asked)]
    alike = same or [name for name in measured if asked.lower() in name.lower().split()]
    return alike[0] if len(alike) == 1 and asked not in measured else asked


def measurable_type(dtype: str) -> str | None:
    """The one of `MEASURABLE` that stands for this type. Any scaling of fp8 counts as plain fp8."""
    name = as_measured(_OTHER_NAMES.get(dtype.lower(), dtype), MEASURABLE)
    if name not in MEASURABLE and re.match("fp8|float8", dtype.lower()):
        return "float8_e4m3fn"
    return name if name in MEASURABLE else None


def misaligned_sizes(shape: Any, dtype: str) -> list[str]:
    """Which of a shape's contiguous sizes break the 16-byte rule. With no layout, all may.

    A size of 1 makes a vector, which has kernels of its own.
    """
    sizes = {
        name: getattr(shape, name) for name in DIMENSIONS if name in (shape.contiguous or "mnk")
    }
    return [name for name, size in sizes.items() if size > 1 and size % vector_length(dtype)]


def checked_layout(contiguous: str | None) -> str:
    """A `contiguous` that the user gave, or that of a linear layer."""
    layout = str(contiguous or LINEAR).lower()
    if not re.fullmatch(CONTIGUOUS, layout):
        raise InputError(f"--contiguous names a size of A, of B and of C, as in kkn, not {layout}.")
    return layout


def shape_text(row: Any) -> str:
    batch = f"batch={row.batch:,}, " if row.batch > 1 else ""
    return f"{batch}m={row.m:,}, n={row.n:,}, k={row.k:,}"


Columns = dict[str, np.ndarray]


def take(table: Columns, rows: np.ndarray) -> Columns:
    return {name: column[rows] for name, column in table.items()}
