"""`Model`: what `gemm.fit` returns."""

import os
from pathlib import Path
from typing import Any

import pandas as pd

from analysis_utils import wording
from analysis_utils.gemm.model import causes, prediction, profile_fitting, profiles
from analysis_utils.gemm.model.fitted import Fit
from analysis_utils.gemm.model.hardware import Hardware
from analysis_utils.gemm.model.locating import locate
from analysis_utils.gemm.model.summary import Summary, summarise


class Model:
    """A fitted GEMM model. Display it, or print its `summary()`, to see what it found."""

    def __init__(self, fit: Fit) -> None:
        self.internals = fit
        """What the report and the advice read. It may change from one release to the next."""

    @property
    def effects(self) -> pd.DataFrame:
        """What each alignment class costs: a row per series, dimension and class.

        `effect` is the change in throughput against the class `reference`, with the 95% interval
        `low, high`. It is `significant` if a loss survives the correction for multiple tests, and
        `material` if that loss is 5% or more. The dimension "nk" is the worse of n and k.
        """
        return self.internals.alignment.effects.copy()

    @property
    def regressions(self) -> dict[str, Any]:
        """The statsmodels results behind `effects`, by series.

        In a grid, that is the regression of the dimension that loses most. Another dimension's
        has a name such as "gemm: m".
        """
        return dict(self.internals.alignment.regressions)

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
        return {name: device.hardware for name, device in self.internals.devices.items()}

    @property
    def sm_scores(self) -> pd.DataFrame:
        """The search for waves: a row per `device` and candidate `sms`, with its best `tile`.

        `score` is the log-likelihood ratio against tiles without waves. Where the SM count is
        known, it is the only candidate.
        """
        tables = (
            own.evidence.table().assign(device=name) for name, own in self.internals.devices.items()
        )
        return pd.concat(tables, ignore_index=True)[["device", "sms", "tile", "score"]]

    @property
    def noise(self) -> float | None:
        """The standard deviation of one measurement, as a fraction; None if it cannot be told."""
        return self.internals.noise.sigma

    def predict(self, shapes: pd.DataFrame) -> pd.DataFrame:
        """Predict the throughput of any shapes.

        Parameters
        ----------
        shapes : DataFrame
            With ``m, n, k``, and optionally ``batch, op, dtype, layout, contiguous, device``.

        Returns
        -------
        DataFrame
            On the same index: ``tflops``, with ``low, high``, a 90% interval for one new
            measurement; ``seconds``; and ``outside``, true for a shape unlike any measured, where
            the interval is only a guess.
        """
        query = locate(self.internals, shapes)
        return prediction.predict(self.internals, query).set_axis(shapes.index)

    def explain(self, table: pd.DataFrame) -> pd.DataFrame:
        """Say where each measurement's throughput went.

        Parameters
        ----------
        table : DataFrame
            Shapes as for `predict`, with ``tflops`` or ``seconds``.

        Returns
        -------
        DataFrame
            On the same index: ``attainable`` TFLOP/s; ``loss``, the fraction of it that was missed;
            six columns of causes that add up to the loss; and ``cause``, which is set for a dip, a
            loss that stands out from the noise.
        """
        return causes.explain(self.internals, table)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model as a profile: versioned JSON, which `gemm.profile` opens.

        It holds coefficients and no rows, so its predictions differ a little from `predict`'s.
        """
        profiles.save(profile_fitting.from_fit(self.internals, Path(path).stem), path)

    def summary(self) -> Summary:
        """The hardware, the noise and the alignment effects, to print or to display."""
        return summarise(self.internals)

    def _repr_html_(self) -> str:
        return self.summary().html()

    def __repr__(self) -> str:
        found = self.hardware
        facts = [
            wording.count(len(self.internals.shapes), "shape"),
            found.tile and f"tile {found.tile[0]}x{found.tile[1]}",
            found.sms and f"{found.sms} SMs",
            found.overhead_seconds and f"{wording.duration(found.overhead_seconds)} overhead",
            self.internals.noise.sigma and f"noise {wording.percent(self.internals.noise.sigma)}",
        ]
        return f"<GEMM model: {', '.join(str(fact) for fact in facts if fact)}>"
