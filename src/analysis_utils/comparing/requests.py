"""Two runs of requests: what their medians do not show."""

import shlex
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from analysis_utils.all_clear import IMPORTANT_SHARE, Unjudged
from analysis_utils.comparing import base, request_runs
from analysis_utils.comparing.findings import Comparison
from analysis_utils.comparing.runs import overall
from analysis_utils.files.tables import SECONDS_PER
from analysis_utils.kinds import analyse
from analysis_utils.latency import aspects, gaps, levels, statistics, units
from analysis_utils.latency.outcomes import FAR_SHORTER
from analysis_utils.latency.records import ONE_GROUP
from analysis_utils.runs import Finding, Run
from analysis_utils.stats import timer_resolution
from analysis_utils.wording import (
    capital,
    count,
    duration,
    listing,
    number,
    percent,
    percent_interval,
    sentences,
)

_QUICKEST = 0.02
_QUICK = 0.1
_CLEAR_COURSE = 3  # in margins, since the best of many places for a step is chosen
_FEWEST_IN_A_QUEUE = 100
_FAR_IN_LENGTH = 2
_ALIKE = 2  # so many requests in a row are worth one


class RequestComparison(Comparison):
    def __init__(self, baseline: Run, run: Run, threshold: float) -> None:
        baseline, run, self._doubtful_unit = request_runs.in_one_unit(baseline, run)
        baseline, run = request_runs.grouped_alike(baseline, run)
        super().__init__(analyse(baseline), analyse(run), threshold)

    def _describe(self) -> str:
        premises = [text for run in self.runs for text in run.context.get("premises", [])]
        # Each run made its guess alone. Only the one that they agreed on still holds.
        guesses = {run.context.get("guess", {}).get("unit") for run in self.runs}
        stale = [units.taken_for(unit) for unit in SECONDS_PER if unit not in guesses]
        premises = [text for text in premises if text not in stale]
        old, new = (side.outcomes.cold.sum() * (not side.all_cold) for side in self.sides)
        cold = f"The medians leave out the cold requests: {old:,} before, and {new:,} now."
        return sentences(
            *dict.fromkeys(premises),
            f"Matched {count(len(self.rows), 'group')} of requests by name.",
            cold if old or new else "",
            "Changes are in speed, so a negative one is a slowdown.",
        )

    @cached_property
    def aspects(self) -> pd.DataFrame:
        """Each group's quantiles, token times and levels that are clearly `slower` on one side."""
        lengths = self.sides[0].lengths_beside(self.sides[1])
        old, new = (side.samples(lengths) for side in self.sides)
        found = [
            aspects.differences(
                {"baseline": old[name], "run": new[name]}, len(self.groups), self.threshold
            ).assign(name=name)
            for name in self.groups.name
        ]
        every = pd.concat([own for own in found if len(own)] or found[:1], ignore_index=True)
        if self._unlike_answers:  # then the scaling to equal lengths is a guess
            every = every[every.aspect.isin(["first_token", "per_token"])]
        return every.sort_values("ratio", ascending=False, kind="stable")

    @property
    def _slower_aspects(self) -> pd.DataFrame:
        is_a_loss = (self.aspects.slower == "run") & (1 - 1 / self.aspects.ratio >= self.threshold)
        return self.aspects[is_a_loss]

    @cached_property
    def cold(self) -> pd.DataFrame:
        """For each group: its `cold` requests, what they have `added`, and the `loss` from that."""
        old, new = (side.cold_load for side in self.sides)
        both = old.add_suffix("_before").join(new, how="inner").reset_index(names="name")
        loss = 1 - (1 + both.added_before) / (1 + both.added)
        of_the_share = _chance_of_more(
            both.cold_before, both.requests_before, both.cold, both.requests
        )
        # A shorter run that opens as many connections has a larger share of cold requests too.
        of_the_count = stats.binom.sf(both.cold - 1, both.cold + both.cold_before, 0.5)
        are_more = np.maximum(of_the_share, of_the_count) < 0.025 / max(len(both), 1)
        return both.assign(loss=loss, regressed=are_more & (loss >= self.threshold))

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

    @cached_property
    def throughput(self) -> pd.DataFrame:
        """For each group: its requests `per_second`, and the `loss` that their times leave open."""
        old, new = (
            side.timed.reindex(columns=["seconds", "paid_seconds"])
            .groupby(side.timed.group.astype(str).rename("name"))
            .mean()
            for side in self.sides
        )
        # Requests that are longer lower the throughput too, and are judged by their own times.
        kept = old.paid_seconds / new.paid_seconds * (new.seconds / old.seconds).clip(lower=1)
        both = pd.DataFrame(
            {"per_second_before": 1 / old.paid_seconds, "per_second": 1 / new.paid_seconds}
        ).assign(loss=1 - kept)
        before, after = (run.context.get("full_load") for run in self.runs)
        is_large = both.loss >= base.clear_loss(self.threshold)
        both["regressed"] = is_large & bool(before and before == after)
        return both.dropna().reset_index()

    @property
    def has_fault(self) -> bool:
        return bool(self._faults())

    def details(self) -> dict[str, Any]:
        own = {"failures": self.failures, "cold": self.cold, "aspects": self.aspects}
        return super().details() | own | {"throughput": self.throughput}

    def _verdicts(self) -> list[Finding]:
        return self._faults() or super()._verdicts()

    def _faults(self) -> list[Finding]:
        slower = self._regression() if self.groups.regressed.any() else None
        others = [self._more_cold(), self._aspects(), self._lower_throughput()]
        return list(filter(None, [self._more_failures(), slower, *others]))

    def _lower_throughput(self) -> Finding | None:
        groups = self.throughput[self.throughput.regressed]
        if groups.empty:
            return None
        detail = f"{_served(groups)} The requests' own times do not explain that."
        numbers = {"loss": groups.set_index("name").loss.to_dict()}
        return Finding("lower_throughput", "Throughput fell at the same load", detail, numbers)

    def _more_failures(self) -> Finding | None:
        failing = self.failures[self.failures.regressed]
        if failing.empty:
            return None
        return Finding(
            "more_failures",
            "More requests fail than before",
            f"{_failed(failing)} A request that fails is left out of the times.",
            {"rise": dict(zip(failing.name, failing.rise, strict=True))},
        )

    def _more_cold(self) -> Finding | None:
        groups = self.cold[self.cold.regressed]
        if groups.empty:
            return None
        numbers = {"loss": groups.set_index("name").loss.to_dict()}
        return Finding("more_cold", "More requests are cold than before", _cold(groups), numbers)

    def _aspects(self) -> Finding | None:
        """Where a group's median regressed, only what grew far more than that is news."""
        found, groups = self._slower_aspects, self.groups.set_index("name")
        explained = (1 / (1 + groups.change)).where(groups.regressed, 0)
        found = found[found.low > explained[found.name].to_numpy()]
        if found.empty:
            return None
        each = (
            _about(
                row.name,
                f"the {aspects.label(row.aspect)} rose from {duration(row.against)} to "
                f"{duration(row.seconds)}, by "
                f"{percent_interval(row.ratio - 1, row.low - 1, row.high - 1)}.",
            )
            for row in found.head(3).itertuples()
        )
        title = f"The {aspects.label(found.aspect.iloc[0])} got longer"
        numbers = {"ratio": found.groupby("aspect").ratio.max().to_dict()}
        return Finding("slower_aspect", title, sentences(*each), numbers)

    def _overall(self) -> Finding:
        total, several = overall(self.rows), len(self.rows) > 1
        detail = "That is the mean over the groups." if several else ""
        if np.isnan(total["low"]):
            detail = sentences(detail, "There are too few requests for an interval.")
        title = f"The speed of the median request changed by {base.signed(total)}"
        if self._unlike_answers:
            title = "The speeds cannot be compared, since the answers differ so much in length"
            return Finding("overall", title, "")
        return Finding("overall", title, detail, total)

    def _single_rows(self) -> list[Finding]:
        """A row is a whole group here, and has its verdict. What remains are gains beside it."""
        gains = self.aspects[self.aspects.slower == "baseline"]
        gains = gains[~gains.name.isin(self.groups.name[self.groups.improved])]
        if gains.empty:
            return []
        best = gains.iloc[0]
        title = f"The {aspects.label(best.aspect)} of {best['name']} got shorter"
        detail = f"It fell from {duration(best.seconds)} to {duration(best.against)}."
        return [Finding("faster_aspect", title, detail, {"ratio": {best.aspect: 1 / best.ratio}})]

    def _ruled_out(self) -> str:
        if len(fewer := self.throughput[self.throughput.loss >= self.threshold]):
            return f"{_served(fewer)} One run of each cannot tell that from chance."
        slower = self.groups[self.groups.slower > 0]
        if len(slower):
            each = (f"{g['name']} by {base.signed(g)}" for g in slower.to_dict("records"))
            return f"Speed fell by less than that, for {listing(each, limit=3)}."
        if self.groups.low.min() < -self.threshold:
            return f"The noise could hide a loss of up to {percent(-self.groups.low.min())}."
        return ""

    def _unjudged(self) -> list[Unjudged]:
        of_a_side = [
            base.within(part, side.run)
            for side in self.sides
            for part in (gaps.unit(side), gaps.suspects(side))
            if part
        ]
        if self._doubtful_unit:
            of_a_side.insert(0, gaps.doubtful_unit(self._doubtful_unit))
        first = [*of_a_side, *self._sudden_gains(), *self._new_mix(), *self._new_failures()]
        first += [*self._unlike_answers, *self._other_pace(), *self._unlike_values()]
        first += [*self._failed_checks(), *self._new_drift()]
        return [*first, *self._costlier_cold(), *super()._unjudged(), *self._slower_tails()]

    def _failed_checks(self) -> Iterator[Unjudged]:
        (before, of_before), (after, of_after) = (
            run.context.get("failed_checks", (0, 0)) for run in self.runs
        )
        if after and (not before or _chance_of_more(before, of_before, after, of_after) < 0.025):
            yield Unjudged(
                "the requests whose checks failed",
                f"{after:,} of {count(of_after, 'check')} failed, against {before:,} of "
                f"{of_before:,} before.",
                gaps.MEND_THE_CHECKS,
            )

    def _new_drift(self) -> Iterator[Unjudged]:
        """A run that slows down on the way can keep its median, and its quickest requests."""
        old, new = (side.drift.set_index("name").reindex(self.groups.name) for side in self.sides)
        is_clear = (new.low >= self.threshold) & (new.change >= base.clear_loss(self.threshold))
        is_shared = (old.low > 0) & (old.high >= new.low)
        for name, own in new[is_clear & ~is_shared].iterrows():
            when = f", in one step {percent(own['at'])} of the way through" if own["at"] > 0 else ""
            yield Unjudged(
                f"why the requests{gaps.of_groups([name])} slow down during the run",
                f"Their time grows by {percent_interval(own.change, own.low, own.high)}{when}. "
                "The baseline shows no such rise.",
                "Look for what changed on the server during the run, and repeat it.",
            )

    def _unlike_values(self) -> Iterator[Unjudged]:
        grouping = [f"{levels.LEVEL}{run.context.get('grouped_by')}" for run in self.runs]
        old, new = (side.timed.drop(columns=grouping, errors="ignore") for side in self.sides)
        return levels.unlike_mixes({"of the baseline": old, "of the run": new}, are_runs=True)

    @cached_property
    def _unlike_answers(self) -> list[Unjudged]:
        """Scaling to equal lengths must not make up for answers that were cut short."""
        old, new = (
            statistics.lengths(side.timed).get("output_tokens", pd.Series()).dropna()
            for side in self.sides
        )
        if old.empty or new.empty:
            return []
        low, high = old.quantile([0.05, 0.95]) * [1 / _FAR_IN_LENGTH, _FAR_IN_LENGTH]
        before, after = (own[~own.between(low, high)] for own in (old, new))
        chance = _chance_of_more(len(before), len(old), len(after), len(new))
        rise = len(after) / len(new) - len(before) / len(old)
        if not (rise >= IMPORTANT_SHARE and chance < 0.005):
            return []
        return [
            Unjudged(
                f"{count(len(after), 'answer')} of a length that the baseline hardly has",
                f"They have about {after.median():,.0f} tokens, against {old.median():,.0f} "
                "before, so they may be cut short or be other work.",
                "Check the answers, and ask for the same lengths in both runs.",
            )
        ]

    def _other_pace(self) -> Iterator[Unjudged]:
        groups = self.throughput[~self.throughput.regressed]
        if len(fewer := groups[groups.loss >= base.clear_loss(self.threshold)]):
            yield Unjudged(
                "why throughput fell",
                f"{_served(fewer)} The load may have been lower, or the server slower.",
                "Send the same requests at the same rate and concurrency in both runs.",
            )

    def _sudden_gains(self) -> Iterator[Unjudged]:
        """A run in which nearly all requests fail at once has no others to set them against."""
        old, new = (run.context.get("usual", {}) for run in self.runs)
        changed = [name for name in new if new[name] != old.get(name, "")]
        if self.sides[0].common_lengths.index.difference(self.sides[1].common_lengths.index).size:
            changed.append("the tokens")
        quick = self.groups.name[1 + self.groups.change >= FAR_SHORTER]
        if changed and len(quick):
            yield gaps.may_have_failed(list(quick), changed)

    def _new_mix(self) -> Iterator[Unjudged]:
        """A column that we do not understand may sort the requests by how they ended."""
        context = self.runs[1].context
        if context.get("grouped_by") not in context.get("usual", {}):
            return
        old, new = (side.sent.rename(str).reindex(self.groups.name) for side in self.sides)
        rise = new / new.sum() - old / old.sum()
        chance = _chance_of_more(old, old.sum(), new, new.sum())
        grown = rise[(rise >= IMPORTANT_SHARE) & (chance < 0.005 / len(rise))].index
        if len(grown):
            column, name = context["grouped_by"], grown[0]
            yield Unjudged(
                f"why more requests have {column} = {name}",
                f"Their share rose from {percent(old[name] / old.sum())} to "
                f"{percent(new[name] / new.sum())}, and {column} may tell how a request ended.",
                f"If you chose its values, add --group {shlex.quote(column)}.",
            )

    def _costlier_cold(self) -> Iterator[Unjudged]:
        groups = self.cold[
            ~self.cold.regressed & (self.cold.loss >= base.clear_loss(self.threshold))
        ]
        if len(groups):
            yield Unjudged(
                f"the cold requests{gaps.of_groups(groups.name)}",
                f"{_cold(groups)} They cost more than before, which may be chance.",
                "Send more requests, and as many in both runs.",
            )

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
        is_known = self.groups.regressed | self.groups.name.isin(self._slower_aspects.name)
        for name in self.groups.name[~is_known]:
            old, new = self._seconds[name]
            limit = 1.25 * np.quantile(old, 0.95) * max(np.median(new) / np.median(old), 1)
            shares = [np.mean(seconds > limit) for seconds in (old, new)]
            worth = np.ceil(self._independent[name])
            slow = np.round(shares * worth)
            if _chance_of_more(slow[0], worth[0], slow[1], worth[1]) < 0.005 / len(self.groups):
                yield Unjudged(
                    f"the slowest requests{gaps.of_groups([name])}",
                    f"{percent(shares[1])} of the requests now take over {duration(limit)}, "
                    f"against {percent(shares[0])} before.",
                    "Compare the percentiles in each run's own report.",
                )

    def _vague_groups(self) -> Iterator[Unjudged]:
        """More requests do not help where rounding is all that widens the interval."""
        vague = self.unjudged_groups
        times = [seconds for name in vague.name for seconds in self._seconds[name]]
        ticks = [timer_resolution(seconds) for seconds in times]
        is_rounded = all(
            np.ptp(np.quantile(own, [0.25, 0.75])) < 1.5 * tick
            for own, tick in zip(times, ticks, strict=True)
        )
        for part in super()._vague_groups():
            if is_rounded and vague.low.notna().all():
                why = f"Times that are rounded to {duration(max(ticks))} could hide a large loss."
                yield replace(part, why=why, remedy="Save the times with more digits.")
            else:
                yield part

    def _is_too_vague(self, group: Any) -> bool:
        return super()._is_too_vague(group) and not self._only_queues(group.name)

    def _only_queues(self, name: str) -> bool:
        """Whether a queue is all that blurs this group's median, in both runs.

        Under load, the median of one server swings severalfold between repeats. Its quickest
        requests found the queue empty, so they still show whether the server itself got slower.
        """
        old, new = self._seconds[name]
        sizes = np.array([len(old), len(new)])
        if sizes.min() < _FEWEST_IN_A_QUEUE or (sizes < _ALIKE * self._independent[name]).any():
            return False
        # A drift or a step makes neighbours alike too, but leaves them independent around it.
        for found in filter(None, map(statistics.course, (old, new))):
            if abs(found.change) > _CLEAR_COURSE * found.change_margin:
                return False
        # The quickest requests may all date from before the server slowed down.
        late = new[-max(len(new) // 3, _FEWEST_IN_A_QUEUE) :]
        if late.min() * (1 - self.threshold) > np.quantile(old, _QUICK):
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
            f"The requests{gaps.of_groups(queued)} queue, which leaves their median "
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


def _about(group: str, text: str) -> str:
    return capital(text) if group == ONE_GROUP else f"In {group}, {text}"


def _cold(groups: pd.DataFrame) -> str:
    each = (
        _about(
            group.name,
            f"{percent(group.cold / group.requests)} of the requests after the first are cold, "
            f"against {percent(group.cold_before / group.requests_before)} before. They take "
            f"{duration(group.cold_seconds)}, and warm ones {duration(group.warm_seconds)}.",
        )
        for group in groups.nlargest(3, "loss").itertuples()
    )
    return " ".join(each)


def _served(groups: pd.DataFrame) -> str:
    each = (
        _about(
            group.name,
            f"the requests per second fell from {number(group.per_second_before)} to "
            f"{number(group.per_second)}.",
        )
        for group in groups.nlargest(3, "loss").itertuples()
    )
    return " ".join(each)


def _failed(groups: pd.DataFrame) -> str:
    each = (
        _about(
            group.name,
            f"{group.failed:,} of {count(group.requests, 'request')} failed, against "
            f"{group.failed_before:,} of {group.requests_before:,} before.",
        )
        for group in groups.nlargest(3, "rise").itertuples()
    )
    return " ".join(each)
