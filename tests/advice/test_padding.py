"""Which layers `pad` pads, and that a padded layer is the same function."""

from functools import partial
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import assert_finding, keys

import analysis_utils as au

torch = pytest.importorskip("torch", reason="PyTorch is optional: pip install torch")
transformers = pytest.importorskip("transformers")
from padding_helpers import FAMILIES, MANY_IDS, language_model, misaligned_matmuls, pad  # noqa: E402

from analysis_utils.advice import copies  # noqa: E402
from analysis_utils.advice.pytorch import layer_timing, layers  # noqa: E402
from analysis_utils.advice.pytorch.padded_linear import padded_linear  # noqa: E402

pytestmark = pytest.mark.slow

nn = torch.nn
MANY_ROWS = (torch.empty(65536, 64, device="meta"),)


def mlp(*sizes):
    return nn.Sequential(*(nn.Linear(*pair) for pair in pairwise(sizes)))


@given(
    st.tuples(*[st.integers(1, 5)] * 2),
    st.lists(st.integers(1, 3), max_size=2),
    st.tuples(*[st.integers(0, 3)] * 2),
    st.tuples(*[st.booleans()] * 3),
)
def test_the_product_and_its_derivatives_are_the_plain_ones(sizes, batch, extra, choices):
    has_bias, is_transposed, is_learned = choices
    torch.manual_seed(0)
    weight = torch.randn(sizes[::-1]).T if is_transposed else torch.randn(sizes)
    bias = torch.randn(sizes[0]).double().requires_grad_() if has_bias else None
    x = torch.randn(*batch, sizes[1]).double().requires_grad_()
    operands = x, weight.double().requires_grad_(is_learned), bias
    found, expected = padded_linear(*operands, extra), nn.functional.linear(*operands)
    torch.testing.assert_close(found, expected)
    assert found.is_contiguous() and found.relu_().requires_grad

    def padded(*given):
        return padded_linear(*given, extra)

    assert torch.autograd.gradcheck(
        padded, operands, check_forward_ad=True, check_batched_grad=True
    )
    assert torch.autograd.gradgradcheck(padded, operands)


def test_no_copy_is_kept_for_the_backward_pass():
    x, weight, kept = torch.randn(4, 5, requires_grad=True), nn.Parameter(torch.randn(7, 5)), []
    with torch.autograd.graph.saved_tensors_hooks(kept.append, lambda _: None):
        padded_linear(x, weight, None, (3, 1))
    assert {tensor.data_ptr() for tensor in kept} == {x.data_ptr(), weight.data_ptr()}


def test_large_layers_are_padded_to_the_advised_sizes_and_small_ones_are_not():
    config = transformers.AutoConfig.for_model("llama", intermediate_size=9907, vocab_size=50257)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config).bfloat16()
    padding = au.pad(model, (MANY_IDS[:16],), gpu="h100", training=True)
    assert padding.changes.value_counts(["size", "instead"]).to_dict() == {
        (9907, 9920): 96,
        (50257, 50304): 1,
    }
    gain = assert_finding(padding, "padded", at=0, sizes={"intermediate_size": 9920}).numbers
    assert (
        gain["low"] < gain["saving"] < gain["high"] and 0.6 < gain["saving"] / gain["resized"] < 1
    )
    assert keys(padding) == ["padded", "padded", "memory", "predicted"]
    assert au.pad(model, (MANY_IDS[:1, :4],), gpu="h100").changes.empty
    assert not any(map(layers.padding_of, model.modules()))


@pytest.mark.parametrize("sizes", [(137, 500, 250, 1), (4096, 9907, 4096)])
def test_advice_says_what_pad_then_does_and_twice_is_once(sizes):
    with torch.device("meta"):
        model, inputs = mlp(*sizes), (torch.zeros(8192, sizes[0]),)
    advice = au.advise(model=model, inputs=inputs, gpu="h100", training=True)
    first, second = (au.pad(model, inputs, gpu="h100", training=True) for _ in range(2))
    assert first.findings == second.findings and first.changes.equals(second.changes)
    changes = [found for found in advice.conclusions if "instead" in found.numbers]
    assert {found.numbers["size"] for found in changes} == {size for size in sizes[:-1] if size % 8}
    for finding in changes:
        is_padded = finding.numbers["size"] in set(first.changes["size"])
        assert is_padded == (sizes[1] == 9907) == ("au.pad leaves" not in finding.detail)
    assert ("assumes_bfloat16" in keys(first)) == (sizes[1] == 9907)
    second.undo()
    assert not any("forward" in vars(layer) for layer in model)
    first.undo()


