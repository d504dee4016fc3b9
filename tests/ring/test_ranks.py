"""Whole jobs: a trace from each rank, or a table of timers."""

import gzip
import json
import tarfile

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import FIXTURES, ROOT, assert_finding, keys, shared

import analysis_utils as au

DATA_PARALLEL = ROOT / "data" / "raw" / "slow-rank.tar.gz"


def analyse(run):
    return au.analyse(au.load(run, kind="ring"))


def summary(run):
    return analyse(run).summary


def traces(archive=DATA_PARALLEL):
    with tarfile.open(archive) as tar:
        return {member.name: json.load(tar.extractfile(member)) for member in tar}


def timers(pace=lambda rank, step: 1, transfer=lambda rank: 0.002, ranks=8, seed=0):
    """A simulated data-parallel job."""
    rng, rows = np.random.default_rng(seed), []
    for step in range(12):
        work = [0.1 * pace(rank, step) * rng.lognormal(0, 0.02) for rank in range(ranks)]
        for rank, seconds in enumerate(work):
            blocked = max(work) - seconds + transfer(rank)
            rows += [(rank, step, "compute", seconds), (rank, step, "all_reduce", blocked)]
    return pd.DataFrame(rows, columns=["rank", "step", "op", "duration_s"])


def test_a_recorded_ring_names_its_slow_rank():
    found = summary(FIXTURES / "ranks" / "ring.tar.gz")
    assert found["stragglers"] == [2]
    assert found["ranks"][2]["factor"] == pytest.approx(1.3, abs=0.06)


def test_a_stage_of_one_rank_is_no_slow_worker():
    analysis = analyse(FIXTURES / "ranks" / "pipeline.tar.gz")
    assert analysis.stragglers == []
    assert_finding(analysis, "stage_or_hardware", 0, ranks=[2], factor=pytest.approx(1.3, abs=0.06))


def test_a_healthy_pipeline_names_none_though_its_ranks_wait():
    analysis = analyse(FIXTURES / "ranks" / "healthy.tar.gz")
    found = analysis.summary
    assert (found["stragglers"], found["heavy_stages"], found["slow_links"]) == ([], [], [])
    assert keys(analysis) == ["no_straggler", "waiting"]


def test_the_bundled_job_says_what_the_slow_rank_did():
    analysis = au.analyse(au.load("slow-rank", kind="ring"))
    assert analysis.summary["stragglers"] == [2]
    assert analysis.summary["slowdown"] == pytest.approx(1.3, abs=0.05)
    extra = assert_finding(analysis, "straggler", at=0, rank=2).numbers["extra_seconds"]
    assert list(extra) == ["backward", "forward"]
    factor = np.exp(analysis.regressions["work"].params["C(rank)[T.2]"])
    assert factor == pytest.approx(analysis.summary["ranks"][2]["factor"], abs=0.03)


def test_a_plain_report_says_who_waits_for_whom():
    analysis = au.analyse(au.load("slow-rank"))
    assert analysis.summary["job"]["stragglers"] == [2]
    assert_finding(analysis, "waiting", waited_for={2: pytest.approx(1)})


def test_clocks_may_differ(write, tmp_path):
    for rank, (name, trace) in enumerate(traces().items()):
        for event in trace["traceEvents"]:
            event["ts"] = event.get("ts", 0) + rank * 7e6
        write(json.dumps(trace), name)
    shifted, usual = summary(tmp_path), summary(DATA_PARALLEL)
    assert shifted["stragglers"] == [2]
    assert shifted["slowdown"] == pytest.approx(usual["slowdown"])


@pytest.mark.parametrize("damage", ["missing", "cut", "cut and compressed"])
def test_a_missing_or_cut_rank_gets_a_note(write, tmp_path, damage):
    for name, trace in traces().items():
        text = json.dumps(trace).encode()
        if name != "rank1.json":
            write(text, name)
        elif damage != "missing":
            whole = gzip.compress(text) if "compressed" in damage else text
            write(whole[: len(whole) // 2], name)
    run = au.load(tmp_path, kind="ring")
    assert au.analyse(run).summary["stragglers"] == [2]
    assert "no trace of rank 1" in " ".join(run.notes)


def test_the_real_slow_worker():
    found = summary(shared("corpus/ranks/one_slow_worker.parquet"))
    assert (found["stragglers"], found["heavy_stages"], found["slow_links"]) == ([0], [], [])
    assert 1.5 < found["slowdown_low"] < 1.97 < found["slowdown_high"] < 2.5


def test_the_real_heavy_stage():
    found = summary(shared("corpus/ranks/slow_last_stage.parquet"))
    assert (found["stragglers"], found["slow_links"]) == ([], [])
    assert [stage["ranks"] for stage in found["heavy_stages"]] == [[6, 7]]


def test_one_step_cannot_tell():
    analysis = analyse(shared("corpus/traces/dlrm_8_ranks"))
    found = analysis.summary
    assert (found["stragglers"], found["slowdown"]) == ([], None)
    assert keys(analysis)[0] == "unexplained_waiting" and found["unjudged"][0]["share"] == 1
    assert found["waited_for"][0]["rank"] == 7
    bars = {bar.get_label(): bar for bar in analysis.headline().axes[0].containers}
    assert bars["waiting"][2].get_height() == pytest.approx(1.7, abs=0.05)


@pytest.mark.slow
@given(st.integers(0, 7), st.floats(1.2, 3), st.integers(0, 1000))
def test_any_slow_rank_is_named_with_its_slowdown(slow, factor, seed):
    found = summary(timers(lambda rank, _: factor if rank == slow else 1, seed=seed))
    assert found["stragglers"] == [slow]
    assert found["slowdown"] == pytest.approx(factor, rel=0.08)


def test_uneven_batches_are_no_slow_worker():
    analysis = analyse(timers(lambda rank, step: 1.5 if rank == step % 8 else 1))
    assert analysis.summary["stragglers"] == []
    assert keys(analysis)[0] == "moving_delay"


def test_one_pause_is_no_slow_worker():
    found = summary(timers(lambda rank, step: 20 if (rank, step) == (3, 5) else 1))
    assert found["stragglers"] == []


def test_a_slow_link_is_no_slow_worker():
    table = timers(transfer=lambda rank: 0.05 if rank in (2, 3) else 0.002)
    found = summary(table.assign(group="pair " + (table["rank"] // 2).astype(str)))
    assert (found["stragglers"], [link["link"] for link in found["slow_links"]]) == ([], ["pair 1"])


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_timers_in_a_file_with_a_bad_row(write, suffix):
    table = timers(lambda rank, _: 1.3 if rank == 5 else 1)
    table = table.assign(duration_ms=table.pop("duration_s") * 1e3)
    table.loc[len(table)] = [0, 12, "compute", -1]
    text = (
        table.to_csv(index=False)
        if suffix == "csv"
        else table.to_json(orient="records", lines=True)
    )
    run = au.load(write(text, f"timers.{suffix}"))
    assert au.analyse(run).summary["stragglers"] == [5]
    assert "no time of zero or more" in " ".join(run.notes)


def test_the_seeds_floor_is_explained():
    assert_finding(analyse("ring-waits"), "wait_floor", typical_seconds=2e-5)
