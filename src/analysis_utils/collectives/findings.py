"""A diagnosis in words."""

from typing import Any

from analysis_utils.collectives.diagnosis import Cause, Side
from analysis_utils.collectives.job import Job
from analysis_utils.wording import count, listing, ranges, shorten

_MOST_CAUSES = 3
_DIFFERS = {"size_mismatch": "size", "dtype_mismatch": "data type", "op_mismatch": "operation"}


def who(job: Job, ranks: list[int], limit: int = 8) -> str:
    if not job.has_ranks:
        return count(len(ranks), "row")
    return f"{'rank' if len(ranks) == 1 else 'ranks'} {ranges(ranks, limit)}"


def capital(text: str) -> str:
    return text[:1].upper() + text[1:]


def op_name(entry: Any) -> str:
    return shorten(entry.op.split(":", 1)[-1]) or "call"


def call_text(job: Job, entry: Any) -> str:
    number = "" if entry.is_p2p else f" #{entry.seq}"
    return f"{op_name(entry)}{number}" + (
        "" if job.is_pasted else f" of {job.group_name(entry.group)}"
    )


def write(job: Job, causes: list[Cause], victims: list[int]) -> list[str]:
    findings = [verdict(job, cause) for cause in causes[:_MOST_CAUSES]]
    if further := causes[_MOST_CAUSES:]:
        suspects = sorted({rank for cause in further for rank in cause.suspects})
        involving = f", involving {who(job, suspects)}" if suspects else ""
        findings.append(f"The job is stuck in {count(len(further), 'more place')}{involving}.")
    if not causes:
        findings.append(
            f"No fault was found. No call is pending, and the ranks agree on every one of the "
            f"{count(len(job.collectives.drop_duplicates(['group', 'seq'])), 'collective')} "
            "that their buffers hold."
        )
    if victims and job.has_ranks and any(cause.suspects for cause in causes):
        findings.append(
            f"{capital(who(job, victims))} only {'waits' if len(victims) == 1 else 'wait'}. "
            "Following each wait, across groups, leads back to the above."
        )
    if not job.has_ranks:
        findings.append(
            "Rows are not ranks, so no rank can be named. The table has no rank column, and it "
            "leaves out any rank with nothing pending."
        )
    named = {
        rank
        for cause in causes[:_MOST_CAUSES]
        if cause.fault == "no_dump"
        for side in cause.sides
        for rank in side.ranks
    }
    if unseen := sorted(set(job.without_dump) - named):
        findings.append(
            f"There is no readable dump of {who(job, unseen)}. What happened there is unknown."
        )
    return findings


def verdict(job: Job, cause: Cause) -> str:
    if cause.fault in _DIFFERS:
        return _mismatch(job, cause)
    if cause.is_cycle:
        return _cycle(job, cause)
    call = call_text(job, cause.entry)
    standing = {side.standing: side.ranks for side in cause.sides}
    waiting = standing.get("waiting", [])
    waits = f"{capital(who(job, waiting))} {'is' if len(waiting) == 1 else 'are'} waiting in"
    if cause.fault == "missing_call":
        absent = who(job, cause.suspects or standing["never called"])
        if cause.is_ambiguous:
            return (
                f"One of {absent} never made {call}. The dumps do not say which of them belongs "
                "to that group."
            )
        return (
            f"{capital(absent)} never made {call}. {waits} it. With no call pending, {absent} "
            "must have stopped on the host or taken another path."
        )
    if cause.fault == "no_dump":
        absent = who(job, cause.suspects or standing["no dump"])
        if cause.is_ambiguous:
            return (
                "The waits lead to ranks without a dump, and these data cannot tell which is at "
                f"fault. {waits} {call}; there is no readable dump of {absent}."
            )
        return (
            f"{capital(absent)} left no readable dump, and may have died. {waits} {call}, which "
            f"cannot finish without {absent}."
        )
    passed = sorted(
        rank for side in cause.sides if side.standing != "waiting" for rank in side.ranks
    )
    if not passed:
        everyone = "Every row shows" if job.is_pasted else "Every known member entered"
        return (
            f"{everyone} {call}, and none finished it. The calls agree, so no rank stands out: "
            "suspect the network or a GPU, or the job was only slow."
        )
    lead = (
        f"{capital(who(job, waiting))} never finished {call}, though {who(job, passed)} got past "
        "it."
    )
    if cause.is_ambiguous:
        return f"{lead} Either those that stayed are stuck, or the others skipped the call."
    return f"{lead} That points to a GPU or a link that failed there."


