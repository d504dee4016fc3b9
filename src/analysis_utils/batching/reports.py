"""`batch`: from many runs to a folder of reports with an index."""

from __future__ import annotations

import html
import json
import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import BrokenExecutor, Executor, as_completed
from contextlib import suppress
from dataclasses import dataclass
from itertools import combinations, takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from analysis_utils import wording
from analysis_utils.batching.executors import local_pool
from analysis_utils.errors import InputError
from analysis_utils.files import fingerprints
from analysis_utils.files.outputs import check_output, write_text
from analysis_utils.files.paths import NOTEBOOKS, bundled_runs, find_files, name_of
from analysis_utils.files.sources import Source, check_rereadable
from analysis_utils.kinds import KINDS
from analysis_utils.loading import load
from analysis_utils.markup import Link
from analysis_utils.options import ANALYSING, READING, checked, of_kind, picked, takes
from analysis_utils.privacy import redact
from analysis_utils.runs import Run

if TYPE_CHECKING:
    import pandas as pd


INDEX = "index.html"
_STAMP = re.compile(r'<meta name="analysis-utils" content="([^"]*)">')
_STAMP_WITHIN = 2**16


@dataclass
class Job:
    run: str
    """As the user named it."""
    report: Path
    status: str = "not run"
    """Or "written", "up to date" or "failed"."""
    kind: str | None = None
    finding: str | None = None
    error: str | None = None
    unused: str = ""
    """The options of the batch that this run could not use."""

    def fail(self, error: BaseException) -> None:
        cause = redact(str(error).strip()) or "no cause was given"
        as_the_worker_knew_it = redact(str(Path(self.run).absolute()))
        cause = cause.replace(as_the_worker_knew_it, self.run)
        is_ours = isinstance(error, InputError)
        self.status = "failed"
        self.error = redact(cause if is_ours else f"{self.run}: {type(error).__name__}: {cause}")

    def finish(self, status: str, stamp: dict[str, str]) -> None:
        self.status, self.kind, self.finding = status, stamp["kind"], stamp["finding"]
        self.unused = stamp["unused"]


def plan(runs: Iterable[str | os.PathLike[str]], folder: Path) -> list[Job]:
    """A job for each distinct run. Namesakes are told apart by where they lie."""
    places = {Path(run).absolute(): os.fspath(run) for run in runs}
    places.pop(folder.absolute(), None)  # on a rerun, `logs/*` also names logs/reports
    names = {place: re.sub(r"[^\w.-]|^\.", "_", name_of(place))[:60] for place in places}
    uses = Counter(name.casefold() for name in [*names.values(), Path(INDEX).stem])
    for place, name in names.items():
        if uses[name.casefold()] > 1:
            names[place] += "-" + fingerprints.digest(str(place))[:8]
    return [Job(run, folder / f"{names[place]}.html") for place, run in places.items()]


def _fingerprint(run: str, files: list[Path], options: dict[str, Any]) -> str:
    check_rereadable(files)
    checksums = {file: Source(file).sha256 for file in files}
    return fingerprints.of_run(checksums, {"name": name_of(run), **options})


def _state_of(notebook: Path | None) -> list[Any]:
    """It changes with a user's notebook, and with the images and data that this names."""
    from analysis_utils.report.export import files_named_in

    if not notebook:
        return []
    check_rereadable([notebook])
    named = [
        (path, path.stat().st_mtime_ns, path.stat().st_size) for path in files_named_in(notebook)
    ]
    return [Source(notebook).sha256, *named]


def stamp_of(report: Path) -> dict[str, str]:
    """What a report says of itself. Being inside it, this cannot outlive or precede it."""
    with suppress(OSError, ValueError), report.open(encoding="utf-8") as file:
        if found := _STAMP.search(file.read(_STAMP_WITHIN)):
            return json.loads(html.unescape(found[1]))
    return {}


def from_anywhere(run: str, files: list[Path]) -> str:
    """The run for a worker that has another current folder. A bundled name needs no change."""
    is_bundled = not Path(run).exists() and files == [bundled_runs().get(run)]
    return run if is_bundled or run.startswith("~") else str(Path(run).absolute())


