"""Flight Recorder dumps, a pickle or JSON file for each rank, as one table.

Nothing in them is run.
"""

import io
import math
import pickle
import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NoReturn

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from tqdm import tqdm

from analysis_utils import wording
from analysis_utils.collectives import ages
from analysis_utils.collectives.job import COLUMNS
from analysis_utils.errors import InputError
from analysis_utils.files import isolation, json_text, limits
from analysis_utils.files.sources import Source
from analysis_utils.runs import Reading

_RANK_IN_NAME = re.compile(r"(?<!\d)(\d{1,6})(?:\.[A-Za-z]\w*)*$")
_SAME_JOB_SECONDS = 3600

# A profiler's trace has a pg_config too, but as a list.
_JSON_KEYS = re.compile(
    rb'"(?:entries|profiling_name|collective_seq_id|pg_status)"|"pg_config"\s*:\s*\{'
)
_MOST_RANKS = 2**20
_MOST_FRAMES = 40
_OTHER_LAYOUT = (
    pa.ArrowException,
    AttributeError,
    LookupError,
    TypeError,
    ValueError,
    OverflowError,
    RecursionError,
)
_ENTRY = pa.struct(
    {
        "process_group": pa.list_(pa.string()),
        "pg_id": pa.int64(),
        "collective_seq_id": pa.int64(),
        "seq_id": pa.int64(),  # its name before version 2
        "p2p_seq_id": pa.int64(),
        "record_id": pa.int64(),
        "profiling_name": pa.string(),
        "input_sizes": pa.list_(pa.list_(pa.int64())),
        "input_dtypes": pa.list_(pa.string()),
        "state": pa.string(),
        "retired": pa.bool_(),
        "is_p2p": pa.bool_(),
        "time_created_ns": pa.int64(),
    }
)

_Counters = dict[int, dict[str, int]]
"""By rank and `pg_id`, the last work that completed."""


@dataclass(frozen=True)
class _Dump:
    entries: pa.Table
    members: dict[str, tuple[int, ...]]
    """The ranks of each process group, where the dump says."""
    finished: dict[str, int]
    """By `pg_id`, the last call that completed."""
    clock: ages.Clock
    unrecorded: list[int]
    """The calls that the counters show under way, and that have no entry."""


class _NamesAGlobal(Exception):
    pass


class _PlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise _NamesAGlobal(wording.shorten(f"{module}.{name}"))


def read(sources: list[Source]) -> Reading:
    dumps: dict[int, _Dump] = {}
    paths, refusals = _by_rank(sources), dict[int, InputError]()
    for rank, source in tqdm(
        paths.items(), "Reading dumps", unit="rank", delay=1, leave=False, disable=None
    ):
        try:
            dumps[rank] = _read_dump(source)
        except InputError as error:
            refusals[rank] = error
    unreadable = list(refusals)
    if not dumps:
        raise refusals[unreadable[0]]
    notes = [f"Could not read the dump of rank {rank}. {refusals[rank]}" for rank in unreadable[:8]]
    if unreadable[8:]:
        notes.append(f"Nor could the dumps of ranks {wording.ranges(unreadable[8:])} be read.")
    if not _RANK_IN_NAME.search(sources[0].name):
        notes.append("Took the dump for rank 0's, as its name does not end in a number.")

    _check_one_time(dumps, paths)
    members, renamed = _groups(dumps, paths)
    table = _settled(_table(dumps, renamed), {r: d.finished for r, d in dumps.items()})
    notes += _renumber(table)
    # Gloo lists one group's ranks under an empty name: no use, except as a floor on the job's size.
    listed = [max(ranks) for dump in dumps.values() for ranks in set(dump.members.values())]
    world_size = 1 + max([*paths, *listed])
    context = {
        "world_size": world_size,
        "dumps": list(dumps),
        "unreadable": unreadable,
        "members": members,
        "finished": _finished(table, dumps, members),
        "whole": _whole_ranks(table),
        "empty": [r for r, dump in dumps.items() if not len(dump.entries) and not dump.finished],
        "unrecorded": [[rank, seq] for rank, dump in dumps.items() for seq in dump.unrecorded],
    }
    context |= ages.judge(table, [dump.clock for dump in dumps.values()], sources)
    if inferred := set(table.group.unique()) - members.keys():
        notes.append(
            f"The dumps list no members for {wording.count(len(inferred), 'process group')}. "
            f"Took the default group to hold ranks 0-{world_size - 1}, and any other "
            "to hold the ranks that used it."
        )
    return table[COLUMNS], notes, context


