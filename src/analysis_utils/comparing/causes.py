"""Which cause of a trace's lost time shrank, beside what the baseline's report had predicted."""

from math import isnan
from typing import Any

import numpy as np
import pandas as pd

from analysis_utils.comparing.steps import NOTABLE
from analysis_utils.runs import Finding, Run
from analysis_utils.trace import fixes
from analysis_utils.trace.results import TraceResults
from analysis_utils.trace.words import CAUSES
from analysis_utils.wording import capital, duration, listing, sentences

_COLUMNS = ["cause", "seconds_before", "seconds", "saved", "predicted", "low", "high"]
_OVER_ALL_STEPS = ("compiling", "precision", "attention", "shape")
"""The other causes are totals over the steady steps only."""


class _Side:
    def __init__(self, run: Run, divisor: float) -> None:
        self.job = TraceResults(run, {})
        self.costs = fixes.costs(self.job)
        totals = self.job.clock.totals if self.job.clock else {"steps": 0, "steady_steps": 0}
        self._all, self._steady = totals["steps"] or divisor, totals["steady_steps"] or divisor

    def in_a_step(self, cause: str, seconds: float) -> float:
        return seconds / (self._all if cause in _OVER_ALL_STEPS else self._steady)

    def cost(self, cause: str) -> float:
        return self.in_a_step(cause, self.costs[cause].seconds if cause in self.costs else 0.0)

    def time_of(self, cause: str) -> float:
        """Faster kernels still take time, so their saving shows in their part of the step."""
        if cause not in fixes.PARTS_OF_KERNELS or not (parts := self.job.breakdown):
            return self.cost(cause)
        return sum(parts[part] for part in fixes.PARTS_OF_KERNELS[cause]) / self._all


def changed_causes(runs: tuple[Run, Run], divisors: list[float]) -> pd.DataFrame:
    """For one step, by cause: its cost in each run, what was `saved`, and what was `predicted`.

    `divisors` turn the totals of a trace that counts no steps into one step.
    """
    rows = []
    if all(run.context["trace"].get("account") for run in runs):
        old, new = map(_Side, runs, divisors)
        promised = old.costs | {fix.cause: fix for fix in fixes.ranked(old.job)}
        for cause in old.costs | new.costs:
            fix = promised.get(cause, fixes.Fix(cause, 0.0))
            ends = [old.in_a_step(cause, end) for end in (fix.saving, fix.low, fix.high)]
            saved = old.time_of(cause) - new.time_of(cause)
            rows.append([cause, old.cost(cause), new.cost(cause), saved, *ends])
    found = pd.DataFrame(rows, columns=_COLUMNS).astype(dict.fromkeys(_COLUMNS[1:], float))
    found = found.dropna(subset=["seconds_before", "seconds"])
    return found.sort_values("saved", ascending=False, kind="stable", ignore_index=True)


def findings(causes: pd.DataFrame, before: float, after: float) -> list[Finding]:
    """`before` and `after` are the seconds of the whole step."""
    moved = causes.seconds - causes.seconds_before
    # Padding shortens unfused attention too, and leaves it unfused.
    least_share = np.where(causes.cause == "attention", 0.5, 0.1)
    is_notable = moved.abs() >= (least_share * causes.seconds_before).clip(lower=NOTABLE * before)
    shrank, grew = causes[is_notable & (moved < 0)], causes[is_notable & (moved > 0)]
    found = [_shrank(row, before - after) for row in shrank.head(3).itertuples(index=False)]
    if len(grew):
        first, *others = (
            f"{CAUSES[row.cause]} grew {_from_to(row)}"
            for row in grew.sort_values("saved").itertuples()
        )
        detail = f"Besides, {listing(others)}." if others else ""
        numbers = {"causes": grew.cause.tolist()}
        grown = Finding("cause_grew", f"Among the causes, {first}", detail, numbers)
        found.insert(0 if after > before else len(found), grown)
    return found


def _from_to(row: Any) -> str:
    after = duration(row.seconds) if row.seconds else "nothing"
    before = duration(row.seconds_before) if row.seconds_before else "nothing"
    return f"from {before} to {after}"


def _shrank(row: Any, gained: float) -> Finding:
    predicted = "We had given no estimate of the saving."
    if not isnan(row.predicted):
        predicted = (
            f"We had predicted a saving of {duration(row.predicted)} ({duration(row.low)} to "
            f"{duration(row.high)})."
        )
    elif not isnan(row.high):
        predicted = f"We had predicted a saving of at most {duration(row.high)}."
    step = f"gained {duration(gained)}" if gained >= 0 else f"lost {duration(-gained)}"
    if gained < row.saved / 2:
        step += ". So the cause lay in steps that are left out, or another one took its place"
    saved = f"It saved {duration(row.saved)}" if row.saved > 0 else "The kernels got no faster"
    detail = sentences(predicted, f"{saved}, and the whole step {step}.")
    title = f"{capital(CAUSES[row.cause])} shrank {_from_to(row)}"
    return Finding("cause_shrank", title, detail, row._asdict())
