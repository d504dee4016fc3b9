"""Request traces as one table: group, seconds, cold, failed, line, and a column for each phase.

The rows are in the order of the run. docs/latency.md lists the columns that only some files give.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from analysis_utils import wording
from analysis_utils.errors import Hint
from analysis_utils.files import limits
from analysis_utils.files.sources import Source
from analysis_utils.files.tables import SECONDS_PER, is_blank, join_files, key, labels
from analysis_utils.latency import order, records, serving
from analysis_utils.latency import phases as nesting
from analysis_utils.latency.records import as_a_summary
from analysis_utils.runs import Reading, premise

__all__ = ["as_a_summary", "hints", "read", "recognises"]

Requests = tuple[pd.DataFrame, list[str]]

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
class Timings:
    """The whole request and its phases, in seconds, and a note on how they were read."""

    seconds: pd.Series
    parts: pd.DataFrame
    note: str
    first_token: pd.Series | None = None
    not_added: dict[str, Any] | None = None
    """The columns that may or may not lie inside the whole, and their share of the time."""


_NONE_LEFT = (
    "holds no successful request with a time: each failed, or a time is missing or negative."
)
_SUCCESS = {"ok", "success", "succeeded", "successful", "true", "done", "completed", "yes", ""}
_NO = {"0", "0.0", "false", "no"}
_BEFORE_THE_FIRST_TOKEN = re.compile("ttft|firsttoken|queue|wait|prefill|connect|dns|tls|delay")


def recognises(source: Source, options: Mapping[str, Any]) -> bool:
    if serving.tool_of(source):
        return True
    phases = _listed(options.get("phases"))
    names = records.column_names(source, phases)
    if phases and set(phases) <= set(names):
        return True
    if not any(map(records.is_duration, names)):
        return False
    if options["kind"] == "latency" and not as_a_summary(source):
        return True
    return not records.doubt(source, names)


def hints(source: Source, options: Mapping[str, Any]) -> tuple[str, list[Hint]]:
    """For a file that is not recognised: why not, and what may make it a run of requests."""
    names = records.column_names(source)
    if not (times := list(filter(records.is_duration, names))):
        is_wanted = options["kind"] == "latency"
        found = [] if names else records.hints_without_a_header(source)
        return "No column is named like a time." if is_wanted else "", found
    phases = {"phases": records.total_column(times) or times[0]}
    why = f"Its rows were not taken for requests, since {records.doubt(source, names)}."
    return "", [Hint(f"{why} If they are, add", phases, " (the columns that add up to one).")]


def _listed(names: str | Sequence[str] | None) -> list[str]:
    return [name.strip() for name in (names.split(",") if isinstance(names, str) else names or [])]


def read(
    sources: list[Source],
    group: str | None = None,
    phases: str | Sequence[str] | None = None,
    unit: str | None = None,
) -> Reading:
    if unit is not None and unit not in SECONDS_PER:
        raise sources[0].error(f"the unit is s, ms, us or ns, not {unit!r}.")

    context: dict[str, Any] = {}

    def read_one(source: Source) -> Requests:
        if tool := serving.tool_of(source):
            return _of_a_benchmark(source, tool, group, _listed(phases), unit)
        return _of_a_table(source, group, _listed(phases), unit, context)

    table, notes = join_files(sources, read_one)
    context["is_in_order"] = bool(table.pop("is_in_order").all())
    if len(sources) > 1 and "start" in table and (table.start > order.SINCE_1970).all():
        table = table.sort_values("start", kind="stable", ignore_index=True)
    runs = table.pop("run")
    if len(sources) > 1 and table.group.nunique() == 1 and table.group.notna().all():
        table["group"] = None
        notes.append("All requests had one group, so grouped them by file instead.")
    if (
        len(sources) > 1
        and "trial" not in table
        and (table.groupby("file").group.nunique() > 1).all()
    ):
        table["trial"] = table.file
        notes.append("Each file holds several groups, so it counts as a trial.")
    is_mixed = runs.groupby(table.group).transform("nunique") > 1
    if is_mixed.any() and not group:
        table["group"] = table.group.mask(is_mixed, (table.group + " " + runs).str.strip())
    if table.group.isna().any():
        unnamed = (table.file + " " + runs).str.strip() if len(sources) > 1 else runs
        table["group"] = table.group.fillna(unnamed.replace("", "all requests")).astype(str)
    return table, notes, context


def _of_a_benchmark(
    source: Source, tool: str, group: str | None, phases: list[str], unit: str | None
) -> Requests:
    found = serving.read(source, tool)
    raw = found.cells.sort_values("start", kind="stable").reset_index(names="line")
    notes = [f"Read {tool} results, request by request.", *found.notes]
    is_cut_off = raw.cut_off_after.notna()
    if phases or unit:
        if not phases or not set(phases) <= set(raw):
            raise source.error(f"{tool} results have their own phases and units.")
        chosen = _timings(raw, source, phases, unit)
        raw = raw.assign(seconds=chosen.seconds.mask(is_cut_off), first_token_seconds=np.nan)
        notes.append(chosen.note)
    table = raw[["seconds", "cold", "failed", "line"]].assign(
        group=_group_names(raw, group, source),
        run="run " + raw.run.astype(str) if raw.run.nunique() > 1 else "",
        is_in_order=True,
    )
    if (first := raw.first_token_seconds).notna().any():
        table[records.PHASE + "wait for the first token"] = first
        table[records.PHASE + "decoding"] = raw.seconds - first
    optional = ["first_token_seconds", *records.TOKENS, "start", "paid_seconds", "cut_off_after"]
    table = table.join(raw[optional].dropna(axis=1, how="all"))
    table["failed"] |= (
        (_is_invalid(raw.seconds) & ~is_cut_off) | (first < 0) | (first > raw.seconds)
    )
    table["cold"] &= ~table.failed & ~is_cut_off
    if (table.failed | is_cut_off).all():
        raise source.error(_NONE_LEFT)
    if table.cold.any():
        notes.append("Requests of the benchmark's warm-up or cool-down count as cold.")
    if is_cut_off.any():
        cut = wording.count(is_cut_off.sum(), "request")
        notes.append(f"Kept {cut} out of the timings: cancelled when the benchmark stopped.")
    return table[["group", *table.columns.drop("group")]], notes + _on_failures(table)


def _of_a_table(
    source: Source, group: str | None, phases: list[str], unit: str | None, context: dict[str, Any]
) -> Requests:
    found = records.read(source, phases)
    raw, skipped = _without_bodies(found.cells, phases)
    _check_columns(raw, phases, source)
    line, raw = pd.Series(raw.index), raw.reset_index(drop=True)
    clock = order.clock(raw.drop(columns=phases))
    times = _read_times(raw, source, phases, unit)
    if times.not_added:
        context["not_added"] = times.not_added
    failed = _failures(raw) | _is_invalid(times.seconds) | (times.parts < 0).any(axis=1)
    if failed.all():
        raise source.error(" ".join([_NONE_LEFT, *found.notes]))

    trial, pooled = order.trial_column(raw), list[str]()
    if not group:
        others = raw[~failed].drop(columns=[clock.name] if clock else [])
        group, pooled = records.choose_group(others.drop(columns=trial or []), _is_curl(raw))
        if not group and trial:  # then the trials are all that there is to compare
            group, pooled = records.choose_group(others, _is_curl(raw))
    names = _group_names(raw, group, source)
    table = pd.DataFrame(
        {"group": names, "seconds": times.seconds, "cold": False, "failed": failed, "line": line}
    )
    table = table.join(times.parts.add_prefix(records.PHASE))
    if times.first_token is not None:
        table["first_token_seconds"] = times.first_token
    table = table.assign(**_tokens(raw), **_paid_seconds(raw, times.seconds))
    if trial and group and (names.groupby(labels(raw[trial])).nunique() > 1).any():
        table["trial"] = labels(raw[trial]).astype(str)
    table["run"] = records.runs(
        raw.drop(columns=trial if "trial" in table else []), names.fillna("")
    )
    if (is_a_copy := order.copies(raw, times.seconds, clock)).any():
        skipped.append(f"Left out {wording.lines(line[is_a_copy])}: copies of earlier requests.")
    table, ordering = _in_order(table[~is_a_copy], raw[~is_a_copy], clock)

    cold, why = _cold_requests(
        raw, times.parts, table.seconds.mask(table.failed), table.group.fillna("")
    )
    table["cold"] = cold.reindex(table.index) & ~table.failed
    grouping = f"Grouped the requests by {group}." if group else "No column names groups."
    if table.run.nunique() > 1:
        grouping += f" The file holds {table.run.nunique():,} runs."
    if "trial" in table:
        grouping += f" Each value of {trial} is a trial."
    notes = [grouping, *pooled, times.note, *ordering, why, *found.notes, *skipped]
    return table.reset_index(drop=True), notes + _on_failures(table)


def _in_order(table: pd.DataFrame, raw: pd.DataFrame, clock: order.Clock | None) -> Requests:
    """By the clock. Rows that were sorted by their times may also be put back by their ids."""
    is_sorted = order.is_sorted(table[~table.failed])
    if clock:
        name, moments = clock.name, clock.readings[table.index]
        if clock.is_in_seconds:
            moments -= table.seconds.mask(table.failed, 0) * clock.is_of_the_end
            table = table.assign(start=moments)
    elif is_sorted and (counter := order.counter(raw)):
        name, moments = counter, raw[counter]
    else:
        return table.assign(is_in_order=False), []
    keys = moments.to_frame("moment")
    if "trial" in table and moments.min() < order.SINCE_1970:  # it may start again in each trial
        keys.insert(0, "trial", pd.factorize(table.trial)[0])
    if is_sorted:  # or else the sort would live on among the requests of one second
        keys = keys.sample(frac=1, random_state=0)
    places = keys.sort_values(list(keys), kind="stable").index
    notes = [] if places.equals(table.index) else [f"Put the rows in the order of {name}."]
    return table.loc[places].assign(is_in_order=True), notes


def _paid_seconds(raw: pd.DataFrame, seconds: pd.Series) -> dict[str, pd.Series]:
    for name in raw:
        if key(name) == "concurrency" and raw[name].dtype.kind in "iuf":
            return {"paid_seconds": seconds / raw[name].clip(lower=1)}
    return {}


def _without_bodies(raw: pd.DataFrame, phases: list[str]) -> Requests:
    """A client may print each response between its records. Those share no key with a request."""
    times = ["time_total"] if _is_curl(raw) else [*phases, *records.durations(raw)]
    is_timed = raw.filter(times).notna().any(axis=1)
    kept = raw.columns[raw[is_timed].notna().any()]
    if not _is_curl(raw):
        kept = kept.union([name for name in raw if key(name) in records.ERRORS | records.OUTCOMES])
    is_body = ~is_timed & (_is_curl(raw) | raw[kept].isna().all(axis=1))
    if not is_body.any() or not is_timed.any():
        return raw, []
    note = f"Skipped {wording.lines(raw.index[is_body])}: no request, and perhaps a response."
    return raw.loc[~is_body, raw.columns.isin(kept)], [note]


def _check_columns(raw: pd.DataFrame, names: list[str], source: Source) -> None:
    if unknown := [name for name in names if name not in raw]:
        known = wording.listing(raw.columns, limit=30)
        raise source.error(f"has no column {wording.listing(unknown, 'or')}. It has {known}.")


def _group_names(raw: pd.DataFrame, group: str | None, source: Source) -> pd.Series:
    """All None without a column, so that the file's name can stand in."""
    if not group:
        return pd.Series(None, raw.index, object)
    _check_columns(raw, chosen := [group] if group in raw else _listed(group), source)
    first, *others = (
        raw[name].convert_dtypes().astype(str).where(raw[name].notna(), "(none)") for name in chosen
    )
    return first.str.cat(others, sep=" ") if others else first


