"""Whether a table's rows are requests. A column of times is no proof: most tables have one."""

import re

import pandas as pd

from analysis_utils import wording
from analysis_utils.files.records import json_keys
from analysis_utils.files.sources import Source
from analysis_utils.files.tables import key, words
from analysis_utils.latency.read import columns, groups, records

_OF_A_REQUEST = re.compile(
    "latency|e2e|endtoend|rtt|ttf[tb]|firsttoken|respons|request|queue|prefill|decod|connect|dns|byte"
)
_OF_A_RUN = re.compile(
    r"(?:request)?throughput.*|.*(?:qps|rps)|(?:num|total|n)?(?:prompts|requests)|instances|calls"
)
_OF_MATRICES = re.compile(r"[mnk]|(?:matrix)?size|dim|.*flops?(?:s|persec)?|[tg]fs")
_LABELLING = {"id", "idx", "index", "i", "n", "no", "seq", "run", "trial", "iteration", "iter"}
_LABELLING |= {"timestamp", "ts", "start", "end", "at", "date", "unnamed", "sample", "repeat"}
_FLAGS = {
    "SGLang's bench_serving": (
        {"total_output_tokens_retokenized"},
        "Run it again with --output-details, to save each request",
    ),
    "vLLM's benchmark": (
        {"num_prompts", "request_throughput"},
        "Run it again with --save-result --save-detailed, to save each request",
    ),
    "llmperf": (
        {"results_end_to_end_latency_s_mean"},
        "Each request is in the file whose name ends in individual_responses.json",
    ),
    "GenAI-Perf or AIPerf": (
        {"avg", "p50", "p99"},
        "Each request is in GenAI-Perf's profile_export.json (--profile-export-file), or AIPerf's "
        "profile_export.jsonl (--export-level records)",
    ),
}


def doubt(source: Source, names: list[str]) -> str | None:
    """Why the rows may be no requests, though one of the names is a time's."""
    if not _doubt(names, names):
        return None
    # Only now is the table worth reading: JSON's names may be of a summary beside the rows.
    cells = records.read(source).cells
    numeric = [name for name in cells if cells[name].dtype.kind in "iuf"]
    measured = [name for name in numeric if not _counts_rows(cells[name])]
    return _doubt(list(cells), measured)


def _doubt(names: list[str], numeric: list[str]) -> str | None:
    if len(statistics := list(filter(columns.is_statistic, names))) > 1:
        return f"{wording.listing(statistics, limit=4)} are statistics of many timings"
    if any(map(_marks_a_request, names)):
        return None
    times = list(filter(columns.is_duration, names))
    others = [name for name in numeric if name and name not in times]
    if found := [name for name in others if _OF_A_RUN.fullmatch(key(name))]:
        return f"{found[0]} describes a whole run"
    if found := [name for name in others if _OF_MATRICES.fullmatch(key(name))]:
        return f"{found[0]} suggests a sweep over sizes"
    others = [
        name for name in others if not {*words(name)} & _LABELLING and not groups.is_named(name)
    ]
    if others and not any(_OF_A_REQUEST.search(key(name)) for name in times):
        return f"nothing says that {wording.listing(times, limit=3)} timed a request"
    return None


def _marks_a_request(name: str) -> bool:
    marks = columns.OUTCOMES | columns.ERRORS | {"url", "cold", "requestid", "reqid", "endpoint"}
    is_length = any(pattern.fullmatch(key(name)) for pattern in columns.TOKENS.values())
    return key(name) in marks - {"failed"} or is_length


def _counts_rows(values: pd.Series) -> bool:
    return values.iloc[0] in (0, 1) and values.diff().iloc[1:].eq(1).all()


def as_a_summary(source: Source) -> str | None:
    """For a benchmark's means and percentiles: how to get each request instead."""
    names = [*records.names(source), *json_keys(source)]
    statistics = list(dict.fromkeys(filter(columns.is_statistic, names)))
    if len(statistics) < 2:
        return None
    seen = f"{wording.listing(statistics, limit=4)} are statistics of many timings"
    for tool, (marks, advice) in _FLAGS.items():
        if marks <= set(names):
            return f"It is a summary from {tool}: {seen}. {advice}."
    return f"It is a summary: {seen}. A report needs each request's time, or each matmul's sizes."
