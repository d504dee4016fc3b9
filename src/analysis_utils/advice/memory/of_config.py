"""Whether a config fits."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from analysis_utils.advice.capacity import Memory
from analysis_utils.advice.configs.memory import has_gelu_by_hand, memory_of
from analysis_utils.advice.configs.packed import Packed, packed_in, width_of
from analysis_utils.advice.configs.transformer import Transformer
from analysis_utils.advice.configs.workload import Workload
from analysis_utils.advice.memory.search import Changes, Job, gpu_grids, more_gpus
from analysis_utils.advice.memory.verdict import Fit, defaults
from analysis_utils.advice.whole import PricedModel
from analysis_utils.all_clear import Unjudged, important

_WITHOUT_SDPA = ("gemma2", "gpt_oss")
_NO_CACHE = "Only the upper end holds a cache, which transformers fills unless use_cache=False."
_MAY_BE_UNFUSED = (
    "The upper end is for unfused attention, since PyTorch's own kernels cannot run this model's. "
    "With FlashAttention, give --attention fused."
)
_SPLITS_THE_SEQUENCE = "The upper end is for tensor parallelism that does not split the sequence."
QUANTIZED = "The weights count as quantized; unpacked, they take more."


def fit(
    workload: Workload,
    priced: PricedModel,
    content: dict[str, Any],
    sequence: int | None,
    batch: int | None,
    attention: str | None,
    gaps: Sequence[Unjudged],
) -> Fit:
    """`sequence`, `batch` and `attention` are those that the user gave."""
    model, software = workload.config.model, workload.software
    packed = None if workload.training or software.weights else packed_in(content)
    job = job_of(workload, packed, has_gelu_by_hand(content))
    may_be_unfused = attention is None and workload.attention == "fused" and _bars_sdpa(content)
    if may_be_unfused:
        switches = {"attention": "fused"} | job.switches
        job = replace(job, memory=partial(_perhaps_unfused, job.memory), switches=switches)
    kept_in = "bfloat16" if software.weights == "bfloat16" else "float32"
    trained = f"This is for AdamW on all weights, in {kept_in}, with gradients accumulated."
    assumptions = [
        trained if workload.training else "",
        "" if workload.training or workload.decode or not model.causal else _NO_CACHE,
        _MAY_BE_UNFUSED if may_be_unfused else "",
        _SPLITS_THE_SEQUENCE if workload.training and model.tensor_parallel > 1 else "",
        QUANTIZED if packed else "",
        defaults(
            None if sequence or workload.decode else workload.sequence_length,
            None if batch else workload.micro_batch,
        ),
    ]
    is_split = software.shards * model.tensor_parallel > 1
    is_whole = not important(gaps)
    return Fit(job, priced, assumptions, is_split=is_split, is_whole=is_whole, has_flags=True)


def _bars_sdpa(content: dict[str, Any]) -> bool:
    """By capping its scores, as Gemma 2 does, or by the sinks of GPT-OSS."""
    return bool(content.get("attn_logit_softcapping", content.get("model_type") in _WITHOUT_SDPA))


def _perhaps_unfused(memory: Callable[..., Memory], **changes: Any) -> Memory:
    fused = memory(**changes)
    if "attention" in changes:
        return fused
    high = max(fused.high, memory(**changes, attention="eager").high)
    is_open = fused.fits and fused.capacity is not None and high > fused.capacity
    return fused._replace(high=high, fits=None if is_open else fused.fits)


def job_of(workload: Workload, packed: Packed | None = None, by_hand: bool | None = None) -> Job:
    """`packed` and `by_hand` are as for `memory_of`."""
    usual = "float32" if workload.training else workload.prices.dtype
    is_wide = not packed and width_of(workload.software.weights or usual) > 2
    return Job(
        partial(_changed, workload, packed, by_hand),
        workload.micro_batch,
        _switches(workload),
        _splits(workload),
        narrower={"weights": "bfloat16"} if is_wide else {},
        has_experts=bool(workload.config.model.experts),
    )


def _changed(
    workload: Workload, packed: Packed | None, by_hand: bool | None, **changes: Any
) -> Memory:
    model = _split(workload.config.model, changes)
    changes.pop("tensor_parallel", None)
    names = changes.keys() & {"shards", "fused_loss", "weights"}
    of_software = {name: changes.pop(name) for name in names}
    software = replace(workload.software, **of_software)
    return memory_of(replace(workload, software=software, **changes), model, packed, by_hand)


def _split(model: Transformer, changes: Changes) -> Transformer:
    return replace(model, tensor_parallel=changes.get("tensor_parallel", model.tensor_parallel))


def _switches(workload: Workload) -> Changes:
    found: Changes = {"attention": "fused"} if workload.attention == "eager" else {}
    if workload.training and not workload.software.fused_loss:
        found["fused_loss"] = True
    if workload.training and not workload.recompute:
        found["recompute"] = True
    return found


def _splits(workload: Workload) -> list[Changes]:
    """Training is sharded. A model is served with tensor parallelism, which splits its cache."""
    model = workload.config.model
    if workload.training:
        splits = gpu_grids(workload.software.shards, model.tensor_parallel)
    else:
        splits = more_gpus("tensor_parallel", model.tensor_parallel)
    return [split for split in splits if not _split(model, split).flaw]
