"""What is a rival, what has failed, and what a comma means. The timings are invented."""

import re

import numpy as np
import pandas as pd
import pytest

import analysis_utils as au

M = 2 ** np.arange(4, 13)
US = (9 + M * 0.05).round(2)
FAST = (US * 0.7 + np.resize([0.1, -0.1, 0.2], 9)).round(2)


def frame(columns):
    return pd.DataFrame({"M": M, "N": 2048, "K": 2048} | columns)


@pytest.fixture
def load(tmp_path):
    def loaded(*tables):
        pd.concat(map(frame, tables)).to_csv(tmp_path / "t.csv", index=False, sep=";")
        return au.load(tmp_path / "t.csv")

    return loaded


@pytest.mark.parametrize("name", ["compile", "torch.compile", "max_autotune", "jit"])
def test_a_compiled_call_is_a_rival_and_compiling_is_not(load, name):
    assert set(load({"eager_us": US, f"{name}_us": FAST}).table.op) == {"eager", name}
    for once in (np.resize([31.5, 29.5, 33.5], 9), US * 900):
        run = load({"a_us": US, "b_us": FAST, f"{name}_us": once})
        assert set(run.table.op) == {"a", "b"}
        assert "uncompared_columns" not in run.context


@pytest.mark.parametrize(("name", "values"), [("marlin_us", FAST), ("% of cuBLAS", 76.5)])
def test_a_rival_that_is_no_series_is_not_judged(load, name, values):
    unjudged = au.analyse(load({"time_us": US, name: values})).unjudged
    assert [part.is_important for part in unjudged if name in part.what] == [True]


@pytest.mark.parametrize("name", ["min_us", "h2d_us", "kernel_us", "p99_us", "% of peak"])
def test_a_statistic_or_a_part_is_no_gap(load, name):
    assert "uncompared_columns" not in load({"time_us": US, name: FAST}).context


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("torch_version", ["2.1", "2.10"], {"torch 2.1", "torch 2.10"}),
        ("branch", ["main", "fix"], {"main", "fix"}),
        ("mode", ["eager", "compile"], {"eager", "compile"}),
        ("node", ["a", "b"], {"gemm"}),
    ],
)
def test_versions_in_long_form(load, name, values, expected):
    run = load({name: values[0], "us": US}, {name: values[1], "us": US * 1.02})
    assert set(run.table.op) == expected
    assert set(run.table.get("implementation", ["gemm"])) == expected


def test_a_choice_for_each_shape_is_no_implementation(load):
    assert "implementation" not in load({"us": US, "algo": np.where(M > 99, "a", "b")}).table


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (["out_cublas", "out_triton"], {"cublas", "triton"}),
        (["torch-2.9", "torch-2.10"], {"torch 2.9", "torch 2.10"}),
        (["cublas_1", "cublas_2"], {"gemm"}),
        (["cublas_a100", "triton_h100"], {"gemm"}),
    ],
)
def test_files_that_name_their_makers(tmp_path, files, expected):
    for name, times in zip(files, (US, FAST), strict=True):
        frame({"us": times}).to_csv(tmp_path / f"{name}.csv", index=False)
    assert set(au.load(tmp_path).table.op) == expected


@pytest.mark.parametrize(
    ("name", "good", "bad", "lost"),
    [
        ("status", "PASS", "FAIL", 9),
        ("is_correct", True, False, 9),
        ("passed", 1, 0, 9),
        ("failed", "no", "yes", 9),
        ("status", "done", "cached", 0),
        ("status", 1, 0, 0),
        ("result", "ok", "error: 1e-3", 0),
        ("cache_valid", True, False, 0),
    ],
)
def test_failed_rows_are_dropped(load, name, good, bad, lost):
    run = load({"impl": "a", "us": US, name: good}, {"impl": "b", "us": FAST, name: bad})
    assert len(run.table) == 18 - lost
    assert run.context.get("dropped", {}).get("rows", 0) == lost


def test_a_verdict_on_one_column_and_on_all_rows(load):
    run = load({"a_us": US, "b_us": FAST, "b_correct": M < 4096})
    assert run.table.op.value_counts().to_dict() == {"a": 9, "b": 8}
    with pytest.raises(au.InputError, match="remove status"):
        load({"us": US, "status": "FAILED"})


@pytest.mark.parametrize(("other", "scale"), [("-4.5%", 1e-9), ("4,5", 1e-12), ("7", None)])
def test_other_cells_settle_a_comma(load, other, scale):
    nanos = (US * 1000).round().astype(int)
    table = {"time (ns)": [f"{n:,}" for n in nanos], "change": other, "cuda_version": "12.4"}
    if scale:
        assert load(table).table.seconds.tolist() == pytest.approx(nanos * scale)
    else:
        with pytest.raises(au.InputError, match="comma"):
            load(table)


def test_markdown_breaks_and_headings(tmp_path):
    rows = "".join(f"| {m} | 64 | 64 | {a} | {b} |\n" for m, a, b in zip(M, US, FAST, strict=True))
    table = "| M | N | K | a<br>(us) | b<br/>(us) |\n|-|-|-|-|-|\n" + rows
    (tmp_path / "t.md").write_text(f"## Run 1\n\n{table}\n## Run 2\n\n{table}")
    run = au.load(tmp_path / "t.md")
    assert set(run.table.op) == {"a", "b"}
    assert not any("Dropped" in note for note in run.notes)


