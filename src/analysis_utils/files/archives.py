"""The files inside a zip, tar or compressed file. Nothing is unpacked to disk."""

import bz2
import gzip
import io
import lzma
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, Self

import pyarrow as pa

from analysis_utils.errors import InputError
from analysis_utils.files import limits
from analysis_utils.files.sources import Source

_CHUNK = 2**22
_DEEPEST = 2  # an archive of compressed logs, or of workbooks
_COMPRESSED: dict[bytes, Callable[..., Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9]1AY": bz2.open,
    rb"\xfd7zXZ\0": lzma.open,
    rb"\x28\xb5\x2f\xfd": lambda file: pa.CompressedInputStream(file, "zstd"),
}
_DAMAGE = (OSError, EOFError, RuntimeError, ValueError, OverflowError, pa.ArrowException)
_DAMAGE_BY_FORMAT = (zlib.error, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile)


def unpack(source: Source) -> list[Source]:
    """The files in an archive, or else the source itself."""
    return list(_Unpacking(source).files(source, depth=0))


class _Unpacking:
    """What one archive has used of the limits, with all the archives inside it."""

    def __init__(self, archive: Source) -> None:
        self._archive = archive
        self._bytes = self._members = 0

    def files(self, source: Source, depth: int) -> Iterator[Source]:
        if not (_is_zip(source.head) or _is_tar(source.head) or _opener(source.head)):
            yield source
            return
        if depth > _DEEPEST:
            raise self._archive.error(f"nests archives more than {_DEEPEST + 1} deep.")
        try:
            # A first pass keeps nothing, so that a bomb is refused before it fills the memory.
            names = [self._measured(*member) for member in self._members_of(source)]
            if source.path / "xl" / "workbook.xml" in names:
                yield source
                return
            members = [
                _compressed(source) if path == source.path else Source(path, stream.read())
                for path, stream in self._members_of(source)
                if path == source.path or not path.name.startswith(".")
            ]
        except InputError:
            raise
        except (*_DAMAGE, *_DAMAGE_BY_FORMAT) as error:
            raise source.error(f"is a damaged or truncated archive ({error}).") from None
        if not members:
            raise source.error("the archive holds no files.")
        for member in sorted(members, key=lambda member: member.path):
            yield from self.files(member, depth + 1)

    def _measured(self, path: Path, stream: IO[bytes]) -> Path:
        self._members += 1
        if self._members > limits.ARCHIVE_MEMBERS:
            raise self._archive.error(f"holds more than {limits.ARCHIVE_MEMBERS:,} files.")
        size, plausible = 0, max(limits.COMPRESSION * self._archive.size, limits.COMPRESSION_FROM)
        while chunk := stream.read(_CHUNK):
            size, self._bytes = size + len(chunk), self._bytes + len(chunk)
            if size > plausible:
                raise self._too_large(f"{limits.COMPRESSION} times its own size")
            if size > limits.FILE_BYTES:
                raise self._too_large(f"{limits.size(limits.FILE_BYTES)} in one file")
            if self._bytes > limits.ARCHIVE_BYTES:
                raise self._too_large(limits.size(limits.ARCHIVE_BYTES))
        return path

    def _too_large(self, limit: str) -> InputError:
        return self._archive.error(f"unpacks to more than {limit}, which is the limit.")

    def _members_of(self, source: Source) -> Iterator[tuple[Path, IO[bytes]]]:
        data, opener = source.data, _opener(source.head)
        if _is_zip(data):
            with zipfile.ZipFile(io.BytesIO(data)) as archive:
                for entry in archive.infolist():
                    if not entry.is_dir():
                        yield source.path / entry.filename.lstrip("/"), archive.open(entry)
        elif opener and not _is_tar(opener(io.BytesIO(data)).read(512)):
            yield source.path, opener(io.BytesIO(data))
        else:
            whole = opener(io.BytesIO(data)) if opener else io.BytesIO(data)
            with tarfile.open(fileobj=whole, mode="r|", bufsize=2**16, tarinfo=_TarEntry) as tar:
                for member in tar:
                    if member.isfile() and (stream := tar.extractfile(member)):
                        yield source.path / member.name.lstrip("/"), stream


def _compressed(source: Source) -> Source:
    opener: Any = _opener(source.head)
    return Source(source.path, unpacked=lambda: opener(io.BytesIO(source.data)))


class _TarEntry(tarfile.TarInfo):
    """tarfile reads the content of a long-name or attribute entry whole, whatever its size."""

    @classmethod
    def frombuf(cls, buf: Any, encoding: str, errors: str) -> Self:
        entry = super().frombuf(buf, encoding, errors)
        if not entry.isfile() and entry.size > _CHUNK:
            raise tarfile.ReadError("an entry that is no file holds megabytes")
        return entry


def _opener(head: bytes) -> Callable[..., Any] | None:
    return next((opener for magic, opener in _COMPRESSED.items() if re.match(magic, head)), None)


def _is_zip(head: bytes) -> bool:
    return head.startswith(b"PK\x03\x04")


def _is_tar(head: bytes) -> bool:
    return head[257:262] == b"ustar"
