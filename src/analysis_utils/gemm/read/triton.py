"""Triton's perf_report: sizes, then a column for each provider. It prints the table aligned by
spaces under its plot's name, and this reads any other table that is printed so."""

import re
from collections.abc import Iterable

import numpy as np
import pandas as pd

from analysis_utils.files import printed
from analysis_utils.files.sources import Source
from analysis_utils.files.tables import IsHeader, Table, numbers
from analysis_utils.gemm.read import captions, timings

_PROVIDER = re.compile("triton|blas", re.IGNORECASE)
_OTHER_MEASURE = re.compile("bandwidth|speed.?up|latency|time|gb|ratio", re.IGNORECASE)
_WIDE_RANGE = 8


def _mark(sizes: Iterable[str]) -> re.Pattern[str]:
    names = "|".join(map(re.escape, sizes))
    return re.compile(rf"(?<![^\s|])(?:{names})(?![^\s|])", re.IGNORECASE)


def recognises(source: Source, is_header: IsHeader, sizes: Iterable[str]) -> bool:
    """Every header has one of the names in `sizes`."""
    top = Source(source.path, source.top.encode())
    return any(section.rows for section in printed.sections(top, _mark(sizes), is_header))


def read(source: Source, is_header: IsHeader, sizes: Iterable[str]) -> Table:
    sections = list(printed.sections(source, _mark(sizes), is_header))
    titles = ["".join(section.above[-1:]).strip() for section in sections]
    titles = [title[:-1] if title.endswith(":") else "" for title in titles]
    if len(set(titles)) > len({tuple(captions.facts([title]).items()) for title in titles}):
        for section, title in zip(sections, titles, strict=True):
            section.rows = {line: {"op": title} | row for line, row in section.rows.items()}
    return printed.joined(source, sections)


def unit(
    table: Table, names: list[str], work: pd.Series, source: Source
) -> tuple[str | None, list[str]]:
    """Older releases name no unit. A throughput levels off as the work grows; a time does not."""
    if (
        not any(map(_PROVIDER.search, names))
        or any(map(timings.parse, names))
        or any(_OTHER_MEASURE.search("".join(lines[-1:])) for lines in table.titles.values())
    ):
        return None, []
    values = table.cells[names].apply(numbers, source=source).median(axis=1)
    known = pd.DataFrame({"work": work, "value": values}).where(lambda own: own > 0).dropna()
    large = np.log(known[known.work >= known.work.max() / _WIDE_RANGE**2])
    if large.empty or not np.log(_WIDE_RANGE) <= np.ptp(large.work) < np.inf:
        return None, []
    slope = large.work.cov(large.value) / large.work.var()
    if not (slope < 0.6 and 1 < known.value.max() < 5000):
        return None, []
    return "tflops", [
        "The columns state no unit. Took them for TFLOP/s, as in Triton's tutorial, since they "
        "level off as the work grows. To override that, set unit (--unit)."
    ]
