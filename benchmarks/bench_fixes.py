"""Whether a trace's first fix is the true cause, and whether its idle time is right.

    python benchmarks/bench_fixes.py [TRACES] [--offset SEED] [--only simulated|recorded|idle]

The last table needs HolisticTraceAnalysis. It brings many packages of its own, so it may live in
another environment: name that environment's interpreter with --hta-python. Its version 0.5.0
needs pandas 2 to read every trace.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections import Counter
from importlib.util import find_spec
from itertools import product
from pathlib import Path

from measuring import SHARED, header, row

import analysis_utils as au

# isort: split
from simulate_step import CAUSES, simulated

CORPUS = SHARED / "corpus" / "traces"
SAMPLES_IN_A_BATCH, RECORDED_STEPS = 8, 6
SLOW_SAMPLE_SECONDS = 0.02
# By default HTA leaves out the last ProfilerStep, and rounds each event inwards to whole
# microseconds. That rounding counts about 1 µs of each kernel as idle, so both are turned off.
HTA = """
import json, os, sys
os.environ["HTA_DISABLE_NS_ROUNDING"] = "1"
from hta.trace_analysis import TraceAnalysis
folder, name = os.path.split(sys.argv[1])
analysis = TraceAnalysis({0: name}, folder, include_last_profiler_step=True)
first = analysis.get_temporal_breakdown(visualize=False).iloc[0]
print(json.dumps([float(first["idle_time(us)"]), float(first["kernel_time(us)"])]))
"""


def job_of(path):
    return au.analyse(au.load(path)).summary["job"]


def first_cause(job):
    return job["fixes"][0]["cause"] if job["fixes"] else "no fix"


def share(hits):
    return f"{statistics.mean(hits):.0%} of {len(hits)}" if hits else "–"


def tally(names):
    return ", ".join(f"{name}: {times}" for name, times in Counter(names).most_common()) or "–"


def planted_causes(folder, seeds):
    """A saving is in seconds of the whole recording, as `wall_seconds` is."""
    path = folder / "simulated.json"
    header("planted cause", "comes first", "true saving in the interval", "first instead", "seeds")
    for cause in [*CAUSES, None]:
        misses, covered = {}, []
        for seed in seeds:
            made = simulated(cause, seed)
            path.write_text(made.text())
            job = job_of(path)
            if first_cause(job) != (cause or "no fix"):
                misses[seed] = first_cause(job)
            fix = next((fix for fix in job["fixes"] if fix["cause"] == cause), None)
            if fix and fix["low"] is not None and fix["high"] is not None:
                covered.append(fix["low"] <= made.saving <= fix["high"])
        row(
            cause or "none, so no fix is right",
            share([seed not in misses for seed in seeds]),
            share(covered),
            tally(misses.values()),
            ", ".join(map(str, list(misses)[:5])) or "–",
        )


class Samples:
    """A data set that sleeps, computes or does neither before it gives a sample."""

    def __init__(self, sample, delay):
        self.sample, self.delay = sample, delay

    def __len__(self):
        return SAMPLES_IN_A_BATCH * (RECORDED_STEPS + 8)

    def __getitem__(self, index):
        if self.delay == "sleeps":
            time.sleep(SLOW_SAMPLE_SECONDS)
        elif self.delay == "computes":
            end = time.process_time() + SLOW_SAMPLE_SECONDS
            while time.process_time() < end:
                sum(range(20_000))
        return self.sample


def record(path, delay, workers, scheduled, stack, convolutional):
    """Trains a small model on the CPU under the profiler."""
    import torch
    from torch import nn

    if convolutional:
        sample = torch.randn(8, 48, 48)
        model = nn.Sequential(nn.Conv2d(8, 32, 3), nn.ReLU(), nn.Conv2d(32, 16, 3))
    else:
        sample = torch.randn(32, 256)
        model = nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    samples = Samples(sample, delay)
    batches = iter(torch.utils.data.DataLoader(samples, SAMPLES_IN_A_BATCH, num_workers=workers))

    def step():
        optimizer.zero_grad()
        model(next(batches)).square().mean().backward()
        optimizer.step()

    step()  # the workers and the libraries start up outside the recording
    schedule = torch.profiler.schedule(wait=0, warmup=1, active=RECORDED_STEPS, repeat=1)
    with torch.profiler.profile(
        schedule=schedule if scheduled else None,
        record_shapes=True,
        with_stack=stack,
        on_trace_ready=lambda profiler: profiler.export_chrome_trace(str(path)),
    ) as profiler:
        for _ in range(RECORDED_STEPS + scheduled):
            step()
            profiler.step()


def loader_share(path):
    """The share of a recording that its loop spent fetching batches."""
    events = [event for event in json.loads(path.read_text())["traceEvents"] if "dur" in event]
    whole = max(event["dur"] for event in events if event["cat"] == "Trace")
    fetches = (event for event in events if event["name"].startswith("enumerate(DataLoader)"))
    return sum(event["dur"] for event in fetches) / whole


def recorded_loaders(folder):
    if not find_spec("torch"):
        print("\nSkipped the recordings on the CPU: they need PyTorch (pip install torch).")
        return
    header("recorded loader", "its share", "comes first", "is named at all", "first fixes")
    for delay in ("sleeps", "computes", "is fast"):
        jobs, shares = [], []
        for workers, scheduled, stack in product([0, 2], [False, True], [False, True]):
            path = folder / f"{delay} {len(jobs)}.json"
            with warnings.catch_warnings(action="ignore"):
                record(path, delay, workers, scheduled, stack, convolutional=scheduled != stack)
            jobs.append(job_of(path))
            shares.append(loader_share(path))
        row(
            delay,
            f"{min(shares):.0%} to {max(shares):.0%}",
            share([first_cause(job) == "data_loading" for job in jobs]),
            share([any(fix["cause"] == "data_loading" for fix in job["fixes"]) for job in jobs]),
            tally(map(first_cause, jobs)),
        )


def idle_against_hta(interpreter):
    """HTA's span runs from the first event on a GPU stream to the end of the last.

    Its idle time is the part of that span in which no kernel, copy or memset runs on any stream.
    """
    if not CORPUS.exists():
        print(f"\nSkipped the idle times: {CORPUS} is absent.")
        return
    if subprocess.run([interpreter, "-c", "import hta"], capture_output=True).returncode:
        print("\nSkipped the idle times: they need hta (pip install HolisticTraceAnalysis).")
        return
    header("trace", "our idle", "of (ms)", "HTA's idle", "of (ms)", "difference (points)")
    for path in [*sorted(CORPUS.glob("*.json.gz")), *sorted(CORPUS.glob("*/*.json.gz"))]:
        name, job = path.name.split(".")[0], job_of(path)
        wall, idle = job["wall_seconds"], (job["breakdown"] or {}).get("idle")
        ours = [f"{idle / wall:.1%}", f"{wall * 1e3:,.1f}"] if wall and idle is not None else None
        done = subprocess.run([interpreter, "-c", HTA, path], capture_output=True, text=True)
        if done.returncode:
            row(name, *ours or ["–", "–"], "fails", "–", "–")
            continue
        idle_us, span_us = json.loads(done.stdout.splitlines()[-1])
        theirs = [f"{idle_us / span_us:.1%}", f"{span_us / 1e3:,.1f}"]
        difference = f"{100 * (idle / wall - idle_us / span_us):+.1f}" if ours else "–"
        row(name, *ours or ["–", "–"], *theirs, difference)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("traces", nargs="?", type=int, default=40, help="for each planted cause")
    parser.add_argument("--offset", type=int, default=0, help="the first seed")
    parser.add_argument("--only", choices=["simulated", "recorded", "idle"])
    parser.add_argument("--hta-python", default=sys.executable)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if given.only in (None, "simulated"):
            planted_causes(Path(scratch), range(given.offset, given.offset + given.traces))
        if given.only in (None, "recorded"):
            recorded_loaders(Path(scratch))
    if given.only in (None, "idle"):
        idle_against_hta(given.hta_python)


if __name__ == "__main__":
    main()
