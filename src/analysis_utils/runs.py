"""`Run` and `load`: name or path -> kind -> reader -> tidy table."""

from __future__ import annotations

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from analysis_utils import kinds, wording
from analysis_utils.errors import InputError
from analysis_utils.sources import Source, as_name, find_files, read_source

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


def load(
    run: str | os.PathLike[str] | pd.DataFrame, *, kind: str | None = None, **options: Any
) -> Run:
    """Read a bundled run, a file, a folder, a glob or a DataFrame. The content decides the kind;
    pass `kind` to refuse any other.

    For a GEMM log, `order="pytorch"` or `order="cutlass"` overrides the order in which its
    labels are taken to print the dimensions. For a GEMM table, `columns={"m": "tokens"}` says
    which column is which, and `unit="ms"` what the timings are in.
    """
    import pandas as pd

    from analysis_utils.tables import frames

    options = kinds.only_set(options)
    if isinstance(run, pd.DataFrame):
        return _read([frames.from_frame(run, Path("DataFrame"))], "DataFrame", kind, options)
    run = as_name(run)
    try:
        return _load_files(run, kind, options)
    except MemoryError:
        raise InputError(f"{run}: needs more memory than this process has.") from None


def _load_files(run: str | os.PathLike[str], kind: str | None, options: dict[str, Any]) -> Run:
    from analysis_utils import archives, processed
    from analysis_utils.tables import frames

    sources = [read_source(path) for path in find_files(run)]
    name, files = name_of(run), {source.path: source.sha256 for source in sources}
    if len(sources) == 1 and (saved := processed.open_saved(sources[0])):
        if options:
            raise sources[0].error("is a tidy table already, so it takes no reading options.")
        _checked(saved.kind, kind, run)
        return replace(saved, name=name, files=files)
    if cached := processed.recall(name, files, options):
        _checked(cached.kind, kind, run)
        return cached

    sources = [member for source in sources for member in archives.unpack(source)]
    sources = [table for source in sources for table in frames.opened(source)]
    loaded = replace(_read(sources, run, kind, options), name=name, files=files)
    del sources  # their text is the larger part of the memory in use
    processed.remember(loaded)
    return loaded


def name_of(run: str | os.PathLike[str]) -> str:
    return os.fsencode(Path(run).absolute().name).decode(errors="replace")


def _read(sources: list[Source], run: object, kind: str | None, options: dict[str, Any]) -> Run:
    found, readable = _kind_of(sources, run, options)
    kind = _checked(found, kind, run)
    reader = kinds.reader(kind)
    table, notes, context = reader.read(readable, **kinds.given(options, reader, kind))
    if skipped := sorted({s.path for s in sources} - {s.path for s in readable}):
        notes.append(f"Skipped, as no {kind} data: {wording.listing(p.name for p in skipped)}.")
    return Run(kind, table, notes, options=options, context=context)


def _checked(found: str, wanted: str | None, run: object) -> str:
    if wanted not in (None, found):
        raise InputError(f"{run}: is a {found} run, but a {wanted} run is needed here.")
    return found


def _kind_of(
    sources: list[Source], run: object, options: dict[str, Any]
) -> tuple[str, list[Source]]:
    found: dict[str, list[Source]] = {}
    for source in sources:
        if kind := kinds.of(source, options):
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
    if source.frame is not None or source.top.strip():
        hint = "If this is a GEMM table with other names, map them: --columns m=rows,n=cols,k=depth"
        raise source.error(f"no measurement was recognised. {expected} {hint}.")
    if source.utf8 or source.size <= 4:  # at most a byte-order mark
        raise source.error("the file is empty.")
    raise source.error(f"is a binary file of no known format. {expected}")
