"""What a log or a dump says besides the calls: alarms, stated causes, clocks and counters."""

import pickle

import numpy as np
import pytest
from samples import assert_finding, keys

import analysis_utils as au

SIZE = "world_size: 4\n"
NETWORK = "n:12:30 [2] net_ib.cc:9 NCCL WARN NET/IB : Got completion from peer with error 12\n"
GLOO = "RuntimeError: [unbound_buffer.cc:81] Timed out waiting 1800000ms for recv operation to end"
STUCK = "[rank2]:[F612 10:20:01.1 ProcessGroupNCCL.cpp:1] The watchdog got stuck for 480 seconds\n"
OOM = "torch.OutOfMemoryError: CUDA out of memory."


def traceback(rank, raised):
    lines = ["Traceback (most recent call last):", '  File "a.py", line 1, in f', "    f()", raised]
    return "".join(("" if rank is None else f"[rank{rank}]: ") + f"{line}\n" for line in lines)


def timeouts(ranks, seq=500, size=8, time="0612 10:20:00", op="ALLREDUCE", out=None):
    return "".join(
        f"[rank{rank}]:[E{time}.1 ProcessGroupNCCL.cpp:629] [Rank {rank}] Watchdog caught "
        f"collective operation timeout: WorkNCCL(SeqNum={seq}, OpType={op}, NumelIn={size}, "
        f"NumelOut={out or size}, Timeout(ms)=600000) ran for 600020 milliseconds.\n"
        f"[rank{rank}]:[E{time}.2 ProcessGroupNCCL.cpp:2168] [PG ID 0 PG GUID 0(default_pg) Rank "
        f"{rank}]  failure detected by watchdog at work sequence id: {seq} PG status: last "
        f"enqueued work: {seq}, last completed work: {seq - 1}\n"
        for rank in ranks
    )


def steps(prefix=""):
    return "".join(f"{prefix}step {step} loss 1.2\n" for step in (1, 100, 499))


def debug_log(before="", after="", end="Destroy", last=lambda rank: ("AllReduce", 0, 0)):
    starts = {rank: f"n:1{rank}:1{rank} [{rank}] NCCL INFO " for rank in range(4)}

    def life(event):
        return "".join(
            f"{start}comm 0xa rank {rank} nranks 4 cudaDev 0 commId 0x9 - {event} COMPLETE\n"
            for rank, start in starts.items()
        )

    calls = "".join(
        f"{start}{op}: opCount {i} sendbuff 0x1 recvbuff 0x1 count 8 datatype 7 op {reduction} "
        f"root {root} comm 0xa [nranks=4] stream 0x5\n"
        for i in range(3)
        for rank, start in starts.items()
        for op, reduction, root in [last(rank) if i == 2 else ("AllReduce", 0, 0)]
    )
    return before + life("Init") + calls + after + life(end)


def entry(seq, op="all_reduce", state="completed", received=8):
    return {
        "record_id": seq - 1,
        "pg_id": 0,
        "process_group": ("0", "default_pg"),
        "collective_seq_id": seq,
        "profiling_name": f"nccl:{op}",
        "time_created_ns": 10**18 + seq,
        "input_sizes": [[8]],
        "output_sizes": [[received]],
        "state": state,
        "retired": state == "completed",
    }


def dumps(folder, entries=lambda rank: [entry(seq) for seq in range(1, 10)], log=None, status=None):
    for rank in range(4):
        dump = {"pg_config": {"0": {"ranks": "[0, 1, 2, 3]"}}, "entries": entries(rank)}
        dump |= {"pg_status": {"0": status}} if status else {}
        (folder / f"rank_{rank}").write_bytes(pickle.dumps(dump))
    if log:
        (folder / "job.log").write_text(log)
    return folder


def analysis_of(path):
    return au.analyse(au.load(path))


def verdict(path):
    analysis = analysis_of(path)
    return analysis.fault, analysis.suspect_ranks


@pytest.fixture(params=["debug lines", "dumps"])
def healthy_but_for(request, write, tmp_path):
    """Calls that all agree and finish, and a log that ends in the given text."""
    if request.param == "dumps":
        return lambda text: dumps(tmp_path, log=text)
    return lambda text: write(debug_log(after=text))


