"""What the evidence settles about the kernel and the GPU, and what it leaves open.

1. `neighbours` pairs each shape with the next along its sweep.
2. `weigh` scores every tile and SM count by the steps in time that it predicts between them.
3. `choose` gives each family its best kernel.
4. `conclude` states only what the good candidates agree on.

A device's families are assumed to share an SM count, and as a rule a tile.
"""

import re
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice, product
from typing import NamedTuple

import numpy as np
import pandas as pd

from analysis_utils.gemm import kernel_names, settings
from analysis_utils.gemm.kernel_names import named_tiles
from analysis_utils.gemm.model.cost import Kernel
from analysis_utils.gemm.model.pairs import (
    EXPONENTS,
    Pairs,
    count_steps,
    pair_up,
    score_tile,
    with_exponents,
)
from analysis_utils.gemm.shapes import SIZES, Floats, flops, take

SM_COUNTS = {
    "P4": 20,
    "T4": 40,
    "P100": 56,
    "L4": 58,
    "A10": 72,
    "H20": 78,
    "V100S?": 80,
    "RTX 3090": 82,
    "A40|RTX A6000": 84,
    "MI210|MI250": 104,
    "A100": 108,
    "MI250X": 110,
    "H100 PCIE": 114,
    "MI100": 120,
    "RTX 4090": 128,
    r"H100 (SXM\d?|80GB HBM3)|H200": 132,
    "L40S?|RTX 6000 ADA": 142,
    "B200": 148,
    "RTX 5090": 170,
    "RTX PRO 6000": 188,
    "MI300A": 228,
    "MI35[05]X": 256,
    "MI300X|MI325X": 304,
}
"""By a pattern for the device's name. A bare "H100" could be either of two."""
_CUT_DOWN = re.compile(r"\b(MIG|GRID|LAPTOP|TI|D|\d+[QC]|[CDQ]PX)\b")


def stated_sms(shapes: pd.DataFrame) -> tuple[int, str] | None:
    """For one device's shapes: the SM count that the file states, or that its GPU is known for."""
    counts = pd.to_numeric(pd.Series(shapes.sms.unique()), errors="coerce").dropna()
    if len(counts) == 1 and counts.iloc[0] in range(1, 100_000):
        return int(counts.iloc[0]), "file"
    name = re.sub("[^A-Z0-9]+", " ", shapes.device.iloc[0].upper())
    known = {sms for pattern, sms in SM_COUNTS.items() if re.search(rf"\b({pattern})\b", name)}
    if len(known) != 1 or _CUT_DOWN.search(name):
        return None
    return known.pop(), "device"


_PAIR_BUDGET = 1200
_LEAST_FAMILY_BUDGET = 150


