"""On simulated sweeps: do intervals cover, and is the planted hardware found or left open?"""

from collections import Counter
from itertools import product

import numpy as np
from measuring import header, row

# isort: split
import simulate_gemm as simulate

from analysis_utils import gemm
from analysis_utils.gemm import alignment, sweeps

EFFECTS = {1: -0.5, 2: -0.26, 4: -0.12, 8: -0.02}
NOISE = {"noise": 0.02, "correlation": 0.7, "outliers": 0.04}


def effects(sizes, planted, rng):
    table = simulate.planted_alignment(sizes, planted, rng, **NOISE)
    return alignment.estimate(sweeps.distinct_shapes(sweeps.measurements(table))).effects


def coverage(rng, trials=150):
    header("simulated sweep", "95% intervals that cover", "findings with nothing planted")
    for sizes in (np.arange(258, 318, 2), np.arange(256, 386), np.arange(256, 970, 2)):
        covered, false = [], 0
        for _ in range(trials):
            found = effects(sizes, EFFECTS, rng)
            speed = {a: 1 + EFFECTS.get(a, 0) for a in (1, 2, 4, 8, 16, 32, 64)}
            truth = found.alignment.map(speed) / found.reference.map(speed) - 1
            covered += truth.between(found.low, found.high).tolist()
            false += effects(sizes, {}, rng).material.any()
        row(f"{len(sizes)} shapes", f"{np.mean(covered):.0%}", f"{false} of {trials}")


def recovery(rng):
    designs = {
        "n swept at one m": lambda: simulate.shapes(n=np.arange(1024, 16384, 64)),
        "m and n swept together": lambda: simulate.shapes(*[np.arange(1024, 9000, 32)] * 2),
        "scattered shapes": lambda: simulate.shapes(*rng.integers(64, 1024, (3, 400)) * 8),
        "only k swept": lambda: simulate.shapes(k=np.arange(512, 8192, 32)),
    }
    header("simulated sweep", "SMs right / open / wrong", "tile right / open / wrong")
    tiles = [(256, 128), (128, 128), (128, 256), (192, 128), (128, 64)]
    for name, design in designs.items():
        tally = Counter()
        for sms, tile in product([58, 90, 148], tiles):
            gpu = simulate.Gpu(sms=sms, tile=tile)
            found = gemm.fit(simulate.sweep(gpu, design(), rng, noise=0.01, outliers=0.03)).hardware
            for what, seen, truth in (("sms", found.sms, sms), ("tile", found.tile, tile)):
                tally[what, "open" if seen is None else "right" if seen == truth else "wrong"] += 1
        verdicts = ("right", "open", "wrong")
        row(name, *(" / ".join(str(tally[w, v]) for v in verdicts) for w in ("sms", "tile")))


if __name__ == "__main__":
    recovery(np.random.default_rng(0))
    coverage(np.random.default_rng(0))
