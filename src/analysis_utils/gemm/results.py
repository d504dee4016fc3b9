"""The results of a GEMM run: the model, and what it says about each row."""

from collections.abc import Callable, Iterator
from functools import cached_property, wraps
from itertools import compress
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from analysis_utils import wording
from analysis_utils.errors import InputError
from analysis_utils.gemm import settings
from analysis_utils.gemm.implementations import field
from analysis_utils.gemm.model import blind_spots, causes, conditions, cost
from analysis_utils.gemm.model.fitted_model import fit
from analysis_utils.gemm.model.hardware import Hardware
from analysis_utils.gemm.shapes import (
    CAUSES,
    DIMENSIONS,
    LABEL_COLUMNS,
    RIVALS,
    SETUP,
    SHAPE,
    SIZES,
    TIDY_COLUMNS,
    element_bytes,
    flops,
)
from analysis_utils.gemm.sizing import remedies
from analysis_utils.gemm.sweeps import counted_rows
from analysis_utils.runs import Results, Run

Part = TypeVar("Part")
_FEWEST_TO_HOLD_OUT = 20
_MOST_HELD_OUT = 3000
_AT_ONCE = 20_000


class GemmResults(Results):
    def __init__(self, run: Run, options: dict[str, Any]) -> None:
        super().__init__(run, options)
        self.model = fit(run.table, **self.options)
        self._fit = self.model.internals

    @cached_property
    def _explained(self) -> pd.DataFrame:
        place = ["sweep", "along", "size", "repeats", "variant", "family", "bound"]
        rows = self._fit.rows.join(self._fit.shapes[place].iloc[self._fit.row_shape].reset_index())
        rows = rows.rename(columns={"index": "shape"})
        extras = (
            counted_rows(self.run.table).reset_index(drop=True).filter(["line", "file", "tflops"])
        )
        if "tflops" not in extras or self.model.conditions.held:
            extras["tflops"] = flops(rows) / rows.seconds / 1e12
        split = causes.split(self._fit, rows.assign(nearest=rows["shape"], distance=0.0))
        rows = conditions.with_their_dips(
            self.model.conditions, self._fit, rows.join([extras, split])
        )
        return causes.without_their_shape(rows, rows.goes_with != "")

    @cached_property
    def fields(self) -> list[field.Field]:
        """For each job that several implementations ran, their `contests`."""
        return field.fields(self._fit.rows, self._fit.shapes, self._kernel_times)

    @cached_property
    def _kernel_times(self) -> pd.DataFrame:
        return field.kernel_times(self.run.table)

    @cached_property
    def kernel_ranking(self) -> pd.DataFrame:
        """Where a profiler tried many kernels: each one's `ratio` to the fastest of each shape."""
        return field.ranking(self._kernel_times)

    @cached_property
    def _regimes(self) -> causes.Regimes:
        # Sizes that are all misaligned may be slow for that reason, and not for being large.
        is_open = blind_spots.lacks_an_aligned_match(self._fit)[self._explained["shape"]]
        is_mixed = ~pd.Series(is_open).groupby(self._explained.series).transform("all")
        is_told = self._explained.goes_with != ""
        return causes.find_regimes(self._explained[~(is_open & is_mixed) & ~is_told])

    @property
    def regimes(self) -> pd.DataFrame:
        """A row for each series in which, from some size on, half the shapes run slowly."""
        return self._regimes.table.copy()

    @property
    def regime_regressions(self) -> dict[str, Any]:
        """The statsmodels results behind `regimes`, by series."""
        return dict(self._regimes.regressions)

    @cached_property
    def rows(self) -> pd.DataFrame:
        """Each measurement, with its place in a sweep, the split of its loss, and its rivals."""
        rows = self._explained
        in_regime = rows.series.isin(self.regimes.series) & rows.cause.isin(causes.SLOW)
        in_regime &= rows.goes_with == ""
        found = causes.rivals_of(self._fit, rows.cause, in_regime.to_numpy())
        columns = self.model.conditions.columns
        of_the_gpu = [column.name for column in columns if column.sort in ("clock", "heat")]
        found.loc[rows.goes_with != "", RIVALS] = False
        found["throttling"] |= rows.goes_with.isin(of_the_gpu)
        return rows.join(found).assign(in_regime=in_regime)

    @cached_property
    def blind_spots(self) -> pd.Series:
        """By position among the shapes: why a loss would not have shown there; else empty."""
        is_dip, shape = self.rows.cause.notna(), self.rows["shape"]
        is_known = is_dip & (self.rows.cause != "unexplained")
        is_told = (self._lost_to_columns >= settings.MATERIAL) | (self.rows.goes_with != "")
        has_dip, has_a_cause = (
            (rows | is_told).groupby(shape).any().to_numpy() for rows in (is_dip, is_known)
        )
        return blind_spots.find(self._fit, has_dip, has_a_cause)

    @cached_property
    def instead(self) -> pd.DataFrame:
        """By position among the shapes: for a dip, the faster sizes and their `speedup`."""
        is_the_shapes_own = self.rows.cause.notna() & (self.rows.goes_with == "")
        found = remedies.instead(self._fit, np.unique(self.rows["shape"][is_the_shapes_own]))
        # A column that slows every class alike is no part of what padding gains.
        is_open = self.rows.series.isin(self.model.conditions.compared.series)
        lost = self._lost_to_columns.mask(is_open, 0).groupby(self.rows["shape"]).min()
        found = found.assign(speedup=found.speedup / np.exp(lost[found.index]))
        return found[found.speedup > 1]

    @cached_property
    def _lost_to_columns(self) -> pd.Series:
        return conditions.lost_to_columns(self.model.conditions, self._explained.index).time

    @cached_property
    def by_shape(self) -> pd.DataFrame:
        """A row for each shape, by position: its worst dip, or else its first measurement.

        The worst dips come first. `new_m` and so on, with `speedup`, are what to use instead.
        Where only less work saves time, `smaller` is the size, and `smaller_speedup` its gain.
        """
        order = self._worst_first.append(self.rows.index.difference(self._worst_first))
        rows = self.modelled_rows.loc[order].drop_duplicates("shape")
        better = self.instead[[*SIZES, "speedup"]].rename(columns={n: f"new_{n}" for n in SIZES})
        shapes = rows.join(better, on="shape").set_axis(rows["shape"].to_numpy())
        return shapes.join(remedies.rounded_down(shapes))

    @cached_property
    def modelled_rows(self) -> pd.DataFrame:
        """`rows`, with the cost model's throughput and the range of each shape's repeats."""
        shapes = self._fit.shapes
        about = shapes[[*SHAPE, "starts_tile"]].assign(
            modelled=shapes.tflops * np.exp(shapes.residual - shapes.switch)
        )
        repeats = self.rows.groupby(SHAPE).tflops.agg(slowest="min", fastest="max")
        return self.rows.merge(about, "left", SHAPE).join(repeats, on=SHAPE)

    @cached_property
    def period_loss(self) -> pd.Series:
        """By row, the share of the throughput that was lost to a slow period of the whole GPU."""
        if "run_order" not in self.run.table:  # a file's order need not be that of measurement
            return pd.Series(0.0, self.rows.index)
        return -np.expm1(-causes.slow_periods(self.modelled_rows))

    @cached_property
    def dips(self) -> pd.DataFrame:
        """The rows whose loss stands out from the noise, worst first."""
        return self.rows.loc[self._worst_first]

    @cached_property
    def _worst_first(self) -> pd.Index:
        # Rounded, so that equal losses keep the file's order on every processor.
        return (-self.rows.loss[self.rows.cause.notna()].round(9)).sort_values(kind="stable").index

    @cached_property
    def held_out(self) -> pd.DataFrame | None:
        """Up to a fifth of the shapes, predicted by a model that never saw them; else None."""
        shape = self.rows.groupby(SHAPE).ngroup()
        if shape.nunique() < _FEWEST_TO_HOLD_OUT:
            return None
        every = max(5, shape.nunique() // _MOST_HELD_OUT)
        is_hidden = np.random.default_rng(0).permutation(shape.nunique())[shape] % every == 0
        # A setup that the fit would not see at all cannot be predicted.
        is_hidden &= self.rows.setup.isin(self.rows.setup[~is_hidden].unique()).to_numpy()
        if not is_hidden.any():
            return None
        hidden = self.rows[is_hidden]
        # These times are already adjusted for any controls.
        seen = self.rows[~is_hidden].filter([*TIDY_COLUMNS, *LABEL_COLUMNS, "file"])
        predicted = fit(seen, **self.options | {"controls": None}).predict(hidden)
        return hidden.assign(
            predicted=predicted.tflops,
            error=predicted.tflops / hidden.tflops - 1,
            covered=hidden.tflops.between(predicted.low, predicted.high),
        )

    @property
    def regressions(self) -> dict[str, Any]:
        return self.model.regressions

    def shapes_of(self, op: str | None = None) -> pd.DataFrame:
        """The distinct shapes of an operation; by default, the one that alignment costs most.

        `gemm.shapes.FITTED_COLUMNS` describes each column. The user's own come after those.
        """
        shapes, effects = self._fit.shapes, self._fit.alignment.effects
        if op is None:
            worst_first = [
                *effects.sort_values("effect", kind="stable").series,
                shapes.series.mode()[0],
            ]
            op = worst_first[0]
        if not (shapes.series == op).any():
            known = wording.listing(shapes.series.unique(), "or", limit=20)
            raise InputError(f"{self.run.name}: has no operation {op}. Choose {known}.")
        return shapes[shapes.series == op].join(self._fit.given)

    def details(self) -> dict[str, Any]:
        effects = self._fit.alignment.effects
        numbers = ["alignment", "effect", "low", "high", "reference", "shapes", "significant"]
        is_joint = effects.dimensions.str.len() > 1 if len(effects) else effects.significant
        # The cost of the worse of n and k is the cost of either, while the other is aligned.
        single = effects.assign(dimension=effects.dimension.map(list))[~is_joint].explode(
            "dimension"
        )
        width = self._fit.shapes.groupby("series").dtype.first().map(element_bytes).astype(float)
        single["bytes"] = single.alignment * single.series.map(width).astype(float)
        devices = self.model.devices
        return {
            "alignment": single[["op", "series", "dimension", *numbers, "bytes"]],
            "joint_alignment": effects[is_joint][["op", "series", "dimensions", *numbers]],
            "alignment_caveats": self._fit.alignment.caveats,
            "contiguous": cost.contiguous_sizes(self._fit.series, effects),
            "hardware": _hardware(self.model.hardware),
            "devices": {
                name: _hardware(device) for name, device in devices.items() if len(devices) > 1
            },
            "noise": self.model.noise,
            "noise_source": self._fit.noise.source,
            "losses": self.rows.groupby(["op", "series"], sort=False)[CAUSES].mean().reset_index(),
            "steps": self._fit.steps.drop(columns=["variant", "sweep"]),
            "boundaries": self._fit.boundaries.drop(columns="material"),
            "implementations": [c.record() for each in self.fields for c in each.contests],
            "kernels": self.kernel_ranking,
            "bounds": self.bounds,
            "regimes": self.regimes,
            "dips": self._listed_dips(),
        }

    @cached_property
    def bounds(self) -> pd.DataFrame:
        """By series, how many shapes are no dips but wait for the launch, or for memory."""
        is_waiting = self.rows.cause.isna() & (self.rows.bound != "compute")
        waiting = self.rows[is_waiting].groupby(["op", "series", "bound"])
        return waiting.agg(shapes=("shape", "nunique"), seconds=("seconds", "median")).reset_index()

    def _listed_dips(self) -> Iterator[dict[str, Any]]:
        """A few at a time, so that a million are never held twice."""
        best = self.instead[self.instead.batch == self._fit.shapes.batch[self.instead.index]]
        for start in range(0, len(self._worst_first), _AT_ONCE):
            dips = self.rows.loc[self._worst_first[start : start + _AT_ONCE]]
            known = best.loc[best.index.intersection(dips["shape"].unique())]
            by_shape = known[[*DIMENSIONS, "speedup"]].to_dict("index")
            listed = dips.filter(
                ["line", "file", "op", "series", *SIZES, "tflops", "loss", "cause"]
            )
            shared = dict.fromkeys(["op", "series", "cause"], "category")
            yield from (
                listed.astype(shared)
                .assign(
                    rivals=[list(compress(RIVALS, flags)) for flags in dips[RIVALS].to_numpy()],
                    goes_with=[name or None for name in dips.goes_with],
                    instead=[by_shape.get(shape) for shape in dips["shape"].tolist()],
                )
                .to_dict("records")
            )

    def measures(self) -> pd.DataFrame:
        shapes = self._fit.shapes
        # One setup on each side may differ on purpose, as two GPUs do; several must be matched.
        keys = ["op", *(name for name in SETUP if shapes[name].nunique() > 1), *SIZES]
        if shapes.groupby(keys).contiguous.nunique().max() > 1:
            keys.append("contiguous")
        problem = causes.split(self._fit, shapes.assign(nearest=shapes.index, distance=0.0)).cause
        log_time = np.log(self.rows.seconds).groupby([self.rows[name] for name in SHAPE])
        spread = shapes.join(log_time.std().rename("spread"), on=SHAPE).spread
        # A median's standard error, and a floor: repeats within a run share its clocks and heat.
        error = np.hypot(1.25 * spread / np.sqrt(shapes.repeats), 0.005).where(shapes.repeats >= 5)
        return shapes[[*keys, "seconds"]].assign(group=shapes.series, problem=problem, error=error)


def _hardware(found: Hardware) -> dict[str, Any]:
    names = ["tile", "sms", "overhead_seconds", "overhead_interval", "sms_source", "assumed"]
    return {name: getattr(found, name) for name in names} | {
        "candidates": [{"tile": kernel.tile, "sms": kernel.sms} for kernel in found.candidates],
        "to_measure": found.to_measure,
    }


def of_a_sweep(part: Callable[[Any], Part]) -> Callable[[Any], Part | None]:
    """For a part of the sweep's report, which a run of another kind does not have."""

    @wraps(part)
    def if_there_is_one(analysis: Any) -> Part | None:
        if not isinstance(analysis, Results):
            raise InputError(f"{part.__name__}() takes what au.analyse returns.")
        return part(analysis) if isinstance(analysis, GemmResults) else None

    return if_there_is_one
