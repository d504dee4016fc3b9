"""What the median of warm requests does not show: the tail, the tokens, and the cold requests."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import permutations

import numpy as np
import pandas as pd
from scipy import special

from analysis_utils.latency import statistics
from analysis_utils.latency.statistics import MATTERS
from analysis_utils.stats import timer_resolution

LABELS = {
    "p90": "p90",
    "p99": "p99",
    "first_token": "time to the first token",
    "per_token": "time per token",
}
_BY_CHANCE = 0.001
"""Far stricter than for the medians, since these are several looks at the same requests."""
COLUMNS = ["aspect", "slower", "faster", "seconds", "against", "ratio", "low", "high"]


@dataclass(frozen=True)
class Sample:
    """The requests of one group, in the order of the run."""

    requests: pd.DataFrame
    seconds: np.ndarray
    """At the lengths at which groups are compared."""

    def values(self) -> dict[str, tuple[np.ndarray, float]]:
        """By aspect: the times, and which of their quantiles it is."""
        first = self.requests.reindex(columns=["first_token_seconds"]).first_token_seconds
        return {
            "p90": (self.seconds, 0.9),
            "p99": (self.seconds, 0.99),
            "first_token": (first.to_numpy(), 0.5),
            "per_token": (statistics.per_token(self.requests).to_numpy(), 0.5),
        }

    @property
    def prompt(self) -> float:
        return statistics.lengths(self.requests).median().get("input_tokens", np.nan)


def differences(samples: Mapping[str, Sample], tests: int = 1) -> pd.DataFrame:
    """Each aspect and pair in which one sample is clearly slower than the other, by 20% or more.

    `tests` is the number of times that this is asked of one run.
    """
    pairs = list(permutations(samples, 2))
    # Two intervals of z that do not meet amount to a test at about z √2.
    z = -special.ndtri(_BY_CHANCE / tests / max(len(pairs) / 2, 1)) / np.sqrt(2)
    found = {
        name: {aspect: _quantile(*own, z) for aspect, own in sample.values().items()}
        for name, sample in samples.items()
    }
    prompts = {name: sample.prompt for name, sample in samples.items()}
    rows = []
    for aspect in LABELS:
        for slower, faster in pairs:
            (own, low, high), (other, least, most) = found[slower][aspect], found[faster][aspect]
            # A prompt of twice the length may take twice as long to its first token.
            excused = np.fmax(prompts[slower] / prompts[faster], 1) if "token" in aspect else 1
            if own >= other * excused * (1 + MATTERS) and low > most * excused:
                ratios = (own / other, low / most, high / least)
                rows.append((aspect, slower, faster, own, other, *ratios))
    return pd.DataFrame(rows, columns=COLUMNS)


def _quantile(values: np.ndarray, q: float, z: float) -> tuple[float, float, float]:
    """With its interval from order statistics. All NaN if too few requests lie above it."""
    values = values[np.isfinite(values) & (values > 0)]
    if len(values) < statistics.FEWEST:
        return np.nan, np.nan, np.nan
    quantile = np.quantile(values, q)
    # A queue's slowest requests come in a row, even where the others do not resemble each other.
    alike = max(map(statistics.correlation_time, (values, 1.0 + (values > quantile))))
    margin = z * np.sqrt(q * (1 - q) * alike / len(values))
    if q + margin > 1:
        return np.nan, np.nan, np.nan
    low, high = np.quantile(values, [q - margin, q + margin])
    rounding = min(timer_resolution(values), low) / 2
    return quantile, low - rounding, high + rounding


def cold_load(timed: pd.DataFrame, cold: pd.DataFrame) -> pd.DataFrame:
    """By group: its `requests`, those that are `cold`, and the share that these have `added`.

    If a quarter are cold and take 5 times the warm median, they add 100% to the average request.
    A group's first cold request is its start, which every run has, so it is not counted.
    """
    warm = timed.seconds.groupby(timed.group.astype(str)).agg(["size", "median"])
    later = cold[cold.group.duplicated()]
    own = later.seconds.groupby(later.group.astype(str)).agg(["size", "median"]).reindex(warm.index)
    counts = own["size"].fillna(0).astype(int)
    requests = warm["size"] + counts
    added = (counts / requests * (own["median"] / warm["median"] - 1)).clip(lower=0).fillna(0)
    return pd.DataFrame(
        {"requests": requests, "cold": counts, "cold_seconds": own["median"], "added": added}
    ).assign(warm_seconds=warm["median"])
