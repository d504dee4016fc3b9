"""What each cause costs, what mending it would save, and so the order of the fixes.

The savings are never added: a faster loader and a removed sync may close the same gap.
"""

import re
from dataclasses import dataclass, replace
from math import isnan, nan
from statistics import median
from typing import NamedTuple

import numpy as np
import pandas as pd

from analysis_utils.gemm import kernel_names, settings
from analysis_utils.trace.clock import Clock, Place
from analysis_utils.trace.results import TraceResults

WORTH_IT, WORTH_A_LOOK = 0.03, 0.05
"""The least share of the steady time for a fix: with an estimate of its saving, and without."""
_WORTH_PADDING = 0.005
"""Of the GPU's busy time. A size is so cheap to change that far less is worth it."""
_MOSTLY_PYTHON, _FEWEST_GAPS = 0.25, 3
_EVENT_SECONDS = 2e-6
"""What the profiler is assumed to add to the host's time for each event that it records."""
_HOST_MARGIN = 0.1
"""By how much the host's speed is assumed to vary from one run to the next."""
_NO_TENSOR_CORES = re.compile(r"\b(?:[PKM]\d{1,4}|GTX|TITAN X)\b", re.IGNORECASE)
OTHER_WAITS = ("host", "saving", "allocating", "queued", "other_gpu")
"""Those of `idle.REASONS` that make the fix `other`."""
# The part of the breakdown that must shrink if such a fix works.
PARTS_OF_KERNELS = {
    "precision": ("matmul", "convolution"),
    "attention": ("matmul", "attention"),
    "shape": ("matmul",),
    "fusion": ("other", "convolution"),
}


@dataclass(frozen=True)
class Fix:
    cause: str
    seconds: float
    """What the cause takes of the wall clock."""
    saving: float = nan
    """NaN where it cannot be estimated. `low` and `high` may still bound it."""
    low: float = nan
    high: float = nan
    unlimited: "Fix | None" = None
    """What it would save if the host kept up with the GPU, where that is more."""

    @property
    def at_stake(self) -> float:
        """What decides its place among the fixes."""
        return self.seconds if isnan(self.saving) else self.saving


def costs(job: TraceResults) -> dict[str, Fix]:
    """Every cause that takes any time, however little, before the host's limit."""
    of_the_host = [_data_loading, _launching, _synchronizing, _compiling, _other]
    found: list[Fix | None] = [price(job.clock) for price in of_the_host] if job.clock else []
    found += [_communication(job), _precision(job), _attention(job), _shape(job), _fusion(job)]
    by_cause = {fix.cause: fix for fix in found if fix and fix.seconds != 0}
    if (late := late_rank(job)) and late.cause in ("data_loading", "synchronizing", "compiling"):
        fix = by_cause[late.cause]
        factor = 1 + late.waiting / fix.seconds
        seconds, saving, low, high = factor * np.array([fix.seconds, fix.saving, fix.low, fix.high])
        by_cause[late.cause] = Fix(late.cause, seconds, saving, low, high)
    return by_cause


class LateRank(NamedTuple):
    """A rank that the others wait for, because it is idle for longer than they are."""

    rank: int
    cause: str
    seconds: float
    usual: float
    """The idle seconds of that cause on a median other rank."""
    waiting: float
    """How long the others wait for that, together."""


def late_rank(job: TraceResults) -> LateRank | None:
    if not job.clock or not job.ranks or job.ranks.waited_for.empty or job.is_predicted:
        return None
    idle, first = job.clock.idle_by_rank, next(job.ranks.waited_for.itertuples())
    others = [own for rank, own in idle.items() if rank != first.rank]
    if first.rank not in idle or not others:
        return None
    own = idle[first.rank]
    usual = {cause: median(other[cause] for other in others) for cause in own}
    cause = max(own, key=lambda name: own[name] - usual[name])
    waiting = min((own[cause] - usual[cause]) * len(others), first.seconds)
    if cause == "other" or waiting < first.seconds / 2:
        return None
    return LateRank(int(first.rank), cause, own[cause], usual[cause], waiting)


def ranked(job: TraceResults) -> list[Fix]:
    """The fixes that are worth making, the largest saving first."""
    worthy = [_within_reach(job, fix) for fix in costs(job).values() if _is_worth_it(job, fix)]
    return sorted(worthy, key=lambda fix: -np.nan_to_num(fix.at_stake))


