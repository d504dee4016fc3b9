"""Give it a raw GPU benchmark log, get a report that says why.

>>> import analysis_utils as au
>>> au.analyse(au.load("cutlass-sweep")).summary["findings"]  # doctest: +SKIP
"""

from analysis_utils.advice import advise, design, pad
from analysis_utils.batching.reports import batch
from analysis_utils.comparing import compare
from analysis_utils.errors import InputError
from analysis_utils.kinds import analyse
from analysis_utils.loading import load
from analysis_utils.report.analysis import Analysis
from analysis_utils.runs import Run

__all__ = [
    "Analysis",
    "InputError",
    "Run",
    "advise",
    "analyse",
    "batch",
    "compare",
    "design",
    "load",
    "pad",
]
