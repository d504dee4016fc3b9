"""What NCCL itself prints: a report of RAS, and the debug line for each call."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

from analysis_utils import wording
from analysis_utils.collectives.job import usual_op
from analysis_utils.collectives.log_lines import Evidence, Line
from analysis_utils.files.sources import Source
from analysis_utils.runs import premise

RAS_MARK = b"launched up to operation"
_RAS_TABLE = re.compile(rb"per comm +per node +per comm +in group")
_RAS_ROW = re.compile(
    r"\b(\d++) +\d++ +[\d-]++ +[\d-]++ +(\d{1,6}) +(\d{1,6}) +[A-Z,]++ +[A-Z,]+ *$"
)
_RAS_BLOCK = re.compile(r"#(\d+)-\d+ \((\w+)\) ([A-Z]+)")
_RAS_OP = re.compile(r"have different (\w+) operation counts")
_RAS_COUNT = re.compile(
    r"(?:(?P<ranks>\d{1,6}) ranks have|Rank (?P<only>\d{1,6}) has) "
    r"(?:launched up to operation (?P<count>\d{1,15})|not launched any)"
)
_RAS_RANK = re.compile(r"(?:Rank|missing rank:) (\d{1,6}) -- GPU")
_MOST_LINES = 20_000


DEBUG_MARK = b": opCount "
_PROCESS = r"(?P<host>[\w.-]{1,200}):(?P<pid>\d+):\d+ \[(?P<gpu>\d{1,3})\] NCCL INFO "
_CALL = re.compile(
    _PROCESS + r"(?P<op>\w+): opCount (?P<number>[0-9a-f]{1,12}) .{0,100}?count (?P<size>\d{1,20}) "
    r"datatype (?P<type>\d{1,2}) .{0,40}?comm (?P<comm>\w+) \[nranks=(?P<ranks>\d{1,6})\]"
)
_CREATED = re.compile(
    _PROCESS + r"(?:\w+ )?comm (?P<comm>\w+) rank (?P<rank>\d{1,6}) nranks \d+ "
    r"(?:.{0,200}?commId (?P<id>\w+))?"
)
_TYPES = [
    "int8",
    "uint8",
    "int32",
    "uint32",
    "int64",
    "uint64",
    "float16",
    "float32",
    "float64",
    "bfloat16",
]


@dataclass
class _Tally:
    """For one operation of one communicator: by count, how many ranks, and those listed."""

    name: str
    size: int
    op: str
    line: int
    ranks: dict[int, tuple[int, list[int]]] = field(default_factory=dict)


def is_ras_report(source: Source) -> bool:
    top = source.top.encode()
    return RAS_MARK in top or bool(_RAS_TABLE.search(top))


def read_ras(source: Source) -> Evidence:
    found = Evidence("ras", [])
    tallies = _tallies(_first_ras_report(source), found)
    if not tallies:
        return found
    tally = tallies[0]
    size = tally.size or sum(number for number, _ in tally.ranks.values())
    is_global = size >= found.world_size
    group = "0" if is_global else tally.name
    counts = {rank: count for count, (_, listed) in tally.ranks.items() for rank in listed}
    unlisted = [count for count, (number, listed) in tally.ranks.items() if len(listed) < number]
    if len(unlisted) == 1:
        silent = {error["rank"] for error in found.errors}
        counts = {rank: counts.get(rank, unlisted[0]) for rank in range(size) if rank not in silent}
    elif unlisted:  # an even split, whose ranks RAS lists only when asked with -v
        is_global = False
        counts = dict(enumerate(c for c, (number, _) in tally.ranks.items() for _ in range(number)))
    least = min(tally.ranks)
    for rank, count in sorted(counts.items()):
        found.rows.append(
            {
                "rank": rank if is_global else None,
                "group": group,
                "op": tally.op,
                "line": tally.line,
            }
            | {"seq": min(count, least + 1), "pending": count > least}
            | {"group_rank": rank if len(unlisted) < 2 else None}
        )
    found.members = {} if is_global else {group: list(range(len(found.rows)))}
    if others := {other_tally.name for other_tally in tallies} - {tally.name}:
        found.is_partial = True
        found.notes.append(f"The counts also differ in {len(others):,} more of the communicators.")
    return found


def _first_ras_report(source: Source) -> list[Line]:
    data = source.utf8
    table, mark = _RAS_TABLE.search(data), data.find(RAS_MARK)
    start = table.start() if table else max(data.rfind(b"#", 0, mark), 0)
    first = data.count(b"\n", 0, start) + 1
    texts = data[start : start + 200 * _MOST_LINES].decode(errors="replace").split("\n")
    again = next(
        (i for i, text in enumerate(texts) if i and _RAS_TABLE.search(text.encode())), None
    )
    return [Line(source, number, text) for number, text in enumerate(texts[:again], start=first)]


def _tallies(lines: list[Line], found: Evidence) -> list[_Tally]:
    """The job's size and the ranks that did not answer go into `found`."""
    sizes: dict[str, int] = {}
    tallies: list[_Tally] = []
    name, size, status, listed = "0", 0, "MISMATCH", list[int]()
    for line in lines:
        if row := _RAS_ROW.search(line.text):
            sizes[row[1]] = int(row[2])
            found.world_size = max(found.world_size, int(row[3]))
        elif block := _RAS_BLOCK.search(line.text):
            name, size, status, listed = block[2], sizes.get(block[1], 0), block[3], []
        elif op := _RAS_OP.search(line.text):
            called = usual_op(op[1])
            tallies.append(_Tally(name, size, called, line.number))
        elif (count := _RAS_COUNT.search(line.text)) and tallies:
            listed = [int(count["only"])] if count["only"] else []
            tallies[-1].ranks[int(count["count"] or 0)] = (int(count["ranks"] or 1), listed)
        elif rank := _RAS_RANK.search(line.text):
            listed.append(int(rank[1]))
            if status == "INCOMPLETE":
                text = f"RAS has no answer from {line.text[rank.start() :].strip()}"
                known = int(rank[1]) if size >= found.world_size else None
                error = {"rank": known, "text": text, "line": line.number, "file": line.file.name}
                found.errors.append(error | {"is_fatal": True})
    return [tally for tally in tallies if len(tally.ranks) > 1]


