"""From a file's own columns to the time of each request and of its phases."""

from collections.abc import Sequence

import pandas as pd

from analysis_utils import wording
from analysis_utils.files.sources import Source
from analysis_utils.files.tables import SECONDS_PER
from analysis_utils.latency.read import columns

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

Timings = tuple[pd.Series, pd.DataFrame, str]
"""The whole request and its phases, in seconds, and a note on how they were read."""


def is_curl(raw: pd.DataFrame) -> bool:
    return _CURL.keys() <= set(raw)


def read(raw: pd.DataFrame, source: Source, phases: list[str], unit: str | None) -> Timings:
    return _curl(raw) if is_curl(raw) and not phases else _timings(raw, source, phases, unit)


def _numeric(raw: pd.DataFrame, names: Sequence[str]) -> pd.DataFrame:
    return raw[list(names)].apply(pd.to_numeric, errors="coerce").astype(float)


def _curl(raw: pd.DataFrame) -> Timings:
    # A phase that did not take place, such as TLS over plain HTTP, is written as 0.
    marks = _numeric(raw, list(_CURL))
    parts = marks.cummax(axis=1).diff(axis=1).fillna(marks).rename(columns=_CURL)
    return (
        marks.time_total,
        parts,
        "Read curl's times, in seconds from the start, as consecutive phases.",
    )


def _timings(raw: pd.DataFrame, source: Source, phases: list[str], unit: str | None) -> Timings:
    if not phases and {"response-time", *_HEY} <= set(raw):
        names, unit = ["response-time", *_HEY], unit or "s"
    else:
        names = phases or columns.durations(raw)
    if not names:
        raise source.error("has no column of times. Name them with the option phases.")
    values = _numeric(raw, names)
    whole = None if phases else columns.total(names)
    stated = {name: unit or columns.stated_unit(name) for name in names}
    unstated = [name for name in names if not stated[name]]
    guess = columns.guess_unit(values[whole] if whole in unstated else values[unstated].sum(axis=1))
    values *= [SECONDS_PER[stated[name] or guess] for name in names]
    units = wording.listing(dict.fromkeys(stated[name] or guess for name in names))
    units = f"in {units}" + (
        " (a guess from their size; the option unit overrides it)" if unstated else ""
    )

    if whole is None:
        note = (
            f"Took {wording.listing(names)} for consecutive phases, {units}, and their sum for "
            "the request."
        )
        return values.sum(axis=1, skipna=False), values if len(names) > 1 else values[[]], note
    seconds, parts = values.pop(whole), values
    note = f"Took {whole} for the whole request, {units}"
    rest = seconds - parts.sum(axis=1)
    if parts.columns.empty:
        return seconds, parts, f"{note}."
    if (rest / seconds).median() < -0.05:
        return (
            seconds,
            parts[[]],
            f"{note}. {wording.listing(parts)} add up to more than that, so they were not taken "
            "for phases.",
        )
    note += f", and {wording.listing(parts)} for its phases."
    return (
        seconds,
        parts.assign(other=rest.clip(lower=0)) if (rest / seconds).median() > 0.01 else parts,
        note,
    )
