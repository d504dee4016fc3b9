"""Each measurement's loss, split among the causes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats
from statsmodels.genmod.families import Binomial
from statsmodels.genmod.generalized_linear_model import GLM

from analysis_utils.gemm import settings
from analysis_utils.gemm.model import proofs
from analysis_utils.gemm.model.fitting import Fit
from analysis_utils.gemm.model.prediction import locate
from analysis_utils.gemm.shapes import CAUSES, DIMENSIONS, SIZES, Floats, flops
from analysis_utils.gemm.sweeps import checked_seconds, labels
from analysis_utils.threads import one_blas_thread

_PADDING = ["tile", "wave"]


def explain(fit: Fit, table: pd.DataFrame) -> pd.DataFrame:
    query = locate(fit, table)
    query = query.assign(seconds=checked_seconds(table, query), kernel=labels(table, "kernel"))
    return split(fit, query).set_axis(table.index)


def split(fit: Fit, query: pd.DataFrame) -> pd.DataFrame:
    """For located shapes with their `seconds` and `kernel`."""
    if not fit.own_noise:
        return _split(fit, query, fit.noise)
    noise = [fit.noise_of(series) for series in fit.series.index]
    code = query.series.map(dict(zip(fit.series.index, map(noise.index, noise), strict=True)))
    parts = [_split(fit, alike, noise[i]) for i, alike in query.groupby(code)]
    return pd.concat(parts).loc[query.index]


def _split(fit: Fit, query: pd.DataFrame, noise: proofs.Noise) -> pd.DataFrame:
    seconds, is_measured = query.seconds.to_numpy(), query.distance.to_numpy() == 0
    near = fit.shapes[["baseline", "larger", "rounding", "class_gap"]].iloc[query.nearest]
    stages = fit.cost.stages(query)
    larger = np.where(is_measured, near.larger, -1)
    proven = proofs.excess(fit.shapes, larger, seconds, noise)
    shortfall = np.log(seconds) - stages.ideal.to_numpy() - near.baseline.to_numpy()
    total = np.maximum(shortfall, proven)
    parts = _parts(fit, query, stages, total, proven, noise)

    # Noise alone fills the last two, so they must stand out further.
    sigmas = [settings.CAUSE_SIGMAS] * 4 + [settings.DIP_SIGMAS] * 2
    least = np.maximum(list(map(noise.threshold, sigmas)), 1.5 * near[["rounding"]].to_numpy())
    stands_out = parts >= least
    is_matched = np.isin(query.nearest, fit.matches.index) & is_measured
    stands_out["alignment"] &= fit.cost.penalties.is_material(query) | is_matched
    # The column holds the class's average. Where it all loses more, the cause is the same.
    surplus = (near.class_gap.to_numpy() * is_measured - parts.alignment).clip(0)
    goes_with_its_class = (surplus > 0) & (parts.unexplained - surplus < least[:, -1])
    stands_out["alignment"] |= goes_with_its_class & (total >= least[:, 0])
    stands_out["unexplained"] &= ~goes_with_its_class
    is_beaten = (proven > 0) & (stands_out.alignment | (proven - parts.alignment >= least[:, 0]))
    stands_out.loc[is_beaten, _PADDING] = False
    is_open = (proven > 0) & ~stands_out.any(axis=1)
    stands_out.loc[is_open, stands_out.columns.difference(_PADDING)] = True

    # Each cause takes its share of what those before it left, so alignment's is its effect.
    shares = np.exp(parts - parts.cumsum(axis=1)) * -np.expm1(-parts)
    cause = shares.where(stands_out, -1).idxmax(axis=1).where(stands_out.any(axis=1))
    attainable = flops(query) / seconds / 1e12 * np.exp(np.where(proven > 0, total, shortfall))
    about = pd.DataFrame({"attainable": attainable, "loss": -np.expm1(-total)})
    return about.join(shares).assign(cause=cause)


def _parts(
    fit: Fit,
    query: pd.DataFrame,
    stages: pd.DataFrame,
    total: Floats,
    proven: Floats,
    noise: proofs.Noise,
) -> pd.DataFrame:
    """The log time `total`, given to the model's terms for as long as it lasts."""
    near = fit.shapes[["seconds", "switch", "larger", "kernel"]].iloc[query.nearest]
    seconds, is_measured = query.seconds.to_numpy(), query.distance.to_numpy() == 0
    matched = fit.matches.gap.reindex(query.nearest, fill_value=0).to_numpy() * is_measured
    alignment = np.minimum(np.maximum(stages.misalignment.to_numpy(), matched), total)
    left = total - alignment

    asked_kernel, typical = query.kernel.to_numpy(), near.seconds.to_numpy()
    beaten_by = fit.shapes.kernel.to_numpy()[near.larger]
    usually = np.where(proven > 0, proven - np.log(seconds / typical) - alignment, 0)
    # Misalignment brings its own change of kernel about.
    is_other = _differs(asked_kernel, beaten_by) & (query.variant.to_numpy() == 0)
    switch = np.maximum(near.switch.to_numpy(), usually * is_other)
    switch = np.maximum(switch, proofs.step_cost(query, fit.boundaries, "kernel_switch"))
    is_outrun = is_measured & _differs(asked_kernel, near.kernel.to_numpy())
    switch = np.clip(switch + np.log(seconds / typical).clip(0) * is_outrun, 0, left)

    # Padding cannot make a shape slower than a larger one, nor one that waits for something else.
    room = (left - np.maximum(switch, proven - alignment)) * (stages.bound == "compute").to_numpy()
    tile = np.maximum(stages.tile.to_numpy(), proofs.step_cost(query, fit.boundaries, "tile"))
    padding = np.column_stack([tile, stages.wave]).clip(0)
    padding *= np.clip(room / np.maximum(padding.sum(axis=1), 1e-12), 0, 1)[:, None]

    rest = np.maximum(left - switch - padding.sum(axis=1), 0)
    spread = _disagreement(fit, query)
    erratic = max(settings.ERRATIC, noise.threshold(settings.DIP_SIGMAS))
    varies = (spread > 0) & (spread >= np.minimum(rest / 2, erratic))
    columns = [alignment, *padding.T, switch, rest * varies, rest * ~varies]
    return pd.DataFrame(dict(zip(CAUSES, columns, strict=True)), query.index)


