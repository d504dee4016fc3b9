"""All that the report says about a switch to a slower kernel."""

from typing import Any

import pandas as pd

from analysis_utils.gemm.model import proofs
from analysis_utils.gemm.model.fitting import Fit
from analysis_utils.gemm.report import rivals
from analysis_utils.gemm.report.cause import Cause
from analysis_utils.gemm.report.phrases import (
    dips_text,
    elsewhere,
    fall,
    faster_larger,
    main_part,
    within,
)
from analysis_utils.gemm.shapes import shape_text
from analysis_utils.runs import Finding
from analysis_utils.wording import listing, percent, sentences, shorten

_MOST_RANGES = 3


def findings(fit: Fit, dips: pd.DataFrame) -> list[Finding]:
    dips, steps = (own[own.cause == "kernel_switch"] for own in (dips, fit.steps))
    if dips.empty:
        return []
    open_rivals = rivals.among(dips)
    suspect = listing(["A kernel switch", *rivals.names(open_rivals)], "or")
    ranges = _slow_ranges(fit, dips)
    ranged = dips[fit.shapes.stretch.to_numpy()[dips["shape"]] >= 0]
    if ranged.loss.sum() >= dips.loss.sum() / 2:
        named = ranged[ranged.series.isin([series for series, _ in ranges[:_MOST_RANGES]])]
        places = listing((text for _, text in ranges), limit=_MOST_RANGES)
        title = f"{suspect} costs up to {percent(named.loss.max())} for {places}"
        detail = _step(fit, steps[steps.sweep.isin(named.sweep)], named)
    else:
        named = main_part(dips)
        title = f"{suspect} causes {dips_text(named)}{within(fit, named.series)}"
        worst = next(named.nlargest(1, "loss").itertuples())
        deepest = f"The deepest is {shape_text(worst)}."
        detail = sentences(deepest, reason(fit, worst), elsewhere(dips, named))
    numbers = {"dips": len(dips), "worst_loss": dips.loss.max(), "rivals": open_rivals}
    return [Finding(title + rivals.to_tell(open_rivals), detail, numbers)]


def _step(fit: Fit, steps: pd.DataFrame, dips: pd.DataFrame) -> str:
    # The deepest step; of a trough's two edges, the one where throughput falls.
    slowdown = (1 + steps.change).where(steps.change < 0, 1.05 / (1 + steps.change))
    step = steps.loc[slowdown.idxmin()]
    text = f"The step is sharp: {fall(fit, step, dips.series)}"
    if step.kernels:
        return f"{text}, as {step.kernels[0]} gives way to {step.kernels[1]}."
    return f"{text}, and no tile or wave accounts for it. The log does not name the kernels there."


def _slow_ranges(fit: Fit, dips: pd.DataFrame) -> list[tuple[str, str]]:
    """The unbroken stretches that lost to a kernel switch, costliest first, with their series."""
    dips = dips.assign(stretch=fit.shapes.stretch.to_numpy()[dips["shape"]])
    stretches = dips[dips.stretch >= 0].groupby(["series", "along", "stretch"])
    ranges = stretches.agg(low=("size", "min"), high=("size", "max"), lost=("loss", "sum"))
    texts, listed = [], list[tuple[str, str, float, float]]()
    for (series, name, _), low, high, _ in ranges.nlargest(100, "lost").itertuples():
        # The sweeps of a grid switch at the same sizes.
        if not any((s, d) == (series, name) and a <= low <= high <= b for s, d, a, b in listed):
            span = f"= {low:,.0f}" if low == high else f"from {low:,.0f} to {high:,.0f}"
            texts.append((series, f"{name} {span}{within(fit, series)}"))
            listed.append((series, name, low, high))
    return texts


def advice(fit: Fit, dips: pd.DataFrame) -> list[str]:
    dips = dips[dips.cause == "kernel_switch"]
    if not (ranges := listing((text for _, text in _slow_ranges(fit, dips)), limit=4)):
        return []
    lead = "If the loss comes back when measured again, avoid" if dips.throttling.any() else "Avoid"
    return [f"{lead} {ranges}, or have the library pick another kernel there."]


def reason(fit: Fit, row: Any) -> str:
    shape = fit.shapes.iloc[row.shape]
    if proofs.step_cost(fit.shapes.iloc[[row.shape]], fit.boundaries, row.cause).any():
        return f"At {row.along} = {row.size:,.0f}, most sweeps are slower than at a larger size."
    if not row.kernel:
        return "It lies on the slow side of a sharp step."
    if shape.stretch >= 0 or shape.larger < 0:
        return f"It runs {shorten(row.kernel, 80)}."
    return f"It runs {shorten(row.kernel, 80)}, and {faster_larger(fit, shape)}."


CAUSE = Cause(
    "Sharp steps to a lower speed cause dips of up to {lost}",
    "comes with a sharp step",
    findings,
    advice,
    reason,
)
