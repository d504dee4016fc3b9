"""Files as people bring them: never a wrong answer, and every hint works."""

import re
import shlex

import pandas as pd
import pytest
from samples import FIXTURES, SHARED

import analysis_utils as au
from analysis_utils.gemm.model import profiles

TABLES, SERVING = FIXTURES / "tables", FIXTURES / "serving"
SIZES = ["batch", "m", "n", "k"]
_FLAG = r"--(?:columns|unit|pattern|phases|group) (?:'[^']*'|[^\s']*[^\s'.,])"
UNCLEAR = [
    "rows,cols,depth,t\n512,8,8,1.5\n1024,8,8,2.5\n",
    "shape,time\n8x16x32,1.5\n8x16x64,2.5\n",
    "m,M,n,k,ms\n8,9,8,8,1\n16,17,8,8,2\n",
    "m,n,k,time (ms),latency (ms)\n8,8,8,1,2\n16,8,8,2,4\n",
    "m,n,k,ms,tflops\n4096,4096,4096,1.000,500.0\n8192,4096,4096,2.000,500.0\n",
    "gpu,ttft_ms\na,50\na,51\n",
    "m,n,k,tflops\n512,4096,4096,1.2e14\n1024,4096,4096,1.5e14\n",
    "N,ms,TFLOPS\n512,1.5,50\n1024,2.5,60\n",
]


def hinted(error):
    """Each set of options that a message suggests."""
    found = (shlex.split(flags) for flags in re.findall(f"{_FLAG}(?: {_FLAG})*", str(error)))
    return [{name[2:]: value for name, value in zip(f[::2], f[1::2], strict=True)} for f in found]


def refusal(path, **options):
    try:
        au.load(path, **options)
    except au.InputError as error:
        return str(error)
    return None


def check_hints(path, given, asked=()):
    """Returns how many hints were followed."""
    if not (message := refusal(path, **given)):
        return 0
    assert message not in asked and len(asked) < 3, message
    assert hinted(message) or not asked, f"a hint led to a dead end: {message}"
    for options in hinted(message):
        assert not given.keys() & options.keys() - {"columns"}, message
        check_hints(path, given | options, (*asked, message))
    return len(hinted(message))


@pytest.mark.slow
def test_every_hint_loads_the_file_or_leads_to_a_narrower_question(write):
    folders = [FIXTURES / name for name in ("tables", "serving", "pasted", "requests")]
    folders += [SHARED / "corpus" / name for name in ("steps", "serving")]
    files = [file for folder in folders for file in folder.glob("*.*")]
    assert sum(check_hints(file, {}) for file in files) > 10
    assert all(check_hints(write(text), {}) for text in UNCLEAR)


def test_a_hint_keeps_the_columns_that_were_given(write):
    path = write("rows,n,ms\n512,8,1.5\n1024,8,2.5\n")
    assert hinted(refusal(path, columns="m=rows"))[0] == {"columns": "m=rows,k=4096"}


def loaded_by_its_hint(path):
    return au.load(path, **hinted(refusal(path))[0])


def test_times_and_throughputs_find_the_sizes():
    table = au.load(TABLES / "groups_for_m.txt").table
    assert (table.batch.tolist(), table.m.tolist()) == ([2, 4, 2, 9], [16, 16, 32, 32])


@pytest.mark.parametrize(
    ("column", "factor", "batch"), [("heads", 8, 8), ("batch_size", 1, 1), ("iters", 8, 1)]
)
def test_times_and_throughputs_settle_the_batch(column, factor, batch):
    table = pd.DataFrame({"m": [512, 1024], "n": 4096, "k": 4096, column: 8, "tflops": 100.0})
    table["time_us"] = factor * 2 * table.m * table.n * table.k / 100e6
    assert set(au.load(table).table.batch) == {batch}


def test_a_contradiction_is_refused_but_rounding_is_none(write):
    assert "contradict the sizes, by a factor of about 3.6" in refusal(write(UNCLEAR[4]))
    assert not refusal(write("m,n,k,ms,tflops\n64,4096,4096,0.01,150.0\n16,4096,4096,0.01,100.0\n"))


def test_an_empty_column_loses_no_row():
    run = au.load(TABLES / "empty_column.md")
    assert (len(run.table), set(run.table.dtype)) == (3, {"torch.float8_e4m3fnuz"})
    assert "dropped" not in run.context and "No value is given for other us." in run.notes


def test_a_line_without_a_timing_and_a_timing_that_failed_count_as_dropped(write):
    run = au.load(write("m,n,k,a (us),b (us)\n8,8,8,1,2\n16,8,8,1,OOM\n32,8,8,-,None\n"))
    assert (len(run.table), run.context["dropped"]["rows"]) == (3, 2)
    assert "Dropped line 4" in " ".join(run.notes) and "line 3" in " ".join(run.notes)


