"""A table with a row for each kernel and a column for each size, as one with a row per timing."""

import re
from dataclasses import replace

import pandas as pd

from analysis_utils.files import scanner
from analysis_utils.files.sources import Source
from analysis_utils.files.tables import Table, words
from analysis_utils.gemm.read import captions, columns, timings

_A_SIZE = re.compile(r"(?:([mnk]) ?= ?)?(\d{1,9}k?(?:[²³]|(?: ?[x×] ?\d{1,9}){1,2})?)", re.I)
_SMALLEST_SIDE = 32
"""Columns such as 1, 2, 4 and 8 count rows, or a batch."""
_NEAREST = 3


def find(source: Source, unit: str | None) -> tuple[scanner.Section, str] | None:
    """Its header, and the unit that the user, its corner or its title gives."""
    if source.frame is not None or not (header := scanner.find_header(source, _is_header, False)):
        return None
    above = list(filter(str.strip, source.top.split("\n")[: header.line - 1]))
    if any(len(scanner.split(text, header.separator)) >= len(header.names) for text in above):
        return None  # it is a row of whole numbers, under a header of its own
    corner = next(filter(None, header.names))
    unit = unit or captions.facts([*above[-_NEAREST:], corner]).get("unit")
    return (header, unit) if unit else None


def _is_header(names: list[str]) -> bool:
    is_named = bool(names) and names[0][0].isalpha()
    return len(set(names)) == len(names) > 3 and is_named and all(map(_A_SIZE.fullmatch, names[1:]))


def tables(source: Source, header: scanner.Section, unit: str) -> list[Table]:
    found = scanner.tables(source, header)
    return [_turned(table, unit) for table in found]


def _turned(table: Table, unit: str) -> Table:
    corner, *names = table.cells
    sizes = {name: found for name in names if (found := _A_SIZE.fullmatch(name))}
    stated = [found[1].lower() for found in sizes.values() if found[1]]
    stated += [role for role in columns.by_role(words(corner)) if role in ("m", "n", "k", "batch")]
    if any(name.isdecimal() and int(name) < _SMALLEST_SIDE for name in names):
        stated.append("m")
    label = next(iter(columns.by_role(words(corner)).keys() & {"op", "dtype", "device"}), "library")
    parts = (
        pd.DataFrame(
            {
                label: table.cells[corner],
                [*stated, "size"][0]: found[2],
                timings.usual_name(unit): table.cells[name],
            }
        )
        for name, found in sizes.items()
    )
    note = f"Took the columns after {corner} for sizes."
    cells = pd.concat(parts).sort_index(kind="stable")
    return replace(table, cells=cells, notes=[note, *table.notes], open_end=None)
