"""The comparison of two runs in words, as `compare` returns it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from analysis_utils.all_clear import Unjudged
from analysis_utils.comparing.runs import FALSE_DISCOVERIES, Differences, gpu_of, overall
from analysis_utils.report.analysis import Analysis, dropped_rows
from analysis_utils.runs import Finding
from analysis_utils.wording import capital, count, listing, percent, percent_interval, sentences

if TYPE_CHECKING:
    from analysis_utils.report.style import ReportFigure


class Comparison(Differences, Analysis):
    _can_fail = True

    def __init__(self, baseline: Analysis, other: Analysis, threshold: float) -> None:
        super().__init__(baseline, other, threshold)
        self.sides = (baseline, other)

    def _describe(self) -> str:
        alone = self.unmatched.only_in.value_counts()
        if not self.is_timed:
            return "Dumps hold no timings to compare, so these are the verdicts on the two jobs."
        return (
            f"Matched {count(len(self.rows), 'row')} on {listing(self.keys)}. Without a partner: "
            f"{alone.get('baseline', 0):,} of the baseline and {alone.get('run', 0):,} of the run. "
            "Changes are in speed, so a negative one is a slowdown."
        )

    def _conclude(self) -> list[Finding]:
        if self.is_timed:
            cautions = [item.about(side.run.name) for side in self.sides for item in side.cautions]
            changed = [self._overall(), self._single_rows(), *self._dips()]
            if self.gpus:
                return [
                    self._two_gpus(*self.gpus),
                    *cautions,
                    self._by_group(),
                    self._single_rows(),
                ]
            return [self._regression(), *cautions, *changed]
        title = "No fault came or went"
        if len(self.came) or len(self.went):
            title = "A fault appeared" if len(self.came) else "The fault is gone"
        return [
            Finding("faults_changed", title),
            *(item.conclusions[0].about(item.run.name) for item in self.sides),
        ]

    def _unjudged(self) -> list[Unjudged]:
        return [
            replace(part, what=f"{part.what} in {side.run.name}")
            for side in self.sides
            for part in dropped_rows(side.run)
        ]

    def _two_gpus(self, old: str, new: str) -> Finding:
        total = overall(self.rows)
        interval = f"Its 95% interval is {1 + total['low']:.2f} to {1 + total['high']:.2f}."
        return Finding(
            "two_gpus",
            capital(f"{new} typically has {1 + total['change']:.2f} times the speed of {old}"),
            sentences(
                "" if np.isnan(total["low"]) else interval,
                "These are different GPUs, so --check does not fail on that.",
            ),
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
        bad, unjudged = self.groups[self.groups.regressed], self.groups.name[self.groups.low.isna()]
        if len(bad):
            details = (
                f"{g.name} by {percent(g.change, signed=True)} typically"
                + (
                    f", with {g.slower:,} of {count(g.rows, 'row')} clearly slower"
                    if g.slower
                    else ""
                )
                for g in bad.head(3).itertuples()
            )
            names, doubt = listing(bad.name, limit=4), ""
            title = f"{names} regressed"
            if self.run.kind == "gemm" and not all(map(gpu_of, self.sides)):
                old, new = (side.run.name for side in self.sides)
                title = f"{new} ran slower than {old}" + (
                    f" in {names}" if len(self.groups) > 1 else ""
                )
                doubt = "The files do not both name a GPU. If it is the same, this is a regression."
            return Finding(
                "regression",
                title,
                sentences(f"Speed changed for {'; for '.join(details)}.", doubt),
                {"change": bad.set_index("name").change.to_dict()},
            )
        if len(unjudged) == len(self.groups):
            return Finding(
                "cannot_tell",
                "These runs cannot show a regression",
                "Each group needs about ten matched rows, or shapes that were timed five times.",
            )
        detail = "That is judged by whole groups, since single rows stray in any repeat."
        if len(unjudged):
            detail += f" There are too few rows to judge {listing(unjudged, limit=4)}."
        threshold = self.options["threshold"]
        title = f"No regression of {percent(threshold)} or more was found"
        return Finding("no_regression", title, detail, {"threshold": threshold})

    def _overall(self) -> Finding:
        total = overall(self.rows)
        change = percent(total["change"], signed=True)
        detail = "There are too few rows for an interval."
        if not np.isnan(total["low"]):
            change = percent_interval(total["change"], total["low"], total["high"], signed=True)
            detail = "That is the typical row's change, with its 95% interval."
        return Finding("overall", f"Overall, speed changed by {change}", detail, total)

    def _single_rows(self) -> Finding:
        slower, faster = ((self.rows.verdict == name).sum() for name in ("slower", "faster"))
        if not slower and not faster:
            return Finding(
                "no_single_row",
                "No single row's change stands out from the scatter within its group",
            )
        return Finding(
            "single_rows",
            f"Beyond noise, {count(slower, 'row')} got slower and {faster:,} faster",
            f"About {FALSE_DISCOVERIES:.0%} of those may be false discoveries.",
            {"slower": slower, "faster": faster},
        )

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
