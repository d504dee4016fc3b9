import codecs
import os
import subprocess
import sys

import pandas as pd
import pyarrow.parquet as pq
import pytest
from samples import ROOT, shared, small_log

import analysis_utils as au
from analysis_utils.files import store
from analysis_utils.files.paths import bundled_runs


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b" \n\n", "empty"),
        (bytes(range(256)) * 8, "binary"),
        (b"\0" * 999, "binary"),
        (b"Dear diary,\nnothing ran today.\n", "no measurement"),
        (b"PAR1 and then nothing", "Parquet"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(write, content, cause):
    with pytest.raises(au.InputError, match=rf"bad\.log: .*{cause}"):
        au.load(write(content, "bad.log"))


def test_a_typo_gets_the_nearest_names(write):
    with pytest.raises(au.InputError, match=r"Did you mean cutlass-sweep\?"):
        au.load("cutlas-sweep")
    with pytest.raises(au.InputError, match=r"Did you mean .*sweep\.log\?"):
        au.load(write(small_log(), "sweep.log").with_name("sweeq.log"))
    with pytest.raises(ValueError, match=r"bundled runs are .*cutlass-sweep"):
        au.load("zzzzzz")


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("utf-16-be"),
        lambda text: text.encode("cp1252"),
        lambda text: text.replace("for ", "for \x1b[1;32m").replace("):  ", "\x1b[0m): ").encode(),
        lambda text: "".join(f"[rank0] 12:00:01 {x}" for x in text.splitlines(True)).encode(),
    ],
)
def test_how_a_log_was_saved_changes_nothing(write, save):
    text = small_log(op="größe")
    pd.testing.assert_frame_equal(au.load(write(save(text))).table, au.load(write(text)).table)


def test_a_folder_or_glob_is_one_run(write, tmp_path):
    write(small_log(rows=3), "logs/a.txt")
    write(small_log(rows=4), "logs/b.txt")
    write("hello", "logs/README")
    folder = au.load(tmp_path / "logs")
    assert folder.table.file.value_counts().to_dict() == {"a.txt": 3, "b.txt": 4}
    assert "README" in folder.notes[-1]
    assert len(au.load(f"{tmp_path}/logs/*.txt").table) == 7


def test_an_option_or_kind_that_does_not_apply_is_refused():
    with pytest.raises(au.InputError, match="A latency run has no option sms"):
        au.analyse(au.load("inference-latency"), sms=108)
    with pytest.raises(au.InputError, match="no option ordre"):
        au.load("cutlass-sweep", ordre="pytorch")
    with pytest.raises(au.InputError, match="is a gemm run"):
        au.load("cutlass-sweep", kind="ring")


def test_the_seed_loads_as_it_was_saved():
    saved, bundled = au.load(shared("seeds/cutlass-sweep.txt")), au.load("cutlass-sweep")
    pd.testing.assert_frame_equal(saved.table.assign(line=saved.table.line - 10), bundled.table)


def test_load_writes_nothing(write, tmp_path, monkeypatch):
    def every_file():
        return sorted([*tmp_path.rglob("*"), *(ROOT / "data").rglob("*")])

    write(small_log(), "sweep.log")
    (tmp_path / "data" / "processed").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    before = every_file()
    assert len(au.load("sweep.log").table) == 30 and every_file() == before


@pytest.mark.parametrize("name", sorted(bundled_runs()))
def test_a_saved_run_opens_as_it_was(name, tmp_path):
    run = au.load(name)
    run.save(path := tmp_path / "tidy.parquet")
    assert b'"format_version": 1' in pq.read_schema(path).metadata[b"analysis_utils"]
    again = au.load(path)
    pd.testing.assert_frame_equal(again.table, run.table)
    assert (again.kind, again.notes, again.context) == (run.kind, run.notes, run.context)


def test_a_run_is_never_saved_over_its_input(write):
    run = au.load(path := write(text := "m,n,k,time_us\n8,8,8,1.5\n", "sweep.csv"))
    with pytest.raises(au.InputError, match="is an input"):
        run.save(path)
    assert path.read_text() == text


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o444, 0o666])
def test_a_replaced_output_keeps_its_permissions(write, mode):
    (path := write("old", "tidy.csv")).chmod(mode)
    os.utime(path, (0, 0))
    au.load("h200-vocabulary").save(path)
    assert path.read_text().startswith("op,") and path.stat().st_mtime > 0
    assert path.stat().st_mode & 0o777 == mode


def test_a_table_saved_in_format_1_opens_whole():
    run = au.load(ROOT / "tests" / "fixtures" / "released" / "tables" / "gemm-log.parquet")
    assert (run.kind, len(run.table)) == ("gemm", 30)
    assert run.table.iloc[0][["op", "batch", "k", "line"]].tolist() == ["scores", 8, 258, 2]
    assert "PyTorch" in run.notes[0]


def test_a_table_from_a_newer_release_is_refused(tmp_path, monkeypatch):
    run = au.load("h200-vocabulary")
    with monkeypatch.context() as patch:
        patch.setattr(store, "FORMAT_VERSION", 99)
        store.save(run, tmp_path / "new.parquet")
    with pytest.raises(au.InputError, match="newer"):
        au.load(tmp_path / "new.parquet")


def test_starting_up_loads_no_heavy_library():
    heavy = "{'pandas', 'matplotlib', 'statsmodels'}"
    code = f"import sys, analysis_utils.cli; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize(
    "call", [au.analyse, lambda r: au.compare(r, r), lambda r: au.advise(r, "8x8x8")]
)
def test_a_name_in_place_of_a_run_is_refused(call):
    with pytest.raises(au.InputError, match=r"call load\(\)"):
        call("cutlass-sweep")


def test_an_input_is_known_after_a_change_of_folder(write, tmp_path, monkeypatch):
    path = write("m,n,k,time_us\n8,8,8,1.5\n", "sweep.csv")
    monkeypatch.chdir(tmp_path)
    run = au.load("sweep.csv")
    monkeypatch.chdir(tmp_path.parent)
    with pytest.raises(au.InputError, match="is an input"):
        run.save(path)


def test_waits_that_were_saved_as_csv_are_not_taken_for_work(tmp_path):
    au.load("ring-waits").save(tmp_path / "waits.csv")
    with pytest.raises(au.InputError, match=r"save it as \.parquet"):
        au.load(tmp_path / "waits.csv")


@pytest.mark.parametrize("name", ["gpt2-trace", "allreduce-hang"])
def test_a_csv_that_lacks_its_context_is_refused(name, tmp_path):
    au.load(name).save(path := tmp_path / "tidy.csv")
    with pytest.raises(au.InputError, match=r"is the tidy table of .* save it as \.parquet"):
        au.load(path)
