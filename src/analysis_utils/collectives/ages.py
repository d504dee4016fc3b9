"""How long the pending calls of some dumps had waited.

A running job always has calls in flight, and they look just like those of a hang. Only their age
tells the two apart, and a dump does not state when it was taken. So we bound that moment:

- It is no earlier than any time in the dumps.
- It is no later than the files' own time. Copying a file only makes that later.
- The watchdog retires a finished call within a moment. If a call is finished and not yet retired,
  then taking the dump discovered its end, and that is the moment itself.
"""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from analysis_utils.files.sources import Source

_NEARLY = 0.9
"""Of a timeout. The clocks of hosts and file servers differ a little."""
_CLOCK_SKEW_SECONDS = 5
_DISCOVERED = ("time_discovered_started_ns", "time_discovered_completed_ns")


@dataclass(frozen=True)
class Clock:
    """What one dump says about time. Zero stands for unknown."""

    timeouts: dict[str, float]
    """In seconds, by group."""
    latest_ns: int
    taken_ns: int


def clock(entries: list[dict[str, Any]]) -> Clock:
    recent = [*entries[-1:], *(entry for entry in entries if not entry.get("retired"))]
    timeouts = {
        str((entry.get("process_group") or [""])[0]): float(entry.get("timeout_ms") or 0) / 1e3
        for entry in recent
    }
    times = (int(entry.get(name) or 0) for entry in recent for name in _DISCOVERED)
    ends = (
        int(entry.get("time_discovered_completed_ns") or 0)
        for entry in recent
        if entry.get("state") == "completed" and entry.get("retired") is False
    )
    return Clock(timeouts, max(times, default=0), max(ends, default=0))


def judge(table: pd.DataFrame, clocks: list[Clock], sources: list[Source]) -> dict[str, Any]:
    """For the context: `has_timed_out`, and `young` if no call can have reached its timeout."""
    # Gloo retires a call that failed, so with none pending the newest is the one in question.
    calls = table[table.pending] if table.pending.any() else table.nlargest(1, "created_ns")
    timeouts = {group: limit for own in clocks for group, limit in own.timeouts.items() if limit}
    if calls.empty or not timeouts or (calls.created_ns <= 0).any():
        return {"has_timed_out": False}
    limits = calls.group.astype(str).map(timeouts).fillna(min(timeouts.values()))
    earliest = max(int(table.created_ns.max()), *(own.latest_ns for own in clocks))
    if ((earliest - calls.created_ns) / 1e9 >= _NEARLY * limits).any():
        return {"has_timed_out": bool(calls.pending.any())}

    has_a_moment = any(own.taken_ns for own in clocks)
    latest = earliest if has_a_moment else max(map(_written_ns, sources))
    is_plausible = latest >= earliest - _CLOCK_SKEW_SECONDS * 10**9
    ages = (max(latest, earliest) - calls.created_ns) / 1e9
    if not is_plausible or (ages >= _NEARLY * limits).any():
        return {"has_timed_out": False}
    oldest = ages.idxmax()
    young = {"seconds": float(ages[oldest]), "timeout_seconds": float(limits[oldest])}
    return {"has_timed_out": False, "young": young}


def _written_ns(source: Source) -> int:
    """A member of an archive is no newer than the archive."""
    file = next((path for path in [source.path, *source.path.parents] if path.is_file()), None)
    return file.stat().st_mtime_ns if file else 0
