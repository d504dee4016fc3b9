"""An upload button for files of any size.

ipywidgets' own sends a file as one message. Jupyter's server drops a message of over 10 MB without
a word, and that button then never sends again. This one sends a file in pieces.
"""

import hashlib
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import anywidget

from analysis_utils.files.fingerprints import digest


class Upload(anywidget.AnyWidget):
    """It stores what it gets under `folder`, and then calls `on_done` with the file or folder."""

    _esm = Path(__file__).with_name("upload.js").read_text(encoding="utf-8")

    def __init__(self, folder: Path, on_done: Callable[[Path], None]) -> None:
        super().__init__()
        self._folder, self._on_done = folder, on_done
        self._arriving = folder / "arriving"
        self.on_msg(self._receive)

    def without_folders(self, message: str) -> str:
        """The user knows the files by their names alone."""
        folder = rf"{re.escape(str(self._folder))}.\w+.upload"
        return re.sub(folder, "the upload", re.sub(rf"{folder}[/\\]", "", message))

    def _receive(self, _: Any, message: dict[str, Any], pieces: list[bytes]) -> None:
        if "names" in message:
            self._on_done(self._stored(message["names"]))
            return
        self._arriving.mkdir(exist_ok=True)
        part = self._arriving / str(int(message["file"]))
        with part.open("ab" if message["offset"] else "wb") as file:
            file.writelines(pieces)

    def _stored(self, names: list[str]) -> Path:
        """The same files get the same place, so that they are one run with its options."""
        parts = [self._arriving / str(place) for place in range(len(names))]
        checksums = [hashlib.sha256(part.read_bytes()).hexdigest() for part in parts]
        folder = self._folder / digest([names, checksums]) / "upload"
        paths: list[Path] = []
        for part, name in zip(parts, names, strict=True):
            path = folder / Path(name).name
            paths.append(folder / part.name / path.name if path in paths else path)
            paths[-1].parent.mkdir(parents=True, exist_ok=True)
            shutil.move(part, paths[-1])
        return paths[0] if len(paths) == 1 else folder
