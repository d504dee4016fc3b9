"""From a job and its waits to the root causes of a hang (docs/hangs.md)."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from analysis_utils.collectives.job import Call, Job, element_counts
from analysis_utils.collectives.waits import (
    Transfer,
    Wait,
    dead_ends,
    is_send,
    may_be_rooted,
    quiet_ranks,
)

_FAULTS = {"op": "op_mismatch", "sizes": "size_mismatch", "dtypes": "dtype_mismatch"}
_MAY_BE_UNEVEN = re.compile(r"all_?to_?all|(?:^|:)_?(?:gather|scatter)|_v$")
# Some back ends record each rank's own input to an uneven all_gather. NCCL and gloo would hang.
_UNEVEN_GATHER = re.compile(r"(?:^|:)all_gather$")
_HANGS_IF_UNEVEN = re.compile(r"(?:nccl:|gloo:)?\w+$")
_ANY = -1

_MOST_COMPARED = 64
_FEWEST_TO_GUESS_SIZE = 3


@dataclass(frozen=True)
class Side:
    """The ranks that did the same at a call."""

    ranks: list[int]
    standing: str
    entry: Any
    """The first such rank's entry for the call, or its next one; None if it has neither."""


@dataclass(frozen=True)
class Cause:
    fault: str
    call: Call
    entry: Any
    """A typical entry for the call."""
    suspects: list[int]
    sides: list[Side]
    is_ambiguous: bool = False
    is_cycle: bool = False
    unanswered: list[Transfer] = field(default_factory=list)
    """The sends and receives involved that have no partner."""
    totals: tuple[int, int] | None = None
    """The elements sent and awaited in an all_to_all, if those differ."""


def diagnose(job: Job, waits: list[Wait]) -> list[Cause]:
    """The root causes, the best supported first."""
    if found := _first_mismatches(job):
        return [_mismatch(job, call, column) for call, column in found]
    if not waits:
        return []
    if unequal := _unequal_transfers(job, waits):
        return unequal
    waiting_for = defaultdict(list)
    for wait in waits:
        for rank in wait.needs:
            waiting_for[rank].append(wait)

    causes, absent = [], defaultdict(list)
    for ranks, their_waits in dead_ends(job, waits):
        if their_waits:
            causes.append(_knot(job, ranks, their_waits))
        else:
            # The call nearest the root: the one that waits for the fewest others.
            wait = min(
                waiting_for[ranks[0]],
                key=lambda w: (ranks[0] in w.perhaps, w.entry.is_p2p, len(w.blockers), w.call),
            )
            absent[id(wait), ranks[0] in job.dumps].append((ranks[0], wait))
    causes += [_absence(job, pairs[0][1], [rank for rank, _ in pairs]) for pairs in absent.values()]
    if job.log:
        causes = _as_far_as_a_log_shows(job, waits, causes)
    causes = [_with_totals(job, cause) for cause in causes]
    # A lost dump may be a victim's, so evidence inside the dumps comes first.
    return sorted(
        causes,
        key=lambda c: (not c.suspects and not c.is_cycle, c.fault == "no_dump", c.suspects, c.call),
    )


def _with_totals(job: Job, cause: Cause) -> Cause:
    """The ranks' parts of an all_to_all may differ, but all that is sent must be received."""
    group, seq = cause.call.group, cause.call.seq
    if cause.fault != "stalled" or cause.entry.received < 0 or not job.knows_every_member(group):
        return cause
    totals = job.totals(group)
    unequal = totals[totals.sent != totals.received]
    # If a call finished with unequal totals, this release does not record all the tensors.
    if seq not in unequal.index or not unequal.pending.all():
        return cause
    both = int(unequal.sent[seq]), int(unequal.received[seq])
    return replace(cause, fault="size_mismatch", is_ambiguous=True, totals=both)


