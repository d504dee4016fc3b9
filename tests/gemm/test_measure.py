"""`analysis-utils measure`, for real on the CPU, and what the analysis makes of its order."""

import shlex
import sys
from importlib.util import find_spec

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from samples import assert_finding, keys, shared
from simulate_trace import FALLBACK, Trace

import analysis_utils as au
from analysis_utils.advice import pytorch as package
from analysis_utils.advice.pytorch import plan
from analysis_utils.cli import main
from analysis_utils.gemm.model.profiles import for_device
from analysis_utils.gemm.sizing.words import measure_command

pytestmark = pytest.mark.slow

needs_torch = pytest.mark.skipif(
    not find_spec("torch"), reason="PyTorch is optional: pip install torch"
)
SWEEP = ["--m", "32", "--n", "30:36", "--k", "16:49:32", "--dtype", "float32"]


@pytest.fixture
def output(tmp_path):
    return tmp_path / "sweep.csv"


@pytest.fixture
def measure(output):
    def measure(*arguments):
        arguments = ["measure", "-o", output, "--device", "cpu", *arguments]
        return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)

    return measure


@needs_torch
def test_a_sweep_is_shuffled_and_loads_with_no_option(measure, output):
    assert measure(*SWEEP).exit_code == 0
    table = au.load(output).table
    assert table.value_counts(["n", "k"]).to_dict() == {
        (n, k): 2 for n in range(30, 36) for k in (16, 48)
    }
    assert (
        table.run_order.tolist() == list(range(1, 25)) and not table.n[:12].is_monotonic_increasing
    )
    assert set(table.op + table.dtype + table.contiguous + table.device) == {"gemmfloat32kkncpu"}
    assert pd.read_csv(output).torch.notna().all()


@needs_torch
@pytest.mark.parametrize("contiguous", ["kkn", "knn", "mnn", "mkm"])
@pytest.mark.parametrize(("strides", "bias"), [("", ""), ("12x0x0", "yes")])
def test_what_runs_is_what_the_row_says(tmp_path, contiguous, strides, bias):
    import torch

    from analysis_utils.advice.pytorch.device import Device

    device, shape = Device("cpu"), plan.Shape(3, 5, 6, 7, "bfloat16", contiguous, strides, bias)
    with torch.profiler.profile(record_shapes=True) as profiler:
        device.time(shape)
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    ran = au.load(tmp_path / "trace.json").table
    assert set(ran[list(shape._fields[:-1])].itertuples(index=False, name=None)) == {shape[:-1]}
    assert set(ran.op) == {"baddbmm" if bias else "bmm"}
    assert device.kernel(shape) == {"kernel": "", "grid": ""}


@needs_torch
def test_it_resumes_after_ctrl_c(measure, output, monkeypatch):
    from analysis_utils.advice.pytorch.device import Device

    left, real = iter(range(5)), Device.time

    def interrupted(self, shape):
        if next(left, None) is None:
            raise KeyboardInterrupt
        return real(self, shape)

    with monkeypatch.context() as patch:
        patch.setattr(Device, "time", interrupted)
        result = measure(*SWEEP)
    assert result.exit_code == 130 and "has 5 rows" in result.stderr
    output.write_text((kept := output.read_text()) + "1,32,3")  # and half a row
    assert "5 of those rows" in measure(*SWEEP).stderr
    assert output.read_text().startswith(kept)
    assert set(au.load(output).table.value_counts(["n", "k"])) == {2}


@needs_torch
def test_a_shape_too_large_for_memory_is_noted(measure, output):
    result = measure("--m", "8,1000000000000", "--n", "64", "--k", "64", "--repeats", "1")
    assert "does not fit in memory" in result.stderr
    assert au.load(output).table.m.tolist() == [8]
    assert pd.read_csv(output).skipped.dropna().tolist() == ["does not fit in memory"]


@needs_torch
def test_a_trace_gets_measured_beside_predicted(measure, write, output):
    result = measure(write(Trace().matmul(64, 257, 128, 90, FALLBACK).text()), "--dtype", "fp32")
    _, line = result.stdout.splitlines()
    assert "m=64, n=257, k=128" in line and line.count("×") == 2
    assert "predictions are for the NVIDIA H100" in result.stderr
    assert au.load(output).table.n.nunique() == 2


