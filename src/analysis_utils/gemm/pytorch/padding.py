"""Pad a model's layers with zeros, check that its outputs stay, and undo that."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from analysis_utils.errors import InputError
from analysis_utils.gemm.pytorch.capture import same_random_state, split_inputs
from analysis_utils.gemm.pytorch.flow import Group, output_axis
from analysis_utils.gemm.pytorch.stand_in import tensors_in
from analysis_utils.wording import shorten

Undo = list[Callable[[], object]]
"""The steps that take a change back, to be run from the last to the first."""
_SIZE_NAMES = [("out_features", "num_embeddings", "nx"), ("in_features", "embedding_dim", "nf")]
"""The attributes that repeat the length of a weight's first axis, and of its second."""
_ROUNDINGS = 64
"""Sums in another order may differ by this many roundings of the largest output."""


def check_weights(model: Any) -> None:
    for path, module in model.named_modules():
        kinds = [type(module).__module__, *(type(w).__module__ for w in module.parameters(False))]
        weights, place = list(module.parameters(recurse=False)), path or "The model"
        if any("torch.distributed" in kind for kind in kinds):
            raise InputError(f"{place} is sharded. Pad the model before you shard it.")
        is_packed = any(not w.is_floating_point() or w.element_size() < 2 for w in weights)
        is_special = any(type(weight) is not nn.Parameter for weight in weights)
        if is_packed or is_special or ".quantized" in kinds[0]:
            raise InputError(f"{place} is quantized. Pad the model before you quantize it.")
        if any(weight.is_meta for weight in weights):
            raise InputError(
                f"{place} has no weights, so its outputs cannot be checked. Load them, or ask "
                "au.advise for the sizes."
            )


def pad_group(model: Any, group: Group, instead: int, undo: Undo) -> None:
    """Each step is added to `undo` as it is made, so that an error leaves nothing behind."""
    layers = dict(model.named_modules())
    axes = {}
    for path in group.writers:
        axes[layers[path].weight] = output_axis(layers[path]) or 0
        axes |= {} if layers[path].bias is None else {layers[path].bias: 0}
    axes |= {layers[path].weight: 1 - (output_axis(layers[path]) or 0) for path in group.readers}
    for weight, axis in axes.items():
        _resize(model, weight, axis, instead)
        undo.append(partial(_resize, model, weight, axis, group.size))
        # An activation that is not zero at zero would otherwise train the added columns.
        is_learned = weight.requires_grad
        hook: Any = partial(_keep_at_zero, axis, group.size)
        undo.append(weight.requires_grad_().register_post_accumulate_grad_hook(hook).remove)
        weight.requires_grad_(is_learned)
    for path in group.readers if group.unpadded else ():
        hook = partial(_pad_input, group.size, instead)
        undo.append(layers[path].register_forward_pre_hook(hook).remove)
    for path in () if group.readers else group.writers:
        hook = partial(_cut_output, group.size)
        undo.append(layers[path].register_forward_hook(hook, prepend=True).remove)


def take_back(undo: Undo) -> None:
    while undo:
        undo.pop()()


def _resize(model: Any, weight: Any, axis: int, size: int) -> None:
    """In place, so that a tied weight stays tied."""
    old, gradient = weight.shape[axis], weight.grad

    def resized(tensor: Any) -> Any:
        shape = [size if i == axis else length for i, length in enumerate(tensor.shape)]
        new, kept = tensor.new_zeros(shape), min(old, size)
        new.narrow(axis, 0, kept).copy_(tensor.detach().narrow(axis, 0, kept))
        return new

    data, gradient = resized(weight), None if gradient is None else resized(gradient)
    weight.grad = None
    # Autograd remembers a weight's shape while any old loss lives, until the type changes.
    weight.data = data.new_empty(0, dtype=torch.float32 if data.element_size() != 4 else torch.half)
    weight.data, weight.grad = data, gradient
    for module in model.modules():
        if vars(module)["_parameters"].get("weight") is weight:
            vars(module).update({name: size for name in _SIZE_NAMES[axis] if name in vars(module)})


def _keep_at_zero(axis: int, size: int, weight: Any) -> None:
    if not weight.grad.is_sparse:
        weight.grad.narrow(axis, size, weight.shape[axis] - size).zero_()


def _pad_input(size: int, instead: int, _: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    given, *rest = arguments
    return (
        nn.functional.pad(given, (0, instead - size)) if given.shape[-1] == size else given
    ), *rest


def _cut_output(size: int, _: Any, __: Any, output: Any) -> Any:
    return output[..., :size].contiguous()


def outputs_of(model: Any, inputs: Any) -> list[Any]:
    """With no dropout, and with no change to the model's buffers or to the inputs."""
    arguments, keywords = pytree.tree_map_only(torch.Tensor, torch.clone, split_inputs(inputs))
    with same_random_state(model), _evaluating(model), torch.no_grad():
        return tensors_in(model(*arguments, **keywords))


@contextmanager
def _evaluating(model: Any) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    buffers = [(m, n, b, b.clone()) for m in modes for n, b in m.named_buffers(recurse=False)]
    try:
        model.eval()
        yield
    finally:
        for module, is_training in modes.items():
            module.training = is_training
        for module, name, buffer, values in buffers:
            setattr(module, name, buffer)
            buffer.data = buffer.data if torch.equal(buffer, values) else values


def difference(model: Any, inputs: Any, expected: list[Any]) -> str:
    """How the model's outputs differ from those expected; empty if only by rounding."""
    try:
        found = outputs_of(model, inputs)
    except (RuntimeError, ValueError, AssertionError) as error:
        return f"the padded model fails ({shorten(str(error).partition(chr(10))[0], 120)})"
    if [tensor.shape for tensor in found] != [tensor.shape for tensor in expected]:
        return "padding changes the shape of an output"
    types = {weight.dtype for weight in model.parameters()}
    for new, old in zip(found, expected, strict=True):
        if old.is_floating_point() and old.numel():
            # In 16 bits, the roundings of many layers are no reason to allow more than a twentieth.
            rounding = max(torch.finfo(kind).eps for kind in {*types, old.dtype})
            scale = old.nan_to_num(0, 0, 0).abs().max().item()
            allowed = scale * min(max(_ROUNDINGS * rounding, _least_rounding(old)), 0.05)
            if not torch.allclose(new, old, 0, allowed, equal_nan=True):
                return f"padding changes an output by {(new - old).abs().max().item():.2g}"
    return ""


def _least_rounding(tensor: Any) -> float:
    """Autocast and tf32 round more coarsely than the types of the weights say."""
    if torch.is_autocast_enabled(tensor.device.type):
        return 1
    return 1e-2 if tensor.is_cuda and torch.get_float32_matmul_precision() != "highest" else 1e-4
