"""The results of a request trace."""

from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from analysis_utils.all_clear import IMPORTANT_SHARE
from analysis_utils.errors import InputError
from analysis_utils.latency import aspects, matching, order, prices, statistics
from analysis_utils.latency.records import MOST_GROUPS, PHASE, TOKENS
from analysis_utils.runs import Results, Run
from analysis_utils.stats import timer_resolution


class LatencyResults(Results):
    def __init__(self, run: Run, options: dict[str, Any]) -> None:
        super().__init__(run, options)
        table = run.table.astype({"group": "category"}).reset_index(drop=True)
        self.outcomes = table.groupby("group", observed=True)[["cold", "failed"]].sum()
        """The number of cold and of failed requests, by group."""
        if len(self.outcomes) > MOST_GROUPS:
            raise InputError(
                f"{run.name}: {len(self.outcomes):,} groups are too many to compare. Group by "
                "another column."
            )
        self._prices = prices.of_groups(self.options.get("price", {}), list(self.outcomes.index))
        self.sent = table.groupby("group", observed=True).size()
        self.failing = self.sent.index[self.outcomes.failed / self.sent >= IMPORTANT_SHARE]
        """The groups in which so many requests failed that the others may mislead."""
        is_cut_off = table.reindex(columns=["cut_off_after"]).cut_off_after.notna()
        self.cut_off = table[is_cut_off].reindex(columns=["group", "cut_off_after"])
        """The requests that were under way when the benchmark stopped. They did not fail."""
        is_suspect = table.reindex(columns=["suspect"]).suspect.notna()
        self.suspects = table[is_suspect].reindex(columns=["group", "seconds", "suspect"])
        """The requests that may have failed, though no column that we know says so."""
        is_done = ~table.failed & ~is_cut_off & ~is_suspect
        # Where every request opens a connection, as with one curl per request, none is special.
        self.all_cold = not (is_done & ~table.cold).any()
        self.timed = table[is_done if self.all_cold else is_done & ~table.cold]
        """The requests that are compared: the warm ones that succeeded."""
        self._cold = table[table.cold]
        self._requests = dict(iter(self.timed.groupby("group", observed=True)))
        self.common_lengths = statistics.lengths(self.timed).median()
        """The tokens in and out at which the groups are compared; empty if the run has none."""

    @cached_property
    def is_sorted(self) -> bool:
        """Whether a sort by time has wiped out the order in which the requests ran."""
        return not self.run.context.get("is_in_order") and order.is_sorted(self.timed)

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
            errors = {key: np.hypot(row[key], added) for key in ("log_error", "least_error")}
            rows.append(row | errors)
        return pd.DataFrame(rows).sort_values("median_seconds", kind="stable", ignore_index=True)

    @cached_property
    def compared(self) -> pd.DataFrame:
        """Each group's median at the common lengths, or else as measured. Fastest first."""
        # Within trials, a group may win although its median over all of them is longer.
        beaten = self.pairs[self.pairs.differs].groupby("slower").size()
        losses = self._medians.name.map(beaten).fillna(0)
        if not self.pairs.within.notna().any():
            return self._medians
        return self._medians.iloc[losses.argsort(kind="stable")].reset_index(drop=True)

    @cached_property
    def _medians(self) -> pd.DataFrame:
        return self._compared_at(self.common_lengths)

    @cached_property
    def _scaled(self) -> dict[str, pd.DataFrame]:
        """By group: its times at the common lengths, and their trials, by place in the run."""
        return {
            name: self._requests[name].filter(["trial"]).assign(seconds=seconds)
            for name, (seconds, _) in self._at_lengths(self.common_lengths).items()
        }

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
        paid = groups.name.map(self._paid_seconds).astype(float)
        # Time during which no request ran is not the price of a request.
        concurrency = (groups.mean_seconds / paid).clip(lower=1)
        per_second /= concurrency.fillna(1)
        return groups.assign(
            concurrency=concurrency,
            cold_median_seconds=groups.name.map(cold).astype(float),
            cost_per_thousand=per_second * groups.mean_seconds,
            cost_margin=per_second * groups.mean_margin,
            equal_length_seconds=self.compared.median_seconds if self.lengths_differ else np.nan,
        ).join(self.outcomes.join(medians), on="name")

    def _paid_seconds(self, group: str) -> float:
        return prices.paid_seconds(self._requests[group])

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
        return matching.pairs(self._medians, self._scaled, self.is_sorted)

    @cached_property
    def leaders(self) -> list[str]:
        """The fastest of the groups that could be compared, and those not shown to be slower."""
        names = list(self.compared.dropna(subset="log_error").name)
        ties = self.pairs[~self.pairs.differs]
        tied = {
            *ties.slower[ties.faster.isin(names[:1])],
            *ties.faster[ties.slower.isin(names[:1])],
        }
        return names[:1] + [name for name in names if name in tied]

    def samples(self, common: pd.Series) -> dict[str, aspects.Sample]:
        """By group: its requests, and their times at these lengths."""
        return {
            name: aspects.Sample(self._requests[name], seconds)
            for name, (seconds, _) in self._at_lengths(common).items()
        }

    @cached_property
    def slower_aspects(self) -> pd.DataFrame:
        """Where a group that the medians do not set back is slower in its tail or its tokens."""
        if len(self._requests) < 2:
            return pd.DataFrame(columns=aspects.COLUMNS)
        found = aspects.differences(self.samples(self.common_lengths))
        found = found[found.slower.isin(self.leaders)] if self.pairs.differs.any() else found
        return found.sort_values("ratio", ascending=False, kind="stable").drop_duplicates("aspect")

    @cached_property
    def cold_load(self) -> pd.DataFrame:
        """By group: what its cold requests add. A benchmark's own warm-up adds nothing."""
        is_harmless = self.all_cold or self.run.context.get("cold_is_warm_up")
        return aspects.cold_load(self.timed, self._cold[:0] if is_harmless else self._cold)

    @cached_property
    def slow_tails(self) -> dict[str, float]:
        return matching.slow_tails(self._medians, self._scaled)

    @property
    def _in_order(self) -> dict[str, np.ndarray]:
        scaled = {} if self.is_sorted else self._scaled
        return {name: requests.seconds.to_numpy() for name, requests in scaled.items()}

    @cached_property
    def regressions(self) -> dict[str, Any]:
        """By group: the regression of log time on the position in the run, behind `drift`."""
        return statistics.drift_regressions(self._in_order)

    @cached_property
    def drift(self) -> pd.DataFrame:
        """Each group's change over the run. `at` is the position of a sudden one."""
        changes = statistics.drift(self.regressions).assign(at=np.nan).set_index("name")
        for name, *row in statistics.sudden_changes(self._in_order).itertuples(index=False):
            changes.loc[name] = row
        return changes.reset_index()

    def details(self) -> dict[str, Any]:
        return {
            "groups": self.groups.drop(columns=["log_error", "least_error", "mean_margin"]),
            "cold": self.outcomes.cold.sum(),
            "failed": self.outcomes.failed.sum(),
            "cut_off": len(self.cut_off),
            "suspect": len(self.suspects),
            "aspects": self.slower_aspects,
            "phases": self.phases.to_dict("index"),
            "pairs": self.pairs,
            "drift": self.drift,
        }

    def measures(self) -> pd.DataFrame:
        return self.measures_beside(self)

    def lengths_beside(self, other: Self) -> pd.Series:
        """The lengths at which two runs are compared."""
        return ((self.common_lengths + other.common_lengths) / 2).dropna()

    def measures_beside(self, other: Self) -> pd.DataFrame:
        groups = self._compared_at(self.lengths_beside(other))
        return groups[["name"]].assign(
            group=groups.name, seconds=groups.median_seconds, error=groups.log_error
        )
