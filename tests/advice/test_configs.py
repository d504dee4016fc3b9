"""Advice for the models that people train, from a config and the name of a GPU."""

import json
import sys

import pandas as pd
import pytest
from click.testing import CliRunner
from samples import analysed, assert_finding, keys, shared

import analysis_utils as au
from analysis_utils import gemm
from analysis_utils.advice.configs.families import FAMILIES
from analysis_utils.advice.configs.read import from_config, read_config
from analysis_utils.advice.configs.transformer import Gemm
from analysis_utils.advice.configs.workload import Workload
from analysis_utils.cli import main
from analysis_utils.gemm.sizing.prices import ProfilePrices

pytestmark = pytest.mark.slow

GPT2 = {"model_type": "gpt2"}


def ask(config, gpu="h100", **options):
    return au.advise(gpu=gpu, config=config, **options)


def advise(config, gpu="h100", **options):
    return ask(config, gpu, **options).summary


def gemms(config, split=1):
    return {g.op: g for g in from_config(read_config(config), split).model.gemms(1024, 4)}


def test_every_public_config_is_counted_right_or_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "analysis_utils.advice.pytorch.capture", None)
    folder, refused = shared("corpus/configs"), {}
    for name, count in json.loads((folder / "PARAMETERS.json").read_text()).items():
        try:
            assert advise(folder / name)["parameters"] == pytest.approx(count, rel=0.01), name
        except au.InputError as error:
            refused[name.partition("--")[2][:5]] = str(error)
    assert set(refused) == {"Qwen3", "flan-", "Nemot"}
    assert "linear_attention" in refused["Qwen3"] and "transformers installed" in refused["flan-"]


@pytest.mark.parametrize(
    ("family", "billions"),
    [
        ("gpt2", 0.1244),
        ("falcon", 6.922),
        ("mixtral", 46.70),
        ("deepseek_v3", 671.0),
        ("ernie4_5_moe", 21.83),
    ],
)
def test_a_family_fills_in_what_is_omitted_and_says_so(family, billions):
    advice = ask({"text_config": {"model_type": family}})
    assert advice.summary["parameters"] == pytest.approx(billions * 1e9, rel=0.002)
    assert f"{family} family's default for" in assert_finding(advice, "workload").detail


@pytest.mark.parametrize("family", FAMILIES)
def test_the_gemms_account_for_the_parameters_and_training_triples_them(family):
    model = from_config({"model_type": family}).model
    forward, both = (
        sum(g.calls * g.batch * g.m * g.n * g.k for g in model.gemms(64, 32, training))
        for training in (False, True)
    )
    assert both == 3 * forward
    if not model.experts:
        looked_up = (model.positions + model.vocabulary * (not model.tied)) * model.hidden
        attention = 2 * 64 * model.heads * model.head_size * model.layers
        assert forward / 2048 == model.parameters - looked_up + attention


def test_attention_and_experts_after_the_split():
    assert gemms({"model_type": "falcon"})["qkv"].n == 4672
    assert gemms({"model_type": "qwen3_moe"}, split=8)["qkv"].n == (4 + 2) * 64  # keys are copied
    deepseek = gemms({"model_type": "deepseek_v3"}, split=8)
    assert deepseek["key-value down"][1:6] == (61, 1, 4096, 576, 7168)
    assert deepseek["key-value up"].n == 16 * 256
    assert deepseek["expert up"][1:6] == (58 * 256 * 2, 1, 128, 256, 7168)
    assert deepseek["mlp down"].calls == 3 and deepseek["shared expert down"].m == 4096


def test_the_backward_products_have_their_own_layouts():
    found = [g[3:7] for g in Gemm("linear", 1, 1, m=2, n=3, k=5).gradients()]
    assert found == [(2, 5, 3, "knn"), (3, 5, 2, "mnn")]
    found = [g[3:7] for g in Gemm("a @ b", 1, 8, 2, 3, 5, "knn").gradients()]
    assert found == [(2, 5, 3, "kkn"), (5, 3, 2, "mnn")]


@pytest.mark.parametrize("gpu", ["a100", "h100", "b300", "l40s"])
def test_gpt2_is_told_to_pad_its_vocabulary(gpu):
    advice = ask(GPT2, gpu, training=True)
    best = advice.summary["candidates"][0]
    assert_finding(advice, "change_size", at=0, name="vocab_size", size=50257, instead=50304)
    assert advice.summary["coverage"] == 1
    assert (
        best["same_function"]
        and best["vocab_size"] % 8 == 0
        and 1 < best["low"] < best["speedup"] < 4
    )
    assert keys(ask(GPT2 | {"vocab_size": best["vocab_size"]}, gpu))[0] == "keep"


def test_sizes_are_judged_after_the_split():
    config = {"model_type": "llama", "vocab_size": 32008}
    assert advise(config)["misaligned"] == []
    advice = advise(config, tensor_parallel=8)
    assert [flag["size"] for flag in advice["misaligned"]] == [4001]
    assert advice["candidates"][0]["vocab_size"] % 64 == 0


