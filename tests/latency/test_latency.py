import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import assert_finding, keys, shared

import analysis_utils as au
from analysis_utils.latency import statistics

REQUESTS = [
    {
        "id": i,
        "gpu": "ab"[i % 2],
        "queue_ms": 10.5 + i,
        "decode_ms": 200 * (1 + i % 2),
        "status": 200,
    }
    for i in range(20)
]


def lines(requests):
    return "".join(json.dumps(request) + "\n" for request in requests)


def analysed(samples):
    table = pd.concat(pd.DataFrame({"group": name, "seconds": s}) for name, s in samples.items())
    return au.analyse(au.Run("latency", table.assign(cold=False, failed=False).reset_index()))


@pytest.mark.parametrize("run", ["inference-latency", "seeds/inference-latency.txt"])
def test_the_seed(run):
    analysis = au.analyse(au.load(shared(run) if "/" in run else run), price="l40s=3.6")
    found = analysis.summary
    groups = found["groups"]
    assert [(g["name"], g["count"]) for g in groups] == [
        ("l40s", 9),
        ("a100-80gb", 9),
        ("a100-40gb", 9),
    ]
    assert [g["median_seconds"] for g in groups] == pytest.approx([3.72, 4.29, 4.38], abs=0.005)
    assert all(pair["differs"] for pair in found["pairs"])
    assert_finding(analysis, "gap_phase", at=1, phase="FirstResponseByte")
    assert (found["cold"], groups[0]["p90"], groups[1]["cost_per_thousand"]) == (3, None, None)
    assert groups[0]["cost_per_thousand"] == pytest.approx(groups[0]["mean_seconds"])


@pytest.mark.parametrize(
    "text",
    [
        lines(REQUESTS),
        "Some page text\n" + lines(REQUESTS) + '{"id": 20, "gp',
        json.dumps(REQUESTS),
        lines({key: str(value) for key, value in request.items()} for request in REQUESTS),
        json.dumps({"run": 1, "requests": REQUESTS}, indent=1),
        pd.DataFrame(REQUESTS).to_csv(index=False),
        pd.DataFrame(REQUESTS).to_csv(index=False, sep=";", decimal=","),
    ],
    ids=["lines", "page", "array", "quoted", "wrapped", "csv", "european"],
)
def test_every_form_gives_the_same_table(write, text):
    run = au.load(write(text))
    assert run.table.group.tolist() == list("ab" * 10)
    assert run.table.seconds.tolist() == pytest.approx(
        [(r["queue_ms"] + r["decode_ms"]) / 1e3 for r in REQUESTS]
    )
    assert any("line 22: truncated" in note for note in run.notes) == text.endswith('"gp')


def test_an_array_keeps_its_lines_and_braces_in_names(write):
    for name in ("a", "a},{b"):
        table = au.load(write(json.dumps([{"gpu": name, "latency_ms": 5}] * 2, indent=1))).table
        assert (table.line.tolist(), set(table.group)) == ([2, 6], {name})


def test_detection_can_be_overridden(write):
    path = write(lines(request | {"zone": 1, "x": 7} for request in REQUESTS))
    table = au.load(path, group="zone", phases="x", unit="us").table
    assert (set(table.group), table.seconds.tolist()) == ({"1"}, pytest.approx([7e-6] * 20))
    with pytest.raises(au.InputError, match="no column gpus"):
        au.load(path, group="gpus")
    with pytest.raises(au.InputError, match="no group c to price"):
        au.analyse(au.load(path), price={"c": 1})


def test_a_total_is_not_added_to_its_phases(write):
    table = au.load(write("timestamp,total_s,ttft_s\n1700000000,2.0,0.5\n")).table
    assert table.loc[0, ["seconds", "phase ttft_s", "phase other"]].tolist() == [2, 0.5, 1.5]


@pytest.mark.parametrize("failure", [{"status": 503}, {"error": "timeout"}, {"decode_ms": None}])
def test_failures_are_counted_and_kept_out(write, failure):
    found = au.analyse(au.load(write(lines([*REQUESTS, REQUESTS[0] | failure])))).summary
    assert (found["rows"], found["failed"], found["groups"][0]["count"]) == (21, 1, 10)


