"""The size to use instead: of a typical dip on the first screen, and of every shape in a table."""

from typing import Any

import pandas as pd

from analysis_utils.gemm.model.fitting import Fit
from analysis_utils.gemm.plots import CAUSE_NAMES, NO_DIP
from analysis_utils.gemm.report import alignment, causes, rivals
from analysis_utils.gemm.report.phrases import main_part, within
from analysis_utils.gemm.results import GemmResults
from analysis_utils.gemm.shapes import RIVALS, SIZES
from analysis_utils.report.blocks import Change, Heading, Paragraph, Part
from analysis_utils.report.lookup import MOST_ROWS, Lookup
from analysis_utils.wording import listing, sentences


def padding(shape: Any) -> str:
    """For a row of `by_shape`, as in "k from 198 to 208"."""
    pairs = ((name, getattr(shape, name), getattr(shape, f"new_{name}")) for name in SIZES)
    return listing(f"{name} from {old:,} to {new:,.0f}" for name, old, new in pairs if old != new)


def going_down(shape: Any) -> str:
    return (
        f"If less will do, going down from {shape.along} = {shape.size:,.0f} to "
        f"{shape.smaller:,.0f} is {shape.smaller_speedup:.2f} times as fast."
    )


def first(results: GemmResults) -> Change:
    """The rule for the costliest cause, with a dip whose gain is typical of it."""
    fit, shapes = results.model.internals, results.by_shape
    for cause in [*causes.by_cost(fit, results.rows), "unexplained"]:
        dips = shapes[shapes.cause == cause]
        rule = (
            causes.ACTIONABLE[cause].advice(fit, results.dips)[:1]
            if cause in causes.ACTIONABLE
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
        own = fixable[fixable.series == (_worst(fit) if is_ruled else series)]
        own = own.sort_values("speedup", key=lambda gains: gains.round(6), kind="stable")
        typical = next(own.iloc[[len(own) // 2]].itertuples())
        place = "" if is_ruled else within(fit, typical.series)
        gain = (
            f"Padding {padding(typical)}{place} makes the call {typical.speedup:.2f} times as fast"
        )
        if len(own) > 2:
            gain += f", which is typical of {len(own):,} such shapes"
        is_doubtful = cause == "unexplained" or own[RIVALS].any(axis=None)
        return Change(sentences(*rule, f"{gain}.", "Measure it again first." * bool(is_doubtful)))
    if results.dips.empty:
        return Change("Nothing, as far as these timings show.")
    return Change("No larger size is clearly faster. Measure the slow shapes again first.")


def _worst(fit: Fit) -> str:
    """The series that alignment's first rule is about."""
    return alignment.costly(fit)[0].series.iloc[0]


def every_shape(results: GemmResults) -> list[Part]:
    shapes = results.by_shape
    sizes = [name for name in SIZES if name != "batch" or (shapes.batch > 1).any()]
    table = shapes[["series"] * (shapes.series.nunique() > 1) + sizes].rename(
        columns={"series": "operation"}
    )
    table["TFLOP/s"] = shapes.tflops
    table["loss"] = shapes.loss.clip(lower=0).round(4)
    table["cause"] = _causes(shapes)
    table["use instead"] = _new_sizes(shapes)
    table["speed-up"] = shapes.speedup.fillna(shapes.smaller_speedup).round(3)
    kinds = dict.fromkeys(table, "text") | dict.fromkeys(sizes, "size")
    kinds |= {"TFLOP/s": "number", "loss": "percent", "speed-up": "factor"}
    worst = next(shapes.itertuples())
    size = worst.along or "n"
    lead = sentences(
        "The worst dips come first. A shape that was timed more than once shows its worst dip. "
        "Where no size is proposed, no larger one was clearly faster.",
        f"Only the first {MOST_ROWS:,} are listed." * (len(table) > MOST_ROWS),
    )
    example = f"{size}={getattr(worst, size)}"
    return [Heading("Look up any shape", 3), Paragraph(lead), Lookup(table, kinds, example)]


def _causes(shapes: pd.DataFrame) -> pd.Series:
    text = shapes.cause.map(CAUSE_NAMES).fillna(NO_DIP).astype(str)
    others = pd.Series("", shapes.index, str)
    for rival, name in zip(RIVALS, rivals.names(RIVALS), strict=True):
        others = others.mask(shapes[rival], others + f" or {name}")
    return text.mask(others != "", text + "; perhaps" + others.str.removeprefix(" or"))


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
