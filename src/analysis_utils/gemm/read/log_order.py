"""Whether a log's label AxBxC means m, k, n, as under PyTorch, or m, n, k, as under CUTLASS.

Both back ends print the same labels, and only CUTLASS's batched products echo their sizes by name.
So a log without echo lines is told by its timings, or not at all.
"""

import re
from typing import NamedTuple

import numpy as np
import pandas as pd

from analysis_utils import wording
from analysis_utils.errors import InputError
from analysis_utils.gemm import settings

_READINGS = {"pytorch": "m, k, n (PyTorch's order)", "cutlass": "m, n, k (CUTLASS's order)"}
# Not CUTLASS_PATH or "the CUTLASS repo", which DeepSpeed asks for in any log.
_MENTION = re.compile(r"cutlass(?!_path| repo)|^Tile description:", re.IGNORECASE | re.MULTILINE)
_N = {"cutlass": "second", "pytorch": "third"}
_TILE = 128
_FEWEST_STEPS = 2
# CUTLASS's Python interface takes 1.1 ms for a call in the public logs, and PyTorch 5 to 50 µs.
_BELOW_CUTLASS = 1e-4
_CUTLASS_LAUNCH = (1e-3, 5e-3)
_FEWEST_AT_THE_FLOOR = 3
_SLOW_MEMORY = 1e11
"""Numbers a second. Any GPU that these scripts run on moves more."""


class Order(NamedTuple):
    name: str
    note: str
    is_assumed: bool = False


def check(chosen: str | None) -> None:
    if chosen not in (None, *_READINGS):
        raise InputError(f"order is 'pytorch' or 'cutlass', not {chosen!r}.")


def names_cutlass(text: str) -> bool:
    return bool(_MENTION.search(text))


def choose(
    rows: pd.DataFrame, chosen: str | None, echo: int | None, is_profiled: bool, is_named: bool
) -> Order:
    """For rows with `op`, `batch`, `tflops`, and the sizes `m`, `second` and `third`.

    `echo` is the first echo line, and `is_named` says whether the text speaks of CUTLASS.
    """
    if chosen:
        return Order(chosen, f"Read each label AxBxC as {_READINGS[chosen]}, as you asked.")
    if echo:
        return _told(
            "cutlass", f"the log echoes its shapes as CUTLASS runs do, first on line {echo}"
        )
    if is_profiled:
        return _told("pytorch", "PyTorch's profiler timed its rows")
    rows = _timed(rows)
    clues, expected = _clues(rows), "cutlass" if is_named else "pytorch"
    steps = [name for name, size in _N.items() if _steps_at_tiles(rows, size)]
    for name in steps:
        clues[name] = (
            f"the time steps up after each multiple of {_TILE} in "
            f"{'B' if name == 'cutlass' else 'C'}, as it does in n and not in k"
        )
    # The launch also depends on the host, so it settles only what the text suggests anyway.
    if len(clues) == 1 and (steps or expected in clues):
        return _told(*clues.popitem())
    name = "cutlass" if is_named or list(clues) == ["cutlass"] else "pytorch"
    name = steps[0] if len(steps) == 1 else name
    why = "its timings do not settle the order"
    note = (
        f"Assumed that each label AxBxC is {_READINGS[name]}, with k the reduction dimension. The "
        f"log {'names CUTLASS but ' if is_named else ''}has none of the echo lines that CUTLASS's "
        f"batched products print, and {why}. {_override(name)}"
    )
    return Order(name, note, is_assumed=True)


def _told(name: str, evidence: str) -> Order:
    reading = f"Read each label AxBxC as {_READINGS[name]}, with k the reduction dimension"
    return Order(name, f"{reading}, because {evidence}. {_override(name)}")


def _override(name: str) -> str:
    (other,) = _READINGS.keys() - {name}
    return f"To override that, set order to {other} (--order {other})."


def _timed(rows: pd.DataFrame) -> pd.DataFrame:
    sizes = rows[["batch", "m", "second", "third"]]
    rows = rows.assign(work=2 * sizes.prod(axis=1))
    rows = rows.assign(seconds=rows.work / rows.tflops / 1e12)
    return rows[(sizes > 0).all(axis=1) & (rows.seconds > 0) & np.isfinite(rows.seconds)]


def _clues(rows: pd.DataFrame) -> dict[str, str]:
    """The order that the launch speaks for, with the evidence."""
    found = {}
    if (shortest := rows.seconds.min()) < _BELOW_CUTLASS:
        found["pytorch"] = (
            "the log has none of the echo lines that CUTLASS runs print, and a call of "
            f"{wording.duration(shortest)} is too short for CUTLASS's Python interface"
        )
    if _CUTLASS_LAUNCH[0] < shortest < _CUTLASS_LAUNCH[1] and _has_a_floor(rows):
        found["cutlass"] = (
            f"even its smallest shapes take {wording.duration(shortest)}, as they do in CUTLASS's "
            "Python interface"
        )
    return found


def _has_a_floor(rows: pd.DataFrame) -> bool:
    """Whether the shortest calls are all launch: arithmetic and memory explain under a quarter."""
    moved = rows.batch * (rows.m * (rows.second + rows.third) + rows.second * rows.third)
    busy = np.maximum(rows.work / rows.tflops.max() / 1e12, moved / _SLOW_MEMORY)
    shortest = rows.seconds.min()
    is_at_the_floor = (busy < shortest / 4) & (rows.seconds < 1.5 * shortest)
    return len(rows[is_at_the_floor].drop_duplicates("work")) >= _FEWEST_AT_THE_FLOOR


def _steps_at_tiles(rows: pd.DataFrame, size: str) -> bool:
    """Whether this size alone costs more time just past 256 than just past 320, and so on.

    Kernels cover n in tiles of 128 or 256, and k in steps of at most 64. Only aligned sizes are
    compared, and the step halfway through each tile is the control for whatever else they share.
    """
    if (rows[size] % _TILE == 0).sum() < _FEWEST_STEPS:
        return False
    fixed = [name for name in ("op", "batch", "m", "second", "third") if name != size]
    aligned = rows[rows[size] % 8 == 0].groupby([*fixed, size], as_index=False).seconds.median()
    following = aligned.groupby(fixed)[[size, "seconds"]].shift(-1)
    steps = aligned.assign(rise=np.log(following.seconds / aligned.seconds))
    steps = steps.assign(stride=following[size] - aligned[size]).query(f"stride <= {_TILE // 2}")
    halfway = steps.assign(**{size: steps[size] - _TILE // 2})
    pairs = steps[steps[size] % _TILE == 0].merge(halfway, on=[*fixed, size, "stride"])
    # The same stride is a larger share of the smaller size, which is no step.
    growth = np.log1p(pairs.stride / pairs[size])
    is_step = pairs.rise_x - np.maximum(pairs.rise_y, growth) >= settings.MATERIAL
    by_sweep = is_step.groupby([pairs[name] for name in fixed]).agg(["sum", "mean"])
    return bool(((by_sweep["sum"] >= _FEWEST_STEPS) & (by_sweep["mean"] >= settings.MOST_OF)).any())
