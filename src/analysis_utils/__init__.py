"""Give it a raw GPU benchmark log, get a report that says why.

>>> import analysis_utils as au
>>> au.analyse(au.load("cutlass-sweep")).summary["findings"]  # doctest: +SKIP
"""

from analysis_utils.advice.entry import advise
from analysis_utils.analysis import Analysis, analyse
from analysis_utils.batching.entry import batch
from analysis_utils.comparing.entry import compare
from analysis_utils.errors import InputError
from analysis_utils.runs import Run, load

__all__ = ["Analysis", "InputError", "Run", "advise", "analyse", "batch", "compare", "load"]
