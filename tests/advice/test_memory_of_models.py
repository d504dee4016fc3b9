"""What a PyTorch model holds in a step."""

import pytest
from samples import assert_finding

import analysis_utils as au

pytestmark = pytest.mark.slow

torch = pytest.importorskip("torch", reason="PyTorch is optional: pip install torch")
transformers = pytest.importorskip("transformers")
tracked = pytest.importorskip("tracked_memory")
nn = torch.nn


def memory(model, inputs, training=True, **how):
    return au.advise(model, inputs, gpu="h100", training=training, **how).summary["memory"]


def large_llama(batch):
    config = transformers.LlamaConfig(num_hidden_layers=8)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config).bfloat16()
    return model, {"input_ids": torch.zeros(batch, 2048, dtype=torch.long), "use_cache": False}


@pytest.mark.parametrize(
    "name", ["Llama", "ResNet", "nn.TransformerEncoder", "Llama, checkpointed", "Llama with LoRA"]
)
def test_the_peak_is_that_of_a_real_run(name):
    if "LoRA" in name:
        pytest.importorskip("peft")
    model, inputs = (tracked.ARCHITECTURES | tracked.VARIANTS)[name]()
    counted = memory(model, inputs)["bytes"]
    assert counted == pytest.approx(tracked.tracked_peak(model, inputs), rel=0.05)


def test_autocast_keeps_copies_of_the_weights():
    model, inputs = tracked.llama()
    with torch.autocast("cpu", torch.bfloat16):
        found = memory(model, inputs)
    assert found["parts"]["weights"] > 1.3 * found["parts"]["gradients"]
    assert found["bytes"] == pytest.approx(tracked.tracked_peak(model, inputs, True), rel=0.05)


def test_another_type_leaves_the_model_as_it_was():
    model, inputs = tracked.llama(tie_word_embeddings=True)
    count = sum(weight.numel() for weight in model.parameters())
    assert memory(model, inputs, weights="bfloat16", shards=2)["parts"]["optimizer"] == 2 * count
    assert {(weight.dtype, weight.grad) for weight in model.parameters()} == {(torch.float32, None)}


def test_the_changes_for_a_model_that_does_not_fit_hold_when_they_are_made():
    advice = au.advise(*large_llama(64), gpu="h100", training=True)
    changes = assert_finding(advice, "does_not_fit", 0).numbers["changes"]
    assert memory(*large_llama(changes[0]["micro_batch"]))["fits"] is True


def test_a_model_that_reads_its_values_is_counted_on_real_tensors():
    class Picky(nn.Linear):
        def forward(self, rows):
            return super().forward(rows[rows[:, 0] > 0])

    found = memory(Picky(64, 64, bias=False), (torch.ones(512, 64),))
    assert found["parts"]["optimizer"] == 8 * 64 * 64
    assert found["parts"]["activations"] >= 3 * 512 * 64 * 4


def test_a_config_that_transformers_builds_trains_in_float32():
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2, "vocab_size": 512}
    config = {"model_type": "t5", "is_encoder_decoder": True} | sizes
    found = au.advise(config=config, gpu="h100", training=True, sequence_length=64).summary
    assert found["memory"]["parts"]["optimizer"] == 8 * found["parameters"]


def test_a_model_under_fsdp_shows_its_shards():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=4)
    try:
        model = nn.Linear(64, 64, bias=False)
        fully_shard(model, mesh=init_device_mesh("cpu", (4,)))
        found = memory(model, (torch.ones(8, 64),))
    finally:
        torch.distributed.destroy_process_group()
    assert found["parts"]["optimizer"] == 8 * 64 * 64 / 4


class Attending(nn.Module):
    def __init__(self, attend=None, width=64):
        super().__init__()
        self.attend = attend or (lambda *x: nn.functional.scaled_dot_product_attention(*x))
        self.project = nn.Linear(width, 3 * width, dtype=torch.bfloat16)

    def forward(self, tokens):
        heads = [
            x.unflatten(-1, (4, -1)).transpose(1, 2) for x in self.project(tokens).chunk(3, -1)
        ]
        return {"loss": self.attend(*heads).sum()}


def empty(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


def only_math():
    return nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH)


