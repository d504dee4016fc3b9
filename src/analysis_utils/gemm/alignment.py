"""What each alignment class costs: one statsmodels regression per series (docs/gemm.md).

notebooks/gemm_alignment.ipynb walks through these functions in order.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from scipy import linalg, stats
from statsmodels.regression.linear_model import WLS
from statsmodels.robust.robust_linear_model import RLM
from statsmodels.stats.sandwich_covariance import cov_hac

from analysis_utils import wording
from analysis_utils.gemm import grids
from analysis_utils.gemm.shapes import (
    DIMENSIONS,
    SIZES,
    VECTOR_BYTES,
    element_bytes,
    flops,
    has_neighbour,
    padding,
)

MATERIAL = 0.05
"""A smaller loss is estimated and listed, but never called a finding or a dip."""

EFFECT_COLUMNS = ["series", "op", "dimension", "dimensions", "alignment", "reference", "shapes"]
EFFECT_COLUMNS += ["effect", "low", "high", "p_value"]
_TILES = (32, 64, 128, 256)
_MOST_BLOCKS = 60
_FEWEST_DENSE = 24
_SPARE_ROWS = 5
_OUTLIER_SIGMAS = 4
_OWN_VARIANCE = 15
# A class is inseparable once the controls inflate the variance of its effect this much.
_MOST_INFLATION = 25
_TIMER_PRECISION = 1e-4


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
        cuts = [_with_controls(cut) for cut in grids.cuts(own)]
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


def design(shapes: pd.DataFrame) -> pd.DataFrame:
    """The shapes of one series, with the response and the controls as columns.

    Of a grid, that is its typical sweep: hundreds of sweeps over the same sizes are no more
    evidence on what sets those sizes apart than one sweep without noise.
    """
    if (grid := grids.large_sweeps(shapes)) is not None:
        typical = _with_controls(grids.typical_sweep(grid))
        if varying(typical) and has_room(typical):
            return typical
    return _with_controls(shapes)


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


def _with_controls(shapes: pd.DataFrame) -> pd.DataFrame:
    shapes = _dense_part(shapes)
    work = np.log(flops(shapes))
    columns = {"log_tflops": np.log(shapes.tflops), "log_work": work - work.mean()}
    for name, tile in product(DIMENSIONS, _TILES):
        columns[f"pad_{name}_{tile}"] = padding(shapes[name].to_numpy(), tile)
    data = shapes.join(pd.DataFrame(columns | {"block": _blocks(shapes)}))
    return _with_worse_alignment(data)


def _dense_part(shapes: pd.DataFrame) -> pd.DataFrame:
    """Without the sizes that lie far apart, if the others hold every class.

    A lone 513 differs from 512 by a tile as well, which no smooth control can make up for.
    """
    cell = shapes.groupby([shapes.sweep, np.ceil(shapes["size"] / 64)]).sweep.transform("size")
    dense = shapes[(cell >= 4) & (shapes.along != "")]
    classes = [f"align_{name}" for name in DIMENSIONS]
    is_whole = dense[classes].nunique().equals(shapes[classes].nunique())
    is_enough = _FEWEST_DENSE <= len(dense) < 0.75 * len(shapes)
    return dense if is_whole and is_enough else shapes


def _with_worse_alignment(data: pd.DataFrame) -> pd.DataFrame:
    """Add `align_nk` if the worse of n and k explains the timings better than each on its own.

    Libraries pick a kernel that both allow, so two misaligned sizes often cost no more than one.
    """
    if (
        not {"n", "k"} <= varying(data).keys()
        or (data[["align_n", "align_k"]] < _full_speed(data)).all(axis=1).mean() < 0.1
    ):
        return data
    options = [data, data.assign(align_nk=np.minimum(data.align_n, data.align_k))]
    if not has_room(data):
        return data
    with warnings.catch_warnings(action="ignore"):
        return min(options, key=lambda own: WLS.from_formula(formula(own), own).fit().aic)


def _full_speed(data: pd.DataFrame) -> float:
    """The alignment at which tensor cores usually need no slower kernel, in elements."""
    return max(VECTOR_BYTES / (element_bytes(data.dtype.iloc[0]) or 2), 2)


def _blocks(data: pd.DataFrame) -> pd.Series:
    """Stretches of a sweep that end on a tile boundary, each of which gets its own level.

    Classes are then compared only between neighbours, which share their tiles, waves and kernel.
    """
    lengths = data.sweep.value_counts()
    sweep = data.sweep.where(data.sweep.isin(lengths.index[: _MOST_BLOCKS // 2]), -1)
    size = data["size"].where((data.along != "") & (sweep >= 0), 1)
    most = max(min(_MOST_BLOCKS, len(data) / 5), sweep.nunique())
    if data.sweep.nunique() > 1:  # a cut across a grid has many short sweeps
        most = max(most, min(2 * sweep.nunique(), _MOST_BLOCKS) * (lengths.max() < 10))
    width, place = 64, np.column_stack([sweep, size])
    while (
        len((blocks := np.unique(np.ceil(place / [1, width]), axis=0, return_inverse=True))[0])
        > most
    ):
        width *= 2
    return pd.Series(blocks[1].ravel(), data.index)


def varying(data: pd.DataFrame) -> dict[str, list[str]]:
    """The dimensions whose alignment varies, each with all those that move along with it."""
    names = [name for name in DIMENSIONS if data[f"align_{name}"].nunique() > 1]
    if "align_nk" in data:
        return {name: [name] for name in ("m", "nk") if name in [*names, "nk"]}
    groups: dict[str, list[str]] = {}
    for name in sorted(names, key=lambda name: -data[f"align_{name}"].nunique()):
        decides = (
            o for o in groups if data.groupby(f"align_{o}")[f"align_{name}"].nunique().max() == 1
        )
        groups.setdefault(next(decides, name), []).append(name)
    return {name: sorted(group, key=DIMENSIONS.index) for name, group in groups.items()}


def formula(data: pd.DataFrame) -> str:
    """The model for a design: alignment classes, then controls for size and for padding."""
    classes = [f"C(align_{name})" for name in varying(data)]
    if _needs_no_controls(data):
        return "log_tflops ~ " + " + ".join([*classes, "C(block)"])
    size = _size_terms(data)
    if np.ptp(data.log_work) > np.log(1.5):
        size += ["I(log_work ** 2)", "I(log_work ** 3)"][: max(_spare_rows(data), 0)]
    return "log_tflops ~ " + " + ".join(classes + size + _padding_terms(data))


def _needs_no_controls(data: pd.DataFrame) -> bool:
    """Whether each block holds a few all but equal sizes, one of each class.

    No slope can then be told from the classes, and none could add up to a finding.
    """
    if (
        data.sweep.nunique() < 2
        or data.duplicated(["block", *(f"align_{d}" for d in DIMENSIONS)]).any()
    ):
        return False
    ends = data.groupby("block")["size"].agg(["min", "max"])
    is_in_one_tile = np.ceil(ends["min"] / 64) == np.ceil(ends["max"] / 64)
    return bool((is_in_one_tile & (ends["max"] < (1 + MATERIAL / 2) * ends["min"])).all())


def has_room(data: pd.DataFrame) -> bool:
    """Whether there are enough shapes for the terms of `formula`."""
    return _spare_rows(data) >= 0


def _spare_rows(data: pd.DataFrame) -> int:
    classes = sum(data[f"align_{name}"].nunique() - 1 for name in varying(data))
    controls = data.block.nunique() + len(_size_terms(data)) + len(_padding_terms(data))
    return len(data) - _SPARE_ROWS - classes - controls


def _size_terms(data: pd.DataFrame) -> list[str]:
    terms = ["C(block)"] * (data.block.nunique() > 1) + ["log_work"]
    if (data.along == "").any() or data.sweep.nunique() > _MOST_BLOCKS // 2:
        terms += [f"np.log({name})" for name in SIZES if data[name].nunique() > 1]
    return terms


def _padding_terms(data: pd.DataFrame) -> list[str]:
    """Padding that blocks and size do not already stand for."""
    terms: list[str] = []
    spans = data.groupby("block")[DIMENSIONS].agg(["min", "max"])
    for name in DIMENSIONS:
        for tile in _TILES:
            term = f"pad_{name}_{tile}"
            crosses_a_tile = (
                np.ceil(spans[name, "min"] / tile) < np.ceil(spans[name, "max"] / tile)
            ).any()
            is_new = not any(np.allclose(data[term], data[other]) for other in terms)
            if crosses_a_tile and np.ptp(data[term]) > 0 and is_new:
                terms.append(term)
    return terms


def robust_weights(model: str, data: pd.DataFrame) -> pd.Series:
    """A weight for each shape: 0 for an outlier, else one over the variance of its kind.

    Misaligned sizes run other kernels, which scatter differently, so odd sizes, sizes below
    16 bytes and all others each get their own variance where there are enough of them.
    """
    if len(data) < 2 * _SPARE_ROWS:
        return pd.Series(1.0, data.index)
    plain = WLS.from_formula(model, data)
    data = data.loc[plain.data.row_labels]
    columns = [f"align_{name}" for name in varying(data)]
    kind = np.digitize(data[columns].min(axis=1).fillna(64), [2, _full_speed(data)])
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
    return (own if own.max() > 2 * own.min() else pooled).clip(lower=_TIMER_PRECISION)


def _median_deviation(residual: pd.Series) -> float:
    return residual.abs().median() / stats.norm.ppf(0.75)


def _root_mean_square(residual: pd.Series) -> float:
    return np.sqrt((residual**2).mean())


def effects(result: Any) -> pd.DataFrame:
    """Each class against the best-aligned one, from a least-squares fit with `C(align_…)` terms.

    An effect that the design cannot separate from the other terms is NaN.
    """
    data = result.model.data.frame.loc[result.model.data.row_labels]
    if not varying(data) or result.df_resid < _SPARE_ROWS - 2:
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
    error = np.sqrt(max(variance, _TIMER_PRECISION**2))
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
