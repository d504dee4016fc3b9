"""Computed text, as things that a notebook displays."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from analysis_utils import markup, wording
from analysis_utils.all_clear import LEAD
from analysis_utils.runs import Finding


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
    unjudged: str = ""

    @property
    def _lines(self) -> list[tuple[str, str]]:
        return [(self.lead, self.text), *([(LEAD, self.unjudged)] if self.unjudged else [])]

    def _markup(self) -> str:
        return markup.change(*self._lines)

    def __repr__(self) -> str:
        return "\n".join(f"{lead} {text}" for lead, text in self._lines)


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
        return markup.titled_bullets((each.title, each.detail, each.change) for each in self.items)

    def __repr__(self) -> str:
        return "\n".join(f"- {finding}" for finding in self.items)


def bullets(items: Sequence[str]) -> Bullets | None:
    """None for no item, which a notebook shows as nothing."""
    return Bullets(items) if items else None


def paragraph(*texts: str) -> Paragraph | None:
    return Paragraph(text) if (text := wording.sentences(*texts)) else None


def show(*parts: object) -> None:
    """Display each part that is not None."""
    from IPython.display import display

    display(*(part for part in parts if part is not None))
