import json
import os
import re
import secrets
import subprocess
import sys
import time
from itertools import product

import nbformat
import numpy as np
import pandas as pd
import pytest
from nbconvert.preprocessors import ClearOutputPreprocessor
from playwright.sync_api import expect
from samples import ROOT, analysed, small_log

import analysis_utils as au
from analysis_utils.explore import Explorer, views
from analysis_utils.explore.views import CurveView
from analysis_utils.gemm import alignment
from analysis_utils.report.style import ReportFigure

pytestmark = pytest.mark.slow


def test_controls_redraw_without_fitting_again(monkeypatch):
    explorer = Explorer("h200-vocabulary")
    monkeypatch.setattr(alignment, "estimate", None)  # the first stage of any fit
    curve, advice = explorer._views.values()
    for name, value in {"size": 50257, "causes": False, "model": False, "span": (10, 60)}.items():
        before = curve.image.value
        curve.controls[name].value = value
        assert curve.image.value != before
    assert "Pad n from 50,257" in curve.text.value and "Pad vocab_size from" in advice.text.value
    advice.controls["vocab_size"].value = 50272
    assert "Not judged" in advice.text.value
    advice.controls["num_attention_heads"].value = 7
    assert "do not divide" in advice.text.value


def test_it_agrees_with_the_summary_on_every_size(monkeypatch):
    for drawing in ("by_cause", "by_alignment_with_model"):
        monkeypatch.setattr(views.figures, drawing, lambda *_: None)
    monkeypatch.setattr(views, "_marked", lambda *_: None)
    analysis = analysed("h200-vocabulary")
    curve, dips = CurveView(analysis), {dip["n"]: dip for dip in analysis.summary["dips"][::-1]}
    for n in analysis.run.table.n.unique().tolist():
        curve.controls["size"].value = n
        assert ("is no dip" in curve.text.value) == (n not in dips)
        if instead := dips.get(n, {}).get("instead"):
            assert f"to {instead['n']:,}, which is {instead['speedup']:.2f}" in curve.text.value


def test_a_grid_opens_on_its_worst_dip_and_offers_every_sweep():
    grid = pd.DataFrame(product(range(64, 1025, 32), (1024, 2048, 4096, 8192)), columns=["m", "n"])
    noise = np.random.default_rng(0).lognormal(0, 0.003, len(grid))
    speed = 100 * noise * np.where((grid.m == 512) & (grid.n == 1024), 0.4, 1)
    curve = CurveView(au.analyse(au.load(grid.assign(k=4096, tflops=speed))))
    assert "m=512, n=1,024, k=4,096 loses 60%" in curve.text.value
    sweep = curve.controls["sweep"]
    sweep.label = next(label for label, _ in sweep.options if "n = 8,192" in label)
    assert len(sweep.options) == 4 and "n=8,192, k=4,096 is no dip" in curve.text.value


def test_it_has_the_defaults_of_advise_and_keeps_what_was_chosen(write, monkeypatch):
    monkeypatch.setattr(ReportFigure, "png", lambda _: b"")
    bert, gpt2 = (write(f'{{"model_type": "{name}"}}', f"{name}.json") for name in ("bert", "gpt2"))
    explorer = Explorer(str(bert))
    (view,) = explorer._views.values()
    usual = au.advise(gpu="h100", config=bert).summary
    assert view.controls["sequence_length"].value == usual["sequence_length"] == 512
    chosen = {"gpu": "a100", "training": True, "attention": "eager", "micro_batch": 2}
    for name, value in chosen.items():
        view.controls[name].value = value
    explorer.open(gpt2)
    (view,) = explorer._views.values()
    assert au.advise(config=gpt2, **chosen).conclusions[0].title in view.text.value
    assert view.controls["sequence_length"].value == 1024
    view.controls["decode"].value = 2048
    assert "neither training nor sequence_length" in view.text.value
    view.controls["training"].value = False
    assert "alert" not in view.text.value and "2,048" in view.below.value


def test_messages_name_controls_and_a_run_is_fitted_once(write, monkeypatch):
    monkeypatch.setattr(ReportFigure, "png", lambda _: b"")
    explorer = Explorer("inference-latency")
    first = explorer.analysis
    explorer.open(write('{"model_type": "gpt2", "n_embd": 7', "cut.json"))
    assert "JSON" in explorer._message.value and "columns" not in explorer._message.value
    explorer.open(write("m,n,k,time\n8,8,8,1.5\n"))
    assert "unit = ms" in explorer._message.value and "--" not in explorer._message.value
    explorer.open("slow-rank")
    explorer.open("inference-latency")
    assert explorer.analysis is first


