"""The view of a trace."""

import ipywidgets as widgets

from analysis_utils.explore.view import Drawn, View
from analysis_utils.gemm.model.profiles import profiles
from analysis_utils.gemm.report.job import figures, sections
from analysis_utils.gemm.report.job.analysis import JobAnalysis
from analysis_utils.report.blocks import Findings, Table


def shapes(analysis: JobAnalysis) -> View:
    def draw(gpu: str, every: bool) -> Drawn:
        job = JobAnalysis(analysis.run, {"gpu": gpu}) if gpu else analysis
        slow = job.shapes[job.shapes.evidence.notna()]
        table = sections.all_shapes(job.shapes) if every else sections.slow_shapes(job, slow)
        listed = Table(table).html() if len(table) else ""
        verdict, others = Findings(job.conclusions[:1]), Findings(job.conclusions[1:])
        return Drawn(verdict.html(), figures.where_the_time_goes(job), others.html() + listed)

    own = analysis.gpu or "none named"
    gpus = [(f"the trace's: {own}", ""), *((name, name) for name in profiles().name)]
    return View(
        draw,
        gpu=widgets.Dropdown(
            options=gpus, value="" if analysis.timing.is_measured else "h100", description="GPU"
        ),
        every=widgets.Checkbox(False, description="List every shape"),
    )
