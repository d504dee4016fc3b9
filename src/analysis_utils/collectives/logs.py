"""The logs of one job, interleaved or one for each node, as the table that dumps also give."""

import re
from dataclasses import asdict
from itertools import filterfalse
from typing import Any

from analysis_utils import wording
from analysis_utils.all_clear import Unjudged
from analysis_utils.collectives import alarms, chores, crashes, job_size, nccl, ras, watchdog
from analysis_utils.collectives.attempts import FirstHang, first_hang, timeout_seconds
from analysis_utils.collectives.crashes import errors_before, is_deadly
from analysis_utils.collectives.job import from_rows, usual_op
from analysis_utils.collectives.log_lines import (
    RESTART_NEEDLES,
    Evidence,
    Line,
    evenly_spaced,
    holding,
)
from analysis_utils.collectives.progress import Progress
from analysis_utils.errors import InputError
from analysis_utils.files.sources import Source
from analysis_utils.runs import Reading, premise

_FINGERPRINT_NEEDLES = [b"Detected mismatch"]
_FINGERPRINT = re.compile(
    r"Rank (?P<local>\d{1,6}) is running (?:inconsistent )?collective: CollectiveFingerPrint\("
    r"(?:SequenceNumber=(?P<seq>\d{1,15})(?:, )?)?OpType=(?P<op>\w+)(?=[,)])"
    r"(?:, TensorShape=\[(?P<shape>[\d, ]*)\])?(?:, TensorDtypes=(?P<dtypes>[\w ]+)(?=,))?"
)

_NEEDLES = [*watchdog.NEEDLES, *_FINGERPRINT_NEEDLES, *crashes.NEEDLES, *RESTART_NEEDLES]
_NEEDLES += alarms.NEEDLES
_SIGNS = [b"aught collective operation", b"detected by watchdog", b", last completed NCCL work: "]
_SIGNS += [b"timed out in blocking wait", ras.MARK]


def recognises(source: Source) -> bool:
    data = source.utf8
    # Every file passes here, so one word rules out most. A hang is at the end, if anywhere.
    has_lines = data.rfind(b"NCCL") >= 0 and any(data.rfind(sign) >= 0 for sign in _SIGNS)
    return has_lines or b"Detected mismatch between collectives" in data or ras.is_report(source)


def may_tell(source: Source) -> bool:
    """Whether it has weaker signs, which the log of a benchmark may have too."""
    lines = holding(source, _NEEDLES)
    errors = errors_before(lines, [], Progress([]))
    has_failed = any(is_deadly(error) and error["rank"] is not None for error in errors)
    has_hung = any(_is_event(line) or alarms.is_statement(line) for line in lines)
    return has_failed or has_hung or _has_nccl_lines(source)


def _has_nccl_lines(source: Source) -> bool:
    return nccl.DEBUG_MARK in source.utf8 or nccl.INFO_MARK in source.utf8


def read(sources: list[Source]) -> Reading:
    hang = _first_attempt(sources)
    lines = hang.lines
    events = list(filter(_is_mismatch, lines)) or list(filter(watchdog.is_event, lines))
    told = _told(sources, hang, events)
    reports = (text for text in sources if ras.is_report(text) or ras.MARK in text.utf8)
    if events:
        found = _read_fingerprints(events) if _is_mismatch(events[0]) else watchdog.read(events)
    elif report := next(reports, None):
        found = ras.read(report)
    else:
        found = _without_a_timeout(sources, told)
    if events and not found.rows:
        cause = "tells of a timeout, but has no whole line of a rank that timed out."
        raise events[0].file.error(f"{cause} Add the other ranks' output.", events[0].number)
    found.errors = found.errors or told["errors"]
    if hang.unplaced:
        found.is_partial = True
        found.gaps.append(_unplaced(hang.unplaced))
        told["unplaced_ranks"] = _writers(hang.unplaced)
    rows = sorted(found.rows, key=lambda row: row["rank"] or 0)
    table = from_rows(rows, "group_rank", "line")
    notes = [*_hung_again(hang, sources), *found.notes]
    return table, notes, told | _context(found, sources, lines, told["alarms"])


