"""Rows a second, sizes in one cell, stacked headers and short units. The timings are invented."""

import openpyxl
import pandas as pd
import pytest

import analysis_utils as au
from analysis_utils.gemm.shapes import own_columns

TOKENS = [16, 64, 256, 1024, 4096]
TFLOPS = [24, 95, 220, 250, 255]
LAYER = pd.DataFrame({"in_features": 4096, "out_features": 8192, "num_tokens": TOKENS})
ROWS = pd.Series(TFLOPS) * 1e12 / (2 * 4096 * 8192)


@pytest.fixture
def load(tmp_path):
    def loaded(text, **options):
        (tmp_path / "table.txt").write_text(text, encoding="utf-8")
        return au.load(tmp_path / "table.txt", **options)

    return loaded


@pytest.mark.parametrize(
    ("column", "options"),
    [
        ({"tokens_per_s": ROWS}, {}),
        ({"tok_s": ROWS}, {}),
        ({"Throughput (rows/sec)": ROWS, "tokens_per_s_std": 5.5}, {}),
        ({"Mtok/s": ROWS / 1e6}, {}),
        ({"speed": ROWS.map("{} tok/s".format)}, {}),
        ({"result": ROWS}, {"unit": "tokens/s"}),
        ({"result": ROWS, "other": 1.5}, {"columns": "rows_per_s=result"}),
        ({"tflops": TFLOPS, "tokens_per_s": 1000}, {}),
    ],
)
def test_rows_a_second(load, column, options):
    run = load(LAYER.assign(**column).to_csv(index=False), **options)
    assert run.table.tflops.tolist() == pytest.approx(TFLOPS)
    assert "premises" not in run.context


def test_tokens_may_be_n():
    run = au.load(LAYER.assign(tps=ROWS), columns="m=out_features,n=num_tokens")
    assert run.table.tflops.tolist() == pytest.approx(TFLOPS)


@pytest.mark.parametrize("values", [ROWS, pd.Series(TFLOPS) * 1e12])
def test_the_only_possible_unit_is_taken_as_a_premise(values):
    run = au.load(LAYER.assign(tput=values))
    assert run.table.tflops.tolist() == pytest.approx(TFLOPS)
    assert len(run.context["premises"]) == 1


@pytest.mark.parametrize("values", [TFLOPS, ROWS / 20, LAYER.num_tokens * 1000])
def test_a_unit_in_doubt_is_asked_for(values):
    with pytest.raises(au.InputError, match="--unit rows/s"):
        au.load(LAYER.assign(tput=values))


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        ("Shape (B, M, N, K)", "{b}, {m}, {n}, {k}"),
        ("B,M,K,N", "({b},{m},{k},{n})"),
        ("M x N x K x L", "{m:,} x {n:,} x {k:,} x {b}"),
        ("[batch, K, M, N]", "[{b}, {k}, {m}, {n}]"),
        ("G×M×N×K", "{b}×{m}×{n}×{k}"),
    ],
)
@pytest.mark.parametrize("form", ["| {} | {} |\n", '"{}",{}\n', "{}\t{}\n"])
def test_four_sizes_in_one_cell(load, name, cell, form):
    rows = [form.format(cell.format(b=8, m=m, n=2048, k=512), 0.5) for m in (1024, 4096)]
    table = load(form.format(name, "Time (ms)") + "".join(rows)).table
    assert table[["batch", "m", "n", "k"]].to_numpy().tolist() == [
        [8, 1024, 2048, 512],
        [8, 4096, 2048, 512],
    ]
    assert own_columns(table) == []


def test_four_sizes_in_no_stated_order_are_asked_about(load):
    text = "shape,time_ms\n8x64x32x16,0.5\n"
    with pytest.raises(au.InputError, match="bmkn=shape"):
        load(text)
    assert load(text, columns="bmkn=shape").table.n.tolist() == [16]
    with pytest.raises(au.InputError, match="line 2: MxNxK names 3 sizes"):
        load(text.replace("shape", "MxNxK"))


