"""`analysis-utils measure`: time a plan's matmuls, and write a table that loads as it is."""

from __future__ import annotations

import io
import math
import shlex
import statistics
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd
from tqdm import tqdm

from analysis_utils.advice.pytorch import with_pytorch
from analysis_utils.advice.pytorch.plan import Fix, Plan, Shape
from analysis_utils.errors import InputError
from analysis_utils.files.outputs import to_csv, write_text
from analysis_utils.gemm.shapes import SIZES, measurable_type, shape_text
from analysis_utils.wording import count, duration

if TYPE_CHECKING:
    from analysis_utils.advice.pytorch.device import Device

COLUMNS = [
    *Shape._fields[:-2],
    *("time_us", "repeat", "run_order", "clock_mhz", "kernel", "grid"),
    *("device", "sms", "torch", "toolkit", "skipped"),
    *Shape._fields[-2:],  # last, since a file from before these columns can still be resumed
]
_HEADER = ",".join(COLUMNS) + "\n"
_SECONDS_BETWEEN_UPDATES = 1.0  # a job's log gets each update too


def measure(plan: Plan, output: Path, device: str, repeats: int, say: Callable[[str], None]) -> str:
    """Write the table, and return the gains as text. `say` is told what else a user must know."""
    timer = with_pytorch("device", "measure")
    asked = {shape.dtype for shape in plan.shapes}
    plan, on = plan.with_types(lambda name: measurable_type(name) or name), timer.Device(device)
    for name in sorted(asked):
        if name != "fp8" and measurable_type(name) == "float8_e4m3fn" != name:
            say(f"{name} is timed as float8_e4m3fn, with one scale for each matrix.")
    journal, planned = Journal(output, on.about), plan.shuffled(repeats)
    to_do = journal.still_to_do(planned)
    done = len(planned) - len(to_do)
    work = f"{count(len(plan.shapes), 'shape')} {count(repeats, 'time')}"
    say(f"Timing {work} on {on.about['device']}, with {plan.sizes_text()}.")
    if done:
        say(f"{done:,} of those rows are in {output} already.")
    try:
        progress = {"unit": "row", "mininterval": _SECONDS_BETWEEN_UPDATES}
        for shape, repeat in tqdm(to_do, "Timing", len(planned), initial=done, **progress):
            try:
                seconds, clock = on.time(shape)
                journal.append(shape, repeat, time_us=f"{seconds * 1e6:.3f}", clock_mhz=clock or "")
            except timer.Unmeasurable as reason:
                journal.append(shape, repeat, skipped=str(reason))
        if on.is_gpu:
            _name_the_kernels(journal, on)
    except KeyboardInterrupt:
        say(f"{output} has {count(len(journal.rows), 'row')}. Run the same command to go on.")
        raise
    _report_skipped(journal, plan, say)
    if plan.fixes and plan.device not in ("", on.about["device"]):
        say(f"The predictions are for the {plan.device}, so they need not hold on this device.")
    command = shlex.join(["analysis-utils", "report", str(output)])
    say(f"Wrote {output}. To see why shapes differ: {command}")
    return _gains(plan.fixes, journal) if plan.fixes else ""


def _name_the_kernels(journal: Journal, on: Device) -> None:
    unnamed = {shape: rows for shape, rows in journal.timed().items() if not rows[-1]["kernel"]}
    try:
        for shape in tqdm(unnamed, "Naming kernels", mininterval=_SECONDS_BETWEEN_UPDATES):
            with suppress(
                RuntimeError, InputError
            ):  # a machine may forbid profiling; the times still stand
                found = on.kernel(shape)
                for row in unnamed[shape]:
                    row.update(found)
    finally:
        journal.rewrite()


def _report_skipped(journal: Journal, plan: Plan, say: Callable[[str], None]) -> None:
    by_reason: dict[str, set[Shape]] = {}
    for row in journal.rows:
        if row["skipped"]:
            by_reason.setdefault(row["skipped"], set()).add(shape_of(row))
    for reason, shapes in by_reason.items():
        first = shape_text(min(shapes))
        say(f"Skipped {count(len(shapes), 'shape')}, such as {first}: {reason}.")
    if journal.timed().keys().isdisjoint(plan.shapes):
        raise InputError(f"{journal.path}: no shape could be timed.")


