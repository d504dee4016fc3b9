"""For one shape: the padded shapes that finish the same work sooner."""

import re
from collections.abc import Sequence
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from analysis_utils.advice.result import (
    Advice,
    around,
    gain_sentence,
    gain_text,
    keep,
    size_records,
    source_of_times,
)
from analysis_utils.all_clear import Unjudged
from analysis_utils.errors import InputError
from analysis_utils.gemm import settings
from analysis_utils.gemm.shapes import (
    ALIGNMENTS,
    DIMENSIONS,
    SIZES,
    VECTOR_BYTES,
    checked_layout,
    misaligned_sizes,
    round_up,
    shape_text,
    vector_length,
)
from analysis_utils.gemm.sizing import calls, gains, sizes
from analysis_utils.gemm.sizing.prices import Prices
from analysis_utils.gemm.sizing.words import as_good, measure_command
from analysis_utils.runs import Finding
from analysis_utils.wording import capital, duration, listing

_SHOWN = 5
_MEASURE_PADDED = "Measure the shape beside its paddings, or ask a bundled GPU with --gpu."


def advise_shape(
    prices: Prices, shape: str | Sequence[int], contiguous: str | None = None
) -> Advice:
    asked, contiguous = _parse(shape), checked_layout(contiguous)
    prices = prices.for_shape([1, *asked][-4:])
    priced, batch_note = _priced(prices, asked, contiguous)
    asked = priced[SIZES].iloc[0].tolist()
    call: Any = next(priced.itertuples())
    name, flagged = shape_text(call), _misaligned(call)
    if not call.covered:
        return _no_advice(f"{capital(prices.name)} holds nothing like {name}", asked, flagged)

    dip = prices.measured_dips(priced)
    if len(dip):  # the timing that shows the dip counts, and not its neighbours'
        priced = priced.assign(predicted=dip.before, seconds=dip.before)
        call = next(priced.itertuples())
    options = _options(prices, priced)
    faster = _led_by(dip, _clearly_faster(call, options[options.follows]))
    if not faster and _clearly_faster(call, options):
        reason = f"{capital(prices.name)} never changed the sizes of {name} apart"
        return _no_advice(reason, asked, flagged)

    tried = f"The padded shapes that {prices.name} covers were tried."
    kept = f"It takes {duration(call.seconds)}. {tried}"
    unchanged: Finding = keep(f"Keep {name}", kept, seconds=call.seconds)
    if flagged:
        verdict = f"No padding is clearly faster for {name}"
        unchanged = Finding("no_clear_gain", verdict, kept, {"seconds": call.seconds})
    first = _padding(call, faster) or _worth_a_try(call, options[options.follows]) or unchanged
    findings = [
        first,
        *batch_note,
        *flagged,
        *_wide(call, faster),
        *source_of_times(prices, priced),
        *_scaled(call),
    ]
    candidates = faster[:_SHOWN]
    details = {"shape": dict(zip(SIZES, asked, strict=True)), "seconds": call.seconds}
    tables = {"Faster shapes": _table(call, candidates)}
    curves = partial(_curves, prices, priced)
    gaps = _untried(prices, call, options[options.follows])
    return Advice(findings, candidates, [], tables, details, curves, gaps=gaps)


def _untried(prices: Prices, call: Any, options: pd.DataFrame) -> list[Unjudged]:
    """The sizes that could be rounder, but of which no padding has a time."""
    names = [
        f"{name} = {size:,}"
        for name in DIMENSIONS
        if (size := getattr(call, name)) > ALIGNMENTS[-1]
        and size % ALIGNMENTS[-1]
        and (options[name] == size).all()
    ]
    if not names:
        return []
    why = f"{capital(prices.name)} holds no such padded shape."
    return [Unjudged(f"any padding of {listing(names)}", why, _MEASURE_PADDED)]


def _parse(shape: str | Sequence[int]) -> list[int]:
    text = shape if isinstance(shape, str) else "x".join(map(str, shape))
    parts = re.split("[x×]", text.lower().replace(",", "").replace(" ", ""))
    if len(parts) not in (3, 4) or not all(re.fullmatch(r"[1-9]\d{0,8}", part) for part in parts):
        raise InputError(f"A shape is MxNxK or BATCHxMxNxK, as in 8192x50257x768, not {shape!r}.")
    return list(map(int, parts))


