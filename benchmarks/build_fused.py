"""Fit each bundled profile's attention and experts: `make profiles` (docs/models.md)."""

import sys
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
from measuring import SHARED
from scipy.optimize import least_squares

from analysis_utils.gemm.model import fused, profiles
from analysis_utils.gemm.model.fused import HeadSteps, Roofline
from analysis_utils.gemm.model.profile_fitting import blank_surface, fit_surfaces
from analysis_utils.gemm.model.surfaces import Limits
from analysis_utils.gemm.shapes import element_bytes

# From NVIDIA's data sheets: dense TFLOP/s in 16 bits, and TB/s. The last entry is the GPU whose
# steps of head size stand in for it.
GPUS = {
    "a100": (312, 2.039, "a100"),
    "h100": (989, 3.35, "h100"),
    "h200": (989, 4.8, "h100"),
    "b200": (2250, 8.0, "h100"),
    "b300": (2250, 8.0, "h100"),
    "l40s": (362, 0.864, "a100"),
    "rtx-pro-6000": (504, 1.597, "a100"),
}
FILES = {"causal": "prefill", "unmasked": "encoder", "decode": "decode"}
ATTENTION_PLANS = [
    {"blocks": 22, "seen": 20},
    {"blocks": 12, "seen": 12, "head": 5},
    {"blocks": 8, "seen": 8, "group": 8},
    {"seen": 8, "group": 10, "head": 5},
    {"blocks": 10, "seen": 8, "window": 2},
    {"queries": 40, "head": 5},
    {"queries": 10, "seen": 10},
]
DECODE_PLANS = [  # picked one by one on the H100, on another split than the benchmark's
    {"blocks": 15, "head": 5, "bytes": 24},
    {"group": 12, "window": 2, "bytes": 24},
    {"blocks": 15, "head": 5, "batch": 12},
    {"seen": 17, "head": 5, "window": 2},
    {"heads": 17, "kv": 4, "bytes": 24},
    {"head": 5, "batch": 12, "heads": 17},
]
EXPERT_PLANS = [
    {"rows": 16, "size": 10},
    {"tokens": 27, "experts": 6},
    {"tokens": 10, "weights": 12},
    {"hidden": 11, "size": 24},
    {"hidden": 11, "tokens": 8},
]
TYPES = ["bfloat16", "fp8", "fp8_block", "nvfp4"]
CREDIT = "; steps of head size from github.com/JihaoXin/GAC"


def limits_of(name):
    return Limits(GPUS[name][0] * 1e12, GPUS[name][1] * 1e12)


def attention_table(name, regime):
    """None if that GPU has no such table."""
    path = SHARED / "corpus/attention" / f"{name.replace('-', '_')}_{FILES[regime]}.parquet"
    if not path.exists():
        return None
    raw = pd.read_parquet(path)
    raw = raw[raw.get("kv_cache_dtype", raw.attn_dtype) == "bfloat16"]
    calls = {
        "batch": raw.batch_size,
        "heads": raw.num_heads,
        "kv_heads": raw.get("num_key_value_heads", raw.num_heads),
        "queries": raw.isl,
        "keys": raw.isl + raw.get("step", 0),
        "head_size": raw.head_dim,
        "causal": regime != "unmasked",
        "window": raw.get("window_size", 0),
    }
    table = pd.DataFrame(calls).assign(seconds=raw.latency / 1e3).query("heads % kv_heads == 0")
    return fused.checked_attention(table).assign(seconds=table.seconds.to_numpy())


def expert_table(name, dtype):
    raw = pd.read_parquet(SHARED / "corpus/experts" / f"{name.replace('-', '_')}.parquet")
    raw = raw.query("moe_dtype == @dtype and moe_ep_size == 1 and distribution == 'power_law_1.01'")
    calls = {
        "tokens": raw.num_tokens,
        "hidden_size": raw.hidden_size,
        "expert_size": raw.inter_size // raw.moe_tp_size,
        "experts": raw.num_experts,
        "top_k": raw.topk,
        "gated": (raw.topk != 22) & (raw.hidden_size != 2688),  # Nemotron's experts have no gate
        "dtype": dtype,
    }
    return fused.checked_experts(pd.DataFrame(calls)).assign(seconds=raw.latency.to_numpy() / 1e3)


