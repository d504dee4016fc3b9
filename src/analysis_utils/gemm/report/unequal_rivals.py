"""Implementations that ran under different conditions, so that their ratio is not theirs alone."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from analysis_utils.all_clear import Unjudged
from analysis_utils.gemm import settings
from analysis_utils.gemm.given import Column
from analysis_utils.gemm.implementations.contest import Contest
from analysis_utils.gemm.report.column_words import value_text
from analysis_utils.gemm.results import GemmResults
from analysis_utils.wording import listing, shorten


@dataclass(frozen=True)
class Difference:
    column: str
    why: str
    is_decisive: bool
    """Whether the other one might win, or neither, at equal values."""


def of(results: GemmResults, contest: Contest) -> Difference | None:
    """The first column in which the two sides differ."""
    conditions = results.model.conditions
    if len(set(contest.series)) < 2:
        return None
    usable = (c for c in conditions.columns if not c.why_not or c in conditions.controls)
    return next(filter(None, (_difference(results, contest, c) for c in usable)), None)


def gaps(results: GemmResults) -> list[Unjudged]:
    """For each column, the first contest in which the two sides differ in it."""
    found: dict[str, Unjudged] = {}
    for contest in (contest for field in results.fields for contest in field.contests):
        if (difference := of(results, contest)) and difference.column not in found:
            what = f"{contest.name} against {contest.against} at equal {difference.column}"
            remedy = f"Time both in turns with the same {difference.column}."
            found[difference.column] = Unjudged(what, difference.why, remedy)
    return list(found.values())


def _difference(results: GemmResults, contest: Contest, column: Column) -> Difference | None:
    name = shorten(column.name)
    (own, own_lost), (other, other_lost) = (_side(results, s, column) for s in contest.series)
    if own.empty or other.empty:
        return None
    shift = own_lost - other_lost
    if column.is_a_clock:
        shift += np.log(other).mean() - np.log(own).mean()
    if abs(shift) >= settings.CHANGED:
        ratio = np.exp(contest.estimate.mean - shift)
        how = "if time follows the clock" if column.sort == "clock" else "by its effect within each"
        why = (
            f"{contest.leader(-shift)} ran at worse values of {name}. At equal "
            f"values, {how}, the ratio of {np.exp(contest.estimate.mean):.2f} would be {ratio:.2f}."
        )
        margin = np.sign(contest.estimate.mean) * np.log(ratio)
        return Difference(name, why, not contest.winner or margin < settings.MATERIAL)
    if column.sort == "place" and column.has_levels and set(own).isdisjoint(other):
        first, second = (
            listing((value_text(column, value) for value in side.unique()), limit=3)
            for side in (own, other)
        )
        why = f"{contest.name} ran with {first}, and {contest.against} with {second}."
        return Difference(name, why, is_decisive=True)
    return None


def _side(results: GemmResults, series: str, column: Column) -> tuple[pd.Series, float]:
    """The values at which a series loses nothing, and the mean log time that is still lost."""
    conditions, rows = results.model.conditions, results.model.internals.rows
    values = column.values[rows.series == series].dropna()
    for each in conditions.influences:
        if each.column is column and each.series == series:
            is_good = each.lost[values.index].abs() < settings.CHANGED
            return values[is_good], 0.0 if each in conditions.held else float(each.lost.mean())
    return values, 0.0
