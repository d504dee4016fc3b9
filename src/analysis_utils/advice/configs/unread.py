"""The parts of a config that the advice does not price: nested models, and sizes that it ignores.

A whole number in a config, or a ratio above 1, counts as a size, unless it is read or is known to
change no matmul.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from analysis_utils.advice.configs.read import KEYS, PICKS_KEYS, Config
from analysis_utils.all_clear import Unjudged
from analysis_utils.gemm.model.profiles import USUAL_TYPE
from analysis_utils.gemm.shapes import element_bytes, vector_length
from analysis_utils.wording import listing, sentences, shorten

_HARMLESS = {
    "read elsewhere": r"_?sliding_window(_pattern|_size)?|max_window_layers|attention_chunk_size"
    r"|local_attention|global_attn_every_n_layers|mlp_only_layers|moe_layers|moe_layer_end_index"
    r"|intermediate_size_mlp",
    "tokens": r".*(_ids?|_token_index|_tokens|_tokens_per_image|ignore_index)|"
    r"id2label|label2id|_?num_labels"
    r"|(task_)?type_vocab_size|(unpadded|original|org)_vocab_size",
    "positions": r".*(rope|rotary|alibi|position|_ctx|context_len|seq_len|sequence_len).*",
    "factors": r".*(scal(e|ar|ing)|softcap|multiplier|limit|clip|clamp|drop|_eps|epsilon|_coef"
    r"|initializer|alpha|temperature|penalty).*|dim_model_base|.*multiple_of|.*divisible_by",
    "generation": r"(model_)?(max|min)_length|top_[kp]|typical_p|num_beam.*|num_return_sequences"
    r"|.*ngram_size|num_logits_to_keep|task_specific_params|generation_config",
    "storage": r".*(quant|compress|version|seed|_plan).*|auto_map|transformers\.js_config"
    r"|pretraining_tp|[etp]p_size|model_parallel_size",
    "the choice among experts": r"n_group|topk_group",
    # Only speculative decoding runs them, and they have the sizes of the other layers.
    "layers that predict further tokens": r"num_nextn_predict_layers|mtp_num_hidden_layers",
}
_IS_HARMLESS = re.compile("|".join(_HARMLESS.values()))
_SWITCHES_A_PART_ON = re.compile(r".*(tower|output_gate).*")
_WIDTH = re.compile(r".*((hidden|intermediate|mlp|ffn)_sizes?|_dims?|width|d_model|d_ff)")
_HEADS = re.compile(r"(num_|n_|encoder_)?(attention_)?heads")
_SIZES_THE_MLP = re.compile(r".*(mlp|ffn|expansion|intermediate).*(size|dim|ratio|factor|mult.*)")
_MOST_RATIO = 64
_ROUNDED_TO = 256
_OF_AN_INDEXER = re.compile("index(er)?_.*")
_OF_THE_TEXT_MODEL = re.compile(r".*(attn|attention|ffn|block|llm|layer|mamba|ssm).*")
_QUANTIZES = ("quantization_config", "compression_config", "quantization")
_FLOAT8 = re.compile("fp8|float8")
_PLAIN_FLOATS = ("fp8", "mxfp4")
_REMEDY = "Give au.advise the PyTorch model, with inputs that reach every part, or profile a step."


def as_it_is_run(content: dict[str, Any], dtype: str | None) -> dict[str, Any]:
    """People also unpack FP8 and MXFP4 weights. Whoever asks for 16 bits says that they do."""
    if _method(content) in _PLAIN_FLOATS and dtype and element_bytes(dtype) == 2:
        return {key: value for key, value in content.items() if key not in _QUANTIZES}
    return content


def _method(content: Mapping[str, Any]) -> str | None:
    """How the weights are quantized: None if they are not, and empty if that is not stated."""
    if not (part := next(filter(None, map(content.get, _QUANTIZES)), None)):
        return None
    return str(part.get("quant_method") or "") if isinstance(part, Mapping) else ""


def quantized(content: Mapping[str, Any], dtype: str) -> list[Unjudged]:
    """Quantized weights run kernels of their own, unless those are the kernels of `dtype`."""
    method = _method(content)
    if method is None or (_FLOAT8.search(method) and _FLOAT8.match(dtype)):
        return []
    what = f"the kernels for the config's {shorten(method) or 'quantized'} weights"
    why = (
        f"The times and sizes are for weights in {dtype or 'the measured type'}. Others may be "
        "faster or slower, and may need other sizes."
    )
    is_in_blocks = "weight_block_size" in str([content.get(key) for key in _QUANTIZES])
    remedy = (
        f"Add --dtype fp8{'_block' * is_in_blocks}."
        if _FLOAT8.search(method)
        else "Profile a step with those weights."
    )
    if method in _PLAIN_FLOATS:
        remedy += " If you unpack the weights, add --dtype bfloat16."
    return [Unjudged(what, why, remedy)]


def parts(content: Mapping[str, Any], config: Config) -> list[Unjudged]:
    """For a config that the table of families describes."""
    found = [_nested(key, part) for key, part in _nested_configs(content)]
    keys = _unread_keys(content, config)
    if sparse := config.model.sparse:
        why = "Attention is left out of the times."
        if sparse.keys:
            why = (
                f"Fused attention is priced for the {sparse.keys:,} keys that a query sees, which "
                "is the least that it can cost. Scoring every key, and gathering the best, is not."
            )
        found += _sparse_attention(content, why)
        keys = [key for key in keys if not _is_about_picking(key)]
    if not keys:
        return found
    why = sentences(
        f"The times are those of a transformer without {'them' if keys[1:] else 'it'}, so they may "
        "be far off.",
        _misaligned({key: content[key] for key in keys}),
    )
    what = f"the config's {listing(map(shorten, keys), limit=5)}"
    return [*found, Unjudged(what, why, _REMEDY)]


def beside_the_text_model(content: Mapping[str, Any], built: Collection[int]) -> list[Unjudged]:
    """For a config of which transformers built the text model, with weights of the `built` sizes.

    It ignores the keys that only a repository's own code reads, so the MLP's must show in those.
    """
    hidden = next((content[key] for key in KEYS["hidden"] if type(content.get(key)) is int), 0)
    ratios = {key: n for key, n in _mlp_numbers(content).items() if n < _MOST_RATIO and hidden}
    found, ignored = [], {}
    for key, ratio in ratios.items():
        if all(abs(size - ratio * hidden) >= _ROUNDED_TO for size in built):
            ignored[key] = ratio
    for key, part in _nested_configs(content):
        if not _OF_THE_TEXT_MODEL.fullmatch(key):
            found.append(_nested(key, part))
            continue
        sizes = _mlp_numbers(part).items()
        ignored |= {key: n for key, n in sizes if all(size % n for size in built)}
    if ignored:
        why = sentences("The model that transformers built has no such size.", _misaligned(ignored))
        found.append(Unjudged(f"the config's {listing(map(shorten, ignored))}", why, _REMEDY))
    why = "transformers may compute every score and mask most, where a sparse kernel does less."
    return found + _sparse_attention(content, why)


def _is_about_picking(key: str) -> bool:
    return bool(PICKS_KEYS.fullmatch(key) or _OF_AN_INDEXER.fullmatch(key))


def _sparse_attention(content: Mapping[str, Any], why: str) -> list[Unjudged]:
    signs = [str(key) for key, value in content.items() if value and PICKS_KEYS.fullmatch(str(key))]
    if not signs:
        return []
    sizes = {key: value for key, value in content.items() if _is_about_picking(str(key))}
    what = f"how sparse attention picks its keys (the config's {shorten(signs[0])})"
    return [Unjudged(what, sentences(why, _misaligned(sizes)), "Profile a step.")]


def _mlp_numbers(part: Mapping[str, Any]) -> dict[str, float]:
    return {
        str(key): value
        for key, value in part.items()
        if _SIZES_THE_MLP.fullmatch(str(key)) and type(value) in (int, float) and value > 1
    }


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
    ratios = {key for key, n in _mlp_numbers(content).items() if n < _MOST_RATIO}
    # Without a size for the MLP, any number about it may be what sets that.
    found = [] if content.get(config.names["mlp"]) else list(_mlp_numbers(content))
    found = [key for key in found if key not in read and content[key] * model.hidden != model.mlp]
    for key, value in ((str(key), value) for key, value in content.items()):
        if key in read or isinstance(value, Mapping) or _IS_HARMLESS.fullmatch(key):
            continue
        is_said_again = bool(_WIDTH.fullmatch(key)) and value in widths
        if key in ratios:
            is_said_again = any(abs(value * model.hidden - n) < 1 for n in model.mlp_sizes)
        is_switched_on = bool(value and _SWITCHES_A_PART_ON.fullmatch(key))
        if is_switched_on or (_holds_a_size(value) and not is_said_again):
            found.append(key)
    return list(dict.fromkeys(found))


def _holds_a_size(value: Any) -> bool:
    """A number below 1 switches something off."""
    if isinstance(value, Mapping):
        return any(map(_holds_a_size, value.values()))
    if isinstance(value, list | tuple):
        return any(map(_holds_a_size, value))
    return (type(value) is int and value > 0) or (type(value) is float and value > 1)


def _misaligned(part: Mapping[str, Any]) -> str:
    """The usual rule needs no price."""
    multiple = vector_length(USUAL_TYPE)
    found = [
        f"{shorten(name, 60)} = {size:,}"
        for name, size in dict.fromkeys(_widths(part))
        if size > multiple and size % multiple
    ]
    if not found:
        return ""
    verb = "are" if found[1:] else "is"
    named = listing(found, limit=6)
    return f"There, {named} {verb} misaligned: fast kernels need a multiple of {multiple}."


def _widths(part: Mapping[str, Any]) -> Iterator[tuple[str, int]]:
    """By name: those that are stated, at any depth, and those that follow from the width."""
    for key, value in part.items():
        if isinstance(value, Mapping):
            yield from ((f"{key}.{name}", size) for name, size in _widths(value))
        elif _WIDTH.fullmatch(str(key)) and "image" not in str(key):
            sizes = value if isinstance(value, list) else [value]
            yield from ((str(key), size) for size in sizes if type(size) is int)
    names = ["embed_dim", "width", *KEYS["hidden"]]
    if not (width := next((part[key] for key in names if type(part.get(key)) is int), 0)):
        return
    numbers = _mlp_numbers(part)
    if all(n < _MOST_RATIO for n in numbers.values()):  # no size of the MLP is stated
        yield from ((f"{width:,} × {key}", int(width * ratio)) for key, ratio in numbers.items())
    for key, heads in part.items():
        is_a_count = _HEADS.fullmatch(str(key)) and type(heads) is int and heads > 0
        if is_a_count and width % heads == 0 and not part.get("head_dim"):
            yield "the head size", width // heads
