import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from samples import ROOT, h200, keys, record

import analysis_utils as au
from analysis_utils.cli import main
from analysis_utils.ring.simulate import simulate


def scaled(run, column, factor):
    return replace(run, table=run.table.assign(**{column: run.table[column] * factor}))


@pytest.mark.slow
def test_a_slowdown_of_one_operation_is_found_and_noise_is_not():
    run = au.load("cutlass-sweep")
    noise = np.random.default_rng(0).lognormal(0, 0.008, len(run.table))
    assert not au.compare(run, scaled(run, "tflops", noise)).has_fault

    slowed = scaled(run, "tflops", noise * np.where(run.table.op == "mlp_4h_to_h", 0.95, 1))
    found = au.compare(run, slowed).summary
    assert [group["name"] for group in found["groups"] if group["regressed"]] == ["mlp_4h_to_h"]
    assert found["groups"][0]["low"] < -0.05 < found["groups"][0]["high"]
    named = [row["op"] == "mlp_4h_to_h" for row in found["regressions"]]
    assert sum(named) > 300 and np.mean(named) > 0.95


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["vocabulary", "n_steps", "k_steps", "k_steps_tf32", "m_steps", "head_size", "n_waves"]
)
def test_the_two_repeats_of_a_real_sweep_pass(name):
    path = h200(name)
    run = au.load(path)
    first, second = (
        replace(run, table=rows) for _, rows in run.table.groupby(pd.read_csv(path).repeat)
    )
    comparison = au.compare(first, second)
    assert not comparison.has_fault and not comparison.is_inconclusive
    ratios = (
        second.table.set_index(["m", "n", "k"]).tflops
        / first.table.set_index(["m", "n", "k"]).tflops
    )
    assert comparison.summary["change"] == pytest.approx(ratios.median() - 1)


@pytest.mark.slow
def test_dips_that_come_and_rows_without_a_partner(write, tmp_path):
    def log(name, sizes, odd):
        return str(
            write(
                "".join(record(f"512x{k}x512", odd if k % 4 else 200 + k % 7) for k in sizes), name
            )
        )

    old, new = log("old", range(256, 384, 2), 200), log("new", range(260, 390, 2), 100)
    arguments = ["compare", old, new, "--json", "--check", "-o", str(tmp_path / "out.html")]
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    found = json.loads(result.stdout)
    assert (result.exit_code, len(found["came"]), found["went"]) == (1, 31, [])
    assert [row["k"] for row in found["unmatched"]] == [256, 258, 384, 386, 388]
    assert "Dips that came" in (tmp_path / "out.html").read_text()


def test_a_few_shapes_are_judged_only_if_they_were_repeated(write):
    once = "".join(record(f"op{i} (512x512x512)", 100) for i in range(3))
    run = au.load(write(once))
    assert keys(au.compare(run, scaled(run, "tflops", 0.9)))[0] == "cannot_tell"
    run = au.load(write(once * 5))
    assert au.compare(run, scaled(run, "tflops", 0.9)).has_fault
    assert not au.compare(run, scaled(run, "tflops", 0.99)).has_fault


def test_the_other_kinds():
    trace = au.load("inference-latency")
    assert au.compare(trace, scaled(trace, "seconds", 1.25)).summary["change"] == pytest.approx(
        -0.2
    )
    assert not au.compare(trace, scaled(trace, "seconds", 1.25), threshold=0.3).has_fault
    assert not au.compare(simulate(16, 32), simulate(16, 32, seed=1)).has_fault
    assert au.compare(simulate(16, 32), simulate(16, 32, slow_ranks={1: 1e-3})).has_fault
    healthy, hung = (
        au.load(ROOT / "tests/fixtures/gloo" / name / "json") for name in ("healthy", "victims")
    )
    assert au.compare(healthy, hung).summary["regressed"]
    assert not au.compare(hung, healthy).has_fault


def test_runs_with_nothing_in_common():
    with pytest.raises(au.InputError, match="is a ring run"):
        au.compare(au.load("h200-vocabulary"), au.load("ring-waits"))
    with pytest.raises(au.InputError, match="only a ring's waits"):
        au.compare(au.load("slow-rank", kind="ring"), au.load("ring-waits"))
    with pytest.raises(au.InputError, match="nothing to compare"):
        au.compare(simulate(4, 8), au.load("ring-waits"))


