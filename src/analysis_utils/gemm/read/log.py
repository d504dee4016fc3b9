"""Sweep logs as TransformerSizing and EleutherAI's cookbook print them (docs/formats.md)."""

import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any

import numpy as np
import pandas as pd

from analysis_utils import wording
from analysis_utils.errors import InputError
from analysis_utils.files.sources import Source
from analysis_utils.gemm.read.log_scan import ELAPSED, LABEL, PROFILED, THROUGHPUT, Scan, scan
from analysis_utils.gemm.shapes import Columns, flops, take
from analysis_utils.runs import dropped

_NOT_A_GEMM = re.compile(r"dropout|softmax|gelu|(?:layer|rms)[_ -]?norm|flash", re.IGNORECASE)
_STRETCH = 2**21
_THREADS = 2


def recognises(source: Source) -> bool:
    data = source.utf8
    is_marked = THROUGHPUT in data or ELAPSED in data
    return is_marked or (b"TF/s" in data and bool(PROFILED.search(source.text)))


def read(source: Source, order: str | None) -> tuple[pd.DataFrame, list[str]]:
    if order not in (None, "pytorch", "cutlass"):
        raise InputError(f"order is 'pytorch' or 'cutlass', not {order!r}.")
    log, data = _Log(), source.utf8
    with ThreadPoolExecutor(_THREADS) as threads:  # numpy and Arrow release the interpreter
        for found, size in threads.map(_scan, repeat(data), _stretches(data)):
            log.add(found, size)
    notes = log.notes(data)
    del data
    source.release()
    table = log.table()
    if table.empty:
        raise source.error(" ".join(["holds no GEMM measurement.", *notes]))

    order, why = _choose_order(order, log.first_echo)
    n, k = ("second", "third") if order == "cutlass" else ("third", "second")
    table = table.rename(columns={"first": "m", n: "n", k: "k", "value": "tflops"})
    table["m"] *= table.fold
    notes = [why, *notes]
    notes += _repair_concat(table)
    notes += _contradicted_times(table)
    if log.kernels:
        table["kernel"] = _kernel_names(table, log.kernels)
    return table.drop(columns=["fold", "printed_seconds", "printed_decimals"]), notes


def _stretches(data: bytes) -> Iterator[slice]:
    start = 0
    while start < len(data):
        end = data.find(b"\n", start + _STRETCH) + 1 or len(data)
        yield slice(start, end)
        start = end


def _scan(data: bytes, stretch: slice) -> tuple[Scan, int]:
    return scan(data[stretch]), stretch.stop - stretch.start


@dataclass
class _Log:
    """The stretches so far, with an account of everything in them that is not a row."""

    rows: list[Columns] = field(default_factory=list)
    ops: dict[str, int] = field(default_factory=dict)
    configurations: list[Columns] = field(default_factory=list)
    kernels: dict[int, tuple[int, str]] = field(default_factory=dict)
    first_echo: int | None = None
    waiting: dict[tuple[float, ...], list[tuple[float, int, int]]] = field(default_factory=dict)
    """By label, each time that has had no throughput line yet: its value, decimals and line."""
    other_ops: list[Columns] = field(default_factory=list)
    broken: list[int] = field(default_factory=list)
    decimals: int = 0
    lines: int = 0
    size: int = 0

    def add(self, found: Scan, size: int) -> None:
        records = found.records
        is_other = np.array([bool(_NOT_A_GEMM.search(op)) for op in found.ops], bool)[records["op"]]
        codes = np.array([self.ops.setdefault(op, len(self.ops)) for op in found.ops], np.int32)
        records["op"] = codes[records["op"]]
        records["line"] += self.lines
        records["position"] += self.size
        self.other_ops.append({name: records[name][is_other] for name in ("op", "line")})
        self.broken += records["line"][records["is_garbled"] & ~is_other].tolist()
        if (is_no_row := is_other | records["is_garbled"]).any():
            records = take(records, ~is_no_row)
        self._add_rows(records | self._printed_times(records))
        found.configurations["position"] += self.size
        self.configurations.append(found.configurations)
        self.kernels |= {line + self.lines: kernel for line, kernel in found.kernels.items()}
        self.broken += [line + self.lines for line in found.broken]
        self.first_echo = self.first_echo or (found.first_echo and found.first_echo + self.lines)
        self.lines += found.line_count
        self.size += size

    def _printed_times(self, records: Columns) -> Columns:
        """For each throughput record, the latest time that was printed for its label."""
        is_time, value, decimals = (records[name] for name in ("is_time", "value", "decimals"))
        follows = np.r_[False, is_time[:-1] & ~is_time[1:]][: len(value)]
        for name in LABEL:
            follows[1:] &= records[name][1:] == records[name][:-1]
        seconds, digits = np.where(follows, np.roll(value, 1), np.nan), np.roll(decimals, 1)
        # The rest were parted by another process's lines, or by the end of a stretch.
        apart = np.flatnonzero(~follows & ~np.roll(follows, -1))
        if self.waiting or is_time[apart].any():
            labels = zip(*(records[name][apart].tolist() for name in LABEL), strict=True)
            for i, label, line in zip(apart, labels, records["line"][apart].tolist(), strict=True):
                if is_time[i]:
                    self.waiting.setdefault(label, []).append((value[i], decimals[i], line))
                elif self.waiting.get(label):
                    seconds[i], digits[i], _ = self.waiting[label].pop()
        return {"printed_seconds": seconds, "printed_decimals": digits.clip(-99, 99).astype("int8")}

    def _add_rows(self, records: Columns) -> None:
        rows = np.flatnonzero(~records["is_time"])
        decimals = records["decimals"][rows]
        usual = np.r_[self.decimals, decimals.clip(0, 3)]
        is_cut = records["may_be_cut"][rows] & (decimals < usual[:-1])  # 251.780 may become 25
        self.decimals = usual[-1]
        self.broken += records["line"][rows[is_cut]].tolist()
        kept = [*LABEL, "value", "line", "position", "printed_seconds", "printed_decimals"]
        self.rows.append(take({name: records[name] for name in kept}, rows[~is_cut]))

    def table(self) -> pd.DataFrame:
        columns: dict[str, Any] = _joined(self.rows)
        columns["op"] = pd.Categorical.from_codes(columns["op"], list(self.ops))
        configurations = _joined(self.configurations)
        latest = np.searchsorted(configurations.pop("position"), columns.pop("position")) - 1
        for name, values in configurations.items() if (latest >= 0).any() else ():
            columns[name] = pd.arrays.IntegerArray(values.astype("int64")[latest], latest < 0)
        return pd.DataFrame(columns, copy=False)

    def notes(self, data: bytes) -> list[str]:
        notes = []
        others = _joined(self.other_ops)
        if len(lines := others["line"]):
            names = np.array(list(self.ops), object)[pd.unique(others["op"])]
            notes.append(
                f"Left out {wording.count(len(lines), 'line')} of operations that are not GEMMs, "
                f"the first on line {lines[0]}: {wording.listing(names)}."
            )
        notes += dropped(self.broken, "truncated or garbled")
        unanswered = {line for waiting in self.waiting.values() for *_, line in waiting}
        unanswered -= {line - 1 for line in self.broken}
        notes += dropped(unanswered, "a time whose throughput line is missing or truncated")
        starts = np.concatenate([stretch["position"] for stretch in self.configurations])
        if len(starts) and starts[0] < data.rfind(b"=====") < starts[-1]:
            tail = data[starts[-1] :]
            last_line = self.lines + 1 - tail.count(b"\n", len(tail.rstrip()))
            notes.append(
                f"The log is truncated: it ends on line {last_line}, in the middle of a "
                "configuration. Every whole row was kept."
            )
        return notes