def neighbours(shapes: pd.DataFrame, residual: Floats) -> dict[int, Pairs]:
    """By family, the largest first.

    Along a sweep only shapes of equal alignment are paired, so that a change of alignment is never
    taken for a step. If n goes in twos, 258 is paired with 262, and 260 with 268.
    """
    columns = {name: shapes[name].to_numpy() for name in [*SIZES, "along", "kernel"]}
    columns["work"] = np.log(flops(shapes).to_numpy())
    alignment_code = (shapes.align_m * 100 + shapes.align_n) * 100 + shapes.align_k
    alignment_code = alignment_code.where(shapes.along != "", 0)
    strata = shapes.groupby(["sweep", alignment_code]).ngroup().to_numpy()
    is_precise = shapes.rounding.to_numpy() <= settings.COARSE

    families = shapes.groupby("family").indices
    budget = max(_PAIR_BUDGET // len(families), _LEAST_FAMILY_BUDGET)
    pairs = {}
    for family, rows in sorted(families.items(), key=lambda item: -len(item[1])):
        found = pair_up(take(columns, rows), residual[rows], strata[rows], is_precise[rows], budget)
        if found is not None:
            pairs[family] = found
    return pairs


Tile = tuple[int, int]
Kernels = dict[int, Kernel]
"""By family."""

_RULED_OUT = -1000.0
_SIDES = (256, 128, 64, 192, 160, 96, 32)
_SM_COUNTS = np.arange(16, 321)
_MOST_FAMILIES = 24  # the smaller ones only try the kernel that these show


@dataclass(frozen=True)
class Evidence:
    """The score of every candidate in every family: a log-likelihood ratio against no steps.

    A sweep at one m fixes only tile height × SM count. The priors choose among such equals, and
    `Hardware.assumed` tells when they were needed.
    """

    families: list[int]
    is_named: np.ndarray
    """By family, whether its kernels name its tile."""
    tiles: list[Tile]
    sm_counts: np.ndarray
    tile_only: Floats
    """By family and tile."""
    with_waves: Floats
    """By family, tile and SM count."""

    @cached_property
    def tile_prior(self) -> Floats:
        odd_sides = [sum(side not in (64, 128, 256) for side in tile) for tile in self.tiles]
        return -settings.ODD_SIDE_PRIOR * (np.array(odd_sides) - min(odd_sides))

    @cached_property
    def sms_prior(self) -> Floats:
        is_built = np.isin(self.sm_counts, list(SM_COUNTS.values()))
        return np.where(is_built, settings.BUILT_PRIOR, 0)

    def _pooled(self, scores: Floats) -> Floats:
        """From scores by family, tile and SM count: the score of each tile as the common one.

        Each family takes the best of three options, and the families' scores are added:

        1. The common tile.
        2. Its own best tile at the same SM count, at a cost unless its kernels name the tile.
        3. Its own best tile with no waves, at a cost, or no steps at all.

        Say three families score 20, 15 and 0 for tile A, and 0, 0 and 30 for tile B. At a cost of
        4, their own tiles score 16, 11 and 26. So A scores 20 + 15 + 26 = 61, and B scores
        16 + 11 + 30 = 57. A tile is only common if some family uses it, so a tile that scores 0
        everywhere must keep the family that loses least by staying: 16 + 0 + 26 = 42.
        """
        own_tile_cost = settings.OWN_TILE_COST - self.tile_prior
        own_tile_cost = np.where(self.is_named[:, None], 0, own_tile_cost)
        with_own_tile = (scores - own_tile_cost[:, :, None]).max(axis=1, keepdims=True)
        without_waves = np.maximum(self.tile_only.max(axis=1) - settings.OWN_TILE_COST, 0)
        # An option that may have cost nothing loses a point, so that the common tile wins a tie.
        with_own_tile = with_own_tile - self.is_named[:, None, None]
        without_waves = without_waves[:, None, None] - 1
        best_option = np.maximum(scores, np.maximum(with_own_tile, without_waves))
        cost_of_staying = (best_option - scores).min(axis=0, initial=-_RULED_OUT)
        return best_option.sum(axis=0) - cost_of_staying

    @cached_property
    def without_waves(self) -> Floats:
        """By tile."""
        return self._pooled(self.tile_only[:, :, None])[:, 0]

    @cached_property
    def waves(self) -> Floats:
        """By tile and SM count: what waves add to the best explanation by tiles alone."""
        return self._pooled(self.with_waves) - self.without_waves.max()

    @cached_property
    def ranking(self) -> Floats:
        """`waves` with the priors."""
        return self.waves + self.tile_prior[:, None] + self.sms_prior

    def table(self) -> pd.DataFrame:
        """Each SM count, with its best tile and their score."""
        best = self.waves.argmax(axis=0)
        scores = self.waves.max(axis=0) if self.families else 0.0
        tiles = [self.tiles[i] for i in best]
        return pd.DataFrame({"sms": self.sm_counts, "tile": tiles, "score": scores})


def weigh(pairs: dict[int, Pairs], pinned_tile: Tile | None, sms: int | None) -> Evidence:
    """Score each candidate in the largest families. A tile or SM count given is the only one."""
    pairs = dict(islice(pairs.items(), _MOST_FAMILIES))
    tiles = [pinned_tile] if pinned_tile else _candidate_tiles(pairs)
    sm_counts = np.array([sms]) if sms else _SM_COUNTS
    is_named = np.zeros(len(pairs), bool)
    tile_only = np.full((len(pairs), len(tiles)), _RULED_OUT)
    with_waves = np.full((len(pairs), len(tiles), len(sm_counts)), _RULED_OUT)
    for row, of_family in enumerate(pairs.values()):
        named = named_tiles(of_family.shapes["kernel"])
        is_named[row] = bool(named)
        for column, tile in enumerate(tiles):
            # A kernel's name gives the two sides, but not which of them lies along m.
            contradicts_name = len(named) == 1 and (max(tile), min(tile)) not in named
            if contradicts_name and len(tiles) > 1:
                continue
            tile_only[row, column], with_waves[row, column] = score_tile(of_family, tile, sm_counts)
    # Rounded, so that candidates which predict the same steps tie on every processor.
    return Evidence(
        list(pairs), is_named, tiles, sm_counts, tile_only.round(6), with_waves.round(6)
    )


def _candidate_tiles(pairs: dict[int, Pairs]) -> list[Tile]:
    tiles = [
        (height, width) for height, width in product(_SIDES, _SIDES) if height * width >= 64 * 64
    ]
    for of_family in pairs.values():
        named = named_tiles(of_family.shapes["kernel"])
        if len(named) == 1:
            height, width = named[0]
            tiles += [(height, width), (width, height)]
    return list(dict.fromkeys(tiles))


def choose(evidence: Evidence, pairs: dict[int, Pairs], force_waves: bool) -> Kernels:
    """The best kernel for each family: with waves if they hold up, else with tiles, else neither.

    An explanation holds up if its score is beyond doubt, or if it explains the steps that show.
    """
    if not pairs:
        return {}
    best_tile, best_sms = np.unravel_index(evidence.ranking.argmax(), evidence.ranking.shape)
    wave_score = evidence.waves[best_tile, best_sms]
    # An SM count that is known was not picked from hundreds, so it needs less evidence.
    is_sms_known = len(evidence.sm_counts) == 1
    needed_score = settings.STEP_EVIDENCE / 2 if is_sms_known else settings.STEP_EVIDENCE
    needed_steps = 1 if is_sms_known else settings.FEWEST_WAVES
    if force_waves or wave_score >= needed_score:
        scores = evidence.with_waves[:, :, best_sms]
        kernels = _assign(
            evidence, pairs, scores, int(best_tile), int(evidence.sm_counts[best_sms])
        )
        is_sure = force_waves or wave_score >= settings.OVERWHELMING
        if is_sure or _explains_the_steps(kernels, pairs, needed_steps):
            return kernels

    best_tile = (evidence.without_waves + evidence.tile_prior).argmax()
    kernels = _assign(evidence, pairs, evidence.tile_only, int(best_tile), None)
    is_pinned = len(evidence.tiles) == 1
    is_sure = is_pinned or evidence.without_waves[best_tile] >= 2 * settings.STEP_EVIDENCE
    if is_sure or _explains_the_steps(kernels, pairs):
        return kernels
    return {family: with_exponents(Kernel(), of_family) for family, of_family in pairs.items()}


def _assign(
    evidence: Evidence, pairs: dict[int, Pairs], scores: Floats, common: int, sms: int | None
) -> Kernels:
    """A kernel for each family, from `scores` by family and tile, and the common tile's index.

    A family takes the best-scoring of the options that have enough evidence: no steps, the common
    tile, the tile that its kernels name, a tile of its own, or a tile of its own with no waves.
    """
    common_kernel = Kernel(evidence.tiles[common], sms)
    is_pinned = len(evidence.tiles) == 1
    support_for_common = np.maximum(scores[:, common], 0).sum()
    is_common_shown = is_pinned or support_for_common >= settings.STEP_EVIDENCE
    # A named tile was picked from two, so its families may pool their evidence.
    support_for_names = scores[evidence.is_named].max(axis=1).clip(min=-1).sum()
    needed_for_own_tile = settings.STEP_EVIDENCE / 2 if sms else settings.STEP_EVIDENCE
    # With this bonus, a family that says nothing either way takes the kernel that the others show.
    bonus = 1.0

    kernels = {}
    for row, family in enumerate(evidence.families):
        own = (scores[row] + evidence.tile_prior).argmax()
        own_score = scores[row, own]
        own_kernel = Kernel(evidence.tiles[own], sms)
        waveless = (evidence.tile_only[row] + evidence.tile_prior).argmax()
        waveless_score = evidence.tile_only[row, waveless]
        waveless_kernel = Kernel(evidence.tiles[waveless])

        options = [(0.0, Kernel())]
        if is_common_shown:
            options.append((np.inf if is_pinned else scores[row, common] + bonus, common_kernel))
        if evidence.is_named[row] and support_for_names >= settings.STEP_EVIDENCE:
            options.append((own_score + bonus, own_kernel))
        if own_score >= needed_for_own_tile:
            options.append((own_score - settings.OWN_TILE_COST, own_kernel))
        if waveless_score >= settings.STEP_EVIDENCE:
            options.append((waveless_score - settings.OWN_TILE_COST, waveless_kernel))
        _, kernel = max(options, key=lambda option: option[0])
        kernels[family] = with_exponents(kernel, pairs[family])

    # The families that were too small to be weighed take the common kernel unless it fits worse.
    offered = common_kernel if is_common_shown else Kernel()
    for family in list(pairs)[len(evidence.families) :]:
        steps = pairs[family].steps(offered).sum(axis=1)
        score = max(pairs[family].gain(exponent * steps) for exponent in EXPONENTS)
        kernel = offered if is_pinned or score > -bonus else Kernel()
        kernels[family] = with_exponents(kernel, pairs[family])
    return kernels


def _explains_the_steps(kernels: Kernels, pairs: dict[int, Pairs], fewest: int = 1) -> bool:
    """Some candidate matches any two or three steps. The true one explains most, or many."""
    counts = [count_steps(of_family, kernels[family]) for family, of_family in pairs.items()]
    explained, unexplained = np.sum(counts, axis=0)
    is_most = explained > settings.EXPLAINED_SHARE * (explained + unexplained)
    return bool((is_most and explained >= fewest) or explained >= settings.MANY_STEPS)


_MOST_RANKED = 400
_MOST_TOLD_APART = 6
_TELLING_DIFFERENCE = 0.15  # in log time


@dataclass(frozen=True)
class Hardware:
    """None stands for what these data cannot tell."""

    tile: Tile | None = None
    """Along m, then along n."""
    sms: int | None = None
    overhead_seconds: float | None = None
    overhead_interval: tuple[float, float] | None = None
    tile_sides: dict[str, int] = field(default_factory=dict)
    """A side that the steps show, even where the whole tile is not identified."""
    tile_source: str = "timings"
    sms_source: str | None = None
    """"timings", "grid", "pinned", "file" if it states them, or "device" by the GPU's name."""
    assumed: bool = False
    """Whether the timings left a tie, which went to the SM count of a GPU that exists."""
    candidates: list[Kernel] = field(default_factory=list)
    """The tiles and SM counts that fit the waves about equally well, likeliest first."""
    named_tiles: list[Tile] = field(default_factory=list)
    to_measure: list[dict[str, int]] = field(default_factory=list)
    """Shapes on which the candidates disagree."""
    halved: list[int] = field(default_factory=list)
    """The SM counts among the candidates that fit only with two blocks on each SM."""


def known_sms(shapes: pd.DataFrame, pinned: Kernel) -> tuple[int | None, str | None]:
    """An SM count that need not be inferred from the timings, and its source."""
    if pinned.sms:
        return pinned.sms, "pinned"
    if stated := stated_sms(shapes):
        return stated
    blocks = kernel_names.persistent_blocks(shapes)
    return blocks, "grid" if blocks else None


def conclude(
    shapes: pd.DataFrame,
    evidence: Evidence,
    kernels: Kernels,
    one_kernel_fits: bool,
    pinned: Kernel,
) -> Hardware:
    """State an SM count and a tile only where the candidates agree on them.

    1. Find the candidates that are likely with the priors, and those that fit as well without.
    2. Take the SM count from a source that states it, or else from the likely candidates.
    3. Take the tile if every family uses one tile, and the timings show both of its sides.
    """
    has_waves = any(kernel.sms for kernel in kernels.values())
    likely, equally_good = _candidates(evidence) if has_waves else ([], [])

    is_tie = len({kernel.sms for kernel in equally_good}) > 1
    sms, source = known_sms(shapes, pinned)
    if not sms and (timed_sms := _agreed_sms(evidence, likely, is_tie)):
        sms, source = timed_sms, "timings"
    is_sms_open = not sms or (source == "timings" and not _is_real(evidence, sms))
    halves = _halves(equally_good, evidence) if is_sms_open else []

    named = named_tiles(shapes.kernel.unique())
    sides = _sides(evidence, kernels) if len(named) <= 1 else {}
    used_tiles = {kernel.tile for kernel in kernels.values()}
    uses_one_tile = len(used_tiles) == 1 and None not in used_tiles and len(named) <= 1
    if has_waves:
        likely_tiles = {kernel.tile for kernel in likely}
        shows_both_sides = bool(sms)  # waves fix only the product of a side and the SM count
    else:
        likely_tiles = set(_likely_tiles(evidence))
        shows_both_sides = len(sides) == 2
    is_identified = (
        uses_one_tile and one_kernel_fits and shows_both_sides and len(likely_tiles) == 1
    )
    timed_tile = likely_tiles.pop() if is_identified else None

    return Hardware(
        tile=pinned.tile or timed_tile,
        sms=sms,
        tile_sides=sides,
        tile_source="pinned" if pinned.tile else "timings",
        sms_source=source,
        assumed=is_tie and source == "timings",
        candidates=equally_good + halves,
        named_tiles=named,
        to_measure=_deciding_shapes(_distinct(equally_good)),
        halved=list(dict.fromkeys(kernel.sms or 0 for kernel in halves)),
    )


class _Candidate(NamedTuple):
    kernel: Kernel
    score_with_priors: float
    score: float


def _candidates(evidence: Evidence) -> tuple[list[Kernel], list[Kernel]]:
    """The likely kernels, and those together with the ones that only a prior rules out.

    Both lists have the likeliest first.
    """
    order = np.argsort(-evidence.ranking, axis=None, kind="stable")[:_MOST_RANKED]
    ranked = []
    for tile, sms in zip(*np.unravel_index(order, evidence.ranking.shape), strict=True):
        kernel = Kernel(evidence.tiles[tile], int(evidence.sm_counts[sms]))
        ranked.append(_Candidate(kernel, evidence.ranking[tile, sms], evidence.waves[tile, sms]))
    best_score = max(candidate.score for candidate in ranked)

    likely, equally_good = [], []
    for candidate in ranked:
        is_likely = candidate.score_with_priors > ranked[0].score_with_priors - settings.MARGIN
        if is_likely:
            likely.append(candidate.kernel)
        if is_likely or candidate.score > best_score - settings.MARGIN:
            equally_good.append(candidate.kernel)
    return likely, equally_good


def _agreed_sms(evidence: Evidence, likely: list[Kernel], is_tie: bool) -> int | None:
    """The likeliest SM count, if the other likely ones are as close to it as 110 is to 108."""
    counts = [kernel.sms or 0 for kernel in likely]
    if not counts or max(counts) > (1 + settings.SAME_COUNT) * min(counts):
        return None
    # Equals that differ by an SM or two, with no known GPU among them, settle nothing.
    if is_tie and not _is_real(evidence, counts[0]):
        return None
    return counts[0]


def _is_real(evidence: Evidence, sms: int | None) -> bool:
    """Whether some GPU has this many SMs."""
    return bool(evidence.sms_prior[evidence.sm_counts == sms].any())


def _halves(candidates: list[Kernel], evidence: Evidence) -> list[Kernel]:
    """Two blocks on each of 108 SMs look like one block on each of 216. Real GPUs come first."""
    counts = {kernel.sms for kernel in candidates}
    halves = []
    for kernel in candidates:
        if kernel.sms and kernel.sms % 2 == 0 and kernel.sms // 2 not in counts:
            halves.append(Kernel(kernel.tile, kernel.sms // 2))
    return sorted(halves, key=lambda kernel: not _is_real(evidence, kernel.sms))


def _distinct(candidates: list[Kernel]) -> list[Kernel]:
    """The likeliest two, and then one for each further tile."""
    kept = candidates[:2]
    for kernel in candidates[2:]:
        if all(kernel.tile != other.tile for other in kept):
            kept.append(kernel)
    return kept[:_MOST_TOLD_APART]


def _likely_tiles(evidence: Evidence) -> list[Tile]:
    """Judged by tiles alone, with no waves."""
    scores = evidence.without_waves
    if not evidence.families or scores.max() < settings.STEP_EVIDENCE:
        return []
    is_likely = scores > scores.max() - settings.MARGIN
    return [evidence.tiles[index] for index in np.flatnonzero(is_likely)]


def _sides(evidence: Evidence, kernels: Kernels) -> dict[str, int]:
    """The sides that the likely tiles and the families' kernels all share.

    A sweep of n may leave 256 × 128 and 64 × 128 equally likely, which gives {"n": 128}.
    """
    if len(evidence.tiles) == 1:  # a pinned tile was not shown by the steps
        return {}
    tiles = _likely_tiles(evidence)
    sides = {}
    for axis, name in enumerate("mn"):
        likely_sides = {tile[axis] for tile in tiles}
        used_sides = {kernel.tile[axis] for kernel in kernels.values() if kernel.tile}
        if len(likely_sides) == 1 and used_sides == likely_sides:
            sides[name] = likely_sides.pop()
    return sides


def _deciding_shapes(candidates: list[Kernel]) -> list[dict[str, int]]:
    """A few small shapes whose times, relative to the first, differ between any two candidates.

    From a grid of shapes, keep taking the shape that tells apart the most pairs of candidates
    that are still open. Times are relative because the GPU's speed is not known.
    """
    if len(candidates) < 2:
        return []
    m, n = np.meshgrid(np.arange(1024, 4097, 32), np.arange(1024, 4097, 128))
    grid = pd.DataFrame({"batch": 1, "m": m.ravel(), "n": n.ravel(), "k": 4096})
    log_times = np.array([kernel.paddings(grid).sum(axis=1) for kernel in candidates])
    relative_times = log_times - log_times[:, :1]
    first, second = np.triu_indices(len(candidates), 1)
    # A row for each open pair of candidates, and a column for each shape.
    tells_apart = np.abs(relative_times[first] - relative_times[second]) > _TELLING_DIFFERENCE
    chosen = []
    while tells_apart.any():
        best_shape = int(tells_apart.sum(axis=0).argmax())
        chosen.append(best_shape)
        is_still_open = ~tells_apart[:, best_shape]
        tells_apart = tells_apart[is_still_open]
    if not chosen:
        return []
    return grid.loc[[0, *chosen], ["m", "n", "k"]].to_dict("records")
