"""A model's stand-in on the meta device, where tensors have shapes and no values."""

import copy
import random
import types
from collections import OrderedDict, deque
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils import _pytree as pytree

from analysis_utils.advice.pytorch.back_ends import is_causal_bias
from analysis_utils.advice.pytorch.closures import FunctionCopy, leads_to_a_model
from analysis_utils.advice.pytorch.isolation import TWINS
from analysis_utils.advice.pytorch.layers import PaddedForward, uncompiled
from analysis_utils.advice.pytorch.offsets import offset_of
from analysis_utils.gemm.read.products import FIRST_MATRIX
from analysis_utils.gemm.shapes import VECTOR_BYTES

_FSDP2 = ("torch.distributed.fsdp", "torch.distributed._composable")
_MOST_KEPT = 2**24
_STATEFUL = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator, np.ndarray)
"""These copy themselves."""
_DEEPEST, _LONGEST = 3, 10_000
"""A model may lead to its trainer and its data, which are not worth copying."""


def tensors_in(nested: Any) -> list[Any]:
    leaves = pytree.tree_leaves(nested)
    held = (
        vars(leaf).values() if hasattr(leaf, "__dataclass_fields__") else [leaf] for leaf in leaves
    )
    return [leaf for group in held for leaf in group if isinstance(leaf, torch.Tensor)]


def moved(is_real: bool, tensor: Any) -> Any:
    """Masks and indices keep their values, which a model often looks at."""
    if is_real or not tensor.is_floating_point():
        device = tensor.device if is_real or tensor.is_meta else "cpu"
        return tensor.detach().to(device, copy=True).requires_grad_(tensor.requires_grad)
    empty = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
    return empty.requires_grad_(tensor.requires_grad)


def stand_in_for(model: Any, inputs: Any, is_real: bool, training: bool) -> tuple[Any, Any]:
    """Copies of the model and its inputs. Their weights are on the meta device, or shared.

    The copy is not compiled, sharded or padded, so it makes the calls of the model's own sizes.
    """
    copier = _Copier(is_real)
    twins = TWINS.get({})
    twins.clear()  # or else the model's tensors would read as those of an earlier stand-in
    for weight in model.parameters():
        offset = offset_of(weight) % VECTOR_BYTES  # all that alignment depends on
        empty = torch.empty(offset + weight.numel(), dtype=weight.dtype, device="meta")
        empty = empty[offset:].view(weight.shape)
        data = weight.data if is_real else empty
        copier.known[id(weight)] = nn.Parameter(data, weight.requires_grad)
    stand_in, inputs = copier.copied((model, inputs))
    originals = [*model.modules(), *model.parameters(), *model.buffers()]
    twins |= {id(own): copier.known.get(id(own), own) for own in originals}
    if model.training != training:
        for module in stand_in.modules():  # `train()` may do far more, such as fetch kernels
            module.training = training
    return stand_in, inputs


class _Copier:
    """A deep copy of all that a pass may write to: modules, containers, and plain helper objects
    such as a cache. What cannot be copied, such as a lock or a process group, is shared.
    """

    def __init__(self, is_real: bool) -> None:
        self._is_real = is_real
        self.known: dict[int, Any] = {}
        """By `id`, what takes an object's place. It is the memo of `copy.deepcopy`."""
        self._states: list[tuple[Any, dict[str, Any]]] = []
        self._containers: set[int] = set()
        self._functions: list[FunctionCopy] = []

    def copied(self, value: Any) -> Any:
        self._visit(value, _DEEPEST)
        for empty, state in self._states:
            vars(empty).update(copy.deepcopy(state, self.known))
        for function in self._functions:
            function.fill(partial(copy.deepcopy, memo=self.known))
        return copy.deepcopy(value, self.known)

    def _visit(self, value: Any, depth: int) -> None:
        if id(value) in self.known or id(value) in self._containers:
            return
        if isinstance(value, torch.Tensor):
            self.known[id(value)] = value if is_causal_bias(value) else moved(self._is_real, value)
        elif isinstance(value, PaddedForward):
            self._visit(value.layer, depth)
            layer = self.known[id(value.layer)]
            self.known[id(value)] = types.MethodType(type(layer).forward, layer)
        elif (plain := uncompiled(value)) is not None:  # the wrapper leads to the real module
            self._visit(plain, depth)
            self.known[id(value)] = copy.deepcopy(plain, self.known)
        elif isinstance(value, types.FunctionType) and leads_to_a_model(value):
            self._functions.append(function := FunctionCopy(value))
            self.known[id(value)] = function.function
            for part in function.held.values():
                self._visit(part, _DEEPEST)
        elif isinstance(value, types.MethodType):
            self._visit(value.__func__, depth)
            self._visit(value.__self__, depth)
            own = self.known.get(id(value.__func__), value.__func__)
            if own is not value.__func__ and id(value.__self__) in self.known:
                self.known[id(value)] = types.MethodType(own, self.known[id(value.__self__)])
        elif (parts := _parts_of(value)) is not None:
            self._containers.add(id(value))
            for part in parts:
                self._visit(part, depth)
        elif isinstance(value, nn.Module) or (depth and _is_plain(value)):
            is_module = isinstance(value, nn.Module)
            state = _own_state(value) if is_module else vars(value)
            self.known[id(value)] = _empty_like(value)
            self._states.append((self.known[id(value)], state))
            self._visit(state, depth if is_module else depth - 1)
        elif not isinstance(value, _STATEFUL) or getattr(value, "size", 0) > _MOST_KEPT:
            self.known[id(value)] = value


