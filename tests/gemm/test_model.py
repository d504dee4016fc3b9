"""The model on simulated GPUs, where the truth is known."""

import json
from functools import cache

import numpy as np
import pandas as pd
import pytest
import simulate_gemm as simulate
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import assert_finding

import analysis_utils as au
from analysis_utils import gemm
from analysis_utils.gemm.shapes import CAUSES

N_SWEEP = simulate.shapes(n=np.arange(1024, 16384, 64))
K_SWEEP = simulate.shapes(k=np.arange(2048, 16384, 64))


def measured(gpu, shapes, seed=0, **noise):
    noise = {"noise": 0.01, "outliers": 0.03} | noise
    return simulate.sweep(gpu, shapes, np.random.default_rng(seed), **noise)


@cache
def fitted():
    shapes = simulate.shapes(m=2048, n=np.arange(512, 6000, 4))
    table = measured(simulate.Gpu(slowdown={4: 2}), shapes)
    return table, gemm.fit(table.sample(frac=0.6, random_state=0))


@pytest.mark.slow
@pytest.mark.parametrize(
    "gpu",
    [
        simulate.Gpu(sms=58, tile=(128, 128)),
        simulate.Gpu(sms=148, tile=(128, 256), dtype="fp8", element_bytes=1, tile_k=128),
        simulate.Gpu(sms=91, tile=(192, 128)),
    ],
)
def test_varied_shapes_identify_the_hardware_with_no_prior(gpu):
    shapes = simulate.shapes(*np.random.default_rng(1).integers(32, 512, (3, 400)) * 16)
    found = gemm.fit(measured(gpu, shapes)).hardware
    assert (found.sms, found.tile, found.assumed) == (gpu.sms, gpu.tile, False)
    assert found.overhead_seconds == pytest.approx(gpu.overhead, rel=0.15)


def test_one_sweep_leaves_a_tie_and_the_suggested_shapes_settle_it():
    gpu = simulate.Gpu(sms=90, tile=(128, 128))
    found = gemm.fit(measured(gpu, N_SWEEP)).hardware
    assert (found.sms, found.tile) == (None, None)
    assert ((128, 128), 90) in [(kernel.tile, kernel.sms) for kernel in found.candidates]

    heights = [shape["m"] for shape in found.to_measure]
    more = simulate.shapes(
        m=np.arange(min(heights), max(heights) + 1, 32), n=found.to_measure[-1]["n"]
    )
    found = gemm.fit(measured(gpu, pd.concat([N_SWEEP, more], ignore_index=True))).hardware
    assert (found.sms, found.tile) == (90, (128, 128))


@pytest.mark.parametrize("pin", [{"sms": 90}, {"tile": "128x128"}])
def test_pinning_one_gives_the_other(pin):
    table = measured(simulate.Gpu(sms=90, tile=(128, 128)), N_SWEEP)
    found = gemm.fit(table, **pin).hardware
    assert (found.sms, found.tile) == (90, (128, 128))


def test_a_tie_broken_by_the_prior_is_disclosed():
    analysis = au.analyse(au.Run("gemm", measured(simulate.Gpu(sms=148), N_SWEEP)))
    summary = analysis.summary
    assert (summary["hardware"]["sms"], summary["hardware"]["assumed"]) == (148, True)
    disclosed = assert_finding(analysis, "hardware", at=-1, sms=148, assumed=True)
    assert (296, (128, 128)) in disclosed.numbers["readings"]


@pytest.mark.parametrize("seed", range(6))
def test_a_smooth_curve_with_outliers_gets_no_cause(seed):
    shapes = [N_SWEEP, K_SWEEP, simulate.shapes(n=np.arange(4000, 4300))][seed % 3]
    seconds = 2e-5 + 2.0 * shapes.m * shapes.n * shapes.k / 3e14
    rng = np.random.default_rng(seed)
    table = simulate.measure(shapes, seconds, rng, noise=0.015, correlation=0.5, outliers=0.05)
    model = gemm.fit(table)
    assert (model.hardware.sms, model.hardware.tile) == (None, None)
    assert set(model.explain(table).cause.dropna()) == {"unexplained"}


