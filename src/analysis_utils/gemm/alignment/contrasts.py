"""From a fitted regression to what each alignment class costs.

An effect compares the regression's predictions for the same shapes in two classes. It does not
depend on how the formula spells its terms.
"""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import linalg, special, stats
from statsmodels.regression.linear_model import OLS, WLS
from statsmodels.stats.sandwich_covariance import cov_hac

from analysis_utils import wording
from analysis_utils.errors import InputError
from analysis_utils.gemm import settings
from analysis_utils.gemm.alignment.terms import (
    JOINT,
    RANK_TOLERANCE,
    TIMER_PRECISION,
    joint_of,
    varying,
)
from analysis_utils.gemm.shapes import DIMENSIONS, Floats, has_neighbour
from analysis_utils.stats import design_matrix, fitted_rows, used_by

COLUMNS = ["series", "op", "dimension", "dimensions", "alignment", "reference", "shapes"]
_ESTIMATES = ["effect", "low", "high", "p_value"]
COLUMNS += _ESTIMATES
_MOST_AVERAGED = 1000

Terms = dict[int, Floats]
"""By class, the mean of each of the formula's terms if every shape were in that class."""


def effects(result: Any) -> pd.DataFrame:
    """What each alignment class costs against the best-aligned one.

    Parameters
    ----------
    result : statsmodels results
        Of ``smf.wls`` or ``smf.ols`` on rows of `design`. The response is ``tflops``, ``seconds``
        or a logarithm of either, and the terms may use the ``align_`` columns in any way.

    Returns
    -------
    DataFrame
        A row per dimension and class: the ``effect`` on throughput as a fraction, its 95% interval
        ``low, high``, and a one-sided ``p_value``. They are NaN where the shapes cannot separate
        the class from the controls.

    Raises
    ------
    InputError
        If the predictions say nothing about throughput, or do not depend on alignment.
    """
    if not isinstance(result.model, WLS) or not hasattr(result.model, "formula"):
        raise InputError("effects() takes the result of smf.wls(...).fit() or smf.ols(...).fit().")
    data = fitted_rows(result.model)
    if not varying(data) or result.df_resid < settings.SPARE_ROWS - 2:
        return effects_table([])
    if any(_responds(_terms(result, data, name, [])).any() for name in joint_of(data)):
        data = data.drop(columns=f"align_{joint_of(data)}")  # this formula has those sizes apart
    groups = varying(data)
    terms = {name: _terms(result, data, name, together) for name, together in groups.items()}
    is_control = ~np.any([_responds(by_class) for by_class in terms.values()], axis=0)
    separation, estimator = _Separation(result, data, is_control), _Estimator(result, data)

    rows = []
    for name, together in groups.items():
        by_class = _class_rows(data, name, terms[name], separation, estimator)
        is_left_out = not _responds(terms[name]).any() and any("effect" in row for row in by_class)
        about = {"series": data.series.iloc[0], "op": data.op.iloc[0], "dimensions": together}
        rows += [] if is_left_out else [about | row for row in by_class]
    if not rows:
        columns = wording.listing((f"align_{name}" for name in groups), "or")
        raise InputError(f"No term of the formula depends on {columns}, so it shows no effect.")
    return effects_table(rows)


def effects_table(rows: list[dict[str, Any]]) -> pd.DataFrame:
    if not rows:
        return pd.DataFrame(columns=COLUMNS).astype(dict.fromkeys(_ESTIMATES, float))
    return pd.DataFrame([dict.fromkeys(_ESTIMATES, np.nan) | row for row in rows], columns=COLUMNS)


def sizes_of(effect: Any, either: str = "or") -> str:
    """The sizes that a row of `effects` is about, in words."""
    if effect.dimension in JOINT:
        return wording.listing(effect.dimension, either)
    return wording.listing(effect.dimensions)