class _Call(NamedTuple):
    op: str
    size: str
    dtype: str
    number: int
    line: int


@dataclass
class _Member:
    """One process's end of a communicator."""

    process: tuple[str, str]
    gpu: int
    size: int = 0
    group: str = ""
    rank: int | None = None
    """In the group. It is known if the log shows the communicator's creation."""
    has_transfers: bool = False
    calls: list[_Call] = field(default_factory=list)


def read_debug_lines(sources: list[Source]) -> Evidence:
    """From NCCL_DEBUG_SUBSYS=COLL: the first call of a group on which its members differ."""
    members = _members(sources)
    by_group = defaultdict(list)
    for member in members:
        by_group[member.group or f"of {member.size} ranks"].append(member)
    numbered = {name: _numbered(group) for name, group in by_group.items()}
    usable = {name: calls for name, calls in numbered.items() if calls}
    if not usable:
        raise sources[0].error(
            "has NCCL's debug lines, but they do not tell which calls belong together. Give the "
            "whole output of all ranks, with NCCL_DEBUG=INFO and NCCL_DEBUG_SUBSYS=INIT,COLL."
        )
    found = Evidence("nccl_debug", [], is_partial=len(usable) < len(numbered))
    ranks = _global_ranks(members, found)
    found.heard, found.world_size = set(ranks.values()), max(member.size for member in members)
    differing = {name: rows for name, calls in usable.items() if (rows := _first_difference(calls))}
    # A mismatch can hold up every other group, so it comes before a rank that only lags.
    for name in sorted(differing, key=lambda name: not all(r["pending"] for r in differing[name]))[
        :1
    ]:
        group = by_group[name]
        label = "0" if group[0].size == found.world_size else name
        for row in differing[name]:
            member = group[row.pop("member")]
            place = {"rank": ranks.get(member.process), "group_rank": member.rank, "group": label}
            found.rows.append(row | place)
        found.members = {label: sorted(ranks[m.process] for m in group)} if ranks else {}
        found.is_partial |= len(differing) > 1 or len(group) < group[0].size
    if left_out := len(numbered) - len(usable):
        found.notes.append(f"The calls of {wording.count(left_out, 'group')} could not be matched.")
    if any(member.has_transfers for member in members):
        found.is_partial = True
        found.notes.append("Sends and receives were not judged.")
    return found


