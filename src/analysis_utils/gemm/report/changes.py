"""What to change in a sweep, in words."""

from typing import Any

import numpy as np
import pandas as pd

from analysis_utils.gemm import settings
from analysis_utils.gemm.model.cost import sufficient_alignment
from analysis_utils.gemm.model.fitting import Fit
from analysis_utils.gemm.plots import REGIME, cause_of, is_of_a_regime
from analysis_utils.gemm.report import (
    alignment,
    conditions,
    findings,
    gaps,
    hardware,
    slowdowns,
    two_estimates,
)
from analysis_utils.gemm.report.phrases import main_part, regime_cause, rival_names, within
from analysis_utils.gemm.results import GemmResults
from analysis_utils.gemm.shapes import DIMENSIONS, RIVALS, SIZES, flops
from analysis_utils.gemm.sizing import remedies
from analysis_utils.report.blocks import Change
from analysis_utils.runs import Finding
from analysis_utils.wording import listing, percent, sentences

_MOST_CLASSES = 2
_ALIKE = 0.1
"""Gains, or speeds, that differ by less are not worth telling apart in a sentence."""


def next_steps(results: GemmResults) -> list[str]:
    fit, dips = results.model.internals, results.dips
    texts = list(filter(None, [two_estimates.before_padding(fit, results.model.conditions)]))
    texts += two_estimates.padding_rules(fit, results.model.conditions)
    others = [cause for cause in findings.ACTIONABLE.values() if cause is not alignment.ALIGNMENT]
    texts += [text for cause in others for text in cause.advice(fit, dips)]
    texts += conditions.advice(results.model.conditions, results.rows)
    texts += slowdowns.regime_advice(fit, results.regimes, dips)
    texts += [text for cause in findings.UNKNOWN.values() for text in cause.advice(fit, dips)]
    texts += alignment.advice_without_a_regression(fit, dips) + hardware.advice(fit)
    if len(results.instead) or dips[RIVALS].any(axis=None) or results.model.hardware.to_measure:
        texts.append(
            "To time the proposed sizes and what is left open on your GPU: analysis-utils measure "
            "RUN -o again.csv"
        )
    if dips.empty and (fit.shapes.along == "").all():
        texts.insert(0, gaps.SWEEP_IT)
    return texts


def padding(shape: Any) -> str:
    """For a row of `by_shape`, as in "k from 198 to 208"."""
    pairs = ((name, getattr(shape, name), getattr(shape, f"new_{name}")) for name in SIZES)
    return listing(f"{name} from {old:,} to {new:,.0f}" for name, old, new in pairs if old != new)


def going_down(shape: Any) -> str:
    return (
        f"If less will do, going down from {shape.along} = {shape.size:,.0f} to "
        f"{shape.smaller:,.0f} is {shape.smaller_speedup:.2f} times as fast."
    )


def first_change(results: GemmResults, conclusions: list[Finding]) -> Change | None:
    """The rule for the costliest cause, with a dip whose gain is typical of it."""
    fit, shapes = results.model.internals, results.by_shape
    if change := _under_other_conditions(results, conclusions[0]):
        return change
    for cause in [*findings.by_cost(fit, results.rows), "unexplained"]:
        dips = shapes[shapes.cause == cause]
        rule = (
            findings.ACTIONABLE[cause].advice(fit, results.dips)[:1]
            if cause in findings.ACTIONABLE
            else []
        )
        if (fixable := dips.dropna(subset="speedup")).empty:
            if rule and len(dips):
                return Change(
                    sentences(
                        rule[0],
                        *map(going_down, dips.dropna(subset="smaller").head(1).itertuples()),
                    )
                )
            continue
        series = main_part(fixable).series.iloc[0]
        is_ruled = cause == "alignment" and rule and (fixable.series == _worst(fit)).any()
        alike = fixable[fixable.series == (_worst(fit) if is_ruled else series)]
        if is_ruled:
            alike = _as_the_rule_says(fit, alike)
        alike = alike.sort_values("speedup", key=lambda gains: gains.round(6), kind="stable")
        gains = _gain_of_each_class(alike) if cause == "alignment" else [_typical_gain(alike)]
        gain = sentences(*gains, "" if is_ruled else _in_which(fit, series))
        is_doubtful = cause == "unexplained" or alike[RIVALS].any(axis=None)
        return Change(sentences(*rule, gain, "Measure it again first." if is_doubtful else ""))
    if results.dips.empty:
        return _without_a_dip(results, conclusions)
    return Change("No larger size is clearly faster. Measure the slow shapes again first.")


def _as_the_rule_says(fit: Fit, dips: pd.DataFrame) -> pd.DataFrame:
    """After "make k a multiple of 8", the examples are of sizes that are none, padded to one."""
    effects = alignment.costly(fit)[0]
    multiple = sufficient_alignment(effects)
    classes = dips[[f"align_{name}" for name in "".join(effects.dimensions.iloc[0])]]
    if (breaks_it := classes.min(axis=1) < multiple).any():
        dips = dips[breaks_it]
    padded = remedies.by_the_rule(fit, dips.index.to_numpy(), multiple)
    if len(padded) < len(dips) / 2 or padded.speedup.median() < settings.PROMISING:
        return dips
    return dips.loc[padded.index].assign(**padded.add_prefix("new_"), speedup=padded.speedup)


