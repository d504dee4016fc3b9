"""Each notebook fits the very regression that its report prints, also once it is edited."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
import simulate_gemm as simulate
from running import run_cells
from samples import FIXTURES, ROOT, analysed

import analysis_utils as au
from analysis_utils.gemm import alignment
from analysis_utils.gemm.model import cost
from analysis_utils.kinds import KINDS
from analysis_utils.options import ANALYSING, OPTIONS, READING, of_kind
from analysis_utils.report.export import parameters_of, read_notebook
from analysis_utils.ring.simulate import simulate as simulate_ring

pytestmark = pytest.mark.slow

NUMBERS = ["alignment", "reference", "shapes", "effect", "low", "high", "p_value"]
EFFECTS_CELL = "alignment.is_misalignment"


def assert_same_fit(ours, reported):
    assert ours.model.formula == reported.model.formula
    pd.testing.assert_series_equal(ours.params, reported.params)
    pd.testing.assert_series_equal(ours.bse, reported.bse)


def assert_same_effects(names, series, dimension):
    effects = names["analysis"].model.effects
    reported = effects[(effects.series == series) & (effects.dimension == dimension)]
    assert len(reported) >= 2
    np.testing.assert_allclose(names["effects"].dropna()[NUMBERS], reported[NUMBERS])


def test_the_alignment_notebook_on_the_seed():
    names, series = (
        run_cells("gemm_alignment.ipynb", until=EFFECTS_CELL),
        "attention_prob_times_values",
    )
    assert_same_fit(names["fit"], names["analysis"].model.regressions[series])
    assert_same_effects(names, series, "k")


@pytest.mark.parametrize(("dimension", "name"), [(None, "gemm"), ("m", "gemm: m")])
def test_the_alignment_notebook_on_a_grid(dimension, name):
    sizes = product(
        np.add.outer(range(4096, 6144, 256), [-8, -4, -2, -1, 0]).ravel(),
        [4096, 4097, 4098, 4100, 4104, 4160],
        [2048, 4096],
    )
    shapes = simulate.shapes(*np.transpose(list(sizes)))
    table = simulate.sweep(simulate.Gpu(slowdown={1: 2, 2: 2}), shapes, np.random.default_rng(0))
    names = run_cells("gemm_alignment.ipynb", until=EFFECTS_CELL, run=table, dimension=dimension)
    assert_same_fit(names["fit"], names["analysis"].model.regressions[name])
    assert_same_effects(names, "gemm", dimension or "n")
    assert names["effects"].effect.min() == pytest.approx(0 if dimension else -0.46, abs=0.04)


@pytest.mark.parametrize("name", ["periodic_slowdown", "dips_at_aligned_k"])
def test_the_alignment_notebook_rejects_what_the_report_rejects(name):
    run = FIXTURES / "causes" / f"{name}.csv"
    names = run_cells("gemm_alignment.ipynb", until=EFFECTS_CELL, run=run)
    assert not names["is_believed"].all() and names["effects"].effect.dropna().empty


@pytest.mark.parametrize(
    ("formula", "reason"),
    [
        ("~ C(align_k)", "has no response"),
        ("C(align_k)", "has no response"),
        ("log_tflops ~ np.log(align_k - align_k)", "infinite values"),
        ("np.log(0 * tflops) ~ align_k", "infinite values"),
        ("log_tflops ~ alignk", "cannot be evaluated"),
    ],
)
def test_a_bad_formula_gets_one_line(formula, reason):
    data = alignment.design(analysed("cutlass-sweep").shapes_of())
    with pytest.raises(au.InputError, match=reason) as error:
        alignment.robust_weights(formula, data)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("notebook", "run"),
    [
        ("job_trace", "h200-vocabulary"),
        ("gemm_alignment", "gpt2-trace"),
        ("gemm_tiles", "gpt2-trace"),
        ("ring_waits", "h200-vocabulary"),
        ("request_latency", "ring-waits"),
        ("collective_hang", "inference-latency"),
    ],
)
def test_a_run_of_the_wrong_kind_gets_one_line(notebook, run):
    with pytest.raises(au.InputError, match=f"^{run}: is a .*$"):
        run_cells(f"{notebook}.ipynb", run=run)


def test_the_latency_notebook():
    names = run_cells("request_latency.ipynb")
    assert list(names["fits"]) == list(names["analysis"].regressions) and len(names["fits"]) == 3
    for group, fit in names["fits"].items():
        assert_same_fit(fit, names["analysis"].regressions[group])


def test_the_latency_notebook_with_another_formula():
    def drift(formula):
        names = run_cells(
            "request_latency.ipynb",
            lambda source: source.replace("np.log(seconds) ~ position", formula),
            until="statistics.drift(fits)",
        )
        return names["statistics"].drift(names["fits"])

    reported = analysed("inference-latency").drift.drop(columns="at")
    pd.testing.assert_frame_equal(drift("np.log(seconds) ~ I(position / position.std())"), reported)
    with pytest.raises(au.InputError, match="not seconds"):
        drift("seconds ~ position")
    with pytest.raises(au.InputError, match=r"no finite prediction|infinite values"):
        drift("np.log(seconds) ~ np.log(position)")


def test_the_ring_notebook(tmp_path):
    simulate_ring(16, 40, slow_ranks={3: 1e-3}).save(tmp_path / "ring.parquet")
    names = run_cells("ring_waits.ipynb", run=tmp_path / "ring.parquet")
    assert_same_fit(names["fit"], names["analysis"].regressions["fwd"])


@pytest.mark.parametrize("notebook", ["ring_waits.ipynb", "job_trace.ipynb"])
def test_the_regression_on_each_ranks_work(notebook):
    names = run_cells(notebook, run="slow-rank")
    assert_same_fit(names["work_fit"], names["analysis"].regressions["work"])


def test_the_report_fits_the_regression_behind_its_findings():
    names = run_cells("report.ipynb", until="analysis.main_regression):", run="h200-vocabulary")
    assert_same_fit(names["fit"], names["analysis"].regressions["gemm"])
    worst = alignment.effects(names["fit"]).effect.min()
    assert names["analysis"].conclusions[0].numbers["effect"] == pytest.approx(worst)


@pytest.mark.parametrize("kind", KINDS)
def test_each_kinds_notebook_has_its_options_as_parameters(kind):
    def parameters(name):
        return parameters_of(read_notebook(ROOT / "notebooks" / name))

    own = {option.name for option in of_kind(kind, READING + ANALYSING)}
    assert parameters(KINDS[kind].notebook) >= {"run", *own}
    assert parameters("report.ipynb") == {"run", *OPTIONS}
    assert parameters("compare.ipynb") >= {option.name for option in READING}


def test_the_tiles_notebook_on_the_seed():
    names = run_cells("gemm_tiles.ipynb")
    assert names["scatter"].idxmin()[1] == 128 and names["t_values"].idxmax() == 108
    assert np.abs(names["tiled"]).mean() < np.abs(names["smooth"]).mean() / 2
    fitted, kernel = names["coefficients"], cost.Kernel(names["tile"], names["sms"])
    costs = cost.Costs(*fitted[["launch", "flop", "balance", "start_up"]], 0, 1, 0.6)
    terms = cost.bare_terms(names["curve"], 0, 0)._replace(
        paddings=kernel.paddings(names["curve"]), exponents=np.array([*fitted[-2:], 0])
    )  # the formula in the notebook is the package's
    np.testing.assert_allclose(cost.waits(costs, terms).total, names["measured"] - names["full"])
    reported = names["analysis"].regime_regressions[names["regime"].series]
    assert_same_fit(names["regime_fit"], reported)


def test_the_tiles_notebook_on_other_sweeps():
    rng, gpu = np.random.default_rng(0), simulate.Gpu(sms=84)
    waves = simulate.sweep(gpu, simulate.shapes(n=np.arange(1024, 8192, 64)), rng, outliers=0.03)
    assert run_cells("gemm_tiles.ipynb", run=waves)["t_values"].idxmax() == 84
    only_k = simulate.sweep(gpu, simulate.shapes(k=np.arange(1024, 4096, 64)), rng)
    assert run_cells("gemm_tiles.ipynb", run=only_k)["t_values"].max() == 0
