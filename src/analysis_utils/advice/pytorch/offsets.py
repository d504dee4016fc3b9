"""Weights that lie inside a larger buffer, at an offset that fast kernels cannot read from.

An allocator starts each storage on a round address, so the offset alone decides, on any device.
"""

import math
from typing import Any, NamedTuple

import torch

from analysis_utils.advice.pytorch.layers import plain_path
from analysis_utils.gemm.shapes import VECTOR_BYTES


class _Extent(NamedTuple):
    name: str
    storage: int
    start: int
    end: int
    """Both are in bytes."""


def offset_of(tensor: Any) -> int:
    """In elements."""
    return int(tensor.storage_offset()) if _has_a_storage(tensor) else 0


def _has_a_storage(tensor: Any) -> bool:
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided


def _extent(name: str, tensor: Any) -> _Extent:
    storage = tensor.untyped_storage()._cdata  # noqa: SLF001 (on the meta device, no address tells)
    start = offset_of(tensor) * tensor.element_size()
    return _Extent(plain_path(name), storage, start, start + tensor.numel() * tensor.element_size())


class Weights:
    """Where a model's parameters and buffers lie."""

    def __init__(self, model: Any) -> None:
        named = [*model.named_parameters(), *model.named_buffers()]
        extents = (_extent(name, tensor) for name, tensor in named if _has_a_storage(tensor))
        self._extents = sorted(extents, key=lambda extent: extent.start)

    def shift(self, operands: list[Any], is_cast: bool) -> dict[str, Any]:
        """For a matmul: its `shifted_weight`, and the `shift`, which is 1, 2 or 4 elements."""
        for operand in operands:
            if is_cast and operand.dtype == torch.float32:  # autocast makes an aligned copy
                continue
            if offset_of(operand) * operand.element_size() % VECTOR_BYTES == 0:
                continue
            if max(operand.stride()[-2:]) * operand.element_size() % VECTOR_BYTES:
                continue  # its size is to blame, since no address could align all of its rows
            place = _extent("", operand)
            for weight in self._extents:
                if weight.storage == place.storage and weight.start <= place.start < weight.end:
                    shift = math.gcd(offset_of(operand), VECTOR_BYTES)
                    return {"shifted_weight": weight.name, "shift": shift}
        return {}

    def shifters(self, shifted: set[str]) -> dict[str, int]:
        """With their bytes, the tensors whose odd lengths put these weights where they are."""
        found: dict[str, int] = {}
        suspects: dict[int, dict[str, int]] = {}
        for extent in self._extents:
            if extent.start % VECTOR_BYTES == 0:  # whatever came before has been made up for
                suspects[extent.storage] = {}
            in_storage = suspects.setdefault(extent.storage, {})
            if extent.name in shifted:
                found |= in_storage
            if (length := extent.end - extent.start) % VECTOR_BYTES:
                in_storage[extent.name] = length
        return found
