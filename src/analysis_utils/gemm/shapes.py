"""Arithmetic on GEMM shapes: (m × k) @ (k × n), `batch` times."""

import re
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

Floats = NDArray[np.float64]

DIMENSIONS = ["m", "n", "k"]
SIZES = ["batch", *DIMENSIONS]
SETUP = ["dtype", "layout", "device"]
ALIGNMENTS = [1, 2, 4, 8, 16, 32, 64]
VECTOR_BYTES = 16
LARGEST_SIZE = 2**40
TFLOPS_RANGE = (1e-15, 1e15)
_NEAR = 1.35
_NAMED_WIDTHS = {"half": 2, "float": 4, "double": 8}


def flops(shapes: pd.DataFrame) -> pd.Series:
    return 2.0 * shapes.batch * shapes.m * shapes.n * shapes.k


def alignment(size: Any) -> Any:
    """The largest power of two, up to 64, that divides the size."""
    return np.minimum(size & -size, ALIGNMENTS[-1])


def has_neighbour(sizes: pd.Series, level: int) -> bool:
    """Whether a better-aligned size lies near one of this class. 32 is not 64 misaligned."""
    distinct = np.unique(sizes)
    own, better = distinct[alignment(distinct) == level], distinct[alignment(distinct) > level]
    return bool((np.searchsorted(better, own * _NEAR) > np.searchsorted(better, own / _NEAR)).any())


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


def shape_text(row: Any) -> str:
    batch = f"batch={row.batch:,}, " if row.batch > 1 else ""
    return f"{batch}m={row.m:,}, n={row.n:,}, k={row.k:,}"
