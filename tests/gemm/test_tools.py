"""The outputs of other tools, simulated in their layouts."""

import re

import numpy as np
import pandas as pd
import pytest
import simulate_gemm as simulate
import simulate_tools as tools
from samples import assert_finding

import analysis_utils as au

TRUTH = tools.timings()
every_tool = pytest.mark.parametrize("writer", tools.WRITERS, ids=lambda writer: writer.__name__)


def assert_true(table, rows=None):
    table, truth = table[table.op == table.op[0]], TRUTH[:rows]
    assert table[["batch", "m", "n", "k"]].values.tolist() == (
        truth[["batch", "m", "n", "k"]].values.tolist()
    )
    assert table.seconds.tolist() == pytest.approx(truth.seconds.tolist(), rel=1e-5)


@pytest.mark.slow
@every_tool
def test_sizes_units_and_lines(write, writer):
    run = au.load(write(text := writer(TRUTH)))
    assert_true(run.table)
    lines = text.split("\n")
    assert all(str(row.k) in lines[row.line - 1] for row in run.table.itertuples())
    assert not [note for note in run.notes if "Dropped" in note]
    analysis = au.analyse(run)
    place = len(analysis.summary["implementations"])  # their comparison comes first
    assert_finding(analysis, "misalignment", at=place, dimensions=["k"])


@pytest.mark.slow
@every_tool
@pytest.mark.parametrize(
    "prefix",
    ["[rank3]: ", "2026-01-05 12:00:01,123 - INFO - ", "12: ", "\x1b[32m[12:00:01]\x1b[0m "],
)
def test_prefixes_change_nothing(write, writer, prefix):
    text = writer(TRUTH)
    prefixed = "".join(prefix + line for line in text.splitlines(keepends=True))
    pd.testing.assert_frame_equal(au.load(write(prefixed)).table, au.load(write(text)).table)


@pytest.mark.slow
@every_tool
def test_a_file_cut_in_its_last_row_gives_no_wrong_row(write, writer):
    text = writer(TRUTH[:12])
    for length in range(text.rindex("\n", 0, -1), len(text)):
        run = au.load(write(text[:length]))
        table = run.table[run.table.op == run.table.op[0]]
        assert table.k.tolist() == TRUTH.k[: len(table)].tolist()
        assert table.seconds.tolist() == pytest.approx(TRUTH.seconds[: len(table)].tolist(), 0.1)
        is_between_rows = "\n" in text[length - 1 : length + 1]
        assert len(table) == 12 or is_between_rows or re.search("Dropped|No result", str(run.notes))


@pytest.mark.parametrize(
    ("writer", "setup"),
    [
        (tools.cutlass, {"dtype": "f16", "layout": "TN"}),
        (tools.tunableop, {"dtype": "BFloat16", "layout": "TN", "device": "gfx942"}),
        (tools.hipblaslt, {"dtype": "bf16_r", "device": "AMD Instinct MI300X gfx942"}),
        (tools.rocblas, {"dtype": "f16_r", "layout": "NT"}),
        (tools.triton, {"dtype": "fp16", "op": "cuBLAS"}),
        (tools.aiconfigurator, {"dtype": "bfloat16", "device": "Simulated"}),
    ],
)
def test_the_setup_is_read(write, writer, setup):
    assert au.load(write(writer(TRUTH))).table.loc[0, list(setup)].to_dict() == setup


def test_cutlass_after_its_printed_report_and_with_failures(write):
    report = "  Problem ID: 1\n   OperationKind: gemm\n  Runtime: 0.5  ms\n" * 200
    rows = tools.cutlass(TRUTH).splitlines(keepends=True)
    rows[-1] = rows[-1].replace("passed", "incorrect")
    rows[-2] = rows[-2].replace(",gemm,", ",spgemm,")
    run = au.load(write(f"{report}CSV Results:\n\n{''.join(rows)}"))
    assert_true(run.table, rows=38)
    assert "Left out line 642: spgemm" in run.notes[2]
    assert "Dropped line 643" in run.notes[3]


@pytest.mark.parametrize("writer", [tools.cutlass, tools.aiconfigurator])
def test_a_table_that_went_through_a_spreadsheet(write, writer):
    frame = pd.read_csv(write(writer(TRUTH))).iloc[:, ::-1].rename(columns=str.upper)
    assert_true(au.load(write(frame.to_csv(sep=";", decimal=",", index=False))).table)


def test_cutlass_as_a_dataframe(write):
    assert_true(au.load(pd.read_csv(write(tools.cutlass(TRUTH)))).table)


