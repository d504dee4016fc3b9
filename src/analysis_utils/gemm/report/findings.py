"""A GEMM run's findings in their order, and those that belong to no one cause."""

import numpy as np
import pandas as pd

from analysis_utils.gemm import settings
from analysis_utils.gemm.model.fitting import Fit
from analysis_utils.gemm.report import alignment, bounds, causes, hardware, regimes, rivals, tiles
from analysis_utils.runs import Finding
from analysis_utils.wording import (
    count,
    duration,
    number,
    percent,
    sentences,
)

_BEYOND_ANY_GPU = 50_000


def write(fit: Fit, rows: pd.DataFrame, slow_regimes: pd.DataFrame) -> list[Finding]:
    """Causes that a user can act on come first, by how much they cost; then all the rest."""
    dips = rows.dropna(subset="cause")
    by_cause = {name: causes.ALL[name].findings(fit, dips) for name in causes.by_cost(fit, rows)}
    findings = [finding for own in by_cause.values() for finding in own]
    findings += regimes.findings(fit, slow_regimes, dips)
    findings += rivals.findings(rows)
    calm = dips[dips.spell == 0]
    findings += [own for cause in causes.UNKNOWN.values() for own in cause.findings(fit, calm)]
    findings = (findings or [_no_dip(fit)]) + bounds.findings(fit, rows)
    if not by_cause["alignment"]:
        findings += tiles.steps_inside(fit) or [alignment.no_loss(fit, dips)]
    return [*_impossible(fit), *findings, *_rounded(fit), *hardware.findings(fit)]


def _impossible(fit: Fit) -> list[Finding]:
    if (best := fit.shapes.tflops.quantile(0.9)) <= _BEYOND_ANY_GPU:
        return []
    title = f"These timings cannot be right: no GPU reaches {number(best)} TFLOP/s"
    detail = "Check the unit and the batch in the notes, and that the timer waits for the GPU."
    return [Finding(title, detail, {"tflops": best})]


def _rounded(fit: Fit) -> list[Finding]:
    if (is_coarse := fit.shapes.rounding > settings.COARSE).mean() <= 0.1:
        return []
    step = (fit.shapes.rounding * fit.shapes.seconds).iloc[0]
    title = f"The times come in steps of {duration(step)}, which hides small dips"
    detail = (
        f"A step is up to {percent(fit.shapes.rounding.max())} of a time, so the search for tiles "
        f"and waves left out {count(is_coarse.sum(), 'shape')}. Record more digits, or time more "
        "calls."
    )
    return [Finding(title, detail, {"step_seconds": step, "shapes": is_coarse.sum()})]


def _no_dip(fit: Fit) -> Finding:
    if (fit.shapes.along != "").any():
        least = percent(-np.expm1(-fit.noise.threshold(settings.DIP_SIGMAS)))
        limit = "Noise hides" if fit.noise.sigma is not None else "These few rows cannot show"
        limit = (
            f"{limit} a smaller loss."
            if fit.noise.threshold(settings.DIP_SIGMAS) > fit.noise.threshold(0)
            else ""
        )
        return Finding(
            "No dip stands out",
            sentences(f"No row falls {least} short of its neighbours.", limit),
        )
    if fit.shapes.series.value_counts().max() < 12:
        return Finding(
            "There are too few shapes to look for dips",
            "No shape takes clearly longer than a larger one. "
            "Sweep one size in small steps, over 30 values or more, and keep the others fixed.",
        )
    return Finding(
        "No dip stands out, but these shapes lie too far apart to show small ones",
        "Sweep one size in small steps, and keep the others fixed.",
    )
