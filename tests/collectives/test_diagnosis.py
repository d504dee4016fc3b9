import json
import tempfile
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from samples import ROOT, keys, shared
from simulate_job import FAULTS, save, simulate

import analysis_utils as au
from analysis_utils.cli import main

GLOO = ROOT / "tests" / "fixtures" / "gloo"


def summary(run):
    return au.analyse(au.load(run)).summary


def verdict(run):
    found = summary(run)
    return found["fault"], found["suspect_ranks"], found["ambiguous"]


@pytest.mark.parametrize("form", ["pickle", "json"])
@pytest.mark.parametrize(
    ("scenario", "fault", "suspects"),
    [
        ("healthy", None, []),
        ("healthy_subgroups", None, []),
        ("healthy_all_to_all", None, []),
        ("healthy_wrapped", None, []),
        ("size_mismatch", "size_mismatch", [2]),
        ("dtype_mismatch", "dtype_mismatch", [1]),
        ("op_mismatch", "op_mismatch", [3]),
        ("rank_0_culprit", "size_mismatch", [0]),
        ("even_split", "size_mismatch", []),
        ("missing_call", "missing_call", [1]),
        ("missing_dump", "no_dump", [2]),
        ("victims", "missing_call", [3]),
    ],
)
def test_real_gloo_jobs(scenario, fault, suspects, form):
    assert verdict(GLOO / scenario / form) == (fault, suspects, scenario == "even_split")


@pytest.mark.parametrize("scenario", ["gpu_error_1st", "lock_gil_1st"])
def test_real_nccl_jobs(scenario):
    truth = json.loads(shared("corpus/collectives/nccl/TRUTH.json").read_text())["scenarios"]
    found = summary(shared(f"corpus/collectives/nccl/{scenario}"))
    assert found["suspect_ranks"] == truth[scenario]["culprit_ranks"]
    assert len(found["waiting_ranks"]) == 14


def test_both_sides_come_with_their_stacks():
    many, few = summary(GLOO / "size_mismatch" / "pickle")["sides"]
    assert (many["ranks"], many["sizes"], few["ranks"], few["sizes"]) == (
        [0, 1, 3],
        [[8]],
        [2],
        [[16]],
    )
    assert "last_call at record_gloo.py" in few["stack"][2]
    assert many["stack"][2] != few["stack"][2]


@pytest.mark.parametrize("run", ["allreduce-hang", "seeds/allreduce-hang.txt"])
def test_the_seed(run):
    analysis = au.analyse(au.load(shared(run) if "/" in run else run))
    found = analysis.summary
    assert [(s["count"], s["ranks"], s["sizes"], s["seq"]) for s in found["sides"]] == [
        (107, None, [[1025]], 39),
        (19, None, [[262144]], 39),
        (1, None, [[262144]], 40),
    ]
    assert (found["fault"], found["suspect_ranks"]) == ("size_mismatch", [])
    assert keys(analysis) == ["size_mismatch", "rows_are_not_ranks"]


@pytest.mark.slow
@given(
    st.tuples(st.integers(1, 3), st.integers(3, 4), st.integers(1, 3)),
    st.sampled_from([None, *FAULTS]),
    st.integers(0, 35),
    st.integers(2, 30),
)
def test_a_planted_fault_is_found_and_no_victim_blamed(layout, fault, culprit, buffer):
    culprit %= layout[0] * layout[1] * layout[2]
    with tempfile.TemporaryDirectory() as folder:
        save(simulate(*layout, fault=fault, culprit=culprit, buffer=buffer), Path(folder))
        assert verdict(folder) == (fault, [culprit] if fault else [], False)


def flat_job(calls_by_rank):
    """Dumps from lists of (group, seq, is_done), with every rank in every group."""
    config = {g: {"ranks": str(list(range(len(calls_by_rank))))} for g in "01"}
    for rank, calls in enumerate(calls_by_rank):
        entries = [
            {
                "process_group": [group, ""],
                "collective_seq_id": seq,
                "profiling_name": "nccl:barrier",
                "state": "completed" if is_done else "started",
            }
            for group, seq, is_done in calls
        ]
        yield rank, {"pg_config": config, "entries": entries}


@pytest.mark.parametrize(
    ("calls", "expected"),
    [
        ([[("0", 1, False)]] * 3, ("stalled", [], False)),
        ([[]] * 3, (None, [], False)),
        ([[("0", 1, False)]] * 2 + [[("1", 1, False)]], ("missing_call", [2], False)),
        ([[("0", 1, False)], [("1", 1, False)]], ("missing_call", [], True)),
        ([[("0", 1, False)]] * 2 + [[("0", 2, False)]], ("stalled", [], True)),
    ],
    ids=["all entered", "empty", "one out of order", "two out of order", "one ahead"],
)
def test_calls_that_agree(tmp_path, calls, expected):
    assert verdict(save(flat_job(calls), tmp_path)) == expected


def test_a_victims_lost_dump_does_not_make_it_a_suspect(tmp_path):
    dumps = dict(simulate(2, 4, 1, fault="missing_call", culprit=1))
    del dumps[6]
    found = summary(save(dumps.items(), tmp_path))
    assert (found["suspect_ranks"], found["ranks_without_dump"]) == ([1], [6])


def test_a_batch_of_sends_is_done_when_its_closing_entry_is(tmp_path):
    dumps = dict(flat_job([[("0", 1, True)] * 3] * 2))
    for rank, dump in dumps.items():
        _, send, closing = dump["entries"]
        send |= {"profiling_name": f"nccl:send {rank}->{1 - rank}", "state": "scheduled"}
        closing |= {"profiling_name": "nccl:coalesced"}
    assert verdict(save(dumps.items(), tmp_path)) == (None, [], False)


@pytest.mark.parametrize(("scenario", "status"), [("healthy", 0), ("victims", 1)])
def test_check(scenario, status):
    arguments = ["summary", str(GLOO / scenario / "json"), "--check"]
    assert CliRunner().invoke(main, arguments, catch_exceptions=False).exit_code == status