@pytest.mark.parametrize(
    ("name", "options", "rows", "ops", "last"),
    [
        ("unit_ignored.md", {"unit": "tflops"}, 6, 2, [16, 2048, 7168, 2048]),
        ("tuple_shapes.txt", {"columns": "mkn=shape"}, 6, 6, [1, 16384, 7168, 8192]),
        ("key_averages.txt", {}, 3, 2, [1, 256, 2304, 768]),
        ("late_header.csv", {}, 3, 1, [1, 16384, 512, 64]),
    ],
)
def test_pasted_tables(name, options, rows, ops, last):
    table = au.load(TABLES / name, **options).table
    assert (len(table), table.op.nunique(), table[SIZES].iloc[-1].tolist()) == (rows, ops, last)


def test_tables_that_need_their_hint():
    seconds = loaded_by_its_hint(TABLES / "sizes_after_names.txt").table.seconds
    assert seconds.tolist() == pytest.approx([5.08e-6, 1.52e-5])
    between_rules = loaded_by_its_hint(TABLES / "header_between_rules.txt").table
    assert between_rules.m.tolist() == [10922, 10944, 10848, 10880]


def test_columns_of_one_name_are_separate_operations_unless_they_are_copies(write):
    table = au.load(write("m n k m TFLOPS TFLOPS\n8 8 8 8 1.5 2.5\n16 8 8 16 3.5 4.5\n")).table
    assert table.groupby("op").tflops.sum().to_dict() == {"column 5": 5.0, "column 6": 7.0}


@pytest.mark.parametrize(
    "row",
    [
        "m,n,k,FLOPS\n{},4096,4096,{}",
        "m,n,k,FLOP/s\n{},4096,4096,{}",
        "m={} n=4096 k=4096: {} FLOP/s",
        "m={} n=4096 k=4096: {} FLOPS",
    ],
)
def test_plain_flops(write, row):
    header, _, line = row.rpartition("\n")
    text = "\n".join([header, line.format(512, "1.2e14"), line.format(1024, "1.5e14"), ""])
    assert au.load(write(text)).table.tflops.tolist() == pytest.approx([120, 150])


def test_the_profilers_table_gives_the_gpus_time(write):
    text = (
        "    Name  Self CPU %  CPU time avg  CUDA time avg  # of Calls  Input Shapes\n"
        "aten::bmm      1.00%      10.000us      250.000us           4  [[2, 8, 16], [2, 16, 32]]\n"
        " aten::mm      1.00%      10.000us      250.000us           4  [[2048, 8], [8, ...\n"
    )
    run = au.load(write(text))
    assert run.table[[*SIZES, "seconds"]].to_numpy().tolist() == [
        pytest.approx([2, 8, 32, 16, 25e-5])
    ]
    assert "Dropped line 3" in run.notes[-1]


def test_nccl_tests_is_refused_by_name():
    assert "nccl-tests, which is not supported" in refusal(TABLES / "nccl_tests.txt")


@pytest.mark.parametrize(
    ("name", "medians", "failed"),
    [
        ("ttft_tpot.csv", [3.022, 1.072], 0),
        ("guidellm_two_rates.json", [0.142, 0.426], 0),
        ("guidellm_errored.json", [1.62], 1),
        ("k6_points.json", [0.120, 0.476], 0),
        ("vllm_embeddings.json", [0.0788], 0),
        ("error_dash.csv", [0.1025], 0),
    ],
)
def test_requests(name, medians, failed):
    table = au.load(SERVING / name).table
    found = table[~table.failed].groupby("group").seconds.median().tolist()
    assert (found, table.failed.sum()) == (pytest.approx(medians, rel=0.01), failed)


def test_requests_with_no_header(write):
    text = (SERVING / "vegeta.csv").read_text().replace(",200,1859000", ",503,1859000")
    table = loaded_by_its_hint(write(text)).table
    assert (len(table), table.seconds[0], table.failed.sum()) == (8, pytest.approx(0.0016), 1)


def test_one_metric_on_each_line_of_a_csv(write):
    rows = (
        f"{name},1700000000,{i + 1},200"
        for i in range(4)
        for name in ("http_reqs", "http_req_duration")
    )
    table = au.load(write("\n".join(["metric_name,timestamp,metric_value,status", *rows]))).table
    assert table.seconds.tolist() == pytest.approx([0.001, 0.002, 0.003, 0.004])


def test_runs_in_one_table_are_kept_apart():
    table = pd.DataFrame({"gpu": ["a", "b"] * 8, "concurrency": [1] * 8 + [64] * 8})
    groups = au.load(table.assign(latency_ms=table.concurrency + 100)).table.group
    assert set(groups) == {f"{gpu} concurrency {n}" for gpu in "ab" for n in (1, 64)}


def test_a_first_token_alone_is_no_request(write):
    assert "not that of the whole request" in refusal(write(UNCLEAR[5]))
    assert "end at the first token" in au.analyse(loaded_by_its_hint(write(UNCLEAR[5]))).description


def test_negative_times_are_invalid(write):
    assert "negative" in refusal(SERVING / "vllm_negative.json")
    run = au.load(write((SERVING / "vllm_negative.json").read_text().replace("-1, ", "0.1, ")))
    assert run.table.failed.tolist() == [False] * 5 + [True] and "negative" in run.notes[-1]


@pytest.mark.parametrize("device", ["NVIDIA H100-20C", "GRID A100-4C", "NVIDIA L40S-48Q"])
def test_a_slice_is_no_whole_gpu(device):
    assert profiles.for_device(device) is None