def test_other_types_get_their_ratio(load):
    run = load({"torch_bf16_us": US, "marlin_w4a16_us": US * 1.25})
    assert any("1.25" in note and "0.80" in note for note in run.notes)


def test_a_time_and_its_throughput_fix_a_rivals_unit(load):
    own = {"b-latency": FAST / 1e3, "b-tflops": 2 * M * 2048**2 / FAST / 1e6}
    table = load({"a-latency": US / 1e3, "b-accuracy": (M < 4096) * 1} | own).table
    assert table.seconds[table.op == "a"].tolist() == pytest.approx(US / 1e6)
    assert table.op.value_counts().to_dict() == {"a": 9, "b": 8}


def test_a_rival_without_a_unit_is_not_judged_until_it_is_stated(load, tmp_path):
    run = load({"a_latency": US / 1e3, "b_tflops": 2 * M * 2048**2 / FAST / 1e6})
    (gap,) = [part for part in au.analyse(run).unjudged if "a_latency" in part.what]
    assert "--unit" in gap.remedy
    assert set(au.load(tmp_path / "t.csv", unit="ms").table.op) == {"a", "b"}


@pytest.mark.parametrize(
    ("times", "is_a_rival"), [(M * 40.0, True), (US + 30, False), (9e4 + M % 3, False)]
)
def test_a_time_on_the_cpu(load, times, is_a_rival):
    run = load({"CPU time (us)": times, "GPU time (us)": US})
    assert ("uncompared_columns" in run.context) == is_a_rival


@pytest.mark.parametrize(
    ("remark", "left"), [("(wrong result)", 0), ("[mismatch]", 0), ("(no mismatch)", 1)]
)
def test_a_failure_in_the_timings_cell(load, remark, left):
    run = load({"a_us": US, "b_us": [*FAST[:-1], f"{FAST[-1]} {remark}"]})
    assert run.table.op.value_counts().to_dict() == {"a": 9, "b": 8 + left}


@pytest.mark.parametrize(
    ("name", "last", "left"),
    [
        ("max_rel_err", "nan", 8),
        ("Max abs diff", "inf", 8),
        ("max_err", "", 9),
        ("std_err", "nan", 9),
    ],
)
def test_an_error_that_is_not_finite(load, name, last, left):
    assert len(load({"us": US, name: ["0.01"] * 8 + [last]}).table) == left


def test_the_reference_has_no_error(load):
    both = [{"impl": name, "us": US, "max_err": "nan"} for name in ("cublas", "ours")]
    assert set(load(*both).table.op) == {"cublas"}


@pytest.mark.parametrize(
    ("times", "lost"),
    [
        (np.where(M > 1000, 0.3, US), 3),
        (np.where(M < 64, 9e4, US), 0),  # a warm-up
        (np.where(M < 4096, US * 15, US), 0),  # a slow fallback
    ],
)
def test_a_call_that_cannot_have_run(load, times, lost):
    run = load({"us": times})
    assert len(run.table) == 9 - lost
    assert run.context.get("dropped", {}).get("rows", 0) == lost


def test_a_wrong_unit_drops_nothing(load):
    run = load({"ns": US})
    assert len(run.table) == 9
    assert au.analyse(run).conclusions[0].key == "impossible_speed"


@pytest.mark.parametrize("gap", ["\n  ", ", "])
def test_the_suggested_pattern_reads_every_rival(tmp_path, gap):
    blocks = (
        f"M={m}, N=64, K=64\n  torch.mm: {a} us{gap}my kernel: {b} us\n  gain: 1.4x\n"
        for m, a, b in zip(M, US, FAST, strict=True)
    )
    (tmp_path / "t.log").write_text("".join(blocks))
    with pytest.raises(au.InputError) as refusal:
        au.load(tmp_path / "t.log")
    (pattern,) = re.findall(r"--pattern '([^']+)'", str(refusal.value))
    table = au.load(tmp_path / "t.log", pattern=pattern).table
    assert table.op.value_counts().to_dict() == {"torch_mm": 9, "my_kernel": 9}


@pytest.mark.parametrize(
    ("name", "values", "are_rivals"),
    [
        ("use_triton", [False, True], True),
        ("torch_compile", [0, 1], True),
        ("config", ["default", "tuned"], True),
        ("use_bias", [False, True], False),
    ],
)
def test_a_flag_that_switches_the_code(name, values, are_rivals):
    run = au.load(pd.concat(frame({name: value, "us": US}) for value in values))
    assert ("implementation" in run.table) == are_rivals


def test_other_types_that_change_places(load):
    run = load({"torch_bf16_us": US, "marlin_w4a16_us": US * np.where(M > 64, 1.5, 0.25)})
    (note,) = [note for note in run.notes if "no rivals" in note]
    assert all(part in note for part in ("0.25 to 1.50", "m = 64", "128"))


@pytest.mark.parametrize("name", ["Size (M=N=K)", "m = n = k"])
def test_equal_sizes_in_a_header_beside_thousands(tmp_path, name):
    rows = (f"| {n} | {2 * n**3 / 1500e6:.3f} | 1,500 |\n" for n in (512, 1024, 2048))
    (tmp_path / "t.md").write_text(f"| {name} | ms | GFLOPS |\n|-|-|-|\n" + "".join(rows))
    table = au.load(tmp_path / "t.md").table
    assert table.k.tolist() == [512, 1024, 2048]
    assert table.tflops.tolist() == pytest.approx([1.5] * 3)
