"""Times from a run, with a strict account of what it covers."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy.stats import norm

from analysis_utils.all_clear import Unjudged
from analysis_utils.gemm import settings
from analysis_utils.gemm.model import blind_spots, proofs
from analysis_utils.gemm.model.conditions import Conditions
from analysis_utils.gemm.model.fitting import Fit
from analysis_utils.gemm.model.prediction import locate, predict
from analysis_utils.gemm.read import assumed_order
from analysis_utils.gemm.report.conditions import doubts
from analysis_utils.gemm.shapes import DIMENSIONS, SETUP, SIZES
from analysis_utils.gemm.sizing import remedies
from analysis_utils.gemm.sizing.prices import Prices
from analysis_utils.runs import Run
from analysis_utils.wording import percent


@dataclass(frozen=True)
class RunPrices(Prices):
    fit: Fit
    conditions: Conditions
    setup: dict[str, str]
    """Picks one of its data types, layouts and devices."""

    @property
    def name(self) -> str:
        return "this run"

    @property
    def dtype(self) -> str:
        series = locate(self.fit, self.fit.shapes[SIZES][:1].assign(**self.setup)).series[0]
        return self.fit.series["dtype"][series]

    @property
    def measured_sizes(self) -> pd.DataFrame:
        return self.fit.shapes[SIZES]

    def _estimate(self, shapes: pd.DataFrame) -> pd.DataFrame:
        """Each shape also gets its `series`, and its `position` among the fitted shapes, or -1.

        Shapes are matched by size and never by an operation's name, which may mislead. If only the
        batch or m lies outside the run, by up to `MOST_SCALING`, the time is scaled in proportion.
        """
        index, shapes = shapes.index, shapes.reset_index(drop=True)
        # The run stands for the forward pass, in whatever layout it has.
        layouts = shapes.contiguous.where(shapes.is_backward, self.setup.get("contiguous", ""))
        asked = shapes[SIZES].assign(**self.setup | {"contiguous": layouts})
        clipped = self._clipped(asked)
        scale = asked.batch * asked.m / (clipped.batch * clipped.m)
        stretch = np.abs(np.log(asked[["batch", "m"]] / clipped[["batch", "m"]])).sum(axis=1)
        query = locate(self.fit, clipped)
        predicted = self._predicted(query)
        # Padding the last size of a sweep goes a little past it, which is no leap.
        is_beside = (query.distance <= settings.BESIDE) & (predicted.high < 2 * predicted.low)
        baseline = self.fit.shapes.baseline.to_numpy()[query.nearest]
        attainable = np.exp(self.fit.cost.stages(query).ideal + baseline)
        is_covered = (~predicted.outside | is_beside) & (
            stretch <= np.log(settings.MOST_SCALING) + 1e-9
        )
        is_fitted = (query.distance == 0) & (stretch == 0) & ~query.is_other_layout
        margin = np.log(predicted.high / predicted.low) / 2
        found = {
            "seconds": (predicted.seconds * scale).where(is_covered),
            "margin": np.hypot(margin, settings.SCALING_ERROR * stretch),
            "loss": np.maximum(1 - attainable / predicted.seconds, 0).where(is_covered),
            "scale": scale,
            "series": query.series,
            "position": query.nearest.where(is_fitted, -1),
        }
        return pd.DataFrame(found).set_axis(index)

    def for_shape(self, shape: list[int]) -> Prices:
        """Of several operations that timed the same sizes, the slowest: it has most to gain."""
        asked = pd.DataFrame([shape], columns=SIZES).assign(**self.setup)
        shapes, series = self.fit.shapes, self.fit.series
        near = shapes.iloc[locate(self.fit, asked).nearest[0]]
        in_setup = series.index[(series[SETUP] == series.loc[near.series, SETUP]).all(axis=1)]
        alike = shapes[(shapes[SIZES] == near[SIZES]).all(axis=1) & shapes.series.isin(in_setup)]
        if alike.series.nunique() < 2:
            return self
        slowest = alike.series[alike.seconds.idxmax()]
        return replace(self, setup=self.setup | {"op": series.op[slowest]})

    def operations(self, priced: pd.DataFrame) -> list[str]:
        names = self.fit.series.op
        used = priced.series[priced.covered] if "series" in priced else []
        return list(names[used].unique()) if names.nunique() > 1 else []

    def caveats(self, priced: pd.DataFrame) -> list[str]:
        if (noise := self.fit.noise.sigma or 0) < settings.NOISY:
            return []
        return [
            f"Its timings scatter by {percent(noise)}, which hides smaller gains. Measure again on "
            "an idle GPU, or with more --repeats."
        ]

    def follows(self, before: pd.DataFrame, after: pd.DataFrame) -> np.ndarray:
        return remedies.follows_the_run(self.fit, before, after)

    def measured_dips(self, priced: pd.DataFrame) -> pd.DataFrame:
        positions = priced.position[priced.position >= 0]
        found = remedies.instead(self.fit, np.unique(positions).astype(int))
        found = positions.to_frame().join(found, "position", "inner")
        if found.empty:
            return super().measured_dips(priced)
        before = priced.loc[found.index]
        after = self.price(before.assign(**dict(found[SIZES])))
        margin = np.hypot(before.margin, after.margin.to_numpy())
        # Two timings are as sure as the noise, whatever lies around them.
        noise = norm.ppf(0.95) * np.sqrt(2) * max(self.fit.noise.judged, settings.FINEST_SCALE)
        return found.assign(
            before=self.fit.shapes.seconds.to_numpy()[found.position],
            margin=margin.mask(found.is_measured, margin.clip(upper=noise)),
        )

    def larger_shapes(self, call: pd.DataFrame) -> pd.DataFrame:
        """Aligned ones nearby; and the fastest, however far away, if it is clearly faster."""
        measured, noise = self.fit.shapes[DIMENSIONS], self.fit.noise
        sizes = call[DIMENSIONS].iloc[0]
        is_near = (measured >= sizes) & (measured <= (1 + settings.PADDING_REACH) * sizes)
        near = measured[(is_near & ((measured % 8 == 0) | (measured == sizes))).all(axis=1)]
        known = self.fit.shapes[self.fit.shapes.series == call.series[0]]
        seconds = call.seconds.to_numpy()
        asked, others = call[SIZES].to_numpy(float), known[SIZES].to_numpy(float)
        found = proofs.search(asked, seconds, others, known.at_most.to_numpy(), noise)
        fastest = known.iloc[found[proofs.excess(known, found, seconds, noise) > 0]]
        return pd.concat([near.assign(batch=call.batch[0])[SIZES], fastest[SIZES]])

    def _clipped(self, shapes: pd.DataFrame) -> pd.DataFrame:
        """With the batch and m brought into the range of the nearest sweep."""
        sweep = self.fit.shapes.sweep.to_numpy()[locate(self.fit, shapes).nearest]
        ranges = self.fit.shapes.groupby("sweep")[["batch", "m"]].agg(["min", "max"]).loc[sweep]
        return shapes.assign(
            **{name: shapes[name].clip(*ranges[name].to_numpy().T) for name in ("batch", "m")}
        )

    def _predicted(self, query: pd.DataFrame) -> pd.DataFrame:
        """Among few shapes, a measured one keeps its time: the model may take it for an outlier."""
        predicted, shapes = predict(self.fit, query), self.fit.shapes
        near = shapes.iloc[query.nearest].reset_index(drop=True)
        is_few = near.series.map(shapes.series.value_counts()) < settings.MANY_SHAPES
        margin = np.exp(self.fit.noise.threshold(2))
        measured = near[["seconds", "tflops"]].assign(
            low=near.tflops / margin, high=near.tflops * margin
        )
        predicted.update(measured[is_few & (query.distance == 0)])
        # Nor is a shape faster than a neighbour within it, unless that one is misaligned.
        is_bound = is_few & (query[SIZES] >= near[SIZES]).all(axis=1) & ~proofs.is_misaligned(near)
        slower = (near.seconds / predicted.seconds).clip(lower=1).where(is_bound, 1)
        predicted[["tflops", "low", "high"]] = predicted[["tflops", "low", "high"]].div(
            slower, axis=0
        )
        return predicted.assign(seconds=predicted.seconds * slower)


def doubts_about(run: object, prices: Prices) -> list[Unjudged]:
    """What a run leaves open, and the fit behind these prices has not settled."""
    if not isinstance(prices, RunPrices):
        return []
    found = doubts(prices.fit, prices.conditions)
    if isinstance(run, Run) and not blind_spots.steps_show_n(prices.fit):
        return assumed_order(run) + found
    return found
