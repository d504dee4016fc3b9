"""The bytes that a model holds at each moment of a step, from one pass of its stand-in.

Each tensor's storage is noted when an operation makes it, and again when Python frees it. So what
autograd keeps is counted, whatever the reason: checkpointing, frozen weights or a shared input.
"""

import math
import re
import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch._ops import HigherOrderOperator
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from analysis_utils.advice.pytorch.capture import checked, split_inputs
from analysis_utils.advice.pytorch.isolation import isolated
from analysis_utils.advice.pytorch.like_a_gpu import LikeAGpu, is_autocast_on
from analysis_utils.advice.pytorch.micro_batch import MicroBatch
from analysis_utils.advice.pytorch.stand_in import MetaDevice, stand_in_for, tensors_in
from analysis_utils.errors import InputError
from analysis_utils.wording import shorten

_KINDS = ["activations", "logits", "cache", "copies", "gradients", "passing gradients"]
"""Copies are made from weights alone. A passing gradient is later cast, or added to another."""
_run_backward = torch.autograd.Variable._execution_engine.run_backward  # noqa: SLF001
"""`torch.autograd.backward` would switch `LikeAGpu` off, which checkpointed layers need."""
_AN_ADDRESS = re.compile(r"<(?:[\w<>]+\.)*(\w+) object at 0x\w+>")


class _NotFollowed(Exception):
    """An operator runs functions of its own, whose tensors the pass does not see."""


@dataclass
class Held:
    """In bytes."""

    moments: np.ndarray
    """A row for each moment at which the sum may peak, and a column for each of `_KINDS`."""
    weights: int
    trained: int
    """The weights that get a gradient."""
    gathered: float
    """Of two layers and all that is outside the layers, in the type in which FSDP sends them."""
    outputs: int
    recomputed_share: float
    """Of the activations, what would be left if each layer were checkpointed."""
    input_shape: tuple[int, ...]
    batch: int | None
    """None if the pass does not show which size it is."""
    has_added_loss: bool
    computes_in: str
    is_wide: bool
    """Whether most of its weights are stored in more than 16 bits."""

    def largest(self, kind: str) -> float:
        return float(self.moments[:, _KINDS.index(kind)].max())

    def peak(self, scales: dict[str, float]) -> float:
        """Without the weights and the optimizer's state, and with a factor on each kind."""
        return float((self.moments @ [scales[kind] for kind in _KINDS]).max())


def held_by(model: Any, inputs: Any, training: bool, **how: Any) -> Held:
    """`how` are the keywords of `_follow`."""
    model = checked(model)
    try:
        with isolated(model, training):
            return _follow(model, split_inputs(inputs), training, **how)
    except _NotFollowed as operator:
        raise InputError(
            f"It calls {operator}. What that holds cannot be followed, and depends on whether it "
            "is compiled."
        ) from None
    except Exception as error:  # whatever the user's own code raises
        cause = _AN_ADDRESS.sub(r"\1", f"{type(error).__name__}: {error}".partition("\n")[0])
        cause = shorten(cause, 200).rstrip(".")
        raise InputError(f"The pass that counts its memory failed ({cause}).") from error


def shards_of(model: Any) -> int:
    """The GPUs over which FSDP2 has already split its weights."""
    counts = [
        math.prod(
            size
            for size, placement in zip(weight.device_mesh.shape, weight.placements, strict=True)
            if not placement.is_replicate()
        )
        for weight in model.parameters()
        if hasattr(weight, "placements")
    ]
    return max(counts, default=1)


