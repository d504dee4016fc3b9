"""Timers as people log them: with sums, clocks, running totals and restarts among them."""

import pandas as pd
import pytest
from samples import assert_finding, keys
from simulate_ranks import data_parallel, save
from simulate_timers import timers

import analysis_utils as au
from analysis_utils.ring.simulate import simulate

approx = pytest.approx


def wide(**settings):
    """A column for each operation, in ms, with the rows in the order of the steps."""
    table = timers(**{"ranks": 4, "steps": 20} | settings)
    table = table.pivot(index=["step", "rank"], columns="op", values="duration_s") * 1e3
    return table.assign(step=table.sum(axis=1)).add_suffix("_ms").reset_index()


def so_far(table, column="step_ms"):
    return table.groupby("rank")[column].cumsum()


def analyse(table, **options):
    return au.analyse(au.load(table, **options))


def compare(old, new):
    return au.compare(au.load(old), au.load(new))


EXTRAS = {
    "a sum of the work": lambda t: t.assign(compute_ms=t.forward_ms + t.backward_ms),
    "a sum with the call": lambda t: t.assign(fwd_bwd_ms=t.step_ms - t.optimizer_ms),
    "a running clock": lambda t: t.assign(elapsed_s=so_far(t) / 1e3),
    "a Unix time": lambda t: t.assign(time=1.7e9 + so_far(t) / 1e3),
    "a Unix time in ms": lambda t: t.assign(timestamp=1.7e12 + so_far(t)),
    "a date": lambda t: t.assign(time=pd.to_datetime(1.7e12 + so_far(t), unit="ms").astype(str)),
    "a rate": lambda t: t.assign(tokens_per_s=1e6 / t.step_ms),
    "running totals": lambda t: t.assign(**{c: so_far(t, c) for c in t.filter(like="_ms")}),
    "no steps": lambda t: t.drop(columns="step"),
    "a restart": lambda t: t.assign(step=t.step.where(t.step < 12, t.step - 6)),
}


@pytest.mark.parametrize("extra", EXTRAS)
def test_the_answer_stays(extra):
    plain = wide(slow=[2])
    usual, analysis = analyse(plain), analyse(EXTRAS[extra](plain))
    assert_finding(analysis, "straggler", at=0, rank=2, factor=approx(1.5, abs=0.04))
    assert analysis.ranks.lengths.mean() == approx(usual.ranks.lengths.mean(), rel=0.02)
    assert analysis.summary["slowdown"] == approx(usual.summary["slowdown"], rel=0.02)


def test_running_means_earn_no_all_clear():
    table = wide(steps=200, slow=[2], start=160)
    means = {name: so_far(table, name) / (table.step + 1) for name in table.filter(like="_ms")}
    analysis = analyse(table.assign(**means))
    assert "no_straggler" not in keys(analysis)
    assert analysis.unjudged[0].what == "each step's own time"


def test_a_column_with_no_unit_among_others_must_get_one():
    table = wide().drop(columns="step_ms").assign(data_time=0.05)
    with pytest.raises(au.InputError, match="data_time states no unit"):
        au.load(table)
    assert analyse(table, unit="s").ranks.lengths.mean() == approx(0.156, abs=0.003)


def test_a_rank_that_lacks_a_timer_is_not_taken_for_a_fast_one():
    table = wide(slow=[2]).drop(columns="step_ms")
    analysis = analyse(table.assign(backward_ms=table.backward_ms.mask(table["rank"] == 2)))
    assert analysis.stragglers == [2]


def test_a_clock_shows_the_time_between_the_timers():
    old, new = wide(), wide(seed=1)
    stamped = [
        t.assign(timestamp=1.7e9 + so_far(t) / 1e3 + t.step * gap)
        for t, gap in ((old, 0), (new, 0.05))
    ]
    assert compare(*stamped).summary["change"] == approx(-0.32, abs=0.02)


@pytest.mark.parametrize(
    "change",
    [
        lambda t: t.assign(data_ms=40.0),  # beside the step's own timer
        lambda t: t.assign(batch_size=16),
        lambda t: t.assign(step_ms=t.step_ms.mask(t.step == 19, 2000)),
    ],
)
def test_a_change_that_the_steps_time_leaves_out_does_not_pass(change):
    old, new = (wide(seed=seed).assign(data_ms=0.0, batch_size=32) for seed in (0, 1))
    assert not compare(old, new).is_inconclusive
    assert compare(old, change(new)).is_inconclusive


