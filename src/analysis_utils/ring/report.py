"""The analysis of a ring-attention profile, as `analyse` returns it: findings and sections."""

from dataclasses import asdict
from typing import Any

import pandas as pd

from analysis_utils.errors import InputError
from analysis_utils.report.analysis import Analysis
from analysis_utils.report.blocks import (
    Bullets,
    Change,
    Figure,
    Heading,
    Paragraph,
    Part,
    Story,
    Table,
)
from analysis_utils.ring import delays
from analysis_utils.ring.delays import FEWEST_RANKS, Origin
from analysis_utils.ring.job import JobAnalysis
from analysis_utils.ring.results import RingResults, kind_name
from analysis_utils.runs import Finding, Run
from analysis_utils.wording import count, duration, listing, percent, ranges

_COST_OF_A_CALL = 5e-5
_NEARLY_ALL = 0.9


class RingAnalysis(RingResults, Analysis):
    def _describe(self) -> str:
        table = self.run.table
        ranks = table["rank"].unique().tolist()
        kinds = table.drop_duplicates(["phase", "buffer"])
        return (
            f"{count(len(table), 'wait')} of {'rank' if len(ranks) == 1 else 'ranks'} "
            f"{ranges(ranks)} "
            f"({listing(map(kind_name, kinds.itertuples()))}), "
            f"{duration(table.seconds.sum())} in all."
        )

    def _conclude(self) -> list[Finding]:
        return _findings(self)

    def story(self) -> Story:
        return _story(self)


def analyse(run: Run, ranks_per_node: int | None = None) -> Analysis:
    if ranks_per_node is not None and not (str(ranks_per_node).isdecimal() and int(ranks_per_node)):
        raise InputError(f"ranks_per_node is a positive whole number, not {ranks_per_node!r}.")
    analysis = JobAnalysis if "job" in run.context else RingAnalysis
    return analysis(run, {"ranks_per_node": ranks_per_node})


def _findings(results: RingResults) -> list[Finding]:
    origins = results.origins
    senders = {o.sender: o for o in reversed(origins) if o.kind.startswith("straggler")}
    slow = sorted(senders.values(), key=lambda origin: -origin.seconds)
    findings = [_straggler(origin) for origin in slow[:3]]
    if others := [origin.sender for origin in slow[3:]]:
        title = f"Delay also enters the ring after ranks {listing(others)}"
        findings.append(Finding(title, numbers={"senders": others}))
    if links := [origin for origin in origins if origin.kind == "slow_link"]:
        findings.append(_links(links, results.ranks_per_node))
    if one_offs := [origin for origin in origins if origin.kind == "one_off"]:
        findings.append(_one_offs(one_offs))
    findings.append(_spikes(results))
    if not slow and not links:
        place = 0 if results.rings and not one_offs else len(findings)
        findings.insert(place, _no_straggler(results))
    return [*findings, _typical(results), *_missing(results)]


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
    return Finding(title, f"{path} {why}", asdict(origin))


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
    if all(
        o.sender is not None and o.sender // ranks_per_node != o.receiver // ranks_per_node
        for o in links
    ):
        cross = "it crosses" if is_one else "all cross"
        detail += f" At {ranks_per_node} ranks a node, {cross} a node boundary."
    return Finding(title, detail, {"links": len(names), "seconds": links[0].seconds})


def _one_offs(origins: list[Origin]) -> Finding:
    worst = origins[0]
    return Finding(
        f"{count(len(origins), 'one-off delay')} travelled round the ring",
        f"The longest, {duration(worst.seconds)}, came from rank {worst.sender} or its link to "
        f"rank {worst.receiver}, at step {worst.first_step}.",
        asdict(worst) | {"count": len(origins)},
    )


def _spikes(results: RingResults) -> Finding:
    spikes, table = results.spikes, results.run.table
    if spikes.empty:
        return Finding("No wait stands out as a spike")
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
        f"{count(len(spikes), 'spike')} {hold} {percent(share)} of all waiting",
        f"{'The longest' if len(spikes) > 3 else 'In full'}: {listing(places)}.",
        {"spikes": len(spikes), "share": share},
    )


def _no_straggler(results: RingResults) -> Finding:
    if results.rings:
        detail = "No rank steadily waits longer than its predecessor did a step before."
        if results.missing["ranks"]:
            detail += " A fault beside a missing rank would not show."
        return Finding("No straggler or slow link was found", detail)
    is_one_rank = results.run.table["rank"].nunique() == 1
    profile = "One rank's fragment" if is_one_rank else "So small a profile"
    return Finding(
        f"{profile} cannot name a straggler",
        "A slow rank hardly waits itself, so its delay has to be followed over several steps and "
        f"at least {FEWEST_RANKS} ranks in a row.",
    )


