"""The terms of the alignment regression: its classes and its controls."""

from itertools import product

import numpy as np
import pandas as pd
from statsmodels.regression.linear_model import WLS

from analysis_utils.gemm import settings, sweeps
from analysis_utils.gemm.shapes import (
    DIMENSIONS,
    HELD,
    SIZES,
    balanced_sample,
    flops,
    padding,
    vector_length,
)

TIMER_PRECISION = 1e-4
RANK_TOLERANCE = 1e-10
"""A singular value this far below the largest is a rounding error."""
TILES = (32, 64, 128, 256)
JOINT = ["nk", "mk", "mn", "mnk"]
"""Groups of sizes of which a library may go by the worst alignment."""
NEGLIGIBLE = 1e-7  # in log units: far above rounding errors, and far below any timer's precision


def full_speed(data: pd.DataFrame) -> float:
    """The alignment at which tensor cores usually need no slower kernel, in elements."""
    return vector_length(data.dtype.iloc[0])


def alignable(data: pd.DataFrame) -> list[str]:
    """The sizes that can be misaligned in memory: all three, unless the layout is stated."""
    return sorted(set(data.alignable.iloc[0]), key=DIMENSIONS.index)


def joint_of(data: pd.DataFrame) -> str:
    return next((sizes for sizes in JOINT if f"align_{sizes}" in data), "")


def varying(data: pd.DataFrame) -> dict[str, list[str]]:
    """The dimensions whose alignment varies, each with all those that move along with it."""
    classes = {name: data[f"align_{name}"].to_numpy() for name in alignable(data)}
    counts = {name: len(np.unique(levels)) for name, levels in classes.items()}
    names = [name for name in classes if counts[name] > 1]
    if joint := joint_of(data):
        return {name: [name] for name in [*names, joint] if name == joint or name not in joint}
    groups: dict[str, list[str]] = {}
    for name in sorted(names, key=lambda name: -counts[name]):
        pairs = {other: np.unique(classes[other] * 100 + classes[name]) for other in groups}
        decides = (other for other in groups if len(pairs[other]) == counts[other])
        groups.setdefault(next(decides, name), []).append(name)
    return {name: sorted(group, key=DIMENSIONS.index) for name, group in groups.items()}


def formula(data: pd.DataFrame) -> str:
    """The model for a design: alignment classes, then controls for size, padding and conditions.

    No term repeats what the others say, so the coefficients have one best value. A class that the
    controls already stand for gets no term, and the other classes are then listed one by one.
    """
    controls = {} if _needs_no_controls(data) else _controls(data)
    controls |= {term: data[term] for term in _held_terms(data)}
    classes = {
        name: {
            f"I(align_{name} == {level})": data[f"align_{name}"] == level
            for level in np.unique(data[f"align_{name}"])[:-1]
        }
        for name in varying(data)
    }
    indicators = {
        term: column for class_terms in classes.values() for term, column in class_terms.items()
    }
    kept = _independent(pd.DataFrame(controls | indicators, data.index), data.block)

    terms = []
    for name, class_terms in classes.items():
        separable = [term for term in class_terms if term in kept]
        terms += [f"C(align_{name})"] if len(separable) == len(class_terms) else separable
    if data.block.nunique() > 1:
        terms.append("C(block)")
    terms += [term for term in controls if term in kept]
    return "log_tflops ~ " + " + ".join(terms or ["1"])


def _controls(data: pd.DataFrame) -> dict[str, pd.Series]:
    controls = _size_terms(data)
    if np.ptp(data.log_work) > np.log(1.5):
        for power in (2, 3)[: max(_spare_rows(data), 0)]:
            controls[f"I(log_work ** {power})"] = data.log_work**power
    return controls | {term: data[term] for term in _padding_terms(data)}


def _held_terms(data: pd.DataFrame) -> list[str]:
    """Those of the user's columns that are held fixed in this series."""
    return [name for name in data if name.startswith(f"{HELD}_") and data[name].nunique() > 1]


