"""Two runs of one kind: what changed beyond noise."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from analysis_utils.errors import InputError
from analysis_utils.kinds import analyse
from analysis_utils.runs import Run

if TYPE_CHECKING:
    from analysis_utils.report.analysis import Analysis
THRESHOLD = 0.03


def compare(baseline: Run, run: Run, *, threshold: float = THRESHOLD) -> Analysis:
    """Say what changed between two runs of one kind.

    Parameters
    ----------
    baseline, run : Run
        The old run, and the new one.
    threshold : float, default 0.03
        The slowdown, as a fraction, from which a change counts as a regression.

    Returns
    -------
    Analysis
        With ``findings``, ``summary``, ``figures()``, and ``has_fault`` for a regression.
        ``is_inconclusive`` is true if something important could not be judged. Changes are in
        speed: -0.05 is 5% slower. For timers and traces, that is the speed of a whole step.

    Examples
    --------
    >>> run = au.load("inference-latency")
    >>> au.compare(run, run).has_fault
    False
    """
    if not (isinstance(baseline, Run) and isinstance(run, Run)):
        raise InputError("compare() takes two Runs: call load() on each name or path first.")
    if baseline.kind != run.kind:
        raise InputError(
            f"{baseline.name} is a {baseline.kind} run, but {run.name} is a {run.kind} run."
        )
    if not isinstance(threshold, int | float) or not 0 <= threshold < 1:
        raise InputError(f"The threshold is a fraction, such as 0.03, not {threshold!r}.")
    if baseline.name == run.name and baseline is not run:
        old, new = _told_apart(baseline, run)
        baseline, run = replace(baseline, name=old), replace(run, name=new)
    return _of_their_kind(baseline, run, threshold)


def _of_their_kind(baseline: Run, run: Run, threshold: float) -> Analysis:
    from analysis_utils.comparing import findings, hangs, jobs, requests, traces, waits

    if run.kind == "trace":
        return traces.TraceComparison(baseline, run, threshold)
    has_timers = [side.kind == "ring" and "job" in side.context for side in (baseline, run)]
    if all(has_timers):
        return jobs.JobComparison(baseline, run, threshold)
    if any(has_timers):
        raise InputError(
            f"{baseline.name} and {run.name}: one has a job's steps and the other only a ring's "
            "waits, so there is nothing to compare."
        )
    if run.kind == "ring":
        return waits.WaitComparison(analyse(baseline), analyse(run), threshold)
    if run.kind == "collectives":
        return hangs.HangComparison(analyse(baseline), analyse(run), threshold)
    if run.kind == "latency":
        return requests.RequestComparison(baseline, run, threshold)
    return findings.Comparison(analyse(baseline), analyse(run), threshold)


def _told_apart(baseline: Run, run: Run) -> tuple[str, str]:
    """For namesakes: their paths, from the last folder in which those differ."""
    if baseline.files and run.files:
        old, new = (_place(side).parts for side in (baseline, run))
        for depth in range(1, max(len(old), len(new)) + 1):
            if old[-depth:] != new[-depth:]:
                return str(Path(*old[-depth:])), str(Path(*new[-depth:]))
    return f"{baseline.name} (baseline)", f"{run.name} (new)"


def _place(run: Run) -> Path:
    """Its file, or the folder of its files."""
    shared = Path(os.path.commonpath([path.absolute() for path in run.files]))
    return next((path for path in [shared, *shared.parents] if path.name == run.name), shared)
