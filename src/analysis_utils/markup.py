"""Text and tables as HTML. Every text is escaped here, so that it stays text."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from html import escape
from typing import TYPE_CHECKING
from urllib.parse import quote

if TYPE_CHECKING:
    import pandas as pd

_LEFT = 'style="text-align:left"'
_LONG_WORD = re.compile(r"\S{24}")


@dataclass(frozen=True)
class Link:
    """A table's cell that leads to a file beside the page."""

    text: str
    file: str

    def __str__(self) -> str:
        return self.text


class WithCode(str):
    """A text that ends in a line to paste, which a page sets apart."""

    code = ""

    @classmethod
    def of(cls, sentence: str, code: str) -> WithCode:
        """With no full stop, which would be copied too."""
        text = cls(f"{sentence}: {code}" if code else f"{sentence}.")
        text.code = code
        return text


def _text(text: str) -> str:
    code = text.code if isinstance(text, WithCode) else ""
    return escape(text.removesuffix(code)) + (f"<code>{escape(code)}</code>" if code else "")


def inert(html: str) -> str:
    """These classes keep JupyterLab's MathJax from reading "$...$" in a name as a formula."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{html}</div>'


def heading(text: str, level: int) -> str:
    return f"<h{level}>{escape(text)}</h{level}>"


def paragraph(text: str) -> str:
    return f"<p>{escape(text)}</p>"


def change(*lines: tuple[str, str]) -> str:
    """The box at the top of a page. Each line has a lead in bold, and its text."""
    marked = (f"<strong>{escape(lead)}</strong> {_text(text)}" for lead, text in lines)
    return f'<p class="change">{"<br>".join(marked)}</p>'


def bullets(items: Iterable[str]) -> str:
    return _list(map(_text, items))


def titled_bullets(items: Iterable[tuple[str, ...]]) -> str:
    """Each item is a title, and the texts that follow it."""
    return _list(
        f"<strong>{escape(title)}.</strong> {' '.join(map(_text, filter(None, texts)))}"
        for title, *texts in items
    )


def table(frame: pd.DataFrame) -> str:
    head = "".join(f"<th {_LEFT}>{_cell(name)}</th>" for name in frame.columns)
    # On a narrow screen, each cell shows its own label.
    labels = [escape(str(name)) for name in frame.columns]
    body = "".join(_row(labels, cells) for cells in frame.itertuples(index=False))
    return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"


def cell_text(value: object) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _list(items: Iterable[str]) -> str:
    return "<ul>" + "".join(f"<li>{item}</li>" for item in items) + "</ul>"


def _row(labels: list[str], cells: Iterable[object]) -> str:
    tags = []
    for label, value in zip(labels, cells, strict=True):
        # A long word, such as a module's path, may break anywhere. A number never does.
        style = ' class="long"' if _LONG_WORD.search(cell_text(value)) else ""
        tags.append(f'<td {_LEFT}{style} data-label="{label}">{_cell(value)}</td>')
    return f"<tr>{''.join(tags)}</tr>"


def _cell(value: object) -> str:
    if isinstance(value, Link):
        return f'<a href="./{quote(value.file)}">{escape(value.text)}</a>'
    return escape(cell_text(value))
