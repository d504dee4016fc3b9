"""No finding on the bundled runs hangs on the exact value of a threshold."""

from functools import cache

import numpy as np
import pytest
from samples import assert_finding, keys

import analysis_utils as au
from analysis_utils.gemm import settings

pytestmark = pytest.mark.slow

NAMES = [name for name in vars(settings) if name.isupper()]


@cache
def loaded(name):
    return au.load(name)


def assert_misalignment(analysis, size, effect):
    effect = pytest.approx(effect, abs=0.005)
    assert_finding(analysis, "misalignment", at=0, dimensions=[size], effect=effect, sufficient=8)


def assert_the_findings_hold():
    seed = au.analyse(loaded("cutlass-sweep"))
    assert_misalignment(seed, "k", -0.26)
    assert keys(seed)[1] == "tile_padding"
    assert (seed.model.hardware.tile, seed.model.hardware.sms) == ((256, 128), 108)
    assert seed.regimes.dimension.tolist() == ["k", "k"]
    vocabulary = au.analyse(loaded("h200-vocabulary"))
    assert_misalignment(vocabulary, "n", -0.87)
    assert vocabulary.model.hardware.sms == 132


def move(monkeypatch, name, direction):
    value = getattr(settings, name)
    moved = np.multiply(value, 1 + direction / 5).tolist()
    monkeypatch.setattr(settings, name, round(moved) if isinstance(value, int) else moved)


@pytest.mark.parametrize("direction", [-1, 1])
@pytest.mark.parametrize("seed", range(4))
def test_every_threshold_moves_by_a_fifth(monkeypatch, seed, direction):
    """All at once, in mixed directions. benchmarks/bench_gemm_settings.py moves them singly."""
    signs = np.random.default_rng(seed).choice([-1, 1], len(NAMES))
    for name, sign in zip(NAMES, signs.tolist(), strict=True):
        move(monkeypatch, name, sign * direction)
    assert_the_findings_hold()


def test_a_threshold_that_is_far_off_does_change_them(monkeypatch):
    monkeypatch.setattr(settings, "MATERIAL", 0.5)
    with pytest.raises(AssertionError):
        assert_the_findings_hold()
