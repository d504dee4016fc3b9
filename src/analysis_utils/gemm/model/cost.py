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
from analysis_utils.gemm.shapes import ALIGNMENTS, DIMENSIONS, SIZES, Floats, elements, padding


def sufficient_alignment(effects: pd.DataFrame) -> int:
    """For one series and dimension: the measured class from which most of the loss is gone."""
    level, loss, is_material = (effects[c].to_numpy() for c in ("alignment", "effect", "material"))
    if not is_material.any():
        return 1
    is_slow = (effects.high.to_numpy() < 0) & (
        loss <= (1 - settings.MOST_OF) * loss[is_material].min()
    )
    return int(
        min(
            candidate
            for candidate in [*level, *effects.reference]
            if candidate > level[is_slow].max()
        )
    )


def contiguous_sizes(series: pd.DataFrame, effects: pd.DataFrame) -> list[dict[str, Any]]:
    """For each series that tells: the `sizes` that are contiguous in memory, and the `source`.

    Where no layout is stated, they are those whose misalignment costs time. Sizes that only move
    together cannot be told apart.
    """
    costly = effects[effects.material & (effects.dimensions.map(len) == 1)]
    inferred = costly.groupby("series").dimension.sum()
    return [
        {"series": name, "sizes": [d for d in DIMENSIONS if d in sizes], "source": source}
        for name, stated in series.contiguous.items()
        for sizes, source in [(stated, "layout") if stated else (inferred.get(name), "timings")]
        if sizes
    ]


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
        is_large = np.append(self.table.effect.to_numpy(float) <= -settings.MATERIAL, False)
        return is_large[self.of(shapes)].any(axis=1)

    def classify(self, shapes: pd.DataFrame) -> pd.DataFrame:
        """Add the codes `variant` and `penalty`, which have a digit for each `sizes`."""
        found, digits = self.of(shapes), 10 ** np.arange(len(self.lookup))
        variant = np.append(self.table.variant.to_numpy(int), 0)
        severity = np.append(7 - np.searchsorted(ALIGNMENTS, self.table.alignment), 0)
        return shapes.assign(variant=variant[found] @ digits, penalty=severity[found] @ digits)


def from_effects(shapes: pd.DataFrame, effects: pd.DataFrame) -> Penalties:
    """For the sake of predictions, a penalty also stands in where nothing was measured.

    That is in the classes below the lowest, and in its setup's series that are always aligned.
    """
    about = shapes.groupby("series").agg(
        setup=("setup", "first"), **{name: (f"align_{name}", "min") for name in DIMENSIONS}
    )
    setup = about.setup.to_numpy()
    is_vacant = {name: about[name].to_numpy() == ALIGNMENTS[-1] for name in DIMENSIONS}
    rows, lookup = list[tuple[Any, ...]](), dict[str, np.ndarray]()
    for (series, _), classes in effects.groupby(["series", "dimension"]):
        if not classes.significant.any():
            continue
        sizes, position = "".join(classes.dimensions.iloc[0]), about.index.get_loc(series)
        applies = (setup == setup[position]) & np.all([is_vacant[name] for name in sizes], axis=0)
        for name in sizes:
            is_vacant[name] = is_vacant[name] & ~applies
        applies[position] = True
        table = lookup.setdefault(sizes, np.full((len(about), len(ALIGNMENTS)), -1))
        for level, effect, variant in _variants(classes):
            last = ALIGNMENTS.index(level)
            table[applies, (0 if level == classes.alignment.min() else last) : last + 1] = len(rows)
            rows.append((series, sizes, level, effect, variant))
    columns = ["series", "sizes", "alignment", "effect", "variant"]
    return Penalties(pd.DataFrame(rows, columns=columns), about.index, lookup)


