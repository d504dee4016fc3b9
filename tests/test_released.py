"""What users stored with earlier releases, and the names that the manual promises."""

import inspect
import json
import pickle
import re

import pandas as pd
import pyarrow.parquet as pq
import pytest
from samples import FIXTURES, ROOT, analysed

import analysis_utils as au
from analysis_utils import gemm
from analysis_utils.report import Report

TABLES = sorted((FIXTURES / "released").glob("**/tables/*.parquet"))


def assert_holds(new, old):
    """Keys may be added, and nothing else may change."""
    if isinstance(old, dict):
        for key in old:
            assert_holds(new[key], old[key])
    elif isinstance(old, list):
        assert len(new) == len(old)
        for pair in zip(new, old, strict=True):
            assert_holds(*pair)
    else:
        assert new == (pytest.approx(old, rel=1e-6) if isinstance(old, float) else old)


@pytest.mark.slow
@pytest.mark.parametrize("path", TABLES, ids=lambda path: path.stem)
def test_a_stored_table_opens_whole_and_gives_its_summary(path):
    run, old = au.load(path), json.loads(path.with_suffix(".json").read_text(encoding="utf-8"))
    assert run.table.equals(pq.read_table(path).to_pandas())
    new = au.analyse(run).summary
    if "job" in old:  # a trace had the kind gemm, and a sweep's keys with nothing in them
        assert run.kind == new["kind"] == "trace"
        old = {key: old[key] for key in ("rows", "notes", "findings", "job")}
    assert new.keys() >= old.keys()
    if old.get("alignment"):  # its estimates may be refined, but must keep their keys
        before, after = (own["alignment"][0] for own in (old, new))
        assert after.keys() >= before.keys() and new["dips"][0].keys() >= old["dips"][0].keys()
        assert after["effect"] == pytest.approx(before["effect"], abs=0.01)
        old = {key: old[key] for key in ("format_version", "kind", "rows", "notes")}
    if "job" in old:  # the advised size may be refined, but what was measured stays
        for name in ("shapes", "sizes"):
            pairs = zip(new["job"][name], old["job"][name], strict=True)
            assert all(after.keys() >= before.keys() for after, before in pairs)
        measured = ("m", "n", "k", "calls", "seconds", "kernel")
        shapes = [{key: shape[key] for key in measured} for shape in old["job"]["shapes"]]
        sizes = [{"size": size["size"]} for size in old["job"]["sizes"]]
        old = {"rows": old["rows"], "job": old["job"] | {"shapes": shapes, "sizes": sizes}}
    old.pop("findings", None)  # the sentences may be reworded
    if "ranks" in old and old["kind"] == "ring":  # estimates of the ranks may be refined too
        assert new["slowdown"] == pytest.approx(old.pop("slowdown"), abs=0.01)
        for after, before in zip(new["ranks"], old.pop("ranks"), strict=True):
            assert after == pytest.approx(before, abs=0.02)
    for after, before in zip(new.get("pairs", []), old.pop("pairs", []), strict=True):
        assert {key: after[key] for key in before} == pytest.approx(before, abs=0.02)  # likewise
    assert_holds(new, old)


def test_an_analysis_can_be_pickled_once_its_report_is_shown():
    Report(analysis := analysed("h200-vocabulary")).answer()
    assert pickle.loads(pickle.dumps(analysis)).summary == analysis.summary


@pytest.mark.parametrize("function", [au.load, au.analyse, au.advise, au.compare, au.batch])
def test_every_argument_is_named_and_documented(function):
    parameters = inspect.getdoc(function).partition("Parameters\n")[2].partition("Returns\n")[0]
    documented = ", ".join(re.findall(r"^\**(\S.*) : ", parameters, re.MULTILINE)).split(", ")
    assert documented == list(inspect.signature(function).parameters)


def test_the_manual_lists_what_the_notebooks_call():
    owners = "au|alignment|plots|statistics|analysis|report|model|explorer|advice"
    manual = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")
    called = set()
    for path in ROOT.glob("notebooks/*.ipynb"):
        cells = json.loads(path.read_text(encoding="utf-8"))["cells"]
        code = "".join("".join(c["source"]) + "\n" for c in cells if c["cell_type"] == "code")
        if "import torch" in code:  # its model is PyTorch's
            code = code.replace("model.", "")
        called |= set(re.findall(rf"(?<![\w.])(?:{owners})\.(?!ipynb)(\w+)", code))
    assert len(called) > 20
    assert not [name for name in called if not re.search(rf"[`.]{name}[`(]", manual)]


def test_a_profile_of_format_1_opens():
    profile = gemm.profile(FIXTURES / "released" / "profile.json")
    found = profile.predict(pd.DataFrame({"m": 8192, "n": [50257, 50264], "k": 768}))
    assert found.seconds.tolist() == pytest.approx([6648e-6, 898e-6], rel=0.03)


def test_a_profile_of_format_1_predicts_the_same():
    old = pd.read_csv(FIXTURES / "released" / "3db81dd" / "predictions.csv")
    new = gemm.profile(FIXTURES / "released" / "profile.json").predict(old[["m", "n", "k"]])
    pd.testing.assert_frame_equal(new, old[new.columns], rtol=1e-6)
