"""Delimited text as people save it: any separator, title rows, blank rows, log prefixes."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import pandas as pd

from analysis_utils import wording
from analysis_utils.files import prefixes
from analysis_utils.files.sources import Source, check_size
from analysis_utils.files.tables import SECONDS_PER, IsHeader, Table, check_names, key, words
from analysis_utils.runs import dropped

_SEPARATORS = ",;\t|"
_HEADER_SEARCH_LINES = 100
_LONGEST_HEADER = 100_000
_SUMMARY_WORDS = {"total", "totals", "grand total", "subtotal"}
_A_NUMBER = re.compile(r"[-+.]?\d")
_ONLY_A_NUMBER = re.compile(r"[-+.]?\d[\d.,]*")
_EMPHASIS = re.compile(r"(?<![\w*])(\*{1,3}|_{1,2}|`)(?=\S)([^*`]{1,200}?)\1(?![\w*])")
_RULE = re.compile(r"[-:=+ ]*")  # under the header of a Markdown table


@dataclass(frozen=True)
class Header:
    line: int
    separator: str
    names: list[str]
    is_prefixed: bool


def split(text: str, separator: str) -> list[str]:
    """The cells of one line."""
    return _plain(next(_reader(text[:_LONGEST_HEADER], separator), []), separator)


def _plain(cells: list[str], separator: str) -> list[str]:
    if separator == "|":  # Markdown
        cells = [_EMPHASIS.sub(r"\2", cell) for cell in cells]
    return [cell.strip() for cell in cells]


def as_header(text: str, line: int, is_header: IsHeader) -> Header | None:
    bare = prefixes.strip(text)
    for separator in sorted(filter(bare.count, _SEPARATORS), key=bare.count, reverse=True):
        names = split(bare, separator)
        if len(names) > 1 and is_header(list(filter(None, names))):
            return Header(line, separator, names, is_prefixed=bare != text)
    return None


def find_header(source: Source, is_header: IsHeader) -> Header | None:
    top = enumerate(source.top.split("\n")[:_HEADER_SEARCH_LINES], start=1)
    return next(filter(None, (as_header(text, line, is_header) for line, text in top)), None)


def read(source: Source, header: Header) -> Table:
    """The text of every cell under the header."""
    return read_all(source, header, None)[0]


def read_all(source: Source, header: Header, is_header: IsHeader | None) -> list[Table]:
    """With `is_header`, a further header begins another table, or one that is left out."""
    check_size(source, source.utf8.count(b"\n"), len(header.names))
    above = source.top.split("\n")[: header.line - 1]
    first = _Body(header.names, header.line, titles={header.line: list(filter(str.strip, above))})
    bodies, foreign = [first], []
    body: _Body | None = first
    text: list[str] = []  # since the last row
    for line, cells in _rows(source, header):
        is_text = not any(map(_A_NUMBER.match, cells))
        if is_text and _RULE.fullmatch("".join(cells)):
            continue
        if known := next((own for own in bodies if own.is_headed_by(cells)), None):
            body, known.titles[line], text = known, text, []
        elif is_text and is_header and is_header(cells):
            bodies.append(body := _Body(cells, line, titles={line: text}))
            text = []
        elif is_text and is_header and body and body.is_ended_by(cells):
            body = None
            foreign.append(line)
        elif not body:
            foreign.append(line)
            text = [*text, " ".join(cells)] if is_text else []
        elif body.add(source, line, cells, is_text):
            text = []
        else:
            text.append(" ".join(cells))
    tables = [own.table(source, text) for own in bodies]
    if foreign:
        tables[0].notes.append(f"Left out {wording.lines(foreign)}: a table of something else.")
    return tables


@dataclass
class _Body:
    """The lines under one header, wherever it is repeated."""

    names: list[str]
    line: int
    titles: dict[int, list[str]]
    rows: dict[int, list[str]] = field(default_factory=dict)
    cut_short: list[int] = field(default_factory=list)
    no_rows: list[int] = field(default_factory=list)

    @cached_property
    def width(self) -> int:
        return max(i for i, name in enumerate(self.names) if name) + 1

    def is_headed_by(self, cells: list[str]) -> bool:
        return cells[: self.width] == self.names[: self.width]

    def is_ended_by(self, words: list[str]) -> bool:
        """Whether a line of words has different ones where the rows had their numbers."""
        last = next(reversed(self.rows.values()), [])
        places = [i for i, cell in enumerate(last) if _A_NUMBER.match(cell)]
        if len(words) < self.width:
            return False
        return len({words[i] for i in places} - {""}) > max(len(places) / 2, 1)

    def add(self, source: Source, line: int, cells: list[str], is_text: bool) -> bool:
        """Whether the line is a row."""
        is_row = len(cells) >= self.width and (not is_text or any(cells[1:]))
        if any(cells[len(self.names) :]):
            cause = f"has {len(cells)} cells, but the header has {len(self.names)}"
            raise source.error(f"{cause}. Is a separator inside a value not quoted?", line)
        if is_row:
            self.rows[line] = cells[: self.width]
        else:
            is_data = any(map(_ONLY_A_NUMBER.fullmatch, cells))
            (self.cut_short if is_data else self.no_rows).append(line)
        return is_row

    def table(self, source: Source, footer: list[str]) -> Table:
        notes, names, rows = [], self.names[: self.width], self.rows
        if _holds_units(rows.get(self.line + 1, [])):
            names = list(map(_with_unit, names, rows.pop(self.line + 1)))
            notes.append(f"Took line {self.line + 1} for the units of the columns.")
        check_names(source, names, self.line)
        if rows and _SUMMARY_WORDS & {cell.lower().rstrip(":") for cell in rows[max(rows)]}:
            notes.append(f"Dropped line {rows.popitem()[0]}: it sums up the rows above it.")
        if repeats := self.titles.keys() - {self.line}:
            notes.append(f"Skipped the repeated header on {wording.lines(repeats)}.")
        if self.no_rows:
            notes.append(
                f"Dropped {wording.lines(self.no_rows)}: cut short, or no row of the table."
            )
        notes += dropped(self.cut_short, "cut short")
        cells = pd.DataFrame(list(rows.values()), list(rows), names, dtype=str)
        is_open = source.utf8.count(b"\n") + 1 in rows
        open_end = names[-1] if is_open else None
        return Table(
            cells[list(filter(None, names))], notes, self.line, open_end, self.titles, footer
        )


def _holds_units(cells: list[str]) -> bool:
    return any(map(_is_unit, cells)) and not re.search(r"\d", "".join(cells))


def _is_unit(cell: str) -> bool:
    return key(cell) in SECONDS_PER or "flop" in key(cell)


def _with_unit(name: str, cell: str) -> str:
    is_stated = any(map(_is_unit, words(name)))
    return f"{name} ({cell.strip('()[]')})" if name and _is_unit(cell) and not is_stated else name


def _reader(text: str, separator: str) -> Any:
    return csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)


def _rows(source: Source, header: Header) -> Iterator[tuple[int, list[str]]]:
    body = "".join(source.text.split("\n", header.line)[header.line :])
    reader = _reader(prefixes.strip(body) if header.is_prefixed else body, header.separator)
    line = header.line + 1
    try:
        for cells in reader:
            if any("\n" in c and c.count(header.separator) >= len(header.names) for c in cells):
                raise source.error("a quote opens here and swallows the rows after it.", line)
            if any(stripped := _plain(cells, header.separator)):
                yield line, stripped
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        raise source.error(f"is not a valid table ({error}).", line) from None
