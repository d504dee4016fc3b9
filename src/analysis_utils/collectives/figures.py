"""The figures of a hang's report. Each takes an analysis, and may give None."""

from analysis_utils.collectives import plots
from analysis_utils.collectives.results import HangResults, who
from analysis_utils.report import style
from analysis_utils.report.style import ReportFigure
from analysis_utils.wording import count


def calls(analysis: HangResults) -> ReportFigure | None:
    """The ranks against the calls around the fault."""
    if not analysis.causes or analysis.causes[0].entry.is_p2p:
        return None
    job, cause = analysis.job, analysis.causes[0]
    cells = plots.call_cells(job, cause)
    where = "" if job.is_pasted else f" of {job.group_name(cause.call.group)}"
    shown = [side for side in cause.sides if side.standing != "no dump" or cause.suspects]
    what = "The ranks part ways" if len(shown) > 1 else "Every rank that is shown is stuck"
    title = f"{what} at call #{cause.call.seq}{where}"
    return style.figure(
        "calls",
        title,
        lambda canvas: plots.call_map(analysis, canvas.subplots()),
        1.5 + 0.5 * cells.band.nunique(),
    )


def ranks(analysis: HangResults) -> ReportFigure | None:
    """Each rank's role in the hang."""
    if not analysis.job.has_ranks or (analysis.stated and not analysis.causes):
        return None
    job, suspects = analysis.job, analysis.suspect_ranks
    roles = plots.rank_roles(job, suspects)
    title = f"Of {count(job.world_size, 'rank')}, {(roles == 'waiting').sum():,} wait"
    if suspects:
        title += f", and suspicion falls on {who(job, suspects, 4)}"
    elif job.without_dump:
        title += f", and nothing is known of {len(job.without_dump):,}"
    elif analysis.has_fault:
        title += ", and none is singled out"
    height = 1.0 + min(0.4 * -(-job.world_size // 16), 3.4)
    return style.figure(
        "ranks", title, lambda canvas: plots.rank_map(analysis, canvas.subplots()), height
    )
