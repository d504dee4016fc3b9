"""Whether a PyTorch model fits, from the tensors that one pass of it holds at each moment."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from analysis_utils.advice.capacity import LOSS_CHUNKS, Memory, capacity_of, judged
from analysis_utils.advice.captured import CapturedModel
from analysis_utils.advice.configs.packed import Packed, packed_in, width_of
from analysis_utils.advice.configs.software import Software
from analysis_utils.advice.memory.of_config import QUANTIZED
from analysis_utils.advice.memory.search import Changes, Job, more_gpus
from analysis_utils.advice.memory.verdict import Fit, NotCounted, defaults
from analysis_utils.advice.pytorch import with_pytorch
from analysis_utils.all_clear import Unjudged, important
from analysis_utils.errors import InputError

if TYPE_CHECKING:
    from analysis_utils.advice.pytorch.held import Held

_EAGER, _COMPILED = (1.0, 0.9, 1.05), (0.85, 0.55, 1.05)
"""Factors on the activations that an eager pass holds: the usual one, the least and the most."""
_OPTIONAL_KERNELS = 0.2
"""The least, where transformers may have built a slow path that keeps far more, as for Mamba."""
_GUESSED_RECOMPUTING = 1.3
"""The most, where checkpointing is worked out from the layers and was not followed."""


class Built(NamedTuple):
    """What transformers built a model from."""

    content: dict[str, Any]
    options: dict[str, Any]


def fit(
    model: CapturedModel,
    module: Any,
    inputs: Any,
    training: bool,
    software: Software,
    dtype: str | None,
    built: Built | None,
    gaps: Sequence[Unjudged],
) -> Fit | NotCounted:
    counter = with_pytorch("held", "A model")
    if software.shards == 1:
        software = replace(software, shards=counter.shards_of(module))
    weights, packed = software.weights, None
    if built and training:  # the defaults of a config
        weights = weights or "float32"
    elif built and not weights:
        width = width_of(model.prices.dtype)
        packed = packed_in(built.content) or (Packed(width, width, width) if width < 2 else None)

    def sums_with(weights: str | None) -> _Sums:
        in_16_bits = weights == "float32" or (dtype is not None and width_of(dtype) <= 2)
        how = {"weights": weights, "in_16_bits": in_16_bits, "is_sharded": software.shards > 1}
        held = counter.held_by(module, inputs, training, **how, is_real=model.captured.is_real)
        if built:  # whose inputs are ours
            held = replace(held, batch=held.input_shape[0])
        return _Sums(held, software, packed, capacity_of(model.prices), is_built=bool(built))

    try:
        sums = sums_with(weights)
    except InputError as error:
        return NotCounted(str(error))
    held = sums.held
    by_type: dict[str | None, _Sums] = {None: sums}
    narrower: Changes = {}
    if held.is_wide and sums.capacity and not sums.memory().fits:
        with suppress(InputError):  # a model that fails in that type is not told to use it
            by_type["bfloat16"], narrower = sums_with("bfloat16"), {"weights": "bfloat16"}

    def memory(**changes: Any) -> Memory:
        return by_type[changes.get("weights")].memory(**changes)

    switches: Changes = {}
    if training and held.largest("logits") and not software.fused_loss:
        switches["fused_loss"] = True
    if training and held.recomputed_share < 1 and not built:
        switches["recompute"] = True
    splits = more_gpus("shards", software.shards)
    has_experts = any("experts" in name for name, _ in module.named_parameters())
    job = Job(memory, held.batch, switches, splits, narrower, has_experts)
    loop = "with gradients accumulated" if built else "with a step after each micro-batch"
    assumptions = [
        f"This is for AdamW on the weights that are not frozen, {loop}." if training else "",
        "A cross-entropy loss was added to its logits." if held.has_added_loss else "",
        f"It computes in {held.computes_in}.",
        QUANTIZED if packed else "",
        _about_the_batch(held, built),
    ]
    shown = {"is_split": software.shards > 1, "is_whole": not important([*gaps, *model.unseen()])}
    return Fit(job, model, assumptions, **shown, has_flags=bool(built))


def _about_the_batch(held: "Held", built: Built | None) -> str:
    if not built:
        if held.batch:
            return f"The micro-batch is taken to be {held.batch:,}."
        return "We cannot tell which size of the inputs is the micro-batch, so none is proposed."
    return defaults(
        None if "sequence_length" in built.options else held.input_shape[-1],
        None if "micro_batch" in built.options else held.batch,
    )


@dataclass(frozen=True)
class _Sums:
    held: "Held"
    software: Software
    packed: Packed | None
    capacity: int | None
    is_built: bool
    """Whether it is from a config. Its gradients are then accumulated, as for any config."""

    def memory(self, **changes: Any) -> Memory:
        """Another micro-batch scales the activations and the logits, and no pass is run again."""
        held, shards = self.held, changes.get("shards", self.software.shards)
        usual, least, most = _COMPILED if self.software.compiled else _EAGER
        if self.is_built:
            least = min(least, _OPTIONAL_KERNELS)
        grows = changes["micro_batch"] / (held.batch or 1) if "micro_batch" in changes else 1
        scales = {"activations": grows, "logits": grows, "cache": grows}
        scales |= {"copies": 1, "gradients": 1 / shards, "passing gradients": 1}
        if changes.get("fused_loss", self.software.fused_loss):
            scales["logits"] /= LOSS_CHUNKS
        if changes.get("recompute"):
            scales["activations"] *= held.recomputed_share
            most *= _GUESSED_RECOMPUTING

        def peak(factor: float, **others: float) -> float:
            varied = {name: scales[name] * factor for name in ("activations", "logits")}
            return held.peak(scales | varied | others)

        # FSDP holds whole what lies outside the layers, the layer that runs, and the next one.
        gathered = held.gathered if shards > 1 else 0
        fewest, weights, most_weights = (
            held.weights / shards * width / 2 + gathered for width in self.packed or (2, 2, 2)
        )
        gradients = held.trained / shards
        in_flight = gathered * held.trained / max(held.weights, 1)
        state = 2 * gradients + in_flight
        # At most, an earlier micro-batch's gradients are held, and so are the outputs. Or unfused
        # AdamW takes the root of all its variances at once.
        careless = max(peak(most, gradients=0) + held.outputs * scales["logits"], gradients)
        parts = {
            "weights": weights + held.largest("copies"),
            "gradients": gradients + in_flight,
            "optimizer": 2 * gradients,
            "activations": held.largest("activations") * scales["activations"] * usual,
            "logits": held.largest("logits") * scales["logits"] * usual,
        }
        if cache := held.largest("cache"):
            parts["cache"] = cache * grows
        usual_peak = gradients + peak(usual, gradients=0) if self.is_built else peak(usual)
        return judged(
            parts,
            weights + state + usual_peak,
            fewest + state + peak(least),
            most_weights + state + gradients + careless,
            self.capacity,
        )
