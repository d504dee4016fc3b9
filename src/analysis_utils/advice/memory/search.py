"""The least change with which a job fits, and the micro-batches that fit and that pay."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from analysis_utils.advice.capacity import Memory
from analysis_utils.advice.whole import PricedModel
from analysis_utils.gemm.sizing.step import step_of

Changes = dict[str, Any]
"""Keywords of `advise`, such as {"micro_batch": 2, "recompute": True}."""
NO_LONGER_PAYS = 0.05
"""A larger micro-batch pays if it saves more than this share of the time per token."""
_MOST_GPUS, _GPUS_OF_A_NODE, _LARGEST_BATCH = 1024, 8, 2**24
_BATCHES = [2**power for power in range(11)]


@dataclass(frozen=True)
class Job:
    memory: Callable[..., Memory]
    """With any `Changes`."""
    micro_batch: int | None
    """None if the inputs show none."""
    switches: Changes
    """What else could be changed on the same GPUs, the cheapest first."""
    splits: list[Changes]
    """The ways to use more GPUs, the fewest first."""
    narrower: Changes = field(default_factory=dict)
    """Weights in 16 bits, if they have 32. That changes the results, so it is offered last."""
    has_experts: bool = False


def more_gpus(option: str, now: int) -> list[Changes]:
    return [{option: now * times} for times in _BATCHES[1:] if now * times <= _MOST_GPUS]


def gpu_grids(shards: int, tensor_parallel: int) -> list[Changes]:
    """Shards with tensor parallelism, which also splits the layers that FSDP gathers whole.

    They use at least the present GPUs. The fewest come first, and then the least parallelism.
    """
    found = []
    for more in [{"shards": shards}, *more_gpus("shards", shards)]:
        for times in (1, 2, 4, 8):
            if more["shards"] % times or (times > 1 and tensor_parallel * times > _GPUS_OF_A_NODE):
                continue
            grid = {"tensor_parallel": tensor_parallel * times} if times > 1 else {}
            if (left := more["shards"] // times) != shards:
                grid["shards"] = left
            found.append(grid)
    return found[1:]  # the first changes nothing


def largest_batch(job: Job, changes: Changes | None = None) -> int:
    """The largest that is sure to fit. It is 0 if none does."""

    def is_too_large(batch: int) -> bool:
        return not job.memory(**(changes or {}), micro_batch=batch).fits

    if is_too_large(1):
        return 0
    return bisect_left(range(1, _LARGEST_BATCH + 1), True, key=is_too_large)


def remedies(job: Job) -> list[Changes]:
    """First the fewest changes on the fewest GPUs. Then any other that is enough by itself.

    Narrower weights come last, if they are enough by themselves or on an earlier split.
    """
    splits = [{}, *job.splits]
    place, found = _least(job, splits)
    if found:
        alone = [changes for changes in _enough(job, {}) if len(changes) == 1]
        alone += [split for split in job.splits if job.memory(**split).fits][:1]
        found += [changes for changes in alone if changes not in found]
    if job.narrower and job.memory(**job.narrower).fits:
        found.append(job.narrower)
    elif job.narrower:
        found += _least(job, [split | job.narrower for split in splits[:place]])[1]
    return found


def _least(job: Job, splits: list[Changes]) -> tuple[int, list[Changes]]:
    """The place of the first split with which it can fit, and the fewest changes there, if any."""
    for place, split in enumerate(splits):
        for changes in _enough(job, split):
            return place, [changes]
    return len(splits), []


def state_of(memory: Memory) -> int:
    """The bytes that neither the micro-batch nor the sequence changes."""
    return sum(memory.parts[name] for name in ("weights", "gradients", "optimizer"))


def least_state(job: Job) -> int:
    return min(state_of(job.memory(**split | job.narrower)) for split in [{}, *job.splits])


def _enough(job: Job, split: Changes) -> Iterator[Changes]:
    """Each set of further changes with which it surely fits, the smallest first."""
    names = ["micro_batch"] if (job.micro_batch or 1) > 1 else []
    names += job.switches
    for number in range(len(names) + 1):
        for chosen in combinations(names, number):
            changes = split | {name: job.switches[name] for name in chosen if name in job.switches}
            if "micro_batch" not in chosen:
                if job.memory(**changes).fits:
                    yield changes
            elif 0 < (batch := largest_batch(job, changes)) < (job.micro_batch or 1):
                yield changes | {"micro_batch": batch}


def paying_batch(model: PricedModel, batch: int | None) -> int | None:
    """The power of two beyond which a larger micro-batch saves little time per token.

    None if the step has no time, or if the largest that was tried still pays.
    """
    if not model.step or not batch:
        return None
    tables = [_scaled(model.priced, size / batch).assign(tried=size) for size in _BATCHES]
    priced = model.prices.price(pd.concat(tables))
    steps = {size: step_of(rows, model.prices) for size, rows in priced.groupby("tried")}
    each = {size: step.seconds / size for size, step in steps.items() if step}
    if not each:
        return None
    first = next(size for size in each if min(each.values()) >= (1 - NO_LONGER_PAYS) * each[size])
    return int(first) if first < max(each) else None


def _scaled(calls: pd.DataFrame, factor: float) -> pd.DataFrame:
    """The same calls for so many times the sequences."""
    is_matmul = calls.kind == "matmul"
    is_batched = is_matmul & (calls.batch > 1) & ~calls.op.str.contains("grouped")
    in_batch = is_batched | calls.kind.isin(["attention", "softmax"])
    # A weight's gradient sums over the tokens. Its first matrix is the only one that is transposed.
    in_k = is_matmul & ~in_batch & calls.is_backward & calls.contiguous.str.startswith("m")
    follows = {"batch": in_batch, "k": in_k, "m": ~in_batch & ~in_k}
    sizes = {
        name: calls[name].mask(rows, np.ceil(calls[name] * factor).astype(int))
        for name, rows in follows.items()
    }
    return calls.assign(**sizes)
