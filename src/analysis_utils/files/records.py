"""Rows that name their own values: JSON objects, key=value lines and matches of a pattern."""

import json
import re
import warnings
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.json

from analysis_utils.errors import InputError
from analysis_utils.files import json_text, prefixes
from analysis_utils.files.sources import Source, check_size
from analysis_utils.files.tables import IsHeader, Table
from analysis_utils.runs import dropped
from analysis_utils.wording import shorten

_OBJECT = re.compile(r'\{\s{0,200}"')
_KEY = re.compile(r'"([^"\n]{1,80})"\s{0,9}:(?=\s{0,9}(?:\[\s{0,20})?"?(\d?))')
_LAST_COMMA = re.compile(r",\s*+}")
_LONE_SURROGATE = re.compile(
    r"\\ud(?:[89ab]\w\w(?!\\ud[c-f])|(?<!\\ud[89ab]..\\ud)[c-f]\w\w)", re.IGNORECASE
)
_MOST_BROKEN = 1000
_FEW_KEYS = 100
_HOLDER = "\0holder"
"""While rows are gathered: the places of the objects around each one."""


def json_keys(source: Source, numeric: bool = False) -> list[str]:
    """The keys near the top of the file; none unless it is JSON."""
    found = _KEY.findall(source.top) if _OBJECT.search(source.top) else []
    return list(dict.fromkeys(name for name, digit in found if digit or not numeric))


def read_json(source: Source, is_header: IsHeader, numbered_as: str = "") -> Table:
    """Where the rows lie in several lists, the column `numbered_as` counts those from 1."""
    if (cells := _flat_objects(source.utf8)) is not None:
        return Table(cells)
    records, lines, notes = json_objects(source)
    if len(records) == 1 or (records and not is_header(list(_flattened(records[0])))):
        inside = [_rows_inside(record, is_header, "") or [record] for record in records]
        holders: dict[object, int] = {}
        for place, rows in enumerate(inside):
            for row in rows:
                if (path := row.pop(_HOLDER, None)) is not None and numbered_as:
                    row[numbered_as] = holders.setdefault((place, path), len(holders) + 1)
        lines = [line for line, rows in zip(lines, inside, strict=True) for _ in rows]
        records = list(chain.from_iterable(inside))
    if any(isinstance(value, dict) for record in records[:100] for value in record.values()):
        records = [_flattened(record) for record in records]
    check_size(source, len(records), len(set(chain.from_iterable(records))))
    return Table(pd.DataFrame(records, lines, dtype=object).apply(_typed), notes)


def json_objects(source: Source) -> tuple[list[dict[str, Any]], list[int], list[str]]:
    """The outermost objects, their lines, and notes.

    Going object by object also reads arrays, page text, and curl's output with no line ends.
    """
    json_text.check_nesting(source, source.text)
    text = _LONE_SURROGATE.sub(r"\\ufffd", source.text) if b"\\u" in source.utf8 else source.text
    records, lines, broken = [], [], []
    position, counted, line = 0, 0, 1
    while found := _OBJECT.search(text, position):
        line, counted = line + text.count("\n", counted, found.start()), found.start()
        try:
            record, position = _object_at(source, text, counted)
        except InputError:
            raise
        except ValueError:
            broken.append(line)
            position = found.end()
            if len(broken) > _MOST_BROKEN:
                cause = "is not valid JSON, here and on many more lines."
                raise source.error(cause, broken[0]) from None
            continue
        records.append(record)
        lines.append(line)
    if text[-200:].rstrip().endswith("{"):
        broken.append(line + text.count("\n", counted, text.rindex("{")))
    return records, lines, dropped(broken, "truncated, or not valid JSON")


def _object_at(source: Source, text: str, start: int) -> tuple[dict[str, Any], int]:
    """The object and its end. JSON made with printf often has a comma after its last value."""
    try:
        return json_text.decode(source, text, start)
    except json.JSONDecodeError as error:
        if not (comma := _LAST_COMMA.search(text, max(error.pos - 20, start), error.pos + 20)):
            raise
        return json_text.decode(source, text[start : comma.start()] + "}", 0)[0], comma.end()