def test_only_plain_layers_are_touched():
    class Scaled(nn.Linear):
        def forward(self, x):
            return super().forward(x) / self.out_features

    model = nn.Sequential(nn.Linear(64, 683), Scaled(683, 683), nn.Linear(683, 64))
    model[2].forward = lambda x: x[:, :64]
    model.unused = nn.Identity()
    model.unused.head = nn.Linear(64, 1001)
    padding = pad(model, MANY_ROWS)
    assert padding.changes.module.tolist() == ["0"]
    assert padding.left.modules.tolist() == [["1"], ["2"], ["unused.head"]]
    assert model[0].weight.shape == (683, 64) and model[0].out_features == 683


def test_a_layer_that_is_changed_later_still_computes_what_it_should():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    pad(layer := nn.Linear(64, 683, bias=False), MANY_ROWS)
    layer.weight, x = nn.Parameter(torch.randn(999, 64)), torch.randn(8, 64)
    assert not misaligned_matmuls(lambda: layer(input=x))
    assert layer(x[:0]).shape == (0, 999)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        layer(x[:, 1:])
    layer.__class__ = Doubled
    torch.testing.assert_close(layer(x), 2 * x @ layer.weight.T)


def test_a_replica_of_data_parallel_uses_its_own_weights():
    pad(layer := nn.Linear(64, 683, bias=False), MANY_ROWS)
    replica = layer._replicate_for_data_parallel()
    replica.weight, replica.bias = torch.zeros(683, 64), None
    assert not replica(torch.ones(8, 64)).any() and layer(torch.ones(8, 64)).any()


def test_without_a_gpu_the_layers_are_timed_and_nothing_else_moves(request):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"  # as TrainingArguments(tf32=True) does
    model, x = mlp(64, 683, 64), torch.randn(32, 64)
    state = torch.get_rng_state()
    first, second = (au.pad(model, (x,), training=True) for _ in range(2))
    assert_finding(first, "timed", at=-1, devices=["cpu"], dtypes=["float32"])
    assert first.findings == second.findings
    assert len(first.changes) + sum(map(len, first.left.modules)) == 2
    assert torch.equal(state, torch.get_rng_state()) and model[0].weight.grad is None
    with pytest.raises(au.InputError, match="may take minutes"):
        au.pad(model, (torch.empty(2**22, 64, device="meta"),))
    with pytest.raises(au.InputError, match="needs a bundled GPU"):
        au.pad(model.to("meta"), (x,))


def test_the_timings_decide(monkeypatch):
    def simulated(work, _):
        noise = np.random.default_rng(0).normal(0, 0.01, (layer_timing.ROUNDS, 3))
        return {683: noise + np.array([2, 1, 0.8]), 1001: noise + 1}.get(work.outputs)

    monkeypatch.setattr(layer_timing, "time_three_ways", simulated)
    padding = au.pad(mlp(64, 683, 1001, 64), (torch.randn(32, 64),))
    assert padding.changes.to_numpy().tolist() == [["0", 683, 704]]
    gain = padding.conclusions[0].numbers
    assert gain["low"] < 1 < gain["high"] and gain["resized"] == pytest.approx(1.2, 0.02)
    assert padding.left.reason.str.contains("too little memory").sum() == 1


@pytest.mark.parametrize("family", FAMILIES)
def test_the_copies_that_are_priced_are_those_that_are_made(family, monkeypatch):
    priced, real = [], copies.copy_seconds
    monkeypatch.setattr(
        copies, "copy_seconds", lambda made, b: priced.extend(made) or real(made, b)
    )
    pad(model := language_model(family))
    with torch.profiler.profile(record_shapes=True) as profiler:
        model(MANY_IDS[:1, :8]).logits.sum().backward()
    made = [e for e in profiler.events() if e.name == "aten::constant_pad_nd"]
    assert sum(len(e.input_shapes[0]) == 2 for e in made) == sum(times for _, times in priced)


def test_no_gain_is_claimed_for_layers_that_a_fused_path_never_calls():
    with torch.device("meta"):
        model = nn.TransformerEncoderLayer(1024, 8, 2731, batch_first=True)
        inputs = (torch.zeros(32, 512, 1024),)
    reasons = au.pad(model, inputs, gpu="h100").left.reason
    assert len(reasons) and reasons.str.contains("fused path").all()
    assert len(au.pad(model, inputs, gpu="h100", training=True).changes) == 2