def test_the_math_back_end_keeps_what_it_does_in_a_real_run():
    model, inputs = Attending(), {"tokens": torch.ones(2, 512, 64, dtype=torch.bfloat16)}
    with only_math():
        counted, real = memory(model, inputs)["bytes"], tracked.tracked_peak(model, inputs)
    assert counted == pytest.approx(real, rel=0.1)


def test_attention_that_is_priced_unfused_keeps_its_scores():
    def masked(*heads):
        mask = heads[0].new_zeros(2**15, 2**15)
        return nn.functional.scaled_dot_product_attention(*heads, attn_mask=mask)

    assert memory(Attending(masked), (empty(8, 2**15, 64),))["fits"] is True
    assert memory(Attending(masked, width=60), (empty(8, 2**15, 60),))["fits"] is False
    with only_math():
        assert memory(Attending(), (empty(8, 2**15, 64),))["fits"] is False


class Mixing(nn.Linear):
    """Attention in three dimensions, on an input whose sequence comes first."""

    def forward(self, tokens):
        rows = super().forward(tokens).transpose(0, 1)
        return (rows @ rows.mT).softmax(-1) @ rows


@pytest.mark.parametrize(
    ("build", "shape", "batch"),
    [
        (lambda: nn.TransformerEncoderLayer(64, 4), (128, 6, 64), 6),
        (lambda: nn.TransformerEncoderLayer(64, 4), (128, 1, 64), 1),
        (lambda: nn.TransformerEncoderLayer(64, 4), (128, 64), None),
        (lambda: nn.TransformerEncoderLayer(64, 4, batch_first=True), (6, 128, 64), 6),
        (lambda: nn.GRU(64, 64), (8, 6, 64), 6),
        (lambda: nn.Conv1d(64, 64, 3), (6, 64, 128), 6),
        (lambda: nn.Linear(64, 64), (6, 64), 6),
        (lambda: Mixing(64, 64), (128, 6, 64), None),
    ],
)
def test_the_micro_batch_is_the_one_that_the_layers_see(build, shape, batch):
    from analysis_utils.advice.pytorch.held import held_by

    how = {"weights": None, "in_16_bits": False, "is_sharded": False, "is_real": False}
    assert held_by(build(), (torch.ones(shape),), True, **how).batch == batch


def test_an_input_that_is_broadcast_does_not_change_the_largest_micro_batch():
    model, inputs = tracked.llama()
    positions = {"position_ids": torch.arange(128)[None]}
    plain, other = (memory(model, x)["largest_micro_batch"] for x in (inputs, positions | inputs))
    assert other == pytest.approx(plain, rel=0.01)


def test_flex_attention_keeps_what_a_fused_kernel_does():
    from torch.nn.attention.flex_attention import flex_attention

    inputs = (torch.ones(2, 128, 64, dtype=torch.bfloat16),)
    advice = au.advise(Attending(flex_attention), inputs, gpu="h100")
    fused = memory(Attending(), inputs, training=False)
    assert advice.summary["memory"]["bytes"] == pytest.approx(fused["bytes"], rel=0.05)


def test_a_model_in_float32_is_offered_narrower_weights():
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(2**15, 2**15) for _ in range(6)))
    inputs = (empty(64, 2**15).float(),)
    assert memory(model, inputs)["changes"][-1] == {"weights": "bfloat16"}
    assert memory(model, inputs, weights="bfloat16")["fits"] is True


def test_gpt2_keeps_as_much_by_its_config_as_it_does_as_a_model():
    config, ids = transformers.GPT2Config(n_layer=6), torch.zeros(8, 1024, dtype=torch.long)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    counted = memory(model, {"input_ids": ids, "use_cache": False}, weights="float32")
    how = {"gpu": "h100", "training": True, "sequence_length": 1024, "micro_batch": 8}
    summed = au.advise(config=config.to_dict(), **how).summary["memory"]
    kept = summed["parts"]["activations"]
    assert counted["parts"]["activations"] == pytest.approx(kept, rel=0.15)
    assert summed["low"] < counted["bytes"] < summed["high"]
    assert counted["low"] < summed["bytes"] < counted["high"]
