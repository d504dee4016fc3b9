"""All that the report says about shapes that wait for the launch or for memory."""

import pandas as pd

from analysis_utils.gemm import settings
from analysis_utils.gemm.model.fitting import Fit
from analysis_utils.gemm.report.phrases import within
from analysis_utils.gemm.shapes import elements, flops
from analysis_utils.runs import Finding
from analysis_utils.wording import count, duration, number

_WAITS_FOR = {"launch": "the launch", "memory": "memory"}


def findings(fit: Fit, rows: pd.DataFrame, notable_only: bool = True) -> list[Finding]:
    shapes = rows[rows.cause.isna()].drop_duplicates("shape")
    least = settings.NOTABLE_SHARE * len(fit.shapes) * notable_only
    waiting = {bound: shapes[shapes.bound == bound] for bound in _WAITS_FOR}
    return [_finding(fit, bound, own) for bound, own in waiting.items() if len(own) > least]


def _finding(fit: Fit, bound: str, shapes: pd.DataFrame) -> Finding:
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
    return Finding(title, detail, {"bound": bound, "shapes": len(shapes)})


def of_a_row(bound: str) -> str:
    return f"It waits mostly for {_WAITS_FOR[bound]}." if bound in _WAITS_FOR else ""
