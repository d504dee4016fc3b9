"""What hipblaslt-bench and rocblas-bench print: a header and a row for each problem."""

import re
from dataclasses import replace

import pandas as pd

from analysis_utils import wording
from analysis_utils.files import scanner
from analysis_utils.files.sources import Source
from analysis_utils.files.tables import Table
from analysis_utils.gemm.shapes import COLUMN_MAJOR

_MARK = re.compile(r"(?:hipblaslt|hipblas|rocblas)-Gflops", re.IGNORECASE)
_DEVICE = re.compile(r"Device ID (\d{1,4}) ?: (.{1,80}?)(?: (gfx\w+)|$)")
_TARGET = re.compile(r"(?:Target|Using) device (?:ID is )?(\d{1,4})", re.IGNORECASE)
_KERNEL = re.compile(r"--(?:Solution|kernel) name: *+(\S++)")
_PRECISION = re.compile(r"(?<!\S)(?:-r|--precision|--a_type)[ =](\w{1,12})")
_LETTERS = {"h": "f16_r", "s": "f32_r", "d": "f64_r"}
_KEPT = {"m", "n", "k", "batch_count", "transa", "transb", "function", "activation_type"}
_KEPT |= {"a_type", "b_type", "c_type", "compute_type", "bias_vector"}


def _is_header(names: list[str]) -> bool:
    return any(map(_MARK.fullmatch, names))


def recognises(source: Source) -> bool:
    return b"-Gflops" in source.utf8 and bool(scanner.find_marked_header(source, _MARK, _is_header))


def read(source: Source) -> Table:
    sections = scanner.marked_sections(source, _MARK, _is_header)
    records, further = {}, {}
    others, winners, devices = [], [], {}
    target = "0"
    for section in sections:
        above, below = "\n".join(section.above), "\n".join(section.others.values())
        for found in filter(None, map(_DEVICE.search, section.above)):
            devices[found[1]] = " ".join(filter(None, found.groups()[1:]))
        target = [target, *_TARGET.findall(above)][-1]
        about = {"device": devices.get(target, "")} if devices else {}
        if kernels := _KERNEL.findall(below):
            about["kernel"] = kernels[-1]
        if types := _PRECISION.findall(above):  # in an echo of the command
            about["a_type"] = _LETTERS.get(types[-1], types[-1])
        if re.search(r"^(?:.{0,80}\s)?Winner:", above, re.MULTILINE):
            winners += list(section.rows)
            continue
        if solution := re.search(r"\[(\d{1,6})\]", section.text.partition("trans")[0][-12:]):
            about.setdefault("kernel", f"solution {solution[1]}")
        for line, record in section.records().items():
            row = {name.lower(): value for name, value in record.items()}
            if {"m", "n", "k"} <= row.keys() and row.get("grouped_gemm", "0") == "0":
                records[line] = about | _translated(row)
                further[line] = {name: record[name] for name in record if _is_further(name)}
            else:
                others.append(line)

    table = scanner.joined(source, sections, records)
    notes = [
        "Kept m, n and k as the bench tool takes them, for column-major matrices. PyTorch's m and "
        "n are the other way round."
    ]
    if "kernel" in table.cells and set(table.cells.kernel) <= {"solution 0", ""}:
        table.cells = table.cells.drop(columns="kernel")
    if "a_type" not in table.cells:
        notes.append("The log states no data type; rocblas-bench adds it with --log_datatype.")
    if winners:
        notes.append(f"Skipped {wording.lines(winners)}: a winner repeats an earlier row.")
    if others:
        notes.append(f"Left out {wording.lines(others)}: no plain GEMM.")
    notes = notes + table.notes if records else table.notes
    carried = pd.DataFrame(list(further.values()), list(further))
    return replace(table, notes=notes, open_end=None, carried=carried)


def _is_further(name: str) -> bool:
    return bool(name) and name.lower() not in {*_KEPT, "d_type"} and not _MARK.fullmatch(name)


def _translated(row: dict[str, str]) -> dict[str, str]:
    # Not the column us: some releases print it summed over all iterations.
    kept = {"Gflops": row[next(filter(_MARK.fullmatch, row))]}
    kept |= {name: value for name, value in row.items() if name in _KEPT}
    if "d_type" in row:  # the output's, and the only type that early releases print
        kept["output_type" if "a_type" in row else "a_type"] = row["d_type"]
    transposes = "".join(row.get(name, "") for name in ("transa", "transb"))
    return kept | {"contiguous": COLUMN_MAJOR.get(transposes.upper().replace("C", "T"), "")}
