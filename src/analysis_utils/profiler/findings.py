"""The findings on a job's ranks, each with what to do about it."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import pandas as pd

from analysis_utils.all_clear import AllClear
from analysis_utils.profiler.job import OTHER, UNRECORDED
from analysis_utils.profiler.pace import Pattern
from analysis_utils.profiler.stragglers import LARGE, NOTABLE, HeavyStage, Stragglers
from analysis_utils.runs import Finding
from analysis_utils.wording import (
    capital,
    count,
    duration,
    listing,
    percent,
    ranges,
    sentences,
    shorten,
)

_MOST_APART = 3
_WORTH_SAYING = 0.02
"""The share of the recorded time from which a passing delay is a finding."""
_BEYOND_THE_BUBBLE = 0.15
_HARDWARE = "clocks, temperature and data loader, and whatever else runs on the same machine"
_NO_STRAGGLER = ("pauses", "moving_delay", "slow_link")
"""The causes beside which it is still worth saying that no rank is steadily slow."""
_EVIDENCE = {
    "own_operations": "Most of the extra time goes to operations that no other stage runs.",
    "unlike_factors": "Its operations are longer by unlike factors, which a slow GPU would not do.",
    "apart": "All its ranks take alike, though they are not the ranks of one machine.",
}


class Cause(NamedTuple):
    finding: Finding
    advice: str


def write(job: Stragglers) -> list[Finding]:
    found = causes(job)
    return [cause.finding for cause in found] + beside_the_causes(job, found)


def beside_the_causes(job: Stragglers, explained: list[Cause]) -> list[Finding]:
    """The all-clear if there can be one, the measured waiting, and what it costs."""
    found = [cause.finding for cause in explained]
    is_steady = job.named or job.moving_delay >= LARGE
    cost = [_slowdown(job)] if is_steady and job.slowdown else []
    is_open = any(
        finding.key not in _NO_STRAGGLER or finding.numbers.get("may_last") for finding in found
    )
    clear = [] if is_open else [_no_straggler(job)]
    is_told = any(finding.key == "unexplained_waiting" for finding in found)
    return [*clear, *([] if is_told else _who_waits(job)), *cost]


def causes(job: Stragglers) -> list[Cause]:
    """What explains the waiting, the lasting causes first."""
    by_kind: dict[str, list[tuple[list[int], Pattern]]] = defaultdict(list)
    for own, pattern in sorted(job.patterns, key=lambda each: -each[1].factor):
        if (
            pattern.is_lasting
            or pattern.kind == "pause"
            or job.share_of(own, pattern) >= _WORTH_SAYING
        ):
            by_kind[pattern.kind].append((own, pattern))
    found = _steady(job, by_kind["steady"])
    found += [_heavy_stage(job, stage) for stage in job.heavy_stages[:_MOST_APART]]
    for kind, describe in (("spell", _spell), ("often", _often), ("periodic", _periodic)):
        if alike := by_kind[kind]:
            found.append(
                describe(job, sorted({rank for own, _ in alike for rank in own}), alike[0][1])
            )
    found += _hidden_wait(job)
    if not job.named and len(job.pace.slightly_slow):
        found.append(_slightly_slow(job))
    if not job.named and len(job.lighter):
        found.append(_lighter(job))
    is_moving = job.moving_delay >= LARGE
    found += ([_moving(job)] if is_moving else []) + _pauses(job, is_moving) + _links(job)
    return found + _unexplained(job, is_explained=bool(found))


def _waited_for(job: Stragglers, ranks: list[int]) -> str:
    """The measurement, which every verdict on a rank begins with."""
    own = job.waited_for[job.waited_for["rank"].isin(ranks)]
    if (share := own.share.sum()) < NOTABLE:
        return ""
    steps = sum(map(len, own.steps))
    when = (
        f", and the longest wait in {steps:,} of {count(job.step_count, 'step')}" if steps else ""
    )
    return f"{capital(percent(share))} of all waiting is for {'them' if ranks[1:] else 'it'}{when}."


def _steady(job: Stragglers, found: list[tuple[list[int], Pattern]]) -> list[Cause]:
    ranks = [own[0] for own, _ in found]
    if not ranks:
        return []
    if len(ranks) <= _MOST_APART and 2 * len(ranks) <= len(job.work):
        return [_slow_worker(job, rank) for rank in ranks]
    factor = float(job.ranks.factor[ranks].median())
    others, who = job.peers(ranks[0]).tolist(), job.who(sorted(ranks))
    hosts = {host for rank, host in job.context["hosts"] if rank in ranks}
    is_most = len(ranks) > len(others)
    detail = sentences(
        _waited_for(job, ranks),
        f"They are all on {shorten(hosts.pop())}." if len(hosts) == 1 else "",
        _extra_time(job, ranks[0], f"The extra time of rank {ranks[0]}"),
        "They are most of the ranks, so the others may instead have less to do." if is_most else "",
    )
    against = job.who(others) if is_most else "their peers"
    title = f"{capital(who)} work {factor:.2f} times as long as {against}"
    key, numbers = (
        "slow_majority" if is_most else "stragglers",
        {"ranks": sorted(ranks), "factor": factor},
    )
    advice = f"Look for what {who} share: a machine, a kind of GPU or a larger part of the data."
    return [Cause(Finding(key, title, detail, numbers), advice)]


def _longer_operations(job: Stragglers, rank: int) -> pd.DataFrame:
    extra = job.extra_work(rank)
    return extra[extra.extra > extra.extra.clip(lower=0).sum() / 10].head(3)


def _extra_time(job: Stragglers, rank: int, subject: str) -> str:
    doing = listing(
        f"{shorten(str(op.Index), 50)} ({duration(op.mine)} a step, against {duration(op.peers)})"
        for op in _longer_operations(job, rank).itertuples()
    )
    return f"{subject} goes to {doing}." if doing else ""


def _slow_worker(job: Stragglers, rank: int) -> Cause:
    factor, low, high, _ = job.ranks.loc[rank]
    longer, who = _longer_operations(job, rank), job.who([rank])
    detail = sentences(
        _waited_for(job, [rank]),
        f"It works {factor:.2f} times as long as its peers (99% interval {low:.2f} to {high:.2f}).",
        _extra_time(job, rank, "Its extra time"),
    )
    advice = f"Look at {who}: its {_HARDWARE}."
    is_one_part = len(longer) == 1 and longer.peers.sum() < 0.8 * job.extra_work(rank).peers.sum()
    if is_one_part and _is_named(longer.index[0]):
        advice = f"Find out why {shorten(longer.index[0], 50)} takes so long on {who}."
    numbers = {"rank": rank, "factor": factor, "extra_seconds": longer.extra.to_dict()}
    return Cause(Finding("straggler", f"{capital(who)} is a slow worker", detail, numbers), advice)


def _is_named(op: str) -> bool:
    return op not in (UNRECORDED, OTHER)


def _passing(key: str, title: str, job: Stragglers, ranks: list[int], pattern: Pattern) -> Finding:
    """For ranks with one kind of pattern, of which `pattern` is the strongest."""
    op = job.operation_in(pattern.row, pattern.steps)
    subject = f"rank {pattern.row}" if ranks[1:] else "it"
    detail = sentences(
        _waited_for(job, ranks),
        f"In steps {ranges(pattern.steps, 5)}, {subject} works {pattern.factor:.2f} times as long "
        "as its peers.",
        f"The largest part of the extra time is in {shorten(op, 50)}." if _is_named(op) else "",
    )
    numbers = {"ranks": ranks, "factor": pattern.factor, "steps": pattern.steps, "op": op}
    return Finding(key, title, detail, numbers | {"period": pattern.period})


def _spell(job: Stragglers, ranks: list[int], pattern: Pattern) -> Cause:
    who, first, last = job.who(ranks), pattern.steps[0], pattern.steps[-1]
    when = f"from step {first} to step {last}"
    if last == job.work.loc[pattern.row].last_valid_index():
        when = f"from step {first} on"
    title = f"{capital(who)} {'are' if ranks[1:] else 'is'} slow {when}"
    if len({tuple(p.steps) for _, p in job.patterns if p.kind == "spell"}) > 1 and ranks[1:]:
        title = f"{capital(who)} are slow in a part of the run"
    advice = f"Look at what changed on {who} around step {first}: the {_HARDWARE}."
    return Cause(_passing("slow_spell", title, job, ranks, pattern), advice)


def _often(job: Stragglers, ranks: list[int], pattern: Pattern) -> Cause:
    who = job.who(ranks)
    title = f"{capital(who)} {'are' if ranks[1:] else 'is'} often late, at no regular interval"
    advice = f"Look at {who}: the {_HARDWARE}."
    return Cause(_passing("often_late", title, job, ranks, pattern), advice)


def _periodic(job: Stragglers, ranks: list[int], pattern: Pattern) -> Cause:
    who = job.who(ranks)
    title = f"{capital(who)} {'have' if ranks[1:] else 'has'} a chore every {pattern.period} steps"
    finding = _passing("periodic", title, job, ranks, pattern)
    op = finding.numbers["op"]
    chore = shorten(op, 50) if _is_named(op) else "the chore, such as logging,"
    return Cause(finding, f"On {who}, run {chore} less often, or in the background.")


def _pauses(job: Stragglers, is_moving: bool) -> list[Cause]:
    pauses = job.pauses
    share = pauses.seconds.sum() / job.seconds if len(pauses) else 0
    # Among uneven batches, only a pause as long as a step is more than one of them.
    if share < _WORTH_SAYING or (is_moving and pauses.seconds.max() < job.lengths.median()):
        return []
    worst = next(pauses.nlargest(1, "seconds").itertuples())
    who, op = job.who([worst.rank]), job.operation_in(worst.rank, [worst.step])
    where = f"in step {worst.step}" + (f", in {shorten(op, 50)}" if _is_named(op) else "")
    title = f"{capital(who)} paused once, for {duration(worst.seconds)} {where}"
    detail = f"That is {percent(share)} of the recorded time."
    if len(pauses) > 1:
        title = f"Pauses in {count(len(pauses), 'step')} take {percent(share)} of the recorded time"
        detail = (
            f"They are on {job.who(sorted(set(pauses['rank'])))}. The longest, of "
            f"{duration(worst.seconds)}, is on {who} {where}."
        )
    may_last = bool(pauses.step.max() == job.work.columns[-1] or not pauses["rank"].is_unique)
    more = "Only more steps can tell whether this is the start of a lasting slowdown."
    numbers = {"rank": worst.rank, "step": worst.step, "seconds": worst.seconds, "op": op}
    numbers |= {"share": share, "may_last": may_last}
    advice = (
        f"See what {who} did in step {worst.step}. A checkpoint can be saved in the background, "
        "and garbage can be collected on all ranks at once."
    )
    detail = sentences(detail, more if may_last and not job.named else "")
    return [Cause(Finding("pauses", title, detail, numbers), advice)]


def _heavy_stage(job: Stragglers, stage: HeavyStage) -> Cause:
    who, numbers = job.who(stage.ranks), {"ranks": stage.ranks, "factor": stage.factor}
    measured = sentences(
        _waited_for(job, stage.ranks),
        f"The stage works {stage.factor:.2f} times as long as a typical one.",
    )
    move = f"move layers from the stage of {who} to the other stages."
    if stage.evidence:
        title, detail = f"The pipeline stage of {who} has more work", _EVIDENCE[stage.evidence]
        return Cause(Finding("heavy_stage", title, f"{measured} {detail}", numbers), capital(move))
    hardware = "node" if stage.ranks[1:] else "GPU"
    title = f"The pipeline stage of {who} holds up the others"
    detail = f"{measured} These data cannot tell whether it has more work or a slow {hardware}."
    advice = f"Run the stage of {who} on another {hardware}. If it stays slow, {move}"
    return Cause(Finding("stage_or_hardware", title, detail, numbers), advice)


def _slightly_slow(job: Stragglers) -> Cause:
    factors = job.pace.slightly_slow
    ranks, factor = factors.index.tolist(), float(factors.median())
    who, works = job.who(ranks), "work" if ranks[1:] else "works"
    title = f"{capital(who)} steadily {works} {factor:.2f} times as long as the others"
    detail = sentences(_waited_for(job, ranks), "Healthy GPUs can differ by nearly as much.")
    finding = Finding("slightly_slow", title, detail, {"ranks": ranks, "factor": factor})
    return Cause(finding, f"Compare the clocks and the power limit of {who} with the others'.")


def _lighter(job: Stragglers) -> Cause:
    ranks, factor = job.lighter.index.tolist(), float(job.lighter.median())
    who, works = job.who(ranks), "work" if ranks[1:] else "works"
    title = f"{capital(who)} {works} only {factor:.2f} times as long as the others"
    detail = "Either the work is shared out unevenly, or all the other ranks are slow."
    advice = f"Check that {who} {'get' if ranks[1:] else 'gets'} as much work, and the same GPU."
    return Cause(Finding("less_work", title, detail, {"ranks": ranks, "factor": factor}), advice)


def _hidden_wait(job: Stragglers) -> list[Cause]:
    if not (found := job.context["hidden_wait"]):
        return []
    ranks, longer, inside = (
        found["ranks"],
        shorten(found["longer"], 50),
        shorten(found["inside"], 50),
    )
    who, takes = job.who(ranks), "take" if ranks[1:] else "takes"
    title = f"The ranks may be waiting for {who} inside {inside}"
    detail = (
        f"In {len(found['steps']):,} of {count(job.step_count, 'step')}, {who} {takes} "
        f"longer than the others in {longer}, and as much less in {inside}. That is "
        f"{percent(found['share'])} of the time. A slow rank looks so if the waiting is no call of "
        "its own."
    )
    if 2 * len(ranks) > len(job.work):
        title = f"The ranks may be waiting for each other inside {inside}"
        detail = (
            f"Whichever ranks take longer in {longer} take as much less in {inside}. That is "
            f"{percent(found['share'])} of the time."
        )
        who = "some ranks"
    advice = f"Find out why {longer} takes longer on {who}."
    return [Cause(Finding("hidden_wait", title, detail, found), advice)]


def _moving(job: Stragglers) -> Cause:
    relative = job.work.div(job.work.median(axis=1), axis=0)
    finding = Finding(
        "moving_delay",
        "The delay moves from rank to rank, as with uneven batches",
        f"In {count(job.work.shape[1], 'step')}, "
        f"{count(relative.idxmax().nunique(), 'different rank')} took the longest. Waiting for "
        f"them takes {percent(job.moving_delay)} of a typical step.",
        {"share": job.moving_delay},
    )
    advice = "Balance the batches, as by their numbers of tokens. Check garbage collection too."
    return Cause(finding, advice)


def _links(job: Stragglers) -> list[Cause]:
    if (links := job.slow_links).empty:
        return []
    worst = links.loc[links.transfer.idxmax()]
    names = listing((shorten(name) for name in links.link.unique()), limit=4)
    detail = (
        f"Once all sides are there, {shorten(worst.op)} takes {duration(worst.transfer)}, against "
        f"{duration(worst.usual)} where others make the same call. That is a slow link, unless it "
        "carries more data."
    )
    numbers = {"links": links.link.tolist()}
    finding = Finding("slow_link", f"Transfers are slow in {names}", detail, numbers)
    return [Cause(finding, f"Measure the bandwidth of {names} with nccl-tests.")]


def _unexplained(job: Stragglers, is_explained: bool) -> list[Cause]:
    """Large waiting is a finding, even if no verdict says why."""
    bubble = job.context["bubble"] / (1 + job.context["bubble"])
    allowed = bubble + _BEYOND_THE_BUBBLE if job.is_pipeline else LARGE
    if job.unexplained_wait < LARGE and (is_explained or job.waiting_share < allowed):
        return []
    title = f"The ranks wait for {percent(job.waiting_share)} of the time"
    advice = "Compare the ranks' timelines just before the calls in which they wait longest."
    if len(top := job.waited_for.head(1).query("share > 0.5")):
        who = job.who(top["rank"].tolist())
        title += f", mostly for {who}"
        advice = f"Look at what {who} does just before each call to the other ranks."
    (waiting,) = _who_waits(job)
    why = "No difference in their recorded work explains it." if job.can_judge else ""
    detail = sentences(
        str(waiting), "The findings above explain only a part." if is_explained else why
    )
    return [Cause(Finding("unexplained_waiting", title, detail, waiting.numbers), advice)]


def _no_straggler(job: Stragglers) -> AllClear:
    bound = np.ceil(100 * job.ranks.high.max() + 0.1) / 100  # rounding must not tighten it
    evidence = (
        f"In an ordinary step, no rank works more than {job.ranks.factor.max():.2f} times as long "
        f"as its peers. A factor above {bound:.2f} is ruled out."
    )
    title, question = "No slow worker was found", "whether a rank is slow"
    return AllClear("no_straggler", title, evidence, question=question)


def _slowdown(job: Stragglers) -> Finding:
    estimate, low, high = job.slowdown or (1, 1, 1)
    title = f"A step takes about {estimate:.2f} times as long as with no rank slower than usual"
    detail = (
        f"The range is {low:.2f} to {high:.2f}. The high end holds if the slowest rank's extra "
        "work can be removed. The low end holds if that work can only be shared out"
        + (", and the pipeline must still fill and drain." if job.context["bubble"] else ".")
    )
    return Finding("slowdown", title, detail, {"slowdown": estimate, "low": low, "high": high})


def _who_waits(job: Stragglers) -> list[Finding]:
    each = job.by_rank
    if not each.wait.sum() > 0:
        return []
    title = (
        f"In {'a step' if job.has_steps else 'the recording'}, a rank waits "
        f"{duration(each.wait.mean())} for the others, and transfers take "
        f"{duration(each.transfer.mean())}"
    )
    is_known = job.waited_for.share.sum() >= 0.5  # or else the known part would mislead
    notable = job.waited_for.head(3 * is_known).loc[lambda top: top.share >= NOTABLE]
    shares = listing(
        f"{percent(row.share)} is for {job.who([row.rank])}" for row in notable.itertuples()
    )
    detail = sentences(
        f"Of all waiting, {shares}." if shares else "",
        "A rank that has waited is late itself, so it need not be slow."
        if len(notable) > 1
        else "",
        "In a pipeline, filling and draining make some waiting unavoidable."
        if job.is_pipeline
        else "",
        "Waiting for a rank that was not recorded counts as transfer."
        if job.context["missing"]
        else "",
        "" if is_known else "For most of that, the records do not say who is waited for.",
    )
    waited_for = dict(zip(notable["rank"], notable.share, strict=True))
    numbers = {"wait": each.wait.mean(), "share": job.waiting_share, "waited_for": waited_for}
    return [Finding("waiting", title, detail, numbers)]
