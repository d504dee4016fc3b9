"""Loading a simulated log of 100 MB, against a bare re.finditer over its throughput lines."""

import os
import re
import subprocess
import sys
import tempfile
from itertools import count
from pathlib import Path

from measuring import header, row, side_by_side

# isort: split
from samples import record

import analysis_utils as au

SIZE = 10**8
BARE = re.compile(r"Throughput \(in TFLOP/s\) for (.+): ([\d.]+)")
GROWTH = """
import re, sys, analysis_utils as au
def peak():
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
au.load("cutlass-sweep")
before = peak()
au.load(sys.argv[1])
print(peak() - before)
"""


def like_the_seed():
    """Its configurations, with other sizes each time round."""
    (path,) = au.load("cutlass-sweep").files
    text = path.read_text()
    return (text.replace("2048", str(2048 + i)) for i in count())


def one_operation():
    return (record(f"2048x2048x{k}", 100 + k % 97) + "-" * 80 + "\n" for k in count(1))


def with_prefixes():
    return (re.sub(r"(?m)^(?=.)", "[rank0] ", text) for text in like_the_seed())


def measure(name, pieces, path):
    with path.open("w") as file:
        while file.tell() < SIZE:
            file.write(next(pieces))

    def bare():
        return sum(1 for _ in BARE.finditer(path.read_text()))

    assert len(au.load(path).table) == bare()
    ours, floor = side_by_side(lambda: au.load(path), bare)
    growth = int(subprocess.check_output([sys.executable, "-c", GROWTH, path]))
    row(name, f"{ours:.2f}", f"{ours / floor:.2f}", f"{growth / path.stat().st_size:.2f}")


if __name__ == "__main__":
    header("a log of 100 MB", "seconds", "ratio", "memory over file size")
    with tempfile.TemporaryDirectory() as folder, tempfile.NamedTemporaryFile() as no_folder:
        os.environ["ANALYSIS_UTILS_PROCESSED"] = no_folder.name  # so that no cached table helps
        for log in (like_the_seed, with_prefixes, one_operation):
            measure(log.__name__.replace("_", " "), log(), Path(folder) / "sweep.log")
