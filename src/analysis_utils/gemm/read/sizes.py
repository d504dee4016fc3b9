"""From the sizes that a table states, in whatever way, to a column each for m, n and k."""

import re
from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd

from analysis_utils import wording
from analysis_utils.errors import Hint, InputError
from analysis_utils.files.sources import Source
from analysis_utils.files.tables import Table, key, labels, numbers
from analysis_utils.gemm.read import columns, squares, timings
from analysis_utils.gemm.shapes import DIMENSIONS, SIZES
from analysis_utils.runs import premise

Roles = dict[str, list[str]]
_ABBREVIATED = re.compile(r"^(\d{1,9}(?:\.\d{1,3})?) ?([kKM])$")
_TWO_SIZES = r"[(\[]?\d[\d,]*[kK]?(?: ?[x×X*] ?|, )\d[\d,]*[kK]?[)\]]?|[(\[]\d+,\d+[)\]]"
_AGREEMENT = 0.01
"""How near a time times its throughput comes to the work, given their rounding."""
_ROUGH_AGREEMENT = 0.05
_CONTRADICTION = 0.25
"""The two may be a median and a mean, so they need not agree closely."""
_COUNTS = re.compile("group|count|batches")
_REPEATS = re.compile("rep|run|trial|iter|seed|sample|calls|warm")
_MOST_COLUMNS = 30


def completed(table: Table, roles: Roles, unit: str | None, source: Source) -> Table:
    """This also enters the new columns in `roles`."""
    table = _taken_apart(table, roles, source)
    known = [size for size in DIMENSIONS if size in roles]
    if len(known) == 2 and (fitting := _fitting_roles(table, roles, source)):
        table = _adopted(table, roles, fitting)
    elif known == ["n", "k"] and "batch" in roles and not _COUNTS.search(key(roles["batch"][0])):
        roles["m"] = roles.pop("batch")
        table = _noted(table, f"Took {roles['m'][0]} for m, the rows of a layer's input.")
    elif (lone := squares.lone_size(roles)) and not (known and _unnamed_pairs(table)):
        units = {unit, *(timing.unit for timing in timings.named(table, list(table.cells)))}
        if units & timings.TFLOPS_PER.keys() or squares.are_shown(table, lone, unit, source):
            table = _as_squares(table, roles, lone, source)
    if any(size not in roles for size in DIMENSIONS):
        lacking, hints = question(table, roles)
        raise source.error(lacking, table.header_line, hints)
    names = [roles[size][0] for size in DIMENSIONS]
    if all(table.cells[name].equals(table.cells[names[0]]) for name in names):
        sides = squares.sides(table.cells[names[0]]).to_numpy()
        table = replace(table, cells=table.cells.assign(**dict.fromkeys(names, sides)))
    return _spelt_out(table, names, source)


def agreeing(table: Table, roles: Roles, source: Source) -> Table:
    """A row's time times its throughput is its work. The sizes must give that, or others do."""
    chosen = {size: roles[size][0] for size in SIZES if size in roles}
    if not (ratio := _misfit(table, chosen, source)) > _CONTRADICTION:
        return table
    if fitting := _fitting_roles(table, roles, source):
        return _adopted(table, roles, fitting)
    time, rate = time_and_rate(table)
    raise source.error(
        f"{time.column} and {rate.column} contradict the sizes, by a factor of about "
        f"{wording.number(np.exp(ratio))}. A size or a unit is wrong, or a batch size is missing.",
        table.header_line,
        [
            timings.picking(time, "If the sizes are right, trust the time with"),
            timings.picking(rate, "To trust the throughput, add"),
        ],
    )


