"""What a set of timings says about the timer that took them."""

import numpy as np
from numpy.typing import ArrayLike


def resolution(seconds: ArrayLike) -> float:
    """The largest power of ten, down to a nanosecond, of which every timing is a multiple."""
    nanoseconds = np.round(np.minimum(np.asarray(seconds, float)[:100_000], 1e9) * 1e9)
    common = int(np.gcd.reduce(nanoseconds.astype(np.int64))) or 1
    return max(10**power for power in range(10) if common % 10**power == 0) / 1e9
