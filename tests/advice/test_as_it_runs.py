"""A model as a GPU would run it: addresses, attention's back end, labels, and compilation."""

import pytest
from samples import keys

import analysis_utils as au

pytestmark = pytest.mark.slow

torch = pytest.importorskip("torch", reason="PyTorch is optional: pip install torch")
transformers = pytest.importorskip("transformers")
nn, attend = torch.nn, torch.nn.functional.scaled_dot_product_attention

WIDE = {"hidden_size": 2048, "num_attention_heads": 16, "num_key_value_heads": 16}
WIDE |= {"num_hidden_layers": 2, "vocab_size": 32000, "intermediate_size": 8192}
IDS = torch.zeros(4, 2048, dtype=torch.long)


def built(content, maker="AutoModelForCausalLM"):
    config = transformers.AutoConfig.for_model(**content)
    with torch.device("meta"):
        return getattr(transformers, maker).from_config(config).bfloat16()


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def advise(model, *inputs, gpu="h100", **options):
    return au.advise(model, inputs, gpu=gpu, **options)


def numbers(advice, key):
    (found,) = (finding for finding in advice.conclusions if finding.key == key)
    return found.numbers


def in_a_flat_buffer(tiny, device="meta", dtype=torch.bfloat16):
    """Two parameters of `tiny` numbers, and then the weights of two layers."""
    model = nn.Sequential(*(nn.Linear(2048, 2048, bias=False, device="meta") for _ in range(2)))
    flat = torch.empty(2 * tiny + 2 * 2048**2, dtype=dtype, device=device)
    gain, shift, *weights = flat.split([tiny, tiny, 2048**2, 2048**2])
    model.gain, model.shift = nn.Parameter(gain), nn.Parameter(shift)
    for layer, weight in zip(model, weights, strict=True):
        layer.weight = nn.Parameter(weight.view(2048, 2048))
    return model


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_shifted_weights_are_named_and_priced(device):
    x = empty(8192, 2048)
    shifted = advise(in_a_flat_buffer(1, device), x, training=True)
    aligned = advise(in_a_flat_buffer(4, device), x, training=True)
    assert keys(aligned)[0] == "keep"
    assert keys(shifted)[0] == "misaligned_address"
    assert "keep" not in keys(shifted)
    found = numbers(shifted, "misaligned_address")
    assert found["weights"] == ["0.weight", "1.weight"]
    assert found["shifted_by"] == ["gain", "shift"]
    assert 0 < found["low"] < found["saving"] < found["high"]
    slower = shifted.summary["step"]["seconds"] - aligned.summary["step"]["seconds"]
    assert found["saving"] == pytest.approx(slower, rel=0.05)
    assert not shifted.summary["sizes"]


def test_autocast_copies_shifted_weights_to_a_good_address():
    model = in_a_flat_buffer(1, dtype=torch.float32)
    x = empty(8192, 2048, dtype=torch.float32)
    assert "misaligned_address" in keys(advise(model, x, training=True))
    with torch.autocast("cpu"):
        assert "misaligned_address" not in keys(advise(model, x, training=True))


def test_pad_names_shifted_weights():
    padding = au.pad(in_a_flat_buffer(1), (empty(8192, 2048),), gpu="h100")
    assert "misaligned_address" in keys(padding)


class Attention(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.scale, self.options = nn.Parameter(empty(1)), options

    def forward(self, query, key, mask=None):
        return attend(query * self.scale, key, key, mask, **self.options)


EVEN, ODD, MASK = empty(4, 16, 2048, 64), empty(4, 16, 2048, 100), empty(2048, 2048)
FEW = empty(4, 4, 2048, 64)


@pytest.mark.parametrize(
    ("inputs", "options", "gpu", "obstacle"),
    [
        ((EVEN, EVEN), {}, "h100", None),
        ((EVEN, EVEN, MASK), {}, "h100", None),
        ((ODD, ODD), {"is_causal": True}, "h100", None),
        ((ODD, ODD, MASK), {}, "h100", "head_size"),
        ((EVEN.flatten(0, 1),) * 2, {}, "h100", "dimensions"),
        ((EVEN, empty(4, 16, 64, 2048).mT), {}, "h100", "strides"),
        ((EVEN, empty(1, 16, 2048, 64)), {}, "h100", "broadcast"),
        ((EVEN, FEW), {"enable_gqa": True}, "a100", None),
        ((EVEN, FEW, MASK), {"enable_gqa": True}, "a100", "grouped"),
        ((EVEN, FEW, MASK), {"enable_gqa": True}, "h100", None),
    ],
)
def test_attention_is_priced_by_its_back_end(inputs, options, gpu, obstacle):
    advice = advise(Attention(**options), *inputs, gpu=gpu, training=True)
    assert bool(advice.summary["attention"]) == (obstacle is None)
    assert ("unfused_attention" in keys(advice)) == (obstacle is not None)
    if obstacle:
        found = numbers(advice, "unfused_attention")
        assert found["obstacle"] == obstacle
        assert found["low"] < found["saving"] < found["high"]
        assert 0 < found["saving"] < advice.summary["step"]["seconds"]


EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2}
HEADS = {"num_attention_heads": 32, "num_key_value_heads": 32}


