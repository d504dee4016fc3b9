"""The one rule for choosing a size, and the table of "sizes to change" that it leads to."""

from collections import defaultdict
from typing import Any

import numpy as np
import pandas as pd

from analysis_utils.gemm import settings
from analysis_utils.gemm.shapes import DIMENSIONS, SIZES, alignment, flops, vector_length
from analysis_utils.gemm.sizing import gains
from analysis_utils.gemm.sizing.calls import Size, evidence_against, resized, sizes_in
from analysis_utils.gemm.sizing.prices import Prices

MULTIPLES = (8, 16, 32, 64, 128, 256)
NEW_SIZES = [f"new_{name}" for name in DIMENSIONS]
SIZE_COLUMNS = {
    "size": "The value to change, as the user wrote it.",
    "instead": "The value to use.",
    "as_good": "Other values that are as fast.",
    "name": "What the model calls the size; empty if that is not known.",
    "exact": "Whether padding with zeros is known to keep the outputs, once added logits are cut.",
    "cause": "alignment; missing unless a loss is shown.",
    "evidence": "One of `calls.EVIDENCE`.",
    "shapes": "The number of shapes that lose to it.",
    "calls": "How often those run.",
    "seconds": "The time that they take.",
    "module": "Where most of that time is spent.",
    "modules": "Every module that holds one of those shapes.",
    "not_counted": "The operations with this size that could not be timed.",
    "worst": "The sizes, type and layout of the call that loses most, with `new_m` and so on.",
    "partners": "The sizes that must change with it. They share the saving.",
    "saving": "The seconds that all calls save together; NaN if that is not known.",
    "low": "The lower end of the saving's 90% interval.",
    "high": "Its upper end.",
    "speedup": "The old time of all calls over their new time.",
    "speedup_low": "The lower end of the speed-up's 90% interval.",
    "speedup_high": "Its upper end.",
}
CHANGE_COLUMNS = [
    *("size", "instead", "as_good", "call", "evidence", "partners", "cause"),
    *(*NEW_SIZES, *gains.TIMES, "level"),
]
"""A table of changes has a row for each size to change in each `call` that holds it. `evidence` is
missing where the call loses nothing to the size, and merely grows with it.
"""


