"""How fast a simulated log of 20 MB loads."""

import re
import tempfile
from itertools import count, repeat
from pathlib import Path

from measuring import header, row, side_by_side

# isort: split
from samples import record

import analysis_utils as au

SIZE = 20 * 10**6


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

    assert len(au.load(path).table) == path.read_text().count("Throughput (in TFLOP/s) for ")
    (seconds,) = side_by_side(lambda: au.load(path))
    row(name, f"{seconds:.1f}", f"{path.stat().st_size / 1e6 / seconds:.0f}")


if __name__ == "__main__":
    header("a log of 20 MB", "seconds", "MB a second")
    with tempfile.TemporaryDirectory() as folder:
        for log in (the_seed_repeated, with_prefixes, one_operation):
            measure(log.__name__.replace("_", " "), log(), Path(folder) / "sweep.log")
