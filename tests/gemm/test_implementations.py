"""Implementations that ran the same shapes. All timings but the fixtures' are simulated."""

from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd
import pytest
from samples import FIXTURES, analysed, assert_finding, keys, report_parts

import analysis_utils as au
from analysis_utils.all_clear import AllClear
from analysis_utils.gemm import implementation_views
from analysis_utils.gemm.implementations.names import rival_groups

SWEEP = pd.DataFrame({"m": np.arange(1024, 4096, 128), "n": 4096, "k": 4096})
GRID = pd.DataFrame(product(2 ** np.arange(3, 13), [1024, 2048, 4096, 8192]), columns=["m", "n"])
GRID["k"] = 4096


def timed(factor="1", shapes=SWEEP, seed=0, noise=0.01, **labels):
    errors = np.exp(np.random.default_rng(seed).normal(0, noise, len(shapes)))
    usual = 10 + 2.0 * shapes.m * shapes.n * shapes.k / 250e6
    return shapes.assign(time_us=usual * shapes.eval(factor) * errors, **labels)


def analyse(*tables):
    analysis = au.analyse(au.load(pd.concat(tables, ignore_index=True)))
    assert report_parts(analysis)
    return analysis


def against_cublas(factor, shapes=SWEEP, noise=0.01, column="provider"):
    mine = timed(factor, shapes, 1, noise, **{column: "mine"})
    return analyse(mine, timed("1", shapes, 2, noise, **{column: "cublas"}))


def pairs(analysis):
    return [(each["name"], each["against"]) for each in analysis.summary["implementations"]]


def brackets(analysis):
    (found,) = analysis.summary["implementations"]
    return [tuple(each.values()) for each in found["crossovers"]]


def test_a_change_of_the_lead_comes_first():
    analysis = analysed(FIXTURES / "causes" / "two_kernels.csv")
    found = assert_finding(analysis, "lead_changes", at=0, name="custom", against="cublas").numbers
    assert brackets(analysis) == [("m", 96, 128)]
    assert found["low"] < found["ratio"] == pytest.approx(0.84, abs=0.01)
    assert analysis.headline().name == "implementations"
    assert "custom up to m = 96" in analysis.change.text
    intercept = analysis.paired_regression[1].params["Intercept"]
    assert np.exp(intercept) == pytest.approx(found["ratio"])


@pytest.mark.parametrize("name", ["type_in_kernel.csv", "../h200/k_steps.csv"])
def test_other_types_and_a_librarys_choices_are_no_rivals(name):
    analysis = analysed(FIXTURES / "causes" / name)
    assert pairs(analysis) == [] and analysis.paired_regression is None
    assert implementation_views.contests(analysis) is implementation_views.kernels(analysis) is None


@pytest.mark.parametrize(
    ("names", "are_declared", "expected"),
    [
        ("my_kernel,torch.mm", False, ["torch.mm,my_kernel"]),
        ("Triton,cuBLAS,torch", False, ["cuBLAS,torch,Triton"]),
        ("torch.mm,torch.bmm", False, []),
        ("qkv,mlp", False, []),
        ("a,b", False, []),
        ("b,a", True, ["b,a"]),
        ("fwd,bwd", True, []),
        ("a_nn,b_tn", True, []),
        ("a,b_tn", True, ["a,b_tn"]),
        ("gemm bias=0,gemm bias=1", False, []),
        ("gemm method=a,gemm method=b", False, ["a,b"]),
        ("2.10.0,2.9.1", True, ["2.9.1,2.10.0"]),
        ("after,before", False, ["before,after"]),
        ("cublas_fp16,triton_fp8", True, []),
        ("cublas,triton_fp8", True, []),
        ("my fwd,torch fwd,my bwd,torch bwd", True, ["torch fwd,my fwd", "torch bwd,my bwd"]),
    ],
)
def test_which_names_are_rivals(names, are_declared, expected):
    ops = names.split(",")
    series = pd.DataFrame({"op": ops, "implementation": ops if are_declared else ""})
    groups = rival_groups(series.assign(setup="", dtype=""))
    assert [",".join(group.name) for group in groups] == expected


