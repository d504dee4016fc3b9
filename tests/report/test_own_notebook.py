"""A researcher's own notebook: what its page shows, by the command and by nbconvert."""

import html
import re
import subprocess
import sys

import nbformat
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from click.testing import CliRunner
from IPython.core.formatters import DisplayFormatter
from IPython.display import JSON, Javascript, Latex, Markdown
from nbconvert import get_exporter
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output, new_raw_cell
from samples import ROOT, analysed, small_log

import analysis_utils as au
from analysis_utils.cli import main
from analysis_utils.gemm.tables import every_shape
from analysis_utils.report.exporter import page_of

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


@pytest.mark.slow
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


@pytest.mark.slow
def test_one_list_of_prices_serves_runs_on_different_gpus(write, tmp_path):
    runs = [write("gpu,latency_ms\n" + f"{gpu},900\n" * 8, f"{gpu}.csv") for gpu in ("a100", "t4")]
    outcomes = au.batch(runs, tmp_path / "out", price="a100=4,h100=8")
    assert set(outcomes.status) == {"written"} and outcomes.unused.tolist() == ["", "price"]
    assert "1.00" in outcomes.report[0].read_text(encoding="utf-8").partition("thousand")[2][:200]


def shown_by(value):
    data, metadata = DisplayFormatter().format(value)
    return new_output("execute_result", data, metadata=metadata, execution_count=1)


def test_a_name_stays_text_in_tables_that_escape_nothing():
    names = [
        "gemm<half,128>",
        "y<style>h1{color:red}</style><!--",
        "<script>a&b</td></th></tr><h1>",
    ]
    rows = pd.DataFrame({"op": names * 4, "tflops": range(12)})
    fit = smf.ols("tflops ~ C(op) - 1", rows).fit()
    styled = rows.style, rows.style.format(escape="html"), rows.groupby("op").mean().style
    for value in (*styled, fit.summary(), fit.summary2(), fit.summary().tables[1]):
        text = " ".join(text_of(ran(shown_by(value)), "end"))
        assert all(html.escape(name) in text for name in names)
        assert text.endswith("end") and "interactive" not in text


@pytest.mark.parametrize(
    ("code", "value", "is_shown"),
    [
        ("plt.plot(x)\nx.describe()", "count 8.0", True),
        ("plt.plot(x)\nlow, high", "(0.5, 1.5)", True),
        ("plt.plot(x)\nplt.ylim(0.5, 1.5)", "(0.5, 1.5)", False),
        (
            "plt.hist(x)",
            "(array([1.]), array([0., 1.]), <BarContainer object of 1 artists>)",
            False,
        ),
        ("plt.boxplot(x)", "{'whiskers': [<matplotlib.lines.Line2D at 0x7f>]}", False),
    ],
)
def test_only_a_plots_leftovers_are_dropped_beside_it(code, value, is_shown):
    cell = ran(new_output("display_data", {"image/png": "AAAA"}), result(value))
    cell.source = code
    assert text_of(cell) == (value.split() if is_shown else [])


def test_no_kind_of_output_or_cell_vanishes():
    assert text_of(ran(shown_by(Latex("$a^2$"))), new_raw_cell("<raw>")) == ["$a^2$", "&lt;raw&gt;"]
    assert "7" in text_of(ran(shown_by(JSON({"answer": 7}))))
    assert "interactive" in text_of(ran(shown_by(Javascript("1"))))


def test_the_author_is_told_of_prose_that_is_left_out(mine, write, tmp_path):
    kept = new_markdown_cell("kept", metadata={"tags": ["keep"]})
    assert text_of(kept, ran(), "## Conclusions\nMine.", ran()) == ["kept", "Conclusions", "Mine."]
    notebook = mine(new_markdown_cell("My thought."), new_code_cell("x = 1"))
    done = cli("report", write(REQUESTS), "--notebook", notebook, "-o", tmp_path / "a.html")
    assert re.findall("Note: (.*) is left out", done.stderr) == ["'My thought.'"]


