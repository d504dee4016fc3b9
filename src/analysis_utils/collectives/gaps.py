"""What the diagnosis of a hang did not judge."""

from analysis_utils.all_clear import Unjudged
from analysis_utils.collectives.results import HangResults, who
from analysis_utils.wording import count, duration


def unjudged(results: HangResults) -> list[Unjudged]:
    from_reader = [Unjudged(**gap) for gap in results.job.log.get("gaps", [])]
    return [
        *_calls_in_flight(results),
        *_silent_ranks(results),
        *_higher_ranks(results),
        *from_reader,
        *_not_in_the_dumps(results),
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
    remedy = "Dump again once the timeout has passed, or set TORCH_NCCL_DUMP_ON_TIMEOUT=1."
    return [Unjudged("the calls in flight", why, remedy, share=1)]


def _silent_ranks(results: HangResults) -> list[Unjudged]:
    """A suspect's silence is the finding itself, and after a crash nobody need have spoken."""
    job = results.job
    silent = sorted(set(job.without_dump) - set(results.suspect_ranks))
    if not silent or job.log.get("source") == "crash":
        return []
    them = "it" if len(silent) == 1 else "them"
    why, remedy = f"There is no readable dump of {them}.", "Collect the dump of every rank."
    if job.log:
        why, remedy = f"The log does not show {them} in any call.", "Give the output of every rank."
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
    if context.get("has_timed_out"):
        why = "The dumps show no call that is stuck, so they may be from another time."
        gaps.append(Unjudged("the hang in the log", why, "Give the log on its own."))
    return gaps
