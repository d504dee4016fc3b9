"""Advice for a model itself, and `pad`."""

import copy
import json

import pytest
from samples import shared

import analysis_utils as au
from analysis_utils.gemm.sizing.configs import from_config
from analysis_utils.gemm.sizing.families import FAMILIES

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


def mlp(*middle, first=256, last=256):
    return nn.Sequential(nn.Linear(first, 1001), *middle, nn.Linear(1001, last))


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
    (text,) = (finding for finding in advice.findings if finding.startswith("Pad 9,907"))
    assert "to 9,920 in model.layers.*.mlp (gate_proj, up_proj, down_proj)" in text
    assert "intermediate_size" in text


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
    assert "ran on the real ones" in " ".join(advice.findings)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(state, torch.get_rng_state()) and not hasattr(model[0], "last")
    assert model[0].weight.grad is None and not model.training
    with pytest.raises(au.InputError, match=r"failed in 0 .*real weights"):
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
    assert "size of the input" in advice.findings[0] and not advice.summary["sizes"][0]["exact"]


def test_float32_is_named_unless_autocast_is_on():
    def findings():
        return au.advise(model=model, inputs=(torch.zeros(8192, 4096),), gpu="h100").findings

    model = nn.Linear(4096, 4096, device="meta")
    assert findings()[0].startswith("The model runs in float32")
    with torch.autocast("cpu", torch.bfloat16):
        assert findings()[0].startswith("Keep")


def test_checkpointing_counts_the_second_forward_pass():
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return torch.utils.checkpoint.checkpoint(super().forward, x, use_reentrant=False)

    model, x = Checkpointed(nn.Linear(8, 16), nn.Tanh()), torch.zeros(4, 8)
    gemms = au.advise(model=model, inputs=(x,), gpu="h100", training=True).summary["gemms"]
    assert {gemm["op"]: gemm["calls"] for gemm in gemms} == {"0": 2, "0, backward": 1}


# pad


def losses(model, step, count=3):
    optimizer, found = torch.optim.AdamW(model.parameters(), 1e-3), []
    for _ in range(count):
        optimizer.zero_grad()
        found.append(step(model))
        found[-1].backward()
        optimizer.step()
    return torch.stack(found)  # whose graphs stay alive, as a user's last loss does


@pytest.mark.parametrize("activation", [nn.GELU(), nn.Sigmoid(), nn.Softplus()], ids=str)
def test_training_gives_the_same_losses_and_undo_keeps_what_was_learnt(activation):
    model, x = mlp(activation).double(), torch.randn(4096, 256).double()
    plain, padding = copy.deepcopy(model), au.pad(model, inputs=(x,), gpu="h100")
    assert padding.changes.to_numpy().tolist() == [["0", 1001, 1024], ["2", 1001, 1024]]

    def step(which):
        return which(x[:64]).square().mean()

    torch.testing.assert_close(kept := losses(model, step), losses(plain, step))
    padding.undo()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    assert model[0].out_features == 1001 and losses(model, step, 1) != kept[0]


@pytest.mark.parametrize(
    "content", [LLAMA | {"tie_word_embeddings": True}, LLAMA | {"model_type": "gpt2"}]
)
def test_a_language_model_keeps_its_logits_and_its_loss(content):
    model, ids = built(content).eval(), torch.randint(1001, (16, 256))
    expected, shapes = model(ids, labels=ids), {n: w.shape for n, w in model.state_dict().items()}
    padding = au.pad(model, inputs={"input_ids": ids, "labels": ids}, gpu="h100")
    assert model.lm_head.weight is model.get_input_embeddings().weight
    assert model.lm_head.weight.shape == (1024, 256)
    found = model(ids, labels=ids)
    torch.testing.assert_close((found.logits, found.loss), (expected.logits, expected.loss))
    padding.undo()
    assert shapes == {name: weight.shape for name, weight in model.state_dict().items()}


def test_a_first_layers_inputs_and_a_low_rank():
    model = nn.Sequential(nn.Linear(1001, 4096), nn.Linear(4096, 125, False), nn.Linear(125, 4096))
    expected = model(x := torch.randn(2048, 1001))
    changes = au.pad(model, inputs=(x,), gpu="h100").changes
    assert sorted(zip(changes.module, changes.instead, strict=True)) == [
        ("0", 1024),
        ("1", 128),
        ("2", 128),
    ]
    torch.testing.assert_close(model(x), expected)


@pytest.mark.parametrize(
    "mixer",
    [nn.LayerNorm(1001), nn.Softmax(-1), nn.RMSNorm(1001, elementwise_affine=False)],
    ids=str,
)
def test_a_size_that_is_mixed_is_left_with_the_reason(mixer):
    model, x = mlp(mixer), torch.randn(4096, 256)
    padding = au.pad(model, inputs=(x,), gpu="h100")
    assert padding.changes.empty and model[0].weight.shape == (1001, 256)
    assert "in 1 works across it" in padding.left.reason[0] and not sizes(model, x)[0]["exact"]


def test_the_check_on_real_outputs_catches_what_the_flow_cannot():
    class Scaled(nn.Module):
        def forward(self, x):
            return x / x.shape[-1]

    model = mlp(Scaled())
    padding = au.pad(model, inputs=(100 * torch.randn(4096, 256),), gpu="h100")
    assert "changes an output" in padding.left.reason[0] and model[2].in_features == 1001


def test_a_copy_that_costs_more_than_it_gains_is_not_made():
    padding = au.pad(nn.Linear(8, 1001), inputs=(torch.randn(8, 8),), gpu="h100")
    assert padding.changes.empty


def test_after_an_error_the_model_is_unchanged():
    class Interrupted(nn.Module):
        def forward(self, x):
            if x.shape[-1] != 1001:
                raise KeyboardInterrupt
            return x

    model = mlp(Interrupted())
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(KeyboardInterrupt):
        au.pad(model, inputs=(torch.randn(4096, 256),), gpu="h100")
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_models_that_cannot_be_checked_are_refused():
    quantized = mlp()
    quantized[0].weight = nn.Parameter(torch.zeros(1001, 256, dtype=torch.int8), False)
    for model, message in [
        (mlp().to("meta"), "no weights"),
        (quantized, "0 is quantized"),
        (3, "Module"),
    ]:
        with pytest.raises(au.InputError, match=message):
            au.pad(model, inputs=(torch.randn(8, 256),), gpu="h100")
