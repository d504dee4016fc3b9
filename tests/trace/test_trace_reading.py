"""From a profiler's trace to a row for each matmul call."""

import gzip
import json
import random

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import analysed, shared
from simulate_trace import ALIGNED, Trace, gpt2_head

import analysis_utils as au
from analysis_utils.files import store
from analysis_utils.gemm import kernel_names

# From the reference reports of TraceLens, where it has one: calls, their ms, and all kernels' ms.
PUBLIC = {
    "owlv2_h100.json.gz": (1505, 257.7, 551.5),
    "owlv2_mi300x.json.gz": (1505, 139.2, 327.4),
    "bert_h100.json.gz": (26, 0.20, 0.31),
    "vit_h100.json.gz": (73, 0.74, 1.22),
    "eager_b200.json.gz": (109, 0.78, 10.86),
    "training_a100.json.gz": (1776, 82.7, 446.8),
    "unnamed_gpu.json.gz": (377, 68.0, 606.5),
    "resnet_v100_2021.json.gz": (18, 0.47, 594.9),
    "compiled_mi300x.json.gz": (7, 8.03, 12.55),
    "vllm_graph_replay.json.gz": (1, 0.28, 10.67),
    "no_shapes_mi210.json.gz": (0, 0, 5.34),
}


@pytest.mark.parametrize("name", PUBLIC)
def test_public_traces_give_their_counts_and_times(name):
    summary, (calls, matmul_ms, all_ms) = analysed(f"corpus/traces/{name}").summary, PUBLIC[name]
    assert summary["rows"] == calls == sum(own["calls"] for own in summary["job"]["shapes"])
    assert 1e3 * summary["job"]["matmul_seconds"] == pytest.approx(matmul_ms, rel=0.02)
    assert 1e3 * summary["job"]["gpu_seconds"] == pytest.approx(all_ms, rel=0.02)


def test_a_public_folder_has_a_rank_for_each_file():
    table = au.load(shared("corpus/traces/dlrm_8_ranks")).table
    assert table["rank"].value_counts().to_dict() == dict.fromkeys(range(8), 23)


SIZE = st.integers(2, 5000)
CALLS = st.tuples(
    SIZE,
    SIZE,
    SIZE,
    st.sampled_from(["kk", "kn", "mk", "mn"]),
    st.sampled_from(["mm", "addmm", "bmm", "baddbmm"]),
)


@given(st.lists(CALLS, min_size=1, max_size=6), st.integers())
def test_calls_come_back_in_any_order_of_events(tmp_path_factory, calls, seed):
    trace = Trace()
    for i, (m, n, k, layout, op) in enumerate(calls, start=1):
        trace.matmul(m, n, k, i, layout=layout, op=op, **{"batch": 3} if "b" in op else {})
    random.Random(seed).shuffle(trace.events)
    path = tmp_path_factory.mktemp("trace") / "trace.json"
    path.write_text(trace.text())
    table = au.load(path).table.sort_values("seconds")
    assert (
        list(zip(table.m, table.n, table.k, table.contiguous.str[:2], table.op, strict=True))
        == calls
    )
    assert table.batch.tolist() == [3 if "b" in call[-1] else 1 for call in calls]


def test_a_product_counts_once_and_owns_all_its_kernels(write):
    trace = Trace().span("ProfilerStep#7", 900, "user_annotation")
    trace.span("nn.Module: Attention_3", 800, "python_function")
    trace.span("aten::linear", 100)
    dims = {"Input Dims": [[8, 16], [16, 32]]}
    trace.span("aten::mm", 90, **dims, **{"Input type": ["float", "float"]})  # before autocast
    trace.span("aten::mm", 50, **dims, **{"Input type": ["c10::Half", "c10::Half"]})
    trace.kernel("ampere_fp16_s16816gemm_128x64_nn", 5, (2, 3, 1)).kernel("reduce_kernel", 7)
    (row,) = au.load(write(trace.text())).table.to_dict("records")
    assert row["seconds"] == pytest.approx(12e-6)
    expected = {"dtype": "float16", "contiguous": "knn", "grid": "2x3x1", "step": 7}
    assert row.items() >= (expected | {"module": "Attention"}).items()


def test_fp8(write):
    trace = Trace().matmul(64, 4104, 512, op="_scaled_mm", dtype="c10::Float8_e4m3fn")
    (shape,) = au.analyse(au.load(write(trace.text()))).summary["job"]["shapes"]
    assert (shape["dtype"], shape["n"], shape["contiguous"]) == ("float8_e4m3fn", 4104, "kkn")


def test_however_it_was_saved(write):
    trace = gpt2_head()
    clean = au.load(write(trace.text())).table
    for content in (
        gzip.compress(trace.text().encode()),
        trace.text().replace("\n", "\r\n").encode("utf-16"),
        json.dumps(json.loads(trace.text()), sort_keys=True),
    ):
        pd.testing.assert_frame_equal(au.load(write(content)).table, clean)


def test_a_saved_table_gives_the_same_summary(write, tmp_path):
    run = au.load(write(gpt2_head().text()))
    store.save(run, tmp_path / "tidy.parquet")
    assert au.analyse(au.load(tmp_path / "tidy.parquet")).summary == au.analyse(run).summary


@pytest.mark.parametrize("share", [0.2, 0.5, 0.99])
def test_a_cut_off_trace_says_so(write, share):
    text = gpt2_head().text()
    with pytest.raises(au.InputError, match=r"cut.json, line \d+: the trace is cut off"):
        au.load(write(text[: int(share * len(text))], "cut.json"))
    packed = gzip.compress(text.encode())
    with pytest.raises(au.InputError, match="truncated"):
        au.load(write(packed[: int(share * len(packed))]))


def test_ranks_join_unless_their_gpus_differ(write, tmp_path):
    for rank in (5, 2):
        write(gpt2_head(rank=rank).text(), f"job/{rank}.json")
    assert set(au.load(tmp_path / "job").table["rank"]) == {2, 5}
    write(gpt2_head(device="NVIDIA H200").text(), "job/other.json")
    with pytest.raises(au.InputError, match="not one job"):
        au.load(tmp_path / "job")


def test_a_call_that_gives_no_row_is_noted(write):
    run = au.load(write(gpt2_head().matmul(8, 8, 8, kernel=None).text()))
    assert "Left out 1 matmul" in run.notes[0] and "no kernel" in run.notes[0]


@pytest.mark.parametrize(
    ("kernel", "tile", "alignment", "contiguous"),
    [
        (ALIGNED, (128, 128), None, "kkn"),
        ("cutlass_80_tensorop_s1688gemm_256x128_32x3_nt_align1", (256, 128), 1, "mnn"),
        ("cutlass_80_simt_sgemm_128x64_8x5_nn_align1", (128, 64), None, "knn"),
        ("nvjet_tst_64x8_64x16_4x1_v_bz_TNT", (64, 8), None, "kkn"),
        ("Cijk_Ailk_Bljk_BBS_BH_MT128x256x32_MI16x16x1", (128, 256), None, "knn"),
    ],
)
def test_what_kernel_names_state(kernel, tile, alignment, contiguous):
    assert kernel_names.written_tile(kernel) == tile
    assert kernel_names.named_alignment(kernel) == alignment
    assert kernel_names.named_contiguous(kernel) == contiguous
