"""Any table of GEMM timings: m, n, k, and a time or a throughput."""

import re
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pandas as pd

from analysis_utils import wording
from analysis_utils.errors import InputError
from analysis_utils.files import cell_types
from analysis_utils.files.sources import Source
from analysis_utils.files.tables import (
    Table,
    is_blank,
    key,
    labels,
    numbers,
    one_spelling,
)
from analysis_utils.gemm.read import (
    captions,
    columns,
    cutlass,
    failures,
    headings,
    kept,
    left_out,
    row_rates,
    side_by_side,
    sizes,
    timing_cells,
    timings,
    unstated_units,
    versions,
)
from analysis_utils.gemm.read.condition_names import sort_of
from analysis_utils.gemm.read.layouts import TableOptions, find_tables
from analysis_utils.gemm.read.plausibility import speed_offsets
from analysis_utils.gemm.read.shape_columns import LABELS, shapes_of
from analysis_utils.gemm.read.timings import Timing
from analysis_utils.gemm.shapes import (
    DIMENSIONS,
    MEASURE_COLUMNS,
    SIZES,
    TFLOPS_RANGE,
    flops,
)
from analysis_utils.runs import dropped

_COUNTS_REPEATS = re.compile("rep|run|trial|iter|seed|sample|problem|round|pass")
_OTHER_SPEED = 0.1
_LISTS_SIZES = re.compile("shape|size|dim|mnk|mkn|grid|tile|block|stride|cluster")
_ROW = "row"
"""While a table is read: the place of each row among the file's, since lines may repeat."""


def read(source: Source, options: TableOptions) -> tuple[pd.DataFrame, list[str], dict[str, str]]:
    """The tidy table, notes, and each column that may be a rival's but is no series, with why."""
    found = find_tables(source, options)
    filled = headings.inherited([table for table in found if not table.cells.empty])
    if not filled:
        raise source.error(" ".join(["holds no GEMM measurement.", *found[0].notes]))
    tables, notes, rivals = zip(
        *(_read_one(table, options, source) for table in captions.with_operations(filled)),
        strict=True,
    )
    table = pd.concat(tables).sort_values("line", kind="stable")
    table = table.fillna({name: "" for name in [*LABELS, "implementation"] if name in table})
    table, apart = headings.kept_apart(table, filled)
    distinct = dict.fromkeys(note for of_table in (*notes, apart) for note in of_table)
    return table, list(distinct), {name: why for each in rivals for name, why in each.items()}


