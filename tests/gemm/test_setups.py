"""Grids, and tables with several data types or devices."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
import simulate_gemm as simulate
from samples import analysed, assert_finding, keys

import analysis_utils as au
from analysis_utils import gemm
from analysis_utils.comparing.findings import Comparison

pytestmark = pytest.mark.slow

ALIGNED = [*range(16, 129, 16), 160, 192, 224, *range(256, 2049, 256)]
IN_PAIRS = sorted([*range(1, 16), *ALIGNED, *np.add(ALIGNED, 1)])
WIDTHS = [512, 1024, 2048, 4096, 6144, 8192]


def grid(m=IN_PAIRS, n=WIDTHS, k=WIDTHS):
    return simulate.shapes(*np.transpose(list(product(m, n, k))))


def analyse(shapes, seconds, seed=0):
    table = simulate.measure(shapes, seconds, np.random.default_rng(seed), 0.02, outliers=0.01)
    return au.analyse(au.Run("gemm", table))


def roofline(shapes, tile=128):
    """Waiting for memory at a small m, and for whole tiles at a large one."""
    weights = shapes.n * shapes.k
    compute = 2 * np.ceil(shapes.m / tile) * tile * weights / 6e14
    return 4e-6 + np.maximum(compute, 2 * weights / 3e12)


def material(analysis):
    return [
        row for row in analysis.summary["alignment"] if row["significant"] and row["effect"] < -0.05
    ]


@pytest.mark.parametrize("seed", range(3))
def test_a_size_just_past_a_tile_is_not_blamed_on_alignment(seed):
    analysis = analyse(shapes := grid(), roofline(shapes), seed)
    assert not material(analysis)
    assert "alignment" not in set(analysis.dips.cause)
    assert_finding(analysis, "tile_steps", at=0, cause="tile", dimension="m", after=257)
    large = analysis.rows.query("m == 513 and n >= 4096 and k >= 4096")
    assert (large.cause == "tile").mean() > 0.8
    steps = {row["before"]: row for row in analysis.summary["boundaries"]}
    assert steps[512]["slowdown"] == pytest.approx(0.23, abs=0.03)
    assert steps[64]["cause"] is None


def test_misalignment_in_a_grid_is_not_blamed_on_tiles():
    shapes = grid()
    analysis = analyse(shapes, roofline(shapes, tile=1) * np.where(shapes.m % 4, 1.25, 1))
    effects = {row["alignment"]: row["effect"] for row in material(analysis)}
    assert effects == pytest.approx({1: -0.2, 2: -0.2}, abs=0.03)
    assert not any(row["significant"] for row in analysis.summary["boundaries"])


def test_misalignment_across_the_sweeps_of_a_grid():
    shapes = grid(n=[4096, 4097, 4098, 4100, 4104, 4160], k=[2048, 4096])
    analysis = analyse(shapes, roofline(shapes) * np.where(shapes.n % 8, 2, 1))
    effects = {(row["dimension"], row["alignment"]): row["effect"] for row in material(analysis)}
    assert effects == pytest.approx({("n", 1): -0.5, ("n", 2): -0.5, ("n", 4): -0.5}, abs=0.03)


def test_one_sweep_in_pairs_and_powers_of_two_show_no_misalignment():
    powers = 2 ** np.arange(13)
    for shapes in (grid(n=[8192], k=[8192]), grid(powers, powers[3:], powers[3:])):
        assert not material(analyse(shapes, roofline(shapes)))


def test_with_nothing_but_boundaries_the_cause_stays_open():
    shapes = grid(m=[size + extra for size in range(256, 1025, 256) for extra in (0, 1)])
    analysis = analyse(shapes, roofline(shapes))
    assert keys(analysis) == ["tile_steps", "unexplained_dips", "alignment_unknown", "hardware"]
    assert pd.isna(analysis.conclusions[0].numbers["cause"])


def test_alignment_is_judged_in_bytes():
    rng, shapes = np.random.default_rng(0), simulate.shapes(k=np.arange(4096, 4352))
    gpus = [
        simulate.Gpu(dtype="fp8", slowdown=dict.fromkeys([1, 2, 4, 8], 3)),
        simulate.Gpu(dtype="float32", peak_tflops=60, slowdown={1: 2, 2: 2}),
    ]
    analysis = au.analyse(au.load(pd.concat(simulate.sweep(gpu, shapes, rng) for gpu in gpus)))
    assert_finding(analysis, "misalignment", at=0, sufficient=16, element_bytes=1)
    assert_finding(analysis, "misalignment", at=1, sufficient=4, element_bytes=4)
    assert max(row["bytes"] for row in material(analysis)) == 8
    best = {
        dtype: au.advise(analysis.model, "4096x4096x4104", dtype=dtype).candidates
        for dtype in ("fp8", "float32")
    }
    assert au.advise(analysis.model, "4096x4096x4104", dtype="FP32").candidates == []
    with pytest.raises(au.InputError, match="There is no dtype int8"):
        au.advise(analysis.model, "4096x4096x4104", dtype="int8")
    assert (best["fp8"][0]["k"] % 16, best["float32"]) == (0, [])


def test_each_device_has_its_own_hardware():
    rng = np.random.default_rng(0)
    shapes = simulate.shapes(*rng.integers(8, 64, (2, 300)) * 64, k=rng.choice([512, 4096], 300))
    gpus = {"old": simulate.Gpu(sms=58, overhead=1e-4), "new": simulate.Gpu(sms=132)}
    table = pd.concat(simulate.sweep(gpu, shapes, rng).assign(device=d) for d, gpu in gpus.items())
    model = gemm.fit(table)
    assert {name: own.sms for name, own in model.devices.items()} == {"old": 58, "new": 132}
    assert model.devices["old"].overhead_seconds == pytest.approx(1e-4, rel=0.15)
    assert model.hardware.sms is None
    with pytest.raises(au.InputError, match=r"--device\. The run has new and old"):
        au.advise(model, "2048x2048x4096")
    old, new = (au.advise(model, "2048x2048x4096", device=name).summary for name in gpus)
    assert old["seconds"] > 1.1 * new["seconds"]


def vllm(version):
    return analysed(f"corpus/tables/h100_vllm_{version}.parquet")


def test_aiconfigurator_tile_steps():
    analysis = vllm("0.24.0")
    assert len(analysis.run.table) == 107_188
    assert not material(analysis)
    assert "alignment" not in set(analysis.dips.cause)
    rows = analysis.summary["boundaries"]
    cost = {row["before"]: row["slowdown"] for row in rows if row["series"] == "gemm (bfloat16)"}
    assert [cost[256], cost[512], cost[1024]] == pytest.approx([0.08, 0.06, 0.05], abs=0.01)
    assert max(value for size, value in cost.items() if size <= 192) < 0.015


def test_aiconfigurator_releases_compared():
    comparison = Comparison(vllm("0.19.0"), vllm("0.24.0"), threshold=0.03)  # fitted already
    changes = dict(zip(comparison.groups.name, 1 + comparison.groups.change, strict=True))
    expected = {"gemm (bfloat16)": 1.02, "gemm (fp8)": 0.87, "gemm (fp8_block)": 0.54}
    assert changes == pytest.approx(expected, abs=0.01)
    assert {row["series"] for row in material(vllm("0.19.0"))} == {"gemm (fp8_block)"}


def test_two_vocabularies_swept_over_the_tokens():
    shapes = grid(m=range(256, 8193, 256), n=[50257, 50304], k=[768])
    (effect,) = material(analyse(shapes, roofline(shapes) * np.where(shapes.n % 2, 4, 1)))
    assert (effect["dimension"], effect["effect"]) == ("n", pytest.approx(-0.75, abs=0.01))


def test_a_handful_of_sizes_still_shows_misalignment():
    table = simulate.shapes(8192, [50257, 50264, 50304, 50432], 768)
    run = au.load(table.assign(time_ms=[3.18, 1.055, 1.047, 1.06]))
    analysis = au.analyse(run)
    ratio = pytest.approx(3.01, abs=0.005)
    assert_finding(analysis, "misaligned_pairs", at=0, sizes={"n": 50257}, time_ratio=ratio)
    assert analysis.dips[["n", "cause"]].values.tolist() == [[50257, "alignment"]]
    advice = au.advise(run, "8192x50257x768")
    assert advice.summary["seconds"] == pytest.approx(3.18e-3)
    assert advice.candidates[0]["speedup"] == pytest.approx(3.03, abs=0.02)


@pytest.mark.parametrize("tick", [1e-5, 1e-4, 1.024e-6])
def test_rounded_times_invent_no_cause(tick):
    shapes = simulate.shapes(n=np.arange(512, 8192, 64))
    seconds = np.round(2 + shapes.n / 400) * tick
    analysis = au.analyse(au.load(shapes.assign(seconds=seconds)))
    assert analysis.dips.empty and analysis.model.hardware.sms is None
    assert_finding(analysis, "coarse_timer", step_seconds=pytest.approx(tick))


def test_an_impossible_speed_is_the_first_finding():
    run = au.load(simulate.shapes(k=[4096, 8192]).assign(time_us=0.2))
    assert keys(au.analyse(run))[0] == "impossible_speed"


def test_a_size_inside_a_tile_does_not_borrow_the_step_past_it():
    model = analyse(shapes := grid(), roofline(shapes)).model
    asked = simulate.shapes(m=[505, 511, 513], n=8192, k=8192)
    assert model.predict(asked).seconds.tolist() == pytest.approx(
        roofline(asked).tolist(), rel=0.06
    )
