"""All the contests of a run: between its series, and among a profiler's many kernels."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from analysis_utils.gemm.implementations.choices import Choice, choose
from analysis_utils.gemm.implementations.contest import Contest
from analysis_utils.gemm.implementations.names import rival_groups
from analysis_utils.gemm.shapes import SHAPE, SIZES
from analysis_utils.gemm.sweeps import measurements, rows_with_rivals

_RUNNERS_UP = 3


@dataclass(frozen=True)
class Field:
    """The implementations of one job."""

    job: str
    shapes: dict[str, pd.DataFrame]
    """By name, with the reference first."""
    untyped: list[str]
    """The names that state no data type, where another does and the table does not."""

    @cached_property
    def contests(self) -> list[Contest]:
        """Each against the reference, or else against the first with which it shares a shape."""
        names, found = list(self.shapes), []
        for place, name in enumerate(names):
            if against := next((other for other in names[:place] if self._meet(name, other)), ""):
                found.append(self._contest(name, against))
        return found

    @cached_property
    def choice(self) -> Choice:
        """Which to use where."""
        return choose(self.shapes, float(np.median([each.noise for each in self.contests])))

    def close_to(self, name: str) -> list[str]:
        """The others that are not shown to differ from this one."""
        others = (other for other in self.shapes if other != name and self._meet(other, name))
        return [other for other in others if not self._contest(other, name).differs]

    def _meet(self, first: str, second: str) -> bool:
        return not self.shapes[first][SIZES].merge(self.shapes[second][SIZES]).empty

    def _contest(self, name: str, against: str) -> Contest:
        return Contest(name, self.shapes[name], against, self.shapes[against], self.job)


def fields(rows: pd.DataFrame, shapes: pd.DataFrame, kernels: pd.DataFrame) -> list[Field]:
    """From a fit's rows and shapes, and from `kernel_times`."""
    found = [*_of_series(rows, shapes), *_of_kernels(kernels, shapes)]
    return [field for field in found if field.contests]


def _of_series(rows: pd.DataFrame, shapes: pd.DataFrame) -> Iterator[Field]:
    series = rows.drop_duplicates("series")[["series", "op", "implementation", "setup", "dtype"]]
    positions = shapes.groupby("series").indices
    for group in rival_groups(series):
        members = {row.name: shapes.iloc[positions[row.series]] for row in group.itertuples()}
        is_untyped = (group.named_type == "") & (group.dtype == "") & group.named_type.any()
        yield Field(group.job.iloc[0], members, group.name[is_untyped].tolist())


def kernel_times(table: pd.DataFrame) -> pd.DataFrame:
    """For series whose kernels met on a shape, and are no series of their own.

    A row per shape and kernel, with its `seconds`, and `behind`: the log of that over the fastest.
    """
    if "kernel" not in table or table.kernel.nunique() < 2:
        return pd.DataFrame(columns=[*SHAPE, "kernel", "seconds", "behind"])
    rows = measurements(rows_with_rivals(table))
    rows = rows[rows.kernel != ""]
    times = rows.groupby([*SHAPE, "kernel"], sort=False).seconds.median().reset_index()
    of_shape = times.groupby(SHAPE).seconds
    times["behind"] = np.log(times.seconds / of_shape.transform("min"))
    return times[(of_shape.transform("size") > 1).groupby(times.series).transform("any")]


def ranking(times: pd.DataFrame) -> pd.DataFrame:
    """From `kernel_times`, a row for each kernel: those that ran most shapes, fastest first."""
    kernels = times.assign(wins=times.behind == 0).groupby(["series", "kernel"], sort=False)
    ranked = kernels.agg(shapes=("wins", "size"), wins=("wins", "sum"), ratio=("behind", "mean"))
    ranked["ratio"] = np.exp(ranked.ratio.astype(float)).round(9)
    return ranked.reset_index().sort_values(
        ["series", "shapes", "ratio"], ascending=[True, False, True], ignore_index=True
    )


def _of_kernels(times: pd.DataFrame, shapes: pd.DataFrame) -> Iterator[Field]:
    """The best single kernel, and the few others that win most shapes."""
    for series, ranked in ranking(times).groupby("series"):
        of_series = times[times.series == series]
        if of_series.groupby(SIZES).size().median() < 2:  # a library chose, and seldom wavered
            continue
        others = ranked[1:].sort_values("wins", ascending=False, kind="stable")[:_RUNNERS_UP]
        places = shapes[shapes.series == series].drop(columns="seconds")
        members = {
            name: places.merge(of_series[of_series.kernel == name][[*SIZES, "seconds"]])
            for name in [ranked.kernel.iloc[0], *others.kernel]
        }
        series_table = pd.DataFrame({"op": list(members), "implementation": list(members)})
        for group in rival_groups(series_table.assign(setup="", dtype=places.dtype.iloc[0])):
            job = str(series) if shapes.series.nunique() > 1 else ""
            yield Field(job, {name: members[name] for name in group.sort_index().name}, [])
