"""Real gloo jobs with and without a slow rank, and the cost of reading many large traces.

The jobs sleep for their work, so run this on an idle machine. It needs PyTorch.
"""

import gzip
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from bench_profiler_traces import TRACE, peak_megabytes, repeated
from measuring import ROOT, header, python, row, side_by_side

import analysis_utils as au

sys.path.insert(0, str(ROOT / "tests" / "ring"))
JOBS_EACH, RANKS = 20, 64
BARE = (
    "import gzip, json, pathlib, sys\n"
    "for path in pathlib.Path(sys.argv[1]).iterdir(): json.loads(gzip.open(path).read())"
)


def planned():
    rng = random.Random(0)
    for job in ("data", "pipeline", "ring"):
        for number in range(2 * JOBS_EACH):
            ranks = rng.randint(4, 8)
            yield f"{job}{number}", job, ranks, [rng.randrange(ranks)] if number % 2 else []


def record_all(folder):
    import record_jobs

    with record_jobs.profile():  # which loads the profiler once, before the ranks are forked
        pass
    for name, job, ranks, slow in planned():

        def pace(rank, slow=slow):
            return record_jobs.SLOWER if rank in slow else 1

        record_jobs.record(Path(folder) / name, record_jobs.JOBS[job], ranks, pace)


def verdicts(folder):
    subprocess.run([sys.executable, __file__, "record", folder], check=True, capture_output=True)
    right = {}
    for name, job, _, slow in planned():
        named = au.analyse(au.load(folder / name, kind="ring")).ranks.named  # a worker or a stage
        right.setdefault(job, {}).setdefault(bool(slow), []).append(named == slow)
    header("gloo jobs of 4 to 8 ranks", "only the slow rank is named", "a healthy job names one")
    for job, own in right.items():
        row(job, f"{sum(own[True])} of {JOBS_EACH}", f"{own[False].count(False)} of {JOBS_EACH}")


def reading(folder):
    repeated(TRACE, first := folder / "rank0.json.gz", 2)
    trace = json.loads(gzip.decompress(first.read_bytes()))
    trace.pop("distributedInfo", None)
    trace["traceEvents"].append(
        {"ph": "X", "cat": "kernel", "name": "ncclKernel_AllReduce", "pid": 0, "tid": 9, "dur": 9}
        | {"ts": max(event.get("ts", 0) for event in trace["traceEvents"])}
    )
    rest = json.dumps(trace, indent=1)[1:].encode()
    packed = gzip.compress(rest, 6)
    for rank in range(RANKS):  # gzip files may be joined
        start = f'{{"distributedInfo": {{"rank": {rank}, "world_size": {RANKS}}},'.encode()
        (folder / f"rank{rank}.json.gz").write_bytes(gzip.compress(start) + packed)
    ours = ["-m", "analysis_utils", "summary", folder, "--kind", "ring"]
    seconds, floor = side_by_side(python(*ours), python("-c", BARE, folder), rounds=1)
    header("traces", "against gunzip and json.loads", "peak memory")
    size = f"{RANKS} of {len(rest) / 1e6:.0f} MB"
    row(size, f"{seconds / floor:.2f}", f"{peak_megabytes(*ours):,.0f} MB")


if __name__ == "__main__":
    if sys.argv[1:2] == ["record"]:
        record_all(sys.argv[2])
    else:
        for part in sys.argv[1:] or ["verdicts", "reading"]:
            with tempfile.TemporaryDirectory() as scratch:
                {"verdicts": verdicts, "reading": reading}[part](Path(scratch))