def _by_rank(sources: list[Source]) -> dict[int, Source]:
    ranks: dict[int, Source] = {}
    for source in sources:
        found = _RANK_IN_NAME.search(source.name)
        if not found and len(sources) > 1:
            raise source.error("the name of a dump must end in its rank, as in trace_12.")
        rank = int(found[1]) if found else 0
        if rank in ranks:
            raise InputError(
                f"{ranks[rank].path} and {source.path}: two dumps for rank {rank}. "
                "Name the dumps of one job, in one format."
            )
        ranks[rank] = source
    return dict(sorted(ranks.items()))


def _different_jobs(first: Source, second: Source, why: str) -> InputError:
    return InputError(
        f"{first.path} and {second.path}: these dumps come from different jobs, as {why}."
    )


def _check_one_time(dumps: dict[int, _Dump], paths: dict[int, Source]) -> None:
    newest = {
        r: d.entries["created_ns"][-1].as_py() / 1e9 for r, d in dumps.items() if len(d.entries)
    }
    times = pd.Series(newest, dtype=float).loc[lambda seconds: seconds > 0]
    # No rank of a live job falls behind by more than the timeout.
    timeouts = (limit for dump in dumps.values() for limit in dump.clock.timeouts.values())
    allowed = _SAME_JOB_SECONDS + 2 * max(timeouts, default=0)
    if times.max() - times.min() > allowed:
        why = f"their last calls lie {(times.max() - times.min()) / 3600:,.1f} hours apart"
        raise _different_jobs(paths[times.idxmin()], paths[times.idxmax()], why)


def _groups(
    dumps: dict[int, _Dump], paths: dict[int, Source]
) -> tuple[dict[str, list[int]], dict[str, list[tuple[int, ...]]]]:
    """The members of each group, and the rank lists of any name that disjoint groups share."""
    claims: dict[str, dict[tuple[int, ...], int]] = {}
    for rank, dump in dumps.items():
        for name, ranks in dump.members.items():
            if name and rank in ranks:
                claims.setdefault(name, {}).setdefault(ranks, rank)
    members: dict[str, list[int]] = {}
    shared = {}
    for name, lists in claims.items():
        if sum(map(len, lists)) > len(set().union(*lists)):
            first, second = (paths[rank] for rank in list(lists.values())[:2])
            raise _different_jobs(first, second, f"they disagree on who is in process group {name}")
        if len(lists) > 1:
            shared[name] = list(lists)
        members |= {_name(name, ranks) if name in shared else name: list(ranks) for ranks in lists}
    return members, shared


def _name(name: str, ranks: tuple[int, ...]) -> str:
    return f"{name} of rank {ranks[0]}"


def _table(dumps: dict[int, _Dump], shared: dict[str, list[tuple[int, ...]]]) -> pd.DataFrame:
    table = pa.concat_tables(dump.entries for dump in dumps.values()).to_pandas()
    table["rank"] = np.repeat(list(dumps), [len(dump.entries) for dump in dumps.values()])
    for name, lists in shared.items():
        table["group"] = table.group.cat.add_categories([_name(name, ranks) for ranks in lists])
        for ranks in lists:
            table.loc[(table.group == name) & table["rank"].isin(ranks), "group"] = _name(
                name, ranks
            )
    return table


def _finished(
    table: pd.DataFrame, dumps: dict[int, _Dump], members: dict[str, list[int]]
) -> dict[str, dict[str, int]]:
    """For groups with a pending call: the last call that each member's counters say it finished.

    Counters go by `pg_id`, which is local to a rank. For a rank with no entry to tie it to a
    group, its peers' id stands in, and only if the count is one that those peers have pending.
    """
    # In a group with sends, the counter may be that of the last send.
    waiting = table[table.pending & ~table.group.isin(table.group[table.is_p2p].unique())]
    own_ids = table.drop_duplicates(["group", "rank"]).set_index(["group", "rank"]).pg_id.to_dict()
    finished: dict[str, dict[str, int]] = {}
    about = waiting.groupby("group", observed=True).agg(
        first=("seq", "min"), last=("seq", "max"), pg_id=("pg_id", "first")
    )
    for group, first, last, pg_id in about.itertuples():
        for rank in members.get(group, ()):
            if rank in dumps:
                count = dumps[rank].finished.get(str(own_ids.get((group, rank), pg_id)), -1)
                if first <= count <= last:
                    finished.setdefault(group, {})[str(rank)] = count
    return finished


