"""The fixes of a trace: their order, their savings, and how they are told."""

import re

import pytest
from samples import analysed, assert_finding, keys
from simulate_rounds import FETCH, Loop, training
from simulate_step import CAUSES, simulated
from simulate_trace import FALLBACK

import analysis_utils as au
from analysis_utils.files.paths import NOTEBOOKS
from analysis_utils.report.export import export

SGEMM = "ampere_sgemm_128x64_tn"


@pytest.fixture
def job(write):
    return lambda loop, **options: au.analyse(au.load(write(loop.text())), **options)


@pytest.mark.parametrize(
    ("name", "first"),
    [
        ("cases/steps/idle_decode.json", ["launching"]),
        ("cases/steps/fp32_h100.json", ["precision"]),
        ("cases/steps/expert_exchange.json", ["communication"]),
        ("corpus/traces/bert_h100.json.gz", ["launching", "shape"]),
        ("corpus/traces/owlv2_h100.json.gz", ["data_loading", "attention", "shape"]),
        ("corpus/traces/training_a100.json.gz", ["communication"]),
        ("corpus/traces/resnet_v100_2021.json.gz", ["launching", "precision"]),
    ],
)
def test_the_largest_cost_comes_first(name, first):
    analysis = analysed(name)
    assert analysis.fixes.cause.tolist()[: len(first)] == first
    assert keys(analysis)[0] == first[0] and "matmuls_fine" not in keys(analysis)
    assert analysis.next_steps[: len(analysis.fixes)] == analysis.fixes.change.tolist()
    assert analysis.fixes.saving.fillna(analysis.fixes.seconds).is_monotonic_decreasing
    assert analysis.headline().name == "step"


@pytest.mark.parametrize("cause", [*CAUSES, None])
def test_a_planted_cause_comes_first(job, cause):
    assert job(simulated(cause, 0)).fixes.cause.tolist()[:1] == ([cause] if cause else [])


def test_every_share_is_of_the_wall_clock():
    analysis = analysed("corpus/traces/training_a100.json.gz")
    text, wall = " ".join(analysis.findings), analysis.summary["job"]["wall_seconds"]
    shares = re.findall(r"([\d.]+) ms \(([\d.]+)% of", text)
    assert len(shares) > 8 and "86.6 ms (19% of" in text and "37%" not in text
    assert all(float(ms) / 10 / wall == pytest.approx(float(p), abs=0.51) for ms, p in shares)


def test_convolutions_are_a_part_of_their_own():
    analysis = analysed("cases/steps/convolutions.json")
    shares = assert_finding(analysis, "breakdown", at=0).numbers["shares"]
    assert shares["convolution"] == pytest.approx(0.93, abs=0.005) and analysis.fixes.empty


def test_gemm_kernels_without_shapes_are_matmuls():
    analysis = analysed("cases/steps/no_shapes.json")
    assert analysis.summary["job"]["unread"] == [
        {"op": "aten::mm", "calls": 6, "seconds": pytest.approx(0.0054)}
    ]
    assert "gemm" not in assert_finding(analysis, "breakdown").detail
    assert analysis.summary["job"]["mfu"] is None


@pytest.mark.parametrize("cause", ["precision", "attention", "data_loading"])
def test_a_trace_without_shapes_still_gets_its_cause(job, cause):
    assert job(simulated(cause, 0, shapes=False)).fixes.cause[0] == cause


def test_misaligned_channels_promise_no_saving(job):
    loop = Loop()
    for channels in (64, 100):
        inputs = {"Input Dims": [[8, 64, 56, 56], [channels, 64, 3, 3]]}
        inputs["Input type"] = ["c10::Half"] * 2
        loop.kernel(5, "sm90_xmma_fprop_implicit_gemm_f16f16", "aten::convolution", **inputs)
    analysis = job(loop)
    found = assert_finding(analysis, "misaligned_channels", channels=[100])
    assert "100 to 104" in found.detail and analysis.fixes.empty


