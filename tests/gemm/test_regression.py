"""The alignment regression is well-posed, and its effects survive an edited formula."""

import json
import os
import platform
import re
import subprocess
import sys
from functools import cache

import numpy as np
import pandas as pd
import pytest
import simulate_gemm as simulate
import statsmodels.formula.api as smf
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import analysed

import analysis_utils as au
from analysis_utils.gemm import alignment, sweeps
from analysis_utils.gemm.shapes import FITTED_COLUMNS

NUMBERS = ["effect", "low", "high"]


@cache
def seed_design():
    data = alignment.design(analysed("cutlass-sweep").shapes_of())
    formula = alignment.formula(data)
    data["weight"] = alignment.robust_weights(formula, data)
    return formula, data[data.weight > 0]


def edited(old="", new=""):
    formula, kept = seed_design()
    assert old in formula
    fit = smf.wls(formula.replace(old, new), kept, weights=kept.weight).fit()
    return alignment.effects(fit).set_index("alignment")[NUMBERS]


def flattened(value):
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return [leaf for item in items for leaf in flattened(item)]
    return [value]


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="it picks x86 kernels")
def test_another_processor_gives_the_same_summary():
    oldest = {
        "OPENBLAS_CORETYPE": "Nehalem",
        "NPY_DISABLE_CPU_FEATURES": "X86_V3 X86_V4 AVX512_ICL AVX512_SPR",
    }
    command = [sys.executable, "-m", "analysis_utils", "summary", "cutlass-sweep", "--json"]
    there = json.loads(subprocess.check_output(command, env=os.environ | oldest))
    assert flattened(there) == pytest.approx(flattened(analysed("cutlass-sweep").summary), abs=1e-6)


@pytest.mark.filterwarnings("error")
@settings(max_examples=15)
@given(
    start=st.sampled_from([8, 256, 4000]),
    step=st.sampled_from([1, 2, 8, 24, 32]),
    count=st.integers(16, 90),
    dimensions=st.sampled_from(["k", "n", "nk", "mnk"]),
    noise=st.sampled_from([0, 0.02]),
)
def test_every_design_has_full_rank(start, step, count, dimensions, noise):
    shapes = simulate.shapes(**dict.fromkeys(dimensions, start + step * np.arange(count)))
    rng = np.random.default_rng(count)
    table = simulate.sweep(simulate.Gpu(slowdown={2: 2}), shapes, rng, noise=noise, outliers=0.1)
    found = alignment.estimate(sweeps.distinct_shapes(sweeps.measurements(table)))
    assert found.regressions or re.search("too few shapes|never varies", found.caveats["gemm"][-1])
    for result in found.regressions.values():
        assert np.linalg.cond(result.model.exog) < 1e9


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("C(align_k)", "0 + C(align_k)"),
        ("C(align_k)", "C(align_k, Treatment(64))"),
        ("C(align_k)", "C(align_k, Sum)"),
        ("log_tflops", "np.log2(tflops)"),
        ("log_tflops", "np.log(tflops / 312)"),
        pytest.param(
            "C(block)",
            "C(block) + I(2 * log_work)",
            marks=pytest.mark.filterwarnings("ignore:The design matrix is rank-deficient"),
        ),
    ],
)
def test_the_same_model_has_the_same_effects(old, new):
    pd.testing.assert_frame_equal(edited(old, new), edited(), atol=1e-9)


@pytest.mark.parametrize("response", ["tflops", "np.log(1e6 * seconds)"])
def test_another_response_still_gives_fractions_of_throughput(response):
    found = edited("log_tflops", response)
    assert found.effect.tolist() == pytest.approx(edited().effect.tolist(), abs=0.025)
    assert ((found.low < found.effect) & (found.effect < found.high)).all()


def test_a_term_that_is_scaled_by_its_own_column():
    scaled = edited("C(align_k)", "I((align_k - align_k.mean()) / align_k.std())")
    pd.testing.assert_frame_equal(scaled, edited("C(align_k)", "align_k"))


def test_a_slope_in_alignment_costs_the_same_at_each_halving():
    per_halving = np.log1p(edited("C(align_k)", "np.log2(align_k)").effect) / [5, 4, 3, 2, 1]
    assert per_halving.tolist() == pytest.approx([per_halving[2]] * 5)
    assert -0.1 < per_halving[2] < -0.02


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("log_tflops", "np.sqrt(tflops)", r"response np.sqrt\(tflops\) gives no ratio"),
        ("C(align_k)", "align_k.rank()", "depends on other rows"),
        ("C(align_k)", "I(k % 8 == 0)", "No term of the formula depends on align_k"),
    ],
)
def test_a_formula_that_shows_no_effect_is_refused(old, new, message):
    with pytest.raises(au.InputError, match=message):
        edited(old, new)


def test_a_model_shows_its_results():
    model, series = analysed("cutlass-sweep").model, "attention_prob_times_values"
    effects = model.effects.set_index(["series", "alignment"]).effect
    coefficient = model.regressions[series].params["C(align_k)[T.64]"]
    assert effects[series, 2] == pytest.approx(np.expm1(-coefficient))
    assert "WLS Regression Results" in str(model.regressions[series].summary())
    for shown in (str(model.summary()), model._repr_html_()):
        assert "−26%" in shown and "256×128" in shown


def test_a_name_in_the_summary_stays_text():
    table = analysed("h200-vocabulary").run.table.assign(op="<b>x</b>")
    assert "&lt;b&gt;x" in au.analyse(au.Run("gemm", table)).model._repr_html_()


def test_every_column_of_the_fitted_shapes_is_described():
    assert list(analysed("cutlass-sweep").shapes_of()) == list(FITTED_COLUMNS)