def asked_for(cause: Cause, side: Side) -> str:
    if cause.fault == "op_mismatch":
        return op_name(side.entry)
    return shorten(side.entry.dtypes if cause.fault == "dtype_mismatch" else side.entry.sizes)


def _mismatch(job: Job, cause: Cause) -> str:
    what, call = _DIFFERS[cause.fault], call_text(job, cause.entry)
    if cause.fault == "op_mismatch":
        call = call.replace(op_name(cause.entry), "call", 1)
    at_call = [side for side in cause.sides if side.entry.seq == cause.call.seq]
    sides = [f"{asked_for(cause, side)} from {who(job, side.ranks, 4)}" for side in at_call]
    text = f"It got {listing(sides, limit=4)}."
    for side in [side for side in cause.sides if side not in at_call][:2]:
        text += (
            f" {capital(who(job, side.ranks))} had gone on to #{side.entry.seq}, with "
            f"{shorten(side.entry.sizes)}."
        )
    if cause.is_ambiguous:
        return (
            f"The ranks split evenly on the {what} of {call}. {text} These data cannot tell which "
            "side is wrong."
        )
    lead = f"{capital(who(job, cause.suspects))} disagreed with the others on the {what} of {call}."
    return (
        f"{lead} {text} The smaller side is the first suspect, but it need not be the one in error."
    )


def _cycle(job: Job, cause: Cause) -> str:
    places = (f"{who(job, side.ranks, 4)} in {call_text(job, side.entry)}" for side in cause.sides)
    where = f"They wait for each other: {listing(places, limit=4)}."
    if cause.is_ambiguous:
        return (
            f"Some ranks made their calls in different orders. {where} These data cannot tell "
            "which order is right."
        )
    return (
        f"{capital(who(job, cause.suspects))} went on without making "
        f"{call_text(job, cause.entry)}, and the ranks are deadlocked. {where}"
    )


def next_steps(job: Job, causes: list[Cause]) -> list[str]:
    if not causes:
        return [
            "If the job hung all the same, it did so outside these collectives. Take each rank's "
            "Python stack, for instance with py-spy dump."
        ]
    cause = causes[0]
    target = (
        who(job, cause.suspects) if cause.suspects and job.has_ranks else "one rank of each side"
    )
    steps = []
    if cause.fault in _DIFFERS or cause.is_cycle:
        steps += [
            f"On {target}, look for a branch, a loop count or a tensor that depends on the rank or "
            "on its data. A rank that skips or adds one call pairs every later call with the "
            "wrong one.",
            "Rerun with TORCH_DISTRIBUTED_DEBUG=DETAIL, which checks each collective before it "
            "runs.",
        ]
    elif cause.fault == "missing_call":
        steps.append(
            f"Take the Python stack of {target} with py-spy dump. Look for a blocked data loader, "
            "a lock, a checkpoint or a swallowed exception."
        )
    elif cause.fault == "no_dump":
        steps.append(
            f"Check that the dumps of {who(job, job.without_dump)} were written and collected. If "
            "none was, read those ranks' logs and dmesg for a crash or an out-of-memory kill."
        )
    else:
        hosts = (
            f"the hosts of {target}" if cause.suspects and job.has_ranks else "the group's hosts"
        )
        steps += [
            f"On {hosts}, look for Xid errors in dmesg and for links that went down.",
            "Rerun with NCCL_DEBUG=INFO, and test the links with nccl-tests.",
        ]
    if job.is_pasted:
        steps.append(
            "Give this tool the dumps themselves, to see ranks, groups, stacks and earlier calls."
        )
    return steps
