"""What is known about the kernel and the GPU, in words."""

from collections.abc import Callable

from analysis_utils.gemm.alignment import MATERIAL
from analysis_utils.gemm.model import Device, Fit
from analysis_utils.gemm.physics import Kernel
from analysis_utils.wording import duration, listing


def tile_text(tile: tuple[int, int] | None) -> str:
    return "×".join(map(str, tile or ()))


def _reading(kernel: Kernel) -> str:
    return f"{kernel.sms} SMs with {tile_text(kernel.tile)}"


def for_each(fit: Fit, write: Callable[[Device], str | None]) -> list[str]:
    """A text on each device, under the names of those that it holds for, if there are several."""
    names_of: dict[str, list[str]] = {}
    for name, device in fit.devices.items():
        if text := write(device):
            names_of.setdefault(text, []).append(name or "the unnamed device")
    if len(fit.devices) == 1:
        return list(names_of)
    return [f"On {listing(names)}: {text}" for text, names in names_of.items()]


def finding(device: Device) -> str:
    found = device.hardware
    tile = found.tile and f"a {tile_text(found.tile)} tile"
    sms = found.sms and f"{found.sms} SMs"
    overhead = found.overhead_seconds and f"{duration(found.overhead_seconds)} of overhead per call"
    facts: dict[str, list[str]] = {"timings": [], "pinned": [], "grid": []}
    for fact, source in ((tile, found.tile_source), (sms, found.sms_source), (overhead, "timings")):
        if fact and source:
            facts[source].append(str(fact))
    leads = {
        "timings": "The timings point to",
        "grid": "The launch grids show",
        "pinned": "You pinned",
    }
    text = [f"{leads[source]} {listing(facts[source])}." for source in leads if facts[source]]

    unknown = [name for name, known in (("the tile", tile), ("the SM count", sms)) if not known]
    if len(found.named_tiles) > 1 and not tile:
        unknown.remove("the tile")
        text.append(
            f"The library moves among {len(found.named_tiles)} tiles, so there is no single tile."
        )
    if unknown:
        text.append(f"These data do not identify {listing(unknown, 'or')}.")
    if found.assumed:
        rivals = [_reading(k) for k in found.candidates if k.sms != found.sms]
        text.append(
            f"Other readings fit about as well ({listing(rivals, limit=3)}); {found.sms} is chosen "
            "as the likeliest SM count of a real GPU."
        )
    elif not sms and found.candidates:
        text.append(f"Still possible: {listing(map(_reading, found.candidates), 'or', limit=4)}.")
    return " ".join(text)


def evidence(device: Device) -> str:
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
        text.append("No SM count accounts for the steps in these timings, so no waves are claimed.")
    if sides and not found.tile and shapes.padding.max() > MATERIAL:
        text.append(f"The steps do show a tile side of {sides}.")
    if found.named_tiles:
        text.append(
            f"The kernel names state tiles of {listing(map(tile_text, found.named_tiles))}."
        )
    elif found.sms and not found.tile and found.sms_source != "grid":
        text.append("No one tile fits all rows, as when a library picks its kernel by size.")
    return " ".join(text)


def to_settle(device: Device) -> str | None:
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
