"""For one shape: the padded shapes that finish the same work sooner."""

import re
from collections.abc import Sequence
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from analysis_utils.errors import InputError
from analysis_utils.gemm import settings
from analysis_utils.gemm.advice.result import (
    Advice,
    around,
    gain_sentence,
    gain_text,
    size_records,
    source_of_times,
)
from analysis_utils.gemm.report.sizes import as_good
from analysis_utils.gemm.shapes import (
    DIMENSIONS,
    LINEAR,
    SIZES,
    VECTOR_BYTES,
    misaligned_sizes,
    round_up,
    shape_text,
    vector_length,
)
from analysis_utils.gemm.sizing import calls, gains, sizes
from analysis_utils.gemm.sizing.prices import Prices
from analysis_utils.runs import Finding
from analysis_utils.wording import capital, duration, listing

_SHOWN = 5


def advise_shape(prices: Prices, shape: str | Sequence[int], contiguous: str = LINEAR) -> Advice:
    asked = _parse(shape)
    if len(asked) == 3:
        asked = [_likely_batch(prices, asked), *asked]
    row = dict(zip(SIZES, asked, strict=True)) | {"dtype": prices.dtype, "contiguous": contiguous}
    priced = prices.price(calls.table(pd.DataFrame([row])))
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

    verdict = f"No padding is clearly faster for {name}" if flagged else f"Keep {name}"
    tried = f"The padded shapes that {prices.name} covers were tried."
    kept = f"It takes {duration(call.seconds)}. {tried}"
    first = (
        _padding(call, faster)
        or _worth_a_try(call, options[options.follows])
        or Finding(verdict, kept, {"seconds": call.seconds})
    )
    findings = [first, *flagged, *source_of_times(prices, priced), *_scaled(call)]
    candidates = faster[:_SHOWN]
    details = {"shape": dict(zip(SIZES, asked, strict=True)), "seconds": call.seconds}
    tables = {"Faster shapes": _table(call, candidates)}
    return Advice(findings, candidates, [], tables, details, partial(_curves, prices, priced))


def _parse(shape: str | Sequence[int]) -> list[int]:
    text = shape if isinstance(shape, str) else "x".join(map(str, shape))
    parts = re.split("[x×]", text.lower().replace(",", "").replace(" ", ""))
    if len(parts) not in (3, 4) or not all(re.fullmatch(r"[1-9]\d{0,8}", part) for part in parts):
        raise InputError(f"A shape is MxNxK or BATCHxMxNxK, as in 8192x50257x768, not {shape!r}.")
    return list(map(int, parts))


def _likely_batch(prices: Prices, asked: list[int]) -> int:
    """With no batch given, that of the measured shape most like this one."""
    if (shapes := prices.measured_sizes).empty:
        return 1
    return int(shapes.batch[np.abs(np.log(shapes[DIMENSIONS] / asked)).sum(axis=1).idxmin()])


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
    return Finding(f"Pad {changes}", detail, best)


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
        return Finding(f"Try {changes}, which is probably faster", detail, gain)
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
    return [Finding(title, detail, {"sizes": names, "multiple": multiple})]


def _scaled(call: Any) -> list[Finding]:
    if call.scale == 1:
        return []
    detail = "Times were scaled in proportion, and intervals widened."
    return [Finding("The run has another batch or m", detail, {"scale": call.scale})]


def _no_advice(reason: str, asked: list[int], flagged: list[Finding]) -> Advice:
    padded = (
        [asked[0], *round_up(np.array(asked[1:]), multiple).astype(int)]
        for multiple in (1, 8, 64, 128)
    )
    wanted = pd.DataFrame(padded, columns=SIZES).drop_duplicates()
    finding = Finding(f"{reason}, so it gives no advice", "Measure the sizes below.")
    return Advice([finding, *flagged], [], size_records(wanted), {"Sizes to measure": wanted})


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
