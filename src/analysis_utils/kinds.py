"""`load` and `analyse`, and the one table that knows every kind."""

from __future__ import annotations

import os
import shlex
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import wraps
from importlib import import_module
from inspect import signature
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from analysis_utils import wording
from analysis_utils.errors import Hint, InputError, QuestionError
from analysis_utils.files.paths import as_name, find_files, name_of
from analysis_utils.files.sources import Source, read_source
from analysis_utils.report.analysis import Analysis
from analysis_utils.runs import Run, remark_of, without_secrets

if TYPE_CHECKING:
    import pandas as pd


KINDS = {
    "collectives": "a hung job's log, Flight Recorder dumps or a pasted table of collectives",
    "gemm": "a PyTorch profiler trace, a GEMM sweep (a log with TFLOP/s lines, or a table with m, "
    "n, k and a time)",
    "ring": "ring-attention waits or per-rank timers",
    "latency": "request times as JSON or CSV",
}
"""What each takes, in the order in which they are asked whether they recognise a file."""
_READERS = {
    "collectives": "collectives.read",
    "gemm": "gemm.read",
    "ring": "ring.read",
    "latency": "latency.read",
}
_ANALYSERS = {
    "collectives": "collectives.report",
    "gemm": "gemm.report",
    "ring": "ring.report",
    "latency": "latency.report",
}


def reader(kind: str) -> ModuleType:
    return import_module(f"analysis_utils.{_READERS[kind]}")


def analyser(kind: str) -> ModuleType:
    return import_module(f"analysis_utils.{_ANALYSERS[kind]}")


P = ParamSpec("P")
T = TypeVar("T")


def only_set(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value not in (None, "")}


def taken_by(function: Callable[..., Any], options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: options[name] for name in signature(function).parameters if name in options}


