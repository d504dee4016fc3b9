"""The user's own columns, which the tidy table keeps after ours."""

from dataclasses import replace

import pandas as pd

from analysis_utils.files import cell_types
from analysis_utils.files.sources import Source
from analysis_utils.files.tables import Table, labels
from analysis_utils.gemm.read import columns, timings, versions
from analysis_utils.gemm.shapes import OUR_COLUMNS, TIDY_COLUMNS, own_columns

_OF_A_LOG = ["heads", "hidden_size"]


def is_tidy(cells: pd.DataFrame) -> bool:
    """Whether this is a `run.table`, as a DataFrame or as it was saved to CSV."""
    return list(cells)[: len(TIDY_COLUMNS)] == list(TIDY_COLUMNS)


def set_aside(table: Table, mapped: list[str]) -> Table:
    """A tidy table was read once already, so its own columns state no size or timing now."""
    if not is_tidy(cells := table.cells):
        return table
    own = own_columns(cells)
    roles = columns.by_role(own)
    names = [name for name in own if timings.parse(name) or columns.states_a_size(name)]
    names += [name for name in roles.get("library", []) if _is_in_op(cells, name)]
    names = [name for name in cells if name in [*names, *_OF_A_LOG] and name not in mapped]
    made_anew = [name for name in ("line", "setting") if name in cells and name not in mapped]
    return replace(table, cells=cells.drop(columns=names + made_anew), carried=cells[names])


def _is_in_op(cells: pd.DataFrame, name: str) -> bool:
    pairs = set(zip(labels(cells[name]), labels(cells.op), strict=True))
    return all(text.lower() in op.lower() for text, op in pairs)


def typed(given: Table, used: set[str], was_tidy: bool, source: Source) -> pd.DataFrame:
    """Row for row, the columns whose values stand nowhere else in the tidy table."""
    own = {name: cells for name, cells in given.cells.items() if name not in used}
    own |= {} if given.carried is None else dict(given.carried.items())
    ours = set(OUR_COLUMNS)
    if was_tidy:
        own.pop("seconds", None)
        ours -= set(_OF_A_LOG)
    mark = cell_types.decimal_mark(given.cells.filter(used)) if own else ""
    kept = {}
    for name, cells in own.items():
        free = name
        while free in ours or (free != name and free in own):
            free = f"given_{free}"
        values = cell_types.typed(cells, source, mark)
        if versions.is_a_version(name) and values.dtype.kind == "f" and values.notna().any():
            values = labels(cells).astype(str)
        kept[free] = values.reset_index(drop=True)
    return pd.DataFrame(kept, pd.RangeIndex(len(given.cells)))


def after_ours(table: pd.DataFrame) -> pd.DataFrame:
    """For tables that were joined: the own columns come last, each of one type."""
    own = {name: cell_types.of_one_type(table[name]) for name in own_columns(table)}
    return pd.concat([table.drop(columns=list(own)), pd.DataFrame(own, table.index)], axis=1)
