"""What a change to a job really saved, from its traces: the step, its kernels and its matmuls."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from analysis_utils.all_clear import Unjudged
from analysis_utils.comparing import causes, step_times
from analysis_utils.comparing.base import Speed, names_differ, within
from analysis_utils.comparing.shapes import PairedShapes, calls_ratio
from analysis_utils.comparing.step_times import Estimate
from analysis_utils.comparing.steps import (
    RECORD_STEPS,
    StepComparison,
    changed_parts,
    stragglers_changed,
)
from analysis_utils.gemm import kernel_names
from analysis_utils.kinds import analyse
from analysis_utils.report.style import ReportFigure
from analysis_utils.runs import Finding, Run
from analysis_utils.trace.clock import Clock
from analysis_utils.trace.gaps import lost_steps
from analysis_utils.trace.idle import CAUSES
from analysis_utils.trace.words import PARTS
from analysis_utils.wording import count, number, sentences

_PARTS = PARTS | {"idle": "idling"}
_FEWEST_KERNELS = 10
_NO_GPU = "no GPU"


class TraceComparison(StepComparison):
    _without_times = ("no steps and no times from a GPU", RECORD_STEPS)

    def __init__(self, baseline: Run, other: Run, threshold: float) -> None:
        runs = (baseline, other)
        self._traces = [run.context["trace"] for run in runs]
        self.rank_counts = [trace["files"] for trace in self._traces]
        self.devices = [_device(trace) for trace in self._traces]
        if names_differ(*self.devices) or self.devices.count(_NO_GPU) == 1:
            self.gpus = (self.devices[0] or "a GPU", self.devices[1] or "a GPU")
        self._kernels = [_kernels(run) for run in runs]
        self.has_steps = all(trace.get("step_lengths") for trace in self._traces)
        ratio: float | None
        if self.has_steps:
            ratio = self._count_steps()
        else:
            # The shapes tell best how long each recording is. Any kernel will do without them.
            ratio = PairedShapes(baseline, other, None).length_ratio or self._launches_ratio()
            ratio = 1.0 if ratio and self._has_as_many_rounds else ratio
            self._take_each_for_one_step(ratio or 1)
        self.length_ratio = ratio or 1.0
        """How many times as many steps the run holds, over all its ranks."""
        self.shapes = PairedShapes(baseline, other, self.length_ratio)
        self.rows, self.unmatched = self.shapes.rows, self.shapes.unmatched
        self.is_one_job = bool(ratio) and not (self.shapes.are_timed and self.rows.empty)
        self.unsteady_shares = (self._unsteady_share(0), self._unsteady_share(1))
        stacks = {trace.get("has_stack") for trace in self._traces}
        self._has_unlike_stacks = stacks == {True, False} and max(self.unsteady_shares) >= 0.1
        self.is_one_job &= not self._has_unlike_stacks
        super().__init__(baseline, other, self.rows, threshold)

    def _count_steps(self) -> float:
        columns = {"seconds": "length"}
        tables = [pd.DataFrame(t["step_lengths"]).rename(columns=columns) for t in self._traces]
        self.steps = step_times.with_roles(step_times.of_the_jobs(tables, waits_are_timed=True))
        for steps, trace in zip(self.steps, self._traces, strict=True):
            _count_what_is_explained(steps, Clock({}, trace.get("account")))
        self._divisors = []
        """What turns each trace's totals into the time of one step on one rank."""
        for table, steps in zip(tables, self.steps, strict=True):
            ran = table.step.isin(steps.index[steps.role != step_times.CUT_OFF]) & ~table.is_lost
            self._divisors.append(max(float(ran.sum()), 1))
        return self._divisors[1] / self._divisors[0]

    def _take_each_for_one_step(self, ratio: float) -> None:
        self._divisors = [self.rank_counts[0], self.rank_counts[0] * ratio]
        spans = [pd.Series([self._breakdown(side).sum()], dtype=float) for side in (0, 1)]
        self.steps = step_times.with_roles([span[span > 0] for span in spans])

    @property
    def _has_as_many_rounds(self) -> bool:
        """A loop that synchronizes or fetches a batch in each round shows how long it ran."""
        old, new = (Clock({}, trace.get("account")).totals for trace in self._traces)
        if old["fetches"] or new["fetches"]:
            return bool(old["fetches"] == new["fetches"] > 1)
        return bool(old["sync_calls"] == new["sync_calls"] > 3)  # the profiler's own are up to 3

    def _launches_ratio(self) -> float | None:
        old, new = (
            kernels.groupby("kernel")[["launches", "seconds"]].sum() for kernels in self._kernels
        )
        both = old.add_suffix("_before").join(new, how="inner")
        return calls_ratio(both.launches_before, both.launches, both.seconds_before)

    def _breakdown(self, side: int) -> pd.Series:
        totals = self._traces[side].get("breakdown", {})
        if not self._knows_idling:
            totals = {"all kernels": self._kernels[side].seconds.sum()}
        return pd.Series(totals, dtype=float) / self._divisors[side]

    @property
    def _knows_idling(self) -> bool:
        """Tables that early releases saved have no breakdown."""
        return all("breakdown" in trace for trace in self._traces)

    def _parts_of(self, side: int) -> pd.Series:
        """The GPU is idle for the rest of the step, also before its first kernel."""
        parts, steps = self._breakdown(side), self.steps[side]
        if self.has_steps and len(parts):
            step = steps.seconds[step_times.counted(steps)].mean()
            parts["idle"] = max(step - parts.drop("idle", errors="ignore").sum(), 0)
        return parts

    def _unsteady_share(self, side: int) -> float:
        """Kernels take much the same time in each step. Waits for the host or for ranks do not."""
        parts = self._parts_of(side)
        if self._kernels[side].launches.sum() < _FEWEST_KERNELS or not parts.sum() > 0:
            return 1.0
        return parts.reindex(["idle", "communication"]).sum() / parts.sum()

    @cached_property
    def parts(self) -> pd.DataFrame:
        old, new = (self._parts_of(side).rename(_PARTS) for side in (0, 1))
        parts = changed_parts(old, new)
        return parts if len(old) and len(new) else parts[:0]

    @cached_property
    def operations(self) -> pd.DataFrame:
        """The kernels by name. The matmuls are left to `shapes`, if both traces have shapes."""
        times = []
        for kernels, divisor in zip(self._kernels, self._divisors, strict=True):
            listed = kernels[kernels.purpose != "matmul"] if self.shapes.are_timed else kernels
            times.append(listed.groupby("kernel").seconds.sum() / divisor)
        kernels = changed_parts(*times)
        return kernels[:0] if _NO_GPU in self.devices else kernels

    @cached_property
    def causes(self) -> pd.DataFrame:
        """What each cause of lost time costs a step in each trace, and what was predicted."""
        found = causes.changed_causes(self.runs, self._divisors)
        return found if self.is_timed and self.is_one_job and not self.gpus else found[:0]

    @cached_property
    def _speeds(self) -> dict[str, Speed]:
        """Outside steps, idle time may be only the profiler's start, and must not hide a loss."""
        speeds = super()._speeds
        computing = [
            kernels.seconds[kernels.purpose != "communication"].sum() / divisor
            for kernels, divisor in zip(self._kernels, self._divisors, strict=True)
        ]
        launches = min(kernels.launches.sum() for kernels in self._kernels)
        if self.has_steps or launches < _FEWEST_KERNELS or min(computing) <= 0:
            return speeds
        old, new = (Estimate(seconds, []) for seconds in computing)
        return speeds | {"the kernels' total": step_times.speed_change(old, new)}

    def details(self) -> dict[str, Any]:
        total = self.shapes.total
        old, new = (kernels.seconds.sum(min_count=1) for kernels in self._kernels)
        return super().details() | {
            "regressions": self.rows[self.rows.verdict == "slower"],
            "improvements": self.rows[self.rows.verdict == "faster"],
            "unmatched": self.unmatched,
            "kernels": self.operations,
            "causes": self.causes,
            "job": {
                "saving": total["saving"],
                "matmul_seconds_before": total["before"],
                "matmul_seconds": total["after"],
                "gpu_seconds_before": old,
                "gpu_seconds": new / self.length_ratio,
                "length_ratio": self.length_ratio,
                "shapes": self.rows,
            },
        }

    def _describe(self) -> str:
        said = [super()._describe()]
        if self.length_ratio != 1 and not self.has_steps:
            said.append(
                f"The run makes {number(self.length_ratio)} times as many calls as the baseline, "
                "so its times are scaled to match."
            )
        if len(self.rows):
            padded = self.rows.padded.sum()
            others = f", {padded:,} of them with other sizes" if padded else ""
            said.append(f"Paired {count(len(self.rows), 'matmul shape')}{others}.")
        elif not self.shapes.are_timed:
            said.append("Matmuls are paired only if both traces have shapes, and times from a GPU.")
        return sentences(*said)

    def _conclude(self) -> list[Finding]:
        verdict, *of_the_step = self._of_the_step()
        return [
            verdict,
            *causes.findings(self.causes, self.speed["before"], self.speed["after"]),
            *of_the_step,
            *filter(None, [self._moved("kernels_changed", self.operations, "Among the kernels")]),
            *self._stragglers(),
            *self.shapes.findings(),
            *self._left_out(),
        ]

    def _stragglers(self) -> list[Finding]:
        if min(self.rank_counts) < 2:
            return []
        return stragglers_changed(*(analyse(run).summary["job"]["stragglers"] for run in self.runs))

    def _unjudged(self) -> list[Unjudged]:
        parts = super()._unjudged() + self._more_calls()
        parts += [
            within(part, run) for run in self.runs for part in lost_steps(run.context["trace"])
        ]
        if self.is_timed and not self._knows_idling:
            why = "A saved table has only its kernels' times."
            parts.append(Unjudged("the idle time", why, "Compare the traces themselves."))
        what, remedy = (
            "whether the two traces do the same work",
            "Trace the same job on both sides.",
        )
        if self._has_unlike_stacks:
            why = "Only one trace was recorded with_stack=True, which slows the host."
            return [Unjudged("the host's time", why, "Record both alike.", share=1), *parts]
        if self.is_timed and not self.is_one_job:
            called = "matmul shape" if self.shapes.are_timed else "kernel"
            why = f"No {called} of one is like one of the other, so they may not be one job."
            return [Unjudged(what, why, remedy, share=1), *parts]
        if self.shapes.unmatched_share > 0.5:
            why = "Most of the matmuls' time is in shapes that have no partner."
            return [*parts, Unjudged(what, why, remedy)]
        return parts

    def _lacks_times(self, side: int) -> bool:
        return super()._lacks_times(side) and not self._traces[side].get("step_lengths")

    def _more_calls(self) -> list[Unjudged]:
        """Without steps, only calls that all grew alike show a longer recording."""
        if self.has_steps or self.length_ratio == 1:
            return []
        totals = ["launches", "seconds"]
        old, new = (kernels.groupby("kernel")[totals].sum() for kernels in self._kernels)
        by_kernel = np.isclose((new / old).dropna(), self.length_ratio, rtol=0.1).any(axis=1)
        by_shape = np.isclose(self.shapes.call_ratios, self.length_ratio, rtol=0.1)
        if max(len(by_kernel), len(by_shape)) > 1 and np.mean([*by_kernel, *by_shape]) > 0.9:
            return []
        why = "The traces count no steps, and hold unlike numbers of some calls."
        return [Unjudged("whether a step does the same work", why, RECORD_STEPS, share=1)]

    def _figures(self) -> Iterator[ReportFigure | None]:
        from analysis_utils.comparing import figures

        yield figures.step_and_parts(self)
        yield figures.each_step(self)
        yield figures.before_and_after(self)


