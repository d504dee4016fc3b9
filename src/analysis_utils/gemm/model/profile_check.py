"""A profile against the run that it was fitted to."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from analysis_utils.gemm import settings
from analysis_utils.gemm.model import profiles
from analysis_utils.gemm.model.fitting import Fit
from analysis_utils.gemm.model.profiles import Profile
from analysis_utils.gemm.model.surfaces import STEP, Part
from analysis_utils.gemm.shapes import Floats
from analysis_utils.wording import count, listing, percent, printable, sentences

_COVERAGE = 0.9
_FAR_OFF = 0.2


@dataclass(frozen=True, repr=False)
class Check:
    """How well a saved profile predicts its own run. An error is a share of the measured time."""

    rows: int
    median_error: float
    high_error: float
    """The 90th percentile."""
    coverage: float
    """The share of the rows that its 90% intervals hold."""
    far_off: dict[str, int]
    """By series, the number of shapes that it misses by over 20%, if there are any."""

    def __repr__(self) -> str:
        parts = [
            f"On the {count(self.rows, 'timing')} of its own run, the profile's median error is "
            f"{percent(self.median_error)}, and the 90th percentile is {percent(self.high_error)}.",
            f"Its 90% intervals hold {percent(self.coverage)} of those timings.",
        ]
        if self.far_off:
            missed = count(sum(self.far_off.values()), "shape")
            parts.append(
                f"It misses {missed} of {listing(self.far_off, limit=3)} by over "
                f"{percent(_FAR_OFF)}. To ask about such a shape, give advise the run itself."
            )
        return printable(sentences(*parts))


def checked(profile: Profile, fit: Fit) -> tuple[Profile, Check]:
    """The profile as its file will hold it, with intervals that hold its errors on the run.

    It has a part for each series of `fit`, in the order of their names.
    """
    timings = pd.DataFrame({"shape": fit.row_shape, "seconds": fit.rows.seconds.to_numpy()})
    by_series = timings.groupby(fit.shapes.series.to_numpy()[fit.row_shape])
    parts, errors, is_held, far_off = [], [], [], {}
    for fitted, (series, own) in zip(profile.parts, by_series, strict=True):
        part, shapes = profiles.as_saved(fitted), fit.shapes.iloc[own["shape"]]
        measured, typical = own.seconds.to_numpy(), shapes.seconds.to_numpy()
        predicted = part.estimate(shapes).seconds.to_numpy()
        misfit = np.abs(np.log(predicted / measured))
        # A disturbed repeat says nothing about its shape, and would blow up every interval.
        is_usual = measured <= (1 + settings.DISTURBED) * typical
        parts.append(part := _widened(part, shapes[is_usual], misfit[is_usual]))
        errors.append(np.abs(predicted / measured - 1))
        is_held.append(misfit <= part.estimate(shapes).margin.to_numpy())
        if missed := own["shape"][np.abs(predicted / typical - 1) > _FAR_OFF].nunique():
            far_off[str(series)] = missed
    median, high = np.quantile(np.concatenate(errors), [0.5, 0.9]).tolist()
    coverage = float(np.concatenate(is_held).mean())
    return replace(profile, parts=parts), Check(len(timings), median, high, coverage, far_off)


def _widened(part: Part, shapes: pd.DataFrame, misfit: Floats) -> Part:
    """With an error for each shape that is at least its misfit, for nine of these rows in ten."""
    error = replace(part.errors.shape, values=part.errors.shape.values.clip(min=STEP))
    factor = np.quantile(misfit / error.at(part.features(shapes)), _COVERAGE, method="higher")
    if factor >= 1:  # rounded up, since the file holds whole steps
        error = replace(error, values=STEP * (np.floor(factor * error.values / STEP) + 1))
    return replace(part, errors=replace(part.errors, shape=error))
