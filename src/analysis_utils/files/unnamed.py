"""Rows of numbers under no header. Their columns are called column1, column2 and so on."""

import re
from collections import Counter

import pandas as pd

from analysis_utils.files import prefixes, scanner
from analysis_utils.files.sources import Source, check_size
from analysis_utils.files.tables import Table
from analysis_utils.runs import dropped

_NUMBER = re.compile(r"[-+.]?\d[\d.,]*+(?:[eE][-+]?\d++|[kKM])?")
_LONGEST_LINE = 2000


def name(position: int) -> str:
    return f"column{position}"


def read(source: Source) -> Table:
    """The lines that are mostly numbers, and have the commonest number of cells."""
    lines = enumerate(prefixes.strip(source.text, hosts=False).split("\n"), start=1)
    found = {line: cells for line, text in lines if _is_row(cells := _cells(text))}
    if not found:
        return Table(pd.DataFrame())
    ((width, _),) = Counter(map(len, found.values())).most_common(1)
    check_size(source, len(found), width)
    rows = {line: cells for line, cells in found.items() if len(cells) == width}
    names = [name(position) for position in range(1, width + 1)]
    notes = dropped(found.keys() - rows.keys(), f"the other rows have {width} cells")
    return Table(pd.DataFrame(list(rows.values()), list(rows), names), notes)


def _cells(text: str) -> list[str]:
    text = text.strip().strip("|")[:_LONGEST_LINE]
    for separator in ";\t|":
        if separator in text:
            return scanner.split(text, separator)
    has_commas = ", " in text or " " not in text  # or else they are decimal commas
    return scanner.split(text, ",") if has_commas else text.split()


def _is_row(cells: list[str]) -> bool:
    return 2 * sum(bool(_NUMBER.fullmatch(cell)) for cell in cells) >= max(len(cells), 1)