def _variants(effects: pd.DataFrame) -> list[tuple[int, float, int]]:
    """The slower classes. The variant is 0 where alignment suffices, and rises at each step."""
    enough = sufficient_alignment(effects)
    found, variant, speed = [], 0, np.inf
    for row in sorted(effects.itertuples(), key=lambda row: -row.alignment):
        if row.alignment < enough and abs(np.log1p(row.effect) - speed) > settings.MATERIAL:
            variant, speed = variant + 1, np.log1p(row.effect)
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
        """Per shape, the log factors by which whole tiles, waves and steps of k add work."""
        height, width = self.tile or (1, 1)
        m, n, k = (np.asarray(shapes[name]) for name in "mnk")
        wave = padding(self.tiles(shapes), self.sms or 1)
        tile = padding(m, height) + padding(n, width)
        return np.column_stack([tile, wave, padding(k, self.tile_k or 1)])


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
    """With every cause switched off, for shapes whose setup was measured in this log work."""
    batch, m, n, k = (shapes[name].to_numpy(float) for name in SIZES)
    output, zeros = np.log(batch * m * n), np.zeros((len(shapes), 3))
    work = np.clip(output + np.log(2 * k), low, high) - (low + high) / 2
    moved = np.log(elements(shapes).to_numpy())
    return Terms(output, moved, np.log(k), work, zeros, zeros, zeros[:, 0], zeros[:, 0])


def waits(costs: Costs, terms: Terms) -> Waits:
    tile, wave, step = (terms.paddings * terms.exponents).T
    loop = np.logaddexp(terms.k + step, costs.start_up) + np.log(2)
    compute = costs.flop + terms.output + tile + wave + loop + costs.drift * terms.work
    memory = costs.flop + costs.balance + terms.elements
    kernel = slowest(memory, compute, costs.memory_softness) + terms.misalignment + terms.level
    return Waits(memory, compute, kernel, slowest(costs.launch, kernel, costs.launch_softness))


def slowest(first: Any, second: Any, softness: Any) -> Floats:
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
        return replace(
            self, kernels=[kernels.get(f, kernel) for f, kernel in enumerate(self.kernels)]
        )

    def costs_of(self, shapes: pd.DataFrame) -> Costs:
        return Costs(*self.costs[self.work_ranges.index.get_indexer(shapes.setup)].T)

    def terms(self, shapes: pd.DataFrame) -> Terms:
        sizes = {name: shapes[name].to_numpy(float) for name in SIZES}
        paddings = np.zeros((len(shapes), 3))
        for family, rows in shapes.groupby("family").indices.items():
            if (kernel := self.kernels[family]).tile or kernel.tile_k:
                paddings[rows] = kernel.paddings(
                    {name: values[rows] for name, values in sizes.items()}
                )
        family = shapes.family.to_numpy()
        return bare_terms(shapes, *self.work_ranges.loc[shapes.setup].to_numpy().T)._replace(
            paddings=paddings,
            exponents=np.array([kernel.exponents for kernel in self.kernels])[family],
            misalignment=np.append(self.factors, 0)[self.penalties.of(shapes)].sum(axis=1),
            level=np.array([kernel.level for kernel in self.kernels])[family],
        )

    def log_seconds(self, shapes: pd.DataFrame) -> Floats:
        return waits(self.costs_of(shapes), self.terms(shapes)).total

    def residual(self, shapes: pd.DataFrame) -> Floats:
        return np.log(shapes.seconds.to_numpy()) - self.log_seconds(shapes)

    def stages(self, shapes: pd.DataFrame) -> pd.DataFrame:
        """What is saved as `misalignment`, `wave` and `tile` are switched off in turn.

        Also the `ideal` time without them and the family's level, and the shape's `bound`.
        """
        costs, full = self.costs_of(shapes), self.terms(shapes)
        aligned = full._replace(misalignment=0 * full.level)
        no_waves = aligned._replace(paddings=full.paddings * [1, 0, 1])
        no_tiles = aligned._replace(paddings=0 * full.paddings)
        each = [waits(costs, terms) for terms in (full, aligned, no_waves, no_tiles)]
        saved = -np.diff([stage.total for stage in each], axis=0)
        is_bound = [costs.launch > each[0].kernel, each[0].memory > each[0].compute]
        return pd.DataFrame(
            dict(zip(["misalignment", "wave", "tile"], saved, strict=True))
            | {
                "ideal": waits(costs, no_tiles._replace(level=0 * full.level)).total,
                "bound": np.select(is_bound, ["launch", "memory"], "compute"),
            },
            shapes.index,
        )

    def waves(self, shapes: pd.DataFrame) -> Floats:
        """0 where the family shows no waves."""
        waves, sizes = np.zeros(len(shapes)), {name: shapes[name].to_numpy() for name in SIZES}
        for family, rows in shapes.groupby("family").indices.items():
            if (kernel := self.kernels[family]).sms:
                tiles = kernel.tiles({name: values[rows] for name, values in sizes.items()})
                waves[rows] = np.ceil(tiles / kernel.sms)
        return waves
