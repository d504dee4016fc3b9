"""The waits of a whole job, from a profiler trace of each rank or from a table of timers."""

import re
from typing import Any

import numpy as np
import pandas as pd

from analysis_utils import wording
from analysis_utils.errors import InputError
from analysis_utils.files import limits, records, scanner
from analysis_utils.files.sources import Source
from analysis_utils.files.tables import SECONDS_PER, Table, join_files, key, labels, numbers, words
from analysis_utils.profiler import ranks
from analysis_utils.profiler.timeline import each_timeline
from analysis_utils.runs import Reading, dropped, premise

_NAMES = {
    "rank": "rank globalrank worldrank rankid worker",
    "step": "step iteration iter globalstep stepid",
    "op": "op optype operation opname name event timer phase",
    "duration": "duration dur elapsed elapsedtime time seconds latency",
    "start": "start startts starttime ts begin",
    "stage": "stage pprank ppstage pipelinestage pipelinerank",
    "group": "group processgroup",
    "peer": "peer",
}
_NEEDED = ["rank", "step", "op", "duration"]
# Clipping the gradients takes an all-reduce of their norm.
_COMMUNICATES = (
    r"send|rec[ve]|reduce|gather|scatter|broadcast|barrier|all.?(?:to|2).?all|comm|wait|sync|nccl"
    r"|p2p|clip"
)
_WHOLE_STEP = r"(?:train(?:ing)?[-_ ]?)?(?:step|iter|iteration|total)(?:[-_ ]?time)?"


def of_traces(sources: list[Source]) -> Reading:
    found, notes, world_size = {}, list[str](), None
    for number, timeline in each_timeline(sources, notes):
        if number in found:
            notes.append(f"Left out {timeline.source.name}: rank {number} has an earlier trace.")
            continue
        found[number], world_size = ranks.timings_of(timeline), timeline.world_size
    if not any(len(timings.calls) for timings in found.values()):
        raise InputError(f"{sources[0].path}: no trace holds a call of NCCL, RCCL or gloo.")
    calls, context = ranks.job_of(found)
    if absent := ranks.missing_ranks(list(found), world_size):
        notes.append(
            f"There is no trace of rank {wording.ranges(absent)}, which may be the slow one."
        )
    if not context["has_steps"]:
        notes.append("The profiler counted no steps, so equal numbers of calls stand for them.")
    return _as_waits(calls), notes, {"job": context | {"missing": absent}}


def _as_waits(calls: pd.DataFrame) -> pd.DataFrame:
    """With the columns of a ring's profile first. The operation is the phase."""
    table = calls.rename(columns={"op": "phase", "wait": "seconds"}).assign(buffer="")
    columns = ["rank", "phase", "buffer", "step", "seconds", "line", "transfer", "waited_for"]
    return table[columns].astype({"phase": "category", "buffer": "category"})


def _roles(names: list[str]) -> dict[str, str]:
    """For each of `_NAMES`, the column that has it. A time's name may end in its unit."""
    bare = {key(name): name for name in names}
    bare = {"".join(words(name)[:-1]): name for name in names if _unit(name)} | bare
    known = {
        role: [bare[a] for a in aliases.split() if a in bare] for role, aliases in _NAMES.items()
    }
    return {role: columns[0] for role, columns in known.items() if columns}


def _unit(name: str) -> str | None:
    return next((word for word in words(name)[-1:] if word in SECONDS_PER), None)


def _is_header(names: list[str]) -> bool:
    return _roles(names).keys() >= set(_NEEDED)


def is_a_table(source: Source) -> bool:
    if source.frame is not None:
        return _is_header(list(source.frame))
    if not re.search("rank|worker", source.top, re.IGNORECASE):
        return False
    return _is_header(records.json_keys(source)) or bool(scanner.find_header(source, _is_header))


def _cells(source: Source) -> Table:
    if source.frame is not None:
        return Table(source.frame)
    if _is_header(records.json_keys(source)) or not (
        header := scanner.find_header(source, _is_header)
    ):
        return records.read_json(source, _is_header)
    return scanner.tables(source, header)[0]


