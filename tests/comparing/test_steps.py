"""Timers and traces are compared by their steps. All runs here are simulated, but slow-rank."""

import numpy as np
import pytest
from click.testing import CliRunner
from samples import FIXTURES, assert_finding, keys
from simulate_changes import status, timer_rows, timers
from simulate_trace import Trace, gpt2_head

import analysis_utils as au
from analysis_utils.cli import main
from analysis_utils.comparing import tables


def case(name):
    return FIXTURES / "compare" / f"timers_{name}.csv"


def every(period, ms, steps=40):
    return dict.fromkeys(range(period - 1, steps, period), ms)


def test_a_job_whose_ranks_all_got_slow_fails_though_they_wait_less():
    found = au.compare(au.load(case("before")), au.load(case("all_slow")))
    assert_finding(found, "regression", at=0, after=pytest.approx(0.123, abs=0.001))
    assert found.summary["low"] < 82 / 123 - 1 < found.summary["high"] < -0.3
    parts = assert_finding(found, "parts_changed", at=1).numbers
    assert parts == pytest.approx({"work": 0.055, "waiting": -0.014}, abs=0.001)
    assert [row["name"] for row in found.summary["regressions"]] == ["work"]


def test_a_gain_leads():
    found = au.compare(au.load(case("before")), au.load(case("mended")))
    assert_finding(found, "improvement", at=0, change=pytest.approx(0.31, abs=0.01))
    assert_finding(found, "stragglers_changed", before=[2], after=[])
    assert status(found) == 0 and len(found.figures()) == 2


@pytest.mark.slow
def test_the_command_fails_and_its_page_shows_the_parts(tmp_path):
    page = tmp_path / "out.html"
    arguments = ["compare", case("before"), case("all_slow"), "--check", "-o", page]
    assert CliRunner().invoke(main, list(map(str, arguments))).exit_code == 1
    assert "transfers" in page.read_text()


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ({}, {}, 0),
        ({}, {"steps": 7, "first": 1000}, 0),
        ({}, {"extra": {0: 3000, 1: 200}}, 0),
        ({}, {"extra": {11: 3000}}, 0),
        ({"extra": {9: 2000}}, {"extra": {9: 2400}}, 0),
        ({"extra": every(5, 100)}, {"extra": every(5, 100), "steps": 24}, 0),
        ({"extra": every(5, 100)}, {"extra": every(5, 100) | {9: 3000}}, 0),
        ({"extra": {0: 3000, 9: 3000}}, {"ms": 90}, 1),
        ({"extra": dict.fromkeys([3, 5, 12, 18], 900)}, {"ms": 90}, 1),
        ({"extra": every(10, 50)}, {"extra": every(10, 300)}, 1),
        ({}, {"extra": every(2, 20)}, 1),
        ({}, {"extra": dict.fromkeys(range(15, 20), 80)}, 1),
        ({"steps": 1}, {"steps": 1, "ms": 160}, 1),
        ({}, {"ranks": 8, "ms": 100}, 1),
        ({"steps": 1}, {"steps": 1}, 2),
        ({"steps": 2}, {"steps": 2, "ms": 88}, 2),
        ({"steps": 4, "scatter": 0.3}, {"steps": 4, "scatter": 0.3}, 2),
        ({}, {"ranks": 2}, 2),
        ({"extra": {9: 500}}, {"extra": {9: 5000}}, 2),
        ({}, {"extra": {5: 900, 16: 900}}, 2),
    ],
)
def test_the_check_of_timers(before, after, expected):
    assert status(au.compare(timers(**before), timers(**after, seed=1))) == expected


def test_a_dearer_chore_is_named_and_a_warm_up_is_blamed_on_no_operation():
    before = timers(40, extra=every(10, 50))
    found = au.compare(before, timers(40, extra=every(10, 300), seed=1))
    assert_finding(found, "chore_changed", after=pytest.approx(0.03, abs=0.001))
    assert list(assert_finding(found, "operations_changed").numbers) == ["save"]
    found = au.compare(timers(), timers(extra={0: 3000}, seed=1))
    assert keys(found)[:2] == ["no_regression", "overall"]
    assert not {"parts_changed", "operations_changed"} & set(keys(found))
    assert_finding(found, "steps_left_out", baseline=[], run=[0])


def test_a_slow_rank_sets_the_pace_where_waits_are_not_timed():
    rows = timer_rows()
    is_slowed = (rows["rank"] == 1) & (rows.op == "compute")
    slowed = rows.assign(duration_ms=rows.duration_ms * np.where(is_slowed, 1.5, 1))
    found = au.compare(au.load(rows), au.load(slowed))
    assert found.summary["change"] == pytest.approx(82 / 122 - 1, abs=0.01)


def test_a_timer_that_went_missing_is_no_gain():
    rows = timer_rows(extra=dict.fromkeys(range(20), 40))
    assert status(au.compare(au.load(rows), au.load(rows[rows.op != "compute"]))) == 2
    assert status(au.compare(au.load(rows), au.load(rows.replace({"save": "log"})))) == 0
    calls = au.load(rows[rows.op == "all_reduce"])
    assert status(au.compare(calls, calls)) == 2


