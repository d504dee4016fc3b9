"""The `analysis-utils` command."""

import errno
import io
import json
import os
import signal
import sys
import textwrap
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import click

from analysis_utils import gemm, wording
from analysis_utils.advice import advise, design
from analysis_utils.batching.reports import batch
from analysis_utils.comparing import THRESHOLD, compare
from analysis_utils.errors import InputError
from analysis_utils.files.outputs import check_output, replacing, to_csv
from analysis_utils.files.paths import NOTEBOOKS
from analysis_utils.files.sources import check_rereadable
from analysis_utils.kinds import KINDS, analyse
from analysis_utils.loading import load
from analysis_utils.options import ANALYSING, READING, Option, check_kind, of_kind, picked
from analysis_utils.privacy import redact
from analysis_utils.report.analysis import Analysis

Command = Callable[..., None]

_READING_GEMM = of_kind("gemm", READING)
_NOTEBOOK = click.option(
    "--notebook",
    type=Path,
    metavar="FILE",
    help="Your own notebook, in place of the bundled one. `init` writes copies to start from.",
)


def _flags(*options: Option) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for option in reversed(options):
            kind: Any = int if option.is_a_count else str
            if option.choices:
                kind = click.Choice(option.choices, case_sensitive=False)
            flag = click.option(
                option.flag, type=kind, metavar=option.value or None, help=option.help
            )
            command = flag(command)
        return command

    return decorate


def _export(notebook: Path, parameters: dict[str, Any], inputs: list[Path], output: Path) -> None:
    from analysis_utils.report.export import export

    check_output(output, [*inputs, notebook])
    check_rereadable(inputs)
    for note in export(notebook, parameters, output):
        _say(f"Note: {note}")
    click.echo(f"Wrote {output}", err=True)


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except InputError as error:
            _say(f"Error: {error}")
            ctx.exit(2)
        except KeyboardInterrupt:
            click.echo("Interrupted.", err=True)
            ctx.exit(128 + signal.SIGINT)

    def main(self, *arguments: Any, **settings: Any) -> Any:
        try:
            return super().main(*arguments, **settings)
        except OSError as error:
            # A file that we write reports its own errors, so a full one is standard output.
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) or error.filename:
                raise
            sys.stdout = io.StringIO()  # or Python would try once more on its way out
            click.echo(f"Error: standard output cannot be written ({error.strerror}).", err=True)
            sys.exit(2)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="analysis-utils")
