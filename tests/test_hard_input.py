"""Files that are too large, damaged, degenerate or hostile."""

import bz2
import gzip
import io
import json
import os
import pickle
import subprocess
import sys
import tarfile
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import every_format, record, small_log

import analysis_utils as au
from analysis_utils.files import limits

pytestmark = pytest.mark.slow

FORMATS = every_format()
MEGABYTE = 2**20
# Past its seconds of processor time, or 8 GB of address space, the process is ended.
CAPPED = """
import re, resource, sys
resource.setrlimit(resource.RLIMIT_CPU, (int(sys.argv[1]),) * 2)
resource.setrlimit(resource.RLIMIT_AS, (8 * 2**30,) * 2)
import analysis_utils as au
for path in sys.argv[2:]:
    try:
        print(path, len(au.load(path).table), flush=True)
    except au.InputError as error:
        print(str(error)[:300].encode(), flush=True)
print(int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) // 1024)
"""


def load_capped(paths, seconds):
    """What loading each file says, and the peak memory in MiB."""
    if sys.platform != "linux":
        pytest.skip("the caps are Linux's")
    few_threads = os.environ | {"OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-c", CAPPED, str(seconds), *paths]
    done = subprocess.run(command, capture_output=True, text=True, env=few_threads)
    assert done.returncode == 0, done.stdout[-500:] + done.stderr
    *said, peak = done.stdout.splitlines()
    return said, int(peak)


def zipped(members):
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return data.getvalue()


