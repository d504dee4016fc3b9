"""Advice for a model itself."""

import copy
import json
import random
import re
import threading
import warnings

import numpy as np
import pytest
from samples import assert_finding, keys, shared

import analysis_utils as au
from analysis_utils.advice.configs.families import FAMILIES
from analysis_utils.advice.configs.read import from_config
from analysis_utils.gemm import settings

pytestmark = pytest.mark.slow

torch = pytest.importorskip("torch", reason="PyTorch is optional: pip install torch")
transformers = pytest.importorskip("transformers")
nn = torch.nn

SMALL = {"hidden_size": 256, "num_attention_heads": 4, "num_hidden_layers": 2}
LLAMA = SMALL | {"model_type": "llama", "intermediate_size": 683, "vocab_size": 1001}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def built(content, device="cpu"):
    config = transformers.AutoConfig.for_model(**content)
    maker = "AutoModelForMaskedLM" if "bert" in config.model_type else "AutoModelForCausalLM"
    with torch.device(device):
        return getattr(transformers, maker).from_config(config)


def sizes(model, *inputs, **options):
    return au.advise(model=model, inputs=inputs, gpu="h100", **options).summary["sizes"]


def test_an_object_a_config_and_a_trace_get_the_same_sizes(tmp_path):
    content = LLAMA | {"hidden_size": 4096, "intermediate_size": 9907, "vocab_size": 50257}
    content["num_attention_heads"] = 32
    model, ids = built(content, "meta").bfloat16(), torch.zeros(4, 2048, dtype=torch.long)
    advice = au.advise(model=model, inputs=(ids,), gpu="h100", training=True)
    config = au.advise(config=content, gpu="h100", training=True).summary
    with torch.profiler.profile(record_shapes=True) as profiler:
        model(ids.to("meta")).logits.sum().backward()
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    trace = au.analyse(au.load(tmp_path / "trace.json"), gpu="h100").summary["job"]
    for summary in (advice.summary, config, trace):
        assert {s["size"]: s["instead"] for s in summary["sizes"]} == {9907: 9920, 50257: 50304}
    assert advice.summary["step"] == pytest.approx(config["step"], rel=0.1)
    assert all(size["exact"] for size in advice.summary["sizes"])
    (mlp,) = (found for found in advice.conclusions if found.numbers.get("size") == 9907)
    assert (mlp.key, mlp.numbers["instead"]) == ("change_size", 9920)
    assert mlp.numbers["modules"] == [
        f"model.layers.*.mlp.{name}_proj" for name in ("gate", "up", "down")
    ]
    assert mlp.numbers["name"] == "intermediate_size"


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"llama4", "gemma3"} | {"gemma3_text"}))
def test_the_families_agree_with_transformers(family):
    """Their defaults, and with four layers their parameters."""
    ours = from_config({"model_type": family}).model
    config = transformers.AutoConfig.for_model(family)
    assert (ours.hidden, ours.layers) == (config.hidden_size, config.num_hidden_layers)
    layers = "n_layer" if "n_layer" in config.to_dict() else "num_hidden_layers"
    content = {"model_type": family, layers: 4}
    theirs = sum(weight.numel() for weight in built(content, "meta").parameters())
    assert from_config(content).model.parameters == pytest.approx(theirs, rel=0.015)


def test_configs_that_no_family_describes_are_built_without_their_code(tmp_path):
    content = json.loads(shared("corpus/configs/google--flan-t5-base.json").read_text())
    content |= {"auto_map": {"AutoConfig": "evil.Config"}, "_attn_implementation": "evil/kernel"}
    advice = au.advise(config=content | {"num_layers": 2, "num_decoder_layers": 2}, gpu="h100")
    assert advice.summary["coverage"] == 1 and advice.summary["step"]["seconds"] > 0


def test_the_model_and_the_random_state_are_left_as_they_were():
    class Caching(nn.Linear):
        def forward(self, x):
            self.last = x
            return super().forward(x[x.sum(1) > -1e9])  # which reads the values

    model = nn.Sequential(Caching(8, 8), nn.BatchNorm1d(8), nn.Dropout()).eval()
    x, before = torch.randn(4, 8), copy.deepcopy(model.state_dict())
    state = torch.get_rng_state()
    advice = au.advise(model=model, inputs=(x,), gpu="h100", training=True)
    (note,) = advice.summary["notes"]
    assert "ran on its real tensors" in note and note in assert_finding(advice, "workload").detail
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(state, torch.get_rng_state()) and not hasattr(model[0], "last")
    assert model[0].weight.grad is None and not model.training
    with pytest.raises(au.InputError, match=r"failed in model\[0\] .*real weights"):
        au.advise(model=model.to("meta"), inputs=(x,), gpu="h100")


