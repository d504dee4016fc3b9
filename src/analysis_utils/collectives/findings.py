"""A diagnosis in words."""

from typing import Any

from analysis_utils.collectives.diagnosis import Cause, Side
from analysis_utils.collectives.job import Job
from analysis_utils.collectives.results import HangResults, call_text, op_name, who
from analysis_utils.collectives.waits import Transfer, is_send, quiet_ranks
from analysis_utils.runs import Finding
from analysis_utils.wording import capital, count, listing, ranges, shorten

RECORD_DUMPS = (
    "To record them next time, set TORCH_NCCL_TRACE_BUFFER_SIZE=2000, "
    "TORCH_NCCL_DUMP_ON_TIMEOUT=1 and TORCH_NCCL_DEBUG_INFO_TEMP_FILE=/shared/folder/rank_, and "
    "then give this tool that folder."
)
_MOST_CAUSES = 3

_DIFFERS = {"size_mismatch": "size", "dtype_mismatch": "data type", "op_mismatch": "operation"}


def write(results: HangResults) -> list[Finding]:
    job, causes, victims = results.job, results.causes, results.victims
    findings = [_error(job, results.errors)] if results.errors else []
    findings += [_verdict(job, cause, results) for cause in causes[:_MOST_CAUSES]]
    findings = findings or [_no_fault(job)]
    if further := causes[_MOST_CAUSES:]:
        suspects = sorted({rank for cause in further for rank in cause.suspects})
        involving = f", involving {who(job, suspects)}" if suspects else ""
        title = f"The job is stuck in {count(len(further), 'more place')}{involving}"
        findings.append(Finding("more_causes", title, numbers={"places": len(further)}))
    if victims and job.has_ranks and results.suspect_ranks:
        title = f"{capital(who(job, victims))} only {'waits' if len(victims) == 1 else 'wait'}"
        detail = "Following each wait, across groups, leads back to the above."
        if job.log and any(not wait.blockers and wait.perhaps for wait in results.stuck):
            detail = "That is inferred, since the log does not say whom every call waits for."
        findings.append(Finding("victims", title, detail, {"ranks": victims}))
    if job.log:
        return findings + _limits_of_the_log(job) + _dumps_would_tell(results)
    if not job.has_ranks:
        detail = "The table has no rank column, and it leaves out any rank with nothing pending."
        findings.append(
            Finding("rows_are_not_ranks", "Rows are not ranks, so no rank can be named", detail)
        )
    named = {
        rank
        for cause in causes[:_MOST_CAUSES]
        if cause.fault == "no_dump"
        for side in cause.sides
        for rank in side.ranks
    }
    if unseen := sorted(set(job.without_dump) - named):
        title = f"There is no readable dump of {who(job, unseen)}"
        findings.append(
            Finding("missing_dumps", title, "What happened there is unknown.", {"ranks": unseen})
        )
    return findings


def _error(job: Job, errors: list[dict[str, Any]]) -> Finding:
    ranks, first = sorted({logged["rank"] for logged in errors} - {None}), errors[0]
    where = f"{'Rank' if len(ranks) == 1 else 'Ranks'} {ranges(ranks)}" if ranks else "A rank"
    title = f"{where} failed before the hang, which is the likely root"
    if job.log.get("source") == "crash":
        title = f"{where} failed with a fatal error, and the log shows no timeout"
    elif not ranks and not first["is_fatal"]:
        title = "An exception came before the hang, and may be its root"
    detail = f"On line {first['line']:,} of {first['file']}: “{first['text']}”"
    numbers = {"suspect_ranks": ranks, "file": first["file"], "line": first["line"]}
    return Finding("error", title, detail, numbers)


def _limits_of_the_log(job: Job) -> list[Finding]:
    if job.log["source"] == "ras":
        detail = "A running job shows small gaps too. It hangs only if the counts stay as they are."
        findings = (
            [Finding("one_moment", "A RAS report is one moment", detail)] if job.heads else []
        )
    elif job.log["source"] == "nccl_debug" and not job.entries.pending.all():
        detail = "A rank may also seem to lag because its last lines were never written or copied."
        findings = [Finding("partial_log", "The log may be partial", detail)]
    elif job.has_ranks and job.log["source"] == "watchdog":
        silent = (
            f"It has no watchdog line of {who(job, job.without_dump)}. " if job.without_dump else ""
        )
        detail = f"{silent}It shows no rank above {job.world_size - 1:,}, though one may exist."
        findings = [
            Finding("partial_log", "The log may be partial", detail, {"ranks": job.without_dump})
        ]
    else:
        findings = []
    if unreadable := job.log.get("unreadable"):
        title = f"{count(unreadable, 'line')} of the watchdog could not be read"
        detail = "The verdict rests on the other lines, and blames no rank for being silent."
        findings.insert(0, Finding("unread_lines", title, detail, {"lines": unreadable}))
    if not job.has_ranks:
        detail = "Its numbers count within a process group, and are not the ranks of the job."
        findings.append(
            Finding(
                "no_global_ranks", "The log gives no global ranks, so none can be named", detail
            )
        )
    return findings


