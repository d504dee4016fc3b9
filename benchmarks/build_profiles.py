"""Rebuild the bundled GPU profiles from their sources: `make profiles` (docs/models.md)."""

import sys
from dataclasses import replace

import numpy as np
import pandas as pd
from measuring import SHARED
from scipy import stats

# isort: split
from samples import h200

import analysis_utils as au
from analysis_utils import gemm
from analysis_utils.gemm import sweeps
from analysis_utils.gemm.model import profile_fitting, profiles, surfaces
from analysis_utils.gemm.model.surfaces import Surface

# A GPU's table, and the GPU whose sweeps stand in for its misaligned and batched shapes. The
# workstation GPUs have tensor-core instructions like Ampere's, and the others go beyond them.
GPUS = {
    "a100": ("gpus/a100_sglang_0.5.10", "a100"),
    "h200": ("gpus/h200_vllm_0.24.0", "h200"),
    "h100": ("tables/h100_vllm_0.24.0", "h200"),
    "b200": ("gpus/b200_vllm_0.24.0", "h200"),
    "b300": ("gpus/b300_vllm_0.24.0", "h200"),
    "l40s": ("gpus/l40s_vllm_0.24.0", "a100"),
    "rtx-pro-6000": ("gpus/rtx_pro_6000_vllm_0.24.0", "a100"),
}
A100_LOGS = {
    "vocab.out": "kkn",
    "mm_b_2048_NKSweep.txt": "kkn",
    "ksweep_low_a100.out": "knn",
    "3d_plot3.out": "knn",
}
H200_SWEEPS = ["n_steps", "k_steps", "m_steps", "n_waves", "vocabulary", "head_size"]
MACHINES = 3  # the H200, the A100 of the logs, and that of the scattered shapes
TABLE_CREDIT = "github.com/ai-dynamo/aiconfigurator (Apache-2.0)"
SWEEP_CREDITS = {
    "a100": "github.com/AlnisM/autoheuristic-datasets and github.com/jahatef/TransformerSizing",
    "h200": "this project's H200 sweeps",
}
# Judgements, since nothing was measured that could test them. The first of each pair is a share
# of misalignment's log factor, and the second is for a batch, in log time.
SAME_CHIP, BORROWED = (0.08, 0.1), (0.3, 0.3)
OTHER_LAYOUT = 0.1
BYTES = np.arange(1.0, 7)  # as logarithms: 2 to 64, from which on nothing is lost
VECTOR = 4


def table_of(name):
    return au.load(SHARED / "corpus" / f"{GPUS[name][0]}.parquet").table.assign(contiguous="kkn")


def sweeps_of(name):
    """Distinct shapes in 16 bits, with the `source` of each."""
    if name == "h200":
        tables = {own: au.load(h200(own)).table.assign(contiguous="kkn") for own in H200_SWEEPS}
    else:
        scattered = au.load(SHARED / "corpus/scattered/misaligned_a100.csv").table
        tables = {"scattered": scattered[scattered.dtype == "bfloat16"]}
        for log, layout in A100_LOGS.items():
            tables[log] = au.load(SHARED / "corpus/gemm" / log).table.assign(contiguous=layout)
    distinct = {own: sweeps.distinct_shapes(sweeps.measurements(t)) for own, t in tables.items()}
    # A long sweep repeats itself, and must not outweigh the others.
    even = (
        (t if own == "scattered" else t.sample(min(len(t), 600), random_state=0)).assign(source=own)
        for own, t in distinct.items()
    )
    return pd.concat(even, ignore_index=True)


def residuals(part, shapes):
    return np.log(shapes.seconds / part.estimate(shapes).seconds)


