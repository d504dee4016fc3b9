"""Data types that a table states only in its kernels' names, as in gemm_bf16 and gemm_fp32."""

import re

import pandas as pd

from analysis_utils import wording
from analysis_utils.gemm.shapes import SIZES

_SPELLINGS = {
    "bf16": "bf16|bfloat16",
    "fp16": "fp?16|float16|half|hgemm",
    "tf32": "tf32",
    "fp32": "fp?32|float32|sgemm",
    "fp64": "fp?64|float64|double|dgemm",
    "fp8": "(?:mx)?fp8|float8|e4m3|e5m2",
    "fp4": "(?:nv|mx)?fp4",
    "int8": "u?int8",
    "int4": "int4",
}
_ANY = "|".join(f"(?P<{name}>{words})" for name, words in _SPELLINGS.items())
_TYPE = re.compile(rf"(?<![a-z])(?:{_ANY})(?!\d)", re.IGNORECASE)


def named_type(kernel: str) -> str:
    """The first in the name, since a later one is that of the sum; empty if there is none."""
    found = _TYPE.search(kernel)
    return str(found.lastgroup) if found else ""


def types_apart(table: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
    """With a `dtype`, if kernels of several types ran one shape. They are then no rivals."""
    if "kernel" not in table or ("dtype" in table and (table["dtype"] != "").any()):
        return table, []
    types = table.kernel.map({name: named_type(name) for name in table.kernel.unique()})
    per_shape = types.groupby([table[name] for name in ["op", *SIZES]]).nunique()
    if (types == "").any() or per_shape.max() < 2:
        return table, []
    names = wording.listing(types.unique())
    return table.assign(dtype=types), [f"Took the data types from the kernels' names: {names}."]
