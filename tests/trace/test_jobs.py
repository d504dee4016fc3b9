"""What a trace's shapes cost, and what a change saves."""

import gzip
import json
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import FIXTURES, ROOT, analysed, assert_finding, h200, keys, report_parts
from simulate_trace import FALLBACK, Trace, gpt2_head

import analysis_utils as au
from analysis_utils.explore import Explorer
from analysis_utils.files.paths import NOTEBOOKS
from analysis_utils.report.export import export


@pytest.fixture
def job(write):
    return lambda trace, **options: au.analyse(au.load(write(trace.text())), **options)


def public(name):
    return analysed(f"corpus/traces/{name}.json.gz")


def test_a_sequence_of_5185_is_said_once():
    analysis = public("owlv2_h100")
    assert_finding(analysis, "fuse_attention", at=1, overlaps_padding=True)
    size = assert_finding(analysis, "change_size", at=2, size=5185, shapes=2, calls=240).numbers
    assert size["module"].startswith("Owlv2") and size["evidence"] == "kernel"
    assert size["seconds"] == pytest.approx(0.229, abs=0.0005)
    assert size["seconds"] / analysis.gpu_seconds == pytest.approx(0.42, abs=0.005)
    first, second, *rest = analysis.summary["job"]["shapes"]
    for shape in (first, second):
        assert shape["cause"] == "alignment" and shape["instead"]["m"] % 8 == 0
        assert 0 < shape["low"] < shape["saving"] < shape["high"] < shape["seconds"]
    assert {shape["cause"] for shape in rest if shape["m"] == 5185} == {None}
    # The linear layers grow with the sequence, and gain nothing.
    assert analysis.sizes.saving[0] < first["saving"] + second["saving"]


@pytest.mark.parametrize("name", ["vit_h100", "eager_b200", "compiled_mi300x", "resnet_v100_2021"])
def test_sound_shapes_get_no_new_size(name):
    shapes = public(name).summary["job"]["shapes"]
    assert {(own["cause"], own["saving"], own["instead"]) for own in shapes} == {(None, 0, None)}


def test_a_trace_says_why_it_has_no_shapes():
    shapeless = assert_finding(public("no_shapes_mi210"), "no_shapes", replayed=0)
    assert "record_shapes=True" in shapeless.detail
    assert_finding(public("vllm_graph_replay"), "no_shapes", at=0, replayed=72)


def test_no_profile_means_no_saving():
    shape = public("owlv2_mi300x").summary["job"]["shapes"][0]
    assert (shape["cause"], shape["saving"], shape["instead"]["speedup"]) == (None, None, None)
    shape = public("unnamed_gpu").summary["job"]["shapes"][0]
    assert (shape["cause"], shape["saving"]) == ("alignment", None)


@pytest.mark.parametrize(
    ("name", "dtype"), [("vocabulary", "c10::BFloat16"), ("k_steps_tf32", "float")]
)
def test_savings_cover_what_an_h200_really_saved(job, name, dtype):
    """The profile has no tf32, so that sweep is held out."""
    table = au.load(h200(name)).table
    timed = table.groupby(["m", "n", "k"]).agg({"seconds": "mean", "kernel": "first"})
    trace = Trace("NVIDIA H200")
    for (m, n, k), seconds, kernel in timed[::5].itertuples():
        trace.matmul(m, n, k, 1e6 * seconds, kernel, dtype=dtype)
    shapes = job(trace).shapes.query("cause == 'alignment'")
    after = shapes.join(timed.seconds.rename("after"), on=["new_m", "new_n", "new_k"]).dropna()
    assert len(after) >= 15
    assert (after.seconds - after.after).between(after.low, after.high).mean() >= 0.85
    assert (after.speedup / (after.seconds / after.after)).median() == pytest.approx(1, abs=0.15)


def test_only_contiguous_sizes_in_tensor_core_kernels_count(job):
    trace = Trace().matmul(8191, 4096, 4096, 450)
    trace.matmul(4096, 4097, 4096, 3000, "cutlass_80_simt_sgemm_128x64_tn_align1", dtype="float")
    trace.matmul(4096, 1, 4096, 20, "gemv2T_kernel")
    assert job(trace).sizes.empty and job(trace).fixes.cause[0] == "precision"
    (shape,) = job(Trace().matmul(8191, 4096, 4096, 2500, FALLBACK, "mn")).summary["job"]["shapes"]
    assert shape["cause"] == "alignment" and shape["instead"]["m"] == 8192


