"""Attention that runs as two products and a softmax: its calls, and what a fused kernel saves."""

from itertools import permutations
from typing import Any

import numpy as np
import pandas as pd

from analysis_utils.advice.configs.transformer import Gemm
from analysis_utils.gemm import settings
from analysis_utils.gemm.shapes import round_up
from analysis_utils.gemm.sizing import calls, gains
from analysis_utils.gemm.sizing import words as size_words
from analysis_utils.gemm.sizing.prices import Prices, ProfilePrices
from analysis_utils.runs import Finding
from analysis_utils.wording import sentences

WRITTEN_OUT, WINDOW = "written_out", "window"
OBSTACLES = {
    "dimensions": "The fused kernels take only 4-D inputs. Reshape the query, the key and the "
    "value to (batch, heads, tokens, head size).",
    "head_size": "A head size that is no multiple of 8 is fused only with no mask, and with values "
    "of the same size. Use is_causal in place of a causal mask. Or pad the query, the key and the "
    "value with zeros to a multiple of 8, pass the old scale, and cut the result.",
    "strides": "The fused kernels need a last dimension that is contiguous. Call .contiguous() on "
    "the query, the key, the value and the mask.",
    "broadcast": "The fused kernels do not broadcast. Expand the key and the value to the query's "
    "batch and heads, or pass enable_gqa=True.",
    "grouped": "On this GPU only FlashAttention takes grouped heads, and it takes no mask and no "
    "head above 256. Repeat the key and the value for each head, and drop enable_gqa.",
    "float64": "No fused kernel takes float64. Use bfloat16.",
    "disabled": "The fused kernels are switched off, as by sdpa_kernel. Switch them on.",
    WRITTEN_OUT: "The model's own code multiplies and takes the softmax. Call "
    "scaled_dot_product_attention. In transformers, choose an attn_implementation other than "
    '"eager"; in nn.MultiheadAttention, pass need_weights=False.',
    WINDOW: "With a mask, scaled_dot_product_attention also computes the scores outside a window, "
    "so the saving may be larger still. Use a kernel that skips them: FlashAttention with "
    "window_size, or a compiled flex_attention with a block mask. In transformers, choose "
    'attn_implementation="flash_attention_2". A config is priced with such a kernel.',
}
"""Why attention is not fused, and the change that fuses it."""
_BEYOND_SDPA = {
    "soft_cap": "The model's own code multiplies, soft-caps the scores and takes the softmax. "
    "scaled_dot_product_attention has no cap, and would change the results. Use FlashAttention "
    "with softcap, or a compiled flex_attention with a score_mod. In transformers, choose "
    'attn_implementation="flash_attention_2".',
    "sinks": "The model's own code multiplies, adds attention sinks and takes the softmax. "
    "scaled_dot_product_attention has no sinks. Use a kernel that has, or a compiled "
    "flex_attention, whose log-sum-exp lets you add them.",
}
"""By what written-out attention does to its scores, the change that fuses it all the same."""
_PREFERS_CUDNN = ("h100", "h200", "b200", "b300")
_LARGEST_CUDNN_HEAD = 128
_IN_FLOAT32 = (
    "PyTorch's math back end is priced in 16 bits, but by default it computes in float32, so the "
    "saving may be larger still."
)


def as_run(rows: list[dict[str, Any]], prices: Prices) -> list[dict[str, Any]]:
    """The rows of a capture, with the calls of the math back end where PyTorch falls to that."""
    found: list[dict[str, Any]] = []
    for row in rows:
        is_math = row["kind"] == "attention" and _obstacle(row, prices)
        own = row | {"unfused": WINDOW} if row.get("masked_window") else row
        found += _math_calls(row) if is_math else [own]
    return [row for row in found if row["kind"] != "softmax" or "softmax" in prices.kinds]


def _obstacle(row: dict[str, Any], prices: Prices) -> str:
    """cuDNN takes grouped heads with a mask, but PyTorch turns to it only on some GPUs."""
    gpu = prices.profile.name if isinstance(prices, ProfilePrices) else ""
    has_cudnn = gpu in _PREFERS_CUDNN and row["k"] <= _LARGEST_CUDNN_HEAD
    return "" if row["obstacle"] == "grouped" and has_cudnn else str(row["obstacle"])


