"""Where in a file its tables of GEMM timings are."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from analysis_utils.errors import InputError
from analysis_utils.files import records, scanner
from analysis_utils.files.sources import Source
from analysis_utils.files.tables import IsHeader, Table, key
from analysis_utils.gemm.read import (
    captions,
    columns,
    cutlass,
    key_averages,
    mamf,
    rocm,
    sideways,
    squares,
    stacked_headers,
    timings,
    torch_compare,
    tunableop,
)
from analysis_utils.gemm.shapes import DIMENSIONS

_TOOLS = (tunableop, cutlass, rocm, mamf, torch_compare, key_averages)
_A_SHAPE = re.compile(
    r"\d ?[x×*] ?[\d,]{1,12} ?[x×*] ?\d|[(\[|\"] *\d{1,12}(?:, *\d{1,12}){2,3} *[)\]|\"]|\d³"
)
_A_TIME = re.compile(r"\d ?[mnuµμ]?s\b")
_ANY_SIZE = [*DIMENSIONS, "size", "batch"]
_MOST_NAMES = 8
"""One size among more names than this may be a model's, in a log of its training."""
_OF_TRAINING = re.compile("loss|^lr$|learningrate|epoch|step|grad|ppl|layers|params|tokens|mfu")
_SHORT_RATE = r"[\d(] ?(?-i:[TG]F)\b"
_A_RATE = re.compile(rf"flop|ops|[tg]f.s|{_SHORT_RATE}", re.IGNORECASE)
_FLOP_RATE = re.compile(rf"[tg]flop(?:s|/s)|tf/s|{_SHORT_RATE}", re.IGNORECASE)

Reader = Callable[[], list[Table]]


@dataclass(frozen=True)
class TableOptions:
    """What the user has said about a table."""

    mapping: dict[str, str]
    unit: str | None = None
    pattern: re.Pattern[str] | None = None


def has_table(source: Source, options: TableOptions, is_settled: bool) -> bool:
    """Once the kind is settled, any size beside a timing will do."""
    return _reader(source, options, is_settled) is not None


def with_a_lone_size(source: Source, options: TableOptions) -> tuple[Table, str] | None:
    """The start of a table that times one size, and that size's column."""
    if source.frame is None:
        if not re.search(r"(?i)size|dim|matrix|shape|\bn\b", source.top):
            return None
        source = _top(source)
    elif not squares.lone_size(columns.by_role(source.frame)):
        return None
    try:
        table = find_tables(source, options)[0]
    except InputError:  # another kind's reader may know better
        return None
    name = squares.lone_size(columns.by_role(table.cells))
    return (table, name) if name and not table.cells.empty else None


def has_squares(source: Source, options: TableOptions) -> bool:
    """Whether a table's one size, beside times alone, is shown to be the side of squares."""
    if not (found := with_a_lone_size(source, options)):
        return False
    table, name = found
    title = table.titles.get(table.header_line or 0, [])
    unit = options.unit or captions.facts(title[-3:]).get("unit")
    return squares.are_cubes(table.cells[name]) or squares.are_shown(table, name, unit, source)


def _top(source: Source) -> Source:
    """A long log of requests is not read twice."""
    if len(source.top) >= len(source.text):
        return source
    return Source(source.path, source.top.rpartition("\n")[0].encode())


def find_tables(source: Source, options: TableOptions) -> list[Table]:
    if read := _reader(source, options, is_settled=True):
        return read()
    raise source.error("holds no GEMM measurement.")