def test_a_size_with_three_numbers_is_no_square(load):
    with pytest.raises(au.InputError, match="mnk=Size"):
        load("Size,ours\n512x512x64,21 TF\n1024x1024x64,22 TF\n")


def test_a_square_may_state_both_sides(load):
    table = load("Size,ours\n512x512,21 TF\n1024×1024,22 TF\n64x32,1 TF\n").table
    assert table.k.tolist() == [512, 1024]


def test_signs_in_a_short_table_are_read_as_utf8(load):
    table = load(
        "| M×N×K | ms | C→D |\n| 64×32×16 | 0.5 | 1.36× |\n| 64×32×8 | 0.4 | 1.38× |\n"
    ).table
    assert table["C→D"].tolist() == [1.36, 1.38]


def test_a_throughput_that_restates_a_time_is_no_operation(load):
    text = "MxNxK,Old kernel (ms),New kernel (ms),New TFLOPS\n1000x1000x1000,2,1,2\n"
    assert load(text).table.op.tolist() == ["Old kernel", "New kernel"]
    assert len(load(text.replace(",1,2", ",1,3")).table) == 3


def test_a_tiles_sizes_are_not_the_shape(load):
    table = load("tile (M N K),MxNxK,time_ms\n128x64x32,512x256x1024,0.5\n").table
    assert table.k.tolist() == [1024]


def test_aligned_tuples_with_a_spread(load):
    text = "      (M, K, N)    ours-ms\n"
    text += "(512, 256, 128)    0.5 (±1.53%)\n(640, 256, 128)    0.75 (±2%)\n"
    table = load(text).table
    assert table.seconds.tolist() == pytest.approx([5e-4, 7.5e-4])
    assert set(table.n) == {128}


TIMES = {"cublas": [1e-3, 2e-3], "ours": [3e-3, 4e-3]}
BODY = "512,64,32,1,0.1,3,0.3,1410\n1024,64,32,2,0.2,4,0.4,1200\n"


def assert_two_operations(run):
    seconds = run.table.groupby(run.table.op.str.lower()).seconds.agg(list).to_dict()
    assert seconds == {op: pytest.approx(times) for op, times in TIMES.items()}
    assert run.table.m.tolist() == [512, 512, 1024, 1024]
    assert "dropped" not in run.context


@pytest.mark.parametrize(
    "header",
    [
        ",,,cuBLAS,,ours,,\nM,N,K,ms,std,ms,std,clock\n",
        "A title,,,,,,,\nShape,,,cuBLAS,,ours,,\nM,N,K,time (ms),std,time (ms),std,clock\n",
        "M,N,K,cuBLAS,,ours,,clock\n,,,ms,std,ms,std,\n",
        "M,N,K,cuBLAS,cuBLAS,ours,ours,clock\nM,N,K,ms,std,ms,std,clock\n",
        ",,,Time (ms),,,,\nM,N,K,cuBLAS,std a,ours,std b,clock\n",
    ],
)
def test_a_header_of_two_rows(load, header):
    assert_two_operations(run := load(header + BODY))
    assert run.table.clock.tolist() == [1410, 1410, 1200, 1200]
    assert run.table.line[0] == header.count("\n") + 1
    first, second = BODY.splitlines(keepends=True)
    assert_two_operations(load(header + first + "\n" + header + second))
    *_, upper, lower, a, b = (
        f"|{row.replace(',', '|')}|\n" for row in (header + BODY).splitlines()
    )
    assert_two_operations(load(upper + "|---" * 8 + "|\n" + lower + a + b))


def test_a_line_of_facts_above_the_header_is_no_part_of_it(load):
    table = load("GPU,H100,host,alpha,cpu\nM,N,K,node,time_ms\n512,64,32,a,1\n").table
    assert own_columns(table) == ["node"]


def test_merged_cells_in_a_workbook(tmp_path):
    sheet = (book := openpyxl.Workbook()).active
    sheet.append(["M", "N", "K", "Time (ms)"])
    sheet.append([None, None, None, "cuBLAS", "ours"])
    sheet.append([512, 64, 32, 1, 3])
    sheet.append([1024, 64, 32, 2, 4])
    for cells in ("A1:A2", "B1:B2", "C1:C2", "D1:E1"):
        sheet.merge_cells(cells)
    book.save(tmp_path / "book.xlsx")
    assert_two_operations(au.load(tmp_path / "book.xlsx"))