def test_a_misaligned_view_gets_no_new_size(job):
    analysis = job(Trace().matmul(4096, 4096, 4096, 900, FALLBACK, stride=4099))
    assert_finding(analysis, "misaligned_views", at=0, row_stride=4099)
    assert analysis.summary["job"]["shapes"][0]["instead"] is None


@pytest.mark.slow
@given(st.integers(9, 9000), st.integers(9, 9000), st.floats(1, 1e4), st.sampled_from(["kk", "mn"]))
def test_a_saving_is_possible_and_its_fix_is_aligned(tmp_path_factory, n, k, us, layout):
    path = tmp_path_factory.mktemp("job") / "trace.json"
    path.write_text(Trace().matmul(512, n, k, us, FALLBACK, layout).text())
    analysis = au.analyse(au.load(path))
    (shape,) = json.loads(json.dumps(analysis.summary, allow_nan=False))["job"]["shapes"]
    if fix := shape["instead"]:
        assert shape["low"] <= shape["saving"] <= shape["high"] <= shape["seconds"]
        assert all(fix[name] % 8 == 0 and fix[name] >= shape[name] for name in shape["contiguous"])
    else:
        assert not shape["saving"]


def test_times_from_the_meta_device_are_predicted_or_absent():
    bare = analysed("gpt2-trace")
    assert (bare.summary["rows"], bare.summary["job"]["matmul_seconds"]) == (147, None)
    assert "--gpu" in assert_finding(bare, "no_times", at=1).detail
    analysis = au.analyse(au.load("gpt2-trace"), gpu="h200")
    assert_finding(analysis, "change_size", at=0, is_predicted=True, shapes=3)
    found = analysis.summary["job"]
    assert found["predicted"] and found["gpu_seconds"] is None
    assert {own["contiguous"] for own in found["shapes"] if own["cause"]} == {"kkn", "knn", "mnn"}


@pytest.mark.slow
def test_the_recipe_in_the_docs(tmp_path):
    pytest.importorskip("torch", reason="PyTorch is optional: pip install torch")
    path = tmp_path / "trace.json.gz"
    subprocess.run([sys.executable, ROOT / "docs" / "record_trace.py", path], check=True)
    analysis = au.analyse(au.load(path), gpu="h100")
    assert_finding(analysis, "change_size", at=0, size=50257, instead=50304, modules=["head"])


def test_options_that_do_not_apply_are_refused(job):
    with pytest.raises(au.InputError, match="A gemm run has no option gpu"):
        au.analyse(au.load("h200-vocabulary"), gpu="h100")
    with pytest.raises(au.InputError, match="A trace run has no option tile"):
        job(gpt2_head(), tile="128x128")
    assert_finding(job(gpt2_head(), gpu="a100"), "savings_estimated", at=2, is_other_gpu=True)


@pytest.mark.parametrize(
    "trace",
    [
        gpt2_head(device="AMD Instinct MI300X"),
        Trace().kernel("Cijk_Alik_Bljk", 5, launch="hipGraphLaunch"),
        Trace().matmul(8, 9, 8, kernel=None),
        Trace().span("aten::add", 5),
    ],
)
def test_every_sort_of_trace_has_a_report(job, trace):
    analysis = job(trace)
    assert analysis.findings and "nan" not in repr(analysis) + repr(report_parts(analysis))
    assert all(figure.axes for figure in analysis.figures().values())


def test_the_page_keeps_names_as_text(write, tmp_path, page):
    trace = Trace().span("nn.Module: <img src=x>$a$", 900, "python_function")
    trace.matmul(8192, 50257, 768, 6600, FALLBACK).kernel("a<b>c", 9).kernel("<i>k</i>", 9)
    export(
        NOTEBOOKS / "job_trace.ipynb", {"run": str(write(trace.text()))}, tmp_path / "report.html"
    )
    page.goto((tmp_path / "report.html").as_uri())
    assert "1 call of <img src=x>$a$" in page.inner_text("li >> nth=0")
    assert page.locator("img").count() == 3 and not page.errors


