"""The few lines of a long log that matter, and who wrote each."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise, product
from typing import Any

from analysis_utils.all_clear import Unjudged
from analysis_utils.files.sources import Source

LOOK_BACK = 2**18
"""So many bytes before a timeout are read in full."""
_LONGEST = 20_000
_WINDOW = 2**19
"""So much stays in the processor's cache while each needle is sought."""
_RANK = re.compile(r"\[rank(\d{1,6})\]:")
_LAUNCHER = re.compile(
    r"(?:\s*+(?:[\w.-]{1,60}:(?= )|\[default\d+\]:|\[\d+,\d+\]<\w+>:"
    r"|\([^)]{0,60}pid=[^)]{1,60}\)))*+"
)
_TIME = re.compile(r"\[[EWF](\d\d?)(\d\d) (\d\d):(\d\d):(\d\d)")
_STAMP = r"\[[EWIF][\d :.]{1,32}\w{1,40}\.[ch]pp:"
_MESSAGE_START = re.compile(rf"(?:\[(?:default|rank)\d+\]: ?)++(?:{_STAMP})?|{_STAMP}")
_MAY_BE_WRAPPED = re.compile(rf"{_STAMP}|Detected mismatch|aught collective|WorkNCCL\(|what\(\):")
_WHOLE_PHRASE = re.compile(
    r"Timeout\(ms\)=\d+\) (?:ran for \d+ milliseconds before timing out|timed out in blocking wait)"
    r"|aught collective operation timeout: WorkNCCL\("
    r"(?:\w+=(?:-?\w+|\[[\[\]\d, ]*\]), )+(?=Timeout\()"
    r"|last completed (?:NCCL )?work: -?\d"
    r"|Detected mismatch between collectives on ranks\. (?=Rank \d)"
    r"|Rank \d+ is running (?:inconsistent )?collective: CollectiveFingerPrint(?=\()"
    r"|(?:\(|\(SequenceNumber=\d+(?:, )?)OpType=\w+(?:\)|, TensorShape=\[(?:\d+(?:, )?)*+\], "
    r"TensorDtypes=[\w ]+, TensorDeviceTypes=)"
)
"""Lines are joined in the way that leaves the most of these. They must not overlap."""
_OTHER_START = re.compile(r"(?:\w+\.)*\w*(?:Error|Exception): |Traceback \(|\S+ \[\d+\] NCCL ")
_LONGEST_WRAPPED = 2000
_MOST_SPACES = 2
"""In a row, in a message of PyTorch. A terminal drops them where it breaks the line."""
_DAYS_BEFORE = [0, 0, 31, 59, 90, 120, 151, 181, 212, 243, 273, 304, 334]

