"""What a GPU's profile says about a job's shapes, and about changed ones."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from analysis_utils.gemm import settings
from analysis_utils.gemm.model import profiles
from analysis_utils.gemm.model.profiles import USUAL_TYPE, Profile
from analysis_utils.gemm.model.surfaces import Part
from analysis_utils.gemm.shapes import DIMENSIONS, SIZES, element_bytes, flops


@dataclass(frozen=True)
class Timing:
    profile: Profile | None
    is_measured: bool
    """Whether a GPU ran. If not, the shapes' times are the profile's own."""
    is_other_gpu: bool = False

    def run_as(self, dtype: str) -> str:
        """A laptop's trace is in float32, which hardly anyone trains in on a GPU."""
        is_plain = dtype in ("float32", "float64", "")
        has_it = self.profile is not None and dtype in self.profile.dtypes
        return USUAL_TYPE if is_plain and not self.is_measured and not has_it else dtype

    def per_call(self, shapes: pd.DataFrame) -> pd.DataFrame:
        """The predicted `seconds`, NaN where there are none. Errors are 90% bounds in log time:
        the `margin` of the shape, and by how much a whole `machine` may differ.
        """
        found = pd.DataFrame(np.nan, shapes.index, ["seconds", "margin", "machine"])
        if self.profile is None:
            return found
        for dtype, own in shapes.groupby(shapes.dtype.map(self.run_as)):
            parts = _parts_for(self.profile, dtype)
            if is_derived := dtype == "tf32" and not parts:
                parts = list(map(_as_tf32, _parts_for(self.profile, USUAL_TYPE)))
            if not parts:
                continue
            asked = own[[*SIZES, "contiguous"]]
            estimate = replace(self.profile, parts=parts).estimate(asked).set_axis(own.index)
            machine = max(*parts[0].errors.machine, settings.UNTESTED)
            found.loc[own.index] = estimate.assign(
                margin=np.hypot(estimate.margin, settings.OTHER_TYPE * is_derived),
                machine=settings.OTHER_GPU if self.is_other_gpu else machine,
            )[found.columns].where(estimate.covered, axis=0)
        return found

    def savings(self, shapes: pd.DataFrame, changed: pd.DataFrame) -> pd.DataFrame:
        """The `speedup`, `saving`, `low` and `high` of changing these shapes so.

        A call may be slower than predicted because this machine is, which the changed shape will
        share, or because the prediction for a bad shape is poor, which it will not. The gap is
        split between the two by their variances.
        """
        before, after = self.per_call(shapes), self.per_call(changed)
        gap = np.log(shapes.seconds / shapes.calls / before.seconds)
        if self.is_measured:
            shared = before.machine**2 / (before.machine**2 + before.margin**2)
            doubts = [before.machine * np.sqrt(1 - shared), np.minimum(shared, 1 - shared) * gap]
        else:
            shared, doubts = 0 * gap, [before.machine]
        new = shapes.calls * after.seconds * np.exp(shared * gap)
        factor = np.exp(np.linalg.norm([after.margin, *doubts], axis=0))
        # With no measurement, the old time is as uncertain as the new one.
        old, old_factor = shapes.seconds, 1.0 if self.is_measured else np.exp(before.margin)
        down = np.hypot(new * (factor - 1), old * (1 - 1 / old_factor))
        up = np.hypot(new * (1 - 1 / factor), old * (old_factor - 1))
        saving = old - new
        bounds = {"low": saving - down, "high": np.minimum(saving + up, old)}
        return pd.DataFrame({"speedup": old / new, "saving": saving} | bounds)

    def added_seconds(self, shapes: pd.DataFrame, old: int, new: int) -> float:
        """What shapes that lose nothing to a size pay when it grows: their added work at most."""
        own = shapes[(shapes[DIMENSIONS] == old).any(axis=1)]
        if own.empty or new < old:
            return 0.0
        grown = own.replace(dict.fromkeys(DIMENSIONS, old), new)
        predicted = own.calls * self.per_call(grown).seconds / own.predicted
        factor = np.fmin(predicted.clip(lower=1), flops(grown) / flops(own))
        return float((own.seconds * (factor - 1)).sum())


def for_trace(trace: dict[str, Any], gpu: Any) -> Timing:
    """With the profile that was asked for, or else that of the trace's own GPU, if there is one."""
    own = profiles.for_device(trace["device"])
    if gpu is None:
        return Timing(own, trace["ran_on_gpu"])
    profile = gpu if isinstance(gpu, Profile) else profiles.profile(gpu)
    devices = {part.labels["device"] for part in profile.parts}
    is_same = profile is own or trace["device"] in devices or not trace["device"]
    return Timing(profile, trace["ran_on_gpu"], is_other_gpu=not is_same)


def _parts_for(profile: Profile, dtype: str) -> list[Part]:
    """Those that can time this type. The floating-point types of one narrow width run alike."""
    width = element_bytes(dtype)
    alike = [
        own
        for own in profile.dtypes or [""]
        if (element_bytes(own) or 2) == width and width in (1, 2) and "int" not in own + dtype
    ]
    name = dtype if dtype in profile.dtypes else next(iter(alike), None)
    return [part for part in profile.parts if part.labels["dtype"] == name]


def _as_tf32(part: Part) -> Part:
    """Tensor cores run tf32 at half the rate of bfloat16, and it moves twice the bytes."""
    costs = part.costs._replace(flop=part.costs.flop + np.log(2))
    return replace(part, labels=part.labels | {"dtype": "tf32"}, costs=costs)
