"""The analysis of a hung job, as `analyse` returns it, and what to do next."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from analysis_utils.all_clear import Unjudged, important
from analysis_utils.collectives import findings, gaps
from analysis_utils.collectives.diagnosis import Cause
from analysis_utils.collectives.findings import RECORD_DUMPS
from analysis_utils.collectives.results import HangResults, who
from analysis_utils.report.analysis import Analysis
from analysis_utils.report.blocks import show
from analysis_utils.runs import Finding
from analysis_utils.wording import count

if TYPE_CHECKING:
    from analysis_utils.report.style import ReportFigure


_LOGS = {
    "watchdog": "A job's log, with the NCCL watchdog's lines of",
    "fingerprints": "A job's log, with the mismatched calls of",
    "ras": "A report of NCCL's RAS on",
    "nccl_debug": "A job's log, with NCCL's debug lines of",
    "crash": "A job's log, with an error on",
}
_FOR_CHORES = {
    "checkpoint": "Time the checkpoint. If it can outlast the timeout, pass a longer timeout to "
    "init_process_group, or save in shards or in the background.",
    "compiling": "Time the compilation. If it can outlast the timeout, pass a longer timeout to "
    "init_process_group, or fill the compiler's cache before the job starts.",
}
_CHECK_THE_NETWORK = (
    "Check the network between the hosts: NCCL_SOCKET_IFNAME, NCCL_IB_HCA and any firewall. Rerun "
    "with NCCL_DEBUG=INFO, and test the links with nccl-tests."
)


class HangAnalysis(HangResults, Analysis):
    _can_fail = True

    def _describe(self) -> str:
        job = self.job
        if job.is_pasted:
            return f"A pasted table of {count(len(job.entries), 'pending collective')}."
        if job.log.get("source") == "stated":
            return "A job's log, which tells of a hang but names no call."
        if job.log.get("source") == "no_calls":
            return "A job's log, with NCCL's debug lines but none for a call."
        if job.log:
            ranks = count(len(job.dumps), "rank")
            if job.without_dump:
                floor = "" if job.log.get("states_size") else "at least "
                ranks = f"{len(job.dumps):,} of {floor}{job.world_size:,} ranks"
            return f"{_LOGS[job.log['source']]} {ranks}."
        return (
            f"Flight Recorder dumps of {len(job.dumps):,} of {count(job.world_size, 'rank')}: "
            f"{count(len(job.entries), 'entry', 'entries')} in "
            f"{count(job.entries.group.nunique(), 'process group')}, "
            f"{job.entries.pending.sum():,} of them pending."
        )

    def show_maps(self) -> None:
        """In a notebook: the ranks against the calls around the fault, and each rank's role."""
        show(*self._figures())

    def _conclude(self) -> list[Finding]:
        return findings.write(self)

    def _unjudged(self) -> list[Unjudged]:
        return gaps.unjudged(self)

    def _next_steps(self) -> list[str]:
        if not self.has_fault and important(self.unjudged):
            return []
        return _next_steps(self)

    def _figures(self) -> Iterator[ReportFigure | None]:
        from analysis_utils.collectives import figures

        yield figures.calls(self)
        yield figures.ranks(self)


def _next_steps(results: HangResults) -> list[str]:
    job, causes = results.job, results.causes
    steps = []
    if results.errors and not results.is_error_a_guess:
        first = results.errors[0]
        on = (
            f" on {who(job, results.suspect_ranks)}"
            if first["rank"] is not None and job.has_ranks
            else ""
        )
        steps.append(f"Fix the error{on} first: see line {first['line']:,} of {first['file']}.")
    elif not results.has_fault:
        return [
            "If the job hung all the same, it did so outside these collectives. Take each rank's "
            "Python stack, for instance with py-spy dump."
        ]
    elif "mismatch" not in str(results.fault):
        steps += dict.fromkeys(_FOR_CHORES[chore["chore"]] for chore in results.chores)
    if results.absent_from("store"):
        steps.append(
            "Move long work of rank 0 alone, such as tokenising, out of the job, or pass a longer "
            "timeout to init_process_group."
        )
    if results.is_first_call or results.is_networks:
        steps.append(_CHECK_THE_NETWORK)
    if not causes and not results.errors:
        suspects = results.suspect_ranks
        target = who(job, suspects) if suspects else "every rank"
        steps.append(f"When it hangs again, take the Python stack of {target} with py-spy dump.")
    if results.is_unseen_mismatch:
        return [*steps, *_steps(results, "order", [])]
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
    if remedy == "no_dump" and not suspects:
        silent = who(job, job.without_dump)
        return [f"Look for an error or a long task in the last output of {silent}."]
    if remedy == "no_dump":
        if job.log:
            return [f"Check that the log holds all the output of {target}, and read its end."]
        return [
            f"Check that the dumps of {target} were written and collected, and read those ranks' "
            "logs."
        ]
    hosts = f"the hosts of {target}" if suspects else "the group's hosts"
    return [
        f"On {hosts}, look for Xid errors in dmesg and for links that went down.",
        "Rerun with NCCL_DEBUG=INFO, and test the links with nccl-tests.",
    ]