def is_dump(source: Source) -> bool:
    return _is_pickle(source.head) or (
        _is_json(source.head) and bool(_JSON_KEYS.search(source.head.replace(b"\0", b"")))
    )


def _is_pickle(head: bytes) -> bool:
    is_binary = head[:1] == b"\x80" and head[1:2] in (b"\2", b"\3", b"\4", b"\5")
    return is_binary or bool(re.match(rb"\([dl]p0\n|[}\]]q\0|c[\w.]+\n\w+\n[p(q]", head))


def _is_json(head: bytes) -> bool:
    return head.lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n")[:1] in (b"{", b"[")


def _read_dump(source: Source) -> _Dump:
    # Five bytes of pickle can ask for a memo of 64 GB, and references can multiply a list.
    whole, room = Source(source.path, source.data), limits.DUMP_MEMORY + 30 * source.size
    try:
        return isolation.call(_parse, whole, extra_bytes=room)
    except MemoryError:
        raise source.error("is damaged: it asks for far more memory than its size.") from None


def _unpickled(source: Source) -> Any:
    try:
        # The unpickler reads opcode by opcode unless it can peek, which BytesIO alone cannot.
        return _PlainData(io.BufferedReader(io.BytesIO(source.data), 2**16)).load()
    except _NamesAGlobal as name:
        cause = f"refused, as this pickle names the global {name}; a dump holds plain data only."
        raise source.error(f"{cause} Nothing in it was run.") from None
    except MemoryError:
        raise
    except Exception:  # a damaged pickle can raise nearly anything
        raise source.error("is truncated or damaged.") from None


def _parse(source: Source) -> _Dump:
    content = _unpickled(source) if _is_pickle(source.head) else json_text.load(source)
    try:
        return _dump({"entries": content} if isinstance(content, list) else content)
    except MemoryError:  # Arrow's is also one of the next
        raise
    except _OTHER_LAYOUT:
        raise source.error("is not laid out as a Flight Recorder dump.") from None


def _dump(content: dict[str, Any]) -> _Dump:
    # A JSON dump of a rank with no entries has no such key.
    entries = content.get("entries", []) if "pg_config" in content else content["entries"]
    members = {
        name: ranks
        for name, config in content.get("pg_config", {}).items()
        if isinstance(name, str) and (ranks := _ranks(config.get("ranks", "")))
    }
    finished = {
        str(int(pg_id)): int(status.get("last_completed_collective", -1))
        for pg_id, status in content.get("pg_status", {}).items()
    }
    table = _columns(entries)
    unrecorded = [
        enqueued
        for pg_id, status in content.get("pg_status", {}).items()
        if (enqueued := int(status.get("last_enqueued_collective", -1)))
        > max(finished[str(int(pg_id))], 0)
        and not _has_entry(table, int(pg_id), enqueued)
    ]
    return _Dump(table, members, finished, ages.clock(entries), unrecorded)


def _has_entry(table: pa.Table, pg_id: int, number: int) -> bool:
    """The counters lag behind the entries, and may count sends."""
    ids, seqs, p2p_seqs = (table[name].to_numpy() for name in ("pg_id", "seq", "p2p_seq"))
    return bool((np.isin(ids, [pg_id, -1]) & ((seqs == number) | (p2p_seqs == number))).any())


def _ranks(listed: str | list[int]) -> tuple[int, ...]:
    ranks = _parsed_ranks(listed) if isinstance(listed, str) else tuple(map(int, listed))
    if ranks and not 0 <= min(ranks) <= max(ranks) < _MOST_RANKS:
        raise ValueError(listed)
    return ranks


@lru_cache(maxsize=4096)
def _parsed_ranks(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)))


