"""`summary` against the imports that it needs, and its growth with the number of rows."""

from functools import partial

import numpy as np
from measuring import header, python, row, side_by_side

# isort: split
import simulate_gemm as simulate

import analysis_utils as au


def main():
    header("job", "against", "seconds", "ratio")
    summary = python("-m", "analysis_utils", "summary", "cutlass-sweep")
    for imports in ("pandas, seaborn, statsmodels.api", "pandas, seaborn, statsmodels"):
        ours, floor = side_by_side(summary, python("-c", f"import {imports}"))
        row("`summary cutlass-sweep`", f"`import {imports}`", f"{ours:.1f}", f"{ours / floor:.2f}")

    def summarise(table):
        return au.analyse(au.Run("gemm", table)).summary

    gpu, rng = simulate.Gpu(slowdown={1: 3, 2: 2, 4: 2}), np.random.default_rng(0)
    sweeps = [simulate.shapes(n=1024 + np.arange(rows)) for rows in (26_820, 2_682)]
    large, small = side_by_side(
        *(partial(summarise, simulate.sweep(gpu, shapes, rng)) for shapes in sweeps), rounds=3
    )
    row("a simulated sweep of 26,820 rows", "2,682 rows", f"{large:.1f}", f"{large / small:.2f}")


if __name__ == "__main__":
    main()
