"""A model's linear layers: which are plain, and the `forward` that pads one inside each call."""

import inspect
from functools import partial
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import torch
from torch import nn

from analysis_utils.advice.pytorch.padded_linear import padded_linear, type_of_product

_ORDINARY = (torch.Tensor, nn.Parameter)
_TRANSPOSED = ("transformers.pytorch_utils", "Conv1D.forward")
"""GPT-2's linear layer, whose weight has a column for each output."""
_BYPASSED = "PyTorch's encoder has a fused path for inference, which never calls the layer"


class Layer(NamedTuple):
    module: Any
    inputs: int
    outputs: int
    obstacle: str
    """Why it cannot be padded; empty if it can."""


def linear_layers(model: Any, training: bool) -> dict[str, Layer]:
    """By path, every module that calls itself a linear layer, be it plain or not."""
    found = {}
    encoders = [m for m in model.modules() if isinstance(m, nn.TransformerEncoderLayer)]
    bypassed = {layer for encoder in encoders if not training for layer in encoder.children()}
    for path, module in model.named_modules():
        names = ("nx", "nf") if is_transposed(module) else ("in_features", "out_features")
        sizes = [vars(module).get(name) for name in names]
        weight = stored_weight(module)
        if _has_plain_class(module) and weight is not None and weight.ndim == 2:
            # Pruning and resizing often replace the weight, and leave those attributes stale.
            sizes = list(weight.shape if is_transposed(module) else weight.shape[::-1])
        inputs, outputs = sizes
        if isinstance(inputs, int) and isinstance(outputs, int):
            obstacle = _BYPASSED if module in bypassed else _obstacle(module)
            found[plain_path(path)] = Layer(module, inputs, outputs, obstacle)
    return found


def plain_path(path: str) -> str:
    """Without the wrappers of torch.compile."""
    return ".".join(name for name in path.split(".") if name != "_orig_mod")


def uncompiled(value: Any) -> Any:
    """The module or the function that torch.compile has wrapped; None for anything else."""
    if isinstance(value, nn.Module):
        return dict(value.named_children()).get("_orig_mod")
    marks = vars(value) if isinstance(value, FunctionType) else {}
    if "_torchdynamo_orig_callable" not in marks or marks.get("_torchdynamo_disable"):
        return None
    if marks.get("_torchdynamo_wrapper_id", id(value)) != id(value):
        return None  # a decorator around it, such as autocast, has copied its marks
    # PyTorch's own `forward` methods get a second wrapper.
    method = inspect.unwrap(value, stop=inspect.ismethod)
    return method if inspect.ismethod(method) else marks["_torchdynamo_orig_callable"]


def padded_by_inductor(model: Any) -> set[int]:
    """The `id` of each module that it compiles: by torch.compile on a module around it or on that
    module's `forward`, or by `compile()`. No other back end pads.
    """
    return {
        id(inner)
        for module in model.modules()
        if any(map(_pads, (vars(module).get("_compiled_call_impl"), _forward_of(module))))
        for inner in module.modules()
    }


def _forward_of(module: Any) -> Any:
    return vars(module).get("forward") or _class_forward(module)


def _pads(function: Any) -> bool:
    settings: Any = getattr(function, "get_compiler_config", dict)()
    return bool(settings and settings.get("shape_padding"))


def is_transposed(module: Any) -> bool:
    forward = getattr(type(module), "forward", None)
    return (
        tuple(getattr(forward, name, "") for name in ("__module__", "__qualname__")) == _TRANSPOSED
    )


def stored_weight(module: Any) -> Any:
    """None if it is computed, as by a spectral norm, whose state a mere look would advance."""
    return dict(module.named_parameters(recurse=False)).get("weight")


def _has_plain_class(module: Any) -> bool:
    return vars(nn.Linear)["forward"] is _class_forward(module) or is_transposed(module)


def _class_forward(module: Any) -> Any:
    return next(vars(kind)["forward"] for kind in type(module).__mro__ if "forward" in vars(kind))


