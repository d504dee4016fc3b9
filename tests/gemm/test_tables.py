"""Any table of timings: its containers, column names, units and mappings."""

import bz2
import gzip
import io
import json
import lzma
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
import simulate_tools as tools
from hypothesis import given
from hypothesis import strategies as st

import analysis_utils as au
from analysis_utils.gemm.shapes import element_bytes

FRAME = pd.DataFrame({"M": [512, 1000], "N": 64, "K": [8, 24], "Time (us)": [1.5, 2.25]})
FRAME["dtype"] = ["fp16", "fp8"]


def workbook(frame, **settings):
    frame.to_excel(data := io.BytesIO(), index=False, **settings)
    return data.getvalue()


def zipped(data):
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as file:
        file.writestr("inside", data)
    return archive.getvalue()


CONTAINERS = {
    "tsv": lambda frame: frame.to_csv(sep="\t", index=False),
    "csv with an index": lambda frame: frame.to_csv(),
    "json lines": lambda frame: frame.to_json(orient="records", lines=True),
    "json array": lambda frame: frame.to_json(orient="records", indent=2),
    "json by printf": lambda f: f.to_json(orient="records", lines=True).replace("}", ",}"),
    "json by setup": lambda f: json.dumps(
        [
            {"dtype": t, "runs": own.drop(columns="dtype").to_dict("records")}
            for t, own in f.groupby("dtype")
        ]
    ),
    "printed dicts": lambda f: "".join(f"[rank0]: {row}\n" for row in f.to_dict("records")),
    "key=value": lambda f: "".join(
        f"Perf (m={m:5}, n={n}, k={k}) dtype={d}: {t} us | 9 GB/s\n" for m, n, k, t, d in f.values
    ),
    "savetxt": lambda f: "# " + f.rename(columns={"Time (us)": "us"}).to_csv(sep=" ", index=False),
    "a row of units": lambda f: f.to_csv().replace(" (us),dtype\n", ",dtype\n,,,,[us],\n"),
    "json columns": lambda frame: json.dumps(frame.to_dict("list")),
    "nested json": lambda frame: json.dumps({"runs": [{"a": r} for r in frame.to_dict("records")]}),
    "markdown": lambda frame: frame.to_markdown(index=False) + "\n",
    "printed": lambda frame: frame.to_string() + "\n",
    "parquet": lambda frame: frame.to_parquet(),
    "parquet with an index": lambda frame: frame.set_index(["M", "N"]).to_parquet(),
    "xlsx": workbook,
    "xlsx under a title": lambda frame: workbook(frame, startrow=3, startcol=2),
    "zipped xlsx": lambda frame: zipped(workbook(frame)),
    "gzip": lambda frame: gzip.compress(frame.to_csv().encode("utf-16")),
    "bzip2": lambda frame: bz2.compress(frame.to_csv().encode(), 3),
    "xz": lambda frame: lzma.compress(frame.to_parquet()),
    "zstd": lambda frame: pa.compress(frame.to_csv().encode(), "zstd", asbytes=True),
    "gzip in a zip": lambda frame: zipped(gzip.compress(frame.to_csv().encode())),
}


def assert_is_frame(run):
    assert run.table[["m", "n", "k", "dtype"]].values.tolist() == [
        [512, 64, 8, "fp16"],
        [1000, 64, 24, "fp8"],
    ]
    assert run.table.seconds.tolist() == pytest.approx([1.5e-6, 2.25e-6])


@pytest.mark.parametrize("container", CONTAINERS)
def test_every_container_gives_the_same_table(write, container):
    assert_is_frame(au.load(write(CONTAINERS[container](FRAME), "no-suffix")))


@pytest.mark.parametrize(
    "change",
    [
        lambda frame: frame,
        lambda frame: frame.set_index(["M", "K"]),
        lambda frame: frame.set_axis([7, 7]),
        lambda frame: frame.convert_dtypes(),
        lambda frame: frame.astype(str),
        lambda frame: frame.assign(time=pd.to_timedelta(frame["Time (us)"], "us")).drop(
            columns="Time (us)"
        ),
        lambda frame: frame.astype("category"),
        lambda frame: frame.assign(extra=[[1], {}]).rename(columns={"extra": 3}),
    ],
)
def test_a_dataframe_is_read_and_left_as_it_was(change):
    frame = change(FRAME)
    before = frame.copy()
    assert_is_frame(run := au.load(frame))
    assert run.table.line.tolist() == [1, 2]
    pd.testing.assert_frame_equal(frame, before)