def test_curl_times_are_cumulative(write):
    times = {"namelookup": 0.01, "connect": 0.03, "appconnect": 0, "pretransfer": 0.04}
    times |= {"redirect": 0, "starttransfer": 0.5, "total": 0.6}
    request = {f"time_{name}": value for name, value in times.items()}
    request |= {"url": "u", "num_connects": 1, "exitcode": 0, "http_code": 200, "errormsg": None}
    run = au.load(write(json.dumps(request) * 6 + json.dumps(request | {"exitcode": 28})))
    assert run.table.filter(like="phase").iloc[0].tolist() == pytest.approx(
        [0.01, 0.02, 0, 0.01, 0.46, 0.1]
    )
    found = au.analyse(run).summary
    assert (found["groups"][0]["median_seconds"], found["cold"], found["failed"]) == (0.6, 6, 1)


def test_hey(write):
    text = (
        "response-time,DNS+dialup,DNS,Request-write,Response-delay,Response-read,status-code,offset\n"
        "0.0400,0.0000,0.0000,0.0000,0.0300,0.0100,200,0.0600\n"
        "0.0500,0.0100,0.0040,0.0000,0.0300,0.0100,200,0.0004\n"
        "0.0010,0.0000,0.0000,0.0000,0.0010,0.0000,500,0.1000\n"
    )
    table = au.load(write(text)).table
    assert table[["line", "cold", "failed"]].to_numpy().tolist() == [
        [3, 1, 0],
        [2, 0, 0],
        [4, 0, 1],
    ]
    assert table.filter(like="phase").sum(axis=1).tolist() == pytest.approx([0.05, 0.04, 0.001])


def test_gemm_timings_are_not_taken_for_requests(write):
    with pytest.raises(au.InputError, match="has no column k"):
        au.load(write("m,n,time_us\n8,8,1.5\n"))


@pytest.mark.slow
def test_identical_groups_seldom_differ_and_the_stated_difference_shows():
    rng, false, shown, covered = np.random.default_rng(0), [], [], []
    for _ in range(100):
        a, b, c = rng.lognormal(0, 0.2, (3, 40))
        same = analysed({"a": a, "b": b, "c": c})
        false.append(same.pairs.differs.any())
        covered += (same.groups.low.le(1) & same.groups.high.ge(1)).tolist()
        slower = analysed({"a": a, "b": b * (1 + same.pairs.detectable.mean()), "c": c})
        shown.append(slower.pairs.query("faster == 'a' and slower == 'b'").differs.any())
    assert np.mean(false) <= 0.08
    assert 0.93 <= np.mean(covered) <= 0.99
    assert 0.7 <= np.mean(shown) <= 0.95
    assert keys(analysed({"a": a, "b": a}))[0] == "no_difference"


def test_drift():
    noise = np.random.default_rng(0).lognormal(0, 0.02, (2, 300))
    drift = analysed({"flat": noise[0], "up": noise[1] * np.geomspace(1, 1.2, 300)}).drift
    assert drift.drifts.tolist() == [False, True]
    assert drift.change[1] == pytest.approx(0.2, abs=0.02)


@pytest.mark.slow
@given(st.lists(st.floats(1e-6, 1e4), min_size=1, max_size=50))
def test_any_sample_gives_only_what_it_bears(seconds):
    found = analysed({"a": seconds, "b": seconds[::2]}).summary
    json.dumps(found, allow_nan=False)
    for group in found["groups"]:
        assert (group["p90"] is None) == (group["count"] < 36 == statistics.fewest_for(90))
        assert (group["low"] is None) == (group["count"] < 6)
        assert group["low"] is None or group["low"] <= group["median_seconds"] <= group["high"]


@pytest.mark.parametrize(
    "text",
    [
        "gpu,latency\na,1500 ms\nb,2.5s\n",
        "gpu,latency\n,ms\na,1500\nb,2500\n",
        '{"gpu": "a", "latency_us": "1.5s"}\n{"gpu": "b", "latency_us": 2500000}',
    ],
)
def test_units_in_the_cells_or_in_a_row_of_their_own(write, text):
    assert au.load(write(text)).table.seconds.tolist() == pytest.approx([1.5, 2.5])


def test_requests_as_parquet_or_a_dataframe(write):
    frame = pd.DataFrame({"gpu": ["a", "b"], "latency_ms": [1500, 2500]})
    for run in (frame, write(frame.to_parquet())):
        assert au.load(run).table[["group", "seconds"]].values.tolist() == [["a", 1.5], ["b", 2.5]]
