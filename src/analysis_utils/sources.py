"""From what the user typed to the files it names, and from their bytes to text."""

import codecs
import difflib
import glob
import hashlib
import os
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from analysis_utils import wording
from analysis_utils.errors import InputError
from analysis_utils.locations import bundled_runs

# UTF-32 comes first: its little-endian mark begins with UTF-16's.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;?]{0,40}[A-Za-z]")
_NOT_TEXT = re.compile(r"[\x00-\x06\x0e-\x1a\x1c-\x1f\ufffd]")
_SAMPLE = 4096


@dataclass(frozen=True)
class Source:
    """One input file. It is read on demand, so that a thousand dumps never sit in memory."""

    path: Path
    content: bytes | None = None
    """For a member of an archive, or a pipe: what cannot be read from `path` again."""

    @property
    def name(self) -> str:
        return os.fsencode(self.path.name).decode(errors="replace")

    @property
    def data(self) -> bytes:
        return self._read(-1)

    @cached_property
    def head(self) -> bytes:
        return self._read(_SAMPLE)

    @cached_property
    def sha256(self) -> str:
        return hashlib.sha256(self.data).hexdigest()

    def _read(self, size: int) -> bytes:
        if self.content is not None:
            return self.content if size < 0 else self.content[:size]
        try:
            with self.path.open("rb") as file:
                return file.read(size)
        except OSError as error:
            raise self.error(f"cannot be read ({error.strerror}).") from None

    @cached_property
    def text(self) -> str:
        """The content with plain line ends and no colour codes; empty if the file is binary."""
        text = _decode(self.data)
        sample = text[:_SAMPLE].strip("\0")
        if len(_NOT_TEXT.findall(sample)) > 0.05 * len(sample):
            return ""
        if "\r" in text:
            # A lone CR in a file of LFs is a progress bar, and editors count no line for it.
            text = re.sub(r"\r+\n", "\n", text)
            text = text.replace("\r", " " if "\n" in text else "\n")
        for odd, plain in (("\xa0", " "), ("\ufeff", ""), ("\0", "")):
            text = text.replace(odd, plain)
        return _COLOUR_CODE.sub("", text) if "\x1b" in text else text

    def error(self, cause: str, line: int | None = None) -> InputError:
        return InputError(f"{self.path}{f', line {line}' if line else ''}: {cause}")


def _decode(data: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if data.startswith(mark):
            return data.decode(encoding, errors="replace")
    even, odd = data[0:_SAMPLE:2], data[1:_SAMPLE:2]
    for high, low, encoding in ((odd, even, "utf-16-le"), (even, odd, "utf-16-be")):
        if high.count(0) > 0.8 * len(high) and not low.count(0):
            return data.decode(encoding, errors="replace")
    try:
        return data.decode("utf-8")
    except UnicodeDecodeError:
        # One damaged or cut character does not turn a UTF-8 file into a Windows one.
        text = data.decode("utf-8", errors="replace")
        is_utf8 = not text.replace("\ufffd", "").isascii()
        return text if is_utf8 else data.decode("cp1252", errors="replace")


def read_source(path: Path) -> Source:
    source = Source(path)
    return source if path.is_file() else Source(path, source.data)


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
