"""What is compared with what, and when "no difference" is earned. All requests are simulated."""

import gzip
import json

import numpy as np
import pandas as pd
import pytest
from samples import FIXTURES, assert_finding, keys
from simulate_requests import apart, in_trials, in_turns, independent, jumping, rising

import analysis_utils as au

SERVING = FIXTURES / "serving"


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def analyse(run, price=None, **options):
    return au.analyse(au.load(run, **options), price=price)


def gaps(analysis):
    return [part.what for part in analysis.unjudged if part.is_important]


def test_overlapping_columns_are_not_added():
    analysis = analyse(SERVING / "two_totals.csv")
    assert analysis.groups.median_seconds.tolist() == pytest.approx([3.45, 5.47], abs=0.005)
    assert_finding(analysis, "gap_phase", at=1, phase="prefill_s")


@pytest.mark.parametrize(
    ("columns", "is_sure"),
    [
        ({"ttft_s": "a", "decode_s": "b"}, True),
        ({"ttft_s": "a", "prefill_s": "0.9 * a", "decode_s": "b"}, True),
        ({"ttft_s": "a", "client_latency_s": "a + b"}, True),
        ({"ttft_s": "a", "generation_s": "a + 3"}, True),
        ({"x_s": "a", "y_s": "b", "z_s": "a + b"}, True),
        ({"queue_s": "a", "y_s": "b"}, True),
        ({"prefill_s": "a", "decode_s": "b", "inference_s": "a + b"}, True),
        ({"x_s": "a", "y_s": "a + b"}, False),
    ],
)
def test_each_second_of_a_request_counts_once(rng, columns, is_sure):
    parts = pd.DataFrame({"a": independent(rng, 60), "b": 3 * independent(rng, 60, 0.05)})
    table = pd.DataFrame({name: parts.eval(formula) for name, formula in columns.items()})
    analysis = analyse(table)
    assert analysis.groups.median_seconds[0] == pytest.approx(4, abs=0.15)
    assert gaps(analysis) == ([] if is_sure else ["the time in x_s"])


def test_phases_that_grow_together_are_still_added(rng):
    load = independent(rng, 60)
    table = au.load(pd.DataFrame({"queue_s": load, "compute_s": 1.2 * load})).table
    assert table.seconds.tolist() == pytest.approx(2.2 * load)


@pytest.mark.parametrize("name", ["trial", "run", "repeat_id"])
def test_a_shared_shift_hides_no_difference(name):
    table = pd.read_csv(SERVING / "shared_shift.csv").rename(columns={"trial": name})
    (pair,) = analyse(table).summary["pairs"]
    assert (pair["faster"], pair["within"], pair["differs"]) == ("cached", "trials", True)
    assert 1.6 < pair["low"] < 1.75 < pair["high"] < 1.9


def test_files_that_each_hold_both_groups_are_trials(write):
    for trial, rows in pd.read_csv(SERVING / "shared_shift.csv").groupby("trial"):
        path = write(rows.drop(columns="trial").to_csv(index=False), f"all/{trial}.csv")
    (pair,) = analyse(path.parent).summary["pairs"]
    assert (pair["within"], pair["ratio"]) == ("trials", pytest.approx(1.75, abs=0.05))


def test_a_request_that_was_logged_twice_counts_once(rng):
    table = pd.DataFrame({"request_id": range(40), "latency_s": independent(rng, 40)})
    run = au.load(pd.concat([table, table.tail(15)]))
    assert run.table.seconds.tolist() == table.latency_s.tolist()


def test_the_winner_of_every_trial_is_fastest_though_it_ran_in_the_slow_ones(rng):
    cells = [("a", 1, 1.0, 5), ("b", 1, 1.3, 40), ("a", 2, 3.0, 40), ("b", 2, 3.9, 5)]
    table = pd.concat(
        pd.DataFrame({"gpu": gpu, "trial": trial, "latency_s": level * independent(rng, n, 0.02)})
        for gpu, trial, level, n in cells
    )
    analysis = analyse(table)
    assert (analysis.leaders, analysis.groups.name[0]) == (["a"], "a")
    assert analysis.pairs.ratio[0] == pytest.approx(1.3, abs=0.03)