def _read_one(
    found: Table, options: TableOptions, source: Source
) -> tuple[pd.DataFrame, list[str], dict[str, str]]:
    mapping, unit = options.mapping, options.unit
    found = _a_row_per_sample(found)
    was_tidy = kept.is_tidy(found.cells)
    found = kept.set_aside(found, list(mapping.values()))
    chosen, taken = columns.mapped(found, mapping, source)
    found = given = unstated_units.of_aiconfigurator(cutlass.translated(found, source))
    chosen = chosen[chosen.index.isin(found.cells.index)]
    found, captioned = captions.added(found, _lacking(found, options))
    if "unit" in captioned:
        unit = max(found.cells.unit)
    others = [name for name in found.cells if name not in taken and name not in chosen]
    roles = columns.by_role(others) | {role: [role] for role in chosen}
    if listed := list(filter(columns.listed_sizes, chosen)):
        roles[columns.LISTED] = listed
    found = replace(
        found,
        cells=pd.concat([chosen, found.cells[others]], axis=1),
        open_end=next(
            (u for u, in_file in mapping.items() if in_file == found.open_end), found.open_end
        ),
    )
    with_a_role = {name for names in roles.values() for name in names}
    named = [name for name in chosen if timings.is_any(name)]
    unknown = [name for name in others if name not in with_a_role]
    mark = timing_cells.decimal_mark(found.cells[named + unknown])
    found = timing_cells.tidied(found, named or unknown, source)
    found = timing_cells.with_commas_settled(found, mark)
    others = [name for name in found.cells if name not in chosen]
    found = sizes.completed(found, roles, unit, source)
    counts = [name for name in others if _counts_the_work(found, name, roles, source)]
    if not named:
        timed = sizes.agreeing(
            replace(found, cells=found.cells.drop(columns=counts)), roles, source
        )
        found = replace(found, notes=timed.notes)
    table, used, notes = shapes_of(found, roles, source)
    used += roles.get(columns.LISTED, [])[:1]
    if not was_tidy:
        table, origin = versions.from_a_column(table, found.cells.filter(unknown))
        notes += [f"Took the values of {name} for implementations." for name in origin]
        used += origin
    shown = _shown(table, found, roles, used)
    table[_ROW] = range(len(table))
    used += [name for role in MEASURE_COLUMNS for name in roles.get(role, [])]
    used += captioned + counts

    spare = [name for name in others if name not in used]
    timings_named = list(filter(timings.parse, spare))
    empty = [name for name in timings_named if is_blank(found.cells[name]).all()]
    if 0 < len(empty) < len(timings_named):
        spare = [name for name in spare if name not in empty]
        notes.append(f"No value is given for {wording.listing(empty)}.")
    size_names = {size: mapping.get(size, roles[size][0]) for size in DIMENSIONS}
    side = side_by_side.Columns(found, flops(table), source)
    one_off = left_out.one_off_times(spare, unit, side)
    spare = [name for name in spare if name not in one_off]
    converted, measured, why, rivals = _timings(
        found, table, named, spare, size_names, unit, source
    )
    notes += why
    parts = [_timed(table, converted, timing, len(measured) > 1, source) for timing in measured]
    untimed = table.line[~table.line.isin(pd.concat(parts).line)]
    notes += dropped(untimed, "no timing is given")
    spare = [name for name in spare if name not in {timing.column for timing in measured}]
    if not named and not was_tidy:
        series = " ".join([*table.op.unique(), *(timing.column for timing in measured)])
        rivals |= left_out.ratios_to_absent_rivals(spare, series, side)
        rivals |= left_out.cpu_rivals(spare, measured, side)
    failed = [failures.marked(found.cells[spare], timing, table.op) for timing in measured]
    spare = [name for name in spare if not any(name in marks for marks in failed)]
    if len(measured) == 1:
        notes += _per_call(found, measured[0])
        notes += _contradictions(parts[0], found, spare, source)
        for name, sets_the_speed in _further_setups(parts[0], found, spare).items():
            setting = f" {name}=" + labels(found.cells[name])
            if not sets_the_speed:  # it may do so in a run that this one is compared with
                parts[0]["setting"] = parts[0].get("setting", "") + setting
                continue
            parts[0]["op"] += setting
            notes.append(f"The speed of a shape depends on {name}, so kept its values apart.")
    if found.open_end in [timing.column for timing in measured] and _is_cut(found):
        notes += dropped([table.line.iloc[-1]], "the file seems truncated inside it")
        parts = [part.iloc[:-1] for part in parts]
    parts, why = _without_failed(parts, failed)
    notes += why
    table = pd.concat(parts).sort_values("line", kind="stable")
    rows = table.pop(_ROW).to_numpy()
    for role in filter(roles.get, MEASURE_COLUMNS):
        values = _measures(found.cells[roles[role][0]], source)
        if values.notna().any():
            table[role] = values.to_numpy()[rows]
            shown.add(roles[role][0])

    # From here on, names are the file's own, and not those of a mapping.
    shown = (shown | {timing.column for timing in measured}) - set(chosen) | set(taken)
    own = kept.typed(given, shown, was_tidy, source)
    table = pd.concat([table, own.iloc[rows].set_axis(table.index)], axis=1)
    return table, [_reading(measured, mapping, list(own), source), *found.notes, *notes], rivals


def _without_failed(
    parts: list[pd.DataFrame], failed: list[dict[str, np.ndarray]]
) -> tuple[list[pd.DataFrame], list[str]]:
    """Each timing's rows, less those that `failures.marked` found for it, and notes."""
    left, lines = [], []
    for part, marks in zip(parts, failed, strict=True):
        for rows in marks.values():
            is_failed = rows[part[_ROW].to_numpy()]
            lines += part.line[is_failed].tolist()
            part = part[~is_failed]
        left.append(part)
    names = wording.listing(dict.fromkeys(name for marks in failed for name in marks))
    notes = dropped(lines, f"marked as failed or incorrect under {names}")
    if lines and all(part.empty for part in left):
        notes.append(f"To analyse such timings anyway, remove {names} from the table.")
    return left, notes


