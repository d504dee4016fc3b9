"""Attention and experts, on configurations that the fit never saw."""

from dataclasses import replace

import build_fused as build
import numpy as np
from measuring import header, row

from analysis_utils import gemm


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


if __name__ == "__main__":
    kernels()
    head_sizes()
