"""A header of two or three rows, as spreadsheets and pandas' MultiIndex have, as one row.

,,,cuBLAS,,ours,
M,N,K,ms,TFLOPS,ms,TFLOPS     becomes     M,N,K,cuBLAS (ms),cuBLAS (TFLOPS),ours (ms),...
"""

import csv
import io
import re
from collections.abc import Iterable
from dataclasses import replace
from itertools import islice, takewhile

from analysis_utils import wording
from analysis_utils.files import scanner
from analysis_utils.files.sources import Source
from analysis_utils.files.tables import IsHeader, Table, key
from analysis_utils.gemm.read import columns, timings

Row = list[str]
_MOST_ABOVE = 2
_NEARBY = 4
_NUMBER = re.compile(r"[-+.]?\d[\d.,]*(?:[eE][-+]?\d+)?(?: ?[^\W\d][\w/]*|%)?")
_RULE = re.compile(r"[-:=+| ]*-[-:=+| ]*")
_OF_THE_WHOLE_ROW = re.compile("clock|mhz|temp|power|node|host|date|note|comment|iter|seed")


def tables(source: Source, first: scanner.Section, is_header: IsHeader) -> list[Table]:
    """As `scanner.tables`. A header's further rows are left blank, so lines keep their numbers."""
    is_plain = first.separator == scanner.SPACES or first.is_prefixed
    if is_plain or not _stack(source.top.split("\n"), first.line - 1, first.separator):
        return scanner.tables(source, first, is_header, may_repeat=True)
    lines, joined = source.text.split("\n"), []
    for place in range(first.line - 1, len(lines)):
        cells = scanner.split(lines[place], first.separator)
        if not _is_naming(cells) or not is_header(list(filter(None, cells))):
            continue
        if stack := _stack(lines, place, first.separator):
            for other in stack:
                lines[other] = ""
                joined.append(other + 1)
            names = _names(stack, place)
            below = lines[max(stack) + 1 : max(stack) + _NEARBY]
            if _is_pandas_index(names[0], below, first.separator):
                names[0] = ""
            lines[place] = _as_line(names, first.separator)
    flat = Source(source.path, "\n".join(lines).encode())
    header = replace(first, names=scanner.split(lines[first.line - 1], first.separator))
    found = scanner.tables(flat, header, is_header, may_repeat=True)
    note = f"Joined the rows of the header, on {wording.lines(joined)}."
    return [replace(table, notes=[note, *table.notes]) for table in found]


def _stack(lines: list[str], place: int, separator: str) -> dict[int, Row]:
    """The header at this place with its further rows, from the top. Empty if it has none."""

    def naming_rows(places: Iterable[int]) -> Iterable[tuple[int, Row]]:
        places = (i for i in places if 0 <= i < len(lines) and not _RULE.fullmatch(lines[i]))
        rows = ((i, scanner.split(lines[i], separator)) for i in places)
        return takewhile(lambda row: _is_naming(row[1]), rows)

    header = scanner.split(lines[place], separator)
    sizes = [i for i, name in enumerate(header) if columns.states_a_size(name)]
    above = islice(naming_rows(range(place - 1, place - _NEARBY, -1)), _MOST_ABOVE)
    below = islice(naming_rows(range(place + 1, place + _NEARBY)), 1)
    stack = dict(takewhile(lambda row: _groups_columns(row[1], header, sizes), above))
    stack |= {i: row for i, row in below if _divides_columns(row, header, sizes)}
    if separator == "|" and any(len(row) != len(header) for row in stack.values()):
        return {}  # a drawn cell spans columns, and nothing says how many
    return dict(sorted((stack | {place: header}).items())) if stack and sizes else {}


def _is_pandas_index(name: str, below: list[str], separator: str) -> bool:
    """pandas writes a level's name, such as provider, above the rows' numbers."""
    cells = (cell for text in below for cell in scanner.split(text, separator)[:1] if cell)
    is_a_label = columns.by_role([name]).keys() & {"op", "library", "dtype", "layout", "kernel"}
    return bool(is_a_label) and next(cells, "") == "0"


def _is_naming(cells: Row) -> bool:
    return any(cells) and not any(map(_NUMBER.fullmatch, cells))


def _groups_columns(row: Row, header: Row, sizes: list[int]) -> bool:
    """A title begins at the left, and a line such as "GPU,H100,driver,550" runs over the sizes."""
    last = max(sizes, default=0)
    over_the_sizes = set(row[: last + 1]) - {"", *header}
    return len(over_the_sizes) <= 1 and any(row[last + 1 :])


def _divides_columns(row: Row, header: Row, sizes: list[int]) -> bool:
    """Under a size it has nothing, or the same name where a workbook's cells are merged."""
    row = row + [""] * (len(header) - len(row))
    if any(row[i] not in ("", header[i]) for i in sizes):
        return False
    return any(cell and cell not in header for cell in row)


def _names(stack: dict[int, Row], place: int) -> Row:
    width = max(map(len, stack.values()))
    levels = [row + [""] * (width - len(row)) for row in stack.values()]
    header = levels[list(stack).index(place)]
    # The columns that say what was timed keep their names, whatever stands above them.
    last_size = max(i for i, name in enumerate(header) if columns.states_a_size(name))
    are_fixed = [header.count(name) == 1 and bool(columns.by_role([name])) for name in header]
    if place != min(stack):
        are_fixed[:last_size] = [True] * last_size
    for depth in reversed(range(len(levels) - 1)):
        lower = [" ".join(filter(None, cells)) for cells in zip(*levels[depth + 1 :], strict=True)]
        levels[depth] = _spread(levels[depth], lower, are_fixed)
    return [
        name if is_fixed else _joined(parts)
        for name, is_fixed, *parts in zip(header, are_fixed, *levels, strict=True)
    ]


def _spread(labels: Row, lower: Row, are_fixed: list[bool]) -> Row:
    """A label holds for the empty cells to its right, as far as its columns go."""
    filled = [label for label, is_fixed in zip(labels, are_fixed, strict=True) if not is_fixed]
    filled = list(filter(None, filled))
    if len(set(filled)) < len(filled):  # it is written out above each of its columns
        return labels
    spread, current = [], ""
    for label, below, is_fixed in zip(labels, lower, are_fixed, strict=True):
        stands_alone = lower.count(below) == 1 and _OF_THE_WHOLE_ROW.search(key(below))
        if is_fixed or not below or stands_alone:
            current = ""
        current = "" if is_fixed else label or current
        spread.append(current)
    return spread


def _joined(parts: Row) -> str:
    """What was timed comes first, and how in brackets, so that its spelling is kept."""
    parts = list(dict.fromkeys(filter(None, parts)))
    how = [part for part in parts if timings.is_plain(part) or timings.unit_of(part.strip("()[]"))]
    what = [part for part in parts if part not in how]
    if not what:
        what, how = how[:1], how[1:]
    inside = " ".join(part[1:-1] if part[0] in "([" else part for part in how)
    return " ".join([*what, f"({inside})"] if how else what)


def _as_line(names: Row, separator: str) -> str:
    csv.writer(text := io.StringIO(), delimiter=separator, lineterminator="").writerow(names)
    return text.getvalue()
