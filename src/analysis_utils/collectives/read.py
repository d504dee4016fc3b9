"""Collectives from dumps, logs or a pasted table, as one table with a row per rank and call."""

import html
import re
from collections.abc import Mapping
from typing import Any

import pandas as pd

from analysis_utils import wording
from analysis_utils.collectives import dumps, logs
from analysis_utils.collectives.dumps import is_dump
from analysis_utils.collectives.job import COLUMNS, usual_op
from analysis_utils.errors import InputError
from analysis_utils.files.sources import Source
from analysis_utils.profiler.events import is_trace
from analysis_utils.runs import Reading, dropped

_NAMES = r"all_?reduce|all_?gather|reduce_scatter|all_?to_?all|broadcast|barrier"
_OP = re.compile(
    rf"\b(?:(?:nccl|gloo|xccl|ucc):\w+(?: \d+ ?(?:->|<-) ?\d+)?|(?i:_?(?:{_NAMES}))\w*)"
)
_ONE_TENSOR = re.compile(r"(?<!\S)\[\d[\d, ]*+\](?!\S)")
_SIZES = re.compile(r"\[(?:\[[\d, ]*+\](?:, ?)?)*+\]")
_DTYPES = re.compile(r"\[('\w+'(?:, ?'\w+')*+)\]")
_TAG = re.compile(r'</?t[rdh]\b[^<>]*>|</?t(?:able|body|head)>|<?(?:style|align)="[^"]*">?')
_STATE = re.compile(r"scheduled|started|\['[\w', ]*\]")
_NUMBER = re.compile(r"(?<![\w.])\d{1,15}(?![\w.])")
_NUMERIC_HEADINGS = re.compile(r"rank|(?<!p2p_)seq|p2p_seq|record_id|pg_id|op_id", re.IGNORECASE)


def recognises(source: Source, options: Mapping[str, Any]) -> bool:
    return not is_trace(source) and (is_dump(source) or is_a_log(source) or _is_pasted(source))


def is_a_log(source: Source) -> bool:
    """Then the files beside it are other nodes' logs, whatever they look like."""
    return not is_dump(source) and logs.recognises(source)


def may_be_a_log(source: Source) -> bool:
    """For a file that no kind recognises."""
    return logs.may_tell(source)


def bears_on(dumped: list[Source], source: Source) -> bool:
    """Whether a file that no kind recognises must be read with these, if they are dumps."""
    return any(map(is_dump, dumped)) and (logs.may_tell(source) or logs.is_alarming(source))


def read(sources: list[Source]) -> Reading:
    texts = [source for source in sources if not is_dump(source)]
    if len(texts) < len(sources):
        table, notes, context = dumps.read([given for given in sources if given not in texts])
        if texts:
            names = wording.listing(source.name for source in texts)
            notes.append(f"The dumps tell the calls, so {names} was only searched for what failed.")
            told = logs.beside_dumps(texts)
            context |= told | {"has_timed_out": told["has_timed_out"] or context["has_timed_out"]}
        return table, notes, context
    if any(map(logs.recognises, sources)) or not any(map(_is_pasted, sources)):
        return logs.read(sources)
    if len(sources) > 1:
        raise InputError(
            f"{sources[0].path} and {sources[1].path}: name one pasted table at a time."
        )
    return _read_pasted(sources[0])


def _is_pasted(source: Source) -> bool:
    return any(
        _row(line)
        for line in source.top.split("\n")
        if "[" in line and _OP.search(line.replace("\\_", "_"))
    )


def _plain(line: str) -> str:
    return html.unescape(_TAG.sub(" ", line)).replace("\\_", "_")