def for_kind(kind: str, function: Callable[..., Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that are set. One that this kind has no use for is refused, not ignored."""
    chosen = only_set(options)
    if unknown := sorted(chosen.keys() - signature(function).parameters.keys()):
        raise InputError(f"A {kind} run has no option {wording.listing(unknown, 'or')}.")
    return chosen


def refusing_others(function: Callable[P, T]) -> Callable[P, T]:
    """A keyword that the function lacks is bad input, unless it is not set."""
    known = signature(function).parameters.keys()

    @wraps(function)
    def checked(*arguments: Any, **keywords: Any) -> T:
        others = {name: keywords.pop(name) for name in keywords.keys() - known}
        if unknown := sorted(only_set(others)):
            raise InputError(f"There is no option {wording.listing(unknown, 'or')}.")
        return function(*arguments, **keywords)

    return checked


@refusing_others
def load(
    run: str | os.PathLike[str] | pd.DataFrame,
    *,
    kind: str | None = None,
    order: str | None = None,
    columns: str | Mapping[str, Any] | None = None,
    group: str | None = None,
    phases: str | Sequence[str] | None = None,
    unit: str | None = None,
    pattern: str | None = None,
) -> Run:
    """Read measurements into a tidy table. Their content decides the kind.

    Parameters
    ----------
    run : str, path or DataFrame
        A bundled run's name, a file, a folder, a glob, or a table of timings.
    kind : {"gemm", "collectives", "ring", "latency"}, optional
        Settles the kind where the content leaves it open, and refuses any other. With "ring",
        profiler traces are read as waits.
    order : {"pytorch", "cutlass"}, optional
        GEMM logs: whether a label AxBxC is m, k, n or m, n, k. Detected by default.
    columns : dict or str, optional
        GEMM tables: which column is which, as in ``{"m": "tokens"}`` or ``"m=tokens"``.
    group : str, optional
        Latency: the column to group by.
    phases : list of str or str, optional
        Latency: the columns that add up to a request.
    unit : {"s", "ms", "us", "ns", "tflops", "gflops"}, optional
        Tables: the unit of timings that state none.
    pattern : str, optional
        Any other log of GEMMs: a regular expression whose named groups are the columns.

    Returns
    -------
    Run
        Its ``table`` has a row per measurement. Its ``notes`` say what was dropped or assumed.

    Raises
    ------
    InputError
        Naming the file, the line and the cause.

    Examples
    --------
    >>> au.load("cutlass-sweep")
    <Run cutlass-sweep: gemm, 2,682 rows, 2 notes>
    """
    import pandas as pd

    from analysis_utils.files import frames

    options = only_set(
        {"order": order, "columns": columns, "group": group, "phases": phases, "unit": unit}
        | {"pattern": pattern}
    )
    kind = kind or None  # a notebook or a form leaves it empty
    if isinstance(run, pd.DataFrame):
        source = frames.from_frame(run, Path("DataFrame"))
        return without_secrets(_read([source], "DataFrame", kind, options))
    run = as_name(run)
    try:
        return without_secrets(_load_files(run, kind, options))
    except MemoryError:
        raise InputError(f"{run}: needs more memory than this process has.") from None


def _load_files(run: str | os.PathLike[str], kind: str | None, options: dict[str, Any]) -> Run:
    from analysis_utils.files import store

    name, given = name_of(run), [read_source(path) for path in find_files(run)]
    with ThreadPoolExecutor(1) as thread:  # checksums of a long log take as long as reading it
        files = thread.submit(lambda: {source.path.absolute(): source.sha256 for source in given})
        if len(given) == 1 and (saved := store.open_saved(given[0])):
            if saved.kind not in KINDS:
                raise store.from_newer_release(given[0])
            if options:
                raise given[0].error("is a tidy table already, so it takes no reading options.")
            _checked(saved.kind, kind, run)
            return replace(saved, name=name, files=files.result())
        sources, skipped = _opened(given)
        loaded = _read(sources, run, kind, options)
        return replace(loaded, name=name, files=files.result(), notes=loaded.notes + skipped)


def _opened(given: list[Source]) -> tuple[list[Source], list[str]]:
    """The files inside archives and workbooks. One rank's cut-off trace only gets a note."""
    from analysis_utils.files import archives, frames
    from analysis_utils.traces.events import is_trace

    sources, refusals = [], []
    for source in given:
        try:
            sources += [table for file in archives.unpack(source) for table in frames.opened(file)]
        except InputError as error:
            refusals.append(error)
    if refusals and not any(map(is_trace, sources)):
        raise refusals[0]
    return sources, [f"Skipped {error}" for error in refusals]


def _read(sources: list[Source], run: object, kind: str | None, options: dict[str, Any]) -> Run:
    """A refusal ends with those of its hints that were tried, and helped."""
    try:
        return _read_as_given(sources, run, kind, options)
    except QuestionError as error:

        def attempt(chosen: dict[str, Any]) -> Run:
            return _read_as_given(sources, run, kind, chosen)

        advice = [
            f"{before} {_as_flags(own)}{after}"
            for before, own, after in _helpful(error, options, attempt)
        ]
        raise InputError(wording.sentences(str(error), *advice)) from None


def _helpful(
    error: QuestionError, given: dict[str, Any], attempt: Callable[..., Run], questions: int = 3
) -> list[Hint]:
    """The hints that load the run, or lead to another question that has such a hint.

    Of those that are introduced by the same words, one is enough: the first that loads the run.
    """
    loading: dict[str, Hint] = {}
    leading_on: dict[str, Hint] = {}
    for hint in error.hints if questions else ():
        if hint.before in loading or given.keys() & hint.options.keys() - {"columns"}:
            continue
        if "columns" in hint.options:  # the new flag takes the place of the old one
            columns = reader("gemm").with_columns(given.get("columns"), hint.options["columns"])
            if not columns:
                continue
            hint = hint._replace(options=hint.options | {"columns": columns})
        try:
            attempt(chosen := given | hint.options)
            loading[hint.before] = hint
        except QuestionError as then:
            is_new = hint.before not in leading_on and str(then) != str(error)
            if is_new and _helpful(then, chosen, attempt, questions - 1):
                leading_on[hint.before] = hint
        except InputError:
            continue
    best = leading_on | loading
    return [best[words] for words in dict.fromkeys(h.before for h in error.hints) if words in best]


def _as_flags(options: dict[str, str]) -> str:
    return " ".join(f"--{name} {shlex.quote(value)}" for name, value in options.items())


def _read_as_given(
    sources: list[Source], run: object, kind: str | None, options: dict[str, Any]
) -> Run:
    found, readable = kind_of(sources, run, kind, options)
    kind = _checked(found, kind, run)
    read = reader(kind).read
    table, notes, context = read(readable, **for_kind(kind, read, options))
    if skipped := sorted({s.path for s in sources} - {s.path for s in readable}):
        notes.append(f"Skipped, as no {kind} data: {wording.listing(p.name for p in skipped)}.")
    return Run(
        kind, table, list(map(str, notes)), options=options, context=context | _remarks(notes)
    )


def _remarks(notes: list[str]) -> dict[str, Any]:
    """The weighty notes as plain data, which is saved with the table."""
    found: dict[str, Any] = {}
    if premises := [str(note) for note in notes if remark_of(note).is_premise]:
        found["premises"] = premises
    if lost := {str(note): rows for note in notes if (rows := remark_of(note).dropped_rows)}:
        found["dropped"] = {"rows": sum(lost.values()), "notes": list(lost)}
    return found


def _checked(found: str, wanted: str | None, run: object) -> str:
    if wanted not in (None, found):
        raise InputError(f"{run}: is a {found} run, but a {wanted} run is needed here.")
    return found


@refusing_others
def analyse(
    run: Run,
    *,
    tile: tuple[int, int] | str | None = None,
    sms: int | None = None,
    ranks_per_node: int | None = None,
    price: str | Mapping[str, float] | None = None,
    gpu: str | os.PathLike[str] | None = None,
) -> Analysis:
    """Find out what a run shows.

    Parameters
    ----------
    run : Run
        What `load` returned.
    tile : tuple of int or str, optional
        GEMM: pin the tile along m and n, as in ``(256, 128)`` or ``"256x128"``.
    sms : int, optional
        GEMM: pin the number of SMs.
    ranks_per_node : int, optional
        Ring waits: 8 by default.
    price : dict or str, optional
        Latency: each group's hourly price, as in ``{"l40s": 1.25}`` or ``"l40s=1.25"``.
    gpu : str or path, optional
        A trace: one of ``gemm.profiles()``, or a saved model. By default, the trace's own GPU.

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
    if not isinstance(run, Run):
        raise InputError("analyse() takes a Run: call load() on the name or path first.")
    options = {
        "tile": tile,
        "sms": sms,
        "gpu": gpu,
        "ranks_per_node": ranks_per_node,
        "price": price,
    }
    analyse_kind = analyser(run.kind).analyse
    return analyse_kind(run, **for_kind(run.kind, analyse_kind, options))


_NCCL_TESTS = (
    "It is the output of nccl-tests, which is not supported. To see where a job waits, save a "
    "profiler trace from each of its ranks instead."
)
_SETTLES = {"columns": "gemm", "pattern": "gemm", "group": "latency", "phases": "latency"}


def kind_of(
    sources: list[Source], run: object, wanted: str | None, options: dict[str, Any]
) -> tuple[str, list[Source]]:
    """The kind, and the files that hold it."""
    settled = wanted or next((_SETTLES[name] for name in options if name in _SETTLES), None)
    known = options | {"kind": settled}
    asked = ["gemm"] if "pattern" in options else list(KINDS)  # a pattern may read any text
    if settled == "ring":  # which reads a trace too
        asked.sort(key="ring".__ne__)
    found: dict[str, list[Source]] = {}
    for source in sources:
        if kind := next((kind for kind in asked if reader(kind).recognises(source, known)), None):
            found.setdefault(kind, []).append(source)
    hung = found.get("collectives", [])
    if len(hung) < len(sources) and any(map(reader("collectives").is_a_log, hung)):
        return "collectives", sources
    if len(found) == 1:
        return found.popitem()
    if found:
        examples = wording.listing(f"{kind} ({files[0].name})" for kind, files in found.items())
        raise InputError(f"{run}: holds runs of several kinds: {examples}. Name one of them.")
    logs = [source for source in sources if not _is_nccl_tests(source)]
    if settled in (None, "collectives") and any(map(reader("collectives").may_be_a_log, logs)):
        return "collectives", sources
    raise _unrecognised(sources, run, known)


def _unrecognised(sources: list[Source], run: object, options: dict[str, Any]) -> InputError:
    from analysis_utils.files import json_text

    expected = f"Expected {wording.listing(KINDS.values(), 'or')}."
    if len(sources) > 1:
        seen = ((file, *_seen_in(file, options)) for file in sources[:20])
        told = ((f"In {file.name}: {text}", hints) for file, text, hints in seen if text)
        text, hints = next(told, (expected, []))
        cause = f"no measurement in any of its {len(sources)} files. {text}"
        return QuestionError(f"{run}: {cause}", hints)
    (source,) = sources
    if source.frame is not None or source.top.strip():
        json_text.check_nesting(source, source.text)
        text, hints = _seen_in(source, options)
        text = text or f"{_opening(source)} {expected}"
        return source.error(f"no measurement was recognised. {text}", hints=hints)
    if source.utf8 or source.size <= 4:  # at most a byte-order mark
        return source.error("the file is empty.")
    return source.error(
        f"is a binary file of no known format. If it is text, save it as UTF-8. {expected}"
    )


def _seen_in(source: Source, options: dict[str, Any]) -> tuple[str, list[Hint]]:
    """What the readers make of a file that none recognises, and the options that may read it."""
    if _is_nccl_tests(source):
        return _NCCL_TESTS, []
    texts, hints = [], []
    with suppress(InputError):  # too broken for a hint, which the general message covers
        if options["kind"] != "gemm" and (summary := reader("latency").as_a_summary(source)):
            return summary, []  # that needs another run of its tool, and no option helps
        for kind in ("gemm", "latency"):
            if options["kind"] in (None, kind):
                text, own = reader(kind).hints(source, options)
                texts.append(text)
                hints += own
    return wording.sentences(*texts), hints


def _is_nccl_tests(source: Source) -> bool:
    return source.frame is None and "algbw" in source.top and "busbw" in source.top


def _opening(source: Source) -> str:
    if source.frame is not None:
        return f"Its columns are {wording.listing(source.frame.columns, limit=12)}."
    return f"It begins {wording.shorten(source.top.strip().partition(chr(10))[0], 80)!r}."
