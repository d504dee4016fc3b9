"""Hangs, from a job's own output."""

import re
import textwrap

import numpy as np
import pytest
import simulate_pipeline as pipeline
from hypothesis import given
from hypothesis import strategies as st
from samples import FIXTURES, analysed, assert_finding, keys

import analysis_utils as au

HANGS = FIXTURES / "hangs"
WORK = "Watchdog caught collective operation timeout: WorkNCCL(SeqNum={seq}, OpType=ALLREDUCE, "
SIZED = WORK + "NumelIn={size}, NumelOut={size}, Timeout(ms)=600000) ran for 600001 milliseconds."
STAMP = "[rank{rank}]:[E102 {time}.1 ProcessGroupNCCL.cpp:616] "
COUNTERS = "last enqueued NCCL work: {seq}, last completed NCCL work: {done}."
WORDINGS = {
    "2.0": ["[E ProcessGroupNCCL.cpp:828] [Rank {local}] " + WORK + "Timeout(ms)=600000) ran."],
    "2.1": [
        "[E ProcessGroupNCCL.cpp:475] [Rank {local}] " + SIZED,
        "  what():  [Rank {local}] " + SIZED,
    ],
    "2.4": [
        STAMP + "[Rank {local}] " + SIZED,
        STAMP + "[PG {group} Rank {local}] Timeout at NCCL work: {seq}, " + COUNTERS,
        "  what():  [PG {group} Rank {local}] Process group watchdog thread terminated with "
        "exception: [Rank {local}] " + SIZED,
    ],
    "2.6": [
        STAMP + "[Rank {local}] " + SIZED,
        STAMP + "[PG ID 1 PG GUID {group} Rank {local}]  failure detected by watchdog at work "
        "sequence id: {seq} PG status: last enqueued work: {seq}, last completed work: {done}",
    ],
}
PREFIXES = [
    "",
    "[default{local}]:",
    "{rank:2}: ",
    "node-a: ",
    "(Worker pid=10{rank}, ip=192.0.2.1) ",
]


def timeout(rank, local=None, group="0(default_pg)", seq=9, size=8, release="2.6", **others):
    local = rank if local is None else local
    values = {"rank": rank, "local": local, "group": group, "seq": seq, "done": seq - 1}
    values |= {"size": size, "time": "03:04:05", "prefix": ""} | others
    return "".join((values["prefix"] + line).format(**values) + "\n" for line in WORDINGS[release])


def verdict(run):
    found = au.analyse(au.load(run)).summary
    return found["fault"], found["suspect_ranks"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "fault", "suspects", "numbers"),
    [
        ("hangs/watchdog_sizes.log", "size_mismatch", [2], {"seq": 610}),
        ("hangs/watchdog_absent.log", "missing_call", [0], {"op": "all_reduce", "seq": 4631}),
        ("hangs/fingerprint.log", "op_mismatch", [], {"seq": 485}),
        ("hangs/ras.txt", "missing_call", [0, 1, 2, 3, 6, 7], {"waiting_ranks": [4, 5]}),
        (
            "hangs/plain_names.md",
            "size_mismatch",
            [2],
            {"asked_for": [("[[512]]", [0, 1, 3]), ("[[640]]", [2])]},
        ),
        ("logs/glued.log", "stalled", [], {"waiting_ranks": [0, 1, 2, 3]}),
        ("logs/tqdm.log.gz", "stalled", [], {"waiting_ranks": [0, 1, 2, 3]}),
        ("logs/subgroup_new.log", "missing_call", [2], {"group": "3"}),
        ("logs/few_of_many.log", "no_dump", [], {"seq": 1, "waiting_ranks": [1, 2]}),
        ("logs/wrapped_watchdog.log", "stalled", [], {"is_ambiguous": True}),
        (
            "logs/wrapped_mismatch.log",
            "size_mismatch",
            [2],
            {"asked_for": [("[[16, 512]]", [0, 1]), ("[[9, 512]]", [2])]},
        ),
        (
            "logs/nccl_split.log",
            "size_mismatch",
            [],
            {"asked_for": [("[[512]]", [2]), ("[[999]]", [3])]},
        ),
        ("logs/blocking_wait.log", "no_dump", [], {"seq": 43379}),
        (
            "logs/nccl_opcount.log",
            "size_mismatch",
            [0],
            {"asked_for": [("[[53]]", [1, 2, 3]), ("[[25503912]]", [0])]},
        ),
        (
            "fingerprints/size.log",
            "size_mismatch",
            [2],
            {"asked_for": [("[[8]]", [0, 1, 3]), ("[[16]]", [2])]},
        ),
        (
            "fingerprints/dtype.log",
            "dtype_mismatch",
            [1],
            {"asked_for": [("Float", [0, 2, 3]), ("Double", [1])]},
        ),
        (
            "fingerprints/op.log",
            "op_mismatch",
            [0],
            {"asked_for": [("all_reduce", [1, 2, 3]), ("broadcast", [0])]},
        ),
        (
            "fingerprints/subgroup.log",
            "size_mismatch",
            [5],
            {"asked_for": [("[[8]]", [3, 4]), ("[[16]]", [5])]},
        ),
    ],
)
def test_small_logs(path, fault, suspects, numbers):
    analysis = analysed(FIXTURES / path)
    assert (analysis.summary["fault"], analysis.suspect_ranks) == (fault, suspects)
    assert_finding(analysis, fault, at=0, suspect_ranks=suspects, **numbers)
    assert analysis.figures()


