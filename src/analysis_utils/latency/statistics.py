"""Medians, ratios and drift of request times, allowing for queues and lengths (docs/latency.md)."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import signal, special, stats

from analysis_utils.errors import InputError
from analysis_utils.latency.records import TOKENS
from analysis_utils.stats import beyond_median_interval, design_matrix, timer_resolution

ALPHA = 0.05
FEWEST = 6
"""With fewer requests, even their range is no 95% interval for the median."""
PERCENTILES = (90, 95, 99)
MOST_STRETCHES = 30
_STRETCH = 8
"""A stretch lasts this many correlation times, so that it hardly depends on the one before."""
MATTERS = 0.2
"""Groups are called alike only where the interval rules out a difference this large."""
_DRIFT_THAT_MATTERS = 1.5
"""As a factor from start to end. It puts either end about `MATTERS` from the median."""
_LONG_RUN = 100
_CLEAR_COURSE = 20
"""A line or a step explains a run if the requests around it count as this many independent ones."""

DRIFT_FORMULA = "np.log(seconds) ~ position"
DRIFT_COLUMNS = ["name", "change", "low", "high", "drifts"]

FEWEST_STRETCHES = 3
"""A run counts as at least this many independent requests: a line needs three points."""
_SURE = {False: special.ndtri(0.95), True: special.ndtri(0.75)}
"""The evidence that a correlation needs. A line hides much of it, so there less will do."""


def fewest_for(percentile: int) -> int:
    """The sample in which a value above the percentile is all but sure (97.5%) to occur."""
    return int(np.ceil(np.log(ALPHA / 2) / np.log(percentile / 100)))


def describe(seconds: np.ndarray, resolution: float) -> dict[str, float]:
    """The median with its order-statistic interval, and the percentiles that the sample bears.

    `seconds` is in the order of the run, since neighbours that are alike count for less.
    """
    ordered, n = np.sort(seconds), len(seconds)
    median, independent = np.median(ordered), n / correlation_time(seconds)
    wider = widening(n, independent)
    row = {"count": n, "independent": independent}
    row |= {"median_seconds": median, "mean_seconds": ordered.mean()}
    row |= dict.fromkeys(["low", "high", "log_error", "mean_margin"], np.nan)
    row["least_error"] = resolution / median / np.sqrt(12)
    for percentile in PERCENTILES:
        enough = independent >= fewest_for(percentile)
        row[f"p{percentile}"] = np.percentile(ordered, percentile) if enough else np.nan
    if n > 1:
        critical = special.stdtrit(n - 1, 1 - ALPHA / 2)
        row["mean_margin"] = wider * critical * ordered.std(ddof=1) / np.sqrt(n)
    if (outside := beyond_median_interval(n, ALPHA)) is not None:
        ends = ordered[[outside, -1 - outside]]
        reach = np.log(ends / median) * wider
        if independent < n / 2 and (found := course(seconds)):
            # The level moved, but not at random. The interval holds its whole path, with
            # room for two groups that ran one after the other along the same path.
            margin = 0.9 * abs(found.change) + found.margin
            reach = np.array([-margin, margin])
        low, high = ends if wider == 1 else median * np.exp(reach)
        # If most requests read 3 ms in whole ms, the median is anywhere from 2.5 to 3.5.
        row["low"] = min(low, median - resolution / 2)
        row["high"] = max(high, median + resolution / 2)
        # McKean and Schrader's standard error; tied values must not make it zero.
        z = -special.ndtri(special.bdtr(outside, n, 0.5))
        row["log_error"] = max(np.ptp(reach) / (2 * z), row["least_error"])
    return row


@dataclass(frozen=True)
class Course:
    """A steady or a sudden change along a run, in log seconds."""

    change: float
    change_margin: float
    margin: float
    """Of the level at any one time. Both margins are of 95%."""
    at: float | None
    """The position of a sudden change, from 0 to 1. None for a steady one."""


def course(seconds: np.ndarray) -> Course | None:
    """The line or the one step that fits best, unless the times still wander around it."""
    logs, n = np.log(seconds), len(seconds)
    if n < _CLEAR_COURSE:
        return None
    before = np.arange(FEWEST, n - FEWEST + 1)
    sums = np.cumsum(logs - logs.mean())[before - 1]
    split = before[np.argmax(sums**2 / (before * (n - before)))]
    shapes = {None: np.linspace(0, 1, n), split / n: (np.arange(n) >= split).astype(float)}
    fits = {at: stats.linregress(shape, logs) for at, shape in shapes.items()}
    at = max(fits, key=lambda own: abs(fits[own].rvalue))
    rest = (logs - fits[at].intercept - fits[at].slope * shapes[at]).round(12)
    alike = correlation_time(np.exp(rest))
    # A queue's spells also fit a step now and then, but leave correlation or much scatter.
    if n / alike < _CLEAR_COURSE or alike > 2:
        return None
    critical = special.ndtri(1 - ALPHA / 2) * np.sqrt(alike)
    margin = critical * rest.std() * np.sqrt(np.pi / 2 / n)
    return Course(fits[at].slope, critical * fits[at].stderr, margin, at)


def sudden_changes(samples: dict[str, np.ndarray]) -> pd.DataFrame:
    """As `drift`, for the groups whose time changed in one step, with its position `at`."""
    rows = []
    for name, seconds in samples.items():
        found = course(seconds) if correlation_time(seconds) > 2 else None
        # The best of many places was chosen, so the usual margin is far too small a test.
        # In a short run, one spell of a queue also looks like a step.
        margins = 3 if len(seconds) >= _LONG_RUN else 12
        if found and found.at and abs(found.change) > margins * found.change_margin:
            tick = np.log1p(timer_resolution(seconds) / np.median(seconds))
            ends = found.change + np.array([0, -1, 1]) * max(found.change_margin, tick)
            rows.append((name, *np.expm1(ends), True, found.at))
    return pd.DataFrame(rows, columns=[*DRIFT_COLUMNS, "at"])


def block_medians(seconds: np.ndarray, stretches: int | None = None) -> pd.DataFrame:
    """Medians of stretches of the run: by default up to 30, long enough to be independent."""
    if stretches is None:
        alike = correlation_time(seconds, around_a_line=True)
        room = len(seconds) / (_STRETCH * alike if alike > 1 else 1)
        stretches = int(np.clip(room, FEWEST_STRETCHES, MOST_STRETCHES))
    blocks = np.array_split(seconds, min(len(seconds), stretches))
    return pd.DataFrame(
        {
            "position": (np.arange(len(blocks)) + 0.5) / len(blocks),
            "seconds": list(map(np.median, blocks)),
            "resolution": timer_resolution(seconds),
        }
    )


def drift_regressions(samples: dict[str, np.ndarray]) -> dict[str, Any]:
    """For each group with enough requests, a line through the log of its `block_medians`."""
    from statsmodels.regression.linear_model import OLS

    return {
        name: OLS.from_formula(DRIFT_FORMULA, block_medians(seconds)).fit()
        for name, seconds in samples.items()
        if len(seconds) >= FEWEST
    }


def drift(regressions: dict[str, Any]) -> pd.DataFrame:
    """Each group's predicted change from the start of the run to its end.

    The intervals hold together. A regression's response must be the natural log of its seconds.
    """
    rows = []
    for name, result in regressions.items():
        if not np.allclose(result.model.endog, np.log(result.model.data.frame.seconds)):
            raise InputError(f"Drift needs np.log(seconds), not {result.model.endog_names}.")
        start, end = design_matrix(result, pd.DataFrame({"position": [0.0, 1.0]})).to_numpy()
        if np.array_equal(start, end):
            raise InputError("No term of the formula depends on position, so it shows no drift.")
        test = result.t_test(end - start)
        interval = test.conf_int(ALPHA / len(regressions))[0]
        # Rounded times hide a change of one tick, however well they fit the line.
        frame = result.model.data.frame
        tick = np.log1p(np.median(frame.get("resolution", 0) / frame.seconds))
        effect = test.effect.item()
        interval = min(interval[0], effect - tick), max(interval[1], effect + tick)
        change, low, high = np.expm1([effect, *interval])
        rows.append((name, change, low, high, low > 1e-9 or high < -1e-9))
    return pd.DataFrame(rows, columns=DRIFT_COLUMNS).astype({"drifts": bool})


def is_steady(changes: pd.DataFrame) -> pd.Series:
    """For each row of `drift`: whether a change that matters is ruled out."""
    is_bounded = (1 + changes.high <= _DRIFT_THAT_MATTERS) & (
        1 + changes.low >= 1 / _DRIFT_THAT_MATTERS
    )
    return ~changes.drifts & is_bounded


def correlation_time(seconds: np.ndarray, around_a_line: bool = False) -> float:
    """How many requests in a row are worth one independent request. 1 if they seem independent.

    With `around_a_line`, a steady drift is taken out first.
    """
    from statsmodels.tsa.stattools import acf

    n, fitted = len(seconds), 1 + around_a_line
    if n < 2 * FEWEST_STRETCHES:
        return 1.0
    ranks = stats.rankdata(signal.detrend(np.log(seconds)).round(12) if around_a_line else seconds)
    if np.ptp(ranks) == 0:
        return 1.0
    by_lag = acf(ranks, nlags=n // 2)
    # Fitting a mean or a line takes up some of the correlation, and these terms give it back.
    if by_lag[1] + fitted / n < _SURE[around_a_line] / np.sqrt(n):
        return 1.0
    neighbours = by_lag[1] + (fitted + (2 + fitted) * by_lag[1]) / n
    # A short run rarely shows a queue's longest spells, so allow one standard error more.
    neighbours = min(neighbours + np.sqrt((1 - by_lag[1] ** 2) / n), 1 - 1 / n)
    from_neighbours = (1 + neighbours) / (1 - neighbours)
    from_all_lags = 2 * by_lag[np.minimum.accumulate(by_lag) > 0].sum() - 1
    return min(max(from_neighbours, from_all_lags), n / FEWEST_STRETCHES)


def widening(count: int, independent: float) -> float:
    """The factor by which a 95% interval grows when only so many of the requests count."""
    if independent == count:
        return 1.0
    few, many = special.stdtrit([independent - 1, count - 1], 0.975)
    return np.sqrt(count / independent) * few / many


def lengths(requests: pd.DataFrame) -> pd.DataFrame:
    """The counts of tokens that any request states; NaN where one does not."""
    counts = requests.filter(list(TOKENS))
    return counts.where((counts > 0) & (counts < 1e9)).dropna(axis=1, how="all")


def per_token(requests: pd.DataFrame) -> pd.Series:
    """The seconds for each token after the first."""
    known = requests.reindex(columns=["seconds", "first_token_seconds", "output_tokens"])
    further = (known.output_tokens - 1).where(known.output_tokens > 1)
    return (known.seconds - known.first_token_seconds) / further


def token_regression(requests: pd.DataFrame) -> Any | None:
    """One group's time on those of its lengths that vary. Its scatter may grow with them."""
    from statsmodels.regression.linear_model import OLS

    data = lengths(requests).assign(seconds=requests.seconds).dropna()
    terms: list[str] = []
    for name in reversed(data.columns.drop("seconds")):  # if both move together, the output
        if len(data) >= FEWEST and np.linalg.matrix_rank(data[[*terms, name]].diff()[1:]) > len(
            terms
        ):
            terms.append(name)
    return (
        OLS.from_formula(f"seconds ~ {' + '.join(terms)}", data).fit("pinv", "HC1")
        if terms
        else None
    )


