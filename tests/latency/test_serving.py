"""Serving benchmarks, requests under load, and tables that are no requests."""

import json

import numpy as np
import pandas as pd
import pytest
from samples import FIXTURES, assert_finding, keys, shared
from simulate_requests import independent, queued

import analysis_utils as au
from analysis_utils.latency import matching, statistics

REQUESTS = FIXTURES / "requests"


def analyse(run, **options):
    return au.analyse(au.load(run, **options))


def summary(run, **options):
    return analyse(run, **options).summary


def vllm(outputs, per_token, seed, errors=None):
    rng = np.random.default_rng(seed)
    return json.dumps(
        {
            "duration": 99.0,
            "input_lens": [500] * len(outputs),
            "output_lens": list(map(int, outputs)),
            "ttfts": (0.05 * independent(rng, len(outputs), 0.05)).tolist(),
            "itls": [[per_token * rng.lognormal(0, 0.05)] * (n - 1) for n in outputs],
            "generated_texts": ["yes", "no"] * (len(outputs) // 2),
            "errors": errors or [""] * len(outputs),
        }
    )


def test_vllm_has_a_group_for_each_file():
    analysis = analyse(REQUESTS / "vllm_detailed")
    a, b = analysis.summary["groups"]
    assert [a["median_seconds"], b["median_seconds"]] == pytest.approx([1.30, 2.50], abs=0.01)
    assert [a["first_token_seconds"], a["seconds_per_token"]] == pytest.approx([0.044, 0.105], 0.01)
    assert analysis.summary["rows"] == 16
    assert_finding(analysis, "gap_phase", at=1, phase="decoding")


def test_aiperf():
    (group,) = summary(REQUESTS / "aiperf.jsonl")["groups"]
    assert [group["median_seconds"], group["first_token_seconds"]] == pytest.approx(
        [21, 0.11], 0.03
    )


def test_public_results():
    (group,) = summary(shared("corpus/serving/vllm_h100.json"))["groups"]
    assert [group["median_seconds"], group["first_token_seconds"]] == pytest.approx(
        [1.314, 0.0441], 0.002
    )
    analysis = analyse(shared("corpus/serving/llmperf"))
    found = analysis.summary
    assert [g["median_seconds"] for g in found["groups"]] == pytest.approx(
        [0.805, 2.26, 4.57], 0.003
    )
    assert found["failed"] == 130
    assert_finding(analysis, "gap_phase", phase="decoding")


def test_each_line_of_sglang_is_a_run_and_errors_are_failures(write):
    text = vllm([9] * 8, 0.01, 0) + "\n" + vllm([9] * 8, 0.02, 1, ["timeout"] + [""] * 7)
    groups = summary(write(text))["groups"]
    assert [(g["name"], g["count"], g["failed"]) for g in groups] == [
        ("run 1", 8, 0),
        ("run 2", 7, 1),
    ]
    with pytest.raises(au.InputError, match=r"line 1: .*lists differ in length"):
        au.load(write('{"ttfts": [1, 2], "itls": [[1]]}'))


def test_genai_perfs_export(write):
    requests = [{"timestamp": 10**18, "response_timestamps": [10**18 + 10**8, 10**18 + 10**9]}]
    table = au.load(write(json.dumps({"experiments": [{"requests": requests}]}))).table
    assert table[["seconds", "first_token_seconds"]].values.tolist() == [[1, 0.1]]


@pytest.mark.slow
@pytest.mark.parametrize("spread", [0, 40])
@pytest.mark.parametrize(("per_token", "ratio"), [(0.01, 1), (0.008, 1.24)])
def test_longer_answers_are_not_slower(write, spread, per_token, ratio):
    extra = np.random.default_rng(0).integers(-spread, spread + 1, (2, 60))
    short = write(vllm(100 + extra[0], 0.01, 1), "a/result.json")
    long = write(vllm(300 + extra[1], per_token, 2), "b/result.json")
    analysis = analyse(short.parents[1])
    (pair,) = analysis.summary["pairs"]
    assert (pair["differs"], pair["ratio"]) == (ratio > 1, pytest.approx(ratio, abs=0.03))
    assert ratio == 1 or pair["faster"] == "b/result.json"
    lengths = {"a/result.json": 100, "b/result.json": 300}
    assert_finding(analysis, "lengths_differ", output_tokens=pytest.approx(lengths, abs=spread / 4))
    assert not au.compare(au.load(short), au.load(long)).has_fault
    assert au.compare(au.load(long), au.load(short)).has_fault == (ratio > 1)


def test_the_regression_finds_what_a_token_costs():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        rng.integers(50, 500, (200, 2)), columns=["prompt_tokens", "output_tokens"]
    )
    table["latency_s"] = (0.1 + table @ [0.001, 0.02]) * independent(rng, 200, 0.02)
    (fit,) = au.analyse(au.load(table)).token_regressions.values()
    assert fit.params[["input_tokens", "output_tokens"]].tolist() == pytest.approx(
        [0.001, 0.02], 0.15
    )


