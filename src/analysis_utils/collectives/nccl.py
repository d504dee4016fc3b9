"""NCCL's debug lines: one for each call, and one as a communicator is created or destroyed."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from analysis_utils import wording
from analysis_utils.all_clear import Unjudged
from analysis_utils.collectives.job import usual_op
from analysis_utils.collectives.log_lines import Evidence
from analysis_utils.files.sources import Source
from analysis_utils.runs import dropped, premise

DEBUG_MARK = b": opCount "
INFO_MARK = b"] NCCL INFO "
NO_CALLS = Unjudged(
    "the job's calls",
    "The log shows no timeout, but it records no call either.",
    "Set NCCL_DEBUG=INFO and NCCL_DEBUG_SUBSYS=INIT,COLL to record them.",
    share=1,
)
_PROCESS = re.compile(r":(?P<pid>\d+):\d+ \[(?P<gpu>\d{1,3})\] NCCL INFO")
_HOST = re.compile(r"[\w.-]*")
_LONGEST_MESSAGE = 400
# These match a message without its white space, so it does not matter where it was wrapped.
_STARTS_A_CALL = re.compile(r"\w+:opCount")
_CALL = re.compile(
    r"(?P<op>\w+):opCount(?P<number>[0-9a-f]{1,12})sendbuff.{0,100}?count(?P<size>\d{1,20})"
    r"datatype(?P<type>\d{1,2})op(?:(?P<reduction>-?\d{1,10})root(?P<root>\d{1,6}))?"
    r".{0,40}?comm(?P<comm>\w+)\[nranks=(?P<ranks>\d{1,6})\]"
)
_LIFE = re.compile(
    r"\w*?comm(?P<comm>0x[0-9a-f]+)rank(?P<rank>\d{1,6})nranks(?P<ranks>\d{1,6})cudaDev"
    r"(?P<about>[^:]{0,200}?)-(?P<event>Init|Destroy|Abort)"
)
_COMM_ID = re.compile(r"commId(0x[0-9a-f]+)")
_SPLIT = re.compile(r"parent(0x[0-9a-f]+?)(?:(?:split|child)Count(\d+))?color(-?\d+)")
_GIVE_ALL = (
    "Give the whole output of all ranks, with NCCL_DEBUG=INFO and NCCL_DEBUG_SUBSYS=INIT,COLL."
)
_REDUCTIONS = {"0": "sum", "1": "product", "2": "max", "3": "min", "4": "average"}
_ROOTED = ("Broadcast", "Reduce", "Gather", "Scatter")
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


class _Call(NamedTuple):
    op: str
    size: str
    dtype: str
    arguments: str
    """The reduction and the root, where the operation has them."""
    number: int
    line: int

    @property
    def what(self) -> tuple[str, ...]:
        return self.op, self.size, self.dtype, self.arguments


@dataclass
class _Member:
    """One process's end of a communicator."""

    process: tuple[str, str]
    gpu: int
    size: int = 0
    group: str = ""
    rank: int | None = None
    """In the group. It is known if the log shows the communicator's creation or its end."""
    is_whole: bool = False
    """The log shows its creation, and so all its calls."""
    is_closed: bool = False
    is_aborted: bool = False
    has_transfers: bool = False
    calls: list[_Call] = field(default_factory=list)


def read_debug_lines(sources: list[Source]) -> Evidence:
    """From NCCL_DEBUG_SUBSYS=COLL: the first call of a group on which its members differ."""
    members, unreadable = _members(sources)
    by_group = defaultdict(list)
    for member in members:
        by_group[member.group or f"of {member.size} ranks"].append(member)
    numbered = {
        name: _numbered(group, is_damaged=bool(unreadable))
        for name, group in by_group.items()
        if any(member.calls for member in group)
    }
    usable = {name: calls for name, calls in numbered.items() if calls}
    if not usable:
        raise sources[0].error(
            f"has NCCL's debug lines, but they do not tell which calls belong together. {_GIVE_ALL}"
        )
    found = Evidence("nccl_debug", [], dropped(unreadable, "truncated or garbled"))
    found.unreadable = len(unreadable)
    ranks = _global_ranks(members, found)
    found.heard, found.world_size = set(ranks.values()), max(member.size for member in members)
    differing = {
        name: rows
        for name, calls in usable.items()
        # If every member got as far as closing it, one that seems to lag has only lost lines.
        if (rows := _first_difference(calls))
        and (all(row["pending"] for row in rows) or not all(m.is_closed for m in by_group[name]))
    }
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
        found.is_partial = len(differing) > 1 or len(group) < group[0].size
        found.unseen = 0 if ranks else group[0].size - len(group)
    found.gaps = _unmatched(members, len(numbered) - len(usable)) + _absent(found.unseen)
    found.is_partial |= bool(found.gaps or unreadable)
    if not found.rows:
        found.gaps += _unseen(members, [by_group[name] for name in usable], ranks)
    return found