def _count_what_is_explained(steps: pd.DataFrame, clock: Clock) -> None:
    """A trace says why a step is long or short, which overrules what its length suggests.

    A late batch is no pause, since too few workers cause that. Nor is other idle time that recurs.
    A last step that does all the work is not cut off.
    """
    idle = pd.DataFrame({cause: clock.by_step(cause) for cause in CAUSES}, steps.index, dtype=float)
    idle = idle.fillna(0)
    working, is_cut_off = steps.seconds - idle.sum(axis=1), steps.role == step_times.CUT_OFF
    if idle[is_cut_off].any(axis=None):
        is_whole = working >= 0.95 * working[~is_cut_off].min()
        steps.loc[is_cut_off & is_whole, "role"] = step_times.USUAL
    added = steps.seconds - steps.seconds[steps.role == step_times.USUAL].mean()
    is_long = steps.role.isin([step_times.WARM_UP, step_times.PAUSE])
    explains = idle[is_long].gt(added[is_long] / 2, axis=0)
    counts = [cause for cause in CAUSES if cause == "data_loading" or explains[cause].sum() > 1]
    steps.loc[explains.index[explains[counts].any(axis=1)], "role"] = step_times.IRREGULAR


def _device(trace: dict[str, Any]) -> str:
    """Empty for a GPU with no name."""
    return trace["device"] if trace["ran_on_gpu"] else _NO_GPU


def _kernels(run: Run) -> pd.DataFrame:
    """Every kernel's `purpose`, its name as `kernel`, its `launches` and its `seconds`."""
    timed = run.table.dropna(subset="seconds")
    matmuls = timed.groupby("kernel").seconds.agg(launches="size", seconds="sum").reset_index()
    matmuls = matmuls.assign(purpose="matmul", kernel=matmuls.kernel.map(kernel_names.short))
    records = [*matmuls.to_dict("records"), *run.context["trace"]["others"]]
    kernels = pd.DataFrame(records, columns=["purpose", "kernel", "launches", "seconds"])
    return kernels.astype({"launches": np.int64, "seconds": float})
