"""All that the report says about the user's own columns."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from analysis_utils.all_clear import Unjudged
from analysis_utils.gemm import settings
from analysis_utils.gemm.alignment.contrasts import sizes_of
from analysis_utils.gemm.alignment.terms import full_speed
from analysis_utils.gemm.given import BEYOND_THE_SHAPE, CONSTANT, Column
from analysis_utils.gemm.model.conditions import Conditions
from analysis_utils.gemm.model.fitting import Fit
from analysis_utils.gemm.model.influences import Influence
from analysis_utils.gemm.report import alignment
from analysis_utils.gemm.report.phrases import dip_numbers, dips_text, sizes_text, within
from analysis_utils.runs import Finding
from analysis_utils.wording import (
    count,
    listing,
    number,
    percent,
    percent_interval,
    sentences,
    shorten,
)

_MOST_FINDINGS = 2
_BYSTANDER = "goes with the time, but not in a way in which it could slow a call so much"


def held_names(conditions: Conditions) -> list[str]:
    return list(dict.fromkeys(each.column.name for each in conditions.held))


def description(conditions: Conditions) -> str:
    """For the report's first lines, since every later number depends on it."""
    if not (names := _names(held_names(conditions))):
        return ""
    if not any(each.lost.any() for each in conditions.held):
        return f"The regression holds {names} fixed, which changes no time."
    adjusted = f"Each time is adjusted to what it would be at the better values of {names}"
    empty = {row for each in conditions.held for row in _without_a_value(each)}
    return (
        f"{adjusted}, except in {count(len(empty), 'row')} with no value."
        if empty
        else f"{adjusted}."
    )


def _without_a_value(each: Influence) -> pd.Index:
    return each.lost.index[each.column.values[each.lost.index].isna()]


def _names(names: Sequence[str]) -> str:
    return listing(map(shorten, names))


def _flag(names: Sequence[str]) -> str:
    return f"--controls {shlex.quote(','.join(names))}"


def _column(conditions: Conditions, name: str) -> Column:
    return next(column for column in conditions.columns if column.name == name)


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
    names, is_held = _names(row.columns), _is_held(conditions, row)
    columns = [_column(conditions, name) for name in row.columns]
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
        "" if is_held or np.isnan(row.held_effect) else _to_hold(conditions, row.columns),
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
    name, names, place = sizes_of(row), _names(row.columns), within(fit, row.series)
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
    level = rows[[f"align_{name}" for name in row.dimensions]].min(axis=1)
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
        f"{percent(shares.slow[value])} of those sizes ran with {_is(column, value)}, against "
        f"{percent(shares.fast[value])} of the multiples of {enough}."
    )


def _is(column: Column, value: Any) -> str:
    return f"{shorten(column.name)} = {value_text(column, value)}"


def value_text(column: Column, value: Any) -> str:
    if not column.is_numeric:
        return shorten(value, 40) or "(empty)"
    return f"{value:,.0f}" if value % 1 == 0 else number(value)


def _which_holds(columns: Sequence[Column]) -> str:
    names = _names([column.name for column in columns])
    if all(column.sort in BEYOND_THE_SHAPE for column in columns):
        return f"To be sure, time all sizes with the same {names}, in shuffled order."
    return (
        f"If the shapes themselves change {names}, padding wins back the loss as measured. To "
        f"tell, time the sizes again in shuffled order, and see whether {names} follows the size."
    )


def _to_hold(conditions: Conditions, names: Sequence[str]) -> str:
    every = list(dict.fromkeys([*(column.name for column in conditions.controls), *names]))
    return f"The other numbers are as measured; {_flag(every)} adjusts them."


def how_to_hold(conditions: Conditions) -> str:
    """If columns that are not held fixed explain much of the scatter."""
    notable = (each for each in conditions.influences if _is_notable(each))
    if not (names := [each.column.name for each in notable if each not in conditions.held]):
        return ""
    every = list(dict.fromkeys([*held_names(conditions), *names]))
    return f"Much of the scatter goes with {_names(every)}: use {_flag(every)}."


def qualifier(conditions: Conditions, effect: Any) -> str:
    """To follow a figure's title, which states one row of the alignment effects."""
    if names := [each.column.name for each in conditions.held if each.series == effect.series]:
        return f" at equal {_names(names)}"
    for row in open_questions(conditions):
        if row.series == effect.series and set(row.dimension) & set(effect.dimension):
            if row.held_high < 0:
                return f", or {percent(-row.held_effect)} at equal {_names(row.columns)}"
            return f", unless it is {_names(row.columns)}"
    return ""


