"""What to time: every combination of some ranges, or what the analysis of a run left open."""

import math
import random
import re
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any, NamedTuple

import pandas as pd

from analysis_utils.errors import InputError
from analysis_utils.gemm.model.profiles import USUAL_TYPE
from analysis_utils.gemm.shapes import (
    LARGEST_SIZE,
    LINEAR,
    MEASURABLE,
    RIVALS,
    SIZES,
    checked_layout,
    measurable_type,
)
from analysis_utils.runs import Run
from analysis_utils.trace.results import TraceResults, changes
from analysis_utils.wording import listing

_MOST_SHAPES = 1_000_000
_MOST_QUESTIONS = 20
_BESIDE_A_DIP = 2


class Shape(NamedTuple):
    batch: int
    m: int
    n: int
    k: int
    dtype: str
    contiguous: str
    strides: str = ""
    """The leading dimensions of A, B and C, as in 4100x0x0. With 0, the rows are dense."""
    bias: str = ""
    """It is "yes" if the call adds one."""


class Fix(NamedTuple):
    before: Shape
    after: Shape
    predicted: float
    """The speed-up that the analysis expects; NaN if it could not tell."""


class Plan(NamedTuple):
    shapes: list[Shape]
    fixes: list[Fix]
    device: str = ""
    """That of the run, for which the speed-ups were predicted."""

    def with_types(self, chosen: Callable[[str], str]) -> "Plan":
        def retyped(shape: Shape) -> Shape:
            return shape._replace(dtype=chosen(shape.dtype))

        fixes = (Fix(retyped(before), retyped(after), gain) for before, after, gain in self.fixes)
        distinct = {(fix.before, fix.after): fix for fix in fixes}
        shapes = dict.fromkeys(map(retyped, self.shapes))
        return self._replace(shapes=list(shapes), fixes=list(distinct.values()))

    def sizes_text(self) -> str:
        texts = []
        for name in SIZES:
            values = sorted({getattr(shape, name) for shape in self.shapes})
            span = f"{values[0]} to {values[-1]} ({len(values):,} sizes)"
            texts += (
                [f"{name} = {span if values[3:] else listing(values)}"] if values != [1] else []
            )
        return "; ".join(texts) or "all sizes 1"

    def shuffled(self, repeats: int) -> list[tuple[Shape, int]]:
        """Each repeat is a pass of its own, so that a shape's repeats lie apart in time."""
        passes = (random.Random(i).sample(self.shapes, len(self.shapes)) for i in range(repeats))
        return [(shape, repeat) for repeat, order in enumerate(passes) for shape in order]


def of_ranges(ranges: dict[str, Sequence[str]], dtype: str | None, contiguous: str | None) -> Plan:
    layout = checked_layout(contiguous)
    sizes = [
        [part for text in ranges.get(name, ["1"]) for part in _sizes(name, text)] for name in SIZES
    ]
    if (count := math.prod(sum(map(len, parts)) for parts in sizes)) > _MOST_SHAPES:
        raise InputError(f"Those ranges make {count:,} shapes, and the limit is {_MOST_SHAPES:,}.")
    labels = [_checked_type(dtype) or USUAL_TYPE, layout, "", ""]
    each = (dict.fromkeys(size for part in parts for size in part) for parts in sizes)
    return Plan([Shape._make([*shape, *labels]) for shape in product(*each)], [])


def _checked_type(dtype: str | None) -> str | None:
    if dtype and not measurable_type(dtype):
        raise InputError(
            f"{dtype} cannot be measured. Pass --dtype with {listing(MEASURABLE, 'or')}."
        )
    return dtype


def _sizes(name: str, text: str) -> list[range]:
    if found := re.search(r"(?<!\d)(\d{1,3}),(\d{3})(?!\d)", text):
        raise InputError(
            f"--{name} {text} is ambiguous: {found[0]} may be one size or two. Write one size as "
            f"{found[1]}{found[2]}, and two as --{name} {found[1]} --{name} {int(found[2])}."
        )
    wrong = InputError(
        f"--{name} takes a size or START:STOP[:STEP], where STOP is left out as in Python, or "
        f"several with commas between them; not {text}."
    )
    parts = []
    for part in text.split(","):
        if not re.fullmatch(r"\s*[1-9]\d{0,12}(:[1-9]\d{0,12}){0,2}\s*", part):
            raise wrong
        start, *rest = map(int, part.split(":"))
        parts.append(range(start, *rest or [start + 1]))
        if not parts[-1] or parts[-1][-1] > LARGEST_SIZE:
            raise wrong
    return parts


def of_a_run(run: Run, dtype: str | None) -> Plan:
    if run.kind not in ("gemm", "trace"):
        raise InputError(f"{run.name}: is a {run.kind} run, but measure needs a sweep or a trace.")
    dtype = _checked_type(dtype)
    fixes, further = _of_a_job(run) if run.kind == "trace" else _of_a_sweep(run)
    shapes = [shape for fix in fixes for shape in (fix.before, fix.after)] + further
    device = "".join(map(str, run.table.get("device", [])[:1]))
    return Plan(shapes, fixes, device).with_types(lambda recorded: dtype or recorded)


def _of_a_job(run: Run) -> tuple[list[Fix], list[Shape]]:
    job, fixes = TraceResults(run, {}), []
    for row in job.shapes.itertuples():
        if not changes(row) and not (row.evidence == "address" and row.strides):
            continue
        how = {"strides": row.strides, "bias": "yes" if "add" in row.op else ""}
        before = _shape(row)._replace(dtype=row.runs_as or USUAL_TYPE, **how)
        after = before._replace(m=row.new_m, n=row.new_n, k=row.new_k, strides="")
        fixes.append(Fix(before, after, row.speedup))
    return fixes[:_MOST_QUESTIONS], []


def _of_a_sweep(run: Run) -> tuple[list[Fix], list[Shape]]:
    from analysis_utils.gemm.results import GemmResults

    results = GemmResults(run, {})
    dips, instead = results.dips.drop_duplicates("shape"), results.instead
    fixes = []
    for dip in dips[dips["shape"].isin(instead.index)].head(_MOST_QUESTIONS).itertuples():
        best = instead.loc[dip.shape]
        fixes.append(Fix(_shape(dip), _resized(dip, best), best.speedup))
    further = []
    for dip in dips[dips[RIVALS].any(axis=1)].head(_MOST_QUESTIONS).itertuples():
        further += [_shape(dip), *map(_shape, _beside(results.rows, dip).itertuples())]
    usual = next(results.rows.itertuples())
    further += [
        _resized(usual, {"batch": 1} | sizes) for sizes in results.model.hardware.to_measure
    ]
    return fixes, further


def _beside(rows: pd.DataFrame, dip: Any) -> pd.DataFrame:
    """The nearest shapes of its sweep that are no dips, for it to be judged against."""
    sound = rows[(rows.sweep == dip.sweep) & rows.cause.isna()].drop_duplicates("shape")
    return sound.loc[(sound["size"] - dip.size).abs().nsmallest(_BESIDE_A_DIP).index]


def _shape(row: Any) -> Shape:
    return _resized(row, row._asdict())


def _resized(row: Any, sizes: Any) -> Shape:
    """These sizes, in that row's type and layout."""
    labels = [row.dtype or USUAL_TYPE, row.contiguous or LINEAR, "", ""]
    return Shape._make([*(int(sizes[name]) for name in SIZES), *labels])
