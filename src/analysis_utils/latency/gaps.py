"""What a comparison of requests leaves unjudged."""

from analysis_utils.all_clear import IMPORTANT_SHARE, Unjudged
from analysis_utils.latency.results import LatencyResults
from analysis_utils.latency.statistics import FEWEST
from analysis_utils.wording import count, duration, listing, number, percent


def unjudged(results: LatencyResults) -> list[Unjudged]:
    finders = (_small_groups, _order, _open_pairs, failed, _cut_off, _unmatched, _columns)
    return [part for finder in finders if (part := finder(results))]


def _small_groups(results: LatencyResults) -> Unjudged | None:
    groups = results.groups.set_index("name")
    sizes = groups["count"].reindex(results.outcomes.index, fill_value=0)
    small = sizes[sizes < FEWEST]
    if small.empty or len(sizes) == 1:
        return None
    has = (
        f"{name} has {size}, with a median of {duration(groups.median_seconds[name])}"
        if size
        else f"{name} has none"
        for name, size in small.items()
    )
    return Unjudged(
        f"the speed of {listing(small.index, limit=4)}",
        f"A comparison needs {FEWEST} warm requests that succeeded: {listing(has, limit=4)}.",
        f"Time at least {FEWEST} requests in each group.",
        1 if results.pairs.empty else len(small) / len(sizes),
        is_decisive=True,
    )


def _order(results: LatencyResults) -> Unjudged | None:
    if not results.is_sorted:
        return None
    return Unjudged(
        "the order of the requests",
        "The rows look sorted by their times. Drift and queueing cannot be seen in such rows, so "
        "the intervals allow for the worst.",
        "Add a timestamp column, or give the rows in the order in which they ran.",
    )


def _open_pairs(results: LatencyResults) -> Unjudged | None:
    """Pairs that were shown neither to differ nor to be alike, where the answer turns on them."""
    pairs = results.pairs
    unsure = pairs[~pairs.differs & ~pairs.alike]
    if pairs.differs.any():
        unsure = unsure[unsure.faster.isin(results.leaders) & unsure.slower.isin(results.leaders)]
    if unsure.empty:
        return None
    widest = unsure.loc[unsure.high.idxmax()]
    medians = results.compared.set_index("name").median_seconds
    most = f"{number(widest.high)} times as long"
    if widest.high < 2:
        most = f"{percent(widest.high - 1)} longer"
    more = f", and {count(len(unsure) - 1, 'more pair')}" if len(unsure) > 1 else ""
    return Unjudged(
        f"{widest.slower} against {widest.faster}{more}",
        f"The medians are {duration(medians[widest.slower])} and "
        f"{duration(medians[widest.faster])}. That may be chance, but {widest.slower} may also "
        f"take up to {most}.",
        "Send more requests, to the groups in turn: four times as many halve the intervals.",
        len(unsure) / len(pairs),
        is_decisive=True,
    )


def failed(results: LatencyResults) -> Unjudged | None:
    counts = results.outcomes.failed
    if not counts.any():
        return None
    why = "A request that failed has no time to compare, and may have been among the slowest."
    return Unjudged(
        count(counts.sum(), "failed request"),
        why,
        "Find out why requests failed, and run again.",
        counts.sum() / len(results.run.table),
        is_decisive=bool(len(results.failing)),
    )


def _cut_off(results: LatencyResults) -> Unjudged | None:
    """Any time limit finds some requests under way. Only those that were overdue hide something."""
    cut = results.cut_off
    usual = results.timed.groupby("group", observed=True).seconds.quantile(0.9).to_dict()
    is_young = cut.cut_off_after <= cut.group.astype(object).map(usual).astype(float)
    if is_young.all():
        return None
    overdue = cut.group[~is_young].value_counts()
    return Unjudged(
        f"{count(overdue.sum(), 'slow request')} that the end of the run cut off",
        "They had already taken longer than nine in ten of the others, so the medians are too low.",
        "Run for longer, or at a load that the server keeps up with.",
        overdue.sum() / len(results.run.table),
        is_decisive=bool((overdue / results.sent >= IMPORTANT_SHARE).any()),
    )


def _unmatched(results: LatencyResults) -> Unjudged | None:
    pairs = results.pairs[(results.pairs.within == "trials") & (results.pairs.matched < 1)]
    if pairs.empty:
        return None
    worst = pairs.loc[pairs.matched.idxmin()]
    return Unjudged(
        f"the trials that have only one of {worst.faster} and {worst.slower}",
        "Groups are compared within each trial.",
        "Run every group in every trial.",
        1 - worst.matched,
    )


def _columns(results: LatencyResults) -> Unjudged | None:
    if not (doubt := results.run.context.get("not_added")):
        return None
    return Unjudged(
        f"the time in {listing(doubt['columns'])}",
        f"The data do not show whether it lies inside {doubt['whole']} or comes on top, so it was "
        "not added.",
        "Name the columns that add up to a request with --phases.",
        doubt["share"],
    )
