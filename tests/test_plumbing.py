"""Damage, limits and interruptions, in what every kind shares."""

import io
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import openpyxl
import pandas as pd
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import FIXTURES, small_log

import analysis_utils as au
from analysis_utils.files import isolation, store
from analysis_utils.stats import median_interval

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux")
DUMPS = FIXTURES / "gloo" / "size_mismatch" / "pickle"


def flipped(data, bit):
    return data[: bit // 8] + bytes([data[bit // 8] ^ 1 << bit % 8]) + data[bit // 8 + 1 :]


def test_a_saved_table_with_a_flipped_bit_never_opens_as_another(write, tmp_path):
    run = au.load(write(small_log()))
    run.save(path := tmp_path / "tidy.parquet")
    whole = path.read_bytes()
    for bit in range(0, 8 * len(whole), 397):
        path.write_bytes(flipped(whole, bit))
        with suppress(au.InputError):  # a flip in the checksum's own name leaves the table whole
            pd.testing.assert_frame_equal(au.load(path).table, run.table)


def test_a_saved_table_is_refused_if_damaged_but_not_if_rewritten(write, tmp_path):
    store.save(au.load(write(small_log())), saved := tmp_path / "tidy.parquet")
    with pytest.raises(au.InputError, match=r"bad\.parquet: is damaged"):
        au.load(write(flipped(saved.read_bytes(), 800), "bad.parquet"))
    pq.write_table(pq.read_table(saved)[:7], saved)
    assert len(au.load(saved).table) == 7


@on_linux
def test_reading_dumps_sets_no_limit_on_the_caller(monkeypatch):
    monkeypatch.setenv("ANALYSIS_UTILS_PROCESSED", os.devnull)
    monkeypatch.setattr("resource.setrlimit", lambda *_: pytest.fail("the caller was limited"))
    with ThreadPoolExecutor(4) as threads:
        runs = list(threads.map(au.load, [DUMPS] * 4))
    assert [au.analyse(run).suspect_ranks for run in runs] == [[2]] * 4


@on_linux
def test_the_helper_has_a_ceiling_and_outlives_a_failure():
    with pytest.raises(MemoryError):
        isolation.call(bytearray, 2**28, extra_bytes=2**26)
    with pytest.raises(MemoryError):
        isolation.call(os._exit, 1, extra_bytes=2**26)
    assert isolation.call(os.getpid, extra_bytes=2**26) != os.getpid()


def workbook(cells):
    book = openpyxl.Workbook()
    for place, value in cells.items():
        book.active[place] = value
    book.save(data := io.BytesIO())
    return data.getvalue()


def test_a_workbook_with_a_far_cell_is_refused(write):
    with pytest.raises(au.InputError, match="limit"):
        au.load(write(workbook({"A1": "m", "XFD1048576": 1})))


def test_a_wider_table_further_down_is_not_taken_for_rows(write):
    rows = [["m", "n", "k", "ms"], [8, 8, 8, 1.5], [], ["w", "h", "c", "r", "s"], [7, 7, 3, 3, 3]]
    cells = {f"{'ABCDE'[j]}{i + 1}": v for i, row in enumerate(rows) for j, v in enumerate(row)}
    run = au.load(write(workbook(cells)))
    assert len(run.table) == 1 and "Left out lines 4-5" in run.notes[-1]


NESTED = {
    "requests": '{"latency_ms": 1, "a": DEEP}',
    "a later request": '{"latency_ms": 1}\n{"latency_ms": 1, "a": DEEP}',
    "gemm": '{"m": 8, "n": 8, "k": 8, "ms": 1, "a": DEEP}',
    "ring": '{"rank_0_fwd_wait_time_kv_step_1(ms)": 2, "a": DEEP}',
    "dump": '{"entries": [], "a": DEEP}',
}


@pytest.mark.parametrize("name", NESTED)
def test_json_is_refused_from_the_stated_depth_on(write, name):
    def load(levels):
        return au.load(write(NESTED[name].replace("DEEP", "[" * (levels - 1) + "]" * (levels - 1))))

    assert load(100).kind
    for levels in (101, 5000):
        with pytest.raises(au.InputError, match="nests more than 100 levels"):
            load(levels)


@pytest.mark.parametrize("levels", [101, 5000])
@pytest.mark.parametrize("inside", ["", '{"latency_ms": 1}'])
def test_deep_arrays_are_refused_by_that_name(write, levels, inside):
    path = write("[" * levels + inside + "]" * levels)
    with pytest.raises(au.InputError, match="nests more than 100 levels"):
        au.load(path)
    with pytest.raises(au.InputError, match="nests more than 100 levels"):
        au.advise(au.load("h200-vocabulary"), config=path)


@given(st.text('[]{}"\\', max_size=8))
def test_brackets_in_a_string_are_no_nesting(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "brackets.json"
    path.write_text(json.dumps({"latency_ms": 1, "list": [], "text": (text + "[") * 200}))
    assert len(au.load(path).table) == 1


def test_one_stray_byte_does_not_cost_a_log(write):
    assert len(au.load(write(b"\x81\n" + small_log().encode())).table) == 30


@pytest.mark.parametrize(
    "save",
    [
        lambda text: (text + "━" * 300).encode()[:-1],
        lambda text: ("# stdout encoding=cp1252\n" + text).encode(),
        lambda text: text.encode("utf-32"),
    ],
    ids=["cut in a progress bar", "another encoding named", "utf-32"],
)
def test_the_bytes_decide_the_encoding(write, save):
    table = au.load(write(save("m,n,k,gpu,time (µs)\n8,8,8,Zürich,2.5\n"))).table
    assert table[["device", "seconds"]].values.tolist() == [["Zürich", pytest.approx(2.5e-6)]]


def test_the_interval_of_a_median():
    assert median_interval(np.arange(100.0, 0, -1)) == (40, 61)  # as in the tables of the sign test
    assert median_interval(np.arange(6.0)) == (0, 5)
    assert np.isnan([median_interval(np.arange(count)) for count in (0, 5)]).all()


@on_linux
@pytest.mark.parametrize("arguments", [["--help"], ["table", "ring-waits"]])
def test_a_full_disk_on_standard_output(arguments):
    buffered = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    with open("/dev/full", "w") as full:  # noqa: PTH123
        command = [sys.executable, "-m", "analysis_utils", *arguments]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True, env=buffered)
    assert done.stderr == "Error: standard output cannot be written (No space left on device).\n"
    assert done.returncode == 2