def _follow(
    model: Any,
    given: Any,
    training: bool,
    *,
    weights: str | None,
    in_16_bits: bool,
    is_sharded: bool,
    is_real: bool,
) -> Held:
    stand_in, given = stand_in_for(model, given, is_real, training)
    if weights:
        given = _retyped(stand_in, given, getattr(torch, weights))
    stored = {id(weight): _bytes(weight) for weight in stand_in.parameters()}
    is_wide = sum(stored.values()) > 3 * sum(weight.numel() for weight in stand_in.parameters())
    casts = in_16_bits or is_autocast_on()
    if casts and is_sharded:  # FSDP gathers the weights in 16 bits, and needs no autocast
        given, casts = _retyped(stand_in, given, torch.bfloat16), False
    shapes = [tuple(x.shape) for x in tensors_in(given) if x.ndim > 1 and x.numel()]
    layers, like_a_gpu = _layers_of(stand_in), LikeAGpu(casts)
    ledger = _Ledger(stand_in, tensors_in(given), None if is_real else MetaDevice())
    kept = _KeptByLayers(layers, ledger)

    with like_a_gpu, ledger:
        with MicroBatch() as micro_batch:
            outputs = tensors_in(stand_in(*given[0], **given[1]))
        like_a_gpu.copies.clear()
        like_a_gpu.is_forward = kept.is_forward = False
        logits = _logits_among(outputs, stand_in)
        ledger.name_logits(logits)
        output_bytes, has_added_loss = sum(map(_bytes, logits)), False
        if training:
            ends, has_added_loss = _ends(outputs, logits)
            del outputs, logits
            ledger.is_backward = True
            seeds = tuple(torch.ones_like(end) for end in ends)
            _run_backward(tuple(ends), seeds, False, False, (), True, accumulate_grad=True)

    trained = [weight for weight in stand_in.parameters() if weight.grad is not None]
    moments = ledger.moments([weight.grad for weight in trained])
    trained_bytes = sum(stored[id(weight)] for weight in trained)
    if computed := sum(map(_bytes, trained)):  # FSDP keeps gradients in the type of its shards
        moments[:, _KINDS.index("gradients")] *= trained_bytes / computed
    of_layers = sorted(sum(map(_bytes, layer.parameters())) for layer in layers)
    usual_type = max(stand_in.parameters(), key=torch.numel, default=torch.empty(0)).dtype
    type_name = str(usual_type).removeprefix("torch.")
    return Held(
        moments,
        weights=sum(stored.values()) + sum(map(_bytes, stand_in.buffers())),
        trained=trained_bytes,
        gathered=max(sum(map(_bytes, stand_in.parameters())) - sum(of_layers[:-2]), 0),
        outputs=output_bytes if training else 0,
        recomputed_share=kept.share_left(moments[:, _KINDS.index("activations")].max()),
        input_shape=shapes[0] if shapes else (),
        batch=micro_batch.among(shapes),
        has_added_loss=has_added_loss,
        computes_in="16 bits, under autocast" if like_a_gpu.has_cast else type_name,
        is_wide=is_wide,
    )


def _bytes(tensor: Any) -> int:
    return int(tensor.numel() * tensor.element_size())


def _retyped(stand_in: Any, given: Any, dtype: Any) -> Any:
    """Changes the stand-in's weights, which stay tied, and returns the inputs in that type."""

    def cast(tensor: Any) -> Any:
        is_plain = tensor.is_floating_point() and tensor.element_size() > 1
        return tensor.detach().to(dtype) if is_plain else tensor

    for tensor in [*stand_in.parameters(), *stand_in.buffers()]:
        tensor.data = cast(tensor)
    return pytree.tree_map_only(torch.Tensor, cast, given)


def _layers_of(module: Any) -> list[Any]:
    """The members of the outermost lists, which are what one shards or checkpoints."""
    if isinstance(module, nn.ModuleList | nn.Sequential) and len(module) > 1:
        return list(dict.fromkeys(module))
    return [layer for child in module.children() for layer in _layers_of(child)]


def _logits_among(outputs: list[Any], model: Any) -> list[Any]:
    """The outputs that have a number for each row of an embedding, and come from such a layer."""
    tables = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    widths = {table.embedding_dim for table in tables}
    vocabulary = max((table.num_embeddings for table in tables), default=0)
    if vocabulary in widths:  # then hidden states look the same
        return []
    floats = [output for output in outputs if output.is_floating_point()]
    return [output for output in floats if output.ndim in (2, 3) and output.shape[-1] == vocabulary]


def _ends(outputs: list[Any], logits: list[Any]) -> tuple[list[Any], bool]:
    """Where the backward pass starts, and whether that is a loss that the model did not have."""
    learned = [output for output in outputs if output.requires_grad]
    if losses := [output for output in learned if output.ndim == 0]:
        return losses, False
    if not logits or not logits[0].requires_grad:
        return learned, False
    rows = logits[0].flatten(0, -2).float()
    return [nn.functional.cross_entropy(rows, rows.new_zeros(len(rows), dtype=torch.long))], True


@dataclass
class _Storage:
    size: int
    shape: tuple[int, ...]
    kind: str
    """One of `_KINDS`, or "weights"."""
    made: int
    freed: int | None = None


