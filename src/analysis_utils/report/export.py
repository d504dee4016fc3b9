"""Run a notebook with papermill, and write its page."""

from __future__ import annotations

import ast
import os
import re
import sys
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from analysis_utils.errors import InputError
from analysis_utils.files.outputs import write_text
from analysis_utils.files.sources import read_source
from analysis_utils.report import kernel
from analysis_utils.report.common import ANSWER
from analysis_utils.wording import listing, shorten

if TYPE_CHECKING:
    from nbformat import NotebookNode

_NAMES = [r'"([^"\n]+)"', r"'([^'\n]+)'", r"\]\(<([^>\n]+)>", r"\]\(([^)\s]+)"]


def export(notebook: Path, parameters: dict[str, Any], output: Path) -> list[str]:
    """Returns notes for the notebook's author."""
    executed = execute(notebook, parameters)
    from analysis_utils.report.exporter import notes_on, page_of

    write_text(output, page_of(executed, notebook))
    return notes_on(executed)


def execute(notebook: Path, parameters: dict[str, Any], progress: bool = True) -> NotebookNode:
    with kernel.started(notebook.parent) as manager:
        return _execute(notebook, parameters, manager, progress)


def _execute(
    notebook: Path, parameters: dict[str, Any], manager: Any, progress: bool
) -> NotebookNode:
    # These take seconds to import, during which the kernel starts.
    import papermill
    from nbclient.exceptions import DeadKernelError

    given = {name: value for name, value in parameters.items() if value is not None}
    # Passing the notebook itself keeps papermill from reading braces in its path as a template.
    content = read_notebook(notebook)
    settable = parameters_of(content)
    if "kind" not in settable:  # then it is the notebook of one kind, and names that
        given.pop("kind", None)
    if lacking := [name for name in given if name not in settable]:
        raise InputError(
            f"{notebook}: would ignore {listing(lacking)}, which its cell with the tag "
            '"parameters" does not set. Start from a copy that analysis-utils init writes.'
        )
    bar = progress and sys.stderr.isatty() and {"desc": "Building the report", "leave": False}
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "the file is not specified with any extension")
            return papermill.execute_notebook(
                content,
                None,
                given,
                kernel_name=kernel.NAME,
                language="python",
                progress_bar=bar,
                km=manager,
            )
    except papermill.PapermillExecutionError as error:
        if error.ename == InputError.__name__:
            raise InputError(error.evalue) from None
        begins = shorten(error.source.strip().partition("\n")[0])
        cause = shorten(f"{error.ename}: {error.evalue}", 500)
        raise InputError(f"{notebook}: the cell that begins {begins!r} failed. {cause}") from None
    except DeadKernelError:
        run = parameters.get("run")
        raise InputError(f"{run}: the kernel died, perhaps for want of memory.") from None


def read_notebook(path: Path) -> NotebookNode:
    import nbformat

    source = read_source(path)
    data = source.data
    try:
        return nbformat.reads(data.decode("utf-8-sig"), as_version=4)
    except (ValueError, AttributeError, TypeError, nbformat.ValidationError):
        raise source.error("is not a Jupyter notebook.") from None


def parameters_of(notebook: NotebookNode) -> set[str]:
    """The names that papermill can set: those that the first cell with its tag assigns."""
    from IPython.core.inputtransformer2 import TransformerManager

    tagged = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", []))
    try:
        code = ast.parse(TransformerManager().transform_cell(next(tagged).source))
    except (StopIteration, SyntaxError):
        return set()
    names = (node for node in ast.walk(code) if isinstance(node, ast.Name))
    return {name.id for name in names if isinstance(name.ctx, ast.Store)}


def top_finding(notebook: NotebookNode) -> str:
    """Of an executed report; empty if it never displays its answer."""
    outputs = (output for cell in notebook.cells for output in cell.get("outputs", []))
    answers = (output.get("metadata", {}).get(ANSWER) for output in outputs)
    return next((answer["finding"] for answer in answers if answer), "")


def files_named_in(path: Path) -> list[Path]:
    """The files that a notebook names in quotes or links, and the modules beside it."""
    text = "\n".join(cell.source for cell in read_notebook(path).cells)
    names = [unquote(name) for pattern in _NAMES for name in re.findall(pattern, text)]
    places = {folder / name for folder in (path.parent, Path.cwd()) for name in names}
    places |= {*path.parent.glob("*.py"), *path.parent.glob("*/*.py")}
    return sorted(place for place in places if os.path.isfile(place))  # noqa: PTH113 (never raises)
