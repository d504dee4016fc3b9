"""Each option of `load` and `analyse`, declared once.

The keywords of the Python functions with their documentation, the command's flags, the explorer's
boxes and the checks all follow from `OPTIONS`.
"""

import inspect
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from analysis_utils.errors import InputError
from analysis_utils.wording import listing

Function = TypeVar("Function", bound=Callable[..., Any])
KIND_NAMES = ("collectives", "trace", "gemm", "ring", "latency")


@dataclass(frozen=True)
class Option:
    name: str
    kinds: tuple[str, ...]
    """Those whose `read` or `analyse` takes it."""
    help: str
    value: str = ""
    """What a value looks like on the command line."""
    choices: tuple[str, ...] = ()
    is_a_count: bool = False
    settles_kind: bool = False
    """Whether giving it says that the run is of its kind."""

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")


READING = [
    Option(
        "kind",
        KIND_NAMES,
        "Settles the kind where the content leaves it open, and refuses any other.",
        choices=KIND_NAMES,
    ),
    Option(
        "order",
        ("gemm",),
        "GEMM logs: whether a label AxBxC is m, k, n (pytorch) or m, n, k (cutlass). Detected by "
        "default.",
        choices=("pytorch", "cutlass"),
    ),
    Option(
        "columns",
        ("gemm",),
        "GEMM tables: which column is which, as in m=rows,time_us=t.",
        "m=NAME,...",
        settles_kind=True,
    ),
    Option(
        "pattern",
        ("gemm",),
        "Any other log of GEMMs: a regular expression whose named groups are the columns.",
        "REGEX",
        settles_kind=True,
    ),
    Option(
        "unit",
        ("gemm", "ring", "latency"),
        "Tables: the unit of timings that state none.",
        "s|ms|us|ns|tflops|gflops|rows/s",
    ),
    Option("group", ("latency",), "Latency: the columns to group by.", "A[,B]", settles_kind=True),
    Option(
        "phases",
        ("latency",),
        "Latency: the columns that add up to a request.",
        "A,B",
        settles_kind=True,
    ),
]
ANALYSING = [
    Option("tile", ("gemm",), "GEMM: pin the tile along m and n, as in 256x128.", "MxN"),
    Option("sms", ("gemm",), "GEMM: pin the number of SMs.", is_a_count=True),
    Option(
        "controls",
        ("gemm",),
        "GEMM: columns of your own to hold fixed, such as a clock or a node.",
        "A[,B]",
    ),
    Option(
        "gpu",
        ("trace",),
        "Traces: the profile to use, such as h100. By default, that of the trace's own GPU.",
        "NAME_OR_FILE",
    ),
    Option("ranks_per_node", ("ring",), "Ring waits: 8 by default.", is_a_count=True),
    Option(
        "price",
        ("latency",),
        "Latency: each group's hourly price, as in l40s=1.25,a100=3.5.",
        "GROUP=1.5,...",
    ),
]
OPTIONS = {option.name: option for option in READING + ANALYSING}


def of_kind(kind: str, options: Sequence[Option]) -> list[Option]:
    """Those that say more about a run whose kind is known."""
    return [option for option in options if kind in option.kinds and option.name != "kind"]


def picked(given: Mapping[str, Any], options: Sequence[Option]) -> dict[str, Any]:
    """Those of these options that are set. A notebook or a form leaves the others empty."""
    values = {option.name: given.get(option.name) for option in options}
    return {name: value for name, value in values.items() if value not in (None, "")}


def checked(given: Mapping[str, Any], options: Sequence[Option]) -> dict[str, Any]:
    """`picked`, for keywords that may hold nothing else."""
    if unknown := sorted(given.keys() - {option.name for option in options}):
        known = listing((option.name for option in options), limit=20)
        raise InputError(f"There is no option {listing(unknown, 'or')} here, only {known}.")
    chosen = picked(given, options)
    for name, value in chosen.items():
        if (choices := OPTIONS[name].choices) and value not in choices:
            raise InputError(f"{name} is {listing(choices, 'or')}, not {value!r}.")
    return chosen


def check_kind(kind: str, chosen: Mapping[str, Any]) -> None:
    """An option that this kind has no use for is refused, not ignored."""
    if useless := sorted(name for name in chosen if kind not in OPTIONS[name].kinds):
        kinds = listing(OPTIONS[useless[0]].kinds, "or")
        lacks = f"A {kind} run has no option {listing(useless, 'or')}."
        raise InputError(f"{lacks} {useless[0]} is for {kinds} runs.")


def takes(options: Sequence[Option]) -> Callable[[Function], Function]:
    """Spell a function's `**options` out in its signature and its docstring, for Shift-Tab."""

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)
        *own, _ = signature.parameters.values()
        keyword = inspect.Parameter.KEYWORD_ONLY
        added = [inspect.Parameter(option.name, keyword, default=None) for option in options]
        vars(function)["__signature__"] = signature.replace(parameters=own + added)
        entries = (
            f"{option.name} : optional\n{textwrap.indent(textwrap.fill(option.help), '    ')}"
            for option in options
        )
        text = inspect.getdoc(function) or ""
        function.__doc__ = text.replace("**options", "\n".join(entries))
        return function

    return decorate
