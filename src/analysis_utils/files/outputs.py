"""Writing files so that nothing is ever lost."""

from __future__ import annotations

import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from analysis_utils.errors import InputError
from analysis_utils.files.paths import RAW

if TYPE_CHECKING:
    import pandas as pd


def check_output(path: Path, inputs: Iterable[Path]) -> None:
    """Refuse, before any work is done, a path that cannot or must not be written."""
    try:
        if path.is_dir():
            raise InputError(f"{path}: is a folder. Name the file to write.")
        if path.exists() and any(path.samefile(file) for file in inputs if file.exists()):
            raise InputError(f"{path}: is an input of this run, and is never overwritten.")
    except OSError as error:
        raise _unwritable(path, error) from None
    if path.resolve().is_relative_to(RAW):
        raise InputError(f"{path}: lies among the bundled raw data, which are never written to.")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A scratch path that takes the place of `path` only once it has been written in full."""
    target = path.resolve()
    scratch = target.parent / f".{secrets.token_hex(8)}.tmp"
    try:
        if target.exists() and not target.is_file():
            raise InputError(f"{path}: is not a regular file, so it cannot be replaced.")
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            if target.exists():
                scratch.touch(0o600)  # a private file's new content is never open to others
            yield scratch
            if target.exists():
                _take_permissions(target, scratch)
            scratch.replace(target)
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as error:
        raise _unwritable(path, error) from None


def _take_permissions(old: Path, new: Path) -> None:
    about = old.stat()
    for owners in ({"group": about.st_gid}, {"user": about.st_uid}) if os.name == "posix" else ():
        with suppress(PermissionError):  # only root may give a file away
            shutil.chown(new, **owners)
    shutil.copystat(old, new)  # the mode and any access list, but also the old times
    os.utime(new)


def _unwritable(path: Path, error: OSError) -> InputError:
    return InputError(f"{path}: cannot be written ({error.strerror or error}).")


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8", errors="replace")


def to_csv(table: pd.DataFrame) -> str:
    """CSV in which no text cell can be taken for a spreadsheet formula."""

    def defuse(cell: object) -> object:
        risky = isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r"))
        return f"'{cell}" if risky else cell

    text_columns = table.select_dtypes(exclude=["number", "bool"]).columns
    safe = table.assign(**{name: table[name].map(defuse) for name in text_columns})
    return safe.rename(columns=defuse).to_csv(index=False, lineterminator="\n")
