"""The peak memory of a transformer on one GPU, by arithmetic on its sizes.

Training is full training with AdamW, and a micro-batch finds the gradients of the one before it.
A config does not say how the model's code is written, so the sum is made three times: for the
usual code, for the leanest and for the most wasteful. The last two give the interval.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from analysis_utils.advice.capacity import LOSS_CHUNKS, Memory, capacity_of, judged
from analysis_utils.advice.configs.packed import Packed, width_of
from analysis_utils.advice.configs.transformer import Transformer
from analysis_utils.advice.configs.workload import Workload

_HALF, _FULL = 2, 4
"""The bytes of a number in 16 bits, and in float32."""
_GELU_BY_HAND = ("gelu_new", "gelu_fast", "gelu_accurate", "gelu_python", "gelu_python_tanh")
"""The activations that transformers builds from single operations, which each keep a tensor."""
_FAMILIES_WITH_IT = ("gpt2", "gptj", "phi")


class _Code(NamedTuple):
    """What differs between implementations of one model."""

    layers: float
    """A factor on what the layers keep, for dropout's masks, copies and hand-written functions."""
    logit: int
    """The bytes for each logit. In float32: its log-softmax, and the gradients of both."""
    compiled_logit: int
    """The same under torch.compile, which fuses the loss only if it is compiled too."""
    chunked_logit: float
    """What a loss in pieces keeps of each logit: nothing, or its 16 bits and their gradient."""
    score: int
    """The bytes for each score of eager attention: its softmax in float32, a copy, and dropout."""
    accumulates: bool = True
    """Whether the gradients of an earlier micro-batch are held."""
    is_careless: bool = False
    """It runs AdamW unfused, returns logits in float32, and has tensor parallelism without
    sequence parallelism.
    """


_LEAN = _Code(0.8, 6, 4, 0, 2, accumulates=False)
USUAL = _Code(1.0, 12, 8, 0, 6)
_WASTEFUL = _Code(1.3, 14, 14, 4, 9, is_careless=True)


def has_gelu_by_hand(content: Mapping[str, Any]) -> bool:
    keys = "activation_function", "hidden_act", "hidden_activation"
    named = next((content[key] for key in keys if content.get(key)), None)
    return named in _GELU_BY_HAND if named else content.get("model_type") in _FAMILIES_WITH_IT


def memory_of(
    workload: Workload,
    model: Transformer | None = None,
    packed: Packed | None = None,
    by_hand: bool | None = None,
) -> Memory:
    """Of the workload's own model, or of another one under the same workload.

    `by_hand` is whether its GELU is written out. By default, that is as in its family.
    """
    model = model or workload.config.model
    by_hand = workload.config.name in _FAMILIES_WITH_IT if by_hand is None else by_hand
    widths = packed or (None,) * 3
    lean = _Sums(workload, model, widths[0], by_hand=False)
    usual = _Sums(workload, model, widths[1], by_hand)
    wasteful = _Sums(workload, model, widths[2], by_hand or not model.gated)
    peaks = usual.peak(USUAL), lean.peak(_LEAN), wasteful.peak(_WASTEFUL)
    return judged(usual.parts(USUAL), *peaks, capacity_of(workload.prices))


