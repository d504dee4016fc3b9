"""Simulated jobs with real pipeline schedules and a ring exchange, run until nothing moves."""

import re
import textwrap
from collections import defaultdict
from dataclasses import dataclass, field, replace

import numpy as np

SCHEDULES = ["1f1b", "1f1b with single sends", "interleaved", "ring"]
FAULTS = ["stops", "crashes", "gpu fails", "wrong size", "wrong send size", "skips a send"]
_STEPS, _BAD_STEP = 6, 4


@dataclass(frozen=True)
class Call:
    group: str
    op: str
    """A collective's name, "batch", "single", or "wait" for the singles that are receives."""
    size: int = 0
    parts: tuple = ()
    """Each send or receive, as (is_send, peer, size)."""


@dataclass
class Job:
    groups: dict
    programs: dict
    fault: str | None
    culprit: int | None
    is_determined: bool
    """Whether full dumps hold all that is needed to name the culprit."""
    bad_call: int = -1
    made: dict = field(default_factory=dict)
    """By rank, how many calls its host has enqueued."""
    finished: set = field(default_factory=set)


def _one_forward_one_backward(stage, stages, microbatches):
    """Megatron's: lists of (is_send, stage offset), each a batch, with None for a computation."""
    receive_forward, send_backward = ([(is_send, -1)] * (stage > 0) for is_send in (False, True))
    has_next = stage < stages - 1
    receive_backward, send_forward = ([(is_send, 1)] * has_next for is_send in (False, True))
    warm_up = min(stages - stage - 1, microbatches)
    steady = microbatches - warm_up
    steps = [receive_forward, None, send_forward] * warm_up + [receive_forward] * bool(steady)
    for i in range(steady):
        further = receive_forward * (i < steady - 1)
        steps += [None, send_forward + receive_backward, None, send_backward + further]
    return steps + [receive_backward, None, send_backward] * warm_up


def _interleaved(stage, stages, microbatches, chunks=2):
    """Each rank holds two chunks of the model, so the last stage also sends to the first."""
    total = microbatches * chunks
    warm_up = min(2 * (stages - stage - 1) + (chunks - 1) * stages, total)
    order = [(1, i) for i in range(warm_up)]
    for i in range(total - warm_up):
        order += [(1, warm_up + i), (-1, i)]
    steps = []
    for direction, i in order + [(-1, i) for i in range(total - warm_up, total)]:
        chunk = i // stages % chunks
        place = (chunk if direction > 0 else chunks - 1 - chunk) * stages + stage
        steps += [[(False, -direction)] * (0 <= place - direction < chunks * stages), None]
        steps += [[(True, direction)] * (0 <= place + direction < chunks * stages)]
    return steps


def _step(schedule, rank, own, groups, microbatches):
    line = groups[own["pipeline"]]
    stage, stages = line.index(rank), len(line)
    if schedule == "ring":
        steps = [[(True, 1), (False, -1)], None] * (stages - 1)
    else:
        plan = _interleaved if schedule == "interleaved" else _one_forward_one_backward
        steps = plan(stage, stages, microbatches)
    calls = []
    for step in steps:
        parts = tuple((is_send, line[(stage + by) % stages], 64) for is_send, by in step or [])
        if step is None and len(groups[own["tensor"]]) > 1:
            calls.append(Call(own["tensor"], "all_reduce", 512))
        elif parts and schedule in ("1f1b", "ring"):
            calls.append(Call(own["pipeline"], "batch", parts=parts))
        elif parts:
            calls += [Call(own["pipeline"], "single", parts=(part,)) for part in parts]
            calls.append(Call(own["pipeline"], "wait"))
    if len(groups[own["data"]]) > 1:
        calls.append(Call(own["data"], "all_reduce", 4096))
    return [*calls, Call("0", "all_reduce", 1)]


def simulate(seed):
    """One job in four is healthy. In the others, a fault strikes one rank in the fifth step."""
    rng = np.random.default_rng(seed)
    schedule = SCHEDULES[seed % len(SCHEDULES)]
    shape = (rng.integers(2, 5), rng.integers(1, 3), rng.integers(1, 4))
    grid = np.arange(np.prod(shape)).reshape(shape)
    groups, own = {"0": grid.ravel().tolist()}, defaultdict(dict)
    for axis, kind in enumerate(["pipeline", "data", "tensor"]):
        for ranks in np.moveaxis(grid, axis, -1).reshape(-1, shape[axis]).tolist():
            groups[name := str(len(groups))] = ranks
            for rank in ranks:
                own[rank][kind] = name
    microbatches = int(shape[0] * rng.integers(1, 3))
    steps = {rank: _step(schedule, rank, own[rank], groups, microbatches) for rank in groups["0"]}
    job = Job(groups, {rank: step * _STEPS for rank, step in steps.items()}, None, None, False)
    if rng.random() > 0.25:
        _plant(job, rng)
    _run(job, lead=rng.choice([0, 0, 3, 12]))
    return job


