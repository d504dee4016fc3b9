"""Which columns of a GEMM table hold its timings, and in what unit."""

import re
import unicodedata
from dataclasses import dataclass, replace

import pandas as pd

from analysis_utils import wording
from analysis_utils.errors import Hint, InputError
from analysis_utils.files.sources import Source
from analysis_utils.files.tables import SECONDS_PER, Table, key, labels, numbers, split_units, words

TFLOPS_PER = {"pflops": 1e3, "tflops": 1.0, "gflops": 1e-3, "mflops": 1e-6, "flops": 1e-12}
# "gflop" and a bare "flops" are counts as often as rates, so they need their "per second".
_RATE = re.compile(
    r"(?:^| )(?:(?:([ptgm]) ?flop(?:s|(?= s| per))|([tg])ops)(?: per)?(?: s| sec| second)?"
    r"|([tg])f s|flops?(?: per)? (?:s|sec|second))(?= |$)"
)
_SHORT_RATES = {"pf": "pflops", "tf": "tflops", "gf": "gflops"}
"""Units only in a cell or in brackets, since a column called TF may be TensorFlow's."""
_IN_BRACKETS = re.compile(r"[(\[]([ptg])f[)\]]", re.IGNORECASE)
ROWS_PER_SECOND = "rows/s"
_ROW_RATE = re.compile(
    r"(?:^|(?<!per) )(?:([km]) ?)?(?:(?:tokens?|toks?|rows?)(?: per)? (?:s|sec|second)|tps)(?= |$)"
)
_SPELT_OUT = re.compile(r"\b(?=peta|tera|giga|mega)(\w)\w{3}(?= ?flop)")
_BEYOND_ANY_GPU = 1e6  # TFLOP/s
TIME_UNITS = ["s", "ms", "us", "ns"]
_TIME = {
    "time",
    "latency",
    "duration",
    "runtime",
    "elapsed",
    "timing",
    "times",
    "latencies",
    "samples",
}
THROUGHPUT = {"throughput", "tput", "thpt", "thrpt"}
_SPEED = THROUGHPUT | {"perf", "performance", "speed"}
_FILLER = _TIME | _SPEED | {"in", "of", "t", "exec", "execution", "run", "achieved", "measured"}
_STATISTICS = {"median": 0, "med": 0, "p50": 0, "mean": 2, "avg": 2, "average": 2, "min": 3}
_STATISTICS["total"] = 4
_CALLS = {n + c for n in ("", "n", "num") for c in ("iters", "iterations", "reps", "runs", "calls")}
_NO_TIMING = re.compile(
    r"std.*|var|variance|err|error|ci|iqr|max|p(?!50$)\d+|q\d+|cpu|host|warmup|peak|sol"
    r"|theoretical|roofline|expected|predicted|gb|gib|tb|mb|bytes|tokens|timestamp|start|end"
    r"|speedup|up|ratio"
)


@dataclass(frozen=True)
class Timing:
    column: str
    unit: str | None
    subject: str
    """What its name says beyond being a timing, such as cuBLAS in "cuBLAS (TFLOPS)"."""
    rank: int = 1
    """Among the columns of one subject, the lowest is read."""

    @property
    def is_rate(self) -> bool:
        return self.unit in TFLOPS_PER

    @property
    def is_total(self) -> bool:
        return self.rank == _STATISTICS["total"]


def parse(name: str) -> Timing | None:
    text = _SPELT_OUT.sub(r"\1", " ".join(words(_IN_BRACKETS.sub(r" \1flops", name))))
    if _ROW_RATE.search(text):
        return None
    if rate := _RATE.search(text):
        unit: str | None = "".join(rate.groups("")) + "flops"
        parts = _RATE.sub(" ", text).split()
    else:
        parts = text.split()
        units = [w for i, w in enumerate(parts) if w in SECONDS_PER and (w != "s" or i)]
        unit = units[-1] if units and "per" not in parts[-2:] and "/s" not in name else None
        if not unit and not set(parts) & (_TIME | _SPEED):
            return None
        parts = [word for word in parts if word != unit]
    return _described(name, unit, parts)


def parse_row_rate(name: str) -> Timing | None:
    """For a name such as tokens_per_s or "cuBLAS (tok/s)"."""
    rest, count = _ROW_RATE.subn(" ", " ".join(words(name)))
    return _described(name, ROWS_PER_SECOND, rest.split()) if count else None


def rows_per_unit(name: str) -> float | None:
    """1,000 for ktok/s; None if the name states no rows a second."""
    found = _ROW_RATE.search(" ".join(words(name)))
    return {"k": 1e3, "m": 1e6, None: 1.0}[found[1]] if found else None


def is_any(name: str) -> bool:
    """Whether the name is a timing's, be it in rows a second."""
    return bool(parse(name) or parse_row_rate(name))