def test_a_fatal_error_without_a_timeout_is_quoted():
    analysis = analysed(FIXTURES / "logs" / "ecc.log")
    assert (analysis.summary["fault"], analysis.suspect_ranks) == ("missing_call", [12])
    error = assert_finding(analysis, "error", at=0, suspect_ranks=[12])
    assert "uncorrectable ECC error" in error.detail and analysis.figures()


@pytest.mark.parametrize("prefix", PREFIXES)
@pytest.mark.parametrize("release", WORDINGS)
def test_every_release_behind_every_launcher(write, release, prefix):
    training = "step,loss,time_s\n1,2.5,0.5\nM=8 N=8 K=8 time=1 ms\n"
    text = training.join(timeout(rank, release=release, prefix=prefix) for rank in (3, 0, 1))
    run = au.load(write(training + text))
    assert run.table[["rank", "seq"]].values.tolist() == [[0, 9], [1, 9], [3, 9]]
    assert au.analyse(run).suspect_ranks == [2] and "dropped" not in run.context


def test_a_rank_within_a_group_is_not_the_global_one(write):
    def log(release, prefix=""):
        sizes = {local: 16 if local == 2 else 8 for local in range(4)}
        options = {"group": "7", "release": release, "prefix": prefix}
        return "".join(timeout(4 + local, local, size=n, **options) for local, n in sizes.items())

    assert verdict(write(log("2.6"))) == ("size_mismatch", [6])
    assert verdict(write(log("2.6", "[rank{local}]:"))) == ("size_mismatch", [6])
    assert verdict(write(log("2.1", "{rank}: "))) == ("size_mismatch", [])
    bare = au.analyse(au.load(write(re.sub(r"\[rank\d\]:", "", log("2.6")))))
    assert not bare.suspect_ranks
    assert_finding(bare, "size_mismatch", at=0, suspect_group_ranks=[2], is_ambiguous=False)
    absent = "".join(timeout(4 + local, local, group="7") for local in (0, 1, 3))
    assert verdict(write(absent)) == ("no_dump", [])


@pytest.mark.parametrize(
    ("between", "time"), [("Restarting worker group\n", "03:04:05"), ("", "04:00:00")]
)
def test_only_the_first_of_several_hangs(write, between, time):
    first = "".join(timeout(rank) for rank in (0, 1, 3))
    second = "".join(timeout(rank, seq=4, time=time) for rank in (0, 2, 3))
    analysis = au.analyse(au.load(write(first + between + second)))
    assert analysis.suspect_ranks == [2] and "hung again from line" in analysis.description