@pytest.mark.parametrize("column", ["provider", "kernel", "name"])
def test_a_dip_in_the_slower_one_still_follows(column):
    analysis = against_cublas("1.5 + 1.5 * (m == 2048)", column=column)
    assert_finding(analysis, "implementations_differ", at=0, name="mine", against="cublas")
    assert analysis.dips.m.tolist() == [2048] and len(analysis.rows) == 2 * len(SWEEP)


def test_a_lead_that_changes_twice():
    analysis = against_cublas("1.3 - 0.6 * (2000 < m < 3000)")
    assert brackets(analysis) == [("m", 1920, 2048), ("m", 2944, 3072)]


def test_the_columns_of_torch_compare_are_rivals():
    assert pairs(analysed(FIXTURES / "pasted" / "torch_compare.txt")) == [("second", "first")]


def test_a_tie_must_be_earned():
    assert isinstance(assert_finding(against_cublas("1"), "equally_fast", at=0), AllClear)
    noisy = against_cublas("1", SWEEP[:8], noise=0.08)
    assert keys(noisy)[0] == "implementations_unclear" and brackets(noisy) == []
    assert keys(against_cublas("1 + (m == 2048)"))[0] != "equally_fast"
    assert keys(against_cublas("1 + 0.2 * (m > 3500)"))[0] == "implementations_differ"


@pytest.mark.parametrize("rows", [1, 2, 3, 4])
def test_a_few_rows(rows):
    (found,) = against_cublas("0.7", SWEEP[:rows]).summary["implementations"]
    assert found["low"] < 0.7 < found["high"] < 1 and found["differs"]


@pytest.mark.parametrize(
    ("factor", "expected"),
    [("0.7 + 0.7 * (m > 100)", ("m", 64, 128)), ("0.7 + 0.7 * (n > 3000)", ("n", 2048, 4096))],
)
def test_a_grid(factor, expected):
    assert brackets(against_cublas(factor, GRID)) == [expected]


def test_scattered_shapes():
    sizes = 64 * np.random.default_rng(0).integers(4, 128, (60, 3))
    analysis = against_cublas("0.7 + 0.7 * (k > 4000)", pd.DataFrame(sizes, columns=list("mnk")))
    ((dimension, before, after),) = brackets(analysis)
    assert dimension == "k" and 3500 < before < 4000 < after < 4500


def test_unequal_misalignment_is_no_crossover():
    shapes = pd.DataFrame({"m": 4096, "n": 4096, "k": np.arange(2048, 2304, 2)})
    analysis = against_cublas("0.8 + 0.8 * (k % 8 > 0)", shapes)
    assert_finding(analysis, "implementations_misalignment", ratio=pytest.approx(2, rel=0.02))
    assert brackets(analysis) == [] and "misalignment" in keys(analysis)
    assert "At misaligned sizes, use cublas" in analysis.change.text


def test_each_operation_and_type_has_its_own_rivals():
    setups = list(product(["qkv", "mlp"], ["bf16", "fp8"]))
    mine = [timed(f"{0.5 + i / 2}", op=o, dtype=t, impl="mine") for i, (o, t) in enumerate(setups)]
    theirs = [timed("1", SWEEP[4:], 1, op=o, dtype=t, impl="torch") for o, t in setups]
    found = analyse(*mine, *theirs).summary["implementations"]
    assert sorted(each["ratio"] for each in found) == pytest.approx([0.5, 1, 1.5, 2], rel=0.02)
    assert {each["shapes"] for each in found} == {len(SWEEP) - 4}


def test_the_best_of_three_is_advised():
    factors = {"cublas": "1", "a": "0.9 - 0.5 * (m < 1500)", "b": "0.6"}
    analysis = analyse(*(timed(f, seed=i, impl=n) for i, (n, f) in enumerate(factors.items())))
    assert pairs(analysis) == [("a", "cublas"), ("b", "cublas")]
    assert analysis.change.text == "Use a where m ≤ 1,408, and otherwise b."