def test_a_misaligned_mlp_is_resized_and_nothing_else():
    (best, *_) = advise({"model_type": "llama", "intermediate_size": 10922})["candidates"]
    assert best["intermediate_size"] % 64 == 0 and "hidden_size" not in best


@pytest.mark.parametrize(
    "family", ["llama", "mixtral", "qwen3", "gemma3", "deepseek_v3", "gpt_oss", "phi3"]
)
def test_well_chosen_sizes_are_kept(family):
    advice = ask({"model_type": family}, training=True)
    about_sizes = [key for key in keys(advice) if key != "does_not_fit"]
    assert about_sizes[0] == "keep" and advice.candidates == []


def test_an_untimed_model_is_never_kept_and_is_still_flagged():
    run = analysed("h200-vocabulary").model
    advice = au.advise(run, config={"model_type": "bert", "hidden_size": 1536})
    assert advice.summary["coverage"] == 0
    assert keys(advice)[:2] == ["try_size", "not_covered"] and "keep" not in keys(advice)
    flagged = assert_finding(advice, "try_size", name="vocab_size", size=30522).numbers
    assert pd.isna(flagged["saving"]) and pd.isna(flagged["cause"])
    partly = au.advise(run, config=GPT2 | {"vocab_size": 50304})
    assert 0 < partly.summary["coverage"] < 1
    assert keys(partly)[0] == "cannot_tell" and "keep" not in keys(partly)


@pytest.mark.parametrize(
    ("question", "message"),
    [
        ({"config": GPT2}, "either a run, or a GPU"),
        ({"gpu": "h100", "shape": "8x8x8", "training": True}, "--training is for a model"),
        ({"gpu": "h100", "config": {"model_type": "x", "moe_topk": 2}}, "unknown form"),
        ({"gpu": "h100", "config": GPT2, "recompute": True}, "add --training"),
        ({"gpu": "h100", "config": GPT2, "decode": 64, "training": True}, "neither"),
        ({"gpu": "h100", "config": GPT2, "attention": "flash"}, "fused or eager"),
        ({"gpu": "h100", "config": GPT2, "moe_intermediate_size": 64}, "no experts"),
        ({"gpu": "h100", "shape": "8x8x8", "contiguous": "abc"}, "names a size of A"),
        ({"gpu": "h100", "shape": "8x8x8", "decode": 8}, "Only a config takes"),
        ({"gpu": "h100", "config": GPT2 | {"n_embd": "768"}}, "n_embd must be a positive"),
    ],
)
def test_a_bad_question(question, message):
    with pytest.raises(au.InputError, match=message):
        au.advise(**question)


def test_the_page(write, tmp_path):
    config = write(
        json.dumps(
            {
                "model_type": "<b>x</b>",
                "n_embd": 768,
                "n_head": 12,
                "n_layer": 12,
                "vocab_size": 50257,
            }
        )
    )
    arguments = ["advise", "--gpu", "h100", "--config", str(config), "--training", "-o"]
    CliRunner().invoke(main, [*arguments, str(tmp_path / "a.html")], catch_exceptions=False)
    page = (tmp_path / "a.html").read_text()
    first = assert_finding(
        ask(config, training=True),
        "change_size",
        at=0,
        name="vocab_size",
        size=50257,
        instead=50304,
    )
    assert first.title in page and "weight gradient" in page and page.count("<img") == 2
    assert "<b>x</b>" not in page and "&lt;b&gt;x" in page
    assert CliRunner().invoke(main, [*arguments, str(config)]).exit_code == 2


def test_one_token_reaches_only_its_own_experts():
    model = from_config({"model_type": "mixtral"}).model
    assert {g.op: g.calls for g in model.gemms(1, 1)}["expert down"] == 32 * 2


def test_attention_and_routers_stay_in_16_bits():
    wide, narrow = (advise({"model_type": "mixtral"}, dtype=dtype) for dtype in ("bf16", "fp8"))
    same = [a["op"] for a, b in zip(wide["gemms"], narrow["gemms"], strict=True) if a == b]
    assert same == ["router"] and wide["attention"] == narrow["attention"]
    assert [advice["experts"][0]["dtype"] for advice in (wide, narrow)] == ["bfloat16", "fp8"]
    assert not narrow["misaligned"]


def test_a_misaligned_sequence_is_padded():
    advice = ask({"model_type": "llama"}, sequence_length=2047, attention="eager")
    assert_finding(advice, "change_size", at=0, name="sequence_length", size=2047, instead=2048)
    assert advise({"model_type": "llama"}, sequence_length=2047)["sizes"] == []  # fused


