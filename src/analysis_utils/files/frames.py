"""Tables that are no text: Parquet files, workbooks and DataFrames."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetTypeEnum

from analysis_utils.errors import InputError
from analysis_utils.files import isolation, limits
from analysis_utils.files.sources import Source, check_size
from analysis_utils.files.tables import check_names

_UNNAMED = re.compile(r"^Unnamed: \d+_level_\d+$")


def opened(source: Source) -> list[Source]:
    """A Parquet file as a frame, each sheet of a workbook as CSV, and any other file as it is."""
    if source.head.startswith(b"PK\x03\x04"):  # `archives` has unpacked any other zip file
        return sheets(source)
    if source.head.startswith(b"\xd0\xcf\x11\xe0"):
        raise source.error("is an old or encrypted Office file. Save it as .xlsx or CSV.")
    if not source.head.startswith(b"PAR1"):
        return [source]
    with parquet(source) as file:
        flat = [field.name for field in file.schema_arrow if not pa.types.is_nested(field.type)]
        # As dictionaries, a long text that is repeated takes its room only once.
        table = pq.ParquetFile(pa.BufferReader(source.data), read_dictionary=flat).read(flat)
        frame = table.replace_schema_metadata().to_pandas()
    return [from_frame(frame, source.path)]


@contextmanager
def parquet(source: Source) -> Iterator[pq.ParquetFile]:
    try:
        file = pq.ParquetFile(pa.BufferReader(source.data))
        groups = [file.metadata.row_group(i) for i in range(file.num_row_groups)]
        check_size(source, sum(group.num_rows for group in groups), file.metadata.num_columns)
        if sum(group.total_byte_size for group in groups) > limits.FILE_BYTES:
            limit = limits.size(limits.FILE_BYTES)
            raise source.error(f"unpacks to more than {limit}, which is the limit.")
        yield file
    except InputError:
        raise
    except (pa.ArrowException, OSError, ValueError, LookupError, TypeError, OverflowError):
        raise source.error("is a damaged or truncated Parquet file.") from None


def from_frame(frame: pd.DataFrame, path: Path) -> Source:
    """The frame with texts for names and rows counted from 1. A named index becomes columns."""
    source = Source(path, b"")
    if levels := [name for name in frame.index.names if name is not None and name not in frame]:
        frame = frame.reset_index(levels)
    names = _flat_names(frame.columns)
    names = [name.strip() or f"column {i}" for i, name in enumerate(names, start=1)]
    check_names(source, names)
    frame = frame.set_axis(names, axis=1).set_axis(pd.RangeIndex(1, len(frame) + 1))
    for name in frame.select_dtypes("timedelta"):
        frame[name] = (frame[name] / pd.Timedelta(1, "s")).map("{} s".format)
    return Source(path, b"", frame)


def _flat_names(columns: pd.Index) -> list[str]:
    """A MultiIndex's levels are joined. Where pandas read a merged cell, it left some unnamed."""
    if not isinstance(columns, pd.MultiIndex):
        return [" ".join(map(str, n)) if isinstance(n, tuple) else str(n) for n in columns]
    names, group = [], ""
    for levels in columns:
        top, *lower = (_UNNAMED.sub("", str(level)) for level in levels)
        group = top or (group if _UNNAMED.match(str(levels[0])) and any(lower) else "")
        is_a_letter = len("".join(lower)) == 1 and "".join(lower).lower() in "bmnk"
        parts = lower if is_a_letter else [group, *lower]  # as with M, N and K under "Shape"
        names.append(" ".join(dict.fromkeys(filter(None, parts))))
    return names


def sheets(source: Source) -> list[Source]:
    """Each sheet that holds anything, as a file of its own."""
    whole = Source(source.path, source.data)
    try:
        texts = isolation.call(_texts, whole, extra_bytes=limits.WORKBOOK_MEMORY)
    except MemoryError:
        limit = limits.size(limits.WORKBOOK_MEMORY)
        raise source.error(f"takes more than {limit} to read, which is the limit.") from None
    filled = {title: text for title, text in texts.items() if text.strip(b',"\n')}
    if len(filled) <= 1:
        return [Source(source.path, b"".join(filled.values()))]
    return [Source(source.path / title.lstrip("/"), text) for title, text in filled.items()]


def _texts(source: Source) -> dict[str, bytes]:
    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(source.data))
        names = [
            sheet.name for sheet in book.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet
        ]
        return {name: _as_csv(_rows(book.get_sheet_by_name(name), source)) for name in names}
    except CalamineError as error:
        raise source.error(f"is a damaged or oversized workbook ({error}).") from None


def _rows(sheet: CalamineSheet, source: Source) -> list[list[str]]:
    last_row, last_column = sheet.end or (0, 0)
    check_size(source, last_row + 1, last_column + 1)
    rows = [list(map(_text, row)) for row in sheet.to_python(skip_empty_area=False)]
    # A merged cell holds for all its rows, as in the index that pandas writes.
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or []:
        for row in rows[top + 1 : bottom + 1] if left <= last_column else []:
            row[left] = rows[top][left]
    return rows


def _text(cell: Any) -> str:
    is_whole = isinstance(cell, float) and cell.is_integer()  # Excel has no integers
    return str(int(cell)) if is_whole else " ".join(str(cell).split())


def _as_csv(rows: list[list[str]]) -> bytes:
    text = io.StringIO()
    writer, width = csv.writer(text, lineterminator="\n"), 0
    for cells in rows:
        # No wider than the rows so far, so that a wider table further down is not taken for rows.
        width = max([width, *(i for i, cell in enumerate(cells, start=1) if cell)])
        if any(cells[1:]):
            writer.writerow(cells[:width])
        else:  # a title, or a log that was pasted into the first column
            text.write(cells[0] + "\n")
    return text.getvalue().encode(errors="replace")