def _is_no_timing(parts: list[str]) -> bool:
    """The max of torch.compile's max-autotune is no statistic."""
    return any(map(_NO_TIMING.fullmatch, " ".join(parts).replace("max autotune", "").split()))


def _described(name: str, unit: str | None, parts: list[str]) -> Timing | None:
    """From the words of its name, less the unit."""
    if _is_no_timing(parts):
        return None
    rank = max((_STATISTICS[word] for word in parts if word in _STATISTICS), default=1)
    subject = _as_spelt(name, [w for w in parts if w not in _FILLER and w not in _STATISTICS])
    if subject and key(before := re.split(r"[(\[\uff08]", name)[0].strip()) == key(subject):
        subject = before  # with any signs at its ends, as in C++
    return Timing(name, unit, subject, rank)


def _as_spelt(name: str, wanted: list[str]) -> str:
    """These words as the name has them, with what joins them there: cuBLAS, v2.10, my_kernel."""
    rest, spelt, follows = unicodedata.normalize("NFKC", name), "", False
    left = list(wanted)
    for word in words(name):
        if not left or not (found := re.search(re.escape(word), rest, re.IGNORECASE)):
            break
        gap, rest = rest[: found.start()], rest[found.end() :]
        if word == left[0]:
            spelt += (gap if follows and not set(gap) & set("()[],") else " ") + found[0]
        if follows := word == left[0]:
            left.pop(0)
    return " ".join(wanted) if left else spelt.strip()


def possible_units(timing: Timing) -> list[str]:
    """The one that it states, or else the usual ones for its name."""
    if timing.unit:
        return [timing.unit]
    return ["tflops", "gflops"] if _SPEED & set(words(timing.column)) else TIME_UNITS


def is_plain(name: str) -> bool:
    return (timing := parse(name) or parse_row_rate(name)) is not None and not timing.subject


def usual_name(unit: str) -> str:
    """What a mapping calls a timing in this unit."""
    if unit == ROWS_PER_SECOND:
        return "rows_per_s"
    unit = "s" if SECONDS_PER.get(unit) == 1 else unit
    return "flops_per_s" if unit == "flops" else unit if unit in TFLOPS_PER else f"time_{unit}"


def picking(timing: Timing, before: str) -> Hint:
    return Hint(before, {"columns": f"{usual_name(timing.unit or 'ms')}={timing.column}"})


def unit_of(text: str) -> str | None:
    """For a text that is nothing but the unit of a time or of FLOP/s."""
    if text.lower() == "flops":
        return "flops"
    timing = parse(f"time {_SHORT_RATES.get(text.lower(), text)}")
    return timing.unit if timing and not timing.subject else None


def checked_unit(unit: object) -> str:
    if known := unit_of(str(unit)):
        return known
    if is_plain(str(unit)) and rows_per_unit(str(unit)) == 1:
        return ROWS_PER_SECOND
    raise InputError(f"The unit is s, ms, us, ns, tflops, gflops or rows/s, not {unit!r}.")


def named(table: Table, names: list[str]) -> list[Timing]:
    """The columns that are timings by their name, or else by the units in their cells."""
    found = [timing for name in names if (timing := parse(name))]
    if not found:
        with_units = [n for n in names if split_units(table.cells[n])[1] is not None]
        with_units = [n for n in with_units if not _is_no_timing(words(n))]
        found = [t for n in with_units if _unit_in_cells(table, t := Timing(n, None, n))]
    return [t if t.unit else replace(t, unit=_unit_in_cells(table, t)) for t in found]


def choose(table: Table, names: list[str], unit: str | None, source: Source) -> list[Timing]:
    """One column, or one for each subject, as when libraries were timed side by side."""
    found = [t if t.unit else replace(t, unit=unit) for t in named(table, names)]
    stated = [timing for timing in found if timing.unit]
    if not stated and unit:
        stated = [Timing(name, unit, name) for name in may_be_timings(table, names, source)]
    if not stated:
        which = f"does not state the unit of {found[0].column}" if found else "names no timing"
        hints = [
            Hint("For times, state their unit, as in", {"unit": "ms"}),
            Hint("For throughputs, state theirs, as in", {"unit": "tflops"}),
            Hint("For throughputs, state theirs, as in", {"unit": "flops"}),
            Hint("For rows or tokens a second, add", {"unit": ROWS_PER_SECOND}),
        ]
        cause = f"has m, n and k, but no timing with a stated unit: it {which}."
        raise source.error(cause, table.header_line, hints)
    subjects: dict[str, list[Timing]] = {}
    for timing in [timing for timing in stated if not timing.subject] or stated:
        subjects.setdefault(key(timing.subject), []).append(timing)
    chosen = [_best(rivals, table, source) for rivals in subjects.values()]
    for timing in chosen:
        if timing.is_rate and in_base_unit(table, timing, source).min() > _BEYOND_ANY_GPU:
            hint = picking(replace(timing, unit="flops"), "If it is in plain FLOP/s, add")
            cause = f"no GPU reaches the values of {timing.column}, read as {timing.unit}."
            raise source.error(cause, table.header_line, [hint])
    is_a_rivals = any(timing.subject and not timing.unit for timing in named(table, names))
    if unit and not is_a_rivals and not any(_scale(t.unit) == _scale(unit) for t in chosen):
        cause = f"the column {chosen[0].column} states its unit, and that is not {unit}."
        raise source.error(cause, table.header_line)
    return chosen