def test_launching_is_never_a_sure_saving():
    analysis = analysed("corpus/traces/bert_h100.json.gz")
    first = analysis.summary["job"]["fixes"][0]
    assert (first["saving"], first["low"], first["high"]) == (None, 0, first["seconds"])
    assert "upper bound" in analysis.findings[0] and "with_stack" in analysis.findings[0]


@pytest.mark.parametrize(("waits", "order"), [(False, [1, 0]), (True, [0, 1])])
def test_faster_kernels_gain_only_what_the_host_waits_for(job, waits, order):
    """With no sync, the loader runs beside the matmul, and would take as long without it."""
    loop = Loop()
    for number in range(5):
        with loop.step(number):
            loop.spend(12 if waits else 42, "get_batch")
            loop.matmul(30, name=SGEMM, dtype="float")
            if waits:
                loop.item()
    loop.item()
    analysis = job(loop)
    assert analysis.fixes.cause.tolist() == [["precision", "data_loading"][i] for i in order]
    assert ("host_bound" in keys(analysis)) != waits


@pytest.mark.parametrize(
    ("device", "code"),
    [("NVIDIA H100 80GB HBM3", "matmul_precision"), ("Tesla T4", "float16"), ("Tesla P100", None)],
)
def test_the_type_to_use_is_one_that_the_gpu_has(job, device, code):
    loop = Loop(device)
    loop.matmul(10, name=SGEMM, dtype="float")
    codes = job(loop).fixes.code.tolist()
    assert code in codes[0] if code else not codes


def test_mfu(job):
    expected = 10 * 2 * 8192 * 8192 * 70 * 64 / 0.040 / 989e12
    assert job(training(loading=30.0)).summary["job"]["mfu"] == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize(("compiles", "saving"), [([0], None), ([0, 1, 2, 3], 0.4)])
def test_compiling_is_a_saving_only_if_it_recurs(job, compiles, saving):
    loop = Loop()
    for number in range(4):
        with loop.step(number):
            loop.spend(100 * (number in compiles), "entire_frame_compile", "cpu_op")
            loop.matmul(10)
            loop.item()
    found = job(loop).summary["job"]
    assert [fix["cause"] for fix in found["fixes"]] == ["compiling"]
    assert found["fixes"][0]["saving"] == (saving and pytest.approx(saving, rel=0.01))
    assert found["steps"]["steady_seconds"] == pytest.approx(0.01, rel=0.01)


def test_a_slow_loader_on_the_cpu_comes_first(job):
    loop = on_the_cpu(training(loading=30.0, waits=False))
    for options in ({}, {"gpu": "h100"}):
        analysis = job(loop, **options)
        assert keys(analysis)[0] == "data_loading" and "GPU waits" not in analysis.findings[0]
        assert analysis.fixes.seconds[0] == pytest.approx(0.12, rel=0.01)


def test_a_saved_table_keeps_its_fixes(job, tmp_path):
    analysis = job(training(loading=30.0))
    analysis.run.save(tmp_path / "tidy.parquet")
    again = au.analyse(au.load(tmp_path / "tidy.parquet"))
    assert again.findings == analysis.findings and again.headline().name == "step"


def test_compare_says_which_cause_shrank(write):
    old, new = (au.load(write(training(ms).text(), f"{ms}.json")) for ms in (30.0, 1.0))
    found = assert_finding(au.compare(old, new), "cause_shrank", at=1, cause="data_loading")
    assert found.numbers["saved"] == pytest.approx(0.029, rel=0.01)
    assert "predicted a saving of 30.0 ms" in found.detail
    assert_finding(au.compare(new, old), "cause_grew", at=1, causes=["data_loading"])


def test_the_page_sets_the_line_to_paste_apart(write, tmp_path, page):
    loop = training(loading=30.0)
    with loop.step(4):
        loop.spend(40, "<img src=x>")
        loop.matmul(20, 50257, FALLBACK)
    export(NOTEBOOKS / "job_trace.ipynb", {"run": str(write(loop.text()))}, tmp_path / "a.html")
    page.goto((tmp_path / "a.html").as_uri())
    assert page.inner_text(".change code").startswith("DataLoader(..., num_workers=")
    assert "Shorten <img src=x>" in page.inner_text("body") and not page.errors


