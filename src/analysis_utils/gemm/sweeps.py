"""A table's structure: its distinct shapes, and the sweeps that they lie on.

A *series* is one operation in one setup (data type, layout, device). A *sweep* is a line through
a series: one size varies, or several in proportion, and the others stay fixed. Shapes on no such
line make up the series' scattered sweep, which has no axis.
"""

from collections.abc import Iterator
from itertools import combinations

import numpy as np
import pandas as pd

from analysis_utils import wording
from analysis_utils.errors import InputError
from analysis_utils.files import limits
from analysis_utils.gemm import settings
from analysis_utils.gemm.shapes import (
    ALIGNMENTS,
    CONTIGUOUS,
    DIMENSIONS,
    LABEL_COLUMNS,
    LARGEST_SIZE,
    SETUP,
    SHAPE,
    SHAPE_COLUMNS,
    SIZES,
    alignment,
    copies,
    flops,
    has_neighbour,
)

_TICKS = (1e-2, 1e-3, 1e-4, 1e-5, 1.024e-6, 1e-6, 1e-7)  # CUDA events often count 1,024 ns
_MOST_RIVAL_KERNELS = 10
_DIRECTIONS = [list(c) for size in (1, 2, 3) for c in combinations("nkm", size)] + [["batch"]]


def checked_sizes(table: pd.DataFrame) -> pd.DataFrame:
    """The four sizes as integers and their alignments, on a fresh index."""
    if missing := [name for name in DIMENSIONS if name not in table]:
        raise InputError(f"The table has no column {wording.listing(missing, 'or')}.")
    sizes = table.reindex(columns=SIZES, fill_value=1).reset_index(drop=True)
    sizes = sizes.apply(pd.to_numeric, errors="coerce").astype(float)
    valid = ((sizes >= 1) & (sizes <= LARGEST_SIZE) & (sizes % 1 == 0)).all(axis=1).to_numpy()
    if not valid.all():
        raise InputError(f"Row {table.index[~valid][0]}: sizes must be positive whole numbers.")
    sizes = sizes.astype("int64")
    return sizes.assign(**{f"align_{name}": alignment(sizes[name]) for name in DIMENSIONS})


def labels(table: pd.DataFrame, column: str, default: str = "") -> pd.Series:
    """A column as text, on a fresh index."""
    values = table[column] if column in table else np.full(len(table), np.nan)
    codes, distinct = pd.factorize(values)
    return pd.Series(pd.Series([*map(str, distinct), default]).array.take(codes))


def checked_contiguous(table: pd.DataFrame) -> pd.Series:
    """The `contiguous` labels. A column of that name with no m, n or k in it is another matter."""
    texts = labels(table, "contiguous").str.strip().str.lower()
    if not texts.str.fullmatch("[mnk]+").any():
        return labels(table[[]], "contiguous")
    if not (valid := texts.str.fullmatch(f"({CONTIGUOUS})?").to_numpy()).all():
        raise InputError(
            f"Row {table.index[~valid][0]}: contiguous names a size of A, of B and of C, as in "
            f"kkn for a linear layer, not {texts[~valid].iloc[0]}."
        )
    return texts


def checked_seconds(table: pd.DataFrame, sizes: pd.DataFrame) -> np.ndarray:
    if "tflops" in table:
        seconds = (flops(sizes) / table.tflops.to_numpy(float) / 1e12).to_numpy()
    elif "seconds" in table:
        seconds = table.seconds.to_numpy(float)
    else:
        raise InputError("The table has neither a tflops nor a seconds column.")
    valid = np.isfinite(seconds) & (seconds > 0)
    if not valid.all():
        raise InputError(f"Row {table.index[~valid][0]}: the timing must be positive and finite.")
    return seconds


def counted_rows(table: pd.DataFrame) -> pd.DataFrame:
    """The rows that the model is fitted to: of a profiler's many kernels, only the fastest."""
    return _fastest_kernels(rows_with_rivals(table))


def rows_with_rivals(table: pd.DataFrame) -> pd.DataFrame:
    """No pasted copies. A few kernels that ran the same shapes become an operation each."""
    if "tflops" in table or "seconds" in table:
        table = table[~copies(table)]
    if "kernel" not in table or table.kernel.nunique() < 2:
        return table
    rows = measurements(table)
    tried = rows[rows.kernel != ""].drop_duplicates([*SHAPE, "kernel"])
    is_shared = tried.duplicated(SHAPE, keep=False)
    shared = is_shared.groupby([tried.series, tried.kernel]).agg(["sum", "mean"])
    # A library that picks one kernel for each shape may pick another in a repeat, but seldom.
    enough = np.minimum(tried.drop_duplicates(SHAPE).groupby("series").size(), 3)
    is_a_rival = (shared["mean"] >= 0.5) & shared["sum"].ge(enough, level="series")
    by_series = is_a_rival.groupby("series")
    has_rivals = by_series.any() & (by_series.size() <= _MOST_RIVAL_KERNELS)
    is_split = rows.series.isin(has_rivals.index[has_rivals]) & (rows.kernel != "")
    if not is_split.any():
        return table
    names = {
        name: rows[name].mask(is_split, (rows[name] + " " + rows.kernel).str.strip()).to_numpy()
        for name in ("op", "implementation")
    }
    return table.assign(**names)


