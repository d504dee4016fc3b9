"""A diagnosis in words."""

from dataclasses import replace
from typing import Any

from analysis_utils.all_clear import AllClear
from analysis_utils.collectives import quotes
from analysis_utils.collectives.diagnosis import Cause, Side
from analysis_utils.collectives.job import Call, Job
from analysis_utils.collectives.results import HangResults, call_text, op_name, who
from analysis_utils.collectives.waits import Transfer, is_send, may_be_rooted, quiet_ranks
from analysis_utils.runs import Finding
from analysis_utils.wording import capital, count, duration, listing, ranges, sentences, shorten

RECORD_DUMPS = (
    "To record them next time, set TORCH_NCCL_TRACE_BUFFER_SIZE=2000, "
    "TORCH_NCCL_DUMP_ON_TIMEOUT=1 and TORCH_NCCL_DEBUG_INFO_TEMP_FILE=/shared/folder/rank_, and "
    "then give this tool that folder."
)
_MOST_CAUSES = 3
_DOING = {"checkpoint": "saving a checkpoint", "compiling": "compiling"}

_DIFFERS = {"size_mismatch": "size", "dtype_mismatch": "data type", "op_mismatch": "operation"}


def write(results: HangResults) -> list[Finding]:
    job, causes, victims = results.job, results.causes, results.victims
    verdicts = [_verdict(job, cause, results) for cause in causes[:_MOST_CAUSES]]
    findings = quotes.around(results, verdicts) or [_no_fault(job)]
    if _may_be_running(results):
        caveat = "This holds if the job did hang: the dumps do not show how long the calls waited."
        findings[0] = replace(findings[0], detail=sentences(findings[0].detail, caveat))
    findings[1:1] = [_chore(results, name) for name in _DOING if _chores(results, name)]
    if results.in_flight:
        findings.append(_in_flight(job, results.in_flight[0]))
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
    findings += quotes.survived(results)
    if job.log:
        return findings + _limits_of_the_log(results) + _dumps_would_tell(results)
    if not job.has_ranks:
        detail = "The table has no rank column, and it leaves out any rank with nothing pending."
        findings.append(
            Finding("rows_are_not_ranks", "Rows are not ranks, so no rank can be named", detail)
        )
    return findings


def _may_be_running(results: HangResults) -> bool:
    """For dumps whose time is unknown, as after a copy."""
    job = results.job
    is_proven = results.errors or results.run.context.get("has_timed_out")
    only_waits = results.fault is not None and results.fault not in _DIFFERS
    return only_waits and not (job.log or job.is_pasted or is_proven)


def _in_flight(job: Job, cause: Cause) -> Finding:
    waiting = _ranks(cause, "waiting")
    awaited = _ranks(cause, "never called") + _ranks(cause, "no dump")
    verb = "was" if len(waiting) == 1 else "were"
    title = f"At that moment, {who(job, waiting)} {verb} waiting"
    title += "" if cause.is_cycle else f" in {call_text(job, cause.entry)}"
    detail = f"The dumps do not show {who(job, awaited)} in that call." if awaited else ""
    return Finding("in_flight", title, detail, {"waiting_ranks": waiting, "awaited": awaited})


def _chores(results: HangResults, name: str) -> list[dict[str, Any]]:
    return [chore for chore in results.chores if chore["chore"] == name]


def _chore(results: HangResults, name: str) -> Finding:
    first, *_ = chores = _chores(results, name)
    ranks = sorted({chore["rank"] for chore in chores} - {None})
    subject = f"Ranks {ranges(ranks)} were" if len(ranks) > 1 else "A rank was"
    subject = f"Rank {ranks[0]} was" if len(ranks) == 1 else subject
    timeout = results.run.context.get("timeout_seconds")
    length = f" of {duration(timeout)}" if timeout else ""
    detail = (
        f"{quotes.quotation(first)} The log does not show that this ended. If it outlasts the "
        "timeout, the ranks that wait for it give up."
    )
    numbers = {"ranks": ranks, "timeout_seconds": timeout}
    numbers |= {"file": first["file"], "line": first["line"]}
    title = f"{subject} {_DOING[name]} just before the timeout{length}"
    return Finding(name, title, detail, numbers)


