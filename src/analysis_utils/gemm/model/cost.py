"""The cost model. A cause is one of its terms, and costs the time saved by switching it off.

    time    = slowest(launch, misalignment × level × slowest(memory, compute))
    compute = cost per FLOP × 2 × (output in whole tiles and waves) × (k in whole steps + start-up)
    memory  = cost per FLOP × balance × elements moved

`slowest` is a maximum with a fitted softness, since the waits overlap only in part: at a softness
of 1 it is the sum. Everything here is in log seconds.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from analysis_utils.gemm import settings
from analysis_utils.gemm.shapes import (
    ALIGNMENTS,
    DIMENSIONS,
    SIZES,
    Floats,
    elements,
    padding,
    take,
)


def sufficient_alignment(effects: pd.DataFrame) -> int:
    """For one series and dimension: the measured class from which most of the loss is gone.

    Say multiples of 2, 4 and 8 lose 26%, 12% and 2%. A class is still slow if it surely loses
    time, and keeps a quarter of the worst loss, here 6.5%. So 4 is slow, and the answer is 8.
    """
    alignment = effects.alignment.to_numpy()
    effect = effects.effect.to_numpy()  # negative for a loss
    is_material = effects.material.to_numpy()
    if not is_material.any():
        return 1
    worst_effect = effect[is_material].min()
    surely_loses = effects.high.to_numpy() < 0
    is_slow = surely_loses & (effect <= (1 - settings.MOST_OF) * worst_effect)
    last_slow_class = alignment[is_slow].max()
    measured_classes = [*alignment, *effects.reference]
    return int(min(measured for measured in measured_classes if measured > last_slow_class))


def contiguous_sizes(series: pd.DataFrame, effects: pd.DataFrame) -> list[dict[str, Any]]:
    """For each series that tells: the `sizes` that are contiguous in memory, and the `source`.

    Where no layout is stated, they are those whose misalignment costs time. Sizes that only move
    together cannot be told apart.
    """
    moves_alone = effects.dimensions.map(len) == 1
    costly = effects[effects.material & moves_alone]
    inferred = costly.groupby("series").dimension.sum()  # joins the letters, as in "kkn"
    found = []
    for name, stated in series.contiguous.items():
        letters = stated or inferred.get(name)
        if letters:
            sizes = [dimension for dimension in DIMENSIONS if dimension in letters]
            source = "layout" if stated else "timings"
            found.append({"series": name, "sizes": sizes, "source": source})
    return found


@dataclass(frozen=True)
class Penalties:
    table: pd.DataFrame
    """A row per penalty: `series`, `sizes`, `alignment`, `effect` and `variant`.

    The worst alignment among `sizes`, such as "k" or "nk", decides the class.
    """
    series: pd.Index
    lookup: dict[str, np.ndarray]
    """For each `sizes`, by series and class: the row of `table` that applies, or -1."""

    def of(self, shapes: pd.DataFrame) -> np.ndarray:
        """A row per shape and a column per `sizes`: the penalty that applies, or -1."""
        series = self.series.get_indexer(shapes.series)
        found = np.full((len(shapes), len(self.lookup)), -1)
        for column, (sizes, rows) in enumerate(self.lookup.items()):
            worst = np.min([shapes[f"align_{name}"].to_numpy() for name in sizes], axis=0)
            found[:, column] = rows[series, np.searchsorted(ALIGNMENTS, worst)]
        return found

    def is_material(self, shapes: pd.DataFrame) -> np.ndarray:
        """Whether each shape is in a class whose loss is a finding."""
        is_large = self.table.effect.to_numpy(float) <= -settings.MATERIAL
        return _look_up(is_large, self.of(shapes), otherwise=False).any(axis=1)

    def classify(self, shapes: pd.DataFrame) -> pd.DataFrame:
        """Add the codes `variant` and `penalty`, which have a digit for each `sizes`.

        A penalty's digit is 7 for odd sizes, 6 for multiples of 2, and so on, or 0 for none. With
        penalties on n and then k, an odd n (7) and a k that is a multiple of 4 (5) make 57.
        """
        rows = self.of(shapes)
        place_values = 10 ** np.arange(len(self.lookup))
        severity = len(ALIGNMENTS) - np.searchsorted(ALIGNMENTS, self.table.alignment)
        variant_digits = _look_up(self.table.variant.to_numpy(int), rows, otherwise=0)
        penalty_digits = _look_up(severity, rows, otherwise=0)
        return shapes.assign(
            variant=variant_digits @ place_values, penalty=penalty_digits @ place_values
        )


def _look_up(by_penalty: np.ndarray, rows: np.ndarray, otherwise: Any) -> Any:
    """The value for each of `Penalties.of`. Its -1 picks `otherwise`, which is put last."""
    return np.append(by_penalty, otherwise)[rows]


def from_effects(shapes: pd.DataFrame, effects: pd.DataFrame) -> Penalties:
    """A penalty for each class that the regression shows to be slower.

    For the sake of predictions, a penalty also stands in where nothing was measured:

    - In the classes below the lowest. If every k was even, an odd k pays as a multiple of 2 does.
    - In the series of the same setup whose size was always a multiple of 64. Each of them borrows
      from the first series that has a penalty for that size.
    """
    lowest_alignments = {name: (f"align_{name}", "min") for name in DIMENSIONS}
    by_series = shapes.groupby("series").agg(setup=("setup", "first"), **lowest_alignments)
    setups = by_series.setup.to_numpy()
    may_borrow = {name: by_series[name].to_numpy() == ALIGNMENTS[-1] for name in DIMENSIONS}
    rows: list[tuple[Any, ...]] = []
    lookup: dict[str, np.ndarray] = {}
    for (series, _), classes in effects.groupby(["series", "dimension"]):
        if not classes.significant.any():
            continue
        sizes = "".join(classes.dimensions.iloc[0])
        position = by_series.index.get_loc(series)
        is_same_setup = setups == setups[position]
        borrows = is_same_setup & np.all([may_borrow[name] for name in sizes], axis=0)
        for name in sizes:
            may_borrow[name] = may_borrow[name] & ~borrows
        applies = borrows.copy()
        applies[position] = True

        if sizes not in lookup:
            lookup[sizes] = np.full((len(by_series), len(ALIGNMENTS)), -1)
        for alignment, effect, variant in _variants(classes):
            last_class = ALIGNMENTS.index(alignment)
            first_class = 0 if alignment == classes.alignment.min() else last_class
            lookup[sizes][applies, first_class : last_class + 1] = len(rows)
            rows.append((series, sizes, alignment, effect, variant))
    columns = ["series", "sizes", "alignment", "effect", "variant"]
    return Penalties(pd.DataFrame(rows, columns=columns), by_series.index, lookup)


def _variants(effects: pd.DataFrame) -> list[tuple[int, float, int]]:
    """The alignment, effect and variant of each slower class, from the best aligned down.

    Classes that lose alike are taken to run one kernel. The variant is 0 where alignment
    suffices, and rises at each step in speed: if multiples of 8, 4, 2 and 1 lose 2%, 12%, 26%
    and 27%, their variants are 0, 1, 2 and 2.
    """
    enough = sufficient_alignment(effects)
    found = []
    variant = 0
    variant_log_speed = np.inf  # so that the first slow class starts a variant
    for row in sorted(effects.itertuples(), key=lambda row: -row.alignment):
        log_speed = np.log1p(row.effect)
        if row.alignment < enough and abs(log_speed - variant_log_speed) > settings.MATERIAL:
            variant += 1
            variant_log_speed = log_speed
        if row.significant:
            found.append((row.alignment, row.effect, variant))
    return found


@dataclass(frozen=True)
class Kernel:
    """How the shapes of one family are cut up. None means that the timings show no such steps."""

    tile: tuple[int, int] | None = None
    sms: int | None = None
    tile_k: int | None = None
    exponents: tuple[float, ...] = (1.0, 1.0, 1.0)
    """Time grows with each of `paddings` to this power: a part-filled last wave runs faster."""
    level: float = 0.0
    """The family's log time against the rest of its setup. It is never a cause."""

    def tiles(self, shapes: Any) -> Floats:
        height, width = self.tile or (1, 1)
        batch, m, n = (np.asarray(shapes[name]) for name in ("batch", "m", "n"))
        return batch * np.ceil(m / height) * np.ceil(n / width)

    def paddings(self, shapes: Any) -> Floats:
        """Per shape, the log factors by which whole tiles, waves and steps of k add work.

        Take m = 2,048, n = 1,800 and k = 100, with tiles of 256 × 128, 108 SMs and k in steps of
        64. Tiles round n up to 1,920, a factor of 1.07. The 8 × 15 = 120 tiles take two waves,
        which have room for 216, a factor of 1.8. And k rounds up to 128, a factor of 1.28.
        """
        height, width = self.tile or (1, 1)
        m, n, k = (np.asarray(shapes[name]) for name in "mnk")
        tile_padding = padding(m, height) + padding(n, width)
        wave_padding = padding(self.tiles(shapes), self.sms or 1)
        k_padding = padding(k, self.tile_k or 1)
        return np.column_stack([tile_padding, wave_padding, k_padding])


