"""Tidy tables as Parquet files, with their kind, notes and context."""

import hashlib
import io
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from analysis_utils.errors import InputError
from analysis_utils.files import frames
from analysis_utils.files.outputs import check_output, replacing, to_csv, write_text
from analysis_utils.files.sources import Source
from analysis_utils.runs import Run

FORMAT_VERSION = 1
_KEY = b"analysis_utils"
_CHECKSUM = b"analysis_utils.sha256"
_BLANK = b"0" * 64


def save(run: Run, path: Path) -> None:
    """As the name's ending says. CSV holds the table alone."""
    if path.suffix.lower() not in (".csv", ".parquet"):
        raise InputError(f"{path}: the name must end in .csv or .parquet.")
    check_output(path, run.files)
    if path.suffix.lower() == ".csv":
        write_text(path, to_csv(run.table))
    else:
        _save_parquet(run, path)


def _save_parquet(run: Run, path: Path) -> None:
    about = {
        "format_version": FORMAT_VERSION,
        "kind": run.kind,
        "notes": run.notes,
        "context": run.context,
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


def open_saved(source: Source) -> Run | None:
    """The run in a file that `save` wrote; None for any other file."""
    if not source.head.startswith(b"PAR1"):
        return None
    with frames.parquet(source) as parquet:
        # Tables of format 1 may have no checksum.
        if stated := (parquet.metadata.metadata or {}).get(_CHECKSUM):
            before, _, after = source.data.rpartition(stated)
            if _checksum(before, after) != stated:
                raise source.error("is damaged: it no longer matches its checksum.")
        metadata = parquet.schema_arrow.metadata or {}
        if _KEY not in metadata:
            return None
        about = json.loads(metadata[_KEY])
        if about["format_version"] > FORMAT_VERSION:
            raise from_newer_release(source)
        table = parquet.read().to_pandas()
        context = about.get("context", {})
        kind = "trace" if "trace" in context else about["kind"]  # some files call a trace "gemm"
        return Run(kind, table, about["notes"], context=context)


def from_newer_release(source: Source) -> InputError:
    return source.error("was saved by a newer analysis-utils. Upgrade to open it.")
