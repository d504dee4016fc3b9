"""A request trace's results in words."""

import shlex
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pandas as pd

from analysis_utils.all_clear import AllClear
from analysis_utils.files.tables import key as key_of
from analysis_utils.files.tables import words
from analysis_utils.latency import aspects, gaps
from analysis_utils.latency.matching import SLOW
from analysis_utils.latency.records import FIRST_TOKEN
from analysis_utils.latency.results import LatencyResults
from analysis_utils.latency.statistics import FEWEST, fewest_for, is_steady
from analysis_utils.runs import Finding
from analysis_utils.wording import (
    count,
    duration,
    listing,
    number,
    percent,
    percent_interval,
    sentences,
)

_NOTABLY_ALIKE = 2
_BEYOND_CHANCE = 20
"""In fewer requests, one group in many looks correlated by chance."""
_FEW_INDEPENDENT = 10
_NOTABLE_SHIFT = 0.05
_NOTABLY_CONCURRENT = 1.05


def write(results: LatencyResults) -> list[Finding]:
    writers = (
        ranking,
        _lengths,
        where,
        _besides_the_median,
        correlated,
        _cost,
        _failed,
        _cold,
        drift,
    )
    return [finding for writer in writers if (finding := writer(results))]


def ranking(results: LatencyResults) -> Finding:
    if len(results.outcomes) == 1:
        return _only_group(results.groups.iloc[0], is_mixed=bool(gaps.cold(results)))
    groups, pairs = results.compared, results.pairs
    numbers = {"median_seconds": groups.set_index("name").median_seconds.to_dict()}
    how = []
    if within := list(pairs.within.dropna().unique()):
        places = listing({"trials": "each trial"}.get(own, "stretches of time") for own in within)
        how.append(f"The groups are compared within {places}, so a shift that they share cancels.")
    if results.lengths_differ:
        how.append(f"All are scaled to equal lengths: {common_lengths(results)}.")
    if pairs.differs.any():
        detail = f"With 95% intervals: {_gaps(groups[groups['count'] >= FEWEST], pairs)}."
        return Finding("fastest", _fastest(results), sentences(detail, *how), numbers)
    medians = listing(
        (f"{g.name} {duration(g.median_seconds)}" for g in groups.itertuples()), limit=5
    )
    detail = f"The medians are {medians}."
    if results.slow_tails:
        (worst, most), (best, fewest) = results.slow_tails.items()
        detail += (
            f" But {percent(most)} of the requests to {worst} take over {SLOW} times the usual "
            f"time, against {percent(fewest)} for {best}."
        )
        numbers["slow_share"] = results.slow_tails
        title = f"{worst} has more slow requests than {best}"
        return Finding("slow_tail", title, sentences(detail, *how), numbers)
    if len(results.slower_aspects):
        found = _slower_aspects(results)
        return replace(found, detail=sentences(found.detail, detail, *how))
    so_far = ""
    if len(pairs):
        so_far = "No difference was found so far."
        detail += f" They differ by at most {percent(pairs.high.max() - 1)}."
    return AllClear(
        "no_difference",
        "No difference found between the groups",
        sentences(detail, *how),
        numbers,
        question="whether the groups differ",
        in_part=so_far,
    )


def _besides_the_median(results: LatencyResults) -> Finding | None:
    """What speaks against the fastest group. Where none is fastest, `ranking` says it."""
    is_news = results.pairs.differs.any() and len(results.slower_aspects)
    return _slower_aspects(results) if is_news else None


def _slower_aspects(results: LatencyResults) -> Finding:
    found = results.slower_aspects
    worst = found.iloc[0]
    each = (
        f"The {aspects.label(row.aspect)} of {row.slower} is {duration(row.seconds)}, "
        f"{percent_interval(row.ratio - 1, row.low - 1, row.high - 1)} longer than that of "
        f"{row.faster}."
        for row in found.head(4).itertuples()
    )
    return Finding(
        "slower_aspect",
        f"{worst.slower} has a longer {aspects.label(worst.aspect)} than {worst.faster}",
        sentences(*each),
        {"ratio": found.set_index("aspect").ratio.to_dict()},
    )


