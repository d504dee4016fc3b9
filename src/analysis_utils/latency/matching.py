"""Groups compared two at a time, side by side where they ran side by side (docs/latency.md)."""

from itertools import combinations

import numpy as np
import pandas as pd
from scipy import special, stats

from analysis_utils.latency import statistics
from analysis_utils.latency.statistics import ALPHA, FEWEST, MATTERS

PAIR_COLUMNS = ["faster", "slower", "ratio", "low", "high", "differs", "detectable"]
PAIR_COLUMNS += ["alike", "within", "matched"]
SLOW = 2
"""A request is in the slow tail if it takes this many times the median."""
_POWER = special.ndtri(0.8)
_MOST_MATCHED = 300
"""Pairs, the fastest group's first. The others are compared as wholes, which is quicker."""
_FEWEST_ROUNDS = 2


def pairs(
    groups: pd.DataFrame, requests: dict[str, pd.DataFrame] | None = None, is_sorted: bool = False
) -> pd.DataFrame:
    """How much longer one group takes than another, with intervals that hold together.

    `requests` has each group's `seconds`, and perhaps its `trial`, by place in the run.
    """
    comparable = list(combinations(groups.dropna(subset="log_error").itertuples(), 2))
    rows = []
    for number, (a, b) in enumerate(comparable):
        log_ratio = np.log(b.median_seconds / a.median_seconds)
        error, freedom = np.hypot(a.log_error, b.log_error), a.count + b.count - 2
        within, matched = None, 1.0
        if requests and number < _MOST_MATCHED:
            both = pd.concat([requests[a.name].assign(side=0), requests[b.name].assign(side=1)])
            is_correlated = a.independent < a.count or b.independent < b.count
            if found := _side_by_side(both.sort_index(), is_correlated, is_sorted):
                log_ratio, error, within, matched = found
                error = max(error, np.hypot(a.least_error, b.least_error))
        margin = special.stdtrit(freedom, 1 - ALPHA / 2 / len(comparable)) * error
        ratio, low, high = np.exp(abs(log_ratio) + np.array([0, -margin, margin]))
        names = (a.name, b.name) if log_ratio >= 0 else (b.name, a.name)
        detectable = np.expm1(margin + _POWER * error)
        alike = low <= 1 and high <= 1 + MATTERS
        rows.append((*names, ratio, low, high, low > 1, detectable, alike, within, matched))
    return pd.DataFrame(rows, columns=PAIR_COLUMNS).astype({"differs": bool, "alike": bool})


def _side_by_side(
    both: pd.DataFrame, is_correlated: bool, is_sorted: bool
) -> tuple[float, float, str, float] | None:
    """The log ratio, its error, what it was taken within, and the share of requests in those."""
    both = both.assign(log=np.log(both.seconds))
    if "trial" in both:
        # In sorted rows, the quickest of one group would always meet the quickest of the other.
        mixed = both.sample(frac=1, random_state=0) if is_sorted else both
        if found := _in_blocks(mixed, pd.factorize(mixed.trial)[0]):
            log_ratio, error, matched = found
            return log_ratio, error, "trials", matched
    # A round is some requests of one group, and then some of the other.
    rounds = np.r_[0, np.cumsum(np.diff(both.side) != 0)] // 2
    if is_sorted or rounds[-1] + 1 < _FEWEST_ROUNDS:
        return None
    centred = both[["log"]].assign(place=np.arange(len(both)))
    lag = centred.place.groupby(both.side).mean().diff().iloc[-1]
    centred -= centred.groupby(both.side).transform("mean")
    if not is_correlated and statistics.correlation_time(np.exp(centred.log.to_numpy())) == 1:
        return None  # nothing shifts, so matching has nothing to take out
    if not (found := _in_blocks(both, rounds)):
        return None
    log_ratio, error, matched = found
    # One group goes first in every round, so a drift that both share could pass for a gap.
    slope = (centred.log @ centred.place) / (centred.place @ centred.place)
    lag = min(abs(lag), len(both) / (rounds[-1] + 1) / 2)
    return log_ratio, np.hypot(error, slope * lag), "stretches", matched


def _in_blocks(both: pd.DataFrame, blocks: np.ndarray) -> tuple[float, float, float] | None:
    """Match the requests within each block, and take the median of their ratios.

    If a block has 2 requests of one group and 6 of the other, each of the 2 meets a median of 3.
    """
    both = both.assign(block=blocks)
    sizes = both.groupby(["block", "side"]).size().unstack(fill_value=0)
    matches = sizes.min(axis=1)
    if (matches > 0).sum() < _FEWEST_ROUNDS or matches.sum() < FEWEST:
        return None
    both = both[both.block.map(matches) > 0]
    own = both.groupby(["block", "side"]).log
    both = both.assign(match=own.cumcount() * both.block.map(matches) // own.transform("size"))
    medians = both.groupby(["block", "match", "side"]).log.median().unstack()
    gaps = medians[1] - medians[0]
    found = statistics.describe(np.exp(gaps.to_numpy()), 0)
    # Many requests in few blocks cannot be surer than those blocks are of each other.
    by_block = gaps.groupby("block").median()
    few = special.stdtrit(max(len(by_block) - 1, 2), 0.975) / special.ndtri(0.975)
    error = max(found["log_error"], by_block.sem() * few)
    return np.log(found["median_seconds"]), error, len(both) / len(blocks)


def slow_tails(groups: pd.DataFrame, requests: dict[str, pd.DataFrame]) -> dict[str, float]:
    """The groups with the most and the fewest slow requests, and their shares, if those differ."""
    groups = groups.dropna(subset="log_error").set_index("name")
    if len(groups) < 2:
        return {}
    limit = SLOW * groups.median_seconds.median()
    shares = pd.Series({name: (requests[name].seconds > limit).mean() for name in groups.index})
    ends = shares[[shares.idxmax(), shares.idxmin()]]
    worth = groups.independent[ends.index]
    counts = np.round([ends * worth, (1 - ends) * worth]).astype(int)
    chance = stats.fisher_exact(counts).pvalue * special.comb(len(groups), 2)
    return ends.to_dict() if chance < 0.01 else {}
