"""From a Hugging Face config to a `Transformer`, or a refusal that names what is not modelled."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from analysis_utils.advice.configs.families import FAMILIES, OWN_KEYS, Family
from analysis_utils.advice.configs.transformer import Experts, Latent, Sparse, Transformer
from analysis_utils.errors import InputError
from analysis_utils.files import json_text
from analysis_utils.files.sources import read_source
from analysis_utils.gemm.sizing.calls import VOCABULARY_KEYS
from analysis_utils.wording import listing, shorten

KEYS = {
    "hidden": ["hidden_size", "n_embd", "d_model", "n_embed"],
    "heads": ["num_attention_heads", "n_head", "n_heads"],
    "mlp": ["intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size"],
    "vocabulary": VOCABULARY_KEYS,
    "layers": ["num_hidden_layers", "n_layer", "n_layers", "num_layers"],
    "kv_heads": ["num_key_value_heads", "num_kv_heads", "n_head_kv", "multi_query_group_num"],
    "head_size": ["head_dim", "kv_channels"],
    "multi_query": ["multi_query"],
    "q_rank": ["q_lora_rank"],
    "kv_rank": ["kv_lora_rank"],
    "plain_size": ["qk_nope_head_dim"],
    "rope_size": ["qk_rope_head_dim"],
    "value_size": ["v_head_dim"],
    "experts": ["num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts"],
    "active_experts": ["num_experts_per_tok", "experts_per_token", "moe_k"],
    "expert_mlp": ["moe_intermediate_size"],
    "shared_experts": ["n_shared_experts", "moe_num_shared_experts", "num_shared_experts"],
    "shared_mlp": ["shared_expert_intermediate_size", "shared_intermediate_size"],
    "dense_layers": ["first_k_dense_replace", "moe_layer_start_index", "num_dense_layers"],
    "expert_step": [
        "decoder_sparse_step",
        "moe_layer_freq",
        "moe_layer_interval",
        "interleave_moe_layer_step",
    ],
}
"""The names that configs have for each size. The first five are in the order of `Family.sizes`."""
_LLAMA4_KEYS = {"mlp": ["intermediate_size_mlp"], "expert_mlp": ["intermediate_size"]}
_MAY_BE_ZERO = ("experts", "shared_experts", "shared_mlp", "dense_layers")
_GATED_ACTIVATIONS = ("silu", "swiglu", "geglu")
_NOT_MODELLED = {
    "an encoder with a decoder": "is_encoder_decoder|add_cross_attention|cross_attention_layers",
    "a hybrid or recurrent model": "hybrid_.*|.*(mamba|ssm_|lru_|linear_conv|linear_attn).*",
    "a state-space model": "state_size",
    "a model with nested or per-layer sizes": "(attn|ffn|block|llm)_configs?|.*_per_layer_input",
}
_PREDICTS_TOKENS = re.compile(r".*(LM|LMHead.*|HeadsModel|PreTraining|Pretraining|Generation)")
_FEW_LABELS = 64
"""A head with fewer outputs is too small a part of the model to price."""
_FULL_ATTENTION_EVERY = {"gemma2": 2, "gpt_oss": 2, "modernbert": 3, "llama4": 4, "gemma3": 6}
_PLAIN_LAYERS = ("full_attention", "sliding_attention", "chunked_attention", "attention")
_SPARSE_LAYERS = ("deepseek_sparse_attention", "indexed_attention")
_INDEXER = ("index_topk", "index_n_heads", "index_head_dim")
"""In the order of the fields of `Sparse`."""
PICKS_KEYS = re.compile(r"index_topk|(.*_)?(sparse_att.*|(nsa|dsa|moba)(_.*)?)|sparse_config")
BUILD_IT = "Build it in PyTorch, and pass it with its inputs to au.advise."


class NotModelled(InputError):
    """The table of families cannot describe this model, though transformers may build it."""


@dataclass(frozen=True)
class Config:
    """A config as it was understood."""

    model: Transformer
    names: dict[str, str]
    """The config's own name for each size."""
    positions: int | None
    """The longest sequence."""
    notes: list[str]
    modules: dict[str, tuple[str, ...]]
    """For the sizes that can be padded, the paths of their modules in transformers, if known."""
    name: str
    has_plain_mlp: bool
    """Whether zeros are known to keep the MLP's outputs. Another family may have a norm inside."""
    family: Family | None


def as_written(config: str | os.PathLike[str] | Mapping[str, Any] | None) -> dict[str, Any]:
    content: Any = config or {}
    if not isinstance(content, Mapping):
        path = Path(content)
        source = read_source(path / "config.json" if os.path.isdir(path) else path)  # noqa: PTH112
        if not isinstance(content := json_text.load(source), dict):
            raise source.error("is not a model's config.json.")
    return dict(content)


def read_config(config: str | os.PathLike[str] | Mapping[str, Any] | None) -> dict[str, Any]:
    """With the text model's keys on top."""
    content = as_written(config)
    nested = content.get("text_config")
    if not isinstance(nested, Mapping):
        return dict(content)
    return {name: value for name, value in content.items() if name != "text_config"} | dict(nested)


