"""What the median of warm requests does not show: quantiles, tokens, levels and cold requests."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import permutations
from math import comb

import numpy as np
import pandas as pd
from scipy import special

from analysis_utils.latency import levels, statistics
from analysis_utils.latency.statistics import MATTERS
from analysis_utils.stats import timer_resolution

_PERCENTILES = (10, 25, 75, 90, 99)
_LABELS = {
    "first_token": "time to the first token",
    "per_token": "time per token",
    "longest_gap": "longest pause between tokens",
    "longest_gap_p90": "p90 of the longest pause between tokens",
}
_BY_CHANCE = 0.001
"""Far stricter than for the medians, since these are several looks at the same requests."""
_LOOKS = 5
"""With more aspects than this, each is held to a stricter level still."""
_IS = " = "
COLUMNS = ["aspect", "slower", "faster", "seconds", "against", "ratio", "low", "high"]


@dataclass(frozen=True)
class Sample:
    """The requests of one group, in the order of the run."""

    requests: pd.DataFrame
    seconds: np.ndarray
    """At the lengths at which groups are compared."""

    def values(self) -> Iterator[tuple[str, np.ndarray, float]]:
        """Each aspect, its times, and which of their quantiles it is."""
        own = self.requests.reindex(columns=["first_token_seconds", "longest_gap_seconds"])
        yield from ((f"p{percent}", self.seconds, percent / 100) for percent in _PERCENTILES)
        yield "first_token", own.first_token_seconds.to_numpy(), 0.5
        yield "per_token", statistics.per_token(self.requests).to_numpy(), 0.5
        yield "longest_gap", own.longest_gap_seconds.to_numpy(), 0.5
        yield "longest_gap_p90", own.longest_gap_seconds.to_numpy(), 0.9
        for column in levels.of(self.requests):
            for value, places in self.requests.groupby(column).indices.items():
                if len(places) < len(self.seconds):
                    yield f"{column}{_IS}{value}", self.seconds[places], 0.5


def label(aspect: str) -> str:
    if aspect.startswith(levels.LEVEL):
        column, _, value = aspect.partition(_IS)
        return f"median of requests with {levels.phrase(column, value)}"
    return _LABELS.get(aspect, aspect)


def differences(
    samples: Mapping[str, Sample], tests: int = 1, proven: float = MATTERS
) -> pd.DataFrame:
    """Each aspect and pair in which one sample is clearly slower than the other, by 20% or more.

    A smaller difference counts if its whole interval lies above `proven`. `tests` is the number
    of times that this is asked of one run.
    """
    times: dict[str, dict[str, tuple[np.ndarray, float]]] = defaultdict(dict)
    for name, sample in samples.items():
        for aspect, values, q in sample.values():
            if len(known := values[np.isfinite(values) & (values > 0)]) >= statistics.FEWEST:
                times[aspect][name] = known, q
    shared = {aspect: own for aspect, own in times.items() if len(own) > 1}
    looks = tests * max(comb(len(samples), 2), 1) * len(shared) / _LOOKS
    # Two intervals of z that do not meet amount to a test at about z √2.
    z = -special.ndtri(_BY_CHANCE / max(looks, 1)) / np.sqrt(2)
    lengths = {name: statistics.lengths(own.requests).median() for name, own in samples.items()}
    rows = []
    for aspect, each in shared.items():
        plain = [np.quantile(values, q) for values, q in each.values()]
        if max(plain) < min(plain) * (1 + min(proven, MATTERS)):
            continue  # the intervals take long, and could not matter
        found = {name: _quantile(*own, z) for name, own in each.items()}
        # A prompt of twice the length may take twice as long to its first token, and an answer
        # of twice the length has more room for a pause.
        is_a_gap = aspect.startswith("longest_gap")
        tokens = "output_tokens" if is_a_gap else "input_tokens"
        work = {name: lengths[name].get(tokens, np.nan) for name in each}
        for slower, faster in permutations(found, 2):
            (own, low, high), (other, least, most) = found[slower], found[faster]
            if not low > most:
                continue
            excused = np.fmax(work[slower] / work[faster], 1) if aspect in _LABELS else 1
            is_large = own >= other * excused * (1 + MATTERS) and low > most * excused
            if is_large or (low > most * excused * (1 + proven) and not is_a_gap):
                ratios = (own / other, low / most, high / least)
                rows.append((aspect, slower, faster, own, other, *ratios))
    return pd.DataFrame(rows, columns=COLUMNS)


def _quantile(values: np.ndarray, q: float, z: float) -> tuple[float, float, float]:
    """With its interval from order statistics. All NaN if too few requests lie beyond it."""
    quantile = np.quantile(values, q)
    # A queue's slowest requests come in a row, even where the others do not resemble each other.
    alike = max(map(statistics.correlation_time, (values, 1.0 + (values > quantile))))
    margin = z * np.sqrt(q * (1 - q) * alike / len(values))
    if not margin <= q <= 1 - margin:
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
