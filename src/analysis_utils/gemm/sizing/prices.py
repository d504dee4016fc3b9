"""The time of each call: the one interface to a source of times, and a GPU's profile behind it."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd

from analysis_utils.errors import InputError
from analysis_utils.gemm import settings
from analysis_utils.gemm.model.profiles import USUAL_TYPE, Profile, runs_like
from analysis_utils.gemm.model.surfaces import Part
from analysis_utils.gemm.shapes import DIMENSIONS, SIZES, follows_directions, round_up
from analysis_utils.gemm.sizing.calls import OF_A_FUSED_CALL, as_attention, as_experts
from analysis_utils.wording import listing

PRICE_COLUMNS = {
    "predicted": "The seconds that all the calls of the row should take; NaN if not covered.",
    "seconds": "The measured time where there is one, and else the predicted time.",
    "covered": "Whether the source knows shapes like this one.",
    "margin": "Half the 90% interval of the prediction, in log time, on the source's machine.",
    "machine": "By how much another machine may differ as a whole, likewise.",
    "fastest": "The lower end of the 90% interval of `predicted`, on any machine with this GPU.",
    "slowest": "Its upper end.",
    "floor": "The least that the GPU's data sheet allows; 0 if that is not known.",
    "misalignment": "The log time that misalignment adds, where another library may add less.",
    "loss": "The share of the time that alignment, tiles and waves cost.",
    "scale": "The factor by which a time was taken from another batch or m.",
}
"""What `Prices.price` adds to a table of calls."""
_UNPRICED = {"seconds": np.nan, "margin": np.nan, "machine": 0.0, "loss": np.nan, "scale": 1.0}
_UNPRICED |= {"fastest": np.nan, "slowest": np.nan, "floor": 0.0, "misalignment": 0.0}
_ESTIMATED = ["seconds", "margin", "machine", "fastest", "slowest", "floor", "misalignment", "loss"]
_TILE = 128
_BEST_OF_THE_PEAK = 0.6
"""The share of the peak that fused attention reaches on long sequences."""
_MUCH_ATTENTION = 0.1
_CUDNN_GAIN = {"b200": 1.4, "b300": 1.4}
"""How much faster cuDNN's attention was than the tables, where their own interval misses it."""


