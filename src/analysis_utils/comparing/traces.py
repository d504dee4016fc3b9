"""What a change to a job really saved, from its traces before and after."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats
from scipy.optimize import linear_sum_assignment

from analysis_utils.comparing.runs import joined, names_differ
from analysis_utils.errors import InputError
from analysis_utils.gemm import settings
from analysis_utils.gemm.shapes import DIMENSIONS, SIZES
from analysis_utils.report.analysis import Analysis
from analysis_utils.report.style import ReportFigure
from analysis_utils.runs import Finding, Results, Run
from analysis_utils.wording import count, duration, listing, number, percent, sentences

KEYS = [*SIZES, "contiguous"]
_ALWAYS_PADDING = 15  # to the next multiple of 16, however small the size
_NO_PARTNER = 1e6


class TraceDifferences(Results):
    """All times are scaled to the baseline's length. Changes are in speed."""

    def __init__(self, baseline: Run, other: Run, threshold: float) -> None:
        before, after = _shapes_of(baseline), _shapes_of(other)
        pairs = _paired(before, after)
        if pairs.empty:
            raise InputError(
                f"{baseline.name} and {other.name}: no shape of one is near a shape of the other, "
                "so they are not one job."
            )
        old = before.loc[pairs.before].reset_index(drop=True)
        new = after.loc[pairs.after].reset_index(drop=True)
        self.length_ratio = _length_ratio(old, new)
        self.rows = _judged(old, new)
        """The paired shapes, the largest saving or loss first."""
        after[["seconds", "spread"]] /= self.length_ratio
        alone = {"baseline": before.drop(pairs.before), "run": after.drop(pairs.after)}
        self.unmatched = pd.concat(
            half[[*KEYS, "seconds"]].assign(only_in=side) for side, half in alone.items()
        ).sort_values("seconds", ascending=False, kind="stable")
        self.total = _total(before, after)
        self.gpu_seconds = (_gpu_seconds(baseline), _gpu_seconds(other) / self.length_ratio)
        self.devices = [half.context["trace"]["device"] for half in (baseline, other)]
        super().__init__(joined(baseline, other, self.rows), {"threshold": threshold})

    @property
    def has_fault(self) -> bool:
        if names_differ(*self.devices):
            return False
        return bool(self.total["change"] <= -self.options["threshold"] and self.total["high"] < 0)

    def details(self) -> dict[str, Any]:
        return {name: self.total[name] for name in ("change", "low", "high")} | {
            "regressed": self.has_fault,
            "regressions": self.rows[self.rows.verdict == "slower"],
            "improvements": self.rows[self.rows.verdict == "faster"],
            "unmatched": self.unmatched,
            "job": {
                "saving": self.total["saving"],
                "matmul_seconds_before": self.total["before"],
                "matmul_seconds": self.total["after"],
                "gpu_seconds_before": self.gpu_seconds[0],
                "gpu_seconds": self.gpu_seconds[1],
                "length_ratio": self.length_ratio,
                "shapes": self.rows,
            },
            **{key: [] for key in ("groups", "came", "went")},
        }


def _judged(old: pd.DataFrame, new: pd.DataFrame) -> pd.DataFrame:
    seconds = new.seconds / new.calls * old.calls
    gain = np.log(old.seconds / seconds)
    scatter = sum(_variance(side) / side.seconds**2 for side in (old, new))
    is_real = gain.abs() > _margin(scatter, tests=len(old))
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


def _gpu_seconds(run: Run) -> float:
    return run.table.seconds.sum() + sum(
        kernel["seconds"] for kernel in run.context["trace"]["others"]
    )


class TraceComparison(TraceDifferences, Analysis):
    _can_fail = True

    def _describe(self) -> str:
        padded, (old, new) = self.rows.padded.sum(), self.devices
        return sentences(
            f"Paired {count(len(self.rows), 'shape')} of the two traces"
            + (f", {padded:,} of them with other sizes" if padded else "")
            + ".",
            f"The run is {number(self.length_ratio)} times as long as the baseline, so its times "
            "are scaled to match."
            if self.length_ratio != 1
            else "",
            f"The GPUs differ: {old or 'unnamed'}, then {new or 'unnamed'}." if old != new else "",
        )

    def _conclude(self) -> list[Finding]:
        return [self._matmuls(), *self._changed_sizes(), self._whole_job(), *self._alone()]

    def _matmuls(self) -> Finding:
        total = self.total
        key, title = "matmuls_unchanged", "The matmuls take the same time, within noise"
        if total["low"] > 0 or total["high"] < 0:
            key = "matmuls_changed"
            title = f"The matmuls take {_difference(total['before'], total['after'])}"
        low, high = (1 + total[end] for end in ("low", "high"))
        detail = (
            f"They went from {duration(total['before'])} to {duration(total['after'])}: "
            f"{1 + total['change']:.2f} times the speed (95% interval {low:.2f} to {high:.2f})."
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

    def _whole_job(self) -> Finding:
        before, after = self.gpu_seconds
        rest = before - self.total["before"], after - self.total["after"]
        return Finding(
            "all_kernels",
            f"All kernels went from {duration(before)} to {duration(after)}",
            f"Those that are no matmuls went from {duration(rest[0])} to {duration(rest[1])}.",
            {"before": before, "after": after},
        )

    def _alone(self) -> list[Finding]:
        if (alone := self.unmatched).empty:
            return []
        times = alone.groupby("only_in").seconds.sum()
        where = listing(f"{duration(seconds)} in the {side}" for side, seconds in times.items())
        title = f"{count(len(alone), 'shape')} had no partner"
        return [
            Finding("unmatched", title, f"They count in the totals, with {where}.", times.to_dict())
        ]

    def _figures(self) -> Iterator[ReportFigure | None]:
        from analysis_utils.comparing import figures

        yield figures.before_and_after(self)


def _difference(before: float, after: float) -> str:
    share = percent(abs(after / before - 1))
    return f"{duration(abs(before - after))} {'less' if after < before else 'more'} ({share})"


def changed_sizes(shape: Any) -> list[str]:
    pairs = ((getattr(shape, name), getattr(shape, f"new_{name}")) for name in SIZES)
    return list(dict.fromkeys(f"{old:,} to {new:,}" for old, new in pairs if old != new))


def _shapes_of(run: Run) -> pd.DataFrame:
    """The type and the kernel are left out, since a change may well alter them."""
    if run.table.empty or run.table.seconds.isna().any():
        lack = "shapes" if run.table.empty else "times from a GPU"
        raise InputError(f"{run.name}: has no {lack}, so it cannot be compared.")
    shapes = run.table.groupby(KEYS).seconds.agg(calls="size", seconds="sum", spread="std")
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


def _length_ratio(old: pd.DataFrame, new: pd.DataFrame) -> float:
    """For paired shapes: how many times as many steps the new trace holds."""
    ratios = new.calls.to_numpy() / old.calls.to_numpy()
    return float(np.quantile(ratios, 0.5, weights=old.seconds, method="inverted_cdf"))


def _variance(shapes: pd.DataFrame) -> pd.Series:
    """Of each shape's total time, from the scatter among its calls."""
    return shapes.calls * shapes.spread**2


def _margin(relative_variance: float | np.ndarray, tests: int = 1) -> float | np.ndarray:
    """Half a 95% interval of a log ratio. Calls in one trace share its clocks and heat."""
    error = np.sqrt(relative_variance + 2 * settings.BETWEEN_RUNS**2)
    return stats.norm.isf(0.025 / tests) * error