def _priced(
    prices: Prices, asked: list[int], contiguous: str
) -> tuple[pd.DataFrame, list[Finding]]:
    """Three sizes are one product. If a sweep timed them only in batches, that is said."""

    def priced(shape: list[int]) -> pd.DataFrame:
        row = dict(zip(SIZES, shape, strict=True)) | {
            "dtype": prices.dtype,
            "contiguous": contiguous,
        }
        return prices.price(calls.table(pd.DataFrame([row])))

    alone, shapes = priced([1, *asked][-4:]), prices.measured_sizes
    if len(asked) == 4 or alone.covered[0] or shapes.empty or (shapes.batch == 1).any():
        return alone, []
    batch = int(shapes.batch[np.abs(np.log(shapes[DIMENSIONS] / asked)).sum(axis=1).idxmin()])
    if not (batched := priced([batch, *asked])).covered[0]:
        return alone, []
    title = f"{capital(prices.name)} timed this shape only in batches, so this is for {batch:,}"
    return batched, [
        Finding("only_in_batches", title, "For another batch, give the shape as BATCHxMxNxK.")
    ]


def _with_sizes(prices: Prices, priced: pd.DataFrame, new: pd.DataFrame) -> pd.DataFrame:
    """The one priced call at each of these sizes, with what that gains and whether it `follows`."""
    before = priced.loc[[0] * len(new)].reset_index(drop=True)
    after = prices.price(before.assign(**dict(new.reset_index(drop=True))))
    gained = gains.add_up(gains.compare(before, after), after.index)
    return after.join(gained).assign(follows=prices.follows(before, after))[after.covered]


def _options(prices: Prices, priced: pd.DataFrame) -> pd.DataFrame:
    """The shapes that contain this one, priced, in order of preference."""
    old = priced[SIZES].iloc[0]
    each = ({size, *sizes.paddings(size, sizes.MULTIPLES[0])} for size in old[DIMENSIONS])
    padded = pd.DataFrame(product(*map(sorted, each)), columns=DIMENSIONS).assign(batch=old.batch)
    larger = pd.concat([padded[SIZES], prices.larger_shapes(priced)]).drop_duplicates()
    options = _with_sizes(prices, priced, larger)
    return options[(options[SIZES] != old).any(axis=1)]


def _clearly_faster(call: Any, options: pd.DataFrame) -> list[dict[str, Any]]:
    """Best first. None changes a size that the best one leaves alone."""
    options = options[(options.speedup_low > 1) & (options.speedup >= settings.WORTHWHILE)]
    ranked = _ranked(call, options)
    if ranked.empty:
        return []
    is_changed = ranked[SIZES] != [getattr(call, name) for name in SIZES]
    needed = ranked[(is_changed <= is_changed.iloc[0]).all(axis=1)]
    return [
        {name: getattr(option, name) for name in SIZES}
        | gains.as_speedup(option)
        | {"seconds": option.seconds, "as_good": option.is_as_fast}
        for option in needed.itertuples()
    ]


def _ranked(call: Any, options: pd.DataFrame) -> pd.DataFrame:
    old = np.array([[getattr(call, name) for name in SIZES]])
    return sizes.best_first(old, options[SIZES].to_numpy(), options)


