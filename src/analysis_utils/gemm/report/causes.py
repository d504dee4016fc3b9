"""The table of causes, under their names in `shapes.CAUSES`."""

from typing import Any

import pandas as pd

from analysis_utils.gemm.model.fitting import Fit
from analysis_utils.gemm.report import alignment, kernel_switches, rivals, tiles, unexplained, waves
from analysis_utils.wording import sentences

ACTIONABLE = {
    "alignment": alignment.CAUSE,
    "tile": tiles.CAUSE,
    "wave": waves.CAUSE,
    "kernel_switch": kernel_switches.CAUSE,
}
UNKNOWN = {"not_reproducible": unexplained.NOT_REPRODUCIBLE, "unexplained": unexplained.UNEXPLAINED}
ALL = ACTIONABLE | UNKNOWN


def why(fit: Fit, dip: Any) -> str:
    return sentences(ALL[dip.cause].reason(fit, dip), rivals.of_a_dip(dip))


def by_cost(fit: Fit, rows: pd.DataFrame) -> list[str]:
    """The causes that a user can act on, costliest first."""
    causes = sorted(ACTIONABLE, key=lambda cause: -rows[cause][rows.cause == cause].sum())
    # A grid's row counts reflect its design, so there the depth of a step decides.
    steps, effects = fit.boundaries, fit.alignment.effects
    speed_past_a_tile = 1 / (1 + steps.slowdown[steps.material].max())
    if speed_past_a_tile < min([1, *1 + effects.effect[effects.material]]):
        causes.sort(key=lambda cause: cause != "tile")
    return causes
