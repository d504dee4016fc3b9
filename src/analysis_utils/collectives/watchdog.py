"""The NCCL watchdog's lines, in their wordings from PyTorch 2.0 on.

`[Rank 2]` and `[PG ID 3 PG GUID 9 Rank 2]` count within a process group. The global rank is in the
prefix `[rank6]:`, which early releases lack. They do not name the group either.
"""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from typing import Any

from analysis_utils.collectives.job import usual_op
from analysis_utils.collectives.log_lines import Evidence, Line, evenly_spaced
from analysis_utils.runs import dropped, premise

NEEDLES = [b"ProcessGroupNCCL.cpp", b"aught collective", b"WorkNCCL(", b"ast enqueued ", b"what():"]
_EVENT = re.compile(r"aught collective|timed out in blocking|detected by watchdog|ast enqueued ")
_GROUP = re.compile(
    r"\[PG (?:ID \d+ PG GUID )?(?P<name>\w{1,64}) ?(?:\((?P<description>[^()]{0,80})\))? ?"
    r"Rank (?P<local>\d{1,6})\]"
)
# Fields are found by their names, so that a release may add one anywhere.
_TIMEOUT = re.compile(
    r"Rank (?P<local>\d{1,6})\] (?:(?:Watchdog c|C)aught collective operation timeout:|Work) "
    r"WorkNCCL\((?P<fields>.{0,600}?)Timeout\(ms\)(?P<more>[^()]{0,200})"
)
_FIELD = re.compile(r"(\w+)=(\[[\[\]\d, ]{1,200}\]|-?\w{1,64})(?=,|$)")
_COUNTER = re.compile(r"[Ll]ast (\w+) (?:NCCL )?work: (-?\d{1,20})")
_STUCK_IN = re.compile(r"(?:at (?:NCCL )?work|work sequence id): (\d{1,15})\b")
_UNSET = 2**63  # some releases print -1 unsigned
_UNNAMED = "?"
_TAKEN_AS_DEFAULT = (
    "The log names no process group, so it is taken for the default one. If it was another, the "
    "ranks named here count within that group."
)


@dataclass(frozen=True)
class _Report:
    """A rank's word on one group: the call that it is stuck in, if any."""

    line: Line
    rank: int | None
    local: int
    group: str
    description: str
    seq: int | None
    op: str = ""
    sizes: str = ""
    received: int = -1
    completed: int = -1
    lost_before: int = 0
    """How many earlier lines of its rank could not be read."""


def is_event(line: Line) -> bool:
    """A healthy job also prints its counters now and then."""
    return bool(_EVENT.search(line.text)) and "periodically" not in line.text


def read(lines: list[Line]) -> Evidence:
    reports, unreadable, lost = [], [], Counter[int | None]()
    for line in lines:
        if parsed := _report(line):
            reports.append(replace(parsed, lost_before=lost[line.rank]))
        else:
            unreadable.append(line.number)
            lost[line.rank] += 1
    reports = _merged(_with_ranks(reports))
    found = Evidence("watchdog", [])
    found.notes, found.unreadable = dropped(unreadable, "truncated or garbled"), len(unreadable)
    found.is_partial = bool(unreadable) or any("x across cluster]" in line.text for line in lines)
    reports = _with_groups(reports, found)

    if named := [report for report in reports if report.rank is not None]:
        unknown = (report.line.number for report in reports if report.rank is None)
        found.notes += dropped(unknown, "nothing says which rank wrote this")
        reports = named
    else:  # a row for each process
        reports = [candidate for candidate in reports if candidate.op] or reports
    with_sends = {report.group for report in reports if _is_p2p(report)}
    for report in reports:
        if report.rank is not None:
            found.heard.add(report.rank)
        if report.group in with_sends and not report.op:  # the counters may be of sends
            found.is_partial |= report.seq is not None  # it is stuck, though it gets no row
            continue
        if report.rank is not None and report.completed >= 0 and report.group not in with_sends:
            found.finished.setdefault(report.group, {})[str(report.rank)] = report.completed
        if report.seq is not None:
            found.rows.append(_row(report))
    found.members = _members(named)
    if found.members:
        found.notes.append("The log lists no members of a group, so took them to be evenly spaced.")
    return found


