"""The time of fused kernels: attention, and a layer of experts.

Each is a `Roofline`: the slowest of a launch, the memory traffic and the arithmetic, plus surfaces
for what that leaves over. benchmarks/build_fused.py fits the coefficients.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from analysis_utils import wording
from analysis_utils.errors import InputError
from analysis_utils.gemm import settings
from analysis_utils.gemm.model.cost import slowest
from analysis_utils.gemm.model.surfaces import Limits, Surface, total
from analysis_utils.gemm.shapes import LARGEST_SIZE, Floats, round_up, vector_length

ATTENTION_SIZES = ["batch", "heads", "kv_heads", "queries", "keys", "head_size"]
EXPERT_SIZES = ["tokens", "hidden_size", "expert_size", "experts", "top_k"]
FEATURES = ["blocks", "seen", "queries", "head", "group", "window", "batch", "heads", "kv", "bytes"]
FEATURES += ["tokens", "rows", "hidden", "size", "experts", "weights"]
"""All are logarithms to base 2, but `window` is 1 where a window hides some keys."""
COMPILED_STEP = 32
"""FlashAttention compiles a kernel for each multiple of this head size, and rounds up to it."""
_TILE = 128
_SMALLEST_TILE = 16
_LATENT_TILE = 64
"""The heads that a kernel for a latent cache computes at once."""
_LATENT_ERROR = 0.3
"""The log error to allow for that kernel, which no table holds."""


class Work(NamedTuple):
    """What a kernel has to do for each call."""

    flops: Floats
    """With whole tiles."""
    bytes: Floats
    features: dict[str, Floats]


@dataclass(frozen=True)
class Roofline:
    launch: float
    """The log of the fixed time of a call."""
    flop: float
    """The log time of one FLOP."""
    byte: float
    """The log time of moving one byte."""
    correction: list[Surface]
    margin: float
    """Half the 90% interval on calls that the fit never saw, in log time."""
    head_sizes: tuple[int, ...] = ()
    """For attention, those that were measured."""

    def seconds(self, work: Work) -> Floats:
        kernel = slowest(self.flop + np.log(work.flops), self.byte + np.log(work.bytes), 0.5)
        return np.exp(slowest(self.launch, kernel, 1) + total(self.correction, work.features))

    def distance(self, work: Work) -> Floats:
        """In log size, by how much each call lies beyond the measured ones."""
        beyond = np.zeros(len(work.flops))
        for surface in self.correction:
            for name, knots in surface.knots.items():
                value = work.features[name]
                beyond = np.maximum(beyond, np.abs(value - value.clip(knots[0], knots[-1])))
        return np.where(beyond > 1e-4, beyond * np.log(2), 0)  # the knots are rounded


@dataclass(frozen=True)
class HeadSteps:
    """How the time of attention depends on the head size, between the sizes of a GPU's tables."""

    compiled: dict[int, float]
    """The relative time of each compiled size."""
    uneven: float
    """The factor for a head that does not fill its compiled size."""
    copies: float
    """For a head that is no multiple of 8: the passes over q, k and v that pad them."""
    library: float
    """By how much PyTorch's own kernel was slower than the tables', in log time."""

    def relative(self, head_size: Floats) -> Floats:
        sizes, times = np.array(sorted(self.compiled.items()), float).T
        padded = round_up(head_size, COMPILED_STEP)
        known = padded.clip(sizes[0], sizes[-1])
        # Beyond the measured sizes, a smaller head saves half its share and a larger costs all.
        beyond = np.maximum(padded / known, np.sqrt(padded / known))
        is_uneven = round_up(head_size, 8) != padded
        return np.interp(known, sizes, times) * beyond * np.where(is_uneven, self.uneven, 1)


def checked(calls: pd.DataFrame, sizes: list[str], **defaults: Any) -> pd.DataFrame:
    """The sizes as floats and the options as their defaults' types, on a fresh index."""
    if not isinstance(calls, pd.DataFrame):
        raise InputError(f"The calls are a DataFrame with the columns {wording.listing(sizes)}.")
    required = [*sizes, *(name for name, default in defaults.items() if default is None)]
    if absent := [name for name in required if name not in calls]:
        raise InputError(f"The calls have no column {wording.listing(absent, 'or')}.")
    found = calls[sizes].apply(pd.to_numeric, errors="coerce").astype(float)
    is_wrong = ~((found >= 1) & (found <= LARGEST_SIZE) & (found % 1 == 0))
    for name in is_wrong.columns[is_wrong.any()]:
        _refuse(calls, is_wrong[name], f"{name} must be a positive whole number")
    for name, default in defaults.items():
        values = calls[name].astype(object) if name in calls else pd.Series(None, calls.index)
        values = values.astype(object).where(values.notna(), default)
        if isinstance(default, bool | None):
            _refuse(calls, ~values.isin([True, False]), f"{name} must be true or false")
        elif isinstance(default, int):
            values = pd.to_numeric(values, errors="coerce")
            _refuse(calls, ~(values >= 0), f"{name} must be 0 or more")
        found[name] = values.astype(bool if default is None else type(default)).to_numpy()
    return found.reset_index(drop=True)


