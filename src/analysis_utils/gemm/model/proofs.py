"""Evidence that needs no model: a shape that is at least as large in every size, and faster.

Such a shape has no fewer tiles or waves, so those are never why it wins.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.spatial import KDTree
from scipy.stats import norm

from analysis_utils import wording
from analysis_utils.gemm import settings, sweeps
from analysis_utils.gemm.alignment.terms import full_speed
from analysis_utils.gemm.shapes import (
    DIMENSIONS,
    LINEAR,
    SHAPE,
    SIZES,
    Floats,
    alignment,
    flops,
    padding,
)
from analysis_utils.stats import median_interval

_USUAL_VECTOR = 8


@dataclass(frozen=True)
class Noise:
    sigma: float | None
    source: str | None
    """"repeats", or "neighbours", which also counts fine structure that the model lacks."""

    @property
    def judged(self) -> float:
        """The noise that verdicts go by."""
        return settings.ASSUMED_NOISE if self.sigma is None else self.sigma

    def threshold(self, sigmas: float) -> float:
        """The smallest change in log time that stands out, and is large enough to matter."""
        return max(-np.log1p(-settings.MATERIAL), sigmas * self.judged)

    @property
    def clear_gap(self) -> float:
        """The same for the difference between two timings."""
        return self.threshold(settings.DIP_SIGMAS * np.sqrt(2))


class _Scatter(NamedTuple):
    """What shows the noise of some shapes. All is in log time."""

    shapes: int
    repeated: int
    """How many of them were timed more than once."""
    differences: Floats
    """From each timing of a shape to the next."""
    bends: Floats
    """The second differences of the residuals of neighbouring sizes."""


def estimate_noise(rows: pd.DataFrame, shapes: pd.DataFrame) -> Noise:
    """From all `rows` if enough shapes repeat, otherwise from the residuals of `shapes`."""
    counts, repeated, differences, bends = zip(*_scatter(rows, shapes).values(), strict=True)
    return _noise(
        _Scatter(sum(counts), sum(repeated), np.concatenate(differences), np.concatenate(bends))
    )


def _scatter(rows: pd.DataFrame, shapes: pd.DataFrame) -> dict[str, _Scatter]:
    """By series."""
    # Two timings that agree to the last digit are copies, or hide their noise in the rounding.
    distinct = rows.drop_duplicates([*SHAPE, "seconds"])
    log_time = np.log(distinct.seconds).groupby([distinct[name] for name in SHAPE])
    differences, is_second = log_time.diff().to_numpy(), log_time.cumcount().to_numpy() == 1
    rows_of = distinct.groupby("series").indices

    bends = _bends(shapes[~shapes.starts_tile]).reindex(shapes.index).to_numpy()

    found = {}
    for series, own in shapes.groupby("series").indices.items():
        known = (values[~np.isnan(values)] for values in (differences[rows_of[series]], bends[own]))
        found[str(series)] = _Scatter(len(own), is_second[rows_of[series]].sum(), *known)
    return found


def _bends(shapes: pd.DataFrame) -> pd.Series:
    """Second differences of the residuals, between neighbours that lose alike to alignment."""
    strata = [shapes.sweep, shapes.penalty]
    is_near = shapes["size"].groupby(strata).pct_change() < settings.NEIGHBOURING
    bends = shapes.residual.groupby(strata).diff().where(is_near).groupby(strata).diff()
    typical = bends.abs().groupby(shapes.series).transform("median")
    if not (is_rough := typical > 2 * settings.MATERIAL).any():
        return bends
    # Sizes such as 2,048, 2,049, 2,304, 2,305 give no regression, and their zigzag is no noise.
    strata += [shapes[f"align_{name}"] < _USUAL_VECTOR for name in DIMENSIONS]
    by_class = shapes.residual.groupby(strata).diff().groupby(strata).diff()
    is_smooth = by_class.abs().groupby(shapes.series).transform("median") < typical / 3
    return bends.mask(is_rough & is_smooth, by_class)


def _noise(scatter: _Scatter) -> Noise:
    # A few shapes that were run again were run again for a reason, and are no fair sample.
    fewest = settings.FEWEST_FOR_NOISE
    if len(scatter.differences) >= fewest and scatter.repeated >= min(fewest, scatter.shapes / 2):
        return Noise(_deviation(scatter.differences) / np.sqrt(2), "repeats")
    if len(scatter.bends) >= fewest:
        sigma = _deviation(scatter.bends) / np.sqrt(6)
        if len(scatter.bends) >= settings.MANY_SHAPES or sigma < settings.ASSUMED_NOISE:
            return Noise(sigma, "neighbours")
    return Noise(None, None)


def unlike_noise(rows: pd.DataFrame, shapes: pd.DataFrame, usual: Noise) -> dict[str, Noise]:
    """By series, the noise of those that the run's figure would misjudge.

    One figure would hide a quiet GPU's dips, or make dips of a noisy one's scatter.
    """
    found: dict[str, Noise] = {}
    if shapes.series.nunique() < 2:
        return found
    for series, scatter in _scatter(rows, shapes).items():
        if scatter.shapes < settings.MANY_SHAPES:
            continue
        own = _noise(scatter)
        low, high = sorted([own.judged, usual.judged])
        # Neighbours also differ by fine structure, so they are no match for repeats.
        if own.sigma is not None and own.source == usual.source and high > settings.OWN_NOISE * low:
            found[series] = own
    return found


def _deviation(differences: Floats) -> float:
    return float(np.median(np.abs(differences)) / norm.ppf(0.75))


_AT_ONCE = 512
_MOST_RIVALS = 2000  # the search is exhaustive up to this many; beyond, among the most efficient


def fastest_larger(shapes: pd.DataFrame, noise: Noise) -> np.ndarray:
    """For each shape, the position of the fastest that contains it in its series; -1 if none.

    Of several that are about as fast, this is the smallest.
    """
    found = np.full(len(shapes), -1)
    sizes, seconds = shapes[SIZES].to_numpy(float), shapes.seconds.to_numpy()
    at_most = shapes.at_most.to_numpy()
    for rows in shapes.groupby("series").indices.values():
        within_series = search(sizes[rows], seconds[rows], sizes[rows], at_most[rows], noise)
        found[rows] = np.where(within_series >= 0, rows[within_series], -1)
    return found


def search(
    sizes: Floats, seconds: Floats, others: Floats, their_seconds: Floats, noise: Noise
) -> np.ndarray:
    """The same for any shapes, among `others`."""
    found, work, their_work = np.full(len(sizes), -1), sizes.prod(axis=1), others.prod(axis=1)
    best_first = np.argsort(their_seconds / their_work, kind="stable")
    ranked_work, ranked_seconds = their_work[best_first], their_seconds[best_first]
    by_work = np.argsort(work, kind="stable")
    for rows in np.split(by_work, range(_AT_ONCE, len(sizes), _AT_ONCE)):
        could_win = ranked_work > work[rows[0]]
        if len(others) > _MOST_RIVALS:
            could_win &= ranked_seconds < seconds[rows].max()
        rivals = best_first[could_win][:_MOST_RIVALS]
        if not len(rivals):
            continue
        rivals = rivals[np.argsort(their_work[rivals], kind="stable")]
        contains = their_work[rivals] > work[rows, None]
        for mine, theirs in zip(sizes[rows].T, others[rivals].T, strict=True):
            contains &= theirs >= mine[:, None]
        times = np.where(contains, their_seconds[rivals], np.inf)
        fastest = times.min(axis=1)
        # The tolerance must not cost a shape its proof.
        proving = seconds[rows] * np.exp(-noise.clear_gap)
        limit = np.minimum(
            fastest * (1 + noise.judged / 2), np.where(fastest <= proving, proving, np.inf)
        )
        first = (times <= limit[:, None]).argmax(axis=1)
        found[rows] = np.where(np.isfinite(fastest), rivals[first], -1)
    return found


def excess(shapes: pd.DataFrame, larger: np.ndarray, seconds: Floats, noise: Noise) -> Floats:
    """The log of each time over that of its `larger` shape, where that is clear; elsewhere 0."""
    gap = np.log(seconds / shapes.at_most.to_numpy()[larger])
    least = np.maximum(noise.clear_gap, 1.5 * shapes.rounding.to_numpy()[larger])
    return np.where((larger >= 0) & (gap >= least), gap, 0)


def is_misaligned(shapes: pd.DataFrame) -> np.ndarray:
    """By the usual rule, for one series: a contiguous size is no multiple of 16 bytes."""
    classes = [shapes[f"align_{name}"].to_numpy() for name in shapes.contiguous.iloc[0] or LINEAR]
    return np.min(classes, axis=0) < full_speed(shapes)


def _just_below(slow: pd.DataFrame, fast: pd.DataFrame, noise: Noise) -> tuple[np.ndarray, Floats]:
    """An all but equal aligned shape, and the log loss against it if no new tile and wave could
    cost that much; elsewhere 0. A wave at most doubles the time.
    """
    mine, theirs = (np.log(shapes[SIZES].to_numpy(float)) for shapes in (slow, fast))
    distance, position = KDTree(theirs).query(mine)
    near = fast.iloc[position]
    tiles = sum(padding(slow[d].to_numpy(), 256) for d in "mn") + np.log(2)
    has_more_tiles = (slow[SIZES[:3]].to_numpy() > near[SIZES[:3]].to_numpy()).any(axis=1)
    most = tiles * has_more_tiles + padding(slow.k.to_numpy(), 64)
    gap = np.log(flops(near) / near.at_most).to_numpy() - np.log(slow.tflops.to_numpy() * 1e12)
    is_clear = (distance < settings.ALL_BUT_EQUAL) & (gap >= np.maximum(most, noise.clear_gap))
    return near.index.to_numpy(), np.where(is_clear, gap, 0)


def matched_pairs(shapes: pd.DataFrame, effects: pd.DataFrame, noise: Noise) -> pd.DataFrame:
    """Misalignment among too few sizes for a regression. By shape: its `match`, and the `gap`.

    A series counts only if most of its misaligned shapes lose to an aligned one that contains them.
    """
    found = [pd.DataFrame({"match": [0], "gap": 0.0})[:0]]
    estimated = effects.series[effects.dimensions.map("".join) != "m"]
    for _, of_series in shapes[~shapes.series.isin(estimated)].groupby("series"):
        is_slow = is_misaligned(of_series)
        if is_slow.all() or not is_slow.any():
            continue
        slow, fast = of_series[is_slow], of_series[~is_slow]
        sizes, others = slow[SIZES].to_numpy(float), fast[SIZES].to_numpy(float)
        position = search(sizes, slow.seconds.to_numpy(), others, fast.at_most.to_numpy(), noise)
        match = np.where(position >= 0, fast.index[position], -1)
        gap = excess(shapes, match, slow.seconds.to_numpy(), noise)
        growth = flops(fast).to_numpy()[position] / flops(slow).to_numpy()
        is_test = (match >= 0) & (growth < 1 + settings.COMPARABLE)
        below, beyond = _just_below(slow, fast, noise)
        is_below = ~is_test & (beyond > 0)
        match, gap = np.where(is_below, below, match), np.where(is_below, beyond, gap)
        is_test |= is_below
        if is_test.any() and (gap[is_test] > 0).mean() >= settings.MOST_OF:
            found.append(pd.DataFrame({"match": match, "gap": gap}, slow.index)[gap > 0])
    return pd.concat(found)


_BOUNDARY_COLUMNS = [
    "series",
    "op",
    "dimension",
    "before",
    "after",
    "among",
    "sweeps",
    "slowdown",
    "low",
]
_BOUNDARY_COLUMNS += ["high", "is_boundary", "significant", "material", "cause"]
_SIDE = 64
_ENOUGH_ALIGNMENT = 16


def measure_boundaries(shapes: pd.DataFrame) -> pd.DataFrame:
    """For each grid and each aligned size, the extra time of the very next size.

    The steps that cross no multiple of 64 are the control: they cost what misalignment costs.
    """
    has_many = shapes.groupby("series").sweep.transform("nunique") >= settings.FEWEST_SWEEPS
    found = (
        sweeps.large_sweeps(of_series)
        for _, of_series in shapes[has_many].groupby("series", sort=False)
    )
    tables = [table for grid in found if grid is not None and len(table := _steps(grid))]
    if not tables:
        flags = dict.fromkeys(["is_boundary", "significant", "material"], bool)
        return pd.DataFrame(columns=_BOUNDARY_COLUMNS).astype(flags)
    return pd.concat(tables, ignore_index=True)[_BOUNDARY_COLUMNS]


def _steps(grid: pd.DataFrame) -> pd.DataFrame:
    steps = sweeps.grid_steps(grid)
    sizes = steps.columns.to_numpy().astype(int)
    table = pd.DataFrame({"before": sizes[:-1], "after": sizes[1:]})
    is_close = (table.after <= (1 + settings.JUST_PAST) * table.before) & (
        table.after - table.before <= 16
    )
    table = table[is_close & (alignment(table.before) >= _ENOUGH_ALIGNMENT)]
    if table.empty:
        return table
    changes = [steps[size].dropna().to_numpy() for size in table.after]
    step = np.array([np.median(of_step) if len(of_step) else np.nan for of_step in changes])
    low, high = np.transpose([median_interval(of_step) for of_step in changes])
    sure = np.array([median_interval(of_step, 0.05 / len(table))[0] for of_step in changes])

    is_boundary = (table.before % _SIDE == 0).to_numpy()
    has_control = (~is_boundary).sum() >= 2
    growth = np.log(table.after / table.before).to_numpy()
    expected = np.maximum(growth, np.nanmedian(step[~is_boundary]) if has_control else 0)
    significant = is_boundary & (np.where(np.isnan(sure), low, sure) > expected + 0.01)
    stays_aligned = alignment(table.after) >= _ENOUGH_ALIGNMENT
    cause = pd.Series("tile", table.index).mask(_is_beaten(grid, table.after), "kernel_switch")
    others = sweeps.other_sizes(grid)
    return table.assign(
        series=grid.series.iloc[0],
        op=grid.op.iloc[0],
        dimension=grid.along.iloc[0],
        among=f"{wording.listing(others)} of {grid[others].min().min():,} or more",
        sweeps=list(map(len, changes)),
        slowdown=np.expm1(step),
        low=np.expm1(low),
        high=np.expm1(high),
        is_boundary=is_boundary,
        significant=significant,
        material=significant & (step - expected >= np.log1p(settings.MATERIAL)),
        cause=cause.where(significant & (has_control | stays_aligned)),
    ).dropna(subset="slowdown")


def _is_beaten(grid: pd.DataFrame, sizes: pd.Series) -> np.ndarray:
    """Whether a larger size is typically faster, which no padding can bring about."""
    time = np.log(grid.pivot(index="sweep", columns="size", values="seconds"))
    gaps = (time.loc[:, time.columns > size].rsub(time[size], axis=0).median() for size in sizes)
    return np.array([gap.max() > settings.MATERIAL for gap in gaps])


def starts_tile(shapes: pd.DataFrame, boundaries: pd.DataFrame) -> np.ndarray:
    """Whether each shape lies just past a boundary that was shown to start a tile."""
    return step_cost(shapes, boundaries, "tile") > 0


def step_cost(shapes: pd.DataFrame, boundaries: pd.DataFrame, cause: str) -> Floats:
    """Just past a boundary with this cause, the most log time it explains: twice the median."""
    cost = np.zeros(len(shapes))
    for (series, name), steps in boundaries[boundaries.cause == cause].groupby(
        ["series", "dimension"]
    ):
        by_size = {
            size: 2 * np.log1p(step.slowdown)
            for step in steps.itertuples()
            for size in range(step.before + 1, step.after + 1)
        }
        cost += shapes[name].map(by_size).where(shapes.series == series).fillna(0).to_numpy(float)
    return cost
