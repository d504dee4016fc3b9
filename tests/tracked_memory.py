"""Small models, and the peak that PyTorch's own MemTracker finds as they train on the CPU.

None has dropout, with which a CPU keeps more than a GPU.
"""

import warnings
from functools import partial

import torch
import transformers
from torch import nn
from torch.distributed._tools.mem_tracker import MemTracker

SIZES = {"hidden_size": 128, "num_hidden_layers": 4, "num_attention_heads": 4}
SIZES |= {"intermediate_size": 384, "vocab_size": 2000}
_DROPOUT = "dropout", "pdrop", "drop_path", "layerdrop"


def built(kind, maker, inputs, **sizes):
    config = transformers.AutoConfig.for_model(kind, **sizes)
    for key, value in config.to_dict().items():
        if isinstance(value, float) and any(word in key for word in _DROPOUT):
            setattr(config, key, 0.0)
    return getattr(transformers, f"AutoModelFor{maker}").from_config(config).train(), inputs


def text(kind, maker="CausalLM", batch=4, **sizes):
    ids = torch.arange(batch * 128).reshape(batch, 128) % 1000
    inputs = {"input_ids": ids, "labels": ids}
    inputs |= {"use_cache": False} if maker == "CausalLM" else {}
    return built(kind, maker, inputs, **SIZES | sizes)


def images(kind, **sizes):
    inputs = {"pixel_values": torch.ones(8, 3, 64, 64), "labels": torch.arange(8)}
    return built(kind, "ImageClassification", inputs, num_labels=10, **sizes)


llama = partial(text, "llama", num_key_value_heads=2)


def checkpointed(use_reentrant=False):
    model, inputs = llama()
    with warnings.catch_warnings(action="ignore"):  # newer versions have another name for it
        model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    return model, inputs


def lora():
    import peft

    model, inputs = llama()
    return peft.get_peft_model(model, peft.LoraConfig(r=8)), inputs


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(128, 4, 512, dropout=0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 3)

    def forward(self, tokens):
        return {"loss": self.encoder(tokens).square().mean()}


ARCHITECTURES = {
    "GPT-2": partial(text, "gpt2"),
    "Llama": llama,
    "Gemma 2": partial(text, "gemma2", head_dim=32, num_key_value_heads=2, sliding_window=32),
    "Mixtral": partial(text, "mixtral", num_key_value_heads=2, num_local_experts=4),
    "BERT": partial(text, "bert", "MaskedLM"),
    "T5": partial(text, "t5", "Seq2SeqLM", d_ff=384, d_kv=32, decoder_start_token_id=0),
    "ViT": partial(images, "vit", image_size=64, patch_size=8, **SIZES),
    "ResNet": partial(images, "resnet", hidden_sizes=[32, 64, 128, 256], depths=[2] * 4),
    "ConvNeXt": partial(images, "convnext", hidden_sizes=[16, 32, 64, 128], depths=[2] * 4),
    "nn.TransformerEncoder": lambda: (Encoder(), {"tokens": torch.ones(4, 128, 128)}),
}
VARIANTS = {
    "Llama, checkpointed": checkpointed,
    "Llama, checkpointed and reentrant": partial(checkpointed, use_reentrant=True),
    "Llama with LoRA": lora,
    "Llama, tied, mostly weights": partial(
        llama, batch=1, hidden_size=512, tie_word_embeddings=True
    ),
    "Llama, eager attention": partial(llama, attn_implementation="eager"),
}


def tracked_peak(model, inputs, autocast=False):
    """Of the second step, when AdamW has its state."""
    optimizer = torch.optim.AdamW([w for w in model.parameters() if w.requires_grad], fused=True)

    def step():
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = model(**inputs)["loss"]
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    tracker = MemTracker()
    # Its hooks on a module's weights need each of them to be trained.
    tracker.track_external(optimizer, *model.parameters(), *model.buffers())
    tracker.track_external(*(value for value in inputs.values() if torch.is_tensor(value)))
    tracker._track_module_params_and_buffers = lambda *_, **__: (0, 0)
    with tracker, warnings.catch_warnings(action="ignore"):
        step()
    return tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"]
