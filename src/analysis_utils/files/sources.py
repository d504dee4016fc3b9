"""One input: its bytes, its text, and errors that name it."""

from __future__ import annotations

import hashlib
import io
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, TYPE_CHECKING

from analysis_utils.errors import Hint, InputError, QuestionError
from analysis_utils.files import limits
from analysis_utils.files.text import as_utf8

if TYPE_CHECKING:
    import pandas as pd

_HEAD = 4096
_TOP = 200_000


@dataclass(frozen=True, eq=False)
class Source:
    """One input file. It is read on demand, so that a thousand dumps never sit in memory."""

    path: Path
    content: bytes | None = None
    """For a member of an archive, or a pipe: what cannot be read from `path` again."""
    frame: pd.DataFrame | None = None
    """For Parquet or a DataFrame: the table, which has no text."""
    unpacked: Callable[[], IO[bytes]] | None = None
    """Opens a compressed file that is known to be whole. A folder of them fits no memory."""

    @property
    def name(self) -> str:
        return os.fsencode(self.path.name).decode(errors="replace")

    @cached_property
    def size(self) -> int:
        with self._open() as file:
            return len(file.read()) if self.unpacked else file.seek(0, os.SEEK_END)

    @property
    def data(self) -> bytes:
        with self._open() as file:
            return file.read()

    @cached_property
    def head(self) -> bytes:
        with self._open() as file:
            return file.read(_HEAD)

    @cached_property
    def sha256(self) -> str:
        digest = hashlib.sha256()
        with self._open() as file:
            # In large pieces, so that a thread that does this seldom waits for the interpreter.
            while piece := file.read(2**22):
                digest.update(piece)
        return digest.hexdigest()

    @contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        try:
            if self.unpacked:
                with self.unpacked() as stream:
                    yield stream
                return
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
        data = self.data
        text, start = as_utf8(data), 0
        while len(text) - start > limits.LINE_BYTES:
            end = text.rfind(b"\n", start, start + limits.LINE_BYTES + 1)
            if end < 0 and b'":' not in text[start : start + _HEAD]:
                if data.count(b"\r") > data.count(b"\r\n"):  # a progress bar never ends its line
                    break
                cause = f"is longer than {limits.size(limits.LINE_BYTES)}, which is the limit."
                raise self.error(cause, text.count(b"\n", 0, start) + 1)
            start = (end if end >= 0 else text.find(b"\n", start)) + 1 or len(text)
        return text

    @cached_property
    def text(self) -> str:
        return self.utf8.decode()

    @cached_property
    def top(self) -> str:
        """The start of `text`, which is enough to recognise most formats. The rest is not read."""
        with self._open() as file:
            return as_utf8(file.read(_TOP)).decode(errors="ignore")

    def release(self) -> None:
        """Let go of the text, once it has been read."""
        for name in ("utf8", "text"):
            vars(self).pop(name, None)

    def error(self, cause: str, line: int | None = None, hints: Sequence[Hint] = ()) -> InputError:
        place = f", {'line' if self.frame is None else 'row'} {line}" if line else ""
        message = f"{self.path}{place}: {cause}"
        return QuestionError(message, hints) if hints else InputError(message)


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


def check_size(source: Source, rows: int, columns: int, line: int | None = None) -> None:
    if columns > limits.COLUMNS:
        raise source.error(f"has more than {limits.COLUMNS:,} columns, which is the limit.", line)
    if rows * columns > limits.CELLS:
        raise source.error(f"has more than {limits.CELLS:,} cells, which is the limit.", line)


def check_rereadable(files: Iterable[Path]) -> None:
    if pipes := [file for file in files if not file.is_file()]:
        raise InputError(f"{pipes[0]}: is a pipe, and a report reads its run twice. Save it first.")
