"""Whole training steps and layers that other people timed. This fits the two counts of passes."""

from unittest.mock import patch

import numpy as np
import pandas as pd
from measuring import SHARED, header, row
from scipy.optimize import minimize_scalar

from analysis_utils import gemm
from analysis_utils.advice.configs.read import from_config
from analysis_utils.advice.configs.workload import Workload
from analysis_utils.gemm import settings
from analysis_utils.gemm.sizing.prices import ProfilePrices
from analysis_utils.gemm.sizing.step import step_of


def workload(run, gpu, layers, vocabulary, **how):
    sizes = {"hidden_size": run.hidden_size, "num_attention_heads": run.heads, "gated": False}
    config = from_config(sizes | {"num_hidden_layers": layers, "vocab_size": vocabulary})
    prices = ProfilePrices(gemm.profile(gpu))
    return Workload(config, prices, run.sequence_length, run.micro_batch, **how)


def fitted(predict, measured):
    """The count of passes with the least mean error in log time."""
    error = lambda passes: np.abs(np.log(predict(passes) / measured)).mean()  # noqa: E731
    return minimize_scalar(error, bounds=(0, 40), options={"xatol": 0.05}).x


def training_steps():
    runs = pd.read_csv(SHARED / "corpus/steps/mpt.csv")
    how = [{"training": True, "recompute": run.recompute} for run in runs.itertuples()]
    jobs = [workload(r, r.gpu, r.layers, 50368, **how[r.Index]) for r in runs.itertuples()]
    priced = [job.priced() for job in jobs]

    def steps(rows, passes):
        with patch.object(settings, "ACTIVATION_PASSES", passes):
            found = [step_of(priced[i], jobs[i].prices) for i in rows.index]
        return pd.DataFrame(found, rows.index)

    def passes_for(rows):
        return fitted(lambda passes: steps(rows, passes).seconds, rows.seconds)

    each = (steps(rows, passes_for(runs.drop(rows.index))) for _, rows in runs.groupby("model"))
    predicted = pd.concat(each).sort_index()
    scores = runs.assign(
        error=(predicted.seconds / runs.seconds - 1).abs(),
        inside=runs.seconds.between(predicted.low, predicted.high),
        width=predicted.high / predicted.low,
    )
    header("MPT steps, leaving out each model", "steps", "median error", "inside", "high / low")
    for name, rows in [*scores.groupby("gpu"), ("all", scores)]:
        cells = f"{rows.error.median():.1%}", f"{rows.inside.mean():.0%}"
        row(name, len(rows), *cells, f"{rows.width.median():.1f}")
    print(f"\nFrom all models: ACTIVATION_PASSES = {passes_for(runs):.1f}")


def eager_layers():
    runs = pd.read_csv(SHARED / "corpus/steps/eager_layer_a100.csv")
    jobs = [workload(run, "a100", 1, 8, attention="eager") for run in runs.itertuples()]

    def speedups(passes):
        """Against 32 heads, at a hidden size of 2,560."""
        with patch.object(settings, "SOFTMAX_PASSES", passes):
            seconds = np.array([step_of(job.priced(), job.prices).seconds for job in jobs[:5]])
        return seconds[1] / seconds

    measured = runs.ms[1] / runs.ms[:5].to_numpy()
    header("heads, each left out in turn", "measured speed-up", "predicted")
    for left_out in (0, 2, 3, 4):
        seen = np.arange(5) != left_out
        passes = fitted(lambda passes, seen=seen: speedups(passes)[seen], measured[seen])
        row(runs.heads[left_out], f"{measured[left_out]:.2f}", f"{speedups(passes)[left_out]:.2f}")
    print(f"\nFrom all head counts: SOFTMAX_PASSES = {fitted(speedups, measured):.1f}")


if __name__ == "__main__":
    training_steps()
    eager_layers()