@needs_torch
def test_other_files_and_devices_are_refused(measure, output):
    output.write_text("mine")
    assert "not as measure wrote it" in measure(*SWEEP).stderr and output.read_text() == "mine"
    output.unlink()
    measure(*SWEEP)
    output.write_text(output.read_text().replace(",cpu,", ",H100,"))
    assert "measured with device H100" in measure(*SWEEP).stderr
    assert "--device" in measure(*SWEEP, "--device", "cuda:99").stderr
    assert "Pass --dtype" in measure(*SWEEP, "--dtype", "int3").stderr


def test_without_pytorch_one_message_says_what_to_install(measure, monkeypatch, output):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.delitem(sys.modules, "analysis_utils.advice.pytorch.device", raising=False)
    monkeypatch.delattr(package, "device", raising=False)
    result = measure(*SWEEP)
    assert (result.exit_code, result.stderr.count("\n")) == (2, 1)
    assert "pip install torch" in result.stderr and not output.exists()


@pytest.mark.parametrize(
    "sizes", ["0", "8:4", "4:8:0", "x", "4,096", "50,257", "50,257:50,304", "1:9999999"]
)
def test_bad_ranges(measure, sizes):
    assert measure("--m", "8", "--k", "8", "--n", sizes).exit_code == 2


def test_the_plan_for_a_sweep_holds_what_is_open():
    run = au.load("h200-vocabulary")
    fixes = plan.of_a_run(run, None).fixes
    assert fixes and all(fix.before.n % 8 and fix.after.n % 8 == 0 for fix in fixes)
    in_order = shuffled_sweep(lambda rows: rows.k.between(2048, 3500), 1).drop(columns="run_order")
    planned = plan.of_a_run(au.load(in_order), "float16")
    assert {shape.dtype for shape in planned.shapes} == {"float16"}
    assert {2048 <= shape.k <= 3500 for shape in planned.shapes} == {True, False}


def shuffled_sweep(is_slow, repeats, seed=0):
    """Simulated, and then sorted by size, as in a spreadsheet."""
    rng, sizes = np.random.default_rng(seed), np.arange(512, 5632, 64)
    k = np.concatenate([rng.permutation(sizes) for _ in range(repeats)])
    rows = pd.DataFrame({"m": 8192, "n": 8192, "k": k, "run_order": np.arange(len(k)) + 1})
    rows["tflops"] = np.where(is_slow(rows), 480, 600) * np.exp(rng.normal(0, 0.005, len(k)))
    return rows.sort_values("k")


@pytest.mark.parametrize("repeats", [1, 2])
@pytest.mark.parametrize("seed", range(3))
def test_the_order_tells_throttling_from_a_kernel_switch(repeats, seed):
    def analysed(is_slow):
        return au.analyse(au.load(shuffled_sweep(is_slow, repeats, seed)))

    hot = analysed(lambda rows: rows.run_order.between(30, 55))
    assert_finding(hot, "slow_period", at=0, loss=pytest.approx(0.2, abs=0.005))
    assert "kernel_switch" not in set(hot.dips.cause)
    switch = analysed(lambda rows: rows.k.between(2048, 3500))
    assert set(switch.dips.cause) == {"kernel_switch"} and not switch.dips.throttling.any()
    assert not switch.period_loss.any()


def test_a_low_clock_keeps_throttling_in_play():
    rows = shuffled_sweep(lambda rows: rows.k.between(2048, 3500), 2)
    analysis = au.analyse(au.load(rows.assign(clock_mhz=np.where(rows.tflops < 550, 1500, 1980))))
    assert analysis.dips.throttling.all()
    assert_finding(analysis, "low_clock", at=0, clock_mhz=1500)


@needs_torch
def test_the_sizes_are_echoed(measure):
    assert (
        "m = 8 and 192; n = 8; k = 8"
        in measure("--m", "8", "--m", "192", "--n", "8", "--k", "8").stderr
    )


