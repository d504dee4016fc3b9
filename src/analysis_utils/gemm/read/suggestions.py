"""For a file that is not recognised: the option that would read it as GEMM timings."""

import re
from itertools import takewhile

import pandas as pd

from analysis_utils import wording
from analysis_utils.errors import Hint
from analysis_utils.files import records, scanner
from analysis_utils.files.sources import Source
from analysis_utils.files.tables import Table, key, labels, words
from analysis_utils.gemm.read import side_by_side, timings
from analysis_utils.gemm.shapes import DIMENSIONS

_PRODUCT = r"(?P<m>\d+) *[x×] *(?P<n>\d+) *[x×] *(?P<k>\d+)\b"
_NAMED_SIZE = re.compile(r"(?<!\w)([mnkMNK])([ =:]{1,9})\d+\b")
_TIMING = re.compile(r"\d *([A-Za-zµμ/]{1,10})(?![\w/])")
_NAMES_THEN_SIZES = re.compile(r"(?i)\b([mnk])[, x]+([mnk])[, x]+([mnk])\W+\d+[, x]+\d+[, x]+\d+")
_NAME_THEN_NUMBER = re.compile(r"(?<![\w/])([A-Za-z][\w/]{0,30})[ =:]+\d")
_NUMBER = r"\d[\d.eE+-]*"
_LABELLED = re.compile(
    rf"\b([A-Za-z][\w.()-]*+(?: [A-Za-z(][\w.()-]*+){{0,3}})[ =:]+{_NUMBER} *([A-Za-zµμ/]{{1,10}})"
)
_LINES_APART, _LONGEST_BLOCK = 3, 20
_NO_SIZE = re.compile(r"param|byte|flop|count|iter|seed|rank")


def patterns(source: Source) -> tuple[str, list[Hint]] | None:
    """For a log in which three sizes are followed by a timing."""
    lines = [text[:1000] for text in source.top.split("\n")[:1000]]
    for i, text in enumerate(lines):
        if not (sizes := _sizes(text)) or not (found := re.search(sizes, text)):
            continue
        rests = [text[found.end() :], *lines[i + 1 : i + _LONGEST_BLOCK]]
        expressions = _all_rivals(sizes, rests) or [
            sizes + r".*\n" * apart + ".*?" + timing
            for apart, rest in enumerate(rests[:_LINES_APART])
            for timing in _timings(rest)
        ]
        if expressions:
            before = "If k is the reduction dimension here, run again with"
            hints = [Hint(before, {"pattern": each}, " added.") for each in expressions[:8]]
            return f"Line {i + 1} has three sizes, and a timing follows.", hints
    return None


def _all_rivals(sizes: str, rests: list[str]) -> list[str]:
    """One pattern for all, if several named timings come before the next sizes. Else none."""
    expression, names, last = sizes, list[str](), 0
    subjects: set[str] = set()
    for apart, rest in enumerate(takewhile(lambda text: not re.search(sizes, text), rests)):
        for label, unit in _LABELLED.findall(rest):
            if not (stated := timings.unit_of(unit)):  # such as the E of 5.08E-06
                continue
            name = "_".join([*words(label), timings.usual_name(stated)])
            timing = timings.parse(name)
            if not timing or not timing.unit or not name.isidentifier():
                continue
            if timing.subject not in subjects:
                expression += r".*\n" * (apart - last) + rf".*?\b{re.escape(label)}[ =:]+"
                expression += f"(?P<{name}>{_NUMBER}) *{unit}"
                names, subjects, last = [*names, name], subjects | {timing.subject}, apart
    return [expression] if len(names) > 1 and side_by_side.may_be_rivals(names) else []


def _sizes(text: str) -> str | None:
    found = _NAMES_THEN_SIZES.search(text)
    if found and len(order := dict.fromkeys("".join(found.groups()).lower())) == 3:
        groups = "[, x]+".join(rf"(?P<{name}>\d+)" for name in order)
        return rf"{'[, x]+'.join(found.groups())}\W+{groups}"
    named = _NAMED_SIZE.findall(text)
    if sorted(name.lower() for name, _ in named) == sorted(DIMENSIONS):
        return ".*?".join(rf"\b{name}[ =:]+(?P<{name.lower()}>\d+)\b" for name, _ in named)
    return _PRODUCT if re.search(r"\d *[x×] *\d++ *[x×] *\d", text) else None


def _timings(text: str) -> list[str]:
    """For each number with a unit after it, or a timing's name before it. Throughputs first."""
    forms = [(unit, "", f" *{unit}") for unit in _TIMING.findall(text)]
    forms += [(name, f"{name}[ =:]+", "") for name in _NAME_THEN_NUMBER.findall(text)]
    found = []
    for written, before, after in forms:
        if (timing := timings.parse(f"time {written}")) and timing.unit and not timing.subject:
            name = timings.usual_name(timing.unit)
            found.append((not timing.is_rate, f"{before}(?P<{name}>{_NUMBER}){after}"))
    return [expression for _, expression in sorted(found, key=lambda pair: pair[0])]


def mapping(source: Source) -> tuple[str, list[Hint]]:
    """For any table with whole numbers and a further column of numbers."""
    table, has_header = _any_table(source)
    texts = {name: labels(cells.head(100)).astype(str) for name, cells in table.cells.items()}
    numeric = [name for name, column in texts.items() if column.str.match(r"[-+.]?\d").mean() > 0.5]
    if len(numeric) < 2:
        return "", []
    seen = f"It has {len(texts)} columns and no header."
    if has_header:
        seen = f"Its columns are {wording.listing(texts, limit=12)}."
    measured = [name for name in numeric if timings.parse(name)]
    measured += [name for name in numeric if not texts[name].str.isdecimal().all()]
    value = [*measured, numeric[-1]][0]
    whole = [name for name in numeric if name != value and texts[name].str.isdecimal().all()]
    sizes = [name for name in whole if not _NO_SIZE.search(key(name))]
    if not sizes or texts[sizes[0]].str.len().min() >= 10:  # a clock's readings
        return seen, []
    pairs = dict(zip(DIMENSIONS, [*sizes, "4096", "4096"], strict=False))
    is_stated = getattr(timings.parse(value), "unit", None)
    pairs |= {} if is_stated else {"time_s": value}
    option = ",".join(f"{usual}={column}" for usual, column in pairs.items())
    changes = ["your own sizes in place of 4096"] if len(sizes) < 3 else []
    changes += ["time_ms, time_us or tflops if those are no seconds"] if not is_stated else []
    ending = f" with {', and '.join(changes)}." if changes else " to read it."
    return seen, [Hint("If it holds GEMM timings, add", {"columns": option}, ending)]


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
