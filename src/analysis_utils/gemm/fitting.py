"""`fit`: from a table of timings to a `Model`, one stage after another (docs/gemm.md)."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd

from analysis_utils.errors import InputError
from analysis_utils.gemm import alignment, baselines, families, geometry, hardware, noise
from analysis_utils.gemm.kernel_names import persistent_blocks
from analysis_utils.gemm.model import Fit, Model
from analysis_utils.gemm.pairs import neighbours
from analysis_utils.gemm.physics import Kernel, Physics
from analysis_utils.gemm.shapes import flops
from analysis_utils.gemm.steps import locate
from analysis_utils.gemm.sweeps import distinct_shapes, measurements


def fit(
    table: pd.DataFrame, *, tile: tuple[int, int] | str | None = None, sms: int | None = None
) -> Model:
    """Fit the model to any rows of a GEMM table.

    The tile (along m, along n) and the SM count are inferred from the timings, unless pinned.
    """
    pinned = Kernel(_checked_tile(tile), _checked_sms(sms))
    rows = measurements(table)
    shapes = distinct_shapes(rows)
    effects = alignment.estimate(shapes)
    penalties = families.penalties(shapes, effects.effects)
    shapes = families.classify(shapes, penalties)

    # What a model without steps leaves over is the evidence for steps.
    work = flops(shapes)
    model = Physics(list(shapes.setup.unique()), penalties, (work.min(), work.max())).fitted(shapes)
    pairs = neighbours(shapes, model.residual(shapes))
    grid_sms = persistent_blocks(shapes)
    evidence = geometry.weigh(pairs, pinned.tile, pinned.sms or grid_sms)
    kernels = geometry.choose(evidence, pairs, force_waves=bool(pinned.sms))
    if pinned.tile:
        kernels = dict.fromkeys(shapes.groupby(["series", "tier"]).indices, pinned) | kernels

    if any(kernel.tile or kernel.tile_k for kernel in kernels.values()):
        model = replace(model, kernels=kernels).fitted(shapes)

    stages = model.stages(shapes)
    shapes["padding"], shapes["misalignment"] = stages.tile + stages.wave, stages.alignment
    shapes["residual"] = np.log(shapes.seconds / stages.ideal) - shapes.padding - stages.alignment
    floor = noise.estimate(rows, shapes)
    levels, switches = baselines.trace(shapes, floor)

    misfit = float(np.median(np.abs(shapes.residual)))
    one_kernel_fits = not switches and misfit <= max(0.015, 1.5 * (floor.sigma or 0))
    found = hardware.conclude(shapes, evidence, kernels, one_kernel_fits, pinned, grid_sms)
    if interval := model.overhead_interval(shapes):
        found = replace(found, overhead_seconds=float(model.costs[0]), overhead_interval=interval)
    steps = locate(shapes, model, floor, switches)
    return Model(Fit(rows, shapes.join(levels), effects, model, evidence, found, floor, steps))


def _checked_tile(tile: object) -> tuple[int, int] | None:
    if tile is None:
        return None
    text = "x".join(map(str, tile)) if isinstance(tile, tuple | list) else str(tile)
    if sides := re.fullmatch(r" *([1-9]\d{0,3}) *[x×,] *([1-9]\d{0,3}) *", text.lower()):
        return int(sides[1]), int(sides[2])
    raise InputError(f"A tile is two positive sizes, such as 256x128, not {tile!r}.")


def _checked_sms(sms: object) -> int | None:
    if sms is None:
        return None
    if re.fullmatch(r"[1-9]\d{0,4}", str(sms)):
        return int(str(sms))
    raise InputError(f"The SM count is a positive whole number, such as 108, not {sms!r}.")