def test_a_workbook_keeps_excels_row_numbers_and_joins_its_sheets(write):
    book = openpyxl.Workbook()
    for name, time in (("A100", 3.0), ("H100", 1.0)):
        sheet = book.create_sheet(name)
        for row in (["A title"], [], ["m", "n", "k", "ms"], [8, 8, 8, time]):
            sheet.append(row)
    book.save(data := io.BytesIO())
    run = au.load(write(data.getvalue()))
    assert run.table[["file", "line"]].values.tolist() == [["A100", 4], ["H100", 4]]
    assert "H100 is 200% faster than A100" in run.notes[0]
    assert run.table.device.tolist() == ["A100", "H100"]


@pytest.mark.parametrize(
    ("names", "cells"),
    [
        ("seconds", "0.002"),
        ("time_s", "0.002"),
        ("MS", "2"),
        ("avgLatencyUs", "2000"),
        ("Duration [ns]", "2e6"),
        ("time (µs)", "2000"),
        ("kernel_time_ms", "2"),
        ("time_ms_median", "2"),
        ("time", "2 ms"),
        ("time,unit", "2000,us"),
        ("TFLOPS", "1"),
        ("TFLOP/s", "1"),
        ("Throughput (TFLOPs/s)", "1"),
        ("tflops_per_sec", "1"),
        ("GFlops", "1000"),
        ("FLOP/s", "1e12"),
        ("TOPS", "1"),
        ("flops,ms,GB/s", "2e9,2,5"),
        ("min_ms,median_ms,mean_ms,max_ms,std_ms,cpu_ms", "1,2,3,4,5,6"),
        ("time_ms,time_us", "2,2000"),
        ("p20_ms,p50_ms,p80_ms,autotune_s", "1,2,3,4"),
        ("iters,total_time_ms", "100,200"),
        ("gflop,time_ms", "2,2"),
        ("time_ms", "2.0 ± 0.1"),
        ("time_ms", "np.float64(2.0)"),
        ("batch_size,seq_len,ms", "4,250,2"),
        ("bs,ms", "4,8"),
    ],
)
def test_any_stated_unit(write, names, cells):
    run = au.load(write(f"m,n,k,{names}\n1000,1000,1000,{cells}\n"))
    assert run.table[["op", "tflops"]].values.tolist() == [["gemm", pytest.approx(1)]]


@given(st.lists(st.floats(1e-7, 10), min_size=1), st.sampled_from([(1, "s"), (1e6, "us")]))
def test_any_time_survives(seconds, unit):
    frame = pd.DataFrame({"M": 8, "n": 8, "K": 8, f"Time_{unit[1]}": np.multiply(seconds, unit[0])})
    assert au.load(frame.astype(str)).table.seconds.tolist() == pytest.approx(seconds)


@pytest.mark.parametrize(
    "options",
    [
        {"columns": "m=rows, n=cols, k=64, time_ms=t, dtype=fp8"},
        {"columns": {"m": "ROWS", "n": "cols", "k": 64, "time": "t", "dtype": "fp8"}, "unit": "ms"},
        {"columns": {"rows": "m", "cols": "n", "k": "64", "t": "time_ms", "dtype": "fp8"}},
    ],
)
def test_columns_mapped_by_hand(write, options):
    table = au.load(write("rows,cols,k,t,tflops\n8,16,1,2.5,9\n"), **options).table
    assert table.loc[0, ["m", "n", "k", "dtype"]].tolist() == [8, 16, 64, "fp8"]
    assert table.seconds[0] == pytest.approx(2.5e-3)


def test_sizes_in_one_column_or_under_a_layers_names(write):
    for text, options in [
        ("shape,ms\n8x32x16,1\n", {"columns": "mkn=shape"}),
        ('{"MxNxK": [8, 16, 32], "ms": 1}', {}),
        ("tokens,in_features,out_features,ms\n8,32,16,1\n", {}),
    ]:
        assert au.load(write(text), **options).table[["m", "n", "k"]].values.tolist() == [
            [8, 16, 32]
        ]
    assert au.load(write("shape,latency_ms\n3x224x224,1\n"), group="shape").kind == "latency"


def test_json_with_several_tables_and_lists_of_samples(write):
    rows = [{"m": 8, "n": 8, "k": 8, "times_ms": [1.5, 2.5]}]
    table = au.load(write(json.dumps({"old": rows, "new": rows}))).table
    assert table.op.tolist() == ["old", "old", "new", "new"]
    assert table.seconds.tolist() == pytest.approx([1.5e-3, 2.5e-3] * 2)