def _fastest_kernels(table: pd.DataFrame) -> pd.DataFrame:
    """Where a profiler tried many kernels on a shape, only the rows of the fastest.

    The others are no repeats of it. `implementations.field` ranks them.
    """
    if "kernel" not in table or table.kernel.nunique() < 2:
        return table
    rows = measurements(table)
    shape = rows.groupby(SHAPE, sort=False).ngroup()
    typical = rows.seconds.groupby([shape, rows.kernel]).transform("median")
    fastest = typical.where(rows.kernel != "", np.inf).groupby(shape).transform("idxmin")
    kernel = rows.kernel.to_numpy(object)
    return table[(kernel == kernel[fastest]) | (kernel == "")]


def measurements(table: pd.DataFrame) -> pd.DataFrame:
    """The table's rows, checked, each with its series and its place in the `order` of the run."""
    if table.empty:
        raise InputError("The table has no rows.")
    rows = checked_sizes(table)
    rows["seconds"] = checked_seconds(table, rows)
    rows["op"] = labels(table, "op", "gemm")
    for name in LABEL_COLUMNS:
        rows[name] = labels(table, name)
    rows["contiguous"] = checked_contiguous(table)
    place = table.filter(["file", "run_order", "line"]).reset_index(drop=True)
    rows["order"] = place.sort_values(list(place), kind="stable").index.argsort()
    if "clock_mhz" in table:
        rows["clock_mhz"] = pd.to_numeric(table.clock_mhz, errors="coerce").to_numpy()
    rows["setup"] = ""
    for name in SETUP:
        if rows[name].nunique() > 1:
            rows["setup"] = (rows.setup + " " + rows[name]).str.strip()
    if rows.contiguous.groupby(rows.setup).nunique().max() > 1:
        rows["setup"] = (rows.setup + " " + rows.contiguous).str.strip()
    if rows.setup.nunique() > limits.SETUPS:
        raise InputError(
            f"The table has {rows.setup.nunique():,} combinations of data type, layout and device; "
            f"the limit is {limits.SETUPS}. Split it, or rename a column that is none of these."
        )
    rows["series"] = rows.op.where(rows.setup == "", rows.op + " (" + rows.setup + ")")
    return rows


def distinct_shapes(rows: pd.DataFrame) -> pd.DataFrame:
    """From `measurements`, one row per shape, with the `SHAPE_COLUMNS`."""
    repeats = rows.groupby(SHAPE, sort=False).seconds
    rows = rows.assign(repeats=repeats.transform("size"))
    rows["at_most"] = repeats.transform("quantile", 0.5, interpolation="higher")
    fast_quartile = repeats.transform("quantile", 0.25, interpolation="lower")
    rows = rows[rows.seconds <= (1 + settings.DISTURBED) * fast_quartile]
    typical = rows.groupby(SHAPE, sort=False).seconds.transform("median")
    shapes = rows.assign(seconds=typical).drop_duplicates(SHAPE).reset_index(drop=True)
    shapes["alignable"] = shapes.contiguous.replace("", "mnk")
    shapes["tflops"] = flops(shapes) / shapes.seconds / 1e12
    shapes["rounding"] = tick(rows.seconds.to_numpy()) / shapes.seconds
    return _along_sweeps(shapes)[list(SHAPE_COLUMNS)]


def tick(seconds: np.ndarray) -> float:
    """The step that the times were rounded to, by printing or by the timer; 0 if none shows."""
    if len(seconds) < settings.FEWEST_FOR_A_TICK:
        return 0.0
    steps = (step for step in _TICKS if step <= seconds.min() * 1.001)
    on_it = (s for s in steps if (np.abs(seconds / s - np.round(seconds / s)) < 0.01).all())
    return next(on_it, 0.0)


def _along_sweeps(shapes: pd.DataFrame) -> pd.DataFrame:
    lines = np.stack([_line_ids(shapes, moving) for moving in _DIRECTIONS])
    longest = np.stack([np.bincount(ids)[ids] for ids in lines]).argmax(axis=0)
    line = pd.Series(lines[longest, np.arange(len(shapes))] * len(_DIRECTIONS) + longest)
    # In a series that is nothing but lines, they are no accident, and count from three shapes on.
    length = line.map(line.value_counts())
    is_all_lines = length.groupby(shapes.series).transform("min") >= 3
    on_a_line = is_all_lines | (length >= settings.SHORTEST_SWEEP)

    shapes = shapes.assign(moving="", along="", size=flops(shapes))
    for direction in np.unique(longest[on_a_line]):
        moving = _DIRECTIONS[direction]
        is_along = on_a_line & (longest == direction)
        shapes.loc[is_along, "moving"] = " ".join(name for name in SIZES if name in moving)
        shapes.loc[is_along, "along"] = shapes.loc[is_along, moving].idxmin(axis=1)
        shapes.loc[is_along, "size"] = shapes.loc[is_along, moving].min(axis=1).astype(float)

    # Numbered by content, so that the order of the rows in the file changes nothing.
    shapes = shapes.assign(line=line.where(on_a_line, -1)).sort_values(SHAPE)
    shapes["sweep"] = shapes.groupby(["series", "line"], sort=False).ngroup()
    ordered = shapes.sort_values(["sweep", "size"], kind="stable")
    return ordered.drop(columns="line").reset_index(drop=True)


