"""The matmuls of two traces, paired by shape, padded or not."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import stats
from scipy.optimize import linear_sum_assignment

from analysis_utils.gemm import settings
from analysis_utils.gemm.shapes import DIMENSIONS, SIZES
from analysis_utils.runs import Finding, Run
from analysis_utils.wording import count, duration, listing, percent

KEYS = [*SIZES, "contiguous"]
_ALWAYS_PADDING = 15  # to the next multiple of 16, however small the size
_NO_PARTNER = 1e6


class PairedShapes:
    """Times are totals over the baseline's length. Changes are in speed.

    `length_ratio` is how many times as long the run is. If that is not known, the numbers of calls
    of the paired shapes tell. Both traces must have timed shapes; otherwise nothing is paired.
    """

    def __init__(self, baseline: Run, other: Run, length_ratio: float | None) -> None:
        before, after = _shapes_of(baseline), _shapes_of(other)
        self.are_timed = not (before.empty or after.empty)
        if not self.are_timed:
            before, after = before[:0], after[:0]
        pairs = _paired(before, after)
        old = before.loc[pairs.before].reset_index(drop=True)
        new = after.loc[pairs.after].reset_index(drop=True)
        self.length_ratio = length_ratio or calls_ratio(old.calls, new.calls, old.seconds)
        self.call_ratios = (new.calls / old.calls).tolist()
        self.rows = _judged(old, new)
        """The paired shapes, the largest saving or loss first."""
        after[["seconds", "spread"]] /= self.length_ratio or 1
        alone = {"baseline": before.drop(pairs.before), "run": after.drop(pairs.after)}
        self.unmatched = pd.concat(
            half[[*KEYS, "seconds"]].assign(only_in=side) for side, half in alone.items()
        ).sort_values("seconds", ascending=False, kind="stable")
        names = ["change", "low", "high", "before", "after", "saving"]
        self.total = _total(before, after) if self.are_timed else dict.fromkeys(names, np.nan)

    @property
    def unmatched_share(self) -> float:
        """Of the matmuls' time in both traces."""
        return self.unmatched.seconds.sum() / (self.total["before"] + self.total["after"])

    def findings(self) -> list[Finding]:
        if self.rows.empty:
            return []
        return [*self._changed_sizes(), self._matmuls(), *self._alone()]

    def _matmuls(self) -> Finding:
        total = self.total
        key, title = "matmuls_unchanged", "The matmuls take the same time, within noise"
        if total["low"] > 0 or total["high"] < 0:
            key = "matmuls_changed"
            title = f"The matmuls take {_difference(total['before'], total['after'])}"
        low, high = (1 + total[end] for end in ("low", "high"))
        detail = (
            f"Over the whole trace, they went from {duration(total['before'])} to "
            f"{duration(total['after'])}: {1 + total['change']:.2f} times the speed "
            f"(95% interval {low:.2f} to {high:.2f})."
        )
        return Finding(key, title, detail, total)

    def _changed_sizes(self) -> list[Finding]:
        if (padded := self.rows[self.rows.padded]).empty:
            return []
        sizes = dict.fromkeys(
            change for shape in padded.itertuples() for change in changed_sizes(shape)
        )
        before, after = padded.seconds_before.sum(), padded.seconds.sum()
        verb = "saved" if after <= before else "cost"
        title = f"Changing {listing(sizes, limit=4)} {verb} {duration(abs(before - after))}"
        detail = (
            f"That is in {count(len(padded), 'shape')} and {count(padded.calls.sum(), 'call')}, "
            f"which went from {duration(before)} to {duration(after)}."
        )
        numbers = {
            "saving": before - after,
            "sizes": {
                old: new
                for name in SIZES
                for old, new in zip(padded[name], padded[f"new_{name}"], strict=True)
                if old != new
            },
        }
        return [Finding("changed_sizes", title, detail, numbers)]

    def _alone(self) -> list[Finding]:
        if (alone := self.unmatched).empty:
            return []
        times = alone.groupby("only_in").seconds.sum()
        where = listing(f"{duration(seconds)} in the {side}" for side, seconds in times.items())
        title = f"{count(len(alone), 'shape')} had no partner"
        return [
            Finding("unmatched", title, f"They count in the totals, with {where}.", times.to_dict())
        ]