def _typical(results: RingResults) -> Finding:
    seconds, resolution = results.run.table.seconds, results.resolution
    typical = seconds.median()
    timer = "The timer resolves a nanosecond or less"
    if resolution > 1e-9:
        timer = f"The timer's resolution is {duration(resolution)}"
        if (equal := (seconds == typical).mean()) >= 0.5:
            timer += f", and {percent(equal)} of the waits have exactly the typical value"
    numbers = {"typical_seconds": typical, "resolution_seconds": resolution}
    if typical <= _COST_OF_A_CALL and (seconds <= 1.5 * typical).mean() >= _NEARLY_ALL:
        floor = (
            "That may be only the cost of calling wait(), which does not block under NCCL. "
            "A profiler trace from each rank would show the waits on the GPU."
        )
        title = f"Nearly all waits sit on a floor of {duration(typical)}"
        return Finding(title, f"{floor} {timer}.", numbers)
    return Finding(f"The typical wait is {duration(typical)}", f"{timer}.", numbers)


def _missing(results: RingResults) -> list[Finding]:
    ranks = results.missing["ranks"]
    gaps = [f"ranks {ranges(ranks)}"] if ranks else []
    for gap in results.missing["steps"]:
        name = f"{gap['phase']} {gap['buffer']}".strip()
        if gap["steps"]:
            gaps.append(f"{name} steps {ranges(gap['steps'], 4)}")
        if gap["steps_of_some_ranks"]:
            gaps.append(f"{name} steps {ranges(gap['steps_of_some_ranks'], 4)} of some ranks")
    if results.run.table["rank"].nunique() == 1 and not ranks:
        gaps.append("all other ranks")
    detail = f"It lacks {listing(gaps, limit=6)}."
    return [Finding("The profile is incomplete", detail, results.missing)] if gaps else []


def _story(results: RingResults) -> Story:
    from analysis_utils.ring import plots

    table, spikes = results.run.table, results.spikes
    title = f"{count(len(spikes), 'spike')} above" if len(spikes) else "No spike above"
    steps = Figure(
        "steps",
        f"{title} a typical wait of {duration(table.seconds.median())}",
        lambda canvas: plots.by_step(table, spikes, canvas.subplots()),
    )
    worst_first = [origin.phase for origin in results.origins] + list(results.rings)
    phases = list(dict.fromkeys(worst_first))[:4]
    headline, *evidence = [*(_heat_map(results, phase) for phase in phases), steps]
    parts: list[Part] = [*evidence]
    if len(spikes):
        listed = spikes[["rank", "phase", "buffer", "step"]].assign(
            wait=spikes.seconds.head(10).map(duration)
        )
        parts += [Heading("The longest spikes", 3), Table(listed, most_rows=10)]
    model = [part for phase in phases for part in _model(results, phase)]
    advice = _advice(results)
    return Story(headline, parts, model, [Bullets(advice)], Change(advice[0], "What to do:"))


def _heat_map(results: RingResults, phase: str) -> Figure:
    from analysis_utils.ring import plots

    entries = sorted({origin.receiver for origin in results.origins if origin.phase == phase})
    point = (
        f"Delay enters the ring at rank {ranges(entries, 5)}"
        if entries
        else "No delay stands out in the ring"
    )
    grid = results.grids[phase]
    return Figure(
        "heat map",
        f"{point} ({phase})" if phase else point,
        lambda canvas: plots.heat_map(grid, canvas.subplots()),
        4,
    )


def _model(results: RingResults, phase: str) -> list[Part]:
    from analysis_utils.report import style
    from analysis_utils.ring import plots

    grid, effects = results.grids[phase], results.effects[phase]
    fresh = delays.fresh_delay(grid, delays.ring_direction(grid))

    def draw(canvas: Any) -> None:
        left, right = style.panels(canvas, 2)
        plots.by_rank(grid.mean(axis=1), "mean wait", left, legend=False)
        plots.by_rank(fresh.mean(axis=1), "mean fresh delay", right, legend=False)

    shares = listing(
        f"{name.replace('_', ' ')} {percent(share)}"
        for name, share in effects["variance_shares"].items()
    )
    parts: list[Part] = [
        Heading(f"Phase {phase}".strip(), 3),
        Paragraph(
            "A rank that waits starts its next step late, so its successor waits a step later. "
            "Fresh delay is a rank's wait less its predecessor's wait one step before. It peaks "
            "just after a slow rank or link, and dips at a slow rank that absorbs delay."
        ),
        Figure(
            "fresh delay",
            "Fresh delay tells where waiting starts from where it is passed on",
            draw,
            3,
        ),
        Paragraph(
            f"With {results.ranks_per_node} ranks a node, a regression splits the variance of "
            f"the waits into {shares}."
        ),
    ]
    ends = [
        (
            end["term"].replace("_", " "),
            duration(end["seconds"]),
            f"{duration(end['low'])} to {duration(end['high'])}",
        )
        for end in effects["node_ends"]
    ]
    if not ends:
        return [
            *parts,
            Paragraph("A node-boundary effect needs two nodes or more, of three ranks or more."),
        ]
    return [
        *parts,
        Table(pd.DataFrame(ends, columns=["rank", "extra wait a step", "95% interval"])),
    ]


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
    if not results.rings or results.missing["ranks"]:
        advice.append("Put the files of all ranks in one folder, and report on that folder.")
    if len(results.spikes) and not kinds - {"one_off"}:
        advice.append(
            "Profile another iteration. A spike that returns at the same step belongs to the "
            "schedule; one that moves is a disturbance."
        )
    return advice or ["Nothing in these waits needs attention."]
