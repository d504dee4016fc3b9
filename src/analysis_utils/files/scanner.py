"""The one scanner for a header and its rows, as people save tables and as programs print them.

The cells may be split by a separator or aligned by spaces. Around them may stand titles, rules,
log prefixes and any other output.
"""

import csv
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import pandas as pd

from analysis_utils import wording
from analysis_utils.files import prefixes
from analysis_utils.files.sources import Source, check_size
from analysis_utils.files.tables import (
    REMARK,
    SECONDS_PER,
    IsHeader,
    Table,
    check_names,
    key,
    one_line,
    words,
)
from analysis_utils.runs import dropped

SPACES = " "
"""The separator of a table whose columns are aligned."""
SEPARATORS = ",;\t|"
_LONGEST_LINE = 100_000
_LOOK_AHEAD = 6
_SUMMARY_WORDS = {"total", "totals", "grand total", "subtotal"}
_STARTS_A_NUMBER = re.compile(r"[-+.]?\d")
_NUMBER = re.compile(
    rf"[-+.]?\d[\d.,]*+(?:[eE][-+]?\d++|[kKM]|[TG]F)?(?: \S+)?(?: {REMARK})?"
    r"|[-+]?(?i:nan|inf|none)|\.{3}"
)
_TUPLE = r"\((?:\d++, ?)++\d++\)|\[[\d\[\], ]*\]"
_UNIT = "(?i:[mnuµμ]?s|[mgt]flop(?:s|/s)|[tg]f/s|(?:tok|tokens|rows)/s)|[TG]F"
_ALIGNED_CELL = re.compile(rf"(?:{_TUPLE})(?!\S)|\S++(?:(?<=\d) (?:{_UNIT})(?!\S))?(?: {REMARK})?")
# pandas leaves two spaces before the name of a number, but only one before that of a text.
_ALIGNED_NAMES = [re.compile(r"\S++(?: \S++)*+"), re.compile(r"\S++(?: \([^)]{0,40}\))?")]
_EMPHASIS = re.compile(r"(?<![\w*])(\*{1,3}|_{1,2}|`)(?=\S)([^*`]{1,200}?)\1(?![\w*])")
_BRACKETED = re.compile(r"[(\[](?:\w{1,12}, ?){1,4}\w{1,12}[)\]]")
_LETTERS = re.compile(r"\b(?:[A-Za-z], ?){2,3}[A-Za-z]\b")
_RULE = re.compile(r"[-:=+ ]*")


# From a line to its cells


def split(text: str, separator: str) -> list[str]:
    text = text[:_LONGEST_LINE]
    if separator == SPACES:
        return _ALIGNED_CELL.findall(text)
    return _plain(next(_csv([text], separator), []), separator)


def _csv(lines: Any, separator: str) -> Any:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _plain(cells: list[str], separator: str) -> list[str]:
    if separator == "|":  # Markdown
        cells = [_EMPHASIS.sub(r"\2", cell) for cell in cells]
    return [cell.strip() for cell in cells]


def _has_numbers(cells: list[str], separator: str) -> bool:
    """Whether a line was meant as a row. Prose has a number too, so spaces take more of them."""
    numeric = (bool(_NUMBER.fullmatch(cell)) for cell in cells)
    return 2 * sum(numeric) >= max(len(cells), 1) if separator == SPACES else any(numeric)


# From a header to its section