def on_the_cpu(loop):
    loop.events = [e for e in loop.events if e["cat"] not in ("kernel", "cuda_runtime")]
    return loop


def test_predicting_keeps_the_hosts_own_work(job):
    loop = Loop()
    for number in range(3):
        with loop.step(number):
            loop.matmul(1)
            loop.spend(60, "logging")
    assert job(on_the_cpu(loop), gpu="h100").fixes["where"].tolist() == [["logging"]]


@pytest.mark.parametrize("is_measured", [True, False])
def test_convolutions_count_by_their_flops(job, is_measured):
    loop, flops = Loop(), 2 * 64 * 28 * 28 * 512 * 512 * 9
    inputs = {"Input Dims": [[64, 512, 56, 56], [512, 512, 3, 3]], "Input type": ["c10::Half"] * 2}
    inputs["Concrete Inputs"] = ["", "", "", "[2, 2]", "[1, 1]", "[1, 1]", "False", "[0, 0]", "1"]
    loop.kernel(1, "sm90_xmma_fprop_implicit_gemm_f16f16", "aten::convolution", **inputs)
    if is_measured:
        assert job(loop).mfu == pytest.approx(flops / 1e-3 / 989e12)
    else:
        loop.matmul(0.001)
        assert keys(job(on_the_cpu(loop), gpu="h100"))[0] == "cannot_tell"


def test_with_no_profile_the_speed_is_not_cleared(job):
    loop = training(loop=Loop("NVIDIA GeForce RTX 3090"))
    assert keys(job(loop))[0] == "cannot_tell" and "601 TFLOP/s" in job(loop).findings[0]


def test_bfloat16_on_a_gpu_that_has_none(job):
    loop = Loop("Tesla T4")
    loop.matmul(10, name="void magma_sgemmEx_kernel<float, __nv_bfloat16, __nv_bfloat16>(int)")
    assert "torch.float16" in job(loop).fixes.code[0]


def test_host_work_after_a_sync_may_need_its_result(job):
    loop = Loop()
    for number in range(3):
        with loop.step(number):
            loop.matmul(20)
            loop.item()
            loop.spend(4, "Optimizer.step#DeepSpeedCPUAdam.step")
    first = job(loop).summary["job"]["fixes"][0]
    assert first["low"] == 0 and first["change"].startswith("Shorten Optimizer.step#DeepSpeed")


def test_attention_that_fell_back_is_not_told_to_call_what_it_calls(job):
    loop, tensors = Loop(), {"Input Dims": [[8, 16, 4096, 64]] * 3}
    with loop.inside("aten::scaled_dot_product_attention", "cpu_op", **tensors):
        for dims in ([[128, 4096, 64], [128, 64, 4096]], [[128, 4096, 4096], [128, 4096, 64]]):
            inputs = {"Input Dims": dims, "Input type": ["c10::BFloat16"] * 2}
            loop.kernel(10, "nvjet_tst_128x256", "aten::bmm", **inputs)
    assert job(loop).fixes.code[0].startswith("with sdpa_kernel(")


def test_a_fallback_kernel_without_shapes_is_a_fix(job):
    loop = Loop()
    loop.kernel(10, FALLBACK, "aten::mm")
    assert keys(job(loop))[0] == "fallback_kernels"


def test_the_others_waiting_counts_for_the_late_ranks_cause(write):
    for rank, loading in enumerate([0.0, 12.0]):
        loop = Loop()
        for number in range(6):
            with loop.step(number):
                loop.spend(loading, FETCH)
                loop.matmul(10)
                loop.kernel(13 - loading, "ncclDevKernel_AllReduce_Sum_bf16", "c10d::allreduce_")
                loop.item()
        folder = write(loop.text(), f"job/rank{rank}.json").parent
    analysis = au.analyse(au.load(folder))
    assert analysis.findings[0].startswith("Data loading on rank 1") and analysis.stragglers == [1]
    assert analysis.fixes.saving[0] == pytest.approx(2 * 6 * 0.012, rel=0.01)