class Prices:
    """A source of times. This one knows none, as for a GPU that has no profile."""

    def price(self, calls: pd.DataFrame) -> pd.DataFrame:
        """The calls, on a fresh index, with `PRICE_COLUMNS`."""
        calls = calls.reset_index(drop=True)
        asked = ["kind", "dtype", "contiguous", "is_backward", *SIZES, *OF_A_FUSED_CALL]
        distinct = calls[asked].drop_duplicates(ignore_index=True)
        known = distinct[distinct.kind.isin(self.kinds)]
        found = (
            self._estimate(known) if len(known) else pd.DataFrame(columns=["seconds"], dtype=float)
        )
        found = found.reindex(distinct.index)
        found = distinct.assign(**_UNPRICED | dict(found), covered=found.seconds.notna())
        found = calls[asked].merge(found, "left", asked).drop(columns=asked)
        predicted = found.seconds * calls.calls
        times = {"predicted": predicted, "seconds": calls.measured.fillna(predicted)}
        times |= {name: found[name] * calls.calls for name in ("fastest", "slowest", "floor")}
        return calls.assign(**dict(found) | times)

    @property
    def kinds(self) -> list[str]:
        """Those of `calls.KINDS` that it can time."""
        return ["matmul"]

    @property
    def bandwidth(self) -> float | None:
        """The GPU's bytes per second, if they are known."""
        return None

    @property
    def peak(self) -> float | None:
        """The GPU's FLOP/s in 16 bits, if they are known."""
        return None

    @property
    def activation_passes(self) -> float:
        """How often the small kernels between the calls move each call's result."""
        return settings.ACTIVATION_PASSES

    def _estimate(self, shapes: pd.DataFrame) -> pd.DataFrame:
        """On the same index: the `seconds` of one call or NaN, and any further price columns."""
        return pd.DataFrame({"seconds": np.nan}, shapes.index)

    @property
    def name(self) -> str:
        """For the middle of a sentence."""
        return "this trace"

    @property
    def dtype(self) -> str:
        """The type of a model's linear layers. Empty if it is not known."""
        return ""

    @property
    def wide_dtype(self) -> str:
        """The type of attention and routers, which keep 16 bits where the layers have 8."""
        return self.dtype

    @property
    def measured_sizes(self) -> pd.DataFrame:
        """Shapes that it covers, to fill in what a question leaves open. Empty if it covers all."""
        return pd.DataFrame(columns=SIZES, dtype=int)

    def follows(self, before: pd.DataFrame, after: pd.DataFrame) -> np.ndarray:
        """Whether each change of a priced call goes in a direction that was measured."""
        return np.ones(len(before), bool)

    def larger_shapes(self, call: pd.DataFrame) -> pd.DataFrame:
        """Measured shapes that contain this one priced call, and may be worth padding to."""
        known = self.measured_sizes
        sizes = call[SIZES].iloc[0]
        return known[(known >= sizes).all(axis=1) & (known.batch == sizes.batch)]

    def measured_dips(self, priced: pd.DataFrame) -> pd.DataFrame:
        """For the calls that were measured as dips: the sizes to use instead, and whether that
        `is_measured`; the `speedup` with its `margin`; and the seconds `before`.
        """
        return pd.DataFrame(columns=[*SIZES, "is_measured", "speedup", "margin", "before"])

    def for_shape(self, shape: list[int]) -> "Prices":
        """The source that a question about this one shape, and its padded forms, is put to."""
        return self

    def operations(self, priced: pd.DataFrame) -> list[str]:
        """Where a run has several, those whose timings these calls got."""
        return []

    def caveats(self, priced: pd.DataFrame) -> list[str]:
        """Sentences on where these times stand in for measurements that the source lacks."""
        return []


