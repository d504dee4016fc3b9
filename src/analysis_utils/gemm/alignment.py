"""What each alignment class costs: one statsmodels regression per series (docs/gemm.md).

notebooks/gemm_alignment.ipynb calls `design`, `formula`, `robust_weights` and `effects` from here.
"""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats
from statsmodels.regression.linear_model import WLS
from statsmodels.stats.sandwich_covariance import cov_hac

from analysis_utils import wording
from analysis_utils.gemm import grids
from analysis_utils.gemm.alignment_design import (
    SPARE_ROWS,
    design,
    formula,
    has_room,
    varying,
    with_controls,
)
from analysis_utils.gemm.alignment_weights import TIMER_PRECISION, robust_weights
from analysis_utils.gemm.shapes import (
    DIMENSIONS,
    has_neighbour,
)

MATERIAL = 0.05
"""A smaller loss is estimated and listed, but never called a finding or a dip."""

EFFECT_COLUMNS = ["series", "op", "dimension", "dimensions", "alignment", "reference", "shapes"]
EFFECT_COLUMNS += ["effect", "low", "high", "p_value"]
# A class is inseparable once the controls inflate the variance of its effect this much.
_MOST_INFLATION = 25


@dataclass(frozen=True)
class Alignment:
    effects: pd.DataFrame
    """A row per series, dimension and class. `dimensions` has several if they move together;
    the dimension nk is the worse of n and k."""
    caveats: dict[str, list[str]]
    """For each series, what cannot be estimated, and why."""


def estimate(shapes: pd.DataFrame) -> Alignment:
    tables, caveats = [], {}
    for series, own in shapes.groupby("series", sort=False):
        caveats[series] = _design_caveats(own)
        if not varying(own):
            continue
        cuts = [with_controls(cut) for cut in grids.cuts(own)]
        fitted = [
            _fitted(data) for data in (*cuts, design(own)) if varying(data) and has_room(data)
        ]
        if not fitted:
            caveats[series].append("There are too few shapes to tell alignment from size.")
            continue
        table = _one_for_each_dimension(fitted)
        caveats[series] += _inseparable(table)
        tables.append(table.dropna(subset="effect"))
    found = [table for table in tables if len(table)]
    table = pd.concat(found, ignore_index=True) if found else _effects_table([])
    return Alignment(_judge(table), {s: c for s, c in caveats.items() if c})


def _fitted(data: pd.DataFrame) -> pd.DataFrame:
    model = formula(data)
    data["weight"] = robust_weights(model, data)
    kept = data[data.weight > 0]
    with warnings.catch_warnings(action="ignore"):  # redundant controls are harmless
        return effects(WLS.from_formula(model, kept, weights=kept.weight).fit())


def _one_for_each_dimension(tables: list[pd.DataFrame]) -> pd.DataFrame:
    """Each dimension from the first table that could estimate it."""
    chosen, taken = [], set[str]()
    for table in sorted(tables, key=lambda own: own.effect.isna().all()):
        chosen.append(table[table.dimension.map(taken.isdisjoint).astype(bool)])
        taken |= set("".join(chosen[-1].dimension))
    return pd.concat([table for table in chosen if len(table)] or chosen[:1])


