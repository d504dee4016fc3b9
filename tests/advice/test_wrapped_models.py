"""Models as people wrap them: closures, checkpointing, compilation, and special attention."""

import pytest
from samples import keys

import analysis_utils as au

pytestmark = pytest.mark.slow

torch = pytest.importorskip("torch", reason="PyTorch is optional: pip install torch")
transformers = pytest.importorskip("transformers")
bias = pytest.importorskip("torch.nn.attention.bias")
flex = pytest.importorskip("torch.nn.attention.flex_attention")
checkpoint = pytest.importorskip("torch.utils.checkpoint").checkpoint
nn, attend = torch.nn, torch.nn.functional.scaled_dot_product_attention

GLOBALS = {}


def advise(model, inputs, **options):
    return au.advise(model, inputs, gpu="h100", **{"training": True} | options)


def finding(advice, key):
    (found,) = (own for own in advice.conclusions if own.key == key)
    return found


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def ids(*shape):
    return torch.zeros(shape, dtype=torch.long)


def mlp():
    return nn.Sequential(nn.Linear(1024, 2731), nn.BatchNorm1d(2731), nn.Linear(2731, 1024))


def built(kind, attention="sdpa", **sizes):
    config = transformers.AutoConfig.for_model(kind, **{"num_hidden_layers": 2} | sizes)
    with torch.device("meta"):
        maker = transformers.AutoModelForCausalLM
        return maker.from_config(config, attn_implementation=attention).bfloat16()


class Sealed:
    """No copy and no search looks inside it."""

    __slots__ = ("inside",)

    def __init__(self, inside):
        self.inside = inside


def wrap(model, how):
    plain, sealed = model.forward, Sealed(model.forward)
    GLOBALS["forward"] = plain
    model.forward = {
        "autocast": torch.autocast("cpu")(plain),
        "closure": lambda x: checkpoint(plain, x, use_reentrant=False),
        "default": lambda x, run=plain: run(x),
        "global": lambda x: GLOBALS["forward"](x),
        "sealed": lambda x: checkpoint(sealed.inside, x, use_reentrant=False),
    }[how]


def state(model):
    return {name: value.clone() for name, value in model.state_dict().items()}


def is_untouched(model, before):
    is_same = all(torch.equal(value, before[name]) for name, value in model.state_dict().items())
    return is_same and all(weight.grad is None for weight in model.parameters())


@pytest.mark.parametrize("how", ["autocast", "closure", "default", "global", "sealed"])
def test_a_wrapped_forward_is_followed_and_the_model_is_untouched(how):
    model, inputs = mlp().bfloat16(), (torch.ones(8192, 1024, dtype=torch.bfloat16),)
    before, plain = state(model), advise(model, inputs).summary
    wrap(model, how)
    found = advise(model, inputs).summary
    assert is_untouched(model, before)
    assert not found.get("unjudged")
    assert found["memory"]["parts"]["optimizer"] == plain["memory"]["parts"]["optimizer"] > 0
    assert set(au.pad(model, inputs, gpu="h100", training=True).changes.module) == {"0", "2"}
    assert is_untouched(model, before)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight):
        context.save_for_backward(x, weight)
        return x @ weight.T

    @staticmethod
    def backward(context, gradient):
        x, weight = context.saved_tensors
        return gradient @ weight, gradient.T @ x


class Clipping(nn.Module):
    """It reads values, so it runs on real tensors, and it writes to its weights."""

    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(64, 64, max_norm=0.1), nn.Linear(64, 64)
        self.sealed = Sealed(self.head.weight)

    def forward(self, given):
        self.head.weight.data.clamp_(-0.01, 0.01)
        x = self.table(given)
        return Product.apply(x, self.sealed.inside) if x.sum().item() else x


def test_a_real_pass_changes_no_weight_and_training_goes_on():
    model = Clipping()
    before = state(model)
    assert advise(model, (ids(16),)).summary["notes"]
    assert is_untouched(model, before)
    model(ids(16)).sum().backward()
    assert model.head.weight.grad is not None


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("is_reentrant", [True, False])
def test_the_mfu_leaves_out_recomputed_flops(attention, is_reentrant):
    model, inputs = built("llama", attention), {"input_ids": ids(2, 1024), "use_cache": False}
    plain = advise(model, inputs).summary["step"]
    model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    step = advise(model, inputs).summary["step"]
    assert step["seconds"] > 1.05 * plain["seconds"]
    assert step["mfu"] * step["seconds"] == pytest.approx(plain["mfu"] * plain["seconds"])


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
@pytest.mark.parametrize("name", ["input_ids", "inputs_embeds"])
def test_tokens_are_the_rows_of_the_main_layers(kind, name):
    given = ids(16, 512) if name == "input_ids" else empty(16, 512, 4096)
    inputs = {"position_ids": ids(1, 512), name: given}
    step = advise(built(kind, num_hidden_layers=1), inputs).summary["step"]
    assert step["tokens_per_second"] * step["seconds"] == pytest.approx(16 * 512)