def _is_worth_it(job: TraceResults, fix: Fix) -> bool:
    if not (clock := job.clock):
        return True  # nothing is known that it could be small against
    if fix.cause == "shape":
        return not fix.at_stake < _WORTH_PADDING * clock.busy
    if fix.cause == "attention":
        return not fix.seconds < settings.NOTABLE_TIME * clock.steady
    if fix.cause == "other" and not job.is_measured:  # on the CPU, that is work like any other
        return not job.ranks and fix.seconds >= _MOSTLY_PYTHON * clock.steady
    if fix.cause == "data_loading" and not job.is_measured:  # the model shares the loader's cores
        return fix.seconds >= 2 * WORTH_A_LOOK * clock.steady
    if fix.cause == "launching" and clock.totals["short_gaps"] < _FEWEST_GAPS:
        return False
    if fix.cause == "fusion":  # as a rule, a fused run takes as long as its longest kernel
        return clock.totals["fusable"] + clock.totals["conversions"] >= WORTH_A_LOOK * clock.steady
    return fix.at_stake >= (WORTH_A_LOOK if isnan(fix.saving) else WORTH_IT) * clock.steady


def _within_reach(job: TraceResults, fix: Fix) -> Fix:
    """Faster kernels can gain only the time in which the host waits for them."""
    clock = job.clock
    if not (job.is_measured and clock and clock.is_host_bound and fix.cause in PARTS_OF_KERNELS):
        return fix
    if fix.cause == "fusion" and clock.idle["launching"] >= WORTH_A_LOOK * clock.steady:
        return replace(fix, high=fix.high + clock.idle["launching"])  # it saves launches too
    # Shapes are totals over all steps, and the waiting is that of the steady ones.
    limit = clock.totals["waiting"]
    if fix.cause != "fusion" and clock.warm_up:
        limit *= clock.totals["steps"] / clock.totals["steady_steps"]
    if not limit < (fix.seconds / 2 if isnan(fix.saving) else fix.saving):
        return fix
    low = min(np.nan_to_num(fix.low), (1 - _HOST_MARGIN) * limit)
    high = np.fmin(fix.high, (1 + _HOST_MARGIN) * limit)
    return Fix(fix.cause, fix.seconds, min(limit, high), low, high, unlimited=fix)


# The host


def _less_host_time(clock: Clock, cause: str, seconds: float, saving: float, most: float) -> Fix:
    """The low end is without what the profiler itself added to that time."""
    unprofiled = max(saving - _EVENT_SECONDS * clock.totals[f"events_{cause}"], 0)
    high = min((1 + _HOST_MARGIN) * max(most, saving), clock.seconds)
    return Fix(cause, seconds, saving, (1 - _HOST_MARGIN) * unprofiled, high)


def _data_loading(clock: Clock) -> Fix:
    """A host that no longer loads also gets ahead, which can hide its other gaps."""
    idle, copies = clock.idle, clock.totals["pageable"]
    further = min(clock.hidden_loading, idle["launching"] + idle["synchronizing"])
    seconds = idle["data_loading"] + copies
    # Pinned memory is copied about twice as fast. Only a stream of its own hides that copy too.
    saving = idle["data_loading"] + copies / 2
    return _less_host_time(clock, "data_loading", seconds, saving, seconds + further)


def _launching(clock: Clock) -> Fix:
    """The profiler slows each launch, by as much as we cannot tell."""
    return Fix("launching", clock.idle["launching"], nan, 0.0, clock.idle["launching"])


def _synchronizing(clock: Clock) -> Fix:
    seconds, saving = clock.idle["synchronizing"], clock.reasons["synchronizing"]
    fix = _less_host_time(clock, "synchronizing", seconds, saving, seconds)
    return replace(fix, low=0.0) if work_after_syncs(clock) else fix


def work_after_syncs(clock: Clock) -> list[Place]:
    """The host's own code, if that fills most of those gaps. It may well need the GPU's result."""
    places = clock.places("after_syncs")
    own = [p for p in places if (p.what or p.where) and not p.what.startswith("autograd")]
    return own if sum(place.seconds for place in own) > clock.idle["synchronizing"] / 2 else []


def _compiling(clock: Clock) -> Fix:
    """Only compiling that recurs is a saving in the job, and not only in its recording."""
    seconds = clock.idle["compiling"]
    if not compiles_again(clock):
        return Fix("compiling", seconds)
    return _less_host_time(clock, "compiling", seconds, seconds, seconds)


def compiles_again(clock: Clock) -> bool:
    """Whether several steps compile, and not all of them belong to the warm-up."""
    steps = clock.account.get("compiling", [])
    return len(steps) > 1 and not set(steps) <= set(clock.warm_up)


