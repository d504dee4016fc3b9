"""Whether `scaled_dot_product_attention` would run a fused kernel on a GPU.

These are the rules of PyTorch's sdp_utils.cpp, for 16 bits. PyTorch itself can only be asked about
tensors that are on a GPU.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FunctionType
from typing import Any
from unittest.mock import patch

import torch
from torch.nn.attention import bias, flex_attention
from torch.utils._python_dispatch import _disable_current_modes

_LARGEST_FLASH_HEAD = 256
_ALIGNMENT = 8


def obstacle(query: Any, key: Any, value: Any, options: dict[str, Any]) -> str:
    """The key in `unfused.OBSTACLES` that leaves only the math back end; empty if none does."""
    tensors, mask = (query, key, value), options.get("attn_mask")
    if is_causal_bias(mask):
        mask = None
    switches = torch.backends.cuda
    has_flash = switches.flash_sdp_enabled()
    has_others = switches.mem_efficient_sdp_enabled() or switches.cudnn_sdp_enabled()
    if not (has_flash or has_others):
        return "disabled"
    if any(tensor.ndim != 4 for tensor in tensors):
        return "dimensions"
    if query.dtype == torch.float64:
        return "float64"
    is_grouped = not query.shape[1] == key.shape[1] == value.shape[1]
    same_batch = query.shape[0] == key.shape[0] == value.shape[0]
    if not same_batch or (is_grouped and not options.get("enable_gqa")):
        return "broadcast"
    strided = tensors if mask is None else (*tensors, mask)
    if any(tensor.stride(-1) != 1 and tensor.shape[-1] > 1 for tensor in strided):
        return "strides"

    # FlashAttention pads an odd head by itself, but takes no mask.
    head_size, value_size = query.shape[-1], value.shape[-1]
    is_lopsided = options.get("is_causal") and query.shape[2] != key.shape[2]
    suits_flash = mask is None and head_size == value_size <= _LARGEST_FLASH_HEAD
    if has_flash and suits_flash and not is_lopsided:
        return ""
    if head_size % _ALIGNMENT or value_size % _ALIGNMENT:
        return "head_size"
    return "grouped" if is_grouped else ""


def is_causal_bias(mask: Any) -> bool:
    """Such a mask is no tensor of values, and picks its kernel."""
    return isinstance(mask, bias.CausalBias)


def window_in(mask: Any, module: Any) -> int:
    """The most keys that a query sees, if this mask is a sliding window. Otherwise 0."""
    if mask is None or is_causal_bias(mask) or mask.ndim < 2:
        return 0
    window = _stated_window(module) or (0 if mask.is_meta else _band(mask))
    return window if window < mask.shape[-1] else 0


def _stated_window(module: Any) -> int:
    """A long mask has no values here, but transformers' modules or their configs state it."""
    config = getattr(module, "config", None)
    kinds, layer = getattr(config, "layer_types", None), getattr(module, "layer_idx", None)
    is_full = kinds and layer in range(len(kinds)) and kinds[layer] == "full_attention"
    if is_full or getattr(module, "sliding_window", True) is None:
        return 0
    stated = [getattr(config, "local_attention", None)]  # both sides of a query together
    stated.append(getattr(module, "sliding_window", None))
    if getattr(module, "is_causal", False) is True:
        stated += [getattr(config, key, None) for key in ("sliding_window", "attention_chunk_size")]
    return next((size for size in stated if type(size) is int and size > 0), 0)


def _band(mask: Any) -> int:
    """Its width, if each query sees just as many keys around its own place."""
    with _disable_current_modes():
        seen = mask if mask.dtype == torch.bool else mask > torch.finfo(mask.dtype).min / 2
        if seen.shape[-2] != seen.shape[-1]:
            return 0
        first = seen[(0,) * (seen.ndim - 2)]
        before, after = int(first[-1].sum()) - 1, int(first[0].sum()) - 1
        band = torch.ones_like(first).tril(after).triu(-before)
        return before + after + 1 if min(before, after) >= 0 and bool((seen == band).all()) else 0


def _copy_of(function: Any) -> Any:
    return FunctionType(function.__code__, function.__globals__, None, function.__defaults__)


_IS_FOLLOWING = ContextVar("is_following", default=False)
_REAL_FLEX = _copy_of(flex_attention.flex_attention)
_REAL_FLEX.__kwdefaults__ = flex_attention.flex_attention.__kwdefaults__


class FlexScale(float):
    """Marks a call that stands for `flex_attention`, whose mask and scores are any code at all."""


@contextmanager
def on_any_device() -> Iterator[None]:
    """`flex_attention` refuses the meta device, and a `CausalBias` cannot be made in a mode."""
    function = flex_attention.flex_attention
    # Callers have imported the function itself, so only its code can be replaced.
    code, function.__code__ = function.__code__, _to_like_flex.__code__
    outer = _IS_FOLLOWING.set(True)
    try:
        with patch.object(bias.CausalBias, "__new__", _empty_bias):
            yield
    finally:
        _IS_FOLLOWING.reset(outer)
        function.__code__ = code


def _empty_bias(kind: Any, *_: Any, **__: Any) -> Any:
    with _disable_current_modes():
        return torch.empty(0).as_subclass(kind)


def _to_like_flex(*arguments: Any, **named: Any) -> Any:
    """This runs among the globals of PyTorch's file."""
    from analysis_utils.advice.pytorch import back_ends

    return back_ends.flex_for_this_thread()(*arguments, **named)


def flex_for_this_thread() -> Any:
    """Another thread may be training, and must get real results."""
    return like_flex if _IS_FOLLOWING.get() else _REAL_FLEX


def like_flex(query: Any, key: Any, value: Any, *_: Any, **named: Any) -> Any:
    """The same shapes and gradients, and what a fused kernel keeps."""
    key, value = (x.expand(len(query), -1, -1, -1) for x in (key, value))
    how = {"scale": FlexScale(query.shape[-1] ** -0.5), "enable_gqa": True}
    output = torch.nn.functional.scaled_dot_product_attention(query, key, value, **how)
    sums = output.new_zeros(output.shape[:-1], dtype=torch.float32)
    if named.get("return_aux") is not None:
        return output, flex_attention.AuxOutput(lse=sums, max_scores=sums)
    return (output, sums) if named.get("return_lse") else output