def _report(line: Line) -> _Report | None:
    group, timeout = _GROUP.search(line.text), _TIMEOUT.search(line.text)
    name, description = (group["name"], group["description"] or "") if group else (_UNNAMED, "")
    name = "0" if description == "default_pg" else name
    if timeout:
        work = dict(_FIELD.findall(timeout["fields"] + timeout["more"]))
        if "OpType" not in work or not re.fullmatch(r"\d{1,15}", work.get("SeqNum", "")):
            return None
        seq, op = int(work["SeqNum"]), "nccl:" + usual_op(work["OpType"])
        local = int(timeout["local"])
        is_exchange = work["OpType"] == "ALLTOALL_BASE" and _sizes(work)
        received = _counter(work.get("NumelOut", "")) if is_exchange else -1
        return _Report(line, line.rank, local, name, description, seq, op, _sizes(work), received)
    counters = dict(_COUNTER.findall(line.text))
    if not group or not counters.keys() >= {"enqueued", "completed"}:
        return None
    enqueued, completed = _counter(counters["enqueued"]), _counter(counters["completed"])
    following = max(completed, 0) + 1 if enqueued > completed else None
    stuck_in = int(named[1]) if (named := _STUCK_IN.search(line.text)) else following
    local = int(group["local"])
    return _Report(line, line.rank, local, name, description, stuck_in, completed=completed)


def _counter(text: str) -> int:
    return int(text) if text.isdecimal() and int(text) < _UNSET else -1


def _sizes(work: dict[str, str]) -> str:
    if shape := work.get("TensorShape"):
        return shape if shape.startswith("[[") else f"[{shape}]"
    inputs = _counter(work.get("NumelIn", ""))
    # A batch of sends is also called COALESCED. Only a collective's output differs in size.
    may_be_sends = work["OpType"] == "COALESCED" and work.get("NumelIn") == work.get("NumelOut")
    return "" if inputs < 0 or may_be_sends else f"[[{inputs}]]"


def _is_p2p(report: _Report) -> bool:
    is_batch = report.op == "nccl:coalesced" and not report.sizes
    return is_batch or report.op.startswith(("nccl:send", "nccl:recv"))


def _with_ranks(reports: list[_Report]) -> list[_Report]:
    """In the default group a rank is global. That also tells who is behind a launcher's prefix."""
    reports = [
        replace(r, rank=r.local) if r.rank is None and r.group == "0" else r for r in reports
    ]
    behind = defaultdict(set)
    for report in reports:
        if report.rank is not None:
            behind[report.line.file, report.line.launcher].add(report.rank)
    tasks = {name: ranks for (_, name), ranks in behind.items() if re.fullmatch(r"\d+:", name)}
    tasks_are_ranks = len(tasks) > 1 and all({int(n[:-1])} == ranks for n, ranks in tasks.items())

    def rank_of(line: Line) -> int | None:
        if tasks_are_ranks and re.fullmatch(r"\d{1,6}:", line.launcher):
            return int(line.launcher[:-1])
        ranks = behind.get((line.file, line.launcher), set())
        is_a_process = re.search(r"pid=|\[default|<std", line.launcher)
        return min(ranks) if is_a_process and len(ranks) == 1 else None

    return [replace(r, rank=rank_of(r.line)) if r.rank is None else r for r in reports]


def _merged(reports: list[_Report]) -> list[_Report]:
    """A timeout is told in several lines: its work, its group, and again as the process ends."""
    by_call: dict[tuple[object, ...], list[_Report]] = defaultdict(list)
    places = []
    for report in reports:
        same_call = by_call[report.line.file, report.local, report.seq]
        places.append((same_call, len(same_call)))
        same_call.append(report)
    merged: dict[tuple[object, ...], _Report] = {}
    for report, (same_call, place) in zip(reports, places, strict=True):
        before = _told_with(report, same_call[:place][::-1])
        after = _told_with(report, same_call[place + 1 :])
        ranks = {sibling.rank for sibling in [report, *before, *after]} - {None}
        if report.rank is None and len(ranks) > 1:  # an echo of one of those
            continue
        report = _completed(replace(report, rank=ranks.pop() if ranks else None), before, after)
        process = report.rank if report.rank is not None else _process(report)
        # A rank's first word on a group is of its oldest call there.
        known = merged.get((process, report.group))
        if not known or (report.op and not known.op):
            merged[process, report.group] = report
    return list(merged.values())


