"""All that the report says about slow regimes."""

import pandas as pd

from analysis_utils.gemm.model.fitting import Fit
from analysis_utils.gemm.report import rivals
from analysis_utils.gemm.report.phrases import dip_numbers, dips_text, within
from analysis_utils.runs import Finding
from analysis_utils.wording import listing, number, percent, sentences

METHOD = (
    "From some size on, ever more shapes run at a second, lower speed. A logistic regression of "
    "being slow on the size's logarithm gives the onset, where half of them are. Its pseudo-R² is "
    "set beside that of the same regression on the order of the run: throttling follows the clock, "
    "and the cache follows the size."
)
MOST_SHOWN = 3


def findings(fit: Fit, regimes: pd.DataFrame, dips: pd.DataFrame) -> list[Finding]:
    """One for all regimes. A regime that is one sharp step is told as a kernel switch."""
    regimes = _erratic(regimes, dips)
    if regimes.empty:
        return []
    shown = regimes.head(MOST_SHOWN)
    dips = dips[dips.in_regime & dips.series.isin(shown.series)]
    onsets = (f"{r.dimension} = {r.onset:,}{within(fit, r.series)}" for r in shown.itertuples())
    open_rivals, is_cache = rivals.among(dips), (shown.rival == "cache").all()
    others = rivals.names([rival for rival in open_rivals if rival != "cache"])
    why = f"which may be {listing(rivals.names(open_rivals), 'or')}"
    if is_cache:
        why = "likely a full cache" + f" but possibly {listing(others, 'or')}" * bool(others)
    title = f"Half the shapes run in a slow regime from {listing(onsets)}, {why}"
    each = (
        f"{number(r.slow_tflops)} against {number(r.fast_tflops)} TFLOP/s{within(fit, r.series)} "
        f"(onset's 95% interval {r.low:,} to {r.high:,})"
        for r in shown.itertuples()
    )
    erratic = (dips.cause == "not_reproducible").sum()
    detail = sentences(
        f"It holds {dips_text(dips)}, at typically {listing(each)}.",
        f"In {erratic:,} of them the same shape ran faster another time." * bool(erratic),
        "Being slow follows the size more closely than the order of the run." * bool(is_cache),
        f"{len(regimes) - len(shown):,} more operations have one." * (len(regimes) > len(shown)),
    )
    numbers = dip_numbers(dips) | {"regimes": shown.to_dict("records"), "rivals": open_rivals}
    return [Finding(title + rivals.to_tell(open_rivals), detail, numbers)]


def _erratic(regimes: pd.DataFrame, dips: pd.DataFrame) -> pd.DataFrame:
    own = dips[dips.in_regime & (dips.cause != "kernel_switch")]
    lost = own.groupby("series").loss.sum().sort_values(ascending=False, kind="stable")
    return regimes.set_index("series", drop=False).loc[lost.index].reset_index(drop=True)


def advice(fit: Fit, regimes: pd.DataFrame, dips: pd.DataFrame) -> list[str]:
    return [
        f"Keep {row.dimension} below {row.first_slow:,}{within(fit, row.series)}: no smaller "
        "size was slow for an unknown reason. Above it, time your own shape several times."
        for row in _erratic(regimes, dips).head(MOST_SHOWN).itertuples()
    ]


def title(regimes: pd.DataFrame) -> str:
    first = regimes.iloc[0]
    loss = percent(1 - first.slow_tflops / first.fast_tflops)
    return f"From {first.dimension} = {first.onset:,} on, most shapes run about {loss} slower"


def table(regimes: pd.DataFrame) -> pd.DataFrame:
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
