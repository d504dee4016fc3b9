"""A cost of alignment that depends on whether one of the user's columns is held fixed."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from analysis_utils.gemm import settings
from analysis_utils.gemm.alignment.contrasts import sizes_of
from analysis_utils.gemm.alignment.terms import full_speed
from analysis_utils.gemm.given import BEYOND_THE_SHAPE, Column
from analysis_utils.gemm.model.conditions import Conditions
from analysis_utils.gemm.model.fitting import Fit
from analysis_utils.gemm.report import alignment
from analysis_utils.gemm.report.column_words import (
    column_named,
    how_to_adjust,
    names_text,
    with_value,
)
from analysis_utils.gemm.report.phrases import within
from analysis_utils.runs import Finding
from analysis_utils.wording import (
    listing,
    number,
    percent,
    percent_interval,
    sentences,
    shorten,
)

_MOST_FINDINGS = 2


def _is_held(conditions: Conditions, row: Any) -> bool:
    held = {each.column.name for each in conditions.held if each.series == row.series}
    return set(row.columns) <= held


def open_questions(conditions: Conditions) -> list[Any]:
    """The rows of `compared` whose columns are not held fixed, the largest loss first."""
    rows = conditions.compared.itertuples()
    still_open = [row for row in rows if not _is_held(conditions, row)]
    return sorted(still_open, key=lambda row: np.fmin(row.effect, row.held_effect))


def with_both_estimates(fit: Fit, conditions: Conditions, found: list[Finding]) -> list[Finding]:
    """The findings, led by each cost of alignment that depends on holding a column fixed."""
    rows = sorted(conditions.compared.itertuples(), key=lambda r: np.fmin(r.effect, r.held_effect))
    leading, rest = [], list(found)
    for row in rows[:_MOST_FINDINGS]:
        own = next((finding for finding in rest if _is_about(finding, row)), None)
        rest = [finding for finding in rest if finding is not own]
        leading.append(_both(fit, conditions, row, own))
    if others := rows[_MOST_FINDINGS:]:
        places = listing((sizes_of(row) + within(fit, row.series) for row in others), limit=4)
        also = f"Holding such columns fixed also changes the cost of {places}."
        leading[-1] = replace(leading[-1], detail=sentences(leading[-1].detail, also))
    if open_questions(conditions):  # which "no loss from alignment" would contradict
        claims = ("no_alignment_loss", "small_alignment_loss", "alignment_unknown", "no_dip")
        rest = [finding for finding in rest if finding.key not in claims]
    return [*leading, *rest]


def _is_about(finding: Finding, row: Any) -> bool:
    if finding.key not in ("misalignment", "alignment_unconfirmed"):
        return False
    is_same_size = bool(set(finding.numbers["dimension"]) & set(row.dimension))
    return finding.numbers["series"] == row.series and is_same_size


def _both(fit: Fit, conditions: Conditions, row: Any, own: Finding | None) -> Finding:
    names, is_held = names_text(row.columns), _is_held(conditions, row)
    columns = [column_named(conditions, name) for name in row.columns]
    sizes = "odd sizes" if row.alignment == 1 else f"multiples of only {row.alignment}"
    measured = _loss(row.effect, row.low, row.high)
    held = _loss(row.held_effect, row.held_low, row.held_high)
    if np.isnan(row.held_effect):
        estimates = (
            f"At {sizes}, the loss (with its 95% interval) is {measured}. With {names} held "
            "fixed, too little is left to compare."
        )
    else:
        estimates = (
            f"At {sizes}, the loss (with its 95% interval) is {held} with {names} held fixed, and "
            f"{measured} without."
        )
    detail = sentences(
        estimates,
        _between_the_classes(fit, row, columns[0]),
        _which_holds(columns),
        "" if is_held or np.isnan(row.held_effect) else how_to_adjust(conditions, row.columns),
    )
    numbers = {
        "series": row.series,
        "dimension": row.dimension,
        "dimensions": row.dimensions,
        "alignment": row.alignment,
        **(own.numbers if own else {}),
        "columns": row.columns,
        "is_held": is_held,
        "measured": {"effect": row.effect, "low": row.low, "high": row.high},
        "held": {"effect": row.held_effect, "low": row.held_low, "high": row.held_high},
    }
    key = own.key if own else "alignment_or_condition"
    if is_held and own:
        return Finding(
            key,
            f"{own.title} at equal {names}",
            sentences(
                own.detail,
                f"As measured, the loss at {sizes} is {measured}.",
                _between_the_classes(fit, row, columns[0]),
            ),
            numbers,
        )
    return Finding(key, title(fit, row), detail, numbers)


def title(fit: Fit, row: Any) -> str:
    """For a row of `compared`."""
    name, names, place = sizes_of(row), names_text(row.columns), within(fit, row.series)
    costs = "cost" if len(row.dimensions) > 1 else "costs"
    if np.isnan(row.held_effect):
        return (
            f"Misaligned {name} or {names} costs {percent(-row.effect)} of the throughput{place}, "
            "and these data cannot tell which"
        )
    held, measured = (percent(-effect) for effect in (row.held_effect, row.effect))
    if row.held_high >= 0:
        return (
            f"Misaligned {name} {'seem' if costs == 'cost' else 'seems'} to cost {measured} of the "
            f"throughput{place}, but no clear loss is left at equal {names}"
        )
    lead = f"Misaligned {name} {costs} {held} of the throughput{place} at equal {names}"
    return f"{lead}, and {measured} as measured" if row.effect < 0 else f"{lead}, which hides it"


def _loss(effect: float, low: float, high: float) -> str:
    return "not clear" if np.isnan(effect) else percent_interval(-effect, -high, -low)


def _between_the_classes(fit: Fit, row: Any, column: Column) -> str:
    rows = fit.rows[fit.rows.series == row.series]
    level = rows[[f"align_{name}" for name in "".join(row.dimensions)]].min(axis=1)
    enough = max(min(int(full_speed(rows)), row.reference), 2 * row.alignment)
    slow, fast = (
        column.values[rows.index[part]] for part in (level == row.alignment, level >= enough)
    )
    if not slow.notna().any() or not fast.notna().any():
        return ""
    if not column.has_levels:
        return (
            f"On average, {shorten(column.name)} was {number(slow.mean())} at those sizes, and "
            f"{number(fast.mean())} at multiples of {enough}."
        )
    shares = pd.concat([side.value_counts(normalize=True) for side in (slow, fast)], axis=1)
    shares = shares.fillna(0).set_axis(["slow", "fast"], axis=1).sort_index()
    value = (shares.slow - shares.fast).round(9).idxmax()
    return (
        f"{percent(shares.slow[value])} of those sizes ran with {with_value(column, value)}, "
        f"against {percent(shares.fast[value])} of the multiples of {enough}."
    )


def _which_holds(columns: Sequence[Column]) -> str:
    names = names_text([column.name for column in columns])
    if all(column.sort in BEYOND_THE_SHAPE for column in columns):
        return f"To be sure, time all sizes with the same {names}, in shuffled order."
    return (
        f"If the shapes themselves change {names}, padding wins back the loss as measured. To "
        f"tell, time the sizes again in shuffled order, and see whether {names} follows the size."
    )


def qualifier(conditions: Conditions, effect: Any) -> str:
    """To follow a figure's title, which states one row of the alignment effects."""
    if names := [each.column.name for each in conditions.held if each.series == effect.series]:
        return f" at equal {names_text(names)}"
    for row in open_questions(conditions):
        if row.series == effect.series and set(row.dimension) & set(effect.dimension):
            if row.held_high < 0:
                return f", or {percent(-row.held_effect)} at equal {names_text(row.columns)}"
            return f", unless it is {names_text(row.columns)}"
    return ""


