"""The HTML page around what a notebook displays."""

import json
from collections.abc import Sequence
from pathlib import Path

import nbformat
from nbconvert import TemplateExporter
from nbformat.v4 import new_code_cell, new_notebook, new_output

from analysis_utils.report.blocks import Block

_TEMPLATE = Path(__file__).with_name("page.html.j2")


def from_notebook(notebook: nbformat.NotebookNode, stamp: dict[str, str] | None = None) -> str:
    exporter = TemplateExporter(raw_template=_TEMPLATE.read_text(encoding="utf-8"))
    return exporter.from_notebook_node(notebook, {"stamp": stamp and json.dumps(stamp)})[0]


def from_blocks(blocks: Sequence[Block]) -> str:
    outputs = [new_output("display_data", block.bundle()) for block in blocks]
    return from_notebook(new_notebook(cells=[new_code_cell(outputs=outputs)]))
