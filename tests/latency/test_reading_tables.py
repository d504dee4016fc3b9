"""Units, failures and columns that a table does not explain. All requests are simulated."""

import json
import shlex

import numpy as np
import pandas as pd
import pytest
from samples import FIXTURES, assert_finding, keys
from simulate_requests import jmeter, scattered

import analysis_utils as au

EVERY_THIRD = np.arange(200) % 3 == 0


def analyse(run, **options):
    return au.analyse(au.load(run, **options))


def medians(analysis):
    return analysis.groups.set_index("name").median_seconds.to_dict()


def near(**seconds):
    return pytest.approx(seconds, rel=0.03)


def gaps(analysis):
    return [part.what for part in analysis.unjudged if part.is_important]


def folder(write, **tables):
    paths = [write(pd.DataFrame(t).to_csv(index=False), f"all/{n}") for n, t in tables.items()]
    return paths[0].parent


@pytest.mark.parametrize("other", ["latency", "latency_ms"])
def test_one_guess_of_the_unit_holds_for_all_files(write, other):
    found = analyse(folder(write, a={"latency": scattered(80)}, b={other: scattered(130)}))
    assert medians(found) == near(a=0.08, b=0.13)
    assert gaps(found) == ([] if other == "latency" else ["the unit of the times"])


def test_jmeters_times_are_in_ms_and_their_rounding_is_in_each_interval(write):
    found = analyse(write(jmeter(3).to_csv(index=False)))
    assert found.groups.loc[0, ["low", "median_seconds", "high"]].tolist() == pytest.approx(
        [0.0025, 0.003, 0.0035]
    )
    assert found.drift.high[0] == pytest.approx(1 / 3, abs=0.01)


@pytest.mark.parametrize(
    ("column", "good", "bad"),
    [
        ("finish_reason", "stop", "error"),
        ("finish_reason", "length", "abort"),
        ("exception", "", "ConnectionResetError"),
        ("how", "fine", "httpx.ReadTimeout"),
        ("result", "ok", "error"),
        ("grpc_code", 0, 14),
        ("timed_out", False, True),
    ],
)
def test_failures_are_told_by_a_name_or_by_their_words(write, column, good, bad):
    table = pd.DataFrame({"latency_ms": scattered(500), column: np.where(EVERY_THIRD, bad, good)})
    for run in (table, write(table.to_csv(index=False))):
        found = analyse(run).summary
        assert (found["failed"], len(found["groups"])) == (67, 1)


def test_an_endpoint_or_a_prompt_called_error_has_not_failed():
    words = np.where(EVERY_THIRD, "error", "other")
    table = pd.DataFrame({"latency_ms": scattered(500), "endpoint": words, "prompt": words})
    assert analyse(table).summary["failed"] == 0


@pytest.mark.parametrize(
    ("column", "good", "bad"),
    [("verdict", "fine", "E7"), ("why", "", "boom"), ("rc", 0, 9), ("output_tokens", 100, 0)],
)
def test_quick_requests_with_a_mark_that_we_do_not_know_are_not_judged(column, good, bad):
    is_bad = (np.arange(200) % 2 == 1) & (np.arange(200) % 10 < 7)
    seconds = np.where(is_bad, 5, scattered(500))
    table = pd.DataFrame(
        {"gpu": ["a", "b"] * 100, "latency_ms": seconds, column: np.where(is_bad, bad, good)}
    )
    found = analyse(table)
    assert (found.summary["suspect"], keys(found)[0]) == (60, "cannot_tell")
    assert medians(found) == near(a=0.5, b=0.5)


def test_a_group_or_a_file_that_may_have_failed_throughout_is_not_recommended(write):
    a, b = {"latency_ms": scattered(500), "rc": 0}, {"latency_ms": scattered(5), "rc": 9}
    table = pd.concat([pd.DataFrame(a | {"gpu": "a"}), pd.DataFrame(b | {"gpu": "b"})])
    for found in (analyse(table), analyse(folder(write, a=a, b=b))):
        assert gaps(found) and not any("use b" in step for step in found.next_steps)


@pytest.mark.parametrize(
    ("column", "quick", "slow", "options"),
    [
        ("endpoint", "/health", "/generate", {}),
        ("batch_size", 1, 32, {}),
        ("retries", 0, 1, {}),
        ("cache", "hit", "miss", {"group": "cache"}),
    ],
)
def test_quick_requests_that_are_explained_are_judged(column, quick, slow, options):
    seconds = scattered(1) * np.where(EVERY_THIRD, 500, 5)
    table = pd.DataFrame({"latency_ms": seconds, column: np.where(EVERY_THIRD, slow, quick)})
    assert analyse(table, **options).summary["suspect"] == 0