def _limits_of_the_log(results: HangResults) -> list[Finding]:
    job = results.job
    if job.log["source"] == "ras":
        detail = "A running job shows small gaps too. It hangs only if the counts stay as they are."
        findings = (
            [Finding("one_moment", "A RAS report is one moment", detail)] if job.heads else []
        )
    elif job.log["source"] == "nccl_debug" and not job.entries.pending.all():
        detail = "A rank may also seem to lag because its last lines were never written or copied."
        findings = [Finding("partial_log", "The log may be partial", detail)]
    elif (
        job.log["source"] == "watchdog" and results.suspect_ranks and not job.log.get("states_size")
    ):
        detail = f"It shows no rank above {job.world_size - 1:,}, though one may exist."
        findings = [Finding("partial_log", "The log may be partial", detail)]
    else:
        findings = []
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
    if is_settled or not results.has_hung:
        return []
    return [Finding("dumps_would_tell", "Flight Recorder dumps would settle it", RECORD_DUMPS)]


def _no_fault(job: Job) -> Finding:
    title, question = "No fault was found", "whether the job hung"
    if job.log:
        return AllClear("no_fault", title, "It shows no rank behind the others.", question=question)
    calls = len(job.collectives.drop_duplicates(["group", "seq"]))
    return AllClear(
        "no_fault",
        title,
        "No call is pending, and the ranks agree on every one of the "
        f"{count(calls, 'collective')} that their buffers hold.",
        {"collectives": calls},
        question=question,
    )


def _verdict(job: Job, cause: Cause, results: HangResults) -> Finding:
    writers = dict.fromkeys(_DIFFERS, _mismatch)
    writers |= {"missing_call": _missing_call, "no_dump": _no_dump, "stalled": _stalled}
    fault = "mismatch" if results.is_unseen_mismatch else cause.fault
    if results.is_unseen_mismatch:
        title = f"PyTorch found a mismatch at {call_text(job, cause.entry)}"
        detail = "The log does not show the calls that differ. Give every rank's message, whole."
    elif results.late_ranks and cause.fault == "missing_call":
        title, detail = _late(results, cause)
    elif cause.fault == "stalled" and "late" in results.run.context and len(results.stuck) == 1:
        title = f"{_timed_out(job, _ranks(cause, 'waiting'))} in {call_text(job, cause.entry)}"
        detail = "By their stamps, they did not make it at the same time."
    elif cause.totals:
        title, detail = _unequal_totals(job, cause, *cause.totals)
    elif job.log and cause.is_ambiguous and cause.fault not in _DIFFERS and len(results.stuck) > 1:
        title, detail = _unsettled(results)
    else:
        title, detail = (_cycle if cause.is_cycle else writers[cause.fault])(job, cause)
    if results.is_first_call:
        detail += " It is the group's first call, in which the ranks connect: check the network."
    suspects = cause.suspects if job.has_ranks else []
    numbers = {
        "fault": fault,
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
            if cause.fault in _DIFFERS and side.entry and not cause.totals
        ],
        "unanswered": [
            {"rank": posted.entry.rank, "peer": posted.peer, "is_send": is_send(posted.entry)}
            for posted in cause.unanswered
        ],
    }
    if cause.totals:
        numbers |= dict(zip(("sent", "received"), cause.totals, strict=True))
    return Finding(fault, title, detail, numbers)


def _late(results: HangResults, cause: Cause) -> tuple[str, str]:
    job, context = results.job, results.run.context
    # If it timed out in a later call, the stamp tells only when it made that one.
    bound = "up to " if len(results.stuck) > 1 else ""
    return (
        f"{capital(who(job, cause.suspects))} made {call_text(job, cause.entry)} "
        f"{bound}{duration(context['late']['seconds'])} after the others",
        f"The timeout is {duration(context['timeout_seconds'])}, so the others spent most or all "
        "of it waiting. This rests on the log's stamps, and holds if the hosts' clocks agree.",
    )


def _timed_out(job: Job, ranks: list[int]) -> str:
    """A rank that only gave its counters, as on a dump signal, names no operation."""
    verb = "is stuck" if len(ranks) == 1 else "are stuck"
    have_all = all(job.heads[rank].op for rank in ranks)
    return f"{capital(who(job, sorted(ranks)))} {'timed out' if have_all else verb}"