@pytest.mark.parametrize("sizes_as_columns", [False, True])
@pytest.mark.parametrize("is_swapped", [False, True])
def test_a_multiindex(tmp_path, sizes_as_columns, is_swapped):
    rows = [
        {"m": m, "n": 64, "k": 32, "provider": name, "time_ms": 1e3 * seconds, "std": 0.1}
        for name, times in TIMES.items()
        for m, seconds in zip((512, 1024), times, strict=True)
    ]
    wide = pd.DataFrame(rows).pivot(index=["m", "n", "k"], columns="provider")
    wide = wide.swaplevel(axis=1).sort_index(axis=1) if is_swapped else wide
    wide = wide.reset_index() if sizes_as_columns else wide
    wide.to_csv(tmp_path / "wide.csv")
    wide.to_excel(tmp_path / "wide.xlsx")
    wide.to_parquet(tmp_path / "wide.parquet")
    for run in (wide, *tmp_path.iterdir()):
        assert_two_operations(au.load(run))


@pytest.mark.parametrize("header", [",,,cublas,,ours,\nM,N,K", "M,N,K,cublas,,ours,\n,,"])
def test_two_rows_that_pandas_has_read(tmp_path, header):
    body = BODY.replace(",1410", "").replace(",1200", "")
    (tmp_path / "t.csv").write_text(header + ",ms,std,ms,std\n" + body)
    assert_two_operations(au.load(pd.read_csv(tmp_path / "t.csv", header=[0, 1])))


SQUARES = pd.DataFrame({"size": [1024, 2048, 4096], "mean_ms": [0.4, 3.1, 44.0], "std_ms": 0.01})
SQUARES = SQUARES.assign(max_ms=50, gpu="T4", iters=50, max_error=1e-4, passed="yes", clock=1500)


def test_squares_with_many_columns(load):
    gflops = 2 * SQUARES["size"] ** 3 / SQUARES.mean_ms / 1e6
    table = load(SQUARES.assign(gflops=gflops).to_csv(index=False)).table
    assert table.k.tolist() == [1024, 2048, 4096]
    assert table.seconds.tolist() == pytest.approx(SQUARES.mean_ms / 1e3)
    with pytest.raises(au.InputError, match="m=size,n=size,k=size"):
        load(SQUARES.assign(mean_ms=[0.4, 0.8, 1.6]).to_csv(index=False))
    with pytest.raises(au.InputError):
        load(SQUARES.drop(columns="mean_ms").assign(tflops=150, loss=2.5).to_csv(index=False))


@pytest.mark.parametrize(
    "form", ["| {} | {} | {} |\n", "{},{},{}\n", "{:>12}  {:>16}  {:>16}\n"], ids=repr
)
@pytest.mark.parametrize(
    ("name", "size", "title"),
    [("M", "{}", "N=512 K=512 "), ("MxNxK", "{}x512x512", ""), ("Size", "{}", "")],
)
def test_tf_in_the_cells_under_repeated_headers(load, form, name, size, title):
    text = ""
    for dtype in ("bf16", "fp8"):
        text += f"\n{title}{dtype}\n" + form.format(name, "cuBLAS", "ours")
        text += form.format(size.format(1024), "612 TF", "640.5 TF (1.05x)")
        text += form.format(size.format(2048), "700TF", "900 GF")
    table = load(text).table
    assert table.tflops.tolist() == pytest.approx([612, 640.5, 700, 0.9] * 2)
    assert table.op.tolist() == ["cuBLAS", "ours"] * 4
    assert table["dtype"].tolist() == ["bf16"] * 4 + ["fp8"] * 4


def test_a_column_called_tf_is_no_unit(load):
    table = load("m,n,k,TF,PyTorch\n512,64,32,1.5,2.5\n", unit="ms").table
    assert table.seconds.tolist() == pytest.approx([1.5e-3, 2.5e-3])
