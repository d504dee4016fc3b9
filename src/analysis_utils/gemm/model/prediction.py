"""The time of any shape, with an interval."""

from collections.abc import Callable
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd
from scipy import stats
from scipy.spatial import KDTree

from analysis_utils import wording
from analysis_utils.errors import InputError
from analysis_utils.gemm import settings
from analysis_utils.gemm.model import proofs
from analysis_utils.gemm.model.fitting import APART, Fit
from analysis_utils.gemm.shapes import (
    ALIGNMENTS,
    DIMENSIONS,
    LINEAR,
    SETUP,
    SIZES,
    Floats,
    as_measured,
    flops,
)
from analysis_utils.gemm.sweeps import checked_contiguous, checked_sizes, labels


def locate(fit: Fit, table: pd.DataFrame) -> pd.DataFrame:
    """The sizes, each placed in a fitted series and beside the fitted shape most like it."""
    query = checked_sizes(table)
    asked = pd.DataFrame({name: labels(table, name) for name in ["op", *SETUP]})
    asked["contiguous"] = checked_contiguous(table)
    of_kernel = asked.op.replace("", "gemm") + " " + labels(table, "kernel")
    asked["op"] = of_kernel.where(of_kernel.isin(fit.series.op), asked.op)  # see rows_with_rivals
    nearest = np.zeros(len(query), dtype=int)
    for key, rows in asked.groupby(list(asked)).indices.items():
        options = _options(fit, dict(zip(asked, key, strict=True)))
        nearest[rows] = fit.nearest_among(options.index, query.iloc[rows])
    found = (
        fit.shapes[["series", "setup", "contiguous", "alignable"]]
        .iloc[nearest]
        .reset_index(drop=True)
    )
    return placed(fit, _in_layout(query.join(found), asked.contiguous))


def placed(fit: Fit, query: pd.DataFrame, leave_out: bool = False) -> pd.DataFrame:
    """For shapes whose series is known. They run the kernel of the nearest one of their class."""
    query = fit.cost.penalties.classify(query)
    query["starts_tile"] = proofs.starts_tile(query, fit.boundaries)
    distance, closest = fit.nearest(query, ["series"], leave_out)
    to_alike, alike = fit.nearest(query, ["series", "penalty"], leave_out)
    nearest = np.where(np.isfinite(to_alike), alike, closest)
    query = query.assign(nearest=nearest, distance=distance)
    return query.assign(family=fit.shapes.family.to_numpy()[nearest])


def _in_layout(query: pd.DataFrame, asked: pd.Series) -> pd.DataFrame:
    """With the alignments that count in the layout that was asked for, if it was not measured.

    Between two known layouts, the worst contiguous size of one stands for those of the other.
    """
    layout = asked.where(asked != "", query.contiguous)
    alignable = layout.where(layout != query.contiguous, query.alignable)
    counts = {name: alignable.str.contains(name) for name in DIMENSIONS}
    counted = {d: query[f"align_{d}"].where(counts[d], ALIGNMENTS[-1]) for d in DIMENSIONS}
    worst = np.min(list(counted.values()), axis=0)
    is_other = (query.contiguous != "") & (layout != query.contiguous)
    for name in DIMENSIONS:
        stands_in = is_other & (query.contiguous.str[0] == name)
        query[f"align_{name}"] = counted[name].mask(is_other, ALIGNMENTS[-1]).mask(stands_in, worst)
    return query.assign(is_other_layout=is_other)


def _options(fit: Fit, asked: dict[str, str]) -> pd.DataFrame:
    """The series that could be meant."""
    options = fit.series
    for name in SETUP:
        measured = sorted(set(options[name].unique()) - {""})
        asked[name] = as_measured(asked[name], measured)
        if asked[name] in measured or (not asked[name] and (options[name] == "").any()):
            options = options[options[name] == asked[name]]
        elif len(measured) > 1 or (measured and asked[name]):
            wrong = f"There is no {name} {asked[name]}. " if asked[name] else ""
            raise InputError(
                f"{wrong}Say which {name} is meant, in a {name} column or with --{name}. "
                f"The run has {wording.listing(measured)}."
            )
    for name, preferred in [
        ("op", asked["op"]),
        *(("contiguous", c) for c in (asked["contiguous"], LINEAR)),
    ]:
        if (options[name] == preferred).any():
            options = options[options[name] == preferred]
    return options


