"""The tables of a hang's report. Each takes an analysis, and gives None if it has no row."""

from typing import Any

from analysis_utils.collectives import plots
from analysis_utils.collectives.results import HangResults, call_text, op_name, who
from analysis_utils.report.tables import Table, table
from analysis_utils.wording import capital, shorten

_MOST_SIDES = 4


def sides(analysis: HangResults) -> Table | None:
    """The groups of ranks that did the same at the first bad call."""
    return table(analysis.sides)


def waits(analysis: HangResults) -> Table | None:
    """The call that each rank is stuck in, and whom it needs. A pasted table cannot tell."""
    return None if analysis.job.is_pasted else table(analysis.waits, most_rows=12)


def latest_calls(analysis: HangResults) -> Table | None:
    """For one rank of each side: the calls that led up to the bad one, oldest first."""
    rows = []
    for name, calls in _histories(analysis).items():
        rows += [
            {
                "who": name if call is calls[0] else "",
                "call": call_text(analysis.job, call, op_name(call)),
                "sizes": shorten(call.sizes),
                "types": shorten(call.dtypes),
                "state": "pending" if call.pending else "finished",
            }
            for call in calls
        ] or [
            {"who": name, "call": "Its dump holds no entry.", "sizes": "", "types": "", "state": ""}
        ]
    return table(rows)


def stacks(analysis: HangResults) -> Table | None:
    """For those ranks, the stack of the last call, innermost frame first."""
    rows = [
        {"who": "" if place else name, "frame": frame}
        for name, calls in _histories(analysis).items()
        if calls and calls[-1].stack
        for place, frame in enumerate(calls[-1].stack.split("\n"))
    ]
    return table(rows, most_rows=200)


def _histories(analysis: HangResults) -> dict[str, list[Any]]:
    """Only dumps have earlier calls. A side's suspect stands for it, if it has one."""
    job, found = analysis.job, {}
    if job.is_pasted or job.log or not analysis.causes:
        return {}
    cause = analysis.causes[0]
    for side in cause.sides[:_MOST_SIDES]:
        rank = next((rank for rank in side.ranks if rank in cause.suspects), side.ranks[0])
        if rank not in job.dumps:
            continue
        last: Any = side.entry if side.entry and side.entry.rank == rank else job.heads.get(rank)
        history = job.entries[job.entries["rank"] == rank].loc[: last.Index if last else None]
        name = f"{capital(who(job, [rank]))}: {side.standing}"
        found[name] = list(history.tail(plots.CALLS_BEFORE + 1).itertuples())
    return found
