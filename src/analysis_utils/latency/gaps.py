"""What a comparison of requests leaves unjudged."""

from collections.abc import Iterable

from analysis_utils.all_clear import IMPORTANT_SHARE, Unjudged
from analysis_utils.latency import levels
from analysis_utils.latency.outcomes import FAR_SHORTER
from analysis_utils.latency.records import ONE_GROUP
from analysis_utils.latency.results import LatencyResults
from analysis_utils.latency.statistics import FEWEST
from analysis_utils.wording import count, duration, listing, number, percent

_NOTABLE_COLD_LOAD = 0.1
MEND_THE_CHECKS = "See in k6's summary which checks failed, and mend their cause."


def unjudged(results: LatencyResults) -> list[Unjudged]:
    finders = (
        unit,
        suspects,
        sudden_lead,
        cold,
        _small_groups,
        _order,
        _open_pairs,
        failed,
        _failed_checks,
        _cut_off,
        _unmatched,
        _columns,
        _unlike_mix,
    )
    return [part for finder in finders if (part := finder(results))]


def of_groups(names: Iterable[str]) -> str:
    """What follows "the requests": nothing, where they are all there is."""
    groups = list(names)
    return "" if groups == [ONE_GROUP] else f" of {listing(groups, limit=4)}"


def _failed_checks(results: LatencyResults) -> Unjudged | None:
    bad, checks = results.run.context.get("failed_checks", (0, 0))
    if not bad:
        return None
    return Unjudged(
        "the requests whose checks failed",
        f"{bad:,} of {count(checks, 'check')} failed. The file does not say for which requests, so "
        "their times count as those of sound ones.",
        MEND_THE_CHECKS,
        bad / checks,
        is_decisive=bad >= IMPORTANT_SHARE * len(results.run.table),  # each may have many checks
    )


def _unlike_mix(results: LatencyResults) -> Unjudged | None:
    """Groups that take the same time are not alike if their requests ended otherwise."""
    if results.pairs.differs.any() or not levels.of(results.timed):
        return None
    groups = results.timed.groupby("group", observed=True)
    first, *others = ({f"of {name}": requests} for name, requests in groups)
    found = (part for own in others for part in levels.unlike_mixes(first | own, are_runs=False))
    return next(found, None)


def unit(results: LatencyResults) -> Unjudged | None:
    guess = results.run.context.get("doubtful_unit")
    return doubtful_unit(guess) if guess else None


def doubtful_unit(guess: str) -> Unjudged:
    return Unjudged(
        "the unit of the times",
        f"Those that state none were taken for {guess}, but the files may differ in their units.",
        "Put the unit in the columns' names, as in latency_ms.",
    )


def suspects(results: LatencyResults) -> Unjudged | None:
    rows = results.suspects
    if rows.empty:
        return None
    reasons = listing(rows.suspect.value_counts().index, "or", limit=3)
    return Unjudged(
        f"{count(len(rows), 'request')} with {reasons}",
        f"Such a request takes {duration(rows.seconds.median())}, against "
        f"{duration(results.timed.seconds.median())} for the others, and may have failed.",
        "Mark failures in a column called error. If these are sound requests of another kind, name "
        "their column with --group.",
        len(rows) / len(results.run.table),
        is_decisive=bool((rows.group.value_counts() / results.sent >= IMPORTANT_SHARE).any()),
    )


def sudden_lead(results: LatencyResults) -> Unjudged | None:
    """A file in which nearly all requests fail at once has no others to set them against."""
    columns, pairs = results.run.context.get("files_differ_in"), results.pairs
    quick = pairs.faster[pairs.ratio >= FAR_SHORTER].unique()
    return may_have_failed(list(quick), columns) if columns and len(quick) else None


def may_have_failed(groups: list[str], columns: list[str]) -> Unjudged:
    return Unjudged(
        f"whether the requests{of_groups(groups)} succeeded",
        f"They take under a tenth of the time, and differ in {listing(columns, limit=3)}, which "
        "may mark a failure.",
        "Check the answers, and leave out that column if they are sound.",
    )


def cold(results: LatencyResults) -> Unjudged | None:
    """Cold requests that add much to one group, and not as much to every other."""
    load = results.cold_load
    least = load.added.min() if len(load) > 1 else 0
    if (1 + load.added.max()) / (1 + least) < 1 + _NOTABLE_COLD_LOAD:
        return None
    name = load.added.idxmax()
    worst, whose = load.loc[name], f" of {name}" if len(load) > 1 else ""
    return Unjudged(
        f"{count(results.outcomes.cold[name], 'cold request')}{whose}",
        f"They take {duration(worst.cold_seconds)}, against {duration(worst.warm_seconds)} when "
        f"warm, which adds {percent(worst.added)} to the average request.",
        "Find out why requests are cold after the first, as when connections are not kept alive.",
        worst.cold / worst.requests,
        is_decisive=True,
    )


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
