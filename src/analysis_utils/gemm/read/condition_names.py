"""The names of columns that hold a condition of the run, and no setting of the call."""

import re
from typing import Literal

from analysis_utils.files.tables import words

Sort = Literal["clock", "heat", "place", "date", ""]
"""A place is a machine, or what is installed on it."""

_SORTS: dict[Sort, re.Pattern[str]] = {
    "clock": re.compile(r"(sm|mem|gpu)?(clocks?|[sm]?clk|freq|frequency)|[mg]hz"),
    "heat": re.compile(r"temp|temperature|celsius|power|watts?|throttl\w*|pstate|fan|voltage"),
    "place": re.compile(
        r"(node|host|machine|server|rack|job|gpu)(name|id)?|driver|cuda|session|index|slot"
    ),
    "date": re.compile("date|day|timestamp"),
}


def has_word(pattern: re.Pattern[str], name: str) -> bool:
    return any(map(pattern.fullmatch, words(name)))


def sort_of(name: str) -> Sort:
    return next((sort for sort, pattern in _SORTS.items() if has_word(pattern, name)), "")
