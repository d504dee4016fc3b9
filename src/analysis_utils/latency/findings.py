"""A request trace's results in words."""

import shlex
from itertools import pairwise

import numpy as np
import pandas as pd

from analysis_utils.files.tables import words
from analysis_utils.latency.results import LatencyResults
from analysis_utils.latency.statistics import FEWEST, fewest_for
from analysis_utils.runs import Finding
from analysis_utils.wording import count, duration, listing, number, percent, percent_interval

_NOTABLY_ALIKE = 2
_BEYOND_CHANCE = 20
"""In fewer requests, one group in many looks correlated by chance."""
_FEW_INDEPENDENT = 10
_NOTABLE_SHIFT = 0.05


def write(results: LatencyResults) -> list[Finding]:
    writers = (ranking, _lengths, where, correlated, _cost, _failed, _cold, drift)
    return [finding for writer in writers if (finding := writer(results))]


def ranking(results: LatencyResults) -> Finding:
    groups = results.compared if len(results.groups) > 1 else results.groups
    pairs = results.pairs
    numbers = {"median_seconds": groups.set_index("name").median_seconds.to_dict()}
    medians = listing(
        (f"{g.name} {duration(g.median_seconds)}" for g in groups.itertuples()), limit=5
    )
    small = groups.name[groups["count"] < FEWEST]
    aside = f" Too few requests to compare: {listing(small)}." if len(small) else ""
    if len(groups) == 1:
        only = groups.iloc[0]
        key = "median"
        title = f"The median request takes {duration(only.median_seconds)}"
        detail = f"Its 95% interval is {duration(only.low)} to {duration(only.high)}."
        if len(small):
            detail = f"An interval needs {FEWEST} requests or more."
    elif pairs.empty:
        key = "too_few_requests"
        title = "There are too few requests to compare the groups"
        detail = f"Each needs {FEWEST}. The medians are {medians}."
    elif not pairs.differs.any():
        key = "no_difference"
        title = "No difference found between the groups"
        least = pairs.detectable.max()
        size = percent(least) if least < 1 else f"{number(1 + least)} times"
        detail = (
            f"The medians are {medians}. This sample would probably (80%) have shown a difference "
            f"of {size} or more.{aside}"
        )
    else:
        order = groups[groups["count"] >= FEWEST]
        key = "fastest"
        title = _fastest(order.iloc[0], pairs)
        detail = f"With 95% intervals: {_gaps(order, pairs)}.{aside}"
    if len(groups) > 1 and results.lengths_differ:
        detail += f" All are scaled to equal lengths: {common_lengths(results)}."
    return Finding(key, title, detail, numbers)


def common_lengths(results: LatencyResults) -> str:
    sides = {"input_tokens": "in", "output_tokens": "out"}
    return listing(f"{n:,.0f} tokens {sides[name]}" for name, n in results.common_lengths.items())


def correlated(results: LatencyResults) -> Finding | None:
    groups = results.compared
    is_tied = groups.independent <= groups["count"] / _NOTABLY_ALIKE
    tied = groups[is_tied & (groups["count"] >= _BEYOND_CHANCE)].sort_values("independent")
    if tied.empty:
        return None
    worth = (
        f"{g.count:,} requests{f' of {g.name}' if len(groups) > 1 else ''} as about "
        f"{g.independent:,.0f}"
        for g in tied.itertuples()
    )
    detail = (
        "Requests in a row take similar times, as in a queue, under drift or in a sorted file. "
        f"So the intervals count {listing(worth, limit=4)}."
    )
    key, title = "correlated", "The requests are not independent, and the intervals allow for that"
    if tied.independent.min() < _FEW_INDEPENDENT:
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


def _fastest(group: pd.Series, pairs: pd.DataFrame) -> str:
    ties = pairs.slower[(pairs.faster == group["name"]) & ~pairs.differs]
    if ties.empty:
        return f"{group['name']} is fastest, at a median of {duration(group.median_seconds)}"
    names = listing([group["name"], *ties], limit=4)
    return f"{names} are fastest, with no difference found between them"


