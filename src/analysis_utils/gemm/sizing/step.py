"""The time of a whole step: the priced calls, and the small kernels between them."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from analysis_utils.gemm import settings
from analysis_utils.gemm.sizing import calls
from analysis_utils.gemm.sizing.prices import Prices

_LEAST_COVERAGE = 0.9


class Step(NamedTuple):
    """One micro-batch on one GPU, without communication. `low` and `high` are a 90% interval."""

    seconds: float
    low: float
    high: float


def coverage(priced: pd.DataFrame) -> float:
    """The share of the FLOPs that was timed."""
    work = calls.work(priced)
    return float(work[priced.covered].sum() / work.sum()) if work.sum() else 0.0


def activation_bytes(priced: pd.DataFrame) -> float:
    """Of the results that norms and activations then work on. A softmax has rows of its own."""
    sizes = priced[["batch", "m", "n", "k", "heads"]].astype(float)
    is_linear = (priced.kind == "matmul") & (priced.batch == 1)
    results = np.select(
        [is_linear | (priced.kind == "unpriced"), priced.kind.isin(["attention", "experts"])],
        [sizes.m * sizes.n, sizes.batch * sizes.heads * sizes.m * sizes.k],
    )
    return float(2 * results @ priced.calls)


def step_of(priced: pd.DataFrame, prices: Prices) -> Step | None:
    """None where the GPU's bandwidth is not known, or too much of the work was not timed."""
    if not prices.bandwidth or (share := coverage(priced)) < _LEAST_COVERAGE:
        return None
    moving = settings.ACTIVATION_PASSES * activation_bytes(priced) / prices.bandwidth
    small = moving + settings.SMALL_KERNEL * priced.calls.sum()
    doubt = np.exp(settings.OTHER_KERNELS)
    # The little that was not timed is taken to run at the rate of the rest.
    timed, low, high = priced[["predicted", "fastest", "slowest"]].sum() / share
    return Step(timed + small, low + small / doubt, high + small * doubt)