@pytest.mark.slow
def test_the_explorer_predicts_for_the_chosen_gpu():
    (view,) = Explorer("gpt2-trace")._views.values()
    before = view.image.value
    view.controls["gpu"].value = "a100"
    assert "predicted by the a100 profile" in view.below.value and view.image.value != before


def case(name, **options):
    return au.analyse(au.load(FIXTURES / "traces" / name), **options)


def test_attention_on_the_meta_device_is_one_fused_call():
    analysis = case("vit_meta.json.gz", gpu="h100")
    summary = analysis.summary
    assert summary["job"]["sizes"] == [] and keys(analysis)[0] == "matmuls_fine"
    found = {(c["queries"], c["backward"], c["calls"]) for c in summary["job"]["attention"]}
    assert found == {(197, False, 12), (197, True, 12)}


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("grouped_mm_meta.json", (64, 1024, 2048, 2048)),
        ("grouped_mm_gpu.json", (64, 1024, 2048, 2048)),
        ("int_mm_meta.json", (1, 8192, 4104, 4096)),
        ("scaled_mm_v2.json", (1, 4096, 4096, 4096)),
        ("transformer_engine.json", (1, 8192, 4096, 4096)),
    ],
)
def test_other_products_are_read(name, shape):
    job = case(name).summary["job"]
    assert shape in {(s["batch"], s["m"], s["n"], s["k"]) for s in job["shapes"]}
    assert job["unread"] == []


def test_what_is_not_judged_is_listed_with_its_share(job):
    trace = Trace().matmul(4096, 4096, 4096, 200)
    trace.now = 1200.0
    trace.span("mine::fancy_gemm", 8).kernel("my_kernel", 600).span(
        "aten::mm", 0, **{"Input Dims": 7}
    )
    analysis = job(trace)
    summary = analysis.summary
    assert summary["job"]["unread"] == [{"op": "mine::fancy_gemm", "calls": 1, "seconds": 6e-4}]
    assert summary["unjudged"][0]["share"] == pytest.approx(0.75)
    assert "matmuls_fine" not in keys(analysis) and "fancy_gemm" in " ".join(analysis.findings)


def test_strides_and_hoppers_names_decide_alignment():
    shapes = case("padded_stride_h200.json").summary["job"]["shapes"]
    assert [shape["saving"] for shape in shapes] == [0]
    assert_finding(case("aligna4_view.json"), "misaligned_views", at=0, row_stride=4100)


def test_a_trace_counts_once_and_merged_recordings_apart(write):
    text = (FIXTURES / "traces" / "plain.json").read_text()
    folder = write(text, "job/a.json").parent
    write(gzip.compress(json.dumps(json.loads(text), indent=3).encode()), "job/b.json.gz")
    run = au.load(folder)
    assert len(run.table) == 1 and "is a copy of a.json" in " ".join(run.notes)
    merged = case("two_recordings.json").summary["job"]
    assert merged["shapes"][0]["calls"] == 2 and merged["breakdown"]["idle"] == 0
    assert au.advise(run, "8192x50257x768").candidates[0]["n"] == merged["sizes"][0]["instead"]


@pytest.mark.parametrize("name", [r"torch\cuda\__init__.py(2): f", 'a.py(1): <lambda "x">'])
def test_names_that_pytorch_does_not_escape(write, name):
    text = gpt2_head().span("NAME", 1, "python_function").text().replace("NAME", name)
    run = au.load(write(text))
    assert len(run.table) == 52 and run.notes[0].startswith("Escaped 1 name")


def test_overlapping_streams_count_once(job):
    trace = Trace().matmul(4096, 4096, 4096, 100)  # its kernel runs from 1,002 to 1,102
    trace.now = 1051.0
    trace.kernel("ncclDevKernel_AllReduce", 150)  # to 1,202
    trace.now = 1231.0
    found = job(trace.kernel("relu", 10)).summary["job"]["breakdown"]
    expected = {"matmul": 100, "attention": 0, "communication": 100, "other": 10, "idle": 30}
    expected["convolution"] = 0
    assert found == pytest.approx({name: us / 1e6 for name, us in expected.items()})
