"""What the report needs to be told about each cause."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pandas as pd

from analysis_utils.gemm.model.fitting import Fit
from analysis_utils.runs import Finding


@dataclass(frozen=True)
class Cause:
    dips_title: str
    """The title of a figure of its dips, with {lost} for the deepest."""
    loss_phrase: str
    """How a sentence that begins "The largest mean loss" ends."""
    findings: Callable[[Fit, pd.DataFrame], list[Finding]]
    """From the fit and all the run's dips."""
    advice: Callable[[Fit, pd.DataFrame], list[str]]
    """From the same."""
    reason: Callable[[Fit, Any], str]
    """Why one of its dips is slow."""
