"""The pieces of a report."""

from __future__ import annotations

import base64
import gzip
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from analysis_utils import markup, wording
from analysis_utils.runs import Finding

if TYPE_CHECKING:
    import matplotlib.figure
    import pandas as pd
MOST_ROWS = 200_000
_WITHOUT_SCRIPT = 10
_SHOWN: dict[str, Callable[..., str]] = {
    "text": str,
    "size": "{:,.0f}".format,
    "number": wording.number,
    "percent": wording.percent,
    "factor": "{:.2f}×".format,
}
"""The kinds of column. lookup.js shows them alike."""


class Block(ABC):
    @abstractmethod
    def _markup(self) -> str: ...

    @abstractmethod
    def __repr__(self) -> str:
        """The plain text, which is also what nbval compares."""

    def html(self) -> str:
        return markup.inert(self._markup())

    def _repr_html_(self) -> str:
        return self.html()

    def bundle(self) -> dict[str, str]:
        return {"text/plain": repr(self), "text/html": self.html()}


@dataclass(repr=False)
class Heading(Block):
    text: str
    level: int = 2

    def _markup(self) -> str:
        return markup.heading(self.text, self.level)

    def __repr__(self) -> str:
        return self.text


@dataclass(repr=False)
class Paragraph(Block):
    text: str

    def _markup(self) -> str:
        return markup.paragraph(self.text)

    def __repr__(self) -> str:
        return self.text


@dataclass(repr=False)
class Change(Block):
    """The one thing to do, which stands out on the first screen."""

    text: str
    lead: str = "What to change:"

    def _markup(self) -> str:
        return markup.change(self.lead, self.text)

    def __repr__(self) -> str:
        return f"{self.lead} {self.text}"


@dataclass(repr=False)
class Bullets(Block):
    items: Sequence[str]

    def _markup(self) -> str:
        return markup.bullets(self.items)

    def __repr__(self) -> str:
        return "\n".join(f"- {item}" for item in self.items)


@dataclass(repr=False)
class Findings(Block):
    items: Sequence[Finding]

    def _markup(self) -> str:
        return markup.titled_bullets((finding.title, finding.detail) for finding in self.items)

    def __repr__(self) -> str:
        return "\n".join(f"- {finding}" for finding in self.items)


@dataclass(repr=False)
class Table(Block):
    frame: pd.DataFrame
    most_rows: int = 40

    def _markup(self) -> str:
        shown = self.frame.head(self.most_rows)
        more = markup.paragraph(f"The first {len(shown)} of {len(self.frame):,} rows.")
        return markup.table(shown) + (more if len(shown) < len(self.frame) else "")

    def __repr__(self) -> str:
        rows = [self.frame.columns, *self.frame.head(self.most_rows).itertuples(index=False)]
        return "\n".join(" | ".join(map(markup.cell_text, cells)) for cells in rows)


@dataclass(repr=False)
class Figure:
    name: str
    """What it shows, in a word or two: its key in `Analysis.figures`."""
    title: str
    """Its point, as a sentence. This is also the image's alternative text."""
    draw: Callable[[matplotlib.figure.Figure], object]
    height: float = 3.6

    def __repr__(self) -> str:
        return f"Figure: {self.title}"

    def drawn(self) -> matplotlib.figure.Figure:
        from analysis_utils.report import style

        return style.drawn(self.title, self.draw, self.height)

    def png(self) -> bytes:
        from analysis_utils.report import style

        return style.render(self.title, self.draw, self.height)

    def pngs_for_a_page(self) -> tuple[bytes, bytes]:
        from analysis_utils.report import style

        return style.render_for_a_page(self.title, self.draw, self.height)


PIXELS = 900
"""The width at which a figure is shown."""

Part = Block | Figure


@dataclass
class Story:
    """What a kind contributes to the report, after the findings."""

    headline: Figure | None = None
    evidence: list[Part] = field(default_factory=list)
    model: list[Part] = field(default_factory=list)
    advice: list[Part] = field(default_factory=list)
    change: Change | None = None
    lookup: list[Part] = field(default_factory=list)
    """Every row, for a reader with a size in mind."""


def is_for_a_page() -> bool:
    """Whether `export` started this kernel. What a page adds would only bloat a notebook."""
    from IPython.core.getipython import get_ipython

    return bool((shell := get_ipython()) and shell.config.Page.get("is_exported"))


def show(*parts: Part | None, metadata: dict[str, Any] | None = None) -> None:
    from IPython.display import display

    for part in filter(None, parts):
        # Drawn here and not by IPython, which would swallow an exception.
        if isinstance(part, Figure):
            about = {"alt": part.title, "width": PIXELS}
            if is_for_a_page():
                png, narrow = part.pngs_for_a_page()
                about["narrow"] = base64.b64encode(narrow).decode()
            else:
                png = part.png()
            bundle = {"text/plain": repr(part), "image/png": base64.b64encode(png).decode()}
            display(bundle, metadata={"image/png": about}, raw=True)
        else:
            display(part.bundle(), metadata=metadata, raw=True)


@dataclass(repr=False)
class Lookup(Block):
    frame: pd.DataFrame
    kinds: dict[str, str]
    """For each column, one of text, size, number, percent and factor."""
    example: str
    """Of something to search for."""

    def _first_rows(self) -> Table:
        first = self.frame.head(_WITHOUT_SCRIPT)
        shown = {n: first[n].map(_SHOWN[self.kinds[n]], na_action="ignore") for n in first}
        return Table(first.assign(**shown).astype(object).fillna(""))

    def _markup(self) -> str:
        html = markup.table(self._first_rows().frame)
        if len(self.frame) > _WITHOUT_SCRIPT:
            html += markup.paragraph(
                f"The first {_WITHOUT_SCRIPT} of {len(self.frame):,} rows. The report's HTML file "
                "has them all, with a search."
            )
        if not is_for_a_page():
            return html
        columns = [{"name": name, "kind": self.kinds[name]} for name in self.frame]
        rows = self.frame.head(MOST_ROWS).to_json(orient="values", double_precision=9)
        about = json.dumps({"columns": columns, "example": self.example})
        data = packed(f'{about[:-1]}, "rows": {rows}}}')
        return f'<div data-lookup="{data}">{html}</div>'

    def __repr__(self) -> str:
        return repr(self._first_rows())


def packed(text: str) -> str:
    """Small, and inert wherever it stands in a page."""
    return base64.b64encode(gzip.compress(text.encode(errors="replace"), 4, mtime=0)).decode()
