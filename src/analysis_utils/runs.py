"""`Run` and `load`: name or path -> kind -> reader -> tidy table."""

from __future__ import annotations

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from analysis_utils import kinds, wording
from analysis_utils.errors import InputError
from analysis_utils.sources import Source, find_files, read_source

if TYPE_CHECKING:
    import pandas as pd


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

    def __repr__(self) -> str:
        size = f"{wording.count(len(self.table), 'row')}, {wording.count(len(self.notes), 'note')}"
        return f"<Run {self.name}: {self.kind}, {size}>"

    def _repr_html_(self) -> str:
        from analysis_utils.report.blocks import Bullets, Paragraph, Table

        rows = wording.count(len(self.table), "row")
        head = Paragraph(f"{self.name}: a {self.kind} run of {rows}, which begins:")
        return head.html() + Table(self.table.head()).html() + Bullets(self.notes).html()


def load(run: str | os.PathLike[str], *, kind: str | None = None, **options: Any) -> Run:
    """Read a bundled run, a file, a folder or a glob. The content decides the kind;
    pass `kind` to refuse any other.

    For a GEMM log, `order="pytorch"` or `order="cutlass"` overrides the order in which its
    labels are taken to print the dimensions.
    """
    from analysis_utils import processed
    from analysis_utils.archives import unpack

    if not isinstance(run, str | os.PathLike):
        raise InputError(
            f"A run is a name or a path, but this is the {type(run).__name__} {run!r:.40}. "
            "papermill's -p turns digits into a number; -r keeps them as text."
        )
    sources = [read_source(path) for path in find_files(run)]
    name = os.fsencode(Path(run).absolute().name).decode(errors="replace")
    files = {source.path: source.sha256 for source in sources}

    if len(sources) == 1 and (saved := processed.open_saved(sources[0])):
        if any(options.values()):
            raise sources[0].error("is a tidy table already, so it takes no reading options.")
        _checked(saved.kind, kind, run)
        return replace(saved, name=name, files=files)

    sources = [member for source in sources for member in unpack(source)]
    found, readable = _kind_of(sources, run)
    kind = _checked(found, kind, run)
    reader = kinds.reader(kind)
    options = kinds.given(options, reader, kind)
    if cached := processed.recall(name, files, options):
        return cached
    table, notes, context = reader.read(readable, **options)
    if skipped := sorted({s.path for s in sources} - {s.path for s in readable}):
        notes.append(f"Skipped, as no {kind} data: {wording.listing(p.name for p in skipped)}.")
    loaded = Run(kind, table, notes, name, files, options, context)
    processed.remember(loaded)
    return loaded


def _checked(found: str, wanted: str | None, run: object) -> str:
    if wanted not in (None, found):
        raise InputError(f"{run}: is a {found} run, but a {wanted} run is needed here.")
    return found


def _kind_of(sources: list[Source], run: str | os.PathLike[str]) -> tuple[str, list[Source]]:
    found: dict[str, list[Source]] = {}
    for source in sources:
        kind = next((kind for kind in kinds.KINDS if kinds.reader(kind).recognises(source)), None)
        if kind:
            found.setdefault(kind, []).append(source)
    if len(found) == 1:
        return found.popitem()
    if found:
        examples = wording.listing(f"{kind} ({files[0].name})" for kind, files in found.items())
        raise InputError(f"{run}: holds runs of several kinds: {examples}. Name one of them.")

    expected = f"Expected {wording.listing(kinds.KINDS.values(), 'or')}."
    if len(sources) > 1:
        raise InputError(f"{run}: no measurement in any of its {len(sources)} files. {expected}")
    (source,) = sources
    if source.text.strip():
        raise source.error(f"no measurement was recognised. {expected}")
    if source.text or len(source.data) <= 4:  # at most a byte-order mark
        raise source.error("the file is empty.")
    raise source.error(f"is a binary file of no known format. {expected}")