def effects(result: Any) -> pd.DataFrame:
    """Each class against the best-aligned one, from a least-squares fit with `C(align_…)` terms.

    An effect that the design cannot separate from the other terms is NaN.
    """
    data = result.model.data.frame.loc[result.model.data.row_labels]
    if not varying(data) or result.df_resid < SPARE_ROWS - 2:
        return _effects_table([])
    covariances = (result.cov_params().to_numpy(), cov_hac(result))
    rows = []
    for name, together in varying(data).items():
        if not any(term.startswith(f"C(align_{name})") for term in result.params.index):
            continue
        counts = data[f"align_{name}"].value_counts().sort_index()
        precision = pd.Series(result.model.weights, data.index).groupby(data[f"align_{name}"]).sum()
        reference = _reference(result, name, precision)
        # One or two shapes may be flukes, so a loss must also show against a class with more.
        anchor = max(counts.index[(counts >= 3) & (counts.index <= reference)], default=reference)
        for level, shapes in counts.drop(reference).items():
            row = {"series": data.series.iloc[0], "op": data.op.iloc[0], "dimension": name}
            row |= {"dimensions": together, "alignment": level, "reference": reference}
            row["shapes"] = shapes
            is_comparable = name not in DIMENSIONS or has_neighbour(data[name], level)
            if is_comparable and _is_separable(result, name, precision, level, reference):
                contrast = _contrast(result, name, level, reference)
                row |= _estimate(result, covariances, contrast)
                row["p_value"] = 1.0
                if level < anchor and (shapes >= 3 or row["effect"] < -0.5):
                    against_anchor = _contrast(result, name, level, anchor)
                    row["p_value"] = _estimate(result, covariances, against_anchor)["p_value"]
            rows.append(row)
    return _effects_table(rows)


def _effects_table(rows: list[dict[str, Any]]) -> pd.DataFrame:
    table = pd.DataFrame(rows, columns=EFFECT_COLUMNS)
    return table.astype(dict.fromkeys(["effect", "low", "high", "p_value"], float))


def _contrast(result: Any, name: str, level: int, reference: int) -> np.ndarray:
    terms = result.params.index
    return 1.0 * (terms == f"C(align_{name})[T.{level}]") - (
        terms == f"C(align_{name})[T.{reference}]"
    )


def _is_separable(result: Any, name: str, precision: pd.Series, level: int, reference: int) -> bool:
    contrast = _contrast(result, name, level, reference)
    weights = contrast @ result.model.pinv_wexog
    is_estimable = np.allclose(weights @ result.model.wexog, contrast, atol=1e-4)
    inflation = weights @ weights / (1 / precision[level] + 1 / precision[reference])
    return bool(is_estimable and inflation < _MOST_INFLATION)


def _reference(result: Any, name: str, precision: pd.Series) -> int:
    """The best-aligned class that any other can be compared with."""
    for reference in precision.index[::-1]:
        lower = precision.index[precision.index < reference]
        if any(_is_separable(result, name, precision, level, reference) for level in lower):
            return int(reference)
    return int(precision.index[-1])


def _estimate(result: Any, covariances: tuple[Any, ...], contrast: np.ndarray) -> dict[str, float]:
    # Newey-West errors allow for correlation and unequal spread, but they are too small for a
    # class with few shapes, where the classical ones hold. The larger of the two is safe in both.
    variance = max(contrast @ covariance @ contrast for covariance in covariances)
    error = np.sqrt(max(variance, TIMER_PRECISION**2))
    log_ratio = contrast @ result.params.to_numpy()
    margin = stats.t.ppf(0.975, result.df_resid) * error
    effect, low, high = np.expm1(log_ratio + np.array([0, -margin, margin]))
    p_value = stats.t.cdf(log_ratio / error, result.df_resid)
    return {"effect": effect, "low": low, "high": high, "p_value": p_value}


def _judge(table: pd.DataFrame) -> pd.DataFrame:
    """`significant` holds after a Bonferroni correction over the run; `material` is also large."""
    significant = table.p_value * len(table) < 0.01
    significant &= table.high < 0
    return table.assign(significant=significant, material=significant & (table.effect <= -MATERIAL))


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
    if fixed := [name for name in DIMENSIONS if name not in moving]:
        caveats.append(
            f"The alignment of {wording.listing(fixed)} never varies, so its effect cannot be "
            "separated from the rest."
        )
    return caveats


def _inseparable(table: pd.DataFrame) -> list[str]:
    return [
        f"Alignment {wording.listing(rows.alignment)} of {name} cannot be separated from size "
        "and tile padding at these sizes."
        for name, rows in table[table.effect.isna()].groupby("dimension")
    ]
