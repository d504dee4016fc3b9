"""The files inside a zip, tar or compressed file. Nothing is unpacked to disk."""

import bz2
import gzip
import io
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import IO, Any

from analysis_utils.sources import Source

MOST_BYTES = 4 * 2**30
_CHUNK = 2**24
_COMPRESSED: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh91AY": bz2.open,
    b"\xfd7zXZ\0": lzma.open,
}


def unpack(source: Source) -> list[Source]:
    """The members of an archive, or else the source itself."""
    members, room = [], MOST_BYTES
    try:
        for path, stream in _members(source):
            content = io.BytesIO()
            while chunk := stream.read(_CHUNK):
                if (room := room - content.write(chunk)) < 0:
                    raise source.error(f"unpacks to more than {MOST_BYTES / 2**30:g} GiB.")
            members.append(Source(path, content.getvalue()))
    except (
        OSError,
        EOFError,
        RuntimeError,
        zlib.error,
        lzma.LZMAError,
        tarfile.TarError,
        zipfile.BadZipFile,
    ) as error:
        raise source.error(f"is a damaged or truncated archive ({error}).") from None
    return sorted(members, key=lambda member: member.path) or [source]


def _members(source: Source) -> Iterator[tuple[Path, IO[bytes]]]:
    opener = next((o for magic, o in _COMPRESSED.items() if source.head.startswith(magic)), None)
    if source.head.startswith(b"PK\x03\x04"):
        with zipfile.ZipFile(io.BytesIO(source.data)) as archive:
            for entry in archive.infolist():
                if not entry.is_dir() and _is_visible(entry.filename):
                    yield source.path / entry.filename.lstrip("/"), archive.open(entry)
    elif _is_tar(opener(io.BytesIO(source.data)).read(512) if opener else source.head):
        with tarfile.open(fileobj=io.BytesIO(source.data)) as tar:
            for member in tar:
                if (
                    member.isfile()
                    and _is_visible(member.name)
                    and (stream := tar.extractfile(member))
                ):
                    yield source.path / member.name.lstrip("/"), stream
    elif opener:
        yield source.path, opener(io.BytesIO(source.data))


def _is_tar(head: bytes) -> bool:
    return head[257:262] == b"ustar"


def _is_visible(name: str) -> bool:
    return not PurePosixPath(name).name.startswith(".")