def _dumps_would_tell(results: HangResults) -> list[Finding]:
    is_settled = results.suspect_ranks and results.fault != "no_dump"
    if is_settled or not results.causes:
        return []
    return [Finding("dumps_would_tell", "Flight Recorder dumps would settle it", RECORD_DUMPS)]


def _no_fault(job: Job) -> Finding:
    if job.log:
        return Finding("no_fault", "No fault was found", "It shows no rank behind the others.")
    calls = len(job.collectives.drop_duplicates(["group", "seq"]))
    return Finding(
        "no_fault",
        "No fault was found",
        "No call is pending, and the ranks agree on every one of the "
        f"{count(calls, 'collective')} that their buffers hold.",
        {"collectives": calls},
    )


def _verdict(job: Job, cause: Cause, results: HangResults) -> Finding:
    writers = dict.fromkeys(_DIFFERS, _mismatch)
    writers |= {"missing_call": _missing_call, "no_dump": _no_dump, "stalled": _stalled}
    if job.log and cause.is_ambiguous and cause.fault not in _DIFFERS and len(results.stuck) > 1:
        title, detail = _unsettled(results)
    else:
        title, detail = (_cycle if cause.is_cycle else writers[cause.fault])(job, cause)
    suspects = cause.suspects if job.has_ranks else []
    numbers = {
        "fault": cause.fault,
        "op": op_name(cause.entry),
        "seq": cause.call.seq,
        "group": None if job.is_pasted else cause.call.group,
        "is_transfer": bool(cause.entry.is_p2p),
        "is_ambiguous": cause.is_ambiguous,
        "is_cycle": cause.is_cycle,
        "suspect_ranks": suspects,
        "suspect_group_ranks": (
            job.entries.group_rank[cause.suspects].dropna().tolist()
            if job.log and not job.has_ranks
            else []
        ),
        "waiting_ranks": _ranks(cause, "waiting") if job.has_ranks else [],
        "asked_for": [
            (_asked_for(cause, side), side.ranks if job.has_ranks else [])
            for side in cause.sides
            if cause.fault in _DIFFERS and side.entry
        ],
        "unanswered": [
            {"rank": posted.entry.rank, "peer": posted.peer, "is_send": is_send(posted.entry)}
            for posted in cause.unanswered
        ],
    }
    return Finding(cause.fault, title, detail, numbers)


def _unsettled(results: HangResults) -> tuple[str, str]:
    job, waits = results.job, sorted(results.stuck, key=lambda wait: -len(wait.waiting))
    places = (f"{who(job, wait.waiting, 4)} in {call_text(job, wait.entry)}" for wait in waits)
    quiet = quiet_ranks(job)
    return (
        f"The ranks are stuck in {len(waits):,} calls, and the log cannot tell which came first",
        f"It shows {listing(places, limit=4)}."
        + (f" It shows {who(job, quiet)} in no call." if quiet else ""),
    )


def _ranks(cause: Cause, standing: str) -> list[int]:
    return sorted(r for side in cause.sides if side.standing == standing for r in side.ranks)


def _counterpart(job: Job, transfer: Transfer) -> str:
    posted, other = ("send", "receive") if is_send(transfer.entry) else ("receive", "send")
    entry = transfer.entry
    return f"the {other} for rank {entry.rank}'s {posted} in {job.group_name(entry.group)}"


def _are_waiting(job: Job, cause: Cause) -> str:
    waiting = _ranks(cause, "waiting")
    return f"{capital(who(job, waiting))} {'is' if len(waiting) == 1 else 'are'} waiting"


def _missing_call(job: Job, cause: Cause) -> tuple[str, str]:
    call = call_text(job, cause.entry)
    absent = who(job, cause.suspects or _ranks(cause, "never called"))
    if cause.is_ambiguous:
        return (
            f"One of {absent} never made {call}",
            f"{_are_waiting(job, cause)} in it. These data do not say for which of them.",
        )
    if job.log:
        waiting = _ranks(cause, "waiting")
        return (
            f"{capital(absent)} never made {call}",
            f"{capital(who(job, waiting))} got ahead, and "
            f"{'waits' if len(waiting) == 1 else 'wait'} "
            "in it. A rank that lags has stopped on the host, taken another path, or is held up "
            "in another group.",
        )
    if cause.unanswered:
        return (
            f"{capital(absent)} never posted {_counterpart(job, cause.unanswered[0])}",
            f"With no call pending, {absent} must have stopped on the host or taken another path.",
        )
    return (
        f"{capital(absent)} never made {call}",
        f"{_are_waiting(job, cause)} in it. With no call pending, {absent} must have stopped on "
        "the host or taken another path.",
    )


