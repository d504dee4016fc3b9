"""The regression that owns the cost of alignment, in the steps of gemm_alignment.ipynb.

>>> data = alignment.design(analysis.shapes_of())
>>> formula = alignment.formula(data)
>>> data["weight"] = alignment.robust_weights(formula, data)
>>> kept = data[data.weight > 0]
>>> alignment.effects(smf.wls(formula, kept, weights=kept.weight).fit())
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import linalg, optimize, stats
from statsmodels.regression.linear_model import WLS
from statsmodels.tools.sm_exceptions import ConvergenceWarning

from analysis_utils import progress, wording
from analysis_utils.errors import InputError
from analysis_utils.gemm import settings
from analysis_utils.gemm.alignment.contrasts import effects, effects_table
from analysis_utils.gemm.alignment.terms import (
    RANK_TOLERANCE,
    TIMER_PRECISION,
    alignable,
    designs,
    formula,
    full_speed,
    has_room,
    varying,
)
from analysis_utils.gemm.shapes import DIMENSIONS, HELD, Floats
from analysis_utils.stats import checked_model
from analysis_utils.threads import one_blas_thread

__all__ = ["design", "effects", "formula", "is_misalignment", "robust_weights"]
NOT_MISALIGNMENT = "but not in the way that misalignment makes them"


@dataclass(frozen=True)
class Alignment:
    effects: pd.DataFrame
    """A row per series, dimension and class. `dimensions` has several if they move together;
    the dimension nk is the worse of n and k."""
    caveats: dict[str, list[str]]
    """For each series, what cannot be estimated, and why."""
    regressions: dict[str, Any]
    """By series, the statsmodels result for the dimension that loses most. In a grid, another
    dimension may have a regression of its own, under a name such as "gemm: m"."""
    is_compared: np.ndarray
    """For each shape, whether a regression had it among its rows."""


@dataclass(frozen=True)
class _Regression:
    data: pd.DataFrame
    result: Any
    effects: pd.DataFrame
    """Only of the dimensions for which this regression is the one that counts."""


def estimate(shapes: pd.DataFrame) -> Alignment:
    """The regressions of every series in a table of distinct shapes."""
    tables, caveats, results, is_compared = [], {}, {}, np.zeros(len(shapes), bool)
    by_series = shapes.groupby("series", sort=False)
    for series, of_series in progress.shown(by_series, "Estimating alignment", "series"):
        caveats[series] = _design_caveats(of_series)
        if not varying(of_series):
            continue
        if not (regressions := _regressions(of_series)):
            caveats[series].append("There are too few shapes to tell alignment from size.")
            continue
        table = pd.concat([regression.effects for regression in regressions])
        caveats[series] += _inseparable(table)
        for regression in regressions:
            is_compared[regression.data.index] = True
            estimated = regression.effects.dropna(subset="effect")
            is_possible = is_misalignment(regression.data, estimated)
            tables.append(estimated[is_possible])
            caveats[series] += _impossible(estimated[~is_possible])
        costliest, *others = sorted(regressions, key=_worst_effect)
        results[series] = costliest.result
        for other in others:
            results[f"{series}: {', '.join(other.effects.dimension.unique())}"] = other.result
    found = [table for table in tables if len(table)]
    table = pd.concat(found, ignore_index=True) if found else effects_table([])
    caveats = {series: of_series for series, of_series in caveats.items() if of_series}
    return Alignment(_judge(table), caveats, results, is_compared)


def checked_layouts(shapes: pd.DataFrame) -> pd.DataFrame:
    """With all sizes `alignable` in a series whose timings plainly contradict its layout.

    A library may pick its kernel by a size that is not contiguous, and a label may be wrong.
    """
    stated, contradicted = shapes[shapes.contiguous != ""], []
    for series, of_series in stated.groupby("series"):
        others = set(DIMENSIONS) - set(of_series.contiguous.iloc[0])
        if not any(of_series[f"align_{name}"].nunique() > 1 for name in others):
            continue
        found = estimate(of_series.assign(alignable="mnk").reset_index(drop=True)).effects
        large = found[found.significant & (found.high <= -settings.OVERRULING)]
        if any(map(others.issuperset, large.dimensions)):
            contradicted.append(series)
    return shapes.assign(alignable=shapes.alignable.mask(shapes.series.isin(contradicted), "mnk"))


@one_blas_thread()
def design(shapes: pd.DataFrame, dimension: str | None = None) -> pd.DataFrame:
    """The rows that the report's regression is fitted to, with its response and controls.

    Parameters
    ----------
    shapes : DataFrame
        The distinct shapes of one series, from ``analysis.shapes_of``.
    dimension : {"m", "n", "k"}, optional
        In a grid, each dimension has rows of its own. By default, the one that loses most.

    Returns
    -------
    DataFrame
        Shapes, with ``log_tflops``, ``log_work``, ``block`` and the ``pad_`` columns. The user's
        own columns are there too, and the terms of those that are held fixed start with
        ``held_``.
    """
    if dimension not in (None, *DIMENSIONS):
        raise InputError(f"The dimension is m, n or k, not {dimension!r}.")
    for regression in sorted(_regressions(shapes), key=_worst_effect):
        if dimension is None or dimension in "".join(regression.effects.dimensions.sum() or ""):
            return regression.data
    return designs(shapes)[-1]


def _regressions(shapes: pd.DataFrame) -> list[_Regression]:
    """For one series: each dimension from the first design that can estimate it."""
    *cuts, along = designs(shapes)
    fitted = [_of_its_own_size(_fitted(cut)) for cut in cuts if varying(cut) and has_room(cut)]
    if varying(along) and has_room(along):
        fitted.append(_fitted(along))
    fitted.sort(key=lambda regression: bool(regression.effects.effect.isna().all()))
    chosen, taken = [], set[str]()
    for regression in fitted:
        table = regression.effects
        table = table[table.dimension.map(taken.isdisjoint).astype(bool)]
        taken |= set("".join(table.dimension))
        if len(table):
            chosen.append(replace(regression, effects=table))
    return chosen or fitted[:1]


def _of_its_own_size(cut: _Regression) -> _Regression:
    """A cut along k keeps only well-aligned n, so it cannot say what a misaligned n costs."""
    own = cut.data.along.iloc[0]
    is_own = cut.effects.dimensions.map(lambda sizes: own in sizes).astype(bool)
    return replace(cut, effects=cut.effects[is_own])


def _fitted(data: pd.DataFrame) -> _Regression:
    model = checked_model(formula(data), data)
    weighted = data.assign(weight=_weights(model, data))
    kept = weighted[weighted.weight > 0]
    # Evaluating a formula takes longer than fitting it, so that is repeated only for other rows.
    if len(kept) < len(model.exog):
        model = checked_model(model.formula, kept)
    model.data.frame, model.weights = kept, kept.weight.to_numpy()
    model.initialize()
    result = model.fit()
    return _Regression(data, result, effects(result))


def _worst_effect(regression: _Regression) -> float:
    return min(regression.effects.effect.dropna(), default=float("inf"))


def _judge(table: pd.DataFrame) -> pd.DataFrame:
    """`significant` holds after a Bonferroni correction over the run; `material` is also large."""
    significant = table.p_value * len(table) < settings.SIGNIFICANCE
    significant &= table.high < 0
    is_large = table.effect <= -settings.MATERIAL
    return table.assign(significant=significant, material=significant & is_large)


def _design_caveats(data: pd.DataFrame) -> list[str]:
    caveats = []
    groups = varying(data)
    for name, together in groups.items():
        if len(together) > 1:
            caveats.append(
                f"The alignments of {wording.listing(together)} change together, so their effects "
                "cannot be separated; the estimate is for all at once."
            )
        measured = set(data[f"align_{name}"])
        if absent := [level for level in (1, 2, 4, 8, 16, 32, 64) if level not in measured]:
            caveats.append(
                f"Alignment {wording.listing(absent, 'or')} of {name} was never measured, so its "
                "effect cannot be estimated."
            )
    moving = {name for group in groups.values() for name in group}
    if fixed := [name for name in alignable(data) if name not in moving]:
        caveats.append(
            f"The alignment of {wording.listing(fixed)} never varies, so its effect cannot be "
            "separated from the rest."
        )
    return caveats


def _impossible(table: pd.DataFrame) -> list[str]:
    if table.empty:  # as it mostly is, and grouping even no rows is slow
        return []
    return [
        f"Sizes at alignment {wording.listing(rows.alignment)} of {name} are slower on average, "
        f"{NOT_MISALIGNMENT}, so no effect is given."
        for name, rows in table.groupby("dimension")
    ]


def _inseparable(table: pd.DataFrame) -> list[str]:
    if not table.effect.hasnans:
        return []
    return [
        f"Alignment {wording.listing(rows.alignment)} of {name} cannot be separated from size "
        "and tile padding at these sizes."
        for name, rows in table[table.effect.isna()].groupby("dimension")
    ]


_LEAST_FREEDOM = 0.05
_QUARTILE = stats.norm.ppf(0.75)


@one_blas_thread()
def robust_weights(model: str, data: pd.DataFrame) -> pd.Series:
    """A weight for each shape: 0 for an outlier, else one over the variance of its kind.

    Misaligned sizes run other kernels, which scatter differently, so odd sizes, sizes below
    16 bytes and all others each get their own variance where there are enough of them.
    """
    return _weights(checked_model(model, data), data)


def _weights(plain: WLS, data: pd.DataFrame) -> pd.Series:
    if len(data) < 2 * settings.SPARE_ROWS:
        return pd.Series(1.0, data.index)
    if len(plain.exog) < len(data):  # some rows lack a value
        data = data.loc[plain.data.row_labels]
    columns = [f"align_{name}" for name in varying(data)]
    worst = np.min([np.full(len(data), 64), *(data[column] for column in columns)], axis=0)
    kind = np.digitize(worst, [2, full_speed(data)])
    spread = 3.0**-kind  # where the kinds disagree, trust the aligned one
    for loss in ("linear", "soft_l1"):  # first the common scale, which outliers inflate at first
        residual = _residuals(plain, spread, loss)
        spread *= np.fmax(_median_deviation(residual / spread), TIMER_PRECISION / spread.max())
    for _ in range(2):  # then each kind's own
        residual = _residuals(plain, spread, "soft_l1")
        spread = _spread(residual, kind, _median_deviation)
    freedom = max(plain.df_resid / 3, 1)  # the median uses about a third of the information
    limit = spread * stats.t.isf(stats.norm.sf(settings.DIP_SIGMAS), freedom)
    far = np.abs(residual) > limit
    # Half of a class or a block is no outlier: that is how it behaves.
    keep = ~far
    for column in ["block", *columns]:
        _, group, sizes = np.unique(data[column], return_inverse=True, return_counts=True)
        keep |= (np.bincount(group, far) >= sizes / 2)[group]
    # Nor is a shape without which some coefficient would be left open.
    left_open = linalg.null_space(np.linalg.qr(plain.exog[keep], "r"), RANK_TOLERANCE)
    keep |= (np.abs(plain.exog @ left_open) > np.sqrt(RANK_TOLERANCE)).any(axis=1)
    spread = _spread(np.where(keep, residual, np.nan), kind, _root_mean_square)
    return pd.Series(keep / spread**2, data.index)


def _residuals(model: WLS, spread: Floats, loss: str) -> Floats:
    """Residuals, corrected for leverage; NaN where a shape has a term to itself.

    `soft_l1` is a smooth form of Huber's loss. At a fixed spread it has a single minimum.
    """
    response = model.endog / spread
    basis = linalg.orth(model.exog / spread[:, None], RANK_TOLERANCE)
    least_squares = response - basis @ (response @ basis)
    free = 1 - (basis**2).sum(axis=1)
    scale = spread / np.sqrt(np.where(free > _LEAST_FREEDOM, free, np.nan))
    if loss == "linear":
        return least_squares * scale
    found = optimize.least_squares(
        lambda shift: least_squares + basis @ shift,
        np.zeros(basis.shape[1]),
        jac=lambda _: basis.copy(),  # scipy rescales it in place
        loss=loss,
        ftol=1e-12,
    )
    if not found.success:
        warnings.warn("The search for outliers did not converge.", ConvergenceWarning, stacklevel=4)
    return found.fun * scale


def _spread(residual: Floats, kind: np.ndarray, scale: Callable[[Floats], float]) -> Floats:
    """One scale for all, unless the kinds clearly differ: noisy weights shorten intervals."""
    pooled = np.nan_to_num(scale(residual), nan=1)
    spread = np.full(len(residual), pooled)
    for members in (kind == level for level in np.unique(kind)):
        if np.isfinite(residual[members]).sum() >= settings.OWN_VARIANCE:
            spread[members] = scale(residual[members])
    if spread.max() <= 2 * spread.min():
        spread[:] = pooled
    return spread.clip(min=TIMER_PRECISION)


def _median_deviation(residual: Floats) -> float:
    known = residual[~np.isnan(residual)]
    return np.median(np.abs(known)) / _QUARTILE if len(known) else np.nan


def _root_mean_square(residual: Floats) -> float:
    known = residual[~np.isnan(residual)]
    return np.sqrt(np.mean(known**2)) if len(known) else np.nan


def is_misalignment(data: pd.DataFrame, effects: pd.DataFrame) -> np.ndarray:
    """Check that each loss which a regression found looks like one from misalignment.

    A misaligned size is slower than the aligned ones on both of its sides. And where a class
    shows no such loss, no better-aligned class can owe one to alignment.

    Parameters
    ----------
    data : DataFrame
        What `design` returned.
    effects : DataFrame
        What `effects` returned for it.

    Returns
    -------
    array of bool
        False for each effect that the report rejects.
    """
    possible, ceiling = [], dict[str, float]()
    for row in effects.itertuples():
        if np.isnan(row.effect):  # which claims nothing
            possible.append(True)
            continue
        loss = -np.log1p(row.effect)
        shown, most = settings.SHOWN_SHARE * loss, ceiling.get(row.dimension, np.inf)
        is_claim = row.effect <= -settings.MATERIAL and row.high < 0
        possible.append(not is_claim or min(most, _gap_on_both_sides(data, row)) >= shown)
        ceiling[row.dimension] = min(most, -np.log1p(row.low) if possible[-1] else 0)
    return np.array(possible, bool)


def _gap_on_both_sides(data: pd.DataFrame, effect: pd.Series) -> float:
    """How much slower the class is just below a reference size and just above it: the lesser.

    Without a sweep through the classes there is no side to look at, and the gap is infinite.
    """
    level = data[f"align_{effect.dimension}"].to_numpy()
    speed = (data.log_tflops + data.get(HELD, 0)).to_numpy()
    work, is_swept = data.log_work.to_numpy(), data.along.to_numpy() != ""
    below: list[float] = []
    above: list[float] = []
    for rows in data.groupby("sweep").indices.values():
        members = np.flatnonzero(level[rows] == effect.alignment)
        aligned = np.flatnonzero(level[rows] >= effect.reference)
        if not (is_swept[rows[0]] and len(members) and len(aligned)):
            continue
        left = speed[rows] - _trend(work[rows], speed[rows], members)
        following = np.searchsorted(members, aligned)
        below += list((left[aligned] - left[members[following - 1]])[following > 0])
        above += list(
            (left[aligned] - left[members[following % len(members)]])[following < len(members)]
        )
    return min((float(np.median(side)) for side in (below, above) if side), default=np.inf)


def _trend(work: Floats, speed: Floats, members: np.ndarray) -> Floats:
    """How the class's throughput rises with size."""
    degree = min(len(members) // 4, 3)
    return np.polynomial.Polynomial.fit(
        work[members], speed[members], degree, domain=work[[0, -1]]
    )(work)
