"""What people paste: each file is read right, or refused with an option that then works."""

import re
import shlex

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import FIXTURES, shared

import analysis_utils as au

PASTED = FIXTURES / "pasted"
SIZES = ["m", "n", "k"]


def shapes(run):
    return run.table[SIZES].to_numpy().tolist()


def suggested(path, flag):
    with pytest.raises(au.InputError) as refusal:
        au.load(path)
    quoted = re.search(rf"--{flag} ('[^']*'|\S*[^\s,.])", str(refusal.value))[1]
    return shlex.split(quoted)[0]


@pytest.mark.parametrize(
    ("name", "rows", "last", "tflops"),
    [
        ("squares.md", 7, [2073] * 3, 112),
        ("bold_rows.md", 7, [2073] * 3, 112),
        ("k_suffix.txt", 6, [5120] * 3, 1.2395),
        ("mixed_units.txt", 8, [4096, 4, 14336], 0.73584),
        ("torch_compare.txt", 8, [32, 4096, 4096], 2 * 32 * 4096**2 / 85e6),
        ("sizes_in_title.txt", 20, [256, 4096, 4096], 1067.424),
        ("stacked_tables.xlsx", 4, [1760, 128, 1760], 8.81095111),
        ("rocblas_capital_batch.txt", 1, [256, 256, 64], 4.1943),
    ],
)
def test_a_pasted_table_loads_whole(name, rows, last, tflops):
    run = au.load(PASTED / name)
    assert (len(run.table), shapes(run)[-1]) == (rows, last)
    assert run.table.tflops.iloc[-1] == pytest.approx(tflops)
    assert "dropped" not in run.context


def test_what_the_tools_say_beside_their_rows():
    assert au.load(PASTED / "rocblas_capital_batch.txt").table.batch.tolist() == [500]
    assert set(au.load(PASTED / "mixed_units.txt").table.dtype) == {"q4_0", "f16"}
    assert set(au.load(PASTED / "cutlass_one_failed_row.csv").table.op) == {"gemm"}
    assert shapes(au.load(PASTED / "torch_compare.txt"))[0] == [16, 6144, 4096]
    tuned = au.load(PASTED / "tunableop_kinds.csv")
    assert set(tuned.table.device) == {"NVIDIA H200"}
    assert "Left out line 3: a product of complex numbers." in tuned.notes
    assert "lines 9-10" in au.load(PASTED / "stacked_tables.xlsx").notes[-1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "text",
    [
        "size,GFLOP/s\n512,1000\n1024,2000\n",
        "N=512: 1.0 TFLOPS\nN=1024: 2000 GFLOPS\n",
        '[{"n": 512, "tflops": 1}, {"n": 1024, "tflops": 2}]',
        "   size  cuBLAS (TFLOPS)\n0  512  1.0\n1  1024  2.0\n",
        "Results in TFLOP/s\nN,torch\n512,1.0\n1K,2.0000001\n",
    ],
)
def test_a_lone_size_beside_a_throughput_is_square_and_the_first_line_says_so(write, text):
    au.load(path := write(text)).save(saved := path.with_suffix(".parquet"))
    for run in map(au.load, (path, saved)):
        assert au.analyse(run).description.startswith("Taken as a sweep of squares")
    assert shapes(run) == [[512] * 3, [1024] * 3]
    assert run.table.tflops.tolist() == pytest.approx([1, 2])


@pytest.mark.parametrize(
    "text",
    [
        "M,TFLOPS\n512,1.5\n1024,2.5\n",
        "N,time_ms\n512,1.5\n1024,2.5\n",
        "size,latency_us\n512,1.5\n1024,2.5\n",
        "N,ms,TFLOPS\n512,0.344,50\n1024,0.573,60\n",  # these are no squares' work
        "rows,cols,depth,t\n512,8,8,1.5\n1024,8,8,2.5\n",
    ],
)
def test_any_other_lone_size_asks_for_the_rest(write, text):
    run = au.load(write(text), columns=suggested(write(text), "columns"))
    assert (run.kind, len(run.table)) == ("gemm", 2)
    with pytest.raises(au.InputError, match="--columns"):
        au.load(write(text), kind="gemm")


def test_two_timings_of_one_size():
    assert suggested(PASTED / "m_only.md", "columns") == "n=4096,k=4096"
    table = au.load(PASTED / "m_only.md", columns="n=5120,k=5120").table
    assert table.op.value_counts().to_dict() == {"Baseline": 7, "Padded": 7}
    assert table.seconds.head(2).tolist() == pytest.approx([134e-6, 58.9e-6])


@pytest.mark.parametrize("columns", [None, "m=1,n=4096,k=4096,time_s=2", "m=#1,n=8,k=8,seconds=#2"])
def test_columns_by_position(columns):
    path = PASTED / "no_header.txt"
    table = au.load(path, columns=columns or suggested(path, "columns")).table
    assert table.m.tolist() == list(range(1, 21))
    assert table.seconds[2] == pytest.approx(282e-6)


