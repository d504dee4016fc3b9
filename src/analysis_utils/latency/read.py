"""Request traces as one table: group, seconds, cold, failed, line, and a column for each phase.

The rows are in the order of the run. docs/latency.md lists the columns that only some files give.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from analysis_utils import wording
from analysis_utils.errors import Hint
from analysis_utils.files import limits
from analysis_utils.files.sources import Source
from analysis_utils.files.tables import SECONDS_PER, join_files, key, labels
from analysis_utils.latency import levels, order, outcomes, records, serving, timings, units, wide
from analysis_utils.latency.records import as_a_summary
from analysis_utils.latency.timings import Choices
from analysis_utils.runs import Reading, premise

__all__ = ["as_a_summary", "hints", "read", "recognises"]

Requests = tuple[pd.DataFrame, list[str]]

_NONE_LEFT = (
    "holds no successful request with a time: each failed, or a time is missing or negative."
)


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

    table, notes, context = _in_one_unit(sources, Choices(group, _listed(phases), unit))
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
        table["group"] = table.group.fillna(unnamed.replace("", records.ONE_GROUP)).astype(str)
    return table, notes, context


def _in_one_unit(sources: list[Source], choices: Choices) -> Reading:
    """Files whose units were guessed differently are read again, with one guess for all."""
    table, notes, context, typical = _joined(sources, choices)
    unit, is_doubtful = units.agree(typical)
    if any(own.guessed not in (None, unit) for own in typical):
        table, notes, context, _ = _joined(sources, replace(choices, guess=unit))
    if is_doubtful:
        context["doubtful_unit"] = unit
    if not all(own.guessed for own in typical):
        context.pop("guess", None)  # the files that state their unit have settled it
    elif unit != "s" or min(own.seconds for own in typical) >= 1:
        notes.append(premise(units.taken_for(str(unit))))
    return table, notes, context


def _joined(
    sources: list[Source], choices: Choices
) -> tuple[pd.DataFrame, list[str], dict[str, Any], list[units.Typical]]:
    contexts, typical = [], []

    def read_one(source: Source) -> Requests:
        tool = serving.tool_of(source)
        table, notes, own = (
            _of_a_benchmark(source, tool, choices) if tool else _of_a_table(source, choices)
        )
        contexts.append(own)
        median = table.seconds[~table.failed].median()
        typical.append(units.Typical(median, own.get("guess", {}).get("unit")))
        return table, notes

    table, notes = join_files(sources, read_one)
    context = {name: value for own in contexts for name, value in own.items()}
    usual = pd.DataFrame([own.get("usual", {}) for own in contexts])
    if differing := [name for name in usual if usual[name].nunique(dropna=False) > 1]:
        context["files_differ_in"] = differing
    if len({str(own.get("full_load")) for own in contexts}) > 1:
        context["full_load"] = None
    if checks := [own["failed_checks"] for own in contexts if "failed_checks" in own]:
        context["failed_checks"] = np.sum(checks, axis=0).tolist()
    context["cold_is_warm_up"] = all(own.get("cold_is_warm_up") for own in contexts)
    return table, notes, context, typical


def _of_a_benchmark(source: Source, tool: str, choices: Choices) -> Reading:
    group, phases = choices.group, choices.phases
    found = serving.read(source, tool)
    raw = found.cells.sort_values("start", kind="stable").reset_index(names="line")
    notes = [f"Read {tool} results, request by request.", *found.notes]
    is_cut_off = raw.cut_off_after.notna()
    if phases or choices.unit:
        if not phases or not set(phases) <= set(raw):
            raise source.error(f"{tool} results have their own phases and units.")
        chosen = timings.of_columns(raw, source, choices)
        raw = raw.assign(seconds=chosen.seconds.mask(is_cut_off), first_token_seconds=np.nan)
        notes.append(chosen.note)
    table = raw[["seconds", "cold", "failed", "line"]].assign(
        group=_group_names(raw, _group_columns(raw, group), source),
        run="run " + raw.run.astype(str) if raw.run.nunique() > 1 else "",
        is_in_order=True,
    )
    if (first := raw.first_token_seconds).notna().any():
        table[records.PHASE + "wait for the first token"] = first
        table[records.PHASE + "decoding"] = raw.seconds - first
    optional = ["first_token_seconds", *records.TOKENS, "start", "paid_seconds", "cut_off_after"]
    optional.append("longest_gap_seconds")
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
    table = table[["group", *table.columns.drop("group")]]
    context = {"cold_is_warm_up": True, "full_load": serving.full_load(raw)}
    return table, notes + _on_failures(table), context


def _of_a_table(source: Source, choices: Choices) -> Reading:
    phases = choices.phases
    found = records.read(source, phases)
    raw, skipped = _without_bodies(found.cells, phases)
    _check_columns(raw, phases, source)
    raw, group, stacking = _with_a_row_each(raw, choices)
    line, raw = pd.Series(raw.index), raw.reset_index(drop=True)
    clock = order.clock(raw.drop(columns=phases))
    times = timings.read(raw, source, choices)
    failed = outcomes.failures(raw) | _is_invalid(times.seconds) | (times.parts < 0).any(axis=1)
    if failed.all():
        raise source.error(" ".join([_NONE_LEFT, *found.notes]))
    table = pd.DataFrame({"seconds": times.seconds, "cold": False, "failed": failed, "line": line})
    table = table.join(times.parts.add_prefix(records.PHASE))
    if times.first_token is not None:
        table["first_token_seconds"] = times.first_token
    table = table.assign(**timings.token_counts(raw), **_paid_seconds(raw, times.seconds))

    trial, pooled = order.trial_column(raw), list[str]()
    used = [*phases, *_listed(group), *filter(None, [group, trial, clock.name if clock else None])]
    marks = outcomes.unknown_columns(raw[~failed], list(raw) if timings.is_curl(raw) else used)
    targets = [name for name in raw if name in _listed(group) or records.is_a_known_group(name)]
    alike = _group_names(raw, targets, source).fillna("")
    suspect = outcomes.suspects(table[~failed], marks, alike).reindex(table.index)
    if suspect.notna().any():
        table["suspect"] = suspect
    if not group:
        others = raw[~failed & suspect.isna()].drop(columns=[clock.name] if clock else [])
        group, pooled = records.choose_group(others.drop(columns=trial or []), timings.is_curl(raw))
        if not group and trial:  # then the trials are all that there is to compare
            group, pooled = records.choose_group(others, timings.is_curl(raw))
    names = _group_names(raw, _group_columns(raw, group), source)
    table.insert(0, "group", names)
    if trial and group and (names.groupby(labels(raw[trial])).nunique() > 1).any():
        table["trial"] = labels(raw[trial]).astype(str)
    table["run"] = records.runs(
        raw.drop(columns=trial if "trial" in table else []), names.fillna("")
    )
    if not timings.is_curl(raw):
        table = table.join(levels.read(raw, [*used, *_group_columns(raw, group), *times.parts]))
    if (is_a_copy := order.copies(raw, times.seconds, clock)).any():
        skipped.append(f"Left out {wording.lines(line[is_a_copy])}: copies of earlier requests.")
    table, ordering = _in_order(table[~is_a_copy], raw[~is_a_copy], clock)

    cold, why = outcomes.cold(
        raw, times.parts, table.seconds.mask(table.failed), table.group.fillna("")
    )
    table["cold"] = cold.reindex(table.index) & ~table.failed & suspect[table.index].isna()
    grouping = f"Grouped the requests by {group}." if group else "No column names groups."
    grouping = stacking or grouping
    if table.run.nunique() > 1:
        grouping += f" The file holds {table.run.nunique():,} runs."
    if "trial" in table:
        grouping += f" Each value of {trial} is a trial."
    notes = [grouping, *pooled, times.note, *ordering, why, *found.notes, *skipped]
    context: dict[str, Any] = {"not_added": times.not_added, "guess": times.guess}
    context["grouped_by"] = group
    context["usual"] = outcomes.usual(marks)
    context["targets"] = outcomes.usual(raw[targets].apply(labels)) if targets else None
    context["failed_checks"] = found.failed_checks if isinstance(found, records.Checked) else None
    known = {name: value for name, value in context.items() if value}
    return table.reset_index(drop=True), notes + _on_failures(table), known


def _with_a_row_each(raw: pd.DataFrame, choices: Choices) -> tuple[pd.DataFrame, str | None, str]:
    """Where each group has its own column: a row for each request, its groups, and a note."""
    chosen = _group_columns(raw, choices.group)
    times = [name for name in chosen if name in records.durations(raw)]
    columns = wide.named(times) if len(times) > 1 else wide.detected(raw)
    if choices.phases or not columns:
        return raw, choices.group, ""
    others = [name for name in chosen if name not in times]
    if not chosen:
        found, _ = records.choose_group(raw, is_curl=False)
        is_telling = found and records.is_a_known_group(found) and raw[found].nunique() > 1
        others = [str(found)] if is_telling else []
    given = wording.listing((name for own in columns.values() for name in own), limit=6)
    note = premise(f"Took {given} for the times of separate groups, and not for phases.")
    return wide.stacked(raw, columns), ",".join([*others, wide.GROUP]), note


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
    times = ["time_total"] if timings.is_curl(raw) else [*phases, *records.durations(raw)]
    is_timed = raw.filter(times).notna().any(axis=1)
    kept = raw.columns[raw[is_timed].notna().any()]
    if not timings.is_curl(raw):
        kept = kept.union([name for name in raw if key(name) in records.ERRORS | records.OUTCOMES])
    is_body = ~is_timed & (timings.is_curl(raw) | raw[kept].isna().all(axis=1))
    if not is_body.any() or not is_timed.any():
        return raw, []
    note = f"Skipped {wording.lines(raw.index[is_body])}: no request, and perhaps a response."
    return raw.loc[~is_body, raw.columns.isin(kept)], [note]


def _check_columns(raw: pd.DataFrame, names: list[str], source: Source) -> None:
    if unknown := [name for name in names if name not in raw]:
        known = wording.listing(raw.columns, limit=30)
        raise source.error(f"has no column {wording.listing(unknown, 'or')}. It has {known}.")


def _group_columns(raw: pd.DataFrame, group: str | None) -> list[str]:
    return [group] if group and group in raw else _listed(group)


def _group_names(raw: pd.DataFrame, chosen: list[str], source: Source) -> pd.Series:
    """All None without a column, so that the file's name can stand in."""
    if not chosen:
        return pd.Series(None, raw.index, object)
    _check_columns(raw, chosen, source)
    first, *others = (
        raw[name].convert_dtypes().astype(str).where(raw[name].notna(), "(none)") for name in chosen
    )
    return first.str.cat(others, sep=" ") if others else first


def _is_invalid(seconds: pd.Series) -> pd.Series:
    return ~seconds.between(1e-12, limits.SECONDS)


def _on_failures(table: pd.DataFrame) -> list[str]:
    lines = wording.lines(table.line[table.failed].tolist())
    if table.line.duplicated().any():
        lines = f"{wording.count(table.failed.sum(), 'request')} on {lines}"
    note = f"Kept {lines} out of the timings: failed, or a time is missing or negative."
    return [note] if table.failed.any() else []
