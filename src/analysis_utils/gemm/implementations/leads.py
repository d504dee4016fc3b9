"""Along a sweep, the stretches in which one of two implementations is clearly faster.

1. Second differences of the log ratio give its noise, whatever its trend. Those between the means
   of 2, 4, 8... neighbours show errors that neighbours share.
2. A window of neighbours has a leader if its mean is beyond that noise, and large enough to matter.
   Narrow windows are tried first, and wider ones only where those found nothing.
3. Between two leaders, the bracket grows from the likeliest place of the change until each of its
   sides is clearly on its own leader's side.
"""

from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from scipy import ndimage, stats

from analysis_utils.gemm import settings
from analysis_utils.gemm.shapes import Floats

USUAL_NOISE = settings.ASSUMED_NOISE * np.sqrt(2)
"""Of a ratio of two timings."""
_LEAST_NOISE = 0.005
_MOST_UNPROVEN_NOISE = 0.07  # where wide windows suggest more, that is the curve
_FEW = 8
_SHAPES_PER_WINDOW = 12
_FALSE_LEADS = 0.01
_BRACKET_SIGMAS = 2.75
_FAR_APART = 1.4
_DRIFT, _MOST_DRIFT, _DRIFT_WIDTH = 6, 0.19, 8  # times the noise, as a log ratio, and in shapes


@dataclass(frozen=True)
class Lead:
    sign: int
    """Of the log ratio."""
    first: int
    last: int
    """Positions along the sweep."""


class Noise:
    """The standard error of a mean log ratio, by the number of neighbours in that mean."""

    def __init__(self, sweeps: list[Floats], rounding: float) -> None:
        self.sigmas = stats.norm.isf(_FALSE_LEADS / 2 / sum(map(len, sweeps)))
        """How many standard errors chance does not reach anywhere in the sweeps."""
        bends = _bends(sweeps, 1)
        single = _scale(bends) if len(bends) else USUAL_NOISE
        if len(bends) < _FEW:  # so few bends may be the curve itself
            single = float(np.clip(single, USUAL_NOISE, 1.5 * USUAL_NOISE))
        else:  # the estimate is itself uncertain
            self.sigmas *= 1 + 2 / len(bends)
        self._by_width = {1: max(single, rounding, _LEAST_NOISE)}
        for width in _widths(max(map(len, sweeps)) // _SHAPES_PER_WINDOW)[1:]:
            self._by_width[width] = min(_scale(_bends(sweeps, width)), _MOST_UNPROVEN_NOISE)

    def of(self, width: int) -> float:
        """A mean is no better than any wider one, and gains on a narrower one by the usual root."""
        return max(
            error * min(1, (known / width) ** 0.5) for known, error in self._by_width.items()
        )

    def least_lead(self, width: int) -> float:
        """A slow drift hardly shows in differences, so a lead must also exceed a likely one."""
        drift = min(_DRIFT * self.of(1), _MOST_DRIFT) * min(1, (_DRIFT_WIDTH / width) ** 0.5)
        return float(np.hypot(max(self.sigmas * self.of(width), drift), settings.MATERIAL))


def _widths(most: int) -> list[int]:
    return [2**power for power in range(most.bit_length())]


def _means(values: Floats, width: int) -> Floats:
    sums = np.concatenate([[0], np.cumsum(values)])
    return (sums[width:] - sums[:-width]) / width


def _bends(sweeps: list[Floats], width: int) -> Floats:
    means = (_means(values, width) for values in sweeps if len(values) >= 3 * width)
    bends = [m[2 * width :] - 2 * m[width:-width] + m[: -2 * width] for m in means]
    return np.concatenate([[], *bends]) / np.sqrt(6)


def _scale(bends: Floats) -> float:
    return float(np.median(np.abs(bends)) / stats.norm.ppf(0.75))


def find(sizes: Floats, log_ratios: Floats, noise: Noise) -> list[Lead]:
    """In order of size. Each has the other sign than the one before it."""
    values = _without_strays(sizes, log_ratios)
    signs = np.zeros(len(values), int)
    for width in _widths(len(values)):
        means = _means(values, width)
        least = noise.least_lead(width)
        is_free = _means(np.abs(signs).astype(float), width) == 0
        for start in np.flatnonzero(is_free & (np.abs(means) > least)):
            signs[start : start + width] = np.sign(means[start])
    led = np.flatnonzero(signs)
    if not len(led):
        return []
    runs = np.split(led, np.flatnonzero(np.diff(signs[led])) + 1)
    leads = [Lead(int(signs[run[0]]), int(run[0]), int(run[-1])) for run in runs]
    for i, j in pairwise(range(len(leads))):
        before, after = _bracket(values, leads[i], leads[j], noise)
        leads[i], leads[j] = replace(leads[i], last=before), replace(leads[j], first=after)
    # Noise hides some of a lead's shapes. It reaches an end of the sweep if those go its way.
    if _goes_on(values[: leads[0].first], leads[0].sign):
        leads[0] = replace(leads[0], first=0)
    if _goes_on(values[leads[-1].last + 1 :], leads[-1].sign):
        leads[-1] = replace(leads[-1], last=len(values) - 1)
    return leads


def _goes_on(values: Floats, sign: int) -> bool:
    return len(values) > 0 and bool(sign * np.median(values) > settings.MATERIAL)


def _without_strays(sizes: Floats, values: Floats) -> Floats:
    """One shape makes no lead, unless it ends the sweep far from its neighbour, as m = 1 may."""
    smooth = ndimage.median_filter(values, 3, mode="nearest")
    if len(values) >= _FEW:
        if sizes[1] < _FAR_APART * sizes[0]:
            smooth[0] = np.median(values[:3])
        if sizes[-1] < _FAR_APART * sizes[-2]:
            smooth[-1] = np.median(values[-3:])
    return smooth


def _bracket(values: Floats, left: Lead, right: Lead, noise: Noise) -> tuple[int, int]:
    """The positions between which the lead changes."""
    in_favour = left.sign * values[left.first : right.last + 1]
    # Rounded, so that equal sums give the same place on every processor.
    split = int(np.cumsum(in_favour)[:-1].round(9).argmax()) + 1
    back = _shapes_needed(in_favour[:split][::-1], noise)
    ahead = _shapes_needed(-in_favour[split:], noise)
    return left.first + split - back, left.first + split + ahead - 1


def _shapes_needed(values: Floats, noise: Noise) -> int:
    """How many of the first values it takes for a mean that is clearly positive."""
    for width, total in enumerate(np.cumsum(values), 1):
        if total / width > _BRACKET_SIGMAS * noise.of(width):
            return width
    return len(values)
