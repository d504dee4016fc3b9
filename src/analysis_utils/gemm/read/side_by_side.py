"""Of several timing columns: which are series of their own, and which follow from the others."""

import re
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np
import pandas as pd

from analysis_utils import wording
from analysis_utils.files.sources import Source
from analysis_utils.files.tables import SECONDS_PER, Table, key, labels, words
from analysis_utils.gemm.read import timings
from analysis_utils.gemm.read.timings import TFLOPS_PER, Timing


def _any_word(choices: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z])(?:{'|'.join(choices.split())})(?![a-z])", re.IGNORECASE)


_REFERENCE = _any_word(
    r"base(?:line)? ref(?:erence)? old before prev(?:ious)? orig(?:inal)? vendor naive eager "
    r"default stock untuned "
    r"(?:cu|roc|hip|open)?blas\w* cudnn mkl onednn (?:py)?torch aten native numpy jax xla cutlass"
)
_OWN = _any_word("my mine ours? custom new after optimi[sz]ed tuned patched")
_OTHER_MAKER = _any_word(
    r"triton tilelang deep_?gemm flashinfer fbgemm tvm inductor compiled? autotuned? v\d+"
)
_OTHER_THING = _any_word(
    r"h2d d2h [hd]to[hd] (?:mem)?copy memcpy memset transfer upload download load(?:ing)? store io "
    r"m?alloc\w* free init\w* setup prep\w* (?:pre|post)(?:proc\w*)? pack\w* cast convert\w* "
    r"(?:de)?quant\w* transpose epilogue prologue reduc\w* comm\w* all_?(?:reduce|gather) sync\w* "
    r"launch dispatch overhead wait idle queue sleep verif\w* valid\w* check\w* compilation "
    r"wall\w* e2e overall sum cumulative step epoch loop test bench\w* process python user sys\w* "
    r"fwd forward bwd backward [dw]?grad softmax norm attn attention data mem(?:ory)? "
    r"first last cold hot warm best worst fastest slowest low(?:er)? high(?:er)? minimum maximum "
    r"spread range jitter mad sd ideal target limit budget timeout bound est(?:imated?)? model "
    r"eff(?:ective)? useful padded raw per units?"
)
"""A part of the call, more than the call, or another view of the same call."""
_THE_CALL = re.compile("(?:kernel|gpu|device|cuda|gemm|matmul|mm|compute|event|op|call)*")
_COMPARES = re.compile(
    "diffs?|difference|delta|δ|saved|savings?|gap|gain|change|improvement|regression|vs|minus|abs"
)
_ROUNDING = 0.002
"""What any value may be off by, as a share, however many digits it shows."""
_SAME_RUN = 0.02
"""A rate and a time of one run may be a mean and a median."""
_FEWEST_ROWS, _MOST_ROWS, _MOST_COLUMNS = 3, 200, 12


