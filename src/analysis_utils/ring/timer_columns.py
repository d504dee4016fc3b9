"""A table of timers as a file holds it: which column is which, and a row for each timer."""

import re

import pandas as pd

from analysis_utils import wording
from analysis_utils.files import limits, records, scanner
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
from analysis_utils.profiler import communication
from analysis_utils.profiler.numbering import named_rank
from analysis_utils.runs import dropped, premise

_RANKS = "globalrank worldrank rank rankid worker localrank"
_PERHAPS_RANKS = "workerid gpuid gpu gpuidx gpuindex deviceid device processindex process procid"
"""Tables of requests have such columns too, so these count only beside a call to other ranks."""
_NAMES = {
    "rank": f"{_RANKS} {_PERHAPS_RANKS}",
    "step": "globalstep step iteration iter stepid stepidx stepnum trainstep iternum it batchidx "
    "batchid batch",
    "op": "op optype operation opname name event timer timername phase section region label tag",
    "duration": "duration dur elapsed elapsedtime time seconds latency",
    "start": "start startts starttime ts begin",
    "stage": "stage pprank ppstage pipelinestage pipelinerank",
    "group": "group processgroup",
    "peer": "peer",
    "host": "host hostname node nodename nodeid noderank machine",
    "epoch": "epoch",
    "world_size": "worldsize nranks numranks",
    "size": "bytes nbytes numel size msgsize",
    "unit": "unit units",
}
_AN_OPERATION = re.compile(r"^(?:forward|backward|fwd|bwd|optim|compute|data(?:load|wait))")
_A_TIME = {"time", "duration", "elapsed", "latency"}
_NO_SPAN = {"per", "start", "end", "timestamp", "ts", "unix", "eta", "cumulative", "uptime", "at"}
_MENTION = re.compile("rank|worker|gpu|device|proc", re.IGNORECASE)


def _unit(name: str) -> str | None:
    return next((word for word in words(name)[-1:] if word in SECONDS_PER), None)


def _roles(names: list[str]) -> dict[str, str]:
    """For each of `_NAMES`, the column that has it. A time's name may end in its unit."""
    bare = {key(name): name for name in names}
    bare = {"".join(words(name)[:-1]): name for name in names if _unit(name)} | bare
    roles = {}
    for role, aliases in _NAMES.items():
        is_a_time = role in ("duration", "start")
        known = (bare[alias] for alias in aliases.split() if alias in bare)
        if fitting := [name for name in known if is_a_time or not _unit(name)]:
            roles[role] = fitting[0]
    if "stage" in roles and "op" not in roles and "duration" in roles:  # forward, backward, ...
        roles["op"] = roles.pop("stage")
    return roles


def _timers(names: list[str]) -> list[str]:
    """In a wide table, the column of each operation."""
    roles = _roles(names)
    if roles.keys() >= {"op", "duration"}:
        return []
    others = {name for role, name in roles.items() if role != "duration"}
    return [name for name in names if name not in others and _is_a_timer(name)]


def _is_a_timer(name: str) -> bool:
    parts = set(words(name))
    if parts & _NO_SPAN or "/" in name.rpartition("_")[2][-4:]:  # such as tokens/s
        return False
    if _unit(name) or parts & _A_TIME:
        return True
    is_a_count = parts & {"bytes", "mb", "gb", "count", "calls", "size", "norm", "loss", "mem"}
    return not is_a_count and bool(_AN_OPERATION.match(key(name)) or communication.is_a_call(name))


def _is_header(source: Source, names: list[str]) -> bool:
    roles, timers = _roles(names), _timers(names)
    if "step" not in roles or not (timers or roles.keys() >= {"op", "duration"}):
        return False
    if key(roles.get("rank", "")) in _RANKS.split() and (
        not timers or "rank" in key(roles["rank"])
    ):
        return True
    if "rank" not in roles:
        return named_rank(source.path) is not None
    if timers:
        return any(map(communication.is_a_call, timers))
    cells = (
        source.top
        if source.frame is None
        else " ".join(labels(source.frame[roles["op"]].head(999)))
    )
    return any(map(communication.is_a_call, set(re.findall(r"[\w-]{1,60}", cells)) - set(names)))


def is_a_table(source: Source) -> bool:
    def is_header(names: list[str]) -> bool:
        return _is_header(source, names)

    if source.frame is not None:
        return is_header(list(source.frame))
    if not _MENTION.search(source.top) and named_rank(source.path) is None:
        return False
    return is_header(records.json_keys(source)) or bool(scanner.find_header(source, is_header))


