"""Two analysed runs, matched row by row. Changes are in speed: -0.05 is 5% slower."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import stats
from statsmodels.stats.multitest import multipletests

from analysis_utils.errors import InputError
from analysis_utils.files.tables import words
from analysis_utils.gemm.results import GemmResults
from analysis_utils.runs import Results, Run
from analysis_utils.stats import median_interval
from analysis_utils.wording import listing

_MEASURES = ["group", "seconds", "error", "tick", "problem"]
_MOST_LISTED = 10_000
FALSE_DISCOVERIES = 0.05
_FEWEST = 6
_LEAST_NOISE = 0.002
_TAILS = 4  # Student's degrees of freedom: timing noise has far heavier tails than a normal


class Differences(Results):
    def __init__(self, baseline: Results, other: Results, threshold: float) -> None:
        old, new = baseline.measures_beside(other), other.measures_beside(baseline)
        self.keys = [name for name in old if name not in _MEASURES and name in new]
        if old.duplicated(self.keys).any() or new.duplicated(self.keys).any():
            raise InputError(
                f"{baseline.run.name} and {other.run.name}: only one has several data types, "
                "layouts or devices, so their rows cannot be paired."
            )
        old, new = (measures.reindex(columns=[*self.keys, *_MEASURES]) for measures in (old, new))
        both = old.merge(new, "outer", self.keys, suffixes=("_before", ""), indicator="side")
        self.unmatched = both[both.side != "both"].assign(
            only_in=lambda measures: np.where(measures.side == "left_only", "baseline", "run")
        )[[*self.keys, "only_in"]]
        """The rows that have no partner."""
        both = both[both.side == "both"].reset_index(drop=True)
        before, after = baseline.run, other.run
        if both.empty:
            raise InputError(
                f"{before.name} and {after.name}: no {listing(self.keys)} is in both, so there "
                "is nothing to compare."
            )

        self.rows = judge_rows(
            both.assign(
                gain=np.log(both.seconds_before / both.seconds).fillna(0),
                error=np.hypot(both.error_before, both.error),
                tick=np.fmax(both.tick_before, both.tick).fillna(0),
            )
        )
        """The matched rows, each with its `change` and `verdict`."""
        self.is_timed = bool(both.seconds.notna().all())
        self.gpus = different_gpus(baseline, other)
        """The baseline's and the run's, if they are different ones."""
        self.groups = judge_groups(self.rows, threshold)
        if self.gpus:
            self.groups["regressed"] = False
        had, has = both.problem_before.notna(), both.problem.notna()
        self.came, self.went = self.rows[has & ~had], self.rows[had & ~has]
        super().__init__(joined(before, after, self.rows), {"threshold": threshold})

    @property
    def has_fault(self) -> bool:
        return bool(self.groups.regressed.any() if self.is_timed else len(self.came))

    def changed(self, verdict: str) -> pd.DataFrame:
        """The rows that got "slower" or "faster" beyond noise, the largest change first."""
        alike = self.rows[self.rows.verdict == verdict].sort_values(
            "gain", key=abs, ascending=False, kind="stable"
        )
        return alike[[*self.keys, "seconds_before", "seconds", "change"]]

    def details(self) -> dict[str, Any]:
        total = (
            overall(self.rows)
            if self.is_timed
            else dict.fromkeys(["change", "low", "high"], np.nan)
        )
        lists = {
            "regressions": self.changed("slower"),
            "improvements": self.changed("faster"),
            "groups": self.groups if self.is_timed else self.groups[:0],
            "came": self.came[[*self.keys, "problem"]],
            "went": self.went[self.keys].assign(problem=self.went.problem_before),
            "unmatched": self.unmatched,
        }
        return {**total, "regressed": self.has_fault, "gpus": self.gpus} | {
            name: rows.head(_MOST_LISTED) for name, rows in lists.items()
        }


def joined(before: Run, after: Run, rows: pd.DataFrame) -> Run:
    """The run that a comparison reports on."""
    notes = [
        f"{role}: {note}"
        for role, run in (("Baseline", before), ("Run", after))
        for note in run.notes
    ]
    name = f"{after.name} against {before.name}"
    return Run(after.kind, rows, notes, name, before.files | after.files, after.options)


def judge_rows(rows: pd.DataFrame) -> pd.DataFrame:
    """Add `change` and `verdict`. Rows without their own `error` share that of their group."""
    by_group = rows.gain.groupby(rows.group)
    spread = by_group.transform(_spread).fillna(_spread(rows.gain))
    noise = np.maximum(spread, np.maximum(rows.tick, _LEAST_NOISE))
    p = 2 * stats.t.sf((rows.gain / noise).abs(), _TAILS)
    p = np.where(rows.error.notna(), 2 * stats.norm.sf((rows.gain / rows.error).abs()), p)
    is_real = multipletests(np.nan_to_num(p, nan=1), FALSE_DISCOVERIES, "fdr_bh")[0]
    verdict = np.where(is_real, np.where(rows.gain < 0, "slower", "faster"), "within noise")
    return rows.assign(change=np.expm1(rows.gain), verdict=verdict)


def _spread(gain: pd.Series) -> float:
    if len(gain) < _FEWEST:
        return np.nan
    spread = stats.median_abs_deviation(gain, scale="normal")
    # If half the rows changed, that measures the change. The tightest third then shows the noise.
    ordered, third = np.sort(gain), len(gain) // 3
    tightest = (ordered[third:] - ordered[:-third]).min() / (2 * stats.norm.ppf(2 / 3))
    return tightest if len(gain) >= 30 and tightest < spread / 5 else spread


def overall(rows: pd.DataFrame, alpha: float = 0.05) -> dict[str, float]:
    """The typical change, with an interval where the rows bear one."""
    gain, margin = np.sort(rows.gain), np.array([-1, 1]) * stats.norm.isf(alpha / 2)
    if rows.error.notna().all():
        centre = gain.mean()
        bounds = centre + margin * np.linalg.norm(rows.error) / len(rows)
    else:
        centre, bounds = np.median(gain), median_interval(gain, alpha)
    return dict(zip(["change", "low", "high"], np.expm1([centre, *bounds]), strict=True))


def judge_groups(rows: pd.DataFrame, threshold: float) -> pd.DataFrame:
    """Each group's change, and whether it regressed: as a whole, or in a lopsided share of rows."""
    found, alpha = [], 0.05 / rows.group.nunique()
    for name, group in rows.groupby("group"):
        beyond = group.verdict[group.change.abs() >= threshold]
        slower, faster = (beyond == "slower").sum(), (beyond == "faster").sum()
        # Real repeats have a few outliers too, but about as many each way.
        is_lopsided = (
            slower >= 0.05 * len(group)
            and stats.binom.cdf(faster, slower + faster, 0.5) < alpha / 10
        )
        change = overall(group, alpha)
        regressed = (change["change"] <= -threshold and change["high"] < 0) or is_lopsided
        found.append(
            {
                "name": name,
                "rows": len(group),
                **change,
                "slower": (group.verdict == "slower").sum(),
                "faster": (group.verdict == "faster").sum(),
                "regressed": bool(regressed),
            }
        )
    return pd.DataFrame(found).sort_values("change", kind="stable")


def gpu_of(results: Results) -> str:
    """The one GPU that a GEMM run names; or nothing."""
    if not isinstance(results, GemmResults):
        return ""
    name, *others = results.model.devices
    return "" if others else name


def different_gpus(baseline: Results, other: Results) -> tuple[str, str] | None:
    """What to call the two, if their names or their SM counts differ."""
    if not (isinstance(baseline, GemmResults) and isinstance(other, GemmResults)):
        return None
    old, new = gpu_of(baseline), gpu_of(other)
    if old and new:
        return (old, new) if names_differ(old, new) else None
    first, second = (results.model.hardware for results in (baseline, other))
    if not (first.sms and second.sms) or first.sms == second.sms:
        return None
    # A sweep at one m fixes only tile height × SM count, so a multiple is no other GPU.
    if max(first.sms, second.sms) % min(first.sms, second.sms) == 0:
        return None
    return old or f"a GPU with {first.sms} SMs", new or f"a GPU with {second.sms} SMs"


def names_differ(old: str, new: str) -> bool:
    """False for H100 and NVIDIA H100 80GB HBM3, and where either is unnamed."""
    first, second = set(words(old)), set(words(new))
    return not (first <= second or second <= first)
