"""All that the report says about waves."""

from typing import Any

import pandas as pd

from analysis_utils.gemm.model.fitting import Fit
from analysis_utils.gemm.report.cause import Cause
from analysis_utils.gemm.report.phrases import (
    at,
    deepest,
    dip_numbers,
    dips_text,
    elsewhere,
    fall,
    main_part,
    within,
)
from analysis_utils.runs import Finding
from analysis_utils.wording import (
    count,
    listing,
    percent,
    sentences,
)


def findings(fit: Fit, dips: pd.DataFrame) -> list[Finding]:
    every = dips[dips.cause == "wave"]
    dips = main_part(every)
    step = deepest(fit.steps[fit.steps.series.isin(dips.series) | dips.empty], "wave")
    if len(dips):
        series, numbers = dips.series.unique(), dip_numbers(dips)
        title = f"Wave quantization causes {dips_text(dips)}{within(fit, series)}"
    elif step is not None:
        series, numbers = [step.series], {"worst_loss": -step.change}
        title = f"One more wave costs up to {percent(-step.change)}{within(fit, series)}"
        title += " on the misaligned sizes" if step.variant else ""
    else:
        return []
    detail, drops = "Once the tiles no longer fit the SMs, a nearly empty extra wave runs", ""
    if step is not None:
        detail += f": {fall(fit, step, series)}"
        own = fit.steps[(fit.steps.cause == "wave") & (fit.steps.sweep == step.sweep)]
        if len(sizes := own.before[own.variant == step.variant]) > 1:
            drops = f"Such drops follow {step.dimension} = {listing(f'{s:,}' for s in sizes)}."
    return [Finding(title, sentences(f"{detail}.", drops, elsewhere(every, dips)), numbers)]


def advice(fit: Fit, dips: pd.DataFrame) -> list[str]:
    steps, texts = fit.steps[fit.steps.cause == "wave"], []
    worst_of_each = steps.sort_values("change", kind="stable").drop_duplicates("series")
    for step in worst_of_each.head(3).itertuples():
        before = sorted(set(steps.before[steps.sweep == step.sweep]))
        sizes = listing((f"{size:,}" for size in before), "or")
        texts.append(
            f"Stay at or just below {step.dimension} = {sizes}{within(fit, step.series)}"
            f"{at(fit, step)}: the next size starts another wave."
        )
    return texts


def reason(fit: Fit, row: Any) -> str:
    kernel = fit.cost.kernels[row.family]
    if not (kernel.sms and kernel.sms == fit.devices[row.device].hardware.sms):
        return "The last wave of tiles leaves most SMs idle."
    tiles = int(kernel.tiles(row._asdict()))
    last = tiles % kernel.sms or kernel.sms
    return f"The last wave of its {count(tiles, 'tile')} keeps {last} of {kernel.sms} SMs busy."


CAUSE = Cause(
    "A part-filled last wave causes dips of up to {lost}",
    "is due to part-filled waves",
    findings,
    advice,
    reason,
)
