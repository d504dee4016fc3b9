"""Which columns of times lie inside which, so that no time is counted twice.

With ttft = 0.44, prefill = 0.39, decode = 2.93 and client_latency = 3.38, the last holds ttft and
decode, and ttft holds prefill. The request takes 3.38 s, and not the sum of 7.14 s.
"""

import re
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import pandas as pd
from scipy import stats

from analysis_utils.files.tables import key, words
from analysis_utils.latency import records

_BROAD = {"gen", "generate", "generation", "compute", "inference", "infer", "model", "service"}
_BROAD |= {"process", "processing"}
"""A phase with such a name may or may not hold the time to the first token."""
_OF_A_PHASE = {"queue", "queued", "queueing", "wait", "waiting", "delay", "prefill", "decode"}
_OF_A_PHASE |= {"connect", "dns", "tls", "upload", "download", "read", "write", "send", "receive"}
_OF_A_PHASE |= {"network", "transfer", "load", "tokenize", "encode", "forward", "eval", "decoding"}
_OF_A_PHASE |= {"preprocess", "postprocess", "byte", "ttfb", *_BROAD}
_OF_A_PHASE |= {"pre", "post", "preprocessing", "postprocessing", "detokenize", "parse", "copy"}
_OF_A_PHASE |= {"h2d", "d2h", "backward", "retrieval", "rerank", "embed", "stage", "phase"}
_OF_A_WHOLE = {"total", "e2e", "latency", "duration", "elapsed", "rtt", "wall", "overall", "client"}
_BEFORE_THE_FIRST_TOKEN = {"queue", "queued", "prefill"}
_MOST_ROWS, _MOST_COLUMNS, _FEWEST_ROWS = 1000, 6, 4
_ROUNDING = 0.01
_NEARLY_ALL = 0.9
"""Of the rows. The others may be of requests that failed."""


@dataclass(frozen=True)
class Layout:
    outer: list[str]
    """The columns that add up to a request."""
    inside: dict[str, list[str]]
    """For each column, the separate columns that lie directly inside it."""
    doubtful: list[str]
    """Columns that were taken to lie inside the longest, though they may come on top of it."""
    are_phases: bool = True
    """False if nothing shows that the `outer` columns are parts of one request."""