def _plant(job, rng):
    job.fault, job.culprit = str(rng.choice(FAULTS)), int(rng.choice(job.groups["0"]))
    program = job.programs[job.culprit]
    length = len(program) // _STEPS

    def fits(call):
        if "send" in job.fault:
            return any(is_send for is_send, _, _ in call.parts)
        return call.op == "all_reduce" or (call.op != "wait" and job.fault in ("stops", "crashes"))

    places = range(_BAD_STEP * length, (_BAD_STEP + 1) * length)
    job.bad_call = at = int(rng.choice([i for i in places if fits(program[i])]))
    call = program[at]
    job.is_determined = job.fault != "wrong size" or len(job.groups[call.group]) > 2
    if job.fault in ("stops", "crashes"):
        del program[at:]
    elif job.fault == "wrong size":
        program[at] = replace(call, size=call.size + 1)
    elif job.fault == "wrong send size":
        program[at] = replace(call, parts=tuple((s, p, n + s) for s, p, n in call.parts))
    elif job.fault == "skips a send":
        left = tuple(part for part in call.parts if not part[0])
        program[at : at + 1] = [replace(call, parts=left)] * bool(left)


def _meetings(job):
    """For each call, what it shares with others: a collective, or a place in each queue."""
    meetings, counts = {}, defaultdict(int)
    for rank, program in job.programs.items():
        for i, call in enumerate(program):
            ends = [((rank, p) if is_send else (p, rank), size) for is_send, p, size in call.parts]
            if call.op == "all_reduce":
                ends = [(tuple(job.groups[call.group]), call.size)]
            meetings[rank, i] = []
            for ranks, size in ends:
                counts[rank, queue := (call.group, ranks, bool(call.parts))] += 1
                meetings[rank, i].append(((queue, counts[rank, queue]), len(ranks), size))
    return meetings


def _run(job, lead):
    """A host runs up to `lead` calls ahead of its GPU, but not past the end of a step."""
    meetings, arrived = _meetings(job), defaultdict(dict)
    at = dict.fromkeys(job.programs, 0)

    def is_met(rank, i):
        return all(
            list(arrived[meeting].values()) == [size] * count
            for meeting, count, size in meetings[rank, i]
        )

    def can_pass(rank, i):
        program = job.programs[rank]
        for meeting, _, size in meetings[rank, i]:
            arrived[meeting][rank] = size
        if program[i].op == "wait":
            singles = [j for j in range(max(i - 2, 0), i) if program[j].op == "single"]
            return all(is_met(rank, j) for j in singles if not program[j].parts[0][0])
        has_failed = (job.fault, rank, i) == ("gpu fails", job.culprit, job.bad_call)
        return program[i].op == "single" or (is_met(rank, i) and not has_failed)

    before = None
    while before != at:
        before = dict(at)
        for rank, program in job.programs.items():
            while at[rank] < len(program) and can_pass(rank, at[rank]):
                at[rank] += 1
    for rank, program in job.programs.items():
        job.finished |= {(rank, i) for i in range(at[rank]) if is_met(rank, i)}
        ends = (i for i in range(at[rank], len(program)) if program[i].group == "0")
        job.made[rank] = min(at[rank] + lead + 1, next(ends, len(program) - 1) + 1)


def _entries(job, rank):
    collectives, sends = defaultdict(int), defaultdict(int)
    for i, call in enumerate(job.programs[rank][: job.made[rank]]):
        if call.op == "wait":
            continue
        (sends if call.parts else collectives)[call.group] += 1
        place, is_done = job.groups[call.group].index, (rank, i) in job.finished
        named = [
            (f"send {place(rank)}->{place(p)}" if s else f"recv {place(rank)}<-{place(p)}", [[n]])
            for s, p, n in call.parts
        ] or [(call.op, [[call.size]])]
        named += [("coalesced", [])] * (call.op == "batch")
        for j, (name, sizes) in enumerate(named, start=1):
            has_state = is_done and j == len(named)  # the members of a batch have none
            yield {
                "pg_id": int(call.group),
                "process_group": (call.group, "undefined" if int(call.group) else "default_pg"),
                "collective_seq_id": collectives[call.group],
                "p2p_seq_id": sends[call.group],
                "profiling_name": f"nccl:{name}",
                "input_sizes": sizes,
                "input_dtypes": ["Float"] * len(sizes),
                "time_created_ns": 1_700_000_000 * 10**9 + i * 1000,
                "state": "completed" if has_state else "scheduled",
                "retired": has_state,
                "is_p2p": bool(call.parts),
                "is_work": j == len(named),
            }


