"""For a model that is not trained yet: nearby transformers that lose less to their shapes."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from analysis_utils.advice.configs.transformer import Transformer
from analysis_utils.advice.configs.workload import Workload
from analysis_utils.gemm import settings
from analysis_utils.gemm.model.profiles import USUAL_TYPE
from analysis_utils.gemm.shapes import SIZES, vector_length
from analysis_utils.gemm.sizing import gains

_CHANGEABLE = ["hidden", "heads", "kv_heads", "head_size", "mlp", "expert_mlp", "vocabulary"]


def faster(workload: Workload, budget: float, paddings: dict[str, int]) -> list[dict[str, Any]]:
    """The candidates that gain or probably gain, best first; `is_sure` tells the two apart.

    `paddings` holds the advised value of each size that can be padded. Each candidate is a whole
    config, so it includes the padded vocabulary. It must beat those paddings, and every design
    that makes only some of its changes, since it alters the model. If the model cannot run at its
    tensor parallelism, any design that can is a candidate.
    """
    base, names = workload.config.model, workload.config.names
    padded = base.resized(**paddings)
    nearby = _nearby(base.resized(vocabulary=padded.vocabulary))
    growth = {design: design.parameters / base.parameters for design in [base, padded, *nearby]}
    designs = [d for d in growth if abs(growth[d] - 1) <= budget or d in (base, padded)]
    found = _gains(workload, designs)
    found["growth"] = [growth[design] for design in found.design]
    found["changes"] = [
        {names[size]: value for size, value in _changes(base, design).items()}
        for design in found.design
    ]
    is_valid = [not design.flaw for design in found.design]
    found = found.loc[is_valid]
    by_padding = [*found.merit[found.design == padded], 0 if base.flaw else 1]
    candidates = []
    for row in _in_order(found, base):
        is_simpler = [other.items() < row.changes.items() for other in found.changes]
        to_beat = max([*by_padding, *found.merit[is_simpler]])
        is_sure = row.speedup_low * min(row.growth, 1) > 1 or bool(base.flaw)
        is_likely = is_sure or row.merit >= settings.PROMISING
        is_exact = row.design == padded
        if is_likely and (row.merit >= settings.WORTHWHILE * to_beat or (is_exact and base.flaw)):
            about = {
                "same_function": is_exact and workload.config.has_plain_mlp,
                "parameter_change": row.growth - 1,
            }
            rest = {"not_counted": row.not_counted, "seconds": row.seconds, "is_sure": is_sure}
            candidates.append(row.changes | about | gains.as_speedup(row) | rest)
    return candidates


def nearest_that_runs(model: Transformer) -> dict[str, int]:
    """The changes that let the tensor parallelism divide the model; none if nothing near does."""
    split = model.tensor_parallel
    mlps = ["mlp"] * bool(model.dense_layers) + ["expert_mlp"] * bool(model.experts)
    divisible = model.resized(**{name: -(-getattr(model, name) // split) * split for name in mlps})
    if not divisible.flaw:
        return _changes(model, divisible)
    designs = [divisible.resized(**sizes) for sizes in _attentions(divisible)]
    designs = [design for design in designs if not design.flaw] or list(_nearby(model))
    nearest = min(designs, key=lambda d: abs(d.parameters - model.parameters), default=model)
    return _changes(model, nearest)


def aligned_after_the_split(model: Transformer, changes: dict[str, int]) -> dict[str, int]:
    """For those of these changes that leave each GPU a misaligned MLP, the next aligned size."""
    multiple = vector_length(USUAL_TYPE) * model.tensor_parallel
    mlps = {name: size for name, size in changes.items() if name in ("mlp", "expert_mlp")}
    return {name: size + -size % multiple for name, size in mlps.items() if size % multiple}


def _in_order(found: pd.DataFrame, base: Transformer) -> list[Any]:
    """Of those that gain about as much as the best, first those that keep the number of heads."""
    enough = found.merit.max() / settings.PROMISING

    def rank(row: Any) -> tuple[float, ...]:
        heads = abs(row.design.heads - base.heads) if row.merit >= enough else np.inf
        return heads, -round(row.merit, 2), abs(row.growth - 1)

    return sorted(found.itertuples(), key=rank)


def _changes(base: Transformer, design: Transformer) -> dict[str, int]:
    sizes = {size: getattr(design, size) for size in _CHANGEABLE}
    return {size: value for size, value in sizes.items() if value != getattr(base, size)}


def _gains(workload: Workload, designs: list[Transformer]) -> pd.DataFrame:
    """Against the first design, for those whose changes are covered."""
    after = workload.priced(*designs)
    count, number = len(after) // len(designs), after.design
    before = after.iloc[np.arange(len(after)) % count].reset_index(drop=True)
    sizes = [*SIZES, "heads", "kv_heads"]
    is_changed = (before[sizes] != after[sizes]).any(axis=1)
    is_seen = is_changed & before.covered & after.covered & workload.prices.follows(before, after)
    is_unseen = is_changed & ~is_seen
    total = before.seconds[:count].sum()
    found = gains.add_up(gains.compare(before, after).where(is_seen, axis=0), number, total)
    # Less work is faster anyway. Only smaller losses are owed to the shapes.
    same_work = (before.seconds * (1 - before.loss) / (1 - after.loss)).groupby(number).sum()
    found = found.assign(
        design=designs,
        seconds=total - found.saving,
        merit=np.minimum(found.speedup, total / same_work),
        not_counted=[
            before.op[:count][row].tolist() for row in is_unseen.to_numpy().reshape(-1, count)
        ],
    )
    # A change must be covered wherever it reaches. Other heads on the same width do the same
    # work, so there a GEMM that the run never covered is named and left out.
    heads_only = {"heads", "kv_heads", "head_size"}
    is_as_wide = np.array([set(_changes(designs[0], design)) <= heads_only for design in designs])
    has_lost_cover = (is_unseen & before.covered).groupby(number).any()
    is_judged = ~has_lost_cover & (is_as_wide | ~is_unseen.groupby(number).any())
    return found[is_judged & found.speedup.notna()].copy()


def _nearby(model: Transformer) -> Iterator[Transformer]:
    """Other attention sizes with each MLP size; and so for the experts'."""
    split = model.tensor_parallel
    mlps = [{"mlp": size} for size in _near(model.mlp, split, (64, 256)) if model.dense_layers]
    mlps += [{"expert_mlp": size} for size in _near(model.expert_mlp, split, (64, 256))]
    for attention, mlp in product(_attentions(model), mlps):
        if not (other := model.resized(**attention, **mlp)).flaw:
            yield other


