"""Run a notebook with papermill, and write what it displays as one HTML file."""

import os
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import nbformat
import papermill
from nbconvert import TemplateExporter
from traitlets.config import Config

from analysis_utils.errors import InputError
from analysis_utils.locations import NOTEBOOKS
from analysis_utils.outputs import replacing

# Shutting a kernel down interrupts it, which it would now and then log as an error.
_QUIET = ["--IPKernelApp.log_level=CRITICAL"]
_TEMPLATE = Path(__file__).with_name("page.html.j2")


def export(notebook: str, parameters: dict[str, Any], output: Path) -> None:
    page = to_html(execute(NOTEBOOKS / notebook, parameters))
    with replacing(output) as scratch:
        scratch.write_text(page, encoding="utf-8", errors="replace")


def execute(notebook: Path, parameters: dict[str, Any]) -> nbformat.NotebookNode:
    # Passing the notebook itself keeps papermill from reading braces in its path as a template.
    source = nbformat.read(notebook, as_version=4)
    given = {name: value for name, value in parameters.items() if value is not None}
    progress = {"desc": "Building the report", "leave": False} if sys.stderr.isatty() else False
    try:
        with _private_sockets() as config, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "the file is not specified with any extension")
            return papermill.execute_notebook(
                source, None, given, progress_bar=progress, config=config, extra_arguments=_QUIET
            )
    except papermill.PapermillExecutionError as error:
        if error.ename == InputError.__name__:
            raise InputError(error.evalue) from None
        raise


@contextmanager
def _private_sockets() -> Iterator[Config]:
    """Talk to the kernel through files: no open port, and none for two reports to race for."""
    if os.name != "posix":
        yield Config()
        return
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # a socket's path must be short
        yield Config({"KernelManager": {"transport": "ipc", "ip": f"{folder}/kernel"}})


def to_html(notebook: nbformat.NotebookNode) -> str:
    exporter = TemplateExporter(raw_template=_TEMPLATE.read_text(encoding="utf-8"))
    return exporter.from_notebook_node(notebook)[0]
