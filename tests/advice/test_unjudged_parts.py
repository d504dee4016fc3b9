"""Advice never says "Keep" of a part that it skipped."""

import json
import random

import pandas as pd
import pytest
from samples import assert_finding, keys, shared

import analysis_utils as au
from analysis_utils.advice.configs import unread
from analysis_utils.advice.configs.read import NotModelled, from_config, read_config
from analysis_utils.all_clear import LEAD

pytestmark = pytest.mark.slow

LLAMA = {"model_type": "llama", "num_hidden_layers": 2}
TOWER = {"depth": 24, "hidden_size": 1024, "intermediate_size": 2730}


def ask(config):
    return au.advise(config=config, gpu="h100")


def gaps(config):
    content = read_config(config)
    return unread.parts(content, from_config(content))


def test_a_vision_tower_is_not_kept_and_its_misaligned_size_is_named():
    advice = ask({"text_config": LLAMA, "vision_config": TOWER})
    assert "2,730" in assert_finding(advice, "cannot_tell", at=0, withheld="keep").detail
    assert advice.change.lead == LEAD and "vision_config" in advice.change.text


def test_an_indexer_is_not_priced():
    advice = ask(LLAMA | {"index_topk": 1024, "index_n_heads": 16})
    assert keys(advice)[0] == "cannot_tell"
    assert "index_topk" in advice.summary["unjudged"][0]["what"]
    assert "not judged" in assert_finding(advice, "step").title


@pytest.mark.parametrize(
    ("tower", "size"),
    [
        ({"encoder": {"mlp_dim": 2730}}, "2,730"),
        ({"hidden_sizes": [96, 190]}, "190"),
        ({"width": 1024, "mlp_ratio": 2.6667}, "2,730"),
        ({"hidden_size": 1600, "num_attention_heads": 16}, "100"),
    ],
)
def test_a_towers_misaligned_size_is_named_wherever_it_stands(tower, size):
    assert f"= {size} is" in gaps(LLAMA | {"vision_config": tower})[0].why


def test_sparse_attention_is_never_priced_as_dense():
    def attention(more):
        advice = au.advise(config=LLAMA | more, gpu="h100", sequence_length=65536)
        assert keys(advice)[0] == ("cannot_tell" if more else "keep")
        return advice.summary["attention"]

    (dense,), (sparse,) = attention({}), attention({"index_topk": 1024})
    assert sparse["window"] == 1024 and sparse["seconds"] < dense["seconds"] / 15
    assert attention({"use_nsa": True}) == []


def test_a_sure_change_still_comes_first():
    advice = ask(LLAMA | {"vocab_size": 50257, "audio_config": TOWER})
    assert_finding(advice, "change_size", at=0, size=50257)
    assert "50,304" in advice.change.text and "audio_config" in advice.change.unjudged


def test_a_part_stays_unjudged_however_it_is_named_cut_or_placed():
    rng = random.Random(0)
    for _ in range(50):
        name = "".join(rng.choices("bcdfghjk", k=6))
        part = dict(rng.sample(sorted(TOWER.items()), rng.randint(1, 3)))
        placed = [{name: part}, {name: {"inner": part}}, {name: [part, part]}, {name: 2730}]
        items = list((LLAMA | rng.choice(placed)).items())
        config = dict(rng.sample(items, len(items)))
        (gap,) = gaps(rng.choice([config, {"text_config": config}]))
        assert name in gap.what and gap.is_important


def test_public_configs_have_a_gap_only_for_a_tower():
    folder, found = shared("corpus/configs"), {}
    for name in json.loads((folder / "PARAMETERS.json").read_text()):
        try:
            found[name] = gaps(folder / name)
        except NotModelled:
            found[name] = unread.beside_the_text_model(read_config(folder / name), built=[])
    assert [name for name in found if found[name]] == ["Qwen--Qwen3.5-27B.json"]


def test_a_size_whose_paddings_were_never_timed_is_not_kept():
    def first_key(m):
        run = au.load(pd.DataFrame({"m": m, "n": [4096, 4160, 4224], "k": 4096, "tflops": 200.0}))
        return keys(au.advise(run, f"{m}x4096x4096"))[0]

    assert (first_key(4096), first_key(4104)) == ("keep", "cannot_tell")


@pytest.fixture
def torch():
    return pytest.importorskip("torch", reason="PyTorch is optional: pip install torch")


def around(torch, forward, **parts):
    """An aligned linear layer, and whatever else `forward` does with these parts."""
    model = torch.nn.ModuleDict({"main": torch.nn.Linear(1024, 1024), **parts})
    model.__class__ = type("Model", (torch.nn.ModuleDict,), {"forward": forward})
    return model.bfloat16(), (torch.zeros(8, 1024, 1024, dtype=torch.bfloat16, device="meta"),)


