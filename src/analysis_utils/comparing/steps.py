"""The comparison that timers and traces share: the step's wall-clock time, and then its parts."""

from abc import abstractmethod
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from analysis_utils.all_clear import Unjudged
from analysis_utils.comparing import base, step_times
from analysis_utils.comparing.base import NO_SPEED, BaseComparison, Speed
from analysis_utils.comparing.step_times import CUT_OFF, PAUSE, USUAL, WARM_UP
from analysis_utils.runs import Finding
from analysis_utils.wording import (
    capital,
    count,
    duration,
    listing,
    numbered,
    percent,
    ranges,
    sentences,
)

NOTABLE = 0.02
"""A part is named once it moved by this share of the step."""
_MANY = 0.15
RECORD_STEPS = "Give the profiler a schedule, and call profiler.step() after each of ten steps."


class StepComparison(BaseComparison):
    steps: list[pd.DataFrame]
    """For each run, by step: its `seconds` and its `role`. Empty if it has no times."""
    has_steps: bool
    """If not, each recording stands as one step, and the run's is scaled to the baseline's."""
    rank_counts: list[int]
    unsteady_shares = (1.0, 1.0)
    """Of each run's step: the share that may well differ from one step to the next."""
    is_one_job = True
    _without_times: tuple[str, str]
    """What a run with no `steps` lacks, and how to supply that."""

    @property
    @abstractmethod
    def parts(self) -> pd.DataFrame:
        """What a step is made of, from `changed_parts`."""

    @property
    @abstractmethod
    def operations(self) -> pd.DataFrame:
        """Likewise, in finer parts: the work by operation, or the kernels by name."""

    @property
    def is_timed(self) -> bool:
        return not any(steps.empty for steps in self.steps)

    @cached_property
    def speed(self) -> Speed:
        """The step's `change` in speed with its interval, and its seconds `before` and `after`."""
        if not self.is_timed:
            return NO_SPEED | {"before": np.nan, "after": np.nan}
        return self._speeds[self._measure]

    @cached_property
    def _speeds(self) -> dict[str, Speed]:
        """By what to call it: the measure that counts, and those whose loss it could hide."""
        sides = list(zip(self.steps, self.unsteady_shares, strict=True))
        whole = [step_times.estimate(*side) for side in sides]
        regular = [step_times.estimate(*side, irregular=False) for side in sides]
        return {
            "the step" if self.has_steps else "the recording": step_times.speed_change(*whole),
            "apart from irregular pauses, the step": step_times.speed_change(*regular),
        }

    @property
    def _measure(self) -> str:
        lost = [name for name, s in self._speeds.items() if base.is_a_loss(s, self.threshold)]
        return [*lost, *self._speeds][0]

    @property
    def has_fault(self) -> bool:
        return self.is_one_job and not self.gpus and base.is_a_loss(self.speed, self.threshold)

    def details(self) -> dict[str, Any]:
        speed = self.speed
        step = {"seconds_before": speed["before"], "seconds": speed["after"]}
        step["counted_before"], step["counted"] = self._counted
        return (
            super().details()
            | {name: speed[name] for name in NO_SPEED}
            | {"step": step, "parts": self.parts}
        )

    @property
    def _counted(self) -> list[int]:
        return [len(step_times.counted(steps)) * self.has_steps for steps in self.steps]

    def _describe(self) -> str:
        if not self.is_timed:
            return "Only two runs with times can be compared in speed."
        if not self.has_steps:
            return "These runs do not both count steps, so the whole recordings are compared."
        old, new = (count(steps, "step") for steps in self._counted)
        return (
            f"Compared {old} of the baseline with {new} of the run. Times are for one step on one "
            "rank. Changes are in speed, so a negative one is a slowdown."
        )

    def _verdicts(self) -> list[Finding]:
        speed = self.speed
        times = f"went from {duration(speed['before'])} to {duration(speed['after'])}"
        title = capital(f"{self._measure} {times}")
        detail = f"Its speed changed by {base.signed(speed)}, with a 95% interval."
        if self._has_few_steps:
            detail += " With so few steps, that interval rests on an assumed scatter."
        if self.gpus:
            title += f", on {self.gpus[0]} and then on {self.gpus[1]}"
            return [Finding("two_gpus", title, detail, dict(speed))]
        if self.has_fault:
            return [Finding("regression", f"{title}, which is a regression", detail, dict(speed))]
        is_comparable = self.is_one_job and all(part.share != 1 for part in self.unjudged)
        if is_comparable and base.is_a_gain(speed, self.threshold):
            title += f", which is {1 + speed['change']:.2f} times the speed"
            return [Finding("improvement", title, detail, dict(speed))]
        return [self._no_regression(""), Finding("overall", title, detail, dict(speed))]

    @property
    def _has_few_steps(self) -> bool:
        return any((steps.role == USUAL).sum() < step_times.FEWEST_STEPS for steps in self.steps)

    def _of_the_step(self) -> list[Finding]:
        """The verdict, and what the steps' lengths and the `parts` say besides."""
        if not self.is_timed:
            return [self._no_regression("")]
        found = [*self._verdicts(), self._chores(), self._lasting()]
        found.append(self._moved("parts_changed", self.parts))
        return list(filter(None, found))

    def _moved(self, key: str, parts: pd.DataFrame, lead: str = "") -> Finding | None:
        """The notable changes among these parts. First are those that moved as the step did."""
        moved = parts[parts.added.abs() >= NOTABLE * self.speed["before"]]
        if moved.empty:
            return None
        moved = moved.sort_values("added", ascending=self.speed["change"] > 0, kind="stable")
        first, *others = (
            f"{part.name} went from {duration(part.seconds_before)} to {duration(part.seconds)}"
            for part in moved.itertuples()
        )
        title = f"{lead}, {first}" if lead else capital(first)
        detail = f"Besides, {listing(others, limit=5)}." if others else ""
        return Finding(key, title, detail, dict(zip(moved.name, moved.added, strict=True)))

    def _chores(self) -> Finding | None:
        chores = list(map(step_times.chore_of, self.steps))
        old, new = (chore[1] / chore[0] if chore else 0.0 for chore in chores)
        if abs(new - old) < NOTABLE * self.speed["before"]:
            return None
        before, after = (
            f"{duration(chore[1])} every {chore[0]:,} steps" if chore else "nothing"
            for chore in chores
        )
        title = f"A periodic chore takes {after}, and took {before}"
        return Finding("chore_changed", title, numbers={"before": old, "after": new})

    def _lasting(self) -> Finding | None:
        if (added := step_times.excess(self.steps[1], step_times.LASTING)).empty:
            return None
        first, seconds = added.index[0], added.mean()
        title = f"From step {first:,} on, the run's steps take {duration(seconds)} longer"
        return Finding("turned_slow", title, numbers={"step": first, "seconds": seconds})

    def _left_out(self) -> list[Finding]:
        reasons = {WARM_UP: "as warm-up", PAUSE: "as pausing", CUT_OFF: "as cut off"}
        details, numbers = [], {}
        for side, steps in zip(("baseline", "run"), self.steps, strict=True):
            numbers[side] = steps.index[steps.role.isin(reasons)].tolist()
            for role, reason in reasons.items():
                if len(seconds := steps.seconds[steps.role == role]):
                    which = numbered("step", seconds.index)
                    details.append(f"{which} of the {side} ({duration(seconds.sum())}), {reason}")
        if not details:
            return []
        total = sum(map(len, numbers.values()))
        title = f"The step's time leaves out {count(total, 'step')}"
        return [Finding("steps_left_out", title, capital("; ".join(details)) + ".", numbers)]

    def _unjudged(self) -> list[Unjudged]:
        if not self.is_timed:
            names = (run.name for side, run in enumerate(self.runs) if self._lacks_times(side))
            lack, remedy = self._without_times
            why = f"There are {lack} in {listing(dict.fromkeys(names))}."
            return [Unjudged("the step's time", why, remedy, share=1), *super()._unjudged()]
        own = [self._other_ranks(), self._too_vague(), self._dearer_pauses() or self._many_long()]
        return [*super()._unjudged(), *filter(None, own)]

    def _lacks_times(self, side: int) -> bool:
        return self.steps[side].empty

    def _other_ranks(self) -> Unjudged | None:
        old, new = self.rank_counts
        if old == new:
            return None
        return Unjudged(
            "whether a step does the same work",
            f"The baseline has {count(old, 'rank')}, and the run has {new:,}.",
            "Give the same ranks of both jobs.",
        )

    def _too_vague(self) -> Unjudged | None:
        speed = self.speed
        if base.is_a_loss(speed, self.threshold) or self.gpus:
            return None
        may_be_real = speed["change"] <= -self.threshold  # though it may also be noise
        if speed["low"] >= -base.clear_loss(self.threshold) and not may_be_real:
            return None
        cause = "There are too few steps" if self._has_few_steps else "The steps vary too much"
        return Unjudged(
            "the step's time",
            f"{cause} to rule out a loss of {percent(-speed['low'])}.",
            "Record more steps of both runs." if self.has_steps else RECORD_STEPS,
            share=1,
        )

    def _many_long(self) -> Unjudged | None:
        """In a short recording, even one long step may be a regular part of the job."""
        old, new = (steps.role.isin([WARM_UP, PAUSE]) for steps in self.steps)
        if new.mean() - old.mean() < _MANY:
            return None
        return Unjudged(
            f"the run's long {numbered('step', new.index[new])}",
            "So few steps cannot tell a warm-up or a pause from a lasting change.",
            "Record more steps of both runs.",
            new.mean(),
        )

    def _dearer_pauses(self) -> Unjudged | None:
        """Pauses that may recur or last: there are two, the run ends in one, or the baseline
        paused in the same step. One pause alone counts only if it dwarfs the rest of the run."""
        old, new = (step_times.excess(steps, PAUSE) for steps in self.steps)
        last = self.steps[1].role[self.steps[1].role != CUT_OFF].iloc[-1]
        may_recur = len(new) > 1 or new.index.isin(old.index).any()
        is_most_of_it = new.sum() > 2 * self.speed["after"] * self._counted[1]
        if new.empty or not (may_recur or is_most_of_it or last == PAUSE):
            return None
        before, after = old.sum() / self._counted[0], new.sum() / self._counted[1]
        # One checkpoint may well take half as long again as another.
        if after < 1.5 * before or after - before < self.threshold * self.speed["before"]:
            return None
        return Unjudged(
            f"the pausing in {numbered('step', new.index)} of the run",
            sentences(
                f"That adds {duration(new.sum())}, against {duration(old.sum())} in the baseline.",
                "If it recurs, that is a regression.",
            ),
            "Record enough steps to hold three such pauses.",
        )


def changed_parts(before: pd.Series, after: pd.Series) -> pd.DataFrame:
    """From the seconds by name: `name`, `seconds_before`, `seconds` and `added`, largest first."""
    parts = pd.DataFrame({"seconds_before": before, "seconds": after}, dtype=float).fillna(0)
    parts = parts[(parts > 0).any(axis=1)].rename_axis("name").reset_index()
    parts["added"] = parts.seconds - parts.seconds_before
    return parts.sort_values("added", key=abs, ascending=False, kind="stable", ignore_index=True)


def stragglers_changed(old: list[int], new: list[int]) -> list[Finding]:
    """A rank that is no longer named may not have been judged, so this clears no rank."""
    if old == new:
        return []
    before, after = (f"rank {ranges(ranks)}" if ranks else "no rank" for ranks in (old, new))
    title = f"The baseline's report names {before} as slow, and the run's names {after}"
    return [Finding("stragglers_changed", title, numbers={"before": old, "after": new})]
