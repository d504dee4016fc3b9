"""The computed sentences of a sweep's report. Each takes an analysis, and may give None."""

import numpy as np
from scipy.stats import norm

from analysis_utils.gemm import figures, settings
from analysis_utils.gemm.report import alignment, findings, hardware
from analysis_utils.gemm.results import GemmResults, of_a_sweep
from analysis_utils.report.blocks import Bullets, Paragraph, bullets, paragraph
from analysis_utils.wording import count, percent


@of_a_sweep
def sweeps_shown(analysis: GemmResults) -> Paragraph | None:
    """How many sweeps the figures leave out."""
    rows = analysis.modelled_rows
    sweeps = rows.sweep.nunique()
    shown = min(len(figures.panels(rows)), figures.MOST_PANELS)
    if sweeps > max(shown, 1) and (rows.along != "").any():
        return Paragraph(f"The figures show {shown} of the run's {sweeps:,} sweeps.")
    return None


@of_a_sweep
def contiguous_sizes(analysis: GemmResults) -> Paragraph | None:
    """Which sizes can be misaligned in memory."""
    fit = analysis.model.internals
    return paragraph(alignment.layouts(fit)) if len(fit.alignment.effects) else None


@of_a_sweep
def alignment_caveats(analysis: GemmResults) -> Bullets | None:
    """The effects that these sizes cannot show."""
    return bullets(alignment.caveats(analysis.model.internals))


@of_a_sweep
def not_compute_bound(analysis: GemmResults) -> Bullets | None:
    """The shapes that wait for the launch or for memory."""
    found = findings.bound_findings(analysis.model.internals, analysis.rows, notable_only=False)
    return bullets(list(map(str, found)))


@of_a_sweep
def least_dip(analysis: GemmResults) -> Paragraph | None:
    """How deep a dip must be to stand out from this run's noise."""
    if not figures.can_show_dips(analysis):
        return None
    least = -np.expm1(-analysis.model.internals.noise.threshold(settings.CAUSE_SIGMAS))
    return Paragraph(
        f"In this run, a dip is a row where one cause alone costs at least {percent(least)}, or "
        "which takes clearly longer than a larger shape."
    )


@of_a_sweep
def hardware_evidence(analysis: GemmResults) -> Paragraph | None:
    """Why the tile and the SM count are, or are not, identified."""
    if analysis.held_out is None:
        return None
    return paragraph(*hardware.evidence(analysis.model.internals))


@of_a_sweep
def held_out_error(analysis: GemmResults) -> Paragraph:
    """The model's error on shapes that it never saw, beside the noise."""
    fit, held_out = analysis.model.internals, analysis.held_out
    noise = "The noise cannot be estimated from so few rows."
    if fit.noise.sigma is not None:
        repeated = count((fit.shapes.repeats > 1).sum(), "repeated shape")
        source = f"the {repeated}" if fit.noise.source == "repeats" else "neighbouring sizes"
        noise = (
            f"The noise floor, judged by {source}, is a standard deviation of "
            f"{percent(fit.noise.sigma)}, or a median error of "
            f"{percent(fit.noise.sigma * norm.ppf(0.75))} on those shapes."
        )
    if held_out is None:
        shapes = count(len(fit.shapes), "shape")
        return Paragraph(f"With {shapes}, there are too few to fit and test a model. {noise}")
    errors = held_out.error.abs()
    return Paragraph(
        f"The model was fitted again without {count(len(held_out), 'row')}, of shapes picked at "
        f"random, and then predicted those. Its median error is {percent(errors.median())}, "
        f"the 90th percentile is {percent(errors.quantile(0.9))}, and its 90% intervals hold "
        f"{held_out.covered.sum():,} of them ({percent(held_out.covered.mean())}). {noise}"
    )
