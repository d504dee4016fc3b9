"""Sweep logs as TransformerSizing and EleutherAI's cookbook print them (docs/sweeps.md).

    num_attention_heads: 32, hidden_size: 8192,                     a configuration begins
    b: 128, m: 2048, n: 258, k: 2048,                               an echo, printed by CUTLASS runs
    Elapsed time for mlp (2048x8192x512, b=4): 0.0003               a time record
    Throughput (in TFLOP/s) for mlp (2048x8192x512, b=4): 229.065   a throughput record: one row
    96: ampere_gemm_128x256                                         the kernel of the row beside it
    4x96x32, B=2: 2.50TF/s                                          a profiled row

Processes that share a log interleave their records, and glue them together on one line.
"""

import io
import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from analysis_utils import wording
from analysis_utils.files.sources import Source
from analysis_utils.gemm.read import log_order
from analysis_utils.gemm.shapes import flops
from analysis_utils.runs import dropped

_THROUGHPUT, _ELAPSED, _HEADER = (
    "Throughput (in TFLOP/s) for ",
    "Elapsed time for ",
    "num_attention",
)
_MARKER = re.compile(f"({re.escape(_THROUGHPUT)}|{_ELAPSED}|{_HEADER})")
# The look-behind and the bounded or possessive repeats keep a search linear in a line's length.
_SHAPE = r"(?<![\dx])(\d{1,15}(?:x\d{1,15}){2,3})(?:, ?[bB]=(\d{1,15}))?"
# The look-ahead refuses a number that runs into another, as in 1.52.5 or 1.5128x64x64.
_VALUE = r"([-+]?(?:\d++(?:\.\d*+)?+(?:[eE][-+]?\d++)?+|nan|inf))(?![.,]?\d|\.\D*+\d|x\d)"
_RECORD = re.compile(rf"{_SHAPE}\)?: *+{_VALUE}", re.ASCII)
_PROFILED = re.compile(rf"{_SHAPE}: *+{_VALUE} ?TF/s", re.ASCII)
_PROFILED_START = re.compile(r"\dx\d{1,15}, ?B=")
_SHAPE_START = re.compile(r"\d+x[\dx]*,? ?B?")
_CONFIGURATION = re.compile(r"num_attention_heads: (\d{1,15}), hidden_size: (\d{1,15}),", re.ASCII)
_KERNEL = re.compile(r"(?<!\S)(\d{1,15}): (?:void )?(?:cutlass::Kernel2?<)?([A-Za-z_]\w{8,})")
_ECHO = re.compile(r"b: \d{1,15}, m: \d{1,15}, n: \d{1,15}, k: \d", re.ASCII)
_NOT_A_GEMM = re.compile(r"dropout|softmax|gelu|(?:layer|rms)[_ -]?norm|flash", re.IGNORECASE)

_Label = tuple[str, str, str]
"""An operation, its shape and the factor b by which m is folded: ("mlp", "2048x8192x512", "4")."""
_COLUMNS = ["op", "batch", "first", "second", "third", "fold", "tflops", "line"]
_COLUMNS += ["printed_seconds", "printed_decimals", "heads", "hidden_size"]


def recognises(source: Source) -> bool:
    data = source.utf8
    is_marked = _THROUGHPUT.encode() in data or _ELAPSED.encode() in data
    return is_marked or (b"TF/s" in data and bool(_PROFILED.search(source.text)))


def read(source: Source, chosen: str | None) -> tuple[pd.DataFrame, list[str], bool]:
    """The table, the notes, and whether the order of n and k had to be assumed."""
    log_order.check(chosen)
    log = _Log()
    for line, text in enumerate(io.BytesIO(source.utf8), start=1):
        log.read_line(text.decode(), line)
    notes = log.notes() + _unfinished_configuration(source.text)
    is_named = log_order.names_cutlass(source.text)
    source.release()
    if not log.rows:
        raise source.error(" ".join(["holds no GEMM measurement.", *notes]))

    table = log.table().rename(columns={"first": "m"})
    table["m"] *= table.fold
    order = log_order.choose(table, chosen, log.first_echo, log.is_profiled, is_named)
    n, k = ("second", "third") if order.name == "cutlass" else ("third", "second")
    table = table.rename(columns={n: "n", k: "k"})
    notes = [order.note, *notes]
    notes += _repair_concat(table)
    notes += _contradicted_times(table)
    if log.kernels:
        table["kernel"] = _kernel_names(table, log.kernels)
    return (
        table.drop(columns=["fold", "printed_seconds", "printed_decimals"]),
        notes,
        order.is_assumed,
    )