@dataclass
class Section:
    """A header, and the lines from there to the next one."""

    line: int
    """0 for rows that have no header."""
    names: list[str]
    separator: str
    is_prefixed: bool
    index_width: int = 0
    """1 where pandas printed each row's number before it."""
    text: str = ""
    above: list[str] = field(default_factory=list)
    """The text between the last row before it and the header, such as a title."""
    rows: dict[int, list[str]] = field(default_factory=dict)
    others: dict[int, str] = field(default_factory=dict)
    """The lines of text, which are no rows."""
    cut_short: list[int] = field(default_factory=list)
    too_long: dict[int, int] = field(default_factory=dict)
    """The number of cells, by line."""
    foreign: list[int] = field(default_factory=list)
    """The lines of a further table, whose header is not of the kind that is wanted."""

    @cached_property
    def width(self) -> int:
        return max(i for i, name in enumerate(self.names) if name) + 1

    @property
    def footer(self) -> list[str]:
        last = max([*self.rows, *self.foreign[-1:]], default=0)
        return [text for line, text in self.others.items() if line > last]

    @property
    def lost(self) -> list[int]:
        """The lines of text that may have been rows. In Markdown, a row has a bar."""
        is_markdown = self.separator == "|" and self.text.lstrip().startswith("|")
        return [line for line, text in self.others.items() if not is_markdown or "|" in text]

    def records(self) -> dict[int, dict[str, str]]:
        return {line: dict(zip(self.names, row, strict=False)) for line, row in self.rows.items()}

    def add(self, line: int, cells: list[str], text: str) -> None:
        is_text = not any(map(_STARTS_A_NUMBER.match, cells))
        if is_text and _RULE.fullmatch("".join(cells)):
            return
        if self.foreign and not is_text:
            self.foreign.append(line)
            return
        cells = cells[self.index_width :]
        is_whole = len(cells) >= self.width and (not is_text or any(cells[1:]))
        is_delimited = self.separator != SPACES and self.line
        if self.foreign or not ((is_delimited and is_whole) or _has_numbers(cells, self.separator)):
            self.others[line] = prefixes.strip(text, self.is_prefixed)
        elif any(cells[len(self.names) :]):
            self.too_long[line] = len(cells)
        elif is_whole:
            self.rows[line] = cells[: self.width]
        else:
            self.cut_short.append(line)

    def is_ended_by(self, cells: list[str]) -> bool:
        """Whether a line begins another table: it has various words where the rows had numbers."""
        if self.index_width:  # pandas counts from 0 again
            return bool(self.rows) and cells[0] == "0"
        if self.separator == SPACES or len(cells) < self.width:
            return False
        if any(map(_STARTS_A_NUMBER.match, cells)):
            return False
        last = next(reversed(self.rows.values()), [])
        places = [i for i, cell in enumerate(last) if _STARTS_A_NUMBER.match(cell)]
        return len({cells[i] for i in places} - {""}) > max(len(places) / 2, 1)


def header_at(
    lines: list[str], line: int, is_header: IsHeader, spaces: bool = True
) -> Section | None:
    """The empty section that this line heads, if it is a header."""
    text = lines[line - 1][:_LONGEST_LINE]
    bare = prefixes.strip(text)
    for separator in _separators(bare):
        names = split(bare, separator)
        if len(names) > 1 and is_header(list(filter(None, names))):
            return Section(line, names, separator, is_prefixed=bare != text, text=text)
    readings = [pattern.findall(bare.lstrip("# ")) for pattern in _ALIGNED_NAMES if spaces]
    readings = [names for names in readings if len(names) > 1]
    if not any(map(is_header, readings)):
        return None
    # Any sentence may hold the right words, so here a row must follow that fits them.
    for below in lines[line : line + _LOOK_AHEAD]:
        cells = split(prefixes.strip(below), SPACES)
        fitting = [names for names in readings if len(cells) - len(names) in (0, 1)]
        if fitting and _has_numbers(cells, SPACES) and cells[0] != fitting[0][0]:
            has_index = cells[0] == "0"  # which no size is
            names = min(fitting, key=lambda names: len(names) + has_index != len(cells))
            return Section(line, names, SPACES, True, len(cells) - len(names), text)
    return None


def _separators(text: str) -> list[str]:
    """The likeliest first. The commas in a name such as "Shape (M, N, K)" separate no cells."""
    outside = _BRACKETED.sub("", text)
    return sorted(
        filter(outside.count, SEPARATORS), key=_LETTERS.sub("", outside).count, reverse=True
    )


def find_header(source: Source, is_header: IsHeader, spaces: bool = True) -> Section | None:
    """The first one near the top. Of lines that differ only in their digits, one is looked at."""
    lines, forms = source.top.split("\n"), re.sub(r"\d+", "0", source.top).split("\n")
    firsts = {form: line for line, form in reversed(list(enumerate(forms, start=1)))}
    found = (header_at(lines, line, is_header, spaces) for line in sorted(firsts.values()))
    return next(filter(None, found), None)


def find_marked_header(
    source: Source, mark: re.Pattern[str], is_header: IsHeader
) -> Section | None:
    """The first one anywhere in the file. `mark` is in every header."""
    lines = source.text.split("\n")
    marked = (line for line, text in enumerate(lines, start=1) if mark.search(text))
    return next(filter(None, (header_at(lines, line, is_header) for line in marked)), None)


