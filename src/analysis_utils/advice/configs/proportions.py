"""The transformers of a given number of parameters that are proportioned like published ones."""

from collections.abc import Iterator, Sequence
from itertools import chain, cycle, islice, repeat
from typing import Any

import numpy as np

from analysis_utils.advice.configs.read import Config, from_config
from analysis_utils.advice.configs.transformer import Transformer

ASPECTS = (32, 160)
"""The hidden size over the layers: GPT-2 XL has 33, Llama 3.2 1B has 128 and PaLM 156."""
MLP_RATIOS = {True: (2.5, 4.0), False: (3.5, 4.5)}
"""The MLP over the hidden size, by whether it has a gate: Llama 2 has 2.7, Llama 3.2 1B has 4."""
HEAD_SIZES = (64, 128)
TOLERANCE = 0.02
"""By how much a design's parameters may differ from the budget."""
FOLLOWS_THE_WIDTH = ("word_embed_proj_dim", "out_hidden_size", "embedding_size", "d_model")
"""Keys that repeat the hidden size, and must go on doing so."""
_MOST_WIDTHS, _MOST_DEPTHS = 24, 5
_LARGEST_HIDDEN = 32768
_ORDER = (
    "layers",
    "hidden",
    "heads",
    "kv_heads",
    "head_size",
    "mlp",
    "expert_mlp",
    "shared_mlp",
    "vocabulary",
)

Changes = dict[str, Any]
"""New values under a config's own keys."""


def within(
    content: dict[str, Any], config: Config, parameters: float
) -> list[tuple[Changes, Transformer]]:
    """Every hidden size and depth, each with the MLP that brings it to the budget.

    All else follows the given config: the vocabulary, the gate, the query heads that share a
    key-value head, the number of experts, and the pattern of sliding windows.
    """
    head_sizes = (config.model.head_size,) if _has_tables_by_head(content) else HEAD_SIZES
    by_width = {
        hidden: depths
        for hidden in _widths(config.model, head_sizes)
        if (depths := _depths(content, config, hidden, head_sizes, parameters))
    }
    found = []
    for hidden in _spread(list(by_width), _MOST_WIDTHS):
        for layers in by_width[hidden]:
            for attention in _attentions(config.model, hidden, head_sizes):
                sizes = {"hidden": hidden, "layers": layers} | attention
                if design := _at_the_budget(content, config, sizes, parameters):
                    found.append(design)
    return found


def _has_tables_by_head(content: dict[str, Any]) -> bool:
    """Some rotary embeddings list a factor for each pair of a head's numbers, as LongRoPE does."""
    parts = (part for key, part in content.items() if "rope" in key and isinstance(part, dict))
    return any(isinstance(value, list) for part in parts for value in part.values())


def _widths(model: Transformer, head_sizes: Sequence[int]) -> list[int]:
    """Multiples of 64 up to 1,024, of 128 up to 4,096, and of 256 beyond."""
    widths = [
        *range(128, 1024, 64),
        *range(1024, 4096, 128),
        *range(4096, _LARGEST_HIDDEN + 1, 256),
    ]
    return [hidden for hidden in widths if any(_attentions(model, hidden, head_sizes))]


def _attentions(
    model: Transformer, hidden: int, head_sizes: Sequence[int]
) -> Iterator[dict[str, int]]:
    split = model.tensor_parallel
    if model.latent:  # whose ranks and head size stay
        heads = max(round(model.heads * hidden / model.hidden / 8 / split), 1) * 8 * split
        yield {"heads": heads, "kv_heads": heads}
        return
    for size in head_sizes:
        heads, rest = divmod(hidden, size)
        if rest or heads % split:
            continue
        group = model.heads / model.kv_heads
        options = [
            n for n in range(1, heads + 1) if heads % n == 0 and (n % split == 0 or split % n == 0)
        ]
        kv_heads = min(options, key=lambda n: abs(np.log(heads / n / group)))
        if model.kv_heads == 1 < model.heads:  # multi-query attention stays so
            yield {"heads": heads, "kv_heads": 1, "head_size": size}
        elif 2 / 3 <= heads / kv_heads / group <= 3 / 2:
            yield {"heads": heads, "kv_heads": kv_heads, "head_size": size}


def _ratios(model: Transformer) -> tuple[float, float]:
    """Of the size that is varied. Published experts differ so widely that the given ones count."""
    if not model.experts:
        return MLP_RATIOS[model.gated]
    given = model.expert_mlp / model.hidden
    return 0.75 * given, given / 0.75


