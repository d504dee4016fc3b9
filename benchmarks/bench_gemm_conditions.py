"""The user's own columns in simulated sweeps: a confounder held fixed, and unrelated ones."""

import sys

import numpy as np
from measuring import header, row

# isort: split
import simulate_conditions as simulate

import analysis_utils as au

TRIALS = int(sys.argv[1]) if sys.argv[1:] else 40
SEED = int(sys.argv[2]) if sys.argv[2:] else 1000


def random_sweep(rng):
    loss = rng.choice([0, 0.1, 0.2, 0.4])
    noise = {"noise": rng.choice([0.005, 0.01, 0.02]), "correlation": rng.choice([0, 0.5])}
    count, repeats = rng.choice([48, 65, 130, 260]), rng.choice([1, 1, 3])
    return loss, simulate.sweep(rng, count, loss, repeats, outliers=0.02, **noise)


def misaligned(analysis):
    effects = analysis.model.effects
    return effects[effects.alignment.isin(simulate.SLOW_CLASSES)]


def confounders():
    header("column", "covers as measured", "covers with `controls`", "named by default")
    for place, name in enumerate(simulate.CONDITIONS):
        rng, covered, named = np.random.default_rng([SEED, place]), ([], []), 0
        for _ in range(TRIALS):
            loss, table = random_sweep(rng)
            run = au.load(simulate.confounded(table, name, rng))
            plain, held = au.analyse(run), au.analyse(run, controls=[name])
            for own, effects in zip(covered, map(misaligned, (plain, held)), strict=True):
                own += list((effects.low <= -loss) & (-loss <= effects.high))
            named += name in plain.findings[0]
        shares = (f"{np.mean(own):.0%} of {len(own)}" for own in covered)
        row(f"`{name}`", *shares, f"{named} of {TRIALS}")


def unrelated():
    rng, changed = np.random.default_rng([SEED, 99]), {}
    for _ in range(2 * TRIALS):
        _, table = random_sweep(rng)
        table = table.head(rng.choice([8, 20, 1000, 1000]))
        before = au.analyse(au.load(table)).findings
        for name, values in simulate.unrelated(len(table), rng).items():
            after = au.analyse(au.load(table.assign(**{name: values}))).findings
            changed[name] = changed.get(name, 0) + (after != before)
    header("unrelated column", "sweeps whose findings change")
    for name, number in changed.items():
        row(f"`{name}`", f"{number} of {2 * TRIALS}")


if __name__ == "__main__":
    confounders()
    unrelated()