def test_a_gain_that_is_not_sure_is_neither_proposed_nor_called_fine():
    advice = ask({"model_type": "llama", "intermediate_size": 14344})
    gain = assert_finding(advice, "try_size", at=0, name="intermediate_size").numbers
    assert gain["low"] <= 0 < gain["saving"] and not advice.candidates


def test_a_shape_a_config_and_a_trace_get_one_size():
    shape = au.advise(gpu="h100", shape="8192x50257x768").candidates[0]["n"]
    trace = au.analyse(au.load("gpt2-trace"), gpu="h100").summary["job"]["sizes"][0]
    config = advise(GPT2, training=True)["sizes"][0]
    assert shape == trace["instead"] == config["instead"] == 50304
    assert trace["saving"] == pytest.approx(config["saving"])
    assert config["exact"] and config["modules"] == ["transformer.wte", "lm_head"]


@pytest.mark.parametrize("batch", [1, 4])
def test_a_trained_model_is_padded_and_never_shrunk(batch):
    advice = ask({"model_type": "llama", "intermediate_size": 9907}, micro_batch=batch)
    best = advice.summary["candidates"][0]
    assert best["intermediate_size"] == 9920 and best["same_function"]
    gain = assert_finding(advice, "change_size", at=0).numbers
    assert gain["share"] == pytest.approx(gain["saving"] / advice.summary["step"]["seconds"])
    assert "measure --m" in assert_finding(advice, "measure_it").detail


@pytest.mark.parametrize("split", [2, 8])
def test_a_new_design_gets_one_config_with_every_size_mended(split):
    sizes = {"model_type": "llama", "hidden_size": 3000, "num_attention_heads": 24}
    sizes |= {"num_key_value_heads": 8, "intermediate_size": 8100, "vocab_size": 100277}
    advice = advise(sizes, training=True, tensor_parallel=split)
    design = next(found for found in advice["candidates"] if not found["same_function"])
    model = from_config(sizes | design, split).model
    assert (model.heads, model.head_size, model.flaw) == (24, 128, "")
    assert advise(sizes | design, training=True, tensor_parallel=split)["misaligned"] == []


def test_the_step_follows_the_options():
    def seconds(**options):
        step = advise({"model_type": "mistral", "sliding_window": 4096}, **options)["step"]
        assert step["low"] < step["seconds"] < step["high"]
        return step["seconds"]

    forward, training = seconds(), seconds(training=True)
    assert 2.5 < training / forward < 3.5
    assert seconds(training=True, recompute=True) == pytest.approx(training + forward, rel=0.05)
    assert seconds(attention="eager") > 1.2 * forward
    assert 2 * 7.1e9 / 3.35e12 < seconds(decode=1024) < 0.012  # each token reads every weight
    assert seconds(decode=4096, micro_batch=32) > 1.3 * seconds(decode=512, micro_batch=32)
    assert seconds(decode=4096) == pytest.approx(seconds(decode=65536), rel=0.02)  # the window


def test_a_step_in_the_profiles_own_times_is_a_loss():
    advice = advise({"model_type": "qwen3"}, sequence_length=264, micro_batch=1)
    assert max(gemm["loss"] for gemm in advice["gemms"]) > 0.05


def test_latent_attention_decodes_at_the_rate_of_a_kernel_made_for_it():
    (call,) = advise({"model_type": "deepseek_v3"}, decode=8192, micro_batch=128)["attention"]
    assert 500e12 < 128 * 8192 * 128 * 2 * (576 + 512) / call["seconds"] < 660e12


@pytest.mark.parametrize(("gpu", "device"), [("h200", "H200"), ("b200", "GB200")])
def test_the_price_of_attention_allows_for_cudnn(gpu, device):
    timed = pd.read_csv(shared("corpus/attention/backward.csv")).query(
        f"gpu_name == 'NVIDIA {device}' and data_type == 'bfloat16' and attn_mask == 'top_left'"
        " and head_dim_qk == 128 and q_seqlen == 8192"
    )
    config = from_config({"model_type": "mistral", "hidden_size": 8192, "num_attention_heads": 64})
    prices = ProfilePrices(gemm.profile(gpu))
    priced = Workload(config, prices, 8192, int(timed.batch_size.item()), training=True).priced()
    fastest = (priced.fastest / priced.calls)[priced.kind == "attention"].to_numpy()
    measured = timed[["forward_ms", "backward_ms"]].to_numpy()[0] / 1e3
    assert (fastest < measured).all() and (fastest > measured / 2).all()


def test_the_nearest_size_that_runs_is_named_with_an_aligned_one():
    with pytest.raises(au.InputError, match=r"= 852\b.*= 864\b"):
        ask({"model_type": "qwen3_moe", "moe_intermediate_size": 849}, tensor_parallel=4)


def test_no_batch_is_filled_in():
    advice = au.advise(gpu="rtx-pro-6000", shape="4096x4096x4096", dtype="fp8_block")
    assert advice.summary["shape"]["batch"] == 1 and keys(advice) == ["keep", "predicted"]
