"""From a fit to a profile: its cost model, with surfaces in place of the nearby shapes."""

from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.linalg import cg

from analysis_utils import wording
from analysis_utils.gemm import settings
from analysis_utils.gemm.model.cost import Costs, Kernel
from analysis_utils.gemm.model.fitting import Fit
from analysis_utils.gemm.model.profiles import Profile
from analysis_utils.gemm.model.surfaces import (
    CLASSES,
    LABELS,
    STEP,
    Errors,
    Features,
    Part,
    Surface,
    total,
)
from analysis_utils.gemm.shapes import ALIGNMENTS, DIMENSIONS, SIZES, Floats
from analysis_utils.stats import running_median
from analysis_utils.threads import one_blas_thread

# Each is a surface, with the most knots along each feature. A library picks its kernel by m and n
# above all; the cache goes by the products; and waves go by the number of tiles.
_FOR_A_GRID = [
    {"m": 80, "n": 24, "k": 4},
    {"m": 80, "k": 24},
    {"m": 14, "n": 24, "k": 8},
    {"m": 7, "n": 6, "k": 24},
    {"mn": 40, "k": 16},
    {"nk": 40, "m": 20},
    {"mk": 30, "n": 16},
    {"tiles_256x128": 80, "k": 5},
    {"tiles_128x128": 80, "k": 5},
]
_FOR_SCATTERED = [{"m": 6, "n": 6, "k": 6}, {"worst": 4, "mnk": 6}]
_KNOTS_ALONG_WORK = 400
_FOR_SWEEPS = [{"mnk": _KNOTS_ALONG_WORK}, {"worst": 4, "mnk": 24}, {"m": 4, "n": 4, "k": 4}]
_MOST_SWEEPS = 8
_BOXES_PER_SWEEP = 48
_SHRINKAGE = 0.01
_ROUNDS = 3


@one_blas_thread()
def from_fit(fit: Fit, name: str) -> Profile:
    parts = [_part(fit, shapes) for _, shapes in fit.shapes.groupby("series")]
    measured = wording.count(len(fit.shapes), "shape")
    return Profile(name, parts, source="a run of your own", measured=measured)


def _part(fit: Fit, shapes: pd.DataFrame) -> Part:
    first = shapes.iloc[0]
    kernels, kernel_by_class = _kernels(fit, shapes)
    least = (int(shapes[f"align_{name}"].min()) for name in DIMENSIONS)
    bare = Part(
        labels={name: first[name] for name in LABELS},
        costs=Costs(*(float(cost[0]) for cost in fit.cost.costs_of(shapes[:1]))),
        work_range=tuple(fit.cost.work_ranges.loc[first.setup]),
        kernels=kernels,
        kernel_by_class=kernel_by_class,
        misalignment=_misalignment(fit, first.series),
        correction=[],
        errors=Errors(_level(0)),
        regions=_regions(shapes),
        least_alignment=(next(least), next(least), next(least)),
    )
    features = bare.features(shapes)
    residual = np.log(shapes.seconds / bare.estimate(shapes).seconds).to_numpy()
    if len(shapes) < settings.MANY_SHAPES:
        return _of_few_shapes(bare, features, residual, fit.noise.judged)
    errors = Errors(_shape_error(shapes, features, residual, fit.noise.judged))
    return replace(bare, correction=_correction(shapes, features, residual), errors=errors)


def _kernels(fit: Fit, shapes: pd.DataFrame) -> tuple[list[Kernel], np.ndarray]:
    """For one series: the usual kernel of each variant, and which of them each class runs.

    A variant's level is part of its time: where odd sizes lose the tensor cores, it can be a factor
    of two. A class that was not measured runs like the measured one that loses most nearly as much.
    """
    usual = shapes.groupby("variant").family.agg(lambda families: families.mode()[0])
    aligns = [f"align_{name}" for name in DIMENSIONS]
    classes = pd.DataFrame(product(ALIGNMENTS, repeat=len(aligns)), columns=aligns)
    classes = fit.cost.penalties.classify(classes.assign(series=shapes.series.iloc[0]))
    losses = np.append(fit.cost.factors, 0)[fit.cost.penalties.of(classes)].sum(axis=1)
    which = usual.index.get_indexer(classes.variant)
    known = np.flatnonzero(which >= 0)
    nearest = known[np.abs(losses[:, None] - losses[known]).argmin(axis=1)]
    which = np.where(which >= 0, which, which[nearest])
    return [fit.cost.kernels[family] for family in usual], which.reshape(CLASSES)


