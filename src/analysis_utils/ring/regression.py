"""How much of the waiting goes with the step, with the rank, and with node boundaries."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from analysis_utils.stats import two_way

__all__ = ["rank_design", "two_way"]

FORMULA = "wait ~ first_in_node + last_in_node"


@dataclass(frozen=True)
class Split:
    variance_shares: dict[str, float]
    node_ends: list[dict[str, Any]]
    """The extra wait at each end of a node, with its 95% interval."""
    result: Any
    """The statsmodels result behind `node_ends`; None if there are too few nodes."""


def rank_design(by_rank: pd.Series, ranks_per_node: int) -> pd.DataFrame:
    """A boundary belongs to particular ranks, so it is estimated from the rank effects."""
    place = by_rank.index % ranks_per_node
    ends = {"first_in_node": place == 0, "last_in_node": place == ranks_per_node - 1}
    return pd.DataFrame({"wait": by_rank} | ends).astype(float)


def can_fit(design: pd.DataFrame, ranks_per_node: int) -> bool:
    """Whether there are two nodes or more, with ranks between their ends."""
    return ranks_per_node > 2 and design[["first_in_node", "last_in_node"]].sum().min() >= 2


def separate(waits: pd.DataFrame, ranks_per_node: int) -> Split:
    by_rank, by_step = two_way(waits)
    design, boundary = rank_design(by_rank, ranks_per_node), pd.Series(0.0, by_rank.index)
    result, ends = None, []
    if can_fit(design, ranks_per_node):
        from statsmodels.regression.linear_model import OLS

        result = OLS.from_formula(FORMULA, design).fit()
        boundary = result.fittedvalues - result.fittedvalues.mean()
        ends = [
            {"term": term, "seconds": result.params[term], "low": low, "high": high}
            for term, (low, high) in result.conf_int().iloc[1:].iterrows()
        ]
    total = waits.stack().var(ddof=0)
    parts = {"step": by_step, "node_boundary": boundary, "rank": by_rank - boundary}
    shares = {
        name: min(np.var(part) / total, 1) if total > 1e-24 else 0.0 for name, part in parts.items()
    }
    return Split(shares | {"rest": max(1 - sum(shares.values()), 0)}, ends, result)
