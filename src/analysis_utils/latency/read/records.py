"""A file's records, with its own columns. Those that hold times are numbers."""

import re
from collections.abc import Sequence

import pandas as pd

from analysis_utils.files import scanner
from analysis_utils.files.records import json_keys, read_json
from analysis_utils.files.sources import Source
from analysis_utils.files.tables import SECONDS_PER, Table, key, labels, numbers, split_units
from analysis_utils.latency.read import columns


def names(source: Source, also: Sequence[str] = ()) -> list[str]:
    """Of a delimited table's columns, or else of all numbers near the top of JSON."""
    if source.frame is not None:
        return list(source.frame)
    if header := _header(source, also):
        below = source.top.split("\n")[header.line : header.line + 5]
        if re.search(r"\d", "".join(below)):
            return header.names
    return json_keys(source, numeric=True)


def _header(source: Source, also: Sequence[str] = ()) -> scanner.Header | None:
    def is_header(names: list[str]) -> bool:
        is_plain = all(len(name) < 40 and not re.search(r'[:"{]|^[\d.]+$', name) for name in names)
        return is_plain and any(
            name in also or (_tells_of_time(name) and name.count(" ") < 3) for name in names
        )

    return scanner.find_header(source, is_header)


def _tells_of_time(name: str) -> bool:
    return columns.is_duration(name) or columns.is_statistic(name)


def read(source: Source, phases: Sequence[str] = ()) -> Table:
    def is_time(name: str) -> bool:
        return columns.is_duration(name) or name in phases

    if source.frame is not None:
        table = Table(source.frame.apply(_plain))
    elif header := _header(source, phases):
        table = scanner.read(source, header)
    else:
        table = read_json(source, lambda names: any(map(is_time, names)))
    for name in list(table.cells):
        # In JSON, a number in quotes may be meant as a name.
        is_meant = table.header_line or is_time(name)
        if is_meant and table.cells[name].dtype.kind == "O":
            _make_numeric(table.cells, name, source)
    return table


def _make_numeric(raw: pd.DataFrame, name: str, source: Source) -> None:
    """Turn this column into numbers, if it holds them as text, perhaps with their unit."""
    cells, units = split_units(raw[name])
    sample = labels(cells.dropna().head(1000)).loc[lambda texts: texts != ""]
    if not sample.str.fullmatch(r"[-+]?[\d.,' ]+(?:[eE][-+]?\d+)?").mean() > 0.5:
        return
    if units is None:
        is_a_count = any(pattern.fullmatch(key(name)) for pattern in columns.TOKENS.values())
        raw[name] = numbers(cells, source, whole=is_a_count)
    elif (scale := units.str.lower().map(SECONDS_PER).astype(float)).notna().any():
        stated = columns.stated_unit(name)
        scale = (scale / SECONDS_PER[stated]).fillna(1) if stated else scale
        values, place = numbers(cells, source) * scale, list(raw).index(name)
        del raw[name]
        raw.insert(place, name if stated or f"{name} (s)" in raw else f"{name} (s)", values)


def _plain(column: pd.Series) -> pd.Series:
    return column.astype(object) if isinstance(column.dtype, pd.CategoricalDtype) else column