DAMAGE = {
    "remove a rank": lambda rows, rng: rows[rows["rank"] != rng.integers(4)],
    "remove steps": lambda rows, rng: rows[rows.step.isin(rng.choice(20, 3))],
    "remove the work": lambda rows, rng: rows[rows.op != "compute"],
    "cut": lambda rows, rng: rows[: rng.integers(12, len(rows))],
    "duplicate": lambda rows, rng: rows.iloc[np.r_[: len(rows), rng.choice(len(rows), 3)]],
    "reorder": lambda rows, rng: rows.sample(frac=1, random_state=rng),
    "rename": lambda rows, rng: rows.replace({"compute": "forward", "all_reduce": "exchange"}),
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("damage", DAMAGE)
def test_no_damage_lets_a_slower_job_pass_or_fails_a_repeat(damage, seed):
    def damaged(ms):
        rows = timer_rows(ms=ms, seed=seed + 1)
        return au.load(DAMAGE[damage](rows, np.random.default_rng(seed)))

    assert status(au.compare(timers(), damaged(110))) != 0
    assert status(au.compare(timers(), damaged(80))) != 1


@pytest.fixture
def trace(write):
    def recorded(name, steps=6, *, other=1000, idle=100, matmuls=4, counted=True, **more):
        """Each step has matmuls of 1 ms, a softmax and a rest, in microseconds."""
        made = Trace(more.get("device", "NVIDIA H100"))
        for step in range(steps):
            start = made.now
            if counted:
                made.span(f"ProfilerStep#{step}", 1000 * matmuls + other + idle, "user_annotation")
            for call in range(matmuls):
                made.now = start + 1 + 1000 * call
                if more.get("shapes", True):
                    made.matmul(more.get("m", 4096), 4096, 4096, 990.0)
                else:
                    made.kernel("sm90_xmma_gemm_bf16", 990.0)
            made.now = start + 1000 * matmuls
            made.kernel("softmax_warp_forward", other - 10)
            made.now = start + 1000 * matmuls + other + idle
        return au.load(write(made.text(), f"{name}.json"))

    return recorded


@pytest.mark.parametrize(
    "kind", [{}, {"counted": False}, {"shapes": False}, {"counted": False, "shapes": False}]
)
def test_other_kernels_that_tripled_lead(trace, kind):
    before = trace("before", **kind)
    found = au.compare(before, trace("after", 12, other=3000, **kind))
    assert_finding(found, "regression", at=0, change=pytest.approx(5.1 / 7.1 - 1, abs=0.01))
    assert list(assert_finding(found, "parts_changed", at=1).numbers) == ["other kernels"]
    assert list(assert_finding(found, "kernels_changed", at=2).numbers) == ["softmax_warp_forward"]
    assert tables.operations(found).kernel[0] == "softmax_warp_forward"
    assert found.figures()["headline"].name == "step"
    assert status(au.compare(before, trace("repeat", 12, **kind))) == 0


@pytest.mark.parametrize("counted", [True, False])
def test_idle_time_alone_is_a_regression(trace, counted):
    found = au.compare(trace("a", counted=counted), trace("b", idle=3000, counted=counted))
    assert status(found) == 1
    assert list(assert_finding(found, "parts_changed").numbers) == ["idling"]
    assert_finding(found, "cause_grew", at=1, causes=["other"])


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ({}, {"matmuls": 8}, 1),
        ({}, {"shapes": False}, 0),
        ({}, {"counted": False}, 0),
        ({"steps": 1, "matmuls": 20}, {"steps": 1, "matmuls": 20}, 0),
        ({"steps": 1}, {"steps": 1}, 2),
        ({"steps": 1, "matmuls": 20, "idle": 9e4}, {"steps": 1, "matmuls": 20, "idle": 9e4}, 2),
        ({"counted": False, "idle": 5000}, {"counted": False, "other": 3000}, 1),
        ({}, {"device": "NVIDIA A100"}, 2),
        ({}, {"device": "NVIDIA A100", "other": 9000}, 2),
        ({}, {"m": 512}, 2),
    ],
)
def test_the_check_of_traces(trace, before, after, expected):
    assert status(au.compare(trace("before", **before), trace("after", **after))) == expected


def test_traces_from_the_cpu_are_compared_if_they_have_steps(trace):
    job, no_steps = au.load("slow-rank"), au.load("gpt2-trace")
    assert status(au.compare(job, job)) == 0
    assert status(au.compare(job, trace("gpu"))) == 2
    found = au.compare(no_steps, no_steps)
    assert (status(found), found.summary["change"], found.figures()) == (2, None, {})


def test_padded_shapes_are_paired_whatever_the_length(write):
    before = au.load(write(gpt2_head().text(), "before.json"))
    after = au.load(write(gpt2_head(50304, 900, calls=8).text(), "after.json"))
    found = au.compare(before, after)
    assert found.summary["job"]["saving"] == pytest.approx(4 * (6600 - 900) * 1e-6)
    assert_finding(found, "changed_sizes", sizes={50257: 50304}, saving=pytest.approx(0.0228))
    assert keys(found)[0] == "improvement" and "matmuls_changed" in keys(found)
    assert found.summary["unmatched"] == []
    assert (status(found), status(au.compare(after, before))) == (0, 1)
    assert "matmuls_unchanged" in keys(au.compare(before, before))