@dataclass(frozen=True)
class Columns:
    """A table's timings in any one's unit, with the rounding that their digits allow."""

    table: Table
    work: pd.Series
    source: Source

    def in_unit_of(self, timing: Timing, other: Timing) -> np.ndarray:
        values = timings.in_base_unit(self.table, timing, self.source)
        if timing.is_rate != other.is_rate:
            values = self.work / values / 1e12
        return self.some(values.where(np.isfinite)) / (TFLOPS_PER | SECONDS_PER)[other.unit or ""]

    def rounding(self, timing: Timing) -> np.ndarray:
        """As a share of each value."""
        texts = self.some(labels(self.table.cells[timing.column]))
        digits = (re.sub(r"[eE][-+]?\d.*|\D", "", text).lstrip("0")[:15] for text in texts)
        return np.array([0.51 / int(text or 1) for text in digits])

    def some(self, values: pd.Series) -> np.ndarray:
        return values.to_numpy()[:: len(values) // _MOST_ROWS + 1]


def may_be_rivals(names: list[str]) -> list[str]:
    """The timing columns whose names may be an implementation's."""
    found = [timings.parse(name) or timings.parse_row_rate(name) for name in names]
    named = [timing for timing in found if timing and timing.subject and not timing.is_total]
    return [timing.column for timing in named if not _OTHER_THING.search(timing.subject)]


def with_rivals(
    plain: Timing, named: list[Timing], columns: Columns
) -> tuple[list[Timing], list[str]]:
    """What to read where one timing names no implementation, and notes."""
    named = [timing for timing in named if not _THE_CALL.fullmatch(key(timing.subject))]
    if not any(map(_names_a_maker, named)) and _is_their_sum(plain, named, columns):
        return [plain], []
    kept, notes = without_derived([*named, plain], columns)
    named = [timing for timing in kept if timing != plain]
    if plain not in kept:
        return (named, notes) if len(named) > 1 else ([plain], [])
    if plain.is_total or any(_restates(plain, timing, columns) for timing in named):
        return (named if len(named) > 1 else [plain]), notes
    rivals = [t for t in named if _names_a_maker(t) or _is_alike(plain, t, columns)]
    if unknown := [timing.column for timing in named if timing not in rivals]:
        notes.append(f"Did not compare {plain.column} with {wording.listing(unknown)}.")
    if not rivals:
        return [plain], notes
    subjects = " ".join(timing.subject for timing in rivals)
    name = "ours" if _REFERENCE.search(subjects) and not _OWN.search(subjects) else "unnamed"
    notes.append(f"{plain.column} names no implementation, so called it {name}.")
    order = list(columns.table.cells)
    return sorted(
        [replace(plain, subject=name), *rivals], key=lambda t: order.index(t.column)
    ), notes


def _names_a_maker(timing: Timing) -> bool:
    return names_a_maker(timing.subject)


def names_a_maker(text: str) -> bool:
    return any(pattern.search(text) for pattern in (_REFERENCE, _OWN, _OTHER_MAKER))


def names_a_challenger(text: str) -> bool:
    return names_a_maker(text) and not _REFERENCE.search(text)


def may_be_another(timing: Timing) -> bool:
    """Whether its name leaves room for a rival. That of a statistic or a part does not."""
    if timing.is_total or _THE_CALL.fullmatch(key(timing.subject)):
        return False
    return _names_a_maker(timing) or not _OTHER_THING.search(timing.subject)


def unaccounted(named: list[Timing], measured: list[Timing], columns: Columns) -> list[Timing]:
    """Those that neither restate the measured timings, add up to one, nor follow from them."""
    if not named or any(_is_their_sum(timing, named, columns) for timing in measured):
        return []
    kept = without_derived([*measured, *named], columns)[0]
    return [t for t in named if t in kept and not any(_restates(m, t, columns) for m in measured)]


def _plain_ones(columns: Columns) -> list[Timing]:
    found = timings.named(columns.table, list(filter(timings.is_plain, columns.table.cells)))
    return [timing for timing in found if timing.unit and not timing.is_total]


def _restates(plain: Timing, named: Timing, columns: Columns) -> bool:
    """Two times must agree to the digit, since rivals may well be tied."""
    alike = [timing for timing in _plain_ones(columns) if timing.is_rate == named.is_rate]
    for timing in alike or [plain]:
        ratio = _ratio(columns.in_unit_of(named, timing), columns.in_unit_of(timing, timing))
        allowed = columns.rounding(named) + columns.rounding(timing)
        if timing.is_rate == named.is_rate:
            if _holds(np.abs(ratio - 1), allowed + 1e-6, fewest=1):
                return True
        elif _holds(np.abs(ratio - 1), allowed + _SAME_RUN, fewest=1, share=0.5):
            return True
    return False


def _is_alike(plain: Timing, named: Timing, columns: Columns) -> bool:
    """For an unknown name: it is worded as the plain one is, and its times rise with that one's."""
    rest = set(words(named.column)) - set(words(named.subject))
    is_worded_alike = any(rest == set(words(name)) for name in columns.table.cells)
    if not is_worded_alike and not any("speedup" in key(name) for name in columns.table.cells):
        return False
    seconds = Timing("", "s", "")
    times = pd.DataFrame({i: columns.in_unit_of(t, seconds) for i, t in enumerate([plain, named])})
    logs = np.log(times.where((times > 0) & (times < np.inf)).dropna())
    if len(logs) < _FEWEST_ROWS or logs.nunique().min() < 2:
        return False
    return bool(logs[0].corr(logs[1]) > 0.9 and abs((logs[0] - logs[1]).median()) < np.log(5))


def _is_their_sum(plain: Timing, named: list[Timing], columns: Columns) -> bool:
    if len(named) < 2 or any(timing.is_rate for timing in named):
        return False
    parts = np.sum([columns.in_unit_of(timing, plain) for timing in named], axis=0)
    ratio = _ratio(parts, columns.in_unit_of(plain, plain))
    return _holds(np.abs(ratio - 1), columns.rounding(plain) + _SAME_RUN, fewest=1)


def without_derived(chosen: list[Timing], columns: Columns) -> tuple[list[Timing], list[str]]:
    """Less any difference, sum or ratio of two others, and a note."""
    kept = [timing for timing in chosen if not _is_named_as_derived(timing, chosen)] or chosen
    if 3 <= len(kept) <= _MOST_COLUMNS:
        # If one is the difference of two, each follows from the other two. Results come last.
        order = list(columns.table.cells)
        suspects = [
            timing for timing in kept if not _names_a_maker(timing) or _quoted(timing, kept)
        ]
        suspects.sort(key=lambda t: (not _OTHER_THING.search(t.subject), order.index(t.column)))
        for timing in reversed(suspects):
            others = [other for other in kept if other != timing]
            if _follows_from(timing, others, columns):
                kept = others
    if not (derived := [timing.column for timing in chosen if timing not in kept]):
        return kept, []
    return kept, [f"Took {wording.listing(derived)} for no timing, but computed from the others."]


def _quoted(timing: Timing, chosen: list[Timing]) -> int:
    """How many of the others' names stand in its own."""
    own = set(words(timing.subject))
    return sum(set() < set(words(other.subject)) < own for other in chosen)


def _is_named_as_derived(timing: Timing, chosen: list[Timing]) -> bool:
    """As "diff" and "ours vs cuBLAS" are, but not "delta rule"."""
    if _quoted(timing, chosen) > 1 and re.search("[/÷−]| - ", timing.subject):
        return True
    theirs = {word for other in chosen if other != timing for word in words(other.subject)}
    own = set(words(timing.subject)) - theirs
    return bool(own) and all(map(_COMPARES.fullmatch, own))


def _follows_from(timing: Timing, others: list[Timing], columns: Columns) -> bool:
    own = columns.in_unit_of(timing, timing)
    own_error = np.abs(own) * columns.rounding(timing)
    read = [(columns.in_unit_of(t, timing), columns.rounding(t) + _ROUNDING) for t in others]
    for (a, share_a), (b, share_b) in combinations(read, 2):
        error = np.abs(a) * share_a + np.abs(b) * share_b
        results = [(a + b, error), (np.abs(a - b), error)]
        for ratio in (_ratio(a, b), _ratio(b, a)):
            error = ratio * (share_a + share_b)
            results += [(scale * ratio, scale * error) for scale in (1, 100)]
            results += [(scale * np.abs(ratio - 1), scale * error) for scale in (1, 100)]
        # With too few digits, any three columns would fit.
        is_telling = share_a + share_b < 0.05
        for result, allowed in results:
            miss = np.where(is_telling, np.abs(np.abs(own) - result), np.nan)
            if _holds(miss, allowed + own_error):
                return True
        is_one_of_them = np.array_equal(own, a) or np.array_equal(own, b)
        extremes = (np.array_equal(own, pick(a, b)) for pick in (np.fmin, np.fmax))
        if len(own) >= _FEWEST_ROWS and not is_one_of_them and any(extremes):
            return True
    return False


def _ratio(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return (pd.Series(a) / pd.Series(b)).where(np.isfinite).to_numpy()


def _holds(
    miss: np.ndarray, allowed: np.ndarray, fewest: int = _FEWEST_ROWS, share: float = 0.9
) -> bool:
    is_known = np.isfinite(miss)
    return bool(is_known.sum() >= fewest and (miss <= allowed)[is_known].mean() >= share)
