"""Timings that their own table marks as failed or incorrect."""

import re

import numpy as np
import pandas as pd

from analysis_utils.files.tables import BLANKS, key, labels, words
from analysis_utils.gemm.read.side_by_side import names_a_challenger
from analysis_utils.gemm.read.timings import Timing

_GOOD = "correct|correctness|passed|valid|ok|success|succeeded|all ?close|match|matches|accuracy"
_BAD = "failed|incorrect|wrong|mismatch"
_NEUTRAL = "status|state|results?|outcome|pass|check|verified|verify|verification|validation"
_NAME = re.compile(
    r"(?P<subject>.*?)(?:(?:^| )(?:is|run|test|output|results?|accuracy|numerics))*"
    rf"(?:^| )(?:(?P<good>{_GOOD})|(?P<bad>{_BAD})|{_NEUTRAL}|notes?|comments?|remarks?)"
    rf"(?: (?:{_NEUTRAL}|passed|fail|ref|reference|torch|cublas))?"
)
# A bare "err" may be a timing's error bar, and a bare "diff" that of two timings.
_AN_ERROR = re.compile(
    r"(?P<subject>.*?) ?(?:(?:(?:max|mean|abs|absolute|rel|relative|l2|rms) ?)+err(?:or)?"
    r"|max ?(?:abs ?|rel ?)?diff|r?mse)(?: vs \w+)?"
)
# "error: 1e-3" is a measure, and no verdict.
_FAILED = re.compile(
    r"\W*(?:fail(?:ed|ure|s)?|incorrect|wrong|invalid|crash(?:ed)?|oom|timeout"
    r"|(?:error|mismatch)(?!\W*\d))(?![a-z]).*|[❌✗✘].*"
)


def marked(cells: pd.DataFrame, timing: Timing, ops: pd.Series) -> dict[str, np.ndarray]:
    """For each column that judges this timing, the rows that it fails. Unknown words fail none."""
    found = {}
    for name in cells:
        spelt = " ".join(words(name))
        named = _NAME.fullmatch(spelt) or _AN_ERROR.fullmatch(spelt)
        if not named or key(named["subject"]) not in ("", key(timing.subject)):
            continue
        texts = labels(cells[name]).str.lower().replace({"0.0": "0", "1.0": "1"})
        if named.re is _AN_ERROR:
            rows = _not_finite(texts, ops + " " + timing.subject)
        else:
            rows = texts.isin(_failing(set(texts), named))
        if rows.any():
            found[name] = rows.to_numpy()
    return found


def _failing(texts: set[str], name: re.Match[str]) -> set[str]:
    failing = set(filter(_FAILED.fullmatch, texts))
    is_a_flag = texts - BLANKS <= {"0", "1"}
    if name["good"] or name[0] == "pass":  # a pass 0 may be the first of two
        failing |= {"false", "no", *(["0"] if is_a_flag and name["good"] else [])}
    elif name["bad"]:
        failing |= {"true", "yes", *(["1"] if is_a_flag else [])}
    return failing


def _not_finite(errors: pd.Series, series: pd.Series) -> pd.Series:
    """NaN throughout may only say that a series is the reference, which nothing checks."""
    errors = errors.str.lstrip("+-")
    is_nan = errors == "nan"
    is_checked = ~is_nan.groupby(series.to_numpy()).transform("all")
    challengers = list(filter(names_a_challenger, series.unique()))
    is_checked |= series.isin(challengers).to_numpy()
    return errors.isin(["inf", "infinity"]) | (is_nan & is_checked)
