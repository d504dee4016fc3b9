"""The tables of a report on waiting ranks. Each takes an analysis, and may give None.

`waited_for`, `factors` and `extra_work` also take that of a trace from several ranks.
"""

from typing import Any

from analysis_utils.report.tables import Table, table
from analysis_utils.ring.results import RingResults
from analysis_utils.wording import duration, percent, ranges, shorten

_MOST_RANKS, _MOST_OPERATIONS = 3, 6


def waited_for(analysis: Any) -> Table | None:
    """The ranks that the others waited for, the longest first."""
    if not (job := analysis.ranks):
        return None
    rows = [
        {
            "waited for": job.who([row.rank]),
            "by all others": duration(row.seconds),
            "share of all waiting": percent(row.share),
        }
        | ({"longest wait in steps": ranges(row.steps, 6)} if job.has_steps else {})
        for row in job.waited_for.itertuples()
    ]
    return table(rows, 8)


def factors(analysis: Any) -> Table | None:
    """Each rank's work over that of its peers, the slowest first."""
    if not (job := analysis.ranks) or not job.can_judge:
        return None
    rows = [
        {
            "rank": row.Index,
            "work in a step": duration(job.work.loc[row.Index].median()),
            "over its peers (99% interval)": f"{row.factor:.2f} ({row.low:.2f} to {row.high:.2f})",
        }
        for row in job.ranks.sort_values("factor", ascending=False).itertuples()
    ]
    return table(rows, 16)


def extra_work(analysis: Any) -> Table | None:
    """What a slow rank does in a step, beside its peers."""
    if not (job := analysis.ranks):
        return None
    rows = [
        {
            "rank": rank,
            "operation": shorten(op.Index),
            "this rank": duration(op.mine),
            "its peers": duration(op.peers),
            "extra": duration(op.extra),
        }
        for rank in [own[0] for own, found in job.patterns if found.kind == "steady"][:_MOST_RANKS]
        for op in job.extra_work(rank).query("mine > 0").head(_MOST_OPERATIONS).itertuples()
    ]
    return table(rows)


def waiting_and_transfer(analysis: RingResults) -> Table | None:
    """For each operation, the totals over all ranks and steps."""
    if not analysis.ranks or analysis.run.table.empty:
        return None
    totals = analysis.run.table.groupby("phase", observed=True)[["seconds", "transfer"]].sum()
    longest = totals.nlargest(12, "seconds").map(duration).rename(columns={"seconds": "waiting"})
    return table(longest.reset_index(names="operation"))


def spikes(analysis: RingResults) -> Table | None:
    """The longest waits that stand out in a ring."""
    if analysis.ranks:
        return None
    listed = analysis.spikes[["rank", "phase", "buffer", "step"]]
    return table(listed.assign(wait=analysis.spikes.seconds.map(duration)), 10)


def variance_shares(analysis: RingResults) -> Table | None:
    """By phase, the share of the waits' variance that goes with the step, the rank and the node."""
    rows = [
        {"phase": phase}
        | {
            name.replace("_", " "): percent(share)
            for name, share in split["variance_shares"].items()
        }
        for phase, split in analysis.effects.items()
    ]
    return table(rows, lead=f"That is with {analysis.ranks_per_node} ranks a node.")


def node_ends(analysis: RingResults) -> Table | None:
    """The extra wait of the first and of the last rank in a node."""
    rows = [
        {
            "phase": phase,
            "rank": end["term"].replace("_", " "),
            "extra wait a step": duration(end["seconds"]),
            "95% interval": f"{duration(end['low'])} to {duration(end['high'])}",
        }
        for phase, split in analysis.effects.items()
        for end in split["node_ends"]
    ]
    return table(rows)
