import numpy as np
import pytest
import simulate_gemm as simulate
from samples import assert_finding

import analysis_utils as au
from analysis_utils.gemm import alignment, sweeps

PLANTED = {1: -0.5, 2: -0.26, 4: -0.12, 8: -0.02}
NOISE = {"noise": 0.02, "correlation": 0.7, "outliers": 0.04}


def estimate(table):
    return alignment.estimate(sweeps.distinct_shapes(sweeps.measurements(table)))


@pytest.mark.slow
def test_intervals_cover_planted_effects():
    rng = np.random.default_rng(0)
    covered = []
    for _ in range(60):
        table = simulate.planted_alignment(np.arange(257, 513), PLANTED, rng, **NOISE)
        effects = estimate(table).effects
        truth = effects.alignment.map(PLANTED).fillna(0)
        covered += truth.between(effects.low, effects.high).tolist()
    assert len(covered) == 60 * 6
    assert 0.90 <= np.mean(covered) <= 0.99


@pytest.mark.parametrize("dimension", ["m", "n", "k"])
@pytest.mark.parametrize("step", [1, 2, 8, 32])
def test_tiles_and_waves_are_not_mistaken_for_alignment(dimension, step):
    shapes = simulate.shapes(**{dimension: 256 + step * np.arange(200)})
    table = simulate.sweep(simulate.Gpu(), shapes, np.random.default_rng(step), **NOISE)
    assert not estimate(table).effects.significant.any()


def test_dimensions_that_move_together_are_not_separated():
    sizes = np.arange(1024, 1424, 2)
    gpu = simulate.Gpu(slowdown={2: 2, 4: 2})
    table = simulate.sweep(gpu, simulate.shapes(n=sizes, k=sizes), np.random.default_rng(0))
    analysis = au.analyse(au.Run("gemm", table))
    summary = analysis.summary
    assert summary["alignment"] == []
    assert summary["joint_alignment"][0]["dimensions"] == ["n", "k"]
    assert_finding(analysis, "misalignment", at=0, dimensions=["n", "k"])


def test_two_misaligned_sizes_cost_no_more_than_one():
    rng = np.random.default_rng(0)
    gpu = simulate.Gpu(slowdown={1: 3, 2: 2, 4: 2}, bandwidth=np.inf, overhead=0)
    table = simulate.sweep(gpu, simulate.shapes(*rng.integers(4096, 8192, (3, 600))), rng)
    effects = au.analyse(au.Run("gemm", table)).summary["alignment"]
    odd = {row["dimension"]: row["effect"] for row in effects if row["alignment"] == 1}
    assert odd == pytest.approx({"m": 0, "n": -2 / 3, "k": -2 / 3}, abs=0.03)


def test_what_cannot_be_estimated_is_said():
    rng = np.random.default_rng(0)
    found = estimate(simulate.planted_alignment(np.arange(256, 316, 2), PLANTED, rng))
    caveats = " ".join(found.caveats["gemm"])
    assert "Alignment 1 of k was never measured" in caveats
    # 256 is the only multiple of 64, and the only size that fits two tiles.
    assert "Alignment 64 of k cannot be separated" in caveats
    assert set(found.effects.reference) == {32}
    few = estimate(simulate.planted_alignment(np.arange(256, 264), PLANTED, rng))
    assert few.effects.empty
    assert "too few shapes" in few.caveats["gemm"][-1]
