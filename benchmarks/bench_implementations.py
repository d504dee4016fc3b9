"""Two simulated implementations: are crossovers bracketed, and equal ones said to be equal?

The thresholds were set on seed 0. The reported figures are those of SEED.
"""

import sys
from itertools import product

import numpy as np
import pandas as pd
from measuring import header, row
from scipy.signal import lfilter

from analysis_utils.gemm.implementations.contest import Contest
from analysis_utils.gemm.sweeps import distinct_shapes, measurements

SEED = 2718
TRIALS = 6
"""For each combination of the values below."""
FACTORS = {
    "shapes": [4, 8, 16, 40, 150],
    "noise": [0.01, 0.03, 0.05],
    "correlation": [0.0, 0.5, 0.8],
    "repeats": [1, 3],
}
STRAYS = 0.01
"""The share of timings that take 30% longer."""


def sizes_of(count):
    """Short sweeps double their sizes, and long ones take even steps."""
    return 8 * 2 ** np.arange(count) if count <= 16 else 64 * np.arange(1, count + 1)


def timed(sizes, log_factor, rng, noise, correlation, repeats):
    """Each repeat is a pass over the sweep, in which an error carries over to the next shape."""
    shocks = rng.normal(0, noise * np.sqrt(1 - correlation**2), (repeats, 50 + len(sizes)))
    errors = lfilter([1], [1, -correlation], shocks)[:, 50:]
    errors += np.log(1.3) * (rng.random(errors.shape) < STRAYS)
    seconds = (1e-5 + 1e-7 * sizes) * np.exp(log_factor + errors)
    table = pd.DataFrame({"m": np.tile(sizes, repeats), "seconds": seconds.ravel()})
    return distinct_shapes(measurements(table.assign(n=4096, k=4096)))


def trial(rng, shapes, **errors):
    sizes, place = sizes_of(shapes), np.linspace(0, 1, shapes)
    reference = timed(sizes, 0, rng, **errors)

    def contest(log_factor):
        return Contest("new", timed(sizes, log_factor, rng, **errors), "old", reference, "")

    # The lead changes in a step or gradually, and is worth 25 to 100% far from that place.
    middle, width = rng.uniform(0.25, 0.75), rng.choice([0.001, 0.1, 0.25])
    depth = rng.choice([-1, 1]) * np.log(rng.uniform(1.25, 2))
    planted = depth * np.tanh((place - middle) / width)
    last = np.flatnonzero(place < middle)[-1]
    crossing = contest(planted)
    found = crossing.crossovers
    steps = [np.diff(np.searchsorted(sizes, [c["before"], c["after"]]))[0] for c in found]
    equal, factor = contest(0), np.log(rng.uniform(1.1, 1.5))
    slower = contest(factor)
    return {
        "crossover found": bool(found),
        "bracketed": len(found) == 1 and found[0]["before"] <= sizes[last] < found[0]["after"],
        "steps in a bracket": np.mean(steps) if steps else np.nan,
        "equal said to differ": equal.differs,
        "equal said to be equal": equal.is_a_tie and equal.exceptions.empty,
        "10 to 50% found": slower.winner == 1,
        "interval holds a steady ratio": slower.estimate.low <= factor <= slower.estimate.high,
        "a changing one": crossing.estimate.low <= planted.mean() <= crossing.estimate.high,
    }


def main(seed=SEED, trials=TRIALS):
    rng = np.random.default_rng(seed)
    designs = [dict(zip(FACTORS, values, strict=True)) for values in product(*FACTORS.values())]
    results = pd.DataFrame(d | trial(rng, **d) for d in designs for _ in range(trials))
    scores = results.columns.drop(list(FACTORS))
    header("simulated sweeps", "trials", *scores)
    parts = [(f"{name} {v}", part) for name in FACTORS for v, part in results.groupby(name)]
    for name, part in [("all", results), *parts]:
        means = part[scores].mean()
        row(
            name, len(part), *(f"{v:.1f}" if "steps" in s else f"{v:.1%}" for s, v in means.items())
        )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