def _differs(kernel: np.ndarray, other: np.ndarray) -> np.ndarray:
    return (kernel != other) & (kernel != "") & (other != "")


def _disagreement(fit: Fit, query: pd.DataFrame) -> Floats:
    """The log ratio of the slowest to the fastest measurement of each shape; 0 if alone."""
    seen = fit.rows.seconds.groupby(fit.row_shape).agg(["min", "max"]).iloc[query.nearest]
    seconds = query.seconds.to_numpy()
    spread = np.log(np.maximum(seen["max"], seconds) / np.minimum(seen["min"], seconds))
    return spread.to_numpy() * (query.distance.to_numpy() == 0)


def without_their_shape(rows: pd.DataFrame, is_told: pd.Series) -> pd.DataFrame:
    """For explained rows, of which these dips go with a condition: no term of the model is why."""
    is_moved = is_told & (rows.cause != "not_reproducible")
    for cause in rows.cause[is_moved].unique():
        if cause != "unexplained":
            is_its = is_moved & (rows.cause == cause)
            rows.loc[is_its, "unexplained"] += rows.loc[is_its, cause]
            rows.loc[is_its, cause] = 0.0
    return rows.assign(cause=rows.cause.mask(is_moved, "unexplained"))


def rivals_of(fit: Fit, cause: pd.Series, in_regime: np.ndarray) -> pd.DataFrame:
    """A column for each of `shapes.RIVALS`, for the fit's rows with these causes."""
    shapes, shape = fit.shapes, fit.row_shape
    is_switch, is_erratic = cause == "kernel_switch", cause == "not_reproducible"
    # Where the kernel's name changes, the switch was seen and not inferred.
    is_seen = is_switch & (fit.rows.kernel != "")
    is_open = (is_switch & ~is_seen) | is_erratic | (cause == "unexplained")
    is_slow = is_open.groupby(shape).all().to_numpy()
    has_dip = cause.notna().groupby(shape).all().to_numpy()

    in_a_stretch = shapes.stretch.to_numpy()[shape] >= 0
    few_pairs = fit.matches.groupby(shapes.series).gap.transform("size") < settings.PLATEAU - 1
    is_one_off = np.isin(shape, fit.matches.index[few_pairs]) & (cause == "alignment")
    in_every_sweep = proofs.step_cost(shapes, fit.boundaries, "kernel_switch")[shape] > 0
    is_one_off |= is_seen & ~in_a_stretch & ~in_every_sweep
    lasts = _never_recovers(shapes, is_slow)[shape]
    is_round = (is_slow & _is_roundest(shapes, has_dip))[shape]
    may_be_throttled = ~_is_slow_at_any_time(fit) | has_a_low_clock(fit.rows)
    return pd.DataFrame(
        {
            "throttling": is_erratic | ((is_open | is_one_off) & may_be_throttled),
            "cache": is_open & (in_regime | lasts),
            "stride": is_open & ~in_a_stretch & ~in_regime & is_round,
        }
    )