@pytest.mark.parametrize(
    ("text", "key", "fault", "suspects"),
    [
        (traceback(2, OOM), "error", "missing_call", [2]),
        (traceback(2, OOM) + steps("[rank2]: "), "error", "missing_call", [2]),
        (traceback(0, GLOO), "gloo_timeout", "stalled", []),
        (STUCK, "watchdog_stuck", "stalled", []),
    ],
)
def test_a_fatal_line_is_a_fault_though_the_calls_agree(
    healthy_but_for, text, key, fault, suspects
):
    analysis = analysis_of(healthy_but_for(text))
    assert (keys(analysis)[0], analysis.fault, analysis.suspect_ranks) == (key, fault, suspects)
    assert "no_fault" not in keys(analysis) and analysis.next_steps


ALARMS = [
    traceback(2, "ValueError: loss is NaN"),
    traceback(None, "StopIteration"),
    NETWORK,
    "slurmstepd: error: *** JOB 7 ON n1 CANCELLED DUE TO TIME LIMIT ***\n",
    "W0612 10:20:05.0 1 api.py:897] Sending process 1002 closing signal SIGTERM\n",
    "E0612 10:20:06.0 1 api.py:869] something that no reader knows\n",
    "run.sh: line 3: 77 Killed  python train.py\n",
    "terminate called after throwing an instance of 'std::bad_alloc'\n",
    "2025-06-12 FATAL lost the parameter server\n",
    "worker 3 exited with code 137\n",
    "the store timed out\n",
]
ORDINARY = (
    "a.py:3: FutureWarning: this will raise an error in a later release\n"
    "WARNING: failed to import apex, using torch\n"
    "[W612 10:20:00.1 socket.cpp:697] [c10d] The client socket has failed to connect\n"
    "n:10:10 [0] NCCL INFO NET/Plugin : dlopen failed, error: no such file\n"
    "n:10:10 [0] misc/ibvwrap.cc:63 NCCL WARN Failed to open libibverbs.so[.1]\n"
    "TORCH_NCCL_ASYNC_ERROR_HANDLING=1 timeout=600 on_error=raise\n"
    "validation error: 0.12, error rate 3%, 0 failed, exit code 0\n"
)


@pytest.mark.parametrize("text", ALARMS)
def test_an_alarm_that_nothing_explains_is_not_judged(healthy_but_for, text):
    analysis = analysis_of(healthy_but_for(ORDINARY + text))
    assert keys(analysis) == ["cannot_tell"] and analysis.is_inconclusive
    assert text.splitlines()[-1].removeprefix("[rank2]: ") in analysis.unjudged[0].why


def test_ordinary_warnings_keep_the_all_clear(healthy_but_for):
    assert keys(analysis_of(healthy_but_for(ORDINARY))) == ["no_fault"]


@pytest.mark.parametrize("text", ALARMS)
def test_an_alarm_that_the_job_outlived_keeps_the_all_clear(write, text):
    for log in (debug_log(before=text), debug_log(after=text + steps())):
        assert keys(analysis_of(write(log)))[0] == "no_fault"


@pytest.mark.parametrize("seed", range(8))
def test_no_loss_of_other_lines_hides_an_alarm(write, seed):
    rng = np.random.default_rng(seed)
    lines = debug_log(after=ALARMS[seed]).splitlines(keepends=True)
    alarm = ALARMS[seed].splitlines(keepends=True)
    kept = [line for line in lines if line in alarm or rng.random() < 0.9]
    assert "no_fault" not in keys(analysis_of(write("".join(kept))))


def test_an_abort_does_not_show_that_a_fault_is_gone(write):
    hung = au.load(write(SIZE + timeouts([1, 2, 3]), "old.log"))
    for after in ("", NETWORK):
        assert au.compare(hung, au.load(write(debug_log("", after, "Abort")))).is_inconclusive
    assert not au.compare(hung, au.load(write(debug_log()))).is_inconclusive


def test_a_dump_that_ends_early_is_not_judged(tmp_path):
    dumps(tmp_path, lambda rank: [entry(seq) for seq in range(1, 6 if rank == 2 else 10)])
    analysis = analysis_of(tmp_path)
    assert analysis.is_inconclusive
    assert [gap.what for gap in analysis.unjudged] == ["the last calls of rank 2"]


