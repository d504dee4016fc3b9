"""The waits of a whole job, from a profiler trace of each rank or from a table of timers."""

import pandas as pd

from analysis_utils import wording
from analysis_utils.errors import InputError
from analysis_utils.files.sources import Source
from analysis_utils.files.tables import SECONDS_PER, join_files
from analysis_utils.profiler import job, matching, ranks
from analysis_utils.profiler.numbering import named_rank, ranks_in_names
from analysis_utils.profiler.timeline import each_timeline
from analysis_utils.ring import timer_columns, timer_roles, timer_rows, timer_steps
from analysis_utils.ring.timer_roles import CALL, SUM, WHOLE, WORK
from analysis_utils.runs import Reading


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
    paths = [source.path for source in sources]
    in_names = [named_rank(paths[0]) or 0] if len(paths) == 1 else ranks_in_names(paths) or []
    rank_of = dict(zip(sources, in_names, strict=False))
    table, notes = join_files(
        sources, lambda source: timer_columns.read_one(source, unit, rank_of.get(source))
    )
    table, roster = timer_rows.numbered(table.reset_index(drop=True), notes)
    table = timer_rows.without_copies(table, notes)
    timer_rows.check_one_run(table, sources[0].path.parent)
    table = timer_rows.in_one_series(table, notes)
    grid = timer_roles.by_step(table)
    if totals := timer_roles.running_totals(grid):
        table = timer_roles.each_steps_own(table, totals)
        grid = timer_roles.by_step(table)
        notes.append(
            f"Took {_listed(totals)} for a running total, and used its rise in each step. That "
            "leaves out the first step."
        )
    role = table.op.map(roles := timer_roles.roles(table, grid))
    for kind in (CALL, WHOLE, SUM, WORK):
        if names := [op for op, own in roles.items() if own == kind]:
            notes.append(f"Took {_listed(names)} for {kind}.")
    table = table.assign(role=role)[role != SUM]
    table = table.sort_values("start", kind="stable") if "start" in table else table
    steps = timer_steps.steps_of(table, table.role == CALL, table.role == WHOLE, roster.stages)
    work = table[table.role == WORK].rename(columns={"duration": "seconds"})
    calls = _calls(table[table.role == CALL], roster)
    calls, context = job.assembled(calls, steps, work, roster, timer_rows.cut_short(table))
    context |= {
        "has_steps": True,
        "from_traces": False,
        "are_running_means": timer_roles.are_running_means(grid),
        "loads": _medians(table, timer_columns.LOAD),
        "rates": _medians(table, timer_columns.RATE),
        "device": wording.listing(sorted(set(table.get("device", pd.Series()).dropna()) - {""})),
    }
    return _as_waits(calls), notes, {"job": context}


def _medians(table: pd.DataFrame, prefix: str) -> dict[str, float]:
    medians = table.filter(regex=f"^{prefix}").median().dropna()
    return {name.removeprefix(prefix): value for name, value in medians.items()}


def _listed(names: list[str]) -> str:
    return wording.listing(map(wording.shorten, names), limit=12)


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
