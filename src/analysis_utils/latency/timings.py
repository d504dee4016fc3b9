"""A table's columns of times as the whole request and its phases, in seconds."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from analysis_utils import wording
from analysis_utils.errors import Hint
from analysis_utils.files.sources import Source
from analysis_utils.files.tables import SECONDS_PER, key
from analysis_utils.latency import outcomes, records, units
from analysis_utils.latency import phases as nesting
from analysis_utils.runs import premise

_BEFORE_THE_FIRST_TOKEN = re.compile("ttft|firsttoken|queue|wait|prefill|connect|dns|tls|delay")
# Each is the time from the start of the request to the end of a phase.
_CURL = {
    "time_namelookup": "DNS",
    "time_connect": "connect",
    "time_appconnect": "TLS",
    "time_pretransfer": "set-up",
    "time_starttransfer": "wait for the first byte",
    "time_total": "download",
}
_HEY = ["DNS+dialup", "Request-write", "Response-delay", "Response-read"]  # DNS is in the first


@dataclass(frozen=True)
class Choices:
    """How to read each file."""

    group: str | None
    phases: list[str]
    unit: str | None
    guess: str | None = None
    """The unit of the columns that state none, once the files have agreed on it."""


@dataclass(frozen=True)
class Timings:
    """The whole request and its phases, in seconds, and a note on how they were read."""

    seconds: pd.Series
    parts: pd.DataFrame
    note: str
    first_token: pd.Series | None = None
    not_added: dict[str, Any] | None = None
    """The columns that may or may not lie inside the whole, and their share of the time."""
    guess: dict[str, Any] | None = None
    """The `unit` that the request's time rests on, and the tidy columns that it `scales`."""


def token_counts(raw: pd.DataFrame) -> dict[str, pd.Series]:
    found = {}
    for usual, pattern in records.TOKENS.items():
        for name in raw:
            if pattern.fullmatch(key(name)) and raw[name].dtype.kind in "iuf":
                found[usual] = raw[name].astype(float)
    return found


def is_curl(raw: pd.DataFrame) -> bool:
    return _CURL.keys() <= set(raw)


def read(raw: pd.DataFrame, source: Source, choices: Choices) -> Timings:
    if is_curl(raw) and not choices.phases:
        return _curl(raw)
    tool, unit = records.tool_of(raw)
    choices = replace(choices, unit=choices.unit or unit)
    if tool == "JMeter" and not choices.phases:
        return _jmeter(raw, str(choices.unit))
    if tool == records.APACHE_BENCH and not choices.phases:
        times = _numeric(raw, ["ttime", "ctime", "dtime"]) * SECONDS_PER[str(choices.unit)]
        note = f"Read {tool}'s columns, in {choices.unit}, and took ttime for the whole request."
        return Timings(times.pop("ttime"), times, note)
    return of_columns(raw, source, choices)


def _jmeter(raw: pd.DataFrame, unit: str) -> Timings:
    """Its Latency is the time to the first byte, and holds Connect. Each counts from the start."""
    phases = {"Connect": "connect", "Latency": "wait for the first byte", "elapsed": "download"}
    marks = _numeric(raw, [name for name in phases if name in raw]) * SECONDS_PER[unit]
    parts = marks.cummax(axis=1).diff(axis=1).fillna(marks).rename(columns=phases)
    note = f"Read JMeter's columns, in {unit}, and took elapsed for the whole request."
    return Timings(marks.elapsed, parts if "Latency" in raw else parts[[]], note)


def _numeric(raw: pd.DataFrame, names: Sequence[str]) -> pd.DataFrame:
    return raw[list(names)].apply(pd.to_numeric, errors="coerce").astype(float)


def _curl(raw: pd.DataFrame) -> Timings:
    # A phase that did not take place, such as TLS over plain HTTP, is written as 0.
    marks = _numeric(raw, list(_CURL))
    parts = marks.cummax(axis=1).diff(axis=1).fillna(marks).rename(columns=_CURL)
    return Timings(
        marks.time_total,
        parts,
        "Read curl's times, in seconds from the start, as consecutive phases.",
    )


