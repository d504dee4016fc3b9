"""What the report needs to be told about a cause, and the phrases that several causes share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pandas as pd

from analysis_utils.gemm.model.fitting import Fit
from analysis_utils.gemm.shapes import RIVALS, SIZES
from analysis_utils.runs import Finding
from analysis_utils.wording import count, listing, number, percent

_MOST_NAMED = 3
_MOST_SIZES = 5
_RIVAL_NAMES = {
    "throttling": "throttling",
    "cache": "a full cache",
    "stride": "a power-of-two stride",
}
_MEASUREMENTS = {
    "throttling": "time the sweep again in shuffled order",
    "cache": "compare the L2 hit rates of a slow and a fast shape in a profiler",
    "stride": "time the same shapes with 64 spare elements in each row",
}


@dataclass(frozen=True)
class Cause:
    dips_title: str
    """The title of a figure of its dips, with {lost} for the deepest."""
    findings: Callable[[Fit, pd.DataFrame], list[Finding]]
    """From the fit and all the run's dips."""
    advice: Callable[[Fit, pd.DataFrame], list[str]]
    """From the same."""
    reason: Callable[[Fit, Any], str]
    """Why one of its dips is slow."""


def series_names(fit: Fit, series: Any) -> str:
    """Empty if the run has only one."""
    names = [series] if isinstance(series, str) else list(dict.fromkeys(series))
    return listing(names, limit=4) if fit.shapes.series.nunique() > 1 else ""


def within(fit: Fit, series: Any) -> str:
    """ " in op", unless the run has only one."""
    names = series_names(fit, series)
    return f" in {names}" if names else ""


def dips_text(dips: pd.DataFrame) -> str:
    of = "of up to" if len(dips) > 1 else "of"
    return f"{count(len(dips), 'dip')} {of} {percent(dips.loss.max())}"


def sizes_text(dips: pd.DataFrame) -> str:
    """ " at n = 4,096 and 6,144", where they are on one sweep."""
    along, sizes = dips.along.iloc[0], dips["size"].unique()
    if not along or dips.sweep.nunique() > 1:
        return ""
    if len(sizes) > _MOST_SIZES:
        return f" between {along} = {sizes.min():,.0f} and {sizes.max():,.0f}"
    return f" at {along} = {listing(f'{size:,.0f}' for size in sorted(sizes))}"


def dip_numbers(dips: pd.DataFrame) -> dict[str, Any]:
    return {"dips": len(dips), "worst_loss": dips.loss.max()}


def main_part(dips: pd.DataFrame) -> pd.DataFrame:
    """The dips of the few series that hold nine tenths of this loss, which a sentence names."""
    lost = dips.groupby("series").loss.sum().sort_values(ascending=False, kind="stable")
    named = lost.index[lost.cumsum() - lost < 0.9 * lost.sum()][:_MOST_NAMED]
    of_series = dips[dips.series.isin(named)]
    return of_series.sort_values("series", key=named.get_indexer, kind="stable")


def elsewhere(dips: pd.DataFrame, named: pd.DataFrame) -> str:
    if not (rest := len(dips) - len(named)):
        return ""
    if rest == 1:
        return "One more dip lies in another operation."
    return f"Another {rest:,} dips lie in other operations."


def faster_larger(fit: Fit, shape: Any) -> str:
    """How a fitted shape loses to its `larger` one, to follow a comma."""
    larger = fit.shapes.iloc[shape.larger]
    changes = listing(f"{d} = {larger[d]:,}" for d in SIZES if larger[d] != getattr(shape, d))
    return f"the call takes {shape.seconds / larger.seconds:.2f} times as long as with {changes}"


def deepest(steps: pd.DataFrame, cause: str) -> Any:
    """The clearest example: the deepest step of the best-aligned family that has one."""
    of_cause = steps[steps.cause == cause]
    return None if of_cause.empty else of_cause.sort_values(["variant", "change"]).iloc[0]


def at(fit: Fit, step: Any) -> str:
    """ " at n = 512", where a size alone does not place a step."""
    matching = fit.shapes[(fit.shapes.series == step.series) & (fit.shapes.along == step.dimension)]
    sweep = matching[matching.sweep == step.sweep]
    if others := [name for name in sweep.moving.iloc[0].split() if name != step.dimension]:
        return f" (with {listing(others)} in proportion)"
    if matching.sweep.nunique() <= 2:
        return ""
    fixed = [name for name in SIZES if sweep[name].nunique() == 1 < matching[name].nunique()]
    return f" at {listing(f'{name} = {sweep[name].iloc[0]:,}' for name in fixed)}" if fixed else ""


def fall(fit: Fit, step: Any, named: Any = ()) -> str:
    place = "" if list(dict.fromkeys(named)) == [step.series] else within(fit, step.series)
    return (
        f"from {step.dimension} = {step.before:,} to {step.after:,}{place}{at(fit, step)}, "
        f"throughput {'falls' if step.change < 0 else 'rises'} from {number(step.tflops_before)} "
        f"to {number(step.tflops_after)} TFLOP/s"
    )


def rivals_among(dips: pd.DataFrame) -> list[str]:
    return [rival for rival in RIVALS if dips[rival].any()]


def rival_names(rivals: list[str]) -> list[str]:
    return [_RIVAL_NAMES[rival] for rival in rivals]


def regime_cause(rivals: list[str], follows_the_size: bool) -> str:
    """What a slow regime may be, to follow a comma."""
    if not follows_the_size:
        return f"perhaps {listing(rival_names(rivals), 'or')}"
    others = rival_names([rival for rival in rivals if rival != "cache"])
    return "likely a full cache" + (f" but possibly {listing(others, 'or')}" if others else "")


def how_to_tell(rivals: list[str]) -> str:
    """A sentence with the measurements that would settle it."""
    if not rivals:
        return ""
    return f"To tell, {', and '.join(_MEASUREMENTS[rival] for rival in rivals)}."


def not_ruled_out(row: Any) -> str:
    rivals = [rival for rival in RIVALS if getattr(row, rival)]
    return f"Not ruled out: {listing(rival_names(rivals))}." if rivals else ""