def test_many_kernels_are_ranked():
    names = [f"gemm_f16_{16 * i}x128" for i in range(1, 31)]
    analysis = analyse(*(timed(f"{3 - i / 15}", seed=i, kernel=n) for i, n in enumerate(names)))
    assert_finding(analysis, "best_kernel", at=0, kernel=names[-1], kernels=30)
    assert analysis.kernel_ranking.shapes.sum() == len(analysis.run.table)
    assert {against for _, against in pairs(analysis)} == {names[-1]}


def test_saved_tables_give_the_same_comparison(tmp_path):
    run = au.load(FIXTURES / "causes" / "two_kernels.csv")
    run.save(tmp_path / "tidy.csv")
    again = au.load(tmp_path / "tidy.csv")
    assert again.table.op.tolist() == run.table.op.tolist()
    for saved in (again, replace(run, table=run.table.drop(columns="implementation"))):
        assert brackets(au.analyse(saved)) == [("m", 96, 128)]


def test_compare_estimates_the_same_ratio():
    old, new = timed(seed=2), timed("1.2", seed=1)
    change = au.compare(au.load(old), au.load(new)).summary["change"]
    (found,) = against_cublas("1.2").summary["implementations"]
    assert 1 / (1 + change) == pytest.approx(found["ratio"], rel=0.01)


def layers(**factors):
    """A model's layers at several m. Each rival takes cuBLAS's time, times its function's value."""
    rng = np.random.default_rng(0)
    weights = [(4096, 4096), (6144, 4096), (28672, 4096), (4096, 14336)]
    table = pd.DataFrame(
        [(m, n, k) for n, k in weights for m in 2 ** np.arange(12)], columns=["m", "n", "k"]
    )
    cublas = 5 + table.n * table.k * np.maximum(table.m, 150) / 2e8
    for name, factor in {"cublas": lambda shapes: 1, **factors}.items():
        table[f"{name}_us"] = cublas * factor(table) * rng.normal(1, 0.01, len(table))
    return au.analyse(au.load(table))


@pytest.mark.parametrize(
    ("factors", "advice"),
    [
        (
            {"ours": lambda t: np.where(t.k == 14336, 1.1, 0.8)},
            "Use ours up to k = 4,096, and cublas from k = 14,336 on.",
        ),
        (
            {"ours": lambda t: np.where((t.m <= 64) & (t.n == 4096), 1.4, 0.8)},
            "Use cublas where m ≤ 64 and n = 4,096, and otherwise ours.",
        ),
        (
            {"gemv": lambda t: np.where(t.m <= 16, 0.5, np.nan), "triton": lambda t: 0.9},
            "Use gemv where m ≤ 16, and otherwise triton.",
        ),
        (
            {"gemv": lambda t: np.where(t.m <= 16, 0.5, np.nan)},
            "Use gemv where m ≤ 16, and otherwise cublas.",
        ),
        (
            {"ours": lambda t: np.where(t.k == 14336, 1.2, 0.7), "triton": lambda t: 0.88},
            "Use triton where k = 14,336, and otherwise ours.",
        ),
    ],
)
def test_the_advice_names_the_sizes_at_which_each_is_fastest(factors, advice):
    assert layers(**factors).next_steps[0] == advice


def test_equal_rivals_on_a_grid_get_no_ranges():
    assert [pair["differs"] for pair in layers(ours=lambda t: 1).summary["implementations"]] == [
        False
    ]


def test_rivals_that_share_no_shape_or_no_work_are_not_judged():
    m = 1024 + 128 * np.arange(16)
    table = pd.DataFrame({"m": m, "n": 4096, "k": 4096})
    in_turns = table.assign(impl=["cublas", "ours"] * 8, time_us=m / 8)
    more_work = table.assign(torch_us=m / 8, triton_us=m / 9, ours_with_copy_us=m / 6)
    for run, names in ((in_turns, "cublas and ours"), (more_work, "ours_with_copy")):
        gaps = [part.what for part in au.analyse(au.load(run)).unjudged]
        assert gaps == [f"{names} against the others"]


def test_a_part_of_a_timing_is_no_rival():
    analysis = layers(ours=lambda t: 1.2, ours_kernel_only=lambda t: 0.8)
    assert analysis.next_steps[0] == "Use cublas, and not ours." and not analysis.unjudged
