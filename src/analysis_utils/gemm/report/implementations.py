"""Which implementation is faster, where, and which to use, in words."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from analysis_utils.all_clear import AllClear
from analysis_utils.gemm.implementations.choices import Choice
from analysis_utils.gemm.implementations.contest import Contest
from analysis_utils.gemm.implementations.names import maker
from analysis_utils.gemm.implementations.paired import Estimate
from analysis_utils.gemm.report import unequal_rivals
from analysis_utils.gemm.results import GemmResults
from analysis_utils.gemm.settings import MATERIAL
from analysis_utils.gemm.shapes import shape_text
from analysis_utils.runs import Finding
from analysis_utils.wording import count, listing, number, percent, sentences

_MOST_STATED = 3
_MOST_STRETCHES = 4
EVERYWHERE = 0.8
_USELESS_SPAN = 100


def by_weight(results: GemmResults) -> list[Contest]:
    """Differences first: the challenger that does best, and then the others."""
    contests = [contest for field in results.fields for contest in field.contests]
    return sorted(
        contests,
        key=lambda c: (not c.differs, c.is_a_tie, round(c.estimate.mean, 9)),
    )


def findings(results: GemmResults) -> list[Finding]:
    """The weightiest contest in full, and then the rest in brief."""
    if not (contests := by_weight(results)):
        return []
    first, *others = contests
    found = _finding(first)
    found = replace(found, detail=sentences(found.detail, _assumed_type(results, first)))
    if difference := unequal_rivals.of(results, first):
        found = replace(found, title=f"{found.title}, but they ran at unequal {difference.column}")
    return [*_many_kernels(results), found, *([_the_others(first, others)] if others else [])]


def misalignment_findings(results: GemmResults) -> list[Finding]:
    """For the weightiest contest in which misalignment costs the two unequally."""
    contest = next((each for each in by_weight(results) if each.unequal_misalignment), None)
    if contest is None:
        return []
    names, extra = max(contest.unequal_misalignment.items(), key=lambda each: abs(each[1].mean))
    worse, better = contest.leader(-extra.mean), contest.leader(extra.mean)
    title = f"Misaligned {listing(names)} costs {worse} more than {better}{_within(contest)}"
    detail = (
        f"Against aligned shapes nearby, the time of {contest.name} over that of "
        f"{contest.against} changes by a factor of {_interval(extra, '99%')}."
    )
    return [Finding("implementations_misalignment", title, detail, extra.ratios())]


def title(contest: Contest) -> str:
    """It starts with a name, which keeps its letter case."""
    name, against, place = contest.name, contest.against, _within(contest)
    aligned = " at aligned sizes" if contest.is_set_apart.any() else ""
    if choice := needed_ranges(contest):
        return f"{_by_ranges(choice)}{aligned}{place}"
    if contest.lead_changes:
        if not (regions := regions_of(contest)):
            return f"{name} is faster than {against} at some shapes and slower at others{place}"
        (first, where), *rest = regions
        others = listing(f"{leader} {there}" for leader, there in rest)
        return f"{first} is faster {where}, and {others}{aligned}{place}"
    if contest.winner:
        if not wins_throughout(contest):
            winner, loser = contest.leader(contest.winner), contest.leader(-contest.winner)
            return (
                f"{winner} is faster than {loser} {where_it_leads(contest, contest.winner)}{place}"
            )
        ratio = _ratio(np.exp(contest.pairs.log_ratio[~contest.is_set_apart].mean()))
        if aligned:
            apart = _ratio(np.exp(contest.pairs.log_ratio[contest.is_set_apart].mean()))
            aligned += f", and {apart} times at misaligned ones"
        return f"{name} takes {ratio} times as long as {against}{aligned}{place}"
    if contest.differs:
        return f"{name} and {against} differ at misaligned sizes{place}"
    if contest.is_a_tie:
        but = "" if contest.exceptions.empty else " on average"
        return f"{name} and {against} are within {MATERIAL:.0%} of each other{but}{place}"
    if len(contest.exceptions):
        worst = next(contest.exceptions.itertuples())
        return (
            f"{contest.leader(worst.log_ratio)} is far faster than "
            f"{contest.leader(-worst.log_ratio)} at {shape_text(worst)}{place}, but not clearly "
            "on the whole"
        )
    return f"These timings cannot tell whether {name} or {against} is clearly faster{place}"


def needed_ranges(contest: Contest) -> Choice | None:
    """Its ranges of sizes, unless its changes of the lead say the same more plainly."""
    return None if contest.lead_changes and regions_of(contest) else contest.choice


def _by_ranges(choice: Choice) -> str:
    """For the choice between two."""
    other, usual = choice.ranges[0].name, choice.usual
    inside = np.any([each.inside for each in choice.ranges], axis=0)
    gap = choice.times[other] - choice.times[usual]
    wheres = ", or where ".join(each.where for each in choice.ranges)
    return (
        f"{other} takes {_ratio(np.exp(gap[inside].mean()))} times as long as {usual} where "
        f"{wheres}, and {_ratio(np.exp(gap[~inside].mean()))} times elsewhere"
    )


def _finding(contest: Contest) -> Finding:
    pairs = contest.pairs
    ratios = np.exp(pairs.log_ratio)
    extremes = f"Single shapes range from {_ratio(ratios.min())} to {_ratio(ratios.max())}."
    detail = sentences(
        _crossings(contest),
        f"Over the {count(len(pairs), 'shape')} that both ran, the time of {contest.name} over "
        f"that of {contest.against} averages {_interval(contest.estimate)}.",
        extremes if len(pairs) > 1 else "",
        _at_misaligned_sizes(contest),
        _exceptions(contest),
        *(
            f"Only {name} ran {count(more, 'more shape')}."
            for name, more in contest.unpaired.items()
            if more
        ),
    )
    numbers = contest.record()
    if contest.differs:
        key = "lead_changes" if contest.lead_changes else "implementations_differ"
        return Finding(key, title(contest), detail, numbers)
    if contest.is_a_tie and contest.exceptions.empty:
        question = f"whether {contest.name} or {contest.against} is faster"
        return AllClear("equally_fast", title(contest), detail, numbers, question=question)
    return Finding("implementations_unclear", title(contest), detail, numbers)


def _is_one_ratio(contest: Contest) -> bool:
    """Whether its title states the very ratio that has an interval."""
    is_split = contest.lead_changes or contest.choice or contest.is_set_apart.any()
    return bool(contest.winner and wins_throughout(contest) and not is_split)


def _pair(contest: Contest) -> list[str]:
    return [maker(name) or name for name in (contest.name, contest.against)]


def _the_others(first: Contest, contests: list[Contest]) -> Finding:
    """Those that end the other way than the first lead, since they are the news."""
    reversals = [c for c in contests if _pair(c) == _pair(first) and c.winner * first.winner < 0]
    contests = reversals + [each for each in contests if each not in reversals]
    stated = [
        f"{title(each)}: the ratio of {each.name} to {each.against} is {_interval(each.estimate)}."
        if not _is_one_ratio(each)
        else f"{title(each)} ({_ends(each.estimate)})."
        for each in contests[:_MOST_STATED]
    ]
    rest = "The table of implementations has the rest." if contests[_MOST_STATED:] else ""
    heading = f"The run compares {count(len(contests), 'more pair')} of implementations"
    if reversals:
        places = listing((each.job or each.name for each in reversals), limit=4)
        heading = f"In {places}, it is the other way round"
    return Finding("more_pairs", heading, sentences(*stated, rest), {"pairs": len(contests)})


def _many_kernels(results: GemmResults) -> Iterator[Finding]:
    """For the series with most kernels, if those were too many to be series of their own."""
    ranking = results.kernel_ranking
    contested = {c.series[0] for f in results.fields for c in f.contests if len({*c.series}) == 1}
    if (ranking := ranking[ranking.series.isin(contested)]).empty:
        return
    kernels = ranking[ranking.series == ranking.series.mode()[0]]
    best = kernels.iloc[0]
    place = f" in {best.series}" if results.rows.series.nunique() > 1 else ""
    detail = (
        f"It wins {best.wins:,} of its {count(best.shapes, 'shape')}, and on average takes "
        f"{_ratio(best.ratio)} times as long as each shape's fastest kernel. The median kernel "
        f"takes {_ratio(kernels.ratio.median())} times as long."
    )
    heading = f"Of {len(kernels):,} kernels{place}, the best single one is {best.kernel}"
    numbers = {"kernel": best.kernel, "kernels": len(kernels), "ratio": best.ratio}
    yield Finding("best_kernel", heading, detail, numbers)


def wins_throughout(contest: Contest) -> bool:
    pairs = contest.pairs[~contest.is_set_apart]
    is_led = contest.signs[pairs.index] != 0
    if is_led.mean() >= EVERYWHERE or not is_led.any():
        return True
    return bool((np.sign(pairs.log_ratio[~is_led]) == contest.winner).mean() >= EVERYWHERE)


def regions_of(contest: Contest) -> list[tuple[str, str]]:
    """Each leader with its sizes, if they can be said in a sentence."""
    stretches = contest.stretches
    if contest.pairs.sweep.nunique() == 1 and len(stretches) <= _MOST_STRETCHES:
        ranges = _ranges(contest, stretches)
        return list(zip(map(contest.leader, stretches.sign), ranges, strict=True))
    if not (edge := contest.boundary):
        return []
    return [
        (contest.leader(edge.sign), f"up to {edge.dimension} = {edge.before:,}"),
        (contest.leader(-edge.sign), f"from {edge.dimension} = {edge.after:,} on"),
    ]


def _ranges(contest: Contest, stretches: pd.DataFrame) -> list[str]:
    sizes, texts = contest.pairs["size"][~contest.is_set_apart], []
    for each in stretches.itertuples():
        if each.first == each.last:
            texts.append(f"at {each.dimension} = {each.first:,}")
        elif each.first == sizes.min():
            texts.append(f"up to {each.dimension} = {each.last:,}")
        elif each.last == sizes.max():
            texts.append(f"from {each.dimension} = {each.first:,} on")
        else:
            texts.append(f"from {each.dimension} = {each.first:,} to {each.last:,}")
    return texts


def where_it_leads(contest: Contest, sign: int) -> str:
    own = contest.stretches[contest.stretches.sign == sign]
    if contest.pairs.sweep.nunique() == 1 and len(own) <= _MOST_STATED:
        return listing(_ranges(contest, own))
    if regions := dict(regions_of(contest)):
        return regions[contest.leader(sign)]
    led = contest.pairs[contest.signs == sign]
    best = next(led.loc[[(sign * led.log_ratio).round(9).idxmax()]].itertuples())
    return f"at {len(led):,} of {count(len(contest.pairs), 'shape')}, such as {shape_text(best)}"


def _crossings(contest: Contest) -> str:
    if not contest.lead_changes:
        return ""
    crossovers = contest.crossovers
    text = ""
    if contest.pairs.sweep.nunique() == 1 and len(crossovers) < _MOST_STRETCHES:
        brackets = (f"{c['dimension']} = {c['before']:,} and {c['after']:,}" for c in crossovers)
        text = f"The lead changes between {', and between '.join(brackets)}."
    elif edge := contest.boundary:
        text = f"The lead changes between {edge.dimension} = {edge.before:,} and {edge.after:,}"
        text += ", depending on the other sizes." if len(crossovers) > 1 else "."
    log_ratios = contest.pairs.log_ratio.groupby(contest.signs)
    means, shapes = np.exp(log_ratios.mean()), log_ratios.size()
    return sentences(
        text,
        f"Where {contest.name} leads ({count(shapes[-1], 'shape')}), it takes {_ratio(means[-1])} "
        f"times as long as {contest.against}; where it trails ({shapes[1]:,}), "
        f"{_ratio(means[1])} times.",
    )


def _at_misaligned_sizes(contest: Contest) -> str:
    if contest.is_set_apart.any():
        ratio = np.exp(contest.pairs.log_ratio[contest.is_set_apart].mean())
        return f"At misaligned sizes it averages {_ratio(ratio)}."
    if not contest.misalignment:
        return ""
    most = max(max(-extra.low, extra.high) for extra in contest.misalignment.values())
    return f"What misalignment costs them differs by {percent(np.expm1(most))} at most."


def _exceptions(contest: Contest) -> str:
    if contest.exceptions.empty:
        return ""
    worst, *others = contest.exceptions.itertuples()
    more = f" The run has {count(len(others), 'more such shape')}." if others else ""
    return (
        f"At {shape_text(worst)}, {contest.leader(worst.log_ratio)} is "
        f"{_ratio(np.exp(abs(worst.log_ratio)))} times as fast.{more}"
    )


def _assumed_type(results: GemmResults, contest: Contest) -> str:
    field = next(field for field in results.fields if contest in field.contests)
    if len(names := {contest.name, contest.against} & set(field.untyped)) != 1:
        return ""
    return f"This assumes that {names.pop()} ran in the data type that the other's name states."


def _within(contest: Contest) -> str:
    return f" in {contest.job}" if contest.job else ""


def _ratio(value: float) -> str:
    return f"{value:.2f}" if 0.1 <= value < 10 else number(value)


def _ends(estimate: Estimate, level: str = "95%") -> str:
    if estimate.high - estimate.low > np.log(_USELESS_SPAN):
        return "too few shapes for a useful interval"
    return f"{level} interval {_ratio(np.exp(estimate.low))} to {_ratio(np.exp(estimate.high))}"


def _interval(estimate: Estimate, level: str = "95%") -> str:
    return f"{_ratio(np.exp(estimate.mean))} ({_ends(estimate, level)})"


def contests_table(results: GemmResults) -> pd.DataFrame:
    rows = [
        {
            "implementation": each.name + _within(each),
            "against": each.against,
            "shapes": len(each.pairs),
            "ratio of times": _interval(each.estimate),
            "verdict": title(each),
        }
        for each in by_weight(results)
    ]
    return pd.DataFrame(rows)
