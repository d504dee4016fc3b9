"""The sections of a report on a hung job."""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING, Any

import pandas as pd

from analysis_utils.collectives import plots
from analysis_utils.collectives.diagnosis import Cause
from analysis_utils.collectives.findings import call_text, capital, next_steps, op_name, who
from analysis_utils.collectives.job import Job
from analysis_utils.report.blocks import Bullets, Figure, Heading, Paragraph, Part, Story, Table
from analysis_utils.wording import count, shorten

if TYPE_CHECKING:
    from analysis_utils.collectives.analysis import HangAnalysis

_BEFORE, _AFTER = 4, 1
_MOST_BANDS = 10
_MOST_SIDES = 4


def tell(analysis: HangAnalysis) -> Story:
    job, causes = analysis._job, analysis._causes
    evidence: list[Part] = []
    if causes:
        evidence += [Heading("The sides", 3), Table(analysis.sides), *_histories(job, causes[0])]
    ranks = rank_figure(analysis) if job.has_ranks else None
    headline = call_figure(job, causes[0]) if causes else None
    if analysis._waits and not job.is_pasted:
        evidence += [Heading("Who waits for whom", 3), Table(analysis.waits, most_rows=12)]
    if headline and ranks:
        evidence.append(ranks)
    return Story(headline or ranks, evidence, [], [Bullets(next_steps(job, causes))])


def call_figure(job: Job, cause: Cause) -> Figure | None:
    if cause.entry.is_p2p:
        return None
    cells = _cells(job, cause)
    where = "" if job.is_pasted else f" of {job.group_name(cause.call.group)}"
    is_split = len(cause.sides) > 1
    title = (
        f"{'The ranks part ways' if is_split else 'Every rank is stuck'} at call "
        f"#{cause.call.seq}{where}"
    )
    return Figure(
        title,
        lambda canvas: plots.call_map(cells, canvas.subplots()),
        1.5 + 0.5 * cells.band.nunique(),
    )


def _cells(job: Job, cause: Cause) -> pd.DataFrame:
    """Ranks with the same history share a band, which keeps a thousand of them readable."""
    call, rows = cause.call, job.in_group(cause.call.group)
    rows = rows[rows.seq.between(call.seq - _BEFORE, call.seq + _AFTER)]
    entries = {(entry.rank, entry.seq): entry for entry in rows.itertuples()}
    standings = job.standings(call)
    # In an even split no side is the odd one, but the sides must still look different.
    odd = (
        {rank for side in cause.sides[1:] for rank in side.ranks}
        if "mismatch" in cause.fault
        else set()
    )
    seqs = range(rows.seq.min(), rows.seq.max() + 1)

    def cell(rank: int, seq: int) -> tuple[str, str]:
        standing = standings[rank][0]
        if (entry := entries.get((rank, seq))) is None:
            is_known = standing == "no dump" or (standing == "never called" and seq == call.seq)
            return (standing if is_known else "not in the dump"), ""
        detail = entry.dtypes if cause.fault == "dtype_mismatch" else entry.sizes
        state = (
            "differs"
            if rank in odd and seq == call.seq
            else "pending"
            if entry.pending
            else "finished"
        )
        return state, op_name(entry) + ("" if "all_to_all" in entry.op else f"\n{detail}")

    bands = defaultdict(list)
    for rank in standings:
        bands[tuple(cell(rank, seq) for seq in seqs)].append(rank)
    suspects = set(cause.suspects)
    by_interest = sorted(
        bands.items(), key=lambda band: (suspects.isdisjoint(band[1]), -len(band[1]))
    )
    cells = [
        # Zero-width spaces keep two bands of equally many rows apart.
        (who(job, ranks, limit=2) + "\N{ZERO WIDTH SPACE}" * i, seq, *content)
        for i, (history, ranks) in enumerate(
            sorted(by_interest[:_MOST_BANDS], key=lambda band: -len(band[1]))
        )
        for seq, content in zip(seqs, history, strict=True)
    ]
    return pd.DataFrame(cells, columns=["band", "seq", "state", "text"])


def rank_figure(analysis: HangAnalysis) -> Figure:
    job, suspects = analysis._job, analysis.suspect_ranks
    roles = pd.Series("nothing pending", range(job.world_size))
    for role, ranks in (
        ("waiting", list(job.heads)),
        ("no dump", job.without_dump),
        ("suspect", suspects),
    ):
        roles.loc[ranks] = role
    title = f"Of {count(job.world_size, 'rank')}, {(roles == 'waiting').sum():,} wait"
    title += (
        f", and suspicion falls on {who(job, suspects, 4)}"
        if suspects
        else ", and none is singled out"
    )
    height = 1.0 + min(0.4 * -(-job.world_size // 16), 3.4)
    return Figure(title, lambda canvas: plots.rank_map(roles, canvas.subplots()), height)


def _histories(job: Job, cause: Cause) -> list[Part]:
    """For one rank of each side: the calls that led up to this one, and its stack."""
    parts: list[Part] = []
    for side in [] if job.is_pasted else cause.sides[:_MOST_SIDES]:
        rank = next((rank for rank in side.ranks if rank in cause.suspects), side.ranks[0])
        own = job.entries[job.entries["rank"] == rank]
        if rank not in job.dumps:
            continue
        parts.append(Heading(f"{capital(who(job, [rank]))}: {side.standing}", 3))
        if own.empty:
            parts.append(Paragraph("Its dump holds no entry."))
            continue
        entry: Any = side.entry if side.entry and side.entry.rank == rank else job.heads.get(rank)
        recent = list(own.loc[: entry.Index if entry else None].tail(_BEFORE + 1).itertuples())
        calls = [
            (
                call_text(job, e),
                shorten(e.sizes),
                shorten(e.dtypes),
                "pending" if e.pending else "finished",
            )
            for e in recent
        ]
        parts.append(
            Table(
                pd.DataFrame(
                    calls, columns=["latest calls, oldest first", "sizes", "types", "state"]
                )
            )
        )
        if stack := recent[-1].stack:
            parts.append(
                Table(pd.DataFrame({"stack of the last one, innermost first": stack.split("\n")}))
            )
    return parts
