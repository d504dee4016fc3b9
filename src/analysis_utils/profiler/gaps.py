"""What the verdicts on a job's ranks leave unjudged."""

import re
from typing import Any

import pandas as pd
from scipy.stats import kendalltau

from analysis_utils.all_clear import Unjudged
from analysis_utils.profiler.job import UNRECORDED
from analysis_utils.profiler.pace import FEWEST_STEPS, SLOWER
from analysis_utils.profiler.stragglers import LARGE, NOTABLE, Stragglers
from analysis_utils.profiler.timeline import without_kernels
from analysis_utils.wording import count, duration, numbered, percent

SCHEDULE = (
    "Give the profiler schedule=torch.profiler.schedule(wait=1, warmup=2, active=5), and call "
    "profiler.step() after each step."
)
_RULED_OUT = 1.2
"""An all-clear must rule out a rank that is slower by this factor."""
_MUCH = 0.25
_BARELY = 0.005
_AN_ASIDE = re.compile("loss|metric|log|barrier|norm|clip", re.IGNORECASE)
"""Such a call comes after the gradients' all-reduce, when the ranks have met already."""


def unjudged(job: Stragglers) -> list[Unjudged]:
    gaps = _missing_ranks(job) + partial_ranks(job) + of_the_record(job.context)
    if nothing := _nothing_judged(job):
        return gaps + nothing
    if job.named:  # the rest could only hide a cause, and one was found
        return gaps
    return gaps + _untimed(job) + (_no_waits(job) or _unseen_rank(job)) + _too_noisy(job)


def of_the_record(context: dict[str, Any]) -> list[Unjudged]:
    """What limits any use of the job's times. `context` is from `job.completed`."""
    gaps = []
    if context["are_running_means"]:
        why = "The times move less and less, like running means. Those hide a late change."
        gaps.append(Unjudged("each step's own time", why, "Log each step's own times."))
    if lost := context["lost_steps"]:
        gaps.append(without_kernels(lost, len({*lost, *context["steps"]["step"]})))
    return gaps


def _missing_ranks(job: Stragglers) -> list[Unjudged]:
    if not (absent := job.context["missing"]):
        return []
    its, it = ("Their", "one of them") if absent[1:] else ("Its", "it")
    records = "traces" if absent[1:] else "trace"
    if not job.context["from_traces"]:
        records = "timers"
    verb = "are" if records.endswith("s") else "is"
    return [
        Unjudged(
            job.who(absent),
            f"{its} {records} {verb} absent or unreadable, and {it} may be slow.",
            f"Add the {records} of every rank.",
            len(absent) / (len(absent) + len(job.context["present"])),
            is_decisive=True,
        )
    ]


def partial_ranks(job: Stragglers) -> list[Unjudged]:
    """The ranks that lack some steps, or whose records of them do not fit their peers'."""
    incomplete = pd.DataFrame(job.context["incomplete"])
    steps = sorted({*job.cells.step, *incomplete.step})
    held = job.cells.assign(is_held=True).pivot(index="rank", columns="step", values="is_held")
    lacks = held.reindex(index=job.context["present"], columns=steps).isna()
    if not (lacking := lacks.sum(axis=1)).any():
        return []
    is_grave = (lacking >= max(2, NOTABLE * len(steps))) | (lacking >= _MUCH * len(steps))
    is_grave |= (lacking > 0) & (len(steps) - lacking < FEWEST_STEPS)
    ranks = lacks.index[is_grave if is_grave.any() else lacking > 0].tolist()
    lacked = lacks.columns[lacks.loc[ranks].any()].tolist()
    what = job.who(ranks)
    if job.has_steps and len(lacked) < len(steps):
        what += f" in {numbered('step', lacked, 4)}"
    why = "Only other ranks recorded that part of the run."
    if incomplete["rank"].isin(ranks).any():
        why = (
            "The calls do not match those of the other ranks, as when a record is cut short, "
            "repeated or of another stretch of the run."
        )
    remedy = "Record the same steps on every rank."
    return [Unjudged(what, why, remedy, float(lacks.mean(axis=None)), bool(is_grave.any()))]


