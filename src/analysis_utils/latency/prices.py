"""The option `price`: what an hour of each group costs, and how much of it a request takes."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from analysis_utils.errors import InputError
from analysis_utils.privacy import redacted_names
from analysis_utils.wording import listing


def of_groups(given: Any, groups: list[str]) -> dict[str, float]:
    """A price for a group that the run lacks is refused: its name is probably mistyped."""
    prices = parsed(given, example=groups[0])
    if unknown := sorted(prices.keys() - set(groups)):
        raise InputError(
            f"There is no group {listing(unknown, 'or')} to price. The groups are "
            f"{listing(groups, limit=20)}."
        )
    return prices


def parsed(given: Any, example: str = "a100") -> dict[str, float]:
    """From a mapping, or from text such as "l40s=1.25,a100=3.5"."""
    try:
        items = (
            given.items()
            if isinstance(given, Mapping)
            else (item.rsplit("=", 1) for item in given.split(","))
        )
        prices = {str(name).strip(): float(price) for name, price in items}
    except (AttributeError, TypeError, ValueError):
        prices = {"": math.nan}
    if not all(0 <= price < math.inf for price in prices.values()):
        raise InputError(
            f"Give hourly prices as {example}=1.50, separated by commas, not {given!r}."
        )
    as_loaded = redacted_names(prices)  # a URL may be given as the file has it
    return {as_loaded.get(name, name): price for name, price in prices.items()}


def paid_seconds(requests: pd.DataFrame) -> float:
    """The machine's time for each of a group's requests, where they share it. NaN if unknown.

    96 requests of 0.5 s that ran 32 at a time took 1.5 s in all, so each is paid for with 16 ms.
    """
    known = requests.reindex(columns=["paid_seconds", "start"])
    if known.paid_seconds.notna().all():
        return known.paid_seconds.mean()
    if known.start.isna().any():
        return math.nan
    # A clock may start again in each file or trial.
    keys = [name for name in ("file", "trial") if name in requests] or ["group"]
    runs = requests.groupby(keys, observed=True, dropna=False)
    return sum(_busy_seconds(run) for _, run in runs) / len(requests)


def _busy_seconds(requests: pd.DataFrame) -> float:
    """The time during which any request was under way."""
    ordered = requests.sort_values("start")
    starts = ordered.start.to_numpy() - ordered.start.iloc[0]
    gaps = np.diff(starts)
    # A clock that shows whole seconds must not make requests in a row look simultaneous.
    tick = gaps[gaps > 0].min() if gaps.any() else 0
    ends = np.maximum.accumulate(starts + ordered.seconds.to_numpy() + tick)
    return ends[-1] - np.maximum(starts[1:] - ends[:-1], 0).sum()