def _timings(
    found: Table,
    shapes: pd.DataFrame,
    mapped: list[str],
    spare: list[str],
    size_names: dict[str, str],
    unit: str | None,
    source: Source,
) -> tuple[Table, list[Timing], list[str], dict[str, str]]:
    """The table with any rows a second as TFLOP/s, the timings to read, notes, and rivals left."""
    names, notes = mapped or spare, list[str]()
    if not mapped and not unit:
        unit, notes = unstated_units.of_triton(found, spare, flops(shapes), source)
    if not mapped and not unit:
        unit, notes = unstated_units.of_rival_times(found, spare, flops(shapes), source)
    if not unit and (rates := unstated_units.plain_flops(found, spare, flops(shapes), source)):
        return found, rates, notes, {}
    if not unit and not row_rates.find(found, names, None, source):
        work_per_row = row_rates.work_per_row(shapes, size_names)[0]
        unit, notes = unstated_units.of_a_throughput(found, names, shapes, work_per_row, source)
    work, rivals = flops(shapes), side_by_side.may_be_rivals(names)
    named: list[Timing] = []
    if chosen := row_rates.find(found, names, unit, source):
        if not chosen[0].subject:
            with suppress(InputError):  # the plain timing can be read without them
                named = row_rates.find(found, rivals, unit, source)
        found, how = row_rates.as_tflops(found, chosen + named, shapes, size_names, source)
        notes += how
    else:
        chosen = timings.without_restated(
            found, timings.choose(found, names, unit, source), work, source
        )
        if rivals and not chosen[0].subject:
            with suppress(InputError):
                named = timings.choose(found, rivals, unit, source)
                named = timings.without_restated(found, named, work, source)
    side = side_by_side.Columns(found, work, source)
    if named:
        chosen, why = side_by_side.with_rivals(chosen[0], named, side)
    else:
        chosen, why = side_by_side.without_derived(chosen, side)
    others = {timing.column: timing for timing in [*timings.named(found, names), *named]}
    for timing in chosen:
        others.pop(timing.column, None)
    return found, chosen, notes + why, left_out.possible_rivals([*others.values()], chosen, side)


def _shown(table: pd.DataFrame, found: Table, roles: sizes.Roles, used: list[str]) -> set[str]:
    """Of the columns that `shapes_of` looked at, those whose values can be read off its table."""
    lost = [name for name in roles.get("library", []) if name not in table]
    for name in roles.get("op", [])[:1]:
        if one_spelling(labels(found.cells[name])).nunique() > table.op.nunique():
            lost.append(name)  # it names single shapes
    if (table.batch == 1).all():
        batches = roles.get("batch", [])
        lost += [name for name in batches if set(labels(found.cells[name])) - {"1", "1.0", ""}]
    return set(used) - set(lost)


def _measures(cells: pd.Series, source: Source) -> pd.Series:
    """As floats. A stray word costs only its own cell."""
    values = cell_types.typed(cells, source)
    return values.astype(float) if values.dtype.kind in "iuf" else numbers(cells, source)


def _lacking(found: Table, options: TableOptions) -> set[str]:
    """What neither a column nor the user states, so that a title may."""
    names = [*found.cells, *options.mapping]
    roles = columns.by_role(names).keys()
    lacking = {"dtype", *([] if roles & {columns.LISTED, "shape"} else DIMENSIONS)} - roles
    stated = [*timings.named(found, list(found.cells)), *map(timings.parse, options.mapping)]
    has_unit = options.unit or "unit" in names or any(timing and timing.unit for timing in stated)
    return lacking if has_unit else lacking | {"unit"}


def _a_row_per_sample(found: Table) -> Table:
    """JSON may list a shape's samples in one cell."""
    for name, cells in found.cells.items():
        if (
            isinstance(cells.iloc[0], list)
            and (timing := timings.parse(name))
            and not timing.subject
        ):
            return replace(found, cells=found.cells.explode([name, *_beside(found.cells, name)]))
    return found