def _reader(source: Source, options: TableOptions, is_settled: bool) -> Reader | None:
    """How to read the file, by the first layout that fits."""
    if pattern := options.pattern:
        return lambda: [records.read_matches(source, pattern)]
    if source.frame is None and (tool := next((t for t in _TOOLS if t.recognises(source)), None)):
        return lambda: [tool.read(source)]
    if (frame := source.frame) is not None and options.mapping:
        return lambda: [Table(frame)]
    own_names = [name for name in options.mapping.values() if not name.isdecimal()]
    if read := _by_header(source, _whole_header(source, own_names)):
        return read
    if columns.is_by_position(options.mapping) and (unnamed := scanner.no_header(source)):
        return lambda: scanner.tables(source, unnamed)
    is_asked_for = is_settled or bool(options.mapping)
    turned = sideways.find(source, options.unit)
    if turned and (is_asked_for or turned[1] in timings.TFLOPS_PER):
        return lambda: sideways.tables(source, *turned)
    text = source.top if source.frame is None else " ".join(source.frame)
    if not (is_settled or options.unit or _A_RATE.search(text) or captions.state_sizes(text)):
        return None
    return _by_header(source, _partial_header(source, options, is_settled))


def _by_header(source: Source, is_header: IsHeader) -> Reader | None:
    if (frame := source.frame) is not None:
        return (lambda: [Table(frame)]) if is_header(list(frame)) else None
    if is_header(records.json_keys(source)):
        return lambda: [records.read_json(source, is_header)]
    if header := scanner.find_header(source, is_header):
        return lambda: stacked_headers.tables(source, header, is_header)
    if records.has_keyed_rows(
        source, lambda names: is_header(names) and any(map(timings.is_any, names))
    ):
        return lambda: [records.read_keyed(source, is_header)]
    return None


def _are_values(names: list[str]) -> bool:
    """As when a line of JSON is cut at its commas."""
    return any(re.search(r"[\"'] ?:|=|: +\d", columns.ALL_EQUAL.sub("", n)) for n in names)


def _whole_header(source: Source, own_names: list[str]) -> IsHeader:
    mapped = set(map(key, own_names))
    sample = source.top if source.frame is None else source.frame.head(20).to_csv()
    has_shapes = bool(_A_SHAPE.search(sample))
    is_json = bool(records.json_keys(source))  # where a list of sizes would pass for a column
    has_units = has_shapes and (bool(_FLOP_RATE.search(sample)) or captions.state_a_unit(sample))

    def is_header(names: list[str]) -> bool:
        if _are_values(names):
            return False
        roles = columns.by_role(names).keys()
        if roles >= {*DIMENSIONS} or not mapped.isdisjoint(map(key, names)):
            return True
        if has_shapes and columns.LISTED in roles and not is_json:
            return True
        is_partial = roles >= {"m", "n"} or columns.LISTED in roles
        if has_shapes and "shape" in roles:
            return has_units or any(map(timings.is_any, names))
        is_partial |= any({*roles, *columns.paired_sizes(n)} >= {*DIMENSIONS} for n in names)
        return is_partial and any(map(timings.is_any, names))

    return is_header


def _partial_header(source: Source, options: TableOptions, is_settled: bool) -> IsHeader:
    """One size is a sign of matrices only beside FLOP/s, or with the others in a title."""
    elsewhere = captions.state_sizes(source.top)
    states_a_unit = bool(options.unit) or captions.state_a_unit(source.top)
    states_a_unit |= is_settled and bool(_A_TIME.search(source.top))
    mentions_flops = options.unit in timings.TFLOPS_PER or bool(_FLOP_RATE.search(source.top))

    def is_header(names: list[str]) -> bool:
        sizes = columns.by_role(names).keys() & {*_ANY_SIZE, *(["shape"] if is_settled else [])}
        sizes |= {size for name in names if len(name) > 2 for size in columns.paired_sizes(name)}
        if not sizes or _are_values(names) or any(map(str.isdecimal, names)):
            return False
        named = list(filter(None, map(timings.parse, names)))
        if is_settled or len(elsewhere - sizes) >= 2 or elsewhere | sizes >= {*DIMENSIONS}:
            return any(map(timings.is_any, names)) or states_a_unit or mentions_flops
        is_a_log = len(names) > _MOST_NAMES and any(_OF_TRAINING.search(key(n)) for n in names)
        if sizes == {"batch"} or is_a_log:
            return False
        units = {timing.unit for timing in named} - {None}
        return bool(units & timings.TFLOPS_PER.keys()) if units else mentions_flops

    return is_header
