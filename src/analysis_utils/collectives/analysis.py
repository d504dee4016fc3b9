"""The analysis of a job's collectives."""

from __future__ import annotations

import json
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pandas as pd

from analysis_utils.analysis import Analysis
from analysis_utils.collectives import findings
from analysis_utils.collectives.diagnosis import Side, diagnose
from analysis_utils.collectives.job import Job
from analysis_utils.collectives.waits import find_waits
from analysis_utils.runs import Run
from analysis_utils.wording import count, shorten

if TYPE_CHECKING:
    from analysis_utils.report.blocks import Story

OPTIONS = ()


def analyse(run: Run) -> HangAnalysis:
    return HangAnalysis(run)


class HangAnalysis(Analysis):
    def __init__(self, run: Run) -> None:
        super().__init__(run, {})
        self._job = Job(run)
        self._waits = find_waits(self._job)
        self._causes = diagnose(self._job, self._waits)

    @property
    def has_fault(self) -> bool:
        return bool(self._causes)

    @cached_property
    def suspect_ranks(self) -> list[int]:
        causes = [cause for cause in self._causes if cause.suspects and self._job.has_ranks]
        seen_in_dumps = [cause for cause in causes if cause.fault != "no_dump"]
        return sorted({rank for cause in seen_in_dumps or causes for rank in cause.suspects})

    @property
    def sides(self) -> pd.DataFrame:
        """The groups of ranks that did the same at the first bad call."""
        rows = []
        for side in self._causes[0].sides if self._causes else []:
            entry, what = side.entry, ["", "", ""]
            if entry:
                what = [findings.call_text(self._job, entry), shorten(entry.sizes), entry.dtypes]
            rows.append((findings.who(self._job, side.ranks), side.standing, *what))
        table = pd.DataFrame(rows, columns=["who", "standing", "call", "sizes", "types"])
        return table if table.types.any() else table.drop(columns="types")

    @property
    def waits(self) -> pd.DataFrame:
        """The call that each rank is stuck in and whom it needs, those nearest the root first."""
        job, suspects = self._job, set(self.suspect_ranks)
        waits = sorted(
            self._waits,
            key=lambda w: (
                suspects.isdisjoint(w.waiting),
                suspects.isdisjoint(w.blockers),
                -len(w.waiting),
            ),
        )
        rows = [
            (
                findings.who(job, w.waiting),
                findings.call_text(job, w.entry),
                findings.who(job, w.blockers) if w.blockers else "no one",
            )
            for w in waits
        ]
        return pd.DataFrame(rows, columns=["who", "stuck in", "waiting for"])

    def show_maps(self) -> None:
        """In a notebook: the ranks against the calls around the fault, and each rank's role."""
        from analysis_utils.collectives import story
        from analysis_utils.report.blocks import show

        show(*(story.call_figure(self._job, cause) for cause in self._causes[:1]))
        show(story.rank_figure(self) if self._job.has_ranks else None)

    @property
    def description(self) -> str:
        job = self._job
        if job.is_pasted:
            return f"A pasted table of {count(len(job.entries), 'pending collective')}."
        return (
            f"Flight Recorder dumps of {len(job.dumps):,} of {count(job.world_size, 'rank')}: "
            f"{count(len(job.entries), 'entry', 'entries')} in "
            f"{count(job.entries.group.nunique(), 'process group')}, "
            f"{job.entries.pending.sum():,} of them pending."
        )

    @cached_property
    def findings(self) -> list[str]:
        return findings.write(self._job, self._causes, self._victims)

    @property
    def _victims(self) -> list[int]:
        """Ranks whose waits lead to a suspect."""
        reached, waits = set(self.suspect_ranks), self._waits
        while near := [w for w in waits if not reached.isdisjoint([*w.blockers, *w.waiting])]:
            reached.update(rank for wait in near for rank in wait.waiting)
            waits = [wait for wait in waits if wait.waiting[0] not in reached]
        return sorted(reached - set(self.suspect_ranks))

    def _details(self) -> dict[str, Any]:
        first = self._causes[0] if self._causes else None
        return {
            "fault": first and first.fault,
            "suspect_ranks": self.suspect_ranks,
            "ambiguous": bool(first and first.is_ambiguous),
            "ranks_without_dump": self._job.without_dump,
            "waiting_ranks": self._victims,
            "group": first.call.group if first and not self._job.is_pasted else None,
            "sides": [self._side(side) for side in first.sides] if first else [],
        }

    def _side(self, side: Side) -> dict[str, Any]:
        entry = side.entry
        return {
            "count": len(side.ranks),
            "ranks": side.ranks if self._job.has_ranks else None,
            "standing": side.standing,
            "op": entry and entry.op,
            "sizes": entry and _parsed(entry.sizes),
            "dtypes": entry.dtypes.split(", ") if entry and entry.dtypes else None,
            "seq": entry and entry.seq,
            "stack": entry.stack.splitlines() if entry else [],
        }

    def _measures(self) -> pd.DataFrame:
        fault = self._causes[0].fault if self._causes else None
        return pd.DataFrame({"job": ["job"], "group": "job", "problem": fault})

    def _story(self) -> Story:
        from analysis_utils.collectives.story import tell

        return tell(self)


def _parsed(sizes: str) -> Any:
    try:
        return json.loads(sizes)
    except ValueError:
        return None
