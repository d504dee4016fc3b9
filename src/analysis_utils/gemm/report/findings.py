"""A sweep's findings in order, the table of causes, and what has no one cause."""

from typing import Any

import numpy as np
import pandas as pd

from analysis_utils.all_clear import AllClear
from analysis_utils.gemm import settings
from analysis_utils.gemm.model.blind_spots import possible_loss
from analysis_utils.gemm.model.conditions import Conditions
from analysis_utils.gemm.model.fitting import Fit
from analysis_utils.gemm.report import (
    alignment,
    conditions,
    hardware,
    slowdowns,
    tiles,
    two_estimates,
)
from analysis_utils.gemm.report.phrases import not_ruled_out, within
from analysis_utils.gemm.shapes import elements, flops, shape_text
from analysis_utils.runs import Finding
from analysis_utils.wording import count, duration, number, percent, sentences, shorten

ACTIONABLE = {
    "alignment": alignment.ALIGNMENT,
    "tile": tiles.TILE,
    "wave": tiles.WAVE,
    "kernel_switch": slowdowns.KERNEL_SWITCH,
}
UNKNOWN = {"not_reproducible": slowdowns.NOT_REPRODUCIBLE, "unexplained": slowdowns.UNEXPLAINED}
ALL = ACTIONABLE | UNKNOWN
_BEYOND_ANY_GPU = 50_000
_WAITS_FOR = {"launch": "the launch", "memory": "memory"}


def why(fit: Fit, dip: Any) -> str:
    if dip.goes_with:
        return f"Rows with such a value of {shorten(dip.goes_with)} are slow."
    return sentences(ALL[dip.cause].reason(fit, dip), not_ruled_out(dip))


def by_cost(fit: Fit, rows: pd.DataFrame) -> list[str]:
    """The causes that a user can act on, costliest first."""
    causes = sorted(ACTIONABLE, key=lambda cause: -rows[cause][rows.cause == cause].sum())
    # A grid's row counts reflect its design, so there the depth of a step decides.
    steps, effects = fit.boundaries, fit.alignment.effects
    speed_past_a_tile = 1 / (1 + steps.slowdown[steps.material].max())
    if speed_past_a_tile < min([1, *1 + effects.effect[effects.material]]):
        causes.sort(key=lambda cause: cause != "tile")
    return causes


def in_order(
    fit: Fit, rows: pd.DataFrame, slow_regimes: pd.DataFrame, found: Conditions
) -> list[Finding]:
    """Causes that a user can act on come first, by how much they cost; then all the rest."""
    dips = rows.dropna(subset="cause")
    by_cause = {name: ALL[name].findings(fit, dips) for name in by_cost(fit, rows)}
    findings = [finding for item in by_cause.values() for finding in item]
    findings += (unconfirmed := alignment.unconfirmed(fit))
    findings += slowdowns.regime_findings(fit, slow_regimes, dips)
    findings += slowdowns.clock_findings(rows)
    outside_periods = rows.goes_with.mask(rows.period_loss > 0, "")
    of_columns = conditions.findings(fit, found, rows.assign(goes_with=outside_periods))
    findings += [each for each in of_columns if not each.numbers.get("is_held")]
    calm = dips[dips.period_loss == 0]
    findings += [item for cause in UNKNOWN.values() for item in cause.findings(fit, calm)]
    findings = findings or _impossible(fit) or [no_dip(fit)]
    findings += [each for each in of_columns if each not in findings] + bound_findings(fit, rows)
    if not (by_cause["alignment"] or unconfirmed):
        findings += tiles.steps_inside(fit) or [alignment.no_loss(fit, dips)]
    findings = two_estimates.with_both_estimates(fit, found, findings)
    return [
        *(each for each in _impossible(fit) if each not in findings),
        *findings,
        *_rounded(fit),
        *hardware.findings(fit, tiles.multiples_named(fit, dips)),
    ]


def _impossible(fit: Fit) -> list[Finding]:
    if (best := fit.shapes.tflops.quantile(0.9)) <= _BEYOND_ANY_GPU:
        return []
    title = f"These timings cannot be right: no GPU reaches {number(best)} TFLOP/s"
    detail = "Check the unit and the batch in the notes, and that the timer waits for the GPU."
    return [Finding("impossible_speed", title, detail, {"tflops": best})]


