"""Tidy tables as Parquet: those that users save, and the cache in data/processed."""

import json
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from analysis_utils import fingerprints
from analysis_utils.errors import InputError
from analysis_utils.kinds import KINDS
from analysis_utils.locations import processed_folder
from analysis_utils.outputs import replacing
from analysis_utils.runs import Run
from analysis_utils.sources import Source, read_source
from analysis_utils.tables import frames

FORMAT_VERSION = 1
_KEY = b"analysis_utils"


def save(run: Run, path: Path) -> None:
    about = {
        "format_version": FORMAT_VERSION,
        "kind": run.kind,
        "notes": run.notes,
        "context": run.context,
        "fingerprint": fingerprints.of_run(run.files, run.options),
    }
    table = pa.Table.from_pandas(run.table, preserve_index=False)
    table = table.replace_schema_metadata(table.schema.metadata | {_KEY: json.dumps(about)})
    with replacing(path) as scratch, scratch.open("wb") as file:
        pq.write_table(table, file)


def open_saved(source: Source, fingerprint: str | None = None) -> Run | None:
    """The run in a file that `save` wrote; None for any other file or fingerprint."""
    if not source.head.startswith(b"PAR1"):
        return None
    with frames.parquet(source) as parquet:
        metadata = parquet.schema_arrow.metadata or {}
        if _KEY not in metadata:
            return None
        about = json.loads(metadata[_KEY])
        if fingerprint not in (None, about["fingerprint"]):
            return None
        is_newer = about["format_version"] > FORMAT_VERSION or about["kind"] not in KINDS
        run = Run(about["kind"], parquet.read().to_pandas(), about["notes"])
        run = replace(run, context=about.get("context", {}))
    if is_newer:
        raise source.error("was saved by a newer analysis-utils. Upgrade to open it.")
    return run


def recall(name: str, files: dict[Path, str], options: dict[str, Any]) -> Run | None:
    """The cached table, if these very bytes, options and readers made it."""
    with suppress(InputError, OSError):  # a missing or damaged cache is rebuilt
        path = _cache_path(name, files)
        if path and (run := open_saved(read_source(path), fingerprints.of_run(files, options))):
            return replace(run, name=name, files=files, options=options)
    return None


def remember(run: Run) -> None:
    # A read-only folder is no obstacle to loading.
    with suppress(InputError, OSError, pa.ArrowException, UnicodeError):
        if path := _cache_path(run.name, run.files):
            save(run, path)


def _cache_path(name: str, files: dict[Path, str]) -> Path | None:
    folder = processed_folder()
    where = fingerprints.digest([str(path.resolve()) for path in files])[:8]
    safe_name = re.sub(r"[^\w-]", "_", name, flags=re.ASCII)[:80]
    return folder / f"{safe_name}-{where}.parquet" if folder else None
