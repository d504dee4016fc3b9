"""The phrases about the user's own columns that several findings share."""

import shlex
from collections.abc import Sequence
from typing import Any

from analysis_utils.gemm.given import Column
from analysis_utils.gemm.model.conditions import Conditions
from analysis_utils.wording import (
    listing,
    number,
    shorten,
)


def held_names(conditions: Conditions) -> list[str]:
    return list(dict.fromkeys(each.column.name for each in conditions.held))


def names_text(names: Sequence[str]) -> str:
    return listing(map(shorten, names))


def controls_flag(names: Sequence[str]) -> str:
    return f"--controls {shlex.quote(','.join(names))}"


def column_named(conditions: Conditions, name: str) -> Column:
    return next(column for column in conditions.columns if column.name == name)


def with_value(column: Column, value: Any) -> str:
    return f"{shorten(column.name)} = {value_text(column, value)}"


def value_text(column: Column, value: Any) -> str:
    if not column.is_numeric:
        return shorten(value, 40) or "(empty)"
    return f"{value:,.0f}" if value % 1 == 0 else number(value)


def how_to_adjust(conditions: Conditions, names: Sequence[str]) -> str:
    every = list(dict.fromkeys([*(column.name for column in conditions.controls), *names]))
    return f"The other numbers are as measured; {controls_flag(every)} adjusts them."
