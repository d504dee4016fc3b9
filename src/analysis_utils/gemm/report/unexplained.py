"""All that the report says about dips that do not reproduce, or have no visible cause."""

from typing import Any

import pandas as pd

from analysis_utils.gemm.model import proofs
from analysis_utils.gemm.model.fitting import Fit
from analysis_utils.gemm.report import rivals
from analysis_utils.gemm.report.cause import Cause
from analysis_utils.gemm.report.phrases import (
    dip_numbers,
    dips_text,
    elsewhere,
    faster_larger,
    main_part,
    within,
)
from analysis_utils.gemm.shapes import SIZES
from analysis_utils.runs import Finding
from analysis_utils.wording import count, listing, number, sentences

_MOST_SIZES = 5


def _open(dips: pd.DataFrame) -> pd.DataFrame:
    return dips[dips.cause.isin(["not_reproducible", "unexplained"]) & ~dips.in_regime]


def _findings(fit: Fit, dips: pd.DataFrame) -> list[Finding]:
    """One for both causes, which are likely of the same sort."""
    if (every := _open(dips)).empty:
        return []
    dips = main_part(every)
    is_one, erratic = len(dips) == 1, (dips.cause == "not_reproducible").sum()
    verdict = f"{'has' if is_one else 'have'} no cause that these data show"
    detail = f"In {erratic:,} of them the same shape ran faster another time." * bool(erratic)
    if erratic == len(dips):
        verdict = f"{'does' if is_one else 'do'} not reproduce"
        detail = "The same shape ran faster another time, so the size alone does not explain it."
    title = f"{dips_text(dips)}{_sizes(dips)}{within(fit, dips.series)} {verdict}"
    if open_rivals := rivals.among(dips):
        title += f", and may be {listing(rivals.names(open_rivals), 'or')}"
    detail = sentences(_proof(fit, dips), detail, elsewhere(every, dips))
    numbers = dip_numbers(dips) | {"rivals": open_rivals}
    return [Finding(title + rivals.to_tell(open_rivals), detail, numbers)]


def _sizes(dips: pd.DataFrame) -> str:
    """ " at n = 4,096 and 6,144", where they are on one sweep."""
    along, sizes = dips.along.iloc[0], dips["size"].unique()
    if not along or dips.sweep.nunique() > 1:
        return ""
    if len(sizes) > _MOST_SIZES:
        return f" between {along} = {sizes.min():,.0f} and {sizes.max():,.0f}"
    return f" at {along} = {listing(f'{size:,.0f}' for size in sorted(sizes))}"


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


def _advice(fit: Fit, dips: pd.DataFrame) -> list[str]:
    if (dips := _open(dips)).empty:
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
        return "It runs in the slow regime."
    seen = "Measured once" if row.repeats == 1 else f"Slow in {row.repeats} measurements"
    return f"{seen}, and no cause fits."


NOT_REPRODUCIBLE = Cause(
    "Dips of up to {lost} do not reproduce",
    "does not reproduce",
    lambda fit, dips: [],
    lambda fit, dips: [],
    _erratic_reason,
)
UNEXPLAINED = Cause(
    "Dips of up to {lost} have no visible cause",
    "is unexplained, or noise",
    _findings,
    _advice,
    _unexplained_reason,
)
