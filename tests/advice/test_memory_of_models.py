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
