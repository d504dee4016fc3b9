"""Where things are: the files that a run's name stands for, and the package's own folders."""

import difflib
import glob
import os
from contextlib import suppress
from pathlib import Path

from analysis_utils import wording
from analysis_utils.errors import InputError

PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries its own copy of the checkout's notebooks/ and data/raw/.
_ROOT = PACKAGE / "_bundled" if (PACKAGE / "_bundled").is_dir() else PACKAGE.parents[1]

NOTEBOOKS = _ROOT / "notebooks"
RAW = _ROOT / "data" / "raw"


def bundled_runs() -> dict[str, Path]:
    files = sorted(RAW.glob("[!.]*"))
    return {path.name.partition(".")[0]: path for path in files if path.suffix != ".md"}


def name_of(run: str | os.PathLike[str]) -> str:
    return os.fsencode(Path(run).absolute().name).decode(errors="replace")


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
