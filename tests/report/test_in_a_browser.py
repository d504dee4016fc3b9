"""What a colleague asks next: another size, the whole table, how two runs compare."""

import json
import shutil
import subprocess
from http.client import HTTPConnection

import numpy as np
import pandas as pd
import pytest
import simulate_job
from click.testing import CliRunner
from playwright.sync_api import expect
from samples import analysed, shared

import analysis_utils as au
from analysis_utils.cli import main
from analysis_utils.collectives import plots
from analysis_utils.report.blocks import Heading
from analysis_utils.report.exporter import page_of_parts
from analysis_utils.report.tables import lookup


def opened(page, folder, *arguments):
    output = folder / "page.html"
    done = CliRunner().invoke(main, [*map(str, arguments), "-o", str(output)])
    assert done.exit_code == 0
    page.goto(output.as_uri())


def downloaded(page):
    with page.expect_download() as download:
        page.get_by_text("Download CSV").click()
    return pd.read_csv(download.value.path())


def test_any_dip_can_be_looked_up(page, tmp_path):
    opened(page, tmp_path, "report", "h200-vocabulary")
    rows, search = page.locator("table.dataTable tbody tr"), page.get_by_label("Search")
    assert len(downloaded(page)) == 257
    page.get_by_role("button", name="TFLOP/s").click()
    slowest = analysed("h200-vocabulary").by_shape.tflops.min()
    expect(rows.first).to_contain_text(f"{slowest:.3g}")

    dip = next(own for own in analysed("h200-vocabulary").summary["dips"] if own["n"] == 50257)
    for query in ("50,257", "8192x50257x768", "m=8,192, n=50,257, k=768", "n = 50257 alignment"):
        search.fill("")
        expect(rows).to_have_count(10)
        search.fill(query)
        expect(rows).to_have_count(1)
        expect(rows).to_contain_text(f"n = {dip['instead']['n']:,}")
    assert downloaded(page)[["n", "cause"]].values.tolist() == [[50257, "alignment"]]
    assert not page.errors


def test_a_traces_shapes_can_be_looked_up_in_any_browser(page, tmp_path):
    opened(page, tmp_path, "report", "gpt2-trace", "--gpu", "h100")
    rows, search = page.locator("table.dataTable tbody tr"), page.get_by_label("Search")
    queries = {
        "(8,192×768) @ (768×50,257)": 1,
        "blocks.3.linear1": 3,
        "1x8192x50257x768": 1,
        "head": 3,
    }
    for query, found in queries.items():
        search.fill(query)
        expect(rows).to_have_count(found)
    if not shutil.which("geckodriver"):
        pytest.skip("passed in Chromium; Firefox needs geckodriver on PATH")
    assert rows_in_firefox(page.url, list(queries)) == list(queries.values())


SEARCH = """
const [queries, done] = arguments, pause = () => new Promise((go) => setTimeout(go, 1000));
(async () => {
  while (!document.querySelector("input")) await pause();
  const counts = [];
  for (const value of queries) {
    Object.assign(document.querySelector("input"), { value }).dispatchEvent(new Event("input"));
    await pause();
    counts.push(document.querySelectorAll("table.dataTable tbody tr").length);
  }
  done(counts);
})();
"""


def rows_in_firefox(url, queries):
    with subprocess.Popen(["geckodriver", "--port=0"], stdout=subprocess.PIPE, text=True) as driver:
        port = int(driver.stdout.readline().rpartition(":")[2])

        def ask(path, method="POST", **content):
            connection = HTTPConnection("127.0.0.1", port)
            connection.request(method, path, json.dumps(content) if content else None)
            return json.load(connection.getresponse())["value"]

        try:
            wanted = {"alwaysMatch": {"moz:firefoxOptions": {"args": ["-headless"]}}}
            session = f"/session/{ask('/session', capabilities=wanted)['sessionId']}"
            ask(f"{session}/url", url=url)
            counts = ask(f"{session}/execute/async", script=SEARCH, args=[queries])
            ask(session, "DELETE")
            return counts
        finally:
            driver.terminate()


def test_100_000_rows_of_hostile_text(page, write):
    names = ["=1+1", "</script><b>&amp;", 'a "b", c', "plain"]
    frame = pd.DataFrame({"name": names * 25_000, "k": np.arange(100_000)})
    block = lookup(frame, {"name": "text", "k": "size"}, "k=1")
    page.goto(write(page_of_parts(Heading("Many"), block), "many.html").as_uri())
    page.get_by_label("Search").wait_for()
    saved = downloaded(page)
    assert len(saved) == 100_000 and saved.name.tolist()[:4] == ["'=1+1", *names[1:]]
    page.get_by_label("Search").fill("k=99,997")
    expect(page.locator("tbody td")).to_have_text([names[1], "99,997"])
    assert page.locator("b").count() == 0 and not page.errors


def test_two_gpus_are_compared_on_one_figure(page, write, tmp_path):
    table = pd.DataFrame({"m": 4096, "n": range(1024, 4096, 64), "k": 4096})
    table["tflops"] = np.random.default_rng(0).lognormal(5.5, 0.005, len(table))
    fast = write(table.assign(gpu="H100").to_csv(index=False), "old.csv")
    slow = write(table.assign(gpu="A100", tflops=table.tflops / 2).to_csv(index=False), "new.csv")
    opened(page, tmp_path, "compare", fast, slow)
    text = page.inner_text("body")
    assert "A100 typically has 0.50 times the speed of H100" in text and "Not judged" in text
    (ax,) = au.compare(au.load(fast), au.load(slow)).figures()["headline"].axes
    before, after = (np.asarray(line.get_ydata()) for line in ax.get_lines())
    assert after == pytest.approx(before / 2) and len(after) == len(table)


def test_a_rank_that_got_past_the_call_is_labelled(page, tmp_path):
    dumps = dict(simulate_job.simulate(1, 2, 1, fault="stalled", culprit=0))
    for dump in dumps.values():
        dump["entries"] = [own for own in dump["entries"] if not own["retired"]]
        for entry in dump["entries"]:
            entry["profiling_name"] = "nccl:reduce_scatter_base_of_many"
    dumps[1]["pg_status"] = {"1": {"last_completed_collective": 3}}
    job = simulate_job.save(dumps.items(), tmp_path / "job")
    labels = [text.get_text() for text in plots.call_map(au.analyse(au.load(job))).texts]
    assert sorted(labels) == ["got past it", "reduce_scatter_base_of_many\n[[512]]"]
    opened(page, tmp_path, "report", job)
    expect(page.locator("img").first).to_be_in_viewport()


@pytest.mark.parametrize("run", ["cutlass-sweep", "corpus/traces/owlv2_h100.json.gz"])
def test_no_table_is_wider_than_a_page_of_a4(page, tmp_path, run):
    opened(page, tmp_path, "report", shared(run) if "/" in run else run)
    page.get_by_label("Search").wait_for()
    page.emulate_media(media="print")
    page.set_viewport_size({"width": 680, "height": 1000})  # 210 mm, less margins of 15
    ends = "cells => cells.map(cell => cell.getBoundingClientRect().right)"
    assert max(page.eval_on_selector_all("table, td, th", ends)) <= 680