def main() -> None:
    """Explain a GPU benchmark log or a profiler trace.

    RUN is a file, a folder, a glob or a bundled run such as cutlass-sweep.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):  # not every encoding has our minus or µ
        sys.stdout.reconfigure(errors="backslashreplace")


@main.command()
@click.argument("run")
@click.option("-o", "--output", type=Path, default="report.html", show_default=True)
@_NOTEBOOK
@_flags(*READING, *ANALYSING)
def report(run: str, output: Path, notebook: Path | None, **options: Any) -> None:
    """Write the report on RUN as one self-contained HTML file."""
    # Loading here refuses bad input at once, before a kernel has started.
    loaded = load(run, **picked(options, READING))
    check_kind(loaded.kind, picked(options, ANALYSING))
    notebook = notebook or NOTEBOOKS / KINDS[loaded.kind].notebook
    _export(notebook, {"run": run} | options, [*loaded.files], output)


@main.command()
@click.argument("run")
@click.option("--json", "as_json", is_flag=True, help="Print every number, as JSON.")
@click.option("--check", is_flag=True, help="Exit with 1 on a hang's fault, and 2 if unsure.")
@_flags(*READING, *ANALYSING)
def summary(run: str, as_json: bool, check: bool, **options: Any) -> None:
    """Print the findings on RUN, without starting a kernel."""
    analysis = analyse(load(run, **picked(options, READING)), **picked(options, ANALYSING))
    _print(analysis, as_json)
    if check:
        _exit_as_checked(analysis)


def _exit_as_checked(analysis: Analysis) -> None:
    if analysis.has_fault:
        sys.exit(1)
    if analysis.is_inconclusive:
        _say(f"The check can neither pass nor fail. {analysis.change!r}")
        sys.exit(2)


def _print(analysis: Analysis, as_json: bool) -> None:
    try:
        _print_whole(analysis, as_json)
    except BrokenPipeError:  # a reader such as head has seen enough, and the check must go on
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _print_whole(analysis: Analysis, as_json: bool) -> None:
    if as_json:
        click.echo(json.dumps(analysis.summary, indent=2, allow_nan=False))
        return
    _print_wrapped(f"{analysis.run.name}: {analysis.description}")
    for title, items in (("Findings", analysis.findings), ("Notes", analysis.run.notes)):
        if items:
            click.secho(f"\n{title}", bold=True)
        for item in items:
            _print_wrapped(f"- {item}", subsequent_indent="  ")


def _print_wrapped(text: str, subsequent_indent: str = "") -> None:
    wrapper = textwrap.TextWrapper(
        100, subsequent_indent=subsequent_indent, break_long_words=False, break_on_hyphens=False
    )
    click.echo(wrapper.fill(wording.printable(text)))


@main.command()
@click.argument("run")
@click.option("-o", "--output", type=Path, help="A .csv or .parquet file. [default: CSV on stdout]")
@_flags(*READING)
def table(run: str, output: Path | None, **options: Any) -> None:
    """Write the tidy table of RUN, one row per measurement."""
    loaded = load(run, **options)
    if output is None:
        click.echo(to_csv(loaded.table), nl=False)
    else:
        loaded.save(output)
    for note in loaded.notes:
        _say(f"Note: {note}")


def _of_a_workload(command: Command) -> Command:
    """The flags that say how a model is run."""
    flags = [
        click.option("--training", is_flag=True, help="Add the backward pass."),
        click.option("--sequence-length", type=int),
        click.option("--micro-batch", type=int),
        click.option("--tensor-parallel", type=int),
        click.option(
            "--recompute", is_flag=True, help="In training, run each layer forward twice."
        ),
        click.option(
            "--compiled/--eager", default=None, help="Whether it runs under torch.compile."
        ),
        click.option("--shards", type=int, help="The GPUs over which FSDP splits the weights."),
        click.option(
            "--weights",
            type=click.Choice(["float32", "bfloat16"]),
            help="Of the weights and the optimizer's state. [default in training: float32]",
        ),
        click.option("--fused-loss", is_flag=True, help="The logits are never built in full."),
    ]
    for flag in reversed(flags):
        command = flag(command)
    return command


@main.command("advise")
@click.argument("run", required=False)
@click.option(
    "--gpu",
    metavar="NAME_OR_FILE",
    help="In place of RUN: h100, a100 and so on, or a file from fit.",
)
@click.option("--shape", metavar="[Bx]MxNxK", help="One GEMM; K is the reduction dimension.")
@click.option("--config", metavar="PATH", help="A Hugging Face config.json.")
@_of_a_workload
@click.option("--decode", type=int, metavar="CONTEXT", help="Time one new token against a cache.")
@click.option("--attention", type=click.Choice(["fused", "eager"]), help="[default: fused]")
@click.option("--contiguous", metavar="kkn", help="For a shape: the contiguous size of A, B and C.")
@click.option("-o", "--output", type=Path, help="Also write the advice to this HTML file.")
@click.option("--hidden-size", type=int)
@click.option("--heads", "num_attention_heads", type=int)
@click.option("--kv-heads", "num_key_value_heads", type=int)
@click.option("--mlp-size", "intermediate_size", type=int)
@click.option("--expert-size", "moe_intermediate_size", type=int)
@click.option("--gated/--no-gated", default=None, help="Whether the MLP has a gate.")
@click.option("--vocab-size", type=int)
@click.option("--layers", "num_hidden_layers", type=int)
@click.option("--budget", type=float, help="By how much the parameters may change. [default: 0.05]")
@click.option("--dtype", help="The data type, if there are several. [default for a GPU: bfloat16]")
@click.option("--layout", help="The layout, if the run has several.")
@click.option("--device", help="The device, if the run has several.")
@click.option("--json", "as_json", is_flag=True, help="Print every number, as JSON.")
@_flags(*_READING_GEMM)
def advise_command(run: str | None, as_json: bool, output: Path | None, **question: Any) -> None:
    """Propose faster sizes for a shape or a model, from the timings in RUN or a GPU's profile."""
    reading = {option.name: question.pop(option.name) for option in _READING_GEMM}
    if run is None and (given_flags := [f"--{name}" for name in reading if reading[name]]):
        raise InputError(
            f"{wording.listing(given_flags)} would say how to read a run, but none is given."
        )
    loaded = None if run is None else load(run, **reading)
    advice = advise(loaded, **question)
    if output:
        named = [Path(name) for name in (question["config"], question["gpu"]) if name]
        files = [
            *(loaded.files if loaded else ()),
            *(p for p in named if p.exists() and not p.is_dir()),
        ]
        given = {name: value for name, value in question.items() if value is not None}
        main_ones = {name: given.pop(name, None) for name in ("gpu", "config", "shape", "training")}
        parameters = {"run": run, "options": given} | main_ones | reading
        _export(NOTEBOOKS / "advise.ipynb", parameters, files, output)
    click.echo(json.dumps(advice.summary, indent=2, allow_nan=False) if as_json else repr(advice))


