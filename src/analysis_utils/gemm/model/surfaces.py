"""The coefficients of a profile, and the times that they predict.

A `Part` is the cost model of one operation in one data type, layout and device, plus surfaces for
what that model leaves over. A `Surface` gives log time as a piecewise-linear function of one to
three features of a shape.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from analysis_utils.gemm import settings
from analysis_utils.gemm.model.cost import Costs, Kernel, Terms, bare_terms, waits
from analysis_utils.gemm.shapes import (
    ALIGNMENTS,
    DIMENSIONS,
    LINEAR,
    SIZES,
    Floats,
    element_bytes,
    elements,
    flops,
)

LABELS = ["op", "dtype", "layout", "device", "contiguous"]
_GROUPS = ["m", "n", "k", "nk", "mk", "mn", "mnk"]
_TILES = {"tiles_256x128": (256, 128), "tiles_128x128": (128, 128)}
STEP = 0.004
"""The precision in log time to which a surface is stored."""
FEATURES = [
    *_GROUPS,
    *_TILES,
    *(f"align_{sizes}" for sizes in _GROUPS),
    "load",
    "store",
    "worst",
    "batched",
    "kernel",
]
Features = Mapping[str, Floats]
CLASSES = (len(ALIGNMENTS),) * len(DIMENSIONS)
"""The shape of an array with a place for each alignment of m, of n and of k."""
_DOUBLINGS_IN_A_PASS = 3000


def features_of(shapes: pd.DataFrame, width: float) -> dict[str, Floats]:
    """For shapes with `contiguous` and alignments, whose numbers are `width` bytes wide.

    All are logarithms to base 2. "nk" is of n × k, and a batch counts as more rows. "align_nk" is
    of the worse alignment in elements. "load" and "store" are of the alignment in bytes of the
    inputs and of the result, and "worst" is the lesser.
    """
    sizes = {name: np.log2(shapes[name].to_numpy(float)) for name in DIMENSIONS}
    sizes["m"] = sizes["m"] + np.log2(shapes.batch.to_numpy(float))
    aligns = {name: np.log2(shapes[f"align_{name}"].to_numpy(float)) for name in DIMENSIONS}
    found = {"batched": (shapes.batch > 1).to_numpy(float)}
    for group in _GROUPS:
        found[group] = np.sum([sizes[name] for name in group], axis=0)
        found[f"align_{group}"] = np.min([aligns[name] for name in group], axis=0)
    for name, tile in _TILES.items():
        found[name] = np.log2(Kernel(tile).tiles(shapes))
    load, store = np.zeros((2, len(shapes)))
    for layout, rows in shapes.groupby("contiguous").indices.items():
        load[rows] = np.minimum(aligns[layout[0]], aligns[layout[1]])[rows]
        store[rows] = aligns[layout[2]][rows]
    # The best class is open-ended, so it is as good in a narrow type as in a wide one.
    load, store = (np.where(2**a == ALIGNMENTS[-1], 7, a + np.log2(width)) for a in (load, store))
    return found | {"load": load, "store": store, "worst": np.minimum(load, store)}


@dataclass(frozen=True)
class Surface:
    knots: dict[str, Floats]
    """By feature, in rising order. Beyond them the surface is level."""
    values: Floats
    """With an axis for each feature."""

    def weights(self, features: Features) -> tuple[np.ndarray, Floats]:
        """For each corner of the shapes' cells: its place in `values.flat`, and its weight."""
        places, weights = np.zeros((1, 1), int), np.ones((1, 1))
        for name, knots in self.knots.items():
            place = np.interp(features[name], knots, np.arange(len(knots)))
            below = place.astype(int)
            above, share = np.minimum(below + 1, len(knots) - 1), place - below
            places = np.vstack([places * len(knots) + below, places * len(knots) + above])
            weights = np.vstack([weights * (1 - share), weights * share])
        return places, weights

    def at(self, features: Features) -> Floats:
        places, weights = self.weights(features)
        return (self.values.ravel()[places] * weights).sum(axis=0)


def total(surfaces: Iterable[Surface], features: Features) -> Floats:
    return sum(
        (surface.at(features) for surface in surfaces), np.zeros(len(next(iter(features.values()))))
    )


