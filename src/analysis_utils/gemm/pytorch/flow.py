"""Which sizes of a model can be padded: where the output of each linear layer goes.

Zeros that are added to a layer's output change nothing if only element-wise operations lie between
that layer and those that read it. `Flow` watches one forward pass to find such groups of layers.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakTensorKeyDictionary

_KEEP_COLUMNS = {
    *("view", "_unsafe_view", "expand", "clone", "_to_copy", "detach", "alias", "select", "slice"),
    *("unsqueeze", "squeeze", "index", "empty_like", "bernoulli_", "native_dropout", "gelu"),
    *("silu", "silu_", "mish", "softplus", "elu", "elu_", "leaky_relu", "leaky_relu_", "hardtanh"),
    *("hardtanh_", "hardswish", "hardswish_", "hardsigmoid", "log_sigmoid_forward"),
}
"""Beside the operations that PyTorch tags as pointwise. They count if the last size stays."""
_UNDEFINED_AT_ZERO = {"sqrt", "rsqrt", "log", "log2", "log10", "reciprocal"}


def output_axis(module: Any) -> int | None:
    """For a plain linear layer, the axis of its weight that holds the outputs; otherwise None."""
    if not isinstance(vars(module)["_parameters"].get("weight"), nn.Parameter):
        return None
    if type(module).forward is nn.Linear.forward:
        return 0
    return 1 if type(module).__name__ == "Conv1D" and hasattr(module, "nf") else None  # GPT-2's


@dataclass(eq=False)
class Group:
    """Layers whose outputs or inputs are one size of the model, and must be padded together."""

    size: int
    writers: list[str] = field(default_factory=list)
    """The paths of the layers that give this size."""
    readers: list[str] = field(default_factory=list)
    """Of those that take it."""
    mixers: list[str] = field(default_factory=list)
    """The operations that combine the columns on the way, such as a norm, with their modules."""
    sharers: list[str] = field(default_factory=list)
    """The modules that use one of these weights in some other way."""
    written: int = 0
    """How many numbers the writers gave."""
    unpadded: int = 0
    """How many numbers the readers took from elsewhere, such as the model's inputs."""

    @property
    def obstacle(self) -> str:
        """Why padding would change the outputs; empty if it would not."""
        if self.sharers:
            return f"{self.sharers[0]} uses one of its weights directly"
        return f"{self.mixers[0]} works across it" if self.mixers and self.readers else ""

    @property
    def copied(self) -> int:
        """The numbers that must be copied: to pad an input, or to cut an output to size."""
        return self.unpadded + (0 if self.readers else self.written)


class Flow:
    def __init__(self) -> None:
        self._of_weight: dict[tuple[int, int], Group] = {}
        """By a weight's `id` and one of its axes."""
        self._merged_into: dict[Group, Group] = {}
        self._of_tensor = WeakTensorKeyDictionary()
        self._shared: dict[tuple[int, int], str] = {}
        self._is_in_a_layer = False

    def groups(self) -> list[Group]:
        for key, module in self._shared.items():
            if key in self._of_weight:
                self._root(self._of_weight[key]).sharers.append(module)
        return list(dict.fromkeys(map(self._root, self._of_weight.values())))

    def enter(self, module: Any, path: str, arguments: tuple[Any, ...]) -> None:
        if (axis := output_axis(module)) is None:
            return
        self._is_in_a_layer, group = True, self._group(module.weight, 1 - axis)
        group.readers += [] if path in group.readers else [path]
        if not arguments:  # a hook cannot pad an input that is passed by keyword
            group.sharers.append(path)
        elif arguments[0] in self._of_tensor:
            self._merge([group, self._of_tensor[arguments[0]]])
        else:
            group.unpadded += arguments[0].numel()

    def leave(self, module: Any, path: str, output: Any) -> None:
        if (axis := output_axis(module)) is None or not isinstance(output, torch.Tensor):
            return
        self._is_in_a_layer, group = False, self._group(module.weight, axis)
        group.writers += [] if path in group.writers else [path]
        group.written += output.numel()
        self._of_tensor[output] = group

    def follow(self, op: Any, inputs: list[Any], outputs: list[Any], path: str) -> None:
        """One operation of the forward pass, with the tensors that it took and gave."""
        if self._is_in_a_layer:
            return
        name, place = op.overloadpacket.__name__, path or "the model"
        for weight in (tensor for tensor in inputs if isinstance(tensor, nn.Parameter)):
            # An embedding never looks up the rows that padding adds.
            axes = [1] if name == "embedding" else [0, 1]
            self._shared |= {(id(weight), axis): place for axis in axes}
        known = [self._root(self._of_tensor[x]) for x in inputs if x in self._of_tensor]
        for size in {group.size for group in known}:
            group = self._merge([group for group in known if group.size == size])
            kept = [tensor for tensor in outputs if tensor.shape[-1:] == (size,)]
            self._of_tensor.update(dict.fromkeys(kept[:1], group) if len(kept) else {})
            has_stranger = any(x.shape[-1:] == (size,) and x not in self._of_tensor for x in inputs)
            is_plain = torch.Tag.pointwise in op.tags or name in _KEEP_COLUMNS
            if has_stranger or not kept or not is_plain or name in _UNDEFINED_AT_ZERO:
                group.mixers.append(f"{name.strip('_').removeprefix('native_')} in {place}")

    def _group(self, weight: Any, axis: int) -> Group:
        return self._root(self._of_weight.setdefault((id(weight), axis), Group(weight.shape[axis])))

    def _root(self, group: Group) -> Group:
        while group in self._merged_into:
            group = self._merged_into[group]
        return group

    def _merge(self, groups: list[Group]) -> Group:
        first, *others = dict.fromkeys(map(self._root, groups))
        for other in others:
            self._merged_into[other] = first
            for name in ("writers", "readers", "mixers", "sharers", "written", "unpadded"):
                setattr(first, name, getattr(first, name) + getattr(other, name))
        return first
