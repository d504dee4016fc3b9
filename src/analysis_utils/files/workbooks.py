"""The sheets of an Excel workbook as CSV, in which a line's number is its row's."""

import csv
import io
from typing import Any

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetTypeEnum

from analysis_utils.files import isolation, limits
from analysis_utils.files.sources import Source, check_size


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
        names = [own.name for own in book.sheets_metadata if own.typ == SheetTypeEnum.WorkSheet]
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
