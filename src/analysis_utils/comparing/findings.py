"""The comparison of two runs whose rows are paired: sweeps, a ring's waits, and requests."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from analysis_utils.all_clear import Unjudged
from analysis_utils.comparing import base, runs
from analysis_utils.comparing.base import BaseComparison
from analysis_utils.comparing.runs import FALSE_DISCOVERIES, gpu_of, overall
from analysis_utils.gemm import pairing
from analysis_utils.kinds import analyse
from analysis_utils.report.analysis import Analysis
from analysis_utils.runs import Finding
from analysis_utils.wording import capital, count, listing, percent, sentences

if TYPE_CHECKING:
    from analysis_utils.report.style import ReportFigure

_MOST_LISTED = 10_000
_MORE = {
    "gemm": "Time about ten shapes of each operation, or each shape five times.",
    "ring": "Profile more steps or more ranks.",
    "latency": "Send more requests.",
}


class Comparison(BaseComparison):
    def __init__(self, baseline: Analysis, other: Analysis, threshold: float) -> None:
        is_sweep = other.run.kind == "gemm"
        if is_sweep and (alike := pairing.split_alike(baseline.run, other.run)):
            baseline, other = map(analyse, alike)
        self.sides: tuple[Any, Any] = (baseline, other)
        self.keys, rows, self._alone = runs.matched(baseline, other)
        self.rows = rows
        """The matched rows, each with its `change` and `verdict`."""
        self.unmatched = self._alone[[*self.keys, "only_in"]]
        """The rows that have no partner."""
        self.gpus = runs.different_gpus(baseline, other)
        self.groups = runs.judge_groups(rows, threshold)
        # Where a whole group regressed, that says it all.
        is_open = rows.group.isin(self.groups.name[~self.groups.regressed])
        self._parts = runs.slower_parts(rows[is_open & is_sweep & (not self.gpus)], threshold)
        self.groups["regressed"] |= self.groups.name.isin(self._parts.name[self._parts.regressed])
        self.groups["improved"] &= ~self.groups.name.isin(self._parts.name)
        if self.gpus:
            self.groups["regressed"] = False
        had, has = rows.problem_before.notna(), rows.problem.notna()
        self.came, self.went = rows[has & ~had], rows[had & ~has]
        super().__init__(baseline.run, other.run, rows, threshold)

    @property
    def has_fault(self) -> bool:
        return bool(self.groups.regressed.any())

    def changed(self, verdict: str) -> pd.DataFrame:
        """The rows that got "slower" or "faster" beyond noise, the largest change first."""
        alike = self.rows[self.rows.verdict == verdict].sort_values(
            "gain", key=abs, ascending=False, kind="stable"
        )
        return alike[[*self.keys, "seconds_before", "seconds", "change"]]

    def details(self) -> dict[str, Any]:
        lists = {
            "regressions": self.changed("slower"),
            "improvements": self.changed("faster"),
            "groups": self.groups,
            **({"slower_parts": self._parts} if self.run.kind == "gemm" else {}),
            "came": self.came[[*self.keys, "problem"]],
            "went": self.went[self.keys].assign(problem=self.went.problem_before),
            "unmatched": self.unmatched,
        }
        listed = {name: rows.head(_MOST_LISTED) for name, rows in lists.items()}
        return super().details() | overall(self.rows) | listed

    def _describe(self) -> str:
        alone = self.unmatched.only_in.value_counts()
        return (
            f"Matched {count(len(self.rows), 'row')} on {listing(self.keys)}. Without a partner: "
            f"{alone.get('baseline', 0):,} of the baseline and {alone.get('run', 0):,} of the run. "
            "Changes are in speed, so a negative one is a slowdown."
        )

    def _conclude(self) -> list[Finding]:
        cautions = [item.about(side.run.name) for side in self.sides for item in side.cautions]
        if self.gpus:
            return [self._two_gpus(*self.gpus), *cautions, self._by_group(), *self._single_rows()]
        return [*self._verdicts(), *cautions, self._overall(), *self._single_rows(), *self._dips()]

    def _verdicts(self) -> list[Finding]:
        if self.groups.regressed.any():
            return [self._regression()]
        return [*self._gain(), self._no_regression(self._ruled_out())]

    @cached_property
    def unjudged_groups(self) -> pd.DataFrame:
        """Those that did not regress, and yet have no interval or too wide a one to pass."""
        groups = self.groups[~self.groups.regressed]
        is_vague = [np.isnan(g.low) or self._is_too_vague(g) for g in groups.itertuples()]
        return groups[np.array(is_vague, bool)]

    def _is_too_vague(self, group: Any) -> bool:
        # Where waits last a few ticks of the timer, one tick more is a large loss of no weight.
        tick = 2 * self._ticks[group.name]
        return bool(group.low < -base.clear_loss(self.threshold) - tick)

    @cached_property
    def _ticks(self) -> pd.Series:
        return self.rows.groupby("group").tick.median()

    def _unjudged(self) -> list[Unjudged]:
        own = [] if self.gpus else [*self._vague_groups(), *self._lone_losses()]
        if self.run.kind == "gemm":
            own += pairing.other_setups(*self.runs)
        return [*super()._unjudged(), *own, *self._without_a_partner()]

    def _vague_groups(self) -> Iterator[Unjudged]:
        groups = self.unjudged_groups
        few, wide = groups[groups.low.isna()], groups[groups.low.notna()]
        reasons = [
            (few, "There are too few timings for an interval."),
            (wide, f"The timings scatter too much to rule out a loss of {_loss(wide)}."),
        ]
        for alike, why in reasons:
            if len(alike):
                names, share = listing(alike.name, limit=4), alike.rows.sum() / len(self.rows)
                remedy = _MORE[self.run.kind]
                yield Unjudged(f"the speed of {names}", why, remedy, share, is_decisive=True)

    def _lone_losses(self) -> Iterator[Unjudged]:
        """Shapes that lost more than strays do, but are too few to fail their group."""
        for part in self._parts[~self._parts.regressed].itertuples():
            yield Unjudged(
                f"{_shapes(part)}, whose speed fell by {percent(-part.change)}",
                "So few timings cannot tell a regression from a disturbance.",
                "Time the shapes that got slower again, five times each and on their own.",
                part.rows / len(self.rows),
                is_decisive=True,
            )

    def _without_a_partner(self) -> Iterator[Unjudged]:
        remedy = "Measure the same in both runs."
        for side, alone in self._alone.groupby("only_in"):
            why = f"The {'run' if side == 'baseline' else 'baseline'} has no such timings."
            share = len(alone) / (len(alone) + len(self.rows))
            is_whole = ~alone.group.isin(self.groups.name)
            if is_whole.any():
                names = listing(alone.group[is_whole].unique(), limit=4)
                yield Unjudged(f"{names} of the {side}", why, remedy, share, is_decisive=True)
            # A few rows that are new had no speed to lose.
            elif side == "baseline" or share > 0.5:
                yield Unjudged(f"{count(len(alone), 'row')} of the {side}", why, remedy, share)

    def _two_gpus(self, old: str, new: str) -> Finding:
        total = overall(self.rows)
        interval = f"Its 95% interval is {1 + total['low']:.2f} to {1 + total['high']:.2f}."
        return Finding(
            "two_gpus",
            capital(f"{new} typically has {1 + total['change']:.2f} times the speed of {old}"),
            "" if np.isnan(total["low"]) else interval,
            total,
        )

    def _by_group(self) -> Finding:
        if len(self.groups) == 1:
            low, high = 1 + self.rows.change.min(), 1 + self.rows.change.max()
            return Finding(
                "by_shape", f"From shape to shape, that ranges from {low:.2f} to {high:.2f}"
            )
        each = (f"{1 + g.change:.2f} in {g.name}" for g in self.groups.itertuples())
        return Finding("by_group", f"By operation, that is {listing(each, limit=6)}")

    def _regression(self) -> Finding:
        bad = self.groups[self.groups.regressed]
        names = listing(bad.name, limit=4)
        parts = self._parts[self._parts.regressed]
        whole = bad[~bad.name.isin(parts.name)]
        title = f"{names} regressed"
        detail = sentences(
            _changes(whole, "slower") if len(whole) else "",
            *(
                f"Speed changed by {percent(part.change, signed=True)} for {_shapes(part)}."
                for part in parts.head(3).itertuples()
            ),
        )
        if self.run.kind == "gemm" and not all(map(gpu_of, self.sides)):
            old, new = (run.name for run in self.runs)
            title = f"{new} ran slower than {old}"
            title += f" in {names}" if len(self.groups) > 1 else ""
            detail += " The files do not both name a GPU. If it is the same, this is a regression."
        if whole.empty:
            title += f" at {count(parts.rows.sum(), 'shape')}"
        changes = {
            group.name: group.change for each in (whole, parts) for group in each.itertuples()
        }
        return Finding("regression", title, detail, {"change": changes})

    def _gain(self) -> list[Finding]:
        if (good := self.groups[self.groups.improved][::-1]).empty:
            return []
        title = f"{listing(good.name, limit=4)} got faster"
        numbers = {"change": good.set_index("name").change.to_dict()}
        return [Finding("improvement", title, _changes(good, "faster"), numbers)]

    def _ruled_out(self) -> str:
        detail = "That is judged by groups of rows, since single rows stray in any repeat."
        if self.groups.low.min() < -self.threshold:
            detail += f" The noise could hide a loss of up to {_loss(self.groups)}."
        return detail

    def _overall(self) -> Finding:
        total = overall(self.rows)
        detail = "That is the typical row's change, with its 95% interval."
        if np.isnan(total["low"]):
            detail = "That is the typical row's change. It has no interval."
        return Finding("overall", f"Overall, speed changed by {base.signed(total)}", detail, total)

    def _single_rows(self) -> list[Finding]:
        slower, faster = ((self.rows.verdict == name).sum() for name in ("slower", "faster"))
        if not slower and not faster:
            return []
        title = f"Beyond noise, {count(slower, 'row')} got slower and {faster:,} faster"
        detail = f"About {FALSE_DISCOVERIES:.0%} of those may be false discoveries."
        return [Finding("single_rows", title, detail, {"slower": slower, "faster": faster})]

    def _dips(self) -> list[Finding]:
        came, went = len(self.came), len(self.went)
        if not came and not went:
            return []
        tally = self.came.problem.value_counts()
        causes = listing(f"{n:,} {cause.replace('_', ' ')}" for cause, n in tally.items())
        title, detail = f"{count(came, 'dip')} came and {went:,} went", f"The new ones: {causes}."
        return [
            Finding("dips_changed", title, detail if came else "", {"came": came, "went": went})
        ]

    def _figures(self) -> Iterator[ReportFigure | None]:
        from analysis_utils.comparing import figures

        yield figures.curves(self)
        yield figures.changes(self)


def _shapes(part: Any) -> str:
    where = f" with {part.where}" if part.where else ""
    return f"{count(part.rows, 'shape')} of {part.name}{where}"


def _loss(groups: pd.DataFrame) -> str:
    """The largest that their intervals allow."""
    return percent(-min(groups.low, default=0))


def _changes(groups: pd.DataFrame, verdict: str) -> str:
    details = []
    for group in groups.head(3).to_dict("records"):
        detail = f"{group['name']} by {base.signed(group)} typically"
        if group[verdict] and group["rows"] > 1:
            detail += f", with {group[verdict]:,} of {group['rows']:,} rows clearly {verdict}"
        details.append(detail)
    return f"Speed changed for {'; for '.join(details)}."
