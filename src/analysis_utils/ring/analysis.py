"""The analysis of a ring-attention profile, as `analyse` returns it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

from analysis_utils.all_clear import AllClear, Unjudged
from analysis_utils.errors import InputError
from analysis_utils.report.analysis import Analysis
from analysis_utils.ring import gaps
from analysis_utils.ring.delays import Origin
from analysis_utils.ring.results import RingResults, kind_name
from analysis_utils.ring.whole_job import WholeJobAnalysis
from analysis_utils.runs import Finding, Run
from analysis_utils.wording import count, duration, listing, numbered, percent, ranges

if TYPE_CHECKING:
    from analysis_utils.report.style import ReportFigure


_LONG_WAIT = 6 * gaps.COST_OF_A_CALL
_NO_STRAGGLER = AllClear(
    "no_straggler",
    "No straggler or slow link was found",
    "No rank steadily waits longer than its predecessor did a step before.",
    question="whether a rank or a link is slow",
)


class RingAnalysis(RingResults, Analysis):
    def _describe(self) -> str:
        table = self.run.table
        ranks = table["rank"].unique().tolist()
        kinds = table.drop_duplicates(["phase", "buffer"])
        return (
            f"{count(len(table), 'wait')} of {numbered('rank', ranks)} "
            f"({listing(map(kind_name, kinds.itertuples()))}), "
            f"{duration(table.seconds.sum())} in all."
        )

    def _conclude(self) -> list[Finding]:
        return _findings(self)

    def _next_steps(self) -> list[str]:
        return _advice(self)

    def _unjudged(self) -> list[Unjudged]:
        return gaps.unjudged(self)

    def _figures(self) -> Iterator[ReportFigure | None]:
        from analysis_utils.ring import figures

        yield from (figures.heat_map(self, phase) for phase in self.phases)
        yield figures.waits_by_step(self)
        yield from (figures.fresh_delay(self, phase) for phase in self.phases)


def analyse_waits(run: Run, options: dict[str, Any]) -> Analysis:
    per_node = options.get("ranks_per_node", 1)
    if not (str(per_node).isdecimal() and int(per_node)):
        raise InputError(f"ranks_per_node is a positive whole number, not {per_node!r}.")
    return (WholeJobAnalysis if "job" in run.context else RingAnalysis)(run, options)


def _findings(results: RingResults) -> list[Finding]:
    unplaced = results.from_beyond + [
        o for o in results.origins if o.sender is None and o.kind == "straggler_or_link"
    ]
    origins = [origin for origin in results.origins if origin not in unplaced]
    senders = {o.sender: o for o in reversed(origins) if o.kind.startswith("straggler")}
    slow = sorted(senders.values(), key=lambda origin: -origin.seconds)
    findings = [_straggler(origin) for origin in slow[:3]]
    if others := [origin.sender for origin in slow[3:]]:
        title = f"Delay also enters the ring after ranks {listing(others)}"
        findings.append(Finding("more_stragglers", title, numbers={"senders": others}))
    if links := [origin for origin in origins if origin.kind == "slow_link"]:
        findings.append(_links(links, results.ranks_per_node))
    if one_offs := [origin for origin in origins if origin.kind == "one_off"]:
        findings.append(_one_offs(one_offs))
    findings += map(_unplaced, unplaced[:1])
    findings.append(_spikes(results))
    if not (slow or links or unplaced):
        if shared := _node_ends(results) or _all_wait(results):
            findings = shared + findings
        else:
            seen = "No straggler or slow link shows in the waits that were recorded."
            clear = replace(_NO_STRAGGLER, in_part=seen if results.rings else "")
            findings.insert(0 if results.rings and not one_offs else len(findings), clear)
    return [*findings, _typical(results)]


def _unplaced(origin: Origin) -> Finding:
    source = "the rank before it, or from the link between them"
    if origin.sender is not None:
        source = f"rank {origin.sender}, from its link, or from a rank that was not recorded"
    detail = f"It waits an extra {duration(origin.seconds)} a step. The delay comes from {source}."
    title = f"Delay enters the ring at rank {origin.receiver}"
    return Finding("delay_enters", title, detail, asdict(origin))


def _all_wait(results: RingResults) -> list[Finding]:
    """Long waits are a finding, even if no rank or link stands out."""
    typical = results.run.table.seconds.mean()
    if not results.rings or results.run.table.seconds.quantile(0.75) < _LONG_WAIT:
        return []
    title = f"The ranks wait {duration(typical)} a step, and no rank or link stands out"
    detail = "All transfers may take longer than the computation that should hide them."
    return [Finding("unexplained_waiting", title, detail, {"wait": typical})]


def _straggler(origin: Origin) -> Finding:
    path = (
        f"Its successor, rank {origin.receiver}, waits an extra {duration(origin.seconds)} a step, "
        "and that delay travels on round the ring."
    )
    if origin.kind == "straggler":
        title = f"Rank {origin.sender} is a straggler"
        why = f"When the delay comes back, rank {origin.sender} itself hardly waits."
    else:
        title = f"Rank {origin.sender}, or its outgoing link, holds up the ring"
        why = (
            "The profile ends before the delay comes back, which is what would tell the rank from "
            "the link."
        )
    return Finding(
        origin.kind,
        title,
        f"{path} {why} Slow ranks just before it would not show.",
        asdict(origin),
    )


def _links(links: list[Origin], ranks_per_node: int) -> Finding:
    names = dict.fromkeys(
        f"into rank {o.receiver}" if o.sender is None else f"{o.sender} → {o.receiver}"
        for o in links
    )
    is_one = len(names) == 1
    title = (
        f"The {'link' if is_one else 'links'} {listing(names, limit=5)} "
        f"{'is' if is_one else 'are'} slow, by up to {duration(links[0].seconds)} a step"
    )
    detail = "The sending rank waits like the others, so it is not slow itself."
    if all(origin.sender is None for origin in links):
        detail = "The wait does not travel on, as a slow rank's delay would."
    between_nodes = all(
        link.sender is not None and link.sender // ranks_per_node != link.receiver // ranks_per_node
        for link in links
    )
    if between_nodes:
        cross = "it crosses" if is_one else "all cross"
        detail += f" At {ranks_per_node} ranks a node, {cross} a node boundary."
    numbers = {"links": len(names), "seconds": links[0].seconds, "between_nodes": between_nodes}
    return Finding("slow_link", title, detail, numbers)


def _one_offs(origins: list[Origin]) -> Finding:
    worst = origins[0]
    return Finding(
        "one_off",
        f"{count(len(origins), 'one-off delay')} travelled round the ring",
        f"The longest, {duration(worst.seconds)}, came from rank {worst.sender} or its link to "
        f"rank {worst.receiver}, at step {worst.first_step}.",
        asdict(worst) | {"count": len(origins)},
    )


def _spikes(results: RingResults) -> Finding:
    spikes, table = results.spikes, results.run.table
    if spikes.empty:
        return Finding("no_spike", "No wait stands out as a spike")
    several = table["rank"].nunique() > 1
    places = (
        f"{duration(row.seconds)} at {kind_name(row)} step {row.step}"
        + (f" on rank {row.rank}" if several else "")
        for row in spikes.head(3).itertuples()
    )
    share, hold = (
        spikes.seconds.sum() / table.seconds.sum(),
        "hold" + ("s" if len(spikes) == 1 else ""),
    )
    return Finding(
        "spikes",
        f"{count(len(spikes), 'spike')} {hold} {percent(share)} of all waiting",
        f"{'The longest' if len(spikes) > 3 else 'In full'}: {listing(places)}.",
        {"spikes": len(spikes), "share": share},
    )


def _node_ends(results: RingResults) -> list[Finding]:
    """A phase in which the ranks at one end of each node wait clearly longer than the rest."""
    found = []
    for phase, effects in results.effects.items():
        longer = [end for end in effects["node_ends"] if end["low"] > 0]
        if not longer or effects["variance_shares"]["node_boundary"] < 0.5:
            continue
        end = max(longer, key=lambda end: end["seconds"])
        which = end["term"].removesuffix("_in_node")
        title = f"In {phase}, each node's {which} rank waits {duration(end['seconds'])} longer"
        detail = (
            f"The 95% interval is {duration(end['low'])} to {duration(end['high'])}, at "
            f"{results.ranks_per_node} ranks a node. The links between nodes may be slower."
        )
        found.append(Finding("node_boundary", title, detail, end | {"phase": phase}))
    return found


def _typical(results: RingResults) -> Finding:
    seconds, resolution = results.run.table.seconds, results.resolution
    typical = seconds.median()
    timer = "The timer resolves a nanosecond or less"
    if resolution > 1e-9:
        timer = f"The timer's resolution is {duration(resolution)}"
        if (equal := (seconds == typical).mean()) >= 0.5:
            timer += f", and {percent(equal)} of the waits have exactly the typical value"
    numbers = {"typical_seconds": typical, "resolution_seconds": resolution}
    if gaps.is_on_the_floor(results):
        title = f"Nearly all waits sit on a floor of {duration(typical)}"
        return Finding("wait_floor", title, f"{timer}.", numbers)
    return Finding("typical_wait", f"The typical wait is {duration(typical)}", f"{timer}.", numbers)


def _advice(results: RingResults) -> list[str]:
    kinds, advice = {origin.kind for origin in results.origins}, []
    if results.stragglers:
        advice.append(
            f"On rank {ranges(results.stragglers)}, compare the compute time per step with other "
            "ranks'. Check its clocks, temperature and share of the sequence."
        )
    if kinds & {"slow_link", "straggler_or_link"}:
        advice.append(
            "Measure the bandwidth of the links named above, for instance with nccl-tests' "
            "sendrecv_perf."
        )
    elif _node_ends(results) or (_all_wait(results) and not results.origins):
        advice.append("Measure the bandwidth between nodes, for instance with nccl-tests.")
    if len(results.spikes) and not kinds - {"one_off"}:
        advice.append(
            "Profile another iteration. A spike that returns at the same step belongs to the "
            "schedule; one that moves is a disturbance."
        )
    return advice