def test_attention_is_fused_and_convolutions_are_counted():
    layer = nn.TransformerEncoderLayer(256, 4, batch_first=True)
    found = au.advise(
        model=layer, inputs={"src": torch.zeros(64, 197, 256)}, gpu="h100", training=True
    )
    assert [call["backward"] for call in found.summary["attention"]] == [False, True]
    assert found.summary["sizes"] == []
    model = nn.Sequential(nn.Conv1d(64, 64, 1), nn.Linear(64, 64))
    found = au.advise(model=model, inputs=(torch.zeros(8, 64, 64),), gpu="h100")
    assert found.summary["coverage"] == pytest.approx(0.5) and found.summary["step"] is None


def test_causal_attention_fills_no_mask_in_memory():
    class Causal(nn.Linear):
        def forward(self, x):
            x = super().forward(x)
            return nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)

    model, x = Causal(64, 64), torch.empty(1, 4, 2048, 64, device="meta")
    with torch.profiler.profile(profile_memory=True) as profiler:
        advice = au.advise(model=model, inputs=(x,), gpu="h100")
    assert [call["causal"] for call in advice.summary["attention"]] == [True]
    assert max(event.cpu_memory_usage for event in profiler.events()) < 2048 * 2048


def test_a_size_of_the_input_is_told_from_one_of_the_weights():
    class Scores(nn.Module):
        def forward(self, x):
            return x @ x.mT

    advice = au.advise(model=Scores(), inputs=(torch.zeros(64, 2047, 128).bfloat16(),), gpu="h100")
    size = assert_finding(advice, "change_size", at=0, size=2047)
    assert "It is a size of the input" in size.detail and not advice.summary["sizes"][0]["exact"]


def test_float32_is_named_unless_autocast_is_on():
    def first_key():
        return keys(au.advise(model=model, inputs=(torch.zeros(8192, 4096),), gpu="h100"))[0]

    model = nn.Linear(4096, 4096, device="meta")
    assert first_key() == "float32"
    with torch.autocast("cpu", torch.bfloat16):
        assert first_key() == "keep"


def test_checkpointing_counts_the_second_forward_pass():
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return torch.utils.checkpoint.checkpoint(super().forward, x, use_reentrant=False)

    model, x = Checkpointed(nn.Linear(8, 16), nn.Tanh()), torch.zeros(4, 8)
    gemms = au.advise(model=model, inputs=(x,), gpu="h100", training=True).summary["gemms"]
    assert {gemm["op"]: gemm["calls"] for gemm in gemms} == {"0": 2, "0, backward": 1}


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_model_with_transformers_checkpointing_is_followed(is_reentrant):
    def matmuls():
        advice = au.advise(model=model, inputs=(ids,), gpu="h100", training=True)
        return {gemm["op"]: gemm["calls"] for gemm in advice.summary["gemms"] if gemm["k"] == 256}

    model, ids = built(LLAMA), torch.zeros(2, 16, dtype=torch.long)
    assert matmuls()["model.layers.*.mlp.up_proj"] == 2
    with warnings.catch_warnings(action="ignore"):
        model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    assert matmuls()["model.layers.*.mlp.up_proj"] == 4


def test_following_a_model_never_calls_its_train_method():
    class Fetching(nn.Linear):
        def train(self, mode=True):
            raise AssertionError("transformers fetches kernels here")

    advice = au.advise(model=Fetching(8, 8), inputs=(torch.zeros(4, 8),), gpu="h100")
    assert advice.summary["notes"] == []


def test_a_long_real_run_must_be_asked_for_and_the_true_error_is_shown(monkeypatch):
    class Picky(nn.Linear):
        def forward(self, x):
            if self.weight.is_meta:
                raise ValueError("no kernel for this device")
            computed.append(super().forward(x))
            return computed[-1]

    computed, question = (
        [],
        {"model": Picky(64, 64), "inputs": (torch.zeros(64, 64),), "gpu": "h100"},
    )
    monkeypatch.setattr(settings, "MOST_UNASKED", 64**3)
    with pytest.raises(au.InputError, match=r"no kernel for this device.*run_for_real=True"):
        au.advise(**question)
    assert not computed
    (note,) = au.advise(**question, run_for_real=True).summary["notes"]
    assert "no kernel for this device" in note
    assert len(computed) == 2  # one pass for the calls, and one for the memory