def _only_group(only: pd.Series, is_mixed: bool) -> Finding:
    detail = f"An interval needs {FEWEST} requests or more."
    if only["count"] >= FEWEST:
        detail = f"Its 95% interval is {duration(only.low)} to {duration(only.high)}."
    return Finding(
        "median",
        f"The median {'warm ' if is_mixed else ''}request takes {duration(only.median_seconds)}",
        detail,
        {"median_seconds": {only["name"]: only.median_seconds}},
    )


def common_lengths(results: LatencyResults) -> str:
    sides = {"input_tokens": "in", "output_tokens": "out"}
    return listing(f"{n:,.0f} tokens {sides[name]}" for name, n in results.common_lengths.items())


def correlated(results: LatencyResults) -> Finding | None:
    groups = results.compared
    is_tied = groups.independent <= groups["count"] / _NOTABLY_ALIKE
    tied = groups[is_tied & (groups["count"] >= _BEYOND_CHANCE)].sort_values("independent")
    if tied.empty or results.is_sorted:
        return None
    worth = (
        f"{g.count:,} requests{f' of {g.name}' if len(groups) > 1 else ''} as about "
        f"{g.independent:,.0f}"
        for g in tied.itertuples()
    )
    detail = (
        "Requests in a row take similar times, as in a queue or under drift. "
        f"So the intervals of the medians count {listing(worth, limit=4)}."
    )
    key, title = "correlated", "The requests are not independent, and the intervals allow for that"
    if tied.independent.min() < _FEW_INDEPENDENT and not results.pairs.within.notna().any():
        key = "too_few_independent"
        title = "Too few independent requests remain for a narrow interval"
    return Finding(
        key,
        title,
        detail,
        {"independent": tied.set_index("name").independent.to_dict()},
    )


def _lengths(results: LatencyResults) -> Finding | None:
    """Where the lengths change the picture, the times as they were measured."""
    groups = results.groups
    moved = np.log(groups.median_seconds / groups.equal_length_seconds)
    if not moved.max() - moved.min() > _NOTABLE_SHIFT:
        return None
    typical = groups[results.common_lengths.index]
    side = (typical.max() / typical.min()).idxmax()
    what = {"input_tokens": "prompts", "output_tokens": "answers"}[side]
    measured = listing(
        (
            f"{g.name} {duration(g.median_seconds)} for {getattr(g, side):,.0f} tokens"
            for g in groups.itertuples()
        ),
        limit=5,
    )
    return Finding(
        "lengths_differ",
        f"The groups' {what} differ in length, so their plain medians mislead",
        f"As measured, they are {measured}.",
        {side: groups.set_index("name")[side].to_dict()},
    )


def _fastest(results: LatencyResults) -> str:
    first, *ties = results.leaders
    medians = results.compared.dropna(subset="log_error").set_index("name").median_seconds
    fastest = "fastest" if len(medians) == len(results.outcomes) else "fastest of those compared"
    fastest += " when warm" if gaps.cold(results) else ""
    if ties:
        return f"The {fastest} is {listing(results.leaders, 'or', limit=4)}"
    return f"{first} is {fastest}, at a median of {duration(medians[first])}"


def _gaps(order: pd.DataFrame, pairs: pd.DataFrame) -> str:
    medians, texts = order.set_index("name").median_seconds, []
    for names in pairwise(order.name.head(4)):
        pair = pairs[pairs.faster.isin(names) & pairs.slower.isin(names)].iloc[0]
        texts.append(
            f"{pair.slower} takes {duration(medians[pair.slower])}, "
            f"{percent_interval(pair.ratio - 1, pair.low - 1, pair.high - 1)} longer than "
            f"{pair.faster}"
        )
    return "; ".join(texts)