def _sides(job: Job, call: Call) -> list[Side]:
    standings = job.standings(call)
    at_call = job.in_group(call.group).loc[lambda rows: rows.seq == call.seq]
    codes = _signatures(at_call)
    # An entry that states no size or type sides with the majority.
    codes = codes.mask(codes < 0).apply(lambda column: column.fillna(column.mode().min())).fillna(0)
    signature = dict(zip(codes.index, codes.itertuples(index=False), strict=True))
    disagree = len(set(signature.values())) > 1

    grouped = defaultdict(list)
    for rank, (standing, entry) in standings.items():
        if entry is None:
            key: Any = standing
        elif entry.seq == call.seq:
            key = signature[entry.Index] if disagree else standing
        else:
            key = (entry.seq, entry.op, entry.sizes) if job.is_pasted else standing
        grouped[key].append(rank)
    sides = [Side(ranks, *standings[ranks[0]]) for ranks in grouped.values()]
    return sorted(
        sides, key=lambda side: (-len(side.ranks), side.standing != "waiting", side.ranks)
    )


def _mismatch(job: Job, call: Call, column: str) -> Cause:
    sides = [side for side in _sides(job, call) if side.entry is not None]
    largest, *others = [side for side in sides if side.entry.seq == call.seq]
    codes = _signatures(job.in_group(call.group).loc[lambda rows: rows.seq == call.seq])
    votes = codes[column][codes[column] >= 0].value_counts()  # of the entries that state it
    is_tie = len(others[0].ranks) == len(largest.ranks) or votes.iloc[0] == votes.iloc[1]
    # The minority of a few ranks need not be the minority of their group.
    is_open = is_tie or job.is_mostly_silent(call.group)
    suspects = [] if is_open else sorted(rank for side in others for rank in side.ranks)
    shown = [side for side in sides if side.entry.seq == call.seq or job.is_pasted]
    return Cause(_FAULTS[column], call, largest.entry, suspects, shown, bool(is_open))


def _wait_sides(job: Job, wait: Wait, absent: list[int]) -> list[Side]:
    if wait.entry.is_p2p:
        sides = [Side(wait.waiting, "waiting", wait.entry)]
        for peer, entry in {transfer.peer: transfer.partner for transfer in wait.transfers}.items():
            if entry is not None and peer not in absent:
                sides.append(Side([peer], "waiting" if entry.pending else "finished", entry))
    else:
        sides = _sides(job, wait.call)
    if unseen := sorted(set(absent) - {rank for side in sides for rank in side.ranks}):
        sides.append(Side(unseen, "never called" if unseen[0] in job.dumps else "no dump", None))
    return sides


def _absence(job: Job, wait: Wait, ranks: list[int]) -> Cause:
    fault = "missing_call" if ranks[0] in job.dumps else "no_dump"
    are_needed = set(ranks) <= set(job.members(wait.call.group)) and set(ranks) <= {*wait.blockers}
    is_guess = len(ranks) > 1 and not are_needed
    is_guess |= fault == "no_dump" and _says_little_by_silence(job)
    sides = _wait_sides(job, wait, ranks)
    unanswered = [
        transfer
        for transfer in wait.transfers
        if transfer.peer in ranks and transfer.partner is None
    ]
    suspects = [] if is_guess else ranks
    return Cause(fault, wait.call, wait.entry, suspects, sides, is_guess, unanswered=unanswered)


def _says_little_by_silence(job: Job) -> bool:
    """If many or scattered ranks are silent, it is likelier that some output was not collected."""
    if not may_be_one_host(job.without_dump):
        return True
    if not job.log:
        return job.is_mostly_silent()
    # People paste a part of a log. Lines of ranks 1 and 2 alone do not make a job of three.
    knows_size = job.log.get("states_size") or job.log.get("shows_every_rank")
    is_a_scrap = len(job.dumps) < _FEWEST_TO_GUESS_SIZE and not knows_size
    return is_a_scrap or len(job.without_dump) >= max(job.world_size / 2, 2)


def may_be_one_host(ranks: list[int]) -> bool:
    """One rank, or a block such as ranks 8 to 15."""
    return ranks[-1] - ranks[0] + 1 == len(ranks) and ranks[0] % len(ranks) == 0


