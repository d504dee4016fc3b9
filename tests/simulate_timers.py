"""Simulated timers of a data-parallel job, with a planted fault among a real job's nuisances."""

import numpy as np
import pandas as pd

SHARES = {"forward": 0.3, "backward": 0.65, "optimizer": 0.05}
NUISANCES = ["checkpoint", "logging", "garbage", "warm_up", "unequal_gpus", "long_batches"]


def timers(ranks=8, steps=12, slow=None, factor=1.5, start=0, noise=0.02, nuisances=(), seed=0):
    """`slow` holds the ranks that work `factor` times as long, from the step `start` on."""
    rng = np.random.default_rng(seed)
    pace = rng.lognormal(0, noise, (ranks, steps))
    if "unequal_gpus" in nuisances:
        pace *= rng.lognormal(0, 0.015, (ranks, 1))
    if "long_batches" in nuisances:
        pace *= rng.lognormal(0, 0.2, steps)
    if "warm_up" in nuisances:
        pace[:, 0] *= 5 * rng.lognormal(0, 0.1, ranks)
    pace[slow or [], start:] *= factor
    ops = {op: 0.1 * share * pace for op, share in SHARES.items()}
    if "garbage" in nuisances:
        is_hit = rng.random((ranks, steps)) < 0.03
        ops["backward"] += is_hit * rng.uniform(0.02, 0.2, (ranks, steps))
    for chore, every, seconds in (("logging", rng.integers(2, 6), 0.03), ("checkpoint", steps, 3)):
        if chore in nuisances:
            ops[chore] = np.full((ranks, steps), np.nan)
            ops[chore][0, rng.integers(every) :: every] = seconds
    work = np.nansum(list(ops.values()), axis=0)
    ops["all_reduce"] = work.max(axis=0) - work + 0.004 * rng.lognormal(0, 0.05, (ranks, steps))
    index = pd.MultiIndex.from_product([range(ranks), range(steps)], names=["rank", "step"])
    wide = pd.DataFrame({op: seconds.ravel() for op, seconds in ops.items()}, index)
    return wide.rename_axis(columns="op").stack().dropna().reset_index(name="duration_s")


def any_job(rng, ranks, steps, is_healthy):
    """Timers with each nuisance in half of the jobs, and the rank that was slowed, if any."""
    slow = [] if is_healthy else [int(rng.integers(ranks))]
    table = timers(
        ranks,
        steps,
        slow,
        factor=rng.uniform(1.2, 2),
        start=int(rng.integers(steps * 2 // 3)) if rng.random() < 0.3 else 0,
        noise=rng.uniform(0.005, 0.05),
        nuisances=[name for name in NUISANCES if rng.random() < 0.5],
        seed=rng.integers(2**32),
    )
    other = table["rank"] == rng.choice(np.setdiff1d(range(ranks), slow))
    damage = rng.choice(["none", "short log", "rows twice", "missing rank"], p=[0.7, 0.1, 0.1, 0.1])
    if damage == "short log":
        table = table[~other | (table.step < rng.integers(1, steps))]
    elif damage == "rows twice":
        table = pd.concat([table, table[other]])
    elif damage == "missing rank":
        table = table[~other]
    return table, slow
