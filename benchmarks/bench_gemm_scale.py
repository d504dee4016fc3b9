"""What many operations cost, and how much memory a million scattered shapes take."""

import resource
import subprocess
import sys
import time
from functools import partial

import numpy as np
import pandas as pd
from measuring import header, row, side_by_side

# isort: split
import simulate_gemm as simulate

import analysis_utils as au

GPU = simulate.Gpu(slowdown={1: 3, 2: 2, 4: 2})


def summarise(table):
    return au.analyse(au.Run("gemm", table)).summary


def operations(rng):
    header("100 operations of 40 rows, against one of 4,000", "seconds", "ratio")
    for step in (64, 2):
        each = (
            simulate.shapes(
                m=512 + 64 * (i % 50),
                n=1024 + step * np.arange(40),
                k=1024 * (1 + i // 50),
                op=f"op{i}",
            )
            for i in range(100)
        )
        tables = (
            pd.concat(each, ignore_index=True),
            simulate.shapes(n=1024 + step * np.arange(4000)),
        )
        jobs = (partial(summarise, simulate.sweep(GPU, table, rng)) for table in tables)
        many, one = side_by_side(*jobs, rounds=3)
        row(f"n in steps of {step}", f"{many:.1f}", f"{many / one:.1f}")


def scattered(rng):
    table = simulate.sweep(GPU, simulate.shapes(*rng.integers(256, 16384, (3, 1_000_000))), rng)
    start = time.perf_counter()
    summarise(table)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6  # Linux counts kilobytes
    header("simulated shapes", "seconds", "peak memory")
    row("1,000,000 scattered", f"{time.perf_counter() - start:.0f}", f"{peak:.1f} GB")


if __name__ == "__main__":
    if sys.argv[1:] == ["scattered"]:
        scattered(np.random.default_rng(0))
    else:
        operations(np.random.default_rng(0))
        subprocess.run([sys.executable, __file__, "scattered"], check=True)  # for its own peak