_SMOOTHERS: WeakKeyDictionary[Fit, "Smoother"] = WeakKeyDictionary()
_MOST_CHECKED = 6000  # the blend and the interval need no more


def predict(fit: Fit, query: pd.DataFrame) -> pd.DataFrame:
    """For shapes that `locate` has placed."""
    residual, bounds = _smoother(fit).predict(query)
    seconds = np.exp(fit.cost.log_seconds(query) + residual)
    outside, uncertainty = _extrapolation(fit, query)
    bounds = np.sign(bounds) * np.hypot(bounds, uncertainty[:, None])
    tflops = flops(query).to_numpy() / seconds / 1e12
    low, high = tflops * np.exp(-bounds[:, 1]), tflops * np.exp(-bounds[:, 0])
    columns = {"tflops": tflops, "low": low, "high": high, "seconds": seconds}
    return pd.DataFrame(columns | {"outside": outside})


def _smoother(fit: Fit) -> "Smoother":
    if fit not in _SMOOTHERS:
        shapes = fit.shapes
        chosen = np.sort(np.random.default_rng(0).permutation(len(shapes))[:_MOST_CHECKED])
        # A new shape's kernel is not known but guessed, and the errors must include that.
        guessed = placed(fit, shapes.iloc[chosen], leave_out=True)
        family = guessed.family.where(np.isfinite(guessed.distance), shapes.family)
        checked = shapes.iloc[chosen].assign(family=family)
        checked["residual"] = fit.cost.residual(checked)
        slower = np.log(fit.rows.seconds.to_numpy() / shapes.seconds.to_numpy()[fit.row_shape])
        repeats = pd.Series(slower, checked.index.get_indexer(fit.row_shape))
        _SMOOTHERS[fit] = Smoother(shapes, checked, repeats[repeats.index >= 0])
    return _SMOOTHERS[fit]


def _extrapolation(fit: Fit, query: pd.DataFrame) -> tuple[np.ndarray, Floats]:
    """Which shapes lie outside the measured ones, and the log error to allow for that."""
    by_series = fit.shapes.groupby("series")
    sizes = query[SIZES].to_numpy()
    smallest, largest = (by_series[SIZES].agg(f).loc[query.series] for f in ("min", "max"))
    is_beyond = ((sizes < smallest.to_numpy()) | (sizes > largest.to_numpy())).any(axis=1)
    aligns = [f"align_{name}" for name in DIMENSIONS]
    worst = by_series[aligns].min().loc[query.series].to_numpy()
    is_less_aligned = (query[aligns].to_numpy() < np.minimum(worst, 16)).any(axis=1)
    distance = query.distance.to_numpy()
    outside = is_beyond | is_less_aligned | query.is_other_layout.to_numpy()
    outside |= distance > _widest_gap(fit)
    misfit = np.quantile(np.abs(fit.shapes.residual), 0.75)
    uncertainty = (
        np.minimum(distance / settings.NEARBY, 1) * misfit
        + settings.SCALING_ERROR * distance
        + np.log(2) * is_less_aligned
        + settings.OTHER_LAYOUT * query.is_other_layout.to_numpy()
    )
    # If the only sizes of a shape's class lie just past a tile, their step may not be its own.
    near = fit.shapes.iloc[query.nearest]
    is_confounded = (near.starts_tile.to_numpy() > query.starts_tile) & (query.penalty > 0)
    step = fit.boundaries.groupby("series").slowdown.max().astype(float)
    confounding = (
        np.log1p(query.series.map(step).where(is_confounded, 0).astype(float)).to_numpy() / 2
    )
    return outside, np.where(outside, uncertainty, 0) + confounding


