"""The steps in time between neighbouring shapes of one family, and how well a kernel fits them.

A step is the change in log time from one shape to the next that the smooth cost model leaves
unexplained. With tiles 128 wide, going from n = 256 to n = 258 starts a third tile, so the
predicted step is log(384 / 258) = 0.40. A score is a log-likelihood ratio against no steps.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

import numpy as np

from analysis_utils.gemm import settings
from analysis_utils.gemm.model.cost import Kernel
from analysis_utils.gemm.shapes import Columns, Floats, padding, take

EXPONENTS = (0.9, 0.45)
"""The shares of its full height at which a step is tried. The cost model fits the exact share."""
_K_TILES = (64, 32, 16, 128)


@dataclass(frozen=True)
class Pairs:
    """The neighbouring shapes of one family."""

    shapes: Columns
    before: np.ndarray
    after: np.ndarray
    change: Floats
    """The change in the log residual from `before` to `after`."""
    crosses: np.ndarray
    """Whether a multiple of 32, and so perhaps a tile boundary, lies between the two."""
    is_spike: np.ndarray
    """Whether the change leads to or from a single shape that stands out."""

    def across(self, values: Floats) -> Floats:
        """For a value of each shape, its change across each pair."""
        return values[self.after] - values[self.before]

    def steps(self, kernel: Kernel) -> Floats:
        """A row per pair: the full steps that the kernel's tiles, waves and steps of k predict."""
        return self.across(kernel.paddings(self.shapes))

    @cached_property
    def _work_growth(self) -> Floats:
        is_in_a_sweep = self.shapes["along"][self.after] != ""
        return np.where(is_in_a_sweep, self.across(self.shapes["work"]), 0)

    def misfit(self, predicted: Floats | float = 0.0) -> Floats:
        """What `predicted` leaves, less the slope inside tiles: only steps are evidence."""
        unexplained = self.change - predicted
        growth = self._work_growth
        is_inside_a_tile = ~self.crosses & (growth > 0)
        if is_inside_a_tile.sum() < settings.SHORTEST_SWEEP - 1:
            return unexplained
        slope = np.median(unexplained[is_inside_a_tile] / growth[is_inside_a_tile])
        return unexplained - slope * growth

    @cached_property
    def scale(self) -> float:
        """The usual misfit of a pair. Most pairs have no step, so this is the noise."""
        return max(float(np.median(np.abs(self.misfit()))), settings.FINEST_SCALE)

    def surprise(self, misfit: Floats, predicted: Floats) -> Floats:
        """The negative Cauchy log-likelihood along the last axis, in nats, up to a constant.

        No step has exactly its predicted height, so the width grows with the prediction. In units
        of `scale`, a pair adds log((misfit² + width²) / width), where
        width² = 1 + (tolerance × predicted)².

        At a scale of 0.01, a step of 0.2 that nothing predicts adds log(401) = 6.0. Predicted
        exactly, it has a width of √17 and adds 1.4, so the prediction gains 4.6.
        """
        # The arithmetic is in place, since the arrays have a row for each of 300 SM counts.
        squared_width = np.square(predicted * (settings.HEIGHT_TOLERANCE / self.scale))
        squared_width += 1
        squared_ratio = np.square(misfit * (1 / self.scale))
        squared_ratio += squared_width
        squared_ratio *= squared_ratio
        squared_ratio /= squared_width
        return 0.5 * np.log(squared_ratio, out=squared_ratio).sum(axis=-1)

    @cached_property
    def surprise_without_steps(self) -> float:
        return float(self.surprise(self.misfit(), np.zeros(len(self.change))))

    def gain(self, predicted: Floats) -> float:
        """How much likelier the pairs are with these steps than with none."""
        return self.surprise_without_steps - float(self.surprise(self.misfit(predicted), predicted))


def pair_up(
    shapes: Columns, residual: Floats, strata: np.ndarray, is_precise: np.ndarray, budget: int
) -> Pairs | None:
    """Pair each of a family's shapes with the next in its stratum. None if the pairs are too few.

    Of the pairs that may cross a tile boundary up to `budget` are kept, and as many of the others.
    """
    order = np.argsort(strata, kind="stable")
    before, after = order[:-1], order[1:]
    # A coarse timer makes steps of its own.
    is_pair = (strata[before] == strata[after]) & is_precise[before]
    before, after = before[is_pair], after[is_pair]
    if len(before) < settings.SHORTEST_SWEEP - 1:
        return None

    change = residual[after] - residual[before]
    # Changes of +0.10 and then -0.09 are one slow shape, so neither is a step.
    is_undone = np.abs(change[1:] + change[:-1]) < 0.5 * np.abs(change[1:])
    is_spike = np.r_[is_undone, False] | np.r_[False, is_undone]
    # Sizes 1 to 32 lie in cell 0, and 33 to 64 in cell 1.
    cells = (np.column_stack([shapes[name] for name in "mnk"]) - 1) // 32
    crosses = (cells[after] != cells[before]).any(axis=1)

    # Pairs that cross a possible tile boundary can be rare, so they get their own budget.
    kept = np.r_[_sample(crosses, budget), _sample(~crosses, budget)]
    used_shapes, positions = np.unique(np.r_[before[kept], after[kept]], return_inverse=True)
    before, after = np.split(positions, 2)
    return Pairs(
        take(shapes, used_shapes), before, after, change[kept], crosses[kept], is_spike[kept]
    )