@pytest.mark.parametrize(
    ("part", "backend", "outputs", "expected"),
    [
        ("", "inductor", 1001, True),
        ("", "eager", 1001, None),
        ("", "aot_eager", 1001, None),
        ("0.1", "inductor", 1024, None),
        ("0", "inductor", 1024, True),
        ("0", "inductor", 1001, None),
    ],
)
def test_only_what_inductor_compiles_counts_as_compiled(part, backend, outputs, expected):
    model = nn.Sequential(mlp(), nn.Linear(1024, outputs)).bfloat16()
    model.get_submodule(part).compile(backend=backend)
    assert advise(model, (empty(8192, 1024),)).summary["compiled"] is expected


def test_a_masked_window_explains_the_gap_to_the_config():
    model = built("mistral", sliding_window=1024)
    advice = advise(model, {"input_ids": ids(1, 16384)})
    content = model.config.to_dict() | {"architectures": [type(model).__name__]}
    sizes = {"micro_batch": 1, "sequence_length": 16384}
    by_config = au.advise(config=content, gpu="h100", training=True, **sizes).summary["step"]
    first, step = advice.conclusions[0], advice.summary["step"]
    assert first.numbers["obstacle"] == "window"
    gap = step["seconds"] - by_config["seconds"]
    assert first.numbers["saving"] == pytest.approx(gap, rel=0.15)
    assert "unfused_attention" not in keys(advise(model, {"input_ids": ids(8, 512)}))


class Attention(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.layer, self.call = nn.Linear(512, 1536, dtype=torch.bfloat16), call

    def forward(self, x):
        return self.call(*self.layer(x).unflatten(-1, (24, 64)).transpose(1, 2).chunk(3, 1))


def test_a_window_is_read_from_the_mask_itself():
    def advice(mask):
        return advise(Attention(lambda *own: attend(*own, mask)), (empty(4, 2048, 512),))

    causal = torch.ones(2048, 2048, dtype=torch.bool).tril()
    assert finding(advice(causal.triu(-127)), "unfused_attention").numbers["obstacle"] == "window"
    assert "unfused_attention" not in keys(advice(causal))


@pytest.mark.parametrize("is_made_inside", [True, False])
def test_a_causal_bias_is_priced_as_causal(is_made_inside):
    def with_bias(*own):
        return attend(*own, model.mask or bias.causal_lower_right(256, 256))

    model = Attention(with_bias)
    model.mask = None
    if not is_made_inside:
        mask = bias.causal_lower_right(256, 256)
        model.call = lambda *own: attend(*own, mask)
    causal = Attention(lambda *own: attend(*own, is_causal=True))
    found, expected = (advise(own, (empty(8, 256, 512),)).summary for own in (model, causal))
    assert found["step"] == expected["step"]
    assert found["memory"]["fits"]
    assert bias.causal_lower_right(2, 3).seq_len_kv == 3


def test_flex_attention_is_unjudged_and_the_rest_gets_advice():
    code = flex.flex_attention.__code__
    found = advise(Attention(torch.compile(flex.flex_attention)), (empty(8, 256, 512),)).summary
    assert ["flex_attention" in part["what"] for part in found["unjudged"]] == [True]
    assert not len(found["attention"])
    assert len(found["gemms"]) == 2
    assert flex.flex_attention.__code__ is code


@pytest.mark.parametrize(("kind", "needs"), [("gemma2", ["soft_cap"]), ("gemma", [])])
def test_soft_capped_attention_is_not_sent_to_sdpa(kind, needs):
    advice = advise(built(kind, "eager", vocab_size=1024), {"input_ids": ids(1, 8192)})
    assert finding(advice, "unfused_attention").numbers["needs"] == needs


def test_without_a_gpu_the_float32_finding_names_the_autocast_that_works(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    advice = advise(mlp(), (empty(8192, 1024, dtype=torch.float32),))
    assert 'torch.autocast("cpu")' in finding(advice, "float32").detail


@pytest.mark.filterwarnings("ignore")
def test_another_thread_keeps_the_real_flex_attention():
    from concurrent.futures import ThreadPoolExecutor

    from torch.nn.attention.flex_attention import flex_attention

    from analysis_utils.advice.pytorch.back_ends import on_any_device

    query = torch.randn(1, 1, 8, 16, generator=torch.Generator().manual_seed(0))

    def attend():
        return flex_attention(query, query, query, lambda score, *_: 0 * score)

    with on_any_device(), ThreadPoolExecutor() as pool:
        found = pool.submit(attend).result()
    assert torch.allclose(found, query.mean(2, keepdim=True).expand_as(query), atol=1e-5)
