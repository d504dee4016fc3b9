"""Any table of GEMM timings: m, n, k, and a time or a throughput."""

import re
from dataclasses import replace

import pandas as pd

from analysis_utils import wording
from analysis_utils.errors import InputError
from analysis_utils.gemm.formats import (
    aiconfigurator,
    columns,
    cutlass,
    rocm,
    timings,
    triton,
    tunableop,
)
from analysis_utils.gemm.formats.timings import Timing
from analysis_utils.gemm.shapes import DIMENSIONS, SIZES, flops
from analysis_utils.sources import Source
from analysis_utils.tables import delimited, json_records
from analysis_utils.tables.cells import IsHeader, Table, labels, numbers, one_spelling
from analysis_utils.tables.names import key

_TOOLS = (tunableop, cutlass, rocm)
_LABELS = ["op", "library", "dtype", "layout", "device", "kernel", "grid"]


def recognises(source: Source, mapping: dict[str, str]) -> bool:
    is_header = _header_test(mapping)
    if source.frame is not None:
        return bool(mapping) or is_header(list(source.frame))
    return (
        any(tool.recognises(source) for tool in _TOOLS)
        or delimited.find_header(source, is_header) is not None
        or is_header(json_records.numeric_keys(source))
        or triton.recognises(source, is_header, mapping)
    )


def _header_test(mapping: dict[str, str]) -> IsHeader:
    mapped = {key(own) for own in mapping.values() if not own.isdecimal()}

    def is_header(names: list[str]) -> bool:
        if any('":' in name for name in names):  # JSON, cut at its commas
            return False
        sizes = columns.by_role(names).keys() & {*DIMENSIONS}
        is_mapped = not mapped.isdisjoint(map(key, names))
        is_timed = any(map(timings.parse, names))
        return len(sizes) == 3 or is_mapped or (sizes >= {"m", "n"} and is_timed)

    return is_header


def _find(source: Source, mapping: dict[str, str]) -> Table:
    is_header = _header_test(mapping)
    if source.frame is not None:
        return Table(source.frame)
    if tool := next((tool for tool in _TOOLS if tool.recognises(source)), None):
        return tool.read(source)
    if is_header(json_records.numeric_keys(source)):
        return json_records.read(source)
    if header := delimited.find_header(source, is_header):
        return delimited.read(source, header)
    return triton.read(source, is_header, mapping)


def read(
    source: Source, mapping: dict[str, str], unit: str | None
) -> tuple[pd.DataFrame, list[str]]:
    found = _find(source, mapping)
    if found.cells.empty:
        raise source.error(" ".join(["holds no GEMM measurement.", *found.notes]))
    chosen, taken = columns.mapped(found, mapping, source)
    for dialect in (cutlass, aiconfigurator):
        found = dialect.translated(found, source)
    others = [name for name in found.cells if name not in taken and name not in chosen]
    roles = columns.by_role(others) | {role: [role] for role in chosen}
    found = replace(
        found,
        cells=pd.concat([chosen, found.cells[others]], axis=1),
        open_end=next((u for u, own in mapping.items() if own == found.open_end), found.open_end),
    )
    table, used, notes = _shapes(found, roles, source)

    spare = [name for name in others if name not in used]
    named = [name for name in chosen if timings.parse(name)]
    if not named and not unit:
        unit, why = triton.unit(found, spare, flops(table), source)
        notes += why
    measured = timings.choose(found, named or spare, unit, source)
    parts = [_timed(table, found, timing, len(measured) > 1, source) for timing in measured]
    spare = [name for name in spare if name not in {timing.column for timing in measured}]
    if len(measured) == 1:
        notes += _contradictions(parts[0], found, spare, source)
        notes += _hidden_differences(table, found, spare)
    if found.open_end in [timing.column for timing in measured] and _is_cut(found):
        notes.append(f"Dropped line {table.line.iloc[-1]}: the file seems truncated inside it.")
        parts = [part.iloc[:-1] for part in parts]
    table = pd.concat(parts).sort_values("line", kind="stable")
    return table, [_reading(measured, mapping, spare, source), *found.notes, *notes]