def test_a_silent_rank_is_a_suspect_only_as_far_as_it_is_known(write):
    three = "".join(map(timeout, range(3)))
    analysis = au.analyse(au.load(write(three)))
    assert not analysis.suspect_ranks
    assert keys(analysis) == ["stalled", "dumps_would_tell"]
    assert [gap.what for gap in analysis.unjudged] == ["any rank above 2"]
    assert not au.analyse(au.load(write("world_size=3\n" + three))).unjudged
    assert "TORCH_NCCL_TRACE_BUFFER_SIZE" in analysis.findings[-1]
    assert verdict(write("[rank3]: step 1\n" + three))[1] == [3]
    assert verdict(write("world_size: 64\n" + three))[1] == []
    folded = timeout(0) + timeout(1) + timeout(3)[:-1] + " [repeated 2x across cluster]\n"
    assert verdict(write(folded))[1] == []


def test_an_error_on_another_node_is_the_root(write):
    harmless = "".join(f"[rank{rank}]: ImportError: no apex\n" for rank in range(4))
    write(harmless + timeout(0) + timeout(1), "job/a.log")
    crash = "[rank2]: Traceback (most recent call last):\n[rank2]: KeyError: 'labels'\n"
    analysis = au.analyse(au.load(write(harmless + crash, "job/b.log").parent))
    assert analysis.suspect_ranks == [2]
    error = assert_finding(analysis, "error", at=0, file="b.log", line=6)
    assert "“KeyError: 'labels'”" in error.detail


def test_an_error_of_an_earlier_attempt_or_after_the_timeout_is_no_root(write):
    crash = "[rank3]: RuntimeError: CUDA error: an illegal memory access was encountered\n"
    hang = "".join(map(timeout, (0, 1, 3)))
    assert verdict(write(crash + "Restarting worker group\n" + hang))[1] == [2]
    assert verdict(write(hang + crash))[1] == [2]


def test_ras_on_a_rank_that_is_gone_and_on_a_healthy_job(write):
    table = "".join((HANGS / "ras.txt").read_text().splitlines(keepends=True)[:3])
    gone = "#0-0 (0123) INCOMPLETE\n  Rank 5 -- GPU 5 managed by process 9 on node 192.0.2.1\n"
    assert verdict(write(table + gone)) == ("missing_call", [5])
    assert verdict(write(table.replace("MISMATCH", "OK"))) == (None, [])


@given(st.data())
def test_any_part_of_a_log_blames_no_rank_that_agrees(tmp_path_factory, data):
    lines = "".join(timeout(r, size=8 + (r == 2), release="2.4") for r in range(5)).splitlines()
    part = data.draw(st.lists(st.sampled_from(lines), min_size=1, unique=True))
    (path := tmp_path_factory.mktemp("part") / "log").write_text("\n".join(part))
    fault, suspects = verdict(path)
    assert fault != "size_mismatch" or suspects in ([], [2])


def test_wrapped_lines_are_joined():
    table = au.load(FIXTURES / "logs" / "wrapped_watchdog.log").table
    assert table.op.tolist() == ["nccl:_all_gather_base", "nccl:broadcast", "nccl:broadcast"]
    assert table.sizes.tolist() == ["[[513]]", "[[5164000]]", "[[5164000]]"]


def test_a_log_reads_the_same_at_every_width_of_a_terminal(write):
    text = pipeline.log(pipeline.simulate(569))
    clean = au.load(write(text)).table.drop(columns="line")
    for width in range(80, 110):
        wrapped = au.load(write(pipeline.wrapped(text, width)))
        assert wrapped.table.drop(columns="line").equals(clean), width


@pytest.mark.parametrize("seed", [31, 100, 174, 597, 601])
def test_a_call_whose_line_is_cut_off_lends_its_size_to_no_other_group(write, seed):
    job, rng = pipeline.simulate(seed), np.random.default_rng(seed)
    lines = [line[:120] if rng.random() < 0.15 else line for line in pipeline.log(job).split("\n")]
    summary = au.analyse(au.load(write("\n".join(lines)))).summary
    assert set(summary["suspect_ranks"]) <= {job.culprit}
    assert "truncated or garbled" in summary["notes"][0]


