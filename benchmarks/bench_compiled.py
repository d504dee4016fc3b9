"""Other people's steps under torch.compile, and what they gained from GPT-2's padded vocabulary.

This fits settings.COMPILED_PASSES, leaving out one source at a time. The gains fit nothing.
"""

from unittest.mock import patch

import pandas as pd
from bench_steps import fitted
from measuring import SHARED, header, row

import analysis_utils as au
from analysis_utils import gemm
from analysis_utils.advice.configs.read import from_config
from analysis_utils.advice.configs.software import Software
from analysis_utils.advice.configs.workload import Workload
from analysis_utils.gemm import settings
from analysis_utils.gemm.sizing.compiling import CompiledPrices
from analysis_utils.gemm.sizing.step import step_of

STEPS = SHARED / "corpus" / "steps"


def bundled(runs):
    """With their profile as `gpu`. A GPU whose power was limited is another GPU."""
    name = runs.gpu.str.extract(r"^(A100|H100|H200)\b(?!.*500W)")[0].str.lower()
    return runs.assign(gpu=name).dropna(subset="gpu").reset_index(drop=True)


def vocabulary_gains():
    header("source", "mode", "measured (ms)", "predicted", "90% interval", "inside", "factor")
    for run in bundled(pd.read_csv(STEPS / "vocabulary_gains.csv")).itertuples():
        advice = au.advise(
            gpu=run.gpu,
            config={"model_type": "gpt2"},
            training=True,
            compiled=run.mode == "compile",  # before pad_mm was on, matmuls ran as in eager mode
            sequence_length=run.sequence,
            micro_batch=run.micro_batch,
        )
        size, measured = advice.summary["sizes"][0], run.before_ms - run.after_ms
        saving, low, high = (1e3 * size[name] for name in ("saving", "low", "high"))
        cells = f"{measured:.1f}", f"{saving:.1f}", f"{low:.1f} to {high:.1f}"
        factor = max(saving / measured, measured / saving)
        row(run.source[:30], run.mode, *cells, low <= measured <= high, f"{factor:.2f}")


def workload(run):
    sizes = {
        "hidden_size": run.hidden_size,
        "num_hidden_layers": run.layers,
        "num_attention_heads": run.heads,
        "num_key_value_heads": run.kv_heads,
        "intermediate_size": run.mlp_size,
        "vocab_size": run.vocab_size,
        "gated": run.gated,
    }
    prices, how = CompiledPrices(gemm.profile(run.gpu)), {"recompute": run.recompute == "full"}
    how["software"] = Software(fused_loss="fused loss" in run.assumed)
    return Workload(from_config(sizes), prices, run.sequence_length, run.micro_batch, True, **how)


def compiled_steps():
    runs = bundled(pd.read_csv(STEPS / "compiled.csv").query("recompute != 'selective'"))
    jobs = [workload(run) for run in runs.itertuples()]
    priced, measured = [job.priced() for job in jobs], runs.compiled_ms / 1e3

    def steps(rows, passes):
        with patch.object(settings, "COMPILED_PASSES", passes):
            return pd.DataFrame([step_of(priced[i], jobs[i].prices) for i in rows], rows)

    def passes_for(rows):
        return fitted(lambda passes: steps(rows, passes).seconds, measured[rows])

    sources = runs.groupby(runs.source.str.partition("#")[0]).groups.values()
    found = pd.concat(steps(own, passes_for(runs.index.drop(own))) for own in sources).sort_index()
    errors, is_inside = found.seconds / measured - 1, measured.between(found.low, found.high)
    header("source", "model", "GPU", "measured (ms)", "error", "inside")
    for run in runs.itertuples():
        error = f"{errors[run.Index]:+.0%}"
        row(run.source, run.model, run.gpu, run.compiled_ms, error, is_inside[run.Index])
    row("median", "", "", "", f"{errors.abs().median():.1%}", f"{is_inside.mean():.0%}")
    print(f"\nFrom all sources: COMPILED_PASSES = {passes_for(runs.index):.1f}")


if __name__ == "__main__":
    vocabulary_gains()
    compiled_steps()