class Costs(NamedTuple):
    """What one setup's shapes share."""

    launch: Any
    """The log of the fixed time of a call."""
    flop: Any
    """The log time of one FLOP."""
    balance: Any
    """The log of the FLOPs that take as long as moving one element."""
    start_up: Any
    """The log of what filling and storing a tile costs, as extra k."""
    drift: Any
    """The rise in `flop` with log work, as on a power-limited GPU. It is never a cause."""
    launch_softness: Any
    memory_softness: Any


class Terms(NamedTuple):
    """What sets each shape apart."""

    output: Floats
    elements: Floats
    k: Floats
    work: Floats
    """The log work, from the middle of the measured range and held within it."""
    paddings: Floats
    exponents: Floats
    misalignment: Floats
    level: Floats


class Waits(NamedTuple):
    memory: Floats
    compute: Floats
    kernel: Floats
    total: Floats


def bare_terms(shapes: pd.DataFrame, low: Any, high: Any) -> Terms:
    """With every cause switched off. The shapes' setup was measured from `low` to `high` log work.

    The work is held within that range, so that the drift is never extrapolated.
    """
    batch, m, n, k = (shapes[name].to_numpy(float) for name in SIZES)
    log_output = np.log(batch * m * n)
    log_flops = log_output + np.log(2 * k)
    middle = (low + high) / 2
    return Terms(
        output=log_output,
        elements=np.log(elements(shapes).to_numpy()),
        k=np.log(k),
        work=np.clip(log_flops, low, high) - middle,
        paddings=np.zeros((len(shapes), 3)),
        exponents=np.zeros((len(shapes), 3)),
        misalignment=np.zeros(len(shapes)),
        level=np.zeros(len(shapes)),
    )


