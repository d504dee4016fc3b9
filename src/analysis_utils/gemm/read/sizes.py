"""From the sizes that a table states, in whatever way, to a column each for m, n and k."""

import re
import shlex
from dataclasses import replace

import numpy as np
import pandas as pd

from analysis_utils import wording
from analysis_utils.files.sources import Source
from analysis_utils.files.tables import Table, labels, numbers
from analysis_utils.gemm.read import timings
from analysis_utils.gemm.shapes import DIMENSIONS
from analysis_utils.runs import premise

Roles = dict[str, list[str]]
_ABBREVIATED = re.compile(r"^(\d{1,9}(?:\.\d{1,3})?) ?([kKM])$")
_AGREEMENT = 0.01
"""How near a time times its throughput comes to the work, given their rounding."""


def completed(table: Table, roles: Roles, unit: str | None, source: Source) -> Table:
    """This also enters the new columns in `roles`."""
    table = _taken_apart(table, roles, source)
    known = [size for size in DIMENSIONS if size in roles]
    if known == ["n", "k"] and "batch" in roles:
        roles["m"] = roles.pop("batch")
        table = _noted(table, f"Took {roles['m'][0]} for m, the rows of a layer's input.")
    elif lone := {(): roles.get("size"), ("n",): roles.get("n")}.get(tuple(known)):
        units = {unit, *(timing.unit for timing in timings.named(table, list(table.cells)))}
        if units & timings.TFLOPS_PER.keys():  # a time alone fits any sizes
            table = _as_squares(table, roles, lone[0], source)
    if any(size not in roles for size in DIMENSIONS):
        raise source.error(question(table, roles), table.header_line)
    return _spelt_out(table, [roles[size][0] for size in DIMENSIONS], source)


def _noted(table: Table, note: str) -> Table:
    return replace(table, notes=[*table.notes, note])


def _taken_apart(table: Table, roles: Roles, source: Source) -> Table:
    """A column such as "4096x512x1024" as m, n and k, if its name or a mapping gives the order."""
    order = next((order for order in ("mnk", "mkn") if order in roles), None)
    if roles.keys() >= {*DIMENSIONS} or not (order or "shape" in roles):
        return table
    if not order:
        name = roles["shape"][0]
        raise source.error(
            f"the column {name} does not say which size is the reduction, k. Use --columns "
            f"{shlex.quote(f'mnk={name}')} or --columns {shlex.quote(f'mkn={name}')}; or --group "
            f"{shlex.quote(name)} if these are requests.",
            table.header_line,
        )
    texts = labels(table.cells[roles[order][0]]).astype(str)
    sizes = texts.str.extract(r"^\D*" + r"\D+".join([r"(\d+K?)"] * 3) + r"\D*$")
    roles |= {size: [size] for size in order}
    cells = table.cells.assign(**dict(zip(order, (sizes[i] for i in sizes), strict=True)))
    return replace(table, cells=cells)


def _as_squares(table: Table, roles: Roles, name: str, source: Source) -> Table:
    """Unless the size never changes, or a time beside the throughput says otherwise."""
    if labels(table.cells[name]).nunique() < 2:
        return table
    if (work := _work(table, source)) is not None:
        side = numbers(table.cells[name], source, whole=True)
        if _disagreement(work, [side] * 3) > 0.25:
            return table
    roles |= {size: [name] for size in DIMENSIONS}
    return _noted(table, premise(f"Taken as a sweep of squares: m = n = k = {name}."))


def question(table: Table, roles: Roles) -> str:
    """What the table lacks, and the option that gives it."""
    missing = [size for size in DIMENSIONS if size not in roles]
    lone = next((roles[role][0] for role in ("size", *DIMENSIONS, "batch") if role in roles), None)
    given = dict.fromkeys(missing, "4096")
    if len(missing) == 3 and lone:
        given["m"] = lone
    option = shlex.quote(",".join(f"{size}={value}" for size, value in given.items()))
    text = (
        f"has no column {wording.listing(missing, 'or')}. It has "
        f"{wording.listing(table.cells.columns, limit=30)}. Add --columns {option}, with your own "
        "size or a column's name in place of 4096."
    )
    if len(missing) > 1 and lone:
        squares = shlex.quote(",".join(f"{size}={lone}" for size in DIMENSIONS))
        text += f" If the matrices are square, add --columns {squares} instead."
    return text


def _spelt_out(table: Table, names: list[str], source: Source) -> Table:
    """4K is 4,096, unless the row's time and throughput say 4,000."""
    texts = {name: table.cells[name] for name in names if table.cells[name].dtype.kind == "O"}
    short = {text for cells in texts.values() for text in labels(cells).unique()}
    if not (short := set(filter(_ABBREVIATED.match, short))):
        return table
    readings = {}
    for base in (1024, 1000):
        full = {text: str(_size(text, base)) for text in short}
        readings[base] = table.cells.assign(
            **{n: labels(c).replace(full) for n, c in texts.items()}
        )
    base, evidence = 1024, ""
    if (work := _work(table, source)) is not None:
        is_short = pd.concat(texts, axis=1).isin(short).any(axis=1)
        for tried, cells in readings.items():
            sizes = [numbers(cells[name], source, whole=True) for name in names]
            if _disagreement(work.where(is_short), sizes) < _AGREEMENT:
                base, evidence = tried, ", as the times and throughputs confirm"
    note = f"Read {min(short)} as {_size(min(short), base):,}, and so on{evidence}."
    return _noted(replace(table, cells=readings[base]), note)


def _size(text: str, base: int) -> int:
    return round(float(text[:-1]) * base ** (2 if text.endswith("M") else 1))


def _work(table: Table, source: Source) -> pd.Series | None:
    """Each row's FLOPs, where it has both a time and a throughput."""
    stated = [t for t in timings.named(table, list(table.cells)) if t.unit and not t.subject]
    if len(either := {timing.is_rate: timing for timing in reversed(stated)}) < 2:
        return None
    first, second = (timings.in_base_unit(table, timing, source) for timing in either.values())
    return first * second * 1e12


def _disagreement(work: pd.Series, sizes: list[pd.Series]) -> float:
    ratio = work / (2 * sizes[0] * sizes[1] * sizes[2])
    return np.log(ratio.where(ratio > 0)).abs().median()
