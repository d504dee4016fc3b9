"""Implementations that ran under different conditions, so that their ratio is not theirs alone."""

import numpy as np
import pandas as pd

from analysis_utils.all_clear import Unjudged
from analysis_utils.gemm import settings
from analysis_utils.gemm.given import Column
from analysis_utils.gemm.implementations.contest import Contest
from analysis_utils.gemm.report.conditions import value_text
from analysis_utils.gemm.results import GemmResults
from analysis_utils.wording import listing, shorten


def gaps(results: GemmResults) -> list[Unjudged]:
    """For each column, the first contest in which the two sides differ in it."""
    conditions = results.model.conditions
    contests = [c for field in results.fields for c in field.contests if len({*c.series}) == 2]
    found = []
    for column in conditions.columns:
        if not column.why_not or column in conditions.controls:
            whys = ((contest, _difference(results, contest, column)) for contest in contests)
            found += [_gap(contest, column, why) for contest, why in whys if why][:1]
    return found


def _gap(contest: Contest, column: Column, why: str) -> Unjudged:
    name = shorten(column.name)
    return Unjudged(
        f"{contest.name} against {contest.against} at equal {name}",
        why,
        f"Before you choose, time both in turns with the same {name}.",
    )


def _difference(results: GemmResults, contest: Contest, column: Column) -> str:
    """How the two differ in this column, in words; empty if they do not."""
    (own, own_lost), (other, other_lost) = (_side(results, s, column) for s in contest.series)
    if own.empty or other.empty:
        return ""
    shift = own_lost - other_lost
    if column.sort == "clock" and column.slower_when and min(own.min(), other.min()) > 0:
        shift += np.log(other).mean() - np.log(own).mean()
    if abs(shift) >= settings.CHANGED:
        ratio = np.exp(contest.estimate.mean - shift)
        how = "if time follows the clock" if column.sort == "clock" else "by its effect within each"
        return (
            f"{contest.leader(-shift)} ran at worse values of {shorten(column.name)}. At equal "
            f"values, {how}, the ratio of {np.exp(contest.estimate.mean):.2f} would be {ratio:.2f}."
        )
    if column.sort == "place" and column.has_levels and set(own).isdisjoint(other):
        first, second = (
            listing((value_text(column, value) for value in side.unique()), limit=3)
            for side in (own, other)
        )
        return f"{contest.name} ran with {first}, and {contest.against} with {second}."
    return ""


def _side(results: GemmResults, series: str, column: Column) -> tuple[pd.Series, float]:
    """The values at which a series loses nothing, and the mean log time that is still lost."""
    conditions, rows = results.model.conditions, results.model.internals.rows
    values = column.values[rows.series == series].dropna()
    for each in conditions.influences:
        if each.column is column and each.series == series:
            is_good = each.lost[values.index].abs() < settings.CHANGED
            return values[is_good], 0.0 if each in conditions.held else float(each.lost.mean())
    return values, 0.0