def before_padding(fit: Fit, conditions: Conditions) -> str:
    """What to do first, if a column may be the whole reason for a loss."""
    for row in open_questions(conditions):
        if not (row.held_high < 0 and row.held_effect <= -settings.MATERIAL):
            return (
                f"Before you pad {sizes_of(row, 'and')}{within(fit, row.series)}, time the sizes "
                f"again with {names_text(row.columns)} the same for all."
            )
    return ""


def padding_rules(fit: Fit, conditions: Conditions) -> list[str]:
    """The sizes to align. Where a column changes their cost, this goes by the fit that holds it."""
    doubted = list(dict.fromkeys(row.series for row in open_questions(conditions)))
    held = (conditions.effects[series].groupby("dimension") for series in doubted)
    groups = [classes for of_series in held for _, classes in of_series if classes.material.any()]
    groups += [each for each in alignment.costly(fit) if each.series.iloc[0] not in doubted]
    return [alignment.rule(fit, classes) for classes in groups[: alignment.MOST_RULES]]


def gain_of_padding(fit: Fit, conditions: Conditions) -> str:
    """In place of a measured example, which would include what the columns did."""
    if not (rows := open_questions(conditions)):
        return ""
    row = rows[0]
    rule = f"Padding {sizes_of(row, 'and')}{within(fit, row.series)}"
    held = f"{rule} gives {1 / (1 + row.held_effect):.2f} times the throughput at equal"
    if not row.effect < 0:
        return f"{held} {names_text(row.columns)}."
    return f"{held} {names_text(row.columns)}, and {1 / (1 + row.effect):.2f} times as measured."
