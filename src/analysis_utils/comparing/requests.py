"""Two runs of requests: what their medians do not show."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from analysis_utils.all_clear import IMPORTANT_SHARE, Unjudged
from analysis_utils.comparing.findings import Comparison
from analysis_utils.runs import Finding
from analysis_utils.wording import count, duration, listing, percent

_QUICKEST = 0.02
_FEWEST_IN_A_QUEUE = 100
_ALIKE = 2  # so many requests in a row are worth one


class RequestComparison(Comparison):
    @cached_property
    def failures(self) -> pd.DataFrame:
        """For each group in both runs, how many of its `requests` `failed`, also `_before`."""
        old, new = (
            run.table.groupby(run.table.group.astype(str).rename("name")).failed.agg(
                requests="size", failed="sum"
            )
            for run in self.runs
        )
        both = old.add_suffix("_before").join(new, how="inner").reset_index()
        rise = both.failed / both.requests - both.failed_before / both.requests_before
        chance = _chance_of_more(
            both.failed_before, both.requests_before, both.failed, both.requests
        )
        return both.assign(rise=rise, regressed=chance < 0.025 / max(len(both), 1))

    @property
    def has_fault(self) -> bool:
        return super().has_fault or bool(self.failures.regressed.any())

    def details(self) -> dict[str, Any]:
        return super().details() | {"failures": self.failures}

    def _verdicts(self) -> list[Finding]:
        failing = self.failures[self.failures.regressed]
        if failing.empty:
            return super()._verdicts()
        more = Finding(
            "more_failures",
            "More requests fail than before",
            f"{_failed(failing)} A request that fails is left out of the times.",
            {"rise": dict(zip(failing.name, failing.rise, strict=True))},
        )
        return [more, self._regression()] if self.groups.regressed.any() else [more]

    def _unjudged(self) -> list[Unjudged]:
        return [*self._new_failures(), *super()._unjudged(), *self._slower_tails()]

    def _new_failures(self) -> Iterator[Unjudged]:
        groups = self.failures[~self.failures.regressed]
        is_new = (groups.failed_before == 0) & (groups.failed > 0)
        if len(doubtful := groups[is_new | (groups.rise >= IMPORTANT_SHARE)]):
            yield Unjudged(
                "the requests that failed",
                f"{_failed(doubtful)} That may be chance, or a new fault.",
                "Read their errors, or send more requests.",
            )

    def _slower_tails(self) -> Iterator[Unjudged]:
        """Groups with far more very slow requests than the change of the median explains."""
        for name in self.groups.name[~self.groups.regressed]:
            old, new = self._seconds[name]
            limit = 1.25 * np.quantile(old, 0.95) * max(np.median(new) / np.median(old), 1)
            shares = [np.mean(seconds > limit) for seconds in (old, new)]
            worth = np.ceil(self._independent[name])
            slow = np.round(shares * worth)
            if _chance_of_more(slow[0], worth[0], slow[1], worth[1]) < 0.005 / len(self.groups):
                yield Unjudged(
                    f"the slowest requests of {name}",
                    f"Only medians are judged, but {percent(shares[1])} of the requests now take "
                    f"over {duration(limit)}, against {percent(shares[0])} before.",
                    "Compare the percentiles in each run's own report.",
                )

    def _is_too_vague(self, group: Any) -> bool:
        return super()._is_too_vague(group) and not self._only_queues(group.name)

    def _only_queues(self, name: str) -> bool:
        """Whether a queue is all that blurs this group's median.

        Under load, the median of one server swings severalfold between repeats. Its quickest
        requests found the queue empty, so they still show whether the server itself got slower.
        """
        old, new = self._seconds[name]
        sizes = np.array([len(old), len(new)])
        if sizes.min() < _FEWEST_IN_A_QUEUE or (sizes < _ALIKE * self._independent[name]).all():
            return False
        before, after = (
            stats.quantile_test(seconds, p=_QUICKEST, alternative=side).confidence_interval(0.85)
            for seconds, side in ((old, "less"), (new, "greater"))
        )
        return bool(after.low * (1 - self.threshold) <= before.high)

    def _no_regression(self, detail: str) -> Finding:
        claim, is_blurred = super()._no_regression(detail), super()._is_too_vague
        queued = [group.name for group in self.groups.itertuples() if is_blurred(group)]
        if not queued or len(self.unjudged_groups):
            return claim
        detail = (
            f"The requests of {listing(queued, limit=4)} queue, which leaves their median "
            "uncertain. The quickest requests are no slower beyond noise, but only a run at a "
            "lower load would show a small loss."
        )
        return replace(claim, title="No large regression was found", detail=detail)

    @cached_property
    def _seconds(self) -> dict[str, list[np.ndarray]]:
        """By group: the times of the baseline and of the run."""
        sides = [dict(iter(side.timed.groupby("group", observed=True))) for side in self.sides]
        return {
            name: [side[name].seconds.to_numpy() for side in sides] for name in self.groups.name
        }

    @cached_property
    def _independent(self) -> dict[str, np.ndarray]:
        """By group: how many independent requests the baseline and the run are worth."""
        sides = [side.groups.set_index("name").independent for side in self.sides]
        return {name: np.array([side[name] for side in sides]) for name in self.groups.name}


def _chance_of_more(before: Any, of_before: Any, after: Any, of_after: Any) -> Any:
    """Fisher's exact test, one-sided: that so many of the cases fall to the run by chance."""
    return stats.hypergeom.sf(after - 1, of_before + of_after, before + after, of_after)


def _failed(groups: pd.DataFrame) -> str:
    each = (
        f"In {group.name}, {group.failed:,} of {count(group.requests, 'request')} failed, against "
        f"{group.failed_before:,} of {group.requests_before:,} before."
        for group in groups.nlargest(3, "rise").itertuples()
    )
    return " ".join(each)
