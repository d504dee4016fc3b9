"""The waits of a whole job, from a profiler trace of each rank or from a table of timers."""

import re

import numpy as np
import pandas as pd

from analysis_utils import wording
from analysis_utils.errors import InputError
from analysis_utils.files.sources import Source
from analysis_utils.files.tables import SECONDS_PER, join_files
from analysis_utils.profiler import communication, job, matching, ranks
from analysis_utils.profiler.timeline import each_timeline
from analysis_utils.ring import timer_columns, timer_rows
from analysis_utils.runs import Reading

_WHOLE_STEP = re.compile(
    r"(?:(?:train(?:ing)?|total|full|whole|time)[-_ /]?)?"
    r"(?:step|iter|iteration|total|wall(?:[-_ ]?clock)?|batch|loop|e2e|time|duration|elapsed)"
    r"(?:[-_ ]?(?:time|total|duration))?",
    re.IGNORECASE,
)
_CELL = ["rank", "step"]


def of_traces(sources: list[Source]) -> Reading:
    found, notes = [], list[str]()
    for _, timeline in each_timeline(sources, notes):
        if timeline.rank is None and sources[1:]:
            raise timeline.source.error(f"states no rank. {ranks.NAME_THEM}")
        timeline.rank = timeline.rank or 0
        found.append(ranks.timings_of(timeline))
    if not any(len(timings.calls) for timings in found):
        raise InputError(f"{sources[0].path}: no trace holds a call to other ranks that we know.")
    calls, context = ranks.job_of(found)
    if absent := context["missing"]:
        notes.append(f"There is no trace of rank {wording.ranges(absent)}.")
    return _as_waits(calls), notes, {"job": context}


def _as_waits(calls: pd.DataFrame) -> pd.DataFrame:
    """With the columns of a ring's profile first. The operation is the phase."""
    table = calls.rename(columns={"op": "phase", "wait": "seconds"}).assign(buffer="")
    columns = ["rank", "phase", "buffer", "step", "seconds", "line", "transfer", "waited_for"]
    return table[columns].astype({"phase": "category", "buffer": "category"})


def of_tables(sources: list[Source], unit: str | None) -> Reading:
    if unit is not None and unit not in SECONDS_PER:
        raise sources[0].error(f"the unit is s, ms, us or ns, not {unit!r}.")
    table, notes = join_files(sources, lambda source: timer_columns.read_one(source, unit))
    table, roster = timer_rows.numbered(table.reset_index(drop=True), notes)
    table = timer_rows.without_copies(table, notes)
    timer_rows.check_one_run(table, sources[0].path.parent)
    table = table.sort_values("start", kind="stable") if "start" in table else table
    is_call = table.op.isin(list(filter(communication.is_a_call, table.op.unique())))
    is_whole = table.op.isin(_whole_steps(table))
    work = table[~is_call & ~is_whole].rename(columns={"duration": "seconds"})
    steps = _steps(table, is_call, is_whole, roster.stages)
    calls = _calls(table[is_call], roster)
    calls, context = job.assembled(calls, steps, work, roster, timer_rows.cut_short(table))
    kinds = ("calls to other ranks", is_call), ("the whole step", is_whole)
    for role, rows in (*kinds, ("work", ~is_call & ~is_whole)):
        if rows.any():
            listed = wording.listing(map(wording.shorten, table.op[rows].unique()), limit=12)
            notes.append(f"Took {listed} for {role}.")
    return _as_waits(calls), notes, {"job": context | {"has_steps": True, "from_traces": False}}


def _calls(rows: pd.DataFrame, roster: job.Roster) -> pd.DataFrame:
    # In a pipeline only the table can say who shares a call. If it does not, none is matched.
    alone = "rank " + rows["rank"].astype(str) if roster.stages else pd.Series("", rows.index)
    calls = rows.assign(
        blocked=rows.duration,
        group=rows.get("group", alone).fillna(""),
        stream="",
        seq=-1,
        size=rows.get("size", pd.Series(0, rows.index)).fillna(0),
    )
    given = rows.get("peer", pd.Series(-1, rows.index)).fillna(-1).clip(-1, matching.MOST_RANKS)
    members = calls.groupby("group")["rank"].unique().map(sorted)
    places = {(group, i): rank for group, own in members.items() for i, rank in enumerate(own)}
    readings = [given]
    if (given >= 0).any():  # a peer may be a place in its group
        pairs = zip(calls.group, given, strict=True)
        readings.append(pd.Series([places.get(pair, -1) for pair in pairs], rows.index))
    return calls.assign(peer=matching.best_peers(calls, readings))


def _whole_steps(table: pd.DataFrame) -> list[str]:
    """The timers that are named like a whole step, and last as long as any other one.

    So a short timer called "step" is the optimizer's.
    """
    totals = table.groupby([*_CELL, "op"]).duration.sum().groupby("op")
    usual = totals.median()[totals.size() >= totals.size().max() / 2]
    named = [op for op in usual.index if _WHOLE_STEP.fullmatch(op)]
    longest_part = usual.drop(named).max()
    return [op for op in named if not usual[op] < max(longest_part, usual[named].max() / 2)]


def _steps(
    table: pd.DataFrame, is_call: pd.Series, is_whole: pd.Series, stages: dict[int, int]
) -> pd.DataFrame:
    """The `length` and the `work` of each rank's steps, from whichever timers there are."""
    keys = [table["rank"], table.step]
    blocked = table.duration.where(is_call, 0).groupby(keys).sum()
    work = table.duration.mask(is_call | is_whole, 0).groupby(keys).sum()
    length = work + blocked
    if is_whole.any():
        length = table.duration.where(is_whole).groupby(keys).max().fillna(length)
        work = np.maximum(work, length - blocked)
    else:
        if "start" in table:
            ends = table.start + table.duration
            length = np.fmax(ends.groupby(keys).max() - table.start.groupby(keys).min(), work)
            blocked = np.minimum(blocked, length - work)  # a send and a receive may overlap
        untimed = _untimed(work, blocked, stages)
        work, length = (
            work + untimed,
            np.maximum(length, (work + blocked + untimed) * (untimed > 0)),
        )
    return pd.DataFrame({"length": length, "work": work}).reset_index()


def _untimed(work: pd.Series, blocked: pd.Series, stages: dict[int, int]) -> pd.Series:
    """For each rank's step, the time that it spent on something which no timer covers.

    Ranks keep step with each other. So that time shows as less waiting than its peers have, with
    timers that add up to less than theirs.
    """
    rank, step = (work.index.get_level_values(level) for level in (0, 1))
    peers = [rank.map(lambda rank: stages.get(rank, 0)), step]

    def below_peers(seconds: pd.Series) -> pd.Series:
        return seconds.groupby(peers).transform("quantile", 0.5, interpolation="higher") - seconds

    total = work + blocked
    # What a rank does after a step's last call, such as logging, the others wait for in the next.
    surplus = total - total.groupby(peers).transform("quantile", 0.5, interpolation="lower")
    carried = surplus.clip(lower=0).groupby(level=0).shift(fill_value=0)
    untimed = np.minimum(below_peers(total) - carried, below_peers(blocked))
    return untimed.where((untimed > 0.02 * total) & (work > 0), 0)