def _fitting_roles(table: Table, roles: Roles, source: Source) -> dict[str, str] | None:
    """The columns whose product is each row's work, if one such choice is nearest the names."""
    if not time_and_rate(table):
        return None
    named = {size: roles[size][0] for size in SIZES if size in roles}
    spare = [
        name
        for name in table.cells.columns[:_MOST_COLUMNS]
        if name not in named.values()
        and not timings.parse(name)
        and not _REPEATS.search(key(name))
        and labels(table.cells[name]).astype(str).str.isdecimal().all()
    ]
    swaps = [{}, *({size: name} for size, name in product(DIMENSIONS, spare))]
    batches = [{}, {"batch": ""}, *({"batch": name} for name in spare)]
    top = replace(table, cells=table.cells.iloc[:: len(table.cells) // 50 + 1])
    for changes in (1, 2):
        choices = [named | a | b for a, b in product(swaps, batches) if len(a | b) == changes]
        found = [{size: name for size, name in choice.items() if name} for choice in choices]
        found = [c for c in found if c.keys() >= {*DIMENSIONS} and len({*c.values()}) == len(c)]
        if fits := [c for c in found if _misfit(top, c, source) < _ROUGH_AGREEMENT]:
            return fits[0] if len(fits) == 1 else None
    return None


def _adopted(table: Table, roles: Roles, fitting: dict[str, str]) -> Table:
    changes = [
        f"{name} for {size}" for size, name in fitting.items() if roles.get(size, [""])[0] != name
    ]
    if "batch" in roles and "batch" not in fitting:
        changes.append(f"{roles.pop('batch')[0]} for no count of matrices")
    roles |= {size: [name] for size, name in fitting.items()}
    return _noted(table, f"Took {wording.listing(changes)}, as the times and throughputs confirm.")


def _misfit(table: Table, chosen: dict[str, str], source: Source) -> float:
    """The log of the factor by which a quarter of the rows or more miss, beyond their rounding."""
    if (work := _work(table, source)) is None:
        return np.nan
    sizes = pd.concat(
        [numbers(table.cells[n], source, whole=True) for n in chosen.values()], axis=1
    )
    ratio = work / (2 * sizes.prod(axis=1, min_count=3))
    rounding = sum(_rounding(table.cells[timing.column]) for timing in time_and_rate(table))
    repeats = [
        1,
        *(numbers(table.cells[name], source) for name in filter(None, [timings.calls(table)])),
    ]
    misses = (
        np.log((ratio / calls).where(lambda r: r.between(1e-30, 1e30))).abs() for calls in repeats
    )
    return min((miss - rounding).clip(lower=0).quantile(0.75) for miss in misses)


def _rounding(cells: pd.Series) -> pd.Series:
    """Half a unit of the last digit that is printed, as a share of the value."""
    digits = labels(cells).astype(str).str.replace(r"[eE][-+]?\d.*|\D", "", regex=True).str[:15]
    return -np.log1p(-0.5 / pd.to_numeric(digits, errors="coerce").clip(lower=1))


def _noted(table: Table, note: str) -> Table:
    return replace(table, notes=[*table.notes, note])


def _taken_apart(table: Table, roles: Roles, source: Source) -> Table:
    """A column such as "4096x512x1024" as m, n and k, if its name or a mapping gives the order."""
    if "size" in roles and "shape" not in roles:
        texts = labels(table.cells[roles["size"][0]]).drop_duplicates().astype(str)
        if texts.str.contains(r"\d ?[x×] ?[\d,]+ ?[x×] ?\d|\d(?:³|\^3)").any():
            roles["shape"] = roles.pop("size")
    if roles.keys() >= {*DIMENSIONS}:
        return table
    pairs = _pairs(table)
    if columns.LISTED not in roles and (named := list(filter(columns.paired_sizes, pairs))):
        roles[columns.LISTED] = named
    if columns.LISTED not in roles and ("shape" not in roles or roles["shape"][0] in pairs):
        return table
    if columns.LISTED not in roles and squares.are_cubes(table.cells[roles["shape"][0]]):
        roles |= dict.fromkeys(DIMENSIONS, roles["shape"][:1])  # in any order
        return table
    if columns.LISTED not in roles:
        name = roles["shape"][0]
        hints = [
            Hint("If it is the last, add", {"columns": f"mnk={name}"}),
            Hint("If it is the middle one, add", {"columns": f"mkn={name}"}),
            Hint("If it is the last, after a batch size, add", {"columns": f"bmnk={name}"}),
            Hint("If it is the third of four, add", {"columns": f"bmkn={name}"}),
            Hint("If these are requests, add", {"group": name}),
        ]
        cause = f"the column {name} does not say which size is the reduction, k."
        raise source.error(cause, table.header_line, hints)
    name = roles[columns.LISTED][0]
    letters = columns.listed_sizes(name) or columns.paired_sizes(name)
    texts = labels(table.cells[name]).astype(str).str.replace("<br.*", "", regex=True)
    if len(letters) <= len(DIMENSIONS):
        table, texts = _with_equal_sizes(table, texts, len(letters))
    # Where something else stands between the sizes, a bare comma marks thousands.
    is_grouped = texts.str.contains(r"\d ?[x×*] ?\d|, ")
    texts = texts.mask(is_grouped, texts.str.replace(r",(\d{3})", r"\1", regex=True))
    sizes = texts.str.extract(r"^\D*" + r"\D+".join([r"(\d+K?)"] * len(letters)) + r"\D*$")
    if sizes.isna().all(axis=None):
        cause = f"{name} names {len(letters)} sizes, but holds {wording.shorten(texts.iloc[0])}."
        raise source.error(cause, texts.index[0])
    added = {}
    for place, letter in enumerate(letters):
        role = letter if letter in DIMENSIONS else "batch"
        if role == "batch" and role in roles:  # a column of its own, or the user, comes first
            continue
        roles[role] = [f"{letter.upper()} in {name}" if role == "batch" else letter]
        added[roles[role][0]] = sizes[place].fillna("nan")
    return replace(table, cells=table.cells.assign(**added))


def _with_equal_sizes(table: Table, texts: pd.Series, count: int) -> tuple[Table, pd.Series]:
    """256² and 256³ written out as so many sizes."""
    forms = [squares.SQUARE, squares.CUBE][: count - 1]
    found = {text: side[1] for text in texts.unique() for f in forms if (side := f.match(text))}
    full = {text: "x".join([side] * count) for text, side in found.items()}
    if count == len(DIMENSIONS) and (short := next(filter(squares.SQUARE.match, full), None)):
        table = _noted(table, f"Read {short} as {full[short]}, and so on.")
    return table, texts.replace(full)


def _pairs(table: Table) -> list[str]:
    """The columns that have two sizes in a cell."""
    top = table.cells.iloc[:20, :_MOST_COLUMNS]
    form = rf"{_TWO_SIZES}|\d+(?:²|\^2)"
    return [
        name
        for name in top
        if labels(top[name]).astype(str).str.fullmatch(form).mean() > 0.5
        and not labels(top[name]).astype(str).str.contains(r"[x×].*[x×]").any()
    ]


def _unnamed_pairs(table: Table) -> list[str]:
    """Those that may be the sizes of a matrix, and not of a kernel's tile."""
    return [name for name in _pairs(table) if not re.search("tile|block|grid|cluster", key(name))]


def _as_squares(table: Table, roles: Roles, name: str, source: Source) -> Table:
    """Unless the size never changes, or a time beside the throughput says otherwise."""
    if labels(table.cells[name]).nunique() < 2:
        return table
    if (work := _work(table, source)) is not None:
        side = numbers(squares.sides(table.cells[name]), source, whole=True)
        if _disagreement(work, [side] * 3) > _CONTRADICTION:
            return table
    roles |= {size: [name] for size in DIMENSIONS}
    return _noted(table, premise(f"Taken as a sweep of squares: m = n = k = {name}."))


def question(table: Table, roles: Roles) -> tuple[str, list[Hint]]:
    """What the table lacks, and the option that gives it."""
    missing = [size for size in DIMENSIONS if size not in roles]
    known = wording.listing(table.cells.columns, limit=30)
    lacking = f"has no column {wording.listing(missing, 'or')}. It has {known}."
    if len(missing) == 2 and (pairs := _unnamed_pairs(table)):  # constants would merge its shapes
        return lacking, [
            Hint(f"If {pairs[0]} is {a} by {b}, add", {"columns": f"{a}{b}={pairs[0]}"})
            for a, b in (missing, missing[::-1])
        ]
    sized = ("size", *DIMENSIONS, "batch", "shape")
    lone = next((roles[role][0] for role in sized if role in roles), None)
    given = dict.fromkeys(missing, "4096")
    if len(missing) == 3 and lone:
        given["m"] = lone
    option = ",".join(f"{size}={value}" for size, value in given.items())
    yours = ", with your own size or a column's name in place of 4096."
    hints = [Hint("Add", {"columns": option}, yours)]
    if len(missing) > 1 and lone:
        equal = ",".join(f"{size}={lone}" for size in DIMENSIONS)
        hints.append(Hint("If the matrices are square, add", {"columns": equal}))
    return lacking, hints


def _spelt_out(table: Table, names: list[str], source: Source) -> Table:
    """4K is 4,096, unless the row's time and throughput say 4,000."""
    texts = {name: table.cells[name] for name in names if table.cells[name].dtype.kind == "O"}
    short = {text for cells in texts.values() for text in labels(cells).unique()}
    if not (short := set(filter(_ABBREVIATED.match, short))):
        return table
    readings = {}
    for base in (1024, 1000):
        full = {text: str(_size(text, base)) for text in short}
        readings[base] = table.cells.assign(
            **{n: labels(c).replace(full) for n, c in texts.items()}
        )
    base, evidence = 1024, ""
    if (work := _work(table, source)) is not None:
        is_short = pd.concat(texts, axis=1).isin(short).any(axis=1)
        for tried, cells in readings.items():
            sizes = [numbers(cells[name], source, whole=True) for name in names]
            if _disagreement(work.where(is_short), sizes) < _AGREEMENT:
                base, evidence = tried, ", as the times and throughputs confirm"
    note = f"Read {min(short)} as {_size(min(short), base):,}, and so on{evidence}."
    return _noted(replace(table, cells=readings[base]), note)


def _size(text: str, base: int) -> int:
    return round(float(text[:-1]) * base ** (2 if text.endswith("M") else 1))


def time_and_rate(table: Table) -> list[timings.Timing]:
    """A time and a throughput of the same subject; empty if the table has no such pair."""
    by_subject: dict[str, dict[bool, timings.Timing]] = {}
    for timing in sorted(
        timings.named(table, list(table.cells)), key=lambda t: (t.subject, t.rank)
    ):
        if timing.unit:
            by_subject.setdefault(key(timing.subject), {}).setdefault(timing.is_rate, timing)
    return next(([own[False], own[True]] for own in by_subject.values() if len(own) == 2), [])


def _work(table: Table, source: Source) -> pd.Series | None:
    """Each row's FLOPs, where it has both a time and a throughput."""
    if not (both := time_and_rate(table)):
        return None
    try:
        time, rate = (timings.in_base_unit(table, timing, source) for timing in both)
    except InputError:  # an ambiguous comma, perhaps in the column that is not needed
        return None
    return time * rate * 1e12


def _disagreement(work: pd.Series, sizes: list[pd.Series]) -> float:
    ratio = work / (2 * sizes[0] * sizes[1] * sizes[2])
    return np.log(ratio.where(ratio > 0)).abs().median()