class _Sums:
    def __init__(
        self, workload: Workload, model: Transformer, packed: float | None, by_hand: bool
    ) -> None:
        self.work, self.model, self.software = workload, model, workload.software
        self.has_gelu_by_hand = by_hand and not self.software.compiled
        self.parameters = model.parameters / model.tensor_parallel
        self.heads, self.kv_heads = self._per_gpu(model.heads), self._per_gpu(model.kv_heads)
        usual = "float32" if workload.training else workload.prices.dtype
        self.weight_width = packed or width_of(self.software.weights or usual)
        self.embeddings = (2 - model.tied) * self._per_gpu(model.vocabulary) * model.hidden
        if model.labels is not None:
            self.embeddings = self._per_gpu(model.vocabulary) * model.hidden
        # FSDP computes wholly in 16 bits. Autocast leaves the stream between layers in float32.
        self.is_autocast = self.weight_width == _FULL and self.software.shards == 1

    def parts(self, code: _Code) -> dict[str, float]:
        unpacked = max(_HALF - self.weight_width, 0) * self.embeddings  # they keep 16 bits
        own = (self.parameters * self.weight_width + unpacked) / self.software.shards
        training = self.work.training
        found = {
            "weights": own + self._casts() + self._gathered(),
            "gradients": own + self._gathered() if training else 0,
            "optimizer": 2 * own if training else 0,
            "activations": self._kept(code) if training else self._passing(code),
            "logits": self._logits(code),
        }
        return found | ({"cache": self._cache()} if self.work.decode else {})

    def peak(self, code: _Code) -> float:
        parts = self.parts(code)
        total, of_the_batch = sum(parts.values()), parts["activations"] + parts["logits"]
        if code.is_careless and self.model.causal and not (self.work.training or self.work.decode):
            return total + self._cache(has_windows=False)  # transformers fills one by default
        if code.is_careless:  # unfused, AdamW takes the root of all its variances at once
            return total + max(parts["optimizer"] / 2 - of_the_batch, 0)
        if code.accumulates:
            return total
        # The gradients grow only as the activations are freed.
        return total - min(parts["gradients"], of_the_batch + self._casts())

    def _per_gpu(self, size: int) -> int:
        return -(-size // self.model.tensor_parallel)

    def _casts(self) -> float:
        """Autocast keeps each matrix in 16 bits too, until the forward pass has ended."""
        if self.is_autocast and self.work.training:
            return _HALF * self.parameters
        return 0

    def _gathered(self) -> float:
        """FSDP holds the embeddings whole, the layer that runs, and the next one."""
        model = self.model
        if self.software.shards == 1:
            return 0
        layer = max(self.parameters - self.embeddings, 0) / model.layers
        return min(self.weight_width, _HALF) * (self.embeddings + min(2, model.layers) * layer)

    def _kept(self, code: _Code) -> float:
        """What the forward pass leaves for the backward pass."""
        model, tokens = self.model, self.work.tokens
        split = 1 if code.is_careless else model.tensor_parallel
        stream = (_FULL if self.is_autocast else _HALF) * model.hidden / split
        norm = self._norm() / split
        but_mlp = code.layers * (2 * norm + self._attention()) + self._scores(code)
        dense, sparse = (but_mlp + code.layers * mlp for mlp in self._mlps())
        if self.work.recompute:  # each layer's input, and one whole layer with its gradients
            layers = model.layers * stream + 2 * max(dense, sparse)
        else:
            layers = model.dense_layers * dense + (model.layers - model.dense_layers) * sparse
        return tokens * (layers + norm)

    def _norm(self) -> float:
        """For each token: the norm's input, and its output in 16 bits."""
        stream = _FULL if self.is_autocast else _HALF
        # Models with a gate have an RMSNorm, which is mostly written by hand in float32.
        is_by_hand = self.model.gated and not self.software.compiled
        return (stream + _HALF + _FULL * is_by_hand) * self.model.hidden

    def _attention(self) -> float:
        """For each token: its queries, keys, values and outputs."""
        model, latent = self.model, self.model.latent
        kv_heads = self.heads if self.work.attention == "eager" else self.kv_heads
        value_size = latent.value_size if latent else model.head_size
        numbers = (self.heads + kv_heads) * (model.head_size + value_size)
        return _HALF * (numbers + (2 * (latent.q_rank + latent.kv_rank) if latent else 0))

    def _scores(self, code: _Code) -> float:
        """For each token, in one layer. A window only masks them, and saves nothing."""
        if self.work.attention != "eager":
            return 0
        return code.score * self.heads * self.work.sequence_length

    def _mlps(self) -> tuple[float, float]:
        """For each token, in a dense layer and in one with experts."""
        model, experts = self.model, self.model.experts
        # Both sides of the activation; with a gate, also the other branch and the product.
        tensors = 2 if not model.gated else 3 if self.software.compiled else 4
        if self.has_gelu_by_hand:  # three more, and after its power autocast is in float32
            tensors += 6 if self.is_autocast else 3
        dense = _HALF * tensors * self._per_gpu(model.mlp) if model.dense_layers else 0
        if not experts:
            return dense, 0
        inner = self._per_gpu(experts.active * experts.mlp + experts.shared_mlp)
        routed = 2 * experts.active * model.hidden  # each expert's copy of the token, and output
        return dense, _HALF * (tensors * inner + routed) + _FULL * experts.count

    def _passing(self, code: _Code) -> float:
        """Without gradients, only the widest part of one layer lives at a time."""
        widest = max(self._attention() + self._scores(code), *self._mlps())
        width = max(self.weight_width, _HALF) / _HALF
        return self.work.tokens * width * code.layers * (widest + 3 * _HALF * self.model.hidden)

    def _logits(self, code: _Code) -> float:
        model, work = self.model, self.work
        outputs = self._per_gpu(model.vocabulary) if model.labels is None else model.labels
        logits = outputs * (work.micro_batch if model.is_pooled else work.tokens)
        if not work.training:
            pieces = LOSS_CHUNKS if self.software.fused_loss else 1
            return logits * (max(self.weight_width, _HALF) + _FULL * code.is_careless) / pieces
        if self.software.fused_loss:
            return logits * (code.logit / LOSS_CHUNKS + code.chunked_logit)
        return logits * (code.compiled_logit if self.software.compiled else code.logit)

    def _cache(self, has_windows: bool = True) -> float:
        model, length = self.model, self.work.sequence_length
        if latent := model.latent:  # which every GPU holds whole
            numbers = latent.kv_rank + latent.rope_size
        else:
            numbers = 2 * self.kv_heads * model.head_size
        in_a_window = min(model.window, length) if has_windows and model.window else length
        keys = (model.layers - model.windowed_layers) * length + model.windowed_layers * in_a_window
        return max(self.weight_width, _HALF) * numbers * keys * self.work.micro_batch
