"""The results of LLM serving benchmarks, as one set of columns (docs/latency.md)."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from analysis_utils import wording
from analysis_utils.files.records import json_keys, json_objects
from analysis_utils.files.sources import Source
from analysis_utils.files.tables import SECONDS_PER, Table

Record = dict[str, Any]
_NUMBERS = ["seconds", "first_token_seconds", "input_tokens", "output_tokens", "start"]


def _vllm(run: Record) -> Iterator[Record]:
    """SGLang's benchmark descends from vLLM's, and saves the same lists."""
    count = len(run["ttfts"])
    lists = [run.get(name) or [None] * count for name in ("input_lens", "output_lens", "errors")]
    for first, gaps, inputs, outputs, error in zip(run["ttfts"], run["itls"], *lists, strict=True):
        yield {
            "seconds": first + sum(gaps) if min(gaps, default=0) >= 0 else None,
            "first_token_seconds": first,
            "input_tokens": inputs,
            "output_tokens": outputs,
            "failed": bool(error),
        }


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
        "start": about.get("request_start_ns"),
    }


def _genai_perf(export: Record) -> Iterator[Record]:
    for number, experiment in enumerate(export["experiments"], start=1):
        for request in experiment["requests"]:
            times = [(ns - request["timestamp"]) / 1e9 for ns in request["response_timestamps"]]
            yield {
                "seconds": times[-1] if times else None,
                "first_token_seconds": times[0] if len(times) > 1 else None,
                "start": request["timestamp"],
                "run": number,
            }


# By tool: the keys that betray it, the key of each outermost object, and the requests in one.
_TOOLS = {
    "vLLM's or SGLang's": ([b'"ttfts"', b'"itls"'], "ttfts", _vllm),
    "llmperf's": ([b'"end_to_end_latency_s"', b'"error_code"'], "end_to_end_latency_s", _llmperf),
    "AIPerf's": ([b'"request_start_ns"', b'"request_latency"'], "metadata", _aiperf),
    "GenAI-Perf's": ([b'"experiments"', b'"response_timestamps"'], "experiments", _genai_perf),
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
        about = {name: v for name, v in record.items() if isinstance(v, str | int | float)}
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
