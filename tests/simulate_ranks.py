"""Simulated traces of the ranks of one job on GPUs, with NCCL's metadata."""

import json
from itertools import count

import numpy as np

ALL_REDUCE = "ncclDevKernel_AllReduce_Sum_bf16_RING_LL(ncclDevKernelArgsStorage<4096ul>)"


def data_parallel(ranks=4, steps=6, slow=(), kernel=ALL_REDUCE, seq=True, marks=True, seed=0):
    """By rank, a trace as a dictionary. A step has two layers, each with its all-reduce."""
    rng, ids = np.random.default_rng(seed), count(1)
    events, now = {rank: [] for rank in range(ranks)}, 0.0
    for step in range(steps):
        began = now
        for layer, us in enumerate([20_000, 50_000]):
            work = (
                us * rng.lognormal(0, 0.01, ranks) * np.where(np.isin(range(ranks), slow), 1.5, 1)
            )
            end = now + 10 + work.max() + 2000
            stated = {"Process Group Name": "0", "Process Group Ranks": str(list(range(ranks)))}
            stated |= {"Collective name": "allreduce", "Seq": 2 * step + layer}
            for rank, own in events.items():
                own += _launched("nvjet_tst_128x256", now, now + 10, work[rank], next(ids), {})
                start = now + 10 + work[rank]
                own += _launched(
                    kernel, now + 5, start, end - start, next(ids), stated if seq else {}
                )
            now = end
        for own in events.values() if marks else ():
            own.append(_event("user_annotation", f"ProfilerStep#{step}", began, now - began))
    return {
        rank: {"distributedInfo": {"rank": rank, "world_size": ranks}, "traceEvents": own}
        for rank, own in events.items()
    }


def _event(cat, name, ts, dur, **args):
    pid = 0 if cat == "kernel" else 1
    return {"ph": "X", "cat": cat, "name": name, "pid": pid, "tid": 1, "ts": ts, "dur": dur} | {
        "args": args
    }


def _launched(name, asked, start, us, correlation, args):
    return [
        _event("cuda_runtime", "cudaLaunchKernel", asked + 1, 2, correlation=correlation),
        _event("kernel", name, start, us, correlation=correlation, **args),
    ]


def save(traces, folder, name="rank{}.json"):
    folder.mkdir(exist_ok=True)
    for rank, trace in traces.items():
        (folder / name.format(rank)).write_text(json.dumps(trace))
    return folder
