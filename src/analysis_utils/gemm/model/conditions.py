"""What the conditions of a run do to the cost of alignment, and which dips they cause.

`influences` finds the columns that count. The alignment regression is then fitted again with them,
and the two fits are compared. With `controls`, the time that each row lost to those columns is
taken out, and the whole model is fitted a second time.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from analysis_utils.gemm import alignment, settings
from analysis_utils.gemm.given import Column
from analysis_utils.gemm.model.fitting import Fit, held_shapes
from analysis_utils.gemm.model.influences import Influence, LeftOver
from analysis_utils.gemm.shapes import HELD

_EFFECT = ["effect", "low", "high"]
COMPARED = ["series", "dimension", "dimensions", "alignment", "reference", "columns"]
COMPARED += [*_EFFECT, *(f"held_{name}" for name in _EFFECT)]


@dataclass(frozen=True)
class Conditions:
    columns: Sequence[Column] = ()
    controls: Sequence[Column] = ()
    influences: Sequence[Influence] = ()
    held: Sequence[Influence] = ()
    """Those of them that were taken out of the times."""
    compared: pd.DataFrame = field(default_factory=lambda: pd.DataFrame(columns=COMPARED))
    """For each series and dimension whose cost changes: its costliest class, with both effects.
    The `held_` ones are NaN where the class cannot be told from the columns."""
    effects: dict[str, pd.DataFrame] = field(default_factory=dict)
    """For each of those series, all its alignment effects with the columns held fixed."""
    bystanders: Sequence[Column] = ()
    """Those that go with the time, but cannot be its cause."""


def examine(fit: Fit, columns: Sequence[Column], controls: Sequence[Column]) -> Conditions:
    """For a fit to the times as they were measured."""
    # `causes.slow_periods` asks more of the run's order than a trend.
    tried = [c for c in columns if not c.why_not and c not in controls and c.name != "run_order"]
    if not tried and not controls:
        return Conditions(columns)
    level = settings.SIGNIFICANCE / max(len(tried), 1) / len(fit.series)
    influences, held, compared = list[Influence](), list[Influence](), []
    effects, bystanders = {}, []
    for series, rows in fit.rows.groupby("series", sort=False):
        left_over = LeftOver(fit, rows)
        found = left_over.influences(controls, tried, level)
        asked = [each for each in found if each.column in controls]
        # First the controls alone, and then with whatever else was found.
        for own in ([asked] if asked else []) + ([found] if len(found) > len(asked) else []):
            effects[str(series)] = _held_effects(fit, rows, own)
            is_balanced = left_over.is_same_for_classes([each.column for each in own])
            changes = _changes(fit, own, effects[str(series)], is_balanced)
            if own is asked and not any(np.isnan(change["held_effect"]) for change in changes):
                held += [each for each in asked if each.is_separable]
        influences += found
        bystanders += left_over.bystanders
        compared += changes if found else []
    table = pd.DataFrame(compared, columns=COMPARED)
    return Conditions(columns, controls, influences, held, table, effects, bystanders)


def by_row(influences: Sequence[Influence], index: pd.Index) -> pd.DataFrame:
    """The terms of these columns, and under `HELD` the log time that each row lost to them."""
    by_series: dict[str, list[Influence]] = {}
    for each in influences:
        by_series.setdefault(each.series, []).append(each)
    parts = [
        pd.concat([each.terms for each in own], axis=1).assign(
            **{HELD: sum(each.lost for each in own)}
        )
        for own in by_series.values()
    ]
    return pd.concat(parts).reindex(index).fillna(0.0)


def _held_effects(fit: Fit, rows: pd.DataFrame, influences: Sequence[Influence]) -> pd.DataFrame:
    """The alignment effects of one series, with these columns held fixed."""
    shapes, given = held_shapes(rows, by_row(influences, rows.index))
    shapes["alignable"] = fit.shapes.alignable.iloc[fit.row_shape[rows.index[0]]]
    return alignment.estimate(shapes.join(given)).effects


def _changes(
    fit: Fit, influences: Sequence[Influence], held: pd.DataFrame, is_balanced: bool
) -> list[dict[str, Any]]:
    """The rows of `Conditions.compared` for one series."""
    measured = fit.alignment.effects[fit.alignment.effects.series == influences[0].series]
    names = [each.column.name for each in influences]
    found, taken = [], set[str]()
    for first, second, prefixes in (
        (measured, held, ("", "held_")),
        (held, measured, ("held_", "")),
    ):
        for dimension, classes in first[first.material].groupby("dimension"):
            if not taken.isdisjoint(dimension):
                continue
            taken |= set(dimension)
            worst = classes.loc[classes.effect.round(9).idxmin()]
            is_same = second.dimension.map(lambda other, own=dimension: bool(set(other) & set(own)))
            others = second[is_same.astype(bool) & (second.alignment == worst.alignment)]
            other = others.nsmallest(1, "effect")[_EFFECT].mean()
            if not _differs(worst, other, is_balanced, is_measured=first is measured):
                continue
            row = worst[COMPARED[:5]].to_dict() | {"columns": names}
            for prefix, effect in zip(prefixes, (worst, other), strict=True):
                row |= {prefix + name: float(effect[name]) for name in _EFFECT}
            found.append(row)
    return found


def _differs(one: pd.Series, other: pd.Series, is_balanced: bool, is_measured: bool) -> bool:
    if np.isnan(other.effect):
        # A regression may also lose a class for want of rows, which is no fault of the columns.
        return not is_measured or not is_balanced
    return bool(abs(one.effect - other.effect) >= settings.CHANGED)


def lost_to_columns(conditions: Conditions, index: pd.Index) -> pd.DataFrame:
    """By row: the `column` that is not held fixed and cost it most, and that log `time`."""
    found = pd.DataFrame({"column": "", "time": 0.0}, index)
    for each in conditions.influences:
        if each not in conditions.held and each.explained >= settings.NOTABLE_SHARE:
            worse = each.lost[each.lost > found.time[each.lost.index]]
            found.loc[worse.index, "column"] = each.column.name
            found.loc[worse.index, "time"] = worse
    return found


def with_their_dips(conditions: Conditions, fit: Fit, rows: pd.DataFrame) -> pd.DataFrame:
    """The fit's explained rows, with the column that each dip `goes_with`.

    A column that slows many rows passes for noise in the fit. Its regression still shows them.
    """
    rows = rows.assign(goes_with=_goes_with(conditions, fit, rows))
    lost = lost_to_columns(conditions, rows.index)
    is_missed = rows.cause.isna() & (lost.time >= 2 * settings.MATERIAL)
    loss = np.maximum(rows.loss, -np.expm1(-lost.time)).where(is_missed, rows.loss)
    return rows.assign(
        attainable=rows.attainable.mask(is_missed, rows.tflops / (1 - loss)),
        unexplained=rows.unexplained + loss - rows.loss,
        loss=loss,
        cause=rows.cause.mask(is_missed, "unexplained"),
        goes_with=rows.goes_with.mask(is_missed, lost.column),
    )


def _goes_with(conditions: Conditions, fit: Fit, rows: pd.DataFrame) -> pd.Series:
    """For the fit's explained rows: the column that is a dip's likely cause; else empty."""
    found = pd.Series("", rows.index, object)
    has_effects = rows.series.isin(fit.alignment.effects.series)
    is_open = rows.cause.notna() & ~(has_effects & (rows.cause == "alignment"))
    excess = -np.log1p(-rows.loss.clip(upper=0.999))
    # What the regression gave to alignment is no part of what a column has to explain.
    excess += np.log1p(-rows.alignment.clip(upper=0.999)).where(has_effects, 0)
    most = pd.Series(0.0, rows.index)
    for each in conditions.influences:
        if each in conditions.held:
            continue
        lost = each.lost.reindex(rows.index, fill_value=0)
        is_its = is_open & (lost >= np.maximum(excess / 2, settings.CHANGED)) & (lost > most)
        found[is_its], most[is_its] = each.column.name, lost[is_its]
    # That a clock sets the speed needs no proof, so here two rows will do.
    held = {each.column for each in conditions.held}
    for clock in (c for c in conditions.columns if c.is_a_clock):
        if clock.why_not or clock in held:
            continue
        healthy = clock.values.where(rows.cause.isna()).groupby(rows.device)
        usual, lowest = healthy.transform("median"), healthy.transform("quantile", 0.05)
        is_low = clock.values < (1 - settings.MATERIAL) * lowest
        is_enough = np.log(usual / clock.values).between(excess / 2, 4 * excess)
        found[is_open & is_low & is_enough & (found == "")] = clock.name
    return found
