"""Timings as people write them in a cell: with a mark, a remark, a multiple or a second number."""

import re
from dataclasses import replace

import pandas as pd

from analysis_utils import wording
from analysis_utils.files import cell_types
from analysis_utils.files.sources import Source
from analysis_utils.files.tables import Table, is_blank, labels
from analysis_utils.gemm.read import timings, versions

_NUMBER = r"[-+−]?(?:\d{1,3}(?:[ '\u2019]\d{3})++[.,]?\d*+|\.?\d(?:[.,]?\d)*+)(?:[eE][-+]?\d++)?"
# Any sign but those that make a number a bound, a share, a range, a sum or one of two.
_MARK = r"(?::[a-z_]{1,30}:|[^\w<>≤≥≲≳⩽⩾\uff1c\uff1e%×/()\[\].,+±\u2212\u2013\u2014-]|[¹²³⁰-⁹ᵃ-ᶻ])"
_REMARK = r"\([^()]*\)|\[[^\[\]]*\]|<sup>[^<]*</sup>|<br ?/?>.*"
_WORD = r"[A-Za-zµμ][A-Za-z/]*+"
_CELL = re.compile(
    rf"(?:{_MARK}|(?:ca|approx)\.?|about)*+(?P<number>{_NUMBER})"
    rf"(?:\s?(?P<multiple>[kKMGB])(?![A-Za-z]))?(?:\s?(?P<unit>{_WORD}))?"
    rf"(?:\s?(?:±|\+/?-)\s?{_NUMBER}\s?(?:%|(?P<last_unit>{_WORD}))?)?"
    rf"(?P<rest>(?:{_MARK}|{_REMARK})*+)"
)
_NO_RESULT = re.compile(
    r"time[d ]*out|\boom\b|out of mem|fail|abort|kill|crash|bound\)|at (?:least|most)|or more"
    r"|(?<!no )(?<!\b0 )\b(?:wrong|incorrect|invalid|mismatch|garbage|not correct)",
    re.IGNORECASE,
)
_OTHER_MEASURE = re.compile(r"\w{1,4}|.*/.*|minutes?|hours?|cycles|percent|times", re.IGNORECASE)
"""A longer word after a number is a remark."""
_EXPONENTS = {"k": "e3", "K": "e3", "M": "e6", "G": "e9", "B": "e9"}
_BETWEEN = r"\s?(?:→|⇒|⟶|[-=]>|/|\bvs\b\.?)\s?"
_ONE = rf"[~≈]?{_NUMBER}(?: ?(?!vs){_WORD})?"
_TWO = re.compile(rf"({_ONE})(?:{_BETWEEN}| ?\(|<br ?/?>\(?)({_ONE})\)?(.*)")
_APART = re.compile(rf"{_ONE}{_BETWEEN}{_ONE}.*")
_TWO_NAMES = [
    re.compile(rf"(.*[(\[])([^()\[\]]+?){_BETWEEN}([^()\[\]]+)([)\]].*)"),
    re.compile(rf"()([^()\[\]]+?){_BETWEEN}([^()\[\]]+?)( ?[(\[].*|)"),
]
_UNIT_IN_A_NAME = re.compile(r"(?<![^\W_])(?:[ptgm]flops?(?:/s)?|[mnuµμ]?s)(?![^\W_])", re.I)
_A_SHARE = re.compile(r"[^\w(]*[\d.,]+ ?[%x×].*")
_LONGEST = 200
_ONE_COMMA = r"^([-+]?[1-9]\d{0,2}),(\d{3})($|[^\d,.])"


def tidied(table: Table, names: list[str], source: Source) -> Table:
    """With a number, and perhaps its unit, in each timing's cell. Any other cell stays as it is."""
    named = list(filter(timings.is_any, names))
    has_units = any(timing.unit for timing in timings.named(table, named))
    cells = dict(table.cells.items())
    for name in named if has_units else names:
        if cells[name].dtype.kind != "O" or _is_plain(cells[name]):
            continue
        texts = labels(cells[name])
        filled = texts[~is_blank(texts)]
        if name in named and len(named) > 1 and _mostly(filled, _A_SHARE):
            del cells[name]  # such as 85% under "of cuBLAS TFLOPS"
        elif _mostly(filled, _TWO) and (halves := _halves(name, filled)):
            if not cells.keys() & set(halves):
                del cells[name]
                cells |= {half: _half(texts, place) for place, half in enumerate(halves, 1)}
        elif named == [name] and _mostly(filled, _APART):
            raise source.error(
                f"the column {name} holds two numbers in a cell, as in "
                f"{wording.shorten(filled.iloc[0])}. Give each timing a column of its own.",
                filled.index[0],
            )
        elif name in named or (_mostly(filled, _CELL) and filled.nunique() > len(filled) / 2):
            cells[name] = texts.map({text: _bare(text, name) for text in texts.unique()})
    return replace(table, cells=pd.DataFrame(cells, table.cells.index))


