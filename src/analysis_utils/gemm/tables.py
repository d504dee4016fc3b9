"""The tables of a sweep's report. Each takes an analysis, and gives None if it has no row."""

import numpy as np
import pandas as pd
from scipy.stats import norm

from analysis_utils.gemm.plots import cause_of
from analysis_utils.gemm.report import conditions, findings, gaps, hardware, slowdowns, tiles
from analysis_utils.gemm.report.changes import causes_in_words, padding, what_remains
from analysis_utils.gemm.report.phrases import within
from analysis_utils.gemm.results import GemmResults, of_a_sweep
from analysis_utils.gemm.shapes import SETUP, SHAPE, SIZES, TIDY_COLUMNS, shape_text
from analysis_utils.report.tables import Lookup, Table, lookup, table
from analysis_utils.wording import number, percent

_DIPS_PER_CAUSE = 3
_MOST_OWN = 2


@of_a_sweep
def timings(analysis: GemmResults) -> Table | None:
    """The tidy table, of which the first rows are displayed."""
    tried = [column.name for column in analysis.model.conditions.columns if not column.why_not]
    shown = ["file", *TIDY_COLUMNS, "dtype", *tried[:_MOST_OWN]]
    return table(analysis.run.table.filter(shown), most_rows=5)


@of_a_sweep
def own_columns(analysis: GemmResults) -> Table | None:
    """What was done with each of the user's further columns, and what came of it."""
    return table(conditions.uses_in_words(analysis.model.conditions, analysis.rows))


@of_a_sweep
def tile_steps(analysis: GemmResults) -> Table | None:
    """In a grid, the extra time from each aligned size to the next."""
    fit = analysis.model.internals
    return table(tiles.steps_table(fit)) if tiles.costly_steps(fit) else None


@of_a_sweep
def regimes(analysis: GemmResults) -> Table | None:
    """The size from which half the shapes run slowly, and what that goes with."""
    return table(slowdowns.regime_table(analysis.regimes)) if len(analysis.regimes) else None


@of_a_sweep
def hardware_terms(analysis: GemmResults) -> Table | None:
    """The tile, the SM count and the overhead that the model found."""
    terms = {} if analysis.held_out is None else hardware.parameters(analysis.model.internals)
    return table({"term": list(terms), "estimate": list(terms.values())})


@of_a_sweep
def worst_dips(analysis: GemmResults) -> Table | None:
    """The deepest dips of each cause, each with its reason."""
    if analysis.dips.empty:
        return None
    fit, dips = analysis.model.internals, analysis.modelled_rows.loc[analysis.dips.index]
    worst = dips.assign(named=cause_of).drop_duplicates([*SHAPE, "named"])
    worst = worst.groupby("named").head(_DIPS_PER_CAUSE)
    return table(
        {
            "line": worst.filter(["file", "line"]).astype(str).agg(": ".join, axis=1),
            "shape": [shape_text(row) + within(fit, row.series) for row in worst.itertuples()],
            "TFLOP/s": worst.tflops.map(number),
            "loss": worst.loss.map(percent),
            "cause": worst.named,
            "why": [findings.why(fit, row) for row in worst.itertuples()],
        }
    )


@of_a_sweep
def setups(analysis: GemmResults) -> Table | None:
    """The speed of each data type, layout and device, if there are several."""
    if (rows := analysis.rows).setup.nunique() < 2:
        return None
    speeds = rows.groupby("setup").tflops
    columns = {
        "timings": speeds.size().map("{:,}".format),
        "median TFLOP/s": speeds.median().map(number),
        "best TFLOP/s": speeds.max().map(number),
    }
    return table(pd.DataFrame(columns).reset_index())


@of_a_sweep
def faster_shapes(analysis: GemmResults) -> Table | None:
    """What padding would do for the worst dips of each cause."""
    fit, dips = analysis.model.internals, analysis.by_shape.dropna(subset="speedup")
    dips = dips[dips.cause != "not_reproducible"].drop_duplicates(["series", "cause"]).head(6)
    if dips.empty:
        return None
    padded = dips.assign(**{name: dips[f"new_{name}"].astype(int) for name in SIZES})
    predicted = analysis.model.predict(padded[["op", "contiguous", *SETUP, *SIZES]])
    # The slow shape's time is a measurement too, so its noise widens the interval.
    margin = np.hypot(np.log(predicted.high / predicted.low) / 2, norm.ppf(0.95) * fit.noise.judged)
    columns = {
        "a slow shape": [shape_text(dip) + within(fit, dip.series) for dip in dips.itertuples()],
        "padding": list(map(padding, dips.itertuples())),
        "speed-up in time (90% interval)": [
            f"{gain:.2f}× ({gain / factor:.2f} to {gain * factor:.2f})"
            for gain, factor in zip(dips.speedup, np.exp(margin), strict=True)
        ],
    }
    if (left := what_remains(analysis, dips)).any():
        columns["what remains"] = left.tolist()
    return table(columns)


@of_a_sweep
def every_shape(analysis: GemmResults) -> Lookup:
    """A row for each shape, the worst dips first, with its cause and the size to use instead."""
    shapes = analysis.by_shape
    sizes = [name for name in SIZES if name != "batch" or (shapes.batch > 1).any()]
    listed = shapes[(["series"] if shapes.series.nunique() > 1 else []) + sizes].rename(
        columns={"series": "operation"}
    )
    listed["TFLOP/s"] = shapes.tflops
    listed["loss"] = shapes.loss.clip(lower=0).round(4)
    unjudged = analysis.blind_spots.map(gaps.LABELS).reindex(shapes.index)
    listed["cause"] = causes_in_words(analysis, shapes).mask(unjudged.notna(), unjudged)
    listed["use instead"] = _new_sizes(shapes)
    left = what_remains(analysis, shapes)
    listed["use instead"] += left.mask(left != "", ". " + left)
    listed["speed-up"] = shapes.speedup.fillna(shapes.smaller_speedup).round(3)
    kinds = dict.fromkeys(listed, "text") | dict.fromkeys(sizes, "size")
    kinds |= {"TFLOP/s": "number", "loss": "percent", "speed-up": "factor"}
    worst = next(shapes.itertuples())
    size = worst.along or "n"
    example = f"{size}={getattr(worst, size)} or {worst.m}x{worst.n}x{worst.k}"
    return lookup(listed, kinds, example)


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