@pytest.mark.parametrize("is_interleaved", [True, False])
def test_one_groups_drift_hides_no_larger_gap(rng, is_interleaved):
    table = apart(np.linspace(1, 1.5, 300), np.full(300, 2.0))
    table["latency_s"] *= independent(rng, 600, 0.03)
    if is_interleaved:
        table = table.iloc[np.argsort(table.index % 300, kind="stable")]
    analysis = analyse(table)
    assert (keys(analysis)[0], analysis.leaders) == ("fastest", ["a"])
    assert analysis.pairs.ratio[0] == pytest.approx(1.6, abs=0.03)


@pytest.mark.parametrize("turn", [1, 50, 100, 300])
@pytest.mark.parametrize("level", [rising, jumping])
def test_going_second_under_a_shared_drift_is_not_slower(rng, level, turn):
    if level is jumping and turn == 300:
        turn = 150  # with one turn each, a jump between them cannot be told from a gap
    assert not analyse(in_turns(rng, 300, 1, level, turn, 0.01)).pairs.differs[0]


def test_a_sudden_change_is_drift(rng):
    seconds = jumping(np.linspace(0, 1, 200)) * independent(rng, 200, 0.05)
    (found,) = analyse(pd.DataFrame({"latency_s": seconds})).summary["drift"]
    assert found["drifts"] and [found["change"], found["at"]] == pytest.approx([0.5, 0.4], abs=0.03)


@pytest.mark.parametrize(
    "clock",
    [
        lambda seconds: {"timestamp": seconds},
        lambda seconds: {"time": seconds * 1000},
        lambda seconds: {"start_s": seconds - seconds.min()},
        lambda seconds: {"sent_at": pd.to_datetime(seconds, unit="s")},
        lambda seconds: {"time": pd.to_datetime(seconds, unit="s").dt.strftime("%FT%TZ")},
        lambda seconds: {"request_id": seconds - seconds.min()},
    ],
)
def test_rows_are_put_in_the_order_of_their_clock(write, clock):
    table = pd.read_csv(SERVING / "sorted_by_latency.csv")
    table = table.assign(**clock(table.pop("timestamp")))
    for run in (table, write(table.to_csv(index=False))):
        analysis = analyse(run)
        assert keys(analysis) == ["median", "no_drift"]
        assert analysis.groups.median_seconds[0] == pytest.approx(0.104, abs=0.001)


def test_sorted_rows_with_no_clock_show_no_drift():
    analysis = analyse(pd.read_csv(SERVING / "sorted_by_latency.csv").drop(columns="timestamp"))
    assert (keys(analysis), gaps(analysis)) == (["median"], ["the order of the requests"])


def test_a_concurrent_run_is_priced_by_its_duration():
    groups = analyse(SERVING / "vllm_concurrent.json", price="all requests=3.6").groups
    assert groups.cost_per_thousand[0] == pytest.approx(1.6 / 96)


