"""Loading a simulated log of 100 MB, against a bare re.finditer over its throughput lines."""

import re
import subprocess
import sys
import tempfile
from itertools import count, repeat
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


def the_seed_repeated():
    (path,) = au.load("cutlass-sweep").files
    text = path.read_text()
    return repeat(text)


def one_operation():
    for i in count():
        m, k, tflops = 2048 + i // 500, 64 * (1 + i % 500), 100 + i % 97
        seconds = 2 * m * 2048 * k / tflops / 1e12
        yield record(f"{m}x2048x{k}", tflops, f"{seconds:.3f}") + "-" * 80 + "\n"


def with_prefixes():
    return (re.sub(r"(?m)^(?=.)", "[rank0] ", text) for text in the_seed_repeated())


def measure(name, pieces, path):
    with path.open("w") as file:
        while file.tell() < SIZE:
            file.write(next(pieces))

    def bare(text):
        return sum(1 for _ in BARE.finditer(text))

    text = path.read_text()
    assert len(au.load(path).table) == bare(text)
    ours, *floors = side_by_side(
        lambda: au.load(path), lambda: bare(path.read_text()), lambda: bare(text), rounds=9
    )
    ratios = (f"{ours / floor:.2f}" for floor in floors)
    growth = int(subprocess.check_output([sys.executable, "-c", GROWTH, path]))
    row(name, f"{ours:.2f}", *ratios, f"{growth / path.stat().st_size:.2f}")


if __name__ == "__main__":
    header(
        "a log of 100 MB", "seconds", "ratio", "ratio to the search alone", "memory over file size"
    )
    with tempfile.TemporaryDirectory() as folder:
        for log in (the_seed_repeated, with_prefixes, one_operation):
            measure(log.__name__.replace("_", " "), log(), Path(folder) / "sweep.log")
