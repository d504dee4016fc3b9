"""The alarming lines of a log that the job did not outlive.

Some state a hang, though they number no call. Any other is of the kind "other": we cannot say
what it means, so it is not taken to be harmless.
"""

import re
from typing import Any

from analysis_utils.collectives import crashes
from analysis_utils.collectives.log_lines import LOOK_BACK, Line, holding, is_restart
from analysis_utils.collectives.progress import Progress
from analysis_utils.files.sources import Source

NEEDLES = [b"monitoredBarrier", b"Timed out waiting", b"got stuck", b"monitor timed", b"NCCL WARN"]
NEEDLES += [b"ncclUniqueId from", b"waitForInput", b"DistStoreError", b"store based barrier"]
_STATEMENTS = {
    "barrier": re.compile(r"Ranks? (\d{1,6}(?:, ?\d{1,6})*+) failed to pass monitoredBarrier"),
    "gloo_timeout": re.compile(r"Timed out waiting \d+ ?ms for (?:send|recv) operation"),
    "watchdog_stuck": re.compile(r"watchdog got stuck for \d+|Heartbeat monitor timed out"),
    "store": re.compile(crashes.AT_THE_STORE),
}
_AWAITS_ID = re.compile(r"\[(\d{1,6})\] is setting up NCCL .{0,120}? by key '\d+'.*(?i:timeout)")
_NCCL_WARNING = re.compile(r"NCCL WARN (?!.*(?i:plugin|libibverbs|real path|deprecat|ignor))")
"""But for what NCCL says as it looks around at its start."""

_GRAVE = re.compile(
    r"Traceback \(most|\bSIG(?:TERM|KILL|ABRT|SEGV|BUS|INT|HUP|ILL|FPE)\b|\bXid\b"
    r"|(?i:\b(?:timed out|abort(?:ed|ing)|killed|core dumped|segmentation fault|signal:? \d"
    r"|out of memory|oom.kill|deadlock|stuck\b|terminate called"
    r"|(?:watchdog|collective|operation|wait|socket) timeout\b(?! *[=:]? *\d| is| set)"
    r"|timeout (?:after|expired|reached|exceeded|occurred|waiting|while|detected)))"
)
_BAD = re.compile(
    r"\w(?:Error|Exception)(?::|$)|(?:^|[\[ :])[EF]\d{3,4} \d\d:\d\d|\[[EF] \w+\.[ch]pp"
    r"|(?i:(?<!\b0 )(?<!\bno )\b(?:error|exception|fatal|critical|panic|failed|failure|crashed"
    r"|cancell?ed|terminated|terminating|abort)\b"
    r"(?![ :='\"]+(?:0\b|\d*\.\d|rate|none|false)|-\w)"
    r"|\bexit(?:ed)?(?: with)?(?: exit)? ?(?:code|status)\W{1,3}[1-9])"
)
_ORDINARY = re.compile(
    r"\b(?:INFO|DEBUG)\b|(?:^|[\[ :])[IW]\d{3,4} \d\d:\d\d|\[[IW] |File \""
    r"|(?i:warn|fall(?:ing|s)? ?back|retry|\bignor)"
)
"""Its writer took it lightly. That excuses a bad word, but not a grave one."""
_STEMS = (
    "error exception fatal critical panic fail crash cancel terminat abort exit traceback xid "
    "timed timeout kill dumped segmentation signal deadlock stuck"
)
_ANY_NEEDLES = [
    *(form.encode() for stem in _STEMS.split() for form in (stem, stem.title(), stem.upper())),
    *(f"{level}{start}".encode() for level in "EF" for start in "01"),
    *(b"[E", b"[F", b"SIG", b"f memory", b"f Memory", b"F MEMORY", *NEEDLES),
]


def is_statement(line: Line) -> bool:
    return any(pattern.search(line.text) for pattern in _STATEMENTS.values())


def read(
    sources: list[Source], lines: list[Line], events: list[Line], progress: Progress
) -> list[dict[str, Any]]:
    """The first of each kind from each rank. `lines` are those of the first attempt."""
    ends = {line.file: line for line in reversed(events)}
    known = [line for line in lines if _known_kind(line)]
    others: list[Line] = []
    for source in sources:
        others += _before(source, ends.get(source), lines) if events else _at_end(source, progress)
    others = crashes.without_ignored(others)
    found: dict[tuple[str, int | None], dict[str, Any]] = {}
    for line in [*known, *map(crashes.last_line_of, filter(_is_alarming, others))]:
        kind, rank = _known_kind(line) or "other", crashes.writer(line)
        named = _named(line, rank)
        is_news = (kind, rank) not in found or (named and not found[kind, rank]["named"])
        if not is_news or progress.outlived(line):
            continue
        is_late = line.file in ends and line.number > ends[line.file].number
        found[kind, rank] = crashes.quoted(line) | {
            "kind": kind,
            "is_late": is_late,
            "named": named,
        }
    return list(found.values())


def _named(line: Line, writer: int | None) -> list[int]:
    """The ranks that it waited for in vain."""
    if barrier := _STATEMENTS["barrier"].search(line.text):
        return [int(rank) for rank in barrier[1].split(",")]
    # A group's first rank hands out NCCL's id. That is rank 0 if the writer's number in the group
    # is its number in the job, as it is in any group where rank 1 is not the first.
    if awaits := _AWAITS_ID.search(line.text):
        return [0] if int(awaits[1]) == writer else []
    return [0] if writer == 1 and "waitForInput" in line.text and is_statement(line) else []


def has_any(source: Source) -> bool:
    return any(map(_is_alarming, _at_end(source, Progress([]))))


def _at_end(source: Source, progress: Progress) -> list[Line]:
    return holding(source, _ANY_NEEDLES, progress.last_stretch(source))


def _before(source: Source, event: Line | None, attempt: list[Line]) -> list[Line]:
    """What comes after a timeout follows from it, as does the rest of the watchdog's output."""
    end = event.end if event else len(source.utf8)
    restarts = (line.end for line in attempt if line.file is source and is_restart(line))
    start = max([end - LOOK_BACK, 0, *(restart for restart in restarts if restart < end)])
    lines = holding(source, _ANY_NEEDLES, start, end)
    return [line for line in lines if line.end < end + (not event) and not _is_watchdogs(line)]


def _is_watchdogs(line: Line) -> bool:
    return "ProcessGroupNCCL.cpp" in line.text or "WorkNCCL(" in line.text


def _known_kind(line: Line) -> str | None:
    stated = (kind for kind, pattern in _STATEMENTS.items() if pattern.search(line.text))
    return next(stated, "nccl_warning" if _NCCL_WARNING.search(line.text) else None)


def _is_alarming(line: Line) -> bool:
    text = line.text[:2000]
    if "NCCL INFO" in text or "NCCL WARN" in text:
        return bool(_known_kind(line))
    is_bad = _BAD.search(text) and not _ORDINARY.search(text)
    return bool(is_bad or _GRAVE.search(text) or _known_kind(line))