def where(results: LatencyResults) -> Finding | None:
    phases, pairs = results.phases, results.pairs[results.pairs.differs]
    # A file that splits the wait for the first token, as into queue and prefill, says more.
    is_split = any(
        FIRST_TOKEN.search(key_of(name)) and name.startswith("rest of") for name in phases
    ) or any("prefill" in words(name) for name in phases)
    by_tokens = results.lengths_differ or not is_split
    if len(pairs) and by_tokens and (finding := _first_token_or_decoding(results, pairs)):
        return finding
    if phases.shape[1] < 2 or not phases.any(axis=None):
        return None
    if pairs.empty:
        share = phases.sum() / phases.sum().sum()
        phase = _phase_name(share.idxmax())
        title = f"The longest phase is {phase}, with {percent(share.max())} of the time"
        first, further = results.groups[["first_token_seconds", "seconds_per_token"]].median()
        detail = ""
        if further > 0:
            detail = f"The first token takes {duration(first)}, and each further one "
            detail += f"{duration(further)}."
        return Finding(
            "longest_phase", title, detail, {"phase": share.idxmax(), "share": share.max()}
        )
    widest = pairs.loc[pairs.ratio.idxmax()]
    gap = phases.loc[widest.slower] - phases.loc[widest.faster]
    medians = results.groups.set_index("name").median_seconds
    whole, phase = medians[widest.slower] - medians[widest.faster], _phase_name(gap.idxmax())
    if whole <= 0:  # the gap shows only within trials, and the phases are of the whole run
        return None
    key, title = "gap_spread", f"No one phase holds the gap; {phase} holds most"
    if gap.max() > 0.6 * whole:
        key, title = "gap_phase", f"The gap lies in {phase}"
    detail = (
        f"Its median is {duration(gap.max())} longer for {widest.slower} than for "
        f"{widest.faster}, against {duration(whole)} for the whole request."
    )
    numbers = {"phase": gap.idxmax(), "phase_seconds": gap.max(), "request_seconds": whole}
    return Finding(key, title, detail, numbers)


def _first_token_or_decoding(results: LatencyResults, pairs: pd.DataFrame) -> Finding | None:
    widest, groups = pairs.loc[pairs.ratio.idxmax()], results.groups.set_index("name")
    slow, fast = groups.loc[widest.slower], groups.loc[widest.faster]
    first = slow.first_token_seconds - fast.first_token_seconds
    further = results.common_lengths.get("output_tokens", np.nan) - 1
    decoding = (slow.seconds_per_token - fast.seconds_per_token) * further
    if not first + decoding > 0:
        return None
    phase, gap = (
        ("decoding", decoding) if decoding > first else ("the wait for the first token", first)
    )
    key, title = "gap_phase", f"The gap lies in {phase}"
    if gap <= 0.6 * (first + decoding):
        key = "gap_spread"
        title = "The gap lies both in the wait for the first token and in decoding"
    detail = (
        f"{widest.slower} takes {duration(slow.first_token_seconds)} to the first token and "
        f"{duration(slow.seconds_per_token)} for each further one; {widest.faster} takes "
        f"{duration(fast.first_token_seconds)} and {duration(fast.seconds_per_token)}."
    )
    numbers = {"phase": phase, "phase_seconds": gap, "request_seconds": first + decoding}
    return Finding(key, title, detail, numbers)


def _phase_name(column: str) -> str:
    parts = words(column)
    if parts[:2] == ["wait", "for"]:
        return f"the {column}"
    is_first_byte = {"first", "byte"} <= set(parts) or "ttfb" in parts
    return f"the wait for the first byte ({column})" if is_first_byte else column


def _cost(results: LatencyResults) -> Finding | None:
    priced = results.groups.dropna(subset="cost_per_thousand")
    if priced.empty:
        return None
    costs = (
        number(g.cost_per_thousand)
        + (f" (± {percent(g.cost_margin / g.cost_per_thousand)})" if g.cost_margin > 0 else "")
        + f" on {g.name}"
        for g in priced.sort_values("cost_per_thousand", kind="stable").itertuples()
    )
    shared = priced[priced.concurrency >= _NOTABLY_CONCURRENT]
    unknown = priced.name[priced.concurrency.isna()]
    details = ["That is the hourly price times the time that the requests kept the machine busy."]
    if len(shared):
        at_once = (f"{number(g.concurrency)} on {g.name}" for g in shared.itertuples())
        details.append(f"On average, the requests that ran at once were {listing(at_once)}.")
    if len(unknown):
        details.append(
            f"Nothing says whether those of {listing(unknown, limit=4)} overlapped, so they are "
            "priced one at a time. A timestamp or a concurrency column would tell."
        )
    return Finding(
        "cost",
        f"A thousand requests cost {'at most ' if len(unknown) else ''}{listing(costs, limit=5)}",
        sentences(*details),
        {"cost_per_thousand": priced.set_index("name").cost_per_thousand.to_dict()},
    )


def _failed(results: LatencyResults) -> Finding | None:
    failed = results.outcomes.failed.sort_values(ascending=False, kind="stable")
    if results.failing.empty:  # a few are stated as unjudged, and only there
        return None
    places = listing(
        (f"{n:,} of {results.sent[name]:,} for {name}" for name, n in failed[failed > 0].items()),
        limit=5,
    )
    return Finding(
        "failed",
        f"{count(failed.sum(), 'request')} failed",
        f"That is {places}.",
        {"failed": failed.sum()},
    )