def test_a_run_that_fails_when_it_is_picked_again_does_not_lend_its_name(write):
    explorer = Explorer("inference-latency")
    explorer.open(path := write("gpu,latency_ms\na,1\n", "mine.csv"))
    explorer.open("inference-latency")
    path.unlink()
    explorer._runs.value = "mine.csv"
    assert explorer._runs.value == explorer.analysis.run.name == "inference-latency"
    assert "Below is still inference-latency" in explorer._message.value


@pytest.fixture
def lab(tmp_path):
    """The address of explore.ipynb in a JupyterLab of its own, on loopback."""
    notebook = nbformat.read(ROOT / "notebooks" / "explore.ipynb", as_version=4)
    notebook.metadata.pop("widgets", None)  # the stored picture must not pass for live widgets
    nbformat.write(
        ClearOutputPreprocessor().preprocess(notebook, {})[0], tmp_path / "explore.ipynb"
    )
    folders = ("JUPYTER_RUNTIME_DIR", "JUPYTER_CONFIG_DIR", "JUPYTERLAB_WORKSPACES_DIR")
    token = secrets.token_hex()
    settings = [
        "--ip=127.0.0.1",
        "--port=0",
        "--no-browser",
        "--allow-root",
        "--expose-app-in-browser",
    ]
    settings += ["--LabApp.news_url=", "--LabApp.extension_manager=readonly"]
    settings += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    environment = (
        os.environ | dict.fromkeys(folders, str(tmp_path / ".lab")) | {"JUPYTER_TOKEN": token}
    )
    with subprocess.Popen(
        [sys.executable, "-m", "jupyterlab", *settings], cwd=tmp_path, env=environment
    ) as server:
        try:
            deadline = time.monotonic() + 120
            while not (
                found := [f for f in tmp_path.glob(".lab/jpserver-*.json") if f.stat().st_size]
            ):
                assert server.poll() is None and time.monotonic() < deadline
                time.sleep(0.2)
            yield f"{json.loads(found[0].read_text())['url']}lab/tree/explore.ipynb?token={token}"
        finally:
            server.terminate()


@pytest.fixture
def body(page, lab):
    """The explorer, running in JupyterLab on a laptop's screen."""
    expect.set_options(timeout=90_000)
    page.set_default_timeout(90_000)
    page.set_viewport_size({"width": 1440, "height": 900})
    page.goto(lab)
    page.get_by_text("Python (analysis-utils) | Idle").wait_for()
    page.add_style_tag(content=".Toastify { display: none }")  # JupyterLab's offer of news
    page.evaluate("void window.jupyterapp.commands.execute('notebook:run-all-cells')")
    expect(body := page.locator(".jp-Notebook")).to_contain_text("Misaligned k costs 26%")
    return body


def enter(field, text):
    field.fill(str(text))
    field.press("Enter")


def test_in_jupyterlab(page, body, write):
    """One test, since starting JupyterLab takes longer than all the steps."""
    a_dip_gives_its_fix(page, body)
    every_kind_opens_on_a_verdict_and_a_figure(page, body)
    a_path_is_read_again(page, body, write)
    an_upload_takes_options(page, body, write)
    a_config_needs_no_run(page, body, write)
    page.get_by_role("menuitem", name="File").click()
    page.get_by_text("Save and Export Notebook As").click()
    expect(page.get_by_role("menuitem", name="Report", exact=True)).to_be_visible()


def a_dip_gives_its_fix(page, body):
    answer, figure = (
        body.get_by_text("Full speed needs k below"),
        page.locator("img.widget-image").first,
    )
    expect(answer).to_be_in_viewport(ratio=1)
    before = figure.get_attribute("src")
    page.get_by_label("Operation").select_option("attention_key_query_prob (up to 17% lost)")
    expect(body.get_by_text("Whole tiles pad n to")).to_be_in_viewport(ratio=1)
    expect(body).to_contain_text("going down from n = 386 to 384 is 1.")
    expect(figure).not_to_have_attribute("src", before)
    if screenshot := os.environ.get("EXPLORE_SCREENSHOT"):  # for docs/explore.png
        page.locator(".analysis-utils").screenshot(path=screenshot)

    page.get_by_label("Run", exact=True).select_option("h200-vocabulary")
    expect(body).to_contain_text("Misaligned n")
    expect(body).not_to_contain_text("attention_prob_times_values")
    enter(size := page.get_by_label("n", exact=True), 50408)
    expect(body).to_contain_text(re.compile(r"n=50,408, k=768 loses \d"))
    enter(size, 50500)
    expect(body).to_contain_text("n=50,500, k=768 was not measured. The model predicts")


