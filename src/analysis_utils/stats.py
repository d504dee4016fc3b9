"""Statistics that several methods need."""

import re
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import ndimage
from scipy.stats import quantile_test

from analysis_utils.errors import InputError

_MOST_CHECKED = 1000


def median_interval(values: np.ndarray, alpha: float = 0.05) -> tuple[float, float]:
    """Two order statistics; NaN if even the range of so few values would not do."""
    outside = beyond_median_interval(len(values), alpha)
    if outside is None:
        return np.nan, np.nan
    ordered = np.sort(values)
    return ordered[outside], ordered[-1 - outside]


@lru_cache
def beyond_median_interval(count: int, alpha: float) -> int | None:
    """How many of the values lie beyond each end of that interval; None if they are too few."""
    rank = quantile_test(np.arange(count)).confidence_interval(1 - alpha).low if count else np.nan
    return None if np.isnan(rank) else int(rank)


def running_median(values: np.ndarray) -> np.ndarray:
    """Removes outliers, alone or in twos, and leaves steps as sharp as they are."""
    return ndimage.median_filter(values, size=5 if len(values) >= 5 else 3, mode="mirror")


def timer_resolution(seconds: ArrayLike) -> float:
    """The largest power of ten, down to a nanosecond, of which every timing is a multiple."""
    nanoseconds = np.round(np.minimum(np.asarray(seconds, float)[:100_000], 1e9) * 1e9)
    common = int(np.gcd.reduce(nanoseconds.astype(np.int64))) or 1
    return max(10**power for power in range(10) if common % 10**power == 0) / 1e9


def fitted_rows(model: Any) -> pd.DataFrame:
    """The rows of a formula's data, without those that statsmodels left out for a missing value."""
    frame, labels = model.data.frame, model.data.row_labels
    return frame if len(frame) == len(labels) else frame.loc[labels]


def used_by(formula: str, data: pd.DataFrame) -> pd.DataFrame:
    """The columns that a formula names. statsmodels is slow with others, above all with text."""
    words = set(re.findall(r"\w+", formula))
    # A name such as "clock (MHz)" is no single word, and can only be quoted.
    names = map(str, data.columns.tolist())
    is_used = [name in (words if name.isidentifier() else formula) for name in names]
    return data if all(is_used) else data.take(np.flatnonzero(is_used), axis=1)


def design_matrix(result: Any, rows: pd.DataFrame) -> pd.DataFrame:
    """A fitted formula's terms for new rows: times its coefficients, they give its predictions."""
    from statsmodels.base.model import Results

    model, every = result.model, 1 + len(result.model.exog) // _MOST_CHECKED
    known = used_by(model.formula, fitted_rows(model)).iloc[::every]
    fitted = model.exog[::every]
    with np.errstate(all="ignore"):
        both = pd.concat([known, rows], ignore_index=True)
        terms = Results(model, np.eye(len(result.params))).predict(both).to_numpy()
    if not np.isfinite(terms).all():
        raise InputError("The formula has no finite prediction for the rows that are compared.")
    again, new = terms[: len(known)], terms[len(known) :].copy()
    # A term such as x / x.std() is scaled by the rows at hand. The known rows tell by how much.
    for i in np.flatnonzero(~np.isclose(again, fitted).all(axis=0)):
        rescale = np.polynomial.Polynomial.fit(again[:, i], fitted[:, i], 1)
        if not np.allclose(rescale(again[:, i]), fitted[:, i]):
            raise InputError(f"{model.exog_names[i]} depends on other rows, so it cannot predict.")
        new[:, i] = rescale(new[:, i])
    return pd.DataFrame(new, rows.index)


def two_way(grid: pd.DataFrame) -> tuple[pd.Series, pd.Series]:
    """Least-squares rank and step effects of ranks by steps, by alternating means.

    That is the fit of `C(rank) + C(step)`, without a design matrix of a million rows.
    """
    centred = grid - grid.stack().mean()
    by_rank = pd.Series(0.0, grid.index)
    for _ in range(10 if grid.isna().any(axis=None) else 1):
        by_step = centred.sub(by_rank, axis=0).mean()
        by_rank = (centred - by_step).mean(axis=1)
    return by_rank, by_step


def checked_model(formula: str, data: pd.DataFrame) -> Any:
    """The least-squares model of a formula that a user may have edited, or why there is none."""
    from statsmodels.regression.linear_model import WLS

    if not formula.partition("~")[0].strip() or "~" not in formula:
        raise InputError(f"The formula {formula!r} has no response. Put one before a ~.")
    try:
        with np.errstate(all="ignore"):
            model = WLS.from_formula(formula, used_by(formula, data))
        is_finite = np.isfinite(model.endog).all() and np.isfinite(model.exog).all()
    except Exception as error:  # a formula is code, and can fail in any way
        if "inf or nans" not in str(error):
            cause = str(error).strip().partition("\n")[0]
            raise InputError(f"The formula {formula!r} cannot be evaluated: {cause}") from None
        is_finite = False
    if not is_finite:
        raise InputError(f"The formula {formula!r} gives infinite values, as log(0) does.")
    return model