def _independent(columns: pd.DataFrame, block: pd.Series) -> list[str]:
    """The columns that add something to the blocks and to the columns before them."""
    kept, basis = [], np.empty((len(columns), 0))
    _, place, counts = np.unique(block.to_numpy(), return_inverse=True, return_counts=True)
    for name, values in zip(columns, columns.to_numpy(float).T, strict=True):
        within_blocks = values - (np.bincount(place, values) / counts)[place]
        left = within_blocks - basis @ (within_blocks @ basis)
        if np.abs(left).max() > NEGLIGIBLE:
            kept.append(name)
            basis = np.linalg.qr(np.column_stack([basis, left])).Q
    return kept


def _needs_no_controls(data: pd.DataFrame) -> bool:
    """Whether each block holds a few all but equal sizes, one of each class.

    No slope can then be told from the classes, and none could add up to a finding.
    """
    if (
        data.sweep.nunique() < 2
        or data.duplicated(["block", *(f"align_{d}" for d in DIMENSIONS)]).any()
    ):
        return False
    ends = data.groupby("block")["size"].agg(["min", "max"])
    is_in_one_tile = np.ceil(ends["min"] / 64) == np.ceil(ends["max"] / 64)
    is_close = ends["max"] < (1 + settings.ALL_BUT_EQUAL) * ends["min"]
    return bool((is_in_one_tile & is_close).all())


def has_room(data: pd.DataFrame) -> bool:
    """Whether there are enough shapes for the terms of `formula`."""
    return _spare_rows(data) >= 0


def _spare_rows(data: pd.DataFrame) -> int:
    classes = sum(data[f"align_{name}"].nunique() - 1 for name in varying(data))
    blocks = data.block.nunique()
    controls = blocks + (blocks > 1) + len(_size_terms(data)) + len(_padding_terms(data))
    return len(data) - settings.SPARE_ROWS - classes - controls - len(_held_terms(data))


def _size_terms(data: pd.DataFrame) -> dict[str, pd.Series]:
    terms = {"log_work": data.log_work}
    if (data.along == "").any() or data.sweep.nunique() > settings.MOST_BLOCKS // 2:
        terms |= {f"np.log({n})": np.log(data[n]) for n in SIZES if data[n].nunique() > 1}
    return terms


def _padding_terms(data: pd.DataFrame) -> list[str]:
    """Padding that blocks and size do not already stand for."""
    terms: dict[str, np.ndarray] = {}
    _, first, block = np.unique(data.block.to_numpy(), return_index=True, return_inverse=True)
    for name in DIMENSIONS:
        sizes = data[name].to_numpy()
        for tile in TILES:
            tiles = np.ceil(sizes / tile)
            if (tiles == tiles[first][block]).all():  # no block crosses a tile
                continue
            padding = data[f"pad_{name}_{tile}"].to_numpy()
            if np.ptp(padding) > 0 and not any(np.allclose(padding, o) for o in terms.values()):
                terms[f"pad_{name}_{tile}"] = padding
    return list(terms)


_MOST_ROWS = 30_000  # more would only cost memory


def designs(shapes: pd.DataFrame) -> list[pd.DataFrame]:
    """For one series: any cuts across its sweeps, and last the design along them."""
    return [*map(with_controls, sweeps.cuts(shapes)), _along_sweeps(shapes)]


def _along_sweeps(shapes: pd.DataFrame) -> pd.DataFrame:
    """Of a grid, this is its typical sweep: hundreds of sweeps over the same sizes are no more
    evidence on what sets those sizes apart than one sweep without noise.
    """
    if (grid := sweeps.large_sweeps(shapes)) is not None:
        # A median over sweeps ran under no one condition. Its times are already adjusted.
        grid = grid.drop(columns=[HELD, *_held_terms(grid)], errors="ignore")
        typical = with_controls(sweeps.typical_sweep(grid))
        if varying(typical) and has_room(typical):
            return typical
    return with_controls(shapes)