def _gains(fixes: list[Fix], journal: Journal) -> str:
    """A table of the fixes: the speed-up that was measured, beside the predicted one."""
    seconds = {
        shape: [float(row["time_us"]) / 1e6 for row in rows]
        for shape, rows in journal.timed().items()
    }
    return pd.DataFrame(
        _gain(fix, seconds.get(fix.before, []), seconds.get(fix.after, [])) for fix in fixes
    ).to_string(index=False)


def _gain(fix: Fix, before: list[float], after: list[float]) -> dict[str, str]:
    new = {name: getattr(fix.after, name) for name in SIZES}
    changes = (
        f"{name}={size:,}" for name, size in new.items() if size != getattr(fix.before, name)
    )
    measured = "skipped"
    if before and after:
        measured = f"{statistics.median(before) / statistics.median(after):.2f}×"
    if len(before) > 1 and len(after) > 1:
        measured += f" ({min(before) / max(after):.2f} to {max(before) / min(after):.2f})"
    return {
        "shape": shape_text(fix.before),
        "instead": ", ".join(changes) or "dense rows",
        "before": duration(statistics.median(before)) if before else "–",
        "after": duration(statistics.median(after)) if after else "–",
        "predicted": "–" if math.isnan(fix.predicted) else f"{fix.predicted:.2f}×",
        "measured (range of repeats)": measured,
    }


class Journal:
    """The output. A row is on disk once it is timed, so that an interrupted run can resume."""

    def __init__(self, path: Path, about: dict[str, str]) -> None:
        self.path, self._about = path, about
        earlier = _earlier(path)
        for name, value in about.items():
            if others := set(earlier[name]) - {value}:
                raise InputError(
                    f"{path}: was measured with {name} {min(others)}, and this is {value}. Name "
                    "another output, so that the two do not mix."
                )
        self.rows: list[dict[str, Any]] = earlier.to_dict("records")
        self._order = max(earlier.run_order, default=0)

    def still_to_do(self, planned: list[tuple[Shape, int]]) -> list[tuple[Shape, int]]:
        """What was skipped is tried again, since the memory may be free now."""
        wanted = set(planned)
        self.rows = [row for row in self.rows if not row["skipped"] or _key(row) not in wanted]
        self.rewrite()
        done = set(map(_key, self.rows))
        return [key for key in planned if key not in done]

    def append(self, shape: Shape, repeat: int, **found: object) -> None:
        self._order += 1
        place = {"repeat": repeat, "run_order": self._order}
        row = dict.fromkeys(COLUMNS, "") | shape._asdict() | place | self._about | found
        try:
            with self.path.open("a", encoding="utf-8") as file:
                file.write(to_csv(pd.DataFrame([row])).removeprefix(_HEADER))
        except OSError as error:
            raise InputError(f"{self.path}: cannot be written ({error.strerror}).") from None
        self.rows.append(row)

    def rewrite(self) -> None:
        write_text(self.path, to_csv(pd.DataFrame(self.rows, columns=COLUMNS)))

    def timed(self) -> dict[Shape, list[dict[str, Any]]]:
        by_shape: dict[Shape, list[dict[str, Any]]] = {}
        for row in self.rows:
            if not row["skipped"]:
                by_shape.setdefault(shape_of(row), []).append(row)
        return by_shape


def shape_of(row: dict[str, Any]) -> Shape:
    return Shape._make(row[name] for name in Shape._fields)


def _key(row: dict[str, Any]) -> tuple[Shape, int]:
    return shape_of(row), row["repeat"]


def _earlier(path: Path) -> pd.DataFrame:
    foreign = InputError(f"{path}: exists, and is not as measure wrote it. Name another output.")
    try:
        text = (path.read_text(encoding="utf-8") if path.is_file() else "") or _HEADER
        if not text.startswith((_HEADER, ",".join(COLUMNS[:-2]) + "\n")):
            raise foreign
        whole_lines = text[: text.rindex("\n") + 1]  # a killed process may leave half a row
        rows = pd.read_csv(io.StringIO(whole_lines), dtype=str, keep_default_na=False)
        rows.time_us[rows.skipped == ""].astype(float)  # raises for an edited row
        rows = rows.reindex(columns=COLUMNS, fill_value="")
        return rows.astype(dict.fromkeys([*SIZES, "repeat", "run_order"], int))
    except (OSError, ValueError):
        raise foreign from None
