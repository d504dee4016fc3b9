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


def activation_bytes(priced: pd.DataFrame) -> pd.Series:
    """For each row, of the results that norms and activations work on. A softmax has its own."""
    sizes = priced[["batch", "m", "n", "k", "heads"]].astype(float)
    is_linear = (priced.kind == "matmul") & (priced.batch == 1)
    results = np.select(
        [is_linear | (priced.kind == "unpriced"), priced.kind.isin(["attention", "experts"])],
        [sizes.m * sizes.n, sizes.batch * sizes.heads * sizes.m * sizes.k],
    )
    # A fused loss reads the logits once, as they are made.
    return (2 * results * priced.calls).mask(priced.feeds_fused_loss, 0)


def step_of(priced: pd.DataFrame, prices: Prices) -> Step | None:
    """None where the GPU's bandwidth is not known, or too much of the work was not timed."""
    if not prices.bandwidth or priced.empty:
        return None
    found = steps_of(priced, prices, pd.Series(0, priced.index)).iloc[0]
    return None if np.isnan(found.seconds) else Step(*map(float, found[list(Step._fields)]))


def steps_of(priced: pd.DataFrame, prices: Prices, models: pd.Series) -> pd.DataFrame:
    """For the calls of several models: the fields of each one's `Step`, and its `small` kernels."""
    work = calls.work(priced)
    share = work.where(priced.covered, 0).groupby(models).sum() / work.groupby(models).sum()
    moving = prices.activation_passes * activation_bytes(priced) / prices.bandwidth
    small = (moving + settings.SMALL_KERNEL * priced.calls).groupby(models).sum()
    doubt = np.exp(settings.OTHER_KERNELS)
    # The little that was not timed is taken to run at the rate of the rest.
    timed = priced[["predicted", "fastest", "slowest"]].groupby(models).sum().div(share, axis=0)
    found = {
        "seconds": timed.predicted + small,
        "low": timed.fastest + small / doubt,
        "high": timed.slowest + small * doubt,
        "small": small,
    }
    return pd.DataFrame(found).where(share >= _LEAST_COVERAGE, axis=0)