def _beside(cells: pd.DataFrame, samples: str) -> list[str]:
    """The other lists with a value for each sample, such as its clock."""

    def lengths(name: str) -> list[int]:
        return [len(cell) if isinstance(cell, list) else -1 for cell in cells[name]]

    lists = [name for name in cells if name != samples and isinstance(cells[name].iloc[0], list)]
    lists = [name for name in lists if not _LISTS_SIZES.search(key(name))]
    return [name for name in lists if lengths(name) == lengths(samples)]


def _counts_the_work(found: Table, name: str, roles: sizes.Roles, source: Source) -> bool:
    """Whether a column called gflops or the like holds the FLOPs of a call, and no rate."""
    if not (timing := timings.parse(name)) or not timing.is_rate:
        return False
    table = shapes_of(found, {size: roles[size] for size in SIZES if size in roles}, source)[0]
    values = timings.tflops(found, timing, flops(table), source)
    is_the_work = ((values * 1e12 / flops(table) - 1).abs() < 0.01).all()
    return bool(is_the_work) and len(table.drop_duplicates(SIZES)) >= 3


def _per_call(found: Table, timing: Timing) -> list[str]:
    if not (count := timings.calls(found)) or timing.is_rate:
        return []
    if timing.is_total:
        return [f"Divided {timing.column} by {count}, for the time of one call."]
    if timing.rank != 1:  # a median or a mean
        return []
    return [
        f"Took {timing.column} for the time of one call. If it is summed over {count}, use "
        f"--columns total_time_{timing.unit}={timing.column}."
    ]


def _timed(
    table: pd.DataFrame, found: Table, timing: Timing, is_named: bool, source: Source
) -> pd.DataFrame:
    op = (table.op + " " + timing.subject).str.strip() if is_named else table.op
    tflops = timings.tflops(found, timing, flops(table), source)
    timed = table.assign(op=op.replace("", "gemm"), tflops=tflops)
    if is_named:
        before = table.get("implementation", pd.Series("", table.index))
        timed["implementation"] = (before + " " + timing.subject).str.strip()
    # Beside other columns, an empty cell only says that this one was not timed.
    return timed[~is_blank(found.cells[timing.column]).to_numpy()] if is_named else timed


def _reading(
    measured: list[Timing], mapping: dict[str, str], own: list[str], source: Source
) -> str:
    names = wording.listing(mapping.get(timing.column, timing.column) for timing in measured)
    text = f"Took the timings from the column {names}, and k as the reduction dimension."
    if len(measured) > 1:
        text = f"Took {names} for separate operations, and k as the reduction dimension."
    if source.frame is not None:
        text += " A line is a row, counted from 1."
    return text + (f" Also kept {wording.listing(own)}." if own else "")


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


def _further_setups(table: pd.DataFrame, found: Table, spare: list[str]) -> dict[str, bool]:
    """The unknown columns in which a shape's rows differ, and whether each sets their speed."""
    keys = [table[name] for name in table.columns.drop(["line", "tflops", _ROW])]
    tflops = table.tflops.where(table.tflops.between(*TFLOPS_RANGE))
    setups = {}
    for name in spare:
        values = labels(found.cells[name]).set_axis(table.index)
        if _COUNTS_REPEATS.search(key(name)) or not 1 < len(set(values)) <= min(8, len(table) / 3):
            continue
        offset, shared = speed_offsets(tflops, values, keys)
        if shared > 0.25:
            # The analysis says what a clock or a node costs, which it cannot for two operations.
            setups[name] = offset.max() - offset.min() > _OTHER_SPEED and not sort_of(name)
        if setups.get(name):
            keys.append(values)
    return setups


def _is_cut(found: Table) -> bool:
    """A file that stops inside its last number leaves a shorter number than all the others."""
    decimals = labels(found.cells[found.open_end]).str.extract(r"[.,](\d+)")[0].fillna("").str.len()
    before, last = decimals.iloc[:-1], decimals.iloc[-1]
    is_fixed = len(before) >= 10 and before.nunique() == 1
    return len(before) > 0 and last < before.min() and (last == 0 or is_fixed)