def at_lengths(
    requests: pd.DataFrame, fit: Any | None, common: pd.Series
) -> tuple[np.ndarray, float]:
    """One group's times as if every request had the common lengths, and the added log error."""
    observed, mean = lengths(requests).filter(common.index), requests.seconds.mean()
    if observed.columns.empty:
        return requests.seconds.to_numpy(), 0.0
    slopes, errors = np.transpose([_slope(requests, observed[name], fit) for name in observed])
    shift = (common[observed.columns] - observed.mean()).to_numpy()
    offsets = np.vstack([(observed - observed.mean()).fillna(0), shift])
    predicted = np.maximum(mean + offsets @ slopes, mean / 100)
    seconds = requests.seconds.to_numpy() * predicted[-1] / predicted[:-1]
    moved = (common[observed.columns] - observed.median()).to_numpy()
    return seconds, float(np.linalg.norm(moved * errors) / predicted[-1])


def _slope(requests: pd.DataFrame, tokens: pd.Series, fit: Any | None) -> tuple[float, float]:
    """Seconds for one more token, and their standard error, from the surest source."""
    is_input = tokens.name == "input_tokens"
    first = requests.get("first_token_seconds", pd.Series(np.nan))
    # With nothing else known, these tokens take anything from none of the time to all of it.
    most = (first if is_input and first.notna().any() else requests.seconds).mean() / tokens.mean()
    estimates = [(most / 2, most / np.sqrt(12))]
    if fit is not None and tokens.name in fit.params:
        independent = fit.nobs / correlation_time(fit.resid.to_numpy())
        error = fit.bse[tokens.name] * widening(fit.nobs, independent)
        # A few odd lengths set the slope alone, and then leave no residual to doubt it by.
        plain = np.sqrt(fit.scale * fit.normalized_cov_params.loc[tokens.name, tokens.name])
        estimates.append((np.clip(fit.params[tokens.name], 0, None), max(error, plain)))
    if not is_input and len(decoding := per_token(requests).dropna()) >= FEWEST:
        independent = len(decoding) / correlation_time(decoding.to_numpy())
        estimates.append((max(decoding.median(), 0), decoding.std() / np.sqrt(independent)))
    return min(estimates, key=lambda estimate: estimate[1])
