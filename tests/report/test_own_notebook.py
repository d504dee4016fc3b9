"""A researcher's own notebook: what its page shows, by the command and by nbconvert."""

import re
import subprocess
import sys

import nbformat
import pytest
from click.testing import CliRunner
from nbconvert import get_exporter
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output
from samples import ROOT, small_log

import analysis_utils as au
from analysis_utils.cli import main

REQUESTS = "gpu,latency_ms\n" + "<b>a</b>,10\n" * 8


def cli(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def ran(*outputs, **metadata):
    return new_code_cell("code()", outputs=list(outputs), execution_count=1, metadata=metadata)


def result(text):
    return new_output("execute_result", {"text/plain": text}, execution_count=1)


def text_of(*cells):
    cells = [new_markdown_cell(cell) if isinstance(cell, str) else cell for cell in cells]
    page, _ = get_exporter("report")().from_notebook_node(new_notebook(cells=cells))
    return re.sub(r"<[^>]*>", " ", page.partition("<main>")[2]).split()


def test_prose_goes_with_the_cells_beneath_it():
    shown, silent = ran(result("42")), ran()
    assert text_of("kept", silent, shown, "gone", silent, "last") == ["kept", "42", "last"]
    assert text_of("alone", "gone", silent) == ["alone"]
    assert text_of("## A", "### B", "gone", silent, "### C", shown, "## D", silent) == [
        "A",
        "C",
        "42",
    ]


def test_what_is_only_for_the_editor_is_left_out():
    note = new_markdown_cell("note", metadata={"tags": ["editor"]})
    warning = new_output("stream", name="stderr", text="warning")
    cells = [note, ran(warning, result("<Axes: >")), ran(result("1"), tags=["remove-cell"])]
    assert text_of(*cells, ran(new_output("stream", text="<printed>"))) == ["&lt;printed&gt;"]


def test_half_a_report_says_so():
    error = new_output("error", ename="KeyError", evalue="MY_TOKEN=MADEUP", traceback=[])
    assert "incomplete. A cell failed with KeyError: MY_TOKEN=***" in " ".join(text_of(ran(error)))
    assert "were not run" in " ".join(text_of(new_code_cell("code()")))


@pytest.fixture
def mine(tmp_path):
    def mine(*added, start="request_latency.ipynb"):
        notebook = nbformat.read(ROOT / "notebooks" / start, as_version=4)
        notebook.cells += added
        nbformat.write(notebook, path := tmp_path / "mine.ipynb")
        return path

    return mine


def test_added_cells_are_on_the_page_by_every_way(mine, write, tmp_path, page):
    notebook = mine(
        new_markdown_cell("## My own *view*"),
        new_code_cell("requests.table.groupby('group').seconds.describe()"),
        new_code_cell("requests.table.seconds.plot().set_ylim(0, 1)"),
        new_code_cell("print('The count is', len(requests.table))"),
        new_code_cell("figure = figures.medians(analysis)\nfigure.suptitle('Mine')\nfigure"),
    )
    run, out = write(REQUESTS), tmp_path / "out.ipynb"
    assert cli("report", run, "--notebook", notebook, "-o", tmp_path / "a.html").exit_code == 0
    for command in (
        ["papermill", notebook, out, "-p", "run", run],
        ["nbconvert", "--to", "report", out],
    ):
        subprocess.run([sys.executable, "-m", *command], check=True, capture_output=True)
    assert (tmp_path / "a.html").read_text() == (tmp_path / "out.html").read_text()

    page.goto((tmp_path / "out.html").as_uri())
    text = page.inner_text("body").partition("My own view")[2]
    assert "<b>a</b>" in text and "The count is 8" in text and "(0.0, 1.0)" not in text
    assert page.locator("b, pre, code").count() == 0 and not page.errors
    has_a_narrow_one = "pictures => pictures.map(p => !!p.querySelector('source'))"
    first, *_, plain, edited = page.eval_on_selector_all("picture", has_a_narrow_one)
    assert first and not plain and not edited


def test_a_notebook_that_would_ignore_the_run_or_fails_gets_one_line(mine, write, tmp_path):
    def error(notebook, *options):
        done = cli("report", run, "--notebook", notebook, "-o", tmp_path / "a.html", *options)
        assert done.exit_code == 2 and not (tmp_path / "a.html").exists()
        return done.stderr

    run = write(REQUESTS)
    untagged = nbformat.writes(new_notebook(cells=[new_code_cell("run = 'cutlass-sweep'")]))
    assert "would ignore run" in error(write(untagged, "untagged.ipynb"))
    assert "is not a Jupyter notebook" in error(write("[1]", "list.ipynb"))
    assert "begins '1 / 0' failed. ZeroDivisionError" in error(mine(new_code_cell("1 / 0")))
    assert "is an input" in cli("report", run, "--notebook", mine(), "-o", mine()).stderr


def test_a_batch_gives_each_run_the_options_that_it_can_use(mine, write, tmp_path):
    runs = [write("m,n,k,time\n8,8,8,1.5\n", "bare.csv"), write(small_log(rows=4), "a.log")]
    runs.append(write(REQUESTS, "requests.csv"))
    outcomes = au.batch(runs, tmp_path / "out", unit="ms", sms=108, group="gpu")
    assert set(outcomes.status) == {"written"}
    assert outcomes.unused.tolist() == ["group", "unit and group", "sms"]

    for text, status in (("first", "written"), ("first", "up to date"), ("second", "written")):
        notebook = mine(new_markdown_cell(text, id="own"))
        assert au.batch(runs[2:], tmp_path / "out", notebook=notebook).status[0] == status
    assert "<p>second</p>" in (tmp_path / "out" / "requests.csv.html").read_text()


def test_one_list_of_prices_serves_runs_on_different_gpus(write, tmp_path):
    runs = [write("gpu,latency_ms\n" + f"{gpu},900\n" * 8, f"{gpu}.csv") for gpu in ("a100", "t4")]
    outcomes = au.batch(runs, tmp_path / "out", price="a100=4,h100=8")
    assert set(outcomes.status) == {"written"} and outcomes.unused.tolist() == ["", "price"]
    assert "1.00" in outcomes.report[0].read_text(encoding="utf-8").partition("thousand")[2][:200]
