"""The sections of a GEMM report, from the size to use instead to the error of the model."""

from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import norm

from analysis_utils.gemm import settings
from analysis_utils.gemm.model.fitting import Fit
from analysis_utils.gemm.plots import REGIME, cause_of, is_of_a_regime
from analysis_utils.gemm.report import alignment, figures, findings, hardware, slowdowns, tiles
from analysis_utils.gemm.report.phrases import (
    main_part,
    regime_cause,
    rival_names,
    within,
)
from analysis_utils.gemm.results import GemmResults
from analysis_utils.gemm.shapes import DIMENSIONS, RIVALS, SETUP, SHAPE, SIZES, flops, shape_text
from analysis_utils.report.blocks import (
    MOST_ROWS,
    Bullets,
    Change,
    Heading,
    Lookup,
    Paragraph,
    Part,
    Story,
    Table,
)
from analysis_utils.wording import count, listing, number, percent, sentences

_DIPS_PER_CAUSE = 3
_MOST_CLASSES = 2
_ALIKE = 0.1
"""Gains, or speeds, that differ by less are not worth telling apart in a sentence."""


def tell(results: GemmResults) -> Story:
    fit, rows = results.model.internals, results.modelled_rows
    headline = figures.headline(fit, rows)
    panels, sweeps = len(figures.panels(rows)), rows.sweep.nunique()
    evidence: list[Part] = []
    if 1 < sweeps > (shown := min(panels, figures.MOST_PANELS)) and (rows.along != "").any():
        evidence.append(Paragraph(f"The figures show {shown} of the run's {sweeps:,} sweeps."))
    evidence += _alignment(fit, rows, is_shown=panels == 1 and headline.name == "alignment")
    evidence += _tile_steps(fit, is_shown=headline.name == "tile steps") + _setups(rows)
    evidence += _regimes(results) + _bounds(fit, rows)
    if fit.noise.sigma is not None or len(results.dips):
        evidence += dips(results)
    advice = [Bullets(_advice(results)), *_faster_shapes(results)]
    first, lookup = _first_change(results), _every_shape(results)
    return Story(headline, evidence, model(results), advice, first, lookup)


def _alignment(fit: Fit, rows: pd.DataFrame, is_shown: bool) -> list[Part]:
    parts: list[Part] = [Heading("Alignment", 3)]
    if len(fit.alignment.effects):
        parts.append(Paragraph(sentences(alignment.METHOD, alignment.layouts(fit))))
        parts += [] if is_shown else [figures.all_alignments(fit, rows)]
        parts.append(figures.effects(fit))
    if caveats := alignment.caveats(fit):
        parts += [Paragraph("What these sizes cannot show:"), Bullets(caveats)]
    return parts


def _tile_steps(fit: Fit, is_shown: bool) -> list[Part]:
    if not (figure := figures.tile_steps(fit)):
        return []
    parts: list[Part] = [Heading("Steps past a tile", 3), Paragraph(tiles.STEPS_METHOD)]
    parts += [] if is_shown else [figure]
    return [*parts, Table(tiles.steps_table(fit))]


def _regimes(results: GemmResults) -> list[Part]:
    if results.regimes.empty:
        return []
    return [
        Heading("A slow regime", 3),
        Paragraph(slowdowns.REGIME_METHOD),
        figures.slow_regimes(results.rows, results.regimes),
        Table(slowdowns.regime_table(results.regimes)),
    ]


def _bounds(fit: Fit, rows: pd.DataFrame) -> list[Part]:
    if not (found := findings.bound_findings(fit, rows, notable_only=False)):
        return []
    return [Heading("Shapes that do not wait for compute", 3), Bullets(list(map(str, found)))]


def _setups(rows: pd.DataFrame) -> list[Part]:
    if rows.setup.nunique() < 2:
        return []
    speeds = rows.groupby("setup").tflops
    table = {
        "timings": speeds.size().map("{:,}".format),
        "median TFLOP/s": speeds.median().map(number),
        "best TFLOP/s": speeds.max().map(number),
    }
    return [Heading("The setups", 3), Table(pd.DataFrame(table).reset_index())]


