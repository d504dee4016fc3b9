"""Which size of a model's inputs is the micro-batch, from how its layers treat them."""

import re
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_CONVOLUTION = re.compile(r"conv(?:_transpose)?(\d)d")
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_MAY_MAKE_SCORES = ("matmul", "__matmul__", "bmm", "baddbmm", "einsum")


class MicroBatch(TorchFunctionMode):  # type: ignore[misc]
    """Watches the functions that have a fixed place for the batch, or for the sequence."""

    def __init__(self) -> None:
        super().__init__()
        self._batches: set[int] = set()
        self._lengths: set[int] = set()

    def __torch_function__(
        self, function: Any, _: Any, arguments: Any = (), named: Any = None
    ) -> Any:
        name, named = getattr(function, "__name__", ""), named or {}
        output = function(*arguments, **named)
        first = output[0] if isinstance(output, tuple) and output else output
        if isinstance(first, torch.Tensor):
            self._note(name, first, output)
        return output

    def _note(self, name: str, first: Any, output: Any) -> None:
        if name == "scaled_dot_product_attention":
            self._lengths.add(first.shape[-2])
        elif name == "multi_head_attention_forward":  # where the sequence always comes first
            self._lengths.add(first.shape[0])
            self._batches.add(first.shape[1] if first.ndim == 3 else 1)
        elif name in _RECURRENT:
            self._batches.add(output[1].shape[1])  # of the last hidden state
        elif name in _MAY_MAKE_SCORES and first.ndim > 2 and first.shape[-1] == first.shape[-2]:
            self._lengths.add(first.shape[-1])
        elif (found := _CONVOLUTION.fullmatch(name)) and first.ndim == int(found[1]) + 2:
            self._batches.add(first.shape[0])
        if name in ("scaled_dot_product_attention", "softmax") and first.ndim == 4:
            self._batches.add(first.shape[0])

    def among(self, shapes: list[tuple[int, ...]]) -> int | None:
        """Of inputs with these shapes. None if they have no batch, or if it is ambiguous."""
        if shown := self._batches & {size for shape in shapes for size in shape[:2]}:
            return shown.pop() if len(shown) == 1 else None
        # Windows or frames multiply the batch, and an input that is broadcast has a batch of 1.
        firsts = {shape[0] for shape in shapes}
        firsts = firsts - {1} or firsts
        if len(firsts) != 1 or (first := firsts.pop()) in self._lengths - {1}:
            return None
        return None if any(batch % first for batch in self._batches) else first
