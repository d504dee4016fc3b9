"""The pieces of a report. All text is escaped here, so no other module handles markup."""

from __future__ import annotations

import base64
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from html import escape
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

if TYPE_CHECKING:
    import matplotlib.figure
    import pandas as pd

# These classes keep JupyterLab's MathJax from reading "$...$" in a name as a formula.
_NO_MATH = "tex2jax_ignore mathjax_ignore"


class Block(ABC):
    @abstractmethod
    def markup(self) -> str: ...

    @abstractmethod
    def __repr__(self) -> str:
        """The plain text, which is also what nbval compares."""

    def html(self) -> str:
        return f'<div class="{_NO_MATH}">{self.markup()}</div>'

    def _repr_html_(self) -> str:
        return self.html()

    def bundle(self) -> dict[str, str]:
        return {"text/plain": repr(self), "text/html": self.html()}


@dataclass(repr=False)
class Link(Block):
    """A cell of a `Table` that leads to a file beside the page."""

    text: str
    file: str

    def markup(self) -> str:
        return f'<a href="./{quote(self.file)}">{escape(self.text)}</a>'

    def __repr__(self) -> str:
        return self.text


@dataclass(repr=False)
class Heading(Block):
    text: str
    level: int = 2

    def markup(self) -> str:
        return f"<h{self.level}>{escape(self.text)}</h{self.level}>"

    def __repr__(self) -> str:
        return self.text


@dataclass(repr=False)
class Paragraph(Block):
    text: str

    def markup(self) -> str:
        return f"<p>{escape(self.text)}</p>"

    def __repr__(self) -> str:
        return self.text


@dataclass(repr=False)
class Bullets(Block):
    items: Sequence[str]
    lead: bool = False
    """Set each item's first sentence in bold."""

    def markup(self) -> str:
        return "<ul>" + "".join(f"<li>{self._item(item)}</li>" for item in self.items) + "</ul>"

    def _item(self, text: str) -> str:
        if not self.lead:
            return escape(text)
        first, stop, rest = text.partition(". ")
        return f"<strong>{escape(first + stop)}</strong>{escape(rest)}"

    def __repr__(self) -> str:
        return "\n".join(f"- {item}" for item in self.items)


@dataclass(repr=False)
class Table(Block):
    frame: pd.DataFrame
    most_rows: int = 40

    def markup(self) -> str:
        def row(cells: Sequence[object], tag: str) -> str:
            tags = (f'<{tag} style="text-align:left">{_cell_markup(c)}</{tag}>' for c in cells)
            return f"<tr>{''.join(tags)}</tr>"

        shown = self.frame.head(self.most_rows)
        body = "".join(row(cells, "td") for cells in shown.itertuples(index=False))
        hidden = len(self.frame) - len(shown)
        more = f"<p>The first {len(shown)} of {len(self.frame):,} rows.</p>" if hidden else ""
        return (
            f"<table><thead>{row(shown.columns, 'th')}</thead><tbody>{body}</tbody></table>{more}"
        )

    def __repr__(self) -> str:
        rows = [self.frame.columns, *self.frame.head(self.most_rows).itertuples(index=False)]
        return "\n".join(" | ".join(map(_cell, cells)) for cells in rows)


def _cell_markup(value: object) -> str:
    return value.markup() if isinstance(value, Link) else escape(_cell(value))


def _cell(value: object) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)


@dataclass(repr=False)
class Figure:
    title: str
    """The figure's point, as a sentence. It is also the image's alternative text."""
    draw: Callable[[matplotlib.figure.Figure], object]
    height: float = 3.6

    def __repr__(self) -> str:
        return f"Figure: {self.title}"

    def _repr_png_(self) -> tuple[str, dict[str, Any]]:
        from analysis_utils.report import style

        png = style.render(self.title, self.draw, self.height)
        return base64.b64encode(png).decode(), {"alt": self.title, "width": style.PIXELS}


Part = Block | Figure


@dataclass
class Story:
    """What a kind contributes to the report, after the findings."""

    headline: Figure | None = None
    evidence: list[Part] = field(default_factory=list)
    model: list[Part] = field(default_factory=list)
    advice: list[Part] = field(default_factory=list)


def show(*parts: Part | None, metadata: dict[str, Any] | None = None) -> None:
    from IPython.display import display

    for part in filter(None, parts):
        # Asked for directly, because IPython would swallow a formatter's exception.
        if isinstance(part, Figure):
            png, about = part._repr_png_()
            bundle = {"text/plain": repr(part), "image/png": png}
            display(bundle, metadata={"image/png": about}, raw=True)
        else:
            display(part.bundle(), metadata=metadata, raw=True)
