"""What the median of warm requests must not hide from --check. All requests are simulated."""

import numpy as np
import pandas as pd
import pytest
from samples import assert_finding, keys
from simulate_changes import status
from simulate_requests import jmeter, queued, scattered

import analysis_utils as au

PLACE = np.arange(200)


def compared(before, after):
    return au.compare(au.load(pd.DataFrame(before)), au.load(pd.DataFrame(after)))


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"latency": scattered(80)}, {"latency": scattered(130)}),
        ({"latency": scattered(80)}, {"latency_ms": scattered(130)}),
        ({"latency": scattered(8e4)}, {"latency": scattered(13e4)}),
        ({"latency": scattered(8).round()}, {"latency": scattered(13)}),
    ],
)
def test_one_guess_of_the_unit_holds_for_both_runs(before, after):
    found = compared(before, after)
    assert (status(found), found.summary["change"]) == (1, pytest.approx(-5 / 13, abs=0.02))
    assert compared(after, before).summary["change"] == pytest.approx(5 / 8, abs=0.04)


def test_runs_that_may_differ_in_their_units_never_pass():
    assert status(compared({"latency": scattered(80)}, {"latency": scattered(0.13)})) == 2
    assert status(compared({"latency": scattered(80)}, {"latency_ms": scattered(80)})) == 2


def test_jmeters_times_are_in_ms():
    found = compared(jmeter(3), jmeter(12))
    assert (status(found), found.summary["change"]) == (1, pytest.approx(-0.75))
    (rounding,) = compared(jmeter(3), jmeter(3)).unjudged
    assert "digits" in rounding.remedy


def with_cold(is_cold, ms=800):
    return {"latency_ms": np.where(is_cold, scattered(ms), scattered(100)), "cold": is_cold}


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        (with_cold(PLACE == 0), with_cold(PLACE % 4 == 0), 1),
        (with_cold(PLACE == 0), with_cold(PLACE < 50), 1),
        (with_cold(PLACE % 4 == 0), with_cold(PLACE % 4 == 0, 3000), 2),
        (with_cold(PLACE % 4 == 0), with_cold(PLACE % 4 == 1), 0),
        (with_cold(PLACE % 4 == 0), with_cold(PLACE == 0), 0),
        (with_cold(PLACE == 0), with_cold(PLACE % 4 == 0, 101), 0),
    ],
)
def test_cold_requests_are_compared_too(before, after, expected):
    assert status(compared(before, after)) == expected


def test_a_broken_keep_alive_is_a_regression():
    before, after = (
        {"connect_ms": connects * scattered(300), "server_ms": scattered(100)}
        for connects in (PLACE == 0, PLACE % 5 < 3)
    )
    loss = {"all requests": pytest.approx(1 - 100 / 280, abs=0.02)}
    assert_finding(compared(before, after), "more_cold", at=0, loss=loss)


@pytest.mark.parametrize(
    ("column", "good", "bad", "expected"),
    [
        ("grpc_code", 0, 14, 1),
        ("finish_reason", "stop", "abort", 1),
        ("exception", "", "ReadTimeout", 1),
        ("result", "ok", "error", 1),
        ("timed_out", "False", "True", 1),
        ("verdict", "fine", "E7", 2),
        ("rc", 0, 9, 2),
        ("output_tokens", 100, 0, 2),
    ],
)
@pytest.mark.parametrize("share", [0.3, 0.9])
def test_requests_that_fail_at_once_never_pass(column, good, bad, expected, share):
    is_bad = 10 * share > PLACE % 10
    after = {"latency_ms": np.where(is_bad, 5, scattered(500)), column: np.where(is_bad, bad, good)}
    assert status(compared({"latency_ms": scattered(500), column: good}, after)) == expected


@pytest.mark.parametrize("share_before", [0, 0.1])
def test_an_unknown_outcome_that_became_the_group_never_passes(share_before):
    before, after = (
        {
            "latency_ms": scattered(1) * np.where(is_bad, 900, 500),
            "verdict": np.where(is_bad, "E7", "fine"),
        }
        for is_bad in (10 * share_before > PLACE % 10, PLACE % 10 < 5)
    )
    found = compared(before, after)
    assert status(found) == 2 and "fine" in set(found.groups.name)


def test_a_later_first_token_or_a_longer_tail_is_a_regression():
    decoding = scattered(3000)
    before, after = (
        {"ttft_ms": scattered(ms), "latency_ms": decoding + ms, "output_tokens": 100}
        for ms in (50, 120)
    )
    found = compared(before, after)
    assert_finding(found, "slower_aspect", at=0, ratio={"first_token": pytest.approx(2.4, abs=0.1)})
    gain = compared(after, before)
    assert (status(found), status(gain)) == (1, 0) and "faster_aspect" in keys(gain)
    tail = {"latency_ms": decoding * np.where(PLACE % 5 == 0, 1.8, 1)}
    assert status(compared({"latency_ms": decoding}, tail)) == 1


def test_a_group_is_not_called_a_row():
    seconds = scattered(500)
    found = compared({"latency_ms": seconds}, {"latency_ms": 1.025 * seconds})
    assert found.groups.slower.tolist() == [1] and keys(found) == ["no_regression", "overall"]


@pytest.mark.parametrize(("start", "factor"), [(261, 1.6), (150, 2), (150, 1.3), (210, 1.3)])
def test_a_server_that_slows_down_on_the_way_is_no_queue(start, factor):
    rng, place = np.random.default_rng(0), np.arange(300)
    steady, noise = rng.lognormal(5, 0.15, (2, 300))
    after = {"latency_ms": noise * np.where(place >= start, factor, 1)}
    for before in (steady, steady * np.where(place < 60, 1.5, 1), 150 * queued(rng, 300, 0.5, 0.1)):
        found = compared({"latency_ms": before}, after)
        assert status(found) != 0 and any("slow down" in part.what for part in found.unjudged)


def test_a_queue_in_the_new_run_alone_never_passes():
    rng = np.random.default_rng(0)
    before, after = rng.lognormal(0, 0.15, 300), queued(rng, 300, 0.5, 0.15)
    assert status(compared({"latency_s": before}, {"latency_s": after})) != 0


def test_a_queue_that_slows_down_late_does_not_pass_by_its_early_requests():
    before = queued(np.random.default_rng(0), 300, 0.8, 0.15)
    after = before * np.where(np.arange(300) >= 200, 2, 1)
    assert status(compared({"latency_s": before}, {"latency_s": after})) != 0


def k6(path, failed):
    lines = ["metric_name,timestamp,metric_value,check,status"]
    for i, ms in enumerate(scattered(100)):
        lines += [f"http_req_duration,{i},{ms},,200", f"checks,{i},{int(i >= failed)},has a body,"]
    path.write_text("\n".join(lines) + "\n")
    return au.load(path)


@pytest.mark.parametrize(
    ("before", "after", "expected"), [(0, 80, 2), (10, 80, 2), (0, 0, 0), (10, 11, 0), (80, 0, 0)]
)
def test_more_of_k6s_checks_fail(tmp_path, before, after, expected):
    old, new = k6(tmp_path / "old.csv", before), k6(tmp_path / "new.csv", after)
    assert status(au.compare(old, new)) == expected
    shares = [part.share for part in au.analyse(new).unjudged if "checks" in part.what]
    assert shares == ([after / 200] if after else [])