def dips(results: GemmResults) -> list[Part]:
    fit, rows = results.model.internals, results.modelled_rows
    least = percent(-np.expm1(-fit.noise.threshold(settings.CAUSE_SIGMAS)))
    parts: list[Part] = [
        Heading("Each dip and its cause", 3),
        Paragraph(
            "A row's loss is measured against what is attainable at its size: the speed of the "
            "well-aligned shapes nearby, with full tiles and waves. The loss is split among the "
            f"causes. A dip is a row where one cause alone costs at least {least} and stands out "
            "from the noise, or which takes clearly longer than a larger shape."
        ),
        figures.all_causes(fit, rows),
    ]
    if results.dips.empty:
        return parts
    worst = rows.loc[results.dips.index].assign(named=cause_of).drop_duplicates([*SHAPE, "named"])
    worst = worst.groupby("named").head(_DIPS_PER_CAUSE)
    place = worst.filter(["file", "line"]).astype(str).agg(": ".join, axis=1)
    table = {
        "line": place,
        "shape": [shape_text(row) + within(fit, row.series) for row in worst.itertuples()],
        "TFLOP/s": worst.tflops.map(number),
        "loss": worst.loss.map(percent),
        "cause": worst.named,
        "why": [findings.why(fit, row) for row in worst.itertuples()],
    }
    return [
        *parts,
        figures.losses(fit, rows),
        Heading("The worst dips of each cause", 3),
        Table(pd.DataFrame(table)),
    ]


def _faster_shapes(results: GemmResults) -> list[Part]:
    """What padding would do for the worst dips of each cause."""
    fit, dips = results.model.internals, results.by_shape.dropna(subset="speedup")
    dips = dips[dips.cause != "not_reproducible"].drop_duplicates(["series", "cause"]).head(6)
    if dips.empty:
        return []
    padded = dips.assign(**{name: dips[f"new_{name}"].astype(int) for name in SIZES})
    predicted = results.model.predict(padded[["op", "contiguous", *SETUP, *SIZES]])
    # The slow shape's time is a measurement too, so its noise widens the interval.
    margin = np.hypot(np.log(predicted.high / predicted.low) / 2, norm.ppf(0.95) * fit.noise.judged)
    table = {
        "a slow shape": [shape_text(dip) + within(fit, dip.series) for dip in dips.itertuples()],
        "padding": list(map(padding, dips.itertuples())),
        "speed-up in time (90% interval)": [
            f"{gain:.2f}× ({gain / factor:.2f} to {gain * factor:.2f})"
            for gain, factor in zip(dips.speedup, np.exp(margin), strict=True)
        ],
    }
    if (left := what_remains(results, dips)).any():
        table["what remains"] = left.tolist()
    hint = Paragraph("For any other shape, or for a whole model, run analysis-utils advise.")
    return [Table(pd.DataFrame(table)), hint]


def model(results: GemmResults) -> list[Part]:
    fit, held_out = results.model.internals, results.held_out
    noise = "The noise cannot be estimated from so few rows."
    if fit.noise.sigma is not None:
        repeated = count((fit.shapes.repeats > 1).sum(), "repeated shape")
        source = f"the {repeated}" if fit.noise.source == "repeats" else "neighbouring sizes"
        noise = (
            f"The noise floor, judged by {source}, is a standard deviation of "
            f"{percent(fit.noise.sigma)}, or a median error of "
            f"{percent(fit.noise.sigma * norm.ppf(0.75))} on those shapes."
        )
    if held_out is None:
        shapes = count(len(fit.shapes), "shape")
        return [Paragraph(f"With {shapes}, there are too few to fit and test a model. {noise}")]
    errors = held_out.error.abs()
    score = (
        f"The model was fitted again without {count(len(held_out), 'row')}, of shapes picked at "
        f"random, and then predicted those. Its median error is {percent(errors.median())}, "
        f"the 90th percentile is {percent(errors.quantile(0.9))}, and its 90% intervals hold "
        f"{held_out.covered.sum():,} of them ({percent(held_out.covered.mean())}). {noise}"
    )
    parts: list[Part | None] = [
        Paragraph(
            "A call waits for the slowest of its launch, its memory traffic and its arithmetic, "
            "which runs in whole tiles and waves. Misalignment slows it by what the regression "
            "found. A cause is a term of this model, and costs the time saved by switching it off. "
            "Predictions add a correction from nearby shapes, which is never counted as a cause."
        ),
        hardware.parameters(fit),
        Heading("The tile and the SM count", 3),
        *map(Paragraph, hardware.evidence(fit)),
        *(
            figures.hardware_scores(device, f" ({name})" if len(fit.devices) > 1 else "")
            for name, device in list(fit.devices.items())[: figures.MOST_PANELS]
        ),
        Heading("Error on held-out shapes", 3),
        Paragraph(score),
        figures.held_out(held_out, fit.noise.sigma),
    ]
    return [part for part in parts if part]


