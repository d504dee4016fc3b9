"""Who works longer than their peers, and when: steadily, in a spell, periodically or once.

The method, for a grid of seconds with a row for each rank and a column for each step:

1. A cell's *excess* is the logarithm of its work over the median of the usual peers in that step.
   So whatever all ranks share, such as a long batch, cancels.
2. The noise is the scatter of the excess from one step to the next, without outliers.
3. A pattern must pass two tests, each corrected for the number of ranks. Its size must stand out
   from the noise. And the other ranks' pauses must be too rare to have formed it by chance.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
import pandas as pd
from scipy import stats

SLOWER = 1.1
"""Healthy GPUs differ by a few percent, so a rank or a stage counts as slow from this factor on."""
FEWEST_STEPS = 3
_LEAST = np.log(SLOWER)
_FALSE_ALARMS = 0.01
_BY_CHANCE = 0.02
_SIGMAS = 3
_OUTLIER = 4
_MOSTLY = 0.75
_HEALTHY_SPREAD = 0.04
"""Up to this standard deviation, lasting differences among many ranks are those of any fleet."""
_MANY = 16

Kind = Literal["steady", "spell", "periodic", "often", "pause"]


@dataclass(frozen=True)
class Pattern:
    kind: Kind
    row: int
    steps: list[int]
    """Those in which it was slow."""
    factor: float
    """Over its peers, in a typical one of those steps."""
    period: int = 0
    is_lasting: bool = False
    """Whether it held in most steps, or still held when the recording ended."""


class Pace:
    def __init__(self, work: pd.DataFrame, peers: pd.Series, chores: pd.DataFrame) -> None:
        """`work` may have gaps. Rows with the same label in `peers` should work equally long.

        `chores` holds the part of the work that is known to be occasional, such as a checkpoint.
        """
        logs = np.log(work)
        groups = [rows for _, rows in logs.groupby(peers) if len(rows) > 1]
        rough = _joined([_over(rows, rows.index) for rows in groups], logs)
        self.noise, self._freedom = _noise(rough, len(groups))
        """The standard deviation of one cell's excess."""
        self.usual = {rows.index[0]: self._usual(rough.loc[rows.index]) for rows in groups}
        """By a group's first row: the rows against which that group is judged."""
        self.excess = _joined([_over(rows, self.usual[rows.index[0]]) for rows in groups], logs)
        self._judged = self.excess[self.excess.count(axis=1) >= FEWEST_STEPS]
        share = (chores / work).reindex_like(self._judged).fillna(0).clip(upper=0.999)
        self._plain = self._judged + np.log1p(-share)
        """Without the chores: a few that happen to fill most steps make no slow rank."""

    def _usual(self, rough: pd.DataFrame) -> pd.Index:
        """The rows around the median. If a quarter or more are clearly faster, it is those."""
        levels = rough.median(axis=1).dropna().sort_values(kind="stable")
        if len(levels) < 3:
            return rough.index
        clear = _SIGMAS * 1.25 * self.noise / np.sqrt(max(rough.count(axis=1).median(), 1))
        base = levels.iloc[(len(levels) - 1) // 2]
        gaps = np.diff(levels)
        for size in range(max(2, -(-len(levels) // 4)), len(levels) // 2 + 1):
            is_apart = gaps[size - 1] >= max(clear, _LEAST / 2)
            if is_apart and base - levels.iloc[:size].median() >= _LEAST:
                base = levels.iloc[:size].median()
                break
        return levels.index[(levels - base).abs() < max(_LEAST, clear)]

    @cached_property
    def levels(self) -> pd.DataFrame:
        """By row: the `factor` of its work over its peers', `low` and `high`.

        That is in its slow steps if those last, and else in its ordinary ones. The intervals hold
        for all rows together, at 99%.
        """
        excess = self._plain.copy()
        for found in self.patterns:
            if found.kind not in ("steady", "pause"):
                is_left_out = excess.columns.isin(found.steps) != found.is_lasting
                excess.loc[found.row, is_left_out] = np.nan
        return self._levels(excess).fillna(self._overall)

    @cached_property
    def _overall(self) -> pd.DataFrame:
        return self._levels(self._plain)

    def _levels(self, excess: pd.DataFrame) -> pd.DataFrame:
        away = excess.sub(excess.median(axis=1), axis=0).abs()
        scatter = np.fmax(self.noise, (1.4826 * away.median(axis=1)).where(away.count(axis=1) > 5))
        kept = excess.where(away.le(_OUTLIER * scatter.fillna(self.noise), axis=0))
        level = kept.mean(axis=1).fillna(excess.median(axis=1))
        error = scatter.fillna(self.noise) / np.sqrt(kept.count(axis=1).clip(lower=1))
        margin = self._critical(len(excess)) * error
        return np.exp(
            pd.DataFrame({"factor": level, "low": level - margin, "high": level + margin})
        )

    def _critical(self, tests: float) -> float:
        return float(stats.t.isf(_FALSE_ALARMS / 2 / max(tests, 1), self._freedom))

    @property
    def least(self) -> float:
        """The excess from which a row is slow. One of 512 healthy GPUs may pass `SLOWER`."""
        return max(_LEAST, self._slowest_healthy)

    @cached_property
    def _slowest_healthy(self) -> float:
        levels = np.log(self._overall.factor)
        if len(levels) < _MANY:
            return 0.0
        usual = levels[levels.index.isin(np.concatenate(list(self.usual.values())))]
        spread = min(stats.median_abs_deviation(usual, scale="normal"), _HEALTHY_SPREAD)
        return float(stats.norm.isf(_FALSE_ALARMS / len(levels)) * spread)

    @property
    def slightly_slow(self) -> pd.Series:
        """The factors of the rows that are surely slower, but by too little to count as slow."""
        levels = self.levels.drop([p.row for p in self.patterns if p.kind != "pause"])
        is_slower = np.log(levels.low) >= max(_LEAST / 2, self._slowest_healthy)
        return levels.factor[is_slower & (np.log(levels.factor) < 1.2 * self.least)]

    @property
    def lighter(self) -> pd.Series:
        """The factors of the rows that work clearly less than their peers."""
        levels = self.levels
        return levels.factor[(np.log(levels.factor) <= -self.least) & (levels.high < 1)]

    @cached_property
    def patterns(self) -> list[Pattern]:
        """A row has at most one that is no pause, and one with all its pauses."""
        found = []
        late = self._judged.ge(self._late).any(axis=1) | self._suspects
        for row, cells in self._judged[late].iterrows():
            cells, plain = cells.dropna(), self._plain.loc[row].dropna()
            main = self._periodic(row, plain) or self._steady(row, plain) or self._spell(row, plain)
            main = main or self._periodic(row, cells) or self._often(row, cells, plain)
            if main:
                found.append(main)
                cells[main.steps] -= np.log(main.factor)
            if len(paused := cells[cells >= self._late]):
                found.append(Pattern("pause", row, paused.index.tolist(), _factor(paused)))
        return found

    @property
    def _late(self) -> float:
        """The excess from which a single step stands out."""
        return max(_LEAST, _SIGMAS * self.noise)

    @cached_property
    def _runs(self) -> pd.DataFrame:
        """For each row, the `first` and `last` step of the stretch in which it is slowest."""
        full = max(1.5 * _LEAST, 2 * self.noise)
        scores = (self._plain.clip(-full, full) - full / 2).fillna(0)
        total, best = np.zeros(len(scores)), np.zeros(len(scores))
        start, first, last = (np.zeros(len(scores), int) for _ in range(3))
        for step, column in zip(scores.columns, scores.to_numpy().T, strict=True):  # Kadane's
            start = np.where(total > 0, start, step)
            total = np.maximum(total, 0) + column
            is_better = total > best
            first, last = np.where(is_better, start, first), np.where(is_better, step, last)
            best = np.maximum(best, total)
        is_long = best > (FEWEST_STEPS - 1) * full / 2
        return pd.DataFrame({"first": first, "last": last}, scores.index)[is_long]

    @cached_property
    def _suspects(self) -> pd.Series:
        is_slow = self._judged.median(axis=1) >= _LEAST
        return is_slow | self._judged.index.isin(self._runs.index)

    @cached_property
    def _in_background(self) -> pd.Series:
        """Several slow ranks must not vouch for each other, but mere noise must stay in."""
        is_marked = self._judged.ge(self._late).mean(axis=1) >= 1 / 4
        return ~(self._suspects & is_marked)

    @cached_property
    def _background(self) -> np.ndarray:
        """In order, the cells that show how often chance makes a rank late."""
        cells = self._judged[self._in_background].to_numpy().ravel()
        return np.sort(cells[~np.isnan(cells)])

    def _chance(self, row: int, bar: float) -> float:
        """How often another row's cell reaches this excess."""
        cells = self._background
        own = self._judged.loc[row].dropna() if self._in_background[row] else np.array([])
        reached = len(cells) - np.searchsorted(cells, bar) - (own >= bar).sum()
        return float((reached + 0.5) / (len(cells) - len(own) + 1))

    def _is_rare(self, row: int, cells: pd.Series, tries: float = 1) -> bool:
        """Whether chance would seldom make so many of these cells late, in any row and try."""
        bar = cells.median() / 2
        late = int((cells >= bar).sum())
        tail = stats.binom.sf(late - 1, len(cells), self._chance(row, bar))
        return bool(tail * len(self._judged) * tries < _BY_CHANCE)

    def _stands_out(self, cells: pd.Series, tries: float) -> bool:
        error = 1.25 * self.noise / np.sqrt(len(cells))  # of a median
        bar = max(self.least, self._critical(len(self._judged) * tries) * error)
        return len(cells) >= FEWEST_STEPS and bool(cells.median() >= bar)

    def _is_below(self, cells: pd.Series, level: float) -> pd.Series:
        """The cells that noise cannot have brought down from this level."""
        return cells < min(level / 2, level - _SIGMAS * self.noise)

    def _steady(self, row: int, cells: pd.Series) -> Pattern | None:
        factor, low, _ = self._overall.loc[row]
        if min(np.log(factor), cells.median()) < self.least or low <= 1:
            return None
        below = self._is_below(cells, cells.median())
        if below.mean() > 1 - _MOSTLY or below.iloc[:2].all() or below.iloc[-2:].all():
            return None
        steps = cells.index.tolist()
        return Pattern("steady", row, steps, factor, 0, True) if self._is_rare(row, cells) else None

    def _periodic(self, row: int, cells: pd.Series) -> Pattern | None:
        """The period is the usual distance between late steps, or two, which noise hides most."""
        late = cells.index[cells >= self._late]
        usual = int(stats.mode(np.diff(late)).mode) if len(late) >= FEWEST_STEPS else 2
        for period in sorted({max(usual, 2), 2}):
            by_phase = cells.groupby(cells.index % period).agg(["median", "size"])
            if not (by_phase["size"] >= FEWEST_STEPS).any():
                continue
            phase = by_phase["median"][by_phase["size"] >= FEWEST_STEPS].idxmax()
            due, rest = cells[cells.index % period == phase], cells[cells.index % period != phase]
            is_alone = rest.median() < min(due.median() / 2, self.least)
            is_regular = is_alone and self._is_below(due, due.median()).mean() <= 0.1
            if is_regular and self._stands_out(due, period) and self._is_rare(row, due, period):
                return Pattern("periodic", row, due.index.tolist(), _factor(due), period)
        return None

    def _spell(self, row: int, cells: pd.Series) -> Pattern | None:
        if row not in self._runs.index:
            return None
        first, last = self._runs.loc[row]
        run = cells.loc[first:last]
        is_open = last >= cells.index[-1] - (len(run) >= 8)
        tries = len(cells) ** (1 if is_open else 2) / 2
        if not self._stands_out(run, tries) or not self._is_rare(row, run, tries):
            return None
        if self._is_below(run, run.median()).mean() > 1 - _MOSTLY:
            return None
        is_lasting = bool(is_open) or 2 * len(run) >= len(cells)
        return Pattern("spell", row, run.index.tolist(), _factor(run), 0, is_lasting)

    def _often(self, row: int, cells: pd.Series, plain: pd.Series) -> Pattern | None:
        late = cells[cells >= self._late]
        # A rank that is always a little slow crosses that bar by noise alone.
        is_otherwise_usual = cells.drop(late.index).median() < late.median() / 2
        if len(late) < max(FEWEST_STEPS + 1, len(cells) / 10) or not is_otherwise_usual:
            return None
        tail = stats.binom.sf(len(late) - 1, len(cells), self._chance(row, self._late))
        if tail * len(self._judged) >= _BY_CHANCE / 4:
            return None
        is_lasting = bool((plain >= self._late).mean() > 0.6)
        return Pattern("often", row, late.index.tolist(), _factor(late), 0, is_lasting)


def _factor(cells: pd.Series) -> float:
    return float(np.exp(cells.median()))


def _joined(parts: list[pd.DataFrame], like: pd.DataFrame) -> pd.DataFrame:
    return pd.concat(parts).reindex(like.index) if parts else like * np.nan


def _over(logs: pd.DataFrame, usual: pd.Index) -> pd.DataFrame:
    """Each cell less the median of the usual rows. Among few, a row is left out of its own."""
    reference = logs.loc[usual]
    excess = logs - reference.median()
    if 1 < len(usual) <= _MANY:
        for row in usual:
            excess.loc[row] = logs.loc[row] - reference.drop(row).median()
    excess.loc[:, logs.count() < 2] = np.nan  # a step that only one row has shows nothing
    return excess


def _noise(excess: pd.DataFrame, groups: int) -> tuple[float, float]:
    """A cell's standard deviation, with its degrees of freedom.

    Differences between steps hold neither a row's level nor, but once, a change of it. A chore in
    every other step fills those at a lag of one, so the lag with less scatter counts.
    """
    found = []
    for lag in (1, 2) if excess.shape[1] > 5 else (1,):
        changes = excess.diff(lag, axis=1).abs().to_numpy().ravel() / np.sqrt(2)
        if len(changes := changes[~np.isnan(changes)]):
            kept = changes[changes <= _OUTLIER * 1.4826 * np.median(changes)]
            found.append((float(np.sqrt(np.mean(kept**2))), len(kept)))
    if not found:
        return np.nan, 1
    noise, cells = min(found)
    rows = excess.notna().any(axis=1).sum()
    # Neighbouring differences share a cell, and each group's median takes a row's worth.
    return max(noise, 1e-6), max(2 / 3 * cells * (rows - groups) / rows, 2)