@pytest.mark.parametrize(
    ("enqueued", "completed", "key"),
    [(10, 9, "cannot_tell"), (9, 8, "no_fault"), (9, 9, "no_fault")],
)
def test_a_call_that_only_the_counters_show(tmp_path, enqueued, completed, key):
    status = {"last_enqueued_collective": enqueued, "last_completed_collective": completed}
    assert keys(analysis_of(dumps(tmp_path, status=status))) == [key]


@pytest.mark.parametrize(
    ("usual", "odd", "asked_for"),
    [
        (("Broadcast", 0, 0), ("Broadcast", 0, 2), ["broadcast (root 0)", "broadcast (root 2)"]),
        (("AllReduce", 0, 0), ("AllReduce", 2, 0), ["all_reduce (sum)", "all_reduce (max)"]),
        (("Reduce", 0, 0), ("Reduce", 0, 1), ["reduce (sum, root 0)", "reduce (sum, root 1)"]),
        (("AllReduce", 70, 0), ("AllReduce", 91, 0), None),
    ],
)
def test_roots_and_reductions_must_agree(write, usual, odd, asked_for):
    analysis = analysis_of(write(debug_log(last=lambda rank: odd if rank == 2 else usual)))
    assert analysis.suspect_ranks == ([2] if asked_for else [])
    if asked_for:
        sides = list(zip(asked_for, [[0, 1, 3], [2]], strict=True))
        assert_finding(analysis, "op_mismatch", at=0, asked_for=sides)


def test_an_all_to_all_must_receive_what_it_sends(tmp_path, write):
    def entries(rank, earlier=8):
        stuck = entry(2, "all_to_all", "started", 16 if rank == 2 else 8)
        return [entry(1, "all_to_all", received=earlier), stuck]

    totals = {"at": 0, "sent": 32, "received": 40, "suspect_ranks": []}
    assert_finding(analysis_of(dumps(tmp_path, entries)), "size_mismatch", **totals)
    assert verdict(dumps(tmp_path, lambda rank: entries(rank, earlier=9))) == ("stalled", [])
    log = timeouts([0, 1, 3], op="ALLTOALL_BASE") + timeouts([2], op="ALLTOALL_BASE", out=16)
    assert_finding(analysis_of(write(SIZE + log)), "size_mismatch", **totals)
    assert verdict(write(log)) == ("stalled", [])  # a rank that is not shown may send the rest


@pytest.mark.parametrize(
    ("first", "last"),
    [
        ("0612 10:20:00", "0612 10:31:00"),
        ("0612 10:20:00", "0612 02:20:00"),
        ("1231 23:59:59", "0101 00:00:01"),
        ("0229 23:59:59", "0301 00:00:01"),
    ],
)
@pytest.mark.parametrize("place", [0, 1, 3])
def test_a_clock_takes_no_rank_out_of_a_hang(write, first, last, place):
    parts = [timeouts([rank], time=first) for rank in range(3)]
    parts.insert(place, timeouts([3], size=16, time=last))
    analysis = analysis_of(write(SIZE + "".join(parts)))
    assert (analysis.fault, analysis.suspect_ranks) == ("size_mismatch", [3])
    assert not analysis.run.notes


def test_a_node_whose_clock_is_ahead_is_no_suspect(write):
    write("world_size: 12\n" + timeouts(range(8)), "job/a.log")
    analysis = analysis_of(write(timeouts(range(8, 12), time="0612 11:20:00"), "job/b.log").parent)
    assert_finding(analysis, "stalled", at=0, suspect_ranks=[], waiting_ranks=list(range(12)))
    assert [gap.what for gap in analysis.unjudged] == ["when ranks 8-11 made the call"]
    other_call = write(timeouts(range(8, 12), seq=7, time="0612 11:20:00"), "job/b.log")
    assert verdict(other_call.parent) == ("no_dump", [])


def test_the_first_of_two_hangs_around_the_new_year(write):
    log = timeouts([0, 1, 3], time="1231 23:00:00") + timeouts([2, 0, 3], time="0101 01:00:00")
    assert verdict(write(SIZE + log)) == ("no_dump", [2])


