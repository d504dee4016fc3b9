"""Sweep logs as TransformerSizing and EleutherAI's cookbook print them (docs/formats.md)."""

import re
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from analysis_utils import wording
from analysis_utils.errors import InputError
from analysis_utils.gemm.shapes import flops
from analysis_utils.sources import Source

_THROUGHPUT, _ELAPSED, _HEADER = (
    "Throughput (in TFLOP/s) for ",
    "Elapsed time for ",
    "num_attention",
)
# Records are cut at these markers and not at line ends: processes that share a log glue lines.
_MARKER = re.compile("|".join(map(re.escape, (_THROUGHPUT, _ELAPSED, _HEADER))))
MISLEADING_NAMES = "The printed names mislead"
_SHAPE = r"(?<![\dx])(\d{1,15}(?:x\d{1,15}){2,3})(?:, ?[bB]=(\d{1,15}))?"
_VALUE = r"([-+]?(?:\d++(?:\.\d*+)?+(?:[eE][-+]?\d++)?+|nan|inf))(?![.,]?\d|\.\D*\d|x\d)"
_RECORD = re.compile(rf"{_SHAPE}\)?: *+{_VALUE}")
_PROFILED = re.compile(rf"{_SHAPE}: *+{_VALUE} ?TF/s")
_PROFILED_START = re.compile(r"\dx\d{1,15}, ?B=")
_KERNEL = re.compile(r"(?<!\S)(\d{1,15}): (?:void )?(?:cutlass::Kernel2?<)?([A-Za-z_]\w{8,})")
_ECHO = re.compile(r"b: \d{1,15}, m: \d{1,15}, n: \d{1,15}, k: \d")
_CONFIGURATION = re.compile(r"_heads: (\d{1,15}), hidden_size: (\d{1,15}),")
_NOT_A_GEMM = re.compile(r"dropout|softmax|gelu|(?:layer|rms)[_ -]?norm|flash", re.IGNORECASE)
_LOG_COLUMNS = ["op", "batch", "m", "second", "third", "tflops", "line", "fold"]
_LOG_COLUMNS += ["printed_seconds", "rounding", "heads", "hidden_size"]


def recognises(source: Source) -> bool:
    text = source.text
    return (
        _THROUGHPUT in text or _ELAPSED in text or ("TF/s" in text and bool(_PROFILED.search(text)))
    )


def read(source: Source, order: str | None) -> tuple[pd.DataFrame, list[str]]:
    if order not in (None, "pytorch", "cutlass"):
        raise InputError(f"order is 'pytorch' or 'cutlass', not {order!r}.")
    scan = _Scan()
    lines = source.text.split("\n")
    for number, line in enumerate(lines, start=1):
        scan.take(line, number, is_last=number == len(lines))
    notes = scan.notes(last_line=source.text.rstrip().count("\n") + 1)
    if not scan.rows:
        raise source.error(" ".join(["holds no GEMM measurement.", *notes]))

    table = pd.DataFrame(scan.rows, columns=_LOG_COLUMNS)
    order, why = _choose_order(order, scan.first_echo)
    n, k = ("second", "third") if order == "cutlass" else ("third", "second")
    table = table.rename(columns={n: "n", k: "k"})
    notes = [why, *(_exchanged_labels(table) if order == "cutlass" else []), *notes]
    notes += _repair_concat(table)
    notes += _contradicted_times(table)
    if scan.kernels:
        table["kernel"] = _kernel_names(table, scan.kernels)
    return table.drop(columns=["fold", "printed_seconds", "rounding"]).pipe(_tidy_extras), notes


def _tidy_extras(table: pd.DataFrame) -> pd.DataFrame:
    extras = ["heads", "hidden_size"]
    if table.heads.isna().all():
        return table.drop(columns=extras)
    return table.astype(dict.fromkeys(extras, "Int64"))