def is_hidden(table, seed=0):
    """A fifth of the configurations. Repeats of one stay together."""
    number = table.groupby(list(table.columns.drop("seconds"))).ngroup()
    return np.random.default_rng(seed).permutation(number.max() + 1)[number] % 5 == 0


def fit_roofline(table, work_of, plans, stiffness):
    def fit(rows):
        work, measured = work_of(rows), np.log(rows.seconds.to_numpy())
        bare = least_squares(
            lambda logs: np.log(Roofline(*logs, [], 0).seconds(work)) - measured,
            np.log([1e-5, 3e-15, 5e-13]),
            loss="soft_l1",
            f_scale=0.1,
        )
        blanks = [blank_surface(work.features, **plan) for plan in plans]
        return Roofline(*bare.x, fit_surfaces(blanks, work.features, -bare.fun, stiffness), 0)

    hidden = is_hidden(table, seed=1)
    errors = np.log(fit(table[~hidden]).seconds(work_of(table[hidden])) / table.seconds[hidden])
    return replace(fit(table), margin=errors.abs().quantile(0.9))


def fit_attention(table):
    plans = DECODE_PLANS if (table.queries == 1).all() else ATTENTION_PLANS
    found = fit_roofline(table, fused.attention_work, plans, stiffness=0.3)
    return replace(found, head_sizes=tuple(sorted(set(table.head_size.astype(int)))))


def fit_experts(table):
    width = element_bytes(table.dtype.iloc[0])
    return fit_roofline(table, lambda rows: fused.expert_work(rows, width), EXPERT_PLANS, 0.1)


@cache
def attention_kernels(name):
    tables = {regime: attention_table(name, regime) for regime in FILES}
    return {regime: fit_attention(table) for regime, table in tables.items() if table is not None}


def head_size_table(name):
    raw = pd.read_csv(SHARED / "corpus/attention/head_sizes.csv").query("gpu == @name")
    calls = raw.assign(kv_heads=raw.heads, queries=raw.length, keys=raw.length, causal=False)
    return fused.checked_attention(calls).assign(seconds=raw.ms.to_numpy() / 1e3)


def fit_head_steps(name, table):
    """Another library ran these, so only their ratios count. Its level becomes an allowance."""
    sizes = range(64, 257, fused.COMPILED_STEP)

    def steps_of(values):
        level, uneven, copies, *times = values
        return HeadSteps(dict(zip(sizes, [1, *times], strict=True)), uneven, copies, level)

    def misfit(values):
        found = fused.attention(table, attention_kernels(name), steps_of(values), limits_of(name))
        return np.log(found.seconds / table.seconds) + values[0]

    start = [0, 1.05, 3, *(size / 64 for size in sizes[1:])]
    return steps_of(least_squares(misfit, start, loss="soft_l1", f_scale=0.03).x)


def main(names):
    steps = {name: fit_head_steps(name, head_size_table(name)) for name in ("a100", "h100")}
    for name in names:
        profile, lender = profiles.load(path := profiles.FOLDER / f"{name}.json"), GPUS[name][2]
        tables = {dtype: expert_table(name, dtype) for dtype in TYPES}
        lent = {} if lender == name else {"head sizes": lender.upper()}
        profile = replace(
            profile,
            limits=limits_of(name),
            attention=attention_kernels(name),
            head_steps=steps[lender],
            experts={dtype: fit_experts(table) for dtype, table in tables.items() if len(table)},
            source=profile.source.removesuffix(CREDIT) + CREDIT,
            borrowed=profile.borrowed | lent,
        )
        profiles.save(profile, path)
        profiles.save_fused(profile)


if __name__ == "__main__":
    main(sys.argv[1:] or list(GPUS))
