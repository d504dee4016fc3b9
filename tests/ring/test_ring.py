import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import assert_finding, keys, shared

import analysis_utils as au
from analysis_utils.files.sources import Source
from analysis_utils.ring import read
from analysis_utils.ring.simulate import simulate

both_ways = pytest.mark.parametrize("direction", [1, -1])


def origins(run, **options):
    found = au.analyse(run, **options).summary["origins"]
    return {(origin["kind"], origin["sender"]) for origin in found if origin["kind"] != "one_off"}


def parse(text, name="waits.json"):
    return read.read([Source(Path(name), text.encode())])


@pytest.mark.parametrize("run", ["ring-waits", "seeds/ring-waits.txt"])
def test_the_seed(run):
    analysis = au.analyse(au.load(shared(run) if "/" in run else run))
    found = analysis.summary
    assert found["spikes"] == [
        {"rank": 0, "phase": "bwd", "buffer": "dkv", "step": 128, "seconds": 0.00021},
        {"rank": 0, "phase": "bwd", "buffer": "dkv", "step": 96, "seconds": 0.0001},
    ]
    assert (found["rows"], found["stragglers"]) == (100, [])
    assert (found["resolution_seconds"], found["typical_seconds"]) == (1e-5, 2e-5)
    assert found["spike_share"] == pytest.approx(310 / 2270)
    assert found["missing"]["steps"][0]["steps"] == list(range(94))
    assert keys(analysis)[:2] == ["spikes", "cannot_tell"]


@given(
    st.dictionaries(
        st.tuples(st.integers(0, 999), st.integers(0, 999)), st.integers(0, 10**6), min_size=1
    ),
    st.sampled_from([("second", 1), ("ms", 1e-3), ("microseconds", 1e-6)]),
    st.sampled_from([None, 2]),
    st.integers(0, 4),
)
def test_any_profile_is_read_back(waits, unit, indent, width):
    entries = {
        f"rank_{r}_my_fwd_wait_time_k_v_step_{s:0{width}}({unit[0]})": v
        for (r, s), v in waits.items()
    }
    table, notes, context = parse(
        json.dumps({"host": "a:b"} | entries | {"total": 5}, indent=indent)
    )
    assert list(zip(table["rank"], table.step, strict=True)) == list(waits)
    assert table.seconds.tolist() == pytest.approx([value * unit[1] for value in waits.values()])
    assert (set(table.phase), set(table.buffer)) == ({"my_fwd"}, {"k_v"})
    assert context["other_keys"] == {"host": "a:b", "total": 5}
    assert "host and total" in notes[0]


@pytest.mark.parametrize("cut", [2, 9, 20])
def test_a_cut_line_is_dropped_with_a_note(cut):
    text = "".join(f'"rank_0_fwd_wait_time_kv_step_{i}(second)": 0.00021,\n' for i in range(3))
    table, notes, _ = parse(text[: -2 - cut])
    assert table.seconds.tolist() == [0.00021] * 2
    assert "line 3: truncated" in notes[0]


def test_an_unknown_unit_is_refused():
    with pytest.raises(au.InputError, match=r"line 2: .*no known unit"):
        parse('{\n"rank_0_fwd_wait_time_kv_step_1(ticks)": 5}')


def test_a_folder_with_a_file_for_each_rank(write, tmp_path):
    table = simulate(8, 32, slow_ranks={5: 1e-3}).table
    for rank, own in table[table["rank"] != 1].groupby("rank"):
        entries = {
            f"fwd_wait_time_kv_step_{row.step}(ms)": row.seconds * 1e3 for row in own.itertuples()
        }
        write(json.dumps(entries), f"profile/rank{rank}.json")
    found = au.analyse(au.load(tmp_path / "profile")).summary
    assert (found["stragglers"], found["missing"]["ranks"]) == ([5], [1])


@both_ways
@pytest.mark.parametrize(("ranks", "steps"), [(4, 32), (16, 64), (128, 128)])
@pytest.mark.parametrize("jitter", [0, 0.01, 0.05])
def test_a_straggler_is_named_and_a_healthy_ring_is_not(ranks, steps, jitter, direction):
    settings = {"direction": direction, "jitter": jitter}
    assert origins(simulate(ranks, steps, **settings)) == set()
    for slow in (0, ranks - 1):
        # The successor waits most, and the straggler least.
        kind = "straggler" if steps > ranks else "straggler_or_link"
        assert origins(simulate(ranks, steps, slow_ranks={slow: 1e-3}, **settings)) == {
            (kind, slow)
        }


@both_ways
def test_a_slow_link_is_no_straggler(direction):
    run = simulate(16, 64, slow_links={6: 1.5e-3}, direction=direction)
    assert origins(run) == {("slow_link", 6)}
    assert au.analyse(run).stragglers == []


@both_ways
def test_slow_links_between_nodes(direction):
    senders = range(3 if direction > 0 else 0, 32, 4)
    run = simulate(32, 32, slow_links=dict.fromkeys(senders, 1.5e-3), direction=direction)
    assert origins(run) == {("slow_link", sender) for sender in senders}
    for per_node, between in [(4, True), (8, False)]:
        analysis = au.analyse(run, ranks_per_node=per_node)
        assert_finding(analysis, "slow_link", at=0, links=8, between_nodes=between)


def test_the_regression_separates_step_rank_and_boundary():
    run = simulate(64, 32, jitter=0)
    extra = 1e-4 * (run.table["rank"] % 8 == 0) + 5e-4 * (run.table.step == 7)
    run = replace(run, table=run.table.assign(seconds=run.table.seconds + extra))
    effects = au.analyse(run).summary["effects"]["fwd"]
    assert [end["seconds"] for end in effects["node_ends"]] == pytest.approx([1e-4, 0], abs=2e-6)
    shares = effects["variance_shares"]
    assert shares == pytest.approx(
        {"step": 0.87, "node_boundary": 0.13, "rank": 0, "rest": 0}, abs=0.01
    )


@pytest.mark.parametrize("seconds", [0.0, 2e-5])
def test_equal_waits(seconds):
    run = simulate(32, 8)
    found = au.analyse(replace(run, table=run.table.assign(seconds=seconds))).summary
    assert (found["spikes"], found["origins"]) == ([], [])
    json.dumps(found, allow_nan=False)


def test_longer_waits_at_each_nodes_first_rank_are_no_all_clear(write):
    def waits(extra):
        noise = np.random.default_rng(0)
        cells = {
            f"rank_{rank}_{phase}_wait_time_kv_step_{step:03}(second)": round(
                usual + extra * (phase == "fwd" and rank % 4 == 0) + noise.normal(0, 2e-4), 6
            )
            for rank in range(16)
            for phase, usual in (("fwd", 0.001), ("bwd", 0.006))
            for step in range(15)
        }
        return au.analyse(au.load(write(json.dumps(cells, indent=0))), ranks_per_node=4)

    slow = waits(0.002)
    assert "no_straggler" not in keys(slow) and "node_boundary" not in keys(waits(0))
    assert_finding(slow, "node_boundary", phase="fwd", seconds=pytest.approx(0.002, rel=0.1))
