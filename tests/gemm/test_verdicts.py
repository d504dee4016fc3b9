"""Evidence before a verdict: proofs, rivals, bounds, layouts and regimes."""

import numpy as np
import pandas as pd
import pytest
import simulate_faults as faults
import simulate_gemm as simulate
from samples import FIXTURES, analysed, assert_finding, h200, keys

import analysis_utils as au
from analysis_utils import gemm
from analysis_utils.gemm import kernel_names
from analysis_utils.gemm.model import hardware, proofs
from analysis_utils.gemm.model.proofs import Noise
from analysis_utils.gemm.report import phrases
from analysis_utils.gemm.shapes import CAUSES

pytestmark = pytest.mark.slow


def case(name):
    return analysed(next((FIXTURES / "causes").glob(f"{name}.*")))


def analyse(table):
    return au.analyse(au.Run("gemm", table))


def summary_of(table):
    return analyse(table).summary


def sizes(analysis, name):
    return sorted(dip[name] for dip in analysis.summary["dips"])


@pytest.mark.parametrize(
    ("name", "size", "expected"),
    [
        ("small_m_cliff", "m", [1, 2, 4]),
        ("three_shapes", "n", [4096]),
        ("slow_powers_of_two", "n", [4096, 6144]),
        ("dips_at_aligned_k", "k", [128, 256, 384]),
        ("steps_of_128", "n", [2432, 2688]),
        ("launch_bound", "n", []),
        ("rising_curve", "n", []),
    ],
)
def test_the_dips_of_small_tables(name, size, expected):
    assert sizes(case(name), size) == expected
    assert not faults.unrivalled_causes(case(name).summary)


@pytest.mark.parametrize(
    ("name", "key", "rival"),
    [
        ("throttled", "kernel_switch", "throttling"),
        ("periodic_slowdown", "kernel_switch", "throttling"),
        ("cache_cliff", "kernel_switch", "cache"),
        ("slow_powers_of_two", "unexplained_dips", "stride"),
    ],
)
def test_the_first_finding_names_the_rival_and_what_settles_it(name, key, rival):
    summary = case(name).summary
    assert all(rival in dip["rivals"] for dip in summary["dips"]) and summary["dips"]
    first = assert_finding(case(name), key, at=0)
    assert rival in first.numbers["rivals"] and phrases.rival_names([rival])[0] in first.title
    assert phrases._MEASUREMENTS[rival] in first.detail
    assert not faults.unrivalled_causes(summary)


def test_shuffling_rules_out_throttling():
    for shuffled in (False, True):
        table = faults.with_cause("kernel_switch", np.random.default_rng(3), shuffled)
        dips = [dip for dip in summary_of(table)["dips"] if dip["cause"] == "kernel_switch"]
        assert {"throttling" in dip["rivals"] for dip in dips} == {not shuffled}


@pytest.mark.parametrize("fault", faults.FAULTS)
def test_a_fault_of_the_timing_gets_no_cause_without_a_rival(fault):
    for seed in range(2):
        table = faults.without_cause(fault, np.random.default_rng(seed), shuffled=seed == 1)
        assert not faults.unrivalled_causes(summary_of(table))


def test_three_rows_prove_a_dip_and_its_remedy():
    (dip,) = case("three_shapes").summary["dips"]
    assert dip["instead"] == {"m": 4096, "n": 4097, "k": 16, "speedup": pytest.approx(4.145, 1e-3)}
    advice = au.advise(case("three_shapes").model, "4096x4096x16")
    assert_finding(advice, "change_size", at=0, m=4096, n=4097, k=16)


def test_two_sizes_that_must_grow_together():
    table = pd.DataFrame({"m": [1000, 2000, 2100], "n": [1000, 2000, 2100], "k": 512})
    model = gemm.fit(table.assign(seconds=[1e-4, 9e-4, 4.3e-4]))
    best = au.advise(model, "2000x2000x512").candidates[0]
    assert (best["m"], best["n"]) == (2100, 2100) and best["low"] > 1.5


