"""What a code cell displayed, as HTML for the page. Nothing but a plot's leftovers is dropped."""

import base64
import json
import re
from collections.abc import Iterator
from html import escape, unescape

from nbformat import NotebookNode

from analysis_utils import markup
from analysis_utils.report import prose

_IMAGES = ("image/png", "image/jpeg", "image/gif", "image/svg+xml")
_INTERACTIVE = "An interactive output stands here. It works only in the notebook."
_RAW_REPR = re.compile(r"[\[(]*(?:<[\w.]|Text\(|array\(\[+<)")
"""The text of an object that has no way to show itself, such as a plot's axes."""
_OF_A_PLOT = re.compile(r"<matplotlib\.|<Axes|Container object of|\bText\(")
_SETS_UP_A_PLOT = re.compile(r"\.(?:set\w*|[xy]lim|[xy]ticks|axis|semilog[xy]|loglog)\(")
_ESCAPES_NOTHING = ("<pandas.io.formats.style.Styler", "<class 'statsmodels.", "<statsmodels.")
"""How the plain text begins of the tables whose libraries paste a name into HTML as it is."""
_TABLE_CELL = re.compile(r"(?s)(<(t[dh])\b[^<>]*>)(.*?)(</\2>)(?=\s*\n\s*<(?:t[dh]\b|/tr>)| +<td>)")
"""A cell ends only where its library goes on to the next, since a name may hold an end tag."""


def of_cell(cell: NotebookNode) -> Iterator[str]:
    """Warnings and progress bars go to standard error, and are left out."""
    has_image = any(kind in o.get("data", {}) for o in cell.outputs for kind in _IMAGES)
    for output in cell.outputs:
        text = output.get("data", {}).get("text/plain", "")
        if output.output_type == "stream" and output.name == "stdout":
            yield printed(output.text)
        elif html := _rich(output):
            yield html
        elif not (_RAW_REPR.match(text) or (has_image and _is_left_by_a_plot(output, cell))):
            yield printed(text)


def _is_left_by_a_plot(output: NotebookNode, cell: NotebookNode) -> bool:
    """The value of a plot's last line, such as (0.0, 1.0) from set_ylim, is no result."""
    text = output.get("data", {}).get("text/plain", "")
    if output.output_type != "execute_result" or text.startswith(("'", '"')):
        return False
    last_line = cell.source.rstrip().rpartition("\n")[2]
    return bool(_OF_A_PLOT.search(text) or _SETS_UP_A_PLOT.search(last_line))


def _rich(output: NotebookNode) -> str:
    data = output.get("data", {})
    for kind in _IMAGES:
        if kind in data:
            return _image(kind, data[kind], output.metadata.get(kind, {}))
    if html := data.get("text/html"):
        if data.get("text/plain", "").startswith(_ESCAPES_NOTHING):
            html = _TABLE_CELL.sub(_as_text, html)
        notice = markup.paragraph(_INTERACTIVE) if "<script" in html else ""
        return f"<div>{prose.with_images(html, [])}{notice}</div>"
    if "text/markdown" in data:
        return prose.of_output(data["text/markdown"])
    if "text/latex" in data:
        return printed(data["text/latex"])
    if "application/json" in data:
        return printed(json.dumps(data["application/json"], indent=2, ensure_ascii=False))
    return markup.paragraph(_INTERACTIVE) if data.keys() - {"text/plain"} else ""


def _as_text(cell: re.Match[str]) -> str:
    """So a kernel called gemm<half,128> keeps its name. What is escaped already stays the same."""
    start, _, content, end = cell.groups()
    return start + escape(unescape(content)) + end


def _image(kind: str, content: str, about: dict[str, str]) -> str:
    if kind == "image/svg+xml":
        content = base64.b64encode(content.encode()).decode()
    source = ""
    if narrow := about.get("narrow"):
        media = "screen and (max-width: 600px)"
        source = f'<source media="{media}" srcset="data:{kind};base64,{escape(narrow)}">'
    alt, data = escape(about.get("alt", "")), escape(content.strip())
    return f'<picture>{source}<img alt="{alt}" src="data:{kind};base64,{data}"></picture>'


def printed(text: str) -> str:
    return f'<p class="printed">{escape(text.rstrip())}</p>' if text.strip() else ""
