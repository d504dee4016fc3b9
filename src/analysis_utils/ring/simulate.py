"""A simulated ring, to show and to test what a fault looks like. Nothing here is measured."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from analysis_utils.runs import Run

_COMPUTE, _TRANSFER, _FLOOR, _RESOLUTION = 2e-3, 1.5e-3, 2e-5, 1e-5


def simulate(
    ranks: int = 128,
    steps: int = 128,
    *,
    slow_ranks: Mapping[int, float] | None = None,
    slow_links: Mapping[int, float] | None = None,
    direction: int = 1,
    jitter: float = 0.01,
    seed: int = 0,
) -> Run:
    """Each rank computes on one block while the next arrives from rank - `direction`.

    `slow_ranks` adds seconds to a rank's computation, and `slow_links` to what a rank sends.
    """
    rng = np.random.default_rng(seed)
    compute, transfer = np.full(ranks, _COMPUTE), np.full(ranks, _TRANSFER)
    for times, extras in ((compute, slow_ranks), (transfer, slow_links)):
        for rank, extra in (extras or {}).items():
            times[rank] += extra
    start, waits = np.zeros(ranks), []
    for _ in range(steps):
        done = start + compute * (1 + jitter * rng.standard_normal(ranks))
        # A transfer begins once both of its ends have begun the step.
        arrived = np.maximum(np.roll(start, direction), start) + np.roll(transfer, direction)
        start = np.maximum(done, arrived)
        waits.append(start - done + _FLOOR * rng.lognormal(0, 0.15, ranks))
    step_of, rank_of = np.indices((steps, ranks)).reshape(2, -1)
    seconds = np.round(np.ravel(waits) / _RESOLUTION) * _RESOLUTION
    table = pd.DataFrame(
        {"rank": rank_of, "phase": "fwd", "buffer": "kv", "step": step_of, "seconds": seconds}
    )
    return Run("ring", table, ["These waits are simulated."], name="simulated ring")
