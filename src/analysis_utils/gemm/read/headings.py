"""The headings over a file's tables: which rows are repeats, and which ran in another setup."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd

from analysis_utils import wording
from analysis_utils.files.tables import Table
from analysis_utils.gemm.shapes import SETUP, SIZES, TFLOPS_RANGE

_NEAREST = 3
_LONGEST = 200
_USUAL_GAP, _WIDEST_GAP = 0.03, 0.1
"""Between the log speeds of a shape under two headings, if those are repeats."""
_LEVEL = re.compile(r"\s*(#{1,6}) ")
_GPU = re.compile(
    r"(?<![a-z\d])(?:(?:nvidia|amd|tesla|geforce|radeon|instinct) )*"
    r"(?:g?[ahb][1-38]00|[vp]100s?|a10g?|a[34]0|a[456]000|h20|l4|l[24]0s?|t4|mi\d{2,3}[ax]?"
    r"|(?:[rg]tx|rx) ?(?:pro |a)?\d{4}|tpu ?v\d[ep]?|m[1-5] (?:pro|max|ultra))"
    r"(?:[ -]?(?:sxm\d?|pcie|nvl|\d{2,3} ?gb|hbm\de?|ti|super|ada|xtx?|laptop))*(?![a-z\d])",
    re.IGNORECASE,
)
_RUN = r"(?:re-?)?run|trial|rep(?:eat|etition)?|round|pass|attempt|iter(?:ation)?|seed|measurement"
_COUNTS_RUNS = re.compile(
    rf"\b(?:(?:{_RUN})[ #:=_]*\d+(?: ?(?:/|of) ?\d+)?"
    rf"|(?:first|second|third|fourth|fifth|last|\d+(?:st|nd|rd|th)) (?:{_RUN}))\b",
    re.IGNORECASE,
)
_A_VERSION = re.compile(
    r"\b(?:before|after|base(?:line)?|reference|old|new|original|main|ours|mine|custom|naive"
    r"|optimi[sz]ed|patched|\w+blas\w*|cutlass|triton|(?:py)?torch|v\d+)\b",
    re.IGNORECASE,
)


def inherited(tables: list[Table]) -> list[Table]:
    """In Markdown, a heading also holds for the tables under the lower headings that follow it."""
    open_headings: dict[int, str] = {}
    titles = {}
    for line, lines in sorted(_titles(tables).items()):
        for text in lines:
            if found := _LEVEL.match(text):
                level = len(found[1])
                open_headings = {n: t for n, t in open_headings.items() if n < level}
                open_headings[level] = text
        higher = [text for text in open_headings.values() if text not in lines]
        titles[line] = [*higher, *lines] if lines else []
    return [replace(t, titles={line: titles[line] for line in t.titles}) for t in tables]


def without_device_or_count(text: str) -> str:
    return " ".join(_COUNTS_RUNS.sub(" ", _GPU.sub(" ", text)).split())


def kept_apart(table: pd.DataFrame, tables: list[Table]) -> tuple[pd.DataFrame, list[str]]:
    """The tidy table with what its headings say in `device` or `op`, and notes."""
    titles = {line: lines for line, lines in sorted(_titles(tables).items()) if lines}
    if not titles or len(_titles(tables)) < 2:
        return table, []

    def by_row(values: list[str]) -> pd.Series:
        places = np.searchsorted(list(titles), table.line, side="right")
        return pd.Series(np.array(["", *values], object)[places], table.index)

    notes = []
    devices = by_row([device(lines) for lines in titles.values()])
    if "device" not in table and devices.nunique() > 1:
        table = table.assign(device=devices)
        notes.append(f"Took the device ({_listed(devices)}) from the headings.")
    names = by_row(_own_words([_heading(lines) for lines in titles.values()]))
    if names.nunique() < 2 or (gaps := _gaps(table, names)).empty:
        return table, notes
    are_versions = all(map(_A_VERSION.search, names.unique()))
    if not are_versions and gaps.median() < _USUAL_GAP and gaps.max() < _WIDEST_GAP:
        return table, [*notes, f"The timings under {_listed(names)} agree, so they are repeats."]
    op = table.op.replace("gemm", "")
    if are_versions and "implementation" not in table:
        table = table.assign(op=(op + " " + names).str.strip(), implementation=names)
    else:
        table = table.assign(op=(names + " " + op).str.strip().replace("", "gemm"))
    return table, [*notes, f"Kept the tables under {_listed(names)} apart, by their headings."]


def _titles(tables: list[Table]) -> dict[int, list[str]]:
    return {line: lines for table in tables for line, lines in table.titles.items()}


def _listed(names: pd.Series) -> str:
    return wording.listing(filter(None, names.unique()))


def device(lines: list[str]) -> str:
    """From the lowest heading that names one GPU, or else from the nearest such line."""
    for text in reversed([*lines[-_NEAREST:], *filter(_LEVEL.match, lines)]):
        if len(found := set(_GPU.findall(text[:_LONGEST]))) == 1:
            return found.pop()
    return ""


def _heading(lines: list[str]) -> list[str]:
    """Its words. A sentence between a Markdown heading and its table is no part of it."""
    marked = list(filter(_LEVEL.match, lines))
    last = lines[-1].strip()
    is_prose = bool(marked) and last.endswith(".") and len(last.split()) > 3
    parts = marked if is_prose or _LEVEL.match(lines[-1]) else [*marked, last]
    text = without_device_or_count(" ".join(part[:_LONGEST] for part in parts))
    found = (word.strip('#*_`=-:,.()[]|"\u2013\u2014') for word in text.split())
    return list(filter(None, found))


def _own_words(headings: list[list[str]]) -> list[str]:
    """Less the words that all begin with, such as a page's title, unless they name a number."""
    start = 0
    for words in zip(*headings, strict=False):
        rests = ["".join(heading[start + 1 : start + 2]) for heading in headings]
        if len(set(words)) > 1 or not all(rest[1:] and rest[0].isalpha() for rest in rests):
            break
        start += 1
    return [" ".join(heading[start:]) for heading in headings]


def _gaps(table: pd.DataFrame, names: pd.Series) -> pd.Series:
    """For each shape under several headings, the range of its log speeds. Empty if few are."""
    keys = [table[name].to_numpy() for name in ["op", *SETUP, "kernel", *SIZES] if name in table]
    speed = np.log(table.tflops.where(table.tflops.between(*TFLOPS_RANGE)))
    medians = speed.groupby([*keys, names.to_numpy()]).median()
    shapes = medians.groupby(level=list(range(len(keys))))
    gaps = (shapes.max() - shapes.min())[shapes.count() > 1]
    return gaps if len(gaps) >= min(3, shapes.ngroups / 4) else gaps.iloc[:0]
