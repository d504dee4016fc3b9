"""What is damaged, absent or too young gives no all-clear, and blames no innocent rank."""

import os

import numpy as np
import pytest
import simulate_pipeline as pipeline
from click.testing import CliRunner
from samples import assert_finding, keys
from simulate_job import FAULTS, save, simulate

import analysis_utils as au
from analysis_utils.cli import main

CREATED = 1_700_000_000
"""When the simulated calls were made. Their timeout is 600 s."""
DAMAGES = ["remove", "cut", "duplicate", "reorder", "rename"]


def analysis_of(path):
    return au.analyse(au.load(path))


def dumped_after(seconds, folder, fault):
    for file in save(simulate(1, 4, 1, fault=fault, culprit=2), folder).iterdir():
        os.utime(file, (CREATED + seconds, CREATED + seconds))
    return folder


@pytest.mark.parametrize("fault", ["missing_call", "stalled", "no_dump"])
def test_calls_younger_than_their_timeout_prove_no_fault(tmp_path, fault):
    young = analysis_of(dumped_after(3, tmp_path, fault))
    assert (young.fault, young.suspect_ranks) == (None, [])
    assert keys(young) == ["cannot_tell", "in_flight"] and young.figures()
    assert young.run.context["young"] == pytest.approx({"seconds": 3, "timeout_seconds": 600}, 0.01)
    assert CliRunner().invoke(main, ["summary", str(tmp_path), "--check"]).exit_code == 2
    old = analysis_of(dumped_after(601, tmp_path, fault))
    assert (old.fault, old.suspect_ranks) == (fault, [2])


def test_age_changes_neither_a_mismatch_nor_a_healthy_job(tmp_path):
    assert analysis_of(dumped_after(3, tmp_path, "size_mismatch")).suspect_ranks == [2]
    assert keys(analysis_of(dumped_after(3, tmp_path, None))) == ["no_fault"]


def test_a_copied_dump_may_still_tell_when_it_was_taken(tmp_path):
    dumps = dict(simulate(1, 4, 1, fault="missing_call", culprit=2))
    just_finished = {"retired": False, "time_discovered_completed_ns": (CREATED + 2) * 10**9}
    dumps[2]["entries"][-1] |= just_finished
    assert_finding(analysis_of(save(dumps.items(), tmp_path)), "in_flight", awaited=[2])


def test_a_timeout_in_the_log_outweighs_the_dumps(tmp_path):
    log = "[Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=3, OpType=SEND"
    (tmp_path / "job.log").write_text(log)
    assert analysis_of(dumped_after(3, tmp_path, "missing_call")).suspect_ranks == [2]
    assert keys(analysis_of(dumped_after(3, tmp_path, None))) == ["cannot_tell"]


def test_an_absent_or_empty_dump_bars_the_all_clear(tmp_path):
    dumps = dict(simulate(1, 4, 1))
    dumps[1]["entries"] = []
    del dumps[3]
    analysis = analysis_of(save(dumps.items(), tmp_path))
    assert keys(analysis) == ["cannot_tell"] and analysis.is_inconclusive
    assert [gap.what for gap in analysis.unjudged] == ["rank 3", "rank 1"]


def assert_is_no_wrong_answer(path, culprit):
    try:
        analysis = analysis_of(path)
    except au.InputError:
        return
    assert "no_fault" not in keys(analysis) and set(analysis.suspect_ranks) <= {culprit}


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("fault", FAULTS)
def test_damaged_dumps(tmp_path, fault, damage):
    rng = np.random.default_rng([FAULTS.index(fault), DAMAGES.index(damage)])
    culprit = int(rng.integers(8))
    dumps = dict(simulate(2, 4, 1, fault=fault, culprit=culprit))
    hit = int(rng.choice(list(dumps)))
    if damage == "remove":
        del dumps[hit]
    elif damage == "duplicate":
        dumps[hit]["entries"].insert(0, dumps[hit]["entries"][0])
    elif damage == "reorder":
        dumps = dict(reversed(dumps.items()))
    save(dumps.items(), tmp_path)
    file = tmp_path / f"host0_trace_{hit}"
    if damage == "cut":
        file.write_bytes(file.read_bytes()[:500])
    elif damage == "rename":
        file.rename(tmp_path / f"other_name_{hit:03}.pkl")
    assert_is_no_wrong_answer(tmp_path, culprit)


def damaged(text, damage, rng):
    lines = text.splitlines()
    at = int(rng.integers(len(lines)))
    if damage == "remove":
        del lines[at]
    elif damage == "cut":
        lines[at] = lines[at][: rng.integers(len(lines[at]))]
    elif damage == "duplicate":
        lines.insert(at, lines[at])
    elif damage == "reorder":
        lines.insert(at, lines.pop(at - 1))
    else:
        lines[at] = lines[at].replace("Op", "Kind").replace(" count ", " elements ")
    return "\n".join(lines) + "\n"


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("seed", range(6))
def test_a_damaged_watchdog_log(write, seed, damage):
    job = next(job for job in map(pipeline.simulate, range(9 * seed, 999)) if job.fault)
    text = damaged(pipeline.log(job, seed), damage, np.random.default_rng(seed))
    assert_is_no_wrong_answer(write(text), job.culprit)


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("seed", range(8))
def test_damaged_debug_lines(write, seed, damage):
    """Rank 2's sixth and last call has another size."""
    starts = [f"node:1{rank}:1{rank} [{rank}] NCCL INFO " for rank in range(4)]
    lines = [
        f"{start}comm 0xa rank {rank} nranks 4 cudaDev 0 commId 0x9 - Init COMPLETE"
        for rank, start in enumerate(starts)
    ]
    lines += [
        f"{start}AllReduce: opCount {i} sendbuff 0x1 recvbuff 0x1 count "
        f"{8 + i + 9 * ((rank, i) == (2, 5))} datatype 7 op 0 root 0 comm 0xa [nranks=4] stream 0x5"
        for i in range(6)
        for rank, start in enumerate(starts)
    ]
    text = damaged("\n".join(lines), damage, np.random.default_rng(seed))
    assert_is_no_wrong_answer(write(text), 2)
