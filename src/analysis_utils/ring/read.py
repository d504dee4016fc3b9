"""Profiles with keys such as "rank_0_bwd_wait_time_dkv_step_094(second)", whole or in fragments."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from analysis_utils import wording
from analysis_utils.errors import InputError
from analysis_utils.files import json_text, limits
from analysis_utils.files.sources import Source
from analysis_utils.files.tables import SECONDS_PER, join_files
from analysis_utils.profiler.events import is_trace
from analysis_utils.ring import timer_columns, timers
from analysis_utils.runs import Reading, dropped

KEY = ["rank", "phase", "buffer", "step"]
"""The tidy table has these, `seconds` and `line`, with a row for each wait."""

_A_WAIT = re.compile(r'wait_time_\w{0,80}step_\d{1,6}[^"\n]{0,20}"\s{0,9}:')
_BEFORE_STEP = re.compile(r"(?:rank_(\d{1,5})_)?(?:(\w{1,80}?)_)?wait_time(?:_(\w{1,80}))?")
_AFTER_STEP = re.compile(r"(\d{1,6})[_ ]?\(?(\w*)\)?")
_NUMBER = r"-?\d+(?:\.\d+)?(?:[eE][-+]?\d+)?"
_RANK_IN_NAME = re.compile(r"(\d{1,5})\D*$")
_MOST_OTHER_KEYS = 10_000


def recognises(source: Source, options: Mapping[str, Any]) -> bool:
    if is_trace(source):
        return options["kind"] == "ring"
    return (options["kind"] != "latency" and timer_columns.is_a_table(source)) or bool(
        _A_WAIT.search(source.text)
    )


def read(sources: list[Source], unit: str | None = None) -> Reading:
    if not any(map(is_trace, sources)) and all(map(timer_columns.is_a_table, sources)):
        return timers.of_tables(sources, unit)
    if unit:
        raise sources[0].error("states its own units, so `unit` does not apply.")
    if traces := list(filter(is_trace, sources)):
        return timers.of_traces(traces)
    others: dict[str, object] = {}
    table, notes = join_files(sources, lambda source: _read_one(source, others))
    table = table.astype({"phase": "category", "buffer": "category"})
    if table.empty:
        raise InputError(" ".join([f"{sources[0].path}: holds no usable wait.", *notes]))
    if others:
        notes.append(
            f"Kept {wording.count(len(others), 'key')} apart from the waits, in run.context: "
            f"{wording.listing(map(wording.shorten, others), limit=4)}."
        )
    if (repeated := table.line[table.duplicated(KEY)]).size:
        notes.append(
            f"A key is repeated on {wording.lines(repeated)}. Kept every value; their mean is "
            "used to follow delays round the ring."
        )
    return table, notes, {"other_keys": others}


def _pairs(text: str) -> tuple[pa.Array, pa.Array, np.ndarray]:
    """Every key, the text after its colon, and its line. This works on fragments too."""
    pieces = pc.split_pattern(pa.array([text], pa.large_string()), '"').flatten()
    is_value = pc.starts_with(pc.ascii_ltrim_whitespace(pieces), ":").to_numpy(zero_copy_only=False)
    at = np.flatnonzero(is_value[1:])
    line = 1 + np.cumsum(pc.count_substring(pieces, "\n").to_numpy())
    values = pc.ascii_trim(pieces.take(at + 1), ":,{} \t\n")
    if len(at):  # a value in quotes is the next piece
        values = pc.if_else(
            pc.equal(values, ""), pieces.take(np.minimum(at + 2, len(pieces) - 1)), values
        )
    return pieces.take(at), values, line[at]


def _read_one(source: Source, others: dict[str, object]) -> tuple[pd.DataFrame, list[str]]:
    """The waits and notes. Every other key goes into `others`."""
    json_text.check_nesting(source, source.text)
    keys, values, line = _pairs(source.text)
    # Each half of a key has few distinct values, so each is parsed once.
    halves = pc.split_pattern(
        pc.if_else(pc.match_substring(keys, "_step_"), keys, "_step_"), "_step_", max_splits=1
    )
    before = _parsed(pc.list_element(halves, 0), _BEFORE_STEP, ["rank", "phase", "buffer"])
    after = _parsed(pc.list_element(halves, 1), _AFTER_STEP, ["step", "unit"])
    numbers = _numbers(values)
    is_wait = (before.matches & after.matches).to_numpy()

    per_unit = after.unit.map(lambda unit: SECONDS_PER.get(unit.lower())).astype(float)
    if (unknown := np.flatnonzero(is_wait & per_unit.isna())).size:
        cause = (
            f"{wording.shorten(keys[unknown[0]].as_py())} states no known unit, such as (second) "
            "or (ms)."
        )
        raise source.error(cause, line[unknown[0]])
    in_name = _RANK_IN_NAME.search(source.name)
    if not in_name and (unranked := np.flatnonzero(is_wait & (before["rank"] == ""))).size:
        raise source.error("neither this key nor the file's name gives a rank.", line[unranked[0]])

    seconds = (numbers * per_unit).where(lambda times: times.between(0, limits.SECONDS))
    is_valid = seconds.notna().to_numpy(copy=True)
    if len(values) > 1 and _is_cut(source.text, values[-1].as_py(), values[-2].as_py()):
        is_valid[-1] = False
    notes = dropped(line[is_wait & ~is_valid].tolist(), "truncated, or no time of zero or more")
    if re.search(r'"(?:rank_[^"\n]*|[^"\n]*wait_time[^"\n]*)"?\s*$', source.text[-200:]):
        notes += dropped([source.text.rstrip().count("\n") + 1], "truncated")
    table = pd.DataFrame(
        {
            "rank": before["rank"]
            .map(lambda rank: int(rank or (in_name[1] if in_name else 0)))
            .astype(int),
            "phase": before.phase,
            "buffer": before.buffer,
            "step": after.step.map(lambda step: int(step or 0)).astype(int),
            "seconds": seconds.round(12),
            "line": line,
        }
    )
    others |= {
        keys[i].as_py(): float(numbers[i])
        if np.isfinite(numbers[i])
        else wording.shorten(values[i].as_py(), 200)
        for i in np.flatnonzero(~is_wait)[:_MOST_OTHER_KEYS]
    }
    return table[is_wait & is_valid], notes


def _parsed(texts: pa.Array, pattern: re.Pattern[str], names: list[str]) -> pd.DataFrame:
    encoded = texts.dictionary_encode()
    found = [pattern.fullmatch(text) for text in encoded.dictionary.to_pylist()]
    parts = [match.groups("") if match else [""] * len(names) for match in found]
    distinct = (
        pd.DataFrame(parts, columns=names).astype("category").assign(matches=list(map(bool, found)))
    )
    return distinct.take(encoded.indices.to_numpy()).reset_index(drop=True)


def _numbers(values: pa.Array) -> np.ndarray:
    encoded = values.dictionary_encode()
    texts = encoded.dictionary
    is_plain = pc.match_substring_regex(texts, f"^{_NUMBER}$")
    numbers = (
        pc.if_else(is_plain, texts, None).cast(pa.float64()).to_numpy(zero_copy_only=False).copy()
    )
    for i in np.flatnonzero(np.isnan(numbers)):  # page text may follow the number
        if found := re.match(rf"({_NUMBER})\s*(?:[}}\n]|,(?!\d))", texts[i].as_py()):
            numbers[i] = float(found[1])
    return numbers[encoded.indices.to_numpy()]


def _is_cut(text: str, last: str, before: str) -> bool:
    """A file that stops inside a number leaves a shorter one: 0.00021 becomes 0.000."""
    return (
        text[-1].isdigit() and text.endswith(last) and len(last) < len(before) and "e" not in last
    )
