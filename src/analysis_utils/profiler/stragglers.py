"""What explains a job's waiting: slow ranks, pauses, a heavy stage, uneven batches or a slow link.

A rank's *work* is the part of a step in which it does not stand in a call to the others. `pace`
finds the patterns in that, and docs/traces.md describes the verdicts.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import t

from analysis_utils.profiler.job import UNRECORDED
from analysis_utils.profiler.pace import FEWEST_STEPS, Pace, Pattern
from analysis_utils.profiler.waiting import Waiting

FORMULA = "np.log(work) ~ C(rank) + C(step)"
NOTABLE = 0.05
"""The share of a step from which a link or an operation matters."""
LARGE = 0.1
"""The share of a step from which waiting needs an explanation."""
_MOST_TERMS = 20_000_000
_SLOW_LINK = 2.0
_UNLIKE = 1.2
"""A slow GPU slows all its main operations by about one factor. These differ by more."""


@dataclass(frozen=True)
class HeavyStage:
    ranks: list[int]
    factor: float
    """Over a typical stage."""
    evidence: str
    """Why it is the work: "own_operations", "unlike_factors" or "apart". Empty if its hardware
    may as well be slow."""


class Stragglers(Waiting):
    def __init__(self, context: dict[str, Any]) -> None:
        super().__init__(context)
        self.stages = pd.Series(dict(context["stages"]), self.work.index, object).fillna(0)
        self.is_pipeline = self.stages.nunique() > 1
        judged = self.work if self.has_steps else self.work.iloc[:, :0]
        chores = self.cells.pivot(index="rank", columns="step", values="chores").astype(float)
        self.pace = Pace(judged, self.stages, chores)
        # A stage is judged as a rank is: by the work of its usual ranks, and named by its first.
        groups = self.stages.index.groupby(self.stages).values()
        self._members = {own[0]: own.tolist() for own in groups}

        def by_stage(seconds: pd.DataFrame) -> pd.DataFrame:
            usual = (self.pace.usual.get(first, own) for first, own in self._members.items())
            rows = [seconds.loc[own].quantile(0.5, interpolation="lower") for own in usual]
            return pd.DataFrame(rows, list(self._members), seconds.columns, float)

        of_stages = by_stage(judged)
        self._stage_pace = Pace(of_stages, pd.Series(0, of_stages.index), by_stage(chores))
        self.can_judge = len(self.ranks) > 1

    @cached_property
    def ranks(self) -> pd.DataFrame:
        """By rank: the `factor` of its work over its peers', `low` and `high`, and `is_slow`.

        A rank that is alone in its stage is held against the other stages.
        """
        stages = self._stage_pace.levels
        alone = stages.index.isin([first for first, own in self._members.items() if not own[1:]])
        levels = pd.concat([self.pace.levels, stages[alone]]).sort_index()
        return levels.assign(is_slow=levels.index.isin(self.stragglers))

    @cached_property
    def patterns(self) -> list[tuple[list[int], Pattern]]:
        """Each with its ranks. A stage that is steadily slow is among `heavy_stages` instead."""
        own = [([int(pattern.row)], pattern) for pattern in self.pace.patterns]
        of_stages = (p for p in self._stage_pace.patterns if p.kind != "steady")
        return own + [(self._members[pattern.row], pattern) for pattern in of_stages]

    @cached_property
    def stragglers(self) -> list[int]:
        return sorted({rank for own, found in self.patterns if found.is_lasting for rank in own})

    @property
    def lighter(self) -> pd.Series:
        """The factors of the ranks, or of the stages' ranks, that work less than the usual."""
        stages = self._stage_pace.lighter
        whole = {rank: f for first, f in stages.items() for rank in self._members[first]}
        lighter = pd.Series(whole | self.pace.lighter.to_dict(), dtype=float).sort_index()
        return lighter.drop(self.shortfall.index, errors="ignore")

    @cached_property
    def shortfall(self) -> pd.Series:
        """For the ranks whose timers add up to far less than the others': by how many seconds."""
        lengths = self.cells.groupby("rank").length.median()
        short = lengths.median() - lengths
        return short[(short >= NOTABLE * lengths.median()) & (not self.context["from_traces"])]

    def peers(self, rank: int) -> pd.Index:
        """The usual ranks of its stage; or all others, if it is alone there."""
        first = self.stages.index[self.stages == self.stages[rank]][0]
        alike = self.pace.usual.get(first, self.stages.index)
        return alike.drop(rank, errors="ignore")

    @cached_property
    def _by_op(self) -> pd.DataFrame:
        """Seconds in an ordinary step, as ranks by operations."""
        work = pd.DataFrame(self.context["work"]).pivot_table("usual", "rank", "op", "sum")
        return work.reindex(self.work.index).astype(float).fillna(0.0)

    def extra_work(self, rank: int, peers: pd.Index | None = None) -> pd.DataFrame:
        """By operation: seconds in an ordinary step, as `mine`, its `peers` and the `extra`."""
        others = self._by_op.loc[self.peers(rank) if peers is None else peers].median()
        found = pd.DataFrame({"mine": self._by_op.loc[rank], "peers": others})
        return found.assign(extra=found.mine - found.peers).sort_values("extra", ascending=False)

    def operation_in(self, rank: int, steps: list[int]) -> str:
        """What took most beyond its usual time in most of these steps."""
        cells = self.cells[(self.cells["rank"] == rank) & self.cells.step.isin(steps)]
        return str(cells.op.mode().iloc[0]) if len(cells) else UNRECORDED

    @cached_property
    def heavy_stages(self) -> list[HeavyStage]:
        """The stages of a pipeline that steadily work longer than a typical one."""
        steady = (p for p in self._stage_pace.patterns if p.kind == "steady")
        return [
            HeavyStage(own := self._members[p.row], p.factor, self._evidence_of_more_work(own))
            for p in sorted(steady, key=lambda pattern: -pattern.factor)
        ]

    def _evidence_of_more_work(self, members: list[int]) -> str:
        ops = self.extra_work(members[0], self.work.index.drop(members))
        longer = ops[ops.extra > 0]
        if longer.extra[longer.peers == 0].sum() > longer.extra.sum() / 2:
            return "own_operations"
        hosts = dict(self.context["hosts"])
        is_one_node = (
            len({hosts.get(rank) for rank in members}) == 1
            if hosts
            else members[-1] - members[0] < len(members) <= 16
        )
        if not is_one_node:
            return "apart"
        main = ops[ops.peers > ops.peers.sum() / 5].drop(UNRECORDED, errors="ignore")
        factors = main.mine / main.peers
        is_unlike = members[1:] and factors.max() > _UNLIKE * factors.min()
        return "unlike_factors" if is_unlike else ""

    def _marked(self, *kinds: str) -> pd.DataFrame:
        """Like `work`: whether a cell is in a pattern of one of these kinds."""
        marks = np.zeros(self.work.shape, bool)
        for own, pattern in self.patterns:
            if pattern.kind in kinds:
                rows, columns = self.work.index.get_indexer(own), self.work.columns
                marks[np.ix_(rows, columns.get_indexer(pattern.steps))] = True
        return pd.DataFrame(marks, self.work.index, self.work.columns)

    @cached_property
    def pauses(self) -> pd.DataFrame:
        """For each `step` with one: the `rank` of its longest pause, and the `seconds` it added."""
        is_pause = self._marked("pause")
        own = self.work.where(is_pause).dropna(how="all", axis=1)
        usual = self.work.mask(is_pause).median(axis=1).fillna(self.work.min(axis=1))
        beyond = own.sub(usual, axis=0)
        # Behind a rank that is slower still, a pause costs nothing.
        added = own.max() - self.work.mask(is_pause).max().fillna(0)[own.columns]
        found = pd.DataFrame(
            {"rank": beyond.idxmax(), "seconds": np.minimum(beyond.max(), added).clip(lower=0)}
        )
        return found.rename_axis("step").reset_index().query("seconds > 0")

    @cached_property
    def calm_steps(self) -> pd.Index:
        """Those without a pause, if enough remain. The others may wait for one a step later."""
        steps = self.work.columns
        calm = steps[~steps.isin([*self.pauses.step, *self.pauses.step + 1])]
        return calm if len(calm) >= max(2, len(steps) / 3) else steps

    def share_of(self, own: list[int], pattern: Pattern) -> float:
        """The share of the recorded time that this pattern's extra work takes."""
        extra = self.work.loc[own, pattern.steps].max() * (1 - 1 / pattern.factor)
        return float(extra.sum() / self.seconds)

    @cached_property
    def moving_delay(self) -> float:
        """The share of a step that goes to whichever rank happens to be slowest in it."""
        if not self.can_judge:
            return 0.0
        work = self.work.mask(self._marked("spell", "periodic", "often"))
        usual = work.median(axis=1)
        level = work.div(usual, axis=0).median()  # what all ranks share in a step
        beyond = work - np.outer(usual, level)
        return float((beyond.max() / self.lengths).median())

    @cached_property
    def slow_links(self) -> pd.DataFrame:
        """The pairs or groups whose transfers take far longer than is usual for their role."""
        links = pd.DataFrame(self.context["links"]).astype({"transfer": float})
        usual = links.groupby("role").transfer.transform("quantile", 0.5, interpolation="lower")
        extra = (links.transfer - usual) * links.calls / links.ranks / self.step_count
        is_slow = (links.transfer > _SLOW_LINK * usual) & (extra > NOTABLE * self.lengths.median())
        return links.assign(usual=usual)[is_slow & (links.calls >= FEWEST_STEPS * links.ranks)]

    @cached_property
    def unexplained_wait(self) -> float:
        """The most that a rank waits beyond what the work explains, as a share of a step."""
        if self.is_pipeline or self.work.empty:
            return 0.0
        behind_the_slowest = (self.work.max() - self.work).mean(axis=1)
        wait = self.by_rank.wait
        beyond = (wait - behind_the_slowest).where(lambda rest: rest > wait / 2, 0)
        return float(beyond.max() / self.lengths.median())

    @cached_property
    def slowdown(self) -> tuple[float, float, float] | None:
        """A step's time over what it would be with no slow rank, and its low and high end.

        The estimate takes the slowest rank's extra work to vanish, and the step to lose all of it.
        The low end takes that work to be shared out among all ranks, and a pipeline to need its
        whole bubble on top. Both ends then get the 90% margin from step to step. Steps with a
        one-off pause are left out, if enough steps have none.
        """
        if not self.can_judge:
            return None
        work = self.work[self.calm_steps]
        work = work.loc[:, work.count() > 1]
        of_the_slowest = self.cells.sort_values("work", kind="stable").groupby("step").length.last()
        # Some timers may lie outside the one for the whole step.
        lengths = np.maximum(np.maximum(self.lengths, of_the_slowest)[work.columns], work.max())
        usual = work.drop(self.stragglers)
        typical = usual.quantile(0.5, interpolation="lower").fillna(work.min())
        shared_out = np.maximum(work.mean(), typical) * (1 + self.context["bubble"])

        def ends(best: pd.Series) -> np.ndarray:
            logs = np.log(np.maximum(lengths / np.maximum(lengths - work.max() + best, best), 1))
            margin = t.isf(0.05, len(logs) - 1) * logs.sem()
            return np.exp(logs.mean() + np.array([0, -margin, margin]))

        (estimate, _, high), (_, low, _) = ends(typical), ends(shared_out)
        return float(estimate), max(float(low), 1), float(high)

    @property
    def table(self) -> pd.DataFrame:
        """For each `rank` and `step`: the seconds of `work`, and whether they were `ordinary`.

        A pause or a periodic chore is not.
        """
        is_odd = self._marked("pause", "periodic")
        cells = pd.DataFrame({"work": self.work.stack(), "ordinary": ~is_odd.stack()})
        return cells.dropna().reset_index()

    @cached_property
    def regressions(self) -> dict[str, Any]:
        """The least-squares form of the verdicts' comparison, where its design matrix fits."""
        import statsmodels.formula.api as smf

        terms = self.work.size * sum(self.work.shape)
        is_possible = self.can_judge and terms <= _MOST_TERMS
        return {"work": smf.ols(FORMULA, self.table.query("ordinary")).fit()} if is_possible else {}

    def details(self) -> dict[str, Any]:
        """For a summary."""
        estimate, low, high = self.slowdown or (None, None, None)
        patterns = [
            {"ranks": own, "kind": found.kind, "steps": found.steps, "factor": found.factor}
            for own, found in self.patterns
        ]
        return {
            "waited_for": self.waited_for,
            "stragglers": self.stragglers,
            "patterns": patterns,
            "slowdown": estimate,
            "slowdown_low": low,
            "slowdown_high": high,
            "ranks": self.ranks.rename_axis("rank").reset_index(),
            "heavy_stages": [
                {
                    "ranks": stage.ranks,
                    "factor": stage.factor,
                    "may_be_slow_hardware": not stage.evidence,
                }
                for stage in self.heavy_stages
            ],
            "moving_delay": self.moving_delay,
            "slow_links": self.slow_links[["op", "link", "transfer", "usual"]],
        }

    @property
    def named(self) -> list[int]:
        """The ranks that steadily hold up the others, for whatever reason."""
        return [*self.stragglers, *chain.from_iterable(s.ranks for s in self.heavy_stages)]
