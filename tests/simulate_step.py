"""Simulated profiler traces of a training loop, each with one planted cause of lost time.

    made = simulated("data_loading", seed=3, variant="few_workers", stack=True)
    made.trace, made.mended  # as json.loads would give them; made.text() is the file's text
    made.saving              # seconds of the whole recording: made.seconds - made.mended_seconds

The truth comes from running the same job again with the cause mended. Nothing here uses the
package, or its GPU profiles.
"""

import json
import math
import random
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from simulate_loop import Job, Loop
from simulate_machine import GPUS

LEAST_SHARE, MOST_SHARE, MOST_NOISE = 0.15, 0.70, 0.03
NOISES = ["data_loading", "launching", "synchronizing", "communication"]
NOISES += ["precision", "attention", "shape", "fusion"]


class Plant(NamedTuple):
    fault: Callable[[float], dict]
    """The job's settings for a dose. A larger dose costs more."""
    doses: tuple[float, float]
    mend: dict | Callable[[Job], dict]
    sizes: dict = {}  # noqa: RUF012 (never changed)
    """Choices of the job's settings, where the usual sizes would not show the fault."""


def multiple(size, of):
    return max(round(size / of), 1) * of


ANY_TIME = (100, 1e7)
SMALL = {"hidden": [256, 384, 512], "length": [64], "vocabulary": [2048, 4096]}
MEDIUM = {"hidden": [768, 1024, 1536], "tokens": [8192, 16384]}
LARGE = {"hidden": [4096, 6144], "tokens": [32768, 65536], "compiled": [True]}
PLANTS = {
    "data_loading": {
        "in_process": Plant(
            lambda us: {"workers": 0, "load_us": us}, ANY_TIME, {"workers": 4, "load_us": 0}
        ),
        "few_workers": Plant(
            lambda us: {"load_us": us}, ANY_TIME, {"load_us": 0}, {"workers": [2, 3], "steps": [6]}
        ),
        "pageable": Plant(
            lambda size: {"pinned": False, "batch_bytes": multiple(size, 4096)},
            (1e6, 1e9),
            {"pinned": True},
            MEDIUM,
        ),
    },
    "launching": {
        "small_batch": Plant(
            lambda dose: {"tokens": multiple(16384 / dose, 64)}, (1, 128), {"graphed": True}, SMALL
        ),
    },
    "synchronizing": {
        # The dose stays below a layer's time on the GPU: beyond it, Python's work is the cause.
        "each_layer": Plant(
            lambda dose: {"layer_log": dose}, (0.1, 1.2), {"logs_wait": False}, MEDIUM
        ),
        "each_parameter": Plant(
            lambda norms: {"logged_norms": round(norms)},
            (20, 120),
            {"logs_wait": False},
            MEDIUM | {"hidden": [768, 1024]},
        ),
    },
    "compiling": {
        "once": Plant(lambda us: {"compile_us": us}, ANY_TIME, {"compile_us": 0}, LARGE),
        "each_step": Plant(
            lambda us: {"compile_us": us, "recompiles": True},
            ANY_TIME,
            {"compile_us": 0, "recompiles": False},
            LARGE,
        ),
    },
    "communication": {
        "exposed": Plant(
            lambda us: {"distributed": True, "exposed_us": us}, ANY_TIME, {"exposed_us": 0}
        ),
    },
    "precision": {
        "head": Plant(
            lambda size: {"head_dtype": "float32", "vocabulary": multiple(size, 128)},
            (512, 131072),
            {"head_dtype": None},
        ),
        "whole_model": Plant(lambda _: {"dtype": "float32"}, (1, 1), {"dtype": "bfloat16"}),
    },
    "attention": {
        "unfused": Plant(
            lambda length: {"fused_attention": False, "length": multiple(length, 256)},
            (512, 8192),
            {"fused_attention": True},
            MEDIUM,
        ),
    },
    "shape": {
        "vocabulary": Plant(
            lambda size: {"vocabulary": multiple(size, 64) - 47},
            (2000, 260000),
            lambda job: {"vocabulary": job.vocabulary + 47},
        ),
    },
    "fusion": {
        "elementwise": Plant(
            lambda length: {"chain": round(length)}, (5, 30), {"chain_is_fused": True}, MEDIUM
        ),
        "layout": Plant(
            lambda dose: {"channels": multiple(512 / dose, 32), "channels_last": False},
            (1, 8),
            {"channels_last": True},
        ),
    },
}
CAUSES = list(PLANTS)
USUAL = {
    "gpu": list(GPUS),
    "steps": [2, 3, 4],
    "stack": [False, True],
    "step_events": [True, True, True, False],
    "queue_depth": [128, 1024],  # CUDA's is about 1,024, which so few layers would never fill
    "slowness": [0.8, 1.0, 1.3, 1.6],
    "layers": [2, 3, 4],
    "hidden": [2048, 3072, 4096],
    "tokens": [8192, 16384, 32768],
    "length": [512, 1024, 2048],
    "vocabulary": [8192, 16384, 32000],
    "logs_loss": [False, True],
}


