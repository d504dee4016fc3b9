"""The errors that ranks printed before a hang."""

import re
from typing import Any

from analysis_utils import wording
from analysis_utils.collectives.log_lines import Line
from analysis_utils.collectives.progress import Progress

NEEDLES = [b"rror: ", b"xception", b"Traceback ("]
_FATAL = re.compile(r"out of memory|(?:CUDA|HIP) error: |Segmentation fault", re.IGNORECASE)
_RAISED = re.compile(r"(?:^|[:)] ?)((?:\w+\.)*(?:\w*(?:Error|Exception)|exceptions\.[A-Z]\w*): .*)")
AT_THE_STORE = (
    r"is setting up NCCL communicator and retr\w+ ncclUniqueId|waitForInput: .{0,200}timed out"
    r"|DistStoreError: .{0,40}(?i:timeout|timed out)|Timed out .{0,40}in store based barrier"
)
"""Ranks meet at c10d's key-value store before their first call."""
_CONSEQUENCE = re.compile(
    r"NCCL (?:error|communicator|timeout)|ncclRemote|Watchdog|monitoredBarrier|ChildFailed|Signal"
    r"|Connection (?:closed|reset)|Broken pipe|FingerPrint|TCPStore|Warning|WARN"
    r"|KeyboardInterrupt|Timed out waiting \d+ ?ms|watchdog got stuck|Heartbeat monitor"
    rf"|{AT_THE_STORE}",
)
_IN_DEFAULT_GROUP = re.compile(r"\(default_pg\) Rank (\d{1,6})\]")
_SETTING_UP = re.compile(r"\[(\d{1,6})\] is setting up NCCL")
_IGNORED = re.compile(r"--- Logging error ---|Exception ignored (?:in|on|while)")
_IGNORING_FRAME = re.compile(r"in (?:__del__|_run_finalizers)$|logging.__init__\.py.*in emit$")
_PREFIXES = re.compile(r"^.*(?:\[rank\d+\]: ?|with exception: )(?:\[[EWF]\d[^]]*\] )?")
_TRACEBACK = "Traceback (most recent call last)"
_ANY_EXCEPTION = re.compile(r"(?:(?:[\w<>]+\.)+\w+|_?[A-Z]+[a-z]\w*)(?:: .*|:)?")
_LONGEST_TRACEBACK = 2**17
"""In bytes, with the lines of other ranks in between."""


def errors_before(
    lines: list[Line], events: list[Line], progress: Progress
) -> list[dict[str, Any]]:
    """For each process, its first fatal error or else its last exception.

    One that the job outlived `is_survived`, and gives way to any later one.
    """
    ends = {line.file: line.number for line in reversed(events)}
    found: dict[object, dict[str, Any]] = {}
    for line in without_ignored(lines):
        is_late = line.number >= ends.get(line.file, line.number + 1)
        if is_late or not (error := _error(line, progress)):
            continue
        process = error["rank"] if error["rank"] is not None else (line.file, line.launcher)
        if process not in found or not is_deadly(found[process]):
            found[process] = error
    return list(found.values())


def without_ignored(lines: list[Line]) -> list[Line]:
    """Python prints an exception in a finalizer or in a log handler, and carries on."""
    ignored = set()
    for line in lines:
        if _TRACEBACK in line.text and _is_ignored(line):
            last = last_line_of(line)
            if not _FATAL.search(last.text):
                ignored |= {(line.file, line.number), (line.file, last.number)}
    kept = (line for line in lines if (line.file, line.number) not in ignored)
    return [line for line in kept if not _IGNORED.search(line.text)]


def _is_ignored(header: Line) -> bool:
    """By the line before it or by its outermost frame, unless another process wrote that."""
    data, end = header.file.utf8, header.end
    before = data[max(end - 2000, 0) : end].splitlines()[-2:-1]
    after = data[end : end + 2000].splitlines()[:1]
    neighbours = (
        (pattern, Line(header.file, 0, text.decode(errors="replace").rstrip()))
        for pattern, texts in ((_IGNORED, before), (_IGNORING_FRAME, after))
        for text in texts
    )
    return any(
        pattern.search(line.text) and (line.rank, line.launcher) == (header.rank, header.launcher)
        for pattern, line in neighbours
    )


def is_deadly(error: dict[str, Any]) -> bool:
    return bool(error["is_fatal"] and not error.get("is_survived"))


def writer(line: Line) -> int | None:
    in_group = _IN_DEFAULT_GROUP.search(line.text)
    if not in_group and line.rank is None:
        in_group = _SETTING_UP.search(line.text)
    return int(in_group[1]) if in_group else line.rank


def quoted(line: Line, text: str = "") -> dict[str, Any]:
    """By default, the line without its prefixes."""
    text = text or _PREFIXES.sub("", line.text)
    place = {"line": line.number, "file": line.file.name}
    return {"rank": writer(line), "text": wording.shorten(text.strip(), 200)} | place


def last_line_of(line: Line) -> Line:
    """Of the traceback that it starts, if it starts one."""
    last = _end_of_traceback(line) if _TRACEBACK in line.text else None
    return last[0] if last else line


def _error(line: Line, progress: Progress) -> dict[str, Any] | None:
    if last := _end_of_traceback(line) if _TRACEBACK in line.text else None:
        line, raised = last
    else:
        raised = named[1] if (named := _RAISED.search(line.text[:2000])) else ""
    is_fatal = bool(_FATAL.search(line.text))
    if not is_fatal and (not raised or _CONSEQUENCE.search(line.text)):
        return None
    # A process that dies prints the steps in its buffer last, so steps alone do not undo these.
    is_final = is_fatal and (last or "out of memory" not in line.text.lower())
    survived = {"is_survived": True} if not is_final and progress.outlived(line) else {}
    return quoted(line, raised) | {"is_fatal": is_fatal} | survived


def _end_of_traceback(header: Line) -> tuple[Line, str] | None:
    """The line with the exception, whatever its name: its writer's first that is not indented."""
    prefix = header.text[: header.text.index(_TRACEBACK)]
    if "%|" in prefix and not header.launcher:  # a progress bar had not ended its line
        prefix = ""
    if header.rank is not None:
        mark = f"[rank{header.rank}]:"
    else:  # a prefix may hold a time, which changes from line to line
        mark = prefix if header.launcher and not re.search(r"\d:\d\d", prefix) else ""
    following = header.file.utf8[header.end : header.end + _LONGEST_TRACEBACK]
    is_after_frame = False
    for number, text in enumerate(
        following.decode(errors="replace").split("\n"), header.number + 1
    ):
        if mark not in text:
            continue
        own = (
            text.partition(mark)[2].removeprefix(" ")
            if header.rank is not None
            else text[len(prefix) :]
        )
        if is_after_frame and _ANY_EXCEPTION.fullmatch(own.rstrip()):
            return Line(header.file, number, text), own.rstrip()
        if _TRACEBACK in own:
            return None
        is_after_frame = own.startswith("  ")
    return None
