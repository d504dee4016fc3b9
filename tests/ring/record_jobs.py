"""Record real gloo jobs on loopback, with a profiler trace from each rank. Sleeps stand for work.

    python tests/ring/record_jobs.py FOLDER data|pipeline|ring RANKS [SLOW_RANK]

It needs PyTorch.
"""

import gzip
import json
import os
import random
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.profiler import profile, record_function, schedule

WORK, JITTER, SLOWER, MICRO_BATCHES = 0.02, 0.03, 1.3, 3


def work(name, seconds):
    with record_function(name):
        time.sleep(seconds * random.lognormvariate(0, JITTER))


def data(rank, ranks, pace):
    work("forward", WORK * pace)
    work("backward", 2 * WORK * pace)
    dist.all_reduce(torch.ones(1000))


def pipeline(rank, ranks, pace):
    for name, source, target in (("forward", rank - 1, rank + 1), ("backward", rank + 1, rank - 1)):
        for _ in range(MICRO_BATCHES):
            if 0 <= source < ranks:
                dist.recv(torch.empty(1000), source)
            work(name, WORK * pace / 2)
            if 0 <= target < ranks:
                dist.send(torch.ones(1000), target)


def ring(rank, ranks, pace):
    for _ in range(ranks - 1):
        sent = dist.isend(torch.ones(1000), (rank + 1) % ranks)
        work("attention", WORK * pace / 2)
        dist.recv(torch.empty(1000), (rank - 1) % ranks)
        sent.wait()


def run_rank(folder, job, rank, ranks, pace, steps, store):
    random.seed()
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=ranks)
    with profile(record_shapes=True, schedule=schedule(wait=0, warmup=2, active=steps)) as profiler:
        for step in range(steps + 2):
            job(rank, ranks, pace(rank))
            if step < steps + 1:
                profiler.step()
    dist.barrier()
    profiler.export_chrome_trace(scratch := f"{store}.{rank}.json")
    trace = json.loads(Path(scratch).read_text())
    kept = {key: trace[key] for key in ("schemaVersion", "distributedInfo", "traceEvents")}
    packed = gzip.compress(json.dumps(kept, separators=(",", ":")).encode(), mtime=0)
    (folder / f"rank{rank}.json.gz").write_bytes(packed)


def record(folder, job, ranks, pace=lambda rank: 1, steps=10):
    """`pace` gives a rank's factor on its work, and is asked anew in each step."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        children = []
        for rank in range(ranks):
            if not (child := os.fork()):  # forking spares the imports of PyTorch
                os.environ["GLOO_SOCKET_IFNAME"] = "lo"
                try:
                    run_rank(folder, job, rank, ranks, pace, steps, f"{scratch}/store")
                finally:
                    os._exit(0)
            children.append(child)
        for child in children:
            os.waitpid(child, 0)


JOBS = {"data": data, "pipeline": pipeline, "ring": ring}

if __name__ == "__main__":
    name, kind, count, *slow = sys.argv[1:]
    record(Path(name), JOBS[kind], int(count), lambda rank: SLOWER if str(rank) in slow else 1)
