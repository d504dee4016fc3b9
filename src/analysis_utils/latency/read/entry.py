"""Request traces as one table: group, seconds, cold, failed, line, and a column for each phase.

Where a file has them, there are also first_token_seconds, input_tokens and output_tokens.
"""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from analysis_utils import wording
from analysis_utils.files import limits
from analysis_utils.files.sources import Source
from analysis_utils.files.tables import SECONDS_PER, join_files, key
from analysis_utils.latency.read import (
    columns,
    evidence,
    groups,
    outcomes,
    records,
    serving,
    timings,
)
from analysis_utils.latency.read.evidence import as_a_summary
from analysis_utils.runs import Reading

__all__ = ["as_a_summary", "hint", "read", "recognises"]

Requests = tuple[pd.DataFrame, list[str]]


def recognises(source: Source, options: Mapping[str, Any]) -> bool:
    if serving.tool_of(source):
        return True
    phases = _listed(options.get("phases"))
    names = records.names(source, phases)
    if phases and set(phases) <= set(names):
        return True
    if not any(map(columns.is_duration, names)):
        return False
    if options["kind"] == "latency" and not as_a_summary(source):
        return True
    return not evidence.doubt(source, names)


def hint(source: Source, options: Mapping[str, Any]) -> str | None:
    """What would make a file that is not recognised a run of requests."""
    names = records.names(source)
    if not (times := list(filter(columns.is_duration, names))):
        is_wanted = options["kind"] == "latency"
        return "No column is named like a time: name them with --phases." if is_wanted else None
    option = shlex.quote(columns.total(times) or times[0])
    return (
        f"Its rows were not taken for requests, since {evidence.doubt(source, names)}. If they "
        f"are, add --phases {option} (the columns that add up to one)."
    )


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

    def read_one(source: Source) -> Requests:
        if not (tool := serving.tool_of(source)):
            return _of_a_table(source, group, _listed(phases), unit)
        if phases or unit:
            raise source.error(f"{tool} results have their own phases and units.")
        return _of_a_benchmark(source, tool, group)

    table, notes = join_files(sources, read_one)
    runs = table.pop("run")
    if len(sources) > 1 and table.group.nunique() == 1 and table.group.notna().all():
        table["group"] = None
        notes.append("All requests had one group, so grouped them by file instead.")
    if table.group.isna().any():
        unnamed = (table.file + " " + runs).str.strip() if len(sources) > 1 else runs
        table["group"] = table.group.fillna(unnamed.replace("", "all requests")).astype(str)
    return table, notes, {}


def _of_a_benchmark(source: Source, tool: str, group: str | None) -> Requests:
    found = serving.read(source, tool)
    raw = found.cells.sort_values("start", kind="stable").reset_index(names="line")
    table = raw[["seconds", "cold", "failed", "line"]].assign(
        group=_group_names(raw, group, source),
        run="run " + raw.run.astype(str) if raw.run.nunique() > 1 else "",
    )
    if (first := raw.first_token_seconds).notna().any():
        table[columns.PHASE + "wait for the first token"] = first
        table[columns.PHASE + "decoding"] = raw.seconds - first
    table = table.join(raw[["first_token_seconds", *columns.TOKENS]].dropna(axis=1, how="all"))
    table["failed"] |= _is_invalid(raw.seconds)
    table["cold"] &= ~table.failed
    if table.failed.all():
        raise source.error("holds no successful request with a time.")
    notes = [f"Read {tool} results, request by request.", *found.notes]
    return table[["group", *table.columns.drop("group")]], notes + _on_failures(table)


def _of_a_table(source: Source, group: str | None, phases: list[str], unit: str | None) -> Requests:
    found = records.read(source, phases)
    raw, skipped = _without_bodies(found.cells, phases)
    _check_columns(raw, phases, source)
    line, raw = raw.index.to_numpy(), raw.reset_index(drop=True)
    seconds, parts, how = timings.read(raw, source, phases, unit)
    failed = outcomes.failures(raw) | _is_invalid(seconds) | (parts < 0).any(axis=1)
    if failed.all():
        raise source.error(" ".join(["holds no successful request with a time.", *found.notes]))

    group, pooled = (group, []) if group else groups.choose(raw[~failed], timings.is_curl(raw))
    names = _group_names(raw, group, source)
    cold, why = outcomes.cold_requests(raw, parts, seconds.mask(failed), names.fillna(""))
    table = pd.DataFrame(
        {"group": names, "seconds": seconds, "cold": cold & ~failed, "failed": failed, "line": line}
    )
    table = table.join(parts.add_prefix(columns.PHASE)).assign(**_tokens(raw, parts), run="")
    if "offset" in raw and raw.offset.dtype.kind in "if":  # hey writes requests as they end
        table = table.iloc[raw.offset.argsort(kind="stable")]
    grouping = f"Grouped the requests by {group}." if group else "No column names groups."
    return table, [grouping, *pooled, how, why, *found.notes, *skipped, *_on_failures(table)]


def _without_bodies(raw: pd.DataFrame, phases: list[str]) -> Requests:
    """A client may print each response between its records. Those share no key with a request."""
    times = ["time_total"] if timings.is_curl(raw) else [*phases, *columns.durations(raw)]
    is_timed = raw.filter(times).notna().any(axis=1)
    own = raw.columns[raw[is_timed].notna().any()]
    if not timings.is_curl(raw):
        own = own.union([name for name in raw if key(name) in columns.ERRORS | columns.OUTCOMES])
    is_body = ~is_timed & (timings.is_curl(raw) | raw[own].isna().all(axis=1))
    if not is_body.any() or not is_timed.any():
        return raw, []
    note = f"Skipped {wording.lines(raw.index[is_body])}: no request, and perhaps a response."
    return raw.loc[~is_body, raw.columns.isin(own)], [note]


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


def _tokens(raw: pd.DataFrame, parts: pd.DataFrame) -> dict[str, pd.Series]:
    first = [name for name in parts if columns.FIRST_TOKEN.search(key(name))]
    found = {"first_token_seconds": parts[first[0]]} if first else {}
    for usual, pattern in columns.TOKENS.items():
        for name in raw:
            if pattern.fullmatch(key(name)) and raw[name].dtype.kind in "iuf":
                found[usual] = raw[name].astype(float)
    return found


def _on_failures(table: pd.DataFrame) -> list[str]:
    lines = wording.lines(table.line[table.failed].tolist())
    if table.line.duplicated().any():
        lines = f"{wording.count(table.failed.sum(), 'request')} on {lines}"
    note = f"Kept {lines} out of the timings: failed, or without a valid time."
    return [note] if table.failed.any() else []
