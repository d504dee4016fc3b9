"""A profile's attention and experts, and the limits that no prediction may beat."""

import numpy as np
import pandas as pd
import pytest
from samples import FIXTURES, shared

import analysis_utils as au
from analysis_utils import gemm
from analysis_utils.gemm.model import fused

GPUS = gemm.profiles().name.tolist()
CALL = {"batch": 4, "heads": 32, "kv_heads": 32, "queries": 4096, "keys": 4096}
CALL |= {"head_size": 128, "causal": True}
LAYER = {"tokens": 8192, "hidden_size": 4096, "expert_size": 14336, "experts": 8, "top_k": 2}


def attention(gpu="h100", **changes):
    return gemm.profile(gpu).predict_attention(pd.DataFrame([CALL | changes])).iloc[0]


def random_sizes(names, most, rows=2000):
    exponents = np.random.default_rng(0).uniform(0, np.log(most), (rows, len(names)))
    return pd.DataFrame(np.exp(exponents).round().astype(int), columns=names)


@pytest.mark.parametrize("gpu", GPUS)
def test_attention_has_a_physical_form(gpu):
    plain = attention(gpu)
    assert 1 < attention(gpu, causal=False).seconds / plain.seconds < 2.6
    assert attention(gpu, window=256).seconds < plain.seconds / 1.8
    backward = attention(gpu, backward=True)
    assert backward.seconds == pytest.approx(3 * plain.seconds)
    assert backward.high / backward.low > plain.high / plain.low
    decoding = {"queries": 1, "batch": 64}
    assert attention(gpu, kv_heads=8, **decoding).seconds < attention(gpu, **decoding).seconds / 2
    steps = [attention(gpu, head_size=size, causal=False).seconds for size in (96, 104, 107, 128)]
    assert steps[0] < steps[3] < steps[1] < steps[2]


@pytest.mark.slow
@pytest.mark.parametrize("gpu", GPUS)
def test_nothing_beats_the_data_sheet(gpu):
    profile, limits = gemm.profile(gpu), gemm.profile(gpu).limits
    shapes = random_sizes(list("mnk"), 2**16)
    found = profile.predict(shapes)
    moved = 2 * (shapes.m * shapes.k + shapes.k * shapes.n + shapes.m * shapes.n)
    fastest = found.seconds * found.tflops / found.high
    assert found.high.max() * 1e12 <= limits.peak * 1.0001
    assert (moved / fastest).max() <= limits.bandwidth * 1.0001
    calls = random_sizes(["batch", "heads", "queries", "keys", "head_size"], 512)
    calls = calls.assign(kv_heads=1, causal=False)
    work = 4.0 * calls.drop(columns=["kv_heads", "causal"]).prod(axis=1)
    assert (work / profile.predict_attention(calls).low).max() <= limits.peak * 1.0001
    layers = random_sizes(["tokens", "hidden_size", "expert_size"], 2**14).assign(
        experts=8, top_k=2
    )
    work = 12.0 * layers.tokens * layers.hidden_size * layers.expert_size
    assert (work / profile.predict_experts(layers).low).max() <= limits.peak * 1.0001


@pytest.mark.slow
@pytest.mark.parametrize("gpu", GPUS)
def test_twice_the_work_is_never_much_faster(gpu):
    shapes = pd.concat(
        [8 * random_sizes(list("mnk"), 2048), pd.DataFrame([{"m": 8, "n": 24, "k": 5992}])]
    )
    seconds = gemm.profile(gpu).predict(shapes).seconds
    for name in "mnk":
        doubled = gemm.profile(gpu).predict(shapes.assign(**{name: 2 * shapes[name]})).seconds
        assert (seconds / doubled).max() < 1.3


def test_the_mask_and_the_window_count_the_keys_that_are_seen():
    calls = random_sizes(["queries", "keys", "window"], 40, rows=60).assign(causal=True)
    calls = calls[calls.queries <= calls["keys"]]
    for call, mean in zip(calls.itertuples(), fused.keys_seen(calls), strict=True):
        seen = np.minimum(np.arange(call.keys - call.queries, call.keys) + 1, call.window)
        assert mean == pytest.approx(seen.mean())


def test_a_latent_cache_is_read_as_fast_as_flashmla_publishes():
    """Up to 3,000 GB/s, and 580 to 660 TFLOP/s, on an H800. Nothing was fitted to those."""
    call = {"batch": 128, "kv_heads": 1, "queries": 1, "keys": 8192, "head_size": 576}
    few, many = (attention(**call, heads=heads, latent=512) for heads in (16, 128))
    assert 128 * 8192 * 576 * 2 / few.seconds == pytest.approx(3000e9, rel=0.1)
    flops = 128 * 8192 * 128 * 2 * (576 + 512)
    assert flops / many.seconds == pytest.approx(580e12, rel=0.1)
    assert many.low < flops / 660e12 < many.high
    with pytest.raises(au.InputError, match="latent"):
        attention(latent=64)


def test_the_public_tables():
    table = pd.read_parquet(shared("corpus/attention/h100_prefill.parquet"))
    table = table.query("kv_cache_dtype == 'bfloat16'")
    names = {"batch_size": "batch", "num_heads": "heads", "num_key_value_heads": "kv_heads"}
    names |= {"isl": "queries", "head_dim": "head_size", "window_size": "window"}
    calls = table.rename(columns=names).assign(keys=table.isl, causal=True)
    predicted = gemm.profile("h100").predict_attention(calls)
    assert (predicted.seconds / table.latency * 1e3 - 1).abs().median() < 0.041


def test_experts_read_only_the_weights_that_they_use():
    calls = pd.DataFrame(
        [LAYER | {"tokens": 1}, LAYER | {"tokens": 64}, LAYER, LAYER | {"gated": False}]
    )
    one, few, many, plain = gemm.profile("h100").predict_experts(calls).seconds
    assert 3 < few / one < 5 and plain / many == pytest.approx(2 / 3, abs=0.1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"heads": 0}, "heads must be"), ({"kv_heads": 5}, "divide"), ({"causal": "no"}, "true or")],
)
def test_a_bad_call(changes, message):
    with pytest.raises(au.InputError, match=f"row 0 .*{message}"):
        attention(**changes)


def test_a_saved_model_has_no_fused_kernels():
    with pytest.raises(au.InputError, match="no timings of attention"):
        attention(FIXTURES / "released" / "profile.json")


@pytest.mark.slow
def test_published_training_steps():
    runs = pd.read_csv(shared("corpus/steps/mpt.csv")).query("sequence_length == 2048")
    assert len(runs) > 1
    for run in runs.itertuples():
        config = {"hidden_size": run.hidden_size, "n_head": run.heads, "n_layer": run.layers}
        how = {"sequence_length": 2048, "micro_batch": run.micro_batch, "recompute": run.recompute}
        advice = au.advise(gpu=run.gpu, config=config, vocab_size=50368, training=True, **how)
        assert advice.summary["step"]["seconds"] == pytest.approx(run.seconds, rel=0.25)
