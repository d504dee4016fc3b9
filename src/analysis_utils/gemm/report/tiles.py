"""All that the report says about tiles and waves, along a sweep and in a grid."""

from itertools import islice
from typing import Any

import numpy as np
import pandas as pd

from analysis_utils.gemm import settings
from analysis_utils.gemm.model.fitting import Fit
from analysis_utils.gemm.report.phrases import (
    Cause,
    at,
    deepest,
    dip_numbers,
    dips_text,
    elsewhere,
    fall,
    main_part,
    within,
)
from analysis_utils.gemm.shapes import DIMENSIONS, round_up
from analysis_utils.runs import Finding
from analysis_utils.wording import count, listing, percent, percent_interval, sentences

_MOST_FINDINGS = 3
_MOST_SIZES = 4


def costly_steps(fit: Fit) -> list[pd.DataFrame]:
    """In a grid, the steps of each series that has a material one, worst first."""
    series = [steps for _, steps in fit.boundaries.groupby("series") if steps.material.any()]
    return sorted(series, key=lambda steps: -steps.slowdown[steps.material].max())


def _tile_findings(fit: Fit, dips: pd.DataFrame) -> list[Finding]:
    in_a_grid = [_steps(fit, steps) for steps in costly_steps(fit)[:_MOST_FINDINGS]]
    return in_a_grid or _padding(fit, dips[dips.cause == "tile"])


def _padding(fit: Fit, every: pd.DataFrame) -> list[Finding]:
    if every.empty:
        return []
    dips = main_part(every)
    series, detail = dips.series.unique(), "The kernel computes whole tiles"
    if multiples := _multiples(fit, dips):
        detail += f", so a size just past a multiple of {multiples} pays for a nearly empty one"
    if (step := deepest(fit.steps[fit.steps.series.isin(series)], "tile")) is not None:
        detail += f": {fall(fit, step, series)}"
    title = f"Tile padding causes {dips_text(dips)}{within(fit, series)}"
    return [
        Finding(
            "tile_padding",
            title,
            sentences(f"{detail}.", elsewhere(every, dips)),
            dip_numbers(dips),
        )
    ]


def multiples_named(fit: Fit, dips: pd.DataFrame) -> str:
    """The tile sides that the findings and the advice speak of."""
    return _multiples(fit, main_part(dips[dips.cause == "tile"]))


def _multiples(fit: Fit, dips: pd.DataFrame) -> str:
    """The tile sides that matter where these dips lie, such as "128 in n"."""
    sides: dict[str, int] = {}
    for family, of_family in fit.shapes[fit.shapes.family.isin(dips.family)].groupby("family"):
        for dimension, side in _sides(fit, family).items():
            if (of_family[dimension] % side).nunique() > 1:
                sides[dimension] = max(side, sides.get(dimension, 0))
    return listing(f"{sides[name]} in {name}" for name in DIMENSIONS if name in sides)


def _sides(fit: Fit, family: int) -> dict[str, int]:
    kernel = fit.cost.kernels[family]
    return dict(zip(DIMENSIONS, (*(kernel.tile or (1, 1)), kernel.tile_k or 1), strict=True))


def _steps(fit: Fit, steps: pd.DataFrame) -> Finding:
    worst = steps.loc[steps.slowdown[steps.material].idxmax()]
    title = (
        f"{'A tile step' if worst.cause == 'tile' else 'A step'} makes {worst.dimension} = "
        f"{worst.after:,} take {percent(worst.slowdown)} longer than {worst.before:,}"
        f"{within(fit, worst.series)}"
    )
    detail = (
        f"The median of {count(worst.sweeps, 'sweep')} with {worst.among}, with its 95% interval, "
        f"is {percent_interval(worst.slowdown, worst.low, worst.high)}."
    )
    if len(others := steps[steps.significant].drop(worst.name)):
        costs = (f"{percent(row.slowdown)} past {row.before:,}" for row in others.itertuples())
        lead = f"Of {len(others)} other steps, the first" if len(others) > _MOST_SIZES else "Others"
        detail += f" {lead} cost {listing(islice(costs, _MOST_SIZES))}."
    if worst.cause == "kernel_switch":
        detail += " A larger size is faster, which no padding explains: the library changes kernel."
    elif worst.cause != "tile":
        detail += " These sizes cannot tell a new tile from misalignment."
    elif len(inside := steps[~steps.is_boundary]):
        control = inside.slowdown.median()
        verdict = (
            "is not the cause" if control < settings.MATERIAL / 2 else "explains that much at most"
        )
        detail += (
            " Inside a tile, such a step typically changes the time by "
            f"{percent(control, signed=True)}, so misalignment {verdict}."
        )
    numbers = worst[["series", "dimension", "before", "after", "slowdown", "low", "high"]]
    return Finding("tile_steps", title, detail, numbers.to_dict() | {"cause": worst.cause})


