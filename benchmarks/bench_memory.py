"""Peak memory: configs against published GPU runs, and models against MemTracker on the CPU.

No number is fitted. But the terms of the sum for configs were written with the published rows in
view, so its error on other runs may be larger. One choice, whether gradients are accumulated, is
also made without each source in turn.
"""

from unittest.mock import patch

import pandas as pd
import torch
from measuring import SHARED, header, row
from tracked_memory import ARCHITECTURES, VARIANTS, llama, tracked_peak

import analysis_utils as au
from analysis_utils.advice.capacity import GIB
from analysis_utils.advice.configs import memory as sums
from analysis_utils.advice.configs.read import from_config
from analysis_utils.advice.configs.software import Software
from analysis_utils.advice.configs.workload import Workload
from analysis_utils.gemm.sizing.prices import Prices


def predicted(run):
    content = {
        "hidden_size": run.hidden_size,
        "num_hidden_layers": run.layers,
        "num_attention_heads": run.heads,
        "num_key_value_heads": run.kv_heads,
        "intermediate_size": run.mlp_size,
        "vocab_size": run.vocab_size,
        "gated": run.gated,
        "tie_word_embeddings": run.tied,
    }
    if "head_dim=128" in run.assumed:
        content["head_dim"] = 128
    software = Software(run.compiled, run.shards, run.weights, run.fused_loss != "no")
    how = {"attention": run.attention, "recompute": run.recompute == "full", "software": software}
    config = from_config(content, run.tensor_parallel)
    workload = Workload(config, Prices(), run.sequence_length, run.micro_batch, True, **how)
    memory = sums.memory_of(workload)
    return {"estimate": memory.bytes / GIB, "low": memory.low / GIB, "high": memory.high / GIB}


def configs():
    runs = pd.read_csv(SHARED / "corpus/steps/memory.csv")
    runs = runs[runs.recompute != "selective"]  # which no option describes
    runs = runs.join(pd.DataFrame(map(predicted, runs.itertuples()), runs.index))
    runs["error"] = runs.estimate / runs.peak_gib - 1
    runs["inside"] = runs.peak_gib.between(runs.low, runs.high)
    header("published peaks", "runs", "median error", "worst", "inside", "high / low")
    for name, rows in [*runs.groupby("source"), ("all", runs)]:
        worst = rows.error[rows.error.abs().idxmax()]
        cells = f"{rows.error.abs().median():.1%}", f"{worst:+.0%}", f"{rows.inside.mean():.0%}"
        row(name, len(rows), *cells, f"{(rows.high / rows.low).median():.2f}")
    with patch.object(sums, "USUAL", sums.USUAL._replace(accumulates=False)):
        without = [predicted(run)["estimate"] / run.peak_gib - 1 for run in runs.itertuples()]
    errors = pd.DataFrame({"with": runs.error, "without": without}).abs()
    left_out = pd.concat(
        rows[errors.drop(rows.index).median().idxmin()] for _, rows in errors.groupby(runs.source)
    )
    print(f"\nMedian error with no gradients accumulated: {errors['without'].median():.1%}")
    print(f"With that choice made from the other sources: {left_out.median():.1%}")


def models():
    header("on the CPU", "MemTracker (MiB)", "counted (MiB)", "error")
    jobs = [(name, build, False) for name, build in (ARCHITECTURES | VARIANTS).items()]
    for name, build, autocast in [*jobs, ("Llama under autocast", llama, True)]:
        model, inputs = build()
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            counted = au.advise(model, inputs, gpu="h100", training=True).summary["memory"]["bytes"]
        peak = tracked_peak(model, inputs, autocast)
        row(name, f"{peak / 2**20:.1f}", f"{counted / 2**20:.1f}", f"{counted / peak - 1:+.1%}")


if __name__ == "__main__":
    configs()
    models()
