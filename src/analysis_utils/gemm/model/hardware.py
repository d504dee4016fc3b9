"""What the evidence settles about the kernel and the GPU, and what it leaves open."""

import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice, product

import numpy as np
import pandas as pd

from analysis_utils.gemm import kernel_names, settings
from analysis_utils.gemm.kernel_names import named_tiles
from analysis_utils.gemm.model.cost import Kernel
from analysis_utils.gemm.shapes import SIZES, Columns, Floats, flops, padding, take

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
    return (known.pop(), "device") if len(known) == 1 and not _CUT_DOWN.search(name) else None


_BUDGET = 1200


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
        return values[self.after] - values[self.before]

    @cached_property
    def _growth(self) -> Floats:
        growth = self.across(self.shapes["work"])
        return np.where(self.shapes["along"][self.after] != "", growth, 0)

    def misfit(self, predicted: Floats | float = 0.0) -> Floats:
        """What `predicted` leaves, less the slope inside tiles: only steps are evidence."""
        left, growth = self.change - predicted, self._growth
        inside = ~self.crosses & (growth > 0)
        if inside.sum() < settings.SHORTEST_SWEEP - 1:
            return left
        return left - np.median(left[inside] / growth[inside]) * growth

    @cached_property
    def scale(self) -> float:
        return max(float(np.median(np.abs(self.misfit()))), settings.FINEST_SCALE)

    def surprise(self, misfit: Floats, predicted: Floats) -> Floats:
        """The negative Cauchy log-likelihood along the last axis, in nats, up to a constant.

        No step has exactly its predicted height, so the scale grows with the prediction.
        """
        variance = np.square(predicted * (settings.HEIGHT_TOLERANCE / self.scale))
        variance += 1
        density = np.square(misfit * (1 / self.scale))
        density += variance
        density *= density
        density /= variance
        return 0.5 * np.log(density, out=density).sum(axis=-1)

    @cached_property
    def surprise_without_steps(self) -> float:
        return float(self.surprise(self.misfit(), np.zeros(len(self.change))))

    def gain(self, predicted: Floats) -> float:
        """How much likelier the pairs are with these steps than with none."""
        return self.surprise_without_steps - float(self.surprise(self.misfit(predicted), predicted))