def _columns(entries: list[dict[str, Any]]) -> pa.Table:
    # Arrow checks the types and copies the fields in one pass, far faster than Python would.
    fields = pa.array(entries, _ENTRY)
    group = fields.field("process_group")
    sizes = fields.field("input_sizes").fill_null([])
    tensors = _bracketed(sizes.values.cast(pa.list_(pa.string())))
    texts = {
        "group": pc.coalesce(
            pc.list_element(group, 0), fields.field("pg_id").cast(pa.string()), "0"
        ),
        "description": pc.binary_join(pc.list_slice(group, 1, 2), ""),
        "op": fields.field("profiling_name"),
        "sizes": _bracketed(pa.ListArray.from_arrays(sizes.offsets, tensors)),
        "dtypes": pc.binary_join(fields.field("input_dtypes"), ", "),
        "state": fields.field("state"),
    }
    seq = pc.coalesce(fields.field("collective_seq_id"), fields.field("seq_id"))
    if seq.null_count:
        raise KeyError("collective_seq_id")
    return pa.table(
        {name: pc.dictionary_encode(text.fill_null("")) for name, text in texts.items()}
        | {
            "seq": seq,
            "p2p_seq": fields.field("p2p_seq_id").fill_null(0),
            "record": fields.field("record_id").fill_null(-1),
            "pg_id": fields.field("pg_id").fill_null(-1),
            "retired": fields.field("retired").fill_null(False),
            "is_p2p": fields.field("is_p2p").fill_null(False),
            "created_ns": fields.field("time_created_ns").fill_null(0),
            "stack": _stacks(entries),
            "received": _received(entries, fields.field("profiling_name")),
        }
    )


def _received(entries: list[dict[str, Any]], ops: pa.Array) -> np.ndarray:
    counts = np.full(len(entries), -1)
    for row in np.flatnonzero(pc.match_substring(ops, "all_to_all").fill_null(False)):
        if shapes := entries[row].get("output_sizes"):
            counts[row] = sum(math.prod(map(float, shape)) for shape in shapes)
    return counts


def _bracketed(lists: pa.Array) -> pa.Array:
    return pc.binary_join_element_wise("[", pc.binary_join(lists, ", "), "]", "")


def _stacks(entries: list[dict[str, Any]]) -> pa.Array:
    """Each entry's frames as lines of text, innermost first."""
    codes, texts = [], {"": 0}
    last_like: dict[Any, list[tuple[Any, int]]] = {}
    for entry in entries:
        frames = entry.get("frames")
        if not frames:
            codes.append(0)
            continue
        # A loop makes the same calls from the same places, and comparing beats formatting.
        known = last_like.setdefault((len(frames), entry.get("profiling_name")), [])
        code = next((code for seen, code in known if seen == frames), None)
        if code is None:
            text = "\n".join(map(_frame, frames[:_MOST_FRAMES]))
            code = texts.setdefault(text, len(texts))
            known[:] = [(frames, code), *known[:15]]
        codes.append(code)
    return pa.DictionaryArray.from_arrays(
        pa.array(codes, pa.int32()), pa.array(list(texts), pa.string())
    )


def _frame(frame: dict[str, Any]) -> str:
    # Concatenation refuses anything but text, where formatting would expand nested lists.
    return (
        frame.get("name", "?")
        + " at "
        + frame.get("filename", "?")
        + f":{int(frame.get('line', 0))}"
    )


def op_has(table: pd.DataFrame, pattern: str) -> np.ndarray:
    ops = table.op.astype("category").cat
    return np.asarray(ops.categories.str.contains(pattern), bool)[ops.codes]