def _gaps(order: pd.DataFrame, pairs: pd.DataFrame) -> str:
    by_names, gaps = pairs.set_index(["faster", "slower"]), []
    for before, after in pairwise(order.head(4).itertuples()):
        pair = by_names.loc[before.name, after.name]
        gaps.append(
            f"{after.name} takes {duration(after.median_seconds)}, "
            f"{percent_interval(pair.ratio - 1, pair.low - 1, pair.high - 1)} longer than "
            f"{before.name}"
        )
    return "; ".join(gaps)


def where(results: LatencyResults) -> Finding | None:
    phases, pairs = results.phases, results.pairs[results.pairs.differs]
    if len(pairs) and (finding := _first_token_or_decoding(results, pairs)):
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
    return Finding(
        "cost",
        f"A thousand requests cost {listing(costs, limit=5)}",
        "That is the hourly price times the mean time, for one request at a time.",
        {"cost_per_thousand": priced.set_index("name").cost_per_thousand.to_dict()},
    )


def _failed(results: LatencyResults) -> Finding | None:
    failed = results.outcomes.failed.sort_values(ascending=False, kind="stable")
    if not failed.any():
        return None
    places = listing((f"{n:,} for {name}" for name, n in failed[failed > 0].items()), limit=5)
    return Finding(
        "failed",
        f"{count(failed.sum(), 'request')} failed",
        f"Failures are kept out of the timings: {places}.",
        {"failed": failed.sum()},
    )


def _cold(results: LatencyResults) -> Finding | None:
    cold, groups = results.outcomes.cold, results.groups
    numbers = {"cold": cold.sum()}
    if results.all_cold:
        detail = "All are compared, with their connection time included."
        return Finding("all_cold", "Every request is cold", detail, numbers)
    if not cold.sum():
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
    if only_cold := [name for name in cold.index[cold > 0] if name not in set(groups.name)]:
        details.append(f"There is no warm request of {listing(only_cold)}.")
    return Finding("cold", title, " ".join(details), numbers)


def drift(results: LatencyResults) -> Finding | None:
    table = results.drift
    if table.empty:
        return None
    numbers = {"change": table.set_index("name").change.to_dict()}
    if not table.drifts.any():
        known, unknown = table[table.high <= 1], table.name[table.high > 1]
        if known.empty:
            detail = "The intervals allow even a doubling, for want of independent requests."
            return Finding(
                "drift_unknown",
                "These requests cannot show whether latency drifts",
                detail,
                numbers,
            )
        bound = percent(max(known.high.max(), -known.low.min(), 0.001))
        but = f", but cannot tell for {listing(unknown, limit=4)}" if len(unknown) else ""
        detail = f"The intervals allow a change of at most {bound}{but}."
        return Finding("no_drift", "No drift was found over the run", detail, numbers)
    changes = (
        f"{percent_interval(d.change, d.low, d.high, signed=True)} for {d.name}"
        for d in table[table.drifts].itertuples()
    )
    return Finding(
        "drift",
        "Latency drifts over the run, so a median depends on when it was taken",
        f"From start to end it changes by {listing(changes, limit=4)}.",
        numbers,
    )


def next_steps(results: LatencyResults) -> list[str]:
    groups, pairs, advice = results.groups, results.pairs, []
    fastest = groups.name.iloc[0]
    rivals = pairs[pairs.faster == fastest]
    if len(groups) > 1 and len(rivals) == len(groups) - 1 and rivals.differs.all():
        advice.append(f"For the lowest latency, use {fastest}.")
    if not pairs.differs.all() or groups.low.isna().any():
        advice.append(
            "To tell the remaining groups apart, send more requests: four times as many halve "
            "the intervals."
        )
    if correlated(results):
        advice.append("For more independent requests, run for longer, or at a lower load.")
    if results.drift.drifts.any():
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
    return advice or ["Nothing in these timings needs attention."]
