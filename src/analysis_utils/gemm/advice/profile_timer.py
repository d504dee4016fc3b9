"""Times for advice from a profile."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from analysis_utils.gemm import settings
from analysis_utils.gemm.advice.timing import Timer
from analysis_utils.gemm.model.profiles import USUAL_TYPE, Profile
from analysis_utils.gemm.model.surfaces import Part
from analysis_utils.gemm.shapes import SIZES, follows_directions
from analysis_utils.runs import Finding
from analysis_utils.wording import listing, sentences


@dataclass(frozen=True)
class ProfileTimer(Timer):
    profile: Profile
    setup: dict[str, str]
    """Picks one of its data types, layouts and devices."""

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

    @property
    def name(self) -> str:
        return f"the {self.profile.name} profile"

    @property
    def dtype(self) -> str:
        return self._parts[0].labels["dtype"]

    @property
    def landmarks(self) -> pd.DataFrame:
        return self._corners[: 0 if self._is_broad else None].round().astype(int)

    def estimate(self, shapes: pd.DataFrame) -> pd.DataFrame:
        shapes = shapes.reset_index(drop=True)
        asked = shapes[SIZES].assign(**self.setup | dict(shapes.filter(["contiguous"])))
        if "keeps_16_bits" in shapes and USUAL_TYPE in self.profile.dtypes:
            is_narrowed = shapes.keeps_16_bits & (self._parts[0].width < 2)
            asked["dtype"] = np.where(is_narrowed, USUAL_TYPE, self.dtype)
        return shapes.join(self.profile.estimate(asked)).assign(scale=1.0)

    def follows(self, before: pd.DataFrame, after: pd.DataFrame) -> np.ndarray:
        return follows_directions(self._corners, before, after) | self._is_broad

    def measured_options(self, shape: pd.DataFrame) -> pd.DataFrame:
        known = self.landmarks
        return known[(known >= shape[SIZES].iloc[0]).all(axis=1)]

    def caveats(self, estimated: pd.DataFrame) -> list[Finding]:
        profile, in_type = self.profile, f" in {self.dtype}" if self.dtype else ""
        matters = {
            "misalignment": (estimated.loss >= settings.MATERIAL).any(),
            "batches": (estimated.batch > 1).any(),
        }
        borrowed = {what: gpu for what, gpu in profile.borrowed.items() if matters.get(what)}
        lenders = listing(dict.fromkeys(borrowed.values()))
        lent = f"The cost of {listing(borrowed)} is borrowed from the {lenders}"
        is_bundled = any(self._parts[0].errors.machine)
        detail = sentences(
            f"{lent}, so the intervals are wider there." * bool(borrowed),
            "Misalignment was measured in 16 bits only."
            * (is_bundled and self._parts[0].width != 2),
            "Attention and routers stay in 16 bits."
            * ("keeps_16_bits" in estimated and is_bundled and self._parts[0].width < 2),
            "A speed-up carries to another machine better than a time does.",
        )
        numbers = {"profile": profile.name, "dtype": self.dtype, "borrowed": borrowed}
        return [Finding(f"Times are predicted by {self.name}{in_type}", detail, numbers)]
