"""The fitted model: `predict` for any shape, `explain` for any measurement."""

import re
from copy import copy
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from scipy.spatial import KDTree

from analysis_utils import wording
from analysis_utils.errors import InputError
from analysis_utils.gemm import boundaries, families
from analysis_utils.gemm.alignment import Alignment
from analysis_utils.gemm.geometry import Evidence
from analysis_utils.gemm.hardware import Hardware
from analysis_utils.gemm.noise import Noise
from analysis_utils.gemm.physics import Kernels, Physics
from analysis_utils.gemm.shapes import DIMENSIONS, SETUP, SIZES, Floats, flops
from analysis_utils.gemm.smoother import Smoother
from analysis_utils.gemm.sweeps import SHAPE, checked_seconds, checked_sizes, labels

CAUSES = ["alignment", "tile", "wave", "kernel_switch", "not_reproducible", "unexplained"]
_NEARBY = 0.2  # in log size
_ERRATIC = 0.08
_FEW_SHAPES = 30
_DOUBT_OF_ONE_TIMING = 0.05


@dataclass(frozen=True)
class Device:
    """One GPU of a run. Most runs have one."""

    shapes: pd.DataFrame
    kernels: Kernels
    evidence: Evidence
    hardware: Hardware


@dataclass(frozen=True)
class Fit:
    """Everything that fitting found. The report reads it; it is not public."""

    rows: pd.DataFrame
    shapes: pd.DataFrame
    alignment: Alignment
    physics: Physics
    devices: dict[str, Device]
    noise: Noise
    steps: pd.DataFrame
    boundaries: pd.DataFrame
    twins: pd.DataFrame


