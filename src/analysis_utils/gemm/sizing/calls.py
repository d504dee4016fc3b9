"""The table of calls: a row for each piece of work that the GPU runs, however often."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from analysis_utils.gemm import kernel_names
from analysis_utils.gemm.shapes import ALIGNMENTS, DIMENSIONS, misaligned_sizes, vector_length

CALL_COLUMNS = {
    "op": "What the model calls it.",
    "calls": "How often it runs.",
    "batch": "The number of matrix products in a call.",
    "m": "The rows of the result.",
    "n": "The columns of the result.",
    "k": "The reduction dimension.",
    "m_size": "The `Size` of the model that m grows with; None if m cannot be padded alone.",
    "n_size": "The same for n.",
    "k_size": "The same for k.",
    "dtype": "The data type in which it runs.",
    "contiguous": "The size that is contiguous in memory in A, in B and in C, such as kkn.",
    "is_backward": "Whether it is known to belong to the backward pass.",
    "module": "Where it stands in the model.",
    "kernel": "The name of the kernel that ran it, if a GPU did.",
    "measured": "The seconds that all those calls took on a GPU; NaN if none ran.",
}
_DEFAULTS = {"op": "", "calls": 1, "is_backward": False, "module": "", "kernel": ""}
_DEFAULTS |= {"measured": np.nan} | {f"{name}_size": None for name in DIMENSIONS}

EVIDENCE = {
    "kernel": "The kernel's name states a short alignment, and a contiguous size is misaligned.",
    "address": "It states a short alignment though the sizes are aligned: a view is to blame.",
    "sizes": "A contiguous size is misaligned, and no kernel's name confirms or denies a loss.",
    "profile": "The sizes are aligned, but the times suggest that a rounder one is faster.",
    "grid": "The kernel's tile and grid leave a last wave that a slightly smaller size avoids.",
}
"""The reasons to think that a call loses time to its shape."""


@dataclass(frozen=True)
class Size:
    """A number that the user can change in the model, such as its vocabulary."""

    value: int
    name: str = ""
    """Empty in a trace, where equal numbers are taken for one size."""
    parts: int = 1
    """The number of GPUs over which it is split."""
    exact: bool | None = None
    """Whether padding it with zeros keeps the model's outputs; None if that is not known."""

    @property
    def per_gpu(self) -> int:
        return -(-self.value // self.parts)


def table(rows: pd.DataFrame) -> pd.DataFrame:
    """These rows as a table of calls, with a default for each column that they leave out."""
    absent = {name: value for name, value in _DEFAULTS.items() if name not in rows}
    return rows.assign(**absent).reset_index(drop=True)


def with_sizes_by_number(rows: pd.DataFrame) -> pd.DataFrame:
    """Where nothing names the sizes: 5,185 is one size, whether it stands as m, n or k."""
    return rows.assign(
        **{f"{name}_size": [Size(value) for value in rows[name].tolist()] for name in DIMENSIONS}
    )


def sizes_in(call: Any, dimensions: Iterable[str] = DIMENSIONS) -> list[Size]:
    """The distinct sizes that stand in these dimensions of a call."""
    sizes = (getattr(call, f"{name}_size") for name in dimensions)
    return [size for size in dict.fromkeys(sizes) if size]


def resized(calls: pd.DataFrame, changes: list[Mapping[Size, int]]) -> pd.DataFrame:
    """Each call after its own changes, which give a size's new value on one GPU."""

    def grown(length: int, size: Size, change: Mapping[Size, int]) -> int:
        return length * change[size] // size.per_gpu if size in change else length

    columns = {
        name: np.array(list(map(grown, calls[name].tolist(), calls[f"{name}_size"], changes)), int)
        for name in DIMENSIONS
    }
    return calls.assign(**columns)


def evidence_against(call: Any) -> tuple[str | None, list[Size]]:
    """Which of `EVIDENCE` says that this call may lose to alignment, and the sizes to blame."""
    misaligned = misaligned_sizes(call, call.dtype)
    is_a_vector = 1 in (call.m, call.n, call.k)
    if (stated := kernel_names.named_alignment(call.kernel)) is not None:
        if stated >= vector_length(call.dtype) or (is_a_vector and not misaligned):
            return None, []
        return ("kernel", sizes_in(call, misaligned)) if misaligned else ("address", [])
    if is_a_vector or call.dtype in ("float32", "float64"):  # only tensor cores need alignment
        return None, []
    if blamed := sizes_in(call, misaligned):
        return "sizes", blamed
    # Most numbers in a trace are no sizes of the model, so only a named one is worth a trial.
    contiguous = sizes_in(call, call.contiguous)
    blamed = [size for size in contiguous if size.name and size.per_gpu % ALIGNMENTS[-1]]
    return ("profile" if blamed else None), blamed
