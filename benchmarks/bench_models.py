"""Advice for many architectures, against PyTorch's own count of their matmul FLOPs.

This needs torch, transformers, peft and diffusers.
"""

import resource
import sys
import time
from contextlib import suppress

import pandas as pd
import torch
from architectures import MODELS, build, built
from measuring import header, row
from torch.utils import _pytree as pytree
from torch.utils.flop_counter import FlopCounterMode

import analysis_utils as au

PRODUCTS = ("aten.mm", "aten.addmm", "aten.bmm", "aten.baddbmm")


def counted(model, inputs):
    """The FLOPs of a forward pass; None if the counter cannot run this model."""
    moved = pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), inputs)
    if isinstance(moved, dict) and "use_cache" in moved:
        moved["use_cache"] = True  # or else transformers looks at the positions' values
    with suppress(Exception), FlopCounterMode(display=False) as counter, torch.no_grad():
        model.eval()(**moved) if isinstance(moved, dict) else model.eval()(*moved)
        by_op = counter.get_flop_counts()["Global"]
        return sum(flops for op, flops in by_op.items() if str(op) in PRODUCTS)


def ours(summary):
    """On the meta device, the counter sees attention as two whole products, and no grouped one."""
    gemms, attention = pd.DataFrame(summary["gemms"]), pd.DataFrame(summary["attention"])
    total = 0
    if len(gemms):
        gemms = gemms[~(gemms.layer.str.endswith("experts") & (gemms.batch > 1))]
        total += 2 * gemms[["calls", "batch", "m", "n", "k"]].astype(float).prod(axis=1).sum()
    if len(attention):
        sizes = attention[["calls", "batch", "heads", "queries", "keys", "head_size"]]
        total += 4 * sizes.astype(float).prod(axis=1).sum()
    return total


def large_model():
    sizes = {"intermediate_size": 14336, "vocab_size": 128256, "num_key_value_heads": 8}
    with torch.device("meta"):
        model, _ = built("llama", None, "AutoModelForCausalLM", **sizes)
    ids = torch.zeros(4, 2048, dtype=torch.long)
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    au.advise(model=model.bfloat16(), inputs=(ids,), gpu="h100", training=True)
    growth = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1000
    print(f"Llama 3 8B, training: {time.perf_counter() - start:.1f} s and {growth:.0f} MB")


def main(names):
    header("architecture", "seconds for training", "coverage", "FLOPs over the counter's")
    advised, ratios = 0, []
    for name in names:
        model, inputs = build(name)
        try:
            start = time.perf_counter()
            au.advise(model=model, inputs=inputs, gpu="h100", training=True)
            seconds = time.perf_counter() - start
            summary = au.advise(model=model, inputs=inputs, gpu="h100").summary
        except au.InputError as error:
            row(name, "", "", error)
            continue
        advised += 1
        ratios += [ours(summary) / theirs] if (theirs := counted(model, inputs)) else []
        row(
            name,
            f"{seconds:.1f}",
            f"{summary['coverage']:.0%}",
            f"{ratios[-1]:.3f}" if theirs else "",
        )
    close = sum(abs(ratio - 1) <= 0.01 for ratio in ratios)
    print(f"\n{advised} of {len(names)} get advice, and {close} of {len(ratios)} are within 1%.")


if __name__ == "__main__":
    large_model()
    main(sys.argv[1:] or list(MODELS))
