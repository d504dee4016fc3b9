"""A trace as a table of calls, and its results: where the time went, and the sizes to change."""

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from analysis_utils.errors import InputError
from analysis_utils.gemm import kernel_names
from analysis_utils.gemm.model import profiles
from analysis_utils.gemm.model.profiles import USUAL_TYPE, Profile
from analysis_utils.gemm.shapes import DIMENSIONS, SIZES
from analysis_utils.gemm.sizing import calls, gains, sizes, trimming
from analysis_utils.gemm.sizing.prices import Prices, ProfilePrices
from analysis_utils.gemm.sizing.sizes import NEW_SIZES
from analysis_utils.runs import Results, Run

KEY = [*SIZES, "dtype", "contiguous", "kernel"]
JOB_COLUMNS = {
    "runs_as": "The type in which it is judged: bfloat16 for float32 from the CPU.",
    "calls": "How often it ran, on all ranks.",
    "seconds": "The time of all those calls: measured, or predicted if no GPU ran.",
    "predicted": "That time according to the GPU's profile; NaN with none.",
    "grid": "The launch grid of its longest call.",
    "leading": "The leading dimension in that call.",
    "module": "The nn.Modules around that call.",
    "cause": "alignment, tile or wave; missing unless that is shown.",
    "evidence": "One of `calls.EVIDENCE`; missing for a shape that is fine.",
    **{f"new_{name}": f"The {name} to use instead, or to try." for name in DIMENSIONS},
    "speedup": "The old time over the new one.",
    "saving": "The seconds that this saves in all: 0 if the shape is fine, NaN if not known.",
    "low": "The lower end of the saving's 90% interval.",
    "high": "Its upper end.",
}
"""What `analysis.shapes` holds beside the `KEY`."""
_SAVINGS = ["saving", "low", "high"]
_OF_A_SWEEP = [
    *("alignment", "joint_alignment", "alignment_caveats", "contiguous", "losses", "steps"),
    *("boundaries", "bounds", "regimes", "dips"),
]


class JobResults(Results):
    def __init__(self, run: Run, options: dict[str, Any]) -> None:
        super().__init__(run, options)
        self.trace: dict[str, Any] = run.context["trace"]
        self.is_measured: bool = self.trace["ran_on_gpu"]
        """Whether a GPU ran. If not, every time is the profile's prediction."""
        self.profile, self.is_other_gpu = _profile(self.trace["device"], self.options.get("gpu"))
        self.prices = (
            ProfilePrices(self.profile, is_other_gpu=self.is_other_gpu)
            if self.profile
            else Prices()
        )
        self.sms: int | None = self.options.get("sms", self.trace["sms"])
        if self.sms is not None and (not isinstance(self.sms, int) or self.sms < 1):
            raise InputError(f"sms is a positive whole number, not {self.sms!r}.")

    @cached_property
    def calls(self) -> pd.DataFrame:
        """The priced table of calls: a row for each product, in each kernel that ran it."""
        groups = self.run.table.sort_values("seconds", ascending=False, kind="stable").groupby(KEY)
        rows = groups[["op", "grid", "leading", "module"]].first()
        rows = rows.assign(calls=groups.size(), measured=groups.seconds.sum(min_count=1))
        rows = calls.with_sizes_by_number(rows.reset_index())
        types = {"recorded_dtype": rows.dtype, "dtype": rows.dtype.map(self._runs_as)}
        return self.prices.price(calls.table(rows.assign(**types)))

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
        padded = sizes.best_changes(self.calls, self.prices)
        others = self.calls.drop([*padded.call[padded.evidence.notna()], *self._views])
        trimmed = trimming.trims(others, self.sms, self.prices)
        parts = [part for part in (padded, trimmed) if len(part)]
        return pd.concat(parts, ignore_index=True) if parts else padded

    @cached_property
    def sizes(self) -> pd.DataFrame:
        """A row for each size to change, with the columns of `sizes.SIZE_COLUMNS`."""
        return sizes.sizes_to_change(self._changes, self.calls)

    @cached_property
    def shapes(self) -> pd.DataFrame:
        """The `KEY` and the `JOB_COLUMNS` of each shape, the largest saving first."""
        shapes = self.calls.rename(columns={"dtype": "runs_as", "recorded_dtype": "dtype"})
        fine = {"speedup": np.nan, "saving": 0.0, "low": 0.0, "high": 0.0}
        texts = dict.fromkeys(["cause", "evidence"], pd.Series(None, shapes.index, object))
        shapes = shapes.assign(**fine, **texts, **{f"new_{d}": shapes[d] for d in DIMENSIONS})
        shapes.loc[self._views, ["cause", "evidence"]] = "alignment", "address"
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

    @property
    def matmul_seconds(self) -> float:
        return self.shapes.seconds.sum(min_count=0 if self.is_measured else 1)

    @property
    def shapeless_seconds(self) -> float:
        others = self.other_kernels
        return others.seconds[others.purpose == kernel_names.LIBRARY_GEMM].sum()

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
        job = {
            "gpu": self.gpu,
            "profile": self.profile.name if self.profile else None,
            "predicted": not self.is_measured and self.profile is not None,
            "gpu_seconds": self.gpu_seconds,
            "matmul_seconds": self.matmul_seconds,
            "shapeless_seconds": self.shapeless_seconds,
            "shapes": listed.assign(instead=list(map(_instead, self.shapes.itertuples()))),
            "sizes": self.sizes,
        }
        hardware = {"tile": None, "sms": self.sms, "overhead_seconds": None}
        return {"job": job, "hardware": hardware, "noise": None} | {key: [] for key in _OF_A_SWEEP}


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