@pytest.mark.slow
@pytest.mark.parametrize("left_as", list(pipeline.LEFT_AS)[1:])
def test_what_a_terminal_does_to_a_log_changes_no_row(write, left_as):
    for seed, job in enumerate(filter(lambda job: job.fault, map(pipeline.simulate, range(12)))):
        clean, left = (au.load(write(pipeline.log(job, seed, way))) for way in ("written", left_as))
        assert left.table.drop(columns="line").equals(clean.table.drop(columns="line"))
        assert left.notes == clean.notes
        assert [e["rank"] for e in left.context["errors"]] == [
            e["rank"] for e in clean.context["errors"]
        ]


def test_a_line_that_cannot_be_read_is_noted_and_blames_no_silent_rank(write):
    others = "".join(timeout(rank) for rank in (0, 1, 3))
    assert verdict(write(others))[1] == [2]
    garbled = "[E102 03:04:05.1 ProcessGroupNCCL.cpp:616] failure detected by watchdog, new words\n"
    analysis = au.analyse(au.load(write(others + garbled)))
    assert analysis.suspect_ranks == [] and "line 7" in analysis.run.notes[0]
    assert [gap.what for gap in analysis.unjudged] == ["rank 2", "1 line that looked like data"]


def debug_lines(sizes, counts=True, created=False):
    """`sizes` has those of each rank's calls."""
    lines = []
    for rank, own in enumerate(sizes):
        start = f"node{rank // 2}:1{rank}:1{rank} [{rank % 2}] NCCL INFO "
        if created:
            lines.append(f"{start}comm 0xa{rank} rank {rank} nranks 4 cudaDev 0 commId 0x9 - Init")
        lines += [
            f"{start}AllReduce: opCount {i if counts else 0:x} sendbuff 0x1 recvbuff 0x1 count "
            f"{size} datatype 7 op 0 root 0 comm 0xa{rank} [nranks=4] stream 0x5"
            for i, size in enumerate(own)
        ]
    return "\n".join(lines)


def test_debug_lines_are_matched_by_their_order_or_their_count(write):
    usual, odd = [8, 16, 32], [8, 17, 32]
    whole = {"counts": False, "created": True}
    assert verdict(write(debug_lines([usual, usual, odd, usual], **whole))) == (
        "size_mismatch",
        [2],
    )
    assert verdict(write(debug_lines([usual] * 3 + [[8]], **whole))) == ("missing_call", [3])
    assert verdict(write(debug_lines([usual] * 4, **whole))) == (None, [])
    # Two hosts, and no line that states a rank.
    assert verdict(write(debug_lines([usual, usual, odd, usual]))) == ("size_mismatch", [])
    assert verdict(write(debug_lines([usual] * 4))) == (None, [])
    with pytest.raises(au.InputError, match="which calls belong together"):
        au.load(write(debug_lines([usual, usual, odd, usual], counts=False)))


def analysis_of(path):
    return au.analyse(au.load(path))


@pytest.mark.parametrize(
    "clue",
    [
        "n:1:2 [1] NCCL INFO comm 0x5 rank 1 nranks 16 cudaDev 1 busId 2000 - Abort COMPLETE",
        "n:1:2 [1] NCCL INFO comm 0x5 rank 1 nRanks 16 nNodes 2 localRanks 8 localRank 1 MNNVL 0",
        "  group_world_size=2\n  global_world_sizes=[16, 16]",
        "  data_parallel_world_size ...... 2\n  world_size ...................... 16",
        "[INFO] [launch.py:164:main] dist_world_size=16",
        "[PG 0 Rank 2] ProcessGroupNCCL initialization options: size: 16, global rank: 2",
        "Initializing distributed: GLOBAL_RANK: 1, MEMBER: 2/16",
        "Num processes: 16",
        "+ torchrun --nnodes=2 --nproc-per-node 8 train.py",
        "  min_nodes        : 2\n  nproc_per_node   : 8",
        "  rank      : 15 (local_rank: 7)",
        "[Gloo] Expected number of connected peer ranks is : 15",
        "data-parallel group with ranks: [3, 7, 11, 15]",
        "[rank15]: step 3",
        "".join(f"Sending process {pid} closing signal SIGTERM\n" for pid in range(15))
        + "failed (exitcode: -6) local_rank: 1",
    ],
)
def test_every_clue_to_the_jobs_size(write, clue):
    summary = analysis_of(write("".join(map(timeout, (1, 2, 3))) + clue)).summary
    assert (summary["world_size"], summary["suspect_ranks"]) == (16, [])
    assert summary["unjudged"][0]["share"] == 13 / 16