def every_kind_opens_on_a_verdict_and_a_figure(page, body):
    verdicts = {
        "ring-waits": "2 spikes",
        "slow-rank": "Rank 2 is a slow worker",
        "gpt2-trace": "Pad 50,257",
        "inference-latency": "l40s is fastest",
        "allreduce-hang": "disagreed with the others",
    }
    for run, verdict in verdicts.items():
        page.get_by_label("Run", exact=True).select_option(run)
        expect(body).to_contain_text(verdict)
        expect(page.locator("img.widget-image").first).to_be_visible()
    cell = page.locator(".analysis-utils td").first
    assert cell.evaluate("cell => parseFloat(getComputedStyle(cell).paddingRight)") >= 10


def a_path_is_read_again(page, body, write):
    path, runs = page.get_by_placeholder("or a path"), page.get_by_label("Run", exact=True)
    enter(path, write("", "mine.log"))
    expect(body.get_by_role("alert")).to_contain_text("empty. Below is still allreduce-hang.")
    write(small_log(op="a $b$ <i>c</i>"), "mine.log")
    path.press("Enter")
    expect(body).to_contain_text("mine.log: 30 GEMM timings of 30 shapes of a $b$ <i>c</i>")
    expect(runs).to_have_value("mine.log")
    runs.select_option("allreduce-hang")
    expect(body).to_contain_text("disagreed with the others")


def upload(page, body, path):
    with page.expect_file_chooser() as chooser:
        body.get_by_role("button", name="Upload").click()
    chooser.value.set_files(path)


def an_upload_takes_options(page, body, write):
    upload(page, body, write("m,n,k,time\n8,8,8,1.5\n", "times.csv"))
    expect(body.get_by_role("alert")).to_contain_text("Could not open it. times.csv, line 1")
    enter(page.get_by_label("unit", exact=True), "ms")
    expect(body).to_contain_text("times.csv: 1 GEMM timing")
    expect(body.get_by_role("alert")).to_have_count(0)

    runs = page.get_by_label("Run", exact=True)
    upload(page, body, write("m,n,k,time\n8,8,8,1500\n", "other.csv"))
    expect(body.get_by_role("alert")).to_contain_text("Could not open it. other.csv, line 1")
    expect(runs).to_have_value("times.csv")
    upload(page, body, write(small_log() + "a line of the job's own\n" * 600_000, "large.log"))
    expect(body).to_contain_text("large.log: 30 GEMM timings")
    runs.select_option("times.csv")
    expect(body).to_contain_text("times.csv: 1 GEMM timing")
    expect(page.get_by_label("unit", exact=True)).to_have_value("ms")


def a_config_needs_no_run(page, body, write):
    upload(page, body, write('{"model_type": "gpt2", "vocab_size": 32001}', "config.json"))
    expect(body).to_contain_text("32,001")
    page.get_by_label("GPU", exact=True).select_option("a100")
    page.get_by_label("Training").check()
    other = write('{"model_type": "gpt2", "vocab_size": 40001}', "other/config.json")
    upload(page, body, other)
    expect(body).to_contain_text(re.compile("a100.*40,001.*for training", re.DOTALL))
    page.get_by_label("Run", exact=True).select_option("config.json")
    expect(body).to_contain_text("32,001")
    upload(page, body, other)  # the same file again
    expect(body).to_contain_text("40,001")
    expect(page.get_by_label("Run", exact=True)).to_have_value("config.json (2)")
    page.get_by_label("Run", exact=True).select_option("no run: a GPU and a model")
    page.get_by_label("hidden_size").wait_for()
    page.get_by_label("GPU", exact=True).select_option("h200")
    expect(body).to_contain_text(re.compile("50,257.*h200|h200.*50,257", re.DOTALL))
