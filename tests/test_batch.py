import gc
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from click.testing import CliRunner
from samples import small_log

import analysis_utils as au
from analysis_utils.batching.reports import plan, stamp_of
from analysis_utils.cli import main

pytestmark = pytest.mark.slow

COMMAND = Path(sys.executable).with_name("analysis-utils")
HOSTILE = "<img src=x onerror=alert(1)> #1 $a$ 100%"


@pytest.fixture(autouse=True)
def collect_event_loops():
    """Jupyter and Dask leave one behind for each thread, whose warning would fail a later test."""
    yield
    gc.collect()


def requests(milliseconds):
    """The kind of run whose report is quickest to build."""
    return "gpu,latency_ms\n" + f"a,{milliseconds}\n" * 8


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


def test_a_batch_carries_on_and_a_rerun_skips_what_is_up_to_date(
    write, tmp_path, page, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    write(small_log(op=HOSTILE), f"logs/{HOSTILE}")
    write(requests(10), "logs/007")
    write("nothing here", "logs/bad.txt")
    runs = [f"logs/{HOSTILE}", "logs/bad.txt", "logs/007", "logs/missing"]
    done = subprocess.run([COMMAND, "batch", *runs, "-o", "out"], capture_output=True, text=True)
    assert done.returncode == 2
    assert "[3/3] " in done.stderr and "Traceback" not in done.stderr
    assert "Error: logs/bad.txt: no measurement" in done.stderr
    assert "4 runs: 2 written and 2 failed." in done.stderr

    page.goto((tmp_path / "out" / "index.html").as_uri())
    text = page.inner_text("body")
    assert "Misaligned k costs 30%" in text and "missing: no such file" in text
    assert page.locator("img").count() == 0
    page.get_by_role("link", name=HOSTILE).click()
    assert page.inner_text("h1") == HOSTILE

    write(requests(20), "logs/007")
    with ThreadPoolExecutor(1) as threads:
        again = au.batch(runs, "out", executor=threads)
    assert again.status.tolist() == ["up to date", "failed", "written", "failed"]
    assert again.finding[0].startswith("Misaligned k") and "20.0 ms" in again.finding[2]
    assert CliRunner().invoke(main, ["batch", runs[0], runs[2], "-o", "out"]).exit_code == 0

    threads.submit = lambda *task: pytest.fail("other options make a report out of date")
    with pytest.raises(pytest.fail.Exception):
        au.batch(runs[:1], "out", executor=threads, sms=108)


def test_every_run_gets_a_file_of_its_own(tmp_path):
    runs = ["a/run.log", "b/RUN.log", "./a/run.log", "index", "x y", "x_y", ".hidden", tmp_path]
    names = [job.report.name.casefold() for job in plan(runs, tmp_path)]
    assert len({*names, "index.html"}) == len(names) + 1 == 7
    assert not any(name.startswith(".") for name in names)


@pytest.mark.parametrize(
    ("runs", "folder", "message"),
    [
        (["logs/index.html"], "logs", "is an input"),
        (["logs/a", "logs/a.html"], "logs", "is an input"),
        (["logs"], "logs/reports", "lies inside the run"),
        (["logs/a"], "logs/a.html", "cannot be written"),
        ([], "out", "at least one run"),
    ],
)
def test_a_batch_never_overwrites_an_input(write, tmp_path, runs, folder, message):
    inputs = [write(requests(1), f"logs/{name}") for name in ("index.html", "a", "a.html")]
    with pytest.raises(au.InputError, match=message):
        au.batch([tmp_path / run for run in runs], tmp_path / folder)
    assert {path.read_text() for path in inputs} == {requests(1)}


def started(batch, moment):
    """The processes of a batch, once one has `moment` in its command line."""
    with suppress(psutil.NoSuchProcess):
        children = psutil.Process(batch.pid).children(recursive=True)
        return any(moment in " ".join(child.cmdline()) for child in children) and children


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def kernel_parent(process):
    """A process of ours that is in the middle of a report."""
    try:
        children = psutil.Process(process).children(recursive=True)
        return next((c.ppid() for c in children if "ipykernel_launcher" in c.cmdline()), None)
    except psutil.NoSuchProcess:
        return None


def test_a_local_process_that_is_killed_costs_no_report(write, tmp_path):
    runs = [write(requests(i + 1), f"run{i}") for i in range(2)]
    with subprocess.Popen([COMMAND, "batch", *runs, "-o", tmp_path / "out", "-j", "1"]) as batch:
        os.kill(wait_for(lambda: kernel_parent(batch.pid)), signal.SIGKILL)
    assert batch.returncode == 0
    assert all(stamp_of(tmp_path / "out" / f"{run.name}.html") for run in runs)


@pytest.mark.parametrize("moment", ["spawn_main", "ipykernel_launcher"])
def test_ctrl_c_stops_a_batch_and_all_its_processes(write, tmp_path, moment):
    runs = [write(requests(i + 1), f"run{i}") for i in range(3)]
    with subprocess.Popen(
        [COMMAND, "batch", *runs, "-o", tmp_path / "out", "-j", "1"],
        stderr=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a CI job may ignore it
    ) as batch:
        children = wait_for(lambda: started(batch, moment))
        os.killpg(batch.pid, signal.SIGINT)  # as a terminal does
        assert batch.communicate()[1] == b"Interrupted.\n"
    assert batch.returncode == 130
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["index.html"]
    wait_for(lambda: all(map(is_gone, children)))


def test_the_workers_of_a_killed_batch_end_too(write, tmp_path):
    runs = [write(requests(i + 1), f"run{i}") for i in range(3)]
    with subprocess.Popen([COMMAND, "batch", *runs, "-o", tmp_path / "out", "-j", "1"]) as batch:
        children = wait_for(lambda: started(batch, "ipykernel"))
        batch.kill()
    wait_for(lambda: all(map(is_gone, children)), seconds=30)


def test_a_dask_worker_that_is_killed_half_way_costs_no_report(write, tmp_path):
    distributed = pytest.importorskip("distributed")
    runs = [write(requests(i + 1), f"run{i}").name for i in range(4)]
    settings = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with distributed.LocalCluster(n_workers=2, local_directory=tmp_path, **settings) as cluster:
        workers = {nanny.pid for nanny in cluster.workers.values()}
        command = [COMMAND, "batch", *runs, "-o", "out", "--scheduler", cluster.scheduler_address]
        with subprocess.Popen(command, cwd=tmp_path) as batch:
            wait_for(lambda: list(tmp_path.glob("out/run*.html")))
            victim = wait_for(lambda: next(filter(None, map(kernel_parent, workers)), None))
            assert victim in workers and len(list(tmp_path.glob("out/run*.html"))) < len(runs)
            os.kill(victim, signal.SIGKILL)
    assert batch.returncode == 0
    for i, run in enumerate(runs):
        assert f"{i + 1}.00 ms" in stamp_of(tmp_path / "out" / f"{run}.html")["finding"]
