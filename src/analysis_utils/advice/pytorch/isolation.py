"""Keeps a pass away from the user's own model, however the model's code finds its way back to it.

A stand-in is a copy, but a global or an object that cannot be copied still leads to the original.
"""

import random
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

from analysis_utils.advice.pytorch import back_ends

TWINS: ContextVar[dict[int, Any]] = ContextVar("twins")
"""By `id`, what takes the place of each module and tensor in this pass. A stand-in fills it."""


@contextmanager
def isolated(model: Any, training: bool) -> Iterator[None]:
    """For one pass of a stand-in that is made inside. Nothing is compiled, and nothing changed."""
    twins: dict[int, Any] = {}
    originals, call = _Originals(model), nn.Module._call_impl  # noqa: SLF001

    def call_the_twin(module: Any, /, *arguments: Any, **named: Any) -> Any:
        twin = twins.get(id(module), module) if originals.is_active else module
        return call(twin, *arguments, **named)

    with ExitStack() as stack:
        stack.callback(TWINS.reset, TWINS.set(twins))
        stack.enter_context(_same_random_state(model))
        stack.enter_context(_without_compiling())
        stack.enter_context(back_ends.on_any_device())
        stack.enter_context(patch.object(nn.Module, "_call_impl", call_the_twin))
        stack.enter_context(originals.without_gradients())
        stack.enter_context(originals)
        stack.enter_context(_Redirection(twins))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(training))
        torch.default_generator.manual_seed(0)  # so that dropped layers are the same each time
        yield


@contextmanager
def _same_random_state(model: Any) -> Iterator[None]:
    gpus = {weight.device.index for weight in model.parameters() if weight.is_cuda}
    python, numpy = random.getstate(), np.random.get_state()  # noqa: NPY002 (the model's own)
    try:
        with torch.random.fork_rng(gpus):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)  # noqa: NPY002


def _without_compiling() -> Any:
    """For compiled functions that no module holds. PyTorch has this switch from 2.6 on."""
    set_stance = getattr(torch.compiler, "set_stance", None)
    return set_stance("force_eager") if set_stance else nullcontext()


class _Redirection(TorchFunctionMode):  # type: ignore[misc]
    """Gives each function the stand-in's tensor in place of the model's."""

    def __init__(self, twins: dict[int, Any]) -> None:
        super().__init__()
        self._twins = twins

    def __torch_function__(
        self, function: Any, _: Any, arguments: Any = (), named: Any = None
    ) -> Any:
        named = {name: self._twin(value) for name, value in (named or {}).items()}
        return function(*map(self._twin, arguments), **named)

    def _twin(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._twin, value))
        return self._twins.get(id(value), value) if isinstance(value, torch.Tensor) else value


class _Originals(TorchDispatchMode):  # type: ignore[misc]
    """A real pass shares the weights' memory. A write to it, as by `max_norm`, goes to a copy."""

    supports_higher_order_operators = True

    def __init__(self, model: Any) -> None:
        super().__init__()
        self._trained = [w for w in model.parameters() if w.requires_grad and w.is_leaf]
        self._storages = set(map(_storage, [*model.parameters(), *model.buffers()])) - {None}

    @property
    def is_active(self) -> bool:
        """Another thread may be using the model."""
        return self in _get_current_dispatch_mode_stack()

    @contextmanager
    def without_gradients(self) -> Iterator[None]:
        """A custom autograd function takes its arguments past `_Redirection`."""
        with torch.inference_mode(False), torch.enable_grad():
            plain = (w for w in self._trained if _storage(w) and not w.is_inference())
            nodes = [torch.autograd.graph.get_gradient_edge(weight).node for weight in plain]
        with ExitStack() as hooks:
            for node in nodes:
                hooks.enter_context(node.register_prehook(self._dropped))
            yield

    def _dropped(self, gradients: Any) -> Any:
        return (None,) if self.is_active else gradients

    def __torch_dispatch__(self, op: Any, _: Any, arguments: Any = (), named: Any = None) -> Any:
        arguments, named = list(arguments), dict(named or {})
        schema = getattr(op, "_schema", None)
        for place, argument in enumerate(schema.arguments if schema and schema.is_mutable else ()):
            if argument.alias_info and argument.alias_info.is_write:
                if place < len(arguments):
                    arguments[place] = self._spared(arguments[place])
                elif argument.name in named:
                    named[argument.name] = self._spared(named[argument.name])
        return op(*arguments, **named)

    def _spared(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return list(map(self._spared, value))
        return value.clone() if _storage(value) in self._storages else value


def _storage(value: Any) -> int | None:
    if type(value) not in (torch.Tensor, nn.Parameter) or value.layout != torch.strided:
        return None
    return int(value.untyped_storage()._cdata)  # noqa: SLF001
