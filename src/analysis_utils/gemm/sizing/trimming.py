"""Shapes that spill just past a tile into one more wave, and the smaller size that avoids it."""

import math
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from analysis_utils.gemm import kernel_names, settings
from analysis_utils.gemm.shapes import DIMENSIONS, elements, flops, padding
from analysis_utils.gemm.sizing.calls import Size
from analysis_utils.gemm.sizing.prices import Prices
from analysis_utils.gemm.sizing.sizes import CHANGE_COLUMNS, NEW_SIZES


class Launch(NamedTuple):
    tile: tuple[int, int]
    tiles: int
    waves: int


def launch_of(shape: Any, sms: int | None) -> Launch | None:
    """None unless the grid bears out the tile: a block for each tile, or for each SM."""
    if not (sms and shape.grid and (written := kernel_names.written_tile(shape.kernel))):
        return None
    tile = written[::-1]  # the name gives n first, since BLAS is column-major
    tiles, blocks = _tiles(shape.batch, shape.m, shape.n, tile), _blocks(shape.grid)
    # Blocks are launched in whole groups, but twice as many means that k is split.
    has_a_block_each, is_persistent = tiles <= blocks < 2 * tiles, blocks <= sms < tiles
    return (
        Launch(tile, tiles, math.ceil(tiles / sms)) if has_a_block_each or is_persistent else None
    )


def trims(priced: pd.DataFrame, sms: int | None, prices: Prices) -> pd.DataFrame:
    """The table of changes for the calls that lose a wave in this way, or may do so."""
    waits_for_arithmetic = flops(priced) > settings.USUAL_BALANCE * elements(priced)
    possible = (_trim(call, sms) for call in priced[waits_for_arithmetic].itertuples())
    if (found := pd.DataFrame(filter(None, possible))).empty:
        return pd.DataFrame(columns=CHANGE_COLUMNS)
    before = priced.loc[found.call].reset_index(drop=True)
    after = prices.price(before.assign(**dict(found[NEW_SIZES].set_axis(DIMENSIONS, axis=1))))
    # A last wave that is nearly empty runs faster than a full one, so the geometry gives only
    # the most that can be saved. The profile says how fast the smaller shape can be.
    old = before.seconds
    fastest, slowest = old * found.share_of_waves, old * flops(after) / flops(before)
    new = np.clip(after.predicted, fastest, slowest)
    found = found.assign(
        **{"old": old, "old_worst": old, "old_best": old, "level": 0.0},
        **{"new": new, "new_worst": slowest, "new_best": fastest, "floor": fastest},
        evidence="grid",
        cause=found.cause.where(new.notna()),
    )
    return found[new.fillna(fastest) <= slowest * (1 - settings.MATERIAL)][CHANGE_COLUMNS]


def _trim(call: Any, sms: int | None) -> dict[str, Any] | None:
    """The cut of m or n that leaves the smallest `share_of_waves`, if any saves a wave."""
    if not (sms and (launch := launch_of(call, sms))):
        return None
    options: list[dict[str, Any]] = []
    for name, side in zip("mn", launch.tile, strict=True):
        size = getattr(call, name)
        smaller = (size - 1) // side * side
        new = {f"new_{d}": smaller if d == name else getattr(call, d) for d in DIMENSIONS}
        waves = math.ceil(_tiles(call.batch, new["new_m"], new["new_n"], launch.tile) / sms)
        if smaller >= size * (1 - settings.MOST_TRIMMED) and waves < launch.waves:
            cause = "tile" if padding(size, side) > padding(launch.tiles, sms) else "wave"
            change = {"size": Size(size), "instead": smaller, "as_good": [], "partners": []}
            about = {"call": call.Index, "cause": cause, "share_of_waves": waves / launch.waves}
            options.append(change | about | new)
    return min(options, key=lambda option: option["share_of_waves"], default=None)


def _tiles(batch: int, m: int, n: int, tile: tuple[int, int]) -> int:
    return batch * math.ceil(m / tile[0]) * math.ceil(n / tile[1])


def _blocks(grid: str) -> int:
    return math.prod(map(int, grid.split("x")))
