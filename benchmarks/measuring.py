"""What the benchmarks share."""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SHARED = Path(os.environ.get("ANALYSIS_UTILS_SHARED", ROOT.parent / "shared"))

sys.path.insert(0, str(ROOT / "tests"))  # the simulators


def side_by_side(*jobs, rounds=5):
    """The median seconds of each job. They take turns, so that drift hits all alike."""
    seconds = [[] for _ in jobs]
    for _ in range(rounds):
        for job, own in zip(jobs, seconds, strict=True):
            start = time.perf_counter()
            job()
            own.append(time.perf_counter() - start)
    return [statistics.median(own) for own in seconds]


def python(*arguments):
    """A job that runs a fresh interpreter."""
    command = [sys.executable, *map(str, arguments)]
    return lambda: subprocess.run(command, check=True, capture_output=True)


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*names):
    print()
    row(*names)
    print("|" + "---|" * len(names))