def _settled(table: pd.DataFrame, counters: _Counters) -> pd.DataFrame:
    """The entries with `batch` and `pending`, and with `is_p2p` where a release leaves it out."""
    table["is_p2p"] |= op_has(table, r"(?:^|:)(?:send|recv)")
    # Only PyTorch's own NCCL back end tracks a state. The others just retire what is over.
    has_states = op_has(table, "^(?:nccl:|[^:]*$)")
    done = (table.state == "completed") | (table.retired & (~has_states | table.is_p2p))
    closes = pd.Series(op_has(table, "coalesced$") & (table.sizes == "[]"))
    run = _runs(table, closes, done)
    is_closed = closes.groupby(run).transform("any")
    is_left_over = ~is_closed & _without_their_closing_entry(table, run, done, is_closed, counters)
    table["is_p2p"] = table.is_p2p.groupby(run).transform("any")
    table["batch"] = run.where(is_closed | is_left_over, -1)

    # The members of a batch never change state: the entry that closes it speaks for them.
    done = done.mask(is_closed, done.groupby(run).transform("last")) | is_left_over
    # NCCL runs a group's collectives in order. Single sends have streams of their own.
    position = table.index.to_series()
    finished = position.where(done & ~table.is_p2p, -1)
    last = finished.groupby([table["rank"], table.group], observed=True).transform("max")
    table["pending"] = ~(done | (has_states & ~table.is_p2p & (position < last)))
    return table


def _runs(table: pd.DataFrame, closes: pd.Series, done: pd.Series) -> pd.Series:
    """A number for each stretch of entries that could be one batch."""

    def as_before(*names: str) -> pd.Series:
        return pd.concat([table[name] == table[name].shift() for name in names], axis=1).all(axis=1)

    is_open = (~closes & ~done).shift(fill_value=False)
    goes_on = (
        is_open & as_before("rank", "group", "seq") & (closes | as_before("p2p_seq", "is_p2p"))
    )
    return (~goes_on).cumsum()


def _without_their_closing_entry(
    table: pd.DataFrame, run: pd.Series, done: pd.Series, is_closed: pd.Series, counters: _Counters
) -> pd.Series:
    """A dump of pending entries keeps the members of finished batches."""
    is_partial = ~done.groupby(table["rank"]).transform("any")
    is_several = run.duplicated(keep=False) | op_has(table, "_oop$")
    sends = table[is_partial & table.is_p2p]
    # A batch of one looks like a single send, so go by what its group does elsewhere.
    places = zip(sends["rank"], sends.pg_id, strict=True)
    counter = pd.Series([counters[r].get(str(pg), -1) for r, pg in places], sends.index, int)
    counts_sends = (counter >= 0) & (counter != sends.seq)
    shows_batches = (is_several | is_closed)[sends.index] | (
        counts_sends & (counter == sends.p2p_seq)
    )
    is_followed = (table.record.shift(-1) == table.record + 1)[sends.index]
    is_over = ~is_followed & ~(counts_sends & (counter < sends.p2p_seq))
    is_alone = is_over & sends.group.isin(sends.group[shows_batches].unique())
    return is_partial & (is_several | is_alone.reindex(table.index, fill_value=False))


def _whole_ranks(table: pd.DataFrame) -> list[int]:
    """Those whose dump holds every call since the job began."""
    records = table.groupby("rank").record.agg(["min", "max", "size"])
    return records.index[(records["min"] == 0) & (records["max"] + 1 == records["size"])].tolist()


def _renumber(table: pd.DataFrame) -> list[str]:
    """Older releases count sends as collectives, so one call has another number on each rank."""
    by_group = table.groupby(["rank", "group"], observed=True)
    has_history = ~table.pending.groupby(table["rank"]).transform("all")
    is_gapless = table.record.diff().le(1) | (table["rank"] != table["rank"].shift())
    is_full = has_history & is_gapless.groupby(table["rank"]).transform("all")
    is_counted = table.is_p2p & (by_group.seq.diff() > 0) & (is_full | (table.p2p_seq == 0))
    groups = table.group[is_counted].unique()
    rows = table[table.group.isin(groups) & ~table.is_p2p]
    if rows.empty:
        return []
    keys = [rows["rank"], rows.group]
    ordinal = rows.seq.groupby(keys, observed=True).rank("dense").astype(int)
    # Where the start has scrolled out, the last call that finished is taken to be the same one.
    finished = ordinal.mask(rows.pending, 0).groupby(keys, observed=True).transform("max")
    lost = finished.groupby(rows.group, observed=True).transform("max") - finished
    is_whole = (
        rows["rank"].isin(_whole_ranks(table)).groupby(rows.group, observed=True).transform("all")
    )
    table.loc[rows.index, "seq"] = ordinal + lost.mask(is_whole, 0)
    return [
        f"This release counts sends as collectives, so numbered the calls of "
        f"{wording.count(rows.group.nunique(), 'process group')} afresh."
    ]
