"""The tables that torch.utils.benchmark's Compare prints. Each cell becomes a row."""

import re
from collections.abc import Iterator

import pandas as pd

from analysis_utils.files import prefixes
from analysis_utils.files.sources import Source
from analysis_utils.files.tables import Table
from analysis_utils.runs import dropped

_TITLE = re.compile(r"\[-++ (.{0,300}?) -++\]\s*$")
_THREADS = re.compile(r"^\s*(\d++) threads: -", re.MULTILINE)
_FOOTER = re.compile(r"Times are in \w+ \((\w?s)\)")
_ENVIRONMENT = re.compile(r"\(([^()\d][^()]{0,80})\)\s")
_VALUE = re.compile(r"\d[\d.]*")  # a warning such as (! 15%) may follow
_SIZES = re.compile(
    r"(?:\b([bmnk][bmnk, x]{2,9}?) ?[=:] ?)?[(\[]?(\d+(?:(?: ?[x×] ?|, ?)\d+){2,3})"
)
_NAMED_SIZE = re.compile(r"\b([bmnk]) ?[=:] ?(\d+)")


def recognises(source: Source) -> bool:
    return " threads: -" in source.top and bool(_THREADS.search(prefixes.strip(source.top)))


def read(source: Source) -> Table:
    broken: list[int] = []
    cells = pd.DataFrame(_cells(source, broken)).fillna("")
    if not cells.columns.isin(["m", "n", "k", "shape", "size"]).any():
        raise source.error(
            "is a table of torch.utils.benchmark whose labels give no sizes of a matmul. Label the "
            "rows as in m=16, n=6144, k=4096."
        )
    cells["implementation"] = cells.environment if cells.environment.nunique() > 1 else cells.op
    for name in ("title", "environment", "threads"):
        if (values := cells.pop(name)).nunique() > 1:
            cells["op"] = (cells.op + " " + values).str.strip()
    note = "This is a table of torch.utils.benchmark, whose times are medians."
    cells = cells.set_index("line").rename_axis(None).loc[:, lambda values: (values != "").any()]
    return Table(cells, [note, *dropped(broken, "cut short")])


def _cells(source: Source, broken: list[int]) -> Iterator[dict[str, object]]:
    """`broken` gains the lines that lack cells."""
    lines = source.text.split("\n")
    footers = {i: found[1] for i, text in enumerate(lines, 1) if (found := _FOOTER.search(text))}
    about = {"title": "", "environment": "", "threads": ""}
    names: list[str] = []
    for line, whole in enumerate(lines, start=1):
        text = whole if whole.lstrip().startswith("[") and "|" in whole else prefixes.strip(whole)
        label, *values = (cell.strip() for cell in text.split("|"))
        if title := _TITLE.search(whole):
            about, names = about | {"title": title[1], "environment": ""}, []
        elif threads := _THREADS.match(text):
            about["threads"] = f"({threads[1]} threads)"
        elif values and not names:
            names = values
        elif values and len(values) != len(names):
            broken.append(line)
        elif values:
            if environment := _ENVIRONMENT.match(label):  # printed on its first row only
                about["environment"], label = environment[1], label[environment.end() :].strip()
            unit = next((unit for end, unit in footers.items() if end > line), "")
            for name, cell in zip(names, values, strict=True):
                if value := _VALUE.match(cell):
                    time = f"{value[0]} {unit}".strip()
                    yield {"line": line, "time": time} | about | _shape(label, name)


def _shape(row: str, column: str) -> dict[str, str]:
    """The sizes are in the label of the row or of the column. The other names the operation."""
    for label, op in ((row, column), (column, row)):
        if sizes := _sizes(label.lower()):
            return sizes | {"op": op}
    return {"op": column}


def _sizes(label: str) -> dict[str, str]:
    if found := _SIZES.search(label):
        order, numbers = re.findall("[bmnk]", found[1] or ""), re.findall(r"\d+", found[2])
        is_ordered = len(order) == len(numbers)
        return dict(zip(order, numbers, strict=True)) if is_ordered else {"shape": found[2]}
    return {"size": label} if label.isdecimal() else dict(_NAMED_SIZE.findall(label))
