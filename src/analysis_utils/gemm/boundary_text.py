"""What the steps past tile boundaries show, in words."""

from itertools import islice

import pandas as pd

from analysis_utils.gemm.alignment import MATERIAL
from analysis_utils.gemm.model import Fit
from analysis_utils.gemm.series_text import within
from analysis_utils.wording import count, listing, percent, percent_range

_MOST_FINDINGS = 3
_MOST_SIZES = 4


def costly(fit: Fit) -> list[pd.DataFrame]:
    """The steps of each series that has a material one, worst first."""
    series = [own for _, own in fit.boundaries.groupby("series") if own.material.any()]
    return sorted(series, key=lambda own: -own.slowdown[own.material].max())


def findings(fit: Fit) -> list[str]:
    return [_finding(fit, steps) for steps in costly(fit)[:_MOST_FINDINGS]]


def _finding(fit: Fit, steps: pd.DataFrame) -> str:
    worst = steps.loc[steps.slowdown[steps.material].idxmax()]
    name, others = worst.dimension, steps[steps.significant].drop(worst.name)
    place = within(fit, worst.series)
    lead = "A tile step" if worst.cause == "tile" else "A step"
    text = (
        f"{lead} makes {name} = {worst.after:,} take {percent(worst.slowdown)} longer than "
        f"{worst.before:,}{place}. That is the median of {count(worst.sweeps, 'sweep')} with "
        f"{worst.among} (95% interval {percent_range(worst.low, worst.high)})."
    )
    if len(others):
        costs = (f"{percent(row.slowdown)} past {row.before:,}" for row in others.itertuples())
        lead = f"Of {len(others)} other steps, the first" if len(others) > _MOST_SIZES else "Others"
        text += f" {lead} cost {listing(islice(costs, _MOST_SIZES))}."
    inside = steps[~steps.is_boundary]
    if worst.cause != "tile":
        return f"{text} These sizes cannot tell a new tile from misalignment."
    if inside.empty:
        return text
    control = inside.slowdown.median()
    verdict = "is not the cause" if control < MATERIAL / 2 else "explains that much at most"
    return (
        f"{text} Inside a tile, such a step typically changes the time by "
        f"{percent(control, signed=True)}, so misalignment {verdict}."
    )


def inside_tiles(fit: Fit) -> list[str]:
    """For a run with no alignment finding, the series whose steps inside tiles say otherwise."""
    inside = fit.boundaries[~fit.boundaries.is_boundary]
    # More work may take more time.
    beyond = (inside.low - (inside.after / inside.before - 1)).groupby(inside.series).median()
    typical = inside.groupby("series").slowdown.median()
    typical = typical[(typical >= MATERIAL) & (beyond > 0)]
    if typical.empty:
        return []
    example = inside[inside.series == typical.idxmax()].iloc[-1]
    place = within(fit, example.series)
    text = (
        f"A step inside a tile typically costs {percent(typical.max())}{place}. That may be "
        f"misalignment of {example.dimension}, as from {example.before:,} to {example.after:,}, or "
        "a smaller tile: the regression over all sizes finds no steady loss."
    )
    if free := sorted(set(inside.series) - set(typical.index)):
        text += f" No such cost was found in {listing(free, 'or', limit=4)}."
    return [text]


def advice(fit: Fit) -> list[str]:
    advice = []
    for steps in costly(fit)[:_MOST_FINDINGS]:
        sizes = listing((f"{size:,}" for size in steps.before[steps.material][:6]), "or")
        place = within(fit, steps.series.iloc[0])
        advice.append(f"Do not go just past {steps.dimension.iloc[0]} = {sizes}{place}.")
    return advice
