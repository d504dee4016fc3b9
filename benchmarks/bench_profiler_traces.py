"""`summary` on a profiler's trace, against gunzip and json.loads: time, memory and growth."""

import gzip
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from measuring import SHARED, header, python, row, side_by_side

# isort: split
from simulate_trace import gpt2_head

TRACE = SHARED / "corpus" / "traces" / "owlv2_h100.json.gz"
BARE = "import gzip, json, sys; json.loads(gzip.open(sys.argv[1]).read())"


def repeated(path, copy, copies):
    """The same events over and over, each time later and with correlations of their own."""
    trace = json.loads(gzip.decompress(path.read_bytes()))
    events = trace.pop("traceEvents")
    times = [event["ts"] for event in events if "ts" in event]
    length = 2 * (max(times) - min(times))
    with gzip.open(copy, "wt", compresslevel=6) as file:
        file.write(json.dumps(trace)[:-1] + ', "traceEvents": [{}')
        for _ in range(copies):
            file.write("," + json.dumps(events, indent=1)[1:-1])
            for event in events:
                event["ts"] = event.get("ts", 0) + length
                if "correlation" in event.get("args", {}):
                    event["args"]["correlation"] += 10**8
        file.write("]}")


def peak_megabytes(*arguments):
    """A child starts with its parent's peak, so a small interpreter stands between."""
    between = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], capture_output=True); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    command = [sys.executable, "-c", between, sys.executable, *map(str, arguments)]
    return int(subprocess.check_output(command)) / 1024


def main(folder):
    tiny, large = folder / "tiny.json.gz", folder / "large.json.gz"
    tiny.write_bytes(gzip.compress(gpt2_head().text().encode()))
    repeated(TRACE, large, 10)
    summary, bare = ["-m", "analysis_utils", "summary"], ["-c", BARE]
    commands = [
        [*summary, tiny],
        [*summary, TRACE],
        [*summary, large],
        [*bare, tiny],
        [*bare, TRACE],
    ]
    start, ours, longer, bare_start, floor = side_by_side(*(python(*own) for own in commands))
    header("`summary` on owlv2_h100", "against", "ratio")
    row(
        "time beyond start-up",
        "gunzip and `json.loads`",
        f"{(ours - start) / (floor - bare_start):.2f}",
    )
    least, peak, bare_least, bare_peak = (peak_megabytes(*commands[i]) for i in (0, 1, 3, 4))
    row("memory beyond start-up", "the same", f"{(peak - least) / (bare_peak - bare_least):.2f}")
    row("peak memory, start-up included", "the same", f"{peak / bare_peak:.2f}")
    row(
        "ten times its events, beyond start-up",
        "the trace",
        f"{(longer - start) / (ours - start):.1f}",
    )


if __name__ == "__main__" and TRACE.exists():
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