def _nothing_judged(job: Stragglers) -> list[Unjudged]:
    what, more = "each rank's pace", "Record five steps or more on every rank."
    if not job.has_steps:
        why = "The profiler counted no steps, so these traces cannot tell a slow rank from a pause."
        return [Unjudged(what, why, SCHEDULE, 1)]
    if len(job.cells) and not job.cells.work.median() >= NOTABLE * job.lengths.median():
        why = (
            "Calls to other ranks are open nearly all the time, with no work recorded beside them."
        )
        how = "Mark the work with torch.profiler.record_function."
        return [Unjudged(what, why, how if job.context["from_traces"] else "Time the work too.", 1)]
    if not job.can_judge:
        why = (
            f"With {count(len(job.work), 'rank')} and {count(job.work.shape[1], 'step')} to "
            f"compare, one cannot tell a slow rank from a pause. That takes two ranks and "
            f"{FEWEST_STEPS} steps."
        )
        return [Unjudged(what, why, more, 1)]
    if len(apart := job.work.index.difference(job.ranks.index)) and job.work.notna().all(axis=None):
        return [Unjudged(job.who(apart.tolist()), "No peer recorded the same steps.", more)]
    return []


def _no_waits(job: Stragglers) -> list[Unjudged]:
    """Ranks that keep step with each other take equally long, whichever of them is slow."""
    step, calls = job.lengths.mean(), job.by_rank.wait + job.by_rank.transfer
    share, names = calls.mean() / step, job.context["calls"]
    if job.context["from_traces"]:
        work = pd.DataFrame(job.context["work"]).groupby("op").seconds.sum()
        may_hide = share < _BARELY and work.get(UNRECORDED, 0) >= _MUCH * work.sum()
    else:
        are_asides = bool(names) and all(map(_AN_ASIDE.search, names)) and share < NOTABLE
        may_hide = share < _BARELY or are_asides or job.context["is_in_lockstep"]
    if not may_hide:
        return []
    why = (
        "The recorded calls do not seem to be where the ranks meet. So they may wait for each "
        "other inside what was taken for work, as DDP does inside the backward pass."
    )
    how = "Record a profiler trace on each rank, or time the gradients' all-reduce apart."
    if job.context["from_traces"]:
        how = "Record both the CPU's and the GPU's activity on every rank."
    return [Unjudged("the waiting", why, how)]


def _untimed(job: Stragglers) -> list[Unjudged]:
    """A rank whose timers add up to less than the others' spends the rest somewhere."""
    if (short := job.shortfall).empty:
        return []
    return [
        Unjudged(
            f"{duration(short.max())} of each step on {job.who(short.index.tolist())}",
            "The other ranks' timers add up to that much more, so they may be waiting for it.",
            "Add a timer for the whole step, and one for loading the data.",
        )
    ]


def _unseen_rank(job: Stragglers) -> list[Unjudged]:
    """If a slow rank has no record, its delay looks like a transfer that all the others make."""
    if job.context["is_size_stated"] or job.context["missing"] or job.is_pipeline:
        return []
    share = job.by_rank.transfer.median() / job.lengths.mean()
    is_odd = len(job.context["present"]) % 2  # few jobs have an odd number of ranks
    # A real transfer does not get shorter when the recorded ranks come later.
    by_step = job.cells.groupby("step").agg(work=("work", "max"), transfer=("transfer", "median"))
    varies = len(by_step) > 5 and (by_step.nunique() > 1).all()
    gives_way = (
        varies and kendalltau(by_step.work, by_step.transfer, alternative="less").pvalue < 0.01
    )
    if share < (LARGE if is_odd or gives_way else 2 * LARGE):
        return []
    why = (
        f"All ranks stand in calls for {percent(share)} of a step. That is the transfer, or else "
        "they wait for a rank that was not recorded, and nothing states the job's size."
    )
    how = "Record the traces after init_process_group, so that they state it."
    if not job.context["from_traces"]:
        how = "Add a column world_size."
    return [Unjudged(f"any rank above {max(job.context['present'])}", why, how)]


def _too_noisy(job: Stragglers) -> list[Unjudged]:
    factor, high = job.ranks.factor.max(), job.ranks.high.max()
    if factor < SLOWER and high < _RULED_OUT:
        return []
    why = (
        f"The work varies so much among {count(len(job.work), 'rank')} that "
        f"{count(job.work.shape[1], 'step')} cannot tell such a rank from chance."
    )
    return [
        Unjudged(f"whether a rank is up to {high:.2f} times as slow", why, "Record more steps.")
    ]
