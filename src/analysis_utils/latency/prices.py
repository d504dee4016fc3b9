"""The option `price`: what an hour of each group costs."""

import math
from collections.abc import Mapping
from typing import Any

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
