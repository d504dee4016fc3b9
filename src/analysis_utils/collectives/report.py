"""The analysis of a hung job, as `analyse` returns it: its sections, and what to do next."""

from typing import Any

import pandas as pd

from analysis_utils.collectives import findings
from analysis_utils.collectives.diagnosis import Cause
from analysis_utils.collectives.findings import RECORD_DUMPS
from analysis_utils.collectives.job import Job
from analysis_utils.collectives.results import HangResults, call_text, op_name, who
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
    show,
)
from analysis_utils.runs import Finding, Run
from analysis_utils.wording import capital, count, shorten

_LOGS = {
    "watchdog": "A job's log, with the NCCL watchdog's lines of",
    "fingerprints": "A job's log, with the mismatched calls of",
    "ras": "A report of NCCL's RAS on",
    "nccl_debug": "A job's log, with NCCL's debug lines of",
    "crash": "A job's log, with an error on",
}

_MOST_SIDES = 4


class HangAnalysis(HangResults, Analysis):
    def _describe(self) -> str:
        job = self.job
        if job.is_pasted:
            return f"A pasted table of {count(len(job.entries), 'pending collective')}."
        if job.log:
            ranks = count(len(job.dumps), "rank")
            if job.without_dump:
                ranks = f"{len(job.dumps):,} of at least {job.world_size:,} ranks"
            return f"{_LOGS[job.log['source']]} {ranks}."
        return (
            f"Flight Recorder dumps of {len(job.dumps):,} of {count(job.world_size, 'rank')}: "
            f"{count(len(job.entries), 'entry', 'entries')} in "
            f"{count(job.entries.group.nunique(), 'process group')}, "
            f"{job.entries.pending.sum():,} of them pending."
        )

    def show_maps(self) -> None:
        """In a notebook: the ranks against the calls around the fault, and each rank's role."""
        show(call_figure(self), rank_figure(self))

    def _conclude(self) -> list[Finding]:
        return findings.write(self)

    def story(self) -> Story:
        return _story(self)


def analyse(run: Run) -> HangAnalysis:
    return HangAnalysis(run)


def _story(results: HangResults) -> Story:
    job, causes = results.job, results.causes
    evidence: list[Part] = []
    if causes:
        evidence += [Heading("The sides", 3), Table(results.sides), *_histories(job, causes[0])]
    headline, ranks = call_figure(results), rank_figure(results)
    if results.stuck and not job.is_pasted:
        evidence += [Heading("Who waits for whom", 3), Table(results.waits, most_rows=12)]
    if headline and ranks:
        evidence.append(ranks)
    steps = next_steps(results)
    return Story(headline or ranks, evidence, [], [Bullets(steps)], Change(steps[0], "What to do:"))


def call_figure(results: HangResults) -> Figure | None:
    from analysis_utils.collectives import plots

    if not results.causes or results.causes[0].entry.is_p2p:
        return None
    job, cause = results.job, results.causes[0]
    cells = plots.call_cells(job, cause)
    where = "" if job.is_pasted else f" of {job.group_name(cause.call.group)}"
    is_split = len(cause.sides) > 1
    title = (
        f"{'The ranks part ways' if is_split else 'Every rank is stuck'} at call "
        f"#{cause.call.seq}{where}"
    )
    return Figure(
        "calls",
        title,
        lambda canvas: plots.call_map(results, canvas.subplots()),
        1.5 + 0.5 * cells.band.nunique(),
    )


