"""The memory that a step needs at its peak, beside what the GPU has."""

from typing import NamedTuple

from analysis_utils.gemm.sizing.prices import Prices, ProfilePrices

GIB = 2**30
LOSS_CHUNKS = 8
"""A fused loss is taken to build this share of the logits at a time: one in eight."""
_CAPACITIES = {
    "a100": 80 * GIB,
    "h100": 80 * GIB,
    "h200": 141 * GIB,
    "b200": 180 * GIB,
    "b300": 270 * GIB,
    "l40s": 48 * 10**9,
    "rtx-pro-6000": 96 * GIB,
}
"""From the data sheets. The L40S gives up a part of its 48 GiB to error correction."""
_NOT_FOR_TENSORS = 0.01, GIB // 2
"""The share that the driver keeps, and the bytes of CUDA's context."""
_SLACK, _SLACK_OF_WEIGHTS = 0.1, 0.02
"""The share that PyTorch's allocator may hold beyond its tensors. Weights never move."""


class Memory(NamedTuple):
    """In bytes, on one GPU."""

    bytes: int
    low: int
    high: int
    capacity: int | None
    fits: bool | None
    """None if the interval holds the capacity, or if that is not known."""
    parts: dict[str, int]
    """Each at its largest. They add up to the peak only where gradients are accumulated."""


def capacity_of(prices: Prices) -> int | None:
    """What tensors can have of a bundled GPU. A user's own timings do not tell."""
    if not isinstance(prices, ProfilePrices) or not prices.profile.limits:
        return None
    if (whole := _CAPACITIES.get(prices.profile.name)) is None:
        return None
    share, context = _NOT_FOR_TENSORS
    return round(whole * (1 - share)) - context


def judged(
    parts: dict[str, float], peak: float, least: float, most: float, capacity: int | None
) -> Memory:
    """`least` and `most` are the peaks of the leanest and of the most wasteful usual code."""
    most = max(most, peak)
    slack = _SLACK_OF_WEIGHTS * parts["weights"] + _SLACK * (most - parts["weights"])
    low, high = round(min(least, peak)), round(most + slack)
    fits = None if capacity is None or low <= capacity < high else high <= capacity
    whole = {name: round(size) for name, size in parts.items()}
    return Memory(round(peak), low, high, capacity, fits, whole)
