"""The distribution-free interval of a median."""

import numpy as np
from scipy import special


def median_interval(values: np.ndarray, alpha: float = 0.05) -> tuple[float, float]:
    """Two order statistics; NaN if even the range of so few values would not do."""
    ordered, outside = np.sort(values), outside_count(len(values), alpha)
    return (ordered[outside], ordered[-1 - outside]) if outside >= 0 else (np.nan, np.nan)


def outside_count(count: int, alpha: float) -> int:
    """How many of the values lie beyond each end of the interval; -1 if they are too few."""
    return int(np.floor(special.bdtrik(alpha / 2, count, 0.5))) if 0.5**count < alpha / 2 else -1
