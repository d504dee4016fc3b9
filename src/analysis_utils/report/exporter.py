"""The nbconvert exporter `report`: an executed notebook as one page for its readers.

The page holds the notebook's prose and what its cells display. It holds no code, and needs no
network. The command, `jupyter nbconvert --to report` and JupyterLab's menu all come here.
"""

import base64
import hashlib
import json
import re
from collections.abc import Iterator
from html import escape, unescape
from pathlib import Path
from typing import Any

import jinja2
from nbconvert.exporters import Exporter
from nbconvert.filters.markdown_mistune import IPythonRenderer, MarkdownWithMath
from nbformat import NotebookNode
from nbformat.v4 import new_code_cell, new_notebook, new_output

from analysis_utils import markup
from analysis_utils.wording import shorten

_FOLDER = Path(__file__).parent
_NOT_FOR_READERS = {"editor", "remove-cell", "remove_cell", "papermill-error-cell-tag"}
_HEADING = re.compile(r"(#{1,6}) [^\n]*")
_RAW_REPR = re.compile(r"[\[(]*(?:<[\w.]|Text\(|array\(\[+<)")
"""How the text of an object begins that has no way to show itself, such as a plot's axes."""
_IMAGES = ("image/png", "image/jpeg", "image/gif", "image/svg+xml")
_INTERACTIVE = "An interactive output stands here. It works only in the notebook."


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
        return page_of(notebook, Path(about.get("path") or ".", about["name"])), resources


def page_of(notebook: NotebookNode, path: Path, stamp: dict[str, Any] | None = None) -> str:
    """`path` is where the notebook lies. `stamp` is data for a later batch to find."""
    body = "\n".join([*_warnings(notebook), *_shown(notebook, path.parent)])
    headings = re.findall(r"(?s)<h1[^>]*>(.*?)</h1>", body)
    title = unescape(re.sub(r"<[^>]*>", "", headings[0])) if headings else path.stem
    template = jinja2.Template(_text("page.html.j2"), autoescape=True)
    lookup = _lookup() if '<div data-lookup="' in body else None
    return template.render(title=title, body=body, lookup=lookup, stamp=stamp and json.dumps(stamp))


def page_of_parts(*parts: Any) -> str:
    """For blocks and tables, with no notebook."""
    outputs = [new_output("display_data", {"text/html": part.html()}) for part in parts]
    cell = new_code_cell(outputs=outputs, execution_count=1)
    return page_of(new_notebook(cells=[cell]), Path("page"))


def _warnings(notebook: NotebookNode) -> list[str]:
    """Half a report must not pass for a whole one."""
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    for error in (o for cell in cells for o in cell.outputs if o.output_type == "error"):
        cause = shorten(f"{error.ename}: {error.evalue}", 1000)
        return [markup.change("This report is incomplete.", f"A cell failed with {cause}")]
    if any(cell.source.strip() and cell.execution_count is None for cell in cells):
        how = "Some cells were not run. Run all cells, save the notebook, and export it again."
        return [markup.change("This report is incomplete.", how)]
    return []


def _shown(notebook: NotebookNode, folder: Path) -> list[str]:
    """Each cell that a reader sees, as HTML.

    Prose introduces the code cells beneath it, up to the next prose, and goes if they all showed
    nothing. A heading in a cell of its own goes if its whole section did. So the cells are taken
    from the last to the first.
    """
    shown: list[str] = []
    has_code = has_output = False
    next_level = 0  # that of the next thing shown: 1 to 6 for a heading, 7 for anything else
    for cell in reversed(notebook.cells):
        is_for_readers = _NOT_FOR_READERS.isdisjoint(cell.metadata.get("tags", []))
        if cell.cell_type == "code" and (cell.source.strip() or cell.outputs):
            outputs = list(filter(None, _outputs(cell))) if is_for_readers else []
            shown += reversed(outputs)
            has_code, has_output = True, has_output or bool(outputs)
            next_level = 7 if outputs else next_level
        elif cell.cell_type == "markdown":
            heading = _HEADING.fullmatch(cell.source.strip())
            level = len(heading[1]) if heading else 7
            is_needed = has_output or not has_code
            if heading:
                is_needed = next_level > level or level == 1
            if is_for_readers and is_needed:
                shown.append(_markdown(cell.source, folder, cell.get("attachments", {})))
                next_level = level
            has_code = has_output = False
    return shown[::-1]


def _markdown(text: str, folder: Path, attachments: Any = None) -> str:
    """Without `attachments` it is a cell's output, which may quote a file: its tags stay text."""
    is_prose = attachments is not None
    renderer = IPythonRenderer(
        escape=not is_prose,
        allow_harmful_protocols=is_prose,  # which an embedded image counts as
        embed_images=is_prose,
        exclude_anchor_links=True,
        path=str(folder),
        attachments=attachments,
    )
    return f'<div class="prose">{MarkdownWithMath(renderer=renderer).render(text)}</div>'


def _outputs(cell: NotebookNode) -> Iterator[str]:
    """Warnings and progress bars go to standard error, and are left out."""
    has_image = any(kind in o.get("data", {}) for o in cell.outputs for kind in _IMAGES)
    for output in cell.outputs:
        if output.output_type == "stream" and output.name == "stdout":
            yield _printed(output.text)
        elif html := _rich(output):
            yield html
        # The value of a plot's last line, such as (0.0, 1.0) from set_ylim, is no result.
        elif not (has_image and output.output_type == "execute_result"):
            text = output.get("data", {}).get("text/plain", "")
            yield "" if _RAW_REPR.match(text) else _printed(text)


def _rich(output: NotebookNode) -> str:
    data = output.get("data", {})
    for kind in _IMAGES:
        if kind in data:
            return _image(kind, data[kind], output.metadata.get(kind, {}))
    if html := data.get("text/html"):
        notice = markup.paragraph(_INTERACTIVE) if "<script" in html else ""
        return f"<div>{html}{notice}</div>"
    if "text/markdown" in data:
        return _markdown(data["text/markdown"], _FOLDER)
    is_a_program = any(kind.startswith("application/vnd.") for kind in data)
    return markup.paragraph(_INTERACTIVE) if is_a_program else ""


def _image(kind: str, content: str, about: dict[str, Any]) -> str:
    if kind == "image/svg+xml":
        content = base64.b64encode(content.encode()).decode()
    source = ""
    if narrow := about.get("narrow"):
        media = "screen and (max-width: 600px)"
        source = f'<source media="{media}" srcset="data:{kind};base64,{escape(narrow)}">'
    alt, data = escape(about.get("alt", "")), escape(content.strip())
    return f'<picture>{source}<img alt="{alt}" src="data:{kind};base64,{data}"></picture>'


def _printed(text: str) -> str:
    return f'<p class="printed">{escape(text.rstrip())}</p>' if text.strip() else ""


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
