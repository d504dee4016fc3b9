"""Two analysed runs, matched row by row. Changes are in speed: -0.05 is 5% slower."""

from collections.abc import Iterator
from itertools import product

import numpy as np
import pandas as pd
from scipy import stats
from statsmodels.stats.multitest import multipletests

from analysis_utils.comparing.base import clear_loss, is_a_gain, is_a_loss, names_differ
from analysis_utils.errors import InputError
from analysis_utils.gemm.implementations import paired
from analysis_utils.gemm.results import GemmResults
from analysis_utils.gemm.shapes import SIZES
from analysis_utils.runs import Results
from analysis_utils.stats import median_interval
from analysis_utils.wording import listing

_MEASURES = ["group", "seconds", "error", "tick", "problem"]
FALSE_DISCOVERIES = 0.05
_FEWEST = 6
_LEAST_NOISE = 0.002
_NO_STRAY = -0.5  # in real repeats of a sweep, single shapes lost up to 40%
_BY_CHANCE = 0.01
_SHORTEST_BAND = 3  # two strays often lie side by side
_MOST = 0.75
_TYPICAL = 3  # standard deviations from the median
_TAILS = 4  # Student's degrees of freedom: timing noise has far heavier tails than a normal


def matched(baseline: Results, other: Results) -> tuple[list[str], pd.DataFrame, pd.DataFrame]:
    """The columns that pair rows, the rows that are in both runs, and those `only_in` one."""
    old, new = baseline.measures_beside(other), other.measures_beside(baseline)
    names = f"{baseline.run.name} and {other.run.name}"
    keys = [name for name in old if name not in _MEASURES and name in new]
    if old.duplicated(keys).any() or new.duplicated(keys).any():
        raise InputError(
            f"{names}: only one has several data types, layouts or devices, so their rows cannot "
            "be paired."
        )
    old, new = (measures.reindex(columns=[*keys, *_MEASURES]) for measures in (old, new))
    every = old.merge(new, "outer", keys, suffixes=("_before", ""), indicator="side")
    both, alone = every[every.side == "both"].reset_index(drop=True), every[every.side != "both"]
    if both.empty:
        raise InputError(f"{names}: no {listing(keys)} is in both, so there is nothing to compare.")
    both = both.assign(
        gain=np.log(both.seconds_before / both.seconds),
        error=np.hypot(both.error_before, both.error),
        tick=np.fmax(both.tick_before, both.tick).fillna(0),
    )
    is_old = alone.side == "left_only"
    alone = alone[keys].assign(
        group=alone.group_before.where(is_old, alone.group),
        only_in=np.where(is_old, "baseline", "run"),
    )
    return keys, judge_rows(both), alone


def judge_rows(rows: pd.DataFrame) -> pd.DataFrame:
    """Add `change` and `verdict`. Rows without their own `error` share that of their group."""
    by_group = rows.gain.groupby(rows.group)
    spread = by_group.transform(_spread).fillna(_spread(rows.gain))
    noise = np.maximum(spread, np.maximum(rows.tick, _LEAST_NOISE))
    p = 2 * stats.t.sf((rows.gain / noise).abs(), _TAILS)
    p = np.where(rows.error.notna(), 2 * stats.norm.sf((rows.gain / rows.error).abs()), p)
    is_real = multipletests(np.nan_to_num(p, nan=1), FALSE_DISCOVERIES, "fdr_bh")[0]
    verdict = np.where(is_real, np.where(rows.gain < 0, "slower", "faster"), "within noise")
    return rows.assign(change=np.expm1(rows.gain), verdict=verdict)


def _spread(gain: pd.Series) -> float:
    if len(gain) < _FEWEST:
        return np.nan
    spread = stats.median_abs_deviation(gain, scale="normal")
    # If half the rows changed, that measures the change. The tightest third then shows the noise.
    ordered, third = np.sort(gain), len(gain) // 3
    tightest = (ordered[third:] - ordered[:-third]).min() / (2 * stats.norm.ppf(2 / 3))
    return tightest if len(gain) >= 30 and tightest < spread / 5 else spread