def test_a_slow_stretch_is_a_switch_unless_the_kernel_stays():
    table = measured(simulate.Gpu(), K_SWEEP, outliers=0)
    slow = table.k.between(6000, 7500)
    table = table.assign(tflops=table.tflops.where(~slow, 0.7 * table.tflops))
    for names, cause in [("", "kernel_switch"), ("same_128x128", "unexplained")]:
        named = table.assign(kernel=names)
        explained = gemm.fit(named).explain(named)
        assert explained.cause.eq(cause).equals(slow)
        assert explained.loss[slow].median() == pytest.approx(0.3, abs=0.03)


def test_a_dip_that_a_repeat_contradicts_is_not_reproducible():
    table = measured(simulate.Gpu(), pd.concat([K_SWEEP] * 2, ignore_index=True), outliers=0)
    table.loc[[50, 90, 90 + len(K_SWEEP)], "tflops"] *= 0.6
    model = gemm.fit(table)
    assert model.noise == pytest.approx(0.01, rel=0.2)
    assert model.explain(table).cause.dropna().to_dict() == {
        50: "not_reproducible",
        90: "unexplained",
        90 + len(K_SWEEP): "unexplained",
    }


def test_intervals_cover_rows_that_the_fit_never_saw():
    table, model = fitted()
    unseen = table.drop(table.sample(frac=0.6, random_state=0).index)
    predicted = model.predict(unseen[["m", "n", "k"]])
    assert predicted.index.equals(unseen.index)
    assert (predicted.tflops / unseen.tflops - 1).abs().median() < 0.01
    assert 0.85 <= unseen.tflops.between(predicted.low, predicted.high).mean() <= 0.95


def test_shapes_unlike_the_measured_ones_are_flagged_and_less_certain():
    shapes = pd.DataFrame({"m": [2048, 2048, 8192, 2048], "n": [3000, 9000, 3000, 3001], "k": 4096})
    predicted = fitted()[1].predict(shapes)
    assert predicted.outside.tolist() == [False, True, True, True]
    width = predicted.high / predicted.low
    assert (width[1:] > width[0]).all()


def test_data_types_are_not_pooled():
    fast = simulate.Gpu(peak_tflops=600, dtype="fp8", element_bytes=1)
    table = pd.concat([measured(gpu, K_SWEEP) for gpu in (simulate.Gpu(), fast)])
    model = gemm.fit(table)
    assert (model.predict(table).tflops / table.tflops - 1).abs().median() < 0.01
    with pytest.raises(au.InputError, match="dtype column"):
        model.predict(K_SWEEP)


@pytest.mark.parametrize("pin", [{"tile": "big"}, {"tile": (0, 8)}, {"sms": 0}, {"sms": 1.5}])
def test_a_bad_pin_is_refused(pin):
    with pytest.raises(au.InputError, match="positive"):
        gemm.fit(fitted()[0], **pin)


@pytest.mark.slow
@settings(max_examples=20)
@given(st.integers(1, 80), st.integers(0, 99), st.booleans())
def test_any_subset_fits_and_its_losses_add_up(rows, seed, is_contiguous):
    table = au.load("cutlass-sweep").table
    subset = table.sample(rows, random_state=seed)
    if is_contiguous:
        subset = table[table.op == subset.op.iloc[0]].iloc[seed : seed + rows]
    analysis = au.analyse(au.Run("gemm", subset))
    json.dumps(analysis.summary, allow_nan=False)
    explained, predicted = analysis.model.explain(subset), analysis.model.predict(table[::50])
    assert explained.index.equals(subset.index)
    assert (explained[CAUSES] >= 0).all(axis=None)
    np.testing.assert_allclose(explained[CAUSES].sum(axis=1), explained.loss, atol=1e-12)
    assert (
        (predicted.low > 0)
        & (predicted.low < predicted.tflops)
        & (predicted.tflops < predicted.high)
    ).all()


def test_the_order_of_the_rows_changes_nothing():
    table = measured(simulate.Gpu(), N_SWEEP)
    shuffled = table.sample(frac=1, random_state=0)
    pd.testing.assert_frame_equal(gemm.fit(shuffled).explain(table), gemm.fit(table).explain(table))
