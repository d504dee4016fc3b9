"""The tables of a trace's report. Each takes an analysis, and gives None if it has no row."""

from typing import Any

import numpy as np
import pandas as pd

from analysis_utils.gemm import kernel_names
from analysis_utils.gemm.shapes import DIMENSIONS, VECTOR_BYTES, flops, misaligned_sizes, round_up
from analysis_utils.gemm.sizing import words as sizes
from analysis_utils.report.tables import Lookup, Table, lookup, table
from analysis_utils.trace.kernel_findings import view
from analysis_utils.trace.results import TraceResults
from analysis_utils.trace.words import CAUSES, PARTS, PURPOSES, whole_of
from analysis_utils.wording import (
    duration,
    folded,
    listing,
    number,
    percent,
    sentences,
    shorten,
)

_MOST_LISTED = 12


def every_shape(job: TraceResults) -> Lookup | None:
    """A row for each shape, with its time, its modules and the size to use instead."""
    if (shapes := job.shapes).empty:
        return None
    listed = shapes[["batch", "m", "n", "k", "calls"]].assign(
        **{
            "time (ms)": 1e3 * shapes.seconds,
            "cause": shapes.cause.fillna("").astype(str),
            "use instead": [_instead(shape) for shape in shapes.itertuples()],
            "saving (ms)": 1e3 * shapes.saving,
        }
    )
    if (modules := shapes.modules.map(_distinct_paths)).any():
        listed["modules"] = modules
    kinds = dict.fromkeys(listed, "size") | dict.fromkeys(
        ["cause", "use instead", "modules"], "text"
    )
    kinds |= {"time (ms)": "number", "saving (ms)": "number"}
    return lookup(listed, kinds, f"n={shapes.n.iloc[0]}")


def _distinct_paths(modules: tuple[str, ...]) -> str:
    return ", ".join(dict.fromkeys(map(folded, modules)))


def wall_clock(job: TraceResults) -> Table | None:
    """Each part of the wall clock, with the idle time by its cause. The parts add up."""
    if not (clock := job.clock) or not job.is_measured:
        return None
    parts = {PARTS[part]: time for part, time in clock.breakdown.items() if part != "idle"}
    parts |= {f"idle: {CAUSES[cause]}": time for cause, time in clock.idle.items()}
    shown = sorted((item for item in parts.items() if item[1] > 0), key=lambda item: -item[1])
    return table(
        {"part": name, "time": _time(time), "share": percent(time / clock.seconds)}
        for name, time in [*shown, ("the wall clock", clock.seconds)]
        if clock.seconds
    )


def channels(job: TraceResults) -> Table | None:
    """The convolutions' numbers of channels that are no multiple of 16 bytes."""
    rows = pd.DataFrame(
        {
            "channels": f"{row.channels:,}",
            "try instead": f"{round_up(row.channels, row.multiple):,}",
            "calls": f"{row.calls:,}",
            "time": _time(row.seconds) if job.is_measured else "",
            "where": shorten(row.module, 90),
        }
        for row in job.channels.itertuples()
    )
    return table(rows.loc[:, (rows != "").any()], _MOST_LISTED)


def profile_source(job: TraceResults) -> Table | None:
    """What the profile that predicts the times was fitted to."""
    if job.profile is None or job.shapes.predicted.isna().all():
        return None
    profile = job.profile
    return table(
        [{"profile": profile.name, "fitted to": profile.measured, "source": profile.source}]
    )


def sizes_to_change(job: TraceResults) -> Table | None:
    """Each size of the model that is worth changing, the largest saving first."""
    return table(sizes.table(job.useful_sizes), _MOST_LISTED)


def other_kernels(job: TraceResults) -> Table | None:
    """The longest kernels that belong to no matmul with a shape."""
    others = job.other_kernels
    listed = {
        "kernel": others.kernel.map(shorten),
        "counted as": others.purpose.map(PURPOSES),
        "launches": others.launches.map("{:,}".format),
        "time": others.seconds.map(_time),
        "share": (others.seconds / (whole_of(job).seconds or np.nan)).fillna(0).map(percent),
    }
    return table(listed, 8)


def attention(job: TraceResults) -> Table | None:
    """Each distinct call of attention, and what fusing it would save."""
    rows = (
        {
            "heads": f"{call.batch * call.heads:,} of {call.head_size}",
            "queries × keys": f"{call.queries:,} × {call.keys:,}",
            "pass": "backward" if call.backward else "forward",
            "calls": f"{call.calls:,}",
            "time": _time(call.seconds),
            "fusing saves (90% interval)": "it is fused" if call.fused else sizes.saving(call),
        }
        for call in job.attention.itertuples()
    )
    return table(rows, _MOST_LISTED)


def slow_shapes(job: TraceResults) -> Table | None:
    """The shapes that may lose time, each with its evidence."""
    shapes = job.shapes[job.shapes.evidence.notna()]
    rows = (
        {
            "shape": label(shape),
            "time": _time(shape.seconds),
            "cause": shape.cause if isinstance(shape.cause, str) else "not shown",
            "evidence": _why(shape),
            "use instead": _instead(shape) or "–",
            "saving (90% interval)": sizes.saving(shape),
        }
        for shape in shapes.itertuples()
    )
    return table(rows, _MOST_LISTED)


def all_shapes(job: TraceResults) -> Table | None:
    """Every matmul's shape, with its throughput and its kernel, the longest first."""
    shapes = job.shapes.sort_values("seconds", ascending=False, kind="stable")
    speed = shapes.calls * flops(shapes) / shapes.seconds / 1e12
    listed = {
        "shape": [label(shape) for shape in shapes.itertuples()],
        "type": shapes.dtype,
        "layout": shapes.contiguous,
        "calls": shapes.calls.map("{:,}".format),
        "time": shapes.seconds.map(_time),
        "TFLOP/s": ["–" if np.isnan(tflops) else number(tflops) for tflops in speed],
        "kernel": shapes.kernel.map(lambda name: _breakable(kernel_names.short(name))),
    }
    every = pd.DataFrame(listed)
    return table(every.loc[:, ~every.isin(["", "–"]).all()], _MOST_LISTED)


def _time(seconds: float) -> str:
    return "–" if np.isnan(seconds) else duration(seconds).replace(" ", "\N{NO-BREAK SPACE}")


def _breakable(kernel: str) -> str:
    return shorten(kernel, 80).replace("_", "_\N{ZERO WIDTH SPACE}")


def _instead(shape: Any) -> str:
    new = {name: getattr(shape, f"new_{name}") for name in DIMENSIONS}
    return ", ".join(
        f"{name}={size:,}" for name, size in new.items() if size != getattr(shape, name)
    )


def _why(shape: Any) -> str:
    """The evidence on one shape, in sentences."""
    names = misaligned_sizes(shape, shape.runs_as)
    bad = listing(f"{name} = {getattr(shape, name):,}" for name in names)
    bad += f" {'are' if names[1:] else 'is'} contiguous, and no multiple of {VECTOR_BYTES} bytes."
    elements = kernel_names.named_alignment(shape.kernel)
    stated = f"The kernel is align{elements}." if elements else ""
    return {
        "kernel": sentences(bad, stated),
        "address": sentences(stated, view(shape)),
        "sizes": bad,
    }.get(shape.evidence, "")


def label(shape: Any) -> str:
    batch = f"{shape.batch:,} × " if shape.batch > 1 else ""
    return f"{batch}({shape.m:,}×{shape.k:,}) @ ({shape.k:,}×{shape.n:,})"
