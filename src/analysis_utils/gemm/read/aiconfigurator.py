"""aiconfigurator's GEMM tables, whose `latency` is in milliseconds without saying so."""

from dataclasses import replace

from analysis_utils.files.sources import Source
from analysis_utils.files.tables import Table, key


def translated(table: Table, source: Source) -> Table:
    names = {key(name): name for name in table.cells}
    if not {"gemmdtype", "latency"} <= names.keys() or "latencyms" in names:
        return table
    note = "These are aiconfigurator's columns, so read latency as milliseconds."
    return replace(
        table,
        cells=table.cells.rename(columns={names["latency"]: "latency (ms)"}),
        notes=[*table.notes, note],
        open_end="latency (ms)" if table.open_end == names["latency"] else table.open_end,
    )