@pytest.mark.parametrize(
    ("writer", "after", "is_root"),
    [
        (1, "[rank1]: step 499 loss 1.2\n", False),
        (1, steps("[rank0]: "), False),
        (None, steps(), False),
        (1, "[rank0]: step 499 loss 1.2\n", True),
        (1, "[rank1]: Saving a last checkpoint at step 499\n", True),
        (1, "".join(f"[rank0]: eval {i}/9 [00:01<00:02]\n" for i in range(9)), True),
    ],
)
def test_an_exception_that_the_job_outlived_is_no_root(write, writer, after, is_root):
    log = SIZE + traceback(writer, "ImportError: no flash_attn") + after + timeouts([0, 2, 3])
    analysis = analysis_of(write(log))
    assert analysis.suspect_ranks == [1] and not analysis.unjudged
    assert keys(analysis)[0] == ("error" if is_root else "no_dump")
    assert ("survived_error" in keys(analysis)) != is_root


def test_a_mismatch_comes_before_a_stray_exception(write):
    log = traceback(None, "OSError: busy: '.nfs01'") + timeouts(range(3)) + timeouts([3], size=7)
    assert keys(analysis_of(write(SIZE + log))) == ["size_mismatch", "victims"]


def test_a_network_error_leads_only_if_every_rank_arrived(write):
    everyone = timeouts(range(4))
    assert_finding(analysis_of(write(SIZE + NETWORK + everyone)), "nccl_warning", at=0, line=2)
    assert_finding(analysis_of(write(SIZE + everyone + NETWORK)), "nccl_warning", at=1)
    one_absent = analysis_of(write(SIZE + NETWORK + timeouts([0, 1, 3])))
    assert keys(one_absent)[:2] == ["no_dump", "nccl_warning"]
    assert "nccl_warning" not in keys(analysis_of(write(SIZE + NETWORK + steps() + everyone)))


@pytest.mark.parametrize(
    ("writer", "named", "waiting", "suspects"),
    [
        (0, "Ranks 2", [1, 3], [2]),
        (0, "Ranks 2, 3", [], [2, 3]),
        (0, "Rank 6", [1, 2], [6]),
        (0, "Rank 1", [1, 3], []),
        (2, "Rank 1", [], []),
    ],
)
def test_a_monitored_barrier_names_the_absent(write, writer, named, waiting, suspects):
    raised = f"RuntimeError: [Rank 0]: {named} failed to pass monitoredBarrier in 30000 ms"
    analysis = analysis_of(write(SIZE + traceback(writer, raised) + timeouts(waiting)))
    assert analysis.has_fault and analysis.suspect_ranks == suspects
    assert_finding(analysis, "barrier", at=0 if suspects or not waiting else 1, line=5)
    assert bool(analysis.figures()) == bool(waiting)


def test_a_log_with_no_numbered_call_still_tells_of_a_hang(write):
    three = "".join(traceback(rank, GLOO) for rank in (0, 1, 3))
    assert verdict(write(SIZE + three)) == ("no_dump", [2])
    assert verdict(write("world_size: 16\n" + three)) == ("stalled", [])
    assert verdict(write(traceback(None, GLOO))) == ("stalled", [])
    assert verdict(write(traceback(2, "KeyError: 'labels'") + three)) == ("missing_call", [2])
    assert_finding(analysis_of(write(SIZE + STUCK)), "watchdog_stuck", at=0, ranks=[2])


def test_a_stall_is_described_as_the_log_shows_it(write):
    batch = analysis_of(write(SIZE + timeouts(range(4), op="COALESCED", size=2**64 - 1)))
    assert batch.conclusions[0].title.startswith("Ranks 0-3 timed out in call #500")
    assert "never arrived" in analysis_of(write(timeouts(range(4)))).findings[0]
    assert "never arrived" not in analysis_of(write(SIZE + timeouts(range(4)))).findings[0]


def dump_signal(rank, enqueued, completed):
    return (
        f"[rank{rank}]:[E0612 10:20:01.1 ProcessGroupNCCL.cpp:1746] [PG ID 0 PG GUID 0(default_pg) "
        f"Rank {rank}] Received a dump signal. Last enqueued NCCL work: {enqueued}, last completed "
        f"NCCL work: {completed}.\n"
    )


