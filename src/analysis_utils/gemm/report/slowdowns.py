"""All that the report says about slowdowns that the cost model does not predict.

These are a switch to a slower kernel, a slow regime, a slow period, and dips with no visible cause.
"""

from typing import Any

import pandas as pd

from analysis_utils.gemm import settings
from analysis_utils.gemm.model import proofs
from analysis_utils.gemm.model.blind_spots import possible_loss
from analysis_utils.gemm.model.causes import has_a_low_clock
from analysis_utils.gemm.model.fitting import Fit
from analysis_utils.gemm.report.phrases import (
    Cause,
    dip_numbers,
    dips_text,
    elsewhere,
    fall,
    faster_larger,
    how_to_tell,
    main_part,
    regime_cause,
    rival_names,
    rivals_among,
    sizes_text,
    within,
)
from analysis_utils.gemm.shapes import SIZES, shape_text
from analysis_utils.runs import Finding
from analysis_utils.wording import count, listing, number, percent, ranges, sentences, shorten

_MOST_RANGES = 3
MOST_REGIMES = 3


def _switch_findings(fit: Fit, dips: pd.DataFrame) -> list[Finding]:
    dips, steps = (table[table.cause == "kernel_switch"] for table in (dips, fit.steps))
    if dips.empty:
        return []
    open_rivals = rivals_among(dips)
    suspect = listing(["A kernel switch", *rival_names(open_rivals)], "or")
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
        detail = sentences(deepest, _switch_reason(fit, worst), elsewhere(dips, named))
    numbers = {"dips": len(dips), "worst_loss": dips.loss.max(), "rivals": open_rivals}
    return [Finding("kernel_switch", title, sentences(detail, how_to_tell(open_rivals)), numbers)]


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


def _switch_advice(fit: Fit, dips: pd.DataFrame) -> list[str]:
    dips = dips[dips.cause == "kernel_switch"]
    if not (ranges := listing((text for _, text in _slow_ranges(fit, dips)), limit=4)):
        return []
    lead = "If the loss comes back when measured again, avoid" if dips.throttling.any() else "Avoid"
    return [f"{lead} {ranges}, or have the library pick another kernel there."]


def _switch_reason(fit: Fit, row: Any) -> str:
    shape = fit.shapes.iloc[row.shape]
    if proofs.step_cost(fit.shapes.iloc[[row.shape]], fit.boundaries, row.cause).any():
        return f"At {row.along} = {row.size:,.0f}, most sweeps are slower than at a larger size."
    if not row.kernel:
        return "It lies on the slow side of a sharp step."
    if shape.stretch >= 0 or shape.larger < 0:
        return f"It runs {shorten(row.kernel, 80)}."
    return f"It runs {shorten(row.kernel, 80)}, and {faster_larger(fit, shape)}."


KERNEL_SWITCH = Cause(
    "Sharp steps to a lower speed cause dips of up to {lost}",
    _switch_findings,
    _switch_advice,
    _switch_reason,
)


def regime_findings(fit: Fit, regimes: pd.DataFrame, dips: pd.DataFrame) -> list[Finding]:
    """One for all regimes. A regime that is one sharp step is told as a kernel switch."""
    regimes = _erratic(regimes, dips)
    if regimes.empty:
        return []
    shown = regimes.head(MOST_REGIMES)
    dips = dips[dips.in_regime & (dips.cause != "kernel_switch")]
    open_rivals, is_cache = rivals_among(dips), (shown.rival == "cache").all()
    title = f"A slow regime holds {dips_text(dips)}, {regime_cause(open_rivals, is_cache)}"
    each = (
        f"Half the shapes{within(fit, r.series)} are slow from {r.dimension} = {r.onset:,} on (95% "
        f"interval {r.low:,} to {r.high:,}), at {number(r.slow_tflops)} against "
        f"{number(r.fast_tflops)} TFLOP/s."
        for r in shown.itertuples()
    )
    erratic = (dips.cause == "not_reproducible").sum()
    detail = sentences(
        *each,
        f"In {count(erratic, 'dip')} the same shape ran faster another time." if erratic else "",
        "Being slow follows the size more closely than the order of the run." if is_cache else "",
        f"{len(regimes) - len(shown):,} more operations have one."
        if len(regimes) > len(shown)
        else "",
    )
    numbers = dip_numbers(dips) | {"regimes": shown.to_dict("records"), "rivals": open_rivals}
    return [Finding("slow_regime", title, sentences(detail, how_to_tell(open_rivals)), numbers)]


def _erratic(regimes: pd.DataFrame, dips: pd.DataFrame) -> pd.DataFrame:
    erratic = dips[dips.in_regime & (dips.cause != "kernel_switch")]
    lost = erratic.groupby("series").loss.sum().sort_values(ascending=False, kind="stable")
    return regimes.set_index("series", drop=False).loc[lost.index].reset_index(drop=True)


def regime_advice(fit: Fit, regimes: pd.DataFrame, dips: pd.DataFrame) -> list[str]:
    return [
        f"Keep {row.dimension} below {row.first_slow:,}{within(fit, row.series)}: no smaller "
        "size was slow for an unknown reason. Above it, time your own shape several times."
        for row in _erratic(regimes, dips).head(MOST_REGIMES).itertuples()
    ]


def regime_title(regimes: pd.DataFrame) -> str:
    first = regimes.iloc[0]
    loss = percent(1 - first.slow_tflops / first.fast_tflops)
    place = f" in {first.series}" if regimes.series.nunique() > 1 else ""
    onset = f"{first.dimension} = {first.onset:,}"
    return f"From {onset} on, most shapes{place} run about {loss} slower"


