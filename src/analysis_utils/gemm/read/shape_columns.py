"""The columns of a GEMM table that say what was timed: its sizes, its batch and its labels."""

import re

import pandas as pd

from analysis_utils import wording
from analysis_utils.errors import Hint
from analysis_utils.files.sources import Source
from analysis_utils.files.tables import (
    Table,
    is_blank,
    key,
    labels,
    numbers,
    one_line,
    one_spelling,
)
from analysis_utils.gemm.read import (
    sizes,
)
from analysis_utils.gemm.shapes import (
    CONTIGUOUS,
    SETUP,
    SIZES,
)

LABELS = ["op", "library", "dtype", "layout", "contiguous", "device", "sms", "kernel", "grid"]


def shapes_of(
    found: Table, roles: dict[str, list[str]], source: Source
) -> tuple[pd.DataFrame, list[str], list[str]]:
    """Everything but the timing, the columns that it came from, and notes."""
    cells = found.cells
    table = pd.DataFrame({"op": "", "batch": 1.0, "line": cells.index}, index=cells.index)
    used, notes = [], []
    for role in filter(roles.get, SIZES):
        first, *rivals = roles[role]
        if namesakes := [name for name in rivals if key(name) == key(first)]:
            hints = [Hint("Pick one, as in", {"columns": f"{role}={first}"})]
            cause = f"{first} and {namesakes[0]} could each be {role}."
            raise source.error(cause, found.header_line, hints)
        values = numbers(cells[first], source, whole=True)
        table[role] = values.mask(labels(cells[first]) == "", 1) if role == "batch" else values
        used.append(first)
    if "batch" in roles:
        table["batch"], note = _batch(table, found, roles["batch"][0], used, source)
        notes += note
    if "contiguous" in roles and not _names_sizes(cells[roles["contiguous"][0]], source):
        del roles["contiguous"]
    for role in filter(roles.get, LABELS):
        table[role], origins = _label(cells, roles[role], role)
        used += origins
        is_unsaid = table[role] == ""
        if role in SETUP and 0 < is_unsaid.sum() < len(table):
            notes.append(
                f"No {role} is given on {wording.lines(table.line[is_unsaid])}: kept apart."
            )
    if table.op.nunique() > max(30, 0.9 * len(table.drop_duplicates(SIZES))):
        notes.append(f"Ignored {roles['op'][0]}: it names single shapes, and no operations.")
        table["op"] = ""
    if "device" in table:
        table["device"] = table.device.mask(table.device.str.isdecimal(), "GPU " + table.device)
    if "library" in table and (library := table.pop("library")).nunique() > 1:
        # A table that we saved has its implementation in `op` already.
        named = zip(table.op, library, strict=True)
        if not all(f" {name} " in f" {op} " for op, name in named if name):
            table["op"] = (table.op + " " + library).str.strip()
        if key(roles["library"][0]) != "section":
            table["implementation"] = library
    return table, used, notes


def _names_sizes(column: pd.Series, source: Source) -> bool:
    """Whether a column called contiguous is ours, and no yes or no."""
    texts = labels(column).astype(str).str.lower()
    if not texts.str.fullmatch("[mnk]+").any():
        return False
    if len(wrong := texts[~texts.str.fullmatch(f"({CONTIGUOUS})?")]):
        raise source.error(
            "contiguous names a size of A, of B and of C, as in kkn for a linear layer, not "
            f"{wording.shorten(wrong.iloc[0])}.",
            wrong.index[0],
        )
    return True


def _batch(
    table: pd.DataFrame, found: Table, name: str, used: list[str], source: Source
) -> tuple[pd.Series | float, list[str]]:
    """How many matrices a call multiplies. A model's batch size is part of m instead."""
    if table.batch.isna().all() or (table.batch == 1).all():  # B may also be the second matrix
        return 1.0, []
    if name in ("batch", "batch_count") or sizes.time_and_rate(found):  # which confirm it
        return table.batch, []
    lengths = [n for n in found.cells if n not in used and re.search("seq|^s$|len", key(n))]
    for length in [1, *(numbers(found.cells[column], source, whole=True) for column in lengths)]:
        if (table.batch * length == table.m).all():
            return 1.0, [f"Took {name} for part of m already, and for no count of matrices."]
    return table.batch, [
        f"Took {name} for the number of matrices in a call. If m includes it already, use "
        "--columns batch=1."
    ]


def _label(cells: pd.DataFrame, names: list[str], role: str) -> tuple[pd.Series, list[str]]:
    """The first column's text. Any other is added only if it tells rows apart that share that."""
    label, used = one_spelling(labels(cells[names[0]])), names[:1]
    label = label.map({text: one_line(text) for text in label.unique()})
    if role == "layout" and len(names) == 2 and all("trans" in key(name) for name in names):
        letters = {"false": "N", "0": "N", "true": "T", "1": "T"}
        first, second = (labels(cells[name]).str.lower().replace(letters) for name in names)
        return (first + second).str.upper(), names
    for name in names[1:] if role not in ("op", "kernel") else ():
        other = one_spelling(labels(cells[name]))
        if "quant" in key(names[0]):  # the rows that are not quantized keep their plain type
            label = label.mask(is_blank(label), other)
        if other.groupby(label.to_numpy()).nunique().max() > 1:
            label = (label + "/" + other).str.strip("/")
            used.append(name)
    return label, used