def has_a_low_clock(rows: pd.DataFrame) -> np.ndarray:
    """A shape that draws more power is throttled whenever it runs, so repeats cannot show that."""
    if "clock_mhz" not in rows:
        return np.zeros(len(rows), bool)
    usual = rows.clock_mhz.groupby(rows.device).transform("median")
    return (rows.clock_mhz < (1 - settings.MATERIAL) * usual).to_numpy()


def _is_slow_at_any_time(fit: Fit) -> np.ndarray:
    """Whether a row's shape, or its slow stretch, was timed on separate occasions.

    Throttling follows the clock. It explains any rows that ran one after the other.
    """
    rows = fit.shapes[["sweep", "stretch"]].iloc[fit.row_shape].reset_index(drop=True)
    rows = rows.assign(shape=fit.row_shape, seconds=fit.rows.seconds, order=fit.rows.order)
    timed = rows.sort_values("order").drop_duplicates(["shape", "seconds"])
    before = timed.groupby("sweep")[["shape", "stretch"]].shift()
    of_shape = (timed["shape"] != before["shape"]).groupby(timed["shape"]).sum()
    of_stretch = (timed.stretch != before.stretch).groupby(timed.stretch).sum()
    is_scattered = rows.stretch.map(of_stretch) >= settings.SEPARATE_TIMES
    return ((rows["shape"].map(of_shape) > 1) | ((rows.stretch >= 0) & is_scattered)).to_numpy()


def _never_recovers(shapes: pd.DataFrame, is_slow: np.ndarray) -> np.ndarray:
    """Whether every larger shape of the sweep is slow too, as once the cache is outgrown."""
    is_slow = is_slow | (shapes.stretch >= 0).to_numpy()
    backwards = pd.Series(is_slow[::-1]).groupby(shapes.sweep.to_numpy()[::-1]).cummin()
    return backwards.to_numpy()[::-1] & (shapes.along != "").to_numpy()


def _is_roundest(shapes: pd.DataFrame, has_dip: np.ndarray) -> np.ndarray:
    """Whether a size holds a large power of two that no larger one of its sweep gets away with."""
    found, sweep = np.zeros(len(shapes), bool), shapes.sweep.to_numpy()
    for name in DIMENSIONS:
        size = shapes[name].to_numpy()
        power = size & -size
        harmless = pd.Series(np.where(has_dip, 0, power)[::-1]).groupby(sweep[::-1]).cummax()
        is_rounder = power > shapes.assign(power=power).groupby("sweep").power.transform("min")
        is_row_length = (shapes.contiguous == "") | shapes.contiguous.str.contains(name)
        is_suspect = (power >= settings.STRIDE) & (power > harmless.to_numpy()[::-1])
        found |= is_suspect & (is_rounder & is_row_length).to_numpy()
    return found


COLUMNS = ["op", "series", "dimension", "onset", "low", "high", "slow_tflops", "fast_tflops"]
COLUMNS += ["first_slow", "fit_by_size", "fit_by_order", "rival"]
SLOW = ["kernel_switch", "not_reproducible", "unexplained"]
"""The causes of the dips that count: those that the cost model does not predict."""
_MOST_ROWS = 20_000


@dataclass(frozen=True)
class Regimes:
    table: pd.DataFrame
    regressions: dict[str, Any]
    """By series, the statsmodels results."""


@one_blas_thread()
def find_regimes(rows: pd.DataFrame) -> Regimes:
    """From the explained rows of a run."""
    rows = rows[
        ["op", "series", "setup", "along", "order", "tflops", "attainable", "cause", *SIZES]
    ]
    rows = rows.assign(slow=rows.cause.isin(SLOW))
    found, regressions = [], {}
    has_enough = rows.groupby("series").slow.transform("sum") >= 2 * settings.PLATEAU
    for series, of_series in rows[has_enough].groupby("series"):
        of_series = _thinned(of_series)
        fits = {
            name: regression(of_series, name) for name in SIZES if of_series[name].nunique() > 2
        }
        fits = {name: fit for name, fit in fits.items() if _onset_is_inside(fit, of_series, name)}
        if not fits:
            continue
        best = max(map(pseudo_r2, fits.values()))
        equals = [name for name, fit in fits.items() if pseudo_r2(fit) > best - 1e-6]
        name = _likeliest(equals, _thinned(rows[rows.setup == of_series.setup.iloc[0]]), of_series)
        regressions[series] = fits[name]
        found.append(_described(fits[name], of_series, name))
    return Regimes(pd.DataFrame(found, columns=COLUMNS), regressions)


