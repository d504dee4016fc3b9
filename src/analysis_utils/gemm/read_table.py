"""Tables of GEMM timings with plain columns: m, n, k, and a time or a throughput."""

import pandas as pd

from analysis_utils import delimited, wording
from analysis_utils.gemm.shapes import SIZES, flops
from analysis_utils.sources import Source

_ALIASES = {
    "op": ["op", "operation", "name"],
    "batch": ["batch", "b", "batchsize", "batchcount"],
    "m": ["m"],
    "n": ["n"],
    "k": ["k"],
    "tflops": ["tflops"],
    "dtype": ["dtype", "datatype", "gemmdtype", "precision"],
    "layout": ["layout"],
    "device": ["device", "gpu"],
    "kernel": ["kernel", "kernelname"],
    "grid": ["grid"],
}
_LABELS = ["op", "dtype", "layout", "device", "kernel", "grid"]
_TIME_WORDS = {"time", "latency", "duration", "runtime", "elapsed", "median", "mean", "avg"}


def recognises(source: Source) -> bool:
    return delimited.find_header(source, _has_sizes) is not None


def read(source: Source) -> tuple[pd.DataFrame, list[str]]:
    header = delimited.find_header(source, _has_sizes)
    assert header is not None
    cells, notes = delimited.read_cells(source, header)
    columns = _known_columns(header.names)

    table = pd.DataFrame({"op": "gemm", "batch": 1.0, "line": cells.index}, index=cells.index)
    for role, name in columns.items():
        if role in SIZES:
            table[role] = delimited.numbers(cells[name], source, whole=True)
        elif role in _LABELS:
            table[role] = cells[name].str.replace(r"^'([=+@-])", r"\1", regex=True)
    table["op"] = table.op.replace("", "gemm")

    if "tflops" in columns:
        timing = columns["tflops"]
        table["tflops"] = delimited.numbers(cells[timing], source)
    else:
        timing, unit = _time_column(source, header)
        seconds = delimited.numbers(cells[timing], source) * delimited.SECONDS_PER[unit]
        table["tflops"] = flops(table) / seconds / 1e12
    unused = [name for name in cells if name not in {*columns.values(), timing}]
    reading = f"Took the timings from the column {timing}, and k as the reduction dimension."
    if unused:
        reading += f" Not used: {wording.listing(unused)}."
    if _last_timing_is_cut(source, header, cells[timing]):
        notes.append(f"Dropped line {cells.index[-1]}: the file seems truncated inside its timing.")
        table = table.iloc[:-1]
    return table, [reading, *notes]


def _known_columns(names: list[str]) -> dict[str, str]:
    by_key = {"".join(delimited.words(name)): name for name in reversed(names)}
    found = {
        role: [by_key[a] for a in aliases if a in by_key] for role, aliases in _ALIASES.items()
    }
    return {role: matches[0] for role, matches in found.items() if matches}


def _has_sizes(names: list[str]) -> bool:
    return {"m", "n", "k"} <= _known_columns(names).keys()


def _time_column(source: Source, header: delimited.Header) -> tuple[str, str]:
    found = []
    for name in header.names:
        *what, unit = delimited.words(name) or [""]
        if unit in delimited.SECONDS_PER and set(what) <= _TIME_WORDS:
            found.append((name, unit))
    if len(found) == 1:
        return found[0]
    if found:
        names = wording.listing(name for name, _ in found)
        raise source.error(f"{names} could each be the time. Keep one of them.", header.line)
    raise source.error(
        "has m, n and k, but no timing with a stated unit. Call that column time_us, time_ms, "
        "seconds or tflops.",
        header.line,
    )


def _last_timing_is_cut(source: Source, header: delimited.Header, timings: pd.Series) -> bool:
    """A file that stops inside its last number leaves a shorter number, with no decimals."""
    ends_the_file = timings.name == header.names[-1] and not source.text.endswith("\n")
    has_decimals = timings.str.contains(r"[.,]\d")
    if not ends_the_file or len(timings) < 2:
        return False
    return bool(has_decimals.iloc[:-1].all() and not has_decimals.iloc[-1])
