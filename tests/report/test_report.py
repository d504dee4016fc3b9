import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import matplotlib as mpl
import nbformat
import numpy as np
import pandas as pd
import papermill
import pytest
import simulate_gemm as simulate
import simulate_job
from playwright.sync_api import expect
from running import run_cells
from samples import ROOT, small_log

import analysis_utils as au
from analysis_utils.kinds import KINDS
from analysis_utils.report.export import execute
from analysis_utils.ring.simulate import simulate as simulate_ring

pytestmark = pytest.mark.slow

COMMAND = Path(sys.executable).with_name("analysis-utils")
HOSTILE = '<img src=x onerror="alert(1)"> $\\frac{$ **b** {{7*7}}'


def open_report(page, run, folder, **environment):
    output = folder / "report.html"
    done = subprocess.run(
        [COMMAND, "report", run], cwd=folder, env=os.environ | environment, capture_output=True
    )
    assert done.stderr.decode() == "Wrote report.html\n"
    page.goto(output.as_uri())
    widths = page.eval_on_selector_all("img", "images => images.map(i => i.naturalWidth)")
    assert widths and min(widths) > 1000
    assert [url for url in page.requests if not url.startswith(("data:", "blob:"))] == [
        output.as_uri()
    ]
    assert page.errors == []
    assert page.locator("pre, code, main script").count() == 0
    return page.inner_text("body")


def fits_a_phone(page):
    page.set_viewport_size({"width": 390, "height": 844})
    # The narrow figures are 600 pixels wide, so their text shrinks by less than half.
    expect(page.locator("img").last).to_have_js_property("naturalWidth", 600)
    ends = "cells => cells.map(cell => cell.getBoundingClientRect().right)"
    assert max(page.eval_on_selector_all("td, img, li", ends)) <= 390


def whole_report(analysis, capsys):
    """What the notebook of its kind displays, run in this process."""
    settings = dict(mpl.rcParams.items())
    with patch.multiple(au, load=lambda *_, **__: analysis.run, analyse=lambda *_, **__: analysis):
        run_cells(KINDS[analysis.run.kind].notebook)
    assert dict(mpl.rcParams.items()) == settings
    shown = capsys.readouterr().out
    assert analysis.next_steps[-1] in shown
    assert shown.count("Figure: ") == len(analysis.figures())
    return shown


def test_the_seed_report_in_a_browser(page, tmp_path):
    # A python3 kernel that comes first on Jupyter's path must not be used.
    decoy = tmp_path / "kernels" / "python3"
    decoy.mkdir(parents=True)
    (decoy / "kernel.json").write_text(json.dumps({"argv": ["false"], "language": "python"}))

    text = open_report(page, "cutlass-sweep", tmp_path, JUPYTER_PATH=str(tmp_path))
    assert "Misaligned k costs 26%" in text
    assert page.locator("img").count() == 9
    change = page.locator(".change")
    assert re.search(r"multiple of 8.*k from \d+ to \d+.*1\.\d\d times", change.inner_text())
    assert "log_tflops ~ C(align_k)" in text and "C(align_k)[T.8]" in text
    assert "papermill" not in text and "Steps past a tile" not in text
    first_figure = page.locator("img").first.bounding_box()
    assert first_figure["y"] + first_figure["height"] < page.viewport_size["height"]
    assert page.locator("h2").all_inner_texts() == [
        "The evidence",
        "The model, and how well it fits",
        "What to do",
        "What was cleaned or assumed",
        "Provenance",
    ]
    fits_a_phone(page)


def test_a_users_text_stays_text(page, write, tmp_path):
    path = write(small_log(op=HOSTILE) + small_log(op="_plain"), "<b>'{x}\" $a$.log")
    text = open_report(page, path.name, tmp_path)
    assert f"in {HOSTILE}" in text
    assert page.title() == path.name
    expect(page.locator("table.dataTable")).to_contain_text(HOSTILE)
    assert page.locator("b, img:not([src^='data:'])").count() == 0


def test_bad_input_is_one_message_in_the_notebook(tmp_path):
    with pytest.raises(papermill.PapermillExecutionError):
        papermill.execute_notebook(
            ROOT / "notebooks" / "report.ipynb", tmp_path / "out.ipynb", {"run": "cutlas-sweep"}
        )
    cells = nbformat.read(tmp_path / "out.ipynb", as_version=4).cells
    (error,) = [output for cell in cells for output in cell.get("outputs", [])]
    assert len(error.traceback) == 1
    assert "Did you mean cutlass-sweep?" in error.traceback[0]


@pytest.mark.parametrize("rows", [1, 30])
def test_the_lesson_runs_on_any_sweep(write, rows):
    run = str(write(small_log(rows=rows)))
    notebook = execute(ROOT / "notebooks" / "gemm_alignment.ipynb", {"run": run})
    conclusion = notebook.cells[-1].outputs[0].data["text/plain"]
    assert ("Misaligned k costs 30%" if rows == 30 else "too few shapes") in conclusion
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert not [output.text for output in outputs if output.get("name") == "stderr"]