def test_cold_requests_that_recur_are_not_dismissed():
    def group(name, is_cold, ms=100):
        return pd.DataFrame(
            {"gpu": name, "connect_ms": is_cold * 300.0, "server_ms": scattered(ms)}
        )

    first = np.arange(200) == 0
    found = analyse(pd.concat([group("a", first), group("b", EVERY_THIRD)]))
    assert (keys(found)[0], gaps(found)) == ("cannot_tell", ["67 cold requests of b"])
    found = analyse(pd.concat([group("a", first), group("b", EVERY_THIRD, 80)]))
    assert gaps(found) and not any("use b" in step for step in found.next_steps)
    assert gaps(analyse(group("a", EVERY_THIRD))) == ["67 cold requests"]
    for is_cold in (first, EVERY_THIRD):
        found = analyse(pd.concat([group("a", is_cold), group("b", is_cold)]))
        assert keys(found)[0] == "no_difference"


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"a100_ms": 100, "h100_ms": 50}, {"a100": 0.1, "h100": 0.05}),
        ({"baseline_latency_ms": 100, "new_latency_s": 0.15}, {"baseline": 0.1, "new": 0.15}),
        ({"latency_ms": 100, "latency_fp8_ms": 50}, {"latency_ms": 0.1, "fp8": 0.05}),
        (
            {"old_queue_ms": 10, "old_decode_ms": 90, "new_queue_ms": 10, "new_decode_ms": 40},
            {"old": 0.1, "new": 0.05},
        ),
    ],
)
def test_a_column_for_each_group_is_no_phase(write, columns, expected):
    table = pd.DataFrame({name: scattered(level) for name, level in columns.items()})
    for run in (table, write(table.to_csv(index=False))):
        assert medians(analyse(run)) == near(**expected)


def test_a_shorter_column_has_no_failures():
    table = pd.DataFrame({"old_ms": scattered(100), "new_ms": scattered(50)})
    table.loc[150:, "new_ms"] = np.nan
    found = analyse(table)
    assert (found.groups["count"].tolist(), found.summary["failed"]) == ([150, 200], 0)


@pytest.mark.parametrize("ending", ["ms", "latency_ms", "decode_ms"])
def test_columns_that_may_be_groups_or_phases_are_refused_with_hints_that_work(write, ending):
    table = pd.DataFrame({f"red_{ending}": scattered(100), f"blue_{ending}": scattered(50)})
    path, both = write(table.to_csv(index=False)), ",".join(table)
    with pytest.raises(au.InputError, match=f"--group {shlex.quote(both)}.*--phases {both}"):
        au.load(path)
    assert medians(analyse(path, group=both)) == near(red=0.1, blue=0.05)
    assert analyse(path, phases=both).groups.median_seconds[0] == pytest.approx(0.15, rel=0.03)


@pytest.mark.parametrize(
    "clock",
    [
        lambda seconds: seconds,
        lambda seconds: (seconds * 1000).round(),
        lambda seconds: seconds - 1.7e9,
        lambda seconds: pd.to_datetime(seconds, unit="s").strftime("%FT%T.%fZ"),
    ],
)
def test_a_request_lasts_from_its_start_to_its_end(write, clock):
    start = 1.7e9 + np.arange(200)
    end = start + scattered(1) * np.tile([0.5, 0.9], 100)
    table = pd.DataFrame(
        {"gpu": ["a", "b"] * 100, "start_time": clock(start), "end_time": clock(end)}
    )
    as_json = "\n".join(map(json.dumps, table.to_dict("records")))
    for run in (table, write(table.to_csv(index=False), "a.csv"), write(as_json, "a.jsonl")):
        assert medians(analyse(run)) == near(a=0.5, b=0.9)


def test_a_clock_in_whole_seconds_cannot_time_short_requests():
    start = 1.7e9 + np.arange(200) * 0.7
    with pytest.raises(au.InputError, match="too coarse"):
        au.load(pd.DataFrame({"start": start // 1, "end": (start + 0.3) // 1}))


@pytest.mark.parametrize(
    "text", ["latency\n0.5\n0.25\n", "latency_ms\r\n500\r\n250\r\n", "latency\n0,5\n0,25\n"]
)
def test_one_column_is_enough(write, text):
    assert au.load(write(text)).table.seconds.tolist() == [0.5, 0.25]


def test_equal_medians_do_not_excuse_a_longer_tail_or_first_token():
    a = pd.DataFrame({"gpu": "a", "latency_ms": scattered(500), "ttft_ms": scattered(50)})
    tail = a.assign(gpu="b", latency_ms=a.latency_ms * np.where(a.index % 5 == 0, 1.8, 1))
    ratio = {"p90": pytest.approx(1.7, abs=0.1)}
    assert_finding(analyse(pd.concat([a, tail])), "slower_aspect", at=0, ratio=ratio)
    quicker = tail.assign(latency_ms=0.9 * tail.latency_ms)
    assert keys(analyse(pd.concat([a, quicker])))[:3] == ["fastest", "gap_phase", "slower_aspect"]
    late, ratio = a.assign(gpu="b", ttft_ms=2.4 * a.ttft_ms), {"first_token": pytest.approx(2.4)}
    assert_finding(analyse(pd.concat([a, late])), "slower_aspect", at=0, ratio=ratio)


def test_a_withheld_claim_says_what_was_found_so_far():
    first = analyse(FIXTURES / "requests/one_server_under_load.csv").conclusions[0]
    assert first.key == "cannot_tell" and "No difference was found so far" in first.detail