@dataclass
class _Log:
    """The rows so far, with an account of everything that is not a row."""

    rows: list[tuple[Any, ...]] = field(default_factory=list)
    configuration: tuple[int | None, int | None] = (None, None)
    first_echo: int | None = None
    is_profiled: bool = False
    kernels: dict[int, tuple[int, str]] = field(default_factory=dict)
    """By line: the swept size and the kernel's name."""
    waiting: dict[_Label, list[tuple[str, int]]] = field(default_factory=lambda: defaultdict(list))
    """By label, each time that has had no throughput yet, with its line."""
    other_ops: list[tuple[str, int]] = field(default_factory=list)
    broken_lines: list[int] = field(default_factory=list)
    last_decimals: int = 0

    def read_line(self, text: str, line: int) -> None:
        """`text` includes the line's end, which shows that its last value was written in full."""
        if not self.first_echo and _ECHO.search(text):
            self.first_echo = line
        before, *parts = _MARKER.split(text)  # a marker, the text after it, the next marker, ...
        if not parts:
            self._read_unmarked(text, line)
            return
        if _begins_a_record(before):
            self.broken_lines.append(line)
        for marker, rest in zip(parts[::2], parts[1::2], strict=True):
            if marker != _HEADER:
                self._read_record(marker, rest, line)
            elif header := _CONFIGURATION.match(marker + rest):
                self.configuration = (int(header[1]), int(header[2]))

    def _read_unmarked(self, text: str, line: int) -> None:
        if "B=" in text:
            profiled = _PROFILED.findall(text)
            self.is_profiled |= bool(profiled)
            for shape, fold, tflops in profiled:
                self._add_row(("gemm", shape, fold), tflops, line, may_be_cut=False)
            if len(_PROFILED_START.findall(text)) > len(profiled):
                self.broken_lines.append(line)
        if ": " in text and (kernel := _KERNEL.search(text)):
            self.kernels[line] = (int(kernel[1]), kernel[2])
        has_half_a_marker = "Throughput (in T" in text
        is_cut_off = not text.endswith("\n") and _begins_a_record(text.strip())
        if has_half_a_marker or is_cut_off:
            self.broken_lines.append(line)

    def _read_record(self, marker: str, text: str, line: int) -> None:
        """`text` is what follows the marker, such as "mlp (2048x8192x512, b=4): 229.065"."""
        record = _RECORD.search(text)
        name = text[: record.start()] if record else text.partition("(")[0]
        op = name.rstrip("( ").strip() or "gemm"
        if _NOT_A_GEMM.search(op):
            self.other_ops.append((op, line))
            return
        if not record:
            self.broken_lines.append(line)
            return
        shape, fold, value = record.groups("")
        if marker == _ELAPSED:
            self.waiting[op, shape, fold].append((value, line))
        else:
            self._add_row((op, shape, fold), value, line, may_be_cut=record.end() == len(text))

    def _add_row(self, label: _Label, tflops: str, line: int, may_be_cut: bool) -> None:
        # Another process's records can lie between a time and its throughput, so match by label.
        times = self.waiting.get(label)
        seconds = times.pop()[0] if times else "nan"

        # A value that runs into the next record or the file's end may have lost digits: 251.780
        # becomes 25. It is whole if it has as many decimals as the row before it, or three.
        decimals = _decimals(tflops)
        is_cut = may_be_cut and decimals < self.last_decimals
        self.last_decimals = min(max(decimals, 0), 3)
        if is_cut:
            self.broken_lines.append(line)
            return

        op, shape, fold = label
        sizes = [float(size) for size in shape.split("x")]
        if len(sizes) == 3:
            sizes.insert(0, 1.0)  # the batch
        measured = (op, *sizes, float(fold or 1), float(tflops), line)
        self.rows.append((*measured, float(seconds), _decimals(seconds), *self.configuration))

    def table(self) -> pd.DataFrame:
        table = pd.DataFrame(self.rows, columns=_COLUMNS)
        if table.heads.isna().all():
            return table.drop(columns=["heads", "hidden_size"])
        return table.astype({"heads": "Int64", "hidden_size": "Int64"})

    def notes(self) -> list[str]:
        notes = []
        if self.other_ops:
            ops, lines = zip(*self.other_ops, strict=True)
            notes.append(
                f"Left out {wording.count(len(lines), 'line')} of operations that are not GEMMs, "
                f"the first on line {lines[0]}: {wording.listing(dict.fromkeys(ops))}."
            )
        notes += dropped(self.broken_lines, "truncated or garbled")
        unanswered = {line for times in self.waiting.values() for _, line in times}
        unanswered -= {line - 1 for line in self.broken_lines}  # one note is enough for a row
        return notes + dropped(unanswered, "a time whose throughput line is missing or truncated")


def _begins_a_record(text: str) -> bool:
    """Whether the text is a start that was cut short, such as "Elapsed ti" or "4x96x"."""
    if not text:
        return False
    begins_a_marker = _THROUGHPUT.startswith(text) or _ELAPSED.startswith(text)
    return begins_a_marker or bool(_SHAPE_START.fullmatch(text))


def _decimals(value: str) -> int:
    """The decimal place of the last digit: 4 for 0.0003, and 6 for 1.5e-05."""
    mantissa, _, exponent = value.lower().partition("e")
    decimals = len(mantissa.partition(".")[2])
    if not exponent:
        return decimals
    return max(decimals - int(exponent[:4]), -99)  # so that 10 ** -decimals cannot overflow


def _unfinished_configuration(text: str) -> list[str]:
    """Where a log closes its configurations with a rule of "=", the last must have one too."""
    starts = [header.start() for header in _CONFIGURATION.finditer(text)]
    if not starts or not starts[0] < text.rfind("=====") < starts[-1]:
        return []
    last_line = text.rstrip().count("\n") + 1
    return [
        f"The log is truncated: it ends on line {last_line}, in the middle of a "
        "configuration. Every whole row was kept."
    ]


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
    # The script stacks four unless told otherwise.
    factor = same_shape.fold.where(same_shape.fold > 1, 4.0)
    repaired = concat.tflops * factor
    # Each row votes by its printed time, and by the throughput of the same shape unstacked.
    votes = _agrees_with_time(concat, repaired).sum()
    votes -= _agrees_with_time(concat, concat.tflops).sum()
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