def _under_other_conditions(results: GemmResults, first: Finding) -> Change | None:
    """Where one of the user's columns leads the findings, no measured gain is the shape's own."""
    fit, found = results.model.internals, results.model.conditions
    if again := two_estimates.before_padding(fit, found):
        return Change(again, "What to do:")
    if gain := two_estimates.gain_of_padding(fit, found):
        return Change(sentences(*two_estimates.padding_rules(fit, found)[:1], gain))
    if first.key in ("low_clock", "condition") and (
        texts := conditions.advice(found, results.rows)
    ):
        return Change(texts[0], "What to do:")
    return None


def _without_a_dip(results: GemmResults, conclusions: list[Finding]) -> Change | None:
    """A loss over a whole class of sizes may show where no single row stands out."""
    fit = results.model.internals
    causes = findings.ACTIONABLE.values()
    if rules := [rule for cause in causes for rule in cause.advice(fit, results.dips)]:
        return Change(rules[0])
    if text := conditions.held_and_costly(results.model.conditions):
        return Change(text)
    if conclusions[0].key == "no_dip":
        return Change("Nothing, as far as these timings show.")
    if conclusions[0].key == "impossible_speed":
        return Change(conclusions[0].detail, "What to do:")
    # An important gap has its own remedy in the box.
    return Change(f"These shapes cannot tell. {gaps.SWEEP_IT}") if gaps.are_small(results) else None


def _typical_gain(alike: pd.DataFrame, which: str = "such shapes") -> str:
    """For shapes in the order of their gains."""
    typical = next(alike.iloc[[len(alike) // 2]].itertuples())
    text = f"Padding {padding(typical)} makes the call {typical.speedup:.2f} times as fast"
    return f"{text}, the median gain of {len(alike):,} {which}." if len(alike) > 2 else f"{text}."


def _gain_of_each_class(alike: pd.DataFrame) -> list[str]:
    """Classes that gain about the same share a sentence."""
    padded = (alike[f"align_{d}"].where(alike[f"new_{d}"] != alike[d]) for d in DIMENSIONS)
    level = pd.concat(padded, axis=1).min(axis=1).fillna(1).astype(int)
    medians = np.log(alike.speedup).groupby(level).median()
    texts = []
    for _, same in medians.groupby((medians.diff().abs() > _ALIKE).cumsum()):
        names = ["odd sizes"] if 1 in same else []
        if even := [each for each in same.index if each > 1]:
            names.append(f"sizes that are multiples of only {listing(even, 'or')}")
        texts.append(_typical_gain(alike[level.isin(same.index)], listing(names)))
    return texts[:_MOST_CLASSES]


def _in_which(fit: Fit, series: str) -> str:
    return f"That is{place}." if (place := within(fit, series)) else ""


def _worst(fit: Fit) -> str:
    """The series that alignment's first rule is about."""
    return alignment.costly(fit)[0].series.iloc[0]


def causes_in_words(results: GemmResults, shapes: pd.DataFrame) -> pd.Series:
    """For rows of `by_shape`: the cause with its rivals, as the findings have them."""
    regimes = results.regimes
    follows_the_size = shapes.series.isin(regimes.series[regimes.rival == "cache"])
    facts = shapes[RIVALS].assign(named=cause_of(shapes), follows_the_size=follows_the_size)
    distinct = facts.drop_duplicates()
    texts = []
    for row in distinct.itertuples():
        rivals = [rival for rival in RIVALS if getattr(row, rival)]
        if row.named == REGIME:
            texts.append(f"{REGIME}, {regime_cause(rivals, row.follows_the_size)}")
        else:
            others = f"; perhaps {listing(rival_names(rivals), 'or')}" if rivals else ""
            texts.append(row.named + others)
    named = facts.merge(distinct.assign(text=texts), "left").text.set_axis(shapes.index)
    return named.mask(shapes.goes_with != "", "likely " + shapes.goes_with.astype(str))


def what_remains(results: GemmResults, shapes: pd.DataFrame) -> pd.Series:
    """For rows of `by_shape`: a sentence where the size to use instead is a dip as well."""
    padded = pd.DataFrame({name: shapes[f"new_{name}"] for name in SIZES})
    speed = shapes.tflops * shapes.speedup * flops(padded) / flops(shapes)
    lost = (1 - speed / shapes.attainable).loc[lambda loss: loss >= _ALIKE]
    texts = lost.map(lambda loss: f"That still loses {percent(loss)}.").astype(str)
    for regime in results.regimes.itertuples():
        is_in = (is_of_a_regime(shapes) & (shapes.series == regime.series))[lost.index]
        texts[is_in] += f" Full speed needs {regime.dimension} below {regime.first_slow:,}."
    return texts.reindex(shapes.index, fill_value="")