def _without_a_timeout(sources: list[Source], told: dict[str, Any]) -> Evidence:
    """Of the watchdog, that is."""
    if any(map(is_deadly, told["errors"])):
        return Evidence("crash", [])
    try:
        if any(nccl.DEBUG_MARK in source.utf8 for source in sources):
            return nccl.read_debug_lines(sources)
    except InputError:
        if not told["has_timed_out"]:
            raise
    if not told["has_timed_out"]:
        if any(map(_has_nccl_lines, sources)):
            return Evidence("no_calls", [], gaps=[nccl.NO_CALLS])
        raise sources[0].error("has no whole line that tells of a timeout or a mismatch.")
    stated = (alarm for alarm in told["alarms"] if alarm["kind"] != "other")
    return Evidence("stated", [], heard={alarm["rank"] for alarm in stated} - {None})


def beside_dumps(sources: list[Source]) -> dict[str, Any]:
    """What logs add to the context of a job whose dumps tell the rest."""
    hang = _first_attempt(sources)
    return _told(sources, hang, list(filter(_is_event, hang.lines)))


def is_alarming(source: Source) -> bool:
    return alarms.has_any(source)


def _told(sources: list[Source], hang: FirstHang, events: list[Line]) -> dict[str, Any]:
    """All that a log says besides the calls."""
    progress = Progress(events)
    stated = (line for line in hang.lines if alarms.is_statement(line))
    ends = events or [line for line in stated if not progress.outlived(line)]
    told: dict[str, Any] = {
        "errors": errors_before(hang.lines, ends, progress),
        "alarms": alarms.read(sources, hang.lines, ends, progress),
        "has_timed_out": bool(ends),
    }
    if hang.late:
        told["late"] = {
            "ranks": _writers(hang.late),
            "seconds": abs(hang.late_by),
            "is_earlier": hang.late_by < 0,
        }
    if not all(map(_is_mismatch, ends)):
        told["chores"] = chores.before_timeout(sources, ends) or _chores_of_the_late(hang)
        told["timeout_seconds"] = timeout_seconds(ends)
    return told


def _chores_of_the_late(hang: FirstHang) -> list[dict[str, Any]]:
    """Their output may be written only after the others have timed out."""
    late = hang.late[::-1] if hang.late_by > 0 else []
    found = chores.before_timeout(list(dict.fromkeys(line.file for line in late)), late)
    return [chore for chore in found if chore["rank"] in (None, *_writers(late))]


def _writers(lines: list[Line]) -> list[int]:
    return sorted({line.rank for line in lines if line.rank is not None})


def _is_event(line: Line) -> bool:
    return watchdog.is_event(line) or _is_mismatch(line)


def _first_attempt(sources: list[Source]) -> FirstHang:
    lines = [line for source in sources for line in holding(source, _NEEDLES)]
    events = list(filter(_is_event, lines)) or list(filter(alarms.is_statement, lines))
    return first_hang(lines, events) if events else FirstHang(lines)


def _hung_again(hang: FirstHang, sources: list[Source]) -> list[str]:
    if not hang.later or hang.later[0] in hang.unplaced:
        return []
    first = hang.later[0]
    where = f"line {first.number:,}" + (f" of {first.file.name}" if len(sources) > 1 else "")
    return [premise(f"The job hung again from {where} on; this is its first hang.")]


def _unplaced(lines: list[Line]) -> Unjudged:
    ranks = _writers(lines)
    whose = f"rank {wording.ranges(ranks)}" if ranks else "other ranks"
    return Unjudged(
        f"the timeouts from line {lines[0].number:,} of {lines[0].file.name} on",
        f"They are of {whose}, in other calls and at another time: either a second hang, or "
        "this one on a host whose clock differs.",
        "Give the output of one attempt, from hosts whose clocks agree.",
    )


