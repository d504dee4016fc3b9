"""The sections of a trace's report."""

from typing import Any

import numpy as np
import pandas as pd

from analysis_utils.gemm import kernel_names
from analysis_utils.gemm.job.results import JobResults
from analysis_utils.gemm.report.job import figures, phrases
from analysis_utils.gemm.shapes import flops
from analysis_utils.report.blocks import Bullets, Heading, Lookup, Paragraph, Part, Story, Table
from analysis_utils.wording import duration, number, percent, sentences, shorten

_MOST_LISTED = 12


def tell(job: JobResults) -> Story:
    headline = figures.where_the_time_goes(job)  # the first finding says what to change
    return Story(headline, _evidence(job), _model(job), _advice(job), lookup=_every_shape(job))


def _every_shape(job: JobResults) -> list[Part]:
    if len(shapes := job.shapes) <= _MOST_LISTED:
        return []
    table = shapes[["batch", "m", "n", "k", "calls"]].assign(
        **{
            "time (ms)": 1e3 * shapes.seconds,
            "cause": shapes.cause.fillna("").astype(str),
            "use instead": [phrases.instead(shape) for shape in shapes.itertuples()],
            "saving (ms)": 1e3 * shapes.saving,
        }
    )
    kinds = dict.fromkeys(table, "size") | {"cause": "text", "use instead": "text"}
    kinds |= {"time (ms)": "number", "saving (ms)": "number"}
    return [Heading("Look up any shape", 3), Lookup(table, kinds, f"n={shapes.n.iloc[0]}")]


def _evidence(job: JobResults) -> list[Part]:
    parts: list[Part] = []
    if len(slow := job.shapes[job.shapes.evidence.notna()]):
        parts += [Heading("Shapes to change", 3), Table(slow_shapes(job, slow), _MOST_LISTED)]
    if len(job.shapes):
        lead = (
            "The layout names the size that is contiguous in memory in A, B and C. Only those can "
            "be misaligned."
        )
        longest = job.shapes.sort_values("seconds", ascending=False, kind="stable")
        parts += [
            Heading("All matmuls", 3),
            Paragraph(lead),
            Table(all_shapes(longest), _MOST_LISTED),
        ]
    if len(others := job.other_kernels):
        lead = "Kernels that overlap count in full, and communication includes waiting for peers."
        listed = {
            "kernel": others.kernel.map(shorten),
            "counted as": others.purpose.map(phrases.PURPOSES),
            "launches": others.launches.map("{:,}".format),
            "time": others.seconds.map(_time),
            "share": (others.seconds / (job.gpu_seconds or np.nan)).fillna(0).map(percent),
        }
        parts += [Heading("Everything else", 3), Paragraph(lead), Table(pd.DataFrame(listed), 8)]
    return parts


def slow_shapes(job: JobResults, shapes: pd.DataFrame) -> pd.DataFrame:
    rows = (
        {
            "shape": figures.label(shape),
            "time": _time(shape.seconds),
            "cause": shape.cause if isinstance(shape.cause, str) else "not shown",
            "evidence": phrases.why(shape, job),
            "use instead": phrases.instead(shape) or "–",
            "saving (90% interval)": phrases.saving(shape),
        }
        for shape in shapes.itertuples()
    )
    return pd.DataFrame(rows)


def all_shapes(shapes: pd.DataFrame) -> pd.DataFrame:
    speed = shapes.calls * flops(shapes) / shapes.seconds / 1e12
    listed = {
        "shape": [figures.label(shape) for shape in shapes.itertuples()],
        "type": shapes.dtype,
        "layout": shapes.contiguous,
        "calls": shapes.calls.map("{:,}".format),
        "time": shapes.seconds.map(_time),
        "TFLOP/s": ["–" if np.isnan(own) else number(own) for own in speed],
        "kernel": shapes.kernel.map(lambda name: _breakable(kernel_names.short(name))),
    }
    table = pd.DataFrame(listed)
    return table.loc[:, ~table.isin(["", "–"]).all()]


def _model(job: JobResults) -> list[Part]:
    profile, timed = job.timing.profile, job.shapes.dropna(subset="predicted")
    if profile is None or timed.empty:
        return []
    source = (
        f"The {profile.name} profile is fitted to {profile.measured}. Source: {profile.source}."
    )
    if not job.timing.is_measured:
        return [Paragraph(source)]
    error = (timed.predicted / timed.seconds - 1).abs().median()
    fit = (
        f"It never saw this trace, and its median error on these shapes is {percent(error)}. A "
        "saving is the measured time less the predicted time of the new shape, which is adjusted "
        "for how this machine ran the old one."
    )
    return [Paragraph(sentences(source, fit)), figures.against_the_profile(timed)]


def _advice(job: JobResults) -> list[Part]:
    if (sizes := job.sizes[~(job.sizes.saving <= 0)]).empty:
        return []
    steps = [
        "Change the size where the model defines it. Mask padded tokens, and ignore the logits "
        "of a padded vocabulary, so that the results stay the same.",
        "To time each shape beside its fix first: analysis-utils measure TRACE -o fixes.csv",
        "To see what it really saved: analysis-utils compare TRACE NEW_TRACE",
    ]
    table = pd.DataFrame(_change(size) for size in sizes.itertuples())
    return [Table(table.loc[:, (table != "").any()], _MOST_LISTED), Bullets(steps)]


def _change(size: Any) -> dict[str, str]:
    return {
        "size": f"{size.size:,}",
        "use instead": f"{size.instead:,}",
        "shapes": f"{size.shapes:,}",
        "calls": f"{size.calls:,}",
        "module": shorten(size.module),
        "saving for the job (90% interval)": phrases.saving(size),
    }


def _time(seconds: float) -> str:
    return "–" if np.isnan(seconds) else duration(seconds).replace(" ", "\N{NO-BREAK SPACE}")


def _breakable(kernel: str) -> str:
    return shorten(kernel, 80).replace("_", "_\N{ZERO WIDTH SPACE}")
