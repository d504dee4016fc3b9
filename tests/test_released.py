"""What users stored with earlier releases. nbval runs their notebooks, in fixtures/released."""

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


@pytest.mark.parametrize("path", TABLES, ids=lambda path: path.stem)
def test_a_stored_table_opens_whole_and_gives_its_summary(path):
    run, old = au.load(path), json.loads(path.with_suffix(".json").read_text(encoding="utf-8"))
    assert run.table.equals(pq.read_table(path).to_pandas())
    new = au.analyse(run).summary
    assert new.keys() >= old.keys()
    if old.get("alignment"):  # its estimates may be refined, but must keep their keys
        before, after = (own["alignment"][0] for own in (old, new))
        assert after.keys() >= before.keys() and new["dips"][0].keys() >= old["dips"][0].keys()
        assert after["effect"] == pytest.approx(before["effect"], abs=0.01)
        old = {key: old[key] for key in ("format_version", "kind", "rows", "notes")}
    if "job" in old:  # the advised size may be refined, but what was measured stays
        assert new["job"]["shapes"][0].keys() >= old["job"]["shapes"][0].keys()
        assert new["job"]["sizes"][0].keys() >= old["job"]["sizes"][0].keys()
        measured = ("m", "n", "k", "calls", "seconds", "kernel")
        shapes = [{key: shape[key] for key in measured} for shape in old["job"]["shapes"]]
        sizes = [{"size": size["size"]} for size in old["job"]["sizes"]]
        old = {"rows": old["rows"], "job": old["job"] | {"shapes": shapes, "sizes": sizes}}
    else:  # the sentences may be reworded, but each finding stays
        assert len(new["findings"]) == len(old.pop("findings", new["findings"]))
    assert_holds(new, old)


def test_an_option_of_another_function_is_ignored_while_it_is_not_set():
    options = dict.fromkeys(["order", "unit", "sms", "price"]) | {"kind": ""}
    assert au.analyse(au.load("ring-waits", **options), **options).summary["rows"] == 100


def test_an_analysis_can_be_pickled_once_its_report_is_shown():
    Report(analysis := analysed("h200-vocabulary")).answer()
    assert pickle.loads(pickle.dumps(analysis)).summary == analysis.summary


def test_sizes_under_another_familys_names():
    sizes = {"n_embd": 768, "n_head": 12, "n_layer": 12, "vocab_size": 50257}
    assert au.advise(au.load("h200-vocabulary"), **sizes).candidates[0]["vocab_size"] % 8 == 0


@pytest.mark.parametrize("function", [au.load, au.analyse, au.advise, au.compare, au.batch])
def test_every_argument_is_named_and_documented(function):
    parameters = inspect.getdoc(function).partition("Parameters\n")[2].partition("Returns\n")[0]
    documented = ", ".join(re.findall(r"^\**(\S.*) : ", parameters, re.MULTILINE)).split(", ")
    assert documented == list(inspect.signature(function).parameters)


def test_the_manual_lists_what_the_notebooks_call():
    owners = "au|alignment|plots|delays|regression|statistics|analysis|report|model|explorer"
    manual = (ROOT / "docs" / "usage.md").read_text(encoding="utf-8")
    called = set()
    for path in [*ROOT.glob("notebooks/*.ipynb"), *FIXTURES.glob("released/**/*.ipynb")]:
        cells = json.loads(path.read_text(encoding="utf-8"))["cells"]
        code = "".join("".join(c["source"]) + "\n" for c in cells if c["cell_type"] == "code")
        if "import torch" in code:  # its model is PyTorch's
            code = code.replace("model.", "")
        called |= set(re.findall(rf"(?<![\w.])(?:{owners})\.(?!ipynb)(\w+)", code))
    assert len(called) > 25
    assert not [name for name in called if not re.search(rf"[`.]{name}[`(]", manual)]


def test_a_profile_of_format_1_opens():
    profile = gemm.profile(FIXTURES / "released" / "profile.json")
    found = profile.predict(pd.DataFrame({"m": 8192, "n": [50257, 50264], "k": 768}))
    assert found.seconds.tolist() == pytest.approx([6648e-6, 898e-6], rel=0.03)


def test_a_profile_of_format_1_predicts_the_same():
    old = pd.read_csv(FIXTURES / "released" / "3db81dd" / "predictions.csv")
    new = gemm.profile(FIXTURES / "released" / "profile.json").predict(old[["m", "n", "k"]])
    pd.testing.assert_frame_equal(new, old[new.columns], rtol=1e-6)