def _other(clock: Clock) -> Fix:
    return Fix("other", sum(clock.reasons[reason] for reason in OTHER_WAITS))


def _communication(job: TraceResults) -> Fix | None:
    if not (clock := job.clock):
        return None
    seconds = clock.totals["communication"] if clock.account else clock.breakdown["communication"]
    return Fix("communication", seconds)


# The kernels


def plain_float32(job: TraceResults) -> pd.DataFrame:
    """The `calls` that ran in float32 without tensor cores, but for products with a vector."""
    rows = job.calls
    is_plain = rows.kernel.map(kernel_names.is_plain_float32).astype(bool)
    return rows[
        (is_plain | (rows.recorded_dtype == "float32")) & (rows[["m", "n", "k"]].min(axis=1) > 1)
    ]


def gain_in(job: TraceResults, dtype: str) -> pd.Series:
    """The `saving`, `low` and `high` from running those calls in another type; NaN if not known."""
    before = plain_float32(job)
    after = job.prices.price(before.assign(dtype=dtype))
    after = after.set_axis(before.index)
    timed = after.covered.astype(bool)
    if not before.seconds[timed].sum() > before.seconds.sum() / 2:
        return pd.Series(nan, ["saving", "low", "high"])
    ends = {"saving": "predicted", "low": "slowest", "high": "fastest"}
    savings = {name: (before.seconds - after[time])[timed] for name, time in ends.items()}
    return pd.Series({name: own.clip(lower=0).sum() for name, own in savings.items()})


def _precision(job: TraceResults) -> Fix | None:
    """The saving is that of tf32, which is the smaller change. The high end is that of bfloat16."""
    if not job.is_measured or _NO_TENSOR_CORES.search(job.trace["device"]):
        return None
    totals = job.clock.totals if job.clock else {"float32_matmul": 0, "float32_convolution": 0}
    with_shapes = float(plain_float32(job).seconds.sum())
    without = totals["float32_matmul"] + totals["float32_convolution"]
    if without >= with_shapes:
        return Fix("precision", with_shapes + without)
    saving, low, _ = gain_in(job, "tf32")
    high = gain_in(job, "bfloat16").high + without
    return Fix("precision", with_shapes + without, saving, low, high)


def _attention(job: TraceResults) -> Fix | None:
    """Attention that ran as a product, a softmax and a product."""
    unfused = job.attention[~job.attention.fused]
    if unfused.empty:
        return Fix("attention", job.trace.get("shapeless_attention", {}).get("seconds", 0.0))
    saving, low, high = unfused[["saving", "low", "high"]].sum(skipna=False)
    if saving <= padded_in_attention(job).saving.sum():  # padding is the smaller change
        return None
    return Fix("attention", unfused.seconds.sum(min_count=1), saving, low, high)


def padded_in_attention(job: TraceResults) -> pd.DataFrame:
    return job.shapes[job.shapes.in_attention & job.shapes.evidence.notna()]


def fallbacks_without_shapes(job: TraceResults) -> pd.DataFrame:
    """Those of the `other_kernels` whose names state a misaligned matmul."""
    kernels = job.other_kernels[job.other_kernels.purpose == kernel_names.LIBRARY_GEMM]
    needed = np.where(kernels.kernel.astype(str).str.contains("f16"), 8, 4)
    return kernels[kernels.kernel.map(kernel_names.named_alignment).astype(float) < needed]


def _shape(job: TraceResults) -> Fix | None:
    """The sizes share out the saving of a shape that needs several, so theirs do add up."""
    sizes, slow = job.useful_sizes, job.shapes[job.shapes.evidence.notna()]
    if sizes.empty:
        slow = slow[slow.evidence == "address"]
    if slow.empty:
        return Fix("shape", fallbacks_without_shapes(job).seconds.sum())
    seconds, is_known = slow.seconds.sum(min_count=1), sizes.saving.notna()
    if not sizes.seconds[is_known].sum() > seconds / 3:
        return Fix("shape", seconds)
    return Fix("shape", seconds, *sizes.loc[is_known, ["saving", "low", "high"]].sum())


def _fusion(job: TraceResults) -> Fix | None:
    """We have no timings of fused kernels. At best, a run vanishes into the kernel before it."""
    if not job.clock:
        return None
    seconds = job.clock.totals["run_seconds"] + job.clock.totals["conversions"]
    return Fix("fusion", seconds, nan, 0.0, seconds)
