"""Whether a saved profile predicts as its model does: on the run's rows, and on held-out shapes."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from measuring import SHARED, header, row

# isort: split
from samples import FIXTURES, h200

import analysis_utils as au
from analysis_utils import gemm

FEWEST_SHAPES = 30
SHAPE = ["op", "batch", "m", "n", "k"]


def scores(train, test):
    """The errors of a model of `train` and of its saved profile, for each row of `test`."""
    model = gemm.fit(train)
    with tempfile.TemporaryDirectory() as folder:
        model.save(path := Path(folder, "profile.json"))
        saved = gemm.profile(path).predict(test)
    modelled = model.predict(test).tflops
    return pd.DataFrame(
        {
            "profile": (saved.tflops / test.tflops - 1).abs(),
            "model": (modelled / test.tflops - 1).abs(),
            "apart": (saved.tflops / modelled - 1).abs(),
            "covered": test.tflops.between(saved.low, saved.high),
        }
    )


def runs():
    public = [*SHARED.glob("corpus/gemm/*"), *SHARED.glob("corpus/sweeps/*")]
    own = [*sorted(FIXTURES.glob("h200/*.csv")), h200("vocabulary"), "cutlass-sweep"]
    for path in [*sorted(public), *own]:
        try:
            table = au.load(path).table
        except au.InputError:  # a log without GEMMs
            continue
        yield Path(path).name, table


def spread(errors):
    return f"{errors.median():.1%} / {errors.quantile(0.9):.1%}"


def main():
    print("Errors are the median / the 90th percentile. A random fifth of the shapes is held out.")
    own_rows = ["profile against run", "against model", "coverage"]
    header("log", "rows", *own_rows, "held out: profile", "model", "coverage")
    for name, table in runs():
        own = scores(table, table)
        cells = [spread(own.profile), spread(own.apart), f"{own.covered.mean():.0%}"]
        shape = table.groupby(SHAPE).ngroup()
        if shape.nunique() < FEWEST_SHAPES:
            row(name, len(table), *cells, "", "", "")
            continue
        is_held_out = np.random.default_rng(0).permutation(shape.nunique())[shape] % 5 == 0
        new = scores(table[~is_held_out], table[is_held_out])
        cells += [spread(new.profile), spread(new.model), f"{new.covered.mean():.0%}"]
        row(name, len(table), *cells)
    if not (SHARED / "corpus").exists():
        print(f"\nNo public logs under {SHARED}: see docs/benchmarks.md.")


if __name__ == "__main__":
    main()