def tar_entry(size, kind=tarfile.REGTYPE):
    entry = tarfile.TarInfo("name")
    entry.size, entry.type = size, kind
    return gzip.compress(entry.tobuf()) + gzip.compress(bytes(MEGABYTE)) * (size // MEGABYTE)


def long_parquet():
    rows = pa.table({name: pa.nulls(10**6) for name in ("m", "n", "k", "ms")})
    with pq.ParquetWriter(data := io.BytesIO(), rows.schema) as writer:
        for _ in range(26):
            writer.write_table(rows)
    return data.getvalue()


def multiplied_dump():
    entry = {"collective_seq_id": 1, "input_sizes": [[7] * 20_000] * 20_000}
    return pickle.dumps({"entries": [entry] * 100})


TOO_MUCH = {
    "gzip": (lambda: gzip.compress(bytes(MEGABYTE)) * 10_000, "unpacks to more than 1 GiB"),
    "bzip2": (lambda: bz2.compress(bytes(MEGABYTE)) * 10_000, "200 times its own size"),
    "zip": (lambda: zipped({"a": bytes(200 * MEGABYTE)}), "200 times its own size"),
    "tar": (lambda: tar_entry(500 * MEGABYTE), "200 times its own size"),
    "tar name": (lambda: tar_entry(2000 * MEGABYTE, tarfile.GNUTYPE_LONGNAME), "damaged"),
    "archives": (lambda: zipped({"a": zipped({"b": zipped({"c": zipped({"d": "1"})})})}), "3 deep"),
    "line": (lambda: small_log(rows=1) + "1" * (limits.LINE_BYTES + 1), "line 3: is longer than"),
    "lists": (lambda: '{"latency_ms": 1, "a": ' + "[" * 10**6 + "]" * 10**6 + "}", "nests more"),
    "objects": (lambda: '{"latency_ms": 1, "a": ' * 200 + "1" + "}" * 200, "nests more than 100"),
    "dump": (lambda: '{"entries": ' + "[" * 10**6, "nests more than 100"),
    "columns": (lambda: "m,n,k,ms," + ",".join(map("c{}".format, range(9999))), "1,000 columns"),
    "keys": (lambda: "".join(map('{{"ms": 1, "c{}": 1}}\n'.format, range(10**5))), "1,000 columns"),
    "parquet": (long_parquet, "100,000,000 cells"),
    "memo": (lambda: b"\x80\x02}r\xff\xff\xff\x0f.", "far more memory than its size"),
    "references": (multiplied_dump, "far more memory than its size"),
}


@pytest.mark.parametrize("name", TOO_MUCH)
def test_past_a_limit_comes_a_refusal_in_little_time_and_memory(write, name):
    content, message = TOO_MUCH[name]
    (said,), peak = load_capped([write(content(), "input_0")], seconds=30)
    assert message in said
    assert peak < (2000 if name == "references" else 400)


def test_a_huge_file_is_refused_unread(write):
    os.truncate(path := write(small_log()), 50 * 2**30)  # sparse, so it takes no room
    (said,), peak = load_capped([path], seconds=10)
    assert "is larger than 1 GiB" in said
    assert peak < 400


def test_no_text_makes_a_reader_quadratic(write):
    """At 300,000 characters a quadratic reader needs minutes for one file."""
    pieces = [
        "1",
        "1x",
        "1.",
        ".",
        " ",
        "\r",
        "[",
        "[[",
        "[]",
        '"',
        '{"',
        "a",
        "a ",
        "(",
        ",",
        "<t",
    ]
    pieces += ["\x1b[", "wait_time_", "allreduce", "m ", "1: ", "nccl:", "'a',", 'style="', "_"]
    paths = []
    for name, content in FORMATS.items():
        if content.isascii() and name not in ("tar", "triton_csv", "aiconfigurator"):
            middle = content.index(b"1", len(content) // 2)
            for i, piece in enumerate(pieces):
                run = piece.encode() * (300_000 // len(piece))
                paths.append(write(content[:middle] + run + content[middle:], f"{name}_{i}"))
    said, _ = load_capped(paths, seconds=len(paths))
    assert len(said) == len(paths) > 300


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", FORMATS)
@given(place=st.floats(0, 1), lost=st.integers(0, 40), added=st.binary(max_size=4))
def test_a_damaged_file_is_read_or_refused(tmp_path_factory, name, place, lost, added):
    content, path = FORMATS[name], tmp_path_factory.getbasetemp() / "damaged_0"
    start = int(place * len(content))
    path.write_bytes(content[:start] + added + content[start + lost :])
    try:
        assert au.load(path).kind
    except au.InputError as error:
        assert path.name in str(error)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("value", ["nan", "inf", "-inf", "0", "-1", "1e999", "1e308", "1e-999"])
@pytest.mark.parametrize(
    "template",
    [
        "m,n,k,time_us\n8,8,8,{}\n",
        "m,n,k,tflops\n{},8,8,1\n",
        "Throughput (in TFLOP/s) for 8x8x8: {}\n",
        "gpu,latency_ms\nb,7\na,{}\n",
        '"rank_0_fwd_wait_time_kv_step_1(ms)": 2,\n"rank_0_fwd_wait_time_kv_step_2(ms)": {},\n',
    ],
)
def test_an_impossible_value_is_noted_or_refused(write, template, value):
    is_a_wait_of_zero = "wait" in template and float(value) == 0
    try:
        summary = au.analyse(au.load(write(template.format(value)))).summary
    except au.InputError as error:
        assert "is no positive, finite number" in str(error) or "garbled" in str(error)
    else:
        json.dumps(summary, allow_nan=False)
        assert is_a_wait_of_zero or any("line " in note for note in summary["notes"])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "columns",
    [
        {"m": [8], "tflops": 1},
        {"m": [8] * 50, "tflops": 1},
        {"m": range(1, 200), "tflops": 100},
        {"m": range(1, 200), "seconds": 1e-3},
        {"m": np.tile(range(60, 80), 9), "n": np.repeat(range(64, 640, 64), 20), "seconds": 1e-3},
        {"m": [1, 2**40] * 20, "tflops": [1e-14, 1e14] * 20},
    ],
)
def test_a_degenerate_table_shows_no_cause(columns):
    summary = au.analyse(au.load(pd.DataFrame({"n": 64, "k": 64} | columns))).summary
    json.dumps(summary, allow_nan=False)
    assert not [dip for dip in summary["dips"] if dip["cause"] != "unexplained"]
    assert summary["hardware"]["sms"] is None


@pytest.mark.parametrize(("name", "number"), [("007", 7), ("1e3", 1000.0)])
def test_a_name_that_papermill_took_for_a_number(write, tmp_path, monkeypatch, name, number):
    monkeypatch.chdir(tmp_path)
    write(record("8x8x8", 1), name)
    assert au.load(number).name == name
    write(record("8x8x8", 1), f"0{name}")
    with pytest.raises(au.InputError, match=f"could be 0{name} or {name}.*-r keeps"):
        au.load(number)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ('{"\\ud800": 1, "gpu": "\\udc00", "latency_ms": 5}', 1),
    ],
)
def test_what_fuzzing_found(write, text, rows):
    summary = au.analyse(au.load(write(text))).summary
    assert json.loads(json.dumps(summary, ensure_ascii=False).encode())["rows"] == rows
