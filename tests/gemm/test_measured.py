"""What the analysis must find in real measurements."""

import pandas as pd
import pytest
from samples import analysed, assert_finding, h200

from analysis_utils import gemm

pytestmark = pytest.mark.slow

either_way = pytest.mark.parametrize("without", [(), ("kernel", "grid")], ids=["named", "bare"])


def public(name, without=()):
    return analysed(f"corpus/gemm/{name}", without)


def effects(analysis, dimension, op=None):
    rows = analysis.summary["alignment"]
    chosen = [r for r in rows if r["dimension"] == dimension and op in (None, r["op"])]
    return {row["alignment"]: row["effect"] for row in chosen}


def steps(analysis, cause):
    return [(s["before"], s["after"]) for s in analysis.summary["steps"] if s["cause"] == cause]


def test_seed_alignment():
    seed = analysed("cutlass-sweep")
    expected = {2: -0.26, 4: -0.12, 8: -0.02, 16: -0.01, 32: -0.01}
    assert effects(seed, "k", "attention_prob_times_values") == pytest.approx(expected, abs=0.01)
    assert effects(seed, "n", "attention_key_query_prob")[2] == pytest.approx(-0.04, abs=0.01)


def test_seed_hardware():
    hardware = analysed("cutlass-sweep").summary["hardware"]
    assert (hardware["tile"], hardware["sms"]) == ([256, 128], 108)
    assert hardware["overhead_seconds"] == pytest.approx(1.1e-3, rel=0.06)


def test_seed_causes():
    rows = analysed("cutlass-sweep").rows
    values, scores = (
        rows[rows.op == f"attention_{op}"] for op in ("prob_times_values", "key_query_prob")
    )
    assert set(values.cause[values.align_k == 2]) == {"alignment"}
    assert set(scores.cause[(scores.n > 256) & (scores.n % 128).between(1, 16)]) == {"tile"}
    linear = rows[rows.batch == 1]
    assert set(linear.cause.dropna()) == {"not_reproducible", "unexplained"}
    fastest = linear.groupby(["op", "n"]).tflops.transform("max")
    assert set(linear.cause[linear.tflops < 0.9 * fastest]) == {"not_reproducible"}


@pytest.mark.parametrize(("hidden", "limit"), [("rank % 5 == 0", 0.0065), ("rank > 267", 0.014)])
def test_seed_prediction(hidden, limit):
    table = analysed("cutlass-sweep").run.table
    is_hidden = table.assign(rank=table.hidden_size.astype(int).rank(method="dense")).eval(hidden)
    predicted = gemm.fit(table[~is_hidden]).predict(table[is_hidden])
    assert (predicted.tflops / table.tflops[is_hidden] - 1).abs().median() <= limit


@either_way
def test_the_vocabulary_of_gpt2(without):
    analysis = analysed("h200-vocabulary", without)
    slow, fast = analysis.model.predict(
        pd.DataFrame({"m": 8192, "n": [50257, 50264], "k": 768})
    ).seconds
    assert 7 < slow / fast < 8
    assert set(analysis.rows.cause[analysis.rows.n % 8 > 0]) == {"alignment"}
    assert_finding(analysis, "misalignment", at=0, sufficient=8, element_bytes=2)


@either_way
@pytest.mark.parametrize(
    ("name", "dimension", "enough", "odd"),
    [
        ("n_steps", "n", 8, -0.87),
        ("k_steps", "k", 8, -0.85),
        ("k_steps_tf32", "k", 4, -0.71),
        ("head_size", "k", 8, -0.79),
    ],
)
def test_h200_alignment(name, dimension, enough, odd, without):
    analysis = analysed(h200(name), without)
    assert effects(analysis, dimension)[1] == pytest.approx(odd, abs=0.02)
    assert_finding(analysis, "misalignment", at=0, sufficient=enough, element_bytes=16 / enough)
    assert set(analysis.rows.cause[analysis.rows[dimension] % enough > 0]) == {"alignment"}
    assert analysis.model.hardware.tile is None
    assert analysis.model.hardware.sms == (None if without else 132)


@either_way
def test_h200_wave(without):
    assert (4222, 4226) in steps(analysed(h200("n_steps"), without), "wave")


@either_way
@pytest.mark.parametrize("name", ["m_steps", "n_waves"])
def test_h200_noise_is_no_cause(name, without):
    analysis = analysed(h200(name), without)
    assert analysis.model.noise == pytest.approx(0.03, abs=0.01)
    assert analysis.model.hardware.tile is None
    assert not {"alignment", "tile"} & set(analysis.dips.cause)
    # A wave needs the kernel's own tile, whose count must then leave a tenth of the SMs idle.
    for dip in analysis.dips.query("cause == 'wave'").itertuples():
        width, height = map(int, dip.kernel.split("_")[3].split("x"))
        waves = -(-dip.m // height) * -(-dip.n // width) / 132
        assert waves / -(-waves // 1) < 0.9


@pytest.mark.parametrize(
    ("name", "drops"),
    [("ksweep_high_a100.out", {1536, 2304, 3072, 3840, 4608}), ("mmKSweep.txt", {3456, 6912})],
)
def test_a100_waves(name, drops):
    assert public(name).model.hardware.sms == 108
    assert drops <= {before for before, _ in steps(public(name), "wave")}


@pytest.mark.parametrize(
    ("name", "without", "first", "last"),
    [
        ("mmNSweep.txt", (), 4160, 5184),
        ("mm_4nkSweep_b_2048.txt", (), 20608, 22272),
        ("mlp_4h_h_dip_kernels.txt", (), 20608, 22272),
        ("mlp_4h_h_dip_kernels.txt", ("kernel",), 20608, 22272),
    ],
)
def test_kernel_switches(name, without, first, last):
    switched = public(name, without).dips.query("cause == 'kernel_switch'")["size"]
    assert sorted(switched) == list(range(first, last + 1, 64))


@pytest.mark.parametrize(
    ("name", "allowed"),
    [
        ("ksweep_high_mi250x.out", {"unexplained"}),
        ("ksweep_low_mi250x.out", {"tile", "unexplained"}),
        ("mmNSweep.txt", {"kernel_switch", "unexplained"}),
        ("h_13056_repeat.txt", {"not_reproducible"}),
        ("cookbook_transformer.out", set()),
    ],
)
def test_negative_controls(name, allowed):
    analysis = public(name)
    assert set(analysis.dips.cause) <= allowed
    assert (analysis.model.hardware.sms, analysis.model.hardware.tile) == (None, None)


@pytest.mark.parametrize(
    ("name", "dimension", "expected"),
    [
        ("vocab.out", "n", {1: 71 / 256, 2: 176 / 256, 8: 1}),
        ("vocab.out", "k", {1: 73 / 256, 2: 142 / 256, 8: 232 / 256}),
        ("3d_plot3.out", "n", {1: 81 / 197, 4: 131 / 197}),
        ("ksweep_low_a100.out", "n", {2: 0.66, 4: 0.66}),
    ],
)
def test_public_alignment(name, dimension, expected):
    found = effects(public(name), dimension)
    assert {level: 1 + found[level] for level in expected} == pytest.approx(expected, abs=0.02)


def test_a100_tile_step():
    assert (256, 264) in steps(public("ksweep_low_a100.out"), "tile")
