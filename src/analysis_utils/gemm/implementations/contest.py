"""One implementation against another, on the shapes that both ran."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from scipy.spatial import KDTree

from analysis_utils.gemm import settings
from analysis_utils.gemm.implementations import choices, leads, paired
from analysis_utils.gemm.shapes import DIMENSIONS, SIZES, flops, round_up, vector_length

_FEWEST_TO_SHOW_NOISE = 6
_WORTH_A_CHANGE = 0.015  # which the whole interval must exceed
_NEARBY = 0.1
_SIGMAS_ALONE = 4
_CLEAR_ALONE = (0.1, 0.15)  # the least log ratio by which one shape stands out, by the noise
_STRETCH = ["sweep", "dimension", "sign", "first", "last", "ratio", "shapes"]


@dataclass(frozen=True)
class Boundary:
    """Over all sweeps: `sign` leads up to `before`, and its rival from `after` on."""

    dimension: str
    sign: int
    before: int
    after: int


class Contest:
    """A log ratio is that of `name`'s time over `against`'s, so the sign -1 is a win for `name`.

    `own` and `other` are their distinct shapes. `job` names the operation and its setup.
    """

    def __init__(
        self, name: str, own: pd.DataFrame, against: str, other: pd.DataFrame, job: str
    ) -> None:
        self.name, self.against, self.job = name, against, job
        self.series = (own.series.iloc[0], other.series.iloc[0])
        pairs = other.merge(own[[*SIZES, "seconds", "rounding"]], on=SIZES, suffixes=("", "_own"))
        self.unpaired = {name: len(own) - len(pairs), against: len(other) - len(pairs)}
        """By name, the number of shapes that only this one ran."""
        pairs["log_ratio"] = np.log(pairs.seconds_own / pairs.seconds)
        pairs["rounding"] = np.hypot(pairs.rounding, pairs.rounding_own) / np.sqrt(12)
        self.pairs = _on_lines(pairs)
        """A row for each shape, in order along each `sweep`."""
        self.estimate = _estimate(self.pairs)

    def leader(self, sign: float) -> str:
        return self.name if sign < 0 else self.against

    @cached_property
    def _misaligned(self) -> pd.Series:
        """For each pair, the sizes that break the 16-byte rule, of those that do not always."""
        pairs, names = self.pairs, pd.Series("", self.pairs.index)
        for name in DIMENSIONS:
            is_off = (pairs[name] % vector_length(pairs.dtype.iloc[0]) > 0) & (pairs[name] > 1)
            if not is_off.all():
                names[is_off] += name
        return names

    @cached_property
    def misalignment(self) -> dict[str, paired.Estimate]:
        """By misaligned sizes, such as "k": the log ratio, less that of aligned neighbours."""
        pairs, found = self.pairs, {}
        aligned = pairs[self._misaligned == ""]
        if not 0 < len(aligned) < len(pairs):
            return {}
        tree = KDTree(np.log(aligned[SIZES].to_numpy(float)))
        for names, shapes in pairs[self._misaligned != ""].groupby(self._misaligned):
            multiple = vector_length(shapes.dtype.iloc[0])
            padded = shapes[SIZES].assign(**{d: round_up(shapes[d], multiple) for d in names})
            nearest = tree.query(np.log(padded.to_numpy(float)))[1]
            matches = aligned.iloc[nearest]
            distance = np.abs(np.log(shapes[SIZES] / matches[SIZES].to_numpy())).max(axis=1)
            extra = shapes.assign(log_ratio=shapes.log_ratio - matches.log_ratio.to_numpy())
            # Shapes with the same aligned neighbour share its error, so they count once.
            is_near = (distance <= _NEARBY).to_numpy()
            once = extra[is_near].groupby(nearest[is_near])[["log_ratio", "rounding"]].mean()
            if len(once):
                found[str(names)] = _estimate(once, timings=4, alpha=0.01)
        return found

    @cached_property
    def unequal_misalignment(self) -> dict[str, paired.Estimate]:
        """Those of `misalignment` that are clear and large enough to matter."""
        return {
            names: extra
            for names, extra in self.misalignment.items()
            if (extra.low > 0 or extra.high < 0) and abs(extra.mean) >= settings.MATERIAL
        }

    @cached_property
    def is_set_apart(self) -> pd.Series:
        """The misaligned pairs that have a ratio of their own. Leads are sought among the rest."""
        return self._misaligned.isin(self.unequal_misalignment)

    @cached_property
    def _lines(self) -> dict[tuple[int, str], pd.Series]:
        """By sweep and dimension, the log ratio at each size."""
        pairs = self.pairs[~self.is_set_apart]
        medians = pairs.groupby(["sweep", "along", "size"]).log_ratio.median()
        return {key: line.droplevel([0, 1]) for key, line in medians.groupby(level=[0, 1])}

    @cached_property
    def _noise(self) -> leads.Noise:
        lines = [line.to_numpy() for line in self._lines.values()]
        return leads.Noise(lines, self.pairs.rounding.median())

    @property
    def noise(self) -> float:
        """Of one log ratio. Between unlike shapes, what looks like more is mostly their own."""
        return min(self._noise.of(1), 2 * leads.USUAL_NOISE)

    @cached_property
    def choice(self) -> choices.Choice | None:
        """Where the shapes lie on no single line, the ranges of sizes in which each one wins."""
        pairs = self.pairs[~self.is_set_apart]
        if pairs.sweep.nunique() == 1 and pairs.moving.iloc[0]:
            return None
        sides = {self.against: pairs, self.name: pairs.assign(seconds=pairs.seconds_own)}
        found = choices.choose(sides, self.noise)
        return found if found.ranges else None

    @cached_property
    def stretches(self) -> pd.DataFrame:
        """Where one is clearly faster: from the size `first` to `last`, by a typical `ratio`."""
        found = []
        for (sweep, dimension), line in self._lines.items():
            sizes, values = line.index.to_numpy(), line.to_numpy()
            for lead in leads.find(sizes, values, self._noise):
                within = values[lead.first : lead.last + 1]
                ends = int(sizes[lead.first]), int(sizes[lead.last])
                found.append(
                    (sweep, dimension, lead.sign, *ends, np.exp(within.mean()), len(within))
                )
        return pd.DataFrame(found, columns=_STRETCH)

    @cached_property
    def signs(self) -> pd.Series:
        """For each pair, the sign of its stretch; 0 outside any."""
        sizes, signs = self.pairs["size"].to_numpy(), np.zeros(len(self.pairs), int)
        of_sweep = self.pairs.groupby("sweep").indices
        for stretch in self.stretches.itertuples():
            rows = of_sweep[stretch.sweep]
            is_within = (sizes[rows] >= stretch.first) & (sizes[rows] <= stretch.last)
            signs[rows[is_within]] = stretch.sign
        return pd.Series(signs, self.pairs.index).mask(self.is_set_apart, 0)

    @cached_property
    def winner(self) -> int:
        """The sign of the one that is faster, on the whole or in places; 0 for neither or both."""
        signs = set(self.stretches.sign[self.stretches.shapes >= min(2, len(self.pairs))])
        if self.lead_changes or signs or self.is_set_apart.any():
            return 0 if self.lead_changes else int(next(iter(signs), 0))
        is_clear = max(self.estimate.low, -self.estimate.high) >= _WORTH_A_CHANGE
        return int(np.sign(self.estimate.mean)) if is_clear else 0

    @property
    def lead_changes(self) -> bool:
        return self.stretches.sign.nunique() > 1

    @property
    def differs(self) -> bool:
        return bool(self.winner or self.lead_changes or self.unequal_misalignment or self.choice)

    @cached_property
    def exceptions(self) -> pd.DataFrame:
        """Single shapes with a large difference that goes against their stretch, worst first."""
        pairs = self.pairs
        expected = self.signs if self.lead_changes else self.winner
        least = np.clip(_SIGMAS_ALONE * self.noise, *_CLEAR_ALONE)
        is_large = pairs.log_ratio.abs() > np.maximum(least, 3 * pairs.rounding)
        odd = pairs[is_large & (np.sign(pairs.log_ratio) != expected) & ~self.is_set_apart]
        if self.lead_changes:  # inside a bracket, either may lead
            odd = odd[self.signs[odd.index] != 0]
        return odd.sort_values("log_ratio", key=lambda each: -each.abs().round(9), kind="stable")

    @property
    def is_a_tie(self) -> bool:
        """Whether the interval rules out a difference that matters."""
        is_narrow = max(-self.estimate.low, self.estimate.high) <= settings.MATERIAL
        return is_narrow and not self.differs

    @cached_property
    def boundary(self) -> Boundary | None:
        """The size that parts most of the shapes of one leader from those of the other."""
        led, best, most = self.pairs[self.signs != 0], None, 0.5
        signs = self.signs[led.index]
        for name in SIZES if self.lead_changes else ():
            for sign in (-1, 1):
                lower, upper = led[name][signs == sign], led[name][signs != sign]
                below, above = lower[lower < upper.min()], upper[upper > lower.max()]
                share = (len(below) + len(above)) / len(led)
                if len(below) and len(above) and share > most:
                    best, most = Boundary(name, sign, below.max(), above.min()), share
        return best

    @cached_property
    def crossovers(self) -> list[dict[str, Any]]:
        """Those along each sweep; if there is none, the one between the sweeps."""
        found = [
            {"dimension": left.dimension, "before": left.last, "after": right.first}
            for left, right in pairwise(self.stretches.itertuples())
            if left.sweep == right.sweep
        ]
        if not found and (edge := self.boundary):
            found = [{"dimension": edge.dimension, "before": edge.before, "after": edge.after}]
        return list({tuple(each.values()): each for each in found}.values())

    def record(self) -> dict[str, Any]:
        """For a summary."""
        extra = [{"sizes": list(names)} | e.ratios() for names, e in self.misalignment.items()]
        return {
            "name": self.name,
            "against": self.against,
            **self.estimate.ratios(),
            "crossovers": self.crossovers,
            "series": self.series[0],
            "shapes": len(self.pairs),
            "differs": self.differs,
            "misalignment": extra,
        }


def _estimate(pairs: pd.DataFrame, timings: int = 2, alpha: float = 0.05) -> paired.Estimate:
    """`timings` go into each log ratio. A few shapes can agree by luck, or by rounding."""
    unseen = settings.BETWEEN_RUNS**2 * 2 + (pairs.rounding**2).mean() / len(pairs)
    if len(pairs) < _FEWEST_TO_SHOW_NOISE:
        unseen += timings * settings.ASSUMED_NOISE**2 / len(pairs)
    return paired.regress(pairs.log_ratio, alpha, np.sqrt(unseen))


def _on_lines(pairs: pd.DataFrame) -> pd.DataFrame:
    """Scattered shapes are lined up by the size along which the ratio changes most smoothly."""
    is_scattered = pairs.along == ""
    if is_scattered.any():
        scattered = pairs[is_scattered].assign(work=flops)
        varying = [name for name in SIZES if scattered[name].nunique() > 1] or ["m"]
        roughness = {
            name: round(scattered.sort_values([name, "work"]).log_ratio.diff().abs().sum(), 9)
            for name in varying
        }
        along = min(varying, key=roughness.__getitem__)
        pairs.loc[is_scattered, "along"] = along
        pairs.loc[is_scattered, "size"] = scattered[along].astype(float)
    return pairs.sort_values(["sweep", "size"], kind="stable", ignore_index=True)