def _parts_of(value: Any) -> list[Any] | None:
    """Of a container that `copy.deepcopy` rebuilds. A very long one is data, and is shared."""
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    if not isinstance(value, dict | list | tuple | set | deque) or len(value) > _LONGEST:
        return None
    return [*value, *value.values()] if isinstance(value, dict) else list(value)


def _is_plain(value: Any) -> bool:
    """Whether all its state lies in its attributes, and a copy is as good as the object itself."""
    kind: Any = type(value)
    return (
        hasattr(value, "__dict__")
        and not kind.__module__.startswith(_FSDP2)
        and kind.__new__ in (object.__new__, types.SimpleNamespace.__new__)
        and (kind is types.SimpleNamespace or kind.__reduce__ is object.__reduce__)
        and not hasattr(kind, "__del__")
        and not getattr(kind, "__slots__", ())
    )


def _empty_like(value: Any) -> Any:
    """FSDP2 derives a class of its own from a module's."""
    kind = next(kind for kind in type(value).__mro__ if not kind.__module__.startswith(_FSDP2))
    return kind() if kind is types.SimpleNamespace else object.__new__(kind)


def _own_state(module: Any) -> dict[str, Any]:
    """Without what FSDP2 and `module.compile()` have added, which leads to the real module."""
    state = {
        name: value
        for name, value in vars(module).items()
        if not name.startswith(("__composable", "_compiled_call_impl"))
    }
    for name in ("_forward_pre_hooks", "_forward_hooks"):
        state[name] = OrderedDict(
            (number, hook)
            for number, hook in state[name].items()
            if not str(getattr(hook, "__module__", "")).startswith(_FSDP2)
        )
    return state


class MetaDevice:
    """Runs operations on shapes alone, but keeps the values of small masks and positions."""

    def __init__(self) -> None:
        self._overwritten: dict[int, Any] = {}
        """By their storage, real tensors that an operation on unknown values has written to."""

    def call(self, op: Any, arguments: Any, named: dict[str, Any], inputs: list[Any]) -> Any:
        name = op.overloadpacket.__name__
        if "grouped_mm" in name:  # whose meta kernel insists on bfloat16 and aligned rows
            return _grouped_result(inputs[0], inputs[1], offsets=inputs[-1])
        if self._can_be_real(op, arguments, named, inputs):
            return op(*arguments, **named | ({"device": "cpu"} if named.get("device") else {}))
        if name.endswith("_") and inputs and not inputs[0].is_meta:
            self._overwritten[inputs[0].untyped_storage().data_ptr()] = inputs[0]
        if name.startswith("index") and inputs[0].is_meta:  # a real mask gives the result's shape
            return op(*arguments, **named)
        return _on_meta(op, arguments, named, inputs)

    def _can_be_real(
        self, op: Any, arguments: Any, named: dict[str, Any], inputs: list[Any]
    ) -> bool:
        is_filled = op.overloadpacket.__name__ in ("arange", "ones", "full", "eye", "linspace")
        if not inputs and not is_filled and str(named.get("device")) == "meta":
            return False
        if any(x.is_meta or x.untyped_storage().data_ptr() in self._overwritten for x in inputs):
            return False
        try:
            results = tensors_in(_on_meta(op, arguments, named, inputs))
        except (RuntimeError, NotImplementedError):  # it needs the values
            return True
        return all(result.numel() <= _MOST_KEPT for result in results)


def _on_meta(op: Any, arguments: Any, named: dict[str, Any], inputs: list[Any]) -> Any:
    """Autocast does not reach the meta device, so a product takes its first operand's type."""
    is_product = op.name().partition(".")[0] in FIRST_MATRIX or "convolution" in op.name()

    def on_meta(tensor: Any) -> Any:
        is_cast = is_product and tensor.is_floating_point() and tensor.element_size() > 1
        return tensor.to(
            "meta", inputs[0].dtype if is_cast and inputs[0].element_size() > 1 else None
        )

    if is_product or not all(tensor.is_meta for tensor in inputs):
        arguments, named = pytree.tree_map_only(torch.Tensor, on_meta, (arguments, named))
    return op(*arguments, **named | ({"device": "meta"} if named.get("device") else {}))


def _grouped_result(a: Any, b: Any, offsets: Any) -> Any:
    groups = {(2, 2): offsets.shape[:1], (3, 3): a.shape[:1]}.get((a.ndim, b.ndim), ())
    return a.new_empty([*groups, a.shape[-2], b.shape[-1]])