def _sample(chosen: np.ndarray, most: int) -> np.ndarray:
    """A seeded random choice: a regular one could fall in step with the waves."""
    return np.random.default_rng(0).permutation(np.flatnonzero(chosen))[:most]


def score_tile(pairs: Pairs, tile: tuple[int, int], sm_counts: np.ndarray) -> tuple[float, Floats]:
    """The score of the tile alone, and its score with the waves of each SM count.

    1. Predict each pair's step from the padding of whole tiles.
    2. Where the number of tiles changes, predict a further step from the waves.
    3. Score both at each of `EXPONENTS`, and keep the best. A wave's step is assumed to show
       no more fully than a tile's.
    """
    batch, m, n = (pairs.shapes[name].astype(float) for name in ("batch", "m", "n"))
    height, width = tile
    tile_step = pairs.across(padding(m, height) + padding(n, width))
    tile_count = batch * np.ceil(m / height) * np.ceil(n / width)
    count_changes = pairs.across(tile_count) != 0  # elsewhere every SM count predicts the same
    if not count_changes.any() and not tile_step.any():
        return 0.0, np.zeros(len(sm_counts))

    # From 108 to 120 tiles on 108 SMs, the waves double while the tiles grow by a ninth.
    # The step is log(2 × 108 / 120) = 0.59. These arrays have a row for each SM count.
    tiles_before = tile_count[pairs.before[count_changes]]
    tiles_after = tile_count[pairs.after[count_changes]]
    sms = sm_counts.astype(float)[:, None]
    wave_ratio = np.ceil(tiles_after / sms) / np.ceil(tiles_before / sms)
    wave_step = np.log(wave_ratio * (tiles_before / tiles_after))

    scores_alone, scores_with_waves = [], []
    for tile_exponent in EXPONENTS:
        predicted = tile_exponent * tile_step
        misfit = pairs.misfit(predicted)
        surprise_elsewhere = pairs.surprise(misfit[~count_changes], predicted[~count_changes])
        highest_score = pairs.surprise_without_steps - surprise_elsewhere
        misfit, predicted = misfit[count_changes], predicted[count_changes]
        scores_alone.append(highest_score - pairs.surprise(misfit, predicted))
        for wave_exponent in EXPONENTS:
            if wave_exponent <= tile_exponent:
                from_waves = wave_exponent * wave_step
                surprise = pairs.surprise(misfit - from_waves, predicted + from_waves)
                scores_with_waves.append(highest_score - surprise)
    score_alone = max(scores_alone)

    # Within one wave, an SM count would only bend the curve. If each of a few new tiles starts a
    # wave, it would only tune the heights of their steps. Neither is evidence of waves.
    starts_a_wave = wave_ratio != 1
    has_many_counts = len(np.unique(tile_count)) > settings.FEW_TILE_STEPS
    shows_waves = starts_a_wave.any(axis=1) & (~starts_a_wave.all(axis=1) | has_many_counts)
    return float(score_alone), np.where(shows_waves, np.max(scores_with_waves, axis=0), score_alone)


def count_steps(pairs: Pairs, kernel: Kernel) -> tuple[int, int]:
    """How many steps that stand out the kernel explains, and how many it leaves unexplained."""
    height = np.abs(pairs.misfit())
    height_left = np.abs(pairs.misfit(pairs.steps(kernel) @ kernel.exponents))
    is_matched = height_left < (1 - settings.FLATNESS) * height
    may_be_a_step = (height > settings.COARSE) & ~pairs.is_spike
    sigmas = height / pairs.scale
    # A step where one was predicted needs less height to count than a step anywhere else.
    is_explained = may_be_a_step & is_matched & (sigmas > settings.DIP_SIGMAS)
    is_unexplained = may_be_a_step & ~is_matched & (sigmas > 1.5 * settings.DIP_SIGMAS)
    return int(is_explained.sum()), int(is_unexplained.sum())


def with_exponents(kernel: Kernel, pairs: Pairs) -> Kernel:
    """The kernel with rough exponents to start from, and a tile for k if the pairs show one."""
    steps = pairs.steps(kernel)
    options = [(tile, wave, 1.0) for tile, wave in product(EXPONENTS, EXPONENTS) if wave <= tile]
    exponents = max(options, key=lambda option: pairs.gain(steps @ option))
    predicted = steps @ exponents

    gains = {}
    for tile_k, k_exponent in product(_K_TILES, EXPONENTS):
        k_step = pairs.across(padding(pairs.shapes["k"], tile_k))
        gains[tile_k, k_exponent] = pairs.gain(predicted + k_exponent * k_step)
    tile_k, k_exponent = max(gains, key=lambda option: gains[option])
    gain_from_k = gains[tile_k, k_exponent] - pairs.gain(predicted)
    if gain_from_k < settings.STEP_EVIDENCE / 2:
        return replace(kernel, exponents=exponents)
    return replace(kernel, tile_k=tile_k, exponents=(*exponents[:2], k_exponent))