@main.command("design")
@click.option("--gpu", required=True, metavar="NAME", help="h100, a100 and so on.")
@click.option("--config", metavar="PATH", help="A Hugging Face config.json. [default: a Llama]")
@click.option("--parameters", metavar="1e9", help="The budget. [default: the config's own]")
@_of_a_workload
@click.option("-o", "--output", type=Path, help="Also write the designs to this HTML file.")
@click.option("--json", "as_json", is_flag=True, help="Print every number, as JSON.")
def design_command(as_json: bool, output: Path | None, **question: Any) -> None:
    """Find the fastest depth, width, heads and MLP for a number of parameters."""
    found = design(**question)
    if output:
        config = question["config"] and Path(question["config"])
        main_ones = {
            name: question.pop(name) for name in ("gpu", "config", "parameters", "training")
        }
        files = [config] if config and config.is_file() else []
        _export(NOTEBOOKS / "design.ipynb", main_ones | {"options": question}, files, output)
    click.echo(json.dumps(found.summary, indent=2, allow_nan=False) if as_json else repr(found))


@main.command("fit")
@click.argument("run")
@click.option("-o", "--output", type=Path, required=True, help="The profile to write, as JSON.")
@_flags(*_READING_GEMM, *of_kind("gemm", ANALYSING))
def fit_command(
    run: str, output: Path, tile: str | None, sms: int | None, controls: str | None, **reading: Any
) -> None:
    """Make a profile of your own from the GEMM timings in RUN, for advise --gpu."""
    from analysis_utils.gemm.report.conditions import doubts

    loaded = load(run, kind="gemm", **reading)
    check_output(output, loaded.files)
    model = gemm.fit(loaded.table, tile=tile, sms=sms, controls=controls)
    _say(repr(model.save(output)))
    for doubt in doubts(model.internals, model.conditions):
        _say(f"Not judged: {doubt.what}. {doubt.why} {doubt.remedy}")
    click.echo(f"Wrote {output}", err=True)


