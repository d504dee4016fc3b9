"""Marked cells, unnamed rivals and computed columns. The timings are invented."""

import numpy as np
import pandas as pd
import pytest

import analysis_utils as au

M = np.array([64, 128, 256, 512, 1024, 2048])
WORK = 2 * M * 2048 * 2048
OLD = np.array([11.31, 14.72, 21.15, 34.48, 60.93, 113.27])
NEW = np.array([9.12, 12.95, 17.44, 36.81, 49.56, 91.73])


@pytest.fixture
def load(tmp_path):
    def loaded(columns, **options):
        table = pd.DataFrame({"M": M, "N": 2048, "K": 2048} | columns)
        table.to_csv(tmp_path / "table.csv", index=False)
        return au.load(tmp_path / "table.csv", **options)

    return loaded


def assert_times(run, expected):
    assert set(run.table.op) == set(expected)
    for op, micros in expected.items():
        assert (run.table.seconds[run.table.op == op] * 1e6).tolist() == pytest.approx(micros, 5e-3)
    assert not run.context.get("dropped")


@pytest.mark.parametrize(
    "form",
    [
        *[
            "{} 🔴",
            "⚠️ {}",
            "{}†",
            "{} fallback",
            "{}*",
            "{}²",
            "{} (fallback)",
            "~{}",
            "≈ {}",
            "{}[^1]",
        ],
        *["{} us (109 GFLOPS)", "{} ± 0.2 us ✅", "{} :warning:", "{}<br>split-k", "{} (1.2x)"],
    ],
)
@pytest.mark.parametrize("clean", [0, 4])
def test_a_marked_number_is_that_number(load, form, clean):
    cells = [*map(str, NEW[:clean]), *map(form.format, NEW[clean:])]
    assert_times(load({"old (us)": OLD, "new (us)": cells}), {"old": OLD, "new": NEW})


@pytest.mark.parametrize(
    "cell",
    ["OOM", ">5", "<0.1", "≥ 5", "5+", "5-7", "900 (timeout)", "0", "3 min", "1,234k", "5 → 7"],
)
def test_a_timing_that_is_left_out_counts_as_dropped(load, cell):
    run = load({"old_us": OLD, "new_us": [*NEW[:4], cell, cell]})
    assert len(run.table) == 10
    assert run.context["dropped"]["rows"] == 2


def test_a_dash_is_not_dropped(load):
    assert_times(load({"a_us": OLD, "b_us": [*NEW[:5], "-"]}), {"a": OLD, "b": NEW[:5]})


def test_multiples(load):
    old = [f"{rate:.3f}M" for rate in M / OLD]
    new = [f"{rate * 1e3:.0f}k" for rate in M / NEW]
    assert_times(load({"old (tok/s)": old, "new (tok/s)": new}), {"old": OLD, "new": NEW})


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("{} (us / TFLOPS)", "{0} / {1:.2f}"),
        ("{} TFLOP/s (us)", "{1:.2f} ({0})"),
        ("{}", "{0} us ({1:.0f} TFLOPS)"),
    ],
)
def test_a_time_and_a_rate_in_one_cell(load, name, form):
    both = {"old": OLD, "new": NEW}
    cells = {name.format(op): list(map(form.format, t, WORK / t / 1e6)) for op, t in both.items()}
    assert_times(load(cells), both)


def test_two_timings_in_one_cell(load):
    cells = list(map("{} → {}".format, OLD, NEW))
    assert_times(load({"before → after (us)": cells}), {"before": OLD, "after": NEW})
    with pytest.raises(au.InputError, match="two numbers"):
        load({"time (us)": cells})


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"time_us": NEW, "ref_time_us": OLD}, {"ours": NEW, "ref": OLD}),
        ({"time_us": NEW, "ref_us": NEW * 1.004}, {"ours": NEW, "ref": NEW * 1.004}),
        ({"Time (us)": NEW, "Zed Time (us)": OLD}, {"unnamed": NEW, "Zed": OLD}),
        ({"tok/s": M / NEW * 1e6, "torch tok/s": M / OLD * 1e6}, {"ours": NEW, "torch": OLD}),
        ({"us": NEW, "cuBLAS us": OLD, "tflops": WORK / NEW / 1e6}, {"ours": NEW, "cuBLAS": OLD}),
        ({"Zed (us)": OLD, "Yak (us)": NEW, "tflops": WORK / NEW / 1e6}, {"Zed": OLD, "Yak": NEW}),
        ({"old_us": OLD, "new_us": NEW, "total_time_s": 3.5}, {"old": OLD, "new": NEW}),
        ({"time_us": NEW, "h2d_us": OLD, "compile_ms": OLD, "wall_time_us": OLD}, {"gemm": NEW}),
        ({"kernel_us": NEW, "copy_us": OLD, "tflops": WORK / NEW / 1e6}, {"gemm": NEW}),
        ({"time_us": OLD + NEW, "a_time_us": OLD, "b_time_us": NEW}, {"gemm": OLD + NEW}),
    ],
)
def test_a_timing_that_names_no_implementation(load, columns, expected):
    assert_times(load(columns), expected)


@pytest.mark.parametrize(
    "name", ["Δ (us)", "∆ (us)", "won (us)", "old / new TFLOPS", "over old TFLOPS"]
)
@pytest.mark.parametrize(
    "values", [OLD - NEW, abs(NEW - OLD), OLD / NEW, 100 * (OLD / NEW - 1), OLD + NEW]
)
def test_a_computed_column_is_no_series(load, name, values):
    unit = "TFLOPS" if "TFLOPS" in name else "us"
    run = load({f"old {unit}": OLD, f"new {unit}": NEW, name: values.round(2)})
    assert set(run.table.op) == {"old", "new"}
    assert name in run.table
    assert not run.context.get("dropped")


def test_a_third_kernel_stays(load):
    third = (OLD - NEW / 2).round(2)
    run = load({"a_us": OLD, "b_us": NEW, "delta rule (us)": third})
    assert_times(run, {"a": OLD, "b": NEW, "delta rule": third})


@pytest.mark.parametrize(
    ("name", "op"),
    [
        ("cuBLAS GFLOPs/s", "cuBLAS"),
        ("v2.10_us", "v2.10"),
        ("median_torch.mm_ms", "torch.mm"),
        ("Time (DeepGEMM, us)", "DeepGEMM"),
        ("cublas_ms", "cublas"),
    ],
)
def test_a_name_keeps_its_spelling(load, name, op):
    assert set(load({name: OLD, "other_us": NEW}).table.op) == {op, "other"}
