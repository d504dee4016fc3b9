"""The logs of one job, interleaved or one for each node, as the table that dumps also give."""

import re
from dataclasses import dataclass, field
from typing import Any

from analysis_utils import wording
from analysis_utils.collectives import watchdog
from analysis_utils.collectives.job import from_rows, usual_op
from analysis_utils.collectives.log_lines import (
    ERROR_NEEDLES,
    RESTART_NEEDLES,
    Evidence,
    Line,
    errors_before,
    evenly_spaced,
    first_hang,
    holding,
)
from analysis_utils.files.sources import Source
from analysis_utils.runs import Reading, premise

_SAMPLE = 2**20
_A_RANK = re.compile(rb"\[rank(\d{1,6})\]:")
_WORLD = re.compile(
    rb"(?:world[ _]?size|World[ _]?[sS]ize|WORLD_SIZE)['\"]?[ =:.]{1,60}(\d{1,6})\b"
)

_FINGERPRINT_NEEDLES = [b"CollectiveFingerPrint("]
_FINGERPRINT = re.compile(
    r"Rank (?P<local>\d{1,6}) is running (?:inconsistent )?collective: CollectiveFingerPrint\("
    r"(?:SequenceNumber=(?P<seq>\d{1,15})(?:, )?)?OpType=(?P<op>\w+)(?=[,)])"
    r"(?:, TensorShape=\[(?P<shape>[\d, ]*)\])?(?:, TensorDtypes=(?P<dtypes>[\w ]+)(?=,))?"
)

_RAS_MARK = b"launched up to operation"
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

_NEEDLES = [*watchdog.NEEDLES, *_FINGERPRINT_NEEDLES, *ERROR_NEEDLES, *RESTART_NEEDLES]
_SIGNS = [
    b"Watchdog caught collective",
    b"detected by watchdog at work",
    b", last completed NCCL work: ",
    _RAS_MARK,
]


def recognises(source: Source) -> bool:
    data = source.utf8
    # Every file passes here, so one word rules out most. A hang is at the end, if anywhere.
    has_lines = data.rfind(b"NCCL") >= 0 and any(data.rfind(sign) >= 0 for sign in _SIGNS)
    return has_lines or b"Detected mismatch between collectives" in data or _is_ras_report(source)


def read(sources: list[Source]) -> Reading:
    lines, notes = _first_attempt(sources)
    if mismatches := list(filter(_is_mismatch, lines)):
        found, events = _read_fingerprints(mismatches), mismatches
    elif events := list(filter(watchdog.is_event, lines)):
        found = watchdog.read(events)
    elif report := next(
        (text for text in sources if _RAS_MARK in text.utf8 or _is_ras_report(text)), None
    ):
        found = _read_ras(report)
    else:
        raise sources[0].error("has no whole line that tells of a timeout or a mismatch.")
    if found.source != "ras":
        if not found.rows:
            cause = "tells of a timeout, but has no whole line of a rank that timed out."
            raise events[0].file.error(f"{cause} Add the other ranks' output.", events[0].number)
        found.errors = errors_before(lines, events)
    rows = sorted(found.rows, key=lambda row: row["rank"] or 0)
    table = from_rows(rows, "group_rank", "line")
    return table, [*notes, *found.notes], _context(found, sources, lines)


def errors_in(sources: list[Source]) -> list[dict[str, Any]]:
    """For a job whose dumps tell the rest."""
    lines, _ = _first_attempt(sources)
    return errors_before(lines, list(filter(_is_event, lines)))


def _is_event(line: Line) -> bool:
    return watchdog.is_event(line) or _is_mismatch(line)


def _first_attempt(sources: list[Source]) -> tuple[list[Line], list[str]]:
    lines = [line for source in sources for line in holding(source, _NEEDLES)]
    if not (events := list(filter(_is_event, lines))):
        return lines, []
    kept, later = first_hang(lines, events)
    if not later:
        return kept, []
    where = f"line {later[0].number:,}" + (f" of {later[0].file.name}" if len(sources) > 1 else "")
    return kept, [premise(f"The job hung again from {where} on; this is its first hang.")]


