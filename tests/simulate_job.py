"""Simulated dumps of a data × tensor × pipeline parallel job, with planted faults."""

import pickle
from collections import defaultdict, deque

import numpy as np

FAULTS = ["size_mismatch", "dtype_mismatch", "op_mismatch", "missing_call", "no_dump", "stalled"]
_FRAMES = [{"name": f"layer_{i}", "filename": "model.py", "line": 10 * i} for i in range(12)]


def _groups(data, tensor, pipeline):
    grid = np.arange(data * tensor * pipeline).reshape(pipeline, data, tensor)
    groups = {"0": ("default_pg", grid.ravel().tolist())}
    for axis, kind in ((2, "tensor"), (1, "data"), (0, "pipeline")):
        for ranks in np.moveaxis(grid, axis, -1).reshape(-1, grid.shape[axis]):
            groups[str(len(groups))] = (kind, ranks.tolist())
    return groups


def _step(rank, own, groups):
    """One training step: (group, operation, size, the ranks that must meet)."""
    stages = groups[own["pipeline"]][1]
    at = stages.index(rank)

    def collective(kind, op, size):
        return own[kind], op, size, tuple(groups[own[kind]][1])

    calls = [(own["pipeline"], f"recv {at}<-{at - 1}", 64, (stages[at - 1], rank))] if at else []
    calls += [collective("tensor", "all_reduce", 512), collective("data", "all_to_all", rank + 1)]
    if at + 1 < len(stages):
        calls.append((own["pipeline"], f"send {at}->{at + 1}", 64, (rank, stages[at + 1])))
    return [
        *calls,
        collective("data", "all_reduce", 4096),
        collective("default_pg", "all_reduce", 1),
    ]


def simulate(data, tensor, pipeline, steps=3, fault=None, culprit=0, buffer=2000):
    """Dumps by rank. The fault strikes the culprit's tensor all_reduce in the last step."""
    groups = _groups(data, tensor, pipeline)
    own = defaultdict(dict)
    for name, (kind, ranks) in groups.items():
        for rank in ranks:
            own[rank][kind] = name
    steps_of = {rank: _step(rank, own[rank], groups) for rank in sorted(own)}
    made, finished = _last_step(steps_of, own[culprit]["tensor"], fault, culprit)

    for rank, step in steps_of.items():
        if fault == "no_dump" and rank == culprit:
            continue
        calls, counts, entries = step * (steps - 1) + step[: made[rank]], defaultdict(int), []
        for i, (group, op, size, _) in enumerate(calls):
            is_p2p, is_done = " " in op, i < len(step) * (steps - 1) + finished[rank]
            counts[group] += not is_p2p
            is_wrong = rank == culprit and not is_done
            entries.append(
                {
                    "record_id": i,
                    "pg_id": list(own[rank].values()).index(group),
                    "process_group": (group, groups[group][0]),
                    "collective_seq_id": counts[group],
                    "p2p_seq_id": i * is_p2p,
                    "op_id": i,
                    "profiling_name": "nccl:"
                    + ("broadcast" if is_wrong and fault == "op_mismatch" else op),
                    "time_created_ns": 1_700_000_000 * 10**9 + i * 1000,
                    "input_sizes": [[size + (is_wrong and fault == "size_mismatch")]],
                    "input_dtypes": ["Half" if is_wrong and fault == "dtype_mismatch" else "Float"],
                    "output_sizes": [[size]],
                    "output_dtypes": ["Float"],
                    "state": "completed" if is_done else "scheduled",
                    "time_discovered_started_ns": None,
                    "time_discovered_completed_ns": None,
                    "retired": is_done,
                    "timeout_ms": 600_000,
                    "is_p2p": is_p2p,
                    "frames": _FRAMES[i % len(step) :],
                }
            )
        config = {
            g: {"name": g, "desc": k, "ranks": str(groups[g][1])} for k, g in own[rank].items()
        }
        yield rank, {"version": "2.4", "pg_config": config, "entries": entries[-buffer:]}


def _last_step(steps_of, bad_group, fault, culprit):
    """Run one step until nothing moves: how many calls each rank made, and how many it finished."""
    made, finished = dict.fromkeys(steps_of, 0), dict.fromkeys(steps_of, 0)
    arrived, ready = defaultdict(int), deque(steps_of)
    while ready:
        rank = ready.popleft()
        if made[rank] == len(steps_of[rank]):
            continue
        group, op, _, ranks = steps_of[rank][made[rank]]
        is_bad = fault and group == bad_group
        if is_bad and rank == culprit and fault in ("missing_call", "no_dump"):
            continue
        made[rank] += 1
        key = (group, "p2p" if " " in op else op, ranks[0])
        arrived[key] += 1
        if arrived[key] == len(ranks) and not (is_bad and "mismatch" in fault):
            through = [r for r in ranks if not (is_bad and r == culprit)]
            for other in through:
                finished[other] += 1
            ready.extend(through)
    return made, finished


def save(dumps, folder):
    folder.mkdir(parents=True, exist_ok=True)
    for rank, dump in dumps:
        (folder / f"host{rank // 8}_trace_{rank}").write_bytes(pickle.dumps(dump, protocol=2))
    return folder
