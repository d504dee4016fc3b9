"""The paired regression: how two timings of the same shapes differ, in one run or between two.

1. The log of a shape's ratio of times is free of all that the two timings share, such as its work.
2. Neighbouring shapes share errors, as when the GPU is warm for a while. So the shapes are averaged
   in a few stretches, which are taken to be independent.
3. The stretches are regressed on their place, so that a steady trend does not count as noise. The
   places are centred, which makes the intercept the mean over all shapes.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import stats

_STRETCHES = 6


@dataclass(frozen=True)
class Estimate:
    """A mean log ratio, with its interval."""

    mean: float
    low: float
    high: float
    regression: Any
    """The statsmodels result; None for a single shape."""

    def ratios(self) -> dict[str, float]:
        ratio, low, high = np.exp([self.mean, self.low, self.high]).tolist()
        return {"ratio": ratio, "low": low, "high": high}


def regress(log_ratios: ArrayLike, alpha: float = 0.05, unseen_error: float = 0.0) -> Estimate:
    """For shapes in their order along the sweeps.

    `unseen_error` is a standard error that the scatter cannot show, since all shapes share it.
    """
    from statsmodels.regression.linear_model import WLS

    shapes = pd.DataFrame({"log_ratio": np.asarray(log_ratios, float)})
    mean, margin, regression = shapes.log_ratio.mean(), 0.0, None
    if len(shapes) > 1:
        shapes["place"] = np.linspace(-0.5, 0.5, len(shapes))
        stretches = shapes.groupby(np.arange(len(shapes)) * _STRETCHES // len(shapes))
        data = stretches.mean().assign(shapes=stretches.size())
        formula = "log_ratio ~ place" if len(data) == _STRETCHES else "log_ratio ~ 1"
        regression = WLS.from_formula(formula, data, weights=data.shapes).fit()
        margin = stats.t.isf(alpha / 2, regression.df_resid) * regression.bse["Intercept"]
    margin = np.hypot(margin, stats.norm.isf(alpha / 2) * unseen_error)
    return Estimate(float(mean), float(mean - margin), float(mean + margin), regression)