def _obstacle(module: Any) -> str:
    if not _has_plain_class(module):
        name = f"{type(module).__module__}.{type(module).__name__}".removeprefix("__main__.")
        return f"{name} has a forward pass of its own, and only plain layers are padded"
    if not (padding_of(module) or module.forward == MethodType(type(module).forward, module)):
        return "other code has replaced the layer's forward pass, as a device map does"
    for weight in module.parameters():
        # FSDP2 gives a layer its whole weight for the time of each call.
        is_ordinary = type(weight) in _ORDINARY or type(weight).__name__ == "DTensor"
        if not is_ordinary or not weight.is_floating_point() or weight.element_size() < 2:
            return "the weight is quantized, or is no ordinary tensor of floats"
    return ""


def padding_of(module: Any) -> "PaddedForward | None":
    forward = vars(module).get("forward")
    return forward if isinstance(forward, PaddedForward) else None


def pad_layer(module: Any, multiples: tuple[int, int]) -> "PaddedForward":
    """From now on, round its inputs and its outputs up to these multiples inside each call."""
    padded = padding_of(module) or PaddedForward(module)
    padded.multiples = multiples
    vars(module).update(forward=padded, _replicate_for_data_parallel=partial(_replica, padded))
    return padded


def _replica(padded: "PaddedForward") -> Any:
    """DataParallel copies a layer's attributes, but each copy must use its own weights."""
    replica = nn.Module._replicate_for_data_parallel(padded.layer)  # noqa: SLF001 (its only hook)
    del replica.forward
    if padded.multiples:
        pad_layer(replica, padded.multiples)
    return replica


class PaddedForward:
    """Stands in for one layer's `forward`. It holds no tensor, and reads the weight at each call.

    A model that is pickled whole names this class, so its path must stay.
    """

    def __init__(self, layer: Any) -> None:
        self.layer = layer
        self.multiples: tuple[int, int] | None = None
        """None once the padding is undone."""
        self._plain = type(layer).forward
        self._is_transposed = is_transposed(layer)
        self._last_multiples: tuple[int, int] | None = None
        self._will_run_again = False

    def remove(self) -> None:
        self.multiples = None
        if padding_of(self.layer) is self and not self._will_run_again:
            del self.layer.forward, vars(self.layer)["_replicate_for_data_parallel"]

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        layer, given = self.layer, [*arguments, *keywords.values()]
        multiples = self.multiples if torch.compiler.is_compiling() else self._multiples_now()
        # The layer may have been given another class since, as some quantizers do.
        if not multiples or type(layer).forward is not self._plain or len(given) != 1:
            return type(layer).forward(layer, *arguments, **keywords)
        weight, bias = layer.weight, layer.bias
        weight = weight.T if self._is_transposed else weight
        if not _can_be_padded(given[0], weight):
            return nn.functional.linear(given[0], weight, bias)
        outputs, inputs = weight.shape
        return padded_linear(
            given[0], weight, bias, (-inputs % multiples[0], -outputs % multiples[1])
        )

    def _multiples_now(self) -> tuple[int, int] | None:
        """Checkpointing runs a call again in the backward pass, and insists on the same steps.

        So a `pad` or an `undo` between the two passes takes effect at the next forward pass.
        """
        if _is_in_a_backward_pass():
            self._will_run_again = False
        else:
            self._last_multiples = self.multiples
            self._will_run_again = bool(self.multiples) and _is_checkpointed()
        if not self.multiples:
            self.remove()
        return self._last_multiples


def _can_be_padded(given: Any, weight: Any) -> bool:
    """Not a tensor that is quantized, sharded, sparse or nested, nor a call that must fail."""
    return (
        all(type(x) in _ORDINARY and x.layout == torch.strided for x in (given, weight))
        and not given.is_nested
        and not torch.jit.is_tracing()
        and given.shape[-1:] == weight.shape[1:]
        and type_of_product(given) == type_of_product(weight)
    )


# PyTorch has no public way to ask either of these.


def _is_in_a_backward_pass() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)  # noqa: SLF001


def _is_checkpointed() -> bool:
    active_hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)  # noqa: SLF001
    return bool(active_hooks and active_hooks(True))
