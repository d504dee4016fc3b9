"""Arithmetic on GEMM shapes: (m × k) @ (k × n), `batch` times."""

import re
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

Floats = NDArray[np.float64]

DIMENSIONS = ["m", "n", "k"]
SIZES = ["batch", *DIMENSIONS]
ALIGNMENTS = [1, 2, 4, 8, 16, 32, 64]
LARGEST_SIZE = 2**40
_NAMED_WIDTHS = {"half": 2, "float": 4, "double": 8, "e4m3": 1, "e5m2": 1}


def flops(shapes: pd.DataFrame) -> pd.Series:
    return 2.0 * shapes.batch * shapes.m * shapes.n * shapes.k


def alignment(size: Any) -> Any:
    """The largest power of two, up to 64, that divides the size."""
    return np.minimum(size & -size, ALIGNMENTS[-1])


def round_up(size: Any, multiple: Any) -> Any:
    return np.ceil(size / multiple) * multiple


def padding(size: Any, tile: int) -> Any:
    """The log of the factor by which whole tiles exceed the size: 0 for a perfect fit."""
    return np.log(round_up(size, tile) / size)


def element_bytes(dtype: str) -> float | None:
    """The width of a type such as bfloat16, fp8_e4m3 or tf32; None if its name does not say."""
    name = dtype.lower().removeprefix("torch.")
    if name in _NAMED_WIDTHS:
        return _NAMED_WIDTHS[name]
    bits = re.search(r"[a-z](4|8|16|32|64)(?!\d)", name)
    return int(bits[1]) / 8 if bits else None


def shape_text(row: Any) -> str:
    batch = f"batch={row.batch:,}, " if row.batch > 1 else ""
    return f"{batch}m={row.m:,}, n={row.n:,}, k={row.k:,}"
