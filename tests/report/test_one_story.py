"""The sentences, tables and figures of a page read the same numbers, and use the same words."""

import re

import numpy as np
import pandas as pd
import pytest
import simulate_gemm as simulate
from hypothesis import given
from hypothesis import strategies as st
from samples import FIXTURES, analysed

import analysis_utils as au
from analysis_utils import wording
from analysis_utils.gemm import figures, plots
from analysis_utils.gemm.report import changes
from analysis_utils.report import Report
from analysis_utils.trace.figures import where_the_time_goes


def test_each_class_has_its_own_gain():
    text = repr(analysed("h200-vocabulary").change)
    gains = re.findall(r"([\d.]+) times as fast, the median gain of (\d+)", text)
    assert [(round(float(gain)), int(shapes)) for gain, shapes in gains] == [(8, 128), (3, 96)]


@given(st.floats(-0.99, 3), st.floats(0, 0.2), st.floats(0, 0.2))
def test_an_estimate_and_its_interval_are_rounded_alike(value, below, above):
    text = wording.percent_interval(value, value - below, value + above).replace("−", "-")
    printed = re.findall(r"-?[\d.]+", text)
    middle, low, high = map(float, printed)
    assert low <= middle <= high and len({"." in number for number in printed}) == 1


def test_the_seeds_figures_count_as_its_findings_do():
    analysis = analysed("cutlass-sweep")
    rows = analysis.modelled_rows
    regime = next(found for found in analysis.conclusions if found.key == "slow_regime")
    assert f"{regime.numbers['dips']} slow regime" in figures.causes(analysis).title
    assert plots.cause_of(rows).isin(["unexplained", "not reproducible"]).sum() == 14
    labels = [text.get_text() for text in plots.losses(rows).texts]
    assert f"is {labels[-1]} in" in figures.losses(analysis).title
    assert max(len(found.title) for found in analysis.conclusions) < 160


def test_the_worst_dip_has_the_same_cause_everywhere_and_says_what_padding_leaves():
    analysis = analysed("cutlass-sweep")
    worst = analysis.by_shape.head(1)
    cause = changes.causes_in_words(analysis, worst).iloc[0]
    assert cause.startswith("slow regime, likely a full cache")
    assert "likely a full cache" in " ".join(analysis.findings)
    left = changes.what_remains(analysis, worst).iloc[0]
    assert re.fullmatch(r"That still loses 3\d%\. Full speed needs k below [\d,]+\.", left)


def test_a_traces_figure_saves_what_its_findings_do():
    job = analysed("corpus/traces/training_a100.json.gz")
    in_figure = re.findall(r"save ([\d.]+) ms", where_the_time_goes(job).title)
    in_findings = re.findall(r"save ([\d.]+) ms", " ".join(job.findings))
    assert len(in_figure) == 2
    assert sum(map(float, in_figure)) == pytest.approx(sum(map(float, in_findings)), abs=0.03)


def test_waiting_comes_first_where_communication_takes_the_time():
    found = analysed("corpus/traces/dlrm_8_ranks").conclusions
    assert [each.key for each in found[:3]] == ["unexplained_waiting", "communication", "launching"]
    assert "Rank 7 is waited for most, and its own cause is launching" in found[1].detail


def test_two_blocks_on_each_sm_stay_possible():
    rng, shapes = np.random.default_rng(0), simulate.shapes(n=np.arange(1024, 12288, 64))
    analysis = au.analyse(au.load(simulate.sweep(simulate.Gpu(sms=2 * 77), shapes, rng)))
    assert 77 in [kernel["sms"] for kernel in analysis.summary["hardware"]["candidates"]]
    assert "77" in analysis.findings[-1]


def test_no_finding_names_a_tile_that_another_calls_unknown():
    text = " ".join(analysed("corpus/sweeps/squares_a6000.csv").findings)
    assert "multiple of 128" in text and "do not identify the tile" not in text


def test_a_comparison_tells_namesakes_apart_and_counts_rows_once(write):
    table = pd.DataFrame({"m": 4096, "n": range(1024, 8192, 64), "k": 4096})
    table["tflops"] = np.random.default_rng(0).lognormal(5.5, 0.001, len(table))
    slower = table.assign(tflops=table.tflops * np.where(table.n < 2048, 0.98, 0.9))
    old, new = (
        au.load(write(rows.to_csv(index=False), f"{folder}/gpu/sweep.csv"))
        for folder, rows in (("old", table), ("new", slower))
    )
    found = au.compare(old, new).summary
    assert found["findings"][0].startswith("new/gpu/sweep.csv ran slower than old/gpu/sweep.csv")
    assert found["groups"][0]["slower"] == len(found["regressions"]) == len(table)


def test_the_provenance_tells_namesakes_apart(write, capsys):
    old, new = (
        au.load(write(f"m,n,k,tflops\n4096,4096,4096,{tflops}\n", f"{folder}/sweep.csv"))
        for folder, tflops in (("old", 250), ("new", 200))
    )
    Report(au.compare(old, new)).provenance()
    files = capsys.readouterr().out.partition("SHA-256")[2]
    assert "old/sweep.csv" in files and "new/sweep.csv" in files


def test_advice_names_its_model_its_file_and_its_gpu(write):
    advice = au.advise(gpu="a100", config=write('{"model_type": "gpt2"}', "mine/config.json"))
    assert repr(advice).startswith("Sizes for gpt2 (mine/config.json), from the a100 profile")


@pytest.mark.parametrize("run", ["watchdog_sizes.log", "coalesced_second_member_differs"])
def test_ranks_that_only_wait_are_shown_waiting_for_someone(run):
    waits = analysed(FIXTURES / "hangs" / run).waits
    assert waits["waiting for"].iloc[0] == "a matching call of rank 2"
