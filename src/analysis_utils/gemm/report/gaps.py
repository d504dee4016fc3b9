"""What the analysis of a sweep did not judge, and how to supply it."""

import numpy as np
import pandas as pd

from analysis_utils.all_clear import Unjudged, important
from analysis_utils.gemm import kernel_names, settings
from analysis_utils.gemm.implementations.names import left_out
from analysis_utils.gemm.model import blind_spots
from analysis_utils.gemm.read import assumed_order, uncompared_columns
from analysis_utils.gemm.read.kernel_types import named_type
from analysis_utils.gemm.report import alignment, conditions, unequal_rivals
from analysis_utils.gemm.report.phrases import within
from analysis_utils.gemm.results import GemmResults
from analysis_utils.gemm.shapes import (
    DIMENSIONS,
    LINEAR,
    VECTOR_BYTES,
    copies,
    misaligned_sizes,
    shape_text,
)
from analysis_utils.gemm.sweeps import counted_rows, labels
from analysis_utils.report.analysis import dropped_rows
from analysis_utils.wording import count, listing, number, percent, shorten

LABELS = {
    blind_spots.ALONE: "too few shapes to tell",
    blind_spots.MISALIGNED: "misaligned, at a cost that is not known",
    blind_spots.ROUNDED: "timed too coarsely to tell",
    blind_spots.SLOW: "slow for its size",
    blind_spots.STEEP: "may be slow, between sizes that lie far apart",
}
"""For a table's column of causes."""
SWEEP_IT = "Sweep one size in small steps, over 30 values or more, and keep the others fixed."
_WHY_AND_REMEDY = {
    blind_spots.ALONE: (
        "A dip shows only beside neighbours on a sweep, within a factor of "
        f"{settings.REACH:g} in size.",
        SWEEP_IT,
    ),
    blind_spots.MISALIGNED: (
        f"A size that is no multiple of {VECTOR_BYTES} bytes often costs speed, and no aligned "
        "shape was timed nearby.",
        f"Time the misaligned shapes again, padded to {VECTOR_BYTES} bytes: 8 elements in 16 bits.",
    ),
    blind_spots.ROUNDED: (
        f"The rounding of the times could hide a dip of {percent(settings.HIDDEN_LOSS)}.",
        "Record more digits, or time more calls.",
    ),
    blind_spots.SLOW: (
        "That is slow for such sizes, but a sweep shows no dip where it starts slow or is slow "
        "throughout.",
        "Time the slow shapes again, with smaller and larger values of each size.",
    ),
    blind_spots.STEEP: (
        "The time there is longer than the neighbours suggest, but they lie so far apart on a "
        "rising curve that a dip cannot be told from the rise.",
        "Time more sizes between those neighbours.",
    ),
}


def of(results: GemmResults) -> list[Unjudged]:
    return [
        *(assumed_order(results.run) if order_matters(results) else []),
        *_skipped_files(results),
        *uncompared_columns(results.run),
        *outrun_kernels(results.run.table),
        *conditions.not_held(results.model.internals, results.model.conditions),
        *unequal_rivals.gaps(results),
        *_uncompared(results),
        *_blind_spots(results),
        *([] if has_a_loss(results) and not _is_slowed(results) else _noise(results)),
    ]


def are_small(results: GemmResults) -> bool:
    """Whether a figure or a table may say that there is no dip."""
    return not important([*of(results), *dropped_rows(results.run)])


def has_a_loss(results: GemmResults) -> bool:
    fit = results.model.internals
    return bool(results.rows.cause.notna().any() or alignment.costly(fit))


def _is_slowed(results: GemmResults) -> bool:
    """Dips that go with a column are found apart from the noise, which they may have inflated."""
    return bool((results.rows.goes_with != "").any())


def order_matters(results: GemmResults) -> bool:
    """Whether a loss was found that would be another size's, with n and k exchanged."""
    if not assumed_order(results.run) or not has_a_loss(results):
        return False
    fit = results.model.internals
    varies = fit.shapes.groupby("series")[["n", "k"]].nunique().max(axis=None) > 1
    return bool(varies) and not blind_spots.steps_show_n(fit)


def _skipped_files(results: GemmResults) -> list[Unjudged]:
    if not (names := results.run.context.get("skipped_files")):
        return []
    what = f"the file{'s' if names[1:] else ''} {listing(names, limit=4)}"
    why = "The notes say why no timing could be read there."
    return [Unjudged(what, why, "Mend or remove each file that was skipped.")]