def _led_by(dip: pd.DataFrame, candidates: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """For a measured dip, the summary's `instead` goes first."""
    if dip.empty:
        return candidates
    (best,) = dip.to_dict("records")
    shape, speedup = {name: best[name] for name in SIZES}, best["speedup"]
    ends = {"low": speedup * np.exp(-best["margin"]), "high": speedup * np.exp(best["margin"])}
    gain = {"speedup": speedup, **ends, "seconds": best["before"] / speedup, "as_good": True}
    return [shape | gain, *(other for other in candidates if shape.items() - other.items())]


def _changed(call: Any, option: dict[str, Any]) -> list[str]:
    return [name for name in SIZES if option[name] != getattr(call, name)]


def _padding(call: Any, faster: list[dict[str, Any]]) -> Finding | None:
    if not faster:
        return None
    best, *others = faster
    names = _changed(call, best)
    changes = listing(f"{name} from {getattr(call, name):,} to {best[name]:,}" for name in names)
    detail = (
        f"For {shape_text(call)}, that takes {duration(best['seconds'])} instead of "
        f"{duration(call.seconds)}, padding included: a speed-up of {gain_sentence(best)}."
    )
    ties = [other for other in others if other["as_good"] and _changed(call, other) == names]
    if ties and len(names) == 1:
        detail += f" {as_good(sorted(other[names[0]] for other in ties))}"
    return Finding("change_size", f"Pad {changes}", detail, best)


def _wide(call: Any, faster: list[dict[str, Any]]) -> list[Finding]:
    if not faster or faster[0]["high"] < settings.WIDE_INTERVAL * faster[0]["low"]:
        return []
    command = measure_command(call._asdict() | {f"new_{d}": faster[0][d] for d in DIMENSIONS})
    how = f"On your GPU, run: {command}" if command else "Time both shapes in your own kernel."
    return [Finding("measure_it", "The interval is wide, so measure the gain", how)]


def _worth_a_try(call: Any, options: pd.DataFrame) -> Finding | None:
    """Where padding would remove a loss, but the gain is not sure."""
    is_cured = call.loss - options.loss >= settings.MATERIAL
    for best in _ranked(
        call, options[is_cured & (options.speedup >= settings.PROMISING)]
    ).itertuples():
        gain = gains.as_speedup(best)
        changes = listing(
            f"{name} = {getattr(best, name):,}" for name in _changed(call, best._asdict())
        )
        detail = f"It should gain {gain_sentence(gain)}. Measure it to be sure."
        return Finding("try_size", f"Try {changes}, which is probably faster", detail, gain)
    return None


def _misaligned(call: Any) -> list[Finding]:
    if not (names := misaligned_sizes(call, call.dtype)):
        return []
    multiple = vector_length(call.dtype)
    values = listing(f"{name} = {getattr(call, name):,}" for name in names)
    detail = (
        f"Fast kernels need a multiple of {multiple}, which is {VECTOR_BYTES} bytes, in the sizes "
        f"that are contiguous in memory: here {listing(dict.fromkeys(call.contiguous))}."
    )
    title = f"{values} {'are' if names[1:] else 'is'} misaligned"
    return [Finding("misaligned", title, detail, {"sizes": names, "multiple": multiple})]


def _scaled(call: Any) -> list[Finding]:
    if call.scale == 1:
        return []
    detail = "Times were scaled in proportion, and intervals widened."
    return [Finding("scaled", "The run has another batch or m", detail, {"scale": call.scale})]


def _no_advice(reason: str, asked: list[int], flagged: list[Finding]) -> Advice:
    padded = (
        [asked[0], *round_up(np.array(asked[1:]), multiple).astype(int)]
        for multiple in (1, 8, 64, 128)
    )
    wanted = pd.DataFrame(padded, columns=SIZES).drop_duplicates()
    finding = Finding("not_covered", f"{reason}, so it gives no advice")
    gaps = [Unjudged("this shape", "It has no price.", "Measure the sizes below.", share=1)]
    tables = {"Sizes to measure": wanted}
    return Advice([finding, *flagged], [], size_records(wanted), tables, gaps=gaps)


def _table(call: Any, candidates: list[dict[str, Any]]) -> pd.DataFrame:
    names = SIZES if any(option["batch"] != call.batch for option in candidates) else DIMENSIONS
    return pd.DataFrame(
        {name: option[name] for name in names}
        | {"time": duration(option["seconds"]), "speed-up": gain_text(option)}
        for option in candidates
    )


def _curves(prices: Prices, priced: pd.DataFrame) -> list[pd.DataFrame]:
    curves = []
    for name in DIMENSIONS:
        yours = priced[name][0]
        timed = _with_sizes(prices, priced, pd.DataFrame({name: around(yours)})).query("follows")
        curves.append(
            timed[["seconds"]].assign(name=name, size=timed[name], is_yours=timed[name] == yours)
        )
    return [curve for curve in curves if len(curve) > 2]
