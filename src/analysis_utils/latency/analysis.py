"""The analysis of a request trace."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pandas as pd

from analysis_utils import timers
from analysis_utils.analysis import Analysis
from analysis_utils.errors import InputError
from analysis_utils.latency import findings, statistics
from analysis_utils.latency.read import PHASE
from analysis_utils.runs import Run
from analysis_utils.wording import count, listing

if TYPE_CHECKING:
    from analysis_utils.report.blocks import Story

OPTIONS = ("price",)
_MOST_GROUPS = 200


def analyse(run: Run, price: str | Mapping[str, float] | None = None) -> LatencyAnalysis:
    return LatencyAnalysis(run, {"price": price})


class LatencyAnalysis(Analysis):
    def __init__(self, run: Run, options: dict[str, Any]) -> None:
        super().__init__(run, options)
        table = run.table.astype({"group": "category"})
        self._outcomes = table.groupby("group", observed=True)[["cold", "failed"]].sum()
        if len(self._outcomes) > _MOST_GROUPS:
            raise InputError(
                f"{run.name}: {len(self._outcomes):,} groups are too many to compare. Group by "
                "another column."
            )
        self._prices = _prices(self.options.get("price", {}), list(self._outcomes.index))
        is_warm = ~table.cold & ~table.failed
        # Where every request opens a connection, as with one curl per request, none is special.
        self.all_cold = not is_warm.any()
        self.timed = table[~table.failed if self.all_cold else is_warm]
        """The requests that are compared: the warm ones that succeeded."""
        self._cold = table[table.cold]
        self._samples = {
            name: own.to_numpy() for name, own in self.timed.groupby("group", observed=True).seconds
        }

    @cached_property
    def groups(self) -> pd.DataFrame:
        """A row for each group, fastest first."""
        resolution = timers.resolution(self.timed.seconds)
        rows = [
            {"name": name} | statistics.describe(seconds, resolution)
            for name, seconds in self._samples.items()
        ]
        groups = pd.DataFrame(rows).sort_values("median_seconds", kind="stable", ignore_index=True)
        cold = self._cold.groupby("group", observed=True).seconds.median().to_dict()
        per_second = groups.name.map(self._prices).astype(float) * 1000 / 3600
        return groups.assign(
            cold_median_seconds=groups.name.map(cold).astype(float),
            cost_per_thousand=per_second * groups.mean_seconds,
            cost_margin=per_second * groups.mean_margin,
        ).join(self._outcomes, on="name")

    @cached_property
    def phases(self) -> pd.DataFrame:
        """The median seconds of each phase, with a row for each group."""
        names = [name for name in self.timed if name.startswith(PHASE)]
        medians = self.timed.groupby("group", observed=True)[names].median().fillna(0)
        return medians.loc[list(self.groups.name)].rename(
            columns=lambda name: name.removeprefix(PHASE)
        )

    @cached_property
    def pairs(self) -> pd.DataFrame:
        return statistics.pairs(self.groups)

    @cached_property
    def drift(self) -> pd.DataFrame:
        return statistics.drift(self._samples)

    @property
    def description(self) -> str:
        cold, failed = self._outcomes.sum()
        warm = len(self.run.table) - cold - failed
        return (
            f"{count(len(self.run.table), 'request')} in {count(len(self._outcomes), 'group')}: "
            f"{warm:,} warm, {cold:,} cold and {failed:,} failed."
        )

    @cached_property
    def findings(self) -> list[str]:
        return findings.write(self)

    def _details(self) -> dict[str, Any]:
        return {
            "groups": self.groups.drop(columns=["log_error", "mean_margin"]),
            "cold": self._outcomes.cold.sum(),
            "failed": self._outcomes.failed.sum(),
            "phases": self.phases.to_dict("index"),
            "pairs": self.pairs,
            "drift": self.drift,
        }

    def _measures(self) -> pd.DataFrame:
        groups = self.groups
        return groups[["name"]].assign(
            group=groups.name, seconds=groups.median_seconds, error=groups.log_error
        )

    def _story(self) -> Story:
        from analysis_utils.latency.story import tell

        return tell(self)


def _prices(given: Any, groups: list[str]) -> dict[str, float]:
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
            f"Give hourly prices as {groups[0]}=1.50, separated by commas, not {given!r}."
        )
    if unknown := sorted(prices.keys() - set(groups)):
        raise InputError(
            f"There is no group {listing(unknown, 'or')} to price. The groups are "
            f"{listing(groups, limit=20)}."
        )
    return prices