def _unmatched(members: list[_Member], groups: int) -> list[Unjudged]:
    gaps = []
    if groups:
        what = f"the calls of {wording.count(groups, 'communicator')}"
        gaps.append(Unjudged(what, "The log does not tell which belong together.", _GIVE_ALL))
    if any(member.has_transfers for member in members):
        why = "Only collectives are matched in NCCL's debug lines."
        gaps.append(Unjudged("the sends and receives", why, "Record Flight Recorder dumps."))
    return gaps


def _absent(members: int) -> list[Unjudged]:
    what = f"{wording.count(members, 'member')} of the communicators"
    return [Unjudged(what, "The log has none of their calls.", _GIVE_ALL)] if members else []


def _unseen(
    members: list[_Member], groups: list[list[_Member]], ranks: dict[tuple[str, str], int]
) -> list[Unjudged]:
    """What could hide a hang although the calls that were matched agree."""
    gaps = []
    # Ranks that are wholly absent are listed by their numbers, where those are known.
    are_listed = 0 < len(ranks) < max(member.size for member in members)
    if not are_listed:
        gaps += _absent(sum(group[0].size - len(group) for group in groups))
    in_order = sorted(members, key=lambda member: member.calls[-1].line if member.calls else 0)
    used_last = {member.process: member for member in in_order}
    if not all(member.is_closed for member in used_last.values()):
        why = "NCCL prints a call as it starts, and the log does not show that every rank ended."
        remedy = "Give the log up to the job's end or its timeout."
        gaps.append(Unjudged("the end of the last calls", why, remedy))
    elif any(member.is_aborted for member in used_last.values()):
        why = (
            "The communicators were aborted, which waits for no call. That is how a hang ends, "
            "though older releases of PyTorch end a healthy job in the same way."
        )
        gaps.append(Unjudged("the end of the last calls", why, "Check the job's exit status."))
    return gaps


def _messages(source: Source) -> Iterator[tuple[tuple[str, str], int, int, str]]:
    """Each with its process, GPU and line, and without white space."""
    text, line, counted = source.text, 1, 0
    starts = list(_PROCESS.finditer(text))
    for found, following in zip(starts, [*starts[1:], None], strict=False):
        line, counted = line + text.count("\n", counted, found.start()), found.start()
        backwards = _HOST.match(text[max(found.start() - 200, 0) : found.start()][::-1])
        host = backwards[0][::-1] if backwards else ""
        end = min(following.start() if following else len(text), found.end() + _LONGEST_MESSAGE)
        yield (
            (host, found["pid"]),
            int(found["gpu"]),
            line,
            "".join(text[found.end() : end].split()),
        )


