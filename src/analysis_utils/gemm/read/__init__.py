"""GEMM measurements, from any format, as one tidy table."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from analysis_utils import wording
from analysis_utils.all_clear import Unjudged
from analysis_utils.errors import Hint, InputError
from analysis_utils.files import records
from analysis_utils.files.sources import Source
from analysis_utils.files.tables import join_files
from analysis_utils.gemm.read import (
    kept,
    kernel_types,
    layouts,
    left_out,
    log,
    plausibility,
    sizes,
    squares,
    suggestions,
    versions,
)
from analysis_utils.gemm.read import table as tables
from analysis_utils.gemm.read.columns import by_role, parse_mapping
from analysis_utils.gemm.read.layouts import TableOptions, find_tables, has_table
from analysis_utils.gemm.read.timings import checked_unit
from analysis_utils.gemm.shapes import (
    DIMENSIONS,
    LABEL_COLUMNS,
    LARGEST_SIZE,
    SIZES,
    TFLOPS_RANGE,
    TIDY_COLUMNS,
    flops,
)
from analysis_utils.runs import Reading, Run, dropped

_LABELS = ["op", *LABEL_COLUMNS]
_SMS = re.compile(r"multi_processor_count=([1-9]\d{0,3})\b")  # as PyTorch prints a device


def recognises(source: Source, options: Mapping[str, Any]) -> bool:
    if log.recognises(source):
        return True
    if _is_for_requests(options):
        return False
    if has_table(source, given := _table_options(options), options["kind"] == "gemm"):
        return True
    return options["kind"] is None and layouts.has_squares(source, given)


def may_be_squares(source: Source, options: Mapping[str, Any]) -> bool:
    """Whether a table that would pass for requests has a row for each of some growing sizes."""
    if options["kind"] or _is_for_requests(options):
        return False
    found = layouts.with_a_lone_size(source, _table_options(options))
    return found is not None and squares.is_a_sweep(*found, source)


def _is_for_requests(options: Mapping[str, Any]) -> bool:
    return "group" in options or "phases" in options


def hints(source: Source, options: Mapping[str, Any]) -> tuple[str, list[Hint]]:
    """For a file that is not recognised: what it holds, and what may make it a GEMM run."""
    if has_table(source, given := _table_options(options), is_settled=True):
        table = find_tables(source, given)[0]
        lacking, found = sizes.question(table, by_role(table.cells))
        return f"As a GEMM table, it {lacking}", found
    return suggestions.patterns(source) or suggestions.mapping(source)


def has_one_size(source: Source, options: Mapping[str, Any]) -> bool:
    """Whether a table that is not recognised times a `size` or the like, as a sweep of squares."""
    if not has_table(source, given := _table_options(options), is_settled=True):
        return False
    return bool(by_role(find_tables(source, given)[0].cells).keys() & {"size", *DIMENSIONS})


def with_columns(given: object, more: str) -> str | None:
    """Both mappings as one. None if the second would change the first, or add nothing."""
    old, new = parse_mapping(given), parse_mapping(more)
    if old.keys() & new.keys():
        return None
    return ",".join(f"{usual}={name}" for usual, name in (old | new).items())


def _table_options(options: Mapping[str, Any]) -> TableOptions:
    unit, pattern = options.get("unit"), options.get("pattern")
    return TableOptions(
        parse_mapping(options.get("columns")),
        None if unit is None else checked_unit(unit),
        None if pattern is None else records.compile_pattern(pattern),
    )


def read(
    sources: list[Source],
    order: str | None = None,
    columns: object = None,
    unit: object = None,
    pattern: object = None,
) -> Reading:
    given = _table_options({"columns": columns, "unit": unit, "pattern": pattern})
    context: dict[str, Any] = {}

    def read_one(source: Source) -> tuple[pd.DataFrame, list[str]]:
        try:
            table, notes, is_order_assumed, rivals = _read_one(source, order, given)
        except InputError:
            context.setdefault("skipped_files", []).append(source.name)
            raise
        if is_order_assumed and (table.n != table.k).any():
            context["is_order_assumed"] = True
        for name, why in rivals.items():
            context.setdefault("uncompared_columns", []).append({"column": name, "why": why})
        return table, notes

    table, notes = join_files(sources, read_one, skip_bad=True)
    if "file" in table:
        table = table.fillna({name: "" for name in _LABELS if name in table})
        table, note = versions.from_files(table)
        if not note:
            table, note = plausibility.files_apart(table)
        notes.insert(0, note)
    notes += kernel_types.no_rivals(table)
    return kept.after_ours(table), notes, context


def assumed_order(run: Run) -> list[Unjudged]:
    """For a log in which nothing shows whether a label AxBxC is m, k, n or m, n, k."""
    if not run.context.get("is_order_assumed"):
        return []
    why = (
        "PyTorch and CUTLASS logs print them in opposite orders, and this log does not show which "
        "it is. If the notes assume the wrong one, n and k change places in every finding."
    )
    remedy = "Say which back end ran: --order pytorch or --order cutlass."
    return [Unjudged("which size is n and which is k", why, remedy)]


def uncompared_columns(run: Run) -> list[Unjudged]:
    """For columns that may hold a rival's timings, or imply them, and are no series."""
    found = {each["column"]: each["why"] for each in run.context.get("uncompared_columns", [])}
    remedy = "Give each implementation a column with its name and unit, as in ours_ms and ref_ms."
    remedies = {left_out.NO_UNIT: "State its unit, as in --unit ms."}
    return [
        Unjudged(f"the column {wording.shorten(name)}", why, remedies.get(why, remedy))
        for name, why in found.items()
    ]


