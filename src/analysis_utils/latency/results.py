"""The results of a request trace."""

from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from analysis_utils.errors import InputError
from analysis_utils.latency import prices, statistics
from analysis_utils.latency.records import MOST_GROUPS, PHASE, TOKENS
from analysis_utils.runs import Results, Run
from analysis_utils.stats import timer_resolution


class LatencyResults(Results):
    def __init__(self, run: Run, options: dict[str, Any]) -> None:
        super().__init__(run, options)
        table = run.table.astype({"group": "category"})
        self.outcomes = table.groupby("group", observed=True)[["cold", "failed"]].sum()
        """The number of cold and of failed requests, by group."""
        if len(self.outcomes) > MOST_GROUPS:
            raise InputError(
                f"{run.name}: {len(self.outcomes):,} groups are too many to compare. Group by "
                "another column."
            )
        self._prices = prices.of_groups(self.options.get("price", {}), list(self.outcomes.index))
        is_warm = ~table.cold & ~table.failed
        # Where every request opens a connection, as with one curl per request, none is special.
        self.all_cold = not is_warm.any()
        self.timed = table[~table.failed if self.all_cold else is_warm]
        """The requests that are compared: the warm ones that succeeded."""
        self._cold = table[table.cold]
        self._requests = dict(iter(self.timed.groupby("group", observed=True)))
        self.common_lengths = statistics.lengths(self.timed).median()
        """The tokens in and out at which the groups are compared; empty if the run has none."""

    @cached_property
    def token_regressions(self) -> dict[str, Any]:
        """By group: the regression of time on the lengths that vary within it."""
        fits = {
            name: statistics.token_regression(requests) for name, requests in self._requests.items()
        }
        return {name: fit for name, fit in fits.items() if fit is not None}

    def _at_lengths(self, common: pd.Series) -> dict[str, tuple[np.ndarray, float]]:
        return {
            name: statistics.at_lengths(requests, self.token_regressions.get(name), common)
            for name, requests in self._requests.items()
        }

    def _compared_at(self, common: pd.Series) -> pd.DataFrame:
        resolution, rows = timer_resolution(self.timed.seconds), []
        for name, (seconds, added) in self._at_lengths(common).items():
            row = {"name": name} | statistics.describe(seconds, resolution)
            rows.append(row | {"log_error": np.hypot(row["log_error"], added)})
        return pd.DataFrame(rows).sort_values("median_seconds", kind="stable", ignore_index=True)

    @cached_property
    def compared(self) -> pd.DataFrame:
        """Each group's median at the common lengths, or else as measured. Fastest first."""
        return self._compared_at(self.common_lengths)

    @property
    def lengths_differ(self) -> bool:
        return bool((statistics.lengths(self.timed).nunique() > 1).any())

    @cached_property
    def groups(self) -> pd.DataFrame:
        """A row for each group, fastest first."""
        groups = (
            self._compared_at(self.common_lengths[:0]) if self.lengths_differ else self.compared
        )
        groups = self.compared[["name"]].merge(groups)
        of_tokens = self.timed.reindex(columns=["first_token_seconds", *TOKENS]).assign(
            seconds_per_token=statistics.per_token(self.timed)
        )
        medians = of_tokens.groupby(self.timed.group, observed=True).median()
        cold = self._cold.groupby("group", observed=True).seconds.median().to_dict()
        per_second = groups.name.map(self._prices).astype(float) * 1000 / 3600
        return groups.assign(
            cold_median_seconds=groups.name.map(cold).astype(float),
            cost_per_thousand=per_second * groups.mean_seconds,
            cost_margin=per_second * groups.mean_margin,
            equal_length_seconds=self.compared.median_seconds if self.lengths_differ else np.nan,
        ).join(self.outcomes.join(medians), on="name")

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
        return statistics.pairs(self.compared)

    @cached_property
    def regressions(self) -> dict[str, Any]:
        """By group: the regression of log time on the position in the run, behind `drift`."""
        samples = self._at_lengths(self.common_lengths)
        return statistics.drift_regressions({name: sample for name, (sample, _) in samples.items()})

    @cached_property
    def drift(self) -> pd.DataFrame:
        return statistics.drift(self.regressions)

    def details(self) -> dict[str, Any]:
        return {
            "groups": self.groups.drop(columns=["log_error", "mean_margin"]),
            "cold": self.outcomes.cold.sum(),
            "failed": self.outcomes.failed.sum(),
            "phases": self.phases.to_dict("index"),
            "pairs": self.pairs,
            "drift": self.drift,
        }

    def measures(self) -> pd.DataFrame:
        return self.measures_beside(self)

    def measures_beside(self, other: Self) -> pd.DataFrame:
        common = ((self.common_lengths + other.common_lengths) / 2).dropna()
        groups = self._compared_at(common)
        return groups[["name"]].assign(
            group=groups.name, seconds=groups.median_seconds, error=groups.log_error
        )
