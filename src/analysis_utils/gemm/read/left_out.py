"""Columns that hold or imply a timing which is no series: one-off times, and possible rivals."""

import re
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pandas as pd

from analysis_utils import wording
from analysis_utils.errors import InputError
from analysis_utils.files import cell_types
from analysis_utils.files.tables import key, words
from analysis_utils.gemm.read import side_by_side, timings
from analysis_utils.gemm.read.side_by_side import Columns
from analysis_utils.gemm.read.timings import Timing

_PREPARES = re.compile(r"compile|\w*tun(?:e|ing)|build|jit")
_A_RATIO = re.compile(r"%|(?<![a-z])(?:pct|percent|speed.?up|ratio|vs|rel|relative)(?![a-z])", re.I)
_ON_THE_CPU = re.compile(r"(?<![a-z])(?:cpu|host)(?![a-z])", re.I)
NO_UNIT = "It rises and falls with the timings that were analysed, but states no unit."
_SECONDS = Timing("", "s", "")
_FARTHEST = 20
"""No rival is typically this many times as slow, but tuning, which repeats the call, is."""


def one_off_times(names: list[str], unit: str | None, columns: Columns) -> list[str]:
    """Of names such as compile_ms, those that time the compiling, and not the compiled call."""
    suspects = [name for name in names if any(map(_PREPARES.fullmatch, words(name)))]
    if not suspects:
        return []
    found = timings.named(columns.table, names) or [Timing(name, None, name) for name in names]
    found = [replace(t, unit=t.unit or unit or "s") for t in found]
    others = [timing for timing in found if timing.column not in suspects]
    calls = []
    for timing in (timing for timing in found if timing.column in suspects):
        with suppress(InputError):
            is_alone = not others and _follows_the_work(timing, columns)
            if timing.is_rate or is_alone or any(_tracks(timing, t, columns) for t in others):
                calls.append(timing.column)
    return [name for name in suspects if name not in calls]


def possible_rivals(
    found: list[Timing], measured: list[Timing], columns: Columns
) -> dict[str, str]:
    """Each timing that tracks the series, and that nothing else accounts for, with the reason."""
    read = {key(timing.subject) for timing in measured}
    tracking = []
    for timing in found:
        if key(timing.subject) in read or not side_by_side.may_be_another(timing):
            continue
        readings = [replace(timing, unit=unit) for unit in timings.possible_units(timing)]
        with suppress(InputError):  # an ambiguous comma, in a column that is not needed
            tracking += [t for t in readings if any(_tracks(t, m, columns) for m in measured)][:1]
    why = "It rises and falls with the timings that were analysed, so it may be a rival's."
    return {
        timing.column: why if timing in found else NO_UNIT
        for timing in side_by_side.unaccounted(tracking, measured, columns)
    }


def cpu_rivals(names: list[str], measured: list[Timing], columns: Columns) -> dict[str, str]:
    """Each time of the product on a CPU. The host's side of a GPU's call is not so much longer."""
    found = {}
    for name in filter(_ON_THE_CPU.search, names):
        timing = timings.parse(_ON_THE_CPU.sub("other", name))
        if not timing or not timing.unit or not side_by_side.may_be_another(timing):
            continue
        timing = replace(timing, column=name)
        with suppress(InputError):
            times = (columns.in_unit_of(t, _SECONDS) for t in [timing, *measured])
            logs = _logs(next(times), np.fmin.reduce(list(times)))
            if logs.empty or not _follows_the_work(timing, columns):
                continue
            longest = logs.loc[logs[0].idxmax()]
            if (ratio := np.exp(longest[0] - longest[1])) > _FARTHEST:
                found[name] = (
                    f"It grows with the work, to {wording.number(ratio)} times the fastest timing, "
                    "so it may be a rival's on the CPU."
                )
    return found


def ratios_to_absent_rivals(names: list[str], series: str, columns: Columns) -> dict[str, str]:
    """Each column such as "% of cuBLAS", where `series` names no cuBLAS, with what it says."""
    found = {}
    for name in filter(_A_RATIO.search, names):
        absent = [word for word in words(name) if word not in key(series)]
        if not any(map(side_by_side.names_a_maker, absent)):
            continue
        values = cell_types.typed(columns.table.cells[name], columns.source)
        if values.dtype.kind in "iuf" and values.notna().any():
            usual, least, most = map(wording.number, values.quantile([0.5, 0, 1]))
            found[name] = (
                f"It is typically {usual} ({least} to {most}), against a rival whose own timings "
                "are not in the table."
            )
    return found


def _tracks(timing: Timing, other: Timing, columns: Columns) -> bool:
    logs = _logs(columns.in_unit_of(timing, _SECONDS), columns.in_unit_of(other, _SECONDS))
    if logs.empty or abs((logs[0] - logs[1]).median()) > np.log(_FARTHEST):
        return False
    is_flat = len(logs) < 3 or np.ptp(logs[1]) < np.log(2)  # then only the level can tell
    return bool(is_flat or _rise_together(logs))


def _follows_the_work(timing: Timing, columns: Columns) -> bool:
    return _rise_together(_logs(columns.in_unit_of(timing, _SECONDS), columns.some(columns.work)))


def _rise_together(logs: pd.DataFrame) -> bool:
    return bool(logs.nunique().min() > 1 and logs[0].corr(logs[1]) > 0.7)


def _logs(*values: np.ndarray) -> pd.DataFrame:
    table = pd.DataFrame(dict(enumerate(values)))
    return np.log(table.where((table > 0) & (table < np.inf)).dropna())
