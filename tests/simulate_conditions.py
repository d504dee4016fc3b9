"""Simulated sweeps in which a condition of the run also sets the time. Nothing was measured."""

import numpy as np
import pandas as pd
import simulate_gemm as simulate

SLOW_CLASSES = (1, 2, 4)


def _clock(is_bad, rng):
    clock = np.where(is_bad, 1250, 1750) * np.exp(rng.normal(0, 0.02, len(is_bad)))
    return clock.round(), 1750 / clock


def _temperature(is_bad, rng):
    """The GPU throttles from 80 degrees on, by 2% for each further one."""
    degrees = rng.normal(np.where(is_bad, 86, 72), 4).round()
    return degrees, 1 + 0.02 * (degrees - 80).clip(0)


def _node(is_bad, rng):
    names = np.where(is_bad, "node-17", rng.choice(["node-03", "node-08"], len(is_bad)))
    return names, np.where(is_bad, 1.25, 1)


def _date(is_bad, rng):
    day = np.where(is_bad, pd.Timestamp("2026-03-09"), pd.Timestamp("2026-03-02"))
    moment = pd.to_datetime(day) + pd.to_timedelta(rng.integers(0, 80_000, len(is_bad)), "s")
    return moment.astype(str), np.where(is_bad, 1.2, 1)


CONDITIONS = {"sm_clock": _clock, "temp_c": _temperature, "node": _node, "date": _date}


def sweep(rng, count=96, loss=0.2, repeats=1, **noise):
    """Misaligned k loses exactly `loss` of the throughput."""
    sizes = np.repeat(
        1024 + 64 * rng.integers(0, 30) + rng.choice([1, 2]) * np.arange(count), repeats
    )
    effects = dict.fromkeys(SLOW_CLASSES, -loss)
    table = simulate.planted_alignment(sizes, effects, rng, **{"noise": 0.01} | noise)
    return table[["m", "n", "k", "seconds"]]


def confounded(table, name, rng, shares=(0.8, 0.25)):
    """With a column whose bad values hit these shares of the misaligned and the aligned sizes."""
    is_bad = rng.random(len(table)) < np.where(table.k % 8 > 0, *shares)
    values, slowdown = CONDITIONS[name](is_bad, rng)
    return table.assign(seconds=table.seconds * slowdown, **{name: values})


def unrelated(count, rng):
    """Columns that have nothing to do with the time, by name."""
    return {
        "sm_clock": rng.normal(1750, 40, count).round(),
        "temp_c": (60 + rng.normal(0, 0.7, count).cumsum()).round(1),
        "node": rng.choice(["a", "b", "c"], count),
        "date": np.where(np.arange(count) < rng.integers(1, count), "2026-03-02", "2026-03-09"),
        "queue_depth": rng.lognormal(0, 1.5, count).round(2),
        "shared": rng.random(count) < 0.1,
    }