@pytest.mark.parametrize(
    ("name", "rows", "last"),
    [
        ("shape_and_value.txt", 6, [512, 512, 224, 0.137]),
        ("two_lines_each.txt", 3, [4096, 4097, 16, 0.29091]),
    ],
)
def test_the_suggested_pattern_works(name, rows, last):
    table = au.load(PASTED / name, pattern=suggested(PASTED / name, "pattern")).table
    assert len(table) == rows
    assert table[[*SIZES, "tflops"]].iloc[-1].tolist() == pytest.approx(last)


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("(?P<m>", "no valid regular expression"),
        (r"\d+", "no named group"),
        (r"(?P<m>never)", "matches nothing"),
        (r"(?P<m>\d+) x .*: +(?P<gflops>\d+)", "has no column n or k"),
    ],
)
def test_a_bad_pattern(pattern, message):
    with pytest.raises(au.InputError, match=message):
        au.load(PASTED / "shape_and_value.txt", pattern=pattern)


def test_dropped_data_is_a_finding(write):
    pattern = r"(?P<m>\d+)x(?P<n>\d+)x(?P<k>\d+): (?P<gflops>\d+)"
    missed = au.load(write("run 1\n8x8x8: 5\n8x8x9: OOM\n8x8x10: 6\n"), pattern=pattern)
    blank = au.load(write("m,n,k,ms\n8,8,8,1\n8,8,9,?\n8,8,10,1\n", "blank.csv"))
    for run in (missed, blank):
        analysis = au.analyse(run)
        assert "1 line that looked like data" in analysis.findings[0]
        assert "line 3" in " ".join(analysis.findings)
        assert analysis.unjudged[-1].share == pytest.approx(1 / 3)
    assert sum("line 3" in part.why for part in au.compare(missed, blank).unjudged) == 2


def test_tables_with_titles_and_headers_of_their_own(write):
    text = (
        "## N=512, K=64, bf16\n| M | time |\n|---|---|\n| 8 | 1 |\n\n"
        "## N=256, K=32, fp8\n| M | time |\n|---|---|\n| 16 | 2 |\n\nAll times in us.\n"
    )
    table = au.load(write(text)).table
    assert table[[*SIZES, "dtype"]].values.tolist() == [[8, 512, 64, "bf16"], [16, 256, 32, "fp8"]]
    assert table.seconds.tolist() == pytest.approx([1e-6, 2e-6])
    table = au.load(write("m,n,k,ms\n1,2,3,1\nm,k,n,us\n1,2,3,1\n")).table
    assert table[SIZES].values.tolist() == [[1, 2, 3], [1, 3, 2]]
    assert table.seconds.tolist() == pytest.approx([1e-3, 1e-6])


def test_a_k_is_a_thousand_where_the_row_says_so(write):
    assert shapes(au.load(write("m,n,k,ms,tflops\n4K,4K,4K,1,128\n"))) == [[4000] * 3]


def test_compare_as_pytorch_prints_it(write):
    benchmark = pytest.importorskip("torch.utils.benchmark")
    from torch.utils.benchmark.utils.common import TaskSpec

    def measured(m, op, env, times):
        label = {"label": "mm", "sub_label": f"m={m}, n=32, k=16", "description": op, "env": env}
        return benchmark.Measurement(1, times, TaskSpec("pass", "", **label))

    results = [measured(m, "a", env, [m * 1e-6] * 4) for env in ("old", "new") for m in (8, 1500)]
    printed = benchmark.Compare([*results, measured(8, "b", "new", [1e-6, 5e-6, 5e-6, 9e-6])])
    printed.highlight_warnings()
    printed.colorize()
    table = au.load(write(str(printed))).table
    seconds = {(op, m): m * 1e-6 for op in ("a old", "a new") for m in (8, 1500)}
    assert table.set_index(["op", "m"]).seconds.to_dict() == pytest.approx(
        seconds | {("b new", 8): 5e-6}
    )


def test_mamf_finder(write):
    table = au.load(shared("corpus/tools/mamf_h100.txt")).table
    assert (len(table), table.tflops[0], *set(table.sms), *set(table.dtype)) == (
        3375,
        134.9,
        "132",
        "bfloat16",
    )
    assert "H100" in table.device[0]


def test_an_early_mamf_finder_reduces_over_its_n(write):
    lines = [
        f"{i:6} |  {i}00.5 TFLOPS @ 8x16x{i}2  | best:  300.5 TFLOPS @ 8x16x32" for i in (3, 1)
    ]
    table = au.load(write("** Dtype: torch.float16\n" + "\r".join(lines) + "\n")).table
    assert table[[*SIZES, "tflops"]].values.tolist() == [[8, 32, 16, 300.5], [8, 12, 16, 100.5]]


@pytest.mark.slow
@given(
    st.lists(st.tuples(*[st.integers(1, 40)] * 3, st.integers(1, 999)), min_size=1, max_size=6),
    st.sampled_from(["{}", "**{}**", "*{}*", "`{}`", "__{}__"]),
)
def test_emphasis_and_abbreviation_change_no_value(tmp_path_factory, rows, style):
    lines = [[f"{m}K", n, k, f"{us} us"] for m, n, k, us in rows]
    text = "".join("|".join(map(style.format, cells)) + "\n" for cells in [[*SIZES, "t"], *lines])
    (path := tmp_path_factory.mktemp("emphasis") / "table.md").write_text(text)
    expected = pd.DataFrame(rows) * [1024, 1, 1, 1e-6]
    assert au.load(path).table[[*SIZES, "seconds"]].to_numpy() == pytest.approx(expected.to_numpy())
