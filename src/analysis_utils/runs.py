"""What flows through the package: a `Run`, the `Results` of a method, and each `Finding`."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from analysis_utils import markup, wording
from analysis_utils.errors import InputError
from analysis_utils.privacy import REMOVED, is_secret, redact, redacted_names

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class Remark:
    """What makes a note too weighty for the end of a report."""

    dropped_rows: int = 0
    """Lines that looked like data and are not in the table. A finding says so."""
    is_premise: bool = False
    """A guess that the whole report rests on. Its first line says so."""


class Note(str):
    """A note with its `Remark`. `load` moves that to the run's context."""

    remark: Remark

    def __new__(cls, text: str, remark: Remark | None = None) -> Self:
        note = super().__new__(cls, text)
        note.remark = remark or Remark()
        return note


def remark_of(note: str) -> Remark:
    return note.remark if isinstance(note, Note) else Remark()


def premise(text: str) -> Note:
    return Note(text, Remark(is_premise=True))


def dropped(lines: Iterable[int], cause: str) -> list[str]:
    """The note on these lines of data, or none if there are none."""
    if not (distinct := set(lines)):
        return []
    return [Note(f"Dropped {wording.lines(distinct)}: {cause}.", Remark(len(distinct)))]


Reading = tuple["pd.DataFrame", list[str], dict[str, Any]]
"""What a reader returns: a `Run`'s table, notes and context."""


@dataclass(frozen=True, repr=False, eq=False)
class Run:
    """One benchmark run: a tidy table, and what it took to get it."""

    kind: str
    table: pd.DataFrame
    """One row per measurement."""
    notes: list[str] = field(default_factory=list)
    """What cleaning dropped, repaired or assumed, with line numbers."""
    name: str = "table"
    files: dict[Path, str] = field(default_factory=dict)
    """Each input file, with its SHA-256."""
    options: dict[str, Any] = field(default_factory=dict)
    """The options that it was loaded with."""
    context: dict[str, Any] = field(default_factory=dict)
    """What the files say beyond their rows, such as the members of each process group."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the tidy table to a .parquet file, which `load` opens again, or to a .csv file.

        A Parquet file also holds the kind, the notes and the context.

        Examples
        --------
        >>> au.load("cutlass-sweep").save("tidy.parquet")
        """
        from analysis_utils.files import store

        store.save(self, Path(path).expanduser())

    def __repr__(self) -> str:
        size = f"{wording.count(len(self.table), 'row')}, {wording.count(len(self.notes), 'note')}"
        return f"<Run {self.name}: {self.kind}, {size}>"

    def _repr_html_(self) -> str:
        return self.html()

    def html(self) -> str:
        rows = wording.count(len(self.table), "row")
        head = markup.paragraph(f"{self.name}: a {self.kind} run of {rows}, which begins:")
        return markup.inert(head + markup.table(self.table.head()) + markup.bullets(self.notes))


_QUOTED_COLUMNS = ("stack", "neighbours")
"""Their texts are only shown. Any other column may tell rows apart, so its texts stay distinct."""


def without_secrets(run: Run) -> Run:
    """Every text of the run, redacted. A name in the context stays equal to that in the table."""
    table, clean = run.table, redacted_names(run.table.columns)
    for name in table.select_dtypes(exclude=["number", "bool", "datetime", "timedelta"]):
        texts = [value for value in table[name].dropna().unique() if isinstance(value, str)]
        if name in _QUOTED_COLUMNS:
            own = {text: new for text in texts if (new := redact(text)) != text}
        else:
            clean |= (own := redacted_names(texts))
        if own:
            changed = table[name].map(lambda cell, own=own: own.get(cell, cell), "ignore")
            table = table.assign(**{name: changed})
    redact_once = cache(redact)

    def redacted(value: Any, key: str = "") -> Any:
        if isinstance(value, str):
            return REMOVED if is_secret(key, value) else clean.get(value) or redact_once(value)
        if isinstance(value, dict):
            return {redacted(name): redacted(item, str(name)) for name, item in value.items()}
        return type(value)(map(redacted, value)) if isinstance(value, list | tuple) else value

    return replace(
        run,
        table=table.rename(columns=clean),
        name=redact(run.name),
        notes=redacted(run.notes),
        context=redacted(run.context),
    )


@dataclass(frozen=True)
class Finding:
    """One conclusion about a run."""

    key: str
    """What sort of finding it is, such as "misalignment". Keys stay when sentences are reworded."""
    title: str
    """A sentence that can stand alone, without its full stop."""
    detail: str = ""
    numbers: dict[str, Any] = field(default_factory=dict)
    """What the sentences state, unrounded. Losses are fractions, and times are in seconds."""
    change: str = field(default="", kw_only=True)
    """What to do about it, where the finding is a fix. It may end in a line to paste."""

    def __str__(self) -> str:
        return wording.sentences(f"{self.title}.", self.detail, self.change)

    def about(self, subject: str) -> Finding:
        return replace(self, title=f"{subject}: {self.title}")


class Results(ABC):
    """What a method makes of a run, as data. Each kind adds its own tables and models."""

    def __init__(self, run: Run, options: dict[str, Any]) -> None:
        self.run = run
        self.options = {name: value for name, value in options.items() if value is not None}

    @property
    def has_fault(self) -> bool:
        """Whether `summary --check` fails. A slow shape or request is no fault."""
        return False

    @property
    def regressions(self) -> dict[str, Any]:
        """The fitted statsmodels results behind the report, by series, phase or group."""
        return {}

    def measures(self) -> pd.DataFrame:
        """What `compare` matches: key columns, `group` and `seconds`.

        Optional are `error` (the standard error of log seconds), `tick` (the least change that
        the timer shows, in log seconds) and `problem` (the name of a dip or fault).
        """
        raise NotImplementedError

    def measures_beside(self, other: Self) -> pd.DataFrame:
        """`measures`, for a kind that must bring two runs to common terms first."""
        return self.measures()

    @abstractmethod
    def details(self) -> dict[str, Any]:
        """The summary's keys for this kind."""


def table_of(data: pd.DataFrame | Run | Results, kind: str) -> pd.DataFrame:
    """For plots, which take any of the three."""
    run = data.run if isinstance(data, Results) else data
    if isinstance(run, Run) and run.kind != kind:
        raise InputError(f"{run.name}: is a {run.kind} run, but this plot needs a {kind} run.")
    return run.table if isinstance(run, Run) else run