def overall(rows: pd.DataFrame, alpha: float = 0.05) -> dict[str, float]:
    """The typical change, with an interval where the rows bear one.

    Neighbouring shapes share errors, which order statistics ignore. So a sweep's interval is at
    least as wide as that of the paired regression, which also compares implementations.
    """
    gain, margin = np.sort(rows.gain), np.array([-1, 1]) * stats.norm.isf(alpha / 2)
    centre, bounds = np.median(gain), median_interval(gain, alpha)
    if set(SIZES) <= set(rows) and len(rows) >= _FEWEST:
        # Strays and parts that changed on their own are judged apart, by `slower_parts`.
        reach = _TYPICAL * max(stats.median_abs_deviation(gain, scale="normal"), _LEAST_NOISE)
        typical = paired.regress(rows.gain[(rows.gain - centre).abs() <= reach], alpha)
        low, high = centre + np.array([typical.low, typical.high]) - typical.mean
        bounds = (min(bounds[0], low), max(bounds[1], high))
    # The mean is more precise, but it is typical of a group only if the rows agree with it.
    agree = ((rows.gain - gain.mean()).abs() < 4 * rows.error).all()
    if rows.error.notna().all() and (agree or rows.group.is_unique or np.isnan(bounds[0])):
        centre = gain.mean()
        bounds = centre + margin * np.linalg.norm(rows.error) / len(rows)
    return dict(zip(["change", "low", "high"], np.expm1([centre, *bounds]), strict=True))


def judge_groups(rows: pd.DataFrame, threshold: float) -> pd.DataFrame:
    """Each group's change, and whether it regressed or improved: as a whole, or in many rows."""
    found, alpha = [], 0.05 / rows.group.nunique()
    for name, group in rows.groupby("group"):
        beyond = group.verdict[group.change.abs() >= threshold]
        slower, faster = (beyond == "slower").sum(), (beyond == "faster").sum()
        change = overall(group, alpha)
        regressed = is_a_loss(change, threshold) or _is_lopsided(slower, faster, len(group), alpha)
        improved = is_a_gain(change, threshold) or _is_lopsided(faster, slower, len(group), alpha)
        found.append(
            {
                "name": name,
                "rows": len(group),
                **change,
                "slower": (group.verdict == "slower").sum(),
                "faster": (group.verdict == "faster").sum(),
                "regressed": regressed,
                "improved": improved and not regressed,
            }
        )
    return pd.DataFrame(found).sort_values("change", kind="stable")


def _is_lopsided(one_way: int, other_way: int, rows: int, alpha: float) -> bool:
    """Real repeats have a few outliers too, but about as many each way."""
    chance = stats.binom.cdf(other_way, one_way + other_way, 0.5)
    return bool(one_way >= 0.05 * rows and chance < alpha / 10)


def slower_parts(rows: pd.DataFrame, threshold: float) -> pd.DataFrame:
    """For sweeps: in each group, the shapes that lost more than strays do, whatever the rest did.

    The part `regressed` if chance is ruled out. Otherwise it must be timed again.
    """
    found = []
    for name, group in rows.groupby("group"):
        lost = (group.verdict == "slower") & (group.change <= -threshold)
        if not lost.any():
            continue
        is_large = lost & (group.change <= -clear_loss(threshold))
        candidates = [_most_concentrated(group, lost), *_bands(group, lost)]
        where, part, chance, tried = min(candidates, key=lambda each: each[2])
        anywhere = chance * tried * rows.group.nunique()
        regressed = anywhere < _BY_CHANCE
        is_suspect = anywhere < FALSE_DISCOVERIES
        is_suspect |= chance < _BY_CHANCE and is_large[part].mean() > 0.5
        if not regressed and (repeated := is_large & group.error.notna()).any():
            where, part, regressed = "", repeated, True
        if not regressed and not is_suspect:
            # Strays go both ways, so they add little to the time of the whole sweep.
            added = (group.seconds - group.seconds_before)[group.verdict != "within noise"].sum()
            is_costly = added >= threshold * group.seconds_before.sum()
            where, part = "", lost & (is_costly | (group.change <= _NO_STRAY))
        if part.any():
            found.append((name, where, part.sum(), group.change[part].median(), regressed))
    parts = pd.DataFrame(found, columns=["name", "where", "rows", "change", "regressed"])
    return parts.astype({"regressed": bool})


