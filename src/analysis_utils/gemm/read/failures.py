"""Timings that their own table marks as failed or incorrect."""

import re

import numpy as np
import pandas as pd

from analysis_utils.files.tables import BLANKS, key, labels, words
from analysis_utils.gemm.read.timings import Timing

_GOOD = "correct|correctness|passed|valid|ok|success|succeeded|all ?close|match|matches"
_BAD = "failed|incorrect|wrong|mismatch"
_NEUTRAL = "status|state|results?|outcome|pass|check|verified|verify|verification|validation"
_NAME = re.compile(
    r"(?P<subject>.*?)(?:(?:^| )(?:is|run|test|output|results?|accuracy|numerics))*"
    rf"(?:^| )(?:(?P<good>{_GOOD})|(?P<bad>{_BAD})|{_NEUTRAL}|accuracy)"
    rf"(?: (?:{_NEUTRAL}|passed|fail|ref|reference|torch|cublas))?"
)
# "error: 1e-3" is a measure, and no verdict.
_FAILED = re.compile(
    r"\W*(?:fail(?:ed|ure|s)?|incorrect|wrong|invalid|crash(?:ed)?|oom|timeout"
    r"|(?:error|mismatch)(?!\W*\d))(?![a-z]).*|[❌✗✘].*"
)


def marked(cells: pd.DataFrame, timing: Timing) -> dict[str, np.ndarray]:
    """For each column that judges this timing, the rows that it fails. Unknown words fail none."""
    found = {}
    for name in cells:
        named = _NAME.fullmatch(" ".join(words(name)))
        if not named or key(named["subject"]) not in ("", key(timing.subject)):
            continue
        texts = labels(cells[name]).str.lower().replace({"0.0": "0", "1.0": "1"})
        distinct = set(texts)
        failing = set(filter(_FAILED.fullmatch, distinct))
        is_a_flag = distinct - BLANKS <= {"0", "1"}
        if named["good"] or key(name) == "pass":  # a pass 0 may be the first of two
            failing |= {"false", "no", *(["0"] if is_a_flag and named["good"] else [])}
        elif named["bad"]:
            failing |= {"true", "yes", *(["1"] if is_a_flag else [])}
        if (rows := texts.isin(failing).to_numpy()).any():
            found[name] = rows
    return found
