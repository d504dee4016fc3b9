"""Whether a stored result is still what these inputs and this code would give."""

import hashlib
import json
from functools import cache
from pathlib import Path
from typing import Any

from analysis_utils.files.paths import NOTEBOOKS, PACKAGE


def of_run(files: dict[Path, str], options: dict[str, Any]) -> str:
    """`files` holds each input's SHA-256."""
    inputs = [(path.name, sha256) for path, sha256 in files.items()]
    return digest([inputs, sorted(options.items()), _code()])


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()


@cache
def _code() -> str:
    """A mended reader must not be served the report that the faulty one made."""
    code = [path for path in PACKAGE.rglob("*.*") if path.suffix in (".py", ".j2", ".js", ".json")]
    code += NOTEBOOKS.glob("*.ipynb")
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(code))).hexdigest()
