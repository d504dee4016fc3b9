"""A report of RAS, NCCL's own health check."""

import re
from dataclasses import dataclass, field

from analysis_utils import wording
from analysis_utils.all_clear import Unjudged
from analysis_utils.collectives.job import usual_op
from analysis_utils.collectives.log_lines import Evidence, Line
from analysis_utils.files.sources import Source

MARK = b"launched up to operation"
_TABLE = re.compile(rb"per comm +per node +per comm +in group")
_ROW = re.compile(
    r"\b(\d++) +\d++ +[\d-]++ +[\d-]++ +(\d{1,6}) +(\d{1,6}) +([A-Z,]++) +([A-Z,]+) *$"
)
_BLOCK = re.compile(r"#(\d+)-\d+ \((\w+)\) ([A-Z]+)")
_OP = re.compile(r"have different (\w+) operation counts")
_COUNT = re.compile(
    r"(?:(?P<ranks>\d{1,6}) ranks have|Rank (?P<only>\d{1,6}) has) "
    r"(?:launched up to operation (?P<count>\d{1,15})|not launched any)"
)
_RANK = re.compile(r"(?:Rank|missing rank:) (\d{1,6}) -- GPU")
_MOST_LINES = 20_000


@dataclass
class _Tally:
    """For one operation of one communicator: by count, how many ranks, and those listed."""

    name: str
    size: int
    op: str
    line: int
    ranks: dict[int, tuple[int, list[int]]] = field(default_factory=dict)


def is_report(source: Source) -> bool:
    top = source.top.encode()
    return MARK in top or bool(_TABLE.search(top))


def read(source: Source) -> Evidence:
    found = Evidence("ras", [])
    lines = _first_report(source)
    tallies = _tallies(lines, found)
    if not tallies:
        found.gaps = [] if found.errors else _unexplained(lines)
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
        what = wording.count(len(others), "more communicator")
        found.gaps.append(Unjudged(what, "The counts differ there too."))
    return found


def _unexplained(lines: list[Line]) -> list[Unjudged]:
    """With no counts to compare, the table tells only of one moment."""
    rows = [row for line in lines if (row := _ROW.search(line.text))]
    states = {state for row in rows for state in row.group(4, 5)} - {"RUNNING", "OK"}
    states |= {block[3] for line in lines if (block := _BLOCK.search(line.text))}
    if rows and not states:
        why = (
            "RAS reports no error and no rank behind the others, but it is a snapshot. Ranks that "
            "are all stuck in one call look the same."
        )
        remedy = "Check that the job still makes steps, or give its log."
        return [Unjudged("the job's progress", why, remedy, share=1)]
    why = "The report's table is missing."
    if states:
        why = f"RAS marks some as {wording.listing(sorted(states))}, but no counts could be read."
    return [Unjudged("the communicators", why, "Give the whole output of ncclras -v.", share=1)]


def _first_report(source: Source) -> list[Line]:
    data = source.utf8
    table, mark = _TABLE.search(data), data.find(MARK)
    start = table.start() if table else max(data.rfind(b"#", 0, mark), 0)
    first = data.count(b"\n", 0, start) + 1
    texts = data[start : start + 200 * _MOST_LINES].decode(errors="replace").split("\n")
    again = next((i for i, text in enumerate(texts) if i and _TABLE.search(text.encode())), None)
    return [Line(source, number, text) for number, text in enumerate(texts[:again], start=first)]


def _tallies(lines: list[Line], found: Evidence) -> list[_Tally]:
    """The job's size and the ranks that did not answer go into `found`."""
    sizes: dict[str, int] = {}
    tallies: list[_Tally] = []
    name, size, status, listed = "0", 0, "MISMATCH", list[int]()
    for line in lines:
        if row := _ROW.search(line.text):
            sizes[row[1]] = int(row[2])
            found.world_size = max(found.world_size, int(row[3]))
        elif block := _BLOCK.search(line.text):
            name, size, status, listed = block[2], sizes.get(block[1], 0), block[3], []
        elif op := _OP.search(line.text):
            called = usual_op(op[1])
            tallies.append(_Tally(name, size, called, line.number))
        elif (count := _COUNT.search(line.text)) and tallies:
            listed = [int(count["only"])] if count["only"] else []
            tallies[-1].ranks[int(count["count"] or 0)] = (int(count["ranks"] or 1), listed)
        elif rank := _RANK.search(line.text):
            listed.append(int(rank[1]))
            if status == "INCOMPLETE":
                text = f"RAS has no answer from {line.text[rank.start() :].strip()}"
                known = int(rank[1]) if size >= found.world_size else None
                error = {"rank": known, "text": text, "line": line.number, "file": line.file.name}
                found.errors.append(error | {"is_fatal": True})
    return [tally for tally in tallies if len(tally.ranks) > 1]
