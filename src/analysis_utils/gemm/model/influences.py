"""Which of the user's columns the times of one series depend on, and by how much.

1. Take each row's log time, less what the cost model expects of its shape.
2. Regress that on a column, beside the sweep's level, the trend with size and the classes.
3. The column counts if it holds both among the rows and in the changes from each row to the next.
   Two things that merely drift along a sweep pass the first test, and fail the second.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import linalg, optimize, stats

from analysis_utils.gemm import settings
from analysis_utils.gemm.alignment.terms import NEGLIGIBLE, RANK_TOLERANCE, alignable, full_speed
from analysis_utils.gemm.given import Column
from analysis_utils.gemm.model.fitting import Fit
from analysis_utils.gemm.shapes import HELD, Floats, flops

_MOST_COLUMNS = 3
_MOST_KNOTS = 200
_MOST_SEARCHED = 3000
_FEWEST_FREE = 2
_MUCH_WAITING = 0.4  # of a call's time, for the launch or for memory
_WAITING = "__when_waiting"


@dataclass(frozen=True, eq=False)
class Influence:
    """One column in one series."""

    column: Column
    series: str
    terms: pd.DataFrame
    """By row, the column as the regression has it. No name of a term holds the user's code."""
    lost: pd.Series
    """By row, the log time lost against the column's better values; all 0 if none shows."""
    explained: float
    """Its share of the variance that the shapes leave over."""
    is_separable: bool = True
    """False if the column all but follows the size or the class, so that its slope is open."""