def _uncompared(results: GemmResults) -> list[Unjudged]:
    compared = {name for field in results.fields for c in field.contests for name in c.series}
    series = results.model.internals.rows.drop_duplicates("series")
    if not (
        names := left_out(series[["series", "op", "implementation", "setup", "dtype"]], compared)
    ):
        return []
    why = "Rivals must share shapes, and their names must state the same work and data type."
    remedy = "Time the same shapes with each, and name them alike, as in torch_fp16 and ours_fp16."
    return [Unjudged(f"{listing(map(shorten, names), limit=3)} against the others", why, remedy)]


def outrun_kernels(table: pd.DataFrame) -> list[Unjudged]:
    """The rows that are only ranked, unless a library would choose among their kernels.

    That takes a known data type, and a name with a tile in it, as a library's kernels have.
    """
    if "kernel" not in table:
        return []
    table = table.reset_index(drop=True)
    outrun = table[~copies(table)].drop(counted_rows(table).index)
    kernel = labels(outrun, "kernel")
    has_a_tile = kernel.isin([k for k in kernel.unique() if kernel_names.written_tile(k)])
    types = {named_type(name) for name in labels(table, "kernel").unique()}
    has_a_type = (labels(outrun, "dtype") != "") | (len(types) == 1 and "" not in types)
    if (kernel := kernel[~(has_a_tile & has_a_type)]).empty:
        return []
    names = listing(map(shorten, kernel.unique()), limit=3)
    return [
        Unjudged(
            f"{count(len(kernel), 'timing')} of {names}",
            "They are ranked, but only the fastest kernel of each shape was searched for dips.",
            "To analyse each kernel, use --columns op=kernel.",
            len(kernel) / len(table),
            is_decisive=True,
        )
    ]


def _blind_spots(results: GemmResults) -> list[Unjudged]:
    fit, found = results.model.internals, []
    for reason, (why, remedy) in _WHY_AND_REMEDY.items():
        if (shapes := fit.shapes[results.blind_spots == reason]).empty:
            continue
        what = count(len(shapes), "shape")
        if len(shapes) == 1:
            what = f"the shape {shape_text(next(shapes.itertuples()))}"
        if reason == blind_spots.MISALIGNED:
            what += f" with misaligned {listing(_misaligned_names(shapes), 'or')}"
        if reason in (blind_spots.SLOW, blind_spots.STEEP):
            fixed = [d for d in DIMENSIONS if shapes[d].nunique() == 1 < len(shapes)]
            sizes = listing(f"{name} = {shapes[name].iloc[0]:,}" for name in fixed)
            what += f" with {sizes}" if fixed else ""
        if reason == blind_spots.SLOW:
            peers = fit.shapes[fit.shapes.series.isin(shapes.series)]
            usual = peers.tflops[blind_spots.are_large(peers)].quantile(0.75)
            what += f", at {number(shapes.tflops.median())} against {number(usual)} TFLOP/s"
        # Any one shape may be the run's only dip. Beside a loss that was found, the share decides.
        is_decisive = not has_a_loss(results)
        share = len(shapes) / len(fit.shapes)
        found.append(Unjudged(what + within(fit, shapes.series), why, remedy, share, is_decisive))
    return found


def _misaligned_names(shapes: pd.DataFrame) -> list[str]:
    sorts = shapes.drop_duplicates(["dtype", "contiguous", "align_m", "align_n", "align_k"])
    sorts = sorts.assign(contiguous=sorts.contiguous.replace("", LINEAR))
    found = {name for row in sorts.itertuples() for name in misaligned_sizes(row, row.dtype)}
    return [name for name in DIMENSIONS if name in found]


def _noise(results: GemmResults) -> list[Unjudged]:
    fit = results.model.internals
    least = {
        series: -np.expm1(-fit.noise_of(series).threshold(settings.DIP_SIGMAS))
        for series in fit.series.index
    }
    if not (noisy := [series for series in least if least[series] > settings.HIDDEN_LOSS]):
        return []
    what = f"dips of less than {percent(max(least.values()))}{within(fit, noisy)}"
    remedy = "Measure again on an idle GPU, with locked clocks and more calls for each timing."
    remedy = conditions.how_to_hold(results.model.conditions) or remedy
    return [Unjudged(what, "The timings scatter too much to show them.", remedy)]