def _math_calls(row: dict[str, Any]) -> list[dict[str, Any]]:
    heads, queries, keys = row["batch"] * row["heads"], row["m"], row["n"]
    gemms = [
        Gemm("bmm", 1, heads, queries, keys, row["k"]),
        Gemm("softmax", 1, heads, queries, keys, 1, "kkk", kind="softmax"),
        Gemm("bmm", 1, heads, queries, row["value_size"], keys, "knn"),
    ]
    if is_backward := row.get("is_backward", False):
        gemms = [gradient for gemm in gemms for gradient in gemm.gradients()]
    shared = {"module": row["module"], "dtype": row["dtype"], "unfused": row["obstacle"]}
    shared["is_recomputed"] = row["is_recomputed"]
    own = ["kind", "batch", "m", "n", "k", "contiguous"]
    return [
        {name: getattr(gemm, name) for name in own}
        | shared
        | {"op": gemm.layer or gemm.op, "is_backward": is_backward}
        for gemm in gemms
    ]


def with_written_out(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Marks the softmaxes that a capture found, and the batched products of the same scores."""
    scores = {(r["module"], r["batch"], r["m"], r["n"]) for r in rows if r["kind"] == "softmax"}

    def is_attention(row: dict[str, Any]) -> bool:
        if row["kind"] != "softmax" and "bmm" not in row["op"]:
            return False
        sides = permutations("mnk", 2)  # the scores are the result, or either operand
        return any((row["module"], row["batch"], row[a], row[b]) in scores for a, b in sides)

    return [row | {"unfused": WRITTEN_OUT} if is_attention(row) else row for row in rows]


def fused_twins(rows: list[dict[str, Any]], prices: Prices) -> pd.DataFrame:
    """For each attention that is not fused, or is masked to a window: the call to replace it."""
    twins = []
    for row in rows:
        if row["kind"] == "attention" and (obstacle := _obstacle(row, prices)):
            twins.append(row | {"unfused": obstacle})
        elif row.get("masked_window"):
            twins.append(row | {"unfused": WINDOW, "window": row["masked_window"]})
        elif row["kind"] == "softmax":
            fused = {"kind": "attention", "batch": 1, "k": row["depth"]}
            heads = dict.fromkeys(["heads", "kv_heads"], row["batch"])
            twins.append(row | fused | heads | {"unfused": WRITTEN_OUT})
    return calls.table(pd.DataFrame(twins)) if twins else pd.DataFrame(columns=["unfused", "k"])


def finding(
    obstacle: str,
    place: str,
    priced: pd.DataFrame,
    twins: pd.DataFrame,
    prices: Prices,
    whole: size_words.Whole,
) -> Finding | None:
    """`priced` and `twins` hold the calls with this obstacle. None if fusing gains too little."""
    after = prices.price(twins.assign(k=round_up(twins.k, 8).astype(int)))
    if not (priced.covered.all() and after.covered.all()):
        return None
    before, after = _as_one_call(priced), _as_one_call(after)
    compared = gains.compare(before, after)
    if is_math := obstacle not in (WRITTEN_OUT, WINDOW):  # float32 moves twice the bytes
        compared["old_best"] *= 2
        compared["floor"] -= compared.old  # so the saving may exceed the time in 16 bits
    gain = gains.add_up(compared, np.zeros(1)).iloc[0]
    if not gain.saving >= (settings.WORTHWHILE - 1) * whole.seconds:
        return None
    saves = "to save a predicted" if gain.low > 0 else "which may save"
    change = f"Attention runs unfused in {place}: fuse it"
    if obstacle == WINDOW:
        change = f"The sliding window in {place} is only a mask: use a kernel for windows"
    title = f"{change}, {saves} {whole.share(gain.saving)}"
    needs = [need for need in _BEYOND_SDPA if need in set(twins.get("need", ()))]
    detail = sentences(
        *([_BEYOND_SDPA[need] for need in needs] or [OBSTACLES[obstacle]]),
        f"The saving's 90% interval is {size_words.interval(gain)}.",
        _IN_FLOAT32 if is_math else "",
    )
    numbers = gain[["saving", "low", "high"]].to_dict() | {"obstacle": obstacle, "needs": needs}
    return Finding("unfused_attention", title, detail, numbers)


def _as_one_call(priced: pd.DataFrame) -> pd.DataFrame:
    """Times add up, and each error counts by its call's time."""
    times = priced[["seconds", "predicted", "floor"]].sum()
    errors = priced[["margin", "machine", "misalignment"]].mul(priced.seconds, axis=0).sum()
    return pd.DataFrame([{**times, **(errors / times.seconds), "measured": np.nan}])
