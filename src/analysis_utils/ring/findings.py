"""A ring profile's findings, as sentences."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from analysis_utils.ring.delays import FEWEST_RANKS, Origin
from analysis_utils.wording import count, duration, listing, percent, ranges

if TYPE_CHECKING:
    from analysis_utils.ring.analysis import RingAnalysis


def kind_name(row: Any) -> str:
    return f"{row.phase} {row.buffer}".strip() or "waits"


def write(analysis: RingAnalysis) -> list[str]:
    origins = analysis._origins
    senders = {o.sender: o for o in reversed(origins) if o.kind.startswith("straggler")}
    slow = sorted(senders.values(), key=lambda origin: -origin.seconds)
    findings = [_straggler(origin) for origin in slow[:3]]
    if slow[3:]:
        findings.append(
            f"Delay also enters the ring after ranks {listing(o.sender for o in slow[3:])}."
        )
    if links := [origin for origin in origins if origin.kind == "slow_link"]:
        findings.append(_links(links, analysis.ranks_per_node))
    if one_offs := [origin for origin in origins if origin.kind == "one_off"]:
        worst = one_offs[0]
        findings.append(
            f"{count(len(one_offs), 'one-off delay')} travelled round the ring. The longest, "
            f"{duration(worst.seconds)}, came from rank {worst.sender} or its link to rank "
            f"{worst.receiver}, at step {worst.first_step}."
        )
    findings.append(_spikes(analysis))
    if not slow and not links:
        findings.insert(
            0 if analysis._rings and not one_offs else len(findings), _no_straggler(analysis)
        )
    return [*findings, _typical(analysis), *_missing(analysis)]


def _straggler(origin: Origin) -> str:
    path = (
        f"Its successor, rank {origin.receiver}, waits an extra {duration(origin.seconds)} a step, "
        "and that delay travels on round the ring."
    )
    if origin.kind == "straggler":
        return (
            f"Rank {origin.sender} is a straggler. {path} When the delay comes back, rank "
            f"{origin.sender} itself hardly waits."
        )
    return (
        f"Rank {origin.sender}, or its outgoing link, holds up the ring. {path} The profile ends "
        "before the delay comes back, which is what would tell the rank from the link."
    )


def _links(links: list[Origin], ranks_per_node: int) -> str:
    names = dict.fromkeys(
        f"into rank {o.receiver}" if o.sender is None else f"{o.sender} → {o.receiver}"
        for o in links
    )
    text = (
        f"The {'link' if len(names) == 1 else 'links'} {listing(names, limit=5)} "
        f"{'is' if len(names) == 1 else 'are'} slow, by up to {duration(links[0].seconds)} a step. "
    )
    if all(origin.sender is None for origin in links):
        return text + "The wait does not travel on, as a slow rank's delay would."
    text += "The sending rank waits like the others, so it is not slow itself."
    if all(
        o.sender is not None and o.sender // ranks_per_node != o.receiver // ranks_per_node
        for o in links
    ):
        text += (
            f" At {ranks_per_node} ranks a node, "
            f"{'it crosses' if len(names) == 1 else 'all cross'} a node boundary."
        )
    return text


def _spikes(analysis: RingAnalysis) -> str:
    spikes, table = analysis.spikes, analysis.run.table
    if spikes.empty:
        return "No wait stands out as a spike."
    several = table["rank"].nunique() > 1
    places = (
        f"{duration(row.seconds)} at {kind_name(row)} step {row.step}"
        + (f" on rank {row.rank}" if several else "")
        for row in spikes.head(3).itertuples()
    )
    share = percent(spikes.seconds.sum() / table.seconds.sum())
    return (
        f"{count(len(spikes), 'spike')} {'holds' if len(spikes) == 1 else 'hold'} {share} of all "
        f"waiting. {'The longest' if len(spikes) > 3 else 'In full'}: {listing(places)}."
    )


def _no_straggler(analysis: RingAnalysis) -> str:
    ranks = analysis.run.table["rank"].nunique()
    if analysis._rings:
        unseen = (
            " A fault beside a missing rank would not show." if analysis.missing["ranks"] else ""
        )
        return (
            "No straggler or slow link was found. No rank steadily waits longer than its "
            f"predecessor did a step before.{unseen}"
        )
    return (
        ("One rank's fragment" if ranks == 1 else "So small a profile")
        + " cannot name a straggler. A slow rank hardly waits itself, so its delay has to be "
        f"followed over several steps and at least {FEWEST_RANKS} ranks in a row."
    )


def _typical(analysis: RingAnalysis) -> str:
    seconds, resolution = analysis.run.table.seconds, analysis.resolution
    typical = seconds.median()
    text = f"The typical wait is {duration(typical)}. "
    if resolution <= 1e-9:
        return text + "The timer resolves a nanosecond or less."
    text += f"The timer's resolution is {duration(resolution)}"
    if (equal := (seconds == typical).mean()) >= 0.5:
        text += f", and {percent(equal)} of the waits have exactly the typical value"
    return text + "."


def _missing(analysis: RingAnalysis) -> list[str]:
    ranks = analysis.missing["ranks"]
    gaps = [f"ranks {ranges(ranks)}"] if ranks else []
    for gap in analysis.missing["steps"]:
        name = f"{gap['phase']} {gap['buffer']}".strip()
        if gap["steps"]:
            gaps.append(f"{name} steps {ranges(gap['steps'], 4)}")
        if gap["steps_of_some_ranks"]:
            gaps.append(f"{name} steps {ranges(gap['steps_of_some_ranks'], 4)} of some ranks")
    if analysis.run.table["rank"].nunique() == 1 and not ranks:
        gaps.append("all other ranks")
    return [f"The profile is incomplete. It lacks {listing(gaps, limit=6)}."] if gaps else []
