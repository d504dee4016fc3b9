"""The "sizes to change", in words and as a table. Every way in shows them through this file."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from analysis_utils.gemm import settings
from analysis_utils.gemm.shapes import CONTIGUOUS, DIMENSIONS, LINEAR, VECTOR_BYTES, measurable_type
from analysis_utils.gemm.sizing.calls import VOCABULARY_KEYS
from analysis_utils.runs import Finding
from analysis_utils.wording import (
    count,
    duration,
    listing,
    modules_text,
    percent,
    sentences,
    shorten,
)

ASSUMED = (
    "A saving allows for the added work. It assumes that the size changes in the model, with no "
    "copy at each call."
)
_ZEROS = (
    "Trained weights keep their outputs if each tensor with this size is padded with zeros, as in "
    "F.pad(weight, (0, {extra})) for a last dimension. If one tensor holds both the gate and the "
    "up projection, pad each half; where the two alternate, as in GPT-OSS, pad its end. Compare "
    "the outputs afterwards."
)


@dataclass(frozen=True)
class Whole:
    """The time of which a saving is a share."""

    seconds: float
    name: str
    is_measured: bool = False

    def share(self, seconds: float) -> str:
        return f"{duration(seconds)} ({percent(seconds / self.seconds)} of {self.name})"


def finding(size: Any, whole: Whole, harm: str = "", in_modules: bool = False) -> Finding:
    """For a row of `sizes.SIZE_COLUMNS`. `harm` says what the size does, if kernels show that.

    With `in_modules`, the title has the paths of the modules. Otherwise it has the config's key.
    """
    place = modules_text(size.modules)
    is_placed = bool(place) and in_modules
    where = count(size.calls, "call")
    if size.module and not is_placed:
        where += f" of {place or size.module}"
    detail = sentences(
        f"In {where}, the size {size.size:,} {harm or usual_harm(size)}.",
        f"It is {size.name}." if size.name and is_placed else "",
        _recipe(size) if size.exact else "",
        _partners(size),
        _interval(size),
        "" if np.isnan(size.saving) else as_good(size.as_good),
    )
    titled = size._replace(name="") if is_placed else size
    return Finding(
        "change_size" if is_sure(size) else "try_size",
        _title(titled, whole, f" in {place}" if is_placed else ""),
        detail,
        size._asdict() | {"is_predicted": not whole.is_measured},
    )


def _recipe(size: Any) -> str:
    if size.name in (*VOCABULARY_KEYS, "num_labels"):
        return cut_the_logits(size.size)
    return _ZEROS.format(extra=size.instead - size.size)


def cut_the_logits(vocabulary: int | str, cut: str = "Cut") -> str:
    """Zeros are no mask: a trained model's logits can all lie far below 0."""
    return (
        f"{cut} the added logits off before any loss or sampling, also inside the model: logits = "
        f"logits[..., :{vocabulary}]. Zero weights are not enough, since a logit of 0 still counts."
    )


def _title(size: Any, whole: Whole, place: str) -> str:
    named = f"{size.name} from " if size.name else ""
    change = f"{named}{size.size:,} to {size.instead:,}{place}"
    if np.isnan(size.saving):
        if pd.notna(size.cause):
            return f"Pad {change}"
        subject = f"{size.size:,} is misaligned"
        if size.name:
            subject = f"{size.name} is misaligned at {size.size:,}"
        return f"{subject}{place}, at a cost that is not known here: try {size.instead:,}"
    if not is_sure(size):
        return f"Try padding {change}, which may save {whole.share(size.saving)}"
    saves = "save" if whole.is_measured else "save a predicted"
    return f"Pad {change} to {saves} {whole.share(size.saving)}"


def is_sure(size: Any) -> bool:
    return bool(size.low > 0)


def usual_harm(size: Any) -> str:
    if size.evidence == "profile":
        return "is aligned, but less round than the fastest kernels prefer"
    return f"usually rules out the fast kernels, which load {VECTOR_BYTES} bytes at a time"


def _partners(size: Any) -> str:
    partners = listing((f"{partner:,}" for partner in size.partners), limit=4)
    return f"Some of those calls need {partners} to change too." if partners else ""


def _interval(size: Any) -> str:
    if np.isnan(size.saving):
        return ""
    doubt = "" if is_sure(size) else ", so measure it first"
    return f"The saving's 90% interval is {interval(size)}{doubt}."


def as_good(ties: list[int]) -> str:
    others = listing((f"{other:,}" for other in ties), limit=6)
    return f"{others} {'are' if ties[1:] else 'is'} as good." if ties else ""


def more_sizes(sizes: pd.DataFrame, whole: Whole) -> list[Finding]:
    """One finding for all the sizes that get none of their own."""
    if sizes.empty:
        return []
    title = f"{count(len(sizes), 'more size')} could change"
    if sizes.saving.notna().any():
        saves = "to save" if (sizes.low > 0).all() else "which may save"
        title += f", {saves} {whole.share(sizes.saving.sum())}"
    changes = listing((f"{row.size:,} to {row.instead:,}" for row in sizes.itertuples()), limit=6)
    return [Finding("more_sizes", title, f"Change {changes}.", {"sizes": len(sizes)})]


def how_to_measure(sizes: pd.DataFrame) -> list[Finding]:
    """For the first predicted gain whose interval is wide: the command that settles it."""
    is_wide = ~(sizes.high < settings.WIDE_INTERVAL * sizes.low)
    for size in sizes[is_wide & sizes.saving.notna()].itertuples():
        if command := measure_command(size.worst):
            title = f"What padding {size.size:,} gains depends on your library, so measure it"
            return [Finding("measure_it", title, f"On your GPU, run: {command}")]
    return []


def measure_command(shape: dict[str, Any]) -> str:
    """For a call with its `new_m` and so on. Empty if `measure` cannot time such a call."""
    dtype = measurable_type(shape["dtype"] or "bfloat16")
    if not dtype or not re.fullmatch(CONTIGUOUS, shape["contiguous"] or LINEAR):
        return ""
    flags: list[tuple[str, object]] = [
        (name, size)
        for name in DIMENSIONS
        for size in dict.fromkeys([shape[name], shape[f"new_{name}"]])
    ]
    if not dtype.startswith("float8"):  # whose kernels take only single linear layers
        flags += [("batch", shape["batch"])] if shape["batch"] > 1 else []
        flags += (
            [("contiguous", shape["contiguous"])] if shape["contiguous"] not in ("", LINEAR) else []
        )
    flags += [("dtype", dtype)] if dtype != "bfloat16" else []
    options = " ".join(f"--{name} {value}" for name, value in flags)
    return f"analysis-utils measure {options} -o check.csv"


def interval(row: Any) -> str:
    return f"{duration(row.low)} to {duration(row.high)}"


def saving(row: Any) -> str:
    return "not known" if np.isnan(row.saving) else f"{duration(row.saving)} ({interval(row)})"


def table(sizes: pd.DataFrame) -> pd.DataFrame:
    rows = pd.DataFrame(
        {
            "name": size.name,
            "size": f"{size.size:,}",
            "use instead": f"{size.instead:,}",
            "as good": listing((f"{other:,}" for other in size.as_good), limit=4),
            "calls": f"{size.calls:,}",
            "where": shorten(modules_text(size.modules) or size.module, 90),
            "saving (90% interval)": saving(size),
        }
        for size in sizes.itertuples()
    )
    return rows.loc[:, (rows != "").any()]
