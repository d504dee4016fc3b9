from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import record, shared, small_log

import analysis_utils as au
from analysis_utils.files.sources import Source
from analysis_utils.gemm import read

ECHO = "b: 2, m: 3, n: 5, k: 7,\n"
SIZES = ["batch", "m", "n", "k"]


def parse(text, **options):
    return read.read([Source(Path("log"), text.encode())], **options)[:2]


@pytest.mark.parametrize(
    ("label", "op", "batch", "m"),
    [
        ("mlp (3x5x7, b=2)", "mlp", 1, 6),
        ("3x5x7, b=2", "gemm", 1, 6),
        ("bmm (2x3x5x7)", "bmm", 2, 3),
        ("2x3x5x7", "gemm", 2, 3),
        ("3x5x7", "gemm", 1, 3),
    ],
)
def test_each_label_in_each_order(label, op, batch, m):
    for prefix, order, n, k, why in [
        ("\n", None, 7, 5, "none of the echo lines"),
        (ECHO, None, 5, 7, "first on line 1"),
        (ECHO, "pytorch", 7, 5, "as you asked"),
        ("\n", "cutlass", 5, 7, "as you asked"),
    ]:
        table, notes = parse(prefix + record(label, 2), order=order)
        assert table.loc[0, ["op", *SIZES, "line"]].tolist() == [op, batch, m, n, k, 3]
        assert table.seconds[0] == pytest.approx(batch * m * 35e-12)
        assert why in notes[0]


def test_the_seed():
    run = au.load("cutlass-sweep")
    assert run.table.op.value_counts().tolist() == [447] * 6
    assert run.table.loc[8, ["op", *SIZES, "tflops"]].tolist() == [
        *("attention_prob_times_values", 128, 2048, 2048, 258, 72.821)
    ]
    assert "mlp_h_to_4h ran the shape of mlp_4h_to_h" in run.notes[1]


def test_what_is_no_gemm_is_left_out_with_a_note():
    log = record("layer_norm (3x5x7)", 4e9) + "MLP throughput (in TFLOP/s): 1.000\n"
    table, notes = parse(log + record("8x8x8", 2))
    assert table.tflops.tolist() == [2]
    assert "layer_norm" in notes[1]
    with pytest.raises(au.InputError, match=r"no GEMM measurement.*layer_norm"):
        parse(log)


def test_suspect_rows_are_noted():
    log = small_log() + record("1000x1000x1000", 2, "0.0040") + record("8x8x8", 0)
    table, notes = parse(log + record("8x8x16", 9000))
    assert len(table) == 32
    for note, start in zip(
        notes[1:], ["On line 62 ", "Dropped line 64", "Kept line 66"], strict=True
    ):
        assert note.startswith(start)


def test_concat_rows_are_repaired_only_when_they_are_off():
    plain = record("2048x64x2048, b=4", 200)
    assert parse(plain + record("concat 8192x64x2048", 51))[0].tflops.tolist() == [200, 204]
    assert parse(plain + record("concat 8192x64x2048", 204))[0].tflops.tolist() == [200, 204]


def test_kernel_names_go_to_the_row_with_their_size():
    log = "4x64x32, B=2: 1.50TF/s\n96: ampere_gemm_128x256\n4x96x32, B=2: 2.50TF/s\n"
    assert parse(log)[0].kernel.tolist() == ["", "ampere_gemm_128x256"]


def test_glued_lines_are_split_and_cut_ones_noted():
    one, two = record("a (8x8x8)", 111), record("b (9x9x9)", 222)
    table, notes = parse(one.rstrip() + two + one[:-6] + two + one[:60] + two)
    assert table.tflops.tolist() == [111, 222, 222, 222]
    assert "lines 5, 8: truncated or garbled" in notes[1]


