"""A trace as a table of calls, and its results: where the time went, and the sizes to change."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from analysis_utils.gemm import kernel_names
from analysis_utils.gemm.model import profiles
from analysis_utils.gemm.model.fused import ATTENTION_SIZES
from analysis_utils.gemm.model.profiles import USUAL_TYPE, Profile
from analysis_utils.gemm.shapes import DIMENSIONS, SIZES, round_up, vector_length
from analysis_utils.gemm.sizing import calls, compiling, gains, sizes, step
from analysis_utils.gemm.sizing.prices import Prices, ProfilePrices
from analysis_utils.gemm.sizing.sizes import NEW_SIZES
from analysis_utils.runs import Results, Run
from analysis_utils.trace.clock import Clock, with_kernels_predicted

if TYPE_CHECKING:
    from analysis_utils.profiler.stragglers import Stragglers

KEY = [*SIZES, "dtype", "contiguous", "kernel"]
JOB_COLUMNS = {
    "runs_as": "The type in which it is judged: bfloat16 for float32 from the CPU.",
    "calls": "How often it ran, on all ranks.",
    "seconds": "The time of all those calls: measured, or predicted if no GPU ran.",
    "predicted": "That time according to the GPU's profile; NaN with none.",
    "grid": "The launch grid of its longest call.",
    "leading": "The leading dimension in that call.",
    "module": "The nn.Modules around that call.",
    "modules": "Those around each of its calls, in the order of the trace.",
    "op": "The operation of that call.",
    "strides": "Its leading dimensions, where they are wider than the matrices.",
    "neighbours": "The operation around that call, and the one after it.",
    "in_attention": "Whether that call is a product of attention that was not fused.",
    "cause": "alignment; missing unless that is shown.",
    "evidence": "One of `calls.EVIDENCE`; missing for a shape that is fine.",
    **{f"new_{name}": f"The {name} to use instead, or to try." for name in DIMENSIONS},
    "speedup": "The old time over the new one.",
    "saving": "The seconds that this saves in all: 0 if the shape is fine, NaN if not known.",
    "low": "The lower end of the saving's 90% interval.",
    "high": "Its upper end.",
}
"""What `analysis.shapes` holds beside the `KEY`."""
_ADDED_COLUMNS = {"neighbours": "", "in_attention": False, "result_leading": 0, "strides": ""}
_ATTENTION = [*ATTENTION_SIZES, "causal", "backward", "fused", "calls", "seconds"]
_MULTIPLYING = [kernel_names.LIBRARY_GEMM, "custom matmul", "attention", "convolution"]
_SAVINGS = ["saving", "low", "high"]


class TraceResults(Results):
    def __init__(self, run: Run, options: dict[str, Any]) -> None:
        super().__init__(run, options)
        self.trace: dict[str, Any] = run.context["trace"]
        self.is_measured: bool = self.trace["ran_on_gpu"]
        """Whether a GPU ran. If not, every time is the profile's prediction."""
        self.profile, self.is_other_gpu = _profile(self.trace["device"], self.options.get("gpu"))
        self.prices: Prices = (
            ProfilePrices(self.profile, is_other_gpu=self.is_other_gpu)
            if self.profile
            else Prices()
        )
        self.is_compiled: bool | None = self.trace.get("is_compiled")
        if self.is_compiled and not self.is_measured:  # Inductor pads only on a GPU
            self.prices = compiling.under_compile(self.prices) or self.prices

    @cached_property
    def calls(self) -> pd.DataFrame:
        """The priced table of calls: a row for each product, in each kernel that ran it."""
        table = _ADDED_COLUMNS | dict(self.run.table)  # which tables of format 1 may lack
        groups = (
            pd.DataFrame(table).sort_values("seconds", ascending=False, kind="stable").groupby(KEY)
        )
        rows = groups[["op", "grid", "leading", "module", *_ADDED_COLUMNS]].first()
        rows = rows.assign(calls=groups.size(), measured=groups.seconds.sum(min_count=1))
        in_order = self.run.table.groupby(KEY).module.unique()
        rows["modules"] = [tuple(filter(None, modules)) for modules in in_order]
        rows = calls.with_sizes_by_number(rows.reset_index())
        rows = rows.assign(recorded_dtype=rows.dtype, dtype=rows.dtype.map(self._runs_as))
        priced = self.prices.price(calls.table(_as_laid_out(rows)))
        return priced.assign(**dict(rows[DIMENSIONS]))

    def _runs_as(self, dtype: str) -> str:
        """A laptop's trace is in float32, which hardly anyone trains in on a GPU."""
        is_plain = dtype in ("float32", "float64", "")
        has_it = self.profile is not None and dtype in self.profile.dtypes
        return USUAL_TYPE if is_plain and not self.is_measured and not has_it else dtype

    @cached_property
    def _views(self) -> list[int]:
        """The calls that a misaligned view slows down, which no size mends."""
        rows = self.calls.itertuples()
        return [call.Index for call in rows if calls.evidence_against(call)[0] == "address"]

    @cached_property
    def _changes(self) -> pd.DataFrame:
        return sizes.best_changes(self.calls, self.prices)

    @cached_property
    def sizes(self) -> pd.DataFrame:
        """A row for each size to change, with the columns of `sizes.SIZE_COLUMNS`."""
        return sizes.sizes_to_change(self._changes, self.calls)

    @property
    def useful_sizes(self) -> pd.DataFrame:
        """Those of `sizes` that save time, or whose saving is not known."""
        return self.sizes[self.sizes.saving.isna() | (self.sizes.saving > 0)]

    @cached_property
    def attention(self) -> pd.DataFrame:
        """Each distinct call of attention, with its `seconds` and whether it is `fused`.

        `predicted` is a fused kernel's time. If it is not fused, `saving`, `low` and `high` say
        what that would save.
        """
        found = pd.DataFrame(self.trace.get("attention", []), columns=_ATTENTION)
        found = found.astype({"seconds": float, "fused": bool, "backward": bool})
        if found.empty:
            return found.assign(**dict.fromkeys(["predicted", *_SAVINGS], 0.0))
        asked = _as_calls(found)
        fused = self.prices.price(asked)
        if not self.is_measured:
            found["seconds"] = fused.predicted.where(found.fused, self._unfused_seconds(asked))
        found["predicted"] = fused.predicted
        ends = zip(_SAVINGS, ["predicted", "slowest", "fastest"], strict=True)
        return found.assign(**{n: (found.seconds - fused[t]).mask(found.fused, 0) for n, t in ends})

    def _unfused_seconds(self, attention: pd.DataFrame) -> pd.Series:
        """Predicted: two products and a softmax. The backward pass has twice the products."""
        scores = attention.assign(kind="matmul", batch=attention.batch * attention.heads)
        values = scores.assign(n=scores.k, k=scores.n, contiguous="knn")
        parts = scores.assign(contiguous="kkn"), values, scores.assign(kind="softmax")
        first, second, softmax = (self.prices.price(part).predicted for part in parts)
        return (first + second) * (1 + attention.is_backward) + softmax

    @cached_property
    def ranks(self) -> "Stragglers | None":
        """Who waits for whom, if there are several ranks that communicate."""
        if not (context := self.trace.get("ranks")):
            return None
        from analysis_utils.profiler.stragglers import Stragglers  # which needs scipy

        return Stragglers(context)

    @property
    def stragglers(self) -> list[int]:
        return self.ranks.stragglers if self.ranks else []

    @property
    def regressions(self) -> dict[str, Any]:
        return self.ranks.regressions if self.ranks else {}

    @property
    def unread(self) -> pd.DataFrame:
        """The operations and kernels that multiply matrices, but were not judged."""
        found = pd.DataFrame(self.trace.get("unread", []), columns=["op", "calls", "seconds"])
        return found.astype({"seconds": float})

    @cached_property
    def clock(self) -> Clock | None:
        """The account of the wall clock. None if no GPU ran and too little else is known.

        With no GPU, the profile predicts the kernels. Without a profile, the times are the host's.
        """
        account = self.trace.get("account")
        if self.is_measured:
            return Clock(self.trace["breakdown"], account) if self.trace.get("breakdown") else None
        if predicted := self._predicted_parts:
            return with_kernels_predicted(predicted, account)
        return Clock(account["breakdown"], account) if account else None

    @property
    def breakdown(self) -> dict[str, float] | None:
        """Seconds by kind of work, in which overlapping streams count once."""
        return self.clock.breakdown if self.clock else None

    @cached_property
    def _predicted_parts(self) -> dict[str, float] | None:
        matmuls, attention = self.matmul_seconds, self.attention.seconds.sum(skipna=False)
        if not (whole := step.step_of(self.calls, self.prices)) or np.isnan(attention):
            return None
        if not self.convolution_share < 0.1:
            return None
        counted_twice = self.calls.seconds[self.calls.in_attention].sum()
        times = {"matmul": matmuls, "attention": max(attention - counted_twice, 0)}
        return times | {"other": whole.seconds - matmuls}

    @property
    def convolution_share(self) -> float:
        """Of the FLOPs of matmuls and convolutions; NaN if that is not known."""
        if (flops := self.trace.get("convolution_flops", 0.0)) is None:
            return np.nan
        return flops and flops / (flops + calls.work(self.calls).sum())

    @property
    def is_predicted(self) -> bool:
        return not self.is_measured and self._predicted_parts is not None

    @cached_property
    def mfu(self) -> float | None:
        """The FLOPs of a steady step, over those that the GPU's peak in 16 bits allows in its time.

        None unless the shapes cover nine tenths of the time that goes to multiplying.
        """
        clock, limits = self.clock, self.profile and self.profile.limits
        if not (clock and limits and self.is_measured) or self.is_other_gpu:
            return None
        fused = self.attention[self.attention.fused]
        by_purpose = self.other_kernels.groupby("purpose").seconds.sum()
        convolution_flops = self.trace.get("convolution_flops") or 0.0
        known = self.matmul_seconds + fused.seconds.sum()
        known += by_purpose.get("convolution", 0.0) if convolution_flops else 0.0
        whole = self.matmul_seconds + by_purpose.reindex(_MULTIPLYING).sum()
        if not known >= 0.9 * whole > 0:
            return None
        work = calls.work(self.calls).sum() + calls.work(_as_calls(fused)).sum() + convolution_flops
        if clock.warm_up:
            work *= clock.totals["steady_steps"] / clock.totals["steps"]
        mfu = float(work / (clock.seconds - clock.totals["warm_up"]) / limits.peak)
        has_narrow_types = (self.calls.dtype.map(vector_length) > vector_length(USUAL_TYPE)).any()
        return mfu if mfu <= 1 or has_narrow_types else None  # as when kernels were lost

    @cached_property
    def shapes(self) -> pd.DataFrame:
        """The `KEY` and the `JOB_COLUMNS` of each shape, the largest saving first."""
        shapes = self.calls.rename(columns={"dtype": "runs_as", "recorded_dtype": "dtype"})
        fine = {"speedup": np.nan, "saving": 0.0, "low": 0.0, "high": 0.0}
        texts = dict.fromkeys(["cause", "evidence"], pd.Series(None, shapes.index, object))
        shapes = shapes.assign(**fine, **texts, **{f"new_{d}": shapes[d] for d in DIMENSIONS})
        shapes.loc[self._views, "evidence"] = "address"
        is_stated = shapes.kernel[self._views].map(kernel_names.named_alignment).notna()
        shapes.loc[is_stated.index[is_stated], "cause"] = "alignment"
        shapes.loc[self._views, _SAVINGS] = np.nan
        losing = self._changes.dropna(subset="evidence").drop_duplicates("call").set_index("call")
        if len(losing):
            shown = gains.add_up(losing, losing.index).where(losing.cause.notna(), axis=0)
            for name, column in losing.join(shown)[[*texts, *NEW_SIZES, *fine]].items():
                shapes.loc[losing.index, name] = column
        return sizes.ranked(shapes[[*KEY, *JOB_COLUMNS]])

    def shapes_with(self, size: int) -> pd.DataFrame:
        """Those in which this size should change."""
        return self.shapes.loc[[size in changes(shape) for shape in self.shapes.itertuples()]]

    @cached_property
    def other_kernels(self) -> pd.DataFrame:
        """The kernels that belong to no matmul with a shape, the longest first."""
        columns = ["purpose", "kernel", "launches", "seconds"]
        others = pd.DataFrame(self.trace["others"], columns=columns).astype({"seconds": float})
        return others.sort_values("seconds", ascending=False, kind="stable", ignore_index=True)

    @cached_property
    def channels(self) -> pd.DataFrame:
        """The convolutions' numbers of channels that are misaligned, the most costly first."""
        columns = ["channels", "multiple", "calls", "seconds", "module"]
        found = pd.DataFrame(self.trace.get("channels", []), columns=columns)
        totals = {"calls": "sum", "seconds": "sum", "module": "first"}
        found = found.groupby(columns[:2], as_index=False).agg(totals)
        return found.sort_values(["seconds", "calls"], ascending=False, ignore_index=True)

    @property
    def matmul_seconds(self) -> float:
        return self.shapes.seconds.sum(min_count=0 if self.is_measured else 1)

    @property
    def shapeless_seconds(self) -> float:
        others = self.other_kernels
        return others.seconds[others.purpose == kernel_names.LIBRARY_GEMM].sum()

    @property
    def lacks_shapes(self) -> bool:
        """Whether most GEMM time, or all of it, has no shapes."""
        return bool(self.shapes.empty or self.shapeless_seconds > self.matmul_seconds)

    @property
    def gpu_seconds(self) -> float:
        """Of all kernels, whether or not they overlap; NaN if no GPU ran."""
        total = self.matmul_seconds + self.other_kernels.seconds.sum()
        return total if self.is_measured else np.nan

    @property
    def gpu(self) -> str | None:
        return self.trace["device"] or (self.profile.name if self.profile else None)

    def details(self) -> dict[str, Any]:
        listed = self.shapes[[*KEY, "calls", "seconds", "cause", "evidence", *_SAVINGS]]
        clock = self.clock
        job = {
            "gpu": self.gpu,
            "profile": self.profile.name if self.profile else None,
            "predicted": not self.is_measured and self.profile is not None,
            "compiled": self.is_compiled,
            "gpu_seconds": self.gpu_seconds,
            "matmul_seconds": self.matmul_seconds,
            "shapeless_seconds": self.shapeless_seconds,
            "shapes": listed.assign(instead=list(map(_instead, self.shapes.itertuples()))),
            "sizes": self.sizes,
            "attention": self.attention,
            "unread": self.unread,
            "wall_seconds": clock.seconds if clock else None,
            "breakdown": self.breakdown,
            "idle": clock.idle if clock else None,
            "steps": clock.steps if clock else None,
            "mfu": self.mfu,
            "channels": self.channels,
        }
        return {"job": job | (self.ranks.details() if self.ranks else {"stragglers": []})}


