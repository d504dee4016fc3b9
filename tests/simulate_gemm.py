"""Simulated GEMM sweeps with planted causes. Nothing here was measured."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd


@dataclass(frozen=True)
class Gpu:
    """A GPU that runs one kernel, written without the package's own arithmetic."""

    sms: int = 108
    tile: tuple[int, int] = (256, 128)
    tile_k: int = 64
    peak_tflops: float = 300
    overhead: float = 20e-6
    bandwidth: float = 3e12
    dtype: str = "float16"
    element_bytes: int = 2
    # The factor on the main loop's time, by the alignment of the worse of n and k.
    slowdown: dict[int, float] = field(default_factory=dict)

    def seconds(self, shapes):
        batch, m, n, k = (shapes[name].to_numpy() for name in ("batch", "m", "n", "k"))
        tiles = batch * -(-m // self.tile[0]) * -(-n // self.tile[1])
        waves = -(-tiles // self.sms)
        step = 2 * np.prod(self.tile) * self.tile_k * self.sms / self.peak_tflops / 1e12
        slowdown = np.array([self.slowdown.get(a, 1.0) for a in np.gcd(np.gcd(n, k), 64)])
        traffic = batch * (m * k + k * n + m * n) * self.element_bytes / self.bandwidth
        return self.overhead + waves * step * (2 + -(-k // self.tile_k) * slowdown) + traffic


def shapes(m=4096, n=4096, k=4096, batch=1, op="gemm"):
    return pd.DataFrame({"op": op, "batch": batch, "m": m, "n": n, "k": k})


def measure(table, seconds, rng, noise=0.005, correlation=0.0, outliers=0.0):
    """Add noise that is correlated along the sweep, and a share of slow outliers."""
    error = rng.normal(0, noise, len(table))
    for i in range(1, len(error)):
        error[i] = correlation * error[i - 1] + np.sqrt(1 - correlation**2) * error[i]
    error += (rng.random(len(table)) < outliers) * rng.uniform(0.15, 0.6, len(table))
    seconds = np.asarray(seconds) * np.exp(error)
    tflops = 2.0 * table.batch * table.m * table.n * table.k / seconds / 1e12
    return table.assign(tflops=tflops, seconds=seconds, line=np.arange(len(table)) + 2)


def sweep(gpu, table, rng, **noise):
    return measure(table, gpu.seconds(table), rng, **noise).assign(dtype=gpu.dtype)


def planted_alignment(sizes, effects, rng, dimension="k", **noise):
    """A rising curve with tile steps, whose classes lose exactly the given fractions."""
    table = shapes(**{dimension: sizes})
    padded = np.ceil(sizes / 128) * 128
    factor = np.array([1 + effects.get(a, 0.0) for a in np.gcd(sizes, 64)])
    return measure(table, (1e-4 + 1.2e-7 * (0.7 * padded + 0.3 * sizes)) / factor, rng, **noise)