def paddings(size: int, least: int) -> list[int]:
    """The sizes to try: the next multiple of `least`, and rounder ones up to twice the size."""
    nearest = -(-size // least) * least
    rounder = (-(-nearest // multiple) * multiple for multiple in MULTIPLES)
    return sorted({nearest} | {option for option in rounder if option < 2 * size})


def best_first(old: np.ndarray, new: np.ndarray, options: pd.DataFrame) -> pd.DataFrame:
    """The options in order of preference, with `is_as_fast` for those that tie with the fastest.

    `old` and `new` hold a row of sizes for each option. An option has its `seconds` and their
    `margin`, and may have `is_measured`. Each value of `question` is ranked on its own.

    Which of two close times is less depends on the GPU, the batch and chance. So a tie goes by
    the sizes alone: to the option that changes the fewest, was measured, is the roundest, and
    then the smallest. That is why GPT-2's vocabulary becomes 50,304 by every way in.
    """
    options = options.assign(**{"question": 0, "is_measured": False} | dict(options))
    fastest = options.sort_values("seconds", kind="stable").groupby("question").head(1)
    tolerance = np.fmax(settings.AS_FAST, fastest.margin / 2)
    limit = (fastest.seconds * np.exp(tolerance)).set_axis(fastest.question)
    is_as_fast = options.seconds.to_numpy() <= limit[options.question].to_numpy()
    is_changed = new != old
    roundness = np.where(new <= (1 + settings.MOST_PADDED) * old, alignment(new), 0)
    preferences = [
        options.question,
        np.where(is_as_fast, 0, options.seconds),
        is_changed.sum(axis=1),
        ~options.is_measured.to_numpy(bool),
        -np.where(is_changed, roundness, np.inf).min(axis=1),
        new.prod(axis=1, dtype=float),
    ]
    return options.assign(is_as_fast=is_as_fast).iloc[np.lexsort(preferences[::-1])]


def best_changes(priced: pd.DataFrame, prices: Prices) -> pd.DataFrame:
    """The table of changes that pads each size that may cost these priced calls time."""
    uses = _uses(priced)
    if uses.empty:
        return pd.DataFrame(columns=CHANGE_COLUMNS)
    least = uses.dropna(subset="evidence").groupby("size", sort=False).least.max()
    options = {size: paddings(size.per_gpu, multiple) for size, multiple in least.items()}
    trials = uses.assign(instead=[options[size] for size in uses["size"]]).explode("instead")
    nearest = {size: tried[0] for size, tried in options.items()}
    ranked = _ranked_options(_tried(trials, nearest, priced, prices))
    ties = ranked[ranked.is_as_fast].groupby("size", sort=False).instead.agg(list)
    chosen = {size: tied[0] for size, tied in ties.items()}
    uses = uses.assign(
        instead=[chosen[size] for size in uses["size"]],
        as_good=[sorted(ties[size][1:]) for size in uses["size"]],
    )
    changes = _tried(uses, chosen, priced, prices)
    is_shown = (changes.evidence == "kernel") | (changes.old_worst > changes.new_worst)
    cause = pd.Series("alignment", changes.index, object).where(is_shown)
    return changes.assign(cause=cause)[CHANGE_COLUMNS]


def _uses(priced: pd.DataFrame) -> pd.DataFrame:
    """A row for each size that some call blames, in each call that holds it."""
    verdicts = [evidence_against(call) for call in priced.itertuples()]
    suspects = {size for _, blamed in verdicts for size in blamed}
    rows = []
    for call, (evidence, blamed) in zip(priced.itertuples(), verdicts, strict=True):
        for size in filter(suspects.__contains__, sizes_in(call)):
            partners = [other for other in blamed if other != size]
            blame = (evidence, partners) if size in blamed else (None, [])
            rows.append((size, call.Index, *blame, vector_length(call.dtype)))
    return pd.DataFrame(rows, columns=["size", "call", "evidence", "partners", "least"])


def _tried(
    trials: pd.DataFrame, partners_at: dict[Size, int], priced: pd.DataFrame, prices: Prices
) -> pd.DataFrame:
    """Each use of a size with its value `instead`: the call's new sizes, and its times."""
    trials = trials.reset_index(drop=True)
    before = priced.loc[trials.call].reset_index(drop=True)
    changes = [
        {partner: partners_at[partner] for partner in trial.partners} | {trial.size: trial.instead}
        for trial in trials.itertuples()
    ]
    after = prices.price(resized(before, list(changes)))
    after["predicted"] = after.predicted.where(prices.follows(before, after))
    compared = gains.compare(before, after)
    is_futile = compared.old < settings.WORTHWHILE * compared.new  # as for a tiny product
    evidence = trials.evidence.mask(is_futile)
    return trials.assign(
        evidence=evidence,
        **dict(compared.where(evidence.notna(), gains.growth(before, after), axis=0)),
        **{f"new_{name}": after[name] for name in DIMENSIONS},
        is_priced=before.covered & after.predicted.notna(),
        margin=after.margin,
        work=flops(after) * after.calls,
    )


def _ranked_options(tried: pd.DataFrame) -> pd.DataFrame:
    """Where no call can be priced, the work stands in for the time."""
    options = tried.assign(priced=tried.is_priced, spread=tried.new * tried.margin)
    options = options.groupby(["size", "instead"], sort=False)[["new", "spread", "work", "priced"]]
    options = options.sum().reset_index()
    # An option that leaves the measured sizes would seem to take no time.
    options = options[options.priced == options.groupby("size", sort=False).priced.transform("max")]
    options = options.assign(
        question=pd.factorize(options["size"])[0],
        seconds=options.new.where(options.priced > 0, options.work),
        margin=options.spread / options.new,
    )
    old = np.array([[size.per_gpu] for size in options["size"]])
    return best_first(old, options[["instead"]].to_numpy(int), options)


def sizes_to_change(changes: pd.DataFrame, priced: pd.DataFrame) -> pd.DataFrame:
    """A row of `SIZE_COLUMNS` for each change that some call gains from, the best first."""
    keys = list(zip(changes["size"], changes.instead, strict=True))
    positions = defaultdict(list)
    for position, key in enumerate(keys):
        positions[key].append(position)
    is_losing = changes.evidence.notna().to_numpy()
    positions_of = {key: rows for key, rows in positions.items() if is_losing[rows].any()}
    if not positions_of:
        return pd.DataFrame(columns=list(SIZE_COLUMNS)).astype(dict.fromkeys(gains.GAINS, float))

    shares = 1 / (1 + changes.partners.map(len))
    compared = changes[gains.TIMES].astype(float).mul(shares, axis=0).assign(level=changes.level)
    numbers = np.array([positions[key][0] for key in keys])
    found = gains.add_up(compared, numbers, priced.seconds.sum())
    is_timed = (changes.new.notna() & is_losing).groupby(numbers).any()
    found = found.where(is_timed, axis=0).to_dict("index")
    uses, calls = list(changes.itertuples()), list(priced.loc[changes.call].itertuples())
    rows = (
        _described([uses[i] for i in rows], [calls[i] for i in rows]) | found[rows[0]]
        for rows in positions_of.values()
    )
    return ranked(pd.DataFrame(rows, columns=list(SIZE_COLUMNS)))


def _described(uses: list[Any], calls: list[Any]) -> dict[str, Any]:
    """One size, from its rows in the table of changes and their calls."""
    losing = [(use, call) for use, call in zip(uses, calls, strict=True) if pd.notna(use.evidence)]
    losing.sort(key=lambda pair: (pd.isna(pair[0].cause), -np.nan_to_num(pair[1].seconds)))
    worst, size = losing[0][0], uses[0].size
    seconds = pd.Series([call.seconds for _, call in losing], [call.module for _, call in losing])
    return {
        "size": size.value,
        "instead": worst.instead * size.parts,
        "as_good": [option * size.parts for option in worst.as_good],
        "name": size.name,
        "exact": size.exact,
        "cause": worst.cause,
        "evidence": worst.evidence,
        "shapes": len({(*(getattr(c, name) for name in SIZES), c.contiguous) for _, c in losing}),
        "calls": sum(call.calls for _, call in losing),
        "seconds": seconds.sum(min_count=1),
        "module": seconds.groupby(level=0).sum().idxmax(),
        "modules": list(
            size.modules or dict.fromkeys(m for _, call in losing for m in call.modules)
        ),
        "not_counted": sorted({c.op for u, c in zip(uses, calls, strict=True) if pd.isna(u.new)}),
        "worst": {name: getattr(losing[0][1], name) for name in [*SIZES, "dtype", "contiguous"]}
        | {name: getattr(worst, name) for name in NEW_SIZES},
        "partners": sorted({partner.value for use, _ in losing for partner in use.partners}),
    }


def ranked(table: pd.DataFrame) -> pd.DataFrame:
    """Sure savings first, by their size. Then the open questions, by the time at stake."""
    saving = table.saving.astype(float).round(12)
    keys = pd.DataFrame(
        {
            "sure": saving.where(table.low > 0, 0),
            "is_open": ~(saving <= 0),
            "seconds": table.seconds.astype(float).round(12),
            "calls": table.calls,
        }
    )
    order = keys.sort_values(list(keys), ascending=False, kind="stable").index
    return table.loc[order].reset_index(drop=True)