def no_header(source: Source) -> Section | None:
    """For rows of numbers under no header. Their columns are called column1, column2 and so on."""
    forms: Counter[tuple[str, int, int]] = Counter()
    bare = prefixes.strip(source.top, hosts=False)
    for text in bare.split("\n"):
        has_commas = ", " in text or " " not in text.strip()  # or else they are decimal commas
        separator = next((mark for mark in ";\t|" if mark in text), "," if has_commas else SPACES)
        cells = split(text.strip().strip("|"), separator)
        if _has_numbers(list(filter(None, cells)), SPACES):
            forms[separator, len(cells), int(text.lstrip().startswith("|"))] += 1
    if not forms:
        return None
    (((separator, width, has_border), _),) = forms.most_common(1)
    names = [f"column{position}" for position in range(1, width + 1)]
    return Section(0, names, separator, bare != source.top, has_border)


def sections(source: Source, first: Section, is_header: IsHeader | None = None) -> list[Section]:
    """`first` with its lines, and every section after it.

    With no `is_header`, only a repeat of the first header begins another.
    """
    lines = source.text.split("\n")
    check_size(source, len(lines), len(first.names))
    above = (prefixes.strip(text, first.is_prefixed) for text in lines[: max(first.line - 1, 0)])
    first.above, found = list(filter(str.strip, above)), [first]
    while following := _filled(source, lines, found[-1], is_header):
        _recover_title(found[-1], lines)
        following.above = found[-1].footer
        found.append(following)
    # Too little of the last row may be left to look like one.
    last = found[-1]
    if len(lines) in last.others and len(lines) - 1 in last.rows and last.separator == SPACES:
        last.cut_short.append(len(lines))
    return found


def _recover_title(section: Section, lines: list[str]) -> None:
    """After rows that begin with a number, "RTX 4090" heads the next table, and is no cut row."""
    last = max(section.rows, default=0)
    if not last or not _STARTS_A_NUMBER.match(section.rows[last][0]):
        return
    for line in [line for line in section.cut_short if line > last]:
        text = prefixes.strip(lines[line - 1], section.is_prefixed)
        if not _STARTS_A_NUMBER.match(text.lstrip("| ")):
            section.cut_short.remove(line)
            section.others = dict(sorted((section.others | {line: text}).items()))


def marked_sections(source: Source, mark: re.Pattern[str], is_header: IsHeader) -> list[Section]:
    first = find_marked_header(source, mark, is_header)
    return sections(source, first, is_header) if first else []


def _filled(
    source: Source, lines: list[str], section: Section, is_header: IsHeader | None
) -> Section | None:
    """Add its lines to the section, and return the next one."""
    for line, cells in _cells_below(source, lines, section):
        if cells[: section.width] == section.names[: section.width]:
            heading = (section.names, section.separator, section.is_prefixed, section.index_width)
            return Section(line, *heading, lines[line - 1])
        is_a_row = _has_numbers(cells, section.separator)
        if is_header and not is_a_row and (following := header_at(lines, line, is_header)):
            return following
        if is_header and not section.foreign and section.is_ended_by(cells):
            section.foreign.append(line)
        else:
            section.add(line, cells, lines[line - 1])
    return None


def _cells_below(
    source: Source, lines: list[str], section: Section
) -> Iterator[tuple[int, list[str]]]:
    """Each line that is not blank. A quoted cell may go on over several lines."""
    texts = (lines[i] + "\n" for i in range(section.line, len(lines)))
    if section.is_prefixed:
        texts = (prefixes.strip(text, hosts=bool(section.line)) for text in texts)
    line, separator = section.line + 1, section.separator
    if separator == SPACES:
        numbered = enumerate((split(text, SPACES) for text in texts), start=line)
        yield from ((line, cells) for line, cells in numbered if cells)
        return
    reader = _csv(texts, separator)
    try:
        for cells in reader:
            if any("\n" in cell and cell.count(separator) >= len(section.names) for cell in cells):
                raise source.error("a quote opens here and swallows the rows after it.", line)
            if any(stripped := _plain(cells, separator)):
                yield line, stripped
            line = section.line + reader.line_num + 1
    except csv.Error as error:
        raise source.error(f"is not a valid table ({error}).", line) from None


# From sections to tables