def overridden(config: dict[str, Any], sizes: dict[str, Any]) -> dict[str, Any]:
    """The config with these sizes, each under the name that the config has for it."""
    changed = dict(config)
    for name, value in sizes.items():
        spellings = next((keys for keys in KEYS.values() if name in keys), [])
        changed[next((key for key in spellings if key in changed), name)] = value
    return changed


def positive(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value < 2**24:
        raise InputError(f"{name} must be a positive whole number, not {value!r}.")
    return value


def family_name(config: Mapping[str, Any]) -> str:
    return str(config.get("model_type") or "").removesuffix("_text")


def from_config(
    config: Mapping[str, Any], tensor_parallel: int = 1, family: Family | None = None
) -> Config:
    """`family` stands in for one that the table lacks."""
    _refuse_what_is_not_modelled(config)
    kind = family_name(config)
    family = FAMILIES.get(kind, family)
    keys = KEYS | (_LLAMA4_KEYS if kind == "llama4" else {})
    names = {
        size: next((k for k in known if k in config), known[0]) for size, known in keys.items()
    }
    if names["hidden"] == "n_embd" and names["mlp"] not in config:
        names["mlp"] = "n_inner"
    own_keys = OWN_KEYS.get(kind, {})
    names |= {size: key for size, key in own_keys.items() if names[size] not in config}
    omitted = {size: n for size, n in _defaults(family).items() if names[size] not in config}
    stated = {size: config[key] for size, key in names.items() if config.get(key) is not None}
    sizes = omitted | stated
    if sizes.pop("multi_query", False) and not config.get("new_decoder_architecture"):
        sizes["kv_heads"] = 1
    sizes = {s: positive(names[s], n, least=s not in _MAY_BE_ZERO) for s, n in sizes.items()}
    if absent := [names[s] for s in ("hidden", "heads", "vocabulary", "layers") if s not in sizes]:
        must = f"The model's {listing(absent)} must be given, in the config or as flags."
        raise InputError(f"{must} If it is no language model: {BUILD_IT}" if kind else must)

    activation = config.get("hidden_act") or config.get("hidden_activation")
    gated = family.gated if family else activation in _GATED_ACTIVATIONS or "gemma" in kind
    longest = config.get("max_position_embeddings") or config.get("n_positions")
    learned = family.positions if family else 0
    positions = longest if isinstance(longest, int) and longest > 0 else learned or None
    sizes.setdefault("mlp", 4 * sizes["hidden"])
    model = Transformer(
        **{size: sizes[size] for size in list(KEYS)[:5]},
        **_attention(sizes, names),
        experts=_experts(sizes, names, config),
        gated=bool(config.get("gated", gated)),
        tied=bool(config.get("tie_word_embeddings", family.tied if family else True)),
        positions=(positions or 0) if learned else 0,
        tensor_parallel=positive("tensor_parallel", tensor_parallel),
        causal="bert" not in kind,
        **_windows(config, kind, sizes["layers"]),
        **_head(config, is_encoder="bert" in kind),
        sparse=_sparse(config),
    )
    names["labels"] = "num_labels"
    if flaw := replace(model, tensor_parallel=1).flaw:  # advice can mend the others
        raise InputError(flaw)
    notes = []
    if family and "tie_word_embeddings" not in config:
        omitted, names = omitted | {"tied": family.tied}, names | {"tied": "tie_word_embeddings"}
    if omitted:
        filled = (f"{names[size]} = {str(value).lower()}" for size, value in omitted.items())
        notes.append(f"Took the {kind} family's default for {listing(filled, limit=20)}.")
    if not family:
        notes.append(
            "The config names no known family, so its MLP is taken for "
            f"{'gated' if model.gated else 'plain'} and its embeddings for "
            f"{'tied' if model.tied else 'untied'}, with {model.kv_heads} key-value "
            "heads. Check the parameter count."
        )
    if head := other_head(config):
        notes.append(f"{head} computes no logits over the vocabulary, so none are priced.")
    modules, is_plain = (family.modules, family.has_plain_mlp) if family else ({}, not kind)
    return Config(model, names, positions, notes, modules, kind or "a model", is_plain, family)


def other_head(config: Mapping[str, Any]) -> str:
    """The class in `architectures`, if it computes no logits over the vocabulary."""
    classes = config.get("architectures")
    name = str(classes[0]) if isinstance(classes, list) and classes else ""
    # Code from a repository may call a whole language model XModel, as ChatGLM does.
    is_bare = name.endswith("Model") and "AutoModelForCausalLM" not in str(config.get("auto_map"))
    is_bare &= "AutoModelForSeq2SeqLM" not in str(config.get("auto_map"))
    is_other = ("For" in name or is_bare) and not _PREDICTS_TOKENS.fullmatch(name)
    return shorten(name) if is_other else ""


def _head(config: Mapping[str, Any], is_encoder: bool) -> dict[str, Any]:
    if not (name := other_head(config)):
        return {}
    named = config.get("id2label")
    labels = len(named) if isinstance(named, Mapping) else config.get("num_labels") or 0
    labels = positive("num_labels", labels, least=0)
    has_many = labels >= _FEW_LABELS and not name.endswith("Model")
    # A decoder scores every token, and then picks the last.
    return {"labels": labels if has_many else 0, "is_pooled": is_encoder and "Token" not in name}


def _defaults(family: Family | None) -> dict[str, Any]:
    if family is None:
        return {}
    return {size: n for size, n in zip(KEYS, family.sizes, strict=False) if n} | family.others


def _refuse_what_is_not_modelled(config: Mapping[str, Any]) -> None:
    used = [str(key) for key, value in config.items() if value]
    found = [
        (what, key)
        for what, sign in _NOT_MODELLED.items()
        for key in used
        if re.fullmatch(sign, key)
    ]
    kinds = config.get("layer_types")
    known = _PLAIN_LAYERS + (_SPARSE_LAYERS if config.get("index_topk") else ())
    if others := [k for k in (kinds if isinstance(kinds, list) else []) if k not in known]:
        found.insert(0, (f"a hybrid with layers of {others[0]}", "layer_types"))
    if not any(key in config for key in KEYS["experts"]) and "model_type" in config:
        is_known = family_name(config) in FAMILIES
        unread = [key for key in used if re.search("expert|moe", key) and not is_known]
        found += [("a mixture of experts of an unknown form", key) for key in unread]
    if found:
        raise NotModelled(f"This is {found[0][0]} (see {found[0][1]}), which no family describes.")


def _attention(sizes: dict[str, int], names: dict[str, str]) -> dict[str, Any]:
    if "kv_rank" in sizes:
        if absent := [
            names[s] for s in ("plain_size", "rope_size", "value_size") if s not in sizes
        ]:
            raise InputError(f"Latent attention needs {listing(absent)} in the config.")
        latent = Latent(
            sizes.get("q_rank", 0), sizes["kv_rank"], sizes["rope_size"], sizes["value_size"]
        )
        head_size = sizes["plain_size"] + sizes["rope_size"]
        return {"kv_heads": sizes["heads"], "head_size": head_size, "latent": latent}
    if "head_size" not in sizes and sizes["hidden"] % sizes["heads"]:
        raise InputError(f"{sizes['heads']} heads do not divide the hidden size {sizes['hidden']}.")
    head_size = sizes.get("head_size", sizes["hidden"] // sizes["heads"])
    return {"kv_heads": sizes.get("kv_heads", sizes["heads"]), "head_size": head_size}


def _sparse(config: Mapping[str, Any]) -> Sparse | None:
    if not any(value and PICKS_KEYS.fullmatch(str(key)) for key, value in config.items()):
        return None
    return Sparse(*(positive(key, config.get(key) or 0, least=0) for key in _INDEXER))


def _windows(config: Mapping[str, Any], kind: str, layers: int) -> dict[str, Any]:
    """How many layers attend only to the latest keys, and to how many."""
    keys = ("sliding_window", "attention_chunk_size", "local_attention")
    window = next((config[key] for key in keys if type(config.get(key)) is int), 0)
    if window <= 0 or config.get("use_sliding_window") is False:
        return {}
    if isinstance(kinds := config.get("layer_types"), list):
        windowed = min(sum(name != "full_attention" for name in kinds), layers)
    else:
        period = config.get("sliding_window_pattern") or _FULL_ATTENTION_EVERY.get(kind)
        windowed = layers - layers // period if type(period) is int and period > 0 else layers
    return {"window": window, "windowed_layers": windowed}


def _experts(
    sizes: dict[str, int], names: dict[str, str], config: Mapping[str, Any]
) -> Experts | None:
    if sizes.get("experts", 0) <= 1:
        return None
    if not 0 < sizes.get("active_experts", 0) <= sizes["experts"]:
        raise InputError(
            f"A mixture of experts needs {names['active_experts']}, from 1 to {sizes['experts']}."
        )
    if "expert_mlp" not in sizes:
        names["expert_mlp"] = names["mlp"]
    mlp, step = sizes.get("expert_mlp", sizes["mlp"]), sizes.get("expert_step", 1)
    dense, last = config.get("mlp_only_layers"), config.get("moe_layer_end_index")
    end = min(last + 1, sizes["layers"]) if isinstance(last, int) and last >= 0 else sizes["layers"]
    layers = [i for i in range(sizes.get("dense_layers", 0), end) if (i + 1) % step == 0]
    layers = [i for i in layers if i not in (dense if isinstance(dense, list) else [])]
    if isinstance(kinds := config.get("mlp_layer_types"), list):
        layers = [i for i in range(sizes["layers"]) if kinds[i : i + 1] != ["dense"]]
    shared = sizes.get("shared_mlp", mlp * sizes.get("shared_experts", 0))
    return Experts(sizes["experts"], sizes["active_experts"], mlp, shared, len(layers))
