"""Which requests failed, and which were cold."""

import re

import numpy as np
import pandas as pd

from analysis_utils.files.tables import key
from analysis_utils.latency.read import columns

_SUCCESS = {"ok", "success", "succeeded", "successful", "true", "done", "completed", "yes", ""}
_NO = {"", "0", "0.0", "false", "no", "none", "null", "nan"}


def _per_text(column: pd.Series, accepted: set[str]) -> pd.Series:
    codes, values = pd.factorize(column.astype(str).where(column.notna(), ""))
    return pd.Series(np.array([value.strip().lower() in accepted for value in values])[codes])


def failures(raw: pd.DataFrame) -> pd.Series:
    failed = pd.Series(False, raw.index)
    for name in raw:
        if key(name) in columns.ERRORS:
            failed |= ~_per_text(raw[name], _NO)
        elif key(name) in ("ok", "success"):
            failed |= ~_per_text(raw[name], _SUCCESS | {"1", "1.0"})
        elif key(name) in columns.OUTCOMES:
            code = pd.to_numeric(raw[name], errors="coerce")
            is_http = code.between(100, 599).any()  # otherwise 0 is success, as in an exit status
            failed |= (~code.between(100, 399) if is_http else code != 0).where(
                code.notna(), ~_per_text(raw[name], _SUCCESS)
            )
    return failed


def cold_requests(
    raw: pd.DataFrame, parts: pd.DataFrame, seconds: pd.Series, names: pd.Series
) -> tuple[pd.Series, str]:
    for name in raw:
        if key(name) in ("cold", "iscold", "coldstart", "numconnects"):
            return ~_per_text(raw[name], _NO), f"A request is cold where {name} says so."
    for name in parts:
        if re.search("connect|dial", name, re.IGNORECASE) and (parts[name] == 0).any():
            return parts[name] > 0, f"A request is cold if it opened a connection ({name} > 0)."
    by_group = seconds.groupby(names)
    slowest_usual = by_group.transform("quantile", 0.75)
    cold = (
        ~names.duplicated() & (seconds > 2 * slowest_usual) & (seconds == by_group.transform("max"))
    )
    return (
        cold,
        "No column marks cold requests, so a group's first counts as one if it is its slowest by "
        "far.",
    )
