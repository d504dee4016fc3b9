"""A family that the table lacks is checked against the model that transformers builds."""

import subprocess
import sys

import pytest
from samples import keys

import analysis_utils as au

pytestmark = pytest.mark.slow

SIZES = {"hidden_size": 1024, "num_attention_heads": 8, "num_hidden_layers": 2, "vocab_size": 8192}
MLP = {"intermediate_size": 4096, "num_key_value_heads": 8}


def built(config):
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    with torch.device("meta"):
        settings = transformers.AutoConfig.for_model(**config)
        return transformers.AutoModelForCausalLM.from_config(settings).num_parameters()


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "granite"} | SIZES | MLP,
        {"model_type": "starcoder2", "hidden_act": "silu"} | SIZES | MLP,  # and yet no gate
        {"model_type": "glm4_moe_lite", "num_hidden_layers": 3},  # the first has no experts
        {"model_type": "deepseek_v32", "num_hidden_layers": 2},  # with an indexer
    ],
)
def test_a_family_of_a_known_form_keeps_every_option(config):
    count = built(config)
    for options in ({"tensor_parallel": 2, "decode": 512}, {"training": True, "recompute": True}):
        advice = au.advise(config=config, gpu="h100", **options)
        assert advice.summary["parameters"] == pytest.approx(count, rel=0.003)
        assert "built_by_transformers" not in keys(advice)


def test_a_family_of_another_form_is_followed_as_it_is_built():
    config = {"model_type": "ctrl", "n_layer": 2, "vocab_size": 8192, "dff": 2731}
    count, advice = built(config), au.advise(config=config, gpu="h100")
    assert advice.summary["parameters"] == count
    assert [size["size"] for size in advice.summary["sizes"]] == [2731]
    with pytest.raises(au.InputError, match="tensor_parallel"):
        au.advise(config=config, gpu="h100", tensor_parallel=2)
    with pytest.raises(au.InputError, match="ignores intermediate_size"):
        au.advise(config=config, gpu="h100", intermediate_size=2752)


def test_a_family_that_transformers_lacks_is_guessed():
    config = {"model_type": "mine", "hidden_act": "silu"} | SIZES | MLP
    layer = 4 * 1024**2 + 3 * 1024 * 4096
    assert au.advise(config=config, gpu="h100").summary["parameters"] == 2 * layer + 8192 * 1024


def test_a_known_family_imports_neither_pytorch_nor_transformers():
    program = (
        "import sys, analysis_utils as au; au.advise(config={'model_type': 'llama'}, gpu='h100');"
        "sys.exit(bool({'torch', 'transformers'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
