"""Simulated jobs of 4 to 512 ranks with nuisances: how often is the verdict wrong?"""

import sys
import time

import numpy as np
from measuring import ROOT, header, row

import analysis_utils as au

sys.path.insert(0, str(ROOT / "tests"))
from simulate_timers import NUISANCES, any_job, timers

RANKS, STEPS = [4, 8, 32, 128, 512], [3, 5, 10, 30, 100]


def outcomes(steps, is_healthy, jobs, seed):
    rng = np.random.default_rng([seed, steps, is_healthy])
    for number in range(jobs):
        table, slow = any_job(rng, RANKS[number % len(RANKS)], steps, is_healthy)
        analysis = au.analyse(au.load(table))
        is_clear = any(finding.key == "no_straggler" for finding in analysis.conclusions)
        named = set(analysis.stragglers)
        yield is_clear, bool(slow) and set(slow) <= named, bool(named - set(slow))


def verdicts(jobs=200, seed=1):
    header(
        "steps",
        "slow rank: all-clear",
        "slow rank: named",
        "slow rank: another is named",
        "healthy: a rank is named",
        "healthy: all-clear",
    )
    for steps in STEPS:
        planted, healthy = (np.mean(list(outcomes(steps, h, jobs, seed)), axis=0) for h in (0, 1))
        row(steps, *(f"{share:.1%}" for share in (*planted, healthy[2], healthy[0])))


def scaling():
    header("ranks, with 20 steps", "seconds", "ms for each rank")
    au.analyse(au.load(timers())).summary  # noqa: B018 (imports all that it needs)
    for ranks in (500, 1250, 2500, 5000):
        table, start = timers(ranks, 20, [7], nuisances=NUISANCES), time.process_time()
        assert au.analyse(au.load(table)).summary["stragglers"] == [7]
        seconds = time.process_time() - start
        row(ranks, f"{seconds:.1f}", f"{1e3 * seconds / ranks:.2f}")


if __name__ == "__main__":
    verdicts(*map(int, sys.argv[1:]))
    scaling()