def build(
    run: str, options: dict[str, Any], notebook: Path | None, fingerprint: str
) -> tuple[str, dict[str, str]]:
    """On a worker: the page and its stamp. Only the caller writes, so a worker may die anywhere."""
    from analysis_utils.latency import prices
    from analysis_utils.report import export, exporter

    loaded, used = _loaded(run, picked(options, READING))  # before a kernel has started
    used |= picked(options, of_kind(loaded.kind, ANALYSING))
    if "price" in used:  # one list serves runs that each have some of its groups
        listed = prices.parsed(used.pop("price"))
        if own := {name: listed[name] for name in sorted(listed.keys() & set(loaded.table.group))}:
            used["price"] = own
    notebook = notebook or NOTEBOOKS / KINDS[loaded.kind].notebook
    executed = export.execute(notebook, {"run": run} | used, progress=False)
    stamp = {
        "kind": loaded.kind,
        "finding": export.top_finding(executed),
        "fingerprint": fingerprint,
    }
    stamp["unused"] = wording.listing(name for name in options if name not in used)
    return exporter.page_of(executed, notebook, stamp), stamp


def _loaded(run: str, reading: dict[str, Any]) -> tuple[Run, dict[str, Any]]:
    """The run with as many of these options as it can use, and which those are."""
    refusals = []
    for count in range(len(reading), -1, -1):
        for chosen in map(dict, combinations(reading.items(), count)):
            try:
                return load(run, **chosen), chosen
            except InputError as error:
                refusals.append(error)
    raise refusals[0]


_MOST_PROCESSES = 8  # each also starts a kernel, and the two take about half a gigabyte
Task = tuple[Job, tuple[str, dict[str, Any], Path | None, str]]
"""A job, and the arguments of `build`."""


@takes(READING + ANALYSING)
def batch(
    runs: Iterable[str | os.PathLike[str]],
    folder: str | os.PathLike[str],
    *,
    executor: Executor | None = None,
    jobs: int | None = None,
    notebook: str | os.PathLike[str] | None = None,
    **options: Any,
) -> pd.DataFrame:
    """Write each run's report, unless it is up to date, and then an index. A bad run stops nothing.

    An option of `load` or `analyse` applies to the runs that can use it.

    Parameters
    ----------
    runs : iterable of str or path
        Each is one run, as `load` takes it.
    folder : str or path
        Where the reports and index.html go.
    executor : concurrent.futures.Executor, optional
        What builds the reports. By default, local processes do.
    jobs : int, optional
        The number of local processes: by default one for each core, up to 8.
    notebook : str or path, optional
        Your own notebook, for every run. By default each run gets that of its kind.
    **options

    Returns
    -------
    DataFrame
        A row per run: its ``status``, ``report``, ``kind``, top ``finding`` or ``error``, and
        the options that were ``unused``.

    Examples
    --------
    >>> au.batch(["cutlass-sweep", "ring-waits"], "reports").status.tolist()
    ['written', 'written']
    """
    import pandas as pd
    from tqdm.auto import tqdm

    options, folder = checked(options, READING + ANALYSING), Path(folder)
    own = Path(notebook).expanduser().absolute() if notebook else None
    planned = plan([runs] if isinstance(runs, str | os.PathLike) else runs, folder)
    tasks = _to_do(planned, folder, options, own)
    write_text(folder / INDEX, _index_page(planned))  # which also proves that the folder will do
    with tqdm(total=len(tasks), unit="run", leave=False, disable=None) as bar:

        def announce(job: Job) -> None:
            bar.update()
            done = sum(queued.status != "not run" for queued, _ in tasks)
            line = f"[{done}/{len(tasks)}] {job.status}: {job.run}"
            bar.write(wording.printable(redact(line)), file=sys.stderr)

        try:
            if executor:
                for task, error in _run(tasks, executor, announce):
                    task[0].fail(error)
            elif tasks:
                _run_locally(tasks, jobs or min(os.cpu_count() or 1, _MOST_PROCESSES), announce)
        finally:
            write_text(folder / INDEX, _index_page(planned))
    table = pd.DataFrame(map(vars, planned))
    return table.assign(report=table.report.where(table.status != "failed", None))


