"""Sends, receives and batches."""

import pytest
import simulate_pipeline as pipeline
from judge_pipeline import verdicts
from samples import FIXTURES, analysed, shared
from simulate_job import save

import analysis_utils as au
from analysis_utils.collectives.analysis import next_steps


@pytest.mark.parametrize(
    ("case", "fault", "suspects", "words"),
    [
        ("p2p_batch_matched", "stalled", [], "has its receive"),
        ("p2p_batch_absent_peer", "missing_call", [2], "never posted the receive"),
        ("only_active_old_batches", "missing_call", [3], "all_reduce #3"),
        ("isend_never_received", "missing_call", [1], "the receive for rank 0's send"),
        ("early_irecv", "stalled", [], "entered all_reduce #3"),
        ("p2p_size_mismatch", "size_mismatch", [], "sent [[4096]], but rank 1 awaited [[8192]]"),
        ("coalesced_second_member_differs", "size_mismatch", [2], "[99]"),
        ("p2p_counter_in_pg_status", "missing_call", [2], "all_reduce #3"),
        ("hook_uneven_hides_hang", "missing_call", [0], "all_reduce #4"),
        ("old_p2p_counts_as_collective", None, [], "No fault"),
        ("all_gather_v", None, [], "No fault"),
        ("hook_retired_only", None, [], "No fault"),
    ],
)
def test_small_jobs(case, fault, suspects, words):
    analysis = analysed(FIXTURES / "hangs" / case)
    assert (analysis.summary["fault"], analysis.suspect_ranks) == (fault, suspects)
    assert words in analysis.findings[0] and analysis.figures()


@pytest.mark.parametrize("seed", range(16))
def test_simulated_pipelines(seed):
    job = pipeline.simulate(seed)
    found = verdicts(job)
    for fault, suspects in found.values():
        assert (fault is None) == (job.fault is None) and set(suspects) <= {job.culprit}
    assert not job.is_determined or found["full dumps"][1] == [job.culprit]


def test_what_to_do_names_every_suspect():
    steps = next_steps(analysed(shared("corpus/collectives/nccl/gpu_error_1st")))
    assert "ranks 12, 14" in steps[0]


def test_a_rank_without_a_dump_is_not_said_to_have_died():
    analysis = analysed(FIXTURES / "gloo" / "missing_dump" / "json")
    assert "died" not in " ".join(analysis.findings + next_steps(analysis))


def test_a_log_beside_the_dumps_gives_the_error(tmp_path):
    job = next(job for job in map(pipeline.simulate, range(99)) if job.fault == "crashes")
    (save(pipeline.dumps(job), tmp_path) / "job.log").write_text(pipeline.log(job))
    analysis = au.analyse(au.load(tmp_path))
    assert "out of memory" in analysis.findings[0] and analysis.suspect_ranks == [job.culprit]