def of_columns(raw: pd.DataFrame, source: Source, choices: Choices) -> Timings:
    phases, unit = choices.phases, choices.unit
    if not phases and {"response-time", *_HEY} <= set(raw):
        names, unit = ["response-time", *_HEY], unit or "s"
    else:
        names = phases or records.durations(raw)
    if not names:
        raise source.error("has no column of times.", hints=_any_column(raw))
    values = _numeric(raw, names)
    whole = None if phases else records.total_column(names)
    stated = {name: unit or units.stated(name) for name in names}
    unstated = [name for name in names if not stated[name]]
    sized = values[whole] if whole in unstated else values[unstated].sum(axis=1)
    guess = choices.guess or units.guess(sized[~outcomes.failures(raw)] if unstated else sized)
    each = {name: stated[name] or guess for name in names}
    values *= [SECONDS_PER[own] for own in each.values()]
    how = f"in {wording.listing(dict.fromkeys(each.values()))}"
    how += " (a guess from their size; the option unit overrides it)" if unstated else ""

    first = [name for name in names if records.FIRST_TOKEN.search(key(name))]
    is_complete = not first or not all(_BEFORE_THE_FIRST_TOKEN.search(key(n)) for n in names)
    if is_complete or phases:
        times = _added_up(values, whole, how, source, is_chosen=bool(phases))
    else:
        times = _with_decoding(raw, values[first[0]], each[first[0]], source)
    if not is_complete and phases:
        note = premise(f"These times end at the first token: {wording.listing(names)}, {how}.")
        times = replace(times, note=note)
    if not unstated or (whole and stated[whole]):
        return times
    scales = ["seconds"] if whole or unstated == names else []
    scales += ["first_token_seconds"] if first and first[0] in unstated else []
    return replace(times, guess={"unit": guess, "scales": scales})


def _added_up(
    values: pd.DataFrame, whole: str | None, how: str, source: Source, is_chosen: bool
) -> Timings:
    names = list(values)
    first_token = next((values[n] for n in names if records.FIRST_TOKEN.search(key(n))), None)
    if not is_chosen and len(names) > 1:
        return _without_overlaps(values, whole, how, first_token, source)
    note = f"Took {whole} for the whole request, {how}." if whole else _on_adding(names, how)
    if len(names) == 1:
        return Timings(values[names[0]], values[[]], note)
    return Timings(values.sum(axis=1, skipna=False), values, note, first_token)


def _on_adding(names: list[str], how: str) -> str:
    return (
        f"Took {wording.listing(names)} for consecutive phases, {how}, and their sum for the "
        "request."
    )


def _without_overlaps(
    values: pd.DataFrame, whole: str | None, how: str, first_token: pd.Series | None, source: Source
) -> Timings:
    if whole:
        values = values.loc[:, values.any() | (values.columns == whole)]
    found = nesting.layout(values, whole)
    if not found.are_phases:
        both, longest = ",".join(found.outer), values[found.outer].median().idxmax()
        raise source.error(
            f"nothing shows whether {wording.listing(found.outer)} are phases of one request.",
            hints=[
                Hint("If each is a group of its own, add", {"group": both}),
                Hint("If they add up to a request, add", {"phases": both}),
                Hint("If the longest is the whole request, add", {"phases": longest}),
            ],
        )
    seconds, parts = values[found.outer].sum(axis=1, skipna=False), nesting.separate(values, found)
    used = [name for name in parts if name in values]
    if len(found.outer) > 1:
        note = _on_adding(found.outer, how)
    else:
        note = f"Took {found.outer[0]} for the whole request, {how}"
        note += f", and {wording.listing(used)} for its phases." if used else "."
    if others := [name for name in values if name not in {*used, *found.outer}]:
        note += f" Did not add {wording.listing(others)}, which would count some time twice."
    not_added = None
    if found.doubtful:
        extra = values[found.doubtful].median().sum()
        share = float(extra / (extra + seconds.median())) if extra > 0 else 0.0
        not_added = {"whole": found.outer[0], "columns": found.doubtful, "share": share}
    if first_token is not None and (first_token > seconds).mean() > 0.5:
        first_token = None
    return Timings(seconds, parts, note, first_token, not_added)


def _with_decoding(raw: pd.DataFrame, first: pd.Series, unit: str, source: Source) -> Timings:
    """A time to the first token is never the whole request."""
    each = next((name for name in raw if records.EACH_TOKEN.search(key(name))), None)
    tokens = token_counts(raw).get("output_tokens")
    if each is None or tokens is None:
        raise source.error(
            f"has the time to the first token, {first.name}, but not that of the whole request. "
            "Save that too, or the time per token and the number of output tokens.",
            hints=[Hint("To compare the first tokens alone, add", {"phases": str(first.name)})],
        )
    per_token = _numeric(raw, [each])[each] * SECONDS_PER[units.stated(each) or unit]
    decoding = (per_token * (tokens - 1)).mask(tokens == 1, 0)
    note = f"Took a request for {first.name}, plus {each} for each further output token."
    return Timings(first + decoding, first.to_frame().assign(decoding=decoding), note, first)


def _any_column(raw: pd.DataFrame) -> list[Hint]:
    measured = [n for n in raw.select_dtypes("float") if raw[n].nunique() > 1][:3]
    return [
        Hint("Name the columns that add up to a request, as in", {"phases": n}) for n in measured
    ]