def test_a_model_is_kept_only_if_its_convolutions_are_small(torch):
    def first_key(groups):
        conv = torch.nn.Conv1d(1024, 1024, 1, groups=groups)
        model = around(torch, lambda self, x: self.main(self.conv(x)), conv=conv)
        advice = au.advise(*model, gpu="h100")
        assert advice.unjudged[0].share == pytest.approx(1 / (1 + groups))
        return keys(advice)[0]

    assert (first_key(1), first_key(1024)) == ("cannot_tell", "keep")


def test_a_layer_that_the_inputs_do_not_reach_is_not_kept(torch):
    def first_key(size):
        model = around(torch, lambda self, x: self.main(x), tower=torch.nn.Linear(1024, size))
        return keys(au.advise(*model, gpu="h100"))[0]

    assert (first_key(2730), first_key(1024)) == ("cannot_tell", "keep")


def test_an_extensions_operator_is_not_judged_by_advise_or_pad(torch):
    @torch.library.custom_op("mine::project", mutates_args=())
    def project(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    project.register_fake(torch.empty_like)
    model = around(torch, lambda self, x: project(self.main(x)))
    assert keys(au.advise(*model, gpu="h100"))[0] == "cannot_tell"
    padding = au.pad(*model, gpu="h100")
    assert "mine::project" in padding.unjudged[0].what
    assert padding.conclusions[0].detail.startswith(LEAD)


def with_a_head(name, labels):
    return {"model_type": "bert", "architectures": [name], "id2label": dict.fromkeys(range(labels))}


@pytest.mark.parametrize(
    ("name", "labels", "padded"),
    [
        ("BertForMaskedLM", 2, [30522]),
        ("BertForSequenceClassification", 1, []),
        ("BertModel", 2, []),
        ("BertForTokenClassification", 5003, [5003]),
    ],
)
def test_the_head_is_that_of_the_named_class(name, labels, padded):
    advice = au.advise(config=with_a_head(name, labels), gpu="h100", training=True)
    assert [f.numbers["size"] for f in advice.conclusions if f.key == "change_size"] == padded


def test_a_ratio_that_may_size_the_mlp_is_not_judged():
    assert "mlp_ratio" in gaps(LLAMA | {"mlp_ratio": 2.667})[0].what
    assert gaps(LLAMA | {"intermediate_size": 8192, "mlp_ratio": 2.0}) == []


def test_a_size_that_transformers_did_not_build_is_not_judged():
    config = {"d_model": 2048, "expansion_ratio": 4, "ffn_config": {"ffn_hidden_size": 5461}}
    (gap,) = unread.beside_the_text_model(config, built=[2048, 8192])
    assert "ffn_hidden_size" in gap.what and "expansion_ratio" not in gap.what
    assert unread.beside_the_text_model(config, built=[2048, 8192, 5461]) == []


def test_what_misalignment_costs_a_vector_is_not_stated():
    advice = au.advise(config=LLAMA | {"vocab_size": 128257}, gpu="h100", decode=4096)
    assert_finding(advice, "misaligned", size=128257, loss=None)


def test_a_model_of_images_is_sent_to_pytorch():
    with pytest.raises(au.InputError, match=r"au\.advise"):
        ask({"model_type": "vit", "hidden_size": 768})


@pytest.mark.parametrize(
    ("method", "dtype", "first", "are_important"),
    [
        ("awq", None, "cannot_tell", [True]),
        ("gptq", "fp8", "cannot_tell", [True]),
        ("awq", "bfloat16", "cannot_tell", [True]),
        ("fp8", None, "cannot_tell", [True]),
        ("mxfp4", None, "cannot_tell", [True]),
        ("mxfp4", "fp8", "cannot_tell", [True]),
        ("mxfp4", "bfloat16", "keep", []),
        ("fp8", "fp8", "keep", []),
    ],
)
def test_quantized_kernels_are_not_judged(method, dtype, first, are_important):
    config = LLAMA | {"quantization_config": {"quant_method": method}}
    advice = au.advise(config=config, gpu="h100", dtype=dtype)
    assert keys(advice)[0] == first
    assert [part.is_important for part in advice.unjudged] == are_important


def test_the_misaligned_shard_of_an_aligned_size_is_named():
    advice = au.advise(config=LLAMA | {"vocab_size": 32008}, gpu="h100", tensor_parallel=8)
    assert "4,001" in assert_finding(advice, "change_size", at=0, size=32008).detail
