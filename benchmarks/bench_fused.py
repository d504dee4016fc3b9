"""Attention and experts, on configurations that the fit never saw."""

from dataclasses import replace

import build_fused as build
import numpy as np
import pandas as pd
from measuring import SHARED, header, row

from analysis_utils import gemm
from analysis_utils.gemm.sizing import calls
from analysis_utils.gemm.sizing.prices import ProfilePrices


def errors(predicted, table):
    error = (predicted.seconds / table.seconds - 1).abs()
    return f"{error.median():.1%} / {error.quantile(0.9):.0%}"


def kernels():
    header("GPU", "causal", "unmasked", "decode", "experts")
    for name in build.GPUS:
        cells, profile = [], gemm.profile(name)
        for regime in build.FILES:
            if (table := build.attention_table(name, regime)) is None:
                cells.append("no table")
                continue
            hidden = build.is_hidden(table)
            refitted = profile.attention | {regime: build.fit_attention(table[~hidden])}
            predicted = replace(profile, attention=refitted).predict_attention(table[hidden])
            cells.append(errors(predicted, table[hidden]))
        table = build.expert_table(name, "bfloat16")
        hidden = build.is_hidden(table)
        refitted = replace(profile, experts={"bfloat16": build.fit_experts(table[~hidden])})
        row(name, *cells, errors(refitted.predict_experts(table[hidden]), table[hidden]))


def head_sizes():
    header("head sizes from 64 to 256, relative to each other", "error", "within 10%")
    for name in ("a100", "h100"):
        table = build.head_size_table(name)
        hidden = build.is_hidden(table)
        steps = build.fit_head_steps(name, table[~hidden].reset_index(drop=True))
        predicted = replace(gemm.profile(name), head_steps=steps).predict_attention(table[hidden])
        predicted["seconds"] *= np.exp(steps.library)
        is_close = (predicted.seconds / table.seconds[hidden] - 1).abs() <= 0.1
        row(name, errors(predicted, table[hidden]), f"{is_close.sum()} of {len(is_close)}")


def cudnn():
    """The advice's price, which is for FlashAttention 2. A GB200 stands in for a B200."""
    timed = pd.read_csv(SHARED / "corpus/attention/backward.csv").query("data_type == 'bfloat16'")
    names = {"batch_size": "batch", "q_seqlen": "m", "kv_seqlen": "n", "head_dim_qk": "k"}
    names |= {"num_q_heads": "heads", "num_kv_heads": "kv_heads", "sliding_window_size": "window"}
    header("against cuDNN", "calls", "price / measured", "inside")
    for device, gpu in {"H200": "h200", "GB200": "b200", "GB300": "b300"}.items():
        rows = timed[timed.gpu_name == f"NVIDIA {device}"].reset_index(drop=True)
        asked = rows.rename(columns=names)[list(names.values())].astype(int)
        asked = asked.assign(kind="attention", dtype="bfloat16", contiguous="kkk")
        for direction in ("forward", "backward"):
            how = {"causal": rows.attn_mask != "no_mask", "is_backward": direction == "backward"}
            priced = ProfilePrices(gemm.profile(gpu)).price(calls.table(asked.assign(**how)))
            seconds = rows[f"{direction}_ms"] / 1e3
            inside = seconds.between(priced.fastest, priced.slowest).mean()
            ratio = (priced.seconds / seconds).median()
            row(f"{device}, {direction}", len(rows), f"{ratio:.2f}", f"{inside:.0%}")


def latent_cache():
    """FlashMLA's README gives its best speeds on an H800, which computes as an H100 does."""
    sizes = {"batch": 128, "kv_heads": 1, "queries": 1, "keys": 8192, "causal": True}
    asked = pd.DataFrame(sizes | {"heads": [16, 128], "head_size": 576, "latent": 512})
    few, many = gemm.profile("h100").predict_attention(asked).seconds
    cached = sizes["batch"] * sizes["keys"]
    header("decoding from a latent cache", "published", "predicted")
    row("16 heads, GB/s", "3,000", f"{cached * 576 * 2 / few / 1e9:,.0f}")
    row("128 heads, TFLOP/s", "580 to 660", f"{cached * 128 * 2 * (576 + 512) / many / 1e12:.0f}")


if __name__ == "__main__":
    kernels()
    head_sizes()
    cudnn()
    latent_cache()