def neighbours(shapes: pd.DataFrame, residual: Floats) -> dict[int, Pairs]:
    """By family, the largest first."""
    families = shapes.groupby("family").indices
    every = {name: shapes[name].to_numpy() for name in [*SIZES, "along", "kernel"]}
    every["work"] = np.log(flops(shapes).to_numpy())
    budget = max(_BUDGET // len(families), 150)
    alignment = (shapes.align_m * 100 + shapes.align_n) * 100 + shapes.align_k
    strata = shapes.groupby(["sweep", alignment.where(shapes.along != "", 0)]).ngroup().to_numpy()
    cells = (shapes[["m", "n", "k"]].to_numpy() - 1) // 32
    is_precise = shapes.rounding.to_numpy() <= settings.COARSE
    pairs = {}
    for family, rows in sorted(families.items(), key=lambda item: -len(item[1])):
        order = np.argsort(strata[rows], kind="stable")
        # Rounding makes steps of its own.
        same = (np.diff(strata[rows][order]) == 0) & is_precise[rows][order][:-1]
        before, after = order[:-1][same], order[1:][same]
        if len(before) < settings.SHORTEST_SWEEP - 1:
            continue
        change = residual[rows][after] - residual[rows][before]
        undone = np.abs(change[1:] + change[:-1]) < 0.5 * np.abs(change[1:])
        is_spike = np.r_[undone, False] | np.r_[False, undone]
        # Pairs that cross a possible tile boundary can be rare, so they get their own budget.
        crosses = (cells[rows][after] != cells[rows][before]).any(axis=1)
        kept = np.r_[_sample(crosses, budget), _sample(~crosses, budget)]
        columns = (values[kept] for values in (change, crosses, is_spike))
        used, ends = np.unique(np.r_[before[kept], after[kept]], return_inverse=True)
        first, second = np.split(ends, 2)
        pairs[family] = Pairs(take(every, rows[used]), first, second, *columns)
    return pairs


def _sample(chosen: np.ndarray, most: int) -> np.ndarray:
    """A seeded random choice: a regular one could fall in step with the waves."""
    return np.random.default_rng(0).permutation(np.flatnonzero(chosen))[:most]


Tile = tuple[int, int]
Kernels = dict[int, Kernel]
"""By family."""

_RULED_OUT = -1000.0
_SIDES = (256, 128, 64, 192, 160, 96, 32)
_K_TILES = (64, 32, 16, 128)
_SM_COUNTS = np.arange(16, 321)
_EXPONENTS = (0.9, 0.45)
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
        odd = [sum(side not in (64, 128, 256) for side in tile) for tile in self.tiles]
        return -settings.ODD_SIDE_PRIOR * (np.array(odd) - min(odd))

    @cached_property
    def sms_prior(self) -> Floats:
        return np.where(np.isin(self.sm_counts, list(SM_COUNTS.values())), settings.BUILT_PRIOR, 0)

    def _pooled(self, scores: Floats) -> Floats:
        """Summed over the families, each of which may opt out of the common tile at a cost."""
        cost = np.where(self.is_named[:, None], 0, settings.OWN_TILE_COST - self.tile_prior)
        separate = (scores - cost[:, :, None]).max(axis=1, keepdims=True)
        fallback = np.maximum(self.tile_only.max(axis=1) - settings.OWN_TILE_COST, 0)[:, None, None]
        # A point off for a tile that is not the common one, so that this wins a tie.
        apart = np.maximum(separate - self.is_named[:, None, None], fallback - 1)
        best = np.maximum(scores, apart)
        return best.sum(axis=0) + (scores - best).max(axis=0, initial=_RULED_OUT)  # one must stay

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
        return self.waves + self.tile_prior[:, None] + self.sms_prior

    def table(self) -> pd.DataFrame:
        """Each SM count, with its best tile and their score."""
        best = self.waves.argmax(axis=0)
        scores = self.waves.max(axis=0) if self.families else 0.0
        tiles = [self.tiles[i] for i in best]
        return pd.DataFrame({"sms": self.sm_counts, "tile": tiles, "score": scores})


def weigh(pairs: dict[int, Pairs], pinned_tile: Tile | None, sms: int | None) -> Evidence:
    pairs = dict(islice(pairs.items(), _MOST_FAMILIES))
    tiles = [pinned_tile] if pinned_tile else _candidate_tiles(pairs)
    sm_counts = np.array([sms]) if sms else _SM_COUNTS
    tile_only = np.full((len(pairs), len(tiles)), _RULED_OUT)
    with_waves = np.full((*tile_only.shape, len(sm_counts)), _RULED_OUT)
    for f, family in enumerate(pairs.values()):
        sizes = np.array([family.shapes[name] for name in ("batch", "m", "n")], float)
        named = named_tiles(family.shapes["kernel"])
        for t, tile in enumerate(tiles):
            if len(tiles) == 1 or len(named) != 1 or (max(tile), min(tile)) in named:
                tile_only[f, t], with_waves[f, t] = _score(family, sizes, tile, sm_counts)
    # Rounded, so that candidates which predict the same steps tie on every processor.
    is_named = np.array(
        [bool(named_tiles(of_family.shapes["kernel"])) for of_family in pairs.values()], bool
    )
    return Evidence(
        list(pairs), is_named, tiles, sm_counts, tile_only.round(6), with_waves.round(6)
    )


def _candidate_tiles(pairs: dict[int, Pairs]) -> list[Tile]:
    tiles = [(a, b) for a, b in product(_SIDES, _SIDES) if a * b >= 64 * 64]
    for family in pairs.values():
        if len(named := named_tiles(family.shapes["kernel"])) == 1:
            tiles += [named[0], named[0][::-1]]
    return list(dict.fromkeys(tiles))


def _score(pairs: Pairs, sizes: Floats, tile: Tile, sms: np.ndarray) -> tuple[float, Floats]:
    batch, m, n = sizes
    step = pairs.across(padding(m, tile[0]) + padding(n, tile[1]))
    count = batch * np.ceil(m / tile[0]) * np.ceil(n / tile[1])
    moves = pairs.across(count) != 0  # elsewhere every SM count predicts the same
    if not (moves.any() or step.any()):
        return 0.0, np.zeros(len(sms))
    before, after = (count[end[moves]] for end in (pairs.before, pairs.after))
    slots = sms.astype(float)[:, None]
    new_waves = np.ceil(after / slots) / np.ceil(before / slots)
    wave = np.log(new_waves * (before / after))

    alone, together = [], []
    for tile_exponent in _EXPONENTS:
        misfit, predicted = pairs.misfit(tile_exponent * step), tile_exponent * step
        rest = pairs.surprise_without_steps - pairs.surprise(misfit[~moves], predicted[~moves])
        misfit, predicted = misfit[moves], predicted[moves]
        alone.append(rest - pairs.surprise(misfit, predicted))
        for extra in (exponent * wave for exponent in _EXPONENTS if exponent <= tile_exponent):
            together.append(rest - pairs.surprise(misfit - extra, predicted + extra))
    shows_waves = (new_waves == 1).any(axis=1) | (len(np.unique(count)) > settings.FEW_TILE_STEPS)
    shows_waves &= (new_waves != 1).any(axis=1)  # within one wave, it would only bend the curve
    return float(max(alone)), np.where(shows_waves, np.max(together, axis=0), max(alone))


def choose(evidence: Evidence, pairs: dict[int, Pairs], force_waves: bool) -> Kernels:
    """The best kernel for each family: with waves if they hold up, and otherwise without."""
    if not pairs:
        return {}
    tile, sms = np.unravel_index(evidence.ranking.argmax(), evidence.ranking.shape)
    score = evidence.waves[tile, sms]
    # An SM count that is known was not picked from hundreds, so it needs less evidence.
    if force_waves or score >= settings.STEP_EVIDENCE / (2 if len(evidence.sm_counts) == 1 else 1):
        scores = evidence.with_waves[:, :, sms]
        kernels = _assign(evidence, pairs, scores, int(tile), int(evidence.sm_counts[sms]))
        fewest = settings.FEWEST_WAVES if len(evidence.sm_counts) > 1 else 1
        is_sure = force_waves or score >= settings.OVERWHELMING
        if is_sure or _explains_the_steps(kernels, pairs, fewest):
            return kernels
    tile = (evidence.without_waves + evidence.tile_prior).argmax()
    kernels = _assign(evidence, pairs, evidence.tile_only, int(tile), None)
    is_sure = len(evidence.tiles) == 1 or evidence.without_waves[tile] >= 2 * settings.STEP_EVIDENCE
    if is_sure or _explains_the_steps(kernels, pairs):
        return kernels
    return {family: _with_exponents(Kernel(), of_family) for family, of_family in pairs.items()}


def _assign(
    evidence: Evidence, pairs: dict[int, Pairs], scores: Floats, common: int, sms: int | None
) -> Kernels:
    is_pinned = len(evidence.tiles) == 1
    is_shown = is_pinned or np.maximum(scores[:, common], 0).sum() >= settings.STEP_EVIDENCE
    # A named tile was picked from two, so its families may pool their evidence.
    names_hold = scores[evidence.is_named].max(axis=1).clip(-1).sum() >= settings.STEP_EVIDENCE
    kernels = {}
    for f, family in enumerate(evidence.families):
        preferred = (scores[f] + evidence.tile_prior).argmax()
        alone = (evidence.tile_only[f] + evidence.tile_prior).argmax()
        options = [(0.0, Kernel())]
        if is_shown:
            # A family that says nothing either way takes the kernel that the others show.
            benefit = np.inf if is_pinned else 1.0
            options.append((scores[f, common] + benefit, Kernel(evidence.tiles[common], sms)))
        if evidence.is_named[f] and names_hold:
            options.append((scores[f, preferred] + 1, Kernel(evidence.tiles[preferred], sms)))
        if scores[f, preferred] >= settings.STEP_EVIDENCE / (2 if sms else 1):
            options.append(
                (
                    scores[f, preferred] - settings.OWN_TILE_COST,
                    Kernel(evidence.tiles[preferred], sms),
                )
            )
        if evidence.tile_only[f, alone] >= settings.STEP_EVIDENCE:
            score = evidence.tile_only[f, alone] - settings.OWN_TILE_COST
            options.append((score, Kernel(evidence.tiles[alone])))
        kernels[family] = _with_exponents(max(options, key=lambda o: o[0])[1], pairs[family])
    for family in list(pairs)[len(kernels) :]:
        kernel = Kernel(evidence.tiles[common], sms) if is_shown else Kernel()
        steps = pairs[family].across(kernel.paddings(pairs[family].shapes)).sum(axis=1)
        holds = is_pinned or max(pairs[family].gain(e * steps) for e in _EXPONENTS) > -1
        kernels[family] = _with_exponents(kernel if holds else Kernel(), pairs[family])
    return kernels


def _explains_the_steps(kernels: Kernels, pairs: dict[int, Pairs], fewest: int = 1) -> bool:
    """Some candidate matches any two or three steps. The true one explains most, or many."""
    explained = steps = 0
    for family, of_family in pairs.items():
        kernel = kernels[family]
        seen = of_family.misfit()
        left = of_family.misfit(
            of_family.across(kernel.paddings(of_family.shapes)) @ kernel.exponents
        )
        # A step where one was predicted needs less height to count than one anywhere else.
        height = (
            np.where(np.abs(seen) > settings.COARSE, np.abs(seen) / of_family.scale, 0)
            * ~of_family.is_spike
        )
        is_matched = np.abs(left) < (1 - settings.FLATNESS) * np.abs(seen)
        explained += (is_matched & (height > settings.DIP_SIGMAS)).sum()
        steps += (height > settings.DIP_SIGMAS * np.where(is_matched, 1, 1.5)).sum()
    is_most = explained >= fewest and explained > settings.EXPLAINED_SHARE * steps
    return bool(is_most or explained >= settings.MANY_STEPS)


def _with_exponents(kernel: Kernel, pairs: Pairs) -> Kernel:
    """The kernel with rough exponents to start from, and a tile for k if the pairs show one."""
    steps = pairs.across(kernel.paddings(pairs.shapes))
    grid = [(tile, wave, 1.0) for tile, wave in product(_EXPONENTS, _EXPONENTS) if wave <= tile]
    exponents = max(grid, key=lambda option: pairs.gain(steps @ option))
    k = pairs.shapes["k"]
    gains = {
        (tile_k, exponent): pairs.gain(
            steps @ exponents + exponent * pairs.across(padding(k, tile_k))
        )
        for tile_k, exponent in product(_K_TILES, _EXPONENTS)
    }
    tile_k, exponent = max(gains, key=lambda option: gains[option])
    if gains[tile_k, exponent] - pairs.gain(steps @ exponents) < settings.STEP_EVIDENCE / 2:
        return replace(kernel, exponents=exponents)
    return replace(kernel, tile_k=tile_k, exponents=(*exponents[:2], exponent))


_MOST_RANKED = 400
_MOST_TOLD_APART = 6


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
    has_waves = any(kernel.sms for kernel in kernels.values())
    ranked = _ranked(evidence) if has_waves else []
    likely = [kernel for kernel, rank, _ in ranked if rank > ranked[0][1] - settings.MARGIN]
    best_fit = max((fit for _, _, fit in ranked), default=0)
    equal = [
        kernel for kernel, _, fit in ranked if fit > best_fit - settings.MARGIN or kernel in likely
    ]

    counts = [kernel.sms or 0 for kernel in likely]
    is_settled = bool(counts) and max(counts) <= (1 + settings.SAME_COUNT) * min(counts)
    is_assumed = is_settled and len({kernel.sms for kernel in equal}) > 1
    # Equals that differ by an SM or two, with no known GPU among them, settle nothing.
    if is_assumed and not _is_real(evidence, counts[0]):
        is_settled = False
    sms, source = known_sms(shapes, pinned)
    if is_settled and not sms:
        sms, source = counts[0], "timings"

    named = kernel_names.named_tiles(shapes.kernel.unique())
    used = {kernel.tile for kernel in kernels.values()}
    tiles = {k.tile for k in likely} if has_waves else set(_likely_tiles(evidence))
    is_single = len(used) == 1 and None not in used and len(named) <= 1 and one_kernel_fits
    is_single &= len(tiles) == 1 and (bool(sms) or not has_waves)
    sides = _sides(evidence, kernels) if len(named) <= 1 else {}
    is_single &= has_waves or len(sides) == 2
    is_open = not sms or (source == "timings" and not _is_real(evidence, sms))
    halves = _halves(equal, evidence) if is_open else []
    return Hardware(
        tile=pinned.tile or (tiles.pop() if is_single else None),
        sms=sms,
        tile_sides=sides,
        tile_source="pinned" if pinned.tile else "timings",
        sms_source=source,
        assumed=is_assumed and source == "timings",
        candidates=equal + halves,
        named_tiles=named,
        to_measure=_deciding_shapes(_distinct(equal)),
        halved=list(dict.fromkeys(kernel.sms or 0 for kernel in halves)),
    )


def _is_real(evidence: Evidence, sms: int | None) -> bool:
    return bool(evidence.sms_prior[evidence.sm_counts == sms].any())


def _halves(candidates: list[Kernel], evidence: Evidence) -> list[Kernel]:
    """Two blocks on each SM look like one block on twice as many. Real GPUs come first."""
    counts = {kernel.sms for kernel in candidates}
    halves = [Kernel(k.tile, k.sms // 2) for k in candidates if k.sms and k.sms % 2 == 0]
    halves = [kernel for kernel in halves if kernel.sms not in counts]
    return sorted(halves, key=lambda kernel: not _is_real(evidence, kernel.sms))


def _ranked(evidence: Evidence) -> list[tuple[Kernel, float, float]]:
    """The best candidates, each with its score with the priors and without them."""
    order = np.argsort(-evidence.ranking, axis=None, kind="stable")[:_MOST_RANKED]
    return [
        (
            Kernel(evidence.tiles[t], int(evidence.sm_counts[s])),
            evidence.ranking[t, s],
            evidence.waves[t, s],
        )
        for t, s in zip(*np.unravel_index(order, evidence.ranking.shape), strict=True)
    ]


def _distinct(candidates: list[Kernel]) -> list[Kernel]:
    """The likeliest few, and then one for each further tile."""
    first_of_tile = {kernel.tile: kernel for kernel in reversed(candidates)}
    kept = [k for i, k in enumerate(candidates) if i < 2 or first_of_tile[k.tile] is k]
    return kept[:_MOST_TOLD_APART]


def _likely_tiles(evidence: Evidence) -> list[Tile]:
    scores = evidence.without_waves
    if not len(evidence.families) or scores.max() < settings.STEP_EVIDENCE:
        return []
    return [
        tile
        for tile, s in zip(evidence.tiles, scores, strict=True)
        if s > scores.max() - settings.MARGIN
    ]


def _sides(evidence: Evidence, kernels: Kernels) -> dict[str, int]:
    tiles = _likely_tiles(evidence)
    sides = {}
    for i, name in enumerate("mn"):
        seen = {tile[i] for tile in tiles}
        used = {kernel.tile[i] for kernel in kernels.values() if kernel.tile}
        if len(seen) == 1 and used == seen and len(evidence.tiles) > 1:
            sides[name] = seen.pop()
    return sides


def _deciding_shapes(candidates: list[Kernel]) -> list[dict[str, int]]:
    """A few small shapes whose times, relative to the first, differ between any two candidates."""
    if len(candidates) < 2:
        return []
    m, n = np.meshgrid(np.arange(1024, 4097, 32), np.arange(1024, 4097, 128))
    trial = pd.DataFrame({"batch": 1, "m": m.ravel(), "n": n.ravel(), "k": 4096})
    cost = np.array([kernel.paddings(trial).sum(axis=1) for kernel in candidates])
    cost -= cost[:, :1]
    first, second = np.triu_indices(len(candidates), 1)
    differs = np.abs(cost[first] - cost[second]) > 0.15
    chosen = [0]
    while differs.any():
        chosen.append(int(differs.sum(axis=0).argmax()))
        differs = differs[~differs[:, chosen[-1]]]
    return trial.loc[chosen, ["m", "n", "k"]].to_dict("records") if len(chosen) > 1 else []