@main.command("measure")
@click.argument("run", required=False)
@click.option(
    "--m",
    metavar="SIZES",
    multiple=True,
    help="A size, or START:STOP[:STEP] with STOP left out. May be repeated.",
)
@click.option("--n", metavar="SIZES", multiple=True)
@click.option("--k", metavar="SIZES", multiple=True, help="The reduction dimension.")
@click.option(
    "--batch", metavar="SIZES", multiple=True, help="The number of products in a call. [default: 1]"
)
@click.option("--contiguous", metavar="kkn", help="The contiguous size of A, B and C.")
@click.option("-o", "--output", type=Path, required=True, help="A CSV file to write or resume.")
@click.option("--dtype", help="The data type. [default: the run's, or bfloat16]")
@click.option("--device", default="cuda", show_default=True, help="Also cuda:1 and so on, or cpu.")
@click.option("--repeats", type=click.IntRange(1, 1000), default=2, show_default=True)
@_flags(*_READING_GEMM)
def measure_command(
    run: str | None,
    output: Path,
    contiguous: str | None,
    dtype: str | None,
    device: str,
    repeats: int,
    **options: Any,
) -> None:
    """Time every combination of some sizes, or what the analysis of RUN left open."""
    from analysis_utils.advice.pytorch import plan
    from analysis_utils.advice.pytorch.measure import measure

    ranges = {name: options[name] for name in ("batch", "m", "n", "k") if options[name]}
    if (ranges or contiguous) if run else not ranges.keys() >= {"m", "n", "k"}:
        raise InputError("Give either a run, or all of --m, --n and --k.")
    if run:
        loaded = load(run, **picked(options, _READING_GEMM))
        check_output(output, loaded.files)
        planned = plan.of_a_run(loaded, dtype)
    else:
        check_output(output, [])
        planned = plan.of_ranges(ranges, dtype, contiguous)
    if not planned.shapes:
        click.echo(f"{run} leaves nothing to measure: it has no shape to fix, and no open dip.")
    elif gains := measure(planned, output, device, repeats, _say):
        click.echo(gains)


def _say(text: str) -> None:
    click.echo(wording.printable(text), err=True)


@main.command("compare")
@click.argument("baseline")
@click.argument("run")
@click.option("-o", "--output", type=Path, help="Also write a report to this HTML file.")
@click.option("--json", "as_json", is_flag=True, help="Print every number, as JSON.")
@click.option("--check", is_flag=True, help="Exit with 1 on a regression, and 2 if unsure.")
@click.option("--threshold", default=THRESHOLD, show_default=True, help="The slowdown that counts.")
@_flags(*READING)
def compare_command(
    baseline: str,
    run: str,
    output: Path | None,
    as_json: bool,
    check: bool,
    threshold: float,
    **options: Any,
) -> None:
    """Say what changed from BASELINE to RUN."""
    comparison = compare(load(baseline, **options), load(run, **options), threshold=threshold)
    if output:
        parameters = {"baseline": baseline, "run": run, "threshold": threshold} | options
        _export(NOTEBOOKS / "compare.ipynb", parameters, [*comparison.run.files], output)
    _print(comparison, as_json)
    if check:
        _exit_as_checked(comparison)


@main.command("batch")
@click.argument("runs", metavar="RUN...", nargs=-1, required=True)
@click.option("-o", "--output", type=Path, metavar="FOLDER", default="reports", show_default=True)
@click.option("-j", "--jobs", type=click.IntRange(1), help="Local processes. [default: up to 8]")
@click.option("--scheduler", metavar="ADDRESS", help="Build the reports on this Dask cluster.")
@_NOTEBOOK
@_flags(*READING, *ANALYSING)
def batch_command(
    runs: tuple[str, ...], output: Path, jobs: int | None, scheduler: str | None, **options: Any
) -> None:
    """Write a report on each RUN, and an index page. Reports that are up to date are kept."""
    from analysis_utils.batching.executors import on_dask
    from analysis_utils.batching.reports import INDEX, tally

    with on_dask(scheduler) if scheduler else nullcontext() as executor:
        outcomes = batch(runs, output, executor=executor, jobs=jobs, **options)
    for outcome in outcomes[outcomes.unused != ""].itertuples():
        _say(f"Note: {redact(outcome.run)} cannot use {outcome.unused}.")
    for error in outcomes.error.dropna():
        _say(f"Error: {error}")
    click.echo(f"{tally(outcomes.status.tolist())} See {output / INDEX}", err=True)
    if outcomes.error.notna().any():
        sys.exit(2)


@main.command()
@click.argument("folder", type=Path)
def init(folder: Path) -> None:
    """Copy the notebooks into FOLDER, to edit them. Existing files are kept."""
    for notebook in sorted(NOTEBOOKS.glob("*.ipynb")):
        copy = folder / notebook.name
        if copy.exists():
            click.echo(f"Kept {copy}, which exists already")
            continue
        with replacing(copy) as scratch:
            scratch.write_bytes(notebook.read_bytes())
        click.echo(f"Wrote {copy}")
