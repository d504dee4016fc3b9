"""A job with a slow rank, and a damaged record: no all-clear, and no blame for another rank."""

import numpy as np
import pandas as pd
import pytest
from samples import keys
from simulate_ranks import data_parallel, save
from simulate_timers import NUISANCES, timers

import analysis_utils as au

SLOW = 2


def part_of(table, rng):
    """A rank, often the slow one; an operation; both; or one rank's last steps."""
    rank = table["rank"] == rng.choice([SLOW, table["rank"].max(), 0])
    op = table.op == rng.choice(table.op.unique())
    return [rank, op, rank & op, rank & (table.step >= rng.integers(1, 8))][rng.integers(4)]


DAMAGE = {
    "remove": lambda table, rng: table[~part_of(table, rng)],
    "cut": lambda table, rng: table.head(rng.integers(len(table) // 3, len(table))),
    "duplicate": lambda table, rng: pd.concat([table, table[part_of(table, rng)]]),
    "reorder": lambda table, rng: table.sample(frac=1, random_state=rng),
    "rename": lambda table, rng: table.assign(op=table.op.mask(part_of(table, rng), "phase_x")),
}


def assert_honest(analysis):
    assert "no_straggler" not in keys(analysis) or analysis.stragglers == [SLOW]
    assert set(analysis.stragglers) <= {SLOW}
    assert analysis.stragglers or analysis.unjudged or analysis.next_steps
    hidden = [each.numbers["ranks"] for each in analysis.conclusions if each.key == "hidden_wait"]
    assert set(*hidden) <= {SLOW}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_timers(damage):
    for seed in range(12):
        rng = np.random.default_rng(seed)
        nuisances = [name for name in NUISANCES if name != "garbage" and rng.random() < 0.3]
        table = timers(rng.choice([3, 4, 8]), 10, [SLOW], 1.6, nuisances=nuisances, seed=seed)
        assert_honest(au.analyse(au.load(DAMAGE[damage](table, rng))))


def _renamed(events):
    return [
        event | {"name": event["name"].replace("ncclDevKernel_AllReduce", "x")} for event in events
    ]


TRACE_DAMAGE = {
    "remove": lambda events, rng: [],
    "no steps": lambda events, rng: [e for e in events if "Step" not in e["name"]],
    "lost events": lambda events, rng: [e for e in events if rng.random() > 0.1],
    "cut": lambda events, rng: events[: rng.integers(1, len(events))],
    "duplicate": lambda events, rng: events + events,
    "reorder": lambda events, rng: rng.permutation(events).tolist(),
    "rename": lambda events, rng: _renamed(events),
}


@pytest.mark.parametrize("damage", TRACE_DAMAGE)
def test_a_damaged_trace(damage, tmp_path):
    for seed in range(4):
        rng, traces = (
            np.random.default_rng(seed),
            data_parallel(slow=[SLOW], seq=seed < 2, seed=seed),
        )
        own = traces[[SLOW, 0][seed % 2]]
        own["traceEvents"] = TRACE_DAMAGE[damage](own["traceEvents"], rng)
        assert_honest(au.analyse(au.load(save(traces, tmp_path), kind="ring")))