def test_an_image_is_embedded_or_named(write, tmp_path):
    write(b"pixels", "mine/my größe.png")
    links = "![](my%20größe.png) ![](<my größe.png>) <img width=9 src='my größe.png'>"
    cells = [new_markdown_cell(f"{links} ![](attachment:a.png) ![](gone.png)")]
    cells[0].attachments = {"a.png": {"image/png": "cGl4ZWxz"}}
    cells.append(ran(shown_by(Markdown("![](<my größe.png>)"))))
    original = {"papermill": {"input_path": str(tmp_path / "mine" / "report.ipynb")}}
    page = page_of(new_notebook(cells=cells, metadata=original), tmp_path / "out" / "out.ipynb")
    assert page.count('src="data:image/png;base64,cGl4ZWxz"') == 4
    assert re.findall("The image (.*?) is not in", page) == ["gone.png", "my größe.png"]


@pytest.mark.slow
def test_a_batch_notices_a_changed_image_and_spares_a_strangers_page(mine, write, tmp_path):
    run, notebook = write(REQUESTS, "requests.csv"), mine(new_markdown_cell("![](my%20logo.png)"))
    for content in (b"old", b"newer"):
        write(content, "my logo.png")
        assert au.batch([run], tmp_path / "out", notebook=notebook).status[0] == "written"
    for name in ("index.html", "requests.csv.html"):
        own = write("<h1>My site</h1>", f"site_{name}/{name}")
        with pytest.raises(au.InputError, match="is no report"):
            au.batch([run], own.parent)
        assert list(own.parent.iterdir()) == [own] and own.read_text() == "<h1>My site</h1>"


def test_a_column_can_be_added_to_the_lookup():
    shapes = every_shape(analysed("h200-vocabulary"))
    shapes["owner"], shapes[2] = "<me>", 0.5
    assert "&lt;me&gt;" in shapes.html() and "<me> | 0.5" in repr(shapes)


def test_a_few_shapes_get_no_all_clear():
    few = pd.DataFrame({"m": [512, 4096], "n": [2048, 1024], "k": [8192, 768], "tflops": 180.0})
    analysis = au.analyse(au.load(few))
    assert "Not judged" in analysis.change.html()
    assert set(every_shape(analysis).cause) == {"too few shapes to tell"}


@pytest.mark.parametrize(
    ("counts", "is_stale"),
    [((1, 2, 3, 4), False), ((1, 2, 9, 4), False), ((5, 6, 3, 4), True), ((5, 2, 3, 4), True)],
)
def test_a_page_that_may_mix_two_runs_says_so(counts, is_stale):
    answer = new_output("display_data", {"text/plain": "title"}, metadata={"analysis_utils": {}})
    cells = [ran(tags=["parameters"]), ran(answer), ran(result("1")), ran(result("2"))]
    for cell, count in zip(cells, counts, strict=True):
        cell.execution_count = count
    assert ("mix" in text_of(*cells)) == is_stale


@pytest.mark.slow
def test_the_modules_beside_a_notebook_are_found_and_watched(mine, write, tmp_path):
    write("from deeper import VALUE", "my_helper.py")
    run = write(REQUESTS, "requests.csv")
    notebook = mine(new_code_cell("import my_helper\nprint(my_helper.VALUE)"))
    for value in ("first value", "the second value"):
        write(f"VALUE = {value!r}", "deeper.py")
        report = au.batch([run], tmp_path / "out", notebook=notebook).report[0]
        assert value in report.read_text(encoding="utf-8")


@pytest.mark.parametrize("stray", ["<title>", "<style>", "vector<T>", "<textarea>", "<!-- a"])
def test_a_stray_tag_in_prose_stays_text(stray):
    for prose in (f"A {stray} b", f"{stray} b"):
        assert html.escape(stray).partition("&gt;")[0] in " ".join(text_of(prose, "end"))
    assert text_of('<b>a</b><br/><span style="color: red">b</span><!-- c -->') == ["a", "b"]


def test_a_heading_with_prose_is_no_content_of_the_section_before():
    assert text_of("### Empty", ran(), "### Mine\ntext", ran()) == ["Mine", "text"]
