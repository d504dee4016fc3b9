"""Plausibility checks: notes on a GEMM table that was read whole, but may mislead."""

import numpy as np
import pandas as pd

from analysis_utils import wording
from analysis_utils.gemm.shapes import SETUP, SIZES, copies
from analysis_utils.runs import dropped

_OTHER_SETUP = 0.15
_MOST_ROWS = 20_000
_MANY_TIMES, _FAR_BEYOND = 4, 10
_FEWEST_SMALLER = 3
"""One or two slow shapes may have been the warm-up."""
_BEYOND_A_CLIFF, _BEYOND_A_GPU = 100, 2500
"""A factor that no aligned shape gains on its neighbours, and TFLOP/s."""


def exchanged_operations(table: pd.DataFrame) -> dict[str, str]:
    """Each operation that ran another's shape: the sweep script hands CUTLASS PyTorch's order."""
    reduces_over_sequence = table.k == table.m
    signs = {
        "attention_key_query_prob": ("attention_prob_times_values", reduces_over_sequence),
        "attention_score": ("attention_over_value", reduces_over_sequence),
        "mlp_h_to_4h": ("mlp_4h_to_h", table.k == 4 * table.n),
    }
    return {
        op: partner
        for op, (partner, is_exchanged) in signs.items()
        if (rows := table.op == op).any()
        and is_exchanged[rows].all()
        and (table.k != table.n)[rows].any()
    }


def misleading_names(table: pd.DataFrame) -> list[str]:
    if not (exchanged := exchanged_operations(table)):
        return []
    pairs = wording.listing(f"{op} ran the shape of {other}" for op, other in exchanged.items())
    return [
        f"The printed names mislead, because n and k changed places: {pairs}, and the reverse. "
        "Rows keep the printed name, with the shape that really ran."
    ]


def without_impossible(table: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
    """Less the timings of calls that cannot have done their work, and a note."""
    keys = [table[name] for name in ["op", *SETUP] if name in table]
    series = table.groupby(keys, dropna=False).ngroup().to_numpy()
    least = table.seconds.groupby([series, *(table[s] for s in SIZES)]).transform("min").to_numpy()
    sizes, seconds, speed = (table[name].to_numpy() for name in (SIZES, "seconds", "tflops"))
    # The rest's best is the fastest row that does not outrun smaller shapes of its series.
    for row in np.argsort(-speed):
        slower = sizes[(series == series[row]) & (least > _MANY_TIMES * seconds[row])]
        smaller = slower[(slower <= sizes[row]).all(axis=1)]
        if len(np.unique(smaller, axis=0)) < _FEWEST_SMALLER:
            break
    best = speed[row]
    if speed.max() < min(_BEYOND_A_CLIFF * best, _BEYOND_A_GPU):
        return table, []
    is_impossible = speed > _FAR_BEYOND * best
    cause = (
        f"a timing is many times shorter than those of smaller shapes, and means up to "
        f"{wording.number(speed.max())} TFLOP/s where the rest reach {wording.number(best)}, as "
        "after a failed launch or in another unit"
    )
    return table[~is_impossible].reset_index(drop=True), dropped(table.line[is_impossible], cause)


def beyond_the_peak(table: pd.DataFrame) -> list[str]:
    """No log names its GPU's peak, so the fastest rows as a group stand in for it."""
    if len(table) < 20:
        return []
    setup = [table[name] for name in ("dtype", "device") if name in table]
    # In a wide grid, 19 shapes in 20 can be too small to come near the peak.
    share = 0.95 if len(table) < 10_000 else 0.995
    speed = table.tflops
    top = speed.groupby(setup).transform("quantile", share) if setup else speed.quantile(share)
    suspect = table[speed > 1.5 * top]
    if suspect.empty:
        return []
    return [
        f"Kept {wording.lines(suspect.line)}, though at up to "
        f"{wording.number(suspect.tflops.max())} TFLOP/s that is far above the rest of the run "
        "and may exceed the hardware's peak."
    ]


def pasted_again(table: pd.DataFrame) -> list[str]:
    if len(table) > _MOST_ROWS or not (is_copy := copies(table)).any():
        return []
    return [
        "Every row occurs more than once, digit for digit, as if pasted again. The analysis does "
        f"not count the copies, on {wording.lines(table.line[is_copy])}."
    ]


def second_setup(table: pd.DataFrame) -> list[str]:
    """A second pass over the same shapes at another speed, as under a title that names a type."""
    if len(table) > _MOST_ROWS:
        return []
    shapes = table.groupby(_keys(table), sort=False)
    is_second = shapes.cumcount() == 1
    ratio = (table.tflops / shapes.tflops.transform("first"))[is_second]
    if len(ratio) < max(3, len(table) / 10) or abs(np.log(ratio.median())) < _OTHER_SETUP:
        return []
    return [
        f"From line {table.line[is_second].iloc[0]} on, the same shapes come again at typically "
        f"{ratio.median():.2f} times the speed. Took them for repeats; if their setup differs, "
        "say so in a column or split the file."
    ]


def files_apart(table: pd.DataFrame) -> tuple[pd.DataFrame, str]:
    """The joined files, each as a device of its own if they disagree on shared shapes; a note."""
    offset, shared = speed_offsets(table.tflops, table.file, _keys(table))
    if not (gap := offset.max() - offset.min()) > _OTHER_SETUP or shared < 0.25:
        note = f"Took the {table.file.nunique()} files for one run"
        return table, note + ("." if "device" in table else ", on one GPU with one library.")
    device = (table.device + " " + table.file).str.strip() if "device" in table else table.file
    return table.assign(device=device), (
        f"On shared shapes {offset.idxmax()} is {wording.percent(np.expm1(gap))} faster than "
        f"{offset.idxmin()}, so took each file for a device of its own. To see what differs, use "
        "compare."
    )


def speed_offsets(
    tflops: pd.Series, level: pd.Series, keys: list[pd.Series]
) -> tuple[pd.Series, float]:
    """Each level's median log speed on the shapes that levels share, and the share of such rows."""
    speed = np.log(tflops)
    is_shared = level.groupby(keys).transform("nunique") > 1
    offset = (speed - speed.groupby(keys).transform("mean"))[is_shared]
    return offset.groupby(level[is_shared]).median(), is_shared.mean()


def _keys(table: pd.DataFrame) -> list[pd.Series]:
    return [table[name] for name in ["op", *SETUP, "contiguous", "kernel", *SIZES] if name in table]