def _attentions(model: Transformer) -> Iterator[dict[str, int]]:
    """Nearby hidden sizes, with up to twice as many or few heads."""
    hiddens = _near(model.hidden, 1, (64, 128, 256))
    if model.latent or model.heads * model.head_size != model.hidden:
        sizes = [model.head_size] if model.latent else _near(model.head_size, 1, (8, 64))
        yield from ({"hidden": h, "head_size": size} for h, size in product(hiddens, sizes))
        return
    yield {}
    for multiple in (8, 64):  # the same heads, each a little wider
        size = -(-model.head_size // multiple) * multiple
        yield {"hidden": size * model.heads, "head_size": size}
    split = model.tensor_parallel
    for heads in _near(model.heads, split, (1,)) if model.heads % split else ():
        kv_heads = heads if model.kv_heads == model.heads else model.kv_heads
        for size in _near(model.hidden // heads, 1, (8,)):
            yield {"hidden": heads * size, "heads": heads, "head_size": size, "kv_heads": kv_heads}
    for hidden, heads in product(hiddens, range(-(-model.heads // 2), 2 * model.heads + 1)):
        size, rest = divmod(hidden, heads)
        is_apt = size == model.head_size or size % 8 == 0
        kv_heads, is_uneven = divmod(model.kv_heads * heads, model.heads)
        if is_apt and not rest:
            kv_heads = model.kv_heads if is_uneven else kv_heads
            yield {"hidden": hidden, "heads": heads, "head_size": size, "kv_heads": kv_heads}


def _near(size: int, split: int, multiples: tuple[int, ...]) -> list[int]:
    steps = [multiple * split for multiple in multiples]
    return sorted(
        {size, *(size // s * s for s in steps), *(-(-size // s) * s for s in steps)} - {0}
    )
