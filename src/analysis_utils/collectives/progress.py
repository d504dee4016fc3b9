"""Whether a job went on after a line of its log. What it outlived did not stop it."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from analysis_utils.collectives.log_lines import Line, last_lines
from analysis_utils.files.sources import Source

_STEP = re.compile(
    r"\b(?:global_)?(?:step|iter|iteration)\b[\s:=#'\"\[]{1,12}(\d+)|'epoch': '?([\d.]+)"
)
_ITEM = re.compile(r"\bbatch\b[\s:=#'\"\[]{1,12}(\d+)|(\d+)/\d+ \[\d")
_LAST_WORDS = re.compile(r"error|exception|fail|exit|abort|\bsav|checkpoint|nccl")
"""A process that is going down may still name its step."""
_STEPS_WITHOUT_A_RANK = 2
"""The others may print so many after a rank has died, as their GPUs lag behind their hosts."""
_NCCL_LINE = re.compile(rb"(:\d+):\d+ \[\d+\] NCCL INFO (\w+: opCount)?")


def steps_in(text: str) -> set[str]:
    """In a line in lower case. Batches and bars count, though they may be one rank's own work."""
    return {"".join(groups) for pattern in (_STEP, _ITEM) for groups in pattern.findall(text)}


@dataclass(frozen=True)
class _Reached:
    """The numbers of the lines up to which a file shows work going on."""

    by_job: int
    by_rank: dict[int | None, int]


class Progress:
    def __init__(self, events: list[Line]) -> None:
        self._ends = {line.file: line for line in reversed(events)}
        self._reached: dict[Source, _Reached] = {}

    def outlived(self, line: Line) -> bool:
        """Its writer made a new step, the job made several, or every process made a call."""
        reached = self._of(line.file)
        return line.number < max(reached.by_job, reached.by_rank.get(line.rank, 0))

    def last_stretch(self, source: Source) -> int:
        """Where in a file the lines begin that the job as a whole did not outlive."""
        if (outlived := self._of(source).by_job - 1) < 1:
            return 0
        breaks = np.flatnonzero(np.frombuffer(source.utf8, np.uint8) == ord("\n"))
        return int(breaks[outlived - 1]) + 1

    def _of(self, source: Source) -> _Reached:
        if source not in self._reached:
            self._reached[source] = _reached(source, self._ends.get(source))
        return self._reached[source]


def _reached(source: Source, end: Line | None) -> _Reached:
    by_rank: dict[int | None, int] = {}
    first_seen: dict[tuple[str, ...], int] = {}
    for line in _new_steps(source, end):
        if line.rank is not None:
            by_rank[line.rank] = line.number
        if step := _STEP.search(line.text.lower()):
            first_seen.setdefault(step.groups(), line.number)
    sure = list(first_seen.values())[:-_STEPS_WITHOUT_A_RANK]
    return _Reached(max([*sure, _last_call_of_all(source, end)]), by_rank)


def _new_steps(source: Source, end: Line | None) -> Iterator[Line]:
    """A bar that is redrawn shows no new step."""
    seen = defaultdict[int | None, set[str]](set)
    for line in last_lines(source, end):
        text = line.text.lower()
        if (steps := steps_in(text)) and steps - seen[line.rank]:
            seen[line.rank] |= steps
            if not _LAST_WORDS.search(text):
                yield line


def _last_call_of_all(source: Source, end: Line | None) -> int:
    """The last line from which on NCCL printed a call of each of its processes."""
    data, last = source.utf8, dict[bytes, int]()
    if b": opCount " not in data:
        return 0
    for found in _NCCL_LINE.finditer(data, 0, end.end if end else len(data)):
        process = data[max(found.start() - 80, 0) : found.end(1)].split()[-1]
        last[process] = found.start() if found[2] else last.get(process, 0)
    return data.count(b"\n", 0, min(last.values(), default=0)) + 1