def _as_far_as_a_log_shows(job: Job, waits: list[Wait], causes: list[Cause]) -> list[Cause]:
    """A rank that is in no call of the log may be stuck in one that had not timed out yet."""
    groups = {wait.call.group for wait in waits}
    is_plain = len(groups) == 1 and not any(wait.entry.is_p2p for wait in waits)
    needed = {rank for wait in waits for rank in wait.blockers}
    quiet, checked = quiet_ranks(job), []
    # A silent rank may be stuck in a call that has stalled, like the others there.
    stalls = [cause for cause in causes if cause.fault == "stalled"]
    for cause in [*stalls, *(cause for cause in causes if cause.fault != "stalled")]:
        if cause.fault == "stalled" or cause.is_cycle:
            is_sure = job.log["names_groups"] and not cause.is_cycle
        else:
            is_sure = len(quiet) == 1 or (is_plain and set(cause.suspects) <= needed)
            is_sure &= not job.log["is_partial"] and not (stalls and cause.fault == "no_dump")
        has_doubts = cause.suspects and (not is_sure or job.is_mostly_silent())
        checked.append(replace(cause, suspects=[], is_ambiguous=True) if has_doubts else cause)
    if len(waits) == 1 or any(cause.suspects for cause in checked):
        return [cause for cause in checked if cause.suspects] or checked[:1]
    return [replace(checked[0], is_ambiguous=True)]


def _unequal_transfers(job: Job, waits: list[Wait]) -> list[Cause]:
    causes = {}
    for transfer in (transfer for wait in waits for transfer in wait.transfers if transfer.differs):
        are_single = (
            transfer.entry.batch < 0
            and transfer.partner.batch < 0
            and job.is_open(transfer.partner)
        )
        if not transfer.is_sure and not are_single:
            continue
        pair = sorted([transfer.entry, transfer.partner], key=is_send, reverse=True)
        odd = _only_one_out_of_step(job, [entry.rank for entry in pair])
        sides = [Side([e.rank], "waiting" if e.pending else "finished", e) for e in pair]
        call, suspects = (
            Call(transfer.entry.group, transfer.entry.seq),
            [] if odd is None else [odd],
        )
        cause = Cause("size_mismatch", call, pair[0], suspects, sides, not suspects)
        causes[pair[0].Index] = cause
    return sorted(causes.values(), key=lambda cause: (not cause.suspects, cause.entry.created_ns))


def _knot(job: Job, ranks: list[int], waits: list[Wait]) -> Cause:
    """Calls that wait for nothing outside themselves: one has stalled, or they are deadlocked."""
    entered = [wait for wait in waits if not wait.blockers]
    if left_behind := [wait for wait in entered if wait.passed]:
        return _stalled(job, left_behind[0])
    unanswered = [
        transfer for wait in waits for transfer in wait.transfers if transfer.partner is None
    ]
    odd = _only_one_out_of_step(job, ranks) if len(entered) < len(waits) else None
    if odd is not None or not entered:
        return replace(_cycle(job, ranks, waits, odd), unanswered=unanswered)
    return replace(_stalled(job, min(entered, key=lambda w: w.entry.is_p2p)), unanswered=unanswered)


def _stalled(job: Job, wait: Wait) -> Cause:
    # Those that others left behind are suspects, unless they may be the majority.
    silent = set() if wait.entry.is_p2p else set(job.members(wait.call.group)) - job.dumps
    is_behind = len(wait.passed) >= len(wait.waiting) + len(silent)
    if may_be_rooted(wait.entry):  # then they may only wait for a rank that is not shown
        is_behind &= job.knows_every_member(wait.call.group) and not silent
    suspects = wait.waiting if is_behind else []
    is_ambiguous = bool(wait.passed) and not is_behind
    return Cause(
        "stalled", wait.call, wait.entry, suspects, _wait_sides(job, wait, []), is_ambiguous
    )


def _cycle(job: Job, ranks: list[int], waits: list[Wait], out_of_step: int | None) -> Cause:
    """Ranks that wait for each other in different calls: someone skipped one, or swapped two."""
    inside = set(ranks)
    sides = [
        Side([r for r in wait.waiting if r in inside], "waiting", wait.entry) for wait in waits
    ]
    sides.sort(key=lambda side: (-len(side.ranks), side.ranks))
    suspects = _odd_side(job, sides) if out_of_step is None else [out_of_step]
    skipped = next((w for w in waits if set(suspects) & set(w.blockers)), waits[0])
    return Cause(
        "missing_call", skipped.call, skipped.entry, suspects, sides, not suspects, is_cycle=True
    )


def _odd_side(job: Job, sides: list[Side]) -> list[int]:
    """A missing send looks like a receive too many, so this holds among collectives only."""
    if any(side.entry.is_p2p for side in sides):
        return []
    odd = [side for side in sides if not _is_routine(job, side.entry)]
    if len(odd) != 1:
        odd = sides[1:] if len(sides) == 2 and len(sides[0].ranks) > len(sides[1].ranks) else []
    return odd[0].ranks if odd else []


