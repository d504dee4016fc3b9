"""From what the user typed to the files that it names."""

from __future__ import annotations

import difflib
import glob
import hashlib
import io
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from analysis_utils import decoding, limits, wording
from analysis_utils.errors import InputError
from analysis_utils.locations import bundled_runs

if TYPE_CHECKING:
    import pandas as pd

_TOP = 200_000


@dataclass(frozen=True, eq=False)
class Source:
    """One input file. It is read on demand, so that a thousand dumps never sit in memory."""

    path: Path
    content: bytes | None = None
    """For a member of an archive, or a pipe: what cannot be read from `path` again."""
    frame: pd.DataFrame | None = None
    """For Parquet or a DataFrame: the table, which has no text."""

    @property
    def name(self) -> str:
        return os.fsencode(self.path.name).decode(errors="replace")

    @cached_property
    def size(self) -> int:
        with self._open() as file:
            return file.seek(0, os.SEEK_END)

    @property
    def data(self) -> bytes:
        with self._open() as file:
            return file.read()

    @cached_property
    def head(self) -> bytes:
        with self._open() as file:
            return file.read(decoding.SAMPLE)

    @cached_property
    def sha256(self) -> str:
        with self._open() as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    @contextmanager
    def _open(self) -> Iterator[io.BytesIO | io.BufferedReader]:
        try:
            with self.path.open("rb") if self.content is None else io.BytesIO(self.content) as file:
                if file.seek(0, os.SEEK_END) > limits.FILE_BYTES:
                    limit = limits.size(limits.FILE_BYTES)
                    raise self.error(f"is larger than {limit}, which is the limit. Split it.")
                file.seek(0)
                yield file
        except OSError as error:
            raise self.error(f"cannot be read ({error.strerror}).") from None

    @cached_property
    def utf8(self) -> bytes:
        """The content with plain line ends and no colour codes; empty if the file is binary."""
        text = decoding.clean(self.data) if decoding.is_text(self.head) else b""
        start = 0
        while len(text) - start > limits.LINE_BYTES:
            end = text.rfind(b"\n", start, start + limits.LINE_BYTES + 1)
            if end < 0 and b'":' not in text[start : start + decoding.SAMPLE]:
                cause = f"is longer than {limits.size(limits.LINE_BYTES)}, which is the limit."
                raise self.error(cause, text.count(b"\n", 0, start) + 1)
            start = (end if end >= 0 else text.find(b"\n", start)) + 1 or len(text)
        return text

    @cached_property
    def text(self) -> str:
        return self.utf8.decode()

    @cached_property
    def top(self) -> str:
        """The start of `text`, which is enough to recognise most formats."""
        return self.utf8[:_TOP].decode(errors="ignore")

    def release(self) -> None:
        """Let go of the text, once it has been read."""
        for name in ("utf8", "text"):
            vars(self).pop(name, None)

    def error(self, cause: str, line: int | None = None) -> InputError:
        place = f", {'line' if self.frame is None else 'row'} {line}" if line else ""
        return InputError(f"{self.path}{place}: {cause}")


def read_source(path: Path) -> Source:
    source = Source(path)
    if path.is_file():
        return source
    content = io.BytesIO()
    try:
        with path.open("rb") as pipe:
            while content.tell() <= limits.FILE_BYTES and content.write(pipe.read(2**20)):
                pass
    except OSError as error:
        raise source.error(f"cannot be read ({error.strerror}).") from None
    return Source(path, content.getvalue())


def check_rereadable(files: Iterable[Path]) -> None:
    if pipes := [file for file in files if not file.is_file()]:
        raise InputError(f"{pipes[0]}: is a pipe, and a report reads its run twice. Save it first.")


def as_name(run: object) -> str | os.PathLike[str]:
    """papermill's -p makes 7 of 007 and 1000.0 of 1e3. This finds the name that was typed."""
    if isinstance(run, str | os.PathLike):
        return run
    if not isinstance(run, int | float):
        raise InputError(f"A run is a name, a path or a DataFrame, not {run!r:.40}.")
    names = sorted(path.name for path in Path().glob("*") if repr(_number(path.name)) == repr(run))
    if len(names) == 1:
        return names[0]
    which = f"could be {wording.listing(names, 'or')}" if names else "names no file in this folder"
    raise InputError(
        f"The run {run!r} {which}. papermill's -p turns digits into a number; -r keeps the text."
    )


def _number(name: str) -> float | None:
    for kind in (int, float):
        with suppress(ValueError):
            return kind(name)
    return {"True": True, "False": False}.get(name)


def find_files(run: str | os.PathLike[str]) -> list[Path]:
    """The files of a run. A file or folder that exists wins over a bundled run of that name."""
    name = os.fspath(run)
    if not name.strip():
        raise InputError(f"No run was given. {_bundled_hint()}")
    try:
        path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path's own raises on "~typo")
        if path.is_dir():
            visible = (
                f for f in path.rglob("*") if "/." not in f"/{f.relative_to(path).as_posix()}"
            )
            files = sorted(file for file in visible if file.is_file())
            if not files:
                raise InputError(f"{path}: the folder holds no files.")
            return files
        if path.exists():
            return [path]
        if name in bundled_runs():
            return [bundled_runs()[name]]
        matches = map(Path, sorted(glob.glob(str(path), recursive=True)))  # noqa: PTH207
        if files := [match for match in matches if match.is_file()]:
            return files
        raise InputError(_not_found(name, path))
    except OSError as error:
        raise InputError(f"{wording.shorten(name, 200)}: {error.strerror}.") from None


def _not_found(name: str, path: Path) -> str:
    siblings = [file.name for file in path.parent.glob("*")] if path.parent.is_dir() else []
    nearest = difflib.get_close_matches(name.lower(), bundled_runs())
    nearest += [str(path.parent / near) for near in difflib.get_close_matches(path.name, siblings)]
    hint = f"Did you mean {wording.listing(nearest[:3], 'or')}?" if nearest else _bundled_hint()
    return f"{name}: no such file, folder or bundled run. {hint}"


def _bundled_hint() -> str:
    return f"The bundled runs are {wording.listing(bundled_runs())}."