def _rows_inside(record: dict[str, Any], is_header: IsHeader, path: str) -> list[dict[str, Any]]:
    """The rows of every table in an object, each with the values around it and its `section`."""
    lists = {name: value for name, value in record.items() if isinstance(value, list) and value}
    if is_header(list(lists)) and len(set(map(len, lists.values()))) == 1:  # one for each column
        rows = [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
    else:
        rows = []
        for name, value in record.items():
            section = f"{path} {name}".strip()
            for place, item in enumerate(value if isinstance(value, list) else [value]):
                if not isinstance(item, dict):
                    break
                inner = _rows_inside(item, is_header, section)
                for row in inner:
                    row[_HOLDER] = (place, row[_HOLDER])
                if not inner and name in lists and is_header(list(_flattened(item))):
                    inner = [item | {"section": section}]
                rows += inner
    around = {name: v for name, v in record.items() if isinstance(v, str)}
    return [around | {_HOLDER: ()} | row for row in rows]


def _flattened(record: dict[str, Any], prefix: str = "", levels: int = 3) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in record.items():
        if isinstance(value, dict) and levels:
            flat |= _flattened(value, f"{prefix}{name}.", levels - 1)
        else:
            flat[prefix + name] = value
    return flat


def _typed(column: pd.Series) -> pd.Series:
    try:
        return column.infer_objects()
    except OverflowError:  # JSON allows any integer
        return column.map(str, "ignore")


def _flat_objects(data: bytes) -> pd.DataFrame | None:
    """The usual case, flat objects in lines or in an array and nothing else, at Arrow's speed."""
    body = data
    if data.startswith(b"[") and data.rstrip().endswith(b"]"):
        body = data.rstrip()[1:-1].replace(b"},", b"}\n")
    characters = np.frombuffer(data, np.uint8)
    starts, ends, line_ends = (np.flatnonzero(characters == mark) for mark in b"{}\n")
    # Arrow has no limit on nesting or on columns, so it sees neither.
    if b"[" in body or len(starts) != len(ends) or (starts[1:] < ends[:-1]).any():
        return None
    if _has_many_keys(data, characters):
        return None
    try:
        options = pyarrow.json.ParseOptions(newlines_in_values=True)
        table = pyarrow.json.read_json(pa.BufferReader(body), parse_options=options)
        # A further brace lies in a string, and would spoil the edit and the lines.
        if len(table) != len(starts):
            return None
        return table.to_pandas().set_axis(1 + np.searchsorted(line_ends, starts))
    except (pa.ArrowException, UnicodeError):
        return None


def _has_many_keys(data: bytes, characters: np.ndarray) -> bool:
    colons = np.flatnonzero(characters == ord(":"))
    sample = np.random.default_rng(0).choice(colons, min(len(colons), 20_000)).tolist()
    ends = (end for end in sample if not data[end - 1 : end].isdigit())  # not a time of day
    return len({data[max(end - 80, 0) : end].rsplit(b'"', 2)[-2:][0] for end in ends}) > _FEW_KEYS


_LONGEST_LINE = 2000
_VALUE = r"[-+]?\d++(?:,\d{3})*+(?:\.\d*+)?+(?:[eE][-+]?\d++)?+"
_TIME = r"[mnuµμ]?s|sec"
_RATE = r"[tg](?:fl)?ops(?:/s)?|m?flops|[tg]?flop/s|tf/s|(?-i:[TG]F)"
_UNIT = rf"(?i:{_TIME}|{_RATE}|[tg]i?b/s)(?=/(?:run|it|iter|call)\b|(?![\w/=]|['\"]? ?:))"
_ITEM = re.compile(
    rf"(?<![\w.])(?:([^\W\d][\w/]*+(?: ?\([\w/]++\))?)['\"]? *+[=:] *+['\"]?(?![^\W\d]\w*+ ?=)"
    rf"(?:({_VALUE})(?: ?({_UNIT})|(?![\w.]))|([\w.+-]++))|({_VALUE}) ?({_UNIT}))"
)


_LISTED = re.compile(r"\b\w[, x]+\w[, x]+\w\W?\s?[:=]\W{0,3}\d+[, x]+\d+[, x]+\d")
"""As in "M, K, N: 8 16 32", where the 8 is not N."""


def has_keyed_rows(source: Source, is_header: IsHeader) -> bool:
    return any(is_header(list(_row(line))) for line in source.top.split("\n")[:1000])


def read_keyed(source: Source, is_header: IsHeader) -> Table:
    lines = enumerate(source.text.split("\n"), start=1)
    found = {line: row for line, text in lines if (row := _row(text))}
    kinds = {names: is_header(list(names)) for names in set(map(tuple, found.values()))}
    rows = {line: row for line, row in found.items() if kinds[tuple(row)]}
    check_size(source, len(rows), len({name for names in kinds if kinds[names] for name in names}))
    first = next(iter(rows.values()), {})
    cut = [line for line, row in found.items() if line not in rows and [*row][:1] == [*first][:1]]
    last = source.utf8.count(b"\n") + 1
    return Table(
        pd.DataFrame(list(rows.values()), list(rows)).fillna(""),
        dropped(cut, "cut short"),
        open_end=[*rows[last]][-1] if last in rows else None,
    )


def _row(text: str) -> dict[str, str]:
    if len(text) > _LONGEST_LINE or not ("=" in text or ":" in text) or _LISTED.search(text):
        return {}
    row: dict[str, str] = {}
    # Not the host prefix: "m: 8" looks like one.
    for name, number, unit, word, bare, bare_unit in _ITEM.findall(
        prefixes.strip(text, hosts=False)
    ):
        unit = unit or bare_unit
        if unit and not name.endswith(")") and name.lower() != _quantity(unit):
            name += f" {_quantity(unit)}"
        row.setdefault(
            name.removeprefix("time ").strip(), f"{number or bare} {unit}".strip() or word
        )
    return row


def _quantity(unit: str) -> str:
    """What to call a value. Its unit stays in the cell, since it may change from line to line."""
    if re.fullmatch(_TIME, unit, re.IGNORECASE):
        return "time"
    return "throughput" if re.fullmatch(_RATE, unit, re.IGNORECASE) else unit


_EXAMPLE = r"(?P<m>\d+)x(?P<n>\d+)x(?P<k>\d+): (?P<tflops>\S+)"
_NUMBER = re.compile(r"\d[\d.]*+")


def compile_pattern(pattern: object) -> re.Pattern[str]:
    if not isinstance(pattern, str):
        raise InputError(f"The pattern is a text, such as '{_EXAMPLE}'.")
    try:
        with warnings.catch_warnings(action="ignore"):
            expression = re.compile(pattern, re.MULTILINE)
    except (re.error, OverflowError, RecursionError) as error:
        raise InputError(f"The pattern is no valid regular expression: {error}.") from None
    if not expression.groupindex:
        raise InputError(f"The pattern has no named group. Name its columns, as in '{_EXAMPLE}'.")
    return expression


def read_matches(source: Source, expression: re.Pattern[str]) -> Table:
    found = list(matches(source, expression))
    if not found:
        first = next((text for text in source.top.split("\n") if _NUMBER.search(text)), "")
        seen = f" Its first line with a number is {shorten(first.strip(), 100)!r}." if first else ""
        raise source.error(f"the pattern matches nothing.{seen}")
    check_size(source, len(found), len(expression.groupindex))
    cells = pd.DataFrame([match.groupdict("") for _, match in found], [line for line, _ in found])
    return Table(cells, dropped(_missed(source, found), "like the rows, but not matched"))


def matches(source: Source, expression: re.Pattern[str]) -> Iterator[tuple[int, re.Match[str]]]:
    """Each with the line of its first character that is no space."""
    line, counted = 1, 0
    for match in expression.finditer(source.text):
        if any(match.groups()):
            start = match.end() - len(match[0].lstrip())
            line, counted = line + source.text.count("\n", counted, start), start
            yield line, match


def _missed(source: Source, found: list[tuple[int, re.Match[str]]]) -> list[int]:
    """The lines outside every match that begin as the matched ones do."""
    lines = source.text.split("\n")
    covered = {line + i for line, match in found for i in range(match[0].strip().count("\n") + 1)}
    usual = {_opening(lines[line - 1]) for line, _ in found}
    others = ((line, text) for line, text in enumerate(lines, start=1) if line not in covered)
    return [line for line, text in others if _NUMBER.search(text) and _opening(text) in usual]


def _opening(text: str) -> tuple[str, ...]:
    """The words around a line's first two numbers."""
    return tuple(part.strip() for part in _NUMBER.split(text, maxsplit=3)[:3])