def without_restated(
    table: Table, chosen: list[Timing], work: pd.Series, source: Source
) -> list[Timing]:
    """Beside "New kernel (ms)", a "New TFLOPS" that agrees with it is no further operation."""

    def restates(rate: Timing, time: Timing) -> bool:
        if not rate.is_rate or time.is_rate or not {*words(rate.subject)} < {*words(time.subject)}:
            return False
        ratio = tflops(table, rate, work, source) / tflops(table, time, work, source)
        return bool((ratio - 1).abs().median() < 0.02)

    return [timing for timing in chosen if not any(restates(timing, other) for other in chosen)]


def may_be_timings(table: Table, names: list[str], source: Source) -> list[str]:
    """Among columns of no telling name. Whole numbers are likelier counts, so they come last."""
    measured, whole = [], []
    for name in names:
        values = numbers(table.cells[name], source)
        is_named_otherwise = _is_no_timing(words(name)) or key(name) in _CALLS
        if is_named_otherwise or not values.notna().mean() > 0.5:
            continue
        if (values.dropna() % 1 != 0).any() or values.nunique() > max(len(values) / 2, 10):
            measured.append(name)
        elif values.nunique() > len(values) / 2 and not values.diff().iloc[1:].eq(1).all():
            whole.append(name)
    return measured or whole


def calls(table: Table) -> str | None:
    """The column that says how many calls were timed."""
    return next((name for name in table.cells if key(name) in _CALLS), None)


def _scale(unit: str | None) -> tuple[float | None, float | None]:
    return TFLOPS_PER.get(unit or ""), SECONDS_PER.get(unit or "")


def _best(timings: list[Timing], table: Table, source: Source) -> Timing:
    """A throughput before a time, since times are often printed with too few digits."""
    order = {timing: (not timing.is_rate, timing.rank) for timing in timings}
    best = [timing for timing in timings if order[timing] == min(order.values())]
    values = [in_base_unit(table, timing, source) for timing in best]
    if any((other / values[0] - 1).abs().median() > 0.01 for other in values[1:]):
        names = wording.listing(timing.column for timing in best)
        hints = [picking(timing, "Pick one, as in") for timing in best]
        cause = f"{names} could each be the timing, and they differ."
        raise source.error(cause, table.header_line, hints)
    return min(best, key=lambda timing: min(filter(None, _scale(timing.unit))))


def _cell_units(table: Table, timing: Timing) -> tuple[pd.Series, pd.Series | None]:
    """The column less any units, and each row's own: from "1.2 ms", or from a column of units."""
    cells, units = split_units(table.cells[timing.column])
    if units is not None:
        return cells, _known_units(units)
    keys = ("unit", "units", "timeunit", f"{key(timing.column)}unit")
    name = next((name for name in table.cells if key(name) in keys), None)
    states_none = getattr(parse(timing.column), "unit", None) is None
    return cells, _known_units(table.cells[name]) if name and states_none else None


def _known_units(cells: pd.Series) -> pd.Series:
    texts = labels(cells)
    known = {text: getattr(parse(f"time {text}"), "unit", None) for text in texts.unique()}
    short = {text: _SHORT_RATES[text.lower()] for text in known if text.lower() in _SHORT_RATES}
    return texts.map(known | short | {"FLOPS": "flops"})


def _unit_in_cells(table: Table, timing: Timing) -> str | None:
    units = _cell_units(table, timing)[1]
    return None if units is None or units.isna().all() else units.mode()[0]


def in_base_unit(table: Table, timing: Timing, source: Source) -> pd.Series:
    """TFLOP/s for a rate, and seconds for a time."""
    cells, units = _cell_units(table, timing)
    per = TFLOPS_PER if timing.is_rate else SECONDS_PER
    usual = per[timing.unit or ""]
    scale = usual if units is None else units.fillna(timing.unit).map(per).astype(float)
    if timing.is_total and not timing.is_rate and (count := calls(table)):
        scale = scale / numbers(table.cells[count], source, whole=True)
    return numbers(cells, source) * scale


def tflops(table: Table, timing: Timing, work: pd.Series, source: Source) -> pd.Series:
    values = in_base_unit(table, timing, source)
    return values if timing.is_rate else work / values / 1e12