def _rounded(fit: Fit) -> list[Finding]:
    if (is_coarse := fit.shapes.rounding > settings.COARSE).mean() <= 0.1:
        return []
    step = (fit.shapes.rounding * fit.shapes.seconds).iloc[0]
    title = f"The times come in steps of {duration(step)}, which hides small dips"
    detail = (
        f"A step is up to {percent(fit.shapes.rounding.max())} of a time, so the search for tiles "
        f"and waves left out {count(is_coarse.sum(), 'shape')}."
    )
    return [
        Finding("coarse_timer", title, detail, {"step_seconds": step, "shapes": is_coarse.sum()})
    ]


def no_dip(fit: Fit) -> Finding:
    """For a run without a dip. `gaps` says which shapes could not have shown one."""
    if (fit.shapes.along != "").any():
        noise = max(map(fit.noise_of, fit.series.index), key=lambda noise: noise.judged)
        least = noise.threshold(settings.DIP_SIGMAS)
        limit = "Noise hides" if noise.sigma is not None else "These few rows cannot show"
        detail = sentences(
            f"No row falls {percent(-np.expm1(-least))} short of its neighbours.",
            f"{limit} a smaller loss." if least > noise.threshold(0) else "",
        )
        if (possible := possible_loss(fit.shapes)).max() > -np.expm1(-least):
            worst = shape_text(next(fit.shapes.loc[[possible.idxmax()]].itertuples()))
            detail = (
                "Throughput rises so much between sizes that a loss of up to "
                f"{percent(possible.max())} could hide, at {worst}."
            )
        numbers = {"hidden_loss": np.fmax(possible.max(), -np.expm1(-least))}
        question = "whether a shape is slower than it should be"
        return AllClear("no_dip", "No dip stands out", detail, numbers, question=question)
    if fit.shapes.series.value_counts().max() < 12:
        title = "There are too few shapes to look for dips"
        return Finding("too_few_shapes", title, "No shape takes clearly longer than a larger one.")
    return Finding("shapes_far_apart", "These shapes lie too far apart to show small dips")


def bound_findings(fit: Fit, rows: pd.DataFrame, notable_only: bool = True) -> list[Finding]:
    shapes = rows[rows.cause.isna()].drop_duplicates("shape")
    least = settings.NOTABLE_SHARE * len(fit.shapes) * notable_only
    waiting = {bound: shapes[shapes.bound == bound] for bound in _WAITS_FOR}
    return [
        _bound_finding(fit, bound, alike) for bound, alike in waiting.items() if len(alike) > least
    ]


def _bound_finding(fit: Fit, bound: str, shapes: pd.DataFrame) -> Finding:
    waits, its = ("waits", "Its") if len(shapes) == 1 else ("wait", "Their")
    place = within(fit, shapes.series)
    if shapes.sweep.nunique() == 1 < len(shapes) and (along := shapes.along.iloc[0]):
        place = f", with {along} from {shapes[along].min():,} to {shapes[along].max():,}{place},"
    title = f"{count(len(shapes), 'shape')}{place} {waits} mostly for {_WAITS_FOR[bound]}"
    if bound == "launch" and elements(shapes).max() < 2 * elements(shapes).min():
        title += " or for memory"
        why = "Sizes that move about the same amount of data cannot tell the two apart."
    elif bound == "launch":
        why = f"A call typically takes {duration(shapes.seconds.median())}, most of which is a "
        why += "fixed cost. Make fewer and larger calls, or replay them as a graph."
    else:
        intensity = (flops(shapes) / elements(shapes)).median()
        why = f"Each number that is moved typically serves only {number(intensity)} FLOPs."
    detail = f"{why} {its} low throughput is no dip, and padding will not save time."
    if is_assumed := _is_narrow(fit, shapes):
        title = title.replace(f" {waits} mostly ", " may wait mostly ")
        detail = (
            "That is so on a usual GPU with tensor cores. These sizes are too alike to show it."
        )
    numbers = {"bound": bound, "shapes": len(shapes), "assumed": is_assumed}
    return Finding(f"{bound}_bound", title, detail, numbers)


def _is_narrow(fit: Fit, shapes: pd.DataFrame) -> bool:
    """Whether their setups span so little work that the priors decide what a shape waits for."""
    work = flops(fit.shapes).groupby(fit.shapes.setup)
    span = (work.max() / work.min())[shapes.setup.unique()]
    return bool((span < settings.WIDE_WORK).all())


def waits_for(bound: str) -> str:
    return f"It waits mostly for {_WAITS_FOR[bound]}." if bound in _WAITS_FOR else ""