@pytest.mark.parametrize("op", ["gather", "reduce", "scatter", "broadcast"])
def test_a_rank_left_in_a_rooted_call_only_waits(write, tmp_path, op):
    log = timeouts([0], op=op.upper()) + timeouts([1, 3], seq=501)
    for text, key in ((log, "no_dump"), (log + dump_signal(2, 499, 499), "missing_call")):
        analysis = analysis_of(write(SIZE + text))
        assert_finding(analysis, key, at=0, seq=500, suspect_ranks=[2])
        assert analysis.victims == [0, 1, 3]
    assert verdict(write(timeouts([0], op=op.upper()) + timeouts([1, 2], seq=501)))[1] == []

    (folder := tmp_path / "dumps").mkdir()
    ahead = [entry(1), entry(2, op), entry(3, state="started")]
    dumps(folder, lambda rank: ahead if rank else [entry(1), entry(2, op, "started")])
    (folder / "rank_2").unlink()
    assert_finding(analysis_of(folder), "no_dump", at=0, seq=2, suspect_ranks=[2])


def awaits_id(local, key="0", error="Socket Timeout"):
    return (
        f"RuntimeError: [{local}] is setting up NCCL communicator and retrieving ncclUniqueId from "
        f"[0] via c10d key-value store by key '{key}', but store->get('{key}') got error: {error}"
    )


def polls(rank):
    return (
        f"[rank{rank}]:[W612 10:20:00.1 socket.cpp:9] waitForInput: socket 7 timed out after 9ms\n"
    )


@pytest.mark.parametrize(
    ("log", "suspects"),
    [
        (traceback(None, awaits_id(1)), [0]),
        (polls(3) + traceback(3, awaits_id(3)), [0]),
        (polls(1), [0]),
        (polls(5), []),
        (polls(0) + polls(1), []),
        (traceback(5, awaits_id(1)), []),
        (traceback(3, awaits_id(3, key="2:3")), []),
        (traceback(1, awaits_id(1, error="Failed to recv, got 0 bytes")), []),
        (traceback(0, "DistStoreError: Timed out after 601 seconds waiting for clients"), []),
    ],
)
def test_a_hang_at_the_store(write, log, suspects):
    analysis = analysis_of(write(log))
    assert_finding(analysis, "store", at=0, suspect_ranks=suspects)
    assert analysis.fault == ("missing_call" if suspects else "stalled")


@pytest.mark.parametrize(
    ("time", "ran_for", "suspects", "is_open"),
    [
        ("10:29:37", 600020, [0], False),
        ("10:32:00", 600020, [0], False),
        ("10:22:00", 600020, [], True),
        ("11:20:00", 600020, [], True),
        ("10:20:09", 600020, [], False),
        ("10:29:37", 1177020, [], False),
    ],
)
def test_a_rank_that_came_late(write, time, ran_for, suspects, is_open):
    last = timeouts([0], time=f"0612 {time}").replace("600020", str(ran_for))
    analysis = analysis_of(write(SIZE + timeouts([1, 2, 3]) + last))
    assert (analysis.suspect_ranks, bool(analysis.unjudged)) == (suspects, is_open)
    assert ("network" in analysis.findings[0]) == (not suspects and not is_open)


@pytest.mark.parametrize("rank", [None, 2])
@pytest.mark.parametrize(
    ("before", "frame"),
    [("--- Logging error ---", "f"), ("Exception ignored in: <f>", "f"), ("", "_run_finalizers")],
)
def test_what_python_ignores_is_harmless(write, rank, before, frame):
    noise = ("" if rank is None else f"[rank{rank}]: ") + f"{before}\n"
    noise += traceback(rank, "OSError: busy").replace("in f\n", f"in {frame}\n")
    analysis = analysis_of(write(SIZE + noise + timeouts([0, 1, 3])))
    assert keys(analysis)[0] == "no_dump" and not analysis.errors and not analysis.unjudged
    fatal = noise.replace("OSError: busy", OOM)
    assert keys(analysis_of(write(SIZE + fatal + timeouts([0, 1, 3]))))[0] == "error"


def test_a_missing_call_comes_before_an_exception_of_an_unknown_rank(write):
    log = traceback(None, "OSError: busy") + timeouts([0, 1, 3]) + dump_signal(2, 499, 499)
    analysis = analysis_of(write(SIZE + log))
    assert keys(analysis)[:2] == ["missing_call", "error"] and "rank 2" in analysis.next_steps[0]


