"""A config whose family is not in the table: what transformers builds settles how to read it.

The table's form of a transformer can be split over GPUs, decode and be redesigned, which a built
model cannot. So it is kept wherever it has the weights of the model that transformers builds.
"""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from analysis_utils.advice.config import understand
from analysis_utils.advice.configs.families import FAMILIES, Family
from analysis_utils.advice.configs.read import KEYS, Config, NotModelled, family_name, from_config
from analysis_utils.advice.configs.transformer import Transformer
from analysis_utils.advice.pytorch import with_pytorch
from analysis_utils.errors import InputError
from analysis_utils.wording import listing, shorten

_CLOSE = 0.002
"""The share of the weights that may differ, as the biases of experts do."""
_WIDTHS = ("hidden_size", "intermediate_size", "moe_intermediate_size", "vocab_size")


@dataclass(frozen=True)
class _Built:
    content: dict[str, Any]
    """The config, with every default."""
    matrices: list[tuple[int, ...]]
    tied: bool
    positions: int
    """The rows of its learned table of positions, if it has one."""

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, self.matrices))

    def has(self, size: int) -> bool:
        """A gate may share its matrix with the projection beside it."""
        return any(size in shape or 2 * size in shape for shape in self.matrices)


def understood(
    content: dict[str, Any], sizes: dict[str, Any], tensor_parallel: int | None
) -> tuple[Config, dict[str, Any]]:
    """The config as it is understood, and its content with the defaults that were taken.

    `NotModelled` means that only the built model describes it.
    """
    name = family_name(content)
    built = _build(content) if name and name not in FAMILIES else None
    if built is None:
        if name and name not in FAMILIES:
            with suppress(ImportError, InputError, ValueError):
                content = with_pytorch("defaults", "That").activation_of(name) | content
        return understand(content, sizes, tensor_parallel), content
    if ignored := [key for key in _WIDTHS if key in sizes and not built.has(sizes[key])]:
        raise InputError(
            f"The {shorten(name)} model that transformers builds ignores {listing(ignored)}. "
            "Change the size in the config, under the name that it has there."
        )
    defaults = _defaults(content, built)
    content = content | defaults
    config = understand(content, sizes, tensor_parallel, _family_of(content, built))
    unused = ("head_size", "kv_heads") if config.model.latent else ()
    used = [key for size, key in config.names.items() if size not in unused]
    taken = [f"{key} = {defaults[key]}" for key in used if key in defaults]
    notes = ["transformers builds a model with as many weights."]
    if taken:
        notes.append(f"Took its default for {listing(dict.fromkeys(taken), limit=20)}.")
    return replace(config, notes=notes + config.notes), content


def _build(content: dict[str, Any]) -> _Built | None:
    """None without transformers, or if it has no such language model."""
    try:
        model, _ = with_pytorch("capture", "That").from_config(content, 1, 1, None)
        words, logits = model.get_input_embeddings(), model.get_output_embeddings()
    except (ImportError, InputError, NotImplementedError):
        return None
    tables = [module for module in model.modules() if hasattr(module, "num_embeddings")]
    return _Built(
        model.config.to_dict(),
        [tuple(weights.shape) for weights in model.parameters() if weights.ndim > 1],
        tied=getattr(logits, "weight", None) is getattr(words, "weight", words),
        positions=max((table.num_embeddings for table in tables if table is not words), default=0),
    )


def _defaults(content: Mapping[str, Any], built: _Built) -> dict[str, Any]:
    """What the config omits. A size that it states under another name is not omitted."""
    stated = {key for key, value in content.items() if value is not None}
    stated |= {key for keys in KEYS.values() if stated.intersection(keys) for key in keys}
    return {k: value for k, value in built.content.items() if k not in stated and value is not None}


def _family_of(content: dict[str, Any], built: _Built) -> Family:
    """With a gate or without, whichever gives the built model's weights."""
    # What was built is the language model, whatever head or gate the user has asked for.
    plain = {key: value for key, value in content.items() if key not in ("architectures", "gated")}
    for gated in (True, False):
        family = Family((0, 0, 0, 0, 0), gated=gated, tied=built.tied, has_plain_mlp=False)
        family = replace(family, positions=built.positions)
        try:
            model = from_config(plain, family=family).model
        except NotModelled:
            raise
        except InputError:  # such as a size under a name that is not known here
            break
        if _agrees(model, built):
            return family
    raise NotModelled(
        f"No known family has the weights of the {shorten(family_name(content))} model that "
        "transformers builds."
    )


def _agrees(model: Transformer, built: _Built) -> bool:
    """An encoder has one more square matrix before its logits, which is too small to matter."""
    missing = built.parameters - model.parameters
    slack = _CLOSE * built.parameters
    has_the_sizes = all(map(built.has, [model.hidden, model.vocabulary, *model.mlp_sizes]))
    return has_the_sizes and -slack <= missing <= slack + model.hidden**2