def _advice(results: GemmResults) -> list[str]:
    fit, dips = results.model.internals, results.dips
    texts = [text for cause in findings.ACTIONABLE.values() for text in cause.advice(fit, dips)]
    texts += slowdowns.regime_advice(fit, results.regimes, dips)
    texts += [text for cause in findings.UNKNOWN.values() for text in cause.advice(fit, dips)]
    texts += alignment.advice_without_a_regression(fit) + hardware.advice(fit)
    if len(results.instead) or dips[RIVALS].any(axis=None) or results.model.hardware.to_measure:
        texts.append(
            "To time the proposed sizes and what is left open on your GPU: analysis-utils measure "
            "RUN -o again.csv"
        )
    return texts or ["No size needs changing."]


def padding(shape: Any) -> str:
    """For a row of `by_shape`, as in "k from 198 to 208"."""
    pairs = ((name, getattr(shape, name), getattr(shape, f"new_{name}")) for name in SIZES)
    return listing(f"{name} from {old:,} to {new:,.0f}" for name, old, new in pairs if old != new)


def going_down(shape: Any) -> str:
    return (
        f"If less will do, going down from {shape.along} = {shape.size:,.0f} to "
        f"{shape.smaller:,.0f} is {shape.smaller_speedup:.2f} times as fast."
    )


def _first_change(results: GemmResults) -> Change:
    """The rule for the costliest cause, with a dip whose gain is typical of it."""
    fit, shapes = results.model.internals, results.by_shape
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
        alike = alike.sort_values("speedup", key=lambda gains: gains.round(6), kind="stable")
        gains = _gain_of_each_class(alike) if cause == "alignment" else [_typical_gain(alike)]
        gain = sentences(*gains, "" if is_ruled else _in_which(fit, series))
        is_doubtful = cause == "unexplained" or alike[RIVALS].any(axis=None)
        return Change(sentences(*rule, gain, "Measure it again first." if is_doubtful else ""))
    if results.dips.empty:
        return Change("Nothing, as far as these timings show.")
    return Change("No larger size is clearly faster. Measure the slow shapes again first.")


def _typical_gain(alike: pd.DataFrame, which: str = "such shapes") -> str:
    """For shapes in the order of their gains."""
    typical = next(alike.iloc[[len(alike) // 2]].itertuples())
    text = f"Padding {padding(typical)} makes the call {typical.speedup:.2f} times as fast."
    return f"{text} That is the median gain of {len(alike):,} {which}." if len(alike) > 2 else text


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


def _every_shape(results: GemmResults) -> list[Part]:
    shapes = results.by_shape
    sizes = [name for name in SIZES if name != "batch" or (shapes.batch > 1).any()]
    table = shapes[(["series"] if shapes.series.nunique() > 1 else []) + sizes].rename(
        columns={"series": "operation"}
    )
    table["TFLOP/s"] = shapes.tflops
    table["loss"] = shapes.loss.clip(lower=0).round(4)
    table["cause"] = causes_in_words(results, shapes)
    table["use instead"] = _new_sizes(shapes)
    left = what_remains(results, shapes)
    table["use instead"] += left.mask(left != "", ". " + left)
    table["speed-up"] = shapes.speedup.fillna(shapes.smaller_speedup).round(3)
    kinds = dict.fromkeys(table, "text") | dict.fromkeys(sizes, "size")
    kinds |= {"TFLOP/s": "number", "loss": "percent", "speed-up": "factor"}
    worst = next(shapes.itertuples())
    size = worst.along or "n"
    lead = sentences(
        "The worst dips come first. A shape that was timed more than once shows its worst dip. "
        "Where no size is proposed, no larger one was clearly faster.",
        f"Only the first {MOST_ROWS:,} are listed." if len(table) > MOST_ROWS else "",
    )
    example = f"{size}={getattr(worst, size)} or {worst.m}x{worst.n}x{worst.k}"
    return [Heading("Look up any shape", 3), Paragraph(lead), Lookup(table, kinds, example)]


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
    return facts.merge(distinct.assign(text=texts), "left").text.set_axis(shapes.index)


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


def _new_sizes(shapes: pd.DataFrame) -> pd.Series:
    text = pd.Series("", shapes.index, str)
    for name in SIZES:
        new = shapes[f"new_{name}"]
        new = new[new.notna() & (new != shapes[name])]
        text[new.index] += new.map(f", {name} = {{:,.0f}}".format).astype(str)
    down = shapes.dropna(subset="smaller")
    text[down.index] = [
        f"{d} = {size:,.0f}, if less will do"
        for d, size in zip(down.along, down.smaller, strict=True)
    ]
    return text.str.removeprefix(", ")