def _most_concentrated(group: pd.DataFrame, lost: pd.Series) -> tuple[str, pd.Series, float, int]:
    """The range of a size in which most shapes lost, and that chance explains least.

    That is its name, its shapes, the chance, and the number of ranges that were tried.
    """
    tallies = pd.concat(_ranges(group, lost))
    chance = stats.hypergeom.sf(tallies.lost - 1, len(group), lost.sum(), tallies.shapes)
    chance = np.where((tallies.lost >= 2) & (tallies.lost >= _MOST * tallies.shapes), chance, 1)
    best = tallies.iloc[chance.argmin()]
    sizes, value = group[best.dimension], best.name
    part = {"=": sizes == value, "≥": sizes >= value, "≤": sizes <= value}[best.sign]
    return f"{best.dimension} {best.sign} {value:,}", part, chance.min(), len(tallies)


def _ranges(group: pd.DataFrame, lost: pd.Series) -> Iterator[pd.DataFrame]:
    """By each value of each size: the `shapes` at, above and below it, and how many `lost`."""
    for name in SIZES:
        at = lost.groupby(group[name]).agg(shapes="size", lost="sum")
        for sign, tally in {"=": at, "≥": at[::-1].cumsum(), "≤": at.cumsum()}.items():
            yield tally.assign(dimension=name, sign=sign)


def _bands(group: pd.DataFrame, lost: pd.Series) -> Iterator[tuple[str, pd.Series, float, int]]:
    """Like `_most_concentrated`: neighbouring sizes that lost, in all sweeps or in one."""
    varying = [name for name in SIZES if group[name].nunique() > 1]
    for name, is_one_sweep, step in product(varying, [False, True], [1, 2]):
        fixed = [other for other in varying if other != name and is_one_sweep]
        # A step of two bridges one size that noise hid, but never leads into the next sweep.
        place = group.groupby([*fixed, name]).ngroup()
        place += step * group.groupby(fixed).ngroup() if fixed else 0
        share = lost.groupby(place).mean()
        hit = share.index[share >= _MOST].to_numpy()
        for band in np.split(hit, np.flatnonzero(np.diff(hit) > step) + 1):
            if len(band) < _SHORTEST_BAND:
                continue
            part = place.between(band[0], band[-1])
            if lost[part].mean() >= _MOST:
                low, high = group.loc[part, varying].min(), group.loc[part, varying].max()
                sizes = [f"{other} = {low[other]:,}" for other in fixed]
                where = listing([f"{name} from {low[name]:,} to {high[name]:,}", *sizes])
                chance = stats.hypergeom.sf(
                    lost[part].sum() - 1, len(group), lost.sum(), part.sum()
                )
                yield where, part, chance, 2 * len(group)


def gpu_of(results: Results) -> str:
    """The one GPU that a GEMM run names; or nothing."""
    if not isinstance(results, GemmResults):
        return ""
    name, *others = results.model.devices
    return "" if others else name


def different_gpus(baseline: Results, other: Results) -> tuple[str, str] | None:
    """What to call the two, if their names or their SM counts differ."""
    if not (isinstance(baseline, GemmResults) and isinstance(other, GemmResults)):
        return None
    old, new = gpu_of(baseline), gpu_of(other)
    if old and new:
        return (old, new) if names_differ(old, new) else None
    first, second = (results.model.hardware for results in (baseline, other))
    if not (first.sms and second.sms) or first.sms == second.sms:
        return None
    # A sweep at one m fixes only tile height × SM count, so a multiple is no other GPU.
    if max(first.sms, second.sms) % min(first.sms, second.sms) == 0:
        return None
    return old or f"a GPU with {first.sms} SMs", new or f"a GPU with {second.sms} SMs"
