"""Which columns of a request trace are times, in what unit, and which one names the groups."""

import re
from collections.abc import Iterable

import pandas as pd

from analysis_utils.files.tables import SECONDS_PER, words

PHASE = "phase "
"""In the tidy table, the start of each phase's name."""
_TOTAL = {"total", "e2e", "latency", "duration", "elapsed", "rtt"}
_TIME = _TOTAL | {"time", "connect", "dns", "tls", "upload", "download", "byte", "ttfb", "ttft"}
_TIME |= {"queue", "wait", "prefill", "decode", "inference", "compute", "delay"}
_NOT_A_DURATION = {"timestamp", "start", "end", "at", "epoch", "unix", "offset", "id", "per"}
_NOT_A_DURATION |= {"tokens", "bytes", "size", "count", "depth", "speed", "tpot", "itl", "timeout"}
_NOT_A_DURATION |= {"throughput", "rate", "mbps", "requests", "percent", "pct", "speedup", "inter"}
_STATISTIC = re.compile(r"mean|avg|average|med|median|min|max|std|stdd?ev|p\d\d+|percentiles?")
_PER_TOKEN = {"itl", "tpot", "inter", "per", "tokens"}
OUTCOMES = {"status", "statuscode", "httpcode", "httpstatus", "responsecode", "ok", "success"}
ERRORS = {"error", "err", "errormsg", "errormessage", "errorcode", "exitcode", "failed"}
TOKENS = {
    "input_tokens": re.compile(r"(?:n|num|number|usage)?(?:input|prompt)(?:tokens|len|length)"),
    "output_tokens": re.compile(
        r"(?:n|num|number|usage)?(?:output|completion|generated|new)(?:tokens|len|length)"
    ),
}
FIRST_TOKEN = re.compile("ttft|firsttoken")


def stated_unit(name: str) -> str | None:
    *rest, last = words(name) or [""]
    is_rate = bool(re.search(r"/ ?\w+\W*$", name))
    return last if last in SECONDS_PER and (rest or len(last) > 1) and not is_rate else None


def is_duration(name: str) -> bool:
    """Whether the name is that of a time which one request took."""
    parts = set(words(name.replace("end_to_end", "e2e")))
    if parts & _NOT_A_DURATION or any(map(_STATISTIC.fullmatch, parts)) or "%" in name:
        return False
    is_a_total = bool(parts & _TOTAL and total([name]))  # and not total_cost
    return bool(parts & (_TIME - {"total"}) or stated_unit(name)) or is_a_total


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
            and values.is_monotonic_increasing
            and values.max() < 1.001 * values.min()
        )
        if len(values) and not is_clock and records[name].dtype.kind in "iufO":
            found.append(name)
    return found


def total(names: Iterable[str]) -> str | None:
    """The column whose name says no more than that it is the whole request."""
    filler = _TOTAL | {"time", "request", "response", "end", "to"} | SECONDS_PER.keys()
    plain = [name for name in names if set(words(name)) <= filler]
    return max(plain, key=lambda name: bool(set(words(name)) & {"total", "e2e"}), default=None)


def guess_unit(values: pd.Series) -> str:
    """From the size of a typical request, taken to last between 0.1 and 100 seconds."""
    typical = values.median()
    if typical < 100:
        return "ms" if (values.dropna() % 1 == 0).all() and typical >= 5 else "s"
    return "ms" if typical < 1e5 else "us" if typical < 1e7 else "ns"