def test_steps_without_kernels_are_not_judged(tmp_path):
    traces = data_parallel()
    for trace in traces.values():
        trace["traceEvents"] = [
            e for e in trace["traceEvents"] if e["cat"] != "kernel" or e["args"]["correlation"] < 49
        ]
    for kind in ("ring", "trace"):
        analysis = analyse(save(traces, tmp_path), kind=kind)
        assert "no_straggler" not in keys(analysis)
        assert analysis.unjudged[0].what == "the GPU's work in steps 3-5"


def test_a_few_waits_that_grew_do_not_pass():
    old = simulate(ranks=8, steps=8)
    is_late = (old.table["rank"] == 4) & (old.table.step > 5)
    new = au.Run("ring", old.table.assign(seconds=old.table.seconds.mask(is_late, 3e-3)))
    assert au.compare(old, new).is_inconclusive


def test_a_log_of_timers_gets_a_hint(write):
    with pytest.raises(au.InputError, match="columns rank, step, op and duration_ms"):
        au.load(write("[rank0] step=0 fwd=30.4ms\n[rank1] step=0 fwd=29.1ms\n"))


def under_ddp(table):
    """The wait for the gradients lies inside the backward pass, and only the loss's is timed."""
    table = table.assign(backward_ms=table.backward_ms + table.all_reduce_ms)
    return table.drop(columns="step_ms").assign(all_reduce_ms=3.0)


@pytest.mark.parametrize(
    ("slow", "settings"),
    [([3], {"factor": 1.25}), ([2], {"start": 14}), ([4, 5, 6, 7], {"ranks": 8})],
)
def test_a_rank_that_others_wait_for_inside_the_backward_pass(slow, settings):
    analysis = analyse(under_ddp(wide(slow=slow, **settings)))
    assert_finding(analysis, "hidden_wait", at=0, ranks=slow, longer="forward", inside="backward")


def test_ranks_that_meet_inside_their_work_earn_no_all_clear():
    table = under_ddp(wide())
    compute = (table.forward_ms + table.backward_ms).groupby(table.step).transform("max")
    one_timer = table[["rank", "step", "all_reduce_ms"]].assign(compute_ms=compute)
    for each in (table, one_timer):
        analysis = analyse(each)
        assert keys(analysis)[0] == "cannot_tell" and analysis.unjudged[0].what == "the waiting"


def test_files_of_timers_are_never_taken_for_requests(write):
    for rank, own in wide(slow=[2]).groupby("rank"):
        text = own.drop(columns="rank").to_csv(index=False)
        numbered, by_node = (
            write(text, f"a/gpu{rank}.csv"),
            write(text, f"b/n{rank // 2}_g{rank % 2}.csv"),
        )
    assert analyse(numbered.parent).stragglers == [2]
    with pytest.raises(au.InputError, match="states no rank"):
        au.load(by_node.parent)


def test_one_process_is_compared_by_its_steps():
    old, new = (wide(ranks=1, slow=slow)[["step", "step_ms"]] for slow in ([], [0]))
    assert compare(old, new).summary["step"]["seconds"] == approx(0.154, abs=0.003)


@pytest.mark.parametrize(
    "change",
    [
        lambda t: t.assign(gpu_name="H100"),
        lambda t: t.assign(grad_accum=4),
        lambda t: t.assign(tokens_per_sec=500),
        lambda t: t[(t["rank"] < 3) | (t.step < 5)],
        lambda t: t.assign(**{name: t[name].mask(t.step > 9) for name in t.filter(like="_ms")}),
    ],
)
def test_runs_that_are_not_alike_do_not_pass(change):
    old, new = (
        wide(seed=s).assign(gpu_name="A100", grad_accum=8, tokens_per_sec=1000) for s in (0, 1)
    )
    assert not compare(old, new).is_inconclusive
    assert compare(old, change(new)).is_inconclusive


def test_a_long_step_among_five_does_not_pass():
    old, new = wide(steps=5), wide(steps=5, seed=1)
    assert compare(old, new.assign(step_ms=new.step_ms.mask(new.step == 2, 400))).is_inconclusive
