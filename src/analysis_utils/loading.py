"""`load`: from a name to a `Run`, or to a refusal with the options that would read it."""

from __future__ import annotations

import os
import shlex
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from analysis_utils import wording
from analysis_utils.errors import Hint, InputError, QuestionError
from analysis_utils.files.paths import as_name, find_files, name_of
from analysis_utils.files.sources import Source, read_source
from analysis_utils.kinds import KINDS, reader
from analysis_utils.options import READING, check_kind, checked, takes
from analysis_utils.recognising import kind_of
from analysis_utils.runs import Run, remark_of, without_secrets

if TYPE_CHECKING:
    import pandas as pd


@takes(READING)
def load(run: str | os.PathLike[str] | pd.DataFrame, **options: Any) -> Run:
    """Read measurements into a tidy table. Their content decides the kind.

    Parameters
    ----------
    run : str, path or DataFrame
        A bundled run's name, a file, a folder, a glob, or a table of timings.
    **options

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

    options = checked(options, READING)
    kind = options.pop("kind", None)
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
    from analysis_utils.profiler.events import is_trace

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
    check_kind(kind, options)
    table, notes, context = reader(kind).read(readable, **options)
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