def layout(times: pd.DataFrame, whole: str | None) -> Layout:
    """`times` is in seconds. `whole` is the column, if any, that is named as the whole request."""
    sample = times.iloc[:: 1 + len(times) // _MOST_ROWS]
    sample = sample.where(np.isfinite(sample)).fillna(0)
    outer: list[str] = []
    inside: dict[str, list[str]] = {}
    for name in sample.mean().sort_values(kind="stable").index:
        if name != whole:
            inside[name] = _held_by(name, outer, sample)
            outer = [other for other in outer if other not in inside[name]] + [name]
    if whole:
        inside[whole] = _most_that_fit(whole, outer, sample)
        return Layout([whole], inside, [])
    *others, longest = outer
    in_order = [name for name in times if name in outer]
    if not others or _is_a_phase(longest) or _are_separate(longest, others, sample):
        return Layout(in_order, inside, [], not others or _are_phases(outer))
    if _is_a_whole(longest) and any(map(_is_a_whole, others)):
        return Layout(in_order, inside, [], are_phases=False)
    inside[longest] = _most_that_fit(longest, [*inside[longest], *others], sample)
    return Layout([longest], inside, [] if _is_a_whole(longest) else others)


def separate(times: pd.DataFrame, found: Layout) -> pd.DataFrame:
    """Phases that add up to the request: the innermost columns, and what the others add to them."""
    request = times[found.outer].sum(axis=1)
    parts, todo = {}, list(found.outer)
    while todo:
        name = todo.pop()
        if not (held := found.inside[name]):
            parts[name] = times[name]
            continue
        todo += held
        rest = (times[name] - times[held].sum(axis=1)).clip(lower=0)
        if (rest / request).quantile(0.75) > _ROUNDING:
            parts["other" if [name] == found.outer else f"rest of {name}"] = rest
    order = [*(name for name in times if name in parts), *(n for n in parts if n not in times)]
    return pd.DataFrame(parts)[order if order != found.outer[:1] else []]


def _is_a_phase(name: str) -> bool:
    is_numbered = re.search(r"(?:stage|phase|step)\d", key(name))
    return bool(
        set(words(name)) & _OF_A_PHASE or records.FIRST_TOKEN.search(key(name)) or is_numbered
    )


def _are_phases(names: list[str]) -> bool:
    """Two times that do not hold each other may as well be of two servers. Only names can tell.

    A word that all have does not count: foo_decode and bar_decode are one phase, twice.
    """
    shared = set.intersection(*(set(words(name)) for name in names)) - {"stage", "phase", "step"}
    own = (" ".join(word for word in words(name) if word not in shared) for name in names)
    return any(map(_is_a_phase, own))


def _is_a_whole(name: str) -> bool:
    """A server's latency may or may not hold the time on the network."""
    parts = set(words(name.replace("end_to_end", "e2e")))
    is_of_a_server = bool(parts & {"server", "backend", "upstream"}) and "total" not in parts
    return bool(parts & _OF_A_WHOLE) and not is_of_a_server and not _is_a_phase(name)


def _fits(part: pd.Series, whole: pd.Series) -> bool:
    return bool((part <= whole * (1 + _ROUNDING)).mean() >= _NEARLY_ALL)


def _fitting_sets(name: str, others: list[str], sample: pd.DataFrame) -> list[list[str]]:
    """The sets of other columns whose sum could lie inside this one."""
    longest = others[-_MOST_COLUMNS:]
    sets = [list(own) for size in range(len(longest)) for own in combinations(longest, size + 1)]
    if longest != others:
        sets.append(others)
    return [own for own in sets if _fits(sample[own].sum(axis=1), sample[name])]


def _most_that_fit(name: str, others: list[str], sample: pd.DataFrame) -> list[str]:
    sets = _fitting_sets(name, others, sample)
    return max(sets, key=lambda own: sample[own].mean().sum(), default=[])


def _held_by(name: str, shorter: list[str], sample: pd.DataFrame) -> list[str]:
    """The columns that rise and fall with this one second for second, or that its name holds."""
    column, spreads = sample[name], {}
    for own in _fitting_sets(name, shorter, sample) if len(sample) >= _FEWEST_ROWS else []:
        held = sample[own].sum(axis=1)
        rest = column - held
        spread = _spread(rest)
        if spread < 0.25 * _spread(held) and _may_hold(column, held):
            spreads[tuple(own)] = (round(spread, 9), rest.mean())
    if spreads:
        return list(min(spreads, key=lambda own: spreads[own]))
    if records.FIRST_TOKEN.search(key(name)):
        earlier = [other for other in shorter if set(words(other)) & _BEFORE_THE_FIRST_TOKEN]
        return _most_that_fit(name, earlier, sample)
    return []


def _spread(values: pd.Series) -> float:
    return stats.iqr(values, rng=(10, 90))


def _may_hold(column: pd.Series, held: pd.Series) -> bool:
    """Load lengthens separate phases together too, but in proportion."""
    name, rest = str(column.name), column - held
    if not _is_a_phase(name) or rest.median() <= 0.05 * column.median():
        return True
    out_of_proportion = column - held * column.mean() / held.mean()
    return bool(set(words(name)) & _BROAD) and _spread(rest) < 0.5 * _spread(out_of_proportion)


def _are_separate(longest: str, others: list[str], sample: pd.DataFrame) -> bool:
    """Whether the data show that the longest column does not hold the others."""
    if not all(_fits(sample[name], sample[longest]) for name in others):
        return True
    held = sample[others[-1]]
    rest = sample[longest] - held
    if (
        _is_a_whole(longest)
        or len(sample) < _FEWEST_ROWS
        or min(held.nunique(), rest.nunique()) < 2
    ):
        return False
    # Take away what was never inside, and the rest falls whenever that rises.
    return bool(stats.spearmanr(held, rest, alternative="less").pvalue < 0.01)
