"""Implementations that only an unusual column or the files' names tell apart."""

import re

import pandas as pd

from analysis_utils import wording
from analysis_utils.files.tables import is_blank, labels, one_spelling, words
from analysis_utils.gemm.read import headings
from analysis_utils.gemm.read.side_by_side import names_a_maker
from analysis_utils.gemm.shapes import SETUP, SIZES

_A_VERSION = re.compile(r"\w*version|ver|release")
_A_MAKER = re.compile(
    r"commit|branch|sha|rev|revision|variant|method|algo|algorithm|engine|compiler|backend|impl"
    r"|implementation|provider|library|lib|framework"
)
_DOTTED = re.compile(r"\d+(?:\.\d+)+\S*")
_ON_AND_OFF = [{"true", "false"}, {"1", "0"}, {"yes", "no"}, {"on", "off"}]
_A_SWITCH = re.compile("use[sd]?|using|enabled?|with|is|kernel|gemm|matmul|op")
_A_TECHNIQUE = re.compile("tma|splitk|streamk|persistent|(?:cuda)?graphs?|tunable|swizzled?")
_MOST = 10


def is_a_version(name: str) -> bool:
    """Whether a column's 2.10 is another value than 2.1."""
    return any(map(_A_VERSION.fullmatch, words(name))) or bool(
        re.fullmatch("(?i)(?:py)?torch|triton|cuda|rocm|cublas|driver|python", name)
    )


def from_a_column(table: pd.DataFrame, cells: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
    """With the implementation that one of these columns names, if any, and that column."""
    for name in cells if "implementation" not in table else ():
        if not 1 < labels(cells[name]).nunique() <= _MOST:
            continue
        values = one_spelling(labels(cells[name]))
        distinct = values.unique()
        is_named = any(_A_VERSION.fullmatch(w) or _A_MAKER.fullmatch(w) for w in words(name))
        is_named |= is_a_version(name) and all(map(_DOTTED.fullmatch, distinct))
        if {text.lower() for text in distinct} in _ON_AND_OFF and _switches_the_code(name):
            values, is_named = f"{name}=" + values, True
        elif cells[name].dtype.kind == "b":
            continue
        if is_blank(values).any() or not (is_named or sum(map(names_a_maker, distinct)) > 1):
            continue
        if all(_DOTTED.fullmatch(text) or text.isdecimal() for text in values.unique()):
            whose = [word for word in words(name) if not _A_VERSION.fullmatch(word)]
            values = " ".join(whose or words(name)) + " " + values
        if _ran_the_same_shapes(table, values):
            return _named(table, values), [name]
    return table, []


def _switches_the_code(name: str) -> bool:
    """As use_triton does. use_bias changes the work, and triton_correct is a verdict."""
    what = [word for word in words(name) if not _A_SWITCH.fullmatch(word)]
    return bool(what) and bool(
        all(map(names_a_maker, what)) or _A_TECHNIQUE.fullmatch("".join(what))
    )


def from_files(table: pd.DataFrame) -> tuple[pd.DataFrame, str]:
    """For files or sheets such as cublas.csv and ours.csv. The note is empty for any others."""
    files = list(table.file.unique())
    texts = [re.sub(r"(?:\.[A-Za-z]\w*)+$", "", file).replace("_", " ") for file in files]
    if "implementation" in table or len({headings.device([text]) for text in texts}) > 1:
        return table, ""
    parts = [re.findall(r"[^\s/-]+", headings.without_device_or_count(text)) for text in texts]
    common = [word for word in parts[0] if all(word in part for part in parts)]
    names = [" ".join(word for word in part if word not in common) for part in parts]
    whose = [word for word in common if names_a_maker(word)]
    if whose and all(map(_DOTTED.fullmatch, names)):
        names = [f"{whose[-1]} {name}" for name in names]
    if not all(names) or not any(map(names_a_maker, names)):
        return table, ""
    values = table.file.map(dict(zip(files, names, strict=True)))
    if not _ran_the_same_shapes(table, values):
        return table, ""
    note = f"Took {wording.listing(values.unique())} for implementations, by the files' names."
    return _named(table.assign(op=table.op.replace("gemm", "")), values), note


def _ran_the_same_shapes(table: pd.DataFrame, values: pd.Series) -> bool:
    """For most rows of one of them. A library's own choice for each shape is no implementation."""
    keys = [table[name].to_numpy() for name in ["op", *SETUP, *SIZES] if name in table]
    is_shared = values.groupby(keys, dropna=False).transform("nunique") > 1
    return bool(is_shared.mean() > 0.25 and is_shared.groupby(values.to_numpy()).mean().max() > 0.5)


def _named(table: pd.DataFrame, values: pd.Series) -> pd.DataFrame:
    names = values.to_numpy()
    return table.assign(op=(table.op + " " + names).str.strip(), implementation=names)
