"""Waiting that hides inside what was recorded as work, as DDP's does inside the backward pass.

A rank that is late in one operation then waits less in another. So both operations differ among
the ranks, while their whole work does not.
"""

import re
from typing import Any

import pandas as pd

_BACKWARD = re.compile("backward|bwd", re.IGNORECASE)
_BEFORE_IT = re.compile("forward|fwd|data|load", re.IGNORECASE)
_VISIBLE = 0.03
"""Of a step's work."""
_WORTH_SAYING = 0.02
_EXACTLY = 0.001


def _ranges(seconds: Any, peers: list[Any]) -> Any:
    by_peers = seconds.groupby(peers)
    return by_peers.max() - by_peers.min()


def is_in_lockstep(by_op: pd.DataFrame, peers: list[Any]) -> bool:
    """Whether the ranks' work is more alike than work that no call ties together could be.

    `by_op` has seconds, as each rank's steps by operations. `peers` groups them by stage and step.
    """
    if by_op.empty or by_op.groupby(peers).size().max() < 2:
        return False
    ranges, main = _ranges(by_op, peers).median(), by_op[by_op.sum().idxmax()]
    if _ranges(by_op.sum(axis=1), peers).median() < ranges.max() / 2:
        return True
    from_step_to_step = main.groupby(level=0).diff().abs().median()
    return bool(ranges[main.name] < min(_EXACTLY * main.median(), from_step_to_step / 5))


def hidden_wait(by_op: pd.DataFrame, peers: list[Any], idle: str) -> dict[str, Any] | None:
    """The late `ranks`, the operation that is `longer` there, the one that the others wait
    `inside`, that waiting's `share` of the time, and its `steps`. None if there is little of it.

    `idle` is the column of the time in no operation.
    """
    if by_op.shape[1] < 2 or by_op.empty:
        return None
    work, ranges = by_op.sum(axis=1), _ranges(by_op, peers)
    second = ranges.where(ranges.rank(axis=1, ascending=False, method="first") == 2).max(axis=1)
    hidden, usual = second - _ranges(work, peers), work.groupby(peers).median()
    hidden = hidden[hidden > _VISIBLE * usual]
    if hidden.empty:
        return None
    by_peers = by_op.groupby(peers)
    rows = []
    for place, seconds in hidden.items():
        own = by_peers.get_group(place)[ranges.loc[place].nlargest(2).index]
        longer, inside = _in_their_parts(own)
        if inside == idle or own[inside].min() > 0:  # or else it only has another name there
            is_late = own[longer] > (own[longer].min() + own[longer].max()) / 2
            rows += [(rank, step, longer, inside, seconds) for rank, step in own.index[is_late]]
    late = pd.DataFrame(rows, columns=["rank", "step", "longer", "inside", "seconds"])
    # One long pause must not outweigh a rank that is late in many steps.
    late["weight"] = late.seconds.clip(upper=usual.median() / 2)
    by_rank = late.groupby("rank").weight.sum()
    late = late[late["rank"].isin(by_rank.index[by_rank > by_rank.max() / 2])]
    share = late.groupby("step").seconds.max().sum() / usual.groupby(level=1).median().sum()
    if late.empty or share < _WORTH_SAYING:
        return None
    longer, inside = late.groupby(["longer", "inside"]).weight.sum().idxmax()
    ranks, steps = (sorted(late[name].unique().tolist()) for name in ("rank", "step"))
    return {
        "ranks": ranks,
        "longer": longer,
        "inside": inside,
        "share": float(share),
        "steps": steps,
    }


def _in_their_parts(two: pd.DataFrame) -> tuple[str, str]:
    """Of two operations that make up for each other: the cause, and the one that waits."""
    first, second = two.columns
    for cause, waits in ((first, second), (second, first)):
        if "dataloader" in cause.lower() or (_BACKWARD.search(waits) and _BEFORE_IT.search(cause)):
            return cause, waits
    # Otherwise the many wait for the few.
    is_high_on_few = (two.median() - two.min()) / (two.max() - two.min())
    return is_high_on_few.idxmin(), two.columns.drop(is_high_on_few.idxmin())[0]