class _Ledger(TorchDispatchMode):  # type: ignore[misc]
    """Notes at which operation each storage was made, and after which it was freed."""

    supports_higher_order_operators = True  # so that they reach this mode, which names them

    def __init__(self, model: Any, inputs: list[Any], meta: MetaDevice | None) -> None:
        super().__init__()
        self._meta, self._now = meta, 0
        self._all: list[_Storage] = []
        self._live: dict[int, _Storage] = {}
        self._weight_shapes = {tuple(w.shape) for w in model.parameters() if w.requires_grad}
        self._logits: set[tuple[int, int]] = set()
        self.is_backward = False
        for tensor in [*model.parameters(), *model.buffers()]:
            self._note(tensor, "weights", 0)
        for tensor in inputs:
            self._note(tensor, "activations", 0)

    @property
    def activations(self) -> int:
        return sum(found.size for found in self._live.values() if found.kind == "activations")

    def __torch_dispatch__(self, op: Any, _: Any, arguments: Any = (), named: Any = None) -> Any:
        if isinstance(op, HigherOrderOperator):
            raise _NotFollowed(op.name())
        inputs, named = tensors_in((arguments, named)), named or {}
        if self._meta:
            output = self._meta.call(op, arguments, named, inputs)
        else:
            output = op(*arguments, **named)
        self._now += 1
        # What no operation has made was inside an object among the inputs, as a cache is.
        sources = {self._note(x, "cache" if x.ndim == 4 else "activations", 0) for x in inputs}
        name = op.overloadpacket.__name__
        for tensor in tensors_in(output):
            self._note(tensor, self._kind(name, sources, tuple(tensor.shape)), self._now)
        return output

    def _kind(self, operation: str, sources: set[str], shape: tuple[int, ...]) -> str:
        if sources and sources <= {"weights", "copies"}:
            return "copies"
        if "cache" in sources and operation == "cat":
            return "cache"
        is_recomputed = torch.is_grad_enabled()
        if self.is_backward and not is_recomputed and shape in self._weight_shapes:
            return "passing gradients"
        return "activations"

    def _note(self, tensor: Any, kind: str, made: int) -> str:
        """Returns the kind of its storage, which may have been known before."""
        if tensor.layout != torch.strided:
            return kind
        storage = tensor.untyped_storage()
        if (key := id(storage)) not in self._live:
            self._live[key] = _Storage(storage.nbytes(), tuple(tensor.shape), kind, made)
            self._all.append(self._live[key])
            weakref.finalize(storage, self._free, key)
        return self._live[key].kind

    def _free(self, key: int) -> None:
        self._live.pop(key).freed = self._now + 1

    def name_logits(self, logits: list[Any]) -> None:
        self._logits = {(tensor.shape[-1], tensor.numel()) for tensor in logits}

    def _is_logits(self, found: _Storage) -> bool:
        """A loss may drop each sequence's last token, so half of the rows are enough."""
        return found.kind == "activations" and any(
            found.shape[-1:] == (columns,) and numbers / 2 <= np.prod(found.shape) <= numbers
            for columns, numbers in self._logits
        )

    def moments(self, gradients: list[Any]) -> np.ndarray:
        for gradient in gradients:
            if gradient.layout == torch.strided:
                self._note(gradient, "gradients", self._now)
                self._live[id(gradient.untyped_storage())].kind = "gradients"
        changes = np.zeros((self._now + 2, len(_KINDS)))
        for found in self._all:
            if found.kind != "weights":
                column = _KINDS.index("logits" if self._is_logits(found) else found.kind)
                changes[found.made, column] += found.size
                changes[found.freed or -1, column] -= found.size
        is_rising = changes.max(axis=1) > 0
        is_rising[0] = True
        return changes.cumsum(axis=0)[is_rising]


class _KeptByLayers:
    """What each layer leaves behind, and what it would if it kept only its input."""

    def __init__(self, layers: list[Any], ledger: _Ledger) -> None:
        self._ledger, self._before = ledger, 0
        self._kept: list[int] = []
        self._inputs = 0
        self.is_forward = True
        for layer in layers:
            layer.register_forward_pre_hook(self._enter, with_kwargs=True)
            layer.register_forward_hook(self._leave)

    def _enter(self, _: Any, arguments: Any, named: Any) -> None:
        if self.is_forward:
            self._before = self._ledger.activations
            self._inputs += sum(map(_bytes, tensors_in((arguments, named))[:1]))

    def _leave(self, *_: Any) -> None:
        if self.is_forward:
            self._kept.append(self._ledger.activations - self._before)

    def share_left(self, most: float) -> float:
        saved = sum(self._kept) - self._inputs - max(self._kept, default=0)
        return 1 - saved / most if saved > 0 else 1