def _widest_gap(fit: Fit) -> float:
    place = np.log(fit.shapes[SIZES].drop_duplicates().to_numpy(float))
    if len(place) < 10:
        return settings.NEARBY
    return max(settings.NEARBY, float(np.quantile(KDTree(place).query(place, k=[2])[0], 0.98)))


_COUNTS = (3, 5, 9, 17, 33)
_BLEND = 6
_OWN_BLEND = 30
_TAIL = 0.05
_BEYOND_THE_WORST = 1.25

# Shapes are alike in three ways: by what they lose to alignment, by their alignments, and by their
# number of tiles. Six further ways did not lower the held-out error on nine sweeps.
_LIKENESS: list[Callable[[pd.DataFrame], list[pd.Series]]] = [
    lambda shapes: [shapes.variant],
    lambda shapes: [shapes[f"align_{name}"] for name in DIMENSIONS],
    lambda shapes: [shapes.variant, np.ceil(shapes.m / 128), np.ceil(shapes.n / 128)],
]


class Smoother:
    def __init__(self, shapes: pd.DataFrame, checked: pd.DataFrame, repeats: pd.Series) -> None:
        """`checked` holds some of `shapes` as they would be predicted if they were not measured.

        `repeats` has the log time of each of their measurements over its shape's, by position.
        """
        self._series = pd.Index(shapes.series.unique())
        self._residual = shapes.residual.to_numpy()
        self._trees = [KDTree(self._place(shapes, likeness)) for likeness in _LIKENESS]
        shapes, row_shape = checked, repeats.index.to_numpy()
        estimates, residual = self._estimates(shapes, leave_out=True), shapes.residual.to_numpy()
        row_residual = residual[row_shape] + repeats.to_numpy()
        self._checked = KDTree(self._place(shapes, _LIKENESS[0]))

        pooled = _blend(estimates, residual)
        self._blends = {
            family: _blend(estimates[rows], residual[rows])
            for family, rows in shapes.groupby(["series", "variant"]).indices.items()
            if len(rows) >= _OWN_BLEND
        } | {None: pooled}

        errors = row_residual - self._combine(shapes, estimates)[row_shape]
        self._error_size = pd.Series(np.abs(errors)).groupby(row_shape).mean().to_numpy()
        self._typical_error = max(float(np.median(np.abs(errors))), 1e-4)
        self._bounds = _bounds(
            errors / self._spread(shapes, leave_out=True)[row_shape], len(shapes)
        )
        # Under two speeds, a scale from quiet shapes times the spread of noisy ones is absurd.
        is_many = len(shapes) >= settings.MANY_SHAPES
        self._widest = _BEYOND_THE_WORST * np.abs(errors).max() + 1e-4 if is_many else np.inf
        if len(shapes) == 1:  # nothing to leave out, so nothing is known: a factor of two
            self._bounds = np.log([0.5, 2.0]) / self._typical_error

    def predict(self, shapes: pd.DataFrame) -> tuple[Floats, Floats]:
        """The residual, and the offsets from it of a 90% interval for one new measurement."""
        residual = self._combine(shapes, self._estimates(shapes, leave_out=False))
        offsets = np.outer(self._spread(shapes, leave_out=False), self._bounds)
        return residual, offsets.clip(-self._widest, self._widest)

    def _place(self, shapes: pd.DataFrame, likeness: Callable[..., list[pd.Series]]) -> Floats:
        kind = 2 * self._series.get_indexer(shapes.series) + shapes.starts_tile.to_numpy()
        keys = np.column_stack([kind, *likeness(shapes)])
        return np.hstack([np.log(shapes[SIZES].to_numpy(float)), APART * keys])

    def _near(
        self, tree: KDTree, places: Floats, values: Floats, leave_out: bool
    ) -> tuple[Floats, Floats]:
        """Distances to the nearest like shapes and their values; inf and NaN where they run out."""
        ranks = np.arange(1, _COUNTS[-1] + 1) + leave_out
        distance, index = tree.query(places, k=ranks, distance_upper_bound=APART / 2)
        return distance, np.append(values, np.nan)[index]

    def _estimates(self, shapes: pd.DataFrame, leave_out: bool) -> Floats:
        columns: list[Floats] = []
        for tree, likeness in zip(self._trees, _LIKENESS, strict=True):
            places = self._place(shapes, likeness)
            distance, values = self._near(tree, places, self._residual, leave_out)
            weight = 1 / (distance[:, :2] + 1e-9)
            between = np.nansum(weight * values[:, :2], axis=1) / (weight.sum(axis=1) + 1e-300)
            means = [between, *(_middle(values[:, :count]) for count in _COUNTS)]
            # A shape with no like falls back on its family, and then on the model alone.
            fallback = columns[: len(means)] or [np.zeros(len(shapes))] * len(means)
            is_alone = np.isnan(values[:, 0])
            columns += [np.where(is_alone, *pair) for pair in zip(fallback, means, strict=True)]
        return np.column_stack([*columns, np.zeros(len(shapes))])

    def _combine(self, shapes: pd.DataFrame, estimates: Floats) -> Floats:
        combined = np.zeros(len(shapes))
        for family, rows in shapes.groupby(["series", "variant"]).indices.items():
            combined[rows] = estimates[rows] @ self._blends.get(family, self._blends[None])
        return combined

    def _spread(self, shapes: pd.DataFrame, leave_out: bool) -> Floats:
        """How large the errors are around each shape."""
        places = self._place(shapes, _LIKENESS[0])
        _, sizes = self._near(self._checked, places, self._error_size, leave_out)
        local = _middle(sizes[:, :12])
        return np.where(np.isnan(local), 1, 0.25) * self._typical_error + 0.75 * np.nan_to_num(
            local
        )


