"""Tables that a program printed among its other output, each under a header of its own."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice

import pandas as pd

from analysis_utils import wording
from analysis_utils.files import prefixes, scanner
from analysis_utils.files.sources import Source, check_size
from analysis_utils.files.tables import IsHeader, Table, check_names
from analysis_utils.runs import dropped

_LONGEST_LINE = 10_000
_NUMBER = re.compile(r"[-+]?(?:\d[\d.,]*+(?:[eE][-+]?\d++|[kKM])?|(?i:nan|inf|none))")
_CELL = re.compile(r"\S++(?:(?<=\d) (?i:[mnuµμ]?s|[mgt]flop(?:s|/s))(?!\S))?")  # with its unit


@dataclass
class Section:
    """A header, and the lines from there to the next one."""

    line: int
    text: str
    names: list[str]
    separator: str | None
    """None where spaces align the columns."""
    above: list[str]
    """The lines between the last row before it and the header, such as a title."""
    rows: dict[int, dict[str, str]] = field(default_factory=dict)
    below: list[str] = field(default_factory=list)
    """The lines that are no rows."""
    broken: list[int] = field(default_factory=list)
    is_bare: bool = False


def sections(source: Source, mark: re.Pattern[str], is_header: IsHeader) -> Iterator[Section]:
    """`mark` is in every header. It spares all other lines a closer look."""
    section = Section(0, "", [], None, [])
    body: dict[int, str] = {}
    for line, text in enumerate(source.text.split("\n"), start=1):
        if mark.search(text) and (found := _header(text, line, is_header)):
            check_names(source, found.names, line)
            found.above = _fill(section, body)
            yield from [section] * bool(section.line)
            section, body = found, {}
        elif (bare := prefixes.strip(text)).strip():
            body[line] = bare
    _fill(section, body)
    # Too little of the last row may be left to look like one.
    last = source.utf8.count(b"\n") + 1
    if last in body and last - 1 in (section.line, *section.rows) and last not in section.rows:
        section.broken.append(last)
    yield from [section] * bool(section.line)


def has_header(text: str, mark: re.Pattern[str], is_header: IsHeader) -> bool:
    marked = (line for line in text.split("\n") if mark.search(line))
    return any(_header(line, 0, is_header) for line in marked)


def joined(source: Source, found: list[Section]) -> Table:
    rows = {line: row for section in found for line, row in section.rows.items()}
    names = list(dict.fromkeys(name for row in rows.values() for name in row if name))
    check_size(source, len(rows), len(names))
    cells = pd.DataFrame(list(rows.values()), list(rows), names or found[0].names).fillna("")
    broken = (line for section in found for line in section.broken)
    notes = dropped(broken, "cut short, or unlike its header")
    if bare := [section.line for section in found if section.is_bare]:
        notes.append(f"No result follows the header on {wording.lines(bare)}.")
    is_open = max(rows, default=0) == source.utf8.count(b"\n") + 1
    open_end = found[-1].names[-1] if is_open else None
    titles = {section.line: section.above for section in found}
    return Table(cells, notes, found[0].line, open_end, titles, found[-1].below)


def _header(text: str, line: int, is_header: IsHeader) -> Section | None:
    if len(text) > _LONGEST_LINE:
        return None
    if header := scanner.as_header(text, line, is_header):
        return Section(line, text, header.names, header.separator, [])
    names = next(filter(is_header, _aligned_names(text)), None)
    return Section(line, text, names, None, []) if names else None


def _aligned_names(text: str) -> list[list[str]]:
    """Both readings: pandas leaves two spaces before the name of a number, but not of a text."""
    patterns = (r"\S++(?: \S++)*+", r"\S++(?: \([^)]{0,40}\))?")
    return [re.findall(pattern, prefixes.strip(text).lstrip("# ")) for pattern in patterns]


def _fitted_names(section: Section, rows: list[list[str]]) -> tuple[list[str], int]:
    """The reading of an aligned header that fits its rows, and 1 if they begin with an index."""
    ((width, _),) = Counter(map(len, rows)).most_common(1)
    options = [names for names in _aligned_names(section.text) if width - len(names) in (0, 1)]
    has_index = rows[0][0] == "0"  # which no size is
    names = min(options, key=lambda own: len(own) + has_index != width, default=section.names)
    return names, int(width > len(names))


def _fill(section: Section, body: dict[int, str]) -> list[str]:
    """Sort the lines under a header into rows and the rest; return those after the last row."""
    split = {
        line: scanner.split(text, section.separator) if section.separator else _CELL.findall(text)
        for line, text in body.items()
        if section.line
    }
    split = {line: cells for line, cells in split.items() if _is_row(cells, section.separator)}
    index = 0
    if split and not section.separator:
        section.names, index = _fitted_names(section, list(islice(split.values(), 3)))
    width = len(section.names)
    named = max((i + 1 for i, name in enumerate(section.names) if name), default=0)
    last_index = -1
    for line, cells in split.items():
        if index and cells[0].isdecimal():
            if int(cells[0][:18]) <= last_index:  # another table begins, under other names
                break
            last_index = int(cells[0][:18])
        if len(cells) >= index + named and not any(cells[index + width :]):
            section.rows[line] = dict(zip(section.names, cells[index:], strict=False))
        else:
            section.broken.append(line)
    section.below = [text for line, text in body.items() if line not in split]
    section.is_bare = not split
    last = max(split, default=0)
    return [text for line, text in body.items() if line > last]


def _is_row(cells: list[str], separator: str | None) -> bool:
    """Whether a line was meant as a row, even if it is cut short."""
    numeric = (bool(_NUMBER.fullmatch(cell.partition(" ")[0])) or cell == "..." for cell in cells)
    return len(cells) > 1 and any(numeric) if separator else sum(numeric) > len(cells) / 2
