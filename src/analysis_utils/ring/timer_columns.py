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
    "start": "start startts starttime begin",
    "stage": "stage stageid stageidx pp pprank ppstage pipelinestage pipelinerank",
    "group": "group processgroup",
    "peer": "peer",
    "host": "host hostname node nodename nodeid noderank machine",
    "epoch": "epoch",
    "world_size": "worldsize nranks numranks",
    "size": "bytes nbytes numel size msgsize",
    "unit": "unit units",
    "clock": "timestamp ts datetime date unixtime",
}
_AN_OPERATION = re.compile(r"^(?:forward|backward|fwd|bwd|optim|compute|data(?:load|wait))")
_A_TIME = {"time", "duration", "elapsed", "latency"}
_NO_SPAN = {"per", "start", "end", "timestamp", "ts", "unix", "eta", "cumulative", "uptime", "at"}
_LOAD = re.compile(
    r"batchsize|^[gm]?bs$|microbatches|accum|tokens|samples|images|seqlen|sequencelength|throughput"
)
LOAD = "load: "
"""Begins the name of a column that says how much a step does, such as its batch size."""
RATE = "rate: "
_OF_TRAINING = re.compile(r"backward|bwd|allreduce|^step")
_A_DATE = 1e8
"""No timer is as long in any unit but nanoseconds, while every Unix time is."""
_MENTION = re.compile("rank|worker|gpu|device|proc|step|iter", re.IGNORECASE)


def _unit(name: str) -> str | None:
    return next((word for word in words(name)[-1:] if word in SECONDS_PER), None)


def _roles(names: list[str]) -> dict[str, str]:
    """For each of `_NAMES`, the column that has it. A time's name may end in its unit."""
    bare = {key(name): name for name in names}
    bare = {"".join(words(name)[:-1]): name for name in names if _unit(name)} | bare
    roles = {}
    for role, aliases in _NAMES.items():
        is_a_time = role in ("duration", "start", "clock")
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
    if "step" not in roles:  # then each row of a rank is its next step
        is_a_rank = "rank" in key(roles.get("rank", ""))
        return is_a_rank and len(timers) > 1 and any(map(communication.is_a_call, timers))
    if not (timers or roles.keys() >= {"op", "duration"}):
        return False
    if key(roles.get("rank", "")) in _RANKS.split() and (
        not timers or "rank" in key(roles["rank"])
    ):
        return True
    if "rank" not in roles:
        is_of_training = any(_OF_TRAINING.search(key(name)) for name in timers)
        return is_of_training or named_rank(source.path) is not None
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


def read_one(source: Source, unit: str | None, rank: int | None) -> tuple[pd.DataFrame, list[str]]:
    """A row for each timer: `rank`, `step`, `op`, `duration`, `line`, and the other roles.

    `rank` is that of the whole file, if its name or its being the only one settles that.
    """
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
    if dates := [name for name in timers if _holds_dates(source, cells[name])]:
        roles, timers = {"clock": dates[0]} | roles, [name for name in timers if name not in dates]
        if not timers:
            raise source.error(f"holds no timer: {dates[0]} is a time of day.")
    if "rank" not in roles and rank is None:
        raise source.error("states no rank. Add a column rank, or name the file as in rank3.csv.")
    table = _places(source, cells, roles, rank)
    if "step" not in roles:
        table["step"] = table.groupby("rank", dropna=False).cumcount()
        notes.append(
            premise("There is no column of steps, so each row of a rank is taken for one.")
        )
    columns = timers or [roles["duration"]]
    units = labels(cells[roles["unit"]]) if "unit" in roles else None
    bare = [name for name in columns if _states_no_unit(cells[name], units)]
    if bare and not unit and len(bare) < len(columns):
        raise source.error(
            f"the column {bare[0]} states no unit, while others do. Put the unit into its name, "
            "as in data_time_s, or give it with --unit."
        )
    if bare and not unit:
        notes.append(premise("The times state no unit, and are read as seconds."))
    if (
        unit
        and not bare
        and (other := [n for n in columns if _per(_unit(n) or unit) != _per(unit)])
    ):
        raise source.error(f"the column {other[0]} states its unit, and that is not {unit}.")
    parts = []
    for name in columns:
        op = _without_unit(name) if timers else labels(cells[roles["op"]]).astype(str)
        part = table.assign(op=op, duration=_seconds(source, cells[name], units, unit))
        parts.append(part[~is_blank(cells[name])] if timers else part)  # it did not run there
    table = pd.concat(parts).sort_values("line", kind="stable")
    notes += dropped(cells.index.difference(table.line), "no time in any column")
    if "start" in roles and not timers:
        per_unit = _per(_unit(roles["start"]) or _unit(columns[0]) or unit)
        table["start"] = table.start * per_unit
    elif "start" in table:  # of the whole row
        table["clock"] = table.pop("start")
    if unused := [name for name in cells if name not in [*timers, *dates, *roles.values()]]:
        notes.append(f"Not used: {wording.listing(map(wording.shorten, unused))}.")
    table = table.assign(**_circumstances(cells[unused]))
    counts = table[["rank", "step"]]
    is_valid = ((counts >= 0) & (counts < 2**31) & (counts % 1 == 0)).all(axis=1)
    is_valid &= table.duration.between(0, limits.SECONDS)
    notes += dropped(table.line[~is_valid], "no whole rank and step, or no time of zero or more")
    if not is_valid.any():
        raise source.error(" ".join(["holds no usable timer.", *notes]))
    return table[is_valid].astype({"rank": int, "step": int}), list(dict.fromkeys(notes))


