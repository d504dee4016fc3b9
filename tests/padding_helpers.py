"""Small models, which only gain from padding if its copies are taken to be free."""

from unittest.mock import patch

import torch
import transformers

import analysis_utils as au
from analysis_utils.gemm import settings

SIZES = {"hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": 2, "vocab_size": 1001}
FAMILIES = {
    "llama": {"intermediate_size": 683, "tie_word_embeddings": True},
    "gpt2": {"n_inner": 683, "bos_token_id": 1, "eos_token_id": 1},
}
MANY_IDS = torch.zeros(256, 512, dtype=torch.long)


def language_model(family="llama"):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family])
    return transformers.AutoModelForCausalLM.from_config(config)


def pad(model, inputs=(MANY_IDS,)):
    with patch.multiple(settings, COPY_PASSES=1e-6, COPY_LAUNCH=1e-12):
        padding = au.pad(model, inputs, gpu="h100", training=True)
    assert len(padding.changes), padding
    return padding


def misaligned_matmuls(step):
    """The sizes that are no multiples of 8, in the matmuls that the profiler sees."""
    with torch.profiler.profile(record_shapes=True) as profiler:
        step()
    products = [event for event in profiler.events() if event.name in ("aten::mm", "aten::addmm")]
    assert products
    return {size for e in products for shape in e.input_shapes for size in shape if size % 8}