def _context(found: Evidence, sources: list[Source], lines: list[Line]) -> dict[str, Any]:
    about = {name: getattr(found, name) for name in ("source", "names_groups", "is_partial")}
    context = {"log": about, "members": found.members, "errors": found.errors}
    ranks = {row["rank"] for row in found.rows}
    if None in ranks:
        return context
    heard = sorted(ranks | found.heard)
    shown = [*heard, *(line.rank or 0 for line in lines), *map(_highest_rank, sources)]
    shown += [rank for members in found.members.values() for rank in members]
    world_size = max(found.world_size, 1 + max(shown))
    if found.source == "ras" and not found.rows:
        heard = sorted(set(range(world_size)) - {error["rank"] for error in found.errors})
    return context | {"world_size": world_size, "dumps": heard, "finished": found.finished}


def _highest_rank(source: Source) -> int:
    """That the log shows to exist. Ranks speak as a job starts and as it ends."""
    sample = source.utf8[:_SAMPLE] + source.utf8[-_SAMPLE:]
    ranks = map(int, set(_A_RANK.findall(sample)))
    sizes = [int(size) for size in _WORLD.findall(sample)]
    return max([0, *ranks, *(size - 1 for size in sizes[:1])])


def _is_mismatch(line: Line) -> bool:
    return "Detected mismatch" in line.text and bool(_FINGERPRINT.search(line.text))


def _read_fingerprints(lines: list[Line]) -> Evidence:
    """Of one group. The messages name none, so the first to complain picks it."""
    rows: dict[int, dict[str, Any]] = {}
    ranks: dict[int, int] = {}
    others = []
    for line in lines:
        reported, *other = calls = [
            _fingerprint_row(found, line) for found in _FINGERPRINT.finditer(line.text)
        ][:2]
        local, rank = reported["group_rank"], line.rank
        is_taken = rank is not None and ranks.get(local, rank) != rank
        if is_taken or any(_what(rows.get(c["group_rank"], c)) != _what(c) for c in calls):
            others.append(line.number)
            continue
        rows = {call["group_rank"]: call for call in other} | rows | {local: reported}
        ranks |= {} if rank is None else {local: rank}

    found = Evidence("fingerprints", [rows[local] for local in sorted(rows)], names_groups=False)
    is_default = all(local == rank for local, rank in ranks.items())
    members = list(range(max(rows) + 1)) if is_default else evenly_spaced(ranks, max(rows) + 1)
    if not members and ranks.keys() == rows.keys():
        members = [ranks.get(local, -1) for local in range(max(rows) + 1)]
    # These calls met in one check, whatever their numbers.
    seq = min(row["seq"] for row in found.rows)
    do_differ = len({_what(row)[1:] for row in found.rows}) > 1
    for row in found.rows:
        row["rank"] = members[row["group_rank"]] if members else None
        row |= {"group": "0" if is_default else "?"} | ({"seq": seq} if do_differ else {})
    if not ranks:
        found.notes.append(
            premise("The ranks named here count within the process group that failed.")
        )
    if others:
        found.notes.append(f"Left out {wording.lines(others)}: a mismatch in another group.")
    return found


def _fingerprint_row(found: re.Match[str], line: Line) -> dict[str, Any]:
    return {
        "seq": int(found["seq"] or 0),
        "op": usual_op(found["op"]),
        "sizes": f"[[{found['shape']}]]" if found["shape"] else "",
        "dtypes": ", ".join((found["dtypes"] or "").split()),
        "group_rank": int(found["local"]),
        "line": line.number,
    }


def _what(row: dict[str, Any]) -> tuple[object, ...]:
    return row["seq"], row["op"], row["sizes"], row["dtypes"]


@dataclass
class _Tally:
    """For one operation of one communicator: by count, how many ranks, and those listed."""

    name: str
    size: int
    op: str
    line: int
    ranks: dict[int, tuple[int, list[int]]] = field(default_factory=dict)


def _is_ras_report(source: Source) -> bool:
    top = source.top.encode()
    return _RAS_MARK in top or bool(_RAS_TABLE.search(top))


def _read_ras(source: Source) -> Evidence:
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
    table, mark = _RAS_TABLE.search(data), data.find(_RAS_MARK)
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
            called = usual_op(op[1]).replace("reducescatter", "reduce_scatter")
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