def _judged(old: pd.DataFrame, new: pd.DataFrame) -> pd.DataFrame:
    seconds = new.seconds / new.calls * old.calls
    gain = np.log(old.seconds / seconds)
    scatter = sum(_variance(side) / side.seconds**2 for side in (old, new))
    is_real = gain.abs() > _margin(scatter, tests=max(len(old), 1))
    rows = old[[*KEYS, "calls"]].assign(
        **{f"new_{name}": new[name] for name in SIZES},
        padded=(old[DIMENSIONS] != new[DIMENSIONS]).any(axis=1),
        seconds_before=old.seconds,
        seconds=seconds,
        saving=old.seconds - seconds,
        change=np.expm1(gain),
        verdict=np.where(is_real, np.where(gain < 0, "slower", "faster"), "within noise"),
    )
    return rows.sort_values("saving", key=abs, ascending=False, kind="stable", ignore_index=True)


def _total(before: pd.DataFrame, after: pd.DataFrame) -> dict[str, float]:
    """Of all matmuls, paired or not."""
    old, new = before.seconds.sum(), after.seconds.sum()
    scatter = _variance(before).sum() / old**2 + _variance(after).sum() / new**2
    gains = np.log(old / new) + np.array([0, -1, 1]) * _margin(scatter)
    changes = dict(zip(["change", "low", "high"], np.expm1(gains), strict=True))
    return changes | {"before": old, "after": new, "saving": old - new}


def _difference(before: float, after: float) -> str:
    share = percent(abs(after / before - 1))
    return f"{duration(abs(before - after))} {'less' if after < before else 'more'} ({share})"


def changed_sizes(shape: Any) -> list[str]:
    pairs = ((getattr(shape, name), getattr(shape, f"new_{name}")) for name in SIZES)
    return list(dict.fromkeys(f"{old:,} to {new:,}" for old, new in pairs if old != new))


def _shapes_of(run: Run) -> pd.DataFrame:
    """The type and the kernel are left out, since a change may well alter them."""
    timed = run.table.dropna(subset="seconds")
    shapes = timed.groupby(KEYS).seconds.agg(calls="size", seconds="sum", spread="std")
    return shapes.fillna({"spread": settings.ASSUMED_NOISE * shapes.seconds}).reset_index()


def _paired(before: pd.DataFrame, after: pd.DataFrame) -> pd.DataFrame:
    """The positions, `before` and `after`, of equal shapes, and then of the nearest of the rest."""
    both = before.reset_index(names="before").merge(after.reset_index(names="after"), on=KEYS)
    old, new = before.drop(both.before), after.drop(both.after)
    first, second = old[SIZES].to_numpy(float)[:, None], new[SIZES].to_numpy(float)[None]
    reach = np.maximum(settings.MOST_PADDED * np.minimum(first, second), _ALWAYS_PADDING)
    layouts = old.contiguous.to_numpy(object)[:, None], new.contiguous.to_numpy(object)[None]
    is_alike = (layouts[0] == layouts[1]) | (layouts[0] == "") | (layouts[1] == "")
    is_near = (np.abs(first - second) <= reach).all(axis=2) & is_alike
    distance = np.abs(np.log(first / second)).sum(axis=2)
    rows, columns = linear_sum_assignment(np.where(is_near, distance, _NO_PARTNER))
    padded = pd.DataFrame({"before": old.index[rows], "after": new.index[columns]})
    return pd.concat([both[["before", "after"]], padded[is_near[rows, columns]]], ignore_index=True)


def calls_ratio(old: pd.Series, new: pd.Series, weights: pd.Series) -> float | None:
    """How many times as long the new trace is, from the numbers of calls that both traces make."""
    if not weights.sum() > 0:
        return None
    ratios = new.to_numpy() / old.to_numpy()
    return float(np.quantile(ratios, 0.5, weights=weights, method="inverted_cdf"))


def _variance(shapes: pd.DataFrame) -> pd.Series:
    """Of each shape's total time, from the scatter among its calls."""
    return shapes.calls * shapes.spread**2


def _margin(relative_variance: float | np.ndarray, tests: int = 1) -> float | np.ndarray:
    """Half a 95% interval of a log ratio. Calls in one trace share its clocks and heat."""
    error = np.sqrt(relative_variance + 2 * settings.BETWEEN_RUNS**2)
    return stats.norm.isf(0.025 / tests) * error