def _of_few_shapes(bare: Part, features: Features, residual: Floats, noise: float) -> Part:
    """None can be set aside or held out. So each keeps its time, and little else is sure."""
    blanks = [blank_surface(features, **{name: len(residual)}) for name in [*DIMENSIONS, "mnk"]]
    correction = fit_surfaces(blanks, features, residual, stiffness=1e-3, is_robust=False)
    misfit = np.abs(total(correction, features) - residual).max()
    between = max(2 * np.std(residual), settings.UNTESTED)
    return replace(bare, correction=correction, errors=Errors(_level(2 * noise + misfit), between))


def _level(value: float) -> Surface:
    return Surface({"m": np.zeros(1)}, np.array([value]))


def _misalignment(fit: Fit, series: str) -> list[Surface]:
    penalties, factors = fit.cost.penalties, np.append(fit.cost.factors, 0)
    return [
        Surface(
            {f"align_{sizes}": np.log2(ALIGNMENTS)}, factors[rows[penalties.series.get_loc(series)]]
        )
        for sizes, rows in penalties.lookup.items()
    ]


def _correction(shapes: pd.DataFrame, features: Features, residual: Floats) -> list[Surface]:
    plans = _FOR_A_GRID if shapes.sweep.nunique() > _MOST_SWEEPS else _FOR_SWEEPS
    if (shapes.along == "").mean() > 0.5:
        plans = _FOR_SCATTERED
    first = _level(float(np.median(residual)))
    if plans is _FOR_SWEEPS:
        first = _curve_of_each_kernel(features, residual)
    blanks = [blank_surface(features, **plan) for plan in plans]
    return [first, *fit_surfaces(blanks, features, residual - first.at(features))]


def _curve_of_each_kernel(features: Features, residual: Floats) -> Surface:
    """The running median of each kernel's residuals, along the work.

    A kernel's time can jump where that of the sizes in between does not: odd sizes may be six times
    as slow up to some size, and fast from there on. A smooth, robust surface would take one side of
    that jump for outliers.
    """
    blank, curves = blank_surface(features, kernel=len(residual), mnk=_KNOTS_ALONG_WORK), []
    for kernel in blank.knots["kernel"]:
        own = features["kernel"] == kernel
        by_work = pd.Series(residual[own]).groupby(features["mnk"][own].round(6)).median()
        smooth = running_median(by_work.to_numpy()) if len(by_work) > 2 else by_work
        curves.append(np.interp(blank.knots["mnk"], by_work.index, smooth))
    return replace(blank, values=np.array(curves))


def _shape_error(
    shapes: pd.DataFrame, features: Features, residual: Floats, noise: float
) -> Surface:
    """From sizes that a second fit never saw: whole values of n and k, or else of m."""
    rng, is_hidden = np.random.default_rng(0), np.zeros(len(shapes), bool)
    for name in [name for name in "nk" if shapes[name].nunique() > 3] or ["m"]:
        inner = np.unique(shapes[name])[1:-1]
        is_hidden |= shapes[name].isin(inner[rng.permutation(len(inner)) % 5 == 0]).to_numpy()
    if min(is_hidden.sum(), (~is_hidden).sum()) < settings.FEWEST_FOR_NOISE:
        return _level(max(2 * np.std(residual), settings.UNTESTED))
    seen, unseen = (
        {name: values[rows] for name, values in features.items()}
        for rows in (~is_hidden, is_hidden)
    )
    predicted = total(_correction(shapes[~is_hidden], seen, residual[~is_hidden]), unseen)
    error = np.hypot(predicted - residual[is_hidden], noise / 2) + STEP
    (size,) = fit_surfaces(
        [blank_surface(unseen, m=5, nk=5)], unseen, np.log(error / error.mean()), 20
    )
    size = replace(size, values=np.exp(size.values))
    return replace(size, values=size.values * np.quantile(error / size.at(unseen), 0.9))