def waits(costs: Costs, terms: Terms) -> Waits:
    """The formula at the top of this file. In logs, + multiplies and `logaddexp` adds."""
    tile_padding, wave_padding, k_padding = (terms.paddings * terms.exponents).T
    flops_per_output = np.logaddexp(terms.k + k_padding, costs.start_up) + np.log(2)
    drift = costs.drift * terms.work
    compute = costs.flop + terms.output + tile_padding + wave_padding + flops_per_output + drift
    memory = costs.flop + costs.balance + terms.elements
    kernel = slowest(memory, compute, costs.memory_softness) + terms.misalignment + terms.level
    total = slowest(costs.launch, kernel, costs.launch_softness)
    return Waits(memory, compute, kernel, total)


def slowest(first: Any, second: Any, softness: Any) -> Floats:
    """A soft maximum of two log times.

    Waits of 3 and 4 seconds take 7 at a softness of 1, 5 at a softness of 0.5, and 4.02 at 0.1.
    """
    return softness * np.logaddexp(first / softness, second / softness)


@dataclass(frozen=True)
class CostModel:
    work_ranges: pd.DataFrame
    """By setup, the `min` and `max` log work that was measured."""
    costs: Floats
    """A row of `Costs` for each of those setups."""
    kernels: list[Kernel]
    """By family."""
    penalties: Penalties
    factors: Floats
    """By penalty, the log factor on the kernel's time that gives the regression's effect."""

    def with_kernels(self, kernels: dict[int, Kernel]) -> "CostModel":
        updated = [kernels.get(family, kernel) for family, kernel in enumerate(self.kernels)]
        return replace(self, kernels=updated)

    def costs_of(self, shapes: pd.DataFrame) -> Costs:
        setup_rows = self.work_ranges.index.get_indexer(shapes.setup)
        return Costs(*self.costs[setup_rows].T)

    def terms(self, shapes: pd.DataFrame) -> Terms:
        sizes = {name: shapes[name].to_numpy(float) for name in SIZES}
        paddings = np.zeros((len(shapes), 3))
        for family, rows in shapes.groupby("family").indices.items():
            kernel = self.kernels[family]
            if kernel.tile or kernel.tile_k:
                paddings[rows] = kernel.paddings(take(sizes, rows))
        families = shapes.family.to_numpy()
        lowest_work, highest_work = self.work_ranges.loc[shapes.setup].to_numpy().T
        penalty_factors = _look_up(self.factors, self.penalties.of(shapes), otherwise=0)
        return bare_terms(shapes, lowest_work, highest_work)._replace(
            paddings=paddings,
            exponents=np.array([kernel.exponents for kernel in self.kernels])[families],
            misalignment=penalty_factors.sum(axis=1),
            level=np.array([kernel.level for kernel in self.kernels])[families],
        )

    def log_seconds(self, shapes: pd.DataFrame) -> Floats:
        return waits(self.costs_of(shapes), self.terms(shapes)).total

    def residual(self, shapes: pd.DataFrame) -> Floats:
        return np.log(shapes.seconds.to_numpy()) - self.log_seconds(shapes)

    def stages(self, shapes: pd.DataFrame) -> pd.DataFrame:
        """What is saved as `misalignment`, `wave` and `tile` are switched off in turn.

        Also the `ideal` time without them and the family's level, and the shape's `bound`.
        Each cause stays off while the next is switched off, so the savings add up to the whole:
        times of 10, 8, 6 and 5 seconds save log(10 / 8), log(8 / 6) and log(6 / 5), or log(2).
        """
        costs = self.costs_of(shapes)
        terms = self.terms(shapes)
        actual = waits(costs, terms)

        terms = terms._replace(misalignment=np.zeros(len(shapes)))
        aligned = waits(costs, terms).total
        terms = terms._replace(paddings=terms.paddings * [1, 0, 1])  # tiles, waves, steps of k
        without_waves = waits(costs, terms).total
        terms = terms._replace(paddings=np.zeros((len(shapes), 3)))
        without_tiles = waits(costs, terms).total
        terms = terms._replace(level=np.zeros(len(shapes)))
        ideal = waits(costs, terms).total

        is_launch_bound = costs.launch > actual.kernel
        is_memory_bound = actual.memory > actual.compute
        bound = np.select([is_launch_bound, is_memory_bound], ["launch", "memory"], "compute")
        return pd.DataFrame(
            {
                "misalignment": actual.total - aligned,
                "wave": aligned - without_waves,
                "tile": without_waves - without_tiles,
                "ideal": ideal,
                "bound": bound,
            },
            shapes.index,
        )

    def waves(self, shapes: pd.DataFrame) -> Floats:
        """How many waves each shape takes; 0 where its family shows no waves."""
        sizes = {name: shapes[name].to_numpy() for name in SIZES}
        waves = np.zeros(len(shapes))
        for family, rows in shapes.groupby("family").indices.items():
            kernel = self.kernels[family]
            if kernel.sms:
                tiles = kernel.tiles(take(sizes, rows))
                waves[rows] = np.ceil(tiles / kernel.sms)
        return waves
