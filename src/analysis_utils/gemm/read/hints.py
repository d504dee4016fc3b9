"""For a file that is not recognised: the option that would read it as GEMM timings."""

import re
import shlex

import pandas as pd

from analysis_utils import wording
from analysis_utils.files import records, scanner
from analysis_utils.files.sources import Source
from analysis_utils.files.tables import Table, labels
from analysis_utils.gemm.read import timings
from analysis_utils.gemm.shapes import DIMENSIONS

_PRODUCT = r"(?P<m>\d+) *[x×] *(?P<n>\d+) *[x×] *(?P<k>\d+)\b"
_NAMED_SIZE = re.compile(r"(?<!\w)([mnkMNK])([ =:]{1,9})\d+\b")
_TIMING = re.compile(r"\d *([A-Za-zµμ/]{1,10})(?![\w/])")
_LINES_APART = 3


def pattern(source: Source) -> str | None:
    """For a log in which three sizes are followed by a number with a unit."""
    lines = [text[:1000] for text in source.top.split("\n")[:1000]]
    for i, text in enumerate(lines):
        if not (sizes := _sizes(text)) or not (found := re.search(sizes, text)):
            continue
        for apart, rest in enumerate([text[found.end() :], *lines[i + 1 : i + _LINES_APART]]):
            if timing := _timing(rest):
                option = shlex.quote(sizes + r".*\n" * apart + ".*?" + timing)
                return (
                    f"Line {i + 1} has three sizes, and a timing follows. If k is the reduction "
                    f"dimension here, run again with --pattern {option} added."
                )
    return None


def _sizes(text: str) -> str | None:
    named = _NAMED_SIZE.findall(text)
    if sorted(name.lower() for name, _ in named) == sorted(DIMENSIONS):
        return ".*?".join(rf"\b{name}[ =:]+(?P<{name.lower()}>\d+)\b" for name, _ in named)
    return _PRODUCT if re.search(r"\d *[x×] *\d++ *[x×] *\d", text) else None


def _timing(text: str) -> str | None:
    found = (timings.parse(f"time {written}") for written in _TIMING.findall(text))
    stated = [timing for timing in found if timing and timing.unit and not timing.subject]
    if not (best := max(stated, key=lambda timing: timing.is_rate, default=None)):
        return None
    name = best.unit if best.is_rate else f"time_{best.unit}"
    return rf"(?P<{name}>\d[\d.e+-]*) *{best.column.removeprefix('time ')}"


def mapping(source: Source) -> str | None:
    """For any table with whole numbers and a further column of numbers."""
    table, has_header = _any_table(source)
    texts = {name: labels(cells.head(100)).astype(str) for name, cells in table.cells.items()}
    numeric = [name for name, column in texts.items() if column.str.match(r"[-+.]?\d").mean() > 0.5]
    if len(numeric) < 2:
        return None
    measured = [name for name in numeric if timings.parse(name)]
    measured += [name for name in numeric if not texts[name].str.isdecimal().all()]
    value = [*measured, numeric[-1]][0]
    sizes = [name for name in numeric if name != value and texts[name].str.isdecimal().all()]
    if not sizes:
        return None
    pairs = dict(zip(DIMENSIONS, [*sizes, "4096", "4096"], strict=False))
    is_stated = getattr(timings.parse(value), "unit", None)
    pairs |= {} if is_stated else {"time_s": value}
    option = shlex.quote(",".join(f"{usual}={column}" for usual, column in pairs.items()))
    seen = f"It has {len(texts)} columns and no header."
    if has_header:
        seen = f"Its columns are {wording.listing(texts, limit=12)}."
    changes = ["your own sizes in place of 4096"] if len(sizes) < 3 else []
    changes += ["time_ms, time_us or tflops if those are no seconds"] if not is_stated else []
    ending = f" with {', and '.join(changes)}." if changes else " to read it."
    return f"{seen} If it holds GEMM timings, add --columns {option}{ending}"


def _any_table(source: Source) -> tuple[Table, bool]:
    """The start of the file as a table, and whether that names its columns."""
    if source.frame is not None:
        return Table(source.frame), True
    top = Source(source.path, "\n".join(source.top.split("\n")[:200]).encode())
    if records.json_keys(top):
        return records.read_json(top, lambda names: True), True
    if not (unnamed := scanner.no_header(top)):
        return Table(pd.DataFrame()), False
    (rows,) = scanner.tables(top, unnamed)
    lines, width = top.text.split("\n"), rows.cells.shape[1]
    above = [
        line
        for line in range(1, min(rows.cells.index, default=1))
        if re.search(r"\w", lines[line - 1])
    ]
    header = above and scanner.header_at(lines, above[-1], lambda names: len(set(names)) == width)
    if not header:
        return rows, False
    return Table(rows.cells.set_axis(list(dict.fromkeys(filter(None, header.names))), axis=1)), True
