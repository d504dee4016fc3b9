"""The parts of a config that the advice does not price: nested models, and sizes that it ignores.

A whole number in a config counts as a size, unless it is read or is known to change no matmul.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from analysis_utils.advice.configs.read import KEYS, Config
from analysis_utils.all_clear import Unjudged
from analysis_utils.gemm.model.profiles import USUAL_TYPE
from analysis_utils.gemm.shapes import vector_length
from analysis_utils.wording import listing, sentences, shorten

_HARMLESS = {
    "read elsewhere": r"_?sliding_window(_pattern|_size)?|max_window_layers|attention_chunk_size"
    r"|local_attention|global_attn_every_n_layers|mlp_only_layers|moe_layers|moe_layer_end_index"
    r"|intermediate_size_mlp",
    "tokens": r".*(_ids?|_token_index|_tokens|ignore_index)|id2label|label2id|_?num_labels"
    r"|(task_)?type_vocab_size|(unpadded|original|org)_vocab_size",
    "positions": r".*(rope|rotary|alibi|position|_ctx|context_len|seq_len|sequence_len).*",
    "factors": r".*(scal(e|ar|ing)|softcap|multiplier|limit|clip|clamp|drop|_eps|epsilon|_coef"
    r"|initializer|temperature|penalty).*|dim_model_base|.*multiple_of|.*divisible_by",
    "generation": r"(model_)?(max|min)_length|top_[kp]|typical_p|num_beam.*|num_return_sequences"
    r"|.*ngram_size|num_logits_to_keep|task_specific_params|generation_config",
    "storage": r".*(quant|compress|version|seed|_plan).*|auto_map|transformers\.js_config"
    r"|pretraining_tp|[etp]p_size|model_parallel_size",
    "the choice among experts": r"n_group|topk_group",
    # Only speculative decoding runs them, and they have the sizes of the other layers.
    "layers that predict further tokens": r"num_nextn_predict_layers|mtp_num_hidden_layers",
}
_IS_HARMLESS = re.compile("|".join(_HARMLESS.values()))
_SWITCHES_A_PART_ON = re.compile(r".*(tower|output_gate|sparse_att|_nsa|_dsa|moba).*")
_WIDTH = re.compile(r".*(hidden_size|intermediate_size|_dim|width|d_model)")
_PICKS_KEYS = re.compile("index|sparse|_nsa|_dsa|moba")
_OF_THE_TEXT_MODEL = re.compile(r".*(attn|attention|ffn|block|llm|layer|mamba|ssm).*")
_REMEDY = "Give au.advise the PyTorch model, with inputs that reach every part, or profile a step."


def parts(content: Mapping[str, Any], config: Config) -> list[Unjudged]:
    """For a config that the table of families describes."""
    found = [_nested(key, part) for key, part in _nested_configs(content)]
    if not (keys := _unread_keys(content, config)):
        return found
    is_sparse = any(map(_PICKS_KEYS.search, keys))
    why = sentences(
        f"The times are those of a transformer without {'them' if keys[1:] else 'it'}, so they may "
        "be far off.",
        "Attention is priced as if each query saw every key." if is_sparse else "",
        _misaligned({key: content[key] for key in keys}),
    )
    what = f"the config's {listing(map(shorten, keys), limit=5)}"
    return [*found, Unjudged(what, why, _REMEDY)]


def beside_the_text_model(content: Mapping[str, Any]) -> list[Unjudged]:
    """For a config of which transformers built the text model, and so read its other keys."""
    nested = _nested_configs(content)
    return [_nested(key, part) for key, part in nested if not _OF_THE_TEXT_MODEL.fullmatch(key)]


def _nested_configs(content: Mapping[str, Any]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """An empty vision_config counts too: it stands for the default sizes."""
    for key, value in content.items():
        is_nested = isinstance(value, Mapping) and not _IS_HARMLESS.fullmatch(str(key))
        if is_nested and (str(key).endswith("_config") or _holds_a_size(value)):
            yield str(key), value


def _nested(key: str, part: Mapping[str, Any]) -> Unjudged:
    why = sentences("That part of the model is not priced.", _misaligned(part))
    return Unjudged(f"the config's {shorten(key)}", why, _REMEDY)


def _unread_keys(content: Mapping[str, Any], config: Config) -> list[str]:
    model = config.model
    read = {key for keys in KEYS.values() for key in keys}
    widths = [model.hidden, model.head_size, *model.mlp_sizes]
    found = []
    for key, value in ((str(key), value) for key, value in content.items()):
        if key in read or isinstance(value, Mapping) or _IS_HARMLESS.fullmatch(key):
            continue
        is_said_again = bool(_WIDTH.fullmatch(key)) and value in widths
        is_switched_on = bool(value and _SWITCHES_A_PART_ON.fullmatch(key))
        if is_switched_on or (_holds_a_size(value) and not is_said_again):
            found.append(key)
    return found


def _holds_a_size(value: Any) -> bool:
    """A number below 1 switches something off."""
    if isinstance(value, Mapping):
        return any(map(_holds_a_size, value.values()))
    if isinstance(value, list | tuple):
        return any(map(_holds_a_size, value))
    return type(value) is int and value > 0


def _misaligned(part: Mapping[str, Any]) -> str:
    """The usual rule needs no price."""
    multiple = vector_length(USUAL_TYPE)
    found = [
        f"{shorten(str(key))} = {size:,}"
        for key, size in part.items()
        if _WIDTH.fullmatch(str(key)) and type(size) is int and size > multiple and size % multiple
    ]
    if not found:
        return ""
    verb = "are" if found[1:] else "is"
    return f"There, {listing(found)} {verb} misaligned: fast kernels need a multiple of {multiple}."