@given(st.integers(120, len(small_log(rows=5)) - 1))
def test_a_log_cut_anywhere_gives_its_whole_rows_and_a_note(length):
    whole = small_log(rows=5)
    cut = whole[:length]
    table, notes = parse(cut)
    lines = cut.count("\n") + (whole[length] == "\n")
    assert table.tflops.tolist() == parse(whole)[0].tflops.tolist()[: lines // 2]
    is_between_rows = lines % 2 == 0 and "\n" in whole[length - 1 : length + 1]
    assert any("truncated" in note for note in notes) != is_between_rows


def test_interleaved_records_are_matched_by_their_label():
    parted = record("a (8x8x8)", 1, "9.0").replace("\n", "\n" + record("b (9x9x9)", 2), 1)
    table, notes = parse(parted + "Elapsed time for c (8x8x8): 1.0\n")
    assert table.op.tolist() == ["b", "a"]
    assert notes[1].startswith("Dropped line 5: a time whose throughput line is missing")
    assert notes[2].startswith("On line 4 the printed time")


def test_rows_take_the_latest_configuration_and_an_unfinished_one_is_noted():
    header = "num_attention_heads: {}, hidden_size: 512,\n"
    log = record("8x8x8", 1) + header.format(8) + record("8x8x16", 1) + "=====\n"
    log += header.format(16) + record("8x8x32", 1)
    table, notes = parse(log + "\n")
    assert table.heads.tolist() == [pd.NA, 8, 16]
    assert notes[1].startswith("The log is truncated: it ends on line 9,")
    assert len(parse(log + "=====\n")[1]) == 1


@pytest.mark.slow
@given(st.lists(st.tuples(*[st.integers(1, 10**6)] * 4, st.integers(1, 999)), min_size=1))
def test_any_shape_survives_both_formats(rows):
    log = "".join(record(f"op ({b}x{m}x{k}x{n})", speed) for b, m, n, k, speed in rows)
    csv = "batch,m,n,k,tflops\n" + "".join(",".join(map(str, row)) + "\n" for row in rows)
    for text in (log, csv):
        assert list(parse(text)[0][[*SIZES, "tflops"]].itertuples(index=False)) == rows


@pytest.mark.parametrize(
    "text",
    [
        "m,n,k,time_us\n4096,64,8,1234.5\n",
        "op,m,n,k,time_us\na,\uff14096,64,8,1234.5\nTotal,4096,64,8,1234.5\n",
        "My sweep\n\nK;N;M;Time (ms);\n8;64;4.096;1,2345;\n;;;;\n",
        'M\tN\tK\tlatency [us]\n"4,096"\t64\t8.0\t"1,234.5"\n',
    ],
)
def test_tables_as_people_save_them(text):
    table, _ = parse(text)
    assert table.loc[0, SIZES].tolist() == [1, 4096, 64, 8]
    assert table.seconds.tolist() == [pytest.approx(1.2345e-3)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("m,n,k,time\n8,8,8,1\n", "line 1: .*no timing with a stated unit"),
        ("m;n;k;time_us\n8;8;8;1,234\n", "line 2: .*decimals or thousands"),
        ("m,n,k,time_us\n8,8,8,1,5\n", "line 2: has 5 cells"),
        ('m,n,k,time_us\n8,8,8,"1\n8,8,8,1\n8,8,8,1\n', "line 2: a quote"),
    ],
)
def test_an_ambiguous_table_is_refused(text, message):
    with pytest.raises(au.InputError, match=message):
        parse(text)


CORPUS_ROWS = {
    "ksweep_low_a100.out": 224,
    "ksweep_low_mi250x.out": 224,
    "ksweep_high_a100.out": 73,
    "ksweep_high_mi250x.out": 73,
    "mmKSweep.txt": 511,
    "mmNSweep.txt": 511,
    "vocab.out": 258,
    "mm_4nkSweep_b_2048.txt": 511,
    "mlp_4h_h_dip_kernels.txt": 40,
    "key_query_kernels.txt": 80,
    "mm_b_2048_NKSweep.txt": 4088,
    "3d_plot3.out": 2048,
    "3d_plot_mi250_6.out": 1572,
    "V100_h_sweep.out": 384,
    "h_13056_repeat.txt": 1745,
    "max_output_torch.out": 1074,
    "mm_concat_output.txt": 126,
    "cookbook_mm.out": 4,
    "cookbook_bmm.out": 2,
    "cookbook_transformer.out": 7,
}


@pytest.mark.parametrize(("name", "rows"), CORPUS_ROWS.items())
def test_public_logs(name, rows):
    assert len(au.load(shared(f"corpus/gemm/{name}")).table) == rows


@pytest.mark.parametrize("name", ["layer_norm.out", "cutlass_mlp_4h_to_h.out"])
def test_public_logs_without_a_gemm(name):
    with pytest.raises(au.InputError, match=r"no (GEMM )?measurement"):
        au.load(shared(f"corpus/gemm/{name}"))
