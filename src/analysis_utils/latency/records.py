"""JSON lines, JSON arrays and CSV as a frame of their own columns, indexed by line."""

import json
import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.json

from analysis_utils import delimited, wording
from analysis_utils.sources import Source

OBJECT = re.compile(r'\{\s{0,200}"')
_MOST_BROKEN = 1000


def json_records(source: Source) -> tuple[pd.DataFrame, list[str]]:
    text = source.text
    if (table := _flat_objects(text)) is not None:
        return table, []
    decode, records, lines, broken = json.JSONDecoder().raw_decode, [], [], []
    position, counted, line = 0, 0, 1
    # Object by object, which also reads arrays, page text, and curl's output with no line ends.
    while found := OBJECT.search(text, position):
        line, counted = line + text.count("\n", counted, found.start()), found.start()
        try:
            record, position = decode(text, counted)
        except (ValueError, RecursionError):
            broken.append(line)
            position = found.end()
            if len(broken) > _MOST_BROKEN:
                raise source.error(
                    "is not valid JSON, here and on many more lines.", broken[0]
                ) from None
            continue
        records.append(record)
        lines.append(line)
    if len(records) == 1:  # a list of requests inside one object
        lists = (
            v
            for v in records[0].values()
            if isinstance(v, list) and v and all(isinstance(item, dict) for item in v)
        )
        records = max(lists, key=len, default=records)
        lines *= len(records)
    is_nested = bool(records) and any(isinstance(value, dict) for value in records[0].values())
    table = pd.json_normalize(records, max_level=3) if is_nested else pd.DataFrame(records)
    notes = [f"Dropped {wording.lines(broken)}: truncated, or not valid JSON."] if broken else []
    return table.set_axis(lines), notes


def _flat_objects(text: str) -> pd.DataFrame | None:
    """The usual case, flat objects in lines or in an array and nothing else, at Arrow's speed."""
    data = body = text.encode()
    if text.startswith("[") and data.rstrip().endswith(b"]"):
        body = data.rstrip()[1:-1].replace(b"},", b"}\n")
    try:
        options = pyarrow.json.ParseOptions(newlines_in_values=True)
        table = pyarrow.json.read_json(pa.BufferReader(body), parse_options=options)
    except pa.ArrowException:
        return None
    # Any further brace is nesting or lies in a string, and would spoil the edit and the lines.
    if not len(table) == data.count(b"{") == data.count(b"}"):
        return None
    characters = np.frombuffer(data, np.uint8)
    starts, line_ends = (np.flatnonzero(characters == ord(mark)) for mark in "{\n")
    return table.to_pandas().set_axis(1 + np.searchsorted(line_ends, starts))


def csv_records(source: Source, header: delimited.Header) -> tuple[pd.DataFrame, list[str]]:
    cells, notes = delimited.read_cells(source, header)
    for name in cells:
        filled = cells[name][cells[name] != ""].head(1000)
        if filled.str.fullmatch(r"[-+]?[\d.,' ]+(?:[eE][-+]?\d+)?").mean() > 0.5:
            cells[name] = delimited.numbers(cells[name], source)
    return cells, notes