@pytest.mark.parametrize(
    ("path", "advice"),
    [
        (REQUESTS / "vllm_summary.json", "--save-detailed"),
        (REQUESTS / "genai_perf_summary.csv", "profile_export.json"),
        (FIXTURES / "pasted" / "kernel_summary.csv", "statistics of many timings"),
        ("corpus/serving/sglang_summaries.jsonl", "--output-details"),
    ],
)
@pytest.mark.parametrize("kind", [None, "latency"])
def test_a_summary_is_no_request(path, advice, kind):
    with pytest.raises(au.InputError, match=advice):
        au.load(shared(path) if isinstance(path, str) else path, kind=kind)


@pytest.mark.parametrize(
    "text",
    [
        "step,loss,time_s\n1,2.5,0.5\n2,2.25,0.75\n",
        "concurrency,qps,latency_s\n1,2,0.5\n4,5.5,0.75\n",
        '{"duration": 0.5, "num_prompts": 10}\n{"duration": 0.75, "num_prompts": 20}\n',
    ],
)
def test_a_doubtful_table_is_refused_with_the_option_that_reads_it(write, text):
    with pytest.raises(au.InputError, match="not taken for requests") as refusal:
        au.load(write(text))
    phases = str(refusal.value).partition("--phases ")[2].split()[0]
    assert au.load(write(text), phases=phases).table.seconds.tolist() == [0.5, 0.75]


@pytest.mark.parametrize("header", ["gpu,tokens/s", "gpu,GB/s", "gpu,total_cost", "gpu,p99_ms"])
def test_a_rate_a_count_or_a_percentile_is_no_time(write, header):
    with pytest.raises(au.InputError, match="no measurement was recognised"):
        au.load(write(f"{header}\na,5\nb,6\n"))


@pytest.mark.parametrize(
    "text",
    [
        "gpu,seconds\na,0.5\nb,0.75\n",
        "n,latency_s\n1,0.5\n2,0.75\n",
        "size,status,time_s\n900,200,0.5\n700,200,0.75\n",
        '{"mean_ms": 1, "p99_ms": 2, "all": [{"latency_s": 0.5}, {"latency_s": 0.75}]}',
    ],
)
def test_plain_requests_need_no_option(write, text):
    assert au.load(write(text)).table.seconds.tolist() == [0.5, 0.75]


def test_groups_and_what_is_none():
    many = summary(REQUESTS / "51_groups.csv")
    assert len(many["groups"]) == 51 and not any(own["drifts"] for own in many["drift"])
    with_body = summary(REQUESTS / "curl_with_body.txt")
    assert (with_body["rows"], with_body["failed"]) == (8, 0)
    assert len(summary(REQUESTS / "curl_timeouts.jsonl")["groups"]) == 1


def test_pooling_is_said_in_the_first_line():
    table = pd.DataFrame({"gpu": list("aabb") * 200, "model": list("xy") * 400, "latency_ms": 5})
    assert "--group gpu,model" in au.analyse(au.load(table)).description
    assert len(summary(table, group="gpu,model")["groups"]) == 4
    table = table.assign(gpu=[f"g{i % 400}" for i in range(800)]).drop(columns="model")
    assert au.analyse(au.load(table)).description.startswith("The 400 values of gpu are pooled")


def test_a_queue_does_not_differ_from_itself():
    analysis = analyse(REQUESTS / "one_server_under_load.csv")
    assert keys(analysis)[:2] == ["cannot_tell", "too_few_independent"]
    assert not analysis.summary["pairs"][0]["differs"]
    same = au.compare(*(au.load(REQUESTS / f"same_{side}.csv") for side in ("before", "after")))
    assert not same.has_fault and "too_few_independent" in keys(same)


def differ(a, b):
    rows = [{"name": i} | statistics.describe(own, 1e-9) for i, own in enumerate((a, b))]
    return matching.pairs(pd.DataFrame(rows).sort_values("median_seconds")).differs[0]


@pytest.mark.slow
def test_false_alarms_and_power():
    rng = np.random.default_rng(0)
    for load in (0.5, 0.8):
        pairs = [(queued(rng, 300, load), queued(rng, 300, load)) for _ in range(150)]
        assert np.mean([differ(*pair) for pair in pairs]) <= 0.07
    gaps = [differ(independent(rng, 300), 1.1 * independent(rng, 300)) for _ in range(100)]
    assert np.mean(gaps) >= 0.95


@pytest.mark.parametrize("count", ["1.200", "1,200"])
def test_a_count_of_tokens_may_have_a_thousands_separator(write, count):
    run = au.load(write(f"prompt_tokens;latency_s\n{count};2\n900;1\n"))
    assert run.table.input_tokens.tolist() == [1200, 900]