def rank_figure(results: HangResults) -> Figure | None:
    from analysis_utils.collectives import plots

    if not results.job.has_ranks:
        return None
    job, suspects = results.job, results.suspect_ranks
    roles = plots.rank_roles(job, suspects)
    title = f"Of {count(job.world_size, 'rank')}, {(roles == 'waiting').sum():,} wait"
    title += (
        f", and suspicion falls on {who(job, suspects, 4)}"
        if suspects
        else ", and none is singled out"
    )
    height = 1.0 + min(0.4 * -(-job.world_size // 16), 3.4)
    return Figure("ranks", title, lambda canvas: plots.rank_map(results, canvas.subplots()), height)


def _histories(job: Job, cause: Cause) -> list[Part]:
    """For one rank of each side: the calls that led up to this one, and its stack."""
    from analysis_utils.collectives import plots

    parts: list[Part] = []
    for side in [] if job.is_pasted or job.log else cause.sides[:_MOST_SIDES]:
        rank = next((rank for rank in side.ranks if rank in cause.suspects), side.ranks[0])
        history = job.entries[job.entries["rank"] == rank]
        if rank not in job.dumps:
            continue
        parts.append(Heading(f"{capital(who(job, [rank]))}: {side.standing}", 3))
        if history.empty:
            parts.append(Paragraph("Its dump holds no entry."))
            continue
        entry: Any = side.entry if side.entry and side.entry.rank == rank else job.heads.get(rank)
        recent = list(
            history.loc[: entry.Index if entry else None].tail(plots.CALLS_BEFORE + 1).itertuples()
        )
        calls = [
            (
                call_text(job, e, op_name(e)),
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


def next_steps(results: HangResults) -> list[str]:
    job, causes = results.job, results.causes
    steps = []
    if results.errors:
        first = results.errors[0]
        on = (
            f" on {who(job, results.suspect_ranks)}"
            if first["rank"] is not None and job.has_ranks
            else ""
        )
        steps.append(f"Fix the error{on} first: see line {first['line']:,} of {first['file']}.")
    elif not causes:
        return [
            "If the job hung all the same, it did so outside these collectives. Take each rank's "
            "Python stack, for instance with py-spy dump."
        ]
    by_remedy: dict[str, list[int]] = {}
    for cause in [found_cause for found_cause in causes if found_cause.suspects] or causes[:1]:
        by_remedy.setdefault(_remedy(cause), []).extend(cause.suspects * job.has_ranks)
    explained = {error["rank"] for error in results.errors} - {None}
    for remedy, ranks in by_remedy.items():
        if not explained or set(ranks) - explained:
            steps += _steps(results, remedy, sorted(set(ranks) - explained))
    if job.log:
        steps.append(f"Flight Recorder dumps show every rank's calls and stacks. {RECORD_DUMPS}")
    if job.is_pasted:
        steps.append(
            "Give this tool the dumps themselves, to see ranks, groups, stacks and earlier calls."
        )
    return steps


def _remedy(cause: Cause) -> str:
    return "order" if "mismatch" in cause.fault or cause.is_cycle else cause.fault


def _steps(results: HangResults, remedy: str, suspects: list[int]) -> list[str]:
    job = results.job
    target = who(job, suspects, limit=64) if suspects else "one rank of each side"
    if remedy == "order":
        look = (
            f"On {target}, look for a branch, a loop count or a tensor that depends on the rank or "
            "on its data. A rank that skips or adds one call pairs every later call with the "
            "wrong one."
        )
        check = (
            "Rerun with TORCH_DISTRIBUTED_DEBUG=DETAIL, which checks each collective before it "
            "runs."
        )
        is_of_use = job.log.get("source") != "fingerprints" and not results.causes[0].entry.is_p2p
        return [look, check] if is_of_use else [look]
    if remedy == "missing_call":
        return [
            f"Take the Python stack of {target} with py-spy dump. Look for a blocked data loader, "
            "a lock, a checkpoint or a swallowed exception."
        ]
    if remedy == "no_dump":
        absent = who(job, suspects or job.without_dump, limit=64)
        if job.log:
            return [f"Check that the log holds all the output of {absent}, and read its end."]
        return [
            f"Check that the dumps of {absent} were written and collected, and read those ranks' "
            "logs."
        ]
    hosts = f"the hosts of {target}" if suspects else "the group's hosts"
    return [
        f"On {hosts}, look for Xid errors in dmesg and for links that went down.",
        "Rerun with NCCL_DEBUG=INFO, and test the links with nccl-tests.",
    ]