def _line_ids(shapes: pd.DataFrame, moving: list[str]) -> np.ndarray:
    fixed = [shapes[name] for name in SHAPE if name not in moving]
    ratios = [shapes[name] / shapes[moving[0]] for name in moving[1:]]
    return shapes.groupby(fixed + ratios, sort=False).ngroup().to_numpy()


_MOST_CUTS = 12


def large_sweeps(shapes: pd.DataFrame) -> pd.DataFrame | None:
    """If one series' shapes are mostly a grid, the fifth of it with the largest other sizes.

    Small shapes wait for the launch or for memory, which hides what a size costs.
    """
    if shapes.sweep.nunique() < settings.FEWEST_SWEEPS:
        return None
    moving = shapes.moving.mode()[0]
    grid = shapes[shapes.moving == moving]
    if moving not in DIMENSIONS or grid.sweep.nunique() < settings.FEWEST_SWEEPS:
        return None
    grid = grid[grid.groupby("size").sweep.transform("size") > grid.sweep.nunique() / 2]
    if grid["size"].nunique() < settings.SHORTEST_SWEEP or len(grid) <= len(shapes) / 2:
        return None
    # Another size that is misaligned would hide this one's loss behind its own.
    worst = grid[[f"align_{name}" for name in DIMENSIONS if name != moving]].min(axis=1)
    aligned = grid[worst >= min(worst.max(), 16)]
    grid = aligned if aligned.sweep.nunique() >= settings.FEWEST_SWEEPS else grid
    smallest = grid[other_sizes(grid)].min(axis=1)
    ordered = np.sort(smallest.groupby(grid.sweep).first())
    kept = max(int(len(ordered) * settings.LARGE_SHARE), settings.FEWEST_SWEEPS)
    return grid[smallest >= ordered[-min(kept, len(ordered))]]


def cuts(shapes: pd.DataFrame) -> Iterator[pd.DataFrame]:
    """Sweeps across one series' own, for each size whose alignment differs only between them."""
    if shapes.sweep.nunique() < 2:
        return
    along = shapes.moving.mode()[0]
    grid = shapes[shapes.moving == along]
    if along not in SIZES or len(grid) <= len(shapes) / 2:
        return
    for name in (name for name in DIMENSIONS if name != along):
        if not any(has_neighbour(grid[name], level) for level in ALIGNMENTS):
            continue
        lines = grid
        for other in (f"align_{other}" for other in DIMENSIONS if other != name):
            lines = lines[lines[other] >= min(lines[other].max(), 16)]
        line = lines.groupby([other for other in SIZES if other != name]).ngroup()
        largest = flops(lines).groupby(line).max().nlargest(_MOST_CUTS).index
        cut = lines.assign(sweep=line, moving=name, along=name, size=lines[name].astype(float))
        yield cut[line.isin(largest)].sort_values(["sweep", "size"])


def other_sizes(grid: pd.DataFrame) -> list[str]:
    """Those that differ between its sweeps."""
    return [name for name in SIZES if name != grid.along.iloc[0] and grid[name].nunique() > 1]


def grid_steps(grid: pd.DataFrame) -> pd.DataFrame:
    """A row per sweep and a column per size: the change in log time from the size before."""
    return np.log(grid.pivot(index="sweep", columns="size", values="seconds")).diff(axis=1)


def typical_sweep(grid: pd.DataFrame) -> pd.DataFrame:
    """One sweep that takes the median step from each size to the next."""
    longest = grid[grid.sweep == grid.sweep.value_counts().idxmax()]
    log_time = grid_steps(grid).median().fillna(0).cumsum()[longest["size"]].to_numpy()
    seconds = np.exp(log_time - log_time[0]) * longest.seconds.iloc[0]
    # A kernel that runs odd and aligned sizes alike was picked by size, so it has its own level.
    classes = longest[f"align_{longest.along.iloc[0]}"].groupby(longest.kernel)
    by_size = (classes.transform("min") == 1) & (classes.transform("max") >= 16)
    part = pd.factorize(longest.kernel.where(by_size, ""))[0]
    return longest.assign(seconds=seconds, tflops=flops(longest) / seconds / 1e12, sweep=part)
