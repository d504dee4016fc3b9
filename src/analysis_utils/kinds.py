"""The kinds of run, with the reader, the analysis and the notebook of each.

A kind is imported only once it is needed, so that the command starts at once.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from analysis_utils.errors import InputError
from analysis_utils.options import ANALYSING, check_kind, checked, takes
from analysis_utils.report.analysis import Analysis
from analysis_utils.runs import Run


class Kind(NamedTuple):
    notebook: str
    """Its report."""
    takes: str


KINDS = {
    "collectives": Kind(
        "collective_hang.ipynb",
        "a hung job's log, Flight Recorder dumps or a pasted table of collectives",
    ),
    "trace": Kind("job_trace.ipynb", "a PyTorch profiler trace"),
    "gemm": Kind(
        "report.ipynb",
        "a GEMM sweep (a log with TFLOP/s lines, or a table with m, n, k and a time)",
    ),
    "ring": Kind("ring_waits.ipynb", "ring-attention waits or per-rank timers"),
    "latency": Kind("request_latency.ipynb", "request times as JSON or CSV"),
}
"""In the order in which they are asked whether they recognise a file."""


def reader(kind: str) -> ModuleType:
    """A module with `recognises` and `read`."""
    from analysis_utils.collectives import read as collectives
    from analysis_utils.gemm import read as gemm
    from analysis_utils.latency import read as latency
    from analysis_utils.ring import read as ring
    from analysis_utils.trace import read as trace

    return dict(zip(KINDS, [collectives, trace, gemm, ring, latency], strict=True))[kind]


def _analyser(kind: str) -> Callable[[Run, dict[str, Any]], Analysis]:
    if kind == "collectives":
        from analysis_utils.collectives.analysis import HangAnalysis

        return HangAnalysis
    if kind == "trace":
        from analysis_utils.trace.analysis import TraceAnalysis

        return TraceAnalysis
    if kind == "gemm":
        from analysis_utils.gemm.analysis import GemmAnalysis

        return GemmAnalysis
    if kind == "ring":
        from analysis_utils.ring.analysis import analyse_waits

        return analyse_waits
    from analysis_utils.latency.analysis import LatencyAnalysis

    return LatencyAnalysis


@takes(ANALYSING)
def analyse(run: Run, **options: Any) -> Analysis:
    """Find out what a run shows.

    Parameters
    ----------
    run : Run
        What `load` returned.
    **options

    Returns
    -------
    Analysis
        With ``findings``, ``summary``, ``regressions``, ``figures()`` and its kind's own tables.

    Raises
    ------
    InputError
        If an option is not valid, or belongs to another kind.

    Examples
    --------
    >>> analysis = au.analyse(au.load("cutlass-sweep"), sms=108)
    >>> analysis.model.hardware.tile
    (256, 128)
    """
    if not isinstance(run, Run) or run.kind not in KINDS:
        raise InputError("analyse() takes a Run: call load() on the name or path first.")
    check_kind(run.kind, chosen := checked(options, ANALYSING))
    return _analyser(run.kind)(run, chosen)
