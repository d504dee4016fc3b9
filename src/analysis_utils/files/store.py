"""Tidy tables as Parquet: those that users save, and the cache in data/processed."""

import hashlib
import io
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from analysis_utils.errors import InputError
from analysis_utils.files import fingerprints, frames
from analysis_utils.files.outputs import replacing
from analysis_utils.files.paths import processed_folder
from analysis_utils.files.sources import Source
from analysis_utils.runs import Run

FORMAT_VERSION = 1
_KEY = b"analysis_utils"
_CHECKSUM = b"analysis_utils.sha256"
_BLANK = b"0" * 64


def save(run: Run, path: Path, asked_kind: str | None = None) -> None:
    about = {
        "format_version": FORMAT_VERSION,
        "kind": run.kind,
        "notes": run.notes,
        "context": run.context,
        "fingerprint": _fingerprint(run.files, run.options, asked_kind),
    }
    table = pa.Table.from_pandas(run.table, preserve_index=False)
    table = table.replace_schema_metadata(table.schema.metadata | {_KEY: json.dumps(about)})
    with pq.ParquetWriter(file := io.BytesIO(), table.schema) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata({_CHECKSUM: _BLANK})
    before, _, after = file.getvalue().rpartition(_BLANK)
    with replacing(path) as scratch:
        scratch.write_bytes(before + _checksum(before, after) + after)


def _checksum(before: bytes, after: bytes) -> bytes:
    """Of all the file but itself. Parquet's own checksums leave out the notes and the types."""
    return hashlib.sha256(before + after).hexdigest().encode()


def open_saved(source: Source, fingerprint: str | None = None) -> Run | None:
    """The run in a file that `save` wrote; None for any other file or fingerprint."""
    if not source.head.startswith(b"PAR1"):
        return None
    with frames.parquet(source) as parquet:
        # Tables of format 1 may have no checksum. The cache, which has a fingerprint, must.
        if stated := (parquet.metadata.metadata or {}).get(_CHECKSUM, fingerprint and _BLANK):
            before, _, after = source.data.rpartition(stated)
            if _checksum(before, after) != stated:
                raise source.error("is damaged: it no longer matches its checksum.")
        metadata = parquet.schema_arrow.metadata or {}
        if _KEY not in metadata:
            return None
        about = json.loads(metadata[_KEY])
        if fingerprint not in (None, about["fingerprint"]):
            return None
        if about["format_version"] > FORMAT_VERSION:
            raise from_newer_release(source)
        table = parquet.read().to_pandas()
        return Run(about["kind"], table, about["notes"], context=about.get("context", {}))


def from_newer_release(source: Source) -> InputError:
    return source.error("was saved by a newer analysis-utils. Upgrade to open it.")


def _fingerprint(files: dict[Path, str], options: dict[str, Any], asked_kind: str | None) -> str:
    """Asking for a kind can make a file load that would be refused without."""
    return fingerprints.of_run(files, options | {"kind": asked_kind})


def knows(name: str, files: list[Path], asked_kind: str | None) -> bool:
    """Whether a table is cached for files at these places, up to date or not."""
    with suppress(InputError, OSError):
        return bool((path := _cache_path(name, files, asked_kind)) and path.exists())
    return False


def recall(
    name: str, files: dict[Path, str], options: dict[str, Any], asked_kind: str | None = None
) -> Run | None:
    """The cached table, if these very bytes, options and readers made it."""
    with suppress(InputError, OSError):  # a missing or damaged cache is rebuilt
        if not (path := _cache_path(name, files, asked_kind)):
            return None
        stored = Source(path, path.read_bytes())  # read once, as another process may replace it
        if run := open_saved(stored, _fingerprint(files, options, asked_kind)):
            return replace(run, name=name, files=files, options=options)
    return None


def remember(run: Run, asked_kind: str | None) -> None:
    # A read-only folder is no obstacle to loading.
    with suppress(InputError, OSError, pa.ArrowException, UnicodeError):
        if path := _cache_path(run.name, run.files, asked_kind):
            save(run, path, asked_kind)


def _cache_path(name: str, files: Iterable[Path], asked_kind: str | None) -> Path | None:
    folder = processed_folder()
    where = fingerprints.digest([str(path.resolve()) for path in files] + [asked_kind])[:8]
    safe_name = re.sub(r"[^\w-]", "_", name, flags=re.ASCII)[:80]
    return folder / f"{safe_name}-{where}.parquet" if folder else None
