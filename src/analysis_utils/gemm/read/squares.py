"""Whether a table's one size is the side of square matrices."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd

from analysis_utils.errors import InputError
from analysis_utils.files.sources import Source
from analysis_utils.files.tables import Table, key, labels, numbers
from analysis_utils.gemm.read import columns, timings

_SIDE = r"^(\d{1,12}[kK]?|\d{1,3}(?:,\d{3}){1,3})"
CUBE = re.compile(rf"{_SIDE}(?:(?: ?[x×X*] ?\1){{2}}|³|\^3)$")
SQUARE = re.compile(rf"{_SIDE}(?: ?[x×X*] ?\1|²|\^2)$")
_CUBIC = (2.5, 3.5)
"""The power of the size with which the time grows. Attention and element-wise work stay below."""
_FASTEST_FLOPS = 1e16
_FEWEST_SIZES = 3


def sides(cells: pd.Series) -> pd.Series:
    """512 for 512x512, 512², 512³ and 512x512x512. Any other cell stays as it is."""
    if cells.dtype.kind in "iuf":
        return cells
    texts = labels(cells)
    return texts.map({t: SQUARE.sub(r"\1", CUBE.sub(r"\1", t)) for t in texts.unique()})


def are_cubes(cells: pd.Series) -> bool:
    texts = set(labels(cells)) - {""}
    return bool(texts) and all(map(CUBE.match, texts))


def lone_size(roles: dict[str, list[str]]) -> str | None:
    """The column that may be a side, if the table has no other size."""
    if roles.keys() & {"m", "k", columns.LISTED}:
        return None
    return next((roles[role][0] for role in ("n", "size", "shape") if role in roles), None)


def are_shown(table: Table, name: str, unit: str | None, source: Source) -> bool:
    """Times alone fit any sizes. So the size must be called a matrix's, or they must be cubic."""
    side = numbers(sides(table.cells[name]), source, whole=True)
    if side.nunique() < 2 or not (times := _times(table, name, unit, source)):
        return False
    if re.search("^mat|nx?n$", key(name)) or columns.ALL_EQUAL.search(name):
        return True
    return any(_is_cubic(seconds.groupby(side.to_numpy()).median()) for seconds in times)


def is_a_sweep(table: Table, name: str, source: Source) -> bool:
    """Requests come in any order and repeat their sizes. A sweep's sizes grow by large steps."""
    side = numbers(sides(table.cells[name]), source, whole=True)
    return len(side) >= _FEWEST_SIZES and bool((side / side.shift()).iloc[1:].gt(1.1).all())


def _times(table: Table, size: str, unit: str | None, source: Source) -> list[pd.Series]:
    names = [name for name in table.cells if name != size]
    try:
        found = [replace(t, unit=t.unit or unit) for t in timings.named(table, names)]
        if not found and unit:
            found = [
                timings.Timing(name, unit, name)
                for name in timings.may_be_timings(table, names, source)
            ]
        times = [t for t in found if t.unit and t.unit != timings.ROWS_PER_SECOND and not t.is_rate]
        return [timings.in_base_unit(table, timing, source) for timing in times]
    except InputError:  # such as an ambiguous comma, which the reader reports in its turn
        return []


def _is_cubic(seconds: pd.Series) -> bool:
    """By size. Small matrices wait for the launch, so only the large end counts."""
    seconds = seconds[(seconds > 0) & (seconds.index > 0)]
    if len(seconds) < _FEWEST_SIZES:
        return False
    side = seconds.index.to_numpy(float)
    if 2 * side[-1] ** 3 / seconds.iloc[-1] > _FASTEST_FLOPS:
        return False
    starts = [start for ratio in (2, 4) for start in side[side <= side[-1] / ratio][-1:]]
    powers = (np.log(seconds.iloc[-1] / seconds[s]) / np.log(side[-1] / s) for s in starts)
    return any(_CUBIC[0] <= power <= _CUBIC[1] for power in powers)
