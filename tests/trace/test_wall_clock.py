"""Which time of a trace counts, and to which cause each idle moment goes."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import analysed, assert_finding, keys
from simulate_rounds import FETCH, Loop, training
from simulate_step import simulated

import analysis_utils as au
from analysis_utils.profiler.intervals import Intervals


@pytest.fixture
def job(write):
    return lambda loop: au.analyse(au.load(write(loop.text())))


def in_ms(analysis):
    """The wall clock and each cause of idle time, to a tenth of a millisecond."""
    found = analysis.summary["job"]
    times = {"wall": found["wall_seconds"], **found["idle"]}
    return {name: ms for name, seconds in times.items() if (ms := round(1e3 * seconds, 1))}


stretches = st.lists(st.tuples(st.integers(0, 40), st.integers(0, 8)), max_size=6)


@given(stretches, stretches, st.integers(0, 50))
def test_intervals_are_sets_of_moments(first, second, end):
    def both(pairs):
        moments = {moment for start, length in pairs for moment in range(start, start + length)}
        return Intervals([s for s, _ in pairs], [s + length for s, length in pairs]), moments

    (a, in_a), (b, in_b) = both(first), both(second)
    for found, expected in [(a | b, in_a | in_b), (a & b, in_a & in_b), (a - b, in_a - in_b)]:
        assert set(np.flatnonzero(found.holds(np.arange(50) + 0.5))) == expected
        assert found.within(0, end) == pytest.approx(sum(moment < end for moment in expected))


@pytest.mark.parametrize("cause", [None, "data_loading", "synchronizing", "compiling", "fusion"])
def test_the_parts_add_up(job, cause):
    found = job(simulated(cause, 3)).summary["job"]
    assert sum(found["breakdown"].values()) == pytest.approx(found["wall_seconds"])
    assert sum(found["idle"].values()) == pytest.approx(found["breakdown"]["idle"])


@pytest.mark.parametrize(
    ("name", "idle"),
    [
        ("owlv2_h100", 0.474),
        ("bert_h100", 0.921),
        ("vit_h100", 0.838),
        ("eager_b200", 0.862),
        ("unnamed_gpu", 0.552),
        ("resnet_v100_2021", 0.233),
        ("training_a100", 0.164),
    ],
)
def test_idle_time_agrees_with_holistic_trace_analysis(name, idle):
    found = analysed(f"corpus/traces/{name}.json.gz").summary["job"]
    assert found["breakdown"]["idle"] / found["wall_seconds"] == pytest.approx(idle, abs=0.02)


def test_steps_that_were_not_recorded_are_no_idle_time(job):
    loop = training(steps=range(3))
    loop.spend(10_000)
    assert in_ms(job(training(steps=range(103, 106), loop=loop))) == {"wall": 60}


def test_steps_whose_kernels_were_lost_are_no_idle_time(job):
    loop = training(steps=range(5))
    loop.events = [e for e in loop.events if e["cat"] != "kernel" or e["ts"] < 35_000]
    analysis = job(loop)
    assert in_ms(analysis) == {"wall": 25} and "matmuls_fine" not in keys(analysis)


@pytest.mark.parametrize("steps", [1, 4])
def test_the_first_batch_counts(job, steps):
    found = in_ms(job(training(loading=30.0, steps=range(steps))))
    assert found == {"wall": 40 * steps, "data_loading": 30 * steps}


def test_loading_that_the_gpus_work_hides_costs_nothing(job):
    assert in_ms(job(training(loading=2.0, waits=False))) == {"wall": 40}
    analysis = job(training(loading=8.0, waits=False))
    assert in_ms(analysis) == {"wall": 40} and "hides 24.0 ms of data loading" in repr(analysis)


def test_a_slow_first_step_is_the_warm_up(job):
    loop = Loop()
    with loop.step(0):
        loop.matmul(1)
        loop.spend(500, FETCH)
        loop.matmul(1)
        loop.item()
    analysis = job(training(loading=1.0, steps=range(1, 5), loop=loop))
    assert in_ms(analysis) == {"wall": 545, "other": 499, "data_loading": 4}
    assert_finding(analysis, "warm_up", steps=[0])
    assert "1.00 ms in a steady step of 11.0 ms" in analysis.findings[0]


def test_a_batch_that_is_late_every_third_step_is_no_warm_up(job):
    analysis = job(training(loading=[50.0, 0, 0, 50.0, 0, 0], steps=range(6)))
    assert in_ms(analysis) == {"wall": 160, "data_loading": 100}
    assert "step of 60.0 ms, the GPU is idle for 50.0 ms" in analysis.headline().title


def test_a_sync_costs_no_more_than_the_lead_that_it_took(job):
    loop = Loop()
    for number in range(3):
        with loop.step(number):
            loop.matmul(10)
            with loop.inside("train.py(12): log", "python_function"):
                loop.item()
            loop.spend(50)
    analysis = job(loop)
    assert in_ms(analysis) == {"wall": 180, "synchronizing": 30, "other": 120}
    assert analysis.fixes["where"].tolist() == [[], ["aten::item, called from train.py(12): log"]]


def test_a_read_from_the_cpu_is_no_sync(job):
    loop = Loop()
    for _ in range(50):
        loop.kernel(0.01)
        loop.spend(0.002, "aten::_local_scalar_dense", "cpu_op")
        loop.spend(0.096)
    assert job(loop).fixes.cause[0] == "launching" and "synchronizing" not in in_ms(job(loop))


@pytest.mark.parametrize(
    ("name", "category", "cause"),
    [
        ("train.py(114): get_batch", "python_function", "data_loading"),
        ("torch\\utils\\data\\dataloader.py(492): __iter__", "python_function", "data_loading"),
        (
            "[pl][profile][_TrainingEpochLoop].train_dataloader_next",
            "user_annotation",
            "data_loading",
        ),
        ("train.py(9): get_batch_size", "python_function", "other"),
        ("_compile.compile_inner (dynamo_timed)", "cpu_op", "compiling"),
        ("guard_collective (dynamo_timed)", "cpu_op", "other"),
        ("Torch-Compiled Region: 0/0", "cpu_op", "other"),
    ],
)
def test_names_of_what_the_host_does(job, name, category, cause):
    loop = Loop()
    for number in range(3):
        with loop.step(number):
            loop.spend(20, name, category)
            loop.matmul(0.001)
    assert in_ms(job(loop)) == {"wall": 60, cause: 60}


def test_a_mark_around_the_whole_loop_is_no_loader(job):
    loop = Loop()
    with loop.inside("dataloader_loop"):
        for _ in range(20):
            loop.kernel(0.01, op="aten::linear")
            loop.spend(0.1)
    assert "data_loading" not in in_ms(job(loop))


def test_gpus_that_take_turns_wait_for_each_other(job):
    loop = Loop()
    for gpu in [0, 1] * 3:
        loop.kernel(10, "layer", gpu=gpu)
    analysis = job(loop)
    assert in_ms(analysis) == {"wall": 120, "other": 60} and "another GPU" in analysis.findings[0]


def test_a_long_start_without_steps_is_not_judged(job):
    loop = Loop()
    loop.spend(100, "prepare")
    loop.matmul(10)
    analysis = job(loop)
    assert keys(analysis)[0] == "cannot_tell" and "100 ms before the first" in analysis.findings[0]


def test_a_late_first_batch_of_a_later_recording_counts(job):
    analysis = job(training(loading=[50.0, 0, 0, 0], steps=range(6, 10)))
    assert in_ms(analysis) == {"wall": 90, "data_loading": 50}
    assert "lies in step 6, so it may be rare" in analysis.findings[0]


def test_the_allocator_is_no_launching(job):
    loop = Loop()
    for _ in range(20):
        loop.matmul(0.1)
        loop.spend(0.1, "cudaFree", "cuda_runtime")
        loop.spend(0.5, "cudaMalloc", "cuda_runtime")
    assert "expandable_segments" in job(loop).fixes.code[0]


@pytest.mark.parametrize(
    ("name", "category", "cause"),
    [
        ("aten::linalg_svd", "cpu_op", "other"),
        ("datasets/iterable_dataset.py(2070): __iter__", "python_function", "data_loading"),
        (None, "", "synchronizing"),
    ],
)
def test_long_named_work_after_a_sync_is_its_own_cause(job, name, category, cause):
    loop = Loop()
    with loop.inside("train.py(1): main", "python_function"):
        for number in range(4):
            with loop.step(number):
                loop.matmul(20)
                loop.item()
                loop.spend(15, name, category)
    assert in_ms(job(loop)) == {"wall": 140, cause: 60}


def test_a_function_that_runs_the_model_is_no_loader(job):
    loop = Loop()
    with loop.inside("train.py(5): process_next_batch", "python_function"):
        for _ in range(100):
            loop.kernel(0.01)
            loop.spend(0.04)
    assert "data_loading" not in in_ms(job(loop))


def test_gloo_in_a_job_on_gpus_is_communication(job):
    loop = Loop()
    for number in range(3):
        with loop.step(number):
            loop.matmul(10)
            loop.item()
            loop.spend(8, "gloo:all_reduce")
    assert job(loop).fixes.cause.tolist() == ["communication"]


def test_a_compile_after_clean_steps_is_no_warm_up(job):
    loop = training(steps=range(3, 5))
    with loop.step(5):
        loop.spend(100, "entire_frame_compile", "cpu_op")
        loop.matmul(10)
        loop.item()
    assert job(training(steps=range(6, 9), loop=loop)).summary["job"]["steps"]["warm_up"] == []


@pytest.mark.slow
@settings(max_examples=15)
@given(st.sampled_from([None, "data_loading", "synchronizing"]), st.randoms(use_true_random=False))
def test_any_part_of_a_trace_has_an_account_that_adds_up(tmp_path_factory, cause, chance):
    trace = simulated(cause, 0, steps=2).trace
    kept, shift = chance.choice([0.02, 0.5]), chance.choice([0, -1e6, 1e7])
    events = [event for event in trace["traceEvents"] if "dur" in event]
    events = [e | {"ts": e["ts"] + shift * (e["cat"] == "kernel")} for e in events]
    events = events[:: round(1 / kept)][chance.randrange(3) :]
    path = tmp_path_factory.mktemp("part") / "trace.json"
    path.write_text(json.dumps(trace | {"traceEvents": events}))
    found = json.loads(json.dumps(au.analyse(au.load(path)).summary, allow_nan=False))["job"]
    if found["wall_seconds"]:
        assert min(found["breakdown"].values()) >= 0
        assert sum(found["idle"].values()) == pytest.approx(found["breakdown"]["idle"])
