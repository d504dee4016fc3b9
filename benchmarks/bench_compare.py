"""How often `compare --check` passes, fails or cannot tell, on simulated timers and requests."""

import sys
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from simulate_changes import timers
from simulate_requests import independent, queued

import analysis_utils as au

PAIRS = 60


def job(steps: int, factor: float, seed: int) -> au.Run:
    """Steps scatter by 3%, and runs by 1%. A job may have a warm-up, a pause and a chore."""
    rng = np.random.default_rng(seed)
    has_chore = seed // 2 % 2  # alike in both runs of a pair
    extra = dict.fromkeys(range(4, steps, 5), 30 * factor) if has_chore else {}
    if rng.random() < 0.5:
        extra[0] = 1000
    if rng.random() < 0.5:
        extra[int(rng.integers(steps))] = 2000
    ms = 80 * factor * rng.lognormal(0, 0.01)
    return timers(steps, ms=ms, extra=extra, scatter=0.03, seed=seed)


def requests(draw: Callable[..., np.ndarray], factor: float, seed: int) -> au.Run:
    seconds = factor * draw(np.random.default_rng(seed))
    return au.load(pd.DataFrame({"group": "server", "latency_s": seconds}))


def main() -> None:
    kinds = {f"timers, {steps} steps": partial(job, steps) for steps in (5, 20, 100)}
    kinds["200 independent requests"] = partial(requests, partial(independent, count=200))
    queue = partial(queued, count=300, load=0.8, scatter=0.3)
    kinds["300 requests at 80% load"] = partial(requests, queue)
    print(f"Of {PAIRS} simulated pairs: pass / fail / cannot tell")
    for name, make in kinds.items():
        for factor in (1, 1.1, 1.5):
            pairs = (au.compare(make(1, 2 * i), make(factor, 2 * i + 1)) for i in range(PAIRS))
            tally = Counter(1 if pair.has_fault else 2 * pair.is_inconclusive for pair in pairs)
            print(f"{name}, times {factor}: {tally[0]} / {tally[1]} / {tally[2]}", flush=True)


if __name__ == "__main__":
    main()
