"""The advice on which implementation to use where."""

import numpy as np

from analysis_utils.gemm.implementations.contest import Contest
from analysis_utils.gemm.implementations.field import Field
from analysis_utils.gemm.report import unequal_rivals
from analysis_utils.gemm.report.implementations import (
    EVERYWHERE,
    by_weight,
    needed_ranges,
    regions_of,
    where_it_leads,
    wins_throughout,
)
from analysis_utils.gemm.results import GemmResults
from analysis_utils.gemm.shapes import shape_text
from analysis_utils.wording import capital, count, listing, sentences

_MOST_NAMED = 4
_FAR_BEHIND = 0.15
_TIME_AGAIN = "time both again, in turns, on more shapes"


def advice(results: GemmResults) -> list[str]:
    """The weightiest comes first. Jobs that get the same advice share a sentence."""
    order, jobs = by_weight(results), dict[str, list[str]]()
    for field in sorted(results.fields, key=lambda field: min(map(order.index, field.contests))):
        jobs.setdefault(_not_yet(results, field) or _choice(field), []).append(field.job)
    texts = [
        f"In {listing(named, limit=_MOST_NAMED)}, {text}" if all(named) else capital(text)
        for text, named in jobs.items()
    ]
    if texts and "dropped" in results.run.context:  # such as those where a kernel was wrong
        texts[0] += " That does not hold for the shapes whose timings were dropped."
    return texts


def _not_yet(results: GemmResults, field: Field) -> str:
    for contest in field.contests:
        if (difference := unequal_rivals.of(results, contest)) and difference.is_decisive:
            return f"do not choose between {contest.name} and {contest.against} yet."
    return ""


def _choice(field: Field) -> str:
    """Two rivals get the words of their finding, unless it takes ranges of sizes to part them."""
    first, *others = field.contests
    if others or needed_ranges(first) or (any(first.unpaired.values()) and field.choice.ranges):
        return _by_ranges(field)
    return _choice_of_two(first)


def _by_ranges(field: Field) -> str:
    choice = field.choice
    named: dict[str, list[str]] = {}
    for each in choice.ranges:
        named.setdefault(each.name, []).append(f"where {each.where}")
    ranges = ", ".join(f"{name} {' or '.join(wheres)}" for name, wheres in named.items())
    close = listing((name for name in field.close_to(choice.usual) if name not in named), "or")
    rest = ""
    if len(behind := choice.behind[choice.behind > _FAR_BEHIND]):
        worst = choice.times.loc[[behind.idxmax()]]
        shape = shape_text(next(worst.index.to_frame().itertuples()))
        more = f", and another at {count(len(behind) - 1, 'more shape')}" * (len(behind) > 1)
        rest = f"Still, {worst.iloc[0].idxmin()} is the fastest at {shape}{more}."
    usual = f"{choice.usual} (or {close}, at about the same speed)" if close else choice.usual
    return sentences(f"use {ranges}, and otherwise {usual}." if ranges else f"use {usual}.", rest)


def _choice_of_two(contest: Contest) -> str:
    both = f"{contest.name} and {contest.against}"
    sign = _misaligned_sign(contest)
    odd = f"At misaligned sizes, use {contest.leader(sign)}." if sign else ""
    if contest.lead_changes:
        if regions := regions_of(contest):
            uses = [f"{leader} {where}" for leader, where in regions]
            return sentences(f"use {', '.join(uses[:-1])}, and {uses[-1]}.", odd)
        return f"choose between {both} shape by shape: no one size parts their wins."
    if contest.winner:
        where = "" if wins_throughout(contest) else f" {where_it_leads(contest, contest.winner)}"
        if sign == -contest.winner:
            where += " at aligned sizes"
        but = count(len(contest.exceptions), "shape")
        return sentences(
            f"use {contest.leader(contest.winner)}{where}, and not "
            f"{contest.leader(-contest.winner)}.",
            odd if sign != contest.winner else "",
            f"Time again the {but} where it lost." if len(contest.exceptions) else "",
        )
    if sign:
        return f"use {contest.leader(sign)} at misaligned sizes."
    if contest.is_a_tie and contest.exceptions.empty:
        return f"use either of {both}."
    return f"to choose between {both}, {_TIME_AGAIN}."


def _misaligned_sign(contest: Contest) -> int:
    """Of the one that is faster at nearly all the misaligned shapes that were set apart; or 0."""
    signs = np.sign(contest.pairs.log_ratio[contest.is_set_apart])
    return int(np.sign(signs.mean())) if abs(signs.mean()) >= EVERYWHERE else 0
