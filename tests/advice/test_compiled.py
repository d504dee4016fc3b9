"""What a change gains under torch.compile, and how fast the step is."""

import pytest
from samples import assert_finding
from simulate_trace import Trace, gpt2_head

import analysis_utils as au


def gpt2(**options):
    return au.advise(gpu="a100", config={"model_type": "gpt2"}, training=True, **options)


@pytest.mark.parametrize(("micro_batch", "measured"), [(16, 0.003), (8, 0.0088)])
def test_the_compiled_gain_is_near_what_others_measured(micro_batch, measured):
    size = gpt2(compiled=True, micro_batch=micro_batch).summary["sizes"][0]
    assert size["low"] < measured < size["high"] and 1 / 3 < size["saving"] / measured < 3


def test_the_compiler_may_leave_a_matmul_alone():
    eager, compiled = (gpt2(compiled=mode).summary for mode in (False, True))
    assert compiled["sizes"][0]["saving"] < eager["sizes"][0]["saving"] / 3
    assert compiled["sizes"][0]["high"] > eager["sizes"][0]["saving"]
    assert compiled["step"]["seconds"] < 0.8 * eager["step"]["seconds"]


def test_where_the_mode_is_not_known_both_gains_are_given():
    advice = gpt2()
    assert "in eager mode, or" in advice.conclusions[0].title
    other, known = advice.summary["if_compiled"], gpt2(compiled=True).summary
    assert other["sizes"][0]["saving"] == pytest.approx(known["sizes"][0]["saving"])
    assert other["step"] == pytest.approx(known["step"]) and known["if_compiled"] is None


def test_the_top_of_an_eager_interval_allows_for_a_slower_fallback():
    size = gpt2(compiled=False).summary["sizes"][0]
    assert size["high"] > 1.25 * size["saving"]


def test_a_trace_shows_whether_it_is_compiled(write):
    trace = gpt2_head().span("Torch-Compiled Region: 0/0", 1)
    run = au.load(write(trace.text()))
    assert "torch.compile did not pad" in assert_finding(au.analyse(run), "change_size").detail
    assert au.advise(run, config={"model_type": "gpt2"}).summary["compiled"] is True


def test_a_compiled_trace_from_the_cpu_gets_the_compiled_gain(write):
    savings = []
    for name in ("eager", "Torch-Compiled Region: 0/0"):
        trace = Trace().span(name, 1).matmul(8192, 50257, 768, kernel=None)
        savings.append(au.analyse(au.load(write(trace.text())), gpu="h100").sizes.saving[0])
    assert savings[1] < savings[0] / 3


@pytest.mark.parametrize("recompute", [False, True])
def test_the_mfu_is_of_the_models_own_flops(recompute):
    step = gpt2(recompute=recompute).summary["step"]
    weights = 12 * 12 * 768**2 + 50257 * 768
    attention = 12 * 3.5 * 2 * 1024 * 768  # causal, and its backward pass has 2.5 times as many
    assert step["tokens_per_second"] == pytest.approx(8192 / step["seconds"])
    expected = step["tokens_per_second"] * (6 * weights + attention) / 312e12
    assert step["mfu"] == pytest.approx(expected, rel=0.01)


def test_a_fused_loss_saves_the_passes_over_the_logits():
    plain, fused = (gpt2(fused_loss=is_fused).summary["step"] for is_fused in (False, True))
    assert 0.85 < fused["seconds"] / plain["seconds"] < 0.97


def test_a_model_shows_that_it_is_compiled():
    torch = pytest.importorskip("torch", reason="PyTorch is optional: pip install torch")
    with torch.device("meta"):
        model = torch.nn.Sequential(torch.nn.Embedding(512, 768), torch.nn.Linear(768, 50257))
    model, ids = model.bfloat16(), torch.zeros(8, 1024, dtype=torch.long)
    unknown, compiled = (
        au.advise(own, ids, gpu="h100").summary for own in (model, torch.compile(model))
    )
    assert (unknown["compiled"], compiled["compiled"]) == (None, True)
    assert compiled["sizes"][0]["saving"] == pytest.approx(
        unknown["if_compiled"]["sizes"][0]["saving"]
    )
    assert compiled["step"]["tokens_per_second"] == pytest.approx(
        8192 / compiled["step"]["seconds"]
    )


def test_eager_decoding_waits_for_the_host():
    question = {"gpu": "h100", "config": {"model_type": "gpt2"}, "decode": 512}
    eager, compiled = (au.advise(**question, compiled=mode) for mode in (False, True))
    assert eager.summary["step"]["seconds"] > 3 * compiled.summary["step"]["seconds"]
    assert_finding(au.advise(**question), "host_bound")


def test_float32_weights_take_longer_to_read():
    question = {"gpu": "h100", "config": {"model_type": "llama"}, "decode": 512}
    step = au.advise(**question, weights="float32").summary["step"]
    assert step["low"] > 6.6e9 * 4 / 3.35e12


def test_a_forward_pass_may_fill_a_cache():
    advice = au.advise(gpu="h100", config={"model_type": "phi3"}, micro_batch=96)
    assert advice.summary["memory"]["fits"] is None


def test_a_model_that_sdpa_cannot_run_is_not_sure_to_fit():
    question = {"gpu": "h100", "config": {"model_type": "gemma2"}, "training": True}
    question |= {"weights": "bfloat16", "micro_batch": 1, "sequence_length": 6144}
    assert au.advise(**question).summary["memory"]["fits"] is None
    assert au.advise(**question, attention="fused").summary["memory"]["fits"] is True