def _row(line: str) -> tuple[str, str, str, list[int]] | None:
    line = _plain(line)
    op, dtypes = _OP.search(line), _DTYPES.search(line)
    if op and "[[" not in line and not re.search("[A-Za-z]", _OP.sub("", _STATE.sub("", line))):
        line = _ONE_TENSOR.sub(r"[\g<0>]", re.sub("[|,;](?=\\[)|(?<=\\])[|,;]", " ", line))
    sizes = _SIZES.search(line)
    if not op or not sizes:
        return None
    rest = line.replace(op[0], " ").replace(sizes[0], " ")
    # A row has nothing but its cells; a log line that mentions a collective has many words.
    if len(re.findall(r"[A-Za-z]{2,}", _DTYPES.sub("", rest))) > 4:
        return None
    numbers = [int(number) for number in _NUMBER.findall(_SIZES.sub(" ", rest))]
    tidy_sizes = re.sub(r", *", ", ", sizes[0])
    return (
        (
            usual_op(op[0]) if op[0].isupper() else op[0],
            tidy_sizes,
            dtypes[1].replace("'", "") if dtypes else "",
            numbers,
        )
        if numbers
        else None
    )


def _read_pasted(source: Source) -> Reading:
    lines = dict(enumerate(source.text.split("\n"), start=1))
    rows = {number: row for number, line in lines.items() if (row := _row(line))}
    width = pd.Series([len(row[3]) for row in rows.values()]).mode().max()
    rows = {number: row for number, row in rows.items() if len(row[3]) == width}
    first = min(rows)
    broken = [
        n for n, line in lines.items() if n not in rows and n > first and _OP.search(_plain(line))
    ]

    numbers = pd.DataFrame([row[3] for row in rows.values()])
    above = (_plain(lines[n]) for n in range(first - 1, max(first - 6, 0), -1))
    header = next((line for line in above if "seq" in line.lower() and "(" not in line), None)
    rank, seq, note = _roles(numbers, header, source, first)
    table = pd.DataFrame([row[:3] for row in rows.values()], columns=["op", "sizes", "dtypes"])
    table = table.assign(
        rank=pd.NA if rank is None else numbers[rank], seq=numbers[seq], line=list(rows)
    )
    table = table.assign(group="0", description="", state="scheduled", pending=True, created_ns=0)
    table = table.assign(
        stack="", p2p_seq=0, batch=-1, received=-1, is_p2p=table.op.str.contains(":(?:send|recv)")
    )
    if rank is not None and (twice := table[table["rank"].duplicated()]).size:
        raise source.error(f"rank {twice['rank'].iloc[0]} has a second row.", twice.line.iloc[0])
    if rank is not None and table["rank"].max() >= 2**20:
        raise source.error(
            "a rank of over a million is not plausible.", table.line[table["rank"].idxmax()]
        )

    notes = [note, "Took each row for one rank's first pending call, all in one process group."]
    notes += dropped(broken, "truncated, or unlike the other rows")
    return table[[*COLUMNS, "line"]].astype({"rank": "Int64"}), notes, {"pasted": True}


def _roles(
    numbers: pd.DataFrame, header: str | None, source: Source, line: int
) -> tuple[int | None, int, str]:
    """Which numeric column is the rank, which the sequence number, and a note that says so."""
    no_ranks = (
        "Rows are not ranks: the table has no rank column, and ranks with nothing pending are "
        "left out of such tables, so a row's position says nothing."
    )
    names = [name.lower() for name in _NUMERIC_HEADINGS.findall(header or "")]
    if "seq" in names and (unnamed := numbers.shape[1] - len(names)) in (0, 1):  # or a row index
        if "rank" not in names:
            return None, unnamed + names.index("seq"), no_ranks
        return (
            unnamed + names.index("rank"),
            unnamed + names.index("seq"),
            "Took the ranks from the rank column.",
        )
    if numbers.shape[1] == 1:
        return None, 0, no_ranks
    distinct = [column for column in numbers if numbers[column].is_unique]
    if numbers.shape[1] == 2 and distinct:
        note = (
            "With no header, took the column of distinct numbers for ranks. If it only counts "
            "rows, ignore the ranks named here."
        )
        return distinct[0], 1 - distinct[0], note
    raise source.error(
        "cannot tell which number is which. Add a header with rank and seq_id.", line
    )
