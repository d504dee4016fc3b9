"""What is known about the kernel and the GPU, in words."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from analysis_utils.gemm import settings
from analysis_utils.gemm.model.cost import Costs, Kernel
from analysis_utils.gemm.model.fitting import Device, Fit
from analysis_utils.gemm.model.hardware import Hardware
from analysis_utils.runs import Finding
from analysis_utils.wording import duration, listing, number

T = TypeVar("T")


def tile_text(tile: tuple[int, int] | None) -> str:
    return "×".join(map(str, tile or ()))


def _reading(kernel: Kernel) -> str:
    return f"{kernel.sms} SMs with {tile_text(kernel.tile)}"


def findings(fit: Fit, multiples: str) -> list[Finding]:
    """`multiples` are the tile sides that another finding names, such as "128 in n"."""
    found = _by_device(fit, lambda device: _finding(device, multiples))
    return [shared.about(names) if names else shared for names, shared in found]


def evidence(fit: Fit) -> list[str]:
    return _texts(fit, _evidence)


def advice(fit: Fit) -> list[str]:
    return _texts(fit, _to_settle)


def _texts(fit: Fit, write: Callable[[Device], str | None]) -> list[str]:
    return [f"{names}: {text}" if names else text for names, text in _by_device(fit, write)]


def _by_device(fit: Fit, write: Callable[[Device], T | None]) -> list[tuple[str, T]]:
    """What is written on each device, once. Among several, with "On" and those it holds for."""
    found: dict[str, tuple[list[str], T]] = {}
    for name, device in fit.devices.items():
        if written := write(device):
            names, _ = found.setdefault(str(written), ([], written))
            names.append(name or "the unnamed device")
    is_several = len(fit.devices) > 1
    return [
        (f"On {listing(names)}" if is_several else "", shared) for names, shared in found.values()
    ]


def _finding(device: Device, multiples: str) -> Finding:
    found = device.hardware
    tile = found.tile and f"a {tile_text(found.tile)} tile"
    sms = found.sms and f"{found.sms} SMs"
    overhead = found.overhead_seconds and f"{duration(found.overhead_seconds)} of overhead per call"
    leads = {
        "file": "The file states",
        "device": "The GPU that the file names has",
        "timings": "The timings point to",
        "grid": "The launch grids show",
        "pinned": "You pinned",
    }
    facts: dict[str, list[str]] = {source: [] for source in leads}
    for fact, source in ((tile, found.tile_source), (sms, found.sms_source), (overhead, "timings")):
        if fact and source:
            facts[source].append(str(fact))
    text = [f"{leads[source]} {listing(facts[source])}" for source in leads if facts[source]]

    unknown = [name for name, known in (("the tile", tile), ("the SM count", sms)) if not known]
    if len(found.named_tiles) > 1 and not tile:
        unknown.remove("the tile")
        text.append(
            f"The library moves among {len(found.named_tiles)} tiles, so there is no single tile"
        )
    elif multiples and not tile:
        unknown.remove("the tile")
        text.append(f"The steps follow multiples of {multiples}, as they would with several tiles")
    if unknown:
        text.append(f"These data do not identify {listing(unknown, 'or')}")
    fitted = [kernel for kernel in found.candidates if kernel.sms not in found.halved]
    if found.assumed:
        rivals = [_reading(k) for k in fitted if k.sms != found.sms]
        text.append(
            f"Other readings fit about as well ({listing(rivals, limit=3)}); {found.sms} is chosen "
            "as the likeliest SM count of a real GPU"
        )
    elif not sms and found.candidates:
        text.append(f"Still possible: {listing(map(_reading, fitted), 'or', limit=4)}")
    if found.halved:
        halves = listing(found.halved, "or", limit=4)
        text.append(f"Two blocks on each of {halves} SMs would look the same")
    title, *rest = text
    numbers = {
        "tile": found.tile,
        "sms": found.sms,
        "overhead_seconds": found.overhead_seconds,
        "assumed": found.assumed,
        "readings": [(k.sms, k.tile) for k in fitted],
    }
    return Finding("hardware", title, " ".join(f"{sentence}." for sentence in rest), numbers)


def _evidence(device: Device) -> str:
    """Why the tile and the SM count are, or are not, identified."""
    found, shapes = device.hardware, device.shapes
    sides = listing(f"{side} along {name}" for name, side in found.tile_sides.items())
    text = []
    if found.sms_source == "grid":
        text.append(
            f"Some kernels launch {found.sms} blocks for many more tiles than that, as persistent "
            "kernels do with one block per SM."
        )
    if any(kernel.sms for kernel in device.kernels.values()):
        text.append(
            "Every tile and SM count predicts at which sizes one more wave begins. Each was scored "
            "on how well those places match the steps between neighbouring sizes."
        )
        if shapes.m.nunique() <= 3 and len(found.candidates) > 1:
            text.append(
                "As m hardly varies, half the tile height on twice the SMs puts the steps in the "
                "same places."
            )
    elif shapes.groupby("series")[["batch", "m", "n"]].nunique().max().max() == 1:
        text.append("No operation varies m, n or the batch, so there can be no wave steps to see.")
    else:
        text.append("The steps in these timings do not follow waves, so none are claimed.")
    if sides and not found.tile and shapes.padding.max() > settings.MATERIAL:
        text.append(f"The steps do show a tile side of {sides}.")
    if found.named_tiles:
        text.append(
            f"The kernel names state tiles of {listing(map(tile_text, found.named_tiles))}."
        )
    elif found.sms and not found.tile and found.sms_source == "timings":
        text.append("No one tile fits all rows, as when a library picks its kernel by size.")
    return " ".join(text)


def _to_settle(device: Device) -> str | None:
    found = device.hardware
    if found.to_measure and (found.assumed or not (found.sms and found.tile)):
        shapes = (f"{s['m']:,} × {s['n']:,}" for s in found.to_measure)
        return (
            f"To settle the tile and SM count, time m × n = {listing(shapes)} at k = "
            f"{found.to_measure[0]['k']:,}, where the remaining readings disagree, and sweep m "
            "across those sizes in steps of 32. If you know them, pin them with --tile and --sms."
        )
    if not found.sms:
        return (
            "To identify the tile and SM count, sweep n from 1,024 to 8,192 in steps of 64 at "
            "m = k = 4,096, and then m in the same way. If you know them, pin them with --tile "
            "and --sms."
        )
    return None


def scores_title(found: Hardware) -> str:
    if found.sms:
        return f"The steps fit waves on {found.sms} SMs"
    return "Several SM counts fit the steps"


def parameters(fit: Fit) -> dict[str, object]:
    (device, *others), unknown = fit.devices.values(), "not identified"
    if others:  # the findings have each device's
        return {}
    found = device.hardware
    overhead = unknown
    if found.overhead_seconds and found.overhead_interval:
        low, high = map(duration, found.overhead_interval)
        overhead = f"{duration(found.overhead_seconds)} (95% interval {low} to {high})"
    depths = {kernel.tile_k for kernel in fit.cost.kernels} - {None}
    facts: dict[str, object] = {
        "tile (m × n)": tile_text(found.tile) or unknown,
        "k per iteration": listing(sorted(map(str, depths)), "or") or unknown,
        "SMs": found.sms or unknown,
        "overhead per call": overhead,
    }
    if set(facts.values()) == {unknown}:
        return {}
    # Without the overhead, the other terms can stand in for each other as well.
    if found.overhead_seconds and len(fit.cost.costs) == 1:
        flop = np.exp(Costs(*fit.cost.costs[0]).flop)
        facts["main loop, aligned and unpadded"] = f"{number(1e-12 / flop)} TFLOP/s"
    return facts