def _is_invalid(seconds: pd.Series) -> pd.Series:
    return ~seconds.between(1e-12, limits.SECONDS)


def _tokens(raw: pd.DataFrame) -> dict[str, pd.Series]:
    found = {}
    for usual, pattern in records.TOKENS.items():
        for name in raw:
            if pattern.fullmatch(key(name)) and raw[name].dtype.kind in "iuf":
                found[usual] = raw[name].astype(float)
    return found


def _on_failures(table: pd.DataFrame) -> list[str]:
    lines = wording.lines(table.line[table.failed].tolist())
    if table.line.duplicated().any():
        lines = f"{wording.count(table.failed.sum(), 'request')} on {lines}"
    note = f"Kept {lines} out of the timings: failed, or a time is missing or negative."
    return [note] if table.failed.any() else []


def _is_curl(raw: pd.DataFrame) -> bool:
    return _CURL.keys() <= set(raw)


def _read_times(raw: pd.DataFrame, source: Source, phases: list[str], unit: str | None) -> Timings:
    return _curl(raw) if _is_curl(raw) and not phases else _timings(raw, source, phases, unit)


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


def _timings(raw: pd.DataFrame, source: Source, phases: list[str], unit: str | None) -> Timings:
    if not phases and {"response-time", *_HEY} <= set(raw):
        names, unit = ["response-time", *_HEY], unit or "s"
    else:
        names = phases or records.durations(raw)
    if not names:
        raise source.error("has no column of times.", hints=_any_column(raw))
    values = _numeric(raw, names)
    whole = None if phases else records.total_column(names)
    stated = {name: unit or records.stated_unit(name) for name in names}
    unstated = [name for name in names if not stated[name]]
    guess = records.guess_unit(values[whole] if whole in unstated else values[unstated].sum(axis=1))
    values *= [SECONDS_PER[stated[name] or guess] for name in names]
    units = wording.listing(dict.fromkeys(stated[name] or guess for name in names))
    units = f"in {units}" + (
        " (a guess from their size; the option unit overrides it)" if unstated else ""
    )

    first = [name for name in names if records.FIRST_TOKEN.search(key(name))]
    stops_early = first and all(_BEFORE_THE_FIRST_TOKEN.search(key(name)) for name in names)
    if stops_early and not phases:
        return _with_decoding(raw, values[first[0]], stated[first[0]] or guess, source)
    first_token = values[first[0]] if first else None
    if not phases and len(names) > 1:
        return _without_overlaps(values, whole, units, first_token)
    note = f"Took {whole} for the whole request, {units}."
    if stops_early:
        note = premise(f"These times end at the first token: {wording.listing(names)}, {units}.")
    elif whole is None:
        note = _on_adding(names, units)
    if len(names) == 1:
        return Timings(values[names[0]], values[[]], note)
    return Timings(values.sum(axis=1, skipna=False), values, note, first_token)