def _to_do(
    planned: list[Job], folder: Path, options: dict[str, Any], notebook: Path | None
) -> list[Task]:
    from analysis_utils.report.exporter import is_a_page_of_ours

    if not planned:
        raise InputError("A batch needs at least one run.")
    inputs: dict[str, list[Path]] = {}
    for job in planned:
        with suppress(InputError):  # it fails again below, where it is recorded
            inputs[job.run] = find_files(job.run)
        if Path(job.run).is_dir() and folder.resolve().is_relative_to(Path(job.run).resolve()):
            raise InputError(f"{folder}: lies inside the run {job.run}. Write somewhere else.")
    every_input = {file.resolve() for files in inputs.values() for file in files}
    outputs = [folder / INDEX, *(job.report for job in planned)]
    for output in outputs:
        check_output(output, every_input & {output.resolve()})
    for output in outputs:
        # The user chose only the folder, and may not have thought of a file with this name.
        if output.is_file() and output.stat().st_size and not is_a_page_of_ours(output):
            raise InputError(f"{output}: is no report, and is never replaced. Use another folder.")

    tasks, state = [], _state_of(notebook)
    for job in planned:
        try:
            files = inputs.get(job.run) or find_files(job.run)
            fingerprint = _fingerprint(job.run, files, options | {"notebook": state})
            if (stamp := stamp_of(job.report)).get("fingerprint") == fingerprint:
                job.finish("up to date", stamp)
            else:
                tasks.append((job, (from_anywhere(job.run, files), options, notebook, fingerprint)))
        except InputError as error:
            job.fail(error)
    return tasks


def _run(
    tasks: list[Task], executor: Executor, announce: Callable[[Job], None]
) -> list[tuple[Task, BrokenExecutor]]:
    """Build and write the reports. Returns the tasks that were lost when the executor broke."""
    futures, lost = {}, []
    try:
        for task in tasks:
            try:
                futures[executor.submit(build, *task[1])] = task
            except BrokenExecutor as error:
                lost.append((task, error))
        for future in as_completed(futures):
            job, _ = task = futures.pop(future)  # or every page would stay in memory
            try:
                page, stamp = future.result()
                write_text(job.report, page)
                job.finish("written", stamp)
            except BrokenExecutor as error:
                lost.append((task, error))
                continue
            except Exception as error:  # whatever befalls one run, the others go on
                job.fail(error)
            announce(job)
    finally:
        for future in futures:
            future.cancel()
    return lost


def _run_locally(tasks: list[Task], processes: int, announce: Callable[[Job], None]) -> None:
    with local_pool(min(processes, len(tasks))) as pool:
        lost = _run(tasks, pool, announce)
    # A process that dies takes its whole pool along. Only the runs under way can be to blame.
    suspects, rest = lost[: processes + 1], lost[processes + 1 :]
    for task, _ in suspects:
        with local_pool(1) as pool:
            for (job, _), error in _run([task], pool, announce):
                job.fail(error)
                announce(job)
    if rest:
        _run_locally([task for task, _ in rest], processes, announce)


def tally(statuses: list[str]) -> str:
    counts = Counter(statuses)
    order = ("written", "up to date", "failed", "not run")
    parts = (f"{counts[status]:,} {status}" for status in order if counts[status])
    return f"{wording.count(len(statuses), 'run')}: {wording.listing(parts)}."


def _index_page(jobs: list[Job]) -> str:

    from analysis_utils.report.blocks import Bullets, Heading, Paragraph
    from analysis_utils.report.exporter import page_of_parts
    from analysis_utils.report.tables import table

    # The folder that all runs share is their author's affair, and only noise here.
    folders = [parts for job in jobs if (parts := Path(redact(job.run)).parent.parts)]
    shared = Path(*(same[0] for same in takewhile(_are_alike, zip(*folders, strict=False))))

    def short(text: str) -> str:
        return redact(text).removeprefix(f"{shared}{os.sep}")

    blocks: list[Any] = [Heading("Reports", 1), Paragraph(tally([job.status for job in jobs]))]
    done = [
        {"run": Link(short(job.run), job.report.name), "kind": job.kind, "top finding": job.finding}
        for job in jobs
        if job.kind
    ]
    if failed := [short(job.error) for job in jobs if job.error]:
        blocks += [Heading("Failed"), Bullets(failed)]
    if waiting := [short(job.run) for job in jobs if job.status == "not run"]:
        blocks += [Heading("Not run yet"), Paragraph(wording.listing(waiting, limit=50) + ".")]
    if done:
        blocks += [Heading("Findings"), table(done, most_rows=len(done))]
    if unused := [f"{short(job.run)}: {job.unused}" for job in jobs if job.unused]:
        blocks += [Heading("Options that a run could not use"), Bullets(unused)]
    return page_of_parts(*blocks)


def _are_alike(names: tuple[str, ...]) -> bool:
    return len(set(names)) == 1
