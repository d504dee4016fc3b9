"""Changes that a group's median does not show. All requests are simulated."""

import json

import numpy as np
import pandas as pd
import pytest
from samples import assert_finding, keys
from simulate_changes import status

import analysis_utils as au

PLACE = np.arange(400)
IS_SMALL, IS_BAD = PLACE % 4 == 0, PLACE % 10 < 3


def times(seed, median=200.0):
    return median * np.random.default_rng(seed).lognormal(0, 0.05, len(PLACE))


def compared(before, after):
    return au.compare(au.load(pd.DataFrame(before)), au.load(pd.DataFrame(after)))


def as_two_gpus(a, b):
    both = pd.concat([pd.DataFrame(a).assign(gpu="a"), pd.DataFrame(b).assign(gpu="b")])
    return au.analyse(au.load(both.reset_index(drop=True)))


def test_the_quickest_quarter_may_not_slow_down_unseen():
    old, new = ({"latency_ms": times(ms, np.where(IS_SMALL, ms, 200))} for ms in (10, 20))
    found = compared(old, new)
    assert status(found) == 1
    assert found.aspects.set_index("aspect").ratio["p10"] == pytest.approx(2, rel=0.05)
    assert keys(as_two_gpus(old, new))[0] == "slower_aspect"


@pytest.mark.parametrize(("column", "values"), [("batch_size", (1, 8)), ("tier", ("x", "y"))])
def test_levels_that_trade_places_leave_no_all_clear(column, values):
    """The times as a whole stay as they were."""
    level = np.where(PLACE // 2 % 2 == 0, *values)
    old, new = (
        {column: level, "latency_ms": times(seed, np.where(level == values[seed], 100, 130))}
        for seed in (0, 1)
    )
    gpus = {"gpu": np.where(PLACE % 2 == 0, "a", "b")}
    found = compared(old | gpus, new | gpus)
    assert status(found) == 1 and found.aspects.ratio.max() == pytest.approx(1.3, rel=0.05)
    assert keys(as_two_gpus(old, new))[0] == "slower_aspect"


@pytest.mark.parametrize(
    ("column", "good", "bad", "expected"),
    [
        ("result", "OK", "KO", 2),
        ("response", "Paris", "Error: 503", 2),
        ("response", [f"It is {i}" for i in PLACE], [f"Sorry, {i} is busy" for i in PLACE], 2),
        ("finish_reason", "stop", "", 2),
        ("rc", 0, 9, 2),
        ("valid", "True", "False", 2),
        ("passed", "True", "False", 1),
    ],
)
def test_failures_at_the_usual_speed_never_pass(column, good, bad, expected):
    old = {"latency_ms": times(0), column: good}
    new = {"latency_ms": times(1), column: np.where(IS_BAD, bad, good)}
    found = compared(old, new)
    assert status(found) == expected and found.groups.name.tolist() == ["all requests"]
    assert keys(as_two_gpus(old, new))[0] == "cannot_tell"


def test_a_run_that_ends_otherwise_throughout_never_passes():
    old, new = ({"latency_ms": times(len(end)), "result": end} for end in ("OK", "bad"))
    assert status(compared(old, new)) == 2


def test_the_text_of_unknown_columns_is_not_kept():
    run = au.load(pd.DataFrame({"latency_ms": times(0), "response": "Paris"}))
    assert "Paris" not in run.table.to_csv()


@pytest.mark.parametrize("seed", range(5))
def test_repeats_pass_whatever_their_labels(seed):
    def repeat(own):
        rng = np.random.default_rng([seed, own])
        batch = rng.choice([1, 8, 16], 400, p=[0.2, 0.6, 0.2])
        return {
            "latency_ms": times([seed, own], 50 + 10 * batch),
            "batch_size": batch,
            "finish_reason": rng.choice(["stop", "length"], 400),
            "commit": f"c{own}",
            "model": "llama",
            "bytes": 5000 + own,
        }

    assert status(compared(repeat(0), repeat(1))) == 0


def vllm(path, seed, first=0.1, tokens=(100, 101), stall=0.0, **settings):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(*tokens, 200)
    gaps = [(0.02 - stall / 99) * rng.lognormal(0, 0.1, n - 1) for n in lengths]
    for own in gaps:
        own[len(own) // 2] += stall
    result = {"duration": 53, "request_rate": "inf", "max_concurrency": 8} | settings
    result |= {"input_lens": [500] * 200, "output_lens": lengths.tolist()}
    result |= {"ttfts": list(first * rng.lognormal(0, 0.1, 200)), "itls": list(map(list, gaps))}
    path.write_text(json.dumps(result))
    return au.load(path)


@pytest.mark.parametrize(
    ("change", "expected", "key"),
    [
        ({}, 0, "no_regression"),
        ({"duration": 106}, 1, "lower_throughput"),
        ({"duration": 106, "max_concurrency": 4}, 2, "cannot_tell"),
        ({"tokens": (2, 6)}, 2, "cannot_tell"),
        ({"stall": 1.0}, 1, "slower_aspect"),
        ({"first": 0.118}, 1, "slower_aspect"),
    ],
)
def test_a_server_is_judged_by_more_than_its_median(tmp_path, change, expected, key):
    found = au.compare(vllm(tmp_path / "old.json", 0), vllm(tmp_path / "new.json", 1, **change))
    assert (status(found), keys(found)[0]) == (expected, key)
    if key == "lower_throughput":
        assert_finding(found, key, loss={"all requests": pytest.approx(0.5, abs=0.01)})


NS = times(0, 8e6).astype(int)
MS = times(0, 8).round().astype(int)


@pytest.mark.parametrize(
    "columns",
    [
        {"seq": PLACE, "code": 200, "latency": NS, "bytes_out": 0, "bytes_in": 12, "error": ""},
        {"total_duration": NS, "eval_duration": NS // 2, "eval_count": 20, "prompt_eval_count": 5},
        {"starttime": [f"Wed Jan 01 00:00:0{i % 9} 2025" for i in PLACE]}
        | {"seconds": 1735689600 + PLACE % 9, "ctime": 1, "dtime": MS - 1, "ttime": MS, "wait": 5},
    ],
    ids=["Vegeta", "Ollama", "ApacheBench"],
)
def test_a_tool_is_read_in_its_own_unit(tmp_path, columns):
    path = tmp_path / "requests"
    if "ttime" in columns:
        pd.DataFrame(columns).to_csv(path, sep="\t", index=False)
    else:
        pd.DataFrame(columns).to_json(path, orient="records", lines=True)
    (median,) = au.analyse(au.load(path)).groups.median_seconds
    assert median == pytest.approx(0.008, rel=0.02)


def test_a_guessed_unit_is_in_the_first_line():
    assert "taken for us" in au.analyse(au.load(pd.DataFrame({"latency": NS}))).description
    line = compared({"latency": times(0, 8e4)}, {"latency": times(0, 13e4)}).description
    assert "taken for us" in line and "taken for ms" not in line


def test_one_group_is_not_named_after_its_own_requests():
    late = times(1, np.where(PLACE % 25 == 0, 400, 200))
    (part,) = compared({"latency_ms": times(0)}, {"latency_ms": late}).unjudged
    assert part.what == "the slowest requests"
