"""What the diagnosis of a hang did not judge."""

from analysis_utils.all_clear import Unjudged
from analysis_utils.collectives.job import Call
from analysis_utils.collectives.quotes import quotation
from analysis_utils.collectives.results import HangResults, who
from analysis_utils.wording import count, duration, ranges

_DUMP_AGAIN = "Dump again once the timeout has passed, or set TORCH_NCCL_DUMP_ON_TIMEOUT=1."


def unjudged(results: HangResults) -> list[Unjudged]:
    from_reader = [Unjudged(**gap) for gap in results.job.log.get("gaps", [])]
    return [
        *_calls_in_flight(results),
        *_alarms(results),
        *_late_timeouts(results),
        *_silent_ranks(results),
        *_higher_ranks(results),
        *from_reader,
        *_not_in_the_dumps(results),
        *_dumps_that_end_early(results),
    ]


def _calls_in_flight(results: HangResults) -> list[Unjudged]:
    if not results.in_flight:
        return []
    young = results.run.context["young"]
    why = (
        f"When the dumps were taken, none had waited longer than {duration(young['seconds'])}, "
        f"and the timeout is {duration(young['timeout_seconds'])}. A running job has such "
        "calls too."
    )
    return [Unjudged("the calls in flight", why, _DUMP_AGAIN, share=1)]


def _alarms(results: HangResults) -> list[Unjudged]:
    """A mismatch or a root error accounts for them, and a hang with no finding has its own gap."""
    left = [alarm for alarm in results.alarms if alarm["kind"] not in results.stated]
    if results.has_hung:
        left = [alarm for alarm in left if alarm["kind"] == "other" and results.has_fault]
    if not left or results.is_explained:
        return []
    what = "an alarming line of the log" if len(left) == 1 else "alarming lines of the log"
    why = f"{quotation(left[0])} Nothing shows that the job went on after it."
    return [Unjudged(what, why, "Read the log from that line on.")]


def _late_timeouts(results: HangResults) -> list[Unjudged]:
    if (
        not (late := results.run.context.get("late"))
        or results.is_explained
        or results.suspect_ranks
    ):
        return []
    whose = who(results.job, late["ranks"]) if late["ranks"] else "some ranks"
    why = (
        f"The timeouts there are stamped {duration(late['seconds'])} from the others. Either the "
        "clocks differ, or some ranks came that late and held up the rest."
    )
    return [Unjudged(f"when {whose} made the call", why, "Compare the hosts' clocks.")]


def _silent_ranks(results: HangResults) -> list[Unjudged]:
    """A suspect's silence is the finding itself, and after a crash nobody need have spoken."""
    job = results.job
    quoted = {alarm["rank"] for alarms in results.stated.values() for alarm in alarms}
    quoted |= set(results.run.context.get("unplaced_ranks", []))  # these have their own gap
    silent = sorted(set(job.without_dump) - set(results.suspect_ranks) - quoted)
    if not silent or job.log.get("source") in ("crash", "no_calls"):
        return []
    if not job.dumps:
        why = "No line says which rank wrote it."
        return [Unjudged("which ranks waited", why, "Give output with a [rank0]: prefix.")]
    them = "it" if len(silent) == 1 else "them"
    why, remedy = f"There is no readable dump of {them}.", "Collect the dump of every rank."
    if job.log:
        calls = "any call of this hang" if results.has_hung else "any call"
        why, remedy = f"The log does not show {them} in {calls}.", "Give the output of every rank."
    share = len(silent) / job.world_size
    return [Unjudged(who(job, silent), why, remedy, share, is_decisive=True)]


def _higher_ranks(results: HangResults) -> list[Unjudged]:
    """If every known rank made the call, one that we do not know of is the obvious cause."""
    job = results.job
    is_open = results.fault == "stalled" and not results.suspect_ranks and not job.without_dump
    if not is_open or not job.has_ranks or job.is_pasted:
        return []
    if job.log.get("states_size") if job.log else results.run.context.get("members"):
        return []
    what = f"any rank above {job.world_size - 1:,}"
    if job.log:
        return [Unjudged(what, "The log does not state the job's size.", "Give it from its start.")]
    remedy = f"Check that the job had only {count(job.world_size, 'rank')}."
    return [Unjudged(what, "The dumps list no members of their groups.", remedy)]


def _not_in_the_dumps(results: HangResults) -> list[Unjudged]:
    """What keeps dumps with no fault from showing that there was none."""
    job, context, gaps = results.job, results.run.context, []
    if job.log or results.causes:
        return []
    if empty := context.get("empty"):
        why = "The recorder holds no call and no counter there, so it may have been off."
        remedy = "Set TORCH_NCCL_TRACE_BUFFER_SIZE=2000 on every rank."
        share = len(empty) / job.world_size
        gaps.append(Unjudged(who(job, empty), why, remedy, share, is_decisive=True))
    if unrecorded := context.get("unrecorded"):
        ranks, calls = (sorted(set(column)) for column in zip(*unrecorded, strict=True))
        why = (
            f"The counters (pg_status) show call {ranges(calls)} as enqueued and not completed, "
            "but the dumps hold no entry for it."
        )
        what = f"the last call of {who(job, ranks)}"
        gaps.append(Unjudged(what, why, _DUMP_AGAIN))
    if context.get("has_timed_out"):
        why = "The dumps show no call that is stuck, so they may be from another time."
        gaps.append(Unjudged("the hang in the log", why, "Give the log on its own."))
    return gaps


def _dumps_that_end_early(results: HangResults) -> list[Unjudged]:
    """With nothing pending, every member's dump should end at the same call of a group."""
    job = results.job
    if job.log or results.stuck:
        return []
    last = job.collectives.groupby(["group", "rank"], observed=True).seq.max()
    ends = last.groupby("group", observed=True).agg(["min", "max", "size"])
    behind: dict[int, Call] = {}
    for group, least, most, shown in ends.itertuples():
        if least < most or shown < len(job.members(group)):
            standings = job.standings(call := Call(group, int(most)))
            behind |= {rank: call for rank, (s, _) in standings.items() if s == "never called"}
    if not (ranks := sorted(behind.keys() - set(results.run.context.get("empty", [])))):
        return []
    call = behind[ranks[0]]
    why = (
        f"The dump of rank {ranks[0]} ends before call #{call.seq} of "
        f"{job.group_name(call.group)}, which others finished. Either it was taken earlier, or "
        "that rank stopped there."
    )
    remedy = "Dump all ranks at the same moment."
    return [Unjudged(f"the last calls of {who(job, ranks)}", why, remedy)]