def test_an_all_gather_tells_the_size_of_its_group():
    assert analysed(FIXTURES / "logs" / "blocking_wait.log").summary["world_size"] == 8


def test_a_few_lines_of_a_job_name_no_suspect(write):
    assert verdict(write(timeout(1) + timeout(2))) == ("no_dump", [])
    assert verdict(write("world_size=3\n" + timeout(1) + timeout(2))) == ("no_dump", [0])
    sizes = "".join(timeout(rank, size=8 + (rank == 2)) for rank in range(3))
    assert verdict(write(sizes)) == ("size_mismatch", [2])
    assert verdict(write("world_size=16\n" + sizes)) == ("size_mismatch", [])
    absent = (HANGS / "watchdog_absent.log").read_text()
    assert verdict(write("world_size=16\n" + absent))[1] == []
    first = analysed(FIXTURES / "logs" / "few_of_many.log")
    assert first.is_first_call and "NCCL_SOCKET_IFNAME" in first.next_steps[0]


@pytest.mark.parametrize(
    "path", ["fingerprints/size.log", "fingerprints/dtype.log", "logs/nccl_split.log"]
)
def test_other_wordings_read_the_same_at_every_width(write, path):
    text = (FIXTURES / path).read_text()
    clean = au.load(write(text)).table.drop(columns="line")
    for width in range(72, 200, 3):
        at_spaces = "\n".join(
            textwrap.fill(line, width, break_on_hyphens=False) for line in text.split("\n")
        )
        for wrapped in (pipeline.wrapped(text, width), at_spaces):
            assert au.load(write(wrapped)).table.drop(columns="line").equals(clean), width


def test_a_mismatch_whose_sides_are_cut_off_is_no_timeout(write):
    lines = (FIXTURES / "logs" / "wrapped_mismatch.log").read_text().splitlines()
    analysis = analysis_of(write("\n".join(lines[::2])))
    assert (analysis.fault, analysis.suspect_ranks) == ("mismatch", [])
    assert [gap.what for gap in analysis.unjudged] == ["the rest of lines 1-3"]


def test_the_end_of_a_healthy_job_earns_its_all_clear(write):
    path = FIXTURES / "logs" / "nccl_tail_destroy.log"
    assert keys(analysed(path)) == ["no_fault"] and not analysed(path).unjudged
    lines = path.read_text().splitlines(keepends=True)
    still_running = analysis_of(write("".join(lines[:-4])))
    without_rank_2 = analysis_of(write("".join(line for line in lines if "[2]" not in line)))
    assert still_running.is_inconclusive and without_rank_2.is_inconclusive
    assert [gap.what for gap in without_rank_2.unjudged] == ["rank 2"]


def test_a_communicator_may_get_the_address_of_a_destroyed_one(write):
    first = debug_lines([[8, 16]] * 4, counts=False, created=True)
    destroyed = re.sub(r"commId.*", "busId 1 - Destroy COMPLETE", debug_lines([[]] * 4, True, True))
    second = debug_lines([[4], [4], [5], [4]], counts=False, created=True)
    analysis = analysis_of(write(f"{first}\n{destroyed}\n{second}"))
    assert_finding(analysis, "size_mismatch", at=0, seq=0, suspect_ranks=[2])


def test_a_ras_report_that_is_cut_after_its_table_gives_no_all_clear(write):
    table = "".join((HANGS / "ras.txt").read_text().splitlines(keepends=True)[:3])
    assert keys(analysis_of(write(table))) == ["cannot_tell"]


def test_a_ras_report_is_a_snapshot_that_states_the_size(write):
    table = "".join((HANGS / "ras.txt").read_text().splitlines(keepends=True)[:3])
    calm = analysis_of(write(table := table.replace("MISMATCH", "OK")))
    assert calm.is_inconclusive and [gap.what for gap in calm.unjudged] == ["the job's progress"]
    totals = "(total)   per node  per process    (total)  (total)\n  3  4  1  12  12\n"
    for report, size in ((table, 8), (totals + table, 12)):
        assert analysis_of(write(report + timeout(1))).summary["world_size"] == size


