"""The figures of a report on requests. Each takes an analysis, and may give None."""

from analysis_utils import all_clear
from analysis_utils.latency import findings, gaps, plots
from analysis_utils.latency.results import LatencyResults
from analysis_utils.report import style
from analysis_utils.report.analysis import dropped_rows
from analysis_utils.report.style import ReportFigure
from analysis_utils.runs import Finding


def medians(analysis: LatencyResults) -> ReportFigure:
    """The requests of each group, with its median and that median's interval."""
    return style.figure(
        "medians",
        _title(findings.ranking(analysis), analysis),
        lambda canvas: plots.medians(analysis, ax=canvas.subplots()),
        _height(analysis),
    )


def phases(analysis: LatencyResults) -> ReportFigure | None:
    """The median of each phase, by group."""
    if not (where := findings.where(analysis)):
        return None
    return style.figure(
        "phases",
        where.title,
        lambda canvas: plots.phases(analysis.phases, canvas.subplots()),
        _height(analysis),
    )


def over_time(analysis: LatencyResults) -> ReportFigure | None:
    """The time of each request along the run."""
    if not (drift := findings.drift(analysis)):
        return None
    return style.figure(
        "drift",
        _title(drift, analysis),
        lambda canvas: plots.over_time(analysis, canvas.subplots()),
        3,
    )


def _title(finding: Finding, analysis: LatencyResults) -> str:
    parts = [*gaps.unjudged(analysis), *dropped_rows(analysis.run)]
    return all_clear.settled([finding], parts)[0].title


def _height(analysis: LatencyResults) -> float:
    return 1.6 + 0.4 * min(len(analysis.groups), plots.MOST_GROUPS)