class Model:
    """What `gemm.fit` returns."""

    def __init__(self, fit: Fit) -> None:
        self._fit = fit
        self._setup: dict[str, str] = {}

    @property
    def hardware(self) -> Hardware:
        """The tile, SM count and overhead per call, each None unless the data identify it.

        Several devices have none in common: see `devices`.
        """
        first, *others = self.devices.values()
        return Hardware() if others else first

    @property
    def devices(self) -> dict[str, Hardware]:
        """`hardware` for each value of the device column."""
        return {name: device.hardware for name, device in self._fit.devices.items()}

    @property
    def noise(self) -> float | None:
        """The standard deviation of one measurement, as a fraction; None if it cannot be told."""
        return self._fit.noise.sigma

    def predict(self, shapes: pd.DataFrame) -> pd.DataFrame:
        """For columns m, n, k and optionally batch and op, on the same index:

        `tflops`, with `low` and `high`, a 90% interval for one new measurement; `seconds`; and
        `outside`, true for a shape unlike any measured, where the interval is only a guess.
        """
        return self._predict(self._locate(shapes)).set_axis(shapes.index)

    def _predict(self, query: pd.DataFrame) -> pd.DataFrame:
        residual, bounds = self._smoother.predict(query)
        seconds = self._fit.physics.seconds(query) * np.exp(residual)
        outside, doubt = self._extrapolation(query)
        bounds = np.sign(bounds) * np.hypot(bounds, doubt[:, None])
        tflops = flops(query).to_numpy() / seconds / 1e12
        low, high = tflops * np.exp(-bounds[:, 1]), tflops * np.exp(-bounds[:, 0])
        columns = {"tflops": tflops, "low": low, "high": high, "seconds": seconds}
        return pd.DataFrame(columns | {"outside": outside})

    def explain(self, table: pd.DataFrame) -> pd.DataFrame:
        """For each measurement, on the same index, where its throughput went:

        `loss` is the fraction of `attainable` TFLOP/s that it missed, and the six columns of
        `CAUSES` add up to it. `cause` is set for a dip, a loss that stands out from the noise.
        """
        query = self._locate(table)
        seconds = checked_seconds(table, query)
        near = self._fit.shapes.iloc[query.nearest].reset_index(drop=True)
        stages = self._fit.physics.stages(query)
        attainable = stages.ideal * np.exp(near.baseline)
        total = np.maximum(np.log(seconds / attainable), 0)

        local = near.local_alignment.where(near.penalty == query.penalty, 0)
        parts = stages[["alignment", "tile", "wave"]].assign(kernel_switch=near.switch)
        parts["alignment"] = np.maximum(parts.alignment + local, 0)
        parts["tile"] = np.maximum(parts.tile + near.local_tile.where(query.distance == 0, 0), 0)
        kernel = np.array(labels(table, "kernel"), object)
        is_rival = (
            (query.distance == 0) & (kernel != near.kernel) & (kernel != "") & (near.kernel != "")
        )
        parts["kernel_switch"] += np.log(seconds / near.seconds).clip(lower=0).where(is_rival, 0)
        modelled = parts.sum(axis=1)
        parts = parts.mul(np.minimum(total / np.maximum(modelled, 1e-12), 1), axis=0)
        rest = np.maximum(total - modelled, 0)
        disagreement = self._disagreement(query, seconds)
        varies = disagreement >= np.minimum(rest / 2, max(_ERRATIC, self._fit.noise.threshold(4)))
        parts["not_reproducible"] = rest.where(varies & (disagreement > 0), 0)
        parts["unexplained"] = rest - parts.not_reproducible

        # Noise alone fills the last two, so they must stand out further.
        thresholds = [self._fit.noise.threshold(3)] * 4 + [self._fit.noise.threshold(4)] * 2
        least = np.maximum(thresholds, 1.5 * near.rounding.to_numpy()[:, None])
        stands_out = parts.where(parts >= least, 0)
        cause = stands_out.idxmax(axis=1).where(stands_out.any(axis=1))
        loss = -np.expm1(-total)
        split = parts.mul(loss / np.maximum(total, 1e-300), axis=0)
        about = {"attainable": flops(query) / attainable / 1e12, "loss": loss}
        return pd.DataFrame(about).join(split).assign(cause=cause).set_axis(table.index)

    def __repr__(self) -> str:
        found = self.hardware
        facts = [
            wording.count(len(self._fit.shapes), "shape"),
            found.tile and f"tile {found.tile[0]}x{found.tile[1]}",
            found.sms and f"{found.sms} SMs",
            found.overhead_seconds and f"{wording.duration(found.overhead_seconds)} overhead",
            self._fit.noise.sigma and f"noise {wording.percent(self._fit.noise.sigma)}",
        ]
        return f"<GEMM model: {', '.join(str(fact) for fact in facts if fact)}>"

    def _assess(self, shapes: pd.DataFrame) -> pd.DataFrame:
        """For advice: `predict`, the `loss` at that speed, and the `distance` to a measurement."""
        query = self._locate(shapes)
        predicted = self._predict(query)
        # A model of a handful of shapes takes any one that differs for an outlier.
        near = self._fit.shapes.iloc[query.nearest].reset_index(drop=True)
        is_few = near.series.map(self._fit.shapes.series.value_counts()) < _FEW_SHAPES
        margin = np.exp(max(2 * (self._fit.noise.sigma or 0), _DOUBT_OF_ONE_TIMING))
        measured = near[["seconds", "tflops"]].assign(
            low=near.tflops / margin, high=near.tflops * margin
        )
        predicted.update(measured[is_few & (query.distance == 0)])
        baseline = self._fit.shapes.baseline.to_numpy()[query.nearest]
        attainable = self._fit.physics.stages(query).ideal * np.exp(baseline)
        loss = np.maximum(1 - attainable / predicted.seconds, 0)
        return predicted.assign(loss=loss, distance=query.distance)

    def _range_nearby(self, shapes: pd.DataFrame, sizes: list[str]) -> dict[str, np.ndarray]:
        """For each size, its lowest and highest value on the sweep nearest to each shape."""
        sweep = self._fit.shapes.sweep.to_numpy()[self._locate(shapes).nearest]
        ranges = self._fit.shapes.groupby("sweep")[sizes].agg(["min", "max"]).loc[sweep]
        return {name: ranges[name].to_numpy().T for name in sizes}

    def _in_setup(self, **setup: str | None) -> "Model":
        """The same model, which takes shapes with no dtype, layout or device to have these."""
        model = copy(self)
        vars(model)["_smoother"] = self._smoother
        model._setup = self._setup | {name: str(value) for name, value in setup.items() if value}
        return model

    def _locate(self, table: pd.DataFrame) -> pd.DataFrame:
        """The sizes, each placed in a fitted series and beside the fitted shape most like it."""
        query = checked_sizes(table)
        names = ["op", *SETUP]
        asked = pd.DataFrame(
            {name: labels(table, name, self._setup.get(name, "")) for name in names}, dtype=str
        )
        nearest = np.zeros(len(query), dtype=int)
        for key, rows in asked.groupby(names).indices.items():
            options = self._options(dict(zip(names, key, strict=True)))
            nearest[rows] = options.index[_nearest(options, query.iloc[rows])[1]]
        query = query.join(
            self._fit.shapes[["series", "setup"]].iloc[nearest].reset_index(drop=True)
        )
        query = families.classify(query, self._fit.physics.penalties)
        query["is_past"] = boundaries.is_past(query, self._fit.boundaries)

        distance = np.zeros(len(query))
        for (series, penalty), rows in query.groupby(["series", "penalty"]).indices.items():
            own = self._fit.shapes[self._fit.shapes.series == series]
            distance[rows] = _nearest(own, query.iloc[rows])[0]
            alike = own[own.penalty == penalty] if (own.penalty == penalty).any() else own
            nearest[rows] = alike.index[_nearest(alike, query.iloc[rows])[1]]
        return query.assign(
            nearest=nearest, distance=distance, waves=self._fit.physics.waves(query)
        )

    def _options(self, asked: dict[str, str]) -> pd.DataFrame:
        options = self._fit.shapes
        for name in SETUP:
            measured = sorted(set(options[name].unique()) - {""})
            asked[name] = _as_measured(asked[name], measured)
            if asked[name] in measured or (not asked[name] and (options[name] == "").any()):
                options = options[options[name] == asked[name]]
            elif len(measured) > 1 or (measured and asked[name]):
                wrong = f"There is no {name} {asked[name]}. " * bool(asked[name])
                raise InputError(
                    f"{wrong}Say which {name} is meant, in a {name} column or with --{name}. "
                    f"The run has {wording.listing(measured)}."
                )
        same_op = options[options.op == asked["op"]]
        return same_op if len(same_op) else options

    @cached_property
    def _smoother(self) -> Smoother:
        shapes = self._fit.shapes.assign(waves=self._fit.physics.waves(self._fit.shapes))
        position = pd.MultiIndex.from_frame(shapes[SHAPE]).get_indexer(
            pd.MultiIndex.from_frame(self._fit.rows[SHAPE])
        )
        slower = np.log(self._fit.rows.seconds.to_numpy() / shapes.seconds.to_numpy()[position])
        return Smoother(shapes, position, shapes.residual.to_numpy()[position] + slower)

    def _extrapolation(self, query: pd.DataFrame) -> tuple[np.ndarray, Floats]:
        """Which shapes lie outside the measured ones, and the log error to allow for that."""
        by_series = self._fit.shapes.groupby("series")
        sizes = query[SIZES].to_numpy()
        smallest, largest = (by_series[SIZES].agg(f).loc[query.series] for f in ("min", "max"))
        is_beyond = ((sizes < smallest.to_numpy()) | (sizes > largest.to_numpy())).any(axis=1)
        aligns = [f"align_{name}" for name in DIMENSIONS]
        worst = by_series[aligns].min().loc[query.series].to_numpy()
        is_less_aligned = (query[aligns].to_numpy() < np.minimum(worst, 16)).any(axis=1)
        distance = query.distance.to_numpy()
        outside = is_beyond | is_less_aligned | (distance > self._widest_gap)
        misfit = np.quantile(np.abs(self._fit.shapes.residual), 0.75)
        doubt = np.minimum(distance / _NEARBY, 1) * misfit + 0.1 * distance + 0.7 * is_less_aligned
        # If the only sizes of a shape's class lie just past a tile, their step may not be its own.
        near = self._fit.shapes.iloc[query.nearest]
        borrows = (near.is_past.to_numpy() > query.is_past) & (query.penalty > 0)
        step = self._fit.boundaries.groupby("series").slowdown.max().astype(float)
        borrowed = np.log1p(query.series.map(step).where(borrows, 0).astype(float)).to_numpy() / 2
        return outside, np.where(outside, doubt, 0) + borrowed

    @cached_property
    def _widest_gap(self) -> float:
        place = np.log(self._fit.shapes[SIZES].drop_duplicates().to_numpy(float))
        if len(place) < 10:
            return _NEARBY
        return max(_NEARBY, float(np.quantile(KDTree(place).query(place, k=[2])[0], 0.98)))

    def _disagreement(self, query: pd.DataFrame, seconds: Floats) -> Floats:
        """The log ratio of the slowest to the fastest measurement of each shape; 0 if alone."""
        seen = query.join(self._fit.rows.groupby(SHAPE).seconds.agg(["min", "max"]), on=SHAPE)
        return np.log(np.fmax(seen["max"], seconds) / np.fmin(seen["min"], seconds)).to_numpy()


def _as_measured(asked: str, measured: list[str]) -> str:
    """The run's own name for bf16 or MI300X, if just one fits."""

    def short(name: str) -> str:
        bare = name.lower().removeprefix("torch.").removesuffix("_r")
        return re.sub("float|fp", "f", bare)

    same = [name for name in measured if short(name) == short(asked)]
    alike = same or [name for name in measured if asked.lower() in name.lower().split()]
    return alike[0] if len(alike) == 1 and asked not in measured else asked


def _nearest(among: pd.DataFrame, shapes: pd.DataFrame) -> tuple[Floats, np.ndarray]:
    return KDTree(np.log(among[SIZES].to_numpy(float))).query(np.log(shapes[SIZES].to_numpy(float)))
