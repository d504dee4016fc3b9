"""The verdicts on a job's ranks, for each way in which a rank can be late or its record odd."""

import numpy as np
import pandas as pd
import pytest
import simulate_ranks
from samples import FIXTURES, assert_finding, keys
from simulate_ranks import data_parallel, save
from simulate_timers import timers

import analysis_utils as au
from analysis_utils.profiler.communication import is_a_call, is_a_kernel
from analysis_utils.ring.simulate import simulate

approx = pytest.approx


def analyse(run):
    return au.analyse(au.load(run, kind="ring"))


def case(name):
    timed = FIXTURES / "timers" / f"{name}.csv"
    if timed.exists():
        return au.analyse(au.load(timed))
    return analyse(FIXTURES / "ranks" / f"{name}.tar.gz")


@pytest.mark.parametrize(
    ("name", "key", "stragglers", "factor"),
    [
        ("checkpoint_hides_slow_rank", "straggler", [3], 2),
        ("throttles_late", "slow_spell", [3], 3),
        ("most_ranks_slow", "slow_majority", [3, 4, 5, 6, 7], 1.5),
        ("data_wait", "straggler", [3], 1.6),
        ("custom_all_reduce", "straggler", [2], 1.5),
        ("one_short_log", "straggler", [2], 1.5),
        ("optimizer_named_step", "straggler", [3], 1.3),
        ("no_rank_info", "straggler", [10], 1.5),
        ("local_ranks_two_hosts", "straggler", [5], 1.6),
        ("wide_timers", "straggler", [2], 1.5),
        ("timers_other_names", "straggler", [1], 1.44),
        ("logging_every_other_step", "periodic", [], 1.3),
        ("pipeline_groups", "heavy_stage", [], 1.6),
        ("slow_node_is_a_stage", "stage_or_hardware", [], 1.4),
    ],
)
def test_a_case_gets_its_cause(name, key, stragglers, factor):
    analysis = case(name)
    assert analysis.stragglers == stragglers
    assert_finding(analysis, key, at=0, factor=approx(factor, rel=0.04))


@pytest.mark.parametrize("name", ["rows_twice", "healthy_tp_dp", "timers_units_in_cells"])
def test_a_healthy_case_gets_its_all_clear(name):
    analysis = case(name)
    assert keys(analysis) == ["no_straggler", "waiting"] and analysis.unjudged == []


@pytest.mark.parametrize("name", ["timers_rank_missing", "no_steps_longer_window"])
def test_a_rank_that_cannot_be_compared_is_named_as_unjudged(name):
    analysis = case(name)
    assert (keys(analysis)[0], analysis.stragglers) == ("cannot_tell", [])
    assert analysis.summary["unjudged"][0]["what"] == "rank 2"
    assert "rank 2" in analysis.findings[0] and "rank 2" in repr(analysis.change)


def test_the_cases_figures():
    checkpoint = case("checkpoint_hides_slow_rank")
    assert_finding(checkpoint, "pauses", rank=0, step=3, op="save_checkpoint")
    assert [own["rank"] for own in checkpoint.summary["waited_for"]] == [0, 3]
    late = case("throttles_late")
    assert_finding(late, "slow_spell", steps=[6, 7, 8, 9])
    assert late.summary["waited_for"][0]["share"] == approx(0.99, abs=0.005)
    assert case("optimizer_named_step").summary["slowdown"] == approx(1.28, abs=0.02)
    assert case("pipeline_groups").summary["heavy_stages"][0]["ranks"] == [1, 3]
    assert case("one_short_log").unjudged[0].what == "rank 1 in steps 2-19"


def test_chores_that_fill_most_steps_make_no_slow_worker():
    table = timers(ranks=32, steps=5)
    chores = [
        (0, step, op, 0.03) for op, own in (("log", [0, 2, 4]), ("save", [1])) for step in own
    ]
    assert analyse(pd.concat([table, pd.DataFrame(chores, columns=table.columns)])).stragglers == []


def test_time_that_no_timer_covers_shows_in_the_others_waits():
    table = timers(slow=[3])
    is_work = (table["rank"] == 3) & (table.op != "all_reduce")
    analysis = analyse(table.assign(duration_s=table.duration_s.mask(is_work, lambda t: t / 1.5)))
    assert_finding(analysis, "straggler", at=0, rank=3, factor=approx(1.5, abs=0.05))


def test_waiting_inside_the_backward_pass_is_found():
    table = timers(slow=[3]).replace({"op": {"all_reduce": "backward"}})
    assert_finding(analyse(table), "hidden_wait", at=0, ranks=[3], inside="backward")


def test_step_times_alone_earn_no_all_clear(write):
    totals = timers(slow=[3]).groupby(["rank", "step"]).duration_s.sum()
    analysis = analyse(write(totals.rename("step_time_s").to_csv(), "steps.csv"))
    assert keys(analysis) == ["cannot_tell"] and analysis.unjudged[0].what == "the waiting"


def test_one_light_rank_makes_no_stragglers_of_the_rest():
    analysis = analyse(timers(slow=[2], factor=0.6))
    assert analysis.stragglers == []
    assert_finding(analysis, "less_work", at=0, ranks=[2])


def test_a_stated_world_size_settles_a_long_transfer():
    table = timers()
    table.loc[table.op == "all_reduce", "duration_s"] += 0.06
    assert analyse(table).unjudged[0].what == "any rank above 7"
    assert keys(analyse(table.assign(world_size=8)))[0] == "no_straggler"
    assert analyse(table.assign(world_size=16)).unjudged[0].what == "ranks 8-15"