def _on_adding(names: list[str], units: str) -> str:
    return (
        f"Took {wording.listing(names)} for consecutive phases, {units}, and their sum for the "
        "request."
    )


def _without_overlaps(
    values: pd.DataFrame, whole: str | None, units: str, first_token: pd.Series | None
) -> Timings:
    if whole:
        values = values.loc[:, values.any() | (values.columns == whole)]
    found = nesting.layout(values, whole)
    seconds, parts = values[found.outer].sum(axis=1, skipna=False), nesting.separate(values, found)
    used = [name for name in parts if name in values]
    if len(found.outer) > 1:
        note = _on_adding(found.outer, units)
    else:
        note = f"Took {found.outer[0]} for the whole request, {units}"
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
    tokens = _tokens(raw).get("output_tokens")
    if each is None or tokens is None:
        raise source.error(
            f"has the time to the first token, {first.name}, but not that of the whole request. "
            "Save that too, or the time per token and the number of output tokens.",
            hints=[Hint("To compare the first tokens alone, add", {"phases": str(first.name)})],
        )
    per_token = _numeric(raw, [each])[each] * SECONDS_PER[records.stated_unit(each) or unit]
    decoding = (per_token * (tokens - 1)).mask(tokens == 1, 0)
    note = f"Took a request for {first.name}, plus {each} for each further output token."
    return Timings(first + decoding, first.to_frame().assign(decoding=decoding), note, first)