def _cold(results: LatencyResults) -> Finding | None:
    cold, groups = results.outcomes.cold, results.groups
    numbers = {"cold": cold.sum()}
    if results.all_cold:
        detail = "All are compared, with their connection time included."
        return Finding("all_cold", "Every request is cold", detail, numbers)
    if not cold.sum() or gaps.cold(results):  # which says it
        return None
    are = "is" if cold.sum() == 1 else "are"
    title, details = (
        f"{count(cold.sum(), 'request')} {are} cold, and left out of the comparison",
        [],
    )
    if len(extra := (groups.cold_median_seconds - groups.median_seconds).dropna()):
        span = " to ".join(
            dict.fromkeys(("+" if x > 0 else "") + duration(x) for x in (extra.min(), extra.max()))
        )
        details.append(f"Against its group's warm median, a cold request differs by {span}.")
    return Finding("cold", title, " ".join(details), numbers)


def drift(results: LatencyResults) -> Finding | None:
    table = results.drift
    if table.empty:
        return None
    numbers = {"change": table.set_index("name").change.to_dict()}
    if len(unknown := table.name[~is_steady(table)]) and not table.drifts.any():
        most = _largest(table)
        allowed = f"a change of {percent(most)} over the run" if most < 1 else "even a doubling"
        whose = f" for {listing(unknown, limit=4)}" if len(unknown) < len(table) else ""
        return Finding(
            "drift_unknown",
            f"These requests cannot show whether latency drifts{whose}",
            f"The intervals allow {allowed}.",
            numbers,
        )
    if not table.drifts.any():
        detail = f"The intervals allow a change of at most {percent(_largest(table))}."
        title = "No drift was found over the run"
        return AllClear("no_drift", title, detail, numbers, question="whether latency drifts")
    changes = (
        f"{percent_interval(d.change, d.low, d.high, signed=True)} for {d.name}"
        + (f" (in one step, {percent(d.at)} of the way through)" if d.at > 0 else "")
        for d in table[table.drifts].itertuples()
    )
    return Finding(
        "drift",
        "Latency drifts over the run, so a median depends on when it was taken",
        f"From start to end it changes by {listing(changes, limit=4)}.",
        numbers,
    )


def _largest(changes: pd.DataFrame) -> float:
    return max(changes.high.max(), -changes.low.min(), 0.001)


def next_steps(results: LatencyResults) -> list[str]:
    groups, pairs, advice = results.groups, results.pairs, []
    fastest = groups.name.iloc[0]
    are_all_compared = groups.low.count() == len(results.outcomes) > 1
    doubts = (find(results) for find in (gaps.unit, gaps.suspects, gaps.sudden_lead, gaps.cold))
    is_in_doubt = any(part.is_important for part in doubts if part)
    is_sound = fastest not in results.failing and not is_in_doubt
    if are_all_compared and results.leaders == [fastest] and is_sound:
        what = "median" if len(results.slower_aspects) else "latency"
        advice.append(f"For the lowest {what}, use {fastest}.")
    elif not pairs.differs.any() and results.slow_tails:
        advice.append(
            f"Find out what delays the slow requests to {next(iter(results.slow_tails))}."
        )
    elif len(results.slower_aspects):
        worst = results.slower_aspects.iloc[0]
        advice.append(
            f"Find out what lengthens the {aspects.label(worst.aspect)} of {worst.slower}."
        )
    elif are_all_compared and pairs.alike.all() and not is_in_doubt:
        advice.append(
            "To look for a smaller difference, send more requests: four times as many halve the "
            "intervals."
        )
    if correlated(results):
        advice.append("For more independent requests, run for longer, or at a lower load.")
    if results.drift.drifts.any() and pairs.within.isna().any():
        advice.append(
            "Interleave the groups' requests, so that the drift falls on all of them alike."
        )
    if groups.p99.isna().any():
        advice.append(f"To judge the tail, each group needs {fewest_for(99)} independent requests.")
    if groups.cost_per_thousand.isna().all():
        example = shlex.quote(f"{fastest}=1.50")
        advice.append(
            f"For the cost per thousand requests, give hourly prices, as in --price {example}."
        )
    return advice
