"""Bundled and saved profiles."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import simulate_gemm as simulate
from click.testing import CliRunner
from samples import analysed, assert_finding, keys

import analysis_utils as au
from analysis_utils import gemm
from analysis_utils.cli import main
from analysis_utils.gemm.model import profile_fitting, profiles, surfaces

GPUS = ["a100", "b200", "b300", "h100", "h200", "l40s", "rtx-pro-6000"]


def shapes(**sizes):
    return pd.DataFrame({"m": 8192, "n": 4096, "k": 4096} | sizes)


def test_the_bundled_gpus_are_small_and_credited():
    listed = gemm.profiles().set_index("name")
    assert listed.index.tolist() == GPUS and listed.source.str.contains("aiconfigurator").all()
    assert listed.index[~listed.borrowed.str.contains("misalignment")].tolist() == ["a100", "h200"]
    assert "nvfp4" in listed["dtypes"]["b200"]
    assert max(path.stat().st_size for path in profiles.FOLDER.iterdir()) < 200_000


@pytest.mark.slow
@pytest.mark.parametrize("name", GPUS)
def test_any_shape_gets_a_possible_time_and_an_interval(name):
    rng, profile = np.random.default_rng(0), gemm.profile(name)
    asked = pd.DataFrame(np.exp(rng.uniform(0, 12.5, (3000, 3))).astype(int), columns=[*"mnk"])
    asked["batch"], asked["dtype"] = (
        rng.choice([1, 1, 8, 512], 3000),
        rng.choice(profile.dtypes, 3000),
    )
    asked["contiguous"] = rng.choice(["kkn", "knn", "mnn", "mkm"], 3000)
    found = profile.predict(asked.set_axis(asked.index[::-1]))
    assert found.index[0] == 2999
    assert ((found.low > 0) & (found.low < found.tflops) & (found.tflops < found.high)).all()
    assert found.seconds.min() > 5e-7 and found.tflops.max() < 20_000


def test_the_vocabulary_on_an_h200():
    asked = shapes(n=[50257, 50264], k=768)
    slow, fast = gemm.profile("h200").predict(asked).seconds
    assert slow == pytest.approx(6648e-6, rel=0.1) and fast == pytest.approx(898e-6, rel=0.15)
    best = au.advise(shape="8192x50257x768", gpu="h200").candidates[0]
    assert best["n"] % 8 == 0 and best["low"] < 6648 / 898 < best["high"]


def test_only_contiguous_sizes_cost_time():
    asked = shapes(m=[8200, 8201, 8201], contiguous=["kkn", "kkn", "mnn"])
    aligned, free, slow = gemm.profile("h100").predict(asked).seconds
    assert free == pytest.approx(aligned, rel=0.02) and slow > 3 * aligned


def test_what_is_borrowed_is_said_and_less_sure():
    def width(name):
        found = gemm.profile(name).predict(shapes(n=[4097]))
        return np.log(found.high / found.low)[0]

    assert width("h200") < width("h100") < width("b200")
    source = assert_finding(au.advise(shape="64x4097x64", gpu="b200"), "predicted", profile="b200")
    assert "borrowed from the H200" in source.detail


def test_data_types():
    found = gemm.profile("H100").predict(shapes(dtype=["bf16", "fp16", "float8_e4m3fn", "fp8"]))
    assert found.seconds[0] == found.seconds[1] > found.seconds[2] == found.seconds[3]
    with pytest.raises(au.InputError, match=r"no dtype fp8\. Choose bfloat16"):
        gemm.profile("a100").predict(shapes(dtype=["fp8"]))


def test_an_unknown_gpu_gets_the_known_ones():
    with pytest.raises(au.InputError, match=r"a100, b200, .* or rtx-pro-6000"):
        gemm.profile("v100")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("profile") / "mine.json"
    CliRunner().invoke(main, ["fit", "h200-vocabulary", "-o", str(path)], catch_exceptions=False)
    return path


def test_a_sweep_becomes_a_profile(saved):
    table = analysed("h200-vocabulary").run.table
    found = gemm.profile(saved).predict(table)
    assert (found.tflops / table.tflops - 1).abs().median() < 0.01
    assert table.tflops.between(found.low, found.high).mean() > 0.8 and not found.outside.any()
    assert au.advise(shape="8192x50257x768", gpu=saved).candidates[0]["speedup"] > 7
    assert keys(au.advise(shape="512x1001x4096", gpu=saved))[0] == "not_covered"


def test_a_saved_model_keeps_its_operations_tiles_and_waves(tmp_path):
    rng, sizes = np.random.default_rng(0), np.arange(1024, 8192, 32)
    gpus = {"fast": simulate.Gpu(), "slow": simulate.Gpu(peak_tflops=200)}
    each = (simulate.sweep(gpu, simulate.shapes(n=sizes, op=op), rng) for op, gpu in gpus.items())
    gemm.fit(pd.concat(each, ignore_index=True)).save(tmp_path / "two.json")
    for op, gpu in gpus.items():
        unseen = simulate.shapes(n=sizes[:-1] + 16, op=op)
        found = gemm.profile(tmp_path / "two.json").predict(unseen)
        assert np.quantile(np.abs(found.seconds / gpu.seconds(unseen) - 1), 0.9) < 0.02


@pytest.mark.parametrize("size", ["n", "k"])
def test_a_profile_follows_a_kernel_that_is_slow_for_some_sizes_only(tmp_path, size):
    """Simulated: odd sizes take six times as long up to 170, and no longer from there on."""
    sizes = {"batch": 512, "m": 2048, "n": 2048, "k": 2048, size: np.arange(64, 256)}
    table = simulate.sweep(simulate.Gpu(), simulate.shapes(**sizes), np.random.default_rng(0))
    slowdown = np.where((table[size] % 2 == 1) & (table[size] < 170), 6, 1)
    table = table.assign(seconds=table.seconds * slowdown, tflops=table.tflops / slowdown)
    check = gemm.fit(table).save(tmp_path / "mine.json")
    errors = (gemm.profile(tmp_path / "mine.json").predict(table).seconds / table.seconds - 1).abs()
    assert errors.median() < 0.01 and errors.max() < 0.1 and not check.far_off
    assert check.median_error == pytest.approx(errors.median(), abs=1e-6)


def test_the_intervals_of_a_saved_profile_hold_its_errors(tmp_path):
    """Each shape's repeats scatter by its own amount, so the usual noise is too small for some."""
    rng, sizes = np.random.default_rng(0), np.repeat([1024, 2048, 4096, 8192], 40)
    scatter = np.where(sizes == 8192, 0.04, 0.002) * rng.standard_normal(len(sizes))
    table = shapes(n=sizes).assign(tflops=200 * np.exp(scatter))
    check = gemm.fit(table).save(tmp_path / "mine.json")
    found = gemm.profile(tmp_path / "mine.json").predict(table)
    assert table.tflops.between(found.low, found.high).mean() == check.coverage >= 0.9