def _as_calls(attention: pd.DataFrame) -> pd.DataFrame:
    names = {"queries": "m", "keys": "n", "head_size": "k", "backward": "is_backward"}
    asked = attention.drop(columns="seconds").rename(columns=names)
    return calls.table(asked.assign(kind="attention", dtype=USUAL_TYPE, contiguous="kkk"))


def _as_laid_out(rows: pd.DataFrame) -> pd.DataFrame:
    """With each size that needs no padding rounded up, and none that a user could change.

    A compiler pads the rows of a matrix in memory and leaves its size alone. The strides show
    that, unless the kernel's name says otherwise. A group's share of the tokens is no size at all.
    """
    multiple, rows = rows.dtype.map(vector_length).astype(int), rows.copy()
    is_slow = rows.kernel.map(kernel_names.named_alignment).astype(float) < multiple
    has_aligned_inputs = (rows.leading > 0) & (rows.leading % multiple == 0) & ~is_slow
    for name in DIMENSIONS if len(rows) else ():
        result = rows.result_leading.where(rows.result_leading > 0, rows[name])
        has_slow_result = (rows.contiguous.str[2:] == name) & (result % multiple != 0)
        is_contiguous = rows.contiguous.str.contains(name)
        is_padded = has_aligned_inputs & is_contiguous & ~has_slow_result & (rows[name] > 1)
        is_padded = (is_padded & (rows[name] % multiple != 0)) | rows.op.str.contains("grouped")
        rows[name] = rows[name].mask(is_padded & is_contiguous, round_up(rows[name], multiple))
        rows[f"{name}_size"] = rows[f"{name}_size"].where(~is_padded, None)
    return rows


def _profile(device: str, gpu: Any) -> tuple[Profile | None, bool]:
    """The profile that was asked for, or else the device's; and whether it is of another GPU."""
    bundled = profiles.for_device(device)
    if gpu is None:
        return bundled, False
    profile = gpu if isinstance(gpu, Profile) else profiles.profile(gpu)
    devices = {part.labels["device"] for part in profile.parts}
    return profile, bool(device) and profile is not bundled and device not in devices


def changes(shape: Any) -> dict[int, int]:
    """For a row of `shapes`: the new value of each size that changes."""
    pairs = ((getattr(shape, name), getattr(shape, f"new_{name}")) for name in DIMENSIONS)
    return {old: new for old, new in pairs if old != new}


def _instead(shape: Any) -> dict[str, Any] | None:
    new = {name: getattr(shape, f"new_{name}") for name in DIMENSIONS}
    return new | {"speedup": shape.speedup} if changes(shape) else None