def doubts(fit: Fit, conditions: Conditions) -> list[Unjudged]:
    """For advice that is priced by these timings."""
    rows, held = open_questions(conditions), held_names(conditions)
    names = [name for row in rows for name in row.columns]
    names += [
        each.column.name
        for each in conditions.influences
        if _is_notable(each) or not each.is_separable
    ]
    if not (names := [name for name in dict.fromkeys(names) if name not in held]):
        return []
    why = f"{title(fit, rows[0])}." if rows else "In this run, it changes along with the time."
    remedy = f"To hold that fixed, make a profile with analysis-utils fit RUN {_flag(names)}."
    return [Unjudged(f"how much of each gain is due to {_names(names)}", why, remedy)]


def before_padding(fit: Fit, conditions: Conditions) -> str:
    """What to do first, if a column may be the whole reason for a loss."""
    for row in open_questions(conditions):
        if not (row.held_high < 0 and row.held_effect <= -settings.MATERIAL):
            return (
                f"Before you pad {sizes_of(row, 'and')}{within(fit, row.series)}, time the sizes "
                f"again with {_names(row.columns)} the same for all."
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
        return f"{held} {_names(row.columns)}."
    return f"{held} {_names(row.columns)}, and {1 / (1 + row.effect):.2f} times as measured."


def findings(fit: Fit, conditions: Conditions, rows: pd.DataFrame) -> list[Finding]:
    """For each column, the dips that go with it, or else the time that it costs."""
    dips = rows[rows.goes_with != ""]
    lost = dips.groupby("goes_with").loss.sum().sort_values(ascending=False, kind="stable")
    found = [
        _of_dips(fit, _column(conditions, name), dips[dips.goes_with == name], rows)
        for name in lost.index
    ]
    told = {*lost.index, *(name for names in conditions.compared["columns"] for name in names)}
    for each in sorted(conditions.influences, key=lambda each: -each.lost.max()):
        if each.column.name not in told and _is_notable(each):
            told.add(each.column.name)
            found.append(_of_all_rows(fit, conditions, each))
    return found[:_MOST_FINDINGS]


def _of_dips(fit: Fit, column: Column, dips: pd.DataFrame, rows: pd.DataFrame) -> Finding:
    name, is_one = shorten(column.name), len(dips) == 1
    others = rows[rows.cause.isna() & rows.series.isin(dips.series)]
    others = others if len(others) else rows.drop(dips.index)
    slow, usual = (_typical(column, column.values[side.index]) for side in (dips, others))
    how = ""
    if not column.has_levels:
        how = "a lower " if slow < usual else "a higher "
    title = (
        f"{dips_text(dips)}{sizes_text(dips)}{within(fit, dips.series)} "
        f"{'goes' if is_one else 'go'} with {how}{name}, which is the likely cause"
    )
    typically = "" if is_one else "typically "
    detail = sentences(
        f"There, {name} was {typically}{value_text(column, slow)}. In the rows without a dip "
        f"it was typically {value_text(column, usual)}.",
        _may_follow_the_shape(column, dips),
    )
    numbers = dip_numbers(dips) | {"column": column.name, "value": slow, "usual": usual}
    if column.sort == "clock" and column.is_numeric:
        return Finding("low_clock", title, detail, numbers | {"clock_mhz": slow})
    return Finding("condition", title, detail, numbers)


def _typical(column: Column, values: pd.Series) -> Any:
    if not values.notna().any():
        return np.nan
    return values.mode()[0] if column.has_levels else values.median()


def _may_follow_the_shape(column: Column, dips: pd.DataFrame) -> str:
    those = "that shape" if dips["shape"].nunique() == 1 else "those shapes"
    if column.sort in BEYOND_THE_SHAPE:
        return f"To be sure, time {those} again with the usual {shorten(column.name)}."
    return (
        f"A shape can also change {shorten(column.name)} itself. To tell, time {those} again, "
        "among the others in shuffled order."
    )


def _is_notable(each: Influence) -> bool:
    return each.explained >= settings.NOTABLE_SHARE and _worst(each) >= settings.MATERIAL


def _worst(each: Influence) -> float:
    """The share of the throughput that is lost at the column's worst value."""
    return float(-np.expm1(-each.lost.max()))


def _of_all_rows(fit: Fit, conditions: Conditions, each: Influence) -> Finding:
    column, loss = each.column, _worst(each)
    values = column.values[each.lost.index]
    known = each.lost[values.notna()].round(9)
    slow = values[known.idxmax()]
    good = values[known.index[known.abs() <= max(known.abs().min(), settings.FINEST_SCALE)]]
    fast = good.mode()[0] if column.has_levels else good.quantile(0.5, "higher")
    title = (
        f"With {_is(column, slow)}, shapes{within(fit, each.series)} have up to {percent(loss)} "
        f"less throughput than with {value_text(column, fast)}"
    )
    is_held = column.name in held_names(conditions)
    detail = sentences(
        f"That explains {percent(each.explained)} of the scatter which the sizes leave over.",
        "The other findings have it taken out." if is_held else _to_hold(conditions, [column.name]),
    )
    numbers = {"column": column.name, "loss": loss, "value": slow, "usual": fast}
    return Finding("condition", title, detail, numbers | {"is_held": is_held})


def advice(conditions: Conditions, rows: pd.DataFrame) -> list[str]:
    """For the dips that go with a column, and for columns that slow many rows."""
    lost = rows[rows.goes_with != ""].groupby("goes_with").loss.sum()
    names = lost.sort_values(ascending=False, kind="stable").index.tolist()
    names += [each.column.name for each in conditions.influences if _is_notable(each)]
    names = [name for name in dict.fromkeys(names) if name not in held_names(conditions)]
    return [
        "Lock the clocks or let the GPU cool, and measure again."
        if _column(conditions, name).sort == "clock"
        else f"Measure again with {shorten(name)} the same for all shapes."
        for name in names[:_MOST_FINDINGS]
    ]


def held_and_costly(conditions: Conditions) -> str:
    """Where no size is slow once the controls are held fixed, but the controls cost time."""
    names = [each.column.name for each in conditions.held if _is_notable(each)]
    if not (listed := _names(list(dict.fromkeys(names)))):
        return ""
    return f"No size. The slow timings go with {listed}."


def not_held(fit: Fit, conditions: Conditions) -> list[Unjudged]:
    """Where the rows do not allow a column to be held fixed, though it is asked for or may be
    why a few misaligned shapes are slow.
    """
    found, in_pairs = [], set(fit.shapes.series[fit.matches.index])
    for column in conditions.columns:
        own = [each for each in conditions.influences if each.column is column]
        series = [each.series for each in own if not each.is_separable and each.series in in_pairs]
        if column in conditions.controls:
            varies = column.values.groupby(fit.rows.series).nunique() > 1
            held = {each.series for each in own if each in conditions.held}
            series = [name for name in varies.index[varies] if name not in held]
        if series:
            found.append(
                Unjudged(
                    f"the shapes{within(fit, series)} at equal {shorten(column.name)}",
                    f"These rows cannot tell {shorten(column.name)} from the shape, so their times "
                    "stand as measured.",
                    f"Time them again with the same {shorten(column.name)}, or in shuffled order.",
                    float(fit.rows.series.isin(series).mean()),
                )
            )
    return found


def uses(conditions: Conditions, rows: pd.DataFrame) -> list[dict[str, Any]]:
    """For the summary: what was done with each column, and what came of it."""
    held, found = held_names(conditions), []
    for column in conditions.columns:
        own = [each for each in conditions.influences if each.column is column and each.explained]
        is_tried = not column.why_not or column in conditions.controls
        why = "" if is_tried and column.why_not != CONSTANT else column.why_not
        if column in conditions.bystanders and not own:
            why = _BYSTANDER
        found.append(
            {
                "column": column.name,
                "use": "held" if column.name in held else "tried" if is_tried else "kept",
                "why": why,
                "loss": max(map(_worst, own), default=None),
                "dips": int((rows.goes_with == column.name).sum()),
            }
        )
    return found


def uses_in_words(conditions: Conditions, rows: pd.DataFrame) -> dict[str, list[str]]:
    """The same as a table's columns. Those of the user's that never change are left out."""
    listed = [use for use in uses(conditions, rows) if use["why"] != CONSTANT]
    done = {"held": "held fixed", "tried": "tried", "kept": "not tried"}
    return {
        "column": [use["column"] for use in listed],
        "use": [done[use["use"]] for use in listed],
        "outcome": list(map(_outcome, listed)),
    }


def _outcome(use: dict[str, Any]) -> str:
    if use["why"]:
        return f"It {use['why']}."
    return (
        sentences(
            f"Its worst value costs {percent(use['loss'])}." if use["loss"] else "",
            f"It goes with {count(use['dips'], 'dip')}." if use["dips"] else "",
        )
        or "No link with the time shows, beyond the shapes."
    )