def _refuse(calls: pd.DataFrame, is_wrong: pd.Series, rule: str) -> None:
    if is_wrong.any():
        raise InputError(f"In row {calls.index[is_wrong.to_numpy()][0]} of the calls, {rule}.")


# Attention


def checked_attention(calls: pd.DataFrame) -> pd.DataFrame:
    found = checked(calls, ATTENTION_SIZES, causal=None, window=0, latent=0, backward=False)
    _refuse(calls, found.heads % found.kv_heads != 0, "kv_heads must divide heads")
    is_decoding = (found.queries == 1) & (found.kv_heads == 1) & ~found.backward
    _refuse(calls, (found.latent > 0) & ~is_decoding, "latent needs 1 query and 1 key-value head")
    _refuse(calls, found.latent > found.head_size, "latent must not exceed head_size")
    return found


def keys_seen(calls: pd.DataFrame) -> Floats:
    """The mean number of keys that a query attends to. The queries are the last of the keys."""
    keys, queries = calls["keys"].to_numpy(float), calls.queries.to_numpy(float)
    most = np.where(calls.window > 0, np.minimum(calls.window, keys), keys)
    fewest = np.clip(keys - queries + 1, 1, most)
    # The first queries see fewer keys: from `fewest` up to `most`, one more for each.
    hidden = (most - fewest) * (most - fewest + 1) / 2
    return np.where(calls.causal, most - hidden / queries, most)


def attention_flops(calls: pd.DataFrame) -> Floats:
    """Of the forward pass: two products, over the pairs that the mask leaves."""
    rows = calls.batch.to_numpy(float) * calls.heads.to_numpy(float) * calls.queries.to_numpy(float)
    return 2 * rows * keys_seen(calls) * (calls.head_size.to_numpy(float) + _value_size(calls))


def _value_size(calls: pd.DataFrame) -> Floats:
    return np.where(calls.latent > 0, calls.latent, calls.head_size).astype(float)


def attention_bytes(calls: pd.DataFrame) -> Floats:
    """In 16 bits: the queries and the result, and the keys and values that any query sees."""
    reach = calls["keys"].where(calls.window == 0, calls.window + calls.queries - 1)
    both = calls.head_size + _value_size(calls)
    cached = both.where(calls.latent == 0, calls.head_size)  # latent values are a part of the keys
    keys = calls.kv_heads * np.minimum(calls["keys"], reach)
    return (2 * calls.batch * (calls.heads * calls.queries * both + keys * cached)).to_numpy(float)


def regime_of(calls: pd.DataFrame) -> np.ndarray:
    """Which kernel runs each call."""
    is_decoding = (calls.queries == 1) & (calls["keys"] > 1)
    return np.select([is_decoding, calls.causal], ["decode", "causal"], "unmasked")


def attention_work(calls: pd.DataFrame) -> Work:
    seen, group = keys_seen(calls), calls.heads / calls.kv_heads
    is_decoding = regime_of(calls) == "decode"
    # In decoding, the heads that share their keys also share a tile of queries.
    tiles = np.where(is_decoding, calls.kv_heads, calls.heads * np.ceil(calls.queries / _TILE))
    height = np.where(is_decoding, round_up(group, _SMALLEST_TILE), _TILE)
    blocks = calls.batch * tiles
    flops = 4 * blocks * height * (seen + _TILE / 2) * calls.head_size
    moved = attention_bytes(calls)
    sizes = {"blocks": blocks, "seen": seen, "queries": calls.queries, "bytes": moved}
    sizes |= {"head": calls.head_size, "group": group, "batch": calls.batch}
    sizes |= {"heads": calls.heads, "kv": calls.kv_heads}
    features = {name: np.log2(np.asarray(size, float)) for name, size in sizes.items()}
    features["window"] = calls.window.between(1, calls["keys"] - 1).to_numpy(float)
    return Work(flops.to_numpy(float), moved, features)


def attention(
    calls: pd.DataFrame, kernels: dict[str, Roofline], steps: HeadSteps, limits: Limits
) -> pd.DataFrame:
    """For checked calls: `seconds`, its `margin` and `floor`, and whether it lies `outside`."""
    found = pd.DataFrame({"seconds": 0.0, "margin": 0.0, "outside": False}, calls.index)
    for regime, alike in calls.groupby(np.where(calls.latent > 0, "latent", regime_of(calls))):
        if regime == "latent":
            found.loc[alike.index] = _from_a_latent_cache(alike, kernels)
            continue
        kernel = kernels.get(regime, kernels["causal"])
        head = alike.head_size.to_numpy()
        anchor = _anchor(head, kernel.head_sizes)
        work = attention_work(alike.assign(head_size=anchor))
        work = work._replace(
            flops=work.flops * steps.relative(head) / steps.relative(anchor),
            bytes=work.bytes * round_up(head, 8) / anchor,
        )
        copying = steps.copies * attention_bytes(alike) / limits.bandwidth
        is_unlike = (regime not in kernels) | (
            (alike.queries != alike["keys"]) & (regime != "decode")
        )
        distance = kernel.distance(work)
        allowances = [
            np.full(len(alike), kernel.margin),
            settings.SCALING_ERROR * distance,
            settings.BORROWED_KERNEL * (head != anchor),
            settings.BORROWED_KERNEL * is_unlike,
            settings.ASSUMED_BACKWARD * alike.backward,
        ]
        found.loc[alike.index, "seconds"] = kernel.seconds(work) + copying * (head % 8 != 0)
        found.loc[alike.index, "margin"] = np.linalg.norm(allowances, axis=0)
        is_beyond = (head < min(steps.compiled)) | (head > max(*steps.compiled, *kernel.head_sizes))
        found.loc[alike.index, "outside"] = (distance > 0) | is_beyond | is_unlike | alike.backward
    floor = limits.seconds(attention_flops(calls), attention_bytes(calls), width=2)
    seconds = np.maximum(found.seconds, settings.NEAR_THE_LIMIT * floor)
    seconds *= np.where(calls.backward, settings.BACKWARD, 1)
    return found.assign(seconds=seconds, floor=floor * np.where(calls.backward, 2, 1))


