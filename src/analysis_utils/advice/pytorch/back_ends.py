"""Whether `scaled_dot_product_attention` would run a fused kernel on a GPU.

These are the rules of PyTorch's sdp_utils.cpp, for 16 bits. PyTorch itself can only be asked about
tensors that are on a GPU.
"""

from typing import Any

import torch

_LARGEST_FLASH_HEAD = 256
_ALIGNMENT = 8


def obstacle(query: Any, key: Any, value: Any, options: dict[str, Any]) -> str:
    """The key in `unfused.OBSTACLES` that leaves only the math back end; empty if none does."""
    tensors, mask = (query, key, value), options.get("attn_mask")
    if type(mask).__name__ == "CausalBias":  # which is no tensor of values, and picks its kernel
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
