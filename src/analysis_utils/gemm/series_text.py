"""Which series a sentence is about."""

from typing import Any

from analysis_utils.gemm.model import Fit
from analysis_utils.wording import listing


def within(fit: Fit, series: Any) -> str:
    """ " in op", unless the run has only one."""
    names = [series] if isinstance(series, str) else list(dict.fromkeys(series))
    return f" in {listing(names, limit=4)}" if fit.shapes.series.nunique() > 1 else ""