class LeftOver:
    """One series' log times, without all that its shapes account for."""

    def __init__(self, fit: Fit, rows: pd.DataFrame) -> None:
        position = fit.row_shape[rows.index]
        order = np.argsort(position, kind="stable")  # along each sweep
        self._rows, self._shape = rows.iloc[order], position[order]
        self._shapes = shapes = fit.shapes.iloc[self._shape].set_axis(self._rows.index)
        self._series, self._noise = str(rows.series.iloc[0]), fit.noise.judged
        effects = fit.alignment.effects
        self._is_costly = self._series in {
            *effects.series[effects.material],
            *fit.shapes.series[fit.matches.index],
        }
        self._basis = np.empty((len(rows), 0))
        self._take_out(_shape_terms(shapes))
        expected = shapes.ideal + shapes.tile + shapes.wave
        self._time = (np.log(self._rows.seconds) - expected).to_frame()
        self._shape_basis = self._basis
        self._stems: set[str] = set()
        self.bystanders: list[Column] = []
        """The columns that go with the time, but in a way in which they cannot be its cause."""

    def _rest(self, terms: pd.DataFrame) -> Floats:
        """What neither the sweeps' levels nor the terms so far account for."""
        centred = (terms - terms.groupby(self._shapes.sweep).transform("mean")).to_numpy(float)
        return centred - self._basis @ (self._basis.T @ centred)

    def _directions(self, terms: pd.DataFrame) -> Floats:
        rest = self._rest(terms)
        rest = rest[:, np.abs(rest).max(axis=0, initial=0) > NEGLIGIBLE]
        return linalg.orth(rest, RANK_TOLERANCE) if rest.size else rest

    def _take_out(self, terms: pd.DataFrame) -> None:
        self._basis = np.hstack([self._basis, self._directions(terms)])

    def influences(
        self, controls: Sequence[Column], tried: Sequence[Column], level: float
    ) -> list[Influence]:
        """The controls, and then those columns that explain more, the strongest first."""
        chosen: dict[Column, tuple[pd.DataFrame, float]] = {}
        assumed, open_ones = [], set[Column]()
        for column in filter(self._varies, controls):
            terms = self._terms(column)
            test = self._test(column, terms)
            is_shown = test.among_rows < settings.SHOWN_CONTROL and test.is_within_reach
            if not is_shown and self._is_a_steady_clock(column):
                assumed.append(self._by_the_clock(column))
            elif test.is_possible:
                if not is_shown and not self._is_separable(terms):
                    open_ones.add(column)
                chosen[column] = self._accepted(column, terms, test.explained * is_shown)
        waiting = {column: self._terms(column) for column in filter(self._varies, tried)}
        for _ in range(_MOST_COLUMNS):
            tests = {column: self._test(column, terms) for column, terms in waiting.items()}
            linked = [column for column, test in tests.items() if test.shows_a_link(level)]
            if not (passed := [c for c in linked if self._can_cause_it(c, tests[c])]):
                self.bystanders += linked
                break
            # Of a clock and a flag that says the same, the named condition is the better answer.
            best = max(passed, key=lambda c: (round(tests[c].explained, 2), bool(c.sort)))
            chosen[best] = self._accepted(best, waiting.pop(best), tests[best].explained)
        # A clock that is low at just the misaligned sizes leaves nothing over to test it on.
        if self._is_costly and not chosen.keys() - set(controls):
            hidden = [c for c in waiting if c.sort and self._goes_with_the_classes(c)]
            chosen |= {column: (waiting[column], 0.0) for column in hidden[:1]}
            open_ones |= set(hidden)
        lost = self._lost({column: terms for column, (terms, share) in chosen.items() if share})
        nothing = pd.Series(0.0, self._rows.index)
        return assumed + [
            Influence(
                column,
                self._series,
                terms,
                lost.get(column, nothing),
                share,
                column not in open_ones,
            )
            for column, (terms, share) in chosen.items()
        ]

    def _can_cause_it(self, column: Column, test: "_Test") -> bool:
        """Less power is a slow kernel's doing, unless misaligned sizes run at full speed too."""
        if not test.is_within_reach or test.has_the_right_sign:
            return test.is_within_reach
        time, cost = self._time.iloc[:, 0], self._shapes.misalignment
        is_fast = time[cost >= settings.MATERIAL] < time[cost == 0].median() + settings.CHANGED
        return column.sort == "heat" and is_fast.sum() >= max(3, len(is_fast) / 20)

    def _is_separable(self, terms: pd.DataFrame) -> bool:
        """Whether every combination of the terms varies enough beside the shapes."""
        whole = linalg.orth((terms - terms.mean()).to_numpy(), RANK_TOLERANCE)
        least = linalg.svdvals(self._rest(pd.DataFrame(whole, terms.index))).min()
        return bool(least**2 >= 1 / settings.MOST_INFLATION)

    def _is_a_steady_clock(self, column: Column) -> bool:
        values = self._values(column)
        return column.is_a_clock and values.max() <= (1 + settings.STEADY_CLOCK) * values.min()

    def _by_the_clock(self, column: Column) -> Influence:
        """Too little variation to fit a slope to, which would then take up any dip nearby."""
        values = self._values(column)
        lost = np.log(values.quantile(0.9, "higher") / values).fillna(0)
        slope = np.linalg.lstsq(self._rest(lost.to_frame()), self._rest(self._time), NEGLIGIBLE)[0]
        share = np.clip(slope.item(), 0, 1) if self._directions(lost.to_frame()).size else 1
        return Influence(column, self._series, lost.to_frame()[[]], share * lost, 0.0)

    def _values(self, column: Column) -> pd.Series:
        """A clock that was read between two calls may be the idle one, and counts as missing."""
        values = column.values[self._rows.index]
        if not column.is_a_clock:
            return values
        drop, time = np.log(values.quantile(0.75) / values), self._time.iloc[:, 0]
        return values.mask((drop > np.log(2)) & (time - time.quantile(0.25) < drop / 2))

    def is_same_for_classes(self, columns: Sequence[Column]) -> bool:
        return not any(map(self._goes_with_the_classes, filter(self._varies, columns)))

    def _varies(self, column: Column) -> bool:
        return self._values(column).nunique() > 1

    def _accepted(
        self, column: Column, terms: pd.DataFrame, explained: float
    ) -> tuple[pd.DataFrame, float]:
        if explained and not column.has_levels and not column.is_a_clock:
            terms = terms.join(self._threshold(column, terms))
        if explained:
            terms = terms.join(self._where_it_waits(column, terms))
        self._take_out(terms)
        return terms, explained

    def _terms(self, column: Column) -> pd.DataFrame:
        values, stem = self._values(column), self._stem(column.name)
        if column.has_levels:
            names = values.map("{:g}".format) if column.is_numeric else values
            levels = sorted(names.unique())
            codes = [_word(level) for level in levels]
            if len(set(codes)) < len(codes):
                codes = [str(place) for place in range(len(levels))]
            flags = {f"{stem}_is_{c}": names == n for c, n in zip(codes, levels, strict=True)}
            return pd.DataFrame(flags).iloc[:, 1:].astype(float)
        # Time is inversely proportional to a clock, so its logarithm has a coefficient of 1.
        if values.min() > 0:
            terms = np.log(values.fillna(values.median())).to_frame(f"{stem}_log")
        else:
            terms = values.fillna(values.median()).to_frame(stem)
        if values.isna().any():
            terms[f"{stem}_missing"] = values.isna().astype(float)
        return terms

    def _stem(self, name: str) -> str:
        stem = f"{HELD}_{_word(name)}"
        while stem in self._stems:
            stem += "_"
        self._stems.add(stem)
        return stem

    def _threshold(self, column: Column, terms: pd.DataFrame) -> pd.DataFrame:
        """A step or a bend, as where a GPU throttles from 83 degrees on, if one clearly fits."""
        values = self._values(column)
        values = values.fillna(values.median())
        if len(values) < settings.MANY_SHAPES:
            return terms[[]]
        count = min(_MOST_KNOTS, _MOST_KNOTS * _MOST_SEARCHED // len(values) + 5)
        knots = np.unique(values.quantile(np.linspace(0.05, 0.95, count), "lower"))
        past = values.to_numpy()[:, None] - knots
        options = pd.DataFrame(np.hstack([past > 0, past.clip(0)]), values.index, dtype=float)
        own = self._directions(terms)
        time, rest = (x - own @ (own.T @ x) for x in map(self._rest, (self._time, options)))
        gains = (time[:, 0] @ rest) ** 2 / np.maximum((rest**2).sum(axis=0), NEGLIGIBLE)
        best = int(gains.round(12).argmax())
        left = max(1 - gains[best] / max((time**2).sum(), NEGLIGIBLE), NEGLIGIBLE)
        # Schwarz's criterion, with one parameter for the height and two for the place.
        if -len(values) * np.log(left) < 3 * np.log(len(values)):
            return terms[[]]
        how = "above" if best < len(knots) else "beyond"
        stem = terms.columns[0].removesuffix("_log")
        return options[[best]].set_axis(
            [f"{stem}_{how}_{_word(f'{knots[best % len(knots)]:g}')}"], axis=1
        )

    def _where_it_waits(self, column: Column, terms: pd.DataFrame) -> pd.DataFrame:
        """A call that waits for memory hardly feels the clock, so the slope may differ there."""
        speed = flops(self._shapes) / np.exp(self._shapes.ideal)
        waiting = 1 - speed / speed.max()
        if waiting.max() < _MUCH_WAITING or len(waiting) < settings.FEWEST_DENSE:
            return terms[[]]
        time = self._rest(self._time)[:, 0]
        slopes = linalg.pinv(self._rest(terms), atol=NEGLIGIBLE) @ time
        lost = self._above_the_best(column, terms @ slopes)
        stem = f"{terms.columns[0]}{_WAITING}"
        # A broken line in the share of waiting, since a roofline has a knee.
        ramps = {
            f"{stem}_{start}": (waiting - start / 100).clip(0, 0.2) for start in (0, 20, 40, 60)
        }
        more = pd.DataFrame(ramps).mul(lost, axis=0)
        left = [
            max(time @ time - ((self._directions(each).T @ time) ** 2).sum(), NEGLIGIBLE)
            for each in (terms, terms.join(more))
        ]
        is_better = len(time) * np.log(left[0] / left[1]) > len(ramps) * np.log(len(time))
        return more if is_better else terms[[]]

    def _above_the_best(self, column: Column, fitted: pd.Series) -> pd.Series:
        """Against the column's better values. A row without a value stays as it is."""
        known = fitted.where(self._values(column).notna() | column.has_levels)
        return (known - known.quantile(0.1, "lower")).fillna(0)

    def _test(self, column: Column, terms: pd.DataFrame) -> "_Test":
        # Repeats under the same condition share their shape's misfit, so they count once.
        keys = pd.DataFrame({"shape": self._shape, "value": self._values(column)})
        is_new = ~keys.duplicated().to_numpy()
        directions, time = self._directions(terms)[is_new], self._rest(self._time)[is_new, 0]
        used = self._basis.shape[1] + self._shapes.sweep.nunique()
        free = len(time) - used - directions.shape[1]
        if free < _FEWEST_FREE or not directions.size:
            return _Test(is_possible=free >= _FEWEST_FREE)
        explained, among_rows, fitted = _f_test(time, directions, free)
        # Differences of independent errors are correlated, which makes F half again as large.
        in_changes = _f_test(np.diff(time), np.diff(directions, axis=0), free, inflation=1.5)[1]
        rest = self._rest(self._scale(column))[is_new, 0] if column.slower_when else 0 * fitted
        has_the_right_sign = bool(column.slower_when * (rest @ fitted) >= 0)
        values = self._values(column)
        slopes = linalg.pinv(self._rest(terms)[is_new], atol=NEGLIGIBLE) @ fitted
        is_within_reach = np.ptp(terms[values.notna()] @ slopes) <= column.most_lost(values)
        return _Test(True, explained, among_rows, in_changes, has_the_right_sign, is_within_reach)

    def _scale(self, column: Column) -> pd.DataFrame:
        values = self._values(column)
        return values.fillna(values.median()).to_frame()

    def _goes_with_the_classes(self, column: Column) -> bool:
        """Whether misaligned and aligned sizes mostly ran under different values."""
        shapes, values = self._shapes, self._values(column)
        for name in alignable(shapes):
            is_slow = shapes[f"align_{name}"] < full_speed(shapes)
            slow, fast = values[is_slow].dropna(), values[~is_slow].dropna()
            if min(len(slow), len(fast)) < settings.PLATEAU - 1:
                continue
            if column.has_levels:
                shares = [side.value_counts(normalize=True) for side in (slow, fast)]
                overlap = pd.concat(shares, axis=1).fillna(0).min(axis=1).sum()
                is_apart = overlap < 1 - settings.MOST_OF and fast.nunique() <= len(fast) / 3
            else:
                above = stats.mannwhitneyu(slow, fast).statistic / len(slow) / len(fast)
                is_apart = min(above, 1 - above) < (1 - settings.MOST_OF) / 5
            if column.slower_when:
                change = column.slower_when * (slow.median() - fast.median())
                is_apart &= change > settings.MATERIAL * abs(fast.median())
            if is_apart:
                return True
        return False

    def _lost(self, chosen: dict[Column, pd.DataFrame]) -> dict[Column, pd.Series]:
        """From one robust fit to all the columns, so that dips with another cause do not count."""
        if not chosen:
            return {}
        self._basis = self._shape_basis
        terms = pd.concat(chosen.values(), axis=1)
        own, time = self._directions(terms), self._rest(self._time)[:, 0]
        design = np.hstack([own, self._basis, np.ones((len(time), 1))])
        start = np.linalg.lstsq(design, time, rcond=NEGLIGIBLE)[0]
        spread = stats.median_abs_deviation(time - design @ start, scale="normal")
        found = optimize.least_squares(
            lambda slopes: design @ slopes - time,
            start,
            jac=lambda _: design.copy(),  # scipy rescales it in place
            loss="soft_l1",
            f_scale=max(spread, settings.FINEST_SCALE),
        )
        # A term that the shapes already stand for gets no slope.
        to_slopes = linalg.pinv(self._rest(terms), atol=NEGLIGIBLE)
        slopes = pd.Series(to_slopes @ own @ found.x[: own.shape[1]], terms.columns)
        # An adjusted row may not become far faster than the others: all would be dips beside it.
        too_fast = pd.Series(found.fun, terms.index)
        too_fast = too_fast.where(too_fast > settings.DIP_SIGMAS * max(spread, self._noise), 0)
        lost = {}
        for column, its in chosen.items():
            parts = its * slopes[its.columns]
            is_extra = parts.columns.str.contains(_WAITING, regex=False)
            fitted = self._above_the_best(column, parts.loc[:, ~is_extra].sum(axis=1))
            fitted += parts.loc[:, is_extra].sum(axis=1)
            lost[column] = fitted - np.minimum(too_fast, fitted.clip(lower=0))
        return lost


@dataclass(frozen=True)
class _Test:
    is_possible: bool
    """Whether there are enough rows."""
    explained: float = 0.0
    among_rows: float = 1.0
    in_changes: float = 1.0
    has_the_right_sign: bool = True
    """A slow kernel draws less power and so runs at a higher clock. Neither is its cause."""
    is_within_reach: bool = True
    """A clock that is 1% lower is not why a call takes half again as long."""

    def shows_a_link(self, level: float) -> bool:
        return max(self.among_rows, self.in_changes) < level


def _f_test(
    response: Floats, terms: Floats, free: int, inflation: float = 1.0
) -> tuple[float, float, Floats]:
    """The share of the variance that the terms explain, its p-value, and the fitted values."""
    fitted = terms @ np.linalg.lstsq(terms, response)[0]
    explained, left = fitted @ fitted, max(((response - fitted) ** 2).sum(), NEGLIGIBLE**2)
    ratio = explained / terms.shape[1] / (left / free) / inflation
    return explained / (explained + left), stats.f.sf(ratio, terms.shape[1], free), fitted


def _shape_terms(shapes: pd.DataFrame) -> pd.DataFrame:
    """The trend with size and the alignment classes, as finely as so many shapes allow."""
    count = len(shapes.drop_duplicates(["batch", "m", "n", "k"]))
    work = np.log(flops(shapes)) - np.log(flops(shapes)).mean()
    terms = {f"work {power}": work**power for power in range(1, 1 + min(count // 8, 3))}
    for name in alignable(shapes):
        classes = shapes[f"align_{name}"]
        if count < settings.FEWEST_DENSE:
            classes = classes < full_speed(shapes)
        terms |= {f"{name} {level}": classes == level for level in classes.unique()}
    return pd.DataFrame(terms | {"misalignment": shapes.misalignment}).astype(float)


def _word(text: str) -> str:
    """Only what may stand in a name, so that nothing of the user's is ever evaluated."""
    return re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_")[:30] or "blank"