def _cells(source: Source) -> Table:
    def is_header(names: list[str]) -> bool:
        return _is_header(source, names)

    if source.frame is not None:
        return Table(source.frame)
    if is_header(records.json_keys(source)) or not (
        header := scanner.find_header(source, is_header)
    ):
        return records.read_json(source, is_header)
    return scanner.tables(source, header)[0]


def read_one(source: Source, unit: str | None) -> tuple[pd.DataFrame, list[str]]:
    """A row for each timer: `rank`, `step`, `op`, `duration`, `line`, and the other roles."""
    found = _cells(source)
    cells, notes = found.cells, found.notes
    if cells.empty or not _is_header(source, list(cells)):
        raise source.error("holds no timer.")
    if {"phase", "buffer", "line"} <= set(cells):
        raise source.error(
            "is a tidy table of waits, and no table of timers. As CSV it lacks what the analysis "
            "needs, so save it as .parquet."
        )
    roles, timers = _roles(list(cells)), _timers(list(cells))
    table = _places(source, cells, roles)
    columns = timers or [roles["duration"]]
    stated = {_unit(name) for name in columns} - {None}
    shared = unit or (stated.pop() if len(stated) == 1 else None)
    parts = []
    for name in columns:
        units = labels(cells[roles["unit"]]) if "unit" in roles else None
        seconds = _seconds(source, cells[name], units, unit, shared, notes)
        op = _without_unit(name) if timers else labels(cells[roles["op"]]).astype(str)
        part = table.assign(op=op, duration=seconds)
        parts.append(part[~is_blank(cells[name])] if timers else part)  # it did not run there
    table = pd.concat(parts).sort_values("line", kind="stable")
    if "start" in roles and not timers:
        per_unit = SECONDS_PER[_unit(roles["start"]) or shared or "s"]
        table["start"] = numbers(cells[roles["start"]], source) * per_unit
    if unused := [name for name in cells if timers and name not in [*timers, *roles.values()]]:
        notes.append(f"Took {wording.listing(map(wording.shorten, unused))} for no timer.")
    counts = table[["rank", "step"]]
    is_valid = ((counts >= 0) & (counts < 2**31) & (counts % 1 == 0)).all(axis=1)
    is_valid &= table.duration.between(0, limits.SECONDS)
    notes += dropped(table.line[~is_valid], "no whole rank and step, or no time of zero or more")
    if not is_valid.any():
        raise source.error(" ".join(["holds no usable timer.", *notes]))
    return table[is_valid].astype({"rank": int, "step": int}), list(dict.fromkeys(notes))


def _places(source: Source, cells: pd.DataFrame, roles: dict[str, str]) -> pd.DataFrame:
    """All but the operation and its time."""
    table = pd.DataFrame({"line": cells.index, "rank": named_rank(source.path)}, cells.index)
    for role in roles.keys() & {"rank", "step", "peer", "epoch", "world_size", "size"}:
        column = cells[roles[role]]
        if role == "rank" and column.dtype.kind not in "iuf":  # such as rank3 or cuda:3
            column = labels(column).astype(str).str.replace(r"^[A-Za-z]+[-_: ]?", "", regex=True)
        table[role] = numbers(column, source, whole=role != "epoch")
    for role in roles.keys() & {"group", "host", "stage"}:
        table[role] = labels(cells[roles[role]]).astype(str)
    return table


def _without_unit(name: str) -> str:
    return re.sub(r"[\W_]+[^\W_]+\W*$|(?<=[a-z])[A-Z][a-z]*$", "", name) if _unit(name) else name


def _seconds(
    source: Source,
    cells: pd.Series,
    units: pd.Series | None,
    given: str | None,
    shared: str | None,
    notes: list[str],
) -> pd.Series:
    """A cell's own unit comes first, then its column's, and then the one that the table shares."""
    stated = _unit(str(cells.name))
    if given and stated and SECONDS_PER[given] != SECONDS_PER[stated]:
        raise source.error(f"the column {cells.name} states its unit, and that is not {given}.")
    texts, own = split_units(cells)
    own = units if own is None else own
    per_unit = pd.Series(SECONDS_PER[stated or shared or "s"], cells.index)
    is_own = pd.Series(False, cells.index) if own is None else own.notna() & (own != "")
    if own is not None:
        per_unit = per_unit.mask(is_own, own.str.lower().map(SECONDS_PER))
    if not (stated or given or (is_own | is_blank(cells)).all()):
        notes.append(premise(f"Times that state no unit are read as {shared or 'seconds'}."))
    return numbers(texts, source) * per_unit