def _middle(values: Floats) -> Floats:
    """The mean of each row's middle half: as robust as a median needs to be, and less noisy."""
    ordered = np.sort(values, axis=1)  # NaN goes last
    count = np.isfinite(values).sum(axis=1, keepdims=True)
    trim = np.minimum((count + 3) // 4, (count - 1) // 2)
    position = np.arange(values.shape[1])
    kept = (position >= trim) & (position < count - trim) & (count > 0)
    total = np.where(kept, ordered, 0).sum(axis=1)
    return np.where(count[:, 0] > 0, total / np.maximum(kept.sum(axis=1), 1), np.nan)


def _blend(estimates: Floats, residual: Floats) -> Floats:
    """Greedy ensemble selection: add, with replacement, the estimate that helps most."""
    weights, total = np.zeros(estimates.shape[1]), np.zeros(len(residual))
    scale = max(float(np.median(np.abs(estimates - residual[:, None]), axis=0).min()), 1e-6)
    for size in range(1, _BLEND + 1):
        error = (total[:, None] + estimates) / size - residual[:, None]
        best = np.log1p((error / (2 * scale)) ** 2).sum(axis=0).argmin()
        weights[best] += 1 / _BLEND
        total += estimates[:, best]
    return weights


def _bounds(errors: Floats, shapes: int) -> Floats:
    """Conformal quantiles of the scaled leave-one-out errors; Student's t if they are too few."""
    if shapes * _TAIL < 1:
        margin = stats.t.isf(_TAIL, max(shapes - 3, 1)) * np.sqrt(np.mean(errors**2))
        return np.array([-1, 1]) * max(margin, 1)
    # The blend was chosen on these same errors, which flatters it by about a shape per member.
    tail = max(_TAIL - _BLEND / 4 / shapes, 0)
    low, high = np.quantile(errors, [tail, 1 - tail], method="weibull")
    return np.array([min(low, -0.5), max(high, 0.5)])
