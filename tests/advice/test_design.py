"""`design`: the fastest transformers for a number of parameters."""

import json

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import assert_finding, keys

import analysis_utils as au
from analysis_utils.advice.configs.families import FAMILIES as KNOWN
from analysis_utils.cli import main
from analysis_utils.explore.designs import sliders

DEEP = {
    "model_type": "llama",
    "hidden_size": 1024,
    "num_hidden_layers": 76,
    "num_attention_heads": 16,
    "intermediate_size": 2816,
}
WINDOWS = ["sliding_attention"] * 5 + ["full_attention"]
FAMILIES = [
    DEEP,
    {"model_type": "gpt2"},
    {"model_type": "mistral"},
    {"model_type": "qwen3_moe"},
    {"model_type": "gemma3", "num_hidden_layers": 12, "layer_types": WINDOWS * 2},
]


def test_a_deep_narrow_model_is_told_of_a_wide_one():
    found = au.design(DEEP, gpu="h100", training=True)
    best = found.designs.iloc[0]
    assert found.designs.seconds.is_monotonic_increasing and best.num_hidden_layers < 24
    assert assert_finding(found, "against_yours", at=1).numbers["low"] > 1.2
    assert (
        "only_speed" in keys(found)[:3]
        and "yours" in found.headline().axes[0].get_legend_handles_labels()[1]
    )
    assert "Only nearby sizes" in " ".join(au.advise(gpu="h100", config=DEEP).findings)


@settings(max_examples=8)
@given(st.sampled_from(FAMILIES), st.sampled_from([1e9, 3e9, 8e9]), st.booleans())
def test_a_pasted_design_is_what_was_priced(config, parameters, compiled):
    how = {"gpu": "h200", "training": True, "shards": 8, "micro_batch": 1, "compiled": compiled}
    found = au.design(config, parameters=parameters, **how)
    assert (found.designs.parameters / parameters - 1).abs().max() <= 0.021
    advice = au.advise(config=json.loads(json.dumps(found.config())), **how).summary
    best = found.designs.iloc[0]
    assert advice["parameters"] == best.parameters and not advice["misaligned"]
    for name in ("seconds", "tokens_per_second", "mfu"):
        assert advice["step"][name] == pytest.approx(best[name])


def test_only_designs_that_fit_are_returned():
    found = au.design(gpu="h100", parameters="70B", training=True)
    assert found.designs.empty and keys(found)[0] == "none_fits" and found.headline()
    assert "--shards" in repr(found.change)
    sharded = au.design(gpu="h100", parameters="70B", training=True, shards=64, recompute=True)
    assert len(sharded.designs) and "no_communication" in keys(sharded)


def test_each_design_divides_over_the_gpus():
    found = au.design({"model_type": "mistral"}, gpu="h100", tensor_parallel=8).designs
    assert not (found[["num_attention_heads", "intermediate_size", "vocab_size"]] % 8).any(
        axis=None
    )


@pytest.mark.parametrize("parameters", ["many", 0, 1e6, float("nan")])
def test_a_budget_that_cannot_be_met_is_refused(parameters):
    with pytest.raises(au.InputError, match="parameters"):
        au.design(DEEP, gpu="h100", parameters=parameters)


def test_the_command(write, tmp_path):
    config, page = write(json.dumps(DEEP), "config.json"), tmp_path / "designs.html"
    words = f"design --gpu h100 --config {config} --parameters 1e9 --json -o {page}".split()
    result = CliRunner().invoke(main, words)
    assert json.loads(result.stdout)["designs"][0]["fits"] is True
    assert "We predict speed" in page.read_text()


def test_a_slider_searches_again():
    box = sliders(au.design(DEEP, gpu="h100"), DEEP, gpu="h100")
    controls, answer = box.children[:2]
    before = answer.value
    controls.children[0].index += 2
    assert answer.value != before and "The fastest design" in answer.value


def built(config):
    """The parameters of the model that transformers builds."""
    reason = "PyTorch and transformers are optional: pip install torch transformers"
    torch, transformers = (pytest.importorskip(n, reason=reason) for n in ("torch", "transformers"))
    with torch.device("meta"):
        read = transformers.AutoConfig.for_model(**config).get_text_config()
        is_an_encoder = "bert" in read.model_type
        maker = (
            transformers.AutoModelForMaskedLM
            if is_an_encoder
            else transformers.AutoModelForCausalLM
        )
        return sum(weight.numel() for weight in maker.from_config(read).parameters())


@pytest.mark.slow
@pytest.mark.parametrize("family", sorted(KNOWN))
def test_transformers_builds_each_familys_design_at_its_budget(family):
    name = family + "_text" * (family in ("gemma3", "llama4"))
    own = au.advise(gpu="h100", config={"model_type": name}).summary["parameters"]
    found = au.design(
        {"model_type": name}, gpu="h100", parameters=0.8 * own, shards=1024, micro_batch=1
    )
    assert built(found.config()) == pytest.approx(found.designs.parameters[0], rel=0.012)


def test_a_design_keeps_what_depends_on_its_sizes():
    factors = {"type": "longrope", "long_factor": [1.5] * 48, "short_factor": [1.0] * 48}
    found = au.design({"model_type": "phi3", "rope_scaling": factors}, gpu="h100", parameters=1e9)
    assert set(found.designs.hidden_size / found.designs.num_attention_heads) == {96}
    nested = {
        "model_type": "llava",
        "text_config": DEEP,
        "vision_config": {"out_hidden_size": 1024},
    }
    found = au.design(nested, gpu="h100")
    whole, width = found.config(), found.designs.hidden_size[0]
    assert whole["model_type"] == "llava" and "text_config" in repr(found.change)
    assert whole["text_config"]["hidden_size"] == whole["vision_config"]["out_hidden_size"] == width