def _read_one(
    source: Source, order: str | None, given: TableOptions
) -> tuple[pd.DataFrame, list[str], bool, dict[str, str]]:
    is_order_assumed, rivals = False, dict[str, str]()
    if given.pattern or not log.recognises(source):
        if order:
            raise source.error("a table names its m, n and k, so `order` does not apply.")
        table, notes, rivals = tables.read(source, given)
    elif given.mapping or given.unit:
        raise source.error("a log has no columns, so `columns` and `unit` do not apply.")
    else:
        table, notes, is_order_assumed = log.read(source, order)

    valid = table.tflops.between(*TFLOPS_RANGE)
    for size in (table[name] for name in SIZES):
        valid &= size.between(1, LARGEST_SIZE) & (size == np.floor(size))
    if not valid.all():
        cause = "a size or a timing is missing, has failed, or is no positive, finite number"
        is_kept = table.line.isin(table.line[valid])  # for another timing on that line
        notes += dropped(table.line[~is_kept], cause)
        partly = "a timing has failed, or is no positive, finite number; those beside it are kept"
        notes += dropped(table.line[is_kept & ~valid], partly)
        table = table[valid.to_numpy()]
    if table.empty:
        raise source.error(" ".join(["holds no GEMM measurement.", *notes]))

    table = table.reset_index(drop=True)
    if "sms" not in table and source.frame is None and len(sms := {*_SMS.findall(source.top)}) == 1:
        table["sms"] = sms.pop()
    for name in [*SIZES, "line"]:
        table[name] = table[name].astype("int64")
    for name in filter(table.__contains__, _LABELS):
        codes, texts = pd.factorize(table[name])  # each distinct text is converted only once
        table[name] = texts.astype(str).array.take(codes)
    table, typed = kernel_types.types_apart(table)
    notes += typed
    table["seconds"] = flops(table) / table.tflops / 1e12
    table, impossible = plausibility.without_impossible(table)
    notes += impossible
    table = table[[*TIDY_COLUMNS, *(name for name in table if name not in TIDY_COLUMNS)]]
    notes[1:1] = plausibility.misleading_names(table)  # after the note on how it was read
    notes += plausibility.pasted_again(table)
    notes += plausibility.beyond_the_peak(table) + plausibility.second_setup(table)
    return table, notes, is_order_assumed, rivals