@dataclass(frozen=True)
class Limits:
    """What the GPU's data sheet allows. No prediction may beat it."""

    peak: float
    """FLOP/s in 16 bits. A type of half the width has twice that."""
    bandwidth: float
    """Bytes per second. A benchmark that stays in the cache beats this, but a model does not."""

    def seconds(self, work: Any, moved: Any, width: float) -> Floats:
        """The least time for this many FLOPs and bytes, in numbers that are `width` bytes wide."""
        return np.maximum(work * width / 2 / self.peak, moved / self.bandwidth)


@dataclass(frozen=True)
class Errors:
    """What to allow for in log time, as half the width of a 90% interval."""

    shape: Surface
    """For a shape between the measured ones."""
    unmeasured: float = 0.0
    """More outside the regions, for a run so small that each of its shapes is one."""
    misaligned: float = 0.0
    """More, as a share of the log factor that misalignment costs."""
    batched: float = 0.0
    other_layout: float = settings.OTHER_LAYOUT
    machine: tuple[float, float] = (0.0, 0.0)
    """By how much another machine with this GPU may be faster, and slower."""


@dataclass(frozen=True)
class Part:
    labels: dict[str, str]
    """By `LABELS`; empty where the run did not say."""
    costs: Costs
    work_range: tuple[float, float]
    kernels: list[Kernel]
    """The first is that of the best-aligned shapes. Each has its own tile and level."""
    kernel_by_class: np.ndarray
    """Which of `kernels` runs, by the places in `ALIGNMENTS` of the alignments of m, n and k."""
    misalignment: list[Surface]
    """Their sum is the cost model's term of that name."""
    correction: list[Surface]
    """Their sum is what the cost model leaves over, such as the library's choice of kernels."""
    errors: Errors
    regions: Floats
    """Boxes that hold the measured shapes: by box, the least and the most of each log size."""
    least_alignment: tuple[int, int, int]
    """Of m, n and k. The cost of a worse one is not known."""

    @property
    def width(self) -> float:
        return element_bytes(self.labels["dtype"]) or 2

    @property
    def is_broad(self) -> bool:
        """Whether it was measured so widely that the cost model carries beyond."""
        spans = np.ptp(self.regions, axis=1)[:, 1:]
        return bool((spans >= np.log(settings.BROAD)).all(axis=1).any())

    def distance(self, shapes: pd.DataFrame) -> Floats:
        """In log size, to the nearest region."""
        sizes, nearest = np.log(shapes[SIZES].to_numpy(float)), np.full(len(shapes), np.inf)
        for low, high in self.regions:
            nearest = np.minimum(nearest, np.linalg.norm(sizes - sizes.clip(low, high), axis=1))
        return np.where(nearest > 1e-5, nearest, 0)  # the regions are rounded

    def features(self, shapes: pd.DataFrame) -> dict[str, Floats]:
        layouts = shapes.contiguous.replace("", self.labels["contiguous"] or LINEAR)
        found = features_of(shapes.assign(contiguous=layouts), self.width)
        classes = (np.searchsorted(ALIGNMENTS, shapes[f"align_{name}"]) for name in DIMENSIONS)
        return found | {"kernel": self.kernel_by_class[tuple(classes)].astype(float)}

    def estimate(self, shapes: pd.DataFrame, limits: Limits | None = None) -> pd.DataFrame:
        """For checked sizes with `contiguous`: `seconds`, `floor`, `loss`, `outside`, `covered`.

        Also, in log time: what `misalignment` adds, the `margin` on this machine, and how much
        `faster` or `slower` any machine is.
        """
        features, errors = self.features(shapes), self.errors
        terms = self._terms(shapes, features)
        full = waits(self.costs, terms)
        ideal = terms._replace(misalignment=0 * terms.k, paddings=0 * terms.paddings)
        distance = self.distance(shapes)
        is_other = ~shapes.contiguous.isin(["", self.labels["contiguous"] or LINEAR]).to_numpy()
        is_unknown = self._is_less_aligned(shapes)
        # Misalignment was measured where the arithmetic is the longer wait.
        doubt = errors.misaligned + settings.THIN_MISALIGNED * (full.memory > full.compute + 1)
        allowances = [
            errors.shape.at(features),
            errors.unmeasured * (distance > 0),
            doubt * terms.misalignment,
            errors.batched * features["batched"],
            errors.other_layout * is_other,
            settings.SCALING_ERROR * distance,
            np.log(2) * is_unknown,
        ]
        margin = np.linalg.norm(allowances, axis=0)
        seconds = np.exp(full.total + total(self.correction, features))
        faster = np.hypot(margin, errors.machine[0])
        floor = 0 * seconds
        if limits:
            floor = limits.seconds(flops(shapes), self.width * elements(shapes), self.width)
            seconds = np.minimum(seconds, self._of_twice_the_work(shapes, full.total))
            seconds = np.maximum(seconds, settings.NEAR_THE_LIMIT * floor)
            faster = np.minimum(faster, np.log(seconds / floor))
        aligned = terms._replace(misalignment=0 * terms.k)
        return pd.DataFrame(
            {
                "seconds": seconds,
                "floor": floor,
                "misalignment": (full.total - waits(self.costs, aligned).total).clip(min=0),
                "loss": -np.expm1(waits(self.costs, ideal).total - full.total).clip(max=0),
                "margin": margin,
                "faster": faster,
                "slower": np.hypot(margin, errors.machine[1]),
                "outside": (distance > 0) | is_unknown,
                "covered": (self.is_broad | (distance <= settings.BESIDE)) & ~is_unknown,
            },
            shapes.index,
        )

    def _of_twice_the_work(self, shapes: pd.DataFrame, log_seconds: Floats) -> Floats:
        """The least time with one size doubled or more, at the same alignments.

        A surface may follow a slow kernel of one library, but a small shape can always be padded.
        """
        least, sizes = np.full(len(shapes), np.inf), list(DIMENSIONS)
        rows = np.repeat(np.arange(len(shapes)), len(sizes))  # each shape, once for each size
        factors = np.tile(1 + np.eye(len(sizes)), (len(shapes), 1))
        doubled = 0
        while len(rows):  # until the larger shapes are far slower, and stay so
            # A pass has a fixed cost, so a few shapes take several doublings in one.
            at_once = max(min(_DOUBLINGS_IN_A_PASS // len(rows), 12), 1)
            powers = np.tile(doubled + 1 + np.arange(at_once), len(rows))[:, None]
            larger = shapes.iloc[rows.repeat(at_once)]
            larger = larger.assign(**larger[sizes] * factors.repeat(at_once, axis=0) ** powers)
            features = self.features(larger)
            modelled = waits(self.costs, self._terms(larger, features)).total
            seconds = np.exp(modelled + total(self.correction, features)).reshape(-1, at_once)
            is_near = modelled.reshape(-1, at_once) < log_seconds[rows, None] + np.log(1.8)
            goes_on = np.logical_and.accumulate(is_near, axis=1)
            seconds[:, 1:][~goes_on[:, :-1]] = np.inf
            np.minimum.at(least, rows, seconds.min(axis=1))
            rows, factors, doubled = (
                rows[goes_on[:, -1]],
                factors[goes_on[:, -1]],
                doubled + at_once,
            )
        return settings.PADDING_ALLOWED * least

    def _terms(self, shapes: pd.DataFrame, features: Features) -> Terms:
        which = features["kernel"].astype(int)
        paddings = np.array([kernel.paddings(shapes) for kernel in self.kernels])
        return bare_terms(shapes, *self.work_range)._replace(
            paddings=paddings[which, np.arange(len(shapes))],
            exponents=np.array([kernel.exponents for kernel in self.kernels])[which],
            level=np.array([kernel.level for kernel in self.kernels])[which],
            misalignment=total(self.misalignment, features),
        )

    def _is_less_aligned(self, shapes: pd.DataFrame) -> np.ndarray:
        found = np.zeros(len(shapes), bool)
        layouts = shapes.contiguous.replace("", self.labels["contiguous"] or "mnk")
        for name, least in zip(DIMENSIONS, self.least_alignment, strict=True):
            counts = layouts.isin([label for label in layouts.unique() if name in label]).to_numpy()
            found |= counts & (shapes[f"align_{name}"].to_numpy() < min(least, 16))
        return found
