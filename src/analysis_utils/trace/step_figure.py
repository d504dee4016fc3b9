"""One typical step as a timeline: the host above the GPU, and the gaps coloured by their cause."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure as Canvas

from analysis_utils.report import style
from analysis_utils.report.style import ReportFigure
from analysis_utils.trace.clock import Clock
from analysis_utils.trace.results import TraceResults
from analysis_utils.trace.words import CAUSES
from analysis_utils.wording import duration

_DARK_GREY = "#6B7280"
# By lane and activity: its name and its colour. A cause looks the same on the host as in a gap.
_WORK = {
    "matmul": ("matmuls, attention, convolutions", _DARK_GREY),
    "attention": ("matmuls, attention, convolutions", _DARK_GREY),
    "convolution": ("matmuls, attention, convolutions", _DARK_GREY),
    "other": ("other work", style.GREY),
    "communication": ("communication", style.BLUE),
}
_IDLE = {
    "data_loading": (CAUSES["data_loading"], style.ORANGE),
    "launching": (CAUSES["launching"], style.SKY),
    "synchronizing": (CAUSES["synchronizing"], style.PINK),
    "compiling": (CAUSES["compiling"], style.GREEN),
    "other": (CAUSES["other"], style.RED),
}
_HOST = {
    "operations": _WORK["other"],
    "data_loading": _IDLE["data_loading"],
    "compiling": _IDLE["compiling"],
    "waiting": ("waiting for the GPU", "#F1D9E6"),
}


def typical_step(job: TraceResults) -> ReportFigure | None:
    """Each thin slice of time is filled by the shares of what happens in it."""
    if not (clock := job.clock) or not (strip := clock.account.get("strip")):
        return None
    if not job.is_measured and not _holds_up_the_cpu(clock):
        return None
    unit, factor = ("s", 1.0) if strip["seconds"] > 2 else ("ms", 1e3)
    work = _WORK, strip["work"]
    lanes = {
        "host": (_HOST, strip["host"]),
        "GPU, working": work,
        "GPU, idle": (_IDLE, strip["idle"]),
    }
    if not job.is_measured:
        lanes = {"operations": work, "between them": lanes["GPU, idle"]}

    def draw(canvas: Canvas) -> None:
        ax, keys = canvas.subplots(), {}
        for place, (looks, shares) in enumerate(reversed(lanes.values())):
            bottom: Any = place
            for activity, (name, colour) in looks.items():
                if any(percents := shares.get(activity, [])):
                    top = bottom + 0.008 * np.array(percents)
                    edges = np.linspace(0, factor * strip["seconds"], len(percents) + 1)
                    keys[name] = ax.stairs(
                        top, edges, baseline=bottom, fill=True, color=colour, lw=0
                    )
                    bottom = top
        ax.set_yticks(np.arange(len(lanes)) + 0.4, list(lanes)[::-1])
        span = "the recording" if strip["step"] is None else f"step {strip['step']}"
        of_rank = f" of rank {strip['rank']}" if job.trace["files"] > 1 else ""
        ax.set(xlabel=f"time in {span}{of_rank} ({unit})", xlim=(0, factor * strip["seconds"]))
        ax.set(ylim=(-0.1, len(lanes) - 0.1))
        ax.grid(False)
        style.legend_below(canvas, list(keys.values()), list(keys), ncols=4)

    return style.figure("step", _title(job, strip), draw, 1.45 + 0.45 * len(lanes))


def _holds_up_the_cpu(clock: Clock) -> bool:
    return clock.breakdown["idle"] - clock.reasons["short"] >= 0.05 * clock.seconds


def _title(job: TraceResults, strip: dict[str, Any]) -> str:
    length = strip["seconds"]
    idle = {cause: length * np.mean(percents) / 100 for cause, percents in strip["idle"].items()}
    span = "a typical step of" if strip["is_typical"] else "a slow step of"
    span = "the recorded" if strip["step"] is None else span
    lead, total = f"In {span} {duration(length)}", sum(idle.values())
    if total < 0.01 * length:
        return f"{lead}, {'the GPU is hardly ever idle' if job.is_measured else 'little is lost'}"
    cause = max(idle, key=lambda name: idle[name])
    waits = "the GPU is idle for" if job.is_measured else "no operation runs for"
    most = "mostly" if idle[cause] > total / 2 else "partly"
    why = "" if cause == "other" else f", {most} due to {CAUSES[cause]}"
    return f"{lead}, {waits} {duration(total)}{why}"
