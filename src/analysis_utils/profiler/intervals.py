"""Sets of moments, such as "a kernel runs" or "the host loads data", and their arithmetic."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np

from analysis_utils.profiler.events import Event


class Intervals:
    """Sorted stretches of time that neither overlap nor touch, in microseconds."""

    def __init__(self, starts: Any = (), ends: Any = ()) -> None:
        """The stretches may come in any order, and may overlap."""
        starts, ends = np.asarray(starts, float), np.asarray(ends, float)
        order = np.argsort(starts, kind="stable")
        order = order[ends[order] > starts[order]]
        starts, reached = starts[order], np.maximum.accumulate(ends[order])
        begins_anew = np.ones(len(starts), bool)
        begins_anew[1:] = starts[1:] > reached[:-1]
        self.starts, self.ends = starts[begins_anew], reached[np.roll(begins_anew, -1)]

    @classmethod
    def of(cls, events: Iterable[Event]) -> "Intervals":
        listed = list(events)
        starts = np.array([event.ts for event in listed])
        return cls(starts, starts + np.array([event.dur for event in listed]))

    @property
    def lengths(self) -> np.ndarray:
        return self.ends - self.starts

    @property
    def seconds(self) -> float:
        return float(self.lengths.sum()) / 1e6

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, chosen: Any) -> "Intervals":
        return Intervals(self.starts[chosen], self.ends[chosen])

    def __or__(self, other: "Intervals") -> "Intervals":
        return Intervals(np.r_[self.starts, other.starts], np.r_[self.ends, other.ends])

    def __invert__(self) -> "Intervals":
        return Intervals(np.r_[-np.inf, self.ends], np.r_[self.starts, np.inf])

    def __and__(self, other: "Intervals") -> "Intervals":
        return ~(~self | ~other)

    def __sub__(self, other: "Intervals") -> "Intervals":
        return ~(~self | other)

    def holds(self, moments: Any) -> np.ndarray:
        """Whether each of these moments lies in the set."""
        begun = np.searchsorted(self.starts, moments, side="right")
        return begun > np.searchsorted(self.ends, moments, side="right")

    def within(self, starts: Any, ends: Any) -> np.ndarray:
        """How many microseconds of the set lie between each start and its end."""
        if not len(self):
            return np.zeros(np.shape(starts))
        return np.interp(ends, *self._running_total) - np.interp(starts, *self._running_total)

    def after(self, moment: float, length: float) -> float:
        """When `length` microseconds of the set have passed since this moment, or the set ends."""
        if not len(self) or length <= 0:
            return moment
        moments, totals = self._running_total
        return max(
            float(np.interp(np.interp(moment, moments, totals) + length, totals, moments)), moment
        )

    def end_of_next(self, moment: float, soon: float) -> float:
        """The end of the stretch that holds this moment, or that begins `soon` after it."""
        place = np.searchsorted(self.ends, moment)
        is_near = place < len(self) and self.starts[place] <= moment + soon
        return float(self.ends[place]) if is_near else moment

    @cached_property
    def _running_total(self) -> tuple[np.ndarray, np.ndarray]:
        after = np.cumsum(self.lengths)
        return np.c_[self.starts, self.ends].ravel(), np.c_[after - self.lengths, after].ravel()


def exclusive(times: dict[str, Intervals]) -> dict[str, Intervals]:
    """Each moment only in the first of these that holds it."""
    parts, taken = {}, Intervals()
    for name, own in times.items():
        parts[name] = own - taken
        taken |= own
    return parts