@pytest.mark.parametrize(
    ("lines", "chore", "ranks"),
    [
        (["[rank0]: Saving model checkpoint to out/checkpoint-500"], "checkpoint", [0]),
        (["saving checkpoint at iteration     500 to /ckpt in torch format"], "checkpoint", []),
        (["[rank0]: Saving checkpoint", "[rank1]: step 500 loss 2.0"], "checkpoint", [0]),
        (["Saving model to out", " 50%|##  | 500/1000 [10:00<10:00, 1.2s/it]"], "checkpoint", []),
        (["[rank0]: Compiling the model with torch.compile"], "compiling", [0]),
        (["[rank0]:W0102 torch/_inductor/utils.py:1] [0/0] Not enough SMs"], "compiling", [0]),
        (["[rank0]: Saving checkpoint", "[rank0]: step 501 loss 2.0"], None, []),
        (["saving checkpoint at iteration 500", "successfully saved checkpoint"], None, []),
        (["Compiling the model", "Compilation finished in 80 s"], None, []),
        (["Loading checkpoint shards", "Saving a checkpoint every 500 steps"], None, []),
        (["Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions."], None, []),
    ],
)
def test_what_was_under_way_just_before_the_timeout(write, lines, chore, ranks):
    text = "\n".join(["[rank0]: step 500 loss 2.0", *lines, "".join(map(timeout, (1, 2, 3)))])
    analysis = analysis_of(write(text))
    assert [found["chore"] for found in analysis.summary["chores"]] == [chore] * bool(chore)
    assert analysis.suspect_ranks == [0]
    if chore:
        assert_finding(analysis, chore, at=1, ranks=ranks, timeout_seconds=600, line=2)
        assert "longer timeout" in analysis.next_steps[0]


def test_a_checkpoint_in_the_log_of_a_node_that_did_not_time_out(write):
    write("[rank0]: step 9\n[rank0]: Saving checkpoint to /data\n", "job/a.log")
    analysis = analysis_of(write("".join(map(timeout, (1, 2, 3))), "job/b.log").parent)
    assert_finding(analysis, "checkpoint", ranks=[0], file="a.log", line=2)


@pytest.mark.parametrize("prefix", ["[rank2]: ", "node-a: [rank2]: ", "2: ", ""])
@pytest.mark.parametrize(
    "raised",
    [
        "requests.exceptions.ReadTimeout: read timed out",
        "StopIteration",
        "InvalidHeader: leading whitespace",
        "AssertionError",
        "_queue.Empty",
        "socket.timeout: timed out",
    ],
)
def test_an_exception_of_any_name_is_quoted(write, prefix, raised):
    frames = ["Traceback (most recent call last):", '  File "a.py", line 1, in f', "    f()"]
    crash = "".join(f"{prefix}{line}\n[rank0]: Loss: 2\n" for line in frames) if prefix else ""
    crash = (crash or "\n".join(frames) + "\n") + f"{prefix}{raised}\n"
    (error,) = analysis_of(write(crash + "".join(map(timeout, (0, 1, 3))))).errors
    assert (error["text"], error["rank"]) == (raised, 2 if "rank" in prefix else None)
    assert error["line"] == crash.count("\n")


def test_a_rank_is_not_left_behind_by_ranks_that_are_silent(write):
    analysis = analysis_of(write(timeout(0) + timeout(3, seq=11)))
    assert (analysis.fault, analysis.suspect_ranks) == ("stalled", [])
    assert verdict(write(timeout(0) + "".join(timeout(r, seq=11) for r in (1, 2, 3))))[1] == [0]


def test_a_timeout_that_lost_its_group_is_not_put_in_the_default_one(write):
    default = "".join(map(timeout, (0, 2, 3)))
    other = timeout(4, 0, group="7", size=64) + timeout(1, group="7", size=64).split("\n")[0]
    assert verdict(write(default + other))[1] == []