@dataclass(frozen=True)
class ProfilePrices(Prices):
    profile: Profile
    setup: dict[str, str] = field(default_factory=dict)
    """Picks one of its data types, layouts and devices."""
    is_other_gpu: bool = False
    """Whether the calls were measured on a GPU of another model."""

    @property
    def name(self) -> str:
        return f"the {self.profile.name} profile"

    @property
    def dtype(self) -> str:
        return self._parts[0].labels["dtype"]

    @property
    def kinds(self) -> list[str]:
        return ["matmul", "attention", "experts", "softmax"] if self.profile.limits else ["matmul"]

    @property
    def bandwidth(self) -> float | None:
        return self.profile.limits.bandwidth if self.profile.limits else None

    @property
    def peak(self) -> float | None:
        return self.profile.limits.peak if self.profile.limits else None

    @property
    def wide_dtype(self) -> str:
        is_narrow = self._parts[0].width < 2 and USUAL_TYPE in self.profile.dtypes
        return USUAL_TYPE if is_narrow else self.dtype

    @property
    def measured_sizes(self) -> pd.DataFrame:
        return super().measured_sizes if self._is_broad else self._corners.round().astype(int)

    def follows(self, before: pd.DataFrame, after: pd.DataFrame) -> np.ndarray:
        if self._is_broad:
            return super().follows(before, after)
        return follows_directions(self._corners[DIMENSIONS], before[DIMENSIONS], after[DIMENSIONS])

    def caveats(self, priced: pd.DataFrame) -> list[str]:
        matters = {
            "misalignment": (priced.misalignment >= settings.MATERIAL).any(),
            "batches": ((priced.kind == "matmul") & (priced.batch > 1)).any(),
            "head sizes": ((priced.kind == "attention") & (priced.k % 64 != 0)).any(),
        }
        borrowed = {what: gpu for what, gpu in self.profile.borrowed.items() if matters.get(what)}
        found = []
        if borrowed:
            lenders = listing(dict.fromkeys(borrowed.values()))
            found.append(
                f"The cost of {listing(borrowed)} is borrowed from the {lenders}, so the "
                "intervals are wider there."
            )
        if any(self._parts[0].errors.machine) and self._parts[0].width != 2:
            found.append("Misalignment was measured in 16 bits only.")
        has_few_rows = (priced.kind == "matmul") & (priced.m < _TILE) & (priced.batch == 1)
        if self.profile.limits and (priced.misalignment[has_few_rows] >= settings.MATERIAL).any():
            found.append(
                "Misalignment is priced as in large matrices. A matmul of a few tokens waits for "
                "memory, and may lose far less."
            )
        if self.wide_dtype != self.dtype:
            wide = self.price(priced.assign(dtype=self.wide_dtype)).predicted.sum()
            if (factor := priced.predicted.sum() / wide if wide else 0) > 1.1:
                found.append(
                    f"At these sizes, the {self.dtype} kernels that were measured take "
                    f"{factor:.1f} times as long as {self.wide_dtype}. Others may be far faster."
                )
        if self.wide_dtype != self.dtype and (priced.dtype == self.wide_dtype).any():
            found.append("Attention and routers stay in 16 bits.")
        attention = priced[priced.kind == "attention"]
        share = attention.seconds[attention.m > 1].sum() / (priced.seconds.sum() or 1)
        if self._library and share >= _MUCH_ATTENTION:
            found.append(
                "Attention is priced for FlashAttention 2. cuDNN, which recent versions of PyTorch "
                "pick on this GPU, takes half as long or less."
            )
        if (attention.latent > 0).any():
            found.append("The latent cache is priced for a kernel made for it, such as FlashMLA.")
        if (priced.kind[priced.is_backward].isin(["attention", "experts"])).any():
            found.append(
                "No backward pass of a fused kernel was measured: attention's is taken as "
                f"{settings.BACKWARD:g} times its forward pass, and that of experts as twice."
            )
        if (priced.covered & (priced.dtype == "tf32")).any() and "tf32" not in self.profile.dtypes:
            found.append("tf32 is timed as twice bfloat16.")
        return found

    def _estimate(self, shapes: pd.DataFrame) -> pd.DataFrame:
        found = pd.DataFrame(np.nan, shapes.index, _ESTIMATED)
        by_kind = {
            "matmul": self._matmuls,
            "attention": self._attention,
            "experts": self._experts,
            "softmax": self._softmax,
        }
        for (kind, dtype), alike in shapes.groupby(["kind", "dtype"]):
            if (timed := by_kind[kind](alike.reset_index(drop=True), dtype)) is None:
                continue
            machine = max(*self.profile.parts[0].errors.machine, settings.UNTESTED)
            timed = timed.assign(
                machine=settings.OTHER_GPU if self.is_other_gpu else machine,
                fastest=np.maximum(timed.seconds / np.exp(timed.faster), timed.floor),
                slowest=timed.seconds * np.exp(timed.slower),
            )
            found.loc[alike.index] = timed[_ESTIMATED].to_numpy(float)
        return found

    def _matmuls(self, shapes: pd.DataFrame, dtype: str) -> pd.DataFrame | None:
        parts = self._parts_in(dtype)
        if is_derived := dtype == "tf32" and not parts:
            parts = list(map(_as_tf32, self._parts_in(USUAL_TYPE)))
        if not parts:
            return None
        labels = {name: self.setup.get(name, "") for name in ("layout", "device")}
        asked = shapes[[*SIZES, "contiguous"]].assign(**labels)
        profile = replace(self.profile, parts=parts)
        found = profile.estimate(asked)
        found["margin"] = np.hypot(found.margin, settings.OTHER_TYPE * is_derived)
        if not profile.limits:  # the user's own machine and library
            return found.assign(misalignment=0.0).where(found.covered, axis=0)
        # The surfaces hold steps that the cost model lacks, so compare with whole tiles too.
        whole = {name: asked[name] // _TILE * _TILE for name in "mn"}
        whole = {name: sizes.where(sizes > 0, asked[name]) for name, sizes in whole.items()}
        share = (whole["m"] * whole["n"]) / (asked.m * asked.n)
        smaller = profile.estimate(asked.assign(**whole)[share < 1]).seconds.to_numpy()
        step = 1 - smaller / (share * found.seconds)[share < 1]
        return found.assign(loss=np.fmax(found.loss, step.reindex(found.index)))

    def _attention(self, calls: pd.DataFrame, dtype: str) -> pd.DataFrame:
        """Its loss is against the next head size that is a multiple of 64."""
        asked = as_attention(calls)
        found = self.profile.estimate_attention(asked)
        full = asked.assign(head_size=round_up(asked.head_size, 64))
        ideal = self.profile.estimate_attention(full).seconds * asked.head_size / full.head_size
        # The tables are vLLM's. Outside decoding, PyTorch runs FlashAttention 2 or cuDNN, by its
        # version. The estimate is for the first, and the interval reaches down to the second.
        # The two kernels differ in their arithmetic, and not in what a short call waits for.
        arithmetic = (found.floor / _BEST_OF_THE_PEAK / found.seconds).clip(upper=1)
        slower = np.log1p(np.expm1(self._library) * arithmetic) * (asked.queries > 1)
        cudnn = np.log(_CUDNN_GAIN.get(self.profile.name, 1)) * (asked.queries > 1)
        return found.assign(
            loss=(1 - ideal / found.seconds).clip(lower=0),
            misalignment=0.0,
            seconds=found.seconds * np.exp(slower),
            faster=found.faster + slower + cudnn,
        )

    @property
    def _library(self) -> float:
        """By how much FlashAttention 2 is slower than the tables, in log time."""
        return max(self.profile.head_steps.library, 0) if self.profile.head_steps else 0

    def _experts(self, calls: pd.DataFrame, dtype: str) -> pd.DataFrame | None:
        with suppress(InputError):  # for a data type in which no experts were measured
            found = self.profile.estimate_experts(as_experts(calls))
            return found.assign(loss=-np.expm1(-found.misalignment))
        return None

    def _softmax(self, calls: pd.DataFrame, dtype: str) -> pd.DataFrame:
        one_pass = 2.0 * calls.batch * calls.m * calls.n / self.bandwidth
        seconds = settings.SMALL_KERNEL + settings.SOFTMAX_PASSES * one_pass
        margins = dict.fromkeys(["margin", "faster", "slower"], settings.OTHER_KERNELS)
        found = {"seconds": seconds, "floor": 2 * one_pass, "loss": 0.0, "misalignment": 0.0}
        return pd.DataFrame(found | margins)

    def _parts_in(self, dtype: str) -> list[Part]:
        known = self.profile.dtypes or [""]
        name = dtype if dtype in known else runs_like(dtype, known)
        return [part for part in self.profile.parts if part.labels["dtype"] == name]

    @cached_property
    def _parts(self) -> list[Part]:
        return self.profile.parts_for(self.setup)

    @cached_property
    def _corners(self) -> pd.DataFrame:
        corners = np.vstack([part.regions.reshape(-1, len(SIZES)) for part in self._parts])
        return pd.DataFrame(np.exp(corners), columns=SIZES)

    @cached_property
    def _is_broad(self) -> bool:
        return bool(self.profile.limits) or any(part.is_broad for part in self._parts)


def _as_tf32(part: Part) -> Part:
    """Tensor cores run tf32 at half the rate of bfloat16, and it moves twice the bytes."""
    costs = part.costs._replace(flop=part.costs.flop + np.log(2))
    return replace(part, labels=part.labels | {"dtype": "tf32"}, costs=costs)
