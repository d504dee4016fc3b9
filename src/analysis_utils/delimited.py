"""Delimited text as people save it: any separator, title rows, blank rows, decimal commas."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import pandas as pd

from analysis_utils import wording
from analysis_utils.sources import Source

_SEPARATORS = ",;\t|"
_HEADER_SEARCH_LINES = 100
_SUMMARY_WORDS = {"total", "totals", "grand total", "subtotal"}
_GROUPED = {
    ",": r"[+-]?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d*)?",
    ".": r"[+-]?[1-9]\d{0,2}(?:\.\d{3})+(?:,\d*)?",
}
SECONDS_PER = {
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1.0),
    **dict.fromkeys(["ms", "msec", "millis", "millisecond", "milliseconds"], 1e-3),
    **dict.fromkeys(["us", "µs", "μs", "usec", "micros", "microsecond", "microseconds"], 1e-6),
    **dict.fromkeys(["ns", "nsec", "nanos", "nanosecond", "nanoseconds"], 1e-9),
}


@dataclass(frozen=True)
class Header:
    line: int
    separator: str
    names: list[str]


def words(name: str) -> list[str]:
    """The words of a column's name: "Time (us)", "time_us" and "timeUs" are all alike."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", name).lower())


def find_header(source: Source, is_header: Callable[[list[str]], bool]) -> Header | None:
    top = source.text[:100_000].split("\n")[:_HEADER_SEARCH_LINES]
    for line, text in enumerate(top, start=1):
        for separator in sorted(_SEPARATORS, key=text.count, reverse=True):
            names = [name.strip() for name in next(_reader(text, separator), [])]
            if len(names) > 1 and is_header(names):
                return Header(line, separator, names)
    return None


def read_cells(source: Source, header: Header) -> tuple[pd.DataFrame, list[str]]:
    """The text of every cell under the header, indexed by line number, and notes."""
    named = [name for name in header.names if name]
    if repeated := sorted({name for name in named if named.count(name) > 1}):
        raise source.error(f"two columns are called {wording.listing(repeated)}.", header.line)
    width = max(i for i, name in enumerate(header.names) if name) + 1
    rows: dict[int, list[str]] = {}
    short, headers = [], []
    for line, cells in _rows(source, header):
        if any(cells[len(header.names) :]):
            cause = f"has {len(cells)} cells, but the header has {len(header.names)}"
            raise source.error(f"{cause}. Is a separator inside a value not quoted?", line)
        if cells[:width] == header.names[:width]:
            headers.append(line)
        elif len(cells) < width:
            short.append(line)
        else:
            rows[line] = cells[:width]

    notes = []
    if rows and _SUMMARY_WORDS & {cell.lower().rstrip(":") for cell in rows[max(rows)]}:
        notes.append(f"Dropped line {rows.popitem()[0]}: it sums up the rows above it.")
    if headers:
        notes.append(f"Skipped the repeated header on {wording.lines(headers)}.")
    if short:
        notes.append(f"Dropped {wording.lines(short)}: cut short, or no row of the table.")
    table = pd.DataFrame(list(rows.values()), list(rows), header.names[:width], dtype=str)
    return table[named], notes


def _reader(text: str, separator: str) -> Iterator[list[str]]:
    return csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)


def _rows(source: Source, header: Header) -> Iterator[tuple[int, list[str]]]:
    body = "".join(source.text.split("\n", header.line)[header.line :])
    line = header.line + 1
    try:
        for cells in _reader(body, header.separator):
            spanned = sum(cell.count("\n") for cell in cells)
            if any(cell.count(header.separator) >= len(header.names) for cell in cells) and spanned:
                raise source.error("a quote opens here and swallows the rows after it.", line)
            if any(stripped := [cell.strip() for cell in cells]):
                yield line, stripped
            line += 1 + spanned
    except csv.Error as error:
        raise source.error(f"is not a valid table ({error}).", line) from None


def numbers(cells: pd.Series, source: Source, whole: bool = False) -> pd.Series:
    """A column of text as floats, NaN where a cell holds no number.

    The column as a whole decides whether a comma marks decimals or thousands. With `whole`,
    the values are counts, so "4,096" and "4.096" can only be thousands.
    """
    text = (
        cells.str.normalize("NFKC").str.replace("[ '\u2019]", "", regex=True).str.replace("−", "-")
    )
    if whole:
        grouped = text.str.fullmatch(r"[1-9]\d{0,2}(?:[.,]\d{3})+")
        text = text.mask(grouped, text.str.replace("[.,]", "", regex=True))
    numeric = text[text.str.fullmatch(r"[+-]?[\d.,]+(?:[eE][+-]?\d+)?")]
    with_comma = numeric[numeric.str.contains(",")]
    if not with_comma.empty:
        if not with_comma.str.fullmatch(_GROUPED[","]).all():
            grouped = text.str.fullmatch(_GROUPED["."])
            text = text.mask(grouped, text.str.replace(".", "")).str.replace(",", ".")
        elif numeric.str.contains(r"\.|,.*,").any():
            text = text.str.replace(",", "")
        else:
            raise source.error(
                f"in {with_comma.iloc[0]!r} (column {cells.name}) the comma may mark decimals or "
                "thousands. Save the table with decimal points and no thousands separators.",
                with_comma.index[0],
            )
    return pd.to_numeric(text, errors="coerce").astype(float)
