"""The user's own columns stay in the tidy table, row for row. The timings are simulated."""

import json

import numpy as np
import pandas as pd
import pytest
import simulate_tools as tools

import analysis_utils as au
from analysis_utils.gemm.shapes import FITTED_COLUMNS, own_columns

SIZES = {"m": [512, 1024, 2048], "n": 4096, "k": 4096}
PLAIN = pd.DataFrame(SIZES | {"time_ms": [0.11, 0.21, 0.41]})


def load(folder, text, name="sweep.csv", **options):
    (folder / name).write_text(text, encoding="utf-8")
    return au.load(folder / name, **options)


def own(run):
    return run.table[own_columns(run.table)]


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1410", "1395", "1200"], [1410, 1395, 1200]),
        (["1410 MHz", "[N/A]", "1200 MHz"], [1410, np.nan, 1200]),
        (["65%", "N/A", "7.5 %"], [65, np.nan, 7.5]),
        (["61°C", "-3°C", "70°C"], [61, -3, 70]),
        (["1,410", "1,395", "900"], [1410, 1395, 900]),
        (["950 us", "1.2 ms", "800 us"], [950, 1200, 800]),
        (["1700000000000000001", "2", "3"], [1700000000000000001, 2, 3]),
        (["", "", ""], [np.nan] * 3),
        (["128,64", "64,64", "32,64"], None),
        (["1", "2", "failed"], None),
        (["90", "90a", "80"], None),
        (["0x0", "0x1", "0x2"], None),
        (["2026-01-02", "2026-01-03", ""], None),
        (["=1+1", "@node", "-x"], None),
    ],
)
def test_a_column_is_numeric_if_its_filled_cells_are_numbers(tmp_path, cells, values):
    run = load(tmp_path, PLAIN.assign(extra=cells).to_csv(index=False))
    np.testing.assert_array_equal(run.table.extra.tolist(), values or cells)
    for name in ("tidy.csv", "tidy.parquet"):
        run.save(tmp_path / name)
        again = au.load(tmp_path / name)
        pd.testing.assert_frame_equal(own(again), own(run), check_dtype=False)
    assert ",=" not in (tmp_path / "tidy.csv").read_text(encoding="utf-8")


def test_decimal_commas_hold_for_the_whole_table(tmp_path):
    table = PLAIN.assign(power=[250.5, 260.25, 270], spread=[1.125, 2.375, 3.625])
    run = load(tmp_path, table.to_csv(index=False, sep=";", decimal=","))
    assert own(run).equals(table[["power", "spread"]])


def test_a_name_of_ours_is_marked_as_given():
    theirs = {"line": 7, "file": "a.py", "given_file": "b.py", "hidden_size": 64, "rank": 3}
    run = au.load(PLAIN.assign(**theirs, rows=[1, 2, 3]), columns="m=rows")
    assert run.table.m.tolist() == [1, 2, 3]
    assert own(run).iloc[0].to_dict() == {
        "given_m": 512,
        "given_line": 7,
        "given_given_file": "a.py",
        "given_file": "b.py",
        "given_hidden_size": 64,
        "rank": 3,
    }


def test_a_kept_column_holds_no_secret():
    run = au.load(PLAIN.assign(api_key="hunter2abc", command="bench --password hunter2abc"))
    assert own_columns(run.table) == ["api_key", "command"]
    assert "hunter2" not in run.table.to_csv()


def test_each_operation_of_a_wide_table_has_its_rows_values():
    times = {"cublas_ms": [0.1, None, 0.4], "ours_ms": [0.2, 0.3, 0.5], "node": [*"abc"]}
    table = au.load(pd.DataFrame(SIZES | times)).table
    assert table.groupby("op").node.sum().to_dict() == {"cublas": "ac", "ours": "abc"}


def test_listed_samples_keep_their_own_clocks(tmp_path):
    rows = [
        {"m": m, "n": 64, "k": 64, "times_ms": [1, 2], "clocks": [m, m + 1], "tile": [8, 4]}
        for m in (100, 200)
    ]
    table = load(tmp_path, json.dumps(rows), "sweep.json").table
    assert table.clocks.tolist() == [100, 101, 200, 201]
    assert set(table.tile) == {"[8, 4]"}


def test_files_with_different_columns_are_joined(tmp_path):
    (folder := tmp_path / "run").mkdir()
    PLAIN.assign(node=[1, 2, 3], power=250).to_csv(folder / "a.csv", index=False)
    PLAIN.assign(node="x", host="h").to_csv(folder / "b.csv", index=False)
    run = au.load(folder)
    assert list(run.table)[-4:] == ["file", "node", "power", "host"]
    assert run.table.node.tolist() == [*"123xxx"]
    assert run.table.host.tolist() == ["", "", "", *"hhh"]
    assert run.table.power.isna().tolist() == [False] * 3 + [True] * 3
    run.save(tmp_path / "tidy.parquet")
    assert au.load(tmp_path / "tidy.parquet").table.equals(run.table)


def test_columns_that_the_reader_looked_at_are_kept_and_not_read_twice(tmp_path):
    table = pd.concat(
        PLAIN.assign(time_ms=PLAIN.time_ms * (1 + bias), bias=bias, provider=name, beta=beta)
        for bias in (0, 1)
        for beta in (0, 1)
        for name in ("cublas", "ours")
    )
    table = table.assign(min_ms=table.time_ms * 0.9, iters=50, batch_size=table.m, mean_ms=1.5)
    run = au.load(table, columns="time_ms=time_ms")
    names = ["bias", "provider", "beta", "min_ms", "iters", "batch_size", "mean_ms"]
    assert own_columns(run.table) == names
    run.save(tmp_path / "tidy.csv")
    again = au.load(tmp_path / "tidy.csv").table.drop(columns="line")
    pd.testing.assert_frame_equal(again, run.table.drop(columns="line"), check_like=True)


def test_own_columns_change_no_result():
    k = np.arange(1024, 1104, 2)
    table = pd.DataFrame({"m": 4096, "n": 4096, "k": k, "time_us": k * np.where(k % 8, 1.3, 1)})
    pasted = pd.concat([table, table])
    names = FITTED_COLUMNS.keys() - au.load(table).table.keys()
    names -= {"dtype", "layout", "contiguous", "device", "sms", "kernel", "grid"}
    names -= {"implementation"}
    plain, full = au.load(pasted), au.load(pasted.assign(**dict.fromkeys([*names, "order"], 3)))
    assert set(own_columns(full.table)) == {*names, "order"}
    before, after = au.analyse(plain).summary, au.analyse(full).summary
    assert before | {"notes": []} == after | {"notes": [], "columns": []}


@pytest.mark.parametrize(
    ("writer", "name"),
    [(tools.cutlass, "GFLOPs"), (tools.hipblaslt, "us"), (tools.aiconfigurator, "version")],
)
def test_a_tools_further_columns_are_kept(tmp_path, writer, name):
    run = load(tmp_path, writer(tools.timings(8)))
    assert run.table[name].notna().all()
    run.save(tmp_path / "tidy.csv")
    again = au.load(tmp_path / "tidy.csv").table.drop(columns="line")
    pd.testing.assert_frame_equal(again, run.table.drop(columns="line"), check_like=True)