def test_a_sweep_of_squares_never_pads_one_size_alone():
    side = np.arange(1000, 1130)
    table = simulate.sweep(
        simulate.Gpu(slowdown={1: 3, 2: 2, 4: 2}),
        simulate.shapes(side, side, side),
        np.random.default_rng(0),
    )
    candidates = au.advise(gemm.fit(table), "1025x1025x1025").candidates
    assert candidates and all(c["m"] == c["n"] == c["k"] for c in candidates)


@pytest.mark.parametrize("seed", range(5))
def test_the_search_for_a_larger_faster_shape_misses_none(seed):
    rng = np.random.default_rng(seed)
    shapes, seconds = rng.integers(1, 9, (700, 4)).astype(float), rng.lognormal(size=700)
    found = proofs.search(shapes, seconds, shapes, seconds, Noise(0.0, "repeats"))
    for own, position in zip(shapes, found, strict=True):
        contains = (shapes >= own).all(axis=1) & (shapes > own).any(axis=1)
        assert (position >= 0) == contains.any()
        assert position < 0 or (contains[position] and seconds[position] == seconds[contains].min())


def test_launch_bound_shapes_are_said_to_be_so():
    analysis = case("launch_bound")
    (bound,) = analysis.summary["bounds"]
    assert bound["bound"] == "launch" and bound["shapes"] >= 17
    assert analysis.summary["hardware"]["candidates"] == []
    assert au.advise(analysis.model, "272x272x272").candidates == []


def test_a_plateau_of_memory_is_no_long_launch():
    assert analysed("corpus/gemm/ksweep_low_a100.out").model.hardware.overhead_seconds is None


def test_pasted_rows_count_once():
    twice = case("rows_twice")
    once = summary_of(twice.run.table.drop_duplicates(["n", "seconds"]))
    assert twice.summary["noise"] == once["noise"] == pytest.approx(0.043, abs=0.002)
    assert twice.summary["dips"] == once["dips"]
    assert any("pasted again" in note for note in twice.run.notes)


@pytest.mark.parametrize(
    ("name", "tile", "sms"), [("cutlass3_names", (256, 128), 132), ("256_units", (256, 256), 256)]
)
def test_the_hardware(name, tile, sms):
    assert (case(name).model.hardware.tile, case(name).model.hardware.sms) == (tile, sms)


@pytest.mark.parametrize(
    ("kernel", "tile"),
    [
        ("cutlass3x_sm90_tensorop_s64x128x16gemm_f16_f16_f32_f16_256x128x64_1x1x1", (256, 128)),
        ("cutlass_80_tensorop_f16_s16816gemm_relu_f16_64x256_32x4_nn_align8", (64, 256)),
        ("ampere_sgemm_64x32_sliced1x4_tn", (64, 32)),
        ("nvjet_sm90_tst_192x176_64x4_2x1_v_bz_coopB_TNN", (192, 176)),
        ("sm90_xmma_gemm_bf16bf16_f32_tn_n_tilesize128x256x64_warpgroupsize2x1x1", (128, 256)),
        ("Cijk_Alik_Bljk_BBS_BH_MT256x224x64_MI16x16x1_SN", (256, 224)),
        ("gemv2T_kernel_val", None),
    ],
)
def test_tiles_in_kernel_names(kernel, tile):
    assert kernel_names.written_tile(kernel) == tile


@pytest.mark.parametrize(
    ("device", "stated", "expected"),
    [
        ("NVIDIA H100 80GB HBM3", "", (132, "device")),
        ("NVIDIA H100 PCIe", "", (114, "device")),
        ("Tesla P4", "", (20, "device")),
        ("NVIDIA H100", "", None),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", "", None),
        ("NVIDIA A100-SXM4-40GB", "98", (98, "file")),
    ],
)
def test_sm_counts_that_a_file_states(device, stated, expected):
    assert hardware.stated_sms(pd.DataFrame({"device": [device], "sms": stated})) == expected


def test_only_contiguous_sizes_are_called_misaligned():
    odd_m, odd_n = case("column_major_odd_m"), case("column_major_odd_n")
    assert_finding(odd_m, "alignment_unknown", has_misaligned_shapes=True)
    assert keys(odd_m)[0] == "cannot_tell" and "misaligned m" in odd_m.unjudged[0].what
    assert keys(odd_n) == ["no_dip", "alignment_unknown", "hardware"]
    assert_finding(odd_n, "alignment_unknown", has_misaligned_shapes=False)