def _members(sources: list[Source]) -> tuple[list[_Member], list[int]]:
    """Also the lines of calls that cannot be read."""
    members, unreadable = [], []
    at_address: dict[tuple[tuple[str, str], str], _Member] = {}
    created = Counter[tuple[tuple[str, str], str]]()
    for process, gpu, line, text in (m for source in sources for m in _messages(source)):
        if not (found := _CALL.match(text) or _LIFE.match(text)):
            unreadable += [line] if _STARTS_A_CALL.match(text) else []
            continue
        event = found["event"] if found.re is _LIFE else "call"
        member = at_address.get((process, found["comm"]))
        # A new communicator may get the address of an old one. Its creation takes two lines.
        if not member or (event == "Init" and (member.is_closed or member.calls)):
            member = at_address[process, found["comm"]] = _Member(process, gpu, int(found["ranks"]))
            members.append(member)
        if event == "call":
            _add_call(member, found, line)
            continue
        member.rank, member.is_closed = int(found["rank"]), event != "Init"
        member.is_aborted = event == "Abort"
        if event == "Init" and not member.is_whole:
            split = _SPLIT.search(found["about"])
            name = _name(found, split, at_address.get((process, split[1])) if split else None)
            created[process, name] += 1
            again = f" (number {created[process, name]})" if created[process, name] > 1 else ""
            member.group, member.is_whole = name + again, True
    return [member for member in members if member.size > 1], unreadable


def _name(creation: re.Match[str], split: re.Match[str] | None, parent: _Member | None) -> str:
    """What all its members print. A split has no commId, but a parent, a count and a colour."""
    if split:
        number = f" {split[2]}" if split[2] else ""
        return f"{parent.group if parent else ''} split{number} color {split[3]}".strip()
    named = _COMM_ID.search(creation["about"])
    return named[1] if named else f"of {creation['ranks']} ranks"


def _add_call(member: _Member, found: re.Match[str], line: int) -> None:
    if found["op"] in ("Send", "Recv"):
        member.has_transfers = True
        return
    dtype = dict(enumerate(_TYPES)).get(int(found["type"]), f"type {found['type']}")
    what = usual_op(found["op"]), found["size"], dtype, _arguments(found)
    member.calls.append(_Call(*what, int(found["number"], 16), line))


def _arguments(call: re.Match[str]) -> str:
    arguments = []
    if "Reduce" in call["op"]:  # each rank has its own number for a reduction that it made
        arguments.append(_REDUCTIONS.get(call["reduction"], "custom"))
    if call["op"] in _ROOTED:
        arguments.append(f"root {call['root']}")
    return ", ".join(arguments) if call["root"] else ""


def _numbered(group: list[_Member], is_damaged: bool) -> list[dict[int, _Call]] | None:
    """Each member's calls by their number.

    opCount outlasts a line that is lost or repeated, but it may stand still, and sends raise it
    too. Then calls go by their order, if the log holds them all.
    """
    places = [member.rank for member in group if member.rank is not None]
    are_one_group = len(set(places)) == len(places) and len(group) <= group[0].size
    if not are_one_group or not 1 < len({member.process for member in group}) == len(group):
        return None
    by_count = [{call.number: call for call in member.calls} for member in group]
    do_count = all(map(_counts, group, by_count))
    has_all = all(member.is_whole for member in group) and not is_damaged
    # A count that all members share goes up by one. Other work on a rank may raise it further.
    is_gapless = any(sorted(own) == list(range(len(own))) for own in by_count if own)
    if do_count and (is_gapless or not has_all):
        return by_count
    return [dict(enumerate(member.calls)) for member in group] if has_all else None


def _counts(member: _Member, by_count: dict[int, _Call]) -> bool:
    """Whether its opCount tells its calls apart, but for a few lines that are there twice."""
    is_consistent = all(by_count[call.number].what == call.what for call in member.calls)
    mostly_rises = 2 * len(by_count) > len(member.calls) or not member.calls
    return is_consistent and mostly_rises and not member.has_transfers


def _first_difference(calls: list[dict[int, _Call]]) -> list[dict[str, Any]]:
    def row(member: int, seq: int, call: _Call, pending: bool = True) -> dict[str, Any]:
        what = {"op": call.op, "sizes": f"[[{call.size}]]", "dtypes": call.dtype}
        return what | {"member": member, "seq": seq, "line": call.line, "pending": pending}

    for seq in sorted(set().union(*calls)):
        made = {member: own[seq] for member, own in enumerate(calls) if seq in own}
        if len({call[:3] for call in made.values()}) > 1:
            return [row(member, seq, call) for member, call in made.items()]
        if len({call.arguments for call in made.values()} - {""}) > 1:
            return [
                row(member, seq, call) | {"op": call.arguments and f"{call.op} ({call.arguments})"}
                for member, call in made.items()
            ]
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
