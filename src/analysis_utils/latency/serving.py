"""The results of LLM serving benchmarks, as one set of columns (docs/latency.md)."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import pandas as pd

from analysis_utils import wording
from analysis_utils.files.records import json_keys, json_objects
from analysis_utils.files.sources import Source
from analysis_utils.files.tables import SECONDS_PER, Table

Record = dict[str, Any]
_NUMBERS = ["seconds", "first_token_seconds", "input_tokens", "output_tokens", "start"]
_NUMBERS += ["paid_seconds", "cut_off_after", "longest_gap_seconds"]


def _plain_values(record: Record) -> Record:
    return {name: value for name, value in record.items() if isinstance(value, str | int | float)}


def _vllm(run: Record) -> Iterator[Record]:
    """SGLang's benchmark descends from vLLM's, and saves the same lists."""
    if "ttfts" in run:
        firsts = run["ttfts"]
        times = [
            first + sum(gaps) if min(gaps, default=0) >= 0 else None
            for first, gaps in zip(firsts, run["itls"], strict=True)
        ]
        pauses = [max(gaps, default=None) for gaps in run["itls"]]
    else:  # embeddings come in one piece
        times = run["latencies"]
        firsts = pauses = [None] * len(times)
    names = ("input_lens", "output_lens", "start_times", "errors")
    *lists, errors = (run.get(name) or [None] * len(times) for name in names)
    paid = _paid(run.get("duration"), sum(not error for error in errors))
    for seconds, first, pause, inputs, outputs, start, error in zip(
        times, firsts, pauses, *lists, errors, strict=True
    ):
        yield {
            "seconds": seconds,
            "first_token_seconds": first,
            "longest_gap_seconds": pause,
            "input_tokens": inputs,
            "output_tokens": outputs,
            "failed": bool(error),
            "start": start,
            "paid_seconds": paid,
        }


def _paid(duration: float | None, completed: int) -> float | None:
    return duration / completed if duration and duration > 0 and completed else None


def full_load(cells: pd.DataFrame) -> str | None:
    """Its settings, if the benchmark sent as fast as it could. Then the server set the pace."""
    settings = cells.reindex(columns=["request_rate", "max_concurrency"]).map(str).drop_duplicates()
    is_full = len(settings) == 1 and settings.request_rate.iloc[0].lower() in ("inf", "infinity")
    return f"{len(cells)} requests, {settings.max_concurrency.iloc[0]} at once" if is_full else None


def _guidellm(report: Record) -> Iterator[Record]:
    for number, benchmark in enumerate(report["benchmarks"], start=1):
        requests = [
            _guidellm_request(request, outcome, benchmark)
            for outcome in ("successful", "incomplete", "errored")
            for request in benchmark["requests"].get(outcome) or []
        ]
        listed = sum(bool(own["seconds"]) and not own["failed"] | own["cold"] for own in requests)
        # The lists may be a sample, while the metrics count every request.
        latency = benchmark.get("metrics", {}).get("request_latency", {})
        completed = max(listed, latency.get("successful", {}).get("count") or 0)
        paid = _paid(benchmark.get("duration"), completed)
        yield from (own | {"run": number, "paid_seconds": paid} for own in requests)


def _guidellm_request(request: Record, outcome: str, benchmark: Record) -> Record:
    """GuideLLM measures the requests that overlap the time from `start_time` to `end_time`.

    The others are of its warm-up or cool-down. "incomplete" holds those that it cancelled itself.
    """
    start = request.get("request_start_time", request.get("start_time"))
    end = request.get("request_end_time", request.get("end_time"))
    opens, closes = benchmark.get("start_time"), benchmark.get("end_time")
    is_warm_up = bool(end and opens and end < opens)
    is_cool_down = bool(start and closes and start > closes)
    seconds, first = request.get("request_latency"), request.get("time_to_first_token_ms")
    row = _plain_values(request) | {
        "seconds": seconds,
        "first_token_seconds": first / 1000 if first else None,
        "input_tokens": request.get("prompt_tokens"),
        "failed": outcome == "errored",
        "cold": is_warm_up or is_cool_down,
        "start": start or end,
    }
    if outcome == "incomplete":
        lasted = end - start if start and end else seconds or 0
        row |= {"seconds": None, "first_token_seconds": None, "cut_off_after": lasted}
    return row


def _llmperf(request: Record) -> Iterator[Record]:
    yield {
        "seconds": request["end_to_end_latency_s"],
        "first_token_seconds": request.get("ttft_s"),
        "input_tokens": request.get("number_input_tokens"),
        "output_tokens": request.get("number_output_tokens"),
        "failed": bool(request.get("error_code") or request.get("error_msg")),
    }


def _aiperf(request: Record) -> Iterator[Record]:
    about, metrics = request["metadata"], request.get("metrics") or {}

    def seconds(name: str) -> float | None:
        metric = metrics.get(name)
        return metric and metric["value"] * SECONDS_PER[metric["unit"]]

    yield {
        "seconds": seconds("request_latency"),
        "first_token_seconds": seconds("time_to_first_token"),
        "input_tokens": metrics.get("input_sequence_length", {}).get("value"),
        "output_tokens": metrics.get("output_sequence_length", {}).get("value"),
        "failed": bool(request.get("error") or about.get("was_cancelled")),
        "cold": about.get("benchmark_phase") == "warmup",
        "start": about["request_start_ns"] / 1e9 if about.get("request_start_ns") else None,
    }


def _genai_perf(export: Record) -> Iterator[Record]:
    for number, experiment in enumerate(export["experiments"], start=1):
        for request in experiment["requests"]:
            times = [(ns - request["timestamp"]) / 1e9 for ns in request["response_timestamps"]]
            yield {
                "seconds": times[-1] if times else None,
                "first_token_seconds": times[0] if len(times) > 1 else None,
                "longest_gap_seconds": max((b - a for a, b in pairwise(times)), default=None),
                "start": request["timestamp"] / 1e9,
                "run": number,
            }


# By tool: the keys that betray it, the key of each outermost object, and the requests in one.
_TOOLS = {
    "vLLM's or SGLang's": ([b'"ttfts"', b'"itls"'], "ttfts", _vllm),
    "llmperf's": ([b'"end_to_end_latency_s"', b'"error_code"'], "end_to_end_latency_s", _llmperf),
    "AIPerf's": ([b'"request_start_ns"', b'"request_latency"'], "metadata", _aiperf),
    "GenAI-Perf's": ([b'"experiments"', b'"response_timestamps"'], "experiments", _genai_perf),
    "GuideLLM's": (
        [b'"benchmarks"', b'"successful"', b'"request_latency"'],
        "benchmarks",
        _guidellm,
    ),
    "vLLM's": ([b'"latencies"', b'"input_lens"', b'"duration"'], "latencies", _vllm),
}


def tool_of(source: Source) -> str | None:
    if not json_keys(source):
        return None
    found = (tool for tool, (marks, *_) in _TOOLS.items() if all(m in source.utf8 for m in marks))
    return next(found, None)


def read(source: Source, tool: str) -> Table:
    """Beside the figures, each request has its `run` in the file, and its record's plain values."""
    _, main_key, requests_in = _TOOLS[tool]
    records, lines, notes = json_objects(source)
    rows, places, others = [], [], []
    for number, (line, record) in enumerate(zip(lines, records, strict=True), start=1):
        if main_key not in record:
            others.append(line)
            continue
        try:
            requests = list(requests_in(record))
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError):
            cause = f"is not as in {tool} results: a value is missing, or lists differ in length."
            raise source.error(cause, line) from None
        about = _plain_values(record)
        about["run"] = number if requests_in is _vllm else 1
        rows += [about | request for request in requests]
        places += [line] * len(requests)
    if not rows:
        raise source.error(wording.sentences(f"holds no whole record of {tool} results.", *notes))
    if others:
        notes.append(f"Left out {wording.lines(others)}: no single requests are saved there.")
    cells = pd.DataFrame(rows, places, dtype=object)
    for name in _NUMBERS:
        cells[name] = (
            pd.to_numeric(cells[name].map(str), errors="coerce") if name in cells else None
        )
    for name in ("failed", "cold"):
        cells[name] = cells[name].eq(True) if name in cells else False
    return Table(cells.astype(dict.fromkeys(_NUMBERS, float)), notes)