class Simulated(NamedTuple):
    cause: str | None
    variant: str | None
    job: Job
    trace: dict
    mended: dict
    seconds: float
    """From the start of the first step until the GPU has finished the last."""
    mended_seconds: float

    @property
    def saving(self):
        return self.seconds - self.mended_seconds

    @property
    def share(self):
        return self.saving / self.seconds

    def text(self, mended=False):
        return json.dumps(self.mended if mended else self.trace)


def simulated(cause, seed, variant=None, share=None, noise=MOST_NOISE, **settings):
    """A trace in which mending `cause` saves 15 to 70% of the wall clock, or about `share`.

    The exception is the variant "whole_model" of "precision", which loses about 90%. Each other
    cause is present half the time, at up to `noise` of a mended step. With no cause there is no
    noise either. `settings` are fields of `Job`, and replace the random choices.
    """
    rng = random.Random(f"{cause} {seed}")
    if cause is None:
        job = _random_job(rng, USUAL | {"distributed": [False, False, True]}, settings)
        loop = Loop(job)
        return _result(None, None, loop, loop)
    variant = variant or rng.choice(list(PLANTS[cause]))
    plant = PLANTS[cause][variant]
    for _ in range(30):
        job = _random_job(rng, USUAL | plant.sizes, settings)
        noises = {name: rng.uniform(0, noise) for name in NOISES if rng.random() < 0.5}
        noises.pop(cause, None)
        wanted = share or rng.uniform(LEAST_SHARE, MOST_SHARE)
        job = replace(job, **plant.fault(_dose(job, plant, wanted)))
        job = replace(_with_noise(job, plant, noises), **settings)
        faulty, mended = Loop(job), Loop(_mended(job, plant))
        has_one_dose = plant.doses[0] == plant.doses[1]
        if share or has_one_dose or LEAST_SHARE <= _share(faulty, mended) <= MOST_SHARE:
            return _result(cause, variant, faulty, mended)
    raise ValueError(f"With {settings}, {cause} does not cost 15 to 70% of a step.")


def _random_job(rng, choices, settings):
    chosen = {name: rng.choice(values) for name, values in choices.items()}
    return Job(rng.randrange(10**9), **chosen | settings)


def _mended(job, plant):
    return replace(job, **(plant.mend(job) if callable(plant.mend) else plant.mend))


def _share(faulty, mended):
    return 1 - mended.machine.seconds() / faulty.machine.seconds()


def _dose(job, plant, wanted):
    """The dose that costs about the wanted share, by bisection of its logarithm."""
    low, high = plant.doses
    while high > 1.15 * low:
        middle = math.sqrt(low * high)
        trial = replace(job, **plant.fault(middle))
        if _share(Loop(trial), Loop(_mended(trial, plant))) < wanted:
            low = middle
        else:
            high = middle
    return math.sqrt(low * high)


def _with_noise(job, plant, shares):
    step_us = Loop(_mended(job, plant)).machine.seconds() * 1e6 / job.steps
    noise_us = {name: share * step_us for name, share in shares.items()}
    if "launching" in noise_us:
        noise_us["launching"] = min(noise_us["launching"], 600)  # keeps the trace small
    return replace(
        job,
        noise_us=noise_us,
        distributed=job.distributed or "communication" in shares,
        logs_loss=job.logs_loss or "synchronizing" in shares,
    )


def _result(cause, variant, faulty, mended):
    seconds = faulty.machine.seconds(), mended.machine.seconds()
    return Simulated(cause, variant, faulty.job, faulty.trace(), mended.trace(), *seconds)