def _circumstances(cells: pd.DataFrame) -> dict[str, object]:
    """From the other columns, what must be the same for two runs' steps to be compared."""
    found: dict[str, object] = {}
    for name in cells:
        sizes = pd.to_numeric(cells[name], errors="coerce")
        if (
            key(name) in ("gpu", "gpuname", "gputype", "device", "devicename")
            and sizes.isna().all()
        ):
            models = labels(cells[name]).loc[lambda texts: ~texts.str.match("cuda|$")]
            found |= {"device": wording.listing(sorted(set(models)))}
        elif not _LOAD.search(key(name)):
            continue
        elif "/" in name or "throughput" in key(name) or ("per" in words(name) and _unit(name)):
            found[RATE + name] = sizes.median()
        elif not (sizes.is_monotonic_increasing and sizes.nunique() > 2):  # as a total so far is
            found[LOAD + name] = sizes.median()
    return found


def _places(
    source: Source, cells: pd.DataFrame, roles: dict[str, str], rank: int | None
) -> pd.DataFrame:
    """All but the operation and its time."""
    table = pd.DataFrame({"line": cells.index, "rank": rank}, cells.index)
    for role in roles.keys() & {"rank", "step", "peer", "epoch", "world_size", "size"}:
        column = cells[roles[role]]
        if role == "rank" and column.dtype.kind not in "iuf":  # such as rank3 or cuda:3
            column = labels(column).astype(str).str.replace(r"^[A-Za-z]+[-_: ]?", "", regex=True)
        table[role] = numbers(column, source, whole=role != "epoch")
    for role in roles.keys() & {"start", "clock"}:
        table[role] = _moments(source, cells[roles[role]])
    for role in roles.keys() & {"group", "host", "stage"}:
        table[role] = labels(cells[roles[role]]).astype(str)
    return table


def _without_unit(name: str) -> str:
    return re.sub(r"[\W_]+[^\W_]+\W*$|(?<=[a-z])[A-Z][a-z]*$", "", name) if _unit(name) else name


def _per(unit: str | None) -> float:
    return SECONDS_PER[unit or "s"]


def _moments(source: Source, cells: pd.Series) -> pd.Series:
    """Numbers in any unit, or dates as seconds."""
    if cells.dtype.kind in "iuf" or not labels(cells.head(20)).str.contains(r"\d:\d").any():
        return numbers(cells, source)
    dates = pd.to_datetime(labels(cells), errors="coerce", format="ISO8601", utc=True)
    return (dates - dates.min()).dt.total_seconds()


def _holds_dates(source: Source, cells: pd.Series) -> bool:
    if labels(cells.head(20)).str.contains(r"\d-\d\d[ T]\d\d:").any():
        return True
    is_in_ns = _per(_unit(str(cells.name))) == _per("ns")
    return not is_in_ns and bool(numbers(split_units(cells)[0], source).min() > _A_DATE)


def _states_no_unit(cells: pd.Series, units: pd.Series | None) -> bool:
    return not _unit(str(cells.name)) and units is None and split_units(cells)[1] is None


def _seconds(
    source: Source, cells: pd.Series, units: pd.Series | None, given: str | None
) -> pd.Series:
    """A cell's own unit comes first, and then its column's. Among cells with one, it needs one."""
    texts, own = split_units(cells)
    own = units if own is None else own
    stated = _unit(str(cells.name)) or given
    if own is None:
        return numbers(texts, source) * _per(stated)
    own = own.fillna("").str.lower().replace("", stated or "")
    return numbers(texts, source) * own.map(SECONDS_PER).astype(float)
