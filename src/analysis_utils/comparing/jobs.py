"""Two jobs of several ranks, from their timers: the step, and its work, waiting and transfers."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import pandas as pd

from analysis_utils.all_clear import Unjudged
from analysis_utils.comparing import step_times
from analysis_utils.comparing.base import names_differ, within
from analysis_utils.comparing.steps import (
    NOTABLE,
    StepComparison,
    changed_parts,
    stragglers_changed,
)
from analysis_utils.profiler.gaps import of_the_record, partial_ranks
from analysis_utils.profiler.stragglers import Stragglers
from analysis_utils.report.style import ReportFigure
from analysis_utils.runs import Finding, Run
from analysis_utils.wording import duration, listing, shorten

_UNCOVERED = "what no timer covers"
_TIME_STEPS = "Add a timer named step around each whole step."


class JobComparison(StepComparison):
    _without_times = ("no timers of the work or of whole steps", _TIME_STEPS)

    def __init__(self, baseline: Run, other: Run, threshold: float) -> None:
        runs = (baseline, other)
        self._jobs = [Stragglers(run.context["job"]) for run in runs]
        self.has_steps = all(job.has_steps for job in self._jobs)
        if names_differ(*(devices := [job.context["device"] for job in self._jobs])):
            self.gpus = (devices[0], devices[1])
        self._timers = [
            pd.DataFrame(
                run.context["job"]["steps"], columns=["rank", "step", "length", "work"], dtype=float
            )
            for run in runs
        ]
        self._timers = [table.astype({"rank": int, "step": int}) for table in self._timers]
        self._calls = [run.table for run in runs]
        self.rank_counts = [table["rank"].nunique() for table in self._timers]
        if not self.has_steps:
            self._take_each_for_one_step()
        waits_are_timed = all(len(calls) for calls in self._calls)
        # Calls alone do not tell a step's time: they get shorter as a job's ranks all slow down.
        timed = [table if table.work.sum() > 0 else table[:0] for table in self._timers]
        self.steps = step_times.with_roles(step_times.of_the_jobs(timed, waits_are_timed))
        super().__init__(baseline, other, self.parts, threshold)

    def _take_each_for_one_step(self) -> None:
        """A recording with twice as many calls on each rank counts half."""
        calls = [max(len(table), 1) / max(table["rank"].nunique(), 1) for table in self._calls]
        for side, scale in enumerate([1, calls[0] / calls[1]]):
            totals = self._timers[side].groupby("rank")[["length", "work"]].sum() * scale
            self._timers[side] = totals.reset_index().assign(step=0)
            table = self._calls[side]
            self._calls[side] = table.assign(
                step=0, seconds=table.seconds * scale, transfer=table.transfer * scale
            )

    @cached_property
    def parts(self) -> pd.DataFrame:
        parts = changed_parts(*map(_parts, self._timers, self._calls, self.steps))
        return parts if self.is_timed else parts[:0]

    @cached_property
    def operations(self) -> pd.DataFrame:
        """The work by operation, as `parts`. These means include the steps that were left out."""
        if not self.has_steps:
            return self.parts[:0]
        tables = (pd.DataFrame(run.context["job"]["work"]) for run in self.runs)
        by_op = (t.groupby("op").seconds.sum() / max(t["rank"].nunique(), 1) for t in tables)
        return changed_parts(*by_op)

    def details(self) -> dict[str, Any]:
        moved = self.parts[self.parts.added.abs() >= NOTABLE * self.speed["before"]]
        moved = moved.assign(change=moved.seconds_before / moved.seconds - 1)
        return super().details() | {
            "regressions": moved[(moved.added > 0) & (self.speed["high"] < 0)],
            "improvements": moved[(moved.added < 0) & (self.speed["low"] > 0)],
            "operations": self.operations,
        }

    def _conclude(self) -> list[Finding]:
        slow = (job.stragglers for job in self._jobs)
        return [
            *self._of_the_step(),
            *filter(None, [self._operations()]),
            *stragglers_changed(*slow),
            *self._left_out(),
        ]

    def _operations(self) -> Finding | None:
        """Warm-up and pauses lie in some operation, so a change must be more than they explain."""
        if len(self.operations) < 2:
            return None
        old, new = (
            timers.work.mean() - _in_counted(timers, steps).work.mean()
            for timers, steps in zip(self._timers, self.steps, strict=True)
        )
        added, least = self.operations.added, NOTABLE * self.speed["before"]
        is_real = (added > max(new, 0) + least) | (added < -max(old, 0) - least)
        return self._moved("operations_changed", self.operations[is_real], "Within the work")

    def _unjudged(self) -> list[Unjudged]:
        own = [*self._lost_timers(), *self._beside_the_step(), *self._other_load()]
        for run, job in zip(self.runs, self._jobs, strict=True):
            parts = of_the_record(job.context) + partial_ranks(job) * self.has_steps
            own += [within(part, run) for part in parts]
        return [*super()._unjudged(), *own]

    def _beside_the_step(self) -> list[Unjudged]:
        """Timers that add up to more than the step's own lie outside it, or else overlap."""
        if not self.is_timed or self.has_fault:
            return []
        old, new = (
            ((calls.seconds + calls.transfer).sum() + timers.work.sum() - timers.length.sum())
            / len(timers)
            for timers, calls in zip(self._timers, self._calls, strict=True)
        )
        if (grown := new - max(old, 0)) < self.threshold * self.speed["before"]:
            return []
        what = f"{duration(grown)} a step by which the other timers grew beyond the step's own"
        why = "If they lie outside that timer, the job got slower."
        return [Unjudged(what, why, "Let the timer named step enclose all that the loop does.")]

    def _other_load(self) -> list[Unjudged]:
        """A load must stay as it was, and a rate must change as the step's speed does."""
        old, new = (job.context["loads"] | job.context["rates"] for job in self._jobs)
        rates = dict.fromkeys(self._jobs[0].context["rates"], 1 + self.speed["change"])
        changed = [
            name
            for name in old
            if name in new and abs(new[name] / rates.get(name, 1) - old[name]) > 0.1 * old[name]
        ]
        if not changed:
            return []
        name = changed[0]
        why = f"{shorten(name)} went from {old[name]:,.0f} to {new[name]:,.0f}."
        return [
            Unjudged("whether a step does the same work", why, "Give both runs the same load.", 1)
        ]

    def _lost_timers(self) -> list[Unjudged]:
        """Where a step is the sum of its timers, one timer fewer looks like a gain."""
        is_from_traces = self._jobs[1].context["from_traces"]
        if is_from_traces or not self.is_timed:
            return []
        old, new = (_by_call(*side) for side in zip(self._timers, self._calls, strict=True))
        every = pd.concat([self.operations, changed_parts(old, new)])
        gone, come = every[every.seconds == 0], every[every.seconds_before == 0]
        # Time that moved to a new name, or is still within the step's own timer, is not lost.
        uncovered = self.parts.added[self.parts.name == _UNCOVERED].sum()
        lost = gone.seconds_before.sum() - come.seconds.sum() - max(uncovered, 0)
        if gone.empty or lost < NOTABLE * self.speed["before"]:
            return []
        what = f"the time of {listing(map(shorten, gone.name), limit=4)}"
        why = "Only the baseline has such timers. The work may be gone, or only its timer."
        return [
            Unjudged(
                what,
                why,
                "Time the same operations in both runs.",
                min(lost / self.speed["before"], 1),
            )
        ]

    def _figures(self) -> Iterator[ReportFigure | None]:
        from analysis_utils.comparing import figures

        yield figures.step_and_parts(self)
        yield figures.each_step(self)


def _in_counted(table: pd.DataFrame, steps: pd.DataFrame) -> pd.DataFrame:
    return table[table.step.isin(step_times.counted(steps))]


def _by_call(timers: pd.DataFrame, calls: pd.DataFrame) -> pd.Series:
    """By operation: the seconds of a mean rank in a mean step."""
    return (calls.seconds + calls.transfer).groupby(calls.phase.astype(str)).sum() / len(timers)


def _parts(timers: pd.DataFrame, calls: pd.DataFrame, steps: pd.DataFrame) -> pd.Series:
    """The seconds of a mean rank in a mean step."""
    timers, calls = _in_counted(timers, steps), _in_counted(calls, steps)
    if timers.empty:
        return pd.Series(dtype=float)
    totals = {
        "work": timers.work.sum(),
        "waiting": calls.seconds.sum(),
        "transfers": calls.transfer.sum(),
    }
    parts = pd.Series(totals) / len(timers)
    rest = timers.length.mean() - parts.sum()
    parts[_UNCOVERED] = rest if rest > 0.001 * parts.sum() else 0.0
    return parts
