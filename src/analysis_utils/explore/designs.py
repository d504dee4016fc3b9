"""Sliders for `design`, which its notebook shows."""

from typing import Any

import ipywidgets as widgets
import numpy as np

from analysis_utils.advice import design
from analysis_utils.advice.budget import Designs, size_text
from analysis_utils.explore.views import WIDE_LABEL, Drawn, View
from analysis_utils.report.blocks import Findings


def sliders(found: Designs, config: Any, **question: Any) -> widgets.VBox:
    """A new search at each move. `question` holds the keywords that gave `found`."""

    def draw(**moved: Any) -> Drawn:
        again = design(config, **question | moved)
        listed = again.table()
        return Drawn(
            Findings(again.conclusions[:3]).html(),
            again.headline(),
            "" if listed is None else listed.html(),
        )

    def slider(name: str, now: Any, values: Any, label: Any = "{:,}".format) -> Any:
        options = [(label(value), value) for value in sorted({now, *values})]
        settings = {"description": name, "continuous_update": False} | WIDE_LABEL
        return widgets.SelectionSlider(options=options, value=now, **settings)

    work, powers = found.workload, [2**power for power in range(18)]
    budgets = (found.parameters * 2 ** np.arange(-3, 3.5, 0.5)).tolist()
    return View(
        draw,
        parameters=slider("Parameters", found.parameters, budgets, size_text),
        sequence_length=slider("Sequence", work.sequence_length, powers[7:]),
        micro_batch=slider("Micro-batch", work.micro_batch, powers[:9]),
        shards=slider("Shards", work.software.shards, powers[:10]),
    ).widget