def regime_table(regimes: pd.DataFrame) -> pd.DataFrame:
    rows = [
        {
            "operation": row.series,
            "onset": f"{row.dimension} = {row.onset:,}",
            "95% interval": f"{row.low:,} to {row.high:,}",
            "slow / fast TFLOP/s": f"{number(row.slow_tflops)} / {number(row.fast_tflops)}",
            "pseudo-R² by size / by order": f"{row.fit_by_size:.2f} / {row.fit_by_order:.2f}",
        }
        for row in regimes.head(12).itertuples()
    ]
    return pd.DataFrame(rows)


def clock_findings(rows: pd.DataFrame) -> list[Finding]:
    """What the order of measurement and the clocks show, for rows with their `period_loss`."""
    slow, is_low = rows[rows.period_loss > 0], has_a_low_clock(rows)
    lock = "Lock the clocks or let the GPU cool, see that nothing else runs, and measure again."
    if len(slow):
        loss = slow.period_loss.median()
        title = f"The GPU ran {percent(loss)} slower for part of the run, whatever the shape"
        detail = sentences(
            f"That holds for measurements {ranges(slow.order + 1, 3)} of a shuffled order, so it "
            "is throttling or another process, and no kernel switch.",
            _clocks(slow, rows.drop(slow.index)) if is_low[rows.period_loss > 0].any() else "",
            lock,
        )
        return [Finding("slow_period", title, detail, {"loss": loss, "rows": len(slow)})]
    return []


def _clocks(slow: pd.DataFrame, others: pd.DataFrame) -> str:
    low, usual = (number(side.clock_mhz.median()) for side in (slow, others))
    return f"The clock was {low} MHz there, and {usual} MHz otherwise."


def _without_a_cause(dips: pd.DataFrame) -> pd.DataFrame:
    return dips[
        dips.cause.isin(["not_reproducible", "unexplained"])
        & ~dips.in_regime
        & (dips.goes_with == "")
    ]


def _unexplained_findings(fit: Fit, dips: pd.DataFrame) -> list[Finding]:
    """One for both causes, which are likely of the same sort."""
    if (every := _without_a_cause(dips)).empty:
        return []
    dips = main_part(every)
    is_one, erratic = len(dips) == 1, (dips.cause == "not_reproducible").sum()
    verdict = f"{'has' if is_one else 'have'} no cause that these data show"
    detail = f"In {erratic:,} of them the same shape ran faster another time." if erratic else ""
    if erratic == len(dips):
        verdict = f"{'does' if is_one else 'do'} not reproduce"
        detail = "The same shape ran faster another time, so the size alone does not explain it."
    title = f"{dips_text(dips)}{sizes_text(dips)}{within(fit, dips.series)} {verdict}"
    if open_rivals := rivals_among(dips):
        title += f", and may be {listing(rival_names(open_rivals), 'or')}"
    detail = sentences(_at_least(fit, dips), _proof(fit, dips), detail, elsewhere(every, dips))
    numbers = dip_numbers(dips) | {"rivals": open_rivals}
    return [
        Finding("unexplained_dips", title, sentences(detail, how_to_tell(open_rivals)), numbers)
    ]


def _at_least(fit: Fit, dips: pd.DataFrame) -> str:
    """On a rising curve, a loss is measured against the slower neighbour."""
    most = possible_loss(fit.shapes).iloc[dips["shape"]].max()
    if not most > dips.loss.max() + settings.MATERIAL:
        return ""
    return (
        "Throughput rises between the neighbouring sizes, so the loss is at least "
        f"{percent(dips.loss.max())}, and may reach {percent(most)}."
    )


def _proof(fit: Fit, dips: pd.DataFrame) -> str:
    shapes = fit.shapes.iloc[dips["shape"].unique()]
    gap = proofs.excess(fit.shapes, shapes.larger.to_numpy(), shapes.seconds.to_numpy(), fit.noise)
    if not gap.any():
        return ""
    worst = shapes.iloc[gap.argmax()]
    sizes = ", ".join(
        f"{name} = {worst[name]:,}" for name in SIZES if worst[name] > 1 or name == "m"
    )
    return f"At {sizes}, {faster_larger(fit, worst)}."


def _unexplained_advice(fit: Fit, dips: pd.DataFrame) -> list[str]:
    if (dips := _without_a_cause(dips)).empty:
        return []
    which = "dip" if len(dips) == 1 else count(len(dips), "dip")
    if not dips.throttling.any():
        return [f"Profile the {which} without a cause, to see which kernel runs."]
    return [
        f"Measure the {which} without a cause again, several times and in "
        "shuffled order, while logging clocks and power."
    ]


def _erratic_reason(fit: Fit, row: Any) -> str:
    return f"The same shape ran at {number(row.slowest)} to {number(row.fastest)} TFLOP/s."


def _unexplained_reason(fit: Fit, row: Any) -> str:
    if row.in_regime:
        return "From some size on, ever more shapes run at this lower speed."
    seen = "Measured once" if row.repeats == 1 else f"Slow in {row.repeats} measurements"
    return f"{seen}, and no cause fits."


NOT_REPRODUCIBLE = Cause(
    "Dips of up to {lost} do not reproduce",
    lambda fit, dips: [],
    lambda fit, dips: [],
    _erratic_reason,
)
UNEXPLAINED = Cause(
    "Dips of up to {lost} have no visible cause",
    _unexplained_findings,
    _unexplained_advice,
    _unexplained_reason,
)