def test_merged_cells_fill_their_rows(write):
    frame = pd.concat([FRAME, FRAME.assign(K=16)]).set_index(["dtype", "K"]).sort_index()
    frame.to_excel(data := io.BytesIO(), merge_cells=True)
    assert au.load(write(data.getvalue())).table.dtype.tolist() == ["fp16", "fp16", "fp8", "fp8"]


def test_a_mapping_can_exchange_columns(write):
    table = au.load(write("m,n,k,ms\n1,2,3,4\n"), columns="n=k,k=n").table
    assert table.loc[0, ["m", "n", "k"]].tolist() == [1, 3, 2]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("m,n,ms\n8,8,1\n", {}, "line 1: has no column k.*--columns k=4096"),
        ("m,n,k,ms\n8,8,8,1\n", {"columns": "m=rws"}, "has no column rws. It has m, n, k and ms"),
        ("m,n,k,ms\n8,8,8,1\n", {"columns": "x=y"}, "not x=y"),
        ("m,n,k,ms\n8,8,8,1\n", {"unit": "us"}, "states its unit"),
        ("m,n,k,t\n8,8,8,1\n", {"unit": "hours"}, "not 'hours'"),
        ("m,n,k,latency\n8,8,8,1\n", {}, "does not state the unit of latency"),
        ("m,n,k,time_ms,latency_ms\n8,8,8,1,2\n", {}, "could each be the timing"),
        ("m,M,n,k,ms\n8,9,8,8,1\n", {}, "could each be m"),
        ("shape,ms\n8x16x32,1\n", {}, "which size is the reduction.*--columns mnk=shape"),
        ("a,b,c,d\n8,8,8,1\n", {}, "--columns m=a,n=b,k=c,time_s=d"),
    ],
)
def test_what_cannot_be_told_is_refused(write, text, options, message):
    with pytest.raises(au.InputError, match=message):
        au.load(write(text), **options)


def test_setups_and_libraries_are_kept_apart(write):
    text = "m,n,k,transA,transB,in_dtype,out_dtype,GPU,backend,ms\n"
    text += "8,8,8,N,T,fp8,bf16,H100,cublas,1\n8,8,8,T,N,fp8,fp32,H100,triton,1\n"
    assert au.load(write(text)).table[["op", "dtype", "layout", "device"]].values.tolist() == [
        ["cublas", "fp8/bf16", "NT", "H100"],
        ["triton", "fp8/fp32", "TN", "H100"],
    ]


def test_one_setup_in_two_spellings_is_one(write):
    table = au.load(write("m,n,k,dtype,ms\n8,8,8,FP16,1\n8,8,9,fp16,1\n8,9,8,fp16,1\n")).table
    assert set(table.dtype) == {"fp16"}


def test_what_would_be_pooled_or_is_contradicted_is_noted():
    table = tools.timings()[["m", "n", "k", "tflops", "seconds"]]
    both = pd.concat(
        [table.assign(bias=False, repeat=0), table.assign(bias=True, repeat=1)], ignore_index=True
    )
    assert set(au.load(both).table.op) == {"gemm"}
    both.loc[both.bias, ["tflops", "seconds"]] *= [0.8, 1.25]
    assert set(au.load(both).table.op) == {"gemm bias=False", "gemm bias=True"}
    assert "at typically 0.80 times the speed" in au.load(both.drop(columns="bias")).notes[-1]
    slower = table.eval("seconds = 8 * seconds")
    with pytest.raises(au.InputError, match="contradict the sizes"):
        au.load(slower)
    assert "seconds implies 0.125 times" in au.load(slower, columns="tflops=tflops").notes[-1]


def test_a_name_for_each_shape_does_not_split_the_sweep():
    table = tools.timings()[["m", "n", "k", "tflops"]]
    assert set(au.load(table.assign(name=table.k.map("case_{}".format))).table.op) == {"gemm"}


def test_element_widths():
    widths = {"torch.float8_e4m3fn": 1, "fp8_block": 1, "f8_r": 1, "s8": 1, "e2m1": 0.5}
    widths |= {"nvfp4": 0.5, "BFloat16": 2, "Half": 2, "tf32": 4, "f64_r": 8, "fp8/bf16": 1}
    widths |= {"w4a16": None, "auto": None}
    assert {name: element_bytes(name) for name in widths} == widths