def _regions(shapes: pd.DataFrame) -> Floats:
    """One box for a grid or for scattered shapes. A sweep of several sizes is a chain of boxes."""
    if len(shapes) < settings.MANY_SHAPES:
        pieces = list(np.log(shapes[SIZES].to_numpy(float))[:, None])
    elif (
        shapes.sweep.nunique() > _MOST_SWEEPS or (shapes.along == "").sum() >= settings.MANY_SHAPES
    ):
        pieces = [np.log(shapes[SIZES].to_numpy(float))]
    else:
        pieces = [piece for _, sweep in shapes.groupby("sweep") for piece in _pieces(sweep)]
    return np.array([[piece.min(axis=0), piece.max(axis=0)] for piece in pieces])


def _pieces(sweep: pd.DataFrame) -> list[Floats]:
    sizes, moving = np.log(sweep[SIZES].to_numpy(float)), sweep.moving.iloc[0].split()
    if len(moving) < 2:
        return [sizes] if moving else list(sizes[:, None])
    ends = np.linspace(sizes[0], sizes[-1], _BOXES_PER_SWEEP + 1)
    return [ends[i : i + 2] for i in range(_BOXES_PER_SWEEP)]


def blank_surface(features: Features, **most_knots: int) -> Surface:
    """A surface of zeros. Its knots are the values that occur, or an even choice of them."""
    knots = {}
    for name, most in most_knots.items():
        values = np.unique(features[name].round(6))
        knots[name] = values[np.unique(np.linspace(0, len(values) - 1, most).round().astype(int))]
    return Surface(knots, np.zeros([len(places) for places in knots.values()]))


def fit_surfaces(
    surfaces: list[Surface],
    features: Features,
    target: Floats,
    stiffness: float = 0.5,
    is_robust: bool = True,
) -> list[Surface]:
    """The surfaces whose sum is nearest to the target, by penalised, robust least squares.

    A NaN in their values stays at zero.
    A difference between neighbouring knots costs as much as that error in `stiffness` shapes.
    """
    is_free = ~np.isnan(np.concatenate([surface.values.ravel() for surface in surfaces]))
    design = sparse.hstack([_design(surface, features) for surface in surfaces], "csc")[:, is_free]
    roughness = sparse.block_diag([_roughness(s.values.shape) for s in surfaces], "csc")
    penalty = stiffness * roughness[is_free][:, is_free]
    penalty += _SHRINKAGE * sparse.identity(is_free.sum())
    weights, solution = np.ones(len(target)), np.zeros(is_free.sum())
    for _ in range(_ROUNDS if is_robust else 1):  # Huber's weights
        weighted = design.T @ sparse.diags(weights)
        normal = (weighted @ design + penalty).tocsr()
        scaling = sparse.diags(1 / normal.diagonal())
        solution, _ = cg(normal, weighted @ target, solution, rtol=1e-5, M=scaling)
        misfit = np.abs(design @ solution - target) + 1e-9
        weights = np.minimum(2.5 * np.median(misfit) / misfit, 1)
    values = np.zeros(len(is_free))
    values[is_free] = solution
    parts = np.split(values, np.cumsum([surface.values.size for surface in surfaces])[:-1])
    return [
        Surface(surface.knots, part.reshape(surface.values.shape))
        for surface, part in zip(surfaces, parts, strict=True)
    ]


def _design(surface: Surface, features: Features) -> sparse.csr_array:
    places, weights = surface.weights(features)
    rows = np.broadcast_to(np.arange(places.shape[1]), places.shape)
    used, shape = weights > 1e-4, (places.shape[1], surface.values.size)
    return sparse.csr_array((weights[used], (rows[used], places[used])), shape)


def _roughness(shape: tuple[int, ...]) -> sparse.csr_array:
    """The quadratic form that sums the squared differences along every axis."""
    form = sparse.csr_array((1, 1))
    for length in shape:
        steps = sparse.csr_array(np.diff(np.eye(length), axis=0))
        form = sparse.kronsum(steps.T @ steps, form)
    return form