def _signatures(entries: pd.DataFrame) -> pd.DataFrame:
    """Codes for what must agree within a call; -1 where anything goes."""

    def op_is(test: Callable[[str], object]) -> np.ndarray:
        return _per_value(entries.op, lambda op: bool(test(op))).astype(bool)

    has_hung = op_is(_HANGS_IF_UNEVEN.match) & entries.pending.to_numpy()
    is_uneven = op_is(_MAY_BE_UNEVEN.search) | (op_is(_UNEVEN_GATHER.search) & ~has_hung)
    codes = {
        "op": _codes(entries.op, lambda op: op.rpartition(":")[2]),
        "sizes": np.where(is_uneven, _ANY, _codes(entries.sizes, element_counts)),
        "dtypes": _codes(entries["dtypes"], lambda names: ",".join(sorted(set(names.split(", "))))),
    }
    return pd.DataFrame(codes, entries.index)


def _per_value(column: pd.Series, function: Callable[[str], object]) -> np.ndarray:
    codes, values = pd.factorize(column)
    return np.array([function(value) for value in values])[codes]


def _codes(column: pd.Series, key: Callable[[str], str]) -> np.ndarray:
    known = {"": _ANY}
    return _per_value(column, lambda value: known.setdefault(key(value), len(known))).astype(
        np.int32
    )


def _first_mismatches(job: Job) -> list[tuple[Call, str]]:
    """Each group's first disagreement and the column that differs, earliest first.

    One that a member reached only after another disagreement is its consequence, and is left out.
    """
    entries = job.collectives[~job.collectives.duplicated(["rank", "group", "seq"])]
    codes = _signatures(entries)
    calls = (
        codes.where(codes != _ANY)
        .astype(np.float32)
        .groupby([entries.group, entries.seq], observed=True)
    )
    differs = calls.min() < calls.max()
    firsts = differs[differs.any(axis=1)].groupby(level=0, observed=True).head(1)
    if firsts.empty:
        return []
    involved = entries[pd.MultiIndex.from_frame(entries[["group", "seq"]]).isin(firsts.index)]
    is_later = involved["rank"].duplicated()
    about = involved.assign(is_later=is_later).groupby(["group", "seq"], observed=True)
    order = about.agg(is_later=("is_later", "any"), time=("created_ns", "min")).sort_values(
        ["is_later", "time"], kind="stable"
    )
    roots = order.index[~order.is_later] if not order.is_later.all() else order.index[:1]
    return [(Call(group, int(seq)), firsts.loc[group, seq].idxmax()) for group, seq in roots]


def _only_one_out_of_step(job: Job, ranks: list[int]) -> int | None:
    """The rank that repeated its calls and then departed from them, if all the others kept on."""
    if len(ranks) > _MOST_COMPARED:
        return None
    kept = {rank: _share_that_repeats(job, rank) for rank in ranks}
    departed = [rank for rank, share in kept.items() if share < 1]
    return departed[0] if len(departed) == 1 and kept[departed[0]] > 0.5 else None


def _share_that_repeats(job: Job, rank: int) -> float:
    """How far, from its start, a rank's history is at least two rounds of one cycle."""
    history = job.entries.iloc[job.rows_of[rank]]
    if history.pending.all():
        return 0
    # All-to-all sizes change from step to step.
    sizes = history.sizes.astype(str).where(history.is_p2p, "")
    calls = list(zip(history.group, history.op, sizes, strict=True))[
        len(history) // 10 :
    ]  # less the set-up
    borders, longest = [0], 0
    for i in range(1, len(calls)):  # Knuth, Morris and Pratt's table
        border = borders[-1]
        while border and calls[i] != calls[border]:
            border = borders[border - 1]
        borders.append(border + (calls[i] == calls[border]))
        longest = i + 1 if 2 * borders[-1] >= i + 1 else longest
    return longest / len(calls)


def _is_routine(job: Job, entry: Any) -> bool:
    """Whether this rank has made this call after the same one before."""
    history = job.entries.iloc[job.rows_of[entry.rank]].loc[: entry.Index]
    calls = list(zip(history.group, history.op, strict=True))
    return len(calls) < 3 or (calls[-2], calls[-1]) in set(pairwise(calls[:-1]))