def _read_one(source: Source, unit: str | None) -> tuple[pd.DataFrame, list[str]]:
    found = _cells(source)
    cells, roles, notes = found.cells, _roles(list(found.cells)), found.notes
    if cells.empty or not _is_header(list(cells)):
        raise source.error("holds no timer.")
    if {"phase", "buffer", "line"} <= set(cells):
        raise source.error(
            "is a tidy table of waits, and no table of timers. As CSV it lacks what the analysis "
            "needs, so save it as .parquet."
        )
    stated = _unit(roles["duration"])
    if unit and stated and SECONDS_PER[unit] != SECONDS_PER[stated]:
        raise source.error(
            f"the column {roles['duration']} states its unit, and that is not {unit}."
        )
    if not (unit or stated):
        notes.append(
            premise(f"The column {roles['duration']} states no unit, and is read as seconds.")
        )
    table = pd.DataFrame({"op": labels(cells[roles["op"]]).astype(str), "line": cells.index})
    for role in roles.keys() & {"rank", "step", "stage", "peer"}:
        table[role] = numbers(cells[roles[role]], source, whole=True)
    for role in roles.keys() & {"duration", "start"}:
        per_unit = SECONDS_PER[_unit(roles[role]) or unit or stated or "s"]
        table[role] = numbers(cells[roles[role]], source) * per_unit
    if "group" in roles:
        table["group"] = labels(cells[roles["group"]]).astype(str)
    counts = table[["rank", "step"]]
    is_valid = ((counts >= 0) & (counts < 2**31) & (counts % 1 == 0)).all(axis=1)
    is_valid &= table.duration.between(0, limits.SECONDS)
    notes += dropped(table.line[~is_valid], "no whole rank and step, or no time of zero or more")
    if not is_valid.any():
        raise source.error(" ".join(["holds no usable timer.", *notes]))
    return table[is_valid].astype({"rank": int, "step": int}), notes


def of_tables(sources: list[Source], unit: str | None) -> Reading:
    if unit is not None and unit not in SECONDS_PER:
        raise sources[0].error(f"the unit is s, ms, us or ns, not {unit!r}.")
    table, notes = join_files(sources, lambda source: _read_one(source, unit))
    table = table.sort_values("start", kind="stable") if "start" in table else table
    is_whole = table.op.str.fullmatch(_WHOLE_STEP, case=False)
    is_call = table.op.str.contains(_COMMUNICATES, case=False)
    stage = table.get("stage", pd.Series(0, table.index)).fillna(0)
    peer = table.get("peer", pd.Series(-1, table.index)).fillna(-1).clip(-1, 2**31).astype(int)
    # In a pipeline only the table can say who shares a call. If it does not, none is matched.
    assumed = table["rank"].astype(str) if stage.nunique() > 1 else pd.Series("", table.index)
    group = table.get("group", assumed).fillna("")
    calls = table.assign(blocked=table.duration, peer=peer, group=group)[is_call]
    calls = ranks.matched(calls[ranks.CALL_COLUMNS].reset_index(drop=True))
    work = table[~is_call & ~is_whole]
    by_op = work.groupby(["rank", "op"]).duration.sum() / work.groupby("rank").step.nunique()
    stages = stage.groupby(table["rank"]).first().to_dict() if "stage" in table else {}
    steps = _steps(table, is_call, is_whole)
    context: dict[str, Any] = ranks.as_context(
        calls, steps, by_op.reset_index(name="seconds"), stages
    )
    for names, role in ((calls.op, "calls to other ranks"), (work.op, "work")):
        if len(names):
            listed = wording.listing(map(wording.shorten, names.unique()), limit=12)
            notes.append(f"Took {listed} for {role}.")
    return _as_waits(calls), notes, {"job": context | {"missing": []}}


def _steps(table: pd.DataFrame, is_call: pd.Series, is_whole: pd.Series) -> pd.DataFrame:
    """The `length` and the `work` of each rank's steps, from whichever timers there are."""
    keys = [table["rank"], table.step]
    length = table.duration.mask(is_whole, 0).groupby(keys).sum()
    is_timed = is_whole.any() or "start" in table
    if is_whole.any():
        length = table.duration.where(is_whole).groupby(keys).max()
    elif is_timed:
        ends = table.start + table.duration
        length = ends.groupby(keys).max() - table.start.groupby(keys).min()
    work = table.duration.mask(is_call | is_whole, 0).groupby(keys).sum()
    if not work.any() and is_whole.any():
        work = length - table.duration.where(is_call, 0).groupby(keys).sum()
    return pd.DataFrame({"length": np.fmax(length, work), "work": work}).reset_index()