def _depths(
    content: dict[str, Any],
    config: Config,
    hidden: int,
    head_sizes: Sequence[int],
    parameters: float,
) -> list[int]:
    """A few of those at which some MLP of the usual proportions meets the budget."""
    model = config.model
    # Pythia has 6 layers at 70M parameters. From 100M on, hardly any model has under 12.
    fewest = max(-(-hidden // ASPECTS[1]), 12 if parameters >= 1e8 else 4)
    fewest = max(fewest, model.dense_layers + 1 if model.experts else 0)
    most, attention = hidden // ASPECTS[0], next(_attentions(model, hidden, head_sizes))
    if most <= fewest:
        return []
    ends = []
    for ratio in reversed(_ratios(model)):
        sizes = {"hidden": hidden, **attention, _varied(model): max(round(ratio * hidden), 1)}
        counts = [
            _built(content, config, sizes | {"layers": n})[1].parameters for n in (fewest, most)
        ]
        ends.append(fewest + (parameters - counts[0]) / (counts[1] - counts[0]) * (most - fewest))
    depths = range(max(int(ends[0]), fewest), min(int(ends[1]) + 1, most) + 1)
    return _spread(list(depths), _MOST_DEPTHS + 2)


def _spread(values: list[int], most: int) -> list[int]:
    places = np.linspace(0, len(values) - 1, min(most, len(values))).round().astype(int)
    return [values[place] for place in places]


def _varied(model: Transformer) -> str:
    return "expert_mlp" if model.experts else "mlp"


def _at_the_budget(
    content: dict[str, Any], config: Config, sizes: dict[str, int], parameters: float
) -> tuple[Changes, Transformer] | None:
    """The parameters grow in a line with the MLP, so two sizes of it give the right one."""
    name, hidden = _varied(config.model), sizes["hidden"]
    small, large = (
        _built(content, config, sizes | {name: n})[1].parameters for n in (hidden, 2 * hidden)
    )
    if large <= small:
        return None
    exact = hidden * (1 + (parameters - small) / (large - small))
    least, most = _ratios(config.model)
    for multiple in (256, 128, 64):  # the roundest that is near enough
        step = multiple * config.model.tensor_parallel
        size = round(exact / step) * step
        expected = small + (size / hidden - 1) * (large - small)
        if least <= size / hidden <= most and abs(expected / parameters - 1) <= TOLERANCE:
            changes, model = _built(content, config, sizes | {name: size})
            return None if model.flaw else (changes, model)
    return None


def _built(
    content: dict[str, Any], config: Config, sizes: dict[str, int]
) -> tuple[Changes, Transformer]:
    """Read back from the changed config, so that what is priced is what a user would paste."""
    given, names, split = config.model, config.names, config.model.tensor_parallel

    def rounded(size: float) -> int:
        return max(int(-(-size // (64 * split))), 1) * 64 * split

    sizes = sizes | {"vocabulary": rounded(given.vocabulary)}
    if given.experts and given.dense_layers and names["mlp"] != names["expert_mlp"]:
        sizes["mlp"] = rounded(given.mlp * sizes["hidden"] / given.hidden)
    if given.experts and content.get(names["shared_mlp"]):
        sizes["shared_mlp"] = rounded(given.experts.shared_mlp * sizes["hidden"] / given.hidden)
    # Many families know no key for these two, and derive them. Others have a default of their own.
    family = config.family
    stated = {
        *content,
        *(names[size] for size in (family.others if family else {}) if size in names),
    }
    if given.gated:  # all such families read it, and some do not derive it
        stated.add(names["kv_heads"])
    left_out = [size for size in ("kv_heads", "head_size") if names[size] not in stated]
    changes: Changes = {
        names[size]: sizes[size] for size in _ORDER if size in sizes and size not in left_out
    }
    for key, each in content.items():  # such as layer_types
        if isinstance(each, list) and len(each) == given.layers and "layer" in key:
            changes[key] = _continued(each, sizes["layers"])
        elif key in FOLLOWS_THE_WIDTH and each == given.hidden:
            changes[key] = sizes["hidden"]
        elif key == "query_pre_attn_scalar" and each == given.head_size:  # attention's scale
            changes[key] = sizes["head_size"]
    return changes, from_config(content | changes, split, family).model


def _continued(each: list[Any], layers: int) -> list[Any]:
    """A pattern repeats. With none, as when only the first layers are dense, the last goes on."""
    period = _period(each)
    rest = cycle(each[:period]) if period <= len(each) / 2 else chain(each, repeat(each[-1]))
    return list(islice(rest, layers))


def _period(kinds: list[Any]) -> int:
    return next(n for n in range(1, len(kinds) + 1) if kinds[n:] == kinds[: len(kinds) - n])
