"""A million simulated ring waits and requests, against json.loads on the same data."""

import json
import tempfile
from pathlib import Path

import numpy as np
from measuring import header, row, side_by_side

import analysis_utils as au
from analysis_utils.ring.simulate import simulate


def ring():
    table = simulate(1000, 1000, slow_ranks={37: 1e-3}).table
    keys = (
        f"rank_{r}_fwd_wait_time_kv_step_{s:03}(second)"
        for r, s in zip(table["rank"], table.step, strict=True)
    )
    return json.dumps(dict(zip(keys, table.seconds.round(5), strict=True)), indent=1)


def requests():
    names = ["Upload", "FirstResponseByte", "LastResponseByte"]
    times = np.random.default_rng(0).lognormal(np.log([2e7, 4e9, 5e5]), 0.1, (10**6, 3))
    rows = enumerate(times.astype(int).tolist())
    return [
        {"GPUKind": f"gpu-{i % 3}", "Connect": 0} | dict(zip(names, own, strict=True))
        for i, own in rows
    ]


def measure(name, text, parse, folder):
    path = Path(folder) / "trace.json"
    path.write_text(text)
    ours, floor = side_by_side(
        lambda: au.analyse(au.load(path)).summary, lambda: parse(path.read_text()), rounds=3
    )
    row(name, f"{ours:.1f}", f"{ours / floor:.2f}")


if __name__ == "__main__":
    header("a million", "seconds", "ratio")
    with tempfile.TemporaryDirectory() as folder:
        measure("ring waits", ring(), json.loads, folder)
        lines = [json.dumps(request) for request in requests()]
        measure(
            "requests as JSON lines",
            "\n".join(lines),
            lambda text: [json.loads(line) for line in text.split("\n")],
            folder,
        )
        measure("requests as a JSON array", "[\n" + ",\n".join(lines) + "\n]", json.loads, folder)
