"""The table of kinds. A kind is a subpackage with a `read` and an `analysis` module.

`read` has `recognises(source, options)`, `read(sources, **options)` and `OPTIONS`, the names of
those options. `analysis` has `analyse(run, **options)` and its own `OPTIONS`. They are imported on
first use, so that starting the program costs nothing.
"""

from collections.abc import Mapping
from importlib import import_module
from types import ModuleType
from typing import Any

from analysis_utils import wording
from analysis_utils.errors import InputError
from analysis_utils.sources import Source

KINDS = {
    "collectives": "Flight Recorder dumps or a pasted table of collectives",
    "gemm": "a GEMM sweep (a log with TFLOP/s lines, or a table with m, n, k and a time)",
    "ring": "ring-attention waits",
    "latency": "request times as JSON or CSV",
}


READING = ("order", "columns", "group", "phases", "unit")
ANALYSING = ("tile", "sms", "ranks_per_node", "price")
"""The options of all kinds together, which are also the parameters of report.ipynb."""


def reader(kind: str) -> ModuleType:
    return import_module(f"analysis_utils.{kind}.read")


def analyser(kind: str) -> ModuleType:
    return import_module(f"analysis_utils.{kind}.analysis")


def of(source: Source, options: Mapping[str, Any]) -> str | None:
    return next((kind for kind in KINDS if reader(kind).recognises(source, options)), None)


def only_set(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value not in (None, "")}


def checked_names(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that were set, for runs whose kind is not known yet."""
    if unknown := sorted(options.keys() - {*READING, *ANALYSING}):
        raise InputError(f"There is no option {wording.listing(unknown, 'or')}.")
    return only_set(options)


def for_reading(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name in READING}


def given(options: Mapping[str, Any], module: ModuleType, kind: str) -> dict[str, Any]:
    """The options that were set. One that this kind has no use for is refused, not ignored."""
    chosen = only_set(options)
    if unknown := sorted(chosen.keys() - set(module.OPTIONS)):
        raise InputError(f"A {kind} run has no option {wording.listing(unknown, 'or')}.")
    return chosen
