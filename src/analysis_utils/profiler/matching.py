"""Which calls of different ranks are one call, and what that shows of the job's layout."""

import re

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from analysis_utils.profiler import communication

CALL_COLUMNS = ["rank", "step", "op", "group", "stream", "seq", "size", "peer", "blocked", "line"]
"""`blocked` is the time in which the rank did nothing else. `group` names the members, and `stream`
tells groups of the same members apart. `seq` and `peer` are -1 and `size` is 0, unless known."""
MOST_RANKS = 1_000_000
_PASSES = re.compile("forward|backward|fwd|bwd|activation|grad|pipe|(?<![a-z])pp", re.IGNORECASE)
"""What a pipeline's sends and receives are named after."""
ARROW = " → "


def directions(calls: pd.DataFrame) -> pd.Series:
    """`communication.direction` of each call."""
    return calls.op.map({op: communication.direction(op) for op in calls.op.unique()}).astype(str)


def _ends(calls: pd.DataFrame, peers: pd.Series) -> pd.DataFrame:
    """The `sender` and `receiver` of each call that has one direction and a known peer."""
    way = directions(calls)
    ends = {
        "sender": calls["rank"].where(way == "send", peers),
        "receiver": peers.where(way == "send", calls["rank"]),
        "way": way,
    }
    return pd.DataFrame(ends)[way.isin(["send", "recv"]) & (peers >= 0) & (peers != calls["rank"])]


def best_peers(calls: pd.DataFrame, readings: list[pd.Series]) -> pd.Series:
    """The reading of the peers under which most sends have a receive; -1 where a call has none."""
    best, most = pd.Series(-1, calls.index), -1
    for peers in (reading.astype(int) for reading in readings):
        ends = _ends(calls, peers)
        is_paired = ends.groupby(["sender", "receiver"]).way.transform("nunique") == 2
        if is_paired.sum() > most:
            # A peer that was not recorded cannot answer.
            is_kept = is_paired | ~peers[ends.index].isin(calls["rank"].unique())
            best = peers[is_kept.index[is_kept]].reindex(calls.index, fill_value=-1)
            most = is_paired.sum()
    return best


def stages(calls: pd.DataFrame, members: dict[str, list[int]]) -> dict[int, int]:
    """Each rank's stage if the job is a pipeline; else empty.

    Where the calls do not show which ranks share a stage, each rank has one of its own.
    """
    transfers = calls[directions(calls) != ""]
    if transfers.empty or _is_a_ring(transfers):
        return {}
    ranks = sorted(calls["rank"].unique().tolist())
    own_groups = transfers[["rank", "group"]].drop_duplicates()
    pipelines = {tuple(members.get(group, [])) for group in own_groups.group}
    if not (own_groups["rank"].is_unique and len(pipelines) > 1 and all(pipelines)):
        pipelines = _linked(transfers[transfers.peer >= 0], ranks)
    if len(set(map(len, pipelines))) > 1 or min(map(len, pipelines)) == 1:
        return {rank: rank for rank in ranks}
    return {rank: place for pipeline in pipelines for place, rank in enumerate(pipeline)}


def _is_a_ring(transfers: pd.DataFrame) -> bool:
    """In a ring every rank plays the same part, while a pipeline has a first and a last stage."""
    ends = _ends(transfers, transfers.peer)
    if len(ends):
        links = set(ends[["sender", "receiver"]].drop_duplicates().itertuples(False, None))
        is_one_way = not any((receiver, sender) in links for sender, receiver in links)
        return is_one_way and bool((ends.groupby(transfers["rank"]).way.nunique() == 2).all())
    if any(map(_PASSES.search, transfers.op.unique())):
        return False
    orders = transfers.groupby(["rank", "step"]).op.agg(tuple)
    usual = orders.groupby("rank").agg(lambda own: max(own, key=len))
    # In a ring the slowest rank hardly waits. In a pipeline even that one waits for the bubble.
    blocked = transfers.groupby("rank").blocked.sum()
    return len(usual) > 2 and usual.nunique() == 1 and blocked.min() < blocked.median() / 4


def _linked(transfers: pd.DataFrame, ranks: list[int]) -> set[tuple[int, ...]]:
    """The sets of ranks that reach each other through sends and receives."""
    every = np.union1d(ranks, transfers.peer.unique()).astype(int)
    places = np.searchsorted(every, transfers["rank"]), np.searchsorted(every, transfers.peer)
    graph = coo_array((np.ones(len(transfers)), places), (len(every), len(every)))
    labels = connected_components(graph, directed=False)[1]
    return set(pd.Series(every.tolist()).groupby(labels).agg(tuple))


def is_complete(calls: pd.DataFrame, steps: pd.DataFrame, stage_of: dict[int, int]) -> np.ndarray:
    """For each rank's step: whether it holds the collectives that its peers made in that step.

    Every member of a group makes each of its calls. So a step with more or fewer of them was cut
    off, recorded twice or recorded for longer, and its times cannot be compared.
    """
    cells = steps[["rank", "step"]].assign(stage=steps["rank"].map(stage_of).fillna(0))
    collectives = calls[directions(calls) == ""]
    made = collectives.groupby(["rank", "step"]).size()
    cells["calls"] = made.reindex(pd.MultiIndex.from_frame(cells[["rank", "step"]])).to_numpy()
    cells = cells.fillna({"calls": 0})
    alike = cells.groupby(["stage", "step", "calls"]).calls.transform("size")
    # In a tie the larger number wins, since more records are cut short than doubled.
    votes = alike + cells.calls / (cells.calls.max() + 1)
    is_usual = votes == votes.groupby([cells.stage, cells.step]).transform("max")
    return (is_usual & ~cells.duplicated(["rank", "step"], keep=False)).to_numpy()


def matched(calls: pd.DataFrame, in_order: pd.Series) -> pd.DataFrame:
    """The calls with their `link`, `transfer` and `wait`, and the rank that each `waited_for`.

    A collective is known by its sequence number. Without one, and where `in_order` allows it, the
    n-th call of an operation in a step is the same call on every rank of its group. Whoever came
    last did not wait, so the shortest time is the transfer, and the rest is waiting.
    """
    is_collective = directions(calls) == ""
    ends = _ends(calls, calls.peer)
    pairs = ends.sender.astype(str) + ARROW + ends.receiver.astype(str)
    is_paired = pd.Series(calls.index.isin(ends.index), calls.index)
    link = calls.group.astype(str).mask(is_paired, pairs)
    kind = calls.groupby([calls.op.mask(is_paired, "send"), link, calls.stream]).ngroup()
    has_seq = is_collective & (calls.seq >= 0)
    step = calls.step.mask(has_seq, -1)
    number = calls.groupby([kind, step, calls.seq.where(has_seq, -1), calls["rank"]]).cumcount()
    can_match = has_seq | (in_order & (is_collective | is_paired))
    alone = calls["rank"].mask(can_match, -1)
    same = calls.groupby([kind, step, calls.seq.where(has_seq, -1), number, alone]).blocked
    is_matched = same.transform("size") > 1
    # With no partner, the quickest calls of that operation show what a transfer takes.
    usual = calls.groupby("op").blocked.transform("quantile", 0.1).clip(upper=calls.blocked)
    transfer = same.transform("min").where(is_matched, usual)
    last = calls["rank"].to_numpy()[same.transform("idxmin").to_numpy(int)]
    return calls.assign(
        link=link.where(is_matched, ""),
        is_matched=is_matched,
        is_collective=is_collective,
        transfer=transfer,
        wait=calls.blocked - transfer,
        waited_for=np.where(is_matched & (last != calls["rank"]), last, -1),
    )