def _from_a_latent_cache(calls: pd.DataFrame, kernels: dict[str, Roofline]) -> pd.DataFrame:
    """Decoding as FlashMLA does it: the slower of reading the cache and of the arithmetic.

    The tables for decoding hold kernels that wait for memory, so they give only the time to read
    as many bytes. With 128 heads on one cache, a latent kernel does 240 FLOPs for each byte. It
    then runs at the rate of the causal kernel, which the arithmetic limits too.
    """
    reader, head = kernels["decode"], 128
    keys = np.maximum(keys_seen(calls) * calls.head_size / (2 * head), 2)
    reading = attention_work(calls.assign(heads=8, keys=keys, head_size=head, window=0, latent=0))
    flops = attention_flops(calls.assign(heads=round_up(calls.heads, _LATENT_TILE)))
    found = {
        "seconds": np.maximum(reader.seconds(reading), flops * np.exp(kernels["causal"].flop)),
        "margin": np.hypot(reader.margin, _LATENT_ERROR),
        "outside": True,
    }
    return pd.DataFrame(found, calls.index)


def _anchor(head: Floats, measured: tuple[int, ...]) -> Floats:
    """The measured head size that stands for each: itself, or the next compiled one."""
    compiled = np.array([size for size in measured if size % COMPILED_STEP == 0], float)
    following = compiled[np.minimum(np.searchsorted(compiled, head), len(compiled) - 1)]
    return np.where(np.isin(head, measured), head, following)


# Experts


def checked_experts(calls: pd.DataFrame) -> pd.DataFrame:
    found = checked(calls, EXPERT_SIZES, gated=True, dtype="")
    _refuse(calls, found.top_k > found.experts, "top_k must not exceed experts")
    return found


def expert_flops(calls: pd.DataFrame) -> Floats:
    rows = calls.tokens.to_numpy(float) * calls.top_k.to_numpy(float)
    return 2 * rows * _weights_of_one(calls)


def _weights_of_one(calls: pd.DataFrame) -> Floats:
    matrices = 2.0 + calls.gated.to_numpy(bool)
    return matrices * calls.hidden_size.to_numpy(float) * calls.expert_size.to_numpy(float)


def expert_work(calls: pd.DataFrame, width: float) -> Work:
    """Only the experts that some token picks are read, and each one's last tile is half empty."""
    busy = (calls.experts * (1 - (1 - calls.top_k / calls.experts) ** calls.tokens)).to_numpy()
    rows, weights = (calls.tokens * calls.top_k).to_numpy(), _weights_of_one(calls)
    tile = np.clip(rows / busy, _SMALLEST_TILE, _TILE)
    activations = 2 * rows * (3 * calls.hidden_size + 4 * calls.expert_size).to_numpy()
    sizes = {"tokens": calls.tokens, "rows": rows / calls.experts, "weights": weights}
    sizes |= {"hidden": calls.hidden_size, "size": calls.expert_size, "experts": calls.experts}
    features = {name: np.log2(np.asarray(size, float)) for name, size in sizes.items()}
    flops = 2 * (rows + busy * tile / 2) * weights
    return Work(flops, width * busy * weights + activations, features)


def experts(calls: pd.DataFrame, kernel: Roofline, width: float, limits: Limits) -> pd.DataFrame:
    """Like `attention`, for calls in one data type."""
    work = expert_work(calls, width)
    distance = kernel.distance(work)
    least_read = width * calls.top_k.to_numpy() * _weights_of_one(calls)
    floor = limits.seconds(expert_flops(calls), least_read, width)
    multiple = vector_length("")
    is_misaligned = (calls.hidden_size % multiple != 0) | (calls.expert_size % multiple != 0)
    found = {
        "seconds": np.maximum(kernel.seconds(work), settings.NEAR_THE_LIMIT * floor),
        "margin": np.hypot(kernel.margin, settings.SCALING_ERROR * distance),
        "outside": (distance > 0) | is_misaligned,
        "floor": floor,
    }
    return pd.DataFrame(found, calls.index)