def _no_dump(job: Job, cause: Cause) -> tuple[str, str]:
    waiting = f"{_are_waiting(job, cause)} in {call_text(job, cause.entry)}"
    absent = who(job, cause.suspects or _ranks(cause, "no dump"))
    if job.log and cause.is_ambiguous:
        return (
            f"{capital(call_text(job, cause.entry))} timed out, and the log cannot tell who held "
            "it up",
            f"{waiting}. It says nothing of where {absent} stood.",
        )
    if job.log:
        return (
            f"{capital(absent)} logged no timeout, and may never have made "
            f"{call_text(job, cause.entry)}",
            f"{_are_waiting(job, cause)} in it. This holds only if no output is missing.",
        )
    if cause.is_ambiguous:
        return (
            "The waits lead to ranks without a dump, and these data cannot tell which is at fault",
            f"{waiting}; there is no readable dump of {absent}.",
        )
    return (
        f"The waits lead to {absent}, of which there is no readable dump",
        f"{waiting}, which cannot finish without {absent}.",
    )


def _stalled(job: Job, cause: Cause) -> tuple[str, str]:
    call = call_text(job, cause.entry)
    passed = [rank for side in cause.sides if side.standing != "waiting" for rank in side.ranks]
    if not passed and cause.unanswered:
        open_one = cause.unanswered[0]
        posted = f"Every known member entered {call}"
        return (
            f"{posted}, and none finished it",
            f"Also, rank {open_one.peer} has not posted {_counterpart(job, open_one)}. If rank "
            f"{open_one.entry.rank} waits for that first, this is a deadlock. If not, suspect the "
            "network or a GPU.",
        )
    if not passed and cause.entry.is_p2p and len(cause.sides) > 1:
        return (
            f"Every send between {who(job, _ranks(cause, 'waiting'))} has its receive, and they "
            "never finished",
            "The calls agree, so no rank stands out: suspect the network or a GPU.",
        )
    if not passed and job.log:
        return (
            f"{capital(who(job, _ranks(cause, 'waiting')))} timed out in {call}",
            "No rank in the log stands out. Either one that it does not show never arrived, or the "
            "network or a GPU failed.",
        )
    if not passed:
        everyone = "Every row shows" if job.is_pasted else "Every known member entered"
        return (
            f"{everyone} {call}, and none finished it",
            "The calls agree, so no rank stands out: suspect the network or a GPU, or the job was "
            "only slow.",
        )
    stuck = capital(who(job, _ranks(cause, "waiting")))
    title = f"{stuck} never finished {call}, though {who(job, passed)} got past it"
    if cause.is_ambiguous:
        return title, "Either those that stayed are stuck, or the others skipped the call."
    return title, "That points to a GPU or a link that failed there."


def _asked_for(cause: Cause, side: Side) -> str:
    if cause.fault == "op_mismatch":
        return op_name(side.entry)
    return shorten(side.entry.dtypes if cause.fault == "dtype_mismatch" else side.entry.sizes)


def _unequal_transfer(job: Job, cause: Cause) -> tuple[str, str]:
    sent, awaited = (side.entry for side in cause.sides)
    detail = "These data cannot tell which side is wrong."
    if cause.suspects:
        detail = f"Only {who(job, cause.suspects)} departs from its earlier steps."
    return (
        f"Rank {sent.rank} sent {shorten(sent.sizes)}, but rank {awaited.rank} awaited "
        f"{shorten(awaited.sizes)}, in {job.group_name(sent.group)}",
        f"A send and its receive must be of one size. {detail}",
    )


def _mismatch(job: Job, cause: Cause) -> tuple[str, str]:
    if cause.entry.is_p2p:
        return _unequal_transfer(job, cause)
    call = call_text(job, cause.entry, "call" if cause.fault == "op_mismatch" else None)
    what = f"the {_DIFFERS[cause.fault]} of {call}"
    at_call = [side for side in cause.sides if side.entry.seq == cause.call.seq]
    sides = [f"{_asked_for(cause, side)} from {who(job, side.ranks, 4)}" for side in at_call]
    got = f"It got {listing(sides, limit=4)}."
    for side in [side for side in cause.sides if side not in at_call][:2]:
        got += (
            f" {capital(who(job, side.ranks))} had gone on to #{side.entry.seq}, with "
            f"{shorten(side.entry.sizes)}."
        )
    if cause.is_ambiguous:
        return (
            f"The ranks split evenly on {what}",
            f"{got} These data cannot tell which side is wrong.",
        )
    return (
        f"{capital(who(job, cause.suspects))} disagreed with the others on {what}",
        f"{got} The ranks in the minority are the first suspects, but they need not be in error.",
    )


def _cycle(job: Job, cause: Cause) -> tuple[str, str]:
    places = (f"{who(job, side.ranks, 4)} in {call_text(job, side.entry)}" for side in cause.sides)
    where = f"They wait for each other: {listing(places, limit=4)}."
    if cause.is_ambiguous:
        return (
            "Some ranks made their calls in different orders",
            f"{where} These data cannot tell which order is right.",
        )
    suspects, call = capital(who(job, cause.suspects)), call_text(job, cause.entry)
    if any(side.entry.is_p2p for side in cause.sides):
        return (
            f"{suspects} departed from the order of its earlier steps, and the ranks are "
            "deadlocked",
            where,
        )
    return f"{suspects} went on without making {call}, and the ranks are deadlocked", where
