"""Sizes for a model, from a GPU's profile or from the run on show."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import ipywidgets as widgets

from analysis_utils.explore.view import WIDE_LABEL, Drawn, View
from analysis_utils.gemm.advice import figures
from analysis_utils.gemm.advice.entry import advise
from analysis_utils.gemm.model.profiles import profiles
from analysis_utils.gemm.results import GemmResults
from analysis_utils.gemm.shapes import SETUP
from analysis_utils.report.blocks import Findings

# GPT-2, as a place to start.
_SIZES = {"hidden_size": 768, "num_attention_heads": 12, "intermediate_size": 3072}
_SIZES |= {"vocab_size": 50257, "num_hidden_layers": 12}
_WORKLOAD = {"sequence_length": 1024, "micro_batch": 8, "tensor_parallel": 1}


class AdviceView(View):
    def __init__(self, analysis: GemmResults | None = None, config: Path | None = None) -> None:
        self._analysis, self._config = analysis, config
        gpus = [("this run's timings", "")] * bool(analysis) + [(n, n) for n in profiles().name]
        numbers = {
            name: widgets.IntText(size, description=name, layout={"width": "230px"}, **WIDE_LABEL)
            for name, size in (_WORKLOAD if config else _SIZES | _WORKLOAD).items()
        }
        super().__init__(
            self._drawn,
            gpu=widgets.Dropdown(
                options=gpus, value="" if analysis else "h100", description="GPU", **WIDE_LABEL
            ),
            training=widgets.Checkbox(False, description="Training", indent=False),
            **numbers,
        )

    def _drawn(self, gpu: str, **question: Any) -> Drawn:
        if gpu or not self._analysis:
            advice = advise(gpu=gpu, config=self._config, **question)
        else:
            model = self._analysis.model
            commonest = model.internals.shapes.value_counts(SETUP).idxmax()
            setup = dict(zip(SETUP, commonest, strict=True))
            advice = advise(model, config=self._config, **setup, **question)
        first, *others = advice.conclusions
        rest = replace(advice, conclusions=others).html()
        return Drawn(Findings([first]).html(), figures.time_by_gemm(advice), rest)