def test_a_file_for_each_rank_takes_its_rank_from_its_name(write):
    for rank, own in timers(ranks=12, slow=[10]).groupby("rank"):
        path = write(own.drop(columns="rank").to_csv(index=False), f"job/times_rank{rank}.csv")
    assert au.analyse(au.load(path.parent)).stragglers == [10]


def test_two_runs_in_one_folder_are_refused(write):
    for seed in (0, 1):
        path = write(timers(seed=seed).to_csv(index=False), f"job/run{seed}.csv")
    with pytest.raises(au.InputError, match=r"run1\.csv each time step 0 of rank 0"):
        au.load(path.parent)


def test_a_table_that_was_pasted_twice_keeps_its_step():
    table = timers(slow=[1])
    once, twice = (analyse(each).ranks.lengths for each in (table, pd.concat([table, table])))
    assert np.allclose(once, twice)


def test_sequence_numbers_match_calls_across_unlike_windows(tmp_path):
    traces = data_parallel(steps=8, slow=[2], marks=False)
    traces[0]["traceEvents"] = traces[0]["traceEvents"][4:-4]  # a call less at each end
    first = analyse(save(traces, tmp_path)).summary["waited_for"][0]
    assert (first["rank"], first["share"]) == (2, approx(1, abs=0.001))
    assert first["seconds"] == approx((2 * 8 + 7) * 0.035, rel=0.03)


def test_traces_without_steps_give_the_waits_and_no_verdict(tmp_path):
    analysis = analyse(save(data_parallel(slow=[2], marks=False, seq=False), tmp_path))
    assert (keys(analysis)[0], analysis.stragglers) == ("unexplained_waiting", [])
    assert "rank 2" in analysis.conclusions[0].title and "schedule" in repr(analysis.change)


def test_traces_that_nothing_numbers_are_not_numbered_by_their_order(tmp_path):
    traces = data_parallel(slow=[2], seq=False)
    unnamed = {"dcba"[rank]: {"traceEvents": own["traceEvents"]} for rank, own in traces.items()}
    analysis = au.analyse(au.load(save(unnamed, tmp_path, "{}.json")))
    assert analysis.stragglers == [] and analysis.unjudged[0].what == "who waits for whom"
    with pytest.raises(au.InputError, match="states no rank"):
        analyse(tmp_path)


def test_two_cycles_of_each_rank_are_one_run(tmp_path):
    traces = data_parallel(steps=8, slow=[1])
    for cycle, part in enumerate([slice(0, 36), slice(36, None)]):
        halves = {r: own | {"traceEvents": own["traceEvents"][part]} for r, own in traces.items()}
        save(halves, tmp_path, f"host_{{}}.{cycle}.json")
    analysis = analyse(tmp_path)
    assert (analysis.stragglers, analysis.ranks.step_count) == ([1], 8)


def test_waiting_in_a_kernel_that_we_do_not_know_is_no_all_clear(tmp_path):
    analysis = au.analyse(au.load(save(data_parallel(slow=[2], kernel="my_sum"), tmp_path)))
    assert analysis.unjudged[0].what == "who waits for whom"


@pytest.mark.parametrize(
    ("name", "communicates"),
    [
        (simulate_ranks.ALL_REDUCE, True),
        ("ncclSymkDevKernel_AllReduce_AGxLLMC_R_sum_bf16", True),
        ("void vllm::cross_device_reduce_2stage<half, 8>(vllm::RankData*)", True),
        ("void deep_ep::intranode::notify_dispatch<8>(int const*)", True),
        ("void dpsk::ep::internode::combine_ll<7168>(void*)", True),
        ("void c10d::symmetric_memory::multimem_all_reduce_kernel<float>()", True),
        ("void deep_ep::layout::get_dispatch_layout<256>(long const*)", False),
        ("triton_poi_fused_add_all_reduce_0", False),
        ("small_reduce_kernel", False),
    ],
)
def test_communication_kernels(name, communicates):
    assert is_a_kernel(name) == communicates


def test_timers_that_are_calls():
    assert all(map(is_a_call, ["grad_sync", "comm_wait", "data_parallel_all_reduce", "p2p"]))
    assert not any(map(is_a_call, ["data_wait", "async_save", "compile", "cuda_sync", "recompute"]))


def test_a_ring_without_its_last_ranks_does_not_blame_the_last_one_present():
    run = simulate(ranks=16, steps=16, slow_ranks={14: 1e-3})
    analysis = au.analyse(au.Run("ring", run.table[run.table["rank"] < 12]))
    assert analysis.stragglers == []
    assert_finding(analysis, "delay_enters", at=0, receiver=0)


def test_a_ring_whose_links_are_all_slow_gets_no_all_clear():
    analysis = au.analyse(simulate(ranks=8, steps=8, slow_links=dict.fromkeys(range(8), 2e-3)))
    assert keys(analysis)[0] == "unexplained_waiting"


def test_a_ring_says_who_was_waited_for():
    found = au.analyse(simulate(ranks=16, steps=16, slow_ranks={5: 1e-3})).summary["waited_for"]
    assert found[0]["rank"] == 5 and sum(own["share"] for own in found) == approx(1)


@pytest.mark.parametrize("factor", [1.08, 1.095])
def test_a_rank_just_under_the_bar_is_steadily_a_little_slow(factor):
    analysis = analyse(timers(steps=60, slow=[5], factor=factor))
    assert_finding(analysis, "slightly_slow", at=0, ranks=[5], factor=approx(factor, abs=0.01))
    assert analysis.stragglers == [] and "no_straggler" not in keys(analysis)


def test_a_pipeline_with_no_column_of_stages_names_no_slow_worker():
    table = timers(slow=[6, 7], factor=1.3).replace({"op": {"all_reduce": "backward_recv"}})
    analysis = analyse(table)
    assert analysis.stragglers == [] and keys(analysis)[0] == "stage_or_hardware"