def tables(
    source: Source, first: Section, is_header: IsHeader | None = None, may_repeat: bool = False
) -> list[Table]:
    """A table for each distinct header, with the text of every cell under it.

    If names `may_repeat`, such columns are told apart by their places. Otherwise they are refused.
    """
    by_names: dict[tuple[str, ...], list[Section]] = {}
    for section in sections(source, first, is_header):
        by_names.setdefault(tuple(section.names[: section.width]), []).append(section)
        if section.too_long and section.separator != SPACES and section.line:
            line, cells = next(iter(section.too_long.items()))
            cause = f"has {cells} cells, but the header has {len(section.names)}"
            raise source.error(f"{cause}. Is a separator inside a value not quoted?", line)
    return [_table(source, list(names), alike, may_repeat) for names, alike in by_names.items()]


def _table(source: Source, names: list[str], alike: list[Section], may_repeat: bool) -> Table:
    """From the sections that repeat one header."""
    notes, start, names = [], alike[0].line, list(map(one_line, names))
    rows = {line: cells for section in alike for line, cells in section.rows.items()}
    if _holds_units(rows.get(start + 1, [])):
        names = list(map(_with_unit, names, rows.pop(start + 1)))
        notes.append(f"Took line {start + 1} for the units of the columns.")
    if may_repeat and (apart := _told_apart(names, list(rows.values()))) != names:
        names = apart
        notes.append("Columns of one name are told apart by their places, unless they are copies.")
    check_names(source, names, start)
    if rows and _SUMMARY_WORDS & {cell.lower().rstrip(":") for cell in rows[max(rows)]}:
        notes.append(f"Dropped line {rows.popitem()[0]}: it sums up the rows above it.")
    if alike[0].separator != SPACES and start:  # or else a program printed it among other things
        if repeats := [section.line for section in alike[1:]]:
            notes.append(f"Skipped the repeated header on {wording.lines(repeats)}.")
        if others := [line for section in alike for line in section.lost]:
            notes.append(f"Dropped {wording.lines(others)}: cut short, or no row of the table.")
    cells = pd.DataFrame(list(rows.values()), list(rows), names, dtype=str)
    return _framed(source, cells[list(filter(None, names))], alike, notes)


def _told_apart(names: list[str], rows: list[list[str]]) -> list[str]:
    """A copy of an earlier column loses its name."""
    places = defaultdict(list)
    for place, name in enumerate(names):
        places[name].append(place)
    apart = list(names)
    for name, (first, *others) in places.items():
        are_copies = all(row[place] == row[first] for place in others for row in rows)
        for place in ([] if are_copies else [first]) + others if name else ():
            apart[place] = "" if are_copies else f"{name} of column {place + 1}"
    return apart


def joined(source: Source, found: list[Section], records: dict[int, dict[str, str]]) -> Table:
    """One table from the records that a tool's reader made of its sections."""
    names = list(dict.fromkeys(name for record in records.values() for name in record if name))
    check_size(source, len(records), len(names))
    cells = pd.DataFrame(list(records.values()), list(records), names or found[0].names).fillna("")
    bare = [s.line for s in found if not (s.rows or s.cut_short or s.too_long)]
    notes = [f"No result follows the header on {wording.lines(bare)}."] if bare else []
    return _framed(source, cells, found, notes)


def _framed(source: Source, cells: pd.DataFrame, found: list[Section], notes: list[str]) -> Table:
    """The cells with what stood around them."""
    notes = notes + dropped((line for section in found for line in section.cut_short), "cut short")
    notes += dropped((line for section in found for line in section.too_long), "too many cells")
    if foreign := [line for section in found for line in section.foreign]:
        notes.append(f"Left out {wording.lines(foreign)}: a table of something else.")
    is_open = source.utf8.count(b"\n") + 1 in cells.index
    titles = {section.line: section.above for section in found}
    open_end = cells.columns[-1] if is_open else None
    return Table(cells, notes, found[0].line or None, open_end, titles, found[-1].footer)


def _holds_units(cells: list[str]) -> bool:
    return any(map(_is_unit, cells)) and not re.search(r"\d", "".join(cells))


def _is_unit(cell: str) -> bool:
    return key(cell) in SECONDS_PER or "flop" in key(cell) or key(cell) in ("tf", "gf", "tfs")


def _with_unit(name: str, cell: str) -> str:
    is_stated = any(map(_is_unit, words(name)))
    return f"{name} ({cell.strip('()[]')})" if name and _is_unit(cell) and not is_stated else name