def _joined(parts: list[Columns]) -> Columns:
    """The parts give up each column as it is joined, so that none is in memory twice."""
    return {name: np.concatenate([part.pop(name) for part in parts]) for name in list(parts[0])}


def _choose_order(chosen: str | None, first_echo: int | None) -> tuple[str, str]:
    reading = {"pytorch": "m, k, n (PyTorch's order)", "cutlass": "m, n, k (CUTLASS's order)"}
    if chosen:
        return chosen, f"Read each label AxBxC as {reading[chosen]}, as you asked."
    if first_echo:
        order, other = "cutlass", "pytorch"
        evidence = f"the log echoes its shapes as CUTLASS runs do, first on line {first_echo}"
    else:
        order, other = "pytorch", "cutlass"
        evidence = "the log has none of the echo lines that CUTLASS runs print"
    return order, (
        f"Read each label AxBxC as {reading[order]}, with k the reduction dimension, because "
        f"{evidence}. To override that, set order to {other} (--order {other})."
    )


def _agrees_with_time(table: pd.DataFrame, tflops: pd.Series) -> pd.Series:
    seconds = flops(table) / tflops / 1e12
    # The throughput is rounded too, to two decimals at worst.
    slack = 0.5 * 10.0**-table.printed_decimals + seconds * (0.002 + 0.005 / tflops)
    return ~((seconds - table.printed_seconds).abs() > slack)


def _repair_concat(table: pd.DataFrame) -> list[str]:
    """`concat` rows count the work of one of the b stacked matrices, and the time of all."""
    rows = table.op == "concat"
    if not rows.any():
        return []
    shape = ["m", "n", "k"]
    unstacked = table[~rows].drop_duplicates(shape).set_index(shape)[["fold", "tflops"]]
    concat = table[rows]
    same_shape = concat[shape].join(unstacked, on=shape)
    factor = same_shape.fold.where(
        same_shape.fold > 1, 4.0
    )  # the script stacks four unless told otherwise
    repaired = concat.tflops * factor
    votes = (
        _agrees_with_time(concat, repaired).sum() - _agrees_with_time(concat, concat.tflops).sum()
    )
    votes += np.sign(same_shape.tflops / concat.tflops - np.sqrt(factor)).sum()
    where = f"the concat rows ({wording.lines(concat.line)})"
    if votes <= 0:
        return [f"Kept {where} as printed, though some scripts understate their throughput."]
    table.loc[rows, "tflops"] = repaired
    factors = wording.listing(map(int, factor.unique()), "or")
    return [
        f"Multiplied the throughput of {where} by {factors}: it disagrees with the rest of the "
        "log, as the script counts only one of the stacked matrices."
    ]


def _contradicted_times(table: pd.DataFrame) -> list[str]:
    wrong = table[~_agrees_with_time(table, table.tflops)]
    if wrong.empty:
        return []
    return [
        f"On {wording.lines(wrong.line)} the printed time and the throughput disagree beyond "
        "rounding, so one of them is wrong. Used the throughput."
    ]


def _kernel_names(table: pd.DataFrame, kernels: dict[int, tuple[int, str]]) -> list[str]:
    """A kernel line starts with the swept size, which ties it to the row below or above it."""
    names = []
    for line, *sizes in table[["line", "m", "n", "k"]].itertuples(index=False):
        beside = [near for near in (line - 1, line + 1) if kernels.get(near, (0,))[0] in sizes]
        names.append(kernels.pop(beside[0])[1] if beside else "")
    return names
