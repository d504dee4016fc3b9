"""Which implementation to use where: one as a rule, and others in a few ranges of sizes.

1. Start with one implementation for all shapes.
2. Find the range, of one or two conditions on the sizes, in which another saves most log time. That
   one must have run every shape in the range.
3. Keep the range if the saving is beyond noise, and look for the next among the other shapes.

Each of the best few implementations is tried as the start, and the simplest good result is kept.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from analysis_utils.gemm import settings
from analysis_utils.gemm.shapes import DIMENSIONS, SIZES, Floats, vector_length

_MOST_RANGES = 3
_MOST_STARTS = 3
_MOST_LIMITS = 48
_FEW_VALUES = 12
_NEARLY = 0.9  # of the best saving, which a simpler range need only reach
_NOT_RUN = 10.0  # in log time: anything that ran is better
_MOST_SHAPES = 5000


@dataclass(frozen=True, eq=False)
class Range:
    name: str
    where: str
    """Such as "m ≤ 256 and k ≥ 4,096"."""
    inside: np.ndarray


@dataclass(frozen=True, eq=False)
class Choice:
    usual: str
    ranges: list[Range]
    behind: pd.Series
    """By sizes, the log time of what is chosen over that of the fastest."""
    times: pd.DataFrame
    """By sizes, the log time of each implementation; NaN where it did not run."""


def choose(shapes: dict[str, pd.DataFrame], noise: float) -> Choice:
    """`shapes` has each implementation's, by name. `noise` is that of a log ratio of two times."""
    columns = {name: np.log(own.groupby(SIZES).seconds.median()) for name, own in shapes.items()}
    times = pd.concat(columns, axis=1).sort_index()
    times = times.iloc[:: 1 + len(times) // _MOST_SHAPES]
    behind = times.sub(times.min(axis=1), axis=0).fillna(_NOT_RUN).round(9)
    dtype = next(iter(shapes.values())).dtype.iloc[0]
    conditions = pd.DataFrame(dict(_conditions(times.index.to_frame(index=False), dtype)))
    options = []
    for usual in behind.mean().nsmallest(_MOST_STARTS).index:
        ranges = _ranges(behind, usual, conditions, noise)
        left = behind[usual].copy()
        for each in ranges:
            left[each.inside] = behind[each.name][each.inside]
        options.append(Choice(usual, ranges, left, times))
    # A further range must be worth what noise alone could save on one shape.
    return min(options, key=lambda c: round(c.behind.sum() + 2 * noise * len(c.ranges), 6))


def _conditions(sizes: pd.DataFrame, dtype: str) -> Iterator[tuple[str, pd.Series]]:
    """The plainest come first, since the first of equal ones is taken."""
    yield "", pd.Series(True, sizes.index)
    varying = {name: sizes[name] for name in SIZES if sizes[name].nunique() > 1}
    for name in (name for name in DIMENSIONS if name in varying):
        multiple = vector_length(dtype)
        if (is_off := (sizes[name] % multiple > 0) & (sizes[name] > multiple)).any():
            yield f"{name} is a multiple of {multiple}", ~is_off
            yield f"{name} is no multiple of {multiple}", is_off
    if {"n", "k"} <= varying.keys():  # the size of a layer's weights
        varying["n × k"] = sizes.n * sizes.k
    for name, values in varying.items():
        distinct = np.unique(values)
        if len(distinct) <= _FEW_VALUES and name in SIZES:
            yield from ((f"{name} = {value:,}", values == value) for value in distinct)
        every = 1 + len(distinct) // _MOST_LIMITS
        for below, above in zip(distinct[:-1:every], distinct[1::every], strict=True):
            yield f"{name} ≤ {below:,}", values <= below
            yield f"{name} ≥ {above:,}", values >= above


def _ranges(
    behind: pd.DataFrame, usual: str, conditions: pd.DataFrame, noise: float
) -> list[Range]:
    found: list[Range] = []
    is_taken = np.zeros(len(behind), bool)
    for _ in range(_MOST_RANGES):
        options = []
        for name in behind.columns.drop(usual):
            saving = (behind[usual] - behind[name]).to_numpy()
            is_barred = is_taken | (behind[name] == _NOT_RUN).to_numpy()
            if best := _best_range(saving, is_barred, conditions, noise):
                options.append(Range(name, *best))
        if not options:
            break
        found.append(
            max(options, key=lambda r: round((behind[usual] - behind[r.name])[r.inside].sum(), 6))
        )
        is_taken |= found[-1].inside
    return found


def _best_range(
    saving: Floats, is_barred: np.ndarray, conditions: pd.DataFrame, noise: float
) -> tuple[str, np.ndarray] | None:
    holds = conditions.to_numpy(float)
    # Each cell is for the shapes that meet two conditions. The first of all is met by every shape.
    counts, totals, barred = (
        holds.T @ (holds * x[:, None]) for x in (1 + 0 * saving, saving, is_barred)
    )
    # The best of so many ranges reaches about the root of twice the log of the count by chance.
    sigmas = 1 + np.sqrt(2 * np.log(max(len(saving), 2)))
    least = np.maximum(settings.MATERIAL * counts, sigmas * noise * np.sqrt(counts))
    totals = np.where((barred == 0) & (counts > 0) & (totals > least), totals, 0).round(6)
    if not totals.any():
        return None
    if totals[0, 1:].max(initial=0) >= _NEARLY * totals.max():
        first, second = 0, 1 + int(totals[0, 1:].argmax())
    else:
        first, second = map(int, np.unravel_index(totals.argmax(), totals.shape))
    if not second:  # better everywhere, so it makes the better start
        return None
    where = " and ".join(filter(None, dict.fromkeys(conditions.columns[[first, second]])))
    return where, holds[:, first] * holds[:, second] > 0