def decimal_mark(cells: pd.DataFrame) -> str:
    """As the table's numbers show it. A version's point is none."""
    return cell_types.decimal_mark(cells[[n for n in cells if not versions.is_a_version(n)]])


def with_commas_settled(table: Table, mark: str) -> Table:
    """A timing such as 19,233 that its own column leaves open follows the table's `mark`."""
    settled = {}
    for name in filter(timings.is_any, table.cells) if mark else ():
        texts = labels(table.cells[name]).astype(str)
        telling = texts[texts.str.contains("[,.]")]
        if len(telling) and telling.str.match(_ONE_COMMA).all():
            plain = r"\1\2\3" if mark == "." else r"\1.\2\3"
            settled[name] = texts.str.replace(_ONE_COMMA, plain, regex=True)
    if not settled:
        return table
    meaning = "thousands" if mark == "." else "decimals"
    note = f"Took the commas under {wording.listing(settled)} for {meaning}, as other cells show."
    return replace(table, cells=table.cells.assign(**settled), notes=[*table.notes, note])


def _is_plain(cells: pd.Series) -> bool:
    return bool(labels(cells).astype(str).str.fullmatch(r"[-\d.,eE]*").all())


def _mostly(texts: pd.Series, pattern: re.Pattern[str]) -> bool:
    first = texts.head(200)
    return 2 * sum(bool(pattern.fullmatch(text[:_LONGEST])) for text in first) > len(first)


def _bare(text: str, name: str) -> str:
    """From "~2.47 ms (fallback)", "2.47 ms"; from "812k", "812e3"."""
    cell = _CELL.fullmatch(text) if len(text) < _LONGEST else None
    if not cell or _NO_RESULT.search(text):
        return _unread(text) if cell else text
    in_brackets = cell["rest"].strip(" ()[]")
    unit = cell["unit"] or cell["last_unit"] or (in_brackets if _is_a_unit(in_brackets) else "")
    number, multiple = cell["number"], cell["multiple"]
    stated = getattr(timings.parse(name), "unit", None) or ""
    if unit and not _is_a_unit(unit):
        if _OTHER_MEASURE.fullmatch(unit) and not stated.startswith(unit.lower().rstrip("s")):
            return _unread(text)
        unit = ""
    if multiple and not (stated in timings.TFLOPS_PER and stated[0] == multiple.lower()):
        # Under TFLOPS, 612G may mean GFLOP/s, and the comma of 1,234k may mark decimals.
        if (multiple in "MGB" and stated not in ("", "flops")) or re.search(r",\d{3}|[eE]", number):
            return _unread(text)
        number += _EXPONENTS[multiple]
    return f"{number} {unit}".strip()


def _unread(text: str) -> str:
    """Still filled, so that it counts as dropped, but no longer to be taken for a number."""
    return f"? {text}"


def _is_a_unit(text: str) -> bool:
    if not re.fullmatch(_WORD, text):
        return False
    is_a_statistic = (timing := timings.parse(f"time {text}")) and timing.rank != 1
    return not is_a_statistic and bool(timings.unit_of(text) or timings.rows_per_unit(text))


def _halves(name: str, filled: pd.Series) -> list[str]:
    """A name for each number, from "ours (ms / TFLOPS)" or "before → after (us)"; or none."""
    units = _UNIT_IN_A_NAME.findall(name)
    if len(units) == 2:
        subject = re.sub(r"[(\[][\s/,]*[)\]]", "", _UNIT_IN_A_NAME.sub("", name)).strip(" /_,")
        halves = [f"{subject} ({unit})".strip() for unit in units]
    elif _mostly(filled, _APART) and (found := _two_names(name)):
        halves = [found[1] + found[place] + found[4] for place in (2, 3)]
    else:
        return []
    stated = [timings.parse(half) for half in halves]
    if not any(stated) and _mostly(filled, re.compile(rf".*\d ?{_WORD}")):
        return halves  # the cells have the units
    # The second may be no timing, as in "mean / std".
    has_units = any(stated) and all(timing.unit for timing in stated if timing)
    return halves if has_units and halves[0] != halves[1] else []


def _two_names(name: str) -> re.Match[str] | None:
    name = re.sub(r"/s\b", " per s", name)  # that stroke is a unit's
    return next(filter(None, (pattern.fullmatch(name[:_LONGEST]) for pattern in _TWO_NAMES)), None)


def _half(texts: pd.Series, place: int) -> pd.Series:
    def half(text: str) -> str:
        two = _TWO.fullmatch(text[:_LONGEST])
        if two:
            return _bare(two[place] + two[3], "")
        sides = re.split(_BETWEEN, text)  # as in "12.5 → OOM"
        if len(sides) == 2 and text.lower() != "n/a":
            return _bare(sides[place - 1], "")
        return _unread(text) if _CELL.fullmatch(text[:_LONGEST]) else text

    return texts.map({text: half(text) for text in texts.unique()})
