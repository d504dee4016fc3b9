"""Sends, receives and batches."""

import pytest
import simulate_pipeline as pipeline
from judge_pipeline import verdicts
from samples import FIXTURES, analysed, assert_finding, keys, shared
from simulate_job import save

import analysis_utils as au


def all_reduce(seq, *unanswered):
    return {"op": "all_reduce", "seq": seq, "unanswered": list(unanswered)}


def send(rank, peer):
    return {"rank": rank, "peer": peer, "is_send": True}


def receive(rank, peer):
    return {"rank": rank, "peer": peer, "is_send": False}


@pytest.mark.parametrize(
    ("case", "fault", "suspects", "numbers"),
    [
        ("p2p_batch_matched", "stalled", [], {"is_transfer": True, "unanswered": []}),
        ("p2p_batch_absent_peer", "missing_call", [2], {"unanswered": [send(1, 2)]}),
        ("only_active_old_batches", "missing_call", [3], all_reduce(3)),
        ("isend_never_received", "missing_call", [1], {"unanswered": [send(0, 1)]}),
        ("early_irecv", "stalled", [], all_reduce(3, receive(0, 1))),
        (
            "p2p_size_mismatch",
            "size_mismatch",
            [],
            {"is_transfer": True, "asked_for": [("[[4096]]", [0]), ("[[8192]]", [1])]},
        ),
        (
            "coalesced_second_member_differs",
            "size_mismatch",
            [2],
            {"asked_for": [("[[4], [8], [12]]", [0, 1]), ("[[4], [8], [99]]", [2])]},
        ),
        ("p2p_counter_in_pg_status", "missing_call", [2], all_reduce(3)),
        ("hook_uneven_hides_hang", "missing_call", [0], all_reduce(4)),
        ("old_p2p_counts_as_collective", None, [], {}),
        ("all_gather_v", None, [], {}),
        ("hook_retired_only", None, [], {}),
    ],
)
def test_small_jobs(case, fault, suspects, numbers):
    analysis = analysed(FIXTURES / "hangs" / case)
    assert (analysis.summary["fault"], analysis.suspect_ranks) == (fault, suspects)
    assert_finding(analysis, fault or "no_fault", at=0, **numbers)
    assert analysis.figures()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(16))
def test_simulated_pipelines(seed):
    job = pipeline.simulate(seed)
    found = verdicts(job)
    for fault, suspects in found.values():
        assert (fault is None) == (job.fault is None) and set(suspects) <= {job.culprit}
    assert not job.is_determined or found["full dumps"][1] == [job.culprit]


def test_what_to_do_names_every_suspect():
    steps = analysed(shared("corpus/collectives/nccl/gpu_error_1st")).next_steps
    assert "ranks 12, 14" in steps[0]


def test_a_rank_without_a_dump_is_not_said_to_have_failed():
    analysis = analysed(FIXTURES / "gloo" / "missing_dump" / "json")
    assert keys(analysis) == ["no_dump", "victims"]
    assert_finding(analysis, "no_dump", suspect_ranks=[2])
    assert_finding(analysis, "victims", ranks=[0])
    (step,) = analysis.next_steps
    assert "dumps of rank 2" in step


def test_a_log_beside_the_dumps_gives_the_error(tmp_path):
    job = next(job for job in map(pipeline.simulate, range(99)) if job.fault == "crashes")
    (save(pipeline.dumps(job), tmp_path) / "job.log").write_text(pipeline.log(job))
    analysis = au.analyse(au.load(tmp_path))
    error = assert_finding(analysis, "error", at=0, suspect_ranks=[job.culprit])
    assert "out of memory" in error.detail and analysis.suspect_ranks == [job.culprit]