def test_compare_counts_the_steps_whose_batch_came_late(write):
    late = training([60.0, 0, 0, 0] * 2, steps=range(8))
    old, new = (au.load(write(t.text(), f"{i}.json")) for i, t in enumerate([late, training()]))
    assert au.compare(old, new).summary["step"]["seconds_before"] == pytest.approx(0.025, rel=0.01)


def test_compare_does_not_scale_away_more_work_in_as_many_rounds(write):
    runs = []
    for matmuls in (10, 20):
        loop = Loop()
        for _ in range(5):
            for _ in range(matmuls):
                loop.matmul(1)
            loop.item()
        runs.append(au.load(write(loop.text(), f"{matmuls}.json")))
    assert au.compare(*runs).has_fault


def test_compare_gives_no_verdict_on_the_profilers_own_cost(write):
    slower = training(30.0)
    slower.spend(0.001, "train.py(1): main", "python_function")
    old, new = (
        au.load(write(t.text(), f"{i}.json")) for i, t in enumerate([training(1.0), slower])
    )
    found = au.compare(old, new)
    assert found.is_inconclusive and "with_stack" in found.findings[0]


def test_one_long_kernel_that_is_no_matmul_bars_the_all_clear(job):
    loop = training()
    loop.kernel(15, "indexing_backward_kernel")
    assert keys(job(loop))[0] == "cannot_tell" and "indexing_backward" in job(loop).findings[0]


@pytest.mark.parametrize("compiles", [[1, 4], [0, 1, 2, 3, 4]])
def test_compare_counts_the_steps_that_compile_again(write, compiles):
    loop = Loop()
    for number in range(6):
        with loop.step(number):
            loop.spend(60 * (number in compiles), "entire_frame_compile", "cpu_op")
            loop.matmul(10)
            loop.item()
    old, new = (au.load(write(t.text(), f"{i}.json")) for i, t in enumerate([loop, training()]))
    mean = 0.01 + 0.01 * len(compiles)
    assert au.compare(old, new).summary["step"]["seconds_before"] == pytest.approx(mean, rel=0.01)
    assert au.analyse(old).mfu == pytest.approx(0.01 / mean * 601 / 989, rel=0.01)


def test_a_loader_that_is_only_just_hidden_limits_faster_kernels(job):
    loop = Loop()
    for number in range(10):
        with loop.step(number):
            loop.spend(29.5, FETCH)
            loop.matmul(30, name=SGEMM, dtype="float")
    analysis = job(loop)
    assert keys(analysis)[0] == "host_bound" and "more workers" in repr(analysis.change)
    assert analysis.fixes.saving[0] < 0.01  # of the 0.26 s that tf32 would save


def test_fusion_saves_launches_too(job):
    loop = Loop()
    for _ in range(100):
        loop.kernel(0.01)
        loop.spend(0.04)
    fusion = job(loop).fixes.set_index("cause").loc["fusion"]
    assert fusion.high == pytest.approx(0.0042, rel=0.02)


def test_a_checkpoint_is_no_synchronizing(job):
    loop = training()
    with loop.step(4), loop.inside("torch/serialization.py(944): save", "python_function"):
        for _ in range(20):
            loop.kernel(1, "Memcpy DtoH (Device -> Pageable)", "aten::copy_", "gpu_memcpy")
            loop.item()
            loop.spend(3)
    first, *others = job(loop).summary["job"]["fixes"]
    assert "async_save" in first["code"] and not others


def test_a_loop_over_single_samples_gets_no_all_clear(job):
    loop = Loop()
    for _ in range(200):
        inputs = {"Input Dims": [[1, 1024], [1024, 1024]], "Input type": ["float"] * 2}
        loop.kernel(0.01, op="aten::mm", **inputs)
    assert "one batch" in job(on_the_cpu(loop)).findings[0]
