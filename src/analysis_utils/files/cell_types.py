"""Columns of unknown meaning: numbers where every filled cell is one, and else text."""

import re
from contextlib import suppress

import pandas as pd
import pyarrow as pa

from analysis_utils.errors import InputError
from analysis_utils.files.sources import Source
from analysis_utils.files.tables import BLANKS, SECONDS_PER, labels, numbers

# As nvidia-smi and spreadsheets write it.
_MISSING = BLANKS | {"[n/a]", "[not supported]", "#n/a", "#div/0!", "#value!", "<na>"}
_GAP = "[ '\u2019\xa0\u202f]"
_NUMBER = rf"[-+−]?(?:\d{{1,3}}(?:{_GAP}\d{{3}})+[.,]?\d*|[.,]?\d[\d.,]*(?:[eE][-+]?\d+)?)"
_UNIT = r"[A-Za-zµμ°℃%×/]{0,12}"
_QUANTITY = rf"^({_NUMBER}){_GAP}?({_UNIT})$"
_MULTIPLES = {"k", "K", "M"}
_FIRST_ROWS = 100
# Nobody writes "about 4" with three decimals.
_THOUSANDS = re.compile(r"^[-+−]?\d{1,3}(?:,\d{3})+\.\d|^[~≈] ?[1-9]\d{0,2},000(?!\d)", re.M)


def typed(cells: pd.Series, source: Source, decimal_mark: str = "") -> pd.Series:
    """Never an error. A unit that all the cells share is left out, as in 1410 MHz or 65%.

    `decimal_mark` is that of the table's other numbers, if they show one.
    """
    if cells.dtype.kind in "iuf":
        is_whole = cells.dtype.kind == "i" and cells.notna().all()
        return cells.astype("int64") if is_whole else numbers(cells, source)
    if isinstance(cells.dtype, pd.StringDtype) and (plain := _plain_numbers(cells)) is not None:
        return plain
    texts = labels(cells).astype(str)
    is_filled = ~texts.str.lower().isin(_MISSING).to_numpy()
    values = _quantities(texts[is_filled], source, decimal_mark)
    if values is None:
        return texts
    if is_filled.all():
        return values
    return values.set_axis(is_filled.nonzero()[0]).reindex(range(len(cells))).set_axis(cells.index)


def decimal_mark(cells: pd.DataFrame) -> str:
    """A point or a comma, if the first rows show which; else empty."""
    text = "\n".join(cell for name in cells for cell in labels(cells[name].head(_FIRST_ROWS)))
    # Exactly three digits after the mark could also be thousands.
    decimals = re.findall(
        r"^[-+−~≈]?(?:\d+([.,])(?:\d{1,2}|\d{4,})|0([.,])\d+)(?![\d.,])", text, re.M
    )
    marks = {first or second for first, second in decimals}
    if _THOUSANDS.search(text):
        marks.add(".")
    return marks.pop() if len(marks) == 1 else ""


def of_one_type(column: pd.Series) -> pd.Series:
    """For a column that joins several tables: text throughout, if it is text in any."""
    if column.dtype.kind in "iuf":
        return column
    if column.dtype == object:
        column = column.map(_as_text, na_action="ignore")
    return column.fillna("").astype(str)


def _as_text(cell: object) -> str:
    return str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell)


def _plain_numbers(texts: pd.Series) -> pd.Series | None:
    """The usual case, at Arrow's speed."""
    cells, values = pa.array(texts), None
    with suppress(pa.ArrowInvalid):
        values = cells.cast(pa.float64())
        values = cells.cast(pa.int64())  # only now, since this alone would read 0x80 as 128
    return None if values is None else pd.Series(values.to_pandas().to_numpy(), texts.index)


def _quantities(texts: pd.Series, source: Source, decimal_mark: str) -> pd.Series | None:
    if texts.empty:
        return pd.Series([], dtype=float)
    if (plain := _plain_numbers(texts)) is not None:
        return plain
    if not texts.str.fullmatch(_QUANTITY).all():
        return None
    digits, units = (texts.str.replace(_QUANTITY, part, regex=True) for part in (r"\1", r"\2"))
    values = _plain_numbers(digits)
    if values is None:
        values = _with_commas(digits, source, decimal_mark)
    distinct = set(units.unique())
    if values is None or values.isna().any() or distinct & _MULTIPLES:
        return None
    if len(distinct) == 1:
        return values
    if distinct <= SECONDS_PER.keys():  # as in 950 us and 1.2 ms; the commoner unit is kept
        return values * (units.map(SECONDS_PER).to_numpy(float) / SECONDS_PER[units.mode()[0]])
    return None


def _with_commas(digits: pd.Series, source: Source, decimal_mark: str) -> pd.Series | None:
    is_a_list = digits.str.contains(r",(?:\d{1,2}|\d{4,})$").any() and decimal_mark == "."
    if is_a_list:  # such as a tile of 128,64
        return None
    try:
        return numbers(digits, source)
    except InputError:  # 1,410 may have decimals or thousands
        if not decimal_mark:
            return None
        return numbers(digits.str.replace(",", "." if decimal_mark == "," else ""), source)
