"""Diagnosing a simulated log of 500 MB and 1,024 ranks, against reading and searching it once."""

import re
import tempfile
from pathlib import Path

from measuring import header, row, side_by_side

import analysis_utils as au

RANKS, CULPRIT, SIZE = 1024, 700, 500 * 10**6
STEP = (
    "node{node:03}: [rank{rank}]: 2026-01-02 03:04:05 INFO train step {step} | loss 2.5134 | "
    "lr 3.0e-04 | grad norm 0.92 | 182.5 ms | 412.3 TFLOP/s\n"
)
START = "node{node:03}: [rank{rank}]:[E102 03:04:05.000000000 ProcessGroupNCCL.cpp:616] "
HANG = (
    START + "[Rank {rank}] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=9, "
    "OpType=ALLREDUCE, NumelIn=1, NumelOut=1, Timeout(ms)=600000) ran for 600031 milliseconds.\n"
    + START + "[PG ID 0 PG GUID 0(default_pg) Rank {rank}] Timeout at NCCL work: 9, last enqueued "
    "NCCL work: 9, last completed NCCL work: 8.\n"
)  # fmt: skip
SEARCHES = {
    "the watchdog's words": r"Watchdog caught collective operation timeout: WorkNCCL\(SeqNum=(\d+)",
    "the rank and those words": r"\[Rank (\d+)\] Watchdog caught collective operation timeout",
    "timeouts, counters or errors": r"Watchdog caught|[Ll]ast enqueued|Error: ",
}


def write(path):
    with path.open("w") as file:
        step = 0
        while file.tell() < SIZE:
            step += 1
            file.writelines(STEP.format(node=r // 8, rank=r, step=step) for r in range(RANKS))
        file.writelines(HANG.format(node=r // 8, rank=r) for r in range(RANKS) if r != CULPRIT)


with tempfile.TemporaryDirectory() as folder:
    write(log := Path(folder) / "job.log")

    def diagnose():
        assert au.analyse(au.load(log)).summary["suspect_ranks"] == [CULPRIT]

    searches = [lambda own=own: re.findall(own, log.read_text()) for own in SEARCHES.values()]
    ours, *floors = side_by_side(diagnose, *searches, rounds=3)
    header("one expression for", "its seconds", "ours", "ratio")
    for name, floor in zip(SEARCHES, floors, strict=True):
        row(name, f"{floor:.1f}", f"{ours:.1f}", f"{ours / floor:.1f}")