def with_controls(shapes: pd.DataFrame) -> pd.DataFrame:
    shapes = _dense_part(shapes)
    if len(shapes) > _MOST_ROWS:
        classes = shapes.groupby([f"align_{name}" for name in DIMENSIONS]).ngroup()
        shapes = shapes.iloc[balanced_sample(classes, _MOST_ROWS)]
    if _held_terms(
        shapes
    ):  # the times as measured, so that the errors allow for the columns' slopes
        slower = np.exp(shapes[HELD])
        shapes = shapes.assign(seconds=shapes.seconds * slower, tflops=shapes.tflops / slower)
    work = np.log(flops(shapes).to_numpy())
    columns = {"log_tflops": np.log(shapes.tflops.to_numpy()), "log_work": work - work.mean()}
    for name, tile in product(DIMENSIONS, TILES):
        columns[f"pad_{name}_{tile}"] = padding(shapes[name].to_numpy(), tile)
    data = shapes.join(pd.DataFrame(columns | {"block": _blocks(shapes)}))
    return _with_worse_alignment(data)


def _dense_part(shapes: pd.DataFrame) -> pd.DataFrame:
    """Without the sizes that lie far apart, if the others hold every class.

    A lone 513 differs from 512 by a tile as well, which no smooth control can make up for.
    """
    stretch = np.ceil(shapes["size"].to_numpy() / 64)
    cells = shapes.sweep.to_numpy() * (stretch.max() + 1) + stretch
    _, cell, counts = np.unique(cells, return_inverse=True, return_counts=True)
    is_dense = (counts[cell] >= 4) & (shapes.along.to_numpy() != "")
    if not settings.FEWEST_DENSE <= is_dense.sum() < 0.75 * len(shapes):
        return shapes
    dense = shapes[is_dense]
    classes = [f"align_{name}" for name in DIMENSIONS]
    is_whole = dense[classes].nunique().equals(shapes[classes].nunique())
    return dense if is_whole else shapes


def _with_worse_alignment(data: pd.DataFrame) -> pd.DataFrame:
    """Add a column such as `align_nk`, if the worse of two sizes explains more than each alone.

    Libraries pick a kernel that all contiguous sizes allow, so two misaligned ones often cost no
    more than one. Where the layout is not stated, this is what shows it.
    """
    options, names = [data], varying(data)
    for sizes in (sizes for sizes in JOINT if set(sizes) <= names.keys()):
        classes = data[[f"align_{name}" for name in sizes]]
        if (classes < full_speed(data)).all(axis=1).mean() >= 0.1:
            options.append(data.assign(**{f"align_{sizes}": classes.min(axis=1)}))
    if len(options) == 1 or not has_room(data):
        return data
    return min(options, key=lambda option: round(_aic(option), 6))


def _aic(data: pd.DataFrame) -> float:
    """Akaike's criterion, in which a fit closer than the timer's precision earns nothing more."""
    result = WLS.from_formula(formula(data), data).fit()
    variance = max(result.ssr / result.nobs, TIMER_PRECISION**2)
    return result.nobs * np.log(variance) + 2 * len(result.params)


def _blocks(data: pd.DataFrame) -> pd.Series:
    """Stretches of a sweep that end on a tile boundary, each of which gets its own level.

    Classes are then compared only between neighbours, which share their tiles, waves and kernel.
    """
    lengths = data.sweep.value_counts()
    sweep = data.sweep.where(data.sweep.isin(lengths.index[: settings.MOST_BLOCKS // 2]), -1)
    size = data["size"].where((data.along != "") & (sweep >= 0), 1)
    most = max(min(settings.MOST_BLOCKS, len(data) / 5), sweep.nunique())
    if data.sweep.nunique() > 1:  # a cut across a grid has many short sweeps
        most = max(most, min(2 * sweep.nunique(), settings.MOST_BLOCKS) * (lengths.max() < 10))
    width, place = 64, np.column_stack([sweep, size])
    while (
        len((blocks := np.unique(np.ceil(place / [1, width]), axis=0, return_inverse=True))[0])
        > most
    ):
        width *= 2
    return pd.Series(blocks[1].ravel(), data.index)