@pytest.mark.parametrize("way_in", ["config", "model"])
def test_following_the_recipes_keeps_the_loss_of_a_model_with_very_negative_logits(way_in):
    def loss(logits):
        return nn.functional.cross_entropy(logits.flatten(0, 1), ids.flatten())

    content = LLAMA | {"model_type": "phi"}  # whose head has a bias
    model, ids = built(content).eval(), torch.randint(1001, (2, 16))
    model.lm_head.bias.data -= 100
    question = {"model": model, "inputs": (torch.zeros(64, 512, dtype=torch.long),)}
    advice = au.advise(gpu="h100", **{"config": content} if way_in == "config" else question)
    text, sizes = " ".join(advice.findings), advice.summary["sizes"]
    new = {size["size"]: size["instead"] for size in sizes if size["exact"]}
    assert new.keys() == {683, 1001} and f"F.pad(weight, (0, {new[683] - 683}))" in text

    grown = built(content | {size["name"]: size["instead"] for size in sizes}).eval()
    for name, weight in model.state_dict().items():
        extra = [end for size in weight.shape[::-1] for end in (0, new.get(size, size) - size)]
        grown.state_dict()[name].copy_(nn.functional.pad(weight, extra))
    names = {"logits": grown(ids).logits}
    assert loss(names["logits"]) > 50
    exec(re.search(r"logits = \S+ \S+\]", text)[0], names)
    torch.testing.assert_close(loss(names["logits"]), loss(model(ids).logits))


def test_an_mlp_with_a_norm_across_it_is_not_said_to_keep_its_outputs():
    model = built(
        LLAMA
        | {"model_type": "bitnet", "num_key_value_heads": 4, "bos_token_id": 1, "eos_token_id": 2},
        "meta",
    )
    found = sizes(model, torch.zeros(64, 512, dtype=torch.long))
    by_config = au.advise(config=model.config.to_dict(), gpu="h100").summary["sizes"]
    for each in (found, by_config):
        assert {size["size"]: size["exact"] for size in each} == {683: False, 1001: True}


def test_helper_objects_and_a_cache_among_the_inputs_are_left_as_they_were():
    class Helper:
        def __init__(self):
            self.seen, self.lock = {"inputs": []}, threading.Lock()

    class Helped(nn.Linear):
        def forward(self, x):
            self.helper.seen["inputs"].append(x)
            self.noise.random(), self.counts.fill(1)
            return super().forward(x)

    model = Helped(8, 8)
    model.helper, model.noise, model.counts = Helper(), random.Random(0), np.zeros(2)
    sizes(model, torch.zeros(4, 8))
    assert model.helper.seen == {"inputs": []} and not model.counts.any()
    assert model.noise.random() == random.Random(0).random()

    model, ids = built(LLAMA).eval(), torch.zeros(1, 4, dtype=torch.long)
    cache = model(ids).past_key_values
    au.advise(model=model, inputs={"input_ids": ids[:, :1], "past_key_values": cache}, gpu="h100")
    assert cache.get_seq_length() == 4 and not cache.layers[0].keys.is_meta


def test_a_fused_gate_follows_its_mlp_and_a_head_size_is_no_size_of_the_input():
    content = {"model_type": "phi3", "hidden_size": 3200, "intermediate_size": 4099}
    model = built(content | {"num_hidden_layers": 1}, "meta").bfloat16()
    inputs = (torch.zeros(32, 512, dtype=torch.long),)
    advice = au.advise(model=model, inputs=inputs, gpu="h100")
    by_size = {f.numbers["size"]: f for f in advice.conclusions if "instead" in f.numbers}
    assert by_size.keys() == {4099}
    assert "pad each half" in by_size[4099].detail
    assert_finding(advice, "misaligned", size=100, name="The head size")
    changes = au.pad(model, inputs, gpu="h100").changes.set_index("size").instead
    assert changes[8198] == 2 * changes[4099] == 2 * by_size[4099].numbers["instead"]


def test_a_fused_gate_is_known_without_a_config():
    class Gated(nn.Sequential):
        def forward(self, x):
            gate, up = self[0](x).chunk(2, -1)
            return self[1](gate * up)

    with torch.device("meta"):
        model, x = Gated(nn.Linear(1024, 2 * 3413), nn.Linear(3413, 1024)), torch.zeros(8192, 1024)
    advice = au.advise(model=model, inputs=(x,), gpu="h100")
    assert [(size["size"], size["instead"]) for size in advice.summary["sizes"]] == [(3413, 3456)]
    assert "6,826 to 6,912" in assert_finding(advice, "change_size", at=0, size=3413).detail
