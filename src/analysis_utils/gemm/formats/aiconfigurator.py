"""aiconfigurator's GEMM tables, whose `latency` is in milliseconds without saying so."""

from dataclasses import replace

from analysis_utils.sources import Source
from analysis_utils.tables.cells import Table


def translated(table: Table, source: Source) -> Table:
    if not {"gemm_dtype", "latency"} <= set(table.cells):
        return table
    note = "These are aiconfigurator's columns, so read latency as milliseconds."
    return replace(
        table,
        cells=table.cells.rename(columns={"latency": "latency (ms)"}),
        notes=[*table.notes, note],
        open_end=table.open_end and table.open_end.replace("latency", "latency (ms)"),
    )
