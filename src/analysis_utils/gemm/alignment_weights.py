"""The weights of the alignment regression: outliers set aside, and noisy classes trusted less."""

import warnings
from collections.abc import Callable

import numpy as np
import pandas as pd
from scipy import linalg, stats
from statsmodels.regression.linear_model import WLS
from statsmodels.robust.robust_linear_model import RLM

from analysis_utils.gemm.alignment_design import SPARE_ROWS, full_speed, varying

TIMER_PRECISION = 1e-4
_OUTLIER_SIGMAS = 4
_OWN_VARIANCE = 15


def robust_weights(model: str, data: pd.DataFrame) -> pd.Series:
    """A weight for each shape: 0 for an outlier, else one over the variance of its kind.

    Misaligned sizes run other kernels, which scatter differently, so odd sizes, sizes below
    16 bytes and all others each get their own variance where there are enough of them.
    """
    if len(data) < 2 * SPARE_ROWS:
        return pd.Series(1.0, data.index)
    plain = WLS.from_formula(model, data)
    data = data.loc[plain.data.row_labels]
    columns = [f"align_{name}" for name in varying(data)]
    kind = np.digitize(data[columns].min(axis=1).fillna(64), [2, full_speed(data)])
    spread = pd.Series(3.0**-kind, data.index)  # where the kinds disagree, trust the aligned one
    for _ in range(2):
        residual = _huber_residuals(plain.endog / spread, plain.exog / spread.to_numpy()[:, None])
        residual *= spread
        spread = _spread(residual, kind, _median_deviation)
    freedom = max(plain.df_resid / 3, 1)  # the median uses about a third of the information
    far = residual.abs() > spread * stats.t.isf(stats.norm.sf(_OUTLIER_SIGMAS), freedom)
    # Half of a class or a block is no outlier: that is how it behaves.
    keep = ~far
    for column in ["block", *columns]:
        keep |= far.groupby(data[column]).transform("mean") >= 0.5
    return keep / _spread(residual.where(keep), kind, _root_mean_square) ** 2


def _huber_residuals(response: pd.Series, terms: np.ndarray) -> pd.Series:
    """Residuals, corrected for leverage; NaN where a shape has a term to itself."""
    basis = linalg.orth(terms, rcond=1e-10)
    with warnings.catch_warnings(action="ignore"):  # a perfect fit has no scale to iterate on
        robust = RLM(response.to_numpy(), basis).fit(conv="coefs", tol=1e-3, maxiter=12)
    free = pd.Series(1 - (basis**2).sum(axis=1), response.index)
    return robust.resid / np.sqrt(free.where(free > 0.05))


def _spread(
    residual: pd.Series, kind: np.ndarray, scale: Callable[[pd.Series], float]
) -> pd.Series:
    """One scale for all, unless the kinds clearly differ: noisy weights shorten intervals."""
    groups = residual.groupby(kind)
    pooled = pd.Series(scale(residual), residual.index).fillna(1)
    own = groups.transform(scale).where(groups.transform("count") >= _OWN_VARIANCE).fillna(pooled)
    return (own if own.max() > 2 * own.min() else pooled).clip(lower=TIMER_PRECISION)


def _median_deviation(residual: pd.Series) -> float:
    return residual.abs().median() / stats.norm.ppf(0.75)


def _root_mean_square(residual: pd.Series) -> float:
    return np.sqrt((residual**2).mean())
