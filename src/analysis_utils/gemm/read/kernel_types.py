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
    ratios = times[unlike].div(times[first], axis=0).dropna(axis=1, how="all")
    return [
        f"{name} and {first} are no rivals, since their data types differ. On the same shapes, "
        f"{name} takes {ratio.min():.2f} to {ratio.max():.2f} times as long. "
        + (_both_ways(ratio.dropna()) or _typical(ratio.median(), first))
        for name, ratio in ratios.items()
    ]


def _typical(ratio: float, other: str) -> str:
    return f"It typically takes {ratio:.2f} times as long, and {other} {1 / ratio:.2f} times."


def _both_ways(ratios: pd.Series) -> str:
    """Where each is clearly faster somewhere, no ratio is typical. Empty otherwise."""
    faster, slower = (ratios[rows].index.to_frame() for rows in (ratios < 0.95, ratios > 1.05))
    if faster.empty or slower.empty:
        return ""
    for size in SIZES:
        for how, low, then, high in [
            ("faster", faster, "slower", slower),
            ("slower", slower, "faster", faster),
        ]:
            if (last := low[size].max()) < (first := high[size].min()):
                return f"It is {how} up to {size} = {last:,}, and {then} from {first:,} on."
    return f"It is faster at {wording.count(len(faster), 'shape')}, and slower at {len(slower):,}."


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