def _context(
    found: Evidence, sources: list[Source], lines: list[Line], alarming: list[dict[str, Any]]
) -> dict[str, Any]:
    names = ("source", "names_groups", "is_partial", "unreadable", "unseen")
    about = {name: getattr(found, name) for name in names}
    about["gaps"] = list(map(asdict, found.gaps))
    context = {"log": about, "members": found.members, "errors": found.errors}
    ranks = {row["rank"] for row in found.rows}
    if None in ranks:
        return context
    heard = sorted(ranks | found.heard)
    if found.source == "crash":
        heard = sorted({error["rank"] for error in found.errors if is_deadly(error)} - {None})
    size = job_size.read(sources, lines)
    shown = [*heard, *(rank for members in found.members.values() for rank in members)]
    shown += (rank for alarm in alarming for rank in alarm["named"])
    world_size = max(found.world_size, size.least, 1 + max(shown, default=0))
    about["states_size"] = world_size == max(found.world_size, size.least if size.is_stated else 0)
    about["shows_every_rank"] = len(size.prefixed | set(heard)) == world_size
    if found.source == "ras" and not found.rows:
        heard = sorted(set(range(world_size)) - {e["rank"] for e in found.errors if is_deadly(e)})
    return context | {"world_size": world_size, "dumps": heard, "finished": found.finished}


def _is_mismatch(line: Line) -> bool:
    """The first fingerprint must be whole, as it is that of the rank that wrote the line."""
    _, said, rest = line.text.partition("Detected mismatch")
    return bool(said and _FINGERPRINT.match(rest, max(rest.find("Rank "), 0)))


def _is_cut(found: re.Match[str]) -> bool:
    """A barrier's fingerprint ends after its operation, and any other goes on to its types."""
    return not found["dtypes"] and not found.string.startswith(")", found.end())


def _is_empty(found: re.Match[str]) -> bool:
    """These operations always have a tensor. PyTorch decoded data that were no fingerprint."""
    needs_a_tensor = found["op"] in ("BROADCAST", "ALLREDUCE", "REDUCE")
    return needs_a_tensor and found["seq"] == "0" and found.string.startswith(")", found.end("op"))


def _read_fingerprints(lines: list[Line]) -> Evidence:
    """Of one group. The messages name none, so the first to complain picks it."""
    rows: dict[int, dict[str, Any]] = {}
    ranks: dict[int, int] = {}
    others, empty = [], list[int]()
    cut = [line.number for line in lines if any(map(_is_cut, _FINGERPRINT.finditer(line.text)))]
    for line in sorted(lines, key=lambda line: line.number in cut):
        own, *theirs = list(_FINGERPRINT.finditer(line.text))[:2]
        empty += [line.number for found in theirs if _is_empty(found)]
        reported, *other = calls = [
            _fingerprint_row(found, line) for found in [own, *filterfalse(_is_empty, theirs)]
        ]
        local, rank = reported["group_rank"], line.rank
        is_taken = rank is not None and ranks.get(local, rank) != rank
        if is_taken or any(_what(rows.get(c["group_rank"], c)) != _what(c) for c in calls):
            others += [] if line.number in cut else [line.number]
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
        what, why = wording.lines(others), "They tell of a mismatch in another group."
        found.gaps.append(Unjudged(what, why, "Give those lines on their own."))
    if empty:
        why = "It has the number 0 and no tensor, so it is not a call that the rank made."
        what = f"the other rank's fingerprint on {wording.lines(empty)}"
        found.gaps.append(Unjudged(what, why, "Read that rank's own output."))
    if cut:
        why = "The text ends before the call's sizes and types."
        found.gaps.append(
            Unjudged(f"the rest of {wording.lines(cut)}", why, "Give the lines whole.")
        )
    # All the members have entered the check, so one that is silent did not cause this.
    found.is_partial = bool(cut) or len({_what(row) for row in found.rows}) == 1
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
