"""False alarms, power and false all-clears among simulated requests.

python benchmarks/bench_requests.py [RUNS]
"""

import sys
from pathlib import Path

import numpy as np

import analysis_utils as au

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from simulate_requests import apart, in_trials, in_turns, independent, jumping, queued, rising

RUNS = int(sys.argv[1]) if len(sys.argv) > 1 else 100
GAP = 1.25
rng = np.random.default_rng(2026)


def servers(draw, *args):
    return lambda ratio: apart(draw(rng, *args), ratio * draw(rng, *args))


def one_queue(ratio):
    return in_turns(rng, 300, ratio, lambda position: queued(rng, len(position), 0.8), scatter=0)


DESIGNS = {
    "30 independent": servers(independent, 30),
    "30 at 50% load": servers(queued, 30, 0.5),
    "30 at 80% load": servers(queued, 30, 0.8),
    "30 at 80% load, steady service": servers(queued, 30, 0.8, 0.2),
    "300 independent": servers(independent, 300),
    "300 at 50% load": servers(queued, 300, 0.5),
    "300 at 80% load": servers(queued, 300, 0.8),
    "300 at 80% load, steady service": servers(queued, 300, 0.8, 0.2),
    "300 in turn, one queue at 80% load": one_queue,
    "300 in turn, both drift by 50%": lambda ratio: in_turns(rng, 300, ratio, rising),
    "30 in turn, both jump by 50%": lambda ratio: in_turns(rng, 30, ratio, jumping),
    "300 in turns of 50, both drift": lambda ratio: in_turns(rng, 300, ratio, rising, 50),
    "300 in one turn each, both drift": lambda ratio: in_turns(rng, 300, ratio, rising, 300),
    "3 trials of 5": lambda ratio: in_trials(rng, 3, 5, ratio),
    "2 trials of 50": lambda ratio: in_trials(rng, 2, 50, ratio),
    "3 trials of 50, each group shifts by 3%": lambda ratio: in_trials(rng, 3, 50, ratio, 0.03),
}


def analysed(design, ratio):
    for _ in range(RUNS):
        table = design(ratio).rename(columns={"gpu": "group", "latency_s": "seconds"})
        yield au.analyse(au.Run("latency", table.assign(cold=False, failed=False)))


def share(runs, *keys):
    return f"{np.mean([run.conclusions[0].key in keys for run in runs]):.1%}"


print(
    "| requests in a group | same: differ | same: all-clear | drift | gap: found | gap: all-clear |"
)
for name, design in DESIGNS.items():
    same, slower = list(analysed(design, 1)), list(analysed(design, GAP))
    drift = f"{np.mean([run.drift.drifts.any() for run in same]):.1%}"
    cells = [share(same, "fastest", "slow_tail"), share(same, "no_difference"), drift]
    found = np.mean([run.pairs.differs[0] and run.pairs.faster[0] == "a" for run in slower])
    cleared = np.mean([run.pairs.alike[0] for run in slower])
    print("|", " | ".join([name, *cells, f"{found:.1%}", f"{cleared:.1%}"]), "|")
