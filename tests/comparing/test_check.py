"""What --check must pass, fail and leave open for sweeps, requests and hangs. All is simulated."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from samples import FIXTURES, assert_finding, keys
from simulate_changes import status

import analysis_utils as au
from analysis_utils.all_clear import Unjudged
from analysis_utils.cli import main
from analysis_utils.collectives.analysis import HangAnalysis
from analysis_utils.comparing import tables
from analysis_utils.ring.simulate import simulate


def sweep(seed=0, scatter=0.005, **speeds):
    """Thirty shapes of each of the operations a and b."""
    rng = np.random.default_rng(seed)
    return pd.concat(
        pd.DataFrame({"op": op, "m": 4096, "n": range(4096, 7936, 128), "k": 4096}).assign(
            tflops=speeds.get(op, 1) * rng.lognormal(5.5, scatter, 30)
        )
        for op in "ab"
    ).reset_index(drop=True)


def compared(before, after):
    return au.compare(au.load(before), au.load(after))


def test_a_repeat_passes_and_a_gain_leads():
    assert status(compared(sweep(), sweep(1))) == 0
    found = compared(sweep(), sweep(1, b=1.5))
    assert_finding(found, "improvement", at=0, change={"b": pytest.approx(0.5, abs=0.01)})
    assert status(found) == 0
    assert keys(compared(sweep(), sweep(1, a=0.9, b=1.5)))[0] == "regression"


def test_two_gpus_never_pass(write):
    old, new = (write(sweep().assign(gpu=gpu).to_csv(), f"{gpu}.csv") for gpu in ("H100", "A100"))
    assert CliRunner().invoke(main, ["compare", str(old), str(new), "--check"]).exit_code == 2
    assert keys(compared(old, new))[0] == "two_gpus"


@pytest.mark.parametrize(
    "damage",
    [
        lambda rows: rows[rows.op == "a"],
        lambda rows: rows[:33],
        lambda rows: rows.replace({"b": "c"}),
        lambda rows: rows.assign(n=rows.n + 64 * (rows.index > 31)),
        lambda rows: rows.sample(frac=1, random_state=0),
        lambda rows: pd.concat([rows, rows[:30]]),
    ],
)
def test_no_damage_lets_a_slower_operation_pass_or_blames_the_other(damage):
    found = compared(sweep(), damage(sweep(1, b=0.8)))
    assert status(found) != 0
    assert "a" not in set(found.groups.name[found.groups.regressed])


def test_too_few_rows_of_one_group_or_too_much_scatter_never_pass():
    found = compared(sweep()[:33], sweep(1)[:33])
    assert (status(found), keys(found)[0]) == (2, "cannot_tell")
    verdicts = tables.groups(found).set_index("name").verdict
    assert verdicts["b"] == "not judged" != verdicts["a"]
    assert status(compared(sweep(0, 0.5)[:10], sweep(1, 0.5)[:10])) == 2


def test_one_shape_that_collapsed_never_passes():
    rows = sweep(1)
    rows.loc[7, "tflops"] /= 4
    assert status(compared(sweep(), rows)) == 2


@pytest.mark.parametrize("size", [(4, 8), (16, 32)])
def test_a_repeat_of_a_ring_passes(size):
    assert status(au.compare(simulate(*size), simulate(*size, seed=1))) == 0


def requests(count=200, seed=0, failed=0, scatter=0.2, very_slow=0):
    seconds = np.random.default_rng(seed).lognormal(0, scatter, count)
    seconds[np.random.default_rng(seed).permutation(count)[:very_slow]] *= 10
    codes = np.where(np.arange(count) < failed, 500, 200)
    return pd.DataFrame({"group": "g", "latency_s": seconds, "status": codes})


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ({}, {}, 0),
        ({"failed": 4}, {"failed": 6}, 0),
        ({"failed": 40}, {}, 0),
        ({}, {"failed": 40}, 1),
        ({}, {"failed": 1}, 2),
        ({}, {"very_slow": 20}, 2),
        ({"count": 4}, {"count": 4}, 2),
        ({"count": 12, "scatter": 1}, {"count": 12, "scatter": 1}, 2),
    ],
)
def test_the_check_of_requests(before, after, expected):
    assert status(compared(requests(**before), requests(**after, seed=1))) == expected


def test_a_group_whose_requests_all_fail_leads():
    healthy = requests(seed=2).assign(group="h")
    found = compared(pd.concat([requests(), healthy]), pd.concat([requests(failed=200), healthy]))
    assert_finding(found, "more_failures", at=0, rise={"g": 1})


def test_a_queue_passes_only_if_its_quickest_requests_are_as_quick():
    before, after = (au.load(FIXTURES / f"requests/same_{s}.csv") for s in ("before", "after"))
    assert status(au.compare(before, after)) == status(au.compare(after, before)) == 0
    slower = replace(after, table=after.table.assign(seconds=1.5 * after.table.seconds))
    assert status(au.compare(before, slower)) == 2


def gloo(name):
    return au.load(FIXTURES / "gloo" / name / "json")


def test_two_hangs_lead_with_their_difference():
    found = au.compare(gloo("size_mismatch"), gloo("missing_call"))
    assert "fault" in assert_finding(found, "faults_changed", at=0).numbers["differences"]
    assert status(found) == 1
    assert status(au.compare(gloo("size_mismatch"), gloo("size_mismatch"))) == 0
    assert status(au.compare(gloo("size_mismatch"), gloo("healthy"))) == 0


@pytest.mark.parametrize("name", ["healthy", "size_mismatch"])
def test_a_job_with_an_unjudged_rank_never_passes(monkeypatch, name):
    monkeypatch.setattr(HangAnalysis, "_unjudged", lambda _: [Unjudged("rank 9", "No dump.")])
    found = au.compare(gloo("size_mismatch"), gloo(name))
    assert (status(found), keys(found)[0]) == (2, "cannot_tell")


def test_a_reader_that_stops_early_leaves_the_status_as_it_is():
    run = FIXTURES / "compare" / "timers_before.csv"
    command = [sys.executable, "-m", "analysis_utils", "compare", run, run, "--check"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        process.stdout.close()
    assert process.returncode == 0
