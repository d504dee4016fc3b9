"""Follow delays round the ring to where they enter it (docs/traces.md).

A rank that waits starts its next step late, so its successor waits a step later. What a rank
waits beyond that is *fresh* delay, which came from its predecessor or the link between them.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

FEWEST_RANKS = 3
_SIGMAS = 6
_MOST_CELLS = 2**26

Kind = Literal["straggler", "straggler_or_link", "slow_link", "one_off"]


@dataclass(frozen=True)
class Origin:
    kind: Kind
    phase: str
    sender: int | None
    """None if the delay does not travel, so that the direction of the ring is unknown."""
    receiver: int
    first_step: int
    seconds: float
    """The fresh delay of a typical affected step."""


def grid(waits: pd.DataFrame) -> pd.DataFrame:
    """Ranks by steps for one phase, with all buffers added up; NaN where a wait is missing."""
    cells = waits.groupby(["buffer", "rank", "step"], observed=True).seconds.mean()
    return cells.groupby(["rank", "step"]).sum().unstack()


def can_follow(waits: pd.DataFrame) -> bool:
    """Whether a `grid` has enough ranks and steps, and is not mostly gaps."""
    size = (waits.index.max() + 1) * (np.ptp(waits.columns) + 1)
    return len(waits) >= FEWEST_RANKS and waits.shape[1] >= 4 and size <= _MOST_CELLS


def fresh_delay(waits: pd.DataFrame, direction: int) -> pd.DataFrame:
    """Each wait of a `grid`, less its predecessor's wait one step before."""
    whole = waits.reindex(
        index=range(waits.index.max() + 1),
        columns=range(waits.columns.min(), waits.columns.max() + 1),
    )
    inherited = np.roll(whole.to_numpy(), (direction, 1), axis=(0, 1))
    inherited[:, 0] = whole.iloc[:, 0].median()  # nothing is inherited at the first step
    return whole - inherited


def ring_direction(waits: pd.DataFrame) -> int:
    """+1 if delays travel to higher ranks, -1 if to lower: the way that leaves less to explain."""
    return min((1, -1), key=lambda way: fresh_delay(waits, way).abs().sum().sum())


def origins(waits: pd.DataFrame, phase: str, resolution: float) -> list[Origin]:
    direction = ring_direction(waits)
    fresh = fresh_delay(waits, direction)
    fresh -= fresh.median() if len(waits) >= 8 else 0  # what all ranks share at a step is no one's
    floor = min(waits.stack().quantile(0.05), waits.iloc[:, 0].median())
    excess = (waits - floor).reindex_like(fresh).clip(lower=0)
    noise = _noise(fresh, excess, direction, resolution)
    large = fresh > _SIGMAS * noise

    # The two largest steps are left out of the total: a hiccup or two make no straggler.
    total = pd.Series(np.sort(fresh.fillna(0), axis=1)[:, :-2].sum(axis=1), fresh.index)
    spread = 1.4826 * (total - total.median()).abs().median() if len(waits) >= 16 else 0
    is_lasting = total > _SIGMAS * max(noise * np.sqrt(fresh.shape[1]), spread)

    found = []
    for receiver in fresh.index[is_lasting | large.any(axis=1)]:
        received = fresh.loc[receiver]
        second, sender, next_, third = (
            (receiver + i * direction) % len(fresh) for i in (-2, -1, 1, 2)
        )
        # Behind a slow link, delay builds up only until the whole ring runs at its pace.
        is_steady = is_lasting[receiver] or _has_a_run(large.loc[receiver], 3)
        steps = (
            received.index[received > received.nlargest(3).min() / 2]
            if is_steady
            else pd.Index([received.idxmax()])
        )
        delay = float(received[steps].median())
        travels = excess.loc[next_].shift(-1)[steps].mean() > delay / 4
        kind: Kind
        if is_steady and travels:
            kind = _rank_or_link(excess.loc[second], excess.loc[sender], delay)
        elif is_lasting[receiver]:
            # A slow link delays the first step too. A slow rank first uses up the ring's slack.
            is_late = received.iloc[:2].max() < delay / 4
            kind = "straggler_or_link" if is_late else "slow_link"
        elif travels and excess.loc[third].shift(-2)[steps].mean() > delay / 4:
            kind = "one_off"
        else:
            continue  # a spike that goes nowhere
        found.append(
            Origin(
                kind, phase, int(sender) if travels else None, int(receiver), int(steps[0]), delay
            )
        )
    return found


def _noise(fresh: pd.DataFrame, excess: pd.DataFrame, direction: int, resolution: float) -> float:
    """The scatter of fresh delay. Jitter shows where ranks wait; elsewhere slack hides it."""
    quiet = max(fresh.abs().quantile(0.9, axis=1).quantile(0.4) / 1.645, resolution)
    is_busy = np.roll(excess > 3 * quiet, (direction, 1), axis=(0, 1)) & (excess > 3 * quiet)
    busy = fresh.where(is_busy).stack().dropna().abs()
    return max(quiet, 1.4826 * busy.median() if len(busy) >= 10 else 0)


def _has_a_run(flags: pd.Series, length: int) -> bool:
    return bool((flags.rolling(length).sum() == length).any())


def _rank_or_link(second: pd.Series, sender: pd.Series, delay: float) -> Kind:
    """When delay reaches the sender, a slow rank absorbs it, but a healthy one waits too."""
    arriving = second.shift(1)
    steps = arriving > 0.6 * delay
    if not _has_a_run(steps, 4):
        return "straggler_or_link"
    return "straggler" if (arriving - sender)[steps].mean() > delay / 2 else "slow_link"