def test_an_empty_fingerprint_is_no_call(write):
    log = (
        "Detected mismatch between collectives on ranks. Rank 1 is running collective: "
        "CollectiveFingerPrint(SequenceNumber=40OpType=BARRIER), but Rank 2 is running collective: "
        "CollectiveFingerPrint(SequenceNumber=0OpType=REDUCE).\n"
    )
    assert_finding(analysis_of(write(log)), "mismatch", at=0, seq=40, suspect_ranks=[])


def test_the_calls_of_one_group_have_an_order(write):
    analysis = analysis_of(write(SIZE + timeouts([1, 3], seq=502) + timeouts([0])))
    assert_finding(analysis, "stalled", at=0, seq=500)
    log = SIZE + timeouts([3], seq=502) + timeouts([0])
    assert "#500" in analysis_of(write(log)).conclusions[0].title


@pytest.mark.parametrize(("size", "shown"), [(4, "12"), (16, "012")])
def test_members_that_nccl_does_not_show_are_not_judged(write, size, shown):
    log = debug_log(last=lambda rank: ("AllGather" if rank == 2 else "AllReduce", 0, 0))
    lines = (line for line in log.splitlines(True) if "opCount" in line and line[3] in shown)
    analysis = analysis_of(write("".join(lines).replace("nranks=4", f"nranks={size}")))
    assert_finding(analysis, "op_mismatch", at=0, is_ambiguous=True)
    assert analysis.unjudged[0].what.startswith(f"{size - len(shown)} members")
    assert "evenly" not in analysis.findings[0]


def test_a_dump_signal_is_no_timeout(write):
    analysis = analysis_of(write(SIZE + timeouts([0, 2, 3]) + dump_signal(1, 500, 499)))
    assert analysis.fault == "stalled" and "timed out" not in analysis.conclusions[0].title


@pytest.mark.parametrize("time", ["10:29:37", "10:30:03"])
def test_a_late_rank_may_time_out_in_the_next_call(write, time):
    saving = "Saving model checkpoint to out\n"
    last = timeouts([0], seq=501, size=99, time=f"0612 {time}")
    analysis = analysis_of(write(SIZE + timeouts([1, 2, 3]) + saving + last))
    assert_finding(analysis, "missing_call", at=0, seq=500, suspect_ranks=[0])
    assert_finding(analysis, "checkpoint", at=1, line=8)
    assert not analysis.unjudged
    # A rank can leave a broadcast early, so its next call does not show that it was late.
    assert verdict(write(SIZE + timeouts([1, 2, 3], op="BROADCAST") + last))[1] == []


def test_a_rank_whose_timeout_cannot_be_placed_is_not_called_silent(write):
    log = SIZE + timeouts([1, 2, 3]) + timeouts([0], seq=7, time="0612 10:40:00")
    analysis = analysis_of(write(log))
    (gap,) = analysis.unjudged
    assert not analysis.suspect_ranks and "rank 0" in gap.why and "line 8" in gap.what


def test_a_log_that_records_no_call_is_a_baseline_but_no_all_clear(write):
    lines = [line for line in debug_log().splitlines(True) if "opCount" not in line]
    quiet = analysis_of(write("".join(lines), "quiet.log"))
    (gap,) = quiet.unjudged
    assert keys(quiet) == ["cannot_tell"] and "NCCL_DEBUG_SUBSYS" in gap.remedy
    hung = au.load(write(SIZE + timeouts([1, 2, 3])))
    assert au.compare(quiet.run, hung).has_fault
    assert au.compare(hung, quiet.run).is_inconclusive


@pytest.mark.parametrize(
    ("log", "differences"),
    [
        (timeouts([1, 2, 3]) + dump_signal(0, 499, 499), []),
        (timeouts([1, 2, 3], seq=900), []),
        (timeouts([1, 2, 3]) + timeouts([0], seq=501, size=99, time="0612 10:30:03"), []),
        (timeouts([0, 1, 3]), ["suspect"]),
        (timeouts([1, 2, 3], op="ALLGATHER"), ["call"]),
        (timeouts([1, 2, 3], size=99), ["input"]),
    ],
)
def test_what_makes_two_hangs_differ(write, log, differences):
    before = au.load(write(SIZE + timeouts([1, 2, 3]), "old.log"))
    found = au.compare(before, au.load(write(SIZE + log)))
    assert list(found.differences) == differences
    assert found.has_fault == bool(differences) and not found.is_inconclusive