def test_the_layout_is_inferred_or_taken_as_stated():
    shapes = simulate.shapes(k=np.arange(1024, 1154))
    table = simulate.sweep(simulate.Gpu(slowdown={1: 2, 2: 2}), shapes, np.random.default_rng(0))
    assert summary_of(table)["contiguous"] == [
        {"series": "gemm", "sizes": ["k"], "source": "timings"}
    ]
    asked = pd.DataFrame({"m": 4096, "n": 4096, "k": 1101, "contiguous": ["kkn", "mnm"]})
    slow, fast = gemm.fit(table.assign(contiguous="kkn")).predict(asked).seconds
    assert slow > 1.5 * fast
    # Timings that contradict the label are not hidden behind it.
    analysis = analyse(table.assign(contiguous="mnm"))
    assert_finding(analysis, "misalignment", at=0, dimensions=["k"], contradicts_layout=True)
    with pytest.raises(au.InputError, match="contiguous names a size of A"):
        gemm.fit(table.assign(contiguous="nnn"))


def test_a_short_sweep_does_not_stop_at_a_multiple_of_two():
    gpu, shapes = simulate.Gpu(slowdown={1: 3, 2: 2, 4: 2}), simulate.shapes(n=range(1024, 1064))
    analysis = au.analyse(au.Run("gemm", simulate.sweep(gpu, shapes, np.random.default_rng(0))))
    assert analysis.conclusions[0].numbers["sufficient"] == 8
    assert {dip["cause"] for dip in analysis.summary["dips"]} <= {"alignment", "tile", "wave"}


def test_a_class_that_loses_more_in_one_range_still_owes_it_to_alignment():
    table = simulate.shapes(k=np.arange(1024, 3072, 4))
    slowdown = np.where(table.k % 8, np.where(table.k < 1400, 1.7, 1.2), 1)
    table = simulate.measure(table, 1e-7 * table.k * slowdown, np.random.default_rng(0))
    assert set(gemm.fit(table).explain(table).cause[table.k % 8 > 0]) == {"alignment"}


def test_what_remains_beyond_a_multiple_of_eight_is_said():
    analysis, loss = analysed(h200("head_size")), pytest.approx(0.12, abs=0.005)
    assert_finding(analysis, "misalignment", at=0, remaining_loss=loss, remains_until=64)


@pytest.mark.parametrize(
    "run", ["cutlass-sweep", "h200-vocabulary", h200("head_size"), "corpus/gemm/3d_plot3.out"]
)
def test_the_headline_and_explain_agree(run):
    analysis = analysed(run)
    table = analysis.run.table
    explained = analysis.model.explain(table)
    np.testing.assert_allclose(explained[CAUSES].sum(axis=1), explained.loss, atol=1e-9)
    effects = analysis.model.effects.query("material")
    assert len(effects) >= 2
    for row in effects.itertuples():
        own = (table.op == row.op) & (np.gcd(table[row.dimension], 64) == row.alignment)
        assert explained.alignment[own].mean() == pytest.approx(-row.effect, abs=0.05)


def test_the_seed_has_a_slow_regime_in_its_two_longest_k():
    regimes = {own["op"]: own for own in analysed("cutlass-sweep").summary["regimes"]}
    assert set(regimes) == {"mlp_h_to_4h", "attention_key_value_query_transform"}
    for own in regimes.values():
        assert (own["dimension"], own["rival"]) == ("k", "cache")
        assert 56_800 < own["low"] < own["onset"] < own["high"] < 90_000
        assert own["slow_tflops"] < 0.8 * own["fast_tflops"]


def test_the_onset_of_a_planted_regime_is_covered():
    covered = 0
    for seed in range(6):
        rng = np.random.default_rng(seed)
        table = simulate.shapes(k=rng.permutation(np.arange(8192, 40_000, 64)))
        is_slow = rng.random(len(table)) < 1 / (1 + (30_000 / table.k) ** 8)
        seconds = simulate.Gpu().seconds(table) * np.where(is_slow, 1.5, 1)
        (found,) = summary_of(simulate.measure(table, seconds, rng))["regimes"]
        covered += found["low"] <= 30_000 <= found["high"]
    assert covered >= 5