def _members(sources: list[Source]) -> list[_Member]:
    members: dict[tuple[str, ...], _Member] = {}
    lines = (pair for source in sources for pair in enumerate(source.text.split("\n"), start=1))
    for number, text in lines:
        if "NCCL INFO" not in text:
            continue
        for found in [*_CREATED.finditer(text), *_CALL.finditer(text)]:
            new = _Member((found["host"], found["pid"]), int(found["gpu"]))
            member = members.setdefault(found.group("host", "pid", "comm"), new)
            if found.re is _CREATED:
                member.rank, member.group = int(found["rank"]), found["id"] or member.group
            elif found["op"] in ("Send", "Recv"):
                member.has_transfers, member.size = True, int(found["ranks"])
            else:
                dtype = dict(enumerate(_TYPES)).get(int(found["type"]), f"type {found['type']}")
                what = usual_op(found["op"]), found["size"], dtype
                member.calls.append(_Call(*what, int(found["number"], 16), number))
                member.size = int(found["ranks"])
    return [member for member in members.values() if member.size > 1]


def _numbered(group: list[_Member]) -> list[dict[int, _Call]] | None:
    """Each member's calls by their number. opCount may stand still, and sends raise it too."""
    if not 1 < len({member.process for member in group}) == len(group) <= group[0].size:
        return None
    if all(member.rank is not None for member in group):  # so the log holds every call
        return [dict(enumerate(member.calls)) for member in group]
    do_count = all(
        not member.has_transfers and all(a.number < b.number for a, b in pairwise(member.calls))
        for member in group
    )
    return [{call.number: call for call in member.calls} for member in group] if do_count else None


def _first_difference(calls: list[dict[int, _Call]]) -> list[dict[str, Any]]:
    def row(member: int, seq: int, call: _Call, pending: bool = True) -> dict[str, Any]:
        what = {"op": call.op, "sizes": f"[[{call.size}]]", "dtypes": call.dtype}
        return what | {"member": member, "seq": seq, "line": call.line, "pending": pending}

    for seq in sorted(set().union(*calls)):
        made = {member: own[seq] for member, own in enumerate(calls) if seq in own}
        if len({call[:3] for call in made.values()}) > 1:
            return [row(member, seq, call) for member, call in made.items()]
    last = min(max(own, default=-1) for own in calls)
    if not any(last + 1 in own for own in calls):
        return []
    seqs = [last + 1 if last + 1 in own else last for own in calls]
    return [
        row(member, seq, calls[member][seq], seq > last)
        for member, seq in enumerate(seqs)
        if seq in calls[member]
    ]


def _global_ranks(members: list[_Member], found: Evidence) -> dict[tuple[str, str], int]:
    """Empty unless every process has one."""
    gpus = {member.process: member.gpu for member in members}
    largest = max(member.size for member in members)
    stated = {m.process: m.rank for m in members if m.size == largest and m.rank is not None}
    if len(set(stated.values())) == len(gpus):
        return stated
    if len({host for host, _ in gpus}) == 1 and sorted(gpus.values()) == list(range(largest)):
        found.notes.append(
            premise("The log states no ranks, so a GPU's number stands for its rank.")
        )
        return gpus
    return {}