def test_fit_tells_the_error_and_the_shapes_that_are_missed(tmp_path):
    table = shapes(n=np.arange(1024, 8192, 128)).assign(tflops=200.0)
    table.loc[20, "tflops"] = 100
    check = gemm.fit(table).save(tmp_path / "mine.json")
    assert check.far_off == {"gemm": 1} and check.median_error < 0.01
    table.to_csv(path := tmp_path / "sweep.csv", index=False)
    result = CliRunner().invoke(main, ["fit", str(path), "-o", str(tmp_path / "mine.json")])
    assert repr(check) in result.stderr and not result.stdout


@pytest.mark.parametrize("rows", [1, 3, 12])
def test_a_few_rows_can_be_saved(tmp_path, rows):
    table = shapes(n=1024 * np.arange(1, rows + 1)).assign(tflops=200.0)
    gemm.fit(table).save(tmp_path / "few.json")
    assert gemm.profile(tmp_path / "few.json").predict(table).tflops.to_numpy() == pytest.approx(
        200, 0.05
    )


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda text: text[: len(text) // 2], "truncated"),
        (lambda text: text.replace('"launch":-', '"launch":', 1), "damaged"),
        (lambda text: text.replace('"checksum"', '"other"'), "damaged"),
        (lambda text: text.replace('"format_version":2', '"format_version":3'), "newer release"),
        (lambda text: json.dumps({"hidden_size": 8}), "not a GEMM profile"),
    ],
)
def test_a_bad_profile(saved, write, spoil, message):
    with pytest.raises(au.InputError, match=message):
        gemm.profile(write(spoil(saved.read_text())))


def test_a_profile_that_was_only_laid_out_anew_opens(saved, write):
    text = json.dumps(json.loads(saved.read_text()), indent=2, sort_keys=True)
    assert gemm.profile(write(text)).dtypes == ["bfloat16"]


@pytest.mark.parametrize("seed", range(3))
def test_a_surface_recovers_a_plane_despite_outliers(seed):
    rng = np.random.default_rng(seed)
    features = {name: rng.uniform(0, 10, 3000) for name in "mn"}
    plane = 0.02 * features["m"] - 0.03 * features["n"]
    blank = profile_fitting.blank_surface(features, m=5, n=4)
    found = profile_fitting.fit_surfaces([blank], features, plane + 0.5 * (rng.random(3000) < 0.03))
    assert np.abs(surfaces.total(found, features) - plane).max() < 0.01


def test_advice_for_a_gpu_loads_no_statistics():
    code = (
        "import sys, analysis_utils as au; au.advise(gpu='h100', config={'model_type': 'gpt2'}); "
        "print([m for m in ('scipy', 'statsmodels', 'matplotlib') if m in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_a_profile_of_three_rows_keeps_their_proof(tmp_path):
    gemm.fit(shapes(n=[4095, 4096, 4097], seconds=[1.2e-3, 7.4e-3, 1.8e-3])).save(
        tmp_path / "3.json"
    )
    best = au.advise(shape="8192x4096x4096", gpu=tmp_path / "3.json").candidates[0]
    assert best["n"] == 4097 and best["speedup"] == pytest.approx(7.4 / 1.8, rel=0.05)


def test_a_gpu_by_its_full_name():
    for row in gemm.profiles().itertuples():
        assert gemm.profile(row.device).name == row.name
    with pytest.raises(au.InputError, match="known GPU"):
        gemm.profile("NVIDIA H100 PCIe")
