"""A GEMM run in words and figures.

`alignment`, `tiles` and `slowdowns` hold all that is said of each cause. `findings` puts their
findings in order, and `sections` and `figures` the rest of the report. Only a sweep needs
the statistics stack, so `analyse` imports nothing until it knows the run.
"""

from typing import Any

from analysis_utils.errors import InputError
from analysis_utils.report.analysis import Analysis
from analysis_utils.runs import Run


def analyse(run: Run, tile: Any = None, sms: int | None = None, gpu: Any = None) -> Analysis:
    if "trace" in run.context:
        from analysis_utils.gemm.report.job import JobAnalysis

        if tile is not None:
            raise InputError(
                f"{run.name}: a trace's kernels name their tiles, so leave out `tile`."
            )
        return JobAnalysis(run, {"sms": sms, "gpu": gpu})

    from analysis_utils.gemm.report.sweep import GemmAnalysis

    if gpu is not None:
        raise InputError(f"{run.name}: is a sweep with timings of its own. `gpu` is for a trace.")
    return GemmAnalysis(run, {"tile": tile, "sms": sms})