@dataclass
class _Scan:
    """One pass over the lines, which keeps account of everything that is not a row."""

    rows: list[tuple[Any, ...]] = field(default_factory=list)
    kernels: dict[int, tuple[int, str]] = field(default_factory=dict)
    first_echo: int | None = None
    configuration: tuple[int | None, int | None] = (None, None)
    # Times that wait for their throughput line, by label.
    times: dict[tuple[str, str, str | None], deque[tuple[str, int]]] = field(default_factory=dict)
    other_ops: Counter[str] = field(default_factory=Counter)
    first_other_op: int = 0
    broken: list[int] = field(default_factory=list)
    decimals: int = 0
    block_is_open: bool = False
    blocks_close: bool = False

    def take(self, line: str, number: int, is_last: bool) -> None:
        markers = list(_MARKER.finditer(line))
        for marker, text, is_glued in _records(line, markers):
            if marker != _HEADER:
                self._take_timing(marker, text, number, may_be_cut=is_glued or is_last)
            elif found := _CONFIGURATION.match(text):
                self.configuration = (int(found[1]), int(found[2]))
                self.block_is_open = True
        if self.first_echo is None and _ECHO.search(line):
            self.first_echo = number
        if markers:
            if _begins_a_record(line[: markers[0].start()]):
                self.broken.append(number)
            return
        if "B=" in line:
            profiled = _PROFILED.findall(line)
            for shape, fold, value in profiled:
                self._add("", shape, fold, value, number, printed=None)
            if len(_PROFILED_START.findall(line)) > len(profiled):
                self.broken.append(number)
        elif "=====" in line:
            self.blocks_close |= self.block_is_open
            self.block_is_open = False
        elif kernel := _KERNEL.search(line):
            self.kernels[number] = (int(kernel[1]), kernel[2])
        elif "Throughput (in T" in line or (is_last and _begins_a_record(line.strip())):
            self.broken.append(number)

    def _take_timing(self, marker: str, text: str, line: int, may_be_cut: bool) -> None:
        found = _RECORD.search(text)
        op = (text[: found.start()] if found else text.partition("(")[0]).rstrip("( ").strip()
        if _NOT_A_GEMM.search(op):
            self.other_ops[op] += 1
            self.first_other_op = self.first_other_op or line
            return
        if not found:
            self.broken.append(line)
            return
        shape, fold, value = found.groups()
        waiting = self.times.setdefault((op, shape, fold), deque())
        if marker == _ELAPSED:
            waiting.append((value, line))
            return
        printed = waiting.pop()[0] if waiting else None
        decimals = len(value.partition(".")[2])
        if may_be_cut and found.end() == len(text) and decimals < self.decimals:
            self.broken.append(line)  # "251.780" cut to "25" is still a number
            return
        self.decimals = min(decimals, 3)
        self._add(op, shape, fold, value, line, printed)

    def _add(
        self, op: str, shape: str, fold: str | None, value: str, line: int, printed: str | None
    ) -> None:
        *batch, first, second, third = map(float, shape.split("x"))
        folded = float(fold or 1)
        sizes = (batch[0] if batch else 1.0, first * folded, second, third)
        time = (float(printed), _half_last_digit(printed)) if printed else (np.nan, np.nan)
        self.rows.append(
            (op or "gemm", *sizes, float(value), line, folded, *time, *self.configuration)
        )

    def notes(self, last_line: int) -> list[str]:
        notes = []
        if self.other_ops:
            notes.append(
                f"Left out {wording.count(self.other_ops.total(), 'line')} of operations that are "
                f"not GEMMs, the first on line {self.first_other_op}: "
                f"{wording.listing(self.other_ops)}."
            )
        if self.broken:
            notes.append(f"Dropped {wording.lines(self.broken)}: truncated or garbled.")
        unanswered = {line for waiting in self.times.values() for _, line in waiting}
        if unanswered := unanswered - {line - 1 for line in self.broken}:
            notes.append(
                f"Dropped {wording.lines(unanswered)}: a time whose throughput line is missing "
                "or truncated."
            )
        if self.block_is_open and self.blocks_close:
            notes.append(
                f"The log is truncated: it ends on line {last_line}, in the middle of a "
                "configuration. Every whole row was kept."
            )
        return notes


def _records(line: str, markers: list[re.Match[str]]) -> Iterator[tuple[str, str, bool]]:
    """Each marker of a line, the text up to the next one, and whether there is a next one."""
    ends = [marker.start() for marker in markers[1:]] + [len(line)]
    for marker, end in zip(markers, ends, strict=False):
        yield marker[0], line[marker.end() : end], end < len(line)


def _begins_a_record(text: str) -> bool:
    is_start = _THROUGHPUT.startswith(text) or _ELAPSED.startswith(text)
    return bool(text) and (is_start or bool(re.fullmatch(r"\d+x[\dx]*,? ?B?", text)))


def _half_last_digit(printed: str) -> float:
    mantissa, _, exponent = printed.lower().partition("e")
    return float(f"0.5e{int(exponent[:5] or 0) - len(mantissa.partition('.')[2])}")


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


def _exchanged_labels(table: pd.DataFrame) -> list[str]:
    """The sweep script passes PyTorch's order to CUTLASS, so n and k change places."""
    signs = {
        "attention_key_query_prob": ("attention_prob_times_values", table.k == table.m),
        "attention_score": ("attention_over_value", table.k == table.m),
        "mlp_h_to_4h": ("mlp_4h_to_h", table.k == 4 * table.n),
    }
    pairs = [
        f"{op} ran the shape of {partner}"
        for op, (partner, is_exchanged) in signs.items()
        if (rows := table.op == op).any() and is_exchanged[rows].all()
    ]
    if not pairs:
        return []
    return [
        f"{MISLEADING_NAMES}, because n and k changed places: {wording.listing(pairs)}, "
        "and the reverse. Rows keep the printed name, with the shape that really ran."
    ]


def _agrees_with_time(table: pd.DataFrame, tflops: pd.Series) -> pd.Series:
    seconds = flops(table) / tflops / 1e12
    # The throughput is rounded too, to two decimals at worst.
    slack = table.rounding + seconds * (0.002 + 0.005 / tflops)
    return ~((seconds - table.printed_seconds).abs() > slack)


def _repair_concat(table: pd.DataFrame) -> list[str]:
    """`concat` rows count the work of one of the b stacked matrices, and the time of all."""
    rows = table.op == "concat"
    if not rows.any():
        return []
    shape = ["m", "n", "k"]
    twins = table[~rows].drop_duplicates(shape).set_index(shape)[["fold", "tflops"]]
    concat = table[rows]
    twin = concat[shape].join(twins, on=shape)
    factor = twin.fold.where(twin.fold > 1, 4.0)  # the script stacks four unless told otherwise
    repaired = concat.tflops * factor
    votes = (
        _agrees_with_time(concat, repaired).sum() - _agrees_with_time(concat, concat.tflops).sum()
    )
    votes += np.sign(twin.tflops / concat.tflops - np.sqrt(factor)).sum()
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
