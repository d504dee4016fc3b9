"""The log of mamf-finder, from Stas Bekman's Machine Learning Engineering book."""

import re

import pandas as pd

from analysis_utils.files import records
from analysis_utils.files.sources import Source
from analysis_utils.files.tables import Table
from analysis_utils.runs import dropped

# What follows "best:" is the record so far, and no measurement of this shape.
_ROW = re.compile(
    r"\d \|[^|@\n]{0,80}?(?<![\d.])(?:(?P<median>[\d.]++)\(median\)[^|@\n]{0,40}"
    r"|(?P<fastest>[\d.]++) TFLOPS )@ (?P<a>\d++)x(?P<b>\d++)x(?P<c>\d++) *+\| best"
)
_BEGUN = re.compile(r"^ *+\d++ \|", re.MULTILINE)
_STATED = {
    "dtype": re.compile(r"\*\* Dtype: (?:torch\.)?(\w+)"),
    "device": re.compile(r"DeviceProperties\(name='([^'\n]{1,80})'"),
}


def recognises(source: Source) -> bool:
    return "| best" in source.top and bool(_ROW.search(source.top))


def read(source: Source) -> Table:
    found = list(records.matches(source, _ROW))
    cells = pd.DataFrame([_row(match) for _, match in found], [line for line, _ in found])
    for name, expression in _STATED.items():
        if stated := {line: match[1] for line, match in records.matches(source, expression)}:
            latest = pd.Series(stated).reindex(cells.index, method="ffill")
            cells[name] = latest.fillna("").to_numpy()
    note = "This is mamf-finder's log. Took each shape's median, and not the best so far."
    if found[0][1]["fastest"]:
        note = (
            "This is an early mamf-finder's log, with each shape's fastest call. It multiplies "
            "M × N by N × K, so its N is k here."
        )
    lines = enumerate(source.text.split("\n"), start=1)
    begun = {line for line, text in lines if _BEGUN.match(text)}
    return Table(cells, [note, *dropped(begun - set(cells.index), "truncated or garbled")])


def _row(match: re.Match[str]) -> dict[str, str]:
    m, second, third = match.group("a", "b", "c")
    if match["median"]:
        return {"m": m, "n": second, "k": third, "tflops": match["median"], "contiguous": "kkn"}
    return {"m": m, "n": third, "k": second, "tflops": match["fastest"], "contiguous": "knn"}
