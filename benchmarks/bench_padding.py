"""Padding inside each call: its predicted gains, against an A100's timings with the copies."""

import numpy as np
import pandas as pd
import statsmodels.formula.api as smf
from measuring import SHARED, header, row

from analysis_utils import gemm
from analysis_utils.advice import copies
from analysis_utils.gemm import settings
from analysis_utils.gemm.sizing import calls
from analysis_utils.gemm.sizing.prices import ProfilePrices

TIMINGS = SHARED / "corpus" / "scattered" / "padded_with_copies_a100.csv"


def copies_of(shape):
    """The source pads each operand once for each of its sizes that changes, and cuts nothing."""
    grows = {name: getattr(shape, name) != getattr(shape, f"new_{name}") for name in "mnk"}
    return [
        (shape.new_m * shape.new_k, grows["m"] + grows["k"]),
        (shape.new_n * shape.new_k, grows["n"] + grows["k"]),
    ]


def main():
    prices, rows = ProfilePrices(gemm.profile("a100")), pd.read_csv(TIMINGS)
    shapes = calls.table(rows.assign(batch=1, dtype="bfloat16"))
    before = prices.price(shapes)
    after = prices.price(shapes.assign(m=rows.new_m, n=rows.new_n, k=rows.new_k))
    made = list(map(copies_of, rows.itertuples()))
    rows["launches"] = [sum(times for _, times in own) for own in made]
    rows["one_pass"] = [sum(2 * n * times for n, times in own) / prices.bandwidth for own in made]
    rows["extra"] = rows.after_ms / 1e3 - after.seconds

    is_held_out = np.random.default_rng(0).random(len(rows)) < 0.5
    print(f"In use: {settings.COPY_PASSES} passes, and {1e6 * settings.COPY_LAUNCH:.0f} µs.")
    seen = rows[~is_held_out]
    fit = smf.wls("extra ~ 0 + one_pass + launches", seen, weights=seen.after_ms**-2).fit()
    settings.COPY_PASSES, settings.COPY_LAUNCH = fit.params.one_pass, fit.params.launches
    print(f"On half the rows: {fit.params.one_pass:.1f} and {1e6 * fit.params.launches:.0f} µs.")

    copying = pd.Series([copies.copy_seconds(own, prices.bandwidth) for own in made])
    gains = copies.predicted_gains(before, after, rows.index.to_series(), copying)
    rows["saved"] = (rows.before_ms - rows.after_ms) / 1e3
    rows["is_padded"] = copies.is_promising(gains) & (gains.risk <= settings.MOST_RISK)
    rows["is_inside"] = rows.saved.between(gains.low, gains.high)
    header(
        "held-out shapes",
        "rows",
        "slower if all are padded",
        "padded",
        "of those, slower",
        "of the possible saving",
        "inside the interval",
    )
    held_out = rows[is_held_out]
    for name, part in {"all": held_out, "under 10 ms": held_out[held_out.before_ms < 10]}.items():
        padded = part[part.is_padded]
        shares = [
            (part.saved < 0).mean(),
            part.is_padded.mean(),
            (padded.saved < 0).mean(),
            padded.saved.sum() / part.saved.clip(lower=0).sum(),
            part.is_inside.mean(),
        ]
        row(name, len(part), *(f"{share:.1%}" for share in shares))


if __name__ == "__main__" and TIMINGS.exists():
    main()