@pytest.mark.parametrize(
    ("content", "tolerance"),
    [
        ({"model_type": "mixtral", "intermediate_size": 1365} | EXPERTS, 0.05),
        ({"model_type": "mixtral", "intermediate_size": 4096} | EXPERTS, 0.05),
        ({"model_type": "gpt_oss", "intermediate_size": 1365, "head_dim": 64} | EXPERTS, 0.05),
        ({"model_type": "qwen3_moe", "moe_intermediate_size": 683, "head_dim": 128}, 0.05),
        ({"model_type": "llama", "hidden_size": 3200} | HEADS, 0.05),
        ({"model_type": "qwen3", "head_dim": 100}, 0.05),
        ({"model_type": "llama", "intermediate_size": 9907, "vocab_size": 9907}, 0.05),
        # Phi-3 joins the gate and the up projection in one matmul, where a config counts two.
        ({"model_type": "phi3", "intermediate_size": 5461, "pad_token_id": 0}, 0.25),
    ],
)
def test_a_config_and_its_object_get_one_answer(content, tolerance):
    content = WIDE | content
    by_config = au.advise(config=content, gpu="h100", training=True).summary
    advice = advise(built(content), IDS, training=True)
    as_object = advice.summary

    def changes(summary):
        sizes = {(size["name"], size["size"], size["instead"]) for size in summary["sizes"]}
        designs = [found for found in summary["candidates"] if not found["same_function"]]
        return sizes, designs

    assert changes(as_object) == changes(by_config)
    seconds = as_object["step"]["seconds"]
    if content["model_type"] == "gpt_oss":  # whose attention transformers writes out
        seconds -= numbers(advice, "unfused_attention")["saving"]
    assert seconds == pytest.approx(by_config["step"]["seconds"], rel=tolerance)


def test_one_layers_size_is_placed_in_that_layer():
    model = built(WIDE | {"model_type": "llama"})
    mlp = model.model.layers[1].mlp
    with torch.device("meta"):
        mlp.gate_proj, mlp.up_proj = (nn.Linear(2048, 5461).bfloat16() for _ in range(2))
        mlp.down_proj = nn.Linear(5461, 2048).bfloat16()
    (size,) = advise(model, IDS).summary["sizes"]
    assert size["modules"] == [f"model.layers.1.mlp.{n}_proj" for n in ("gate", "up", "down")]
    assert not size["name"]


def test_a_label_is_no_name_of_a_width():
    content = {"model_type": "resnet", "hidden_sizes": [64, 128, 256, 509], "num_labels": 1001}
    model = built(content, "AutoModelForImageClassification")
    sizes = advise(model, empty(256, 3, 32, 32)).summary["sizes"]
    assert {size["size"]: size["name"] for size in sizes} == {509: "", 1001: "num_labels"}


def test_a_head_size_is_called_one_though_an_input_has_it():
    advice = advise(Attention(), ODD, ODD)
    assert "attention's head size" in advice.findings[0]
    assert "size of the input" not in advice.findings[0]


def test_a_custom_operator_is_not_judged():
    @torch.library.custom_op("as_it_runs::product", mutates_args=())
    def product(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return x @ weight.T

    class Custom(nn.Linear):
        def forward(self, x):
            return product(x, self.weight)

    advice = advise(nn.Sequential(nn.Linear(64, 64), Custom(64, 64)), torch.ones(8, 64))
    assert "keep" not in keys(advice)
    assert "as_it_runs::product" in advice.summary["unjudged"][0]["what"]


def test_flex_attention_is_not_judged():
    from torch.nn.attention.flex_attention import flex_attention

    class Flex(nn.Linear):
        def forward(self, x):
            return flex_attention(super().forward(x), x, x)

    advice = advise(Flex(64, 64), torch.ones(2, 4, 128, 64))
    assert "keep" not in keys(advice)
    assert "flex_attention" in advice.summary["unjudged"][0]["what"]


@pytest.mark.parametrize("how", ["not", "wrapper", "method", "blocks", "block_method", "forward"])
def test_compiled_models_are_recognised_and_followed(how):
    from analysis_utils.advice.pytorch.capture import capture

    model = nn.Sequential(nn.Sequential(nn.Linear(64, 101)), nn.Linear(101, 64))
    if how == "wrapper":
        model = torch.compile(model)
    elif how == "method":
        model.compile()
    elif how == "blocks":
        model[0] = torch.compile(model[0])
    elif how == "block_method":
        model[0].compile()
    elif how == "forward":
        model.forward = torch.compile(model.forward)
    found = capture(model, (torch.ones(8, 64),), training=True)
    assert ("0.0" in found.compiled_modules) == (how != "not")
    assert {row["module"] for row in found.rows} == found.layers.keys() == {"0.0", "1"}
    assert not found.notes
    assert all(weight.grad is None for weight in model.parameters())
