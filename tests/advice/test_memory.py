"""Whether a config fits."""

import pytest
from samples import assert_finding, keys

import analysis_utils as au
from analysis_utils.advice.capacity import GIB, capacity_of
from analysis_utils.advice.configs.memory import memory_of
from analysis_utils.advice.configs.read import from_config
from analysis_utils.advice.configs.software import Software
from analysis_utils.advice.configs.workload import Workload
from analysis_utils.gemm.model import profiles
from analysis_utils.gemm.sizing.prices import Prices, ProfilePrices

LLAMA, GPT2 = {"model_type": "llama"}, {"model_type": "gpt2"}


def memory(content=LLAMA, software=None, split=1, prices=None, **how):
    prices = prices or ProfilePrices(profiles.profile("h100"))
    software = Software(**software or {})
    return memory_of(
        Workload(from_config(content, split), prices, 2048, 4, software=software, **how)
    )


def advised(content, **how):
    return au.advise(config=content, gpu="h100", **how)


def test_training_holds_16_bytes_for_each_parameter_and_autocast_2_more():
    count, found = from_config(LLAMA).model.parameters, memory(training=True)
    state = [found.parts[name] / count for name in ("weights", "gradients", "optimizer")]
    assert state == [4 + 2, 4, 8]
    assert found.low < found.bytes == pytest.approx(sum(found.parts.values()))


@pytest.mark.parametrize(
    ("change", "part", "least", "most"),
    [
        ({"software": {"shards": 8}}, "optimizer", 1 / 8, 1 / 8),
        ({"software": {"weights": "bfloat16"}}, "optimizer", 1 / 2, 1 / 2),
        ({"software": {"fused_loss": True}}, "logits", 1 / 8, 1 / 8),
        ({"software": {"compiled": True}}, "activations", 0.6, 0.9),
        ({"recompute": True}, "activations", 0.05, 0.2),
        ({"split": 4}, "gradients", 1 / 4, 1 / 4),
        ({"attention": "eager"}, "activations", 2, 4),
        ({"attention": "products"}, "activations", 1, 1),
    ],
)
def test_each_option_changes_its_part(change, part, least, most):
    before, after = memory(training=True), memory(training=True, **change)
    assert least <= after.parts[part] / before.parts[part] <= most


def test_a_cache_holds_only_the_window_or_the_low_rank():
    def cache(content):
        return memory(content, decode=2048).parts["cache"]

    assert cache(LLAMA) == 4 * 2048 * 32 * 2 * 4096 * 2
    assert cache({"model_type": "mistral", "sliding_window": 512}) == 4 * 512 * 32 * 2 * 1024 * 2
    assert cache({"model_type": "deepseek_v3"}) == 4 * 2048 * 61 * (512 + 64) * 2


def test_every_bundled_gpu_has_a_capacity_and_no_other_source_does():
    for name in profiles.profiles().name:
        assert 40 * GIB < capacity_of(ProfilePrices(profiles.profile(name))) < 288 * GIB
    found = memory(prices=Prices())
    assert (found.capacity, found.fits) == (None, None)


@pytest.mark.parametrize(
    ("content", "how"),
    [
        (LLAMA, {"training": True}),
        (GPT2, {"training": True, "micro_batch": 256}),
        ({"model_type": "mixtral"}, {"decode": 4096}),
    ],
)
def test_what_does_not_fit_comes_first_and_each_change_mends_it(content, how):
    changes = assert_finding(advised(content, **how), "does_not_fit", 0, fits=False).numbers
    assert changes["changes"]
    for change in changes["changes"]:
        assert advised(content, **how | change).summary["memory"]["fits"] is True


def test_a_doubt_does_not_displace_a_sure_change():
    largest = advised(GPT2, training=True).summary["memory"]["largest_micro_batch"]
    assert_finding(advised(GPT2, training=True, micro_batch=largest), "memory", fits=True)
    beyond = advised(GPT2, training=True, micro_batch=largest + 1)
    assert keys(beyond)[:2] == ["change_size", "may_not_fit"]
    assert beyond.summary["memory"]["changes"][0] == {"micro_batch": largest}


def test_a_quantized_checkpoint_is_not_counted_in_16_bits():
    mixtral = {"model_type": "mixtral", "quantization_config": {"quant_method": "awq", "bits": 4}}
    assert_finding(advised(mixtral, decode=1024), "memory", fits=True)


def test_a_larger_batch_stops_paying_where_the_priced_steps_say():
    def per_token(batch):
        return advised(LLAMA, decode=2048, micro_batch=batch).summary["step"]["seconds"] / batch

    paying = advised(LLAMA, decode=2048).summary["memory"]["paying_micro_batch"]
    assert 0.95 * per_token(paying) <= per_token(1024) < 0.95 * per_token(paying // 2)


LLAMA_405B = LLAMA | {"hidden_size": 16384, "intermediate_size": 53248, "num_hidden_layers": 126}
LLAMA_405B |= {"num_attention_heads": 128, "num_key_value_heads": 8, "vocab_size": 128256}
SHARDED = {"shards": 1024, "recompute": True, "micro_batch": 1, "weights": "bfloat16"}


@pytest.mark.parametrize(
    ("content", "how"),
    [(LLAMA_405B, {"sequence_length": 8192}), ({"model_type": "deepseek_v3"}, SHARDED)],
)
def test_tensor_parallelism_is_tried_where_no_number_of_shards_is_enough(content, how):
    changes = advised(content, training=True, **how).summary["memory"]["changes"]
    assert changes[0]["tensor_parallel"] > 1
    for change in changes:
        assert advised(content, training=True, **how | change).summary["memory"]["fits"] is True


def test_narrower_weights_are_offered_last_where_they_save_gpus():
    *others, last = advised(LLAMA, training=True).summary["memory"]["changes"]
    assert last["weights"] == "bfloat16"
    assert not last.keys() & {"shards", "tensor_parallel"}
    assert others
    assert not any("weights" in change for change in others)


@pytest.mark.parametrize(("layers", "length", "helps"), [(2, 2**22, True), (2**15, 2048, False)])
def test_a_shorter_sequence_is_proposed_only_if_the_weights_leave_room(layers, length, helps):
    how = {"training": True, "sequence_length": length, "attention": "fused"}
    advice = advised(LLAMA_405B | {"num_hidden_layers": layers}, **how)
    finding = assert_finding(advice, "does_not_fit", 0, changes=[])
    assert ("shorter sequence" in finding.detail) is helps


def test_a_gelu_that_is_written_out_keeps_more_unless_it_is_compiled():
    def kept(content, **how):
        return advised(content, training=True, **how).summary["memory"]["parts"]["activations"]

    plain = GPT2 | {"activation_function": "gelu"}
    assert kept(GPT2) == kept(GPT2 | {"activation_function": "gelu_new"}) > 2 * kept(plain)
    assert kept(GPT2, compiled=True) == kept(plain, compiled=True)