def odd_runs():
    rng = np.random.default_rng(0)
    sweep = simulate.shapes(n=np.arange(1024, 6000, 64))
    switched = simulate.sweep(simulate.Gpu(), simulate.shapes(k=np.arange(2048, 9000, 64)), rng)
    switched.loc[40:60, "tflops"] *= 0.7
    scattered = simulate.shapes(*rng.integers(512, 4096, (3, 150)))
    return {
        "too_few_shapes": simulate.sweep(simulate.Gpu(), sweep[:1], rng),
        "no_dip": sweep.assign(tflops=100.0, line=1),
        "waves": simulate.sweep(simulate.Gpu(), sweep, rng),
        "kernel_switch": switched,
        "misalignment": simulate.sweep(simulate.Gpu(slowdown={1: 3, 2: 2}), scattered, rng),
    }


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("key", odd_runs())
def test_every_kind_of_sweep_gets_a_whole_report(key, capsys):
    analysis = au.analyse(au.Run("gemm", odd_runs()[key]))
    assert analysis.conclusions[0].key == key
    assert analysis.findings[0] in whole_report(analysis, capsys)


def test_a_hang_of_1024_ranks_in_a_browser(page, tmp_path):
    dumps = dict(simulate_job.simulate(16, 8, 8, fault="size_mismatch", culprit=517))
    dumps[517]["entries"][-1]["frames"] = [{"name": HOSTILE, "filename": "a.py", "line": 1}]
    text = open_report(page, simulate_job.save(dumps.items(), tmp_path / "job"), tmp_path)
    assert "Rank 517 disagreed" in text
    assert f"{HOSTILE} at a.py:1" in text
    fits_a_phone(page)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("fault", [None, *simulate_job.FAULTS])
def test_every_fault_gets_a_whole_report(fault, tmp_path, capsys):
    simulate_job.save(simulate_job.simulate(2, 3, 2, fault=fault, culprit=4), tmp_path)
    assert ("ank 4" if fault else "No fault") in whole_report(au.analyse(au.load(tmp_path)), capsys)


def test_group_names_stay_text(page, write, tmp_path):
    requests = [{"gpu": [HOSTILE, "_b"][i % 2], "queue_ms": i, "$\\x{$_ms": 90} for i in range(40)]
    assert HOSTILE in open_report(page, write(json.dumps(requests)), tmp_path)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("faults", "finding"),
    [
        ({}, "No straggler"),
        ({"slow_ranks": {3: 1e-3}}, "Rank 3 is a straggler"),
        ({"slow_links": {3: 2e-3}}, "link 3 → 4"),
    ],
)
def test_every_ring_gets_a_whole_report(faults, finding, capsys):
    assert finding in whole_report(au.analyse(simulate_ring(16, 40, **faults)), capsys)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "text",
    ['{"latency_ms": 5}', '{"rank_3_fwd_wait_time_kv_step_1(ms)": 0}', "nccl:all_reduce [[8]] 1"],
)
def test_a_single_row_gets_a_whole_report(text, write, capsys):
    shown = whole_report(au.analyse(au.load(write(text))), capsys)
    assert re.search(r"\b1 (request|wait|pending collective)\b", shown)


@pytest.mark.filterwarnings("error")
def test_a_grid_of_hostile_setups_gets_a_whole_report(capsys):
    m = np.add.outer([*range(16, 129, 16), *range(256, 1025, 256)], [0, 1]).ravel()
    shapes = simulate.shapes(np.tile(m, 12), np.repeat(np.arange(4, 16) * 1024, len(m)))
    table = simulate.sweep(simulate.Gpu(), shapes, np.random.default_rng(0))
    both = pd.concat([table.assign(device=HOSTILE), table.assign(device="_b")])
    assert "to 257" in whole_report(au.analyse(au.load(both)), capsys)


@pytest.mark.parametrize("name", ["007", "1e3"])
def test_a_name_of_digits_stays_a_name_through_papermill(write, tmp_path, name):
    write('{"latency_ms": 5}', name)
    notebook = ROOT / "notebooks" / "report.ipynb"
    command = [sys.executable, "-m", "papermill", notebook, "out.ipynb", "-p", "run", name]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    cells = nbformat.read(tmp_path / "out.ipynb", as_version=4).cells
    title, *_ = (output for cell in cells for output in cell.get("outputs", []))
    assert title.data["text/plain"] == name


def test_an_export_that_is_killed_while_it_writes_leaves_the_earlier_report(write, tmp_path):
    earlier, run = write("earlier", "report.html"), write('{"latency_ms": 5}')
    # The system kills a process whose file outgrows its limit, unless that signal is ignored.
    code = """
import resource, signal, sys
from analysis_utils.cli import main
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
main(["report", sys.argv[1]])
"""
    done = subprocess.run(
        [sys.executable, "-B", "-c", code, run], cwd=tmp_path, capture_output=True
    )
    assert done.returncode == -signal.SIGXFSZ
    assert [path.stat().st_size for path in tmp_path.glob(".*.tmp")] == [20_000]
    assert earlier.read_text() == "earlier"


@pytest.mark.parametrize("kind", [None, "ring"])
def test_the_traces_of_several_ranks_show_who_is_slow(kind, capsys):
    analysis = au.analyse(au.load("slow-rank", kind=kind))
    assert analysis.stragglers == [2] and analysis.headline().name == "ranks"
    assert "C(rank)[T.2]" in whole_report(analysis, capsys)


@pytest.mark.parametrize("run", ["slow-rank", "allreduce-hang", "ring-waits", "inference-latency"])
def test_the_sweeps_notebook_shows_another_kinds_findings_and_figures(run, capsys):
    analysis = run_cells("report.ipynb", run=run)["analysis"]
    shown = capsys.readouterr().out
    assert analysis.findings[0] in shown and KINDS[analysis.run.kind].notebook in shown
    assert shown.count("Figure: ") == len(analysis.figures()) > 0
