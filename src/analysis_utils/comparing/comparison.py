"""A comparison of two analysed runs. Changes are in speed: -0.05 is 5% slower."""

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from analysis_utils.analysis import Analysis
from analysis_utils.comparing import changes
from analysis_utils.errors import InputError
from analysis_utils.report.blocks import Story
from analysis_utils.runs import Run
from analysis_utils.wording import count, listing, percent, percent_range

_MEASURES = ["group", "seconds", "error", "tick", "problem"]
_MOST_LISTED = 10_000


class Comparison(Analysis):
    def __init__(self, baseline: Analysis, other: Analysis, threshold: float) -> None:
        old, new = baseline._measures(), other._measures()
        self._keys = [name for name in old if name not in _MEASURES and name in new]
        if old.duplicated(self._keys).any() or new.duplicated(self._keys).any():
            raise InputError(
                f"{baseline.run.name} and {other.run.name}: only one has several data types, "
                "layouts or devices, so their rows cannot be paired."
            )
        old, new = (own.reindex(columns=[*self._keys, *_MEASURES]) for own in (old, new))
        both = old.merge(new, "outer", self._keys, suffixes=("_before", ""), indicator="side")
        self.unmatched = both[both.side != "both"].assign(
            only_in=lambda own: np.where(own.side == "left_only", "baseline", "run")
        )[[*self._keys, "only_in"]]
        """The rows that have no partner."""
        both = both[both.side == "both"].reset_index(drop=True)
        before, after = baseline.run, other.run
        if both.empty:
            raise InputError(
                f"{before.name} and {after.name}: no {listing(self._keys)} is in both, so there "
                "is nothing to compare."
            )

        self.rows = changes.judge_rows(
            both.assign(
                gain=np.log(both.seconds_before / both.seconds).fillna(0),
                error=np.hypot(both.error_before, both.error),
                tick=np.fmax(both.tick_before, both.tick).fillna(0),
            )
        )
        """The matched rows, each with its `change` and `verdict`."""
        self._is_timed = bool(both.seconds.notna().all())
        self.groups = changes.judge_groups(self.rows, threshold)
        had, has = both.problem_before.notna(), both.problem.notna()
        self._came, self._went = self.rows[has & ~had], self.rows[had & ~has]
        self._names = (before.name, after.name)
        self._verdicts = () if self._is_timed else (baseline.findings[0], other.findings[0])
        notes = [
            f"{role}: {note}"
            for role, run in (("Baseline", before), ("Run", after))
            for note in run.notes
        ]
        joined = Run(
            after.kind,
            self.rows,
            notes,
            f"{after.name} against {before.name}",
            before.files | after.files,
            after.options,
        )
        super().__init__(joined, {"threshold": threshold})

    @property
    def has_fault(self) -> bool:
        return bool(self.groups.regressed.any() if self._is_timed else len(self._came))

    @property
    def description(self) -> str:
        alone = self.unmatched.only_in.value_counts()
        if not self._is_timed:
            return "Dumps hold no timings to compare, so these are the verdicts on the two jobs."
        return (
            f"Matched {count(len(self.rows), 'row')} on {listing(self._keys)}. Without a partner: "
            f"{alone.get('baseline', 0):,} of the baseline and {alone.get('run', 0):,} of the run. "
            "Changes are in speed, so a negative one is a slowdown."
        )

    @cached_property
    def findings(self) -> list[str]:
        if not self._is_timed:
            lead = (
                "A fault appeared."
                if len(self._came)
                else "The fault is gone."
                if len(self._went)
                else "No fault came or went."
            )
            return [
                lead,
                *(
                    f"{name}: {text}"
                    for name, text in zip(self._names, self._verdicts, strict=True)
                ),
            ]
        bad, total = self.groups[self.groups.regressed], changes.overall(self.rows)
        limit = percent(self.options["threshold"])
        lead = (
            f"No regression of {limit} or more was found. That is judged by whole groups, since "
            "single rows stray in any repeat."
        )
        if len(unjudged := self.groups.name[self.groups.low.isna()]):
            lead += f" There are too few rows to judge {listing(unjudged, limit=4)}."
        if len(unjudged) == len(self.groups):
            lead = (
                "These runs cannot show a regression. Each group needs about ten matched rows, "
                "or shapes that were timed five times."
            )
        if len(bad):
            details = (
                f"{g.name} by {percent(g.change, signed=True)} typically"
                + f", with {g.slower:,} of {count(g.rows, 'row')} clearly slower" * bool(g.slower)
                for g in bad.head(3).itertuples()
            )
            lead = (
                f"{listing(bad.name, limit=4)} regressed. Speed changed for "
                f"{'; for '.join(details)}."
            )
        interval = (
            "There are too few rows for an interval."
            if np.isnan(total["low"])
            else f"Its 95% interval is {percent_range(total['low'], total['high'])}."
        )
        verdicts = self.rows.verdict.value_counts()
        findings = [
            lead,
            f"Overall, speed changed by {percent(total['change'], signed=True)}. {interval}",
            f"Beyond noise, {count(verdicts.get('slower', 0), 'row')} got slower and "
            f"{verdicts.get('faster', 0):,} faster. "
            f"About {changes.FALSE_DISCOVERIES:.0%} of those may be false discoveries."
            if {"slower", "faster"} & {*verdicts.index}
            else "No single row's change stands out from the scatter within its group.",
        ]
        if len(self._came) or len(self._went):
            causes = listing(
                f"{n:,} {cause.replace('_', ' ')}"
                for cause, n in self._came.problem.value_counts().items()
            )
            findings.append(
                f"{count(len(self._came), 'dip')} came and {len(self._went):,} went."
                + (f" The new ones: {causes}." if causes else "")
            )
        return findings

    def changed(self, verdict: str) -> pd.DataFrame:
        """The rows that got "slower" or "faster" beyond noise, the largest change first."""
        own = self.rows[self.rows.verdict == verdict].sort_values(
            "gain", key=abs, ascending=False, kind="stable"
        )
        return own[[*self._keys, "seconds_before", "seconds", "change"]]

    def _details(self) -> dict[str, Any]:
        total = (
            changes.overall(self.rows)
            if self._is_timed
            else dict.fromkeys(["change", "low", "high"], np.nan)
        )
        lists = {
            "regressions": self.changed("slower"),
            "improvements": self.changed("faster"),
            "groups": self.groups if self._is_timed else self.groups[:0],
            "came": self._came[[*self._keys, "problem"]],
            "went": self._went[self._keys].assign(problem=self._went.problem_before),
            "unmatched": self.unmatched,
        }
        return {**total, "regressed": self.has_fault} | {
            name: rows.head(_MOST_LISTED) for name, rows in lists.items()
        }

    def _story(self) -> Story:
        from analysis_utils.comparing.story import tell

        return tell(self) if self._is_timed else Story()
