"""What a table's title or footer says for all its rows: sizes, a unit, a data type."""

import re
from dataclasses import replace

import pandas as pd

from analysis_utils import wording
from analysis_utils.files.tables import Table
from analysis_utils.gemm.read import headings, timings

_NEAREST = 3
"""Lines further from the table may be about anything."""
_TYPE = re.compile(r"(?<![a-z])(?:bf|fp|tf|int|b?float)(?:4|8|16|32|64)(?!\d)", re.IGNORECASE)
_SIZES = re.compile(r"\b((?:[mnk] ?= ?){0,2}[mnk]) ?[=:] ?(\d{1,12}(?:,\d{3})*k?)\b(?![.-]\d)")
_UNIT = re.compile(
    r"(?<![\d.])(?<![\d.] )\b([tg]flop(?:s|/s)|tf/s)"
    r"|(?:\(|\[|\bin )([mnuµμ]s|s(?=[)\]])|\w*seconds)\b"
)
_CALLED = {"dtype": "the data type", "unit": "the unit"}


def facts(lines: list[str]) -> dict[str, str]:
    """Under their usual names. What the lines state in two ways is left out."""
    text = "\n".join(line[:1000] for line in lines).lower()
    stated = [("dtype", name) for name in _TYPE.findall(text)]
    for names, size in _SIZES.findall(text):  # as in M=N=4096
        stated += [(name, size) for name in re.findall("[mnk]", names)]
    for found in _UNIT.findall(text):
        stated.append(("unit", getattr(timings.parse(f"time {''.join(found)}"), "unit", "")))
    values = {
        name: {value for stated_name, value in stated if stated_name == name} for name, _ in stated
    }
    return {name: value for name, (value, *others) in values.items() if value and not others}


def state_sizes(text: str) -> set[str]:
    """The sizes that any line of the text gives a value."""
    return {size for names, _ in _SIZES.findall(text.lower()) for size in names if size in "mnk"}


def state_a_unit(text: str) -> bool:
    return bool(_UNIT.search(text.lower()))


def added(table: Table, wanted: set[str]) -> tuple[Table, list[str]]:
    """The table with a column for each wanted fact that its captions state, and their names."""
    if any(map(_TYPE.search, table.cells)):  # its columns compare types
        wanted = wanted - {"dtype"}
    everywhere = facts(table.footer[:_NEAREST])
    titled = {
        line: lines for line, lines in table.titles.items() if lines or line == table.header_line
    }
    by_header = pd.DataFrame(
        [everywhere | facts(lines[-_NEAREST:]) for lines in titled.values()], list(titled)
    )
    if not (found := [name for name in by_header if name in wanted]):
        return table, []
    columns = by_header[found].reindex(table.cells.index, method="ffill").fillna("")
    values = {name: wording.listing(filter(None, columns[name].unique()), "or") for name in found}
    stated = wording.listing(f"{_CALLED.get(name, name)} ({values[name]})" for name in found)
    note = f"Took {stated} from the title or the footer."
    cells = table.cells.assign(**{name: columns[name].to_numpy() for name in found})
    return replace(table, cells=cells, notes=[*table.notes, note]), found


def with_operations(tables: list[Table]) -> list[Table]:
    """Triton prints each table under its plot's name. Names that differ are the operations."""
    titles = {
        line: last[:-1] if (last := "".join(lines[-1:]).strip()).endswith(":") else ""
        for table in tables
        for line, lines in table.titles.items()
    }
    distinct = set(map(headings.without_device_or_count, titles.values()))
    if len(distinct) == len({tuple(facts([title]).items()) for title in distinct}):
        return tables  # they differ only in a count of runs, or in what has a column of its own
    ops = pd.Series(titles).sort_index()
    named = (
        {"op": ops.reindex(table.cells.index, method="ffill").to_numpy()} | dict(table.cells)
        for table in tables
    )
    return [replace(t, cells=pd.DataFrame(cells)) for t, cells in zip(tables, named, strict=True)]
