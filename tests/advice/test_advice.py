import json

import pytest
from click.testing import CliRunner
from samples import analysed, h200, keys

import analysis_utils as au
from analysis_utils.advice.configs.read import from_config
from analysis_utils.cli import main

GPT2 = {"n_embd": 768, "n_head": 12, "n_layer": 12, "vocab_size": 50257, "n_positions": 1024}
LLAMA = {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8}
LLAMA |= {"intermediate_size": 14336, "vocab_size": 128256, "num_hidden_layers": 32}
LLAMA |= {"hidden_act": "silu", "tie_word_embeddings": False}


def advise(run, *question, **options):
    return au.advise(analysed(run).model, *question, **options).summary


@pytest.mark.slow
@pytest.mark.parametrize(
    ("run", "shape", "name", "expected", "speedup"),
    [
        ("h200-vocabulary", "8192x50257x768", "n", range(50264, 50433, 8), 7),
        (h200("head_size"), "2048x2048x127", "k", [128], 4),
        ("corpus/gemm/vocab.out", "8192x51201x14336", "n", range(51208, 51265, 8), 3),
        ("corpus/gemm/mm_4nkSweep_b_2048.txt", "8192x22208x88832", "n", [22336], 1.4),
        # Printed as attention_prob_times_values, but this is the shape that ran.
        ("cutlass-sweep", "128x2048x2048x258", "k", [264, 272, 288], 1.24),
    ],
)
def test_known_wins(run, shape, name, expected, speedup):
    best = advise(run, shape)["candidates"][0]
    assert best[name] in expected
    assert speedup < best["low"] < best["speedup"] < best["high"]


def test_padding_must_pay_for_itself():
    # n = 384 has a third more TFLOP/s than 264, and takes no less time.
    assert advise("cutlass-sweep", "128x2048x264x2048")["candidates"] == []


def test_a_shape_unlike_the_run_gets_no_guess():
    advice = advise("h200-vocabulary", "512x1001x4096")
    assert advice["candidates"] == []
    assert [shape["n"] for shape in advice["to_measure"]] == [1001, 1008, 1024]


@pytest.mark.slow
def test_a_config_on_the_command_line(write):
    arguments = ["advise", "h200-vocabulary", "--config", str(write(json.dumps(GPT2))), "--json"]
    advice = json.loads(CliRunner().invoke(main, arguments, catch_exceptions=False).stdout)
    best = advice["candidates"][0]
    assert best["same_function"] and best["vocab_size"] % 8 == 0 and best["speedup"] > 7
    assert [gemm["op"] for gemm in advice["gemms"] if gemm["seconds"]] == ["logits"]
    same = au.advise(analysed("h200-vocabulary").model, config=GPT2)
    assert keys(same)[-1] == "only_matmuls" and advice["findings"][-1] == same.findings[-1]


def test_architectures_are_valid_and_within_the_budget():
    sizes = LLAMA | {"hidden_size": 8256}  # a head size of 258
    advice = advise(
        "cutlass-sweep",
        config=sizes,
        sequence_length=2048,
        micro_batch=8,
        tensor_parallel=2,
        budget=0.02,
    )
    assert advice["candidates"]
    for candidate in advice["candidates"]:
        model = from_config(sizes | candidate, tensor_parallel=2).model
        assert model.head_size % 8 == 0 and not candidate["same_function"]
        assert abs(model.parameters / advice["parameters"] - 1) <= 0.02


def test_the_gemms_of_llama_3_8b():
    model = from_config(LLAMA, tensor_parallel=2).model
    assert model.parameters == pytest.approx(8.03e9, rel=0.001)
    gemms = {op: rest[:5] for op, *rest in model.gemms(sequence=100, micro_batch=3)}
    assert gemms["qkv"] == [32, 1, 300, 3072, 4096]
    assert gemms["attention values"] == [32, 48, 100, 128, 100]
    assert gemms["mlp up"] == [64, 1, 300, 7168, 4096]


@pytest.mark.parametrize(
    ("question", "message"),
    [
        ({}, "either a shape"),
        ({"shape": "8x8"}, "MxNxK"),
        ({"config": {"n_embd": 768}}, "must be given"),
        ({"config": GPT2, "num_attention_heads": 7}, "do not divide"),
        ({"config": GPT2, "tensor_parallel": 5}, "tensor parallelism"),
        ({"config": GPT2 | {"num_local_experts": 8}}, "mixture of experts"),
        ({"config": "nowhere.json"}, "cannot be read"),
    ],
)
def test_a_bad_question(question, message):
    with pytest.raises(au.InputError, match=message):
        advise("h200-vocabulary", **question)
