"""Whether a config fits."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from analysis_utils.advice.capacity import Memory
from analysis_utils.advice.configs.memory import memory_of
from analysis_utils.advice.configs.packed import Packed, packed_in
from analysis_utils.advice.configs.workload import Workload
from analysis_utils.advice.memory.search import Changes, Job, more_gpus
from analysis_utils.advice.memory.verdict import Fit, defaults
from analysis_utils.advice.whole import PricedModel
from analysis_utils.all_clear import Unjudged, important

QUANTIZED = "The weights count as quantized; unpacked, they take more."


def fit(
    workload: Workload,
    priced: PricedModel,
    content: dict[str, Any],
    sequence: int | None,
    batch: int | None,
    gaps: Sequence[Unjudged],
) -> Fit:
    """`sequence` and `batch` are those that the user gave."""
    model, software = workload.config.model, workload.software
    packed = None if workload.training or software.weights else packed_in(content)
    job = job_of(workload, packed)
    kept_in = "bfloat16" if software.weights == "bfloat16" else "float32"
    trained = f"This is for AdamW on all weights, in {kept_in}, with gradients accumulated."
    assumptions = [
        trained if workload.training else "",
        QUANTIZED if packed else "",
        defaults(
            None if sequence or workload.decode else workload.sequence_length,
            None if batch else workload.micro_batch,
        ),
    ]
    is_split = software.shards * model.tensor_parallel > 1
    is_whole = not important(gaps)
    return Fit(job, priced, assumptions, is_split=is_split, is_whole=is_whole, has_flags=True)


def job_of(workload: Workload, packed: Packed | None = None) -> Job:
    memory = partial(_changed, workload, packed)
    return Job(memory, workload.micro_batch, _switches(workload), _splits(workload))


def _changed(workload: Workload, packed: Packed | None, **changes: Any) -> Memory:
    model = workload.config.model
    model = replace(model, tensor_parallel=changes.pop("tensor_parallel", model.tensor_parallel))
    of_software = {name: changes.pop(name) for name in ("shards", "fused_loss") if name in changes}
    software = replace(workload.software, **of_software)
    return memory_of(replace(workload, software=software, **changes), model, packed)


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
        return more_gpus("shards", workload.software.shards)
    splits = more_gpus("tensor_parallel", model.tensor_parallel)
    return [split for split in splits if not replace(model, **split).flaw]