@needs_torch
def test_a_file_without_the_last_two_columns_is_resumed(measure, output):
    measure(*SWEEP)
    pd.read_csv(output).iloc[:5, :-2].to_csv(output, index=False)
    assert "5 of those rows" in measure(*SWEEP).stderr and len(au.load(output).table) == 24


@needs_torch
def test_an_old_driver_gets_one_message(measure, monkeypatch):
    import torch

    def refuse(_):
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 11040).")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", refuse)
    result = measure(*SWEEP, "--device", "cuda")
    assert result.exit_code == 2 and "driver on your system is too old" in result.stderr


def test_the_plan_for_a_trace_replays_strides_and_the_bias(write):
    trace = Trace().matmul(4096, 4096, 4096, 900, FALLBACK, op="addmm", stride=4099)
    (fix,) = plan.of_a_run(au.load(write(trace.text())), None).fixes
    assert (fix.before.strides, fix.after.strides, fix.after.bias) == ("4099x0x0", "", "yes")


@needs_torch
def test_predicted_gains_hold_on_this_gpu():
    import torch

    from analysis_utils.advice.pytorch.device import Device

    if not torch.cuda.is_available() or not (gpu := for_device(torch.cuda.get_device_name())):
        pytest.skip("This needs one of the bundled GPUs")
    device, inside = Device("cuda"), []
    for sizes in [(8192, 50257, 768), (4096, 9907, 4096), (4096, 4096, 10922), (2048, 30522, 768)]:
        best = au.advise(gpu=gpu, shape=sizes).candidates[0]
        shapes = [sizes, [best[name] for name in "mnk"]]
        before, after = (device.time(plan.Shape(1, *s, "bfloat16", "kkn"))[0] for s in shapes)
        inside.append(best["low"] <= before / after <= best["high"])
    assert sum(inside) >= 3


def test_advice_from_a_noisy_run_says_so():
    rows = shuffled_sweep(lambda rows: rows.k < 0, 2)
    noisy = rows.assign(tflops=rows.tflops * np.random.default_rng(0).lognormal(0, 0.1, len(rows)))
    calm, loud = (keys(au.advise(au.load(table), "8192x8192x1024")) for table in (rows, noisy))
    assert "noisy_run" not in calm and loud[-1] == "noisy_run"


@needs_torch
@pytest.mark.parametrize("dtype", ["bfloat16", "fp8", "fp8_block"])
@pytest.mark.parametrize("contiguous", ["kkn", "mnn"])
def test_the_commands_that_advice_prints_run(measure, output, dtype, contiguous):
    call = {"batch": 2, "m": 32, "n": 125, "k": 32, "dtype": dtype, "contiguous": contiguous}
    command = shlex.split(measure_command(call | {"new_m": 32, "new_n": 128, "new_k": 32}))
    assert measure(*command[2:-2]).exit_code == 0 and set(pd.read_csv(output).n) == {125, 128}
    assert measure("--m", "32", "--n", "32", "--k", "32", "--dtype", dtype).exit_code == 0


def test_no_command_is_printed_for_what_cannot_be_timed():
    call = {"batch": 1, "dtype": "bfloat16", "contiguous": "kkn"}
    call |= dict.fromkeys(["m", "n", "k", "new_m", "new_n", "new_k"], 8)
    assert measure_command(call)
    assert not measure_command(call | {"dtype": "int8"}) + measure_command(
        call | {"contiguous": "kkk"}
    )


@needs_torch
def test_a_type_that_cannot_be_timed_is_skipped_and_the_rest_is_timed(measure, output, monkeypatch):
    from analysis_utils.advice.pytorch import device

    monkeypatch.setattr(device, "_by_the_clock", lambda call: 1.0)  # its shapes are large
    monkeypatch.setattr(device, "_WARM_UP", 0)
    result = measure(shared("cases/steps/mixed_int8.json"), "--repeats", "1")
    assert result.exit_code == 0 and "int8 cannot be timed" in result.stderr
    assert set(au.load(output).table.dtype) == {"bfloat16"}