def _shapes(
    found: Table, roles: dict[str, list[str]], source: Source
) -> tuple[pd.DataFrame, list[str], list[str]]:
    """Everything but the timing, the columns that it came from, and notes."""
    cells = found.cells
    if missing := [name for name in DIMENSIONS if name not in roles]:
        raise source.error(
            f"has no column {wording.listing(missing, 'or')}. It has "
            f"{wording.listing(cells.columns, limit=30)}. Map a column or give a size, as in "
            f"--columns {missing[0]}=NAME or --columns {missing[0]}=4096.",
            found.header_line,
        )
    table = pd.DataFrame({"op": "", "batch": 1.0, "line": cells.index}, index=cells.index)
    used, notes = [], []
    for role in filter(roles.get, SIZES):
        first, *rivals = roles[role]
        if twins := [name for name in rivals if key(name) == key(first)]:
            cause = f"{first} and {twins[0]} could each be {role}. Pick one"
            raise source.error(f"{cause}: --columns {role}={first}.", found.header_line)
        sizes = numbers(cells[first], source, whole=True)
        if role != "batch" or sizes.notna().any():  # B may also be the second matrix
            table[role] = sizes.mask(labels(cells[first]) == "", 1) if role == "batch" else sizes
            used.append(first)
    for role in filter(roles.get, _LABELS):
        table[role], own = _label(cells, roles[role], role)
        used += own
    if table.op.nunique() > max(30, 0.9 * len(table.drop_duplicates(SIZES))):
        notes.append(f"Ignored {roles['op'][0]}: it names single shapes, and no operations.")
        table["op"] = ""
    if "library" in table and (library := table.pop("library")).nunique() > 1:
        table["op"] = (table.op + " " + library).str.strip()
    return table, used, notes


def _label(cells: pd.DataFrame, names: list[str], role: str) -> tuple[pd.Series, list[str]]:
    """The first column's text. Any other is added only if it tells rows apart that share that."""
    label, used = one_spelling(labels(cells[names[0]])), names[:1]
    if role == "layout" and len(names) == 2 and all("trans" in key(name) for name in names):
        letters = {"false": "N", "0": "N", "true": "T", "1": "T"}
        first, second = (labels(cells[name]).str.lower().replace(letters) for name in names)
        return (first + second).str.upper(), names
    for name in names[1:] if role not in ("op", "kernel") else ():
        other = one_spelling(labels(cells[name]))
        if other.groupby(label.to_numpy()).nunique().max() > 1:
            label = (label + "/" + other).str.strip("/")
            used.append(name)
    return label, used


def _timed(
    table: pd.DataFrame, found: Table, timing: Timing, is_named: bool, source: Source
) -> pd.DataFrame:
    op = (table.op + " " + timing.subject).str.strip() if is_named else table.op
    tflops = timings.tflops(found, timing, flops(table), source)
    timed = table.assign(op=op.replace("", "gemm"), tflops=tflops)
    # Beside other columns, an empty cell only says that this one was not timed.
    return timed[(labels(found.cells[timing.column]) != "").to_numpy()] if is_named else timed


def _reading(
    measured: list[Timing], mapping: dict[str, str], unused: list[str], source: Source
) -> str:
    names = wording.listing(mapping.get(timing.column, timing.column) for timing in measured)
    text = f"Took the timings from the column {names}, and k as the reduction dimension."
    if len(measured) > 1:
        text = f"Took each of {names} for the timings of one operation, and k as the reduction "
        text += "dimension."
    if source.frame is not None:
        text += " A line is a row, counted from 1."
    return text + (f" Not used: {wording.listing(unused)}." if unused else "")


def _contradictions(
    table: pd.DataFrame, found: Table, spare: list[str], source: Source
) -> list[str]:
    """A second timing that is off by a factor betrays a wrong unit, or a missing batch."""
    for timing in filter(None, map(timings.parse, spare)):
        if timing.unit and not timing.subject and timing.rank < 2:
            try:
                other = timings.tflops(found, timing, flops(table), source)
            except InputError:  # an ambiguous comma, in a column that is not needed
                continue
            ratio = (other / table.tflops).where(lambda r: r.between(1e-12, 1e12)).median()
            if abs(ratio - 1) > 0.25:
                return [
                    f"The column {timing.column} implies {wording.number(ratio)} times that "
                    "throughput, so one of the two is wrong, or the table lacks a batch size."
                ]
    return []


def _hidden_differences(table: pd.DataFrame, found: Table, spare: list[str]) -> list[str]:
    """Rows of one shape count as repeats, unless a column that we do not know says otherwise."""
    shape = table.groupby(list(table.columns.drop("line")), dropna=False).ngroup().to_numpy()
    if shape.max() + 1 == len(table):
        return []
    differing = [
        name
        for name in spare
        if not re.search("rep|run|trial|iter|seed|sample|problem", key(name))
        and (own := labels(found.cells[name])).nunique() <= min(8, len(table) / 4)
        and (own.groupby(shape).nunique() > 1).mean() > 0.25
    ]
    if not differing:
        return []
    return [
        f"Took rows that differ only in {wording.listing(differing, 'or')} for repeats. To analyse "
        f"them apart, use --columns op={differing[0]}."
    ]


def _is_cut(found: Table) -> bool:
    """A file that stops inside its last number leaves a shorter number than all the others."""
    decimals = labels(found.cells[found.open_end]).str.extract(r"[.,](\d+)")[0].fillna("").str.len()
    before, last = decimals.iloc[:-1], decimals.iloc[-1]
    is_fixed = len(before) >= 10 and before.nunique() == 1
    return len(before) > 0 and last < before.min() and (last == 0 or is_fixed)
