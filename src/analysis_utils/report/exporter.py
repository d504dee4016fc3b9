"""The nbconvert exporter `report`: an executed notebook as one page for its readers.

The page holds the notebook's prose and what its cells display. It holds no code, and needs no
network. The command, `jupyter nbconvert --to report` and JupyterLab's menu all come here.
"""

import base64
import hashlib
import json
import re
from functools import cache
from html import unescape
from pathlib import Path
from typing import Any

import jinja2
from nbconvert.exporters import Exporter
from nbformat import NotebookNode
from nbformat.v4 import new_code_cell, new_notebook, new_output

from analysis_utils import markup
from analysis_utils.files.paths import NOTEBOOKS
from analysis_utils.report import outputs, prose
from analysis_utils.report.common import ANSWER
from analysis_utils.wording import shorten

_FOLDER = Path(__file__).parent
_NOT_FOR_READERS = {"editor", "remove-cell", "remove_cell", "papermill-error-cell-tag"}
_HEADING = re.compile(r"(#{1,6}) [^\n]*")
_TEXT = 7
"""The level of anything but a heading, which has 1 to 6."""
_MARK = """content="default-src 'none'; img-src data:; style-src 'unsafe-inline'"""
"""Every release has written this at the top of its pages."""


class ReportExporter(Exporter):
    export_from_notebook = "Report"
    output_mimetype = "text/html"

    def _file_extension_default(self) -> str:
        return ".html"

    def from_notebook_node(
        self, nb: NotebookNode, resources: Any = None, **settings: Any
    ) -> tuple[Any, Any]:
        notebook, resources = super().from_notebook_node(nb, resources, **settings)
        about = resources["metadata"]
        for note in notes_on(notebook):
            self.log.warning(note)
        return page_of(notebook, Path(about.get("path") or ".", about["name"])), resources


def page_of(notebook: NotebookNode, path: Path, stamp: dict[str, Any] | None = None) -> str:
    """`path` is where the notebook lies. `stamp` is data for a later batch to find."""
    # papermill's copy may lie in another folder than the notebook and its images.
    original = notebook.metadata.get("papermill", {}).get("input_path")
    folders = [path.parent, *([Path(original).parent] if isinstance(original, str) else [])]
    cells = (_html(cell, folders) for cell in _shown(notebook))
    body = "\n".join([*_warnings(notebook), *cells])
    headings = re.findall(r"(?s)<h1[^>]*>(.*?)</h1>", body)
    title = unescape(re.sub(r"<[^>]*>", "", headings[0])) if headings else path.stem
    template = jinja2.Template(_text("page.html.j2"), autoescape=True)
    lookup = _lookup() if '<div data-lookup="' in body else None
    return template.render(title=title, body=body, lookup=lookup, stamp=stamp and json.dumps(stamp))


def page_of_parts(*parts: Any) -> str:
    """For blocks and tables, with no notebook."""
    shown = [new_output("display_data", {"text/html": part.html()}) for part in parts]
    cell = new_code_cell(outputs=shown, execution_count=1)
    return page_of(new_notebook(cells=[cell]), Path("page"))


def is_a_page_of_ours(path: Path) -> bool:
    with path.open(encoding="utf-8", errors="replace") as file:
        return _MARK in file.read(1000)


def notes_on(notebook: NotebookNode) -> list[str]:
    """For the author: their own prose that the page leaves out."""
    shown = set(map(id, _shown(notebook)))
    texts = (
        cell.source.strip()
        for cell in notebook.cells
        if cell.cell_type == "markdown" and _is_for_readers(cell) and id(cell) not in shown
    )
    return [
        f"{shorten(text.splitlines()[0])!r} is left out, since the cells beneath it showed "
        'nothing. The tag "keep" keeps it.'
        for text in texts
        if text and text not in _bundled_prose()
    ]


@cache
def _bundled_prose() -> set[str]:
    notebooks = (json.loads(path.read_bytes()) for path in NOTEBOOKS.glob("*.ipynb"))
    return {"".join(cell["source"]).strip() for found in notebooks for cell in found["cells"]}


def _warnings(notebook: NotebookNode) -> list[str]:
    """Half a report must not pass for a whole one."""
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    for error in (o for cell in cells for o in cell.outputs if o.output_type == "error"):
        cause = shorten(f"{error.ename}: {error.evalue}", 1000)
        return [markup.change(("This report is incomplete.", f"A cell failed with {cause}"))]
    if any(cell.source.strip() and cell.execution_count is None for cell in cells):
        how = "Some cells were not run. Run all cells, save the notebook, and export it again."
        return [markup.change(("This report is incomplete.", how))]
    if _has_stale_cells([cell for cell in cells if cell.execution_count]):
        how = "Some cells are older than the analysis above them. Run all cells, and export again."
        return [markup.change(("This report may mix two runs.", how))]
    return []


def _has_stale_cells(cells: list[NotebookNode]) -> bool:
    """Whether a cell down to the answer ran later than one beneath it. Others may run again."""
    starts = [
        place
        for place, cell in enumerate(cells)
        if "parameters" in cell.metadata.get("tags", [])
        or any(ANSWER in output.get("metadata", {}) for output in cell.outputs)
    ]
    counts = [cell.execution_count for cell in cells]
    return any(counts[place] > min(counts[place:]) for place in range(max(starts, default=-1) + 1))


def _shown(notebook: NotebookNode) -> list[NotebookNode]:
    """The cells that a reader sees.

    Prose introduces the code cells beneath it, up to the next prose, and goes if they all showed
    nothing. A heading in a cell of its own goes if its whole section did. So the cells are taken
    from the last to the first.
    """
    shown = []
    has_code = has_output = False
    next_level = 0  # that of the next thing shown
    for cell in reversed(notebook.cells):
        level = _TEXT
        if cell.cell_type == "markdown":
            text = cell.source.strip()
            is_needed = has_output or not has_code
            if heading := _HEADING.match(text):
                level = len(heading[1])
                # Prose under a heading in the same cell is a section, and introduces nothing.
                is_needed = next_level > level or level == 1 or heading[0] != text
            is_needed = is_needed or "keep" in cell.metadata.get("tags", [])
            has_code = has_output = False
        else:
            is_needed = _is_for_readers(cell) and bool(_html(cell, []))
            has_code = has_code or bool(cell.source.strip())
            has_output = has_output or is_needed
        if is_needed and _is_for_readers(cell):
            shown.append(cell)
            next_level = level
    return shown[::-1]


def _is_for_readers(cell: NotebookNode) -> bool:
    return _NOT_FOR_READERS.isdisjoint(cell.metadata.get("tags", []))


def _html(cell: NotebookNode, folders: list[Path]) -> str:
    if cell.cell_type == "markdown":
        return prose.of_cell(cell, folders)
    if cell.cell_type == "raw":
        return outputs.printed(cell.source)
    return "\n".join(filter(None, outputs.of_cell(cell)))


def _lookup() -> dict[str, str]:
    """DataTables, as the itables package ships it, and our script that sets it up."""
    from itables.options import dt_bundle

    from analysis_utils.report.tables import packed

    script = _text("lookup.js")
    return {
        "library": packed(Path(dt_bundle).read_text(encoding="utf-8")),
        "style": Path(dt_bundle).with_suffix(".css").read_text(encoding="utf-8"),
        "script": script,
        "hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    }


def _text(name: str) -> str:
    return (_FOLDER / name).read_text(encoding="utf-8")