def _unsettled(results: HangResults) -> tuple[str, str]:
    job, in_call = results.job, dict[tuple[Call, str], list[int]]()
    for wait in results.stuck:  # a batch has a wait for each rank, as it may hold sends
        text = call_text(job, wait.entry)
        in_call.setdefault((wait.call, text), []).extend(wait.waiting)
    quiet = quiet_ranks(job)
    in_no_call = f"It shows {who(job, quiet)} in no call." if quiet else ""
    if len(in_call) == 1:
        (((call, text), waiting),) = in_call.items()
        return (
            f"{_timed_out(job, waiting)} in call #{call.seq}, {text}",
            sentences("The log does not say whom such a call waits for.", in_no_call),
        )
    is_one_group = job.log["names_groups"] and len({call.group for call, _ in in_call}) == 1
    is_ordered = is_one_group and not any(wait.entry.is_p2p for wait in results.stuck)
    calls = sorted(in_call.items(), key=lambda c: c[0][0].seq if is_ordered else -len(c[1]))
    title = f"The ranks are stuck in {len(calls):,} calls, and the log cannot tell which came first"
    if is_ordered:
        title = f"The first stuck call is {calls[0][0][1]}, and the log cannot tell who held it up"
    places = (f"{who(job, sorted(waiting), 4)} in {text}" for (_, text), waiting in calls)
    return title, sentences(f"It shows {listing(places, limit=4)}.", in_no_call)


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
    if cause.is_ambiguous and job.log and job.is_mostly_silent():
        return (
            f"{capital(call)} is stuck, and the log cannot tell who held it up",
            f"{_are_waiting(job, cause)} in it. It was not reached by {absent}, which may only "
            "have waited for another rank.",
        )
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
            f"{waiting}.",
        )
    if job.log:
        return (
            f"{capital(absent)} logged no timeout in {call_text(job, cause.entry)}, and may "
            "never have made it",
            f"{_are_waiting(job, cause)} in it. This holds only if no output is missing.",
        )
    if cause.is_ambiguous:
        return (
            "The waits lead to ranks without a dump, and these data cannot tell which is at fault",
            f"{waiting}.",
        )
    return (
        f"The waits lead to {absent}, of which there is no readable dump",
        f"{waiting}, which cannot finish without {absent}.",
    )


def _stalled(job: Job, cause: Cause) -> tuple[str, str]:
    call = call_text(job, cause.entry)
    passed = sorted(_ranks(cause, "finished") + _ranks(cause, "moved on"))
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
        waiting = _ranks(cause, "waiting")
        is_everyone = job.knows_every_member(cause.call.group) and len(waiting) == job.world_size
        detail = (
            "No rank in the log stands out. Either one that it does not show never arrived, or the "
            "network or a GPU failed."
        )
        if is_everyone:
            detail = "Every rank of the job made the call: suspect the network or a GPU."
        return f"{_timed_out(job, waiting)} in {call}", sentences(detail, _splits(cause))
    if not passed:
        everyone = "Every row shows" if job.is_pasted else "Every known member entered"
        agreement = "No rank" if _splits(cause) else "The calls agree, so no rank"
        detail = f"{agreement} stands out: suspect the network or a GPU, or the job was only slow."
        return f"{everyone} {call}, and none finished it", sentences(detail, _splits(cause))
    stuck = capital(who(job, _ranks(cause, "waiting")))
    title = f"{stuck} never finished {call}, though {who(job, passed)} got past it"
    if cause.is_ambiguous and may_be_rooted(cause.entry):
        return title, "Some ranks can finish a call with a root while the rest wait for another."
    if cause.is_ambiguous:
        return title, "Either those that stayed are stuck, or the others skipped the call."
    return title, "That points to a GPU or a link that failed there."


def _splits(cause: Cause) -> str:
    if "all_to_all" not in cause.entry.op:
        return ""
    return "The ranks may also disagree on how they split their tensors, which is not recorded."


def _unequal_totals(job: Job, cause: Cause, sent: int, received: int) -> tuple[str, str]:
    return (
        f"The ranks send {sent:,} elements in {call_text(job, cause.entry)}, but await "
        f"{received:,}",
        "The two totals must be equal. These data cannot tell whose split sizes are wrong.",
    )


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
    if cause.is_ambiguous and job.silent_share(cause.call.group):
        return (
            f"The ranks disagreed on {what}",
            f"{got} Part of the group is not shown, so either side may be the minority.",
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
