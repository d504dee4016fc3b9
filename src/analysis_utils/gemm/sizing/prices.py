"""The time of each call: the one interface to a source of times, and a GPU's profile behind it."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd

from analysis_utils.gemm import settings
from analysis_utils.gemm.model.profiles import USUAL_TYPE, Profile, runs_like
from analysis_utils.gemm.model.surfaces import Part
from analysis_utils.gemm.shapes import DIMENSIONS, SIZES, follows_directions
from analysis_utils.wording import listing

PRICE_COLUMNS = {
    "predicted": "The seconds that all the calls of the row should take; NaN if not covered.",
    "seconds": "The measured time where there is one, and else the predicted time.",
    "covered": "Whether the source knows shapes like this one.",
    "margin": "Half the 90% interval of the prediction, in log time, on the source's machine.",
    "machine": "By how much another machine may differ as a whole, likewise.",
    "loss": "The share of the time that alignment, tiles and waves cost.",
    "scale": "The factor by which a time was taken from another batch or m.",
}
"""What `Prices.price` adds to a table of calls."""
_UNPRICED = {"seconds": np.nan, "margin": np.nan, "machine": 0.0, "loss": np.nan, "scale": 1.0}


class Prices:
    """A source of times. This one knows none, as for a GPU that has no profile."""

    def price(self, calls: pd.DataFrame) -> pd.DataFrame:
        """The calls, on a fresh index, with `PRICE_COLUMNS`."""
        calls = calls.reset_index(drop=True)
        asked = ["dtype", "contiguous", "is_backward", *SIZES]
        distinct = calls[asked].drop_duplicates(ignore_index=True)
        found = self._estimate(distinct)
        found = distinct.assign(**_UNPRICED | dict(found), covered=found.seconds.notna())
        found = calls[asked].merge(found, "left", asked).drop(columns=asked)
        predicted = found.seconds * calls.calls
        times = {"predicted": predicted, "seconds": calls.measured.fillna(predicted)}
        return calls.assign(**dict(found) | times)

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
        return known[(known >= call[SIZES].iloc[0]).all(axis=1)]

    def measured_dips(self, priced: pd.DataFrame) -> pd.DataFrame:
        """For the calls that were measured as dips: the sizes to use instead, and whether that
        `is_measured`; the `speedup` with its `margin`; and the seconds `before`.
        """
        return pd.DataFrame(columns=[*SIZES, "is_measured", "speedup", "margin", "before"])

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
            "misalignment": (priced.loss >= settings.MATERIAL).any(),
            "batches": (priced.batch > 1).any(),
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
        if self.wide_dtype != self.dtype and (priced.dtype == self.wide_dtype).any():
            found.append("Attention and routers stay in 16 bits.")
        if (priced.covered & (priced.dtype == "tf32")).any() and "tf32" not in self.profile.dtypes:
            found.append("tf32 is timed as twice bfloat16.")
        return found

    def _estimate(self, shapes: pd.DataFrame) -> pd.DataFrame:
        found = pd.DataFrame(np.nan, shapes.index, ["seconds", "margin", "machine", "loss"])
        for dtype, alike in shapes.groupby("dtype"):
            parts = self._parts_in(dtype)
            if is_derived := dtype == "tf32" and not parts:
                parts = list(map(_as_tf32, self._parts_in(USUAL_TYPE)))
            if not parts:
                continue
            labels = {name: self.setup.get(name, "") for name in ("layout", "device")}
            asked = alike[[*SIZES, "contiguous"]].assign(**labels)
            estimate = replace(self.profile, parts=parts).estimate(asked).set_axis(alike.index)
            machine = max(*parts[0].errors.machine, settings.UNTESTED)
            found.loc[alike.index] = estimate.assign(
                margin=np.hypot(estimate.margin, settings.OTHER_TYPE * is_derived),
                machine=settings.OTHER_GPU if self.is_other_gpu else machine,
            )[found.columns].where(estimate.covered, axis=0)
        return found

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
        return any(part.is_broad for part in self._parts)


def _as_tf32(part: Part) -> Part:
    """Tensor cores run tf32 at half the rate of bfloat16, and it moves twice the bytes."""
    costs = part.costs._replace(flop=part.costs.flop + np.log(2))
    return replace(part, labels=part.labels | {"dtype": "tf32"}, costs=costs)
