"""A linear layer's product, computed at aligned sizes.

For 8,192 tokens, 768 inputs and 50,257 outputs, the weight is copied into a matrix of 50,304 rows
whose last 47 are zero. The product then has 50,304 columns, and the last 47 are cut off again.
Zeros that are added to both the input and the weight add nothing to any sum, so the result is the
plain layer's, up to the order of rounding.
"""

from typing import Any

import torch
from torch.nn import functional

Extra = tuple[int, int]
"""How many inputs and how many outputs to add."""


def padded_linear(given: Any, weight: Any, bias: Any, extra: Extra) -> Any:
    """`functional.linear`, whose `weight` has a row for each output."""
    rows = given.reshape(-1, given.shape[-1]).to(type_of_product(given))
    # A compiler chooses for itself what to keep for the backward pass.
    is_kept = torch.is_grad_enabled() and not torch.compiler.is_compiling()
    result = (_Product.apply if is_kept else _product)(rows, weight, bias, *extra)
    return result if given.ndim == 2 else result.view(*given.shape[:-1], len(weight))


def type_of_product(operand: Any) -> Any:
    """The type in which a matmul takes this tensor, which autocast may choose."""
    device = operand.device.type
    is_cast = device != "meta" and torch.is_autocast_enabled(device)
    if is_cast and operand.is_floating_point() and operand.dtype != torch.float64:
        return torch.get_autocast_dtype(device)
    return operand.dtype


def _product(rows: Any, weight: Any, bias: Any, inputs: int, outputs: int) -> Any:
    weight = _resized_weight(weight.to(rows.dtype), inputs, outputs)
    if bias is not None:
        bias = functional.pad(bias.to(rows.dtype), (0, outputs))
    return _widened(functional.linear(_widened(rows, inputs), weight, bias), -outputs)


def _widened(matrix: Any, columns: int) -> Any:
    """With that many more columns of zeros. A negative number cuts columns off."""
    return (functional.pad(matrix, (0, columns)) if columns else matrix).contiguous()


def _resized_weight(weight: Any, inputs: int, outputs: int) -> Any:
    """In the layout that it has: GPT-2's layers store theirs transposed."""
    if weight.is_contiguous():
        return functional.pad(weight, (0, inputs, 0, outputs))
    return functional.pad(weight.T, (0, outputs, 0, inputs)).T


class _Product(torch.autograd.Function):  # type: ignore[misc]
    """`_product`, which pads again in the backward pass and so keeps no copy until then.

    Autograd alone would keep a padded copy of every weight. That could double the memory of the
    weights, and would undo what FSDP gains by freeing them.
    """

    generate_vmap_rule = True
    forward = staticmethod(_product)

    @staticmethod
    def setup_context(context: Any, arguments: tuple[Any, ...], _: Any) -> None:
        rows, weight, _, *context.extra = arguments
        needs_rows, needs_weight = context.needs_input_grad[:2]
        context.is_transposed = not weight.is_contiguous()
        context.save_for_backward(rows if needs_weight else None, weight if needs_rows else None)
        context.save_for_forward(rows, weight)

    @staticmethod
    def backward(context: Any, gradient: Any) -> tuple[Any, ...]:
        (rows, weight), (inputs, outputs) = context.saved_tensors, context.extra
        needs_rows, needs_weight, needs_bias = context.needs_input_grad[:3]
        padded = _widened(gradient, outputs)
        of_rows = of_weight = None
        if needs_rows:
            weight = _resized_weight(weight.to(gradient.dtype), inputs, outputs)
            of_rows = _widened(padded @ weight, -inputs)
        if needs_weight:
            rows = _widened(rows, inputs)
            of_weight = (rows.T @ padded).T if context.is_transposed else padded.T @ rows
            of_weight = _resized_weight(of_weight, -inputs, -outputs)
        return of_rows, of_weight, gradient.sum(0) if needs_bias else None, None, None

    @staticmethod
    def jvp(context: Any, d_rows: Any, d_weight: Any, d_bias: Any, *_: Any) -> Any:
        rows, weight = context.saved_tensors
        return functional.linear(d_rows, weight, d_bias) + functional.linear(rows, d_weight)
