"""Why a job's ranks wait: one slow worker, a stage with more work, uneven batches or a slow link.

A rank's *work* is the part of a step in which it does not stand in a call to the others. The log
of that is regressed on the rank and the step (docs/traces.md).
"""

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import t

from analysis_utils.runs import Finding
from analysis_utils.stats import two_way
from analysis_utils.wording import count, duration, listing, percent, ranges, sentences, shorten

SLOWER = 1.1
"""Healthy GPUs differ by a few percent, so a rank or a stage counts as slow from this factor on."""
FORMULA = "np.log(work) ~ C(rank) + C(step)"
_MOST_TERMS = 20_000_000
FEWEST_STEPS = 3
_FALSE_ALARMS = 0.01
_SLOW_LINK = 2.0
_NOTABLE = 0.05
"""The share of a step from which a link matters."""


class Stragglers:
    def __init__(self, context: dict[str, Any]) -> None:
        """`context` is from `ranks.as_context`."""
        steps = pd.DataFrame(context["steps"]).pivot(index="rank", columns="step")
        work = steps.get("work", pd.DataFrame()).astype(float)
        self.work = work.where(work > 0).dropna(how="all").dropna(axis=1)
        """Seconds, as ranks by steps. Only the steps that every rank has are kept."""
        self.lengths = steps.get("length", pd.DataFrame()).median()[self.work.columns]
        self.waits, self._by_op = pd.DataFrame(context["waits"]), pd.DataFrame(context["work"])
        self._links = pd.DataFrame(context["links"])
        self._steps = max(len(set(context["steps"]["step"])), 1)
        self.stages = pd.Series(dict(context["stages"]), self.work.index, object).fillna(0)
        self.can_judge = len(self.work) > 1 and self.work.shape[1] >= FEWEST_STEPS

    @cached_property
    def _regression(self) -> tuple[pd.Series, pd.DataFrame]:
        """Each rank's effect on log work, and the residuals."""
        logs = np.log(self.work)
        by_rank, by_step = two_way(logs)
        return by_rank, (logs - logs.stack().mean() - by_step).sub(by_rank, axis=0)

    def _peers(self, rank: int) -> pd.Index:
        """The other ranks of its stage; or all others, if it is alone there."""
        alike = self.stages.index[self.stages == self.stages[rank]].drop(rank)
        return alike if len(alike) else self.stages.index.drop(rank)

    @cached_property
    def ranks(self) -> pd.DataFrame:
        """By rank: the `factor` of its work over its peers', `low` and `high`, and `is_slow`.

        The intervals hold for all ranks together, at 99%.
        """
        if not self.can_judge:
            return pd.DataFrame(columns=["factor", "low", "high", "is_slow"]).astype(
                {"is_slow": bool}
            )
        (by_rank, residuals), (ranks, steps) = self._regression, self.work.shape
        freedom = (ranks - 1) * (steps - 1)
        error = np.sqrt(2 * (residuals**2).sum(axis=None) / freedom / steps)
        margin = t.isf(_FALSE_ALARMS / 2 / ranks, freedom) * error
        logs, rows = np.log(self.work), {}
        for rank in self.work.index:
            peers = self._peers(rank)
            effect = by_rank[rank] - by_rank[peers].median()
            # One long pause raises the mean, so most of its steps must be slow too.
            is_steady = (logs.loc[rank] - logs.loc[peers].median()).median() >= np.log(SLOWER)
            is_slow = is_steady and effect > margin and not self._has_other_work(rank)
            rows[rank] = *np.exp([effect, effect - margin, effect + margin]), is_slow
        return pd.DataFrame.from_dict(rows, "index", columns=["factor", "low", "high", "is_slow"])

    @property
    def stragglers(self) -> list[int]:
        return self.ranks.index[self.ranks.is_slow].tolist()

    def extra_work(self, rank: int) -> pd.DataFrame:
        """By operation: seconds in a step, as `mine`, its `peers` and the `extra`."""
        by_op = self._by_op.pivot_table("seconds", "rank", "op", "sum", fill_value=0)
        by_op = by_op.reindex(self.work.index, fill_value=0)
        found = pd.DataFrame(
            {"mine": by_op.loc[rank], "peers": by_op.loc[self._peers(rank)].median()}
        )
        return found.assign(extra=found.mine - found.peers).sort_values("extra", ascending=False)

    def _is_a_stage(self, rank: int) -> bool:
        """Whether it is the only rank at its place in a pipeline or a ring."""
        is_alone = (self.stages == self.stages[rank]).sum() == 1
        has_transfers = self._links.link.astype(str).str.contains("→").any()
        return bool(is_alone or (has_transfers and self.stages.nunique() == 1))

    def _has_other_work(self, rank: int) -> bool:
        """Whether it is a stage whose extra time goes to operations that the others never run."""
        if not self._is_a_stage(rank):
            return False
        extra = self.extra_work(rank).query("extra > 0")
        return bool(extra.extra[extra.peers == 0].sum() > extra.extra.sum() / 2)

    @cached_property
    def heavy_stages(self) -> list[tuple[list[int], float]]:
        """The ranks of each stage that has more work, with the factor over a typical stage."""
        if not self.can_judge:
            return []
        by_stage = self._regression[0].groupby(self.stages)
        levels, found = by_stage.quantile(0.5, interpolation="lower"), []
        for stage, members in by_stage.groups.items():
            factor = float(np.exp(levels[stage] - levels.drop(stage).median()))
            if len(members) > 1 and factor >= SLOWER:
                found.append((members.tolist(), factor))
        longer = self.ranks[(self.ranks.factor >= SLOWER) & (self.ranks.low > 1)].factor
        return found + [([rank], f) for rank, f in longer.items() if self._has_other_work(rank)]

    @cached_property
    def moving_delay(self) -> float:
        """The share of a step that goes to whichever rank happens to be slowest in it."""
        if not self.can_judge:
            return 0.0
        usual = self.work.median(axis=1)
        level = self.work.div(usual, axis=0).median()  # what all ranks share in a step
        beyond = self.work - np.outer(usual, level)
        return float((beyond.max() / self.lengths).median())

    @cached_property
    def slow_links(self) -> pd.DataFrame:
        """The pairs or groups whose transfers take far longer than is usual for the operation."""
        links = self._links.astype({"transfer": float})
        usual = links.groupby("op").transfer.transform("quantile", 0.5, interpolation="lower")
        extra = (links.transfer - usual) * links.calls / links.ranks / self._steps
        is_slow = (links.transfer > _SLOW_LINK * usual) & (extra > _NOTABLE * self.lengths.median())
        return links.assign(usual=usual)[is_slow & (links.calls >= FEWEST_STEPS * links.ranks)]

    @cached_property
    def slowdown(self) -> tuple[float, float, float] | None:
        """A step's time over what it would be with no rank slower than the typical one, with a 90%
        interval. This assumes that the slowest rank's extra work adds to the step in full.
        """
        if not self.can_judge:
            return None
        typical = self.work.quantile(0.5, interpolation="lower")
        ideal = np.maximum(self.lengths - (self.work.max() - typical), typical)
        logs = np.log(np.maximum(self.lengths / ideal, 1))
        margin = t.isf(0.05, len(logs) - 1) * logs.sem()
        estimate, low, high = np.exp(logs.mean() + np.array([0, -margin, margin])).tolist()
        return estimate, max(low, 1), high

    @property
    def table(self) -> pd.DataFrame:
        """A row for each `rank` and `step`: the seconds of `work`, without calls to other ranks."""
        return self.work.stack().reset_index(name="work")

    @cached_property
    def regressions(self) -> dict[str, Any]:
        """The verdicts use the same fit without its design matrix, which may be too large here."""
        import statsmodels.formula.api as smf

        terms = self.work.size * sum(self.work.shape)
        is_possible = self.can_judge and terms <= _MOST_TERMS
        return {"work": smf.ols(FORMULA, self.table).fit()} if is_possible else {}

    def details(self) -> dict[str, Any]:
        """For a summary."""
        return {
            "stragglers": self.stragglers,
            "slowdown": self.slowdown and self.slowdown[0],
            "ranks": self.ranks.rename_axis("rank").reset_index(),
            "heavy_stages": [{"ranks": ranks, "factor": f} for ranks, f in self.heavy_stages],
            "moving_delay": self.moving_delay,
            "slow_links": self.slow_links[["op", "link", "transfer", "usual"]],
        }

    def next_steps(self) -> list[str]:
        advice = []
        if self.stragglers:
            advice.append(
                f"Look at rank {ranges(self.stragglers)}: its clocks, its temperature, its data "
                "loader and whatever else runs on its machine."
            )
        for ranks, _ in self.heavy_stages:
            advice.append(
                f"Move layers from the stage of rank {ranges(ranks)} to the other stages."
            )
        if self.moving_delay >= SLOWER - 1:
            advice.append(
                "Balance the batches, as by their numbers of tokens. Check garbage collection too."
            )
        if len(links := self.slow_links):
            advice.append(
                f"Measure the bandwidth of {listing(links.link.unique(), limit=4)} with nccl-tests."
            )
        if not self.can_judge:
            advice.append("Record five steps or more on every rank.")
        return advice

    def findings(self) -> list[Finding]:
        slowest_first = self.ranks[self.ranks.is_slow].factor.sort_values(ascending=False).index
        causes = [*map(self._slow_worker, slowest_first[:3]), *map(_heavy_stage, self.heavy_stages)]
        if len(slowest_first) > 3:
            causes.append(
                Finding(
                    "more_stragglers", f"Ranks {ranges(slowest_first[3:].tolist())} are slow too"
                )
            )
        if self.moving_delay >= SLOWER - 1:
            causes.append(self._moving())
        cost = self._cost() if causes else []
        causes += self._links_finding()
        return [*(causes or [self._no_cause()]), *cost, *self._who_waits()]

    def _slow_worker(self, rank: int) -> Finding:
        factor, low, high, _ = self.ranks.loc[rank]
        extra = self.extra_work(rank)
        longer = extra[extra.extra > extra.extra.clip(lower=0).sum() / 10].head(3)
        doing = listing(
            f"{shorten(str(op.Index), 50)} ({duration(op.mine)} a step, "
            f"against {duration(op.peers)})"
            for op in longer.itertuples()
        )
        detail = sentences(
            f"It works {factor:.2f} times as long as its peers",
            f"(99% interval {low:.2f} to {high:.2f}).",
            f"While they wait, its extra time goes to {doing}." if doing else "",
            "If the ranks are stages of a pipeline, this one may instead have been given more work."
            if self._is_a_stage(rank)
            else "",
        )
        return Finding(
            "straggler",
            f"Rank {rank} is a slow worker",
            detail,
            {"rank": rank, "factor": factor, "extra_seconds": longer.extra.to_dict()},
        )

    def _moving(self) -> Finding:
        slowest = self._regression[1].idxmax().nunique()
        return Finding(
            "moving_delay",
            "The delay moves from rank to rank, as with uneven batches",
            f"In {count(self.work.shape[1], 'step')}, {count(slowest, 'different rank')} took the "
            f"longest. Waiting for them takes {percent(self.moving_delay)} of a typical step.",
            {"share": self.moving_delay},
        )

    def _links_finding(self) -> list[Finding]:
        if (links := self.slow_links).empty:
            return []
        worst = links.loc[links.transfer.idxmax()]
        names = listing((shorten(name) for name in links.link.unique()), limit=4)
        detail = (
            f"Once both sides are there, {worst.op} takes {duration(worst.transfer)}, against "
            f"{duration(worst.usual)} elsewhere. That is a slow link, unless it carries more data."
        )
        return [
            Finding(
                "slow_link",
                f"Transfers are slow in {names}",
                detail,
                {"links": links.link.tolist()},
            )
        ]

    def _no_cause(self) -> Finding:
        if not self.can_judge:
            return Finding(
                "cannot_tell",
                "These data cannot tell whether a rank is slow",
                f"That takes the working time of two ranks or more, over {FEWEST_STEPS} steps or "
                f"more. Here are {count(len(self.work), 'rank')} and "
                f"{count(self.work.shape[1], 'step')}.",
            )
        if self.work.median(axis=None) < _NOTABLE * self.lengths.median():
            return Finding(
                "cannot_tell",
                "These data cannot tell whether a rank is slow",
                "Calls to other ranks are open nearly all the time, and no work is recorded beside "
                "them. Mark the work with torch.profiler.record_function.",
            )
        return Finding(
            "no_straggler",
            "No slow worker was found",
            f"No rank works more than {self.ranks.factor.max():.2f} times as long as its peers. A "
            f"factor above {self.ranks.high.max():.2f} is ruled out.",
        )

    def _cost(self) -> list[Finding]:
        estimate, low, high = self.slowdown or (1, 1, 1)
        title = f"A step takes about {estimate:.2f} times as long as with no rank slower than usual"
        detail = (
            f"From step to step, the 90% interval is {low:.2f} to {high:.2f}. This assumes that "
            "the slowest rank's extra work adds to the step in full."
        )
        return [
            Finding("slowdown", title, detail, {"slowdown": estimate, "low": low, "high": high})
        ]

    def _who_waits(self) -> list[Finding]:
        waits = self.waits
        if not (total := waits.wait.sum()) > 0:
            return []
        each = waits["rank"].nunique() * self._steps
        title = (
            f"In a step, a rank waits {duration(total / each)} for the others, and transfers take "
            f"{duration(waits.transfer.sum() / each)}"
        )
        by_cause = waits[waits.waited_for >= 0].groupby("waited_for").wait.sum().nlargest(3)
        notable = (by_cause / total).loc[lambda share: share >= _NOTABLE]
        shares = listing(f"{percent(share)} is for rank {rank}" for rank, share in notable.items())
        most = waits.groupby("rank").wait.sum().idxmax()
        detail = sentences(
            f"Rank {most} waits most.",
            f"Of all waiting, {shares}." if shares else "",
            "A rank that has waited is late itself, so it need not be slow."
            if len(notable) > 1
            else "",
        )
        return [
            Finding(
                "waiting", title, detail, {"wait": total / each, "waited_for": notable.to_dict()}
            )
        ]


def _heavy_stage(stage: tuple[list[int], float]) -> Finding:
    members, factor = stage
    who = f"{'ranks' if members[1:] else 'rank'} {ranges(members)}"
    why = "All its ranks are slow alike" if members[1:] else "It runs operations that no other does"
    return Finding(
        "heavy_stage",
        f"The pipeline stage of {who} has more work",
        f"It works {factor:.2f} times as long as a typical stage. {why}, so no worker is at fault.",
        {"ranks": members, "factor": factor},
    )