def steps_inside(fit: Fit) -> list[Finding]:
    """For a run with no alignment finding, the series whose steps inside tiles say otherwise."""
    inside = fit.boundaries[~fit.boundaries.is_boundary]
    # More work may take more time.
    beyond = (inside.low - (inside.after / inside.before - 1)).groupby(inside.series).median()
    typical = inside.groupby("series").slowdown.median()
    typical = typical[(typical >= settings.MATERIAL) & (beyond > 0)]
    if typical.empty:
        return []
    example = inside[inside.series == typical.idxmax()].iloc[-1]
    title = f"A step inside a tile typically costs {percent(typical.max())}"
    detail = (
        f"That may be misalignment of {example.dimension}, as from {example.before:,} to "
        f"{example.after:,}, or a smaller tile: the regression over all sizes finds no steady loss."
    )
    if free := sorted(set(inside.series) - set(typical.index)):
        detail += f" No such cost was found in {listing(free, 'or', limit=4)}."
    numbers = {"series": example.series, "slowdown": typical.max()}
    return [Finding("steps_inside_a_tile", title + within(fit, example.series), detail, numbers)]


def steps_title(steps: pd.DataFrame) -> str:
    worst = percent(steps.slowdown[steps.material].max())
    return f"Just past a multiple of 64, the time jumps by up to {worst} (medians, 95% intervals)"


def steps_table(fit: Fit) -> pd.DataFrame:
    steps = pd.concat(costly_steps(fit)[:4])
    steps = steps[steps.before.isin(np.unique(steps.before)[:16])]
    cells = steps.assign(
        step=[f"{s.dimension} = {s.before:,} to {s.after:,}" for s in steps.itertuples()],
        cost=[percent_interval(s.slowdown, s.low, s.high, signed=True) for s in steps.itertuples()],
    )
    table = cells.pivot(index=["before", "step"], columns="series", values="cost").fillna("")
    return table.droplevel("before").reset_index()


def _tile_advice(fit: Fit, dips: pd.DataFrame) -> list[str]:
    texts = []
    for steps in costly_steps(fit)[:_MOST_FINDINGS]:
        sizes = listing((f"{size:,}" for size in steps.before[steps.material][:6]), "or")
        place = within(fit, steps.series.iloc[0])
        texts.append(f"Do not go just past {steps.dimension.iloc[0]} = {sizes}{place}.")
    dips = main_part(dips[dips.cause == "tile"])
    if multiples := _multiples(fit, dips):
        texts.append(
            f"Choose sizes at or just below a multiple of {multiples}{within(fit, dips.series)}. "
            "Rounding up gives more work for about the same time; only rounding down saves time."
        )
    return texts


def _tile_reason(fit: Fit, row: Any) -> str:
    if row.starts_tile:
        return f"{row.along} = {row.size:,.0f} has just begun a new tile."
    padded = (
        f"{name} to {round_up(getattr(row, name), side):,.0f}"
        for name, side in _sides(fit, row.family).items()
        if getattr(row, name) % side
    )
    return f"Whole tiles pad {listing(padded)}."


TILE = Cause(
    "Padding to whole tiles causes dips of up to {lost}",
    _tile_findings,
    _tile_advice,
    _tile_reason,
)


def _wave_findings(fit: Fit, dips: pd.DataFrame) -> list[Finding]:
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
        waves = fit.steps[(fit.steps.cause == "wave") & (fit.steps.sweep == step.sweep)]
        if len(sizes := waves.before[waves.variant == step.variant]) > 1:
            drops = f"Such drops follow {step.dimension} = {listing(f'{s:,}' for s in sizes)}."
    return [
        Finding("waves", title, sentences(f"{detail}.", drops, elsewhere(every, dips)), numbers)
    ]


def _wave_advice(fit: Fit, dips: pd.DataFrame) -> list[str]:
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


def _wave_reason(fit: Fit, row: Any) -> str:
    kernel = fit.cost.kernels[row.family]
    if not (kernel.sms and kernel.sms == fit.devices[row.device].hardware.sms):
        return "The last wave of tiles leaves most SMs idle."
    tiles = int(kernel.tiles(row._asdict()))
    last = tiles % kernel.sms or kernel.sms
    return f"The last wave of its {count(tiles, 'tile')} keeps {last} of {kernel.sms} SMs busy."


WAVE = Cause(
    "A part-filled last wave causes dips of up to {lost}",
    _wave_findings,
    _wave_advice,
    _wave_reason,
)
