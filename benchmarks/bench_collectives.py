"""Diagnosing simulated dumps, against merely unpickling them."""

import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

from measuring import header, python, row, side_by_side

# isort: split
from simulate_job import save, simulate

import analysis_utils as au

PEAK = """
import re, sys, analysis_utils as au
au.analyse(au.load(sys.argv[1])).summary
print(int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) // 1000)
"""
UNPICKLE = """
import pathlib, pickle, sys
for path in pathlib.Path(sys.argv[1]).iterdir():
    pickle.loads(path.read_bytes())
"""


def measure(folder, ranks):
    save(simulate(ranks // 16, 4, 4, steps=401, fault="missing_call", culprit=5), folder)

    def diagnose():
        assert au.analyse(au.load(folder)).summary["suspect_ranks"] == [5]

    def unpickle():
        for path in folder.iterdir():
            pickle.loads(path.read_bytes())

    rounds = 3 if ranks == 128 else 1
    ours, floor = side_by_side(diagnose, unpickle, rounds=rounds)
    command = python("-m", "analysis_utils", "summary", folder)
    whole, bare = side_by_side(command, python("-c", UNPICKLE, folder), rounds=rounds)
    peak = subprocess.check_output([sys.executable, "-c", PEAK, folder], text=True).strip()
    row(f"{ranks:,}", f"{ours:.1f}", f"{ours / floor:.2f}", f"{whole / bare:.2f}", f"{peak} MB")


if __name__ == "__main__":
    header("ranks", "seconds", "ratio", "ratio with start-up", "peak memory")
    for ranks in map(int, sys.argv[1:] or (128, 1024)):
        with tempfile.TemporaryDirectory() as folder:
            measure(Path(folder), ranks)