def test_public_sweeps_that_invite_a_wrong_cause():
    waves = analysed("corpus/sweeps/basicGemmKSweep.out").summary
    assert [step["cause"] for step in waves["steps"] if step["before"] == 10368] == ["wave"]
    batches = analysed("corpus/sweeps/A100b_and_outer_dim_sweep.out").summary["dips"]
    assert {(2, 8192), (32, 4096)} <= {(dip["batch"], dip["m"]) for dip in batches}
    in_steps_of_8 = analysed("corpus/sweeps/mmOutput.txt")
    assert_finding(in_steps_of_8, "small_alignment_loss", among_multiples_of=8)


def test_padding_cannot_make_a_shape_slower_than_a_larger_one():
    table = analysed("corpus/tables/h100_vllm_0.24.0.parquet").summary
    steps = [s for s in table["boundaries"] if s["series"] == "gemm (fp8)" and s["before"] == 256]
    assert [step["cause"] for step in steps] == ["kernel_switch"]
    dips = [d for d in table["dips"] if d["series"] == "gemm (fp8)" and d["m"] == 257]
    assert dips and not [d for d in dips if d["cause"] == "tile" and d["instead"]]


def test_a_size_just_past_an_aligned_one():
    table = pd.DataFrame(
        {"m": 4096, "n": 4096, "k": [4096, 4097, 4099], "seconds": [2e-4, 1e-3, 1e-3]}
    )
    assert [dip["cause"] for dip in summary_of(table)["dips"]] == ["alignment"] * 2
    # In n, one more wave could cost this much.
    table = table.assign(n=table.k, k=4096, seconds=[2e-4, 3e-4, 3e-4])
    assert not faults.unrivalled_causes(summary_of(table))
    assert keys(analyse(table))[:2] == ["unexplained_dips", "alignment_unknown"]


def test_padding_within_a_slow_tile_is_not_promised_a_gain():
    microseconds = {64: 14, 128: 17, 256: 24, 257: 40, 512: 36}
    table = pd.DataFrame({"m": microseconds.keys(), "n": 4096, "k": 4096})
    model = gemm.fit(table.assign(seconds=np.array([*microseconds.values()]) * 1e-6))
    assert all(c["m"] == 512 for c in au.advise(model, "257x4096x4096").candidates)


def fine_grid(step, count, of_n, of_k):
    steps = step * np.arange(count)
    grid = pd.DataFrame({"n": 4096 + steps}).merge(pd.DataFrame({"k": 2048 + steps}), how="cross")
    speed = 200 * (1 - of_n * (grid.n % 8 > 0)) * (1 - of_k * (grid.k % 8 > 0))
    noise = np.random.default_rng(0).lognormal(0, 0.005, len(grid))
    return au.analyse(au.load(grid.assign(m=4096, tflops=speed * noise))), (speed < 200).sum()


@pytest.mark.parametrize("count", [16, 24])
def test_a_loss_against_two_aligned_sizes_is_neither_certain_nor_denied(count):
    analysis, _ = fine_grid(1, count, 0.4, 0.2)
    assert_finding(analysis, "alignment_unconfirmed", effect=pytest.approx(-0.4, abs=0.02))
    assert "no_alignment_loss" not in keys(analysis)


@pytest.mark.parametrize(("step", "count"), [(4, 32), (2, 16), (1, 40)])
@pytest.mark.parametrize(("of_n", "of_k"), [(0.4, 0.2), (0.4, 0), (0, 0.4)])
def test_each_size_of_a_fine_grid_gets_its_own_loss(step, count, of_n, of_k):
    analysis, slow_rows = fine_grid(step, count, of_n, of_k)
    found = [f.numbers for f in analysis.conclusions if f.key == "misalignment"]
    planted = {name: loss for name, loss in {"n": of_n, "k": of_k}.items() if loss}
    assert {f["dimension"]: -f["effect"] for f in found} == pytest.approx(planted, abs=0.02)
    assert len(analysis.dips) == pytest.approx(slow_rows, rel=0.02)
    assert "multiple of 8" in analysis.change.html()
