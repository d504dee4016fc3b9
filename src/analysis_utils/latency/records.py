"""A file's records, what the names of its columns mean, and whether its rows are requests."""

import re
import shlex
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import pandas as pd

from analysis_utils import wording
from analysis_utils.errors import Hint
from analysis_utils.files import scanner
from analysis_utils.files.records import json_keys, read_json
from analysis_utils.files.sources import Source
from analysis_utils.files.tables import (
    SECONDS_PER,
    Table,
    is_blank,
    key,
    labels,
    numbers,
    split_units,
    words,
)
from analysis_utils.latency import units
from analysis_utils.runs import premise

PHASE = "phase "
"""In the tidy table, the start of each phase's name."""
_TOTAL = {"total", "e2e", "latency", "latencies", "duration", "elapsed", "rtt"}
_TIME = _TOTAL | {"time", "connect", "dns", "tls", "upload", "download", "byte", "ttfb", "ttft"}
_TIME |= {"queue", "wait", "prefill", "decode", "inference", "compute", "delay"}
_NOT_A_DURATION = {"timestamp", "start", "end", "at", "epoch", "unix", "offset", "id", "per"}
_NOT_A_DURATION |= {"tokens", "bytes", "size", "count", "depth", "speed", "tpot", "itl", "timeout"}
_NOT_A_DURATION |= {"throughput", "rate", "mbps", "requests", "percent", "pct", "speedup", "inter"}
_STATISTIC = re.compile(r"mean|avg|average|med|median|min|max|std|stdd?ev|p\d\d+|percentiles?")
_PER_TOKEN = {"itl", "tpot", "inter", "per", "tokens"}
BOOLEANS = {"true", "false", "yes", "no"}
SUCCESSES = {"ok", "success", "succeeded", "successful", "passed", "isok", "issuccess"}
OUTCOMES = {"status", "statuscode", "httpcode", "httpstatus", "responsecode", *SUCCESSES}
OUTCOMES |= {"grpccode", "grpcstatus", "grpcstatuscode", "httpstatuscode", "responsestatus"}
ERRORS = {"error", "errors", "err", "errormsg", "errormessage", "errorcode", "exitcode", "failed"}
ERRORS |= {"exception", "errortype", "iserror", "haserror", "failure", "failuremessage", "timedout"}
ERRORS |= {"aborted", "cancelled", "canceled", "returncode", "errno"}
STARTS = {"start", "started", "begin", "sent", "send", "created", "submitted", "arrival", "offset"}
ENDS = {"end", "ended", "finish", "finished", "completed", "received"}
MOMENTS = {"timestamp", "stamp", "ts", "date", "datetime", "unix", "when"}
OF_A_CLOCK = {"time", "t", "at", "request", "req", "utc", "iso", "epoch", "wall", *SECONDS_PER}
"""Words that may be in a clock's name, and do not make it one."""
TOKENS = {
    "input_tokens": re.compile(r"(?:n|num|number|usage)?(?:input|prompt)(?:tokens|lens?|length)"),
    "output_tokens": re.compile(
        r"(?:n|num|number|usage)?(?:output|completion|generated|new)(?:tokens|lens?|length)"
    ),
}
FIRST_TOKEN = re.compile("ttft|firsttoken")
EACH_TOKEN = re.compile("tpot|^(?:mean|avg)?itl|intertoken|timeper(?:output)?token")
RUN = "run in the file"
_SETS_A_RUN = {"run", "runid", "experiment", "concurrency", "requestrate", "rate", "qps", "rps"}
_A_LIST = re.compile(
    r" ?\b(?:(?P<failed>errored|errors|failed|failures|incomplete|cancell?ed|aborted)"
    r"|successful|succeeded|completed)$"
)
_METRIC, _VALUE = {"metric", "metricname"}, {"value", "metricvalue"}
_MOST_UNTIMED = 0.05
_KNOWN_UNITS = {"http_req_duration": "ms"}  # k6's
APACHE_BENCH = "ApacheBench"
# By tool: the columns that betray it, the unit of its times, and our names for other columns.
_TOOLS = {
    "JMeter": ({"timeStamp", "elapsed", "label"}, "ms", {}),
    "Vegeta": ({"latency", "code", "bytes_in", "bytes_out"}, "ns", {"code": "status"}),
    "Ollama": (
        {"total_duration", "eval_duration", "eval_count"},
        "ns",
        {"prompt_eval_count": "input_tokens", "eval_count": "output_tokens"},
    ),
    APACHE_BENCH: ({"ctime", "dtime", "ttime"}, "ms", {"seconds": "start", "starttime": "date"}),
}