def _any_column(raw: pd.DataFrame) -> list[Hint]:
    measured = [n for n in raw.select_dtypes("float") if raw[n].nunique() > 1][:3]
    return [
        Hint("Name the columns that add up to a request, as in", {"phases": n}) for n in measured
    ]


def _per_text(column: pd.Series, accepted: set[str]) -> pd.Series:
    codes, values = pd.factorize(column.astype(str).where(column.notna(), ""))
    return pd.Series(np.array([value.strip().lower() in accepted for value in values])[codes])


def _is_set(column: pd.Series) -> pd.Series:
    return ~_per_text(column, _NO) & ~is_blank(column)


def _failures(raw: pd.DataFrame) -> pd.Series:
    failed = pd.Series(False, raw.index)
    for name in raw:
        if key(name) in records.ERRORS:
            failed |= _is_set(raw[name])
        elif key(name) in ("ok", "success"):
            failed |= ~_per_text(raw[name], _SUCCESS | {"1", "1.0"})
        elif key(name) in records.OUTCOMES:
            code = pd.to_numeric(raw[name], errors="coerce")
            is_http = code.between(100, 599).any()  # otherwise 0 is success, as in an exit status
            failed |= (~code.between(100, 399) if is_http else code != 0).where(
                code.notna(), ~_per_text(raw[name], _SUCCESS)
            )
    return failed


def _cold_requests(
    raw: pd.DataFrame, parts: pd.DataFrame, seconds: pd.Series, names: pd.Series
) -> tuple[pd.Series, str]:
    for name in raw:
        if key(name) in ("cold", "iscold", "coldstart", "numconnects"):
            return _is_set(raw[name]), f"A request is cold where {name} says so."
    for name in parts:
        if re.search("connect|dial", name, re.IGNORECASE) and (parts[name] == 0).any():
            return parts[name] > 0, f"A request is cold if it opened a connection ({name} > 0)."
    by_group = seconds.groupby(names)
    slowest_usual = by_group.transform("quantile", 0.75)
    cold = (
        ~names.duplicated() & (seconds > 2 * slowest_usual) & (seconds == by_group.transform("max"))
    )
    return (
        cold,
        "No column marks cold requests, so a group's first counts as one if it is its slowest by "
        "far.",
    )
