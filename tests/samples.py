"""Inputs that several tests use."""

import os
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest

import analysis_utils as au

ROOT = Path(__file__).resolve().parents[1]
SHARED = Path(os.environ.get("ANALYSIS_UTILS_SHARED", ROOT.parent / "shared"))


def shared(name):
    """A file that is not ours to commit, read in place."""
    if not (SHARED / name).exists():
        pytest.skip(f"{name} is not distributed with the project (see docs/benchmarks.md)")
    return SHARED / name


@cache
def analysed(run, without=()):
    loaded = au.load(shared(run) if "/" in run else run)
    table = loaded.table.drop(columns=list(without), errors="ignore")
    return au.analyse(replace(loaded, table=table))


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