LAYERS = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]
GRID = [(2**i, n, k) for n, k in LAYERS for i in range(14)]
SQUARES = [(size,) * 3 for size in range(1024, 8193, 512)]
LINE = [(m, 4096, 4096) for m in range(1024, 16385, 512)]


def timed(shapes, seed, factor="1", **columns):
    """Simulated. `factor` is an expression in m, n and k, by which the time is multiplied."""
    table = pd.DataFrame(shapes, columns=list("mnk"))
    noise = np.random.default_rng(seed).lognormal(0, 0.005, len(table))
    time = (6 + 2 * table.m * table.n * table.k / 250e6) * noise * table.eval(factor)
    return table.assign(time_us=time, **columns)


def compared(before, after):
    return au.compare(au.load(before), au.load(after))


@pytest.mark.parametrize(
    ("shapes", "factor", "where", "rows", "regressed"),
    [
        (GRID, "0.9 + 0.5 * (m >= 1024)", "m ≥ 1,024", 16, True),
        (GRID, "1 + 0.5 * (m == 1)", "m = 1", 4, True),
        (GRID, "1 + 0.8 * (m * n > 8192 * 4096) * (m == 8192)", "", 2, False),
        (GRID * 5, "1 + 0.8 * (m * n > 8192 * 4096) * (m == 8192)", "", 2, True),
        (SQUARES, "1 + 0.3 * (m >= 7168)", "m ≥ 7,168", 3, False),
        (LINE, "1 + 0.2 * (4096 <= m <= 6656)", "m from 4,096 to 6,656", 6, True),
        (LINE, "1 + 0.1 * (4096 <= m <= 5120)", "m from 4,096 to 5,120", 3, False),
        (LINE, "1 + 0.2 * (4096 <= m <= 6144) * (m != 5120)", "m from 4,096 to 6,144", 5, True),
        (LINE * 3, "1 + 0.2 * (4096 <= m <= 5632)", "m from 4,096 to 5,632", 4, True),
        (
            GRID,
            "1 + 0.2 * (16 <= m <= 128) * (n == 28672)",
            "m from 16 to 128, n = 28,672 and k = 4,096",
            4,
            True,
        ),
    ],
)
def test_a_loss_in_part_of_a_sweep_never_passes(shapes, factor, where, rows, regressed):
    found = compared(timed(shapes, 0), timed(shapes, 1, factor))
    (part,) = found.summary["slower_parts"]
    assert (part["where"], part["rows"], found.has_fault) == (where, rows, regressed)
    assert keys(found)[0] == ("regression" if regressed else "cannot_tell")
    if where == "":
        assert found.summary["change"] == pytest.approx(0, abs=0.005)


def test_one_stray_of_little_weight_passes():
    found = compared(timed(GRID, 0), timed(GRID, 1, "1 + 0.5 * (m == 64) * (n == 6144)"))
    assert keys(found)[0] == "no_regression"


@pytest.mark.parametrize(("column", "name"), [("kernel", "gemm b"), ("method", "b")])
def test_the_slower_of_two_rivals_is_compared_too(column, name):
    def rivals(seed, factor):
        a, b = timed(SQUARES, seed), timed(SQUARES, seed + 1, factor)
        return pd.concat([a.assign(**{column: "a"}), b.assign(**{column: "b"})])

    found = compared(rivals(0, "1.03"), rivals(2, "1.8"))
    assert found.conclusions[0].numbers["change"] == {name: pytest.approx(-0.43, abs=0.01)}
    assert len(list(found.figures())) == 2
    assert keys(compared(rivals(0, "1.03"), rivals(2, "1.03")))[0] == "no_regression"


@pytest.mark.parametrize(
    ("dtype", "first"), [("fp8", "cannot_tell"), ("bfloat16", "no_regression")]
)
def test_another_data_type_never_passes(dtype, first):
    assert (
        keys(compared(timed(SQUARES, 0, dtype="bf16"), timed(SQUARES, 1, dtype=dtype)))[0] == first
    )