def _terms(result: Any, data: pd.DataFrame, name: str, together: list[str]) -> Terms:
    levels, examples = np.unique(data[f"align_{name}"], return_index=True)
    sample = np.arange(0, len(data), 1 + len(data) // _MOST_AVERAGED)
    # The whole sample, once in each class.
    moved = used_by(result.model.formula, data).iloc[np.tile(sample, len(levels))]
    for column in {f"align_{other}" for other in [name, *together]} & set(moved):
        moved = moved.assign(**{column: data[column].to_numpy()[examples].repeat(len(sample))})
    terms = design_matrix(result, moved).to_numpy().reshape(len(levels), len(sample), -1)
    return dict(zip(levels.tolist(), terms.mean(axis=1), strict=True))


def _responds(terms: Terms) -> np.ndarray:
    """Whether each term changes with the class."""
    first, *_ = rows = list(terms.values())
    return np.logical_not(np.isclose(rows, first, rtol=1e-12, atol=1e-12).all(axis=0))


class _Span:
    """The independent directions of a weighted design, whose columns may repeat each other."""

    def __init__(self, design: Floats) -> None:
        norms = np.linalg.norm(design, axis=0)
        self._unit = np.where(norms > 0, norms, 1)
        self._directions = linalg.orth((design / self._unit).T, RANK_TOLERANCE)
        self.design = self.reduced(design)

    def reduced(self, terms: Floats) -> Floats:
        return terms / self._unit @ self._directions

    def determines(self, contrast: Floats) -> bool:
        left = contrast / self._unit - self._directions @ self.reduced(contrast)
        return bool(np.linalg.norm(left) <= 1e-6 * np.linalg.norm(contrast / self._unit))


class _Separation:
    """Which classes the shapes can tell from the controls, were each given a level of its own."""

    def __init__(self, result: Any, data: pd.DataFrame, is_control: np.ndarray) -> None:
        aligns = {name: data[f"align_{name}"].to_numpy() for name in varying(data)}
        classes = [(name, level) for name in aligns for level in np.unique(aligns[name])]
        members = np.column_stack([aligns[name] == level for name, level in classes])
        design = np.hstack([members, result.model.exog[:, is_control]])
        self._span = _Span(design * np.sqrt(result.model.weights)[:, None])
        self._variances = 1 / (self._span.design**2).sum(axis=0)  # its columns are orthogonal
        self._unit_vectors = dict(zip(classes, np.eye(design.shape[1]), strict=False))
        self._precision = dict(zip(classes, result.model.weights @ members, strict=True))

    def holds(self, name: str, level: int, reference: int) -> bool:
        contrast = self._unit_vectors[name, level] - self._unit_vectors[name, reference]
        variance = self._span.reduced(contrast) ** 2 @ self._variances
        without_controls = 1 / self._precision[name, level] + 1 / self._precision[name, reference]
        return (
            self._span.determines(contrast)
            and variance < settings.MOST_INFLATION * without_controls
        )


@dataclass(frozen=True)
class _Response:
    """How the response relates to throughput."""

    sign: int
    """1 for a throughput, and -1 for a time."""
    log_unit: float | None
    """The response's step for a factor of e; None if it is no logarithm."""

    @staticmethod
    def of(result: Any, data: pd.DataFrame) -> "_Response":
        response = result.model.endog
        for sign, column in ((1, data.tflops), (-1, data.seconds)):
            # Any unit will do, and so will any base.
            logs, values = np.log(column.to_numpy()), column.to_numpy()
            if unit := _factor(response - response[0], logs - logs[0]):
                return _Response(sign, unit)
            if _factor(response, values):
                return _Response(sign, None)
        raise InputError(
            f"The response {result.model.endog_names} gives no ratio of throughputs. Use tflops, "
            "seconds, or a logarithm of either."
        )


def _factor(response: Floats, values: Floats) -> float | None:
    """The number by which the response is a multiple of these values, if it is one."""
    factor = float(response @ values / (values @ values)) if np.abs(values).max() > 1e-12 else 1.0
    return factor if np.allclose(response, factor * values, rtol=1e-9, atol=1e-12) else None


class _Estimator:
    """Ratios of throughput, with intervals, from the predictions for two classes."""

    def __init__(self, result: Any, data: pd.DataFrame) -> None:
        self._response = _Response.of(result, data)
        # An edited formula may have redundant terms, whose coefficients rounding errors decide.
        self._span = _Span(result.model.wexog)
        self._fit = OLS(result.model.wendog, self._span.design).fit()
        self._covariances = (self._fit.cov_params(), cov_hac(self._fit))
        self._critical = stats.t.ppf(0.975, self._fit.df_resid)

    def compare(self, tested: Floats, reference: Floats) -> dict[str, float]:
        if not self._span.determines(tested - reference):
            return {}
        log_ratio, gradient = self._log_ratio(*self._span.reduced(np.array([tested, reference])))
        # Newey-West errors allow for correlation and unequal spread, but they are too small for a
        # class with few shapes, where the classical ones hold. The larger is safe in both.
        variance = max(gradient @ covariance @ gradient for covariance in self._covariances)
        error = np.sqrt(max(variance, TIMER_PRECISION**2))
        margin = self._critical * error
        effect, low, high = np.expm1(log_ratio + np.array([0, -margin, margin]))
        p_value = special.stdtr(self._fit.df_resid, log_ratio / error)
        return {"effect": effect, "low": low, "high": high, "p_value": p_value}

    def _log_ratio(self, tested: Floats, reference: Floats) -> tuple[float, Floats]:
        """The log ratio of the throughputs, and its gradient in the coefficients."""
        sign, coefficients = self._response.sign, self._fit.params
        if self._response.log_unit:
            gradient = sign * (tested - reference) / self._response.log_unit
            return gradient @ coefficients, gradient
        first, second = tested @ coefficients, reference @ coefficients
        if first * second <= 0:
            raise InputError("The fit predicts a negative mean for a class. Use log_tflops.")
        return sign * np.log(first / second), sign * (tested / first - reference / second)


def _class_rows(
    data: pd.DataFrame, name: str, terms: Terms, separation: _Separation, estimator: _Estimator
) -> list[dict[str, Any]]:
    counts = Counter(data[f"align_{name}"].tolist())
    levels = sorted(counts)
    reference = _reference(name, levels, separation)
    # One or two shapes may be flukes, so a loss must also show against three: in the best class
    # that has so many, or in each of the few best classes.
    best_first = [level for level in reversed(levels) if level <= reference]
    large = [level for level in best_first if counts[level] >= 3][:1] or [reference]
    enough = np.searchsorted(np.cumsum([counts[level] for level in best_first]), 3)
    few_best = best_first[: enough + 1]
    anchors = {tuple(large), tuple(few_best)}
    rows = []
    for level in (level for level in levels if level != reference):
        shapes = counts[level]
        row = {"dimension": name, "alignment": level, "reference": reference, "shapes": shapes}
        is_comparable = name not in DIMENSIONS or has_neighbour(data[name], level)
        if is_comparable and separation.holds(name, level, reference):
            row |= estimator.compare(terms[level], terms[reference])
        if "effect" in row:
            p_values = [
                max(estimator.compare(terms[level], terms[a]).get("p_value", 1.0) for a in anchor)
                for anchor in anchors
                if level < min(anchor) and (shapes >= 3 or row["effect"] < -0.5)
            ]
            row["p_value"] = min(p_values, default=1.0)
        rows.append(row)
    return rows


def _reference(name: str, levels: list[int], separation: _Separation) -> int:
    """The best-aligned class that any other can be compared with."""
    for reference in reversed(levels):
        if any(separation.holds(name, level, reference) for level in levels if level < reference):
            return reference
    return levels[-1]
