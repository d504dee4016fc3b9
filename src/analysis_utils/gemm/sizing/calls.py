"""The table of calls: a row for each piece of work that the GPU runs, however often."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from analysis_utils.gemm import kernel_names
from analysis_utils.gemm.model.fused import (
    ATTENTION_SIZES,
    EXPERT_SIZES,
    attention_flops,
    expert_flops,
)
from analysis_utils.gemm.shapes import (
    ALIGNMENTS,
    DIMENSIONS,
    flops,
    misaligned_sizes,
    vector_length,
)

KINDS = {
    "matmul": "(m × k) @ (k × n), `batch` times.",
    "attention": "A fused kernel for `batch` sequences: m queries, n keys and a head size of k.",
    "experts": "A fused layer for m tokens, with experts of size n and a hidden size of k.",
    "softmax": "The scaling, mask and softmax of attention that is not fused, on m × n scores.",
    "unpriced": "Other work, such as a convolution, as a matmul with as many FLOPs.",
}
CALL_COLUMNS = {
    "op": "What the model calls it.",
    "kind": "One of `KINDS`, which says what the four sizes mean.",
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
    "modules": "Every module that makes this call, as a tuple.",
    "kernel": "The name of the kernel that ran it, if a GPU did.",
    "heads": "For attention, with `kv_heads`, `causal` and `window`: see `predict_attention`.",
    "latent": "For decoding from a latent cache, the size of its values. Otherwise 0.",
    "experts": "For experts, with `top_k` and `gated`: see `predict_experts`.",
    "feeds_fused_loss": "Whether it belongs to the logits of a loss that is fused with them.",
    "measured": "The seconds that all those calls took on a GPU; NaN if none ran.",
}
_DEFAULTS = {"op": "", "calls": 1, "is_backward": False, "module": "", "kernel": ""}
_DEFAULTS |= {"feeds_fused_loss": False}
_DEFAULTS |= {"measured": np.nan} | {f"{name}_size": None for name in DIMENSIONS}
_DEFAULTS |= {"kind": "matmul", "heads": 1, "kv_heads": 1, "causal": False, "window": 0}
_DEFAULTS |= {"experts": 1, "top_k": 1, "gated": True, "latent": 0}
OF_A_FUSED_CALL = ["heads", "kv_heads", "causal", "window", "latent", "experts", "top_k", "gated"]

EVIDENCE = {
    "kernel": "The kernel's name states a short alignment, and a contiguous size is misaligned.",
    "address": "The sizes are aligned, but a stride or the kernel is not: a view is to blame.",
    "sizes": "A contiguous size is misaligned, and no kernel's name confirms or denies a loss.",
    "profile": "The sizes are aligned, but the times suggest that a rounder one is faster.",
}
"""The reasons to think that a call loses time to its shape."""
VOCABULARY_KEYS = ["vocab_size", "padded_vocab_size"]
"""The names of a `Size` whose padding adds logits."""


@dataclass(frozen=True)
class Size:
    """A number that the user can change in the model, such as its vocabulary."""

    value: int
    name: str = ""
    """Empty in a trace, where equal numbers are taken for one size."""
    parts: int = 1
    """The number of GPUs over which it is split."""
    exact: bool = False
    """Whether padding it with zeros is known to keep the model's outputs."""
    modules: tuple[str, ...] = ()
    """The paths of the modules that hold it, where more is known of them than their calls say."""

    @property
    def per_gpu(self) -> int:
        return -(-self.value // self.parts)


def table(rows: pd.DataFrame) -> pd.DataFrame:
    """These rows as a table of calls, with a default for each column that they leave out."""
    rows = rows if "modules" in rows else rows.assign(modules=[()] * len(rows))
    absent = {name: value for name, value in _DEFAULTS.items() if name not in rows}
    found = rows.assign(**absent).reset_index(drop=True)
    for name in ["kind", "is_backward", "feeds_fused_loss", *OF_A_FUSED_CALL]:
        if found[name].hasnans:
            filled = found[name].astype(object).where(found[name].notna(), _DEFAULTS[name])
            found[name] = filled.astype(type(_DEFAULTS[name]))
    return found


def as_attention(calls: pd.DataFrame) -> pd.DataFrame:
    """Under the names that `predict_attention` takes."""
    names = {"m": "queries", "n": "keys", "k": "head_size", "is_backward": "backward"}
    return calls.rename(columns=names)[[*ATTENTION_SIZES, "causal", "window", "latent", "backward"]]


def as_experts(calls: pd.DataFrame) -> pd.DataFrame:
    """Under the names that `predict_experts` takes."""
    names = {"m": "tokens", "n": "expert_size", "k": "hidden_size"}
    return calls.rename(columns=names)[[*EXPERT_SIZES, "gated", "dtype"]]


def work(calls: pd.DataFrame) -> pd.Series:
    """The FLOPs of all the calls of each row. Attention's mask saves some."""
    attention = attention_flops(as_attention(calls)) * np.where(calls.is_backward, 2.5, 1)
    by_kind: dict[str, Any] = {
        "attention": attention,
        "experts": expert_flops(as_experts(calls)),
        "softmax": 0,
    }
    conditions = [calls.kind == kind for kind in by_kind]
    return calls.calls * np.select(conditions, list(by_kind.values()), flops(calls))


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
    if call.kind in ("softmax", "unpriced"):
        return None, []
    misaligned = misaligned_sizes(call, call.dtype)
    is_a_vector = call.kind == "matmul" and 1 in (call.m, call.n, call.k)
    if (stated := kernel_names.named_alignment(call.kernel)) is not None:
        if stated >= vector_length(call.dtype) or (is_a_vector and not misaligned):
            return None, []
        return ("kernel", sizes_in(call, misaligned)) if misaligned else ("address", [])
    if is_a_vector or call.dtype in ("float32", "float64"):  # only tensor cores need alignment
        return None, []
    if blamed := sizes_in(call, misaligned):
        return "sizes", blamed
    if not misaligned and getattr(call, "leading", 0) % vector_length(call.dtype):
        return "address", []
    # Most numbers in a trace are no sizes of the model, so only a named one is worth a trial.
    contiguous = sizes_in(call, call.contiguous)
    blamed = [size for size in contiguous if size.name and size.per_gpu % ALIGNMENTS[-1]]
    return ("profile" if blamed else None), blamed
