"""Where in a file its table of GEMM timings is."""

import re

from analysis_utils.gemm.formats import columns, cutlass, rocm, timings, triton, tunableop
from analysis_utils.gemm.shapes import DIMENSIONS
from analysis_utils.sources import Source
from analysis_utils.tables import delimited, json_records, keyed
from analysis_utils.tables.cells import IsHeader, Table
from analysis_utils.tables.names import key

_TOOLS = (tunableop, cutlass, rocm)
_A_SHAPE = re.compile(r"\d[x×]\d{1,12}[x×]\d|[(\[]\d{1,12}, ?\d{1,12}, ?\d{1,12}[)\]]")


def has_table(source: Source, mapping: dict[str, str]) -> bool:
    is_header = _header_test(source, mapping)
    if source.frame is not None:
        return bool(mapping) or is_header(list(source.frame))
    return (
        any(tool.recognises(source) for tool in _TOOLS)
        or is_header(json_records.keys(source))
        or delimited.find_header(source, is_header) is not None
        or triton.recognises(source, is_header, mapping)
        or keyed.has_rows(source, _is_timed(is_header))
    )


def find_table(source: Source, mapping: dict[str, str]) -> Table:
    is_header = _header_test(source, mapping)
    if source.frame is not None:
        return Table(source.frame)
    if tool := next((tool for tool in _TOOLS if tool.recognises(source)), None):
        return tool.read(source)
    if is_header(json_records.keys(source)):
        return json_records.read(source, is_header)
    if header := delimited.find_header(source, is_header):
        return delimited.read(source, header, is_header)
    if triton.recognises(source, is_header, mapping):
        return triton.read(source, is_header, mapping)
    return keyed.read(source, is_header)


def _header_test(source: Source, mapping: dict[str, str]) -> IsHeader:
    mapped = {key(own) for own in mapping.values() if not own.isdecimal()}
    sample = source.top if source.frame is None else source.frame.head(20).to_csv()
    has_shapes = bool(_A_SHAPE.search(sample))

    def is_header(names: list[str]) -> bool:
        if any(re.search("[\"'] ?:|=", name) for name in names):  # values, cut at their commas
            return False
        roles = columns.by_role(names).keys()
        if roles >= {*DIMENSIONS} or not mapped.isdisjoint(map(key, names)):
            return True
        is_partial = roles >= {"m", "n"} or (has_shapes and bool(roles & {"shape", "mnk", "mkn"}))
        return is_partial and any(map(timings.parse, names))

    return is_header


def _is_timed(is_header: IsHeader) -> IsHeader:
    return lambda names: is_header(names) and any(map(timings.parse, names))