def regression(rows: pd.DataFrame, size: str) -> Any:
    """The logistic regression of `slow` on one column's logarithm.

    Each outcome counts as all but certain, so that a sharp onset still has a finite slope.
    """
    doubt = 1 / (len(rows) + 2)
    data = rows.assign(slow=rows.slow.astype(float).clip(doubt, 1 - doubt))
    return GLM.from_formula(f"slow ~ np.log({size})", data, family=Binomial()).fit()


def pseudo_r2(fit: Any) -> float:
    """McFadden's: the share of the deviance that the regression explains."""
    return float(1 - fit.deviance / fit.null_deviance)


def _thinned(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.sample(_MOST_ROWS, random_state=0) if len(rows) > _MOST_ROWS else rows


def _onset_is_inside(fit: Any, rows: pd.DataFrame, name: str) -> bool:
    """Whether size tells slow from fast, with mostly fast shapes below and mostly slow on top."""
    intercept, slope = fit.params
    if slope <= 0 or fit.pvalues.iloc[1] > settings.SIGNIFICANCE:
        return False
    is_above = np.log(rows[name]) >= -intercept / slope
    fewest = min(rows[name][is_above].nunique(), rows[name][~is_above].nunique())
    if fewest < settings.PLATEAU or pseudo_r2(fit) < settings.REGIME_FIT:
        return False
    above = rows[is_above]
    return bool(above.slow[above[name] >= above[name].median()].mean() > 0.5)


def _likeliest(names: list[str], setup: pd.DataFrame, rows: pd.DataFrame) -> str:
    """Of sizes that grow together, the one that also fits the setup's other operations best."""
    if len(names) == 1:
        return names[0]
    swept_first = sorted(names, key=lambda name: name != rows.along.mode()[0])
    return max(swept_first, key=lambda name: round(pseudo_r2(regression(setup, name)), 6))


def _described(fit: Any, rows: pd.DataFrame, name: str) -> dict[str, Any]:
    intercept, slope = fit.params
    onset, sizes = -intercept / slope, np.log(np.unique(rows[name]))
    gradient = np.array([1, onset]) / slope
    margin = stats.norm.ppf(0.975) * np.sqrt(gradient @ fit.cov_params().to_numpy() @ gradient)
    by_order = pseudo_r2(regression(rows.assign(order=rows.order.rank()), "order"))
    slow = rows[rows.slow & (np.log(rows[name]) >= onset)]
    return {
        "op": rows.op.iloc[0],
        "series": rows.series.iloc[0],
        "dimension": name,
        "onset": round(np.exp(onset)),
        # It lies between two measured sizes, and is known no better than that.
        "low": round(np.exp(min(onset - margin, sizes[sizes < onset].max()))),
        "high": round(np.exp(max(onset + margin, sizes[sizes >= onset].min()))),
        "slow_tflops": slow.tflops.median(),
        "fast_tflops": slow.attainable.median(),
        "first_slow": rows[name][rows.slow].min(),
        "fit_by_size": pseudo_r2(fit),
        "fit_by_order": by_order,
        "rival": "cache" if pseudo_r2(fit) > by_order + settings.REGIME_FIT else None,
    }


def slow_periods(rows: pd.DataFrame) -> pd.Series:
    """For rows with a `modelled` throughput: the log time lost to the slow period that each ran in.

    It is 0 outside any, and wherever the order of measurement follows the sizes.
    """
    found = pd.Series(0.0, rows.index)
    timed = rows.sort_values("order")
    if len(timed) < settings.MANY_SHAPES or _follows_on(timed["shape"]):
        return found
    excess = np.log(timed.modelled / timed.tflops)
    if not _follows_on(excess):
        return found
    # A median of consecutive rows keeps what time does, and drops what single shapes do.
    level = excess.rolling(2 * settings.PLATEAU + 1, center=True, min_periods=1).median()
    level -= level.quantile(0.1)
    return level.where(level >= settings.MATERIAL, 0.0).reindex(rows.index)


def _follows_on(values: pd.Series) -> bool:
    """Whether each value is like the one before it, beyond chance."""
    if values.round(9).iloc[1:-1].nunique() < 2:
        return False
    test = stats.spearmanr(values.iloc[:-1], values.iloc[1:], alternative="greater")
    return bool(test.pvalue < settings.SIGNIFICANCE)
