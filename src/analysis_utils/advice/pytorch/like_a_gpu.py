"""Makes a pass keep what it would on a GPU, which the meta device does not by itself.

There, autocast does nothing, attention builds all its scores, and dropout keeps a mask of floats.
"""

from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from analysis_utils.advice.pytorch import back_ends

_ATTENTION = nn.functional.scaled_dot_product_attention
_IN_16_BITS = {
    *("linear", "matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm", "einsum", "prelu"),
    *(f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3)),
    *("scaled_dot_product_attention", "multi_head_attention_forward"),
}
_IN_FLOAT32 = {
    *("softmax", "log_softmax", "layer_norm", "group_norm", "normalize", "softplus"),
    *("cross_entropy", "nll_loss", "mse_loss", "binary_cross_entropy_with_logits"),
    *("pow", "__pow__", "exp", "log", "rsqrt", "sum", "cumsum"),
}
"""The usual ones among the functions that CUDA's autocast lists."""


def is_autocast_on() -> bool:
    return any(map(torch.is_autocast_enabled, ("cuda", "cpu")))


class LikeAGpu(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, casts: bool) -> None:
        """`casts` is for autocast around the whole model. One inside it is seen as it runs."""
        super().__init__()
        self._casts = casts
        self.has_cast = False
        self.copies: dict[int, Any] = {}
        """Autocast casts a trained weight once, and keeps the copy until the forward pass ends."""
        self.is_forward = True

    def __torch_function__(
        self, function: Any, _: Any, arguments: Any = (), named: Any = None
    ) -> Any:
        name, named = getattr(function, "__name__", ""), named or {}
        if (name in _IN_16_BITS or name in _IN_FLOAT32) and (self._casts or is_autocast_on()):
            cast = partial(self._cast, torch.bfloat16 if name in _IN_16_BITS else torch.float32)
            arguments, named = pytree.tree_map_only(torch.Tensor, cast, (arguments, named))
        if function is _ATTENTION:
            return _attend(*arguments, **named)
        if function is nn.functional.dropout:
            return _dropout(*arguments, **named)
        if function is nn.functional.multi_head_attention_forward:
            # This mode is switched off inside the functions that it handles.
            with patch.object(nn.functional, "scaled_dot_product_attention", _attend):
                return function(*arguments, **named)
        return function(*arguments, **named)

    def _cast(self, dtype: Any, tensor: Any) -> Any:
        if tensor.dtype == dtype or tensor.dtype not in (torch.float32, torch.bfloat16):
            return tensor
        self.has_cast |= dtype == torch.bfloat16
        is_trained = isinstance(tensor, nn.Parameter) and tensor.requires_grad
        if not (is_trained and self.is_forward and torch.is_grad_enabled()):
            return tensor.to(dtype)
        if id(tensor) not in self.copies:
            self.copies[id(tensor)] = tensor.to(dtype)
        return self.copies[id(tensor)]


def _dropout(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    if training and 0 < p < 1 and not inplace:
        return torch.native_dropout(input, p, True)[0]
    return nn.functional.dropout(input, p, training, inplace)


def _attend(query: Any, key: Any, value: Any, *more: Any, **named: Any) -> Any:
    options = dict(zip(["attn_mask", "dropout_p", "is_causal"], more, strict=False)) | named
    is_fused = not back_ends.obstacle(query, key, value, options)
    mask = options.get("attn_mask")
    if type(mask).__name__ == "CausalBias":  # which has no values
        mask, options = None, options | {"is_causal": True}
    if mask is not None and mask.dtype == torch.bool:  # each call makes a bias of it
        mask = query.new_zeros(mask.shape)
    if is_fused:
        return _FusedAttention.apply(query, key, value, mask)
    if mask is None and options.get("is_causal"):
        mask = query.new_zeros(query.shape[-2], key.shape[-2])
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        return _unfused(query, key, value, mask, options)


def _unfused(query: Any, key: Any, value: Any, mask: Any, options: dict[str, Any]) -> Any:
    """The tensors of PyTorch's math back end, which computes in float32 at the least.

    It is written out because a CPU would pick a kernel of its own, and has another dropout.
    """
    dtype, wide = query.dtype, torch.promote_types(query.dtype, torch.float32)
    query, key, value = (tensor.to(wide) for tensor in (query, key, value))
    if options.get("enable_gqa"):
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scale = query.shape[-1] ** -0.25
    scores = (query * scale) @ (key.mT * scale)
    scores = (scores if mask is None else scores + mask).softmax(-1)
    return (_dropout(scores, options.get("dropout_p", 0)) @ value).to(dtype)


class _FusedAttention(torch.autograd.Function):  # type: ignore[misc]
    """It computes nothing. It keeps its inputs, its output, and one number for each query."""

    @staticmethod
    def forward(context: Any, query: Any, key: Any, value: Any, mask: Any) -> Any:
        batch, heads, queries, _ = query.shape
        output = query.new_zeros(batch, queries, heads, value.shape[-1]).transpose(1, 2)
        sums = query.new_zeros(batch, heads, queries, dtype=torch.float32)
        context.save_for_backward(query, key, value, mask, output, sums)
        return output

    @staticmethod
    def backward(context: Any, _: Any) -> Any:
        inputs = zip(context.saved_tensors, context.needs_input_grad, strict=False)
        return tuple(torch.zeros_like(given) if needs else None for given, needs in inputs)
