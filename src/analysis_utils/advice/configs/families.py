"""What a model family's config leaves unsaid, as the transformers library has it."""

from dataclasses import dataclass, field, replace
from typing import Any

Modules = dict[str, tuple[str, ...]]


def _modules(mlp: str, layers: str, vocabulary: str) -> Modules:
    """From the path of the MLP, the names of its layers, and the paths that hold the vocabulary."""
    paths = tuple(f"{mlp}.{name}" for name in layers.split())
    return {
        "mlp": paths,
        "vocabulary": tuple(vocabulary.split()),
        "expert_mlp": (f"{mlp}.experts",),
    }


_LLAMA = _modules("model.layers.*.mlp", "gate_proj up_proj down_proj", "model.embed_tokens lm_head")
_GPT = _modules("transformer.h.*.mlp", "c_fc c_proj", "transformer.wte lm_head")
_BERT = _modules(
    "bert.encoder.layer.*",
    "intermediate.dense output.dense",
    "bert.embeddings.word_embeddings cls.predictions.decoder",
)


@dataclass(frozen=True)
class Family:
    sizes: tuple[int, int, int | None, int, int]
    """The default hidden size, heads, MLP size, vocabulary and layers. None is 4 × hidden."""
    others: dict[str, Any] = field(default_factory=dict)
    """Further defaults, under the fields' names in `configs.KEYS`."""
    gated: bool = True
    tied: bool = False
    positions: int = 0
    """The default length of a learned table of positions, if the family has one."""
    modules: Modules = field(default_factory=dict)
    has_plain_mlp: bool = True
    """False if a norm works across the MLP, and so would see added zeros."""


def _experts(experts: int, active: int, **others: int) -> dict[str, int]:
    return {"experts": experts, "active_experts": active} | others


_LATENT = {"q_rank": 1536, "kv_rank": 512, "plain_size": 128, "rope_size": 64, "value_size": 128}
_GEMMA = {"kv_heads": 4, "head_size": 256}
_GPT2 = (768, 12, None, 50257, 12)

FAMILIES = {
    "bert": Family((768, 12, 3072, 30522, 12), gated=False, tied=True, positions=512),
    "bitnet": Family((2560, 20, 6912, 128256, 30), {"kv_heads": 5}, has_plain_mlp=False),
    "deepseek_v3": Family(
        (7168, 128, 18432, 129280, 61),
        _LATENT | _experts(256, 8, expert_mlp=2048, shared_experts=1, dense_layers=3),
    ),
    "ernie4_5_moe": Family(
        (2560, 20, 12288, 103424, 28),
        _experts(64, 6, expert_mlp=1536, shared_experts=2, dense_layers=1, kv_heads=4),
        tied=True,
    ),
    "falcon": Family((4544, 71, None, 65024, 32), {"multi_query": True}, gated=False, tied=True),
    "gemma": Family((3072, 16, 24576, 256000, 28), {"head_size": 256}, tied=True),
    "gemma2": Family((2304, 8, 9216, 256000, 26), _GEMMA, tied=True),
    "gemma3": Family((2304, 8, 9216, 262208, 26), _GEMMA, tied=True),
    "gpt2": Family(_GPT2, gated=False, tied=True, positions=1024),
    "gpt_bigcode": Family(_GPT2, {"multi_query": True}, gated=False, tied=True, positions=1024),
    "gpt_neox": Family((6144, 64, 24576, 50432, 44), gated=False),
    "gpt_oss": Family((2880, 64, 2880, 201088, 36), _experts(128, 4, kv_heads=8, head_size=64)),
    "gptj": Family((4096, 16, None, 50400, 28), gated=False),
    "llama": Family((4096, 32, 11008, 32000, 32)),
    "llama4": Family(
        (5120, 40, 16384, 202048, 48),
        _experts(16, 1, expert_mlp=8192, shared_experts=1, kv_heads=8, head_size=128),
    ),
    "mistral": Family((4096, 32, 14336, 32000, 32), {"kv_heads": 8}),
    "mixtral": Family((4096, 32, 14336, 32000, 32), _experts(8, 2, kv_heads=8)),
    "modernbert": Family((768, 12, 1152, 50368, 22), tied=True),
    "olmo2": Family((4096, 32, 11008, 50304, 32)),
    "olmoe": Family((2048, 16, 2048, 50304, 16), _experts(64, 8)),
    "opt": Family((768, 12, 3072, 50272, 12), gated=False, tied=True, positions=2048),
    "phi": Family((2048, 32, 8192, 51200, 24), gated=False),
    "phi3": Family((3072, 32, 8192, 32064, 32)),
    "qwen2": Family((4096, 32, 22016, 151936, 32)),
    "qwen2_moe": Family(
        (2048, 16, 5632, 151936, 24), _experts(60, 4, expert_mlp=1408, shared_mlp=5632)
    ),
    "qwen3": Family((4096, 32, 22016, 151936, 32), {"head_size": 128}),
    "qwen3_moe": Family((2048, 32, 6144, 151936, 24), _experts(128, 8, expert_mlp=768, kv_heads=4)),
}
"""By `model_type`, less any `_text`."""

_LIKE_LLAMA = "bitnet deepseek_v3 gemma gemma2 gemma3 llama mistral olmo2 qwen2 qwen3 qwen3_moe"
_MODULES = dict.fromkeys(_LIKE_LLAMA.split(), _LLAMA) | {"gpt2": _GPT, "gpt_bigcode": _GPT}
FAMILIES |= {
    name: replace(FAMILIES[name], modules=paths)
    for name, paths in (_MODULES | {"bert": _BERT}).items()
}

OWN_KEYS = {
    **{name: {"mlp": "n_inner"} for name in ("gpt2", "gpt_bigcode", "gptj")},
    "falcon": {"mlp": "ffn_hidden_size", "kv_heads": "num_kv_heads"},
    "opt": {"mlp": "ffn_dim"},
}
"""The keys under which a family reads a size, where it would ignore the usual one in silence."""
