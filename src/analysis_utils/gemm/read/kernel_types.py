"""Data types that a table states only in its kernels' names, as in gemm_bf16 and gemm_fp32."""

import re

import pandas as pd

from analysis_utils import wording
from analysis_utils.gemm.shapes import SETUP, SIZES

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
QUANTIZED = r"w\da\d+|awq|gptq|nf4"
_QUANTIZED = re.compile(rf"(?<![a-z])(?:{QUANTIZED})(?![a-z])")


def named_type(kernel: str) -> str:
    """The first in the name, since a later one is that of the sum; empty if there is none."""
    found = _TYPE.search(kernel)
    return str(found.lastgroup) if found else ""


def no_rivals(table: pd.DataFrame) -> list[str]:
    """For implementations whose names state another type than the first's: how they compare."""
    if "implementation" not in table or table.implementation.nunique() < 2:
        return []
    names = list(filter(None, table.implementation.dropna().unique()))
    schemes = {name: "".join(_QUANTIZED.findall(name.lower())) for name in names}
    first, *others = sorted(names, key=lambda name: (bool(schemes[name]), not named_type(name)))
    unlike = [
        name
        for name in others
        if schemes[name] != schemes[first] or named_type(name) not in ("", named_type(first))
    ]
    if not unlike:
        return []
    pairs = zip(table.op, table.implementation.fillna(""), strict=True)
    jobs = table.assign(op=[op.replace(name, "").strip() for op, name in pairs])
    keys = [name for name in ["op", *SETUP, *SIZES] if name in table]
    times = jobs.pivot_table("seconds", keys, "implementation", "median")
    ratios = times[unlike].div(times[first], axis=0).median().dropna()
    return [
        f"{name} and {first} are no rivals, since their data types differ. On the same shapes, "
        f"{name} typically takes {ratio:.2f} times as long, and {first} {1 / ratio:.2f} times."
        for name, ratio in ratios.items()
    ]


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