def supplement(part, shapes):
    """The surfaces for misalignment and for batches, and the error of each on these shapes."""
    features, left = part.features(shapes), residuals(part, shapes)
    # Fast kernels run as fast as a machine's power allows, so they count against its own best.
    # The kernels for misaligned sizes draw little, and their times carry over as they are.
    is_best = (features["worst"] >= BYTES[-1]) & (shapes.batch == 1)
    level = shapes.source.map(left[is_best].groupby(shapes.source).median()).fillna(0)
    target = (left - level * (features["worst"] >= VECTOR)).to_numpy()

    def blank(is_zero, **knots):
        grid = np.meshgrid(*knots.values(), indexing="ij")
        knots = {name: np.array(own, float) for name, own in knots.items()}
        return Surface(knots, np.where(is_zero(*grid), np.nan, 0))

    sizes = [5, 6, 7, 8, 10, 12, 14, 16]
    blanks = [
        blank(lambda worst: worst == BYTES[-1], worst=BYTES),
        blank(lambda load, store: np.minimum(load, store) >= VECTOR, load=BYTES, store=BYTES),
        *(blank(lambda worst, _: worst > VECTOR, worst=BYTES, **{d: sizes}) for d in "mnk"),
        blank(
            lambda batched, n, k: (batched == 0) | (np.minimum(n, k) >= 10),
            **{"batched": [0, 1], "n": sizes[:5], "k": sizes[:5]},
        ),
    ]
    *misalignment, batches = found = profile_fitting.fit_surfaces(
        blanks, features, target, stiffness=2
    )
    error = np.abs(target - surfaces.total(found, features))
    factor, is_batched = surfaces.total(misalignment, features), shapes.batch > 1
    relative = (error / np.maximum(factor, 1e-9))[features["worst"] < VECTOR]
    return misalignment, batches, (np.quantile(relative, 0.9), np.quantile(error[is_batched], 0.9))


def other_machines(parts, shapes):
    """By how much one more machine may be faster, and slower: a 90% prediction interval.

    It goes by the level of each source's aligned shapes. Those come from only a few machines.
    """
    levels = []
    for name, own in shapes.items():
        own = own[(parts[name].features(own)["worst"] > VECTOR) & (own.batch == 1)]
        levels += residuals(parts[name], own).groupby(own.source).median().tolist()
    margin = stats.t.ppf(0.95, MACHINES - 1) * np.std(levels, ddof=1) * np.sqrt(1 + 1 / MACHINES)
    return margin - np.mean(levels), margin + np.mean(levels)


def supplemented(part, found, borrowing=(0, 0), machine=(0, 0)):
    misalignment, batches, own_errors = found
    if part.width != 2:
        borrowing = np.maximum(borrowing, BORROWED)
    misaligned, batched = np.hypot(own_errors, borrowing)
    errors = {"misaligned": misaligned, "batched": batched, "other_layout": OTHER_LAYOUT}
    regions = part.regions.copy()
    regions[:, 1, 0] = np.log(1024)  # the batch
    return replace(
        part,
        misalignment=misalignment,
        correction=[*part.correction, batches],
        errors=replace(part.errors, machine=machine, **errors),
        regions=regions,
        least_alignment=(1, 1, 1),
    )


def bare_profile(name, table):
    fitted = profile_fitting.from_fit(gemm.fit(table).internals, name)
    return replace(fitted, parts=[replace(part, misalignment=[]) for part in fitted.parts])


def main(names):
    bare = {name: bare_profile(name, table_of(name)) for name in {*names, *SWEEP_CREDITS}}
    parts = {name: bare[name].parts_for({})[0] for name in SWEEP_CREDITS}
    shapes = {name: sweeps_of(name) for name in SWEEP_CREDITS}
    found = {name: supplement(parts[name], shapes[name]) for name in SWEEP_CREDITS}
    machine = other_machines(parts, shapes)
    for name in names:
        lender = GPUS[name][1]
        borrowing = (0, 0) if name == lender else SAME_CHIP if name == "h100" else BORROWED
        profile = replace(
            bare[name],
            parts=[
                supplemented(own, found[lender], borrowing, machine) for own in bare[name].parts
            ],
            source=f"{TABLE_CREDIT}; misaligned and batched shapes from {SWEEP_CREDITS[lender]}",
            measured=f"{bare[name].measured} of aligned linear layers"
            + ", and misaligned and batched shapes in 16 bits" * (name == lender),
            borrowed=dict.fromkeys(["misalignment", "batches"] * (name != lender), lender.upper()),
        )
        profiles.save(profile, path := profiles.FOLDER / f"{name}.json")
        print(f"{path.name}: {path.stat().st_size / 1000:.0f} KB")


if __name__ == "__main__":
    main(sys.argv[1:] or list(GPUS))
