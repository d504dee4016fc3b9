"""Which lines of a log belong to its first hang.

The clocks of hosts differ, and a stamp has no year. So time alone never parts two hangs: it takes
a restart, or a process that times out again.
"""

import re
from dataclasses import dataclass, field
from itertools import groupby

from analysis_utils.collectives.log_lines import Line, is_restart

_LIMIT = re.compile(r"Timeout\(ms\)=(\d{1,12})")
_RAN_FOR = re.compile(r"ran for (\d{1,12}) milliseconds")
_CALL = re.compile(r"(?:SeqNum=|sequence id: |enqueued (?:NCCL )?work: )(\d{1,15})")
_GROUP_RANK = re.compile(r"Rank (\d{1,6})\]")
_SHORTEST_RESTART = 60
_USUAL_SPREAD = 60
"""In seconds, of the times at which ranks make one call."""
_YEAR = 365 * 24 * 3600


@dataclass(frozen=True)
class FirstHang:
    lines: list[Line]
    later: list[Line] = field(default_factory=list)
    """The events that are left out."""
    unplaced: list[Line] = field(default_factory=list)
    """Those of them that may yet belong to it: of other ranks, in other calls, at another time."""
    late: list[Line] = field(default_factory=list)
    """Its timeouts whose calls were made furthest from the first one, if that is far."""
    late_by: int = 0
    """In seconds. It is negative if they were made earlier."""


def first_hang(lines: list[Line], events: list[Line]) -> FirstHang:
    attempt_of = _attempts(lines, set(events))
    first, *others = _bursts(events) or [[]]
    late, unplaced, again = list[Line](), list[Line](), list[Line]()
    writers, calls = set(map(_writer, first)), _within_reach(first)
    for burst in others:
        timeouts = [line for line in burst if _LIMIT.search(line.text)] or burst
        if not writers.isdisjoint(map(_writer, timeouts)):
            again += burst
        elif calls.isdisjoint(_calls(burst)):
            unplaced += burst
        else:
            late += (line for line in burst if _writer(line) not in writers)
            writers.update(map(_writer, burst))

    left_out = {*again, *unplaced}
    chosen = min(attempt_of[line] for line in events if line not in left_out)
    kept, over, doubtful = [], set(), set(unplaced)
    # In a file that hosts share, the lines of one with another clock lie among the others.
    sure = {*first, *late}
    last_kept = {line.file: line.number for line in events if line in sure}
    for line in lines:
        if line in left_out and (line not in doubtful or line.number > last_kept.get(line.file, 0)):
            over.add(line.file)
        if attempt_of[line] == chosen and line.file not in over and line not in left_out:
            kept.append(line)
    staying = set(kept)
    offsets = _offsets([line for line in [*first, *late] if line in staying])
    late_by = max(offsets.values(), key=abs, default=0)
    return FirstHang(
        kept,
        [line for line in events if line not in staying],
        [line for line in unplaced if attempt_of[line] == chosen],
        [line for line, offset in offsets.items() if offset / late_by > 0.5],
        late_by,
    )


def _offsets(events: list[Line]) -> dict[Line, int]:
    """How long after the first that timed out each process made its call, if it is long."""
    timeouts = [line for line in events if _LIMIT.search(line.text)]
    first_rank = {_writer(line) for line in timeouts[:1]}
    calls = _within_reach([line for line in events if _writer(line) in first_rank])
    offsets = {}
    for line in {_writer(line): line for line in reversed(timeouts)}.values():
        waited = [_RAN_FOR.search(text) for text in (line.text, timeouts[0].text)]
        longer = (int(waited[0][1]) - int(waited[1][1])) / 1000 if waited[0] and waited[1] else 0
        offset = round(_seconds_between(timeouts[0], line) - longer)
        if abs(offset) > _USUAL_SPREAD and _calls([line]) <= calls:
            offsets[line] = offset
    return offsets


def timeout_seconds(events: list[Line]) -> float | None:
    """Of the first call that timed out."""
    limits = (_LIMIT.search(line.text) for line in events)
    return next((int(found[1]) / 1000 for found in limits if found), None)


def _seconds_between(first: Line, second: Line) -> int:
    """The short way round the year."""
    return ((second.seconds or 0) - (first.seconds or 0) + _YEAR // 2) % _YEAR - _YEAR // 2


def _bursts(events: list[Line]) -> list[list[Line]]:
    """The stamped events, in sets that lie within one timeout. The first opens some file."""
    stamped = [line for line in events if line.seconds]
    limits = [int(found[1]) / 1000 for line in events if (found := _LIMIT.search(line.text))]
    length = max(min(limits, default=600), _SHORTEST_RESTART)
    bursts: list[list[Line]] = []
    for line in sorted(stamped, key=lambda line: _seconds_between(stamped[0], line)):
        if not bursts or _seconds_between(bursts[-1][0], line) > length:
            bursts.append([])
        bursts[-1].append(line)
    openers = set({line.file: line for line in reversed(stamped)}.values())
    first = next((burst for burst in bursts if not openers.isdisjoint(burst)), None)
    return sorted(bursts, key=lambda burst: burst is not first)


def _writer(line: Line) -> object:
    if line.rank is not None:
        return line.rank
    return line.file, line.launcher, *_GROUP_RANK.findall(line.text)[:1]


def _calls(lines: list[Line]) -> set[str]:
    return {number for line in lines for number in _CALL.findall(line.text)}


def _within_reach(lines: list[Line]) -> set[str]:
    """A late rank may get through the calls that the others left behind, and hang in the next."""
    return {str(int(number) + more) for number in _calls(lines) for more in (0, 1)}


def _attempts(lines: list[Line], events: set[Line]) -> dict[Line, int]:
    """Counted in each file. Every node may announce the same restart."""
    attempt_of: dict[Line, int] = {}
    for _, file_lines in groupby(lines, key=lambda line: line.file):
        attempt, has_hung, announcers = 0, False, set[str]()
        for line in file_lines:
            if line in events:
                has_hung = True
            elif is_restart(line):
                if has_hung or not announcers or line.launcher in announcers:
                    attempt, has_hung, announcers = attempt + 1, False, set()
                announcers.add(line.launcher)
            attempt_of[line] = attempt
    return attempt_of
