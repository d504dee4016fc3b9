"""One typical step, coarse enough to be saved: what the host and the GPU do in each slice of it."""

from typing import Any

import numpy as np

from analysis_utils.profiler.intervals import Intervals, exclusive
from analysis_utils.trace.host import Host
from analysis_utils.trace.window import Window

_SLICES = 300


def of(
    window: Window,
    host: Host,
    parts: dict[str, Intervals],
    idle: dict[str, Intervals],
    waiting: Intervals,
) -> dict[str, Any]:
    """The lanes `host`, `work` and `idle` give each activity's percent of each slice."""
    if not len(window.counted):
        return {}
    step, alike = _typical(window, idle)
    longest = window.counted.lengths.argmax()
    whole = window.counted.starts[longest], window.counted.ends[longest]
    start, end = whole if step is None else window.steps[step]
    edges = np.linspace(start, end, _SLICES + 1)

    def lane(times: dict[str, Intervals]) -> dict[str, list[int]]:
        shares = {name: own.within(edges[:-1], edges[1:]) for name, own in times.items()}
        percents = {name: 100 * _SLICES * own / (end - start) for name, own in shares.items()}
        return {
            name: own.round().astype(int).tolist() for name, own in percents.items() if own.any()
        }

    doing = {
        "compiling": host.compiling,
        "data_loading": host.loading,
        "waiting": Intervals.of(host.syncs) | (waiting & Intervals.of(host.calls)),
        "operations": Intervals.of(host.operations + host.calls),
    }
    return {
        "step": step,
        "is_typical": 2 * alike > len(window.steady_steps),
        "seconds": float(end - start) / 1e6,
        "host": lane(exclusive(doing)),
        "work": lane(parts),
        "idle": lane(idle),
    }


def _typical(window: Window, idle: dict[str, Intervals]) -> tuple[int | None, int]:
    """The median of the steady steps that show the main cause of idle time, and their number.

    With too few workers, only every fourth batch may be late. The median of all would hide that.
    """
    if not (steps := window.steady_steps):
        return None, 0
    starts, ends = np.array(list(steps.values())).T
    waits = max((times.within(starts, ends) for times in idle.values()), key=np.sum)
    is_large = waits.sum() >= 0.05 * (ends - starts).sum()
    showing = np.flatnonzero(waits >= is_large * waits.mean() / 2)
    by_length = showing[np.argsort((ends - starts)[showing], kind="stable")]
    return list(steps)[by_length[(len(by_length) - 1) // 2]], len(showing)