def _told_with(report: _Report, others: list[_Report]) -> list[_Report]:
    """Those that tell of the same timeout, until its rank turns to another or loses a line."""
    siblings = []
    for other in others:
        may_be_one = _may_be_one(report, other)
        is_same_rank = report.rank is not None and other.rank == report.rank
        if is_same_rank and (not may_be_one or other.lost_before != report.lost_before):
            break
        if may_be_one:
            siblings.append(other)
    return siblings


def _completed(report: _Report, before: list[_Report], after: list[_Report]) -> _Report:
    """The line with the work comes first, and the next one names its group."""
    alike = [report, *after, *before]
    named = next((sibling for sibling in alike if sibling.group != _UNNAMED), report)
    work = next((sibling for sibling in [report, *before] if sibling.op), report)
    return replace(
        report,
        group=named.group,
        description=named.description,
        op=work.op,
        sizes=work.sizes,
        received=work.received,
        completed=max(
            sibling.completed for sibling in alike if sibling.group in (named.group, _UNNAMED)
        ),
    )


def _may_be_one(a: _Report, b: _Report) -> bool:
    if a.rank is not None and b.rank is not None:
        is_one_process = a.rank == b.rank
    else:
        is_one_process = a.line.launcher == b.line.launcher
    is_one_group = a.group == b.group or _UNNAMED in (a.group, b.group)
    return (
        is_one_process
        and is_one_group
        and (not a.op or not b.op or (a.op, a.sizes) == (b.op, b.sizes))
    )


def _process(report: _Report) -> tuple[object, ...]:
    return report.line.file, report.line.launcher, report.local


def _with_groups(reports: list[_Report], found: Evidence) -> list[_Report]:
    """Lines that name no group are taken for one, unless their ranks show that they are not."""
    by_group = defaultdict(list)
    for report in reports:
        by_group[report.group].append(report)
    settled = []
    for name, group_reports in by_group.items():
        found.names_groups &= name != _UNNAMED
        is_name_shared = len({report.local for report in group_reports}) < len(group_reports)
        has_rivals = by_group.keys() - {_UNNAMED, "0"} or (len(by_group) > 1 and found.unreadable)
        is_name_lost = name == _UNNAMED and has_rivals
        if is_name_shared or is_name_lost:
            found.names_groups = False
            settled += [replace(r, group=f"{name} (line {r.line.number})") for r in group_reports]
        elif name == _UNNAMED and _are_global(group_reports):
            if any(report.rank is None for report in group_reports):
                found.notes.append(premise(_TAKEN_AS_DEFAULT))
            settled += [replace(report, group="0", rank=report.local) for report in group_reports]
        else:
            settled += group_reports
    return settled


def _are_global(reports: list[_Report]) -> bool:
    tasks = {report.line.launcher: report.local for report in reports}
    has_a_task_each = len(tasks) == len(reports) > 1 and all(
        re.fullmatch(r"\d+:", n) for n in tasks
    )
    if has_a_task_each and any(int(name[:-1]) != local for name, local in tasks.items()):
        return False
    return all(report.rank in (None, report.local) for report in reports)


def _members(reports: list[_Report]) -> dict[str, list[int]]:
    """As far as the highest rank that spoke."""
    known: dict[str, dict[int, int]] = defaultdict(dict)
    for report in reports:
        if report.group != "0" and report.rank is not None:
            known[report.group][report.local] = report.rank
    filled = {
        name: evenly_spaced(member_ranks, max(member_ranks) + 1)
        for name, member_ranks in known.items()
    }
    return {name: ranks for name, ranks in filled.items() if ranks}


def _row(report: _Report) -> dict[str, Any]:
    names = ["rank", "group", "description", "seq", "op", "sizes", "received"]
    row = {name: getattr(report, name) for name in names}
    return row | {"is_p2p": _is_p2p(report), "group_rank": report.local, "line": report.line.number}
