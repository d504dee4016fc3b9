"""All that the report says about alignment."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from analysis_utils.all_clear import AllClear
from analysis_utils.gemm import settings
from analysis_utils.gemm.alignment import NOT_MISALIGNMENT
from analysis_utils.gemm.alignment.contrasts import sizes_of
from analysis_utils.gemm.model.blind_spots import lacks_an_aligned_match
from analysis_utils.gemm.model.cost import contiguous_sizes, sufficient_alignment
from analysis_utils.gemm.model.fitting import Fit
from analysis_utils.gemm.report.phrases import (
    Cause,
    dips_text,
    how_to_tell,
    rival_names,
    rivals_among,
    series_names,
    within,
)
from analysis_utils.gemm.shapes import (
    ALIGNMENTS,
    DIMENSIONS,
    LINEAR,
    SIZES,
    VECTOR_BYTES,
    element_bytes,
)
from analysis_utils.runs import Finding
from analysis_utils.wording import listing, percent, percent_interval, sentences

_MOST_FINDINGS = 2
MOST_RULES = 4
_UNCONFIRMED = 0.1
_QUESTION = "whether alignment matters for all of these shapes"


def costly(fit: Fit) -> list[pd.DataFrame]:
    """The effects of each series and dimension that has a material loss, worst first."""
    groups = [classes for _, classes in fit.alignment.effects.groupby(["series", "dimension"])]
    costly = [classes for classes in groups if classes.material.any()]
    return sorted(costly, key=lambda classes: classes.effect[classes.material].min())


def worst_of(effects: pd.DataFrame) -> pd.Series:
    return effects.loc[effects.effect[effects.material].idxmin()]


def _enough(fit: Fit, effects: pd.DataFrame) -> str:
    level = sufficient_alignment(effects)
    series = fit.series.loc[effects.series.iloc[0]]
    # Unless the layout says so, m counts rows, which do not lie next to each other in memory.
    is_in_memory = series.contiguous or effects.dimensions.iloc[0] != ["m"]
    width = element_bytes(series["dtype"]) if is_in_memory else None
    return f"a multiple of {level}" + (f" ({level * width:g} bytes)" if width else "")


def _remainder(effects: pd.DataFrame) -> tuple[float, int] | None:
    """What is still lost at the sufficient alignment or above, and the class that is rid of it."""
    left = effects[effects.material & (effects.alignment >= sufficient_alignment(effects))]
    if left.empty:
        return None
    better = (a for a in [*effects.alignment, *effects.reference] if a > left.alignment.max())
    return -left.effect.min(), min(better)


def findings(fit: Fit, dips: pd.DataFrame) -> list[Finding]:
    groups = costly(fit)
    found = [_from_regression(fit, effects) for effects in groups[:_MOST_FINDINGS]]
    if others := groups[_MOST_FINDINGS:]:
        places = (f"{sizes_of(classes.iloc[0])}{within(fit, classes.series)}" for classes in others)
        least = percent(settings.MATERIAL)
        also = f"Misalignment also costs {least} or more for {listing(places, limit=4)}."
        found[-1] = replace(found[-1], detail=sentences(found[-1].detail, also))
    return found + _from_matched_pairs(fit, dips)


def _from_regression(fit: Fit, effects: pd.DataFrame) -> Finding:
    worst = worst_of(effects)
    name, is_joint = sizes_of(worst), len(worst.dimensions) > 1
    title = (
        f"Misaligned {name} {'cost' if is_joint else 'costs'} {percent(-worst.effect)} of the "
        f"throughput{within(fit, worst.series)}"
    )
    if worst.effect <= -0.5:
        title += f", {1 / (1 + worst.effect):.1f} times the time"
    losses = [
        f"{percent_interval(-row.effect, -row.high, -row.low)} "
        + ("at odd sizes" if row.alignment == 1 else f"at multiples of only {row.alignment}")
        for row in effects[effects.material].nsmallest(3, "alignment").itertuples()
    ]
    detail = (
        f"Against a multiple of {worst.reference}, the loss (with its 95% interval) is "
        f"{listing(losses)}. Most of it is gone at {_enough(fit, effects)}"
    )
    remaining, until = _remainder(effects) or (float("nan"), None)
    if until:
        detail += f", but up to {percent(remaining)} remains until a multiple of {until}"
    detail += "."
    if is_joint:
        detail += f" As {name} change together here, their effects cannot be separated."
    layout = fit.series.contiguous[worst.series]
    contradicts_layout = bool(layout) and not set(worst.dimensions) & set(layout)
    if contradicts_layout:
        detail += (
            f" The stated layout has {name} not contiguous in memory, so either the library picks "
            "its kernel by that size, or the layout is another."
        )
    numbers = worst[["series", "dimension", "alignment", "effect", "low", "high"]].to_dict()
    numbers |= {
        "dimensions": worst.dimensions,
        "sufficient": sufficient_alignment(effects),
        "element_bytes": element_bytes(fit.series["dtype"][worst.series]),
        "remaining_loss": remaining,
        "remains_until": until,
        "contradicts_layout": contradicts_layout,
    }
    return Finding("misalignment", title, detail, numbers)


def _from_matched_pairs(fit: Fit, dips: pd.DataFrame) -> list[Finding]:
    pairs = fit.matches.drop(dips["shape"][dips.goes_with != ""], errors="ignore")
    if pairs.empty:
        return []
    series = fit.shapes.series[pairs.index]
    pairs = pairs[series == series[pairs.gap.idxmax()]]
    open_rivals = rivals_among(dips[dips["shape"].isin(pairs.index)])
    typical = pairs.sort_values("gap", kind="stable").iloc[len(pairs) // 2]
    slow, fast = (fit.shapes.loc[int(i)] for i in (typical.name, typical["match"]))
    changed = [name for name in SIZES if slow[name] != fast[name]]
    before, after = (listing(f"{n} = {shape[n]:,}" for n in changed) for shape in (slow, fast))
    support = (
        f"That is the median of {len(pairs):,} such pairs; the sizes are too few for a "
        "regression with an interval."
        if len(pairs) > 1
        else "That is the only such pair."
    )
    effect = np.expm1(-typical.gap)
    title = (
        f"Misalignment seems to cost {percent(-effect)} of the throughput{within(fit, slow.series)}"
    )
    if open_rivals:
        title += f", unless it is {listing(rival_names(open_rivals), 'or')}"
    detail = (
        f"The shape with {before} takes {slow.seconds / fast.seconds:.2f} times as long as the "
        f"aligned one with {after}, which no tile or wave explains. {support}"
    )
    numbers = {"series": slow.series, "effect": effect, "pairs": len(pairs), "rivals": open_rivals}
    numbers |= {
        "sizes": {name: slow[name] for name in changed},
        "time_ratio": slow.seconds / fast.seconds,
    }
    return [
        Finding("misaligned_pairs", title, sentences(detail, how_to_tell(open_rivals)), numbers)
    ]


def unconfirmed(fit: Fit) -> list[Finding]:
    """A clear loss that rests on one or two aligned sizes, which may have been flukes."""
    effects = fit.alignment.effects
    is_confirmed = effects.groupby(["series", "dimension"]).significant.transform("any")
    is_clear = (effects.shapes >= 3) & (effects.alignment < 8) & (effects.high <= -_UNCONFIRMED)
    if (open_ones := effects[is_clear & ~is_confirmed.astype(bool)]).empty:
        return []
    worst = open_ones.iloc[open_ones.effect.round(6).argmin()]
    title = (
        f"Misaligned {sizes_of(worst)} may cost {percent(-worst.effect)} of the "
        f"throughput{within(fit, worst.series)}"
    )
    detail = (
        "Too few well-aligned sizes were timed to be sure. Extend the sweep past three or more "
        "further multiples of 8."
    )
    numbers = worst[["series", "dimension", "effect"]].to_dict()
    return [Finding("alignment_unconfirmed", title, detail, numbers)]


def no_loss(fit: Fit, dips: pd.DataFrame) -> Finding:
    """For a run that has none of the findings above."""
    effects = fit.alignment.effects
    if effects.empty:
        classes = fit.shapes.groupby("series")[[f"align_{name}" for name in DIMENSIONS]].nunique()
        why = "Within each operation, all sizes are aligned alike."
        if (classes > 1).any(axis=None):
            why = "These sizes cannot separate it from size and tile padding."
        if any(NOT_MISALIGNMENT in text for text in caveats(fit)):
            why = f"Some less aligned sizes are slower on average, {NOT_MISALIGNMENT}."
        return Finding(
            "alignment_unknown",
            "These data cannot tell what alignment costs",
            why,
            {"has_misaligned_shapes": bool(lacks_an_aligned_match(fit).any())},
        )
    most = max(-effects.low.min(), 0)
    numbers = {"largest_possible_loss": most}
    bound = f"The 95% intervals allow a mean loss of at most {percent(most)}."
    among = ""
    if (lowest := effects.groupby(["series", "dimension"]).alignment.min().max()) > 1:
        among = f" among multiples of {lowest}"
        bound += " These data say nothing of less aligned sizes."
    if effects.significant.any():
        worst = effects.loc[effects.effect[effects.significant].idxmin()]
        detail = (
            f"The largest clear effect is {percent(worst.effect, signed=True)}, for "
            f"{sizes_of(worst)}{within(fit, worst.series)}. {bound}"
        )
        title = "Alignment hardly matters here" if not among else f"Alignment costs little{among}"
        numbers |= {"effect": worst.effect, "among_multiples_of": lowest}
        if len(dips := dips[dips.cause == "alignment"]):
            title = f"Alignment costs little on average{among}, but causes {dips_text(dips)}"
            return Finding("small_alignment_loss", title, detail, numbers)
        return AllClear("small_alignment_loss", title, detail, numbers, question=_QUESTION)
    names = listing((name for name in DIMENSIONS if name in effects.dimensions.sum()), "or")
    return AllClear(
        "no_alignment_loss",
        f"No loss from the alignment of {names} was found{among}",
        bound,
        numbers | {"among_multiples_of": lowest},
        question=_QUESTION,
    )


def layouts(fit: Fit) -> str:
    """Which sizes are contiguous in memory, as far as the run tells."""
    series_of: dict[str, list[str]] = {}
    for stated in contiguous_sizes(fit.series, fit.alignment.effects):
        how = "the layout names" if stated["source"] == "layout" else "the timings point to"
        series_of.setdefault(f"{how} {listing(stated['sizes'])}", []).append(stated["series"])
    found = listing((text + within(fit, series) for text, series in series_of.items()), limit=4)
    rule = "Only a size that is contiguous in memory can be misaligned"
    return f"{rule}: here {found}." if found else ""


def caveats(fit: Fit) -> list[str]:
    series_of: dict[str, list[str]] = {}
    for series, texts in fit.alignment.caveats.items():
        for text in texts:
            series_of.setdefault(text, []).append(series)
    places = {text: series_names(fit, series) for text, series in series_of.items()}
    return [f"{place}: {text}" if place else text for text, place in places.items()]


def headline_title(fit: Fit, worst: pd.Series) -> str:
    loss = percent(-worst.effect)
    return f"Misaligned {sizes_of(worst)}: {loss} less throughput{within(fit, worst.series)}"


def curves_title(fit: Fit, has_tile_steps: bool) -> str:
    if series := [effects.series.iloc[0] for effects in costly(fit)]:
        return f"Alignment splits the curve{within(fit, series)}"
    if has_tile_steps:
        return "The slower sizes lie just past a tile; their alignment is not shown to matter"
    return "No alignment class is shown to be much slower than the best"


def effects_title(fit: Fit) -> str:
    if not (groups := costly(fit)):
        return f"No class is shown to lose {settings.MATERIAL:.0%} or more (95% intervals)"
    name, level = sizes_of(groups[0].iloc[0]), _enough(fit, groups[0])
    if left := _remainder(groups[0]):
        level += f", and the rest at {left[1]}"
    return f"For {name}, most of the loss is gone at {level}; bars are 95% intervals"


def advice(fit: Fit, dips: pd.DataFrame) -> list[str]:
    return [rule(fit, effects) for effects in costly(fit)[:MOST_RULES]]


def rule(fit: Fit, effects: pd.DataFrame) -> str:
    first, left = effects.iloc[0], _remainder(effects)
    moving = fit.shapes.moving[fit.shapes.series == first.series].mode()[0].split()
    is_tied = len(moving) > 1 and first.dimensions[0] in moving
    return sentences(
        f"Make {sizes_of(first, 'and')} {_enough(fit, effects)}{within(fit, first.series)}.",
        f"A multiple of {left[1]} avoids a further loss of up to {percent(left[0])}."
        if left
        else "",
        f"Change {listing(moving)} together: they were not measured apart." if is_tied else "",
    )


def advice_without_a_regression(fit: Fit, dips: pd.DataFrame) -> list[str]:
    texts = []
    if not fit.matches.index.isin(dips["shape"][dips.goes_with != ""]).all():
        slow, fast = fit.shapes.loc[fit.matches.index], fit.shapes.loc[fit.matches.match]
        names = [d for d in DIMENSIONS if (slow[d].to_numpy() != fast[d].to_numpy()).any()]
        texts.append(
            f"Pad {listing(names)} to a multiple of {VECTOR_BYTES} bytes: 8 elements in 16 bits."
        )
    if fit.alignment.effects.empty:
        names = [d for d in DIMENSIONS if d in (fit.shapes.contiguous.iloc[0] or LINEAR)]
        texts.append(
            f"To learn what alignment costs, sweep {listing(names, 'or')} in steps of 1 over 130 "
            "sizes or more."
        )
    return texts


def reason(fit: Fit, row: Any) -> str:
    if row.shape in fit.matches.index:
        return "A larger shape that is better aligned takes far less time."
    found = fit.cost.penalties.of(fit.shapes.iloc[[row.shape]])[0]
    involved = "".join(fit.cost.penalties.table.sizes[found[found >= 0]])
    levels = {name: getattr(row, f"align_{name}") for name in DIMENSIONS if name in involved}
    words = (
        f"{name} is {'odd' if level == 1 else f'a multiple of only {level}'}"
        for name, level in levels.items()
        if level < ALIGNMENTS[-1]
    )
    return f"{listing(words)}."


ALIGNMENT = Cause("Misalignment causes dips of up to {lost}", findings, advice, reason)
