"""The ways in which people call `advise`, and what they see."""

import pandas as pd
import pytest
from IPython.core.formatters import DisplayFormatter
from samples import assert_finding, shared

import analysis_utils as au
from analysis_utils.report.analysis import Analysis

SHAPE = (8192, 50257, 768)


@pytest.fixture
def torch():
    return pytest.importorskip("torch", reason="PyTorch is optional: pip install torch")


def test_advice_is_an_analysis_that_displays_itself(capsys):
    advice = au.advise(gpu="h100", shape=SHAPE)
    assert isinstance(advice, Analysis)
    shown, _ = DisplayFormatter().format(advice)
    assert "50,257" in shown.get("text/html", capsys.readouterr().out)


def test_a_dtype_may_be_pytorchs_own(torch):
    named, own = (au.advise(gpu="h100", shape=SHAPE, dtype=d) for d in ("bfloat16", torch.bfloat16))
    assert own.summary == named.summary


def test_a_model_and_its_inputs_are_given_as_to_pad(torch):
    model, inputs = torch.nn.Linear(768, 50257, device="meta"), (torch.zeros(8192, 768),)
    advice = au.advise(model, inputs, gpu="h100")
    assert advice.summary == au.advise(model=model, inputs=inputs, gpu="h100").summary
    assert [size["size"] for size in advice.summary["sizes"]] == [50257]


@pytest.mark.slow
def test_a_config_that_wraps_its_language_model_is_built(torch):
    pytest.importorskip("transformers")
    advice = au.advise(gpu="h100", config=shared("corpus/configs/Qwen--Qwen3.5-27B.json"))
    assert 25e9 < advice.summary["parameters"] < 28e9


@pytest.mark.parametrize("order", [1, -1])
def test_of_two_operations_that_timed_a_shape_the_slowest_counts(order):
    rows = pd.DataFrame(
        {"op": op, "m": 4096, "n": 4096, "k": k, "tflops": 200 * (1 - loss * (k % 8 > 0))}
        for op, loss in [("flat", 0), ("qkv", 0.3)][::order]
        for k in range(1024, 1153)
    )
    advice = au.advise(au.load(rows), (4096, 4096, 1101))
    assert advice.candidates[0]["speedup"] == pytest.approx(1 / 0.7, rel=0.02)
    assert_finding(advice, "operations", operations=["qkv"])
