"""What it gains to pad a linear layer inside each call, which costs copies of its operands."""

from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from analysis_utils.gemm import settings
from analysis_utils.gemm.sizing import gains

_BYTES = 2
"""Of a number in bfloat16."""
LAYER_GAINS = ["seconds", "saving", "low", "high", "risk", "resized"]
"""A layer's plain time; what padding each call saves, with its 90% interval and the chance that it
is a loss; and what it would save to give the layer the new sizes for good, with no copy."""
_NORMAL = NormalDist()


class LayerWork(NamedTuple):
    """The calls that one linear layer makes with one number of tokens."""

    tokens: int
    inputs: int
    outputs: int
    new_inputs: int
    new_outputs: int
    forward: int
    input_gradients: int
    weight_gradients: int

    @property
    def backward(self) -> int:
        return max(self.input_gradients, self.weight_gradients)

    @property
    def flops(self) -> float:
        products = self.forward + self.input_gradients + self.weight_gradients
        return 2.0 * self.tokens * self.inputs * self.outputs * products

    @property
    def copies(self) -> list[tuple[int, int]]:
        """For each tensor that is padded or cut: its numbers, and how often that happens.

        Each product copies those of its two operands and its result whose size changes. The two
        backward products share one copy of the output's gradient.
        """
        products = self.forward + self.input_gradients + self.weight_gradients
        found = [(self.new_inputs * self.new_outputs, products)]
        if self.new_inputs != self.inputs:
            found.append((self.tokens * self.new_inputs, products))
        if self.new_outputs != self.outputs:
            found.append((self.tokens * self.new_outputs, self.forward + self.backward))
        return found

    @property
    def copied_numbers(self) -> int:
        """The most that the copies hold at one time. None outlives its call."""
        return sum(numbers for numbers, _ in self.copies)


def work_of(calls: list[Any], sizes: tuple[int, int], new: tuple[int, int]) -> list[LayerWork]:
    """From the matmuls of one layer, and its inputs and outputs before and after padding."""
    counts: dict[int, list[int]] = {}
    for call in calls:
        tokens = call.batch * call.m * call.n * call.k // (sizes[0] * sizes[1])
        # The weight's gradient sums over the tokens, so its first operand is a transposed one.
        sums_tokens = call.k != sizes[1] or (call.k == tokens and call.contiguous[0] == "m")
        product = 0 if not call.is_backward else 2 if sums_tokens else 1
        counts.setdefault(tokens, [0, 0, 0])[product] += call.calls
    return [LayerWork(tokens, *sizes, *new, *own) for tokens, own in counts.items()]


def copy_seconds(copies: list[tuple[int, int]], bandwidth: float) -> float:
    return sum(
        times * (settings.COPY_LAUNCH + settings.COPY_PASSES * _BYTES * numbers / bandwidth)
        for numbers, times in copies
    )


def predicted_gains(
    before: pd.DataFrame, after: pd.DataFrame, layers: pd.Series, copying: pd.Series
) -> pd.DataFrame:
    """`LAYER_GAINS` by layer, from its priced calls and the seconds that its copies take.

    Say that aligned sizes save 12 ms (1.7 to 13) and the copies take 2.4 ms. A loss needs a saving
    5 times smaller than expected. The interval's lower end, with the doubt about the copies, is
    7.5 times smaller, and lies 1.645 standard deviations away. So in logarithms a loss lies
    1.645 × log(5) / log(7.5) = 1.3 of them away, which has a chance of 9%.
    """
    compared = gains.compare(before, after)
    resized = gains.add_up(compared, layers)
    copying, doubt = copying[resized.index], settings.OTHER_COPIES
    saving = resized.saving - copying
    low = saving - np.hypot(resized.saving - resized.low, copying * np.expm1(doubt))
    high = saving + np.hypot(resized.high - resized.saving, copying * np.expm1(-doubt))

    sure = resized.saving.where(resized.low > 0)
    to_the_lower_end = np.hypot(np.log(sure / resized.low), doubt)
    deviations = _NORMAL.inv_cdf(0.95) * np.log(sure / copying) / to_the_lower_end
    return pd.DataFrame(
        {
            "seconds": compared.old.groupby(layers).sum(),
            "saving": saving,
            "low": low,
            "high": high,
            "risk": (-deviations).map(_NORMAL.cdf),
            "resized": resized.saving,
        }
    ).loc[resized.index]


def timed_gains(rounds: np.ndarray) -> dict[str, float]:
    """`LAYER_GAINS` from rounds of three times: plain, padded in each call, and resized."""
    from scipy import stats

    plain, padded, resized = rounds.T
    savings = plain - padded
    low, high = stats.quantile_test(savings).confidence_interval(0.9)
    return {
        "seconds": np.median(plain),
        "saving": np.median(savings),
        "low": low,
        "high": high,
        "risk": stats.quantile_test(savings, q=0, alternative="greater").pvalue,
        "resized": np.median(plain - resized),
    }


def is_promising(gained: Any) -> Any:
    """For `LAYER_GAINS`: whether the expected gain is more than a trifle."""
    return gained.seconds >= settings.PROMISING * (gained.seconds - gained.saving)
