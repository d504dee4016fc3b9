"""Inputs that several tests use."""

import gzip
import inspect
import io
import os
import tarfile
from dataclasses import replace
from functools import cache
from importlib import import_module
from pathlib import Path

import pytest
import simulate_tools as tools
from simulate_trace import FALLBACK, Trace

import analysis_utils as au

ROOT = Path(__file__).resolve().parents[1]
FIXTURES = ROOT / "tests" / "fixtures"
SHARED = Path(os.environ.get("ANALYSIS_UTILS_SHARED", ROOT.parent / "shared"))


def shared(name):
    """A file that is not ours to commit, read in place."""
    if not (SHARED / name).exists():
        pytest.skip(f"{name} is not distributed with the project (see docs/benchmarks.md)")
    return SHARED / name


def h200(name):
    """One of the project's own sweeps."""
    bundled = ROOT / "data" / "raw" / "h200-vocabulary.csv"
    return bundled if name == "vocabulary" else FIXTURES / "h200" / f"{name}.csv"


@cache
def analysed(run, without=()):
    """A bundled name, a path, or a name under SHARED. It is fitted once, so do not change it."""
    loaded = au.load(shared(run) if isinstance(run, str) and "/" in run else run)
    table = loaded.table.drop(columns=list(without), errors="ignore")
    return au.analyse(replace(loaded, table=table))


def keys(analysis):
    """The keys of its findings, in their order."""
    return [found.key for found in analysis.conclusions]


def assert_finding(analysis, key, at=None, **numbers):
    """Returns the finding with this key and these numbers: at that place, or else the first."""
    __tracebackhide__ = True
    order = keys(analysis)
    assert key in order and (at is None or order[at] == key), f"{key} is not at {at} in {order}"
    found = analysis.conclusions[order.index(key) if at is None else at]
    stated = {name: found.numbers[name] for name in numbers}
    assert stated == numbers, f"{key} states {stated}, and not {numbers}"
    return found


def report_parts(analysis):
    """What a report shows besides its findings and figures: advice, tables and remarks."""
    kind, parts = analysis.run.kind, [analysis.description, analysis.change, analysis.next_steps]
    for name in ["tables", "remarks"] if kind == "gemm" else ["tables"]:
        module = import_module(f"analysis_utils.{kind}.{name}")
        for function in list(vars(module).values()):
            if inspect.isfunction(function) and function.__module__ == module.__name__:
                takes_the_analysis = list(inspect.signature(function).parameters) in (
                    ["analysis"],
                    ["job"],
                )
                if takes_the_analysis and not function.__name__.startswith("_"):
                    parts.append(function(analysis))
    return parts


def record(label, tflops, seconds="0.0000"):
    return (
        f"Elapsed time for {label}: {seconds}\nThroughput (in TFLOP/s) for {label}: {tflops:.3f}\n"
    )


def small_log(op="scores", rows=30):
    """A simulated PyTorch log in which k loses 30% unless it is a multiple of 8."""
    return "".join(
        record(f"{op} (8x512x{k}x512)", (200 + k / 10 + k % 7 / 10) * (0.7 if k % 8 else 1))
        for k in range(258, 258 + 2 * rows, 2)
    )


def every_format():
    """A small valid file of each format, by name."""
    timings = tools.timings(rows=8)
    frame = timings[["m", "n", "k", "dtype", "seconds"]]
    frame.to_excel(workbook := io.BytesIO(), index=False)
    with tarfile.open(fileobj=(tar := io.BytesIO()), mode="w") as archive:
        archive.add(ROOT / "data" / "raw" / "inference-latency.jsonl", "requests")
    dumps = ROOT / "tests" / "fixtures" / "gloo" / "size_mismatch"
    header = "num_attention_heads: 8, hidden_size: 512,\nb: 8, m: 512, n: 64, k: 512,\n"
    requests = "gpu,status,queue_ms,total_ms\n" + "a,200,1.5,20.5\nb,200,2.5,31.25\n" * 4
    texts = {writer.__name__: writer(timings) for writer in tools.WRITERS} | {
        "log": header
        + small_log(rows=6)
        + "=====\n96: ampere_gemm_128x256\n4x96x32, B=2: 2.5TF/s\n",
        "requests": requests,
        "ring": "".join(
            f'"rank_{r}_fwd_wait_time_kv_step_00{s}(second)": 0.0000{r + s + 1},\n'
            for r in range(3)
            for s in range(3)
        ),
        "trace": Trace().matmul(64, 257, 128, 9, FALLBACK).kernel("relu", 2).text(),
        "hang_log": (FIXTURES / "hangs" / "watchdog_absent.log").read_text(),
        "ras": (FIXTURES / "hangs" / "ras.txt").read_text(),
        "fingerprint": (FIXTURES / "hangs" / "fingerprint.log").read_text(),
        "compare": (FIXTURES / "pasted" / "torch_compare.txt").read_text(),
        "titled": (FIXTURES / "pasted" / "sizes_in_title.txt").read_text(),
        "vllm": (FIXTURES / "requests" / "vllm_detailed" / "gpu_a.json").read_text(),
        "pasted": "nccl:all_reduce  [[1025]]  39\n" * 3 + "nccl:all_reduce  [[8]]  39\n",
    }
    return {name: text.encode() for name, text in texts.items()} | {
        "xlsx": workbook.getvalue(),
        "parquet": frame.to_parquet(),
        "gzip": gzip.compress(texts["csv"].encode()),
        "tar": tar.getvalue().rstrip(b"\0") + bytes(1024),
        "tidy": (
            ROOT / "tests" / "fixtures" / "released" / "tables" / "gemm-log.parquet"
        ).read_bytes(),
        "pickle": (dumps / "pickle" / "rank_0").read_bytes(),
        "json_dump": (dumps / "json" / "rank_0.json").read_bytes(),
        "request_lines": (ROOT / "data" / "raw" / "inference-latency.jsonl").read_bytes()[:900],
    }