def test_each_of_a_few_kernels_is_analysed(write):
    slow = tools.cutlass(TRUTH.assign(seconds=3 * TRUTH.seconds), kernel="cutlass_simt_hgemm")
    path = write(tools.cutlass(TRUTH) + slow)
    analysis = au.analyse(run := au.load(path))
    assert (len(run.table), len(analysis.rows)) == (80, 80)
    assert analysis.summary["implementations"][0]["ratio"] == pytest.approx(3, rel=0.01)
    assert set(analysis.dips.cause) == {"alignment"}
    predicted = analysis.model.predict(run.table).seconds
    assert predicted.tolist() == pytest.approx(run.table.seconds.tolist(), rel=0.15)
    assert au.load(path, columns="op=Operation").table.op.nunique() == 2


def test_tunableop_batches_scaled_types_and_untuned_shapes(write):
    run = au.load(
        write(
            "GemmStridedBatchedTunableOp_Half_NN,nn_64_512_256_B_12_ld_64_256_64,Default,0.5\n"
            "ScaledGemmTunableOp_Float8_e4m3fn_Float8_e5m2_BFloat16_TN,"
            "tn_32_16_128_ld_128_128_32_rw_1_bias_None,Gemm_Hipblaslt_5,0.25\n"
            "GemmTunableOp_float_NT,nt_8_16_24,Gemm_Rocblas_1,1e-3\n"
            "GemmTunableOp_float_NT,nt_8_8_8_ld_8_8_8\n"
        )
    )
    assert run.table[["op", "batch", "m", "n", "k", "dtype"]].values.tolist() == [
        ["GemmStridedBatched", 12, 512, 64, 256, "Half"],
        ["ScaledGemm rowwise", 1, 16, 32, 128, "Float8_e4m3fn"],
        ["Gemm", 1, 16, 8, 24, "float"],
    ]
    assert run.table.seconds.tolist() == pytest.approx([5e-4, 2.5e-4, 1e-6])
    assert "Dropped line 4: no time" in run.notes[-1]
    with pytest.raises(au.InputError, match="not yet tuned"):
        au.load(write("GemmTunableOp_float_NT,nt_8_8_8_ld_8_8_8\n"))


def test_hipblaslt_solutions_winners_and_other_functions(write):
    one = TRUTH[:1]
    winner = "Winner: \n" + tools.hipblaslt(one, solution=1).split("1\n")[-1]
    gemv = "transA,M,N,alpha,rocblas-Gflops,us\nN,8,8,1,1.5,2.5\n"
    text = tools.hipblaslt(one.assign(tflops=1.0)) + tools.hipblaslt(one, solution=1)
    run = au.load(write(f"{text}    --kernel name:    Cijk_MT256x128x64\n{winner}{gemv}"))
    assert run.table.kernel.tolist() == ["solution 0", "Cijk_MT256x128x64"]
    assert "a winner repeats" in run.notes[2]
    assert "no plain GEMM" in run.notes[3]


def test_triton_tables_are_told_apart(write):
    softmax = pd.DataFrame(np.ones((3, 5)), columns=list("ABCDE")).to_string()
    text = tools.triton(TRUTH) + tools.triton(TRUTH[:5], "matmul-performance-fp8")
    table = au.load(write(f"{text}softmax:\n{softmax}\n")).table
    assert table.groupby(["op", "dtype"]).size().tolist() == [40, 5, 40, 5]


def test_triton_without_units_is_read_only_where_the_curve_tells(write):
    size = np.arange(256, 4097, 128)
    wide = simulate.sweep(
        simulate.Gpu(), simulate.shapes(size, size, size), np.random.default_rng(0)
    )
    run = au.load(write(tools.triton(wide, label="")))
    assert run.table.tflops[::2].tolist() == pytest.approx(wide.tflops.tolist(), rel=1e-5)
    assert any("Took them for TFLOP/s" in note for note in run.notes)

    in_microseconds = tools.triton(wide.assign(tflops=wide.seconds * 1e6), label="")
    bandwidth = tools.triton(wide, "matmul-bandwidth", label="")
    for text in (in_microseconds, bandwidth, tools.triton(TRUTH, label="")):
        with pytest.raises(au.InputError, match="--unit"):
            au.load(write(text))
    table = au.load(write(in_microseconds), unit="us").table
    assert table.seconds[::2].tolist() == pytest.approx(wide.seconds.tolist(), rel=1e-5)


def test_triton_with_one_size_needs_a_mapping(write):
    text = "square:\n" + pd.DataFrame({"size": [256.0], "Triton (TFLOPS)": [4.5]}).to_string()
    table = au.load(write(text), columns="m=size,n=size,k=64").table
    assert table[["m", "n", "k", "tflops"]].values.tolist() == [[256, 256, 64, 4.5]]
