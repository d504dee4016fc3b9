"""Models of many kinds, on the meta device, each with its inputs."""

from functools import partial

import torch
import transformers
from torch import nn

IDS = {"input_ids": torch.zeros(2, 128, dtype=torch.long)}
PAIR = IDS | {"decoder_input_ids": IDS["input_ids"]}


def floats(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16, device="meta")


def built(kind, inputs, maker="AutoModel", **settings):
    config = transformers.AutoConfig.for_model(kind, **settings)
    return getattr(transformers, maker).from_config(config), inputs


def lora():
    import peft

    model, inputs = built("gpt2", IDS, "AutoModelForCausalLM")
    return peft.get_peft_model(model, peft.LoraConfig(r=6, fan_in_fan_out=True)), inputs


def diffusion(name, inputs, **settings):
    import diffusers

    return getattr(diffusers, name)(**settings), inputs


TEXT = "gpt2 llama mistral qwen2 qwen3 gemma2 gemma3_text phi phi3 falcon gpt_neox opt bloom gptj"
TEXT += " olmo2 starcoder2 cohere"
EXPERTS = "mixtral qwen3_moe olmoe deepseek_v3 gpt_oss granitemoe"
HYBRIDS = "mamba mamba2 jamba nemotron_h qwen3_next recurrent_gemma"
ENCODERS = "bert roberta modernbert deberta-v2 electra albert distilbert"
VISION = "vit swin convnext dinov2 beit resnet"
IMAGE = {"pixel_values": floats(2, 3, 224, 224)}
STEP = torch.tensor([1, 2])
MODELS = {
    **{
        kind: partial(built, kind, IDS | {"use_cache": False}, "AutoModelForCausalLM")
        for kind in f"{TEXT} {EXPERTS} {HYBRIDS}".split()
    },
    **{kind: partial(built, kind, IDS, "AutoModelForMaskedLM") for kind in ENCODERS.split()},
    **{kind: partial(built, kind, PAIR, "AutoModelForSeq2SeqLM") for kind in ("t5", "bart")},
    **{kind: partial(built, kind, IMAGE) for kind in VISION.split()},
    "clip": partial(built, "clip", IMAGE | {"input_ids": IDS["input_ids"][:, :64]}),
    "whisper": partial(
        built,
        "whisper",
        {"input_features": floats(2, 80, 3000), "decoder_input_ids": IDS["input_ids"]},
    ),
    "wav2vec2": partial(built, "wav2vec2", {"input_values": floats(2, 16000)}, mask_time_prob=0),
    "audio-spectrogram-transformer": partial(
        built, "audio-spectrogram-transformer", {"input_values": floats(2, 1024, 128)}
    ),
    "lora": lora,
    "unet": partial(
        diffusion, "UNet2DConditionModel", (floats(2, 4, 32, 32), STEP, floats(2, 77, 1280))
    ),
    "dit": partial(diffusion, "DiTTransformer2DModel", (floats(2, 4, 32, 32), STEP, STEP)),
    "nn.Transformer": lambda: (nn.Transformer(batch_first=True), (floats(2, 99, 512),) * 2),
    "nn.LSTM": lambda: (nn.LSTM(256, 650, 2), (floats(16, 4, 256),)),
}


def build(name):
    with torch.device("meta"):
        model, inputs = MODELS[name]()
    return model.bfloat16(), inputs
