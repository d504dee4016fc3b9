"""How much of the waiting goes with the step, with the rank, and with node boundaries."""

from typing import Any

import numpy as np
import pandas as pd

FORMULA = "wait ~ first_in_node + last_in_node"


def two_way(waits: pd.DataFrame) -> tuple[pd.Series, pd.Series]:
    """Least-squares rank and step effects of a grid, by alternating means.

    That is the fit of `C(rank) + C(step)`, without a design matrix of a million rows.
    """
    centred = waits - waits.stack().mean()
    by_rank = pd.Series(0.0, waits.index)
    for _ in range(10 if waits.isna().any(axis=None) else 1):
        by_step = centred.sub(by_rank, axis=0).mean()
        by_rank = (centred - by_step).mean(axis=1)
    return by_rank, by_step


def rank_design(by_rank: pd.Series, ranks_per_node: int) -> pd.DataFrame:
    """A boundary belongs to particular ranks, so it is estimated from the rank effects."""
    place = by_rank.index % ranks_per_node
    ends = {"first_in_node": place == 0, "last_in_node": place == ranks_per_node - 1}
    return pd.DataFrame({"wait": by_rank} | ends).astype(float)


def separate(waits: pd.DataFrame, ranks_per_node: int) -> dict[str, Any]:
    """Shares of the variance, and the extra wait at each end of a node with its 95% interval."""
    by_rank, by_step = two_way(waits)
    design, boundary, ends = rank_design(by_rank, ranks_per_node), pd.Series(0.0, by_rank.index), []
    if ranks_per_node > 2 and design[["first_in_node", "last_in_node"]].sum().min() >= 2:
        from statsmodels.regression.linear_model import OLS

        fit = OLS.from_formula(FORMULA, design).fit()
        boundary = fit.fittedvalues - fit.fittedvalues.mean()
        ends = [
            {"term": term, "seconds": fit.params[term], "low": low, "high": high}
            for term, (low, high) in fit.conf_int().iloc[1:].iterrows()
        ]
    total = waits.stack().var(ddof=0)
    parts = {"step": by_step, "node_boundary": boundary, "rank": by_rank - boundary}
    shares = {
        name: min(np.var(part) / total, 1) if total > 1e-24 else 0.0 for name, part in parts.items()
    }
    return {
        "variance_shares": shares | {"rest": max(1 - sum(shares.values()), 0)},
        "node_ends": ends,
    }
