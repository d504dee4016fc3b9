"""Simulated runs before and after a change, and what --check makes of a pair."""

import json

import numpy as np
import pandas as pd

import analysis_utils as au


def status(comparison):
    """That of --check. Its summary must be valid JSON, and only a pass may give an all-clear."""
    json.dumps(comparison.summary, allow_nan=False)
    found = 1 if comparison.has_fault else 2 * comparison.is_inconclusive
    assert not found or "no_regression" not in [each.key for each in comparison.conclusions]
    return found


def timer_rows(steps=20, *, ranks=4, ms=80.0, extra=None, scatter=0.01, first=0, seed=0):
    """Ranks that meet in an all-reduce. `extra` has the ms that rank 0 spends saving, by step."""
    rng, rows = np.random.default_rng(seed), []
    for step in range(steps):
        compute = ms * rng.lognormal(0, scatter) * rng.lognormal(0, 0.005, ranks)
        saving = np.r_[(extra or {}).get(step, 0), np.zeros(ranks - 1)]
        blocked = 2 + (compute + saving).max() - compute - saving
        for op, times in (("compute", compute), ("save", saving), ("all_reduce", blocked)):
            rows += [(rank, first + step, op, time) for rank, time in enumerate(times)]
    return pd.DataFrame(rows, columns=["rank", "step", "op", "duration_ms"])


def timers(steps=20, **settings):
    return au.load(timer_rows(steps, **settings))
