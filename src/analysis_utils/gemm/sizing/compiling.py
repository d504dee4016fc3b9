"""The prices of calls under torch.compile, whose Inductor pads misaligned matmuls by itself.

Its pass `pad_mm` (on since PyTorch 2.1) does this to each mm, addmm and bmm on a GPU:

1. It leaves a matmul alone whose arithmetic takes under half as long as its memory traffic.
2. It times the matmul against one that is padded to multiples of 16 bytes, with the copies.
3. It pads if the plain one takes 1.1 times as long.

It does not pad a size that is dynamic, nor in deterministic mode, and its timing can mislead it.
So the time without any padding stays within the interval.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from analysis_utils.gemm import settings
from analysis_utils.gemm.shapes import DIMENSIONS, round_up, vector_length
from analysis_utils.gemm.sizing.prices import Prices, ProfilePrices

_WORTH_PADDING = 1.1
_COPY_PASSES = 2
"""A copy is one kernel, which reads the matrix and writes it with its zeros."""
_MATRICES = ("mk", "kn", "mn")


@dataclass(frozen=True)
class CompiledPrices(ProfilePrices):
    def price(self, calls: pd.DataFrame) -> pd.DataFrame:
        """Also adds `copies` and `unpadded`: what the compiler's copies take, and the time without
        its padding. Both are NaN for a call that it leaves alone."""
        plain = super().price(calls).assign(copies=np.nan, unpadded=np.nan)
        slow = plain[(plain.kind == "matmul") & (plain.misalignment > 0) & plain.measured.isna()]
        if slow.empty or not (limits := self.profile.limits):
            return plain
        multiple = slow.dtype.map(vector_length).astype(int)
        new = {name: round_up(slow[name], multiple).where(slow[name] > 1, 1) for name in DIMENSIONS}
        padded = super().price(slow.assign(**new).astype(dict.fromkeys(DIMENSIONS, int)))
        padded = padded.set_axis(slow.index)
        copies = slow.calls * _copying(slow, padded, 16 / multiple, limits.bandwidth)
        m, n, k = (slow[name].astype(float) for name in DIMENSIONS)
        is_compute_bound = m * n * k / (m * k + k * n + m * n) > limits.peak / limits.bandwidth / 2
        gains = slow.predicted > _WORTH_PADDING * (padded.predicted + copies)
        rows = slow.index[is_compute_bound & gains & (multiple <= 8)]  # nor does it pad 8 bits
        seconds = padded.predicted + copies
        changed = {
            "predicted": seconds,
            "seconds": seconds,
            "copies": copies,
            "unpadded": slow.predicted,
            "fastest": padded.fastest,
            "margin": padded.margin,
            "misalignment": 0 * copies,
            "loss": 1 - padded.predicted * (1 - padded.loss) / seconds,
        }
        plain.loc[rows, list(changed)] = pd.DataFrame(changed).loc[rows]
        return plain

    @property
    def activation_passes(self) -> float:
        return settings.COMPILED_PASSES


def _copying(old: pd.DataFrame, new: pd.DataFrame, width: pd.Series, bandwidth: float) -> pd.Series:
    """The seconds of one call's copies: of each operand and result whose size changes."""
    seconds = 0 * width
    for rows, columns in map(tuple, _MATRICES):
        is_changed = (old[rows] != new[rows]) | (old[columns] != new[columns])
        moved = _COPY_PASSES * width * new.batch * new[rows] * new[columns]
        seconds += is_changed * (settings.SMALL_KERNEL + moved / bandwidth)
    return seconds


def under_compile(prices: Prices) -> Prices | None:
    """None for a source that cannot price a copy, such as a run."""
    if not isinstance(prices, ProfilePrices) or not prices.bandwidth:
        return None
    return CompiledPrices(prices.profile, prices.setup, prices.is_other_gpu)
