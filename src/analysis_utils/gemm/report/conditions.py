"""What the user's own columns cost, which dips go with them, and what was done with each."""

from typing import Any

import numpy as np
import pandas as pd

from analysis_utils.all_clear import Unjudged
from analysis_utils.gemm import settings
from analysis_utils.gemm.given import BEYOND_THE_SHAPE, Column
from analysis_utils.gemm.model.conditions import Conditions
from analysis_utils.gemm.model.fitting import Fit
from analysis_utils.gemm.model.influences import Influence
from analysis_utils.gemm.no_conditions import CONSTANT
from analysis_utils.gemm.report.column_words import (
    column_named,
    controls_flag,
    held_names,
    how_to_adjust,
    names_text,
    value_text,
    with_value,
)
from analysis_utils.gemm.report.phrases import dip_numbers, dips_text, sizes_text, within
from analysis_utils.gemm.report.two_estimates import open_questions, title
from analysis_utils.runs import Finding
from analysis_utils.wording import (
    count,
    percent,
    sentences,
    shorten,
)

_MOST_FINDINGS = 2
_BYSTANDER = "goes with the time, but not in a way in which it could slow a call so much"


def description(conditions: Conditions) -> str:
    """For the report's first lines, since every later number depends on it."""
    if not (names := names_text(held_names(conditions))):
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


def how_to_hold(conditions: Conditions) -> str:
    """If columns that are not held fixed explain much of the scatter."""
    notable = (each for each in conditions.influences if _is_notable(each))
    if not (names := [each.column.name for each in notable if each not in conditions.held]):
        return ""
    every = list(dict.fromkeys([*held_names(conditions), *names]))
    return f"Much of the scatter goes with {names_text(every)}: use {controls_flag(every)}."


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
    remedy = (
        f"To hold that fixed, make a profile with analysis-utils fit RUN {controls_flag(names)}."
    )
    return [Unjudged(f"how much of each gain is due to {names_text(names)}", why, remedy)]


def findings(fit: Fit, conditions: Conditions, rows: pd.DataFrame) -> list[Finding]:
    """For each column, the dips that go with it, or else the time that it costs."""
    dips = rows[rows.goes_with != ""]
    names = _costliest_first(rows)
    found = [
        _of_dips(fit, column_named(conditions, name), dips[dips.goes_with == name], rows)
        for name in names
    ]
    told = {*names, *(name for held in conditions.compared["columns"] for name in held)}
    for each in sorted(conditions.influences, key=lambda each: -each.lost.max()):
        if each.column.name not in told and _is_notable(each):
            told.add(each.column.name)
            found.append(_of_all_rows(fit, conditions, each))
    return found[:_MOST_FINDINGS]


def _costliest_first(rows: pd.DataFrame) -> list[str]:
    """The columns that dips go with, by the loss of those dips."""
    lost = rows[rows.goes_with != ""].groupby("goes_with").loss.sum()
    return lost.sort_values(ascending=False, kind="stable").index.tolist()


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
        f"With {with_value(column, slow)}, shapes{within(fit, each.series)} have up to "
        f"{percent(loss)} less throughput than with {value_text(column, fast)}"
    )
    is_held = column.name in held_names(conditions)
    detail = sentences(
        f"That explains {percent(each.explained)} of the scatter which the sizes leave over.",
        "The other findings have it taken out."
        if is_held
        else how_to_adjust(conditions, [column.name]),
    )
    numbers = {"column": column.name, "loss": loss, "value": slow, "usual": fast}
    return Finding("condition", title, detail, numbers | {"is_held": is_held})


def advice(conditions: Conditions, rows: pd.DataFrame) -> list[str]:
    """For the dips that go with a column, and for columns that slow many rows."""
    names = _costliest_first(rows)
    names += [each.column.name for each in conditions.influences if _is_notable(each)]
    names = [name for name in dict.fromkeys(names) if name not in held_names(conditions)]
    return [
        "Lock the clocks or let the GPU cool, and measure again."
        if column_named(conditions, name).sort == "clock"
        else f"Measure again with {shorten(name)} the same for all shapes."
        for name in names[:_MOST_FINDINGS]
    ]


def held_and_costly(conditions: Conditions) -> str:
    """Where no size is slow once the controls are held fixed, but the controls cost time."""
    names = [each.column.name for each in conditions.held if _is_notable(each)]
    if not (listed := names_text(list(dict.fromkeys(names)))):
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
