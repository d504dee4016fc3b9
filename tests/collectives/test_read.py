import os
import pickle
import shutil

import pytest
from simulate_job import save, simulate
from tabulate import tabulate, tabulate_formats

import analysis_utils as au
from analysis_utils.files import store

ROWS = [[rank, "nccl:all_reduce", [[7, 3]] if rank == 5 else [[1025]], 39] for rank in (0, 1, 2, 5)]


def job(**options):
    return dict(simulate(1, 4, 1, fault="size_mismatch", culprit=2, **options))


def suspects(run):
    return au.analyse(au.load(run)).summary["suspect_ranks"]


@pytest.mark.slow
@pytest.mark.parametrize("style", [s for s in tabulate_formats if s != "asciidoc"])
def test_every_tabulate_style(write, style):
    header = ["rank", "name", "input_sizes", "seq_id"]
    for first, headers in [(0, header), (0, ()), (1, header[1:]), (1, ())]:
        table = tabulate([row[first:] for row in ROWS], headers, tablefmt=style)
        found = au.analyse(au.load(write(table))).summary
        assert [(s["count"], s["sizes"], s["seq"]) for s in found["sides"]] == [
            (3, [[1025]], 39),
            (1, [[7, 3]], 39),
        ]
        assert found["suspect_ranks"] == ([] if first else [5])


def test_a_row_index_under_a_header_is_no_rank(write):
    table = tabulate([row[1:] for row in ROWS], ["name", "sizes", "seq"], showindex=True)
    assert au.load(write(table)).table["rank"].isna().all()


def test_a_cut_row_is_noted(write):
    assert "line 5: truncated" in au.load(write(tabulate(ROWS)[:-45])).notes[-1]


@pytest.mark.parametrize("form", ["zip", "tar", "gztar"])
def test_archives_and_globs(tmp_path, form):
    folder = save(job().items(), tmp_path / "job")
    assert suspects(shutil.make_archive(tmp_path / "dumps", form, tmp_path, "job")) == [2]
    assert suspects(f"{folder}/*trace*") == [2]


def test_a_damaged_archive(tmp_path, write):
    archive = shutil.make_archive(tmp_path / "a", "gztar", save(job().items(), tmp_path / "job"))
    with pytest.raises(au.InputError, match="truncated archive"):
        au.load(write((tmp_path / archive).read_bytes()[:-200], "cut.tgz"))


@pytest.mark.parametrize("is_bare", [True, False])
def test_early_versions(tmp_path, is_bare):
    dumps = job()
    for rank, dump in dumps.items():
        for entry in dump["entries"]:
            entry["seq_id"] = entry.pop("collective_seq_id")
            del entry["is_p2p"], entry["retired"]
            if is_bare:
                del entry["process_group"]
        entries = [e for e in dump["entries"] if e["pg_id"] < 2]
        dumps[rank] = entries if is_bare else {"version": "1.4", "entries": entries}
    assert suspects(save(dumps.items(), tmp_path)) == [2]


@pytest.mark.parametrize("protocol", range(6))
def test_a_pickle_never_runs(write, tmp_path, protocol):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(au.InputError, match=r"names the global \w+\.mkdir"):
        au.load(write(pickle.dumps({"entries": [Trap()]}, protocol), "trace_0"))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("keep", [0, 500])
def test_a_truncated_dump_is_noted_and_the_rest_analysed(tmp_path, keep):
    cut = save(job().items(), tmp_path) / "host0_trace_1"
    cut.write_bytes(cut.read_bytes()[:keep])
    found = au.analyse(au.load(tmp_path)).summary
    assert (found["suspect_ranks"], found["ranks_without_dump"]) == ([2], [1])
    assert "host0_trace_1" in " ".join(found["notes"])


def test_two_dumps_for_one_rank(tmp_path):
    shutil.copy(save(job().items(), tmp_path) / "host0_trace_1", tmp_path / "other_1")
    with pytest.raises(au.InputError, match="other_1: two dumps for rank 1"):
        au.load(tmp_path)


def test_dumps_of_two_jobs(tmp_path):
    with pytest.raises(au.InputError, match=r"different jobs.*process group 0"):
        au.load(save((dict(simulate(2, 4, 1)) | job()).items(), tmp_path / "a"))
    dumps = job()
    dumps[3]["entries"][-1]["time_created_ns"] += 86400 * 10**9
    with pytest.raises(au.InputError, match=r"different jobs.*24\.0 hours"):
        au.load(save(dumps.items(), tmp_path / "b"))


def test_a_saved_table_gives_the_same_diagnosis(tmp_path):
    run = au.load(save(simulate(2, 3, 2, fault="no_dump", culprit=11), tmp_path / "job"))
    store.save(run, tmp_path / "job.parquet")
    assert au.analyse(au.load(tmp_path / "job.parquet")).summary == au.analyse(run).summary