MOST_GROUPS = 200
ONE_GROUP = "all requests"
_GROUP_WORDS = ["gpu", "group", "device", "hardware", "instance", "backend", "model", "variant"]
_OF_A_TARGET = {"url", "endpoint", "path", "route", "label", "name", "method", "op", "operation"}
_OF_A_TARGET |= {"server", "engine", "service", "scenario", "task", "config", "precision", "dtype"}
BODIES = {"body", "text", "answer", "content", "response", "output", "completion", "prompt"}
_NO_GROUP = {"http", "cold", "message", "reason", "date", "timestamp", "thread", *BODIES}
_NO_GROUP |= {"outcome", "result"}

_OF_A_REQUEST = re.compile(
    "latency|e2e|endtoend|rtt|ttf[tb]|firsttoken|respons|request|queue|prefill|decod|connect|dns|byte"
)
_OF_A_RUN = re.compile(
    r"(?:request)?throughput.*|.*(?:qps|rps)|(?:num|total|n)?(?:prompts|requests)|instances|calls"
)
_OF_MATRICES = re.compile(r"[mnk]|(?:matrix)?size|dim|.*flops?(?:s|persec)?|[tg]fs")
_LABELLING = {"id", "idx", "index", "i", "n", "no", "seq", "run", "trial", "iteration", "iter"}
_LABELLING |= {"timestamp", "ts", "start", "end", "at", "date", "unnamed", "sample", "repeat"}
_SUMMARIES = {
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


@dataclass
class Checked(Table):
    failed_checks: tuple[int, int] = (0, 0)
    """How many of k6's checks failed, and of how many. No line ties a check to its request."""


def tool_of(names: Iterable[str]) -> tuple[str | None, str | None]:
    """The tool that wrote these columns, as they were or as `read` names them, and its unit."""
    given = set(names)
    for tool, (marks, unit, ours) in _TOOLS.items():
        if all(name in given or ours.get(name) in given for name in marks):
            return tool, unit
    return None, None


def column_names(source: Source, also: Sequence[str] = ()) -> list[str]:
    """Of a delimited table's columns, or else of all numbers near the top of JSON."""
    names = _given_names(source, also)
    has_times = any(map(is_duration, names))
    if not has_times and _start_and_end([*names, *json_keys(source)]):
        return list(read(source, also).cells)
    return names


def _given_names(source: Source, also: Sequence[str]) -> list[str]:
    if source.frame is not None:
        return list(source.frame)
    header = _header(source, also)
    if _has_a_metric_a_line(header.names if header else json_keys(source)):
        return list(read(source, also).cells)
    if header:
        below = source.top.split("\n")[header.line : header.line + 5]
        if re.search(r"\d", "".join(below)):
            return header.names
    return json_keys(source, numeric=True)


def _header(source: Source, also: Sequence[str] = ()) -> scanner.Section | None:
    def is_header(names: list[str]) -> bool:
        is_plain = all(
            len(name) < 40 and not re.search(r'[:"{]|^[\d.]+$| \d+\.\d\S*$', name) for name in names
        )
        has_times = any(n in also or (_tells_of_time(n) and n.count(" ") < 3) for n in names)
        return is_plain and (
            has_times or _has_a_metric_a_line(names) or bool(_start_and_end(names))
        )

    if any(re.fullmatch(r"column\d+", name) for name in also):
        return scanner.find_header(source, is_header, spaces=False) or scanner.no_header(source)
    return scanner.find_header(source, is_header, spaces=False) or _of_one_column(source, is_header)


def _of_one_column(
    source: Source, is_header: Callable[[list[str]], bool]
) -> scanner.Section | None:
    """A name on the first line, and a number on each line below, have no separator to find."""
    first, *below = (line.strip().strip('"') for line in source.top.split("\n")[:20])
    are_numbers = [bool(re.fullmatch(r"[\d.,eE+-]+ ?\w{0,2}", line)) for line in below if line]
    if is_header([first]) and sum(are_numbers) > len(are_numbers) / 2:
        return scanner.Section(1, [first], ";", is_prefixed=False, text=first)
    return None


def _start_and_end(names: Sequence[str]) -> list[str]:
    """The two clocks between which a request ran, or none."""
    found = []
    for marks in (STARTS, ENDS):
        allowed = marks | MOMENTS | OF_A_CLOCK
        found += [n for n in names if {*words(n)} & marks and {*words(n)} <= allowed][:1]
    return found if len(found) == 2 else []


def _with_durations(table: Table, source: Source) -> Table:
    """Where no column holds a time, a request lasts from its start to its end."""
    cells = table.cells
    if any(map(is_duration, cells)) or not (clocks := _start_and_end(list(cells))):
        return table
    (start, unit), (end, unit_of_end) = (units.readings(cells[name]) for name in clocks)
    if unit and unit_of_end:
        end *= SECONDS_PER[unit_of_end] / SECONDS_PER[unit]
    if (end == start).mean() > _MOST_UNTIMED:
        raise source.error(
            f"{clocks[1]} often equals {clocks[0]}, so this clock is too coarse to time the "
            "requests. Save finer times, or a column such as latency_ms."
        )
    cells = cells.assign(**{f"duration ({unit})" if unit else "duration": end - start})
    note = f"A request's duration is the time from {clocks[0]} to {clocks[1]}."
    return replace(table, cells=cells, notes=[*table.notes, note])


def _has_a_metric_a_line(names: list[str]) -> bool:
    keys = {key(name.rpartition(".")[2]) for name in names}
    return bool(keys & _METRIC and keys & _VALUE)


def _of_one_metric(table: Table, phases: Sequence[str]) -> Table:
    """Where each line holds a metric and its value: the lines of the whole request."""
    cells = table.cells.rename(columns=lambda name: name.rpartition(".")[2])
    cells = cells.loc[:, ~cells.columns.duplicated()]
    metric, value = (next(n for n in cells if key(n) in names) for names in (_METRIC, _VALUE))
    metrics = labels(cells[metric]).mask(is_blank(cells[value]), "")
    names = [name for name in metrics.unique() if name]
    if not (wanted := next((n for n in phases if n in names), None) or total_column(names)):
        return table
    passed = pd.to_numeric(cells[value][metrics == "checks"], errors="coerce")
    if len(passed):
        table = Checked(**vars(table), failed_checks=(int(passed.eq(0).sum()), len(passed)))
    cells = cells[metrics == wanted]
    if "time" in cells and cells.time.dtype.kind == "O":  # k6 dates a line when it writes it
        cells = cells.rename(columns={"time": "end_timestamp"})
    name = f"{wanted} ({_KNOWN_UNITS[wanted]})" if wanted in _KNOWN_UNITS and not phases else wanted
    others = [n for n in cells if n == metric or is_duration(n) or is_blank(cells[n]).all()]
    note = f"Each line holds one metric. Took the times of {wanted}, and no others."
    cells = cells.drop(columns=others).rename(columns={value: name})
    return replace(table, cells=cells, notes=[*table.notes, note])


def _with_outcomes(cells: pd.DataFrame) -> pd.DataFrame:
    """JSON may keep its failed requests in a list of their own, which is no group."""
    sections = labels(cells.section).astype(str)
    failed = sections.str.extract(_A_LIST).failed.notna()
    if "failed" in cells:
        failed |= cells.failed.eq(True)
    return cells.assign(section=sections.str.replace(_A_LIST, "", regex=True), failed=failed)


def sets_a_run(name: str) -> bool:
    return name == RUN or key(name) in _SETS_A_RUN


def runs(cells: pd.DataFrame, groups: pd.Series) -> pd.Series:
    """The name of each request's run, or all empty. A run holds several requests of a group."""
    for name in filter(sets_a_run, cells):
        values = labels(cells[name]).astype(str)
        sizes = values.groupby([values, groups]).size()
        if 1 < values.nunique() <= MOST_GROUPS and sizes.median() >= 3:
            return ("run" if name == RUN else name) + " " + values
    return pd.Series("", cells.index)


def _is_a_status(values: pd.Series) -> bool:
    codes = pd.to_numeric(values, errors="coerce")
    return bool((codes.isin(range(100, 600)) | (codes == 0)).all() and (codes == 200).mean() > 0.5)


def hints_without_a_header(source: Source) -> list[Hint]:
    """For rows with a clock's reading or an HTTP status: the column that may be their time."""
    top = Source(source.path, "\n".join(source.top.split("\n")[:200]).encode())
    if not (header := scanner.no_header(top)):
        return []
    cells = (
        scanner.tables(top, header)[0].cells.apply(pd.to_numeric, errors="coerce").dropna(axis=1)
    )
    digits = {name: len(f"{cells[name].min():.0f}") for name in cells}
    clocks = {name: units.CLOCKS[n] for name, n in digits.items() if n in units.CLOCKS}
    marks = [*clocks, *(name for name in cells if _is_a_status(cells[name]))]
    varying = [n for n in cells if n not in marks and cells[n].nunique() > 1]
    if not marks or not (times := [name for name in varying if not _counts_rows(cells[name])]):
        return []
    is_whole = (cells[times[0]] % 1 == 0).all()
    unit = next(iter(clocks.values())) if clocks and is_whole else units.guess(cells[times[0]])
    return [Hint("If each row is a request, add", {"phases": times[0], "unit": unit})]


def _tells_of_time(name: str) -> bool:
    return is_duration(name) or is_statistic(name)


def read(source: Source, phases: Sequence[str] = ()) -> Table:
    def is_time(name: str) -> bool:
        return is_duration(name) or name in phases

    if source.frame is not None:
        table = Table(source.frame.apply(_plain))
    elif header := _header(source, phases):
        (table,) = scanner.tables(source, header)
        if not header.line:
            codes = [n for n in table.cells if n not in phases and _is_a_status(table.cells[n])]
            table.cells = table.cells.rename(columns=dict.fromkeys(codes[:1], "status"))
    else:
        is_timed = any(map(is_time, json_keys(source)))
        by_clocks = not is_timed and bool(_start_and_end(json_keys(source)))

        def is_a_request(names: Iterable[str]) -> bool:
            return bool(_start_and_end(list(names))) if by_clocks else any(map(is_time, names))

        table = read_json(source, is_a_request, RUN)
        if "section" in table.cells and RUN in table.cells:
            table.cells = _with_outcomes(table.cells)
    if _has_a_metric_a_line(list(table.cells)):
        table = _of_one_metric(table, phases)
    if tool := tool_of(table.cells)[0]:
        ours = {old: new for old, new in _TOOLS[tool][2].items() if new not in table.cells}
        table.cells = table.cells.rename(columns=ours)
    for name in list(table.cells):
        # In JSON, a number in quotes may be meant as a name.
        is_meant = table.header_line or is_time(name)
        if is_meant and table.cells[name].dtype.kind == "O":
            _make_numeric(table.cells, name, source)
    return _with_durations(table, source)


def _make_numeric(raw: pd.DataFrame, name: str, source: Source) -> None:
    """Turn this column into numbers, if it holds them as text, perhaps with their unit."""
    cells, suffixes = split_units(raw[name])
    sample = labels(cells.dropna().head(1000)).loc[lambda texts: texts != ""]
    if not sample.str.fullmatch(r"[-+]?[\d.,' ]+(?:[eE][-+]?\d+)?").mean() > 0.5:
        return
    if suffixes is None:
        is_a_count = any(pattern.fullmatch(key(name)) for pattern in TOKENS.values())
        raw[name] = numbers(cells, source, whole=is_a_count)
    elif (scale := suffixes.str.lower().map(SECONDS_PER).astype(float)).notna().any():
        stated = units.stated(name)
        scale = (scale / SECONDS_PER[stated]).fillna(1) if stated else scale
        values, place = numbers(cells, source) * scale, list(raw).index(name)
        del raw[name]
        raw.insert(place, name if stated or f"{name} (s)" in raw else f"{name} (s)", values)


def _plain(column: pd.Series) -> pd.Series:
    return column.astype(object) if isinstance(column.dtype, pd.CategoricalDtype) else column


def is_duration(name: str) -> bool:
    """Whether the name is that of a time which one request took."""
    parts = set(words(name.replace("end_to_end", "e2e")))
    if parts & _NOT_A_DURATION or any(map(_STATISTIC.fullmatch, parts)) or "%" in name:
        return False
    is_a_total = bool(parts & _TOTAL and total_column([name]))  # and not total_cost
    return bool(parts & (_TIME - {"total"}) or units.stated(name)) or is_a_total


def is_statistic(name: str) -> bool:
    """Whether the name is that of a mean or a percentile over requests."""
    parts = set(words(name))
    rest = {word for word in parts if not _STATISTIC.fullmatch(word)}
    is_of_times = not rest or bool(rest & (_TIME | SECONDS_PER.keys()))
    return rest != parts and is_of_times and not rest & _PER_TOKEN


def durations(records: pd.DataFrame) -> list[str]:
    found = []
    for name in filter(is_duration, records):
        values = pd.to_numeric(records[name].head(1000), errors="coerce").dropna()
        # A clock reading is huge and barely changes.
        is_clock = (
            len(values) > 1
            and values.min() > 1e9
            and (values.is_monotonic_increasing or "time" in words(name))
            and values.max() < 1.001 * values.min()
        )
        if len(values) and not is_clock and records[name].dtype.kind in "iufO":
            found.append(name)
    return found


def total_column(names: Iterable[str]) -> str | None:
    """The column whose name says no more than that it is the whole request."""
    filler = (
        _TOTAL | {"time", "request", "response", "end", "to", "http", "req"} | SECONDS_PER.keys()
    )
    plain = [name for name in names if set(words(name)) <= filler]
    return max(plain, key=lambda name: bool(set(words(name)) & {"total", "e2e"}), default=None)


def is_a_known_group(name: str) -> bool:
    """Whether the name says that the column tells what served a request, or what was asked."""
    return _preference(name) < len(_GROUP_WORDS) or bool({*words(name)[-1:]} & _OF_A_TARGET)


def _names_groups(name: str) -> bool:
    """Whether a column of numbers names groups, as gpu_id does and gpu_memory does not."""
    return "".join(word for word in words(name) if word not in ("id", "index")) in _GROUP_WORDS


def choose_group(records: pd.DataFrame, is_curl: bool) -> tuple[str | None, list[str]]:
    """From the requests that succeeded: the column, and a note on any other that gets pooled."""
    distinct = {
        name: records[name].astype(str).nunique()
        for name in records
        if _may_name_groups(records[name])
        and (not is_curl or _preference(name) <= len(_GROUP_WORDS))
    }
    repeating = [name for name, count in distinct.items() if 1 < count <= len(records) / 2]
    named = [
        name
        for name in records.select_dtypes(exclude="number")
        if _preference(name) < len(_GROUP_WORDS)
    ]
    candidates = [
        name
        for name in distinct
        if name in repeating + named and distinct[name] <= MOST_GROUPS
        # True and False more often tell how a request went than what served it.
        if not {str(value).lower() for value in records[name].dropna().unique()} <= BOOLEANS
    ]
    chosen = min(
        candidates, key=lambda n: (distinct[n] == 1, _preference(n), distinct[n], n), default=None
    )
    for name in repeating:
        both = list(dict.fromkeys(filter(None, [chosen, name])))
        if (count := len(records[both].astype(str).drop_duplicates())) > distinct.get(
            chosen or "", 1
        ):
            note = f"The {distinct[name]:,} values of {name} are pooled"
            option = shlex.quote(",".join(both))
            note += (
                f"; --group {option} keeps them apart."
                if count <= MOST_GROUPS
                else ", as too many."
            )
            return chosen, [premise(note)]
    return chosen, []


def _preference(name: str) -> int:
    return next(
        (i for i, word in enumerate([*_GROUP_WORDS, "url"]) if word in key(name)),
        len(_GROUP_WORDS) + 1,
    )


def _may_name_groups(values: pd.Series) -> bool:
    name = str(values.name)
    is_something_else = key(name) in OUTCOMES | ERRORS or is_duration(name) or name == RUN
    if is_something_else or {*words(name)[-2:]} & _NO_GROUP:
        return False
    sample = values.dropna().head(100)
    if values.dtype.kind in "iuf":
        return _names_groups(name) and bool((sample % 1 == 0).all())
    return len(sample) > 0 and all(isinstance(value, str) for value in sample)


def doubt(source: Source, names: list[str]) -> str | None:
    """Why the rows may be no requests, though one of the names is a time's."""
    if not _doubt(names, names):
        return None
    # Only now is the table worth reading: JSON's names may be of a summary beside the rows.
    cells = read(source).cells
    numeric = [name for name in cells if cells[name].dtype.kind in "iuf"]
    measured = [name for name in numeric if not _counts_rows(cells[name])]
    return _doubt(list(cells), measured)


def _doubt(names: list[str], numeric: list[str]) -> str | None:
    if len(statistics := list(filter(is_statistic, names))) > 1:
        return f"{wording.listing(statistics, limit=4)} are statistics of many timings"
    if any(map(_marks_a_request, names)) or tool_of(names)[0]:
        return None
    times = list(filter(is_duration, names))
    others = [name for name in numeric if name not in ("", RUN, *times)]
    if found := [name for name in others if _OF_A_RUN.fullmatch(key(name))]:
        return f"{found[0]} describes a whole run"
    if found := [name for name in others if _OF_MATRICES.fullmatch(key(name))]:
        return f"{found[0]} suggests a sweep over sizes"
    clocks = _start_and_end(names)
    others = [name for name in others if name not in clocks]
    others = [
        name for name in others if not {*words(name)} & _LABELLING and not _names_groups(name)
    ]
    if others and not any(_OF_A_REQUEST.search(key(name)) for name in times):
        return f"nothing says that {wording.listing(times, limit=3)} timed a request"
    return None


def _marks_a_request(name: str) -> bool:
    marks = OUTCOMES | ERRORS | {"url", "cold", "requestid", "reqid", "endpoint"}
    is_length = any(pattern.fullmatch(key(name)) for pattern in TOKENS.values())
    return key(name) in marks - {"failed"} or is_length


def _counts_rows(values: pd.Series) -> bool:
    return values.iloc[0] in (0, 1) and values.diff().iloc[1:].eq(1).all()


def as_a_summary(source: Source) -> str | None:
    """For a benchmark's means and percentiles: how to get each request instead."""
    names = [*column_names(source), *json_keys(source)]
    statistics = list(dict.fromkeys(filter(is_statistic, names)))
    if len(statistics) < 2:
        return None
    seen = f"{wording.listing(statistics, limit=4)} are statistics of many timings"
    for tool, (marks, advice) in _SUMMARIES.items():
        if marks <= set(names):
            return f"It is a summary from {tool}: {seen}. {advice}."
    return f"It is a summary: {seen}. A report needs each request's time, or each matmul's sizes."
