"""`Model`: what `gemm.fit` returns."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from analysis_utils import markup, wording
from analysis_utils.errors import InputError
from analysis_utils.gemm import given
from analysis_utils.gemm.alignment.contrasts import sizes_of
from analysis_utils.gemm.model import (
    causes,
    conditions,
    prediction,
    profile_check,
    profile_fitting,
    profiles,
)
from analysis_utils.gemm.model.conditions import Conditions
from analysis_utils.gemm.model.cost import Kernel
from analysis_utils.gemm.model.fitting import Fit, fit_rows
from analysis_utils.gemm.model.hardware import Hardware
from analysis_utils.gemm.model.prediction import locate
from analysis_utils.gemm.sweeps import counted_rows, measurements
from analysis_utils.threads import one_blas_thread
from analysis_utils.wording import count, duration, percent, percent_interval, printable

_UNKNOWN = "not identified"


@dataclass(frozen=True, repr=False)
class Summary:
    lead: str
    tables: dict[str, pd.DataFrame]
    """By their titles."""

    def __repr__(self) -> str:
        tables = (
            f"{title}\n{table.to_string(index=False)}" for title, table in self.tables.items()
        )
        return printable("\n\n".join([self.lead, *tables]))

    def html(self) -> str:
        tables = (
            markup.heading(title, 4) + markup.table(table) for title, table in self.tables.items()
        )
        return markup.inert(markup.paragraph(self.lead) + "".join(tables))

    def _repr_html_(self) -> str:
        return self.html()


def summarise(fit: Fit) -> Summary:
    lead = f"A GEMM model of {count(len(fit.shapes), 'shape')}"
    lead += f" in {count(fit.shapes.series.nunique(), 'series', 'series')}."
    if fit.noise.sigma is not None:
        lead += f" One timing scatters by {percent(fit.noise.sigma)}, judged by {fit.noise.source}."
    devices = [
        {"device": name} | _hardware(device.hardware) for name, device in fit.devices.items()
    ]
    hardware = pd.DataFrame(devices)
    tables = {"Hardware": hardware if hardware.device.any() else hardware.drop(columns="device")}
    if fit.alignment.effects.empty:
        return Summary(f"{lead} These shapes give no regression on alignment.", tables)
    lead += " A clear loss is one that survives the correction for multiple tests."
    return Summary(lead, tables | {"Throughput by alignment": _effects(fit.alignment.effects)})


def _hardware(found: Hardware) -> dict[str, str]:
    overhead = _UNKNOWN
    if found.overhead_seconds and found.overhead_interval:
        low, high = map(duration, found.overhead_interval)
        overhead = f"{duration(found.overhead_seconds)} ({low} to {high})"
    source = "timings; others fit about as well" if found.assumed else found.sms_source
    return {
        "tile (m × n)": "×".join(map(str, found.tile)) if found.tile else _UNKNOWN,
        "SMs": f"{found.sms} ({source})" if found.sms else _UNKNOWN,
        "overhead per call (95% interval)": overhead,
    }


def _effects(effects: pd.DataFrame) -> pd.DataFrame:
    rows = [
        {
            "series": row.series,
            "size": sizes_of(row),
            "alignment": row.alignment,
            "against": row.reference,
            "shapes": row.shapes,
            "effect (95% interval)": percent_interval(row.effect, row.low, row.high, signed=True),
            "clear loss": "yes" if row.significant else "no",
        }
        for row in effects.itertuples()
    ]
    return pd.DataFrame(rows)


class Model:
    """A fitted GEMM model. Display it, or print its `summary()`, to see what it found."""

    def __init__(self, fit: Fit, found: Conditions) -> None:
        self.internals = fit
        """What the report and the advice read. It may change from one release to the next."""
        self.conditions = found
        """What the user's own columns do to the times. This may change too."""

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
            device.evidence.table().assign(device=name)
            for name, device in self.internals.devices.items()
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

    def save(self, path: str | os.PathLike[str]) -> profile_check.Check:
        """Write the model as a profile: versioned JSON, which `gemm.profile` opens.

        It holds coefficients and no rows, so its predictions differ a little from `predict`'s.
        It is checked against the run, and its intervals are widened to hold the errors found.

        Returns
        -------
        Check
            With the ``median_error``, the ``high_error`` (the 90th percentile) and the intervals'
            ``coverage``, on the run's own rows. It prints as a few sentences.
        """
        fitted = profile_fitting.from_fit(self.internals, Path(path).stem)
        profile, check = profile_check.checked(fitted, self.internals)
        profiles.save(profile, path)
        return check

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


@one_blas_thread()
def fit(
    table: pd.DataFrame,
    *,
    tile: tuple[int, int] | str | None = None,
    sms: int | None = None,
    controls: Sequence[str] | str | None = None,
) -> Model:
    """Fit the model to any rows of a GEMM table.

    Parameters
    ----------
    table : DataFrame
        With ``m, n, k`` and ``tflops`` or ``seconds``, such as ``run.table``.
    tile : tuple of int or str, optional
        Pin the tile along m and n, as in ``(256, 128)``. By default it is inferred.
    sms : int, optional
        Pin the number of SMs. By default it is the one that the table states, or is inferred.
    controls : list of str, optional
        Columns of the table to hold fixed, such as a clock. The model is then of the times at
        their better values.

    Returns
    -------
    Model
        With ``effects``, ``regressions``, ``hardware``, ``summary()``, ``predict`` and ``explain``.

    Examples
    --------
    >>> gemm.fit(au.load("cutlass-sweep").table).hardware.sms
    108
    """
    pinned = Kernel(_checked_tile(tile), _checked_sms(sms))
    counted = counted_rows(table)
    rows, own = measurements(counted), given.for_formulas(counted)
    columns = given.columns(counted, rows)
    asked = given.named(controls, columns)
    fitted = fit_rows(rows, own, pinned)
    found = conditions.examine(fitted, columns, asked)
    if found.held:
        fitted = fit_rows(rows, own.join(conditions.by_row(found.held, rows.index)), pinned)
    return Model(fitted, found)


def _checked_tile(tile: object) -> tuple[int, int] | None:
    if tile is None:
        return None
    text = "x".join(map(str, tile)) if isinstance(tile, tuple | list) else str(tile)
    if sides := re.fullmatch(r" *([1-9]\d{0,3}) *[x×,] *([1-9]\d{0,3}) *", text.lower()):
        return int(sides[1]), int(sides[2])
    raise InputError(f"A tile is two positive sizes, such as 256x128, not {tile!r}.")


def _checked_sms(sms: object) -> int | None:
    if sms is None:
        return None
    if re.fullmatch(r"[1-9]\d{0,4}", str(sms)):
        return int(str(sms))
    raise InputError(f"The SM count is a positive whole number, such as 108, not {sms!r}.")
