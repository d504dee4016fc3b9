"""Predicted against measured gains of padding, on other machines and libraries.

The allowance in settings.OTHER_LIBRARY comes from this. Each source is left out in turn, the
allowance is fitted to the others, and the source is scored.
"""

import numpy as np
import pandas as pd
from measuring import SHARED, header, row

# isort: split
from samples import h200

import analysis_utils as au
from analysis_utils import gemm
from analysis_utils.gemm.shapes import DIMENSIONS, SIZES, round_up, vector_length
from analysis_utils.gemm.sizing import calls
from analysis_utils.gemm.sizing.prices import ProfilePrices

NEW = [f"new_{name}" for name in DIMENSIONS]
NEAREST_PROFILE = {
    "H100": "h100",
    "RTX 4090": "l40s",
    "RTX 5090": "rtx-pro-6000",
    "RTX 5070 Ti": "rtx-pro-6000",
}
# The file, the profile and the layout. The A100's first two and the H200's were fitted to.
SWEEPS = {
    "A100 vocabulary": ("corpus/gemm/vocab.out", "a100", "kkn"),
    "A100 head sizes": ("corpus/gemm/3d_plot3.out", "a100", "knn"),
    "A100 named kernels": ("corpus/gemm/key_query_kernels.txt", "a100", "knn"),
    "A6000 squares": ("corpus/sweeps/squares_a6000.csv", "a100", "knn"),
    "H200 n": (h200("n_steps"), "h200", "kkn"),
    "H200 k in tf32": (h200("k_steps_tf32"), "h200", "kkn"),
}
TRACES = ["owlv2_h100", "bert_h100", "training_a100"]


def published():
    fixes = pd.read_csv(SHARED / "corpus/fixes.csv")
    return fixes.assign(
        is_bundled=fixes.gpu == "H100", gpu=fixes.gpu.map(NEAREST_PROFILE), dtype="bfloat16"
    )


def swept(source, path, gpu, layout):
    """Each misaligned shape, against the next aligned one of its sweep."""
    table = au.load(SHARED / path).table
    dtype = "tf32" if "tf32" in source else "bfloat16"
    seconds = table.groupby(SIZES).seconds.median()
    pairs = seconds.reset_index()
    pairs[NEW] = round_up(pairs[DIMENSIONS], vector_length(dtype)).astype(int)
    pairs = pairs.join(seconds.rename("after"), on=["batch", *NEW], how="inner")
    pairs = pairs[(pairs[NEW].to_numpy() != pairs[DIMENSIONS].to_numpy()).any(axis=1)]
    about = {"source": source, "gpu": gpu, "dtype": dtype, "contiguous": layout}
    return pairs.assign(
        speedup=pairs.seconds / pairs.after, is_bundled="A6000" not in source, **about
    )


def traced(name):
    """A trace never ran the fix, so its time is the profile's, at the level of its sound shapes."""
    job = au.analyse(au.load(SHARED / "corpus/traces" / f"{name}.json.gz"))
    shapes = job.shapes.dropna(subset="predicted").assign(dtype=lambda rows: rows.runs_as)
    sound, slow = shapes[shapes.evidence.isna()], shapes[shapes.evidence == "kernel"]
    level = sound.seconds.sum() / sound.predicted.sum()
    after = priced(job.profile, slow.assign(**dict(slow[NEW].set_axis(DIMENSIONS, axis=1))))
    speedup = slow.seconds.to_numpy() / (level * after.predicted.to_numpy())
    return slow.assign(source=name, gpu=job.profile.name, speedup=speedup, is_bundled=True)


def priced(profile, shapes):
    columns = shapes.filter([*SIZES, "dtype", "contiguous", "calls"])
    return ProfilePrices(profile).price(calls.table(columns))


def scored(pairs):
    profile = gemm.profile(pairs.gpu.iloc[0])
    before = priced(profile, pairs)
    after = priced(profile, pairs.assign(**dict(pairs[NEW].set_axis(DIMENSIONS, axis=1))))
    gain = np.log(before.predicted / after.predicted)
    found = {"gain": gain, "error": np.log(pairs.speedup.to_numpy()) - gain}
    found |= {"margin": np.hypot(before.margin, after.margin), "removed": before.misalignment}
    return pd.DataFrame(found).assign(**pairs[["source", "is_bundled"]].iloc[0]).dropna()


def ends(rows, less, more):
    return -np.hypot(rows.margin, less * rows.removed), np.hypot(rows.margin, more * rows.removed)


def allowance(rows):
    """The least shares that leave 5% on each side, with every source counting alike."""
    weights = 1 / rows.source.map(rows.source.value_counts())
    rows, weights = rows[rows.removed > 0.05], weights[rows.removed > 0.05]
    needed = np.sqrt((rows.error**2 - rows.margin**2).clip(lower=0)) / rows.removed
    signed = np.sign(rows.error) * needed
    low, high = np.quantile(signed, [0.05, 0.95], weights=weights, method="inverted_cdf")
    return max(-low, 0), max(high, 0)


def show(rows, fitted_to):
    low, high = ends(rows, *allowance(fitted_to))
    shares = (rows.error.abs() <= rows.margin).mean(), rows.error.between(low, high).mean()
    ratio, width = np.exp([rows.error.median(), (high - low).median()])
    name = rows.source.iloc[0].partition(",")[0]
    row(name, len(rows), f"{ratio:.2f}", *(f"{share:.0%}" for share in shares), f"{width:.1f}")
    return shares


def main():
    sources = [pairs for _, pairs in published().groupby("source")]
    sources += [swept(name, *about) for name, about in SWEEPS.items()] + list(map(traced, TRACES))
    every = pd.concat(map(scored, sources), ignore_index=True)
    ours, others = every[every.is_bundled], every[~every.is_bundled]
    columns = ["pairs", "measured / predicted", "covered without it", "covered", "high / low"]
    header("on a bundled GPU", *columns)
    shares = [show(rows, ours[ours.source != name]) for name, rows in ours.groupby("source")]
    row("mean of the sources", "", "", *(f"{share:.0%}" for share in np.mean(shares, axis=0)), "")
    header("on another GPU, by the nearest profile", *columns)
    for _, rows in others.groupby("source"):
        show(rows, ours)
    print("\nFrom all sources: OTHER_LIBRARY = ({:.2f}, {:.2f})".format(*allowance(ours)))


if __name__ == "__main__":
    main()
