"""The design of the alignment regression: its rows, its blocks and its formula."""

import warnings
from itertools import product

import numpy as np
import pandas as pd
from statsmodels.regression.linear_model import WLS

from analysis_utils.gemm import grids
from analysis_utils.gemm.shapes import (
    DIMENSIONS,
    SIZES,
    VECTOR_BYTES,
    element_bytes,
    flops,
    padding,
)

SPARE_ROWS = 5
_TILES = (32, 64, 128, 256)
_MOST_BLOCKS = 60
_FEWEST_DENSE = 24
_ALL_BUT_EQUAL = 1.025


def design(shapes: pd.DataFrame) -> pd.DataFrame:
    """The shapes of one series, with the response and the controls as columns.

    Of a grid, that is its typical sweep: hundreds of sweeps over the same sizes are no more
    evidence on what sets those sizes apart than one sweep without noise.
    """
    if (grid := grids.large_sweeps(shapes)) is not None:
        typical = with_controls(grids.typical_sweep(grid))
        if varying(typical) and has_room(typical):
            return typical
    return with_controls(shapes)


def with_controls(shapes: pd.DataFrame) -> pd.DataFrame:
    shapes = _dense_part(shapes)
    work = np.log(flops(shapes))
    columns = {"log_tflops": np.log(shapes.tflops), "log_work": work - work.mean()}
    for name, tile in product(DIMENSIONS, _TILES):
        columns[f"pad_{name}_{tile}"] = padding(shapes[name].to_numpy(), tile)
    data = shapes.join(pd.DataFrame(columns | {"block": _blocks(shapes)}))
    return _with_worse_alignment(data)


def _dense_part(shapes: pd.DataFrame) -> pd.DataFrame:
    """Without the sizes that lie far apart, if the others hold every class.

    A lone 513 differs from 512 by a tile as well, which no smooth control can make up for.
    """
    cell = shapes.groupby([shapes.sweep, np.ceil(shapes["size"] / 64)]).sweep.transform("size")
    dense = shapes[(cell >= 4) & (shapes.along != "")]
    classes = [f"align_{name}" for name in DIMENSIONS]
    is_whole = dense[classes].nunique().equals(shapes[classes].nunique())
    is_enough = _FEWEST_DENSE <= len(dense) < 0.75 * len(shapes)
    return dense if is_whole and is_enough else shapes


def _with_worse_alignment(data: pd.DataFrame) -> pd.DataFrame:
    """Add `align_nk` if the worse of n and k explains the timings better than each on its own.

    Libraries pick a kernel that both allow, so two misaligned sizes often cost no more than one.
    """
    if (
        not {"n", "k"} <= varying(data).keys()
        or (data[["align_n", "align_k"]] < full_speed(data)).all(axis=1).mean() < 0.1
    ):
        return data
    options = [data, data.assign(align_nk=np.minimum(data.align_n, data.align_k))]
    if not has_room(data):
        return data
    with warnings.catch_warnings(action="ignore"):
        return min(options, key=lambda own: WLS.from_formula(formula(own), own).fit().aic)


def full_speed(data: pd.DataFrame) -> float:
    """The alignment at which tensor cores usually need no slower kernel, in elements."""
    return max(VECTOR_BYTES / (element_bytes(data.dtype.iloc[0]) or 2), 2)


def _blocks(data: pd.DataFrame) -> pd.Series:
    """Stretches of a sweep that end on a tile boundary, each of which gets its own level.

    Classes are then compared only between neighbours, which share their tiles, waves and kernel.
    """
    lengths = data.sweep.value_counts()
    sweep = data.sweep.where(data.sweep.isin(lengths.index[: _MOST_BLOCKS // 2]), -1)
    size = data["size"].where((data.along != "") & (sweep >= 0), 1)
    most = max(min(_MOST_BLOCKS, len(data) / 5), sweep.nunique())
    if data.sweep.nunique() > 1:  # a cut across a grid has many short sweeps
        most = max(most, min(2 * sweep.nunique(), _MOST_BLOCKS) * (lengths.max() < 10))
    width, place = 64, np.column_stack([sweep, size])
    while (
        len((blocks := np.unique(np.ceil(place / [1, width]), axis=0, return_inverse=True))[0])
        > most
    ):
        width *= 2
    return pd.Series(blocks[1].ravel(), data.index)


def varying(data: pd.DataFrame) -> dict[str, list[str]]:
    """The dimensions whose alignment varies, each with all those that move along with it."""
    names = [name for name in DIMENSIONS if data[f"align_{name}"].nunique() > 1]
    if "align_nk" in data:
        return {name: [name] for name in ("m", "nk") if name in [*names, "nk"]}
    groups: dict[str, list[str]] = {}
    for name in sorted(names, key=lambda name: -data[f"align_{name}"].nunique()):
        decides = (
            o for o in groups if data.groupby(f"align_{o}")[f"align_{name}"].nunique().max() == 1
        )
        groups.setdefault(next(decides, name), []).append(name)
    return {name: sorted(group, key=DIMENSIONS.index) for name, group in groups.items()}


def formula(data: pd.DataFrame) -> str:
    """The model for a design: alignment classes, then controls for size and for padding."""
    classes = [f"C(align_{name})" for name in varying(data)]
    if _needs_no_controls(data):
        return "log_tflops ~ " + " + ".join([*classes, "C(block)"])
    size = _size_terms(data)
    if np.ptp(data.log_work) > np.log(1.5):
        size += ["I(log_work ** 2)", "I(log_work ** 3)"][: max(_spare_rows(data), 0)]
    return "log_tflops ~ " + " + ".join(classes + size + _padding_terms(data))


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
    return bool((is_in_one_tile & (ends["max"] < _ALL_BUT_EQUAL * ends["min"])).all())


def has_room(data: pd.DataFrame) -> bool:
    """Whether there are enough shapes for the terms of `formula`."""
    return _spare_rows(data) >= 0


def _spare_rows(data: pd.DataFrame) -> int:
    classes = sum(data[f"align_{name}"].nunique() - 1 for name in varying(data))
    controls = data.block.nunique() + len(_size_terms(data)) + len(_padding_terms(data))
    return len(data) - SPARE_ROWS - classes - controls


def _size_terms(data: pd.DataFrame) -> list[str]:
    terms = ["C(block)"] * (data.block.nunique() > 1) + ["log_work"]
    if (data.along == "").any() or data.sweep.nunique() > _MOST_BLOCKS // 2:
        terms += [f"np.log({name})" for name in SIZES if data[name].nunique() > 1]
    return terms


def _padding_terms(data: pd.DataFrame) -> list[str]:
    """Padding that blocks and size do not already stand for."""
    terms: list[str] = []
    spans = data.groupby("block")[DIMENSIONS].agg(["min", "max"])
    for name in DIMENSIONS:
        for tile in _TILES:
            term = f"pad_{name}_{tile}"
            crosses_a_tile = (
                np.ceil(spans[name, "min"] / tile) < np.ceil(spans[name, "max"] / tile)
            ).any()
            is_new = not any(np.allclose(data[term], data[other]) for other in terms)
            if crosses_a_tile and np.ptp(data[term]) > 0 and is_new:
                terms.append(term)
    return terms
