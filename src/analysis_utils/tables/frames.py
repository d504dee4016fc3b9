"""Tables that are no text: Parquet files, Excel workbooks and DataFrames."""

import csv
import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from analysis_utils import limits
from analysis_utils.errors import InputError
from analysis_utils.sources import Source
from analysis_utils.tables.cells import check_names, check_size


def opened(source: Source) -> list[Source]:
    """A Parquet file as a frame, each sheet of a workbook as CSV, and any other file as it is."""
    if source.head.startswith(b"PK\x03\x04"):  # `archives` has unpacked any other zip file
        return _sheets(source)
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
    names = [" ".join(map(str, n)) if isinstance(n, tuple) else str(n) for n in frame.columns]
    names = [name.strip() or f"column {i}" for i, name in enumerate(names, start=1)]
    check_names(source, names)
    frame = frame.set_axis(names, axis=1).set_axis(pd.RangeIndex(1, len(frame) + 1))
    for name in frame.select_dtypes("timedelta"):
        frame[name] = (frame[name] / pd.Timedelta(1, "s")).map("{} s".format)
    return Source(path, b"", frame)


def _sheets(source: Source) -> list[Source]:
    import openpyxl

    try:
        with warnings.catch_warnings(action="ignore"):  # about styles, which do not matter here
            book = openpyxl.load_workbook(io.BytesIO(source.data), read_only=True, data_only=True)
            texts = {sheet.title: _as_csv(sheet, source) for sheet in book.worksheets}
    except InputError:
        raise
    except Exception as error:  # openpyxl lets through whatever its parts raise
        raise source.error(f"is a damaged workbook ({error}).") from None
    filled = {title: text for title, text in texts.items() if text.strip(b',"\n')}
    if len(filled) <= 1:
        return [Source(source.path, b"".join(filled.values()))]
    return [Source(source.path / title.lstrip("/"), text) for title, text in filled.items()]


def _as_csv(sheet: Any, source: Source) -> bytes:
    """A line for each row, so that a line number is the row's number in Excel."""
    sheet.reset_dimensions()  # the stated ones can be wrong, or span the whole sheet
    text = io.StringIO()
    merged, spans = _merged_down(sheet), dict[int, tuple[int, str]]()
    writer, width = csv.writer(text, lineterminator="\n"), 0
    for count, row in enumerate(sheet.iter_rows(values_only=True), start=1):
        cells = ["" if cell is None else " ".join(str(cell).split()) for cell in row]
        for column, last in merged.get(count, {}).items():
            spans[column] = (last, cells[column] if column < len(cells) else "")
        for column, (last, value) in spans.items():
            if count <= last and column < len(cells):
                cells[column] = value
        filled = max((i for i, cell in enumerate(cells, start=1) if cell), default=0)
        width = max(width, filled)
        check_size(source, count, max(width, 1))
        if filled == 1:  # a log, pasted into the first column
            text.write(cells[0] + "\n")
        else:
            writer.writerow(cells[:filled] + [""] * (width - filled) if filled else [])
        if text.tell() > limits.FILE_BYTES:
            raise source.error(f"unpacks to more than {limits.size(limits.FILE_BYTES)}.")
    return text.getvalue().encode(errors="replace")


def _merged_down(sheet: Any) -> dict[int, dict[int, int]]:
    """By first row and column, the last row of each merged range, as pandas makes for an index."""
    from openpyxl.utils import column_index_from_string

    with sheet._get_source() as xml:  # a read-only sheet does not list them itself
        found = re.findall(
            rb'mergeCell ref="([A-Z]{1,2})(\d{1,7}):[A-Z]{1,3}(\d{1,7})"', xml.read()
        )
    merged: dict[int, dict[int, int]] = {}
    for column, first, last in found:
        merged.setdefault(int(first), {})[column_index_from_string(column.decode()) - 1] = int(last)
    return merged
