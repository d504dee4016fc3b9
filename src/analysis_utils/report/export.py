"""Run a notebook with papermill, and write what it displays as one HTML page."""

import base64
import hashlib
import json
import os
import sys
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import nbformat
import papermill
from nbclient.exceptions import DeadKernelError
from nbconvert import TemplateExporter
from nbformat.v4 import new_code_cell, new_notebook, new_output
from traitlets.config import Config

from analysis_utils.errors import InputError
from analysis_utils.files.outputs import write_text
from analysis_utils.files.paths import NOTEBOOKS
from analysis_utils.report.analysis import ANSWER
from analysis_utils.report.blocks import Block, packed

# Shutting a kernel down interrupts it, which it would now and then log as an error.
_QUIET = ["--IPKernelApp.log_level=CRITICAL"]
_FOR_A_PAGE = ["--Page.is_exported=True"]  # which `blocks.is_for_a_page` reads
_TEMPLATE = Path(__file__).with_name("page.html.j2")


def export(notebook: str, parameters: dict[str, Any], output: Path) -> None:
    write_text(output, page_of_notebook(execute(notebook, parameters)))


def execute(
    notebook: str | Path, parameters: dict[str, Any], progress: bool = True
) -> nbformat.NotebookNode:
    """`notebook` is a path, or the name of a bundled one."""
    # Passing the notebook itself keeps papermill from reading braces in its path as a template.
    source = nbformat.read(NOTEBOOKS / notebook, as_version=4)
    given = {name: value for name, value in parameters.items() if value is not None}
    bar = progress and sys.stderr.isatty() and {"desc": "Building the report", "leave": False}
    try:
        with _private_sockets() as config, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "the file is not specified with any extension")
            return papermill.execute_notebook(
                source,
                None,
                given,
                progress_bar=bar,
                config=config,
                extra_arguments=[*_QUIET, *_FOR_A_PAGE],
                shutdown_kernel="immediate",  # it holds nothing more, and tidying takes a second
            )
    except papermill.PapermillExecutionError as error:
        if error.ename == InputError.__name__:
            raise InputError(error.evalue) from None
        raise
    except DeadKernelError:
        run = parameters.get("run")
        raise InputError(f"{run}: the kernel died, perhaps for want of memory.") from None


@contextmanager
def _private_sockets() -> Iterator[Config]:
    """Talk to the kernel through files: no open port, and none for two reports to race for."""
    if os.name != "posix":
        yield Config()
        return
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # a socket's path must be short
        yield Config({"KernelManager": {"transport": "ipc", "ip": f"{folder}/kernel"}})


def answer_of(notebook: nbformat.NotebookNode) -> dict[str, str]:
    """The kind and the top finding of an executed report."""
    outputs = (output for cell in notebook.cells for output in cell.get("outputs", []))
    return next(dict(o.metadata[ANSWER]) for o in outputs if ANSWER in o.get("metadata", {}))


def page_of_notebook(notebook: nbformat.NotebookNode, stamp: dict[str, str] | None = None) -> str:
    exporter = TemplateExporter(raw_template=_TEMPLATE.read_text(encoding="utf-8"))
    outputs = (output for cell in notebook.cells for output in cell.get("outputs", []))
    has_lookup = any(
        '<div data-lookup="' in o.get("data", {}).get("text/html", "") for o in outputs
    )
    resources = {"stamp": stamp and json.dumps(stamp), "lookup": has_lookup and _lookup()}
    return exporter.from_notebook_node(notebook, resources)[0]


def _lookup() -> dict[str, str]:
    """DataTables, as the itables package ships it, and our script that sets it up."""
    from itables.options import dt_bundle

    script = _TEMPLATE.with_name("lookup.js").read_text(encoding="utf-8")
    return {
        "library": packed(Path(dt_bundle).read_text(encoding="utf-8")),
        "style": Path(dt_bundle).with_suffix(".css").read_text(encoding="utf-8"),
        "script": script,
        "hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    }


def page_of_blocks(blocks: Sequence[Block]) -> str:
    outputs = [new_output("display_data", block.bundle()) for block in blocks]
    return page_of_notebook(new_notebook(cells=[new_code_cell(outputs=outputs)]))
