"""What it costs that a weight does not start on 16 bytes, though its sizes are right."""

from typing import Any

import numpy as np
import pandas as pd

from analysis_utils.gemm.shapes import DIMENSIONS, VECTOR_BYTES
from analysis_utils.gemm.sizing import gains
from analysis_utils.gemm.sizing import words as size_words
from analysis_utils.gemm.sizing.prices import PRICE_COLUMNS, Prices
from analysis_utils.runs import Finding
from analysis_utils.wording import count, listing, sentences

_FIX = (
    "Start each tensor in the buffer on a multiple of 16 bytes, which is 8 numbers in 16 bits, or "
    "put the tensors with odd lengths last. No size and no output changes."
)
_IF_COPIED = (
    "A copy of each weight, as model.to(device) makes, mends it too, unless the buffer is then "
    "built again."
)


def slowed(priced: pd.DataFrame, prices: Prices) -> pd.DataFrame:
    """These priced calls, at the times that the `shift` of their weights leads to.

    A library picks its kernel by the worst alignment of an operand's address and of its rows. So
    a weight that starts 2 numbers late is priced like rows of 4,094 in place of 4,096.
    """
    shifted = priced[priced["shift"] > 0]
    if shifted.empty:
        return priced
    alike = pd.DataFrame(map(_as_misaligned, shifted.to_dict("records")))
    slow = prices.price(alike).set_axis(shifted.index)
    slow = slow[slow.seconds > shifted.seconds]
    found = priced.copy()
    found.loc[slow.index, list(PRICE_COLUMNS)] = slow[list(PRICE_COLUMNS)]
    return found


def _as_misaligned(call: dict[str, Any]) -> dict[str, Any]:
    """The result stays aligned, so the size to spoil is contiguous in an input alone."""
    *inputs, result = call["contiguous"]
    name = next((name for name in DIMENSIONS[::-1] if name in inputs and name != result), "k")
    is_rounder = call[name] % (2 * call["shift"]) == 0
    return call | {name: call[name] - call["shift"]} if is_rounder else call


def finding(
    aligned: pd.DataFrame,
    actual: pd.DataFrame,
    weights: list[str],
    shifters: dict[str, int],
    whole: size_words.Whole,
) -> Finding:
    """From the priced calls with and without the shift. `shifters` holds bytes by name."""
    is_slower = actual.seconds > aligned.seconds
    gain = pd.Series(np.nan, gains.GAINS)
    title = f"Move {listing(weights, limit=3)} to a multiple of {VECTOR_BYTES} bytes"
    cost = "What that costs by itself is not known here."
    if is_slower.any():
        compared = gains.compare(actual[is_slower], aligned[is_slower])
        gain = gains.add_up(compared, np.zeros(len(compared)), actual.seconds.sum()).iloc[0]
        title += f" to save a predicted {whole.share(gain.saving)}"
        cost = (
            "They are priced as matmuls with a misaligned operand. The saving's 90% interval is "
            f"{size_words.interval(gain)}."
        )
    causes = listing(
        (f"{name} ({count(size, 'byte')})" for name, size in shifters.items()), limit=4
    )
    detail = sentences(
        f"The weights of {count(int(actual.calls[actual['shift'] > 0].sum()), 'call')} start at "
        "an odd place inside a larger buffer, so those calls cannot use the fast kernels.",
        f"They are shifted by {causes}." if shifters else "",
        _FIX,
        _IF_COPIED if shifters else "",
        cost,
    )
    numbers = gain.to_dict() | {"weights": weights, "shifted_by": list(shifters)}
    return Finding("misaligned_address", title, detail, numbers)