@pytest.mark.parametrize(
    ("columns", "cost"),
    [
        ({"timestamp": 1.79e9 + np.arange(800) / 16}, 1 / 16),
        ({"timestamp": 1.79e9 + np.arange(800) // 16}, 1 / 16),
        ({"timestamp": 1.79e9 + np.arange(800) // 2}, 0.5),
        ({"timestamp": 1.79e9 + np.arange(800) * 10}, 0.5),
        ({"concurrency": 8, "status": 200}, 1 / 16),
        ({}, 0.5),
    ],
)
def test_a_table_is_priced_by_the_time_that_it_kept_the_machine_busy(columns, cost):
    table = pd.DataFrame({"latency_s": [0.5] * 800} | columns)
    groups = analyse(table, price="all requests=3.6").groups
    assert groups.cost_per_thousand[0] == pytest.approx(cost, rel=0.02)
    assert groups.concurrency.isna()[0] == (not columns)


def test_guidellms_warm_up_and_cancelled_requests(write):
    path = SERVING / "guidellm_time_limit.json.gz"
    found = analyse(path).summary
    assert [found[key] for key in ("failed", "cold", "cut_off", "unjudged")] == [0, 60, 16, []]
    assert found["groups"][0]["count"] == 140
    first_tokens = analyse(path, phases="time_to_first_token_ms").groups
    assert first_tokens.median_seconds[0] == pytest.approx(0.05, abs=0.002)

    report = json.loads(gzip.decompress(path.read_bytes()))
    for request in report["benchmarks"][0]["requests"]["incomplete"]:
        request["request_start_time"] -= 20
    (overdue,) = analyse(write(json.dumps(report))).unjudged
    assert overdue.is_important and overdue.share == pytest.approx(16 / 216)


def test_a_healthy_run_gets_its_all_clear(rng):
    table = apart(independent(rng, 200), independent(rng, 200)).assign(status=200)
    table.loc[5, "status"] = 500
    analysis = analyse(table)
    assert (keys(analysis), gaps(analysis)) == (["no_difference", "no_drift", "unjudged"], [])


@pytest.mark.parametrize(
    ("more", "what"),
    [
        ({"gpu": "c", "latency_s": [9.0] * 3, "status": 200}, "the speed of c"),
        ({"gpu": "c", "latency_s": [9.0] * 3, "status": 500}, "the speed of c"),
        ({"gpu": "b", "latency_s": [9.0] * 15, "status": 504}, "15 failed requests"),
    ],
)
def test_what_could_not_be_compared_bars_the_all_clear(rng, more, what):
    table = apart(independent(rng, 200), independent(rng, 200)).assign(status=200)
    analysis = analyse(pd.concat([table, pd.DataFrame(more)]))
    assert_finding(analysis, "cannot_tell", at=0, withheld="no_difference")
    assert gaps(analysis)[0] == what and what in analysis.change.html()
    assert analysis.headline().title == analysis.conclusions[0].title


def test_a_wide_interval_earns_no_all_clear(rng):
    analysis = analyse(apart(independent(rng, 8, 0.5), independent(rng, 8, 0.5)))
    assert keys(analysis)[0] == "cannot_tell" and not analysis.pairs.alike[0]


def test_equal_medians_do_not_excuse_a_slow_tail(rng):
    stalls = np.where(rng.random(300) < 0.08, 10, 1)
    analysis = analyse(apart(independent(rng, 300), stalls * independent(rng, 300)))
    assert_finding(
        analysis, "slow_tail", at=0, slow_share=pytest.approx({"b": 0.08, "a": 0}, abs=0.03)
    )


DAMAGE = {
    "remove some rows": lambda t, rng: t.sample(
        frac=rng.uniform(0.1, 0.9), random_state=rng
    ).sort_index(),
    "remove most of b": lambda t, rng: t.drop(t.index[t.gpu == "b"][rng.integers(1, 9) :]),
    "cut": lambda t, rng: t.head(rng.integers(2, len(t))),
    "duplicate": lambda t, rng: pd.concat([t, t.tail(rng.integers(1, len(t)))]),
    "shuffle": lambda t, rng: t.sample(frac=1, random_state=rng),
    "sort": lambda t, rng: t.sort_values("latency_s", ascending=rng.random() < 0.5),
    "sort each group": lambda t, rng: t.sort_values(["gpu", "latency_s"]),
    "rename": lambda t, rng: t.rename(columns={"trial": "t_id", "timestamp": "x_id"}),
    "time out": lambda t, rng: t.assign(
        status=np.where(t.latency_s > t.latency_s.median(), 504, 200)
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("seed", range(4))
def test_damage_never_clears_a_slow_group_or_blames_the_fast_one(damage, seed):
    rng = np.random.default_rng(seed)
    turns = in_turns(rng, 60, 1.5, jumping)
    dated = turns.assign(timestamp=1.79e9 + turns.index)
    for table in (turns, dated, in_trials(rng, 4, 10, 1.5)):
        assert analyse(table).leaders == ["a"]
        analysis = analyse(DAMAGE[damage](table, rng), kind="latency")
        assert keys(analysis)[0] != "no_difference"
        assert "a" not in set(analysis.pairs.slower[analysis.pairs.differs])