def _work_number(entry):
    return entry["p2p_seq_id" if entry["is_p2p"] else "collective_seq_id"]


def _speaking(job):
    return [rank for rank in job.programs if (job.fault, job.culprit) != ("crashes", rank)]


def dumps(job, only_pending=False, buffer=2000):
    for rank in _speaking(job):
        entries = [own | {"record_id": i} for i, own in enumerate(_entries(job, rank))]
        status = {
            str(own["pg_id"]): {"last_completed_collective": _work_number(own)}
            for own in entries
            if own["retired"]
        }
        config = {
            name: {"ranks": str(ranks)} for name, ranks in job.groups.items() if rank in ranks
        }
        kept = [own for own in entries[-buffer:] if not (only_pending and own["retired"])]
        yield rank, {"version": "2.10", "pg_config": config, "pg_status": status, "entries": kept}


def wrapped(text, width):
    pieces = (line[i : i + width] for line in text.split("\n") for i in range(0, len(line), width))
    return "\n".join(piece.rstrip() for piece in pieces) + "\n"


def _glued(text, rng):
    return re.sub(r"\n(?=\[rank)", lambda end: "" if rng.random() < 0.4 else end[0], text)


def _behind_a_progress_bar(text, rng):
    bar = "\r 45%|####5     | 450/1000 [10:00<12:00, 1.2s/it]" * 600
    return re.sub(r"(?m)^(?=\[rank)", lambda _: bar if rng.random() < 0.3 else "", text)


LEFT_AS = {
    "written": lambda text, rng: text,
    "wrapped": lambda text, rng: wrapped(text, rng.integers(72, 240)),
    "wrapped at spaces": lambda text, rng: "\n".join(
        textwrap.fill(line, 100, break_on_hyphens=False) for line in text.split("\n")
    ),
    "glued": _glued,
    "behind a progress bar": _behind_a_progress_bar,
    "with new fields": lambda text, rng: text.replace(
        ", last completed", ", last started work: -1, last completed"
    ).replace(", OpType", ", Stream=7, OpType"),
    "blocking wait": lambda text, rng: re.sub(
        r"Watchdog caught[^:]*: (.*\)) ran for.*", r"Work \1 timed out in blocking wait.", text
    ),
    "among debug lines": lambda text, rng: text.replace(
        "\n",
        "\nnode:7:7 [0] NCCL INFO AllReduce: opCount 0 sendbuff 0x7f recvbuff 0x7f count 8 "
        "datatype 7 op 0 root 0 comm 0x55 [nranks=4] stream 0x56\n",
    ),
}
"""What terminals, launchers and other releases make of a log. None may change the verdict."""


def log(job, seed=0, left_as="written"):
    """Each group's watchdog tells of its oldest pending work. A rank may die after the first."""
    rng = np.random.default_rng(seed)
    lines = [f"[rank{rank}]: step 4, loss 2.5, time_s 0.5" for rank in job.programs]
    if job.fault == "crashes":
        lines.append(f"[rank{job.culprit}]: torch.OutOfMemoryError: CUDA out of memory.")
    for rank in rng.permutation(_speaking(job)).tolist():
        oldest = {}
        for entry in _entries(job, rank):
            if entry["is_work"] and not entry["retired"]:
                oldest.setdefault(entry["process_group"], entry)
        for (group, description), entry in list(oldest.items())[: rng.choice([1, 9])]:
            start = f"[rank{rank}]:[E102 03:04:05.000000000 ProcessGroupNCCL.cpp:616]"
            local, seq = job.groups[group].index(rank), _work_number(entry)
            op = entry["profiling_name"][5:].split()[0].replace("_", "").upper()
            size = entry["input_sizes"][0][0] if entry["input_sizes"] else 2**64 - 1
            name = f"{group}({description})" if group == "0" else group
            lines += [
                f"{start} [Rank {local}] Watchdog caught collective operation timeout: WorkNCCL("
                f"SeqNum={seq}, OpType={op}, NumelIn={size}, NumelOut={size}, Timeout(ms)=600000) "
                "ran for 600010 milliseconds before timing out.",
                f"{start} [PG ID 1 PG GUID {name} Rank {local}]  failure detected by watchdog at "
                f"work sequence id: {seq} PG status: last enqueued work: {seq}, last completed "
                f"work: {seq - 1}",
            ]
    return LEFT_AS[left_as]("\n".join(lines) + "\n", rng)