RESTART_NEEDLES = [b"estart"]
_RESTART = re.compile(
    r"restart(?:ing)? (?:the )?(?:worker|job|training|from)"
    r"|\brestart[ _](?:attempt|count)\W{0,3}[1-9]|(?:job|group) (?:was |is )?restart",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Line:
    file: Source
    number: int
    text: str
    end: int = 0
    """Where the next line starts in the file."""

    @cached_property
    def rank(self) -> int | None:
        """PyTorch's own prefix is global. One that torchrun puts before it may be local."""
        found = _RANK.findall(self.text[:200])
        return int(found[-1]) if found else None

    @cached_property
    def launcher(self) -> str:
        """What Slurm, DeepSpeed, Ray or torchrun put in front: a node, or else a process."""
        return re.sub(r"\s|what\(\):|\w*(?:Error|Exception):", "", _prefix(self.text))

    @cached_property
    def seconds(self) -> int | None:
        """Since the year began, by PyTorch's stamp."""
        if not (found := _TIME.search(self.text[:300])):
            return None
        month, day, hour, minute, second = map(int, found.groups())
        return ((_DAYS_BEFORE[min(month, 12)] + day) * 24 + hour) * 3600 + minute * 60 + second


def holding(
    source: Source, needles: Iterable[bytes], since: int = 0, until: int | None = None
) -> list[Line]:
    """Searching for plain bytes is many times faster than for an expression."""
    data, found_at = source.utf8, []
    until = len(data) if until is None else until
    for window, needle in product(range(since, until, _WINDOW), needles):
        at, stop = window - 1, min(window + _WINDOW + len(needle) - 1, until)
        while (at := data.find(needle, at + 1, stop)) >= 0:
            found_at.append(at)
    lines, number, counted, end = [], 1, 0, 0
    for at in sorted(found_at):
        if at >= end:  # of a very long line, only the text around the needle is kept
            lowest, highest = max(at - _LONGEST, end), min(at + _LONGEST, len(data))
            start = data.rfind(b"\n", lowest, at) + 1 or lowest
            end = data.find(b"\n", at, highest) + 1 or highest
            number, counted = number + data.count(b"\n", counted, start), start
            text = data[start:end].decode(errors="replace").rstrip()
            lines.append(Line(source, number, text, end))
    return [message for line in _unwrapped(lines) for message in _messages(line)]


def last_lines(source: Source, event: Line | None) -> list[Line]:
    """Up to the first timeout. The log of the node that held the others up may have none."""
    data = source.utf8
    end = event.end if event else len(data)
    start = max(end - LOOK_BACK, 0)
    texts = data[start:end].decode(errors="replace").split("\n")
    return [
        Line(source, number, redrawn[:1000])
        for number, text in enumerate(texts, start=data.count(b"\n", 0, start) + 1)
        for redrawn in text.split("\r")
    ]


def is_restart(line: Line) -> bool:
    return bool(_RESTART.search(line.text))


def _unwrapped(lines: list[Line]) -> list[Line]:
    """A terminal breaks a line anywhere, and a mail at a space. Undo whichever mends more."""
    width = max((len(line.text) for line in lines if _MAY_BE_WRAPPED.search(line.text)), default=0)
    if not 0 < width < _LONGEST_WRAPPED:
        return lines
    readings = [
        lines,
        # If every first line was broken at a space, the terminal was wider than they are.
        *(_joined(lines, width + lost, at_spaces=False) for lost in range(_MOST_SPACES)),
        _joined(lines, width, at_spaces=True),
    ]
    return max(readings, key=lambda own: sum(len(_WHOLE_PHRASE.findall(line.text)) for line in own))


def _joined(lines: list[Line], width: int, at_spaces: bool) -> list[Line]:
    joined, taken = [], 0
    for line in lines:
        if line.number <= taken:
            continue
        text, last, taken = line.text, line.text, line.number
        following = line.file.utf8[line.end : line.end + _LONGEST_WRAPPED]
        for piece in following.decode(errors="replace").split("\n"):
            overflow = len(piece.partition(" ")[0]) if at_spaces else _MOST_SPACES
            if not piece or len(last) + overflow < width or _starts_a_message(piece):
                break
            text += (" " if at_spaces else " " * (width - len(last))) + piece.rstrip()
            last, taken = piece.rstrip(), taken + 1
        joined.append(replace(line, text=text))
    return joined


def _starts_a_message(text: str) -> bool:
    bare = text[len(_prefix(text)) :].lstrip()
    is_other = _OTHER_START.match(text) or _OTHER_START.match(bare)
    return bool(_MESSAGE_START.match(bare) or is_other) or "what():" in text


def _prefix(text: str) -> str:
    return found[0] if (found := _LAUNCHER.match(text)) else ""


def _messages(line: Line) -> list[Line]:
    """Ranks that write at once share a line, with each other or with a progress bar."""
    prefix = _prefix(line.text)
    starts = (found.start() for found in _MESSAGE_START.finditer(line.text))
    cuts = [start for start in starts if line.text[len(prefix) : start].strip()]
    first, *others = (line.text[a:b] for a, b in pairwise([0, *cuts, len(line.text)]))
    glued = (text if text.startswith("[default") else prefix + text for text in others)
    return [replace(line, text=text) for text in (first, *glued)]


@dataclass
class Evidence:
    source: str
    """One of "watchdog", "fingerprints", "ras", "nccl_debug", "crash", "stated", "no_calls"."""
    rows: list[dict[str, Any]]
    """Of the tidy table, with `group_rank` and `line`. Without a `rank`, one for each process."""
    notes: list[str] = field(default_factory=list)
    heard: set[int] = field(default_factory=set)
    """Ranks that have no row, but said where they stand."""
    finished: dict[str, dict[str, int]] = field(default_factory=dict)
    members: dict[str, list[int]] = field(default_factory=dict)
    world_size: int = 0
    errors: list[dict[str, Any]] = field(default_factory=list)
    names_groups: bool = True
    is_partial: bool = False
    """The log says itself that it leaves lines out, or some of them cannot be read."""
    unreadable: int = 0
    unseen: int = 0
    """How many members of the group have no row and no known rank."""
    gaps: list[Unjudged] = field(default_factory=list)
    """What the reader saw and could not judge, besides silent ranks and unreadable lines."""


def evenly_spaced(known: dict[int, int], size: int) -> list[int] | None:
    """A group's global ranks, from some by their rank in it. Parallel groups have one stride."""
    if len(known) < 2:
        return None
    (low, first), (high, last) = min(known.items()), max(known.items())
    stride = (last - first) // (high - low)
    ranks = [first + (i - low) * stride for i in range(size)]
    fits = stride > 0 and ranks[0] >= 0 and all(ranks[i] == rank for i, rank in known.items())
    return ranks if fits and ranks[-1] < 2**20 else None
